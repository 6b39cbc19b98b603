"""The result of `sweep`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from qrover.api.results.base import Result, result_files
from qrover.api.results.run import Run
from qrover.core.arrays import Arrays
from qrover.core.estimate import Estimate
from qrover.policies.base import Policy
from qrover.storage.folder import RunFolder
from qrover.storage.record import Invocation, Record, SweepInfo
from qrover.tuning.ledger import Standing
from qrover.tuning.shelf import Shelf
from qrover.tuning.statistics import told_apart

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Configurations, best first, by the interquartile mean of their runs' scores.

    The leader's own figure is flattered by having been chosen. `score` is not: it comes from fresh seeds,
    or from the only configuration. `policy` is that of the winner's best run.
    """

    problem: str
    settings: dict[str, Any]
    ranking: list[Standing]
    score: Estimate | None
    policy: Policy | None
    rows: list[dict[str, Any]]  # one for each run
    finished: bool
    cost: bool
    curves: Arrays
    info: SweepInfo
    invocation: Invocation
    kept: dict[str, Record] = field(default_factory=dict)  # the runs of a sweep that had no folder

    @property
    def best(self) -> dict[str, Any]:
        """The winner's method and swept settings, as keywords of `train`."""
        return self.ranking[0].settings if self.ranking and self.ranking[0].score else {}

    @property
    def failures(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if row["error"]]

    @property
    def runs(self) -> "pl.DataFrame":
        """A row for each run. `folder` is where it is, inside the sweep's."""
        import polars as pl

        names = "configuration", "seed", "fresh", "score", "steps", "seconds", "stopped", "folder", "error"
        kinds = str, int, bool, float, int, float, str, str, str
        return pl.DataFrame(self.rows, schema=dict(zip(names, kinds, strict=True)))

    def to_frame(self) -> "pl.DataFrame":
        """A row for each configuration, best first."""
        import polars as pl

        names = "configuration", "score", "low", "high", "runs", "failed", "pruned", "steps", "seconds"
        kinds = str, float, float, float, int, int, bool, float, float
        rows = [(each.name, *_figures(each.score), *each[3:]) for each in self.ranking]
        return pl.DataFrame(rows, schema=dict(zip(names, kinds, strict=True)), orient="row")

    def tables(self) -> dict[str, "pl.DataFrame"]:
        return {"comparison": self.to_frame(), "runs": self.runs}

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the comparison and, if the sweep was given no `out`, a folder for each run inside."""
        with RunFolder.claim(path, overwrite) as folder:
            folder.keep_until_finished()
            folder.discard_draft()
            for name, record in self.kept.items():
                Run.from_record(record).save(folder.draft.path / name, overwrite)
            Shelf(folder, self.info.id, resume=False, overwrite=overwrite).publish()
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
        result = record.result
        assert record.sweep is not None
        ranking = [Standing(**x | {"score": _estimate(x["score"])}) for x in result["ranking"]]
        figures = ranking, _estimate(result["score"]), record.policy, result["runs"], result["finished"]
        return cls(
            record.problem,
            record.settings,
            *figures,
            result["cost"],
            record.history,
            record.sweep,
            record.invocation,
        )

    def _answer(self) -> str:
        if not self.finished:
            done = len(self.rows) - len(self.failures)
            lines = [f"The sweep of {self.problem} is unfinished, with {_counted(done, 'run')} done."]
        else:
            lines = self._verdict() if self.best else [f"No run on {self.problem} finished."]
        if self.info.measure == "value":
            discount = self.settings["discount"]
            lines.append(f"Each run is judged by its exact value from the start, at discount {discount:g}.")
        if failures := self.failures:
            first = "{configuration}, seed {seed}: {error}".format_map(failures[0])
            lines.append(f"{len(failures):,} of {_counted(len(self.rows), 'run')} failed. The first, {first}")
        return "\n".join(lines)

    def _verdict(self) -> list[str]:
        (winner, *others), verb = self.ranking, "costs" if self.cost else "scores"
        assert winner.score is not None
        if not others:
            return [f"{winner.name} {verb} {_spoken(winner.score)} on {self.problem}, {_over(winner.score)}."]
        lines = [f"The best of {len(self.ranking):,} configurations on {self.problem} is {winner.name}."]
        if self.score:
            lines.append(f"Run again, it {verb} {_spoken(self.score)}, {_over(self.score, 'fresh seed')}.")
        else:
            lines.append("It was not scored again on fresh seeds, so its figure is flattered by the choice.")
        rivals = [x for x in others if x.score and not x.pruned and not told_apart(winner.score, x.score)]
        if rivals:
            named = rivals[0].name + (f" or {len(rivals) - 1:,} more" if rivals[1:] else "")
            lines.append(f"These seeds cannot tell it from {named}.")
        return lines

    def __repr__(self) -> str:
        state = f"score {self.score}" if self.score else "not scored" if self.finished else "unfinished"
        return f"<Comparison: {_counted(len(self.rows), 'run')} on {self.problem}, {state}>"


def _estimate(saved: Any) -> Estimate | None:
    return saved and Estimate.from_dict(saved)


def _figures(score: Estimate | None) -> tuple[Any, ...]:
    return (score.mean, score.low, score.high, score.count) if score else (None, None, None, 0)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _spoken(score: Estimate) -> str:
    return str(score) if score.count > 1 else f"{score.mean:.4g}"


def _over(score: Estimate, noun: str = "seed") -> str:
    counted = _counted(score.count, noun)
    return (
        f"as the interquartile mean of {counted}"
        if score.count > 1
        else f"from {counted}, which proves little"
    )
