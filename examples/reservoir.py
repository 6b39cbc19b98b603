"""How much water should a reservoir release? A grid, a measure and a constraint.

    python examples/reservoir.py

The command does the same:

    qrover solve examples/reservoir.py:reservoir --average --constraints short=:0.02
"""

import numpy as np
from scipy import stats

import qrover as qr

CAPACITY, TOWN = 100.0, 10  # the town needs this much each week


def step(state, release, inflow):
    """Power sells for more from a high lake. What does not fit goes over the spillway."""
    water = state.level + inflow
    released = np.minimum(release, water)
    income = released * (1 + state.level / CAPACITY) + 8 * (released >= 25)  # a bonus for a peak load
    return np.minimum(water - released, CAPACITY), income, {"short": released < TOWN}


def reservoir(points=101):
    return qr.MDP.from_dynamics(
        step,
        states={"level": np.linspace(0, CAPACITY, points)},
        actions=range(0, 31, 5),
        noise=stats.gamma(2, scale=6.5),
        start=60,
    )


if __name__ == "__main__":
    model = reservoir()
    print(qr.solve(model, average=True), end="\n\n")
    solution = qr.solve(model, average=True, constraints={"short": (None, 0.02)})
    print(solution, end="\n\n")
    print("At a level of 72.4, release", solution.policy(72.4))
    year = qr.evaluate(solution, model, horizon=52, episodes=10_000)
    print(f"Nine years in ten earn from {year.quantile(0.05):,.0f} to {year.quantile(0.95):,.0f}.")
    print("Short weeks in a year:", year.measures["short"])
