"""On a model, whose simulator only numbers the states, a learned function becomes a table of its labels."""

from collections.abc import Callable

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices, rows_of_states
from qrover.mdp.model import MDP
from qrover.policies.table import TablePolicy, best_rows

STATES_PER_BLOCK = 256


def tabulate(
    mdp: MDP,
    scores: Callable[[Indices, Flags], Floats],
    *,
    are_q_values: bool = True,
    state_values: Callable[[Indices], Floats] | None = None,
    stochastic: bool = False,
) -> TablePolicy:
    """The policy that takes the allowed action with the best score or, if `stochastic`, draws by softmax.

    `scores` takes the positions of some states that are not terminal, and the actions that each allows, and
    gives a row for each. Scores that only rank the actions leave NaN for the Q-values, and for the values of
    the states unless `state_values` gives those.
    """
    start, action = mdp.dynamics.state_start, mdp.dynamics.action
    sizes = mdp.dynamics.action_counts()
    acting, by_block = np.flatnonzero(sizes), []
    blocks = np.array_split(acting, len(acting) // STATES_PER_BLOCK + 1)
    for block in blocks:
        allowed = np.zeros((len(block), len(mdp.actions)), bool)
        rows, _, owner = rows_of_states(start, block)
        allowed[owner, action[rows]] = True
        by_block.append(scores(block, allowed)[allowed])
    by_row = np.concatenate(by_block, dtype=float)
    chosen, chances = best_rows(start, by_row), None
    q = by_row if are_q_values else np.full_like(by_row, np.nan)
    value = mdp.dynamics.terminal_value.copy()
    value[acting] = np.concatenate(list(map(state_values, blocks))) if state_values else q[chosen[acting]]
    if stochastic:
        state = mdp.dynamics.row_states()
        weights = np.exp(by_row - by_row[chosen[state]])
        chances = weights / np.bincount(state, weights)[state]
    return TablePolicy(
        mdp.states, mdp.actions, start, action, q, chosen, probability=chances, value=value, cost=mdp.cost
    )
