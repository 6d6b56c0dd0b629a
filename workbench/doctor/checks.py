"""The checks of this machine. They load no torch, since any command may say that it has no GPU."""

from workbench.core.checks import Check

_IF_NEEDED = """
        A missing part is an error only if the requested device needs it, and no device is left.
        Otherwise it is a warning on a machine with an NVIDIA driver, unless `--device cpu` is
        given, and else a note.
"""

NO_COMPILER = Check(
    code="device.no-compiler",
    severities=("error", "warning", "note"),
    commands=("doctor",),
    summary="There is no C++ compiler.",
    explanation=f"""
        Kernels are built for the CPU by the compiler that `CXX` names, or else by `c++`, `g++`,
        `clang++` or the package `ziglang`.
        {_IF_NEEDED}
    """,
    language="sh",
    bad="CXX=no-such-compiler workbench doctor",
    good="pip install ziglang && CXX= workbench doctor",
)

NO_DRIVER = Check(
    code="device.no-driver",
    severities=("error", "note"),
    commands=("doctor",),
    summary="There is no NVIDIA driver.",
    explanation="""
        A GPU needs driver 525 or newer with a torch for CUDA 12, and 580 or newer with one for
        CUDA 13. It is an error with `--device cuda`, and else a note.
    """,
    language="sh",
    bad="workbench doctor --device cuda  # where nvidia-smi is not found",
    good="sudo ubuntu-drivers install  # and restart",
)

NO_GPU = Check(
    code="device.no-gpu",
    severities=("error", "warning", "note"),
    commands=("doctor", "train", "bench"),
    summary="There is no usable GPU.",
    explanation=f"""
        For `doctor`, torch sees no GPU: it is built without CUDA, the driver is too old for it, or
        `CUDA_VISIBLE_DEVICES` hides the card. In other commands, a note says why the CPU was used.
        {_IF_NEEDED}
    """,
    language="sh",
    bad="CUDA_VISIBLE_DEVICES= workbench doctor --device cuda",
    good="CUDA_VISIBLE_DEVICES=0 workbench doctor --device cuda",
)

NO_PYCUDA = Check(
    code="device.no-pycuda",
    severities=("error", "warning", "note"),
    commands=("doctor",),
    summary="The launcher that was asked for is missing.",
    explanation=f"""
        `WORKBENCH_LAUNCHER` names PyCUDA or `cuda-bindings`, and that package does not load.
        Without the variable, a launcher that does is used.
        {_IF_NEEDED}
    """,
    language="sh",
    bad="WORKBENCH_LAUNCHER=pycuda workbench doctor --device cuda  # where it is not built",
    good="workbench doctor --device cuda",
)

NO_NVRTC = Check(
    code="device.no-nvrtc",
    severities=("error", "warning", "note"),
    commands=("doctor",),
    summary="NVRTC is missing.",
    explanation=f"""
        It compiles kernels for the GPU, and needs neither nvcc nor a host compiler. Each CUDA
        build of torch brings it. With a torch for CUDA 12, its wheel is `nvidia-cuda-nvrtc-cu12`.
        {_IF_NEEDED}
    """,
    language="sh",
    bad="workbench doctor --device cuda",
    good="pip install nvidia-cuda-nvrtc && workbench doctor --device cuda",
)

GPU_FAILED = Check(
    code="device.gpu-failed",
    severities=("error", "warning", "note"),
    commands=("doctor",),
    summary="The GPU did not start.",
    explanation=f"""
        Every part is installed, but the card is too old or too new for this CUDA, the driver
        refused it, or a first kernel failed or gave wrong numbers. The message quotes the cause,
        such as a card whose memory is full.
        {_IF_NEEDED}
    """,
    language="sh",
    bad="CUDA_VISIBLE_DEVICES=0 workbench doctor  # another program holds all of GPU 0",
    good="CUDA_VISIBLE_DEVICES=1 workbench doctor",
)

BUILD_FAILED = Check(
    code="device.build-failed",
    severities=("error",),
    commands=("doctor",),
    summary="A kernel did not build.",
    explanation="""
        A compiler was found, but a kernel of the self-check could not be built, stored or loaded.
        The message quotes the compiler. It must read C++17, and the disks of `TMPDIR` and
        `WORKBENCH_CACHE` need free space.
    """,
    language="sh",
    bad="CXX=false workbench doctor",
    good="CXX=g++ workbench doctor",
)

WRONG_RESULT = Check(
    code="device.wrong-result",
    severities=("error",),
    commands=("doctor",),
    summary="The self-check failed.",
    explanation="""
        On each device, Philox must give its published answers, and sampled frequencies must fit
        their probabilities. A GPU's actions, CartPole episodes and advantages must equal the
        CPU's, bit for bit. Delete the kernel cache and try again; if it stays, report it.
    """,
    language="text",
    bad="Sampled frequencies on CPU (AMD EPYC): FAILED",
    good="Sampled frequencies on CPU (AMD EPYC): ok",
)

GPU_DIFFERS = Check(
    code="device.gpu-differs",
    severities=(),
    commands=("doctor",),
    summary="The GPU was not compared with the CPU.",
    explanation="""
        The comparison runs the same kernels on both devices. A difference is reported as
        `device.wrong-result`.
    """,
    language="sh",
    bad="workbench doctor --device cpu",
    good="workbench doctor --device cuda",
    unchecked="There is no working GPU, or no C++ compiler.",
)
