"""The profile's split against each script's own stopwatch, and what it says of unusual runs."""

import json
from pathlib import Path

import pytest

from tests.timing import planted
from tests.timing.profiling import profiled
from workbench.reporting.profiled import PHASES, read_profile

LOOP = (
    planted.PRELUDE
    + planted.TORCH
    + planted.OWN
    + """
net, world = Net(acting=1), World()
optimiser, obs = torch.optim.SGD(net.parameters(), 0.01), world.reset()

def iterate(count, forward=net):
    for _ in range(count):
        for _ in range(6):
            world.step(net(torch.as_tensor(obs)).argmax().item())
        forward(torch.zeros(8, 4)).mean().backward()
        optimiser.step()
"""
)


def shares(seconds):
    return [seconds.get(phase, 0) / sum(seconds.values()) for phase in PHASES]


def ranges(report):
    events = json.loads(Path(read_profile(report.data).trace).read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "rest") for name in planted.SCRIPTS), ("ppo", "spin")]
)
def test_the_split_is_that_of_the_scripts_own_stopwatch(name, kind, tmp_path):
    report = profiled(planted.script(name, kind), tmp_path)
    true, profile = json.loads((tmp_path / "spent.json").read_text()), read_profile(report.data)
    assert report.verdict == "pass"
    assert list(report.data["phases"]) == list(PHASES)
    # The rest of the script's work, which grows on a busy machine, may be any phase's.
    known = min(1, sum(true.values()) / (profile.seconds + profile.apart["warmup"]))
    for phase, ours, own in zip(PHASES, shares(profile.phases), shares(true), strict=True):
        assert ours > 0.75 * known * own - 0.01, phase
    assert profile.lines[0].text.endswith(f"# {kind}s")
    assert ("profile.no-environment" in report.not_checked) == (name == "dataset")
    assert bool(profile.workers) == (name == "learner-thread")
    # No second is lost or counted twice.
    whole = profile.seconds + sum(profile.apart.values())
    assert whole == pytest.approx(report.data["seconds"], abs=0.02)
    assert sum(sum(each.phases.values()) for each in profile.timeline) == pytest.approx(
        profile.seconds
    )
    assert {each["name"] for each in ranges(report) if each["cat"] == "phase"} >= set(true)


def test_the_trace_has_torchs_operations_inside_their_phases(tmp_path):
    events = ranges(profiled(LOOP + "iterate(8)", tmp_path))

    def phases_of(name):
        middles = [each["ts"] + each["dur"] / 2 for each in events if each["name"] == name]
        rows = [each for each in events if each["cat"] == "phase"]
        return {r["name"] for r in rows for at in middles if r["ts"] <= at <= r["ts"] + r["dur"]}

    assert phases_of("aten::argmax") == {"policy"}
    assert phases_of("Optimizer.step#SGD.step") == {"update"}


def test_the_rate_counts_each_environment_of_a_vector(tmp_path):
    report = profiled(planted.script("ppo"), tmp_path)
    profile = read_profile(report.data)
    assert (report.data["env_steps"], report.data["steps"]) == (54, 18)
    assert profile.timeline[-1].step % 12 == 0
    assert profile.steps_per_second == pytest.approx(profile.timeline[-1].step / profile.seconds)


def test_a_slow_start_a_late_compilation_and_a_last_save_stand_apart(tmp_path):
    source = """
def slowly(graph, inputs):
    time.sleep(0.5)
    return graph.forward

world.step(0), time.sleep(0.5)
iterate(8)
iterate(8, torch.compile(net.layer, backend=slowly))
time.sleep(0.5)
"""
    profile = read_profile(profiled(LOOP + source, tmp_path).data)
    assert min(profile.apart[kind] for kind in ("warmup", "compilation", "shutdown")) > 0.45
    assert not [line for line in profile.lines if line.text.endswith("sleep(0.5)")]


def test_start_up_ends_at_the_first_step_of_a_class_of_the_scripts_own(tmp_path):
    report = profiled(LOOP + "world.step(0), time.sleep(0.5), iterate(8)", tmp_path)
    assert read_profile(report.data).apart["warmup"] > 0.45


def test_an_update_that_a_cuda_graph_replays_is_counted(tmp_path):
    source = """
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    net(torch.zeros(8, 4)).mean().backward()
    optimiser.step()
for _ in range(40):
    world.step(net(torch.as_tensor(obs)).argmax().item())
    graph.replay()
"""
    double = "import pytest, tests.watching.graph_double as d; d.install(pytest.MonkeyPatch())"
    report = profiled(LOOP + source, tmp_path, double)
    assert (report.verdict, report.data["steps"]) == ("pass", 41)


def test_our_own_environments_are_timed(tmp_path):
    source = """
import workbench

env = workbench.make_env("cartpole", num_envs=4, seed=0, device="cpu")
obs, _ = env.reset()
for _ in range(100):
    obs, *_ = env.step(net(obs).argmax(-1))
    net(obs).mean().backward()
    optimiser.step()
"""
    profile = read_profile(profiled(LOOP + source, tmp_path).data)
    assert profile.phases["environment"] > 0
    assert 300 < profile.timeline[-1].step < 400


def test_a_loop_without_a_source_is_judged_by_its_networks(tmp_path):
    source = LOOP.replace("        optimiser.step()", "        optimiser.step(), time.sleep(0.03)")
    report = profiled(f"exec(compile({source + 'iterate(8)'!r}, 'gone.py', 'exec'))", tmp_path)
    assert "could not be read" in report.summary().facts
    assert report.data["phases"]["other"] > 0.1
    assert report.data["phases"]["policy"] > 0


def test_a_script_keeps_its_own_profiler(tmp_path):
    source = """
with torch.profiler.profile() as own:
    iterate(8)
assert sum(event.name == "aten::argmax" for event in own.events()) == 48
"""
    report = profiled(LOOP + source, tmp_path)
    assert "a profiler of its own" in report.summary().facts
    assert {each["name"] for each in ranges(report)} >= {"environment", "policy", "update"}


def test_a_simulator_without_a_step_is_found_between_the_forward_passes(tmp_path):
    source = """
def collect(state):
    for _ in range(6):
        action = net(state)
        rest("other", 4)
        state = state + (rest("environment", 4) or action.sum().detach())
    return state.expand(8, 4)

for _ in range(12):
    batch = collect(torch.zeros(4))
    net(batch).mean().backward()
    optimiser.step()
"""
    report = profiled(LOOP + source, tmp_path)
    environment, policy, _, other = shares(report.data["phases"])
    assert (environment > 0.25, policy > 0.05, other > 0.25) == (True, True, True)
    assert "counts as other" in report.not_checked["profile.no-environment"]
    assert report.data["unit"] == "updates"


def test_a_step_without_flags_is_an_environments_but_not_an_agents(tmp_path):
    source = """
net = Net(acting=1)

class Endless:
    def step(self, action):
        rest("environment", 4)
        return torch.ones(3, 4), action.sum(-1)

class Agent:
    def step(self, seen):
        action = net(seen).detach()
        return action, action.sum(-1)

env, agent, seen = Endless(), Agent(), torch.ones(3, 4)
optimiser = torch.optim.SGD(net.parameters(), 0.01)  # Classes are looked for here.
for _ in range(60):
    action, value = agent.step(seen)
    seen, reward = env.step(action)
    net(seen).mean().backward()
    optimiser.step()
"""
    report = profiled(planted.PRELUDE + planted.TORCH + source, tmp_path)
    assert (report.data["env_steps"], report.data["unit"]) == (60, "environment steps")
    assert report.data["phases"]["policy"] > 0.02


def test_actors_in_other_processes_are_added_to_their_learner(tmp_path):
    source = """
import multiprocessing

def act(pipe):
    while pipe.recv():
        for _ in range(6):
            world.step(net(torch.as_tensor(obs)).argmax().item())
        pipe.send(np.zeros((8, 4), np.float32))

ours, theirs = multiprocessing.Pipe()
(actor := multiprocessing.get_context("fork").Process(target=act, args=(theirs,))).start()
net.learning = 12
for _ in range(25):
    ours.send(True)
    net(torch.as_tensor(ours.recv())).mean().backward()
    optimiser.step()
ours.send(False)
actor.join()
"""
    profile = read_profile(profiled(LOOP + source, tmp_path).data)
    assert min(shares(profile.phases)[:3]) > 0.1
    assert (len(profile.workers), profile.unit) == (2, "environment steps")


def test_the_workers_of_an_environment_are_not_counted_twice(tmp_path):
    source = planted.script("ppo").replace(
        "SyncVectorEnv([make] * 2", "AsyncVectorEnv([make] * 2, context='fork'"
    )
    report = profiled(source + "envs.close()", tmp_path)
    assert (report.data["env_steps"], report.data["workers"]) == (54, [])
    assert report.data["phases"]["environment"] > 0.002 * 40


def test_steps_of_microseconds_are_still_counted(tmp_path):
    source = """
import gymnasium

class Count(gymnasium.Env):
    def step(self, action):
        return action, 1.0, False, False, {}

env, table = Count(), [0.0]
for step in range(500_000):
    _, reward, *_ = env.step(action=table[0]) if step % 1000 == 999 else env.step(table[0])
    table[0] += reward
"""
    report = profiled(source, tmp_path)
    assert 499_000 < report.data["env_steps"] <= 500_000


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ("time.sleep(0.1)", "No training was seen"),
        ("iterate(1)", "too short"),
        ("for _ in range(150): world.step(0)", "nothing was seen to learn"),
    ],
)
def test_too_little_is_inconclusive(ending, reason, tmp_path):
    report = profiled(LOOP + ending, tmp_path)
    assert (report.verdict, reason in report.reason) == ("inconclusive", True)
    assert list(report.data["phases"]) == list(PHASES)
    assert report.data["lines"]
