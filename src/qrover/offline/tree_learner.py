"""`fit` for mixed or many columns: policy iteration with boosted trees, judged by cross-fitting.

Each fold's run is judged by the rows that it left out. The policy that is returned is greedy for the mean of
their advantages, among the actions that past practice supports in the state.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qrover.api.results.fit import FittedPolicy
from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.labels import Labels
from qrover.core.serialization import json_label
from qrover.offline.candidates import NEARLY_EVERYWHERE, Advice, Candidate, Proposals, as_no_change
from qrover.offline.doubly_robust import DoublyRobust, Predictions
from qrover.offline.fitted_q import STATE_TREES, FittedQ
from qrover.offline.importance import effective_size
from qrover.offline.intervals import MOST_CHOICES, Influence, Range, one_more_row
from qrover.offline.measured import MeasuredLog
from qrover.offline.settings import FitSettings
from qrover.policies.boosted import BoostedPolicy
from qrover.policies.trees import Ensemble

MOST_ROUNDS = 6
DIVERGING = 0.9  # of the round before's improvement
SETTLED = 0.15  # of the first round's improvement
CAUTION_STEPS = 24
SMOOTH_DOUBT = 0.7  # of the gain
VALUE_ROWS, VALUE_TREES = 4_000, {"num_iterations": 12, "learning_rate": 0.5}  # these serve only `q_values`
SAMPLE_ROWS = 20_000
HARDLY_VARIED = 0.97


class FoldRun(NamedTuple):
    trees: Ensemble
    advantage: Floats  # for each point and action
    base: Floats  # Q less the advantage, for each point
    chosen: Indices  # for each point
    single: int


class TreeLearner:
    """`actions` are the log's own, where `data` has groups of them."""

    def __init__(self, data: MeasuredLog, actions: Labels, settings: FitSettings) -> None:
        self.data, self.settings, log = data, settings, data.log
        self.sample = np.arange(0, len(log), 1 + len(log) // SAMPLE_ROWS)
        self.everywhere = data.supported[log.state[self.sample]].mean(axis=0) >= NEARLY_EVERYWHERE
        self.past, self.copy, self.new, self.single = (Predictions(data) for _ in range(4))
        self.unchanged = BoostedPolicy(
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

    def propose(self, done: Callable[[int], object]) -> Proposals:
        data = self.data
        self.runs = runs = data.folds.each(self._run, done, threaded=True)
        self.baseline = baseline = DoublyRobust(self.past)
        advantage = np.mean([run.advantage for run in runs], axis=0)
        policy = replace(
            self.unchanged,
            advantage=Ensemble.sum([run.trees for run in runs], 1 / len(runs)),
            penalty=self._penalty(advantage),
        )
        chosen = policy.best(advantage, data.behaviour.rarity)
        by_folds = [data.one_hot(run.chosen) for run in runs]
        gain = DoublyRobust(self.new).gain_of_final(baseline, data.one_hot(chosen), by_folds, advantage)
        first_step = self.advantage(self.new.ratio).after_selection(MOST_CHOICES)
        supported = data.sequential and first_step.estimate(self.settings.confidence).low > 0
        if data.smooth_control:  # trees tell small steps apart poorly, and their errors pile up
            gain, supported = gain.with_bias(-SMOOTH_DOUBT * abs(gain.mean), 0), False
        judged = np.array([run.chosen for run in runs])[data.fold, data.log.state]
        learned = Candidate(gain, functools.partial(self._advice, policy, chosen, judged), supported)
        copy = DoublyRobust(self.copy).gain(baseline).influence
        unmodelled = 2 * data.behaviour.error * (abs(gain.mean) + 2 * gain.variance**0.5)
        notes = ["Past practice hardly ever varied in a state, so there is little to compare."]
        return Proposals(
            baseline.value().influence,
            Candidate(
                as_no_change(copy, self.settings.confidence, unmodelled),
                functools.partial(self._advice, self.unchanged, None, None),
            ),
            [learned],
            self._single(),
            notes if data.behaviour.estimated.mean() > HARDLY_VARIED else [],
        )

    def _run(self, fold: int) -> FoldRun:
        data, model = self.data, FittedQ(self.data, fold)
        state, rarity, practice = data.log.state[model.rows], data.behaviour.rarity, data.behaviour.chances
        self.past.fill(fold, model.behaviour_values)
        self.copy.fill(fold, *model.near_behaviour(practice), practice)
        mean = model.advantage[state].mean(axis=0) - model.hidden_loss()
        single = int(np.where(self.everywhere, mean, -np.inf).argmax())
        if self.everywhere.any():
            always = data.one_hot(self._always(single))
            self.single.fill(fold, *model.evaluated(always), always)
        chances, improvements = practice, list[float]()
        for _ in range(MOST_ROUNDS):
            hidden = model.hidden_loss()
            advantage = model.advantage - hidden.astype(np.float32)
            chosen = replace(self.unchanged, penalty=self._penalty(advantage)).best(advantage, rarity)
            before, chances = chances, data.one_hot(chosen)
            improvements.append(np.einsum("pa,pa->p", chances - before, advantage)[state].mean())
            # Policy iteration gains less with each round, unless the errors of the model have taken over.
            if len(improvements) > 1 and improvements[-1] > DIVERGING * improvements[-2]:
                break
            values, q = model.evaluated(chances)
            self.new.fill(fold, values, q, chances)
            trees = Ensemble.sum([*model.trees, Ensemble.constant(-hidden)])
            run = FoldRun(trees, advantage, q[:, 0] - model.advantage[:, 0], chosen, single)
            if not data.sequential or improvements[-1] <= SETTLED * improvements[0]:
                break
            model.refit(values, q)
        return run

    def _penalty(self, advantage: Floats) -> float:
        caution = self.data.caution(self.settings.caution, CAUTION_STEPS)
        return caution * float(np.median(np.ptp(advantage[self.data.log.state[self.sample]], axis=1)))

    def _always(self, action: int) -> Indices:
        """One action where it is supported, and otherwise the likeliest."""
        return np.where(self.data.supported[:, action], action, self.data.behaviour.rarity.argmax(axis=1))

    def _single(self) -> tuple[int, Candidate] | None:
        if not self.everywhere.any() or len(self.everywhere) == 1:
            return None
        action = int(np.bincount([run.single for run in self.runs]).argmax())
        estimate = DoublyRobust(self.single).gain(self.baseline)
        size = float(np.ptp(self.runs[0].advantage.mean(axis=0))) or 1.0
        flags = Ensemble.constant(size * (np.arange(len(self.everywhere)) == action))
        policy = replace(self.unchanged, advantage=flags, penalty=1e-3 * size)
        always = self._always(action)
        advice = functools.partial(self._advice, policy, always, always[self.data.log.state])
        return action, Candidate(estimate.influence.after_selection(len(self.everywhere)), advice)

    def _advice(self, policy: BoostedPolicy, chosen: Indices | None, judged: Indices | None) -> Advice:
        data, base = self.data, np.mean([run.base for run in self.runs], axis=0)
        if chosen is None:
            base = base + np.einsum("pa,pa->p", data.behaviour.chances, self.runs[0].advantage)
        centre, spread = float(base.mean()), float(base.std()) or 1.0
        target, rows = (
            (base[data.log.state] - centre) / spread,
            self.sample[:: 1 + len(self.sample) // VALUE_ROWS],
        )
        trees = data.boosting.on(rows, rows).fit(target, STATE_TREES | VALUE_TREES)
        value = Ensemble.sum([trees, Ensemble.constant(np.array([centre / spread]))], spread)
        return self.explained(replace(policy, value=value), chosen, judged)

    def explained(self, policy: FittedPolicy, chosen: Indices | None, judged: Indices | None) -> Advice:
        """With each action's share of the decisions, and its advantage where it is advised.

        `chosen` is for each point. `judged` is for each row: the choice of a model that never saw it, or -1.
        """
        log = self.data.log
        past = np.bincount(log.action, minlength=len(log.actions)) / len(log)
        rows: list[dict[str, Any]] = [
            {
                "action": json_label(action),
                "position": self.unchanged.actions.index(action),
                "past_share": share,
                "advised_share": share,
            }
            for action, share in zip(log.actions, past.tolist(), strict=True)
        ]
        if chosen is None or judged is None:
            return Advice(policy, {}, rows, len(log))
        advised = chosen[log.state]
        ratio, held_out = ((x == log.action) / self.data.behaviour.propensity for x in (advised, judged))
        for action, row in enumerate(rows):
            row["advised_share"] = float(np.mean(advised == action))
            if row["advised_share"] and (held_out * (judged == action)).any():
                found = self.advantage(held_out, judged == action).estimate(self.settings.confidence)
                row |= {"advantage": found.mean, "advantage_low": found.low, "advantage_high": found.high}
        return Advice(policy, {}, rows, effective_size(ratio))

    def advantage(self, ratio: Floats, among: Flags | None = None) -> Influence:
        """What one step of a policy gains: the mean of (ρ - 1) times the TD error of past practice."""
        data = self.data
        among = np.ones(len(data.log), bool) if among is None else among
        ratio = among * ratio
        ratio, errors = ratio / (ratio.sum() or 1), self.past.residual
        weight = ratio - among / among.sum()
        terms = ratio * (errors - ratio @ errors) - among / among.sum() * (errors - errors[among].mean())
        parts: Array = np.bincount(data.cluster, terms, len(data.folds.fold))
        return Influence(float(weight @ errors), parts, one_more_row(weight, Range.of(errors)))
