"""The decisions of a live bandit: each one's context, arm, reward and probability."""

import itertools
import math
from collections.abc import Mapping
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import is_blank, short_repr
from qrover.core.serialization import as_text
from qrover.policies.packing import pack_json, unpack_json

if TYPE_CHECKING:
    import polars as pl

MOST_COLUMNS = 2_000
MOST_FLAGS = 200  # the commonest labels have an input each
FEWEST_FOR_A_FLAG = 3  # rows; a rarer label, such as an id, can teach nothing
DECISION = np.dtype([("arm", "i4"), ("reward", "f8"), ("probability", "f8"), ("own", "?")])

Cells = dict[str, float | str]  # by column, without the blanks


def cells_of(context: Any) -> Cells:
    """From a mapping, a row of a frame, a sequence or one value. Text that spells a number is that number."""
    if hasattr(context, "columns"):
        if len(context) != 1:
            raise InputError(f"A context is one row, not {len(context):,}. Choose for each in turn.")
        context = {name: context[name].to_list()[0] for name in context.columns}
    if hasattr(context, "keys") or hasattr(context, "_asdict"):
        items = (context._asdict() if isinstance(context, tuple) else context).items()  # type: ignore[attr-defined]
    elif isinstance(context, list | tuple) or np.ndim(context):
        values = context if isinstance(context, list | tuple) else np.ravel(context).tolist()
        items = zip(map("x{}".format, itertools.count()), values, strict=False)
    else:
        items = [("context", context)]
    cells: Cells = {}
    for name, value in items:
        if (cell := value if type(value) is float and value - value == 0 else _cell(name, value)) is not None:
            cells[str(name)] = cell
    return cells


def _cell(name: object, value: Any) -> float | str | None:
    if isinstance(value, str):
        text = value.strip()
        spells_number = text.lstrip("-").replace(".", "", 1).isdecimal() and len(text) < 20
        return (
            float(text)
            if spells_number and not (text[0] == "0" and text[1:2].isdigit()) and "--" not in text
            else text or None
        )
    if type(value) is int and abs(value) < 2**63:
        return float(value)
    if is_blank(value) or value != value:  # pandas' missing time equals nothing
        return None
    if isinstance(value, Number | np.bool_) and not isinstance(value, complex):
        if abs(number := float(value)) < 1e100:  # type: ignore[arg-type]
            return number
    elif not isinstance(value, Mapping | list | set | np.ndarray):
        return as_text(value)
    raise InputError(
        f"In the context, {name} is {short_repr(value)}. Give a finite number, a label or None, and a key of "
        "its own to each part of a list."
    )


class Decisions:
    """A cell is a number, or the code of a label, or neither. Arrays have room for more rows than `count`."""

    def __init__(self) -> None:
        self.columns: dict[str, int] = {}
        self.labels: dict[tuple[int, str], int] = {}  # the code of each column's labels
        self.count, self._rows = 0, np.empty(0, DECISION)
        self._numbers, self._codes = np.empty((0, 0)), np.empty((0, 0), np.int32)

    @property
    def rows(self) -> Array:
        return self._rows[: self.count]

    def cells(self, rows: slice | Indices = slice(None)) -> tuple[Floats, Indices]:
        return self._numbers[: self.count][rows], self._codes[: self.count][rows]

    def encode(self, cells: Cells) -> tuple[Floats, Indices]:
        """One row. A column or a label that no decision has had is left out."""
        numbers, codes = [math.nan] * len(self.columns), [-1] * len(self.columns)
        for name, cell in cells.items():
            if (column := self.columns.get(name)) is None:
                continue
            if isinstance(cell, str):
                codes[column] = self.labels.get((column, cell), len(self.labels))
            else:
                numbers[column] = cell
        return np.array([numbers]), np.array([codes], np.int32)

    def add(self, cells: Cells, arm: int, reward: float, probability: float, own: bool = True) -> None:
        """`own` decisions were made by the bandit, and not taken from a past log."""
        if not cells.keys() <= self.columns.keys():
            if len(cells.keys() | self.columns.keys()) > MOST_COLUMNS:
                raise InputError(
                    f"Contexts have over {MOST_COLUMNS:,} different keys. Is a value used as a key?"
                )
            for name in cells:
                self.columns.setdefault(name, len(self.columns))
        for name, cell in cells.items():
            if isinstance(cell, str):
                self.labels.setdefault((self.columns[name], cell), len(self.labels))
        if self.count == len(self._rows) or len(self.columns) > self._numbers.shape[1]:
            more = (0, 2 * self.count + 16 - len(self._rows)) if self.count == len(self._rows) else (0, 0)
            room = more, (0, len(self.columns) - self._numbers.shape[1])
            self._rows = np.append(self._rows, np.zeros(more[1], DECISION))
            self._numbers = np.pad(self._numbers, room, constant_values=np.nan)
            self._codes = np.pad(self._codes, room, constant_values=-1)
        self._rows[self.count] = arm, reward, probability, own
        if cells:
            self._numbers[self.count], self._codes[self.count] = self.encode(cells)
        self.count += 1

    def context_columns(self, rows: Indices) -> dict[str, "pl.Series"]:
        """A column that has any label is all text."""
        import polars as pl

        texts, found = pl.Series([text for _, text in self.labels] + [None], dtype=pl.String), {}
        for name, numbers, codes in zip(self.columns, *(x.T for x in self.cells(rows)), strict=True):
            column, known = pl.Series(numbers, nan_to_null=True), numbers[~np.isnan(numbers)]
            column = (
                column.cast(pl.Int64)
                if (known == known.round()).all() and (abs(known) < 2**53).all()
                else column
            )
            found[name] = (
                texts.gather(codes).fill_null(column.cast(pl.String)) if codes.max() >= 0 else column
            )
        return found

    def to_arrays(self) -> Arrays:
        names = pack_json({"columns": list(self.columns), "labels": list(self.labels)})
        cells = dict(zip(("numbers", "codes"), (x.copy() for x in self.cells()), strict=True))
        return {name: self.rows[name].copy() for name in DECISION.names or ()} | cells | {"names": names}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        decisions, names = cls(), unpack_json(arrays["names"])
        decisions.columns = {name: column for column, name in enumerate(names["columns"])}
        decisions.labels = {(column, text): code for code, (column, text) in enumerate(names["labels"])}
        decisions.count, decisions._rows = len(arrays["arm"]), np.zeros(len(arrays["arm"]), DECISION)
        for name in DECISION.names or ():
            decisions._rows[name] = arrays[name]
        decisions._numbers, decisions._codes = arrays["numbers"], arrays["codes"]
        return decisions


class ContextEncoding(NamedTuple):
    """From cells to inputs: each number through arcsinh, and flags for blanks and for labels."""

    number_column: Indices
    median: Floats
    spread: Floats
    blank_column: Indices
    flag_column: Indices
    flag_code: Indices

    @classmethod
    def of(cls, numbers: Floats, codes: Indices) -> Self:
        blank = np.isnan(numbers)
        number_column = np.flatnonzero(~blank.all(axis=0))
        own = numbers[:, number_column]
        quantile = np.nanquantile if blank[:, number_column].any() else np.quantile
        low, median, high = quantile(own, [0.05, 0.5, 0.95], axis=0).reshape(3, -1)
        spread = (
            np.where(high > low, high - low, np.fmax.reduce(abs(own - median), axis=0, initial=1e-300)) / 2
        )
        labelled = codes >= 0
        distinct, first, counts = np.unique(codes[labelled], return_index=True, return_counts=True)
        common = np.argsort(-counts, kind="stable")[:MOST_FLAGS]
        common = np.sort(common[counts[common] >= FEWEST_FOR_A_FLAG])
        blank_column = number_column[blank[:, number_column].sum(axis=0) >= FEWEST_FOR_A_FLAG]
        return cls(
            number_column,
            median,
            spread,
            blank_column,
            np.nonzero(labelled)[1][first[common]],
            distinct[common],
        )

    @property
    def columns(self) -> Indices:
        """The context's column for each input."""
        return np.concatenate([self.number_column, self.blank_column, self.flag_column])

    def __call__(self, numbers: Floats, codes: Indices) -> Floats:
        drawn_in = np.arcsinh((numbers[:, self.number_column] - self.median) / self.spread)
        flags = np.isnan(numbers[:, self.blank_column]), codes[:, self.flag_column] == self.flag_code
        return np.concatenate([drawn_in, *flags], axis=1)
