"""Datasets from other people's writers, read as a user would read them."""

import gzip
import json
import struct
import tracemalloc

import gymnasium
import h5py
import minari
import numpy as np
import pytest
import tfrecord
import torch
from minari.data_collector import EpisodeBuffer

import workbench
from tests.learn.offline.logs import catch_logs, codes, mostly_optimal, walk
from workbench.formats.datasets.dataset import Budget
from workbench.formats.datasets.loading import read_dataset
from workbench.formats.readers.tfrecord import RecordReader, framed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")
COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")


def assert_same(got, wanted, names=COLUMNS):
    for name in names:
        assert np.allclose(np.ravel(getattr(got, name)), np.ravel(getattr(wanted, name))), name


def refused(message):
    return pytest.raises(workbench.WorkbenchError, match=message)


@pytest.fixture(scope="module")
def logs():
    return catch_logs(30)


@pytest.fixture
def inspect(tmp_path):
    def run(arrays, **options):
        np.savez(tmp_path / "logs.npz", **arrays)
        return workbench.inspect(tmp_path / "logs.npz", **options)

    return run


def test_recording_logs_the_probability_of_each_action(logs):
    chances = mostly_optimal(torch.tensor(logs.observations), 0.5).numpy()
    assert np.allclose(logs.probabilities, chances[np.arange(270), logs.actions])
    assert (logs.lengths == 9).all()
    assert np.array_equal(logs.next_observations[logs.ended][:, :9].sum((1, 2)), np.zeros(30))
    assert_same(catch_logs(30), logs)
    assert not np.array_equal(catch_logs(30, seed=1).actions, logs.actions)


@pytest.mark.parametrize("mode", ["single", "id", *gymnasium.vector.AutoresetMode])
def test_recording_a_gymnasium_environment_replays_exactly(mode):
    env = gymnasium.make("CartPole-v1")
    given = env if mode == "single" else "CartPole-v1"
    if isinstance(mode, gymnasium.vector.AutoresetMode):
        given = gymnasium.make_vec(given, 3, "sync", {"autoreset_mode": mode})
    logs = workbench.record_dataset(
        given, lambda obs: obs[:, 2] > 0, epsilon=0.5, episodes=7, max_episode_steps=40
    )
    assert (logs.episodes, logs.lengths.max(), set(logs.probabilities)) == (7, 40, {0.25, 0.75})
    assert logs.terminated.any()
    for row in zip(
        logs.observations, logs.actions, logs.next_observations, logs.terminated, strict=True
    ):
        env.reset()
        env.unwrapped.state = row[0].astype(float)
        after, _, fell, *_ = env.step(row[1])
        assert (np.allclose(after, row[2], atol=1e-5), fell) == (True, row[3])


def test_recording_keeps_masks_and_does_not_invent_probabilities():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    logs = workbench.record_dataset(taxi, episodes=2, max_episode_steps=30)
    assert np.allclose(logs.probabilities, 1 / logs.masks.sum(1))
    drawn = workbench.record_dataset("catch", lambda obs: torch.randint(3, [len(obs)]), episodes=9)
    assert drawn.probabilities is None
    with refused("must be Discrete"):
        workbench.record_dataset("Pendulum-v1")


@pytest.mark.parametrize(("name", "shards"), [("logs.npz", None), ("catch/0_full", 4)])
def test_what_is_saved_is_read_back(logs, tmp_path, name, shards):
    assert len(logs.save(tmp_path / name, shards)) == (shards or 1)
    read = workbench.load_dataset(tmp_path / name)
    assert_same(read, logs, (*COLUMNS, "probabilities"))
    assert (read.observations.shape, read.notes) == ((270, 10, 5), ())
    report = workbench.inspect(tmp_path / name)
    facts = report.data["dataset"]
    assert (codes(report), facts["episodes"], facts["broken"]) == ([], 30, 0)
    assert facts["returns"]["mean"] == logs.rewards.sum() / 30
    assert facts["action_counts"] == np.bincount(logs.actions).tolist()
    pairs = np.c_[logs.observations.reshape(270, -1), logs.actions]
    assert facts["coverage"]["tried"] == len(np.unique(pairs, axis=0))


def test_the_tfrecord_package_reads_our_shards(logs, tmp_path):
    [path] = logs.save(tmp_path / "0_full", shards=1)
    assert path.name == "0_full-00000-of-00001"
    theirs = tfrecord.tfrecord_loader(str(path), None, compression_type="gzip")
    rows = [{name: np.array(values) for name, values in row.items()} for row in theirs]
    assert [row["step_type"].tolist() for row in rows[:9]] == [[0, 1], *[[1, 1]] * 7, [1, 2]]
    assert np.array_equal(
        [row["observation"][50:] for row in rows], logs.next_observations.reshape(-1, 50)
    )
    assert [row["reward"][0] for row in rows] == logs.rewards.tolist()


def unplugged(logs, path, rows, lone=(), doubled=False):
    """As the public shards are described: no probabilities, and a discount of 1 even at the end."""
    writer = tfrecord.TFRecordWriter(str(path))
    now, later = (x.reshape(-1, 50) for x in (logs.observations, logs.next_observations))
    for row in rows:
        steps = 1 if row in lone else 2
        record = {
            "observation": (np.r_[now[row], later[row]][: 50 * steps], "float"),
            "action": ([int(logs.actions[row]), -1][:steps], "int"),
            "step_type": ([int(row % 9 > 0), 1 + int(row % 9 == 8)][:steps], "int"),
            "reward": ([logs.rewards[row], 7.0][: 1 + doubled], "float"),
            "discount": ([1.0, 0.0][: 1 + doubled], "float"),
        }
        writer.write(record)
    writer.close()
    path.write_bytes(gzip.compress(path.read_bytes()))
    return path


@pytest.mark.parametrize("doubled", [False, True])
def test_shards_by_the_tfrecord_package(logs, tmp_path, doubled):
    for shard, rows in enumerate(np.array_split(np.arange(270), 4)):
        unplugged(logs, tmp_path / f"0_full-0000{shard}-of-00004", rows, doubled=doubled)
    read = workbench.load_dataset(tmp_path)
    assert_same(read, logs)
    assert (read.probabilities, read.ordered, read.next_actions[0]) == (None, True, -1)


def test_shuffled_records_and_lone_observations_are_told(logs, tmp_path):
    rows = np.random.default_rng(0).permutation(270)
    report = workbench.inspect(unplugged(logs, tmp_path / "shard", rows, lone=rows[[0, 5, 9]]))
    facts = report.data["dataset"]
    assert (report.data["records"], facts["transitions"], facts["ordered"]) == (270, 267, False)
    assert (facts["dropped"], codes(report)) == ({"a record has one observation": 3}, [])
    judged = workbench.evaluate_offline(
        lambda obs: torch.ones(len(obs)), tmp_path / "shard", estimate_behaviour=True, updates=2
    )
    assert list(judged.data["estimates"]) == ["dm", "ips", "dr"]


def test_unpacked_values_in_any_order(tmp_path):
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    def entry(name, kind, values):
        return field(1, field(2, field(kind, values)) + field(1, name))

    floats = b"".join(b"\x0d" + struct.pack("<f", x) for x in (1, 2, 3, 4))
    parts = [
        entry(b"step_type", 3, b"\x08\x00\x08\x02"),
        entry(b"reward", 2, floats[10:15]),
        entry(b"observation", 2, floats),
        entry(b"action", 3, b"\x08" + b"\xff" * 9 + b"\x01"),
    ]
    (tmp_path / "one").write_bytes(framed(field(1, b"".join(parts))))
    read = workbench.load_dataset(tmp_path / "one")
    assert (read.next_observations.tolist(), *read.actions, *read.rewards) == ([[3, 4]], -1, 3)


def test_damaged_and_missing_shards_are_named(logs, tmp_path):
    first, second, third = logs.save(tmp_path / "0_full", shards=3)
    packed, records = second.read_bytes(), list(RecordReader(second))
    plain = bytearray(gzip.decompress(packed))
    plain[sum(len(record) + 16 for record in records[:7]) + 40] ^= 1
    second.write_bytes(gzip.compress(plain))
    with refused(rf"shard {second.name}: .* record 7, at byte .* fails its checksum"):
        workbench.load_dataset(tmp_path)
    second.write_bytes(packed[:-6] + bytes([packed[-6] ^ 1]) + packed[-5:])
    with refused(rf"shard {second.name}: .* cannot be unpacked from record 90 on"):
        workbench.load_dataset(tmp_path)
    second.write_bytes(packed[: len(packed) // 2])
    assert codes(workbench.inspect(tmp_path)) == ["file.cut-off"]
    second.unlink()
    with refused(f"The shard {second.name} is missing"):
        workbench.inspect(tmp_path / "0_full")
    alone = workbench.inspect(third)
    assert (codes(alone), alone.data["records"]) == (["dataset.shards"], 90)
    [other] = logs.save(tmp_path / "0_full_valid", shards=1)
    plain = gzip.decompress(other.read_bytes())
    other.write_bytes(gzip.compress(plain[:20] + b"?" + plain[21:]))
    with refused(f"shard {other.name}: .* record 0,"):
        workbench.load_dataset(tmp_path / "0_full_valid")
    with refused("2 sets of shards. Name one"):
        workbench.load_dataset(first.parent)


@pytest.fixture
def make_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def make(episodes, observations, actions, data_format="hdf5"):
        buffers = [EpisodeBuffer(id=number, **each) for number, each in enumerate(episodes)]
        minari.create_dataset_from_buffers(
            "ours-v0",
            buffers,
            observation_space=observations,
            action_space=actions,
            data_format=data_format,
        )
        return tmp_path / "ours-v0"

    return make


def as_episodes(logs, observed=lambda states: states):
    for rows in np.split(np.arange(len(logs)), np.cumsum(logs.lengths)[:-1]):
        yield {
            "observations": observed(logs.states[[*logs.at[rows], logs.next_at[rows[-1]]]]),
            "actions": logs.actions[rows],
            "rewards": logs.rewards[rows].tolist(),
            "terminations": logs.terminated[rows].tolist(),
            "truncations": logs.truncated[rows].tolist(),
            "infos": {"action_prob": np.r_[0, logs.probabilities[rows]]},
        }


def test_a_dataset_by_the_minari_package(make_minari):
    logs, box = workbench.load_dataset(walk()), gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    folder = make_minari(as_episodes(logs), box, gymnasium.spaces.Discrete(4))
    for path in (folder, folder / "data", folder / "data/main_data.hdf5"):
        assert_same(workbench.load_dataset(path), logs, (*COLUMNS, "probabilities"))
    report = workbench.inspect(folder)
    assert (report.data["format"], codes(report)) == ("Minari", ["dataset.coverage"])
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        del file["episode_19"]
        file["episode_3/elsewhere"] = h5py.ExternalLink("other.hdf5", "/")
    assert "counts 124 steps" in str(workbench.inspect(folder))
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        del file["episode_3/rewards"]
        file.move("episode_3/elsewhere", "episode_3/rewards")
    with refused("episode_3: its rewards is a link"):
        workbench.load_dataset(folder)
    (folder / "data/main_data.hdf5").unlink()
    (folder / "data/metadata.json").write_text(json.dumps({"data_format": "arrow"}))
    with refused("no episodes"):
        workbench.load_dataset(folder)


@pytest.mark.parametrize("data_format", ["parquet", "arrow"])
def test_minaris_tables_are_a_dataset_and_no_logs(make_minari, data_format):
    logs, box = workbench.load_dataset(walk()), gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    folder = make_minari(as_episodes(logs), box, gymnasium.spaces.Discrete(3), data_format)
    for path in (folder, folder / "data"):
        assert_same(workbench.load_dataset(path), logs, (*COLUMNS, "probabilities"))
        report = workbench.inspect(path)
        assert (report.data["format"], report.verdict, codes(report)) == ("Minari", "pass", [])
        assert "file.skipped" not in report.not_checked
    with refused("To check the Minari dataset in it, name .*ours-v0"):
        workbench.inspect(folder.parent)
    np.save(folder.parent / "weights.npy", np.ones(3))
    assert "a Minari dataset" in workbench.inspect(folder.parent).data["unread"]["ours-v0/data"]
    next(folder.glob("data/3/part-*")).write_bytes(b"PAR1")
    with refused("corrupt"):
        workbench.inspect(folder)


@pytest.mark.parametrize("data_format", ["hdf5", "parquet", "arrow"])
def test_a_nan_is_found_in_each_of_minaris_layouts(make_minari, data_format):
    arrays, box = walk(), gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    arrays["rewards"][40] = np.nan
    episodes = as_episodes(workbench.load_dataset(arrays))
    report = workbench.inspect(
        make_minari(episodes, box, gymnasium.spaces.Discrete(3), data_format)
    )
    assert [(f.code, f.where.index) for f in report.findings] == [("value.nan", (40,))]


def test_a_table_of_transitions_is_a_dataset(tmp_path):
    arrays, path = walk(), tmp_path / "steps.csv"
    columns = {name: arrays[name] for name in ("actions", "rewards", "terminals", "timeouts")}
    for name in ("observations", "next_observations"):
        columns |= {f"{name}_{axis}": arrays[name][:, axis] for axis in range(3)}

    def inspected():
        table = np.column_stack(list(columns.values()))
        np.savetxt(path, table, delimiter=",", header=",".join(columns), comments="")
        return workbench.inspect(path)

    report = inspected()
    assert (report.verdict, report.data["dataset"]["transitions"]) == ("pass", 124)
    assert_same(workbench.load_dataset(path), workbench.load_dataset(arrays))
    columns["actions"][17] = -1
    assert "dataset.action" in codes(inspected())
    columns["actions"][17], columns["observations_1"][5] = 0, np.nan
    assert inspected().verdict == "fail"


@pytest.mark.parametrize("data_format", ["hdf5", "parquet"])
def test_minaris_nested_and_jpeg_observations(make_minari, data_format):
    def observed(states):
        shades = (128 + 30 * states[:, 0]).astype(np.uint8)
        return {
            "a": (states[:, :1], states[:, 1:]),
            "picture": np.tile(shades[:, None, None, None], (32, 32, 3)),
        }

    logs, spaces = workbench.load_dataset(walk((3, 4))), gymnasium.spaces
    parts = spaces.Tuple([spaces.Box(-9, 9, (1,)), spaces.Box(-9, 9, (2,))])
    space = spaces.Dict(a=parts, picture=spaces.Box(0, 255, (32, 32, 3), np.uint8))
    read = workbench.load_dataset(
        make_minari(as_episodes(logs, observed), space, spaces.Discrete(3), data_format)
    )
    assert np.array_equal(read.observations[:, :3], logs.observations)
    assert np.allclose(read.observations[:, 3:], 128 + 30 * logs.observations[:, :1], atol=3)


def test_d4rl_without_next_observations_drops_and_counts(tmp_path):
    arrays = walk()
    with h5py.File(tmp_path / "d4rl.hdf5", "w") as file:
        for name in ("observations", "actions", "timeouts"):
            file.create_dataset(name, data=arrays[name], compression="gzip")
        file["rewards"], file["terminals"] = (
            arrays["rewards"][:, None],
            arrays["terminals"][:, None],
        )
        file["infos/action_log_probs"] = np.log(arrays["action_probs"])
        file["infos/qpos"], file["metadata/policy/mu"] = arrays["observations"], np.ones(4)
    read, kept = workbench.load_dataset(tmp_path / "d4rl.hdf5"), ~arrays["timeouts"]
    assert (sum(read.dropped.values()), read.episodes, read.notes) == (10, 20, ())
    assert np.array_equal(read.rewards, arrays["rewards"][kept])
    assert np.allclose(read.probabilities, 1 / 3)
    going = ~read.terminated
    assert np.array_equal(read.next_observations[going], arrays["next_observations"][kept][going])
    assert "Left out 10 rows" in str(workbench.inspect(tmp_path / "d4rl.hdf5"))


def test_a_time_limit_that_is_not_flagged(inspect):
    arrays = walk((5, 3) * 8)
    del arrays["timeouts"]
    assert "In 8 of 64 transitions, the first at row 4," in inspect(arrays).findings[0].message
    assert codes(inspect(arrays, max_episode_steps=5)) == []
    del arrays["next_observations"]
    assert "dataset.time-limit" in codes(inspect(arrays), "note")
    assert inspect(arrays, max_episode_steps=5).data["dataset"]["episodes"] == 16


def test_other_names_and_layouts_read_alike(logs):
    columns = {
        "obs": logs.observations,
        "nextObs": logs.next_observations.astype(float),
        "action": np.eye(3)[logs.actions],
        "reward": logs.rewards[:, None],
        "done": logs.terminated.astype(np.float32),
    }
    order = np.random.default_rng(0).permutation(270)
    numbered = {"mdp_id": np.char.mod("e%03d", np.arange(270) // 9), "step": np.arange(270) % 9}
    by_copy = {name: x.reshape(5, 54, *x.shape[1:]).swapaxes(0, 1) for name, x in columns.items()}
    for arrays in (
        columns | {"obs": torch.tensor(logs.observations)},
        {name: x[order] for name, x in (columns | numbered).items()},
        by_copy,
        {name: x.reshape(270, *x.shape[2:]) for name, x in by_copy.items()},
        {name: x.reshape(30, 9, *x.shape[1:]) for name, x in columns.items()},
    ):
        assert_same(workbench.load_dataset(arrays), logs)


def changed(name, row, value):
    arrays = walk() | {"action_masks": np.ones((124, 3), bool)}
    arrays[name][row] = value
    return arrays


@pytest.mark.parametrize(
    ("arrays", "code", "message"),
    [
        (
            changed("rewards", [17, 30], np.nan),
            "value.nan",
            "In row 17, the reward is NaN. Likewise in 1",
        ),
        (
            changed("observations", (4, 1), np.inf),
            "value.inf",
            "In row 4, the observation is infinite",
        ),
        (
            changed("action_probs", 8, 0),
            "dataset.probability",
            "In row 8, .* is 0, yet it was taken",
        ),
        (changed("action_probs", ..., -1.1), "dataset.probability", "look like logarithms"),
        (changed("action_probs", ..., 0.02), "dataset.probability", "times as often as"),
        (
            changed("action_masks", 12, False),
            "dataset.action",
            "In row 12, the logged action, ., is illegal",
        ),
        (changed("actions", 3, -1), "dataset.action", "In row 3, the action is -1"),
        (
            changed("actions", ..., 1) | {"action_probs": np.ones(124)},
            "dataset.coverage",
            "never taken: 0, 2",
        ),
        (changed("next_observations", 1, 0), "dataset.broken", "the first at row 1,"),
        (walk() | {"next_observations": walk()["observations"]}, "dataset.aliased", "Copy an"),
        (walk() | {"discounts": np.full(124, 2)}, "dataset.discount", "the discount is 2"),
    ],
)
def test_each_fault_is_named(inspect, arrays, code, message):
    assert codes(inspect(arrays)) == [code]
    report = workbench.evaluate_offline(
        lambda obs: torch.ones(len(obs)), arrays, updates=1, gamma=0
    )
    assert report.findings[0].code == code
    with pytest.raises(AssertionError, match=message):
        raise AssertionError(report.findings[0])


def test_healthy_twins_pass(inspect):
    assert codes(inspect(changed("rewards", 17, 0))) == []
    continuous = inspect(walk() | {"actions": np.random.default_rng(0).normal(size=(124, 2))})
    assert (codes(continuous), continuous.data["dataset"]["action_count"]) == ([], None)
    assert codes(inspect(walk() | {"actions": walk()["actions"] - 1})) == []
    shuffled = {name: x[np.random.default_rng(0).permutation(124)] for name, x in walk().items()}
    assert codes(inspect(shuffled)) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": np.zeros(123)}, r"actions is \[123\]; to go with its 124 rewards"),
        ({"observations": np.zeros((3, 124))}, r"observations is \[3, 124\]"),
        ({"rewards": None}, "it has no rewards. It holds: observations"),
        ({"terminals": None, "timeouts": None}, "nothing says where its episodes end"),
        ({"terminals": np.full(124, np.nan)}, "terminals is nan in row 0"),
        ({"rewards": np.full(124, "x")}, "expected real numbers"),
        ({"actions": np.full(124, 10**12)}, "the limit is 65,536"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(change, message):
    with refused(message):
        workbench.load_dataset(walk() | change)


def test_a_million_transitions_take_little_more_memory_than_their_arrays(tmp_path):
    states, rows = np.ones((10**6, 50), np.float32), np.zeros(10**6, np.int8)
    np.savez(tmp_path / "big.npz", obs=states, actions=rows, rewards=rows, dones=rows + 1)
    tracemalloc.start()
    try:
        assert len(workbench.load_dataset(tmp_path / "big.npz")) == 10**6
        assert tracemalloc.get_traced_memory()[1] < 1.7 * states.nbytes
    finally:
        tracemalloc.stop()
    with refused("the limit is 100 MB"):
        read_dataset(str(tmp_path / "big.npz"), "big", Budget(10**8), None)


def as_tuples(arrays):
    return {
        "o_t": arrays["observations"],
        "a_t": arrays["actions"],
        "r_t": arrays["rewards"],
        "d_t": 1.0 - arrays["terminals"],
        "o_tp1": arrays["next_observations"],
        "episode_id": np.cumsum(np.r_[0, (arrays["terminals"] | arrays["timeouts"])[:-1]]),
    }


def test_short_names_masks_of_ends_and_settings_read_alike():
    arrays, wanted = walk(), workbench.load_dataset(walk())
    s, s2, a, r, terminals, timeouts, _ = arrays.values()
    short = {"s": s, "a": a, "r": r, "s2": s2}
    for named in (
        as_tuples(arrays),
        short | {"d": terminals | timeouts, "timeouts": timeouts},
        short | {"dones_float": 1.0 * (terminals | timeouts), "masks": 1.0 - terminals},
        short | {"done": terminals | timeouts, "not_terminal": ~terminals},
        arrays | {"episodes": 20, "discount": 0.99, "steps": 124},
    ):
        assert_same(workbench.load_dataset(named), wanted)
    with refused("nothing says where its episodes end"):
        workbench.load_dataset(short | {"discount": 0.99})


def test_shards_with_a_transition_in_each_record(tmp_path):
    def write(shard, rows, arrays):
        writer = tfrecord.TFRecordWriter(str(tmp_path / f"run_1-0000{shard}-of-00002"))
        kinds = {name: "int" if x.dtype.kind == "i" else "float" for name, x in arrays.items()}
        for row in rows:
            writer.write({name: (x[row].tolist(), kinds[name]) for name, x in arrays.items()})
        writer.close()

    arrays = as_tuples(walk())
    write(0, range(60), arrays)
    with refused("run_1-00001-of-00002 is missing"):
        workbench.inspect(tmp_path)
    write(1, range(60, 124), arrays)
    assert_same(workbench.load_dataset(tmp_path / "run_1"), workbench.load_dataset(walk()))
    assert workbench.inspect(tmp_path).data["dataset"]["episodes"] == 20
    write(1, range(60, 124), arrays | {"o_t": arrays["o_t"][:, :2]})
    with refused("shard run_1-00001-of-00002: record 0 has 2 of float32 in o_t"):
        workbench.load_dataset(tmp_path)


def test_gymnasiums_transition_probability_is_not_the_actions():
    arrays = walk()
    arrays["infos"] = {"prob": arrays.pop("action_probs")}
    assert workbench.load_dataset(arrays).probabilities is None


def test_inspect_says_why_arrays_are_no_dataset(inspect):
    short = inspect(walk() | {"rewards": walk()["rewards"][1:]})
    assert (codes(short), short.conclusive) == (["shape.mismatch"], False)
    unflagged = inspect({name: x for name, x in walk().items() if name[0] != "t"})
    assert "where its episodes end" in unflagged.not_checked["dataset.broken"]


@pytest.mark.parametrize(("shift", "when"), [(1, "one row late"), (-1, "one row early")])
def test_flags_that_are_a_row_off(inspect, shift, when):
    flags = {name: np.roll(walk()[name], shift) for name in ("terminals", "timeouts")}
    [finding] = inspect(walk() | flags).findings
    assert (finding.code, when in finding.message) == ("dataset.broken", True)


def test_a_reset_stored_at_time_limits(inspect):
    arrays = walk() | {"next_observations": np.roll(walk()["observations"], -1, 0)}
    assert codes(inspect(arrays)) == ["dataset.time-limit"]
    assert codes(inspect(arrays | {"terminals": np.zeros(124)})) == []  # One run, in pieces.


def test_a_stray_action_is_found_without_a_stated_count(inspect):
    arrays = walk()
    arrays["actions"][17] = 99
    [finding] = inspect(arrays).findings
    assert "action 99, first in row 17" in finding.fix


@pytest.mark.parametrize(
    ("file_options", "options", "order"),
    [
        ({}, {}, "="),
        ({"track_order": True}, {"chunks": True}, "="),
        ({}, {"chunks": True, "compression": "gzip"}, "="),
        ({}, {"chunks": True, "shuffle": True}, "="),
        ({}, {}, ">"),
        ({"libver": "latest"}, {"chunks": True}, "="),
        ({"userblock_size": 512}, {}, "="),
    ],
)
def test_minaris_arrays_read_alike_however_they_are_stored(tmp_path, file_options, options, order):
    logs = workbench.load_dataset(walk())
    with h5py.File(tmp_path / "main_data.hdf5", "w", **file_options) as file:
        for number, episode in enumerate(as_episodes(logs)):
            group = file.create_group(f"episode_{number}")
            episode["infos/action_prob"] = episode.pop("infos")["action_prob"]
            for name, values in episode.items():
                stored = np.asarray(values, np.asarray(values).dtype.newbyteorder(order))
                pieces = {"chunks": (2, 2)} if name == "observations" and number > 9 else {}
                if stored.any():
                    group.create_dataset(name, data=stored, **options | pieces)
                else:  # Never written, so it has no address.
                    group.create_dataset(name, stored.shape, stored.dtype, **options)
    assert_same(workbench.load_dataset(tmp_path), logs, (*COLUMNS, "probabilities"))
    with h5py.File(tmp_path / "main_data.hdf5", "a") as file:
        del file["episode_7/rewards"]
    with refused("episode_7: it has no rewards"):
        workbench.load_dataset(tmp_path)
