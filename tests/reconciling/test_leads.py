"""Leads, which are hints at a gap, and trace --expect, which has nothing else to go by."""

import pytest
from helpers import cli
from ledgers import PLAIN, leads, orders, ours, reconcile

import lineage

HEADER = f"{PLAIN},order_date,status,fee"


@pytest.fixture
def march():
    """Counts 1,270.00, of which a has 210.00. Other rows have other sums."""
    ours(
        "1,a,10,2026-03-01,paid,0.11 2,b,20,2026-03-02,held,0.23 3,a,40,2026-03-03,paid,0.47",
        "4,b,80,2026-03-01,paid,0.95 5,a,160,2026-03-03,held,1.91 6,b,320,2026-03-02,paid,0",
        "7,b,640,2026-03-04,paid,0 8,a,3.33,2026-03-04,void,0 9,b,4.44,2026-03-05,void,0",
        header=HEADER,
        exclude={"status": ["void"]},
    )


@pytest.mark.parametrize(
    ("amount", "shop", "lead", "rows", "cents"),
    [
        ("1,277.77", None, ("fate", None, "excluded"), 2, 777),
        ("1,200.00", None, ("drop", None, "1.csv"), 3, 7_000),
        ("1,340.00", None, ("drop", None, "1.csv"), 3, 7_000),
        ("1,180.00", None, ("day", None, "2026-03-01"), 2, 9_000),
        ("950.00", None, ("order", None, "6"), 1, 32_000),
        ("1,090.00", None, ("value", "status", "held"), 2, 18_000),
        ("1,273.67", None, ("column", "fee", None), None, 367),
        ("1,266.33", None, ("column", "fee", None), None, 367),
        ("213.33", "a", ("fate", None, "excluded"), 1, 333),
        ("212.49", "a", ("column", "fee", None), 3, 249),
    ],
)
def test_group_whose_money_is_the_gap(march, amount, shop, lead, rows, cents):
    report = lineage.trace("shops.csv", expect=amount, shop=shop)
    by, column, value = lead
    (found,) = [one for one in report["leads"] if (one["by"], one["value"]) == (by, value)]
    assert column is None or found["column"] == column
    assert rows is None or found["rows"] == rows
    assert (found["amount_cents"], found["shop"], report["bridge"]) == (cents, shop, [])


@pytest.mark.parametrize(
    ("amount", "by"),
    [
        ("127,000", "scale"),
        ("1.27", "scale"),
        ("1,397", "rate"),
        ("1,000", "rate"),
        ("2,032", "rate"),
    ],
)
def test_ratio_of_the_totals(march, amount, by):
    found = lineage.trace("shops.csv", expect=amount)["leads"]
    assert [lead["by"] for lead in found] == [by]


@pytest.mark.parametrize(
    ("amount", "shop"), [("1,277.78", None), ("1,403.35", None), ("130", "a"), ("214.44", "a")]
)
def test_no_lead_is_an_answer(march, amount, shop):
    assert lineage.trace("shops.csv", expect=amount, shop=shop)["leads"] == []
    outcome = cli("trace", "shops.csv", "--expect", amount, *(["--shop", shop] if shop else []))
    assert (outcome.code, amount in outcome.out) == (1, True)


def test_text_gives_both_totals_and_the_gap(march):
    outcome = cli("trace", "shops.csv", "--expect", "1090")
    assert outcome.code == 1
    assert all(figure in outcome.out for figure in ("1,270.00", "1,090.00", "180.00"))


@pytest.mark.parametrize(
    ("amount", "code", "gap"),
    [("1,270.00", 0, 0), ("1270", 0, 0), ("1,270.01", 1, -1), ("0", 1, 127_000)]
    + [("-1,000.50", 1, 227_050)]
    + [(bad, 2, None) for bad in ["", "much", "1.270,00", "1270,5", "1270.005", "NaN"]],
)
def test_expect_exit_code(march, amount, code, gap):
    outcome = cli("trace", "shops.csv", f"--expect={amount}", "--json")
    assert (outcome.code, outcome.json.get("delta_cents")) == (code, gap)
    assert code or (outcome.json["level"], outcome.json["leads"]) == ("total", [])


def test_a_negative_amount_as_its_own_word():
    ours("1,a,-1234.50")
    assert cli("trace", "shops.csv", "--expect", "-1,234.50").code == 0


@pytest.mark.parametrize(
    ("row", "options", "amount"),
    [
        ('1,a,"1.234,50"', {"decimal_mark": ","}, "1,234.50"),
        ("1,a,48450000", {"decimals": 0}, "48,450,000"),
        ("1,a,48450000", {"decimals": 0}, 48_450_000),
        ("1,a,4.000", {"decimals": 3}, "4.000"),
        ("1,a,1234", {}, 1234),
    ],
)
def test_expect_is_written_as_the_summary_prints_money(row, options, amount):
    ours(row, **options)
    assert lineage.trace("shops.csv", expect=amount)["ok"]


def test_leads_for_each_shop_that_differs_and_for_the_whole(march):
    report = reconcile("a,213.33 b,1064.44", "shop,amount")
    found = {one["shop"]: one["amount_cents"] for one in report["leads"] if one["by"] == "fate"}
    assert found == {"a": 333, "b": 444, None: 777}
    assert {one["shop"] for one in reconcile("a,210 b,740", "shop,amount")["leads"]} == {"b", None}


@pytest.mark.parametrize("cause", ["only_ours", "only_theirs"])
@pytest.mark.parametrize(
    ("lone", "matched", "found"), [(3, 0, True), (2, 0, False), (9, 1, True), (8, 1, False)]
)
def test_value_that_lone_orders_share(cause, lone, matched, found):
    shared = orders([100] * 20, first=100) + orders([100] * matched, first=50)
    pending = orders([700] * lone) + shared[20:]
    rows = [f"{row},paid" for row in shared[:20]] + [f"{row},pending" for row in pending]
    sides = [(rows, f"{PLAIN},status"), (shared, PLAIN)][:: 1 if cause == "only_ours" else -1]
    ours(sides[0][0], header=sides[0][1])
    report = reconcile(*sides[1])
    assert leads(report) == ({("value", "status", "pending")} if found else set())
    assert [(x["cause"], x["rows"], x["amount_cents"]) for x in report["leads"]] == found * [
        (cause, lone, 700 * lone)
    ]


def test_drop_and_day_that_they_lack():
    shared = orders([100] * 9)
    late = [f"{row},2026-03-31" for row in orders([700] * 3, first=50)]
    ours([f"{row},2026-03-01" for row in shared], late, header=f"{PLAIN},order_date")
    found = {(by, value) for by, _, value in leads(reconcile(shared))}
    assert found == {("drop", "2.csv"), ("day", "2026-03-31")}


def test_five_leads_at_most_and_the_largest_first():
    shared = orders([100] * 30)
    ours(shared, *(orders([100 * n] * (n + 2), first=100 * n) for n in range(1, 8)))
    assert [lead["value"] for lead in reconcile(shared)["leads"]] == [
        f"{n}.csv" for n in [8, 7, 6, 5, 4]
    ]


def test_three_lines_of_one_order_are_no_pattern():
    ours("1,a,1 2,a,1", "3,a,5 3,a,6 3,a,7", duplicates="sum")
    assert reconcile("1,a,1 2,a,1")["leads"] == []
