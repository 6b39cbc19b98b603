"""Problems of stock and maintenance."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from qrover.core.arrays import Floats
from qrover.core.labels import Labels
from qrover.mdp.assemble import RawModel
from qrover.mdp.description import Drawing
from qrover.mdp.model import MDP
from qrover.problems.registry import about, builtin, chance, check_scale


def capped_poisson(mean: float, cap: int) -> Floats:
    """The chances of 0 to `cap` for a Poisson count, with the whole tail on `cap`."""
    if mean == 0:
        return np.eye(1, cap + 1)[0]
    below = np.exp([k * math.log(mean) - mean - math.lgamma(k + 1) for k in range(cap)])
    return np.append(below, max(1 - math.fsum(below), 0.0))


@builtin
def car_rental(
    cars: Annotated[int, about("the most cars that a site can hold", at_least=1)] = 20,
    *,
    max_move: Annotated[int, about("the most cars moved in a night", at_least=0)] = 5,
    rent: Annotated[float, about("what a rental pays")] = 10.0,
    move_cost: Annotated[float, about("what moving a car costs")] = 2.0,
    first_requests: Annotated[float, about("mean requests a day at the first site", at_least=0)] = 3.0,
    second_requests: Annotated[float, about("mean requests a day at the second", at_least=0)] = 4.0,
    first_returns: Annotated[float, about("mean returns a day at the first site", at_least=0)] = 3.0,
    second_returns: Annotated[float, about("mean returns a day at the second", at_least=0)] = 2.0,
) -> MDP:
    """Jack's car rental: move cars overnight between two sites (Sutton and Barto, example 4.2).

    An action is the number moved from the first site to the second. Cars that do not fit are lost.
    """
    size, most = cars + 1, min(max_move, cars)
    check_scale(size**4 * (2 * most + 1))
    first, second, move = (axis.ravel() for axis in np.mgrid[:size, :size, -most : most + 1])
    feasible = (move <= first) & (-move <= second)
    first, second, move = first[feasible], second[feasible], move[feasible]
    at_first, at_second = np.minimum(first - move, cars), np.minimum(second + move, cars)
    night_first, rented_first = _rental_day(cars, first_requests, first_returns)
    night_second, rented_second = _rental_day(cars, second_requests, second_returns)
    raw = RawModel(
        states=Labels((a, b) for a in range(size) for b in range(size)),
        actions=Labels(range(-most, most + 1)),
        state=first * size + second,
        action=move + most,
        row_start=np.arange(len(move) + 1) * size**2,
        next_state=np.tile(np.arange(size**2, dtype=np.int32), len(move)),
        probability=(night_first[at_first, :, None] * night_second[at_second, None, :]).ravel(),
        row_reward=rent * (rented_first[at_first] + rented_second[at_second]) - move_cost * abs(move),
    )
    drawing = Drawing(state_columns=("cars at site 1", "cars at site 2"), action_name="move")
    return MDP(raw, (cars // 2, cars // 2), drawing=drawing)


def _rental_day(cars: int, requests: float, returns: float) -> tuple[Floats, Floats]:
    """For each number of cars in the morning: the chances of each number at night, and the mean rentals."""
    night, rented = np.zeros((cars + 1, cars + 1)), np.zeros(cars + 1)
    for morning in range(cars + 1):
        for out, likelihood in enumerate(capped_poisson(requests, morning)):
            rented[morning] += likelihood * out
            night[morning, morning - out :] += likelihood * capped_poisson(returns, cars - morning + out)
    return night, rented


@builtin
def inventory(
    capacity: Annotated[int, about("the most units in stock", at_least=1)] = 20,
    *,
    max_order: Annotated[int, about("the largest order", at_least=0)] = 20,
    demand: Annotated[float, about("mean demand in a period (Poisson)", at_least=0, at_most=100_000)] = 4.0,
    order_cost: Annotated[float, about("what placing an order costs")] = 10.0,
    unit_cost: Annotated[float, about("what each unit ordered costs")] = 2.0,
    holding_cost: Annotated[float, about("what each unit left over costs")] = 0.5,
    shortage_cost: Annotated[float, about("what each lost sale costs")] = 8.0,
) -> MDP:
    """Order stock against random demand, at the least cost. Orders arrive at once; unmet demand is lost."""
    # Demand beyond this has a chance far below the rounding of a sum.
    largest, most = min(capacity, math.ceil(demand + 9 * math.sqrt(demand) + 12)), min(max_order, capacity)
    check_scale((capacity + 1) * (most + 1) * (largest + 1))
    stock, order = (axis.ravel() for axis in np.mgrid[: capacity + 1, : most + 1])
    stock, order = stock[stock + order <= capacity], order[stock + order <= capacity]
    chances, level = capped_poisson(demand, largest), stock + order
    sizes = np.minimum(level, largest) + 1
    row_start = np.concatenate([[0], sizes.cumsum()])
    sold = np.arange(row_start[-1]) - np.repeat(row_start[:-1], sizes)
    probability = chances[sold]
    probability[row_start[1:] - 1] = chances[::-1].cumsum()[::-1][sizes - 1]
    sales = np.add.reduceat(probability * sold, row_start[:-1])
    cost = order_cost * (order > 0) + unit_cost * order + holding_cost * (level - sales)
    raw = RawModel(
        states=Labels.of(capacity + 1),
        actions=Labels.of(most + 1),
        state=stock,
        action=order,
        row_start=row_start,
        next_state=np.repeat(level, sizes) - sold,
        probability=probability,
        row_reward=cost + shortage_cost * (demand - sales),
        cost=True,
    )
    return MDP(raw, 0, drawing=Drawing(state_columns=("stock",), action_name="order"))


@builtin
def machine_replacement(
    levels: Annotated[int, about("the number of levels of wear", at_least=2, at_most=1_000_000)] = 10,
    *,
    wear: Annotated[float, chance("the chance of wearing one level in a period")] = 0.4,
    running_cost: Annotated[float, about("what each level of wear costs in a period")] = 5.0,
    replacement_cost: Annotated[float, about("what a new machine costs")] = 60.0,
) -> MDP:
    """Keep a wearing machine or replace it, at the least cost. A new one runs in the same period."""

    def outcomes(level: int, action: str) -> Iterator[tuple[float, int, float]]:
        level, cost = (0, replacement_cost) if action == "replace" else (level, running_cost * level)
        yield 1 - wear, level, cost
        yield wear, min(level + 1, levels - 1), cost

    mdp = MDP.from_function(("keep", "replace"), outcomes, 0, states=range(levels), cost=True)
    mdp.drawing = Drawing(state_columns=("wear",))
    return mdp
