"""Simulators whose process dies, and ways to watch processes."""

import os
import signal
import subprocess
import time

from probes import Probe


def corridor(visit=lambda state: None):
    """Ten steps that pay 1 each, whatever is done."""

    def rule(state, action, rng):
        visit(state)
        return state + 1, 1.0, state == 9

    return Probe(rule, states=11, discrete=True)


def dying_once(marker, at):
    """A maker of corridors. The first process to leave state `at` is killed."""

    def visit(state):
        if state == at:
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda: corridor(visit)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def alive(pid):
    """A zombie has ended, and only waits for a parent to notice."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")
