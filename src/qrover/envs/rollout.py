"""Experience from a simulator, as arrays of features."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Array, Flags, Floats
from qrover.core.errors import InputError
from qrover.core.seeds import derive_seed
from qrover.envs.lanes import Step
from qrover.envs.offset import RewardOffset
from qrover.envs.simulator import Simulator

# From features and masks to the learner's record of each lane's action, and the action to send.
Actor = Callable[[Array, Flags | None], tuple[Array, list[Any]]]


class Rollout(NamedTuple):
    """Transitions, indexed by round and then by lane."""

    observation: Array
    action: Array
    reward: Floats
    next_observation: Array
    terminated: Flags
    ended: Flags  # the next round does not continue this one
    live: Flags  # false where the lane made no transition
    mask: Flags | None
    next_mask: Flags | None


def joined(rollouts: list[Rollout]) -> Rollout:
    columns = zip(*rollouts, strict=True)
    return Rollout._make(
        None if any(x is None for x in parts) else np.concatenate(parts) for parts in columns
    )


def _first(rollout: Rollout, count: int) -> Rollout:
    """Without the transitions after the first `count`."""
    live = rollout.live & (rollout.live.cumsum().reshape(rollout.live.shape) <= count)
    return rollout._replace(live=live, ended=rollout.ended | ~live)


class Collector:
    """Keeps a simulator's lanes running, and tallies their episodes.

    `prepare` changes each batch of encoded observations. `offset` is told how long the episodes last.
    """

    def __init__(
        self,
        simulator: Simulator,
        lanes: int,
        seed: int,
        prepare: Callable[[Array], Array] = np.asarray,
        offset: RewardOffset | None = None,
    ) -> None:
        self.simulator, self.seed, self.prepare = simulator, seed, prepare
        self.offset = offset or RewardOffset(1.0, enabled=False)
        self.lanes = simulator.lanes("training", lanes)
        self.episodes = 0
        self._returns: list[float] = []
        self._resets = -1
        self._resting: set[int] = set()

    @property
    def interrupted(self) -> bool:
        """The episodes under way are gone: an evaluation has borrowed the lanes, or none has begun."""
        return self.lanes.resets != self._resets

    @property
    def between_episodes(self) -> bool:
        return len(self._resting) == self.lanes.count

    def collect(self, act: Actor, steps: int, done: int, whole_episodes: bool = False) -> Rollout:
        """About `steps` transitions, and never more. `done` steps came before, and seed any new start.

        With `whole_episodes`, a lane that ends its episode rests until all have.
        """
        lanes = self.lanes
        if self.interrupted or self.between_episodes:
            self._start(derive_seed(self.seed, "training", done))
        rounds: list[Any] = []
        outcomes: list[Any] = []
        for left in range(steps, 0, -lanes.count):
            self.simulator.deadline.check()
            features, masks = self._features, lanes.stack(lanes.masks)
            chosen, actions = act(features, masks)
            if self._resting or left < lanes.count:
                actions = self._only(actions, left if lanes.can_idle else lanes.count)
            stepped = lanes.step(actions)
            reached, next_masks = self._advance(stepped, outcomes)
            rounds.append((features, chosen, reached, masks, next_masks))
            if whole_episodes:
                self._resting |= {lane for lane, step in enumerate(stepped) if step and step.ended}
                if self.between_episodes:
                    break
        self.offset.reached(max(self._lengths))
        rollout = self._assemble(rounds, outcomes)
        return rollout if lanes.can_idle else _first(rollout, steps)

    def _only(self, actions: list[Any], count: int) -> list[Any]:
        """The actions of the first `count` lanes that are not resting."""
        moving = [lane for lane in range(len(actions)) if lane not in self._resting][:count]
        return [action if lane in moving else None for lane, action in enumerate(actions)]

    def figures(self) -> dict[str, float]:
        """The episodes so far, and the mean return of those that ended since the last call."""
        returns, self._returns = self._returns, []
        mean = self.simulator.sign * sum(returns) / len(returns) if returns else math.nan
        return {"episodes": self.episodes, "return": mean}

    def _start(self, seed: int) -> None:
        self.lanes.reset(seed)
        self._resets, self._resting = self.lanes.resets, set()
        self._features = self._encode(self.lanes.observations)
        self._totals, self._lengths = [0.0] * self.lanes.count, [0] * self.lanes.count

    def _advance(self, stepped: list[Step | None], outcomes: list[Any]) -> tuple[Array, Flags | None]:
        """Note each lane's outcome, and give the features and masks that the lanes reached."""
        lanes, totals, lengths = self.lanes, self._totals, self._lengths
        reached, masks, any_ended = lanes.observations.copy(), lanes.masks.copy(), False
        for lane in lanes.broken:
            totals[lane], lengths[lane] = 0.0, 0
        for lane, step in enumerate(stepped):
            if step is None:
                outcomes += (0.0, False, True, False)
                continue
            outcomes += (step.reward, step.terminated, step.ended, True)
            totals[lane] += step.reward
            lengths[lane] += 1
            if step.ended:
                reached[lane], masks[lane], any_ended = step.observation, step.mask, True
                self._returns.append(totals[lane])
                self.episodes += 1
                self.offset.reached(lengths[lane], step.terminated)
                totals[lane], lengths[lane] = 0.0, 0
        features = self._encode(reached)
        self._features = self._encode(lanes.observations) if any_ended else features
        return features, lanes.stack(masks)

    def _encode(self, observations: list[Any]) -> Array:
        try:
            return self.prepare(self.simulator.observations.encode(observations))
        except InputError as error:
            raise InputError(f"{self.simulator.name} gave a bad observation. {error}") from None

    def _assemble(self, rounds: list[Any], outcomes: list[Any]) -> Rollout:
        observation, action, reached, masks, next_masks = zip(*rounds, strict=True)
        table = np.array(outcomes, float).reshape(len(rounds), self.lanes.count, 4)
        flags = table[..., 1:] > 0
        return Rollout(
            np.array(observation),
            np.array(action),
            table[..., 0],
            np.array(reached),
            terminated=flags[..., 0],
            ended=flags[..., 1],
            live=flags[..., 2],
            mask=self.lanes.stack(masks),
            next_mask=self.lanes.stack(next_masks),
        )
