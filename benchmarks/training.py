"""Deep Q-learning and PPO beside Stable-Baselines3 and SBX. Each run has a process of its own."""

import functools
import math
import statistics
import tempfile

from benchmarks.harness import print_table, run_parts, run_python
from benchmarks.racer import mean_return
from benchmarks.recipes import PIXELS, THRESHOLDS

SEEDS = range(2_000, 2_010)  # never used in tuning
LANDER = "LunarLander-v3"
PEER_SEEDS = 3
LANDER_PATIENCE = 20  # seconds for the peer


def race(library, recipe, name, seed, seconds=math.inf):
    with tempfile.TemporaryDirectory() as cache:  # every race is a first run
        words = "-m", "benchmarks.racer", library, recipe, name, seed, seconds
        finished = run_python(*words, env={"XDG_CACHE_HOME": cache})
    return finished.json() | {"megabytes": finished.megabytes}


def peer_times(library, recipe, name, count):
    """Once most seeds are unsolved, the rest cannot change the median."""
    times = []
    while len(times) < count and times.count(math.inf) <= count // 2:
        times.append(race(library, recipe, name, SEEDS[len(times)])["seconds"])
    return times


def listed(times):
    return ", ".join(f"{x:.1f}" if x < math.inf else "–" for x in times)


def refereed(policy, name):
    return mean_return(policy, name, -math.inf, seed=2 * 10**9)


def lander():
    """Time to a solved policy, and then the whole command with its saved policy refereed."""
    import qrover as qr

    ours = [race("qrover", "dqn", LANDER, seed, 60)["seconds"] for seed in SEEDS]
    peer = [race("sbx", "dqn-tuned", LANDER, seed, LANDER_PATIENCE)["seconds"] for seed in SEEDS]
    with tempfile.TemporaryDirectory() as folder:
        command = functools.partial(run_python, "-m", "qrover", "train", LANDER, "--quiet")
        cache = {"XDG_CACHE_HOME": f"{folder}/cache"}  # so the first seed is a first run
        whole = [command("--seed", seed, "--out", f"{folder}/{seed}", env=cache) for seed in SEEDS]
        scores = [refereed(qr.load(f"{folder}/{seed}").policy, LANDER) for seed in SEEDS]
    rows = {
        "SBX, tuned, to a solved policy": peer,
        "qrover, to a solved policy": ours,
        "qrover, the whole command": [run.seconds for run in whole],
    }
    print_table(
        [LANDER, "Seconds, by seed", "Median", "Sooner than SBX's best seed"],
        (
            (name, listed(x), statistics.median(x), min(peer) / statistics.median(x))
            for name, x in rows.items()
        ),
    )
    print(f"\nThe saved policies average {', '.join(f'{x:.0f}' for x in scores)}.")
    print(f"Peak memory: {max(run.megabytes for run in whole):.0f} MB.")


def lander_seeds(count=100):
    """How often the policy that the defaults return lands, by the referee's own episodes."""
    import qrover as qr

    scores = [refereed(qr.train(LANDER, seed=SEEDS[0] + k, episodes=2).policy, LANDER) for k in range(count)]
    row = count, sum(score >= THRESHOLDS[LANDER] for score in scores), min(scores), statistics.median(scores)
    print_table(["Seeds", "That land", "Lowest", "Median"], [row])


def against_zoo(method, name):
    """A peer runs until it solves the task, or has taken all the steps that RL Zoo gives it."""
    ours = [race("qrover", method, name, seed, 60) for seed in SEEDS]
    median, kept = (
        statistics.median(run["seconds"] for run in ours),
        [run.get("kept", -math.inf) for run in ours],
    )
    peers = [peer_times(x, f"{method}-zoo", name, PEER_SEEDS) for x in ("sb3", "sbx")]
    ratio = min(map(statistics.median, peers)) / median
    met = f"{sum(score >= THRESHOLDS[name] for score in kept)} of {len(kept)}"
    row = (
        name,
        met,
        min(kept),
        median,
        *map(listed, peers),
        ratio if ratio < math.inf else "neither peer solved it",
    )
    print_table(
        [method, "Kept policy solves it", "Lowest", "qrover, median s", "SB3, s", "SBX, s", "Sooner"], [row]
    )


def rate(library, case, steps, burst):
    return run_python("-m", "benchmarks.stepper", library, case, steps, burst).json()["rate"]


def textbook():
    def row(burst):
        ours, *peers = (
            rate(x, "textbook", n, burst) for x, n in (("qrover", 20_000), ("sb3", 5_000), ("sbx", 5_000))
        )
        return burst, *(f"{x:,.0f}" for x in (ours, *peers)), ours / max(peers)

    print_table(["Updates at a time", "qrover, steps/s", "SB3", "SBX", "Ratio"], map(row, (1, 16)))
    print(f"\nThe simulator alone makes {rate('bare', 'textbook', 20_000, 0):,.0f} steps a second.")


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
    untrained, trained = (qr.train(PIXELS, steps=steps, seed=SEEDS[0]).score for steps in (500, 60_000))
    print(f"\nUntrained: {untrained}. After 60,000 steps: {trained}.")


CLASSIC = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
PPO = ("CartPole-v1", "Pendulum-v1", "LunarLanderContinuous-v3", LANDER)


def main():
    parts = {"lander": lander, "textbook": textbook, "textbook-curve": textbook_curve, "pixels": pixels}
    parts["lander-seeds"] = lander_seeds
    parts |= {f"dqn-{name}": functools.partial(against_zoo, "dqn", name) for name in CLASSIC}
    parts |= {f"ppo-{name}": functools.partial(against_zoo, "ppo", name) for name in PPO}
    run_parts(parts)


if __name__ == "__main__":
    main()
