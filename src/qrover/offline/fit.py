"""`fit`: a better policy from a log, and how much better it is."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.core.progress import Callback, Progress, watching
from qrover.logs.log import Log, check_log
from qrover.offline import learners
from qrover.offline.candidates import Candidate, Proposals, best
from qrover.offline.checks import discount_for, unseen_events
from qrover.offline.folds import grouped_folds
from qrover.offline.intervals import (
    Influence,
    Range,
    one_more_row,
    residual_range,
    signed,
    value_range,
    within,
)
from qrover.offline.ordered_actions import Grouping, grouping_of, in_groups
from qrover.offline.result import Fit, SingleAction
from qrover.offline.settings import FitSettings
from qrover.offline.table_learner import TableLearner
from qrover.policy.binned import BinnedPolicy

OWNERS = {
    "caution": "cautious",
    "min_visits": "cautious",
    "learner": "cautious",
    "learning_rate": "q_learning",
    "passes": "q_learning",
}
TABLE_FOLDS, FOLDS_IF_LARGE = 10, 5
LARGE_FROM, MANY_STATES = 1_000_000, 10_000  # rows, and states


def fit(
    log: Log,
    discount: float | None = None,
    *,
    bins: Any = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> Fit:
    """A policy that departs from past practice only where the log supports it, with an interval on its gain.

    Whatever the `method`, the gain is measured on rows that did not choose the policy. Where those rows are
    against the changes, the default returns past practice. Measurements and many columns get boosted trees,
    unless `bins` (see `Log.binned`) make a table of them.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    chosen = FitSettings.of({"discount": discount, **settings}, "fit")
    log = check_log(log, "fit") if bins is None else check_log(log, "fit").binned(bins)
    check_log(log, f"method={chosen.method!r}", labelled=chosen.method != "cautious")
    discount = discount_for(log, chosen.discount)
    names = learners.suited(log, discount, chosen) if chosen.method == "cautious" else ["table"]
    names = (
        ["table"]
        if chosen.min_visits != FitSettings.min_visits and not (log.features or chosen.learner)
        else names
    )
    _refuse_idle(settings, chosen.method, names, log)
    grouping = grouping_of(log, chosen.method == "cautious" and names != ["network"])
    with watching(callback, progress) as notify, learners.one_blas_thread():
        steps = itertools.count(1)
        found = _proposals(
            in_groups(log, grouping),
            discount,
            names,
            grouping,
            chosen,
            lambda *_: notify(Progress("fitting", next(steps))),
        )
        singles = [found.single[1]] if found.single else []
        if chosen.method == "cautious":
            winner = best([*found.learned, *singles], found.past_practice)
        else:
            winner = [*found.learned, found.past_practice][0]
        advice = winner.advice()
    baseline, value, gain = _estimates(log, discount, found.baseline, winner.gain, chosen)
    single = found.single and SingleAction(
        in_groups(log, grouping).actions[found.single[0]],
        _estimates(log, discount, found.baseline, singles[0].gain, chosen)[2],
    )
    policy = advice.policy.table if isinstance(advice.policy, BinnedPolicy) else advice.policy
    policy.origin = {"log": log.fingerprint, "discount": discount, "value": value.as_dict()}
    repeatable = bins is not None or not log.binning
    details = {
        "reading": list(log.layout),
        "given": [*log.layout, *chosen.changed(), "bins"],
        "file": bool(log.paths) and repeatable,
        "paths": list(log.paths),
        "departs": winner is not found.past_practice,
        **({"actions": advice.by_action} if advice.by_action else {}),
    }
    return Fit(
        policy=advice.policy,
        baseline=baseline,
        value=value,
        gain=gain,
        problem=log.name,
        settings={**log.layout, **replace(chosen, discount=discount).as_dict(), "bins": _plain(bins)},
        rows=len(log),
        episodes=len(log.starts),
        notes=(*log.notes, *found.notes, *_notes(log, grouping, found, winner)),
        claimed=advice.claimed,
        single_action=single,
        arrays=advice.by_state,
        details=details,
    )


def _proposals(
    log: Log,
    discount: float,
    names: list[str],
    grouping: Grouping,
    settings: FitSettings,
    tick: Callable[..., object],
) -> Proposals:
    """Those of each learner, joined. Each imports what it needs only when it runs, since that is slow."""
    if log.binning:
        from qrover.offline.binned_learner import BinnedLearner

        data = learners.measured(
            log, discount, settings.folds, settings.seed, grouping.groups, settings.support
        )
        found = (binned := BinnedLearner(log, data, grouping, settings)).propose(tick)
        learners.check_measured_for_confounders(binned.past)
        return found
    by_table = None
    if "table" in names:
        count = settings.folds or (
            TABLE_FOLDS if len(log) < LARGE_FROM and len(log.states) < MANY_STATES else FOLDS_IF_LARGE
        )
        table = TableLearner(
            log, discount, folds := grouped_folds(log, count, settings.seed), grouping, settings
        )
        learners.check_table_for_confounders(table.model, table.crossfit.behaviour_values, folds)
        by_table = table.propose(tick)
        if names == ["table"]:
            return by_table
    from qrover.offline.tree_learner import TreeLearner

    data = learners.measured(log, discount, settings.folds, settings.seed, grouping.groups, settings.support)
    found = (trees := TreeLearner(data, grouping.actions, settings)).propose(tick)
    if by_table:
        return by_table._replace(
            learned=by_table.learned + found.learned, single=found.single or by_table.single
        )
    learners.check_measured_for_confounders(trees.past)
    if "network" in names and not grouping.banded:
        from qrover.offline.network_learner import propose_network

        return found._replace(
            learned=[propose_network(trees, tick), *(found.learned if "trees" in names else [])]
        )
    return found


def _estimates(
    log: Log, discount: float, baseline: Influence, gain: Influence, settings: FitSettings
) -> tuple[Estimate, Estimate, Estimate]:
    """Of past practice, the policy and the gain, as the user counts them."""
    folds = grouped_folds(log, 1, settings.seed)
    if not log.cut_off and folds.whole and discount < 1:
        # Whole episodes need no model, so their value is right even if the states leave something out.
        returns = log.signed(log.returns(discount))
        unseen = one_more_row(np.full(1, 1 / len(returns)), residual_range(log, returns - returns.mean()))
        baseline = folds.influence(returns, 0 * returns)._replace(unseen=unseen)
    allowed = value_range(log, discount)
    past, new = (within(x.estimate(settings.confidence), allowed) for x in (baseline, baseline.plus(gain)))
    possible = Range(allowed.low - min(past.high, allowed.high), allowed.high - max(past.low, allowed.low))
    gained = within(gain.estimate(settings.confidence), possible)
    if (
        np.isfinite(gained.mean)
        and new.mean != past.mean + gained.mean
        and not np.isclose(new.mean, past.mean + gained.mean, 1e-9, 0)
    ):
        gained = replace(
            gained,
            mean=new.mean - past.mean,
            low=min(gained.low, new.mean - past.mean),
            high=max(gained.high, new.mean - past.mean),
        )
    return signed(log, past), signed(log, new), gained


def _notes(log: Log, grouping: Grouping, found: Proposals, winner: Candidate) -> list[str]:
    notes = []
    if grouping.banded:
        notes.append(
            f"The {len(log.actions):,} actions were compared in {grouping.groups.group.max() + 1} bands of "
            "neighbours. An action stands for its band, and policy.probabilities spreads over the band."
        )
    if winner is found.past_practice and winner.gain.mean:
        notes.append(
            "Past practice drew on something that the state lacks, so no policy of these columns can copy it. "
            "The gain is that of the nearest one."
        )
    return [*notes, unseen_events(log)]


def _refuse_idle(given: Mapping[str, Any], method: str, names: list[str], log: Log) -> None:
    """A setting that would do nothing. One at its default is let through, so that a run can be repeated."""
    for name in (name for name, value in given.items() if value != getattr(FitSettings, name)):
        if OWNERS.get(name, method) != method:
            raise InputError(f"{name} is a setting of method={OWNERS[name]!r}, not of {method!r}.")
        idle = {
            "min_visits": "table" not in names,
            "updates": "network" not in names or log.binning,
            "support": names == ["table"] and not log.binning,
            "learner": names != ["table"] and log.binning,
        }
        if idle.get(name):
            raise InputError(f"{name} has no use with {'bins' if log.binning else f'learner={names[0]!r}'}.")


def _plain(bins: Any) -> Any:
    return (
        {name: _plain(x) for name, x in bins.items()}
        if isinstance(bins, Mapping)
        else np.asarray(bins).tolist()
    )
