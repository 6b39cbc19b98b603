"""Least-squares temporal difference learning (LSTD) on smooth features of measured states.

With features ψ and importance ratios ρ = π(a|s) / β(a|s), the matrix

    A = Σ ρ ψ(s) (ψ(s) - γ ψ(s'))ᵀ

gives two things. The values of π for any reward are ψᵀ A⁻¹ Σ ρ ψ(s) r (Bradtke and Barto, 1996). The marginal
importance weight of a row, which is how much more often π would meet its state and action than the log did,
is ρ ψ(s)ᵀ A⁻ᵀ E[ψ(start)] (Uehara, Huang and Jiang, "Minimax weight and Q-function learning", 2020).
"""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Array, Floats, Indices
from qrover.logs.log import Log

ROWS_A_FEATURE, FEWEST_FEATURES, MOST_FEATURES = 100, 4, 64
FEWEST_ROWS = 20
COMMON_LABELS = 12  # of a column, which get a feature each
COLUMNS_A_FEATURE = 4
FREQUENCY = 0.7  # of a random feature, in radians for each standard deviation
OUTLYING = 4.0  # standard deviations
SAMPLE_ROWS = 20_000
ROWS_AT_ONCE = 4096
LARGEST_FOLD = 1.5
NOISE_DAMPING = 0.1  # times the number of features over the effective number of rows
MOST_DONORS = 10_000
FEWEST_DONORS = 20  # rows of an action that show their next state, for it to have a regression of its own


def smooth_features(log: Log, rng: np.random.Generator) -> Array:
    """For each point: 1, its columns, and random Fourier features of them (Rahimi and Recht, 2007).

    They are orthonormal over the rows of the log.
    """
    assert log.features is not None
    points, seen = log.points, log.points[log.state[:: 1 + len(log) // SAMPLE_ROWS]]
    count = int(np.clip(len(log) // ROWS_A_FEATURE, FEWEST_FEATURES, MOST_FEATURES))
    pairs = list(enumerate(log.features.labels))
    common = {j: np.argsort(-np.bincount(seen[:, j].astype(int)))[:COMMON_LABELS] for j, own in pairs if own}
    measured = [j for j, own in pairs if not own]
    cells = np.ma.masked_invalid(seen[:, measured])
    centre, spread = cells.mean(axis=0).filled(0), cells.std(axis=0).filled(0)
    sometimes_blank = np.array(measured, int)[np.isnan(cells.data).any(axis=0)]

    def columns(some: Floats) -> Array:
        scaled = np.nan_to_num((some[:, measured] - centre) / np.where(spread, spread, 1))
        flags = [some[:, [j]] == own for j, own in common.items()]
        return np.hstack(
            [scaled.clip(-OUTLYING, OUTLYING), np.isnan(some[:, sometimes_blank]), *flags], dtype="f"
        )

    width = columns(seen[:1]).shape[1]
    waves = max(count - 1 - width, 0)
    used = rng.random((width, waves)) < COLUMNS_A_FEATURE / width
    frequency = (FREQUENCY * rng.normal(size=(width, waves)) * used).astype("f")
    phase = rng.uniform(0, 2 * np.pi, waves).astype("f")

    def raw(some: Floats) -> Array:
        own = columns(some)
        return np.hstack([own[:, : 2 * count], np.cos(own @ frequency + phase)])

    mean = (first := raw(seen).astype(float)).mean(axis=0)
    variance, axes = np.linalg.eigh((first - mean).T @ (first - mean) / len(first))
    # A direction that only a few rows show, such as that of a rare label, would give them huge weights.
    kept = np.flatnonzero(variance > FEWEST_ROWS / len(first))[-(count - 1) :]
    whitening = (axes[:, kept] / np.sqrt(variance[kept])).astype("f")
    result = np.ones((len(points), 1 + len(kept)), np.float32)
    for first_row in range(0, len(points), ROWS_AT_ONCE):
        some = slice(first_row, first_row + ROWS_AT_ONCE)
        result[some, 1:] = (raw(points[some]) - mean.astype("f")) @ whitening
    return result


class Successors:
    """Where each row of a log led, as seen by a function of the state.

    Where a record was cut off, the function's change is predicted from the rows of the same action that went
    on. To leave such rows out would keep only those that ended.
    """

    def __init__(self, log: Log, basis: Array, discount: float) -> None:
        self.log, self.basis = log, basis
        self.discount = float(discount) * ~log.terminated  # for each row
        going = (self.discount > 0) & (log.next_state >= 0)
        self.censored = np.flatnonzero((self.discount > 0) & ~going)
        self.seen_share = going.sum() / max(going.sum() + len(self.censored), 1)
        self.going, self.sequential = going, bool(self.discount.any())
        self.index = np.maximum(log.next_state, 0)  # into the points, and then the censored rows
        self.index[self.censored] = len(basis) + np.arange(len(self.censored))
        self._regressions = [self._regression(x) for x in range(len(log.actions)) if len(self.censored)]
        self._censored_basis = basis[log.state[self.censored]]
        self._imputed_basis = self._imputed(basis)

    def values(self, values: Floats) -> Floats:
        """For each row, the discounted value of where it led. `values` are for each point."""
        if not self.sequential:
            return self.discount
        return self.discount * np.append(values, self._imputed(values))[self.index]

    def weighted_values(self, values: Floats, rows: Indices) -> Floats:
        """The same for some rows, where those that went on also carry the chance events of the censored."""
        result, state = self.values(values)[rows], self.log.state[rows]
        if len(self.censored) and self.seen_share:
            change = (self.basis[state] @ np.transpose(self._changes(values)))[
                np.arange(len(rows)), self.log.action[rows]
            ]
            surprise = result - self.discount[rows] * (values[state] + change)
            result += self.going[rows] * surprise * (1 / self.seen_share - 1)
        return result

    def features(self, rows: Indices) -> Array:
        index = self.index[rows]
        result = self.basis.take(index, axis=0, mode="clip")
        imputed = index >= len(self.basis)
        result[imputed] = self._imputed_basis[index[imputed] - len(self.basis)]
        result *= self.discount[rows, None].astype("f")
        return result

    def _regression(self, action: int) -> tuple[Indices, Indices, Array]:
        """Where some rows of an action came from and went, and the ridge regression on their features."""
        donors = np.flatnonzero(self.going & (self.log.action == action))
        donors = donors if len(donors) >= FEWEST_DONORS else np.flatnonzero(self.going)
        donors = donors[:: 1 + len(donors) // MOST_DONORS]
        x = self.basis[self.log.state[donors]]
        penalty = np.diag(np.append(1e-6, np.ones(x.shape[1] - 1)))
        return (
            self.log.state[donors],
            self.log.next_state[donors],
            np.linalg.inv(x.T @ x + penalty).astype("f") @ x.T,
        )

    def _changes(self, values: Array) -> list[Array]:
        """For each action, the coefficients that predict a step's change in the values."""
        return [
            solver @ (values[there] - values[here]).astype("f") for here, there, solver in self._regressions
        ]

    def _imputed(self, values: Array) -> Array:
        result, action = values[self.log.state[self.censored]], self.log.action[self.censored]
        for own, change in enumerate(self._changes(values)):
            result[action == own] += self._censored_basis[action == own] @ change
        return result


class StateWeights(NamedTuple):
    rows: Floats  # times a row's share of the importance ratios, this is its marginal importance weight
    coefficients: Floats  # of the features. The first is the discounted length of an episode


class _System(NamedTuple):
    matrix: Floats
    least_damping: float

    def inverse(self, damping: float) -> Floats:
        """The constant is never damped, so the weights add up to the length of an episode."""
        added = np.full(len(self.matrix) - 1, self.least_damping + damping * self.matrix[0, 0])
        return np.linalg.inv(self.matrix + np.diag(np.append(0, added + 1e-9)))


class Lstd:
    """The system of one policy on some `rows`, whose importance ratios are `ratio`.

    Its solutions take a `damping`, which is added to the diagonal in units of one over the horizon. It makes
    them steadier, and draws them towards those of a constant alone.
    """

    def __init__(
        self, successors: Successors, rows: Indices, ratio: Floats, fold: Indices | None = None
    ) -> None:
        """With a `fold` for each row, the weights of a row come from the system of the other folds."""
        self.basis, self.state = successors.basis, successors.log.state[rows]
        self.ratio, size = ratio / (ratio.sum() or 1), self.basis.shape[1]
        self.folds = (
            [np.arange(len(rows))] if fold is None else [np.flatnonzero(fold == x) for x in np.unique(fold)]
        )
        parts = np.zeros((len(self.folds), size, size))
        for part, own in zip(parts, self.folds, strict=True):
            used = own[ratio[own] > 0]
            for some in np.split(used, range(ROWS_AT_ONCE, len(used), ROWS_AT_ONCE)):
                here = self.basis.take(self.state[some], axis=0)
                change = here - successors.features(rows[some])
                part += (here * self.ratio[some, None].astype("f")).T @ change
        self.least_fading = 1 - float(successors.discount.max())
        self.noise = NOISE_DAMPING * size * float(self.ratio @ self.ratio)
        self.whole = self._system(parts.sum(axis=0))
        self.others = [self.whole]
        if len(parts) > 1:
            shares = [max(1 - self.ratio[own].sum(), 1e-9) for own in self.folds]
            self.others = [
                self._system((parts.sum(axis=0) - x) / y) for x, y in zip(parts, shares, strict=True)
            ]

    @property
    def horizon(self) -> float:
        return 1 / float(self.whole.matrix[0, 0])

    def agrees(self, start: Floats, damping: float) -> bool:
        """Whether no fold's weights are much larger than those of all rows, as if it were nearly singular."""
        whole, *others = (np.linalg.norm(start @ x.inverse(damping)) for x in (self.whole, *self.others))
        return bool(max(others) <= LARGEST_FOLD * whole)

    def moments(self, reward: Floats) -> Floats:
        """Σ ρ ψ(s) r, with a `reward` for each of the rows."""
        return np.bincount(self.state, self.ratio * reward, len(self.basis)).astype("f") @ self.basis

    def values(self, moments: Floats, damping: float) -> Floats:
        """For each point."""
        return (self.basis @ (self.whole.inverse(damping) @ moments).astype("f")).astype(float)

    def weights(self, start: Floats, damping: float) -> StateWeights:
        """`start` is the mean of the features where episodes start."""
        coefficients = np.array([start @ system.inverse(damping) for system in self.others])
        by_point, rows = self.basis @ coefficients.T.astype("f"), np.empty(len(self.state))
        for fold, own in enumerate(self.folds):
            rows[own] = by_point[self.state[own], fold]
        return StateWeights(rows, coefficients.mean(axis=0))

    def _system(self, matrix: Floats) -> _System:
        """Off the behaviour policy it can be unstable, and few rows make it noisy."""
        matrix[0, 0] = max(matrix[0, 0], 1 / (np.count_nonzero(self.ratio) + 1), self.least_fading)
        return _System(matrix, 2 * max(-float(np.linalg.eigvals(matrix).real.min()), 0) + self.noise)
