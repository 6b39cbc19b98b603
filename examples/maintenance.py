"""When should a machine be serviced or replaced? From a log of what was done, and what it cost.

    python examples/maintenance.py

`history.csv` is made up. It has a row for each machine and month.
"""

from pathlib import Path

import qrover as qr

DISCOUNT = 0.95  # a month
HANDBOOK = {"low": "run", "medium": "run", "high": "service"}

log = qr.Log.read(
    Path(__file__).with_name("history.csv"),
    state=["age", "wear"],
    action="decision",
    cost="cost",
    episode="machine",
    time="month",
)
fitted = qr.fit(log, DISCOUNT)
handbook = qr.evaluate(lambda state: HANDBOOK[state[1]], log, discount=DISCOUNT)

print(log)
print(fitted)
print(f"The handbook's rule would cost {handbook}")
print("An old machine with high wear:", fitted.policy(("old", "high")))
fitted.save("runs/maintenance", overwrite=True)
qr.export(fitted, "advice.xlsx", overwrite=True)
