"""Slow, obvious readings of a model, which share no code with the planners."""

import numpy as np


def dense(mdp):
    """P[row, next state] of the steps that go on."""
    dynamics = mdp.dynamics
    P = np.zeros((len(dynamics.action), len(mdp.states)))
    rows = np.repeat(np.arange(len(P)), np.diff(dynamics.row_start))
    np.add.at(P, (rows, dynamics.next_state), dynamics.probability)
    return P


def optimal_values(mdp, discount, sweeps=100_000):
    """Value iteration from zero, by label. Costs are shown as costs."""
    dynamics, P = mdp.dynamics, dense(mdp)
    live, values = np.diff(dynamics.state_start) > 0, dynamics.terminal_value.copy()
    for _ in range(sweeps):
        old, q = values.copy(), dynamics.reward + discount * (P @ values)
        values[live] = np.maximum.reduceat(q, dynamics.state_start[:-1][live])
        if abs(values - old).max() < 1e-11:
            break
    return dict(zip(mdp.states, (-values if mdp.cost else values).tolist(), strict=True))
