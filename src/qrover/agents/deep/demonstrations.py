"""Demonstrations for `init=`: episodes from a log or a policy, as a learner would collect them."""

import itertools
from collections.abc import Iterator

import numpy as np

from qrover.agents.deep.collector import Collector, Trajectories, concatenated
from qrover.core.errors import InputError
from qrover.core.labels import Label, Labels, short_repr
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.evaluation import batch_policy, new_episode
from qrover.envs.rollout import OutOfTime
from qrover.envs.simulator import Simulator
from qrover.logs.log import Log
from qrover.logs.recording import Episode, play_and_keep
from qrover.policies.base import Policy
from qrover.policies.features import flattened
from qrover.policies.heads import ActionHeads
from qrover.policies.spaces import Box, Discrete, Observation, Space, Values

# A policy that cannot be copied demonstrates until it has played so many episodes, or so many steps.
POLICY_EPISODES, POLICY_STEPS = 50, 5_000


def episodes_of_policy(policy: Policy, simulator: Simulator, seed: int, most_steps: int) -> list[Episode]:
    act = batch_policy(policy, simulator, random_stream(seed, "demonstrations"))
    episodes, left = list[Episode](), min(most_steps, POLICY_STEPS)
    while left > 0 and len(episodes) < POLICY_EPISODES:
        rollout = simulator.evaluation_rollout(derive_seed(seed, "demonstrations", len(episodes)), 1)
        try:
            with new_episode(policy):
                episodes += play_and_keep(rollout, act, left)
        except OutOfTime:
            break
        left -= len(episodes[-1].actions)
    return episodes


def episodes_of_log(log: Log, simulator: Simulator) -> list[Episode]:
    """A log's columns are matched to the simulator's by their order. A row with no outcome is left out."""
    log, mdp = log.binning.raw if log.binning else log, simulator.mdp
    states = log.observations or (log.features.states(log.points) if log.features else log.states)
    observations = (
        states
        if log.observations
        else _values(states, simulator.observations, mdp.states if mdp else None, "state")
    )
    actions = _values(log.actions, simulator.actions, mdp.actions if mdp else None, "action")
    episodes = []
    for start, end in itertools.pairwise(log.episode_start.tolist()):
        terminated = bool(log.terminated[end - 1])
        last = log.next_state[end - 1] if log.next_state[end - 1] >= 0 else log.state[end - 1]
        if log.next_state[end - 1] < 0 and not terminated:
            end -= 1
        if end > start:
            seen = [observations[state] for state in (*log.state[start:end], last)]
            taken = [actions[action] for action in log.action[start:end]]
            episodes.append(Episode(seen, taken, log.reward[start:end].tolist(), terminated))
    if not episodes:
        raise InputError("No row of the log in init shows what followed it. Give whole episodes.")
    return episodes


def _values(labels: Labels | Values, space: Space, known: Labels | None, role: str) -> list[Observation]:
    """A log's states or actions as a simulator has them. That of a model numbers its `known` labels."""
    if known:
        return known.indices(labels, role).tolist()
    width = sum(leaf.width if isinstance(leaf, Box) else len(leaf.choices) or 1 for leaf in space.leaves)
    values = []
    for label in labels:
        try:
            if len(cells := list(flattened(label))) != width:
                raise ValueError
            remaining = iter(cells)
            values.append(space.from_leaves(_part(leaf, remaining) for leaf in space.leaves))
        except (TypeError, ValueError):
            raise InputError(
                f"The log in init has the {role} {short_repr(label)}, but the simulator's are {width} "
                f"numbers. Give the {role}'s columns as numbers, in the simulator's order."
            ) from None
    return values


def _part(leaf: Space, cells: Iterator[Label]) -> Observation:
    if not isinstance(leaf, Box | Discrete):
        return next(cells)
    part = np.array([next(cells) for _ in np.ndindex(leaf.shape)], float).reshape(leaf.shape)
    if not np.isfinite(part).all() or (isinstance(leaf, Discrete) and (part % 1).any()):
        raise ValueError
    return int(part) if isinstance(leaf, Discrete) and not leaf.shape else part.astype(leaf.type)


def as_trajectories(episodes: list[Episode], collector: Collector, heads: ActionHeads) -> Trajectories:
    """One episode after another, as if from one env."""
    try:
        return concatenated([_trajectory(each, collector, heads) for each in episodes])
    except InputError as error:
        raise InputError(
            f"The demonstrations in init do not fit {collector.simulator.name}. {error}"
        ) from None


def _trajectory(episode: Episode, collector: Collector, heads: ActionHeads) -> Trajectories:
    features, steps = collector.simulator.encoding.encode(episode.observations), len(episode.actions)
    if memory := collector.memory:
        actions, states = (
            heads.space.encode(episode.actions),
            [memory.observe(memory.initial(1), features[:1])],
        )
        for step in range(steps):
            carried = memory.carry(states[-1], actions[step, None])
            states.append(memory.observe(carried, features[step + 1, None]))
        features = memory.read(np.concatenate(states))
    features, last = collector.prepare(features)[:, None], np.arange(steps)[:, None] == steps - 1
    return Trajectories(
        observation=features[:-1],
        action=heads.of_actions(episode.actions)[:, None],
        reward=np.array(episode.rewards, np.float32)[:, None],
        next_observation=features[1:],
        terminated=last & episode.terminated,
        done=last,
        valid=np.ones((steps, 1), bool),
        next_mask=None,
    )
