"""The samplers that can be chosen by name. A broken one is a file in cuda/kernels/gallery."""

OURS = "workbench"

SAMPLERS = {
    OURS: "workbench.Sampler",
    "shared-stream": "Broken: environments share a stream",
}
