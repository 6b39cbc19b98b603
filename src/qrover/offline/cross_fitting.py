"""Cross-fitting: grouped k-fold, and the choice among candidate policies by their held-out gains.

A learner runs once without each fold, and that fold's rows evaluate the run. So no row evaluates a policy or
a model that it helped to fit (Chernozhukov and others, "Double/debiased machine learning", 2018).
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.linalg  # noqa: F401  # so that the thread controller finds SciPy's own BLAS too

from qrover.core.arrays import Array, Arrays, Floats, Indices, concatenated_ranges
from qrover.core.concurrency import core_count
from qrover.core.estimate import Estimate
from qrover.core.labels import Label
from qrover.core.seeds import random_stream
from qrover.logs.log import Log
from qrover.offline.intervals import ClusteredEstimate, Range
from qrover.policies.fitted import FittedPolicy

FEWEST_CLUSTERS = 20  # with fewer episodes, each is cut into segments
SHORTEST_SEGMENT = 10  # rows
MOST_THREADS = 4  # each holds a model of its own
SELECTION_CONFIDENCE = 0.9  # of the interval that must lie above 0, for a change with no other evidence
SELECTION_MARGIN = 1.0  # standard errors, by which a later candidate must beat an earlier one
NEARLY_EVERYWHERE = 0.95  # of the rows must support an action, for it to count as a policy of its own

T = TypeVar("T")
Tick = Callable[[], object]  # called after each step of a long job, to report progress


class FoldRows(NamedTuple):
    rows: Indices
    segments: Indices
    first: Indices  # where each segment begins among the rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Folds:
    """A cluster is a set of rows taken to be independent of the others: all of one machine, as a rule."""

    count: int
    cluster_fold: Indices  # for each cluster
    segment_start: Indices  # segments + 1: runs of rows, each within one episode
    segment_cluster: Indices  # for each segment
    whole_episodes: bool  # the segments are the episodes, and begin in their start states

    @property
    def clusters(self) -> int:
        return len(self.cluster_fold)

    @property
    def segments(self) -> int:
        return len(self.segment_cluster)

    def rows(self, fold: int) -> FoldRows:
        segments = np.flatnonzero(self.cluster_fold[self.segment_cluster] == fold)
        begin = self.segment_start[segments]
        sizes = self.segment_start[segments + 1] - begin
        return FoldRows(concatenated_ranges(begin, sizes), segments, np.cumsum(sizes) - sizes)

    def row_clusters(self) -> Indices:
        return np.repeat(self.segment_cluster, np.diff(self.segment_start))

    def start_values(self, log: Log, values: Floats, segments: Indices) -> Floats:
        """V(start) for some segments, from V of each state. Those that are no episodes all get the mean."""
        if self.whole_episodes:
            return values[log.state[self.segment_start[segments]]]
        return np.full(len(segments), values[log.starts].mean())

    def estimate(self, averaged: Floats, summed: Floats | None = None) -> ClusteredEstimate:
        return clustered_estimate(self.segment_cluster, averaged, summed)


def clustered_estimate(cluster: Indices, averaged: Floats, summed: Floats | None = None) -> ClusteredEstimate:
    """The mean of `averaged` plus the sum of `summed`. Each item of those belongs to a `cluster`."""
    summed = np.zeros(len(averaged)) if summed is None else summed
    influence: Array = np.bincount(cluster, summed + (averaged - averaged.mean()) / len(averaged))
    return ClusteredEstimate(float(averaged.mean() + summed.sum()), influence)


def grouped_folds(log: Log, count: int, seed: int) -> Folds:
    """Up to `count` folds of whole clusters. The clusters depend on the log alone."""
    segment_start, cluster = log.episode_start, log.unit
    whole_episodes = np.array_equal(log.starts, log.state[log.episode_start[:-1]])
    if cluster.max() + 1 < FEWEST_CLUSTERS:
        length = max(SHORTEST_SEGMENT, len(log) // (2 * FEWEST_CLUSTERS))
        segment_start = np.append(np.flatnonzero(log.step % length == 0), len(log))
        whole_episodes = whole_episodes and len(segment_start) == len(log.episode_start)
        unit = log.for_rows(log.unit)[segment_start[:-1]]
        cluster = np.argsort(np.argsort(unit, kind="stable"))
    clusters = int(cluster.max()) + 1
    count = min(count, clusters)
    return Folds(
        count=count,
        cluster_fold=random_stream(seed, "folds").permutation(np.arange(clusters, dtype=np.int32) % count),
        segment_start=segment_start,
        segment_cluster=cluster,
        whole_episodes=whole_episodes,
    )


def map_folds(
    job: Callable[[int], T], count: int, tick: Tick | None = None, threaded: bool = True
) -> list[T]:
    """The result of `job` for each of `count` folds."""
    results = []
    pool = ThreadPoolExecutor(min(core_count(), MOST_THREADS) if threaded else 1)
    try:
        for result in pool.map(job, range(count)):
            results.append(result)
            if tick:
                tick()
    finally:
        pool.shutdown(cancel_futures=True)
    return results


class ActionSummary(NamedTuple):
    """How a policy that is no table uses one action."""

    action: Label
    behaviour_share: float  # of the log's decisions
    policy_share: float
    advantage: Estimate | None = None  # over the behaviour policy, where the policy takes the action


@dataclass(frozen=True, kw_only=True)
class ExplainedPolicy:
    """A policy, with the figures that a report shows for it."""

    policy: FittedPolicy
    effective_rows: float  # the effective sample size of its importance ratios
    by_state: Arrays = field(default_factory=dict)  # for a table
    by_action: tuple[ActionSummary, ...] = ()  # otherwise
    claimed: float | None = None  # the value that a textbook method expects of its own policy


class Candidate(NamedTuple):
    gain: ClusteredEstimate  # over the behaviour policy
    build: Callable[[], ExplainedPolicy]  # costly, and so called only for the candidate that is selected
    corroborated: bool = False  # by other evidence, so that the held-out rows need only favour it


@dataclass(frozen=True, kw_only=True)
class CandidateSet:
    """What a learner makes of a log."""

    baseline: ClusteredEstimate  # the value of the behaviour policy
    clone: Candidate  # behaviour cloning: the behaviour policy, as far as the log tells what it was
    learned: list[Candidate]  # in order of preference
    constant: Candidate | None = None  # the best single action, if any is supported nearly everywhere
    constant_action: int = -1
    notes: list[str]

    def select(self) -> Candidate:
        """The clone, unless the held-out rows favour a change. A later candidate must beat an earlier one."""
        selected = None
        for candidate in [*self.learned, *([self.constant] if self.constant else [])]:
            gain = candidate.gain.minus(self.clone.gain) if self.clone.gain.mean else candidate.gain
            significant = gain.interval(SELECTION_CONFIDENCE).low > 0
            likely = candidate.corroborated and gain.mean + gain.pseudo_row.low > 0
            if (significant or likely) and (selected is None or _beats(candidate.gain, selected.gain)):
                selected = candidate
        return selected or self.clone


def _beats(gain: ClusteredEstimate, other: ClusteredEstimate) -> bool:
    difference, extra_bias = gain.minus(other), max(other.bias.low - gain.bias.low, 0)
    return difference.mean > SELECTION_MARGIN * difference.variance**0.5 + extra_bias


def clone_gain(measured: ClusteredEstimate, confidence: float, unmodelled: float = 0.0) -> ClusteredEstimate:
    """A clone of the behaviour policy gains 0, unless its `measured` gain shows that it is another policy.

    `unmodelled` is what its errors may be worth, through differences between actions that the model missed.
    """
    interval = measured.with_bias(-unmodelled, unmodelled).interval(confidence)
    if not interval.low <= 0 <= interval.high:
        return measured
    return ClusteredEstimate(0.0, np.zeros(len(measured.influence)), bias=Range(interval.low, interval.high))
