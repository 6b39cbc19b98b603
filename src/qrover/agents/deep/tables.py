"""On a model, whose simulator only numbers the states, a network's policy as a table of its labels."""

from collections.abc import Callable

import numpy as np

from qrover.core.arrays import Array, Floats
from qrover.mdp.model import MDP
from qrover.policies.actor import ActorPolicy
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.table import TablePolicy, best_rows

STATES_A_BLOCK = 256


def q_table(mdp: MDP, policy: ScoringPolicy) -> TablePolicy:
    q, rows = _by_row(mdp, policy)
    return _table(mdp, q, rows, np.append(q, 0.0)[rows])


def actor_table(mdp: MDP, policy: ActorPolicy, critic: Callable[[Array], Floats]) -> TablePolicy:
    """An actor's preferences are no Q-values, so those are NaN. The values of states are the critic's."""
    preference, rows = _by_row(mdp, policy)
    chances, owner = None, _owners(mdp)
    if policy.stochastic:
        odds = np.exp(preference - preference[rows[owner]])
        chances = odds / np.bincount(owner, odds)[owner]
    return _table(mdp, np.full(len(owner), np.nan), rows, _by_state(policy, critic), chances)


def _table(mdp: MDP, q: Floats, rows: Array, value: Floats, chances: Floats | None = None) -> TablePolicy:
    dynamics = mdp.dynamics
    layout = mdp.states, mdp.actions, dynamics.state_start, dynamics.action
    value = np.where(rows >= 0, value, dynamics.terminal_value)
    return TablePolicy(*layout, q, rows, probability=chances, value=value, cost=mdp.cost)


def _by_row(mdp: MDP, policy: ScoringPolicy) -> tuple[Floats, Array]:
    """The score of each allowed pair, and the best row of each state."""
    scores = _by_state(policy, policy.scores)[_owners(mdp), mdp.dynamics.action].astype(float)
    return scores, best_rows(mdp.dynamics.state_start, scores)


def _by_state(policy: ScoringPolicy, of_features: Callable[[Array], Floats]) -> Floats:
    space = policy.observations
    blocks = np.array_split(np.arange(space.count), space.count // STATES_A_BLOCK + 1)
    return np.concatenate([of_features(space.encode(block)) for block in blocks])


def _owners(mdp: MDP) -> Array:
    return np.repeat(np.arange(len(mdp.states)), np.diff(mdp.dynamics.state_start))
