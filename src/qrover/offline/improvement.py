"""Safe policy improvement on an empirical MDP: policy iteration that keeps past practice where in doubt.

In each state the advised action is the one with the highest positive bound

    E[A(s, a) | log] - caution × sd[A(s, a) | log] - allowance for a rare loss,

where A is the advantage over the behaviour policy, and its posterior is that of `shrinkage`. With no such
action the behaviour policy stays, as in SPIBB (Laroche, Trichelair and Tachet des Combes, 2019).
"""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.offline.empirical import EmpiricalModel, divided
from qrover.offline.shrinkage import posterior
from qrover.policies.table import best_rows

POOLED_ROWS = 20.0  # the state's variance counts as this many rows of each action: a lucky run shows none
SOLID_ROWS = 10  # of an action and of its rivals, for their difference to be near normal
RICH_ROWS = 30  # of a typical action, for no sign of a difference to be a sign of none
ALIKE_ROWS, ALIKE_SHARE = 20, 0.02  # of an action in all states, and of the variance of all actions
CLEAR_SIGN = 1.0  # the log likelihood ratio for "actions differ"
# In standard deviations of a believed advantage, which is already shrunk.
LEAST_CAUTION, CAUTION_IF_RARE, CAUTION_IF_NO_SIGN = 0.05, 0.5, 1.0
OUTNUMBERED = 3  # times, by the commonest action; each factor of ten beyond that adds one to the caution
MOST_ROUNDS = 25
SETTLED = 0.02  # of the gain so far
ACCURACY = 1e-4
ROUNDING = 1e-8  # of the values: a smaller advantage is none


class Evidence(NamedTuple):
    """For each pair: what taking it once gains over past practice in its state."""

    advantage: Floats  # as believed
    variance: Floats
    measured: Floats
    error: Floats  # the variance of what was measured
    shrinkage: Floats  # the share of the measured advantage that is believed
    noise: Floats  # the variance of one row's reward and next value
    rows: Floats  # that vouch for it
    log_odds: float  # the log likelihood ratio for "actions differ", over all states


class Improved(NamedTuple):
    chosen: Indices  # for each state a pair, or -1 to keep past practice
    values: Floats  # with each advantage as it is believed
    behaviour_values: Floats
    evidence: Evidence


class Advantages:
    """Weighs each action's record against its noise."""

    def __init__(self, model: EmpiricalModel) -> None:
        counts, chance, visits = model.counts, model.transition.data, model.visits
        self.model, self.counts, self.owner = model, counts, counts.owner
        self.rewards = counts.matrix(model.sums.reward)
        # Products of the chances of an outcome under an action and under past practice, less what a row has
        # in common with itself, which is part of its own noise.
        others = np.bincount(counts.link, model.sums.rows)[counts.link] - 1
        usual = others * counts.for_outcomes(divided(1.0, model.state_visits)[self.owner])
        own = chance - counts.for_outcomes(divided(1.0, visits))
        self.overlap, self.contrast = counts.matrix(chance * usual), counts.matrix(chance * (own - 2 * usual))
        self.compared = np.flatnonzero((visits > 0) & (model.behaviour < 1) & model.known[self.owner])
        self.rest = 1 - model.behaviour[self.compared]
        self.fewer = np.minimum(visits, model.state_visits[self.owner] - visits)[self.compared]
        popularity = np.log(np.maximum(visits, 1))
        self.covariate = (popularity - self._usual(popularity)[self.owner])[self.compared] / self.rest

    def evidence(self, values: Floats) -> Evidence:
        """Each action is set against the others of its state, in units of that state's noise."""
        model, compared = self.model, self.compared
        q = model.q(values)
        squares = self._squares(q, values)
        noise, state_noise = self._noise(q, squares)
        noise, rows = self._pooled_over_states(q, squares, noise)
        measured = (q - self._usual(q)[self.owner])[compared]
        measured[abs(measured) <= ROUNDING * abs(values).max()] = 0
        unseen = (measured / rows[compared]) ** 2  # n rows may all miss an outcome of chance 1/n
        error = self._error(noise, values)[compared] + unseen
        unit = self.rest * np.sqrt(state_noise[self.owner[compared]])
        belief = posterior(
            measured / unit,
            error / unit**2,
            self.covariate,
            self.counts.action[compared],
            self.fewer >= SOLID_ROWS,
        )
        advantage, variance, seen, uncertainty, shrinkage = np.zeros((5, len(q)))
        seen[compared], uncertainty[compared] = measured, error
        advantage[compared], variance[compared] = belief.mean * unit, belief.variance * unit**2
        shrinkage[compared] = divided(advantage[compared] * np.sign(measured), abs(measured)).clip(0, 1)
        return Evidence(advantage, variance, seen, uncertainty, shrinkage, noise, rows, belief.log_odds)

    def values(self, chosen: Indices, evidence: Evidence, guess: Floats) -> Floats:
        """An action that is half believed is worth as much as taking it half of the time."""
        model = self.model
        shrinkage = np.minimum(
            evidence.shrinkage, 1 - 1 / (model.visits**2 + 1)
        )  # so that every episode still ends
        return model.values(model.following(chosen, shrinkage), guess, ACCURACY)

    def caution(self, evidence: Evidence, min_visits: int) -> Floats:
        """How sure each advantage must be. Those who chose may have known why an action is rare."""
        visits, enough = self.model.visits, self.fewer[self.fewer >= min_visits]
        most = visits[best_rows(self.counts.state_start, visits)][self.owner]
        rarity, outnumbered = 1 - divided(visits, most), divided(most, OUTNUMBERED * evidence.rows)
        no_sign = evidence.log_odds < CLEAR_SIGN and len(enough) and np.median(enough) >= RICH_ROWS
        least = CAUTION_IF_NO_SIGN if no_sign else LEAST_CAUTION
        return least + CAUTION_IF_RARE * rarity**2 + np.log10(np.maximum(outnumbered, 1))

    def _usual(self, by_pair: Floats) -> Floats:
        return self.counts.by_state(self.model.behaviour * by_pair)

    def _squares(self, q: Floats, values: Floats) -> Floats:
        """The sum of the squared TD errors of each pair."""
        model, ahead = self.model, self.model.discount * values
        squares = model.sums.square + 2 * (self.rewards @ ahead)
        squares += model.visits * (model.transition @ ahead**2 - q**2)
        return np.maximum(squares, 0) * (model.visits > 1)

    def _pooled_over_states(self, q: Floats, squares: Floats, noise: Floats) -> tuple[Floats, Floats]:
        """An action worth much the same wherever it is taken, as a replacement is, counts all its rows.

        Gives the noise of each pair, and the rows that vouch for it.
        """
        visits, action = self.model.visits, self.counts.action
        rows = np.bincount(action, visits)
        mean = divided(np.bincount(action, visits * q), rows)
        spread = divided(np.bincount(action, squares + visits * (q - mean[action]) ** 2), rows - 1)
        overall = (squares + visits * (q - np.average(q, weights=visits)) ** 2).sum() / visits.sum()
        alike = ((rows >= ALIKE_ROWS) & (spread < ALIKE_SHARE * overall))[action] & (visits > 0)
        return np.where(alike, np.minimum(noise, spread[action]), noise), np.where(
            alike, rows[action], visits
        )

    def _noise(self, q: Floats, squares: Floats) -> tuple[Floats, Floats]:
        """For each pair and each state. Each is pooled with the level above, and so is never 0."""
        model, by_state, free = self.model, self.counts.by_state, np.maximum(self.model.visits - 1, 0)
        spread = np.average((q - np.average(q, weights=model.visits)) ** 2, weights=model.visits)
        overall = (squares.sum() + spread) / (free.sum() + 1) + 1e-200
        state_noise = (by_state(squares) + overall) / (by_state(free) + 1)
        noise = (squares + POOLED_ROWS * state_noise[self.owner]) / (free + POOLED_ROWS)
        return noise * self.counts.design_effect, state_noise

    def _error(self, noise: Floats, values: Floats) -> Floats:
        """The variance of each measured advantage: from its own rows, and from the values they lead to."""
        model, own, spread = self.model, divided(noise, self.model.visits), values[:-2].var()
        usual = self._usual(model.behaviour * own)
        uncertainty = np.append(np.where(model.known, usual, spread), [spread, 0.0])
        uncertainty[:-2] += model.discount**2 * np.maximum(self._usual(self.overlap @ uncertainty), 0)
        later = self.contrast @ uncertainty + self._usual(self.overlap @ uncertainty)[self.owner]
        return own * (1 - 2 * model.behaviour) + usual[self.owner] + model.discount**2 * np.maximum(later, 0)


def improve(
    model: EmpiricalModel,
    behaviour_values: Floats,
    hidden_loss: Floats,
    caution: float | None,
    min_visits: int,
) -> Improved:
    """In each state, the action whose believed advantage is furthest above `caution` standard deviations.

    `hidden_loss` is what the rows of each pair may have missed.
    """
    advantages, values = Advantages(model), behaviour_values
    for _ in range(MOST_ROUNDS):
        evidence = advantages.evidence(values)
        uncertainty = (advantages.caution(evidence, min_visits) if caution is None else caution) * np.sqrt(
            evidence.variance
        )
        allowed = (evidence.rows >= min_visits) & (model.counts.overlap == 1)
        bound = np.where(allowed, evidence.advantage - uncertainty - evidence.shrinkage * hidden_loss, 0)
        best = best_rows(model.counts.state_start, bound)
        chosen, before = np.where((best >= 0) & (bound[best] > 0), best, -1), values
        values = advantages.values(chosen, evidence, values) if chosen.max() >= 0 else behaviour_values
        if _moved(model, values, before) <= SETTLED * _moved(model, values, behaviour_values):
            break
    # Where past practice never varied, to keep it is to rule out what it might have done with more chances.
    only = np.flatnonzero((model.behaviour == 1) & (model.visits >= min_visits))
    chosen[model.counts.owner[only]] = only
    return Improved(chosen, values, behaviour_values, evidence)


def assess(model: EmpiricalModel, behaviour_values: Floats, chosen: Indices) -> Improved:
    """What is to be believed of choices that another method made."""
    advantages, values = Advantages(model), behaviour_values
    for _ in range(3):
        evidence = advantages.evidence(values)
        values = advantages.values(chosen, evidence, values)
    return Improved(chosen, values, behaviour_values, evidence)


def _moved(model: EmpiricalModel, values: Floats, before: Floats) -> float:
    return float((model.state_visits * abs(values - before)[:-2]).sum())
