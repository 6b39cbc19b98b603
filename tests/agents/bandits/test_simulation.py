import json

import numpy as np
import pytest

import qrover as qr
from qrover.agents.bandits import simulation
from qrover.agents.bandits.rules import kl_ucb_index, lai_robbins
from qrover.api.simulate import simulate
from qrover.cli.main import main


def test_the_ten_armed_testbed():
    result = simulate(testbed=10, runs=2_000, method=["greedy", "epsilon_greedy"])
    assert result.best_mean == pytest.approx(1.54, abs=0.04)
    assert result.reward["greedy"].mean == pytest.approx(1.03, abs=0.06)
    assert result.best["greedy"].mean == pytest.approx(0.35, abs=0.04)
    assert 0.75 < result.history["epsilon_greedy_best"].max() < 0.91


def test_known_constants():
    indices = [kl_ucb_index(mean, 0.2) for mean in (0.1, 0.5, 0.9)]
    assert indices == pytest.approx([0.378391, 0.787088, 0.994489], abs=1e-6)
    assert [kl_ucb_index(*x) for x in [(0, 1), (1, 1), (0.5, 0), (0.5, 1e4)]] == pytest.approx(
        [1 - 1 / np.e, 1, 0.5, 1]
    )
    assert lai_robbins(np.arange(1, 10) / 10) == pytest.approx(7.5165, abs=1e-4)
    assert (lai_robbins([0, 1]), lai_robbins([0, 1], noise=2)) == (0, 8)


def test_the_methods_rank_as_theory_says():
    regret = simulate([0.1, 0.2, 0.3], pulls=10_000, runs=40).regret
    assert regret["thompson"].mean < regret["kl_ucb"].mean < regret["ucb1"].low
    assert regret["kl_ucb"].high < regret["epsilon_greedy"].low


def test_random_pulls_have_the_binomial_regret_and_interval():
    regret = simulate([0, 1], method="epsilon_greedy", epsilon=1, pulls=400, runs=2_500).regret[
        "epsilon_greedy"
    ]
    assert regret.mean == pytest.approx(200, abs=0.7)
    assert regret.high - regret.mean == pytest.approx(1.96 * 10 / 50, rel=0.06)


def test_threads_do_not_change_the_result(monkeypatch):
    def run(threads):
        monkeypatch.setattr(simulation, "core_count", lambda: threads)
        return simulate([0.4, 0.5], method="thompson", runs=700, seed=5).history

    assert run(1).equals(run(3))


def test_the_command_prints_and_saves(tmp_path, capsys):
    assert main(["bandit", "old=0.2", "new=0.6", "--runs", "20", "--out", str(tmp_path), "--json"]) == 0
    printed, loaded = json.loads(capsys.readouterr().out), qr.load(tmp_path)
    assert printed["methods"]["ucb1"]["regret"]["mean"] == loaded.regret["ucb1"].mean
    assert loaded.arms == {"old": 0.2, "new": 0.6}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give either"),
        (["3", "5"], "give their noise"),
        (["a=0.1", "a=0.2"], "Two arms"),
        (["a=high"], "mean of arm a"),
        (["0.1", "--method", "ucb"], "Did you mean 'ucb1'"),
    ],
)
def test_bad_arms_are_refused(words, message, capsys):
    assert main(["bandit", *words]) == 2
    assert message in capsys.readouterr().err
