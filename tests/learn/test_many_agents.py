"""Tag, the user's own environments, and the audit inside a run."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import workbench
from tests.envs.own import doors
from tests.learn.support import codes, curves, finish, job_for, resume, train, weights
from workbench.cli.train import _values_of
from workbench.learn.ppo import rollout

QUICK = {"num_envs": 32, "rollout_steps": 8, "epochs": 2, "minibatches": 2, "eval_episodes": 16}


@pytest.fixture
def own(monkeypatch, tmp_path):
    """Trains on a factory, as if it had been named as file.py:factory."""

    def run(factory, updates=20, **values):
        monkeypatch.setattr(rollout, "named_factory", lambda name: factory)
        values = {"env": "own.py:make", "learning_rate": 0.01, **QUICK} | values
        return train(tmp_path / "runs", total_steps=256 * updates, **values)

    return run


def test_taggers_learn_to_catch_a_random_runner(tmp_path):
    report = train(tmp_path, preset="tag-grid", total_steps=300_000, eval_episodes=300)
    assert report.findings == []
    assert 0.2 < report.data["initial_return"] < 1.5
    assert report.data["final_return"] >= 8
    last = curves(report.data["run"])[-1]
    assert ("tagger/entropy" in last, "runner/entropy" in last) == (True, False)
    assert last["runner/return"] < -3
    assert workbench.load_policy(report.data["run"])(torch.zeros(7, 21)).shape == (7, 5)
    with pytest.raises(workbench.WorkbenchError, match="Did you mean 'runner'"):
        workbench.load_policy(report.data["run"], role="runners")


@pytest.mark.parametrize(
    "values",
    [
        {"preset": "tag-continuous", "algorithm": "a2c", "runners": 20, "taggers": 3, "size": 6}
        | {"episode_steps": 25, "num_envs": 4, "rollout_steps": 64},
        {"preset": "tag-grid", "runner": "learns", "sampler": "plain", "normalise": True, **QUICK},
    ],
)
def test_both_roles_learn_and_a_resumed_run_continues_bit_for_bit(tmp_path, values):
    values = values | {"total_steps": 6 * 256, "eval_episodes": 2}
    whole = train(tmp_path, **values)
    resumed = resume(finish(job_for(tmp_path, **values), updates=3))
    assert whole.data["run"] != resumed.data["run"]
    assert curves(whole.data["run"]) == curves(resumed.data["run"])
    assert torch.equal(weights(whole.data["run"]), weights(resumed.data["run"]))
    assert {"tagger/grad_norm", "runner/grad_norm"} <= curves(whole.data["run"])[-1].keys()
    assert whole.data["roles"] == resumed.data["roles"]


@pytest.mark.parametrize("algorithm", ["ppo", "a2c"])
def test_the_users_kernel_is_learned_under_its_masks(own, tmp_path, algorithm):
    report = own(doors(tmp_path), algorithm=algorithm, gamma=0.5)
    assert report.findings == []
    assert report.data["initial_return"] == pytest.approx(5 / 3, abs=0.5)
    assert report.data["final_return"] > 4.5
    assert report.data["audited_draws"] == 20 * 256 * 3


@pytest.mark.parametrize(
    ("fault", "code", "said"),
    [
        (
            "fuel[agent] = -1",
            "value.nan",
            "observation of agent 2 in environment 0 is nan in the field 'range'",
        ),
        ("fuel[agent] = NAN", "value.nan", "In that environment's state, fuel[2] is not finite"),
        ("reward[agent] = INFINITY", "value.inf", "the reward of agent 2 in environment 0 is inf"),
    ],
)
def test_the_first_nan_stops_the_run_and_is_placed(own, tmp_path, fault, code, said):
    edit = ("// AFTER_STEP", f"if (agent == 2 && time == 3) {fault};")
    kind = doors(tmp_path, *edit)
    kind.source.write_text(
        kind.source.read_text().replace("float reward[]", "float reward[], int time")
    )
    (finding,) = own(kind).findings
    assert (finding.code, finding.where.step, finding.evidence["agent"]) == (code, 3, 2)
    assert said in finding.message


def test_a_mask_that_forbids_every_action_is_named(own, tmp_path):
    report = own(doors(tmp_path, "k != locked[agent]", "agent != 1"))
    assert codes(report) == ["env.mask"]
    assert "agent 1 in environment 0 forbids every action" in report.findings[0].message


@pytest.mark.parametrize(
    ("sampler", "code"),
    [
        ("plain", None),
        ("shared-stream", "stream.duplicate"),
        ("shifted-stream", "stream.shifted"),
        ("related-streams", "stream.correlated"),
        ("frozen-stream", "stream.frozen"),
        ("stale-stream", "stream.serial"),
        ("softmax-twice", "sampler.log-prob sampler.bias"),
        ("wrong-log-prob", "sampler.log-prob"),
    ],
)
def test_a_broken_sampler_is_caught_inside_a_run_that_goes_on(tmp_path, sampler, code):
    values = {"total_steps": 12 * 2048, "epochs": 2, "minibatches": 1, "eval_episodes": 4}
    report = train(tmp_path, sampler=sampler, learning_rate=0.02, **values)
    assert codes(report) == (code or "").split()
    assert report.data["state"] == "finished"


def test_a_drawn_action_that_was_masked_is_caught(own, tmp_path):
    report = own(doors(tmp_path), updates=3, sampler="softmax-twice")
    assert (codes(report)[0], report.data["state"]) == ("sampler.impossible-action", "finished")


SAMPLERS = """
import torch
generator = torch.Generator().manual_seed(0)
def noise(probs, shape=None): return torch.rand(shape or probs.shape[:2], generator=generator)
def search(probs, u): return (probs.cumsum(-1)[..., :-1] <= u[..., None]).sum(-1)
def healthy(probs): return (probs / -noise(probs, probs.shape).log()).argmax(-1).numpy()
def sharpened(probs): return search(probs**2 / (probs**2).sum(-1, keepdim=True), noise(probs))
def one_per_agent(probs): return search(probs, noise(probs, (1, probs.shape[1])))
def from_one(probs): return search(probs, noise(probs)) + 1
"""


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("healthy", None),
        ("sharpened", "sampler.bias"),
        ("one_per_agent", "stream.duplicate"),
        ("from_one", "sampler.out-of-range"),
    ],
)
def test_the_users_own_sampler_is_audited(own, tmp_path, name, code):
    (tmp_path / "mine.py").write_text(SAMPLERS)
    chosen = f"{tmp_path / 'mine.py'}:{name}"
    report = own(doors(tmp_path), updates=10, own_sampler=chosen, gamma=0.5, entropy_coef=0.05)
    assert codes(report) == ([code] if code else [])


class Echo(gymnasium.Env):
    """Pays for an action that repeats the observation. Episodes have three steps."""

    def __init__(self, kind):
        self.observation_space = spaces.Dict(
            cue=spaces.Discrete(2, start=5), noise=spaces.Box(0, 900)
        )
        self.action_space = {
            "discrete": spaces.Discrete(2, start=-1),
            "nested": spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Tuple([spaces.Discrete(2)])),
            "box": spaces.Box(10, 20, (1, 1)),
        }[kind]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 3
        return self.look(), {}

    def look(self):
        self.cue = int(self.np_random.integers(2))
        return {"cue": 5 + self.cue, "noise": self.np_random.uniform(0, 900, 1).astype("f4")}

    def step(self, action):
        assert action in self.action_space
        said = action["b"][0] if isinstance(action, dict) else np.ravel(action)[0]
        said = (
            said > 15
            if np.ndim(action) == 2
            else said + (np.ndim(action) == 0 and not isinstance(action, dict))
        )
        self.left, reward = self.left - 1, 100.0 * (said == self.cue)
        return self.look(), reward, self.left == 0, False, {}


@pytest.mark.parametrize(
    ("kind", "mode"), [("discrete", None), ("nested", "NextStep"), ("box", "Disabled")]
)
def test_any_gymnasium_environment_trains(own, kind, mode):
    def make(num_envs):
        makers = [lambda: Echo(kind)] * num_envs
        return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode) if mode else Echo(kind)

    report = own(make, updates=12, gamma=0.5)
    assert report.findings == []
    assert report.data["initial_return"] < 220 < 270 < report.data["final_return"]


def test_a_gymnasium_id_with_masks_trains_and_resumes_with_new_episodes(tmp_path):
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    first = train(tmp_path, env=taxi, total_steps=256, **QUICK | {"eval_episodes": 2})
    assert first.data["initial_return"] >= -200  # A masked pick-up would cost 10 more.
    (note,) = resume(first, total_steps=512).findings
    assert (note.code, note.severity) == ("train.restarted", "note")


def test_a_race_that_only_a_gpu_would_show_is_a_warning_on_a_cpu(own, tmp_path):
    (race,) = own(
        doors(tmp_path, "// AFTER_STEP", "*fuel += 1.0f;"), updates=1, device="cpu"
    ).findings
    assert (race.code, race.severity) == ("kernel.race", "warning")


class Scripted(gymnasium.Env):
    """Its steps give `result`. It refuses the actions 0, if it gives a mask."""

    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, result, action_space=None, mask=None):
        self.result, self.action_space = result, action_space or spaces.Discrete(2)
        self.info = {} if mask is None else {"action_mask": mask}

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), self.info

    def step(self, action):
        assert not self.info or np.all(list(action.values()) if type(action) is dict else action)
        return (*self.result, self.info)


SEEN, NOT_FIRST = np.zeros(2, "f4"), np.int8([0, 1])


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(2), [False, True]),
        (spaces.MultiDiscrete([2, 3]), (NOT_FIRST, np.int8([0, 1, 1]))),
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(2)), {"b": NOT_FIRST, "a": [0, 0, 1]}),
    ],
)
def test_masks_are_obeyed_in_every_form_and_a_reward_may_be_an_array(own, space, mask):
    report = own(lambda: Scripted((SEEN, np.ones(1), True, False), space, mask), updates=1)
    assert (report.findings, report.data["final_return"]) == ([], 1)


@pytest.mark.parametrize(
    ("result", "said"),
    [
        ((SEEN, 1.0), r"must return \(obs, .*returned \(ndarray, float, dict\)"),
        ((SEEN, None, True, False), "returned None as `reward`"),
        ((np.zeros(3), 1.0, True, False), r"of shape \(3,\), but observation_space has .*\(2,\)"),
    ],
)
def test_a_malformed_step_is_named(own, result, said):
    with pytest.raises(workbench.WorkbenchError, match=said):
        own(lambda: Scripted(result), updates=1)


def test_a_nan_in_a_nested_observation_is_named_by_its_key(own):
    def make():
        env = Scripted(({"a": SEEN, "b": np.float32([0, np.nan])}, 1.0, False, False))
        env.observation_space = spaces.Dict(a=env.observation_space, b=env.observation_space)
        return env

    (found,) = own(make, updates=1, eval_steps=5).findings
    assert "in the field 'obs[b][1]'" in found.message


def test_a_wrapper_that_hides_the_agents_is_refused(own, tmp_path):
    with pytest.raises(workbench.WorkbenchError, match="VectorWrapper hides the agents"):
        own(lambda: gymnasium.vector.VectorWrapper(doors(tmp_path)()))


@pytest.mark.parametrize(
    ("returned", "said"),
    [
        ("None", "not NoneType"),
        ("p.argmax(-1), p", "second result"),
        ("p[..., 0] / 2 + 0.1", "whole"),
    ],
)
def test_what_an_own_sampler_wrongly_returns_is_named(own, tmp_path, returned, said):
    (tmp_path / "mine.py").write_text(f"def draw(p):\n    return {returned}\n")
    with pytest.raises(workbench.WorkbenchError, match=said):
        own(doors(tmp_path), own_sampler=f"{tmp_path / 'mine.py'}:draw")


def test_a_config_file_finds_the_code_beside_it(tmp_path):
    (tmp_path / "mine.py").touch()
    (tmp_path / "run.toml").write_text('env = "mine.py:make"')
    assert _values_of(str(tmp_path / "run.toml")) == {"env": f"{tmp_path / 'mine.py'}:make"}
