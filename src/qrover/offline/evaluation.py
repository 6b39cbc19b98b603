"""`evaluate` on a log: off-policy evaluation, or what a given policy would have earned."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from qrover.core.arrays import Floats
from qrover.core.estimate import Estimate
from qrover.core.progress import Callback, Progress, progress_reporter
from qrover.logs.binning import as_measured
from qrover.logs.choices import choices
from qrover.logs.log import Log
from qrover.offline import learners
from qrover.offline.checks import discount_for, modelled_discount, unrecorded, unseen_events
from qrover.offline.confounding import check_measured, check_table
from qrover.offline.crossfit import CrossFit, Terms
from qrover.offline.empirical import Counts, EmpiricalModel, divided
from qrover.offline.folds import grouped_folds
from qrover.offline.importance import effective_size, importance_sampling
from qrover.offline.intervals import Influence, Range
from qrover.offline.ranges import signed, value_range, within
from qrover.offline.settings import CAVEAT, OffPolicySettings
from qrover.offline.tails import TailLosses
from qrover.policies.binned import BinnedPolicy
from qrover.policies.boosted import ActionGroups, MeasuredPolicy

TABLE_FOLDS, NETWORK_FOLDS = 5, 2
UNSUPPORTED = 0.01  # of the likeliest action's chance: a rarer action is not covered in a measured state
TOO_THIN = 0.02  # the share of decisions that a table may leave uncovered, where trees could stand in
MOST_MISSING = 0.5  # uncovered decisions an episode, beyond which the log cannot value a policy
MOST_UNREACHED = 0.25  # of the episodes, beyond which importance sampling cannot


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


class Modelled(NamedTuple):
    """What a table, trees or a network make of a policy. All is maximised."""

    model: Influence
    doubly_robust: Influence
    weight: Floats  # for each row
    ratio: Floats
    ahead: Floats  # for each row: its Q-value less its reward, or the discounted value of where it led
    missing: float  # how many uncovered decisions an episode holds, discounted
    decisions: float
    notes: list[str]


def evaluate_on_log(
    policy: Any, log: Log, *, callback: Callback | None = None, progress: bool = False, **settings: Any
) -> LogScore:
    chosen = OffPolicySettings.of(settings, "evaluate on a log")
    discount, steps = discount_for(log, chosen.discount), itertools.count(1)
    modelled, notes = modelled_discount(log, discount)
    with progress_reporter(callback, progress) as notify, learners.one_blas_thread():
        found = _modelled(
            policy, log, modelled, chosen, lambda *_: notify(Progress("evaluating", next(steps)))
        )
    last = log.episode_start[1:] - 1
    sampled = importance_sampling(log, found.ratio, found.ahead[last], discount)
    # What follows a cut-off is valued by the model, and is as unsure as that.
    model = found.model.estimate(chosen.confidence)
    margin = (share := unrecorded(log, discount)) and share * (model.high - model.low) / 2
    # Where too few episodes follow the policy, the rest may be worth as much or as little as any state is.
    beyond = Range(*(sampled.unreached * np.array(Range.of(found.ahead, log.reward * log.terminated))))
    if sampled.unreached > MOST_UNREACHED:
        beyond = Range(-math.inf, math.inf)
    influences = {"doubly_robust": found.doubly_robust, "model": found.model}
    for name, each in (("importance", sampled.plain), ("weighted_importance", sampled.weighted)):
        influences[name] = each.with_bias(beyond.low - margin, beyond.high + margin)
    reach, allowed = _reach(log, discount, found), value_range(log, discount)
    estimates = {
        name: signed(log, _widened(each.estimate(chosen.confidence), found.missing, reach, allowed))
        for name, each in influences.items()
    }
    notes = [*log.notes, *notes, *found.notes, *_held_out_instead(policy, log, discount, chosen, estimates)]
    if estimates[chosen.method].high == math.inf:
        other = " Try method='doubly_robust'." * (estimates["doubly_robust"].high < math.inf)
        notes.append(
            f"This log cannot value the policy by {chosen.method}: too few of its rows follow it.{other}"
        )
    return LogScore(
        **estimates[chosen.method].as_dict(),
        method=chosen.method,
        estimates=estimates,
        effective_sample_size=sampled.effective_episodes,
        effective_rows=effective_size(found.weight),
        uncovered=found.missing / found.decisions,
        notes=(*notes, unseen_events(log, effective_size(found.weight)), CAVEAT),
    )


def _modelled(
    policy: Any, log: Log, discount: float, settings: OffPolicySettings, tick: Callable[..., object]
) -> Modelled:
    """A policy for bins is valued on the measurements, where its overlap with the log shows."""
    if isinstance(policy, BinnedPolicy) or (log.binning and isinstance(policy, MeasuredPolicy)):
        log = as_measured(log)
    chances, names = choices(policy, log), learners.suited(log, discount, settings)
    if log.binning:
        chances = chances[log.binning.cell]
    elif "table" in names:
        found = _by_table(log, chances, discount, settings, tick)
        if names == ["table"] or found.missing < TOO_THIN * found.decisions:
            return found
    return _by_function(log, chances, discount, names == ["network"], settings, tick)


def _reach(log: Log, discount: float, found: Modelled) -> Range:
    """The least and the most that a decision was seen to lead to."""
    whole = log.signed(log.returns(discount))[log.terminated[log.episode_start[1:] - 1]]
    seen = np.concatenate([log.reward + found.ahead, whole])
    return Range(float(seen.min()), float(seen.max()))


def _widened(estimate: Estimate, missing: float, reach: Range, allowed: Range) -> Estimate:
    """For the decisions that are `missing`. An interval that rules no value out is none."""
    low = estimate.low - missing * max(estimate.mean - reach.low, 0)
    high = estimate.high + missing * max(reach.high - estimate.mean, 0)
    if missing >= MOST_MISSING or low <= allowed.low < allowed.high <= high:
        low, high = -math.inf, math.inf
    return within(replace(estimate, low=low, high=high), allowed)


def _held_out_instead(
    policy: Any, log: Log, discount: float, settings: OffPolicySettings, estimates: dict[str, Estimate]
) -> list[str]:
    """Rows flatter a policy that they chose."""
    origin = getattr(getattr(policy, "table", policy), "origin", None)
    if not origin or origin["log"] != log.fingerprint:
        return []
    if (origin["discount"], origin["value"]["confidence"]) != (discount, settings.confidence):
        return ["The policy was fitted to this log, so these figures flatter it. Use those of fit."]
    estimates["doubly_robust"] = Estimate.from_dict(origin["value"])
    return [
        "The policy was fitted to this log. The doubly robust figure is from rows held out; the others "
        "flatter it."
    ]


def _by_table(
    log: Log,
    chances: sparse.csr_array,
    discount: float,
    settings: OffPolicySettings,
    tick: Callable[..., object],
) -> Modelled:
    """The model's own estimate believes the counts as they are. The doubly robust one uses propensities."""
    folds, counts = grouped_folds(log, TABLE_FOLDS, settings.seed), Counts(log, reweighted=True)
    wanted, pair = chances[counts.owner, counts.action], counts.pair[counts.outcome]
    model = EmpiricalModel(counts, counts.total, discount)
    crossfit = CrossFit(model, folds)
    check_table(crossfit)
    policy, values, q = model.evaluated(wanted)
    occupancy = model.occupancy(policy, crossfit.start)
    plain = robust = _table_value(crossfit, wanted, tick)
    if counts.row_weight is not None:
        plain = _table_value(
            CrossFit(EmpiricalModel(own := Counts(log), own.total, discount), folds), wanted, tick
        )
    reached, factor = counts.reached[counts.outcome], 1.0 if counts.row_weight is None else counts.row_weight
    logged = model.behaviour[pair] if log.propensity is None else log.propensity
    lacking = np.where(model.known, (1 - counts.by_state(wanted * counts.overlap)).round(9), 0)
    goes_on = model.transition @ (np.arange(counts.places) != counts.end)  # as a row that was cut off did
    looping = discount == 1 and not np.allclose(policy, model.covered(wanted))
    return Modelled(
        model=plain,
        doubly_robust=robust,
        weight=crossfit.weights(policy, occupancy)[pair] * counts.weight[counts.outcome] * factor,
        ratio=model.covered(wanted)[pair] / logged,
        ahead=np.where(
            reached == counts.unknown, divided(q - model.reward, goes_on)[pair], discount * values[reached]
        ),
        missing=float((occupancy[:-2] * lacking).sum()),
        decisions=float(occupancy[:-2].sum()),
        notes=["As far as the log shows, the policy may never end; the figures suppose that it does."]
        * looping,
    )


def _table_value(crossfit: CrossFit, wanted: Floats, tick: Callable[..., object]) -> Influence:
    """The value in the model of all rows, whose TD errors add up to 0, with the error that the folds show."""
    policy, values, _ = crossfit.model.evaluated(wanted)
    weight = crossfit.weights(policy, crossfit.model.occupancy(policy, crossfit.start))

    def terms(fold: int) -> Terms:
        held, others = crossfit.split(fold)
        return crossfit.terms(held, *others.evaluated(wanted)[1:], weight)

    residuals = TailLosses(crossfit.model, values).residuals
    return crossfit.influence(crossfit.each_fold(terms, tick), residuals)._replace(
        mean=float(crossfit.start @ values)
    )


def _by_function(
    log: Log,
    wanted: sparse.csr_array,
    discount: float,
    by_network: bool,
    settings: OffPolicySettings,
    tick: Callable[..., object],
) -> Modelled:
    """By fitted Q-evaluation, with trees or a network."""
    from qrover.offline.doubly_robust import DoublyRobust, Predictions
    from qrover.offline.fitted_q import FittedQ

    groups, folds = ActionGroups.single(len(log.actions)), NETWORK_FOLDS if by_network else None
    data = learners.measured(log, discount, folds, settings.seed, groups, UNSUPPORTED)
    shown = wanted.astype(np.float32).toarray() * data.supported
    lacking = (1 - shown.sum(axis=1)).round(5).clip(0)
    chances = shown + lacking[:, None] * data.behaviour.chances
    past, new = Predictions(data), Predictions(data)

    def run(fold: int) -> None:
        past.fill(fold, (model := FittedQ(data, fold)).behaviour_values)
        if not by_network:
            new.fill(fold, *model.converged(chances), chances)

    data.folds.each(run, tick, threaded=True)
    check_measured(past)
    if by_network:
        from qrover.offline.network_learner import evaluate_by_network, networks_for

        evaluate_by_network(new, chances, networks_for(data, settings, tick))
    robust, weight, state_weight, _ = DoublyRobust(new).value(DoublyRobust(past))
    apart = robust.mean - float(new.start.mean())
    met = np.maximum(state_weight, 0)
    return Modelled(
        model=robust._replace(mean=robust.mean - apart).with_bias(min(apart, 0), max(apart, 0)),
        doubly_robust=robust,
        weight=weight,
        ratio=new.ratio,
        ahead=new.ahead,
        missing=float(met @ lacking[data.log.state]),
        decisions=float(met.sum()) or 1.0,
        notes=[],
    )
