"""The learners that drive `CompiledDQN`: for a single seed, and for each of many that learn together."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from qrover.agents.deep.dqn import DQNParameters, DQNSettings, DQNUpdate, calibrated
from qrover.agents.deep.jax_dqn import CompiledDQN, TrainState
from qrover.agents.deep.jax_simulator import (
    EPISODES_PER_CALL,
    CompiledSimulator,
    EpisodeArrays,
    PolicyArrays,
    accumulated,
    call_program,
    check_finite,
    keys_of,
)
from qrover.agents.deep.optimisation import from_named_arrays, jitted, load_jax, named_arrays
from qrover.agents.deep.scaling import CORRECTION_ROWS, reward_scale
from qrover.core.arrays import Array, Arrays
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import QroverError
from qrover.core.seeds import derive_seed, random_stream
from qrover.envs.evaluation import Episodes
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.neural import QNetworkPolicy
from qrover.training.learner import Learner

T = TypeVar("T")

UPDATES_PER_ADVANCE = 512
CALIBRATING_ROWS = 200_000  # of all seeds together
SNAPSHOTS, HISTORY_ROWS = 5, 100  # that are kept of seeds that learn together


class MultiSeedDQN:
    """The state of several seeds on the device. `most_steps` saves memory, where the run cannot go on."""

    def __init__(
        self, simulator: Simulator, settings: DQNSettings, seeds: Sequence[int], most_steps: float = math.inf
    ) -> None:
        load_jax()
        self.simulator, self.settings, self.seeds = simulator, settings, seeds
        update, chunk = DQNUpdate.of(simulator, settings), settings.iteration_steps
        self.network, self.params = update.network, simulator.env.params
        self.program = CompiledDQN(
            simulator=CompiledSimulator.of(simulator),
            update=update,
            settings=settings,
            capacity=chunk * math.ceil(min(settings.buffer_size_for(simulator), most_steps) / chunk),
        )
        weights = (
            self.network.initial(random_stream(seed, "network"), settings.output_gain) for seed in seeds
        )
        parameters = jax.tree.map(lambda *leaves: np.stack(leaves), *map(DQNParameters.initial, weights))
        keys = keys_of([derive_seed(seed, "training") for seed in seeds])
        self.states = self._call(jitted(CompiledDQN.initial), parameters, keys, self.params)
        self.steps, self._totals = 0, np.zeros((len(seeds), 3))

    def advance(self, until: int) -> None:
        """Steps come in whole iterations, so this may pass `until` by part of one."""
        chunk = self.program.iteration_steps
        count = min(
            max(1, UPDATES_PER_ADVANCE // self.settings.updates), math.ceil((until - self.steps) / chunk)
        )
        iterate = jitted(CompiledDQN.iterate, donated=(1,))
        with uninterrupted():
            self.states = self._call(iterate, self.states, self.params, self.steps // chunk, count)
            self.steps += count * chunk
            check_finite(self.states.totals, self.simulator, self.steps)

    def policies(self) -> list[QNetworkPolicy]:
        states, simulator = self.states, self.simulator
        offsets = jax.device_get(states.offset).offset(self.settings.discount).tolist()
        arrays = map(np.array, (states.average, states.observation_moments, states.reward_moments))
        # Only a sample of replay leaves the device, and less of each where there are many seeds.
        most, filled = (
            min(CORRECTION_ROWS, CALIBRATING_ROWS // len(self.seeds)),
            min(self.steps, self.program.capacity),
        )
        rows = np.random.default_rng(0).integers(max(filled, 1), size=most * bool(filled))
        policies, replay = [], np.asarray(states.replay[:, rows])
        for place, (average, observed, rewarded) in enumerate(zip(*arrays, strict=True)):
            weights, scaling, offset = (
                self.network.unflatten(average),
                self.program.scaler.of(observed),
                offsets[place],
            )
            unit = float(reward_scale(rewarded, np, offset)) if self.settings.scale_rewards else 1.0
            policy = QNetworkPolicy(
                simulator.observations, simulator.actions, self.network, weights, scaling, unit=unit
            )
            policies.append(calibrated(policy, scaling, offset, self._columns(replay[place], offset)))
        return policies

    def play(self, policies: Sequence[Policy], seeds: Sequence[int], first: int) -> list[Episodes]:
        """For each policy and its seed, `EPISODES_PER_CALL` episodes from number `first` on."""
        own = [each for each in policies if isinstance(each, QNetworkPolicy)]
        arrays = (PolicyArrays(self.network.flatten(each.weights), each.scaling) for each in own)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *arrays)
        keys = keys_of(np.c_[seeds], first + np.arange(EPISODES_PER_CALL))
        played = jax.device_get(self._call(jitted(CompiledDQN.play), stacked, keys, self.params))
        return [EpisodeArrays(*row).on_host(self.simulator) for row in zip(*played, strict=True)]

    def metrics(self) -> list[dict[str, float]]:
        """A row of the history for each seed."""
        earlier, self._totals = self._totals, np.array(self.states.totals, float)
        episodes, total, _ = (self._totals - earlier).T
        epsilon = self.settings.epsilon_at(self.steps, self._totals[:, 0])
        columns = {
            "episodes": self._totals[:, 0],
            "return": total / np.where(episodes, episodes, np.nan),
            "loss": self._totals[:, 2],
            "epsilon": np.broadcast_to(epsilon, len(total)),
        }
        return [dict(zip(columns, row, strict=True)) for row in np.transpose([*columns.values()]).tolist()]

    def _columns(self, rows: Array, offset: float) -> Arrays:
        columns = {name: rows[:, part] for name, part in self.program.columns.items()}
        return columns | {"discount": columns["discount"][:, 0], "reward": columns["reward"][:, 0] - offset}

    def _call(self, method: Callable[..., T], *arguments: object) -> T:
        return call_program(self.simulator, method, self.program, *arguments)


class JaxDQN(Learner):
    """Its checkpoints hold the simulator too, so a resumed run equals an unbroken one."""

    def __init__(
        self, simulator: Simulator, settings: DQNSettings, seed: int, steps: int | None = None
    ) -> None:
        super().__init__(simulator, settings.discount, seed)
        self.settings, self.max_steps = settings, settings.budget

    @functools.cached_property
    def _one_seed(self) -> MultiSeedDQN:
        return MultiSeedDQN(self.simulator, self.settings, [self.seed])

    @property
    def device(self) -> MultiSeedDQN:
        self._one_seed.steps = self.steps  # the trainer sets ours when it resumes
        return self._one_seed

    def advance(self, until: int) -> None:
        device = self.device
        try:
            device.advance(until)
        finally:
            self.steps = device.steps

    def policy(self) -> Policy:
        return self.device.policies()[0]

    def play(self, policy: Policy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        return accumulated(lambda done: self.device.play([policy], [seed], done)[0], count)

    def metrics(self) -> dict[str, float]:
        return self.device.metrics()[0]

    def state(self) -> Arrays:
        return named_arrays(_with_numbered_env_state(self.device.states))

    def restore(self, state: Arrays) -> None:
        device = self.device
        leaves = jax.tree.leaves(from_named_arrays(_with_numbered_env_state(device.states), state))
        device.states = jax.device_put(jax.tree.unflatten(jax.tree.structure(device.states), leaves))
        device.metrics()  # so that the next row counts from here


def _with_numbered_env_state(states: TrainState) -> TrainState:
    """The parts of a simulator's state need not have names."""
    return states._replace(envs=states.envs._replace(state=jax.tree.leaves(states.envs.state)))


class JointTraining:
    """Seeds that learn together, ahead of their trainers. It keeps what each trainer will ask for."""

    def __init__(self, device: MultiSeedDQN, steps: int) -> None:
        self.device = device
        self.metrics: dict[int, list[dict[str, float]]] = {}  # by step, and then by seed
        self.policies: dict[int, list[QNetworkPolicy]] = {}
        self._played: dict[tuple[int, str, int, int], list[Episodes]] = {}
        for snapshot in range(1, SNAPSHOTS + 1):
            until = math.ceil(steps * snapshot / SNAPSHOTS)
            while device.steps < until:
                device.advance(until)
                if device.steps >= min(until, len(self.metrics) * steps / HISTORY_ROWS):
                    self.metrics[device.steps] = device.metrics()
            self.policies[device.steps] = device.policies()

    def play(self, place: int, policy: Policy, purpose: str, steps: int, first: int) -> Episodes:
        """An accelerator plays for all seeds in the time of one, and the others will ask for it too."""
        device = self.device
        if jax.default_backend() == "cpu":
            return device.play([policy], [derive_seed(device.seeds[place], purpose, steps)], first)[0]
        taken = next(at for at, policies in self.policies.items() if policies[place] is policy)
        if (key := (taken, purpose, steps, first)) not in self._played:
            seeds = [derive_seed(seed, purpose, steps) for seed in device.seeds]
            self._played[key] = device.play(self.policies[taken], seeds, first)
        return self._played[key][place]


class JointlyTrainedSeed(Learner):
    """One seed's part of a `JointTraining`, which a trainer evaluates like any other run."""

    def __init__(self, joint: JointTraining, place: int) -> None:
        super().__init__(joint.device.simulator, joint.device.settings.discount, joint.device.seeds[place])
        self.joint, self.place, self._later_steps = joint, place, iter(joint.metrics)

    @property
    def evaluation_interval(self) -> float:
        return 0 if self.steps in self.joint.policies else math.inf

    def advance(self, until: int) -> None:
        self.steps = next(self._later_steps)

    def policy(self) -> Policy:
        return self.joint.policies[self.steps][self.place]

    def evaluate(
        self, policy: Policy, purpose: str, steps: int, count: int, first: int, skip: int = 0
    ) -> Iterator[Episodes]:
        return accumulated(
            lambda done: self.joint.play(self.place, policy, purpose, steps, skip + done), count
        )

    def metrics(self) -> dict[str, float]:
        return self.joint.metrics[self.steps][self.place]

    def state(self) -> Arrays:
        raise QroverError("Seeds that learn together keep no checkpoint.")

    def restore(self, state: Arrays) -> None:
        raise QroverError("Seeds that learn together keep no checkpoint.")


def learn_together(like: Learner, seeds: Sequence[int], steps: int) -> list[Learner]:
    """A learner like this `JaxDQN` for each seed."""
    assert isinstance(like, JaxDQN)
    joint = JointTraining(MultiSeedDQN(like.simulator, like.settings, seeds, steps), steps)
    return [JointlyTrainedSeed(joint, place) for place in range(len(seeds))]


def seeds_per_program() -> int:
    """A CPU takes its seeds in turn, so smaller groups keep all of its cores busy."""
    return 16 if jax.default_backend() == "cpu" else 1024
