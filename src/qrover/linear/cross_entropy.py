"""Search over a linear policy's weights: each policy of a generation plays one episode."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qrover.core.arrays import Arrays, Flags, Floats, Indices
from qrover.core.interrupts import uninterrupted
from qrover.core.seeds import derive, stream
from qrover.envs.simulator import Simulator
from qrover.linear.learner import LinearLearner
from qrover.linear.playing import compiled, play_compiled
from qrover.linear.search import Gaussian, advantages, elite_shares
from qrover.linear.settings import CrossEntropySettings
from qrover.policy.base import Policy
from qrover.policy.basis import Basis, Plain
from qrover.policy.table import TablePolicy

MOST_WEIGHTS = 1_000
LARGEST_GENERATION = 4_096
RIVALS = 8  # policies that play the same episode, so that its luck can be taken out
LANES = 32
COMPILED_STEPS_A_CALL = 500_000
BUDGET, COMPILED_BUDGET = 1_000_000, 100_000_000


class CrossEntropy(LinearLearner):
    """Generations grow, as ever smaller differences have to be told from luck."""

    def __init__(
        self,
        simulator: Simulator,
        settings: CrossEntropySettings,
        seed: int,
        steps: int | None,
        features: Callable[..., Any] | None = None,
    ) -> None:
        self.settings, self.discount = settings, settings.discount
        super().__init__(simulator, seed, features)
        self._check_size("cross_entropy", MOST_WEIGHTS)
        self.game = compiled(simulator, self.basis)
        self.max_steps = COMPILED_BUDGET if self.game else BUDGET
        self.episodes = 0
        self._recent: list[float] = []
        self._length = float(simulator.max_episode_steps)  # of the latest episodes
        self._begin(0, Gaussian.around_zero(self._moments()))

    def _default_basis(self) -> Basis:
        return Plain(self.simulator.observations, self.simulator.actions)

    def _moments(self) -> Floats:
        """Of the differences between the features of a state's actions: nothing else sways a choice.

        A feature is sized by the states in which it differs, so one that random play seldom meets does not
        look tiny.
        """
        moments, occasions = np.zeros((self.basis.size, self.basis.size)), np.zeros(self.basis.size)
        for observation, mask in self.survey.seen:
            rows = self._active([observation], None if mask is None else mask[None]).dense(self.basis.size)
            rows -= rows[0].copy()  # a feature that is the same for all actions leaves no rounding error
            rows -= rows.mean(0)
            moments += rows.T @ rows / len(rows)
            occasions += rows.any(0)
        return moments / np.sqrt(np.outer(occasions, occasions).clip(1))

    def _begin(self, generation: int, gaussian: Gaussian) -> None:
        """A generation follows from the seed and its number, so a checkpoint needs only its returns."""
        settings = self.settings
        self.generation, self.gaussian, self.weights = generation, gaussian, gaussian.mean
        growth = min(generation * math.log1p(settings.growth), math.log(LARGEST_GENERATION))
        count = min(round(settings.population * math.exp(growth)), LARGEST_GENERATION)
        self.noise = stream(self.seed, "generation", generation).standard_normal((count, self.basis.size))
        self.candidates = gaussian.points(self.noise)
        self.group = np.arange(count) % max(count // RIVALS, 1)
        self.returns = np.zeros(0)

    def advance(self, until: int) -> None:
        """An episode that step `until` cuts short is dropped, and played again if the run goes on."""
        first, left = len(self.returns), until - self.steps
        seed = derive(self.seed, "episodes", self.generation)
        returns, discounted, steps = (self._play_compiled if self.game else self._play_lanes)(
            first, seed, left
        )
        with uninterrupted():
            self.steps += steps
            self.episodes += len(returns)
            self._recent += returns.tolist()
            self.returns = np.append(self.returns, discounted)
            if len(self.returns) == len(self.candidates):
                self._select()

    def _select(self) -> None:
        merit = advantages(self.returns, self.group)
        # All policies did alike. After some progress that is the summit; before any, it is the foothills.
        self.settled = not merit.any() and bool(self.weights.any())
        gaussian = self.gaussian
        if merit.any():
            gaussian = gaussian.refitted(self.noise, elite_shares(merit, self.settings.elite))
        self._begin(self.generation + 1, gaussian)

    def _play_compiled(self, first: int, seed: int, left: int) -> tuple[Floats, Floats, int]:
        assert self.game is not None
        batch = slice(first, first + max(RIVALS, int(min(left, COMPILED_STEPS_A_CALL) / self._length)))
        weights, seeds = list(self.candidates[batch]), (seed + self.group[batch]).tolist()
        played = play_compiled(self.simulator, self.game, weights, seeds, self.discount)
        self._length = 2 * played.lengths.mean()
        within = played.lengths.cumsum() <= left
        return played.returns[within], played.discounted[within], min(left, int(played.lengths.sum()))

    def _play_lanes(self, first: int, seed: int, left: int) -> tuple[Floats, Floats, int]:
        """One wave, of policies whose episodes have successive seeds."""
        group, values = self.group, self.simulator.actions.values
        width = int(min(LANES, group.max() + 1 - group[first], len(group) - first))
        lanes = self.simulator.lanes("training", width)
        width = min(width, lanes.count)
        lanes.reset(seed + int(group[first]), width)
        returns, discounted = [0.0] * width, [0.0] * width
        playing, weight, steps = list(range(width)), 1.0, 0
        for _ in range(self.simulator.max_episode_steps):
            moving, actions = playing[: left - steps], [None] * width
            masks = lanes.stack([lanes.masks[lane] for lane in moving])
            chosen = self._choose(first + np.array(moving), [lanes.observations[i] for i in moving], masks)
            for lane, action in zip(moving, chosen.tolist(), strict=True):
                actions[lane] = values[action]
            for lane, step in enumerate(lanes.step(actions, restart=False)):
                if step is not None:
                    returns[lane] += step.reward
                    discounted[lane] += weight * step.reward
                    if step.ended:
                        playing.remove(lane)
            weight, steps = weight * self.discount, steps + len(moving)
            if not playing or steps == left:
                break
        done = playing[0] if playing and steps == left else width
        return np.array(returns[:done]), np.array(discounted[:done]), steps

    def _choose(self, candidates: Indices, observations: list[Any], masks: Flags | None) -> Indices:
        return self._active(observations, masks).scores(self.candidates[candidates]).argmax(-1)

    def _table(self, policy: TablePolicy) -> TablePolicy:
        policy.q = np.full_like(policy.q, np.nan)  # the scores chose the actions, but they are not values
        return policy

    def predicted(self, policy: Policy, observation: Any, mask: Flags | None) -> float:
        return math.nan

    def figures(self) -> dict[str, float]:
        recent, self._recent = self._recent, []
        mean = self.sign * float(np.mean(recent)) if recent else math.nan
        return {"episodes": self.episodes, "return": mean, "generation": self.generation}

    def state(self) -> Arrays:
        counts = np.array([self.generation, self.episodes])
        return super().state() | {"root": self.gaussian.root, "returns": self.returns, "counts": counts}

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        generation, self.episodes = state["counts"].tolist()
        self._begin(generation, Gaussian(self.weights, state["root"]))
        self.returns = state["returns"]
