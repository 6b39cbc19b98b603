import numpy as np
import pytest

from qrover.agents.tabular.prediction import MonteCarloPrediction, TDPrediction
from qrover.agents.tabular.settings import rate_schedule
from qrover.agents.tabular.table import TransitionBatch
from qrover.agents.tabular.td_control import BatchQLearning

A, B, C, D, E, END = range(6)
NEXT = np.array([C, D, END] * 3 + [C, A, END])
FOUR_EPISODES = TransitionBatch.of(
    [B, C, D, B, C, D, E, C, D, E, C, A], [-1, -1, 10] * 3 + [-1, -1, -10], NEXT, NEXT == END, NEXT == END
)


def after(estimator, transitions):
    estimator.learn(transitions)
    return estimator.values


def test_monte_carlo_of_four_episodes():
    assert after(MonteCarloPrediction(5, 1), FOUR_EPISODES).tolist() == [-10, 8, 4, 10, -2]


def test_td_shows_its_working():
    td = TDPrediction(5, 1, rate_schedule(1, None, 1))
    assert td.learn(FOUR_EPISODES, trace=True).error[:7].tolist() == [-1, -1, 10, -1, 10, 0, 8]
    assert td.values.tolist() == [-10, -2, -1, 10, 8]


def test_first_visit_and_every_visit_differ_on_a_loop():
    loop = TransitionBatch.of([0, 0, 0], [1, 1, 1], [0, 0, 0], [0, 0, 1], [0, 0, 1])
    assert (
        after(MonteCarloPrediction(1, 1), loop),
        after(MonteCarloPrediction(1, 1, first_visit=True), loop),
    ) == (2, 3)


def test_a_cut_off_is_not_an_ending():
    ended = np.arange(40) == 39
    cut = TransitionBatch.of(np.zeros(40), np.ones(40), np.zeros(40), np.zeros(40), ended)
    assert after(MonteCarloPrediction(1, 0.5), cut) == pytest.approx(2, abs=1e-3)
    assert np.isnan(after(MonteCarloPrediction(1, 1), cut))
    assert after(TDPrediction(1, 0.5, rate_schedule(1, None, 0.5)), cut) == pytest.approx(2)


@pytest.mark.parametrize("decay", [0, 0.6, 1])
def test_td_lambda_equals_its_obvious_twin(decay):
    rng = np.random.default_rng(0)
    state, ended = rng.integers(7, size=501), rng.random(500) < 0.1
    rows = TransitionBatch.of(
        state[:-1], rng.normal(size=500), state[1:], ended & (rng.random(500) < 0.5), ended
    )
    values, traces = np.zeros((2, 7))
    for here, reward, there, terminated, last in zip(*rows, strict=True):
        traces[here] = 1
        values += 0.2 * traces * (reward + 0.9 * values[there] * (not terminated) - values[here])
        traces *= 0.9 * decay * (not last)
    assert after(TDPrediction(7, 0.9, rate_schedule(0.2, None, 0.9), decay), rows) == pytest.approx(
        values, abs=1e-6
    )


def test_replayed_q_learning_maximises_over_seen_pairs_only():
    rows = TransitionBatch.of([0, 1, 1], [-1, -5, -3], [1, 0, 2], [0, 1, 0], [0, 1, 1])
    replayed = BatchQLearning(np.array([0, 1, 3, 3]), 1, rate_schedule(1, None, 1), leaf_values=[0, 0, -1])
    replayed.learn(np.arange(3), rows, order=[2, 1, 0])
    assert replayed.q.tolist() == [-5, -5, -4]
