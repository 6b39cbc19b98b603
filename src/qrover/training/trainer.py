"""The trainer: the outer loop of every algorithm, where evaluation, stopping and checkpoints attach."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from qrover.core.arrays import Arrays, nest, unnest
from qrover.core.errors import StopTraining
from qrover.core.estimate import Estimate
from qrover.core.objective import signed
from qrover.core.progress import Callback, Progress
from qrover.envs.evaluation import Episodes, EpisodesCutShort
from qrover.envs.rollout import OutOfTime
from qrover.envs.score import Score, estimate_metrics, score_episodes
from qrover.policies.base import Policy
from qrover.training.history import TrainingHistory
from qrover.training.learner import Learner
from qrover.training.result import StopReason, TrainingInfo, TrainingResult
from qrover.training.selection import FIRST_BATCH, EvaluatedPolicy, PolicySelection, TimeBudget
from qrover.training.settings import TrainSettings

Finished = TypeVar("Finished", bound=TrainingResult)

LATEST_START = 0.1  # of a time limit: the most that is left unused, for fear that an advance would be cut
CHECKPOINT_SHARE = 0.03  # of the time
_SHOWN_IN_PROGRESS = ("score", "value", "return", "epsilon", "episodes")


class Trainer:
    """Has a learner advance until a reason to stop, keeps its best policy, and scores that.

    A time limit counts from `called`, a moment on the monotonic clock, or else from now.
    """

    def __init__(self, learner: Learner, settings: TrainSettings, called: float | None = None) -> None:
        self.learner, self.settings = learner, settings
        self.scored_on = simulator = learner.eval_simulator or learner.simulator
        self.budget = settings.stop_at or settings.steps or settings.max_steps or learner.max_steps
        threshold = None if learner.keeps_latest_policy or settings.select else simulator.threshold
        self.target = threshold if settings.target is None else settings.target
        self.time_budget, self.deadline = TimeBudget(settings.time_limit, called), simulator.deadline
        lowest = settings.select.startswith("-") if settings.select else simulator.cost
        stops_at = (
            None if settings.steps or settings.stop_at or self.target is None else signed(self.target, lowest)
        )
        self.selection = PolicySelection(
            learner, stops_at, self.time_budget, settings.select, settings.keep_step
        )
        self.history = TrainingHistory(simulator.cost)
        self.info = self._first_info()
        self.earlier_steps, self._earlier_seconds = 0, 0.0  # of the run that this one resumes
        self._step_seconds, self._started = math.inf, time.monotonic()
        self._advance_seconds = 0.0  # of the latest
        self.episode_length = 0.0  # the mean of the scored episodes
        self._metrics: dict[str, Estimate] = {}  # of the same

    def run(self, notify: Callback, save_checkpoint: Callable[[], object] | None = None) -> TrainingResult:
        """Train, choose and score. `save_checkpoint` is called from time to time, between two advances."""
        stopped = self._train(notify, save_checkpoint)
        learner, selection, history = self.learner, self.selection, self.history
        self.deadline.at, end = self.time_budget.ends_of_selection_and_scoring()
        if learner.steps > history.last or not history.rows:
            history.add(learner.steps, learner.metrics())
        if learner.steps > selection.last or learner.steps == self.earlier_steps:
            history.add(learner.steps, selection.evaluate())
        best, seconds = selection.best(), self._seconds()
        if selection.timed:
            selection.check_selected(history.columns())
        self.deadline.at = end
        score, capped = self._score(best.policy, learner.steps, notify)
        return self._result(best, "target" if selection.confirmed else stopped, seconds, score, capped)

    def unfinished(self) -> TrainingResult:
        """The run so far, with the best policy so far and no score."""
        return self._result(self.selection.best_so_far(), "unfinished", self._seconds())

    def state(self) -> Arrays:
        """The checkpoint."""
        return nest("learner", self.learner.state()) | nest("selection", self.selection.state())

    def restore(
        self, earlier: TrainingResult, checkpoint: Arrays, complete: Callable[[Policy], Policy]
    ) -> None:
        """`complete` gives a saved policy back the code that its folder could not hold."""
        self.learner.restore(unnest("learner", checkpoint))
        self.learner.steps = self.earlier_steps = earlier.steps
        self.selection.restore(unnest("selection", checkpoint), complete)
        self.history = TrainingHistory(earlier.cost, earlier.columns)
        self._earlier_seconds = earlier.seconds

    def scored_again(self, earlier: Finished) -> Finished | None:
        """A finished run with what its policy scores now on the same episodes; None if that is the same."""
        assert earlier.score is not None
        self.deadline.at = self.time_budget.end_of_training
        count = earlier.score.count  # a time limit may have kept it below the plan
        score, capped = self._score(earlier.policy, earlier.steps, lambda event: None, count)
        if math.isclose(score.mean, earlier.score.mean, rel_tol=1e-9):
            return None
        if score.count == count:
            self._note(earlier_score=earlier.score.mean)
        return dataclasses.replace(earlier, score=score, capped=capped, info=self.info, metrics=self._metrics)

    def _train(self, notify: Callback, save_checkpoint: Callable[[], object] | None) -> StopReason:
        learner, selection, history = self.learner, self.selection, self.history
        self.time_budget.training_began = time.monotonic()
        self.deadline.at = self.time_budget.end_of_training
        checkpoint_due = self._started + self.settings.checkpoint_seconds
        selection.evaluate_shortlist_again(history.evaluation_sizes())
        if learner.warm_started and not self.earlier_steps:
            history.add(learner.steps, learner.metrics() | selection.evaluate())
        selection.keep_if_asked()
        while not (stopped := self._reason_to_stop()):
            self._advance()
            evaluation_due = learner.steps < self.budget and selection.is_due(history.training_return)
            if evaluation_due or learner.steps >= history.due:
                history.add(learner.steps, learner.metrics())
            if evaluation_due:
                history.add(learner.steps, selection.evaluate())
            started = time.monotonic()
            if (
                save_checkpoint
                and (started >= checkpoint_due or learner.checkpoint_due)
                and not selection.confirmed
            ):
                save_checkpoint()
                learner.checkpoint_due = False
                wait = max(self.settings.checkpoint_seconds, (time.monotonic() - started) / CHECKPOINT_SHARE)
                checkpoint_due = time.monotonic() + wait
            shown = {name: history.latest[name] for name in _SHOWN_IN_PROGRESS if name in history.latest}
            try:
                notify(Progress("training", learner.steps, self.budget, shown, learner, history.new_row()))
            except StopTraining:
                return "callback"
        return stopped

    def _advance(self) -> None:
        """Until an evaluation has timed an episode, the pace of training shows how long one takes."""
        learner, started, steps = self.learner, time.monotonic(), self.learner.steps
        with contextlib.suppress(OutOfTime):
            learner.advance(self.budget)
        self._advance_seconds = time.monotonic() - started
        self.selection.keep_if_asked()
        if learner.steps > steps and not self.selection.timed:
            self._step_seconds = min(
                self._step_seconds, (time.monotonic() - started) / (learner.steps - steps)
            )
            episodes, simulator = self.history.latest.get("episodes"), learner.simulator
            length = min(self.history.last / episodes if episodes else math.inf, simulator.max_episode_steps)
            self.time_budget.episode_seconds = self._step_seconds * length * simulator.parallel
        self.deadline.at = self.time_budget.end_of_training

    def _reason_to_stop(self) -> StopReason | None:
        if self.selection.confirmed:
            return "target"
        if self.learner.steps >= self.budget:
            return "steps" if self.settings.steps or self.settings.stop_at else "budget"
        if self.learner.converged and not (self.settings.steps or self.settings.stop_at):
            return "settled"
        # A run that stops between two advances, and not in the middle of one, can be repeated exactly.
        margin = min(2 * self._advance_seconds, LATEST_START * self.time_budget.limit)
        return "time_limit" if time.monotonic() + margin > self.deadline.at else None

    def _score(
        self, policy: Policy, steps: int, notify: Callback, most: int | None = None
    ) -> tuple[Score, int]:
        """The score, and how many of its episodes were capped.

        It is of whole episodes, as many as the time allows. If it allows none, it is of a part of the first.
        """
        learner, episodes, cut_by_time, planned = self.learner, None, None, math.inf

        def play(skip: int, count: int) -> Iterator[Episodes]:
            first = 1 if self.settings.time_limit else FIRST_BATCH
            return learner.evaluate(policy, "score", steps, count, first, skip)

        try:
            for episodes, planned in score_episodes(play, self.settings.episodes):
                if most and len(episodes.returns) >= most:
                    break
                with contextlib.suppress(StopTraining):
                    notify(Progress("scoring", len(episodes.returns), planned, row=self.history.new_row()))
                self.deadline.check()
        except OutOfTime as late:
            if episodes is None and isinstance(late, EpisodesCutShort):
                episodes = late.partial.first(1)
                cut_by_time = int(episodes.lengths[0]) if episodes.capped[0] else None
        assert episodes is not None
        episodes = episodes.first(most) if most else episodes
        score = Score.of_episodes(signed(episodes.returns, learner.simulator.cost), episodes.repeated)
        self.episode_length, self._metrics = float(episodes.lengths.mean()), estimate_metrics(episodes)
        self._note(repeated=score.repeated, cut_by_time=cut_by_time, fewer_episodes=score.count < planned)
        if self.selection.discounted:
            self._note(value=Estimate.of(signed(episodes.discounted, learner.simulator.cost)).as_dict())
        if episodes.starts:
            self._note(needs_mask=self.scored_on.masking.policy_needs_masks(episodes.starts[0][1]))
        return score, int(episodes.capped.sum())

    def _first_info(self) -> TrainingInfo:
        learner, simulator, settings = self.learner, self.scored_on, self.settings
        unused = self.target is None and not (
            learner.keeps_latest_policy or settings.steps or settings.select
        )
        change = simulator.registered_threshold.change if unused else None
        return TrainingInfo(
            max_episode_steps=simulator.max_episode_steps,
            discount=learner.discount,
            on_model=simulator.mdp is not None,
            sampled=learner.sampled,
            needs_mask=learner.needs_masks,
            unused_threshold=simulator.registered_threshold.value if change else None,
            task_change=change,
            eval_problem=None if simulator is learner.simulator else simulator.name,
        )

    def _note(self, **facts: object) -> None:
        self.info = dataclasses.replace(self.info, **facts)  # type: ignore[arg-type]

    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def _result(
        self,
        best: EvaluatedPolicy,
        stopped: StopReason,
        seconds: float,
        score: Score | None = None,
        capped: int = 0,
    ) -> TrainingResult:
        return TrainingResult(
            policy=best.policy,
            score=score,
            steps=self.learner.steps,
            policy_steps=best.steps,
            seconds=seconds,
            stopped=stopped,
            target=self.target,
            capped=capped,
            cost=self.learner.simulator.cost,
            columns=self.history.columns(),
            info=self.info,
            metrics=self._metrics,
            arrays=self.learner.artifacts(),
        )
