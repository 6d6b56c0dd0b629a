"""Each parser, reached as a command or the page reaches it. Every case is a file."""

import contextlib
import contextvars
import functools
import io
import json
import shutil
import zlib
from typing import NamedTuple

import numpy as np

from benchmarks.fuzz import seeds
from benchmarks.fuzz.runner import Parser
from workbench.auditing.settings import AuditSettings
from workbench.auditing.subjects.kernel.arguments import (
    ARRAYS,
    LaunchShape,
    bind_roles,
    geometry_for,
    guess_init,
    split_roles,
)
from workbench.auditing.subjects.kernel.sampler import KernelFile
from workbench.cli.flags import given
from workbench.cli.main import workbench as command
from workbench.core.errors import InputError
from workbench.core.files import strict_json
from workbench.cuda.emulation.build import translate
from workbench.cuda.machine import CType
from workbench.cuda.source.program import Outline, Program, find_kernel
from workbench.formats.config import read_config
from workbench.formats.draws import read_recording
from workbench.formats.exports import csv_bytes
from workbench.formats.limits import UNPACKING_RATION
from workbench.formats.probability_table import read_probability_table
from workbench.inspecting.curves import thinned
from workbench.inspecting.files import Inspection
from workbench.inspecting.jobs import pictures_of
from workbench.inspecting.settings import BrowseSettings
from workbench.learn.presets import PRESETS, settings_from
from workbench.lessons.parser import read_lessons
from workbench.reporting.results import contents_in_full, facts, tables
from workbench.views.common.form import SettingsForm
from workbench.views.links import Link, query_of, state_of
from workbench.views.page import VIEWS

# Low, as a guest's are: within the usual limits a small file may rightly take a minute.
_RATION_BYTES = 20_000_000
_SHAPE = LaunchShape(8, 16, 4)
_LINKED = PRESETS | {
    name: view.settings_type for name, view in VIEWS.items() if hasattr(view, "settings_type")
}


def inspect(path, **options):
    settings = BrowseSettings.from_values(options | {"path": str(path)})
    rationed = contextvars.copy_context()
    rationed.run(UNPACKING_RATION.set, _RATION_BYTES)
    inspection = rationed.run(Inspection, settings, max_dataset_bytes=_RATION_BYTES)
    with inspection.resources:
        pictures_of(inspection, settings)
    for series in (inspection.contents.series or {}).values():
        thinned(series)
    report = inspection.report
    assert json.loads(strict_json(report.to_dict()))["verdict"] == report.verdict
    f"{report} {facts(report.to_dict())} {tables(report.to_dict())}".encode()
    csv_bytes(contents_in_full(report.data))


def config(path):
    """Gives the file the suffix of the format that it started as."""
    content = path.read_bytes()
    suffix = ".json" if b"{" in content else ".toml" if b"=" in content else ".yaml"
    path.with_suffix(suffix).write_bytes(content)
    settings_from(read_config(path.with_suffix(suffix)))


def untyped(path):
    options = ({}, {"dtype": "float32"}, {"dtype": "f16", "shape": "-1,3", "order": "F big"})
    inspect(path, **options[zlib.crc32(path.read_bytes()) % 3])


def _empty_folder(beside):
    shutil.rmtree(folder := beside.with_name("folder"), ignore_errors=True)
    folder.mkdir()
    return folder


_minari_file = functools.cache(lambda: seeds.minari()[0].content)


def minari_metadata(path):
    shutil.copy(path, (folder := _empty_folder(path)) / "metadata.json")
    (folder / "main_data.hdf5").write_bytes(_minari_file())
    inspect(folder)


def lessons(path):
    shutil.copy(path, (folder := _empty_folder(path)) / "lesson.md")
    if problems := read_lessons(folder)[1]:
        raise InputError(problems[0])


def runs(path):
    folder, files = _empty_folder(path), json.loads(path.read_bytes())
    for name, tree in files.items() if isinstance(files, dict) else ():
        rows = tree if name.endswith(".jsonl") and isinstance(tree, list) else [tree]
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = [path.with_name(f"out.{kind}") for kind in ("csv", "json", "html")]
    page = ["--out", out[2]] * (zlib.crc32(path.read_bytes()) % 4 == 0)
    for words in (
        ["report", folder, "--csv", out[0], "--tensorboard", folder, *page],
        ["compare", folder, folder],
    ):
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", "replace")):
            command([*map(str, words), "--json", str(out[1])], standalone_mode=False)
        json.loads(out[1].read_bytes())


def _text(path):
    return path.read_bytes().decode(errors="replace")


def _values(path):
    return given({}, tuple(filter(None, _text(path).split("\n"))))


class _View(NamedTuple):
    form: SettingsForm


@functools.cache
def _form(name):
    return SettingsForm(_LINKED[name](), lambda _: None, lambda _: None)


def link(path):
    values, link = _values(path), Link()
    if name := link.choose("view", values.pop("view", ""), list(_LINKED)):
        view = _View(_form(name))
        view.form.fill(_LINKED[name]().values())
        link.follow(view, values)
        query_of(state_of(view))


def options(path):
    values = _values(path)
    np.linspace(0, 1, 72, dtype="f4").tofile(data := path.with_name("data"))
    inspect(data, **{name: value for name, value in values.items() if name != "path"})


def roles(path):
    settings = AuditSettings.from_values(_values(path))
    geometry_for(settings, _SHAPE)
    given = split_roles(settings.args)
    array, real, whole = CType("f", 4, 4), CType("f", 4, -1), CType("i", 4, -1)
    types = [array if role in ARRAYS else real if role.endswith("f") else whole for role in given]
    for argument in bind_roles("kernel", given, types, given, "args"):
        if argument.role not in ARRAYS:
            argument.word(_SHAPE, 0, "args")


def cuda(path):
    values = {"source": _text(path), "include": str(seeds.KERNELS / "include")}
    names = {"gumbel_max(": "gumbel_max<{k}>", "free_generators(": "draw"}
    values["kernel"] = next((name for word, name in names.items() if word in values["source"]), "")
    translate(KernelFile(AuditSettings.from_values(values)).program(_SHAPE, 80))


def outline(path):
    """From the preprocessor's output on, which is a hundred times as quick."""
    found = Outline(f'#line 1 "a.cu"\n{_text(path)}')
    for kernel in found.kernels[:3]:
        entry = find_kernel(found, kernel.name + "<4>" * ("template" in kernel.words), "a.cu")
        _ = guess_init(found, kernel), kernel.parameter_names, kernel.most_threads
        translate(Program(found, ["curand_kernel.h"], [entry]))


PARSERS = {
    "npy": Parser(seeds.npy, inspect),
    "npz": Parser(seeds.npz, inspect),
    "torch": Parser(seeds.pt, inspect),
    "safetensors": Parser(seeds.safe, inspect),
    "hdf5": Parser(seeds.hdf5, inspect),
    "minari": Parser(seeds.minari, inspect),
    "metadata": Parser(seeds.minari_metadata, minari_metadata),
    "events": Parser(seeds.events, inspect),
    "examples": Parser(seeds.examples, inspect),
    "csv": Parser(seeds.csv, inspect),
    "console": Parser(seeds.console, inspect),
    "parquet-xlsx": Parser(seeds.parquet_and_xlsx, inspect),
    "json": Parser(seeds.json_files, inspect),
    "gdb": Parser(seeds.gdb, inspect),
    "fortran-raw": Parser(lambda: seeds.fortran() + seeds.raw(), untyped),
    "draws": Parser(seeds.draws, read_recording),
    "table": Parser(seeds.table, lambda path: read_probability_table(_text(path))),
    "config": Parser(seeds.config, config),
    "lessons": Parser(seeds.lessons, lessons),
    "runs": Parser(seeds.runs, runs),
    "set": Parser(
        lambda: seeds.assignments(PRESETS, "preset"),
        lambda path: settings_from(_values(path)).command_line(),
    ),
    "links": Parser(lambda: seeds.assignments(_LINKED, "view"), link),
    "options": Parser(seeds.options, options),
    "roles": Parser(seeds.roles, roles),
    "preprocess": Parser(seeds.cuda, cuda),
    "outline": Parser(seeds.expanded_cuda, outline),
}
