"""The method "auto": modified policy iteration and policy iteration, with our own ways to speed them up.

Nothing here is trusted. Whatever values it finds are put through an ordinary sweep, and only that gives a
bound on the error.
"""

import itertools
import math
import zlib
from collections.abc import Iterator

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.jit import kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.bellman import MACHINE_EPSILON, ONE, index_range, without_self_loop
from qrover.planning.dispatch import run_kernel
from qrover.planning.graph import (
    StrongComponents,
    cannot_terminate,
    distances,
    inverse_permutation,
    policy_chain,
    reaching_policy,
    take_states,
)
from qrover.planning.iteration import LARGE_FROM, keep_proper
from qrover.planning.linear import DENSE_UP_TO
from qrover.planning.policy_evaluation import (
    MULTIGRID_FROM,
    SAVE_MEMORY_FROM,
    PolicyEvaluator,
    policy_residual,
)
from qrover.planning.sweeper import Sweeper

SLOW_RATE = 0.85  # where an evaluation sweep leaves more of the residual than this, a linear solve is quicker
MAX_EVALUATION_SWEEPS = 100  # between two improvements
PATIENCE = 8  # policies in a row that may bring no progress
STALLED_AFTER = 8  # policies, at the earliest
STATES_FOR_A_SUBMODEL = 1_000  # so many states of a whole model cost as much as solving one component apart

FULL_SWEEP_EVERY = 6  # Gauss-Seidel sweeps; the others follow the rows that the last full one chose
# A component gets Gauss-Seidel sweeps until they have cost about as much as its linear solves would.
MAX_COMPONENT_SWEEPS, MAX_COMPONENT_STEPS = 200, 200_000
SWEEPS_IN_A_BATCH = 2 * FULL_SWEEP_EVERY  # of a whole model, between two looks at the progress
MAX_BATCHES = 30
MOST_REORDERED = 50_000_000  # transitions, since those sweeps work on a copy of the model


def adaptive_policy_iteration(
    sweeper: Sweeper,
    target: float,
    heuristic: Floats | None = None,
    direct: bool = False,
    components: StrongComponents | None = None,
    evaluator: PolicyEvaluator | None = None,
) -> Iterator[None]:
    """Modified policy iteration while the chain mixes well, and then policy iteration by linear solves.

    At discount 1 the sweeper must hold a proper policy, and it keeps one. Give a `heuristic` if the values
    say nothing yet: that policy is then evaluated first, and the heuristic rises the way that it goes.
    `components` are the model's own, if they are known. An `evaluator` may come from a model with the same
    transitions, along with what it has learned of them.
    """
    proper_rows = sweeper.arrays().rows.copy() if sweeper.discount == 1 else None
    if components and components.all_small and sweeper.state_count >= LARGE_FROM:
        # Many slow components take longer one by one than all at once, unless policy iteration stalls.
        max_slow = sweeper.state_count // STATES_FOR_A_SUBMODEL
        if _solve_by_components(sweeper, components, target, heuristic, direct, max_slow):
            heuristic = None
    solves_are_cheap = sweeper.state_count <= DENSE_UP_TO and not sweeper.prefers_sweeps
    slow, changes = False, []
    while True:
        sweeper.sweep()
        if proper_rows is not None and heuristic is None:
            keep_proper(sweeper, proper_rows)
        elif proper_rows is not None:
            sweeper.load(rows=proper_rows)
        yield
        if sweeper.converged(target) or slow or solves_are_cheap or sweeper.discount == 1:
            break
        changes.append(sweeper.changed_actions)
        slow = not _evaluate_partly(sweeper, target) or (_stalled(changes) and not sweeper.prefers_sweeps)
    sweeper.release_evaluation_memory()
    if _is_solved(sweeper, target):
        return
    rows, heuristic = _break_ties_towards_best(sweeper) if slow else (sweeper.arrays().rows.copy(), heuristic)
    evaluator = evaluator or PolicyEvaluator(sweeper.dynamics, sweeper.discount, direct)
    evaluator.discount = sweeper.discount
    yield from _policy_iteration_with_restarts(
        sweeper, evaluator, target, rows, heuristic, direct, components
    )


def _is_solved(sweeper: Sweeper, target: float) -> bool:
    """At discount 1, a cycle that loses very little can hold up values that no policy earns."""
    if not sweeper.converged(target):
        return False
    return sweeper.discount < 1 or _are_values_of(sweeper, sweeper.arrays().rows, target)


def _are_values_of(sweeper: Sweeper, rows: Indices, target: float) -> bool:
    """Whether the values that the last sweep started from are near a fixed point of this policy."""
    return not np.abs(policy_residual(sweeper, rows)).max() > 2 * max(target, sweeper.rounding)


def _stalled(changes: list[int]) -> bool:
    """Whether the number of changed actions has failed to halve over the last four policies."""
    return len(changes) >= STALLED_AFTER and changes[-1] > changes[-5] / 2 > 0


def _evaluate_partly(sweeper: Sweeper, target: float) -> bool:
    """Sweep under the greedy policy until its values are near enough. Gives False if that proves slow."""
    # A policy that is about to change is worth little work.
    share = min(0.3, (sweeper.changed_actions / sweeper.state_count) ** 2)
    accuracy, residuals = max(target, sweeper.rounding / 4, sweeper.residual * share), [sweeper.residual]
    persist = sweeper.prefers_sweeps and sweeper.discount <= 0.9999 and residuals[0] > 100 * sweeper.rounding
    sweeper.advance()
    while residuals[-1] > accuracy and len(residuals) <= MAX_EVALUATION_SWEEPS:
        residuals.append(sweeper.evaluation_sweep())
        if len(residuals) > 6 and residuals[-1] > SLOW_RATE**4 * residuals[-5] and not persist:
            return residuals[-1] <= sweeper.rounding
    return True


def _break_ties_towards_best(sweeper: Sweeper) -> tuple[Indices, Floats | None]:
    """The greedy policy, but heading for the best states wherever all actions tie; and a heuristic for it.

    Far from any reward nothing tells actions apart, and each policy would spread the values only a few steps.
    """
    dynamics, (_, values, q, rows) = sweeper.dynamics, sweeper.arrays()
    acting, tied = ~dynamics.is_terminal(), dynamics.action_counts() > 1
    worst = np.minimum.reduceat(q, dynamics.state_start[:-1][acting])
    tied[acting] &= worst >= values[acting] - sweeper.rounding
    if tied.mean() < 0.1:
        return rows.copy(), None
    distance, reaching = reaching_policy(dynamics, values >= values.max() - sweeper.rounding)
    return np.where(tied, reaching, rows), -distance.astype(float)


def _policy_iteration_with_restarts(
    sweeper: Sweeper,
    evaluator: PolicyEvaluator,
    target: float,
    rows: Indices,
    heuristic: Floats | None,
    direct: bool,
    components: StrongComponents | None,
) -> Iterator[None]:
    """Inexact policy iteration, which starts again from a better guess whenever it stalls."""
    # The wait grows, so that a bad guess cannot come back for ever. A small model may need no guess at all.
    first_wait = max(STALLED_AFTER, min(LARGE_FROM // sweeper.state_count, 4 * STALLED_AFTER))
    for wait in itertools.count(first_wait):
        changes, previous = [], rows
        for _ in _inexact_policy_iteration(sweeper, evaluator, target, rows, heuristic):
            yield
            changes.append(sweeper.changed_actions)
            if len(changes) >= wait and sweeper.state_count > DENSE_UP_TO and _stalled(changes):
                break
            if len(changes) + 1 >= wait:
                previous = sweeper.arrays().rows.copy()
        else:
            return
        components = components or StrongComponents(sweeper.dynamics)
        if components.many_small:
            proper_rows = sweeper.arrays().rows.copy()
            _solve_by_components(sweeper, components, target, None, direct, max_slow=sweeper.state_count)
            sweeper.sweep()
            keep_proper(sweeper, proper_rows)
        if not components.all_small:
            _try_elimination(sweeper, evaluator, previous)
        rows, heuristic = sweeper.arrays().rows.copy(), None


def _inexact_policy_iteration(
    sweeper: Sweeper, evaluator: PolicyEvaluator, target: float, rows: Indices, heuristic: Floats | None
) -> Iterator[None]:
    """Policy iteration with rough linear solves, made finer whenever a round brings no progress."""
    dynamics, states = sweeper.dynamics, sweeper.state_count
    share, least_residual, highest_total, idle, exact, seen = 0.01, math.inf, -math.inf, 0, False, set()
    may_gauss_seidel = states >= LARGE_FROM and len(dynamics.next_state) < MOST_REORDERED
    fits_memory, slow_rounds = len(dynamics.next_state) < SAVE_MEMORY_FROM, 0
    while idle < PATIENCE:
        values, residual = sweeper.arrays().values, policy_residual(sweeper, rows)
        expensive = (
            states >= MULTIGRID_FROM and not evaluator.was_easy
        )  # each digit then costs more than a sweep
        part = 2 * share if expensive else min(share, sweeper.changed_actions / states)
        rough = max(target / 4, sweeper.residual * part)
        accuracy = max(sweeper.rounding / 16, 0.0 if exact else rough)
        heuristic = sweeper.arrays().new_values if heuristic is None else heuristic
        values += evaluator.solve(rows, residual, accuracy, heuristic)
        # Where solves are expensive and the policy has far to go, Gauss-Seidel sweeps save most of them.
        # So they do where a few changes move through a large model, by one layer of states for each solve.
        far_from_optimal = (fits_memory and sweeper.changed_actions > states / 10) or (
            expensive and slow_rounds >= 2
        )
        if may_gauss_seidel and not evaluator.was_easy and far_from_optimal:
            values, may_gauss_seidel = gauss_seidel(dynamics, sweeper.discount, values, target), False
        sweeper.load(values, rows)
        sweeper.sweep()
        exact, total = keep_proper(sweeper, rows), float(values.sum())
        yield
        if _is_solved(sweeper, target):
            return
        rows, heuristic, progress = sweeper.arrays().rows.copy(), None, sweeper.residual < least_residual / 2
        slow_rounds = slow_rounds + 1 if not progress and 0 < sweeper.changed_actions < states / 10 else 0
        # Where the solves fail, values can creep up for ever. So a rise counts only with a new policy.
        if not progress and total > highest_total + sweeper.rounding * states:
            progress = (fingerprint := zlib.crc32(rows.data)) not in seen
            seen.add(fingerprint)
        share, idle = (share, 0) if progress else (share / 30, idle + 1)
        least_residual, highest_total = min(least_residual, sweeper.residual), max(highest_total, total)


def _solve_by_components(
    sweeper: Sweeper,
    components: StrongComponents,
    target: float,
    heuristic: Floats | None,
    direct: bool,
    max_slow: int,
) -> bool:
    """Topological value iteration (Dai and Goldsmith, 2007): solve each small component after its successors.

    One on which Gauss-Seidel sweeps are slow is solved as a model of its own. The sweeper is left at the
    values found, or else, if more than `max_slow` components are slow, it is unchanged and this gives False.
    """
    dynamics, discount = sweeper.dynamics, sweeper.discount
    values, rows = sweeper.arrays().values.copy(), sweeper.arrays().rows
    heuristic = sweeper.arrays().values if heuristic is None else heuristic
    for count, states in enumerate(_sweep_components(dynamics, components, discount, values, target / 2)):
        if count >= max_slow:
            return False
        submodel = components.submodel(dynamics, states, discount, values)
        submodel_rows = rows[states] - dynamics.state_start[states] + submodel.state_start[:-1]
        inner = Sweeper(submodel, discount, values[states], submodel_rows)
        for _ in adaptive_policy_iteration(inner, target / 2, heuristic[states], direct):
            pass
        values[states] = inner.arrays().values
    sweeper.load(values)
    return True


def _sweep_components(
    dynamics: Dynamics, components: StrongComponents, discount: float, values: Floats, target: float
) -> Iterator[Indices]:
    """Sweep each small component in turn. Yields the states of a slow one, which the caller must solve."""
    order, begin, end = components.small_ranges
    rows, steps = (
        np.empty(len(values), np.int64),
        dynamics.size * (1 if components.acyclic else FULL_SWEEP_EVERY),
    )
    done, limit = 0, MAX_COMPONENT_SWEEPS
    while True:
        ranges = begin[done:], end[done:]
        solved, _ = run_kernel(
            _gauss_seidel, steps, dynamics, discount, target, limit, values, rows, order, *ranges
        )
        if (done := done + solved) == len(begin):
            return
        yield np.sort(order[begin[done] : end[done]])
        done += 1


def gauss_seidel(dynamics: Dynamics, discount: float, values: Floats, target: float) -> Floats:
    """Improve on a policy's values by Gauss-Seidel value iteration (Puterman, section 6.3), while that pays.

    The sweeps are in place and go from the best state to the worst, so one can carry a change a long way.
    """
    order, states = np.argsort(-values).astype(np.int32), len(values)
    model = take_states(dynamics, order)  # so that a sweep reads its memory in order
    model, values = model._replace(next_state=inverse_permutation(order)[model.next_state]), values[order]
    rows, previous_rows, change = np.full(states, -1), np.full(states, -1), math.inf
    steps = FULL_SWEEP_EVERY * model.size
    one_range = np.arange(states, dtype=np.int32), np.array([0]), np.array([states])
    for _ in range(MAX_BATCHES):
        previous_change = change
        solved, change = run_kernel(
            _gauss_seidel, steps, model, discount, target, SWEEPS_IN_A_BATCH, values, rows, *one_range
        )
        if solved or (
            change > previous_change / 2 and np.count_nonzero(rows != previous_rows) <= states / 1000
        ):
            break
        previous_rows[:] = rows
    return values[inverse_permutation(order)]


@kernel
def _gauss_seidel(
    dynamics: Dynamics,
    discount: float,
    target: float,
    max_sweeps: int,
    values: Floats,
    rows: Indices,
    order: Indices,
    begin: Indices,
    end: Indices,
) -> tuple[int, float]:
    """Solve ranges of `order` until one is too slow. Gives how many it solved, and the last change."""
    change = 0.0
    for index in range(len(begin)):
        sweeps, steps, full = 0, 0, True
        while True:
            change, magnitude = 0.0, 0.0
            for place in range(np.uint64(begin[index]), np.uint64(end[index])):
                state = np.uint32(order[place])
                first, last = index_range(dynamics.state_start, state)
                best, best_row = -np.inf if first < last else dynamics.terminal_value[state], first
                if first < last and not full:
                    first, last = np.uint64(rows[state]), np.uint64(rows[state]) + ONE
                for row in range(first, last):
                    earned, leaving = without_self_loop(dynamics, row, state, discount, values)
                    value = earned * (1 / leaving) if leaving > 0 else -np.inf
                    best_row, best = np.uint64(row) if value > best else best_row, max(best, value)
                change, magnitude = max(change, abs(best - values[state])), max(magnitude, abs(best))
                values[state], rows[state] = best, best_row
                steps += 1 + dynamics.row_start[last] - dynamics.row_start[first]
            sweeps, converged = sweeps + 1, change <= max(target, 4 * MACHINE_EPSILON * magnitude)
            if end[index] - begin[index] == 1 or (full and converged):
                break
            if sweeps >= max_sweeps and steps >= MAX_COMPONENT_STEPS:
                return index, change
            full = converged or sweeps % FULL_SWEEP_EVERY == 0
    return len(begin), change


def _try_elimination(sweeper: Sweeper, evaluator: PolicyEvaluator, previous_rows: Indices) -> None:
    """Move the sweeper to the policy that `_improve_by_elimination` guesses, if that proves better."""
    values, rows = sweeper.arrays().values.copy(), sweeper.arrays().rows.copy()
    guess = _improve_by_elimination(sweeper, changed=rows != previous_rows)
    if sweeper.discount == 1:
        guess = np.where(cannot_terminate(sweeper.dynamics, guess), rows, guess)
    evaluator.evaluate(sweeper, guess)
    evaluated = _are_values_of(sweeper, guess, 100 * sweeper.rounding)
    if not (evaluated and sweeper.arrays().values.sum() > values.sum()):
        guess = rows
        sweeper.load(values, rows)
        sweeper.sweep()
    keep_proper(sweeper, guess)


def _improve_by_elimination(sweeper: Sweeper, changed: Flags) -> Indices:
    """Improve the greedy policy along a whole chain at once, where policy iteration gains one state a round.

    A change of action in one state can make a change pay in the next, and so on. So the states are eliminated
    in order of their distance from the latest changes, each choosing its action with the earlier ones' new
    actions known. For a walk on a line this is the algorithm of Brennan and Schwartz (1977), and exact.
    Elsewhere it is a guess, as it takes every return from the eliminated states to be to the state in hand.
    """
    dynamics, (values, _, q, rows) = sweeper.dynamics, sweeper.arrays()
    distance, improved = distances(dynamics, changed)[0], rows.copy()
    # The better states from which the policy may fall back to a changed one go first, the furthest ahead.
    by_policy = distances(policy_chain(dynamics, rows), changed)[0]
    rank = np.where((by_policy > 0) & (values > values[changed].max(initial=-np.inf)), -by_policy, distance)
    order = np.argsort(rank, kind="stable")
    order = order[distance[order] >= 0]
    scratch = distance < 0, np.zeros(len(rows)), np.zeros(len(rows))
    discount, margin = sweeper.discount, sweeper.rounding
    run_kernel(_eliminate, dynamics.size, dynamics, discount, values, q, margin, order, improved, *scratch)
    return improved


@kernel
def _eliminate(
    dynamics: Dynamics,
    discount: float,
    values: Floats,
    q: Floats,
    margin: float,
    order: Indices,
    rows: Indices,
    eliminated: Flags,
    rise: Floats,
    return_chance: Floats,
) -> None:
    """An eliminated state gains its `rise`, and then with its `return_chance` leads to one that is not."""
    row_start, probability = dynamics.row_start, dynamics.probability
    for state in order:
        old_row, state_rise, best = rows[state], 0.0, -np.inf
        for row in range(dynamics.state_start[state], dynamics.state_start[state + 1]):
            improvement, back, onward = q[row] - values[state], 0.0, 0.0
            for k in range(row_start[row], row_start[row + 1]):
                improvement += discount * probability[k] * rise[dynamics.next_state[k]]
            for k in range(row_start[row], row_start[row + 1]):
                next_state, chance = dynamics.next_state[k], discount * probability[k]
                if eliminated[next_state]:
                    back += chance * return_chance[next_state]
                elif next_state == state:
                    back += chance
                elif values[next_state] <= values[state] + improvement:  # a better one is the gain's source
                    onward += chance
            score = (improvement - (0.0 if row == old_row else margin)) / (1 - back)
            if back < 1 and score > best:
                best, rows[state] = score, row
                state_rise, return_chance[state] = improvement / (1 - back), min(onward / (1 - back), 1.0)
        rise[state], eliminated[state] = state_rise, True
