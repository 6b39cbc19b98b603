"""Checkpoints and agents of format 1, which held tables as raw bytes.

Never make them again. `expected.json` has what the release that saved them did when it went on from them.
"""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import qrover as qr
from qrover.agents.tabular.settings import TABLE_METHODS

SAVED = Path(__file__).parent / "tables"
EXPECTED = json.loads((SAVED / "expected.json").read_text())


def lake():
    return gym.Wrapper(gym.make("FrozenLake-v1", desc=["SF", "HG"]))


@pytest.fixture
def resume(tmp_path):
    def resumed(name, problem, **settings):
        """The run, and its learner."""
        events, folder = [], shutil.copytree(SAVED / name, tmp_path / name)
        run = qr.train(problem, out=folder, resume=True, callback=events.append, **settings)
        return run, events[0].current

    return resumed


@pytest.mark.parametrize("method", TABLE_METHODS)
def test_a_table_goes_on_as_it_would_have(method, resume):
    run, _ = resume(method, qr.problems.mars_rover(0.2), steps=160)
    assert run.policy.q == pytest.approx(EXPECTED[method], rel=1e-6)


def test_a_stepped_table_goes_on_as_it_would_have(resume):
    run, _ = resume("stepped", lake, steps=160)
    assert run.policy.q == pytest.approx(EXPECTED["stepped"])
    assert run.history["episodes"].drop_nans().is_sorted()


def test_the_checks_of_convergence_are_kept(resume):
    run, _ = resume("unsettled", qr.problems.mars_rover(0.2), max_steps=50_000_000)
    assert (run.stopped, run.steps) == ("settled", EXPECTED["unsettled"])


def test_snapshots_are_kept(resume):
    run, _ = resume("grid", qr.problems.gridworld("S . 1"), steps=45)
    assert run.arrays["film/steps"].tolist() == [0, 10, 20, 30, 40, 45]


def test_cross_entropy_goes_on_as_it_would_have(resume):
    _, learner = resume("cross_entropy", "CartPole-v1", steps=1_500)
    assert learner.weights == pytest.approx(EXPECTED["cross_entropy"])


def test_linear_q_keeps_its_weights(resume):
    _, learner = resume("linear_q", lake, steps=801)
    assert np.count_nonzero(EXPECTED["linear_q"]) > 1
    assert np.count_nonzero(learner.weights != EXPECTED["linear_q"]) <= 1  # the one that this step updated


@pytest.mark.parametrize("method", TABLE_METHODS)
def test_an_agent_goes_on_as_it_would_have(method):
    agent, expected = qr.load(SAVED / f"agent_{method}"), EXPECTED[f"agent_{method}"]
    state, actions = 0, ""
    for _ in range(40):
        action = agent.act(state, [1, state != 2])
        next_state = (state + 1 + action) % 3
        agent.observe(state, action, state + 0.7 * action, next_state, False)
        state, actions = next_state, actions + str(action)
    assert (actions, agent.steps) == (expected["actions"], 160)
    assert agent.policy.q[:5] == pytest.approx(expected["q"], rel=1e-6)


def test_an_agent_that_was_saved_without_its_plan_makes_one():
    agent = qr.load(SAVED.parent / "agent")
    assert agent.act("dark") in agent.actions
