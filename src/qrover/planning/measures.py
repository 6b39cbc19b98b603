"""The exact value of each of a model's measures under a policy."""

import collections
from collections.abc import Callable

from qrover.core.arrays import Arrays, Floats
from qrover.planning.discounted import evaluate_over_horizon
from qrover.planning.plan import default_tolerance
from qrover.planning.policy_evaluation import induced_chain
from qrover.planning.semi_markov import DiscreteTimeModel
from qrover.planning.solvers import policy_values

ChancesByStep = Callable[[int], Floats]  # the chance of each row, when so many steps have been taken

# A measure is often a small chance, or is held against a limit, so it gets more digits than a value.
TOLERANCE_SHARE = 1e-3


def measure_values(model: DiscreteTimeModel, chances: Floats | ChancesByStep) -> Arrays:
    """From each state, under the model's criterion."""
    return {name: _values(model, measure, chances) for name, measure in model.measures.items()}


def _values(model: DiscreteTimeModel, measure: Floats, chances: Floats | ChancesByStep) -> Floats:
    dynamics = model.with_reward(measure)
    if callable(chances):
        chains = (induced_chain(dynamics, chances(step)) for step in reversed(range(model.horizon or 0)))
        return collections.deque(evaluate_over_horizon(chains, model.discount), maxlen=1)[0][0]
    tolerance = TOLERANCE_SHARE * default_tolerance(dynamics)
    return policy_values(
        dynamics, chances, model.discount, tolerance=tolerance, horizon=model.horizon, average=model.average
    )
