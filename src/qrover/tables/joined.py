"""Several tables read as one, the rows of each after those of the one before."""

import contextlib
from collections.abc import Container, Iterator, Sequence

import numpy as np
import polars as pl

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.tables import codes
from qrover.tables.codes import first_rounded
from qrover.tables.table import Table, blank, name_key, text_column

MOST_PARTS_NAMED = 3


class JoinedTable(Table):
    """Each part parses its own numbers and flags, and names its own rows in errors.

    `names` has the columns that all parts have. To ask for one that only some have is an error, even through
    `find`: a column of endings, say, must not be ignored because one file lacks it.
    """

    def __init__(self, parts: Sequence[Table]) -> None:
        self._parts, self._columns = parts, dict[str, pl.Series]()
        self._starts = np.cumsum([0, *map(len, parts)])
        self.untyped = any(part.untyped for part in parts)
        shared = set.intersection(*(set(map(name_key, part.names)) for part in parts))
        self.names = [name for name in parts[0].names if name_key(name) in shared]
        self.paths = [path for part in parts for path in part.paths]
        self.source = _join_names([part.source for part in parts]) if self.paths else "the tables"
        self.name = f"the table of {self.source}" if self.paths else "the joined table"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def find(self, name: str) -> str | None:
        found = [part.find(name) for part in self._parts]
        if None in found and any(found):
            lacking, having = self._parts[found.index(None)], self._parts[list(map(bool, found)).index(True)]
            raise InputError(
                f"{lacking.name} has no column {name!r}, but {having.name} has. {lacking.listing()} "
                "Give it the same name in each."
            )
        return found[0]

    def column(self, name: str) -> pl.Series:
        if (found := self.find(name)) is None:
            raise self.no_column(name)
        if found not in self._columns:
            self._columns[found] = pl.concat([each.alias(found) for each in self._in_common_type(name)])
        return self._columns[found]

    def split(self, name: str) -> list[str]:
        if self.find(name) is None:
            raise self.no_column(name)
        suffixes = [_suffixes(part, name) for part in self._parts]
        filled = [i for i, part in enumerate(self._parts) if not blank(part.column(name)).all()] or [0]
        first = suffixes[filled[0]]
        for i, part in enumerate(self._parts):
            if suffixes[i] != first and i in filled:
                odd = min(set(first) ^ set(suffixes[i]), key=lambda suffix: (not suffix, suffix))
                raise InputError(
                    f"{part.place(int(blank(part.column(name)).arg_min() or 0))}{name} is not shaped as in "
                    f"{self._parts[filled[0]].name}: only one has {name}{odd}. Give every row the same shape."
                )
            empty = pl.Series(dtype=pl.Null).clear(len(part))
            if absent := [leaf for x in first if x and (leaf := f"{part.find(name)}{x}") not in part.names]:
                part.add_columns(dict.fromkeys(absent, empty))
        if first == [""]:
            return [name]
        leaves = [f"{self.find(name)}{suffix}" for suffix in first]
        self.names += [leaf for leaf in leaves if leaf not in self.names]
        return leaves

    def place(self, rows: int | Sequence[int] | Indices) -> str:
        places = [part.place(own).removesuffix(": ") for part, own, _ in self._by_part(np.unique(rows))]
        return f"{_join_names(places)}: "

    def refuse_cell(self, row: int, name: str, wanted: str) -> InputError:
        part, own, _ = next(self._by_part(np.array([row])))
        return part.refuse_cell(int(own[0]), name, wanted)

    def numbers(self, name: str, *, beside: Sequence[str] = (), optional: bool = False) -> Floats:
        return np.concatenate([part.numbers(name, beside=beside, optional=optional) for part in self._parts])

    def decimals(self, name: str, rows: Indices) -> Indices:
        digits = np.zeros(len(rows), np.int64)
        for part, own, among in self._by_part(rows):
            digits[among] = part.decimals(name, own)
        return digits

    def flags(self, name: str) -> Flags:
        return np.concatenate([part.flags(name) for part in self._parts])

    def ending_flags(self, taken: Container[str]) -> Iterator[tuple[str, Flags]]:
        yield from super().ending_flags(taken)
        shared = set(map(name_key, self.names))
        for part, start in zip(self._parts, self._starts, strict=False):
            for name, marked in part.ending_flags([x for x in part.names if name_key(x) in shared]):
                yield name, np.pad(marked, (start, len(self) - start - len(part)))

    def _by_part(self, rows: Indices) -> Iterator[tuple[Table, Indices, Flags]]:
        """Each part that has some of the rows, its own numbers for them, and which of the rows they are."""
        owner = self._starts.searchsorted(rows, side="right") - 1
        for i in np.unique(owner):
            yield self._parts[i], rows[owner == i] - self._starts[i], owner == i

    def _in_common_type(self, name: str) -> list[pl.Series]:
        """The parts' columns in one type, in which a value is the same however its file spells it."""
        columns = [part.column(name) for part in self._parts]
        filled = [(part, x) for part, x in zip(self._parts, columns, strict=True) if not blank(x).all()]
        if len({(part.untyped, part.separator, x.dtype) for part, x in filled}) > 1:
            with contextlib.suppress(
                InputError, pl.exceptions.PolarsError
            ):  # then the text is labels after all
                columns = self._parse_text(name, columns, [x.dtype for _, x in filled])
        if len({x.dtype for x in columns}) == 1:
            return columns
        if any(x.dtype.is_float() and first_rounded(x) is not None for x in columns):
            # Rounded ids stay floats, so that they are refused if they are asked for as labels.
            return [x.cast(pl.Float64, strict=False) for x in columns]
        columns = list(map(codes.simplified, columns))
        if codes.need_objects(columns):
            return [pl.Series(x.to_list(), dtype=pl.Object) for x in columns]
        kinds = {x.dtype for x in columns if not blank(x).all()}
        if kinds == {pl.Int64, pl.Float64}:
            kinds = {pl.Float64()}
        if len(kinds) == 1:
            return [x.clear(len(x)).cast(*kinds) if blank(x).all() else x.cast(*kinds) for x in columns]
        return list(map(text_column, columns))

    def _parse_text(self, name: str, columns: list[pl.Series], kinds: list[pl.DataType]) -> list[pl.Series]:
        """Text read as what the other parts hold: flags, dates or numbers."""
        pairs = list(zip(self._parts, columns, strict=True))
        if any(kind in (pl.Date, pl.Datetime) for kind in kinds):
            return _as_times(columns, kinds)
        words = [x.unique().str.strip_chars().replace("", None) for x in columns if x.dtype == pl.String]
        if pl.Boolean in kinds or (words and all(x.str.contains("(?i)^(true|false)$").all() for x in words)):
            return [pl.Series(part.flags(name)).set(blank(x), None) for part, x in pairs]
        if any(x.str.contains(r"^0\d|\d{16}$").any() and not x.str.contains("[.,]").any() for x in words):
            return columns  # as numbers, these codes would lose digits
        if not any(x.str.contains(r"[.,]\d").any() for x in words) and not any(x.is_float() for x in kinds):
            return columns
        read = [
            pl.Series(part.numbers(name, optional=True), nan_to_null=True) if x.dtype == pl.String else x
            for part, x in pairs
        ]
        # Where one file has both 1.1 and 1.10, they are names.
        counts = [
            x.drop_nulls().n_unique() for x, (_, y) in zip(read, pairs, strict=True) if y.dtype == pl.String
        ]
        return read if counts == [x.drop_nulls().n_unique() for x in words] else columns


def _suffixes(part: Table, name: str) -> list[str]:
    own = part.find(name) or name
    return [leaf.removeprefix(own) for leaf in part.split(own)]


def _as_times(columns: list[pl.Series], kinds: list[pl.DataType]) -> list[pl.Series]:
    """Only ISO text is read here. Other spellings are for the reader of a log's times."""
    zone = next((kind.time_zone for kind in kinds if isinstance(kind, pl.Datetime)), None)
    times = []
    for column in columns:
        if column.dtype == pl.String and column.str.contains(r"^\d{4}-\d\d-\d\d").all():
            column = column.str.to_datetime(time_zone=zone)
        if column.dtype not in (pl.Date, pl.Datetime):
            return columns
        times.append(column.cast(pl.Datetime("us", zone)))
    days = pl.Date in kinds and all((x == x.dt.truncate("1d")).all() for x in times)
    return [x.dt.date() for x in times] if days else times


def _join_names(names: Sequence[str]) -> str:
    if len(names) > MOST_PARTS_NAMED:
        names = [*names[: MOST_PARTS_NAMED - 1], f"{len(names) - MOST_PARTS_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
