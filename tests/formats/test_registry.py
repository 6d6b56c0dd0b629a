import sys
from types import SimpleNamespace

import numpy as np

import workbench
from workbench.formats.contents import Contents, Series
from workbench.formats.elements import Element
from workbench.formats.readers import registry
from workbench.formats.stored import in_file


def read_toy(source):
    if not source.head.startswith(b"TOY"):
        return None
    array = in_file(source.path, 4, (3,), Element.named("float64"))
    if source.head.startswith(b"TOYL"):
        return Contents("toy", series={"loss": Series(np.arange(3.0), array.whole())}, is_log=True)
    return Contents("toy", {source.path.stem: array})


def test_a_new_reader_needs_only_its_line_in_the_registry(tmp_path, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "workbench.formats.readers.toy", SimpleNamespace(read=read_toy)
    )
    monkeypatch.setattr(registry, "READERS", {"toy:read": ("tensors", "logs")} | registry.READERS)
    for head, kind in ((b"TOYT", "arrays"), (b"TOYL", "logs")):
        (folder := tmp_path / kind).mkdir()
        (folder / "a").write_bytes(head + np.array([1, 2, np.nan]).tobytes())
        for path, format in ((folder / "a", "toy"), (folder, f"folder of {kind}")):
            report = workbench.inspect(path)
            assert (report.data["format"], report.findings[0].code) == (format, "value.nan")
