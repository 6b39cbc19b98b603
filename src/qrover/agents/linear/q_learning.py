"""Watkins's Q(λ) with linear features: act for a few steps, then update the weights from the last step back.

    Q(s, a) = w · x(s, a)        w ← w + α (G − Q(s, a)) x(s, a)
    Gₜ = rₜ + γ ((1 − λ) max_a Q(s', a) + λ Gₜ₊₁)

G is the λ-return, which is cut where the next action explores (Watkins, 1989).
"""

import itertools
import math
from typing import NamedTuple, Self

import numpy as np

from qrover.agents.linear.learner import LinearLearner, LinearQSettings, tile_coding
from qrover.agents.reward_offset import RewardOffset
from qrover.core.arrays import Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError, QroverError
from qrover.core.jit import borrowed, inner_kernel, kernel
from qrover.core.seeds import derive_seed, random_stream, restore_stream, stream_state
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import Step
from qrover.policies.base import Policy
from qrover.policies.linear import ActiveFeatures, Basis, FeatureFunction, TileCoding
from qrover.policies.spaces import Action, Observation
from qrover.rl.exploration import epsilon_greedy, greedy, linear_schedule
from qrover.rl.temporal_difference import td_target

ROUNDS = 16  # between two updates
STEPS_PER_ADVANCE = 512
MOST_WEIGHTS = 10_000_000
HALF_RATE_USES = 3_000.0  # a weight's rate has halved after so many full uses
DIVERGED = 1e30


class FeatureTrajectories(NamedTuple):
    """Transitions, indexed by round and then by env."""

    indices: Indices  # the active features of the action taken
    value: Floats  # of each of those
    reward: Floats
    next_q: Floats  # of the best action
    terminated: Flags
    continues: Flags  # the next round goes on with this episode, by the best action
    valid: Flags  # false where the env made no transition


class FeatureScales(NamedTuple):
    """What sets the size of a step, so that features may come in any units."""

    largest: Floats  # magnitude of each feature so far
    uses: Floats  # the sum of its squares, in units of `largest`
    typical: Floats  # one number: the running mean of the squared norm of an action's features

    @classmethod
    def zeros(cls, size: int) -> Self:
        return cls(largest=np.zeros(size), uses=np.zeros(size), typical=np.zeros(1))

    @classmethod
    def restored(cls, state: Arrays) -> Self:
        return cls._make(state[name].copy() for name in cls._fields)


@kernel
def q_lambda_update(
    weights: Floats,
    scales: FeatureScales,
    batch: FeatureTrajectories,
    discount: float,
    decay: float,
    rate: float,
) -> None:
    """Move each Q-value towards its λ-return, where λ is `decay`."""
    weights, indices, value = borrowed(weights), borrowed(batch.indices), borrowed(batch.value)
    scales = FeatureScales(borrowed(scales.largest), borrowed(scales.uses), borrowed(scales.typical))
    for env in range(batch.valid.shape[1]):
        target = 0.0
        for t in range(len(batch.valid) - 1, -1, -1):
            if batch.valid[t, env]:
                next_value = batch.next_q[t, env]
                if batch.continues[t, env]:
                    next_value += decay * (target - next_value)
                target = td_target(batch.reward[t, env], next_value, discount, batch.terminated[t, env])
                _normalised_step(weights, scales, indices[t, env], value[t, env], target, rate)


@inner_kernel
def _normalised_step(
    weights: Floats, scales: FeatureScales, index: Indices, value: Floats, target: float, rate: float
) -> None:
    """A semi-gradient step that moves one Q-value at most `rate` of the way to its target.

    As in normalised least mean squares, it is divided by the features' squared norm. Each feature is measured
    against its largest size so far and, as in AdaGrad, its weight's rate falls with use.
    """
    q = squared_norm = 0.0
    for i in range(len(index)):
        if value[i]:
            scales.largest[index[i]] = max(scales.largest[index[i]], abs(value[i]))
            q += weights[index[i]] * value[i]
            squared_norm += (value[i] / scales.largest[index[i]]) ** 2
    scales.typical[0] += 0.01 * (squared_norm - scales.typical[0])
    step = rate * (target - q) / max(squared_norm, scales.typical[0])
    for i in range(len(index)):
        if value[i]:
            k, scaled = index[i], value[i] / scales.largest[index[i]]
            weights[k] += (
                step * scaled / scales.largest[k] / math.sqrt(1 + 3 * scales.uses[k] / HALF_RATE_USES)
            )
            scales.uses[k] += scaled**2


class LinearQ(LinearLearner):
    def __init__(
        self,
        simulator: Simulator,
        settings: LinearQSettings,
        seed: int,
        steps: int | None,
        features: FeatureFunction | None = None,
    ) -> None:
        self.settings = settings
        super().__init__(simulator, settings.discount, seed, features)
        if (settings.tiles or settings.tilings) and not isinstance(self.basis, TileCoding):
            raise InputError(
                "tiles and tilings set up tile coding, but this run has features. Leave them out."
            )
        self._check_size("linear_q", MOST_WEIGHTS)
        self.offset, self.rng = RewardOffset(settings.discount), random_stream(seed, "linear_q")
        self.rollout = simulator.training_rollout(settings.envs, self.offset.reached)
        self._reset_weights()

    def _default_basis(self) -> Basis:
        return tile_coding(self.random_play, self.settings.tilings, self.settings.tiles)

    def _reset_weights(self) -> None:
        """Under a reward offset, a second set of weights learns the steps left, less those at the start."""
        self.weights, self.scales = np.zeros(self.basis.size), FeatureScales.zeros(self.basis.size)
        size = self.basis.size if self.offset.value else 0
        self._steps_left_weights, self._steps_left_scales = np.zeros(size), FeatureScales.zeros(size)

    def _baseline(self) -> Floats | None:
        if not self.offset.value:
            return None
        return self.offset.value * np.append(self._steps_left_weights, self.offset.steps_left(0))

    @property
    def epsilon(self) -> float:
        start, end = self.settings.epsilon, min(self.settings.epsilon, self.settings.epsilon_end)
        return float(linear_schedule(start, end, self.settings.epsilon_steps, self.steps))

    def advance(self, until: int) -> None:
        goal = min(until, self.steps + STEPS_PER_ADVANCE)
        if self.rollout.needs_reset:
            self.rollout.reset(derive_seed(self.seed, "training", self.steps))
        while self.steps < goal:
            batch, steps_before = self._collect(until - self.steps)
            with uninterrupted():
                self._learn(batch, steps_before)
                self.steps += int(batch.valid.sum())

    def _learn(self, batch: FeatureTrajectories, steps_before: Indices) -> None:
        offset, decay, rate = self.offset, self.settings.trace_decay, self.settings.learning_rate
        offset.reached(max(self.rollout.lengths))
        if offset.update(batch.reward[batch.valid]):
            self._reset_weights()  # every value has changed, those in the batch too
            batch.next_q[:] = 0
        centred = batch._replace(reward=batch.reward - offset.value)
        q_lambda_update(self.weights, self.scales, centred, self.discount, decay, rate)
        if offset.value:  # at discount 0, the update is a regression on the reward
            steps_left = batch._replace(reward=offset.steps_left(steps_before) - offset.steps_left(0))
            q_lambda_update(self._steps_left_weights, self._steps_left_scales, steps_left, 0.0, 0.0, rate)

    def _collect(self, most: int) -> tuple[FeatureTrajectories, Indices]:
        """Up to `most` transitions, and how many steps of its episode came before each."""
        rollout, envs, actions = self.rollout, self.rollout.envs, self.simulator.actions.values
        active, q = self._features_and_q(envs.observations, envs.masks)
        choices, outcomes, next_qs = [], [], []

        def act(moving: list[int]) -> list[Action]:
            chosen = self._choose(q)
            explores = q[np.arange(len(q)), chosen] < q.max(-1)
            choices.append((*active.of_actions(chosen), explores, rollout.lengths.copy()))
            return [actions[action] for action in chosen[: len(moving)].tolist()]

        for results in itertools.islice(rollout.run(act, most), ROUNDS):
            outcomes.append([self._outcome(step) for step in results])
            active, q = self._features_and_q(envs.observations, envs.masks)
            next_qs.append(q.max(-1))
        if not (np.abs(next_qs) < DIVERGED).all():
            raise QroverError(
                f"Learning diverged by step {self.steps:,}, as Q-learning can with features. "
                "Try a lower discount, a trace_decay of 1, or cross_entropy."
            )
        indices, value, explored, steps_before = map(np.array, zip(*choices, strict=True))
        reward, final_q, *flags = np.moveaxis(np.array(outcomes), -1, 0).copy()
        terminated, done, valid = (flag > 0 for flag in flags)
        valid &= valid.cumsum().reshape(valid.shape) <= most  # a vector env may step more than it was asked
        continues = np.zeros(valid.shape, bool)
        continues[:-1] = ~done[:-1] & valid[1:] & ~explored[1:]
        batch = FeatureTrajectories(
            indices=indices,
            value=value,
            reward=reward,
            next_q=np.where(done, final_q, next_qs),
            terminated=terminated,
            continues=continues,
            valid=valid,
        )
        return batch, steps_before

    def _features_and_q(
        self, observations: list[Observation], masks: list[Flags | None]
    ) -> tuple[ActiveFeatures, Floats]:
        active = self._active(observations, self.rollout.envs.stack(masks))
        q = active.scores(self.weights)
        if (mdp := self.simulator.mdp) is not None:  # a terminal state has a known value, and no features
            start, states = mdp.dynamics.state_start, np.array(observations)[:, None]
            q = np.where(start[states] == start[states + 1], mdp.dynamics.terminal_value[states], q)
        return active, q

    def _choose(self, q: Floats) -> Indices:
        """Ties are broken at random, because all weights start at 0."""
        best = greedy(self.rng.random(q.shape), q >= q.max(-1, keepdims=True))
        return epsilon_greedy(best, q.shape[1], q > -np.inf, self.epsilon, self.rng)

    def _outcome(self, step: Step | None) -> tuple[float, float, bool, bool, bool]:
        """The reward, the value of the state where a time limit struck, and terminated, done and valid."""
        if step is None:
            return 0.0, 0.0, False, False, False
        truncated = step.done and not step.terminated
        final_q = self._features_and_q([step.observation], [step.mask])[1].max() if truncated else 0.0
        return step.reward, final_q, step.terminated, step.done, True

    def predicted_value(self, policy: Policy, observation: Observation, mask: Flags | None) -> float:
        from_offset = self.offset.value and self.offset.value * self.offset.steps_left(0)
        return float(self._features_and_q([observation], [mask])[1].max() + from_offset)

    def metrics(self) -> dict[str, float]:
        return self.rollout.metrics() | {"epsilon": self.epsilon}

    def state(self) -> Arrays:
        return (
            super().state()
            | self.scales._asdict()
            | self.offset.state()
            | nest("steps_left", {"weights": self._steps_left_weights, **self._steps_left_scales._asdict()})
            | {"episodes": np.array(self.rollout.episodes), "rng": stream_state(self.rng)}
        )

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.scales, self.rollout.episodes = FeatureScales.restored(state), state["episodes"].item()
        self._steps_left_weights = state["steps_left/weights"].copy()
        self._steps_left_scales = FeatureScales.restored(unnest("steps_left", state))
        self.offset.restore(state)
        restore_stream(self.rng, state["rng"])
