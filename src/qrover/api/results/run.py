"""The result of `train`."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from qrover.api.results.base import Result
from qrover.core.arrays import Arrays
from qrover.core.estimate import Estimate
from qrover.envs.score import Score
from qrover.policies.base import Policy
from qrover.policies.table import TablePolicy
from qrover.storage.record import Record, recorded_score

if TYPE_CHECKING:
    import polars as pl

    from qrover.training.film import Camera

Stopped = Literal["target", "budget", "steps", "time_limit", "settled", "callback", "unfinished"]
_FIGURES = ("steps", "policy_steps", "seconds", "stopped", "target", "capped", "cost")


def last_value(history: Arrays) -> float | None:
    """The exact value of a table's final policy, where its model is known."""
    value = float(history["value"][-1]) if "optimal_value" in history and "value" in history else math.nan
    return value if math.isfinite(value) else None


@dataclass(frozen=True, eq=False, repr=False)
class Run(Result):
    """A trained policy and its `score`: the mean return of episodes that neither trained nor chose it."""

    problem: str
    settings: dict[str, Any]
    policy: Policy
    score: Score | None  # None while the run is unfinished
    steps: int
    policy_steps: int  # when the policy that was kept had been reached
    seconds: float
    stopped: Stopped
    target: float | None
    capped: int  # scored episodes that were cut at `max_episode_steps`
    cost: bool
    columns: Arrays
    details: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)
    camera: "Camera | None" = None

    @property
    def history(self) -> "pl.DataFrame":
        """Figures by step. `score` comes from short trials, and is null between them."""
        import polars as pl

        return pl.DataFrame(self.columns, nan_to_null=True)

    def to_record(self) -> Record:
        score = self.score and {each.name: getattr(self.score, each.name) for each in fields(Estimate)}
        details = self.details | ({"repeated": True} if self.score and self.score.repeated else {})
        result = {
            "method": self.settings["method"],
            "score": score,
            **{x: getattr(self, x) for x in _FIGURES},
        }
        from qrover.storage import format, migrations

        sections = format._read_sections(
            migrations.migrate_manifest(
                {"format": 1, "kind": "train", "problem": self.problem, "details": details}
            )
        )
        return Record(
            kind="train",
            problem=self.problem,
            settings=self.settings,
            result=result,
            answer=self._answer(),
            policy=self.policy,
            history=self.columns,
            arrays=self.arrays,
            **sections,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        assert record.policy is not None
        contents: dict[str, Any] = {
            "columns": record.history,
            "details": {"cap": 0, "discount": 1},
            "arrays": record.arrays,
        }
        contents |= {name: record.result[name] for name in _FIGURES}
        return cls(record.problem, record.settings, record.policy, recorded_score(record), **contents)

    def illustrated(self) -> Record | None:
        if self.camera is None:
            return None
        details, arrays = self.camera.film
        return replace(self, details=self.details | details, arrays=self.arrays | arrays).to_record()

    def tables(self) -> dict[str, "pl.DataFrame"]:
        return {"policy": self.policy.to_frame()} if isinstance(self.policy, TablePolicy) else {}

    def _answer(self) -> str:
        if self.score is None:
            return f"Training on {self.problem} is unfinished after {self.steps:,} steps, and not yet scored."
        verb, lines = "costs" if self.cost else "scores", self._worth()
        who = "Without discount, it" if lines and self.details["discount"] < 1 else "The policy"
        score, episodes = self.score, f"fresh episodes of {self.problem}"
        if (steps := self.details.get("cut_by_time")) is not None:
            lines.append(
                f"The policy has no score, as no episode of {self.problem} ended within the time limit. "
                f"The first {steps:,} steps of one came to {score.mean:.6g}. Use evaluate for whole episodes."
            )
        elif score.unvaried:
            lines.append(f"{who} {verb} {score.mean:z,.10g} {score.in_all(episodes)}.")
        else:
            played = (
                f"{score.count:,} {episodes}" if score.count > 1 else f"one fresh episode of {self.problem}"
            )
            lines.append(f"{who} {verb} {score} on {played}.")
        if self.capped and steps is None:
            lines.append(
                f"{self.capped:,} of them had not ended, and were cut at {self.details['cap']:,} steps."
            )
        if (earlier := self.details.get("earlier_score")) is not None:
            lines.append(
                f"The saved score of {earlier:.6g} did not repeat: the simulator has changed, "
                "or ignores its seed."
            )
        lines.append(f"Training stopped after {self.steps:,} steps ({self.seconds:.1f} s): {self._why()}.")
        if unused := self.details.get("unused_threshold"):
            lines.append(
                f"The registered threshold of {unused['value']:g} was no target, as {unused['change']} may "
                "change the task. To stop at a score, give --target (target=)."
            )
        return "\n".join(lines)

    def _worth(self) -> list[str]:
        """On a model, the discount is part of the problem, and the score is not what was asked for."""
        value = last_value(self.columns)
        if value is None or not self.details.get("model"):
            return []
        verb, best = "costs" if self.cost else "is worth", self.columns["optimal_value"][-1]
        return [
            f"At discount {self.details['discount']:g}, the policy {verb} {value:.6g} from the start. "
            f"The optimum is {best:.6g}."
        ]

    def _why(self) -> str:
        if self.stopped == "target":
            assert self.score is not None
            assert self.target is not None
            if self.score.low > self.target if self.cost else self.score.high < self.target:
                return f"trials reached the target of {self.target:g}, but the fresh episodes do not"
            return f"the target of {self.target:g} was met"
        reason = {
            "budget": "the budget was spent",
            "steps": "all the steps asked for",
            "time_limit": "the time limit was reached",
            "settled": "learning had settled",
            "callback": "the callback ended it",
        }[self.stopped]
        unmet = self.target is not None and self.stopped != "steps"
        return f"{reason} before the target of {self.target:g} was shown to be met" if unmet else reason

    def __repr__(self) -> str:
        score = f"score {self.score}" if self.score else "unfinished"
        return f"<Run: {self.settings['method']} on {self.problem}, {self.steps:,} steps, {score}>"
