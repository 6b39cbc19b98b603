"""What an outcome brings besides its reward: the time that it takes, and named measures."""

from dataclasses import replace

import numpy as np

from qrover.core.arrays import Arrays, Floats
from qrover.core.errors import InputError
from qrover.mdp.assemble import RawModel
from qrover.mdp.dynamics import ACCRUED, DURATION, PER_TIME, row_sums

OBJECTIVE_PER_TIME = {"reward_per_time": False, "cost_per_time": True}  # whether each is a cost
RATES_OR_DURATIONS = "a model has either rates or durations. Leave out one of them."
NO_EVENT = (
    "the rates for {} add up to 0, so nothing would ever happen. Add an event that leaves the state as it "
    "is, or make the state terminal."
)


def accrue(reward: Floats, amounts: Arrays, cost: bool) -> tuple[Floats, Arrays]:
    """Turn the amounts that are given for each unit of time into totals for each outcome."""
    duration = amounts.get(DURATION, 1.0)
    amounts = {name: x * duration if name.endswith(PER_TIME) else x for name, x in amounts.items()}
    given = [name for name in OBJECTIVE_PER_TIME if name in amounts]
    if not given:
        return reward, amounts
    accrued = np.asarray(
        sum(amounts.pop(name) * (1.0 if OBJECTIVE_PER_TIME[name] == cost else -1.0) for name in given)
    )
    return reward + accrued, amounts | ({ACCRUED: accrued} if DURATION in amounts else {})


def in_time(raw: RawModel, rates: bool) -> RawModel:
    """A model that gives each outcome's amounts, with those accrued. With `rates`, its chances are rates."""
    if rates:
        raw = _embedded_chain(raw)
    assert raw.reward is not None
    reward, amounts = accrue(raw.reward, raw.amounts, raw.cost)
    return replace(raw, reward=reward, amounts=amounts)


def _embedded_chain(raw: RawModel) -> RawModel:
    """The chance that each event comes first, and the mean time until one does (Puterman, section 11.5)."""
    if DURATION in raw.amounts:
        raise InputError(RATES_OR_DURATIONS)
    if not (valid := (raw.probability >= 0) & (raw.probability < np.inf)).all():
        k = int(valid.argmin())
        text = f"a rate for {{}} is {raw.probability[k]:g}. It must be a finite number, 0 or more."
        raise raw.refuse(raw.row_of(k), text, k)
    if not (total := row_sums(raw.row_start, raw.probability)).all():
        raise raw.refuse(int(total.argmin()), NO_EVENT)
    total = total.repeat(np.diff(raw.row_start))
    amounts = raw.amounts | {DURATION: 1 / total}
    return replace(raw, probability=raw.probability / total, amounts=amounts, continuous_time=True)
