"""No graph can hold a kernel, so a call works under torch.compile and is refused elsewhere."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import workbench
from tests.library.subjects import VALUES, call, play, used

NAMES = ["sampler", "ou", "cartpole", "own", "sac"]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def with_fakes(function):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        function(mode.from_tensor(VALUES))


def first_result(subject):
    """With torch's operations before the call and after it."""

    def function(values):
        values = values * 1
        if isinstance(subject, workbench.SAC):
            return subject.explore(values) + 1
        if hasattr(subject, "step"):
            dtype = torch.float32 if isinstance(subject, workbench.KernelEnv) else torch.int32
            return subject.step(values[-1, -1].expand(shape).to(dtype))[0] + 1
        return call(subject, values)[0] + 1

    shape = subject.action_space.shape if hasattr(subject, "step") else None
    return function


TRACERS = {
    "make_fx": lambda function: make_fx(function)(VALUES),
    "make_fx-fake": lambda function: make_fx(function, tracing_mode="fake")(VALUES),
    "make_fx-symbolic": lambda function: make_fx(function, tracing_mode="symbolic")(VALUES),
    "make_fx-early": lambda function: make_fx(function, pre_dispatch=True)(VALUES),
    "torch.export": lambda function: torch.export.export(
        Calling(function), (VALUES,), strict=False
    ),
    "torch.jit.trace": lambda function: torch.jit.trace(function, VALUES),
    "vmap": lambda function: torch.vmap(function)(VALUES[None]),
    "FakeTensorMode": with_fakes,
}


def arguments_for(subject):
    """The method that launches, and what it takes."""
    if isinstance(subject, workbench.SAC):
        return subject.explore, [VALUES]
    if hasattr(subject, "step"):
        return subject.reset, []
    return subject.sample, [VALUES] * (1 + isinstance(subject, workbench.GaussianSampler))


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", NAMES)
def test_a_tracer_is_refused_by_name_and_nothing_moves(name, tracer):
    subject = used(name)
    method, arguments = arguments_for(subject)
    with pytest.raises(workbench.WorkbenchError, match=f"under .*{tracer.partition('-')[0]}"):
        TRACERS[tracer](lambda values: method(*arguments))
    assert play(subject) == play(used(name))


@pytest.mark.parametrize("name", ["cartpole", "tag"])
def test_a_step_is_refused_too(name):
    env = used(name)
    with pytest.raises(workbench.WorkbenchError, match="step cannot be used under make_fx"):
        make_fx(lambda values: env.step(values))(VALUES)


def test_nothing_is_built_of_fake_tensors():
    with FakeTensorMode(), pytest.raises(workbench.WorkbenchError, match="FakeTensorMode"):
        workbench.Sampler()


@pytest.mark.parametrize("name", ["sampler", "ou", "cartpole", "sac"])
def test_input_without_values_is_refused(name):
    fake = FakeTensorMode().from_tensor(VALUES)
    for values in (fake, VALUES.to("meta")):
        with pytest.raises(workbench.WorkbenchError, match=r"fake|meta"):
            first_result(used(name))(values)


@pytest.mark.parametrize("name", NAMES)
def test_a_mode_that_only_observes_changes_nothing(name):
    subject = used(name)
    with FlopCounterMode(display=False), torch.device("cpu"):
        results = play(subject)
    assert results == play(used(name))


@pytest.mark.parametrize("name", NAMES)
def test_compiled_code_gets_the_same_results(name):
    torch.compiler.reset()
    compiled = torch.compile(first_result(used(name)), backend="eager")
    plain = first_result(used(name))
    assert all(torch.equal(compiled(VALUES), plain(VALUES)) for _ in range(3))


def test_the_compiler_stays_out_of_a_call_that_is_given_no_tensor():
    torch.compiler.reset()
    env, graphs = used("cartpole"), []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if "call" in node.op])
        return graph

    compiled = torch.compile(lambda values: torch.add(env.reset()[0], values), backend=backend)
    assert torch.equal(compiled(torch.zeros(4)), used("cartpole").reset()[0])
    assert graphs == [[torch.add]]


def test_a_full_graph_is_refused_with_the_reason():
    torch.compiler.reset()
    reason = "kernels that no graph can hold" if torch.__version__ >= "2.8" else "disable"
    with pytest.raises(RuntimeError, match=reason):
        torch.compile(first_result(used("sampler")), fullgraph=True, backend="eager")(VALUES)
