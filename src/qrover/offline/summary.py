"""The rule that stands for a fitted policy, as a result holds it."""

from typing import NamedTuple, Self

import numpy as np

from qrover.core.arrays import Arrays, nest, unnest
from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject
from qrover.policies.packing import pack_policy, unpack_policy
from qrover.policies.rules import RulePolicy

SHORT_TABLE = 12  # changes, which are as easy to read as a rule


def is_short_table(by_state: Arrays) -> bool:
    return "advised_action" in by_state and int(np.sum(by_state["advised_action"] >= 0)) <= SHORT_TABLE


class FittedRule(NamedTuple):
    """A small decision tree from a log. `by_leaves` has the cross-fitted gain of each size that was tried."""

    policy: RulePolicy
    by_leaves: dict[int, Estimate]

    @property
    def gain(self) -> Estimate:
        return self.by_leaves[self.policy.leaves]

    def __str__(self) -> str:
        return str(self.policy)

    def to_stored(self) -> tuple[JsonObject, Arrays]:
        by_leaves = {str(leaves): gain.as_dict() for leaves, gain in self.by_leaves.items()}
        figures = {"sentences": self.policy.sentences(), "gain": self.gain.as_dict(), "by_leaves": by_leaves}
        return figures, nest("rule", pack_policy(self.policy))

    @classmethod
    def from_stored(cls, figures: JsonObject, arrays: Arrays) -> Self:
        policy = unpack_policy(unnest("rule", arrays))
        assert isinstance(policy, RulePolicy)
        return cls(policy, {int(leaves): Estimate.from_dict(x) for leaves, x in figures["by_leaves"].items()})
