"""The states that have no finite value at discount 1, and the model that is left without them."""

from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.mdp.assemble import row_sums
from qrover.mdp.dynamics import Dynamics, Outcomes
from qrover.planning.gains import gain_signs
from qrover.planning.graph import (
    Loops,
    cannot_avoid,
    distances,
    find_loops,
    leads_to,
    nearest,
    owners,
    stays,
    take_rows,
    walk_to,
)
from qrover.planning.merging import Merged
from qrover.planning.steps import Job, Plan, Unbounded
from qrover.planning.sweeps import EPSILON, for_rows, is_terminal, look_ahead

_ADVICE = "Use a discount below 1, a horizon or the long-run average."
_GAINS = "the value of state {} is unbounded: a policy can go round a loop for ever, and gain on every round."
_CANCELS = (
    "state {} has no definite value: it can go round a loop whose amounts cancel, so the total rises and "
    "falls for ever."
)
_LOSES = (
    "state {} has no finite value: no policy ends from there, and the amounts never stop. Is a terminal "
    "state missing?"
)


class PayingLoops(NamedTuple):
    """The loops that do not lose on every round, in a model that has no free loops."""

    gaining: Indices  # for each state in a loop that can gain, a row of a policy that does; otherwise -1
    cancelling: Indices  # likewise, where the amounts at best cancel


class Endless(NamedTuple):
    values: Floats  # inf, -inf, NaN where the total has no limit, or 0 where it is finite
    rows: Indices  # a policy for all states, which earns the infinite values
    causes: tuple[tuple[Flags, str], ...]  # the states that are to blame, each kind with its message


def with_fair_bets(model: Dynamics, outcomes: Outcomes) -> Dynamics:
    """The model in which a loop pays nothing if the outcomes of each step cancel to within their rounding.

    To win 9 with a chance of 0.1 and otherwise lose 1 would gain 3e-17 a step, and so be worth an infinity.
    """
    if not len(outcomes.reward) or not outcomes.reward.min() < 0 < outcomes.reward.max():
        return model
    stakes = row_sums(outcomes.row_start, outcomes.probability * np.abs(outcomes.reward))
    fair = np.abs(model.reward) <= 2 * EPSILON * stakes
    if not model.reward[fair].any():
        return model
    reward = model.reward.copy()
    reward[find_loops(model, fair).rows] = 0.0
    return model._replace(reward=reward)


def paying_loops(model: Dynamics, component: Indices, job: Job) -> PayingLoops:
    """Each loop is judged by its own amounts, so a huge value outside it cannot hide a small gain."""
    gaining, cancelling = np.full((2, len(component)), -1)
    paying: Indices = np.flatnonzero((model.reward > 0) & (model.ending == 0))
    if not len(paying) or not stays(take_rows(model, paying), component).any():
        return PayingLoops(gaining, cancelling)
    owner, lossless = owners(model), find_loops(model, model.reward >= 0).rows
    if len(paying := lossless[model.reward[lossless] > 0]):
        gaining[owner[paying]] = paying
        gaining = walk_to(model, lossless, gaining)
    member, rows = find_loops(model)
    mixed = np.isin(member, member[owner[rows[model.reward[rows] > 0]]]) & ~np.isin(
        member, member[gaining >= 0]
    )
    if mixed.any():
        sign, best = gain_signs(model, Loops(np.where(mixed, member, -1), rows[mixed[owner[rows]]]), job)
        gaining, cancelling = np.where(sign > 0, best, gaining), np.where(sign == 0, best, -1)
    return PayingLoops(gaining, cancelling)


def find_endless(model: Dynamics, loops: PayingLoops, distance: Indices, rows: Indices) -> Endless:
    """For a model that has no free loops. `distance` and `rows` are from heading for an end."""
    gaining, losing = loops.gaining >= 0, np.zeros(len(rows), bool)
    if distance.min() < 0:
        # Once each loop is one state, every policy ends, in a terminal state or a loop with no way out.
        rest = take_rows(model, np.flatnonzero(~for_rows(model, gaining)))
        merged = Merged(rest, find_loops(rest), stop=None)
        traps = is_terminal(merged.dynamics) & ~(is_terminal(model) | gaining)[merged.kept]
        losing = cannot_avoid(merged.dynamics, traps)[merged.state]
    values, cancelling = np.where(losing, -np.inf, 0.0), losing & (loops.cancelling >= 0)
    if gaining.any() or cancelling.any():
        values[distances(model, gaining | cancelling)[0] >= 0] = np.nan
        toward = walk_to(model, np.flatnonzero(~leads_to(model, losing)), loops.gaining)
        values[toward >= 0], rows = np.inf, np.where(toward >= 0, toward, rows)
    return Endless(values, rows, ((gaining, _GAINS), (cancelling, _CANCELS), (distance < 0, _LOSES)))


def indefinite(model: Dynamics, cancelling: Flags, rows: Indices) -> Endless:
    """Where staying in a loop whose amounts cancel may beat every way to end."""
    return Endless(
        np.where(distances(model, cancelling)[0] >= 0, np.nan, 0.0), rows, ((cancelling, _CANCELS),)
    )


def refuse_at_start(merged: Merged, endless: Endless, job: Job) -> None:
    """Raise `Unbounded` if the start has no finite value, or if there is no start."""
    affected = (endless.values != 0)[merged.state] & (True if job.start is None else job.start)
    if not affected.any():
        return
    state = int(affected.argmax())
    for blamed, message in endless.causes:
        if distances(merged.source, blamed[merged.state])[0][state] >= 0:
            cause = nearest(merged.source, state, blamed[merged.state])
            way = (
                "" if job.start is None or cause == state else f" The start, {job.name(state)}, leads there."
            )
            raise Unbounded(f"at discount 1, {message.format(job.name(cause))}{way} {_ADVICE}")


class FinitePart:
    """A model without the rows that risk an endless value. The states that have one are terminal in it."""

    def __init__(self, source: Dynamics, values: Floats, rows: Indices) -> None:
        self.source, self._values, self._rows = source, values, rows
        self._kept = np.flatnonzero(~for_rows(source, values != 0) & ~leads_to(source, values != 0))
        self.dynamics = take_rows(source, self._kept)

    def restrict(self, rows: Indices) -> Indices:
        """A policy for this model. Where its row is gone, a state takes a neighbouring one."""
        start = self.dynamics.state_start
        return np.where(
            is_terminal(self.dynamics), -1, np.minimum(self._kept.searchsorted(rows), start[1:] - 1)
        )

    def lift(self, plan: Plan) -> Plan:
        def lifted(rows: Indices) -> Indices:
            return np.where(self._values != 0, self._rows, np.append(self._kept, -1)[rows])

        q = look_ahead(self.source, 1.0, values := plan.values + self._values)
        q[self._kept], greedy = plan.q, None if plan.greedy is None else lifted(plan.greedy)
        return plan._replace(values=values, rows=lifted(plan.rows), q=q, greedy=greedy)
