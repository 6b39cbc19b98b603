import os
import signal
import subprocess
import sys
import typing

import numpy as np
import pytest

import naive_planning as naive
import qrover as qr
from naive_planning import build
from qrover import problems
from qrover.planning import dispatch
from qrover.planning.settings import SolverKeywords, SolveSettings
from qrover.planning.solvers import plan


def watched(method, mdp, discount, **keywords):
    events = []
    return method(mdp, discount, callback=events.append, **keywords), [event.current for event in events]


@pytest.mark.parametrize("method", [qr.value_iteration, qr.q_iteration])
@pytest.mark.parametrize("discount", [0.9, 1])
def test_value_iteration_is_the_textbooks_sweep_for_sweep(method, discount):
    mdp = problems.gridworld()
    model, values = naive.dense(mdp), np.zeros(len(mdp.states))
    solution, sweeps = watched(method, mdp, discount)
    for number, sweep in enumerate(sweeps, 1):
        values, q = naive.backup(model, values, discount)
        assert sweep.number == number
        assert sweep.values == pytest.approx(values, abs=1e-12)
        assert sweep.policy.q == pytest.approx(q, abs=1e-12)
    assert solution.values == pytest.approx(values, abs=1e-12)
    assert solution.history["changed_actions"].tolist() == [sweep.changed_actions for sweep in sweeps]


def test_policy_iteration_is_the_textbooks():
    mdp = problems.gridworld()
    model = naive.dense(mdp)
    rows = [own[0] for own in model.rows]
    for sweep in watched(qr.policy_iteration, mdp, 0.9)[1]:
        values = naive.value(model, rows, 0.9)
        q = naive.backup(model, values, 0.9)[1]
        rows, old = [own[q[own].argmax()] for own in model.rows], rows
        assert sweep.values == pytest.approx(values, abs=1e-12)
        assert sweep.changed_actions == np.not_equal(rows, old).sum()
    assert sweep.changed_actions == 0 < sweep.number - 1


def test_policy_iteration_on_the_car_rental_takes_the_books_five_policies():
    assert qr.policy_iteration(problems.car_rental(), 0.9, initial_policy=lambda state: 0).sweeps == 5


def test_modified_policy_iteration_is_the_textbooks():
    mdp = naive.random_model(5, rewards=np.random.default_rng(0).normal(size=99), states=8)
    model, values = naive.dense(mdp), np.zeros(len(mdp.states))
    for sweep in watched(qr.modified_policy_iteration, mdp, 0.9, evaluation_sweeps=3)[1]:
        values, q = naive.backup(model, values, 0.9)
        assert sweep.values == pytest.approx(values, abs=1e-12)
        P, r = naive.chain(model, [own[q[own].argmax()] for own in model.rows])
        for _ in range(3):
            values = r + 0.9 * P @ values


@pytest.mark.parametrize("discount", [0.9, 1])
def test_each_sweeps_bound_holds(discount):
    mdp = problems.gridworld(living_reward=-0.04)
    solution, sweeps = watched(qr.value_iteration, mdp, discount)
    errors = [np.abs(sweep.values - qr.solve(mdp, discount).values).max() for sweep in sweeps]
    assert (errors <= solution.history["error_bound"] + 1e-12).all()
    assert solution.history["error_bound"][-1] == solution.error_bound


def test_every_figure_of_a_cost_model_is_a_cost():
    mdp = build({(0, "cheap"): (1, {0: 1}), (0, "dear"): (3, {0: 1})}, start=0, cost=True)
    solution, sweeps = watched(qr.value_iteration, mdp, 0.5, initial_values={0: 10})
    assert sweeps[0].values.tolist() == [6]
    assert (solution.mean, solution.value(0), solution.q(0, "dear")) == pytest.approx((2, 2, 4), abs=1e-6)
    assert solution.policy(0) == "cheap"
    assert "costs 2 from" in str(solution)


def test_a_horizon_has_a_policy_for_each_step():
    solution = qr.solve(problems.forest(), 0.9, horizon=3)
    assert [solution.policy_at(step)(1) for step in range(3)] == ["wait", "wait", "cut"]
    assert (solution.value(2, step=2), solution.q(2, "cut", step=2)) == (4, 2)
    assert solution.to_frame().columns == ["step", "state", "action", "value"]
    assert solution.to_frame().height == 9
    with pytest.raises(qr.InputError, match="from 0 to 2"):
        solution.policy_at(3)


def test_a_horizon_pays_the_initial_values_at_its_end():
    assert qr.solve(build({(0, "a"): (1, {0: 1})}), 0.5, horizon=2, initial_values=[8]).value(0) == 3.5


@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {"discount": 0.9, "horizon": 4}, {"average": True}])
def test_a_saved_solution_is_the_same(criterion, tmp_path):
    solution = qr.solve(problems.machine_replacement(), **criterion)
    loaded = qr.load(solution.save(tmp_path / "run"))
    assert loaded.to_frame().equals(solution.to_frame())
    assert (str(loaded), loaded.error_bound, loaded.settings) == (
        str(solution),
        solution.error_bound,
        solution.settings,
    )


def test_a_saved_solution_opens_without_numba(tmp_path):
    qr.solve(problems.mars_rover(), 0.5).save(tmp_path / "run")
    code = "import sys, qrover; print(qrover.load(sys.argv[1]).q(4, 'left'), 'numba' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "run"], text=True) == "12.5 False\n"
    )


def test_a_grid_keeps_its_sweeps_for_the_report():
    solution, sweeps = watched(qr.value_iteration, problems.gridworld(), 0.9)
    assert np.array_equal(solution.to_record().arrays["film/values"], [sweep.values for sweep in sweeps])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "Give a discount"),
        ({"horizon": 5}, "Give a discount"),
        ({"discount": 95}, "at most 1"),
        ({"discount": 0.9, "average": True}, "one criterion"),
        ({"discount": 0.9, "method": "value-iteration"}, "Did you mean 'value_iteration'"),
        ({"discount": 0.9, "tolerence": 1}, "Did you mean 'tolerance'"),
        ({"discount": 0.9, "horizon": 10**12}, "the limit is"),
        ({"discount": 0.9, "initial_values": [1]}, "has 3 states"),
        ({"discount": 0.9, "initial_policy": {0: "cut"}}, "needs method"),
    ],
)
def test_bad_settings(keywords, message):
    with pytest.raises(qr.InputError, match=message):
        qr.solve(problems.forest(), **keywords)


def test_solve_needs_a_model():
    with pytest.raises(qr.InputError, match="needs an MDP, not 'machine.csv'"):
        qr.solve("machine.csv", 0.9)


@pytest.mark.parametrize("discount", [0.99, 1])
def test_a_warm_start_gives_the_same_plan(discount):
    dynamics = problems.gridworld("cliff", living_reward=-0.1).dynamics
    cold = plan(dynamics, discount)
    for values in (cold.values, np.random.default_rng(0).normal(0, 100, len(cold.values))):
        warm = plan(dynamics, discount, values=values)
        assert warm.values == pytest.approx(cold.values, abs=1e-9)
        assert np.array_equal(warm.rows, cold.rows)


@pytest.mark.parametrize("criterion", [{"discount": 0.95}, {"average": True}])
def test_threads_chunks_and_compiling_change_no_digit(criterion, monkeypatch):
    mdp = naive.random_model(1, states=120)
    monkeypatch.setattr(dispatch, "compiled_if_large", lambda kernel, steps: kernel.py_func)
    whole = qr.solve(mdp, **criterion)
    monkeypatch.setattr(dispatch, "compiled_if_large", lambda kernel, steps: kernel)
    for name, value in {"STEPS_FOR_A_THREAD": 20, "STEPS_IN_A_CHUNK": 50, "core_count": lambda: 3}.items():
        monkeypatch.setattr(dispatch, name, value)
    split = qr.solve(mdp, **criterion)
    assert np.array_equal(whole.values, split.values)
    assert np.array_equal(whole.policy.chosen, split.policy.chosen)


def test_the_typed_keywords_are_the_settings():
    declared = typing.get_type_hints(SolveSettings)
    del declared["discount"], declared["method"]
    assert typing.get_type_hints(SolverKeywords) == declared


def test_ctrl_c_is_heard_between_chunks(monkeypatch):
    monkeypatch.setattr(dispatch, "STEPS_FOR_A_THREAD", 1)
    monkeypatch.setattr(dispatch, "STEPS_IN_A_CHUNK", 1)
    monkeypatch.setattr(dispatch, "core_count", lambda: 1)
    calls = []

    def interrupted(first, last, dynamics):
        calls.append(first)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        dispatch.run_over_states(interrupted, 10, problems.gridworld().dynamics)
    assert calls == [0]


def test_editing_the_values_leaves_the_solution_alone():
    solution = qr.solve(qr.problems.mars_rover(), 0.5)
    solution.values[:] = 0
    assert solution.value(2) == solution.to_frame()["value"][1] == 50
