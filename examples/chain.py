"""Can a gain that was fitted from a log be believed? Here the model is known, so it can be checked.

    python examples/chain.py

It records a log from a simulator, fits it, and values the new policy on the log, the simulator and the model.
"""

from pathlib import Path

import qrover as qr

DISCOUNT = 0.9
HABIT = {"good": "run", "worn": "run", "broken": "repair"}

machine = qr.MDP.from_table(Path(__file__).with_name("machine.csv"), start="good")
log = qr.Log.record(HABIT, machine, episodes=200, epsilon=0.3, max_episode_steps=60)
fitted = qr.fit(log, DISCOUNT)

on_log = qr.evaluate(fitted.policy, log, discount=DISCOUNT)
simulated = qr.evaluate(fitted.policy, machine, discount=DISCOUNT, episodes=1_000, max_episode_steps=100)
exact = qr.evaluate(fitted.policy, machine, discount=DISCOUNT)
optimal = qr.solve(machine, DISCOUNT)

print(fitted)
print(f"On the log:       {on_log}")
print(f"In the simulator: {simulated}")
print(f"On the model:     {exact.mean:.1f}, where the least possible is {optimal.mean:.1f}")
