import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

from qrover.planning.linear import MarkovChain, Preconditioner, recurrent_states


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
