"""However a file is damaged, it gives a report that can be written, or a message."""

import contextlib
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import FortranFile
from torch.utils.tensorboard import SummaryWriter

from tests.checks.rollouts import collect, gae
from tests.inspecting.dumps import GDB_DUMP
from tests.inspecting.helpers import inspect_text
from tests.support import SEEDED
from workbench.errors import InputError
from workbench.files import strict_json
from workbench.formats.stored import in_memory
from workbench.inspecting.slices import picture_of

VALUES = np.random.default_rng(0).normal(size=(6, 3))
PIECES = [
    b"",
    b"\0",
    b"\xff\xff",
    b"\n",
    b",",
    b";",
    b'"',
    b"-",
    b"nan",
    b"1e999",
    b"{",
    b"[",
    b" ",
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(PIECES) | st.binary(max_size=4)),
    min_size=1,
    max_size=4,
)
# The readers turn any error into a message, but these would be mistakes of theirs.
MISTAKES = (AssertionError, AttributeError, LookupError, NameError, StopIteration, ArithmeticError)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    with SummaryWriter(folder) as writer:
        for step in range(5):
            writer.add_scalar("loss", step, step)
    [events] = folder.iterdir()
    with FortranFile(folder / "fortran", "w") as file:
        file.write_record(np.arange(3))
        file.write_record(VALUES)
    np.save(npy := io.BytesIO(), VALUES)
    data = collect(steps=6, copies=2)
    rollout = {
        name: a.round(3).tolist()
        for name, a in (data | {"adv": gae(data)}).items()
        if a.dtype != bool
    }
    return folder, {
        "events": events.read_bytes(),
        "fortran": (folder / "fortran").read_bytes(),
        "npy": npy.getvalue(),
        "raw": VALUES.tobytes(),
        "gdb": GDB_DUMP.encode(),
        "gdb print": b"$1 = {{1.5, -nan(0x400000)}, {0 <repeats 11 times>, 2}}",
        "csv": b'Title\nstep;loss;tag\n1;0,5;a\n2;"1.000,25";b\n3;nan;c\n',
        "matrix": b"1.5 2D0 3\n4 5 6\n7 8 9\n",
        "monitor": b'#{"t_start": 1}\nr,l,t\n1,2,3\n4,5,6\n',
        "json lines": b'{"step": 1, "a": {"kl": NaN}}\n{"step": 2, "a": {"kl": 0.5}}\n',
        "rollout": json.dumps(rollout).encode(),
    }


@pytest.mark.parametrize(
    "kind",
    [
        "events",
        "fortran",
        "npy",
        "raw",
        "gdb",
        "gdb print",
        "csv",
        "matrix",
        "monitor",
        "json lines",
        "rollout",
    ],
)
@SEEDED
@given(edits=EDITS)
def test_a_damaged_file(kind, originals, edits):
    folder, contents = originals
    content = contents[kind]
    for place, removed, added in edits:
        at = int(place * len(content))
        content = content[:at] + added + content[at + removed :]
    try:
        outcome = inspect_text(folder, content)
    except InputError as error:
        outcome = error
    if isinstance(outcome, InputError):
        assert str(folder) in str(outcome)
        assert not isinstance(outcome.__cause__, MISTAKES)
    else:
        assert json.loads(strict_json(outcome.to_dict()))["verdict"] == outcome.verdict


@SEEDED
@given(selection=st.text("0123-:, .[x", max_size=12))
def test_any_slice_is_numpys_or_is_refused(selection):
    array = np.arange(60.0).reshape(3, 4, 5)
    with contextlib.suppress(InputError):
        picture = picture_of("a", in_memory(array), selection, False)
        parts = [part for part in selection.translate({32: "", 91: ""}).split(",") if part]
        index = [
            ...
            if p == "..."
            else slice(*(int(n) if n else None for n in p.split(":")))
            if ":" in p
            else int(p)
            for p in parts
        ]
        assert picture.cells.ravel().tolist() == array[tuple(index)].ravel().tolist()
