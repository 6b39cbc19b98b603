"""A model and a log that no default was tuned on."""

import numpy as np
import polars as pl

RELEASES, INFLOWS = 5, np.array([0.3, 0.35, 0.2, 0.1, 0.05])


def reservoir(rows):
    """A model's table. Water that is released earns less for each further unit, and a spill is fined."""
    levels = rows // (RELEASES * len(INFLOWS))
    level, release, rain = (x.ravel() for x in np.indices((levels, RELEASES, len(INFLOWS))))
    unit = max(levels // 400, 1)
    released = np.minimum(release * unit, level)
    after = level - released + rain * unit + rain // 3
    return pl.DataFrame(
        {
            "state": level,
            "action": release,
            "next_state": np.minimum(after, levels - 1),
            "probability": INFLOWS[rain],
            "reward": (np.sqrt(released / unit) * (1 + level / levels) - 3 * (after >= levels)).round(6),
        }
    )


def subscriptions(rows, months=20):
    """A log. An offer costs money now, and lifts the usage that is paid for later."""
    rng, count = np.random.default_rng(0), rows // months
    plan, usage, parts = rng.integers(4, size=count), rng.uniform(0, 30, count), []
    for month in range(months):
        offer = rng.choice(3, count, p=[0.6, 0.25, 0.15])
        paid = (plan + 1) * np.sqrt(usage) - 3 * offer + rng.normal(size=count)
        columns = {"episode": np.arange(count), "time": month, "plan": plan, "band": usage.astype(int)}
        parts.append(pl.DataFrame(columns | {"usage": usage, "action": offer, "reward": paid}))
        usage = np.clip(0.85 * usage + 3 * offer + rng.normal(size=count), 0, 30)
    return pl.concat(parts).with_columns(pl.col("usage", "reward").round(4))
