"""Fitted Q-evaluation (FQE) and fitted policy iteration with boosted trees: `fit` for measured states.

The model is Q(s, a) = V(s) + A(s, a). Each round regresses the TD errors r + γ V(s') - Q(s, a), first on the
state and then on the state within each action, and adds the trees to the model (Ernst, Geurts and Wehenkel,
2005; Tosatto and others, "Boosted fitted Q-iteration", 2017). So the advantages A have trees of their own,
and do not compete with the far larger differences between states. The change in V is then propagated along
all later steps at once, by LSTD, so that a few rounds do the work of one for each step of the horizon.

With a fixed policy this is FQE (Le, Voloshin and Yue, 2019), and with the greedy one policy iteration. That
runs once without each fold. The final policy is greedy for the mean of the runs' advantages, among the
actions that the behaviour policy supports in the state.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.labels import Labels
from qrover.offline.boosting import TreeRegression
from qrover.offline.checks import is_smooth_control, survival
from qrover.offline.cross_fitting import (
    NEARLY_EVERYWHERE,
    ActionSummary,
    Candidate,
    CandidateSet,
    ExplainedPolicy,
    Tick,
    clone_gain,
    map_folds,
)
from qrover.offline.doubly_robust import DoublyRobust, OutOfFold
from qrover.offline.intervals import MOST_CHOICES, Range, effective_sample_size, tail_losses, value_range
from qrover.offline.lstd import Lstd
from qrover.offline.measured import MeasuredLog
from qrover.offline.rules import RuleEvidence, RuleGain
from qrover.offline.settings import FitSettings
from qrover.policies.fitted import FittedPolicy
from qrover.policies.measured import BoostedPolicy
from qrover.policies.trees import Ensemble

LEAF_ROWS, LEAF_SHARE = 20, 0.02  # the fewest in a leaf, and the least share in one of an action's trees
STATE_TREES = {
    "num_iterations": 60,
    "learning_rate": 0.3,
    "num_leaves": 16,
    "min_data_in_leaf": LEAF_ROWS,
    "lambda_l2": 20,
}
ACTION_TREES = {"num_iterations": 60, "learning_rate": 0.2, "num_leaves": 6, "lambda_l2": 20}
REWARD_DAMPING, MODEL_DAMPING = 1.0, 0.2  # of LSTD: on the rewards, and on the far less noisy model
EVALUATION_ROUNDS = 2
LONGEST_PROPAGATION = 30  # steps, in one round
VARIANCE_FLOOR = 0.3  # of the mean, so that no row gets a huge weight
HIGHEST_FACTOR = 20.0  # by which a propensity may raise a row's weight

MOST_ITERATIONS = 6  # of policy iteration
DIVERGING = 0.9  # of the previous iteration's improvement
CONVERGED = 0.15  # of the first iteration's improvement
LEAST_CAUTION, CAUTION_STEPS = 0.1, 24
SMOOTH_CONTROL_BIAS = 0.7  # of the gain
VALUE_ROWS, VALUE_TREES = 4_000, {"num_iterations": 12, "learning_rate": 0.5}  # these serve only `q_values`
SAMPLE_ROWS = 20_000
NEARLY_DETERMINISTIC = 0.97  # a mean propensity


class FittedQ:
    """Q on the rows outside one fold. It starts with that of the behaviour policy."""

    def __init__(self, data: MeasuredLog, fold: int) -> None:
        self.data, log = data, data.log
        used, stopping = (data.row_fold != fold) | (data.folds.count == 1), data.validation_rows(fold)
        self.rows = np.flatnonzero(used)
        training, validation = np.flatnonzero(used & ~stopping), np.flatnonzero(used & stopping)
        self._on_states = data.boosting.on(training, validation)
        self._on_actions = [
            data.boosting.on(*(rows[log.action[rows] == action] for rows in (training, validation)))
            for action in range(len(log.actions))
        ]
        self._bounds = value_range(log, data.discount)
        self._unit = float(np.ptp(log.reward)) or 1.0
        self.advantage = np.zeros((len(data.basis), len(log.actions)), np.float32)
        self.trees: list[Ensemble] = []  # of the advantages

        # V starts as a constant, LSTD makes it linear in the features, and trees fit what that leaves.
        lstd = Lstd(data.next_states, self.rows, np.ones(len(self.rows)))
        self.values = log.reward[self.rows].mean() * lstd.horizon * np.ones(len(data.basis))
        self._base = self.values  # Q less the advantage
        linear = lstd.values(lstd.moments(self._td_errors()[self.rows]), REWARD_DAMPING * data.sequential)
        self.values = self._base = self.values + linear
        self._weight = self._precision(self._td_errors())
        self._fit_states()
        self.behaviour_values = self._propagated(self._base - self.values, lstd)
        self._fit_actions()

    def evaluate(self, policy: Floats) -> tuple[Floats, Floats]:
        """V and Q of the policy with these probabilities, as far as the present trees tell."""
        advantage = np.einsum("pa,pa->p", policy, self.advantage)
        values = self._base + advantage
        if self.data.sequential:
            lstd = Lstd(self.data.next_states, self.rows, self.data.importance_ratio(policy, self.rows))
            values = self._propagated(values - self.values, lstd)
        return values, (values - advantage)[:, None] + self.advantage

    def evaluate_clone(self, policy: Floats) -> tuple[Floats, Floats]:
        """The same, before any refit, for a policy that visits the states that the behaviour policy did."""
        values = self.behaviour_values + np.einsum("pa,pa->p", policy, self.advantage)
        return values, self.behaviour_values[:, None] + self.advantage

    def refit(self, values: Floats, q: Floats) -> None:
        """Take on what `evaluate` gave for a policy, and fit more trees to the TD errors that are left."""
        self.values = values
        self._base = q[:, 0] - self.advantage[:, 0]
        self._fit_states()
        self._fit_actions()

    def freeze(self) -> None:
        """Free the rows that trees are grown on. It can still `evaluate`."""
        del self._on_states, self._on_actions

    def fitted_q_evaluation(self, policy: Floats) -> tuple[Floats, Floats]:
        """V and Q of the policy with these probabilities, with trees fitted for it."""
        for _ in range(EVALUATION_ROUNDS if self.data.sequential else 0):
            self.refit(*self.evaluate(policy))
        return self.evaluate(policy)

    def unseen_loss(self) -> Floats:
        """For each action: what one more row, as bad as the worst of any action, would cost on average."""
        worst, log = tail_losses(self._td_errors()[self.rows]).max(), self.data.log
        return worst / (np.bincount(log.action[self.rows], minlength=len(log.actions)) + 1)

    def _td_errors(self) -> Floats:
        log = self.data.log
        q = self._base[log.state] + self.advantage[log.state, log.action]
        return log.reward + self.data.next_states.values(self.values) - q

    def _propagated(self, change: Floats, lstd: Lstd) -> Floats:
        """V after a `change` in each state and in all that follow it."""
        damping = max(MODEL_DAMPING, lstd.horizon / LONGEST_PROPAGATION)
        later = lstd.values(lstd.moments(self.data.next_states.values(change)[self.rows]), damping)
        return np.clip(self.values + change + later, *self._bounds)

    def _precision(self, errors: Floats) -> Floats:
        """A row counts for less where the noise is large, as in weighted least squares."""
        basis, state, size = self.data.basis, self.data.log.state, abs(errors[self.rows])
        coefficients = np.bincount(state[self.rows], size / (size.sum() or 1), len(basis)).astype("f") @ basis
        precision = 1 / ((basis @ coefficients).clip(0)[state] ** 2 + VARIANCE_FLOOR)
        return precision / precision.mean()

    def _fit_states(self) -> None:
        trees = self._regress(self._on_states, self._td_errors(), self._weight, STATE_TREES)
        self._base = self._base + trees(self.data.codes)[:, 0]

    def _fit_actions(self) -> None:
        """Logged propensities undo whatever drove the behaviour policy beyond the state."""
        log, behaviour, errors = self.data.log, self.data.behaviour, self._td_errors()
        weight = self._weight * np.minimum(
            behaviour.estimated_propensity / behaviour.propensity, HIGHEST_FACTOR
        )
        for action, regression in enumerate(self._on_actions):
            leaves = {"min_data_in_leaf": max(LEAF_ROWS, int(LEAF_SHARE * len(regression.rows)))}
            trees = self._regress(regression, errors, weight, ACTION_TREES | leaves)
            self.advantage[:, action] += trees(self.data.codes)[:, 0]
            self.trees.append(trees.as_output(action, len(log.actions)))

    def _regress(
        self, regression: TreeRegression, errors: Floats, weight: Floats, settings: Mapping[str, float]
    ) -> Ensemble:
        rows = np.append(regression.rows, regression.validation)
        mean = float(weight[rows] @ errors[rows] / (weight[rows].sum() or 1))
        return regression.fit_scaled(errors, mean, self._unit, settings, weight)


class _TreeRun(NamedTuple):
    """What was learned without one fold."""

    trees: Ensemble  # of the advantages
    advantage: Floats  # for each point and action
    base: Floats  # Q less the advantage, for each point
    chosen: Indices  # for each point
    constant_action: int
    model: FittedQ


class TreeLearner:
    """`actions` are the log's own, where `data` has bands of them."""

    def __init__(self, data: MeasuredLog, actions: Labels, settings: FitSettings) -> None:
        self.data, self.settings, log = data, settings, data.log
        self.smooth_control = is_smooth_control(log, data.discount)
        self._sample = np.arange(0, len(log), 1 + len(log) // SAMPLE_ROWS)
        self._everywhere = data.supported[log.state[self._sample]].mean(axis=0) >= NEARLY_EVERYWHERE
        self.under_behaviour, self._under_clone = OutOfFold(data), OutOfFold(data)
        self._under_learned, self._under_constant = OutOfFold(data), OutOfFold(data)
        self._clone = BoostedPolicy(
            features=data.features,
            actions=actions,
            behaviour=data.behaviour.model,
            advantage=None,
            value=Ensemble.constant(np.zeros(1)),
            penalty=0.0,
            extent=data.extent,
            blanks=data.blanks,
            cost=log.cost,
        )

    def candidates(self, tick: Tick) -> CandidateSet:
        data, confidence = self.data, self.settings.confidence
        self._runs = runs = map_folds(self._policy_iteration, data.folds.count, tick)
        baseline = DoublyRobust(self.under_behaviour)
        learned = self._learned(runs, baseline)
        unmodelled = 2 * data.behaviour.error * (abs(learned.gain.mean) + 2 * learned.gain.variance**0.5)
        clone = clone_gain(DoublyRobust(self._under_clone).gain(baseline).estimate, confidence, unmodelled)
        action = int(np.bincount([run.constant_action for run in runs]).argmax())
        notes = ["Past practice hardly ever varied in a state, so there is little to compare."]
        return CandidateSet(
            baseline=baseline.value().estimate,
            clone=Candidate(clone, functools.partial(self._build, self._clone, runs)),
            learned=[learned],
            constant=self._constant(action, runs, baseline),
            constant_action=action,
            notes=notes if data.behaviour.estimated_propensity.mean() > NEARLY_DETERMINISTIC else [],
        )

    def rule_evidence(self) -> RuleEvidence:
        """It needs the runs of `candidates`. Past practice stands in for a rule's unsupported actions."""
        data, runs, behaviour = self.data, self._runs, self.data.behaviour
        log, baseline = data.log, DoublyRobust(self.under_behaviour)
        mean = np.mean([run.advantage for run in runs], axis=0)

        def advantages(fold: int | None) -> tuple[Floats, Flags]:
            own = mean if fold is None else runs[fold].advantage
            centred = own - np.einsum("pa,pa->p", behaviour.probabilities, own)[:, None]
            return centred + self._penalty(own) * behaviour.logits, data.supported

        def within_support(actions: Indices) -> tuple[Floats, Flags]:
            supported = data.supported[np.arange(len(actions)), actions]
            return np.where(supported[:, None], data.one_hot(actions), behaviour.probabilities), supported

        def gain(by_fold: Sequence[Indices], actions: Indices) -> RuleGain:
            policies, predictions = [within_support(x)[0] for x in by_fold], OutOfFold(data)
            map_folds(
                lambda k: predictions.fill(k, *runs[k].model.evaluate(policies[k]), policies[k]), len(runs)
            )
            estimator, (final, supported) = DoublyRobust(predictions), within_support(actions)
            found = estimator.gain_of_final(baseline, final, policies, mean)
            if self.smooth_control:
                found = found.with_bias(-SMOOTH_CONTROL_BIAS * abs(found.mean), 0)
            occupancy = np.maximum(estimator.gain(baseline).state_weight, 0)
            rows = effective_sample_size(final[log.state, log.action] / behaviour.propensity)
            return RuleGain(found, float(occupancy @ ~supported[log.state]), float(occupancy.sum()), rows)

        returns = log.reward + self.under_behaviour.next_value
        return RuleEvidence(log, advantages, data.row_fold, gain, Range(returns.min(), returns.max()))

    def _policy_iteration(self, fold: int) -> _TreeRun:
        data, model = self.data, FittedQ(self.data, fold)
        state, policy = data.log.state[model.rows], data.behaviour.probabilities
        self.under_behaviour.fill(fold, model.behaviour_values)
        self._under_clone.fill(fold, *model.evaluate_clone(policy), policy)
        mean_advantage = model.advantage[state].mean(axis=0) - model.unseen_loss()
        constant_action = int(np.where(self._everywhere, mean_advantage, -np.inf).argmax())
        if self._everywhere.any():
            constant = data.one_hot(self._always(constant_action))
            self._under_constant.fill(fold, *model.evaluate(constant), constant)

        improvements: list[float] = []
        for _ in range(MOST_ITERATIONS):
            unseen_loss = model.unseen_loss()
            advantage = model.advantage - unseen_loss.astype(np.float32)
            greedy = replace(self._clone, penalty=self._penalty(advantage))
            chosen = greedy.best(advantage, data.behaviour.logits)
            previous, policy = policy, data.one_hot(chosen)
            improvements.append(np.einsum("pa,pa->p", policy - previous, advantage)[state].mean())
            # Policy iteration gains less with each round, unless the errors of the model have taken over.
            if len(improvements) > 1 and improvements[-1] > DIVERGING * improvements[-2]:
                break
            values, q = model.evaluate(policy)
            self._under_learned.fill(fold, values, q, policy)
            run = _TreeRun(
                trees=Ensemble.sum([*model.trees, Ensemble.constant(-unseen_loss)]),
                advantage=advantage,
                base=q[:, 0] - model.advantage[:, 0],
                chosen=chosen,
                constant_action=constant_action,
                model=model,
            )
            if not data.sequential or improvements[-1] <= CONVERGED * improvements[0]:
                break
            model.refit(values, q)
        model.freeze()
        return run

    def penalty(self, q: Floats, steps: int) -> float:
        """What an action loses for each factor e of its rarity: `caution` times the usual range of `q`.

        Under smooth control errors compound, so the default grows with the episodes that last many `steps`.
        """
        if (caution := self.settings.caution) is None:
            compounding = self.smooth_control * survival(self.data.log, self.data.discount, steps)
            caution = LEAST_CAUTION + (1 - LEAST_CAUTION) * compounding
        return caution * float(np.median(np.ptp(q, axis=1)))

    def _penalty(self, advantage: Floats) -> float:
        return self.penalty(advantage[self.data.log.state[self._sample]], CAUTION_STEPS)

    def _learned(self, runs: list[_TreeRun], baseline: DoublyRobust) -> Candidate:
        data, advantage = self.data, np.mean([run.advantage for run in runs], axis=0)
        trees = Ensemble.sum([run.trees for run in runs], 1 / len(runs))
        policy = replace(self._clone, advantage=trees, penalty=self._penalty(advantage))
        chosen = policy.best(advantage, data.behaviour.logits)
        fold_policies = [data.one_hot(run.chosen) for run in runs]
        estimator = DoublyRobust(self._under_learned)
        gain = estimator.gain_of_final(baseline, data.one_hot(chosen), fold_policies, advantage)
        one_step = self.under_behaviour.one_step_advantage(self._under_learned.ratio).after_selection(
            MOST_CHOICES
        )
        corroborated = data.sequential and one_step.interval(self.settings.confidence).low > 0
        if self.smooth_control:  # trees tell small steps apart poorly, and their errors compound
            gain, corroborated = gain.with_bias(-SMOOTH_CONTROL_BIAS * abs(gain.mean), 0), False
        out_of_fold = np.array([run.chosen for run in runs])[data.row_fold, data.log.state]
        return Candidate(
            gain, functools.partial(self._build, policy, runs, chosen, out_of_fold), corroborated
        )

    def _constant(self, action: int, runs: list[_TreeRun], baseline: DoublyRobust) -> Candidate | None:
        actions = len(self._everywhere)
        if not self._everywhere.any() or actions == 1:
            return None
        gain = DoublyRobust(self._under_constant).gain(baseline).estimate.after_selection(actions)
        size = float(np.ptp(runs[0].advantage.mean(axis=0))) or 1.0
        advantage = Ensemble.constant(size * (np.arange(actions) == action))
        # The small penalty picks the likeliest action where this one is not supported.
        policy, chosen = replace(self._clone, advantage=advantage, penalty=1e-3 * size), self._always(action)
        return Candidate(
            gain, functools.partial(self._build, policy, runs, chosen, chosen[self.data.log.state])
        )

    def _always(self, action: int) -> Indices:
        """One action where it is supported, and otherwise the likeliest."""
        return np.where(self.data.supported[:, action], action, self.data.behaviour.logits.argmax(axis=1))

    def _build(
        self,
        policy: BoostedPolicy,
        runs: list[_TreeRun],
        chosen: Indices | None = None,
        out_of_fold: Indices | None = None,
    ) -> ExplainedPolicy:
        """Distil the runs' values into a few trees, so that the policy can show Q-values."""
        data, base = self.data, np.mean([run.base for run in runs], axis=0)
        if chosen is None:
            base = base + np.einsum("pa,pa->p", data.behaviour.probabilities, runs[0].advantage)
        rows = self._sample[:: 1 + len(self._sample) // VALUE_ROWS]
        value = data.boosting.on(rows, rows).fit_scaled(
            base[data.log.state], float(base.mean()), float(base.std()) or 1.0, STATE_TREES | VALUE_TREES
        )
        return self.explained(replace(policy, value=value), chosen, out_of_fold)

    def explained(
        self, policy: FittedPolicy, chosen: Indices | None, out_of_fold: Indices | None
    ) -> ExplainedPolicy:
        """With each action's share of the decisions, and its advantage where the policy takes it.

        `chosen` is for each point. `out_of_fold` is for each row: the choice of a model that never saw it,
        or -1. Both are None for the clone.
        """
        log, propensity = self.data.log, self.data.behaviour.propensity
        logged_share = (np.bincount(log.action, minlength=len(log.actions)) / len(log)).tolist()
        summaries = [
            ActionSummary(action, behaviour_share=share, policy_share=share)
            for action, share in zip(log.actions, logged_share, strict=True)
        ]
        if chosen is None or out_of_fold is None:
            return ExplainedPolicy(policy=policy, effective_rows=len(log), by_action=tuple(summaries))
        taken, held_out_ratio = chosen[log.state], (out_of_fold == log.action) / propensity
        for action, summary in enumerate(summaries):
            share, among, advantage = float(np.mean(taken == action)), out_of_fold == action, None
            if share and held_out_ratio[among].any():
                one_step = self.under_behaviour.one_step_advantage(held_out_ratio, among)
                advantage = one_step.interval(self.settings.confidence)
            summaries[action] = summary._replace(policy_share=share, advantage=advantage)
        effective_rows = effective_sample_size((taken == log.action) / propensity)
        return ExplainedPolicy(policy=policy, effective_rows=effective_rows, by_action=tuple(summaries))
