"""`fit_reward`: a reward from recorded episodes, and from choices between them."""

import dataclasses
import itertools

import numpy as np

from qrover.api.results.reward import RewardFit
from qrover.core.errors import InputError
from qrover.core.labels import short_repr
from qrover.core.seeds import random_stream
from qrover.core.settings import SeedSettings
from qrover.feedback.bradley_terry import fit_ensemble
from qrover.feedback.choices import read_choices
from qrover.feedback.comparisons import TIE, Answer, Segment
from qrover.feedback.inputs import LogInputs
from qrover.feedback.summary import PreferenceSummary, agreements
from qrover.logs.log import Log

HELD_OUT_SHARE, FEWEST_CHOICES = 0.2, 10


def fit_reward(
    log: Log,
    choices: object,
    *,
    first: str | None = None,
    second: str | None = None,
    preferred: str | None = None,
    seed: int = 0,
) -> RewardFit:
    """Learn the reward that explains which episodes were preferred. The log's own rewards are not used.

    `choices` is a file or a frame with the columns `first` and `second`, which name episodes of the log, and
    `preferred`; the keywords name other columns. The result's `log` has the learned rewards, for `fit`.
    """
    if not isinstance(log, Log):
        raise InputError(f"fit_reward needs a Log, not {short_repr(log)}. Read one with Log.read.")
    rng = random_stream(SeedSettings(seed=seed).seed, "reward")
    firsts, seconds, chosen = read_choices(choices, log, first, second, preferred)
    if (decided := np.count_nonzero(chosen != TIE)) < FEWEST_CHOICES:
        raise InputError(f"a reward needs at least {FEWEST_CHOICES} choices that are no tie, not {decided}.")
    inputs = LogInputs.of(log)
    steps = inputs.of_log(log)
    segments = [
        Segment(
            np.vstack([steps.states[a:b], steps.next_states[b - 1]]),
            steps.actions[a:b],
            bool(log.terminated[b - 1]),
        )
        for a, b in itertools.pairwise(log.episode_start.tolist())
    ]
    answers = [
        Answer(segments[a], segments[b], x) for a, b, x in zip(firsts, seconds, chosen.tolist(), strict=True)
    ]
    # A pair that is judged several times is held out whole, and counts once.
    pairs = np.minimum(firsts, seconds) * np.int64(log.episodes) + np.maximum(firsts, seconds)
    _, one_of_each, pair = np.unique(pairs, return_index=True, return_inverse=True)
    held_out = rng.permutation(len(one_of_each)) < int(HELD_OUT_SHARE * len(one_of_each))
    trial = fit_ensemble(list(itertools.compress(answers, ~held_out[pair])), inputs, rng)
    hits = agreements(trial, [answers[row] for row in one_of_each[held_out]])
    ensemble = fit_ensemble(answers, inputs, rng, trial)
    fitted = RewardFit(ensemble.model, PreferenceSummary.of(answers, ensemble, hits, wins=()), log.name)
    return dataclasses.replace(fitted, relabelled=fitted.relabel(log))
