import contextlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support import SEEDED
from workbench.core.errors import InputError
from workbench.formats.stored import in_memory
from workbench.inspecting.arrays.slices import picture_of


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
