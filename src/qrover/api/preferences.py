"""`train` with `preferences`: from its keywords to the judge, the answers and the learner."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qrover.agents.deep.demonstrations import episodes_of_log
from qrover.api.results.run import Run
from qrover.core.arrays import unnest
from qrover.core.errors import InputError
from qrover.core.labels import short_repr
from qrover.core.seeds import random_stream
from qrover.core.serialization import JsonObject, jsonable
from qrover.envs.simulator import Simulator
from qrover.feedback.comparisons import FINAL, Answer, unpack_answers
from qrover.feedback.experience import Experience
from qrover.feedback.inputs import SimulatorInputs, check_width
from qrover.feedback.judges import AnswerBook, FunctionJudge, Judge
from qrover.feedback.learner import PreferenceLearner
from qrover.feedback.settings import PreferenceSettings
from qrover.logs.log import Log
from qrover.policies.base import Policy
from qrover.storage.answers import AnswerFolder, SavedAnswerBook, answer_files, read_answers
from qrover.storage.folder import read_record
from qrover.training.learner import Learner
from qrover.training.settings import TrainSettings


class PreferenceSetup:
    """It is made before the method's learner, which therefore never sees the simulator's reward."""

    def __init__(self, simulator: Simulator, keywords: Mapping[str, Any], common: TrainSettings) -> None:
        for name in keywords.keys() & {"target", "select", "memory", "agent"}:
            if keywords[name] is not None and keywords[name] is not False:
                why = (
                    "it would choose by the simulator" if name in ("target", "select") else "it has no replay"
                )
                raise InputError(f"{name} does not go with preferences, as {why}. Leave it out.")
        self.simulator, self.keywords, self.common = simulator, keywords, common
        self.function, self.in_browser = keywords.get("judge"), keywords["preferences"] == "browser"
        if not (self.function or self.in_browser or "answers" in keywords):
            raise InputError(
                'preferences takes a function of two clips, or "browser", not '
                f"{short_repr(keywords['preferences'])}. To learn from an earlier run's answers, "
                "give answers=."
            )
        given = {name: keywords[name] for name in PreferenceSettings.names() if name in keywords}
        self.settings = PreferenceSettings(
            **given if self.function or self.in_browser else given | {"comparisons": 0}
        )
        if self.settings.comparisons < 10 and "answers" not in keywords:
            raise InputError(
                f"comparisons must be at least 10 to learn from, not {self.settings.comparisons}."
            )
        self.experience = Experience(random_stream(common.seed, "preferences"))
        simulator.wrap_copies(self.experience.wrap, "preferences")

    @staticmethod
    def without_rewards(init: Policy | Log | None) -> Policy | Log | None:
        return dataclasses.replace(init, reward=np.zeros(len(init))) if isinstance(init, Log) else init

    def wrap(
        self,
        learner: Learner,
        init: Policy | Log | None,
        place: AnswerFolder | None,
        stack: contextlib.ExitStack,
        complete: Callable[[Policy], Policy],
    ) -> PreferenceLearner:
        simulator, settings = self.simulator, self.settings
        inputs = SimulatorInputs(simulator.encoding, simulator.actions)
        fix = "Give features=, with the few that a judge could care about."
        check_width(inputs.observations.width, f"An observation of {simulator.name}", fix)
        book, reused = self._book(place, jsonable(inputs.to_stored()[0]))
        judge: Judge
        if self.in_browser:
            from qrover.feedback.browser import BrowserJudge

            judge = stack.enter_context(BrowserJudge(book, inputs, simulator, settings))
        else:
            judge = FunctionJudge(self.function or (lambda a, b: None), book, inputs, simulator.mdp)
        shown = episodes_of_log(init, simulator) if isinstance(init, Log) else []
        if place:  # only now, when nothing is left that could refuse the run
            place.archive_earlier()
        for answer in reused:
            book.add(answer._replace(steps=-1))
        budget = self.common.steps or self.common.max_steps
        return PreferenceLearner(learner, self.experience, judge, settings, budget, shown, complete)

    def _book(self, place: AnswerFolder | None, inputs: JsonObject) -> tuple[AnswerBook, list[Answer]]:
        """The run's own, and the answers of an earlier run that it still lacks."""
        book = SavedAnswerBook(place, inputs) if place else AnswerBook()
        own, own_inputs = book.answers, book.saved_inputs if isinstance(book, SavedAnswerBook) else None
        reused, reused_inputs = list[Answer](), None
        if "answers" in self.keywords and not any(
            x.steps >= 0 for x in own
        ):  # they are copied in at the start
            reused, reused_inputs = _earlier_answers(self.keywords["answers"], needed=not own)
        if own_inputs not in (None, inputs) or reused_inputs not in (None, inputs):
            raise InputError(
                "The saved answers are about other observations or actions than those of "
                f"{self.simulator.name}. "
                "Give the simulator, and any features, that they were given for."
            )
        return book, [x for x in reused if x.purpose != FINAL][len(own) :]


def _earlier_answers(source: object, needed: bool) -> tuple[list[Answer], JsonObject | None]:
    """From a run, or from its folder, which may be that of a run that was killed."""
    if isinstance(source, str | os.PathLike):
        if answer_files(folder := Path(source).expanduser()):
            return read_answers(folder)
        if not needed:
            return [], None
        record = read_record(folder)
        source = Run.from_record(record) if record.training else source
    if not isinstance(source, Run) or source.reward_model is None:
        raise InputError(
            f"answers takes a run that learned from preferences, or its folder, not {short_repr(source)}."
        )
    inputs = jsonable(source.reward_model.inputs.to_stored()[0])
    return unpack_answers(unnest("preferences/answers", source.arrays)), inputs
