"""Search over a linear policy's weights: each policy of a generation plays one episode."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qrover.agents.linear.features import plain
from qrover.agents.linear.learner import LinearLearner
from qrover.agents.linear.search import Gaussian, advantages, elite_shares
from qrover.agents.linear.settings import CrossEntropySettings
from qrover.core.arrays import Arrays, Flags, Floats
from qrover.core.concurrency import uninterrupted
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.evaluation import compiled_rollout, play_compiled
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import VectorEnv
from qrover.policies.base import Policy
from qrover.policies.basis import Basis
from qrover.rl.returns import discounted_sum

MOST_WEIGHTS = 1_000
LARGEST_GENERATION = 4_096
RIVALS = 8  # policies that play the same episode, so that its luck can be taken out
LANES = 32
NEGLIGIBLE = 1e-4  # the weight of a discounted reward
COMPILED_STEPS_A_CALL = 500_000
BUDGET, COMPILED_BUDGET = 1_000_000, 60_000_000


class CrossEntropy(LinearLearner):
    """Generations grow, as ever smaller differences have to be told from luck."""

    scores_are_values = False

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
        self.game = compiled_rollout(simulator, self.basis)
        self.max_steps = COMPILED_BUDGET if self.game else BUDGET
        self._last_mean = math.inf
        self._length = float(simulator.max_episode_steps)  # of the latest episodes
        self._begin(0, Gaussian.around_zero(self._moments()))

    def _default_basis(self) -> Basis:
        return plain(self.survey)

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
        self.noise = random_stream(self.seed, "generation", generation).standard_normal(
            (count, self.basis.size)
        )
        self.candidates = gaussian.points(self.noise)
        self.group = np.arange(count) % max(count // RIVALS, 1)
        self.returns = np.zeros(0)

    def advance(self, until: int) -> None:
        """An episode that step `until` cuts short is dropped, and played again if the run goes on."""
        first, left = len(self.returns), until - self.steps
        seed = derive_seed(self.seed, "episodes", self.generation)
        play = self._play_compiled if self.game else self._play_lanes
        returns, discounted, steps = play(first, seed, left)
        with uninterrupted():
            self.steps += steps
            self.episodes += len(returns)
            self._recent += returns.tolist()
            self.returns = np.append(self.returns, discounted)
            if len(self.returns) == len(self.candidates):
                self._select()

    def _select(self) -> None:
        merit = advantages(self.returns, self.group)
        # Where all policies do alike, they may all succeed, or all fail to find a rare reward.
        self.settled = bool(not merit.any() and self.weights.any() and self.returns.mean() > self._last_mean)
        self._last_mean = self.returns.mean()
        gaussian = self.gaussian
        if merit.any():
            gaussian = gaussian.refitted(self.noise, elite_shares(merit, self.settings.elite))
        self._begin(self.generation + 1, gaussian)

    def _play_compiled(self, first: int, seed: int, left: int) -> tuple[Floats, Floats, int]:
        assert self.game is not None
        batch = slice(first, first + max(RIVALS, int(min(left, COMPILED_STEPS_A_CALL) / self._length)))
        weights, seeds = list(self.candidates[batch]), (seed + self.group[batch]).tolist()
        returns, discounted, lengths, _ = play_compiled(
            self.simulator, self.game, weights, seeds, self.discount
        )
        self._length = 2 * lengths.mean()
        within = lengths.cumsum() <= left
        return returns[within], discounted[within], min(left, int(lengths.sum()))

    def _play_lanes(self, first: int, seed: int, left: int) -> tuple[Floats, Floats, int]:
        """One wave, of policies whose episodes have successive seeds."""
        group = self.group
        width = int(min(LANES, group.max() + 1 - group[first], len(group) - first))
        lanes = self.simulator.lanes("training", width)
        width = min(width, lanes.count)
        lanes.reset(seed + int(group[first]), width)
        rewards: list[list[float]] = [[] for _ in range(width)]
        playing, steps = list(range(width)), 0
        while playing and steps < left and not self.simulator.deadline.passed:
            moving = playing[: left - steps]
            for lane, step in enumerate(lanes.step(self._actions(lanes, moving, first), restart=False)):
                if step is not None:
                    rewards[lane].append(step.reward)
                    if step.ended or len(rewards[lane]) >= self._horizon:
                        playing.remove(lane)
                elif lane in lanes.broken:
                    rewards[lane].clear()
            steps += len(moving)
        whole = [np.array(each) for each in rewards[: playing[0] if playing else width]]
        discounted = [discounted_sum(each, self.discount) for each in whole]
        return np.array([each.sum() for each in whole]), np.array(discounted), steps

    def _actions(self, lanes: VectorEnv, moving: list[int], first: int) -> list[Any]:
        """Lane i plays candidate `first + i`."""
        masks = lanes.stack([lanes.masks[lane] for lane in moving])
        active = self._active([lanes.observations[lane] for lane in moving], masks)
        chosen = active.scores(self.candidates[first:].take(moving, axis=0)).argmax(-1)
        actions: list[Any] = [None] * (moving[-1] + 1)
        for lane, action in zip(moving, chosen.tolist(), strict=True):
            actions[lane] = self.simulator.actions.values[action]
        return actions

    @functools.cached_property
    def _horizon(self) -> float:
        """Steps after which an episode is cut, or its rewards are too far off to matter."""
        fading = (
            math.log(NEGLIGIBLE) / math.log(max(self.discount, NEGLIGIBLE)) if self.discount < 1 else math.inf
        )
        return min(fading, self.simulator.max_episode_steps)

    def predicted(self, policy: Policy, observation: Any, mask: Flags | None) -> float:
        return math.nan

    def figures(self) -> dict[str, float]:
        return super().figures() | {"generation": self.generation}

    def exhibits(self) -> tuple[dict[str, Any], Arrays]:
        """Compiled episodes show no masks, and an export has to know of them."""
        details, arrays = super().exhibits()
        return details | {"masked": self.simulator.masking.apart(self.survey.seen[0][1])}, arrays

    def state(self) -> Arrays:
        own = {"counts": np.array([self.generation, self.episodes]), "last_mean": np.array(self._last_mean)}
        return super().state() | own | {"root": self.gaussian.root, "returns": self.returns}

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        generation, self.episodes = state["counts"].tolist()
        self._begin(generation, Gaussian(self.weights, state["root"]))
        self.returns, self._last_mean = state["returns"], float(state["last_mean"])
