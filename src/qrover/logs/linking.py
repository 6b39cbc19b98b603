"""From rows in order to episodes: what followed each row, and where an episode ends or is cut off."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import MOST_SUGGESTED_FROM, Labels, short_repr
from qrover.logs.log import Log
from qrover.logs.ordering import Order
from qrover.logs.settings import Layout
from qrover.logs.states import States
from qrover.mdp.terminal import declared_terminal, refuse_dead_ends, terminal_rule
from qrover.tables.codes import ranks
from qrover.tables.table import Table

NO_ACTION = "(end)"  # of a last row that pays something but decides nothing
LINKED_SHARE = 0.5  # of the rows that must lead to the next one, for a table to count as in order


@dataclass
class Rows:
    """The cells of each row. An empty action is -1, and an empty reward NaN."""

    states: States
    actions: Labels
    action: Indices
    reward: Floats
    terminated: Flags
    truncated: Flags
    propensity: Floats | None
    source: Indices | None  # the table's row, where other columns are to be looked up

    def taken(self, take: Callable[[Any], Any]) -> "Rows":
        states = self.states._replace(
            state=take(self.states.state),
            next_state=None if self.states.next_state is None else take(self.states.next_state),
        )
        names = ("action", "reward", "terminated", "truncated", "propensity", "source")
        columns = {name: take(column) for name in names if (column := getattr(self, name)) is not None}
        return replace(self, states=states, **columns)


def link(
    table: Table,
    columns: Mapping[str, list[str]],
    rows: Rows,
    order: Order,
    layout: Layout,
    terminal: Any,
    keywords: Mapping[str, Any],
) -> tuple[Log, Indices | None]:
    """Also gives the `source` of each of the log's rows."""
    linker = _Linker(table, columns, rows.taken(order.arranged), order)
    ends = linker.terminal_states(terminal)
    if layout.prior_action:
        linker.move_actions_up()
    if linker.rows.states.next_state is None:
        linker.imply_next_states(ends, layout.complete)
    else:
        linker.follow_next_states(ends, layout.complete, terminal_rule(terminal) == "none")
    return linker.log(keywords), linker.rows.source


class _Linker:
    def __init__(self, table: Table, columns: Mapping[str, list[str]], rows: Rows, order: Order) -> None:
        self.table, self.columns, self.rows, self.order = table, columns, rows, order
        self.unit = order.unit
        self.last = np.append(order.unit[1:] != order.unit[:-1], True) | rows.truncated  # of an episode
        self.notes: list[str] = []
        self.loose_starts: Indices | None = None
        self.moved = 0  # how many rows the actions and rewards were moved up

    def terminal_states(self, terminal: Any) -> Flags:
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

    def _those_reached(self, terminal: Any) -> Any:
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

    def imply_next_states(self, ends: Flags, complete: bool) -> None:
        """A last row with no action, or in a terminal state, only shows where the row before it led."""
        rows, state = self.rows, self.rows.states.state
        at_end = ends[state] if ends.any() else np.zeros(len(state), bool)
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
        self._settle_last_rows(at_end | (self.last & (rows.action < 0)))

    def _settle_last_rows(self, final: Flags) -> None:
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

    def follow_next_states(self, ends: Flags, complete: bool, none_terminal: bool) -> None:
        rows, states = self.rows, self.rows.states
        assert states.next_state is not None
        self._refuse_empty(np.True_)
        if (unknown := (states.next_state[:-1] < 0) & ~self.last[:-1] & ~rows.terminated[:-1]).any():
            to_blank = np.flatnonzero(unknown & states.blank()[1:])
            states.next_state[to_blank] = states.state[to_blank + 1]
        if ends.any():
            rows.terminated |= np.append(ends, False)[states.next_state]
            if (inside := ends[states.state] & ~rows.terminated).any():
                label = short_repr(states.labels[states.state[inside.argmax()]])
                raise InputError(
                    f"{self._place(inside.argmax())}the terminal state {label} leads on to another."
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
            self._refuse_dead_ends(ends)
        if (
            not self.columns["episode"]
            and broken.sum() > LINKED_SHARE * (~rows.terminated & ~rows.truncated).sum()
        ):
            self._find_loose_starts()

    def _check_breaks(self, broken: Flags) -> None:
        if not len(places := np.flatnonzero(broken)):
            return
        if len(places) > max(1, LINKED_SHARE * np.count_nonzero(~self.last)) and not self.columns["time"]:
            raise InputError(
                f"{self._place(places[0])}the next state is not the state of the episode's next row, and so "
                f"it is in {len(places):,} rows. Name the time that puts them in order."
            )
        self._note(places, "the next state is not the state of the episode's next row; it is used as given")

    def _refuse_dead_ends(self, ends: Flags) -> None:
        """Where a flag says that the record was cut off, a state with no rows needs no declaring."""
        rows, (labels, _, next_state, *_) = self.rows, self.rows.states
        assert next_state is not None
        cut = rows.truncated | (self.last & bool(self.columns["terminated"] and self.columns["episode"]))
        goes_on = ~rows.terminated & ~cut & (next_state >= 0)
        try:
            refuse_dead_ends(labels, self._acting(), ends, next_state, lambda: goes_on, self._place)
        except InputError as error:
            raise InputError(
                f'{error} If the records were only cut off there, say terminal="none".'
            ) from None

    def _find_loose_starts(self) -> None:
        """Whole episodes, however shuffled, begin in the states that are left more often than reached."""
        rows, states = self.rows, self.rows.states
        assert states.next_state is not None
        size, reached = len(states.labels), states.next_state[~rows.terminated & (states.next_state >= 0)]
        surplus = np.bincount(states.state, minlength=size) - np.bincount(reached, minlength=size)
        whole = surplus.min() >= 0 and surplus.any()
        self.last[:] = True
        self.loose_starts = np.repeat(np.arange(size), surplus) if whole else states.state
        self.notes.append(
            "The rows do not follow one another and name no episode, so they count as independent, and "
            "values are "
            + ("from the states that nothing led to." if whole else "averaged over the states of all rows.")
        )

    def log(self, keywords: Mapping[str, Any]) -> Log:
        rows, states = self.rows, self.rows.states
        assert states.next_state is not None
        episode_start = np.append(0, np.flatnonzero(self.last) + 1)
        first = episode_start[:-1]
        unit = ranks([self.unit[first]])[1][0] if self.columns["episode"] else np.arange(len(first))
        return Log(
            self.table.source, states.labels, rows.actions, states.state, rows.action, rows.reward,
            states.next_state, rows.terminated, episode_start, unit,
            cost=bool(self.columns["cost"]), propensity=rows.propensity, loose_starts=self.loose_starts,
            features=states.features, points=states.points, notes=tuple(self.notes), layout=keywords,
            paths=tuple(self.table.paths),
        )  # fmt: skip

    def _acting(self) -> Flags:
        acts, decides = np.zeros(len(self.rows.states.labels), bool), self.rows.action >= 0
        acts[self.rows.states.state if decides.all() else self.rows.states.state[decides]] = True
        return acts

    def _refuse_empty(self, needed: Flags | np.bool_) -> None:
        pay = "cost" if self.columns["cost"] else "reward"
        for role, empty in (("action", self.rows.action < 0), (pay, np.isnan(self.rows.reward))):
            if (empty := empty & needed).any():
                raise self._refusal(int(empty.argmax()), role)

    def _refusal(self, place: int, role: str) -> InputError:
        place += self.moved
        row = int(place if self.order.rows is None else self.order.rows[place])
        cells = {name: self.table.column(name)[row] for name in self.columns[role]}
        name = next((name for name, cell in cells.items() if not str(cell or "").strip()), next(iter(cells)))
        return self.table.refuse_cell(row, name, "a value")

    def _place(self, places: Any) -> str:
        return self.table.place(places if self.order.rows is None else self.order.rows[places])

    def _note(self, places: Indices, text: str) -> None:
        more = f" ({len(places):,} rows in all)" if len(places) > 3 else ""
        self.notes.append(f"{self._place(places[:3])}{text}{more}.")
