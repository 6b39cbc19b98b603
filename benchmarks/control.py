"""Robots, hidden state, sparse goals and warm starts, with the defaults. Each race is a new process."""

import functools
import math
import statistics

from benchmarks.harness import print_table, run_parts
from benchmarks.recipes import NO_VELOCITY, REPEAT_PREVIOUS, ROBOTS
from benchmarks.training import LANDER, SEEDS, race

PEER_SEEDS = 3
# The score to reach, the most steps, and any metric that is scored in place of the return.
TASKS = {
    "MountainCarContinuous-v0": (90, 20_000, None),
    "Reacher-v5": (-4.5, 150_000, None),
    "panda_gym:PandaReach-v3": (0.95, 20_000, "is_success"),
    "gymnasium_robotics:PointMaze_UMaze-v3": (0.95, 20_000, "success"),
    "minigrid:MiniGrid-Empty-8x8-v0": (0.9, 80_000, None),
    "minigrid:MiniGrid-DoorKey-5x5-v0": (0.9, 80_000, None),
}
OTHER_WEATHER = {"gravity": -8.0, "enable_wind": True, "wind_power": 10.0}


def against(name, recipe, peers):
    def row(library, recipe, seeds):
        runs = [race(library, recipe, name, seed) for seed in seeds]
        return (
            f"{library} {recipe}",
            ", ".join(f"{run['seconds']:.1f}" if run["seconds"] < math.inf else "–" for run in runs),
            statistics.median(run["seconds"] for run in runs),
            f"{statistics.median(run['steps'] for run in runs):,.0f}",
            round(max(run["megabytes"] for run in runs)),
        )

    entrants = [("qrover", recipe, SEEDS), *((*peer, SEEDS[:PEER_SEEDS]) for peer in peers)]
    print_table([name, "Seconds, by seed", "Median", "Median steps", "Peak MB"], (row(*x) for x in entrants))


def scores(name):
    import qrover as qr

    target, steps, metric = TASKS[name]
    runs = [qr.train(name, seed=seed, target=target, select=metric, max_steps=steps) for seed in SEEDS]
    found = [(run.metrics[metric] if metric else run.score).mean for run in runs]
    steps, seconds = (statistics.median(getattr(run, x) for run in runs) for x in ("steps", "seconds"))
    row = name, sum(x >= target for x in found), min(found), f"{steps:,.0f}", seconds
    print_table(["Simulator", "Seeds that reach it", "Lowest", "Median steps", "Median s"], [row])


def warm_starts():
    """The steps until a referee finds a mean of 200 over 50 episodes. It looks every 2,000."""
    import qrover as qr

    def steps(seed, env_kwargs=None, init=None):
        looked = [-math.inf]

        def look(event):
            if event.task == "training" and event.done >= looked[-1] + max(2_000, event.done // 12):
                looked.append(event.done)
                play = functools.partial(qr.evaluate, event.current.policy(), LANDER, env_kwargs=env_kwargs)
                if play(episodes=6, seed=1).mean >= 150 and play(episodes=50, seed=event.done).mean >= 200:
                    raise qr.StopTraining

        run = qr.train(
            LANDER, seed=seed, env_kwargs=env_kwargs, init=init, steps=100_000, callback=look, episodes=2
        )
        return run.steps if run.stopped == "callback" else math.inf

    def row(seed):
        earlier = qr.train(LANDER, seed=seed + 100, episodes=2)
        shown = qr.Log.record(earlier, LANDER, 20, seed=seed)
        counts = (
            steps(seed),
            steps(seed, init=shown),
            steps(seed, OTHER_WEATHER),
            steps(seed, OTHER_WEATHER, earlier),
        )
        return seed, *(f"{count:,}" for count in counts)

    print_table(["Seed", "Fresh", "20 demonstrations", "Other weather, fresh", "Fine-tuned"], map(row, SEEDS))


def main():
    sbx = [("sbx", f"{method}-tuned") for method in ("sac", "tqc", "crossq")]
    recurrent = [("sb3_contrib", "recurrent-zoo")]
    parts = {name: functools.partial(against, name, "sac", sbx) for name in ROBOTS}
    parts["no-velocity"] = functools.partial(against, NO_VELOCITY, "memory", recurrent)
    parts["repeat-previous"] = functools.partial(against, REPEAT_PREVIOUS, "memory", recurrent)
    parts |= {name.rpartition(":")[2]: functools.partial(scores, name) for name in TASKS}
    run_parts(parts | {"warm-starts": warm_starts})


if __name__ == "__main__":
    main()
