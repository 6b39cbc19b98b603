import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import trim_mean

import probes
import qrover as qr
from mortals import corridor
from qrover.core.seeds import derive_seed

LAKE = {"steps": 20_000, "method": ["q_learning", "sarsa"], "grid": {"learning_rate": [0.05, 0.3]}}
QUICK = {"method": "q_learning", "steps": 100, "episodes": 10, "workers": 0}


def noisy():
    return probes.one_choice(0.0, 1.0, noise=1.0, discrete=True)


def breaking(seed, fault):
    """A maker of simulators that call `fault()` in the run with this seed."""
    unlucky = derive_seed(seed, "training")

    class Breaking(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            if seed == unlucky:
                fault()
            return self.env.reset(seed=seed)

    return lambda: Breaking(noisy())


def figures(result):
    return result.runs.drop("seconds").rows()


def stamps(folder):
    return {file.parent.name: file.stat().st_mtime_ns for file in folder.glob("*/run.json")}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    return qr.sweep("FrozenLake-v1", seeds=4, workers=2, out=folder, **LAKE), folder


def test_workers_give_what_one_process_gives_and_each_run_is_that_of_train(lake):
    result, folder = lake
    assert figures(result) == figures(qr.sweep("FrozenLake-v1", seeds=4, workers=0, **LAKE))
    alone = qr.train("FrozenLake-v1", method="sarsa", learning_rate=0.3, seed=2, steps=20_000, film=False)
    saved = qr.load(folder / "sarsa-learning_rate=0.3-seed2")
    assert (saved.score, saved.settings) == (alone.score, alone.settings)
    np.testing.assert_equal(saved.policy.q, alone.policy.q)


def test_the_winner_is_chosen_on_some_seeds_and_scored_on_others(lake):
    result, folder = lake
    choosing, fresh = result.runs.filter(fresh=False), result.runs.filter(fresh=True)
    means = {name: trim_mean(runs["score"], 0.25) for (name,), runs in choosing.group_by("configuration")}
    assert [each.score.mean for each in result.ranking] == pytest.approx(sorted(means.values(), reverse=True))
    assert fresh.select("configuration", "seed").rows() == [(result.ranking[0].name, x) for x in range(4, 8)]
    assert result.score.mean == pytest.approx(trim_mean(fresh["score"], 0.25))
    assert qr.load(folder / fresh["folder"][0]).settings.items() >= result.best.items()


def test_the_folder_loads_as_the_comparison_with_a_run_folder_for_each_run(lake):
    result, folder = lake
    loaded = qr.load(folder)
    assert (str(loaded), loaded.ranking, loaded.score) == (str(result), result.ranking, result.score)
    assert loaded.policy(0) == result.policy(0)
    assert sorted(stamps(folder)) == sorted(result.runs["folder"])
    page = (folder / "report.html").read_text()
    assert all(each.name in page for each in result.ranking)
    assert "--grid learning_rate=0.05,0.3" in page


def test_opening_a_sweep_loads_no_compiler_and_no_optuna(lake):
    script = (
        "import sys, qrover; print(qrover.load(sys.argv[1]), {'numba', 'jax', 'optuna'} & {*sys.modules})"
    )
    printed = subprocess.run([sys.executable, "-c", script, lake[1]], capture_output=True, text=True).stdout
    assert printed.endswith(" set()\n")


@pytest.mark.parametrize(("rates", "seeds"), [(0.5, "3 seeds"), ([0.1, 0.5], "3 fresh seeds")])
def test_equal_scores_are_not_printed_as_an_interval(tmp_path, rates, seeds):
    result = qr.sweep(corridor, seeds=3, learning_rate=rates, out=tmp_path, **QUICK)
    assert f"and all {seeds} gave the same." in str(result)
    assert (str(qr.load(tmp_path)), qr.load(tmp_path).score) == (str(result), result.score)
    assert "10 to 10" not in repr(result) + (tmp_path / "report.html").read_text()


def test_a_run_can_be_trained_further_and_is_then_no_longer_the_sweeps(tmp_path):
    qr.sweep(noisy, seeds=1, out=tmp_path, **QUICK)
    assert qr.train(noisy, out=tmp_path / "q_learning-seed0", resume=True, steps=150).steps == 150
    with pytest.raises(qr.InputError, match="not this sweep's"):
        qr.sweep(noisy, out=tmp_path, resume=True, workers=0)


def test_one_configuration_needs_no_fresh_seeds_and_can_be_saved_later(tmp_path):
    result = qr.sweep(noisy, seeds=[3, 9, 4], **QUICK)
    assert result.score == result.ranking[0].score
    assert sorted(stamps(result.save(tmp_path))) == [f"q_learning-seed{seed}" for seed in (3, 4, 9)]


def test_costs_rank_lowest_first_and_runs_keep_the_keywords_of_their_table(tmp_path):
    table = tmp_path / "toll.csv"
    table.write_text("state,action,next_state,probability,fee\na,dear,b,1,5\na,far,c,1,1\nc,on,b,1,9\n")
    keywords = {"cost": "fee", "terminal": ["b"], "start": "a"}
    options = QUICK | {"steps": 2_000, "env_kwargs": keywords, "out": tmp_path / "s"}
    result = qr.sweep(table, seeds=2, discount=[0.0, 1.0], **options)
    assert [(each.settings["discount"], each.score.mean) for each in result.ranking] == [(1, 5), (0, 10)]
    assert qr.load(tmp_path / "s/q_learning-discount=1.0-seed0").settings["env_kwargs"] == keywords


def test_a_method_that_lacks_a_swept_setting_runs_once():
    options = QUICK | {"method": ["dyna", "q_learning"], "grid": {"planning_steps": [1, 2]}}
    names = {each.name for each in qr.sweep(noisy, seeds=1, **options).ranking}
    assert names == {"dyna planning_steps=1", "dyna planning_steps=2", "q_learning"}


def test_a_failed_run_is_recorded_and_resuming_does_only_what_is_missing(tmp_path):
    qr.sweep(breaking(1, lambda: 1 / 0), seeds=4, out=tmp_path, **QUICK)
    (failure,) = qr.load(tmp_path).failures
    assert (failure["seed"], failure["folder"]) == (1, None)
    assert "ZeroDivisionError" in failure["error"]
    (tmp_path / "q_learning-seed2/policy.safetensors").write_bytes(b"damaged")
    before = stamps(tmp_path)
    resumed = qr.sweep(noisy, seeds=5, out=tmp_path, resume=True, workers=0)
    assert figures(resumed) == figures(qr.sweep(noisy, seeds=5, **QUICK))
    untouched = dict(before.items() & stamps(tmp_path).items())
    assert sorted(untouched) == ["q_learning-seed0", "q_learning-seed3"]


def test_a_sweep_in_the_first_format_resumes_without_repeating_its_runs(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "saved/sweep", tmp_path / "sweep")
    before = stamps(folder)
    result = qr.sweep(probes.fork(discrete=True), out=folder, resume=True, seeds=3, workers=0)
    assert (result.score.mean, result.score.count) == (4, 3)
    assert before.items() < stamps(folder).items()


def test_a_crash_fails_only_its_own_run():
    crash = breaking(1, lambda: os.kill(os.getpid(), signal.SIGKILL))
    result = qr.sweep(crash, seeds=4, **QUICK | {"workers": 1})
    assert [(row["seed"], "killed by signal 9" in row["error"]) for row in result.failures] == [(1, True)]
    assert result.runs.drop_nulls("steps")["score"].equals(
        qr.sweep(noisy, seeds=[0, 2, 3], **QUICK).runs["score"]
    )


def test_a_sweep_in_which_every_run_fails_raises():
    with pytest.raises(qr.SimulatorError, match="Every run failed.*ZeroDivisionError"):
        qr.sweep(breaking(0, lambda: 1 / 0), seeds=1, **QUICK)


def test_a_sweep_replaces_an_earlier_one_only_when_asked_and_keeps_the_users_files(tmp_path):
    qr.sweep(noisy, seeds=3, out=tmp_path, **QUICK)
    qr.train(noisy, steps=100, out=tmp_path / "mine")
    (tmp_path / "q_learning-seed1/notes.txt").write_text("keep")
    for keywords, message in [
        ({}, "already holds a run"),
        ({"resume": True, "steps": 200}, "has steps=100"),
        ({"overwrite": True, "learning_rate": -1}, "learning_rate must be"),
    ]:
        with pytest.raises(qr.InputError, match=message):
            qr.sweep(noisy, out=tmp_path, **QUICK | keywords)
    assert len(stamps(tmp_path)) == 4
    qr.sweep(noisy, seeds=1, out=tmp_path, overwrite=True, **QUICK)
    assert sorted(stamps(tmp_path)) == ["mine", "q_learning-seed0"]
    assert (tmp_path / "q_learning-seed1/notes.txt").exists()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"grid": {"learning_rat": [0.1]}}, "Did you mean 'learning_rate'"),
        ({"gamma": 0.9}, "Use discount."),
        ({"lr": [0.1, 0.2]}, "Use learning_rate."),
        ({"n_jobs": 2}, "Use workers."),
        ({"grid": {"gamma": [0.9]}}, "Use discount."),
        ({"search": {"lr": (0.1, 0.5)}}, "Use learning_rate."),
        ({"grid": {"vary": [1]}}, "'vary' cannot be swept"),
        ({"agent": object()}, "no agent of your own"),
        ({"method": []}, "no values for method"),
        ({"grid": {"learning_rate": [0.1, -1]}}, "learning_rate must be"),
        ({"grid": {"learning_rate": []}}, "no values"),
        ({"grid": {"steps": [1, 2]}}, "both fixed and swept"),
        ({"grid": {"hidden": [8]}}, "no setting of q_learning"),
        ({"grid": {"seed": [1, 2]}}, "Give seeds"),
        ({"grid": [1]}, "maps settings to values"),
        ({"grid": {"discount": [0.5]}, "search": {"learning_rate": (0.1, 1)}}, "not both"),
        ({"search": {"learning_rate": (0.1, 7)}}, "learning_rate must be"),
        ({"search": {"learning_rate": (1, 0.1)}}, "low then high"),
        ({"trials": 5}, "belongs to a search"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"seeds": 40_000, "discount": [0.5, 0.9]}, "80,000 runs"),
        ({"sedes": 3}, "Did you mean 'seeds'"),
        ({"method": ["sarsa", "sarsaa"]}, "no method 'sarsaa'"),
        ({"resume": True}, "no folder"),
        ({"ray": "auto"}, "leave out"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, keywords, message):
    with pytest.raises(qr.InputError, match=re.escape(message)):
        qr.sweep(noisy, out=tmp_path / "new", **QUICK | keywords)
    assert not (tmp_path / "new").exists()


def test_a_model_at_one_discount_is_judged_by_its_value_and_not_its_plain_return():
    def outcomes(state, action):
        return [(1.0, 1, 0.0)] if action == "later" else [(1.0, 0, 3.0 + state, True)]

    model = qr.MDP.from_function(lambda state: ["now"] if state else ["later", "now"], outcomes, 0)
    keywords = {"grid": {"steps": [1, 500]}, "bonus": 9, "seeds": 4, "workers": 0}
    result = qr.sweep(model, discount=0.5, **keywords)
    assert (result.ranking[-1].settings["steps"], result.score.mean) == (1, 3)
    assert "judged by its value" in result.to_record().answer
    assert qr.sweep(model, discount=1, **keywords).score.mean == 4
