"""Checks on the plain values that users pass to an agent or a bandit."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.core.settings import Settings, setting

MOST_OPTIONS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class SeedSettings(Settings):
    seed: int = setting(0, "fixes the result on one machine", at_least=0)


def distinct_labels(given: Iterable[Any] | int, what: str) -> Labels:
    """From a collection, or a count."""
    try:
        labels = Labels.of(() if isinstance(given, str) else given)
        fit = 0 < len(labels) <= MOST_OPTIONS and len(set(labels)) == len(labels)
    except (TypeError, OverflowError):
        fit = False
    if not fit:
        raise InputError(
            f"{what} must be a list of 1 to {MOST_OPTIONS:,} different names, or a count, not {short_repr(given)}."
        )
    return labels


def finite_number(value: Any, what: str) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, OverflowError):
        pass
    raise InputError(f"{what} must be a finite number, not {short_repr(value)}.")
