"""The loop of a sweep: have the missing runs trained, store what comes back, and run the winner again."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from qrover.core.concurrency import uninterrupted
from qrover.core.errors import QroverError
from qrover.core.progress import Callback, Progress
from qrover.policies.base import Policy
from qrover.tuning.configurations import Configuration, SweepPlan
from qrover.tuning.results import RunOutcome, ScoreOverSeeds, SweepResults
from qrover.tuning.search import HyperparameterSearch, PruningThreshold
from qrover.tuning.store import FinishedRun, RunStore
from qrover.workers.process import Failure, WorkerDied

LONGEST_ERROR = 500


class RunRequest(NamedTuple):
    """What one worker trains: a seed of a configuration or, if they learn in `one_program`, several."""

    configuration: Configuration
    seeds: Sequence[int]
    thresholds: Sequence[PruningThreshold] = ()
    one_program: bool = False


RunReply = list[FinishedRun] | Failure  # a run for each seed; a failure spoils all that share a program
# From requests, and a function to call while waiting, to each request with its reply, in any order.
Executor = Callable[
    [Sequence[RunRequest], Callable[[], object]], Iterator[tuple[RunRequest, RunReply | WorkerDied]]
]


class SweepRunner:
    """Making one checks every configuration. If `run` is cut short, its finished runs are already stored."""

    def __init__(self, plan: SweepPlan, store: RunStore) -> None:
        self.plan, self.store = plan, store
        self.results = SweepResults(plan.seeds, cost=plan.simulator.cost, confidence=plan.settings.confidence)
        self._search = HyperparameterSearch(plan, self.results) if plan.search else None
        self._grid = [] if self._search else plan.grid_configurations()
        for configuration in self._grid:
            plan.check(configuration)
        self.first_failure: Failure | None = None
        self.requested = self.finished = self.failed = 0  # runs
        self._winner: Configuration | None = None  # set once it has been chosen from several

    def run(self, execute: Executor, notify: Callback) -> None:
        self._execute, self._notify = execute, notify
        if self._search:
            self._search.run(self._run_seeds)
        else:
            self._run_seeds(self._grid, self.plan.seeds)
        leader, *others = self.results.ranked()
        if others and any(not run.error for run in self.results.runs_of(leader)):
            self._winner = leader
            self._run_seeds([leader], self.plan.fresh_seeds)

    def final_score(self) -> ScoreOverSeeds | None:
        """That of the winner on fresh seeds or, if there was nothing to choose, of the only configuration."""
        if self._winner:
            return self.results.summary(self._winner, self.plan.fresh_seeds).score
        return self.results.summary(self.results.ranked()[0]).score

    def best_policy(self) -> Policy | None:
        """That of the winner's best run."""
        winner = self._winner or self.results.ranked()[0]
        seed = self.results.best_seed(winner)
        return None if seed is None else self.store.get(winner.folder(seed)).policy

    def _run_seeds(
        self,
        configurations: Sequence[Configuration],
        seeds: Sequence[int],
        thresholds: Sequence[PruningThreshold] = (),
    ) -> None:
        requests = []
        for configuration in configurations:
            missing, size = (
                self._missing_seeds(configuration, seeds),
                self.plan.seeds_per_program(configuration),
            )
            groups = (missing[first : first + size] for first in range(0, len(missing), size))
            requests += [
                RunRequest(configuration, group, thresholds, one_program=size > 1) for group in groups
            ]
        # They go seed by seed, so that a sweep that is cut short has still tried every configuration.
        position = {seed: position for position, seed in enumerate(seeds)}
        requests.sort(key=lambda request: position[request.seeds[0]])
        for request, reply in self._execute(requests, self._report_progress):
            self._record(request, reply)
            self._report_progress()

    def _missing_seeds(self, configuration: Configuration, seeds: Sequence[int]) -> list[int]:
        """Those that are still to run. Any that the store already holds are taken into the results."""
        outcomes = self.results.outcomes.setdefault(configuration, {})
        for seed in (seed for seed in seeds if seed not in outcomes):
            self.requested += 1
            if record := self.store.find(configuration.folder(seed)):
                outcomes[seed] = RunOutcome.of(record, self.plan.measure)
                self.finished += 1
        return [seed for seed in seeds if seed not in outcomes]

    def _record(self, request: RunRequest, reply: RunReply | WorkerDied) -> None:
        outcomes = self.results.outcomes[request.configuration]
        if isinstance(reply, WorkerDied):
            reply = Failure(QroverError, f"It crashed twice: {reply}.")
        if isinstance(reply, Failure):
            failed = RunOutcome(error=reply.message[:LONGEST_ERROR] or reply.kind.__name__)
            outcomes |= dict.fromkeys(request.seeds, failed)
            self.first_failure = self.first_failure or reply
            self.failed += len(request.seeds)
            return
        for seed, run in zip(request.seeds, reply, strict=True):
            with uninterrupted():  # so that the results list every run that has a folder
                record = self.store.put(request.configuration.folder(seed), run)
                outcomes[seed] = RunOutcome.of(record, self.plan.measure)
                self.finished += 1

    def _report_progress(self) -> None:
        figures = {"failed": self.failed} if self.failed else {}
        if self._search and not self._winner:
            figures["trials"] = len(self.results.outcomes)
        task = "scoring the winner" if self._winner else "runs"
        self._notify(Progress(task, self.finished + self.failed, self.requested, figures))
