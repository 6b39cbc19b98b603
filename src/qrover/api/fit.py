"""`fit`: a better policy from a log, and how much better it is."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qrover.api.results.fit import Fit, SingleAction
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.core.progress import Callback, Progress, progress_reporter
from qrover.logs.log import Log, check_log
from qrover.offline import learners
from qrover.offline.candidates import Candidate, Proposals, best
from qrover.offline.checks import discount_for, modelled_discount, unseen_events
from qrover.offline.folds import grouped_folds
from qrover.offline.intervals import Influence, Range, one_more_row
from qrover.offline.ordered_actions import Grouping, grouping_of, in_groups
from qrover.offline.proposals import propose
from qrover.offline.ranges import residual_range, signed, value_range, within
from qrover.offline.settings import FitSettings
from qrover.policies.binned import BinnedPolicy
from qrover.storage.record import FitInfo, Invocation

OWNERS = {
    "caution": "cautious",
    "min_visits": "cautious",
    "learner": "cautious",
    "learning_rate": "q_learning",
    "passes": "q_learning",
}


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
    names = _learners(log, discount, chosen)
    _refuse_idle(settings, chosen.method, names, log)
    grouping, steps = (
        grouping_of(log, chosen.method == "cautious" and names != ["network"]),
        itertools.count(1),
    )
    grouped = in_groups(log, grouping)
    modelled, notes = modelled_discount(log, discount) if chosen.method == "cautious" else (discount, [])
    with progress_reporter(callback, progress) as notify, learners.one_blas_thread():
        found = propose(
            grouped, modelled, names, grouping, chosen, lambda *_: notify(Progress("fitting", next(steps)))
        )
        # A textbook method is shown as it is, whatever the held-out rows say.
        winner = best(found) if chosen.method == "cautious" else [*found.learned, found.past_practice][0]
        advice = winner.advice()
    estimates = _Estimates(log, discount, found.baseline, chosen)
    (value, gain), single = estimates.of(winner.gain), None
    if found.single and (own := estimates.of(found.single[1].gain)[1]).high < math.inf:
        single = SingleAction(grouped.actions[found.single[0]], own)
    policy = advice.policy.table if isinstance(advice.policy, BinnedPolicy) else advice.policy
    policy.origin = {"log": log.fingerprint, "discount": discount, "value": value.as_dict()}
    repeatable = bins is not None or not log.binning
    info = FitInfo(
        reading=tuple(log.layout),
        paths=tuple(log.paths),
        repeatable=bool(log.paths) and repeatable,
        departs=winner is not found.past_practice,
        actions=tuple(advice.by_action),
    )
    return Fit(
        policy=advice.policy,
        baseline=signed(log, estimates.past),
        value=value,
        gain=gain,
        problem=log.name,
        settings={**log.layout, **replace(chosen, discount=discount).as_dict(), "bins": _plain(bins)},
        rows=len(log),
        episodes=len(log.starts),
        notes=(
            *log.notes,
            *notes,
            *found.notes,
            *_notes(log, grouping, found, winner),
            unseen_events(log, advice.effective_rows),
        ),
        claimed=advice.claimed,
        single_action=single,
        arrays=advice.by_state,
        info=info,
        invocation=Invocation(given=(*log.layout, *chosen.changed(), "bins")),
    )


def _learners(log: Log, discount: float, settings: FitSettings) -> list[str]:
    """A setting that only a table has asks for one."""
    counting = settings.min_visits != FitSettings.min_visits and not (log.features or settings.learner)
    return (
        ["table"] if counting or settings.method != "cautious" else learners.suited(log, discount, settings)
    )


class _Estimates:
    """Of past practice and of other policies, within what the rewards allow."""

    def __init__(self, log: Log, discount: float, baseline: Influence, settings: FitSettings) -> None:
        if not log.cut_off and discount < 1 and (folds := grouped_folds(log, 1, settings.seed)).whole:
            # Whole episodes need no model, so their value is right even if the states leave something out.
            returns = log.signed(log.returns(discount))
            unseen = one_more_row(np.full(1, 1 / len(returns)), residual_range(log, returns - returns.mean()))
            baseline = folds.influence(returns, 0 * returns)._replace(unseen=unseen)
        self.log, self.baseline, self.confidence = log, baseline, settings.confidence
        self.allowed = value_range(log, discount)
        self.past = within(baseline.estimate(self.confidence), self.allowed)

    def of(self, gain: Influence) -> tuple[Estimate, Estimate]:
        """The value of a policy with this gain, as the user counts it, and the gain itself."""
        (least, most), past = self.allowed, self.past
        value = within(self.baseline.plus(gain).estimate(self.confidence), self.allowed)
        possible = Range(least - min(past.high, most), most - max(past.low, least))
        gained = within(gain.estimate(self.confidence), possible)
        mean = float(np.clip(gained.mean, least - past.mean, most - past.mean))
        gained = replace(gained, mean=mean, low=min(gained.low, mean), high=max(gained.high, mean))
        return signed(self.log, value), gained


def _notes(log: Log, grouping: Grouping, found: Proposals, winner: Candidate) -> list[str]:
    notes = []
    if grouping.banded:
        notes.append(
            f"The {len(log.actions):,} actions were compared in {grouping.groups.group.max() + 1} bands of "
            "neighbours. An action stands for its band, and policy.probabilities spreads over the band."
        )
    if found.single and winner is found.single[1]:
        notes.append("Nothing that was learned beat the best single action, so that is the policy.")
    if winner is found.past_practice and winner.gain.mean:
        notes.append(
            "Past practice cannot be copied exactly from the state, and the gain is that of the nearest "
            "copy. To keep past practice is to go on deciding as before."
        )
    return notes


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
