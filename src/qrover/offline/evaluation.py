"""`evaluate` on a log: what a given policy would have earned."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from qrover.core.arrays import Floats
from qrover.core.estimate import Estimate
from qrover.core.progress import Callback, Progress, watching
from qrover.logs.binning import in_bins
from qrover.logs.log import Log
from qrover.offline.checks import discount_for
from qrover.offline.choices import choices
from qrover.offline.counts import Counted, Tally
from qrover.offline.crossfit import CrossFit, Held, Terms
from qrover.offline.folds import allowing_for_drift, deal, signed
from qrover.offline.importance import effective_size, reweigh
from qrover.offline.settings import CAVEAT, Appraising
from qrover.policy.actor import log_softmax
from qrover.policy.binned import BinnedPolicy

FOLDS = 5
UNSUPPORTED = 0.01  # of a measured state: an action that past practice was less likely to take is not covered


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
    """What a table or a network makes of a policy. All is maximised."""

    model: Estimate
    doubly_robust: Estimate
    weight: Floats  # for each row
    odds: Floats
    ahead: Floats  # for each row: its Q-value less its reward, or the discounted value of where it led
    missing: float  # how many uncovered decisions an episode holds, discounted
    decisions: float
    notes: list[str]


def evaluate_on_log(
    policy: Any, log: Log, *, callback: Callback | None = None, progress: bool = False, **settings: Any
) -> LogScore:
    chosen = Appraising.of(settings, "evaluate on a log")
    if isinstance(policy, BinnedPolicy) and not log.bins:
        log = in_bins(log, policy.bins)
    discount, chances = discount_for(log, chosen.discount), choices(policy, log)
    with watching(callback, progress) as notify:
        found = (_by_network if log.features else _by_table)(log, chances, discount, chosen, notify)
    last = log.episode_start[1:] - 1
    plain, normalised, effective = reweigh(log, found.odds, found.ahead[last], discount, chosen.confidence)
    estimates = {"doubly_robust": found.doubly_robust, "model": found.model}
    # What follows a cut-off is valued by the model, and is as unsure as that.
    unrecorded = float(np.mean(~log.terminated[last] * discount ** np.diff(log.episode_start)))
    margin = unrecorded and unrecorded * (found.model.high - found.model.low) / 2
    for name, each in (("importance", plain), ("weighted_importance", normalised)):
        estimates[name] = replace(each, low=each.low - margin, high=each.high + margin)
    reach = _reach(log, discount, found)
    estimates = {name: signed(log, _widened(each, found.missing, reach)) for name, each in estimates.items()}
    notes = [*log.notes, *found.notes, *_held_out_instead(policy, log, discount, chosen, estimates), CAVEAT]
    return LogScore(
        **estimates[chosen.method].as_dict(), method=chosen.method, estimates=estimates,
        effective_sample_size=effective, effective_rows=effective_size(found.weight),
        uncovered=found.missing / found.decisions, notes=tuple(notes),
    )  # fmt: skip


def _reach(log: Log, discount: float, found: Modelled) -> tuple[float, float]:
    """The least and the most that a decision was seen to lead to."""
    targets = log.reward + found.ahead
    seen = np.concatenate(
        [targets, log.signed(log.returns(discount))[log.terminated[log.episode_start[1:] - 1]]]
    )
    return float(seen.min()), float(seen.max())


def _widened(estimate: Estimate, missing: float, reach: tuple[float, float]) -> Estimate:
    if missing >= 0.5:  # most episodes would leave what the log shows
        return replace(estimate, low=-math.inf, high=math.inf)
    down, up = max(estimate.mean - reach[0], 0), max(reach[1] - estimate.mean, 0)
    return replace(estimate, low=estimate.low - missing * down, high=estimate.high + missing * up)


def _held_out_instead(
    policy: Any, log: Log, discount: float, settings: Appraising, estimates: dict[str, Estimate]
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
    log: Log, chances: sparse.csr_array, discount: float, settings: Appraising, notify: Callback
) -> Modelled:
    tally = Tally(log)
    model, folds, pair = (
        Counted(tally, tally.total, discount),
        deal(log, FOLDS, settings.seed),
        tally.pair[tally.outcome],
    )
    wanted, crossfit = chances[tally.owner, tally.action], CrossFit(model, folds)
    policy, values, q = _table_values(model, wanted)
    occupancy = model.occupancy(policy, crossfit.start)
    weight, logged = (
        crossfit.weights(policy, occupancy),
        model.practice[pair] if log.propensity is None else log.propensity,
    )
    # Within a pair, a row that was unlikely to be logged stands for more.
    factor = (np.bincount(pair) / np.bincount(pair, 1 / logged))[pair] / logged

    def job(held: Held, others: Counted) -> tuple[Any, Terms, Terms]:
        _, values, q = _table_values(others, wanted)
        return (
            held.pieces,
            crossfit.terms(held, values, q, weight),
            crossfit.terms(held, values, q, weight, factor),
        )

    pieces, *terms = zip(
        *crossfit.each_fold(job, lambda n: notify(Progress("evaluating", n, folds.size))), strict=True
    )
    reached, row_weight = tally.reached[tally.outcome], weight[pair] * tally.weight[tally.outcome] * factor
    ahead = np.where(reached == tally.unknown, (q - model.reward)[pair], discount * values[reached])
    mean, correction = (
        float((crossfit.start * values).sum()),
        float((row_weight * (log.reward + ahead - q[pair])).sum()),
    )
    plain, robust = (
        folds.estimate(centre, crossfit.by_piece(pieces, own)[1], settings.confidence)
        for centre, own in zip((mean, mean + correction), terms, strict=True)
    )
    lacking = np.where(model.known, (1 - tally.by_state(wanted)).round(9), 0)
    missing, decisions = float((occupancy[:-2] * lacking).sum()), float(occupancy[:-2].sum())
    looping = discount == 1 and not np.allclose(policy, _covered(model, wanted))
    notes = ["As far as the log shows, the policy may never end; the figures suppose that it does."] * looping
    return Modelled(
        plain, robust, row_weight, _covered(model, wanted)[pair] / logged, ahead, missing, decisions, notes
    )


def _covered(model: Counted, wanted: Floats) -> Floats:
    shown = wanted * (model.visits > 0)
    return shown + (1 - model.tally.by_state(shown)).round(9).clip(0)[model.tally.owner] * model.practice


def _table_values(model: Counted, wanted: Floats) -> tuple[Floats, Floats, Floats]:
    """The policy as far as a model covers it, its values, and its Q-values."""
    policy = model.ending(_covered(model, wanted))
    values, owner = model.values(policy), model.tally.owner
    q = model.q(values)
    usual = np.where(model.known, model.tally.by_state(model.practice * q), values[:-2])
    return policy, values, np.where((model.visits > 0) & model.known[owner], q, usual[owner])


def _by_network(
    log: Log, chances: sparse.csr_array, discount: float, settings: Appraising, notify: Callback
) -> Modelled:
    from qrover.offline.fitted_q import APPROXIMATE, logged_chances, prepare

    networks, cells = prepare(log, discount, settings, notify)
    practice = np.exp(log_softmax(networks.practice(np.arange(len(log)))(networks.inputs), None))
    shown = chances.toarray() * (practice >= UNSUPPORTED * practice.max(axis=1, keepdims=True))
    lacking = (1 - shown.sum(axis=1)).round(6).clip(0)
    policy, folds = shown + lacking[:, None] * practice, deal(log, 2, settings.seed)
    odds = policy[log.state, log.action] / logged_chances(log, practice)
    weight, parts, ahead, halves = cells.weights(odds), np.empty(len(folds.cluster)), np.empty(len(log)), []
    for fold in range(2):
        rows, pieces, _ = folds.rows(fold)
        q = networks.q(folds.rows(1 - fold)[0], lambda _: networks.drawing(policy), False)(networks.inputs)
        values = (policy * q).sum(axis=1)
        half = cells.correct(folds, pieces, weight, values, q[log.state, log.action])
        parts[pieces], ahead[rows] = half.parts / 2, cells.ahead(values)[rows]
        halves.append((half.fitted, half.mean))
    fitted, mean = np.mean(halves, axis=0).tolist()
    gain = mean - float((cells.weights(np.ones(len(log))) * log.reward).sum())
    plain, robust = (
        allowing_for_drift(
            folds.estimate(x, parts, settings.confidence, (x - mean) ** 2), gain, networks.horizon
        )
        for x in (fitted, mean)
    )
    missing, decisions = float((weight * lacking[log.state]).sum()), float(weight.sum()) or 1.0
    return Modelled(plain, robust, weight, odds, ahead, missing, decisions, [APPROXIMATE])
