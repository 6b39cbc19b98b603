"""A result as plain data: what a run folder stores and what a report draws."""

from dataclasses import dataclass, field
from typing import Any

from qrover.core.arrays import Arrays
from qrover.policy.base import Policy


@dataclass(frozen=True)
class Record:
    kind: str  # the command that made it: solve, fit, train, bandit or sweep
    problem: str  # the file, built-in or simulator, as the user named it
    settings: dict[str, Any]  # JSON: the keywords that repeat the run, the seed among them
    result: dict[str, Any]  # JSON: the headline figures, as `--json` prints them
    answer: str  # the result in a plain sentence or two
    policy: Policy | None = None
    history: Arrays = field(default_factory=dict)  # numeric columns of one length
    details: dict[str, Any] = field(default_factory=dict)  # JSON: anything else small, such as a grid's map
    arrays: Arrays = field(default_factory=dict)  # anything else large
