"""From a function to the policy: python -m benchmarks.modelling [perishable constrained queues]

`perishable` needs MDPax 0.2.2, in the interpreter that MDPAX_PYTHON names. `queues` compares with an earlier
qrover, if EARLIER_SOURCE names its `src` folder.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import sparse

import qrover as qr
from benchmarks.harness import print_table, run_parts, run_python
from benchmarks.solving_models import pairs

MDPAX_SWEEPS = {3: None, 4: 20, 5: 3}  # the larger ones are timed for a few sweeps
HIGHS_SECONDS = 120


def perishable_stock(life):
    """De Moor, Gijsbrechts and Boute (2022), with a lead time of 2 and the newest stock sold first."""
    from scipy.special import gammainc

    ages = [f"age_{age}" for age in range(life)]
    demand = np.diff(gammainc(4, np.arange(100) + 0.5), prepend=0, append=1)

    def step(state, order, wanted):
        left = []
        for stock in state[1:]:
            left.append(np.maximum(stock - wanted, 0))
            wanted = np.maximum(wanted - stock, 0)
        cost = 5 * wanted + 7 * left[-1] + sum(left[:-1]) + 3 * order
        return (order, state.on_order, *left[:-1]), cost

    states = dict.fromkeys(["on_order", *ages], range(11))
    start = (0,) * len(states)
    return qr.MDP.from_dynamics(step, states, range(11), dict(enumerate(demand)), start=start, cost=True)


def perishable_job(life):
    started = time.perf_counter()
    mdp = perishable_stock(life)
    built = time.perf_counter()
    value = qr.solve(mdp, 0.99, tolerance=1e-4).mean
    sizes = len(mdp.states), len(mdp.outcomes.probability)
    print(json.dumps([*sizes, value, built - started, time.perf_counter() - built]))


def mdpax(life):
    """Its seconds from launch, without the imports; and its sweeps, and the value of the empty state."""
    peer = os.environ.get("MDPAX_PYTHON", sys.executable), Path(__file__).with_name("modelling_peer.py")
    done = subprocess.run([*peer, str(life), str(MDPAX_SWEEPS[life] or 0)], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit("MDPax did not run. Set MDPAX_PYTHON to an interpreter that has mdpax 0.2.2.")
    return json.loads(done.stdout.splitlines()[-1])


def perishable():
    def rows():
        sweeps = None
        for life in MDPAX_SWEEPS:
            job = "-c", f"from benchmarks.modelling import perishable_job; perishable_job({life})"
            with tempfile.TemporaryDirectory() as cache:
                first, later = (run_python(*job, env={"NUMBA_CACHE_DIR": cache}) for _ in range(2))
            states, transitions, value, building, solving = later.json()
            peer = mdpax(life)
            sweeps = sweeps or peer["sweeps"]
            theirs = peer["seconds"] + peer["a_sweep"] * (sweeps - peer["sweeps"])
            ours = building + solving
            sizes = f"{states:,}", f"{transitions:,}", f"{value:.3f}"
            memory = f"{later.megabytes:,.0f}"
            yield (
                life,
                *sizes,
                building,
                solving,
                sum(first.json()[3:]),
                memory,
                f"{theirs:,.0f}",
                theirs / ours,
            )

    header = ["Life", "States", "Transitions", "Cost", "Building, s", "Solving, s", "First run, s", "Peak MB"]
    print_table([*header, "MDPax, s", "Ratio"], rows())


def tandem_queues(rooms):
    """Each server works slowly for nothing or quickly, which uses power. A full queue blocks its feeder."""

    def events(state, quick):
        return {0: 0.25} | {place + 1: 0.2 + 0.15 * fast for place, fast in enumerate(quick)}

    def step(state, quick, event):
        lengths, room = [1, *state], [*(x < most - 1 for x, most in zip(state, rooms, strict=True)), True]
        moves = [(event == place) & (lengths[place] > 0) & room[place] for place in range(len(lengths))]
        after = tuple(x + moves[place] - moves[place + 1] for place, x in enumerate(state))
        waiting = sum((1 + place / 2) * x for place, x in enumerate(state))
        return after, 0, {"cost_per_time": 0.01 * waiting, "power_per_time": sum(quick)}

    states = {f"queue_{place}": range(room) for place, room in enumerate(rooms)}
    actions = {f"quick_{place}": range(2) for place in range(len(rooms))}
    return qr.MDP.from_dynamics(step, states, actions, events, start=(0,) * len(rooms), cost=True, rate=True)


def machine_and_stock(wear=100, stock=500):
    """A wearing machine makes goods at three speeds, or is overhauled. Lost sales are limited."""

    def step(state, speed, noise):
        goods = state.stock + np.where(speed < 3, 3 * speed, 0)
        worn = np.where(speed < 3, np.minimum(state.wear + speed * noise.wear, wear - 1), 0)
        cost = 0.05 * state.stock + np.where(speed < 3, speed * (1 + 10 * state.wear / wear), 40)
        after = worn, np.clip(goods - noise.demand, 0, stock - 1)
        return after, cost, {"lost": np.maximum(noise.demand - goods, 0)}

    noise = {"wear": {0: 0.4, 1: 0.6}, "demand": {0: 0.2, 2: 0.3, 4: 0.3, 7: 0.2}}
    states = {"wear": range(wear), "stock": range(stock)}
    return qr.MDP.from_dynamics(step, states, range(4), noise, start=(0, 0), cost=True)


def random_model(states=50_000):
    rng = np.random.default_rng(0)
    target = (np.arange(states)[:, None, None] + rng.integers(-50, 51, (states, 4, 5))) % states
    cost, fuel = rng.random((2, states, 4))

    def step(state, action, noise):
        return target[state.at, action, noise], cost[state.at, action], {"fuel": fuel[state.at, action]}

    start = np.full(states, 1 / states)
    return qr.MDP.from_dynamics(step, {"at": range(states)}, range(4), range(5), start=start, cost=True)


def linear_program(mdp, discount, name, limit, method):
    """The least cost over the occupancy measures, by SciPy's HiGHS. None if it runs out of time."""
    from scipy.optimize import linprog

    model, shape = mdp.dynamics, (mdp.dynamics.row_count, len(mdp.states))
    moves = sparse.csr_array((model.probability, model.next_state, model.row_start), shape)
    leaves = sparse.csr_array((np.ones(shape[0]), model.row_states(), np.arange(shape[0] + 1)), shape)
    flow, usage = (leaves - discount * moves).T, mdp.measures[name].by_row[None]
    scale = np.count_nonzero(mdp.start)  # its tolerances are absolute
    options = {"time_limit": HIGHS_SECONDS}
    found = linprog(
        -model.reward, usage, [scale * limit], flow, scale * mdp.start, method=method, options=options
    )
    return found.fun / scale if found.success else None


def timed(job):
    started = time.perf_counter()
    return job(), time.perf_counter() - started


def constrained():
    def row(title, mdp, name, limit):
        def solve():
            return qr.solve(mdp, 0.95, constraints={name: (None, limit)})

        solve()  # compiles
        solution, ours = timed(solve)
        peers = [
            timed(lambda x=x: linear_program(mdp, 0.95, name, limit, x)) for x in ("highs-ds", "highs-ipm")
        ]
        optimum, theirs = min(peers, key=lambda peer: (peer[0] is None, peer[1]))
        stopped = "> " * (optimum is None)
        costs = f"{solution.mean:.6f}", "stopped" if stopped else f"{optimum:.6f}"
        return title, *costs, ours, f"{stopped}{theirs:.3g}", f"{stopped}{theirs / ours:.0f}"

    models = [
        ("Machine and stock", machine_and_stock(), "lost", 3.0),
        ("Random", random_model(), "fuel", 7.0),
    ]
    header = ["Model", "qrover's cost", "HiGHS's cost", "qrover, s", "HiGHS, s", "Ratio"]
    print_table(header, (row(*model) for model in models))


def three_queues(kind, room=100):
    """In discrete time, as an earlier qrover takes them."""
    lengths, stride = np.indices((room,) * 3).reshape(3, -1).T, np.array([room**2, room, 1])
    here, space, busy = lengths @ stride, lengths < room - 1, lengths > 0
    if kind == "tandem":
        flows = [space[:, 0], busy[:, 0] & space[:, 1], busy[:, 1] & space[:, 2], busy[:, 2]]
        moves = np.stack(flows, axis=1) * np.diff(stride, prepend=0, append=0)
        quick = np.indices((2, 2, 2)).reshape(3, -1).T
        rates = np.column_stack([np.full(8, 0.18), 0.14 + 0.11 * quick])
        moves, cost = moves[:, None].repeat(8, axis=1), 0.01 * lengths @ [1, 1.5, 2]
        cost = cost[:, None] + quick.sum(axis=1)
    else:  # one server chooses among three classes
        arrivals = (space * stride)[:, None].repeat(3, axis=1)
        moves = np.concatenate([arrivals, (busy * -stride)[..., None]], axis=2)
        rates = np.array([[0.12, 0.14, 0.1, service] for service in (0.5, 0.4, 0.45)])
        cost = (lengths @ [1, 1.5, 2.0])[:, None].repeat(3, axis=1)
    next_state = here[:, None, None] + np.concatenate([moves, 0 * moves[..., :1]], axis=2)
    return pairs(next_state, np.column_stack([rates, 1 - rates.sum(axis=1)]), -cost, 1.0)


def queues_job(kind):
    for room in (30, 100):  # the first compiles
        mdp = qr.MDP.from_pairs(*three_queues(kind, room)[:4])
        solution, seconds = timed(lambda mdp=mdp: qr.solve(mdp, average=True))
    print(json.dumps([-solution.value(0), seconds]))


def queues():
    def row(kind):
        job = "-c", f"from benchmarks.modelling import queues_job; queues_job({kind!r})"
        cost, ours = run_python(*job).json()
        if not (earlier := os.environ.get("EARLIER_SOURCE")):
            return kind, f"{cost:.6f}", ours, "", ""
        before = run_python(*job, env={"PYTHONPATH": earlier}).json()[1]
        return kind, f"{cost:.6f}", ours, before, before / ours

    print_table(["Queues", "Average cost", "Seconds", "Earlier", "Ratio"], map(row, ("tandem", "classes")))


if __name__ == "__main__":
    run_parts({"perishable": perishable, "constrained": constrained, "queues": queues})
