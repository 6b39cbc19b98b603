"""Turning a policy that a user gives into a model's own rows."""

from collections.abc import Callable

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices, rows_of_states
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.mdp.model import MDP
from qrover.planning.simulation import Categorical
from qrover.policies.adapter import FunctionPolicy, action_chances, as_policy, normalised
from qrover.policies.base import Policy
from qrover.policies.grid import GridPolicy
from qrover.policies.table import TablePolicy


def row_chances(mdp: MDP, given: object) -> Floats:
    """The chance that a policy takes each row of its state. All are 0 in a state that it does not know."""
    policy, acts = as_policy(given, mdp.states, mdp.actions), ~mdp.dynamics.is_terminal()
    if isinstance(policy, TablePolicy):
        positions = mdp.states.find_all(policy.states)
        if isinstance(policy, GridPolicy) and np.count_nonzero(positions >= 0) < len(acts):  # another grid
            positions = np.flatnonzero(acts)
            policy = policy.table_at(mdp.states.take(positions))
        states, own, chances = policy.choices()
        used = (positions[states] >= 0) & acts[positions[states]]
        actions = mdp.actions.find_all(policy.actions)[own := own[used]]
        return _on_rows(
            mdp, positions[states[used]], actions, chances[used], lambda i: policy.actions[own[i]]
        )
    asked = np.flatnonzero(acts)
    rows, labels, chances = action_chances(
        policy, mdp.states.take(asked), mdp.actions, _allowed(mdp, policy, asked)
    )
    return _on_rows(mdp, asked[rows], mdp.actions.find_all(labels), chances, labels.__getitem__)


def row_sampler(mdp: MDP, policy: Policy, rng: np.random.Generator) -> Callable[[Indices], Indices]:
    """A function that draws a row for each of some states, none of which is terminal."""
    pairs, state_start = _Pairs(mdp), mdp.dynamics.state_start

    def ask(states: Indices) -> Indices:
        labels = policy.sample(mdp.states.take(states), rng, _allowed(mdp, policy, states))
        return pairs.rows(states, mdp.actions.find_all(labels), labels.__getitem__)

    if not isinstance(policy, TablePolicy):
        return ask
    chances = row_chances(mdp, policy)
    taken = np.flatnonzero(chances)
    taken_start = taken.searchsorted(state_start)
    choices = Categorical(taken_start, chances[taken])

    def look_up(states: Indices) -> Indices:
        if (missing := taken_start[states] == taken_start[states + 1]).any():
            state = short_repr(mdp.states[states[missing.argmax()]])
            raise InputError(f"the policy has no action for state {state}. Give it one.")
        return taken[choices.draw(states, rng)]

    return look_up


def _allowed(mdp: MDP, policy: Policy, states: Indices) -> Flags | None:
    """As in the model's simulator, the policy sees which actions each state allows, but in its own order."""
    if isinstance(policy, FunctionPolicy):
        return None
    rows, _, owner = rows_of_states(mdp.dynamics.state_start, states)
    allowed = np.zeros((len(states), len(mdp.actions) + 1), bool)  # the last: an action that it lacks
    allowed[owner, mdp.dynamics.action[rows]] = True
    own = getattr(policy, "actions", None)
    return allowed[:, mdp.actions.find_all(own) if isinstance(own, Labels) else slice(-1)]


def _on_rows(
    mdp: MDP, states: Indices, actions: Indices, chances: Floats, label: Callable[[int], object]
) -> Floats:
    """Put each chance on its row, and check that the actions are allowed and the chances add up."""
    rows = _Pairs(mdp).rows(states, actions, label, used=chances != 0)
    chances = normalised(states, chances, mdp.states.__getitem__)
    return np.bincount(rows, chances, mdp.dynamics.row_count + 1)[:-1].astype(float)


class _Pairs:
    """Finds the row of a state and an action."""

    def __init__(self, mdp: MDP) -> None:
        self._mdp, dynamics = mdp, mdp.dynamics
        self._keys = np.append(dynamics.row_states() * np.int64(len(mdp.actions)) + dynamics.action, -1)

    def rows(
        self, states: Indices, actions: Indices, label: Callable[[int], object], used: Flags | bool = True
    ) -> Indices:
        """A pair that is `used` must be allowed. `label` gives its action as the policy spelled it."""
        mdp, dynamics = self._mdp, self._mdp.dynamics
        wanted = states * np.int64(len(mdp.actions)) + actions
        rows = self._keys[:-1].searchsorted(wanted)
        if (wrong := ((self._keys[rows] != wanted) | (actions < 0)) & used).any():
            state = states[at := int(wrong.argmax())]
            allowed = mdp.actions.take(dynamics.action[slice(*dynamics.state_start[state : state + 2])][:12])
            raise InputError(
                f"the policy takes action {short_repr(label(at))} in state {short_repr(mdp.states[state])}, "
                f"which allows {', '.join(map(short_repr, allowed))}."
            )
        return rows
