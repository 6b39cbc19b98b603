"""From columns of labels to `Labels` and a code for each cell. An empty cell has the code -1."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from qrover.core.arrays import Array, Indices
from qrover.core.concurrency import refuse_if_forked
from qrover.core.labels import Labels
from qrover.core.serialization import MAX_NESTING, MAX_PARTS, check_size, json_label
from qrover.tables.rounding import EXACT_BELOW, has_long_integers

Coded = tuple[Labels, list[Indices]]
SAMPLE_ROWS = 10_000
COMPILED_FROM = 2_000_000  # cells; Polars numbers fewer in less time than Numba takes to load
# Pasted text has these inside. A label that has them is the same as one that merely looks like it.
LOOKALIKES = dict.fromkeys("\u00a0\u2009\u202f\u3000", " ") | dict.fromkeys("\u00ad\u200b\u2060\ufeff", "")
_CELL = pl.col("cell")


def apply(column: pl.Series, expression: pl.Expr) -> pl.Series:
    """An expression of `pl.col("cell")`. The lazy engine uses all cores on one column; the eager does not."""
    return column.to_frame("cell").lazy().select(expression).collect().to_series()


def as_array(column: pl.Series) -> Array:
    """A writable copy. NumPy's memory is several times quicker to fill than that of Polars."""
    return np.concatenate([chunk.to_numpy() for chunk in column.get_chunks()])


def factorize(cells: pl.Series) -> tuple[pl.Series, Indices]:
    """The different cells in order of appearance, and each cell's place among them; -1 for null."""
    refuse_if_forked("polars")
    if cells.has_nulls():
        distinct, filled = factorize(cells.drop_nulls())
        places: Indices = np.full(len(cells), -1, np.int32)
        places[cells.is_not_null().to_numpy()] = filled
        return distinct, places
    if len(cells) >= COMPILED_FROM:
        from qrover.tables import hashing

        return hashing.factorize(cells)
    distinct = cells.unique(maintain_order=True)
    return distinct, _places(cells, distinct)


def _places(cells: pl.Series, distinct: pl.Series) -> Indices:
    places = pl.Series(np.arange(len(distinct), dtype=np.int32))
    return as_array(cells.replace_strict(distinct, places, default=-1, return_dtype=pl.Int32))


def distinct_text(columns: Sequence[pl.Series]) -> tuple[pl.Series, list[Indices]]:
    """The different texts in order of appearance, and each cell's place among them."""
    cells, repeats = zip(*map(_runs, columns), strict=True)
    distinct, places = factorize(pl.concat(cells, rechunk=False))
    parts = np.split(places, np.cumsum([len(each) for each in cells[:-1]], dtype=int))
    return distinct, [part if n is None else part.repeat(n) for part, n in zip(parts, repeats, strict=True)]


def _runs(column: pl.Series) -> tuple[pl.Series, Indices | None]:
    """A sorted table repeats each cell many times over: then one of each run, and the runs' lengths."""
    if len(column) < SAMPLE_ROWS or len(column.head(SAMPLE_ROWS).rle()) > SAMPLE_ROWS // 4:
        return column, None
    runs = column.rle().struct
    return runs.field("value"), runs.field("len").to_numpy().astype(np.int64)


def parse(column: pl.Series, expression: pl.Expr) -> pl.Series:
    """`apply`, for an expression that reads each cell on its own."""
    cells, repeats = _runs(column)
    parsed = apply(cells, expression)
    if repeats is None:
        return parsed
    return apply(column, expression) if parsed.has_nulls() else pl.Series(parsed.to_numpy().repeat(repeats))


def encode(columns: Sequence[pl.Series], text: bool) -> Coded:
    """Labels shared by some columns: numbers and dates in rising order, the rest in order of appearance.

    With `text`, the source has no types of its own, and columns of plain integers are taken as integers.
    """
    columns = [simplified(column) for column in columns]
    if need_objects(columns):
        return _encode_objects(columns)
    if text and all(_begins_with_integers(column) for column in columns):
        integers = [_plain_integers(column) for column in columns]
        if all(a.null_count() == b.null_count() for a, b in zip(integers, columns, strict=True)):
            columns = integers
    kinds = {column.dtype for column in columns if column.null_count() < len(column)}
    if kinds == {pl.Int64, pl.Float64}:
        kinds = {pl.Float64()}
    if len(kinds) != 1 or kinds == {pl.String}:
        return _encode_text([column.cast(pl.String) for column in columns], text)
    return _encode_sorted([column.cast(*kinds) for column in columns])


def need_objects(columns: Sequence[pl.Series]) -> bool:
    """Whether no one plain type holds all their cells exactly."""
    fractions = any(column.dtype.is_float() for column in columns)
    return any(
        x.dtype == pl.Object or x.dtype.is_nested() or (fractions and has_long_integers(x)) for x in columns
    )


def simplified(column: pl.Series) -> pl.Series:
    if column.dtype.is_float():  # spreadsheets, and pandas where a cell is empty, hold 3 as 3.0
        column = column.cast(pl.Float64).fill_nan(None)
        return (
            column.cast(pl.Int64)
            if ((column == column.floor()) & (column.abs() < EXACT_BELOW)).all()
            else column
        )
    if column.dtype.is_integer():
        narrow = column.cast(pl.Int64, strict=False)
        return narrow if narrow.null_count() == column.null_count() else column.cast(pl.String)
    return column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column


def _begins_with_integers(column: pl.Series) -> bool:
    head = column.head(100)
    return column.dtype in (pl.String, pl.Int64) and _plain_integers(head).null_count() == head.null_count()


def _plain_integers(column: pl.Series) -> pl.Series:
    """Null unless the integer is spelled as Python would spell it: `007` and `+1` are names."""
    if column.dtype != pl.String:
        return column
    unpadded = (_CELL >= "1") | (_CELL == "0") | _CELL.is_between(pl.lit("-1"), pl.lit("-:"))
    return parse(column, pl.when(unpadded).then(_CELL.cast(pl.Int64, strict=False)))


def _encode_sorted(columns: Sequence[pl.Series]) -> Coded:
    if columns[0].dtype == pl.Int64 and not any(column.has_nulls() for column in columns):
        distinct, codes = ranks(list(map(as_array, columns)))
        return Labels(distinct), codes
    values = pl.concat([column.unique() for column in columns]).unique().drop_nulls().sort()
    labels = Labels(values.to_numpy() if values.dtype == pl.Int64 else values.to_list())
    return labels, [_places(column, values) for column in columns]


def ranks(arrays: Sequence[Indices]) -> tuple[Indices, list[Indices]]:
    """The different integers in rising order, and each item's place among them."""
    low, high = min(int(a.min()) for a in arrays), max(int(a.max()) for a in arrays)
    if high - low > 4 * sum(map(len, arrays)):
        values, places = factorize(pl.Series(np.concatenate(arrays)))
        distinct, rank = np.unique(values.to_numpy(), return_inverse=True)
        return distinct, np.split(
            rank.astype(np.int32)[places], np.cumsum([len(a) for a in arrays[:-1]], dtype=int)
        )
    offsets, seen = [a - low if low else a for a in arrays], np.zeros(high - low + 1, bool)
    for offset in offsets:
        if not seen.all():
            seen[offset] = True
    if seen.all():
        return np.arange(len(seen)) + low, [offset.astype(np.int32) for offset in offsets]
    place = np.cumsum(seen, dtype=np.int32) - 1
    return np.flatnonzero(seen) + low, [place[offset] for offset in offsets]


def _encode_text(columns: Sequence[pl.Series], text: bool) -> Coded:
    """Only the different texts are tidied, so untidy cells cost no more than tidy ones."""
    typed, codes = distinct_text(columns)
    tidy = (
        typed.str.strip_chars(" \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff")
        .str.normalize("NFC")
        .replace("", None)
    )
    if tidy.str.contains(f"[{''.join(LOOKALIKES)}]").any():
        seen = tidy.str.replace_many(LOOKALIKES)
        tidy = seen.zip_with(seen.is_in(tidy.implode()), tidy)
    if text and _are_integers(tidy):
        labels, (merged,) = _encode_sorted([_plain_integers(tidy.str.strip_suffix(".0"))])
    elif tidy.equals(typed):
        return Labels(typed.to_list()), codes
    else:
        distinct, (merged,) = distinct_text([tidy])
        labels = Labels(distinct.to_list())
    merged = np.append(merged, np.int32(-1))
    return labels, [merged[each] for each in codes]


def loosely(labels: pl.Series) -> pl.Series:
    """What a word has in common with its likely slips: of case, a doubled space or a final full stop.

    Null for a short code, in which those may mean something.
    """
    key = labels.str.normalize("NFKC").str.replace_all(r"(\p{Ll}{3})\s+", "$1 ").str.to_lowercase()
    key = key.str.strip_chars_end(".")
    return key.set(~key.str.contains(r"\pL{3}"), None)


def _are_integers(texts: pl.Series) -> bool:
    """3.0 counts as 3, since exports write whole numbers so once a column has an empty cell."""
    return _plain_integers(texts.str.strip_suffix(".0")).null_count() == texts.null_count() < len(texts)


def _encode_objects(columns: Sequence[pl.Series]) -> Coded:
    places: dict[Any, int] = {}

    def place(cell: Any) -> int:
        if isinstance(cell, list | set | np.ndarray | np.generic):
            cell = json_label(cell)
        cell = (cell.strip() or None) if isinstance(cell, str) else cell
        check_size(cell)
        return -1 if cell is None or cell != cell else places.setdefault(cell, len(places))

    cells = _without_keys([cell for column in columns for cell in column.to_list()])
    codes = np.fromiter(map(place, cells), np.int32)
    return Labels(places), np.split(codes, np.cumsum([len(column) for column in columns[:-1]], dtype=int))


def _without_keys(cells: list[Any], depth: int = 0) -> list[Any]:
    """Each object as a list with a place for every key that any of them has, in order of appearance."""
    kinds = set(map(type, cells))
    if depth > MAX_NESTING:  # `plain` refuses it
        return cells
    if any(issubclass(kind, list | tuple) for kind in kinds):
        rows = [i for i, cell in enumerate(cells) if isinstance(cell, list | tuple)]
        inner = [part for i in rows for part in cells[i]]
        if len(inner) <= MAX_PARTS * len(rows) and (changed := _without_keys(inner, depth + 1)) is not inner:
            parts, cells = iter(changed), list(cells)
            for i in rows:
                cells[i] = list(itertools.islice(parts, len(cells[i])))
    if any(issubclass(kind, Mapping) for kind in kinds):
        rows, cells = [i for i, cell in enumerate(cells) if isinstance(cell, Mapping)], list(cells)
        keys = dict.fromkeys(key for i in rows for key in cells[i])
        check_size(tuple(keys))
        values = [_without_keys([cells[i].get(key) for i in rows], depth + 1) for key in keys]
        for i, *row in zip(rows, *values, strict=True):
            cells[i] = row
    return cells


def combine(names: Sequence[str], parts: Sequence[Coded]) -> Coded:
    """Tuples from several coded columns, in the order of the first column, then the second, and so on."""
    groups = range(len(parts[0][1]))
    keys: list[Array] = [np.zeros(len(parts[0][1][g]), np.int64) for g in groups]
    span = 1
    for labels, codes in parts:
        if span * (len(labels) + 1) >= 2**62:
            distinct, keys = ranks(keys)
            span, keys = len(distinct), [key.astype(np.int64) for key in keys]
        span *= len(labels) + 1
        for key, code in zip(keys, codes, strict=True):
            key *= len(labels) + 1
            key += code + 1
    distinct, places = ranks(keys)
    table = np.empty((len(distinct), len(parts)), np.int32)
    for g in groups:
        example = np.full(len(distinct), -1)
        example[places[g]] = np.arange(len(places[g]))
        seen = example >= 0
        table[seen] = np.stack([codes[g][example[seen]] for _, codes in parts], axis=1)
    if not (whole := (table >= 0).all(axis=1)).all():
        renumbered = np.where(whole, np.cumsum(whole) - 1, -1).astype(np.int32)
        table, places = table[whole], [renumbered[each] for each in places]
    return Labels.of_columns(
        {name: labels for name, (labels, _) in zip(names, parts, strict=True)}, table
    ), places
