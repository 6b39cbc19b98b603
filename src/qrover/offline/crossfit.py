"""The doubly robust estimate of a policy's value on labelled states, by cross-fitting.

    value = mean V(start) + Σ w(s, a) (r + γ V(s') - Q(s, a))

V and Q come from the empirical MDP of the other folds. The marginal importance weight w is the policy's
discounted occupancy of the pair, over the log's count of it (Kallus and Uehara, "Double reinforcement
learning", 2020). A gain is the difference between two such estimates on the same rows, so that the luck which
they share cancels.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.offline.chains import Chain
from qrover.offline.empirical import EmpiricalModel, divided
from qrover.offline.folds import Folds
from qrover.offline.intervals import Influence, Range, one_more_row

THREADED_FROM = 50_000  # outcomes
RICH_ROWS = 10  # of a state, for other folds to stand in for a row that leads there
FEW_REPLACEABLE = 0.25  # of the rows, below which no fold is left out of the weights
OWN_EFFECT_HORIZONS, MOST_STEPS = 4, 60  # for which a row's effect on its own weight is followed
T = TypeVar("T")


class HeldOut(NamedTuple):
    """The rows of one fold."""

    rows: Indices
    segments: Indices
    first: Indices  # where each segment begins among the rows
    outcome: Indices
    reward: Floats


class Terms(NamedTuple):
    """What one fold says of one policy."""

    segments: Indices
    start: Floats  # V, for each segment
    errors: Floats  # the sum of the weighted TD errors, for each segment
    weight: Floats  # for each pair


class CrossFit:
    def __init__(self, model: EmpiricalModel, folds: Folds) -> None:
        self.model, self.counts, self.folds = model, model.counts, folds
        starts = self.counts.log.starts
        self.start = np.bincount(starts, minlength=self.counts.places) / len(starts)
        self.behaviour_values = model.values(model.behaviour)
        self.behaviour_occupancy = model.occupancy(model.behaviour, self.start)
        self._stalls = model.preconditioner.needed
        self.behaviour_weight = self.weights(model.behaviour, self.behaviour_occupancy)

    def weights(self, policy: Floats, occupancy: Floats) -> Floats:
        """How much one row of each pair counts towards a policy's value."""
        return divided((occupancy[:-2] * self.model.known)[self.counts.owner] * policy, self.model.visits)

    def occupancy(self, policy: Floats) -> Floats:
        return self.model.occupancy(self.model.ending(policy), self.start, self.behaviour_occupancy, 1e-6)

    def held_out_occupancies(self, held: Sequence[HeldOut], policies: Sequence[Floats]) -> list[Floats]:
        """For each fold, that of the other folds' policies, each moving as its held-out rows do.

        In the rows that chose it, an action leads to lucky states more often than it really does. And a row
        that lifted its own weight, by leading back to its state, would bias the estimate.
        """
        model, counts = self.model, self.counts

        def moves(own: HeldOut, policy: Floats) -> Floats:
            weight = None if counts.row_weight is None else counts.row_weight[own.rows]
            seen = np.bincount(own.outcome, weight, len(counts.weight)) * counts.weight
            return seen * counts.for_outcomes(policy)

        def chain(rows: Floats) -> Chain:
            moved = copy.copy(model)
            moved.transition = counts.matrix(rows * counts.for_outcomes(divided(1.0, counts.by_pair(rows))))
            return moved.chain(policy)

        parts = [moves(own, each) for own, each in zip(held, policies, strict=True)]
        policy = model.ending(np.mean(policies, axis=0))
        # Each pair gets one more row, in the shares of all its own, so that a thin one cannot become a trap.
        total = sum(parts) + model.transition.data * counts.for_outcomes(policy)
        whole = self.behaviour_occupancy
        if any(each is not model.behaviour for each in policies):
            whole = chain(total).occupancy(self.start, whole, 1e-6)

        # Rows that lead to thin states stay in, since no other rows would carry the policy there.
        rich = np.append(model.state_visits >= RICH_ROWS, [True, True])
        replaceable = (model.transition @ rich) ** 4
        if len(parts) == 1 or np.average(replaceable, weights=model.visits) < FEW_REPLACEABLE:
            return [whole] * len(parts)

        def without(fold: int) -> Floats:
            """A row's effect on its own state fades within some steps."""
            left_out, occupancy = parts[fold] * counts.for_outcomes(replaceable), whole
            backwards = chain(total - left_out).matrix.T
            for _ in range(min(math.ceil(OWN_EFFECT_HORIZONS * whole[:-2].sum()), MOST_STEPS)):
                occupancy = self.start + backwards @ occupancy
            return occupancy

        return self.each_fold(without, lambda _: None)

    def split(self, fold: int) -> tuple[HeldOut, EmpiricalModel]:
        """The rows of a fold, and the model of all other rows."""
        model, counts = self.model, self.counts
        rows, segments, first = self.folds.rows(fold)
        held = HeldOut(rows, segments, first, counts.outcome[rows].astype(np.intp), counts.log.reward[rows])
        if self.folds.size == 1:
            return held, model
        sums = counts.sums(held.outcome, held.reward, rows)
        others = EmpiricalModel(counts, model.sums.less(sums), model.discount)
        others.preconditioner.needed = self._stalls
        return held, others

    def each_fold(self, job: Callable[[int], T], done: Callable[[int], object]) -> list[T]:
        return self.folds.each(job, done, threaded=len(self.counts.pair) > THREADED_FROM)

    def terms(self, held: HeldOut, values: Floats, q: Floats, weight: Floats) -> Terms:
        """`q` is what was expected of each pair."""
        counts = self.counts
        ahead = self.model.discount * values[counts.reached] - counts.for_outcomes(q)
        errors = held.reward + ahead[held.outcome]
        errors *= (counts.for_outcomes(weight) * counts.weight)[held.outcome]
        if counts.row_weight is not None:
            errors *= counts.row_weight[held.rows]
        start = self.folds.start_values(counts.log, values, held.segments)
        return Terms(held.segments, start, np.add.reduceat(errors, held.first), weight)

    def policy_terms(
        self, held: Sequence[HeldOut], policies: Sequence[Floats], values: Sequence[Floats]
    ) -> tuple[list[Terms], Floats]:
        """Of each fold's own policy, which expects V(s) of its actions. Also gives their mean occupancy."""
        occupancies = self.held_out_occupancies(held, policies)

        def terms(k: int) -> Terms:
            weight = self.weights(policies[k], occupancies[k])
            return self.terms(held[k], values[k], values[k][self.counts.owner], weight)

        return self.each_fold(terms, lambda _: None), np.mean(occupancies, axis=0)

    def behaviour_terms(self, held: Sequence[HeldOut], values: Sequence[Floats]) -> list[Terms]:
        return self.policy_terms(held, [self.model.behaviour] * len(held), values)[0]

    def behaviour_values_of(self, others: EmpiricalModel) -> Floats:
        return others.values(others.behaviour, self.behaviour_values, 1e-6)

    def influence(self, terms: Sequence[Terms], residuals: Range, less: Sequence[Terms] = ()) -> Influence:
        """The value that the folds' `terms` give, or its gain over another. `residuals` are of any row."""
        start, errors = np.zeros((2, len(self.folds.cluster)))
        for sign, own in ((1, terms), (-1, less)):
            for each in own:
                start[each.segments] += sign * each.start
                errors[each.segments] += sign * each.errors
        weights = np.array([each.weight for each in terms]) - ([each.weight for each in less] or 0)
        scale, visits = self.counts.design_effect, self.model.visits
        unseen = one_more_row(np.ravel(weights * scale), residuals, np.tile(visits / scale, len(terms)))
        return self.folds.influence(start, errors)._replace(unseen=unseen)
