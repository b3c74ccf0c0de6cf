"""A seeded month of orders, and accounting's ledger of it, with known reasons to differ."""

import random
from datetime import date
from typing import NamedTuple

from ledgers import money, table
from workbooks import write_workbook

SHOPS = ["Harbor Books", "서울상회", "東京商店", "Café Nord"]
OUR_OPTIONS = {
    "period": "2026-03",
    "exclude": {"status": ["cancelled"]},
    "duplicates": "last-drop",
    "bad_rows": "skip",
}
THEIR_OPTIONS = {
    "columns": {"order_id": "Reference", "shop": "Branch", "amount": "Credit"},
    "subtract": ["Debit"],
    "exclude": {"State": ["void"]},
}


class Sale(NamedTuple):
    cents: int
    qty: int | str = 1
    status: str = "paid"
    month: int = 3
    drop: int = 1


class Entry(NamedTuple):
    cents: int
    state: str = "posted"
    elsewhere: bool = False


class Story(NamedTuple):
    cause: str | None
    sales: list[Sale]
    entries: list[Entry]
    gap: int
    detail: str | None = None


def stories(rng):
    """What can happen to an order. Each has its cause, and ours minus theirs, by construction."""
    price = rng.randrange(5_000, 90_000, 10)
    part = rng.randrange(1_001, 1_999)
    shipping = rng.randrange(301, 899)
    sale, entry = Sale(price), Entry(price)
    return shipping, [
        Story(None, [sale], [entry], 0),
        Story(None, [sale, Sale(part)], [Entry(price + part)], 0),
        Story(None, [sale], [Entry(price + part), Entry(-part)], 0),
        Story(None, [Sale(price, status="cancelled")], [], 0),
        Story("other_shop", [sale], [Entry(price, elsewhere=True)], 0),
        Story("out_of_period", [Sale(price, month=4)], [entry], -price),
        Story("excluded", [Sale(price, status="cancelled")], [entry], -price),
        Story("below_min_qty", [sale, Sale(part, qty=0)], [entry, Entry(part)], -part),
        Story("rejected", [Sale(price, qty="two")], [entry], -price),
        Story("superseded", [sale, Sale(price + part, drop=2)], [entry], part),
        Story("their_left_out", [sale], [Entry(price, "void")], price, "excluded"),
        Story("only_ours", [sale], [], price),
        Story("only_theirs", [], [entry], -price),
        Story("repeated", [sale], [entry, entry], -price),
        Story("refund", [sale], [entry, Entry(-part)], part),
        Story("sign", [sale], [Entry(-price)], 2 * price),
        Story("scale", [sale], [Entry(100 * price)], -99 * price),
        Story("rounding", [sale], [Entry(price + 1)], -1),
        Story("column", [sale], [Entry(price + shipping)], -shipping, "shipping"),
        Story("rate", [Sale(price * 11 // 10)], [entry], price // 10, "1.100"),
        Story("amount", [sale], [Entry(price + 2 * part + 9_000)], -2 * part - 9_000),
    ]


def plant(seed, each=6, plain=200):
    """Write d/ and ledger.xlsx, with each story several times. Return the stories by order id."""
    rng = random.Random(seed)
    plots = [*range(len(stories(rng)[1]))] * each + [0] * plain
    rng.shuffle(plots)
    drops, ledger, planted = {1: [], 2: []}, [], {}
    for number, plot in enumerate(plots, 1000):
        shipping, choices = stories(rng)
        story = planted[f"A-{number}"] = choices[plot]
        (shop, other), day = rng.sample(SHOPS, 2), rng.randint(1, 28)
        for sale in story.sales:
            cells = [shop, sale.qty, money(sale.cents), date(2026, sale.month, day), sale.status]
            drops[sale.drop].append(",".join(map(str, [f"A-{number}", *cells, money(shipping)])))
        for cents, state, elsewhere in story.entries:
            sides = [None, cents / 100] if cents > 0 else [-cents / 100, None]
            branch = other if elsewhere else shop
            ledger.append([date(2026, 3, day), branch, f"A-{number}", *sides, state])
    for number, rows in drops.items():
        table(f"d/{number}.csv", "order_id,shop,qty,amount,order_date,status,shipping", rows)
    rng.shuffle(ledger)
    header = ["Booked", "Branch", "Reference", "Debit", "Credit", "State"]
    write_workbook("ledger.xlsx", {"March": [["Sales ledger"], header, *ledger]})
    return planted
