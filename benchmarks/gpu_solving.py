"""Solving on a GPU: python -m benchmarks.gpu_solving [sweep] [agree] [large]. Needs CuPy for the peer."""

import statistics
import time

import cupy as cp
import numpy as np
from cupyx.scipy import sparse as gpu_sparse
from scipy import sparse

import qrover as qr
from benchmarks.harness import print_table, run_parts
from qrover.planning.solvers import sweeper_for

DISCOUNT = 0.99


def model(states, actions, outcomes, reach=None):
    """Random rewards and probabilities. Next states lie anywhere, or within `reach` of the state."""
    rng, rows = cp.random.default_rng(0), states * actions
    state = cp.arange(rows) // actions
    if reach:
        next_state = (state[:, None] + rng.integers(-reach, reach + 1, (rows, outcomes))) % states
    else:
        next_state = rng.integers(0, states, (rows, outcomes))
    probability = rng.random((rows, outcomes)) + 0.01
    probability /= probability.sum(axis=1, keepdims=True)
    starts = cp.arange(0, rows * outcomes + 1, outcomes, dtype=cp.int32)
    arrays = (
        probability.ravel().get(),
        cp.sort(next_state.astype(cp.int32), axis=1).ravel().get(),
        starts.get(),
    )
    pairs = state.get(), (cp.arange(rows, dtype=cp.int32) % actions).get()
    return *pairs, sparse.csr_matrix(arrays, shape=(rows, states)), rng.random(rows).get()


def milliseconds(job):
    """The median of 30 calls, each waited for."""
    seconds = []
    for _ in range(33):
        started = time.perf_counter()
        job()
        cp.cuda.runtime.deviceSynchronize()
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[3:])


def sweep_row(states, actions, outcomes, reach):
    *_, P, R = pairs = model(states, actions, outcomes, reach)
    values = np.random.default_rng(1).random(states)
    ours = sweeper_for("cuda")(qr.MDP.from_pairs(*pairs).dynamics, DISCOUNT, values)
    matrix = gpu_sparse.csr_matrix(tuple(map(cp.asarray, (P.data, P.indices, P.indptr))), shape=P.shape)
    matrix.has_canonical_format = True  # cuSPARSE's product does not mind a repeated column
    reward, start, best = cp.asarray(R), cp.asarray(values), cp.empty(states)
    maximum = cp.ElementwiseKernel(
        "raw float64 ahead, raw float64 reward",
        "float64 best",
        f"best = -1e308; for (long k = i * {actions}; k < (i + 1) * {actions}; k++)"
        f" best = max(best, reward[k] + {DISCOUNT} * ahead[k]);",
    )
    plain = milliseconds(lambda: (reward + DISCOUNT * (matrix @ start)).reshape(-1, actions).max(axis=1))
    fused, own = milliseconds(lambda: maximum(matrix @ start, reward, best)), milliseconds(ours.sweep)
    assert np.abs(ours.arrays().new_values - best.get()).max() < 1e-12
    shape = f"{states:,} × {actions} × {outcomes}"
    return shape, "local" if reach else "random", own, plain, plain / own, fused, fused / own


def sweep():
    shapes = (2_000_000, 10, 10), (10_000_000, 4, 5)
    print_table(
        [
            "States × actions × outcomes",
            "Next states",
            "qrover, ms",
            "cuSPARSE and CuPy, ms",
            "Ratio",
            "cuSPARSE and one kernel, ms",
            "Ratio",
        ],
        (sweep_row(*shape, reach) for shape in shapes for reach in (100, None)),
    )


def timed_solve(mdp, **settings):
    cp.get_default_memory_pool().free_all_blocks()
    started = time.perf_counter()
    return qr.solve(mdp, **settings), time.perf_counter() - started


def agree():
    def row(name, states, **criterion):
        ends = list(range(0, states, 50)) if criterion.get("discount") == 1 else None
        mdp = qr.MDP.from_pairs(*model(states, 2, 3), terminal=ends, cost=True)
        gpu, cpu = (qr.solve(mdp, device=device, **criterion) for device in ("cuda", "cpu"))
        difference = float(np.abs(gpu.values - cpu.values).max())
        assert difference <= gpu.error_bound + cpu.error_bound
        return (
            name,
            f"{states:,}",
            difference,
            gpu.error_bound,
            int((gpu.policy.chosen != cpu.policy.chosen).sum()),
        )

    print_table(
        ["Criterion", "States", "Largest difference from the CPU", "Error bound", "Different actions"],
        [
            row("discount 0.99", 2_000_000, discount=DISCOUNT),
            row("horizon 50", 200_000, discount=DISCOUNT, horizon=50),
            row("discount 1", 200_000, discount=1),
            row("average", 200_000, average=True),
        ],
    )


def large():
    timed_solve(qr.MDP.from_pairs(*model(1_000_000, 2, 3)), discount=DISCOUNT, device="cuda")  # compiles
    pairs, started = model(100_000_000, 2, 3), time.perf_counter()
    mdp = qr.MDP.from_pairs(*pairs)
    built = time.perf_counter() - started
    solution, seconds = timed_solve(mdp, discount=DISCOUNT, device="cuda")
    print_table(
        ["States", "Transitions", "Checking the model, s", "Solving, s", "Sweeps", "Error bound"],
        [
            (
                f"{len(mdp.states):,}",
                f"{pairs[2].nnz:,}",
                built,
                seconds,
                solution.sweeps,
                solution.error_bound,
            )
        ],
    )


if __name__ == "__main__":
    run_parts({"sweep": sweep, "agree": agree, "large": large})
