"""What `distill` returns."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from qrover.api.results.base import Result
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject
from qrover.envs.score import metric_text
from qrover.policies.rules import RulePolicy
from qrover.storage.record import Invocation, Record

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Rule(Result):
    """A small decision tree, and what it is worth. Printing it gives its sentences.

    `score` is the rule's value and `original` that of the policy that it was made from; with costs, both are
    costs. `loss` is how much worse the rule is. On a model all are exact, and from its start or else the mean
    over its states. In a simulator they come from fresh episodes, which the two policies share.
    """

    policy: RulePolicy
    score: Estimate
    original: Estimate
    loss_interval: Estimate
    by_leaves: dict[int, Estimate]  # the score of the best rule of each size
    single_action: tuple[str, Estimate]  # the best action to take always, in words, and its score
    problem: str
    settings: JsonObject
    basis: str  # what the figures are, as in "at discount 0.9, from the start"
    measures: dict[str, float | None] = field(default_factory=dict)  # of a model
    constraints: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)  # the solution's
    broken: tuple[str, ...] = ()  # the measures whose constraints it does not meet
    invocation: Invocation = field(default_factory=Invocation)

    @property
    def loss(self) -> float:
        return self.loss_interval.mean

    @property
    def leaves(self) -> int:
        return self.policy.leaves

    def to_frame(self) -> "pl.DataFrame":
        """A row for each size of rule: its `leaves`, and its `score` from `low` to `high`."""
        import polars as pl

        rows = [(leaves, x.mean, x.low, x.high) for leaves, x in self.by_leaves.items()]
        return pl.DataFrame(rows, ["leaves", "score", "low", "high"], orient="row")

    def tables(self) -> dict[str, "pl.DataFrame"]:
        return {"by_leaves": self.to_frame()}

    def to_record(self) -> Record:
        result = {
            "rule": self.policy.sentences(),
            "leaves": self.leaves,
            "cost": self.policy.cost,
            "score": self.score.as_dict(),
            "original": self.original.as_dict(),
            "loss": self.loss_interval.as_dict(),
            "by_leaves": {str(leaves): x.as_dict() for leaves, x in self.by_leaves.items()},
            "single_action": {"action": self.single_action[0], "score": self.single_action[1].as_dict()},
            "basis": self.basis,
            "measures": self.measures,
            "constraints": {name: list(x) for name, x in self.constraints.items()},
            "broken": list(self.broken),
        }
        return Record(
            kind="distill",
            problem=self.problem,
            settings=self.settings,
            result=result,
            answer=self._answer(),
            policy=self.policy,
            invocation=self.invocation,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        if not isinstance(record.policy, RulePolicy):
            raise InputError("the saved rule is damaged: it has no tree.")
        result, single = record.result, record.result["single_action"]
        return cls(
            policy=record.policy,
            score=Estimate.from_dict(result["score"]),
            original=Estimate.from_dict(result["original"]),
            loss_interval=Estimate.from_dict(result["loss"]),
            by_leaves={int(leaves): Estimate.from_dict(x) for leaves, x in result["by_leaves"].items()},
            single_action=(single["action"], Estimate.from_dict(single["score"])),
            problem=record.problem,
            settings=record.settings,
            basis=result["basis"],
            measures=result["measures"],
            constraints={name: tuple(x) for name, x in result["constraints"].items()},
            broken=tuple(result["broken"]),
            invocation=record.invocation,
        )

    def __str__(self) -> str:
        return f"{self.policy}\n\n{self._answer()}"

    def __repr__(self) -> str:
        return f"<Rule for {self.problem}: {_leaves(self.leaves)}, loss {self.loss:.6g}>"

    def _answer(self) -> str:
        exact, (action, single) = not self.score.count, self.single_action
        verb = "costs" if self.policy.cost else "earns" if exact else "scores"
        if not exact:
            lost = self.loss_interval
            gained = replace(lost, mean=-lost.mean, low=-lost.high, high=-lost.low)
            loss = f"gains {metric_text(gained)}" if lost.mean < 0 else f"loses {metric_text(lost)}"
            loss = "does the same as" if lost.low == lost.high == 0 else f"{loss} against"
        elif not math.isfinite(self.loss):
            loss = "has no finite value, unlike"
        elif self.loss:
            share = (
                abs(self.loss / self.original.mean) if 0 < abs(self.original.mean) < math.inf else math.inf
            )
            loss = f"{'loses' if self.loss > 0 else 'gains'} {abs(self.loss):,.4g}"
            loss += f" ({100 * share:.2g}%)" * (share < 0.995) + " against"
        else:
            loss = "loses nothing against"
        lines = [
            f"For {self.problem}, a rule of {_leaves(self.leaves)} {loss} the full policy.",
            f"It {verb} {_figure(self.score)} {self.basis}. The full policy {verb} {_figure(self.original)}, "
            f"and the best single action, {action}, {_figure(single)}.",
            *(
                f"Its {name} is {x:,.6g}{self._limits(name)}."
                for name, x in self.measures.items()
                if x is not None
            ),
        ]
        if self.broken:
            limits = " and ".join(self.broken)
            lines.insert(0, f"No rule was found that meets the constraint on {limits}. Allow more leaves.")
        return "\n".join(lines)

    def _limits(self, measure: str) -> str:
        sides = zip(("least", "most"), self.constraints.get(measure, (None, None)), strict=True)
        limits = " and ".join(f"at {side} {x:,.6g}" for side, x in sides if x is not None)
        return limits and f", and must be {limits}"


def _leaves(count: int) -> str:
    return f"{count} leaves" if count > 1 else "1 leaf"


def _figure(estimate: Estimate) -> str:
    return metric_text(estimate) if estimate.count else f"{estimate.mean:z,.6g}"
