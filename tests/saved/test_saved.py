"""Folders of format 1, one for each kind of result and policy, which every later release must open.

Never make them again: add a folder for a new kind. `answers.json` has what each policy gave before it was
saved. Their reports and CSV files, which are never read back, are left out.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import probes
import qrover as qr
from jax_probes import Stay
from qrover.core.arrays import unnest
from qrover.policies.linear import BASES
from qrover.policies.packing import POLICIES
from qrover.storage.folder import read_checkpoint

SAVED = Path(__file__).parent
ANSWERS = json.loads((SAVED / "answers.json").read_text())
KINDS = {"solve", "fit", "train", "sweep", "bandit", "agent", "live_bandit"}


def features(state):
    return [*state, 1]


def policy_of(name):
    policy = qr.load(SAVED / name).to_record().policy
    return policy.with_features(features) if name == "linear_computed" else policy


def test_every_kind_has_a_folder_that_opens_and_makes_a_report():
    results = [qr.load(file.parent) for file in SAVED.glob("*/run.json")]
    records = [result.to_record() for result in results]
    policies = [record.policy for record in records if record.policy is not None]
    assert {record.kind for record in records} == KINDS
    # A function stores nothing, and no released format has a grid or a rule.
    assert {policy.kind for policy in policies} == set(POLICIES) - {
        "function",
        "continuous",
        "grid_table",
        "rule",
    }
    assert {policy.basis.kind for policy in policies if policy.kind == "linear"} == set(BASES)
    assert all(result.report()._repr_html_() for result in results)


@pytest.mark.parametrize("name", ANSWERS)
def test_a_policy_answers_as_it_did(name):
    policy, answers = policy_of(name), dict(ANSWERS[name])
    state = answers.pop("state")
    for method, expected in answers.items():
        found = json.loads(json.dumps(np.asarray(getattr(policy, method)(state)).tolist()))
        assert found == (expected if isinstance(expected, str) else pytest.approx(expected, abs=1e-4))


def test_solutions_keep_their_known_values():
    assert qr.load(SAVED / "solve").values == pytest.approx([100, 50, 25, 12.5, 20, 40])
    assert qr.load(SAVED / "solve_average").value(0) == pytest.approx(3.24)
    short = qr.load(SAVED / "solve_horizon")
    assert [short.policy_at(step)(1) for step in range(3)] == ["wait", "wait", "cut"]


def test_other_results_keep_what_they_learned():
    fitted, bandit = qr.load(SAVED / "fit_table"), qr.load(SAVED / "bandit")
    assert (fitted.policy(("old", "high")), round(fitted.gain.mean)) == ("replace", 741)
    assert bandit.regret["greedy"].mean == 1  # one try of the arm that never pays
    assert qr.load(SAVED / "live_bandit").choose() == ("green", 1)
    assert qr.load(SAVED / "agent").act("dark", explore=False) == "switch"
    assert qr.load(SAVED / "sweep").score.mean == 4


@pytest.mark.parametrize("name", ["table", "dqn", "ppo", "linear_tiles"])
def test_a_checkpoint_still_resumes(name, tmp_path):
    folder, earlier = shutil.copytree(SAVED / name, tmp_path / name), qr.load(SAVED / name)
    simulator = probes.fork(discrete=name == "table")
    run = qr.train(simulator, out=folder, resume=True, steps=earlier.steps + 128)
    assert (run.steps, run.score.mean) == (earlier.steps + 128, 4)


@pytest.mark.parametrize("name", ["ppo_pendulum", "reinforce_pendulum"])
def test_a_policy_gradient_resumes_with_its_weights_and_optimiser(name, tmp_path):
    folder, earlier = shutil.copytree(SAVED / name, tmp_path / name), qr.load(SAVED / name)
    run = qr.train("Pendulum-v1", out=folder, resume=True, steps=earlier.steps + 1)  # too few for an update
    assert run.policy([1.0, 0.0, 0.5]) == pytest.approx(earlier.policy([1.0, 0.0, 0.5]), abs=1e-6)
    before = unnest("learner/weights", safetensors.numpy.load_file(SAVED / name / "checkpoint.safetensors"))
    after = unnest("learner/parameters", read_checkpoint(folder))
    assert np.array_equal(after["critic_optimiser/first_moment"], before["4"])
    assert np.array_equal(after["actor_optimiser/second_moment"], before["5"])
    assert qr.train("Pendulum-v1", out=folder, resume=True, steps=earlier.steps + 600).score.count == 2


def test_a_run_on_a_jax_simulator_resumes_as_if_it_were_unbroken(tmp_path):
    folder, earlier = shutil.copytree(SAVED / "dqn_jax", tmp_path / "old"), qr.load(SAVED / "dqn_jax")
    settings = {
        name: earlier.settings[name] for name in ("discount", "hidden", "buffer_size", "warmup_steps")
    }
    continued = qr.train(Stay(), out=folder, resume=True, steps=1_024)
    fresh = qr.train(Stay(), out=tmp_path / "new", steps=1_024, episodes=2, **settings)
    # The weights themselves are not compared, since Adam magnifies another machine's rounding.
    assert continued.policy.q_values([1.0]) == pytest.approx(fresh.policy.q_values([1.0]), rel=0.1)
    resumed, unbroken = read_checkpoint(folder), read_checkpoint(tmp_path / "new")
    for name in ("replay", "key", "parameters/optimiser/count"):
        assert resumed[f"learner/{name}"] == pytest.approx(unbroken[f"learner/{name}"], abs=0.01)
