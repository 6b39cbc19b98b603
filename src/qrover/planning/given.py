"""Turning a policy that a user gives into a model's own rows."""

from collections.abc import Callable

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.mdp.model import MDP
from qrover.policies.adapter import FunctionPolicy, action_chances, as_policy, normalised
from qrover.policies.base import Policy
from qrover.policies.table import TablePolicy


def row_chances(mdp: MDP, given: object) -> Floats:
    """The chance that a policy takes each row of its state. All are 0 in a state that it does not know."""
    policy, acts = as_policy(given, mdp.states, mdp.actions), ~mdp.dynamics.is_terminal()
    if isinstance(policy, TablePolicy):
        states, own, chances = policy.choices()
        states = mdp.states.find_all(policy.states)[states]
        used = (states >= 0) & acts[states]
        actions = mdp.actions.find_all(policy.actions)[own := own[used]]
        return _on_rows(mdp, states[used], actions, chances[used], lambda i: policy.actions[own[i]])
    asked = np.flatnonzero(acts)
    masks = None if isinstance(policy, FunctionPolicy) else _allowed(mdp, policy)[asked]
    rows, labels, chances = action_chances(policy, mdp.states.take(asked), mdp.actions, masks)
    return _on_rows(mdp, asked[rows], mdp.actions.find_all(labels), chances, labels.__getitem__)


def _allowed(mdp: MDP, policy: Policy) -> Flags:
    """As in the model's simulator, the policy sees which actions each state allows, but in its own order."""
    allowed = np.zeros((len(mdp.states), len(mdp.actions) + 1), bool)  # the last: an action that it lacks
    allowed[mdp.dynamics.row_states(), mdp.dynamics.action] = True
    own = getattr(policy, "actions", None)
    return allowed[:, mdp.actions.find_all(own) if isinstance(own, Labels) else slice(-1)]


def _on_rows(
    mdp: MDP, states: Indices, actions: Indices, chances: Floats, label: Callable[[int], object]
) -> Floats:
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
