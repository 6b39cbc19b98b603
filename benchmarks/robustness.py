"""Does varying the lander in training help in conditions that neither agent saw? Nothing here is timed."""

import qrover as qr
from benchmarks.harness import print_table

LANDER, STEPS, SEEDS = "LunarLander-v3", 80_000, range(1_000, 1_010)
TRAINING = {"wind_power": (0, 15), "gravity": (-11, -8), "sensor_noise": (0, 0.05), "action_delay": (0, 3)}
# Every range lies beyond those of training.
UNSEEN = {
    "wind_power": (15.5, 18),
    "gravity": (-11.5, -11.1),
    "sensor_noise": (0.055, 0.065),
    "action_delay": 4,
}


def unseen_score(seed, varied):
    windy = {"enable_wind": True}
    keywords = {"vary": TRAINING, "env_kwargs": windy} if varied else {}
    policy = qr.train(LANDER, steps=STEPS, seed=seed, episodes=2, **keywords).policy
    return qr.evaluate(policy, LANDER, env_kwargs=windy, vary=UNSEEN, episodes=40).mean


def main():
    trainings = {"As it is": False, "Varied": True}
    rows = (
        (name, qr.Estimate.of([unseen_score(seed, varied) for seed in SEEDS]))
        for name, varied in trainings.items()
    )
    print_table(["Trained", f"Score in unseen conditions, over {len(SEEDS)} seeds"], rows)


if __name__ == "__main__":
    main()
