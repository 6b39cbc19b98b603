"""EconML's doubly robust policy learners on a saved log. It runs without qrover, and saves their actions."""

import sys
import time

import numpy as np
from econml.policy import DRPolicyForest, DRPolicyTree
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor


def main(path: str) -> None:
    log = dict(np.load(path))
    state, blank = log["state"], np.isnan(log["state"]).any(axis=0)

    def inputs(rows: np.ndarray) -> np.ndarray:
        """A flag for each label and blank, since its trees take neither."""
        flags = [rows[:, [j]] == np.unique(state[:, j]) for j in np.flatnonzero(log["labelled"])]
        return np.hstack([np.nan_to_num(rows[:, ~log["labelled"]]), np.isnan(rows[:, blank]), *flags])

    actions, seconds = {}, []
    for name, learner, depth in (("tree", DRPolicyTree, 4), ("forest", DRPolicyForest, 6)):
        started = time.perf_counter()
        model = learner(
            model_regression=HistGradientBoostingRegressor(early_stopping=True),
            model_propensity=HistGradientBoostingClassifier(early_stopping=True),
            max_depth=depth,
            min_samples_leaf=50,
            random_state=0,
        ).fit(log["reward"], log["action"], X=inputs(state))
        seconds.append(time.perf_counter() - started)
        actions[name] = model.predict(inputs(log["fresh"]))
    np.savez(path, seconds=seconds, **actions)


if __name__ == "__main__":
    main(sys.argv[1])
