"""What `solve` and exact evaluation return. Opening a saved solution loads no compiler."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from qrover.api.results.base import Result
from qrover.core.arrays import Arrays, Floats, unnest
from qrover.core.errors import InputError, counted
from qrover.core.labels import Label, Labels, short_repr
from qrover.core.objective import criterion_text, signed
from qrover.mdp.description import Drawing, ModelSource
from qrover.mdp.dynamics import Dynamics
from qrover.planning.settings import SolveSettings
from qrover.policies.grid import GridPolicy
from qrover.policies.table import TablePolicy, rows_of_choices
from qrover.storage.record import Invocation, Record

if TYPE_CHECKING:
    import polars as pl

MOST_ROWS_BY_STEP = 1_000_000  # in a run folder's table; a spreadsheet opens no more


@dataclass(frozen=True, repr=False, eq=False)
class Solution(Result):
    """The optimal policy and values of a model. With costs, every figure is a cost.

    The optimal values, and the values that `policy` earns, are both within `error_bound` of `values`.
    At discount 1, a state that the policy never reaches from the start may be worth an infinity or NaN.
    For the average criterion a value is the gain: the long-run average for each step. With a horizon,
    `policy` and `values` are those of the first step, and `step` counts from 0.

    Under `constraints` the bound is that of `mean`, and `values` are what the policy earns. It may be random.
    A shadow price is the change in `mean` for each unit by which its constraint's binding limit rises.
    """

    policy: TablePolicy
    error_bound: float
    settings: SolveSettings
    sweeps: int
    mean: float | None  # the value from the model's start, if it has one
    history: Arrays  # by sweep: error_bound, the largest change, changed_actions
    problem: str
    drawing: Drawing
    source: ModelSource | None
    arrays: Arrays = field(default_factory=dict)  # maximised, like the policy's own
    measures: dict[str, float | None] = field(default_factory=dict)  # from the start, like `mean`
    constraints: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    shadow_prices: dict[str, float] = field(default_factory=dict)
    timed: bool = False  # the model has durations or rates, so averages are for each unit of time
    find_time_shares: Callable[[], Floats] | None = None

    @property
    def states(self) -> Labels:
        return self.policy.states

    @functools.cached_property
    def values(self) -> Floats:
        """The value of each state, in the order of `states`. Editing it changes nothing else."""
        return self.policy.state_values().copy()

    @property
    def bias(self) -> Floats:
        """For the average criterion: how much more each state earns in all than the others on the way."""
        if "bias" not in self.arrays:
            raise InputError("only a solution with average=True has a bias.")
        return signed(self.arrays["bias"], self.policy.cost)

    @property
    def measure_values(self) -> Arrays:
        """Each measure from each state, in the order of `states`."""
        by_name = unnest("measures", self.arrays)
        return {name: by_name[name] for name in self.measures}

    @functools.cached_property
    def time_shares(self) -> Floats:
        """For the average criterion: the long-run share of time in each state, or stationary distribution."""
        if "time_shares" in self.arrays:
            return self.arrays["time_shares"]
        if self.find_time_shares is None:
            raise InputError("this solution has no shares of time. Solve the model with average=True.")
        return self.find_time_shares()

    def time_share(self, state: Label) -> float:
        """The long-run share of time in one state."""
        return float(self.time_shares[self.states.index(state, "state")])

    def value(self, state: Label, step: int = 0) -> float:
        """The value of one state."""
        values = self.arrays["stage_values"][step] if self._differs_at(step) else self.policy.value
        assert values is not None
        return signed(self.states.interpolate(values, state, "state"), self.policy.cost)

    def q(self, state: Label, action: Label, step: int = 0) -> float:
        """The value of taking an action once and the best ones after it, or a terminal state's own."""
        index = self.policy.actions.index(action, "action")
        if self.states.interpolate(self.policy.chosen < 0, state, "state") == 1:
            return self.value(state, step)
        if (allowed := list(self.policy.probabilities(state))).count(self.policy.actions[index]) == 0:
            choices = ", ".join(map(short_repr, allowed[:12]))
            raise InputError(
                f"state {short_repr(state)} does not allow action {short_repr(action)}. It allows {choices}."
            )
        return float(self.policy_at(step).q_values(state)[index])

    def optimal_actions(self, state: Label, step: int = 0) -> list[Label]:
        """Every action that the bound cannot tell from the best.

        At discount 1 that includes steps round a free loop, which are harmless unless they go on for ever.
        Under constraints it is the actions that the policy draws from.
        """
        policy = self.policy_at(step)
        if isinstance(policy, GridPolicy):
            policy, state = policy.table_at([state]), 0
        index = policy.states.index(state, "state")
        rows = slice(*policy.state_start[index : index + 2])
        if self.constraints and policy.probability is not None:
            return policy.actions.take(policy.action[rows][policy.probability[rows] > 0])
        q, best = policy.q[rows], policy.q[rows].max(initial=-math.inf)
        margin = 2 * self.error_bound + 1e-14 * abs(best) if math.isfinite(best) else 0.0
        return policy.actions.take(policy.action[rows][~(q < best - margin)])

    def policy_at(self, step: int) -> TablePolicy:
        """The policy to follow when so many steps have been taken. Only a horizon makes it change."""
        if not self._differs_at(step):
            return self.policy
        from qrover.planning.bellman import q_values
        from qrover.planning.constrained import RandomChoices

        first, values = self.policy, self.arrays["stage_values"]
        next_values = values[step + 1] if step + 1 < len(values) else self.arrays["final_values"]
        model = Dynamics(**unnest("model", self.arrays))
        q = q_values(model, self.settings.discount or 0.0, next_values)
        chosen = rows_of_choices(first, self.arrays["stage_choices"][step])
        chances = None
        if random := unnest("random", self.arrays):
            chances = RandomChoices(**random).chances(first.state_start, chosen, step)
        return type(first)(
            first.states,
            first.actions,
            first.state_start,
            first.action,
            q,
            None if random else chosen,
            probability=chances,
            value=values[step],
            cost=first.cost,
        )

    @property
    def changes_with_step(self) -> bool:
        choices = self.arrays.get("stage_choices")
        return choices is not None and bool(
            (choices != choices[0]).any() or len(self.arrays.get("random/row", ()))
        )

    def stationary_policy(self) -> TablePolicy:
        """The policy, unless it changes with the step."""
        if self.changes_with_step:
            raise InputError(
                "This solution's actions change with the step, so only its model can value it: give "
                f"horizon={self.settings.horizon}. To follow its first step throughout, give its .policy."
            )
        return self.policy

    def check_horizon(self, horizon: float) -> None:
        if horizon != self.settings.horizon:
            raise InputError(f"the solution is for a horizon of {self.settings.horizon:,}, not {horizon:,}.")

    def to_frame(self) -> "pl.DataFrame":
        """A row for each state: `state`, `action`, `value` and any measures.

        With a horizon there is one for each `step` too. Under constraints there is one for each action that
        the policy may draw, with its `probability`.
        """
        import polars as pl

        if "stage_values" not in self.arrays:
            bias = {"bias": self.bias} if self.settings.average else {}
            return _policy_frame(self.policy, bias, self.measure_values)
        policy, (steps, states) = self.policy, self.arrays["stage_values"].shape
        if len(self.arrays.get("random/row", ())):
            frames = [_policy_frame(self.policy_at(step)) for step in range(steps)]
            frame, step = pl.concat(frames), np.arange(steps).repeat(list(map(len, frames)))
        else:
            rows = rows_of_choices(policy, self.arrays["stage_choices"]).ravel()
            actions = np.append(policy.action, -1)[rows]
            values = signed(self.arrays["stage_values"].ravel(), policy.cost)
            frame, step = (
                policy.frame_of(np.tile(np.arange(states), steps), actions, values),
                np.arange(steps).repeat(states),
            )
            frame = (
                frame.with_columns(pl.lit(1.0).alias(_unused_name("probability", frame)))
                if self.constraints
                else frame
            )
        return frame.insert_column(0, pl.Series(_unused_name("step", frame), step, pl.Int32))

    def tables(self) -> dict[str, "pl.DataFrame"]:
        import polars as pl

        tables = {"policy": _policy_frame(self.policy, self.measure_values)}
        if (self.settings.horizon or math.inf) * len(self.states) <= MOST_ROWS_BY_STEP:
            tables["policy_by_step"] = self.to_frame()
        if self.find_time_shares or "time_shares" in self.arrays:
            states = self.states.to_columns("state", taken=["time_share"])
            tables["time_shares"] = pl.DataFrame(states | {"time_share": self.time_shares})
        return tables

    def to_record(self) -> Record:
        result = {
            "criterion": self.settings.criterion,
            "cost": self.policy.cost,
            "states": len(self.states),
            "actions": len(self.policy.actions),
            "start_value": self.mean,
            "error_bound": self.error_bound if self.error_bound < math.inf else None,
            "sweeps": self.sweeps,
        }
        optional = {"measures": self.measures, "shadow_prices": self.shadow_prices, "timed": self.timed}
        limits = (
            {"constraints": {name: list(x) for name, x in self.constraints.items()}}
            if self.constraints
            else {}
        )
        return Record(
            kind="solve",
            problem=self.problem,
            settings=self.settings.as_dict() | limits,
            result=result | {name: x for name, x in optional.items() if x},
            answer=self._answer(),
            policy=self.policy,
            history=self.history,
            arrays=self.arrays | ({"time_shares": self.time_shares} if self.find_time_shares else {}),
            invocation=Invocation(given=(*self.settings.changed(), *limits), model=self.source),
            drawing=self.drawing,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        if not isinstance(record.policy, TablePolicy):
            raise InputError("the saved solution is damaged: it has no table.")
        settings = SolveSettings(**{k: v for k, v in record.settings.items() if k in SolveSettings.names()})
        return cls(
            policy=record.policy,
            error_bound=math.inf if record.result["error_bound"] is None else record.result["error_bound"],
            settings=settings,
            sweeps=record.result["sweeps"],
            mean=record.result["start_value"],
            history=record.history,
            problem=record.problem,
            drawing=record.drawing,
            source=record.invocation.model,
            arrays=record.arrays,
            measures=record.result.get("measures", {}),
            constraints={name: tuple(x) for name, x in record.settings.get("constraints", {}).items()},
            shadow_prices=record.result.get("shadow_prices", {}),
            timed=record.result.get("timed", False),
        )

    def __str__(self) -> str:
        return self._answer()

    def __repr__(self) -> str:
        return (
            f"<Solution of {self.problem}: {len(self.states):,} states, error bound {self.error_bound:.2g}>"
        )

    def _answer(self) -> str:
        settings, values = self.settings, self.policy.state_values()
        aim = (
            "for the long-run average" if settings.average else criterion_text(settings.as_dict(), self.timed)
        )
        verb = "costs" if self.policy.cost else "earns"
        each = (" for each unit of time" if self.timed else " a step") * settings.average
        low, high = (_format_value(x, self.error_bound) for x in (values.min(), values.max()))
        infinite = int(np.count_nonzero(~np.isfinite(values)))
        if low == high and not infinite:
            worth = f"{low}{each} from every state"
        elif self.mean is None:
            worth = f"from {low} to {high}{each}, by state"
        else:
            worth = f"{_format_value(self.mean, self.error_bound)}{each} from the start"
        every = "Every value"
        if infinite:
            first = short_repr(self.states[np.isfinite(values).argmin()])
            which = f"State {first} has" if infinite == 1 else f"{infinite:,} states, such as {first}, have"
            every = f"{which} no finite value. Every other value"
        every, within = ("That", " within the constraints") if self.constraints else (every, "")
        grid = f" on the grid of {' and '.join(self.states.grid)}" * bool(self.states.grid)
        headline = (
            f"The best policy for {self.problem} {aim}{within} {verb} {worth}.\n"
            f"{every} is within {_rounded_up(self.error_bound)} of the optimum{grid}."
        )
        caveat = ["The bound is for the grid: a finer one shows how much it matters."] * bool(grid)
        return "\n".join(
            [headline, *map(self._measure_sentence, self.measures), *self._randomness(), *caveat]
        )

    def _measure_sentence(self, name: str) -> str:
        value, values = self.measures[name], self.measure_values[name]
        ends = [values.min(), values.max()] if value is None else [value]
        sentence = f"Its {name} is {' to '.join(_format_value(x, 1e-12) for x in ends)}"
        if name not in self.constraints:
            return f"{sentence}{', by state' * (value is None)}."
        if not (price := self.shadow_prices[name]):
            return f"{sentence}, and the constraint on it does not bind."
        highest, what = (price > 0) != self.policy.cost, "cost" if self.policy.cost else "value"
        return (
            f"{sentence}, the {'most' if highest else 'least'} allowed. For each unit more, the {what} "
            f"{'rises' if price > 0 else 'falls'} by {abs(price):,.4g}."
        )

    def _randomness(self) -> list[str]:
        if self.policy.probability is None:
            return []
        if random := unnest("random", self.arrays):
            steps = len(np.unique(random["step"]))
            return [f"It chooses at random in some states, at {counted(steps, 'step')}."] * bool(steps)
        states = self.policy.random_states()
        choices = self.policy.probabilities(self.states[states[0]]) if len(states) else {}
        shares = " and ".join(f"{short_repr(x)} ({100 * p:.3g}%)" for x, p in choices.items() if p)
        where = "With" if self.states.columns else "In state"
        more = f", and likewise in {counted(len(states) - 1, 'more state')}" * (len(states) > 1)
        return [f"{where} {self.states.describe(x)} it draws from {shares}{more}." for x in states[:1]]

    def _differs_at(self, step: int) -> bool:
        """Whether a step has its own policy and values, which only the later ones of a horizon do."""
        last = len(self.arrays["stage_values"]) - 1 if "stage_values" in self.arrays else math.inf
        if not isinstance(step, int | np.integer) or not 0 <= step <= last:
            raise InputError(f"step must be a whole number from 0 to {last}, not {step!r}.")
        return step > 0 and last < math.inf


@dataclass(frozen=True, eq=False)
class PolicyValues:
    """What a policy earns, or costs, from each state, to within `error_bound`.

    At discount 1 a value may be infinite, or NaN where the total has no limit. It is NaN too in states
    that the start never leads to, if the policy has no action there.
    """

    states: Labels
    values: Floats
    mean: float | None  # from the model's start, if it has one
    error_bound: float
    measures: dict[str, float | None] = field(default_factory=dict)  # from the start, like `mean`
    measure_values: Arrays = field(default_factory=dict)  # from each state

    def value(self, state: Label) -> float:
        """The value of one state."""
        return self.states.interpolate(self.values, state, "state")

    def __repr__(self) -> str:
        start = "" if self.mean is None else f", {self.mean:.6g} from the start"
        return f"<PolicyValues: {len(self.states):,} states{start}, error bound {self.error_bound:.2g}>"


def _policy_frame(policy: TablePolicy, *by_state: Arrays) -> "pl.DataFrame":
    """The policy's own frame with more columns. A random one gets a row for each action that it may take."""
    import polars as pl

    frame = policy.to_frame()
    for name, values in (item for columns in by_state for item in columns.items()):
        frame = frame.with_columns(pl.Series(_unused_name(name, frame), values))
    if policy.probability is None:
        return frame
    states, actions, chances = policy.choices()
    ends = np.flatnonzero(policy.chosen < 0)
    order = np.append(states, ends).argsort(kind="stable")
    states, actions = np.append(states, ends)[order], np.append(actions, -np.ones_like(ends))[order]
    chance = pl.Series(_unused_name("probability", frame), np.append(chances, np.ones(len(ends)))[order])
    return frame[states].with_columns(
        *policy.actions.to_columns("action", actions, taken=["state", "value"]).values(), chance
    )


def _unused_name(name: str, frame: "pl.DataFrame") -> str:
    """A column name that the user's own state columns do not have."""
    return _unused_name(name + "_", frame) if name in frame.columns else name


def _format_value(value: float, bound: float) -> str:
    """What the bound cannot tell from 0 is shown as 0."""
    value = 0.0 if abs(value) <= min(bound, 1e-12) else value
    return f"{value:,.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:,.6g}"


def _rounded_up(bound: float) -> str:
    if not 1e-300 < bound < math.inf:
        return f"{bound:.1g}"
    unit = 10.0 ** math.floor(math.log10(bound))
    return f"{math.ceil(bound / unit) * unit:.1g}"
