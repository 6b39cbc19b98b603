"""Playing whole episodes with a policy."""

import copy
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.core.seeds import random_stream
from qrover.envs.deadline import OutOfTime
from qrover.envs.lanes import BatchedEnv
from qrover.envs.linear_games import compiled, play_compiled
from qrover.envs.simulator import Simulator
from qrover.mdp.env import ModelEnv
from qrover.mdp.model import MDP
from qrover.policies.adapter import Sampler, listed
from qrover.policies.base import Policy
from qrover.policies.basis import Offered, offered_features
from qrover.policies.linear import LinearPolicy
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.spaces import Space, hashable
from qrover.policies.table import TablePolicy

WIDEST_WAVE = 32
KEPT_STARTS = 8

# From observations and their masks to the simulator's actions.
BatchPolicy = Callable[[list[Any], Flags | None], Sequence[Any]]


class Episodes(NamedTuple):
    """An entry for each episode."""

    returns: Floats
    discounted: Floats
    lengths: Indices
    capped: Flags  # cut at `max_episode_steps`, which the simulator did not ask for
    paths: Floats  # a digest of the observations, where it may be the same in all; otherwise NaN
    starts: list[tuple[Any, Flags | None]]  # the first observation and its mask; it may cover only a few

    def joined(self, *more: "Episodes") -> "Episodes":
        *columns, starts = zip(self, *more, strict=True)
        return Episodes._make([*map(np.concatenate, columns), [*itertools.chain(*starts)][:KEPT_STARTS]])

    def first(self, count: int) -> "Episodes":
        return Episodes._make(column[:count] for column in self)

    @property
    def repeated(self) -> bool:
        """Whether they are known to be all the same episode."""
        return all(bool((column == column[0]).all()) for column in (self.paths, self.lengths, self.returns))


def play_episodes(
    simulator: Simulator, policy: Any, seed: int, count: int, discount: float = 1.0, first: int = WIDEST_WAVE
) -> Iterator[Episodes]:
    """Play up to `count` episodes in waves that double from `first`, giving all so far after each wave.

    Episode i is seeded with `seed + i` and is played to its end, so short episodes are not favoured.
    A function is given one episode at a time, as it may keep state.
    """
    act = batch_policy(policy, simulator, random_stream(seed, "policy"))
    game = compiled(simulator, policy.basis) if isinstance(policy, LinearPolicy) else None
    # Lanes that would be idle play later episodes early, unless that would change the policy's draws.
    spare = 0 if game or getattr(policy, "stochastic", False) else min(simulator.parallel, WIDEST_WAVE)
    waves: list[Episodes] = []
    done, goal, alike, began = 0, 0, True, time.monotonic()
    while goal < count:
        room = max(1, simulator.deadline.room_for(done, began))  # a wave that is cut short is lost
        goal = min(count, goal + int(min(max(first, goal), WIDEST_WAVE, room)))
        while done < goal:
            width = min(max(goal - done, spare), count - done) if isinstance(policy, Policy | Mapping) else 1
            if game:
                weights, seeds = [policy.weights] * width, range(seed + done, seed + done + width)
                played = play_compiled(simulator, game, weights, seeds, discount)
                waves.append(Episodes(*played, paths=np.full(width, np.nan), starts=[]))
            else:
                lanes = simulator.lanes("evaluation", width)
                width = min(width, lanes.count)
                lanes.reset(seed + done, width)
                shown = zip(lanes.observations[:width], lanes.masks, strict=False)
                starts = [copy.deepcopy(start) for start in list(shown)[: max(KEPT_STARTS - done, 0)]]
                waves.append(_wave(simulator, lanes, act, width, discount, alike)._replace(starts=starts))
            done += width
        waves = [so_far := waves[0].joined(*waves[1:])]
        alike = alike and so_far.repeated
        yield so_far.first(goal)


def _wave(
    simulator: Simulator, lanes: BatchedEnv, act: BatchPolicy, width: int, discount: float, tracing: bool
) -> Episodes:
    """Play the episodes that have begun in the first `width` lanes. Only with `tracing` are paths noted."""
    returns, discounted, lengths, terminated = [0.0] * width, [0.0] * width, [0] * width, [False] * width
    paths = list(map(_digest, lanes.observations[:width])) if tracing else []
    tracing = len(set(paths)) == 1
    playing, cap = list(range(width)), simulator.max_episode_steps

    def so_far() -> Episodes:
        capped = simulator.capped(lengths, terminated)
        capped[playing] = True
        digests = np.array(paths, float) if tracing else np.full(width, np.nan)
        return Episodes(np.array(returns), np.array(discounted), np.array(lengths), capped, digests, [])

    while playing:
        if simulator.deadline.passed:
            raise OutOfTime(so_far())
        actions: list[Any] = [None] * width
        chosen = act([lanes.observations[i] for i in playing], lanes.stack([lanes.masks[i] for i in playing]))
        for lane, action in zip(playing, chosen, strict=True):
            actions[lane] = action
        stepped, asked, playing = lanes.step(actions, restart=False), playing, []
        for lane in asked:
            if (step := stepped[lane]) is not None:
                returns[lane] += step.reward
                discounted[lane] += discount ** lengths[lane] * step.reward
                lengths[lane], terminated[lane] = lengths[lane] + 1, step.terminated
                if tracing:
                    paths[lane] = _digest((paths[lane], step.observation))
                if not step.ended and lengths[lane] < cap:
                    playing.append(lane)
            elif lane in lanes.broken:  # part of an episode is no score, so it is played from its new start
                returns[lane], discounted[lane], lengths[lane] = 0.0, 0.0, 0
                playing.append(lane)
    return so_far()


def _digest(value: Any) -> int:
    if isinstance(value, dict | tuple | list):
        return hash(tuple(map(_digest, value.values() if isinstance(value, dict) else value)))
    return hash(value if isinstance(value, int) else np.asarray(value).tobytes())


def batch_policy(policy: Any, simulator: Simulator, rng: np.random.Generator) -> BatchPolicy:
    """A `Policy`, a mapping or a function, made to speak the simulator's observations and actions."""
    act = _chooser(policy, simulator, rng)
    if isinstance(policy, ScoringPolicy):
        spaces = [policy.observations, simulator.observations]
        if isinstance(policy, LinearPolicy) and isinstance(policy.basis, Offered):  # it reads nothing else
            spaces = [offered_features(space) or space for space in spaces]
        if (spaces[0].width, policy.actions) != (spaces[1].width, simulator.actions):
            raise InputError(
                f"The policy was made for other observations or actions than {simulator.name} has."
            )
        return act
    mdp = simulator.mdp or _model_named_by(policy, simulator)
    if mdp is not None:
        return _in_positions(act, mdp, masked=getattr(policy, "actions", None) == mdp.actions)
    if isinstance(named := getattr(policy, "actions", None), Labels):
        act = _in_own_order(act, named, simulator.actions)
    if simulator.actions.count and len(simulator.actions.sizes) > 1:  # a table names such actions by tuples
        native = {hashable(action): action for action in simulator.actions.values}
        return lambda states, masks: [native.get(hashable(action), action) for action in act(states, masks)]
    return act


def _in_own_order(act: BatchPolicy, named: Labels, space: Space) -> BatchPolicy:
    """A policy from a log or a model may know only some of the simulator's actions, or in another order."""

    @functools.cache
    def columns() -> Indices:
        return Labels(map(hashable, space.values)).find_all(named)

    return lambda states, masks: act(
        states, None if masks is None else masks[:, columns()] & (columns() >= 0)
    )


def _model_named_by(policy: Any, simulator: Simulator) -> MDP | None:
    """The model behind `mdp.to_env()`, if the policy speaks its labels."""
    env = simulator.env.unwrapped
    if isinstance(env, ModelEnv) and isinstance(policy, TablePolicy):
        return env.mdp if (policy.states, policy.actions) == (env.mdp.states, env.mdp.actions) else None
    return None


def _in_positions(act: BatchPolicy, mdp: MDP, masked: bool) -> BatchPolicy:
    """A model's simulator numbers its states and actions, and takes any action to pay a terminal state."""
    live = np.diff(mdp.dynamics.state_start) > 0

    def choose(states: list[Any], masks: Flags | None) -> list[int]:
        actions, asked = np.zeros(len(states), int), live[states]
        if asked.any():
            labels = list(mdp.states.take(np.array(states)[asked]))
            chosen = act(labels, masks[asked] if masked and masks is not None else None)
            actions[asked] = mdp.actions.indices(chosen, "action")
        if masks is not None and not (allowed := masks[np.arange(len(states)), actions]).all():
            action, state = mdp.actions[actions[allowed.argmin()]], mdp.states[states[allowed.argmin()]]
            raise InputError(
                f"The policy takes action {short_repr(action)} in state {short_repr(state)}, which forbids it."
            )
        return actions.tolist()

    return choose


def _chooser(policy: Any, simulator: Simulator, rng: np.random.Generator) -> BatchPolicy:
    if isinstance(policy, Policy):

        def sample(states: list[Any], masks: Flags | None) -> Sequence[Any]:
            actions = policy.sample(states, rng, masks)
            return (
                actions.tolist() if isinstance(actions, np.ndarray) and actions.ndim == 1 else list(actions)
            )

        return sample
    one = policy if isinstance(policy, Sampler) else sampler(policy, simulator, rng)
    return lambda states, masks: [one(state) for state in states]


def sampler(policy: Any, simulator: Simulator, rng: np.random.Generator) -> Sampler:
    """For a policy that the user wrote. A list or an array goes by the order of the simulator's states."""
    spaces = simulator.observations, simulator.actions
    if isinstance(policy, list | tuple | np.ndarray) and all(space.count for space in spaces):
        mdp = simulator.mdp
        states, actions = (
            (mdp.states, mdp.actions) if mdp else (Labels(map(hashable, x.values)) for x in spaces)
        )
        policy = listed(policy, states, actions)
    return Sampler(policy, rng, getattr(simulator.actions, "keys", None) or ())
