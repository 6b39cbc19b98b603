"""Models as tables, with a row for each outcome: in and out."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.concurrency import run_in_threads
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.mdp.assemble import SUM_SLACK, Draft, row_sums, select_rows
from qrover.mdp.description import ModelSource
from qrover.mdp.pairs import Pairs, by_pair
from qrover.mdp.terminal import declared_terminal, refuse_dead_ends
from qrover.tables.codes import fuzzy_key
from qrover.tables.sources import read_table
from qrover.tables.table import Table

if TYPE_CHECKING:
    from qrover.mdp.model import MDP

MOST_ROUNDING = 0.0201  # six outcomes of 0.17
FEWEST_DECIMALS = 2  # 0.5 and 0.4 lack an outcome; they are not rounded


class Columns(NamedTuple):
    """The user's name for each role, or None for the role's own."""

    state: str | Sequence[str] | None
    action: str | Sequence[str] | None
    next_state: str | Sequence[str] | None
    probability: str | None
    reward: str | None
    cost: str | None
    terminated: str | None

    def of(self, role: str) -> list[str]:
        given = getattr(self, role)
        if not given and role == "next_state" and len(self.of("state")) > 1:
            return [f"next_{name}" for name in self.of("state")]
        return (
            [str(name) for name in given]
            if isinstance(given, list | tuple) and given
            else [str(given or role)]
        )


def read(source: Any, names: Columns, **options: Any) -> Table:
    return read_table(source, [name for role in names._fields for name in names.of(role)], **options)


def source_of(source: object, name: str, keywords: Mapping[str, Any]) -> ModelSource | None:
    """How a command reads this file again, if one can."""
    given = {name: value for name, value in keywords.items() if value is not None}
    words = [x for value in given.values() for x in (value if isinstance(value, list) else [value])]
    typable = all(isinstance(word, str | int) for word in words) and not isinstance(given.get("start"), list)
    return (
        ModelSource("table", name, given, given)
        if typable and isinstance(source, str | os.PathLike)
        else None
    )


def table_draft(table: Table, names: Columns, terminal: Any, start: Any) -> Draft:
    needed = {role: names.of(role) for role in ("state", "action", "next_state", "probability")}
    columns = table.columns(needed | {role: names.of(role) for role in names._fields if getattr(names, role)})
    (chance,), (pay,) = columns["probability"], columns.get("reward") or columns["cost"]
    flag = columns["terminated"][0] if names.terminated else table.find("terminated")
    terminated = None if flag is None else table.flags(flag)
    # Side by side, since each has steps that use only one core.
    jobs: list[Callable[[], Any]] = [
        lambda: _pairs(table, columns, terminated),
        lambda: [table.numbers(chance, beside=[pay]), table.numbers(pay, beside=[chance])],
    ]
    (states, actions, pairs, next_state), numbers = run_in_threads(jobs)
    cells: list[Any] = [*numbers, next_state, terminated]
    if pairs.places is not None:
        cells = run_in_threads([functools.partial(pairs.arranged, values) for values in cells])
    draft = Draft(
        states,
        actions,
        pairs.keys // len(actions),
        pairs.keys % len(actions),
        pairs.row_start,
        probability=cells[0],
        reward=cells[1],
        next_state=cells[2],
        terminated=cells[3],
        cost="cost" in columns,
        typed=True,
        place=lambda outcomes: table.place(pairs.lines(outcomes)),
    )
    slack = functools.partial(_rounding, draft, lambda some: table.decimals(chance, pairs.lines(some)))
    if flag is None and terminal is None:
        _refuse_unnamed_endings(table, columns, draft, pairs)
    return _with_endings(replace(draft, slack=slack), terminal, start)


def _pairs(
    table: Table, columns: Mapping[str, list[str]], terminated: Flags | None
) -> tuple[Labels, Labels, Pairs, Indices]:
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
    return states, actions, by_pair(key), next_state


def _refuse_unnamed_endings(
    table: Table, columns: Mapping[str, list[str]], draft: Draft, pairs: Pairs
) -> None:
    """To ignore a column such as `done` does no harm only if it leads to states where nothing happens."""
    for name, marked in table.ending_flags([name for names in columns.values() for name in names]):
        state, lively = np.repeat(draft.state, np.diff(draft.row_start)), np.zeros(len(draft.states), bool)
        lively[state[(draft.next_state != state) | (draft.reward != 0)]] = True
        if lively[draft.next_state[pairs.arranged(marked)]].any():
            raise InputError(
                f"{table.name} has a column {name!r}. If it marks endings, say terminated={name!r}; if "
                'not, say terminal="none".'
            )


def _rounding(draft: Draft, decimals: Callable[[Indices], Indices], rows: Indices) -> Floats:
    """What the sum of some rows may be off by: half of the last digit typed, for each outcome."""
    slack, error = np.full(len(rows), SUM_SLACK), row_sums(draft.row_start, draft.probability)[rows] - 1
    if len(rough := np.flatnonzero(abs(error) > SUM_SLACK)):
        begin = draft.row_start[rows[rough]]
        sizes = draft.row_start[rows[rough] + 1] - begin
        starts = np.cumsum(sizes) - sizes
        typed = decimals(np.arange(sizes.sum()) + np.repeat(begin - starts, sizes))
        finest = np.maximum(np.maximum.reduceat(typed, starts), FEWEST_DECIMALS)
        # A shorter number is exact or has lost its last zeros, so it counts half. Halves round up.
        rounded = (sizes + np.add.reduceat(typed == np.repeat(finest, sizes), starts, dtype=int)) / 2
        slack[rough] = np.minimum(
            rounded * 0.5 * 0.1**finest + np.copysign(1e-12, error[rough]), MOST_ROUNDING
        )
    return slack


def _with_endings(draft: Draft, terminal: Any, start: Any) -> Draft:
    """Apply the `terminal=` rule. The rows of a state that is declared terminal are never used."""
    acts = np.zeros(len(draft.states), bool)
    acts[draft.state] = True
    declared = declared_terminal(terminal, draft.states, acts)
    if (ends := declared[draft.state]).any():
        draft = select_rows(draft, np.flatnonzero(~ends))
    refuse_dead_ends(
        draft.states,
        acts,
        declared,
        draft.next_state,
        lambda: (draft.probability > 0) & (True if draft.terminated is None else ~draft.terminated),
        lambda outcome: draft.place(np.array([outcome])),
    )
    _refuse_near_twins(draft, start)
    return draft


def _refuse_near_twins(draft: Draft, start: Any) -> None:
    """`Worn` for `worn` in one row would quietly take an action away from the real state."""
    if not isinstance(draft.states[0], str):
        return
    reached = np.zeros(len(draft.states), bool)
    reached[draft.next_state] = True
    if start is not None and not isinstance(start, list | np.ndarray):
        reached[draft.states.indices(start if isinstance(start, Mapping) else [start], "start state")] = True
    if reached.all():
        return
    text = draft.states.to_columns("state")["state"].cast(pl.String)
    key = fuzzy_key(text)
    twins = key.is_in(key.filter(reached).implode()).fill_null(False).to_numpy() & ~reached
    if (rows := twins[draft.state]).any():
        row = int(rows.argmax())
        index = int(draft.state[row])
        other = draft.states[int((key.eq_missing(key[index]).to_numpy() & reached).argmax())]
        place = draft.place(draft.row_start[row : row + 1])
        raise InputError(
            f"{place}nothing leads to the state {short_repr(draft.states[index])}. "
            f"Did you mean {short_repr(other)}? If it is a state of its own, name it in start."
        )


def model_frame(mdp: "MDP") -> pl.DataFrame:
    """A step into a terminal state that is worth nothing is marked `terminated`. Any other terminal state
    gets one row, which pays its worth and ends."""
    dynamics, outcomes = mdp.dynamics, mdp.outcomes
    row = np.repeat(np.arange(len(dynamics.action)), np.diff(outcomes.row_start))
    state = np.repeat(np.arange(len(mdp.states)), np.diff(dynamics.state_start))[row]
    reward = outcomes.reward if len(outcomes.reward) else dynamics.reward[row]
    terminal = np.diff(dynamics.state_start) == 0
    worthless = terminal & (dynamics.terminal_value == 0)
    terminated = worthless[outcomes.next_state] | (outcomes.terminated if len(outcomes.terminated) else False)
    unlisted = np.bincount(outcomes.next_state, minlength=len(terminal)) == 0
    exits = np.flatnonzero(terminal & (~worthless | unlisted))
    reward = np.concatenate([reward, dynamics.terminal_value[exits]])
    actions = mdp.actions if len(mdp.actions) else Labels(["exit"])
    ending: Flags = np.concatenate([terminated, np.ones(len(exits), bool)])
    figures = {
        "probability": np.concatenate([outcomes.probability, np.ones(len(exits))]),
        "cost" if mdp.cost else "reward": 0.0 - reward if mdp.cost else reward,
    } | ({"terminated": ending} if ending.any() else {})
    chosen = actions.to_columns("action", np.concatenate([dynamics.action[row], exits * 0]), taken=[*figures])
    origin = mdp.states.to_columns("state", np.concatenate([state, exits]), taken=[*chosen, *figures])
    target = mdp.states.to_columns("state", np.concatenate([outcomes.next_state, exits])).values()
    return pl.DataFrame(
        origin | chosen | {f"next_{x}": y for x, y in zip(origin, target, strict=True)} | figures
    )
