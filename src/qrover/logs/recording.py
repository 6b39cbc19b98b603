"""Logs that come from simulators: recorded here, or kept by Minari."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Indices
from qrover.core.errors import InputError, require
from qrover.core.labels import Labels
from qrover.core.seeds import derive_seed, random_stream
from qrover.core.settings import Settings, setting
from qrover.envs.episodes import WIDEST_WAVE, BatchPolicy, batch_policy, sampler
from qrover.envs.lanes import BatchedEnv
from qrover.envs.simulator import Simulator
from qrover.envs.spaces import translate
from qrover.logs.log import Log
from qrover.policies.adapter import Sampler, one_policy
from qrover.policies.base import Policy
from qrover.policies.features import Features, flattened
from qrover.policies.spaces import Space, hashable


@dataclass(frozen=True, kw_only=True)
class Recording(Settings):
    episodes: int = setting(100, "episodes to record", at_least=1, at_most=10**8)
    seed: int = setting(0, "fixes the episodes", at_least=0)
    epsilon: float = setting(0.0, "the chance of a random action", at_least=0, at_most=1)
    max_episode_steps: int | None = setting(None, "cut episodes at this length", at_least=1)


class Episode(NamedTuple):
    observations: Any  # one more than there are actions
    actions: Any
    rewards: Any
    terminated: bool = False


def record(policy: Any, problem: Any, env_kwargs: Mapping[str, Any] | None, settings: Recording) -> Log:
    with Simulator(problem, env_kwargs, settings.max_episode_steps) as simulator:
        _check_actions(simulator.name, simulator.actions)
        rng, seed = random_stream(settings.seed, "recording"), derive_seed(settings.seed, "recording", 1)
        policy = one_policy(policy)
        policy = policy if isinstance(policy, Policy) else sampler(policy, simulator, rng)
        act = _exploring(batch_policy(policy, simulator, rng), simulator.actions, settings.epsilon, rng)
        propensities: list[float] = []
        answers = policy.policy if isinstance(policy, Sampler) else {}
        # A function may keep state, and chances are noted for one step at a time.
        alone = not isinstance(answers, Mapping) or any(isinstance(x, Mapping) for x in answers.values())
        if alone:
            act = _noting(act, policy, simulator, settings.epsilon, propensities)
        widest = 1 if alone else WIDEST_WAVE
        episodes: list[Episode] = []
        while left := settings.episodes - len(episodes):
            lanes = simulator.lanes("evaluation", min(left, widest))
            width = min(left, widest, lanes.count)
            episodes += _wave(lanes, act, seed + len(episodes), width, simulator.max_episode_steps)
    log = _as_log(simulator.name, episodes, simulator.observations)
    if len(propensities) == len(log):
        log = replace(log, propensity=np.array(propensities))
    if (mdp := simulator.mdp) is None:
        return log
    states, actions = np.array(log.states), np.array(log.actions)  # its simulator numbers them
    return replace(
        log, states=Labels(mdp.states.take(states)), actions=Labels(mdp.actions.take(actions)), cost=mdp.cost
    )


def _exploring(act: BatchPolicy, space: Space, epsilon: float, rng: np.random.Generator) -> BatchPolicy:
    def explore(states: list[Any], masks: Any) -> Sequence[Any]:
        actions = list(act(states, masks))
        for lane in np.flatnonzero(rng.random(len(states)) < epsilon):
            actions[lane] = space.values[
                rng.choice(space.count if masks is None else np.flatnonzero(masks[lane]))
            ]
        return actions

    return explore if epsilon else act


def _noting(
    act: BatchPolicy, policy: Sampler, simulator: Simulator, epsilon: float, propensities: list[float]
) -> BatchPolicy:
    """Notes the chance of each action, for as long as the policy gives its chances."""
    mdp = simulator.mdp

    def note(states: list[Any], masks: Any) -> Sequence[Any]:
        policy.chances = asked = dict[Any, float]()
        (action,) = actions = act(states, masks)
        if policy.chances is not None:
            own = policy.chances.get(mdp.actions[action] if mdp else hashable(action), 0.0)
            allowed = simulator.actions.count if masks is None else np.count_nonzero(masks[0])
            # A model's terminal state takes any action, and does not ask the policy.
            propensities.append(1.0 if policy.chances is asked else (1 - epsilon) * own + epsilon / allowed)
        return actions

    return note


def _wave(lanes: BatchedEnv, act: BatchPolicy, seed: int, width: int, limit: int) -> list[Episode]:
    lanes.reset(seed, width)
    episodes = [Episode([_kept(lanes.observations[lane])], [], []) for lane in range(width)]
    playing = list(range(width))
    for _ in range(limit):
        chosen = act([lanes.observations[i] for i in playing], lanes.stack([lanes.masks[i] for i in playing]))
        actions = dict(zip(playing, chosen, strict=True))
        for lane, step in enumerate(lanes.step([actions.get(lane) for lane in range(width)], restart=False)):
            if step is not None:
                episodes[lane].observations.append(_kept(step.observation))
                episodes[lane].actions.append(actions[lane])
                episodes[lane].rewards.append(step.reward)
                if step.ended:
                    episodes[lane] = episodes[lane]._replace(terminated=step.terminated)
                    playing.remove(lane)
        if not playing:
            break
    return episodes


def _kept(observation: Any) -> Any:
    """A simulator may write over its observation."""
    return observation.copy() if isinstance(observation, np.ndarray) else copy.deepcopy(observation)


def from_minari(dataset: Any) -> Log:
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
    _check_actions(dataset.id, translate(dataset.action_space, "action"))
    episodes = [
        Episode(
            list(_by_step(x.observations)), list(_by_step(x.actions)), x.rewards, bool(x.terminations[-1])
        )
        for x in dataset.iterate_episodes()
        if len(x.rewards)
    ]
    if not episodes:
        raise InputError(f"{dataset.id} has no episodes.")
    return _as_log(dataset.id, episodes, translate(dataset.observation_space, "observation"))


def _by_step(parts: Any) -> Iterator[Any]:
    """Minari keeps each part of a nested value as an array over the steps."""
    if isinstance(parts, Mapping):
        return (dict(zip(parts, step, strict=True)) for step in _by_step(tuple(parts.values())))
    return zip(*map(_by_step, parts), strict=True) if isinstance(parts, tuple) else iter(parts)


def _check_actions(name: str, actions: Space) -> None:
    if not actions.count:
        raise InputError(
            f"the actions of {name} are continuous, and a log needs a list of actions to choose from."
        )


def _as_log(name: str, episodes: Sequence[Episode], space: Space) -> Log:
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
    log = Log(
        name,
        states,
        actions,
        code[here],
        action,
        reward,
        code[here + 1],
        terminated,
        episode_start,
        np.arange(len(sizes)),
    )
    if space.count:
        return log
    width = len(list(flattened(observations[0])))
    features = Features(tuple(f"x{column}" for column in range(width)), (None,) * width)
    return replace(log, features=features, points=features.points(observations), observations=observations)


def _labelled(values: Sequence[Any]) -> tuple[Labels, Indices]:
    keys = [value if type(value) is int else hashable(value) for value in values]
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    return Labels(places), np.fromiter(map(places.__getitem__, keys), np.int32)
