"""The policies that a learner puts forward, and the choice among them by rows that did not choose them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qrover.api.results.fit import FittedPolicy
from qrover.core.arrays import Arrays
from qrover.offline.intervals import Influence, Range

EVIDENCE = 0.9  # the confidence of the interval that must lie above 0, for a change with no other support
NEARLY_EVERYWHERE = 0.95  # of the rows must support an action, for it to count as a policy of its own
CLEARLY = 1.0  # standard errors, by which a later candidate must beat an earlier one


class Advice(NamedTuple):
    """A policy, and what explains it."""

    policy: FittedPolicy
    by_state: Arrays  # for a table
    by_action: list[dict[str, Any]]  # otherwise
    effective_rows: float  # how many rows of equal weight would tell as much of the policy
    claimed: float | None = None  # the value that a textbook method expects of its own policy


class Candidate(NamedTuple):
    gain: Influence  # over past practice
    advice: Callable[[], Advice]
    supported: bool = False  # by other evidence, so that the held-out rows need only favour it


class Proposals(NamedTuple):
    """What a learner makes of a log."""

    baseline: Influence  # the value of past practice
    past_practice: Candidate  # as far as the log tells what it was
    learned: list[Candidate]  # in order of preference
    single: tuple[int, Candidate] | None  # the best single action, if any was taken nearly everywhere
    notes: list[str]


def best(proposals: Proposals) -> Candidate:
    """Past practice, unless the held-out rows favour a change. A later candidate must beat an earlier one."""
    chosen, past_practice = None, proposals.past_practice
    for each in [*proposals.learned, *([proposals.single[1]] if proposals.single else [])]:
        gain = each.gain.plus(past_practice.gain, -1) if past_practice.gain.mean else each.gain
        shown = gain.estimate(EVIDENCE).low > 0
        likely = each.supported and gain.mean + gain.unseen.low > 0
        if (shown or likely) and (chosen is None or _beats(each, chosen)):
            chosen = each
    return chosen or past_practice


def _beats(one: Candidate, other: Candidate) -> bool:
    difference = one.gain.plus(other.gain, -1)
    doubt = max(other.gain.bias.low - one.gain.bias.low, 0)
    return difference.mean > CLEARLY * difference.variance**0.5 + doubt


def as_no_change(copy: Influence, confidence: float, unmodelled: float = 0.0) -> Influence:
    """The gain of a model of past practice is 0, unless the rows show that the model is another policy.

    `unmodelled` is what its errors may be worth, through differences between actions that were not found.
    """
    interval = copy.with_bias(-unmodelled, unmodelled).estimate(confidence)
    if not interval.low <= 0 <= interval.high:
        return copy
    return Influence(0.0, np.zeros(len(copy.parts)), bias=Range(interval.low, interval.high))
