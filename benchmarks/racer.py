"""One learner, in a process of its own, racing to a solved policy. It prints its result as JSON.

    python -m benchmarks.racer LIBRARY RECIPE ENV SEED SECONDS

The clock runs from the launch of the process, and stands still while the referee plays.
"""

import contextlib
import json
import math
import os
import sys
import time

from benchmarks.recipes import ROBOTS, THRESHOLDS, peer


class Over(Exception):
    pass


class PeerPolicy:
    """A peer's model with the two methods that the referee calls."""

    def __init__(self, model):
        self.model, self.state = model, None

    def reset(self):
        self.state = None

    def batch(self, seen):
        normaliser = self.model.get_vec_normalize_env()
        seen = normaliser.normalize_obs(seen) if normaliser else seen
        actions, self.state = self.model.predict(seen, self.state, deterministic=True)
        return actions


def mean_return(policy, name, threshold, seed):
    """Over 100 fresh episodes, or 10 of a robot's. A policy that is far off is dismissed after fewer."""
    import gymnasium as gym
    import numpy as np

    envs, returns = [gym.make(name) for _ in range(10)], []
    for width in (2, 8, *[10] * (0 if name in ROBOTS else 9)):
        policy.reset()
        seen = np.array([env.reset(seed=seed + len(returns) + i)[0] for i, env in enumerate(envs)])
        totals, playing = [0.0] * width, set(range(width))
        while playing:
            actions = policy.batch(seen)
            for i in list(playing):
                seen[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
                totals[i] += reward
                if terminated or truncated:
                    playing.remove(i)
        returns += totals
        if np.mean(returns) < threshold - abs(threshold) * (0.8 / math.sqrt(len(returns))):
            break
    return float(np.mean(returns))


class Referee:
    def __init__(self, name, seconds):
        self.name, self.limit = name, seconds
        self.started, self.due = float(os.environ.get("BENCHMARK_START", time.time())), 2_000
        self.result = {"seconds": math.inf, "steps": 0}

    def look(self, steps, snapshot):
        """`snapshot()` gives the policy as it is now."""
        if steps < self.due or self.result["seconds"] < math.inf:
            return
        policy = snapshot()
        paused = time.time()
        self.due, self.result["steps"] = steps + max(2_000, steps // 12), steps
        if paused - self.started > self.limit:
            raise Over
        if mean_return(policy, self.name, THRESHOLDS[self.name], 10**9 + steps) >= THRESHOLDS[self.name]:
            self.result["seconds"] = paused - self.started
            if self.name in ROBOTS:  # their long episodes make it slow to referee the final policy too
                raise Over
        self.started += time.time() - paused


def race(library, recipe, name, seed, referee):
    if library == "qrover":
        import qrover as qr

        def look(event):
            if event.task == "training":
                referee.look(event.done, event.current.policy)

        # It goes on to its own stop, so that the policy which a user would be left with is refereed too.
        keywords = {"memory": True} if recipe == "memory" else {"method": recipe}
        run = qr.train(name, seed=seed, target=THRESHOLDS[name], callback=look, episodes=2, **keywords)
        referee.due = 0
        referee.look(run.steps, lambda: run.policy)
        referee.result["kept"] = mean_return(run.policy, name, -math.inf, 2 * 10**9)
        return
    model, steps = peer(library, recipe, name, seed)

    def on_step(*_):
        referee.look(model.num_timesteps, lambda: PeerPolicy(model))
        return referee.result["seconds"] == math.inf

    model.learn(steps, callback=on_step)


def main():
    library, recipe, name, seed, seconds = sys.argv[1:]
    referee = Referee(name, float(seconds))
    with contextlib.suppress(Over):
        race(library, recipe, name, int(seed), referee)
    print(json.dumps(referee.result))


if __name__ == "__main__":
    main()
