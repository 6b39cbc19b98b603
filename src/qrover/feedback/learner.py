"""Learning from preferences (Christiano et al., 2017), around any learner that can relabel its replay.

Rounds of questions alternate with training. After each round the reward is fitted again, and the replay is
relabelled with it (Lee, Smith and Abbeel, 2021). At the end, the learned reward chooses among the last few
policies, and the judge compares that one with some earlier ones.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qrover.agents.deep.network_learner import NetworkLearner
from qrover.core.arrays import Arrays, Flags, nest, unnest
from qrover.core.errors import InputError
from qrover.core.seeds import derive_seed, random_stream, restore_stream, stream_state
from qrover.envs.evaluation import Episodes, batch_policy, new_episode
from qrover.envs.rollout import BatchPolicy
from qrover.feedback.bradley_terry import RewardEnsemble, fit_ensemble
from qrover.feedback.comparisons import FINAL, HELD_OUT, TRAINING, Answer, pack_answers
from qrover.feedback.experience import Excerpt, Experience, RecordedEpisode
from qrover.feedback.judges import Judge, Question, segment_of
from qrover.feedback.settings import PreferenceSettings
from qrover.feedback.summary import PreferenceSummary, agreements
from qrover.logs.recording import Episode
from qrover.policies.base import Policy
from qrover.policies.heads import ActionHeads
from qrover.policies.packing import pack_json, pack_policy, unpack_policy
from qrover.training.learner import Learner

STEPS_PER_COMPARISON, FEWEST_STEPS, MOST_STEPS = 600, 40_000, 1_000_000  # of the default budget
ASKING_SHARE = 0.8  # of the steps; the rest are for learning the final reward
EARLY_BIAS = 0.7  # the share of the questions that is due is the share of those steps, to this power
ROUNDS, FEWEST_PER_ROUND = 40, 4
HELD_OUT_EVERY, FINAL_SHARE, MOST_FINAL = 11, 0.07, 30
# Questions take these lengths in turn. Short clips show what is good, and long ones what adds up.
CLIP_STEPS = 50, 200, 50, 1_000
CANDIDATE_CLIPS, PAIRS_PER_QUESTION = 80, 50  # of so many random pairs, the most doubtful is asked about
RANDOM_STEPS = 2_000  # that are played before the first question
SNAPSHOTS = 20  # of the policy, evenly spaced
FINALISTS, FINALIST_EPISODES, LONGEST_EPISODE = 5, 16, 2_000
DEMONSTRATED_PAIRS = 60  # in which a demonstration beats random play; as many real answers replace them
TIMED_SHARE = 0.7  # of a time limit; the rest is for choosing and comparing the final policy
PAUSE_SECONDS = 0.2  # between two advances, while training is ahead of a person's answers


class Snapshot(NamedTuple):
    steps: int
    policy: Policy


class PreferenceLearner(Learner):
    """`budget` is the length of the run, if the user gave one."""

    keeps_latest_policy = True  # so the simulator's reward chooses nothing

    def __init__(
        self,
        learner: Learner,
        experience: Experience,
        judge: Judge,
        settings: PreferenceSettings,
        budget: int | None,
        demonstrations: Sequence[Episode],
        complete: Callable[[Policy], Policy],
    ) -> None:
        super().__init__(learner.simulator, learner.discount, learner.seed)
        self.learner, self.experience, self.judge, self.settings = learner, experience, judge, settings
        self.inputs, self.rng, self.steps = judge.inputs, experience.rng, learner.steps
        self.final_count = min(round(FINAL_SHARE * settings.comparisons), MOST_FINAL)
        self.training_count = settings.comparisons - self.final_count
        self.round_size = max(self.training_count // ROUNDS, FEWEST_PER_ROUND)
        known = settings.comparisons + sum(x.steps < 0 for x in judge.book.answers)
        self.planned = budget or min(max(STEPS_PER_COMPARISON * known, FEWEST_STEPS), MOST_STEPS)
        self.max_steps = budget or (10**9 if judge.lookahead else self.planned)
        self.progress = float(self.steps)  # the steps, less those that were taken while waiting for a person
        self.ensemble: RewardEnsemble | None = None
        self.snapshots: list[Snapshot] = []
        self.chosen: Snapshot | None = None
        self._demonstrations, self._demonstrated = demonstrations, list[Answer]()
        self._complete = complete  # gives a saved policy back any code of the user's
        self._began = time.monotonic()
        self._fitted_changes, self._hits = -1, list[bool]()  # the book as it was at the last fit
        self._lengths = [
            min(x, self.simulator.max_episode_steps)
            for x in ([settings.clip_steps] if settings.clip_steps else CLIP_STEPS)
        ]
        self.snapshots.append(Snapshot(self.steps - 1, learner.policy()))
        self.sampled = False if learner.sampled is not None else None
        if isinstance(learner, NetworkLearner) and not learner.schedule:
            learner.schedule = lambda steps: learner.settings.learning_rate_at(self.progress)

    @property
    def answered(self) -> int:
        """Of this run's questions for the reward."""
        return sum(x.steps >= 0 and x.purpose != FINAL for x in self.judge.book.answers)

    @property
    def _wins(self) -> list[float]:
        steps = self.chosen.steps if self.chosen else None
        return [x.choice for x in self.judge.book.answers if x.purpose == FINAL and x.steps == steps]

    @property
    def converged(self) -> bool:
        return self.chosen is not None and not self.judge.waiting and not self._final_questions_left

    @property
    def _final_questions_left(self) -> int:
        waiting = self.judge.waiting
        unasked = self.settings.comparisons - self.judge.book.own_count
        return max(min(unasked, self.final_count - len(self._wins)) - waiting, 0)

    @property
    def evaluation_interval(self) -> float:
        return max(self.planned, self.steps) / SNAPSHOTS

    def advance(self, until: int) -> None:
        """The last step waits until the last answer, so that a run which is cut short has more to do."""
        if self.converged:
            self._train(until, counts=False)
            return
        if self.chosen:
            self._ask_final_questions()
            return
        if not self.experience.episodes:
            self._play_at_random()
        self._ask()
        self._refit()
        complete, is_person = self.answered >= self.training_count, self.judge.lookahead > 0
        due = self._due(self.progress)
        ahead = (
            is_person
            and not complete
            and (due > self.answered + self.round_size or due == self.training_count)
        )
        waits = (
            is_person and not complete and (not self.ensemble or (ahead and self.max_steps == self.planned))
        )
        if not waits and self.steps < until - 1:
            self._train(until - 1, counts=not ahead)
        self.judge.show("training" if complete else "asking", self.steps, self._latest_episode)
        if ahead or waits:
            time.sleep(PAUSE_SECONDS)
        if complete and (self.progress >= self.planned - 1 or self.steps >= until - 1):
            self._refit(at_once=True)
            self.judge.withdraw()
            # The last answers are about this policy, so it must outlive a kill as they do.
            self.chosen, self.checkpoint_due = self._choose_policy(), True

    def _train(self, until: int, counts: bool) -> None:
        """No further than the next round, since a table may take many steps at once."""
        self.learner.steps = before = self.steps
        try:
            with self.experience.recording():
                self.learner.advance(min(until, before + max(self.planned // (4 * ROUNDS), 512)))
        finally:
            self.steps = self.learner.steps
            self.progress += (self.steps - before) * counts
        if not self.judge.lookahead:  # a time limit hastens the questions
            share = (time.monotonic() - self._began) / (
                TIMED_SHARE * max(self.simulator.deadline.at - self._began, 1e-9)
            )
            self.progress = max(self.progress, share * self.planned)
        if not self.chosen and self.progress >= self.planned * len(self.snapshots) / SNAPSHOTS:
            self.snapshots.append(Snapshot(self.steps, self.learner.policy()))

    def _due(self, steps: float) -> int:
        """How many questions should have been asked by now, in whole rounds."""
        share = min((steps + 1) / (ASKING_SHARE * self.planned), 1.0) ** EARLY_BIAS
        rounds = 2 + int(share * max(self.training_count / self.round_size - 2, 0))
        return self.training_count if share == 1 else min(rounds * self.round_size, self.training_count)

    def _ask(self) -> None:
        judge = self.judge
        wanted = self.answered + judge.lookahead if judge.lookahead else self._due(self.progress)
        wanted = min(wanted, self.training_count)
        # An answer is in the book before its question stops waiting, so this order misses none.
        if (count := wanted - judge.waiting - self.answered) <= 0:
            return
        numbers = np.arange(wanted - count, wanted)
        lengths = np.take(self._lengths, numbers, mode="wrap")
        for length in np.unique(lengths).tolist():
            held_out = numbers[lengths == length] % HELD_OUT_EVERY == HELD_OUT_EVERY - 1
            for pair, own in zip(self._pairs(length, held_out), held_out.tolist(), strict=True):
                judge.ask(Question(*pair, HELD_OUT if own else TRAINING, self.steps))

    def _pairs(self, length: int, at_random: Flags) -> Iterator[tuple[Excerpt, Excerpt]]:
        """Those that the ensemble is least sure of, or else any. No clip comes twice."""
        clips = self.experience.excerpts(max(CANDIDATE_CLIPS, 2 * len(at_random)), length)
        ensemble, free = self.ensemble, np.arange(len(clips))
        returns = ensemble.returns([segment_of(x, self.inputs) for x in clips]) if ensemble else np.empty(0)
        for random in at_random:
            first = self.rng.integers(len(free), size=PAIRS_PER_QUESTION)
            pairs = free[[first, (first + self.rng.integers(1, len(free), size=len(first))) % len(free)]]
            pairs = pairs[:, np.argsort([clips[a] == clips[b] for a, b in pairs.T], kind="stable")]
            best = (
                int(ensemble.disagreement(returns[pairs[0]], returns[pairs[1]]).argmax())
                if ensemble and not random
                else 0
            )
            free = np.setdiff1d(free, pairs[:, best])
            yield clips[pairs[0, best]], clips[pairs[1, best]]

    def _refit(self, at_once: bool = False) -> None:
        book = self.judge.book
        answers, changes = book.answers, book.changes
        complete = at_once or self.ensemble is None or self.answered >= self.training_count
        if changes - self._fitted_changes < (1 if complete or not self.judge.lookahead else FEWEST_PER_ROUND):
            return
        training = [x for x in answers if x.purpose == TRAINING]
        training += self._demonstrated[: max(2 * DEMONSTRATED_PAIRS - len(training), 0) // 2]
        self._fitted_changes = changes
        if training:
            self.ensemble = fit_ensemble(training, self.inputs, self.rng, self.ensemble)
            self._hits = agreements(self.ensemble, [x for x in answers if x.purpose == HELD_OUT])
            self.experience.reward = self.learner.relabel(self.ensemble.model.of_rows)

    def _play_at_random(self) -> None:
        """Episodes for the first questions. They are also what the demonstrations are taken to beat."""
        heads, played = (
            ActionHeads(self.simulator.actions, self.simulator.actions.listed),
            self.experience.episodes,
        )
        while sum(len(x.actions) for x in played) < RANDOM_STEPS:
            count = 4 if self.simulator.max_episode_steps < RANDOM_STEPS else 1
            played += self._play(lambda seen, masks: heads.random_actions(len(seen), masks, self.rng), count)
        for excerpt in self.experience.excerpts(
            DEMONSTRATED_PAIRS * bool(self._demonstrations), self._lengths[0]
        ):
            seen, actions, _, terminated = self._demonstrations[
                int(self.rng.integers(len(self._demonstrations)))
            ]
            shown = RecordedEpisode(0, list(seen), list(actions), terminated=terminated)
            length = min(self._lengths[0], len(actions))
            end = (
                len(actions)
                if excerpt.terminated and terminated
                else self.rng.integers(length, len(actions) + 1)
            )
            better = segment_of(Excerpt(shown, int(end) - length, int(end)), self.inputs)
            self._demonstrated.append(Answer(segment_of(excerpt, self.inputs), better, choice=1.0))

    def _play(self, act: BatchPolicy, count: int, seed: int | None = None) -> list[RecordedEpisode]:
        seed = int(self.rng.integers(2**31 - count)) if seed is None else seed
        with self.experience.recording([]) as episodes:
            while len(episodes) < count:
                rollout = self.simulator.evaluation_rollout(seed + len(episodes), count - len(episodes))
                for _ in rollout.run(rollout.acting_by(act), LONGEST_EPISODE * len(rollout.running)):
                    pass
        return episodes

    def _play_policy(self, policy: Policy, count: int, seed: int) -> list[Excerpt]:
        with new_episode(policy):
            act = batch_policy(policy, self.simulator, random_stream(seed, "policy"))
            return list(map(Excerpt.whole, self._play(act, count, seed)))

    def _latest_episode(self) -> Excerpt:
        return self._play_policy(self.policy(), 1, derive_seed(self.seed, "latest", self.steps))[0]

    def _choose_policy(self) -> Snapshot:
        """The latest, or a recent one whose episodes the learned reward ranks higher."""
        earlier = [x for x in self.snapshots[1:] if x.steps < self.steps][1 - FINALISTS :]
        finalists = [Snapshot(self.steps, self.learner.policy()), *reversed(earlier)]
        if (ensemble := self.ensemble) is None:
            return finalists[0]

        def worth(finalist: Snapshot) -> float:
            episodes = self._play_policy(
                finalist.policy, FINALIST_EPISODES, derive_seed(self.seed, "finalists")
            )
            return float(ensemble.model.returns([segment_of(x, self.inputs) for x in episodes]).mean())

        return max(finalists, key=worth)

    def _ask_final_questions(self) -> None:
        """Whole episodes from one start, of the chosen policy and of one from the first half of training."""
        assert self.chosen
        judge, steps = self.judge, self.chosen.steps
        earlier = [x for x in self.snapshots[: SNAPSHOTS // 2] if x.steps < steps] or self.snapshots[:1]
        while self._final_questions_left and judge.waiting < (judge.lookahead or 1):
            seed, rival = int(self.rng.integers(2**31 - 1)), earlier[self.rng.integers(len(earlier))]
            first, second = (self._play_policy(x.policy, 1, seed)[0] for x in (rival, self.chosen))
            judge.ask(Question(first, second, FINAL, self.chosen.steps, reversed=self.rng.random() < 0.5))
        judge.show("asking", self.steps)
        if judge.waiting:
            time.sleep(PAUSE_SECONDS)

    def policy(self) -> Policy:
        return self.chosen.policy if self.chosen else self.learner.policy()

    def play(self, policy: Policy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        return self.learner.play(policy, seed, count, first)

    def metrics(self) -> dict[str, float]:
        """The learner's return is left out, since it is a total of the learned reward."""
        own = {
            "comparisons": self.answered,
            "agreement": float(np.mean(self._hits)) if self._hits else math.nan,
        }
        return {name: x for name, x in self.learner.metrics().items() if name != "return"} | own

    def artifacts(self) -> Arrays:
        answers = self.judge.book.answers
        summary = PreferenceSummary.of(answers, self.ensemble, self._hits, self._wins)
        arrays = {"summary": pack_json(summary.as_dict())} | nest("answers", pack_answers(answers))
        return nest(
            "preferences", arrays | nest("reward", self.ensemble.model.to_arrays() if self.ensemble else {})
        )

    def state(self) -> Arrays:
        """The answers are not in it, as the book has kept each one as it came."""
        kept = [*self.snapshots, *filter(None, [self.chosen])]
        state = nest("learner", self.learner.state()) | {
            "rng": stream_state(self.rng),
            "progress": np.array([self.progress, self.training_count if self.chosen else -1, self.steps]),
            "snapshots": np.array([x.steps for x in kept], np.int64),
        }
        for place, snapshot in enumerate(kept):
            state |= nest(str(place), pack_policy(snapshot.policy))
        return state

    def restore(self, state: Arrays) -> None:
        self.learner.restore(unnest("learner", state))
        restore_stream(self.rng, state["rng"])
        self.progress, chosen_after, steps = state["progress"].tolist()
        if steps >= self.max_steps and self.answered < self.training_count:
            raise InputError(f"its {steps:,.0f} steps are spent, so more comparisons need more steps too")
        self.snapshots = [
            Snapshot(steps, self._complete(unpack_policy(unnest(str(place), state))))
            for place, steps in enumerate(state["snapshots"].tolist())
        ]
        last = self.snapshots.pop() if chosen_after >= 0 else None
        self.chosen = last if chosen_after == self.training_count and steps >= self.planned - 1 else None
        self._refit(at_once=True)
