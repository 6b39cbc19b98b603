"""Models as tables, with a row for each outcome: in and out."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices, concatenated_ranges
from qrover.core.concurrency import run_in_threads
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.core.objective import signed
from qrover.mdp import kernels
from qrover.mdp.amounts import OBJECTIVE_PER_TIME, in_time
from qrover.mdp.assemble import SUM_TOLERANCE, RawModel, select_rows
from qrover.mdp.description import ModelSource
from qrover.mdp.dynamics import DURATION, PER_TIME, LabelledModel, row_sums
from qrover.mdp.endpoints import declared_terminal, refuse_dead_ends
from qrover.tables.codes import COMPILED_FROM, fuzzy_key, ranks
from qrover.tables.spelling import refuse_near_duplicates
from qrover.tables.table import Table

MAX_ROUNDING = 0.0201  # six outcomes of 0.17
FEWEST_DECIMALS = 2  # 0.5 and 0.4 lack an outcome; they are not rounded


class ModelColumns(NamedTuple):
    """The user's name for each role, or None for the role's own."""

    state: str | Sequence[str] | None
    action: str | Sequence[str] | None
    next_state: str | Sequence[str] | None
    probability: str | None
    reward: str | None
    cost: str | None
    terminated: str | None
    rate: str | None
    duration: str | None
    measures: str | Sequence[str] | None

    def of(self, role: str) -> list[str]:
        given = getattr(self, role)
        if not given and role == "next_state" and len(self.of("state")) > 1:
            return [f"next_{name}" for name in self.of("state")]
        return (
            [str(name) for name in given]
            if isinstance(given, list | tuple) and given
            else [str(given or role)]
        )

    def every(self) -> list[str]:
        return [name for role in self._fields for name in self.of(role)] + list(OBJECTIVE_PER_TIME)


@dataclass(frozen=True)
class GroupedLines:
    """The lines of a table, grouped by their state and action."""

    keys: Indices  # of the different pairs, in rising order
    row_start: Indices  # where the outcomes of each begin
    places: Indices | None  # which outcome each line becomes; None if the lines are in order

    def arranged(self, column: Array) -> Array:
        """A column in the order of the outcomes. To scatter is twice as quick as to gather."""
        if self.places is None:
            return column
        moved = np.empty_like(column)
        moved[self.places] = column
        return moved

    def lines(self, outcomes: Indices) -> Indices:
        return outcomes if self.places is None else self._lines[outcomes]

    @functools.cached_property
    def _lines(self) -> Indices:
        return self.arranged(np.arange(self.row_start[-1]))


def group_lines(key: Indices) -> GroupedLines:
    """Lines with the same key keep their order."""
    if (key[1:] >= key[:-1]).all():
        row_start = np.concatenate([[0], np.flatnonzero(key[1:] != key[:-1]) + 1, [len(key)]])
        return GroupedLines(key[row_start[:-1]], row_start, None)
    keys, (row,) = ranks([key])
    row_start, places = np.zeros(len(keys) + 1, np.int64), np.empty(len(key), np.int64)
    if len(key) >= COMPILED_FROM:
        kernels.counting_sort(row, row_start, places)
    else:
        row_start[1:], places[row.argsort(kind="stable")] = np.bincount(row).cumsum(), np.arange(len(key))
    return GroupedLines(keys, row_start, places)


def source_of(source: object, name: str, keywords: Mapping[str, object]) -> ModelSource | None:
    """How a command reads this file again, if one can."""
    given = {name: value for name, value in keywords.items() if value is not None}
    words = [x for value in given.values() for x in (value if isinstance(value, list) else [value])]
    fits_flags = all(isinstance(word, str | int) for word in words) and not isinstance(
        given.get("start"), list
    )
    return (
        ModelSource("table", name, given, given)
        if fits_flags and isinstance(source, str | os.PathLike)
        else None
    )


def read_model(table: Table, names: ModelColumns, terminal: object, start: object) -> RawModel:
    columns = _find_columns(table, names)
    (chance,) = columns.get("probability") or columns["rate"]
    (amount,) = columns.get("reward") or columns["cost"]
    flag = columns["terminated"][0] if names.terminated else table.find("terminated")
    terminated = None if flag is None else table.flags(flag)
    # The labels and the numbers are read side by side, since each has steps that use only one core.
    jobs: list[Callable[[], Any]] = [
        lambda: _read_labels(table, columns, terminated),
        lambda: [table.numbers(chance, beside=[amount]), table.numbers(amount, beside=[chance])],
    ]
    (states, actions, pairs, next_state), numbers = run_in_threads(jobs)
    cells = [*numbers, next_state] + ([] if terminated is None else [terminated])
    if pairs.places is not None:
        cells = run_in_threads([functools.partial(pairs.arranged, values) for values in cells])
    probability, reward, next_state, *endings = cells
    raw = RawModel(
        states=states,
        actions=actions,
        state=pairs.keys // len(actions),
        action=pairs.keys % len(actions),
        row_start=pairs.row_start,
        next_state=next_state,
        probability=probability,
        reward=reward * 0 if amount in columns["per_time"] else reward,
        terminated=endings[0] if endings else None,
        amounts={name: pairs.arranged(x) for name, x in _read_amounts(table, names, columns, chance).items()},
        cost="cost" in columns,
        from_table=True,
        place=lambda outcomes: table.place(pairs.lines(outcomes)),
    )
    if "rate" in columns or (row_sums(raw.row_start, probability) < 1 - MAX_ROUNDING).any():
        _refuse_split_actions(table, columns["action"])
    raw = in_time(raw, rates="rate" in columns)
    sum_tolerance = functools.partial(
        _rounding_tolerance, raw, lambda some: table.decimals(chance, pairs.lines(some))
    )
    if flag is None and terminal is None:
        _refuse_unnamed_endings(table, columns, raw, pairs)
    return _with_endings(replace(raw, sum_tolerance=sum_tolerance), terminal, start)


def _find_columns(table: Table, names: ModelColumns) -> dict[str, list[str]]:
    """The columns of each role. One called rate is taken for that only where there is no probability."""
    if names.rate and names.probability:
        raise InputError("a model has either probabilities or rates. Name just one of those columns.")
    wanted = {role: names.of(role) for role in names._fields if getattr(names, role)}
    taken = {table.find(name) for given in wanted.values() for name in given} | {None}
    rates = names.rate or not (names.probability or table.find("probability") or table.find("rate") in taken)
    needed = ["state", "action", "next_state", "rate" if rates else "probability"]
    needed += ["duration"] * (table.find("duration") not in taken)
    per_time = {name: found for name in OBJECTIVE_PER_TIME if (found := table.find(name))}
    if per_time and not any(getattr(names, role) or table.find(role) for role in ("reward", "cost")):
        name, found = next(iter(per_time.items()))
        wanted[name.removesuffix(PER_TIME)] = [found]
    columns = table.columns({role: names.of(role) for role in needed} | wanted)
    return columns | {"per_time": list(per_time.values())}


def _read_amounts(table: Table, names: ModelColumns, columns: Mapping[str, list[str]], chance: str) -> Arrays:
    """The measures, under the user's spelling of their names; the duration; and what accrues with time."""
    named = dict(zip(names.of("measures"), columns["measures"], strict=True)) if names.measures else {}
    named |= {name: found for name in OBJECTIVE_PER_TIME if (found := table.find(name))}
    named |= {DURATION: columns["duration"][0]} if "duration" in columns else {}
    return {name: table.numbers(column, beside=[chance]) for name, column in named.items()}


def _read_labels(
    table: Table, columns: Mapping[str, list[str]], terminated: Flags | None
) -> tuple[Labels, Labels, GroupedLines, Indices]:
    """The states, the actions, the lines grouped by both, and each line's next state."""
    (states, (state, next_state)), (actions, (action,)) = run_in_threads(
        [
            lambda: table.labels(columns["state"], columns["next_state"], optional=True),
            lambda: table.labels(columns["action"]),
        ]
    )
    if (blank := next_state < 0).any():  # where the episode ends, it does not matter
        if (needed := blank if terminated is None else blank & ~terminated).any():
            raise table.refuse_cell(int(needed.argmax()), columns["next_state"][0], "a label")
        next_state = np.where(blank, state, next_state)
    key = np.multiply(state, len(actions), dtype=np.int32 if len(states) * len(actions) < 2**31 else np.int64)
    key += action
    return states, actions, group_lines(key), next_state


def _refuse_split_actions(table: Table, names: Sequence[str]) -> None:
    """`Run` for `run` in one line takes an outcome from the real action. With rates, no sum shows that."""
    actions, (action,) = table.labels(names)
    refuse_near_duplicates(table, names, actions, action)


def _refuse_unnamed_endings(
    table: Table, columns: Mapping[str, list[str]], raw: RawModel, pairs: GroupedLines
) -> None:
    """To ignore a column such as `done` does no harm only if it leads to states where nothing happens."""
    for name, marked in table.ending_flags([name for names in columns.values() for name in names]):
        state, active = np.repeat(raw.state, np.diff(raw.row_start)), np.zeros(len(raw.states), bool)
        active[state[(raw.next_state != state) | (raw.reward != 0)]] = True
        if active[raw.next_state[pairs.arranged(marked)]].any():
            raise InputError(
                f"{table.name} has a column {name!r}. If it marks endings, say terminated={name!r}; if "
                'not, say terminal="none".'
            )


def _rounding_tolerance(raw: RawModel, decimals: Callable[[Indices], Indices], rows: Indices) -> Floats:
    """What the sum of some rows may be off by: half of the last digit typed, for each outcome."""
    sum_tolerance, error = (
        np.full(len(rows), SUM_TOLERANCE),
        row_sums(raw.row_start, raw.probability)[rows] - 1,
    )
    if len(rough := np.flatnonzero(abs(error) > SUM_TOLERANCE)):
        begin = raw.row_start[rows[rough]]
        sizes = raw.row_start[rows[rough] + 1] - begin
        starts = np.cumsum(sizes) - sizes
        places = decimals(concatenated_ranges(begin, sizes))
        finest = np.maximum(np.maximum.reduceat(places, starts), FEWEST_DECIMALS)
        # A shorter number is exact or has lost its last zeros, so it counts half. Halves round up.
        rounded = (sizes + np.add.reduceat(places == np.repeat(finest, sizes), starts, dtype=int)) / 2
        sum_tolerance[rough] = np.minimum(
            rounded * 0.5 * 0.1**finest + np.copysign(1e-12, error[rough]), MAX_ROUNDING
        )
    return sum_tolerance


def _with_endings(raw: RawModel, terminal: object, start: object) -> RawModel:
    """Apply the `terminal=` rule. The rows of a state that is declared terminal are never used."""
    has_action = np.zeros(len(raw.states), bool)
    has_action[raw.state] = True
    declared = declared_terminal(terminal, raw.states, has_action)
    if (ends := declared[raw.state]).any():
        raw = select_rows(raw, np.flatnonzero(~ends))
    refuse_dead_ends(
        raw.states,
        has_action,
        declared,
        raw.next_state,
        lambda: (raw.probability > 0) & (True if raw.terminated is None else ~raw.terminated),
        lambda outcome: raw.place(np.array([outcome])),
    )
    _refuse_near_duplicates(raw, start)
    return raw


def _refuse_near_duplicates(raw: RawModel, start: object) -> None:
    """`Worn` for `worn` in one row would quietly take an action away from the real state."""
    if not isinstance(raw.states[0], str):
        return
    reached = np.zeros(len(raw.states), bool)
    reached[raw.next_state] = True
    if start is not None and not isinstance(start, list | np.ndarray):
        reached[raw.states.indices(start if isinstance(start, Mapping) else [start], "start state")] = True
    if reached.all():
        return
    text = raw.states.to_columns("state")["state"].cast(pl.String)
    key = fuzzy_key(text)
    duplicates = key.is_in(key.filter(reached).implode()).fill_null(False).to_numpy() & ~reached
    if (rows := duplicates[raw.state]).any():
        row = int(rows.argmax())
        index = int(raw.state[row])
        other = raw.states[int((key.eq_missing(key[index]).to_numpy() & reached).argmax())]
        place = raw.place(raw.row_start[row : row + 1])
        raise InputError(
            f"{place}nothing leads to the state {short_repr(raw.states[index])}. "
            f"Did you mean {short_repr(other)}? If it is a state of its own, name it in start."
        )


def model_frame(mdp: LabelledModel) -> pl.DataFrame:
    """A model as a table that reads back to the same values.

    A step into a terminal state that is worth nothing is marked `terminated`. Any other terminal state gets
    one row, which pays its worth and ends.
    """
    dynamics, outcomes = mdp.dynamics, mdp.outcomes
    row = np.repeat(np.arange(len(dynamics.action)), np.diff(outcomes.row_start))
    state = dynamics.row_states()[row]
    reward = outcomes.reward if len(outcomes.reward) else dynamics.reward[row]
    terminal = dynamics.is_terminal()
    worthless = terminal & (dynamics.terminal_value == 0)
    terminated = worthless[outcomes.next_state] | (outcomes.terminated if len(outcomes.terminated) else False)
    unlisted = np.bincount(outcomes.next_state, minlength=len(terminal)) == 0
    exits = np.flatnonzero(terminal & (~worthless | unlisted))
    reward = np.concatenate([reward, dynamics.terminal_value[exits]])
    actions = mdp.actions if len(mdp.actions) else Labels(["exit"])
    ending: Flags = np.concatenate([terminated, np.ones(len(exits), bool)])
    objective, amounts = "cost" if mdp.cost else "reward", dict(mdp.measures)
    figures = _chance_and_time(mdp, len(exits)) | {objective: signed(reward, mdp.cost)}
    if mdp.accrued:
        figures[objective] = figures[objective] - np.append(mdp.accrued.of_outcomes(outcomes), 0 * exits)
        amounts[objective + PER_TIME] = mdp.accrued
    for name, amount in amounts.items():
        values = amount.of_outcomes(outcomes)
        if name.endswith(PER_TIME) and mdp.duration:
            values = values / np.maximum(mdp.duration.of_outcomes(outcomes), np.finfo(float).tiny)
        figures[f"measure_{name}" if name in ModelColumns._fields else name] = np.append(values, 0 * exits)
    figures |= {"terminated": ending} if ending.any() else {}
    chosen = actions.to_columns("action", np.concatenate([dynamics.action[row], exits * 0]), taken=[*figures])
    origin = mdp.states.to_columns("state", np.concatenate([state, exits]), taken=[*chosen, *figures])
    target = mdp.states.to_columns("state", np.concatenate([outcomes.next_state, exits])).values()
    return pl.DataFrame(
        origin | chosen | {f"next_{x}": y for x, y in zip(origin, target, strict=True)} | figures
    )


def _chance_and_time(mdp: LabelledModel, exits: int) -> Arrays:
    """The probability and any duration, or else the rate. What a terminal state is worth comes at once."""
    probability = np.append(mdp.outcomes.probability, np.ones(exits))
    if mdp.duration is None:
        return {"probability": probability}
    instant = np.full(exits, 1e-12 * mdp.duration.by_row.min(initial=1.0))
    duration = np.append(mdp.duration.of_outcomes(mdp.outcomes), instant)
    if mdp.continuous_time:
        return {"rate": probability / duration}
    return {"probability": probability, DURATION: duration}
