"""`fit`: a better policy from a log, and how much better it is."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Unpack

import numpy as np

from qrover.api.results.fit import Fit, RuleSource, SingleAction
from qrover.core.labels import Labels
from qrover.core.progress import Callback, progress_reporter, step_counter
from qrover.core.serialization import JsonObject, json_label
from qrover.logs.log import BinsWanted, Log, check_log
from qrover.offline.cross_fitting import ActionSummary
from qrover.offline.fitting import fit_policy
from qrover.offline.settings import FitKeywords, FitSettings
from qrover.offline.summary import FittedRule, is_short_table
from qrover.storage.record import FitInfo, Invocation


def fit(
    log: Log,
    discount: float | None = None,
    *,
    bins: BinsWanted | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **keywords: Unpack[FitKeywords],
) -> Fit:
    """A policy that departs from past practice only where the log supports it, with an interval on its gain.

    This is offline reinforcement learning, and past practice is the behaviour policy. Whatever the `method`,
    the gain is measured on rows that did not choose the policy. Where those rows are against the changes, the
    default returns past practice. Measurements and many columns get boosted trees, unless `bins` (see
    `Log.binned`) make a table of them. `max_leaves` makes the policy a rule that a person can read.
    """
    return fit_log(log, {"discount": discount, **keywords}, bins, callback, progress)


def fit_log(
    log: Log,
    keywords: Mapping[str, object],
    bins: BinsWanted | None,
    callback: Callback | None = None,
    progress: bool = False,
    summarise: bool = False,
) -> Fit:
    """With `summarise`, the rule that the report leads with is found now. Otherwise it takes a second fit."""
    given = {name: value for name, value in keywords.items() if value is not None}
    settings = FitSettings.of(given, "fit")
    log = check_log(log, "fit") if bins is None else check_log(log, "fit").binned(bins)
    check_log(log, f"method={settings.method!r}", labelled=settings.method != "cautious")
    with progress_reporter(callback, progress) as notify:
        outcome = fit_policy(log, settings, step_counter(notify, "fitting"), summarise)
    explained, used = outcome.explained, replace(settings, discount=outcome.discount)
    needs_rule = outcome.departs and settings.method == "cautious" and not is_short_table(explained.by_state)
    return Fit(
        policy=explained.policy,
        baseline=outcome.baseline,
        value=outcome.value,
        gain=outcome.gain,
        problem=log.name,
        settings={**log.layout, **used.as_dict(), "bins": _json_bins(bins)},
        rows=len(log),
        episodes=len(log.starts),
        notes=outcome.notes,
        claimed=explained.claimed,
        single_action=SingleAction(*outcome.single_action) if outcome.single_action else None,
        rule_source=RuleSource(outcome.rule, functools.partial(_rule, log, settings) if needs_rule else None),
        arrays=explained.by_state,
        info=FitInfo(
            reading=tuple(log.layout),
            paths=tuple(log.paths),
            repeatable=bool(log.paths) and (bins is not None or not log.binning),
            departs=outcome.departs,
            period=log.period,
            one_step=bool(log.terminated.all()),
            actions=tuple(_json_action(each, explained.policy.actions) for each in explained.by_action),
        ),
        invocation=Invocation(given=(*log.layout, *settings.changed(), "bins")),
    )


def _rule(log: Log, settings: FitSettings) -> FittedRule | None:
    return fit_policy(log, settings, lambda: None, summarise=True).rule


def _json_action(summary: ActionSummary, actions: Labels) -> JsonObject:
    """The figures have the names of their columns in `Fit.to_frame`."""
    row = {
        "action": json_label(summary.action),
        "position": actions.index(summary.action),
        "past_share": summary.behaviour_share,
        "advised_share": summary.policy_share,
    }
    if advantage := summary.advantage:
        row |= {"advantage": advantage.mean, "advantage_low": advantage.low, "advantage_high": advantage.high}
    return row


def _json_bins(bins: BinsWanted | None) -> object:
    if isinstance(bins, Mapping):
        return {name: _json_bins(wanted) for name, wanted in bins.items()}
    return np.asarray(bins).tolist()
