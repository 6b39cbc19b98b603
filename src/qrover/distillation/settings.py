"""The settings of `distill`."""

from dataclasses import dataclass

from qrover.core.settings import Settings, setting

USUAL_LEAVES, MOST_LEAVES = 8, 256


@dataclass(frozen=True, kw_only=True)
class DistillSettings(Settings):
    max_leaves: int = setting(
        USUAL_LEAVES, "the most leaves of the rule's decision tree", at_least=1, at_most=MOST_LEAVES
    )
