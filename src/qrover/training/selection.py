"""Evaluating the policy during training: is the target met, which policy is best, and is there time?"""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Arrays, Floats, nest, unnest
from qrover.core.errors import InputError, did_you_mean
from qrover.core.estimate import Estimate
from qrover.core.objective import signed
from qrover.envs.evaluation import Episodes
from qrover.envs.metrics import by_metric, values_of
from qrover.envs.rollout import OutOfTime
from qrover.envs.score import episodes_within
from qrover.policies.base import Policy, UnsavedPolicy
from qrover.policies.packing import pack_policy, unpack_policy
from qrover.training.history import metric_column
from qrover.training.learner import Learner

FIRST_BATCH = 4
EVALUATION_SHARE = 0.2  # steps spent on evaluation, for each step of training
SHORTLIST = 3
FINAL_EPISODES = 16
NEAR_SPELLING = 0.85  # a missing metric that is so like another one is a typing error
# A run looks at its target many times, so each look must be far surer than 95%.
CONFIDENCE = 0.998
# Fewer episodes too often miss a failure that strikes one in twenty.
FEWEST_TO_CONFIRM, MOST_TO_CONFIRM = 64, 2_000
CONFIRMING_STEPS = 6_000  # short episodes fill these, to meet rarer failures too


SCORING_SHARE = 0.15  # of the limit, on top of it; the video and saving take the rest of a quarter
LEAST_SCORING_SECONDS = 0.5
LEAST_TRAINING_SHARE = 0.5
SCORED_EPISODES = 3  # the time of so many is kept free: it takes two to give an interval
# Where it seems that no episode can fit, this share of the limit is kept free, in case one ends early.
RESERVED_SHARE = 0.5
SELECTION_EPISODES = 12  # with time for fewer, all of it goes to the score


class TimeBudget:
    """How a time limit is shared among training, selecting the policy and scoring it.

    Moments are on the monotonic clock. Without a `limit`, all are infinitely far off.
    """

    def __init__(self, limit: float | None, called: float | None = None) -> None:
        self.limit = limit or math.inf
        self.training_began = time.monotonic()
        self.called = self.training_began if called is None else called
        self.episode_seconds = 0.0  # what one episode of an evaluation is expected to take

    @property
    def is_tight(self) -> bool:
        """Whether episodes are so long that they are best played one at a time."""
        return self.episode_seconds > self.limit / 100

    @property
    def end_of_training(self) -> float:
        """It comes early where the score would otherwise lack whole episodes."""
        if self.limit == math.inf:
            return math.inf
        earliest = self.training_began + LEAST_TRAINING_SHARE * self.limit
        fits = earliest + self.episode_seconds < self._end
        kept_free = SCORED_EPISODES * self.episode_seconds if fits else RESERVED_SHARE * self.limit
        return max(earliest, min(self.called + self.limit, self._end - kept_free))

    def ends_of_selection_and_scoring(self) -> tuple[float, float]:
        now = time.monotonic()
        left = max(self._end - now, LEAST_SCORING_SECONDS)
        return now + (left / 3 if left > SELECTION_EPISODES * self.episode_seconds else 0), now + left

    @property
    def _end(self) -> float:
        return self.called + (1 + SCORING_SHARE) * self.limit


class EvaluatedPolicy(NamedTuple):
    """Ordered by score, then by `tie_break`, and then by lateness."""

    score: float
    steps: int
    policy: Policy
    tie_break: float = 0.0


class PolicySelection:
    """Short evaluations make a shortlist. Its leaders are partly lucky, so a final evaluation picks one.

    Policies are ranked by their mean return or, with `select`, by the mean of that metric and then by return.
    """

    def __init__(
        self,
        learner: Learner,
        target: float | None,
        time_budget: TimeBudget,
        select: str | None = None,
        keep_step: int | None = None,
    ) -> None:
        self.learner, self.target, self.time_budget, self.select = learner, target, time_budget, select
        self.keep_step = keep_step
        # On a model the discount is a part of the problem, so policies are ranked by their discounted return.
        self.discounted = learner.simulator.mdp is not None and learner.discount < 1
        self.shortlist: list[EvaluatedPolicy] = []
        self.confirmed: EvaluatedPolicy | None = None
        self.last = self.spent = 0  # the step of the last evaluation, and the steps that it took
        self.deadline = learner.simulator.deadline
        self._seen_metrics: set[str] = set()
        self.timed = False  # whether an evaluation has shown how long an episode takes

    def is_due(self, training_return: float) -> bool:
        """Evaluations take a small share of the steps. They come sooner once training reaches the target."""
        learner, fewest = self.learner, self.learner.evaluation_interval
        if time.monotonic() + 2 * self.time_budget.episode_seconds > self.deadline.at:
            return False
        if self.target is not None and not self.select and training_return >= self.target:
            wait = min(max(self.last / 20, self.spent), self.last / 3)
        else:
            wait = min(max(self.last / 10, self.spent / EVALUATION_SHARE), max(self.last, 5 * fewest))
            fewest *= 1 if self.target is None else 5
        return learner.steps - self.last >= max(fewest, wait)

    def evaluate(self) -> dict[str, float]:
        """Evaluate the learner's policy, and give the metrics for the history."""
        learner = self.learner
        policy, steps = learner.policy(), learner.steps
        started, (episodes, met) = time.monotonic(), self._play_evaluation(policy)
        if episodes is None:
            self.time_budget.episode_seconds = max(
                self.time_budget.episode_seconds, time.monotonic() - started
            )
            return learner.exact_metrics(policy)
        turns = math.ceil(len(episodes.returns) / (learner.eval_simulator or learner.simulator).parallel)
        self.time_budget.episode_seconds, self.timed = (time.monotonic() - started) / turns, True
        metrics = self._metrics(policy, episodes) | learner.exact_metrics(policy)
        candidate = self._evaluated(episodes, steps, policy)
        if self.keep_step is None and (self.select or not learner.keeps_latest_policy):
            earlier = [each for each in self.shortlist if each.steps != steps]
            self.shortlist = sorted([*earlier, candidate], key=_rank)[-SHORTLIST:]
        self.confirmed = candidate if met else None
        self.last, self.spent = steps, int(episodes.lengths.sum())
        return metrics

    def keep_if_asked(self) -> None:
        """The policy of `keep_step` is then the whole shortlist."""
        if self.learner.steps == self.keep_step:
            self.shortlist = [EvaluatedPolicy(-math.inf, self.learner.steps, self.learner.policy())]

    def evaluate_shortlist_again(self, counts: Mapping[int, int]) -> None:
        """The simulator may have changed since a checkpoint. `counts` are the episodes, by step."""
        for place, each in enumerate(self.shortlist):
            batches = list(
                self._batches(each.policy, "trial", counts.get(each.steps, FIRST_BATCH), each.steps)
            )
            self.shortlist[place] = (
                self._evaluated(batches[-1], each.steps, each.policy)
                if batches
                else each._replace(score=-math.inf)
            )
        self.shortlist.sort(key=_rank)

    def best_so_far(self) -> EvaluatedPolicy:
        """The best so far, without playing further."""
        if self.confirmed or self.shortlist:
            return self.confirmed or self.shortlist[-1]
        return EvaluatedPolicy(-math.inf, self.learner.steps, self.learner.policy())

    def best(self) -> EvaluatedPolicy:
        """The best of the shortlist and the latest policy, all on the same episodes."""
        if self.confirmed or self.keep_step is not None:
            return self.best_so_far()
        finalists = {each.steps: each.policy for each in self.shortlist}
        finalists[self.learner.steps] = self.learner.policy()
        count, results = 0, []
        for steps, policy in sorted(finalists.items(), reverse=True) if len(finalists) > 1 else ():
            if (episodes := self._play_final(policy, count)) is None:
                break
            count = count or len(episodes.returns)
            if len(episodes.returns) == count:
                results.append(self._evaluated(episodes, steps, policy))
        if len(results) > 1:
            return max(results, key=_rank)
        if 2 * self.last < self.learner.steps:  # time ran out, and most of training was never evaluated
            return EvaluatedPolicy(-math.inf, self.learner.steps, self.learner.policy())
        return self.best_so_far()

    def _evaluated(self, episodes: Episodes, steps: int, policy: Policy) -> EvaluatedPolicy:
        earned = float((episodes.discounted if self.discounted else episodes.returns).mean())
        if self.select:
            return EvaluatedPolicy(float(self._measured(episodes).mean()), steps, policy, tie_break=earned)
        return EvaluatedPolicy(earned, steps, policy)

    def _measured(self, episodes: Episodes) -> Floats:
        """What each episode is judged by. More is better."""
        if not self.select:
            return episodes.returns
        name = self.select.removeprefix("-")
        values = values_of(name, episodes.metrics or [{}] * len(episodes.returns))
        if np.isnan(values).all():  # it may be a flag that is given only once it is set
            self._seen_metrics |= by_metric(episodes.metrics).keys()
            if get_close_matches(name, self._seen_metrics - {name}, cutoff=NEAR_SPELLING):
                self.check_selected()
            return np.zeros(len(values))
        if np.isnan(values).any():
            raise InputError(f"select needs {name!r} in the last info of every episode, and some lack it.")
        self._seen_metrics.add(name)
        return signed(values, name != self.select)

    def check_selected(self, earlier: Collection[str] = ()) -> None:
        """Raise if no episode has shown the selected metric. `earlier` are the columns of the history."""
        name = (self.select or "").removeprefix("-")
        if name and name not in self._seen_metrics and metric_column(name) not in earlier:
            hint = (
                did_you_mean(name, self._seen_metrics, 20) if self._seen_metrics else "They had no metrics."
            )
            raise InputError(
                f"select needs a number or a flag {name!r}, and no episode's last info had it. {hint}"
            )

    def _batches(
        self, policy: Policy, purpose: str, count: int, steps: int | None = None
    ) -> Iterator[Episodes]:
        """The episodes so far, after each batch. At the deadline they stop, perhaps before any."""
        steps = self.learner.steps if steps is None else steps
        first = 1 if self.time_budget.is_tight else FIRST_BATCH
        with contextlib.suppress(OutOfTime):
            self.deadline.check()
            for episodes in self.learner.evaluate(policy, purpose, steps, count, first):
                yield episodes
                self.deadline.check()

    def _play_evaluation(self, policy: Policy) -> tuple[Episodes | None, bool]:
        allowance, episodes = EVALUATION_SHARE / 2 * (self.learner.steps - self.last), None
        for episodes in self._batches(policy, "trial", MOST_TO_CONFIRM):
            if self.target is not None and self._promising(episodes, self.target):
                if _confirms(episodes, self._measured(episodes), self.target):
                    return episodes, True
            elif 2 * episodes.lengths.sum() > allowance:
                break
        return episodes, False

    def _promising(self, episodes: Episodes, target: float) -> bool:
        """Whether as many episodes as the run can afford would confirm the target, if this mean held."""
        affordable = min(max(100, self.learner.steps / episodes.lengths.mean()), MOST_TO_CONFIRM)
        affordable = max(affordable, _fewest_to_confirm(episodes))
        if len(episodes.returns) >= affordable + FEWEST_TO_CONFIRM:
            return False
        measured = self._measured(episodes)
        return bool(measured.mean() - target >= 3 * measured.std() / math.sqrt(affordable))

    def _play_final(self, policy: Policy, count: int) -> Episodes | None:
        """`count` episodes or, for the first finalist, as many as the run can afford."""
        allowance, episodes = EVALUATION_SHARE * self.learner.steps / (SHORTLIST + 1), None
        for episodes in self._batches(policy, "play-off", count or MOST_TO_CONFIRM):
            if not count and len(episodes.returns) >= FINAL_EPISODES and episodes.lengths.sum() >= allowance:
                break
        return episodes

    def _metrics(self, policy: Policy, episodes: Episodes) -> dict[str, float]:
        starts = episodes.starts
        metrics = {"score": float(episodes.returns.mean()), "trial_episodes": float(len(episodes.returns))}
        if self.discounted and not self.learner.sampled:  # where it is, the value is exact
            metrics["value"] = float(episodes.discounted.mean())
        if starts:
            metrics["predicted"] = float(np.mean([self.learner.predicted_value(policy, *x) for x in starts]))
            metrics["realised"] = float(episodes.discounted[: len(starts)].mean())
        return metrics | {
            metric_column(name): float(x.mean()) for name, x in by_metric(episodes.metrics).items()
        }

    def state(self) -> Arrays:
        state = {
            "last_evaluation": np.array(self.last),
            "evaluation_steps": np.array(self.spent),
            "scores": np.array([each.score for each in self.shortlist], float),
            "steps": np.array([each.steps for each in self.shortlist], np.int64),
        }
        for place, each in enumerate(self.shortlist):
            state |= nest(str(place), pack_policy(each.policy))
        return state

    def restore(self, state: Arrays, complete: Callable[[Policy], Policy]) -> None:
        """A policy that was the user's own code could not be saved, and leaves the shortlist."""
        self.last, self.spent = int(state["last_evaluation"]), int(state["evaluation_steps"])
        scores, steps = state["scores"].tolist(), state["steps"].tolist()
        policies = [complete(unpack_policy(unnest(str(place), state))) for place in range(len(scores))]
        saved = map(EvaluatedPolicy, scores, steps, policies)
        self.shortlist = [each for each in saved if not isinstance(each.policy, UnsavedPolicy)]


def _fewest_to_confirm(episodes: Episodes) -> int:
    return max(FEWEST_TO_CONFIRM, episodes_within(CONFIRMING_STEPS, episodes.lengths))


def _confirms(episodes: Episodes, measured: Floats, target: float) -> bool:
    count = len(measured)
    if count < _fewest_to_confirm(episodes):
        return False
    error = float(measured.std(ddof=1)) / math.sqrt(count)
    return Estimate.around(float(measured.mean()), error, count, CONFIDENCE).low >= target


def _rank(candidate: EvaluatedPolicy) -> tuple[float, float, int]:
    """Rounding noise must not break a tie."""
    return float(f"{candidate.score:.10g}"), candidate.tie_break, candidate.steps
