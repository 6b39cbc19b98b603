"""The result of `sweep`."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from qrover.api.results.base import Result, result_files
from qrover.api.results.run import Run
from qrover.core.arrays import Arrays
from qrover.core.errors import counted
from qrover.core.serialization import JsonObject
from qrover.policies.base import Policy
from qrover.storage.folder import RunFolder
from qrover.storage.record import Invocation, Record, SweepInfo
from qrover.tuning.results import ConfigurationSummary, ScoreOverSeeds
from qrover.tuning.store import RunStore

if TYPE_CHECKING:
    import polars as pl

_RUN_COLUMNS: dict[str, type] = {
    "configuration": str,
    "seed": int,
    "fresh": bool,
    "score": float,
    "steps": int,
    "seconds": float,
    "stopped": str,
    "folder": str,
    "error": str,
}
_CONFIGURATION_COLUMNS: dict[str, type] = {
    "configuration": str,
    "score": float,
    "low": float,
    "high": float,
    "runs": int,
    "failed": int,
    "pruned": bool,
    "steps": float,
    "seconds": float,
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison(Result):
    """Configurations, best first, by the interquartile mean of their runs' scores.

    The leader's own figure is biased by having been chosen. `score` is not: it comes from fresh seeds, or
    from the only configuration. `policy` is that of the winner's best run.
    """

    problem: str
    settings: JsonObject
    cost: bool
    info: SweepInfo
    invocation: Invocation
    finished: bool = False
    ranking: list[ConfigurationSummary] = field(default_factory=list)
    score: ScoreOverSeeds | None = None
    policy: Policy | None = None
    rows: list[JsonObject] = field(default_factory=list)  # one for each run
    curves: Arrays = field(default_factory=dict)  # the leaders' learning curves
    kept: dict[str, Record] = field(default_factory=dict)  # the runs of a sweep that had no folder

    @property
    def best(self) -> JsonObject:
        """The winner's method and swept settings, as keywords of `train`."""
        return self.ranking[0].settings if self.ranking and self.ranking[0].score else {}

    @property
    def failures(self) -> list[JsonObject]:
        return [row for row in self.rows if row["error"]]

    @property
    def runs(self) -> "pl.DataFrame":
        """A row for each run. `folder` is where it is, inside the sweep's."""
        import polars as pl

        return pl.DataFrame(self.rows, schema=_RUN_COLUMNS)

    def to_frame(self) -> "pl.DataFrame":
        """A row for each configuration, best first."""
        import polars as pl

        return pl.DataFrame(
            [_configuration_row(each) for each in self.ranking], schema=_CONFIGURATION_COLUMNS
        )

    def tables(self) -> dict[str, "pl.DataFrame"]:
        return {"comparison": self.to_frame(), "runs": self.runs}

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the comparison and, if the sweep was given no `out`, a folder for each run inside."""
        with RunFolder.claim(path, overwrite) as folder:
            folder.keep_until_finished()
            folder.discard_draft()
            for name, record in self.kept.items():
                Run.from_record(record).save(folder.draft.path / name, overwrite)
            RunStore(folder, self.info.id, resume=False, overwrite=overwrite).publish()
            folder.put(result_files(self))
        return folder.path

    def to_record(self) -> Record:
        result = {
            "best": self.best,
            "score": self.score and self.score.as_dict(),
            "cost": self.cost,
            "finished": self.finished,
            "failed": len(self.failures),
            "ranking": [x._asdict() | {"score": x.score and x.score.as_dict()} for x in self.ranking],
            "runs": self.rows,
        }
        return Record(
            kind="sweep",
            problem=self.problem,
            settings=self.settings,
            result=result,
            answer=self._answer(),
            policy=self.policy,
            history=self.curves,
            invocation=self.invocation,
            sweep=self.info,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        if record.sweep is None:
            raise ValueError("it lacks a part of a sweep")
        result, scores = record.result, defaultdict[tuple[str, bool], list[float]](list)
        for row in result["runs"]:
            if row["score"] is not None and not row["error"]:
                scores[row["configuration"], row["fresh"]].append(row["score"])

        def score(saved: JsonObject | None, name: str, fresh: bool) -> ScoreOverSeeds | None:
            return ScoreOverSeeds.from_saved(saved, scores[name, fresh]) if saved else None

        ranking = [
            ConfigurationSummary(**each | {"score": score(each["score"], each["name"], fresh=False)})
            for each in result["ranking"]
        ]
        return cls(
            problem=record.problem,
            settings=record.settings,
            cost=result["cost"],
            info=record.sweep,
            invocation=record.invocation,
            finished=result["finished"],
            ranking=ranking,
            score=score(result["score"], ranking[0].name, fresh=len(ranking) > 1) if ranking else None,
            policy=record.policy,
            rows=result["runs"],
            curves=record.history,
        )

    def _answer(self) -> str:
        if not self.finished:
            done = len(self.rows) - len(self.failures)
            lines = [f"The sweep of {self.problem} is unfinished, with {counted(done, 'run')} done."]
        else:
            lines = self._about_the_winner() if self.best else [f"No run on {self.problem} finished."]
        if self.info.measure == "value":
            discount = self.settings["discount"]
            lines.append(f"Each run is judged by its value from the start, at discount {discount:g}.")
        if failures := self.failures:
            first = "{configuration}, seed {seed}: {error}".format_map(failures[0])
            lines.append(f"{len(failures):,} of {counted(len(self.rows), 'run')} failed. The first, {first}")
        return "\n".join(lines)

    def _about_the_winner(self) -> list[str]:
        (winner, *others), verb = self.ranking, "costs" if self.cost else "scores"
        assert winner.score is not None
        if not others:
            figure, basis = _score_and_basis(winner.score, "seed")
            return [f"{winner.name} {verb} {figure} on {self.problem}, {basis}."]
        lines = [f"The best of {len(self.ranking):,} configurations on {self.problem} is {winner.name}"]
        rivals = [(x.name, x.score) for x in others if x.score and not x.pruned]
        if close := [name for name, score in rivals if not winner.score.differs_from(score)]:
            named = close[0] + (f" and {len(close) - 1:,} more" if close[1:] else "")
            lines[0] += f", but on these seeds it and {named} cannot be told apart"
        elif rivals:
            lines[0] += f", ahead of {rivals[0][0]} by {winner.score.lead_over(rivals[0][1])}"
        lines[0] += "."
        if self.score:
            figure, basis = _score_and_basis(self.score, "fresh seed")
            lines.append(f"Run again, it {verb} {figure}, {basis}.")
        else:
            lines.append("It was not scored again on fresh seeds, so its figure has selection bias.")
        return lines

    def __repr__(self) -> str:
        state = f"score {self.score}" if self.score else "not scored" if self.finished else "unfinished"
        return f"<Comparison: {counted(len(self.rows), 'run')} on {self.problem}, {state}>"


def _configuration_row(summary: ConfigurationSummary) -> JsonObject:
    score = summary.score
    return summary._asdict() | {
        "configuration": summary.name,
        "score": score and score.mean,
        "low": score and score.low,
        "high": score and score.high,
        "runs": score.count if score else 0,
    }


def _score_and_basis(score: ScoreOverSeeds, noun: str) -> tuple[str, str]:
    """A score as text, and a clause on the seeds that it rests on."""
    seeds = counted(score.count, noun)
    if score.count == 1:
        return f"{score.mean:.4g}", f"from {seeds}, which proves little"
    if score.identical:
        return score.text_parts()[0], f"and all {seeds} gave the same"
    return str(score), f"as the interquartile mean of {seeds}"
