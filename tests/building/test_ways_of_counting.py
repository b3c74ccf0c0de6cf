"""Where a total depends on what the rows mean, each reading is shown and none is recommended."""

import re

import pytest
from answers import counted, run, warnings
from helpers import HEADER, cli, only, write

FEES = "order_id,shop,qty,amount,fee\n"
SUM = ["--duplicates", "sum"]


def orders(repeating, differing=0):
    """Order n has two rows: both of n + 1 units, or else of 100 and 200."""
    amounts = [(n + 1, n + 1) for n in range(repeating)] + [(100, 200)] * differing
    return HEADER + "".join(f"{n},a,1,{x}\n{n},a,2,{y}\n" for n, (x, y) in enumerate(amounts))


@pytest.mark.parametrize(
    ("repeating", "differing", "warns"),
    [(2, 0, False), (3, 0, True), (9, 1, True), (8, 1, False), (17, 2, False), (18, 2, True)],
)
def test_a_total_on_every_row_of_nine_orders_in_ten(repeating, differing, warns):
    outcome = run(orders(repeating, differing), "--duplicates", "sum" if differing else "last-drop")
    assert warnings(outcome) == ["repeated_total"] * warns
    assert counted(outcome) == 100 * (repeating * (repeating + 1) + 300 * differing)


def test_the_warning_gives_the_column_and_the_total_with_it_once():
    text = orders(4).replace("amount", "Paid") + "x,b,1,0.37\ny,b,0,50\n"
    finding = only(run(text, *SUM, "--column", "amount=Paid").json, "repeated_total")
    assert finding["column"] == "Paid"
    assert "10.37" in finding["message"]  # 1 + 2 + 3 + 4 + 0.37


@pytest.mark.parametrize(("flag", "once"), [("--add", "94.50"), ("--subtract", "85.50")])
def test_a_repeated_fee(flag, once):
    text = FEES + "".join(f"{n},a,1,{x},1.50\n" for x in (10, 20) for n in range(3))
    finding = only(run(text, *SUM, flag, "fee").json, "repeated_total")
    assert (finding["column"], once in finding["message"]) == ("fee", True)  # 90 and 3 * 1.50


def test_a_repeated_total_is_seen_in_a_computed_amount_and_by_workers():
    write("d/b.csv", HEADER + "x,a,1,0.25\n")
    outcome = run(orders(3), *SUM, "--let", "amount = amount * 2", "--jobs", "2")
    assert "12.50" in only(outcome.json, "repeated_total")["message"]


@pytest.mark.parametrize("fees", [("0.00", "0.00"), ("", ""), ("5", "")])
def test_a_fee_of_nothing_or_on_one_row_is_no_repeat(fees):
    text = FEES + "".join(f"{n},a,1,10,{fees[0]}\n{n},a,1,20,{fees[1]}\n" for n in range(5))
    assert warnings(run(text, *SUM, "--add", "fee")) == []


def test_orders_with_no_fee_do_not_hide_a_repeated_one():
    text = FEES + "".join(f"{n},a,1,{x},{3 * (n < 4)}\n" for x in (10, 20) for n in range(10))
    finding = only(run(text, *SUM, "--add", "fee").json, "repeated_total")
    assert "312.00" in finding["message"]  # 10 orders of 30, and 4 fees of 3


def test_an_order_that_is_left_out_whole_has_its_first_row_too():
    text = FEES + "1,a,1,10,3\n1,a,1,20,3\n2,b,1,40,5\n2,b,1,80,5\n"
    formula = "amount = amount + (fee if first() else 0)"
    ledger = run(text, *SUM, "--let", formula, "--exclude", "shop=b").json["manifest"]["ledger"]
    assert ledger["counted"]["amount_cents"] == 1000 + 2000 + 300
    assert ledger["excluded"]["amount_cents"] == 4000 + 8000 + 500


def test_rows_that_do_not_count_are_no_repeat():
    assert warnings(run(orders(5), *SUM, "--min-qty", "2")) == []
    write("d/b.csv", HEADER + "".join(f"{n},a,1,{n + 1}\n" for n in range(5)))
    assert "repeated_total" not in warnings(cli("run", "d", "--duplicates", "last-drop", "--json"))


@pytest.mark.parametrize(
    ("first", "second", "warns"),
    [("-1.25", "(2.00)", True), ("-1.25", "0", True), ("-1.25", "0.01", False), ("0", "", False)],
)
def test_subtracting_a_column_that_is_never_positive(first, second, warns):
    write("d/b.csv", FEES + f"2,a,1,20,{second}\n")
    outcome = run(FEES + f"1,a,1,10,{first}\n", "--subtract", "fee")
    assert warnings(outcome) == ["double_negative"] * warns


def test_a_double_negative_gives_the_other_total_of_the_rows_that_count():
    text = FEES + "1,a,1,70,-9\n2,a,0,500,-50\n3,b,1,20,-0.75\n1,a,1,40,-2\n"
    outcome = run(text, "--subtract", "fee")
    finding = only(outcome.json, "double_negative")
    assert (counted(outcome), finding["column"]) == (6000 + 275, "fee")
    assert "57.25" in finding["message"]
    assert "double_negative" not in warnings(run(text, "--add", "fee"))


def test_a_repeated_id_shows_the_total_of_each_reading():
    write("d/0.csv", HEADER + "1,a,1,1.01\n")
    message = only(run(HEADER + "1,a,1,20\n1,a,1,300\n").json, "repeated_id")["message"]
    assert all(total in message for total in ["1.01", "300.00", "320.00", "321.01"])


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
        assert finding["kind"] != "next_try" or not re.search(f"--({COUNTING})", finding["message"])


@pytest.mark.parametrize("rule", ["sum", "last-drop"])
def test_a_key_for_the_items_does_not_hide_a_repeated_total(rule):
    rows = "".join(f"{n},a,1,30,{sku}\n" for n in range(3) for sku in "xy")
    outcome = run(f"order_id,shop,qty,amount,sku\n{rows}", "--duplicates", rule, "--key", "sku")
    assert "90.00" in only(outcome.json, "repeated_total")["message"]


def test_a_warning_on_a_column_gives_that_columns_money():
    rows = "".join(f"{n},a,1,{amount},-5\n" for n in range(3) for amount in (10, 20))
    outcome = run(FEES + rows, *SUM, "--subtract", "fee")
    assert only(outcome.json, "repeated_total")["amount_cents"] == 3 * 500
    assert only(outcome.json, "double_negative")["amount_cents"] == 6 * 500


def test_a_total_that_depends_on_how_parts_round_is_not_given_as_exact():
    outcome = run(FEES + "1,a,1,10.00,-0.305\n", "--subtract", "fee", "--round", "half-up")
    assert "would be about 9." in only(outcome.json, "double_negative")["message"]


def test_ids_that_start_again_in_each_drop_repeat_no_total():
    for month in (1, 2):
        rows = "".join(f"S{n},a,1,{10 * n},{month}\n" for n in (1, 2, 3))
        outcome = run(
            f"order_id,shop,qty,amount,m\n{rows}", *SUM, "--key", "m", name=f"{month}.csv"
        )
    assert (counted(outcome), warnings(outcome)) == (12000, [])
