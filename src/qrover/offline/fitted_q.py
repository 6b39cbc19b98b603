"""`fit` for measured states: Q-learning on the log, held to the actions that it supports."""

import itertools
from typing import Any

import numpy as np
from scipy.special import softmax

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import InputError
from qrover.core.plain import plain
from qrover.core.progress import Callback, Progress
from qrover.logs.log import Log
from qrover.offline.cells import Cells
from qrover.offline.folds import Folds, Verdict, deal
from qrover.offline.networks import BURST, Networks
from qrover.offline.settings import FitSettings, Judging
from qrover.policy.network import standardise
from qrover.policy.supported import SupportedPolicy, Trained, below_likeliest

FOLDS = 4  # one is held out
FEWEST_ROWS = 100
PULL = 0.1  # of a typical TD error, for each factor e by which an action was rarer
LEAST_CHANCE = 0.01  # that a logged action is taken to have had
APPROXIMATE = "The states are measurements, so the intervals rest on fitted networks and are approximate."


def prepare(log: Log, discount: float, settings: Judging, notify: Callback) -> tuple[Networks, Cells]:
    if len(log) < FEWEST_ROWS:
        raise InputError(
            f"{log.name} has {len(log)} rows of measurements, and a network needs {FEWEST_ROWS} at the least. Use bins."
        )
    done = itertools.count(0, BURST)
    networks = Networks(
        log, discount, settings.seed, settings.updates, lambda: notify(Progress("fitting", next(done)))
    )
    return networks, Cells(log, standardise(networks.inputs, networks.scaling), discount, networks.rng)


def logged_chances(log: Log, practice: Floats) -> Floats:
    """Of each row's action."""
    return (
        np.maximum(practice[log.state, log.action], LEAST_CHANCE)
        if log.propensity is None
        else log.propensity
    )


def fit_network(
    log: Log, discount: float, settings: FitSettings, notify: Callback
) -> tuple[SupportedPolicy, Verdict, list[str], list[dict[str, Any]]]:
    """The policy, its verdict, notes, and how often it and past practice take each action."""
    networks, cells = prepare(log, discount, settings, notify)
    folds = deal(log, FOLDS, settings.seed)
    rows = np.delete(np.arange(len(log)), folds.rows(0)[0])
    policy, practice = _learn(networks, rows, settings)
    advised = policy.choose(networks.inputs)
    chances = np.eye(len(log.actions), dtype=np.float32)[advised]
    verdict = _judge(networks, cells, folds, rows, policy.q, chances, practice, settings.confidence)
    past, new = (
        np.bincount(x, minlength=len(log.actions)) / len(log) for x in (log.action, advised[log.state])
    )
    shares = [
        {"action": plain(action), "past_share": before, "advised_share": after}
        for action, before, after in zip(log.actions, past.tolist(), new.tolist(), strict=True)
    ]
    notes = [APPROXIMATE]
    if practice[log.state, log.action].mean() > 0.97:
        notes.append("Past practice hardly ever varied in a state, so there is little to compare.")
    return policy, verdict, notes, shares


def _learn(networks: Networks, rows: Indices, settings: FitSettings) -> tuple[SupportedPolicy, Floats]:
    """Also gives the chances of past practice at each point."""
    log, practice = networks.log, networks.practice(rows)
    assert log.features is not None
    logits = practice(networks.inputs)
    supported = np.exp(below_likeliest(logits)) >= settings.support
    q = networks.q(rows, lambda points: supported[points])
    some = rows[:: 1 + len(rows) // 20_000]
    reached = log.next_state[some]
    ahead = (
        np.where(supported[reached], q(networks.inputs[reached]), -np.inf).max(axis=1) * ~log.terminated[some]
    )
    error = log.reward[some] + networks.discount * ahead
    error -= q(networks.inputs[log.state[some]])[np.arange(len(some)), log.action[some]]
    pull = PULL * float(np.median(abs(error))) * (1 if settings.caution is None else settings.caution)
    seen = log.points[log.state]
    extent = np.array([seen.min(axis=0), seen.max(axis=0)])
    policy = SupportedPolicy(log.features, log.actions, q, practice, settings.support, pull, extent, log.cost)
    return policy, softmax(logits, axis=1)


def _judge(
    networks: Networks, cells: Cells, folds: Folds, rows: Indices, first: Trained, chances: Floats, practice: Floats,
    confidence: float,
) -> Verdict:  # fmt: skip
    log, held = networks.log, folds.rows(0)[1]
    old_q, new_q = (
        networks.q(rows, networks.drawing(x), first)(networks.inputs) for x in (practice, chances)
    )
    old_values, usual = (practice * old_q).sum(axis=1), cells.weights(np.ones(len(log)))
    weight = cells.weights(chances[log.state, log.action] / logged_chances(log, practice))
    whole = cells.correct(folds, np.arange(len(folds.cluster)), usual, old_values, old_values[log.state])
    old = cells.correct(folds, held, usual, old_values, old_values[log.state])
    new = cells.correct(folds, held, weight, (chances * new_q).sum(axis=1), new_q[log.state, log.action])
    cluster = np.unique(folds.cluster[held], return_inverse=True)[1]
    judges = folds._replace(fold=np.zeros(cluster.max() + 1, int), cluster=cluster)
    # The weights are rough too, so the correction is doubted by half its size.
    doubt, gain = ((new.mean - new.fitted) / 2) ** 2, new.mean - old.mean
    return Verdict(
        folds.estimate(whole.mean, whole.parts, confidence),
        judges.estimate(
            whole.mean + gain, new.parts - old.parts, confidence, doubt + folds.variance(whole.parts)
        ),
        judges.estimate(gain, new.parts - old.parts, confidence, doubt),
    )
