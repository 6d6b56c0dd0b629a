"""JSON and JSON lines: finding the documents in the text, which `json_tables` then reads."""

import json
from typing import Any

from workbench.core.common_checks import CUT_OFF
from workbench.core.errors import InputError
from workbench.formats.contents import Contents, ForeignError, Source
from workbench.formats.limits import MAX_NESTING
from workbench.formats.patterns import re
from workbench.formats.readers.json_tables import from_documents

# After at most a few lines of title.
_START = re.compile(
    r"(?=\{\s*+[\"}]|\[\s*+[-\d\[{\]Nn])|(?:[^\n{\[\"]{0,200}\n){1,4}?(?=[\[\s]{0,99}\{\s*+\")"
)
_GAP = re.compile(r"(?:[\s,]+|```.*|(?:#|//).*)*+")
_NONFINITE = re.compile(r'"(?:[^"\\\n]|\\.)*+"|\b(nan|inf)\b|,(?=\s*+[\]}])')


def read_json(source: Source) -> Contents | None:
    text = source.text
    start = text and _START.match(text, _skip(text, 0))
    if not (text and start):
        return None
    skipped = text.count("\n", 0, start.end())
    documents, cut_off = _documents("\n" * skipped + text[start.end() :])
    contents = from_documents(documents, source.path.stem)
    if not (contents.series or contents.arrays):
        raise ForeignError("it is JSON, but holds no numbers.")
    if start[0].strip():
        contents.unread[f"the text above line {skipped + 1}"] = "no JSON"
    if cut_off:
        kept = f"{len(documents):,} rows are kept"
        contents.notes.append(CUT_OFF.note(f"The last line is cut off; {kept}."))
    return contents


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _documents(text: str, mended: bool = False) -> tuple[list[Any], bool]:
    documents: list[Any] = []
    decode, at = json.JSONDecoder().raw_decode, _skip(text, 0)
    while at < len(text):
        try:
            document, at = decode(text, at)
        except RecursionError:
            raise InputError(f"it is nested deeper than the limit of {MAX_NESTING}.") from None
        except json.JSONDecodeError as error:
            if not mended:  # Python's own spellings, and a comma before a closing bracket.
                spelt = {"nan": "NaN", "inf": "Infinity", ",": ""}
                return _documents(_NONFINITE.sub(lambda m: spelt.get(m[0], m[0]), text), True)  # noqa: B023
            if documents and "\n" not in text[at:].rstrip():
                return documents, True
            raise InputError(f"it is not valid JSON at line {error.lineno}: {error.msg}.") from None
        except ValueError:
            raise InputError("it holds a number with thousands of digits.") from None
        documents.append(document)
        at = _skip(text, at)
    return documents, False
