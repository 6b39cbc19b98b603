"""The doubly robust estimate of a policy's value on measured states, by cross-fitting.

    value = mean V(start) + Σ w (r + γ V(s') - Q(s, a))

V and Q come from a model that never saw the row, and w is the row's marginal importance weight, from LSTD.
The bias is the product of the errors in the two (Kallus and Uehara, "Double reinforcement learning", 2020).
With one step, this is augmented inverse propensity weighting. A gain is the difference between two such
estimates on the same rows, so that the luck which they share cancels.

The margins for bias at the end of `value` and in `_allowing_for_error` are not from the theory. Their
constants were set by trial on simulators with known values.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats
from qrover.offline.checks import lasting, unrecorded
from qrover.offline.intervals import MOST_CHOICES, Influence, one_more_row
from qrover.offline.lstd import Lstd
from qrover.offline.measured import MeasuredLog
from qrover.offline.ranges import residual_range

DAMPINGS = (20.0, 6.0, 2.0, 0.7, 0.2, 0.05)  # of the weights: less gives less bias, and more noise
# Errors that a policy shares with past practice cancel in a gain, which can therefore bear more damping.
VALUE_DAMPING, GAIN_DAMPING = 0.7, 2.0
STEADY_SHIFT = 1.0  # beyond which the weights are damped more than usual
AFFORDABLE = 1.05  # times the standard error at the most damping
CLEAR = 2.5  # standard errors, by which an estimate with less damping must differ to overrule one with more
BELIEVED_SHIFT = 0.5  # of what the model says that the final policy gains over those of the folds
SHARED_ERROR = 0.25  # of the variance between the folds' policies
EXTRAPOLATION = 0.1  # of the spread of the values
ROUNDING = 1e-5  # of the TD errors, since chances and features are float32
DRIFT_STEPS = 30  # in which a policy can leave the states of the log
WEIGHT_ERROR = 0.3  # of the shift in the states, where that is large


class Predictions:
    """What models that never saw a row say of it, under one policy. Each fold fills in its own rows."""

    def __init__(self, data: MeasuredLog) -> None:
        self.data = data
        self.start = np.empty(len(data.folds.cluster))  # V, for each segment
        self.ahead = np.empty(len(data.log))  # γ V(s')
        self.residual = np.empty(len(data.log))  # the TD error
        self.ratio = np.ones(len(data.log))
        self.ratio_square = np.ones(len(data.log))  # what the state leads one to expect of it

    def fill(self, fold: int, values: Floats, q: Floats | None = None, chances: Floats | None = None) -> None:
        """Each is for the points. Without `q` and `chances`, the policy is the one that made the log."""
        data, log = self.data, self.data.log
        rows, segments, _ = data.folds.rows(fold)
        state = log.state[rows]
        self.start[segments] = data.folds.start_values(log, values, segments)
        self.ahead[rows] = data.successors.weighted_values(values, rows)
        expected = values[state] if q is None else q[state, log.action[rows]]
        self.residual[rows] = log.reward[rows] + self.ahead[rows] - expected
        if chances is not None:
            self.ratio[rows] = data.importance_ratio(chances, rows)
            self.ratio_square[rows] = (chances[state] ** 2 / data.behaviour.chances[state].clip(1e-4)).sum(1)


class Weighted(NamedTuple):
    """An estimate at one damping."""

    influence: Influence
    weight: Floats  # for each row
    state_weight: Floats  # what the weight would be at an importance ratio of 1
    coefficients: Floats


class DoublyRobust:
    """With `only`, the model saw the rows of the other folds, and that fold's stand for all."""

    def __init__(self, predictions: Predictions, only: int | None = None) -> None:
        data = predictions.data
        self.data, self.predictions = data, predictions
        self.counted = (
            np.ones(len(data.log)) if only is None else (data.fold == only) / np.mean(data.fold == only)
        )
        # A row that lifts its own weight, by leading back to its state, would bias the estimate.
        fold = data.fold if data.sequential else None
        self._lstd = Lstd(data.successors, np.arange(len(data.log)), predictions.ratio, fold)
        self._moments = self._lstd.moments(self.counted * predictions.residual)
        self.residuals = residual_range(data.log, predictions.residual[self.counted > 0])
        starts = np.bincount(data.log.starts, minlength=len(data.basis)) / len(data.log.starts)
        self._start = starts.astype(np.float32) @ data.basis
        self._at = functools.cache(self._estimate)

    def value(self, behaviour: "DoublyRobust | None" = None) -> Weighted:
        """`behaviour` is the estimate of the policy that made the log, if this is that of another."""
        damping = self._damping(behaviour or self, lambda each: self._at(each).influence, VALUE_DAMPING)
        own = self._at(damping)
        influence = _undamped(lambda each: self._at(each).influence, damping)
        influence = influence._replace(unseen=one_more_row(self.counted * own.weight, self.residuals))
        if behaviour is not None:
            influence = self._allowing_for_error(influence, behaviour, damping)
        # States that the log seldom shows may follow the cut-offs, the more so if the weights are uneven.
        uneven = self._start @ self._lstd.whole.inverse(DAMPINGS[-1])
        unevenness = min(float(np.linalg.norm(uneven[1:]) / abs(uneven[0] or 1)), 1)
        spread = float(self.predictions.ahead.std())
        bias = EXTRAPOLATION * unevenness * spread * unrecorded(self.data.log, self.data.discount)
        return own._replace(influence=influence.with_bias(-bias, bias))

    def gain(self, behaviour: "DoublyRobust") -> Weighted:
        """Over the policy that made the log."""

        def at(damping: float) -> Influence:
            return self._at(damping).influence.plus(behaviour._at(damping).influence, -1)

        new = self._at(damping := self._damping(behaviour, at, GAIN_DAMPING))
        unseen = one_more_row(self.counted * (new.weight - behaviour._at(damping).weight), self.residuals)
        gain = self._allowing_for_error(_undamped(at, damping)._replace(unseen=unseen), behaviour, damping)
        return new._replace(influence=gain)

    def gain_of_final(
        self, behaviour: "DoublyRobust", final: Floats, by_folds: Sequence[Floats], advantage: Floats
    ) -> Influence:
        """From the gain of the folds' own policies to that of the one which all rows made.

        Each is given by its chances at each point. The model's `advantage` tells how they differ in value.
        """
        data, log, (gain, _, weight, _) = self.data, self.data.log, self.gain(behaviour)
        believed = np.array([np.einsum("pa,pa->p", final - each, advantage) for each in by_folds])
        shift = BELIEVED_SHIFT * float(weight @ believed[data.fold, log.state])
        # Each fold helps to choose the policies that the others judge, which ties their errors together.
        spread = np.var([each[log.state, log.action] for each in by_folds], axis=0) * len(by_folds)
        shared = SHARED_ERROR * spread @ (weight * self.predictions.residual / data.behaviour.propensity) ** 2
        gain = gain.after_selection(MOST_CHOICES, float(shared))
        return gain._replace(mean=gain.mean + shift).with_bias(min(-shift, 0), max(-shift, 0))

    def _estimate(self, damping: float) -> Weighted:
        data, lstd, (log, folds) = self.data, self._lstd, (self.data.log, self.data.folds)
        state_weight, coefficients = lstd.weights(self._start, damping)
        weight, first = state_weight * lstd.ratio, folds.segment_start[:-1]
        start, counted = self.predictions.start, self.counted[first]
        mean = np.mean(counted * start) / counted.mean() + (self.counted * weight) @ self.predictions.residual
        # The error is that of the model as the weights correct it, and not that of the model alone.
        correction = lstd.values(self._moments, damping)
        residual = self.predictions.residual + data.successors.values(correction) - correction[log.state]
        start = start + folds.start_values(log, correction, np.arange(len(first)))
        start = counted * (start - np.average(start, weights=counted))
        parts = folds.influence(start, np.add.reduceat(self.counted * weight * residual, first)).parts
        total = self.predictions.ratio.sum() or len(log)
        return Weighted(Influence(float(mean), parts), weight, state_weight / total, coefficients)

    def _allowing_for_error(
        self, influence: Influence, behaviour: "DoublyRobust", damping: float
    ) -> Influence:
        """For rows of the policy's actions that are fewer than expected, and for errors in the weights."""
        new, old = self._at(damping), behaviour._at(damping)
        predictions, noise = self.predictions, np.mean(self.counted * self.predictions.residual**2)
        lacking = (self.counted * new.state_weight) ** 2 @ (predictions.ratio_square - predictions.ratio**2)
        influence = influence.with_variance(max(float(lacking * noise), 0) + ROUNDING**2 * float(noise))
        if not (self.data.sequential and new.coefficients[0] > 0):
            return influence
        # The part of the TD errors that the features explain, less what noise would explain.
        terms = self._lstd.ratio * self.counted * predictions.residual
        squares = np.einsum("pf,pf->p", self.data.basis, self.data.basis)[self.data.log.state]
        bellman_error = max(float(self._moments @ self._moments - terms**2 @ squares), 0) ** 0.5
        steps, shift = float(new.coefficients[0]), self._shift(behaviour, min(damping, GAIN_DAMPING))
        bias = WEIGHT_ERROR * shift**3 / (1 + shift**2) * steps * bellman_error
        # Over many steps a policy can drift off the log's states in ways that no feature shows.
        gain = abs(new.influence.mean - old.influence.mean)
        drift = gain * min(shift, 1) * lasting(self.data.log, self.data.discount, DRIFT_STEPS)
        return influence.with_bias(-max(bias, drift), max(bias, drift / 2))

    def _shift(self, behaviour: "DoublyRobust", damping: float) -> float:
        """The root mean square by which the policy's density of states differs from that of past practice."""
        new, old = (x._start @ x._lstd.whole.inverse(damping) for x in (self, behaviour))
        return float(np.linalg.norm(new / (new[0] or 1) - old / (old[0] or 1)))

    def _damping(self, behaviour: "DoublyRobust", at: Callable[[float], Influence], usual: float) -> float:
        """The least that costs little precision, or that shows more to be biased (Lepski, 1990)."""
        if not self.data.sequential:
            return 0.0
        stable = [x for x in DAMPINGS if all(y._lstd.agrees(y._start, x) for y in (self, behaviour))]
        steady = (x for x in stable[::-1] if x >= usual and self._shift(behaviour, x) <= STEADY_SHIFT)
        chosen = first = next(steady, DAMPINGS[0])
        for damping in DAMPINGS[DAMPINGS.index(first) + 1 :][:3]:
            if damping not in stable:
                break
            difference = at(damping).plus(at(chosen), -1)
            biased = difference.mean**2 > CLEAR**2 * difference.variance
            if biased or at(damping).variance <= AFFORDABLE**2 * at(first).variance:
                chosen = damping
        return chosen


def _undamped(at: Callable[[float], Influence], damping: float) -> Influence:
    """The estimate at a damping. Its interval also reaches as far as less would move it, beyond chance."""
    if not DAMPINGS[-1] < damping <= GAIN_DAMPING:
        return at(damping)
    moved = at(DAMPINGS[DAMPINGS.index(damping) + 1]).plus(at(damping), -1)
    margin = moved.variance**0.5
    return at(damping).with_bias(min(moved.mean + margin, 0), max(moved.mean - margin, 0))
