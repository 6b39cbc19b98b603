import os
import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, sys
import jax, polars
import qrover as qr

def table():
    qr.MDP.from_table(dict(state=["a"], action=["go"], next_state=["a"], probability=[1], reward=[1]))

def network():
    qr.train("CartPole-v1", steps=50, episodes=2)

def arrays():
    qr.solve(qr.problems.forest(), 0.9)

def saving():
    qr.solve(qr.problems.forest(), 0.9).save(sys.argv[1])

def forked(*jobs):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for job in jobs:
            try:
                pool.apply_async(job).get(100)
                print("worked")
            except qr.QroverError as error:
                print("spawn" if "spawn" in str(error) else error)

forked(table, network)
table()
jax.numpy.ones(2).sum()
forked(table, saving, network, arrays)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere fork is no default")
def test_a_forked_worker_works_or_is_told_to_spawn(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "job.py", tmp_path / "run"]
    printed = subprocess.check_output(
        command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, timeout=400, text=True
    )
    assert printed.split() == ["worked", "worked", "spawn", "spawn", "spawn", "worked"]
