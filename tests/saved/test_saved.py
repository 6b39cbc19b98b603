"""Folders of format 1, one for each kind of result and policy, which every later release must open.

Never make them again: add a folder for a new kind. `answers.json` has what each policy gave before it was
saved. Their reports and CSV files, which are never read back, are left out.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import probes
import qrover as qr
from qrover.api.load import RESULTS
from qrover.policies.linear import BASES
from qrover.policies.packing import POLICIES

SAVED = Path(__file__).parent
ANSWERS = json.loads((SAVED / "answers.json").read_text())


def features(state):
    return [*state, 1]


def policy_of(name):
    policy = qr.load(SAVED / name).to_record().policy
    return policy.with_features(features) if name == "linear_computed" else policy


def test_every_kind_has_a_folder_that_opens_and_makes_a_report():
    results = [qr.load(file.parent) for file in SAVED.glob("*/run.json")]
    records = [result.to_record() for result in results]
    policies = [record.policy for record in records if record.policy is not None]
    assert {record.kind for record in records} == set(RESULTS)
    assert {policy.kind for policy in policies} == set(POLICIES)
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


def test_a_run_with_one_spread_for_all_states_resumes_with_it(tmp_path):
    folder = shutil.copytree(SAVED / "ppo_one_spread", tmp_path / "run")
    run = qr.train("Pendulum-v1", out=folder, resume=True, steps=1024)
    assert (run.steps, run.settings["noise_by_state"], run.settings["train_every"]) == (1024, False, 512)
