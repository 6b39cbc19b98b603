"""The outer loop: progress, trials, stopping, Ctrl-C and checkpoints attach here, for every method."""

import contextlib
import dataclasses
import functools
import math
import time
from typing import Any

from qrover.api.results.run import Run, Stopped
from qrover.core.arrays import Arrays, nest, unnest
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import Interrupted, QroverError, StopTraining
from qrover.core.progress import Callback, Progress
from qrover.core.seeds import derive_seed
from qrover.envs.deadline import OutOfTime
from qrover.envs.episodes import Episodes
from qrover.envs.score import Score, scored
from qrover.policies.base import Policy
from qrover.storage.folder import RunFolder
from qrover.training.film import Camera
from qrover.training.history import History
from qrover.training.learner import Learner
from qrover.training.selection import FIRST_WAVE, Candidate, Selection
from qrover.training.settings import TrainSettings
from qrover.training.timing import Timing

CHECKPOINT_SHARE = 0.03  # of the time
_SHOWN = ("score", "value", "return", "epsilon", "episodes")


class Trainer:
    """`recorded` is every keyword of the run, for its folder."""

    def __init__(
        self, learner: Learner, settings: TrainSettings, recorded: dict[str, Any], folder: RunFolder | None
    ) -> None:
        self.learner, self.settings, self.recorded, self.folder = learner, settings, recorded, folder
        threshold = None if learner.converges else learner.simulator.threshold
        self.target = threshold if settings.target is None else settings.target
        self.timing, self.deadline = Timing(settings.time_limit), learner.simulator.deadline
        self.selection = Selection(
            learner, settings.seed, None if settings.steps else self.target, self.timing
        )
        self.history = History()
        self._unused_threshold = self.target is None and not learner.converges and not settings.steps
        self.origin: dict[str, Any] = {}  # for the record's details: what the user typed, and the like
        self._announced = (0, 0)
        self.budget = settings.steps or settings.max_steps or learner.max_steps
        self._earlier_seconds, self._earlier_steps = 0.0, 0
        self._step_seconds = math.inf
        self._started = time.monotonic()
        self._checkpoint_due = self._started + settings.checkpoint_seconds

    def resume(self, earlier: Run, checkpoint: Arrays) -> None:
        self.learner.restore(unnest("learner", checkpoint))
        self.learner.steps = self._earlier_steps = earlier.steps
        self.selection.restore(unnest("selection", checkpoint))
        self.history = History(earlier.columns)
        self._new_row()
        self._earlier_seconds = earlier.seconds

    def scored_again(self, earlier: Run) -> Run:
        """A finished run, with what its policy scores now on the same episodes."""
        assert earlier.score is not None
        self.deadline.at = self.timing.end_of_training
        count = earlier.score.count  # a time limit may have kept it below the plan
        score, episodes = self._score(earlier.policy, earlier.steps, lambda event: None, count)
        if math.isclose(score.mean, earlier.score.mean, rel_tol=1e-9):
            return earlier
        if score.count == count:
            self.origin["earlier_score"] = earlier.score.mean
        details = earlier.details | self.origin
        return dataclasses.replace(earlier, score=score, capped=int(episodes.capped.sum()), details=details)

    def run(self, notify: Callback) -> Run:
        """Train, choose, score and save. Whatever cuts that short, the work so far is saved first."""
        run, written = None, False
        try:
            run = self._finish(self._train(notify), notify)
            if self.folder:
                with uninterrupted():
                    self.folder.write(run.to_record(), run.tables(), self.state())
                written = True
                run.illustrate(self.folder)
        except KeyboardInterrupt:
            partial = run or self._checkpoint()
            saved = f", and saved in {self.folder.draft.path}" if self.folder else ""
            raise Interrupted(f"Stopped after {partial.steps:,} steps{saved}.", partial) from None
        except Exception:
            if not written and self.learner.steps > self._earlier_steps:
                with contextlib.suppress(QroverError):  # the first failure is the one to report
                    self._checkpoint()
            raise
        return run

    def _train(self, notify: Callback) -> Stopped:
        learner, selection, history = self.learner, self.selection, self.history
        self.timing.training_began = time.monotonic()
        self.deadline.at = self.timing.end_of_training
        selection.measure_again(history.trial_sizes())
        while not (stopped := self._reason_to_stop()):
            self._advance()
            trial_due = learner.steps < self.budget and selection.is_due(
                history.latest.get("return", math.nan)
            )
            if trial_due or learner.steps >= history.due:
                history.add(learner.steps, learner.figures())
            if trial_due:
                history.add(learner.steps, selection.trial())
            if self.folder and time.monotonic() >= self._checkpoint_due and not selection.confirmed:
                self._checkpoint()
            shown = {name: history.latest[name] for name in _SHOWN if name in history.latest}
            try:
                notify(Progress("training", learner.steps, self.budget, shown, learner, self._new_row()))
            except StopTraining:
                return "callback"
        return stopped

    def _advance(self) -> None:
        """Until a trial has timed an episode, training shows how long one takes."""
        learner, started, steps = self.learner, time.monotonic(), self.learner.steps
        with contextlib.suppress(OutOfTime):
            learner.advance(self.budget)
        if learner.steps > steps and not self.selection.timed:
            self._step_seconds = min(
                self._step_seconds, (time.monotonic() - started) / (learner.steps - steps)
            )
            ended, simulator = self.history.latest.get("episodes"), learner.simulator
            length = min(self.history.last / ended if ended else math.inf, simulator.max_episode_steps)
            self.timing.episode_seconds = self._step_seconds * length * simulator.parallel
        self.deadline.at = self.timing.end_of_training

    def _reason_to_stop(self) -> Stopped | None:
        if self.selection.confirmed:
            return "target"
        if self.learner.steps >= self.budget:
            return "steps" if self.settings.steps else "budget"
        if self.learner.settled and not self.settings.steps:
            return "settled"
        return "time_limit" if self.deadline.passed else None

    def _finish(self, stopped: Stopped, notify: Callback) -> Run:
        learner, selection = self.learner, self.selection
        self.deadline.at, end = self.timing.ends_of_choosing_and_scoring()
        if learner.steps > self.history.last or not self.history.rows:
            self.history.add(learner.steps, learner.figures())
        if learner.steps > selection.last or learner.steps == self._earlier_steps:
            self.history.add(learner.steps, selection.trial())
        best, seconds = selection.winner(), self._seconds()
        self.deadline.at = end
        score, episodes = self._score(best.policy, learner.steps, notify)
        stopped = "target" if selection.confirmed else stopped
        if episodes.starts:
            self.origin["masked"] = learner.simulator.masking.apart(episodes.starts[0][1])
        run = self._result(best, score, int(episodes.capped.sum()), stopped, seconds)
        if not self.settings.film:
            return run
        camera = Camera.of(learner.simulator, best.policy, self.settings.seed, float(episodes.lengths.mean()))
        return dataclasses.replace(run, camera=camera)

    def _score(
        self, policy: Policy, steps: int, notify: Callback, most: int | None = None
    ) -> tuple[Score, Episodes]:
        """On whole episodes, as many as the time allows. If it allows none, on what there is of the first."""
        learner, episodes, seed = self.learner, None, derive_seed(self.settings.seed, "score", steps)
        play = functools.partial(learner.play, policy, first=1 if self.settings.time_limit else FIRST_WAVE)
        try:
            for episodes, planned in scored(play, seed, self.settings.episodes):
                if most and len(episodes.returns) >= most:
                    break
                with contextlib.suppress(StopTraining):
                    notify(Progress("scoring", len(episodes.returns), planned, row=self._new_row()))
                self.deadline.check()
        except OutOfTime as late:
            if episodes is None:
                episodes = late.partial.first(1)
                self.origin["cut_by_time"] = int(episodes.lengths[0]) if episodes.capped[0] else None
        assert episodes is not None
        episodes = episodes.first(most) if most else episodes
        return Score.of_episodes(learner.sign * episodes.returns, episodes.repeated), episodes

    def _new_row(self) -> dict[str, float]:
        """The history's last row, if it has not been passed on as it now is."""
        row = self.history.rows[-1] if self.history.rows else {}
        earlier, self._announced = self._announced, (self.history.last, len(row))
        return {} if earlier == self._announced else {name: x for name, x in row.items() if x == x}

    def _checkpoint(self) -> Run:
        started = time.monotonic()
        run = self._result(self.selection.leader(), None, 0, "unfinished", self._seconds())
        if self.folder:
            self.folder.draft.write(run.to_record(), checkpoint=self.state(), report=False)
        now = time.monotonic()
        self._checkpoint_due = now + max(self.settings.checkpoint_seconds, (now - started) / CHECKPOINT_SHARE)
        return run

    def state(self) -> Arrays:
        return nest("learner", self.learner.state()) | nest("selection", self.selection.state())

    @property
    def details(self) -> dict[str, Any]:
        simulator = self.learner.simulator
        details: dict[str, Any] = {"id": simulator.id, "cap": simulator.max_episode_steps}
        if self._unused_threshold and simulator.registered.change:
            details["unused_threshold"] = simulator.registered._asdict()
        return details | self.origin

    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def _result(
        self, best: Candidate, score: Score | None, capped: int, stopped: Stopped, seconds: float
    ) -> Run:
        simulator = self.learner.simulator
        details, arrays = self.learner.exhibits()
        return Run(
            simulator.name,
            self.recorded,
            best.policy,
            score,
            steps=self.learner.steps,
            policy_steps=best.steps,
            seconds=seconds,
            stopped=stopped,
            target=self.target,
            capped=capped,
            cost=self.learner.sign < 0,
            columns=self.history.columns(),
            details=self.details | details,
            arrays=arrays,
        )
