"""Workbooks laid out for the eye: merged cells, tables with a totals row, and long ids."""

from datetime import date

import pytest
from answers import counted, ledger, offers, questions
from helpers import cli, kinds, only, sized, totals
from workbooks import Raw, Table, write_workbook

NAMES = ["order_id", "shop", "qty", "amount", "item", "order_date"]
RULES = ["last", "first", "sum", "last-drop"]
# Order 1 has three items, and one cell for each of its other columns.
ROWS = [
    ["1", "a", 5, 90, "pen", date(2026, 7, 1)],
    [None, None, None, None, "ink"],
    [None, None, None, None, "pad"],
    ["2", "b", 1, 7, "cup", date(2026, 8, 1)],
]
MERGED = [f"{letter}2:{letter}4" for letter in "ABCDF"]


def run(rows, *flags, **layout):
    return cli("run", write_workbook("a.xlsx", {"s": [NAMES, *rows]}, **layout), *flags, "--json")


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("left_out", sized(["pen"], ["pen", "ink", "pad"]))
def test_merged_money_and_qty_count_once_among_the_rows_that_count(rule, left_out):
    outcome = run(ROWS, "--duplicates", rule, "--exclude", f"item={left_out}", merged=MERGED)
    is_gone = (rule, left_out) in [("last", "pad"), ("first", "pen")]
    assert totals() == {"b": (1, 1, 700)} | ({} if is_gone else {"a": (1, 5, 9000)})
    assert sum(cents for _, cents in ledger(outcome).values()) == 9700
    assert cli("verify", "shops.csv").code == 0


@pytest.mark.parametrize("rule", RULES)
def test_money_that_spans_several_orders_counts_once(rule):
    rows = [["1", "a", 1, 90], ["2", None, 1], ["3", None, 1], ["4", "a", 1, 7]]
    run(rows, "--duplicates", rule, "--exclude", "order_id=1", merged=["B2:B4", "D2:D4"])
    assert totals() == {"a": (3, 3, 9700)}


def test_merged_money_goes_to_a_row_that_no_later_one_supersedes():
    rows = [["1", "a", 1, 90], ["2", "a", 1], ["1", "a", 1, 7]]
    assert counted(run(rows, "--duplicates", "last", merged=["D2:D3"])) == 9700


def test_a_merged_date_holds_for_each_row():
    outcome = run(ROWS, "--duplicates", "sum", "--period", "2026-07", merged=MERGED)
    assert ledger(outcome) == {"counted": (3, 9000), "out_of_period": (1, 700)}
    assert only(outcome.json, "merged_cells")["file"] == "a.xlsx"
    groups = cli("trace", "shops.csv", "--by", "date", "--json").json["groups"]
    assert [(group["rows"], group["amount_cents"]) for group in groups] == [(3, 9000)]
    assert cli("probe", "shops.csv", "--json").json["undeclared"] == []


@pytest.mark.parametrize(
    ("flags", "cents"),
    [
        (["--add", "item"], 3000 + 400),
        (["--subtract", "item"], 3000 - 400),
        (["--let", "amount = amount + item"], 3000 + 400),
        (["--let", "amount = amount + (item if first() else 0)"], 3000 + 400),
        (["--let", "amount = amount if item > 0 else 0"], 3000),
    ],
    ids=["add", "subtract", "let", "first", "test"],
)
def test_a_merged_fee_counts_once_beside_each_rows_own_amount(flags, cents):
    rows = [["1", "a", 1, 10, 4], ["1", "a", 1, 20]]
    assert counted(run(rows, "--duplicates", "sum", *flags, merged=["E2:E3"])) == cents


@pytest.mark.parametrize("flags", [["--unit-price"], ["--let", "amount = amount * qty"]], ids=len)
def test_a_merged_unit_price_is_the_price_of_each_row(flags):
    outcome = run([["1", "a", 2, 10], ["2", "a", 3]], *flags, merged=["D2:D3"])
    assert counted(outcome) == 2000 + 3000


@pytest.mark.parametrize(
    "formula", ["amount * item", "amount / (1 / item)", "amount + amount * (item - 1)"]
)
def test_a_merged_rate_is_no_money_and_holds_for_each_row(formula):
    rows = [["1", "a", 1, 10, 1.5], ["2", "a", 1, 20]]
    assert counted(run(rows, "--let", f"amount = {formula}", merged=["E2:E3"])) == 1500 + 3000


def test_the_total_of_each_reading_is_what_that_reading_gives():
    # The merged 90.00 counts once under every rule, so no reading is the other order's 7.00 alone.
    assert " 7.00" not in run(ROWS, merged=MERGED).err


def test_a_value_hidden_under_a_merged_cell_is_not_read():
    rows = [["1", "a", 1, 10], ["2", "stale", 1, 99]]
    run(rows, merged=["B2:B3", "D2:D3"])
    assert totals() == {"a": (2, 2, 1000)}


def test_a_merged_title_and_a_merged_label_of_the_total():
    rows = [["July"], NAMES[:4], *([n, "a", 1, 5] for n in "123"), ["Total", None, None, 15]]
    book = write_workbook("a.xlsx", {"s": rows}, merged=["A1:D1", "A6:C6"])
    assert ledger(cli("run", book, "--json")) == {"counted": (3, 1500), "rejected": (1, 0)}


def test_a_merged_range_as_large_as_the_sheet_is_not_walked():
    assert counted(run([["1", "a", 1, 5]], merged=["H2:XFD1048576"])) == 500


@pytest.mark.parametrize("closing", [["Result", "b", 2, 30], ["Total", None, None, 15]])
@pytest.mark.parametrize("flags", [[], ["--fill", "shop={above}"]], ids=len)
def test_a_tables_own_totals_row_need_not_be_a_sum(closing, flags):
    rows = [["1", "a", 1, 10], ["2", "b", 1, 20], closing]
    outcome = run(rows, *flags, table=Table("A1:F4", NAMES, totals_rows=1))
    assert ledger(outcome) == {"counted": (2, 3000), "rejected": (1, 0)}
    assert only(outcome.json, "totals_row")["line"] == 4


def test_the_last_row_of_a_table_without_totals_counts():
    outcome = run([["1", "a", 1, 10], ["2", "b", 1, 10]], table=Table("A1:F3", NAMES))
    assert (counted(outcome), kinds(outcome.json)) == (2000, [])


@pytest.mark.parametrize("form", ["{}", "{:.15E}"])
def test_ids_of_sixteen_digits_that_the_file_holds_are_read(form):
    # One id in ten ends in 0, and that order may have two rows like any other.
    ids = [4100200030004009, 4100200030004010, 4100200030004010, 4100200030004011]
    rows = [[Raw(f"<v>{form.format(number)}</v>"), "a", 1, 5] for number in ids]
    outcome = run(rows, "--duplicates", "sum")
    assert (counted(outcome), kinds(outcome.json)) == (2000, [])
    rows = cli("trace", "shops.csv", "--shop", "a", "--json").json["rows"]
    assert [row["order_id"] for row in rows] == list(map(str, ids))


@pytest.mark.parametrize("stored", ["4.10020003000401E+15", "4.1002000300040012E+18"])
def test_ids_that_have_lost_the_digits_that_told_them_apart_are_asked_about(stored):
    outcome = run([[Raw(f"<v>{stored}</v>"), "a", 1, amount] for amount in (5, 6)])
    assert (outcome.code, only(outcome.json, "damaged_rows")["column"]) == (1, "order_id")


@pytest.mark.parametrize(
    ("formula", "cents"),
    [("amount * (1 + item)", 11000), ("amount - amount * item", 9000)],
)
def test_merged_money_counts_once_under_a_rate_that_each_row_has(formula, cents):
    rows = [["1", "a", 1, 100, 0.1], ["1", "a", 1, None, 0.1]]
    flags = ["--duplicates", "sum", "--let", f"amount = {formula}", "--allow", "damaged_rows"]
    assert counted(run(rows, *flags, merged=["D2:D3"])) == cents


def test_a_merged_fee_counts_once_under_a_merged_rate():
    rows = [["1", "a", 1, 100, 10, 2], ["1", "a", 1, 50]]
    flags = ["--duplicates", "sum", "--let", "amount = (amount + item) * order_date"]
    assert counted(run(rows, *flags, merged=["E2:E3", "F2:F3"])) == 100 * (100 + 50 + 10) * 2


@pytest.mark.parametrize(
    ("column", "cents", "way"), [("item", 20000 + 30000, "price"), ("amount", 20000, "once")]
)
def test_a_merged_factor_that_may_be_a_sum_or_a_price_is_asked_about(column, cents, way):
    rows = [["1", "a", 1, 100, 100, 2], ["2", "a", 1, None, None, 3]]
    outcome = run(rows, "--let", f"amount = {column} * order_date", merged=["D2:D3", "E2:E3"])
    question = questions(outcome.json)["damaged_rows"]
    assert (list(offers(question).values()), way in question["message"]) == ([cents], True)


def test_a_merged_sum_inside_a_wider_merged_rate_is_not_in_doubt():
    rows = [["1", "a", 1, None, 10, 2], ["2", "a", 1], ["3", "a", 1, None, 5]]
    outcome = run(rows, "--let", "amount = item * order_date", merged=["E2:E3", "F2:F4"])
    assert list(offers(questions(outcome.json)["damaged_rows"]).values()) == [2000 + 1000]
    assert "item is merged" not in outcome.err


def test_a_merged_qty_counts_once_and_multiplies_each_rows_price():
    rows = [["1", "a", 2, 100], [None, None, None, 50]]
    run(rows, "--duplicates", "sum", "--unit-price", merged=["A2:A3", "B2:B3", "C2:C3"])
    assert totals() == {"a": (1, 2, 2 * 10000 + 2 * 5000)}


@pytest.mark.parametrize(("closing", "cents"), [(70, 7000), (80, 15000)])
def test_a_footer_adds_up_merged_money_once(closing, cents):
    rows = [["1", "a", 1, 10], ["1", "a", 1], ["2", "a", 1, 20], ["3", "a", 1, 40]]
    flags = ["--duplicates", "sum", "--fill", "shop=a", "--allow", "totals_row"]
    assert counted(run([*rows, ["4", None, 1, closing]], *flags, merged=["D2:D3"])) == cents


@pytest.mark.parametrize("formula", ["item", "join(shop, item)"])
def test_a_formula_does_not_hide_that_ids_have_lost_digits(formula):
    rows = [[n, "a", 1, 5, Raw("<v>4.10020003000401E+15</v>")] for n in "12"]
    outcome = run(rows, "--let", f"order_id = {formula}", "--duplicates", "last")
    assert (outcome.code, list(questions(outcome.json))) == (1, ["damaged_rows"])


@pytest.mark.parametrize("formula", ["item * qty if shop else -item", "item * (qty if qty else 1)"])
def test_a_merged_price_is_one_in_every_branch(formula):
    rows = [["1", "a", 2, None, 10], ["2", "a", 3]]
    assert counted(run(rows, "--strict", "--let", f"amount = {formula}", merged=["E2:E3"])) == 5000
