"""From a table to a `Log`: find the columns, and read the cells."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import Labels
from qrover.logs.covariates import MOST_COVARIATES, read_covariates
from qrover.logs.linking import Rows, link
from qrover.logs.log import Log
from qrover.logs.ordering import Order, put_in_order, refuse_unnamed_time
from qrover.logs.settings import Layout
from qrover.logs.states import read_states
from qrover.logs.twins import refuse_twins
from qrover.tables.sources import read_table
from qrover.tables.table import Table, name_key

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
PRIOR = r"(?i:prior|previous|prev|preceding|last)(?:[\W_A-Z]|action)"
Columns = dict[str, list[str]]  # for each role, the table's columns; none if it has no such role


def read_log(source: Any, keywords: Mapping[str, Any], terminal: Any) -> Log:
    given = {name: value for name, value in keywords.items() if value is not None}
    layout = Layout.of(
        {name: _as_names(x) if name in (*ROLES, "ignore") else x for name, x in given.items()}, "Log.read"
    )
    expected = [name for role in ROLES for name in _named(layout, role) or [role]]
    table = read_table(source, expected, sheet=layout.sheet, encoding=layout.encoding, decimal=layout.decimal)
    columns = _find_columns(table, layout)
    others = _other_columns(table, columns, layout)
    _check_prior_action(table, columns, layout)
    rows = _read_rows(table, columns, layout)
    rows.source = np.arange(len(table), dtype=np.int32) if others else None
    if not (columns["terminated"] or layout.one_step or layout.complete) and terminal is None:
        _refuse_unnamed_endings(table, columns, rows.truncated)
    linked = rows.states.next_state is not None or columns["episode"] or layout.consecutive
    if not linked and not rows.terminated.all():
        raise InputError(
            f"{table.name} does not show what followed each row. {table.listing()} Name the next_state, "
            "or the episode (and time). If each row is a whole episode, say one_step=True; if each "
            "follows the one before, consecutive=True."
        )
    if layout.one_step and not columns["episode"]:
        order = Order(None, np.zeros(len(table), np.int32), None)
    else:
        time = next(iter(columns["time"]), None)
        order = put_in_order(table, columns["episode"], time, layout.date_format, layout.consecutive)
        if not (time or columns["next_state"] or layout.consecutive):
            refuse_unnamed_time(table, order, _taken(columns), layout.date_format)
    repeat = {name: x for name, x in layout.as_dict().items() if name in given}
    repeat |= {"terminal": terminal} if isinstance(terminal, str | list | int) else {}
    log, source_rows = link(table, columns, rows, order, layout, terminal, repeat)
    return (
        log if source_rows is None else replace(log, covariates=read_covariates(table, others, source_rows))
    )


def _as_names(names: Any) -> Any:
    """A frame's columns may be numbered."""
    return [str(name) for name in names] if isinstance(names, list | tuple) else str(names)


def _named(layout: Layout, role: str) -> list[str]:
    names = getattr(layout, role) or ()
    return [names] if isinstance(names, str) else list(names)


def _find_columns(table: Table, layout: Layout) -> Columns:
    needed = ("action",) if layout.one_step else ("state", "action")
    wanted = {role: _named(layout, role) or [role] * (role in needed) for role in ROLES}
    columns: Columns = {role: [] for role in ROLES} | table.columns(wanted)
    taken = _taken(columns)
    for role in ROLES:
        unnamed = not columns[role] and role not in ("reward", "cost")
        if unnamed and (name := table.find(role)) and name not in taken:
            columns[role] = [name]
    if not layout.next_state and all(found := [table.find(f"next_{name}") for name in columns["state"]]):
        columns["next_state"] = [name for name in found if name]
    return columns


def _taken(columns: Columns) -> set[str]:
    return {name for names in columns.values() for name in names}


def _other_columns(table: Table, columns: Columns, layout: Layout) -> list[str]:
    """Those that have no role and are not to be ignored. Propensities leave nothing for them to explain."""
    shared = {name_key(name): name for name in table.names}  # of several files, only some may have a column
    ignored = {name: shared.get(name_key(name)) for name in layout.ignore or ()}
    for name, found in ignored.items():
        if found is None and len(table.paths) < 2:
            raise InputError(
                f"ignore: {table.name} has no column {name!r}. {did_you_mean(name, table.names[:1000])}"
            )
        if found in _taken(columns):
            raise InputError(f"ignore: {name!r} is a column that the log uses. Leave it out of one of them.")
    known = {"", *_taken(columns), *ignored.values()}
    others = [name for name in table.names if name not in known and table.names.count(name) == 1]
    return [] if columns["propensity"] else others[:MOST_COVARIATES]


def _check_prior_action(table: Table, columns: Columns, layout: Layout) -> None:
    if layout.prior_action and (columns["next_state"] or layout.one_step):
        raise InputError(
            "prior_action=True pairs each row with the one after it, so it goes with neither next_state nor "
            "one_step."
        )
    prior = [name for name in columns["action"] if re.match(PRIOR, name)]
    if prior and layout.prior_action is None and not (columns["next_state"] or layout.one_step):
        raise InputError(
            f"{table.name}: by its name, {prior[0]!r} may be the action that led to each row's state. If so, "
            "say prior_action=True; if it was taken in that state, prior_action=False."
        )


def _refuse_unnamed_endings(table: Table, columns: Columns, truncated: Flags) -> None:
    """To ignore a column such as `done` would turn every ending into a cut-off."""
    for name, marked in table.ending_flags(_taken(columns)):
        if (marked & ~truncated).any():
            raise InputError(
                f"{table.name} has a column {name!r}. If it marks endings, say terminated={name!r}; if it "
                f'marks records that were cut off, truncated={name!r}; if neither, terminal="none".'
            )


def _read_rows(table: Table, columns: Columns, layout: Layout) -> Rows:
    def flags(role: str) -> Flags:
        return table.flags(columns[role][0]) if columns[role] else np.zeros(len(table), bool)

    (pay,) = columns["reward"] or columns["cost"]
    actions, action = _actions(table, columns["action"])
    reward = table.numbers(pay, beside=columns["propensity"], optional=True)
    return Rows(
        read_states(table, columns["state"], columns["next_state"], layout.continuous),
        actions,
        action,
        np.subtract(0.0, reward, out=reward) if columns["cost"] else reward,
        flags("terminated") | layout.one_step,
        flags("truncated"),
        _propensity(table, columns["propensity"][0], action) if columns["propensity"] else None,
        None,
    )


def _actions(table: Table, names: list[str]) -> tuple[Labels, Indices]:
    """-1 where the action is empty, as it may be in an episode's last row. Names are put in order, so that
    ties fall the same way however the rows are shuffled."""
    actions, (action,) = table.labels(names, optional=True)
    refuse_twins(table, names, actions, action)
    if len(actions) and all(isinstance(label, str) for label in actions):
        ordered = Labels(sorted(actions))
        return ordered, np.append(ordered.find_all(actions), -1).astype(np.int32)[action]
    return actions, action


def _propensity(table: Table, name: str, action: Indices) -> Floats:
    chances = table.numbers(name, optional=True)
    if (wrong := ~((chances > 0) & (chances <= 1)) & (action >= 0)).any():
        raise table.refuse_cell(int(wrong.argmax()), name, "a chance above 0 and at most 1")
    return np.where(action < 0, 1.0, chances)
