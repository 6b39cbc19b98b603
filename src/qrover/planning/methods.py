"""The ways to bring a sweeper's gap down to a target. Each is a generator that pauses after every sweep."""

import itertools
import math
import zlib
from collections.abc import Iterator

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.planning.components import Components
from qrover.planning.elimination import improve_outwards
from qrover.planning.gauss_seidel import sweep_components, sweep_from_the_best
from qrover.planning.graph import climbs, head_for, never_ending
from qrover.planning.linear import DENSE_UP_TO, LEAN_FROM, LinearSolver
from qrover.planning.sweeps import Sweeper, is_terminal, of_rows

SLOW_RATE = 0.85  # where a step of evaluation leaves more of the gap than this, a linear solve is quicker
MOST_STEPS = 100  # of evaluation between two sweeps
PATIENCE = 8  # policies in a row that may bring no progress
SWEPT_FROM = 20_000  # states; for fewer, sweeps in place save less than it takes to compile them
STATES_A_SOLVE = 1_000  # in a whole model, that cost as much as solving one component apart
STALLED_AFTER = 8  # policies, at the earliest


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
        _keep_ending(sweeper, rows)
        rows = sweeper.fetch().rows.copy()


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
    sweeper: Sweeper,
    target: float,
    guide: Floats | None = None,
    direct: bool = False,
    components: Components | None = None,
) -> Iterator[None]:
    """Modified policy iteration while the chain mixes well, and then policy iteration by linear solves.

    At discount 1 the sweeper must hold a policy that ends, and it keeps one. Give a `guide` if the
    values say nothing yet: that policy is then evaluated first, and the guide shows which way it goes.
    `components` are the model's own, if they are known.
    """
    ending = sweeper.fetch().rows.copy() if sweeper.discount == 1 else None
    if components and components.all_small and sweeper.states >= SWEPT_FROM:
        # Many slow components take longer one by one than all at once, unless policy iteration stalls.
        solved = _by_components(sweeper, components, target, guide, direct, sweeper.states // STATES_A_SOLVE)
        guide = None if solved else guide
    slow, changes = False, []
    while True:
        sweeper.sweep()
        if ending is not None and guide is None:
            _keep_ending(sweeper, ending)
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
        changes.append(sweeper.changed)
        slow = not _evaluate_by_steps(sweeper, target) or (_stalled(changes) and not sweeper.patient)
    sweeper.stop_following()
    # At discount 1, a loop that loses very little can hold up values that no policy earns.
    if sweeper.settled(target) and (ending is None or _is_earned(sweeper, sweeper.fetch().rows, target)):
        return
    rows, guide = _toward_the_best(sweeper) if slow else (sweeper.fetch().rows.copy(), guide)
    yield from _by_policies(sweeper, target, rows, guide, direct, components)


def _by_policies(
    sweeper: Sweeper,
    target: float,
    rows: Indices,
    guide: Floats | None,
    direct: bool,
    components: Components | None,
) -> Iterator[None]:
    """Policy iteration by linear solves, helped along whenever it stalls."""
    solver = LinearSolver(sweeper.dynamics, sweeper.discount, direct)
    # The wait grows, so that a bad guess cannot come back for ever. A small model may need no help at all.
    for rounds in itertools.count(max(STALLED_AFTER, min(SWEPT_FROM // sweeper.states, 4 * STALLED_AFTER))):
        changes, previous = [], rows
        for _ in _by_linear_solves(sweeper, solver, target, rows, guide):
            yield
            changes.append(sweeper.changed)
            if len(changes) >= rounds and sweeper.states > DENSE_UP_TO and _stalled(changes):
                break
            previous = sweeper.fetch().rows.copy() if len(changes) + 1 >= rounds else previous
        else:
            return
        components = components or Components(sweeper.dynamics)
        _along_chains(sweeper, solver, components, target, previous, direct)
        rows, guide = sweeper.fetch().rows.copy(), None


def _stalled(changes: list[int]) -> bool:
    """Whether the number of changed actions has failed to halve over the last four policies."""
    return len(changes) >= STALLED_AFTER and changes[-1] > changes[-5] / 2 > 0


def _along_chains(
    sweeper: Sweeper,
    solver: LinearSolver,
    components: Components,
    target: float,
    previous: Indices,
    direct: bool,
) -> None:
    """Carry the changes of action along a whole chain, where each new policy takes them one step."""
    if components.many_small:
        ending = sweeper.fetch().rows.copy()
        _by_components(sweeper, components, target, None, direct, sweeper.states)
        sweeper.sweep()
        _keep_ending(sweeper, ending)
    if not components.all_small:
        values, _, q, rows = sweeper.fetch()
        values, rows = values.copy(), rows.copy()
        guess = improve_outwards(
            sweeper.dynamics, sweeper.discount, values, q, rows, rows != previous, sweeper.noise
        )
        if sweeper.discount == 1:
            guess = np.where(never_ending(sweeper.dynamics, guess), rows, guess)
        evaluate(sweeper, solver, guess)
        evaluated = _is_earned(sweeper, guess, 100 * sweeper.noise)
        if not (evaluated and sweeper.fetch().before.sum() > values.sum()):  # the guess was bad
            sweeper.load(values, guess := rows)
            sweeper.sweep()
        _keep_ending(sweeper, guess)


def _by_components(
    sweeper: Sweeper,
    components: Components,
    target: float,
    guide: Floats | None,
    direct: bool,
    most_slow: int,
) -> bool:
    """Start the sweeper from values that solve each small component in turn. False if too many are slow."""
    dynamics, (values, _, _, rows) = sweeper.dynamics, sweeper.fetch()
    values, guide = values.copy(), values if guide is None else guide
    for count, states in enumerate(
        sweep_components(dynamics, components, sweeper.discount, values, target / 2)
    ):
        if count >= most_slow:
            return False
        part = components.part(dynamics, states, sweeper.discount, values)
        own_rows = rows[states] - dynamics.state_start[states] + part.state_start[:-1]
        inner = Sweeper(part, sweeper.discount, values[states], own_rows)
        for _ in fastest(inner, target / 2, guide[states], direct):
            pass
        values[states] = inner.fetch().before
    sweeper.load(values)
    return True


def _is_earned(sweeper: Sweeper, rows: Indices, target: float) -> bool:
    """Whether the values that the last sweep started from are near a fixed point of this policy."""
    return not np.abs(_residual(sweeper, rows)[1]).max() > 2 * max(target, sweeper.noise)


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
    share, least, most, idle, exact, seen = 0.01, math.inf, -math.inf, 0, False, set()
    unswept = sweeper.states >= SWEPT_FROM and len(sweeper.dynamics.next_state) < LEAN_FROM
    while idle < PATIENCE:
        values, residual = _residual(sweeper, rows)
        rough = max(target / 4, sweeper.gap * min(share, sweeper.changed / sweeper.states))
        accuracy = max(sweeper.noise / 16, 0.0 if exact else rough)
        values += solver.solve(rows, residual, accuracy, sweeper.fetch().after if guide is None else guide)
        # Where solves are dear and the policy has far to go, sweeps in place save most of them.
        if unswept and not solver.easy and sweeper.changed > sweeper.states / 10:
            values, unswept = sweep_from_the_best(sweeper.dynamics, sweeper.discount, values, target), False
        sweeper.load(values, rows)
        sweeper.sweep()
        exact, total, gap = _keep_ending(sweeper, rows), float(values.sum()), sweeper.gap
        yield
        rows, guide, progress = sweeper.fetch().rows.copy(), None, gap < least / 2
        if sweeper.settled(target) and (sweeper.discount < 1 or _is_earned(sweeper, rows, target)):
            return
        # Where the solves fail, values can creep up for ever. So a rise counts only with a new policy.
        if not progress and total > most + sweeper.noise * sweeper.states:
            progress = (fingerprint := zlib.crc32(rows.data)) not in seen
            seen.add(fingerprint)
        share, idle = (share, 0) if progress else (share / 30, idle + 1)
        least, most = min(least, gap), max(most, total)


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


def _keep_ending(sweeper: Sweeper, old: Indices) -> bool:
    """At discount 1, undo the changes that stop the policy from ending, and say whether there were any."""
    if sweeper.discount < 1 or not sweeper.changed:
        return False
    values, _, _, rows = sweeper.fetch()
    if sweeper.states >= SWEPT_FROM and climbs(sweeper.dynamics, rows, values):
        return False
    if not (stuck := never_ending(sweeper.dynamics, rows)).any():
        return False
    sweeper.load(rows=np.where(stuck, old, rows))
    return True
