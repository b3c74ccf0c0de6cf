"""A bank pays days later, and may pay several days or several sales at once."""

import random
from datetime import date, timedelta
from pathlib import Path

import pytest
from helpers import cli, kinds, only, rounds
from ledgers import PLAIN, balanced, ours, reconcile, table
from workbooks import Styled, write_workbook

import lineage

DATED = f"{PLAIN},order_date"
BANK = "order_date,amount"


def day(number):
    """Day 2 is Monday, 2 March 2026."""
    return date(2026, 3, 1) + timedelta(days=number - 1)


def sell(*sales, **options):
    """Each sale is a day's number and an amount."""
    rows = [f"{n},a,{amount},{day(when)}" for n, (when, amount) in enumerate(sales)]
    ours(rows, header=DATED, **options)


def compare(*deposits, **options):
    return reconcile([f"{day(when)},{amount}" for when, amount in deposits], BANK, **options)


def causes(report):
    return {order["order_id"]: (order["cause"], order["delta_cents"]) for order in report["orders"]}


def test_monday_pays_the_weekend():
    sell((5, 11), (6, 23), (7, 47), (8, 95), (9, 191))
    report = compare((6, 11), (9, 23 + 47 + 95), (10, 191), by="date", lag=3)
    assert (report["ok"], report["lag"]) == (True, 3)
    assert report["agreed"] == {"orders": 3, "amount_cents": 100 * (11 + 23 + 47 + 95 + 191)}


@pytest.mark.parametrize(("paid", "agrees"), [(9, False), (10, True), (12, True), (13, False)])
def test_a_deposit_is_neither_early_nor_later_than_the_lag(paid, agrees):
    sell((10, 50))
    assert compare((paid, 50), by="date", lag=2)["ok"] == agrees
    assert compare((paid, 50), by="amount", lag=2)["ok"] == agrees


def test_equal_days_pair_in_order():
    sell(*((when, 10) for when in range(2, 9)))
    assert compare(*((when + 2, 10) for when in range(2, 9)), by="date", lag=2)["ok"]


def test_the_days_that_are_left_go_to_the_next_deposit_and_are_named_by_our_first():
    sell((5, 11), (6, 23), (7, 47), (8, 95), (9, 191))
    report = compare((6, 11), (9, 160), (10, 191), by="date", lag=3)
    assert causes(report) == {"2026-03-06": ("amount", 100 * (23 + 47 + 95 - 160))}
    assert [len(report["orders"][0][side]) for side in ("ours", "theirs")] == [3, 1]


def test_an_entry_gets_the_causes_of_an_order():
    ours(
        [f"1,a,20,{day(2)},paid", f"2,a,7,{day(2)},void", f"3,a,9,{day(3)},void"],
        header=f"{DATED},status",
        exclude={"status": ["void"]},
    )
    assert causes(compare((3, 36), by="date", lag=1)) == {"2026-03-02": ("excluded", -1600)}


def test_only_a_day_near_an_end_may_be_in_transit():
    sell((2, 11), (5, 23), (10, 47), (20, 95), (21, 191))
    report = compare((1, 5), (3, 11), (11, 47), (15, 7), (21, 95), by="date", lag=1)
    assert causes(report) == {
        "2026-03-01": ("in_transit", -500),  # it may pay a day before our first
        "2026-03-05": ("only_ours", 2300),
        "2026-03-15": ("only_theirs", -700),
        "2026-03-21": ("in_transit", 19100),  # it may be paid after their last
    }


def test_a_day_is_not_in_transit_once_a_later_one_is_paid():
    sell((9, 10), (10, 20), (11, 45))
    report = compare((10, 10), (12, 45), by="date", lag=3)
    assert causes(report) == {"2026-03-10": ("only_ours", 2000)}


def test_a_lone_deposit_stays_apart_from_our_day_of_the_same_date():
    sell((2, 11), (5, 23), (9, 3))
    report = compare((3, 11), (5, 8), (6, 23), (10, 3), by="date", lag=1)
    assert causes(report) == {"2026-03-05": ("only_theirs", -800)}


def test_a_shop_is_paired_by_its_own_days():
    ours([f"1,a,10,{day(2)}", f"2,b,20,{day(2)}", f"3,a,40,{day(3)}"], header=DATED)
    rows = [f"{day(4)},a,50", f"{day(3)},b,20"]
    assert reconcile(rows, "order_date,shop,amount", by="date", lag=2, shop="a")["ok"]


def test_the_least_lag_that_pairs_the_most_is_found_and_works():
    sell((5, 11), (6, 23), (7, 47), (8, 95), (9, 191), (10, 383))
    deposits = [(6, 11), (9, 23 + 47 + 95), (10, 191), (11, 383)]
    assert only(compare(*deposits, by="date"), "lag_found")["arguments"] == ["--lag", "3"]
    assert "lag_found" not in kinds(compare(*deposits, by="date", lag=1))


def test_no_lag_is_found_where_the_same_days_pair():
    sell((5, 11), (6, 23), (7, 47))
    assert "lag_found" not in kinds(compare((5, 11), (6, 23), (7, 40), by="date"))


@pytest.mark.parametrize(
    "flags", [["--lag", "2"], ["--by", "shop", "--lag", "2"], ["--by", "date", "--lag", "-1"]]
)
def test_a_lag_goes_with_days_or_amounts(flags):
    sell((5, 11))
    outcome = cli("trace", "shops.csv", "--reconcile", table("b.csv", BANK, []), *flags)
    assert (outcome.code, "--lag" in outcome.err) == (2, True)


@pytest.mark.parametrize("rows", [["amount", "11"], [BANK, "06.03.2026,11"], [BANK, ",11"]])
def test_a_lag_needs_every_date(rows):
    sell((5, 11))
    bank = table("b.csv", rows[0], rows[1:])
    assert cli("trace", "shops.csv", "--reconcile", bank, "--by", "amount", "--lag", "2").code == 2


@pytest.mark.parametrize("sales", [[31.07, 52.19], [31.07, 40.19, 12]])
def test_one_deposit_pays_two_or_three_sales(sales):
    sell(*((2, amount) for amount in sales), (2, 500))
    report = compare((3, 83.26), by="amount", lag=1)
    assert report["agreed"] == {"orders": 1, "amount_cents": 8326}
    assert [order["delta_cents"] for order in report["orders"]] == [50000]


def test_two_deposits_pay_one_sale():
    sell((2, 100))
    assert compare((2, 30.5), (4, 69.5), by="amount", lag=2)["ok"]


@pytest.mark.parametrize(
    ("sales", "deposits"),
    [
        ([10, 40, 20, 30], [50]),  # two sets fit
        ([10, 40, 25], [50, 35]),  # two deposits want the first sale
        ([1, 2, 4, 8], [15]),  # it takes four
        ([10, 41, *range(1000, 1019)], [51]),  # 21 are in reach
    ],
)
def test_a_set_that_is_not_the_only_one_pairs_nothing(sales, deposits):
    sell(*((2, amount) for amount in sales))
    report = compare(*((3, amount) for amount in deposits), by="amount", lag=1)
    assert report["agreed"]["orders"] == 0


@pytest.mark.parametrize("lag", [None, 1])
def test_the_dates_of_a_workbook_choose_among_equal_amounts(lag):
    sell((2, 10), (20, 10))
    serial = (day(21) - date(1899, 12, 30)).days
    bank = write_workbook("b.xlsx", {"s": [["booked", "amount"], [Styled(serial, 14), 10]]})
    options = {"by": "amount", "lag": lag, "date_format": "%d.%m.%Y"}
    report = lineage.trace("shops.csv", reconcile=bank, **options)
    assert causes(report) == {"0": ("only_ours", 1000)}


def test_the_page_says_it_without_flags():
    sell((5, 11), (6, 23), (7, 47), (9, 95))
    compare((6, 11), (8, 70), by="date", lag=2, report="gap.html")
    _, body = Path("gap.html").read_text(encoding="utf-8").split("<main>")
    assert "In transit at the cut-off" in body
    assert "up to 2 days later" in body
    assert [word for word in ("in_transit", "--lag") if word in body] == []


def planted_month(rng):
    """Each day is paid on the next business day. One is a holiday, and two are paid short."""
    holiday = rng.choice([10, 11, 12, 17, 18])
    sales = [(when, rng.randrange(500, 90000)) for when in range(2, 31) for _ in range(3)]
    deposits, first_days = {}, {}
    for when, cents in sales:
        paid = next(n for n in range(when + 1, 40) if day(n).weekday() < 5 and n != holiday)
        deposits[paid] = deposits.get(paid, 0) + cents
        first_days.setdefault(paid, when)
    del deposits[31]  # the statement ends on the 30th
    expected = {"2026-03-30": ("in_transit", sum(cents for when, cents in sales if when == 30))}
    for paid in (rng.choice([4, 5, 6]), rng.choice([23, 24, 25])):
        short = rng.randrange(37, 400)
        deposits[paid] -= short
        expected[str(day(first_days[paid]))] = ("amount", short)
    return sales, deposits, expected


@pytest.mark.parametrize("seed", rounds(8, 200))
def test_planted_errors_are_all_that_differs(seed):
    sales, deposits, expected = planted_month(random.Random(seed))
    sell(*((when, f"{cents / 100:.2f}") for when, cents in sales))
    rows = [(when, f"{cents / 100:.2f}") for when, cents in deposits.items()]
    report = compare(*rows, by="date", lag=3)
    differing = {name: cents for name, (_, cents) in causes(report).items()}
    assert sum(differing.values()) == sum(cents for _, cents in expected.values())
    assert causes(report) == expected


@pytest.mark.parametrize("by", ["date", "amount"])
def test_unrelated_books_agree_in_nearly_nothing(by):
    rng = random.Random(1)

    def book():
        return [
            (when, f"{rng.randrange(500, 9000) / 100:.2f}") for when in range(200) for _ in "abcd"
        ]

    sell(*book())
    report = balanced(compare(*book(), by=by, lag=3))
    assert report["agreed"]["orders"] <= 8  # 1% of the rows
    assert "lag_found" not in kinds(compare(*book(), by="date"))
