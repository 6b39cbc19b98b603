"""Q(λ) with linear features: act for a few steps, then correct the weights from the last step back."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qrover.agents.linear.features import tiled
from qrover.agents.linear.learner import LinearLearner
from qrover.agents.linear.settings import LinearQSettings
from qrover.agents.reward_offset import RewardOffset
from qrover.core.arrays import Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError, QroverError
from qrover.core.jit import kernel
from qrover.core.seeds import derive_seed, random_stream, restore_stream, stream_state
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import Step
from qrover.policies.base import Policy
from qrover.policies.basis import Active, Basis, are_terminal
from qrover.policies.tiles import Tiles
from qrover.rl.exploration import greedy

ROUNDS = 16  # between two corrections
STEPS_A_CALL = 512
MOST_WEIGHTS = 10_000_000
HALF_RATE_USES = 3_000.0  # a weight's rate has halved after so many full uses
DIVERGED = 1e30


class Stretch(NamedTuple):
    """Transitions, indexed by round and then by lane."""

    indices: Indices  # the features of the action taken
    value: Floats
    reward: Floats
    next_value: Floats  # of the best action; 0 after a termination
    onward: Flags  # the next round goes on with this episode, by the best action
    live: Flags  # false where the lane made no transition


class Usage(NamedTuple):
    """What sets the size of a step, so that features may come in any units."""

    largest: Floats  # magnitude of each feature so far
    uses: Floats  # the sum of its squares, in units of `largest`
    typical: Floats  # one number: the running mean of the squared length of an action's features

    @classmethod
    def fresh(cls, size: int) -> "Usage":
        return cls(np.zeros(size), np.zeros(size), np.zeros(1))


@kernel(inline=True)
def correct(weights: Floats, usage: Usage, index: Indices, value: Floats, target: float, rate: float) -> None:
    """Move one Q-value towards its target, by at most `rate` of the way."""
    q = length = 0.0
    for i in range(len(index)):
        if value[i]:
            usage.largest[index[i]] = max(usage.largest[index[i]], abs(value[i]))
            q += weights[index[i]] * value[i]
            length += (value[i] / usage.largest[index[i]]) ** 2
    usage.typical[0] += 0.01 * (length - usage.typical[0])
    step = rate * (target - q) / max(length, usage.typical[0])
    for i in range(len(index)):
        if value[i]:
            k, scaled = index[i], value[i] / usage.largest[index[i]]
            weights[k] += step * scaled / usage.largest[k] / math.sqrt(1 + 3 * usage.uses[k] / HALF_RATE_USES)
            usage.uses[k] += scaled**2


@kernel(inline=True)
def learn(weights: Floats, usage: Usage, seen: Stretch, discount: float, decay: float, rate: float) -> None:
    """Watkins's λ-return: it follows the rewards for as long as the best action was taken."""
    for lane in range(seen.live.shape[1]):
        target = 0.0
        for t in range(len(seen.live) - 1, -1, -1):
            if seen.live[t, lane]:
                later = seen.next_value[t, lane]
                if seen.onward[t, lane]:
                    later += decay * (target - later)
                target = seen.reward[t, lane] + discount * later
                correct(weights, usage, seen.indices[t, lane], seen.value[t, lane], target, rate)


class LinearQ(LinearLearner):
    max_steps = 500_000

    def __init__(
        self,
        simulator: Simulator,
        settings: LinearQSettings,
        seed: int,
        steps: int | None,
        features: Callable[..., Any] | None = None,
    ) -> None:
        self.settings, self.discount = settings, settings.discount
        super().__init__(simulator, seed, features)
        if (settings.tiles or settings.tilings) and not isinstance(self.basis, Tiles):
            raise InputError(
                "tiles and tilings set up tile coding, but this run has features. Leave them out."
            )
        self._check_size("linear_q", MOST_WEIGHTS)
        self.offset = RewardOffset(settings.discount)
        self._start_weights()
        self.rng, self.lanes = random_stream(seed, "linear_q"), simulator.lanes("training", settings.envs)
        self._resets = -1

    def _start_weights(self) -> None:
        """Under an offset, a second set learns how many fewer steps are left than at an episode's start."""
        self.weights, self.usage = np.zeros(self.basis.size), Usage.fresh(self.basis.size)
        size = self.basis.size * bool(self.offset.value)
        self._fewer, self._fewer_usage = np.zeros(size), Usage.fresh(size)

    def _baseline(self) -> Floats | None:
        return (
            self.offset.value * np.append(self._fewer, self.offset.steps_left(0))
            if self.offset.value
            else None
        )

    def _default_basis(self) -> Basis:
        return tiled(self.survey, self.settings.tilings, self.settings.tiles)

    @property
    def epsilon(self) -> float:
        start, left = self.settings.epsilon, max(0.0, 1 - self.steps / self.settings.epsilon_steps)
        end = min(start, self.settings.epsilon_end)
        return end + (start - end) * left

    def advance(self, until: int) -> None:
        goal = min(until, self.steps + STEPS_A_CALL)
        rates = self.discount, self.settings.trace_decay, self.settings.learning_rate
        if self._resets != self.lanes.resets:  # at the start, or after a trial has borrowed the lanes
            self.lanes.reset(derive_seed(self.seed, "training", self.steps))
            self._resets, self._totals = self.lanes.resets, [0.0] * self.lanes.count
            self._lengths = [0] * self.lanes.count
        while self.steps < goal:
            seen, taken = self._collect(until - self.steps)
            with uninterrupted():
                self.offset.reached(max(self._lengths))
                if self.offset.update(seen.reward[seen.live]):
                    self._start_weights()  # every value has changed, those in `seen` too
                    seen.next_value[:] = 0
                learn(self.weights, self.usage, seen._replace(reward=seen.reward - self.offset.value), *rates)
                if self.offset.value:
                    fewer = seen._replace(reward=self.offset.steps_left(taken) - self.offset.steps_left(0))
                    learn(self._fewer, self._fewer_usage, fewer, 0.0, 0.0, self.settings.learning_rate)
                self.steps += int(seen.live.sum())

    def _collect(self, most: int) -> tuple[Stretch, Indices]:
        """And how many steps of its episode came before each transition."""
        lanes, values = self.lanes, self.simulator.actions.values
        rounds: list[tuple[Any, ...]] = []
        active, q = self._look(lanes.observations, lanes.masks)
        best = q.max(-1)
        while most and len(rounds) < ROUNDS:
            self.simulator.deadline.check()
            chosen = self._choose(q)
            steps = lanes.step([values[action] for action in chosen[:most].tolist()])
            steps += [None] * (lanes.count - len(steps))
            taken, explored = active.of_actions(chosen), q[np.arange(len(q)), chosen] < best
            lengths = self._lengths.copy()
            outcomes = [self._outcome(lane, step) for lane, step in enumerate(steps)]
            active, q = self._look(lanes.observations, lanes.masks)
            best = q.max(-1)
            rounds.append((*taken, explored, outcomes, best, lengths))
            most -= len(steps) - steps.count(None)
        index, value, explored, outcome, following, before = map(np.array, zip(*rounds, strict=True))
        if not (np.abs(following) < DIVERGED).all():
            raise QroverError(
                f"Learning diverged by step {self.steps:,}, as Q-learning can with features. "
                "Try a lower discount, a trace_decay of 1, or cross_entropy."
            )
        reward, last_value, ended, live = np.moveaxis(outcome, -1, 0).copy()
        onward = np.zeros(live.shape, bool)
        onward[:-1] = (ended[:-1] == 0) & (live[1:] > 0) & ~explored[1:]
        return Stretch(index, value, reward, np.where(ended, last_value, following), onward, live > 0), before

    def _look(self, observations: list[Any], masks: list[Flags | None]) -> tuple[Active, Floats]:
        active = self._active(observations, self.lanes.stack(masks))
        q = active.scores(self.weights)
        if (mdp := self.simulator.mdp) is not None:  # what an end is worth is known, and has no features
            ends = are_terminal(mdp, observations)[:, None]
            q = np.where(ends, mdp.dynamics.terminal_value[observations, None], q)
        return active, q

    def _choose(self, q: Floats) -> Indices:
        """ε-greedy among the allowed actions, with ties broken at random."""
        draws = self.rng.random((len(q), q.shape[1] + 1))
        good_enough = np.where(draws[:, :1] < self.epsilon, -DIVERGED, q.max(-1, keepdims=True))
        return greedy(draws[:, 1:], q >= good_enough)

    def _outcome(self, lane: int, step: Step | None) -> tuple[float, float, bool, bool]:
        """The reward, what the last state of an episode is worth, and the flags ended and live."""
        if step is None:
            if lane in self.lanes.broken:
                self._totals[lane], self._lengths[lane] = 0.0, 0
            return 0.0, 0.0, False, False
        self._totals[lane] += step.reward
        self._lengths[lane] += 1
        if not step.ended:
            return step.reward, 0.0, False, True
        self._recent.append(self._totals[lane])
        self.offset.reached(self._lengths[lane], step.terminated)
        self._totals[lane], self._lengths[lane], self.episodes = 0.0, 0, self.episodes + 1
        last_value = 0.0 if step.terminated else self._look([step.observation], [step.mask])[1].max()
        return step.reward, last_value, True, True

    def predicted(self, policy: Policy, observation: Any, mask: Flags | None) -> float:
        at_start = self.offset.value and self.offset.value * self.offset.steps_left(0)
        return float(self._look([observation], [mask])[1].max() + at_start)

    def figures(self) -> dict[str, float]:
        return super().figures() | {"epsilon": self.epsilon}

    def state(self) -> Arrays:
        own = {"episodes": np.array(self.episodes), "rng": stream_state(self.rng)}
        fewer = nest("fewer", {"weights": self._fewer, **self._fewer_usage._asdict()})
        return super().state() | self.usage._asdict() | own | self.offset.state() | fewer

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.usage = Usage._make(state[name].copy() for name in Usage._fields)
        self.episodes = int(state["episodes"])
        restore_stream(self.rng, state["rng"])
        self.offset.restore(state)
        if fewer := unnest("fewer", state):
            self._fewer = fewer["weights"].copy()
            self._fewer_usage = Usage._make(fewer[name].copy() for name in Usage._fields)
