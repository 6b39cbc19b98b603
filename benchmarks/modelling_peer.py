"""MDPax's value iteration on De Moor's model, for an interpreter that need not have qrover.

It takes the stock's life, and the number of sweeps to time, or 0 to solve to the end.
"""

import json
import sys
import time

from mdpax.problems import DeMoorSingleProductPerishable
from mdpax.solvers import ValueIteration

life, sweeps = map(int, sys.argv[1:])
started = time.perf_counter()
problem = DeMoorSingleProductPerishable(max_useful_life=life, lead_time=2)
solver = ValueIteration(problem, gamma=0.99, epsilon=1e-4, verbose=0)
state, a_sweep = solver.solve(max_iterations=1 if sweeps else 10_000), 0.0
if sweeps:  # each call ends by extracting the policy, so a sweep's time is the difference of two calls
    seconds = []
    for count in (1, 1 + sweeps):
        began = time.perf_counter()
        state = solver.solve(max_iterations=count)
        state.policy.block_until_ready()
        seconds.append(time.perf_counter() - began)
    a_sweep = (seconds[1] - seconds[0]) / sweeps
figures = {"sweeps": int(state.info.iteration), "value": float(state.values[0]), "a_sweep": a_sweep}
print(json.dumps({"seconds": time.perf_counter() - started} | figures))
