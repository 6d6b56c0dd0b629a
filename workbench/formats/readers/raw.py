"""Bytes with no header."""

from workbench.formats.contents import Contents, ForeignError, Source
from workbench.formats.elements import Element
from workbench.formats.stored import in_file

_OTHER_FORMATS = {
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff\xe0": "a JPEG image",
    b"\xff\xd8\xff\xe1": "a JPEG image",
    b"GIF8": "a GIF image",
    b"%PDF": "a PDF document",
    b"\x7fELF": "a program",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"SQLite format": "an SQLite database",
    b"RIFF": "a sound or video file",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh9": "compressed with bzip2",
}


def read_raw(source: Source, whatever_it_is: bool = False) -> Contents:
    for signature, what in _OTHER_FORMATS.items():
        if source.head.startswith(signature) and not whatever_it_is:
            raise ForeignError(f"its format is not recognised: it is {what}.")
    stored = in_file(source.path, 0, (source.size,), Element.named("uint8"))
    return Contents("raw bytes", untyped={source.path.stem: stored})
