import os
import subprocess
import sys

import pytest

JOB = """
import jax, qrover as qr
from jax import monitoring
events = []
monitoring.register_event_listener(lambda event, **_: events.append(event))
run = qr.train("CartPole-v1", method="ppo", steps=600, episodes=2, hidden=[8])
hits = events.count("/jax/compilation_cache/cache_hits")
print(hits, jax.config.jax_compilation_cache_dir, run.policy.probabilities([0, 0, 0, 0])[0])
"""


def run(**variables):
    env = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")} | variables
    command = [sys.executable, "-W", "error::UserWarning", "-c", JOB]
    return subprocess.check_output(command, env=env, text=True).split()


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
def test_a_later_process_reuses_the_program_and_the_users_jax_is_left_as_it_was(tmp_path):
    first, later = (run(XDG_CACHE_HOME=str(tmp_path)) for _ in range(2))
    assert (first[:2], later[:2]) == (["0", "None"], ["1", "None"])
    assert first[2] == later[2]


def test_a_users_own_cache_is_used(tmp_path):
    own = str(tmp_path / "own")
    assert run(XDG_CACHE_HOME=str(tmp_path), JAX_COMPILATION_CACHE_DIR=own)[1] == own
    assert not (tmp_path / "qrover").exists()


def test_training_needs_no_cache_folder(tmp_path):
    (tmp_path / "file").touch()
    assert run(XDG_CACHE_HOME=str(tmp_path / "file"))[:2] == ["0", "None"]
