"""Turning the policies and values that users give into a model's own rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qrover.core.arrays import Flags, Floats
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.mdp.model import MDP
from qrover.planning.graph import owners
from qrover.planning.sweeps import is_terminal
from qrover.policies.adapter import FunctionPolicy, action_chances, as_policy, normalised
from qrover.policies.base import Policy
from qrover.policies.table import TablePolicy


def check_model(mdp: Any, caller: str) -> MDP:
    if not isinstance(mdp, MDP):
        raise InputError(
            f"{caller} needs an MDP, not {short_repr(mdp)}. Build one with MDP.from_table, from_arrays, "
            "from_pairs, from_function or from_env."
        )
    mdp.check_unchanged()
    return mdp


def signed(mdp: MDP, values: Any) -> Any:
    """Costs as rewards, and back."""
    return 0.0 - values if mdp.cost else values


def from_start(mdp: MDP, values: Floats) -> float | None:
    """The mean of the values under the model's start, if it has one. Other states may be infinite."""
    if mdp.start is None:
        return None
    with np.errstate(invalid="ignore"):
        return float((mdp.start * values)[mdp.start > 0].sum())


def state_values(mdp: MDP, values: Any, name: str, finite: bool = True) -> Floats:
    """Values to be maximised, from an array in the states' order, or a mapping (terminal ones optional)."""
    try:
        if isinstance(values, Mapping):
            array = np.where(is_terminal(mdp.dynamics), signed(mdp, mdp.dynamics.terminal_value), np.nan)
            array[mdp.states.indices(list(values), "state")] = list(values.values())
        else:
            array = np.array(values, float)
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, one for each state.") from None
    if array.shape != (len(mdp.states),):
        raise InputError(f"{name} has the shape {array.shape}, but the model has {len(mdp.states):,} states.")
    if (wrong := ~np.isfinite(array) if finite else np.isnan(array)).any():
        raise InputError(f"{name} has no finite value for state {short_repr(mdp.states[wrong.argmax()])}.")
    return signed(mdp, array)


def row_chances(mdp: MDP, given: object) -> Floats:
    """The chance that a policy takes each row of its state. All are 0 in a state that it does not know."""
    policy, acts = as_policy(given, mdp.states, mdp.actions), ~is_terminal(mdp.dynamics)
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
    allowed[owners(mdp.dynamics), mdp.dynamics.action] = True
    own = getattr(policy, "actions", None)
    return allowed[:, mdp.actions.find_all(own) if isinstance(own, Labels) else slice(-1)]


def _on_rows(mdp: MDP, states: Any, actions: Any, chances: Floats, label: Callable[[int], Any]) -> Floats:
    """Put each chance on its row, and check that the actions are allowed and the chances add up."""
    dynamics, owner = mdp.dynamics, owners(mdp.dynamics)
    pairs = np.append(owner * np.int64(len(mdp.actions)) + dynamics.action, -1)
    wanted = states * len(mdp.actions) + actions
    rows = pairs[:-1].searchsorted(wanted)
    if (wrong := ((pairs[rows] != wanted) | (actions < 0)) & (chances != 0)).any():
        state = states[at := int(wrong.argmax())]
        allowed = mdp.actions.take(dynamics.action[slice(*dynamics.state_start[state : state + 2])][:12])
        raise InputError(
            f"the policy takes action {short_repr(label(at))} in state {short_repr(mdp.states[state])}, which allows "
            f"{', '.join(map(short_repr, allowed))}."
        )
    return np.bincount(rows, normalised(states, chances, mdp.states.__getitem__), len(pairs))[:-1].astype(
        float
    )
