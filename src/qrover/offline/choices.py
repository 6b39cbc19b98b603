"""Asking any policy what it would do in a log's states."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from qrover.core.arrays import Array, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, shown
from qrover.logs.log import Log
from qrover.policy.base import Policy
from qrover.policy.binned import BinnedPolicy
from qrover.policy.spaces import hashable
from qrover.policy.table import TablePolicy

SUM_SLACK = 1e-6


def choices(policy: Any, log: Log) -> sparse.csr_array:
    """The chance of each of the log's actions in each state. What the policy does besides is left out."""
    policy = policy.table if isinstance(policy, BinnedPolicy) else policy
    if isinstance(policy, TablePolicy) and not log.features:
        state, action, chance = _from_table(policy, log)
    else:
        asked = np.arange(len(log.states)) if log.features else np.flatnonzero(np.bincount(log.state))
        place, action, chance = _from_answers(_answers(policy, _states(log, asked), log), log.actions)
        state = asked[place]
    if not (known := (state >= 0) & (action >= 0) & (chance > 0)).any():
        raise InputError(
            f"the policy takes none of the actions of {log.name}, {log.actions!r}, in any of its states, "
            f"such as {shown(_states(log, log.state[:1])[0])}."
        )
    return sparse.csr_array(
        (chance[known], (state[known], action[known])), (len(log.states), len(log.actions))
    )


def _from_table(policy: TablePolicy, log: Log) -> tuple[Indices, Indices, Array]:
    rows = (
        policy.chosen[policy.chosen >= 0]
        if policy.probability is None
        else np.flatnonzero(policy.probability)
    )
    state = log.states.find_all(policy.states)[policy.state_start.searchsorted(rows, "right") - 1]
    chance = np.ones(len(rows)) if policy.probability is None else policy.probability[rows]
    return state, log.actions.find_all(policy.actions)[policy.action[rows]], chance


def _states(log: Log, asked: Indices) -> Sequence[Any] | Array:
    if log.observations is not None:
        return [log.observations[point] for point in asked.tolist()]
    return log.features.states(log.points[asked]) if log.features else log.states.take(asked)


def _answers(policy: Any, states: Sequence[Any] | Array, log: Log) -> Any:
    """For each state an action, chances by action, or None."""
    if isinstance(policy, Policy):
        if type(policy).sample is Policy.sample:  # it never draws at random
            return policy.batch(states)
        covers = getattr(policy, "covers", lambda state: True)
        return [policy.probabilities(state) if covers(state) else None for state in states]
    if isinstance(policy, Mapping):
        if log.features:
            raise InputError(f"the states of {log.name} are measurements, so the policy cannot be a mapping.")
        by_place = dict(zip(Labels(states).find_all(list(policy)).tolist(), policy.values(), strict=True))
        default = getattr(policy, "default_factory", None) or (lambda: None)
        return [by_place[place] if place in by_place else default() for place in range(len(states))]
    if callable(policy):
        return [policy(state) for state in states]
    raise InputError(
        f"a policy is a Policy, a mapping from state to action or a function, not {shown(policy)}."
    )


def _from_answers(answers: Any, actions: Labels) -> tuple[Indices, Indices, Array]:
    if isinstance(answers, np.ndarray) and answers.ndim == 1:
        return np.arange(len(answers)), actions.find_all(answers), np.ones(len(answers))
    places, taken, chances = [], [], []
    for place, answer in enumerate(answers):
        for action, chance in answer.items() if isinstance(answer, Mapping) else [(answer, 1.0)]:
            places.append(place)
            taken.append(hashable(action))
            chances.append(chance)
    try:
        numbers = np.array(chances, float)
    except (TypeError, ValueError):
        raise InputError("the policy's chances must be numbers.") from None
    totals = np.bincount(places, np.where(numbers >= 0, numbers, np.nan), len(answers))
    if (wrong := ~(abs(totals - 1) <= SUM_SLACK)).any():
        answer = shown(answers[int(wrong.argmax())])
        raise InputError(f"the policy's chances must be from 0 to 1 and add up to 1, unlike {answer}.")
    return np.array(places), actions.find_all(taken), numbers
