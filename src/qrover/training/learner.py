"""What the training loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from qrover.core.arrays import Arrays, Flags
from qrover.envs.episodes import Episodes, play_episodes
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy


class Learner(ABC):
    """Made as `Learner(simulator, settings, seed, steps)`; `steps` is the user's exact count, or None."""

    simulator: Simulator
    discount: float
    steps = 0
    max_steps: int  # the budget, unless the user gives one
    trial_steps = 2_000  # the fewest steps between two trials of the policy
    settled = False  # more steps would change nothing that matters
    converges = False  # its latest policy is the one to keep, and it runs until settled, past any threshold

    @property
    def sign(self) -> float:
        return self.simulator.sign

    @abstractmethod
    def advance(self, until: int) -> None:
        """Learn for about 0.1 s or less, and not past step `until`.

        If this raises (Ctrl-C, or the simulator), `state` must still be one that training can go on from.
        """

    @abstractmethod
    def policy(self) -> Policy:
        """The policy as it is now. Later learning does not change it."""

    @abstractmethod
    def figures(self) -> dict[str, float]:
        """A row of the history, over the steps since the last call."""

    @abstractmethod
    def state(self) -> Arrays:
        """All that training needs to go on, but for `steps` and the episodes under way."""

    @abstractmethod
    def restore(self, state: Arrays) -> None: ...

    def play(self, policy: Policy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        """As `envs.episodes.play`, which a compiled simulator can do faster."""
        return play_episodes(self.simulator, policy, seed, count, self.discount, first)

    def truth(self, policy: Policy) -> dict[str, float]:
        """Exact figures for the history, where the model is known."""
        return {}

    def predicted(self, policy: Policy, observation: Any, mask: Flags | None) -> float:
        """The discounted return that the learner expects from an observation."""
        mdp = self.simulator.mdp
        values = self.sign * policy.q_values(mdp.states[observation] if mdp else observation)
        return float(np.max(values if mask is None else values[mask]))

    def exhibits(self) -> tuple[dict[str, Any], Arrays]:
        """What else a report could show, as a record's `details` and `arrays`."""
        return {}, {}
