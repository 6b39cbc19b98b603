"""Solving (I - γP) x = b, which evaluates a Markov chain: by elimination, or by BiCGSTAB.

This needs no compiler, and imports SciPy only when it is used.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array
    from scipy.sparse.linalg import SuperLU

DENSE_UP_TO = 99  # states; above this OpenBLAS starts threads, which crawl on a busy machine
FACTORISED_UP_TO = 2_000_000  # transitions; the fill of a larger factorisation could exhaust memory
ALWAYS_FACTORISED_UP_TO = 120  # states of a `MarkovChain`, for which that is quicker than iterating in Python
ITERATIONS_BEFORE_FACTORISING = 60
DROP_TOLERANCE = 0.03  # of SuperLU's incomplete factorisation

# BiCGSTAB usually projects on its first residual. One that lies in a few states, and moves along the chain,
# would soon be orthogonal to that, so a random vector takes its place.
_SHADOW_RESIDUAL = np.random.default_rng(0).random(10_007)


class SparseEntries(NamedTuple):
    """A square matrix. Entries in the same place add up."""

    value: Floats
    row: Indices
    column: Indices

    def to_dense(self, size: int) -> Floats:
        sums: Array = np.bincount(self.row * size + self.column, self.value, size**2)
        return sums.reshape(size, size)

    def to_sparse(self, size: int) -> "csc_array":
        from scipy import sparse

        return sparse.csc_array((self.value, (self.row, self.column)), (size, size))


class IterativeSolution(NamedTuple):
    x: Floats
    iterations: int
    converged: bool


def solve_linear_system(
    matrix: Callable[[], SparseEntries], b: Floats, attempts: Iterable[IterativeSolution], transitions: int
) -> Floats:
    """Solve a small system densely, and another by the first iterative attempt that converges, or by LU.

    `matrix` and `attempts` are worked out only if they are needed. A system with too many `transitions` to
    factorise gets its last attempt. Raises `LinAlgError` if elimination finds the matrix singular.
    """
    if len(b) <= DENSE_UP_TO:
        return np.linalg.solve(matrix().to_dense(len(b)), b)
    for attempt in attempts:
        if attempt.converged:
            return attempt.x
    if transitions > FACTORISED_UP_TO:
        return attempt.x
    from scipy.sparse.linalg import splu

    try:
        return splu(matrix().to_sparse(len(b))).solve(b)
    except RuntimeError as error:
        raise np.linalg.LinAlgError(str(error)) from error


def move_along(x: Floats, r: Floats, length: float, direction: Floats, image: Floats) -> float:
    """Move x along a direction, and its residual r against A times that direction. Gives the norm of r."""
    x += length * direction
    r -= length * image
    return _max_norm(r)


def bicgstab(
    multiply: Callable[[Floats, Floats], None],
    r: Floats,
    accuracy: float,
    max_iterations: float = math.inf,
    move: Callable[[Floats, Floats, float, Floats, Floats], float] = move_along,
) -> IterativeSolution:
    """Solve A x = r by BiCGSTAB, in the symbols of van der Vorst (1992). This uses up `r`.

    `multiply(x, out)` puts A x in `out`. `accuracy` is for the largest entry of the residual, which is what
    the error bounds need. SciPy's version watches the Euclidean norm. `move` may be a compiled `move_along`.
    """
    scale = _max_norm(r)
    if not accuracy < scale < math.inf:
        return IterativeSolution(r, 0, converged=True)
    r /= scale  # so that no product overflows
    x, p, v, t = np.zeros(len(r)), r.copy(), np.empty(len(r)), np.empty(len(r))
    shadow = np.resize(_SHADOW_RESIDUAL, len(r))
    rho, goal, residual, next_halving = _dot(shadow, r), max(accuracy / scale, 1e-14), 1.0, 0.5
    patience = 50 + math.isqrt(len(r)) // 2  # a residual must cross a grid before it shrinks
    iteration, deadline = 0, patience
    while goal < residual < 1e12 and iteration < min(deadline, max_iterations):
        iteration += 1
        multiply(p, v)
        alpha = rho / _dot(shadow, v)
        if (residual := move(x, r, alpha, p, v)) > goal:
            multiply(r, t)
            omega = _dot(t, r) / _dot(t, t)
            residual = move(x, r, omega, r, t)
            rho, previous_rho = _dot(shadow, r), rho
            p -= np.multiply(v, omega, out=v)
            p *= rho / previous_rho * alpha / omega
            p += r
        if residual < next_halving:
            deadline, next_halving = iteration + patience, residual / 2
    x *= scale
    return IterativeSolution(x if residual < 1 else np.zeros(len(x)), iteration, converged=residual <= goal)


def _max_norm(x: Floats) -> float:
    return float(max(x.max(), -x.min()))


def _dot(x: Floats, y: Floats) -> np.float64:
    return np.einsum("i,i", x, y)  # BLAS would start threads, and sum in an order that depends on them


@dataclass
class Preconditioner:
    """Shared by the similar chains of one model, so that what one solve finds out serves the next."""

    needed: bool = False  # whether the plain iteration has stalled
    factors: "SuperLU | None" = None  # an incomplete LU factorisation of an earlier chain


class MarkovChain(NamedTuple):
    """A chain as a SciPy matrix.

    No residual of a solve is above `accuracy` times the root mean square of the rewards or of the start.
    """

    matrix: "csr_array"  # γP. An entry may be given in several parts
    preconditioner: Preconditioner

    def values(self, reward: Floats, guess: Floats | None = None, accuracy: float = 1e-12) -> Floats:
        """v = r + γ P v, the Bellman equation of a policy."""
        return self._solve(reward, guess, accuracy, transposed=False)

    def occupancy(self, start: Floats, guess: Floats | None = None, accuracy: float = 1e-12) -> Floats:
        """d = start + γ Pᵀ d, the expected discounted number of visits to each state."""
        return np.maximum(self._solve(start, guess, accuracy, transposed=True), 0)

    def _solve(self, b: Floats, guess: Floats | None, accuracy: float, transposed: bool) -> Floats:
        attempts = self._attempts(b, np.zeros(len(b)) if guess is None else guess, accuracy, transposed)
        return solve_linear_system(lambda: self._system(transposed), b, attempts, self.matrix.nnz)

    def _system(self, transposed: bool) -> SparseEntries:
        """I - γP, or its transpose."""
        states = np.arange(self.matrix.shape[0])
        row = np.append(states.repeat(np.diff(self.matrix.indptr)), states)
        column = np.append(self.matrix.indices, states)
        value = np.append(-self.matrix.data, np.ones(len(states)))
        return SparseEntries(value, column, row) if transposed else SparseEntries(value, row, column)

    def _attempts(
        self, b: Floats, guess: Floats, accuracy: float, transposed: bool
    ) -> Iterator[IterativeSolution]:
        """BiCGSTAB with the preconditioner that an earlier chain left, if any, and then with a new one."""
        matrix = self.matrix.T if transposed else self.matrix
        shared, can_factorise = self.preconditioner, self.matrix.nnz <= FACTORISED_UP_TO
        if can_factorise and len(b) <= ALWAYS_FACTORISED_UP_TO:
            return

        scale = _max_norm(b) or 1.0
        goal = accuracy * scale * (math.sqrt(np.mean((b / scale) ** 2)) or 1.0)

        def precondition(y: Floats) -> Floats:
            return y if shared.factors is None else shared.factors.solve(y, "T" if transposed else "N")

        def multiply(y: Floats, out: Floats) -> None:
            x = precondition(y)
            np.subtract(x, matrix @ x, out=out)

        def attempt() -> IterativeSolution:
            residual = b - guess + matrix @ guess
            with np.errstate(all="ignore"):
                limit = ITERATIONS_BEFORE_FACTORISING if can_factorise else math.inf
                found = bicgstab(multiply, residual, goal, limit)
            return found._replace(x=guess + precondition(found.x))

        if not (can_factorise and shared.needed and shared.factors is None):
            yield attempt()
        if can_factorise:
            shared.needed, shared.factors = True, self._incomplete_lu()
            yield attempt()

    def _incomplete_lu(self) -> "SuperLU":
        """Long, nearly deterministic paths stall the plain iteration, and have sparse incomplete factors."""
        from scipy import sparse
        from scipy.sparse.linalg import spilu

        system = sparse.eye_array(self.matrix.shape[0], format="csc") - self.matrix.tocsc()
        return spilu(system, DROP_TOLERANCE, permc_spec="NATURAL", diag_pivot_thresh=0, relax=1, panel_size=1)


def recurrent_states(matrix: "csr_array") -> Flags:
    """The states of a chain's closed classes, which nothing leads out of. A terminal state is in none.

    This takes SciPy's strong components, because `graph.strong_components` would load the compiler.
    """
    from scipy.sparse import csgraph

    edges = matrix.copy()
    edges.eliminate_zeros()
    edges.sum_duplicates()
    count, component = csgraph.connected_components(edges, connection="strong")
    degree = np.diff(edges.indptr)
    origin, transient = component.repeat(degree), np.zeros(count, bool)
    transient[origin[origin != component[edges.indices]]] = True
    transient[component[degree == 0]] = True
    return ~transient[component]
