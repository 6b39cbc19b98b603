"""A table that knows where each row came from, and reads its columns as numbers, flags or labels."""

import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import Labels, short_repr
from qrover.tables import codes, nested

MOST_LINES_NAMED = 6
UNCALCULATED = "#UNCALCULATED"  # the workbook reader puts this in place of a formula that has no value
FORMULA_ERRORS = rf"^(?:#(?:N/A|NAME\?|(?:REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!)|Err:\d\d\d|{UNCALCULATED})$"
_REWARD_ROLES = ("reward", "cost")
_TERMINATION_NAMES = ("done", "terminal", "termination", "terminated")

HEADER_WITHIN = 100  # rows
_PLAIN_NUMBER = r"^(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?$"
_GROUPED_NUMBER = r"^[1-9]\d{0,2}(?:(?:,\d{2})*(?:,\d{3})+|(?: \d{3})+|(?:['’]\d{3})+)(?:\.\d*)?$"
_FLAG_WORDS = {
    **dict.fromkeys(["1", "1.0", "1,0", "true", "t", "yes", "y", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys(["0", "0.0", "0,0", "false", "f", "no", "n", "falsch", "faux", "falso", ""], False),
}


class Table:
    """Columns go by the names in `names`; `find` and `columns` match a name however it is spelled.

    Rows are numbered from 0, without the empty ones. An error names the row as the user's file does.
    """

    decimal: str | None = None  # the decimal mark, where the user has stated it
    source = "the table"  # or its files, for display; `name` may have a workbook's sheet too

    def __init__(
        self,
        name: str,
        names: Sequence[str],
        cells: pl.DataFrame,
        *,
        unit: str = "row",
        number: Callable[[int], int] = lambda row: row + 1,
        untyped: bool = False,
        separator: str | None = None,
    ) -> None:
        """Errors call a row a `unit`, and give it its `number`. An `untyped` source has only text."""
        self.name, self.names = name, [each.strip() for each in names]
        self.paths: list[str] = []  # the files that it was read from
        self.untyped, self.separator = untyped, separator
        self._unit, self._row_number = unit, number
        self._leaves: dict[str, list[str]] = {}
        self._kept = _filled_rows(cells)
        self._cells = cells if self._kept is None else cells[self._kept]

    def __len__(self) -> int:
        return self._cells.height

    def find(self, name: str) -> str | None:
        """The table's own spelling of a column's name, if it has that column."""
        matches = [x for x in self.names if x == name] or [
            x for x in self.names if name_key(x) == name_key(name)
        ]
        if len(matches) > 1:
            raise InputError(f"{self.name} has {len(matches)} columns named {name!r}. Rename all but one.")
        return matches[0] if matches else None

    def columns(self, wanted: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """The table's own names for the columns of each role, with a "reward" or a "cost" among them.

        One error names all the columns that are missing.
        """
        found = {role: [self.find(name) for name in names] for role, names in wanted.items() if names}
        missing = [(role, name) for role in found for name in wanted[role] if self.find(name) is None]
        if not found.keys() & _REWARD_ROLES:
            taken = {name for names in found.values() for name in names}
            found |= {
                role: [name] for role in _REWARD_ROLES if (name := self.find(role)) and name not in taken
            }
        if missing or not found.keys() & _REWARD_ROLES:
            raise self._missing_columns(missing, no_reward=not found.keys() & _REWARD_ROLES)
        if found.keys() >= {*_REWARD_ROLES}:
            raise InputError(
                f"{self.name} has both a reward and a cost. Name just one, with reward= or cost=."
            )
        return {role: [name for name in names if name] for role, names in found.items()}

    def _missing_columns(self, missing: Sequence[tuple[str, str]], no_reward: bool) -> InputError:
        names = [repr(name) for _, name in missing] + ["'reward' or 'cost'"] * no_reward
        keywords = [*dict.fromkeys(f"{role}=" for role, _ in missing)] + ["reward= or cost="] * no_reward
        others = [
            name for name in self.names[:1000] if name_key(name) not in ("state", "action", "nextstate")
        ]
        near = dict.fromkeys(f"{hint} " for _, name in missing if (hint := did_you_mean(name, others, 0)))
        cause = ""
        if self.untyped and any(re.fullmatch(r"[-+]?\d*[.,]?\d+", name) for name in self.names):
            cause = "If the file has no header, add a first line that names its columns. "
        elif self.separator and len(self.names) == 1:
            cause = "Columns must be separated by commas, semicolons, tabs, spaces or |. "
        return InputError(
            f"{self.name} has no column {', no '.join(names)}. {''.join(near)}{self.listing()} {cause}"
            f"Name the right {'one' if len(names) == 1 else 'ones'} with {', '.join(keywords)}."
        )

    def ending_flags(self, taken: Container[str]) -> Iterator[tuple[str, Flags]]:
        """The columns of flags that seem, by their names, to mark endings, although none was named."""
        for name in self.names:
            if (
                name_key(name).removeprefix("is").removesuffix("s") in _TERMINATION_NAMES
                and name not in taken
            ):
                try:
                    marked = self.flags(name)
                except InputError:  # a column named terminal may hold the terminals of an airport
                    if text_column(self.column(name)).str.contains(FORMULA_ERRORS).any():
                        raise
                    continue
                yield name, marked

    def listing(self) -> str:
        """A sentence that lists the columns, for an error."""
        names = [short_repr(name) for name in self.names if name]
        return f"Its columns are {', '.join(names[:30])}{', ...' if len(names) > 30 else '.'}"

    def column(self, name: str) -> pl.Series:
        """The cells as they were read: all text, if from a CSV file."""
        if (found := self.find(name)) is None:
            raise self.no_column(name)
        return self._cells.to_series(self.names.index(found))

    def split(self, name: str) -> list[str]:
        """Add a column for each leaf of a column of lists, arrays or objects, and give their names.

        They are named as in `state[0]` and `state.x`, with keys in sorted order. An empty cell, or a key that
        a row lacks, gives empty leaves. A plain column gives `[name]`.
        """
        column, own = self.column(name), self.find(name) or name
        if own not in self._leaves:
            found = nested.leaves(own, column, self.place)
            if own not in found:
                self.add_columns(found)
            self._leaves[own] = list(found)
        return [name] if self._leaves[own] == [own] else list(self._leaves[own])

    def add_columns(self, columns: Mapping[str, pl.Series]) -> None:
        if taken := sorted(columns.keys() & set(self.names)):
            raise InputError(
                f"{self.name} has {taken[0]!r} both as a column and as a part of one. Rename one."
            )
        cells = [*self._cells, *columns.values()]
        self._cells = pl.DataFrame([column.alias(str(i)) for i, column in enumerate(cells)])
        self.names += columns

    def no_column(self, name: str) -> InputError:
        return InputError(f"{self.name} has no column {name!r}. {self.listing()}")

    def place(self, rows: int | Sequence[int] | Indices) -> str:
        """The start of an error about some rows, such as "machine.csv, lines 14-16: "."""
        order = np.unique(rows)
        consecutive = len(order) > 1 and order[-1] - order[0] == len(order) - 1
        named = order[[0, -1]] if consecutive else order[:MOST_LINES_NAMED]
        lines = [str(self._row_number(int(row if self._kept is None else self._kept[row]))) for row in named]
        more = ", ..." if not consecutive and len(order) > len(named) else ""
        unit = self._unit + "s" * (len(order) > 1)
        return f"{self.name}, {unit} {('-' if consecutive else ', ').join(lines)}{more}: "

    def refuse_cell(self, row: int, name: str, wanted: str) -> InputError:
        """The error for a cell that is not what is `wanted`, such as "a finite number"."""
        cell = self.column(name)[row]
        if cell is None or not str(cell).strip():
            return InputError(f"{self.place(row)}{name} is empty. Fill it in, or remove the row.")
        if isinstance(cell, str) and cell == UNCALCULATED:
            return InputError(
                f"{self.place(row)}{name} is {cell!r}: its formula was not calculated when the file was "
                "written. Open the workbook in Excel and save it, or write values in place of formulas."
            )
        return InputError(f"{self.place(row)}{name} is {short_repr(cell)}, which is not {wanted}.")

    def numbers(self, name: str, *, beside: Sequence[str] = (), optional: bool = False) -> Floats:
        """Finite numbers; NaN for an empty cell, or one such as `NA`, if `optional`.

        Whether 1,250 is a thousand or about one is settled by the rest of the column, or else by the
        columns of numbers `beside` it. If they do not tell, it is refused.
        """
        column = self.column(name)
        if column.dtype.is_numeric() or column.dtype == pl.Boolean:
            values = codes.as_array(column.cast(pl.Float64))
        else:
            values = self._parse_numbers(
                name, [other for other in beside if not self.column(other).dtype.is_numeric()]
            )
        if (wrong := ~np.isfinite(values)).any():
            if optional:
                cells = column.filter(wrong)
                wrong[wrong] = ~(blank(cells) | not_available(text_column(cells))).to_numpy()
            if wrong.any():
                raise self.refuse_cell(int(wrong.argmax()), name, "a finite number")
        return values

    def decimals(self, name: str, rows: Indices) -> Indices:
        """How many decimal places some numbers were typed to."""
        column = self.column(name)
        distinct, (index,) = codes.distinct_text([text_column(column.gather(rows))])
        return _decimal_places(distinct).to_numpy()[index]

    def flags(self, name: str) -> Flags:
        """True for 1, TRUE or yes, and false for 0, FALSE, no or an empty cell, in any letter case."""
        column = self.column(name)
        if column.dtype == pl.Boolean:
            return column.fill_null(False).to_numpy(writable=True)
        distinct, (index,) = codes.distinct_text(
            [text_column(column.fill_nan(None) if column.dtype.is_float() else column)]
        )
        meanings = [_FLAG_WORDS.get(text.strip().casefold(), -1) for text in distinct]
        flags = np.array([*meanings, False], np.int8)[index]
        if flags.min() < 0:
            raise self.refuse_cell(
                int(flags.argmin()), name, "a flag such as 1 or 0, true or false, yes or no"
            )
        return flags.view(bool)

    def labels(
        self, *groups: Sequence[str], optional: bool = False, blanks: bool = False
    ) -> tuple[Labels, list[Indices]]:
        """One set of labels for some groups of columns, and for each group an int32 code for each row.

        A group of several columns gives tuples: `labels(["age", "wear"], ["next_age", "next_wear"])`.
        If `optional`, a row may leave the last group empty, and has the code -1 there. With `blanks`, any
        other empty cell has the label None.
        """
        if len({len(group) for group in groups}) > 1:
            raise InputError(
                f"{' and '.join(str(list(group)) for group in groups)} must have as many columns."
            )
        parts = [self._encode(names) for names in zip(*groups, strict=True)]
        for g, group in enumerate(groups):
            if any(found[g].min() < 0 for _, found in parts):
                empty = np.stack([found[g] < 0 for _, found in parts], axis=1)
                if optional and g == len(groups) - 1:
                    empty[empty.all(axis=1)] = False
                if empty.any() and not blanks:
                    row, j = divmod(int(empty.argmax()), len(group))
                    raise self.refuse_cell(row, group[j], "a label")
                for j in np.flatnonzero(empty.any(axis=0)).tolist():
                    own, found = parts[j]
                    own = own if None in own else Labels([*own, None])
                    found[g], parts[j] = np.where(empty[:, j], own.index(None), found[g]), (own, found)
        return parts[0] if len(parts) == 1 else codes.combine(groups[0], parts)

    def _encode(self, names: Sequence[str]) -> codes.Coded:
        columns = codes.restore_rounded_ids(list(map(self.column, names)))
        for name, column in zip(names, columns, strict=True):
            if (row := codes.first_rounded(column)) is not None:
                raise InputError(
                    f"{self.place(row)}{name} is {short_repr(column[row])}, a long id that was rounded to a "
                    "float, so two ids may have become one. Keep such ids as text, or in pandas as Int64."
                )
        labels, found = codes.encode(columns, self.untyped)
        if self.untyped and len(labels) and isinstance(labels[0], str):
            for error in pl.Series(list(labels)).str.contains(FORMULA_ERRORS).arg_true():
                for name, code in zip(names, found, strict=True):
                    if (wrong := code == error).any():
                        raise self.refuse_cell(int(wrong.argmax()), name, "a label but a formula's error")
        return labels, found

    def _parse_numbers(self, name: str, beside: Sequence[str]) -> Floats:
        """Text as numbers, or NaN. The decimal mark must be stated, or proven by some cell."""
        text = text_column(self.column(name))
        samples = [text_column(self.column(other).head(codes.SAMPLE_ROWS)) for other in (name, *beside)]
        commas = self.separator == ";" or any(
            sample.str.contains(",", literal=True).any() for sample in samples
        )
        if self.decimal == "." or (self.decimal is None and not commas):
            plain = codes.parse(text, pl.col("cell").cast(pl.Float64, strict=False))
            if plain.null_count() == text.null_count():
                return codes.as_array(plain)
        distinct, (index,) = codes.distinct_text([text])
        read = number_readings(distinct)
        marks = {self.decimal} if self.decimal else _proven_decimal_marks(read)
        if not marks and beside:
            marks = _proven_decimal_marks(number_readings(pl.concat(samples[1:])))
        if not marks and not commas and not distinct.str.contains(",", literal=True).any():
            marks = {"."}
        ambiguous: bool | pl.Series = len(marks) != 1
        if marks == {","} and not (self.separator or self.decimal):
            ambiguous = distinct.str.contains(".", literal=True)  # it may be a true number among text
        if len(unsure := ((read["point"] != read["comma"]) & ambiguous).arg_true()):
            point, comma = read.row(unsure[0])
            row = int((index == unsure[0]).argmax())
            raise InputError(
                f"{self.place(row)}{name} is {distinct[unsure[0]]!r}, which may "
                f'mean {point:g} or {comma:g}. Give the decimal mark as decimal="." or decimal=",".'
            )
        first, second = ("comma", "point") if marks == {","} else ("point", "comma")
        return np.append(read[first].fill_null(read[second]).to_numpy(), np.nan)[index]


def text_column(column: pl.Series) -> pl.Series:
    """A column of any type as text."""
    if column.dtype == pl.Object or column.dtype.is_nested() or column.dtype in (pl.Duration, pl.Binary):
        return pl.Series([None if x is None else str(x) for x in column.to_list()], dtype=pl.String)
    return column.cast(pl.String)


def blank(column: pl.Series) -> pl.Series:
    """Which cells are null, NaN or only spaces."""
    if column.dtype == pl.String:  # only what sorts before "!" can be blank, and that test is far quicker
        maybe = (column < "!").fill_null(True)
        return (column.str.strip_chars() == "").fill_null(True) if maybe.any() else maybe
    return column.is_nan().fill_null(True) if column.dtype.is_float() else column.is_null()


def _filled_rows(cells: pl.DataFrame) -> Indices | None:
    """The rows that have something in them, or None if all do."""
    empty = None
    for column in cells.iter_columns():
        found = blank(column if empty is None else column.gather(empty)).arg_true()
        if not len(empty := found if empty is None else empty.gather(found)):
            return None
    return None if empty is None else np.delete(np.arange(cells.height), empty.to_numpy())


def name_key(name: object) -> str:
    """The key that `Next State`, `next-state` and `NextState` share."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return "".join(c for c in text if not (c.isspace() or c in "_-.\ufeff"))


def header_score(row: Sequence[str | None], expected: Iterable[str]) -> tuple[int, int]:
    """The header is the first row with the most expected names or, if none has any, the most cells."""
    names = [name_key(cell[:200]) for cell in row if cell and cell.strip()]
    matches = len(set(map(name_key, expected)).intersection(names))
    return matches, 0 if matches else len(names)


def number_readings(text: pl.Series) -> pl.DataFrame:
    """What each cell means if the decimal mark is a point, and if it is a comma. Null where it means nothing.

    Beyond plain numbers: 25%, 1/3, 1,234.5, $12, and a minus as −5, (5) or 5-.
    """
    cell = pl.col("cell")
    negative = r"^(?:-\s*(.*)|\((.*)\)|(.*)-)$"
    frame = (
        pl.LazyFrame({"cell": text})
        .select(
            cell.str.normalize("NFKC")
            .str.replace_all("[−–]", "-")
            .str.replace_all(r"\p{Sc}", "")
            .str.strip_chars()
        )
        .select(
            cell.str.replace(negative, "${1}${2}${3}").str.strip_prefix("+"),
            scale=pl.when(cell.str.contains(negative)).then(-1.0).otherwise(1.0),
        )
        .select(
            top=cell.str.extract(r"^([^/⁄]*?)\s*(?:%|[/⁄]\s*\d+)?$").str.strip_chars(),
            bottom=pl.col("scale")
            * pl.when(cell.str.ends_with("%"))
            .then(100.0)
            .otherwise(cell.str.extract(r"^\d+\s*[/⁄]\s*(\d+)$").cast(pl.Float64).fill_null(1.0)),
            mixed=cell.str.contains("[/⁄]") & ~cell.str.contains(r"^\d+\s*[/⁄]\s*\d+$"),
        )
    )
    top = pl.when(~pl.col("mixed")).then("top")
    swapped = top.str.replace_many([",", "."], [".", ","])
    return frame.select(
        point=_read_with_point(top) / pl.col("bottom"), comma=_read_with_point(swapped) / pl.col("bottom")
    ).collect()


def not_available(text: pl.Series) -> pl.Series:
    """The cells that stand for a missing number, as R, pandas, databases and people write one."""
    return text.str.contains(r"(?i)^\s*(?:n/?a|<na>|nan|null|none|\\N|[?.-])\s*$").fill_null(False)


def _read_with_point(text: pl.Expr) -> pl.Expr:
    valid = text.str.contains(_PLAIN_NUMBER) | text.str.contains(_GROUPED_NUMBER)
    return pl.when(valid).then(text.str.replace_all(r"[, '’]", "").cast(pl.Float64, strict=False))


def _proven_decimal_marks(read: pl.DataFrame) -> set[str]:
    """The decimal marks that some cell proves, by making sense only with that one."""
    point, comma = read["point"].is_not_null(), read["comma"].is_not_null()
    return {mark for mark, proof in ((".", point & ~comma), (",", comma & ~point)) if proof.any()}


def _decimal_places(text: pl.Series) -> pl.Series:
    """How many decimal places each number was typed to: 3 for 0.250 and 25.0%. A fraction has them all."""
    index = text.str.extract(r"[.,](\d+)").str.len_chars().fill_null(0).cast(pl.Int64)
    exponent = text.str.extract(r"[eE]([+-]?\d{1,3})").cast(pl.Int64, strict=False).fill_null(0)
    return (
        index
        - exponent
        + 2 * text.str.contains("%").cast(pl.Int64)
        + 17 * text.str.contains("/").cast(pl.Int64)
    )
