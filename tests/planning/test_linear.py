import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

import qrover as qr
from benchmarks.modelling import three_queues
from qrover.planning.graph import policy_chain
from qrover.planning.linear import MarkovChain, Preconditioner, recurrent_states
from qrover.planning.multigrid import Multigrid
from qrover.planning.occupancy import transition_matrix


@pytest.mark.parametrize(
    ("states", "reach"), [(50, 50), (110, 110), (400, 400), (900, 1)]
)  # dense, sparse LU, iterative, preconditioned
def test_values_and_occupancies_match_a_dense_solve(states, reach):
    rng = np.random.default_rng(0)
    origin = np.arange(states).repeat(6)
    target = (origin + rng.integers(-reach, reach + 1, len(origin))) % states
    matrix = sparse.csr_array((np.full(len(origin), 0.99999 / 6), target, np.arange(states + 1) * 6))
    system, reward, start = np.eye(states) - matrix.toarray(), rng.random(states), np.eye(states)[0]
    assert MarkovChain(matrix, shared := Preconditioner()).values(reward) == pytest.approx(
        np.linalg.solve(system, reward), rel=1e-6
    )
    assert MarkovChain(matrix, shared).occupancy(start) == pytest.approx(
        np.linalg.solve(system.T, start), abs=1e-4
    )


def test_only_a_loop_with_no_way_out_is_a_trap():
    moves = np.array([[0.5, 0.25, 0, 0.25], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    assert recurrent_states(sparse.csr_array(moves)).tolist() == [False, True, True, False]


def test_a_chain_loads_no_compiler():
    code = "import sys, qrover.planning.linear; print('numba' in sys.modules, 'scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False\n"


@pytest.mark.parametrize("discount", [0.999, 1 - 1e-7])
def test_multigrid_solves_a_slow_chain_in_few_iterations(discount):
    dynamics = qr.MDP.from_pairs(*three_queues("tandem", 24)[:4]).dynamics
    rows, b = dynamics.first_rows() + 7, np.random.default_rng(0).normal(size=24**3)
    found = Multigrid().solve(dynamics, rows, discount, b, 1e-6)
    assert found.converged
    assert found.iterations < 30
    assert found.x - discount * (transition_matrix(policy_chain(dynamics, rows)) @ found.x) == pytest.approx(
        b, abs=1e-5
    )


@pytest.mark.parametrize("kind", ["tandem", "classes"])
def test_the_way_of_large_models_gives_the_same_average(kind, monkeypatch):
    mdp = qr.MDP.from_pairs(*three_queues(kind, 30)[:4])
    usual = qr.solve(mdp, average=True)
    for module in ("policy_evaluation", "accelerated", "end_components"):
        monkeypatch.setattr(f"qrover.planning.{module}.MULTIGRID_FROM", 1000)
    large = qr.solve(mdp, average=True)
    assert large.values == pytest.approx(usual.values, abs=2e-6)
    assert large.time_shares == pytest.approx(usual.time_shares, abs=1e-6)
