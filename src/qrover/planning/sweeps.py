"""The Bellman sweep, and what it proves about the values that it was given."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from qrover.core.arrays import Floats, Indices
from qrover.core.jit import kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.running import over_states, size

EPSILON = float(np.finfo(float).eps)
ONE = np.uint64(1)


class Backup(NamedTuple):
    """The arrays of a sweep. The next sweep writes over them."""

    before: Floats  # the values that went in
    after: Floats  # the best Q-value in each state
    q: Floats  # for each row
    rows: Indices  # the greedy row in each state, or -1 in a terminal one


class Packed(NamedTuple):
    """One row for each state, copied side by side: scattered rows take five times as long to read."""

    wanted: Indices  # the rows to follow
    held: Indices  # the rows that are here
    reward: Floats
    start: Indices  # each state has room for its longest row
    end: Indices
    next_state: Indices
    probability: Floats


class Sweeper:
    """Sweeps one model again and again. Each `sweep` leaves the range of the change in `low` and `high`.

    With `relative`, a change that all states share is not counted in `gap`: where nothing ever ends,
    it moves every value alike, and can be added on at the end.
    """

    patient = False  # whether plain sweeps are so quick that a linear solve would not pay
    _before: Any  # arrays, wherever the sweeps run
    _after: Any
    _q: Any
    _rows: Any
    _packed: Packed | None = None

    def __init__(
        self,
        dynamics: Dynamics,
        discount: float,
        values: Floats | None = None,
        rows: Indices | None = None,
        relative: bool = False,
    ) -> None:
        self.dynamics, self.discount, self.states = dynamics, float(discount), len(dynamics.terminal_value)
        self.relative = relative and discount < 1 and not can_end(dynamics)
        self.low, self.high, self.size, self.changed, self.widest = -math.inf, math.inf, 0.0, 0, 0
        self._all_zero = True
        self._allocate()
        self.load(values, rows)

    @property
    def gap(self) -> float:
        """How far the last values were from a fixed point."""
        return (self.high - self.low) / 2 if self.relative else max(self.high, -self.low)

    @property
    def noise(self) -> float:
        """The most that rounding can have added to the change in any state."""
        return self.noise_at(self.size)

    def noise_at(self, size: float) -> float:
        # For each outcome, a row may miss a sum of 1 by 2 epsilon, and adding it up costs 1 more.
        # A huge penalty does not count: its row is never near the best.
        return (3 * self.widest + 6) * EPSILON * size

    def settled(self, target: float) -> bool:
        """Whether the gap is within the target or lost in rounding, or the values have overflowed."""
        return not self.gap > max(target, self.noise)

    def centred(self) -> Floats:
        """The values that the last sweep started from, with the change that all states share added on."""
        shift = (self.low + self.high) / 2 / (1 - self.discount) if self.relative else 0.0
        return self.fetch().before + shift

    def sweep(self) -> None:
        """Back up every state. A state keeps its row unless another is better by more than rounding."""
        low, high, self.size, self.changed, widest = self._sweep(0.0 if self._all_zero else self.discount)
        self.low, self.high = (low, high) if math.isfinite(self.size) else (-math.inf, math.inf)
        self.widest, self._all_zero = max(widest, self.widest), False

    def advance(self) -> None:
        """Make the last sweep's result the next one's start."""
        self._before, self._after = self._after, self._before

    def follow(self) -> float:
        """Take one step of evaluating the greedy policy, from the next sweep's start. Gives the gap."""
        low, high = self._follow()
        self.advance()
        return (high - low) / 2 if self.relative else max(high, -low)

    def fetch(self) -> Backup:
        return Backup(self._before, self._after, self._q, self._rows)

    def load(self, values: Floats | None = None, rows: Indices | None = None) -> None:
        """Set the next sweep's start, or the policy, or both."""
        if values is not None:
            self._before[:], self._all_zero = values, False
        if rows is not None:
            self._rows[:] = rows

    def stop_following(self) -> None:
        """Free the memory that `follow` took."""
        self._packed = None

    def _allocate(self) -> None:
        self._before, self._after = np.zeros(self.states), np.empty(self.states)
        self._q, self._rows = np.empty(len(self.dynamics.reward)), np.full(self.states, -1, np.int64)

    def _sweep(self, discount: float) -> tuple[float, float, float, int, int]:
        steps = size(self.dynamics) - (0 if discount else len(self.dynamics.next_state))
        parts = over_states(_sweep, steps, self.dynamics, discount, self.noise / 2, *self.fetch())
        low, high, largest, changed, widest = zip(*parts, strict=True)
        return float(min(low)), float(max(high)), float(max(largest)), int(sum(changed)), int(max(widest))

    def _follow(self) -> tuple[float, float]:
        steps = self.states * (2 + len(self.dynamics.next_state) // max(len(self._q), 1))
        self._packed = self._packed or self._pack()
        arguments = (self.discount, self._before, self._after, self._packed)
        low, high = zip(*over_states(_follow, steps, self.dynamics, *arguments), strict=True)
        return float(min(low)), float(max(high))

    def _pack(self) -> Packed:
        dynamics, start = self.dynamics, np.zeros(self.states + 1, np.int64)
        if self.widest * len(self._q) <= 1.2 * len(dynamics.next_state):  # rows are much alike
            start[1:] = self.widest * (self._rows >= 0)
        else:
            live = self._rows >= 0
            start[1:][live] = np.maximum.reduceat(
                np.diff(dynamics.row_start), dynamics.state_start[:-1][live]
            )
        np.cumsum(start, out=start)
        outcomes = np.empty(start[-1], np.int32), np.empty(start[-1])
        return Packed(
            self._rows,
            np.full(self.states, -1),
            dynamics.terminal_value.copy(),
            start,
            start.copy(),
            *outcomes,
        )


def can_end(dynamics: Dynamics) -> bool:
    return bool(is_terminal(dynamics).any() or dynamics.ending.any())


def is_terminal(dynamics: Dynamics) -> np.ndarray:
    return dynamics.state_start[1:] == dynamics.state_start[:-1]


def for_rows(dynamics: Dynamics, by_state: np.ndarray) -> np.ndarray:
    """Each state's entry, once for each of its rows."""
    return by_state.repeat(dynamics.state_start[1:] - dynamics.state_start[:-1])


def look_ahead(dynamics: Dynamics, discount: float, values: Floats) -> Floats:
    """The Q-value of each row, if the next states have these values."""
    sweeper = Sweeper(dynamics, discount, values)
    sweeper.sweep()
    return sweeper.fetch().q


def first_best(dynamics: Dynamics, q: Floats, margin: float = 0.0) -> tuple[Indices, Floats]:
    """The first row of each state that is within a margin of its best, and that best Q-value."""
    states = len(dynamics.terminal_value)
    best, rows = np.empty(states), np.full(states, -1, np.int64)
    scored = dynamics._replace(reward=q)
    over_states(_sweep, states + len(q), scored, 0.0, float(margin), dynamics.terminal_value, best, q, rows)
    return rows, best


def best_of(dynamics: Dynamics, q: Floats) -> Floats:
    """The highest Q-value in each state, or the state's own value if it is terminal."""
    best, live = dynamics.terminal_value.copy(), ~is_terminal(dynamics)
    best[live] = np.maximum.reduceat(q, dynamics.state_start[:-1][live])
    return best


def first_within(dynamics: Dynamics, q: Floats, least: Floats) -> Indices:
    """The first row of each state whose Q-value is at least the state's entry in `least`."""
    return first_best(dynamics, (q >= for_rows(dynamics, least)).astype(float))[0]


def of_rows(dynamics: Dynamics, q: Floats, rows: Indices) -> Floats:
    """The Q-value of each state's row, or the state's own value if it is terminal."""
    return np.where(rows >= 0, q[rows], dynamics.terminal_value) if len(q) else dynamics.terminal_value.copy()


def shaped(dynamics: Dynamics, discount: float, values: Floats) -> tuple[Dynamics, Floats]:
    """The model whose optimal values are this one's less `values`, and the rounding in each of its rewards.

    Its rewards are the advantages Q - V. They are tiny near the optimum, so solving it finds the digits
    that were lost in adding up large values. `values` must be exact in the terminal states.
    """
    advantage, noise = np.empty(len(dynamics.reward)), np.empty(len(dynamics.reward))
    over_states(_advantages, size(dynamics), dynamics, float(discount), values, advantage, noise)
    return dynamics._replace(reward=advantage, terminal_value=np.zeros(len(values))), noise


@register_jitable(forceinline=True)
def expected(begin: int, end: int, next_state: Indices, probability: Floats, values: Floats) -> float:
    """The mean value of a row's next states. Unsigned indices spare a check for negative ones."""
    total = 0.0
    for k in range(np.uint64(begin), np.uint64(end)):
        total += probability[k] * values[np.uint32(next_state[k])]
    return total


@register_jitable(forceinline=True)
def advantage_of(
    dynamics: Dynamics, row: int, own: float, discount: float, values: Floats
) -> tuple[float, float]:
    """Q - V for a row whose state has the value `own`, and the most that rounding adds to it.

    It adds up differences between values, so that rounding follows those and not the values' size.
    """
    begin, end, rise, spread = dynamics.row_start[row], dynamics.row_start[np.uint64(row) + ONE], 0.0, 0.0
    for k in range(np.uint64(begin), np.uint64(end)):
        term = dynamics.probability[k] * (values[np.uint32(dynamics.next_state[k])] - own)
        rise += term
        spread += abs(term)
    reward, lost = dynamics.reward[row], ((1 - discount) + discount * dynamics.ending[row]) * own
    noise = (3 * (end - begin) + 4) * EPSILON * spread + 4 * EPSILON * abs(lost) + 4 * EPSILON * abs(reward)
    return reward + (discount * rise - lost), noise


@register_jitable(forceinline=True)
def repeated(
    dynamics: Dynamics, row: int, state: np.uint32, discount: float, values: Floats
) -> tuple[float, float]:
    """What a row earns apart from staying in its state, and the chance of leaving, the discount's included.

    To repeat the row until it leaves is worth the first divided by the second.
    """
    total, away = 0.0, dynamics.ending[row]
    for k in range(np.uint64(dynamics.row_start[row]), np.uint64(dynamics.row_start[np.uint64(row) + ONE])):
        ahead = np.uint32(dynamics.next_state[k])
        chance = dynamics.probability[k] if ahead != state else 0.0
        total += chance * values[ahead]
        away += chance
    return dynamics.reward[row] + discount * total, (1 - discount) + discount * away


@kernel(inline=True)
def _sweep(
    first: int,
    last: int,
    dynamics: Dynamics,
    discount: float,
    margin: float,
    before: Floats,
    after: Floats,
    q: Floats,
    rows: Indices,
) -> tuple[float, float, float, int, int]:
    state_start, _, reward, _, row_start, next_state, probability, terminal_value = dynamics
    low, high, largest, changed, widest = np.inf, -np.inf, 0.0, 0, 0
    for state in range(np.uint64(first), np.uint64(last)):
        top, bottom = state_start[state], state_start[state + ONE]
        best, second, choice = -np.inf if top < bottom else terminal_value[state], -np.inf, np.uint64(top)
        for row in range(np.uint64(top), np.uint64(bottom)):
            begin, end, value = row_start[row], row_start[row + ONE], reward[row]
            if discount != 0:
                value += discount * expected(begin, end, next_state, probability, before)
            widest = end - begin if end - begin > widest else widest
            q[row] = value
            lesser = best if value > best else value
            second = lesser if lesser > second else second
            choice = np.uint64(row) if value > best else choice
            best = value if value > best else best
        if top < bottom and (rows[state] < 0 or q[rows[state]] < best - margin):
            if second >= best - margin:
                choice = np.uint64(top)
                while q[choice] < best - margin:
                    choice += ONE
            rows[state] = choice
            changed += 1
        after[state] = best
        change = best - before[state]
        low, high = change if change < low else low, change if change > high else high
        extent = abs(best) if abs(best) > abs(before[state]) else abs(before[state])
        largest = np.inf if change != change else extent if extent > largest else largest
    return low, high, largest, changed, widest


@kernel(inline=True)
def _follow(
    first: int, last: int, dynamics: Dynamics, discount: float, before: Floats, after: Floats, packed: Packed
) -> tuple[float, float]:
    _, _, reward, _, row_start, next_state, probability, _ = dynamics
    wanted, held, paid, start, end, kept_state, kept_probability = packed
    for state in range(np.uint64(first), np.uint64(last)):
        row = wanted[state]
        if row != held[state]:
            held[state], paid[state] = row, reward[row]
            begin, slot = np.uint64(row_start[row]), np.uint64(start[state])
            end[state] = start[state] + row_start[row + 1] - row_start[row]
            for k in range(np.uint64(end[state]) - slot):
                kept_state[slot + k], kept_probability[slot + k] = (
                    next_state[begin + k],
                    probability[begin + k],
                )
    low, high = np.inf, -np.inf
    for state in range(np.uint64(first), np.uint64(last)):
        after[state] = paid[state] + discount * expected(
            start[state], end[state], kept_state, kept_probability, before
        )
        change = after[state] - before[state]
        low, high = change if change < low else low, change if change > high else high
    return low, high


@kernel(inline=True)
def _advantages(
    first: int,
    last: int,
    dynamics: Dynamics,
    discount: float,
    values: Floats,
    advantage: Floats,
    noise: Floats,
) -> None:
    for state in range(first, last):
        for row in range(dynamics.state_start[state], dynamics.state_start[state + 1]):
            advantage[row], noise[row] = advantage_of(dynamics, row, values[state], discount, values)
