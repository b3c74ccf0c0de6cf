"""Reconciling finds the causes that were planted, and invents none where there is only chance."""

import random
from collections import Counter

import pytest
from helpers import rounds, sized
from ledgers import PLAIN, balanced, causes, money, orders, ours, reconcile, shop_gaps
from planting import OUR_OPTIONS, SHOPS, THEIR_OPTIONS, plant

import lineage


@pytest.fixture(params=rounds(1, 3))
def planted(request):
    stories = plant(request.param)
    lineage.run("d", **OUR_OPTIONS)
    return stories


def with_ledger(**options):
    return balanced(lineage.trace("shops.csv", reconcile="ledger.xlsx", **THEIR_OPTIONS, **options))


def test_each_order_gets_its_planted_cause(planted):
    report = with_ledger()
    assert {o["order_id"]: (o["cause"], o["delta_cents"]) for o in report["orders"]} == {
        order: (story.cause, story.gap) for order, story in planted.items() if story.cause
    }
    for order in report["orders"]:
        assert (planted[order["order_id"]].detail or "") in (order["detail"] or "")
    expected, found = Counter(), Counter()
    for story in planted.values():
        expected[story.cause] += story.gap
    for step in report["bridge"]:
        found[step["cause"]] += step["delta_cents"]
    assert found == expected


def test_each_shop_has_its_part_of_the_gap(planted):
    whole = shop_gaps(with_ledger())
    assert {shop: with_ledger(shop=shop)["delta_cents"] for shop in SHOPS} == whole


def test_exchanging_two_outputs_negates_the_answer(planted):
    lineage.run("ledger.xlsx", out="books.csv", **ledger_options())
    there = balanced(lineage.trace("shops.csv", reconcile="books.csv"))
    back = balanced(lineage.trace("books.csv", reconcile="shops.csv"))
    mirror = dict.fromkeys(["out_of_period", "excluded", "below_min_qty"], "their_left_out")
    mirror |= dict.fromkeys(["rejected", "superseded"], "their_left_out")
    mirror |= {"their_left_out": "excluded", "only_ours": "only_theirs", "only_theirs": "only_ours"}
    assert there["orders"] == with_ledger()["orders"]
    assert shop_gaps(back) == {shop: -gap for shop, gap in shop_gaps(there).items()}
    assert back["agreed"] == there["agreed"]
    assert {o["order_id"]: (o["cause"], -o["delta_cents"]) for o in back["orders"]} == {
        order: (mirror.get(story.cause, story.cause), story.gap)
        for order, story in planted.items()
        if story.cause
    }


def ledger_options():
    columns = THEIR_OPTIONS["columns"] | {"qty": ""}
    return THEIR_OPTIONS | {"columns": columns, "duplicates": "sum", "min_qty": None}


ORDERS = sized(300, 1000)
AMOUNTS = {
    "even": lambda rng: rng.randint(500, 50_000),
    "skewed": lambda rng: 100 + int(rng.lognormvariate(8.5, 1.2)),
    "price list": lambda rng: rng.choice([999, 1999, 2499, 4999, 9900]) * rng.randint(1, 4),
}
GAPS = {
    "wide": lambda rng, cents: rng.randint(2, 5_000),
    "narrow": lambda rng, cents: rng.randint(2, 50),
    "a few cents": lambda rng, cents: rng.randint(2, 5),
    "in proportion": lambda rng, cents: 2 + int(cents * rng.uniform(0, 0.3)),
}


def month(rng, amount):
    """The amounts, their rows in 10 drops, and a header with columns that no run needs."""
    amounts = [amount(rng) for _ in range(ORDERS)]
    rows = [
        f"{n},{rng.choice('abcde')},{money(cents)},2026-03-{n % 28 + 1:02},"
        f"{rng.choice(['paid'] * 8 + ['cancelled'])},{money(rng.randint(0, 900))}"
        for n, cents in enumerate(amounts, 1)
    ]
    header = f"{PLAIN},order_date,status,fee"
    return amounts, [rows[n::10] for n in range(10)], header


@pytest.mark.parametrize("gap", GAPS)
@pytest.mark.parametrize("amount", AMOUNTS)
def test_random_gaps_stay_unexplained(amount, gap):
    rng = random.Random(1)
    amounts, drops, header = month(rng, AMOUNTS[amount])
    ours(*drops, header=header)
    theirs = [cents + rng.choice([-1, 1]) * GAPS[gap](rng, cents) for cents in amounts]
    found = Counter(causes(reconcile(orders(theirs), columns={"shop": ""})).values())
    assert found.total() == ORDERS
    assert found["amount"] >= ORDERS * 99 / 100, found


def test_a_random_total_has_no_lead():
    rng = random.Random(1)
    amounts, drops, header = month(rng, AMOUNTS["even"])
    run = ours(*drops, header=header, exclude={"status": ["cancelled"]})
    total, reach = run["manifest"]["ledger"]["counted"]["amount_cents"], sum(amounts) // 20
    tries = [money(total + rng.randint(-reach, reach)) for _ in rounds(20, 300)]
    assert (
        sum(bool(lineage.trace("shops.csv", expect=one)["leads"]) for one in tries)
        <= len(tries) / 100
    )
