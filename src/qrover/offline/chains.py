"""Values and occupancies of a Markov chain."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from qrover.core.arrays import Flags, Floats

DENSE_UP_TO = 120  # states
MOST_ITERATIONS = 60  # of each iterative method
DROPPED_BELOW = 0.03  # entries of the incomplete factorisation
FACTORISED_UP_TO = 5_000_000  # transitions; the fill of a larger factorisation could exhaust memory


@dataclass
class Preconditioner:
    """Shared by the similar chains of one model, so that what one solve finds out serves the next."""

    needed: bool = False  # the plain iteration has stalled
    factors: Any = None  # an incomplete LU factorisation of an earlier chain


class Chain(NamedTuple):
    matrix: sparse.csr_array  # discounted. An entry may be given in several parts
    preconditioner: Preconditioner

    def values(self, reward: Floats, guess: Floats | None = None, accuracy: float = 1e-12) -> Floats:
        return self._solve(False, reward, guess, accuracy)

    def occupancy(self, start: Floats, guess: Floats | None = None, accuracy: float = 1e-12) -> Floats:
        return np.maximum(self._solve(True, start, guess, accuracy), 0)

    def _solve(self, transposed: bool, b: Floats, guess: Floats | None, accuracy: float) -> Floats:
        """x = b + matrix x, with a residual of at most `accuracy` times b."""
        matrix, shared = self.matrix.T if transposed else self.matrix, self.preconditioner
        size, scale = len(b), float(abs(b).max()) or 1.0
        if size <= DENSE_UP_TO:
            return np.linalg.solve(np.eye(size) - matrix.toarray(), b)
        # From a b with few entries, BiCGSTAB breaks down unless it starts somewhere else.
        first = np.random.default_rng(0).random(size) / size if guess is None else guess / scale
        system = linalg.LinearOperator((size, size), lambda x: x - matrix @ x, dtype=float)
        large = matrix.nnz > FACTORISED_UP_TO

        def iterated(factors: Any) -> tuple[Floats, int]:
            limit, way = MOST_ITERATIONS * (250 if large else 1), "T" if transposed else "N"
            inverse = factors and linalg.LinearOperator(
                (size, size), lambda x: factors.solve(x, way), dtype=float
            )
            with np.errstate(all="ignore"):
                return linalg.bicgstab(system, b / scale, first, rtol=accuracy, maxiter=limit, M=inverse)

        if not shared.needed or shared.factors:
            x, failed = iterated(shared.factors)
            if large or not failed:
                return x * scale
            shared.needed |= failed > 0
        # Long, nearly deterministic paths stall the plain iteration, and have sparse incomplete factors.
        explicit = sparse.eye_array(size, format="csc") - self.matrix.tocsc()
        factors = linalg.spilu(
            explicit, DROPPED_BELOW, permc_spec="NATURAL", diag_pivot_thresh=0, relax=1, panel_size=1
        )
        shared.factors = factors if shared.needed else None
        x, failed = iterated(factors)
        return linalg.splu(explicit).solve(b, "T" if transposed else "N") if failed else x * scale


def trapped(matrix: sparse.csr_array) -> Flags:
    """The states of the loops that nothing leads out of."""
    edges = matrix.copy()
    edges.eliminate_zeros()
    edges.sum_duplicates()
    count, component = csgraph.connected_components(edges, connection="strong")
    sizes = np.diff(edges.indptr)
    origin, leaks = component.repeat(sizes), np.zeros(count, bool)
    leaks[origin[origin != component[edges.indices]]] = True
    leaks[component[sizes == 0]] = True
    return ~leaks[component]
