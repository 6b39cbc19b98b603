"""From a table to the contents of a `Log`: find the columns, read the cells, and keep the covariates."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import Labels
from qrover.core.objective import signed
from qrover.core.serialization import JsonObject
from qrover.logs.linking import LinkedRows, LogRows, link_rows
from qrover.logs.ordering import RowOrder, put_in_order, refuse_unnamed_time
from qrover.logs.settings import LogSettings
from qrover.logs.states import as_numbers, read_states
from qrover.tables.codes import factorize
from qrover.tables.sources import read_table
from qrover.tables.spelling import refuse_near_duplicates
from qrover.tables.table import Table, name_key, text_column

ROLES = (
    "state",
    "action",
    "reward",
    "cost",
    "next_state",
    "episode",
    "time",
    "terminated",
    "truncated",
    "propensity",
)
PRIOR = r"(?i:prior|previous|prev|preceding|last)(?:[\W_A-Z]|action)"  # begins the name of a prior action
NO_REWARD = "(no reward)"
MOST_COVARIATES = 1_000
COVARIATE_ROWS, COVARIATE_CELLS = 50_000, 10_000_000  # the most that are kept
NUMBER_LEVELS, LABEL_LEVELS = 6, 60  # of a covariate
ROWS_PER_LABEL = 5  # a column with fewer is one of ids, dates or free text

RoleColumns = dict[str, list[str]]  # for each role, the table's columns; none if it has no such role


class Covariates(NamedTuple):
    """The table's columns that have no role, kept coarsely so that they can be tested for confounding."""

    rows: Indices  # a sample of the log's
    levels: Mapping[str, Indices]  # for each column and each of the rows: a bin or label, from 0


class ParsedLog(NamedTuple):
    """What a table holds. `Log` explains the fields."""

    name: str
    paths: tuple[str, ...]
    linked: LinkedRows
    cost: bool
    covariates: Covariates | None
    layout: JsonObject


def parse_log(source: object, keywords: Mapping[str, object], terminal: object) -> ParsedLog:
    """The `keywords` are those of `LogSettings`."""
    if unrewarded := keywords["reward"] is False:
        keywords = {**keywords, "reward": NO_REWARD}
    given = {
        name: _as_names(value) if name in (*ROLES, "ignore") else value
        for name, value in keywords.items()
        if value is not None
    }
    settings = LogSettings.of(given, "Log.read")
    expected = [name for role in ROLES for name in _named(settings, role) or [role]]
    table = read_table(
        source, expected, sheet=settings.sheet, encoding=settings.encoding, decimal=settings.decimal
    )
    if unrewarded:
        table.add_columns({NO_REWARD: pl.zeros(len(table), eager=True)})
    columns = _find_columns(table, settings)
    others = _other_columns(table, columns, settings)
    _check_prior_action(table, columns, settings)
    rows = _read_rows(table, columns, settings)
    rows.source = np.arange(len(table), dtype=np.int32) if others else None
    if not (columns["terminated"] or settings.one_step or settings.complete) and terminal is None:
        _refuse_unnamed_endings(table, columns, rows.truncated)
    has_next = rows.states.next_state is not None or columns["episode"] or settings.consecutive
    if not has_next and not rows.terminated.all():
        raise InputError(
            f"{table.name} does not show what followed each row. {table.listing()} Name the next_state, "
            "or the episode (and time). If each row is a whole episode, say one_step=True; if each "
            "follows the one before, consecutive=True."
        )
    linked = link_rows(table, columns, rows, _row_order(table, columns, settings), settings, terminal)
    repeatable = {name: value for name, value in settings.as_dict().items() if name in given}
    repeatable |= {"terminal": terminal} if isinstance(terminal, str | list | int) else {}
    return ParsedLog(
        name=table.source,
        paths=tuple(table.paths),
        linked=linked,
        cost=bool(columns["cost"]),
        covariates=None if linked.rows.source is None else _covariates(table, others, linked.rows.source),
        layout=repeatable,
    )


def _row_order(table: Table, columns: RoleColumns, settings: LogSettings) -> RowOrder:
    if settings.one_step and not columns["episode"]:
        return RowOrder(rows=None, unit=np.zeros(len(table), np.int32), time=None)
    time = next(iter(columns["time"]), None)
    order = put_in_order(table, columns["episode"], time, settings.date_format, settings.consecutive)
    if not (time or columns["next_state"] or settings.consecutive):
        refuse_unnamed_time(table, order, _taken(columns), settings.date_format)
    return order


def _as_names(names: object) -> list[str] | str:
    """A frame's columns may be numbered."""
    return [str(name) for name in names] if isinstance(names, list | tuple) else str(names)


def _named(settings: LogSettings, role: str) -> list[str]:
    names = getattr(settings, role) or ()
    return [names] if isinstance(names, str) else list(names)


def _find_columns(table: Table, settings: LogSettings) -> RoleColumns:
    needed = ("action",) if settings.one_step else ("state", "action")
    wanted = {role: _named(settings, role) or [role] * (role in needed) for role in ROLES}
    columns: RoleColumns = {role: [] for role in ROLES} | table.columns(wanted)
    taken = _taken(columns)
    for role in ROLES:
        unnamed = not columns[role] and role not in ("reward", "cost")
        if unnamed and (name := table.find(role)) and name not in taken:
            columns[role] = [name]
    if not settings.next_state and all(
        following := [table.find(f"next_{name}") for name in columns["state"]]
    ):
        columns["next_state"] = [name for name in following if name]
    return columns


def _taken(columns: RoleColumns) -> set[str]:
    return {name for names in columns.values() for name in names}


def _other_columns(table: Table, columns: RoleColumns, settings: LogSettings) -> list[str]:
    """Those that have no role and are not to be ignored. Propensities leave nothing for them to explain."""
    by_folded_name = {
        name_key(name): name for name in table.names
    }  # of several files, only some may have a column
    ignored = {name: by_folded_name.get(name_key(name)) for name in settings.ignore or ()}
    for name, column in ignored.items():
        if column is None and len(table.paths) < 2:
            raise InputError(
                f"ignore: {table.name} has no column {name!r}. {did_you_mean(name, table.names[:1000])}"
            )
        if column in _taken(columns):
            raise InputError(f"ignore: {name!r} is a column that the log uses. Leave it out of one of them.")
    known = {"", *_taken(columns), *ignored.values()}
    others = [name for name in table.names if name not in known and table.names.count(name) == 1]
    return [] if columns["propensity"] else others[:MOST_COVARIATES]


def _check_prior_action(table: Table, columns: RoleColumns, settings: LogSettings) -> None:
    if settings.prior_action and (columns["next_state"] or settings.one_step):
        raise InputError(
            "prior_action=True pairs each row with the one after it, so it goes with neither next_state nor "
            "one_step."
        )
    prior = [name for name in columns["action"] if re.match(PRIOR, name)]
    if prior and settings.prior_action is None and not (columns["next_state"] or settings.one_step):
        raise InputError(
            f"{table.name}: by its name, {prior[0]!r} may be the action that led to each row's state. If so, "
            "say prior_action=True; if it was taken in that state, prior_action=False."
        )


def _refuse_unnamed_endings(table: Table, columns: RoleColumns, truncated: Flags) -> None:
    """To ignore a column such as `done` would turn every ending into a cut-off."""
    for name, marked in table.ending_flags(_taken(columns)):
        if (marked & ~truncated).any():
            raise InputError(
                f"{table.name} has a column {name!r}. If it marks endings, say terminated={name!r}; if it "
                f'marks records that were cut off, truncated={name!r}; if neither, terminal="none".'
            )


def _read_rows(table: Table, columns: RoleColumns, settings: LogSettings) -> LogRows:
    def flags(role: str) -> Flags:
        return table.flags(columns[role][0]) if columns[role] else np.zeros(len(table), bool)

    (objective,) = columns["reward"] or columns["cost"]
    actions, action = _actions(table, columns["action"])
    reward = table.numbers(objective, beside=columns["propensity"], optional=True)
    return LogRows(
        states=read_states(table, columns["state"], columns["next_state"], settings.continuous),
        actions=actions,
        action=action,
        reward=signed(reward, bool(columns["cost"])),
        terminated=flags("terminated") | settings.one_step,
        truncated=flags("truncated"),
        propensity=_propensity(table, columns["propensity"][0], action) if columns["propensity"] else None,
        source=None,
    )


def _actions(table: Table, names: list[str]) -> tuple[Labels, Indices]:
    """The code is -1 where the action is empty, as it may be in an episode's last row.

    Names are sorted, so that ties fall the same way however the rows are shuffled.
    """
    actions, (action,) = table.labels(names, optional=True)
    refuse_near_duplicates(table, names, actions, action)
    if len(actions) and all(isinstance(label, str) for label in actions):
        ordered = Labels(sorted(actions))
        return ordered, np.append(ordered.find_all(actions), -1).astype(np.int32)[action]
    return actions, action


def _propensity(table: Table, name: str, action: Indices) -> Floats:
    propensity = table.numbers(name, optional=True)
    if (wrong := ~((propensity > 0) & (propensity <= 1)) & (action >= 0)).any():
        raise table.refuse_cell(int(wrong.argmax()), name, "a chance above 0 and at most 1")
    return np.where(action < 0, 1.0, propensity)


def _covariates(table: Table, names: Sequence[str], source: Indices) -> Covariates:
    """`source` is the table's row for each row of the log."""
    count = min(len(source), COVARIATE_ROWS, COVARIATE_CELLS // len(names))
    rows = np.linspace(0, len(source) - 1, count).round().astype(np.int64)
    levels = {name: _levels(table.column(name), source[rows]) for name in names}
    return Covariates(
        rows, {name: level for name, level in levels.items() if level is not None and level.any()}
    )


def _levels(column: pl.Series, rows: Indices) -> Array | None:
    """A small whole number for each cell: the bin of a number, or the rank of a label. Ids have none."""
    cells = column.gather(rows)
    if (numbers := as_numbers(cells)) is None:
        distinct, code = factorize(text_column(cells))
        if len(distinct) * ROWS_PER_LABEL > len(cells):
            return None
        rank = np.argsort(-np.bincount(code + 1), kind="stable").argsort()
        return np.minimum(rank, LABEL_LEVELS)[code + 1].astype(np.uint8)
    values = numbers.to_numpy()
    filled = values[np.isfinite(values)]
    distinct_values = np.unique(filled)
    if len(distinct_values) > LABEL_LEVELS and _are_ids(filled, distinct_values, len(column)):
        return None
    few = len(distinct_values) <= min(LABEL_LEVELS, len(cells) // 200)
    shares = np.arange(1, NUMBER_LEVELS) / NUMBER_LEVELS
    edges = distinct_values if few or not len(filled) else np.quantile(filled, shares)
    level = np.where(
        np.isfinite(values), edges.searchsorted(values) + edges.searchsorted(values, "right"), -1
    )
    return np.unique(level, return_inverse=True)[1].astype(np.uint8)


def _are_ids(values: Array, distinct: Array, rows: int) -> bool:
    """Whether whole numbers only rise, or are all different and nearly fill their range, as ids do."""
    if (values != np.floor(values)).any():
        return False
    return bool((np.diff(values) >= 0).all()) or (len(distinct) == len(values) and np.ptp(values) < 3 * rows)
