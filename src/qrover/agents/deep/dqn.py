"""Deep Q-learning (DQN), after Mnih et al. (2015).

An ε-greedy policy fills a replay buffer. Each update moves Q(s, a) towards y = r + γ max Q⁻(s', a') on a
batch from that buffer, where the target network Q⁻ slowly follows Q. By default it also has double
Q-learning, a dueling head (Wang et al., 2016) and n-step returns, and one refinement of our own: the
`noise_weighted_loss`.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from qrover.agents.deep.collector import Trajectories
from qrover.agents.deep.network_learner import (
    ADOPTED_COUNT,
    network_for,
)
from qrover.agents.deep.off_policy import OffPolicyLearner, ReplaySettings, noise_weighted_loss
from qrover.agents.deep.optimisation import AdamState, adamw_step, cached_on_disk
from qrover.agents.deep.replay import (
    ReplayBatch,
)
from qrover.agents.deep.scaling import (
    CORRECTION_ROWS,
    moments_of_scale,
    offset_correction,
)
from qrover.agents.tabulation import tabulate
from qrover.core.arrays import Array, Arrays, Flags
from qrover.core.settings import setting
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.network import Image, Network, standardise
from qrover.policies.neural import NetworkPolicy, QNetworkPolicy
from qrover.policies.spaces import Action, Observation
from qrover.rl import Tensor
from qrover.rl.exploration import epsilon_greedy, exponential_schedule, greedy, linear_schedule
from qrover.rl.losses import double_dqn_target, dqn_loss, dqn_target, large_margin_loss, of_action
from qrover.training.learner import greedy_value

FEWEST_CALIBRATING, CLEAR_ERROR = 100, 4.0  # transitions, and standard errors of their mean TD error
MARGIN = 0.1  # by which a demonstrated action should lead, in the network's units

PRESETS: dict[str, dict[str, object]] = {
    "textbook": {
        "discount": 0.985,
        "hidden": (64, 64),
        "learning_rate": 0.001,
        "learning_rate_steps": 0,
        "batch_size": 64,
        "buffer_size": 100_000,
        "tau": 0.01,
        "n_step": 1,
        "envs": 1,
        "train_every": 64,  # one update for every 4 steps, sent to JAX 16 at a time
        "updates": 16,
        "warmup_steps": 64,
        "epsilon": 1.0,
        "epsilon_end": 0.01,
        "epsilon_episode_rate": 0.005,
        "weight_decay": 0.0,
        "double": False,
        "dueling": False,
        "layer_norm": False,
        "noise_weighting": False,
        "scale_observations": False,
        "scale_rewards": False,
        "average_steps": 0,
    },
    "pixels": {
        "hidden": (128,),
        "learning_rate": 0.001,
        "learning_rate_steps": 200_000,
        "envs": 16,
        "updates": 16,
        "epsilon_steps": 30_000,
        "double": False,
    },
}


@dataclass(frozen=True, kw_only=True)
class DQNSettings(ReplaySettings):
    preset: Literal["tuned", "textbook", "pixels"] = setting(
        "tuned", "the recipe that the other settings adjust; images get pixels"
    )
    epsilon: float = setting(1.0, "the chance of a random action (ε-greedy), at first", at_least=0, at_most=1)
    epsilon_end: float = setting(0.06, "the chance of a random action, in the end", at_least=0, at_most=1)
    epsilon_steps: int = setting(6_000, "steps over which epsilon falls in a straight line", at_least=1)
    epsilon_episode_rate: float | None = setting(
        None, "instead, let epsilon fall as exp(-this × episodes)", above=0
    )
    double: bool = setting(True, "double DQN: one network chooses the next action, the other values it")
    dueling: bool = setting(True, "learn a state's value and each action's advantage apart")
    noise_weighting: bool = setting(True, "weigh each error by how exact its target is expected to be")

    # A small replay of good episodes says nothing of bad actions, and large steps would forget those.
    FINE_TUNING: ClassVar[Mapping[str, object]] = {
        "epsilon": 0.02,
        "learning_rate": 0.0003,
        "average_steps": 8_000,
        "weight_decay": 0.0,
    }
    IMITATION: ClassVar[Mapping[str, object]] = {"epsilon": 0.06}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon < self.epsilon_end:
            object.__setattr__(self, "epsilon_end", self.epsilon)  # it never rises

    @property
    def budget(self) -> int:
        return 500_000 if self.preset == "tuned" else 1_000_000

    @property
    def output_gain(self) -> float:
        """Normalised layers are large from the start, so the first Q-values need holding near 0."""
        return 0.1 if self.layer_norm else 1.0

    def epsilon_at(self, steps: Tensor, episodes: Tensor, xp: ModuleType = np) -> Tensor:
        if self.epsilon_episode_rate:
            return exponential_schedule(
                self.epsilon, self.epsilon_end, self.epsilon_episode_rate, episodes, xp
            )
        return linear_schedule(self.epsilon, self.epsilon_end, self.epsilon_steps, steps, xp)

    @staticmethod
    def defaults_for(simulator: Simulator) -> dict[str, object]:
        return {"preset": "pixels"} if Image.of(simulator.encoding) else {}

    @classmethod
    def defaults_like(cls, policy: NetworkPolicy) -> dict[str, object]:
        heads = {"dueling": policy.network.dueling, "noise_weighting": bool(policy.network.side_outputs)}
        return super().defaults_like(policy) | (heads if isinstance(policy, QNetworkPolicy) else {})

    @classmethod
    def of(cls, keywords: Mapping[str, object], owner: str) -> Self:
        return super().of(PRESETS.get(str(keywords.get("preset")), {}) | dict(keywords), owner)


class DQNParameters(NamedTuple):
    """Everything that an update changes. Each network is one flat vector."""

    online: Tensor
    target: Tensor
    optimiser: AdamState

    @classmethod
    def initial(cls, weights: Array) -> Self:
        return cls(weights, weights, AdamState.initial(weights))


class DQNHyperparameters(NamedTuple):
    """Numbers that can change without compiling again."""

    reward_scale: Tensor  # the return that an output of 1 stands for
    learning_rate: Tensor
    weight_decay: Tensor
    tau: Tensor
    demonstrated: Tensor = 0  # the first so many rows of a batch are imitated


@dataclass(frozen=True)
class DQNUpdate:
    """The learning step as pure JAX functions. It is hashable, so equal settings share a compiled program."""

    network: Network
    double: bool
    noise_weighting: bool  # the network then has an auxiliary output for each action
    imitates: bool = False

    @classmethod
    def of(cls, simulator: Simulator, settings: DQNSettings) -> Self:
        actions = simulator.actions.count
        network = network_for(
            simulator, settings, actions, actions * settings.noise_weighting, settings.dueling
        )
        return cls(network, settings.double, settings.noise_weighting)

    def step(
        self, parameters: DQNParameters, batch: ReplayBatch, scaling: Tensor, hyper: DQNHyperparameters
    ) -> tuple[DQNParameters, Tensor]:
        """One AdamW step, then a soft update of the target network. Also gives the mean squared TD error."""
        import jax
        import optax
        from jax import numpy as jnp

        network, reward = self.network, batch.reward / hyper.reward_scale
        online = network.unflatten(parameters.online)
        state, next_state = (
            standardise(x, scaling, jnp) for x in (batch.observation, batch.next_observation)
        )
        target_q = network(network.unflatten(parameters.target), next_state, jnp)
        if self.double:
            online_q = network(online, next_state, jnp)
            target = double_dqn_target(reward, batch.discount, target_q, online_q, batch.next_mask, jnp)
        else:
            target = dqn_target(reward, batch.discount, target_q, batch.next_mask, jnp)

        def loss(online: Arrays) -> tuple[Tensor, Tensor]:
            q, log_noise = network.heads(online, state, jnp)
            total = squared_error = dqn_loss(q, batch.action, target, jnp)
            if self.noise_weighting:
                error = of_action(q, batch.action, jnp) - target
                total = noise_weighted_loss(error, of_action(log_noise, batch.action, jnp))
            if self.imitates:
                demonstrated = jnp.arange(len(q)) < hyper.demonstrated
                total += jnp.mean(demonstrated * large_margin_loss(q, batch.action, MARGIN, jnp))
            return total, squared_error

        gradient, squared_error = jax.grad(loss, has_aux=True)(online)
        weights, optimiser = adamw_step(
            parameters.online,
            network.flatten(gradient, jnp),
            parameters.optimiser,
            hyper.learning_rate,
            hyper.weight_decay,
        )
        target_weights = optax.incremental_update(weights, parameters.target, hyper.tau)
        return DQNParameters(weights, target_weights, optimiser), squared_error * hyper.reward_scale**2

    @cached_on_disk
    def steps(
        self, parameters: DQNParameters, batches: ReplayBatch, scaling: Tensor, hyper: Tensor
    ) -> tuple[DQNParameters, Tensor]:
        """A step for each batch in turn. `hyper` is one array, which is quicker to pass than several."""
        from jax import lax

        return lax.scan(
            lambda now, batch: self.step(now, batch, scaling, DQNHyperparameters(*hyper)), parameters, batches
        )


def calibrated(
    policy: QNetworkPolicy, scaling: Array | None, offset: float, replay: Arrays
) -> QNetworkPolicy:
    """The policy with values that fit some columns of replay. It takes the same actions.

    Adam's steps keep their size, so the Q-values never stop jittering. The maximum in the target turns that
    into a bias, which adds up over the horizon (Thrun and Schwartz, 1993). The mean TD error shows it,
    and it is taken out as far as that is more than noise. The rewards' `offset` is put back.
    """
    if not (count := len(replay["discount"])):
        return policy
    rows = np.random.default_rng(0).choice(count, min(count, CORRECTION_ROWS), replace=False)
    network, weights, discount = policy.network, policy.weights, replay["discount"][rows].astype(float)
    hidden, next_hidden = (
        network.last_hidden(weights, standardise(replay[name][rows], scaling))
        for name in ("observation", "next_observation")
    )
    q, next_q = (network.from_hidden(weights, x)[0] for x in (hidden, next_hidden))
    mask = replay["next_mask"][rows] if replay.get("next_mask", np.empty(0)).size else True
    taken = of_action(q, replay["action"][rows].ravel().astype(int))
    errors, ending = (
        dqn_target(replay["reward"][rows] / policy.unit, discount, next_q, mask) - taken,
        1 - discount,
    )
    if len(errors) >= FEWEST_CALIBRATING and ending.any() and (mean := errors.mean()):
        shrinkage = max(1 - CLEAR_ERROR**2 * errors.var() / len(errors) / mean**2, 0)
        weights = network.shifted(weights, shrinkage * mean / ending.mean())
    baseline = offset_correction(offset, hidden, next_hidden, discount) if offset else []
    return dataclasses.replace(policy, weights=weights, baseline=baseline)


class DQN(OffPolicyLearner[DQNParameters]):
    settings: DQNSettings

    def __init__(
        self, simulator: Simulator, settings: DQNSettings, seed: int, steps: int | None = None
    ) -> None:
        self.update = DQNUpdate.of(simulator, settings)
        super().__init__(simulator, settings, seed, self.update.network)
        self.max_steps = settings.budget

    def initial_parameters(self, weights: Array | None = None) -> DQNParameters:
        gain = self.settings.output_gain
        return DQNParameters.initial(self.network.initial(self.rng, gain) if weights is None else weights)

    def weights_of(self, parameters: DQNParameters) -> tuple[Tensor, Tensor]:
        return parameters.online, parameters.target

    def act(self, features: Array, mask: Flags | None) -> tuple[Array, list[Action]]:
        if not self.explored:  # ε is held through a collection
            self._epsilon = self.epsilon
        best = greedy(self.network(self.acting, standardise(features, self.scaling)), mask)
        chosen = epsilon_greedy(best, self.network.outputs, mask, self._epsilon, self.rng)
        self.explored.append(chosen != best)
        actions = self.simulator.actions.values
        return chosen, [actions[index] for index in chosen.tolist()]

    def run_updates(self, batches: ReplayBatch, demonstrated: int) -> tuple[DQNParameters, Tensor]:
        settings = self.settings
        update = dataclasses.replace(self.update, imitates=True) if self.demonstrations else self.update
        hyper = DQNHyperparameters(
            self.reward_scale, self.learning_rate, settings.weight_decay, settings.tau, demonstrated
        )
        return update.steps(self.parameters, batches, self.scaling, np.array(hyper, np.float32))

    def copy_weights(self, policy: NetworkPolicy) -> None:
        assert isinstance(policy, QNetworkPolicy)
        self.set_parameters(self.initial_parameters(self.network.flatten(policy.weights)))
        self.output_moments.state = moments_of_scale(policy.unit, ADOPTED_COUNT)
        self.scaling = self.scaler.scaling()

    def imitate(self, demonstrations: Trajectories) -> None:
        """A log holds no masks, so a target takes the next demonstrated action, which surely was allowed."""
        action = demonstrations.action[..., 0].astype(int)
        following = np.where(demonstrations.done, action, np.roll(action, -1, axis=0))
        next_mask = following[..., None] == np.arange(self.network.outputs)
        super().imitate(demonstrations._replace(action=action, next_mask=next_mask))

    @property
    def epsilon(self) -> float:
        return float(self.settings.epsilon_at(self.steps, self.collector.rollout.episodes))

    def policy(self) -> Policy:
        simulator, weights = self.simulator, self.network.unflatten(self.average)
        policy = QNetworkPolicy(
            simulator.encoding,
            simulator.actions,
            self.network,
            weights,
            scaling=self.scaler.for_policy(self.scaling),
            memory=self.memory,
            unit=self.reward_scale,
        )
        policy = calibrated(policy, self.scaling, self.offset.value, self.replay.state())
        if simulator.mdp is None:
            return policy
        return tabulate(simulator.mdp, lambda states, _: policy.scores(policy.observations.encode(states)))

    def predicted_value(self, policy: Policy, observation: Observation, mask: Flags | None) -> float:
        return greedy_value(self.simulator, policy, observation, mask)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"epsilon": self.epsilon}
