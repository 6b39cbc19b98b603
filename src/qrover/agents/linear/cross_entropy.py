"""The cross-entropy method (Rubinstein, 1999; for policies, Szita and Lőrincz, 2006).

Each generation draws a linear policy's weights from a Gaussian, w ~ N(μ, Σ), plays one episode with each
draw, and fits μ and Σ to the elite: the draws with the highest returns.
"""

import contextlib
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from qrover.agents.linear.learner import LinearLearner, observation_basis
from qrover.core.arrays import Arrays, Floats, Indices
from qrover.core.concurrency import uninterrupted
from qrover.core.objective import discount_setting
from qrover.core.seeds import derive_seed, random_stream
from qrover.core.settings import Settings, setting
from qrover.envs.evaluation import compiled_rollout, play_compiled
from qrover.envs.rollout import OutOfTime, Rollout
from qrover.envs.simulator import Simulator
from qrover.policies.linear import Basis, FeatureFunction
from qrover.policies.spaces import Action

MOST_WEIGHTS = 1_000
LARGEST_GENERATION = 4_096
GROUP_SIZE = 8  # candidates that play on the same seed: common random numbers take out much of the luck
MOST_ENVS = 32
NEGLIGIBLE = 1e-4  # the weight of a discounted reward
COMPILED_STEPS_PER_ADVANCE = 500_000
BUDGET, COMPILED_BUDGET = 1_000_000, 60_000_000
RIDGE = 0.1  # on the features' correlations, so that no direction starts with a huge variance
# A covariance that narrows faster stops some runs short of the top, as noisy returns give a weak pull.
FASTEST_COVARIANCE_RATE = 0.3


@dataclass(frozen=True, kw_only=True)
class CrossEntropySettings(Settings):
    discount: float = discount_setting(1.0)
    population: int = setting(64, "policies tried in the first generation", at_least=4, at_most=4096)
    growth: float = setting(
        0.1, "the share by which each generation is larger than the last", at_least=0, at_most=1
    )
    elite: float = setting(0.125, "the share of a generation that the next is drawn around", above=0, below=1)


class Gaussian(NamedTuple):
    mean: Floats
    root: Floats  # the covariance is root @ root.T

    @classmethod
    def around_zero(cls, moments: Floats) -> Self:
        """Wide in each direction in inverse proportion to the features' own second `moments`.

        The search then does not depend on the features' units, and hardly on their offsets.
        """
        scale = np.sqrt(np.diag(moments))
        scale = np.where(scale > 0, scale, np.median(scale[scale > 0]) if scale.any() else 1.0)
        correlation = moments / np.outer(scale, scale)
        np.fill_diagonal(correlation, 1 + RIDGE)
        return cls(np.zeros(len(scale)), np.linalg.cholesky(np.linalg.inv(correlation)) / scale[:, None])

    def points(self, noise: Floats) -> Floats:
        return self.mean + noise @ self.root.T

    def refitted(self, noise: Floats, shares: Floats) -> Self:
        """Fitted to the points of some `noise`, weighted by `shares`, which sum to 1.

        As in the rank-μ update of CMA-ES, the covariance is taken about the old mean and blended with the old
        one. That keeps it wide along a slope, and stops a small elite from shrinking it by chance.
        """
        size, elite = len(self.mean), 1 / (shares @ shares)
        rate = FASTEST_COVARIANCE_RATE * elite / (elite + size * (size + 1) / 4 + 1)
        covariance = (1 - rate) * np.eye(size) + rate * (noise.T * shares) @ noise
        return type(self)(self.points(shares @ noise), self.root @ np.linalg.cholesky(covariance))


def relative_returns(returns: Floats, group: Indices) -> Floats:
    """Each return less the mean of its group, which played on one seed. Equal returns give exactly 0."""
    excess = returns - returns[group]  # the first of group g is candidate g
    return excess - (np.bincount(group, excess) / np.bincount(group))[group]


def elite_shares(fitness: Floats, elite: float) -> Floats:
    """Equal shares for the best part of a generation. Points that tie for its last places divide them."""
    places = max(1, round(elite * len(fitness)))
    threshold = np.sort(fitness)[-places]
    above, tied = fitness > threshold, fitness == threshold
    return (above + tied * (places - above.sum()) / tied.sum()) / places


class CrossEntropy(LinearLearner):
    """Generations grow, as ever smaller differences have to be told from luck."""

    scores_are_values = False

    def __init__(
        self,
        simulator: Simulator,
        settings: CrossEntropySettings,
        seed: int,
        steps: int | None,
        features: FeatureFunction | None = None,
    ) -> None:
        super().__init__(simulator, settings.discount, seed, features)
        self._check_size("cross_entropy", MOST_WEIGHTS)
        self.settings, self.compiled = settings, compiled_rollout(simulator, self.basis)
        self.max_steps = COMPILED_BUDGET if self.compiled else BUDGET
        self.episodes, self._recent_returns = 0, list[float]()
        self._last_mean, self._converged = math.inf, False
        self._long_episode = float(simulator.max_episode_steps)  # twice the mean length, once that is known
        self._start_generation(0, Gaussian.around_zero(self._feature_moments()))
        # Compiled episodes show no masks, and an export has to know of them.
        self.needs_masks = simulator.masking.policy_needs_masks(self.random_play.seen[0][1])

    def _default_basis(self) -> Basis:
        return observation_basis(self.random_play)

    def _feature_moments(self) -> Floats:
        """Of the differences between the features of a state's actions: nothing else changes a choice.

        A feature is sized by the states in which it differs, so one that random play seldom meets does not
        look tiny.
        """
        moments, counts = np.zeros((self.basis.size, self.basis.size)), np.zeros(self.basis.size)
        for observation, mask in self.random_play.seen:
            rows = self._active([observation], None if mask is None else mask[None]).dense(self.basis.size)
            rows -= rows[0].copy()  # a feature that is the same for all actions leaves no rounding error
            rows -= rows.mean(0)
            moments += rows.T @ rows / len(rows)
            counts += rows.any(0)
        return moments / np.sqrt(np.outer(counts, counts).clip(1))

    def _start_generation(self, generation: int, gaussian: Gaussian) -> None:
        """A generation follows from the seed and its number, so a checkpoint needs only its returns."""
        self.generation, self.gaussian, self.weights = generation, gaussian, gaussian.mean
        growth = min(generation * math.log1p(self.settings.growth), math.log(LARGEST_GENERATION))
        count = min(round(self.settings.population * math.exp(growth)), LARGEST_GENERATION)
        rng = random_stream(self.seed, "generation", generation)
        self.noise = rng.standard_normal((count, self.basis.size))
        self.candidates = gaussian.points(self.noise)
        self.group = np.arange(count) % max(count // GROUP_SIZE, 1)
        self.returns = np.zeros(0)

    def advance(self, until: int) -> None:
        """An episode that step `until` cuts short is dropped, and played again if the run goes on."""
        seed = derive_seed(self.seed, "episodes", self.generation)
        play = self._play_compiled if self.compiled else self._play_stepped
        returns, discounted, steps = play(len(self.returns), seed, until - self.steps)
        with uninterrupted():
            self.steps += steps
            self.episodes += len(returns)
            self._recent_returns += returns.tolist()
            self.returns = np.append(self.returns, discounted)
            if len(self.returns) == len(self.candidates):
                self._refit()

    def _refit(self) -> None:
        fitness, gaussian, mean = (
            relative_returns(self.returns, self.group),
            self.gaussian,
            self.returns.mean(),
        )
        # Where all candidates do alike, they may all succeed, or all fail to find a rare reward.
        self._converged = bool(not fitness.any() and self.weights.any() and mean > self._last_mean)
        self._last_mean = mean
        if fitness.any():
            gaussian = gaussian.refitted(self.noise, elite_shares(fitness, self.settings.elite))
        self._start_generation(self.generation + 1, gaussian)

    def _play_compiled(self, first: int, seed: int, most: int) -> tuple[Floats, Floats, int]:
        """The returns and discounted returns of candidates from `first` on, and the steps, at most `most`."""
        assert self.compiled is not None
        count = max(GROUP_SIZE, int(min(most, COMPILED_STEPS_PER_ADVANCE) / self._long_episode))
        weights, seeds = list(self.candidates[first:][:count]), (seed + self.group[first:][:count]).tolist()
        played = play_compiled(self.simulator, self.compiled, weights, seeds, self.discount)
        self._long_episode = 2 * played.lengths.mean()
        within = played.lengths.cumsum() <= most
        return played.returns[within], played.discounted[within], min(most, int(played.lengths.sum()))

    def _play_stepped(self, first: int, seed: int, most: int) -> tuple[Floats, Floats, int]:
        """The same, for candidates whose episodes have successive seeds. Env i plays `first + i`."""
        group, simulator, steps = self.group, self.simulator, 0
        count = int(min(MOST_ENVS, group.max() + 1 - group[first], len(group) - first))
        envs, candidates = simulator.vector_env("training", count), self.candidates[first:]
        rollout = Rollout(
            envs, simulator.deadline, autoreset=False, max_length=self._horizon, discount=self.discount
        )
        rollout.reset(seed + int(group[first]), count)

        def act(moving: list[int]) -> list[Action]:
            nonlocal steps
            steps += len(moving)
            masks = envs.stack([envs.masks[env] for env in moving])
            active = self._active([envs.observations[env] for env in moving], masks)
            chosen = active.scores(candidates.take(moving, axis=0)).argmax(-1)
            return [simulator.actions.values[action] for action in chosen.tolist()]

        with contextlib.suppress(OutOfTime):
            for _ in rollout.run(act, most):
                pass
        whole = min(rollout.running, default=count)
        return (
            np.array(rollout.returns[:whole]),
            np.array(rollout.discounted_returns[:whole]),
            min(most, steps),
        )

    @property
    def _horizon(self) -> float:
        """Steps after which an episode is cut, or its rewards are too far off to matter."""
        if self.discount == 1:
            return self.simulator.max_episode_steps
        fading = math.log(NEGLIGIBLE) / math.log(max(self.discount, NEGLIGIBLE))
        return min(fading, self.simulator.max_episode_steps)

    @property
    def converged(self) -> bool:
        return self._converged

    def metrics(self) -> dict[str, float]:
        recent, self._recent_returns = self._recent_returns, []
        mean = float(np.mean(recent)) if recent else math.nan
        return {"episodes": self.episodes, "return": mean, "generation": self.generation}

    def state(self) -> Arrays:
        return super().state() | {
            "generation": np.array(self.generation),
            "episodes": np.array(self.episodes),
            "last_mean": np.array(self._last_mean),
            "root": self.gaussian.root,
            "returns": self.returns,
        }

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self._start_generation(state["generation"].item(), Gaussian(self.weights, state["root"]))
        self.returns, self.episodes = state["returns"], state["episodes"].item()
        self._last_mean = state["last_mean"].item()
