import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import workbench
from tests.envs.episodes import episodes
from tests.envs.own import DOORS, doors
from tests.support import SEEDED
from workbench.cuda.nvrtc import compile_cubin
from workbench.envs.kernel import program
from workbench.envs.kernel.base import internals_of, read_roles
from workbench.envs.kernel.races import find_race
from workbench.envs.opening import factory_for, named_factory
from workbench.samplers.loading import load_function

TEMPLATE = Path(__file__).parents[2] / "examples/own_env/harbour.py"
STAY = torch.zeros(4, 3, dtype=torch.int32)


def test_it_has_gymnasiums_vector_api_with_time_limits_and_masks(tmp_path):
    env = doors(tmp_path)()
    obs, info = env.reset()
    for step in range(1, 11):
        lit = obs[..., :4].argmax(-1)
        assert info["action_mask"].sum(-1).unique().tolist() == [3]
        assert info["action_mask"].gather(-1, lit[..., None]).all()
        assert obs.numpy() in env.observation_space
        kept, before = obs, obs.clone()
        obs, rewards, terminated, truncated, info = env.step(lit)
        assert (rewards.tolist(), bool(terminated.any())) == ([[1] * 3] * 4, False)
        assert truncated.tolist() == info["_final_obs"].tolist() == [step % 5 == 0] * 4
        assert torch.equal(kept, before)
    assert not torch.equal(info["final_obs"], obs)


def test_a_seed_or_a_saved_state_repeats_a_run_whatever_the_number_of_copies(tmp_path):
    kind = doors(tmp_path)
    few, many, other = kind(4, 7), kind(300, 7), kind(4, 8)
    assert torch.equal(few.reset()[0], many.reset()[0][:4])
    assert not torch.equal(few.reset()[0], other.reset()[0])
    other.load_state_dict(few.state_dict())
    assert all(torch.equal(few.step(STAY)[0], other.step(STAY)[0]) for _ in range(7))
    with pytest.raises(workbench.WorkbenchError, match=r"saved lit is \[4, 3\]"):
        many.load_state_dict(few.state_dict())


def test_every_agent_copy_and_step_has_its_own_uniform_draws(tmp_path):
    env = doors(tmp_path)(2000)
    env.reset()
    lit = np.array([env.step(STAY[:1].expand(2000, 3))[0][..., :4].argmax(-1) for _ in range(20)])
    assert np.abs(np.bincount(lit.ravel()) / lit.size - 0.25).max() < 0.005
    for axis in range(3):
        assert (np.diff(lit, axis=axis) == 0).mean() == pytest.approx(0.25, abs=0.006)


def test_an_invalid_action_names_the_agent_and_nothing_moves(tmp_path):
    env = doors(tmp_path)()
    with pytest.raises(workbench.WorkbenchError, match="reset"):
        env.step(STAY)
    env.reset()
    wrong = STAY.long()
    wrong[2, 1] = 2**40
    for actions, message in [
        (wrong, f"Environment 2, agent 1, got action {2**40}; the actions are 0 to 3"),
        (STAY.T, r"shape \[3, 4\]; expected \[4, 3\]"),
        (STAY.float(), "expected integers"),
    ]:
        with pytest.raises(workbench.WorkbenchError, match=message):
            env.step(actions)
    assert not env.state["time"].any()


FORMS = st.sampled_from(
    [
        *[torch.Tensor.int] * 4,
        torch.Tensor.long,
        torch.Tensor.numpy,
        torch.Tensor.float,
        lambda actions: actions.int().repeat_interleave(2, 0)[::2],
        lambda actions: actions.int()[1:],
        lambda actions: actions.int() + 5,
    ]
)


@given(st.lists(st.tuples(FORMS, FORMS), max_size=5), st.booleans())
@SEEDED
def test_a_step_like_the_last_gives_what_a_new_copy_would(forms, copies):
    """A copy's first step goes the general way."""

    def outcome(env, actions):
        try:
            return [leaf.tolist() for leaf in tree_leaves(env.step(actions))]
        except workbench.WorkbenchError as error:
            return str(error)

    env = workbench.make_env("tag-grid", 3, 0, "cpu", copy=copies)
    env.reset()
    env.action_space.seed(0)
    for pair in [(torch.Tensor.int,) * 2, *forms]:
        drawn = zip(env.action_space.sample().items(), pair, strict=True)
        actions = {role: form(torch.from_numpy(part)) for (role, part), form in drawn}
        new = copy.deepcopy(env)
        assert outcome(env, actions) == outcome(new, actions)
        torch.testing.assert_close(env.state_dict(), new.state_dict(), rtol=0, atol=0)


@given(st.integers(1, 300), st.integers(0, 2**32))
@settings(SEEDED, max_examples=10)
def test_a_tile_phase_by_phase_gives_what_one_environment_after_another_does(copies, seed):
    def played():
        env = workbench.make_env("tag-grid", copies, 0, "cpu", size=3, episode_steps=4)
        return list(episodes(env, steps=9, seed=seed))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "_SMALL_ENV", 0)
        wanted = played()
    torch.testing.assert_close(played(), wanted, rtol=0, atol=0)


def test_a_wrong_head_of_a_role_is_named():
    env = workbench.make_env("rbc", 2, 0, "cpu")
    env.reset()
    actions = env.action_space.sample()
    actions["consumer"][1, 17, 10] = 5
    with pytest.raises(workbench.WorkbenchError, match="consumer 17, got action 5 in head 10"):
        env.step(actions)
    with pytest.raises(workbench.WorkbenchError, match="dictionary with the keys"):
        env.step(actions["firm"])


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (("const float* fuel,\n", "const float* feul,\n"), {}, "line 17: .*feul.*mean 'fuel'"),
        (("float* obs,", "double* obs,"), {}, "must be declared as `float\\* obs`"),
        (("void observe(", "void look("), {}, "no function `__device__ void observe"),
        (("sqrtf(fuel", "sqrtf(fool"), {}, r"doors.cu:23:.*fool"),
        (("__device__ void observe", "__global__ void observe"), {}, "line 17: .*not __global__"),
        (("reset(int agent, wb::Random&", "reset(int agent, wb::Random"), {}, "as `wb::Random& "),
        ((), {"state": {"lit": "int"}}, "must be float, int or bool"),
        ((), {"state": {"obs": float}}, "'obs' is taken twice"),
        ((), {"fields": ["a"]}, "1 names for 5 columns"),
        ((), {"action_space": spaces.Discrete(4, start=1)}, "start at 0"),
        ((), {"constants": {"DOORS": float("nan")}}, "no finite float32"),
        ((), {"agents": 10**8}, "would need about"),
    ],
)
def test_a_mistake_in_the_declaration_or_the_source_is_named(tmp_path, edit, options, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        doors(tmp_path, *edit)(**options)


def test_a_write_past_an_array_is_caught_at_the_first_call(tmp_path):
    env = doors(tmp_path)(observation_space=spaces.Box(0, 1, (4,)), fields=())
    with pytest.raises(workbench.WorkbenchError, match="past the end of `obs`, of 12 for each"):
        env.reset()


def test_other_usual_spellings_declare_the_same_environment(tmp_path):
    clean = doors(tmp_path)().reset()[0]
    kind = doors(tmp_path, "/* void step(not this one) { */", "#include <cuda_runtime.h>")
    state = {"lit": (np.int32, (3,)), "locked": (int, [3]), "fuel": (np.float32, 3)}
    assert torch.equal(kind(state=state, fields=None).reset()[0], clean)
    roles = read_roles({"ant": 2}, spaces.Dict(ant=spaces.Box(0, 1)), spaces.Discrete(2), ())
    assert roles[0].observation_space == spaces.Box(0, 1)


def test_a_mistake_in_the_class_is_named(tmp_path):
    class Inline(doors(tmp_path)):
        source = DOORS

    class Forgetful(workbench.KernelEnv):
        def __init__(self):
            pass

    with pytest.raises(workbench.WorkbenchError, match="`source` names a file"):
        Inline()
    with pytest.raises(workbench.WorkbenchError, match="Forgetful must call super"):
        factory_for(Forgetful, 1, "cpu")()


def test_a_source_saved_on_windows_reads_the_same(tmp_path):
    kind = doors(tmp_path)
    clean = kind().reset()[0]
    kind.source.write_bytes(DOORS.replace("\n", "\r\n").encode("utf-16"))
    assert torch.equal(kind().reset()[0], clean)


@pytest.mark.parametrize("target", [f"{TEMPLATE}:Harbour", "tag-grid", "rbc-small"])
def test_check_env_passes_healthy_ones(target):
    report = workbench.check_env(named_factory(target), steps=210)  # in this process
    assert [finding for finding in report.findings if finding.severity != "note"] == []
    assert "env.autoreset" in report.checked


def test_check_env_finds_state_that_a_kernel_does_not_reset(tmp_path):
    template = load_function(f"{TEMPLATE}:Harbour.__call__").__self__
    text = TEMPLATE.with_suffix(".cu").read_text()
    (tmp_path / "leaky.cu").write_text(text.replace("*speed = 0.0f;", ""))

    class Leaky(template):
        source = tmp_path / "leaky.cu"

    assert workbench.check_env(Leaky, steps=300).findings[0].code == "env.reset"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("*fuel += 1.0f;", "Several calls of step write `fuel[0]`."),
        ("if (agent == 2) reward[2] = lit[0];", "leaves in `reward[2]` depends on another call."),
        ("*fuel = 2.0f;", None),
    ],
)
def test_check_env_finds_calls_that_would_race_on_a_gpu(tmp_path, code, said):
    report = workbench.check_env(doors(tmp_path, "// AFTER_STEP", code)(), steps=20, num_envs=4)
    races = [finding for finding in report.findings if finding.code == "kernel.race"]
    assert "kernel.race" in report.checked
    assert [(said in race.message, race.where.line) for race in races] == [(True, 11)] * bool(said)


@pytest.mark.parametrize("name", ["tag-grid", "tag-continuous", "rbc-small"])
def test_built_in_ones_have_no_race_and_the_search_leaves_their_state(name):
    env = workbench.make_env(name, 4, 0, "cpu")
    env.reset()
    before = env.state_dict()
    assert find_race(env) is None
    torch.testing.assert_close(env.state_dict(), before, rtol=0, atol=0)


def test_a_helper_without_device_builds_for_the_gpu_too(tmp_path):
    env = doors(tmp_path, "__device__ void deal", "static void deal")()
    for kernel, _ in internals_of(env)[0].kernels(stepping=False, spread=True):
        assert compile_cubin(kernel, "sm_80")[0]


def test_a_wild_write_ends_training_with_the_kernel_named(tmp_path, cli):
    source = TEMPLATE.with_suffix(".cu").read_text()
    wild = source.replace("*speed = 0.0f;", "speed[1LL << 44] = 0.0f;")
    (tmp_path / "harbour.cu").write_text(wild)
    (tmp_path / "harbour.py").write_text(TEMPLATE.read_text())
    done = cli("train", "harbour.py:Harbour", "--device", "cpu", "--json", "-")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["code"]) == (1, "kernel.crash")
    assert "harbour.cu" in finding["message"]
    assert "check-env" in done.stderr
