"""The exact figures that a known model gives, for the history. The learner never sees them."""

import contextlib
import functools

import numpy as np

from qrover.agents.tabular.counts import in_units, unit_of
from qrover.agents.tabular.sources import Sampled, sure_chances
from qrover.core.arrays import Floats
from qrover.core.errors import NotConverged
from qrover.mdp.dynamics import Dynamics
from qrover.planning.graph import owners
from qrover.planning.plan import Plan
from qrover.planning.running import size
from qrover.planning.solvers import plan, policy_values
from qrover.policies.table import TablePolicy

ALWAYS_SOLVED = 3_000_000  # the size of a model that is quick to solve, however short the run
STEPS_A_SIZE = 100  # for a larger one, the steps that must pass for each unit of its size


def always_solved(model: Dynamics) -> bool:
    return size(model) <= ALWAYS_SOLVED


class Truth:
    def __init__(self, source: Sampled) -> None:
        self.source, self.size = source, size(source.mdp.dynamics)
        self.sign = source.simulator.sign

    def affordable(self, steps: int) -> bool:
        return always_solved(self.source.mdp.dynamics) or steps >= STEPS_A_SIZE * self.size

    @functools.cached_property
    def _unit(self) -> float:
        return unit_of(self.source.mdp.dynamics)

    @functools.cached_property
    def _model(self) -> Dynamics:
        return in_units(self.source.mdp.dynamics, self._unit)

    @functools.cached_property
    def _optimum(self) -> Plan | None:
        """None where values have no bound, at discount 1."""
        try:
            return plan(self._model, self.source.discount)
        except NotConverged:
            return None

    @functools.cached_property
    def _gaps(self) -> Floats | None:
        if (best := self._optimum) is None:
            return None
        gaps = best.values[owners(self._model)] - best.q
        return np.where(gaps > 2 * best.error_bound, gaps, 0.0) * self._unit

    def regret(self, visits: Floats) -> dict[str, float]:
        """The sum over all steps of V*(s) - Q*(s, a): what the actions taken gave away."""
        return {} if self._gaps is None else {"regret": float((visits * self._gaps).sum())}

    def figures(self, policy: TablePolicy, visits: Floats) -> dict[str, float]:
        """The policy's value from the start, the optimum, and the largest error among the tried Q-values."""
        if (best := self._optimum) is None:
            return {}
        errors = np.abs(policy.q - best.q * self._unit)[visits > 0]
        figures = {"optimal_value": self._from_start(best.values), "q_error": float(errors.max(initial=0))}
        with contextlib.suppress(NotConverged):
            figures["value"] = self._from_start(
                policy_values(self._model, sure_chances(policy), self.source.discount, best.values)
            )
        return figures

    def _from_start(self, values: Floats) -> float:
        world = self.source.world
        with np.errstate(invalid="ignore"):
            return self.sign * self._unit * float((np.diff(world.start_chances) * values[world.starts]).sum())
