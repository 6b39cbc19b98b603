"""The result of `train`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Self, TypedDict

from qrover.api.results.base import Result
from qrover.core.arrays import Arrays, unnest
from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject
from qrover.envs.score import metric_text
from qrover.feedback.inputs import SimulatorInputs
from qrover.feedback.reward_model import RewardModel
from qrover.feedback.summary import PreferenceSummary
from qrover.mdp.description import Drawing
from qrover.policies.packing import unpack_json
from qrover.policies.table import TablePolicy
from qrover.storage.record import Invocation, Record, SweepInfo, recorded_metrics, recorded_score
from qrover.training.history import last_value
from qrover.training.result import TrainingResult

if TYPE_CHECKING:
    import polars as pl

_FIGURES = ("steps", "policy_steps", "seconds", "stopped", "target", "capped", "cost")


class RunDetails(TypedDict):
    sampled: bool | None  # for a table: whether experience was drawn from a model, and not stepped


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Run(TrainingResult, Result):
    """A trained policy and its `score`: the mean return of episodes that neither trained nor chose it.

    `metrics` has the mean of each number and flag in the last `info` of those episodes.
    """

    problem: str
    settings: JsonObject
    invocation: Invocation = field(default_factory=Invocation)
    drawing: Drawing = field(default_factory=Drawing)
    sweep: SweepInfo | None = None
    # Films an episode. It is called only once the run is saved or shown, as other runs need no film.
    record_video: Callable[[], tuple[Drawing, Arrays]] | None = None

    @property
    def history(self) -> "pl.DataFrame":
        """Metrics by step. `score` comes from short evaluations, and is null between them."""
        import polars as pl

        return pl.DataFrame(self.columns, nan_to_null=True)

    @property
    def details(self) -> RunDetails:
        """How the learner got its experience."""
        return {"sampled": self.info.sampled}

    @functools.cached_property
    def preferences(self) -> PreferenceSummary | None:
        """For a run that learned from preferences: what the judge's answers say of its reward and policy."""
        saved = self.arrays.get("preferences/summary")
        return None if saved is None else PreferenceSummary.from_dict(unpack_json(saved))

    @functools.cached_property
    def reward_model(self) -> RewardModel | None:
        """The reward that such a run learned: a function of an observation, an action and the next one."""
        if not (arrays := unnest("preferences/reward", self.arrays)):
            return None
        model, encoding = RewardModel.from_arrays(arrays), getattr(self.policy, "observations", None)
        if isinstance(model.inputs, SimulatorInputs) and encoding:  # only the policy has any feature function
            return replace(model, inputs=replace(model.inputs, observations=encoding))
        return model

    def to_record(self) -> Record:
        score = self.score and {each.name: getattr(self.score, each.name) for each in fields(Estimate)}
        figures = {name: getattr(self, name) for name in _FIGURES}
        figures["metrics"] = {name: metric.as_dict() for name, metric in self.metrics.items()}
        figures |= {"preferences": self.preferences.as_dict()} if self.preferences else {}
        return Record(
            kind="train",
            problem=self.problem,
            settings=self.settings,
            result={"method": self.settings["method"], "score": score, **figures},
            answer=self._answer(),
            policy=self.policy,
            history=self.columns,
            arrays=self.arrays,
            invocation=self.invocation,
            drawing=self.drawing,
            training=self.info,
            sweep=self.sweep,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        if record.policy is None or record.training is None:
            raise ValueError("it lacks a part of a training run")
        return cls(
            problem=record.problem,
            settings=record.settings,
            policy=record.policy,
            score=recorded_score(record),
            metrics=recorded_metrics(record),
            columns=record.history,
            arrays=record.arrays,
            invocation=record.invocation,
            drawing=record.drawing,
            info=record.training,
            sweep=record.sweep,
            **{name: record.result[name] for name in _FIGURES},
        )

    def record_with_video(self) -> Record | None:
        if self.record_video is None:
            return None
        drawing, arrays = self.record_video()
        drawing = replace(drawing, numbered=self.drawing.numbered)
        return replace(self, drawing=drawing, arrays=self.arrays | arrays).to_record()

    def tables(self) -> dict[str, "pl.DataFrame"]:
        return {"policy": self.policy.to_frame()} if isinstance(self.policy, TablePolicy) else {}

    def _answer(self) -> str:
        if self.score is None:
            return f"Training on {self.problem} is unfinished after {self.steps:,} steps, and not yet scored."
        verb, lines, info = "costs" if self.cost else "scores", self._exact_value(), self.info
        who = "Without discount, it" if lines and info.discount != 1 else "The policy"
        if taught := self.preferences:
            lines = [taught.policy_sentence(), *taught.reward_sentences()]
            who = (
                f"By the simulator's own {'cost' if self.cost else 'reward'}, which took no part, the policy"
            )
        problem = f"{info.eval_problem}, the held-out simulator" if info.eval_problem else self.problem
        score, episodes = self.score, f"fresh episodes of {problem}"
        if info.cut_by_time is not None:
            lines.append(
                f"The policy has no score, as no episode of {self.problem} ended within the time limit. The "
                f"first {info.cut_by_time:,} steps of one came to {score.mean:.6g}. "
                "Use evaluate for whole episodes."
            )
        elif score.unvaried:
            lines.append(f"{who} {verb} {score.exact_text} {score.in_all(episodes)}.")
        else:
            played = f"{score.count:,} {episodes}" if score.count > 1 else f"one fresh episode of {problem}"
            lines.append(f"{who} {verb} {score} on {played}.")
        if self.capped and info.cut_by_time is None:
            lines.append(
                f"{self.capped:,} of them had not ended, and were cut at {info.max_episode_steps:,} steps."
            )
        for name in dict.fromkeys([self._selected, "is_success"]):  # the report has the others
            if name in self.metrics:
                lines.append(f"The mean of {name} is {metric_text(self.metrics[name])}.")
        if info.earlier_score is not None:
            lines.append(
                f"The saved score of {info.earlier_score:.6g} did not repeat: the simulator has changed, "
                "or ignores its seed."
            )
        lines.append(f"Training stopped after {self.steps:,} steps ({self.seconds:.1f} s): {self._why()}.")
        if info.task_change:
            lines.append(
                f"The registered threshold of {info.unused_threshold:g} was no target, as {info.task_change} "
                "may change the task. To stop at a score, give --target (target=)."
            )
        return "\n".join(lines)

    @property
    def _selected(self) -> str:
        return (self.settings.get("select") or "").removeprefix("-")

    def _exact_value(self) -> list[str]:
        """On a model, the discount is part of the problem, and the score is not what was asked for."""
        value, verb = last_value(self.columns), "costs" if self.cost else "is worth"
        if value is None and self.info.value and not self.preferences:
            sampled = metric_text(Estimate.from_dict(self.info.value))
            return [f"At discount {self.info.discount:g}, the policy {verb} {sampled} from the start."]
        if value is None or not self.info.on_model:
            return []
        best = self.columns["optimal_value"][-1]
        return [
            f"At discount {self.info.discount:g}, the policy {verb} {value:.6g} from the start. "
            f"The optimum is {best:.6g}."
        ]

    def _why(self) -> str:
        if self.stopped == "target":
            assert self.score is not None
            assert self.target is not None
            measure = self.metrics.get(self._selected, self.score)
            lowest = self.settings["select"].startswith("-") if self._selected else self.cost
            if measure.low > self.target if lowest else measure.high < self.target:
                return f"evaluations reached the target of {self.target:g}, but the fresh episodes do not"
            return f"the target of {self.target:g} was met"
        if self.preferences and self.stopped in ("budget", "settled"):
            return "the questions were over"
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
