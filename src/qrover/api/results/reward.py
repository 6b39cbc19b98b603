"""What `fit_reward` returns."""

from dataclasses import dataclass, replace
from typing import Self

from qrover.api.results.base import Result
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.feedback.inputs import LogInputs
from qrover.feedback.reward_model import RewardModel
from qrover.feedback.summary import PreferenceSummary
from qrover.logs.log import Log
from qrover.policies.spaces import Action, Observation
from qrover.storage.record import Record

LEARNED_NOTE = (
    "The rewards were learned from preferences. Figures are in their unit, and take them for true, so an "
    "interval leaves out their own error."
)


@dataclass(frozen=True, eq=False, repr=False)
class RewardFit(Result):
    """A learned reward. Call it with a state, an action and the next state.

    Its `agreement` is that of a fit which did not see a fifth of the choices.
    """

    reward_model: RewardModel
    preferences: PreferenceSummary
    problem: str
    relabelled: Log | None = None

    def __call__(
        self, state: Observation, action: Action, next_state: Observation, terminated: bool = False
    ) -> float:
        return self.reward_model(state, action, next_state, terminated)

    @property
    def agreement(self) -> Estimate | None:
        return self.preferences.agreement

    @property
    def log(self) -> Log:
        """The log that it was fitted to, with the learned rewards."""
        if self.relabelled is None:
            raise InputError("a saved reward does not hold its log. Read that again, and give it to relabel.")
        return self.relabelled

    def relabel(self, log: Log) -> Log:
        """Any log that has the same columns, with the learned rewards in place of its own."""
        if not isinstance(log, Log):
            raise InputError(f"relabel needs a Log, not a {type(log).__name__}. Read one with Log.read.")
        inputs = self.reward_model.inputs
        assert isinstance(inputs, LogInputs)
        reward = self.reward_model.of_rows(*inputs.of_log(log), log.terminated)
        learned = {"reward": reward, "cost": False, "has_rewards": True, "paths": ()}
        raw = log.binning and log.binning._replace(raw=replace(log.binning.raw, **learned))  # type: ignore[arg-type]
        return replace(log, **learned, binning=raw, notes=(*log.notes, LEARNED_NOTE))  # type: ignore[arg-type]

    def to_record(self) -> Record:
        return Record(
            kind="reward",
            problem=self.problem,
            settings={},
            result={"preferences": self.preferences.as_dict()},
            answer="\n".join(self.preferences.reward_sentences()),
            arrays=self.reward_model.to_arrays(),
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        summary = PreferenceSummary.from_dict(record.result["preferences"])
        return cls(RewardModel.from_arrays(record.arrays), summary, record.problem)

    def __repr__(self) -> str:
        return f"<RewardFit of {self.problem}: {self.preferences.comparisons:,} choices>"
