"""What a rule is given, how it is found, and what happens when torch lacks a private part."""

import ast
import gc
import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import workbench
from tests.watching.parts import blamed, fit, mlp
from workbench.core.errors import InputError
from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.watching import rule, rules, session
from workbench.watching.backends.torch import private
from workbench.watching.events import EnvStep, on

ROOT = Path(__file__).parents[2]


class Listener:
    def __init__(self):
        self.steps = []
        session.current.context.events.subscribe(self)

    @on(EnvStep)
    def see(self, step):
        self.steps.append(step)


def test_a_step_gives_the_transition_that_the_script_saw():
    seen = []
    with workbench.watch():
        listener = Listener()
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 2 * reward)
        obs, _ = env.reset(seed=0)
        for _ in range(40):
            after, reward, terminated, truncated, _ = env.step(1)
            seen.append((list(obs), 1, reward, list(after), terminated, truncated))
            obs = env.reset()[0] if terminated else after
    assert sum(terminated for *_, terminated, _ in seen) > 1
    assert seen == [
        (list(s.observation), s.action, s.reward, list(s.next_observation), *ends)
        for s in listener.steps
        for ends in [(s.terminated, s.truncated)]
    ]


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("named", [False, True])
def test_a_transition_is_safe_from_an_environment_that_reuses_its_arrays(library, named):
    class InPlace(gym.vector.VectorEnv):
        num_envs = 3

        def reset(self):
            self.state = library.zeros(3)
            return {"x": self.state} if named else self.state, {}

        def step(self, action):
            self.state += action
            action *= 0
            return {"x": self.state} if named else self.state, action + 1, self.state > 9, {}

    with workbench.watch():
        listener, env = Listener(), InPlace()
        env.reset()
        for _ in range(3):
            env.step(library.ones(3))
    before = [step.observation["x"] if named else step.observation for step in listener.steps]
    assert [float(obs[0]) for obs in before] == [0, 1, 2]
    assert [(float(step.action[0]), step.truncated) for step in listener.steps] == [(1, None)] * 3


def test_the_copy_of_an_observation_goes_with_its_environment():
    class Camera(gym.Env):
        def reset(self):
            return np.zeros(10**6, np.uint8), {}

        def step(self, action):
            return np.ones(10**6, np.uint8), 0.0, False, False, {}

    with workbench.watch():
        tracemalloc.start()
        envs = [Camera() for _ in range(20)]
        assert all(len(env.reset()[0]) for env in envs)
        held = tracemalloc.get_traced_memory()[0]
        envs.clear()
        gc.collect()
        left = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert held - left > 19 * 10**6


@pytest.fixture
def manuals_rule(tmp_path, monkeypatch):
    """Makes the example of docs/architecture.md the only file among the rules."""
    manual = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    (source,) = [code for code in re.findall(r"(?s)```py\n(.*?)```", manual) if "(Rule)" in code]
    (tmp_path / "rules").mkdir()
    (path := tmp_path / "rules/example.py").write_text(source)
    monkeypatch.setitem(FRAME_KINDS, str(path), FrameKind.INTERNAL)  # as in the real folder
    monkeypatch.setattr(rule, "_FOLDER", tmp_path / "rules")
    monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(tmp_path / "rules")])
    yield
    sys.modules.pop(f"{rules.__name__}.example")


def play(scale, steps):
    env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: scale * reward)
    env.reset(seed=0)
    for _ in range(steps):
        env.step(np.zeros(1, np.float32))  # blame


@pytest.mark.usefixtures("manuals_rule")
def test_a_rule_is_one_file(watched):
    (finding,) = watched(play, 1e9, 3).findings
    assert (finding.code, finding.severity) == ("reward.huge", "warning")
    assert "# blame" in blamed(finding)
    healthy = watched(play, 1, 3)
    assert (healthy.findings, "reward.huge" in healthy.checked) == ([], True)
    assert watched(play, 1, 0).not_checked["reward.huge"] == "no environment stepped"
    assert watched(play, 1e9, 3, ignore=["reward.huge"]).findings[0].severity == "note"
    refused = pytest.raises(InputError, match=r"Did you mean 'reward\.huge'")
    with refused, workbench.watch(ignore=["reward.hug"]):
        pass


@pytest.mark.usefixtures("manuals_rule")
def test_no_hook_is_installed_for_an_event_that_no_rule_wants():
    sample = torch.distributions.Categorical.sample
    with workbench.watch():
        assert torch.distributions.Categorical.sample is sample


def test_ignoring_a_rule_that_needs_torch_does_not_load_it():
    script = (
        "import sys, workbench\n"
        "with workbench.watch(ignore=['ppo.ratio']) as report:\n"
        "    print({'torch', 'numpy'} & sys.modules.keys())\n"
        "print(report.not_checked['watch.framework'])"
    )
    loaded, why = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert (loaded, "need torch" in why) == ("set()", True)


def test_a_listener_that_fails_does_not_keep_the_event_from_the_others(monkeypatch):
    class Broken:
        @on(EnvStep)
        def see(self, step):
            raise KeyError("oops")

    monkeypatch.delenv("WORKBENCH_WATCH_RAISE")
    with workbench.watch() as report:
        session.current.context.events.subscribe(Broken())
        listener = Listener()
        play(1, 4)
    (finding,) = report.findings
    assert (finding.code, "Broken.see" in finding.message) == ("watch.fault", True)
    assert len(listener.steps) == 4


def test_only_one_module_names_torchs_private_parts():
    """Any other private name is the watcher's own, or of Python, NumPy or Lightning."""
    others = {"_getframe", "_replace", "_exit", "_register_atexit"}
    others |= {"_SHUTTING_DOWN", "_inst", "_rand", "_control"}
    others |= {"_b_needsfree_", "_type_", "_obj", "_length_", "_forward_cache", "_current_fx_name"}
    for path in set(ROOT.glob("workbench/watching/**/*.py")) - {Path(private.__file__)}:
        nodes = list(ast.walk(ast.parse(source := path.read_text(encoding="utf-8"))))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if getattr(node.value, "id", "") == "self"}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        used = {node.attr for node in attributes if re.match("_[A-Za-z]", node.attr)}
        assert used - own - others == set(), path
        assert not re.search(r"torch(\.\w+)*\._", source), path


def test_this_torch_has_them_all(watched):
    critic = mlp(3, 1)
    compiled = torch.compile(critic, backend="eager")
    report = watched(lambda: fit(lambda _: compiled(torch.randn(8, 3)).pow(2).mean(), critic))
    assert ("watch.compiled" in report.not_checked, report.verdict) == (False, "pass")
    assert [private.lacks(feature) for feature in private.Feature] == [""] * len(private.Feature)


WITHOUT = """
import json, torch, workbench
critic = torch.nn.Linear(3, 1)
optimiser = torch.optim.SGD(critic.parameters(), 0.01)
owner, name = {part}
kept = getattr(owner, name)
delattr(owner, name)
with workbench.watch(keep_going=True) as report:
    setattr(owner, name, kept)  # Torch itself may need it.
    for step in range(8):
        optimiser.zero_grad()
        ((critic(torch.randn(8, 3)) - torch.randn(8)) * {factor}).pow(2).mean().backward()
        optimiser.step()
print(json.dumps(report.to_dict()))
"""


@pytest.mark.parametrize(
    ("part", "factor", "codes", "checked"),
    [
        ("torch._C._autograd, '_get_sequence_nr'", "1", [], "grad.missing"),
        ("torch._C._autograd, '_get_sequence_nr'", "float('nan')", ["value.nan"], "value.nan"),
        ("torch.autograd, '_engine_run_backward'", "1", [], "value.nan"),
        ("torch._C, '_has_storage'", "1", [], None),
    ],
)
def test_a_missing_private_part_leaves_its_checks_unchecked(part, factor, codes, checked):
    """The script has a broadcast, which is now out of sight. So it must not pass."""
    script = WITHOUT.format(part=part, factor=factor)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [finding["code"] for finding in report["findings"]] == codes
    assert report["verdict"] == ("fail" if codes else "inconclusive")
    assert report["not_checked"][0]["code"] == "watch.unsupported"
    assert part.split("'")[1] in report["reason"]
    assert "shape.broadcast" not in report["checked"]
    assert checked in report["checked"] if checked else report["checked"] == []
