"""From a log to a better policy: run the learners that suit it, select a candidate, and bound its value."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qrover.core.concurrency import one_blas_thread
from qrover.core.estimate import Estimate
from qrover.core.labels import Label
from qrover.distillation.settings import USUAL_LEAVES
from qrover.logs.log import Log
from qrover.offline.action_bands import choose_bands, in_bands, out_of_bands
from qrover.offline.checks import checked_discount, modelled_discount, rare_events_note, suitable_learners
from qrover.offline.cross_fitting import (
    Candidate,
    CandidateSet,
    ExplainedPolicy,
    Tick,
    grouped_folds,
)
from qrover.offline.intervals import (
    ClusteredEstimate,
    Range,
    clipped,
    pseudo_row_effect,
    residual_range,
    signed_estimate,
    value_range,
)
from qrover.offline.rules import LogRules, RuleEvidence, fit_rules
from qrover.offline.settings import FitSettings, LearnerName
from qrover.offline.summary import FittedRule, is_short_table
from qrover.offline.table_learner import EmpiricalMDPLearner
from qrover.policies.measured import ActionGroups, FitOrigin

TABLE_FOLDS, FOLDS_IF_LARGE = 10, 5
MANY_ROWS, MANY_STATES = 1_000_000, 10_000
METHOD_OF = {
    "caution": "cautious",
    "min_visits": "cautious",
    "learner": "cautious",
    "max_leaves": "cautious",
    "learning_rate": "q_learning",
    "passes": "q_learning",
}


@dataclass(frozen=True, kw_only=True)
class FitOutcome:
    """`baseline` and `value` are costs if the log's are. A positive `gain` is always good."""

    explained: ExplainedPolicy
    baseline: Estimate  # the value of the behaviour policy
    value: Estimate
    gain: Estimate
    departs: bool  # whether the policy is other than the clone of the behaviour policy
    single_action: tuple[Label, Estimate] | None  # the best constant policy, and its gain
    rule: FittedRule | None
    discount: float
    notes: tuple[str, ...]


def fit_policy(log: Log, settings: FitSettings, tick: Tick, summarise: bool = False) -> FitOutcome:
    """`tick` is called after each fold or round of updates. `summarise` adds a rule, if that helps."""
    discount, cautious = checked_discount(log, settings.discount), settings.method == "cautious"
    learners = _learners(log, discount, settings)
    settings.refuse_idle(_unused_settings(log, settings, learners))
    bands = choose_bands(log) if cautious and learners != ["network"] else None
    model_discount, discount_notes = modelled_discount(log, discount) if cautious else (discount, [])
    banded = in_bands(log, bands) if bands else log
    with one_blas_thread():
        candidates, evidence = _candidates(log, banded, bands, model_discount, learners, settings, tick)
        # A textbook method is shown as it is, whatever the held-out rows say.
        selected = candidates.select() if cautious else next(iter(candidates.learned), candidates.clone)
        explained = out_of_bands(selected.build(), log, bands) if bands else selected.build()
        departs, rules = selected is not candidates.clone, None
        if settings.max_leaves or (
            summarise and cautious and departs and not is_short_table(explained.by_state)
        ):
            leaves = settings.max_leaves or USUAL_LEAVES
            rules = fit_rules(evidence(), leaves, candidates.baseline.mean, departs, settings.seed, tick)
        if rules and settings.max_leaves:
            selected = replace(candidates, learned=[rules.candidate], constant=None).select()
            clone = selected is candidates.clone
            explained = out_of_bands(selected.build(), log, bands) if bands and clone else selected.build()

    baseline = _monte_carlo_value(log, discount, settings.seed) or candidates.baseline
    bounds, confidence = value_range(log, discount), settings.confidence
    baseline_interval = clipped(baseline.interval(confidence), bounds)
    value = signed_estimate(clipped(baseline.plus(selected.gain).interval(confidence), bounds), log.cost)
    explained.policy.origin = FitOrigin(log=log.fingerprint, discount=discount, value=value.as_dict())

    def interval(gain: ClusteredEstimate) -> Estimate:
        return _possible_gain(gain.interval(confidence), baseline_interval, bounds)

    single_action = None
    if candidates.constant:
        gain = interval(candidates.constant.gain)
        single_action = (banded.actions[candidates.constant_action], gain) if gain.high < math.inf else None
    return FitOutcome(
        explained=explained,
        baseline=signed_estimate(baseline_interval, log.cost),
        value=value,
        gain=interval(selected.gain),
        departs=selected is not candidates.clone,
        single_action=single_action,
        rule=rules and FittedRule(rules.policy, {x: interval(y) for x, y in rules.by_leaves.items()}),
        discount=discount,
        notes=(
            *log.notes,
            *discount_notes,
            *candidates.notes,
            *_notes(log, bands, candidates, selected),
            *(_rule_notes(rules, selected) if rules and settings.max_leaves else ()),
            rare_events_note(log, explained.effective_rows),
        ),
    )


def _learners(log: Log, discount: float, settings: FitSettings) -> list[LearnerName]:
    """A setting that only a table has asks for one."""
    counts_visits = "min_visits" in settings.changed() and not (log.features or settings.learner)
    if counts_visits or settings.method != "cautious":
        return ["table"]
    return suitable_learners(log, discount, settings)


def _unused_settings(log: Log, settings: FitSettings, learners: list[LearnerName]) -> dict[str, str]:
    """The settings that would do nothing, each with the reason."""
    idle = {
        name: f"is a setting of method={method!r}, not of {settings.method!r}."
        for name, method in METHOD_OF.items()
        if method != settings.method
    }
    binned = log.binning is not None
    unused = {
        "min_visits": "table" not in learners,
        "updates": "network" not in learners or binned,
        "support": learners == ["table"] and not binned,
        "learner": learners != ["table"] and binned,
    }
    reason = f"has no use with {'bins' if binned else f'learner={learners[-1]!r}'}."
    return idle | {name: reason for name, is_unused in unused.items() if is_unused and name not in idle}


def _candidates(
    log: Log,
    banded: Log,
    bands: ActionGroups | None,
    discount: float,
    learners: list[LearnerName],
    settings: FitSettings,
    tick: Tick,
) -> tuple[CandidateSet, Callable[[], RuleEvidence]]:
    """What the learners put forward, in their order, and what a rule would be grown from.

    They learn from the `banded` form of the log.
    """
    by_table = None
    if "table" in learners and not log.binning:
        large = len(log) >= MANY_ROWS or len(log.states) >= MANY_STATES
        folds = grouped_folds(
            log, settings.folds or (FOLDS_IF_LARGE if large else TABLE_FOLDS), settings.seed
        )
        table = EmpiricalMDPLearner(banded, discount, folds, settings)
        table.estimator.refuse_confounders()
        by_table = table.candidates(tick)
        if learners == ["table"]:
            return by_table, table.rule_evidence

    # LightGBM and JAX are slow to load, so they are imported only for the logs that need them.
    from qrover.offline.binned_learner import BinnedLearner
    from qrover.offline.fitted_q import TreeLearner
    from qrover.offline.measured import MeasuredLog

    data = MeasuredLog(
        banded, discount, folds=settings.folds, seed=settings.seed, support=settings.support, groups=bands
    )
    learner = (
        BinnedLearner(banded, data, settings) if log.binning else TreeLearner(data, log.actions, settings)
    )
    candidates = learner.candidates(tick)
    learner.under_behaviour.refuse_confounders()

    def evidence() -> RuleEvidence:
        if isinstance(learner, TreeLearner):
            return learner.rule_evidence()
        (trees := TreeLearner(data, log.actions, settings)).candidates(tick)  # a rule finds its own bins
        return trees.rule_evidence()

    if by_table:
        best = candidates if candidates.constant else by_table
        learned = by_table.learned + candidates.learned
        return replace(
            by_table, learned=learned, constant=best.constant, constant_action=best.constant_action
        ), evidence
    if isinstance(learner, TreeLearner) and "network" in learners and not bands:
        by_trees = candidates.learned if "trees" in learners else []
        if learner.smooth_control or not by_trees:
            from qrover.offline.network_learner import network_candidate

            return replace(candidates, learned=[network_candidate(learner, tick), *by_trees]), evidence
    return candidates, evidence


def _monte_carlo_value(log: Log, discount: float, seed: int) -> ClusteredEstimate | None:
    """The mean return, if all episodes are whole. It is right even if the states leave something out."""
    if log.cut_off or discount == 1 or not (folds := grouped_folds(log, 1, seed)).whole_episodes:
        return None
    returns = log.reward_returns(discount)
    pseudo_row = pseudo_row_effect(
        np.full(1, 1 / len(returns)), residual_range(log, returns - returns.mean())
    )
    return replace(folds.estimate(returns), pseudo_row=pseudo_row)


def _possible_gain(gain: Estimate, baseline: Estimate, bounds: Range) -> Estimate:
    """The gain, clipped so that it takes the baseline to no value outside the bounds."""
    least, most = bounds
    gain = clipped(gain, Range(least - min(baseline.high, most), most - max(baseline.low, least)))
    mean = float(np.clip(gain.mean, least - baseline.mean, most - baseline.mean))
    return replace(gain, mean=mean, low=min(gain.low, mean), high=max(gain.high, mean))


def _notes(log: Log, bands: ActionGroups | None, candidates: CandidateSet, selected: Candidate) -> list[str]:
    notes = []
    if bands:
        notes.append(
            f"The {len(log.actions):,} actions were compared in {len(bands)} bands of neighbours. An action "
            "stands for its band, and policy.probabilities spreads over the band."
        )
    if selected is candidates.constant:
        notes.append("Nothing that was learned beat the best single action, so that is the policy.")
    if selected is candidates.clone and selected.gain.mean:
        notes.append(
            "Past practice cannot be copied exactly from the state, and the gain is that of the nearest "
            "copy. To keep past practice is to go on deciding as before."
        )
    return notes


def _rule_notes(rules: LogRules, selected: Candidate) -> list[str]:
    if selected is not rules.candidate:
        return ["The held-out rows do not favour the best rule over past practice, so the policy is no rule."]
    return [
        f"In {100 * rules.uncovered:.2g}% of its decisions the rule takes an action that the log "
        "hardly shows "
        "there. The interval allows for any outcome that the log has."
    ] * (rules.uncovered > 0.0005)
