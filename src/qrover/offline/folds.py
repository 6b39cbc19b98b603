"""Dealing a log's rows into folds, so that no row judges a policy that it helped to choose."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.estimate import Estimate
from qrover.core.seeds import stream
from qrover.logs.log import Log

RECENT_STEPS = 3  # whose odds count too: among measured states, a policy drifts to where its own actions lead

FEWEST_CLUSTERS = 20  # with fewer episodes, each is cut into stretches
SHORTEST_STRETCH = 10  # rows
ROUNDING = 1e-9


class Verdict(NamedTuple):
    """All to be maximised."""

    baseline: Estimate
    value: Estimate
    gain: Estimate


class Folds(NamedTuple):
    """A cluster is a set of rows taken to be independent of the others: all of one machine, as a rule."""

    size: int  # how many folds
    fold: Indices  # for each cluster
    piece_start: Indices  # pieces + 1: runs of rows, each within one episode
    cluster: Indices  # for each piece
    whole: bool  # the pieces are the episodes, and begin where they do

    def rows(self, fold: int) -> tuple[Indices, Indices, Indices]:
        """The rows of a fold, its pieces, and where each of those begins among its rows."""
        pieces = np.flatnonzero(self.fold[self.cluster] == fold)
        begin = self.piece_start[pieces]
        sizes = self.piece_start[pieces + 1] - begin
        first = np.cumsum(sizes) - sizes
        return np.arange(sizes.sum()) + np.repeat(begin - first, sizes), pieces, first

    def variance(self, by_piece: Floats) -> float:
        """Of a total whose parts have a mean of zero."""
        clusters = len(self.fold)
        return float(np.bincount(self.cluster, by_piece).var(ddof=1)) * clusters if clusters > 1 else math.inf

    def estimate(self, mean: float, by_piece: Floats, confidence: float, more: float = 0.0) -> Estimate:
        """`by_piece` are the parts of the error, which has `more` variance besides.

        Where a few clusters carry much of it, as with rare rewards, the interval reaches further their way.
        """
        error = math.sqrt(self.variance(by_piece) + more)
        estimate = Estimate.around(mean, error + ROUNDING * abs(mean), len(self.fold), confidence)
        if not 0 < error < math.inf:
            return estimate
        parts = np.bincount(self.cluster, by_piece)
        parts = (parts - parts.mean()) / error
        margin = (estimate.high - mean) / error
        lean = error * float((parts * parts * parts).sum()) * (2 * margin**2 + 1) / 6  # Cornish and Fisher
        return replace(estimate, low=estimate.low + min(lean, 0), high=estimate.high + max(lean, 0))


def deal(log: Log, count: int, seed: int) -> Folds:
    piece_start, cluster, whole = log.episode_start, log.unit, log.loose_starts is None
    if cluster.max() + 1 < FEWEST_CLUSTERS:
        stretch = max(SHORTEST_STRETCH, len(log) // (2 * FEWEST_CLUSTERS))
        piece_start = np.append(np.flatnonzero(log.step % stretch == 0), len(log))
        whole = whole and len(piece_start) == len(log.episode_start)
        unit = log.for_rows(log.unit)[piece_start[:-1]]
        cluster = np.argsort(np.argsort(unit, kind="stable"))
    clusters = int(cluster.max()) + 1
    count = min(count, clusters)
    fold = stream(seed, "folds").permutation(np.arange(clusters, dtype=np.int32) % count)
    return Folds(count, fold, piece_start, cluster, whole)


def signed(log: Log, estimate: Estimate) -> Estimate:
    """As a cost, if the log is one of costs."""
    if not log.cost:
        return estimate
    return replace(estimate, mean=0.0 - estimate.mean, low=0.0 - estimate.high, high=0.0 - estimate.low)


def allowing_for_drift(estimate: Estimate, gain: float, horizon: float) -> Estimate:
    """Over more steps than the weights look back, a policy can leave the log's states without a trace in it.

    Its gain is then overrated, so as much as half of it is in doubt.
    """
    doubt = abs(gain) / 2 * (1 - 1 / horizon) ** (RECENT_STEPS + 1)
    return replace(estimate, low=estimate.low - doubt, high=estimate.high + doubt / 2)
