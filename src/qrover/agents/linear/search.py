"""The cross-entropy method: draw points from a Gaussian, and move it towards the best of them."""

from typing import NamedTuple, Self

import numpy as np

from qrover.core.arrays import Floats, Indices

RIDGE = 0.1  # on the features' correlations, so that no direction starts with a huge spread
# A spread that narrows faster stops some runs short of the top, as noisy returns give a weak pull.
FASTEST_BLEND = 0.3


class Gaussian(NamedTuple):
    mean: Floats
    root: Floats  # the covariance is root @ root.T

    @classmethod
    def around_zero(cls, moments: Floats) -> Self:
        """Wide in each direction in inverse proportion to the features' own second `moments`.

        The search then does not depend on the features' units, and hardly on their offsets.
        """
        scale = np.sqrt(np.diag(moments))
        scale = np.where(scale > 0, scale, np.median(scale[scale > 0]) if scale.any() else 1.0)
        correlation = moments / np.outer(scale, scale)
        np.fill_diagonal(correlation, 1 + RIDGE)
        return cls(np.zeros(len(scale)), np.linalg.cholesky(np.linalg.inv(correlation)) / scale[:, None])

    def points(self, noise: Floats) -> Floats:
        return self.mean + noise @ self.root.T

    def refitted(self, noise: Floats, shares: Floats) -> Self:
        """Fitted to the points of some `noise`, weighted by `shares`, which sum to 1.

        As in CMA-ES, spread is measured from the old mean and blended with the old spread. That keeps it
        wide along a slope, and stops a small elite from shrinking it by chance.
        """
        size, elite = len(self.mean), 1 / (shares @ shares)
        rate = FASTEST_BLEND * elite / (elite + size * (size + 1) / 4 + 1)
        spread = (1 - rate) * np.eye(size) + rate * (noise.T * shares) @ noise
        return type(self)(self.points(shares @ noise), self.root @ np.linalg.cholesky(spread))


def advantages(returns: Floats, group: Indices) -> Floats:
    """Each return less the mean of those that had the same luck. Equal returns give exactly 0."""
    excess = returns - returns[group]  # the first of group g is point g
    return excess - (np.bincount(group, excess) / np.bincount(group))[group]


def elite_shares(merit: Floats, elite: float) -> Floats:
    """Equal shares for the best part of a generation. Points that tie for its last places divide them."""
    places = max(1, round(elite * len(merit)))
    bar = np.sort(merit)[-places]
    above, level = merit > bar, merit == bar
    return (above + level * (places - above.sum()) / level.sum()) / places
