"""Models with a behaviour policy, logs drawn from them, and the exact value of any policy."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import polars as pl

import qrover as qr


@dataclass(frozen=True)
class World:
    """The columns of `P[s, a]` past the last state are ways to end."""

    P: np.ndarray
    R: np.ndarray  # like P
    behaviour: np.ndarray
    start: np.ndarray
    discount: float
    noise: float = 0.0  # of each reward
    episode_noise: float = 0.0  # noise that all rewards of an episode share
    limit: int = 10_000  # steps, after which an episode is cut off

    def value(self, policy: np.ndarray) -> float:
        chain = np.einsum("sa,san->sn", policy, self.P[..., : len(self.P)])
        paid = (policy * self.mean_reward).sum(1)
        return float(self.start @ np.linalg.solve(np.eye(len(chain)) - self.discount * chain, paid))

    @cached_property
    def mean_reward(self) -> np.ndarray:
        return (self.P * self.R).sum(2)

    @cached_property
    def baseline(self) -> float:
        return self.value(self.behaviour)

    @cached_property
    def best(self) -> np.ndarray:
        values = np.zeros(len(self.P))
        for _ in range(300):
            q = self.mean_reward + self.discount * self.P[..., : len(self.P)] @ values
            values = q.max(1)
        return np.eye(q.shape[1])[q.argmax(1)]

    def probabilities(self, policy: qr.TablePolicy) -> np.ndarray:
        """In a state that the policy has not seen, the behaviour policy goes on."""
        probabilities = self.behaviour.copy()
        for state, row in zip(policy.states, policy.chosen, strict=True):
            if row >= 0:
                own = policy.probabilities(state)
                probabilities[state] = 0
                probabilities[state, list(own)] = list(own.values())
        return probabilities

    @cached_property
    def _samplers(self) -> list[Callable]:
        return [_sampler(table) for table in (self.start, self.behaviour, self.P)]

    def draw(self, episodes: int, seed: int) -> pl.DataFrame:
        """Next states are left to be implied, so the last row of an episode that is cut off has none."""
        rng, (states, actions), (start, act, move) = (
            np.random.default_rng(seed),
            self.behaviour.shape,
            self._samplers,
        )
        episode, episode_noise, steps = np.arange(episodes), rng.normal(0, self.episode_noise, episodes), []
        state = start(episode * 0, rng)
        while len(episode) and len(steps) < self.limit:
            action = act(state, rng)
            reached = move(state * actions + action, rng)
            reward = (
                self.R[state, action, reached]
                + episode_noise[episode]
                + rng.normal(0, self.noise, len(state))
            )
            steps.append((episode, state * 0 + len(steps), state, action, reward, reached >= states))
            episode, state = episode[reached < states], reached[reached < states]
        names = "episode", "time", "state", "action", "reward", "terminated"
        return pl.DataFrame(dict(zip(names, map(np.concatenate, zip(*steps, strict=True)), strict=True)))


def _sampler(probabilities: np.ndarray) -> Callable:
    table = probabilities.reshape(-1, probabilities.shape[-1])
    row, column = np.nonzero(table)
    edges = row + (table.cumsum(1) / table.sum(1, keepdims=True).clip(1e-300))[row, column]
    return lambda rows, rng: column[edges.searchsorted(rows + rng.random(len(rows)))]


@cache
def sepsis() -> World:
    """ICU-Sepsis (Choudhary, Gupta and Thomas, 2024), from the folder that QROVER_TEST_DATA names."""
    data = np.load(Path(os.environ["QROVER_TEST_DATA"]) / "icu_sepsis_dynamics.npz")
    P, R, behaviour, start = (data[name][:713] for name in ("tx_mat", "r_mat", "expert_policy", "d_0"))
    return World(P, R, behaviour, start, 1.0)


def random_world(
    states: int, actions: int, effect: float, seed: int, ending: float = 0.1, **more: float
) -> World:
    """`effect` scales how much actions differ. At 0 there is nothing to gain."""
    rng = np.random.default_rng(seed)
    shared, own = (rng.dirichlet(np.full(states, 4 / states), (states, n)) for n in (1, actions))
    moves = (1 - ending) * ((1 - effect) * shared + effect * own)
    P = np.concatenate([moves, np.full((states, actions, 1), ending)], axis=2)
    R = rng.normal(size=(states, 1, 1)) + effect * rng.normal(size=(states, actions, 1)) + 0 * P
    behaviour = rng.dirichlet(np.ones(actions), states)
    return World(P, R, behaviour, np.full(states, 1 / states), **{"discount": 0.95, "noise": 1.0} | more)


def engines() -> World:
    """Wear raises the running cost until the engine is replaced, which the behaviour policy does too late."""
    wear = np.arange(60)
    P, R = np.zeros((2, 60, 2, 61))
    for step, chance in enumerate([0.39, 0.59, 0.02]):
        P[wear, 0, np.minimum(wear + step, 59)] += chance
        P[:, 1, step] = chance
    R[:, 0], R[:, 1] = -0.04 * wear[:, None], -8.0
    rate = 0.005 + 0.15 / (1 + np.exp((35 - wear) / 6))
    return World(P, R, np.stack([1 - rate, rate], 1), np.eye(60)[0], 0.97, noise=0.2, limit=117)


def corridor() -> World:
    """Each step costs 1 until the far end, at discount 1."""
    cell = np.arange(12)
    P = np.zeros((12, 2, 13))
    for action, forward in enumerate([0.2, 0.8]):
        P[cell, action, cell + 1], P[cell, action, np.maximum(cell - 1, 0)] = forward, 1 - forward
    return World(P, P * 0 - 1, np.tile([0.4, 0.6], (12, 1)), np.eye(12)[0], 1.0)


def one_long_episode() -> World:
    return replace(random_world(10, 3, 0.3, 4, ending=0.0, limit=3000), start=np.eye(10)[0])


def expert(epsilon: float) -> World:
    """The behaviour policy is the best policy, but for a random action at the rate `epsilon`."""
    world = random_world(30, 4, 0.3, 5)
    return World(world.P, world.R, (1 - epsilon) * world.best + epsilon / 4, world.start, 0.95, 1.0)
