"""The GPU's kernels, on Numba's CUDA simulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from qrover import problems
from qrover.api.solve import solve
from qrover.core.errors import InputError

# The simulator is chosen when Numba is imported, and runs a Python thread for each of the GPU's.
SIMULATED = """
import numpy as np
import naive_planning as naive
from qrover import problems
from qrover.planning import gpu
from qrover.api.solve import solve
from qrover.planning.sweeper import Sweeper

gpu.THREADS, gpu.LOADS, gpu.TILE, gpu.MAX_BLOCKS = 4, 2, 8, 2  # so that rows span tiles and blocks

for mdp in (naive.random_model(3, states=13), problems.gridworld(), problems.inventory(capacity=4)):
    values = np.random.default_rng(0).normal(size=len(mdp.states))
    cpu, device = (kind(mdp.dynamics, 0.9, values) for kind in (Sweeper, gpu.GpuSweeper))
    for _ in range(2):
        cpu.sweep(), device.sweep()
        for name in ("min_change", "max_change", "magnitude", "changed_actions", "rounding"):
            assert getattr(cpu, name) == getattr(device, name), name
        assert all(np.array_equal(a, b) for a, b in zip(cpu.arrays(), device.arrays()))
        cpu.advance(), device.advance()
        assert cpu.evaluation_sweep() == device.evaluation_sweep()

for mdp, settings in [
    (problems.forest(), dict(discount=0.9)),
    (problems.forest(), dict(discount=0.9, horizon=3)),
    (problems.forest(), dict(average=True)),
    (problems.mars_rover(), dict(discount=0.5, method="policy_iteration")),
    (problems.gridworld(living_reward=-0.04), dict(discount=1)),
]:
    cpu, device = solve(mdp, **settings), solve(mdp, device="cuda", **settings)
    assert np.abs(cpu.values - device.values).max() <= cpu.error_bound + device.error_bound <= 2e-6
    assert np.array_equal(cpu.policy.chosen, device.policy.chosen)
print("agreed")
"""


def test_the_simulated_gpu_agrees_with_the_cpu():
    paths = [str(Path(__file__).parents[1]), *sys.path]
    env = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1", "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, "-c", SIMULATED], env=env, capture_output=True, text=True)
    assert done.stdout == "agreed\n", done.stderr


def test_asking_for_a_gpu_where_there_is_none(monkeypatch):
    monkeypatch.setattr("numba.cuda.is_available", lambda: False)
    with pytest.raises(InputError, match="no usable GPU.*cuda extra"):
        solve(problems.forest(), 0.9, device="cuda")
