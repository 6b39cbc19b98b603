import pytest

import qrover as qr


def test_a_plan_that_changes_with_the_step_is_not_played_as_its_first_step():
    forest = qr.problems.forest()
    plan, log = qr.solve(forest, 1, horizon=3), qr.Log.record(lambda state: 0, "FrozenLake-v1", episodes=2)
    assert qr.evaluate(plan, forest, discount=1, horizon=3).mean == pytest.approx(plan.mean)
    for problem, settings in (
        (forest, {"episodes": 2}),
        (forest, {"discount": 0.9}),
        (log, {"discount": 0.9}),
    ):
        with pytest.raises(qr.InputError, match="give horizon=3"):
            qr.evaluate(plan, problem, **settings)
    for steady in (plan.policy, qr.solve(forest, 1, horizon=1)):
        assert qr.evaluate(steady, forest, episodes=2, max_episode_steps=3).count == 2


@pytest.mark.parametrize("keyword", ["env_kwargs", "vary"])
def test_a_log_does_not_ignore_a_simulators_keywords(keyword):
    log = qr.Log.record(lambda state: 0, "FrozenLake-v1", episodes=2)
    with pytest.raises(qr.InputError, match="not with a log"):
        qr.evaluate(lambda state: 0, log, discount=0.9, **{keyword: {"action_delay": 1}})
