"""d3rlpy's discrete CQL, for an interpreter that need not have qrover.

After each stretch of updates it saves its network, prints the seconds so far, and waits for a line.
"""

import json
import os
import sys
import time

import d3rlpy
import numpy as np

TUNED = {
    "learning_rate": 0.002,
    "batch_size": 128,
    "target_update_interval": 100,
    "encoder_factory": d3rlpy.models.VectorEncoderFactory([64, 64]),
}


def main() -> None:
    log, recipe, out = sys.argv[1:]
    began, rows = float(os.environ["BENCHMARK_START"]), np.load(log)
    data = d3rlpy.dataset.MDPDataset(
        *(rows[x] for x in ("state", "action", "reward", "terminated", "truncated"))
    )
    d3rlpy.seed(0)
    cql = d3rlpy.algos.DiscreteCQLConfig(**TUNED if recipe == "tuned" else {}).create()
    cql.build_with_dataset(data)
    done = 0
    while True:
        for _ in range(stretch := max(250, done // 3)):
            cql.update(data.sample_transition_batch(cql.batch_size))
        done, paused = done + stretch, time.time()
        np.savez(out, *(x.detach().numpy() for x in cql.impl.q_function.parameters()))
        print("checkpoint", json.dumps([paused - began, done]), flush=True)
        if not sys.stdin.readline():
            return
        began += time.time() - paused


if __name__ == "__main__":
    main()
