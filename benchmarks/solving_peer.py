"""Storm's sound methods, for an interpreter that need not have qrover.

It reads a model of least expected cost until its last state, and prints the seconds of each method in turn.
"""

import json
import multiprocessing
import sys
import time

import numpy as np
import stormpy


def storm_model(arrays):
    row_start, state = arrays["row_start"], arrays["state"]
    rows, states = len(state), state[-1] + 1
    builder = stormpy.SparseMatrixBuilder(rows, states, row_start[-1], True, True, states)
    builder.add_next_values(
        np.arange(rows).repeat(np.diff(row_start)).tolist(),
        arrays["next_state"].tolist(),
        arrays["probability"].tolist(),
        state.searchsorted(np.arange(states)).tolist(),
    )
    labels = stormpy.StateLabeling(states)
    for name, labelled in (("init", 0), ("goal", int(arrays["goal"]))):
        labels.add_label(name)
        labels.add_label_to_state(name, labelled)
    costs = {"cost": stormpy.SparseRewardModel(optional_state_action_reward_vector=arrays["cost"].tolist())}
    return stormpy.SparseMdp(stormpy.SparseModelComponents(builder.build(), labels, costs))


def seconds_of(model, method, expected):
    """The best of up to five runs in about a second. Only solving is timed."""
    environment, goal = stormpy.Environment(), stormpy.parse_properties('Rmin=? [F "goal"]')[0]
    environment.solver_environment.set_force_sound()
    environment.solver_environment.minmax_solver_environment.method = getattr(stormpy.MinMaxMethod, method)
    seconds = []
    while len(seconds) < 5 and sum(seconds) < 1:
        started = time.perf_counter()
        result = stormpy.model_checking(model, goal, environment=environment)
        seconds.append(time.perf_counter() - started)
    assert np.allclose(result.get_values(), expected, 1e-5, 1e-5), "Storm's values differ"
    return min(seconds)


def main():
    path, cap, *methods = sys.argv[1:]
    arrays, seconds = np.load(path), {}
    model, expected = storm_model(arrays), arrays["expected"]
    for method in methods:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(
            target=lambda method=method, sender=sender: sender.send(seconds_of(model, method, expected))
        )
        process.start()
        if receiver.poll(min([float(cap), *(best + 2 for best in seconds.values())])):
            seconds[method] = receiver.recv()
        elif not process.is_alive():
            sys.exit(f"Storm's {method} failed.")
        process.kill()
        process.join()
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
