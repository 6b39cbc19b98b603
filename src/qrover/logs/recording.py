"""Logs that come from simulators: recorded here, or kept by Minari."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError, require
from qrover.core.labels import Labels
from qrover.core.seeds import derive_seed, random_stream
from qrover.core.settings import Settings, setting
from qrover.envs.evaluation import LARGEST_BATCH, batch_policy, new_episode, policy_for
from qrover.envs.inspection import translate
from qrover.envs.rollout import BatchPolicy, Rollout, Transition
from qrover.envs.simulator import Simulator
from qrover.policies.adapter import FunctionPolicy
from qrover.policies.features import Features, observed_features
from qrover.policies.spaces import Action, Observation, Space, Values, hashable
from qrover.rl.exploration import epsilon_greedy


@dataclass(frozen=True, kw_only=True)
class RecordingSettings(Settings):
    episodes: int = setting(100, "episodes to record", at_least=1, at_most=10**8)
    seed: int = setting(0, "fixes the episodes", at_least=0)
    epsilon: float = setting(0.0, "the chance of a random action", at_least=0, at_most=1)
    max_episode_steps: int | None = setting(None, "cut episodes at this length", at_least=1)


class RecordedRows(NamedTuple):
    """Each field is the one of that name in `Log`."""

    name: str
    states: Labels
    actions: Labels
    state: Indices
    action: Indices
    reward: Floats
    next_state: Indices
    terminated: Flags
    episode_start: Indices
    unit: Indices
    cost: bool = False
    propensity: Floats | None = None
    features: Features | None = None
    points: Floats = np.empty((0, 0))
    observations: list[Observation] | None = None
    continuous_actions: bool = False


class Episode(NamedTuple):
    observations: Values  # one more than there are actions
    actions: Values
    rewards: Sequence[float]
    terminated: bool = False


def record(
    given: object, problem: object, env_kwargs: Mapping[str, object] | None, settings: RecordingSettings
) -> RecordedRows:
    with Simulator(problem, env_kwargs, settings.max_episode_steps) as simulator:
        if settings.epsilon and not simulator.actions.listed:
            raise InputError(
                f"epsilon draws from a list of actions, and those of {simulator.name} are continuous or too "
                "many. Leave it out, and add noise in the policy."
            )
        rng, seed = random_stream(settings.seed, "recording"), derive_seed(settings.seed, "recording", 1)
        policy, propensities = policy_for(simulator, given), list[float]()
        act = _exploring(batch_policy(policy, simulator, rng), simulator.actions, settings.epsilon, rng)
        largest = 1 if policy.has_memory else LARGEST_BATCH
        if isinstance(policy, FunctionPolicy) and policy.stochastic:  # chances are noted one step at a time
            act, largest = _noting_propensities(act, policy, simulator, settings.epsilon, propensities), 1
        episodes: list[Episode] = []
        while left := settings.episodes - len(episodes):
            with new_episode(policy):
                rollout = simulator.evaluation_rollout(seed + len(episodes), min(left, largest))
                episodes += play_and_keep(rollout, act)
    rows = _as_rows(simulator.name, episodes, simulator.observations, simulator.actions)
    if len(propensities) == len(rows.action):
        rows = rows._replace(propensity=np.array(propensities))
    if (mdp := simulator.mdp) is None:
        return rows
    states, actions = np.array(rows.states), np.array(rows.actions)  # its simulator numbers them
    return rows._replace(
        states=Labels(mdp.states.take(states)), actions=Labels(mdp.actions.take(actions)), cost=mdp.cost
    )


def _exploring(act: BatchPolicy, space: Space, epsilon: float, rng: np.random.Generator) -> BatchPolicy:
    """The ε-greedy version of a policy."""

    def explore(states: list[Observation], masks: Flags | None) -> Sequence[Action]:
        actions = act(states, masks)
        drawn = epsilon_greedy(np.full(len(states), -1), space.count, masks, epsilon, rng)
        return [own if x < 0 else space.values[x] for own, x in zip(actions, drawn.tolist(), strict=True)]

    return explore if epsilon else act


def _noting_propensities(
    act: BatchPolicy, policy: FunctionPolicy, simulator: Simulator, epsilon: float, propensities: list[float]
) -> BatchPolicy:
    """Notes the chance of each action, for as long as the policy gives its chances."""
    mdp = simulator.mdp

    def note(states: list[Observation], masks: Flags | None) -> Sequence[Action]:
        policy.last_chances = unasked = dict[Action, float]()
        (action,) = actions = act(states, masks)
        if policy.last_chances is unasked:  # a model's terminal state takes any action
            propensities.append(1.0)
        elif policy.last_chances is not None:
            own = policy.last_chances.get(mdp.actions[action] if mdp else hashable(action), 0.0)
            allowed = simulator.actions.count if masks is None else np.count_nonzero(masks[0])
            propensities.append((1 - epsilon) * own + epsilon / allowed)
        return actions

    return note


def play_and_keep(rollout: Rollout, act: BatchPolicy, most_steps: float = math.inf) -> list[Episode]:
    steps: list[list[Transition]] = [[] for _ in rollout.running]
    for env, transition in rollout.transitions(act, most_steps):
        steps[env].append(transition)
    return [
        Episode(
            observations=[own[0].observation, *(each.next_observation for each in own)],
            actions=[each.action for each in own],
            rewards=[each.reward for each in own],
            terminated=own[-1].terminated,
        )
        for own in steps
    ]


def from_minari(dataset: Any) -> RecordedRows:
    minari = require("minari", "minari", "Reading a Minari data set")
    if isinstance(dataset, str):
        try:
            dataset = minari.load_dataset(dataset)
        except (FileNotFoundError, ValueError) as error:
            raise InputError(
                f"{dataset} cannot be loaded. If it is not here yet: minari download {dataset}"
            ) from error
    if not isinstance(dataset, minari.MinariDataset):
        raise InputError(f"from_minari needs a Minari data set or its id, not a {type(dataset).__name__}.")
    episodes = [
        Episode(
            list(_by_step(x.observations)), list(_by_step(x.actions)), x.rewards, bool(x.terminations[-1])
        )
        for x in dataset.iterate_episodes()
        if len(x.rewards)
    ]
    if not episodes:
        raise InputError(f"{dataset.id} has no episodes.")
    spaces = translate(dataset.observation_space, "observation"), translate(dataset.action_space, "action")
    return _as_rows(dataset.id, episodes, *spaces)


def _by_step(parts: Any) -> Iterator[Any]:
    """Minari keeps each part of a nested value as an array over the steps."""
    if isinstance(parts, Mapping):
        return (dict(zip(parts, step, strict=True)) for step in _by_step(tuple(parts.values())))
    return zip(*map(_by_step, parts), strict=True) if isinstance(parts, tuple) else iter(parts)


def _as_rows(name: str, episodes: Sequence[Episode], space: Space, action_space: Space) -> RecordedRows:
    observations = list(itertools.chain.from_iterable(each.observations for each in episodes))
    actions, action = _labelled([action for each in episodes for action in each.actions])
    sizes = np.array([len(each.actions) for each in episodes])
    episode_start, terminated = np.append(0, sizes.cumsum()), np.zeros(len(action), bool)
    terminated[episode_start[1:] - 1] = [each.terminated for each in episodes]
    here = np.arange(len(action)) + np.repeat(np.arange(len(episodes)), sizes)
    states, code = (
        _labelled(observations)
        if space.count
        else (Labels.of(len(observations)), np.arange(len(observations), dtype=np.int32))
    )
    reward = np.concatenate([each.rewards for each in episodes], dtype=float)
    if not np.isfinite(reward).all():
        raise InputError(f"{name} has a reward that is not a finite number.")
    rows = RecordedRows(
        name=name,
        states=states,
        actions=actions,
        state=code[here],
        action=action,
        reward=reward,
        next_state=code[here + 1],
        terminated=terminated,
        episode_start=episode_start,
        unit=np.arange(len(sizes)),
        continuous_actions=not action_space.count,
    )
    if space.count:
        return rows
    features = observed_features(observations)
    return rows._replace(features=features, points=features.points(observations), observations=observations)


def _labelled(values: Values) -> tuple[Labels, Indices]:
    keys = [value if type(value) is int else hashable(value) for value in values]
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    return Labels(places), np.fromiter(map(places.__getitem__, keys), np.int32)
