"""Do the figures of `fit` hold? python -m benchmarks.calibration [tuning reporting]

Each family draws logs whose truth is known. The constants of `fit` were chosen on the families of `tuning`.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
import polars as pl

import qrover as qr
from benchmarks import fitting_simulators as simulators
from benchmarks.fitting_logs import World, corridor, engines, expert, one_long_episode, random_world
from benchmarks.fitting_simulators import Process, by_rule, loans, offers, pumps, treatments
from benchmarks.harness import print_table, run_parts

SMALL, LARGE = 200, 40  # logs of a family
CLEARLY = 0.05  # of the spread of one step's rewards times the horizon: a larger loss is clearly worse


class Family(NamedTuple):
    draw: Callable[[int], qr.Log]
    discount: float
    gain: Callable[[qr.Policy], float]  # the true one
    logs: int = SMALL
    shows_event: Callable[[qr.Log], bool] = lambda log: True
    settings: dict = {}  # noqa: RUF012


def tabular(world: World, episodes: int, logs: int = SMALL) -> Family:
    return Family(
        lambda seed: qr.Log.read(world.draw(episodes, seed)),
        world.discount,
        lambda policy: world.value(world.probabilities(policy)) - world.baseline,
        logs,
    )


def mixed(process: Process, episodes: int, logs: int = SMALL, **settings: object) -> Family:
    return Family(
        lambda seed: process.log(episodes, seed), process.discount, process.gain, logs, settings=settings
    )


def rare(world: World, episodes: int, size: float, probabilities: list[float]) -> Family:
    """Each action also pays `size` with its own small chance."""
    truth = replace(world, R=world.R + size * np.array(probabilities)[:, None])

    def draw(seed: int) -> qr.Log:
        frame = world.draw(episodes, seed)
        hit = np.random.default_rng([seed, 1]).random(len(frame)) < np.array(probabilities)[frame["action"]]
        return qr.Log.read(frame.with_columns(pl.col("reward") + size * hit))

    shows = lambda log: bool((abs(log.reward) > abs(size) / 2).any())  # noqa: E731
    return tabular(truth, episodes)._replace(draw=draw, shows_event=shows)


def skewed(world: World, episodes: int, noise: Callable[[np.random.Generator, int], np.ndarray]) -> Family:
    """The rewards have more `noise`, whose mean is the same for every action."""

    def draw(seed: int) -> qr.Log:
        frame = world.draw(episodes, seed)
        return qr.Log.read(
            frame.with_columns(pl.col("reward") + noise(np.random.default_rng([seed, 1]), len(frame)))
        )

    return tabular(world, episodes)._replace(draw=draw)


def with_behaviour(world: World, *shares: float) -> World:
    return replace(world, behaviour=np.tile(shares, (len(world.P), 1)))


def tempting(world: World) -> World:
    """The second action pays a little more."""
    return replace(world, R=world.R + np.array([0, 0.5])[:, None])


def with_rare(process: Process, size: float, chance: float) -> Process:
    noise = process.noise
    return replace(
        process, noise=lambda mean, rng: noise(mean, rng) + size * (rng.random(len(mean)) < chance)
    )


def confounded() -> Process:
    """The score drove the decisions and is not in the state, but the propensities are given."""

    def chooser(state: simulators.Columns) -> np.ndarray:
        score = np.nan_to_num(state["score"])
        return simulators.softmax(0.0, -1.2 * score, 0.8 * score)

    return replace(offers(), behaviour=chooser, hidden=("score",), propensities=True)


def labels_only(process: Process, *kept: str) -> Process:
    return replace(process, hidden=tuple(name for name in process.columns if name not in kept))


def prices() -> Family:
    """Three segments, and 300 prices that were tried at random."""
    price = np.linspace(5, 35, 300).round(2)
    buys = simulators.logistic((np.array([[14], [20], [27]]) - price) / 4)
    P = np.zeros((3, 300, 5))
    P[..., 3], P[..., 4] = buys, 1 - buys
    R = np.zeros_like(P)
    R[..., 3] = price
    return tabular(World(P, R, np.full((3, 300), 1 / 300), np.full(3, 1 / 3), 0.0), 6_000)


def null_one_step(actions: int, states: int = 1) -> World:
    return random_world(states, actions, 0.0, 10, ending=1.0, noise=0.1)


TUNING: dict[str, Callable[[], Family]] = {
    "Random model, 30 states": lambda: tabular(random_world(30, 4, 0.3, 1), 500),
    "Thin states, 200": lambda: tabular(random_world(200, 5, 0.4, 2), 400),
    "Rewards correlated in episodes": lambda: tabular(random_world(20, 3, 0.3, 3, episode_noise=1.5), 300),
    "37 engines, all cut off": lambda: tabular(engines(), 37),
    "Corridor, discount 1": lambda: tabular(corridor(), 40),
    "Cut off after 3 steps": lambda: tabular(random_world(15, 3, 0.3, 9, ending=0.2, limit=3), 1500),
    "One step, 5 states": lambda: tabular(random_world(5, 4, 0.15, 6, ending=1.0), 1000),
    "No effect, 200 states": lambda: tabular(random_world(200, 5, 0.0, 8), 400),
    "No effect, 10 episodes": lambda: tabular(random_world(5, 3, 0.0, 1, ending=0.0, limit=30), 10),
    "Rare losses under every action": lambda: rare(
        with_behaviour(null_one_step(2), 0.95, 0.05), 2000, -100, [0.01] * 2
    ),
    "Rare losses under a tempting action": lambda: rare(
        tempting(with_behaviour(random_world(5, 2, 0.0, 2), 0.9, 0.1)), 200, -200, [0, 0.005]
    ),
    "Rare wins": lambda: rare(with_behaviour(null_one_step(3, 3), 0.8, 0.15, 0.05), 3000, 100, [0.004] * 3),
    "300 prices": prices,
    "Offers: mixed columns, blanks": lambda: mixed(offers(), 6_000),
    "Treatments: ten measurements": lambda: mixed(treatments(), 5_000),
    "Offers, no effect": lambda: mixed(offers(0.0), 2_000),
    "Offers by a near-fixed rule": lambda: mixed(by_rule(offers(), lambda x: x["age"] < 40, 0.1), 8_000),
    "Offers, confounded, with propensities": lambda: mixed(confounded(), 8_000),
    "Pumps, 25,000 rows": lambda: mixed(replace(pumps(), rollouts=1_000), 1_000, LARGE),
    "Loans, 25,000 rows": lambda: mixed(replace(loans(), rollouts=1_500), 3_000, LARGE),
}

REPORTING: dict[str, Callable[[], Family]] = {
    "Rare losses, 8 states": lambda: rare(
        with_behaviour(random_world(8, 3, 0.0, 21), 0.8, 0.15, 0.05), 300, -150, [0.004] * 3
    ),
    "Rare losses beside real gains": lambda: rare(
        random_world(10, 3, 0.4, 22), 600, -60, [0.002, 0.002, 0.01]
    ),
    "Rare losses, mixed columns": lambda: mixed(with_rare(offers(0.0), -50, 0.003), 3_000)._replace(
        shows_event=lambda log: log.reward.min() < -25
    ),
    "Rare wins, likelier under one action": lambda: rare(
        with_behaviour(null_one_step(3, 2), 0.6, 0.3, 0.1), 8_000, 20, [0.003, 0.003, 0.012]
    ),
    "Heavy tails: lognormal": lambda: skewed(
        random_world(12, 3, 0.5, 23), 400, lambda rng, n: rng.lognormal(0, 1.5, n)
    ),
    "Heavy tails: Pareto costs": lambda: skewed(
        random_world(4, 3, 0.4, 24, ending=1.0), 4_000, lambda rng, n: -rng.pareto(1.8, n)
    ),
    "Near-deterministic practice": lambda: tabular(expert(0.05), 600),
    "A fixed rule on two columns": lambda: mixed(
        by_rule(treatments(), lambda x: x["x0"] + x["x3"] > 0, 0.0), 3_000
    ),
    "A fixed rule, in bins": lambda: mixed(
        labels_only(by_rule(offers(0.0), lambda x: x["spend"] < 1.3, 0.0), "spend", "device"), 6_000, bins=3
    ),
    "Confounded, with propensities": lambda: mixed(labels_only(confounded(), "segment", "device"), 6_000),
    "Thin states, 500": lambda: tabular(random_world(500, 3, 0.5, 25, ending=0.15), 900),
    "Many label columns": lambda: mixed(
        labels_only(
            replace(offers(), behaviour=lambda x: simulators.softmax(0 * x["age"], 0.0, 0.0)),
            "segment",
            "device",
            "age",
        ),
        8_000,
    ),
    "Mixed columns with blanks, small": lambda: mixed(replace(loans(), rollouts=400), 300),
    "Mixed columns with blanks, large": lambda: mixed(
        replace(pumps(), discount=0.95, limit=10, rollouts=1_000), 5_000, LARGE
    ),
    "Small samples: 150 patients": lambda: mixed(treatments(), 150),
    "Small samples: 25 episodes": lambda: tabular(random_world(6, 2, 0.5, 26), 25),
    "Long episodes: one of 3,000 steps": lambda: tabular(one_long_episode(), 1),
    "Long episodes: 12 pumps, 400 steps": lambda: mixed(replace(pumps(), limit=400, rollouts=300), 12),
    "No effect, 40 states": lambda: tabular(random_world(40, 3, 0.0, 27), 400),
    "No effect, ten measurements": lambda: mixed(treatments(0.0), 2_000),
}


@cache
def family(name: str) -> Family:
    return (TUNING | REPORTING)[name]()


def trial(name: str, seed: int) -> tuple[float, ...]:
    """The true gain, its estimate and interval, the loss that counts as clear, and whether events show."""
    own = family(name)
    log = own.draw(seed)
    fitted = qr.fit(log, own.discount, **own.settings)
    horizon = 1 / (1 - own.discount * (1 - log.terminated.mean()))
    spread = np.diff(np.quantile(log.reward, [0.16, 0.84]))[0] / 2 or log.reward.std()
    gain = fitted.gain
    return (
        own.gain(fitted.policy),
        gain.mean,
        gain.low,
        gain.high,
        CLEARLY * spread * horizon,
        own.shows_event(log),
    )


def row(name: str, trials: np.ndarray) -> tuple[object, ...]:
    true, estimate, low, high, clearly, _ = trials[trials[:, -1] > 0].T
    slack = clearly / 100  # the truth is itself rounded, or simulated
    finite = np.isfinite(high - low)
    rates = (
        (low - slack <= true) & (true <= high + slack),
        (low > 0) & (true <= slack),
        true < -clearly,
        low > 0,
    )
    width = float(np.median((high - low)[finite])) if finite.any() else math.inf
    means = (round(float(x.mean()), 9) + 0.0 for x in (true, estimate))
    counts = len(true), len(trials) - len(true), int((~finite).sum())
    return name, *counts, *means, width, *(f"{x.mean():.1%}" for x in rates)


def measure(names: list[str], most: int = SMALL) -> None:
    header = "Family", "Logs", "No event", "No interval", "True gain", "Estimated", "Width"
    with ProcessPoolExecutor(os.cpu_count(), get_context("spawn")) as pool:

        def trials(name: str) -> np.ndarray:
            logs = min(family(name).logs, most)
            return np.array(list(pool.map(trial, [name] * logs, range(logs), chunksize=5)))

        print_table(
            (*header, "Covers", "False gain", "Clearly worse", "Gain shown"),
            (row(x, trials(x)) for x in names),
        )


def main() -> None:
    run_parts({"tuning": lambda: measure(list(TUNING)), "reporting": lambda: measure(list(REPORTING))})


if __name__ == "__main__":
    main()
