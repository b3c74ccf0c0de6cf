"""Corners in which a reconciliation could give a wrong total or a false cause."""

import pytest
from helpers import kinds, only, write
from ledgers import PLAIN, again, entries, gaps, orders, ours, parts, reconcile, steps, table

import lineage

DATED = f"{PLAIN},order_date"
DAILY = "order_date,amount"


@pytest.mark.parametrize("way", ["flag", "file"])
def test_their_unit_price_is_multiplied_by_their_qty(way):
    ours("1,a,15")
    in_file = {"options": write("books.toml", "unit-price = true\n")}
    options = {"unit_price": True} if way == "flag" else in_file
    assert reconcile("1,a,5,3", f"{PLAIN},qty", **options)["ok"]


def test_ids_made_of_cells_are_no_ids():
    ours(",a,5 ,a,7", fill={"order_id": "{cells}"})
    report = reconcile("1,a,5 2,a,7")
    assert (report["ok"], report["level"]) == (True, "shop")


def test_their_name_for_a_shop_that_numbers_its_own_orders():
    ours(orders(range(500, 506), "Harbor") + orders(range(700, 706), "Hill"), key=["shop"])
    assert reconcile(orders(range(500, 506), "HB") + orders(range(700, 706), "HL"))["ok"]


def test_ids_that_a_flag_names_outrank_their_column_of_our_name():
    ours("1,a,10,P1 2,a,23,P2", header=f"{PLAIN},payout")
    options = {"by": "payout", "columns": {"order_id": "ref"}}
    assert reconcile("P1,10,yes P2,23,yes", "ref,amount,payout", **options)["ok"]


def test_a_day_of_many_rows_is_not_off_by_a_cent_for_each():
    ours([f"{n},a,{n + 1},2026-03-01" for n in range(100)], header=DATED)
    assert gaps(reconcile("2026-03-01,5050.90", DAILY, by="date")) == [("amount", -90)]


def test_of_two_equal_days_a_deposit_pays_the_older():
    ours("1,a,10,2026-03-02 2,a,10,2026-03-03", header=DATED)
    report = reconcile("2026-03-03,10", DAILY, by="date", lag=1)
    assert entries(report) == {"2026-03-03": ("in_transit", 1000)}


def test_a_pattern_does_not_go_with_days():
    ours("1,a,10,2026-03-02", header=DATED)
    table("ledger.csv", DAILY, "2026-03-02,10")
    assert kinds(again("--by", "date", "--match", r"^\d+-\d+", "--json").json) == ["usage"]


def test_a_payment_that_two_memos_word_otherwise_is_repeated():
    ours("SO-1,a,10")
    report = reconcile(["paid SO-1,10", "for SO-1,10"], "order_id,amount", match=r"SO-\d+")
    assert gaps(report) == [("repeated", -1000)]


def test_a_transfer_that_they_exclude_explains_both_its_orders():
    ours("SO-1,a,10 SO-2,a,5")
    options = {"match": r"SO-\d+", "exclude": {"state": ["void"]}}
    report = reconcile(["SO-1 SO-2,15,void"], "order_id,amount,state", **options)
    assert entries(report) == {"SO-1+SO-2": ("their_left_out", 1500)}


def test_a_journal_whose_lines_share_only_the_id_in_their_memos():
    ours("SO-1,a,10 SO-2,a,5")
    rows = ["sale SO-1,10", "cash SO-1,-10", "sale SO-2,5", "cash SO-2,-5"]
    report = reconcile(rows, "order_id,amount", match=r"SO-\d+")
    assert only(report, "balanced_journal")["severity"] == "warn"


def test_a_column_is_one_of_two_causes():
    rows = "1,a,20,1.10,ok 2,a,30,0.70,ok 3,a,40,2.30,ok 4,a,50,3.90,ok 4,a,7,0,void"
    ours(rows, header=f"{PLAIN},fee,status", duplicates="sum", exclude={"status": ["void"]})
    largest, *_ = reconcile("1,a,21.10 2,a,30.70 3,a,42.30 4,a,60.90")["orders"]
    assert parts(largest) == [("excluded", -700), ("column", -390)]


def test_a_second_column_needs_a_tenth_only_of_what_the_first_leaves():
    ours([f"{row},0.70,1.30" for row in orders([1000] * 43)], header=f"{PLAIN},fee,tip")
    found = steps(reconcile(orders([1070] * 40 + [1130] * 3)))
    assert found == {("column", "fee"): 40, ("column", "tip"): 3}


def test_a_rate_may_be_below_one():
    amounts = [20_000, 31_700, 45_300, 77_900, 123_100]
    ours(orders(amounts))
    report = reconcile(orders(cents * 97 // 100 for cents in amounts))
    assert steps(report) == {("rate", "theirs = ours × 0.970"): 5}


def test_a_lead_does_not_quote_the_free_text_of_one_row():
    rows = [f"{n},a,1,{1000 + n}.00,buyer{n}@example.com\n" for n in range(60)]
    lineage.run(write("a.csv", "order_id,shop,qty,amount,email\n" + "".join(rows)))
    without_order_7 = sum(1000 + n for n in range(60)) - 1007
    leads = lineage.trace("shops.csv", expect=without_order_7)["leads"]
    assert [(lead["by"], lead["value"]) for lead in leads] == [("order", "7")]


@pytest.mark.parametrize(("shop", "cents"), [("a", 1000), ("b", -1000)])
def test_a_day_that_was_paid_later_under_another_shop(shop, cents):
    ours("1,a,10,2026-03-02 2,b,7,2026-03-10 3,a,3,2026-03-15", header=DATED)
    paid = "2026-03-03,b,10 2026-03-11,b,7 2026-03-16,a,3"
    report = reconcile(paid, "order_date,shop,amount", by="date", lag=2, shop=shop)
    assert [(one["cause"], one["delta_cents"]) for one in report["orders"]] == [
        ("other_shop", cents)
    ]


def test_a_deposit_for_a_day_after_the_period_pays_just_that_day():
    ours("1,a,3,2026-03-31 2,a,50,2026-04-01 3,a,60,2026-04-02", header=DATED, period="2026-03")
    (day,) = reconcile("2026-04-01,3 2026-04-02,50", DAILY, by="date", lag=1)["orders"]
    assert (day["cause"], day["detail"], len(day["ours"])) == ("out_of_period", None, 1)
