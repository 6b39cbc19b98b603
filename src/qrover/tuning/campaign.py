"""Running a design: what is missing is sent to the workers, and what comes back is kept and noted."""

import contextlib
import dataclasses
import importlib
import math
import time
from collections.abc import Callable, Iterator, Sequence

from qrover.api.resuming import with_features
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import Interrupted, StopTraining
from qrover.core.progress import Callback, Progress
from qrover.envs.processes import Failure
from qrover.policies.base import Policy
from qrover.storage.folder import RunFolder
from qrover.training.trainer import CHECKPOINT_SHARE
from qrover.tuning.comparison import Comparison
from qrover.tuning.design import Configuration, Design
from qrover.tuning.job import Hurdles, Job, Reply, seeds_a_job
from qrover.tuning.ledger import Ledger, Outcome
from qrover.tuning.search import Search
from qrover.tuning.shelf import Shelf

SECONDS_BETWEEN_SUMMARIES = 10.0

# From jobs, and a function to call while waiting, to each job with its replies.
Executor = Callable[[Sequence[Job], Callable[[], object]], Iterator[tuple[Job, list[Reply]]]]


class Campaign:
    """Making one checks every configuration. `blank` is the result before any run."""

    def __init__(self, design: Design, shelf: Shelf, blank: Comparison, folder: RunFolder | None) -> None:
        self.design, self.shelf, self.blank, self.folder = design, shelf, blank, folder
        self.ledger = Ledger(design.seeds, -1.0 if blank.cost else 1.0, design.settings.confidence)
        self.search = Search(design, self.ledger) if design.search else None
        self.grid = [] if self.search else design.configurations()
        for configuration in self.grid:
            design.check(configuration)
        self.first_failure: Failure | None = None
        self._winner: Configuration | None = None
        self._done = self._failed = self._asked = 0
        self._summary_due = math.inf

    def run(self, execute: Executor, notify: Callback) -> Comparison:
        """Whatever cuts the sweep short, its finished runs are already saved, and its summary follows."""
        self._execute, self._notify = execute, notify
        try:
            self._compare()
        except StopTraining:
            return self._summarise(finished=False)
        except KeyboardInterrupt:
            partial, kept = self._summarise(finished=False), self._done - self._failed
            saved = f", and saved in {self.folder.draft.path}" if self.folder else ""
            raise Interrupted(f"Stopped with {kept:,} of the runs finished{saved}.", partial) from None
        except Exception:
            with contextlib.suppress(Exception):  # the first failure is the one to report
                self._summarise(finished=False)
            raise
        return self._summarise(finished=True)

    def _compare(self) -> None:
        self._summary_due = time.monotonic() + SECONDS_BETWEEN_SUMMARIES
        if self.search:
            self.search.run(self._complete)
        else:
            self._complete(self.grid, self.design.seeds)
        leader, *others = self.ledger.ranked()
        if others and any(not run.error for run in self.ledger.of(leader)):
            self._winner = leader
            self._complete([leader], self.design.fresh_seeds)

    def _complete(
        self, configurations: Sequence[Configuration], seeds: Sequence[int], hurdles: Hurdles = ()
    ) -> None:
        jobs = []
        for each in configurations:
            missing, size = self._missing(each, seeds), seeds_a_job(self.design.simulator, each)
            groups = (missing[at : at + size] for at in range(0, len(missing), size))
            jobs += [Job(each, group, hurdles, size > 1, self.design.measure) for group in groups]
        place = {seed: place for place, seed in enumerate(seeds)}
        jobs.sort(key=lambda job: place[job.seeds[0]])  # so that a sweep that is cut short compares them all
        for job, replies in self._execute(jobs, self._tick):
            for seed, reply in zip(job.seeds, replies, strict=True):
                with uninterrupted():
                    self._receive(job.configuration, seed, reply)
            self._tick()

    def _missing(self, configuration: Configuration, seeds: Sequence[int]) -> list[int]:
        known = self.ledger.outcomes.setdefault(configuration, {})
        for seed in (seed for seed in seeds if seed not in known):
            self._asked += 1
            if record := self.shelf.find(configuration.folder(seed)):
                known[seed] = Outcome.of(record, self.design.measure)
                self._done += 1
        return [seed for seed in seeds if seed not in known]

    def _receive(self, configuration: Configuration, seed: int, reply: Reply) -> None:
        if isinstance(reply, Failure):
            outcome = Outcome(error=reply.message[:500] or reply.kind.__name__)
            self.first_failure, self._failed = self.first_failure or reply, self._failed + 1
        else:
            outcome = Outcome.of(self.shelf.put(configuration.folder(seed), reply), self.design.measure)
        self.ledger.outcomes[configuration][seed] = outcome
        self._done += 1

    def _tick(self) -> None:
        if self.folder:
            self._warm_up()
        if self.folder and (started := time.monotonic()) >= self._summary_due:
            self._summarise(finished=False)
            now = time.monotonic()
            self._summary_due = now + max(SECONDS_BETWEEN_SUMMARIES, (now - started) / CHECKPOINT_SHARE)
        figures = {"failed": self._failed} if self._failed else {}
        if self.search and not self._winner:
            figures["trials"] = len(self.ledger.outcomes)
        self._notify(
            Progress("scoring the winner" if self._winner else "runs", self._done, self._asked, figures)
        )

    def _warm_up(self) -> None:
        """Import what the summary needs while the workers run, and not after them with every core idle."""
        with uninterrupted():
            for name in ("polars", "scipy.special"):
                importlib.import_module(name)

    def _summarise(self, finished: bool) -> Comparison:
        ledger, ranked = self.ledger, self.ledger.ranked()
        ranking = [ledger.standing(each) for each in ranked]
        result = dataclasses.replace(
            self.blank,
            ranking=ranking,
            rows=ledger.rows(),
            curves=ledger.curves(ranked),
            kept=self.shelf.kept,
        )
        if finished:
            fresh = self._winner and ledger.standing(self._winner, self.design.fresh_seeds)
            score = (fresh or ranking[0]).score
            result = dataclasses.replace(result, finished=True, score=score, policy=self._policy(ranked[0]))
        if self.folder and finished and result.best:
            self.shelf.publish()
            self.folder.write(result.to_record(), result.tables())
        elif self.folder:
            self.folder.draft.write(result.to_record(), result.tables())
        return result

    def _policy(self, winner: Configuration) -> Policy | None:
        runs = sorted(self.ledger.outcomes[winner].items())
        scores = {seed: self.ledger.sign * run.score for seed, run in runs if not run.error}
        if not scores:
            return None
        policy = self.shelf.get(winner.folder(max(scores, key=scores.__getitem__))).policy
        return policy and with_features(policy, winner.keywords.get("features"))
