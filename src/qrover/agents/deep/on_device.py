"""Deep Q-learning as one JAX program, simulator included, for any number of seeds at once."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qrover.agents.deep.programs import compiled
from qrover.agents.deep.q_learning import QLearning, Rates, Weights
from qrover.agents.deep.replay import column_shapes, draw, look_ahead
from qrover.agents.deep.scaling import ObservationScaler, merged, reward_unit
from qrover.agents.deep.settings import DQNSettings
from qrover.envs.compiled import Functions
from qrover.envs.offset import Evidence
from qrover.envs.rollout import Rollout
from qrover.policies.network import standardise
from qrover.policies.spaces import Discrete, Space


class Lane(NamedTuple):
    features: Any
    state: Any
    length: Any
    total: Any


class Agent(NamedTuple):
    """One seed's whole state."""

    weights: Weights
    average: Any
    lanes: Lane
    replay: Any  # the columns side by side, so that one gather draws a batch
    inputs: Any
    rewards: Any
    key: Any
    tally: Any  # episodes, the sum of their returns, and the last loss
    evidence: Evidence  # of an offset in the rewards


class Snapshot(NamedTuple):
    """What a policy is made from."""

    average: Any
    scaling: Any
    unit: Any
    baseline: Any = None


def over_seeds(function: Callable[..., Any], trees: Any) -> Any:
    """An accelerator runs the seeds side by side. A CPU is faster with one at a time, in its cache."""
    if jax.default_backend() == "cpu":
        return jax.lax.map(function, trees)
    return jax.vmap(function)(trees)


def _uniform(bits: Any) -> Any:
    return (bits >> 8) / 2**24


@dataclass(frozen=True)
class Program:
    simulator: Functions
    observations: Space
    rule: QLearning
    settings: DQNSettings
    capacity: int  # a multiple of the burst, so that a write never wraps round
    max_episode_steps: int

    @property
    def rounds(self) -> int:
        return math.ceil(self.settings.train_every / self.settings.envs)

    @property
    def burst(self) -> int:
        return self.rounds * self.settings.envs

    @functools.cached_property
    def scaler(self) -> ObservationScaler:
        return ObservationScaler(self.observations, self.settings.scale_observations)

    @functools.cached_property
    def columns(self) -> dict[str, slice]:
        found, start = {}, 0
        for name, shape in column_shapes(self.observations.width, 0, self.settings.n_step > 1).items():
            found[name], start = slice(start, start + math.prod(shape)), start + math.prod(shape)
        return found

    def start(self, weights: Weights, keys: Any, params: Any) -> Agent:
        def one(given: Any) -> Agent:
            weights, key = given
            key, *firsts = jax.random.split(key, self.settings.envs + 1)
            lanes = jax.vmap(self._fresh, (0, None))(jnp.stack(firsts), params)
            replay = jnp.zeros((self.capacity, max(each.stop for each in self.columns.values())))
            moments = jnp.zeros(self.scaler.state.shape), jnp.zeros((3, 1))
            blank = Evidence(survival=0.0 if self.settings.scale_rewards else math.inf)
            evidence = Evidence(*jnp.array(blank))
            return Agent(weights, weights.online, lanes, replay, *moments, key, jnp.zeros(3), evidence)

        return jax.vmap(one)((weights, keys))

    def advance(self, agents: Agent, params: Any, done: Any, bursts: Any) -> Agent:
        """`done` bursts came before these."""

        def burst(count: Any, agent: Agent) -> Agent:
            return self._burst(agent, params, count)

        return over_seeds(lambda agent: jax.lax.fori_loop(done, done + bursts, burst, agent), agents)

    def play(self, snapshots: Snapshot, keys: Any, params: Any) -> Any:
        """For each seed and each of its keys, an episode's returns, length, ending and path."""
        width = self.observations.width
        odd = 2 * jnp.arange(width, dtype=jnp.uint32) + 1

        def episode(snapshot: Snapshot, key: Any) -> Any:
            weights, scaling = self.rule.network.unflatten(snapshot.average), snapshot.scaling

            def step(now: Any) -> Any:
                lane, discounted, path, _, _ = now
                path = 31 * path + jax.lax.bitcast_convert_type(lane.features.astype(jnp.float32), jnp.uint32)
                q = self.rule.network(weights, standardise(lane.features[None], scaling, jnp), jnp)[0]
                weight = self.settings.discount**lane.length
                lane, reward, *flags = self._step(
                    lane, q.argmax(), jax.random.fold_in(key, lane.length + 1), params
                )
                return lane, discounted + weight * reward, path, *flags

            lane, path = self._fresh(jax.random.fold_in(key, 0), params), jnp.zeros(width, jnp.uint32)
            first = lane, jnp.zeros(()), path, False, False
            lane, discounted, path, terminated, _ = jax.lax.while_loop(lambda now: ~now[-1], step, first)
            return lane.total, discounted, lane.length, terminated, (path * odd).sum()

        return over_seeds(lambda given: jax.vmap(episode, (None, 0))(*given), (snapshots, keys))

    def _encode(self, observation: Any) -> Any:
        if isinstance(self.observations, Discrete):
            return jax.nn.one_hot(observation, self.observations.width).reshape(-1)
        return jnp.asarray(observation, jnp.float32).reshape(self.observations.width)

    def _fresh(self, key: Any, params: Any) -> Lane:
        observation, state = self.simulator.reset(key, params)
        # A Python number in the state would change type at the first step, and compile the program again.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
        return Lane(self._encode(observation), state, jnp.zeros((), int), jnp.zeros(()))

    def _step(self, lane: Lane, action: Any, key: Any, params: Any) -> tuple[Lane, Any, Any, Any]:
        moved = self.simulator.step(key, lane.state, action, params)
        state = jax.tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), moved.state, lane.state)
        lane = Lane(self._encode(moved.observation), state, lane.length + 1, lane.total + moved.reward)
        return lane, moved.reward, moved.terminated, moved.ended | (lane.length >= self.max_episode_steps)

    def _burst(self, agent: Agent, params: Any, count: Any) -> Agent:
        settings, steps = self.settings, (count + 1) * self.burst
        # One draw serves the whole burst: each call of the generator costs as much as a simulator's step.
        sizes = (2, 6 * self.burst, settings.updates * settings.batch_size)
        bits = jax.random.bits(agent.key, (sum(sizes),), jnp.uint32)
        key, acting, sampling = jnp.split(bits, [sizes[0], sizes[0] + sizes[1]])
        agent = self._collect(agent._replace(key=key), params, count, acting.reshape(self.rounds, -1, 6))
        offset = agent.evidence.offset(settings.discount, jnp)
        spans = jnp.cumsum(settings.discount ** jnp.arange(settings.n_step))  # of 1, 2, ... steps

        def take(name: str, rows: Any) -> Any:
            found = agent.replay.at[rows].get(mode="promise_in_bounds")[..., self.columns[name]]
            if name == "next_mask":
                return True
            if name == "reward":
                return found[..., 0] - offset
            if name == "total":
                return found[..., 0] - offset * spans[take("last", rows) // settings.envs]
            return found if "observation" in name else found[..., 0].astype(int if name == "last" else float)

        def update(weights: Weights, bits: Any) -> tuple[Weights, Any]:
            age = (bits % jnp.minimum(steps, self.capacity).astype(bits.dtype)).astype(int)
            batch = draw(take, age, steps, self.capacity, settings.n_step > 1, jnp)
            return self.rule.update(weights, batch, self.scaler.of(agent.inputs, jnp), rates)

        # A rate of 0 sits out the warm-up: a branch would make mapped seeds copy their replay.
        learning_rate = settings.learning_rate_at(steps) * (steps >= settings.warmup_steps)
        unit = reward_unit(agent.rewards, jnp, offset) if settings.scale_rewards else 1.0
        rates = Rates(unit, learning_rate, settings.weight_decay, settings.tau)
        weights, losses = jax.lax.scan(update, agent.weights, sampling.reshape(settings.updates, -1))
        steady = weights.target if settings.average_steps else weights.online
        average = settings.averaged(agent.average, steady, steps - settings.warmup_steps, jnp)
        return agent._replace(weights=weights, average=average, tally=agent.tally.at[2].set(losses.mean()))

    def _collect(self, agent: Agent, params: Any, count: Any, bits: Any) -> Agent:
        settings, network = self.settings, self.rule.network
        weights, scaling = network.unflatten(agent.weights.online), self.scaler.of(agent.inputs, jnp)
        epsilon = settings.epsilon_at(count * self.burst, agent.tally[0], jnp)

        def move(lane: Lane, best: Any, bits: Any) -> tuple[Lane, Any]:
            action: Any = jnp.where(
                _uniform(bits[0]) < epsilon, (bits[1] % network.outputs).astype(int), best
            )
            reached, reward, terminated, ended = self._step(lane, action, bits[2:4], params)
            following = jax.tree.map(
                functools.partial(jnp.where, ended), self._fresh(bits[4:], params), reached
            )
            made = Rollout(
                lane.features, action, reward, reached.features, terminated, ended, ended | True, None, None
            )
            return following, (made, action != best, reached.total * ended, reached.length)

        def one_round(lanes: Lane, bits: Any) -> tuple[Lane, Any]:
            best = network(weights, standardise(lanes.features, scaling, jnp), jnp).argmax(-1)
            return jax.vmap(move)(lanes, best, bits)

        lanes, (rollout, explored, returns, lengths) = jax.lax.scan(one_round, agent.lanes, bits)
        columns = [*rollout[:3], settings.discount * ~rollout.terminated, rollout.next_observation]
        if settings.n_step > 1:
            columns += look_ahead(rollout, settings.discount, settings.n_step, explored, jnp)
        rows = jnp.hstack([column.reshape(self.burst, -1) for column in columns], dtype=agent.replay.dtype)
        if self.scaler.running:
            agent = agent._replace(inputs=merged(agent.inputs, rows[:, self.columns["observation"]], jnp))
        evidence = agent.evidence.with_rewards(rollout.reward.ravel(), jnp)._replace(
            ending=jnp.minimum(agent.evidence.ending, jnp.where(rollout.terminated, lengths, jnp.inf).min()),
            survival=jnp.maximum(agent.evidence.survival, (lengths - rollout.terminated).max()),
        )
        return agent._replace(
            lanes=lanes,
            evidence=evidence,
            replay=jax.lax.dynamic_update_slice(agent.replay, rows, (count * self.burst % self.capacity, 0)),
            rewards=merged(agent.rewards, rows[:, self.columns["reward"]], jnp),
            tally=agent.tally + jnp.array([rollout.ended.sum(), returns.sum(), 0]),
        )


start = compiled(Program.start)
advance = compiled(Program.advance, donate_argnums=1)
play = compiled(Program.play)
