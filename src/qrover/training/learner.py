"""What the trainer asks of a learning algorithm."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats
from qrover.core.objective import signed
from qrover.core.seeds import derive_seed
from qrover.envs.evaluation import Episodes, play_episodes
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.spaces import Action, Observation

# The reward of encoded steps: from their states, actions and next states, and whether they terminated.
RowReward = Callable[[Array, Array, Array, Flags], Floats]
StepReward = Callable[[Observation, Action, Observation, bool], float]  # of one step, as a simulator has it


class Learner(ABC):
    """An algorithm that learns from a simulator. A subclass writes the five abstract methods.

    A learner always maximises: where the problem has costs, it sees them negated, and so are its metrics.
    """

    max_steps = 500_000  # the budget, unless the user gives one
    # Its latest policy is the one to keep, and it runs until it has `converged`, past any reward threshold.
    keeps_latest_policy = False
    sampled: bool | None = None  # for a table: whether its experience is drawn from a known model
    needs_masks: bool | None = None  # whether its policy must be given masks, if its episodes do not show it
    warm_started = False  # it began from a policy or from demonstrations, and so may be good before any step
    checkpoint_due = False  # what comes next is of no use unless its present state is saved first
    # Where its policies are stepped to be evaluated, in place of `play`.
    eval_simulator: Simulator | None = None

    def __init__(self, simulator: Simulator, discount: float, seed: int) -> None:
        self.simulator, self.discount, self.seed = simulator, discount, seed
        self.steps = 0

    @abstractmethod
    def advance(self, until: int) -> None:
        """Learn for about 0.1 s or less, and add the steps taken to `steps`, which must not pass `until`.

        If this raises (Ctrl-C, or the simulator), `state` must still be one that training can go on from.
        """

    @abstractmethod
    def policy(self) -> Policy:
        """The policy as it is now. Later learning does not change it."""

    @abstractmethod
    def metrics(self) -> dict[str, float]:
        """A row of the history, over the steps since the last call."""

    @abstractmethod
    def state(self) -> Arrays:
        """All that training needs to go on, but for `steps` and the episodes under way, as named arrays."""

    @abstractmethod
    def restore(self, state: Arrays) -> None:
        """Go on from what `state` gave."""

    @property
    def converged(self) -> bool:
        """Whether more steps would change nothing that matters."""
        return False

    @property
    def evaluation_interval(self) -> float:
        """The fewest steps between two evaluations of the policy."""
        return 2_000

    def evaluate(
        self, policy: Policy, purpose: str, steps: int, count: int, first: int, skip: int = 0
    ) -> Iterator[Episodes]:
        """Episodes that no other `purpose`, or number of training `steps`, shares, from number `skip` on."""
        seed = derive_seed(self.seed, purpose, steps) + skip
        if self.eval_simulator:
            return play_episodes(self.eval_simulator, policy, seed, count, self.discount, first)
        return self.play(policy, seed, count, first)

    def play(self, policy: Policy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        """As `play_episodes`. A learner whose simulator is compiled can do it faster."""
        return play_episodes(self.simulator, policy, seed, count, self.discount, first)

    def predicted_value(self, policy: Policy, observation: Observation, mask: Flags | None) -> float:
        """The discounted return that the learner expects from an observation, or NaN if it has no idea."""
        return math.nan

    def exact_metrics(self, policy: Policy) -> dict[str, float]:
        """Exact figures for the history, where the model is known."""
        return {}

    def relabel(self, reward: RowReward) -> StepReward | None:
        """From now on learn from this reward, for the steps so far too. Only a learner with replay can.

        Gives what each new step should pay, unless the learner works that out itself.
        """
        raise NotImplementedError

    def artifacts(self) -> Arrays:
        """What else a report could show."""
        return {}


def greedy_value(simulator: Simulator, policy: Policy, observation: Observation, mask: Flags | None) -> float:
    """The highest Q-value of an allowed action, as a reward. It serves `predicted_value`."""
    state = simulator.mdp.states[observation] if simulator.mdp else observation
    values = signed(policy.q_values(state), simulator.cost)
    return float(np.max(values if mask is None else values[mask]))
