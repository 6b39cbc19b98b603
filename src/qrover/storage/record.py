"""A result as plain data: what a run folder stores and what a report draws."""

from dataclasses import dataclass, field

from qrover.core.arrays import Arrays
from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject
from qrover.envs.score import Score
from qrover.mdp.description import Drawing, ModelSource
from qrover.policies.base import Policy
from qrover.training.history import last_value
from qrover.training.result import TrainingInfo


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """What the user typed, from which a report writes the command that repeats a run."""

    given: tuple[str, ...] | None = None  # the settings that need typing; None if all do
    named: str | None = None  # what opens the problem again, unless it was made in Python
    model: ModelSource | None = None
    earlier: tuple[JsonObject, ...] = ()  # for a resumed run, the stopping settings of each command before
    folder: str | None = None  # the run whose policy a rule was made from


@dataclass(frozen=True, kw_only=True)
class FitInfo:
    reading: tuple[str, ...] = ()  # the settings that belong to `Log.read`
    paths: tuple[str, ...] = ()  # the log's files
    repeatable: bool = False  # whether a command can read the same log from them
    departs: bool = True  # whether the policy differs from the behaviour policy
    period: str = "step"  # the time between two decisions
    one_step: bool = False  # each episode is one decision
    actions: tuple[JsonObject, ...] = ()  # figures for each action, where the policy is no table


@dataclass(frozen=True, kw_only=True)
class SweepInfo:
    id: str  # each run of a sweep carries it too, so that no other run is taken for one of them
    measure: str = "score"  # what the runs are ranked by


@dataclass(frozen=True, kw_only=True)
class BanditInfo:
    means: dict[str, float] = field(default_factory=dict)  # of a simulation's arms, by name
    labels: JsonObject = field(default_factory=dict)  # a live bandit's arms, as `Labels.to_stored` gives them


@dataclass(frozen=True, kw_only=True)
class Record:
    kind: str  # the command that made it: solve, fit, train, distill, bandit or sweep
    problem: str  # the file, built-in or simulator, as the user named it
    settings: JsonObject  # the keywords that repeat the run, the seed among them
    result: JsonObject  # the headline figures, as `--json` prints them
    answer: str  # the result in a few plain sentences; the first line is a page's headline
    policy: Policy | None = None
    history: Arrays = field(default_factory=dict)  # numeric columns of one length
    arrays: Arrays = field(default_factory=dict)  # anything else that is large
    invocation: Invocation = field(default_factory=Invocation)
    drawing: Drawing = field(default_factory=Drawing)
    training: TrainingInfo | None = None
    fit: FitInfo | None = None
    sweep: SweepInfo | None = None
    bandit: BanditInfo | None = None


def recorded_score(record: Record) -> Score | None:
    """That of a training run, whose folder keeps it as a plain estimate."""
    saved, repeated = record.result["score"], bool(record.training and record.training.repeated)
    return Score.from_dict(saved | {"repeated": repeated}) if saved else None


def recorded_metrics(record: Record) -> dict[str, Estimate]:
    return {name: Estimate.from_dict(saved) for name, saved in record.result.get("metrics", {}).items()}


def recorded_value(record: Record) -> Estimate | None:
    """What a policy that was trained on a model is worth at its discount, exactly or by its episodes."""
    if not (record.training and record.training.on_model):
        return None
    if (exact := last_value(record.history)) is not None and record.result["policy_steps"] == record.result[
        "steps"
    ]:
        return Estimate(exact, exact, exact, count=0)
    return Estimate.from_dict(record.training.value) if record.training.value else None


def repeating_stop(record: Record) -> JsonObject:
    """The stopping settings with which a training run would end where it did, whatever the clock says."""
    given, result = record.invocation.given or record.settings, record.result
    stopping = {
        x: y
        for x in ("steps", "target", "max_steps", "stop_at")
        if (y := record.settings.get(x)) is not None and x in given
    }
    after_a_cut = any("stop_at" in each for each in record.invocation.earlier)
    cut = after_a_cut or record.settings.get("time_limit") or result["stopped"] in ("callback", "unfinished")
    return stopping | ({"stop_at": result["steps"]} if cut else {})
