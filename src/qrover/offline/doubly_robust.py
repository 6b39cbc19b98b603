"""The doubly robust estimate of a policy's value on measured states, by cross-fitting.

    value = mean V(start) + Σ w (r + γ V(s') - Q(s, a))

V and Q come from a model that never saw the row, and w is the row's marginal importance weight, from LSTD.
The bias is the product of the errors in the two (Kallus and Uehara, "Double reinforcement learning", 2020).
With one step, this is augmented inverse propensity weighting. A gain is the difference between two such
estimates on the same rows, so that the noise which they share cancels.

The margins for bias at the end of `value` and in `_with_weight_errors` are not from the theory. Their
constants were set by trial on simulators with known values.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Array, Flags, Floats
from qrover.offline.checks import Residuals, refuse_confounders, survival, truncated_fraction
from qrover.offline.intervals import MOST_CHOICES, ClusteredEstimate, Range, pseudo_row_effect, residual_range
from qrover.offline.lstd import Lstd
from qrover.offline.measured import MeasuredLog

DAMPINGS = (20.0, 6.0, 2.0, 0.7, 0.2, 0.05)  # of the weights: less gives less bias, and more variance
# Errors that a policy shares with the behaviour policy cancel in a gain, which can bear more damping.
VALUE_DAMPING, GAIN_DAMPING = 0.7, 2.0
LARGE_SHIFT = 1.0  # of the distribution of states, beyond which the weights are damped more than usual
MOST_ERROR_RATIO = 1.05  # times the standard error at the most damping
SIGNIFICANT = 2.5  # standard errors, by which an estimate with less damping must differ to be preferred
FINAL_SHRINKAGE = 0.5  # of what the model says that the final policy gains over those of the folds
SHARED_ERROR = 0.25  # of the variance between the folds' policies
EXTRAPOLATION = 0.1  # of the standard deviation of the values
ROUNDING = 1e-5  # of the TD errors, since probabilities and features are float32
DRIFT_STEPS = 30  # in which a policy can leave the states of the log
WEIGHT_ERROR = 0.3  # of the shift in the states, where that is large


class OutOfFold:
    """What models that never saw a row predict for it, under one policy. Each fold fills in its own rows."""

    def __init__(self, data: MeasuredLog) -> None:
        self.data = data
        self.start_value = np.empty(data.folds.segments)
        self.next_value = np.empty(len(data.log))  # γ V(s')
        self.td_error = np.empty(len(data.log))
        self.ratio = np.ones(len(data.log))  # ρ
        self.expected_square = np.ones(len(data.log))  # E[ρ² | s]

    def fill(self, fold: int, values: Floats, q: Floats | None = None, policy: Floats | None = None) -> None:
        """Each is for the points. Without `q` and `policy`, the policy is the behaviour policy."""
        data, log, held = self.data, self.data.log, self.data.folds.rows(fold)
        rows, state = held.rows, log.state[held.rows]
        self.start_value[held.segments] = data.folds.start_values(log, values, held.segments)
        self.next_value[rows] = data.next_states.weighted_values(values, rows)
        expected = values[state] if q is None else q[state, log.action[rows]]
        self.td_error[rows] = log.reward[rows] + self.next_value[rows] - expected
        if policy is not None:
            self.ratio[rows] = data.importance_ratio(policy, rows)
            self.expected_square[rows] = (policy[state] ** 2 * data.inverse_propensity[state]).sum(1)

    def one_step_advantage(self, ratio: Floats, among: Flags | None = None) -> ClusteredEstimate:
        """What one step of a policy with these ratios gains: the mean of (ρ - 1) times these TD errors.

        The predictions must be those of the behaviour policy. Only the rows `among` count.
        """
        among = np.ones(len(ratio), bool) if among is None else among
        ratio, uniform, errors = among * ratio, among / among.sum(), self.td_error
        ratio = ratio / (ratio.sum() or 1)
        terms = ratio * (errors - ratio @ errors) - uniform * (errors - errors[among].mean())
        influence: Array = np.bincount(self.data.row_cluster, terms)
        return ClusteredEstimate(
            mean=float((ratio - uniform) @ errors),
            influence=influence,
            pseudo_row=pseudo_row_effect(ratio - uniform, Range.of(errors)),
        )

    def refuse_confounders(self) -> None:
        """The predictions must be those of the behaviour policy."""
        data, log = self.data, self.data.log
        if not (log.covariates and log.covariates.levels):
            return
        rows = log.covariates.rows
        action, probabilities = log.action[rows], data.behaviour.probabilities[log.state[rows]]
        residuals = Residuals(
            of=functools.partial(data.residual, rows),
            of_action=lambda tested: (action == tested) - probabilities[:, tested],
            outcome=self.td_error[rows],
            cluster=data.row_cluster[rows],
        )
        refuse_confounders(log, residuals)


class WeightedEstimate(NamedTuple):
    """An estimate, with the weights that it used."""

    estimate: ClusteredEstimate
    weight: Floats  # for each row: w
    state_weight: Floats  # what the weight would be at an importance ratio of 1
    episode_length: float  # discounted


class DoublyRobust:
    """With `only_fold`, the model saw the rows of all other folds, and that fold's stand for the log."""

    def __init__(self, predictions: OutOfFold, only_fold: int | None = None) -> None:
        data, log = predictions.data, predictions.data.log
        self.data, self.predictions = data, predictions
        self._sampling_weight = np.ones(len(log))
        if only_fold is not None:
            self._sampling_weight = (data.row_fold == only_fold) / np.mean(data.row_fold == only_fold)
        # A row that raised its own weight, by leading back to its state, would bias the estimate.
        fold = data.row_fold if data.sequential else None
        self._lstd = Lstd(data.next_states, np.arange(len(log)), predictions.ratio, fold)
        self._moments = self._lstd.moments(self._sampling_weight * predictions.td_error)
        self._residuals = residual_range(log, predictions.td_error[self._sampling_weight > 0])
        starts = np.bincount(log.starts, minlength=len(data.basis)) / len(log.starts)
        self._start = starts.astype(np.float32) @ data.basis
        self._at = functools.cache(self._estimate)

    def value(self, behaviour: "DoublyRobust | None" = None) -> WeightedEstimate:
        """`behaviour` is the estimator of the behaviour policy, if this is that of another."""

        def at(damping: float) -> ClusteredEstimate:
            return self._at(damping).estimate

        damping = self._choose_damping(behaviour or self, at, VALUE_DAMPING)
        weighted = self._at(damping)
        value = self._with_pseudo_row(_with_damping_bias(at, damping), weighted.weight)
        if behaviour is not None:
            value = self._with_weight_errors(value, behaviour, damping)
        # States that the log seldom shows may follow the cut-offs, the more so if the weights are uneven.
        coefficients = self._lstd.density_coefficients(self._start, DAMPINGS[-1])
        unevenness = min(float(np.linalg.norm(coefficients[1:]) / abs(coefficients[0] or 1)), 1)
        std = float(self.predictions.next_value.std())
        bias = EXTRAPOLATION * unevenness * std * truncated_fraction(self.data.log, self.data.discount)
        return weighted._replace(estimate=value.with_bias(-bias, bias))

    def gain(self, behaviour: "DoublyRobust") -> WeightedEstimate:
        """Over the behaviour policy."""

        def at(damping: float) -> ClusteredEstimate:
            return self._at(damping).estimate.minus(behaviour._at(damping).estimate)

        damping = self._choose_damping(behaviour, at, GAIN_DAMPING)
        weighted = self._at(damping)
        gain = self._with_pseudo_row(
            _with_damping_bias(at, damping), weighted.weight - behaviour._at(damping).weight
        )
        return weighted._replace(estimate=self._with_weight_errors(gain, behaviour, damping))

    def gain_of_final(
        self, behaviour: "DoublyRobust", final: Floats, fold_policies: Sequence[Floats], advantage: Floats
    ) -> ClusteredEstimate:
        """The held-out gain of the folds' own policies, moved to that of the `final` one, of all rows.

        Each is given by its probabilities at each point. The model's `advantage` tells how they differ.
        """
        data, log, weighted = self.data, self.data.log, self.gain(behaviour)
        modelled = np.array([np.einsum("pa,pa->p", final - policy, advantage) for policy in fold_policies])
        shift = FINAL_SHRINKAGE * float(weighted.state_weight @ modelled[data.row_fold, log.state])
        between = np.var([policy[log.state, log.action] for policy in fold_policies], axis=0) * len(
            fold_policies
        )
        terms = weighted.state_weight * self.predictions.td_error / data.behaviour.propensity
        gain = weighted.estimate.after_selection(MOST_CHOICES, float(SHARED_ERROR * between @ terms**2))
        return replace(gain, mean=gain.mean + shift).with_bias(min(-shift, 0), max(-shift, 0))

    def _estimate(self, damping: float) -> WeightedEstimate:
        data, log, folds, predictions = self.data, self.data.log, self.data.folds, self.predictions
        weights, first = self._lstd.weights(self._start, damping), folds.segment_start[:-1]
        weight, sampled = weights.rows * self._lstd.normalised_ratio, self._sampling_weight[first]
        mean = np.mean(sampled * predictions.start_value) / sampled.mean()
        mean += (self._sampling_weight * weight) @ predictions.td_error
        # The error is that of the model as the weights correct it, and not that of the model alone.
        correction = self._lstd.values(self._moments, damping)
        td_error = predictions.td_error + data.next_states.values(correction) - correction[log.state]
        start = predictions.start_value + folds.start_values(log, correction, np.arange(folds.segments))
        start = sampled * (start - np.average(start, weights=sampled))
        estimate = folds.estimate(start, np.add.reduceat(self._sampling_weight * weight * td_error, first))
        return WeightedEstimate(
            estimate=replace(estimate, mean=float(mean)),
            weight=weight,
            state_weight=weights.rows / (predictions.ratio.sum() or len(log)),
            episode_length=weights.episode_length,
        )

    def _with_pseudo_row(self, estimate: ClusteredEstimate, weight: Floats) -> ClusteredEstimate:
        return replace(
            estimate, pseudo_row=pseudo_row_effect(self._sampling_weight * weight, self._residuals)
        )

    def _with_weight_errors(
        self, estimate: ClusteredEstimate, behaviour: "DoublyRobust", damping: float
    ) -> ClusteredEstimate:
        """Allow for rows of the policy's actions that are fewer than expected, and for wrong weights."""
        data, predictions, weighted = self.data, self.predictions, self._at(damping)
        noise = np.mean(self._sampling_weight * predictions.td_error**2)
        shortfall = predictions.expected_square - predictions.ratio**2
        missing = (self._sampling_weight * weighted.state_weight) ** 2 @ shortfall
        estimate = estimate.with_variance(max(float(missing * noise), 0) + ROUNDING**2 * float(noise))
        if not (data.sequential and weighted.episode_length > 0):
            return estimate
        # The projected Bellman error: the part of the TD errors that the features explain, less their noise.
        terms = self._lstd.normalised_ratio * self._sampling_weight * predictions.td_error
        squares = np.einsum("pf,pf->p", data.basis, data.basis)[data.log.state]
        bellman_error = max(float(self._moments @ self._moments - terms**2 @ squares), 0) ** 0.5
        shift = self._distribution_shift(behaviour, min(damping, GAIN_DAMPING))
        bias = WEIGHT_ERROR * shift**3 / (1 + shift**2) * weighted.episode_length * bellman_error
        # Over many steps a policy can drift off the log's states in ways that no feature shows.
        gain = abs(weighted.estimate.mean - behaviour._at(damping).estimate.mean)
        drift = gain * min(shift, 1) * survival(data.log, data.discount, DRIFT_STEPS)
        return estimate.with_bias(-max(bias, drift), max(bias, drift / 2))

    def _distribution_shift(self, behaviour: "DoublyRobust", damping: float) -> float:
        """The root mean square by which the policy's density of states differs from the behaviour's."""
        new, old = (each._lstd.density_coefficients(each._start, damping) for each in (self, behaviour))
        return float(np.linalg.norm(new / (new[0] or 1) - old / (old[0] or 1)))

    def _choose_damping(
        self, behaviour: "DoublyRobust", at: Callable[[float], ClusteredEstimate], usual: float
    ) -> float:
        """The least that costs little precision, or that shows more to be biased (Lepski, 1990)."""
        if not self.data.sequential:
            return 0.0
        stable = [
            damping
            for damping in DAMPINGS
            if all(each._lstd.is_stable(each._start, damping) for each in (self, behaviour))
        ]
        safe = (
            x for x in stable[::-1] if x >= usual and self._distribution_shift(behaviour, x) <= LARGE_SHIFT
        )
        chosen = first = next(safe, DAMPINGS[0])
        for damping in DAMPINGS[DAMPINGS.index(first) + 1 :][:3]:
            if damping not in stable:
                break
            difference = at(damping).minus(at(chosen))
            biased = difference.mean**2 > SIGNIFICANT**2 * difference.variance
            if biased or at(damping).variance <= MOST_ERROR_RATIO**2 * at(first).variance:
                chosen = damping
        return chosen


def _with_damping_bias(at: Callable[[float], ClusteredEstimate], damping: float) -> ClusteredEstimate:
    """The estimate at a damping. Its interval also reaches as far as less would move it, beyond noise."""
    if not DAMPINGS[-1] < damping <= GAIN_DAMPING:
        return at(damping)
    change = at(DAMPINGS[DAMPINGS.index(damping) + 1]).minus(at(damping))
    margin = change.variance**0.5
    return at(damping).with_bias(min(change.mean + margin, 0), max(change.mean - margin, 0))
