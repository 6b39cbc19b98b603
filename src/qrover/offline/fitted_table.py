"""`fit` for labelled states: a method's advice on the counted model, judged by cross-fitting."""

import numpy as np

from qrover.core.arrays import Floats, Indices
from qrover.core.progress import Callback, Progress
from qrover.logs.log import Log
from qrover.offline.advice import by_state, policy_of
from qrover.offline.cautious import Advice, assess, improve
from qrover.offline.checks import remarks
from qrover.offline.counts import Counted, Tally
from qrover.offline.crossfit import CrossFit
from qrover.offline.folds import deal
from qrover.offline.result import Found
from qrover.offline.settings import FitSettings

FOLDS, FOLDS_IF_LARGE = 10, 5
LARGE_FROM = 1_000_000  # rows


def fit_table(log: Log, discount: float, settings: FitSettings, notify: Callback) -> Found:
    tally = Tally(log)
    model, claims = Counted(tally, tally.total, discount), []
    folds = deal(log, settings.folds or (FOLDS if len(log) < LARGE_FROM else FOLDS_IF_LARGE), settings.seed)

    def method(model: Counted, practice_values: Floats, left_out: Indices) -> Advice:
        if settings.method == "cautious":
            return improve(model, practice_values, settings.caution, settings.min_visits)
        from qrover.offline import textbook

        chosen, q = (
            textbook.solved(model)
            if settings.method == "model"
            else textbook.replayed(model, left_out, settings)
        )
        claims.extend([] if len(left_out) else [q])
        return assess(model, practice_values, chosen)

    notify(Progress("fitting", 0, folds.size + 1))
    advice, crossfit = method(model, model.values(model.practice), np.empty(0, int)), CrossFit(model, folds)
    verdict = crossfit.judge(
        advice,
        method,
        settings.confidence,
        lambda done: notify(Progress("fitting", done + 1, folds.size + 1)),
    )
    policy = policy_of(model, advice, claims[0] if claims else None)
    claimed = float(policy.state_values()[log.starts].mean()) if claims else None
    arrays = by_state(model, advice, crossfit.practice_occupancy, settings.confidence)
    return Found(policy, verdict, remarks(model), arrays, {}, claimed)
