"""From data frames to Polars columns, and from a column of lists, arrays or objects to one for each leaf."""

import ast
import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.serialization import MAX_NESTING
from qrover.tables.codes import EXACT_BELOW, apply, distinct_text

MAX_COLUMNS = 16_384

Locate = Callable[[int], str]  # gives the start of an error about a row, such as "log.csv, line 3: "

_QUOTED = r"""'[^']*'|"[^"]*\""""
_ITEM = rf"(?i){_QUOTED}|[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)|true|false|none|null"
_NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"
_NUMPY_ARRAY = r"(?s)^array\((\[.*\])(?:,\s*(?:dtype=\w+|shape=\([\d, ]*\)))*\)$"
_CELL = pl.col("cell")

_DTYPES: dict[type, type[pl.DataType]] = {
    str: pl.String,
    bool: pl.Boolean,
    **dict.fromkeys([int, np.int32, np.int64], pl.Int64),
    **dict.fromkeys([float, np.float32, np.float64], pl.Float64),
}


def read_frame(frame: Any) -> tuple[list[str], pl.DataFrame]:
    """The names and cells of a Polars or pandas frame, or of a mapping of columns."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
        return frame.columns, frame
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        named = [name for name in frame.index.names if name is not None and name not in frame.columns]
        frame = frame.reset_index(named) if named else frame
    elif not isinstance(frame, Mapping):
        raise InputError(f"a table is a path, or a Polars or pandas frame, not a {type(frame).__name__}.")
    pairs = list(frame.items())
    for name, values in pairs:
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(
                f"{name!r} holds one value, not a column. Make a list of rows into a frame first, as with "
                "polars.DataFrame(rows)."
            )
    columns = [as_series(values).alias(str(i)) for i, (_, values) in enumerate(pairs)]
    if len(lengths := set(map(len, columns))) > 1:
        raise InputError(f"the columns of the table have different lengths: {sorted(lengths)}.")
    return [str(name) for name, _ in pairs], pl.DataFrame(columns)


def as_series(values: Any) -> pl.Series:
    """A column that may hold anything. pandas is converted without pyarrow, which it does not require."""
    if hasattr(values, "isna"):
        array = values.to_numpy()  # beside a blank, integers become floats here
        converted = array.dtype.kind == "f" and values.dtype.kind != "f"
        if array.dtype.kind in "biufMm" and not (converted and _has_inexact(array)):
            return pl.Series(array)
        values = values.astype(object).where(values.notna(), None).tolist()
    if isinstance(values, np.ndarray) and values.ndim > 1 and values.dtype.kind not in "biuf":
        values = values.tolist()
    if isinstance(values, pl.Series) or getattr(values, "dtype", object) != object:  # noqa: E721
        return pl.Series(values)
    values = list(values)
    kinds = {_DTYPES.get(kind) for kind in set(map(type, values)) - {type(None)}}
    with contextlib.suppress(TypeError, OverflowError):  # an integer beyond 64 bits
        if kinds == {pl.Int64, pl.Float64}:
            if not _has_inexact((floats := pl.Series(values, dtype=pl.Float64)).to_numpy()):
                return floats
            if floats.is_nan().any():  # it may be only the blanks that are floats
                return as_series([x if x == x else None for x in values])
        if len(kinds) == 1 and (dtype := kinds.pop()):
            return pl.Series(values, dtype=dtype)
    return pl.Series(values, dtype=pl.Object)


def _has_inexact(floats: Floats) -> bool:
    return bool((abs(floats) >= EXACT_BELOW).any())


def leaves(name: str, column: pl.Series, place: Locate) -> dict[str, pl.Series]:
    """A column for each leaf. Keys are sorted, so the leaves of two columns of one shape correspond."""
    found: dict[str, pl.Series] = {}
    waiting = [(name, column, 0)]
    while waiting:
        path, cells, depth = waiting.pop()
        if depth > MAX_NESTING:
            raise InputError(f"{place(0)}{name} is nested over {MAX_NESTING} deep. Flatten it.")
        parts = (
            _text_parts(path, cells, place)
            if cells.dtype == pl.String and not depth
            else _parts(path, cells, place)
        )
        below = []
        for suffix, part in parts:
            below.append((path + suffix, part, depth + 1))
            if len(found) + len(waiting) + len(below) > MAX_COLUMNS:
                raise InputError(f"{place(0)}{name} has over {MAX_COLUMNS:,} parts. Keep those that matter.")
        if not below and found.setdefault(path, cells) is not cells:
            raise InputError(f"{place(0)}{name} has two parts named {path!r}. Rename one.")
        waiting += reversed(below)
    return found


def _parts(name: str, cells: pl.Series, place: Locate) -> Iterator[tuple[str, pl.Series]]:
    if isinstance(cells.dtype, pl.Struct):
        yield from ((f".{key}", cells.struct.field(key)) for key in sorted(cells.struct.fields))
    elif isinstance(cells.dtype, pl.Array):
        yield from ((f"[{i}]", cells.arr.get(i)) for i in range(cells.dtype.size))
    elif isinstance(cells.dtype, pl.List):
        for i in range(_common_length(name, cells.list.len().fill_null(0).to_numpy(), place)):
            yield f"[{i}]", cells.list.get(i, null_on_oob=True)
    elif cells.dtype == pl.Object:
        yield from _object_parts(name, cells.to_list(), place)


def _common_length(name: str, lengths: Indices, place: Locate) -> int:
    """The length that all the cells have, the empty ones aside."""
    length = int(lengths[(lengths > 0).argmax()])
    if (wrong := (lengths > 0) & (lengths != length)).any():
        row = int(wrong.argmax())
        raise InputError(
            f"{place(row)}{name} has {lengths[row]} parts, but {length} in the rows above. "
            "Give every row the same number."
        )
    return length


def _object_parts(name: str, cells: list[Any], place: Locate) -> Iterator[tuple[str, pl.Series]]:
    kinds = set(map(type, cells))
    if (
        kinds == {np.ndarray}
        and len({(x.shape, x.dtype) for x in cells}) == 1
        and cells[0].dtype.kind in "biuf"
    ):
        yield from _parts(name, as_series(np.array(cells)), place)
        return
    keyed = any(issubclass(kind, Mapping) for kind in kinds)
    if not (keyed or any(issubclass(kind, list | tuple | np.ndarray) for kind in kinds)):
        return
    containers: list[Any] = []
    for row, cell in enumerate(cells):
        cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
        if isinstance(cell, Mapping if keyed else list | tuple):
            containers.append(cell)
        elif cell is None or cell != cell or cell == "":
            containers.append({} if keyed else ())
        else:
            raise InputError(
                f"{place(row)}{name} is not {'an object' if keyed else 'a list'}, as it is in other rows. "
                "Give every row the same shape."
            )
    if keyed:
        for key in sorted(set().union(*containers), key=str):
            yield f".{key}", as_series([container.get(key) for container in containers])
    else:
        for i in range(_common_length(name, np.fromiter(map(len, containers), int), place)):
            yield f"[{i}]", as_series([container[i] if container else None for container in containers])


def _text_parts(name: str, cells: pl.Series, place: Locate) -> Iterator[tuple[str, pl.Series]]:
    """Lists as JSON, Python or NumPy writes them. Anything else in brackets, such as `[low]`, is a label."""
    head = cells.drop_nulls().head(100)
    if head.str.contains(r"^\s*\{").any():
        yield from _object_parts(name, _parse_objects(cells), place)
    if not head.str.contains(r"^\s*(?:\[|array\(\[|$)").all():
        return
    text = _CELL.str.strip_chars().str.replace(_NUMPY_ARRAY, "$1").str.replace_all(_NUMPY_SCALAR, "$1")
    cells = apply(cells, text.replace(["", "[]"], None))
    shapes = apply(cells, _CELL.str.replace_all(_ITEM, "0").str.replace_all(r"\s*([\[\],])\s*", "$1"))
    positions = {shape: _item_positions(shape) for shape in shapes.drop_nulls().unique(maintain_order=True)}
    if not positions or None in positions.values():
        if (cut := shapes.str.contains(r"^\[[\[\]0,\s]*\.\.\.[\[\]0,.\s]*\]$")).any():
            raise InputError(
                f"{place(cut.arg_true()[0])}{name} was cut short with '...' when it was written. Save the "
                "table as Parquet."
            )
        return
    first = next(iter(positions.values()))
    if (wrong := shapes.is_in([shape for shape, each in positions.items() if each != first])).any():
        row = wrong.arg_true()[0]
        _common_length(name, shapes.str.count_matches("0").fill_null(0).head(row + 1).to_numpy(), place)
        raise InputError(
            f"{place(row)}{name} is not nested as in the rows above. Give every row the same shape."
        )
    items = apply(cells, _CELL.str.extract_all(_ITEM))
    for i, suffix in enumerate(first or ()):
        yield suffix, _typed_items(items.list.get(i, null_on_oob=True))


def _parse_objects(cells: pl.Series) -> list[Any]:
    """The objects that the cells spell in JSON or in Python, or none unless all do."""
    distinct, (places,) = distinct_text([cells.str.strip_chars().replace("", None)])
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            objects = list(map(read, distinct))
            if all(isinstance(each, dict) for each in objects):
                return [None if at < 0 else objects[at] for at in places.tolist()]
    return []


def _item_positions(shape: str) -> Sequence[str] | None:
    """The position of each item in a shape such as `[[0,0],[0,0]]`; None if it is not that of one list."""
    if not shape.startswith("[") or "00" in shape or ("," in shape and "0 0" in shape):
        return None  # with both commas and spaces, the commas may be decimal marks
    positions, path = [], list[int]()
    for at, mark in enumerate(shape):
        if (at and not path) or not (mark in "[]0," or mark.isspace()) or len(path) > MAX_NESTING:
            return None
        if mark in "[0" and path:
            path[-1] += 1
        if mark == "[":
            path.append(-1)
        elif mark == "]":
            path.pop()
        elif mark == "0":
            positions.append("".join(f"[{i}]" for i in path))
    return None if path else positions


def _typed_items(items: pl.Series) -> pl.Series:
    """Text as integers, floats or flags. In a list the decimal mark is a point, whatever the file's is."""
    items = items.set(items.is_in(["None", "null"]).fill_null(False), None)
    for kind in (pl.Int64, pl.Float64):
        if (read := items.cast(kind, strict=False)).null_count() == items.null_count():
            return read
    if items.str.contains("(?i)^(?:true|false)$").all():
        return items.str.contains("(?i)^t")
    return items.str.replace(r"""(?s)^['"](.*)['"]$""", "$1")
