"""A rule from a log: a small decision tree on a learner's advantages, with a cross-fitted gain.

A tree is grown from what was learned without each fold, and only that fold's rows evaluate it (Zhou, Athey
and Wager, "Offline multi-action policy learning", 2023). Its size is chosen without those rows too.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.seeds import random_stream
from qrover.distillation.search import best_rules, sample_states, sizes_up_to
from qrover.logs.log import Log, as_measured
from qrover.offline.cross_fitting import ActionSummary, Candidate, ExplainedPolicy, Tick
from qrover.offline.intervals import MOST_UNCOVERED, ClusteredEstimate, Range
from qrover.policies.rules import RulePolicy

ENOUGH = 0.99  # of what the largest rule gains over the worst, for a smaller one to be preferred
LITTLE_UNCOVERED = 0.02  # of the decisions


class RuleGain(NamedTuple):
    gain: ClusteredEstimate  # with past practice in place of any action that the log does not support
    uncovered: float  # how many such decisions an episode has, discounted
    decisions: float  # and how many in all
    effective_rows: float


class RuleEvidence(NamedTuple):
    """What a learner knows of each point of a log. For a table, those are its states."""

    log: Log
    advantages: Callable[[int | None], tuple[Floats, Flags]]  # without a fold, and where they are supported
    row_fold: Indices
    gain: Callable[[Sequence[Indices], Indices], RuleGain]  # of the folds' actions, and the final ones
    returns: Range  # that decisions were seen to lead to


class LogRules(NamedTuple):
    policy: RulePolicy
    candidate: Candidate
    by_leaves: dict[int, ClusteredEstimate]  # the gain
    uncovered: float  # the share of its decisions


def fit_rules(
    evidence: RuleEvidence, max_leaves: int, baseline: float, corroborated: bool, seed: int, tick: Tick
) -> LogRules:
    """The rule is `corroborated` if the policy that it simplifies was worth following."""
    log, rng = as_measured(evidence.log), random_stream(seed, "rules")
    assert log.features is not None
    name = next(iter(log.layout.get("action") or ()), "")
    template = RulePolicy(
        features=log.features, actions=log.actions, action_name=name * (name != "action"), cost=log.cost
    )

    def search(fold: int | None) -> list[tuple[RulePolicy, float]]:
        visits = np.bincount(log.state[evidence.row_fold != fold], minlength=len(log.points)).astype(float)
        kept, weight = sample_states(
            visits if visits.any() else 1.0 * np.bincount(log.state), len(log.actions), rng
        )
        advantage, supported = evidence.advantages(fold)
        advantage, supported = advantage[kept], supported[kept]
        # An action that the log does not support may be as bad as any that it does.
        worst = np.where(supported, advantage, np.inf).min(axis=1, keepdims=True, initial=0)
        spread = float(np.ptp(advantage[supported])) if supported.any() else 0.0
        q = np.where(supported, advantage, worst - (spread or 1.0))
        tick()
        return best_rules(template, log.points[kept], weight, q.astype(float), max_leaves)

    final, by_fold = search(None), [search(fold) for fold in range(evidence.row_fold.max() + 1)]
    values = np.array([value for _, value in final])
    size = (
        int(np.argmax(values >= values[-1] - (1 - ENOUGH) * min(values[-1] - values[0], abs(values[-1])))) + 1
    )
    found = {}
    for leaves in sorted({final[x - 1][0].leaves for x in (size, *sizes_up_to(max_leaves))}):
        *chosen, last = (rules[leaves - 1][0].choose(log.points) for rules in (*by_fold, final))
        found[leaves] = evidence.gain(chosen, last)
        tick()
    policy = final[size - 1][0]
    own, gains = found[policy.leaves], {x: _widened(y, baseline, evidence.returns) for x, y in found.items()}
    advised = policy.choose(log.points)[log.state]
    shares = (np.bincount(x, minlength=len(log.actions)) / len(log) for x in (log.action, advised))
    explained = ExplainedPolicy(
        policy=policy,
        effective_rows=own.effective_rows,
        by_action=tuple(map(ActionSummary, log.actions, *(x.tolist() for x in shares))),
    )
    uncovered = own.uncovered / (own.decisions or 1)
    candidate = Candidate(
        gains[policy.leaves], lambda: explained, corroborated and uncovered < LITTLE_UNCOVERED
    )
    return LogRules(policy, candidate, gains, uncovered)


def _widened(found: RuleGain, baseline: float, returns: Range) -> ClusteredEstimate:
    if found.uncovered >= MOST_UNCOVERED:
        return found.gain.with_bias(-math.inf, math.inf)
    return found.gain.with_bias(*returns.around(baseline + found.gain.mean, found.uncovered))
