"""Putting a log's numbers in bins."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import Labels, short_repr
from qrover.logs.log import Binning, Log
from qrover.policies.binned import Bins
from qrover.policies.features import Features
from qrover.tables.codes import combine, ranks

MOST_BINS = 10_000  # for one column


def binned(log: Log, bins: Any) -> Log:
    log = as_measured(log)
    features, points = log.features, log.points
    assert features is not None
    numeric = [name for name, labels in zip(features.names, features.labels, strict=True) if labels is None]
    if not numeric:
        raise InputError(f"the states of {log.name} have no column of numbers to put in bins.")
    wanted = bins if isinstance(bins, Mapping) else dict.fromkeys(numeric, bins)
    if unknown := [name for name in wanted if name not in numeric]:
        raise InputError(
            f"bins: {unknown[0]!r} is no state column of numbers. {did_you_mean(unknown[0], numeric)}"
        )
    edges = [
        _edges(name, points[log.state, column], wanted.get(name)) if name in numeric else None
        for column, name in enumerate(features.names)
    ]
    return in_bins(log, Bins(features, tuple(edges)))


def in_bins(log: Log, rule: Bins) -> Log:
    raw = as_measured(log)
    assert raw.features is not None
    parts = [(labels, [codes]) for labels, codes in zip(rule.labels, rule.codes(raw.points), strict=True)]
    labels, (code,) = parts[0] if len(parts) == 1 else combine(raw.features.names, parts)
    if len(parts) == 1:
        used, (code,) = ranks([code])
        labels = Labels(labels.take(used))
    code = np.append(code, -1).astype(np.int32)
    return replace(
        raw, states=labels, state=code[raw.state], next_state=code[raw.next_state],
        loose_starts=None if raw.loose_starts is None else code[raw.loose_starts],
        features=None, points=np.empty((0, 0)), observations=None, binning=Binning(rule, raw, code[:-1]),
    )  # fmt: skip


def as_measured(log: Log) -> Log:
    """The log with a point for each state, also where it was read as labels. Numbers are then ordered."""
    if log.binning:
        return log.binning.raw
    if log.features:
        return log
    parts = log.states.parts() or {
        next(iter(log.layout.get("state", ())), "state"): (log.states, slice(None))
    }
    labels, cells = list[Labels | None](), []
    for own, code in parts.values():
        numbers = own.as_numbers()
        labels.append(own if numbers is None else None)
        cells.append((np.arange(len(own)) if numbers is None else numbers)[code])
    return replace(
        log, features=Features(tuple(parts), tuple(labels)), points=np.stack(cells, 1, dtype=float)
    )


def _edges(name: str, cells: Floats, wanted: Any) -> Floats:
    if not len(cells := cells[~np.isnan(cells)]):
        return np.empty(0)
    if wanted is None:  # each value is a bin of its own
        if len(values := np.unique(cells)) > min(MOST_BINS, max(len(cells) / 10, 20)):
            raise InputError(f"bins: {name} has {len(values):,} different values, so it needs bins too.")
        return values[1:]
    if (
        isinstance(wanted, numbers.Integral)
        and not isinstance(wanted, bool)
        and 1 <= int(wanted) <= MOST_BINS
    ):
        cuts = np.quantile(cells, np.arange(1, int(wanted)) / int(wanted), method="higher")
        return np.unique(np.maximum(cuts, cells[cells > cells.min()].min(initial=cells.max())))
    edges = np.asarray(wanted) if isinstance(wanted, list | tuple | range | np.ndarray) else np.empty(())
    if edges.ndim != 1 or edges.dtype.kind not in "iuf" or not (np.diff(edges.astype(float)) > 0).all():
        raise InputError(
            f"the bins for {name} must be a count from 1 to {MOST_BINS:,} or a list of rising edges, not "
            f"{short_repr(wanted)}."
        )
    return edges[np.isfinite(edges)].astype(float)
