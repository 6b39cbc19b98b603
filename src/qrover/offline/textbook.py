"""The textbook's ways to a policy, which believe every count: solve the model, or replay Q-learning."""

import numpy as np

from qrover.agents.tabular.rates import rate_of
from qrover.agents.tabular.recorded import ReplayedQ, Transitions
from qrover.core.arrays import Floats, Indices
from qrover.core.labels import short_repr
from qrover.core.seeds import random_stream
from qrover.mdp.dynamics import Dynamics
from qrover.offline.empirical import EmpiricalModel
from qrover.offline.settings import FitSettings
from qrover.planning.driver import plan
from qrover.planning.graph import take_rows
from qrover.policies.table import best_rows

FEWEST_PASSES, MOST_PASSES = 5, 20_000
MOST_UPDATES = 20_000_000
SETTLED = 1e-5  # of the largest value, from one doubling of the passes to the next


def solved(model: EmpiricalModel) -> tuple[Indices, Floats]:
    """The best pair of each state, or -1, and the Q-value of each pair."""
    counts, matrix = model.counts, model.transition.copy()
    matrix.eliminate_zeros()
    pairs = len(counts.owner)
    every = Dynamics(
        np.append(counts.state_start, [pairs, pairs]), counts.action.astype(np.int32), model.reward,
        np.zeros(pairs), matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data,
        model.fixed,
    )  # fmt: skip
    seen = np.flatnonzero(model.visits * model.known[counts.owner])
    if not len(seen):
        return np.full(counts.states, -1), model.q(model.fixed)
    best = plan(
        take_rows(every, seen), model.discount, name=lambda state: short_repr(counts.log.states[state])
    )
    return np.append(seen, -1)[best.rows[:-2]], model.q(best.values)


def replayed(model: EmpiricalModel, left_out: Indices, settings: FitSettings) -> tuple[Indices, Floats]:
    """The same, by Q-learning over the rows in a random order."""
    counts, log = model.counts, model.counts.log
    used = counts.weight[counts.outcome] > 0
    used[left_out] = False
    outcome, seen = counts.outcome[used], np.flatnonzero(model.visits)
    ends = log.terminated[used]
    steps = Transitions.of(log.state[used], log.reward[used], counts.reached[outcome], ends, ends)
    state_start = counts.owner[seen].searchsorted(np.arange(counts.places + 1))
    learner = ReplayedQ(
        state_start, model.discount, rate_of(settings.learning_rate, None, model.discount), model.fixed
    )
    row, rng = seen.searchsorted(counts.pair[outcome]), random_stream(settings.seed, "replay")
    before = learner.q + np.inf
    for done in range(
        1, 1 + (settings.passes or np.clip(MOST_UPDATES // len(log), FEWEST_PASSES, MOST_PASSES))
    ):
        learner.learn(row, steps, rng.permutation(len(row)))
        if not settings.passes and done.bit_count() == 1:
            if abs(learner.q - before).max() <= SETTLED * abs(learner.q).max():
                break
            before = learner.q.copy()
    q = np.full(len(counts.owner), -np.inf)
    q[seen] = learner.q
    return np.where(model.known, best_rows(counts.state_start, q), -1), q
