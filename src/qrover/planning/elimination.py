"""Improving a policy along a whole chain at once, where policy iteration would gain one state a round.

A change of action in one state can make a change pay in the next, and so on. So the states are eliminated
in order of their distance from the latest changes, each choosing its action with the earlier ones' new
actions known. For a walk on a line this is Brennan and Schwartz's algorithm, and exact. Elsewhere it is a
guess: it takes every return from the eliminated states to be to the state in hand.
"""

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.jit import kernel
from qrover.mdp.dynamics import Dynamics
from qrover.planning.graph import distances, take_rows
from qrover.planning.running import run, size


def improve_outwards(
    dynamics: Dynamics,
    discount: float,
    values: Floats,
    q: Floats,
    rows: Indices,
    changed: Flags,
    margin: float,
) -> Indices:
    """A policy that is likely to beat `rows`. `values` are those of the policy before the changes."""
    distance, improved = distances(dynamics, changed)[0], rows.copy()
    # The better states that the policy may fall back from go first, the furthest of them at the head.
    behind = distances(take_rows(dynamics, rows[rows >= 0]), changed)[0]
    rank = np.where((behind > 0) & (values > values[changed].max(initial=-np.inf)), -behind, distance)
    order = np.argsort(rank, kind="stable")
    order = order[distance[order] >= 0]
    rise, returns, done = *np.zeros((2, len(rows))), distance < 0
    run(
        _eliminate,
        size(dynamics),
        dynamics,
        discount,
        values,
        q,
        margin,
        order,
        done,
        rise,
        returns,
        improved,
    )
    return improved


@kernel(inline=True)
def _eliminate(
    dynamics: Dynamics,
    discount: float,
    values: Floats,
    q: Floats,
    margin: float,
    order: Indices,
    done: Flags,
    rise: Floats,
    returns: Floats,
    rows: Indices,
) -> None:
    """A state that is done gains its `rise`, and then `returns` with some chance to one that is not."""
    state_start, _, _, _, row_start, next_state, probability, _ = dynamics
    for state in order:
        own, own_rise, best = rows[state], 0.0, -np.inf
        for row in range(state_start[state], state_start[state + 1]):
            gain, back, onward = q[row] - values[state], 0.0, 0.0
            for k in range(row_start[row], row_start[row + 1]):
                gain += discount * probability[k] * rise[next_state[k]]
            for k in range(row_start[row], row_start[row + 1]):
                ahead, chance = next_state[k], discount * probability[k]
                if done[ahead]:
                    back += chance * returns[ahead]
                elif ahead == state:
                    back += chance
                elif values[ahead] <= values[state] + gain:  # a better state is where the gain comes from
                    onward += chance
            score = (gain - (0.0 if row == own else margin)) / (1 - back)
            if back < 1 and score > best:
                best, rows[state] = score, row
                own_rise, returns[state] = gain / (1 - back), min(onward / (1 - back), 1.0)
        rise[state], done[state] = own_rise, True
