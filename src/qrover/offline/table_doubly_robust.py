"""The doubly robust estimate of a policy's value on labelled states, by cross-fitting.

    value = mean V(start) + Σ w(s, a) (r + γ V(s') - Q(s, a))

V and Q come from the empirical MDP of the other folds. The marginal importance weight w is the policy's
discounted occupancy of the pair, over the log's count of it (Kallus and Uehara, "Double reinforcement
learning", 2020). A gain is the difference between two such estimates on the same rows, so that the noise
which they share cancels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.mdp.empirical import safe_divide
from qrover.offline.checks import Residuals, refuse_confounders
from qrover.offline.cross_fitting import Folds, Tick, map_folds
from qrover.offline.empirical import EmpiricalModel
from qrover.offline.intervals import ClusteredEstimate, Range, pseudo_row_effect, residual_range, tail_losses
from qrover.planning.linear import MarkovChain

THREADED_FROM = 50_000  # outcomes
ACCURACY = 1e-6  # of the folds' values and occupancies
WELL_VISITED = 10  # rows of a state, for other folds to stand in for a row that leads there
FEWEST_REPLACEABLE = 0.25  # of the rows, below which no fold is left out of the weights
SELF_EFFECT_HORIZONS, MOST_STEPS = 4, 60  # for which a row's effect on its own weight is followed
T = TypeVar("T")


class HeldOut(NamedTuple):
    """The rows of one fold."""

    rows: Indices
    segments: Indices
    first: Indices  # where each segment begins among the rows
    outcome: Indices
    reward: Floats


class FoldTerms(NamedTuple):
    """One fold's terms in the estimate of one policy."""

    segments: Indices
    start_value: Floats  # for each segment
    correction: Floats  # for each segment: the sum of its weighted TD errors
    weight: Floats  # for each pair: w(s, a)


class TableDoublyRobust:
    """`model` is that of all rows."""

    def __init__(self, model: EmpiricalModel, folds: Folds) -> None:
        self.model, self.counts, self.folds = model, model.counts, folds
        starts = self.counts.log.starts
        self.start = np.bincount(starts, minlength=self.counts.size) / len(starts)
        self.behaviour_values = model.values(model.behaviour)
        self.behaviour_occupancy = model.occupancy(model.behaviour, self.start)
        self.behaviour_weight = self.weights(model.behaviour, self.behaviour_occupancy)
        # Read once, so that no fold's solver depends on what another thread has solved meanwhile.
        self._needs_preconditioner = model.preconditioner.needed

    def map_folds(self, job: Callable[[int], T], tick: Tick | None = None) -> list[T]:
        return map_folds(job, self.folds.count, tick, threaded=len(self.counts.next_state) > THREADED_FROM)

    def split(self, fold: int) -> tuple[HeldOut, EmpiricalModel]:
        """The rows of a fold, and the model of all other rows."""
        model, counts = self.model, self.counts
        rows, segments, first = self.folds.rows(fold)
        outcome, reward = counts.row_outcome[rows].astype(np.intp), counts.log.reward[rows]
        held = HeldOut(rows=rows, segments=segments, first=first, outcome=outcome, reward=reward)
        if self.folds.count == 1:
            return held, model
        training = EmpiricalModel(
            counts, model.sums.minus(counts.sums(rows, outcome, reward)), model.discount
        )
        training.preconditioner.needed = self._needs_preconditioner
        return held, training

    def behaviour_values_in(self, training: EmpiricalModel) -> Floats:
        return training.values(training.behaviour, self.behaviour_values, ACCURACY)

    def weights(self, policy: Floats, occupancy: Floats) -> Floats:
        """w(s, a) = d(s) π(a|s) / N(s, a), where d is the occupancy."""
        counts, model = self.counts, self.model
        return safe_divide((occupancy[counts.logged] * model.known)[counts.pair_state] * policy, model.visits)

    def occupancy(self, policy: Floats) -> Floats:
        proper = self.model.made_proper(policy)
        return self.model.occupancy(proper, self.start, self.behaviour_occupancy, ACCURACY)

    def terms(self, held: HeldOut, values: Floats, q: Floats, weight: Floats) -> FoldTerms:
        counts = self.counts
        by_outcome = self.model.discount * values[counts.next_state] - counts.for_outcomes(q)
        errors = held.reward + by_outcome[held.outcome]
        errors *= (counts.for_outcomes(weight) * counts.censoring_weight)[held.outcome]
        if counts.row_weight is not None:
            errors *= counts.row_weight[held.rows]
        start_value = self.folds.start_values(counts.log, values, held.segments)
        return FoldTerms(held.segments, start_value, np.add.reduceat(errors, held.first), weight)

    def policy_terms(
        self, held: Sequence[HeldOut], policies: Sequence[Floats], values: Sequence[Floats]
    ) -> tuple[list[FoldTerms], Floats]:
        """The terms of each fold's own policy, with V(s) in place of Q(s, a), and their mean occupancy."""
        occupancies = self._held_out_occupancies(held, policies)

        def terms(fold: int) -> FoldTerms:
            weight = self.weights(policies[fold], occupancies[fold])
            return self.terms(held[fold], values[fold], values[fold][self.counts.pair_state], weight)

        return self.map_folds(terms), np.mean(occupancies, axis=0)

    def behaviour_terms(self, held: Sequence[HeldOut], values: Sequence[Floats]) -> list[FoldTerms]:
        terms, _ = self.policy_terms(held, [self.model.behaviour] * len(held), values)
        return terms

    def estimate(
        self, terms: Sequence[FoldTerms], residuals: Range, baseline: Sequence[FoldTerms] = ()
    ) -> ClusteredEstimate:
        """The value from the folds' `terms`, or its gain over a `baseline`. `residuals` bound any row's."""
        start_value, correction = np.zeros((2, self.folds.segments))
        for sign, folds in ((1, terms), (-1, baseline)):
            for fold in folds:
                start_value[fold.segments] += sign * fold.start_value
                correction[fold.segments] += sign * fold.correction
        weights = np.array([fold.weight for fold in terms]) - ([fold.weight for fold in baseline] or 0)
        scale, visits = self.counts.design_effect, self.model.visits
        pseudo_row = pseudo_row_effect(
            np.ravel(weights * scale), residuals, np.tile(visits / scale, len(terms))
        )
        return replace(self.folds.estimate(start_value, correction), pseudo_row=pseudo_row)

    def refuse_confounders(self) -> None:
        """On labelled states, a residual is the difference from the mean of a state or a pair."""
        counts, log = self.counts, self.counts.log
        if not (log.covariates and log.covariates.levels):
            return
        rows = log.covariates.rows
        state, action, outcome = log.state[rows], log.action[rows], counts.row_outcome[rows]

        def residual(variable: Floats, given_action: bool) -> Floats:
            group = counts.outcome_pair[outcome] if given_action else state
            return variable - safe_divide(np.bincount(group, variable), np.bincount(group))[group]

        next_state = counts.next_state[outcome]
        next_value = self.behaviour_values[np.where(next_state == counts.censored, state, next_state)]
        residuals = Residuals(
            of=residual,
            of_action=lambda tested: residual((action == tested) * 1.0, False),
            outcome=log.reward[rows] + self.model.discount * next_value,
            cluster=self.folds.row_clusters()[rows],
        )
        refuse_confounders(log, residuals)

    def _held_out_occupancies(self, held: Sequence[HeldOut], policies: Sequence[Floats]) -> list[Floats]:
        """For each fold, the occupancy of the other folds' policies, each moving as its held-out rows do.

        In the rows that chose it, an action leads to good states more often than it really does. And a row
        that raised its own weight, by leading back to its state, would bias the estimate.
        """
        model, counts = self.model, self.counts
        transitions = [
            counts.weighted_count(fold.rows, fold.outcome) * counts.for_outcomes(policy)
            for fold, policy in zip(held, policies, strict=True)
        ]
        mean_policy = model.made_proper(np.mean(policies, axis=0))

        def chain(count: Floats) -> MarkovChain:
            return model.chain(
                mean_policy, count * counts.for_outcomes(safe_divide(1.0, counts.by_pair(count)))
            )

        # Each pair gets a pseudo-row, spread as all of its rows are, so that a thin one cannot become a trap.
        total = sum(transitions) + model.transition.data * counts.for_outcomes(mean_policy)
        pooled = self.behaviour_occupancy
        if any(policy is not model.behaviour for policy in policies):
            pooled = chain(total).occupancy(self.start, pooled, ACCURACY)

        # Rows that lead to thin states stay in, since no other rows would carry the policy there.
        well_visited = counts.with_sentinels(model.state_visits >= WELL_VISITED, True, True)
        replaceable = (model.transition @ well_visited) ** 4
        if len(held) == 1 or np.average(replaceable, weights=model.visits) < FEWEST_REPLACEABLE:
            return [pooled] * len(held)
        steps = min(math.ceil(SELF_EFFECT_HORIZONS * pooled[counts.logged].sum()), MOST_STEPS)

        def without(fold: int) -> Floats:
            """A row's effect on its own state fades within some steps, so those suffice."""
            transposed = chain(total - transitions[fold] * counts.for_outcomes(replaceable)).matrix.T
            occupancy = pooled
            for _ in range(steps):
                occupancy = self.start + transposed @ occupancy
            return occupancy

        return self.map_folds(without)


class TailLosses:
    """Rare, large losses, for which an allowance in standard deviations is not enough.

    They are found among the TD errors of a policy with these `values`. `residuals` is the range of what one
    row can add: its TD error within its pair, or a tail loss.
    """

    def __init__(self, model: EmpiricalModel, values: Floats) -> None:
        counts = self.counts = model.counts
        reward, outcome, q = counts.log.reward, counts.row_outcome, counts.for_outcomes(model.q(values))
        expected = q - counts.for_outcomes(model.reward)  # stands in where the next state is censored
        next_value = np.where(
            counts.censoring_weight > 0, model.discount * values[counts.next_state], expected
        )
        losses = tail_losses(reward + (next_value - values[counts.pair_state[counts.outcome_pair]])[outcome])
        self.rows = np.flatnonzero(losses)
        self.loss, self.pair = losses[self.rows], counts.outcome_pair[outcome[self.rows]]
        self.residuals = residual_range(counts.log, reward + (next_value - q)[outcome], -self.loss)

    def unseen_loss(self, model: EmpiricalModel, left_out: Indices) -> Floats:
        """For each pair: the mean loss that its rows may have missed, beyond that of its state's actions.

        An action's rate of losses is taken over all states, with one more loss as large as the worst of any
        action. That rate is the prior of each of its pairs, and weighs as much as one loss does.
        """
        counts, action, loss = self.counts, self.counts.pair_action, self.loss * ~np.isin(self.rows, left_out)
        if not (worst := loss.max(initial=0)):
            return np.zeros(counts.pairs)
        observed = np.bincount(self.pair, loss, counts.pairs)
        rate = (np.bincount(action, observed) + worst) / (np.bincount(action, model.visits) + 1)
        expected = (observed + worst) / (model.visits + worst / rate[action])
        missed = np.maximum(expected - safe_divide(observed, model.visits), 0)
        return np.maximum(missed - model.behaviour_mean(missed)[counts.pair_state], 0)
