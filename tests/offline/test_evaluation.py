import math
from dataclasses import replace

import numpy as np
import pytest

import qrover as qr
from benchmarks.fitting_logs import random_world
from made_logs import FOUR_EPISODES, HISTORY, HISTORY_COLUMNS, log_of, one_step, real


def test_open_bandit():
    columns = {"action": "item_id", "reward": "click", "propensity": "propensity_score"}
    log = qr.Log.read(real("obd_men_bts.csv"), one_step=True, **columns)
    score = qr.evaluate(lambda state: dict.fromkeys(range(34), 1 / 34), log, method="importance")
    assert (score.mean, score.estimates["weighted_importance"].mean) == pytest.approx(
        (0.0030086, 0.0031894), abs=5e-8
    )
    assert (score.effective_sample_size, score.uncovered) == (pytest.approx(655.7, abs=0.05), 0)


def test_importance_weights_by_hand():
    log = log_of(
        """episode state action reward propensity;
        1 A go 1 .5; 1 B go 2 .25;  2 A go 3 .5; 2 B no 9 .75;  3 A no 9 .5;  4 A go 5 .5""",
        complete=True,
    )
    estimates = qr.evaluate(lambda state: "go", log, discount=0.5).estimates
    assert estimates["importance"].mean == pytest.approx((2 * 1 + 8 * 0.5 * 2 + 2 * 3 + 2 * 5) / 4)
    assert estimates["weighted_importance"].mean == pytest.approx(18 / 6 + 0.5 * 16 / (8 + 2))


@pytest.mark.parametrize("limit", [3, 100])
def test_every_estimate_holds_the_true_value_whether_or_not_episodes_are_cut_off(limit):
    world = replace(
        random_world(6, 2, 0.5, 0, ending=0.3, limit=limit), behaviour=np.tile([0.3, 0.7], (6, 1))
    )
    chances = (world.behaviour + world.best) / 2
    policy, true = {state: dict(enumerate(row)) for state, row in enumerate(chances)}, world.value(chances)
    scores = [qr.evaluate(policy, qr.Log.read(world.draw(3000, seed)), discount=0.95) for seed in range(15)]
    for method in scores[0].estimates:
        estimates = [score.estimates[method] for score in scores]
        assert sum(each.low <= true <= each.high for each in estimates) >= 13, method
        assert not np.mean([x.low for x in estimates]) < world.baseline < np.mean([x.high for x in estimates])


def test_propensities_correct_for_what_the_state_leaves_out():
    rng = np.random.default_rng(0)
    keen = rng.random(20_000) < 0.5
    offered = rng.random(20_000) < (chance := np.where(keen, 0.9, 0.1))
    columns = {
        "action": offered * 1,
        "reward": keen * 1.0,
        "propensity": np.where(offered, chance, 1 - chance),
    }
    score = qr.evaluate({"all": 1}, qr.Log.read(columns, one_step=True))
    assert (score.mean, score.estimates["model"].mean) == pytest.approx((0.5, 0.9), abs=0.03)


def test_what_the_log_does_not_cover_widens_the_interval():
    log = one_step({"a": [0, 1] * 500})
    score = qr.evaluate({"all": {"a": 0.8, "new": 0.2}}, log)
    assert score.uncovered == pytest.approx(0.2)
    assert (score.low < 0.4) & (score.high > 0.6)
    assert qr.evaluate({"all": {"a": 0.1, "new": 0.9}}, log).high == math.inf


def test_a_policy_is_not_valued_by_the_rows_that_chose_it():
    log = qr.Log.read(random_world(30, 4, 0.0, 0).draw(150, 0))
    fitted = qr.fit(log, 0.95, method="model")
    score = qr.evaluate(fitted.policy, log, discount=0.95)
    assert score.mean == fitted.value.mean < score.estimates["model"].mean - 1


def test_a_solution_and_costs():
    log = qr.Log.read(HISTORY, **HISTORY_COLUMNS)
    solution = qr.solve(qr.estimate_model(log), discount=0.9)
    assert qr.evaluate(solution, log, discount=0.9).mean == pytest.approx(solution.mean)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"B": "fly"}, "none of the actions"),
        ({"B": {"east": 0.5}}, "add up to 1"),
        (3, "a policy is a Policy"),
    ],
)
def test_a_bad_policy_is_refused(policy, message):
    with pytest.raises(qr.InputError, match=message):
        qr.evaluate(policy, log_of(FOUR_EPISODES, terminal=["x"]), discount=1)
