"""Settings are declared once. Widgets, flags, config files and validation all read that."""

import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, ClassVar

import param
from typing_extensions import Self

from workbench.core.errors import SettingError, suggest
from workbench.core.findings import Report

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


class Settings(param.Parameterized):
    """Everything that one job needs to know. Treated as immutable: `changed` makes a copy."""

    job: ClassVar[str]
    """The `Job` that serves these settings, as "module:name". It is named, not imported, since
    the web server holds settings and must not load torch."""
    plain_text: ClassVar[tuple[str, ...]] = ()
    """Text settings that never reach a compiler or name a file, so that a link may set them."""
    not_flags: ClassVar[tuple[str, ...]] = ()
    """Settings that the command takes in some other way. Each of the rest is one of its flags."""
    repeatable: ClassVar[tuple[str, ...]] = ()
    """Text settings whose flag may be given several times. Their words are quoted as a shell's."""
    saves_a_run: ClassVar[bool] = False
    """Whether the job writes a run folder, which counts against a guest's disk and time."""
    is_disposable: ClassVar[bool] = False
    """Whether the job's own process may be killed in mid-slice, once it is unwanted."""
    reports_a_crash: ClassVar[bool] = False
    """Whether a crash or a hang of the user's code is a finding, added to `empty_report`."""

    seed = param.Integer(
        0, bounds=(0, 2**64 - 1), label="Seed", doc="The same seed gives the same draws."
    )
    device: param.Selector[str] = param.Selector(
        default="auto",
        objects=["auto", "cpu", "cuda"],
        label="Device",
        doc="auto takes the GPU when it works; cuda never falls back.",
    )

    @property
    def names_server_files(self) -> bool:
        """Whether it loads code or files. Such a job needs trust, and gets its own process."""
        return False

    @property
    def files_read(self) -> tuple[str, ...]:
        """The files that the job reads, if it runs no code. Guests may use it on uploads."""
        return ()

    @property
    def data_files(self) -> tuple[str, ...]:
        """The files and folders of data that it names. A change in one outdates the result."""
        return self.files_read

    @property
    def follows_files(self) -> bool:
        """Whether the job keeps up with its files as they change, and so is never out of date."""
        return False

    @property
    def time_limit(self) -> float:
        """Seconds for one slice of the job, after which its process is ended."""
        return 300

    @property
    def is_live(self) -> bool:
        """Whether the job's slices are short enough to share a worker with the live plots."""
        return False

    def empty_report(self) -> Report:
        """The report before anything was checked. Needed only with `reports_a_crash`."""
        raise NotImplementedError

    def command_words(self) -> list[str]:
        """What follows `workbench` in the command that does this job. Empty if there is none."""
        return []

    def command_line(self) -> str:
        words = self.command_words()
        return shlex.join(["workbench", *words]) if words else ""

    @classmethod
    def flag_names(cls) -> list[str]:
        return [name for name in cls.fields() if name not in cls.not_flags]

    def as_flags(self, names: Iterable[str]) -> list[str]:
        """Those of the named settings that are not at their default, as `--name=value`."""
        words = []
        for name in names:
            value, flag = getattr(self, name), flag_of(name)
            if value != self.fields()[name].default:
                values = shlex.split(value) if name in self.repeatable else [value]
                words += [flag if one is True else f"{flag}={one}" for one in values]
        return words

    def as_assignments(self, *always: str) -> list[str]:
        """The seed, and `--set name=value` for `always` and each setting not at its default."""
        words = ["--seed", str(self.seed)]
        for name, field in self.fields().items():
            value = getattr(self, name)
            if name in always or (name != "seed" and value != field.default):
                words += ["--set", f"{name}={'' if value is None else value}"]
        return words

    @classmethod
    def fields(cls) -> dict[str, Any]:
        return {name: field for name, field in cls.param.objects(False).items() if name != "name"}

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Takes values of the declared types, or text as a person would type it."""
        fields, converted = cls.fields(), {}
        for key, value in values.items():
            name = _as_declared(setting_name(key), fields)
            if name not in fields:
                raise SettingError(str(key), f"there is no such setting. {suggest(name, fields)}")
            converted[name] = _convert(name, fields[name], value)
        settings = cls(**converted)
        settings.validate()
        return settings

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.fields()}

    def changed(self, changes: Mapping[str, Any]) -> Self:
        return self.from_values({**self.values(), **changes})

    def validate(self) -> None:
        """Raises SettingError if settings that are each valid do not fit together."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_values, (self.values(),)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _as_declared(name: str, fields: Mapping[str, Any]) -> str:
    """SAC's names are TorchFort's, and spelt the American way. Either way works for all."""

    def american(text: str) -> str:
        return text.replace("ise", "ize").replace("our", "or")

    same = (field for field in fields if american(field) == american(name))
    return name if name in fields else next(same, name)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def setting_name(key: object) -> str:
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())


def _convert(name: str, field: Any, value: Any) -> Any:
    if isinstance(value, str) and not isinstance(field, param.String):
        value = value.strip()
    if field.allow_None and str(value).lower() in ("none", ""):
        return None
    if isinstance(field, param.Selector):
        choice = str(value).lower()
        if choice not in field.objects:
            raise SettingError(name, f"{_show(value)} is unknown. {suggest(choice, field.objects)}")
        return choice
    if isinstance(field, param.Boolean):
        if str(value).lower() not in _BOOLEANS:
            raise SettingError(name, f"must be true or false, not {_show(value)}.")
        return _BOOLEANS[str(value).lower()]
    if isinstance(field, param.Number):
        return _number(name, field, value)
    if isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
        return " ".join(map(str, value))
    if not isinstance(value, str):
        raise SettingError(name, f"must be text, not {_show(value)}.")
    return value


def _number(name: str, field: Any, value: Any) -> int | float:
    text = str(value).replace("−", "-") if isinstance(value, str | int | float) else ""
    whole = isinstance(field, param.Integer)
    if re.fullmatch(r"[1-9]\d{0,2}([, ]\d{3})+", text) and whole:
        text = re.sub("[, ]", "", text)
    elif re.fullmatch(r"[1-9]\d{0,2}" + (r"\." if whole else ",") + r"\d{3}", text):
        raise SettingError(name, f"{text} is ambiguous. Write it without a thousands separator.")
    try:
        number = Decimal(text.replace(",", "."))
    except InvalidOperation:
        number = Decimal(math.nan)
    low, high = field.bounds
    if isinstance(value, list | tuple) or re.fullmatch(r"[\[(].*[\])]", text):
        raise SettingError(name, f"takes one number, not a list. {field.doc or ''}".strip())
    if not (number.is_finite() and low <= float(number) <= float(high)) or (
        whole and (number != int(number) or number > high)
    ):
        span = (
            f"whole number from {low:,} to {high:,}"
            if whole
            else f"number from {low:g} to {high:g}"
        )
        raise SettingError(name, f"must be a {span}, not {_show(value)}.")
    return int(number) if whole else float(number)


def _show(value: Any) -> str:
    if not isinstance(value, str | int | float | None):
        return "a table" if isinstance(value, Mapping) else f"a {type(value).__name__}"
    text = repr(value)
    return text if len(text) <= 40 else text[:37] + "..."
