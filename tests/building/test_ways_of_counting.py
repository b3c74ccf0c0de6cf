"""Where a total depends on what the rows mean, each reading is shown and none is recommended."""

import re

import pytest
from answers import asked, counted, prices, run, settled, warnings
from helpers import HEADER, cli, only, write

FEES = "order_id,shop,qty,amount,fee\n"
SUM = ["--duplicates", "sum"]


def first_total(outcome, kind):
    return only(outcome.json, kind)["answers"][0]["amount_cents"]


def orders(repeating, differing=0):
    """Order n has two rows: both of n + 1 units, or else of 100 and 200."""
    amounts = [(n + 1, n + 1) for n in range(repeating)] + [(100, 200)] * differing
    return HEADER + "".join(f"{n},a,1,{x}\n{n},a,2,{y}\n" for n, (x, y) in enumerate(amounts))


@pytest.mark.parametrize(
    ("repeating", "differing", "asks"),
    [(2, 0, False), (3, 0, True), (9, 1, True), (8, 1, False), (17, 2, False), (18, 2, True)],
)
def test_a_total_on_every_row_of_nine_orders_in_ten(repeating, differing, asks):
    text, rule = orders(repeating, differing), "sum" if differing else "last-drop"
    assert asked(run(text, "--duplicates", rule)) == ["repeated_total"] * asks
    outcome = run(text, "--duplicates", rule, "--allow", "repeated_total:amount")
    assert settled(outcome) == 100 * (repeating * (repeating + 1) + 300 * differing)


def test_the_question_gives_the_column_and_the_total_with_it_once():
    text = orders(4).replace("amount", "Paid") + "x,b,1,0.37\n"
    outcome = run(text, *SUM, "--column", "amount=Paid")
    assert only(outcome.json, "repeated_total")["column"] == "Paid"
    assert prices(outcome, "repeated_total") == {
        "--let Paid = Paid if first() else 0": 100 * (1 + 2 + 3 + 4) + 37,
        "--allow repeated_total:Paid": 200 * (1 + 2 + 3 + 4) + 37,
    }


@pytest.mark.parametrize(("flag", "once"), [("--add", 9000 + 450), ("--subtract", 9000 - 450)])
def test_a_repeated_fee(flag, once):
    text = FEES + "".join(f"{n},a,1,{x},1.50\n" for x in (10, 20) for n in range(3))
    finding = only(run(text, *SUM, flag, "fee").json, "repeated_total")
    assert (finding["column"], finding["answers"][0]["amount_cents"]) == ("fee", once)


def test_a_repeated_total_is_seen_in_a_computed_amount_and_by_workers():
    write("d/b.csv", HEADER + "x,a,1,0.25\n")
    outcome = run(orders(3), *SUM, "--let", "amount = amount * 2", "--jobs", "2")
    assert first_total(outcome, "repeated_total") == 2 * (100 + 200 + 300 + 25)


@pytest.mark.parametrize("fees", [("0.00", "0.00"), ("", ""), ("5", "")])
def test_a_fee_of_nothing_or_on_one_row_is_no_repeat(fees):
    text = FEES + "".join(f"{n},a,1,10,{fees[0]}\n{n},a,1,20,{fees[1]}\n" for n in range(5))
    assert settled(run(text, *SUM, "--add", "fee")) == 5 * (3000 + 500 * ("5" in fees))


def test_orders_with_no_fee_do_not_hide_a_repeated_one():
    text = FEES + "".join(f"{n},a,1,{x},{3 * (n < 4)}\n" for x in (10, 20) for n in range(10))
    finding = only(run(text, *SUM, "--add", "fee").json, "repeated_total")
    assert finding["answers"][0]["amount_cents"] == 10 * 3000 + 4 * 300


def test_an_order_that_is_left_out_whole_has_its_first_row_too():
    text = FEES + "1,a,1,10,3\n1,a,1,20,3\n2,b,1,40,5\n2,b,1,80,5\n"
    formula = "amount = amount + (fee if first() else 0)"
    ledger = run(text, *SUM, "--let", formula, "--exclude", "shop=b").json["manifest"]["ledger"]
    assert ledger["counted"]["amount_cents"] == 1000 + 2000 + 300
    assert ledger["excluded"]["amount_cents"] == 4000 + 8000 + 500


def test_rows_that_do_not_count_are_no_repeat():
    assert settled(run(orders(5), *SUM, "--min-qty", "2")) == 1500
    write("d/b.csv", HEADER + "".join(f"{n},a,1,{n + 1}\n" for n in range(5)))
    assert settled(cli("run", "d", "--duplicates", "last-drop", "--json")) == 1500


@pytest.mark.parametrize(
    ("first", "second", "asks"),
    [("-1.25", "(2.00)", True), ("-1.25", "0", True), ("-1.25", "0.01", False), ("0", "", False)],
)
def test_subtracting_a_column_that_is_never_positive(first, second, asks):
    write("d/b.csv", FEES + f"2,a,1,20,{second}\n")
    outcome = run(FEES + f"1,a,1,10,{first}\n", "--subtract", "fee")
    assert asked(outcome) == ["double_negative"] * asks


def test_a_double_negative_gives_the_totals_of_the_rows_that_count():
    text = FEES + "1,a,1,70,-9\n2,a,0,500,-50\n3,b,1,20,-0.75\n1,a,1,40,-2\n"
    last = ["--duplicates", "last"]
    assert prices(run(text, *last, "--subtract", "fee"), "double_negative") == {
        "--let fee = -fee": 6000 - 275,
        "--allow double_negative:fee": 6000 + 275,
    }
    assert settled(run(text, *last, "--add", "fee")) == 6000 - 275


COUNTING = "duplicates|add|subtract|unit-price|min-qty|exclude|only|where|let|key"
ADVICE = re.compile(rf"(?i)\b(use|try|pass|give|add|needs?|should|rerun)\b[^.;]*--({COUNTING})\b")


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (orders(4), []),
        (orders(0, 4), []),
        (orders(4), SUM),
        (HEADER + "1,a,1,5\n1,b,1,6\n", []),
        (HEADER + "1,a,1,5\n2,a,-1,-5\n", []),
        (HEADER + "1,a,0,5\n", []),
        (FEES + "1,a,1,5,-1\n", ["--subtract", "fee"]),
        (FEES + "1,a,1,5,x\n1,a,1,6,\n", [*SUM, "--exclude", "fee=x"]),
        (FEES + "1,a,1,5,\n2,a,1,6,\n3,a,1,11,Subtotal\n4,b,1,1,\n", []),
        ("order_id,shop,qty,unit_price\n1,a,2,5\n", []),
        ("order_id,shop,qty,debit,credit\n1,a,2,5,\n", []),
    ],
    ids=range(11),
)
def test_no_message_recommends_a_way_of_counting(text, flags):
    outcome = run(text, *flags)
    assert outcome.json["findings"]
    for finding in outcome.json["findings"]:
        assert not ADVICE.search(finding["message"])


@pytest.mark.parametrize("rule", ["sum", "last-drop"])
def test_a_key_for_the_items_does_not_hide_a_repeated_total(rule):
    rows = "".join(f"{n},a,1,30,{sku}\n" for n in range(3) for sku in "xy")
    outcome = run(f"order_id,shop,qty,amount,sku\n{rows}", "--duplicates", rule, "--key", "sku")
    assert first_total(outcome, "repeated_total") == 3 * 3000


def test_a_total_that_depends_on_how_parts_round_is_exact():
    outcome = run(FEES + "1,a,1,10.00,-0.305\n", "--subtract", "fee", "--round", "half-up")
    assert first_total(outcome, "double_negative") == 970  # 9.695, rounded as a whole


def test_ids_that_start_again_in_each_drop_repeat_no_total():
    for month in (1, 2):
        rows = "".join(f"S{n},a,1,{10 * n},{month}\n" for n in (1, 2, 3))
        outcome = run(
            f"order_id,shop,qty,amount,m\n{rows}", *SUM, "--key", "m", name=f"{month}.csv"
        )
    assert (counted(outcome), warnings(outcome)) == (12000, [])
