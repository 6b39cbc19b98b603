"""What the linear learners share."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from qrover.agents.linear import features as choices
from qrover.core.arrays import Arrays, Flags, Floats, nest, unnest
from qrover.core.errors import InputError
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.basis import Active, Basis, Computed, offered_features
from qrover.policies.linear import LinearPolicy
from qrover.policies.packing import pack_policy, unpack_policy
from qrover.policies.table import TablePolicy, best_rows
from qrover.training.learner import Learner

STATES_A_BLOCK = 256


class LinearLearner(Learner):
    """The features are the user's function, or else those that the simulator offers, or else a default."""

    weights: Floats
    scores_are_values = True  # or else they only rank the actions

    def __init__(self, simulator: Simulator, seed: int, features: Callable[..., Any] | None) -> None:
        self.simulator, self.seed = simulator, seed
        self.survey = choices.Survey(simulator, seed)
        self.episodes = 0
        self._recent: list[float] = []  # returns, since the last row of the history
        self.basis: Basis
        if features is not None:
            self.basis = choices.computed(features, self.survey)
        elif offered_features(simulator.observations):
            self.basis = choices.offered(simulator)
        else:
            self.basis = self._default_basis()
        # A model's policy is a table, so only the latest can be shown beside its weights.
        self.converges = simulator.mdp is not None

    @abstractmethod
    def _default_basis(self) -> Basis: ...

    def _check_size(self, method: str, most: int) -> None:
        if self.basis.size > most:
            raise InputError(
                f"{method} takes at most {most:,} weights, and {self.simulator.name} needs "
                f"{self.basis.size:,}. Give it fewer features (features=), or use dqn or ppo."
            )

    def _active(self, states: list[Any], mask: Flags | None) -> Active:
        try:
            return self.basis.active(states, mask)
        except InputError as error:
            if isinstance(self.basis, Computed):
                raise
            raise InputError(f"{self.simulator.name} gave a bad observation. {error}") from None

    def _baseline(self) -> Floats | None:
        return None

    def policy(self) -> Policy:
        linear = LinearPolicy(self.basis, self.weights, self._baseline())
        if (mdp := self.simulator.mdp) is None:
            return linear
        start, action = mdp.dynamics.state_start, mdp.dynamics.action
        live, q = np.flatnonzero(np.diff(start)), []
        for block in np.array_split(live, len(live) // STATES_A_BLOCK + 1):
            allowed = np.zeros((len(block), len(mdp.actions)), bool)
            owner = np.repeat(np.arange(len(block)), start[block + 1] - start[block])
            allowed[owner, action[start[block[0]] : start[block[-1] + 1]]] = True
            q.append(linear.values(self._active(block.tolist(), allowed))[allowed])
        scores = np.hstack(q)
        chosen = best_rows(start, scores)
        scores = scores if self.scores_are_values else np.full_like(scores, np.nan)
        value = np.where(chosen >= 0, scores[chosen], mdp.dynamics.terminal_value)
        return TablePolicy(mdp.states, mdp.actions, start, action, scores, chosen, value=value, cost=mdp.cost)

    def figures(self) -> dict[str, float]:
        recent, self._recent = self._recent, []
        mean = self.sign * float(np.mean(recent)) if recent else math.nan
        return {"episodes": self.episodes, "return": mean}

    def exhibits(self) -> tuple[dict[str, Any], Arrays]:
        return {}, {"weights": self.sign * self.weights} if self.simulator.mdp else {}

    def state(self) -> Arrays:
        return nest("policy", pack_policy(LinearPolicy(self.basis, self.weights)))

    def restore(self, state: Arrays) -> None:
        saved = unpack_policy(unnest("policy", state))
        assert isinstance(saved, LinearPolicy)
        if (saved.basis.kind, saved.basis.size) != (self.basis.kind, self.basis.size):
            raise InputError("the features have changed since the run began")
        self.weights = saved.weights
        if not isinstance(saved.basis, Computed):  # the ranges of tiles were measured, and may not repeat
            self.basis = saved.basis
