import os
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import qrover as qr
from model_twin import dense, optimal_values
from qrover.core.errors import InputError
from qrover.mdp.model import MDP

P = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])  # the forest, as ASS
R = np.array([[0, 0], [0, 1], [4, 2.0]])
SAS, FULL = P.transpose(1, 0, 2), np.repeat(R[:, :, None], 3, axis=2)
STATES, ACTIONS, ROWS = np.repeat(range(3), 2), np.tile(range(2), 3), SAS.reshape(6, 3)
MIXED = [4, 1, 5, 0, 3, 2]
FORMS = {
    "ASS": lambda: MDP.from_arrays(P, R),
    "SAS lists": lambda: MDP.from_arrays(SAS.tolist(), R.tolist(), "SAS"),
    "single precision": lambda: MDP.from_arrays(P.astype(np.float32), R.T),
    "R(s, a, s')": lambda: MDP.from_arrays(SAS, FULL),
    "sparse": lambda: MDP.from_arrays(
        [sparse.csr_matrix(x) for x in P], [sparse.csc_array(x) for x in FULL.transpose(1, 0, 2)]
    ),
    "sparse by state": lambda: MDP.from_arrays([sparse.coo_array(x) for x in SAS], R),
    "sparse 3-D": lambda: MDP.from_arrays(sparse.coo_array(SAS), sparse.coo_array(FULL)),
    "pairs": lambda: MDP.from_pairs(STATES, ACTIONS, sparse.csr_matrix(ROWS), R.ravel()),
    "named pairs": lambda: MDP.from_pairs(
        list(STATES), ["wait", "cut"] * 3, ROWS, sparse.csr_matrix(FULL.reshape(6, 3))
    ),
    "shuffled": lambda: MDP.from_pairs(
        STATES[MIXED], ACTIONS[MIXED], sparse.coo_array(ROWS[MIXED]), R.ravel()[MIXED]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_same_model(form):
    mdp = FORMS[form]()
    assert mdp.states == [0, 1, 2]
    assert list(optimal_values(mdp, 0.9).values()) == pytest.approx([26.244, 29.484, 33.484], abs=1e-5)


def test_a_terminal_state_is_worth_its_state_reward_or_cost():
    chain = np.array([[[0, 1.0]], [[0, 1.0]]])
    for cost in (False, True):
        assert optimal_values(MDP.from_arrays(chain, [1, 10], terminal=[1], cost=cost), 0.5) == {0: 6, 1: 10}


def test_actions_can_be_forbidden():
    allowed = np.array([[1, 0], [1, 1], [0, 1]], bool)
    for mdp in MDP.from_arrays(P, R, allowed=allowed), MDP.from_arrays(P, np.where(allowed, R, -np.inf)):
        assert mdp.dynamics.action.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("start", "chances"), [(1, [0, 1, 0]), ({2: 0.25, 0: 0.75}, [0.75, 0, 0.25]), ([0, 0, 1], [0, 0, 1])]
)
def test_start(start, chances):
    assert MDP.from_arrays(P, R, start=start).start.tolist() == chances


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MDP.from_arrays(np.full((2, 2, 2), 0.5), [0, 1]), "reads both ways"),
        (lambda: MDP.from_arrays(P, R, "SAS"), "does not fit"),
        (lambda: MDP.from_arrays(P, R[:2]), "R must have the shape"),
        (lambda: MDP.from_arrays([[[1], [1, 0]]], R), "rectangular"),
        (lambda: MDP.from_arrays(changed(P, (0, 1, 0), 0), R), "state 1, action 0 add up to 0.9"),
        (lambda: MDP.from_arrays(changed(P, (1, 2), 0), R), "state 2, action 1 add up to 0,.*allowed="),
        (lambda: MDP.from_arrays(changed(P, (1, 2), [1.5, -0.5, 0]), R), "state 2, action 1 is negative"),
        (lambda: MDP.from_arrays(changed(P, (1, 0, 0), np.nan), R), "state 0, action 1 is not a finite"),
        (lambda: MDP.from_arrays(P, changed(R, (2, 0), np.nan)), "reward for state 2, action 0 is nan"),
        (lambda: MDP.from_arrays(P, R, start=[0.5, 0.4, 0]), "add up to 1, not 0.9"),
        (lambda: MDP.from_arrays(P, R, terminal=[3]), "no terminal state 3"),
        (lambda: MDP.from_pairs(STATES, ACTIONS * 0, ROWS, R.ravel()), "state 0, action 0 is given twice"),
        (lambda: MDP.from_pairs(STATES + 1, ACTIONS, ROWS, R.ravel()), r"states\[4\] is 3"),
        (lambda: MDP.from_pairs(STATES[:5], ACTIONS, ROWS, R.ravel()), "each of the 6 rows"),
        (lambda: MDP.from_pairs([0], [0], [[0, 1]], [1]), "next state 1 has no rows"),
        (
            lambda: MDP.from_pairs([0], [0], sparse.csr_array(([1.0], [5], [0, 1]), (1, 1)), [1]),
            "leads to state 5",
        ),
    ],
)
def test_a_broken_model_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_repeated_outcomes_add_up_and_impossible_ones_go():
    rows = sparse.csr_array(([0.25, 0.0, 0.5, 0.25], [1, 2, 0, 1], [0, 4]), (1, 3))
    mdp = MDP.from_pairs([0], [0], rows, [1], terminal=[1])
    assert dense(mdp).tolist() == [[0.5, 0.5, 0]]
    assert mdp.dynamics.probability.min() > 0
    assert rows.data.tolist() == [0.25, 0.0, 0.5, 0.25]


def ring(states):
    row = np.arange(states, dtype=np.int32)
    return (
        row,
        row * 0,
        sparse.csr_array((np.ones(states), np.roll(row, -1), np.arange(states + 1, dtype=np.int32))),
        row * 1.0,
    )


def test_a_large_model_is_checked_to_its_last_row_and_sorted():
    states, actions, rows, rewards = ring(600_000)
    mdp = MDP.from_pairs(states[::-1], actions, rows[::-1], rewards[::-1])
    assert (mdp.dynamics.next_state == rows.indices).all()
    assert (mdp.dynamics.reward == rewards).all()
    rows.data[-1] = 0.5
    with pytest.raises(InputError, match="state 599999, action 0 add up to 0.5"):
        MDP.from_pairs(states, actions, rows, rewards)


@pytest.mark.parametrize("size", [5, 1_100_000])
def test_a_model_does_not_follow_its_arrays(size):
    states, actions, rows, rewards = ring(size)
    mdp = MDP.from_pairs(states, actions, rows, rewards)
    rows.indices[:], rows.data[:], rewards[:] = 0, 0, 0
    assert np.array_equal(mdp.dynamics.next_state, np.roll(states, -1))
    assert np.array_equal(mdp.dynamics.reward, states)
    assert (mdp.dynamics.probability == 1).all()


@pytest.mark.skipif("QROVER_TEST_DATA" not in os.environ, reason="QROVER_TEST_DATA is not set")
def test_icu_sepsis():
    data = np.load(Path(os.environ["QROVER_TEST_DATA"]) / "icu_sepsis_dynamics.npz")
    mdp = MDP.from_arrays(data["tx_mat"], data["r_mat"], terminal=[713, 714, 715], start=data["d_0"])
    assert mdp.start @ list(optimal_values(mdp, 1.0, sweeps=300).values()) == pytest.approx(
        0.8751417, abs=1e-6
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda mdp: qr.solve(mdp, 0.5),
        lambda mdp: qr.evaluate(lambda state: 0, mdp, discount=0.5),
        MDP.to_frame,
        MDP.to_env,
    ],
)
@pytest.mark.parametrize(("array", "value"), [("indices", 3), ("data", np.nextafter(1, 0))])
def test_any_edit_to_shared_memory_is_refused_at_the_next_use(use, array, value):
    pairs = ring(5_000)
    mdp = MDP.from_pairs(*pairs, copy=False)
    assert np.shares_memory(mdp.dynamics.probability, pairs[2].data)
    qr.solve(mdp, 0.5)
    getattr(pairs[2], array)[1] = value
    with pytest.raises(InputError, match="P has changed"):
        use(mdp)


def test_what_outlives_a_call_shares_no_memory():
    pairs = ring(5)
    env = MDP.from_pairs(*pairs, copy=False).to_env()
    solution = qr.solve(MDP.from_pairs(*pairs, copy=False), 1, horizon=3)
    pairs[2].indices[:] = 0
    env.reset(options={"state": 1})
    assert (env.step(0)[0], solution.q(1, 0, step=1)) == (2, 1 + 2)


@pytest.mark.parametrize("cost", [False, True])
def test_a_state_where_every_action_is_infinitely_bad_is_no_free_way_out(cost):
    P = np.array([[[1.0, 0], [0, 1]], [[0, 1], [0, 1]]])
    R = np.array([[-1, -1], [-np.inf, -np.inf]]) * (-1 if cost else 1)
    with pytest.raises(InputError, match="state 0, action 1 leads to state 1, where every action has a"):
        MDP.from_arrays(P, R, "SAS", cost=cost)
    assert len(MDP.from_arrays(P, R, "SAS", cost=cost, terminal=[1]).dynamics.reward) == 2
    assert len(MDP.from_arrays(P, R, "SAS", cost=cost, allowed=[[1, 0], [1, 1]]).dynamics.reward) == 1
