"""Asking any policy what it would do in a log's states."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from qrover.core.arrays import Array, Indices
from qrover.core.errors import InputError
from qrover.core.labels import short_repr
from qrover.logs.log import Log
from qrover.policies.adapter import looked_up, normalised, not_a_policy, spread_out
from qrover.policies.base import Policy
from qrover.policies.boosted import MeasuredPolicy
from qrover.policies.spaces import hashable
from qrover.policies.table import TablePolicy


def choices(policy: Any, log: Log) -> sparse.csr_array:
    """The chance of each of the log's actions in each state. What the policy does besides is left out."""
    if isinstance(policy, MeasuredPolicy):
        asked = np.arange(len(log.states)) if log.features else np.flatnonzero(np.bincount(log.state))
        state, action, chance = _from_fitted(policy, log, asked)
    elif isinstance(policy, TablePolicy) and not log.features:
        state, action, chance = policy.choices()
        state, action = (
            log.states.find_all(policy.states)[state],
            log.actions.find_all(policy.actions)[action],
        )
    else:
        asked = np.arange(len(log.states)) if log.features else np.flatnonzero(np.bincount(log.state))
        state, action, chance = _from_answers(log, asked, _answers(policy, log, asked))
    if not (known := (state >= 0) & (action >= 0) & (chance > 0)).any():
        raise InputError(
            f"the policy takes none of the actions of {log.name}, {log.actions!r}, in any of its states, "
            f"such as {short_repr(_states(log, log.state[:1])[0])}."
        )
    return sparse.csr_array(
        (chance[known], (state[known], action[known])), (len(log.states), len(log.actions))
    )


def _from_fitted(policy: MeasuredPolicy, log: Log, asked: Indices) -> tuple[Indices, Indices, Array]:
    """The log's columns are matched by name, if it has the policy's own."""
    states, names = _states(log, asked), log.features.names if log.features else log.states.columns
    if names != policy.features.names and set(names) == set(policy.features.names):
        order = [names.index(name) for name in policy.features.names]
        states = [tuple(state[column] for column in order) for state in states]
    chances = policy.chances(states)
    state, action = np.nonzero(chances)
    return asked[state], log.actions.find_all(policy.actions)[action], chances[state, action]


def _states(log: Log, asked: Indices) -> Sequence[Any] | Array:
    if log.observations is not None:
        return [log.observations[point] for point in asked.tolist()]
    return log.features.states(log.points[asked]) if log.features else log.states.take(asked)


def _answers(policy: Any, log: Log, asked: Indices) -> Any:
    """For each state an action, chances by action, or None."""
    if isinstance(policy, Policy):
        states = _states(log, asked)
        if type(policy).sample is Policy.sample:  # it never draws at random
            return policy.batch(states)
        covers = getattr(policy, "covers", lambda state: True)
        return [policy.probabilities(state) if covers(state) else None for state in states]
    if isinstance(policy, Mapping):
        if log.features:
            raise InputError(f"the states of {log.name} are measurements, so the policy cannot be a mapping.")
        return map(looked_up(policy, log.states), asked.tolist())
    if callable(policy):
        return map(policy, _states(log, asked))
    raise not_a_policy(policy)


def _from_answers(log: Log, asked: Indices, answers: Any) -> tuple[Indices, Indices, Array]:
    if isinstance(answers, np.ndarray) and answers.ndim == 1:
        return asked, log.actions.find_all(answers), np.ones(len(answers))
    states, actions, chances = spread_out(asked, answers, log.actions)
    chances = normalised(states, chances, lambda state: _states(log, np.array([state]))[0])
    return states, log.actions.find_all(list(map(hashable, actions))), chances
