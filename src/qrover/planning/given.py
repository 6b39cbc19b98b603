"""Turning a policy that a user gives into a model's own rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.mdp.model import MDP
from qrover.policies.adapter import looked_up, normalised, not_a_policy, spread_out
from qrover.policies.base import Policy
from qrover.policies.table import TablePolicy


def row_chances(mdp: MDP, policy: Any) -> Floats:
    """The chance that a policy takes each row of its state. All are 0 in a state that it does not know.

    A policy is a `Policy`, a mapping or function from a state to an action or to chances by action, or an
    array with an action, or a row of chances, for each state.
    """
    if isinstance(policy, TablePolicy):
        return _from_table(mdp, policy)
    if isinstance(policy, np.ndarray) and policy.ndim == 2:
        return _from_matrix(mdp, policy)
    if isinstance(policy, list | tuple | np.ndarray):
        if len(policy) != len(mdp.states):
            raise InputError(f"the policy lists {len(policy):,} actions, for {len(mdp.states):,} states.")
        return _from_choices(mdp, lambda state: policy[state])
    if isinstance(policy, Policy):
        return _from_choices(mdp, _asking(policy, mdp))
    if isinstance(policy, Mapping):
        return _from_choices(mdp, looked_up(policy, mdp.states))
    if callable(policy):
        return _from_choices(mdp, lambda state: policy(mdp.states[state]))
    raise not_a_policy(policy)


def _asking(policy: Policy, mdp: MDP) -> Callable[[int], dict[Any, float]]:
    """As in the model's simulator, the policy sees which actions are allowed, but in its own order."""
    own = getattr(policy, "actions", None)
    order = mdp.actions.find_all(own) if isinstance(own, Labels) else np.arange(len(mdp.actions))
    start, action = mdp.dynamics.state_start, mdp.dynamics.action

    def ask(state: int) -> dict[Any, float]:
        allowed = np.zeros(len(mdp.actions) + 1, bool)  # the last is for an action that the model lacks
        allowed[action[start[state] : start[state + 1]]] = True
        mask = allowed[order]
        return policy.probabilities(mdp.states[state], None if mask.all() else mask)

    return ask


def _from_choices(mdp: MDP, choose: Callable[[int], Any]) -> Floats:
    live = np.flatnonzero(~mdp.dynamics.is_terminal())
    states, actions, chances = spread_out(live, map(choose, live.tolist()), mdp.actions)
    return _place(mdp, states, mdp.actions.find_all(actions), chances, actions.__getitem__)


def _from_matrix(mdp: MDP, matrix: Floats) -> Floats:
    if matrix.shape != (shape := (len(mdp.states), len(mdp.actions))):
        raise InputError(f"the policy's chances have the shape {matrix.shape}; the model needs {shape}.")
    states, actions = np.nonzero((matrix != 0) & ~mdp.dynamics.is_terminal()[:, None])
    return _place(
        mdp, states, actions, matrix[states, actions].astype(float), lambda i: mdp.actions[actions[i]]
    )


def _from_table(mdp: MDP, policy: TablePolicy) -> Floats:
    states, own, chances = policy.choices()
    states = mdp.states.find_all(policy.states)[states]
    used = (states >= 0) & ~mdp.dynamics.is_terminal()[states]
    actions = mdp.actions.find_all(policy.actions)[own := own[used]]
    return _place(mdp, states[used], actions, chances[used], lambda i: policy.actions[own[i]])


def _place(mdp: MDP, states: Any, actions: Any, chances: Floats, label: Callable[[int], Any]) -> Floats:
    """Put each chance on its row, and check that the actions are allowed and the chances add up."""
    dynamics, owner = mdp.dynamics, mdp.dynamics.row_states()
    pairs = np.append(owner * np.int64(len(mdp.actions)) + dynamics.action, -1)
    wanted = states * len(mdp.actions) + actions
    rows = pairs[:-1].searchsorted(wanted)
    if (wrong := ((pairs[rows] != wanted) | (actions < 0)) & (chances != 0)).any():
        state = states[at := int(wrong.argmax())]
        allowed = mdp.actions.take(dynamics.action[slice(*dynamics.state_start[state : state + 2])][:12])
        raise InputError(
            f"the policy takes action {short_repr(label(at))} in state {short_repr(mdp.states[state])}, "
            f"which allows {', '.join(map(short_repr, allowed))}."
        )
    return np.bincount(rows, normalised(states, chances, mdp.states.__getitem__), len(pairs))[:-1].astype(
        float
    )
