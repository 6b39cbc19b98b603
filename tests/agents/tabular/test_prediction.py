import pytest

import qrover as qr
from qrover import problems
from small_worlds import SelfLoop

METHODS = [
    {"method": "direct"},
    {"method": "direct", "first_visit": True},
    {"method": "td"},
    {"method": "td", "trace_decay": 0.8},
    {"method": "model"},
]


@pytest.mark.parametrize("settings", METHODS, ids=str)
def test_estimates_approach_the_exact_values_of_a_random_policy(settings):
    rover, policy = problems.mars_rover(0.2), lambda state: {"left": 0.3, "right": 0.7}
    estimate = qr.estimate_values(rover, policy, discount=0.9, episodes=100_000, **settings)
    assert estimate.values == pytest.approx(qr.evaluate(policy, rover, discount=0.9).values, rel=0.015)


@pytest.mark.parametrize("method", ["direct", "td", "model"])
def test_costs_that_never_end(method):
    machine = problems.machine_replacement()
    best = qr.solve(machine, 0.9)
    estimate = qr.estimate_values(machine, best, discount=0.9, method=method)
    assert estimate.value(0) == pytest.approx(best.value(0), rel=0.01)
    with pytest.raises(qr.InputError, match="state 9 has no estimate"):
        estimate.value(9)


def test_a_stepped_simulator_is_valued_in_its_own_observations():
    estimate = qr.estimate_values("Blackjack-v1", lambda hand: int(hand[0] < 20), discount=1, episodes=3_000)
    frame = estimate.to_frame().filter(state_0=20)
    assert (frame["value"] * frame["visits"]).sum() / frame["visits"].sum() == pytest.approx(0.6, abs=0.1)
    assert -1 <= estimate.value((20, 10, 0)) <= 1


@pytest.mark.parametrize("method", ["td", "model"])
def test_a_time_limit_still_bootstraps(method):
    estimate = qr.estimate_values(SelfLoop(), {0: 0}, discount=0.75, method=method, episodes=1_000)
    assert estimate.value(0) == pytest.approx(4, abs=0.05)


def test_the_trace_shows_each_update():
    settings = {"method": "td", "learning_rate": 1, "episodes": 2, "trace": True}
    trace = qr.estimate_values(problems.mars_rover(), lambda state: "right", discount=0.5, **settings).trace
    assert trace.select("state", "target", "error").rows() == [
        (4, 0, 0),
        (5, 20, 20),
        (4, 10, 10),
        (5, 20, 0),
    ]


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        (None, {"discount": 0.5}, "needs a policy"),
        ({4: "left"}, {}, "no default discount"),
        ({4: "left"}, {"discount": 0.5}, "no action"),
        ({4: "left"}, {"discount": 0.5, "learning_rate": 0.1}, "is for method='td'"),
    ],
)
def test_bad_requests_are_refused(policy, settings, message):
    with pytest.raises(qr.InputError, match=message):
        qr.estimate_values(problems.mars_rover(), policy, **settings)
