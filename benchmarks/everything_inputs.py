"""Models, a log and feedback that no default was tuned on."""

import numpy as np

import qrover as qr

RELEASES, INFLOWS = 5, np.array([0.3, 0.35, 0.2, 0.1, 0.05])


def reservoir(rows):
    """A model's table. Water that is released earns less for each further unit, and a spill is fined."""
    import polars as pl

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
    import polars as pl

    rng, count = np.random.default_rng(0), rows // months
    plan, usage, parts = rng.integers(4, size=count), rng.uniform(0, 30, count), []
    for month in range(months):
        offer = rng.choice(3, count, p=[0.6, 0.25, 0.15])
        paid = (plan + 1) * np.sqrt(usage) - 3 * offer + rng.normal(size=count)
        columns = {"episode": np.arange(count), "time": month, "plan": plan, "band": usage.astype(int)}
        parts.append(pl.DataFrame(columns | {"usage": usage, "action": offer, "reward": paid}))
        usage = np.clip(0.85 * usage + 3 * offer + rng.normal(size=count), 0, 30)
    return pl.concat(parts).with_columns(pl.col("usage", "reward").round(4))


def depot(states):
    """A model from a function. A depot sends up to ten trucks a day, and counts the parcels that are late."""
    side = round(states**0.5)

    def step(state, trucks, arrivals):
        sent = np.minimum(state.old + state.new, trucks * side // 10)
        late = np.maximum(state.old - sent, 0)
        waiting = np.minimum(state.old + state.new - sent, side - 1)
        return (waiting, arrivals), trucks + 3 * (trucks > 0) + 0.2 * waiting / side, {"late": late / side}

    loads = [(side - 1) * k // 10 for k in range(6)]
    parts = {"old": range(side), "new": range(side)}
    return qr.MDP.from_dynamics(step, parts, range(11), loads, start=(0, 0), cost=True)


def nearer_the_mooring(first, second):
    """A judge of two clips of the barge."""
    return int(abs(second.observations[:, 0]).mean() < abs(first.observations[:, 0]).mean())


def serve(decisions):
    """A bandit with a context, after so many customers."""
    rng, bandit = np.random.default_rng(0), qr.bandits.Bandit(["none", "mail", "call"], seed=0)
    for usage, plan, luck in zip(
        rng.uniform(0, 30, decisions),
        rng.choice(["a", "b", "c"], decisions),
        rng.random(decisions),
        strict=True,
    ):
        arm, probability = bandit.choose(context := {"usage": usage, "plan": plan})
        chance = {"none": 0.2, "mail": 0.1 + 0.2 * (plan == "b"), "call": 0.4 - usage / 100}[arm]
        bandit.update(arm, luck < chance, context=context, probability=probability)
    return bandit
