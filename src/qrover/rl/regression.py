"""Fixed features of some columns, and the prior variances of their weights, for Bayesian linear models."""

from typing import NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Floats, Indices

SAMPLED_ROWS = 5_000
COMBINED = -1  # in place of the column of a feature that has several
POOLING = 1.0  # a group's variance is pulled towards that of its kind by so many parameters' worth


class SplineBasis(NamedTuple):
    """Each standardised column, its distance from some knots, and some such distances across two columns.

    So a weighted sum is piecewise linear in each column. A blank counts as its column's mean.
    """

    centre: Floats
    gain: Floats
    low: Floats  # beyond the range that was seen, the features stay level
    high: Floats
    knot_column: Indices
    knot: Floats
    direction: Floats  # by column and interaction
    threshold: Floats
    mean: Floats  # of each feature

    @classmethod
    def of(cls, rows: Array, knots: int, interactions: int) -> Self:
        """Columns of flags get no knots. The same number of columns always gets the same interactions."""
        rng, width = np.random.default_rng(0), rows.shape[1]
        direction = np.zeros((width, interactions if width > 1 else 0), np.float32)
        for unit in direction.T:
            angle = rng.uniform(0, np.pi)
            unit[rng.choice(width, 2, replace=False)] = np.cos(angle), np.sin(angle)
        threshold = rng.normal(0, 0.7, direction.shape[1]).astype(np.float32)
        low, high = (np.nan_to_num(x.reduce(rows, axis=0).astype(float)) for x in (np.fmin, np.fmax))
        sample = rows[:: len(rows) // SAMPLED_ROWS + 1].astype(float)
        known = np.maximum(np.count_nonzero(~(blank := np.isnan(sample)), axis=0), 1)
        centre = np.nansum(sample, axis=0) / known
        spread = np.sqrt(np.nansum((sample - centre) ** 2, axis=0) / known)
        flag = ((sample == low) | (sample == high) | blank).all(axis=0)
        gain = 1 / np.where(flag | (spread == 0), np.where(high > low, (high - low) / 2, np.inf), spread)
        continuous = np.flatnonzero(~flag)
        standard = np.nan_to_num((sample - centre) * gain)[:, continuous]
        knot = (
            np.quantile(standard, (np.arange(knots) + 0.5) / max(knots, 1), axis=0)
            .T.ravel()
            .astype(np.float32)
        )
        basis = cls(
            centre, gain, low, high, continuous.repeat(knots), knot, direction, threshold, np.zeros(())
        )
        return basis._replace(mean=basis(sample).mean(axis=0))

    @property
    def columns(self) -> Indices:
        """The column of each feature."""
        return np.concatenate(
            [np.arange(len(self.gain)), self.knot_column, np.full(len(self.threshold), COMBINED)]
        )

    def __call__(self, rows: Array) -> Floats:
        standard = ((np.minimum(np.maximum(rows, self.low), self.high) - self.centre) * self.gain).astype(
            np.float32
        )
        standard[np.isnan(standard)] = 0
        from_knots, interactions = (
            standard[:, self.knot_column] - self.knot,
            standard @ self.direction - self.threshold,
        )
        features = np.concatenate([standard / 2, np.abs(from_knots), np.abs(interactions) / 4], axis=1)
        features -= self.mean
        return features


def relevance(squares: Array, determined: Array, kind: Indices, usual: float) -> Floats:
    """The prior variance of each group of weights, by automatic relevance determination (MacKay, 1992).

    It is the sum of their `squares`, for each parameter that the data has `determined`. Groups of one `kind`
    are pooled, and the kinds are pulled towards the `usual` variance.
    """
    of_kind = (np.bincount(kind, squares) + POOLING * usual) / (np.bincount(kind, determined) + POOLING)
    return (squares + POOLING * of_kind[kind]) / (determined + POOLING)
