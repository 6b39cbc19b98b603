"""A tabular method as the trainer sees it, with its test of convergence and its exact metrics."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.agents.tabular.agent import make_agent
from qrover.agents.tabular.exploration import EPSILON_GREEDY, epsilon_at
from qrover.agents.tabular.sampling import SampledExperience, known_model, row_probabilities
from qrover.agents.tabular.settings import TableSettings
from qrover.agents.tabular.stepping import SteppedExperience, labels_of, state_labels
from qrover.agents.tabular.table import QEstimates
from qrover.core.arrays import Arrays, Flags, Floats, Indices, nest, unnest
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import NotConverged, QroverError
from qrover.envs.evaluation import Episodes
from qrover.envs.simulator import Simulator
from qrover.mdp.dynamics import Dynamics
from qrover.mdp.model import MDP
from qrover.planning.plan import Plan, largest_finite
from qrover.planning.solvers import plan, policy_values
from qrover.policies.base import Policy
from qrover.policies.spaces import Discrete, Observation
from qrover.policies.table import CompoundActionPolicy, TablePolicy
from qrover.training.history import FEWEST_STEPS_PER_ROW
from qrover.training.learner import Learner, greedy_value

UNCACHED_ROWS = 100_000  # beyond these, a step waits on memory and takes ten times as long
# These settings ask for the textbook's rule, so they turn off the centring of rewards.
_TEXTBOOK_SETTINGS = {"learning_rate", "learning_rate_power", "initial_value"}

CHECK_GROWTH = 1.5  # of the steps, from one check of convergence to the next
MOST_LOSS, MOST_NEW_ROWS = 0.004, 0.001
PASSES_TO_CONVERGE = 2

ALWAYS_SOLVED = 3_000_000  # the size of a model that is quick to solve, however short the run
STEPS_PER_SIZE = 100  # for a larger one, the steps that must pass for each unit of its size

ROUNDING = 1e-9  # of the largest Q-value: a smaller error is none

MOST_SNAPSHOT_ROWS = 2_500
FEWEST_STEPS_PER_SNAPSHOT, SNAPSHOT_GROWTH = 10, 1.15


class TableSchedule(NamedTuple):
    """In steps. A sampled step is hundreds of times cheaper than a simulator's."""

    least_chunk: int  # of one call of `advance`
    most_chunk: int
    first_check: int  # of convergence
    first_evaluation: int
    budget: int
    most_drift: float  # the relative change of the Q-values between two checks that counts as converged


SAMPLED = TableSchedule(
    least_chunk=FEWEST_STEPS_PER_ROW,
    most_chunk=2_000_000,
    first_check=800_000,
    first_evaluation=2_000,
    budget=100_000_000,
    most_drift=0.015,
)
STEPPED = TableSchedule(
    least_chunk=20,
    most_chunk=5_000,
    first_check=40_000,
    first_evaluation=20_000,
    budget=10_000_000,
    most_drift=0.035,
)


class TabularLearner(Learner):
    """`steps` is the length of the run, if the user fixed it."""

    keeps_latest_policy = True

    def __init__(self, simulator: Simulator, settings: TableSettings, seed: int, steps: int | None) -> None:
        discount = settings.discount_for(model=simulator.mdp is not None)
        super().__init__(simulator, discount, seed)
        self.settings, self._fixed_steps = settings, steps or 0
        self._states = state_labels(simulator)
        self._actions = simulator.mdp.actions if simulator.mdp else labels_of(simulator.actions, "action")
        own_rewards = simulator.wrapper is None  # or else they are learned, so the model's own are of no use
        mdp = known_model(simulator) if own_rewards else None
        centre = own_rewards and _TEXTBOOK_SETTINGS.isdisjoint(settings.changed())
        self.experience: SampledExperience | SteppedExperience
        if mdp:
            self.experience = SampledExperience(simulator, mdp, discount, seed, centre)
        else:
            self.experience = SteppedExperience(simulator, self._states, discount, seed, centre)
        self.exact = ExactMetrics(self.experience) if isinstance(self.experience, SampledExperience) else None
        self.sampled, self.schedule = mdp is not None, SAMPLED if mdp else STEPPED
        self._rows = len(self.experience.action)
        self.max_steps = max(self.schedule.budget, self.schedule.budget // 2_000_000 * self._rows)
        self.snapshots = QSnapshots(simulator.mdp)
        self._start_agent()

    def _start_agent(self) -> None:
        """A run starts anew whenever the reward offset changes."""
        state_start, schedule, self._agent_start = self.experience.state_start, self.schedule, self.steps
        self.agent = make_agent(
            state_start, self.settings, self.discount, self.seed, self._fixed_steps, self.simulator.cost
        )
        if (masks := self.experience.known_masks()) is not None:
            self.agent.set_mask(0, masks)
        self.convergence = ConvergenceCheck(
            state_start, self.steps + schedule.first_check, schedule.most_drift
        )
        self._cached: QEstimates | None = None

    @property
    def converged(self) -> bool:
        return self.convergence.passes >= PASSES_TO_CONVERGE

    @property
    def evaluation_interval(self) -> float:
        """Evaluations only draw the curve, so they are kept to a small share of the time."""
        growth = self.steps // 3 if self.sampled else 2 * self.steps
        for_size = 8 * self._rows if self._rows > 10_000 else 0
        return max(self.schedule.first_evaluation, growth, self._fixed_steps // 32, for_size)

    def advance(self, until: int) -> None:
        agent, experience = self.agent, self.experience
        if self.steps >= self.snapshots.due:
            self.snapshots.add(self.policy(), self.steps, experience.episodes)
        check = math.inf if self._fixed_steps else max(self.convergence.due, self.steps + 1)
        replan = self._agent_start + agent.replan_due
        until = int(min(until, self.steps + self._chunk(), self.snapshots.due, replan, check))
        try:
            experience.train(agent, until - self.steps)
        finally:
            with uninterrupted():
                self.steps, self._cached = self._agent_start + agent.steps, None
                agent.replan()
                if isinstance(experience, SteppedExperience) and experience.update_offset():
                    self._start_agent()
        if self.steps >= check and agent is self.agent:
            horizon = min(1 / max(1 - self.discount, 1e-12), self.steps / max(experience.episodes, 1))
            self.convergence.check(self._estimates(), agent.visits, self.steps, horizon)

    def _chunk(self) -> int:
        """The steps of one advance. They grow with the run, up to what takes about 0.1 s."""
        chunk = max(self.schedule.least_chunk, self.steps // 20, self._rows // 4)
        chunk = max(chunk, self._fixed_steps // 500) if self.sampled else chunk
        step_cost = 1 + self.agent.table.parameters.planning_steps + 9 * (self._rows > UNCACHED_ROWS)
        return min(chunk, self.schedule.most_chunk, SAMPLED.most_chunk // step_cost)

    def _estimates(self) -> QEstimates:
        if self._cached is None:
            estimates = self.agent.estimates()
            if not (estimates.q < np.inf).all():
                raise QroverError(
                    "The values are too large for 64-bit numbers. Give rewards in a larger unit."
                )
            self._cached = estimates
        return self._cached

    def policy(self) -> TablePolicy:
        experience, (q, chosen) = self.experience, self._estimates()
        if offset := experience.offset.value:
            q = q + (offset * experience.steps_left()).repeat(np.diff(experience.state_start))
        layout = self._states, self._actions, experience.state_start, experience.action
        if mdp := self.simulator.mdp:
            value = np.where(chosen >= 0, q[chosen], mdp.dynamics.terminal_value)
            return TablePolicy(*layout, q, chosen, value=value, cost=mdp.cost)
        if isinstance(space := self.simulator.actions, Discrete) and not space.shape:
            return TablePolicy(*layout, q, chosen)
        policy = CompoundActionPolicy(*layout, q, chosen)
        policy.space = space
        return policy

    def play(self, policy: Policy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        assert isinstance(policy, TablePolicy)
        return self.experience.play(policy, seed, count, first)

    def predicted_value(self, policy: Policy, observation: Observation, mask: Flags | None) -> float:
        return greedy_value(self.simulator, policy, observation, mask)

    def metrics(self) -> dict[str, float]:
        metrics, parameters = self.experience.metrics(), self.agent.table.parameters
        if parameters.exploration == EPSILON_GREEDY:
            metrics["epsilon"] = epsilon_at(parameters, self.agent.steps)
        if self.exact and self.exact.is_affordable(self.steps):
            metrics |= self.exact.regret(self.agent.visits)
        return metrics

    def exact_metrics(self, policy: Policy) -> dict[str, float]:
        assert isinstance(policy, TablePolicy)
        if self.exact and self.exact.is_affordable(self.steps):
            return self.exact.of_policy(policy, self.agent.visits)
        return {}

    def artifacts(self) -> Arrays:
        policy = self.policy()
        frames = self.snapshots.ending_with(policy, self.steps, self.experience.episodes)
        if frames and self.exact:  # much is often learned before the first evaluation
            layout = policy.states, policy.actions, policy.state_start, policy.action, policy.q
            distinct, frame = np.unique(frames["rows"], axis=0, return_inverse=True)
            values = [self.exact.value_of(TablePolicy(*layout, rows)) for rows in distinct]
            frames["start_value"] = np.array(values)[frame]
        return nest("film", frames)

    def state(self) -> Arrays:
        return (
            nest("agent", self.agent.state())
            | nest("experience", self.experience.state())
            | nest("convergence", self.convergence.state())
            | nest("film", self.snapshots.state())
            | {"agent_start": np.array(self._agent_start)}
        )

    def restore(self, state: Arrays) -> None:
        self.agent.restore(unnest("agent", state))
        self.experience.restore(unnest("experience", state))
        self.convergence.restore(unnest("convergence", state))
        self.snapshots.restore(unnest("film", state))
        self._agent_start, self._cached = state["agent_start"].item(), None


class ConvergenceCheck:
    """Tells, from the agent's own estimates, when more steps would change nothing that matters.

    A check passes if, since the last one, hardly any new row was tried, the Q-values hardly moved, and the
    earlier policy now seems hardly worse. All three are relative, so the unit of reward does not matter.
    """

    def __init__(self, state_start: Indices, first_check: int, most_drift: float) -> None:
        self.state_start, self.due, self.most_drift = state_start, first_check, most_drift
        self.passes = self.tried = 0  # checks that have passed in succession, and rows that have been tried
        self.earlier: QEstimates | None = None

    def check(self, now: QEstimates, visits: Floats, steps: int, horizon: float) -> None:
        """`horizon` is the number of steps over which a mistake is repeated."""
        tried, passed = int(np.count_nonzero(visits)), False
        if self.earlier and tried - self.tried <= MOST_NEW_ROWS * tried:
            drift, loss = self._drift_and_loss(self.earlier, now, visits)
            passed = drift <= self.most_drift and horizon * loss <= MOST_LOSS
        self.passes = self.passes + 1 if passed else 0
        self.earlier, self.tried, self.due = now, tried, int(steps * CHECK_GROWTH)

    def _drift_and_loss(self, earlier: QEstimates, now: QEstimates, visits: Floats) -> tuple[float, float]:
        """The drift is NaN while no reward has been seen, and so no check passes."""
        rows = np.flatnonzero((visits > 0) & np.isfinite(earlier.q))
        state, weight = self.state_start.searchsorted(rows, "right") - 1, visits[rows]
        value = now.q[now.chosen[state]]
        lost = (weight * (value - now.q[earlier.chosen[state]])).sum()
        moved = (weight * np.abs(now.q[rows] - earlier.q[rows])).sum()
        with np.errstate(all="ignore"):
            drift = moved / (weight * np.abs(now.q[rows])).sum()
            return float(drift), float(lost and lost / (weight * np.abs(value)).sum())  # the best may be 0

    def state(self) -> Arrays:
        counts = {"due": np.array(self.due), "passes": np.array(self.passes), "tried": np.array(self.tried)}
        return counts | (self.earlier._asdict() if self.earlier else {})

    def restore(self, state: Arrays) -> None:
        self.due, self.passes, self.tried = (state[name].item() for name in ("due", "passes", "tried"))
        self.earlier = QEstimates(state["q"], state["chosen"]) if "q" in state else None


def always_solved(model: Dynamics) -> bool:
    """Whether a table's history has exact metrics on this model, however short the run."""
    return model.size <= ALWAYS_SOLVED


class ExactMetrics:
    """What a known model says of the learning, for the history. The agent never sees it."""

    def __init__(self, experience: SampledExperience) -> None:
        self.dynamics, self.discount = experience.mdp.dynamics, experience.discount
        self.starts, self.start_cumulative = experience.model.starts, experience.model.start_cumulative

    def is_affordable(self, steps: int) -> bool:
        return always_solved(self.dynamics) or steps >= STEPS_PER_SIZE * self.dynamics.size

    @functools.cached_property
    def _optimum(self) -> Plan | None:
        """None where values have no bound, at discount 1."""
        try:
            return plan(self.dynamics, self.discount)
        except NotConverged:
            return None

    @functools.cached_property
    def _action_gaps(self) -> Floats | None:
        if (best := self._optimum) is None:
            return None
        gaps = best.values[self.dynamics.row_states()] - best.q
        return np.where(gaps > 2 * best.error_bound, gaps, 0.0)

    def regret(self, visits: Floats) -> dict[str, float]:
        """The sum over all steps of V*(s) − Q*(s, a): what the actions taken gave away."""
        return {} if self._action_gaps is None else {"regret": float((visits * self._action_gaps).sum())}

    def of_policy(self, policy: TablePolicy, visits: Floats) -> dict[str, float]:
        """The policy's value from the start, the optimum, and the largest error among the tried Q-values."""
        if (best := self._optimum) is None:
            return {}
        errors = np.abs(policy.q - best.q)[visits > 0]
        errors = np.where(errors > max(2 * best.error_bound, ROUNDING * largest_finite(best.q)), errors, 0.0)
        metrics = {"optimal_value": self._from_start(best.values), "q_error": float(errors.max(initial=0))}
        return metrics | ({} if math.isnan(value := self.value_of(policy)) else {"value": value})

    def value_of(self, policy: TablePolicy) -> float:
        """From the start. It is NaN where it cannot be found."""
        if best := self._optimum:
            with contextlib.suppress(NotConverged):
                chances = row_probabilities(policy)
                return self._from_start(
                    policy_values(self.dynamics, chances, self.discount, best.values.copy())
                )
        return math.nan

    def _from_start(self, values: Floats) -> float:
        with np.errstate(invalid="ignore"):
            return float((np.diff(self.start_cumulative) * values[self.starts]).sum())


class QSnapshots:
    """The Q-values at ever longer intervals, where a report can animate them.

    The arrays are named as a solver's snapshots are, with `steps` and `episodes` too.
    """

    def __init__(self, mdp: MDP | None) -> None:
        animated = mdp and mdp.drawing.animated and len(mdp.dynamics.action) <= MOST_SNAPSHOT_ROWS
        self._enabled, self._frames = bool(animated), list[Arrays]()

    @property
    def due(self) -> float:
        if not self._frames:
            return 0 if self._enabled else math.inf
        steps = int(self._frames[-1]["steps"])
        return max(steps + FEWEST_STEPS_PER_SNAPSHOT, int(steps * SNAPSHOT_GROWTH))

    def add(self, policy: TablePolicy, steps: int, episodes: int) -> None:
        self._frames.append(_frame(policy, steps, episodes))

    def ending_with(self, policy: TablePolicy, steps: int, episodes: int) -> Arrays:
        """All snapshots, and one of the final policy, which a resumed run will not keep."""
        is_later = self._frames and steps > self._frames[-1]["steps"]
        return _stacked([*self._frames, _frame(policy, steps, episodes)] if is_later else self._frames)

    def state(self) -> Arrays:
        return _stacked(self._frames)

    def restore(self, state: Arrays) -> None:
        self._frames = [dict(zip(state, frame, strict=True)) for frame in zip(*state.values(), strict=True)]


def _frame(policy: TablePolicy, steps: int, episodes: int) -> Arrays:
    assert policy.value is not None
    counts = {"sweep": np.array(steps), "steps": np.array(steps), "episodes": np.array(episodes)}
    return counts | {"values": policy.value, "q": policy.q, "rows": policy.chosen}


def _stacked(frames: list[Arrays]) -> Arrays:
    return {name: np.stack([frame[name] for frame in frames]) for name in (frames[0] if frames else ())}
