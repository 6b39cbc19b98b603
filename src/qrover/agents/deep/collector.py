"""Experience from a simulator, as arrays of features."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qrover.agents.reward_offset import RewardOffset
from qrover.core.arrays import Array, Flags, Floats
from qrover.core.errors import InputError
from qrover.core.seeds import derive_seed
from qrover.envs.simulator import Simulator
from qrover.envs.vector_env import Step
from qrover.policies.memory import Memory
from qrover.policies.spaces import Action, Observation

# From features and masks to the learner's record of each env's action, and the action to send.
BehaviourPolicy = Callable[[Array, Flags | None], tuple[Array, list[Action]]]


class Trajectories(NamedTuple):
    """Transitions, indexed by time and then by env."""

    observation: Array
    action: Array
    reward: Floats
    next_observation: Array
    terminated: Flags
    done: Flags  # the next transition does not continue this one
    valid: Flags  # false where the env made no transition
    next_mask: Flags | None


def concatenated(parts: list[Trajectories]) -> Trajectories:
    columns = zip(*parts, strict=True)
    return Trajectories._make(
        None if any(x is None for x in column) else np.concatenate(column) for column in columns
    )


class Collector:
    """Runs a training rollout, and encodes what it shows.

    `prepare` changes each batch of features, which a `memory` makes of the steps so far. `offset` is told
    how long the episodes last. With `whole_episodes`, an env that ends its episode waits until all have.
    """

    def __init__(
        self,
        simulator: Simulator,
        envs: int,
        seed: int,
        prepare: Callable[[Array], Array] = np.asarray,
        offset: RewardOffset | None = None,
        whole_episodes: bool = False,
        memory: Memory | None = None,
    ) -> None:
        self.simulator, self.seed, self.prepare, self.memory = simulator, seed, prepare, memory
        self.offset = offset or RewardOffset(1.0, enabled=False)
        self.rollout = simulator.training_rollout(envs, self.offset.reached, autoreset=not whole_episodes)
        self.envs = self.rollout.envs

    def collect(self, policy: BehaviourPolicy, steps: int, earlier_steps: int) -> Trajectories:
        """About `steps` transitions, and never more. `earlier_steps` seed any new start."""
        envs, rollout = self.envs, self.rollout
        if rollout.needs_reset:
            rollout.reset(derive_seed(self.seed, "training", earlier_steps))
            self._carried = self.memory.initial(envs.num_envs) if self.memory else np.empty(0)
            self._features = self._encode(envs.observations)
        before: list[tuple[Array, Array]] = []

        def act(moving: list[int]) -> Sequence[Action]:
            recorded, actions = policy(self._features, envs.stack(envs.masks))
            before.append((self._features, recorded))
            if self.memory:
                self._carried[moving] = self.memory.carry(self._state, envs.actions.encode(actions))[moving]
            return actions if len(moving) == len(actions) else [actions[env] for env in moving]

        outcomes: list[float] = []
        after = [self._arrive(results, outcomes) for results in rollout.run(act, steps)]
        self.offset.reached(max(rollout.lengths[env] for env in rollout.running) if rollout.running else 0)
        (observation, action), (reached, next_masks) = (
            zip(*before, strict=True),
            zip(*after, strict=True),
        )
        reward, *flags = np.array(outcomes, float).reshape(len(after), envs.num_envs, 4).transpose(2, 0, 1)
        terminated, done, valid = np.greater(flags, 0)
        if not envs.can_idle:  # they may have passed `steps`
            valid &= valid.cumsum().reshape(valid.shape) <= steps
        return Trajectories(
            observation=np.array(observation),
            action=np.array(action),
            reward=reward,
            next_observation=np.array(reached),
            terminated=terminated,
            done=done | ~valid,
            valid=valid,
            next_mask=envs.stack(next_masks),
        )

    def _arrive(self, results: list[Step | None], outcomes: list[float]) -> tuple[Array, Flags | None]:
        """Note each env's reward and flags, and give the features and masks that the envs reached."""
        envs = self.envs
        reached, masks, any_done = envs.observations.copy(), envs.masks.copy(), False
        for env, step in enumerate(results):
            if step is None:
                outcomes += (0.0, False, True, False)
                continue
            outcomes += (step.reward, step.terminated, step.done, True)
            if step.done:
                reached[env], masks[env], any_done = step.observation, step.mask, True
        features = self._encode(reached)
        if self.memory:  # an episode also starts anew where its env spent the step restarting, or crashed
            starting = np.equal(self.rollout.lengths, 0)
            self._carried[starting], any_done = 0, bool(starting.any())
        self._features = self._encode(envs.observations) if any_done else features
        return features, envs.stack(masks)

    def _encode(self, observations: list[Observation]) -> Array:
        try:
            features = self.simulator.encoding.encode(observations)
        except InputError as error:
            raise InputError(f"{self.simulator.name} gave a bad observation. {error}") from None
        if self.memory:
            self._state = self.memory.observe(self._carried, features)
            features = self.memory.read(self._state)
        return self.prepare(features)
