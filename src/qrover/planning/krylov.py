"""BiCGSTAB that watches the largest entry of the residual, as the bounds do; SciPy's watches its length."""

import math
from collections.abc import Callable

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.jit import kernel
from qrover.planning.running import run

_SHADOW = np.random.default_rng(0).random(10_007)


def bicgstab(multiply: Callable[[Floats, Floats], None], r: Floats, accuracy: float) -> tuple[Floats, float]:
    """An x for A x = r, and the iterations that it took, or inf if it stalled. Uses up `r`.

    `multiply(x, out)` puts A x in `out`.
    """
    scale = float(max(r.max(), -r.min()))
    if not accuracy < scale < math.inf:
        return r, 0
    r /= scale  # so that no product overflows
    x, p, v, t = np.zeros(len(r)), r.copy(), np.empty(len(r)), np.empty(len(r))
    # Against its own start, a residual that lies in a few states would soon be orthogonal as it travels.
    shadow = _SHADOW[: len(r)] if len(r) <= len(_SHADOW) else np.resize(_SHADOW, len(r))
    rho, goal, miss, halved_at, mark = _dot(shadow, r), max(accuracy / scale, 1e-14), 1.0, 0, 0.5
    iteration, patience = 0, 50 + math.isqrt(len(r)) // 2  # a residual must cross a grid before it shrinks
    while goal < miss < 1e12 and iteration - halved_at < patience:
        iteration += 1
        multiply(p, v)
        alpha = rho / _dot(shadow, v)
        if (miss := run(_move, len(r), x, r, alpha, p, v)) > goal:
            multiply(r, t)
            omega = _dot(t, r) / _dot(t, t)
            miss = run(_move, len(r), x, r, omega, r, t)
            rho, previous = _dot(shadow, r), rho
            run(_turn, len(r), p, r, rho / previous * alpha / omega, omega, v)
        if miss < mark:
            halved_at, mark = iteration, miss / 2
    x *= scale
    return x if miss < 1 else np.zeros(len(x)), iteration if miss <= goal else math.inf


def _dot(x: Floats, y: Floats) -> np.floating:
    return np.einsum("i,i", x, y)  # BLAS would start threads, and sum in an order that depends on them


@kernel(inline=True)
def _move(x: Floats, r: Floats, length: float, direction: Floats, image: Floats) -> float:
    """Move x along a direction and r against its image. Gives the largest entry of r."""
    largest = 0.0
    for i in range(len(x)):
        x[i] += length * direction[i]
        r[i] -= length * image[i]
        largest = largest if abs(r[i]) <= largest else abs(r[i]) if r[i] == r[i] else np.inf
    return largest


@kernel(inline=True)
def _turn(p: Floats, r: Floats, beta: float, omega: float, v: Floats) -> None:
    for i in range(len(p)):
        p[i] = r[i] + beta * (p[i] - omega * v[i])
