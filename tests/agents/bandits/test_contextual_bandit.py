import numpy as np
import pandas as pd
import pytest

import qrover as qr
from qrover.agents.bandits.contextual import _posterior
from qrover.bandits import Bandit

ARMS = ["none", "coupon"]


def customer(rng):
    age = None if rng.random() < 0.1 else int(rng.integers(18, 80))
    return {
        "age": age,
        "channel": rng.choice(["app", "web"]),
        "id": f"c{rng.integers(10**9)}",
        "spent": rng.lognormal(9, 2),
    }


def chance(context, arm):
    """A coupon works in middle age and on the app, and for those who give no age."""
    likes = context["age"] is None or (35 < context["age"] < 60 and context["channel"] == "app")
    return 0.4 if arm == "none" else 0.8 if likes else 0.1


def served(rounds=2_000, delay=1, unit=1.0, bandit=None):
    rng, bandit = np.random.default_rng(0), bandit or Bandit(ARMS, seed=0)
    for _ in range(rounds // delay):
        choices = [(context := customer(rng), *bandit.choose(context)) for _ in range(delay)]
        for context, arm, probability in reversed(choices):
            bandit.update(
                arm, unit * (rng.random() < chance(context, arm)), context=context, probability=probability
            )
    return bandit


def coupon_chances(bandit):
    contexts = [
        {"age": age, "channel": channel}
        for age, channel in [(48, "app"), (None, "web"), (22, "app"), (75, "app"), (48, "web")]
    ]
    return np.array([bandit.probabilities(context)["coupon"] for context in contexts])


@pytest.fixture(scope="module")
def bandit():
    return served()


@pytest.mark.parametrize(("delay", "unit"), [(1, 1.0), (100, 1e6)])
def test_it_finds_a_joint_effect_that_is_not_linear_from_late_rewards_in_any_unit(delay, unit):
    assert (coupon_chances(served(delay=delay, unit=unit)) > 0.5).tolist() == [
        True,
        True,
        False,
        False,
        False,
    ]


def test_the_probability_is_that_of_the_choice():
    bandit, context = served(30), {"age": 41, "channel": "new", "never seen": 3}
    chances, choices = bandit.probabilities(context), [bandit.choose(context) for _ in range(4_000)]
    assert all(probability == chances[arm] > 0 for arm, probability in choices)
    assert np.mean([arm == "none" for arm, _ in choices]) == pytest.approx(chances["none"], abs=0.025)


def test_a_saved_bandit_goes_on_as_it_would_have(tmp_path):
    bandit = served(300)
    loaded = qr.load(bandit.save(tmp_path / "run"))
    assert (
        served(300, bandit=loaded).to_log().to_frame().equals(served(300, bandit=bandit).to_log().to_frame())
    )
    assert "What the choice depends on" in (tmp_path / "run" / "report.html").read_text()


def test_its_log_evaluates_other_policies_and_starts_another_bandit(bandit):
    log, rng = bandit.to_log(), np.random.default_rng(1)
    score = qr.evaluate(lambda state: "coupon", log, discount=0)
    assert score.low < np.mean([chance(customer(rng), "coupon") for _ in range(5_000)]) < score.high
    heir = Bandit(ARMS, init=log)
    assert (coupon_chances(heir) > 0.5).tolist() == [True, True, False, False, False]
    heir.update(heir.choose(customer(rng)), 1)
    assert (len(heir.to_log()), heir.to_log().notes) == (1, ())


def test_a_bandit_without_a_context_has_a_log_too():
    bandit = Bandit([("a", 1), ("b", 2)], seed=0)
    with pytest.raises(qr.InputError, match="No update has had a probability"):
        bandit.to_log()
    for _ in range(50):
        bandit.update(choice := bandit.choose(), choice.arm[1] / 2)
    bandit.update(("a", 1), 0)
    log = bandit.to_log()
    assert (len(log), set(log.actions)) == (50, {("a", 1), ("b", 2)})
    assert log.notes == ("Left out: 1 update that had no probability.",)
    assert Bandit(bandit.arms, init=log).pulls == 50


def test_one_context_may_be_spelled_in_many_ways(bandit):
    spellings = [
        {"age": "41", "channel": " app", "spent": float("nan")},
        pd.Series({"channel": "app", "age": 41.0}),
    ]
    assert all(
        bandit.probabilities(x) == bandit.probabilities({"age": 41, "channel": "app"}) for x in spellings
    )


@pytest.mark.parametrize("context", [{}, {"same": 1}, {"label": "x"}, "segment", [1.5, "a"], np.zeros(3)])
def test_a_context_that_says_nothing_still_learns_the_better_arm(context):
    bandit = Bandit(ARMS, seed=0)
    for _ in range(100):
        bandit.update(choice := bandit.choose(context), choice.arm == "coupon")
    assert bandit.probabilities(context)["coupon"] > 0.9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bandit: bandit.update("none", 1), "Give update the context="),
        (lambda bandit: bandit.choose({"age": float("inf")}), "age is inf"),
        (lambda bandit: bandit.update("none", 1, {"tags": ["a"]}), "a key of its own"),
        (lambda bandit: bandit.update("none", 1, {}, probability=0), "above 0"),
        (lambda bandit: Bandit(2, "ucb1").choose({"age": 1}), "needs thompson"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(bandit, call, message):
    with pytest.raises(qr.InputError, match=message):
        call(bandit)
    assert bandit.pulls == len(bandit.to_log()) == 2_000


def test_the_posterior_is_that_of_one_regression_on_shared_and_own_features():
    rng = np.random.default_rng(0)
    features, arm, reward = rng.normal(size=(40, 3)), rng.integers(2, size=40), rng.normal(size=40)
    shared, own = rng.random((2, 3))
    whole = np.hstack([features, *(features * ((arm == x) - 0.5)[:, None] for x in (0, 1))])
    expected = np.linalg.solve(
        whole.T @ whole + np.diag(1 / np.r_[shared, own, own]), whole.T @ reward
    ).reshape(3, 3)
    by_arm = [(features[arm == x], reward[arm == x]) for x in (0, 1)]
    found = _posterior(
        np.array([x.T @ x for x, _ in by_arm]), np.array([y @ x for x, y in by_arm]), shared, own
    )
    assert found.weights == pytest.approx(expected[0] + expected[1:])


def test_a_refused_update_changes_nothing():
    bandit = qr.bandits.Bandit(2)
    with pytest.raises(qr.InputError):
        bandit.update("typo", 1, context={"age": 1})
    bandit.update(0, 1)
    assert bandit.to_frame()["pulls"].to_list() == [1, 0]
