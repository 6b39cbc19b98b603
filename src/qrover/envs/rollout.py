"""The rollout loop: the one place where Python steps a simulator under a policy.

Training, evaluation, recording a log and filming all go through `Rollout.run`.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags
from qrover.envs.metrics import Metrics
from qrover.envs.vector_env import Step, VectorEnv
from qrover.policies.base import Observation
from qrover.policies.spaces import Action

# From the observations of some envs, and their masks, to an action for each.
BatchPolicy = Callable[[list[Observation], Flags | None], Sequence[Action]]


class Transition(NamedTuple):
    """One step of experience. A mask flags the allowed actions, and is None where all are."""

    observation: Observation
    action: Action
    reward: float
    next_observation: Observation  # the one reached, never the first of the next episode
    terminated: bool  # the episode came to a real end, so nothing more will be earned
    truncated: bool  # a time limit cut the episode, so a target should still bootstrap
    next_mask: Flags | None


class OutOfTime(Exception):
    """The deadline has passed."""


class Deadline:
    """A moment on the monotonic clock, which holds in the middle of an episode too."""

    at = math.inf

    @property
    def passed(self) -> bool:
        return time.monotonic() > self.at

    def room_for(self, done: int, began: float) -> float:
        """How many more episodes would end in time, if `done` of them have been played since `began`."""
        now = time.monotonic()
        return (self.at - now) * done / (now - began) if done and now > began else math.inf

    def check(self) -> None:
        if self.passed:
            raise OutOfTime


class Rollout:
    """Steps a vector env, and keeps count of each env's episode.

    With `autoreset`, as in training, an env starts a new episode as soon as it ends one. Without, each env
    plays one episode of at most `max_length` steps, whose figures then stay in `returns`,
    `discounted_returns`, `lengths`, `terminated` and `last_metrics`. `on_episode` is told the length of each
    episode that ends, and whether it terminated.
    """

    def __init__(
        self,
        envs: VectorEnv,
        deadline: Deadline,
        *,
        autoreset: bool,
        max_length: float = math.inf,
        discount: float = 1.0,
        on_episode: Callable[[int, bool], object] | None = None,
    ) -> None:
        self.envs, self.deadline, self.autoreset = envs, deadline, autoreset
        self.max_length, self.discount, self.on_episode = max_length, discount, on_episode
        self.running: list[int] = []  # the envs whose episodes are under way
        self.episodes = 0  # that have ended
        self._recent_returns: list[float] = []
        self._resets = -1

    @property
    def needs_reset(self) -> bool:
        """No episode is under way: none has begun, all have ended, or an evaluation borrowed the envs."""
        return self.envs.resets != self._resets or not self.running

    def reset(self, seed: int, count: int | None = None) -> None:
        """Start an episode in each of the first `count` envs, or in all. Env i is seeded with `seed + i`."""
        count = min(count or self.envs.num_envs, self.envs.num_envs)
        self.envs.reset(seed, count)
        self._resets, self.running = self.envs.resets, list(range(count))
        self.returns, self.discounted_returns = [0.0] * count, [0.0] * count
        self.lengths, self.terminated = [0] * count, [False] * count
        self.last_metrics: list[Metrics] = [{} for _ in range(count)]

    def run(
        self, act: Callable[[list[int]], Sequence[Action]], steps: float = math.inf
    ) -> Iterator[list[Step | None]]:
        """Step until every episode has ended, or for `steps` steps of all envs together.

        `act` gives an action for each env in a list. Each round yields what every env's action led to, or
        None for an env that made no transition. Envs that cannot idle may pass `steps` by part of a round.
        """
        envs, count = self.envs, len(self.returns)
        while self.running and steps > 0:
            self.deadline.check()
            moving = self.running[: int(steps)] if steps < count and envs.can_idle else self.running
            actions = act(moving)
            if len(moving) < count:
                by_env = dict(zip(moving, actions, strict=True))
                actions = [by_env.get(env) for env in range(count)]
            results = envs.step(actions, self.autoreset)
            steps -= len(moving)
            self._count(moving, results)
            yield results

    def acting_by(self, policy: BatchPolicy) -> Callable[[list[int]], Sequence[Action]]:
        """A policy as `run` takes it."""
        envs = self.envs
        return lambda moving: policy(
            [envs.observations[env] for env in moving], envs.stack([envs.masks[env] for env in moving])
        )

    def transitions(self, policy: BatchPolicy, steps: float = math.inf) -> Iterator[tuple[int, Transition]]:
        """As `run`, one transition at a time, each with its env. The caller may keep them."""
        act, taken = self.acting_by(policy), dict[int, tuple[Observation, Action]]()

        def act_and_note(moving: list[int]) -> Sequence[Action]:
            actions = act(moving)
            for env, action in zip(moving, actions, strict=True):
                taken[env] = copied(self.envs.observations[env]), action
            return actions

        for results in self.run(act_and_note, steps):
            for env, step in enumerate(results):
                if step is not None:
                    truncated = not step.terminated and (step.done or env not in self.running)
                    reached = copied(step.observation)
                    yield (
                        env,
                        Transition(*taken[env], step.reward, reached, step.terminated, truncated, step.mask),
                    )

    def metrics(self) -> dict[str, float]:
        """The episodes so far, and the mean return of those that ended since the last call."""
        returns, self._recent_returns = self._recent_returns, []
        return {"episodes": self.episodes, "return": sum(returns) / len(returns) if returns else math.nan}

    def _count(self, moving: list[int], results: list[Step | None]) -> None:
        returns, lengths, discount = self.returns, self.lengths, self.discount
        for env in moving:
            if (step := results[env]) is None:
                continue
            returns[env] += step.reward
            self.discounted_returns[env] += discount ** lengths[env] * step.reward
            lengths[env] += 1
            if step.done or lengths[env] >= self.max_length:
                self.last_metrics[env] = step.metrics or {}
                self.end_episode(env, step.terminated)
        for env in self.envs.crashed:  # a part of an episode is no episode, so the count starts again
            if env in self.running:
                self._clear(env)

    def end_episode(self, env: int, terminated: bool) -> None:
        self.episodes += 1
        self._recent_returns.append(self.returns[env])
        if self.on_episode:
            self.on_episode(self.lengths[env], terminated)
        if self.autoreset:
            self._clear(env)
        else:
            self.terminated[env], self.running = terminated, [other for other in self.running if other != env]

    def _clear(self, env: int) -> None:
        self.returns[env], self.discounted_returns[env], self.lengths[env] = 0.0, 0.0, 0


def copied(observation: Observation) -> Observation:
    """A simulator may write over its observation."""
    if isinstance(observation, np.ndarray):
        return observation.copy()
    return observation if isinstance(observation, int | float) else copy.deepcopy(observation)
