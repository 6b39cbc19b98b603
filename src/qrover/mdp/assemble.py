"""From rows in any order to the checked layout. Every way to make an MDP ends here.

The kernels are imported on first use, so that naming `MDP` does not load Numba.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from qrover.core import concurrency
from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.core.objective import signed
from qrover.mdp.dynamics import DURATION, Amount, Dynamics, Outcomes, row_sums

SUM_TOLERANCE = 1e-6  # wide enough for single precision, and far too narrow for a lost outcome
ROUNDING = 2 * float(np.finfo(float).eps)  # what each term of an exact sum may be off by
MAX_STATES = 2**31 - 1
COMPILED_FROM = 2_000_000  # outcomes of a table; for fewer, compiling the check costs more than it saves


@dataclass(frozen=True)
class RawModel:
    """A model as its source gave it: a row for each (state, action), with its outcomes. Not yet checked."""

    states: Labels
    actions: Labels
    state: Indices  # for each row
    action: Indices
    row_start: Indices  # rows + 1
    next_state: Indices  # for each outcome
    probability: Floats
    row_reward: Floats | None = None  # either this, for each row,
    reward: Floats | None = None  # or this, for each outcome
    terminated: Flags | None = None  # for each outcome
    terminal_value: Floats | None = None  # for each state
    amounts: Arrays = field(default_factory=dict)  # measures and the duration, for each outcome,
    row_amounts: Arrays = field(default_factory=dict)  # or for each row
    continuous_time: bool = False  # a duration is the mean of an exponential distribution
    cost: bool = False  # the rewards and terminal values above are costs
    from_table: bool = False  # a table takes far longer to read than NumPy does to check it
    # By how much some rows may miss a sum of 1, and where some outcomes are in the user's file.
    sum_tolerance: Callable[[Indices], Floats | float] = field(default=lambda rows: SUM_TOLERANCE)
    place: Callable[[Indices], str] = field(default=lambda outcomes: "")

    def refuse(self, row: int, fault: str, outcome: int | None = None) -> InputError:
        """An error about a row, which takes the place of {} in `fault`."""
        outcomes = np.arange(*self.row_start[row : row + 2]) if outcome is None else np.array([outcome])
        state, action = self.states[self.state[row]], self.actions[self.action[row]]
        pair = f"state {short_repr(state)}, action {short_repr(action)}"
        return InputError(self.place(outcomes) + fault.replace("{}", pair, 1))

    def row_of(self, outcome: int) -> int:
        return int(self.row_start.searchsorted(outcome, "right")) - 1


def assemble(raw: RawModel) -> tuple[Dynamics, Outcomes, dict[str, Amount]]:
    """Check a model and lay it out. Arrays that are right are shared, not changed."""
    if not 0 < len(raw.states) <= MAX_STATES:
        raise InputError(f"a model needs from 1 to {MAX_STATES:,} states, not {len(raw.states):,}.")
    from qrover.core import jit
    from qrover.mdp import kernels

    raw = check_rows(raw)
    state_start = np.empty(len(raw.states) + 1, np.int64)
    index_rows = jit.compiled_if_large(kernels.index_rows, len(raw.state) + len(state_start))
    if index_rows(raw.state, raw.action, state_start) >= 0:
        raw = select_rows(raw, np.argsort(raw.state * len(raw.actions) + raw.action, kind="stable"))
        if (row := index_rows(raw.state, raw.action, state_start)) >= 0:
            raise raw.refuse(row, "{} is given twice. Give each pair one row, with all its outcomes.")
    return *_lay_out(raw, state_start), _amounts(raw)


def check_rows(raw: RawModel) -> RawModel:
    """The model with finite rewards, and positive probabilities that sum to 1 in each row."""
    raw = replace(
        raw,
        state=contiguous(raw.state, np.int64),
        action=contiguous(raw.action, np.int32),
        row_start=contiguous(raw.row_start, np.int64),
        next_state=contiguous(raw.next_state, np.int32),
        probability=contiguous(raw.probability, np.float64),
    )
    if not _is_normalised(raw):
        raw = _normalised(raw)
    _check_rewards(raw)
    return raw


def contiguous(array: ArrayLike, dtype: type) -> Array:
    """An array of the one type that kernels are compiled for: a read-only one would be another."""
    return np.require(array, dtype, ["C", "A", "W", "E"])


def select_rows(raw: RawModel, rows: Indices) -> RawModel:
    """A model with only these rows, in this order."""
    from qrover.core import jit
    from qrover.mdp import kernels

    begin = raw.row_start[rows].astype(np.int64)
    row_start = np.concatenate([[0], np.cumsum(raw.row_start[rows + 1] - begin)])

    def moved(values: Array) -> Array:
        out = np.empty(row_start[-1], values.dtype)
        jit.compiled_if_large(kernels.copy_rows, len(out) + len(rows))(values, begin, row_start, out)
        return out

    def source(outcomes: Indices) -> Indices:
        row = row_start.searchsorted(outcomes, "right") - 1
        return outcomes - row_start[row] + begin[row]

    sum_tolerance, place = raw.sum_tolerance, raw.place
    return replace(
        raw,
        state=raw.state[rows],
        action=raw.action[rows],
        row_reward=None if raw.row_reward is None else raw.row_reward[rows],
        row_start=row_start,
        sum_tolerance=lambda some: sum_tolerance(rows[some]),
        place=lambda outcomes: place(source(outcomes)),
        next_state=moved(raw.next_state),
        probability=moved(raw.probability),
        reward=None if raw.reward is None else moved(raw.reward),
        terminated=None if raw.terminated is None else moved(raw.terminated),
        amounts={name: moved(x) for name, x in raw.amounts.items()},
        row_amounts={name: x[rows] for name, x in raw.row_amounts.items()},
    )


def row_means(row_start: Indices, chance: Floats, values: Floats) -> Floats:
    """The mean of each row, right to the last digits even where large values cancel. No row may be empty."""
    from qrover.core import jit
    from qrover.mdp import kernels

    if not values.min() < 0 < values.max():
        return np.add.reduceat(chance * values, row_start[:-1])
    if len(values) > COMPILED_FROM:  # to look for the rows that need it would take longer
        rows, mean, steps = np.arange(len(row_start) - 1), np.empty(len(row_start) - 1), len(values)
    else:
        mean, sizes = (np.add.reduceat(chance * each, row_start[:-1]) for each in (values, np.abs(values)))
        rows = np.flatnonzero(np.abs(mean) < sizes / 2)
        steps = int((row_start[rows + 1] - row_start[rows]).sum())

    def job(first: int, last: int) -> None:
        exact_means = jit.compiled_if_large(kernels.exact_means, steps)
        with np.errstate(all="ignore"):
            exact_means(rows[first:last], row_start, chance, values, mean)

    concurrency.map_ranges(job, len(rows), concurrency.threads_for(steps))
    return mean


def _kept_starts(row_start: Indices, kept: Flags) -> Indices:
    """Where the rows begin once only some outcomes are kept."""
    return row_start - np.flatnonzero(~kept).searchsorted(row_start)


def _is_normalised(raw: RawModel) -> bool:
    """A short cut past `_normalised`, where there are outcomes enough to be worth compiling it."""
    from qrover.core import jit
    from qrover.mdp import kernels

    if len(raw.probability) <= (COMPILED_FROM if raw.from_table else jit.INTERPRETED_UP_TO):
        return False

    def job(first: int, last: int) -> bool:
        starts = raw.row_start[first : last + 1]
        return kernels.rows_are_normalised(starts, raw.next_state, raw.probability, len(raw.states), ROUNDING)

    return all(concurrency.map_ranges(job, len(raw.state), concurrency.threads_for(len(raw.probability))))


def _normalised(raw: RawModel) -> RawModel:
    """Refuse what is wrong; scale rounded rows to sum to 1; drop outcomes that cannot happen."""
    _check_outcomes(raw)
    totals, sizes = row_sums(raw.row_start, raw.probability), np.diff(raw.row_start)
    probability = raw.probability
    if len(off := np.flatnonzero(abs(totals - 1) > ROUNDING * sizes)):
        if (wrong := (abs(totals[off] - 1) > raw.sum_tolerance(off)) | (totals[off] == 0)).any():
            row = int(off[wrong.argmax()])
            hint = "Is an outcome missing?" if totals[row] < 1 else "Is an outcome or the pair given twice?"
            hint = "Do percentages lack their % sign?" if abs(totals[row] - 100) <= 2 else hint
            raise raw.refuse(row, f"the probabilities for {{}} add up to {totals[row]:.10g}, not 1. {hint}")
        probability = np.repeat(totals, sizes)
        np.divide(raw.probability, probability, out=probability)
    if (kept := probability > 0).all():
        return replace(raw, probability=probability)
    place = raw.place
    return replace(
        raw,
        row_start=_kept_starts(raw.row_start, kept),
        next_state=raw.next_state[kept],
        probability=probability[kept],
        reward=None if raw.reward is None else raw.reward[kept],
        terminated=None if raw.terminated is None else raw.terminated[kept],
        amounts={name: x[kept] for name, x in raw.amounts.items()},
        place=lambda outcomes: place(np.flatnonzero(kept)[outcomes]),
    )


def _check_outcomes(raw: RawModel) -> None:
    if not (valid := (raw.probability >= 0) & (raw.probability < np.inf)).all():
        k = int(valid.argmin())
        fault = "negative" if raw.probability[k] < 0 else "not a finite number"
        text = f"a probability for {{}} is {fault}: {raw.probability[k]:g}. It must be from 0 to 1."
        raise raw.refuse(raw.row_of(k), text, k)
    if not (valid := (raw.next_state >= 0) & (raw.next_state < len(raw.states))).all():
        k = int(valid.argmin())
        text = f"{{}} leads to state {raw.next_state[k]}, but the last is {len(raw.states) - 1}."
        raise raw.refuse(raw.row_of(k), text, k)


def _check_rewards(raw: RawModel) -> None:
    word = "cost" if raw.cost else "reward"
    rewards = raw.reward if raw.row_reward is None else raw.row_reward
    assert rewards is not None
    if not (valid := np.isfinite(rewards)).all():
        k = int(valid.argmin())
        text = f"the {word} for {{}} is {rewards[k]}. Give a finite number, or leave the action out."
        raise raw.refuse(raw.row_of(k), text, k) if raw.row_reward is None else raw.refuse(k, text)
    if raw.terminal_value is not None and not (valid := np.isfinite(raw.terminal_value)).all():
        state = short_repr(raw.states[valid.argmin()])
        raise InputError(f"the {word} of the terminal state {state} must be a finite number.")


def _lay_out(raw: RawModel, state_start: Indices) -> tuple[Dynamics, Outcomes]:
    def maximised(values: Floats | None) -> Floats:
        return contiguous(signed(np.asarray(values, float), raw.cost), np.float64)

    row_start, next_state, probability = raw.row_start, raw.next_state, raw.probability
    outcome_reward: Floats = np.empty(0)
    if raw.reward is None:
        reward = maximised(raw.row_reward)
    else:
        reward, outcome_reward = _expected_rewards(row_start, probability, maximised(raw.reward))
    outcomes = Outcomes(row_start, next_state, probability, outcome_reward, terminated=np.empty(0, bool))
    ending: Floats = np.zeros(len(reward))
    if raw.terminated is not None and raw.terminated.any():
        outcomes, goes_on = (
            outcomes._replace(terminated=contiguous(raw.terminated, np.bool_)),
            ~raw.terminated,
        )
        ending = row_sums(row_start, probability * outcomes.terminated)
        row_start, next_state, probability = (
            _kept_starts(row_start, goes_on),
            next_state[goes_on],
            probability[goes_on],
        )
        ending[row_start[1:] == row_start[:-1]] = 1.0
    dynamics = Dynamics(
        state_start=state_start,
        action=raw.action,
        reward=reward,
        ending=ending,
        row_start=row_start,
        next_state=next_state,
        probability=probability,
        terminal_value=np.zeros(len(raw.states))
        if raw.terminal_value is None
        else maximised(raw.terminal_value),
    )
    return dynamics, outcomes


def _amounts(raw: RawModel) -> dict[str, Amount]:
    amounts = {name: Amount(x, np.empty(0)) for name, x in raw.row_amounts.items()}
    for name, values in raw.amounts.items():
        if not (valid := np.isfinite(values) & ((values >= 0) | (name != DURATION))).all():
            k, least = int(valid.argmin()), ", 0 or more" * (name == DURATION)
            text = f"for {{}}, {name} is {values[k]:g}. Give a finite number{least}."
            raise raw.refuse(raw.row_of(k), text, k)
        amounts[name] = Amount(*_expected_rewards(raw.row_start, raw.probability, values))
    if DURATION in amounts and not (takes_time := amounts[DURATION].by_row > 0).all():
        text = "{} takes no time. Give it a duration above 0, or join it to the step that follows."
        raise raw.refuse(int(takes_time.argmin()), text)
    return amounts


def _expected_rewards(row_start: Indices, probability: Floats, reward: Floats) -> tuple[Floats, Floats]:
    """The mean reward of each row, and the rewards of the outcomes unless each row pays just one."""
    first, differs = row_start[:-1], np.append(False, reward[1:] != reward[:-1])
    differs[first] = False
    if not differs.any():
        return reward[first], np.empty(0)
    # A row that pays the same whatever follows keeps that reward, without the rounding of a mean.
    is_random = np.logical_or.reduceat(differs, first)
    return np.where(is_random, row_means(row_start, probability, reward), reward[first]), reward


def real_array(values: object, name: str) -> Floats:
    """An array of real numbers."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "biufO":
            return array.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be a rectangular array of real numbers, not {short_repr(values)}.")
