"""How many bicycles should a shop order each week? From a sheet of past demand to a sheet of orders.

    python examples/stock.py

`demand.csv` is made up. It counts the weeks in which customers asked for each number of bicycles.
"""

from pathlib import Path

import polars as pl

import qrover as qr

ROOM = 12  # bicycles
MARGIN = 150  # on each sale
DELIVERY = 90  # for an order of any size, which arrives before the week's sales
HOLDING = 10  # for each bicycle left at the end of a week

demand = pl.read_csv(Path(__file__).with_name("demand.csv"))
chances = demand.select("bicycles", pl.col("weeks") / pl.sum("weeks")).rows()


def orders(stock):
    return range(ROOM - stock + 1)


def outcomes(stock, order):
    for asked, chance in chances:
        sold = min(stock + order, asked)
        left = stock + order - sold
        yield chance, left, MARGIN * sold - DELIVERY * (order > 0) - HOLDING * left


shop = qr.MDP.from_function(orders, outcomes, start=0)
best = qr.solve(shop, average=True)
habit = qr.evaluate(lambda stock: ROOM - stock, shop, average=True)

print(best.to_frame())
print(f"Profit a week: {best.mean:.0f}, against {habit.mean:.0f} from filling the shop every week.")
qr.export(best, "orders.xlsx", overwrite=True)
