"""What training comes to, as plain values."""

from dataclasses import dataclass, field
from typing import Literal

from qrover.core.arrays import Arrays
from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject
from qrover.envs.score import Score
from qrover.policies.base import Policy

StopReason = Literal["target", "budget", "steps", "time_limit", "settled", "callback", "unfinished"]


@dataclass(frozen=True, kw_only=True)
class TrainingInfo:
    """What a reader of a training run's score needs to know about how it came about."""

    max_episode_steps: int
    discount: float | None = None
    on_model: bool = False  # the problem was an MDP, so the discount is a part of it
    sampled: bool | None = None  # for a table: whether experience was drawn from a model, and not stepped
    needs_mask: bool | None = None  # whether the policy must be given masks; None if that was not seen
    repeated: bool = False  # the scored episodes were all the same one
    fewer_episodes: bool = False  # the time limit left the score fewer episodes than were planned
    cut_by_time: int | None = None  # the steps of the only scored episode, if the time limit cut it
    earlier_score: float | None = None  # a saved score that did not repeat when the run was resumed
    unused_threshold: float | None = None  # the simulator's registered one, where it was no target
    task_change: str | None = None  # why it was none
    value: JsonObject | None = None  # on a model: the `Estimate` of the scored episodes' discounted return
    eval_problem: str | None = None  # the simulator that chose and scored the policy, if it was another


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TrainingResult:
    """With `cost`, the score, the target and the history are costs."""

    policy: Policy
    score: Score | None  # None while the run is unfinished
    steps: int
    policy_steps: int  # when the policy that was kept had been reached
    seconds: float
    stopped: StopReason
    target: float | None
    capped: int  # scored episodes that were cut at `max_episode_steps`
    cost: bool
    columns: Arrays  # of the history
    info: TrainingInfo
    metrics: dict[str, Estimate] = field(default_factory=dict)  # of the last `info` of the scored episodes
    arrays: Arrays = field(default_factory=dict)  # the learner's artifacts
