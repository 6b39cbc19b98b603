import pytest

import qrover as qr
from qrover.core.progress import Progress
from qrover.tuning.search import PruningThreshold, pruning_callback

pytest.importorskip("optuna", reason="a search needs the search extra")


def search(**keywords):
    """Stopping at rung k pays k, so a discount d climbs to about rung 1 / (1 - d), or to the top."""
    model = qr.MDP.from_function(
        lambda rung: [] if rung == "done" else ["stop", "climb"][: 1 + (rung < 9)],
        lambda rung, action: [(1.0, "done", rung) if action == "stop" else (1.0, rung + 1, 0)],
        start=0,
    )
    fixed = {"steps": 12_000, "episodes": 2, "seeds": 4, "trials": 12, "round_size": 4, "workers": 0}
    return qr.sweep(model, method="model_based", search={"discount": (0.3, 0.95)}, **fixed | keywords)


def figures(result):
    return result.runs.drop("seconds").rows()


@pytest.fixture(scope="module")
def searched():
    return search()


def test_a_search_finds_the_best_and_prunes_both_seeds_and_steps(searched):
    assert (searched.best["discount"] > 8 / 9, searched.score.mean) == (True, 9)
    assert any(each.pruned and each.score.count == 1 for each in searched.ranking)
    stopped = searched.runs.filter(stopped="pruned")
    assert 0 < stopped["steps"].max() < 12_000
    assert stopped["score"].max() < 9


def test_without_pruning_every_trial_has_every_seed():
    result = search(prune=False, trials=6, seeds=2, fresh_seeds=0)
    assert [each.score.count for each in result.ranking] == [2] * 6
    assert result.score is None
    assert "selection bias" in str(result)


def test_a_search_is_the_same_after_a_break_and_with_workers(searched, tmp_path):
    def stop(event):
        if event.done >= 14:
            raise qr.StopTraining

    assert not search(out=tmp_path, callback=stop).finished
    assert figures(search(out=tmp_path, resume=True, workers=2)) == figures(searched)


@pytest.mark.parametrize(
    ("scores", "cost", "stopped_at"),
    [
        ([5, 5, 9], False, None),
        ([4, 9, 9], False, 100),
        ([6, 1, 1], False, 300),  # at 200 steps, its best score still counts
        ([None, None, 7], False, 300),  # a run is not judged before its first evaluation
        ([-5, -5, -9], True, None),
        ([9, 9, 9], True, 100),
    ],
)
def test_a_run_stops_at_the_first_threshold_that_its_best_score_misses(scores, cost, stopped_at):
    thresholds = [PruningThreshold(100, 5), PruningThreshold(150, 5), PruningThreshold(300, 8)]
    prune, stopped = pruning_callback(thresholds, "score", cost), None
    try:
        for steps, score in zip((100, 200, 300), scores, strict=True):
            prune(Progress("training", steps, figures={} if score is None else {"score": score}))
    except qr.StopTraining:
        stopped = steps
    assert stopped == stopped_at
