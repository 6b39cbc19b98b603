"""What is known of a learned reward, from answers that had no part in fitting it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from qrover.core.errors import counted
from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject
from qrover.feedback.bradley_terry import RewardEnsemble
from qrover.feedback.comparisons import TIE, Answer

NAMED_SHARE, MOST_NAMED = 0.1, 3  # of the inputs that a sentence names


@dataclass(frozen=True)
class PreferenceSummary:
    """A share is of the comparisons that the judge could tell apart, and None where there were none."""

    comparisons: int
    ties: int
    agreement: Estimate | None  # how often the reward ranks a held-out pair as the judge did
    preferred: Estimate | None  # how often the judge preferred the final policy to an earlier one
    final_ties: int  # how often the judge could not tell those apart
    depends_on: dict[str, float]  # each input's share in how the reward tells clips apart

    @classmethod
    def of(
        cls,
        answers: Sequence[Answer],
        ensemble: RewardEnsemble | None,
        hits: Sequence[bool],
        wins: Sequence[float],
    ) -> Self:
        """`wins` has 1, 0 or TIE for each comparison of the final policy."""
        decided = [x for x in wins if x != TIE]
        return cls(
            comparisons=len(answers),
            ties=sum(x.choice == TIE for x in answers),
            agreement=Estimate.of_flags(hits) if len(hits) else None,
            preferred=Estimate.of_flags(decided) if decided else None,
            final_ties=len(wins) - len(decided),
            depends_on=ensemble.dependence if ensemble else {},
        )

    def as_dict(self) -> JsonObject:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: JsonObject) -> Self:
        shares = {
            name: saved[name] and Estimate.from_dict(saved[name]) for name in ("agreement", "preferred")
        }
        fields: JsonObject = saved | shares
        return cls(**fields)

    def policy_sentence(self) -> str:
        ties = f" The judge could not tell {self.final_ties:,} more apart." * bool(self.final_ties)
        if self.preferred:
            return f"The judge preferred the final policy to earlier ones in {_share(self.preferred)}.{ties}"
        if self.final_ties:
            return (
                "The judge could not tell the final policy from earlier ones, in "
                f"{counted(self.final_ties, 'pair')}."
            )
        return "The judge has not compared the final policy with earlier ones."

    def reward_sentences(self) -> list[str]:
        learned = f"The judge made {counted(self.comparisons, 'comparison')}"
        if self.agreement is None:
            return [f"{learned}. No held-out comparison was decided, so the learned reward is untested."]
        lines = [f"{learned}. The learned reward agrees with held-out ones in {_share(self.agreement)}."]
        lines += ["That may be no better than chance."] * (self.agreement.low <= 0.5)
        named = [f"{name} ({share:.0%})" for name, share in self.depends_on.items() if share >= NAMED_SHARE]
        return lines + [f"It depends most on {', '.join(named[:MOST_NAMED])}."] * bool(named)


def agreements(ensemble: RewardEnsemble, answers: Sequence[Answer]) -> list[bool]:
    """For each answer that is no tie, whether the reward ranks its clips alike."""
    decided = [x for x in answers if x.choice != TIE]
    first, second = (ensemble.model.returns([x[side] for x in decided]) for side in (0, 1))  # type: ignore[misc]
    return (np.sign(second - first) == [2 * x.choice - 1 for x in decided]).tolist()


def _share(share: Estimate) -> str:
    interval = f"{100 * share.confidence:g}% interval {share.low:.0%} to {share.high:.0%}"
    return f"{round(share.mean * share.count):,} of {share.count:,} pairs ({share.mean:.0%}; {interval})"
