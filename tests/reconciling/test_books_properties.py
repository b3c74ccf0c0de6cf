"""What holds of every reconciliation, on random books."""

import random
from collections import Counter

import pytest
from helpers import rounds
from ledgers import PLAIN, balanced, money, ours, parts, reconcile

import lineage

HEADER = f"{PLAIN},qty,order_date,status,payout"
KEYS = [{}, {"match": r"\d+"}, {"match": r"SO-(\d)"}, {"by": "date"}, {"by": "amount"}]
# Rows that collide raise these questions, which are not the subject here.
ALLOW = ["below_min_qty", "not_revenue", "overlap", "similar_ids"]
COLUMNS = [{"by": "shop"}, {"by": "payout"}]
OPTIONS = [
    {"period": "2026-03"},
    {"exclude": {"status": ["void"]}},
    {"only": {"shop": ["a", "b"]}},
    {"min_qty": 2},
    {"key": ["shop"]},
    {"unit_price": True},
    {"let": ['amount = -amount if status == "back" else amount']},
    {"where": ["qty != 3"]},
    {"fill": {"order_id": "{row}"}},
    {"bad_rows": "skip"},
]


def random_run(rng):
    """Few ids, prices and days, so that rows collide in every way. Returns the options."""
    options = {"duplicates": rng.choice(["last", "first", "sum", "last-drop"])}
    for option in rng.sample(OPTIONS, rng.randint(0, 6)):
        options |= option
    ids = [f"SO-{n}" for n in range(5, 14)] + ["so-5", "7", "007", "SO-8 SO-9"]
    ids += [""] * rng.choice([3, 300]) * ("fill" in options)
    drops = [
        [
            f"{rng.choice(ids)},{rng.choice('aabAc')},{rng.choice([5, 5, -5, 0, 12.5, 50])},"
            f"{rng.randint(0, 3)},2026-{rng.choice(['03-01', '03-02', '04-01'])},"
            f"{rng.choice(['paid', 'paid', 'void', 'back'])},P{rng.randint(1, 3)}"
            for _ in range(rng.randint(4, 9))
        ]
        + [f"SO-9{drop},a,8,2,2026-03-03,paid,P1"]
        for drop in range(2)
    ]
    if "bad_rows" in options:
        drops[1].append(
            rng.choice(
                ["SO-6,a,n/a,1,2026-03-01,paid,P1", "SO-6,a,5,x,2026-03-01,paid,P2", "SO-7,a"]
            )
        )
    run = ours(*drops, header=HEADER, allow=ALLOW, **options)
    return run["manifest"]["ledger"]["counted"]["amount_cents"], options


def agrees_with_itself(seed, keys):
    total, _ = random_run(random.Random(seed))
    other = {"reconcile": "d", "like": "shops.csv"} if seed % 3 else {"reconcile": "shops.csv"}
    for key in keys:
        report = balanced(lineage.trace("shops.csv", **other, **key))
        assert (report["ok"], report["orders"], report["theirs_cents"]) == (True, [], total), key


@pytest.mark.parametrize("seed", rounds(4, 300))
def test_an_output_agrees_with_its_own_drops(seed):
    agrees_with_itself(seed, KEYS)


@pytest.mark.parametrize("seed", rounds(1, 200))
def test_an_output_agrees_with_its_own_drops_by_a_column(seed):
    agrees_with_itself(seed, COLUMNS)


@pytest.mark.parametrize("seed", rounds(1, 200))
def test_the_bridge_and_the_parts_sum_whatever_they_count(seed):
    rng = random.Random(seed)
    total, options = random_run(rng)
    needed = {name: options[name] for name in ("fill", "bad_rows") if name in options}
    theirs = needed | rng.choice(OPTIONS) | {"duplicates": rng.choice(["sum", "first"])}
    theirs |= {"min_qty": 1, "columns": {"qty": "qty"}}
    their_run = lineage.run("d", out="theirs.csv", allow=ALLOW, **theirs)
    counted = their_run["manifest"]["ledger"]["counted"]
    for key in KEYS + COLUMNS:
        report = balanced(lineage.trace("shops.csv", reconcile="d", **theirs, **key))
        assert report["delta_cents"] == total - counted["amount_cents"], key
        for order in report["orders"]:
            sizes = {cause: abs(cents) for cause, cents in parts(order)}
            assert sizes[order["cause"]] == max(sizes.values())


@pytest.mark.parametrize("by", [None, "payout"])
@pytest.mark.parametrize("seed", rounds(1, 60))
def test_random_differences_get_no_cause(seed, by):
    """Lines are whole dimes, so no choice of them makes a gap that ends in 3 to 7 cents."""
    rng = random.Random(seed)
    mine, theirs, planted = [], [], {}
    for order in range(1, 61):
        lines = [(10 * rng.randint(-90, 900), rng.choice(["goods", "post", "tip"])) for _ in "12"]
        mine += [f"{order},a,{money(cents)},{kind},{order}" for cents, kind in lines]
        mine.append(f"{order},a,{money(10 * rng.randint(1, 90))},void,{order}")
        planted[str(order)] = rng.choice([-1, 1]) * (10 * rng.randint(1, 90) + rng.randint(4, 6))
        theirs.append(f"{order},{money(sum(cents for cents, _ in lines) - planted[str(order)])}")
    ours(mine, header=f"{PLAIN},kind,payout", duplicates="sum", exclude={"kind": ["void"]})
    report = reconcile(theirs, "order_id,amount", by=by)
    assert {order["order_id"]: parts(order) for order in report["orders"]} == {
        order: [("amount", gap)] for order, gap in planted.items()
    }


def test_chance_seldom_makes_a_value_or_a_pair():
    """Small prices and many columns give chance its best opening."""
    rng = random.Random(1)
    mine, theirs = [], []
    for order in range(300):
        lines = [rng.randint(100, 3000) for _ in range(4)]
        for cents in lines:
            mine.append(f"{order},a,{money(cents)},{','.join(rng.choices('xyz', k=3))}")
        theirs.append(f"{order},a,{money(sum(lines) - rng.randint(100, 3000))}")
    ours(mine, header=f"{PLAIN},size,colour,depot", duplicates="sum")
    found = Counter(order["cause"] for order in reconcile(theirs)["orders"])
    assert found["amount"] >= 297, found
