"""What small rules keep of a policy's value: python -m benchmarks.rules [models logs simulators coverage]"""

import statistics
import time

import numpy as np

import qrover as qr
from benchmarks.fitting_mixed import coded, timed, true_gain
from benchmarks.fitting_simulators import loans, offers, pumps, treatments
from benchmarks.harness import print_table, run_parts

LEAVES, LOGS = 8, 3
PROCESSES = {
    "Pumps": (pumps, 4_000),
    "Loans": (loans, 12_000),
    "Offers": (offers, 100_000),
    "Treatments": (treatments, 100_000),
}


def models():
    def row(name, mdp, criterion):
        solution = qr.solve(mdp, **criterion)
        rule, seconds = timed(lambda: qr.distill(solution, mdp, LEAVES))
        words = "; ".join(rule.policy.sentences()) if rule.leaves <= 2 else f"{rule.leaves} leaves"
        return name, f"{len(mdp.states):,}", words, f"{rule.loss / abs(rule.original.mean):.2%}", seconds

    problems = qr.problems
    cases = [
        ("Replacement", problems.machine_replacement(), {"discount": 0.95}),
        ("Replacement, slow wear", problems.machine_replacement(500, running_cost=0.01), {"discount": 0.999}),
        ("Inventory", problems.inventory(), {"discount": 0.95}),
        (
            "Inventory, average cost",
            problems.inventory(200, max_order=200, demand=30, order_cost=80),
            {"average": True},
        ),
        ("Car rental", problems.car_rental(), {"discount": 0.9}),
    ]
    print_table(["Model", "States", "Rule", "Loss", "Seconds"], (row(*case) for case in cases))


def logs():
    """The peer is a tree of as many leaves that copies the full policy's actions on the log's states."""
    from sklearn.tree import DecisionTreeClassifier

    def row(name, make, episodes):
        process, seen = make(), []

        def inputs(states):
            """A flag for each label, so that the peer can split on any one."""
            flags = [
                states[:, [process.columns.index(x)]] == range(len(y)) for x, y in process.labels.items()
            ]
            return np.hstack([states, *flags])

        for seed in range(1000, 1000 + LOGS):
            log = qr.Log.read(frame := process.draw(episodes, seed), state=process.columns)
            full, full_seconds = timed(lambda: qr.fit(log, process.discount))  # noqa: B023
            small, seconds = timed(lambda: qr.fit(log, process.discount, max_leaves=LEAVES))  # noqa: B023
            advice = [process.actions.index(x) for x in full.policy.batch(frame)]
            tree = DecisionTreeClassifier(max_leaf_nodes=LEAVES, random_state=0)
            tree.fit(inputs(coded(process, frame)), advice)
            peer = true_gain(process, lambda states: tree.predict(inputs(states)))  # noqa: B023
            gains = process.gain(full.policy), process.gain(small.policy), peer
            seen.append((*gains, small.gain.mean, full_seconds, seconds))
        whole, rule, peer, *others = np.mean(seen, axis=0).tolist()
        return name, whole, rule, f"{rule / whole:.0%}", f"{peer / whole:.0%}", *others

    header = [
        "Simulator",
        "Full gain",
        "Rule's",
        "Kept",
        "scikit-learn keeps",
        "Estimated",
        "Fit, s",
        "With rule, s",
    ]
    print_table(header, (row(name, *case) for name, case in PROCESSES.items()))


def coverage(count=20):
    def row(name, make, episodes):
        process, hits = make(), 0
        for seed in range(2000, 2000 + count):
            rule = qr.fit(process.log(episodes // 8, seed), process.discount, max_leaves=LEAVES).rule
            hits += rule.gain.low <= process.gain(rule.policy) <= rule.gain.high
        return name, f"{episodes // 8:,}", f"{hits} of {count}"

    print_table(["Simulator", "Episodes", "Covered"], (row(name, *case) for name, case in PROCESSES.items()))


def simulators():
    def row(name, seeds):
        rules, seconds = [], []
        for seed in range(3000, 3000 + seeds):
            run, started = qr.train(name, seed=seed, episodes=2), time.perf_counter()
            rules.append(qr.distill(run, name, LEAVES, seed=seed))
            seconds.append(time.perf_counter() - started)
        figures = ([f"{x.score.mean:.0f}", f"{x.original.mean:.0f}", str(x.leaves)] for x in rules)
        return name, *map(", ".join, zip(*figures, strict=True)), statistics.median(seconds)

    cases = [("CartPole-v1", 10), ("Acrobot-v1", 3), ("MountainCarContinuous-v0", 3), ("LunarLander-v3", 3)]
    print_table(
        ["Simulator", "Rule's score", "Policy's", "Leaves", "Seconds"], (row(*case) for case in cases)
    )


if __name__ == "__main__":
    run_parts({"models": models, "logs": logs, "coverage": coverage, "simulators": simulators})
