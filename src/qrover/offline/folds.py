"""Cross-fitting: the rows are dealt into folds, so that no row judges a policy that it helped to choose."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from qrover.core.arrays import Array, Floats, Indices
from qrover.core.concurrency import core_count
from qrover.core.seeds import random_stream
from qrover.logs.log import Log
from qrover.offline.intervals import Influence

FEWEST_CLUSTERS = 20  # with fewer episodes, each is cut into segments
SHORTEST_SEGMENT = 10  # rows
MOST_THREADS = 4  # each holds a model of its own
T = TypeVar("T")


class Folds(NamedTuple):
    """A cluster is a set of rows taken to be independent of the others: all of one machine, as a rule."""

    size: int  # how many folds
    fold: Indices  # for each cluster
    segment_start: Indices  # segments + 1: runs of rows, each within one episode
    cluster: Indices  # for each segment
    whole: bool  # the segments are the episodes, and begin where they do

    def rows(self, fold: int) -> tuple[Indices, Indices, Indices]:
        """The rows of a fold, its segments, and where each of those begins among its rows."""
        segments = np.flatnonzero(self.fold[self.cluster] == fold)
        begin = self.segment_start[segments]
        sizes = self.segment_start[segments + 1] - begin
        first = np.cumsum(sizes) - sizes
        return np.arange(sizes.sum()) + np.repeat(begin - first, sizes), segments, first

    def row_clusters(self) -> Indices:
        return np.repeat(self.cluster, np.diff(self.segment_start))

    def influence(self, start: Floats, terms: Floats) -> Influence:
        """The mean of `start` plus the sum of `terms`, where both are for each segment."""
        parts: Array = np.bincount(self.cluster, terms + (start - start.mean()) / len(start), len(self.fold))
        return Influence(float(start.mean() + terms.sum()), parts)

    def start_values(self, log: Log, values: Floats, segments: Indices) -> Floats:
        """For some segments, from the value of each state. Those that are no episodes all get the mean."""
        if self.whole:
            return values[log.state[self.segment_start[segments]]]
        return np.full(len(segments), values[log.starts].mean())

    def each(self, job: Callable[[int], T], done: Callable[[int], object], threaded: bool) -> list[T]:
        """Call `job` with each fold, and `done` with the number that are finished."""
        results = []
        pool = ThreadPoolExecutor(min(core_count(), MOST_THREADS) if threaded else 1)
        try:
            for result in pool.map(job, range(self.size)):
                results.append(result)
                done(len(results))
        finally:
            pool.shutdown(cancel_futures=True)
        return results


def grouped_folds(log: Log, count: int, seed: int) -> Folds:
    """Up to `count` folds of whole clusters. The clusters depend on the log alone."""
    segment_start, cluster, whole = (
        log.episode_start,
        log.unit,
        np.array_equal(log.starts, log.state[log.episode_start[:-1]]),
    )
    if cluster.max() + 1 < FEWEST_CLUSTERS:
        length = max(SHORTEST_SEGMENT, len(log) // (2 * FEWEST_CLUSTERS))
        segment_start = np.append(np.flatnonzero(log.step % length == 0), len(log))
        whole = whole and len(segment_start) == len(log.episode_start)
        unit = log.for_rows(log.unit)[segment_start[:-1]]
        cluster = np.argsort(np.argsort(unit, kind="stable"))
    clusters = int(cluster.max()) + 1
    count = min(count, clusters)
    fold = random_stream(seed, "folds").permutation(np.arange(clusters, dtype=np.int32) % count)
    return Folds(count, fold, segment_start, cluster, whole)
