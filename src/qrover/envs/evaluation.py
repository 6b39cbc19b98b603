"""Monte Carlo evaluation: playing whole episodes of a simulator with a fixed policy."""

import contextlib
import copy
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.concurrency import core_count
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.core.seeds import random_stream
from qrover.envs.inspection import without_plain_wrappers
from qrover.envs.metrics import Metrics
from qrover.envs.rollout import BatchPolicy, OutOfTime, Rollout
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import simulator_error
from qrover.mdp.env import ModelEnv
from qrover.mdp.model import MDP
from qrover.policies.adapter import as_policy
from qrover.policies.base import Observation, Policy
from qrover.policies.linear import Basis, LinearPolicy, OfferedBasis, offered_features
from qrover.policies.neural import NetworkPolicy
from qrover.policies.scoring import ScoringPolicy
from qrover.policies.spaces import Action, Composite, Space, hashable
from qrover.policies.table import TablePolicy
from qrover.rl.returns import discounted_sum

LARGEST_BATCH = 32  # episodes that are played side by side
KEPT_STARTS = 8

# From a linear policy's weights, a seed and the most steps to an episode's rewards, and whether it ended.
CompiledRollout = Callable[[Floats, int, int], tuple[ArrayLike, bool]]


class Episodes(NamedTuple):
    """An entry for each episode."""

    returns: Floats
    discounted: Floats
    lengths: Indices
    capped: Flags  # cut at `max_episode_steps`, which the simulator did not ask for
    digests: Floats  # of the observations, where they may be the same in all episodes; otherwise NaN
    starts: list[tuple[Observation, Flags | None]]  # the first observation and its mask, of the first few
    metrics: Sequence[Metrics] = ()  # empty where the simulator was not stepped, and so gave no `info`

    def joined(self, *more: "Episodes") -> "Episodes":
        *columns, starts, metrics = zip(self, *more, strict=True)
        kept = [*itertools.chain(*starts)][:KEPT_STARTS]
        return Episodes._make([*map(np.concatenate, columns), kept, [*itertools.chain(*metrics)]])

    def first(self, count: int) -> "Episodes":
        return Episodes._make(column[:count] for column in self)

    @property
    def repeated(self) -> bool:
        """Whether they are known to be all the same episode."""
        return all(bool((column == column[0]).all()) for column in (self.digests, self.lengths, self.returns))


class EpisodesCutShort(OutOfTime):
    """The deadline passed during these episodes."""

    def __init__(self, partial: Episodes) -> None:
        super().__init__()
        self.partial = partial


def play_episodes(
    simulator: Simulator,
    policy: Policy,
    seed: int,
    count: int,
    discount: float = 1.0,
    first: int = LARGEST_BATCH,
) -> Iterator[Episodes]:
    """Play up to `count` episodes in batches that double from `first`, giving all so far after each batch.

    Episode i is seeded with `seed + i` and is played to its end, so short episodes are not favoured.
    """
    act = batch_policy(policy, simulator, random_stream(seed, "policy"))
    compiled = compiled_rollout(simulator, policy.basis) if isinstance(policy, LinearPolicy) else None
    # Envs that would be idle play later episodes early, unless that would change the policy's draws.
    spare = 0 if compiled or policy.stochastic else min(simulator.parallel, LARGEST_BATCH)
    batches: list[Episodes] = []
    done, goal, all_alike, began = 0, 0, True, time.monotonic()
    while goal < count:
        room = max(1, simulator.deadline.room_for(done, began))  # a batch that is cut short is lost
        goal = min(count, goal + int(min(max(first, goal), LARGEST_BATCH, room)))
        while done < goal:
            size = 1 if policy.has_memory else min(max(goal - done, spare), count - done)
            if compiled and isinstance(policy, LinearPolicy):
                seeds = range(seed + done, seed + done + size)
                batches.append(play_compiled(simulator, compiled, [policy.weights] * size, seeds, discount))
            else:
                rollout = simulator.evaluation_rollout(seed + done, size, discount)
                with new_episode(policy):
                    batches.append(
                        _play_batch(simulator, rollout, act, max(KEPT_STARTS - done, 0), all_alike)
                    )
            done += len(batches[-1].returns)
        batches = [so_far := batches[0].joined(*batches[1:])]
        all_alike = all_alike and so_far.repeated
        yield so_far.first(goal)


@contextlib.contextmanager
def new_episode(policy: Policy) -> Iterator[None]:
    """A network forgets the episode afterwards too, so that its owner finds it ready for another."""
    policy.reset()
    try:
        yield
    finally:
        if isinstance(policy, NetworkPolicy):
            policy.reset()


def _play_batch(
    simulator: Simulator, rollout: Rollout, act: BatchPolicy, kept_starts: int, all_alike: bool
) -> Episodes:
    """Play the episodes that have begun. Observations are digested only while they may be `all_alike`."""
    envs, size = rollout.envs, len(rollout.running)
    starts = [
        copy.deepcopy((envs.observations[env], envs.masks[env])) for env in range(min(size, kept_starts))
    ]
    digests = list(map(_digest, envs.observations[:size])) if all_alike else []
    all_alike = len(set(digests)) == 1

    def so_far() -> Episodes:
        capped = simulator.capped(rollout.lengths, rollout.terminated)
        capped[rollout.running] = True
        return Episodes(
            returns=np.array(rollout.returns),
            discounted=np.array(rollout.discounted_returns),
            lengths=np.array(rollout.lengths),
            capped=capped,
            digests=np.array(digests, float) if all_alike else np.full(size, np.nan),
            starts=starts,
            metrics=rollout.last_metrics,
        )

    try:
        for results in rollout.run(rollout.acting_by(act)):
            for env, step in enumerate(results) if all_alike else ():
                if step is not None:
                    digests[env] = _digest((digests[env], step.observation))
    except OutOfTime:
        raise EpisodesCutShort(so_far()) from None
    return so_far()


def _digest(value: object) -> int:
    if isinstance(value, dict | tuple | list):
        return hash(tuple(map(_digest, value.values() if isinstance(value, dict) else value)))
    return hash(value if isinstance(value, int) else np.asarray(value).tobytes())


def policy_for(simulator: Simulator, given: object) -> Policy:
    """What the user gave as a policy. A list or an array goes by the order of the simulator's states."""
    if mdp := simulator.mdp:
        return as_policy(given, mdp.states, mdp.actions)
    observations, actions = simulator.observations, simulator.actions
    if isinstance(given, list | tuple | np.ndarray) and observations.count and actions.count:
        return as_policy(given, *(Labels(map(hashable, space.values)) for space in (observations, actions)))
    return as_policy(given, action_keys=(actions.keys or ()) if isinstance(actions, Composite) else ())


def batch_policy(policy: Policy, simulator: Simulator, rng: np.random.Generator) -> BatchPolicy:
    """A policy made to take the simulator's observations and to give its actions."""

    def act(observations: list[Observation], masks: Flags | None) -> Sequence[Action]:
        actions = policy.sample(observations, rng, masks)
        return actions.tolist() if isinstance(actions, np.ndarray) and actions.ndim == 1 else list(actions)

    if isinstance(policy, ScoringPolicy):
        _check_spaces(policy, simulator)
        return act
    own_actions = getattr(policy, "actions", None)
    if mdp := simulator.mdp or _model_named_by(policy, simulator):
        return _in_positions(act, mdp, masked=own_actions == mdp.actions)
    ordered = _in_own_order(act, own_actions, simulator.actions) if isinstance(own_actions, Labels) else act
    if simulator.actions.listed and len(simulator.actions.sizes) > 1:  # a table names such actions by tuples
        native = {hashable(action): action for action in simulator.actions.values}
        return lambda states, masks: [native.get(hashable(x), x) for x in ordered(states, masks)]
    return ordered


def _check_spaces(policy: ScoringPolicy, simulator: Simulator) -> None:
    spaces = [policy.observations.declared, simulator.observations]
    if isinstance(policy, LinearPolicy) and isinstance(policy.basis, OfferedBasis):  # it reads nothing else
        spaces = [offered_features(space) or space for space in spaces]
    if (spaces[0].width, policy.actions) != (spaces[1].width, simulator.actions):
        raise InputError(f"The policy was made for other observations or actions than {simulator.name} has.")


def _in_own_order(act: BatchPolicy, actions: Labels, space: Space) -> BatchPolicy:
    """A policy from a log or a model may know only some of the simulator's actions, or in another order."""

    @functools.cache
    def columns() -> Indices:
        return Labels(map(hashable, space.values)).find_all(actions)

    return lambda states, masks: act(
        states, None if masks is None else masks[:, columns()] & (columns() >= 0)
    )


def _model_named_by(policy: Policy, simulator: Simulator) -> MDP | None:
    """The model behind `mdp.to_env()`, if the policy uses its labels."""
    env = simulator.env.unwrapped
    if isinstance(env, ModelEnv) and isinstance(policy, TablePolicy):
        return env.mdp if (policy.states, policy.actions) == (env.mdp.states, env.mdp.actions) else None
    return None


def _in_positions(act: BatchPolicy, mdp: MDP, masked: bool) -> BatchPolicy:
    """A model's simulator numbers its states and actions, and takes any action in a terminal state."""
    has_actions = ~mdp.dynamics.is_terminal()

    def choose(states: list[int], masks: Flags | None) -> list[int]:
        actions, asked = np.zeros(len(states), int), has_actions[states]
        if asked.any():
            labels = list(mdp.states.take(np.array(states)[asked]))
            chosen = act(labels, masks[asked] if masked and masks is not None else None)
            actions[asked] = mdp.actions.indices(chosen, "action")
        if masks is not None and not (allowed := masks[np.arange(len(states)), actions]).all():
            action, state = mdp.actions[actions[allowed.argmin()]], mdp.states[states[allowed.argmin()]]
            raise InputError(
                f"The policy takes action {short_repr(action)} in state {short_repr(state)}, "
                "which forbids it."
            )
        return actions.tolist()

    return choose


def compiled_rollout(simulator: Simulator, basis: Basis) -> CompiledRollout | None:
    """The simulator's own `play_linear`, unless a wrapper or a subclass may have changed the game."""
    env = without_plain_wrappers(simulator.env)
    if not isinstance(basis, OfferedBasis) or isinstance(env, gym.Wrapper):
        return None
    if simulator.randomisation or simulator.watched:
        return None
    if getattr(offered_features(simulator.observations), "shape", None) != (basis.actions.count, basis.size):
        return None
    return getattr(env, "play_linear", None) if _imitates_step(type(env)) else None


def _imitates_step(kind: type) -> bool:
    """Whether a class has a `play_linear`, and no `step` or `reset` that is newer than that."""
    methods = {"play_linear", "step", "reset"}
    return "play_linear" in next(vars(owner) for owner in kind.mro() if methods & vars(owner).keys())


def play_compiled(
    simulator: Simulator,
    compiled: CompiledRollout,
    weights: Sequence[Floats],
    seeds: Sequence[int],
    discount: float,
) -> Episodes:
    """An episode for each row of weights. They are played on all cores, and do not depend on their number."""
    cap = simulator.max_episode_steps

    def play(own: Floats, seed: int) -> tuple[float, float, int, bool]:
        if seed != seeds[0]:  # an episode cannot be cut, so at least one is played
            simulator.deadline.check()
        try:
            given, ended = compiled(own, int(seed), cap)
            rewards = np.asarray(given, float)
        except Exception as error:
            raise simulator_error(simulator.name, error) from error
        if not (np.isfinite(total := rewards.sum()) and rewards.ndim == 1 and 1 <= len(rewards) <= cap):
            raise InputError(f"{simulator.name}: play_linear must give a finite reward for each step taken.")
        return total, discounted_sum(rewards, discount), len(rewards), bool(ended)

    with ThreadPoolExecutor(core_count()) as pool:
        returns, discounted, lengths, ended = map(np.array, zip(*pool.map(play, weights, seeds), strict=True))
    return Episodes(
        returns, discounted, lengths, simulator.capped(lengths, ended), np.full(len(seeds), np.nan), []
    )
