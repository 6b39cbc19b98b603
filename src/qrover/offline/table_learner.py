"""`fit` for labelled states: a method's policy on the empirical MDP, evaluated by cross-fitting."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from qrover.core.arrays import Arrays, Flags, Floats, Indices
from qrover.logs.log import Log
from qrover.mdp.empirical import safe_divide
from qrover.offline.cross_fitting import (
    NEARLY_EVERYWHERE,
    Candidate,
    CandidateSet,
    ExplainedPolicy,
    Folds,
    Tick,
    clone_gain,
)
from qrover.offline.empirical import EmpiricalModel, LogCounts
from qrover.offline.improvement import ROUNDING, Improvement, assess_policy, improve_policy
from qrover.offline.intervals import ClusteredEstimate, Range
from qrover.offline.rules import RuleEvidence, RuleGain
from qrover.offline.settings import FitSettings
from qrover.offline.table_doubly_robust import FoldTerms, HeldOut, TableDoublyRobust, TailLosses
from qrover.policies.fitted import FittedTable
from qrover.policies.table import best_rows

CLEAR_EFFECT = 2.0  # the log likelihood ratio for "actions differ"
MANY_CHANGES = 50
SAMPLE_ROWS = 100_000
NO_ROWS = np.empty(0, int)


class _ConstantRun(NamedTuple):
    action: int
    terms: FoldTerms


class _TableRun(NamedTuple):
    """What was learned without one fold."""

    held: HeldOut
    behaviour_values: Floats
    policy: Floats
    values: Floats
    advantage: Floats | None  # for each pair; NaN if it has too few rows
    constant: _ConstantRun | None


class EmpiricalMDPLearner:
    """It learns from all rows at once, and again without each fold when it is asked for `candidates`."""

    def __init__(self, log: Log, discount: float, folds: Folds, settings: FitSettings) -> None:
        self.log, self.settings = log, settings
        self.counts = counts = LogCounts(log, reweighted=True, whole_states=True)
        self.model = model = counts.model(discount)
        self.estimator = self.unweighted = TableDoublyRobust(model, folds)
        if counts.row_weight is not None:
            self.unweighted = TableDoublyRobust(LogCounts(log).model(discount), folds)
        self.tails = TailLosses(model, self.estimator.behaviour_values)
        self.improvement, self.claimed_q = self.learn(model, self.estimator.behaviour_values, NO_ROWS)
        possible = (
            model.state_visits[counts.pair_state] * counts.overlap * (model.visits >= settings.min_visits)
        )
        # For each action, whether to take it always is a policy that the log can evaluate.
        self.everywhere = np.bincount(counts.pair_action, possible) >= NEARLY_EVERYWHERE * model.visits.sum()
        self.everywhere &= len(log.actions) > 1
        self.no_change = np.full(counts.states, -1)
        self._constant_weights: dict[int, Floats] = {}

    def learn(
        self, model: EmpiricalModel, behaviour_values: Floats, left_out: Indices
    ) -> tuple[Improvement, Floats | None]:
        """`model` lacks the rows that are `left_out`. A textbook method also gives the Q that it claims."""
        settings = self.settings
        if settings.method == "cautious":
            unseen_loss = self.tails.unseen_loss(model, left_out)
            return improve_policy(
                model, behaviour_values, unseen_loss, settings.caution, settings.min_visits
            ), None
        from qrover.offline.textbook import batch_q_learning, certainty_equivalence  # these load Numba

        if settings.method == "model":
            chosen, q = certainty_equivalence(model)
        else:
            chosen, q = batch_q_learning(model, left_out, settings)
        return assess_policy(model, behaviour_values, chosen), q

    def changes(self) -> int:
        """In how many states the policy departs from the behaviour policy."""
        chosen = self.improvement.chosen
        return int(np.count_nonzero(self.model.behaviour[chosen[chosen >= 0]] < 1))

    def corroborated(self) -> bool:
        """Whether changes are worth making without proof. The errors of many, each likely good, cancel."""
        return (
            self.improvement.advantages.log_likelihood_ratio > CLEAR_EFFECT or self.changes() >= MANY_CHANGES
        )

    def candidates(self, tick: Tick) -> CandidateSet:
        estimator, unweighted, residuals = self.estimator, self.unweighted, self.tails.residuals
        self._runs = runs = estimator.map_folds(self._run, tick)
        held = [run.held for run in runs]
        clone_terms = estimator.behaviour_terms(held, [run.behaviour_values for run in runs])
        if unweighted is estimator:  # to sample in each state's proportions is the behaviour policy itself
            behaviour_terms, clone = clone_terms, self._exact_clone_gain()
        else:
            same_rows, models = zip(*map(unweighted.split, range(len(runs))), strict=True)
            values = [unweighted.behaviour_values_in(model) for model in models]
            behaviour_terms = unweighted.behaviour_terms(same_rows, values)
            measured = estimator.estimate(clone_terms, residuals, behaviour_terms)
            clone = clone_gain(measured, self.settings.confidence)
        behaviour_value = float((unweighted.start * unweighted.behaviour_values).sum())

        learned, self._behaviour_terms = [], behaviour_terms
        if self.changes():
            gain = self._gain(runs, self.improvement.chosen)
            learned.append(Candidate(gain, self.explained, self.corroborated()))
        constant, action = None, -1
        if constants := [run.constant for run in runs if run.constant]:
            action = int(np.bincount([run.action for run in constants]).argmax())
            gain = estimator.estimate([run.terms for run in constants], residuals, behaviour_terms)
            gain = gain.after_selection(len(self.everywhere))
            constant = Candidate(gain, lambda: self.explained(self._always(action)))
        return CandidateSet(
            baseline=replace(unweighted.estimate(behaviour_terms, residuals), mean=behaviour_value),
            clone=Candidate(clone, lambda: self.explained(self.no_change)),
            learned=learned,
            constant=constant,
            constant_action=action,
            notes=self.notes(),
        )

    def _run(self, fold: int) -> _TableRun:
        held, training = self.estimator.split(fold)
        behaviour_values = self.estimator.behaviour_values_in(training)
        policy, values, advantage = training.behaviour, behaviour_values, None
        if self.changes() or self.settings.max_leaves:
            improvement, _ = self.learn(training, behaviour_values, held.rows)
            policy, values = self.model.overriding(improvement.chosen), improvement.values
            advantage = self._cautious_advantage(training, improvement, held.rows)
        constant = self._best_constant(held, training, behaviour_values) if self.everywhere.any() else None
        return _TableRun(
            held=held,
            behaviour_values=behaviour_values,
            policy=policy,
            values=values,
            advantage=advantage,
            constant=constant,
        )

    def _best_constant(
        self, held: HeldOut, training: EmpiricalModel, behaviour_values: Floats
    ) -> _ConstantRun:
        """The action with the best mean advantage over the behaviour policy, and the terms of taking it."""
        counts, model, estimator = self.counts, self.model, self.estimator
        occupancy = estimator.behaviour_occupancy[counts.pair_state] * (training.visits > 0)
        advantage = training.q(behaviour_values) - behaviour_values[counts.pair_state]
        advantage -= self.tails.unseen_loss(training, held.rows)
        total = np.bincount(counts.pair_action, occupancy * advantage)
        action = int(np.where(self.everywhere, total, -np.inf).argmax())
        always = (counts.pair_action == action) * 1.0
        evaluated = training.evaluate(always)
        if action not in self._constant_weights:  # they are the same for every fold
            policy = model.made_proper(model.within_support(always))
            self._constant_weights[action] = estimator.weights(policy, estimator.occupancy(policy))
        terms = estimator.terms(held, evaluated.values, evaluated.q, self._constant_weights[action])
        return _ConstantRun(action, terms)

    def _always(self, action: int) -> Indices:
        pairs = np.flatnonzero((self.counts.pair_action == action) & (self.counts.overlap == 1))
        chosen = self.no_change.copy()
        chosen[self.counts.pair_state[pairs]] = pairs
        return chosen

    def _cautious_advantage(
        self, model: EmpiricalModel, improvement: Improvement, left_out: Indices
    ) -> Floats:
        advantages = improvement.advantages
        advantage = advantages.mean - advantages.shrinkage * self.tails.unseen_loss(model, left_out)
        return np.where((model.visits > 0) & (self.counts.overlap == 1), advantage, np.nan)

    def rule_evidence(self) -> RuleEvidence:
        """It needs the runs of `candidates`. Where a rule's action has no rows, past practice stands in."""
        counts, model, estimator, log = self.counts, self.model, self.estimator, self.log
        pairs, usable = np.full((counts.states, len(log.actions)), -1), np.flatnonzero(counts.overlap == 1)
        pairs[counts.pair_state[usable], counts.pair_action[usable]] = usable
        trainings, states = (
            [estimator.split(fold)[1] for fold in range(len(self._runs))],
            np.arange(len(pairs)),
        )
        final = self._cautious_advantage(model, self.improvement, NO_ROWS)

        def advantages(fold: int | None) -> tuple[Floats, Flags]:
            by_pair = final if fold is None else self._runs[fold].advantage
            assert by_pair is not None
            advantage = np.append(by_pair, np.nan)[pairs]
            return np.nan_to_num(advantage), ~np.isnan(advantage)

        def gain(by_fold: Sequence[Indices], actions: Indices) -> RuleGain:
            def run(fold: int) -> _TableRun:
                policy = model.overriding(pairs[states, by_fold[fold]])
                return self._runs[fold]._replace(
                    policy=policy, values=trainings[fold].evaluate(policy).values
                )

            policy = model.overriding(chosen := pairs[states, actions])
            occupancy = estimator.occupancy(policy)[counts.logged] * model.known
            uncovered = float(occupancy @ (chosen < 0)) if model.made_proper(policy) is policy else np.inf
            found = self._gain(estimator.map_folds(run), chosen)
            return RuleGain(found, uncovered, float(occupancy.sum()), self._effective_rows(chosen))

        next_value = model.discount * estimator.behaviour_values[counts.next_state[counts.row_outcome]]
        returns = log.reward + next_value
        row_fold = estimator.folds.cluster_fold[estimator.folds.row_clusters()]
        return RuleEvidence(log, advantages, row_fold, gain, Range(returns.min(), returns.max()))

    def _gain(self, runs: list[_TableRun], chosen: Indices) -> ClusteredEstimate:
        """The held-out gain of the folds' own policies, moved to that of the pairs `chosen` from all rows."""
        model, estimator, advantages = self.model, self.estimator, self.improvement.advantages
        terms, occupancy = estimator.policy_terms(
            [run.held for run in runs], [run.policy for run in runs], [run.values for run in runs]
        )
        gain = estimator.estimate(terms, self.tails.residuals, self._behaviour_terms)
        fold_weights = np.array([estimator.weights(run.policy, occupancy) for run in runs])
        weight = estimator.weights(model.overriding(chosen), occupancy)
        mean_weight, noise = fold_weights.mean(axis=0), model.visits * advantages.noise
        # A few episodes can agree by chance, so the variance is at least that of independent rows.
        least = float((noise * (fold_weights - estimator.behaviour_weight) ** 2).sum()) / len(runs)
        between_folds = float((noise * (fold_weights - mean_weight) ** 2).sum()) * (1 - 1 / len(runs))
        gain = gain.with_variance(max(least - gain.variance, 0)).after_selection(len(weight), between_folds)

        difference = (weight - mean_weight) * model.visits
        shift = float((difference * advantages.mean).sum())
        shift_variance = shift**2 + float((difference**2 * advantages.variance).sum())
        kept = (chosen < 0)[self.counts.pair_state]
        gain = gain.with_variance(self._cloning_variance(kept * weight) + shift_variance)
        # No held-out row confirms the shift, so the interval reaches back to the gain without it.
        return replace(gain, mean=gain.mean + shift).with_bias(-max(shift, 0), 0)

    def _exact_clone_gain(self) -> ClusteredEstimate:
        """It is 0, with no other error to cover for it, so advantages that were shrunk away count in full."""
        weight = self.estimator.behaviour_weight
        unshrunk = float((weight**2 * self.model.visits * self.improvement.advantages.raw**2).sum())
        variance = max(self._cloning_variance(weight), unshrunk)
        return ClusteredEstimate(0.0, np.zeros(self.estimator.folds.clusters), extra_variance=variance)

    def _cloning_variance(self, weight: Floats) -> float:
        """That which comes of cloning the behaviour policy from the proportions of a finite log."""
        advantages = self.improvement.advantages
        variance = (weight**2 * self.model.visits * (advantages.mean**2 + advantages.variance)).sum()
        return float(variance) + (ROUNDING * float(abs(self.improvement.values).max())) ** 2

    def explained(self, chosen: Indices | None = None) -> ExplainedPolicy:
        """The policy that was learned, or else one with a `chosen` pair, or -1, in each state."""
        model, improvement = self.model, self.improvement
        if chosen is not None:
            improvement = assess_policy(model, self.estimator.behaviour_values, chosen)
        policy = self._table(improvement)
        return ExplainedPolicy(
            policy=policy,
            effective_rows=self._effective_rows(improvement.chosen),
            by_state=self._by_state(improvement),
            claimed=None if self.claimed_q is None else float(policy.state_values()[self.log.starts].mean()),
        )

    def _effective_rows(self, chosen: Indices) -> float:
        visits, ratio = self.model.visits, safe_divide(self.model.overriding(chosen), self.model.behaviour)
        return float((visits @ ratio) ** 2 / ((visits * self.counts.design_effect) @ ratio**2))

    def _table(self, improvement: Improvement) -> FittedTable:
        """A textbook method shows the Q-values that it claims, and the cautious one the shrunk ones."""
        counts, log, chosen = self.counts, self.log, improvement.chosen
        probability = self.model.overriding(chosen)
        if (q := self.claimed_q) is None:
            advantage = improvement.advantages.mean
            base = improvement.values[counts.logged] - advantage[chosen] * (chosen >= 0)
            q = base[counts.pair_state] + advantage
        value = counts.by_state(probability * np.where(probability > 0, q, 0))
        value[np.diff(counts.state_start) == 0] = np.nan
        terminal = log.next_state[log.terminated]
        terminal = terminal[terminal >= 0]
        value[terminal] = np.nan_to_num(value[terminal])
        table = FittedTable(
            states=log.states,
            actions=log.actions,
            state_start=counts.state_start,
            action=counts.pair_action.astype(np.int32),
            q=q,
            probability=probability,
            value=value,
            cost=log.cost,
        )
        table.visits, table.column = self.model.visits, log.state_column
        return table

    def _by_state(self, improvement: Improvement) -> Arrays:
        """The columns of `Fit.to_frame`, by the names under which they are stored.

        The advantages, weighted by the behaviour policy's occupancy, add up to the gain in the model.
        """
        model, counts, advantages = self.model, self.counts, improvement.advantages
        commonest = best_rows(counts.state_start, model.visits)
        changed = (improvement.chosen >= 0) & (model.behaviour[improvement.chosen] < 1)
        chosen = np.where(changed, improvement.chosen, -1)
        advantage, raw, raw_variance = (
            x[chosen] * changed for x in (advantages.mean, advantages.raw, advantages.raw_variance)
        )
        margin = ndtri((1 + self.settings.confidence) / 2) * np.sqrt(raw_variance)
        rows = counts.by_pair(counts.outcome_rows).round().astype(np.int64)
        action = np.append(counts.pair_action, -1)  # the last cell is for the pair -1
        contribution = self.estimator.behaviour_occupancy[counts.logged] * advantage
        return {  # adding 0.0 turns -0.0 into 0.0
            "visits": counts.by_state(rows).astype(np.int64),
            "past_action": action[commonest],
            "past_share": np.append(model.behaviour, 0)[commonest],
            "advised_action": action[chosen],
            "advised_visits": rows[chosen] * changed,
            "advantage": advantage + 0.0,
            "advantage_low": np.minimum(raw - margin, advantage) + 0.0,
            "advantage_high": np.maximum(raw + margin, advantage) + 0.0,
            "gain_share": contribution / (abs(contribution).sum() or 1) + 0.0,
        }

    def notes(self) -> list[str]:
        log, counts, notes = self.log, self.counts, []
        if np.diff(counts.state_start).max() == 1:
            notes.append("Each state shows only one action, so no comparison is possible.")
        elif np.mean(self.model.state_visits[log.state[:: 1 + len(log) // SAMPLE_ROWS]] < 2) > 0.5:
            notes.append("Most rows are in a state that is seen only once. Use fewer state columns, or bins.")
        if partial := np.count_nonzero(counts.by_state(counts.overlap < 1)):
            notes.append(
                f"In {partial:,} of the states, past practice ruled an action out for part of the rows, so "
                "the advice there is to go on deciding as before."
            )
        return notes
