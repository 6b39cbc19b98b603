"""`fit`: a better policy from a log, and how much better it is."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qrover.core.arrays import Arrays, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.progress import Callback, Progress, watching
from qrover.logs.log import Log, check_log
from qrover.offline.advice import by_state, policy_of
from qrover.offline.cautious import Advice, assess, improve
from qrover.offline.checks import discount_for, remarks
from qrover.offline.counts import Counted, Tally
from qrover.offline.crossfit import CrossFit
from qrover.offline.folds import Verdict, deal, signed
from qrover.offline.result import Fit
from qrover.offline.settings import FitSettings
from qrover.policy.binned import BinnedPolicy
from qrover.policy.fitted import FittedTable
from qrover.policy.supported import SupportedPolicy

FOLDS, FOLDS_IF_LARGE = 10, 5
LARGE_FROM = 1_000_000  # rows
OWNERS = {
    "caution": "cautious",
    "min_visits": "cautious",
    "learning_rate": "q_learning",
    "passes": "q_learning",
}
FOR_NETWORKS = ("support", "updates")


class Found(NamedTuple):
    policy: FittedTable | SupportedPolicy
    verdict: Verdict
    notes: list[str]
    arrays: Arrays
    details: dict[str, Any]
    claimed: float | None = None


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

    Whatever the `method`, the gain is measured on rows that did not choose the policy. States that are
    measurements get fitted Q-learning, unless `bins` (see `Log.binned`) make a table of them.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    chosen = FitSettings.of({"discount": discount, **settings}, "fit")
    log = check_log(log, "fit") if bins is None else check_log(log, "fit").binned(bins)
    check_log(log, f"method={chosen.method!r}", labelled=chosen.method != "cautious")
    _refuse_idle(settings, chosen.method, measured=log.features is not None)
    discount = discount_for(log, chosen.discount)
    with watching(callback, progress) as notify:
        found = (_fit_network if log.features else _fit_table)(log, discount, chosen, notify)
    baseline, value = (signed(log, each) for each in found.verdict[:2])
    found.policy.origin = {"log": log.fingerprint, "discount": discount, "value": value.as_dict()}
    policy = (
        BinnedPolicy(log.bins, found.policy)
        if log.bins and isinstance(found.policy, FittedTable)
        else found.policy
    )
    repeat = {**log.layout, **replace(chosen, discount=discount).as_dict(), "bins": _plain(bins)}
    origin = {
        "reading": list(log.layout),
        "given": [*log.layout, *chosen.changed(), "bins"],
        "file": os.path.isfile(log.name) and (bins is not None or not log.bins),  # noqa: PTH113
    }
    return Fit(
        policy, baseline, value, found.verdict.gain, log.name, repeat, len(log), len(log.starts),
        (*log.notes, *found.notes), found.claimed, found.arrays, found.details | origin,
    )  # fmt: skip


def _refuse_idle(given: Mapping[str, Any], method: str, measured: bool) -> None:
    """A setting that would do nothing. One at its default is let through, so that a run can be repeated."""
    for name in (name for name, value in given.items() if value != getattr(FitSettings, name)):
        if OWNERS.get(name, method) != method:
            raise InputError(f"{name} is a setting of method={OWNERS[name]!r}, not of {method!r}.")
        if name in (("min_visits", "folds") if measured else FOR_NETWORKS):
            raise InputError(
                f"{name} has no use where the states are {'measurements' if measured else 'labels'}."
            )


def _plain(bins: Any) -> Any:
    return (
        {name: _plain(x) for name, x in bins.items()}
        if isinstance(bins, Mapping)
        else np.asarray(bins).tolist()
    )


def _fit_network(log: Log, discount: float, settings: FitSettings, notify: Callback) -> Found:
    from qrover.offline.fitted_q import fit_network

    policy, verdict, notes, shares = fit_network(log, discount, settings, notify)
    return Found(policy, verdict, notes, {}, {"actions": shares})


def _fit_table(log: Log, discount: float, settings: FitSettings, notify: Callback) -> Found:
    tally = Tally(log)
    model, claims = Counted(tally, tally.total, discount), []
    folds = deal(log, settings.folds or (FOLDS if len(log) < LARGE_FROM else FOLDS_IF_LARGE), settings.seed)

    def method(model: Counted, practice_values: Floats, left_out: Indices) -> Advice:
        if settings.method == "cautious":
            return improve(model, practice_values, settings.caution, settings.min_visits)
        from qrover.offline import textbook

        chosen, q = (
            textbook.solved(model)
            if settings.method == "model"
            else textbook.replayed(model, left_out, settings)
        )
        claims.extend([] if len(left_out) else [q])
        return assess(model, practice_values, chosen)

    notify(Progress("fitting", 0, folds.size + 1))
    advice, crossfit = method(model, model.values(model.practice), np.empty(0, int)), CrossFit(model, folds)
    verdict = crossfit.judge(
        advice,
        method,
        settings.confidence,
        lambda done: notify(Progress("fitting", done + 1, folds.size + 1)),
    )
    policy = policy_of(model, advice, claims[0] if claims else None)
    claimed = float(policy.state_values()[log.starts].mean()) if claims else None
    arrays = by_state(model, advice, crossfit.practice_occupancy, settings.confidence)
    return Found(policy, verdict, remarks(model), arrays, {}, claimed)
