"""The ways to bring a sweeper's gap down to a target. Each is a generator that pauses after every sweep."""

import math
from collections.abc import Iterator

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.planning.graph import head_for, never_ending
from qrover.planning.linear import DENSE_UP_TO, LinearSolver
from qrover.planning.sweeps import Sweeper, is_terminal, of_rows

SLOW_RATE = 0.85  # where a step of evaluation leaves more of the gap than this, a linear solve is quicker
MOST_STEPS = 100  # of evaluation between two sweeps
PATIENCE = 8  # policies in a row that may bring no progress


class EndlessGain(Exception):
    """At discount 1, a policy that never ends from this state beats every one that does."""

    def __init__(self, state: int) -> None:
        self.state = state


def value_iteration(
    sweeper: Sweeper, target: float, evaluation_sweeps: int = 0, ceiling: Floats | None = None
) -> Iterator[None]:
    """With `evaluation_sweeps`, this is modified policy iteration. No sweep starts above the `ceiling`."""
    # Rounding can hold a cycle of values just short of the fixed point.
    patience = 100 + sweeper.states + (2 / (1 - sweeper.discount) if sweeper.discount < 1 else 1000)
    least, idle = math.inf, 0
    while idle < patience:
        if least < math.inf:
            sweeper.advance()
            for _ in range(evaluation_sweeps):
                sweeper.follow()
        if ceiling is not None:
            sweeper.load(np.minimum(sweeper.fetch().before, ceiling))
        sweeper.sweep()
        yield
        if sweeper.settled(target):
            return
        least, idle = (sweeper.gap, 0) if sweeper.gap < least else (least, idle + 1)


def policy_iteration(sweeper: Sweeper, rows: Indices) -> Iterator[None]:
    """Evaluate a policy exactly and improve it, until no action changes. At discount 1 it must end."""
    solver, seen = LinearSolver(sweeper.dynamics, sweeper.discount), set()
    while (fingerprint := hash(rows.tobytes())) not in seen:  # rounding could bring a policy back
        seen.add(fingerprint)
        evaluate(sweeper, solver, rows)
        yield
        improved = sweeper.fetch().rows.copy()
        rows = _still_ending(sweeper, improved, rows, exact=False)[0]


def evaluate(sweeper: Sweeper, solver: LinearSolver, rows: Indices) -> None:
    """Bring the sweeper to a policy's values, to within rounding, and sweep from them."""
    previous = math.inf
    while True:
        sweeper.load(rows=rows)
        sweeper.sweep()
        values, residual = _residual(sweeper, rows)
        if not sweeper.noise / 4 < (miss := np.abs(residual).max()) < previous / 2:
            return
        previous = miss
        sweeper.load(values + solver.solve(rows, residual, sweeper.noise / 16, values))


def fastest(
    sweeper: Sweeper, target: float, guide: Floats | None = None, direct: bool = False
) -> Iterator[None]:
    """Modified policy iteration while the chain mixes well, and then policy iteration by linear solves.

    At discount 1 the sweeper must hold a policy that ends, and it keeps one. Give a `guide` if the
    values say nothing yet: that policy is then evaluated first, and the guide shows which way it goes.
    """
    ending = sweeper.fetch().rows.copy() if sweeper.discount == 1 else None
    slow = False
    while True:
        sweeper.sweep()
        if ending is not None and guide is None:
            _still_ending(sweeper, sweeper.fetch().rows.copy(), ending, exact=False)
        elif ending is not None:
            sweeper.load(rows=ending)
        yield
        if (
            sweeper.settled(target)
            or slow
            or ending is not None
            or (sweeper.states <= DENSE_UP_TO and not sweeper.patient)
        ):
            break
        slow = not _evaluate_by_steps(sweeper, target)
    sweeper.stop_following()
    if sweeper.settled(target):
        return
    rows, guide = _toward_the_best(sweeper) if slow else (sweeper.fetch().rows.copy(), guide)
    solver = LinearSolver(sweeper.dynamics, sweeper.discount, direct)
    yield from _by_linear_solves(sweeper, solver, target, rows, guide)


def _evaluate_by_steps(sweeper: Sweeper, target: float) -> bool:
    """Follow the greedy policy until its values are near enough. False if that proves slow."""
    share = min(0.3, (sweeper.changed / sweeper.states) ** 2)  # a policy about to change is worth little work
    accuracy, gaps = max(target, sweeper.noise / 4, sweeper.gap * share), [sweeper.gap]
    patient = sweeper.patient and sweeper.discount <= 0.9999 and sweeper.gap > 100 * sweeper.noise
    sweeper.advance()
    while gaps[-1] > accuracy and len(gaps) <= MOST_STEPS:
        gaps.append(sweeper.follow())
        if len(gaps) > 6 and gaps[-1] > SLOW_RATE**4 * gaps[-5] and not patient:
            return gaps[-1] <= sweeper.noise
    return True


def _by_linear_solves(
    sweeper: Sweeper, solver: LinearSolver, target: float, rows: Indices, guide: Floats | None
) -> Iterator[None]:
    """Policy iteration with rough evaluations, made finer whenever a round brings no progress."""
    share, least, most, idle, exact = 0.01, math.inf, -math.inf, 0, False
    while idle < PATIENCE:
        values, residual = _residual(sweeper, rows)
        rough = max(target / 4, sweeper.gap * min(share, sweeper.changed / sweeper.states))
        accuracy = max(sweeper.noise / 16, 0.0 if exact else rough)
        values += solver.solve(rows, residual, accuracy, sweeper.fetch().after if guide is None else guide)
        sweeper.load(values, rows)
        sweeper.sweep()
        rows, exact = _still_ending(sweeper, sweeper.fetch().rows.copy(), rows, exact)
        yield
        if sweeper.settled(target):
            return
        total, guide = float(values.sum()), None
        progress = sweeper.gap < least / 2 or total > most + sweeper.noise * sweeper.states
        share, idle = (share, 0) if progress else (share / 30, idle + 1)
        least, most = min(least, sweeper.gap), max(most, total)


def _toward_the_best(sweeper: Sweeper) -> tuple[Indices, Floats | None]:
    """The greedy policy, but heading for the best states wherever all actions tie; and a guide to it.

    Far from any reward nothing tells actions apart, and each policy would carry the news only a few steps.
    """
    dynamics, (_, values, q, rows) = sweeper.dynamics, sweeper.fetch()
    live, tied = ~is_terminal(dynamics), np.diff(dynamics.state_start) > 1
    tied[live] &= np.minimum.reduceat(q, dynamics.state_start[:-1][live]) >= values[live] - sweeper.noise
    if tied.mean() < 0.1:
        return rows.copy(), None
    distance, heading = head_for(dynamics, values >= values.max() - sweeper.noise)
    return np.where(tied, heading, rows), -distance.astype(float)


def _residual(sweeper: Sweeper, rows: Indices) -> tuple[Floats, Floats]:
    """The values that the last sweep started from, and what one step of a policy adds to them."""
    values, _, q, _ = sweeper.fetch()
    return values, of_rows(sweeper.dynamics, q, rows) - values


def _still_ending(sweeper: Sweeper, rows: Indices, old: Indices, exact: bool) -> tuple[Indices, bool]:
    """At discount 1, undo the changes that stop a policy from ending, and say whether there were any.

    After an exact evaluation such a change is no accident: it closes a loop that gains on every round.
    """
    if (
        sweeper.discount < 1
        or not sweeper.changed
        or not (stuck := never_ending(sweeper.dynamics, rows)).any()
    ):
        return rows, False
    if exact and np.abs(_residual(sweeper, old)[1]).max() <= sweeper.noise:
        raise EndlessGain(int(stuck.argmax()))
    rows = np.where(stuck, old, rows)
    sweeper.load(rows=rows)
    return rows, True
