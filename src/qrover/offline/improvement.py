"""Safe policy improvement on an empirical MDP: policy iteration on lower bounds of the advantages.

In each state the policy takes the action with the highest positive bound

    E[A(s, a) | log] - caution × sd[A(s, a) | log] - allowance for a rare loss,

where A is the advantage over the behaviour policy, and its posterior is that of `empirical_bayes`. With no
such action the behaviour policy stays, as in SPIBB (Laroche, Trichelair and Tachet des Combes, 2019).
"""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.mdp.empirical import safe_divide
from qrover.offline.empirical import EmpiricalModel
from qrover.policies.table import best_rows

MOST_ITERATIONS = 25
TOLERANCE = 0.02  # policy iteration stops when the values move by less than this fraction of the gain so far
ACCURACY = 1e-4  # of each policy evaluation
ROUNDING = 1e-8  # of the values: a smaller advantage is none

PRIOR_ROWS = 20.0  # the state's variance counts as this many rows of each action, as a few may show none
NORMAL_ROWS = 10  # of an action and of the others, for their difference to be near normal
ALIKE_ROWS, ALIKE_VARIANCE = 20, 0.02  # of an action in all states, and of the variance of all actions

# The default caution, in standard deviations of an advantage that is already shrunk.
LEAST_CAUTION, CAUTION_IF_RARE, CAUTION_IF_NO_EFFECT = 0.05, 0.5, 1.0
RARITY_RATIO = 3  # times, by the commonest action; each factor of ten beyond that adds one to the caution
# A log shows that actions do not differ if the log likelihood ratio is lower, with so many rows an action.
NO_EFFECT_BELOW, NO_EFFECT_ROWS = 1.0, 30

COMPONENTS = 9  # of the prior's mixture, besides the point mass at 0
EM_ITERATIONS = 30
MOST_FITTED = 3_000  # differences; more would not change the mixture
NULL_PSEUDO_COUNT, OTHER_PSEUDO_COUNT = 2.0, 1.0  # of the point mass, and of all other components together
FEWEST_IN_GROUP = 5


class AdvantageEstimates(NamedTuple):
    """For each pair: what taking it once gains over the behaviour policy in its state."""

    mean: Floats  # of the posterior
    variance: Floats
    raw: Floats  # as measured, before shrinkage
    raw_variance: Floats
    shrinkage: Floats  # the shrinkage factor, `mean` / `raw`, from 0 to 1
    noise: Floats  # the variance of one row's TD target
    rows: Floats  # that the estimate rests on
    log_likelihood_ratio: float  # of "actions differ" against "they do not", over all states


class Improvement(NamedTuple):
    chosen: Indices  # for each state a pair, or -1 to keep the behaviour policy
    values: Floats  # with each advantage shrunk
    advantages: AdvantageEstimates


def improve_policy(
    model: EmpiricalModel,
    behaviour_values: Floats,
    unseen_loss: Floats,
    caution: float | None,
    min_visits: int,
) -> Improvement:
    """`unseen_loss` is the allowance for each pair: the mean loss that its rows may have missed."""
    estimator, counts, values = _AdvantageEstimator(model), model.counts, behaviour_values

    def distance(one: Floats, other: Floats) -> float:
        return float((model.state_visits * abs(one - other)[counts.logged]).sum())

    for _ in range(MOST_ITERATIONS):
        advantages = estimator.estimate(values)
        deviations = estimator.default_caution(advantages, min_visits) if caution is None else caution
        bound = (
            advantages.mean - deviations * np.sqrt(advantages.variance) - advantages.shrinkage * unseen_loss
        )
        bound = np.where((advantages.rows >= min_visits) & (counts.overlap == 1), bound, 0)
        best = best_rows(counts.state_start, bound)
        chosen, previous = np.where((best >= 0) & (bound[best] > 0), best, -1), values
        values = _shrunk_values(model, chosen, advantages, values) if chosen.max() >= 0 else behaviour_values
        if distance(values, previous) <= TOLERANCE * distance(values, behaviour_values):
            break
    # A state that shows only one action keeps that action, and not whatever else β might take in new rows.
    only = np.flatnonzero((model.behaviour == 1) & (model.visits >= min_visits))
    chosen[counts.pair_state[only]] = only
    return Improvement(chosen, values, advantages)


def assess_policy(model: EmpiricalModel, behaviour_values: Floats, chosen: Indices) -> Improvement:
    """The shrunk advantages and values for choices that another method made."""
    estimator, values = _AdvantageEstimator(model), behaviour_values
    for _ in range(3):
        advantages = estimator.estimate(values)
        values = _shrunk_values(model, chosen, advantages, values)
    return Improvement(chosen, values, advantages)


def _shrunk_values(
    model: EmpiricalModel, chosen: Indices, advantages: AdvantageEstimates, guess: Floats
) -> Floats:
    """An action whose advantage is shrunk by half is worth as much as taking it half of the time."""
    # A little of the behaviour policy remains, so that every episode still ends.
    fraction = np.minimum(advantages.shrinkage, 1 - 1 / (model.visits**2 + 1))
    return model.values(model.overriding(chosen, fraction), guess, ACCURACY)


class _AdvantageEstimator:
    """Holds what does not change from one iteration to the next."""

    def __init__(self, model: EmpiricalModel) -> None:
        counts, probability, visits = model.counts, model.transition.data, model.visits
        self.model, self.counts, self.state = model, counts, counts.pair_state
        self.reward_sums = counts.matrix(model.sums.reward)
        # The errors of the next values enter an advantage with the weights (P(s'|s,a) - P(s'|s,β))². Each
        # product of two probabilities leaves out a row's product with itself, which its own noise covers.
        other_rows = np.bincount(counts.outcome_edge, model.sums.rows)[counts.outcome_edge] - 1
        under_behaviour = other_rows * counts.for_outcomes(safe_divide(1.0, model.state_visits)[self.state])
        under_action = probability - counts.for_outcomes(safe_divide(1.0, visits))
        self.cross_terms = counts.matrix(probability * under_behaviour)
        self.action_terms = counts.matrix(probability * (under_action - 2 * under_behaviour))
        # The pairs that have another action to be compared with, and some figures for each of those.
        self.compared = np.flatnonzero((visits > 0) & (model.behaviour < 1) & model.known[self.state])
        self.others_share = 1 - model.behaviour[self.compared]
        self.smaller_sample = np.minimum(visits, model.state_visits[self.state] - visits)[self.compared]
        self.popularity = self._centred(np.log(np.maximum(visits, 1)))[self.compared] / self.others_share

    def estimate(self, values: Floats) -> AdvantageEstimates:
        """Each action is set against the others of its state, in units of that state's noise."""
        model, compared = self.model, self.compared
        q = model.q(values)
        squares = self._squared_td_errors(q, values)
        noise, state_noise = self._noise(q, squares)
        noise, rows = self._pooled_over_states(q, squares, noise)
        raw = self._centred(q)[compared]
        raw[abs(raw) <= ROUNDING * abs(values).max()] = 0
        # The second term is there because n rows may all miss an outcome of probability 1/n.
        raw_variance = self._sampling_variance(noise, values)[compared] + (raw / rows[compared]) ** 2
        unit = self.others_share * np.sqrt(state_noise[self.state[compared]])
        posterior = empirical_bayes(
            measured=raw / unit,
            noise=raw_variance / unit**2,
            covariate=self.popularity,
            group=self.counts.pair_action[compared],
            reliable=self.smaller_sample >= NORMAL_ROWS,
        )

        def for_all_pairs(figure: Floats) -> Floats:
            result = np.zeros(len(q))
            result[compared] = figure
            return result

        mean = posterior.mean * unit
        return AdvantageEstimates(
            mean=for_all_pairs(mean),
            variance=for_all_pairs(posterior.variance * unit**2),
            raw=for_all_pairs(raw),
            raw_variance=for_all_pairs(raw_variance),
            shrinkage=for_all_pairs(safe_divide(mean * np.sign(raw), abs(raw)).clip(0, 1)),
            noise=noise,
            rows=rows,
            log_likelihood_ratio=posterior.log_likelihood_ratio,
        )

    def default_caution(self, advantages: AdvantageEstimates, min_visits: int) -> Floats:
        """It is higher for a rare action, since those who decided may have known why to avoid it."""
        visits, samples = self.model.visits, self.smaller_sample[self.smaller_sample >= min_visits]
        commonest = visits[best_rows(self.counts.state_start, visits)][self.state]
        rarity = 1 - safe_divide(visits, commonest)
        outnumbered = safe_divide(commonest, RARITY_RATIO * advantages.rows)
        no_effect = (
            advantages.log_likelihood_ratio < NO_EFFECT_BELOW
            and len(samples)
            and np.median(samples) >= NO_EFFECT_ROWS
        )
        least = CAUTION_IF_NO_EFFECT if no_effect else LEAST_CAUTION
        return least + CAUTION_IF_RARE * rarity**2 + np.log10(np.maximum(outnumbered, 1))

    def _centred(self, by_pair: Floats) -> Floats:
        return by_pair - self.model.behaviour_mean(by_pair)[self.state]

    def _squared_td_errors(self, q: Floats, values: Floats) -> Floats:
        """Σ (r + γ V(s') - Q(s, a))² over the rows of each pair."""
        model, next_value = self.model, self.model.discount * values
        squares = model.sums.squared_reward + 2 * (self.reward_sums @ next_value)
        squares += model.visits * (model.transition @ next_value**2 - q**2)
        return np.maximum(squares, 0) * (model.visits > 1)

    def _noise(self, q: Floats, squares: Floats) -> tuple[Floats, Floats]:
        """The variance of a TD target in each pair and state. Each is pooled with the level above it."""
        visits, by_state = self.model.visits, self.counts.by_state
        freedom = np.maximum(visits - 1, 0)
        between = np.average((q - np.average(q, weights=visits)) ** 2, weights=visits)
        overall = (squares.sum() + between) / (freedom.sum() + 1) + 1e-200
        state_noise = (by_state(squares) + overall) / (by_state(freedom) + 1)
        noise = (squares + PRIOR_ROWS * state_noise[self.state]) / (freedom + PRIOR_ROWS)
        return noise * self.counts.design_effect, state_noise

    def _pooled_over_states(self, q: Floats, squares: Floats, noise: Floats) -> tuple[Floats, Floats]:
        """An action worth much the same wherever it is taken, as a replacement is, counts all its rows.

        Gives the noise of each pair, and the rows that its estimate rests on.
        """
        visits, action = self.model.visits, self.counts.pair_action
        rows = np.bincount(action, visits)
        mean = safe_divide(np.bincount(action, visits * q), rows)
        variance = safe_divide(np.bincount(action, squares + visits * (q - mean[action]) ** 2), rows - 1)
        overall = (squares + visits * (q - np.average(q, weights=visits)) ** 2).sum() / visits.sum()
        alike = ((rows >= ALIKE_ROWS) & (variance < ALIKE_VARIANCE * overall))[action] & (visits > 0)
        pooled_noise = np.where(alike, np.minimum(noise, variance[action]), noise)
        return pooled_noise, np.where(alike, rows[action], visits)

    def _sampling_variance(self, noise: Floats, values: Floats) -> Floats:
        """That of each raw advantage: from its own rows, and from the errors of the values they lead to."""
        model, counts, mean = self.model, self.counts, self.model.behaviour_mean
        of_q, between_states = safe_divide(noise, model.visits), values[counts.logged].var()
        of_mean_q = mean(model.behaviour * of_q)
        of_values = counts.with_sentinels(
            np.where(model.known, of_mean_q, between_states), between_states, 0.0
        )
        of_values[counts.logged] += model.discount**2 * np.maximum(mean(self.cross_terms @ of_values), 0)
        later = self.action_terms @ of_values + mean(self.cross_terms @ of_values)[self.state]
        now = of_q * (1 - 2 * model.behaviour) + of_mean_q[self.state]
        return now + model.discount**2 * np.maximum(later, 0)


class ShrunkDifferences(NamedTuple):
    """The posterior of each true difference."""

    mean: Floats
    variance: Floats
    log_likelihood_ratio: float  # against all differences being 0


def empirical_bayes(
    *, measured: Floats, noise: Floats, covariate: Floats, group: Indices, reliable: Flags
) -> ShrunkDifferences:
    """Adaptive shrinkage (Stephens, "False discovery rates: a new deal", 2017).

        measured ~ N(true, noise),   true ~ slope × covariate + effect of the group + Σ πₖ N(0, σₖ²)

    The weights π are fitted to the `reliable` measurements. Where most differences are noise, the narrow
    components take the weight and all are shrunk strongly; where many are real, they are hardly shrunk.
    """
    if not measured.any():
        return ShrunkDifferences(measured * 0, measured * 0, 0.0)
    unit = float(abs(measured).max())
    measured, noise = measured / unit, np.maximum(noise / unit**2, 1e-14)
    slope, slope_variance = _slope(measured, noise, covariate)
    effect, effect_variance = _group_effects(measured - slope * covariate, noise, group)
    prior_mean = slope * covariate + effect
    residual, fitted = measured - prior_mean, np.flatnonzero(reliable if reliable.any() else ~reliable)
    fitted = fitted[:: 1 + len(fitted) // MOST_FITTED]

    narrowest = float(np.quantile(noise[fitted], 0.05)) / 4
    widest = max(float((residual**2).max()), 16 * narrowest)
    variances = np.append(0, np.geomspace(narrowest, widest, COMPONENTS))[:, None]
    likelihood = _likelihood(residual[fitted], noise[fitted], variances)
    weights = _mixture_weights(likelihood)
    under_null = -0.5 * (np.log(noise[fitted]) + measured[fitted] ** 2 / noise[fitted])
    log_likelihood_ratio = float((np.log(np.einsum("w,wi", weights, likelihood)) - under_null).sum())

    responsibility = weights[:, None].astype(np.float32) * _likelihood(residual, noise, variances)
    responsibility /= responsibility.sum(axis=0)
    by_component = variances.astype(np.float32) / (variances + noise).astype(np.float32)
    shrinkage = (responsibility * by_component).sum(axis=0)
    shrinkage_variance = np.maximum((responsibility * by_component**2).sum(axis=0) - shrinkage**2, 0)
    variance = (
        shrinkage * noise
        + shrinkage_variance * residual**2
        + (slope_variance * covariate**2 + effect_variance) * (1 - shrinkage) ** 2
    )
    mean = prior_mean + shrinkage * residual
    return ShrunkDifferences(mean * unit, variance * unit**2, log_likelihood_ratio)


def _slope(measured: Floats, noise: Floats, covariate: Floats) -> tuple[float, float]:
    """The weighted regression on the covariate, if its slope is clearly positive, and that one's variance."""
    weighted = covariate / (noise + np.median(noise))
    if (information := float((weighted * covariate).sum())) <= 0:
        return 0.0, 0.0
    slope = float((weighted * measured).sum()) / information
    squares = np.maximum((measured - slope * covariate) ** 2, noise)
    # Doubled, because the differences within a state mirror one another.
    variance = 2 * float((weighted**2 * squares).sum()) / information**2
    return (slope - 2 * variance / slope, variance) if slope > (2 * variance) ** 0.5 else (0.0, 0.0)


def _group_effects(measured: Floats, noise: Floats, group: Indices) -> tuple[Floats, Floats]:
    """The mean of each difference's group, shrunk as by James and Stein (1961), and its variance."""
    weight = 1 / (noise + np.median(noise))
    total = np.bincount(group, weight).clip(1e-300)
    mean = np.bincount(group, weight * measured) / total
    squares = np.maximum((measured - mean[group]) ** 2, noise)
    variance = np.bincount(group, (weight / total[group]) ** 2 * squares).clip(1e-300)
    if not (large := np.bincount(group) >= FEWEST_IN_GROUP).any():
        return measured * 0, measured * 0
    # The variance between the groups is what they show beyond twice their noise.
    precision = large / (variance + np.median(variance[large]))
    between = max(float(np.average(mean**2 - 2 * variance, weights=precision)), 0)
    shrinkage = large * between / (between + variance)
    return (shrinkage * mean)[group], (shrinkage * variance)[group]


def _likelihood(residual: Floats, noise: Floats, variances: Floats) -> Floats:
    """Components by residuals, in float32 for speed. The floor keeps clear of slow, subnormal numbers."""
    precision = 1 / (variances.astype(np.float32) + noise.astype(np.float32))
    return np.sqrt(precision) * np.exp(np.maximum((-0.5 * residual**2).astype(np.float32) * precision, -60))


def _mixture_weights(likelihood: Floats) -> Floats:
    """By expectation-maximisation, with a Dirichlet prior."""
    prior = np.append(NULL_PSEUDO_COUNT, np.full(COMPONENTS, OTHER_PSEUDO_COUNT / COMPONENTS))
    weights = prior / prior.sum()
    for _ in range(EM_ITERATIONS):
        # A matrix product here would start BLAS threads, which einsum does not.
        counts = weights * np.einsum("wi,i", likelihood, 1 / np.einsum("w,wi", weights, likelihood)) + prior
        weights = counts / counts.sum()
    return weights
