"""What `solve` and exact evaluation return. Opening a saved solution loads no compiler."""

import functools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from qrover.api.results.base import Result
from qrover.core.arrays import Arrays, Floats, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Label, Labels, short_repr
from qrover.core.objective import signed
from qrover.mdp.description import Drawing, ModelSource
from qrover.mdp.dynamics import Dynamics
from qrover.planning.settings import SolveSettings
from qrover.policies.table import TablePolicy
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

    def value(self, state: Label, step: int = 0) -> float:
        values = self.arrays["stage_values"][step] if self._differs_at(step) else self.policy.value
        assert values is not None
        return signed(float(values[self.states.index(state, "state")]), self.policy.cost)

    def q(self, state: Label, action: Label, step: int = 0) -> float:
        """The value of taking an action once and the best ones after it, or a terminal state's own."""
        index = self.policy.actions.index(action, "action")
        if self.policy.chosen[self.states.index(state, "state")] < 0:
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
        """
        policy, index = self.policy_at(step), self.states.index(state, "state")
        rows = slice(*policy.state_start[index : index + 2])
        q, best = policy.q[rows], policy.q[rows].max(initial=-math.inf)
        margin = 2 * self.error_bound + 1e-14 * abs(best) if math.isfinite(best) else 0.0
        return policy.actions.take(policy.action[rows][~(q < best - margin)])

    def policy_at(self, step: int) -> TablePolicy:
        """The policy to follow when so many steps have been taken. Only a horizon makes it change."""
        if not self._differs_at(step):
            return self.policy
        from qrover.planning.bellman import q_values

        first, values = self.policy, self.arrays["stage_values"]
        next_values = values[step + 1] if step + 1 < len(values) else self.arrays["final_values"]
        model = Dynamics(**unnest("model", self.arrays))
        q = q_values(model, self.settings.discount or 0.0, next_values)
        chosen = np.where(first.chosen >= 0, first.state_start[:-1] + self.arrays["stage_choices"][step], -1)
        return TablePolicy(
            first.states,
            first.actions,
            first.state_start,
            first.action,
            q,
            chosen,
            value=values[step],
            cost=first.cost,
        )

    def to_frame(self) -> "pl.DataFrame":
        """A row for each state: `state`, `action` and `value`. With a horizon, for each `step` too."""
        import polars as pl

        if "stage_values" not in self.arrays:
            frame = self.policy.to_frame()
            return (
                frame.with_columns(pl.Series(_unused_name("bias", frame), self.bias))
                if self.settings.average
                else frame
            )
        frames = [self.policy_at(step).to_frame() for step in range(len(self.arrays["stage_values"]))]
        name = _unused_name("step", frames[0])
        return pl.concat(
            frame.select(pl.lit(step).alias(name), pl.all()) for step, frame in enumerate(frames)
        )

    def tables(self) -> dict[str, "pl.DataFrame"]:
        entries = (self.settings.horizon or math.inf) * len(self.states)
        by_step = {"policy_by_step": self.to_frame()} if entries <= MOST_ROWS_BY_STEP else {}
        return {"policy": self.policy.to_frame(), **by_step}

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
        return Record(
            kind="solve",
            problem=self.problem,
            settings=self.settings.as_dict(),
            result=result,
            answer=self._answer(),
            policy=self.policy,
            history=self.history,
            arrays=self.arrays,
            invocation=Invocation(given=tuple(self.settings.changed()), model=self.source),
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
        )

    def __repr__(self) -> str:
        return (
            f"<Solution of {self.problem}: {len(self.states):,} states, error bound {self.error_bound:.2g}>"
        )

    def _answer(self) -> str:
        settings, values = self.settings, self.policy.state_values()
        aim = "for the long-run average" if settings.average else f"at discount {settings.discount:.12g}"
        aim += f" over {settings.horizon:,} steps" if settings.horizon else ""
        verb, each = "costs" if self.policy.cost else "earns", " a step" if settings.average else ""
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
        return (
            f"The best policy for {self.problem} {aim} {verb} {worth}. "
            f"{every} is within {_rounded_up(self.error_bound)} of the optimum."
        )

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

    def value(self, state: Label) -> float:
        return float(self.values[self.states.index(state, "state")])

    def __repr__(self) -> str:
        start = "" if self.mean is None else f", {self.mean:.6g} from the start"
        return f"<PolicyValues: {len(self.states):,} states{start}, error bound {self.error_bound:.2g}>"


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
