"""What a training script printed: Stable-Baselines3's boxes, rsl_rl's blocks, and key=value lines.

Each box, block or line is one record of named numbers. Whatever lies between them is passed over.
"""

import io
from array import array
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from workbench.formats.contents import SETTINGS, TEXT, Contents, Series, Source, words_of
from workbench.formats.limits import MAX_NAMES, require_at_most
from workbench.formats.patterns import re
from workbench.formats.stored import Array
from workbench.formats.tables.headings import has_loss, step_name
from workbench.formats.tables.layout import find_layout
from workbench.formats.tables.numbers import readings

CONSOLE_LOG = "console log"

_BOXES, _BLOCKS, _PAIRS = "boxes of names and values", "rsl_rl's iterations", "key=value lines"
_LONGEST_LINE = 10_000

_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_JSON = re.compile(r'\s*+(?:\{\s*+"|"|\[\s*+[\[{"])')

_BOX_TOP = re.compile(r"-{7} *\n[^|\n]{0,99}\| ")
_BOX_ROW = re.compile(r"[^|]*+\|( ++)([^\W\d][^|]*+)\|([^|]*+)\|\s*")

_ITERATION = re.compile(r"Learning iteration (\d+)/\d+")
_BLOCK_ROW = re.compile(
    r"(?<!\S)([A-Za-z][\w/.-]*+(?: [\w/.-]++){0,7}): ++(\S++)(?: steps/s.*)?\s*$"
)

_VALUE = (
    r"(?:(?:tf\.)?tensor|array|np\.\w++)\([^()]*+\)|\[[^\[\]]*+\]"
    r"|[-+]?(?:nan|inf(?:inity)?|(?:\d++(?:,\d++)*+\.?\d*+|\.\d++)(?:e[-+]?\d++)?)%?"
)
_PAIR = re.compile(
    r"(?i)(?<![\w/.@-])(?:"
    r"\w++\([^()]*+\)"  # The arguments of a call, such as Namespace(lr=0.1), are no metrics.
    rf"|(?P<name>[^\W\d][\w/.@-]*+)'? ?[=:](?<!\.py:) *+(?P<value>{_VALUE})(?:m?s)?(?![\w-]|[:.]\d)"
    r"|(?P<counter>step|iter|iteration|epoch|episode|update) ++[#\[]?"
    r"(?P<count>\d++(?:,\d{3})*+)(?!\.\d)"
    r")"
)
_WORDS_BEFORE = re.compile(r"(?:^ ?|\W |[^\w ])((?:[A-Za-z]++ ){1,3})$")
_LEVEL = re.compile(r"\b(?:DEBUG|INFO|WARNING) ")

Record = dict[str, str]


def read_console(source: Source) -> Contents | None:
    text = source.text
    if text is None or not re.search(r"[=:|]", text):
        return None
    text = _COLOUR.sub("", text)
    has_boxes = bool(_BOX_TOP.search(text))
    if not (has_boxes or _ITERATION.search(text)) and _is_data(text):
        return None
    log = _Log()
    for kind, record in _records(text, has_boxes):
        log.add(kind, record)
    return log.contents()


def _is_data(text: str) -> bool:
    """Whether it is JSON or a table, whose cells may hold key=value too."""
    if _JSON.match(text):
        return True
    layout = find_layout(text)
    if not (layout and layout.is_table):
        return False
    return layout.header is None or len(layout.header) >= layout.row_width


def _records(text: str, has_boxes: bool) -> Iterator[tuple[str, Record]]:
    """Yields each record with its kind. A line without a value gives an empty one."""
    box: Record = {}
    block: Record = {}
    group = ""
    for line in io.StringIO(text):
        if len(line) > _LONGEST_LINE:
            yield _PAIRS, {}
        elif has_boxes and (row := _BOX_ROW.fullmatch(line)):
            name, value = row[2].strip(), row[3].strip()
            if name.endswith("/") and not value:
                group = name
            else:
                box[group * (len(row[1]) > 1) + name] = value
        elif line.rstrip().endswith(("-" * 7, "#" * 7)):
            if box:
                yield _BOXES, box
            box, group = {}, ""
        elif start := _ITERATION.search(line):
            if block:
                yield _BLOCKS, block
            block = {"iteration": start[1]}
        elif block and (row := _BLOCK_ROW.search(line)):
            if row[1].endswith("ETA"):  # Its last line.
                yield _BLOCKS, block
                block = {}
            else:
                block[row[1]] = row[2].removesuffix("s")
        elif line.strip():
            yield _PAIRS, _pairs(line)
    yield from ((kind, rest) for kind, rest in ((_BOXES, box), (_BLOCKS, block)) if rest)


def _pairs(line: str) -> Record:
    """Returns the values in a line such as `step=10, value loss: 0.5`."""
    record, end = {}, 0
    for pair in _PAIR.finditer(line):
        if pair["counter"]:
            record[pair["counter"]] = pair["count"]
        elif pair["name"]:
            before = _WORDS_BEFORE.search(line[max(end, pair.start() - 80) : pair.start()])
            name = _LEVEL.sub("", before[1] if before else "") + pair["name"]
            record[f"{name} (2)" if name in record else name] = pair["value"]
        end = pair.end()
    return record


class _Log:
    """Collects the records of one console log, and makes series of them."""

    def __init__(self) -> None:
        self._points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        """By name, pairs of a record's number and its value."""
        self._kinds: list[str] = []
        self._unread: dict[str, str] = {}
        self._other_lines = 0

    def add(self, kind: str, record: Record) -> None:
        for name, cell in record.items():
            if (value := next((v for v in readings(cell) if v is not None), None)) is None:
                self._unread[name] = TEXT
            else:
                self._points[name].extend((len(self._kinds), value))
        require_at_most(len(self._points), MAX_NAMES, "it holds at least {} series")
        self._kinds += [kind] * bool(record)
        self._other_lines += not record

    def contents(self) -> Contents | None:
        """Returns None for text that only happens to hold some numbers, as source code does."""
        points = {name: np.array(flat).reshape(-1, 2).T for name, flat in self._points.items()}
        records = {name: pairs[0].astype(int) for name, pairs in points.items()}
        values = {name: pairs[1] for name, pairs in points.items()}
        is_framed = np.array([kind != _PAIRS for kind in self._kinds], bool)
        steps, has_step = np.arange(len(self._kinds), dtype=float), np.zeros_like(is_framed)
        if clock := _clock(values):
            has_step[records[clock]] = True
            steps = np.nan_to_num(values[clock])[np.maximum(has_step.cumsum() - 1, 0)]
        series, is_log = {}, False
        for name, at in records.items():
            is_loss = words_of(name)[-1:] == ["loss"]
            beside_step = 0 if name == clock else int(has_step[at].sum())
            is_log |= bool(is_framed[at].any()) or beside_step >= (1 if is_loss else 2)
            is_log |= is_loss and len(at) > 2 and bool((values[name] != values[name][0]).any())
            is_lost = has_loss([name]) and np.isnan(values[name]).any()
            if len(at) > 1 or (is_framed | has_step)[at[0]] or is_lost:
                series[name] = Series(steps[at], values[name], name)
            else:
                self._unread[name] = SETTINGS
        if not is_log:
            return None
        unread = {f"part of {n}" if n in series else n: why for n, why in self._unread.items()}
        if self._other_lines:
            unread[f"{self._other_lines:,} of the lines"] = TEXT
        read_as = [*dict.fromkeys(self._kinds), f"steps from {clock or 'the order of the lines'}"]
        return Contents(CONSOLE_LOG, series=series, is_log=True, unread=unread, read_as=read_as)


def _clock(values: dict[str, Array]) -> str | None:
    """Returns the name that counts the steps. `steps` may also be a setting, or an episode's."""
    lasts = {name: "".join(words_of(name)[-1:]) for name in values}
    counts = [name for name in values if step_name([name, lasts[name]])]
    is_alone = all(len(each) == 1 for each in values.values())
    rising = [name for name in counts if is_alone or _rises(values[name])]
    most = max((len(values[name]) for name in rising), default=0)
    common = [name for name in rising if 2 * len(values[name]) > most]
    return step_name(common) or next(iter(common), None)


def _rises(values: Array) -> bool:
    """Whether a count goes up, apart from starting again now and then."""
    return bool((values[1:] > values[:-1]).sum() > 3 * (values[1:] < values[:-1]).sum())
