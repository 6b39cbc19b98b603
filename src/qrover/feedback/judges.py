"""Who answers: a function, which does so at once, or a person, who takes their time."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from qrover.core.errors import InputError
from qrover.core.labels import short_repr
from qrover.feedback.comparisons import TIE, Answer, Clip, Segment
from qrover.feedback.experience import Excerpt
from qrover.feedback.inputs import SimulatorInputs
from qrover.mdp.model import MDP
from qrover.policies.spaces import Values


class Question(NamedTuple):
    first: Excerpt
    second: Excerpt
    purpose: int
    steps: int
    reversed: bool = False  # it is shown the other way round, so that the side tells the judge nothing


class AnswerBook:
    """The answers so far. A subclass also keeps each one on disk before it returns."""

    def __init__(self, answers: Iterable[Answer] = ()) -> None:
        self.answers, self.changes = list(answers), 0

    @property
    def own_count(self) -> int:
        """Of those that were given for this run."""
        return sum(x.steps >= 0 for x in self.answers)

    def add(self, answer: Answer) -> None:
        self.answers, self.changes = (
            [*self.answers, answer],
            self.changes + 1,
        )  # another thread may be reading

    def remove_last(self) -> None:
        self.answers, self.changes = self.answers[:-1], self.changes + 1


def segment_of(excerpt: Excerpt, inputs: SimulatorInputs) -> Segment:
    episode, start, end = excerpt
    states = inputs.states(episode.observations[start : end + 1])
    return Segment(states, inputs.actions(episode.actions[start:end]), excerpt.terminated)


class Judge(ABC):
    """Puts the answer to each question in the `book`."""

    lookahead = 0  # how many should be waiting, for a judge who answers in their own time

    def __init__(self, book: AnswerBook, inputs: SimulatorInputs) -> None:
        self.book, self.inputs = book, inputs

    @property
    def waiting(self) -> int:
        """How many questions have no answer yet."""
        return 0

    @abstractmethod
    def ask(self, question: Question) -> None: ...

    def show(self, status: str, steps: int, latest: Callable[[], Excerpt] | None = None) -> None:  # noqa: B027
        """Tell of the progress. `latest` plays an episode of the present policy."""

    def withdraw(self) -> None:  # noqa: B027
        """Take back the questions that are waiting."""

    def answer_to(self, question: Question, shown_choice: float) -> Answer:
        first, second = (segment_of(x, self.inputs) for x in (question.first, question.second))
        choice = 1 - shown_choice if question.reversed else shown_choice
        return Answer(first, second, choice, question.purpose, question.steps)


class FunctionJudge(Judge):
    """On a `model`, a clip has the labels of states and actions."""

    def __init__(
        self,
        function: Callable[[Clip, Clip], object],
        book: AnswerBook,
        inputs: SimulatorInputs,
        model: MDP | None,
    ) -> None:
        super().__init__(book, inputs)
        self.function, self.model = function, model

    def ask(self, question: Question) -> None:
        clips = [self._clip(question.first), self._clip(question.second)]
        choice = self.function(*(clips[::-1] if question.reversed else clips))
        if choice is not None and not (isinstance(choice, numbers.Real | np.bool_) and choice in (0, 1, TIE)):
            raise InputError(
                f"The judge gave {short_repr(choice)}. It must give 0 for the first clip, 1 for the "
                "second, or "
                "None if it cannot tell."
            )
        self.book.add(self.answer_to(question, TIE if choice is None else float(choice)))

    def _clip(self, excerpt: Excerpt) -> Clip:
        episode, start, end = excerpt
        seen, actions = _stacked(episode.observations[start : end + 1]), _stacked(episode.actions[start:end])
        if self.model:
            seen, actions = (
                self.model.states.take(np.asarray(seen)),
                self.model.actions.take(np.asarray(actions)),
            )
        rewards = np.array(episode.rewards[start:end], float).ravel()
        return Clip(seen[0], seen[1:], actions, episode.infos[start:end], rewards, excerpt.terminated)


def _stacked(values: list[object]) -> Values:
    """An array, unless the values have parts."""
    return np.array(values) if isinstance(values[0], np.ndarray | np.generic | numbers.Real) else values
