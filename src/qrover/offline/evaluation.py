"""Off-policy evaluation (OPE): what a given policy would have earned, by four estimators.

The direct method ("model") and the doubly robust estimate come from a table, or from fitted Q-evaluation with
trees or a network. Plain and weighted importance sampling use that model only for what follows a cut-off.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from qrover.core.arrays import Array, Floats, Indices
from qrover.core.concurrency import one_blas_thread
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.core.labels import short_repr
from qrover.core.progress import Callback, progress_reporter, step_counter
from qrover.logs.log import Log, as_measured
from qrover.mdp.empirical import safe_divide
from qrover.offline.checks import (
    checked_discount,
    modelled_discount,
    rare_events_note,
    suitable_learners,
    truncated_fraction,
)
from qrover.offline.cross_fitting import Tick, clustered_estimate, grouped_folds, map_folds
from qrover.offline.empirical import EvaluatedTable, LogCounts
from qrover.offline.intervals import (
    MOST_UNCOVERED,
    ClusteredEstimate,
    Range,
    clipped,
    effective_sample_size,
    pseudo_row_effect,
    residual_range,
    signed_estimate,
    value_range,
)
from qrover.offline.settings import CAVEAT, OffPolicySettings
from qrover.offline.table_doubly_robust import FoldTerms, TableDoublyRobust, TailLosses
from qrover.policies.adapter import action_chances, as_policy
from qrover.policies.fitted import BinnedPolicy, FittedPolicy
from qrover.policies.measured import MeasuredPolicy
from qrover.policies.spaces import Values
from qrover.policies.table import TablePolicy

TABLE_FOLDS, NETWORK_FOLDS = 5, 2
SUPPORT = 0.01  # of the likeliest action's probability: a rarer action is not covered in a measured state
TOO_THIN = 0.02  # the fraction of decisions that a table may leave uncovered, where trees could stand in
NOTABLY_UNCOVERED = 0.01  # of the decisions, from which a printed score says so
MOST_UNREACHED = 0.25  # of the episodes, beyond which importance sampling cannot
FEWEST_EFFECTIVE = 20  # episodes, for the weights of a step to tell what the policy earns from there on
LARGEST_LOG_WEIGHT = 100.0


@dataclass(frozen=True)
class LogScore(Estimate):
    """A policy's value by one `method`, from the states where the log's episodes start. `estimates` has all.

    The policy would spend the share `uncovered` of its decisions on actions that the log does not show in
    their state. Past practice stands in for those, and the intervals are widened to allow for anything else.
    """

    method: str = ""
    estimates: dict[str, Estimate] = field(default_factory=dict)
    effective_sample_size: float = 0.0  # episodes, for importance sampling
    effective_rows: float = 0.0  # for the other methods
    uncovered: float = 0.0
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.uncovered < NOTABLY_UNCOVERED:
            return super().__str__()
        share = f"{self.uncovered:.0%} of the policy's decisions"
        if self.high - self.low == math.inf:
            return f"unknown: the log does not cover {share}"
        return f"{super().__str__()}, with past practice in place of {share}"


class _ModelEstimates(NamedTuple):
    """What a table, trees or a network make of a policy. All is maximised."""

    direct: ClusteredEstimate
    doubly_robust: ClusteredEstimate
    weight: Floats  # for each row: its marginal importance weight
    ratio: Floats  # for each row: its importance ratio
    next_value: Floats  # for each row: γ V(s'), or its expectation where s' is censored
    decisions: float  # in an episode, discounted
    uncovered: float  # how many of those the log does not support
    notes: list[str]


def evaluate_on_log(
    policy: object, log: Log, *, callback: Callback | None = None, progress: bool = False, **keywords: object
) -> LogScore:
    """`policy` has any form that `evaluate` takes, and the keywords are those of `OffPolicySettings`."""
    settings = OffPolicySettings.of(keywords, "evaluate on a log")
    discount = checked_discount(log, settings.discount)
    model_discount, discount_notes = modelled_discount(log, discount)
    with progress_reporter(callback, progress) as notify, one_blas_thread():
        model = _model_estimates(policy, log, model_discount, settings, step_counter(notify, "evaluating"))
    sampling = importance_sampling(log, model.ratio, model.next_value[log.last_rows], discount)
    bias = _sampling_bias(log, discount, model, sampling.unreached, settings.confidence)
    by_method = {
        "doubly_robust": model.doubly_robust,
        "model": model.direct,
        "importance": sampling.plain.with_bias(*bias),
        "weighted_importance": sampling.weighted.with_bias(*bias),
    }
    observed, bounds = _observed_returns(log, discount, model), value_range(log, discount)
    estimates = {}
    for name, estimate in by_method.items():
        interval = _widened(estimate.interval(settings.confidence), model.uncovered, observed, bounds)
        estimates[name] = signed_estimate(interval, log.cost)

    notes = [*log.notes, *discount_notes, *model.notes]
    origin = policy.origin if isinstance(policy, FittedPolicy) else None
    if origin and origin["log"] == log.fingerprint:  # the rows that chose a policy overrate it
        if (origin["discount"], origin["value"]["confidence"]) == (discount, settings.confidence):
            estimates["doubly_robust"] = Estimate.from_dict(origin["value"])
            notes.append(
                "The policy was fitted to this log. The doubly robust figure is from rows held out; the "
                "others are biased in its favour."
            )
        else:
            notes.append(
                "The policy was fitted to this log, so these figures are biased in its favour. "
                "Use those of fit."
            )
    if estimates[settings.method].high == math.inf:
        other = " Try method='doubly_robust'." * (estimates["doubly_robust"].high < math.inf)
        notes.append(
            f"This log cannot value the policy by {settings.method}: too few of its rows follow it.{other}"
        )
    effective_rows = effective_sample_size(model.weight)
    return LogScore(
        **estimates[settings.method].as_dict(),
        method=settings.method,
        estimates=estimates,
        effective_sample_size=sampling.effective_episodes,
        effective_rows=effective_rows,
        uncovered=model.uncovered / model.decisions,
        notes=(*notes, rare_events_note(log, effective_rows), CAVEAT),
    )


def _sampling_bias(
    log: Log, discount: float, model: _ModelEstimates, unreached: float, confidence: float
) -> Range:
    """What importance sampling may miss, beyond a cut-off and where too few episodes follow the policy."""
    if unreached > MOST_UNREACHED:
        return Range(-math.inf, math.inf)
    # What follows a cut-off is valued by the model, and is as uncertain as that.
    direct, truncated = model.direct.interval(confidence), truncated_fraction(log, discount)
    margin = truncated and truncated * (direct.high - direct.low) / 2
    # The rest of an unreached episode may be worth as much or as little as any state is.
    values = Range.of(model.next_value, log.reward * log.terminated)
    return Range(unreached * values.low - margin, unreached * values.high + margin)


def _observed_returns(log: Log, discount: float, model: _ModelEstimates) -> Range:
    """The least and the most that a decision was seen to lead to."""
    complete = log.reward_returns(discount)[log.terminated[log.last_rows]]
    returns = np.concatenate([log.reward + model.next_value, complete])
    return Range(float(returns.min()), float(returns.max()))


def _widened(estimate: Estimate, uncovered: float, observed: Range, bounds: Range) -> Estimate:
    """Each uncovered decision may lead to any observed return. An interval that rules nothing out is none."""
    low, high = Range(estimate.low, estimate.high).plus(observed.around(estimate.mean, uncovered))
    if uncovered >= MOST_UNCOVERED or low <= bounds.low < bounds.high <= high:
        low, high = -math.inf, math.inf
    return clipped(replace(estimate, low=low, high=high), bounds)


def _model_estimates(
    policy: object, log: Log, discount: float, settings: OffPolicySettings, tick: Tick
) -> _ModelEstimates:
    """A policy for bins is evaluated on the measurements, where its overlap with the log shows."""
    if isinstance(policy, BinnedPolicy) or (log.binning and isinstance(policy, MeasuredPolicy)):
        log = as_measured(log)
    target, learners = target_probabilities(policy, log), suitable_learners(log, discount, settings)
    if log.binning:
        target = target[log.binning.point_state]
    elif "table" in learners:
        by_table = _by_table(log, target, discount, settings.seed, tick)
        if learners == ["table"] or by_table.uncovered < TOO_THIN * by_table.decisions:
            return by_table
    return _by_fitted_q(log, target, discount, settings, tick, by_network=learners == ["network"])


def _by_table(
    log: Log, by_state: sparse.csr_array, discount: float, seed: int, tick: Tick
) -> _ModelEstimates:
    """The direct method takes the counts as they are. The doubly robust one weights them by propensities."""
    folds, counts = grouped_folds(log, TABLE_FOLDS, seed), LogCounts(log, reweighted=True)
    target, model = by_state[counts.pair_state, counts.pair_action], counts.model(discount)
    estimator = TableDoublyRobust(model, folds)
    estimator.refuse_confounders()
    doubly_robust, evaluated, occupancy = _table_value(estimator, target, tick)
    direct = doubly_robust
    if counts.row_weight is not None:
        direct, _, _ = _table_value(TableDoublyRobust(LogCounts(log).model(discount), folds), target, tick)

    outcome, supported = counts.row_outcome, model.within_support(target)
    pair, next_state = counts.outcome_pair[outcome], counts.next_state[outcome]
    weight = estimator.weights(evaluated.policy, occupancy)[pair] * counts.censoring_weight[outcome]
    continuing = model.transition @ (np.arange(counts.size) != counts.terminal)  # as a censored row did
    imputed = safe_divide(evaluated.q - model.reward, continuing)[pair]
    uncovered = np.where(model.known, (1 - counts.by_state(target * counts.overlap)).round(9), 0)
    improper = discount == 1 and not np.allclose(evaluated.policy, supported)
    note = "As far as the log shows, the policy may never end; the figures suppose that it does."
    return _ModelEstimates(
        direct=direct,
        doubly_robust=doubly_robust,
        weight=weight if counts.row_weight is None else weight * counts.row_weight,
        ratio=supported[pair] / (model.behaviour[pair] if log.propensity is None else log.propensity),
        next_value=np.where(next_state == counts.censored, imputed, discount * evaluated.values[next_state]),
        decisions=float(occupancy[counts.logged].sum()),
        uncovered=float((occupancy[counts.logged] * uncovered).sum()),
        notes=[note] if improper else [],
    )


def _table_value(
    estimator: TableDoublyRobust, target: Floats, tick: Tick
) -> tuple[ClusteredEstimate, EvaluatedTable, Floats]:
    """The value in the model of all rows, whose TD errors add up to 0, with the error that the folds show.

    Also gives the policy as that model evaluates it, and its occupancy.
    """
    evaluated = estimator.model.evaluate(target)
    occupancy = estimator.model.occupancy(evaluated.policy, estimator.start)
    weight = estimator.weights(evaluated.policy, occupancy)

    def terms(fold: int) -> FoldTerms:
        held, training = estimator.split(fold)
        in_training = training.evaluate(target)
        return estimator.terms(held, in_training.values, in_training.q, weight)

    residuals = TailLosses(estimator.model, evaluated.values).residuals
    estimate = estimator.estimate(estimator.map_folds(terms, tick), residuals)
    return replace(estimate, mean=float(estimator.start @ evaluated.values)), evaluated, occupancy


def _by_fitted_q(
    log: Log,
    target: sparse.csr_array,
    discount: float,
    settings: OffPolicySettings,
    tick: Tick,
    *,
    by_network: bool,
) -> _ModelEstimates:
    """LightGBM and JAX are slow to load, so they are imported only for the logs that need them."""
    from qrover.offline.doubly_robust import DoublyRobust, OutOfFold
    from qrover.offline.fitted_q import FittedQ
    from qrover.offline.measured import MeasuredLog

    folds = NETWORK_FOLDS if by_network else None
    data = MeasuredLog(log, discount, folds=folds, seed=settings.seed, support=SUPPORT)
    supported = target.astype(np.float32).toarray() * data.supported
    uncovered = (1 - supported.sum(axis=1)).round(5).clip(0)
    policy = supported + uncovered[:, None] * data.behaviour.probabilities
    under_behaviour, under_policy = OutOfFold(data), OutOfFold(data)

    def run(fold: int) -> None:
        model = FittedQ(data, fold)
        under_behaviour.fill(fold, model.behaviour_values)
        if not by_network:
            under_policy.fill(fold, *model.fitted_q_evaluation(policy), policy)

    map_folds(run, data.folds.count, tick)
    under_behaviour.refuse_confounders()
    if by_network:
        from qrover.offline.network_learner import network_q_evaluation

        under_policy = network_q_evaluation(data, policy, settings, tick)
    weighted = DoublyRobust(under_policy).value(DoublyRobust(under_behaviour))
    # The direct method's interval reaches as far as the doubly robust correction would move it.
    correction = weighted.estimate.mean - float(under_policy.start_value.mean())
    direct = replace(weighted.estimate, mean=weighted.estimate.mean - correction)
    occupancy = np.maximum(weighted.state_weight, 0)
    return _ModelEstimates(
        direct=direct.with_bias(min(correction, 0), max(correction, 0)),
        doubly_robust=weighted.estimate,
        weight=weighted.weight,
        ratio=under_policy.ratio,
        next_value=under_policy.next_value,
        decisions=float(occupancy.sum()) or 1.0,
        uncovered=float(occupancy @ uncovered[data.log.state]),
        notes=[],
    )


class ImportanceEstimates(NamedTuple):
    plain: ClusteredEstimate
    weighted: ClusteredEstimate
    effective_episodes: float
    unreached: float  # the discounted probability that the policy goes on after too few episodes follow it


def importance_sampling(log: Log, ratio: Floats, bootstrap: Floats, discount: float) -> ImportanceEstimates:
    """Per-decision importance sampling (Precup, Sutton and Singh, 2000).

        value = mean over episodes of Σ γᵗ Wₜ rₜ,   Wₜ = ρ₀ ρ₁ … ρₜ

    The weighted form divides each step's weights by their mean. `ratio` is ρ for each row, and `bootstrap` is
    γ V(s') after each episode's last row.
    """
    step, first, last = log.step, log.episode_start[:-1], log.last_rows
    weight, discounts = _cumulative_ratios(log, ratio), discount ** np.arange(step.max() + 1.0)
    reward = log.reward.copy()
    reward[last] += bootstrap
    plain = clustered_estimate(log.unit, np.add.reduceat(weight * discounts[step] * reward, first))
    plain_row = pseudo_row_effect(weight * discounts[step] / len(first), residual_range(log, reward))

    # An episode that is over keeps its last weight in the totals of all later steps.
    ended = np.bincount(step[last] + 1, weight[last], len(discounts) + 1).cumsum()[:-1]
    ongoing = np.bincount(step, weight)
    totals = ongoing + ended
    mean_reward, scale = (
        safe_divide(np.bincount(step, weight * reward), totals),
        safe_divide(discounts, totals),
    )
    from_step_on = np.append((scale * mean_reward)[::-1].cumsum()[::-1], 0)
    terms = np.add.reduceat(weight * scale[step] * (reward - mean_reward[step]), first)
    terms -= weight[last] * from_step_on[step[last] + 1]
    influence: Array = np.bincount(log.unit, terms)
    weighted = ClusteredEstimate(
        mean=float((discounts * mean_reward).sum()),
        influence=influence,
        pseudo_row=pseudo_row_effect(weight * scale[step], residual_range(log, reward - reward.mean())),
    )

    # The weights say nothing of the policy from the first step at which too few episodes carry them.
    effective = safe_divide(ongoing**2, np.bincount(step, weight**2))
    too_few = np.flatnonzero(effective < np.minimum(FEWEST_EFFECTIVE, np.bincount(step) / 2))
    continuing = weight * (np.append(step[1:], 0) > 0)
    reaches_step = np.append(1, safe_divide(np.bincount(step, continuing), totals))
    return ImportanceEstimates(
        plain=replace(plain, pseudo_row=plain_row),
        weighted=weighted,
        effective_episodes=effective_sample_size(weight[last]),
        unreached=float(discounts[too_few[0]] * reaches_step[too_few[0]]) if len(too_few) else 0.0,
    )


def _cumulative_ratios(log: Log, ratio: Floats) -> Floats:
    """Wₜ for each row. It is summed as logarithms, which cannot overflow."""

    def within_episode(terms: Floats) -> Floats:
        running = terms.cumsum()
        return running - log.for_rows((running - terms)[log.episode_start[:-1]])

    log_weight = within_episode(np.log(np.where(ratio > 0, ratio, 1.0)))
    departed = within_episode((ratio == 0) * 1.0) > 0
    return np.where(departed, 0.0, np.exp(np.minimum(log_weight, LARGEST_LOG_WEIGHT)))


def target_probabilities(given: object, log: Log) -> sparse.csr_array:
    """A row for each state and a column for each of the log's actions. Other actions are left out."""
    if log.features and isinstance(given, Mapping):
        raise InputError(f"the states of {log.name} are measurements, so the policy cannot be a mapping.")
    policy = as_policy(given) if log.features else as_policy(given, log.states, log.actions)
    asked = np.arange(len(log.states)) if log.features else np.flatnonzero(np.bincount(log.state))
    if isinstance(policy, MeasuredPolicy):
        state, action, chance = _from_measured(policy, log, asked)
    elif isinstance(policy, TablePolicy) and not log.features:
        state, action, chance = policy.choices()
        state, action = (
            log.states.find_all(policy.states)[state],
            log.actions.find_all(policy.actions)[action],
        )
    else:
        rows, labels, chance = action_chances(policy, _states(log, asked), log.actions)
        state, action = asked[rows], log.actions.find_all(labels)
    if not (known := (state >= 0) & (action >= 0) & (chance > 0)).any():
        raise InputError(
            f"the policy takes none of the actions of {log.name}, {log.actions!r}, in any of its states, "
            f"such as {short_repr(_states(log, log.state[:1])[0])}."
        )
    return sparse.csr_array(
        (chance[known], (state[known], action[known])), (len(log.states), len(log.actions))
    )


def _from_measured(policy: MeasuredPolicy, log: Log, asked: Indices) -> tuple[Indices, Indices, Floats]:
    """The log's columns are matched by name, if it has the policy's own."""
    states, names = _states(log, asked), log.features.names if log.features else log.states.columns
    if names != policy.features.names and set(names) == set(policy.features.names):
        order = [names.index(name) for name in policy.features.names]
        states = [tuple(state[column] for column in order) for state in states]
    chances = policy.chances(states)
    state, action = np.nonzero(chances)
    return asked[state], log.actions.find_all(policy.actions)[action], chances[state, action]


def _states(log: Log, asked: Indices) -> Values:
    if log.observations is not None:
        return [log.observations[point] for point in asked.tolist()]
    return log.features.states(log.points[asked]) if log.features else log.states.take(asked)
