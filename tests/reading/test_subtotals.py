"""Subtotals among the rows, as a sheet that was made for printing has them."""

import random

import pytest
from answers import ledger, offers, questions
from helpers import HEADER, cli, kinds, only, totals, write
from internals import set_sizes

import lineage

SHEET = """store,item,amount
a,tea,10
,cup,25
,{label},35
b,pot,70
,{label},70
c,tea,10
,cup,25
,tray,40
,{label},75
,{label},180
"""
ITEMS = 10 + 25 + 70 + 10 + 25 + 40
SHEET_FLAGS = ["--column", "shop=store", "--column", "qty=", "--decimals", "0"]
SHEET_FLAGS += ["--fill", "order_id={row}", "--fill", "store={above}"]
BLOCKS = "1,a,1,10\n2,a,1,25\n,,,35\n3,b,1,7\n4,b,1,9\n,,,16\n"


def run(text, *flags):
    return cli("run", write("d/a.csv", text), *flags, "--json")


@pytest.mark.parametrize("label", ["小計", "合　計", "합계", "Subtotal", "計", "Summe"])
def test_labelled_subtotals_are_rejected(label):
    outcome = run(SHEET.format(label=label), *SHEET_FLAGS)
    assert ledger(outcome) == {"counted": (6, ITEMS), "rejected": (4, 0)}
    notes = [found["line"] for found in outcome.json["findings"] if found["kind"] == "totals_row"]
    assert notes == [4, 6, 10, 11]
    assert lineage.verify("shops.csv")["ok"]


def test_subtotals_with_a_longer_label_are_asked_about():
    question = only(run(SHEET.format(label="a Total"), *SHEET_FLAGS).json, "totals_row")
    assert (question["line"], question["rows"], question["amount_cents"]) == (4, 4, 2 * ITEMS)
    assert offers(question)["--exclude item=a Total"] == ITEMS


@pytest.mark.parametrize("label", ["a Total", "小計"])
def test_excluded_subtotals_need_no_question_and_are_not_said_to_be_absent(label):
    outcome = run(SHEET.format(label=label), *SHEET_FLAGS, "--exclude", f"item={label}")
    assert ledger(outcome)["counted"] == (6, ITEMS)
    assert "no_match" not in kinds(outcome.json)


@pytest.mark.parametrize("item", ["時計", "시계", "totally new"])
def test_an_item_that_costs_as_much_as_those_above_is_no_subtotal(item):
    assert "totals_row" not in kinds(run(SHEET.format(label=item) + "d,x,1\n", *SHEET_FLAGS).json)


def test_subtotals_without_a_label_are_known_by_their_blanks():
    fills = ["--fill", "order_id={row}", "--fill", "shop={above}", "--fill", "qty=1"]
    question = only(run(HEADER + BLOCKS, *fills).json, "totals_row")
    assert (question["rows"], question["amount_cents"]) == (2, 3500 + 1600)


def test_a_refusal_names_subtotals_and_offers_no_fill_that_would_count_them():
    outcome = run(HEADER + BLOCKS)
    assert (outcome.code, kinds(outcome.json)) == (1, ["bad_row", "bad_row"])
    assert "is a totals row, the sum of the 2 rows above it" in outcome.out
    assert "--fill" not in outcome.out


def test_any_number_of_subtotals_may_be_skipped_and_they_hold_no_money():
    blocks = "".join(f"{n}a,a,1,1\n{n}b,a,1,2\n,,,3\n" for n in range(15))
    outcome = run(HEADER + blocks, "--bad-rows", "skip")
    assert (outcome.code, set(kinds(outcome.json))) == (0, {"bad_row"})
    assert totals() == {"a": (30, 30, 15 * 300)}


@pytest.mark.parametrize("orders", [3, 1500])
def test_a_total_above_a_footnote_is_not_rejected_money(orders):
    rows = "".join(f"{n},a,1,7\n" for n in range(orders))
    report = run(f"{HEADER}{rows},,,{7 * orders}\nTax included,,,\n", "--bad-rows", "skip").json
    assert kinds(report) == ["totals_row", "bad_row"]
    assert totals() == {"a": (orders, orders, 700 * orders)}


def test_a_drop_that_is_read_in_pieces_has_the_same_question(monkeypatch):
    blocks = "".join(f"{n}a,a,1,1\n{n}b,a,1,2\nTotal {n},a,2,3\n" for n in range(200))
    whole = only(run(HEADER + blocks).json, "totals_row")
    set_sizes(monkeypatch, large_drop=100, piece=500)
    assert only(run(HEADER + blocks).json, "totals_row") == whole
    assert (whole["rows"], whole["amount_cents"]) == (200, 200 * 300)


def test_a_journal_whose_entries_cancel_has_no_subtotals():
    rng = random.Random(1)
    lines = ["order_id,shop,qty,amount,memo"]
    for entry in range(2000):
        debits = [rng.choice([10, 20, 30, 50]) for _ in range(3)]
        for amount in [*debits, -sum(debits)]:
            lines.append(f"{entry},a,1,{amount},{rng.choice(['', 'memo', 'memo'])}")
    report = run("\n".join(lines) + "\n", "--duplicates", "sum", "--fill", "shop=a").json
    assert "totals_row" not in kinds(report)


def test_a_skipped_subtotal_does_not_hide_a_total_that_counts():
    rows = "1,A,1,10\n2,A,1,20\n3,A,1,30\n,A,3,60\n4,B,1,5\n5,B,1,7\nALL,ALL,5,72\n"
    outcome = run(HEADER + rows, "--bad-rows", "skip")
    assert outcome.code == 1, totals()
    assert offers(questions(outcome.json)["totals_row"])["--exclude order_id=ALL"] == 7200


@pytest.mark.parametrize(("shops", "orders"), [("A", 2), ("AB", 1500)])
def test_labelled_totals_of_short_and_of_long_blocks(shops, orders):
    blocks = (
        "".join(f"{shop}{n},{shop},1,7\n" for n in range(orders))
        + f"Total {shop},{shop},{orders},{7 * orders}\n"
        for shop in shops
    )
    question = only(run(HEADER + "".join(blocks)).json, "totals_row")
    assert (question["rows"], question["amount_cents"]) == (len(shops), 700 * orders * len(shops))


def test_a_shop_may_be_called_total():
    assert kinds(run(HEADER + "1,Total,1,5\n2,Total,1,5\n3,Total,1,9\n").json) == []


def test_subtotals_of_price_times_qty_are_asked_about():
    rows = "1,a,2,10\n2,a,3,5\n,,5,35\n3,b,2,7\n4,b,2,9\n,,4,32\n"
    flags = ["--unit-price", "--fill", "order_id={row}", "--fill", "shop={above}"]
    assert only(run(HEADER + rows, *flags).json, "totals_row")["rows"] == 2


def test_an_id_that_names_a_total_is_asked_about_wherever_it_stands():
    question = only(run(HEADER + "March total,a,2,99\n1,a,1,5\n2,a,1,7\n").json, "totals_row")
    assert offers(question)["--exclude order_id=March total"] == 1200


def test_a_subtotal_by_chance_does_not_spoil_the_closing_total():
    text = "order_id,shop,qty,amount,memo\n1,a,1,5,x\n2,a,1,5,x\n3,a,1,10,\n4,a,1,7,x\n,,,27,\n"
    assert ledger(run(text)) == {"counted": (4, 2700), "rejected": (1, 0)}


def test_a_common_brand_that_adds_up_once_is_not_rejected():
    rows = "1,a,1,5,x\n2,a,1,5,x\n3,a,1,10,Total\n4,a,1,7,Total\n5,a,1,9,Total\n"
    outcome = run("order_id,shop,qty,amount,brand\n" + rows, "--allow", "totals_row")
    assert ledger(outcome) == {"counted": (5, 3600)}


def test_each_shop_may_have_its_total_on_top():
    rows = "Total,a,2,3\n1,a,1,1\n2,a,1,2\nTotal,b,2,12\n3,b,1,4\n4,b,1,8\n"
    assert ledger(run(HEADER + rows)) == {"counted": (4, 1500), "rejected": (2, 0)}


def test_too_many_subtotals_to_name_one_by_one_are_still_asked_about():
    blocks = "".join(f"{n}a,a,1,1\n{n}b,a,1,2\n,a,2,3\n" for n in range(400))
    question = only(run(HEADER + blocks, "--fill", "order_id={row}").json, "totals_row")
    assert (question["rows"], len(question["answers"])) == (400, 1)
