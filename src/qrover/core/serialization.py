"""Settings, results and labels as JSON, which holds no code and gives a label back unchanged."""

import dataclasses
import datetime as dt
import enum
import json
import math
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from qrover.core.errors import InputError

JsonObject = dict[str, Any]  # what `json.loads` gives for an object

MAX_NESTING = 64
MAX_PARTS = 5_000  # four characters, or a byte of an integer, count as one

_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})
_NESTED = (tuple, frozenset)
# How each type that JSON lacks is written, and how it is read back.
_TAGGED: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    dt.datetime: (dt.datetime.isoformat, dt.datetime.fromisoformat),  # before date, its base class
    dt.date: (dt.date.isoformat, dt.date.fromisoformat),
    dt.time: (dt.time.isoformat, dt.time.fromisoformat),
    dt.timedelta: (lambda x: [x.days, x.seconds, x.microseconds], lambda x: dt.timedelta(*x)),
    bytes: (bytes.hex, bytes.fromhex),
    complex: (str, complex),
    Decimal: (str, Decimal),
    Fraction: (lambda x: x.as_integer_ratio(), lambda x: Fraction(*x)),
    uuid.UUID: (str, uuid.UUID),
}
_READERS = {kind.__name__: read for kind, (_, read) in _TAGGED.items()}


def check_size(label: object) -> None:
    """Refuse a label so deep or so large that hashing or saving it would not end well."""
    level, size = [label], 0
    for _ in range(MAX_NESTING + 1):
        containers = []
        for part in level:
            if isinstance(part, _NESTED):
                containers.append(part)
                size += len(part)
            elif isinstance(part, int):
                size += part.bit_length() >> 3
            elif isinstance(part, str | bytes):
                size += len(part) >> 2
            elif dataclasses.is_dataclass(part):
                containers.append(tuple(getattr(part, x.name) for x in dataclasses.fields(part) if x.compare))
                size += len(containers[-1])
        if size > MAX_PARTS:
            raise InputError(f"a label has grown past {MAX_PARTS:,} parts. Does the state keep its history?")
        if not containers:
            return
        level = [part for container in containers for part in container]
    raise _too_deep()


def _too_deep() -> InputError:
    return InputError(f"a label is nested over {MAX_NESTING} deep. Does the state keep its history?")


def json_label(label: object, depth: int = 0) -> Any:
    """The label as it comes back once saved: itself, an equal built-in value, or else text that names it."""
    if type(label) in _JSON_SCALARS or _is_flat_tuple(label):
        return label
    if depth > MAX_NESTING:
        raise _too_deep()
    if isinstance(label, np.ndarray | np.generic):
        return json_label(value, depth) if type(value := label.tolist()) is not type(label) else float(label)
    if isinstance(label, tuple | list | frozenset | set):
        parts = (json_label(part, depth + 1) for part in label)
        return tuple(parts) if isinstance(label, tuple | list) else frozenset(parts)
    for base, value_of in ((str, str.__str__), (int, int.__int__), (float, float.__float__)):
        if isinstance(label, base):
            return value_of(label)  # type: ignore[arg-type]
    return label if isinstance(label, tuple(_TAGGED)) else _object_name(label, depth)


def _is_flat_tuple(label: object) -> bool:
    return type(label) is tuple and _JSON_SCALARS.issuperset(map(type, label))


def _object_name(label: object, depth: int) -> str:
    """Text for an object of the user's own class."""
    kind = type(label).__name__
    if isinstance(label, enum.Enum):
        return f"{kind}.{label.name}"
    if dataclasses.is_dataclass(label):
        names = [field.name for field in dataclasses.fields(label) if field.compare]
        values = [f"{name}={_stable_repr(json_label(getattr(label, name), depth + 1))}" for name in names]
        return f"{kind}({', '.join(values)})"
    return repr(label)


def _stable_repr(value: object) -> str:
    """Like `repr`, but the same in every process: the order of a set is not."""
    if isinstance(value, frozenset):
        return "{" + ", ".join(sorted(map(_stable_repr, value))) + "}"
    if isinstance(value, tuple) and not _is_flat_tuple(value):
        return "(" + ", ".join(map(_stable_repr, value)) + ("," if len(value) == 1 else "") + ")"
    return repr(value)


def as_text(label: object) -> str:
    """The label as a cell of a table."""
    value = json_label(label)
    return _stable_repr(value) if isinstance(value, _NESTED) else str(value)


def made_distinct(values: list[Any]) -> list[Any]:
    """Number the values that coincide, so that different labels stay different."""
    counts = Counter(values)
    if len(counts) == len(values):
        return values
    return [x if counts[x] == 1 else f"{as_text(x)} #{place}" for place, x in enumerate(values)]


def dumps(labels: Sequence[Any]) -> bytes:
    """Labels as JSON. A type that JSON lacks becomes an object whose one key names the type."""
    if not _JSON_SCALARS.issuperset(map(type, labels)):
        labels = made_distinct([json_label(label) for label in labels])
    return json.dumps(labels, default=_tag, separators=(",", ":")).encode()


def _tag(value: object) -> JsonObject:
    if isinstance(value, frozenset):
        return {"frozenset": sorted(value, key=_stable_repr)}
    return next(
        {kind.__name__: write(value)} for kind, (write, _) in _TAGGED.items() if isinstance(value, kind)
    )


def loads(data: bytes) -> list[Any]:
    """The inverse of `dumps`."""
    try:
        return [x if type(x) in _JSON_SCALARS else _untag(x, 0) for x in json.loads(data)]
    except (ValueError, TypeError, KeyError, ArithmeticError, AttributeError, RecursionError) as error:
        raise InputError(f"the saved labels are damaged: {error}") from error


def _untag(value: object, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise _too_deep()
    if isinstance(value, list):
        return tuple([x if type(x) in _JSON_SCALARS else _untag(x, depth + 1) for x in value])
    if isinstance(value, Mapping):
        ((tag, content),) = value.items()
        return frozenset(_untag(content, depth)) if tag == "frozenset" else _READERS[tag](content)
    return value


def jsonable(value: object) -> Any:
    """Infinities and NaN become None, as JSON has none; an object that is not data becomes its name."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
