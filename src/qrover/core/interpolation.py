"""Linear interpolation on a grid."""

import numpy as np

from qrover.core.arrays import Floats, Indices

ROUNDING = 1e-9  # of the distance between two points; a value this near to a point is on it


def bracket(points: Floats, values: Floats) -> tuple[Indices, Floats]:
    """The point below each value, and the weight of the point above it, which is NaN outside the grid."""
    below = np.clip(points.searchsorted(values, "right") - 1, 0, len(points) - 2)
    with np.errstate(invalid="ignore"):
        weight = (values - points[below]) / np.diff(points)[below]
        nearest = weight.round()
        weight = np.where(abs(weight - nearest) <= ROUNDING, nearest, weight)
    return below, np.where((weight >= 0) & (weight <= 1), weight, np.nan)


def weighted_sum(weights: Floats, values: Floats) -> Floats:
    """Along the last axis. A value that has no weight may be infinite or NaN."""
    with np.errstate(invalid="ignore"):
        return (weights * np.where(weights > 0, values, 0.0)).sum(axis=-1)
