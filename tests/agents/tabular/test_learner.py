"""`train` on models and on environments that are sampled."""

import numpy as np
import pytest

import qrover as qr
from qrover import problems
from qrover.agents.tabular.settings import TABLE_METHODS
from small_worlds import blackjack, lock

KNOWN = {
    "rover": (lambda: problems.mars_rover(0.2), 0.5),
    "grid": (problems.gridworld, 0.9),
    "grid at discount 1": (lambda: problems.gridworld(living_reward=-0.04), 1),
    "grid with free loops": (lambda: problems.gridworld(noise=0), 1),
    "crawler": (problems.crawler, 0.9),
    "costs": (problems.machine_replacement, 0.95),
    "lock": (lambda: lock(50), 0.999),
    "tiny rewards": (lambda: lock(20, 1e-12), 0.99),
    "huge rewards": (lambda: lock(20, 1e12), 0.99),
    "lake": (lambda: "FrozenLake8x8-v1", 0.99),
    "taxi": (lambda: "Taxi-v4", 1),
    "cliff": (lambda: "CliffWalking-v1", 1),
}


def model_of(problem):
    return qr.MDP.from_env(problem) if isinstance(problem, str) else problem


@pytest.mark.parametrize("method", [None, "q_learning", "model_based"])
@pytest.mark.parametrize("name", KNOWN)
def test_defaults_settle_within_one_percent_of_the_optimum(name, method):
    make, discount = KNOWN[name]
    run, mdp = qr.train(make(), method=method, discount=discount), model_of(make())
    best = qr.solve(mdp, discount, tolerance=1e-15 if name == "tiny rewards" else None).values @ mdp.start
    assert run.stopped == "settled"
    assert run.history["optimal_value"][-1] == pytest.approx(best, rel=1e-4, abs=0)
    assert run.history["value"][-1] == pytest.approx(best, rel=0.01, abs=0)
    if name != "tiny rewards":
        assert qr.evaluate(run.policy, mdp, discount=discount).mean == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize("method", ["q_learning", "double_q", "dyna"])
def test_off_policy_methods_reach_q_star_from_random_actions(method):
    grid = problems.gridworld()
    run = qr.train(grid, method=method, discount=0.9, epsilon=1, steps=1_000_000)
    error = np.abs(run.policy.q - qr.solve(grid, 0.9).policy.q).max()
    assert error < 0.03
    assert run.history["q_error"][-1] == pytest.approx(error, abs=1e-5)


@pytest.mark.parametrize("method", ["sarsa", "expected_sarsa"])
def test_sarsa_keeps_away_from_the_cliff(method):
    assert -17 <= qr.train("CliffWalking-v1", method=method).score.mean <= -15


def test_optimism_has_a_tenth_of_the_regret_of_epsilon_greedy():
    def regret(**settings):
        runs = (
            qr.train(problems.river_swim(), discount=0.99, steps=50_000, seed=x, **settings) for x in range(3)
        )
        return sum(run.history["regret"][-1] for run in runs)

    assert regret(method="model_based") < regret(method="q_learning", epsilon=0.1) / 10


def test_optimism_follows_up_many_lucky_actions():
    run = qr.train(problems.gambler(50), method="model_based", discount=1, steps=1_500_000)
    assert run.history["value"][-1] == pytest.approx(0.4, rel=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_optimism_finds_a_prize_too_rare_for_its_first_tries(seed):
    def outcomes(state, action):
        return [(1.0, 1 - state, 1.0)] if action == "safe" else [(0.99, 1 - state, 0.0), (0.01, 0, 300.0)]

    lottery = qr.MDP.from_function(["safe", "risky"], outcomes, 0)
    run = qr.train(lottery, method="model_based", discount=0.95, steps=4_000_000, seed=seed)
    assert [run.policy(0), run.policy(1)] == ["risky"] * 2


def test_without_optimism_the_counted_model_is_followed():
    arms = qr.MDP.from_function(range(5), lambda s, a: [(1.0, s, 1.0 + a, True)], 0)
    run = qr.train(arms, method="model_based", optimism=0, discount=1, steps=5_000)
    assert run.history["regret"][-1] == pytest.approx(4 + 3 + 2 + 1)


def test_a_run_on_a_model_tells_its_discounted_value_first(tmp_path):
    qr.train(problems.mars_rover(), discount=0.5, steps=50_000, out=tmp_path)
    best = qr.solve(rover := problems.mars_rover(), 0.5).values @ rover.start
    first, second = qr.load(tmp_path).to_record().answer.splitlines()[:2]
    assert first == f"At discount 0.5, the policy is worth {best:g} from the start. The optimum is {best:g}."
    assert second.startswith("Without discount, it scores")
    assert qr.train("FrozenLake-v1", steps=1_000).to_record().answer.startswith("The policy scores")


def test_regret_is_what_the_actions_gave_away():
    arms = qr.MDP.from_function("ab", lambda s, a: [(1.0, s, 3.0 * (a == "a"), True)], 0)
    history = qr.train(arms, discount=1, epsilon=1, steps=500).history
    assert history["regret"][-1] == pytest.approx(500 * (3 - history["return"][-1]))


def test_blackjack_is_played_well():
    game = blackjack()
    assert qr.evaluate(qr.train(game, discount=1).policy, game, discount=1).mean > -0.048


def test_costs_and_terminal_values_come_back_in_the_models_terms():
    machine = problems.machine_replacement()
    run, exact = qr.train(machine, discount=0.9), qr.solve(machine, 0.9)
    assert run.policy.q_values(2) == pytest.approx(exact.policy.q_values(2), rel=0.01)
    assert run.score.mean > 0
    rover = qr.train(problems.mars_rover(), discount=0.5, method="q_learning")
    assert rover.policy.state_values() == pytest.approx([100, 50, 25, 12.5, 20, 40], rel=1e-3)
    assert (rover.policy(4), rover.score.mean) == ("left", 100)


def test_the_score_is_the_plain_return_under_the_time_limit():
    assert qr.train("Taxi-v4", episodes=20_000).score.mean == pytest.approx(7.93, abs=0.08)
    short = qr.train("CliffWalking-v1", env_kwargs={"max_episode_steps": 5}, steps=50_000)
    assert (short.score.mean, short.capped) == (-5, 0)


def test_a_time_limit_still_bootstraps():
    loop = qr.MDP.from_function(["stay"], lambda s, a: [(1.0, s, 1.0)], 0)
    for method in TABLE_METHODS:
        run = qr.train(loop, method=method, discount=0.75, max_episode_steps=1, steps=20_000)
        assert run.policy.q_values(0)[0] == pytest.approx(4, abs=0.05)


def test_an_absorbing_state_does_not_swallow_the_run():
    P = np.array([[[0, 1.0], [0, 1]], [[0, 1], [0, 1]]])
    mdp = qr.MDP.from_arrays(P, np.array([[1.0, 2], [0, 0]]), "SAS", start=0)
    run = qr.train(mdp, discount=1, method="q_learning", steps=10_000)
    assert run.history["episodes"][-1] > 300
    assert run.policy.q_values(0) == pytest.approx([1, 2])


def test_a_run_that_has_seen_no_reward_has_not_settled():
    run = qr.train(lock(60, 0), discount=0.9, method="q_learning", max_steps=3_000_000)
    assert run.stopped == "budget"


def test_endless_gain_at_discount_one_still_gives_a_policy():
    run = qr.train(problems.forest(), discount=1, steps=20_000)
    assert [run.policy(age) for age in range(3)] == ["wait"] * 3


@pytest.mark.parametrize("method", ["q_learning", "sarsa", "double_q", "dyna"])
def test_resumed_equals_unbroken(method, tmp_path):
    settings = {"method": method, "discount": 0.9, "seed": 3}
    qr.train(problems.gridworld(), steps=7_001, out=tmp_path, **settings)
    resumed = qr.train(problems.gridworld(), steps=20_000, out=tmp_path, resume=True)
    unbroken = qr.train(problems.gridworld(), steps=20_000, **settings)
    assert np.array_equal(resumed.policy.q, unbroken.policy.q)
    assert not np.array_equal(
        unbroken.policy.q, qr.train(problems.gridworld(), steps=20_000, **settings | {"seed": 4}).policy.q
    )


def test_ctrl_c_saves_a_run_that_resumes_and_settles(tmp_path):
    def interrupt(event):
        if event.done > 5_000:
            raise KeyboardInterrupt

    with pytest.raises(qr.Interrupted):
        qr.train("FrozenLake-v1", out=tmp_path, callback=interrupt)
    run = qr.train("FrozenLake-v1", out=tmp_path, resume=True)
    assert run.stopped == "settled"
    assert run.history["value"][-1] == pytest.approx(0.542026, rel=0.01)
    assert qr.load(tmp_path).policy(0) == run.policy(0)


def test_a_grid_is_filmed_from_nothing_to_the_result():
    run = qr.train(problems.gridworld(), discount=0.9, method="q_learning", steps=100_000)
    film = run.arrays["film/q"]
    assert 30 < len(film) < 150
    assert not film[0].any()
    assert np.array_equal(film[-1], run.policy.q)
    assert (np.diff(run.arrays["film/steps"]) > 0).all()
    assert run.to_record().drawing.animated


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"discount": None}, "discount"),
        ({"epsilon": 0.1, "temperature": 1}, "temperature is for softmax"),
        ({"exploration": "softmax"}, "needs temperature"),
        ({"method": "sarsa", "epsilon": 0.1, "epsilon_end": 0.5}, "at most epsilon"),
        ({"method": "model_based", "learning_rate": 0.1}, "no setting 'learning_rate'"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(settings, message):
    with pytest.raises(qr.InputError, match=message):
        qr.train(problems.gridworld(), **{"discount": 0.9} | settings)
