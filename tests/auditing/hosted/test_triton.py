"""Audits of Triton samplers without a GPU. Each fault is one edit of the healthy file."""

import os
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import workbench
from tests.auditing.hosted import triton_samplers as samplers
from workbench.auditing.job import AuditJob
from workbench.auditing.settings import AuditSettings

SOURCE = Path(samplers.__file__).read_text()
OPTIONS = {"tiles": {"logits": True}, "squashed": {"kind": "tanh"}}


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Audits a function of the edited file by its name. Returns the report and the file's lines."""

    def audit(name, old, new, draws=30_000, **options):
        assert SOURCE.count(old) == 1
        path = tmp_path / 'éd"ited.py'
        path.write_text(SOURCE.replace(old, new))
        for attribute in ("path", "argv"):
            monkeypatch.setattr(sys, attribute, list(getattr(sys, attribute)))
        monkeypatch.setitem(sys.modules, f"audited_{path.stem}", None)
        options |= {"draws": draws, "device": "cpu", **OPTIONS.get(name, {})}
        job = AuditJob(AuditSettings.of_subject(f"{path}:{name}", options))
        while not job.finished:
            job.advance()
        return job.snapshot().report, ["", *path.read_text().splitlines()]

    return audit


@pytest.mark.parametrize("name", ["one_row", "tiles", "walk", "squashed"])
def test_a_healthy_sampler_passes(name):
    options = OPTIONS.get(name, {})
    report = workbench.audit(getattr(samplers, name), draws=300_000, device="cpu", **options)
    assert report.verdict == "pass", report
    assert {"kernel.out-of-bounds", "kernel.race"} <= set(report.checked)
    assert "emulating CUDA" in report.data["hardware"]


FAULTS = {
    "no mask": (
        ("one_row", ", mask=cols < k, other=0.0)", ")"),
        ("kernel.out-of-bounds", "tl.load(probs", "of row_kernel reads probs["),
    ),
    "store past the end": (
        ("tiles", "action, mask=rows < n)", "action)"),
        ("kernel.out-of-bounds", "tl.store(actions", "writes actions["),
    ),
    "one seed": (
        ("one_row", "actions, new_seed(), k", "actions, 42, k"),
        ("stream.frozen", "tl.rand(seed, row)", "with seed 42 and the same offsets"),
    ),
    "no program in the offsets": (
        ("tiles", "gumbel(seed, cells)", "gumbel(seed, tl.arange(0, ROWS)[:, None] * k + cols)"),
        ("stream.duplicate", "tl.rand(seed, offsets)", "Programs 0 and 1 both draw here"),
    ),
    "overlapping offsets": (
        ("tiles", "gumbel(seed, cells)", "gumbel(seed, rows[:, None] + cols)"),
        ("stream.correlated", "tl.rand(seed, offsets)", "Two lanes of program 0"),
    ),
    "step added to the offset": (
        ("walk", "tl.rand(seed, env", "tl.rand(7, seed + env"),
        ("stream.shifted", "tl.rand(7", "again in the next call"),
    ),
    "one output for two": (
        ("one_row", "tl.store(actions + row,", "tl.store(actions + row // 2,"),
        ("kernel.race", "tl.store(actions", "with nothing to put the two in order"),
    ),
    "grid rounded down": (
        ("squashed", "triton.cdiv(n, 256)", "n // 256"),
        ("kernel.unwritten", "def squash_kernel", "unwritten"),
    ),
    "uniform of zero": (
        ("one_row", "ends <= u", "ends < u"),
        ("sampler.impossible-action", "tl.rand(seed, row)", "tl.rand returns 0"),
    ),
    "padding takes part": (
        ("tiles", ', other=-float("inf"))', ")"),
        ("sampler.out-of-range", "", ""),
    ),
    "endless loop": (
        ("walk", "        action += 1\n        left -=", "        left += 0 *"),
        ("kernel.hang", "while left", "still running after 1 s"),
    ),
    "assertion": (
        ("walk", "total > 0,", "total > 2,"),
        ("kernel.crash", "tl.device_assert", "fails an assertion: a row must have some mass."),
    ),
    "block of 3": (
        ("squashed", "n, 256)\n    return", "n, 3)\n    return"),
        ("kernel.crash", "tl.arange(0, BLOCK)", "power of 2"),
    ),
    "type changes in a loop": (
        ("walk", "total, last = 0.0, 0", "total, last = 0, 0"),
        ("kernel.crash", "for j in range(k)", "Triton refuses walk_kernel"),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_code_and_its_line(edited, name):
    edit, (code, line, words) = FAULTS[name]
    report, lines = edited(*edit, **({"timeout": 1} if code == "kernel.hang" else {}))
    finding = report.findings[0]
    assert (report.verdict, finding.code) == ("fail", code), report
    assert words in finding.message
    assert line in lines[finding.where.line or 0]
    assert not line or finding.where.file.endswith('éd"ited.py')


@pytest.mark.parametrize(
    ("new", "name"),
    [
        ('tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [u], tl.float32, True, 1)', "PTX"),
        ("libdevice.j0(u)", "libdevice's j0f"),
    ],
)
def test_what_is_not_emulated_is_named(edited, new, name):
    report, lines = edited("one_row", "ends <= u *", f"ends <= {new} *")
    assert report.verdict == "inconclusive"
    assert name in report.reason
    assert new in lines[report.findings[0].where.line]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    ends = tl.cumsum", "    tl.static_assert(BLOCK <= 64)\n    ends = tl.cumsum"),
        ("BLOCK=triton.next_power_of_2(k)", "BLOCK=k"),
    ],
)
def test_a_kernel_need_not_take_every_shape(edited, old, new):
    report, _ = edited("one_row", old, new, draws=300_000)
    assert report.verdict == "pass", report
    assert "kernel.limit" in [finding.code for finding in report.findings]


def test_the_autotuner_tries_every_configuration(edited):
    first = "    rows = tl.program_id(0) * ROWS"
    report, _ = edited("tiles", first, f"    tl.static_assert(ROWS < 64)\n{first}", draws=3000)
    assert report.verdict == "inconclusive"
    assert "kernel.limit" not in [finding.code for finding in report.findings]
    report, _ = edited("tiles", first, "    rows = tl.program_id(0) * 64 - (ROWS == 16)")
    assert report.findings[0].code == "kernel.out-of-bounds"


def test_triton_is_left_as_it_was():
    def state():
        owners = (triton.JITFunction, triton.runtime.Autotuner, triton.runtime.driver, tl.tensor)
        kept = samplers.tile_kernel.cache, samplers.row_kernel.device_caches, os.environ
        return [*(dict(vars(owner)) for owner in owners), *map(dict, kept)]

    before = state()
    workbench.audit(samplers.tiles, draws=1000, logits=True, device="cpu", dtype=torch.bfloat16)
    workbench.audit(samplers.one_row, draws=1000, device="cpu")
    assert state() == before


def test_a_file_that_asks_for_the_interpreter_is_audited_all_the_same(tmp_path):
    path = tmp_path / "interpreted.py"
    path.write_text(f'import os\nos.environ["TRITON_INTERPRET"] = "1"\n{SOURCE}')
    report = workbench.audit(f"{path}:tiles", draws=300_000, logits=True, device="cpu")
    assert report.verdict == "pass", report
