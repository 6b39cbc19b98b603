"""An agent of the user's own, as a learner that the trainer can drive."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from qrover.core.arrays import Arrays, Flags, nest, unnest
from qrover.core.errors import InputError
from qrover.core.objective import SIMULATOR_DISCOUNT, discount_setting
from qrover.core.seeds import derive_seed
from qrover.core.settings import Settings
from qrover.envs.evaluation import policy_for
from qrover.envs.rollout import Transition
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.spaces import Action, Observation
from qrover.training.learner import Learner

STEPS_PER_ADVANCE = 100


class TrainableAgent(Protocol):
    """What `train(env, agent=...)` needs. The agent sees one episode at a time, in order.

    To be resumed from a folder, it also has `state()`, which gives named NumPy arrays, and `restore(state)`.
    """

    def act(self, observation: Observation, mask: Flags | None) -> Action:
        """The action to take in training, exploration included. `mask` flags the allowed ones, if any."""

    def learn(self, transition: Transition) -> Mapping[str, float] | None:
        """Learn from one step. Any numbers that it gives are averaged into the run's history."""

    def policy(self) -> Policy | Mapping[Observation, Action] | Callable[[Observation], Action]:
        """The policy to evaluate, in any form that `evaluate` takes. Later learning must not change it."""


@dataclass(frozen=True, kw_only=True)
class CustomSettings(Settings):
    discount: float = discount_setting(SIMULATOR_DISCOUNT)  # for the history only: the agent has its own


class CustomLearner(Learner):
    def __init__(
        self, simulator: Simulator, agent: TrainableAgent, settings: CustomSettings, seed: int
    ) -> None:
        super().__init__(simulator, settings.discount, seed)
        if simulator.mdp:
            raise InputError("An agent of your own needs a simulator. For a model, give mdp.to_env().")
        for name in ("act", "learn", "policy"):
            if isinstance(agent, type) or not callable(getattr(agent, name, None)):
                raise InputError(
                    "agent must be an object with the methods act(observation, mask), learn(transition) and "
                    f"policy(), and {agent!r:.60} is not."
                )
        self.agent, self.rollout = agent, simulator.training_rollout(1)
        if self.rollout.envs.num_envs > 1:
            raise InputError("An agent of your own sees one episode at a time. Give one env, not a vector.")
        self._reported: dict[str, list[float]] = defaultdict(list)

    def advance(self, until: int) -> None:
        if self.rollout.needs_reset:
            self.rollout.reset(derive_seed(self.seed, "training", self.steps))
        for _, transition in self.rollout.transitions(self._act, min(STEPS_PER_ADVANCE, until - self.steps)):
            self.steps += 1
            reported = self.agent.learn(transition)
            for name, value in reported.items() if isinstance(reported, Mapping) else ():
                self._reported[name].append(float(value))

    def _act(self, observations: list[Observation], masks: Flags | None) -> Sequence[Action]:
        if (action := self.agent.act(observations[0], None if masks is None else masks[0])) is None:
            raise InputError(f"{type(self.agent).__name__}.act returned None. It must return an action.")
        return [action]

    def policy(self) -> Policy:
        given = self.agent.policy()
        return policy_for(self.simulator, copy.copy(given) if isinstance(given, Mapping) else given)

    def metrics(self) -> dict[str, float]:
        reported, self._reported = self._reported, defaultdict(list)
        return {name: float(np.mean(values)) for name, values in reported.items()} | self.rollout.metrics()

    def state(self) -> Arrays:
        own = getattr(self.agent, "state", None)
        arrays = {name: np.asarray(x) for name, x in own().items()} if callable(own) else {}
        return nest("agent", arrays) | {"episodes": np.array(self.rollout.episodes)}

    def restore(self, state: Arrays) -> None:
        if not (
            callable(restore := getattr(self.agent, "restore", None)) and (own := unnest("agent", state))
        ):
            raise InputError("an agent of your own resumes only if it has state() and restore(state)")
        restore({name: array.copy() for name, array in own.items()})
        self.rollout.episodes = int(state["episodes"])
