"""The long-run average reward for each step, called the gain, in a multichain model (Puterman, chapter 9).

The gain may differ from state to state. Once the best gain inside each maximal end component is known, what
remains is a problem at discount 1: which component to stay in, where terminating is worth 0 (Ashok,
Chatterjee, Daca, Křetínský and Meggendorfer, 2017).
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.mdp.dynamics import Dynamics
from qrover.planning.bellman import MACHINE_EPSILON, chosen_values, q_values, residual_mdp
from qrover.planning.end_components import (
    ComponentGains,
    EndComponents,
    Quotient,
    component_gains,
    maximal_end_components,
)
from qrover.planning.graph import inverse_permutation, policy_chain, take_rows
from qrover.planning.plan import (
    TOLERANCE,
    Iterate,
    Plan,
    SolverOptions,
    Unbounded,
    final_plan,
    largest_finite,
)
from qrover.planning.undiscounted import solve_undiscounted


class _GainOptimalPolicy(NamedTuple):
    gain: Floats
    bias: Floats
    rows: Indices
    error: float  # what choosing among the end components adds to the error of their gains


def solve_average(dynamics: Dynamics, options: SolverOptions) -> Iterator[Iterate]:
    components = maximal_end_components(dynamics)
    rows: Indices = np.array(-1)
    for gains in component_gains(dynamics, components, options):
        changed, rows, bound = int((gains.rows != rows).sum()), gains.rows, float(gains.error.max())
        yield Iterate(
            bound, 2 * bound, changed, functools.partial(_plan, dynamics, components, gains, options)
        )


def _plan(
    dynamics: Dynamics, components: EndComponents, gains: ComponentGains, options: SolverOptions
) -> Plan:
    zero_reward = dynamics._replace(
        reward=np.zeros(dynamics.row_count), terminal_value=np.zeros(dynamics.state_count)
    )
    policy, bound = _GainOptimalPolicy(gains.gain, gains.bias, gains.rows, 0.0), float(gains.error.max())
    gain_change = zero_reward.reward  # P g - g, which is below 0 for a row that gives up some gain
    has_terminal = dynamics.is_terminal().any()
    if len(components.rows) < dynamics.row_count or has_terminal:
        gains = _equalise_ties(gains, options)
        policy = _choose_components(zero_reward, components, gains, options)
        gain, rows = policy.gain, policy.rows
        gain_change = np.minimum(q_values(zero_reward, 1.0, gain) - dynamics.for_rows(gain), 0.0)
        stays = (rows >= 0) & (rows == gains.rows) & (gain <= gains.gain + _tie_margin(gain, policy.error))
        # A component that is far worse than its way out, as with a huge penalty, may be known only roughly.
        bound = float(gains.error[~(gains.gain + gains.error < gain - policy.error)].max(initial=0.0))
        policy = _maximise_bias(dynamics, policy, gain_change, stays, options)
    advantage = residual_mdp(dynamics, 1.0, policy.bias)[0].reward
    advantage -= dynamics.for_rows(chosen_values(dynamics, advantage, policy.rows))
    q = dynamics.for_rows(policy.gain) + gain_change + np.fmin(advantage, 0.0)
    origin = 0.0 if has_terminal else policy.bias[np.isnan(policy.bias).argmin()]
    return Plan(policy.gain, policy.rows, q, bound + policy.error, bias=policy.bias - origin)


def _equalise_ties(gains: ComponentGains, options: SolverOptions) -> ComponentGains:
    """Make gains equal, to each other or to 0, where their errors overlap. Rounding must not decide."""
    gain, error = np.append(gains.gain, 0.0), np.append(gains.error, 0.0)
    order = np.argsort(gain)
    apart = np.diff(gain[order]) > error[order][1:] + error[order][:-1]
    tie = np.append(0, apart.cumsum())[inverse_permutation(order)]
    by_error = np.lexsort((error, tie))
    surest = by_error[tie[by_error].searchsorted(tie)]
    moved = np.abs(gain[surest] - gain)
    affordable = (error + moved <= options.accepted_error(np.abs(gain).max()) / 2) & (moved <= 2 * error)
    return gains._replace(
        gain=np.where(affordable, gain[surest], gain)[:-1], error=(error + moved * affordable)[:-1]
    )


def _tie_margin(gain: Floats, error: float) -> Floats:
    """Gains this near count as equal. The error of a huge gain elsewhere must not make small ones tie."""
    return np.minimum(error, TOLERANCE * np.abs(gain))


def _choose_components(
    zero_reward: Dynamics, components: EndComponents, gains: ComponentGains, options: SolverOptions
) -> _GainOptimalPolicy:
    """The best gain that each state can expect: the total of a model in which only stopping pays."""
    quotient = Quotient(zero_reward, components, stop_reward=gains.gain)
    inner = options.for_subproblem(options.tolerance / 8)._replace(
        refine_small_values=options.refine_small_values
    )
    choice = final_plan(solve_undiscounted(quotient.dynamics, inner))
    # However long the way, every policy's gain is between the worst component's and the best's.
    possible = np.append(gains.gain[components.inside], [0.0] * zero_reward.can_terminate())
    gain, error = (
        choice.values.clip(possible.min(), possible.max()),
        min(choice.error_bound, np.ptp(possible)),
    )
    # Of equally good components, the one that a state is in will do.
    own_gain = gains.gain[quotient.original_state]
    stops = components.inside[quotient.original_state] & (gain <= own_gain + _tie_margin(own_gain, error))
    rows = quotient.lift(np.where(stops, quotient.dynamics.state_start[1:] - 1, choice.rows))
    rows = np.where(stops[quotient.merged_state], gains.rows, rows)
    return _GainOptimalPolicy(gain[quotient.merged_state], gains.bias, rows, 3 * error)


def _maximise_bias(
    dynamics: Dynamics, policy: _GainOptimalPolicy, gain_change: Floats, stays: Flags, options: SolverOptions
) -> _GainOptimalPolicy:
    """Of the policies with the best gain, one that earns the most on its way to the states where it `stays`.

    The average is blind to the first steps, but people are not. This solves the second of the multichain
    optimality equations, over the actions that satisfy the first (Puterman, section 9.1).
    """
    gain, rows = policy.gain, policy.rows
    margin = _tie_margin(gain, 2 * policy.error + 8 * MACHINE_EPSILON * np.abs(gain).max())
    keeps_gain = gain_change >= -dynamics.for_rows(margin)
    keeps_gain[rows[rows >= 0]] = True
    usable = np.flatnonzero(keeps_gain & ~dynamics.for_rows(stays))
    transient = take_rows(dynamics._replace(reward=dynamics.reward - dynamics.for_rows(gain)), usable)
    transient = transient._replace(terminal_value=np.where(stays, policy.bias, dynamics.terminal_value))
    try:
        best = final_plan(solve_undiscounted(transient, options.for_subproblem(options.tolerance)))
    except Unbounded:  # the gains are still too rough
        return policy
    if best.error_bound == np.inf:  # the way there takes too long for its total to be known
        return policy._replace(bias=np.where(transient.is_terminal(), transient.terminal_value, np.nan))
    chain = policy_chain(transient, best.rows)
    chain = chain._replace(reward=np.zeros(chain.row_count), terminal_value=np.where(stays, gain, 0.0))
    earned = final_plan(solve_undiscounted(chain, options.for_subproblem(options.tolerance / 8)))
    loss = float((gain - earned.values).max()) + earned.error_bound
    if not loss <= options.accepted_error(largest_finite(gain)) / 4:
        return policy._replace(bias=best.values)
    rows = np.where(stays, rows, np.append(usable, -1)[best.rows])
    return _GainOptimalPolicy(gain, best.values, rows, policy.error + max(loss, 0.0))
