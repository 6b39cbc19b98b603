"""The target policy of off-policy evaluation, as its chance of each action in each state of a log."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import short_repr
from qrover.logs.log import Log
from qrover.policies.adapter import action_chances, as_policy
from qrover.policies.boosted import MeasuredPolicy
from qrover.policies.spaces import Values
from qrover.policies.table import TablePolicy


def choices(given: object, log: Log) -> sparse.csr_array:
    """A row for each state and a column for each of the log's actions. Other actions are left out."""
    if log.features and isinstance(given, Mapping):
        raise InputError(f"the states of {log.name} are measurements, so the policy cannot be a mapping.")
    policy = as_policy(given) if log.features else as_policy(given, log.states, log.actions)
    asked = np.arange(len(log.states)) if log.features else np.flatnonzero(np.bincount(log.state))
    if isinstance(policy, MeasuredPolicy):
        state, action, chance = _from_measured(policy, log, asked)
    elif isinstance(policy, TablePolicy) and not log.features:
        state, action, chance = policy.choices()
        state, action = (
            log.states.find_all(policy.states)[state],
            log.actions.find_all(policy.actions)[action],
        )
    else:
        rows, labels, chance = action_chances(policy, _states(log, asked), log.actions)
        state, action = asked[rows], log.actions.find_all(labels)
    if not (known := (state >= 0) & (action >= 0) & (chance > 0)).any():
        raise InputError(
            f"the policy takes none of the actions of {log.name}, {log.actions!r}, in any of its states, "
            f"such as {short_repr(_states(log, log.state[:1])[0])}."
        )
    return sparse.csr_array(
        (chance[known], (state[known], action[known])), (len(log.states), len(log.actions))
    )


def _from_measured(policy: MeasuredPolicy, log: Log, asked: Indices) -> tuple[Indices, Indices, Floats]:
    """The log's columns are matched by name, if it has the policy's own."""
    states, names = _states(log, asked), log.features.names if log.features else log.states.columns
    if names != policy.features.names and set(names) == set(policy.features.names):
        order = [names.index(name) for name in policy.features.names]
        states = [tuple(state[column] for column in order) for state in states]
    chances = policy.chances(states)
    state, action = np.nonzero(chances)
    return asked[state], log.actions.find_all(policy.actions)[action], chances[state, action]


def _states(log: Log, asked: Indices) -> Values:
    if log.observations is not None:
        return [log.observations[point] for point in asked.tolist()]
    return log.features.states(log.points[asked]) if log.features else log.states.take(asked)
