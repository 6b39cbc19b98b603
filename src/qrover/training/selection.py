"""Trials of the policy during training: is the target met, and which policy is best?"""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Arrays, nest, unnest
from qrover.core.estimate import Estimate
from qrover.core.seeds import derive_seed
from qrover.envs.deadline import OutOfTime
from qrover.envs.episodes import Episodes
from qrover.envs.score import episodes_within
from qrover.policies.base import Policy
from qrover.storage.format import pack_policy, unpack_policy
from qrover.training.learner import Learner
from qrover.training.timing import Timing

FIRST_WAVE = 4
TRIAL_SHARE = 0.2  # steps spent on trials, for each step of training
SHORTLIST = 3
PLAYOFF_EPISODES = 16
# A run looks at its target many times, so each look must be far surer than 95%.
CONFIDENCE = 0.998
# Fewer episodes too often miss a failure that strikes one in twenty.
FEWEST_TO_CONFIRM, MOST_TO_CONFIRM = 64, 2_000
CONFIRMING_STEPS = 6_000  # short episodes fill these, to meet rarer failures too


class Candidate(NamedTuple):
    """Ordered by score, and then by lateness."""

    score: float
    steps: int
    policy: Policy


class Selection:
    """Short trials make a shortlist; as their winners are partly lucky, a play-off decides among them."""

    def __init__(self, learner: Learner, seed: int, target: float | None, timing: Timing) -> None:
        self.learner, self.seed, self.timing = learner, seed, timing
        self.target = None if target is None else learner.sign * target
        self.shortlist: list[Candidate] = []
        self.confirmed: Candidate | None = None
        self.last = self.spent = 0  # the step of the last trial, and the steps that it took
        self.deadline = learner.simulator.deadline
        self.timed = False  # whether a trial has shown how long an episode takes

    def is_due(self, training_return: float) -> bool:
        """Trials take a small share of the steps, but come sooner once training episodes reach the target."""
        learner, fewest = self.learner, self.learner.trial_steps
        if time.monotonic() + 2 * self.timing.episode_seconds > self.deadline.at:
            return False
        if self.target is not None and learner.sign * training_return >= self.target:
            wait = min(max(self.last / 20, self.spent), self.last / 3)
        else:
            wait = min(max(self.last / 10, self.spent / TRIAL_SHARE), max(self.last, 5 * fewest))
            fewest *= 1 if self.target is None else 5
        return learner.steps - self.last >= max(fewest, wait)

    def trial(self) -> dict[str, float]:
        """Try the learner's policy, and give the figures for the history."""
        learner = self.learner
        policy, steps = learner.policy(), learner.steps
        started, (episodes, met) = time.monotonic(), self._play_trial(policy)
        if episodes is None:
            self.timing.episode_seconds = max(self.timing.episode_seconds, time.monotonic() - started)
            return learner.truth(policy)
        turns = math.ceil(len(episodes.returns) / learner.simulator.parallel)
        self.timing.episode_seconds, self.timed = (time.monotonic() - started) / turns, True
        figures = learner.truth(policy) | self._figures(policy, episodes)
        candidate = Candidate(float(episodes.returns.mean()), steps, policy)
        if not learner.converges:
            earlier = [each for each in self.shortlist if each.steps != steps]
            self.shortlist = sorted([*earlier, candidate], key=_rank)[-SHORTLIST:]
        self.confirmed = candidate if met else None
        self.last, self.spent = steps, int(episodes.lengths.sum())
        return figures

    def measure_again(self, counts: Mapping[int, int]) -> None:
        """Replay the shortlist's trials, as the simulator may have changed. `counts` are by step."""
        for place, each in enumerate(self.shortlist):
            waves = list(self.waves(each.policy, "trial", counts.get(each.steps, FIRST_WAVE), each.steps))
            self.shortlist[place] = each._replace(score=waves[-1].returns.mean() if waves else -math.inf)
        self.shortlist.sort(key=_rank)

    def leader(self) -> Candidate:
        """The best so far, without playing further."""
        if self.confirmed or self.shortlist:
            return self.confirmed or self.shortlist[-1]
        return Candidate(-math.inf, self.learner.steps, self.learner.policy())

    def winner(self) -> Candidate:
        """The best of the shortlist and the latest policy, all on the same episodes."""
        if self.confirmed:
            return self.confirmed
        finalists = {each.steps: each.policy for each in self.shortlist} | {
            self.learner.steps: self.learner.policy()
        }
        count, results = 0, []
        for steps, policy in sorted(finalists.items(), reverse=True) if len(finalists) > 1 else ():
            if (episodes := self._play_off(policy, count)) is None:
                break
            count = count or len(episodes.returns)
            if len(episodes.returns) == count:
                results.append(Candidate(float(episodes.returns.mean()), steps, policy))
        if len(results) > 1:
            return max(results, key=_rank)
        if 2 * self.last < self.learner.steps:  # time ran out, and most of training came after the trials
            return Candidate(-math.inf, self.learner.steps, self.learner.policy())
        return self.leader()

    def waves(self, policy: Policy, purpose: str, count: int, steps: int | None = None) -> Iterator[Episodes]:
        """Episodes that no other purpose or moment shares. At the deadline they stop, perhaps before any."""
        seed = derive_seed(self.seed, purpose, self.learner.steps if steps is None else steps)
        with contextlib.suppress(OutOfTime):
            self.deadline.check()
            for episodes in self.learner.play(policy, seed, count, 1 if self.timing.hurried else FIRST_WAVE):
                yield episodes
                self.deadline.check()

    def _play_trial(self, policy: Policy) -> tuple[Episodes | None, bool]:
        allowance, episodes = TRIAL_SHARE / 2 * (self.learner.steps - self.last), None
        for episodes in self.waves(policy, "trial", MOST_TO_CONFIRM):
            if self.target is not None and self._promising(episodes, self.target):
                if _confirms(episodes, self.target):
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
        return bool(episodes.returns.mean() - target >= 3 * episodes.returns.std() / math.sqrt(affordable))

    def _play_off(self, policy: Policy, count: int) -> Episodes | None:
        """`count` episodes or, for the first finalist, as many as the run can afford."""
        allowance, episodes = TRIAL_SHARE * self.learner.steps / (SHORTLIST + 1), None
        for episodes in self.waves(policy, "play-off", count or MOST_TO_CONFIRM):
            if (
                not count
                and len(episodes.returns) >= PLAYOFF_EPISODES
                and episodes.lengths.sum() >= allowance
            ):
                break
        return episodes

    def _figures(self, policy: Policy, episodes: Episodes) -> dict[str, float]:
        starts, sign = episodes.starts[:8], self.learner.sign
        figures = {"score": sign * episodes.returns.mean(), "trial_episodes": len(episodes.returns)}
        if starts:
            figures["predicted"] = sign * np.mean(
                [self.learner.predicted(policy, *start) for start in starts]
            )
            figures["realised"] = sign * episodes.discounted[: len(starts)].mean()
        return {name: float(figure) for name, figure in figures.items()}

    def state(self) -> Arrays:
        state = {"schedule": np.array([self.last, self.spent])}
        state["shortlist"] = np.array([[each.score, each.steps] for each in self.shortlist])
        for place, each in enumerate(self.shortlist):
            state |= nest(str(place), pack_policy(each.policy))
        return state

    def restore(self, state: Arrays) -> None:
        self.last, self.spent = state["schedule"].tolist()
        self.shortlist = [
            Candidate(score, int(steps), unpack_policy(unnest(str(place), state)))
            for place, (score, steps) in enumerate(state["shortlist"].tolist())
        ]


def _fewest_to_confirm(episodes: Episodes) -> int:
    return max(FEWEST_TO_CONFIRM, episodes_within(CONFIRMING_STEPS, episodes.lengths))


def _confirms(episodes: Episodes, target: float) -> bool:
    returns, count = episodes.returns, len(episodes.returns)
    if count < _fewest_to_confirm(episodes):
        return False
    error = float(returns.std(ddof=1)) / math.sqrt(count)
    return Estimate.around(float(returns.mean()), error, count, CONFIDENCE).low >= target


def _rank(candidate: Candidate) -> tuple[float, int]:
    return float(f"{candidate.score:.10g}"), candidate.steps  # rounding noise must not break a tie
