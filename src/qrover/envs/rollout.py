"""Experience from a simulator, as arrays of features."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Array, Flags, Floats
from qrover.core.errors import InputError
from qrover.core.seeds import derive
from qrover.envs.lanes import Step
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


class Collector:
    """Keeps a simulator's lanes running, and tallies their episodes."""

    def __init__(self, simulator: Simulator, lanes: int, seed: int) -> None:
        self.simulator, self.seed = simulator, seed
        self.lanes = simulator.lanes("training", lanes)
        self.episodes = 0
        self._returns: list[float] = []
        self._resets = -1

    def collect(self, act: Actor, steps: int, done: int) -> Rollout:
        """About `steps` transitions, and never more. `done` steps came before, and seed any new start."""
        lanes = self.lanes
        if lanes.resets != self._resets:
            self._start(derive(self.seed, "training", done))
        rounds, outcomes = [], []
        for left in range(steps, 0, -lanes.count):
            features, masks = self._features, lanes.stack(lanes.masks)
            chosen, actions = act(features, masks)
            stepped = lanes.step(actions if left >= lanes.count else actions[:left])
            reached, next_masks = self._advance(stepped, outcomes)
            rounds.append((features, chosen, reached, masks, next_masks))
        return self._assemble(rounds, outcomes)

    def figures(self) -> dict[str, float]:
        """The episodes so far, and the mean return of those that ended since the last call."""
        returns, self._returns = self._returns, []
        return {"episodes": self.episodes, "return": sum(returns) / len(returns) if returns else math.nan}

    def _start(self, seed: int) -> None:
        self.lanes.reset(seed)
        self._resets = self.lanes.resets
        self._features = self._encode(self.lanes.observations)
        self._totals = [0.0] * self.lanes.count

    def _advance(self, stepped: list[Step | None], outcomes: list[Any]) -> tuple[Array, Flags | None]:
        """Note each lane's outcome, and give the features and masks that the lanes reached."""
        lanes, totals = self.lanes, self._totals
        reached, masks, any_ended = lanes.observations.copy(), lanes.masks.copy(), False
        for lane, step in enumerate(stepped + [None] * (lanes.count - len(stepped))):
            if step is None:
                outcomes += (0.0, False, True, False)
                continue
            outcomes += (step.reward, step.terminated, step.ended, True)
            totals[lane] += step.reward
            if step.ended:
                reached[lane], masks[lane], any_ended = step.observation, step.mask, True
                self._returns.append(totals[lane])
                self.episodes += 1
                totals[lane] = 0.0
        features = self._encode(reached)
        self._features = self._encode(lanes.observations) if any_ended else features
        return features, lanes.stack(masks)

    def _encode(self, observations: list[Any]) -> Array:
        try:
            return self.simulator.observations.encode(observations)
        except InputError as error:
            raise InputError(f"{self.simulator.name} gave a bad observation. {error}") from None

    def _assemble(self, rounds: list[Any], outcomes: list[Any]) -> Rollout:
        observation, action, reached, masks, next_masks = zip(*rounds, strict=True)
        table = np.array(outcomes, np.float32).reshape(len(rounds), self.lanes.count, 4)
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
