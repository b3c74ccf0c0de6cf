"""Drops with the four columns under their own names need no flag."""

import random

import pytest
from answers import settled
from exports import attempt
from helpers import rounds, totals, write

VARIANTS = {
    "as they are": lambda order_id, shop, qty: (order_id, shop, qty),
    "a suffix on every id": lambda order_id, shop, qty: (f"{order_id}_x", shop, qty),
    "one shop for all": lambda order_id, shop, qty: (order_id, "all", qty),
    "every qty 0": lambda order_id, shop, qty: (order_id, shop, 0),
}


def random_days(rng):
    """Each day has new orders, a row that is sent twice, and two corrections of earlier days."""
    shops = {}
    for _ in range(rng.randint(2, 4)):
        ids = rng.sample(list(shops), min(2, len(shops)))
        for _ in range(rng.randint(1, 12)):
            ids.append(f"{len(shops) + 1}")
            shops[ids[-1]] = rng.choice(["Harbor", "東京商店", "서울상회"])
        rows = [(one, shops[one], rng.randint(0, 3), rng.randint(1, 90000)) for one in ids]
        yield [*rows, rng.choice(rows)]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("seed", rounds(4, 100))
def test_no_flag_and_no_warning(seed, variant):
    latest = {}
    for day, rows in enumerate(random_days(random.Random(seed)), 1):
        text = "order_id,shop,qty,amount,status\n"
        for *cells, cents in rows:
            order_id, shop, qty = VARIANTS[variant](*cells)
            status = "cancelled" if cents % 5 == 0 else "paid"
            text += f"{order_id},{shop},{qty},{cents // 100}.{cents % 100:02},{status}\n"
            latest[order_id] = shop, qty, cents
        write(f"d/orders-2026-05-{day:02}.csv", text)

    expected = {}
    for shop, qty, cents in latest.values():
        if qty:
            orders, units, money = expected.get(shop, (0, 0, 0))
            expected[shop] = orders + 1, units + qty, money + cents
    assert settled(attempt("--strict")) == sum(money for _, _, money in expected.values())
    assert totals() == expected


def test_other_columns_are_not_consulted():
    header = "order_id,shop,qty,amount,state,refunds,price,updated_date\n"
    write(
        "d/1.csv", header + "1,a,2,30,failed,5.00,15,2026-05-01\n2,a,1,-4,payout,0,4,2026-05-01\n"
    )
    write("d/2.csv", header + "1,a,2,32,refunded,5.00,16,2026-05-02\n")
    assert settled(attempt()) == 3200 - 400
