"""Exact solving: python -m benchmarks.solving [random maze inventory queues replacement storm large command]

`storm` needs stormpy 1.14, in the interpreter that STORM_PYTHON names.
"""

import functools
import itertools
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from scipy import sparse

import qrover as qr
from benchmarks.harness import best_time, print_table, run_parts, run_python
from benchmarks.solving_models import FAMILIES, TO_A_GOAL, shuffled

TOLERANCE = 1e-6
CAP = 15.0  # seconds for one run of a peer
MDPSOLVER_MODES = [("mpi", "standard"), ("pi", "standard"), ("mpi", "gs")]
STORM_METHODS = ["topological", "optimistic_value_iteration", "sound_value_iteration", "interval_iteration"]
RATIOS = []


def ours(model):
    return qr.solve(qr.MDP.from_pairs(*model[:4]), model.discount, tolerance=TOLERANCE).values


def quantecon(model):
    from quantecon.markov import DiscreteDP

    problem = DiscreteDP(model.R, model.P, model.discount, model.states, model.actions)
    return problem.solve("modified_policy_iteration", epsilon=TOLERANCE, max_iter=10**6).v


def as_lists(model):
    """mdpsolver takes only nested lists. Making them is not timed."""
    actions, cuts = model.actions.max() + 1, model.P.indptr.tolist()

    def nested(values):
        rows = [values[a:b] for a, b in itertools.pairwise(cuts)]
        return [rows[a : a + actions] for a in range(0, len(rows), actions)]

    lists = {
        "tranMatProbs": nested(model.P.data.tolist()),
        "tranMatColumns": nested(model.P.indices.tolist()),
    }
    return {"discount": model.discount, "rewards": model.R.reshape(-1, actions).tolist(), **lists}


def mdpsolver(lists, mode):
    import mdpsolver

    problem = mdpsolver.model()
    problem.mdp(**lists)
    problem.solve(algorithm=mode[0], update=mode[1], tolerance=TOLERANCE)
    return np.array(problem.getValueVector())


def repeated(job):
    """The best time of up to ten runs in about half a second, and the values."""
    started, values = time.perf_counter(), job()
    first = time.perf_counter() - started
    return min(first, best_time(job, min(9, round(0.5 / first) + 1)) if first < 1 else first), values


def capped(job, cap, expected):
    """A peer's time, in a process that can be stopped. Past the cap it is infinite."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=lambda: sender.send(repeated(job)))
    process.start()
    seconds, values = receiver.recv() if receiver.poll(cap if cap > 2 else 3) else (np.inf, expected)
    process.kill()
    process.join()
    assert np.abs(values - expected).max() < 1e-4, "the peer's values differ"
    return seconds


def family_rows(name):
    make, sizes = FAMILIES[name]
    modes = MDPSOLVER_MODES
    for solver in (ours, quantecon):
        solver(make(sizes[0] // 2))  # both compile
    for size in sizes:
        natural = make(size)
        for order, model in (("natural", natural), ("shuffled", shuffled(natural))):
            own, values = repeated(functools.partial(ours, model))
            first = capped(functools.partial(quantecon, model), CAP, values)
            lists, cap = as_lists(model), max(min(first, CAP), 2)
            times = {mode: capped(functools.partial(mdpsolver, lists, mode), cap, values) for mode in modes}
            modes = [min(times, key=times.get)]  # the best on the first model serves for the others
            second = times[modes[0]]
            RATIOS.append(min(first, second, CAP) / own)
            peers = (
                x if x < np.inf else f"stopped at {most:.3g}" for x, most in ((first, CAP), (second, cap))
            )
            ratio = f"{'> ' * (min(first, second) == np.inf)}{RATIOS[-1]:.1f}"
            yield name, f"{model.P.shape[1]:,}", f"{model.P.nnz:,}", order, own, *peers, ratio


def family(name):
    header = [
        "Family",
        "States",
        "Transitions",
        "Order",
        "qrover, s",
        "QuantEcon, s",
        "mdpsolver, s",
        "Ratio",
    ]
    print_table(header, family_rows(name))
    print(f"\nGeometric mean of the {len(RATIOS)} ratios so far: {statistics.geometric_mean(RATIOS):.1f}")


def storm_seconds(model, values, methods):
    """By method, for those that are not stopped. The goal is the one state that is worth nothing."""
    with tempfile.TemporaryDirectory() as folder:
        path, P = Path(folder) / "model.npz", model.P
        outcomes = {"row_start": P.indptr, "next_state": P.indices, "probability": P.data}
        np.savez(path, state=model.states, cost=-model.R, goal=values.argmax(), expected=-values, **outcomes)
        peer = os.environ.get("STORM_PYTHON", sys.executable), Path(__file__).with_name("solving_peer.py")
        done = subprocess.run([*peer, path, str(CAP), *methods], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit("Storm did not run. Set STORM_PYTHON to an interpreter that has stormpy 1.14.")
    return json.loads(done.stdout.splitlines()[-1])


def storm():
    def rows():
        for name, (make, size) in TO_A_GOAL.items():
            natural, methods = make(size), STORM_METHODS
            ours(make(size // 10))  # compiles
            for order, model in (("natural", natural), ("shuffled", shuffled(natural))):
                own, values = repeated(functools.partial(ours, model))
                times = storm_seconds(model, values, methods)
                methods = sorted(times, key=times.get)[:2]  # the best two in natural order go on
                best = times[methods[0]]
                sizes = f"{model.P.shape[1]:,}", f"{model.P.nnz:,}"
                yield name, *sizes, order, own, best, methods[0].replace("_", " "), f"{best / own:.1f}"

    header = ["Model", "States", "Transitions", "Order", "qrover, s", "Storm, s", "Its best method", "Ratio"]
    print_table(header, rows())


def large_model(kind, states=10_000_000):
    """Two actions with five outcomes each: anywhere, or a few levels of wear on from here or from new."""
    rng, rows = np.random.default_rng(0), 2 * states
    state, reward = np.arange(rows, dtype=np.int32) // 2, rng.random(rows)
    if kind == "random":
        next_state = rng.integers(states, size=(rows, 5), dtype=np.int32)
    else:
        next_state = np.tile(np.arange(5, dtype=np.int32), (rows, 1))
        next_state[::2] += np.minimum(state[::2], states - 5)[:, None]
        reward[::2], reward[1::2] = -10 * state[::2] / states, -250
    arrays = (
        np.tile([0.1, 0.2, 0.4, 0.2, 0.1], rows),
        next_state.ravel(),
        np.arange(0, 5 * rows + 1, 5, dtype=np.int32),
    )
    P = sparse.csr_matrix(arrays, shape=(rows, states))
    return qr.MDP.from_pairs(state, np.arange(rows, dtype=np.int32) % 2, P, reward)


def large_job(kind):
    """Solve, then solve again and press Ctrl-C in the midst of it."""
    mdp, started = large_model(kind), time.perf_counter()
    bound = qr.solve(mdp, 0.99).error_bound
    seconds, wait = time.perf_counter() - started, 2.0
    threading.Timer(wait, os.kill, (os.getpid(), signal.SIGINT)).start()
    started = time.perf_counter()
    try:
        qr.solve(mdp, 0.99)
    except KeyboardInterrupt:
        stopped = time.perf_counter() - started - wait
        print(json.dumps([sum(array.nbytes for array in mdp.dynamics) / 2**20, seconds, bound, stopped]))


def large():
    def row(kind):
        done = run_python("-c", f"from benchmarks.solving import large_job; large_job({kind!r})")
        model, seconds, bound, stopped = done.json()
        return (
            kind,
            f"{model:,.0f}",
            f"{done.megabytes:,.0f}",
            done.megabytes / model,
            seconds,
            bound,
            stopped,
        )

    header = ["Model", "Its memory, MB", "Peak, MB", "Ratio", "Solving, s", "Error bound", "Ctrl-C, s"]
    print_table(header, map(row, ("random", "replacement")))


def command():
    def row(*words):
        with tempfile.TemporaryDirectory() as cache:
            arguments = "-m", "qrover", "solve", *words, "--quiet"
            seconds = [run_python(*arguments, env={"NUMBA_CACHE_DIR": cache}).seconds for _ in range(4)]
        return f"`qrover solve {' '.join(words)}`", seconds[0], min(seconds[1:])

    commands = ["mars-rover --discount 0.5", "car-rental --discount 0.9", "Taxi-v4 --discount 1"]
    print_table(["Command", "First run, s", "Later runs, s"], (row(*words.split()) for words in commands))


if __name__ == "__main__":
    families = {name: functools.partial(family, name) for name in FAMILIES}
    run_parts(families | {"storm": storm, "large": large, "command": command})
