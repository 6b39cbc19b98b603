"""The result of simulating bandits."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from qrover.agents.bandits.settings import CURVES, SimulationSettings
from qrover.api.results.base import Result
from qrover.core.arrays import Arrays
from qrover.core.errors import counted
from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject
from qrover.storage.record import BanditInfo, Invocation, Record

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Result):
    """For each method, means over runs with their intervals.

    `regret` is what the pulls gave away against the best arm, by the arms' true means. `best` is the share
    of pulls on a best arm and `reward` their true mean, both since the row before in the `history`.
    """

    settings: SimulationSettings
    arms: dict[str, float]  # their means, by name; empty for the testbed
    best_mean: float  # of the best arm, over the runs
    lai_robbins: float | None
    columns: Arrays

    @property
    def history(self) -> "pl.DataFrame":
        """By `pull`: `METHOD_regret`, `METHOD_best` and `METHOD_reward`, each with `_low` and `_high`."""
        import polars as pl

        return pl.DataFrame(self.columns)

    @property
    def regret(self) -> dict[str, Estimate]:
        return self._last("regret")

    @property
    def best(self) -> dict[str, Estimate]:
        return self._last("best")

    @property
    def reward(self) -> dict[str, Estimate]:
        return self._last("reward")

    def _last(self, curve: str) -> dict[str, Estimate]:
        def estimate(name: str) -> Estimate:
            mean, low, high = (float(self.columns[name + end][-1]) for end in ("", "_low", "_high"))
            return Estimate(mean, low, high, self.settings.runs, self.settings.confidence)

        return {method: estimate(f"{method}_{curve}") for method in self.settings.method}

    def to_record(self) -> Record:
        settings, figures = self.settings, {curve: self._last(curve) for curve in CURVES}
        result: JsonObject = {"best_mean": self.best_mean, "lai_robbins": self.lai_robbins}
        result["methods"] = {
            x: {curve: figures[curve][x].as_dict() for curve in CURVES} for x in settings.method
        }
        problem = f"the {settings.testbed}-armed testbed" if settings.testbed else f"{len(self.arms)} arms"
        return Record(
            kind="bandit",
            problem=problem,
            settings=settings.as_dict(),
            result=result,
            answer=self._answer(problem),
            history=self.columns,
            invocation=Invocation(given=tuple(settings.changed())),
            bandit=BanditInfo(means=self.arms),
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(
            settings=SimulationSettings(**record.settings),
            arms=(record.bandit or BanditInfo()).means,
            best_mean=record.result["best_mean"],
            lai_robbins=record.result["lai_robbins"],
            columns=record.history,
        )

    def _answer(self, problem: str) -> str:
        regret, settings = self.regret, self.settings
        leader, *others = sorted(regret, key=lambda method: regret[method].mean)
        basis = f"after {settings.pulls:,} pulls in each of {counted(settings.runs, 'run')}"
        if not others:
            return f"On {problem}, {leader} had a regret of {regret[leader]}, {basis}."
        best, second = regret[leader], regret[others[0]]
        verdict = f"{leader} had the least regret, less than {others[0]} by"
        if not best.differs_from(second):
            verdict = f"{leader} and {others[0]} cannot be told apart: {leader} had less regret by"
        return f"On {problem}, {verdict} {best.lead_over(second)}.\nIts regret was {best}, {basis}."

    def __repr__(self) -> str:
        regrets = ", ".join(f"{method} {regret.mean:.4g}" for method, regret in self.regret.items())
        return f"<Simulation: regret after {self.settings.pulls:,} pulls: {regrets}>"
