"""Torch code that is written for "cuda", audited without a GPU."""

import builtins
import textwrap

import numpy as np
import pytest
import torch

import workbench
from workbench.auditing.subjects.hosted.host import Host, NotEmulatedError
from workbench.auditing.subjects.hosted.memory import is_unwritten

OPTIONS = {"draws": 400_000, "device": "cpu"}


@pytest.fixture
def host():
    host = Host(timeout=5)
    host.run(lambda: torch.zeros(1, device="cuda"))
    if not host.poses:
        pytest.skip("there is a GPU")
    return host


def codes(report):
    return [finding.code for finding in report.findings]


WAYS_THERE = {
    "to": lambda x: x.to("cuda"),
    "to, with a type": lambda x: x.to("cuda:0", torch.float64, non_blocking=True),
    "to, by keyword": lambda x: x.to(device=torch.device("cuda"), dtype=torch.float32),
    "to another tensor": lambda x: x.to(torch.ones(1, device=0)),
    "cuda": lambda x: x.pin_memory().cuda(),
    "as_tensor": lambda x: torch.as_tensor(x.numpy(), device="cuda"),
    "tensor": lambda x: torch.tensor(x.tolist(), device="cuda"),
    "like": lambda x: torch.empty_like(x.cuda()).copy_(x),
    "derived": lambda x: torch.cat([x.cuda() * 1]).sort()[0].view(-1),
    "its device": lambda x: torch.arange(3.0, device=x.cuda().device),
    "a module": lambda x: torch.nn.PReLU().to("cuda")(x.cuda()).detach(),
}


@pytest.mark.parametrize("send", WAYS_THERE.values(), ids=WAYS_THERE)
def test_a_tensor_on_the_card_is_a_copy_that_only_host_code_sees_there(host, send):
    at_home = torch.arange(3.0)
    with host.running():
        sent = send(at_home)
        assert (sent.is_cuda, sent.device.type, at_home.is_cuda) == (True, "cuda", False)
        assert sent.cuda() is sent
        back = sent.cpu()
        sent += 1
        assert not back.is_cuda
    assert (sent.device.type, sent.tolist()) == ("cpu", [1, 2, 3])
    assert at_home.tolist() == back.tolist() == [0, 1, 2]


def test_host_code_has_a_gpu_and_nothing_is_left_of_it_afterwards(host):
    before = [dict(vars(module)) for module in (torch, torch.cuda, builtins)]
    with host.running():
        assert torch.cuda.is_available()
        generator = torch.Generator(device="cuda").manual_seed(1)
        assert isinstance(generator, torch.Generator)
        with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
            drawn = torch.rand(2, generator=generator, device="cuda")
        with torch.cuda.nvtx.range("draw"):
            drawn.record_stream(torch.cuda.current_stream())
        assert torch.cuda.get_device_properties(drawn.device).multi_processor_count > 0
        torch.set_default_device("cuda")
        assert torch.ones(1).is_cuda
        torch.set_default_device(None)
    assert drawn.tolist() == torch.rand(2, generator=torch.Generator().manual_seed(1)).tolist()
    for module, names in zip((torch, torch.cuda, builtins), before, strict=True):
        assert all(vars(module)[name] is value for name, value in names.items())


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64, torch.float32])
def test_uninitialised_memory_is_known_also_after_a_cast(host, dtype):
    with host.running():
        values = torch.empty(3, dtype=dtype, device="cuda")
        values[1] = 0
    wider = values.double() if dtype.is_floating_point else values.long()
    assert is_unwritten(wider.numpy()).tolist() == [True, False, True]


def test_an_address_leads_to_its_allocation_while_that_lives(host):
    with host.running():
        values = torch.arange(8, dtype=torch.int32, device="cuda")
        address = values[2:].data_ptr()
    content, offset = host.memory.find(address)
    assert (content.view(np.int32).tolist(), offset) == (list(range(8)), 8)
    del values, content
    assert host.memory.find(address) is None


def test_a_refusal_gets_past_a_fallback(host):
    def with_a_fallback():
        try:
            host.refuse("a texture")
        except BaseException:
            return "the fallback's result"

    with pytest.raises(NotEmulatedError, match="a texture cannot be emulated"):
        host.run(with_a_fallback)
    assert host.run(lambda: 1) == 1


def test_an_operator_for_cuda_runs_as_host_code_and_nothing_is_compiled(host):
    @torch.library.custom_op("hosted_test::double", mutates_args=(), device_types="cuda")
    def double(values: torch.Tensor) -> torch.Tensor:
        assert values.is_cuda
        return values * torch.tensor(2, device="cuda")

    compiled = torch.compile(lambda x: torch.ops.hosted_test.double(double(x)), fullgraph=True)
    with host.running():
        result = compiled(torch.ones(2, device="cuda"))
        assert result.is_cuda
    assert result.tolist() == [4, 4]
    with pytest.raises(NotEmulatedError, match="the operator hosted_test::double"):
        host.run(lambda: double(torch.ones(2)))


def on_the_card(probs):
    noise = torch.empty(probs.shape, device="cuda").exponential_()
    return (probs.cuda().log() - noise.log()).argmax(-1)


def seeded_on_the_card(probs):
    probs = probs.cuda()
    torch.cuda.manual_seed(0)
    return on_the_card(probs)


@pytest.mark.usefixtures("host")
def test_a_sampler_for_the_card_is_audited_and_the_report_says_where():
    healthy = workbench.audit(on_the_card, **OPTIONS | {"draws": 3_000_000})
    assert (healthy.verdict, healthy.device) == ("pass", "cpu")
    assert 'sent to "cuda" stayed on the CPU' in str(healthy)
    assert codes(workbench.audit(seeded_on_the_card, **OPTIONS))[0] == "stream.frozen"


@pytest.mark.usefixtures("host")
def test_shapes_are_tried_with_a_valid_deviation():
    def sample(mean, std):
        return torch.distributions.Normal(mean.cuda(), std.cuda()).sample()

    assert workbench.audit(sample, kind="gaussian", std=True, **OPTIONS).verdict == "pass"


def test_plain_torch_code_is_not_told_of_a_gpu():
    def sample(probs):
        assert probs.device.type == "cpu"
        return torch.distributions.Categorical(probs).sample()

    assert codes(workbench.audit(sample, **OPTIONS)) == ["audit.power"]


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("indent", ["", "    "], ids=["on loading", "in a call"])
def test_what_needs_a_real_gpu_is_inconclusive_and_named(tmp_path, indent):
    path = tmp_path / "my.py"
    source = f"""\
        import torch
        def sample(probs):
            pass
        {indent}torch.cuda.get_rng_state()
    """
    path.write_text(textwrap.dedent(source))
    report = workbench.audit(f"{path}:sample", **OPTIONS)
    assert (report.verdict, codes(report)) == ("inconclusive", ["kernel.not-emulated"])
    assert "torch.cuda.get_rng_state" in report.reason
    assert report.findings[0].where.line == 4
