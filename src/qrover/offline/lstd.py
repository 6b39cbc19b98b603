"""Least-squares temporal difference learning (LSTD) on smooth features of measured states.

With features ψ and importance ratios ρ = π(a|s) / β(a|s), the matrix

    A = Σ ρ ψ(s) (ψ(s) - γ ψ(s'))ᵀ

gives two things. The values of π for any reward are ψᵀ A⁻¹ Σ ρ ψ(s) r (Bradtke and Barto, 1996). The marginal
importance weight of a row, which is how much more often π would meet its state and action than the log did,
is ρ ψ(s)ᵀ A⁻ᵀ E[ψ(start)] (Uehara, Huang and Jiang, "Minimax weight and Q-function learning", 2020).

The features are float32 ("f"), and what multiplies them is rounded to that, so that they are never copied.
"""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Array, Floats, Indices
from qrover.logs.log import Log

ROWS_PER_FEATURE, FEWEST_FEATURES, MOST_FEATURES = 100, 4, 64
FEWEST_ROWS = 20  # that must vary along a direction, for it to be a feature
COMMON_LABELS = 12  # of a column, which get a feature each
COLUMNS_PER_FEATURE = 4  # that a random feature depends on, on average
FREQUENCY = 0.7  # of a random feature, in radians for each standard deviation
CLIPPED_AT = 4.0  # standard deviations
SAMPLE_ROWS = 20_000
ROWS_AT_ONCE = 4096
LARGEST_FOLD_WEIGHTS = 1.5  # times those of all rows
NOISE_DAMPING = 0.1  # times the number of features over the effective number of rows
FEWEST_DONORS, MOST_DONORS = 20, 10_000  # rows that show their next state, in the regression for an action


def smooth_features(log: Log, rng: np.random.Generator) -> Array:
    """For each point: 1, its columns, and random Fourier features of them (Rahimi and Recht, 2007).

    They are whitened, so as to be orthonormal over the rows of the log.
    """
    assert log.features is not None
    sample = log.points[log.state[:: 1 + len(log) // SAMPLE_ROWS]]
    count = int(np.clip(len(log) // ROWS_PER_FEATURE, FEWEST_FEATURES, MOST_FEATURES))
    measured = [column for column, labels in enumerate(log.features.labels) if not labels]
    common_labels = {
        column: np.argsort(-np.bincount(sample[:, column].astype(int)))[:COMMON_LABELS]
        for column, labels in enumerate(log.features.labels)
        if labels
    }
    cells = np.ma.masked_invalid(sample[:, measured])
    centre, std = cells.mean(axis=0).filled(0), cells.std(axis=0).filled(0)
    sometimes_blank = np.array(measured, int)[np.isnan(cells.data).any(axis=0)]

    def encoded(points: Floats) -> Array:
        scaled = np.nan_to_num((points[:, measured] - centre) / np.where(std, std, 1))
        one_hot = [points[:, [column]] == labels for column, labels in common_labels.items()]
        blank = np.isnan(points[:, sometimes_blank])
        return np.hstack([scaled.clip(-CLIPPED_AT, CLIPPED_AT), blank, *one_hot], dtype="f")

    width = encoded(sample[:1]).shape[1]
    fourier = max(count - 1 - width, 0)
    used = rng.random((width, fourier)) < COLUMNS_PER_FEATURE / width
    frequency = (FREQUENCY * rng.normal(size=(width, fourier)) * used).astype("f")
    phase = rng.uniform(0, 2 * np.pi, fourier).astype("f")

    def unwhitened(points: Floats) -> Array:
        columns = encoded(points)
        return np.hstack([columns[:, : 2 * count], np.cos(columns @ frequency + phase)])

    mean = (sampled := unwhitened(sample).astype(float)).mean(axis=0)
    variance, axes = np.linalg.eigh((sampled - mean).T @ (sampled - mean) / len(sampled))
    # A direction that only a few rows show, such as that of a rare label, would give them huge weights.
    kept = np.flatnonzero(variance > FEWEST_ROWS / len(sampled))[-(count - 1) :]
    whitening = (axes[:, kept] / np.sqrt(variance[kept])).astype("f")
    result = np.ones((len(log.points), 1 + len(kept)), np.float32)
    for first in range(0, len(log.points), ROWS_AT_ONCE):
        batch = slice(first, first + ROWS_AT_ONCE)
        result[batch, 1:] = (unwhitened(log.points[batch]) - mean.astype("f")) @ whitening
    return result


class _Imputation(NamedTuple):
    """Some transitions of one action, and the ridge regression on the features of their states."""

    state: Indices
    next_state: Indices
    solver: Array  # from a target for each transition to the coefficients


class NextStates:
    """γ f(s') for each row of a log, where f is any function of the state.

    Where the next state is censored, the change in f is imputed from the rows of the same action that show
    theirs. To leave the censored rows out would overstate how often episodes end.
    """

    def __init__(self, log: Log, basis: Array, discount: float) -> None:
        self.log, self.basis = log, basis
        self.discount = float(discount) * ~log.terminated  # for each row
        self.sequential = bool(self.discount.any())
        self._observed = (self.discount > 0) & (log.next_state >= 0)
        self._censored = np.flatnonzero((self.discount > 0) & ~self._observed)
        self._observed_share = self._observed.sum() / max(self._observed.sum() + len(self._censored), 1)
        self._index = np.maximum(log.next_state, 0)  # into the points, and then the censored rows
        self._index[self._censored] = len(basis) + np.arange(len(self._censored))
        self._imputations = [self._imputation(a) for a in range(len(log.actions)) if len(self._censored)]
        self._censored_basis = basis[log.state[self._censored]]
        self._imputed_basis = self._imputed(basis)

    def values(self, values: Floats) -> Floats:
        """γ V(s') for each row, from V at each point."""
        if not self.sequential:
            return self.discount
        return self.discount * np.append(values, self._imputed(values))[self._index]

    def weighted_values(self, values: Floats, rows: Indices) -> Floats:
        """The same for some rows, with the imputation's residuals weighted by 1 / P(not censored)."""
        result, state = self.values(values)[rows], self.log.state[rows]
        if len(self._censored) and self._observed_share:
            by_action = self.basis[state] @ np.transpose(self._change_coefficients(values))
            change = by_action[np.arange(len(rows)), self.log.action[rows]]
            residual = result - self.discount[rows] * (values[state] + change)
            result += self._observed[rows] * residual * (1 / self._observed_share - 1)
        return result

    def features(self, rows: Indices) -> Array:
        """γ ψ(s') for some rows."""
        index = self._index[rows]
        result = self.basis.take(index, axis=0, mode="clip")
        imputed = index >= len(self.basis)
        result[imputed] = self._imputed_basis[index[imputed] - len(self.basis)]
        result *= self.discount[rows, None].astype("f")
        return result

    def _imputation(self, action: int) -> _Imputation:
        donors = np.flatnonzero(self._observed & (self.log.action == action))
        donors = donors if len(donors) >= FEWEST_DONORS else np.flatnonzero(self._observed)
        donors = donors[:: 1 + len(donors) // MOST_DONORS]
        x = self.basis[self.log.state[donors]]
        penalty = np.diag(np.append(1e-6, np.ones(x.shape[1] - 1)))
        solver = np.linalg.inv(x.T @ x + penalty).astype("f") @ x.T
        return _Imputation(self.log.state[donors], self.log.next_state[donors], solver)

    def _change_coefficients(self, values: Array) -> list[Array]:
        """For each action, the coefficients that predict a step's change in the values."""
        return [x.solver @ (values[x.next_state] - values[x.state]).astype("f") for x in self._imputations]

    def _imputed(self, values: Array) -> Array:
        result, taken = values[self.log.state[self._censored]], self.log.action[self._censored]
        for action, coefficients in enumerate(self._change_coefficients(values)):
            result[taken == action] += self._censored_basis[taken == action] @ coefficients
        return result


class StateWeights(NamedTuple):
    rows: Floats  # times a row's normalised importance ratio, this is its marginal importance weight
    episode_length: float  # discounted: the coefficient of the constant feature


class _LstdMatrix(NamedTuple):
    matrix: Floats
    least_damping: float

    def inverse(self, damping: float) -> Floats:
        """The constant is never damped, so the weights add up to the length of an episode."""
        added = np.full(len(self.matrix) - 1, self.least_damping + damping * self.matrix[0, 0])
        return np.linalg.inv(self.matrix + np.diag(np.append(0, added + 1e-9)))


class Lstd:
    """The system of one policy on some `rows`, whose importance ratios are `ratio`.

    Its solutions take a `damping`: a ridge penalty, in units of one over the horizon. It lowers their
    variance, and draws them towards those of a constant alone.
    """

    def __init__(
        self, next_states: NextStates, rows: Indices, ratio: Floats, fold: Indices | None = None
    ) -> None:
        """With a `fold` for each row, the weights of a row come from the system of the other folds."""
        self.basis, self.state = next_states.basis, next_states.log.state[rows]
        self.normalised_ratio, size = ratio / (ratio.sum() or 1), self.basis.shape[1]
        self._fold_rows = (
            [np.arange(len(rows))] if fold is None else [np.flatnonzero(fold == x) for x in np.unique(fold)]
        )
        by_fold = np.zeros((len(self._fold_rows), size, size))
        for matrix, inside in zip(by_fold, self._fold_rows, strict=True):
            used = inside[ratio[inside] > 0]
            for batch in np.split(used, range(ROWS_AT_ONCE, len(used), ROWS_AT_ONCE)):
                features = self.basis.take(self.state[batch], axis=0)
                change = features - next_states.features(rows[batch])
                matrix += (features * self.normalised_ratio[batch, None].astype("f")).T @ change
        # The first entry of A is one over the horizon, which neither the rows nor the discount let be longer.
        self._least_corner = max(1 / (np.count_nonzero(ratio) + 1), 1 - float(next_states.discount.max()))
        self._noise_damping = NOISE_DAMPING * size * float(self.normalised_ratio @ self.normalised_ratio)
        self._of_all_rows = self._stabilised(by_fold.sum(axis=0))
        self._without_fold = [self._of_all_rows]
        if len(by_fold) > 1:
            self._without_fold = [
                self._stabilised(
                    (by_fold.sum(axis=0) - matrix) / max(1 - self.normalised_ratio[inside].sum(), 1e-9)
                )
                for matrix, inside in zip(by_fold, self._fold_rows, strict=True)
            ]

    @property
    def horizon(self) -> float:
        return 1 / float(self._of_all_rows.matrix[0, 0])

    def moments(self, reward: Floats) -> Floats:
        """Σ ρ ψ(s) r, with a `reward` for each of the rows."""
        return (
            np.bincount(self.state, self.normalised_ratio * reward, len(self.basis)).astype("f") @ self.basis
        )

    def values(self, moments: Floats, damping: float) -> Floats:
        """V at each point."""
        return (self.basis @ (self._of_all_rows.inverse(damping) @ moments).astype("f")).astype(float)

    def density_coefficients(self, start: Floats, damping: float) -> Floats:
        """Those of the ratio of the policy's density of states to the log's. `start` is E[ψ(start)]."""
        return start @ self._of_all_rows.inverse(damping)

    def weights(self, start: Floats, damping: float) -> StateWeights:
        coefficients = np.array([start @ system.inverse(damping) for system in self._without_fold])
        by_point, rows = self.basis @ coefficients.T.astype("f"), np.empty(len(self.state))
        for fold, inside in enumerate(self._fold_rows):
            rows[inside] = by_point[self.state[inside], fold]
        return StateWeights(rows, float(coefficients.mean(axis=0)[0]))

    def is_stable(self, start: Floats, damping: float) -> bool:
        """Whether no fold's weights are much larger than those of all rows, as if it were nearly singular."""
        largest = max(np.linalg.norm(start @ system.inverse(damping)) for system in self._without_fold)
        return bool(
            largest <= LARGEST_FOLD_WEIGHTS * np.linalg.norm(self.density_coefficients(start, damping))
        )

    def _stabilised(self, matrix: Floats) -> _LstdMatrix:
        """Off the behaviour policy A can have negative eigenvalues, and few rows make it noisy."""
        matrix[0, 0] = max(matrix[0, 0], self._least_corner)
        negative = max(-float(np.linalg.eigvals(matrix).real.min()), 0)
        return _LstdMatrix(matrix, 2 * negative + self._noise_damping)
