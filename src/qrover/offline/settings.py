"""The settings of `fit`, and of `evaluate` on a log."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from qrover.core.objective import discount_setting
from qrover.core.settings import Settings, setting
from qrover.distillation.settings import MOST_LEAVES

CAVEAT = "No log can prove that nothing unrecorded drove the past decisions; these figures assume so."

LearnerName = Literal["table", "trees", "network"]
FitMethod = Literal["cautious", "model", "q_learning"]


@dataclass(frozen=True, kw_only=True)
class EstimatorSettings(Settings):
    discount: float | None = discount_setting()
    confidence: float = setting(0.95, "of the intervals", above=0, below=1)
    seed: int = setting(0, "fixes how the episodes are split into folds", at_least=0)
    learner: Literal[LearnerName] | None = setting(
        None, "what to learn with (default: by the columns, and then by held-out rows)"
    )
    updates: int | None = setting(
        None, "use a network, with this many updates (default: by the log's size)", at_least=1
    )


@dataclass(frozen=True, kw_only=True)
class FitSettings(EstimatorSettings):
    method: Literal[FitMethod] = setting(
        "cautious", "model and q_learning are the textbook's, and take every count at face value"
    )
    max_leaves: int | None = setting(
        None,
        "make the policy a rule: a decision tree with at most this many leaves",
        at_least=1,
        at_most=MOST_LEAVES,
    )
    caution: float | None = setting(
        None, "standard deviations by which an action must be better (default: by the data)", at_least=0
    )
    min_visits: int = setting(5, "rows that an action needs in a state before it is advised", at_least=1)
    folds: int | None = setting(
        None,
        "how many folds cross-fit the policy's value (default: 10 for a table, or 5 if large; otherwise 4)",
        at_least=2,
        at_most=100,
    )
    learning_rate: float | None = setting(
        None, "q_learning: the size of each step (default: a falling rate, averaged)", above=0, at_most=1
    )
    passes: int | None = setting(
        None, "q_learning: how often to replay the log (default: until it converges)", at_least=1
    )
    support: float | None = setting(
        None,
        "for measured states: how likely an action must have been, beside the likeliest, to be advised "
        "(default: 0.04, falling to 0.01 for a large log)",
        at_least=0,
        at_most=1,
    )


class FitKeywords(TypedDict, total=False):
    """The fields of `FitSettings` but `discount`, for the signature of `fit`. None means the default."""

    confidence: float | None
    seed: int | None
    learner: LearnerName | None
    updates: int | None
    method: FitMethod | None
    max_leaves: int | None
    caution: float | None
    min_visits: int | None
    folds: int | None
    learning_rate: float | None
    passes: int | None
    support: float | None


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(EstimatorSettings):
    method: Literal["doubly_robust", "model", "importance", "weighted_importance"] = setting(
        "doubly_robust", "the off-policy estimate to lead with, on a log"
    )
