"""The states of tabular and linear learners, from format 1."""

from qrover.core.arrays import Arrays
from qrover.core.serialization import JsonObject


def learner_from_1(old: Arrays, settings: JsonObject) -> Arrays:
    return old


def agent_from_1(old: Arrays, settings: JsonObject) -> Arrays:
    return old
