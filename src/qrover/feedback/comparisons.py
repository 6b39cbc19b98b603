"""Clips, and the answers that a judge has given about pairs of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from qrover.core.arrays import Array, Arrays, nest, unnest
from qrover.policies.spaces import Values

# What an answer is for: to fit the reward; to test it; or to compare the final policy with an earlier one.
TRAINING, HELD_OUT, FINAL = range(3)
TIE = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Clip:
    """A stretch of an episode, as a judge gets it. Each field has an entry for each step.

    `observations` are those that the actions led to, and `first_observation` is the one before them all.
    A scripted judge may read the simulator's `rewards`; nothing else does.
    """

    first_observation: Any
    observations: Values
    actions: Values
    infos: Sequence[dict[str, Any]]
    rewards: Array
    terminated: bool  # the episode came to its end in the last step

    def __len__(self) -> int:
        return len(self.actions)

    def __repr__(self) -> str:
        return f"<Clip: {len(self):,} steps{', to the end of its episode' * self.terminated}>"


class Segment(NamedTuple):
    """A clip as rows of numbers. There is one more state than there are actions."""

    states: Array
    actions: Array
    terminated: bool


class Answer(NamedTuple):
    first: Segment
    second: Segment
    choice: float  # 0 for the first, 1 for the second, or TIE
    purpose: int = TRAINING
    steps: int = -1  # of the policy that it was asked for; -1 if it comes from an earlier run

    def to_arrays(self) -> Arrays:
        arrays = {"facts": np.array(self[2:], float)}
        for name, segment in (("first", self.first), ("second", self.second)):
            arrays |= nest(name, {field: np.asarray(x) for field, x in segment._asdict().items()})
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        segments = (unnest(name, arrays) for name in ("first", "second"))
        first, second = (Segment(x["states"], x["actions"], bool(x["terminated"])) for x in segments)
        choice, purpose, steps = arrays["facts"].tolist()
        return cls(first, second, choice, int(purpose), int(steps))


def pack_answers(answers: Sequence[Answer]) -> Arrays:
    if not answers:
        return {}
    segments = [segment for answer in answers for segment in answer[:2]]
    return {
        "states": np.concatenate([x.states for x in segments]),
        "actions": np.concatenate([x.actions for x in segments]),
        "lengths": np.array([len(x.actions) for x in segments]),
        "terminated": np.array([x.terminated for x in segments]),
        "facts": np.array([answer[2:] for answer in answers], float),
    }


def unpack_answers(arrays: Arrays) -> list[Answer]:
    if not arrays:
        return []
    states = np.split(arrays["states"], (arrays["lengths"] + 1).cumsum()[:-1])
    actions = np.split(arrays["actions"], arrays["lengths"].cumsum()[:-1])
    segments = list(map(Segment, states, actions, arrays["terminated"].tolist()))
    return [
        Answer(segments[2 * place], segments[2 * place + 1], choice, int(purpose), int(steps))
        for place, (choice, purpose, steps) in enumerate(arrays["facts"].tolist())
    ]
