"""From a Polars or pandas frame, or a mapping of columns, to Polars columns."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.tables.rounding import EXACT_BELOW

_DTYPES: dict[type, type[pl.DataType]] = {
    str: pl.String,
    bool: pl.Boolean,
    **dict.fromkeys([int, np.int32, np.int64], pl.Int64),
    **dict.fromkeys([float, np.float32, np.float64], pl.Float64),
}


def read_frame(frame: Any) -> tuple[list[str], pl.DataFrame]:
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
        if array.dtype.kind in "biufMm" and not (converted and _any_long(array)):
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
            if not _any_long((floats := pl.Series(values, dtype=pl.Float64)).to_numpy()):
                return floats
            if floats.is_nan().any():  # it may be only the blanks that are floats
                return as_series([x if x == x else None for x in values])
        if len(kinds) == 1 and (dtype := kinds.pop()):
            return pl.Series(values, dtype=dtype)
    return pl.Series(values, dtype=pl.Object)


def _any_long(floats: Floats) -> bool:
    return bool((abs(floats) >= EXACT_BELOW).any())
