"""A judge's answers in a run folder: a file for each, which is on disk before the next question is shown."""

import itertools
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy

from qrover.core.errors import InputError
from qrover.core.serialization import JsonObject
from qrover.feedback.comparisons import Answer
from qrover.feedback.judges import AnswerBook
from qrover.policies.packing import pack_json, unpack_json
from qrover.storage.commit import save_file
from qrover.storage.folder import checking
from qrover.storage.format import tensor_file

ANSWERS = "answers"


def answer_files(run_folder: Path) -> list[Path]:
    return sorted((run_folder / ANSWERS).glob("[0-9]*.safetensors"))


def read_answers(run_folder: Path) -> tuple[list[Answer], JsonObject | None]:
    """The answers, and the inputs in which their clips are encoded."""
    answers, inputs = [], None
    for file in answer_files(run_folder):
        with checking(file.parent, file.name):
            arrays = safetensors.numpy.load(file.read_bytes())
            answers.append(Answer.from_arrays(arrays))
            inputs = unpack_json(arrays["inputs"])
    return answers, inputs


class AnswerFolder(NamedTuple):
    """A run folder, and what to do with any answers that it holds."""

    folder: Path
    resume: bool
    overwrite: bool

    def archive_earlier(self) -> None:
        """Those of a run that is replaced are never deleted. They move to a folder that `answers=` takes."""
        if self.resume or not answer_files(self.folder):
            return
        if not self.overwrite:
            raise InputError(f"{self.folder} holds a judge's answers. Go on with --resume (resume=True).")
        places = (self.folder / f"earlier-{number}" for number in itertools.count(1))
        (place := next(x for x in places if not x.exists())).mkdir()
        (self.folder / ANSWERS).rename(place / ANSWERS)


class SavedAnswerBook(AnswerBook):
    def __init__(self, place: AnswerFolder, inputs: JsonObject) -> None:
        answers, self.saved_inputs = read_answers(place.folder) if place.resume else ([], None)
        super().__init__(answers)
        self._folder, self._inputs = place.folder / ANSWERS, pack_json(inputs)
        self._files = answer_files(place.folder) if place.resume else []

    def add(self, answer: Answer) -> None:
        number = int(self._files[-1].stem) + 1 if self._files else 1
        content = tensor_file(answer.to_arrays() | {"inputs": self._inputs})
        self._files.append(save_file(self._folder / f"{number:06}.safetensors", content, overwrite=False))
        super().add(answer)

    def remove_last(self) -> None:
        self._files.pop().unlink()
        super().remove_last()
