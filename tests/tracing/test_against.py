"""trace --against: a difference split into code, inputs and params."""

import random
from collections import Counter

import oracle
import pytest
from helpers import HEADER, cli, edited_script, example_drops, rewrite, rounds, write
from internals import MIN_QTY_OFF_BY_ONE

import lineage


def test_thirty_million_won():
    drop = write(
        "drops/march.csv", HEADER + "K-1,서울,2,40000000\nK-2,부산,1,700000\nK-3,부산,3,50000\n"
    )
    lineage.run("drops", out="old.csv", keep="kept", decimals=0)
    rewrite(drop, "40000000", "10000000")
    lineage.run("drops", out="new.csv", decimals=0, min_qty=2)
    report = cli("trace", "new.csv", "--against", "old.csv", "--json").json
    assert report["causes"] == {"code": 0, "inputs": -30_000_000, "params": -700_000}
    assert report["delta_cents"] == -30_700_000
    (order,) = report["orders"]
    row = {
        "file": "march.csv",
        "line": 2,
        "order_id": "K-1",
        "shop": "서울",
        "qty": 2,
        "fate": "counted",
    }
    assert order["before"] == [row | {"amount_cents": 40_000_000}]
    assert order["after"] == [row | {"amount_cents": 10_000_000}]


def mutated(rng, drops):
    drops = {day: list(orders) for day, orders in drops.items()}
    for _ in range(rng.randint(0, 4)):
        day = rng.choice(list(drops))
        orders, fresh, spare_day = drops[day], oracle.random_order(rng), rng.randint(0, 30)
        at = rng.randrange(len(orders))
        match rng.randrange(7):
            case 0:
                orders.insert(at, fresh)
            case 1 if len(orders) > 1:
                del orders[at]
            case 2:
                orders[at] = orders[at]._replace(cents=fresh.cents, qty=fresh.qty)
            case 3:
                orders[at] = orders[at]._replace(shop=fresh.shop)
            case 4:
                drops[spare_day] = [fresh]
            case 5 if len(drops) > 1:
                del drops[day]
            case 6:
                drops[spare_day] = drops.pop(day)  # the same bytes, at another place in the order
    return drops


def make_run(drops, options, name, is_other_code):
    """Run with this code, or a script whose rule is off by one. Returns the options in effect."""
    folder = oracle.save(drops, name)
    script = edited_script(*MIN_QTY_OFF_BY_ONE) if is_other_code else None
    flags = [
        "--min-qty",
        str(options["min_qty"]),
        "--duplicates",
        options["duplicates"],
        "--out",
        f"{name}.csv",
    ]
    flags += ["--unit-price"] * options["unit_price"] + ["--exclude", "status=cancelled"] * bool(
        options["exclude"]
    )
    for doubt in ("similar_ids", "overlap", "not_revenue", "repeated_total"):
        flags += ["--allow", doubt]
    assert cli("run", folder, *flags, script=script).code == 0
    return (
        options | {"min_qty": options["min_qty"] + 1}
        if script and options["min_qty"] is not None
        else options
    )


def money(drops, options, shop, by):
    sums = Counter()
    for order in oracle.counted(drops, options):
        sums[getattr(order, by)] += order.cents * (shop in (None, order.shop))
    return sums


def changes(before, after):
    return {key: after[key] - before[key] for key in {*before, *after} if after[key] != before[key]}


@pytest.mark.parametrize("seed", rounds(10, 90))
def test_causes_orders_and_shops_equal_the_oracle(seed):
    rng = random.Random(seed)
    old, old_options = oracle.random_drops(rng), oracle.random_options(rng)
    new, new_options = mutated(rng, old), rng.choice([old_options, oracle.random_options(rng)])
    old_rule = make_run(old, old_options, "old", is_other_code=seed % 6 == 0)
    new_rule = make_run(new, new_options, "new", is_other_code=seed % 9 == 0)
    stages = [
        (old, old_rule),
        (old, old_options),
        (new, old_options),
        (new, new_options),
        (new, new_rule),
    ]
    for shop in (None, next(iter(old.values()))[0].shop):
        report = lineage.trace("new.csv", against="old.csv", shop=shop)
        shops = [money(*stage, shop, "shop") for stage in stages]
        a, b, c, d, e = (stage.total() for stage in shops)
        assert report["causes"] == {"code": b - a + e - d, "inputs": c - b, "params": d - c}
        assert report["delta_cents"] == e - a == sum(report["causes"].values())
        assert {item["shop"]: item["delta_cents"] for item in report["shops"]} == changes(
            shops[0], shops[-1]
        )
        orders = {
            order["order_id"]: order["delta_cents"]
            for order in report["orders"]
            if order["delta_cents"]
        }
        assert orders == changes(*(money(*stage, shop, "order_id") for stage in stages[1:3]))
    assert cli("trace", "new.csv", "--against", "old.csv").code == 0


def test_an_order_that_moves_to_another_shop_is_listed():
    lineage.run(write("1.csv", HEADER + "1,a,1,5\n2,a,1,1\n"), out="old.csv")
    lineage.run(write("2.csv", HEADER + "2,a,1,1\n1,b,1,5\n"), out="new.csv")
    report = lineage.trace("new.csv", against="old.csv")
    assert [(order["order_id"], order["delta_cents"]) for order in report["orders"]] == [("1", 0)]
    assert cli("trace", "new.csv", "--against", "old.csv", "--shop", "c").code == 1


@pytest.mark.parametrize(
    ("amount", "flags"), [("5", ["--decimals", "0"]), ("$5", ["--currency-sign", "$"])]
)
def test_runs_that_cannot_be_compared(amount, flags):
    lineage.run(write("1.csv", HEADER + "1,a,1,5\n"), out="old.csv")
    cli("run", write("2.csv", f"{HEADER}1,a,1,{amount}\n"), "--out", "new.csv", *flags)
    outcome = cli("trace", "new.csv", "--against", "old.csv")
    assert (outcome.code, " ".join(flags) in outcome.err) == (2, True)


def test_no_explanation_when_the_old_bytes_were_not_kept():
    lineage.run(example_drops(), out="old.csv")
    rewrite("drops/orders-2026-03-03.csv", "131.25", "931.25")
    lineage.run("drops", out="new.csv")
    assert cli("trace", "new.csv", "--against", "old.csv")[:2] == (1, "")
