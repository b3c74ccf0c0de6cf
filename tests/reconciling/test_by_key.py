"""--reconcile with --by: books that hold a sum for each day or payout, or no key at all."""

import random
import tracemalloc
from collections import Counter

import pytest
from helpers import kinds, only, rounds
from ledgers import PLAIN, again, entries, gaps, money, orders, ours, reconcile, table

FULL = f"{PLAIN},order_date,payout,status"
SALES = """
    1,a,10,2026-03-01,P1,paid 2,b,23,2026-03-01,P1,paid 3,a,47,2026-03-02,P1,paid
    4,b,95,2026-03-02,P2,paid 5,a,7,2026-03-02,P2,void 6,a,61,2026-04-01,P3,paid
"""
DAILY, KEYED, DATED = "order_date,amount", "order_id,amount", f"{PLAIN},order_date"


@pytest.fixture
def sales():
    """Counts 10 + 23 on the 1st and 47 + 95 on the 2nd."""
    ours(SALES, header=FULL, period="2026-03", exclude={"status": ["void"]})


@pytest.mark.parametrize(
    ("by", "header", "rows"),
    [
        ("date", DAILY, "2026-03-01,33 2026-03-02,142"),
        ("date", DAILY, "2026/3/1,30 20260301,3 2026-03-02T23:59:00,142"),
        ("date", f"order_id,{DAILY}", "1,2026-03-02,142 2,2026-03-01,33"),
        (
            "date",
            f"shop,{DAILY}",
            "a,2026-03-01,10 b,2026-03-01,23 a,2026-03-02,47 b,2026-03-02,95",
        ),
        ("payout", KEYED, "P1,80 P2,95"),
        ("payout", KEYED, "p1,50 #P2,95 p1,30"),
        ("Payout", KEYED, "P1,80 P2,95"),
        ("shop", KEYED, "a,57 b,118"),
        ("shop", "shop,amount", "a,57 b,118"),
    ],
)
def test_sums_agree(sales, by, header, rows):
    report = reconcile(rows, header, by=by)
    assert (report["ok"], report["agreed"]) == (True, {"orders": 2, "amount_cents": 17500})
    assert (again("--by", by).code, report["by"].lower()) == (0, by.lower())


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("2026-03-02,149", {"2026-03-02": ("excluded", -700)}),
        ("2026-03-02,149.50", {"2026-03-02": ("amount", -750)}),
        ("2026-03-02,142 2026-04-01,61", {"2026-04-01": ("out_of_period", -6100)}),
        ("2026-03-02,142 2026-03-02,142", {"2026-03-02": ("repeated", -14200)}),
        ("2026-03-02,142 2026-03-02,-9", {"2026-03-02": ("refund", 900)}),
        ("2026-03-02,-142", {"2026-03-02": ("sign", 28400)}),
        ("2026-03-02,142.02", {"2026-03-02": ("rounding", -2)}),
        (
            "2026-03-03,142",
            {"2026-03-02": ("only_ours", 14200), "2026-03-03": ("only_theirs", -14200)},
        ),
    ],
)
def test_causes_of_a_day(sales, rows, expected):
    assert entries(reconcile(f"2026-03-01,33 {rows}", DAILY, by="date")) == expected


@pytest.mark.parametrize(
    ("by", "rows", "expected"),
    [
        ("payout", "P1,80 P2,102", {"P2": ("excluded", -700)}),
        ("payout", "P1,80 P2,95 P3,61", {"P3": ("out_of_period", -6100)}),
        ("shop", "a,118 b,118", {"a": ("out_of_period", -6100)}),
    ],
)
def test_causes_of_a_group(sales, by, rows, expected):
    assert entries(reconcile(rows, KEYED, by=by)) == expected


def test_two_orders_at_one_price_are_not_a_repeat():
    ours("1,a,10,2026-03-01 2,a,10,2026-03-01 3,a,7,2026-03-01", header=DATED)
    assert gaps(reconcile("2026-03-01,17", DAILY, by="date")) == [("amount", 1000)]


def test_each_side_has_its_own_days():
    rows = "1,a,10,2026-03-01T16:00Z 2,a,23,2026-03-01T14:00Z"
    ours(rows, header=DATED, timezone="+09:00")  # the first is after midnight there
    options = {"columns": {"date": "Day"}, "date_format": "%d/%m/%Y"}
    assert reconcile("02/03/2026,10 01/03/2026,23", "Day,amount", by="date", **options)["ok"]


def test_a_day_of_one_shop(sales):
    rows = "a,2026-03-01,10 b,2026-03-01,99 a,2026-03-02,54"
    report = reconcile(rows, f"shop,{DAILY}", by="date", shop="a")
    assert (report["ours_cents"], entries(report)) == (5700, {"2026-03-02": ("excluded", -700)})


def test_a_payout_inside_a_memo(sales):
    assert reconcile(["Payout p1 net,80", "Payout P2,95"], KEYED, by="payout", match=r"P\d")["ok"]


def test_orders_not_yet_paid_out_keep_their_money():
    ours("1,a,10,P1 2,a,23, 3,a,47,", header=f"{PLAIN},payout")
    report = reconcile("P1,10", KEYED, by="payout")
    assert (report["delta_cents"], report["agreed"]["amount_cents"]) == (7000, 1000)


@pytest.mark.parametrize(
    ("by", "our_header", "their_header"),
    [
        ("date", DATED, "order_id,amount,x"),
        ("date", f"{PLAIN},x", "order_id,amount,order_date"),
        ("payout", DATED, "order_id,amount,payout"),
        ("payout", f"{PLAIN},payout", "x,amount,y"),
        ("shop", DATED, "x,amount,y"),
        ("*", DATED, "order_id,amount,y"),
    ],
)
def test_a_key_that_one_side_lacks_is_exit_2(by, our_header, their_header):
    ours("1,a,10,2026-03-01", header=our_header)
    table("ledger.csv", their_header, "1,10,2026-03-01")
    assert again("--by", by).code == 2


def test_a_note_does_not_offer_an_empty_list_of_columns(sales):
    note = only(reconcile("P1,80 P2,95", KEYED, by="payout"), "not_compared")
    assert not note["message"].strip().endswith(" of")


def test_equal_amounts_pair_off_one_to_one():
    ours("1,a,10 2,a,10 3,a,23 4,a,-5")
    report = reconcile("x,10 x,23 x,23 x,5", "memo,amount", by="amount")
    left = [("only_ours", -500), ("only_ours", 1000), ("only_theirs", -2300), ("only_theirs", -500)]
    assert (sorted(gaps(report)), report["agreed"]) == (left, {"orders": 2, "amount_cents": 3300})
    assert "pairs_inferred" in kinds(report)
    assert "inferred" in again("--by", "amount").out


def test_an_agreement_by_amount_says_that_it_is_inferred():
    ours("1,a,10 2,a,23")
    assert "pairs_inferred" in kinds(reconcile("2,a,10 1,a,23", by="amount"))
    outcome = again("--by", "amount")
    assert (outcome.code, "inferred" in outcome.out) == (0, True)


def test_an_order_of_several_lines_pairs_as_its_sum():
    ours("1,a,4 1,a,6", duplicates="sum")
    assert reconcile("x,10", "memo,amount", by="amount")["ok"]


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, [("only_ours", 1000), ("only_theirs", -1000)]),
        ({"columns": {"shop": ""}}, []),
        ({"shop": "a"}, [("only_ours", 1000)]),
        ({"shop": "b"}, [("only_theirs", -1000)]),
    ],
)
def test_amounts_pair_within_a_shop(options, left):
    ours("1,a,10 2,b,23 3,a,47")
    assert sorted(gaps(reconcile("b,10 B,23 a,47", "shop,amount", by="amount", **options))) == left


@pytest.mark.parametrize(
    ("our_days", "their_days", "left"),
    [
        ([1, 10, 20], [11], {1, 20}),
        ([20, 10, 1], [2, 19], {10}),
        ([1, 10], [9], {1}),
        ([1, 5, 9], [4, 5], {9}),
        ([1, 14, 28], [28, 27], {1}),
    ],
)
def test_the_nearest_dates_pair_first(our_days, their_days, left):
    ours([f"{day},a,10,2026-03-{day:02}" for day in our_days], header=DATED)
    report = reconcile([f"2026-03-{day:02},10" for day in their_days], DAILY, by="amount")
    assert entries(report) == {str(day): ("only_ours", 1000) for day in left}


def test_dates_on_one_side_only_do_not_stop_the_pairing():
    ours("1,a,10,2026-03-01", header=DATED)
    assert reconcile("x,10", "memo,amount", by="amount")["ok"]
    ours("1,a,10")
    assert reconcile("2026-03-01,10", DAILY, by="amount")["ok"]


@pytest.mark.parametrize("seed", rounds(2, 200))
def test_what_is_left_is_the_difference_of_two_multisets(seed):
    rng = random.Random(seed)
    mine, theirs = ([rng.choice([-500, 500, 999, 5000]) for _ in range(15)] for _ in range(2))
    ours([f"{row},2026-03-{rng.randint(10, 20)}" for row in orders(mine)], header=DATED)
    rows = [f"2026-03-{rng.randint(10, 20)},{money(cents)}" for cents in theirs]
    expected = [("only_ours", cents) for cents in (Counter(mine) - Counter(theirs)).elements()]
    expected += [("only_theirs", -cents) for cents in (Counter(theirs) - Counter(mine)).elements()]
    assert sorted(gaps(reconcile(rows, DAILY, by="amount"))) == sorted(expected)


def test_a_day_with_many_corrections_takes_memory_in_step_with_its_rows():
    def peak(rows):
        sold = [f"{n},a,{n + 1},2026-03-01" for n in range(rows)]
        corrected = [f"{n},a,{2 * n + 2},2026-03-01" for n in range(rows)]
        ours(sold, corrected, header=DATED)
        tracemalloc.start()
        try:
            reconcile("2026-03-01,0.37", DAILY, by="date")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(600) < 6 * peak(150)  # four times the rows; each with each would be sixteen


@pytest.mark.parametrize(("shops", "shown"), [(2, "s0, s1 "), (30, " 30 shops ")])
def test_a_day_names_few_shops_and_counts_many(shops, shown):
    ours([f"{n},s{n},10,2026-03-01" for n in range(shops)], header=DATED)
    table("ledger.csv", DAILY, "2026-03-01,0.37")
    assert shown in again("--by", "date").out


@pytest.mark.parametrize(("day", "is_read"), [("2026-03-20", True), ("20.03.2026", False)])
def test_pairs_by_amount_say_when_no_date_chose_them(day, is_read):
    ours("1,a,10,2026-03-01 2,a,10,2026-03-20", header=DATED)
    report = reconcile([f"{day},10"], DAILY, by="amount")
    assert ("No dates" in only(report, "pairs_inferred")["message"]) != is_read


def test_a_missing_key_column_is_reported_with_all_that_they_have():
    ours("1,a,10,2026-03-01", header=DATED)
    table("ledger.csv", "order_id,amount,memo", "1,10,x")
    assert '"order_id", "amount", "memo"' in again("--by", "date").err
