"""`fit` for labelled states: a method's policy on the empirical MDP, judged by cross-fitting."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.logs.log import Log
from qrover.offline.advice import by_state, policy_of, ungrouped
from qrover.offline.candidates import NEARLY_EVERYWHERE, Advice, Candidate, Proposals, as_no_change
from qrover.offline.checks import remarks
from qrover.offline.crossfit import CrossFit, HeldOut, Terms
from qrover.offline.empirical import Counts, EmpiricalModel, divided
from qrover.offline.folds import Folds
from qrover.offline.improvement import ROUNDING, Improved, assess, improve
from qrover.offline.intervals import Influence
from qrover.offline.ordered_actions import Grouping
from qrover.offline.settings import FitSettings
from qrover.offline.tails import TailLosses

CLEAR_DIFFERENCES = 2.0  # the log likelihood ratio for "actions differ"
MANY_CHANGES = 50
NO_ROWS = np.empty(0, int)


class FoldRun(NamedTuple):
    held: HeldOut
    behaviour_values: Floats
    chances: Floats  # of the policy that was learned without the fold, for each pair
    values: Floats
    single: tuple[int, Terms] | None


class TableLearner:
    def __init__(
        self, log: Log, discount: float, folds: Folds, grouping: Grouping, settings: FitSettings
    ) -> None:
        self.log, self.grouping, self.settings = log, grouping, settings
        self.counts = counts = Counts(log, reweighted=True, whole_states=True)
        self.model = model = EmpiricalModel(counts, counts.total, discount)
        self.crossfit = self.as_logged = CrossFit(model, folds)
        if counts.row_weight is not None:
            self.as_logged = CrossFit(EmpiricalModel(plain := Counts(log), plain.total, discount), folds)
        self.tails = TailLosses(model, self.crossfit.behaviour_values)
        self.improved, self.claimed_q = self.learn(model, self.crossfit.behaviour_values, NO_ROWS)
        possible = model.state_visits[counts.owner] * counts.overlap * (model.visits >= settings.min_visits)
        self.everywhere = np.bincount(counts.action, possible) >= NEARLY_EVERYWHERE * model.visits.sum()
        self.everywhere &= len(log.actions) > 1

    def learn(
        self, model: EmpiricalModel, behaviour_values: Floats, left_out: Indices
    ) -> tuple[Improved, Floats | None]:
        """A textbook method also gives the Q-values that it claims."""
        settings = self.settings
        if settings.method == "cautious":
            hidden = self.tails.hidden(model, left_out)
            return improve(model, behaviour_values, hidden, settings.caution, settings.min_visits), None
        from qrover.offline import textbook

        solved = settings.method == "model"
        chosen, q = textbook.solved(model) if solved else textbook.replayed(model, left_out, settings)
        return assess(model, behaviour_values, chosen), q

    def changes(self) -> int:
        """In how many states the policy departs from past practice."""
        chosen = self.improved.chosen
        return int(np.count_nonzero(self.model.behaviour[chosen[chosen >= 0]] < 1))

    def supported(self) -> bool:
        """Whether changes are worth making without proof. The errors of many, each likely good, cancel."""
        return self.improved.evidence.log_odds > CLEAR_DIFFERENCES or self.changes() >= MANY_CHANGES

    def propose(self, done: Callable[[int], object]) -> Proposals:
        crossfit, residuals = self.crossfit, self.tails.residuals
        held, usual, chances, values, singles = zip(*crossfit.each_fold(self._run, done), strict=True)
        # Drawing actions in each state's shares is past practice itself, unless propensities say otherwise.
        past = shares = crossfit.behaviour_terms(held, usual)
        if (logged := self.as_logged) is not crossfit:
            own, models = zip(*map(logged.split, range(len(held))), strict=True)
            past = logged.behaviour_terms(own, list(map(logged.behaviour_values_of, models)))
        modelled = float((self.as_logged.start * self.as_logged.behaviour_values).sum())
        baseline = self.as_logged.influence(past, residuals)._replace(mean=modelled)
        copy = self._copying()
        if crossfit is not self.as_logged:
            copy = as_no_change(crossfit.influence(shares, residuals, past), self.settings.confidence)
        learned = []
        if self.changes():
            new, occupancy = crossfit.policy_terms(held, chances, values)
            weights = np.array([crossfit.weights(each, occupancy) for each in chances])
            gain = self._of_all_rows(crossfit.influence(new, residuals, past), weights, occupancy)
            learned.append(Candidate(gain, self.advice, self.supported()))
        single = None
        if self.everywhere.any():
            action = int(np.bincount([action for action, _ in singles]).argmax())
            gain = crossfit.influence([terms for _, terms in singles], residuals, past).after_selection(
                len(self.everywhere)
            )
            single = action, Candidate(gain, lambda: self.advice(self._always(action)))
        past_practice = Candidate(copy, lambda: self.advice(np.full(self.counts.states, -1)))
        return Proposals(baseline, past_practice, learned, single, remarks(self.model))

    def advice(self, chosen: Indices | None = None) -> Advice:
        """Of the policy that was learned, or else of one with a `chosen` pair, or -1, in each state."""
        model, crossfit = self.model, self.crossfit
        improved = self.improved if chosen is None else assess(model, crossfit.behaviour_values, chosen)
        policy = policy_of(model, improved, self.claimed_q)
        claimed = None if self.claimed_q is None else float(policy.state_values()[self.log.starts].mean())
        arrays = by_state(model, improved, crossfit.behaviour_occupancy, self.settings.confidence)
        if self.grouping.banded:
            policy, arrays = ungrouped(policy, arrays, self.log.state, self.grouping)
        ratio = divided(model.following(improved.chosen), model.behaviour)
        rows = (model.visits @ ratio) ** 2 / ((model.visits * self.counts.design_effect) @ ratio**2)
        return Advice(policy, arrays, [], float(rows), claimed)

    def _run(self, fold: int) -> FoldRun:
        crossfit = self.crossfit
        held, others = crossfit.split(fold)
        chances, believed = others.behaviour, (values := crossfit.behaviour_values_of(others))
        if self.changes():
            own = self.learn(others, values, held.rows)[0]
            chances, believed = self.model.following(own.chosen), own.values
        single = self._single(held, others, values) if self.everywhere.any() else None
        return FoldRun(held, values, chances, believed, single)

    def _single(self, held: HeldOut, others: EmpiricalModel, values: Floats) -> tuple[int, Terms]:
        """The action with the best mean advantage over past practice, and the terms of always taking it."""
        counts, met = self.counts, self.crossfit.behaviour_occupancy[self.counts.owner] * (others.visits > 0)
        advantage = others.q(values) - values[counts.owner] - self.tails.hidden(others, held.rows)
        action = int(np.where(self.everywhere, np.bincount(counts.action, met * advantage), -np.inf).argmax())
        _, values, q = others.evaluated((counts.action == action) * 1.0)
        return action, self.crossfit.terms(held, values, q, self._single_weights(action))

    @functools.cache  # noqa: B019
    def _single_weights(self, action: int) -> Floats:
        policy = self.model.ending(self.model.covered((self.counts.action == action) * 1.0))
        return self.crossfit.weights(policy, self.crossfit.occupancy(policy))

    def _always(self, action: int) -> Indices:
        pairs = np.flatnonzero((self.counts.action == action) & (self.counts.overlap == 1))
        chosen = np.full(self.counts.states, -1)
        chosen[self.counts.owner[pairs]] = pairs
        return chosen

    def _of_all_rows(self, gain: Influence, weights: Floats, occupancy: Floats) -> Influence:
        """From the gain of the folds' own policies, with these weights, to that of the policy of all rows."""
        model, evidence = self.model, self.improved.evidence
        weight, usual, noise = (
            self.crossfit.weights(model.following(self.improved.chosen), occupancy),
            weights.mean(axis=0),
            model.visits * evidence.noise,
        )
        # A few episodes can agree by chance, so the variance is at least that of independent rows.
        least = float((noise * (weights - self.crossfit.behaviour_weight) ** 2).sum()) / len(weights)
        differing = float((noise * (weights - usual) ** 2).sum()) * (1 - 1 / len(weights))
        gain = gain.with_variance(max(least - gain.variance, 0)).after_selection(len(weight), differing)
        apart = (weight - usual) * model.visits
        shift = float((apart * evidence.advantage).sum())
        unsure = shift**2 + float((apart**2 * evidence.variance).sum())
        more = self._copying_variance(weight) + unsure
        # No row that was held out bears the shift out.
        return gain._replace(mean=gain.mean + shift).with_variance(more).with_bias(-max(shift, 0), 0)

    def _copying(self) -> Influence:
        """With no other error to cover for it, differences that were shrunk away count in full."""
        weight = self.crossfit.behaviour_weight
        seen = float((weight**2 * self.model.visits * self.improved.evidence.measured**2).sum())
        variance = max(self._copying_variance(weight, everywhere=True), seen)
        return Influence(0.0, np.zeros(len(self.crossfit.folds.fold)), extra_variance=variance)

    def _copying_variance(self, weight: Floats, everywhere: bool = False) -> float:
        """That which comes of keeping past practice in the shares that the log happens to show."""
        kept, evidence = (self.improved.chosen < 0)[self.counts.owner] | everywhere, self.improved.evidence
        variance = (kept * weight**2 * self.model.visits * (evidence.advantage**2 + evidence.variance)).sum()
        return float(variance) + (ROUNDING * float(abs(self.improved.values).max())) ** 2
