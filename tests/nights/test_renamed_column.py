"""A quarter in which upstream renames a column, and one night is refused and run again."""

from collections import Counter

from helpers import cli, totals, typed, write
from nights import asked, at, keep, prices, sum_kept, warnings

import lineage

NIGHTS = range(1, 91)
RENAMED = 45


def rows_of(night):
    """Order, shop and cents: two new orders, and each fifth night a correction of yesterday's."""
    rows = [(f"{night}-{n}", "ab"[n], 1000 + 7 * night + n) for n in range(2)]
    return rows + [(f"{night - 1}-0", "a", 2000 + night)] * (night % 5 in (0, 1) and night > 1)


def text_of(night):
    lines = [f"{order},{shop},1,{c // 100}.{c % 100:02}\n" for order, shop, c in rows_of(night)]
    return f"order_id,shop,qty,{'amount' if night < RENAMED else 'net'}\n" + "".join(lines)


def replayed(nights):
    book = {order: (shop, cents) for night in nights for order, shop, cents in rows_of(night)}
    orders, money = Counter(), Counter()
    for shop, cents in book.values():
        orders[shop] += 1
        money[shop] += cents
    return {shop: (orders[shop], orders[shop], money[shop]) for shop in orders}


def test_ninety_nights_give_the_quarter_with_no_flag():
    for night in NIGHTS:
        if night == RENAMED:
            write("drops/orders.csv", text_of(night))
            with at(night):
                assert cli("run", "drops", "--keep", "kept").code == 1
        else:
            answers = {"columns": {"amount": "net"}, "duplicates": "last"}
            keep(night, text_of(night), **answers if night > RENAMED else {})
    without = replayed(night for night in NIGHTS if night != RENAMED)
    assert prices(asked()["refused_night"]) == [sum(c for _, _, c in without.values()) / 100]

    (refused,) = lineage.trace("kept")["refused"]
    with at(91):
        assert typed(refused["command"] + " --column amount=net").code == 0
    done = sum_kept()
    assert (done.code, warnings(done.json), totals("all.csv")) == (0, [], replayed(NIGHTS))
    assert len(done.json["manifest"]["inputs"]) == 90
    assert lineage.verify("all.csv")["ok"]
    rows = lineage.trace("all.csv", order="45-0")["rows"]  # night 46 corrects the rerun
    assert [(row["fate"], row["amount_cents"]) for row in rows] == [
        ("superseded", 1000 + 7 * 45),
        ("counted", 2000 + 46),
    ]
