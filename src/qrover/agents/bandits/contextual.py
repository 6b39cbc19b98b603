"""What each arm is expected to pay in a context: Bayesian linear regression on features that are not linear.

    reward = (w + wₐ) · φ(context) + noise

The weights w are shared, so that what makes every arm pay more is learned once, and the wₐ add up to 0. The
features are splines of each column, and a Gaussian kernel around some of the contexts that have been seen
(Williams and Seeger, 2001). Each reward updates its arm's posterior at once. Whenever the decisions have
grown by a third, the features are chosen again, and so is the prior variance of each column's weights.
"""

from typing import NamedTuple, Self

import numpy as np

from qrover.agents.bandits.contexts import ContextEncoding, Decisions
from qrover.core.arrays import Arrays, Floats, Indices, nest, unnest
from qrover.core.concurrency import one_blas_thread
from qrover.rl.regression import COMBINED, SplineBasis, relevance

REFIT_GROWTH = 4 / 3
SPLINE_FEATURES, MOST_KNOTS, CENTRES = 64, 5, 100
KERNEL_WIDTH = 0.5  # of the mean squared distance between two contexts
LEAST_RELEVANCE = 0.1  # in the kernel's distance, of a typical column's
FIRST_VARIANCE = 0.1  # of the reward, that each kind of feature is at first taken to explain
ITERATIONS = 3
SAMPLED_ROWS, ROWS_PER_BLOCK = 4_000, 20_000
CONSTANT, LINEAR, SPLINE, KERNEL = range(4)  # the kinds of feature


class ContextBasis(NamedTuple):
    encoding: ContextEncoding
    splines: SplineBasis
    metric: Floats  # the weight of each input in the kernel's distance
    centres: Floats  # by input and centre
    whitening: Floats  # makes the kernel's features independent under its prior
    kernel_mean: Floats

    @classmethod
    def of(cls, numbers: Floats, codes: Indices, importance: Floats, rng: np.random.Generator) -> Self:
        """`importance` has a figure for each column of the context."""
        encoding = ContextEncoding.of(numbers, codes)
        inputs = encoding(numbers, codes)
        knots = min(SPLINE_FEATURES // max(len(encoding.median), 1), MOST_KNOTS)
        splines = SplineBasis.of(inputs, knots * (knots > 1), interactions=0)
        weight = importance[encoding.columns]
        metric = np.sqrt(weight / (weight.mean() or 1.0) + LEAST_RELEVANCE) if len(weight) else weight
        points = splines(inputs)[:, : len(metric)] * metric
        gain = 1 / np.sqrt(2 * KERNEL_WIDTH * points.var(axis=0).sum() + 1e-12)
        centres = (
            gain
            * rng.permutation(np.unique(points[rng.permutation(len(points))[: 4 * CENTRES]], axis=0))[
                :CENTRES
            ]
        )
        values, vectors = np.linalg.eigh(_kernel(centres, centres.T))
        kept = values > 1e-6 * values.max()
        whitening = vectors[:, kept] / np.sqrt(values[kept])
        arrays = (
            gain * metric,
            centres.T,
            whitening,
            (_kernel(gain * points, centres.T) @ whitening).mean(axis=0),
        )
        return cls(encoding, splines, *(np.ascontiguousarray(x, np.float32) for x in arrays))

    def __call__(self, numbers: Floats, codes: Indices) -> Floats:
        splines = self.splines(self.encoding(numbers, codes))
        near = _kernel(splines[:, : len(self.metric)] * self.metric, self.centres) @ self.whitening
        return np.concatenate([np.ones((len(near), 1), np.float32), splines, near - self.kernel_mean], axis=1)

    def layout(self) -> tuple[Indices, Indices]:
        """The kind of each feature, and its column of the context."""
        own, kernel = self.splines.columns, len(self.kernel_mean)
        kinds = np.arange(4).repeat([1, len(self.metric), len(own) - len(self.metric), kernel])
        columns = np.append(self.encoding.columns, COMBINED)[own]
        return kinds, np.concatenate([[COMBINED], columns, np.full(kernel, COMBINED)])


def _kernel(points: Floats, centres: Floats) -> Floats:
    return np.exp(
        2 * points @ centres - (points * points).sum(axis=1)[:, None] - (centres * centres).sum(axis=0)
    )


class ContextModel(NamedTuple):
    """Rewards are counted from their `mean`, in their `unit`. `update` changes the arrays in place."""

    basis: ContextBasis
    weights: Floats  # by arm and feature, with the shared ones added
    covariance: Floats  # of each arm's weights
    variances: Floats  # the prior's: of shared and own weights, by kind, and by column or COMBINED
    importance: Floats  # of each column, for how the arms differ
    figures: Floats  # the rewards' mean and unit, the variance of the noise, and the decisions at the fit

    def is_outdated(self, decisions: int, reward: float) -> bool:
        """Whether there are many more decisions than it was fitted to, or a reward of quite another size."""
        mean, unit, _, fitted = self.figures.tolist()
        return decisions >= REFIT_GROWTH * fitted or (abs(reward - mean) / unit) ** 2 > 100 * fitted

    def predict(self, features: Floats) -> tuple[Floats, Floats]:
        """The mean and the standard deviation of each arm's expected reward, in one context."""
        spread = (self.covariance.reshape(-1, len(features)) @ features).reshape(
            self.weights.shape
        ) @ features
        return self.weights @ features, np.sqrt(np.maximum(spread, 1e-12))

    def update(self, features: Floats, arm: int, reward: float) -> None:
        mean, unit, noise, _ = self.figures.tolist()
        direction = self.covariance[arm] @ features
        gain = direction / (max(float(direction @ features), 0.0) + noise)
        self.weights[arm] += gain * ((reward - mean) / unit - float(self.weights[arm] @ features))
        self.covariance[arm] -= gain[:, None] * direction

    def to_arrays(self) -> Arrays:
        own = {name: x.copy() for name, x in self._asdict().items() if name != "basis"}
        basis = {name: x for name, x in self.basis._asdict().items() if isinstance(x, np.ndarray)}
        parts = nest("encoding", self.basis.encoding._asdict()) | nest(
            "splines", self.basis.splines._asdict()
        )
        return nest("own", own) | nest("basis", basis) | parts

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        parts = ContextEncoding(**unnest("encoding", arrays)), SplineBasis(**unnest("splines", arrays))
        own = {name: x.copy() for name, x in unnest("own", arrays).items()}
        return cls(
            ContextBasis._make([*parts, *(arrays[f"basis/{name}"] for name in ContextBasis._fields[2:])]),
            **own,
        )


def fit_context_model(decisions: Decisions, arms: int, earlier: ContextModel | None) -> ContextModel:
    with one_blas_thread():
        model = _fit(decisions, arms, earlier)
        # Without an earlier fit, the kernel did not know which columns matter.
        return model if earlier or decisions.count < CENTRES else _fit(decisions, arms, model)


def _fit(decisions: Decisions, arms: int, earlier: ContextModel | None) -> ContextModel:
    rows, count, width = decisions.rows, decisions.count, len(decisions.columns)
    rng, importance = np.random.default_rng(count), np.zeros(width)
    variances = np.full((2, 4, width + 1), FIRST_VARIANCE)
    if earlier:
        known = len(earlier.importance)
        importance[:known], variances[..., [*range(known), COMBINED]] = earlier.importance, earlier.variances
    basis = ContextBasis.of(*decisions.cells(np.sort(rng.permutation(count)[:SAMPLED_ROWS])), importance, rng)
    mean, unit = (
        float(rows["reward"].mean()),
        float(rows["reward"].std()) or abs(float(rows["reward"][0])) or 1.0,
    )
    gram, moment = _sufficient_statistics(decisions, basis, arms, (rows["reward"] - mean) / unit)
    kinds, columns = basis.layout()
    keys, group = np.unique(np.stack([kinds, columns], axis=1), axis=0, return_inverse=True)
    # A variance is for all the features of a kind together.
    kind_size = np.bincount(kinds, gram.sum(axis=0).diagonal() / count, 4)
    share = 1 / np.maximum(kind_size, 1e-6)[kinds]
    shared, own = variances[:, keys[:, 0], keys[:, 1]]
    noise = float(earlier.figures[2]) if earlier else 0.7
    for iteration in range(ITERATIONS):
        found = _posterior(gram / noise, moment / noise, share * shared[group], share * own[group])
        if iteration == ITERATIONS - 1:
            break
        differences = found.weights - found.shared
        shared = relevance(
            np.bincount(group, found.shared**2 / share),
            np.bincount(group, found.shared_determined),
            keys[:, 0],
            FIRST_VARIANCE,
        )
        own = relevance(
            np.bincount(group, (differences**2).sum(axis=0) / share),
            np.bincount(group, found.determined),
            keys[:, 0],
            FIRST_VARIANCE,
        )
        unexplained = count - np.einsum(
            "ai,ai", found.weights, 2 * moment - np.einsum("aij,aj->ai", gram, found.weights)
        )
        free = max(count - found.determined.sum() - found.shared_determined.sum(), 0.0)
        noise = (max(unexplained, 0.0) + 0.7 * arms) / (free + arms)
    variances[:, keys[:, 0], keys[:, 1]] = shared, own
    differences, total = found.weights - found.weights.mean(axis=0), gram.sum(axis=0) / count
    effect = ((differences @ (total * (columns[:, None] == columns))) * differences).sum(axis=0)
    importance = np.maximum(np.bincount(columns + 1, effect, width + 1)[1:], 0.0)
    arrays = found.weights.astype(np.float32), found.covariance.astype(np.float32)
    return ContextModel(basis, *arrays, variances, importance, np.array([mean, unit, noise, count]))


def _sufficient_statistics(
    decisions: Decisions, basis: ContextBasis, arms: int, reward: Floats
) -> tuple[Floats, Floats]:
    """ΦᵀΦ and Φᵀy for each arm."""
    size = len(basis.layout()[0])
    gram, moment = np.zeros((arms, size, size)), np.zeros((arms, size))
    for first in range(0, decisions.count, ROWS_PER_BLOCK):
        block = slice(first, first + ROWS_PER_BLOCK)
        features, chosen = basis(*decisions.cells(block)), decisions.rows["arm"][block]
        for arm in np.unique(chosen):
            own = features[chosen == arm].astype(float)
            gram[arm] += own.T @ own
            moment[arm] += reward[block][chosen == arm] @ own
    return gram, moment


class _Posterior(NamedTuple):
    weights: Floats
    covariance: Floats  # given the shared weights
    shared: Floats
    determined: Floats  # for each feature, how many of the arms' own weights the data has settled
    shared_determined: Floats


def _posterior(gram: Floats, moment: Floats, shared_variance: Floats, variance: Floats) -> _Posterior:
    """The prior is that of independent arms around common weights, which follow from the Schur complement.

    The variance of those is what the arms' mean has beyond that of independent arms. It may be negative,
    where one arm's gain is another's loss, and the formulas hold all the same.
    """
    arms, spread, identity = len(gram), np.sqrt(variance), np.eye(len(variance))
    scale, ratio = spread[:, None] * spread, shared_variance / variance
    covariance = np.linalg.inv(identity + gram * scale)
    alone, total = np.einsum("aij,aj->ai", covariance, moment * spread), covariance.sum(axis=0)
    excess = np.diag(ratio - 1 / arms)
    common = np.linalg.solve(identity + excess @ (arms * identity - total), excess)
    weights = (alone + covariance @ (common @ alone.sum(axis=0))) * spread
    of_mean = (total + total @ common @ total).diagonal() / arms**2
    of_arms = total.diagonal() + np.einsum("aij,aij->i", covariance @ common, covariance)
    return _Posterior(
        weights=weights,
        covariance=covariance * scale,
        shared=weights.mean(axis=0),
        determined=np.maximum(arms - 1 - (of_arms - arms * of_mean), 0.0),
        shared_determined=np.maximum(1 - of_mean / ratio, 0.0),
    )
