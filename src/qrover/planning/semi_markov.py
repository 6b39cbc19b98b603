"""Steps of unequal length: the ordinary model that has the same values and the same best policies."""

import math
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Arrays, Floats
from qrover.core.errors import InputError
from qrover.core.objective import signed
from qrover.mdp.dynamics import PER_TIME, Amount, Dynamics, row_sums
from qrover.mdp.model import MDP
from qrover.planning.bellman import MACHINE_EPSILON
from qrover.planning.infinite_values import zero_fair_bets
from qrover.planning.plan import Plan, largest_finite
from qrover.planning.settings import SolveSettings
from qrover.rl.returns import discount_rate, mean_discount


class DiscreteTimeModel(NamedTuple):
    """A model under one criterion, as the solvers take it. It has the rows of the original."""

    dynamics: Dynamics
    discount: float
    measures: Arrays  # for each row
    horizon: int | None = None
    average: bool = False
    time_step: float = 1.0  # for the average: the time that one of its steps stands for
    rounding: float = 0.0  # what making it may have changed, as a share of the largest value

    def with_reward(self, reward: Floats) -> Dynamics:
        """The dynamics with a measure in place of the reward. A terminal state has none of a measure."""
        return self.dynamics._replace(reward=reward, terminal_value=np.zeros(self.dynamics.state_count))

    def for_original(self, plan: Plan) -> Plan:
        if self.rounding:
            plan = plan._replace(error_bound=plan.error_bound + self.rounding * largest_finite(plan.values))
        return plan if plan.bias is None else plan._replace(bias=plan.bias * self.time_step)


def discrete_time_model(mdp: MDP, settings: SolveSettings) -> DiscreteTimeModel:
    measures = {name: amount.by_row for name, amount in mdp.measures.items()}
    discount = 1.0 if settings.discount is None else settings.discount
    if settings.criterion == "undiscounted":
        return DiscreteTimeModel(zero_fair_bets(mdp.dynamics, mdp.outcomes), discount, measures)
    if mdp.duration is None:
        return DiscreteTimeModel(mdp.dynamics, discount, measures, settings.horizon, settings.average)
    if settings.horizon:
        raise InputError(
            f"a horizon counts steps, and those of {mdp.name} take different times. Give a discount or ask "
            "for the average. To see what happens within some time, give evaluate a horizon and episodes."
        )
    if settings.average:
        return _uniformised(mdp.dynamics, mdp.duration.by_row, measures)
    return _discounted(mdp, mdp.duration, discount)


def _uniformised(dynamics: Dynamics, duration: Floats, measures: Arrays) -> DiscreteTimeModel:
    """Cut time into equal steps, in each of which a long action has only a chance of being over.

    This is the data transformation of Schweitzer (1971; Puterman, section 11.4). Each step pays the reward
    for a unit of time, so the gain is that of the original, and so is the share of time in each state.
    """
    time_step = float(duration.min(initial=math.inf)) if len(duration) else 1.0
    over, sizes = time_step / duration, np.diff(dynamics.row_start)
    waits = np.flatnonzero(over < 1)
    ends = dynamics.row_start[waits + 1]
    uniform = dynamics._replace(
        reward=dynamics.reward / duration,
        ending=dynamics.ending * over,
        row_start=dynamics.row_start + np.append(0, (over < 1).cumsum()),
        next_state=np.insert(dynamics.next_state, ends, dynamics.row_states()[waits]),
        probability=np.insert(dynamics.probability * over.repeat(sizes), ends, 1 - over[waits]),
        terminal_value=dynamics.terminal_value / time_step,
    )
    rates = {name: x / duration for name, x in measures.items()}
    return DiscreteTimeModel(uniform, 1.0, rates, average=True, time_step=time_step)


def _discounted(mdp: MDP, duration: Amount, discount: float) -> DiscreteTimeModel:
    """An outcome is worth E[γ^τ] of its reward and of the next value, where τ is the time that it takes.

    The largest of these factors becomes the discount, and the rest of a smaller one a chance of ending.
    """
    dynamics, outcomes = mdp.dynamics, mdp.outcomes
    time = duration.of_outcomes(outcomes)
    factor, spread = discount**time, mean_discount(discount, time)
    # With rates an event is as likely at one moment as at the next, so it can carry what accrues.
    if mdp.continuous_time:
        factor = spread = 1 / (1 + discount_rate(discount) * time)
    weight = outcomes.probability * factor

    def paid(amount: Amount, share: Floats) -> Floats:
        return row_sums(outcomes.row_start, outcomes.probability * share * amount.of_outcomes(outcomes))

    reward = paid(Amount(dynamics.reward, outcomes.reward), factor)
    if mdp.accrued:
        reward += signed(paid(mdp.accrued, spread - factor), mdp.cost)
    going_on = weight[~outcomes.terminated] if len(outcomes.terminated) else weight
    kept = row_sums(dynamics.row_start, going_on)
    largest = min(float(kept.max(initial=0.0)), 1 - MACHINE_EPSILON)
    ending = 1 - kept / (largest or 1.0)
    model = dynamics._replace(
        reward=reward,
        ending=np.where(ending > 2 * MACHINE_EPSILON, ending, 0.0),
        probability=going_on / (largest or 1.0),
    )
    measures = {
        name: paid(amount, spread if name.endswith(PER_TIME) else factor)
        for name, amount in mdp.measures.items()
    }
    return DiscreteTimeModel(model, largest, measures, rounding=4 * MACHINE_EPSILON / (1 - largest))
