"""A table method as the training loop sees it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qrover.agents.tabular.film import Film
from qrover.agents.tabular.settings import QLearning, TableSettings
from qrover.agents.tabular.settling import Settling
from qrover.agents.tabular.sources import Sampled, Source, known_model
from qrover.agents.tabular.stepping import Stepped
from qrover.agents.tabular.student import Knowledge, student_for
from qrover.agents.tabular.truth import Truth
from qrover.core.arrays import Arrays, nest, unnest
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import QroverError
from qrover.envs.evaluation import Episodes
from qrover.envs.simulator import Simulator
from qrover.policies.base import Policy
from qrover.policies.table import TablePolicy
from qrover.training.history import FEWEST_STEPS_A_ROW
from qrover.training.learner import Learner

UNCACHED_ROWS = 100_000  # beyond these, a step waits on memory and takes ten times as long
# These ask for a textbook's rule, whose start at 0 or at a given value is meant in the rewards as they are.
_TEXTBOOK_SETTINGS = ("learning_rate", "learning_rate_power", "initial_value")


class Pace(NamedTuple):
    """In steps. A sampled step is hundreds of times cheaper than a simulator's."""

    least_chunk: int
    chunk: int
    first_look: int  # at whether learning has settled
    first_trial: int
    budget: int
    most_drift: float  # of the Q-values between two looks, as a share, for them to have settled


SAMPLED, STEPPED = (
    Pace(FEWEST_STEPS_A_ROW, 2_000_000, 800_000, 2_000, 100_000_000, 0.015),
    Pace(20, 5_000, 40_000, 20_000, 10_000_000, 0.035),
)


class TableLearner(Learner):
    converges = True

    def __init__(self, simulator: Simulator, settings: TableSettings, seed: int, steps: int | None) -> None:
        self.simulator, self.settings, self._asked = simulator, settings, steps or 0
        self.discount = settings.discount_for(model=simulator.mdp is not None)
        mdp, centre = known_model(simulator), not {*_TEXTBOOK_SETTINGS} & {*settings.changed()}
        self.source: Source = (
            Sampled(simulator, mdp, self.discount, seed, centre)
            if mdp
            else Stepped(simulator, self.discount, seed, centre)
        )
        self.exact, self.pace = None, STEPPED
        if isinstance(self.source, Sampled):
            self.exact, self.pace = Truth(self.source), SAMPLED
        self._rows = len(self.source.action)
        self.max_steps = max(self.pace.budget, self.pace.budget // 2_000_000 * self._rows)
        self._start_student()
        self.film = Film(simulator.mdp)
        self._tallied = 0, 0.0

    def _start_student(self) -> None:
        source, asked, self._forgotten = self.source, self._asked or None, self.steps
        self.student = student_for(
            source.state_start, self.settings, self.discount, source.seed, asked, self.sign
        )
        source.forget()
        if (allowed := source.allowed()) is not None:
            self.student.allow(0, allowed)
        self.settling = Settling(source.state_start, self.steps + self.pace.first_look, self.pace.most_drift)
        self._known: tuple[int, Knowledge] | None = None

    @property
    def settled(self) -> bool:  # type: ignore[override]
        return self.settling.settled

    @property
    def trial_steps(self) -> int:  # type: ignore[override]
        """Trials only draw the curve, so they are kept to a small share of the time."""
        growth = self.steps // 3 if self.exact else 2 * self.steps
        return max(self.pace.first_trial, growth, self._asked // 32, 8 * self._rows * (self._rows > 10_000))

    @property
    def episodes(self) -> int:
        return int(self.source.walk["episodes"][0])

    def advance(self, until: int) -> None:
        student, replays = self.student, getattr(self.settings, "planning_steps", 0)
        if self.steps >= self.film.due:
            self.film.shoot(self.policy(), self.steps, self.episodes)
        chunk = max(self.pace.least_chunk, self.steps // 20, self._rows // 4)
        chunk = max(chunk, self._asked // 500) if self.exact else chunk
        chunk = min(chunk, self.pace.chunk, SAMPLED.chunk // (1 + replays + 9 * (self._rows > UNCACHED_ROWS)))
        look = math.inf if self._asked else max(self.settling.due, self.steps + 1)
        until = int(min(until, self.steps + chunk, self.film.due, self._forgotten + student.due, look))
        try:
            self.source.teach(student, until - self.steps)
        finally:
            with uninterrupted():
                self.steps = self._forgotten + student.steps
                student.review()
                if self.source.centring.update():
                    self._start_student()
        if self.steps >= look and student is self.student:
            horizon = min(1 / max(1 - self.discount, 1e-12), self.steps / max(self.episodes, 1))
            self.settling.look(self._knowledge(), student.visits, self.steps, horizon)

    def policy(self) -> TablePolicy:
        return self.source.policy(self._knowledge())

    def _knowledge(self) -> Knowledge:
        if self._known is None or self._known[0] != self.steps:
            knowledge = self.student.knowledge()
            if not (knowledge.q < np.inf).all():
                raise QroverError(
                    "The values are too large for 64-bit numbers. Give rewards in a larger unit."
                )
            self._known = self.steps, knowledge
        return self._known[1]

    def play(self, policy: Policy, seed: int, count: int, first: int) -> Iterator[Episodes]:
        assert isinstance(policy, TablePolicy)
        return self.source.play(policy, seed, count, first)

    def figures(self) -> dict[str, float]:
        (episodes, returns), self._tallied = self._tallied, self._tally()
        ended, total = self._tallied[0] - episodes, self._tallied[1] - returns
        figures = {"episodes": self.episodes, "return": self.sign * total / ended if ended else math.nan}
        if isinstance(self.settings, QLearning) and self.settings.way == "epsilon":
            figures["epsilon"] = float(self.student.table.control["epsilon"][0])
        if self.exact and self.exact.affordable(self.steps):
            figures |= self.exact.regret(self.student.visits)
        return figures

    def _tally(self) -> tuple[int, float]:
        return self.episodes, float(self.source.walk["returns"][0])

    def truth(self, policy: Policy) -> dict[str, float]:
        assert isinstance(policy, TablePolicy)
        known = self.exact and self.exact.affordable(self.steps)
        return self.exact.figures(policy, self.student.visits) if self.exact and known else {}

    def exhibits(self) -> tuple[dict[str, Any], Arrays]:
        details = {"discount": self.discount, "sampled": self.exact is not None}
        details["model"] = self.simulator.mdp is not None
        film = self.film.arrays((self.policy(), self.steps, self.episodes))
        return details, nest("film", film)

    def state(self) -> Arrays:
        parts = nest("student", self.student.state()) | nest("settling", self.settling.state())
        parts |= nest("centring", self.source.centring.state()) | {"forgotten": np.array(self._forgotten)}
        return parts | nest("film", self.film.arrays()) | {"walk": self.source.walk.view(np.uint8)}

    def restore(self, state: Arrays) -> None:
        self.student.restore(unnest("student", state))
        self.source.centring.restore(unnest("centring", state))
        self._forgotten = int(state.get("forgotten", 0))
        self.settling.restore(unnest("settling", state))
        self.film.restore(unnest("film", state))
        self.source.walk.view(np.uint8)[:] = state["walk"]
        self._tallied = self._tally()
