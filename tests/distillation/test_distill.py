import json
import pickle
import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import qrover as qr
from benchmarks.fitting_simulators import offers, pumps
from qrover.cli.main import main

HISTORY = Path(__file__).parents[2] / "examples" / "history.csv"


@pytest.mark.parametrize("criterion", [{"discount": 0.95}, {"average": True}])
def test_it_finds_the_threshold_and_the_s_S_rule(criterion):
    mdp = qr.problems.machine_replacement(300, running_cost=0.2)
    solution = qr.solve(mdp, **criterion)
    last_kept = max(x for x in mdp.states if solution.policy(x) == "keep")
    rule = qr.distill(solution.policy, mdp, **criterion)
    assert (str(rule.policy), rule.loss) == (f"replace if wear > {last_kept}\notherwise keep", 0)

    mdp = qr.problems.inventory(40, max_order=40, demand=6, order_cost=25)
    rule = qr.distill(solution := qr.solve(mdp, **criterion), mdp)
    reorder = max(x for x in mdp.states if solution.policy(x))
    assert str(rule.policy) == f"order up to {solution.policy(0)} if stock <= {reorder}\notherwise order 0"
    assert rule.loss == 0


@pytest.mark.parametrize("name", ["car_rental", "gridworld", "gambler"])
def test_the_loss_is_exact_and_the_rule_needs_no_mask(name, tmp_path):
    mdp = getattr(qr.problems, name)()
    solution = qr.solve(mdp, 0.9)
    rule = qr.load(qr.distill(solution, mdp, max_leaves=2).save(tmp_path))
    acting = [x for x, row in zip(mdp.states, solution.policy.chosen, strict=True) if row >= 0]
    by_hand = qr.evaluate({state: rule.policy(state) for state in acting}, mdp, discount=0.9).mean
    assert rule.leaves <= 2
    assert rule.loss == pytest.approx(solution.mean - by_hand, abs=1e-5)
    assert rule.single_action[1].mean <= rule.score.mean + 1e-6


def test_a_rule_keeps_the_constraints_of_its_solution():
    def step(state, action, noise):
        level = np.minimum(state.stock + action, 15)
        left = np.maximum(level - noise, 0)
        return (left,), 6 * (action > 0) + left, {"lost": np.maximum(noise - level, 0)}

    demand = {0: 0.2, 1: 0.3, 2: 0.3, 5: 0.2}
    mdp = qr.MDP.from_dynamics(
        step, states={"stock": range(16)}, actions=range(16), noise=demand, start=(0,), cost=True
    )
    solution = qr.solve(mdp, average=True, constraints={"lost": (None, 0.1)})
    rule = qr.distill(solution, mdp, max_leaves=3)
    assert rule.measures["lost"] <= 0.1
    assert not rule.broken
    assert "and must be at most 0.1." in str(rule)
    assert "qr.distill(solution, problem" in rule.report().html
    plain = [
        qr.evaluate({x: (level - x.stock) * (x.stock <= point) for x in mdp.states}, mdp, average=True)
        for point in range(6)
        for level in range(point + 1, 12)
    ]
    assert solution.mean <= rule.score.mean <= min(x.mean for x in plain if x.measures["lost"] <= 0.1) + 1e-6


def test_a_rule_balances_the_pole():
    def teacher(x):
        return int(0.1 * x[0] + 0.3 * x[1] + 6 * x[2] + x[3] > 0)

    names = ["place", "speed", "angle", "spin"]
    rule = qr.distill(teacher, "CartPole-v1", names=names, episodes=20, max_episode_steps=200)
    assert rule.score.mean >= 195 > 20 > rule.single_action[1].mean
    assert rule.score.mean == qr.evaluate(rule, "CartPole-v1", episodes=20, max_episode_steps=200).mean
    assert "angle" in str(rule)


def test_a_rule_takes_continuous_actions():
    def teacher(x):
        return np.array([1.0 if x[1] >= 0 else -1.0], np.float32)

    rule = qr.distill(teacher, "MountainCarContinuous-v0", 2, episodes=5, max_episode_steps=200)
    assert rule.score.mean > 85
    assert rule.policy([0.0, 0.01]).tolist() == [1.0]


@pytest.mark.parametrize(("make", "episodes"), [(pumps, 1_500), (offers, 40_000)])
def test_a_rule_from_a_log_keeps_most_of_the_gain_and_covers_its_own(make, episodes):
    process = make()
    log = process.log(episodes, 3)
    full, small = qr.fit(log, process.discount), qr.fit(log, process.discount, max_leaves=8)
    assert small.policy.leaves <= 8
    assert small.gain.low < (gain := process.gain(small.policy)) < small.gain.high
    assert gain > 0.88 * process.gain(full.policy)
    html = pickle.loads(pickle.dumps(full)).report().html
    assert html.index("as a short rule") < html.index("What changes")
    assert str(full.rule) == str(small.policy)


def test_a_threshold_holds_for_float32_values_as_they_are_typed_and_codes_stay_text(tmp_path):
    rng = np.random.default_rng(0)
    x, code, action = (
        rng.integers(8, size=4000),
        rng.choice(["01", "02", "10"], 4000),
        rng.integers(2, size=4000),
    )
    reward = action * np.where((x >= 4) & (code == "02"), 1, -1) + 0.1 * rng.normal(size=4000)
    table = pl.DataFrame({"x": (x / 10).astype("f"), "code": code, "action": action, "reward": reward})
    rule = qr.fit(qr.Log.read(table, state=["x", "code"], one_step=True), max_leaves=3).policy
    assert list(rule.batch([(0.3, "02"), (0.4, "02"), (0.4, "10")])) == [0, 1, 0]
    assert "'02'" in qr.export(rule, tmp_path / "rule.sql").read_text()


def test_a_log_with_no_effect_keeps_past_practice():
    fitted = qr.fit(offers(effect=0).log(5_000, 0), max_leaves=4)
    assert not isinstance(fitted.policy, qr.RulePolicy)
    assert fitted.rule.gain.low < 0 < fitted.rule.gain.high


def test_a_rule_is_not_credited_for_actions_that_the_log_lacks():
    rng = np.random.default_rng(0)
    kind = rng.integers(2, size=4000)
    action = np.where(rng.random(4000) < 0.5, kind, 2)  # each kind allows its own action, and the third
    log = pl.DataFrame({"state": kind, "action": action, "reward": (action < 2) + rng.normal(size=4000)})
    one, two = (qr.fit(qr.Log.read(log, one_step=True), max_leaves=x) for x in (1, 2))
    assert not one.gain_shown
    assert two.gain.low < 0.5 < two.gain.high
    assert list(two.policy.batch([0, 1])) == [0, 1]


def test_the_commands_go_from_a_model_or_a_log_to_sql(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    columns = "--state age wear --action decision --episode machine --time month"
    for command in [
        "solve inventory --set demand=3 --discount 0.95 --out full",
        "distill full --max-leaves 3 --out rule",
        "export rule rule.sql",
        f"fit {HISTORY} {columns} --discount 0.95 --max-leaves 4 --out fitted",
        "export fitted fitted.sql",
    ]:
        assert main([*shlex.split(command), "--quiet"]) == 0
    assert "loses nothing" in capsys.readouterr().out
    assert "'replace'" in Path("fitted.sql").read_text()
    assert main(["evaluate", "rule", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(qr.load("full").mean)
    assert main(["export", "full", "full.sql"]) == main(["distill", "fitted"]) == 2


def test_a_rule_keeps_the_problem_of_its_run(tmp_path, monkeypatch, capsys):
    def mean(command):
        capsys.readouterr()
        assert main([*shlex.split(command), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["mean"]

    monkeypatch.chdir(tmp_path)
    for command in [
        "solve inventory --set demand=3 --discount 0.95 --out stock",
        "distill stock --env-kwargs holding_cost=1 --out stock_rule",
        "train CartPole-v1 --method ppo --steps 512 --max-episode-steps 5 --episodes 2 --out pole",
        "distill pole --max-leaves 2 --episodes 2 --out pole_rule",
    ]:
        assert main([*shlex.split(command), "--quiet"]) == 0
    assert mean("evaluate stock_rule") == pytest.approx(qr.load("stock_rule").score.mean)
    assert mean("evaluate pole") == mean("evaluate pole_rule") == 5


def test_the_best_single_action_need_not_be_one_that_the_policy_often_takes():
    class Dial(gym.Env):
        observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.wanted = np.float32([2 * self.np_random.beta(0.3, 0.3) - 1])
            return self.wanted, {}

        def step(self, action):
            return self.wanted, -float(action[0] ** 2), True, False, {}

    rule = qr.distill(lambda x: x, Dial, max_leaves=2, episodes=10)
    assert rule.single_action[1].mean == rule.by_leaves[1].mean > -0.05


def test_a_rule_says_that_it_orders_in_boxes():
    def step(state, boxes, demand):
        level = np.minimum(state.stock + boxes, 20)
        return (np.maximum(level - demand, 0),), level + 10 * np.maximum(demand - level, 0)

    mdp = qr.MDP.from_dynamics(
        step, states={"stock": range(21)}, actions=[0, 3, 6, 9], noise=range(12), cost=True
    )
    rule = qr.distill(qr.solve(mdp, 0.9), mdp, max_leaves=1)
    assert rule.policy.sentences()[-1] == "to reach a level, take the nearest amount of 0, 3, 6, 9"
