"""Bandits: Thompson sampling on ten arms beside MABWiser, and the textbook's testbed."""

import numpy as np

import qrover as qr
from benchmarks.harness import best_time, print_table, run_parts

MEANS = (np.arange(10) / 10 + 0.05).tolist()


def mabwiser(rounds: int) -> None:
    from mabwiser.mab import MAB, LearningPolicy

    bandit = MAB(list(range(len(MEANS))), LearningPolicy.ThompsonSampling(), seed=0)
    bandit.fit([], [])
    for lot in np.random.default_rng(0).random(rounds).tolist():
        arm = bandit.predict()
        bandit.partial_fit([arm], [int(lot < MEANS[arm])])


def live(rounds: int) -> None:
    bandit = qr.bandits.Bandit(len(MEANS), seed=0)
    for lot in np.random.default_rng(0).random(rounds).tolist():
        arm, _ = bandit.choose()
        bandit.update(arm, lot < MEANS[arm])


def speed() -> None:
    def simulated(runs: int, pulls: int) -> float:
        seconds = best_time(lambda: qr.bandits.simulate(MEANS, method="thompson", runs=runs, pulls=pulls))
        return seconds / (runs * pulls)

    peer = best_time(lambda: mabwiser(3_000)) / 3_000
    rounds = {
        "MABWiser, `predict` and `partial_fit`": peer,
        "Live, with the probability of each choice": best_time(lambda: live(3_000)) / 3_000,
        "Simulated, 1,000 runs of 1,000 pulls": simulated(1_000, 1_000),
        "Simulated, one run of a million pulls": simulated(1, 1_000_000),
    }
    print_table(
        ["Rounds", "µs a round", "Speed"], ([name, x * 1e6, f"{peer / x:.0f}×"] for name, x in rounds.items())
    )


def testbed() -> None:
    result = qr.bandits.simulate(testbed=10, runs=2_000)
    rows = (
        [f"`{x}`", result.regret[x], result.reward[x].mean, f"{result.best[x].mean:.0%}"]
        for x in result.regret
    )
    print_table(["Method", "Regret", "Reward at the end", "Best arm at the end"], rows)
    print(f"\nThe best arm averages {result.best_mean:.3f}.")


def main() -> None:
    run_parts({"speed": speed, "testbed": testbed})


if __name__ == "__main__":
    main()
