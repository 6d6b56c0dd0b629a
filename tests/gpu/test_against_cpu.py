"""The GPU must give the CPU's results, bit for bit. CI runs these on the driver double."""

import copy
import itertools
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch

import workbench
from workbench.core.job import start_job
from workbench.cuda.devices import choose_device, cpu_backend, random_words
from workbench.cuda.driver.choice import installed_launchers
from workbench.doctor.diagnosis import examine
from workbench.learn.ppo.settings import TrainSettings
from workbench.learn.ppo.trainer import PPO
from workbench.samplers import categorical
from workbench.samplers.settings import RandomnessSettings, SamplerSettings
from workbench.timing.settings import TimingSettings

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return choose_device("cuda").backend


@pytest.fixture
def real_gpu(gpu, double):
    if double:
        pytest.skip("needs torch's own CUDA side")
    return gpu


def uniform(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def test_auto_picks_the_gpu_and_the_doctor_passes_it(gpu, launcher):
    assert choose_device("auto") == (gpu, "")
    report = examine("cuda")
    assert (report.verdict, report.device, report.not_checked) == ("pass", "cuda", {})
    assert len(report.data["self_check"]) == 7
    assert report.data["launcher"] == gpu.launcher_name == launcher


def test_each_launch_advances_the_counter_once(gpu, monkeypatch):
    """Also one without rows, and one whose blocks take several turns; and without any package."""
    samplers = [workbench.Sampler(0, "cuda"), workbench.Sampler(0, "cpu")]
    monkeypatch.setenv("WORKBENCH_LAUNCHER", "ctypes")
    samplers.append(workbench.Sampler(0, "cuda"))
    for rows in (0, 1, 257, 0, 1_100_000, 3):
        first, *others = (s.sample(uniform(rows, 3).to(s.device)).cpu() for s in samplers)
        assert all(torch.equal(first, other) for other in others)
    assert [sampler.state_dict()["counter"] for sampler in samplers] == [6] * 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stays_on_the_gpu_and_has_its_own_faults(gpu, duplicate):
    env, actions = workbench.make_env("cartpole", 4, 0, "cuda"), torch.ones(4).int().to(gpu.device)
    env.reset()
    env.step(actions)
    twin = duplicate(env)
    assert torch.equal(twin.step(actions)[0], env.step(actions)[0])
    twin.step(7 * actions)
    env.check()
    with pytest.raises(ValueError, match="action 7 in an earlier step"):
        twin.check()


def test_an_additive_integer_mask_is_reported_without_a_wait(gpu, monkeypatch):
    monkeypatch.setattr(categorical, "_on_host", lambda tensor: False)  # for the double's sake
    sampler, logits = workbench.Sampler(0, "cuda"), torch.zeros(9, 3, device=gpu.device)
    assert (sampler.sample(logits=logits, mask=torch.tensor([0, 2, 0]).to(gpu.device)) == 1).all()
    sampler.check()
    sampler.sample(logits=logits, mask=torch.tensor([0, 0, -(10**9)]).to(gpu.device))
    with pytest.raises(ValueError, match="one to add to the logits"):
        sampler.check()


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(workbench.DeviceError, match="There is no GPU 99"):
        workbench.Sampler(0, "cuda:99")


@pytest.mark.parametrize("count", [0, 1, 255, 256, 257, 100_001])
def test_random_words(gpu, count):
    assert random_words(gpu, count, 2**63 + 1, 2**33) == random_words(
        cpu_backend(), count, 2**63 + 1, 2**33
    )


@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 1500, 18), (300, 1000), (3, 65_536)])
@pytest.mark.parametrize(
    ("name", "dtype", "masked", "options"),
    [
        ("probs", torch.float32, False, {}),
        ("probs", torch.float64, True, {"temperature": 0.7}),
        ("probs", torch.float16, False, {"argmax": True}),
        ("logits", torch.bfloat16, True, {"temperature": 0.2}),
    ],
)
def test_sampler(gpu, shape, name, dtype, masked, options):
    values = uniform(*shape).to(dtype)
    results = []
    for sampler in (workbench.Sampler(3, "cuda"), workbench.Sampler(3, "cpu")):
        given = values.to(sampler.device)
        mask = given >= given.median(-1, keepdim=True).values if masked else None
        draws = [sampler.sample(**{name: given}, mask=mask, **options) for _ in range(3)]
        sampler.check()
        assert draws[0].device == sampler.device
        results.append(torch.stack(draws).cpu())
    assert torch.equal(*results)


def test_an_invalid_value_anywhere_in_a_wide_row_is_reported(gpu):
    sampler, rows = workbench.Sampler(0, "cuda"), torch.ones(9, 200, device=gpu.device)
    rows[5, 177] = torch.nan
    assert sampler.sample(rows)[5] == 0
    with pytest.raises(ValueError, match="row 5 holds NaN"):
        sampler.check()


def test_an_invalid_row_is_reported_by_a_later_call(gpu):
    sampler = workbench.Sampler(0, "cuda")
    good = torch.ones(4, 300, 3, device=gpu.device)
    bad = good.clone()
    bad[2, 7, 1], bad[3, 0] = torch.nan, 0
    assert sampler.sample(bad)[2, 7] == 0
    gpu.synchronize()
    with pytest.raises(ValueError, match=r"earlier call, row 607 \(index \[2, 7\]\) holds NaN"):
        sampler.sample(good)
    sampler.sample(good)
    sampler.check()
    sampler.sample(-good)
    with pytest.raises(ValueError, match=r"row 0 .* negative"):
        sampler.check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_cartpole(gpu, dtype):
    envs = [
        workbench.make_env("cartpole", 700, 1, d, max_episode_steps=20) for d in ("cuda", "cpu")
    ]
    assert torch.equal(envs[0].reset()[0].cpu(), envs[1].reset()[0])
    for actions in (uniform(100, 700) > 0.5).to(dtype):
        (*ours, our_info), (*theirs, their_info) = (env.step(actions) for env in envs)
        for key in ("final_obs", "_final_obs"):
            assert torch.equal(our_info[key].cpu(), their_info[key])
        assert all(torch.equal(a.cpu(), b) for a, b in zip(ours, theirs, strict=True))
    actions[41] = 5
    envs[0].step(actions)
    with pytest.raises(ValueError, match="Environment 41 got action 5 in an earlier step"):
        envs[0].check()


def test_a_thread_that_launches_can_end(gpu):
    sampler, probs, results = workbench.Sampler(0, "cuda"), uniform(50, 3), []
    thread = threading.Thread(target=lambda: results.append(sampler.sample(probs.to(gpu.device))))
    thread.start()
    thread.join()
    assert torch.equal(results[0].cpu(), workbench.Sampler(0, "cpu").sample(probs))


@pytest.mark.parametrize("settings", [SamplerSettings, RandomnessSettings])
@pytest.mark.parametrize("sampler", ["workbench", "shared-stream", "tanh"])
def test_live_views(gpu, settings, sampler):
    jobs = [start_job(settings(device=device, sampler=sampler)) for device in ("cuda", "cpu")]
    for _ in range(14):
        for job in jobs:
            job._affordable_rounds = 1000
            job.advance()
    on_gpu, on_cpu = (job.snapshot() for job in jobs)
    assert (on_gpu.device, on_gpu.report.device) == (gpu.label, "cuda")
    assert on_gpu.report.findings == on_cpu.report.findings
    shown = "errors" if settings is SamplerSettings else "raster"
    assert (getattr(on_gpu, shown) == getattr(on_cpu, shown)).all()


def test_timing_names_each_contenders_device(gpu, launcher):
    job = start_job(TimingSettings(device="cuda", max_elements=40, rounds=3))
    while not job.finished:
        job.advance()
    on = {t.contender: t.device for result in job.snapshot().results for t in result.timings}
    assert on["workbench"] == on["Categorical"] == gpu.label
    others = {f"ours via {name}" for name in installed_launchers() if name != launcher}
    assert {name for name in on if name.startswith("ours via ")} == others
    assert f"launches through {launcher}." in job.snapshot().report.data["notes"][0]
    assert on["Gymnasium"] == on["NumPy cumsum"] == cpu_backend().label


def test_ppo_learns(gpu):
    agent = PPO(TrainSettings(device="cuda"))
    while agent.step < agent.settings.total_steps:
        agent.iterate()
    assert agent.evaluate() >= 475


def test_auto_serves_tensors_from_the_cpu(real_gpu):
    probs = uniform(100, 3)
    assert torch.equal(
        workbench.Sampler(0).sample(probs), workbench.Sampler(0, "cpu").sample(probs)
    )
    with pytest.raises(ValueError, match="probs is on cpu, but the sampler is on cuda"):
        workbench.Sampler(0, "cuda").sample(probs)


def test_launches_keep_their_place_in_a_side_stream(real_gpu):
    sampler = workbench.Sampler(0, "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        probs = torch.zeros(100_000, 3, device="cuda")
        sampler.sample(probs + 1)
        torch.cuda._sleep(200_000_000)  # so that a launch out of order would see zeros
        probs[:, 2] = 1
        assert (sampler.sample(probs) == 2).all()
    sampler.check()


def test_sampling_never_waits_for_the_gpu(real_gpu):
    sampler, probs = workbench.Sampler(0, "cuda"), uniform(100, 3).cuda()
    sampler.sample(probs)
    torch.cuda._sleep(2_000_000_000)
    sampler.sample(probs)
    assert not torch.cuda.current_stream().query()


def test_replaying_a_graph_advances_the_streams(real_gpu):
    sampler, reference = workbench.Sampler(0, "cuda"), workbench.Sampler(0, "cpu")
    probs = uniform(1000, 4)
    on_gpu = probs.cuda()
    actions = sampler.sample(on_gpu)
    reference.sample(probs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sampler.sample(on_gpu, out=actions)
    for _ in range(3):
        graph.replay()
        assert torch.equal(actions.cpu(), reference.sample(probs))


@pytest.mark.parametrize("options", [{}, {"squash": "tanh", "theta": 0.2}, {"squash": "softsign"}])
def test_gaussian_sampler(gpu, options):
    mean, log_std = uniform(2, 700, 1) * 6 - 3
    results = []
    for device in ("cuda", "cpu"):
        sampler = workbench.GaussianSampler(1, device, **options)
        given = mean.to(sampler.device), log_std.to(sampler.device)
        results.append([x.cpu() for _ in range(3) for x in sampler.sample(*given)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("name", ["workbench", "shifted-stream", "ignores-strides"])
def test_audit(name):
    on_gpu, on_cpu = (workbench.audit(name, draws=300_000, device=d) for d in ("cuda", "cpu"))
    assert on_gpu.device == "cuda"
    assert on_gpu.findings[0].code == on_cpu.findings[0].code


def test_the_audit_finds_noise_that_a_graph_freezes(real_gpu):
    pool, calls = torch.rand(10_000, 4500, 1, device="cuda"), itertools.count()

    def indexes_on_the_host(probs):
        noise = pool[next(calls) % len(pool), : probs[..., 0].numel()].view(*probs.shape[:2], 1)
        ends = probs.cumsum(-1)
        return (ends <= noise * ends[..., -1:]).sum(-1)

    finding = workbench.audit(indexes_on_the_host, draws=1_000_000, device="cuda").findings[0]
    assert finding.code == "stream.frozen"
    assert "CUDA-graph replay" in finding.message


def test_the_audit_reads_the_cuda_array_interface(real_gpu):
    sampler = workbench.Sampler(0, "cuda")

    def sample(probs):
        actions = sampler.sample(probs)
        return SimpleNamespace(
            kept=actions, __cuda_array_interface__=actions.__cuda_array_interface__
        )

    def plain(probs):
        return sample(probs).kept

    wrapped, bare = (workbench.audit(f, draws=300_000, device="cuda") for f in (sample, plain))
    assert (wrapped.verdict, wrapped.checked) == (bare.verdict, bare.checked)


def test_a_whole_rollout_replays_as_one_graph(real_gpu):
    def player(device):
        env, sampler = workbench.make_env("cartpole", 500, 0, device), workbench.Sampler(1, device)
        obs = env.reset()[0]

        def rollout():
            for _ in range(16):
                obs.copy_(env.step(sampler.sample(logits=4 * obs[:, 2:]))[0])
            return obs

        rollout()
        return rollout

    on_gpu, on_cpu = player("cuda"), player("cpu")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        obs = on_gpu()
    for _ in range(3):
        graph.replay()
        assert torch.equal(obs.cpu(), on_cpu())
