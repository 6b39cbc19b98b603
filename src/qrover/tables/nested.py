"""From a column of lists, arrays or objects to a plain column for each leaf."""

import ast
import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from qrover.core.errors import InputError
from qrover.core.serialization import MAX_NESTING
from qrover.tables.codes import apply, distinct_text
from qrover.tables.frames import as_series
from qrover.tables.header import MAX_COLUMNS

Place = Callable[[int], str]  # the start of an error about a row

_QUOTED = r"""'[^']*'|"[^"]*\""""
_ITEM = rf"(?i){_QUOTED}|[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)|true|false|none|null"
_NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"
_NUMPY_ARRAY = r"(?s)^array\((\[.*\])(?:,\s*(?:dtype=\w+|shape=\([\d, ]*\)))*\)$"
_CELL = pl.col("cell")


def leaves(name: str, column: pl.Series, place: Place) -> dict[str, pl.Series]:
    """Positions come in their order and keys in sorted order, so two columns of one shape correspond."""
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


def _parts(name: str, cells: pl.Series, place: Place) -> Iterator[tuple[str, pl.Series]]:
    if isinstance(cells.dtype, pl.Struct):
        yield from ((f".{key}", cells.struct.field(key)) for key in sorted(cells.struct.fields))
    elif isinstance(cells.dtype, pl.Array):
        yield from ((f"[{i}]", cells.arr.get(i)) for i in range(cells.dtype.size))
    elif isinstance(cells.dtype, pl.List):
        for i in range(_length(name, cells.list.len().fill_null(0).to_numpy(), place)):
            yield f"[{i}]", cells.list.get(i, null_on_oob=True)
    elif cells.dtype == pl.Object:
        yield from _object_parts(name, cells.to_list(), place)


def _length(name: str, lengths: Any, place: Place) -> int:
    """The one length of the cells that are not empty."""
    length = int(lengths[(lengths > 0).argmax()])
    if (wrong := (lengths > 0) & (lengths != length)).any():
        row = int(wrong.argmax())
        raise InputError(
            f"{place(row)}{name} has {lengths[row]} parts, but {length} in the rows above. "
            "Give every row the same number."
        )
    return length


def _object_parts(name: str, cells: list[Any], place: Place) -> Iterator[tuple[str, pl.Series]]:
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
    wholes: list[Any] = []
    for row, cell in enumerate(cells):
        cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
        if isinstance(cell, Mapping if keyed else list | tuple):
            wholes.append(cell)
        elif cell is None or cell != cell or cell == "":
            wholes.append({} if keyed else ())
        else:
            raise InputError(
                f"{place(row)}{name} is not {'an object' if keyed else 'a list'}, as it is in other rows. "
                "Give every row the same shape."
            )
    if keyed:
        for key in sorted(set().union(*wholes), key=str):
            yield f".{key}", as_series([whole.get(key) for whole in wholes])
    else:
        for i in range(_length(name, np.fromiter(map(len, wholes), int), place)):
            yield f"[{i}]", as_series([whole[i] if whole else None for whole in wholes])


def _text_parts(name: str, cells: pl.Series, place: Place) -> Iterator[tuple[str, pl.Series]]:
    """Lists as JSON, Python or NumPy writes them. Anything else in brackets, such as `[low]`, is a label."""
    head = cells.drop_nulls().head(100)
    if head.str.contains(r"^\s*\{").any():
        yield from _object_parts(name, _written_objects(cells), place)
    if not head.str.contains(r"^\s*(?:\[|array\(\[|$)").all():
        return
    text = _CELL.str.strip_chars().str.replace(_NUMPY_ARRAY, "$1").str.replace_all(_NUMPY_SCALAR, "$1")
    cells = apply(cells, text.replace(["", "[]"], None))
    shapes = apply(cells, _CELL.str.replace_all(_ITEM, "0").str.replace_all(r"\s*([\[\],])\s*", "$1"))
    outlines = {shape: _outline(shape) for shape in shapes.drop_nulls().unique(maintain_order=True)}
    if not outlines or None in outlines.values():
        if (cut := shapes.str.contains(r"^\[[\[\]0,\s]*\.\.\.[\[\]0,.\s]*\]$")).any():
            raise InputError(
                f"{place(cut.arg_true()[0])}{name} was cut short with '...' when it was written. Save the "
                "table as Parquet."
            )
        return
    first = next(iter(outlines.values()))
    if (wrong := shapes.is_in([shape for shape, each in outlines.items() if each != first])).any():
        row = wrong.arg_true()[0]
        _length(name, shapes.str.count_matches("0").fill_null(0).head(row + 1).to_numpy(), place)
        raise InputError(
            f"{place(row)}{name} is not nested as in the rows above. Give every row the same shape."
        )
    items = apply(cells, _CELL.str.extract_all(_ITEM))
    for i, suffix in enumerate(first or ()):
        yield suffix, _typed(items.list.get(i, null_on_oob=True))


def _written_objects(cells: pl.Series) -> list[Any]:
    """The objects that the cells spell in JSON or in Python, or none unless all do."""
    distinct, (places,) = distinct_text([cells.str.strip_chars().replace("", None)])
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            objects = list(map(read, distinct))
            if all(isinstance(each, dict) for each in objects):
                return [None if at < 0 else objects[at] for at in places.tolist()]
    return []


def _outline(shape: str) -> Sequence[str] | None:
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


def _typed(items: pl.Series) -> pl.Series:
    """In a list the decimal mark is always a point, whatever the file's own is."""
    items = items.set(items.is_in(["None", "null"]).fill_null(False), None)
    for kind in (pl.Int64, pl.Float64):
        if (read := items.cast(kind, strict=False)).null_count() == items.null_count():
            return read
    if items.str.contains("(?i)^(?:true|false)$").all():
        return items.str.contains("(?i)^t")
    return items.str.replace(r"""(?s)^['"](.*)['"]$""", "$1")
