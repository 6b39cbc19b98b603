"""REINFORCE and PPO: gather experience with the current policy, learn from it, and drop it."""

import math
from typing import Any

import numpy as np

from qrover.agents.deep.learner import NetworkLearner, check_memory, network_for
from qrover.agents.deep.policy_gradient import PolicyGradient, Rates, Samples, advantages, updates
from qrover.agents.deep.replay import transitions_of
from qrover.agents.deep.scaling import Moments, offset_baseline
from qrover.agents.deep.settings import PolicyGradientSettings, PPOSettings, ReinforceSettings
from qrover.agents.deep.tables import actor_table
from qrover.core.arrays import Array, Arrays, Flags, Floats
from qrover.core.concurrency import uninterrupted
from qrover.envs.rollout import Rollout, joined
from qrover.envs.simulator import Simulator
from qrover.policies.actor import ActionScale, ActorPolicy, ContinuousPolicy
from qrover.policies.base import Policy
from qrover.policies.network import standardise
from qrover.policies.q_network import baseline_of
from qrover.policies.scoring import greedy
from qrover.policies.spaces import Box

STEPS_A_CALL = 256


class ActorCritic(NetworkLearner):
    max_steps = 1_000_000

    def __init__(self, simulator: Simulator, settings: PolicyGradientSettings, seed: int) -> None:
        super().__init__(simulator, settings, seed)
        self.common, actions = settings, simulator.actions
        self.box = actions if isinstance(actions, Box) else None
        outputs = actions.width if self.box else actions.count
        spreads = outputs if self.box and settings.noise_by_state else 0
        actor = network_for(simulator, settings, outputs, side_outputs=spreads)
        self.rule = PolicyGradient(actor, network_for(simulator, settings, 1), continuous=bool(self.box))
        self.weights = self.rule.initial(self.rng, settings.action_noise)
        self.average = self.weights.actor
        self.gathered: list[Rollout] = []
        self._latest: Rollout | None = None  # the last that was learned from
        self._baseline: list[float] = []
        self.any_unit = True
        self._refresh()

    def gather(self, until: int, whole_episodes: bool = False) -> None:
        if self.gathered and self.collector.interrupted:
            self.gathered[-1].ended[-1] = True
        count = self.collector.lanes.count
        steps = min(count * max(1, STEPS_A_CALL // count), until - self.steps)
        rollout = self.collector.collect(self._act, steps, self.steps, whole_episodes)
        with uninterrupted():
            self.gathered.append(rollout)
            self.steps += int(rollout.live.sum())

    def _act(self, features: Array, mask: Flags | None) -> tuple[Array, list[Any]]:
        outputs, log_spread = self.rule.distribution(self._actor, standardise(features, self._scaling))
        if self._scale:
            drawn = outputs + np.exp(log_spread) * self.rng.standard_normal(outputs.shape, np.float32)
            return drawn, list(self._scale(drawn))
        drawn = greedy(outputs + self.rng.gumbel(size=outputs.shape), mask)
        values = self.simulator.actions.values
        return drawn, [values[index] for index in drawn.tolist()]

    def samples(self, decay: float, size: int) -> Samples:
        """What was gathered, padded to `size` rows so that one compiled update serves every batch."""
        rollout, self.gathered = joined(self.gathered), []
        if self.offset.update(rollout.reward[rollout.live]):
            self.outputs = Moments(1)  # the critic's values no longer hold
        rollout = self.centred(rollout)
        self._latest = rollout
        values = self._values(rollout.observation), self._values(rollout.next_observation)
        advantage = advantages(rollout, *values, self.discount, decay)[rollout.live]
        returns = advantage + values[0][rollout.live]
        observation, action = rollout.observation[rollout.live], rollout.action[rollout.live]
        mask = None if rollout.mask is None else rollout.mask[rollout.live]
        logs, _ = self.rule.likelihood(self._actor, standardise(observation, self._scaling), action, mask)
        self.inputs.add(observation)
        self.outputs.add(returns[:, None])
        if len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() or 1.0)
        target = (returns - self.outputs.mean) / self._value_spread
        rows = np.arange(size)
        numbers = (x.astype(np.float32)[rows % len(x)] for x in (logs, advantage, target))
        taken = (None if x is None else x[rows % len(x)] for x in (observation, action, mask))
        return Samples._make([*taken, *numbers, (rows < len(action)) * np.float32(size / len(action))])

    def learn(self, samples: Samples, rows: Array, clip: float) -> None:
        rates = np.array(
            Rates(self.common.learning_rate_at(self.steps), clip, self.common.entropy), np.float32
        )
        self.weights, losses = updates(self.rule, self.weights, samples, rows, self.inputs.scaling(), rates)
        self.losses.append(losses)
        self.average = self.common.averaged(self.average, np.asarray(self.weights.actor), self.steps)
        self._refresh()

    def _refresh(self) -> None:
        self._actor = self.rule.split(np.array(self.weights.actor))
        self._critic = self.rule.critic.unflatten(np.array(self.weights.critic))
        self._scaling = self.inputs.scaling()
        self._scale = self.box and ActionScale.of(self.box, self.any_unit)

    @property
    def _value_spread(self) -> float:
        return math.sqrt(self.outputs.variance[0] + 1e-4 * self.outputs.mean[0] ** 2) or 1.0

    def _values(self, features: Array) -> Floats:
        if not self.outputs.count:  # before the first update there is no scale to guess on
            return np.zeros(features.shape[:-1])
        rows = standardise(features.reshape(-1, features.shape[-1]), self._scaling)
        outputs = self.rule.critic(self._critic, rows).reshape(features.shape[:-1])
        return self.outputs.mean + self._value_spread * outputs

    def _hidden(self, features: Array) -> Array:
        return self.rule.critic.last_hidden(self._critic, standardise(features, self._scaling))

    def _fit_baseline(self) -> None:
        """It rests on the critic's hidden layer, and so is fitted to the critic as it now is."""
        if self._latest:
            seen, offset = transitions_of(self._latest, self.discount), self.offset.value
            self._latest, self._baseline = None, []
            if offset:
                here, there = self._hidden(seen.observation), self._hidden(seen.next_observation)
                self._baseline = offset_baseline(offset, here, there, seen.discount)

    def _reported_values(self, encoded: Array) -> Floats:
        """The critic's values, with what the rewards' offset adds to them."""
        self._fit_baseline()
        features = self.inputs.centred(encoded)
        added = baseline_of(self._hidden(features), self._baseline)[:, 0] if self._baseline else 0.0
        return self._values(features) + added

    def predicted(self, policy: Policy, observation: Any, mask: Flags | None) -> float:
        return float(self._reported_values(self.simulator.observations.encode([observation]))[0])

    def policy(self) -> Policy:
        simulator, actor = self.simulator, self.rule.actor
        network = actor, actor.unflatten(self.average), self.inputs.for_policy(self._scaling)
        if self.box:
            return ContinuousPolicy(simulator.observations, self.box, *network, self.any_unit)
        policy = ActorPolicy(simulator.observations, simulator.actions, *network, self.common.stochastic)
        return actor_table(simulator.mdp, policy, self._reported_values) if simulator.mdp else policy

    def state(self) -> Arrays:
        self._fit_baseline()
        return super().state() | {"any_unit": np.array(self.any_unit), "baseline": np.array(self._baseline)}

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.any_unit, self._baseline = bool(state.get("any_unit", False)), [*state.get("baseline", ())]
        self._refresh()


class PPO(ActorCritic):
    def __init__(self, simulator: Simulator, settings: PPOSettings, seed: int, steps: int | None) -> None:
        super().__init__(simulator, settings, seed)
        self.settings = settings
        check_memory(settings.batch_size, simulator, "batch_size")

    def advance(self, until: int) -> None:
        settings = self.settings
        waiting = sum(int(rollout.live.sum()) for rollout in self.gathered)
        due = self.steps + settings.train_every - waiting
        self.gather(min(until, due))
        if self.steps >= due:
            with uninterrupted():
                size = settings.batch_size * math.ceil(settings.train_every / settings.batch_size)
                orders = self.rng.permuted(np.tile(np.arange(size), (settings.epochs, 1)), axis=1)
                rows = orders.reshape(-1, settings.batch_size)
                self.learn(self.samples(settings.gae_lambda, size), rows, settings.clip)


class Reinforce(ActorCritic):
    """One step up the gradient for each batch of whole episodes, with a learned baseline."""

    def __init__(
        self, simulator: Simulator, settings: ReinforceSettings, seed: int, steps: int | None
    ) -> None:
        super().__init__(simulator, settings, seed)
        self.settings = settings

    def advance(self, until: int) -> None:
        self.gather(until, whole_episodes=True)
        count = sum(int(rollout.live.sum()) for rollout in self.gathered)
        if self.collector.between_episodes and count >= self.settings.train_every:
            with uninterrupted():
                size = 4 ** math.ceil(math.log(count, 4))
                self.learn(self.samples(1.0, size), np.arange(size)[None], clip=math.inf)
