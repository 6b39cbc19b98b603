"""DQN and PPO on gymnax's CartPole, beside Rejax. Needs `rejax` and `gymnax==0.0.9`.

The part `cpu` trains 32 seeds of DQN, `gpu` 1,024, and `ppo` one and two seeds of PPO.
"""

import json
import os
import statistics
import sys
import time

from benchmarks.harness import best_time, print_table, run_parts, run_python

# 10 simulators, one update of 100 transitions for each round, and a plain 64-64 network.
OURS = {
    "envs": 10,
    "train_every": 100,
    "updates": 10,
    "batch_size": 100,
    "buffer_size": 50_000,
    "double": False,
    "dueling": False,
    "layer_norm": False,
    "noise_weighting": False,
}
REJAX = {
    "env": "CartPole-v1",
    "num_envs": 10,
    "batch_size": 100,
    "buffer_size": 50_000,
    "fill_buffer": 1_000,
    "learning_rate": 0.001,
    "gamma": 0.99,
    "ddqn": False,
    "polyak": 0.99,
    "eps_end": 0.05,
    "exploration_fraction": 0.1,
    "agent_kwargs": {"activation": "relu"},
    "skip_initial_evaluation": True,
}


def ours(seeds, steps):
    import qrover as qr

    def train():
        result = qr.sweep("gymnax:CartPole-v1", seeds=seeds, steps=steps, method="dqn", workers=0, **OURS)
        return [row["score"] for row in result.rows]

    return train


def rejax(seeds, steps):
    """As ours, it has five trials and keeps the best. Its score is that trial's, luck included."""
    import jax
    from rejax import DQN

    program = jax.jit(jax.vmap(DQN.create(**REJAX, total_timesteps=steps, eval_freq=steps // 5).train))
    return lambda: program(jax.random.split(jax.random.PRNGKey(0), seeds))[1][1].mean(-1).max(-1).tolist()


def our_ppo(seeds, steps):
    import qrover as qr

    return lambda: [
        qr.train("gymnax:CartPole-v1", method="ppo", seed=x, steps=steps, layer_norm=False).score.mean
        for x in range(seeds)
    ]


def rejax_ppo(seeds, steps):
    """With qrover's default sizes: 16 simulators, 512 steps, and 6 epochs of 4 minibatches."""
    import jax
    from rejax import PPO

    sizes = {"num_envs": 16, "num_steps": 32, "num_epochs": 6, "num_minibatches": 4, "learning_rate": 0.0007}
    agent = PPO.create(
        env="CartPole-v1", total_timesteps=steps, eval_freq=steps // 5, skip_initial_evaluation=True, **sizes
    )
    program = jax.jit(jax.vmap(agent.train))
    return lambda: program(jax.random.split(jax.random.PRNGKey(0), seeds))[1][1].mean(-1).max(-1).tolist()


def compare(seeds, steps, method="dqn"):
    found = {
        name: run_python("-m", __spec__.name, env={"RACER": f"{name} {method} {seeds} {steps}"}).json()
        for name in RACERS
    }
    rows = (
        (
            name,
            x["first"],
            x["again"],
            f"{seeds * steps / x['again']:,.0f}",
            found["rejax"]["again"] / x["again"],
            x["score"],
        )
        for name, x in found.items()
    )
    case = f"{seeds:,} × {steps:,} steps"
    print_table([case, "First run, s", "Once compiled, s", "Steps a second", "Ratio", "Mean score"], rows)


RACERS = {"qrover": {"dqn": ours, "ppo": our_ppo}, "rejax": {"dqn": rejax, "ppo": rejax_ppo}}


def main():
    if "RACER" not in os.environ:
        return run_parts(
            {
                "cpu": lambda: compare(32, 20_000),
                "ppo": lambda: [compare(seeds, 512_000, "ppo") for seeds in (1, 2)],
                "gpu": lambda: compare(1_024, 100_000),
            }
        )
    name, method, seeds, steps = os.environ.pop("RACER").split()
    started = time.perf_counter()
    train = RACERS[name][method](int(seeds), int(steps))
    score, first = statistics.mean(train()), time.perf_counter() - started
    return json.dump({"first": first, "again": best_time(train, 1), "score": score}, sys.stdout)


if __name__ == "__main__":
    main()
