"""What `solve` returns. Opening a saved one loads no compiler."""

import functools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from qrover.api.results.base import Result
from qrover.core.arrays import Arrays, Floats, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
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
    For the average criterion a value is the long-run average for each step. With a horizon, `policy` and
    `values` are those of the first step, and `step` counts from 0.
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
        return self._signed(self.arrays["bias"])

    def value(self, state: Any, step: int = 0) -> float:
        values = self.arrays["stage_values"][step] if self._is_later(step) else self.policy.value
        assert values is not None
        return float(self._signed(values[self.states.index(state, "state")]))

    def q(self, state: Any, action: Any, step: int = 0) -> float:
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

    def optimal_actions(self, state: Any, step: int = 0) -> list[Any]:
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
        if not self._is_later(step):
            return self.policy
        from qrover.planning.sweeps import look_ahead

        first, values = self.policy, self.arrays["stage_values"]
        after = values[step + 1] if step + 1 < len(values) else self.arrays["final_values"]
        q = look_ahead(Dynamics(**unnest("model", self.arrays)), self.settings.discount or 0.0, after)
        chosen = np.where(first.chosen >= 0, first.state_start[:-1] + self.arrays["stage_choices"][step], -1)
        layout = first.states, first.actions, first.state_start, first.action
        return TablePolicy(*layout, q, chosen, value=values[step], cost=first.cost)

    def to_frame(self) -> "pl.DataFrame":
        """A row for each state: `state`, `action` and `value`. With a horizon, for each `step` too."""
        import polars as pl

        if "stage_values" not in self.arrays:
            frame = self.policy.to_frame()
            return (
                frame.with_columns(pl.Series(_free("bias", frame), self.bias))
                if self.settings.average
                else frame
            )
        frames = [self.policy_at(step).to_frame() for step in range(len(self.arrays["stage_values"]))]
        name = _free("step", frames[0])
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
        bound, sweeps, mean = (record.result[name] for name in ("error_bound", "sweeps", "start_value"))
        parts = record.history, record.problem, record.drawing, record.invocation.model, record.arrays
        return cls(record.policy, math.inf if bound is None else bound, settings, sweeps, mean, *parts)

    def __repr__(self) -> str:
        return (
            f"<Solution of {self.problem}: {len(self.states):,} states, error bound {self.error_bound:.2g}>"
        )

    def _answer(self) -> str:
        settings, values = self.settings, self.policy.state_values()
        aim = "for the long-run average" if settings.average else f"at discount {settings.discount:.12g}"
        aim += f" over {settings.horizon:,} steps" if settings.horizon else ""
        verb, each = "costs" if self.policy.cost else "earns", " a step" if settings.average else ""
        low, high = (_figure(x, self.error_bound) for x in (values.min(), values.max()))
        endless = int(np.count_nonzero(~np.isfinite(values)))
        if low == high and not endless:
            worth = f"{low}{each} from every state"
        elif self.mean is None:
            worth = f"from {low} to {high}{each}, by state"
        else:
            worth = f"{_figure(self.mean, self.error_bound)}{each} from the start"
        every = "Every value"
        if endless:
            first = short_repr(self.states[np.isfinite(values).argmin()])
            which = f"State {first} has" if endless == 1 else f"{endless:,} states, such as {first}, have"
            every = f"{which} no finite value. Every other value"
        return (
            f"The best policy for {self.problem} {aim} {verb} {worth}.\n"
            f"{every} is within {_rounded_up(self.error_bound)} of the optimum."
        )

    def _is_later(self, step: int) -> bool:
        last = len(self.arrays["stage_values"]) - 1 if "stage_values" in self.arrays else math.inf
        if not isinstance(step, int | np.integer) or not 0 <= step <= last:
            raise InputError(f"step must be a whole number from 0 to {last}, not {step!r}.")
        return step > 0 and last < math.inf

    def _signed(self, values: Any) -> Any:
        return 0.0 - values if self.policy.cost else values


def _free(name: str, frame: "pl.DataFrame") -> str:
    """A column name that the user's own state columns do not have."""
    return _free(name + "_", frame) if name in frame.columns else name


def _figure(value: float, bound: float) -> str:
    """What the bound cannot tell from 0 is shown as 0."""
    value = 0.0 if abs(value) <= min(bound, 1e-12) else value
    return f"{value:,.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:,.6g}"


def _rounded_up(bound: float) -> str:
    if not 1e-300 < bound < math.inf:
        return f"{bound:.1g}"
    unit = 10.0 ** math.floor(math.log10(bound))
    return f"{math.ceil(bound / unit) * unit:.1g}"
