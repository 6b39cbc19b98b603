"""From rows in order to episodes: what followed each row, and where an episode ends or is cut off."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import MOST_SUGGESTED_FROM, Label, Labels, short_repr
from qrover.logs.ordering import RowOrder
from qrover.logs.settings import LogSettings
from qrover.logs.states import StateColumns
from qrover.mdp.endpoints import declared_terminal, refuse_dead_ends, terminal_rule
from qrover.tables.codes import ranks
from qrover.tables.table import Table

NO_ACTION = "(end)"  # of a last row that pays something but decides nothing
LINKED_SHARE = 0.5  # of the rows that must lead to the next one, for a table to count as in order


@dataclass
class LogRows:
    """The cells of each row. An empty action is -1, and an empty reward NaN."""

    states: StateColumns
    actions: Labels
    action: Indices
    reward: Floats
    terminated: Flags
    truncated: Flags
    propensity: Floats | None
    source: Indices | None  # the table's row, where other columns are to be looked up

    def taken(self, take: Callable[[Array], Array]) -> "LogRows":
        """With every column selected or reordered in the same way."""
        states = self.states._replace(
            state=take(self.states.state),
            next_state=None if self.states.next_state is None else take(self.states.next_state),
        )
        names = ("action", "reward", "terminated", "truncated", "propensity", "source")
        columns: dict[str, Any] = {
            name: take(column) for name in names if (column := getattr(self, name)) is not None
        }
        return replace(self, states=states, **columns)


class LinkedRows(NamedTuple):
    """The rows that are decisions, in order, and how they form episodes. `Log` explains the fields."""

    rows: LogRows
    next_state: Indices
    episode_start: Indices
    unit: Indices
    inferred_starts: Indices | None
    notes: tuple[str, ...]
    episode_names: tuple[Labels, Indices] | None
    period: str


def link_rows(
    table: Table,
    columns: Mapping[str, list[str]],
    rows: LogRows,
    order: RowOrder,
    settings: LogSettings,
    terminal: object,
) -> LinkedRows:
    """`columns` names the table's columns for each role, and `terminal` is as `Log.read` takes it."""
    linker = _Linker(table, columns, rows.taken(order.arranged), order)
    is_terminal = linker.terminal_states(terminal)
    if settings.prior_action:
        linker.move_actions_up()
    if linker.rows.states.next_state is None:
        linker.imply_next_states(is_terminal, settings.complete)
    else:
        linker.follow_next_states(is_terminal, settings.complete, terminal_rule(terminal) == "none")
    return linker.result()


class _Linker:
    """Changes `rows` in place. `last` flags the last row of each episode, as far as that is known yet."""

    def __init__(
        self, table: Table, columns: Mapping[str, list[str]], rows: LogRows, order: RowOrder
    ) -> None:
        self.table, self.columns, self.rows, self.order = table, columns, rows, order
        self.unit = order.unit
        self.last = np.append(order.unit[1:] != order.unit[:-1], True) | rows.truncated
        self.notes: list[str] = []
        self.inferred_starts: Indices | None = None
        self.moved = 0  # how many rows the actions and rewards were moved up

    def terminal_states(self, terminal: object) -> Flags:
        states = self.rows.states
        if terminal is None or terminal_rule(terminal) == "none":
            return np.zeros(len(states.labels), bool)
        if states.features:
            raise InputError(
                f"the states of {self.table.name} are measurements, so none can be named as terminal. Mark "
                "the endings with terminated=, or read the states as labels with continuous=False."
            )
        if isinstance(terminal, list | set | range | np.ndarray) and terminal_rule(terminal) is None:
            terminal = self._those_reached(terminal)
        return declared_terminal(terminal, states.labels, self._acting())

    def _those_reached(self, terminal: Collection[Label]) -> Collection[Label]:
        """A log need not reach every ending. A name that is near an undeclared state's is a mistake."""
        labels = self.rows.states.labels
        reached = [each for each in terminal if each in labels]
        absent = [each for each in terminal if each not in labels]
        if not reached or not absent or getattr(terminal, "dtype", None) == np.bool_:
            return terminal
        others = np.delete(np.arange(len(labels)), labels.find_all(reached))[:MOST_SUGGESTED_FROM]
        names = [name for name in labels.take(others[~self._acting()[others]]) if isinstance(name, str)]
        if any(did_you_mean(each, names, 0) for each in absent):
            return terminal
        self.notes.append(f"The log never reaches the terminal states {short_repr(absent)}.")
        return reached

    def move_actions_up(self) -> None:
        """Give each row the action and reward of the row after it. A skipped time then cuts the record."""
        rows = self.rows
        self.last[:-1] |= self.order.gaps()
        rows.truncated = rows.truncated | np.append(self.order.gaps(), False)
        final = self.last | rows.terminated
        rows.action = np.where(final, -1, np.roll(rows.action, -1))
        rows.reward = np.where(final, np.nan, np.roll(rows.reward, -1))
        rows.propensity = None if rows.propensity is None else np.roll(rows.propensity, -1)
        self.moved = 1

    def imply_next_states(self, is_terminal: Flags, complete: bool) -> None:
        """A last row with no action, or in a terminal state, only shows where the row before it led."""
        rows, state = self.rows, self.rows.states.state
        at_end = is_terminal[state] if is_terminal.any() else np.zeros(len(state), bool)
        if at_end.any():  # a panel may go on listing a machine that is scrapped
            self.last |= at_end & ~np.append(at_end[1:], False)
        rows.terminated |= self.last & (at_end | (complete & ~rows.truncated))
        self.last |= rows.terminated
        next_state = np.append(state[1:], np.int32(-1))
        next_state[self.last] = -1
        if len(gaps := np.flatnonzero(self.order.gaps() & ~self.last[:-1])):
            next_state[gaps] = -1
            self._note(gaps, "a time is skipped after the row, so what followed it counts as unknown")
        rows.states = rows.states._replace(next_state=next_state)
        self._drop_final_rows(at_end | (self.last & (rows.action < 0)))

    def _drop_final_rows(self, final: Flags) -> None:
        """Drop the `final` rows, which decide nothing, unless they end an episode and pay something."""
        rows = self.rows
        if (paying := final & (np.nan_to_num(rows.reward) != 0) & (rows.terminated | ~self.last)).any():
            if (unnamed := paying & (rows.action < 0)).any():
                rows.actions = Labels([*rows.actions, NO_ACTION])
                rows.action[unnamed] = len(rows.actions) - 1
            final = final & ~paying
        self._refuse_empty(~final)
        if final.all():
            raise InputError(f"{self.table.name} has no row with a decision in it.")
        if len(dropped := np.flatnonzero(final)):
            if not self.moved:
                self._note(dropped, "the row decides nothing, and only shows where the row before it led")
            episode = np.cumsum(self.last) - self.last
            ended = rows.terminated[self.last][episode[~final]]
            self.rows, self.unit = rows.taken(lambda column: column[~final]), self.unit[~final]
            self.last = np.diff(episode[~final], append=-1) != 0
            self.rows.terminated = self.last & ended

    def follow_next_states(self, is_terminal: Flags, complete: bool, none_terminal: bool) -> None:
        """Check the next states that the table gives. With no episode column, they mark the episodes."""
        rows, states = self.rows, self.rows.states
        assert states.next_state is not None
        self._refuse_empty(np.True_)
        if (unknown := (states.next_state[:-1] < 0) & ~self.last[:-1] & ~rows.terminated[:-1]).any():
            to_blank = np.flatnonzero(unknown & states.blank()[1:])
            states.next_state[to_blank] = states.state[to_blank + 1]
        if is_terminal.any():
            rows.terminated |= np.append(is_terminal, False)[states.next_state]
            if (inside := is_terminal[states.state] & ~rows.terminated).any():
                label = short_repr(states.labels[states.state[inside.argmax()]])
                raise InputError(
                    f"{self._place(int(inside.argmax()))}the terminal state {label} leads on to another."
                )
        self.last |= rows.terminated
        broken = np.append(~states.same(states.next_state[:-1], states.state[1:]), False) & ~self.last
        if self.columns["episode"]:
            self._check_breaks(broken)
        else:
            self.last |= broken
        if complete:
            rows.terminated |= self.last & ~rows.truncated
        if (blank := (states.next_state < 0) & ~self.last).any():
            raise self._refusal(int(blank.argmax()), "next_state")
        if not (states.features or none_terminal):
            self._refuse_dead_ends(is_terminal)
        if (
            not self.columns["episode"]
            and broken.sum() > LINKED_SHARE * (~rows.terminated & ~rows.truncated).sum()
        ):
            self._infer_starts()

    def _check_breaks(self, broken: Flags) -> None:
        if not len(places := np.flatnonzero(broken)):
            return
        if len(places) > max(1, LINKED_SHARE * np.count_nonzero(~self.last)) and not self.columns["time"]:
            raise InputError(
                f"{self._place(places[0])}the next state is not the state of the episode's next row, and so "
                f"it is in {len(places):,} rows. Name the time that puts them in order."
            )
        self._note(places, "the next state is not the state of the episode's next row; it is used as given")

    def _refuse_dead_ends(self, is_terminal: Flags) -> None:
        """Where a flag says that the record was cut off, a state with no rows needs no declaring."""
        rows, labels, next_state = self.rows, self.rows.states.labels, self.rows.states.next_state
        assert next_state is not None
        cut = rows.truncated | (self.last & bool(self.columns["terminated"] and self.columns["episode"]))
        continues = ~rows.terminated & ~cut & (next_state >= 0)
        try:
            refuse_dead_ends(labels, self._acting(), is_terminal, next_state, lambda: continues, self._place)
        except InputError as error:
            raise InputError(
                f'{error} If the records were only cut off there, say terminal="none".'
            ) from None

    def _infer_starts(self) -> None:
        """Whole episodes, however shuffled, begin in the states that are left more often than reached."""
        rows, states = self.rows, self.rows.states
        assert states.next_state is not None
        size, reached = len(states.labels), states.next_state[~rows.terminated & (states.next_state >= 0)]
        surplus = np.bincount(states.state, minlength=size) - np.bincount(reached, minlength=size)
        whole = surplus.min() >= 0 and surplus.any()
        self.last[:] = True
        self.inferred_starts = np.repeat(np.arange(size), surplus) if whole else states.state
        self.notes.append(
            "The rows do not follow one another and name no episode, so they count as independent, and "
            "values are "
            + ("from the states that nothing led to." if whole else "averaged over the states of all rows.")
        )

    def result(self) -> LinkedRows:
        assert self.rows.states.next_state is not None
        episode_start = np.append(0, np.flatnonzero(self.last) + 1)
        first = episode_start[:-1]
        unit: Indices = np.arange(len(first))
        names = None
        if self.columns["episode"] and self.order.labels and self.order.label is not None:
            _, (unit,) = ranks([self.unit[first]])
            label_of_unit = np.empty(len(self.order.labels), np.int32)
            label_of_unit[self.order.unit] = self.order.label
            names = self.order.labels, label_of_unit[self.unit[first]]
        return LinkedRows(
            rows=self.rows,
            next_state=self.rows.states.next_state,
            episode_start=episode_start,
            unit=unit,
            inferred_starts=self.inferred_starts,
            notes=tuple(self.notes),
            episode_names=names,
            period=self.order.period(next(iter(self.columns.get("time") or ()), "")),
        )

    def _acting(self) -> Flags:
        """For each state, whether some row takes an action in it."""
        acts, decides = np.zeros(len(self.rows.states.labels), bool), self.rows.action >= 0
        acts[self.rows.states.state if decides.all() else self.rows.states.state[decides]] = True
        return acts

    def _refuse_empty(self, needed: Flags | np.bool_) -> None:
        objective = "cost" if self.columns["cost"] else "reward"
        for role, empty in (("action", self.rows.action < 0), (objective, np.isnan(self.rows.reward))):
            if (empty := empty & needed).any():
                raise self._refusal(int(empty.argmax()), role)

    def _refusal(self, place: int, role: str) -> InputError:
        place += self.moved
        row = int(place if self.order.rows is None else self.order.rows[place])
        cells = {name: self.table.column(name)[row] for name in self.columns[role]}
        name = next((name for name, cell in cells.items() if not str(cell or "").strip()), next(iter(cells)))
        return self.table.refuse_cell(row, name, "a value")

    def _place(self, places: Indices | int) -> str:
        return self.table.place(places if self.order.rows is None else self.order.rows[places])

    def _note(self, places: Indices, text: str) -> None:
        more = f" ({len(places):,} rows in all)" if len(places) > 3 else ""
        self.notes.append(f"{self._place(places[:3])}{text}{more}.")
