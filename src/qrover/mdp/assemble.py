"""From rows in any order to the checked layout. Every way to make an MDP ends here.

The kernels are imported on first use, so that naming `MDP` does not load Numba.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.mdp.dynamics import Dynamics, Outcomes

SUM_SLACK = 1e-6  # wide enough for single precision, and far too narrow for a lost outcome
ROUNDING = 2 * float(np.finfo(float).eps)  # what each term of an exact sum may be off by
MAX_STATES = 2**31 - 1
COMPILED_FROM = 2_000_000  # outcomes of a table; for fewer, compiling the check costs more than it saves


@dataclass(frozen=True)
class Draft:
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
    cost: bool = False  # the rewards and terminal values above are costs
    typed: bool = False  # from a table, which takes far longer to read than NumPy does to check it
    # What the sum of some rows may be off by, and where some outcomes stand in the user's file.
    slack: Callable[[Indices], Floats | float] = field(default=lambda rows: SUM_SLACK)
    place: Callable[[Indices], str] = field(default=lambda outcomes: "")

    def refuse(self, row: int, fault: str, outcome: int | None = None) -> InputError:
        """An error about a row, which takes the place of {} in `fault`."""
        outcomes = np.arange(*self.row_start[row : row + 2]) if outcome is None else np.array([outcome])
        pair = f"state {short_repr(self.states[self.state[row]])}, action {short_repr(self.actions[self.action[row]])}"
        return InputError(self.place(outcomes) + fault.replace("{}", pair, 1))

    def row_of(self, outcome: int) -> int:
        return int(self.row_start.searchsorted(outcome, "right")) - 1


def assemble(draft: Draft) -> tuple[Dynamics, Outcomes]:
    """Check a draft and lay it out. Arrays that are right are shared, not changed."""
    if not 0 < len(draft.states) <= MAX_STATES:
        raise InputError(f"a model needs from 1 to {MAX_STATES:,} states, not {len(draft.states):,}.")
    from qrover.core import jit
    from qrover.mdp import kernels

    draft = check_rows(draft)
    state_start = np.empty(len(draft.states) + 1, np.int64)
    index_rows = jit.compiled_if_large(kernels.index_rows, len(draft.state) + len(state_start))
    if index_rows(draft.state, draft.action, state_start) >= 0:
        draft = select_rows(draft, np.argsort(draft.state * len(draft.actions) + draft.action, kind="stable"))
        if (row := index_rows(draft.state, draft.action, state_start)) >= 0:
            raise draft.refuse(row, "{} is given twice. Give each pair one row, with all its outcomes.")
    return _lay_out(draft, state_start)


def check_rows(draft: Draft) -> Draft:
    """The draft with finite rewards, and positive probabilities that sum to 1 in each row."""
    draft = replace(
        draft,
        state=contiguous(draft.state, np.int64),
        action=contiguous(draft.action, np.int32),
        row_start=contiguous(draft.row_start, np.int64),
        next_state=contiguous(draft.next_state, np.int32),
        probability=contiguous(draft.probability, np.float64),
    )
    if not _is_exact(draft):
        draft = _made_exact(draft)
    _check_rewards(draft)
    return draft


def contiguous(array: Any, dtype: type) -> Array:
    """An array of the one type that kernels are compiled for: a read-only one would be another."""
    return np.require(array, dtype, ["C", "A", "W", "E"])


def select_rows(draft: Draft, rows: Indices) -> Draft:
    """A draft with only these rows, in this order."""
    from qrover.core import jit
    from qrover.mdp import kernels

    begin = draft.row_start[rows].astype(np.int64)
    row_start = np.concatenate([[0], np.cumsum(draft.row_start[rows + 1] - begin)])

    def moved(values: Any) -> Any:
        if values is None:
            return None
        out = np.empty(row_start[-1], values.dtype)
        jit.compiled_if_large(kernels.copy_rows, len(out) + len(rows))(values, begin, row_start, out)
        return out

    def source(outcomes: Indices) -> Indices:
        row = row_start.searchsorted(outcomes, "right") - 1
        return outcomes - row_start[row] + begin[row]

    slack, place = draft.slack, draft.place
    return replace(
        draft,
        state=draft.state[rows],
        action=draft.action[rows],
        row_reward=None if draft.row_reward is None else draft.row_reward[rows],
        row_start=row_start,
        slack=lambda some: slack(rows[some]),
        place=lambda outcomes: place(source(outcomes)),
        **{
            name: moved(getattr(draft, name))
            for name in ("next_state", "probability", "reward", "terminated")
        },
    )


def row_sums(row_start: Indices, values: Floats) -> Floats:
    sums, filled = np.zeros(len(row_start) - 1), row_start[1:] > row_start[:-1]
    if filled.any():
        sums[filled] = np.add.reduceat(values, row_start[:-1][filled])
    return sums


def row_means(row_start: Indices, chance: Floats, values: Floats) -> Floats:
    """Right to the last digits even where large values of both signs cancel. No row may be empty."""
    from qrover.core import concurrency, jit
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
        with np.errstate(all="ignore"):
            jit.compiled_if_large(kernels.exact_means, steps)(
                rows[first:last], row_start, chance, values, mean
            )

    concurrency.map_ranges(job, len(rows), concurrency.threads_for(steps))
    return mean


def _kept_starts(row_start: Indices, kept: Flags) -> Indices:
    """Where the rows begin once only some outcomes are kept."""
    return row_start - np.flatnonzero(~kept).searchsorted(row_start)


def _is_exact(draft: Draft) -> bool:
    """A short cut past `_made_exact`, where there are outcomes enough to be worth compiling it."""
    from qrover.core import concurrency, jit
    from qrover.mdp import kernels

    if len(draft.probability) <= (COMPILED_FROM if draft.typed else jit.INTERPRETED_UP_TO):
        return False

    def job(first: int, last: int) -> bool:
        starts = draft.row_start[first : last + 1]
        return kernels.rows_are_exact(
            starts, draft.next_state, draft.probability, len(draft.states), ROUNDING
        )

    return all(concurrency.map_ranges(job, len(draft.state), concurrency.threads_for(len(draft.probability))))


def _made_exact(draft: Draft) -> Draft:
    """Refuse what is wrong; scale rounded rows to sum to 1; drop outcomes that cannot happen."""
    _check_outcomes(draft)
    totals, sizes = row_sums(draft.row_start, draft.probability), np.diff(draft.row_start)
    probability = draft.probability
    if len(off := np.flatnonzero(abs(totals - 1) > ROUNDING * sizes)):
        if (wrong := (abs(totals[off] - 1) > draft.slack(off)) | (totals[off] == 0)).any():
            row = int(off[wrong.argmax()])
            hint = "Is an outcome missing?" if totals[row] < 1 else "Is an outcome or the pair given twice?"
            hint = "Do percentages lack their % sign?" if abs(totals[row] - 100) <= 2 else hint
            raise draft.refuse(row, f"the probabilities for {{}} add up to {totals[row]:.10g}, not 1. {hint}")
        probability = np.repeat(totals, sizes)
        np.divide(draft.probability, probability, out=probability)
    if (kept := probability > 0).all():
        return replace(draft, probability=probability)
    place = draft.place
    return replace(
        draft,
        row_start=_kept_starts(draft.row_start, kept),
        next_state=draft.next_state[kept],
        probability=probability[kept],
        reward=None if draft.reward is None else draft.reward[kept],
        terminated=None if draft.terminated is None else draft.terminated[kept],
        place=lambda outcomes: place(np.flatnonzero(kept)[outcomes]),
    )


def _check_outcomes(draft: Draft) -> None:
    if not (sound := (draft.probability >= 0) & (draft.probability < np.inf)).all():
        k = int(sound.argmin())
        fault = "negative" if draft.probability[k] < 0 else "not a finite number"
        text = f"a probability for {{}} is {fault}: {draft.probability[k]:g}. It must be from 0 to 1."
        raise draft.refuse(draft.row_of(k), text, k)
    if not (sound := (draft.next_state >= 0) & (draft.next_state < len(draft.states))).all():
        k = int(sound.argmin())
        text = f"{{}} leads to state {draft.next_state[k]}, but the last is {len(draft.states) - 1}."
        raise draft.refuse(draft.row_of(k), text, k)


def _check_rewards(draft: Draft) -> None:
    word = "cost" if draft.cost else "reward"
    rewards = draft.reward if draft.row_reward is None else draft.row_reward
    assert rewards is not None
    if not (sound := np.isfinite(rewards)).all():
        k = int(sound.argmin())
        text = f"the {word} for {{}} is {rewards[k]}. Give a finite number, or leave the action out."
        raise draft.refuse(draft.row_of(k), text, k) if draft.row_reward is None else draft.refuse(k, text)
    if draft.terminal_value is not None and not (sound := np.isfinite(draft.terminal_value)).all():
        state = short_repr(draft.states[sound.argmin()])
        raise InputError(f"the {word} of the terminal state {state} must be a finite number.")


def _lay_out(draft: Draft, state_start: Indices) -> tuple[Dynamics, Outcomes]:
    def gains(values: Any) -> Floats:
        return contiguous(0.0 - np.asarray(values, float) if draft.cost else values, np.float64)

    every = going_on = (draft.row_start, draft.next_state, draft.probability)
    if draft.reward is None:
        reward, each = gains(draft.row_reward), gains([])
    else:
        reward, each = _expected(draft.row_start, draft.probability, gains(draft.reward))
    ending: Floats = np.zeros(len(reward))
    terminated: Flags = np.empty(0, bool)
    if draft.terminated is not None and draft.terminated.any():
        terminated, kept = contiguous(draft.terminated, np.bool_), ~draft.terminated
        going_on = (_kept_starts(draft.row_start, kept), draft.next_state[kept], draft.probability[kept])
        ending = row_sums(draft.row_start, draft.probability * terminated)
        ending[going_on[0][1:] == going_on[0][:-1]] = 1.0
    worth = np.zeros(len(draft.states)) if draft.terminal_value is None else gains(draft.terminal_value)
    dynamics = Dynamics(state_start, draft.action, reward, ending, *going_on, worth)
    return dynamics, Outcomes(*every, each, terminated)


def _expected(row_start: Indices, probability: Floats, reward: Floats) -> tuple[Floats, Floats]:
    """The mean reward of each row, and the rewards of the outcomes unless each row pays just one."""
    first, differs = row_start[:-1], np.append(False, reward[1:] != reward[:-1])
    differs[first] = False
    if not differs.any():
        return reward[first], np.empty(0)
    mean = row_means(row_start, probability, reward)
    return np.where(np.logical_or.reduceat(differs, first), mean, reward[first]), reward  # a sure one stays
