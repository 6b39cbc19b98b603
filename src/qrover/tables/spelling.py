"""Labels of a table that are spelled almost alike."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from qrover.core.arrays import Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.tables.codes import fuzzy_key
from qrover.tables.table import Table

MOST_WORDS = 1_000  # a column with more holds codes, in which letter case may mean something


def refuse_near_duplicates(table: Table, names: Sequence[str], labels: Labels, code: Indices) -> None:
    """Refuse a likely typo: `Run` for `run` in a few rows would become an action or a state of its own."""
    for name, cells in zip(names, labels.to_columns("label").values(), strict=False):
        if cells.dtype != pl.String or cells.n_unique() > MOST_WORDS:
            continue
        words = cells.unique()
        similar = pl.DataFrame({"word": words, "key": fuzzy_key(words)}).drop_nulls()
        similar = similar.filter(pl.col("key").is_duplicated())
        if len(similar):
            spellings = similar.filter(key=similar["key"].min())["word"].sort()
            rows = {word: np.append(cells.eq_missing(word).to_numpy(), False)[code] for word in spellings}
            rare, *_, usual = sorted(rows, key=lambda word: rows[word].sum())
            place = table.place(int(rows[rare].argmax())) if rows[rare].any() else f"{table.name}: "
            raise InputError(
                f"{place}{name} is {short_repr(rare)}, but elsewhere {short_repr(usual)}. Spell them alike "
                "or, if they differ, rename one."
            )
