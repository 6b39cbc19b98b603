"""Simulators whose states mix labels, numbers and blanks, with a behaviour policy and any policy's value."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

import qrover as qr

Columns = dict[str, np.ndarray]  # a label is held as its position
Chooser = Callable[[Columns], np.ndarray]  # a row of probabilities for each state


@dataclass(frozen=True)
class Process:
    """`step` gives the next state, the mean reward and the chance of ending. `noise` is added to rewards."""

    labels: dict[str, list[str]]
    actions: list
    start: Callable[[int, np.random.Generator], Columns]
    step: Callable[[Columns, np.ndarray, np.random.Generator], tuple[Columns, np.ndarray, np.ndarray]]
    behaviour: Callable[[Columns], np.ndarray]
    noise: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    discount: float = 0.0
    limit: int = 1  # steps, after which the record is cut off
    hidden: tuple[str, ...] = ()  # columns that are not in the state
    propensities: bool = False
    rollouts: int = 3_000

    def frame(self, state: Columns) -> pl.DataFrame:
        named = {x: pl.Series(self.labels[x]).gather(y) if x in self.labels else y for x, y in state.items()}
        return pl.DataFrame(named, nan_to_null=True).drop(self.hidden)

    def draw(self, episodes: int, seed: int) -> pl.DataFrame:
        rng, parts = np.random.default_rng(seed), []
        state, episode = self.start(episodes, rng), np.arange(episodes)
        for time in range(self.limit):
            action = drawn(probabilities := self.behaviour(state), rng)
            reached, reward, ending = self.step(state, action, rng)
            ended = rng.random(len(action)) < ending
            own = {"episode": episode, "time": time, "action": np.array(self.actions)[action]}
            own |= {"reward": self.noise(reward, rng), "terminated": ended}
            own |= {"propensity": probabilities[np.arange(len(action)), action]} if self.propensities else {}
            parts.append(self.frame(state).hstack(pl.DataFrame(own)))
            state, episode = {name: column[~ended] for name, column in reached.items()}, episode[~ended]
        return pl.concat(parts).sort("episode", "time")

    @cached_property
    def columns(self) -> list[str]:
        return self.frame(self.start(1, np.random.default_rng(0))).columns

    def log(self, episodes: int, seed: int) -> qr.Log:
        return qr.Log.read(self.draw(episodes, seed), state=self.columns)

    def value(self, choose: Chooser) -> float:
        """By rollouts that share their random numbers with those of every other policy.

        Each step's reward is averaged over the policy's actions.
        """
        rng = np.random.default_rng(10**6)
        state, weight, total = self.start(self.rollouts, rng), np.ones(self.rollouts), 0.0
        while weight.mean() > 0.002:
            probabilities, seed = choose(state), rng.integers(2**32)
            outcomes = [
                self.step(state, np.full(self.rollouts, action), np.random.default_rng(seed))
                for action in range(len(self.actions))
            ]
            total += float(weight @ (probabilities * np.column_stack([x[1] for x in outcomes])).sum(1)) / len(
                weight
            )
            state, _, ending = self.step(state, drawn(probabilities, rng), np.random.default_rng(seed))
            weight = weight * self.discount * (1 - ending)
        return total

    @cached_property
    def baseline(self) -> float:
        return self.value(self.behaviour)

    def gain(self, policy: qr.Policy) -> float:
        order = np.array([self.actions.index(action) for action in policy.actions])

        def choose(state: Columns) -> np.ndarray:
            probabilities = np.zeros((self.rollouts, len(self.actions)))
            probabilities[:, order] = policy.chances(self.frame(state))
            return probabilities

        return self.value(choose) - self.baseline


def drawn(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random((len(probabilities), 1)) >= probabilities.cumsum(1)[:, :-1]).sum(1)


def softmax(*scores: np.ndarray | float) -> np.ndarray:
    weights = np.exp(np.column_stack(np.broadcast_arrays(*scores)))
    return weights / weights.sum(1, keepdims=True)


def logistic(score: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-score))


def normal_noise(spread: float) -> Callable:
    return lambda mean, rng: mean + spread * rng.normal(size=len(mean))


def events(mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random(len(mean)) < mean) * 1.0


def pumps() -> Process:
    """Vibration grows until a pump is serviced or replaced, or breaks. Some pumps have no load sensor."""

    def start(n, rng):
        load = np.where(rng.random(n) < 0.2, np.nan, rng.uniform(0.3, 1, n).round(3))
        traits = {"maker": rng.integers(3, size=n), "site": rng.integers(4, size=n), "load": load}
        return traits | {"age": rng.integers(0, 20, n), "vibration": rng.uniform(0.2, 2, n).round(3)}

    def step(x, action, rng):
        n, load = len(action), np.nan_to_num(x["load"], nan=0.95)
        level = x["vibration"] * np.choose(action, [1, np.where(x["maker"] == 2, 0.9, 0.55), 0.1])
        age = x["age"] * (action != 2)
        risk = logistic(-6 + 1.5 * level + 0.04 * age + 0.6 * (x["site"] == 1))
        broke, drift = rng.random(n) < risk, (0.1 + 0.25 * load + 0.005 * age) * rng.uniform(0.5, 1.5, n)
        reached = {
            "age": np.where(broke, 0, age + 1),
            "vibration": np.where(broke, 0.2, level + drift).round(3),
        }
        return x | reached, -np.choose(action, [0, 8, 30]) - 3 * level * load - 100 * broke, 0 * risk

    def behaviour(x):
        return softmax(1.5, -1 + 0.3 * x["vibration"], -1.5 + 0.04 * x["age"] + 0.3 * (x["maker"] == 0))

    labels = {"maker": ["Arden", "Bolt", "Cato"], "site": ["dock", "mine", "mill", "farm"]}
    return Process(labels, ["run", "service", "replace"], start, step, behaviour, normal_noise(2), 0.9, 25)


def loans() -> Process:
    """Late borrowers are left alone, reminded, called or given relief, until they have paid or default."""

    def start(n, rng):
        income = np.where(rng.random(n) < 0.25, np.nan, np.exp(rng.normal(1, 0.4, n)).round(2))
        traits = {"product": rng.integers(3, size=n), "channel": rng.integers(5, size=n), "income": income}
        return traits | {"balance": np.exp(rng.normal(3, 0.6, n)).round(2), "late": rng.integers(0, 3, n)}

    def step(x, action, rng):
        strain = np.log(x["balance"] / 20) - np.log(np.nan_to_num(x["income"], nan=1.6) / 2.7)
        reminded, called = np.where(x["channel"] < 2, 0.9, -0.3), np.where(x["late"] > 0, 1.1, -0.2)
        lift = np.choose(action, [0, reminded, called, 0.6 + 0.9 * np.maximum(strain, 0)])
        pays = rng.random(len(action)) < logistic(0.9 - 0.6 * strain - 0.45 * x["late"] + lift)
        paid = pays * 0.2 * x["balance"]
        reward = paid * np.where(action == 3, 0.8, 1) - np.choose(action, [0, 0.05, 0.6, 0.1])
        late = np.where(pays, np.maximum(x["late"] - 1, 0), x["late"] + 1)
        ending = np.where(late > 3, 1, 0.03 + 0.05 * (x["product"] == 0))
        return (
            x | {"balance": (x["balance"] - 0.5 * paid).round(2), "late": np.minimum(late, 3)},
            reward,
            ending,
        )

    def behaviour(x):
        return softmax(1 - 0.4 * x["late"], 0.3, -0.7 + 0.3 * x["late"], -0.6 + 0.3 * (x["product"] == 1))

    labels = {"product": ["card", "car", "home"], "channel": ["app", "web", "branch", "post", "broker"]}
    return Process(
        labels, ["wait", "remind", "call", "relief"], start, step, behaviour, normal_noise(0), 0.97, 12
    )


def offers(effect: float = 1.0) -> Process:
    """One step. Who responds to which offer depends on thresholds, labels and a blank."""

    def start(n, rng):
        traits = {
            "segment": rng.choice(5, n, p=[0.4, 0.25, 0.15, 0.1, 0.1]),
            "device": rng.integers(3, size=n),
        }
        score = np.where(rng.random(n) < 0.15, np.nan, rng.normal(size=n).round(3))
        spend, idle = np.exp(rng.normal(size=n)).round(2), rng.normal(size=(2, n)).round(3)
        return traits | {
            "age": rng.integers(18, 80, n),
            "score": score,
            "spend": spend,
            "x": idle[0],
            "y": idle[1],
        }

    def step(x, action, rng):
        score = np.nan_to_num(x["score"], nan=-1.0)
        usual = -1.2 + 0.5 * score + 0.4 * np.log1p(x["spend"]) + 0.3 * (x["segment"] == 2)
        mail = np.where(x["age"] > 50, 0.5, -0.25) + 0.3 * np.isnan(x["score"])
        coupon = np.where((x["spend"] > 1) & (x["device"] != 0), 0.6, -0.2) - 0.15 * score
        return x, logistic(usual + effect * np.choose(action, [0, mail, coupon])), np.ones(len(action))

    def behaviour(x):
        return softmax(0.5, 0.4 * np.nan_to_num(x["score"]), -0.5 + 0.5 * np.log1p(x["spend"]))

    labels = {"segment": list("ABCDE"), "device": ["phone", "tablet", "desktop"]}
    return Process(labels, ["none", "mail", "coupon"], start, step, behaviour, events, rollouts=20_000)


def treatments(effect: float = 1.0) -> Process:
    """One step. The outcome and the effect of the drug are smooth functions of ten measurements."""

    def start(n, rng):
        return {f"x{j}": rng.normal(size=n).round(3) for j in range(10)} | {"sex": rng.integers(2, size=n)}

    def step(x, action, rng):
        usual = 2 * np.sin(x["x0"]) + x["x1"] * x["x2"] + x["x3"] ** 2 / 2 + x["sex"]
        response = 0.4 * x["x0"] + 0.3 * x["x4"] - 0.3 * x["x5"] + 0.3 * np.tanh(x["x6"] * x["x1"]) + 0.1
        return x, usual + effect * action * response, np.ones(len(action))

    def behaviour(x):
        return softmax(0.0, 0.7 * x["x0"] - 0.4 * x["x3"])

    return Process(
        {"sex": ["f", "m"]}, ["placebo", "drug"], start, step, behaviour, normal_noise(2), rollouts=20_000
    )


def by_rule(process: Process, rule: Callable[[Columns], np.ndarray], epsilon: float) -> Process:
    """Past practice is a fixed rule, but for a random action at the rate `epsilon`."""
    count = len(process.actions)
    return replace(process, behaviour=lambda x: (1 - epsilon) * np.eye(count)[rule(x) * 1] + epsilon / count)
