"""From columns of labels to `Labels` and an integer code for each cell. An empty cell has the code -1."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from qrover.core.arrays import Array, Indices
from qrover.core.concurrency import refuse_if_forked
from qrover.core.labels import Label, Labels
from qrover.core.serialization import MAX_NESTING, MAX_PARTS, check_size, json_label

Coded = tuple[Labels, list[Indices]]  # the labels that some columns share, and each column's codes
SAMPLE_ROWS = 10_000
COMPILED_FROM = 2_000_000  # cells; Polars factorises fewer in less time than Numba takes to load
# Pasted text holds unusual spaces and invisible characters. A label with them equals one that looks the same.
LOOKALIKES = dict.fromkeys("\u00a0\u2009\u202f\u3000", " ") | dict.fromkeys("\u00ad\u200b\u2060\ufeff", "")
_CELL = pl.col("cell")

EXACT_BELOW = 2**53  # the integers that a float holds
# A long id that was held as a float has lost its last digits. This is how pandas and Excel then write it.
_ROUNDED_ID = r"^-?(?:(?:\d{17,}|9\d{15})\.0|\d[.,]\d{4,}(?:E\+1[1-9]|[eE]\+(?:1[6-9]|2\d)))$"


def apply(column: pl.Series, expression: pl.Expr) -> pl.Series:
    """Evaluate an expression of `pl.col("cell")` lazily, as only then does one column use all the cores."""
    return column.to_frame("cell").lazy().select(expression).collect().to_series()


def as_array(column: pl.Series) -> Array:
    """A writable copy. NumPy's memory is several times quicker to fill than that of Polars."""
    return np.concatenate([chunk.to_numpy() for chunk in column.get_chunks()])


def factorize(cells: pl.Series) -> tuple[pl.Series, Indices]:
    """The distinct cells in order of appearance, and each cell's index among them; -1 for null."""
    refuse_if_forked("polars")
    if cells.has_nulls():
        distinct, filled = factorize(cells.drop_nulls())
        codes: Indices = np.full(len(cells), -1, np.int32)
        codes[cells.is_not_null().to_numpy()] = filled
        return distinct, codes
    if len(cells) >= COMPILED_FROM:
        from qrover.tables import hashing

        return hashing.factorize(cells)
    distinct = cells.unique(maintain_order=True)
    return distinct, _codes_in(cells, distinct)


def _codes_in(cells: pl.Series, distinct: pl.Series) -> Indices:
    codes = pl.Series(np.arange(len(distinct), dtype=np.int32))
    return as_array(cells.replace_strict(distinct, codes, default=-1, return_dtype=pl.Int32))


def distinct_text(columns: Sequence[pl.Series]) -> tuple[pl.Series, list[Indices]]:
    """`factorize` for several columns of text that share one set of codes."""
    cells, repeats = zip(*map(_run_length_encode, columns), strict=True)
    distinct, codes = factorize(pl.concat(cells, rechunk=False))
    parts = np.split(codes, np.cumsum([len(each) for each in cells[:-1]], dtype=int))
    return distinct, [part if n is None else part.repeat(n) for part, n in zip(parts, repeats, strict=True)]


def _run_length_encode(column: pl.Series) -> tuple[pl.Series, Indices | None]:
    """One cell of each run and the runs' lengths; or the column and None, where runs are short."""
    if len(column) < SAMPLE_ROWS or len(column.head(SAMPLE_ROWS).rle()) > SAMPLE_ROWS // 4:
        return column, None
    runs = column.rle().struct
    return runs.field("value"), runs.field("len").to_numpy().astype(np.int64)


def parse(column: pl.Series, expression: pl.Expr) -> pl.Series:
    """`apply` for an elementwise expression, which is evaluated once for each run of equal cells."""
    cells, repeats = _run_length_encode(column)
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
    """Numbers as Int64 where they are whole and otherwise as Float64, and categories as text."""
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
    return labels, [_codes_in(column, values) for column in columns]


def ranks(arrays: Sequence[Indices]) -> tuple[Indices, list[Indices]]:
    """The distinct integers in rising order, and each item's index among them."""
    low, high = min(int(a.min()) for a in arrays), max(int(a.max()) for a in arrays)
    if high - low > 4 * sum(map(len, arrays)):
        values, codes = factorize(pl.Series(np.concatenate(arrays)))
        distinct, rank = np.unique(values.to_numpy(), return_inverse=True)
        return distinct, np.split(
            rank.astype(np.int32)[codes], np.cumsum([len(a) for a in arrays[:-1]], dtype=int)
        )
    offsets, seen = [a - low if low else a for a in arrays], np.zeros(high - low + 1, bool)
    for offset in offsets:
        if not seen.all():
            seen[offset] = True
    if seen.all():
        return np.arange(len(seen)) + low, [offset.astype(np.int32) for offset in offsets]
    rank_of = np.cumsum(seen, dtype=np.int32) - 1
    return np.flatnonzero(seen) + low, [rank_of[offset] for offset in offsets]


def _encode_text(columns: Sequence[pl.Series], text: bool) -> Coded:
    """Only the distinct texts are tidied, so untidy cells cost no more than tidy ones."""
    typed, codes = distinct_text(columns)
    tidy = (
        typed.str.strip_chars(" \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff")
        .str.normalize("NFC")
        .replace("", None)
    )
    if tidy.str.contains(f"[{''.join(LOOKALIKES)}]").any():
        plain = tidy.str.replace_many(LOOKALIKES)
        tidy = plain.zip_with(plain.is_in(tidy.implode()), tidy)
    if text and _are_integers(tidy):
        labels, (merged,) = _encode_sorted([_plain_integers(tidy.str.strip_suffix(".0"))])
    elif tidy.equals(typed):
        return Labels(typed.to_list()), codes
    else:
        distinct, (merged,) = distinct_text([tidy])
        labels = Labels(distinct.to_list())
    merged = np.append(merged, np.int32(-1))
    return labels, [merged[each] for each in codes]


def fuzzy_key(labels: pl.Series) -> pl.Series:
    """A key that labels share if they differ only in letter case, a doubled space or a final full stop.

    It is null for a short code, in which such a difference may be meant.
    """
    key = labels.str.normalize("NFKC").str.replace_all(r"(\p{Ll}{3})\s+", "$1 ").str.to_lowercase()
    key = key.str.strip_chars_end(".")
    return key.set(~key.str.contains(r"\pL{3}"), None)


def _are_integers(texts: pl.Series) -> bool:
    """3.0 counts as 3, since exports write whole numbers so once a column has an empty cell."""
    return _plain_integers(texts.str.strip_suffix(".0")).null_count() == texts.null_count() < len(texts)


def _encode_objects(columns: Sequence[pl.Series]) -> Coded:
    code_by_label: dict[Label, int] = {}

    def code_of(cell: Label) -> int:
        if isinstance(cell, list | set | np.ndarray | np.generic):
            cell = json_label(cell)
        cell = (cell.strip() or None) if isinstance(cell, str) else cell
        check_size(cell)
        return -1 if cell is None or cell != cell else code_by_label.setdefault(cell, len(code_by_label))

    cells = _mappings_as_lists([cell for column in columns for cell in column.to_list()])
    flat = np.fromiter(map(code_of, cells), np.int32)
    return Labels(code_by_label), np.split(
        flat, np.cumsum([len(column) for column in columns[:-1]], dtype=int)
    )


def _mappings_as_lists(cells: list[Label], depth: int = 0) -> list[Label]:
    """Each mapping as a list, with an item for every key that any of them has, in order of appearance."""
    kinds = set(map(type, cells))
    if depth > MAX_NESTING:  # `json_label` refuses it later
        return cells
    if any(issubclass(kind, list | tuple) for kind in kinds):
        rows = [i for i, cell in enumerate(cells) if isinstance(cell, list | tuple)]
        inner = [part for i in rows for part in cells[i]]
        if (
            len(inner) <= MAX_PARTS * len(rows)
            and (changed := _mappings_as_lists(inner, depth + 1)) is not inner
        ):
            parts, cells = iter(changed), list(cells)
            for i in rows:
                cells[i] = list(itertools.islice(parts, len(cells[i])))
    if any(issubclass(kind, Mapping) for kind in kinds):
        rows, cells = [i for i, cell in enumerate(cells) if isinstance(cell, Mapping)], list(cells)
        keys = dict.fromkeys(key for i in rows for key in cells[i])
        check_size(tuple(keys))
        values = [_mappings_as_lists([cells[i].get(key) for i in rows], depth + 1) for key in keys]
        for i, *row in zip(rows, *values, strict=True):
            cells[i] = row
    return cells


def combine(names: Sequence[str], parts: Sequence[Coded]) -> Coded:
    """Tuples from several coded columns, in the order of the first column, then the second, and so on."""
    groups = range(len(parts[0][1]))
    keys: list[Array] = [np.zeros(len(parts[0][1][g]), np.int64) for g in groups]
    span = 1
    for labels, part_codes in parts:
        if span * (len(labels) + 1) >= 2**62:
            distinct, keys = ranks(keys)
            span, keys = len(distinct), [key.astype(np.int64) for key in keys]
        span *= len(labels) + 1
        for key, code in zip(keys, part_codes, strict=True):
            key *= len(labels) + 1
            key += code + 1
    distinct, codes = ranks(keys)
    table = np.empty((len(distinct), len(parts)), np.int32)
    for g in groups:
        example = np.full(len(distinct), -1)
        example[codes[g]] = np.arange(len(codes[g]))
        seen = example >= 0
        table[seen] = np.stack([part_codes[g][example[seen]] for _, part_codes in parts], axis=1)
    if not (complete := (table >= 0).all(axis=1)).all():
        renumbered = np.where(complete, np.cumsum(complete) - 1, -1).astype(np.int32)
        table, codes = table[complete], [renumbered[each] for each in codes]
    return Labels.of_columns(
        {name: labels for name, (labels, _) in zip(names, parts, strict=True)}, table
    ), codes


def has_long_integers(column: pl.Series) -> bool:
    return column.dtype.is_integer() and bool((column.cast(pl.Float64).abs() >= EXACT_BELOW).any())


def first_rounded(column: pl.Series) -> int | None:
    """The first cell that may have lost digits: in text, or in a column of floats that are all whole."""
    if column.dtype == pl.String:
        # Ids have much the same length in every row, so a sample tells. A full search would slow all tables.
        if not column.gather_every(1 + len(column) // SAMPLE_ROWS).str.contains(_ROUNDED_ID).any():
            return None
        rounded = column.str.contains(_ROUNDED_ID)
    elif column.dtype.is_float():
        rounded = column.is_finite() & (
            column.abs() >= (2**24 if column.dtype == pl.Float32 else EXACT_BELOW)
        )
        if not (rounded.any() and (column == column.floor()).all()):
            return None
    else:
        return None
    return next(iter(rounded.arg_true()), None)


def restore_rounded_ids(columns: Sequence[pl.Series]) -> list[pl.Series]:
    """Rounded ids as integers again, where each is the float of just one id of the other columns."""
    exact = [column.cast(pl.Int128) for column in columns if column.dtype.is_integer()]
    rounded = [column.dtype.is_float() and first_rounded(column) is not None for column in columns]
    if not (exact and any(rounded)):
        return list(columns)
    ids = pl.concat(exact).unique().drop_nulls()
    return [_restore_column(x, ids) if wanted else x for x, wanted in zip(columns, rounded, strict=True)]


def _restore_column(column: pl.Series, ids: pl.Series) -> pl.Series:
    floats, column = ids.cast(column.dtype), column.fill_nan(None)
    alone = floats.is_unique()
    found = column.replace_strict(
        floats.filter(alone), ids.filter(alone), default=None, return_dtype=pl.Int128
    )
    return (
        column
        if first_rounded(column.filter(found.is_null())) is not None
        else found.fill_null(column.cast(pl.Int128, strict=False))
    )
