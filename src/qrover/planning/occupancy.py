"""Where a policy spends its time: expected visits, and long-run shares. A chain has one row for a state."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.mdp.dynamics import Dynamics
from qrover.planning.graph import strong_components
from qrover.planning.policy_evaluation import PolicyEvaluator

if TYPE_CHECKING:
    from scipy.sparse import csr_array

RESIDUAL = 2e-15  # of the solution's sum, at which a solve is over
ROUND_ACCURACY = 1e-8  # of the residual that a round starts from
NEARLY_ONE = 1 - 1e-12  # the discount that keeps the system of a closed class from being singular


def transition_matrix(chain: Dynamics) -> "csr_array":
    from scipy import sparse

    shape = chain.state_count, chain.state_count
    return sparse.csr_array((chain.probability, chain.next_state, chain.row_start[chain.state_start]), shape)


def discounted_visits(chain: Dynamics, discount: float, start: Floats, guess: Floats | None = None) -> Floats:
    """d = start + γ Pᵀ d. A terminal state is visited once."""
    return _solve(transition_matrix(chain), discount, start, start if guess is None else guess)


class ClosedClasses(NamedTuple):
    """The sets of states that a chain never leaves. A terminal state is one."""

    recurrent: Flags  # whether each state is in one
    component: Indices  # for each state, a state that stands for its strong component

    @classmethod
    def of(cls, chain: Dynamics) -> "ClosedClasses":
        edges = chain.row_start[chain.state_start]
        component = strong_components(edges[:-1], edges[1:], chain.next_state)[0]
        origin, leaks = component.repeat(np.diff(edges)), np.zeros(chain.state_count, bool)
        leaks[origin[origin != component[chain.next_state]]] = True
        leaks[component[chain.row_states()[chain.ending > 0]]] = True
        return cls(~leaks[component], component)


def visits_before_absorption(chain: Dynamics, classes: ClosedClasses, start: Floats) -> Floats:
    """The expected visits to each transient state; for any other, the chance of entering its class there."""
    if not start[~classes.recurrent].any():
        return start
    matrix = transition_matrix(chain).multiply(~classes.recurrent[:, None]).tocsr()
    matrix.eliminate_zeros()
    return _solve(matrix, 1.0, start, start)


def long_run_shares(chain: Dynamics, start: Floats | None) -> Floats:
    """The share of all steps that is spent in each state. Without a `start`, all states are equally likely.

    A terminal state keeps whatever reaches it, and what a transition ends is in no state.
    """
    classes, count = ClosedClasses.of(chain), chain.state_count
    settled = np.flatnonzero(classes.recurrent)
    _, member = np.unique(classes.component[settled], return_inverse=True)
    mass: Array = np.ones(1)
    if member.any() or chain.ending.any():
        start = np.full(count, 1 / count) if start is None else start
        mass = np.bincount(member, visits_before_absorption(chain, classes, start)[settled])
    shares, moving = np.zeros(count), ~chain.is_terminal()[settled] & (mass[member] > 0)
    shares[settled] = mass[member]
    if moving.any():
        states, (_, group) = settled[moving], np.unique(member[moving], return_inverse=True)
        matrix = transition_matrix(chain)
        matrix = matrix if len(states) == count else matrix[states][:, states]
        guess = 1 / np.bincount(group)[group]
        shares[states] *= _solve(matrix, NEARLY_ONE, np.zeros(len(states)), guess, group)
    return shares


def _solve(
    matrix: "csr_array", discount: float, b: Floats, x: Floats, group: Indices | None = None
) -> Floats:
    """x = b + γ Pᵀ x, by iterative refinement. It is the evaluation of the chain with its arrows reversed.

    With a `group` for each state it is inverse iteration for x = Pᵀ x, where x adds up to 1 in each group.
    """
    reverse, count = matrix.T.tocsr(), len(b)
    rows = np.arange(count)
    chain = Dynamics(
        state_start=np.arange(count + 1),
        action=np.zeros(count, np.int32),
        reward=b,
        ending=1 - reverse.sum(axis=1),
        row_start=reverse.indptr.astype(np.int64),
        next_state=reverse.indices.astype(np.int32),
        probability=reverse.data,
        terminal_value=np.zeros(count),
    )
    evaluator, previous = PolicyEvaluator(chain, discount), math.inf
    while True:
        residual = b + (discount if group is None else 1.0) * (reverse @ x) - x
        if not RESIDUAL * x.sum() < (size := np.abs(residual).sum()) < previous / 2:
            return x
        previous = size if previous < math.inf else 1e3 * size  # the first round may be a rough one
        accuracy = max(ROUND_ACCURACY * np.abs(residual).max(), RESIDUAL * x.sum() / count / 4)
        with np.errstate(all="ignore"):
            x = x + evaluator.solve(rows, residual, accuracy, heuristic=-x)
        x = np.maximum(x if group is None else x / np.bincount(group, x)[group], 0.0)
        x = x if group is None else x / np.bincount(group, x)[group]
