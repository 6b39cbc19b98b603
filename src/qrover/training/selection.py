"""Trials of the policy during training: is the target met, and which policy is best?"""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Arrays, nest, unnest
from qrover.core.estimate import Estimate
from qrover.core.seeds import derive
from qrover.envs.episodes import Episodes
from qrover.policy.base import Policy
from qrover.runs.format import pack_policy, unpack_policy
from qrover.training.learner import Learner

FIRST_WAVE = 4
TRIAL_SHARE = 0.2  # steps spent on trials, for each step of training
SHORTLIST = 3
PLAYOFF_EPISODES = 16
# A run looks at its target many times, so each look must be far surer than 95%.
CONFIDENCE = 0.998
# Fewer episodes too often miss a failure that strikes one in twenty.
FEWEST_TO_CONFIRM, MOST_TO_CONFIRM = 64, 2_000


class Candidate(NamedTuple):
    """Ordered by score, and then by lateness."""

    score: float
    steps: int
    policy: Policy


class Selection:
    """Short trials make a shortlist; as their winners are partly lucky, a play-off decides among them."""

    def __init__(self, learner: Learner, seed: int, target: float | None) -> None:
        self.learner, self.seed = learner, seed
        self.target = None if target is None else learner.sign * target
        self.shortlist: list[Candidate] = []
        self.confirmed: Candidate | None = None
        self.last = self.spent = 0  # the step of the last trial, and the steps that it took
        self.deadline = math.inf

    def is_due(self, training_return: float) -> bool:
        """Trials take a small share of the steps, but come sooner once training episodes reach the target."""
        learner, fewest = self.learner, self.learner.trial_steps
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
        episodes, met = self._play_trial(policy)
        figures = learner.truth(policy) | self._figures(policy, episodes)
        candidate = Candidate(float(episodes.returns.mean()), steps, policy)
        if not learner.converges:
            self.shortlist = sorted([*self.shortlist, candidate], key=_rank)[-SHORTLIST:]
        self.confirmed = candidate if met else None
        self.last, self.spent = steps, int(episodes.lengths.sum())
        return figures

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
        if len(finalists) == 1 or time.monotonic() > self.deadline:
            return self.leader()
        count, results = 0, []
        for steps, policy in sorted(finalists.items(), reverse=True):
            episodes = self._play_off(policy, count)
            count = count or len(episodes.returns)
            if len(episodes.returns) == count:
                results.append(Candidate(float(episodes.returns.mean()), steps, policy))
        return max(results, key=_rank)

    def waves(self, policy: Policy, purpose: str, count: int) -> Iterator[Episodes]:
        """Episodes that no other purpose or moment shares. They stop early at the deadline."""
        seed = derive(self.seed, purpose, self.learner.steps)
        for episodes in self.learner.play(policy, seed, count, FIRST_WAVE):
            yield episodes
            if time.monotonic() > self.deadline:
                return

    def _play_trial(self, policy: Policy) -> tuple[Episodes, bool]:
        allowance = TRIAL_SHARE / 2 * (self.learner.steps - self.last)
        for episodes in self.waves(policy, "trial", MOST_TO_CONFIRM):
            if self.target is not None and self._promising(episodes, self.target):
                enough = len(episodes.returns) >= FEWEST_TO_CONFIRM
                if enough and Estimate.of(episodes.returns, CONFIDENCE).low >= self.target:
                    return episodes, True
            elif 2 * episodes.lengths.sum() > allowance:
                break
        return episodes, False

    def _promising(self, episodes: Episodes, target: float) -> bool:
        """Whether as many episodes as the run can afford would confirm the target, if this mean held."""
        affordable = min(max(100, self.learner.steps / episodes.lengths.mean()), MOST_TO_CONFIRM)
        if len(episodes.returns) >= affordable + FEWEST_TO_CONFIRM:
            return False
        return bool(episodes.returns.mean() - target >= 3 * episodes.returns.std() / math.sqrt(affordable))

    def _play_off(self, policy: Policy, count: int) -> Episodes:
        """`count` episodes or, for the first finalist, as many as the run can afford."""
        allowance = TRIAL_SHARE * self.learner.steps / (SHORTLIST + 1)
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


def _rank(candidate: Candidate) -> tuple[float, int]:
    return float(f"{candidate.score:.10g}"), candidate.steps  # rounding noise must not break a tie
