"""The findings of `workbench profile`, with its windows opened by hand."""

import json
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.timing.slow_loops import LINES, ON_HOST, ROUGH_LINES, Card, crossings, run_loop
from tests.watching.conftest import strict_watcher  # noqa: F401
from workbench.core.findings import Report
from workbench.reporting.slowness import tables
from workbench.timing.profile.slowness import Slowness, calls
from workbench.timing.profile.slowness.checks import CHECKS
from workbench.timing.profile.slowness.counts import READ, Counts
from workbench.timing.profile.slowness.findings import judge
from workbench.watching.backends.torch import private
from workbench.watching.sites import Site


@pytest.fixture
def loop(tmp_path):
    return partial(run_loop, tmp_path)


def found(report):
    return [(finding.code, finding.severity) for finding in report.findings]


def test_a_clean_loop_is_checked_and_has_no_finding(loop):
    report = loop(update="x = loss.item()", after="x = reward.mean().item()")
    assert not report.findings
    assert not report.not_checked
    assert report.checked == [check.code for check in CHECKS]
    assert crossings(report, "reads") == {}
    assert crossings(report, "reads", "update")["x = loss.item()"] == 1
    json.dumps(report.data["slowness"])


@pytest.mark.parametrize("line", LINES | ROUGH_LINES)
def test_each_read_and_upload_is_counted_once(loop, line):
    report = loop(step=line, steps=4)
    counts = [crossings(report, kind) for kind in ("reads", "uploads")]
    assert counts == [{line.splitlines()[0]: n} if n else {} for n in (LINES | ROUGH_LINES)[line]]


@pytest.fixture
def on_card(loop, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda t: not Card.holds(t)), False)
    monkeypatch.setattr(private, "has_default_device", lambda: True)  # Its mode stays the lowest.
    with Card():
        yield partial(loop, device=Card.DEVICE)


def test_where_tensors_say_their_device_the_counts_are_the_same(on_card):
    lines = {line: counts for line, counts in (LINES | ROUGH_LINES).items() if "\n" not in line}
    report = on_card(step="\n".join(lines), steps=4)
    assert report.data["slowness"]["accelerator"]
    for at, kind in enumerate(("reads", "uploads")):
        assert crossings(report, kind) == {line: n[at] for line, n in lines.items() if n[at]}
    assert "µs for each environment step" in report.findings[0].message


def test_on_a_device_a_wait_that_is_skipped_does_not_count(on_card):
    report = on_card(stepping=ON_HOST, setup=CLOCKS, after=HEALTHY_TIMERS[3])
    assert found(report) == [("slow.timer", "warning")]


def test_a_read_is_named_by_line_and_count_and_labelled_as_found_on_a_cpu(loop):
    report = loop(step="x = reward.sum().item()")
    (finding,) = report.findings
    assert (finding.code, finding.severity) == ("slow.host-read", "warning")
    assert finding.evidence["source"] == "x = reward.sum().item()"
    assert (finding.evidence["count"], finding.evidence["per_step"]) == (20, 1)
    assert "would wait for a GPU once for each environment step" in finding.message
    assert "no gain is estimated" in finding.message
    assert "µs" not in finding.message
    (row,) = tables(report.data)["reads, if it ran on a GPU"].rows
    assert row == [f"loop0.py:{finding.where.line}  .item()", "20", "step: 1"]


def test_a_comment_or_a_flag_accepts_a_finding(loop):
    line = "x = reward.sum().item()"
    accepted = [("slow.host-read", "note")]
    assert found(loop(step=f"{line}  # workbench: ignore[slow.host-read]")) == accepted
    assert found(loop(step=line, ignored=["slow.host-read"])) == accepted


def test_what_an_environment_on_the_host_needs_is_listed_but_no_finding(loop):
    report = loop(stepping=ON_HOST)
    assert not report.findings
    seen = report.data["slowness"]
    assert [row["needed"] for row in seen["reads"] + seen["uploads"]] == [True, True]


@pytest.mark.parametrize("order", [1, -1])
def test_the_needed_read_is_the_one_that_gave_the_action(loop, order):
    reads = ["sent = action.cpu().numpy()", "values = logits[:, 0].cpu().numpy()"][::order]
    stepping = ON_HOST.replace("sent := action.cpu().numpy()", "sent")
    (finding,) = loop(stepping="\n".join([*reads, stepping])).findings
    assert finding.evidence["source"].startswith("values")


def test_a_wrapper_that_gives_tensors_does_not_hide_an_environment_on_the_host(loop):
    stepping = """
        obs = torch.from_numpy(host_step(action.cpu().numpy())[0]).to(device) - state
        slowness.see_env_step(action, (obs,))
    """
    assert not loop(stepping=stepping).findings


@pytest.mark.parametrize(
    ("line", "severity"),
    [
        ("x = torch.tensor(result[1], device=device)", "note"),  # It is always 1, as in CartPole.
        ("x = torch.tensor([2.4, 3.0], device=device)", "warning"),
        ("x = [torch.tensor(row, device=device) for row in result[0]]", "warning"),
    ],
)
def test_further_uploads_from_the_host_are_loud_only_if_plainly_needless(loop, line, severity):
    assert found(loop(stepping=ON_HOST, step=line)) == [("slow.upload", severity)]


def test_a_script_that_names_no_device_is_taken_to_be_all_on_one(loop):
    stepping = """
        result = host_step(sent := action.numpy())
        slowness.see_env_step(sent, result)
        obs = torch.from_numpy(result[0])
        x = (torch.rand(8) < 0.5).nonzero()
    """
    report = loop(stepping=stepping)
    assert crossings(report, "uploads") == {"obs = torch.from_numpy(result[0])": 1}
    assert [f.evidence["operations"] for f in report.findings] == [["nonzero"]]


def test_a_buffer_that_is_filled_with_copies_is_on_the_host(loop):
    step = "kept[t] = reward.cpu()\nx = kept[t].sum().item(), reward[0].item()"
    report = loop(setup="kept = torch.zeros(10, 8)", step=step)
    assert list(crossings(report, "reads").values()) == [1, 1]


def test_a_tensor_that_never_meets_the_device_gets_only_a_note(loop):
    report = loop(setup="turns = torch.zeros(())", step="turns += 1\nx = turns.item()")
    assert found(report) == [("slow.host-read", "note")]


def test_a_read_for_logging_is_not_taken_for_that_of_a_random_action(loop):
    stepping = ON_HOST.replace("action.cpu().numpy()", "rng.integers(2)")
    report = loop(stepping=stepping, step="x = logits.max().item()")
    assert found(report) == [("slow.host-read", "warning")]


def test_a_window_of_other_work_does_not_thin_out_a_rate(loop):
    before = "slowness.stop()\nstart_window()"
    report = loop(before=before, step="if iteration == 2: x = reward[0].item()")
    assert list(crossings(report, "reads").values()) == [1]


def test_a_tensor_that_lasts_is_read_at_each_step(loop):
    report = loop(setup="kept = torch.ones(3, device=device)", step="x = kept.cpu()")
    assert crossings(report, "reads") == {"x = kept.cpu()": 1}


def test_where_each_step_has_an_update_its_reads_are_still_the_updates(loop):
    logging = "x = loss.item(), net.weight.grad.norm().item(), net.bias.exp().tolist()"
    report = loop(steps=1, updates=1, iterations=9, update=logging, step="x = reward[0].item()")
    assert [f.evidence["source"] for f in report.findings] == ["x = reward[0].item()"]
    assert crossings(report, "reads", "update") == {logging: 3}


def test_a_loop_of_reads_after_the_rollout_is_counted_for_the_rollout(loop):
    (finding,) = loop(updates=8, between="for _ in range(64): x = reward[0].item()").findings
    assert (finding.severity, finding.evidence["per_rollout"]) == ("warning", 64)


def test_validation_is_a_note_that_says_how_to_turn_it_off(loop):
    line = "x = torch.distributions.Categorical(logits=logits, validate_args=True).log_prob(action)"
    (finding,) = loop(step=line).findings
    assert (finding.severity, finding.evidence["per_step"]) == ("note", 2)
    assert "set_default_validate_args" in finding.fix


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("for _ in range(40): x = reward * 2 + 1", [("slow.tiny-operations", "warning")]),
        ("\n".join(["x = reward * 2 + 1"] * 25), [("slow.tiny-operations", "note")]),
        ("for _ in range(40): x = obs.view(-1)[1:].unsqueeze(0).t().detach()", []),
        ("for _ in range(40): x = large * 2 + 1", []),
    ],
)
def test_tiny_operations(loop, line, expected):
    assert found(loop(setup="large = torch.ones(70_000)", step=line, steps=3)) == expected


CLOCKS = """
import contextlib, datetime, timeit
from time import perf_counter as tick

def wait():
    if device.type == "cuda":
        torch.cuda.synchronize()

def now():
    return time.time()

def settled():
    wait()
    return now()

maybe_wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None

class Watch:
    def __enter__(self):
        self.begin = time.monotonic()

    def __exit__(self, *error):
        self.end = time.monotonic()

    def seconds(self):
        return self.end - self.begin

@contextlib.contextmanager
def timed():
    begin = timeit.default_timer()
    yield
    print(timeit.default_timer() - begin)

watch, starts = Watch(), dict()
began = last = time.time()
"""
EARLY_TIMERS = [
    "a = time.perf_counter()\nx = net(obs)\nb = time.perf_counter() - a",
    "a = tick()\nx = net(obs)\nb = tick()\nx = x.sum().item()\nprint(b - a)",
    "a = time.time_ns()\nx = net(obs)\nb = (time.time_ns() - a) / 1e9",
    "a = now()\nx = net(obs)\nb = now() - a",
    "wait()\na = now()\nx = net(obs)\nb = now() - a",
    "a = tick()\nwait()\nx = net(obs)\nb = tick() - a",
    "a = datetime.datetime.now()\nx = net(obs)\nb = datetime.datetime.now() - a",
    "starts['a'] = tick()\nx = net(obs)\nb = tick() - starts.pop('a')",
    "with watch:\n    x = net(obs)",
    "with timed():\n    x = net(obs)",
]
HEALTHY_TIMERS = [
    "a = tick()\nx = net(obs).sum().item()\nb = tick() - a",
    "a = tick()\nx = net(obs)\ntorch.cpu.synchronize()\nb = tick() - a",
    "a = tick()\nx = net(obs)\nif obs.is_cuda:\n    torch.cuda.synchronize()\nb = tick() - a",
    "a = tick()\nx = net(obs)\nwait()\nb = tick() - a",
    "a = tick()\nx = net(obs)\nmaybe_wait()\nb = tick() - a",
    "a = settled()\nx = net(obs)\nb = settled() - a",
    "with watch:\n    x = net(obs)\n    wait()",
    "a = tick()\nx = host_step(None), obs.shape, obs[0]\noptimiser.zero_grad()\nb = tick() - a",
    "a = 1 / (time.time() - began)\nx = net(obs)\nb = 1 / (time.time() - began)",
    "a = time.time()\nb, last = a - last, a",
    "b, last = time.time() - last, time.time()",
    "x = dict(stamp=time.time())",
]


@pytest.mark.parametrize("lines", EARLY_TIMERS + HEALTHY_TIMERS)
def test_timers(loop, lines):
    report = loop(setup=CLOCKS, after=lines, steps=2, iterations=4)
    assert found(report) == [("slow.timer", "warning")] * (lines in EARLY_TIMERS)
    assert not report.not_checked


def test_a_timer_around_a_whole_iteration_is_loud_only_if_the_wait_is_outside(loop):
    parts = {"before": "a = time.time()", "after": "b = time.time() - a"}
    assert found(loop(**parts)) == [("slow.timer", "note")]
    parts["after"] += "\nx = loss.item()"
    assert found(loop(**parts)) == [("slow.timer", "warning")]


def test_a_timer_whose_start_lies_outside_the_window_is_judged(loop):
    before = "slowness.stop()\na = time.time()\nstart_window()"
    (finding,) = loop(before=before, between="b = time.time() - a").findings
    assert finding.evidence["start"]["source"] == "a = time.time()"


@pytest.mark.parametrize(
    "parts",
    [
        {"between": "a = time.time()", "after": "slowness.stop()\nb = time.time() - a"},
        {"setup": "stamps = []", "step": "stamps.append(time.time())", "after": "x = time.time()"},
    ],
)
def test_a_timer_that_was_not_understood_is_not_checked(loop, parts):
    assert list(loop(**parts).not_checked) == ["slow.timer"]


def test_the_scripts_own_profiler_is_left_alone(loop):
    sys.setprofile(own := lambda *event: None)
    try:
        report = loop(step="x = reward[0].item()")
        assert sys.getprofile() is own
    finally:
        sys.setprofile(None)
    assert (found(report), [*report.not_checked]) == (
        [("slow.host-read", "warning")],
        ["slow.timer"],
    )


@pytest.fixture
def compiling(loop, monkeypatch):
    """Compiling turns validation off for the whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    setup = """
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward
    """
    torch.compiler.reset()
    yield lambda more, **parts: loop(setup=f"{setup}\n        {more}", steps=4, **parts)
    torch.compiler.reset()


def test_recompilation_has_its_count_and_torchs_reason(compiling):
    setup = "f = torch.compile(lambda x: x * 2, backend=backend, dynamic=False)"
    (finding,) = compiling(setup, step="x = f(obs[: t + 2])").findings
    assert (finding.code, finding.severity) == ("slow.recompile", "warning")
    assert (finding.evidence["count"], finding.evidence["source"]) == (3, setup)
    assert "size mismatch" in finding.message
    assert "dynamic=True" in finding.fix


def test_the_switch_to_dynamic_and_a_form_for_gradients_are_no_recompilation(compiling):
    setup = "f = torch.compile(lambda x: net(x) * 2, backend=backend)"
    report = compiling(setup, step="with torch.no_grad(): x = f(obs[: t + 2])", update="x = f(obs)")
    assert not report.findings
    assert len(report.data["script"]["graphs"]) == 3


def test_compiled_code_is_compiled_once_and_only_its_reads_count(compiling):
    setup = """def f(x):
            for _ in range(60):
                x = x + 1
            return x * 2 if x.sum() > 0 else x
        f = torch.compile(f, backend=backend)
    """
    report = compiling(setup, step="x = f(obs)")
    assert len(report.data["script"]["graphs"]) == 2
    assert found(report) == [("slow.host-read", "warning")]
    assert crossings(report, "reads") == {"return x * 2 if x.sum() > 0 else x": 1}


@pytest.mark.parametrize("block", ["torch.inference_mode()", "torch.device('cpu')"])
@pytest.mark.parametrize("switch", ["start_window()", "slowness.stop()"])
def test_a_window_may_open_or_close_inside_a_block_of_the_scripts(loop, block, switch):
    loop(before=f"with {block}: {switch}", steps=2)
    assert torch.ones(2).add(1).tolist() == [2, 2]
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_window_may_close_inside_compiled_code(compiling):
    setup = "f = torch.compile(lambda x: (x + 1, stop()), backend=backend)"
    compiling(f"stop = torch.compiler.disable(slowness.stop); {setup}", between="f(obs)")
    assert torch.ones(2).add(1).tolist() == [2, 2]


def test_results_stay_the_same_bit_for_bit(loop):
    parts = {
        "setup": "layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()",
        "step": "with torch.no_grad(): obs = layer(obs[None])[0]",
    }
    seen, plain = (loop(before=line, **parts).data["script"] for line in ("", "slowness.stop()"))
    assert torch.equal(seen["obs"], plain["obs"])
    assert torch.equal(seen["net"].weight, plain["net"].weight)


def test_a_failure_does_not_reach_the_script_and_nothing_passes(loop, monkeypatch):
    monkeypatch.delenv("WORKBENCH_WATCH_RAISE")
    monkeypatch.setattr(calls, "tensors_among", None)
    report = loop()
    assert not report.checked
    assert "TypeError" in report.not_checked["slow.upload"]
    assert sys.getprofile() is None


def test_without_a_window_only_recompilation_is_checked():
    slowness, report = Slowness(), Report("profile", "train.py", "cpu")
    slowness.close()
    judge(report, slowness.result())
    assert (report.checked, len(report.not_checked)) == (["slow.recompile"], 4)


@given(steps=st.integers(6, 24), each=st.integers(1, 9), updates=st.integers(0, 6))
def test_a_windows_ends_and_the_updates_use_of_a_line_do_not_change_its_rate(steps, each, updates):
    counts = Counts()
    counts.open_window()
    for turn in range(steps + updates):
        counts.see_env_step(False) if turn < steps else counts.see_optimiser_step(counts)
        for _ in range(each):
            counts.add(READ, Site(), ".item()", "", -1, 0.0)
    (row,) = counts.result()[READ]
    assert (row["every"], row["each"]) == ("step", each)
