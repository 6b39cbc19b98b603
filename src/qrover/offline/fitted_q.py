"""`fit` for measured states: fitted Q-learning, held to the actions that it supports."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.plain import plain
from qrover.core.progress import Callback, Progress
from qrover.logs.log import Log
from qrover.offline.folds import Folds, Verdict, allowing_for_drift, deal
from qrover.offline.networks import BURST, Chooser, Networks
from qrover.offline.result import Found
from qrover.offline.settings import FitSettings, Judging
from qrover.policy.actor import log_softmax
from qrover.policy.network import standardise
from qrover.policy.supported import SupportedPolicy, Trained

if TYPE_CHECKING:
    from qrover.offline.cells import Cells

FOLDS = 4  # one is held out
FEWEST_ROWS = 100
LEAST_CAUTION = 0.1  # of the usual spread of Q-values, for each factor e by which an action was rarer
SAMPLE_ROWS = 5_000
HARDLY_VARIED = 0.97
LEAST_CHANCE = 0.01  # that a logged action is taken to have had
APPROXIMATE = "The states are measurements, so the intervals rest on fitted networks and are approximate."


def prepare(log: Log, discount: float, settings: Judging, notify: Callback) -> tuple[Networks, "Cells"]:
    if len(log) < FEWEST_ROWS:
        raise InputError(
            f"{log.name} has {len(log)} rows of measurements, and a network needs {FEWEST_ROWS} at the "
            "least. Use bins."
        )
    done = itertools.count(0, BURST)
    networks = Networks(
        log, discount, settings.seed, settings.updates, lambda: notify(Progress("fitting", next(done)))
    )
    with networks.compiling():
        from qrover.offline.cells import Cells  # SciPy takes about as long to load

        return networks, Cells(log, standardise(networks.inputs, networks.scaling), discount, networks.rng)


def logged_chances(log: Log, practice: Floats) -> Floats:
    """Of each row's action."""
    return (
        np.maximum(practice[log.state, log.action], LEAST_CHANCE)
        if log.propensity is None
        else log.propensity
    )


def fit_network(log: Log, discount: float, settings: FitSettings, notify: Callback) -> Found:
    networks, cells = prepare(log, discount, settings, notify)
    folds = deal(log, FOLDS, settings.seed)
    learner = _Learner(networks, np.delete(np.arange(len(log)), folds.rows(0)[0]), settings)
    policy = learner.learn()
    q = policy.q(networks.inputs)
    advised = policy.best(q, learner.logits)
    verdict = _judge(learner, cells, folds, q, advised)
    past, new = (
        np.bincount(x, minlength=len(log.actions)) / len(log) for x in (log.action, advised[log.state])
    )
    shares = [
        {"action": plain(action), "past_share": before, "advised_share": after}
        for action, before, after in zip(log.actions, past.tolist(), new.tolist(), strict=True)
    ]
    notes = [APPROXIMATE]
    if learner.chances[log.state, log.action].mean() > HARDLY_VARIED:
        notes.append("Past practice hardly ever varied in a state, so there is little to compare.")
    return Found(policy, verdict, notes, {}, {"actions": shares})


class _Learner:
    """Policy iteration from past practice, which each round is pulled back towards."""

    def __init__(self, networks: Networks, rows: Indices, settings: FitSettings) -> None:
        self.networks, self.rows, self.settings = networks, rows, settings
        self.practice = networks.practice(rows)
        self.logits = self.practice(networks.inputs)  # of past practice, at each point
        self.chances = np.exp(log_softmax(self.logits, None))
        self.rounds: list[Trained] = []  # the Q-values of each; the first are those of past practice
        self.sample = networks.inputs[networks.log.state[rows[:: 1 + len(rows) // SAMPLE_ROWS]]]
        seen = networks.log.points[networks.log.state]
        self.extent = np.array([seen.min(axis=0), seen.max(axis=0)])

    def learn(self) -> SupportedPolicy:
        return self._policy(self.networks.q(self.rows, self._chooser, logged_first=True))

    def _chooser(self, q: Trained | None) -> Chooser:
        if q is None:
            return self.networks.drawing(self.chances)
        self.rounds.append(q)
        policy = self._policy(q)
        return lambda points: policy.best(q(self.networks.inputs[points]), self.logits[points])

    def _policy(self, q: Trained) -> SupportedPolicy:
        log, caution = self.networks.log, self.settings.caution
        assert log.features is not None
        if caution is None:  # errors pile up over the steps, and a single step has none to pile up
            caution = LEAST_CAUTION + (1 - LEAST_CAUTION) * (1 - 1 / self.networks.horizon) ** 4
        pull = caution * float(np.median(np.ptp(q(self.sample), axis=1)))
        held = self.settings.support, pull, self.extent
        return SupportedPolicy(log.features, log.actions, q, self.practice, *held, log.cost)


def _judge(learner: _Learner, cells: "Cells", folds: Folds, new_q: Floats, advised: Indices) -> Verdict:
    networks, confidence, held = learner.networks, learner.settings.confidence, folds.rows(0)[1]
    log = networks.log
    old_values = (learner.chances * learner.rounds[0](networks.inputs)).sum(axis=1)
    usual = cells.weights(np.ones(len(log))), old_values, old_values[log.state]
    whole, old = (cells.correct(folds, pieces, *usual) for pieces in (np.arange(len(folds.cluster)), held))
    weight = cells.weights((advised[log.state] == log.action) / logged_chances(log, learner.chances))
    new = cells.correct(
        folds, held, weight, new_q[np.arange(len(new_q)), advised], new_q[log.state, log.action]
    )
    cluster = np.unique(folds.cluster[held], return_inverse=True)[1]
    judges = folds._replace(fold=np.zeros(cluster.max() + 1, int), cluster=cluster)
    gain, parts = new.mean - old.mean, new.parts - old.parts
    value = judges.estimate(whole.mean + gain, parts, confidence, folds.variance(whole.parts))
    return Verdict(
        folds.estimate(whole.mean, whole.parts, confidence),
        allowing_for_drift(value, gain, networks.horizon),
        allowing_for_drift(judges.estimate(gain, parts, confidence), gain, networks.horizon),
    )
