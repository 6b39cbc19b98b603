"""Value iteration, policy iteration and modified policy iteration.

Each is a generator that works on a `Sweeper`, and pauses after every sweep so that its caller can bound the
error. `target` is the Bellman residual at which it stops.
"""

import math
from collections.abc import Iterator

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.planning.graph import always_ascends, cannot_terminate
from qrover.planning.policy_evaluation import PolicyEvaluator
from qrover.planning.sweeper import Sweeper

LARGE_FROM = 20_000  # states; for fewer, the short cuts save less than it takes to compile them


def value_iteration(sweeper: Sweeper, target: float) -> Iterator[None]:
    """V ← T V, where T is the Bellman backup (Bellman, 1957; Puterman, section 6.3)."""
    stopping = _StoppingRule(sweeper, target)
    while True:
        sweeper.sweep()
        yield
        if stopping.is_met():
            return
        sweeper.advance()


def policy_iteration(sweeper: Sweeper, rows: Indices) -> Iterator[None]:
    """Solve V = r_π + γ P_π V, and make π greedy for V, until it no longer changes (Howard, 1960).

    At discount 1 the first policy, `rows`, must be proper.
    """
    evaluator, seen = PolicyEvaluator(sweeper.dynamics, sweeper.discount), set()
    while (fingerprint := hash(rows.tobytes())) not in seen:  # rounding could bring an older policy back
        seen.add(fingerprint)
        evaluator.evaluate(sweeper, rows)
        yield
        keep_proper(sweeper, rows)
        rows = sweeper.arrays().rows.copy()


def modified_policy_iteration(sweeper: Sweeper, target: float, evaluation_sweeps: int) -> Iterator[None]:
    """V ← (T_π)^m T V, where π is greedy for V and m is `evaluation_sweeps` (Puterman and Shin, 1978)."""
    stopping = _StoppingRule(sweeper, target)
    while True:
        sweeper.sweep()
        yield
        if stopping.is_met():
            return
        sweeper.advance()
        for _ in range(evaluation_sweeps):
            sweeper.evaluation_sweep()


def clipped_value_iteration(sweeper: Sweeper, target: float, ceiling: Floats) -> Iterator[None]:
    """V ← T min(V, ceiling). At discount 1, a free cycle would keep too high a value for ever."""
    stopping = _StoppingRule(sweeper, target)
    while True:
        sweeper.load(np.minimum(sweeper.arrays().values, ceiling))
        sweeper.sweep()
        yield
        if stopping.is_met():
            return
        sweeper.advance()


class _StoppingRule:
    """Stop at the target, or once the residual has long stopped falling: rounding can make values cycle."""

    def __init__(self, sweeper: Sweeper, target: float) -> None:
        effective_horizon = 1 / (1 - sweeper.discount) if sweeper.discount < 1 else 500
        self._sweeper, self._target = sweeper, target
        self._patience = 100 + sweeper.state_count + 2 * effective_horizon
        self._least_residual, self._idle_sweeps = math.inf, 0

    def is_met(self) -> bool:
        if self._sweeper.residual < self._least_residual:
            self._least_residual, self._idle_sweeps = self._sweeper.residual, 0
        else:
            self._idle_sweeps += 1
        return self._sweeper.converged(self._target) or self._idle_sweeps >= self._patience


def keep_proper(sweeper: Sweeper, proper_rows: Indices) -> bool:
    """At discount 1, undo the changes that stop the policy from terminating. Gives whether there were any.

    A policy is proper if it is sure to terminate (Bertsekas and Tsitsiklis, 1991). An improper one makes
    I - P_π singular.
    """
    if sweeper.discount < 1 or not sweeper.changed_actions:
        return False
    values, _, _, rows = sweeper.arrays()
    if sweeper.state_count >= LARGE_FROM and always_ascends(sweeper.dynamics, rows, values):
        return False
    if not (improper := cannot_terminate(sweeper.dynamics, rows)).any():
        return False
    sweeper.load(rows=np.where(improper, proper_rows, rows))
    return True
