"""A labelled total is never an order. One that does not add up is a question."""

import pytest
from answers import asked, ledger, prices, run, settled
from exports import EXPORT, MAPPED, attempt, save
from helpers import HEADER, only

ORDERS = "1,a,1,1\n2,a,1,2\n3,a,1,8\n"


@pytest.mark.parametrize(
    "label", ["Total", "TOTAL:", "Grand total", "Subtotal", "合計", "小計", "합계", "합 계"]
)
def test_a_label_on_the_sum_of_the_orders_above(label):
    outcome = run(f"{HEADER}{ORDERS}{label},a,3,11\n")
    note = only(outcome.json, "totals_row")
    assert (settled(outcome), note["severity"], note["line"]) == (1100, "note", 5)
    assert ledger(outcome)["rejected"][0] == 1


@pytest.mark.parametrize("row", ["9,Total,3,11,", "9,a,3,11,Total", ",,,11,Total"])
def test_the_label_may_be_in_any_cell(row):
    save(f"1,a,1,1,x 2,a,1,2,y 3,a,1,8,z {row}", header=f"{HEADER.strip()},item")
    assert settled(attempt()) == 1100


@pytest.mark.parametrize(
    "rows",
    [
        "Total,a,3,11 1,a,1,1 2,a,1,2 3,a,1,8",
        "1,a,1,1 2,a,1,2 Subtotal,a,2,3 3,a,1,8 Subtotal,a,1,8",
        "1,a,1,1 2,a,1,2 小計,a,2,3 3,a,1,8 小計,a,1,8 合計,a,3,11",
        "1,a,1,1 2,a,1,2 Total,a,2,3 3,a,1,8 Total,a,3,11",
        "1,a,1,11 Total,a,1,11",
        "1,a,1,15 2,a,1,-4 Total,a,2,11",
    ],
    ids=["below", "since the last", "both", "running", "one order", "a refund"],
)
def test_what_a_labelled_row_may_sum(rows):
    save(rows, header=EXPORT)
    assert settled(attempt(*MAPPED)) == 1100


def test_each_drop_has_a_total_of_its_own():
    save("1,a,1,1 2,a,1,2 Total,a,2,3", "3,a,1,4 4,a,1,8 Total,a,2,12")
    assert settled(attempt()) == 1500


def test_a_labelled_row_that_does_not_add_up():
    text = f"{HEADER}{ORDERS}Total,a,3,50\n"
    totals = prices(run(text), "totals_row")
    assert totals["--exclude order_id=Total"] == 1100
    assert sorted(totals.values()) == [1100, 6100]
    for words, total in totals.items():
        assert settled(run(text, *words.split())) == total


def test_allowing_one_such_row_hides_none_of_a_later_drop():
    save("1,a,1,1 Total,a,3,50")
    words = only(attempt().json, "totals_row")["answers"][-1]["arguments"]
    save("1,a,1,1 Total,a,3,50", "2,a,1,2 合計,a,3,70")
    assert asked(attempt(*words)) == ["totals_row"]


def test_a_last_row_without_a_label_that_is_the_sum_of_an_export():
    save("1,a,1,1 2,a,1,2 3,a,1,8 all,a,3,11", header=EXPORT)
    assert prices(attempt(*MAPPED), "totals_row")["--exclude ref=all"] == 1100


@pytest.mark.parametrize(
    ("last", "total"),
    [("4,Total Fitness,1,50", 6100), ("4,合計屋,1,50", 6100), ("4,a,1,11", 2200)],
)
def test_an_order_that_only_resembles_a_total(last, total):
    assert settled(run(f"{HEADER}{ORDERS}{last}\n")) == total


def test_a_brand_called_total_that_equals_the_row_above_is_asked_about():
    text = "order_id,shop,qty,amount,brand\nA,s,1,10.00,Shell\nB,s,1,10.00,Total\n"
    assert sorted(prices(run(text), "totals_row").values()) == [1000, 1000 + 1000]


def test_a_brand_called_total_is_asked_about_where_the_shop_is_filled_in():
    text = "order_id,qty,amount,brand\n1,1,10.00,Shell\n2,1,10.00,Total\n3,1,5.00,BP\n"
    assert max(prices(run(text, "--fill", "shop=s"), "totals_row").values()) == 2500


def test_sum_is_a_label():
    text = "day,qty,amount\n3/1,1,5.00\n3/2,1,3.00\nSum,2,8.00\n3/4,1,1.50\n"
    assert settled(run(text, "--fill", "shop=s", "--fill", "order_id={row}")) == 500 + 300 + 150
