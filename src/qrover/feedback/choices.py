"""A table of choices between the episodes of a log, as answers."""

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.feedback.comparisons import TIE
from qrover.logs.log import Log
from qrover.tables.sources import read_table
from qrover.tables.table import Table

# The names that the columns of the two episodes may have, and the words for each in the column of choices.
SIDES = [
    ("first", "second"),
    ("a", "b"),
    ("left", "right"),
    ("episode_a", "episode_b"),
    ("episode_1", "episode_2"),
]
RANKED = ("winner", "loser"), ("chosen", "rejected"), ("better", "worse")
PREFERRED = "preferred", "choice", "preference", "winner", "better", "chosen"
TIE_WORDS = {
    "tie",
    "equal",
    "same",
    "neither",
    "both",
    "none",
    "cannot tell",
    "0.5",
    "0,5",
    "nan",
    "na",
    "n/a",
}


def read_choices(
    source: object, log: Log, first: str | None, second: str | None, preferred: str | None
) -> tuple[Indices, Indices, Floats]:
    """For each row, the positions of its two episodes, and 0 for the first, 1 for the second or TIE."""
    expected = [name for pair in (*SIDES, *RANKED) for name in pair]
    table = read_table(source, [*filter(None, (first, second, preferred)), *expected, *PREFERRED])
    pair = (
        next((x for x in SIDES if all(map(table.find, x))), None)
        if first is second is None
        else (first, second)
    )
    choice = preferred or next(filter(table.find, PREFERRED), None)
    if pair is None and preferred is None and (ranked := [x for x in RANKED if all(map(table.find, x))]):
        winners, losers = (_episodes(table, name, log) for name in ranked[0])
        return winners, losers, np.zeros(len(table))
    if pair is None and choice and len(others := [x for x in table.names if x != table.find(choice)]) == 2:
        pair = others[0], others[1]
    if not (pair and pair[0] and pair[1] and choice):
        raise InputError(
            f"{table.name} needs the columns first, second and preferred, or winner and loser. "
            f"{table.listing()} "
            "Name yours with first=, second= and preferred=."
        )
    sides = _episodes(table, pair[0], log), _episodes(table, pair[1], log)
    return *sides, _preferred(table, choice, (pair[0], pair[1]), sides, log)


def _positions(labels: Labels, log: Log) -> Indices:
    """The episode that each label names: -1 for none, and -2 where the log has several of that name."""
    if log.episode_names is None:
        return Labels.of(log.episodes).find_all(labels)
    names, code = log.episode_names
    episode = np.full(len(names) + 1, -1)
    episode[code] = np.where(np.bincount(code)[code] == 1, np.arange(len(code)), -2)
    return episode[names.find_all(labels)]


def _episodes(table: Table, name: str, log: Log) -> Indices:
    labels, (code,) = table.labels([name])
    if (episodes := _positions(labels, log)[code]).min() >= 0:
        return episodes
    row = int((episodes < 0).argmax())
    known = f"They are {log.episode_names[0]!r}." if log.episode_names else "They are numbered from 0."
    fault = f"is no episode of {log.name}. {known}"
    if episodes[row] == -2:
        fault = f"names several episodes of {log.name}. Give each its own name."
    raise InputError(f"{table.place(row)}{name} is {short_repr(labels[code[row]])}, which {fault}")


def _preferred(
    table: Table, name: str, columns: tuple[str, str], sides: tuple[Indices, Indices], log: Log
) -> Floats:
    """A cell holds the preferred episode, or its column's name, or its place: 0 or 1, or else 1 or 2."""
    labels, (code,) = table.labels([name], blanks=True)
    words = [str(x).strip().casefold().removesuffix(".0") for x in labels]
    tie, named = np.array([word in TIE_WORDS for word in words])[code], _positions(labels, log)[code]
    readings = [np.select([tie, named == sides[0], named == sides[1]], [TIE, 0, 1], np.nan)]
    spelled = {x.casefold(): side for pair in (*SIDES, columns) for side, x in enumerate(pair)}
    for meaning in (spelled | {"0": 0, "1": 1}, *[spelled | {"1": 0, "2": 1}] * ("0" not in words)):
        readings.append(np.where(tie, TIE, np.array([meaning.get(word, np.nan) for word in words])[code]))
    whole = [x for x in readings if not np.isnan(x).any()]
    if not whole:
        row = int(np.isnan(min(readings, key=lambda x: np.isnan(x).sum())).argmax())
        raise table.refuse_cell(row, name, "one of the row's episodes, 'first', 'second' or 'tie'")
    if any((x != whole[0]).any() for x in whole):
        raise InputError(
            f"{table.name}: {name} may hold episodes, or places that count from 0 or from 1. "
            "Write 'first' and 'second' there."
        )
    return whole[0]
