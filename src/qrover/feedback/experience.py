"""The episodes that a judge is asked about. What records them also hides the simulator's reward."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, SupportsFloat

import gymnasium as gym
import numpy as np

from qrover.envs.inspection import Env, Info
from qrover.envs.rollout import copied
from qrover.policies.spaces import Action, Observation
from qrover.training.learner import StepReward

MOST_STEPS = 100_000  # that are kept
RECENT_EPISODES, RECENT_SHARE = 24, 0.6  # so many of the clips come from the latest episodes
ENDING_SHARE = 0.35  # of the clips of an episode that terminated, those that show its end
SHORTER_SHARE = 0.3  # of those; only clips of different lengths tell what a step of life is worth
SHORTEST_SHARE = 0.2  # of a whole clip


@dataclass(eq=False)
class RecordedEpisode:
    seed: int
    observations: list[Observation]  # one more than there are actions
    actions: list[Action] = field(default_factory=list)
    infos: list[Info] = field(default_factory=list)
    rewards: list[SupportsFloat] = field(default_factory=list)
    terminated: bool = False
    done: bool = False

    @classmethod
    def starting(cls, seed: int, observation: Observation) -> Self:
        return cls(seed, [copied(observation)])

    def add(self, action: Action, step: tuple[Observation, SupportsFloat, bool, bool, Info]) -> None:
        observation, reward, terminated, truncated, info = step
        self.observations.append(copied(observation))
        self.actions.append(copied(action))
        self.infos.append(dict(info))
        self.rewards.append(reward)
        self.terminated, self.done = bool(terminated), bool(terminated or truncated)


class Excerpt(NamedTuple):
    """The steps of an episode from `start` to before `end`."""

    episode: RecordedEpisode
    start: int
    end: int

    @classmethod
    def whole(cls, episode: RecordedEpisode) -> "Excerpt":
        return cls(episode, 0, len(episode.actions))

    @property
    def terminated(self) -> bool:
        return self.episode.terminated and self.end == len(self.episode.actions)


class Experience:
    """An episode that begins while it is `recording` is kept, and pays `reward` in place of its own."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.episodes = rng, list[RecordedEpisode]()
        self.reward: StepReward | None = None  # None pays 0, for a learner that labels its own steps
        self._sink: list[RecordedEpisode] | None = None

    def wrap(self, env: Env) -> Env:
        return _Recorder(env, self)

    @contextlib.contextmanager
    def recording(self, into: list[RecordedEpisode] | None = None) -> Iterator[list[RecordedEpisode]]:
        """Into the `episodes`, or into another list."""
        self._sink = self.episodes if into is None else into
        try:
            yield self._sink
        finally:
            self._sink = None

    def begin(self, env: Env, seed: int | None) -> tuple[RecordedEpisode | None, Observation, Info]:
        """Each recorded episode has a seed, so that it can be played again and drawn."""
        if self._sink is None:
            return None, *env.reset(seed=seed)
        seed = int(self.rng.integers(2**31)) if seed is None else seed
        observation, info = env.reset(seed=seed)
        self._sink.append(episode := RecordedEpisode.starting(seed, observation))
        return episode, observation, info

    def excerpts(self, count: int, length: int) -> list[Excerpt]:
        """At random. Only an ending makes one shorter than `length`, unless no episode is that long."""
        self._forget_some()
        usable = [x for x in self.episodes if x.actions and (x.done or len(x.actions) >= length)]
        usable, rng, found = usable or [x for x in self.episodes if x.actions], self.rng, []
        for _ in range(count if usable else 0):
            among = usable[-RECENT_EPISODES:] if rng.random() < RECENT_SHARE else usable
            episode = among[rng.integers(len(among))]
            steps, own = len(episode.actions), length
            end = int(rng.integers(min(length, steps), steps + 1))
            if episode.terminated and rng.random() < ENDING_SHARE:
                shorter = rng.random() < SHORTER_SHARE
                end, own = (
                    steps,
                    max(1, round(length * rng.uniform(SHORTEST_SHARE, 1))) if shorter else length,
                )
            found.append(Excerpt(episode, max(end - own, 0), end))
        return found

    def _forget_some(self) -> None:
        """From the older half, at random, so that some early behaviour stays for contrast."""
        excess = sum(len(x.actions) for x in self.episodes) - MOST_STEPS
        while excess > 0 and len(self.episodes) > 2:
            excess -= len(self.episodes.pop(self.rng.integers(len(self.episodes) // 2)).actions)


class _Recorder(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, experience: Experience) -> None:
        super().__init__(env)
        self._experience = experience
        self._episode: RecordedEpisode | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        self._episode, observation, info = self._experience.begin(self.env, seed)
        return observation, info

    def step(self, action: Action) -> tuple[Observation, SupportsFloat, bool, bool, Info]:
        step, episode, reward = self.env.step(action), self._episode, self._experience.reward
        if episode is None:
            return step
        episode.add(action, step)
        paid = reward(episode.observations[-2], action, step[0], episode.terminated) if reward else 0.0
        return step[0], paid, *step[2:]
