"""Worker processes draw afresh from what has no seed, and carry on what has one."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench
from tests.library.subjects import MAKERS, play, play_all, send_results, used

ROOT = Path(__file__).parents[2]


def both_kinds():
    return {(name, seed): used(name, seed) for name in MAKERS for seed in (3, None)}


def in_forked_worker(subjects):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    worker = context.Process(target=send_results, args=(subjects, theirs))
    worker.start()
    theirs.close()
    results = ours.recv()
    worker.join()
    return results


def assert_only_seeded_ones_repeat(*results):
    distinct = {key: len({each[key] for each in results}) for key in results[0]}
    assert distinct == {key: len(results) if key[1] is None else 1 for key in distinct}


def test_forked_workers():
    subjects = both_kinds()
    before = copy.deepcopy(subjects)
    results = [in_forked_worker(subjects), in_forked_worker(subjects), play_all(subjects)]
    assert_only_seeded_ones_repeat(*results)
    assert results[-1] == play_all(before)


def test_spawned_workers(monkeypatch):
    """Each is sent once as an argument of the process, and twice with a task."""
    monkeypatch.syspath_prepend(ROOT)
    subjects, context = both_kinds(), multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with context.Pool(1, send_results, (subjects, theirs)) as pool:
        tasks = [pool.apply_async(play_all, [subjects]).get(timeout=300) for _ in range(2)]
    assert_only_seeded_ones_repeat(ours.recv(), *tasks, play_all(subjects))


def test_another_program_carries_on_from_a_pickle_even_without_a_seed():
    subjects = both_kinds()
    program = (
        "import pickle, sys; from tests.library.subjects import play_all;"
        "pickle.dump(play_all(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)"
    )
    given = pickle.dumps(subjects)
    said = subprocess.check_output([sys.executable, "-c", program], input=given, cwd=ROOT)
    assert pickle.loads(said) == play_all(subjects)


@pytest.mark.parametrize("name", ["sampler", "catch", "own", "sac"])
def test_a_saved_state_says_whether_there_was_a_seed(name):
    subjects = {(name, 3): used(name, None), (name, None): used(name, 3)}
    for (_, seed), subject in subjects.items():
        subject.load_state_dict(used(name, seed).state_dict())
    assert_only_seeded_ones_repeat(in_forked_worker(subjects), play_all(subjects))


@pytest.mark.parametrize("name", ["catch", "own"])
def test_a_seed_given_to_reset_counts(name):
    env = used(name, None)
    env.reset(seed=3)
    assert in_forked_worker({name: env})[name] == play(env)


def test_each_worker_of_each_epoch_of_a_data_loader_has_its_own_draws():
    sampler = workbench.Sampler(device="cpu")

    def draws(item):
        return tuple(sampler.sample(torch.ones(64, 4)).tolist())

    loader = torch.utils.data.DataLoader(
        range(2), num_workers=2, collate_fn=draws, multiprocessing_context="fork"
    )
    assert len({*loader, *loader}) == 4
