"""When should a bus get a new engine? From ten years of one depot's records.

    python examples/buses.py bus_zurcher_group4.csv

The data is group 4 of Rust (1987), "Optimal replacement of GMC bus engines", as prepared by
OpenSourceEconomics/zurcher-data: a row for each bus and month, with `bus_id`, `period`, `state` (the miles on
the engine, in 5,000s) and `decision` (1 for a new engine). It records no costs, so those below are assumed.
"""

import sys

import polars as pl

import qrover as qr

ENGINE = 8_000  # dollars
UPKEEP = 10  # dollars a month, for each 5,000 miles on the engine
DISCOUNT = 0.99  # a month


def main(path):
    replaced = pl.col("decision") == 1
    records = pl.read_csv(path).with_columns(
        action=pl.when(replaced).then(pl.lit("replace")).otherwise(pl.lit("keep")),
        cost=pl.when(replaced).then(ENGINE).otherwise(UPKEEP * pl.col("state")),
    )
    log = qr.Log.read(records, episode="bus_id", time="period")
    fitted = qr.fit(log, DISCOUNT)
    print(log)
    advice = fitted.to_frame().filter(advised_action="replace")
    print(advice.select("state", "visits", "advised_visits", "advantage"))
    print(fitted)
    return fitted


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
