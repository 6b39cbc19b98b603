"""Agents that learn on the device in one program, and the learner that is a flock of one."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from qrover.agents.deep import on_device
from qrover.agents.deep.dqn import buffer_size, q_baseline, q_learning_rule
from qrover.agents.deep.learner import arrays_of, restored
from qrover.agents.deep.on_device import Program, Snapshot
from qrover.agents.deep.scaling import reward_unit
from qrover.agents.deep.settings import DQNSettings
from qrover.core.arrays import Array, Arrays, Floats
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import QroverError
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.episodes import Episodes
from qrover.envs.lanes import simulator_error
from qrover.envs.offset import Evidence
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.q_network import QNetworkPolicy
from qrover.training.learner import Learner

UPDATES_A_CALL = 512
WAVE = 32


def _keys(seeds: Any, episodes: Any = 0) -> Array:
    return np.stack(np.broadcast_arrays(seeds, episodes), axis=-1).astype(np.uint32)


def of_agent(episodes: Episodes, place: int) -> Episodes:
    return Episodes._make([*(column[place] for column in episodes[:-1]), []])


class Flock:
    def __init__(
        self, simulator: Simulator, settings: DQNSettings, seeds: Sequence[int], steps: int | None
    ) -> None:
        self.simulator, self.settings, self.params = simulator, settings, simulator.env.params
        rule, burst = (
            q_learning_rule(simulator, settings),
            settings.envs * -(-settings.train_every // settings.envs),
        )
        capacity = burst * math.ceil(min(buffer_size(simulator, settings), steps or math.inf) / burst)
        functions, limit = simulator.env.functions, simulator.max_episode_steps
        self.program = Program(functions, simulator.observations, rule, settings, capacity, limit)
        flat = np.stack(
            [rule.network.initial(random_stream(seed, "network"), settings.output_gain) for seed in seeds]
        )
        weights = rule.initial(flat[0])._replace(online=None, target=None)
        weights = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (len(seeds), *leaf.shape)), weights)
        keys = _keys([derive_seed(seed, "training") for seed in seeds])
        self.agents = self._call(
            on_device.start, weights._replace(online=flat, target=flat), keys, self.params
        )
        self.steps, self._tally = 0, np.zeros((len(seeds), 3))

    def _call(self, program: Any, *arguments: Any) -> Any:
        try:
            return program(self.program, *arguments)
        except jax.errors.JaxRuntimeError as error:
            raise QroverError(
                f"The device failed: {str(error)[:200]}. Try fewer seeds or less replay."
            ) from error
        except Exception as error:  # the simulator's own code runs while the program is traced
            raise simulator_error(self.simulator.name, error) from error

    def advance(self, until: int) -> None:
        """Steps come in whole bursts, so this may pass `until` by part of one."""
        burst = self.program.burst
        bursts = min(max(1, UPDATES_A_CALL // self.settings.updates), math.ceil((until - self.steps) / burst))
        with uninterrupted():
            self.agents = self._call(on_device.advance, self.agents, self.params, self.steps // burst, bursts)
            self.steps += bursts * burst
            if not np.isfinite(self.agents.tally).all():
                raise QroverError(
                    f"{self.simulator.name} gave a NaN, or learning diverged, by step {self.steps:,}. "
                    "Check the simulator, or try a lower learning_rate."
                )

    def snapshot(self) -> Snapshot:
        average, inputs, rewards = map(
            np.array, (self.agents.average, self.agents.inputs, self.agents.rewards)
        )
        scaling = self.program.scaler.of(inputs.swapaxes(0, 1))
        if scaling is not None:
            width = self.simulator.observations.width  # an image's scaling is the same for every agent
            scaling = np.broadcast_to(scaling.reshape(2, -1, width).swapaxes(0, 1), (len(average), 2, width))
        offset = jax.device_get(self.agents.evidence).offset(self.settings.discount)
        unit = reward_unit(np.moveaxis(rewards, 0, -1), np, offset)
        snapshot = Snapshot(average, scaling, unit if self.settings.scale_rewards else np.ones(len(average)))
        network = self.program.rule.network
        baseline = np.zeros((len(average), network.shapes[f"weight{len(network.hidden)}"][0] + 1))
        for place in np.flatnonzero(offset).tolist():
            own = network.unflatten(average[place]), None if scaling is None else scaling[place]
            baseline[place] = q_baseline(network, *own, float(offset[place]), self._replay(place))
        return snapshot._replace(baseline=baseline)

    def _replay(self, place: int) -> Arrays:
        rows = np.asarray(self.agents.replay[place])[: self.steps]
        columns = {name: rows[:, part] for name, part in self.program.columns.items()}
        return columns | {"discount": columns["discount"][:, 0]}

    def policy(self, snapshot: Snapshot, place: int) -> QNetworkPolicy:
        network, spaces = self.program.rule.network, (self.simulator.observations, self.simulator.actions)
        average, scaling, unit = (None if each is None else each[place] for each in snapshot[:3])
        baseline = snapshot.baseline[place].tolist() if snapshot.baseline[place].any() else []
        weights = network.unflatten(average)
        return QNetworkPolicy(*spaces, network, weights, scaling, float(np.asarray(unit)), baseline)

    def play(self, snapshot: Snapshot, seeds: Sequence[int], first: int, count: int) -> Episodes:
        """A row of `count` episodes for each agent, from number `first` on."""
        snapshot = snapshot._replace(baseline=None)  # it changes no action
        waves = [
            self._call(on_device.play, snapshot, _keys(np.c_[seeds], start + np.arange(WAVE)), self.params)
            for start in range(first, first + count, WAVE)
        ]
        columns = (np.hstack(x)[:, :count] for x in zip(*waves, strict=True))
        returns, discounted, lengths, terminated, paths = columns
        capped = self.simulator.capped(lengths, terminated)
        return Episodes(returns.astype(float), discounted, lengths, capped, paths.astype(float), [])

    def figures(self) -> dict[str, Floats]:
        """A column of the history for each agent."""
        earlier, self._tally = self._tally, np.array(self.agents.tally, float)
        episodes, total, _ = (self._tally - earlier).T
        return {
            "episodes": self._tally[:, 0],
            "return": total / np.where(episodes, episodes, np.nan),
            "loss": self._tally[:, 2],
            "epsilon": np.broadcast_to(self.settings.epsilon_at(self.steps, self._tally[:, 0]), len(total)),
        }


class DeviceDQN(Learner):
    """Its checkpoints hold the simulator too, so a resumed run equals an unbroken one."""

    def __init__(self, simulator: Simulator, settings: DQNSettings, seed: int, steps: int | None) -> None:
        self.simulator, self.discount, self.max_steps = simulator, settings.discount, settings.budget
        self.settings, self.seed = settings, seed

    @functools.cached_property
    def flock(self) -> Flock:
        return Flock(self.simulator, self.settings, [self.seed], None)  # a resumed run may add steps

    def advance(self, until: int) -> None:
        self.flock.steps = self.steps
        try:
            self.flock.advance(until)
        finally:
            self.steps = self.flock.steps

    def policy(self) -> Policy:
        self.flock.steps = self.steps
        return self.flock.policy(self.flock.snapshot(), 0)

    def play(self, policy: Any, seed: int, count: int, first: int) -> Iterator[Episodes]:
        flat = policy.network.flatten(policy.weights)
        snapshot = jax.tree.map(lambda x: np.asarray(x)[None], Snapshot(flat, policy.scaling, policy.unit))
        so_far = None
        for done in range(0, count, WAVE):
            wave = of_agent(self.flock.play(snapshot, [seed], done, min(WAVE, count - done)), 0)
            so_far = wave if so_far is None else so_far.joined(wave)
            yield so_far

    def figures(self) -> dict[str, float]:
        self.flock.steps = self.steps
        return {name: float(column[0]) for name, column in self.flock.figures().items()}

    def state(self) -> Arrays:
        return arrays_of(self.flock.agents)

    def restore(self, state: Arrays) -> None:
        """A checkpoint that has no evidence of an offset has learned from the rewards as they are."""
        blank = np.array(Evidence(survival=math.inf), np.float32)[:, None]
        state = arrays_of(self.flock.agents._replace(evidence=Evidence(*blank))) | state
        self.flock.agents = jax.device_put(restored(self.flock.agents, state))
        self.flock.figures()
