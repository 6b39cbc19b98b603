"""Deep Q-learning and PPO beside Stable-Baselines3 and SBX. Each run has a process of its own."""

import functools
import math
import statistics
import tempfile

from benchmarks.harness import print_table, run_parts, run_python
from benchmarks.racer import mean_return
from benchmarks.recipes import PIXELS, THRESHOLDS

SEEDS = range(1_000, 1_010)  # never used in tuning
LANDER = "LunarLander-v3"
PEER_SEEDS = 3
PEER_PATIENCE = 4  # times our median: a peer is stopped there, and counts as unsolved


def race(library, recipe, name, seeds, seconds):
    runs = [run_python("-m", "benchmarks.racer", library, recipe, name, seed, seconds) for seed in seeds]
    return [run.json()["seconds"] for run in runs]


def listed(times):
    return ", ".join(f"{x:.1f}" if x < math.inf else "–" for x in times)


def refereed(policy, name):
    return mean_return(policy.batch, name, -math.inf, seed=2 * 10**9)


def lander():
    """Time to a solved policy, and then the whole command with its saved policy refereed."""
    import qrover as qr

    ours, peer = race("qrover", "dqn", LANDER, SEEDS, 60), race("sbx", "dqn-tuned", LANDER, SEEDS[:7], 35)
    with tempfile.TemporaryDirectory() as folder:
        command = functools.partial(run_python, "-m", "qrover", "train", LANDER, "--quiet")
        cache = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}  # so the first seed is a first run
        whole = [command("--seed", seed, "--out", f"{folder}/{seed}", env=cache) for seed in SEEDS]
        scores = [refereed(qr.load(f"{folder}/{seed}").policy, LANDER) for seed in SEEDS]
    rows = {
        "SBX, tuned, to a solved policy": peer,
        "qrover, to a solved policy": ours,
        "qrover, the whole command": [run.seconds for run in whole],
    }
    medians = {name: statistics.median(times) for name, times in rows.items()}
    print_table(
        [LANDER, "Seconds, by seed", "Median", "Sooner than SBX"],
        (
            (name, listed(rows[name]), median, statistics.median(peer) / median)
            for name, median in medians.items()
        ),
    )
    print(f"\nThe saved policies average {', '.join(f'{x:.0f}' for x in scores)}.")
    print(f"Peak memory: {max(run.megabytes for run in whole):.0f} MB.")


def against_zoo(method, names):
    def rows():
        for name in names:
            ours = race("qrover", method, name, SEEDS, 60)
            median = statistics.median(ours)
            patience = PEER_PATIENCE * median
            peers = [race(x, f"{method}-zoo", name, SEEDS[:PEER_SEEDS], patience) for x in ("sb3", "sbx")]
            ratio = min(map(statistics.median, peers)) / median
            solved = f"{sum(x < math.inf for x in ours)} of {len(ours)}"
            yield (
                name,
                solved,
                median,
                *map(listed, peers),
                ratio if ratio < math.inf else f"over {PEER_PATIENCE}",
            )

    print_table([method, "Solved", "qrover, median s", "SB3, s", "SBX, s", "Sooner"], rows())


def rate(library, case, steps, burst):
    return run_python("-m", "benchmarks.stepper", library, case, steps, burst).json()["rate"]


def textbook():
    def row(burst):
        ours, *peers = (
            rate(x, "textbook", n, burst) for x, n in (("qrover", 20_000), ("sb3", 5_000), ("sbx", 5_000))
        )
        return burst, *(f"{x:,.0f}" for x in (ours, *peers)), ours / max(peers)

    print_table(["Updates at a time", "qrover, steps/s", "SB3", "SBX", "Ratio"], map(row, (1, 16)))


def textbook_curve():
    import qrover as qr

    run = qr.train(LANDER, preset="textbook", seed=SEEDS[0])
    trials = run.history.drop_nulls("score").select("steps", "episodes", "epsilon", "score")
    print_table(
        trials.columns, ((f"{n:,}", int(episodes), *rest) for n, episodes, *rest in trials.iter_rows())
    )
    print(f"\n{run}\nThe referee finds {refereed(run.policy, LANDER):.0f}.")


def pixels():
    import qrover as qr

    ours, peer = rate("qrover", "pixels", 15_000, 32), rate("sb3", "pixels", 5_000, 32)
    print_table(
        ["MinAtar Breakout", "qrover", "SB3", "Ratio"],
        [("steps/s", f"{ours:,.0f}", f"{peer:,.0f}", ours / peer)],
    )
    untrained, trained = (qr.train(PIXELS, steps=steps, seed=SEEDS[0]).score for steps in (500, 150_000))
    print(f"\nUntrained: {untrained}. After 150,000 steps: {trained}.")


def saved(method, names):
    """What the stopping rule leaves a user with. Nothing here is timed."""
    import qrover as qr

    def row(name):
        runs = [
            qr.train(name, method=method, seed=seed, target=THRESHOLDS[name], episodes=2) for seed in SEEDS
        ]
        scores = [refereed(run.policy, name) for run in runs]
        met = sum(score >= THRESHOLDS[name] for score in scores)
        return (
            name,
            f"{met} of {len(runs)}",
            f"{min(scores):.0f}",
            f"{statistics.median(x.steps for x in runs):,.0f}",
        )

    print_table(
        [f"{method}: the policy kept", "Meets the threshold", "Lowest", "Median steps"], map(row, names)
    )


CLASSIC = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
PPO = (LANDER, "LunarLanderContinuous-v3", "CartPole-v1", "Pendulum-v1")


def main():
    run_parts(
        {
            "lander": lander,
            "classic": lambda: against_zoo("dqn", CLASSIC),
            "classic-kept": lambda: saved("dqn", CLASSIC),
            "textbook": textbook,
            "textbook-curve": textbook_curve,
            "ppo": lambda: against_zoo("ppo", PPO),
            "ppo-kept": lambda: saved("ppo", PPO),
            "pixels": pixels,
        }
    )


if __name__ == "__main__":
    main()
