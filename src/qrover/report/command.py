"""The command that repeats a run or, where the problem was made in Python, the call."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from qrover.storage.record import Record

LONGEST_VALUE = 10_000


def given(record: Record) -> dict[str, Any]:
    """The settings that need typing."""
    names = record.settings if record.invocation.given is None else record.invocation.given
    return {name: x for name, x in record.settings.items() if name in names and x not in (None, {})}


def opened_with(record: Record) -> dict[str, Any]:
    """The problem's own keywords, but for a built-in's defaults."""
    return record.invocation.model.given if record.invocation.model else {}


def command(verb: str, operands: Sequence[str], settings: Mapping[str, Any], more: Sequence[str] = ()) -> str:
    """`more` follows the settings' flags."""
    paths = [f"./{name}" if name.startswith("-") else name for name in operands]
    words = [word for name, value in settings.items() for word in _flag(name, value)]
    return shlex.join(["qrover", verb, *paths, *words, *more])


def repeated(name: str, values: Any) -> list[str]:
    """A flag that is typed once for each of its values."""
    items = values if isinstance(values, list | tuple) else [values]
    return [word for item in items for word in _flag(name, item)]


def assignments(keywords: Mapping[str, Any]) -> list[str]:
    """`NAME=VALUE` words. Text that could be read as something else is quoted."""
    return [f"{name}={x if _is_word(x) else repr(x)}" for name, x in keywords.items()]


def call(function: str, operand: str, settings: Mapping[str, Any]) -> str:
    return (
        f"qr.{function}({', '.join([operand, *(f'{name}={_spelled(x)}' for name, x in settings.items())])})"
    )


def typable(value: Any) -> bool:
    """Whether a recorded value fits a command line. What is not data is recorded as `<its type>`."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return len(items) <= LONGEST_VALUE and all(map(typable, items))
    return not isinstance(value, str) or (len(value) <= LONGEST_VALUE and not _is_object(value))


def _flag(name: str, value: Any) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, Mapping):
        return [f"--{flag}", *assignments(value)] if value else []
    if isinstance(value, list | tuple):
        return [f"--{flag}", *map(str, value)] if value else []
    return [f"--{flag}={value}"] if str(value).startswith("-") else [f"--{flag}", str(value)]


def _spelled(value: Any) -> str:
    if _is_object(value):
        return str(value[1:-1])
    return text if len(text := repr(value)) <= LONGEST_VALUE else "..."


def _is_object(value: Any) -> bool:
    return isinstance(value, str) and value[:1] + value[-1:] == "<>" and value.strip("<>").isidentifier()


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and value.isidentifier() and value.lower() not in ("true", "false", "none")
