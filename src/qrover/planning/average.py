"""The long-run average reward for each step, called the gain. It may differ from state to state.

Once the best gain inside each loop is known, what remains is a problem at discount 1: which loop to settle
in, where ending is worth 0.
"""

import functools
from collections.abc import Iterator

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.mdp.dynamics import Dynamics
from qrover.planning.gains import Settled, settle
from qrover.planning.graph import Loops, find_loops, inverse, take_rows
from qrover.planning.merging import Merged
from qrover.planning.steps import Job, Plan, Step, Unbounded, finish
from qrover.planning.sweeps import EPSILON, can_end, for_rows, is_terminal, look_ahead, of_rows, shaped
from qrover.planning.tolerance import TOLERANCE, accepted, largest_value
from qrover.planning.undiscounted import undiscounted_steps


def average_steps(dynamics: Dynamics, job: Job) -> Iterator[Step]:
    loops = find_loops(dynamics)
    rows: Indices = np.array(-1)
    for settled in settle(dynamics, loops, job):
        changed, rows = int((settled.rows != rows).sum()), settled.rows
        plan = functools.partial(_plan, dynamics, loops, settled, job)
        bound = float(settled.error.max())
        yield Step(bound, 2 * bound, changed, plan)


def _plan(dynamics: Dynamics, loops: Loops, settled: Settled, job: Job) -> Plan:
    states = len(settled.gain)
    unpaid = dynamics._replace(reward=np.zeros(len(dynamics.reward)), terminal_value=np.zeros(states))
    gain, bias, rows, _ = settled
    rise, bound = unpaid.reward, float(settled.error.max())
    if len(loops.rows) < len(dynamics.reward) or is_terminal(dynamics).any():
        settled = _with_ties(settled, job)
        gain, rows, error = _choose_loops(unpaid, loops, settled, job)
        rise = np.minimum(look_ahead(unpaid, 1.0, gain) - for_rows(dynamics, gain), 0.0)
        stays = (rows >= 0) & (rows == settled.rows) & (gain <= settled.gain + _margin(gain, error))
        # A loop that is far worse than its way out, such as a huge penalty, may be known only roughly.
        bound = float(settled.error[~(settled.gain + settled.error < gain - error)].max(initial=0.0))
        rows, bias, error = _best_way_there(dynamics, gain, rise, rows, stays, bias, error, job)
        bound += error
    advantage = shaped(dynamics, 1.0, bias)[0].reward
    advantage -= for_rows(dynamics, of_rows(dynamics, advantage, rows))
    q = for_rows(dynamics, gain) + rise + np.fmin(advantage, 0.0)
    return Plan(
        gain, rows, q, bound, bias - (0.0 if is_terminal(dynamics).any() else bias[np.isnan(bias).argmin()])
    )


def _with_ties(settled: Settled, job: Job) -> Settled:
    """Make gains equal, to each other or to 0, where their errors overlap: noise must not choose the loop."""
    gain, error = np.append(settled.gain, 0.0), np.append(settled.error, 0.0)
    order = np.argsort(gain)
    apart = np.diff(gain[order]) > error[order][1:] + error[order][:-1]
    tie = np.append(0, apart.cumsum())[inverse(order)]
    by_error = np.lexsort((error, tie))
    surest = by_error[tie[by_error].searchsorted(tie)]
    moved = np.abs(gain[surest] - gain)
    affordable = error + moved <= accepted(job, np.abs(gain).max()) / 2
    affordable &= moved <= 2 * error
    return settled._replace(
        gain=np.where(affordable, gain[surest], gain)[:-1], error=(error + moved * affordable)[:-1]
    )


def _margin(gain: Floats, error: float) -> Floats:
    """Within which gains count as equal. The error of a huge gain elsewhere must not make small ones tie."""
    return np.minimum(error, TOLERANCE * np.abs(gain))


def _choose_loops(
    unpaid: Dynamics, loops: Loops, settled: Settled, job: Job
) -> tuple[Floats, Indices, float]:
    """The best gain that each state can expect to settle for, a policy that does, and the error added."""
    merged = Merged(unpaid, loops, stop=settled.gain)
    choice = finish(
        undiscounted_steps(merged.dynamics, job.inner(job.tolerance / 8)._replace(relative=job.relative))
    )
    # However long it takes to settle, no policy does worse than the worst loop or better than the best.
    gains = np.append(settled.gain[loops.member >= 0], [0.0] * can_end(unpaid))
    choice = choice._replace(
        values=choice.values.clip(gains.min(), gains.max()),
        error_bound=min(choice.error_bound, np.ptp(gains)),
    )
    # Of equally good loops, the one that a state is in will do.
    own = settled.gain[merged.kept]
    stops = (loops.member[merged.kept] >= 0) & (choice.values <= own + _margin(own, choice.error_bound))
    rows = merged.lift(np.where(stops, merged.dynamics.state_start[1:] - 1, choice.rows))
    return (
        choice.values[merged.state],
        np.where(stops[merged.state], settled.rows, rows),
        3 * choice.error_bound,
    )


def _best_way_there(
    dynamics: Dynamics,
    gain: Floats,
    rise: Floats,
    rows: Indices,
    stays: np.ndarray,
    bias: Floats,
    error: float,
    job: Job,
) -> tuple[Indices, Floats, float]:
    """Of the policies with the best gain, one that earns the most before it settles, with its bias and error.

    The average is blind to the first steps, but people are not.
    """
    keeps_gain = rise >= -for_rows(dynamics, _margin(gain, 2 * error + 8 * EPSILON * np.abs(gain).max()))
    keeps_gain[rows[rows >= 0]] = True
    usable = np.flatnonzero(keeps_gain & ~for_rows(dynamics, stays))
    way = take_rows(dynamics._replace(reward=dynamics.reward - for_rows(dynamics, gain)), usable)
    way = way._replace(terminal_value=np.where(stays, bias, dynamics.terminal_value))
    try:
        best = finish(undiscounted_steps(way, job.inner(job.tolerance)))
    except Unbounded:  # the gains are still too rough
        return rows, bias, error
    if best.error_bound == np.inf:  # the way there takes too long for its total to be known
        return rows, np.where(is_terminal(way), way.terminal_value, np.nan), error
    taken = best.rows[best.rows >= 0]
    chain = take_rows(way, taken)._replace(
        reward=np.zeros(len(taken)), terminal_value=np.where(stays, gain, 0.0)
    )
    earned = finish(undiscounted_steps(chain, job.inner(job.tolerance / 8)))
    loss = float((gain - earned.values).max()) + earned.error_bound
    if not loss <= accepted(job, largest_value(gain)) / 4:
        return rows, best.values, error
    return np.where(stays, rows, np.append(usable, -1)[best.rows]), best.values, error + max(loss, 0.0)
