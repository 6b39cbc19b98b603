"""`fit`: a better policy from a log, and how much better it is."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qrover.core.errors import InputError
from qrover.core.progress import Callback, watching
from qrover.logs.log import Log, check_log
from qrover.offline.checks import discount_for
from qrover.offline.folds import signed
from qrover.offline.result import Fit
from qrover.offline.settings import FitSettings
from qrover.policy.binned import BinnedPolicy
from qrover.policy.fitted import FittedTable

OWNERS = {
    "caution": "cautious",
    "min_visits": "cautious",
    "learning_rate": "q_learning",
    "passes": "q_learning",
}
FOR_NETWORKS = ("support", "updates")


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
    if log.features:  # each kind has slow imports that the other does not need
        from qrover.offline.fitted_q import fit_network as fit_by
    else:
        from qrover.offline.fitted_table import fit_table as fit_by
    with watching(callback, progress) as notify:
        found = fit_by(log, discount, chosen, notify)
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
