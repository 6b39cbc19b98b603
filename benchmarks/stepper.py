"""Steps a second of one learner on fixed settings, once it has started and compiled. Prints JSON.

    python -m benchmarks.stepper qrover|sb3|sbx|bare textbook|pixels STEPS UPDATES

Either case makes one update for every 4 steps, UPDATES at a time. `bare` only steps the simulator,
under random actions, and so is the most that any learner could do.
"""

import json
import sys
import time

from benchmarks.recipes import PIXELS, peer

WARMUP_STEPS = 1_536
SIMULATORS = {"textbook": "LunarLander-v3", "pixels": PIXELS}


def main():
    library, case, steps, updates = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    moments = []

    def note(done):
        if done >= WARMUP_STEPS:
            moments.append((done, time.perf_counter()))
        return done < WARMUP_STEPS + steps

    if library == "qrover":
        import qrover as qr

        def watch(event):
            if event.task == "training" and not note(event.done):
                raise qr.StopTraining

        settings = {"train_every": 4 * updates, "updates": updates, "overlap": updates > 1}
        if case == "pixels":  # nothing that the peer's network lacks
            settings |= {"layer_norm": False, "dueling": False, "noise_weighting": False, "batch_size": 32}
        qr.train(SIMULATORS[case], preset=case, callback=watch, episodes=2, **settings)
    elif library == "bare":
        import gymnasium as gym

        env, done = gym.make(SIMULATORS[case]), 0
        env.reset(seed=0)
        for action in env.np_random.integers(env.action_space.n, size=WARMUP_STEPS + steps).tolist():
            if any(env.step(action)[2:4]):
                env.reset()
            note(done := done + 1)
    else:
        model, total = peer(library, f"dqn-{case}", SIMULATORS[case], 0, updates)
        model.learn(total, callback=lambda *_: note(model.num_timesteps))
    (first, started), (last, ended) = moments[0], moments[-1]
    print(json.dumps({"rate": (last - first) / (ended - started)}))


if __name__ == "__main__":
    main()
