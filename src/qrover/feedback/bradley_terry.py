"""Fitting a reward to preferences, by the model of Bradley and Terry (1952) with a judge who may err:

    P(the second is preferred) = ε + (1 - 2ε) σ(R₂ - R₁)

where R is a clip's total reward, and ε the error rate (Christiano et al., 2017). A tie counts half for
each clip. The weights have a Gaussian prior, whose variance for each role and column is fitted too, by
automatic relevance determination. That lets a few hundred answers find the few things that the
judge cares about. The ensemble is drawn from the Laplace approximation of the posterior.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.concurrency import one_blas_thread
from qrover.feedback.comparisons import Answer, Segment
from qrover.feedback.inputs import Inputs
from qrover.feedback.reward_model import (
    ACTION,
    CONSTANT,
    CROSSED,
    ENDING_CONSTANT,
    RewardBasis,
    RewardModel,
)
from qrover.rl.regression import COMBINED, relevance

MEMBERS = 24
FIRST_ITERATIONS, LATER_ITERATIONS = 30, 6  # of Fisher scoring, without and with an earlier fit to start from
STEP = 0.6  # the likelihood is not concave, and whole steps may swing
FIRST_SPREAD, MOST_SPREAD = 3.0, 12.0  # the prior standard deviation of R₂ - R₁
FIRST_ERROR_RATE, ERROR_PRIOR, ERROR_RANGE = 0.08, 30, (0.02, 0.3)  # the prior counts as so many answers


class RewardEnsemble(NamedTuple):
    model: RewardModel  # the most probable member
    members: Floats  # weights, by feature and member
    error_rate: float  # ε
    relevance: dict[tuple[int, int], float]  # the prior variance of each role and column
    dependence: dict[str, float]  # each input's share in the differences between the compared clips

    def returns(self, segments: Sequence[Segment]) -> Floats:
        """By segment and member."""
        return self.model.basis.totals(segments) @ self.members

    def disagreement(self, first: Floats, second: Floats) -> Floats:
        """What an answer would tell of the reward: the mutual information (Houlsby et al., 2011)."""
        chances = preference_probability(second - first, self.error_rate)
        return _entropy(chances.mean(axis=-1)) - _entropy(chances).mean(axis=-1)


def preference_probability(difference: Floats, error_rate: float) -> Floats:
    return error_rate + (1 - 2 * error_rate) * (1 + np.tanh(difference / 2)) / 2


def _entropy(chance: Floats) -> Floats:
    return -chance * np.log(chance) - (1 - chance) * np.log1p(-chance)


def fit_ensemble(
    answers: Sequence[Answer], inputs: Inputs, rng: np.random.Generator, earlier: RewardEnsemble | None = None
) -> RewardEnsemble:
    with one_blas_thread():
        return _fit(answers, inputs, rng, earlier)


def _fit(
    answers: Sequence[Answer], inputs: Inputs, rng: np.random.Generator, earlier: RewardEnsemble | None
) -> RewardEnsemble:
    first, second = [x.first for x in answers], [x.second for x in answers]
    basis, choice = RewardBasis.of(first + second, inputs.options), np.array([x.choice for x in answers])
    differences, (roles, columns) = basis.totals(second) - basis.totals(first), basis.layout()
    # At first, each role is taken to explain as much of the answers as any other.
    role_size = np.bincount(roles, (differences**2).mean(axis=0))
    unit = np.sqrt(np.divide(1, role_size, out=np.zeros(len(role_size)), where=role_size > 1e-12))[roles]
    keys, group = np.unique(np.stack([roles, columns], axis=1), axis=0, return_inverse=True)
    names, features = list(map(tuple, keys.tolist())), differences * unit
    known, usual = earlier.relevance if earlier else {}, FIRST_SPREAD**2 / len(role_size)
    variance = np.array([known.get(name, usual) for name in names])
    logit = earlier.model.returns(second) - earlier.model.returns(first) if earlier else np.zeros(len(choice))
    error_rate, sizes = (
        earlier.error_rate if earlier else FIRST_ERROR_RATE,
        np.bincount(group, (features**2).mean(axis=0)),
    )
    for _ in range(LATER_ITERATIONS if earlier else FIRST_ITERATIONS):
        spread = np.sqrt(variance)[group]
        chance, inner = preference_probability(logit, error_rate), preference_probability(logit, 0.0)
        noise = np.sqrt(chance * (1 - chance))
        slope = (
            (1 - 2 * error_rate) * inner * (1 - inner) / noise
        )  # the root of an answer's Fisher information
        design = features * spread * slope[:, None]
        solver = _ridge_solver(design)
        standard = solver @ (slope * logit + (choice - chance) / noise)
        weights = spread * standard
        logit += STEP * (features @ weights - logit)
        determined = np.bincount(group, np.einsum("ji,ij->j", solver, design))
        variance = np.sqrt(
            variance * relevance(np.bincount(group, weights**2), determined, keys[:, 0], usual)
        )
        variance *= min(1.0, MOST_SPREAD**2 / max(variance @ sizes, 1e-12))
        error_rate = _fitted_error_rate(logit, choice, error_rate)
    prior = rng.standard_normal((len(weights), MEMBERS))
    deviations = prior - solver @ (design @ prior + rng.standard_normal((len(choice), MEMBERS)))
    return RewardEnsemble(
        model=RewardModel(inputs, basis, weights * unit),
        members=(standard[:, None] + deviations) * (spread * unit)[:, None],
        error_rate=error_rate,
        relevance=dict(zip(names, variance.tolist(), strict=True)),
        dependence=_dependence(features * weights, roles, columns, inputs.names),
    )


def _ridge_solver(design: Floats) -> Floats:
    """(I + AᵀA)⁻¹ Aᵀ, by the smaller of its two forms."""
    rows, width = design.shape
    if width <= rows:
        return np.linalg.inv(np.eye(width) + design.T @ design) @ design.T
    return design.T @ np.linalg.inv(np.eye(rows) + design @ design.T)


def _fitted_error_rate(logit: Floats, choice: Floats, error_rate: float) -> float:
    """One step of expectation maximisation, over the answers that were no tie."""
    agrees = preference_probability(np.where(choice == 1, logit, -logit), 0.0)[choice % 1 == 0]
    mistaken = error_rate * (1 - agrees) / (error_rate * (1 - agrees) + (1 - error_rate) * agrees)
    return float(
        np.clip(
            (mistaken.sum() + ERROR_PRIOR * FIRST_ERROR_RATE) / (len(mistaken) + ERROR_PRIOR), *ERROR_RANGE
        )
    )


def _dependence(terms: Floats, roles: Indices, columns: Indices, names: list[str]) -> dict[str, float]:
    """`terms` has each feature's part in R₂ - R₁, for each answer. The largest share comes first."""
    whole = {
        ACTION: "the action",
        CROSSED: "the action and the state together",
        CONSTANT: "whether the episode ends",
        ENDING_CONSTANT: "whether the episode ends",
    }
    labels = [
        whole.get(role) or ("several inputs together" if column == COMBINED else names[column])
        for role, column in zip(roles.tolist(), columns.tolist(), strict=True)
    ]
    distinct, owner = np.unique(labels, return_inverse=True)
    sizes = np.array([np.square(terms[:, owner == i].sum(axis=1)).sum() for i in range(len(distinct))])
    shares = sizes / (sizes.sum() or 1.0)
    return {str(distinct[i]): float(shares[i]) for i in np.argsort(-shares) if shares[i] > 0}
