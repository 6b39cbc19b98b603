"""What a fitted policy gains, judged by rows that did not choose it.

The method is run once without each fold. The fold's rows then correct what that run believes: each adds
its TD error, weighted by how much more often the policy would meet its pair than the log did. This is the
doubly robust estimate with marginal weights (Kallus and Uehara, "Double reinforcement learning", 2020).
Past practice is valued by the same rows, so that the luck which both share cancels.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.estimate import Estimate
from qrover.core.threads import cores
from qrover.offline.cautious import ROUNDING, Advice
from qrover.offline.counts import Counted, ratio
from qrover.offline.folds import Folds, Verdict

THREADED_FROM = 50_000  # outcomes
MOST_THREADS = 4  # each holds a model of its own
DOUBTED_ROWS = 150  # a chosen action with this many rows is half believed to lead where it was seen to
T = TypeVar("T")

# From a model, the values of past practice in it, and the log's rows that were left out of it.
Method = Callable[[Counted, Floats, Indices], Advice]


class Held(NamedTuple):
    """The rows of one fold."""

    rows: Indices
    pieces: Indices
    first: Indices
    outcome: Indices
    reward: Floats


class Terms(NamedTuple):
    """What one fold says of one policy."""

    start: Floats  # the value that was believed, for each piece that is an episode
    errors: Floats  # the weighted TD errors, for each piece


class CrossFit:
    def __init__(self, model: Counted, folds: Folds) -> None:
        self.model, self.tally, self.folds = model, model.tally, folds
        starts = self.tally.log.starts
        self.start = np.bincount(starts, minlength=self.tally.places) / len(starts)
        self.practice_occupancy = model.occupancy(model.practice, self.start)
        self.practice_weight = self.weights(model.practice, self.practice_occupancy)

    def weights(self, policy: Floats, occupancy: Floats) -> Floats:
        """How much one row of each pair counts towards a policy's value."""
        return ratio((occupancy[:-2] * self.model.known)[self.tally.owner] * policy, self.model.visits)

    def occupancy(self, policy: Floats) -> Floats:
        return self.model.occupancy(self.model.ending(policy), self.start, self.practice_occupancy, 1e-6)

    def advised_weights(self, advice: Advice) -> Floats:
        """A chosen action seems to lead to lucky states more often than it does, so its paths are shrunk."""
        model = self.model
        trust = np.maximum(advice.evidence.trust, model.visits / (model.visits + DOUBTED_ROWS))
        occupancy = self.occupancy(model.following(advice.chosen, trust))
        return self.weights(model.following(advice.chosen), occupancy)

    def each_fold(self, job: Callable[[Held, Counted], T], done: Callable[[int], object]) -> list[T]:
        """Call `job` with each fold, and the model of all other rows."""
        model, tally = self.model, self.tally

        def run(fold: int) -> T:
            rows, pieces, first = self.folds.rows(fold)
            held = Held(rows, pieces, first, tally.outcome[rows].astype(np.intp), tally.log.reward[rows])
            if self.folds.size == 1:
                return job(held, model)
            others = model.sums.less(tally.sums(held.outcome, held.reward))
            return job(held, Counted(tally, others, model.discount))

        results = []
        pool = ThreadPoolExecutor(min(cores(), MOST_THREADS) if len(tally.pair) > THREADED_FROM else 1)
        try:
            for result in pool.map(run, range(self.folds.size)):
                results.append(result)
                done(len(results))
        finally:
            pool.shutdown(cancel_futures=True)
        return results

    def terms(
        self, held: Held, values: Floats, q: Floats, weight: Floats, factor: Floats | None = None
    ) -> Terms:
        """`q` is what was expected of each pair. A row's weight is multiplied by its `factor`."""
        tally = self.tally
        by_outcome = tally.for_outcomes(weight) * tally.weight
        ahead = self.model.discount * values[tally.reached] - tally.for_outcomes(q)
        errors = by_outcome[held.outcome] * (held.reward + ahead[held.outcome])
        errors = np.add.reduceat(errors if factor is None else errors * factor[held.rows], held.first)
        if self.folds.whole:
            return Terms(values[tally.log.state[held.rows[held.first]]], errors)
        return Terms(np.full(len(held.pieces), (self.start * values).sum()), errors)

    def by_piece(self, pieces: Sequence[Indices], terms: Sequence[Terms]) -> tuple[float, Floats]:
        """The estimate, and each piece's part in its error."""
        start, errors = np.empty((2, len(self.folds.cluster)))
        for own, each in zip(pieces, terms, strict=True):
            start[own], errors[own] = each
        return float(start.mean() + errors.sum()), errors + (start - start.mean()) / len(start)

    def judge(
        self, advice: Advice, method: Method, confidence: float, done: Callable[[int], object]
    ) -> Verdict:
        """`advice` is what the `method` made of the whole log."""
        owner, folds = self.tally.owner, self.folds

        def job(held: Held, others: Counted) -> tuple[Indices, Terms, Terms, Floats]:
            own = method(others, others.values(others.practice, advice.practice_values, 1e-10), held.rows)
            weight = self.advised_weights(own)
            before = self.terms(held, own.practice_values, own.practice_values[owner], self.practice_weight)
            return held.pieces, before, self.terms(held, own.values, own.values[owner], weight), weight

        pieces, before, after, weights = zip(*self.each_fold(job, done), strict=True)
        (old, old_parts), (new, new_parts) = self.by_piece(pieces, before), self.by_piece(pieces, after)
        shift, more = self._beyond_folds(advice, np.array(weights), folds.variance(new_parts - old_parts))
        modelled, gain = float((self.start * advice.practice_values).sum()), new - old + shift
        rounding = (ROUNDING * float(abs(advice.values).max())) ** 2
        past = self._baseline(modelled, old_parts, confidence)
        if not (self.model.practice[advice.chosen[advice.chosen >= 0]] < 1).any():  # whatever the folds did
            # With no other doubt to cover for it, differences that were shrunk away must count in full.
            seen = float((self.practice_weight**2 * self.model.visits * advice.evidence.measured**2).sum())
            copying = max(self._copying(advice, self.practice_weight), seen) + rounding
            return Verdict(past, past, folds.estimate(0.0, 0 * old_parts, confidence, copying))
        gained = folds.estimate(gain, new_parts - old_parts, confidence, more + rounding)
        gained = replace(gained, low=gained.low - max(shift, 0))  # no row that was held out bears this out
        value = folds.estimate(past.mean + gain, new_parts, confidence, more + (past.mean - modelled) ** 2)
        return Verdict(past, value, gained)

    def _baseline(self, modelled: float, parts: Floats, confidence: float) -> Estimate:
        """Whole episodes need no model, so their value is right even if the states leave something out."""
        log, discount = self.tally.log, self.model.discount
        if log.cut_off or not self.folds.whole or discount == 1:  # at discount 1 the two are the same
            return self.folds.estimate(modelled, parts, confidence)
        returns = log.signed(log.returns(discount))
        return self.folds.estimate(
            float(returns.mean()), (returns - returns.mean()) / len(returns), confidence
        )

    def _beyond_folds(self, advice: Advice, weights: Floats, sampling: float) -> tuple[float, float]:
        """What the policy of all rows gains over the folds' own, and the variance that `sampling` lacks."""
        model, evidence = self.model, advice.evidence
        weight, usual, noise = (
            self.advised_weights(advice),
            weights.mean(axis=0),
            model.visits * evidence.noise,
        )
        # A few episodes can agree by chance, so the variance is at least that of independent rows.
        least = float((noise * (weights - self.practice_weight) ** 2).sum()) / len(weights)
        # Each fold helps to choose the policies that the others judge, which ties their errors together:
        # by as much as the policies differ, and at most so as to double the variance.
        shared = min(
            max(least, sampling), float((noise * (weights - usual) ** 2).sum()) * (1 - 1 / len(weights))
        )
        taken, by_folds = weight * model.visits, usual * model.visits
        apart = (
            taken
            - by_folds * ratio(self.tally.by_state(taken), self.tally.by_state(by_folds))[self.tally.owner]
        )
        shift = float((apart * evidence.advantage).sum())
        doubt = shift**2 + float((apart**2 * evidence.variance).sum())
        return shift, max(least - sampling, 0) + shared + self._copying(advice, weight) + doubt

    def _copying(self, advice: Advice, weight: Floats) -> float:
        """The variance that comes of keeping past practice in the shares that the log happens to show."""
        kept, evidence = (advice.chosen < 0)[self.tally.owner], advice.evidence
        return float(
            (kept * weight**2 * self.model.visits * (evidence.advantage**2 + evidence.variance)).sum()
        )
