"""unit_price, mixed_currency, unit, repeated_total and double_negative: what the money is."""

import pytest
from answers import asked, open_questions, prices, run, settled
from exports import EXPORT, MAPPED, attempt, save
from helpers import cli, only, write
from workbooks import Styled, write_workbook

import lineage

PLAIN = "order_id,shop,qty,amount"


def priced(name, *flags, rows="1,a,3,5\n2,a,1,2\n"):
    return run(f"order_id,shop,qty,{name}\n{rows}", "--column", f"amount={name}", *flags)


@pytest.mark.parametrize(
    "name",
    ["price", "UnitPrice", "Einzelpreis", "単価", "단가", "Lineitem price", "Line item price"],
)
def test_an_amount_that_is_named_as_a_price(name):
    assert prices(priced(name), "unit_price") == {"--unit-price": 1700, "--no-unit-price": 700}


@pytest.mark.parametrize(
    ("name", "flags", "total"),
    [
        ("price", ["--unit-price"], 1700),
        ("price", ["--no-unit-price"], 700),
        ("price", ["--unit-price", "--no-unit-price"], 700),
        ("price", ["--no-unit-price", "--unit-price"], 1700),
        ("price", ["--let", "price = price * qty"], 1700),
        ("price", ["--column", "qty="], 700),
        ("price", ["--exclude", "order_id=1"], 200),
        ("Total price", [], 700),
        ("paid", [], 700),
    ],
)
def test_no_doubt_about_a_price(name, flags, total):
    assert settled(priced(name, *flags)) == total


def test_a_price_of_single_units():
    assert settled(priced("price", rows="1,a,1,5\n2,a,1,2\n")) == 700


def test_no_unit_price_is_the_keyword_at_false():
    run_id = priced("price", "--no-unit-price").json["manifest"]["run_id"]
    manifest = lineage.run("d", columns={"amount": "price"}, unit_price=False)["manifest"]
    assert (manifest["run_id"], manifest["params"]["unit_price"]) == (run_id, False)


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("currency", "GBP", "CHF"),
        ("Currency", "$", "€"),
        ("通貨", "GBP", "CHF"),
        ("x", "GBP", "CHF"),
    ],
)
def test_two_currencies(name, one, other):
    save(f"1,a,1,30,{one} 2,a,1,6,{one.lower()}", f"3,a,1,1,{other}", header=f"{PLAIN},{name}")
    totals = prices(attempt(), "mixed_currency")
    assert (totals[f"--only {name}={one}"], totals[f"--only {name}={other}"]) == (3600, 100)
    assert sorted(totals.values()) == [100, 3600, 3700]
    for words, total in totals.items():
        assert settled(attempt(*words.split())) == total


def test_two_currency_signs_under_a_longer_heading():
    save("1,a,1,30,£ 2,a,1,6,€", header=f"{PLAIN},Payment currency")
    assert asked(attempt()) == ["mixed_currency"]


def test_only_that_names_both_currencies_settles_it():
    save("1,a,1,30,GBP 2,a,1,6,CHF", header=f"{PLAIN},currency")
    assert settled(attempt("--only", "currency=GBP", "--only", "currency=CHF")) == 3600


def test_two_currencies_under_two_headings():
    write("d/1.csv", f"{PLAIN},currency\n1,a,1,30,GBP\n")
    write("d/2.csv", f"{PLAIN},ccy\n2,a,1,6,CHF\n")
    assert asked(attempt()) == ["mixed_currency"]


def test_two_currencies_in_the_formats_of_a_workbook():
    rows = [[1, "a", 1, Styled(30, '"£"#,##0.00')], [2, "a", 1, Styled(6, "#,##0.00 [$€-407]")]]
    book = write_workbook("a.xlsx", {"s": [PLAIN.split(","), *rows]})
    answers = only(cli("run", book, "--json").json, "mixed_currency")["answers"]
    totals = [settled(cli("run", book, *answer["arguments"], "--json")) for answer in answers]
    assert totals == [answer["amount_cents"] for answer in answers] == [3000, 600, 3600]


@pytest.mark.parametrize(
    ("name", "later", "flags", "total"),
    [
        ("currency", "2,a,1,6,ｇｂｐ", "", 3600),
        ("currency", "2,a,1,6,", "", 3600),
        ("currency", "2,a,0,6,CHF", "", 3000),
        ("currency", "1,a,1,6,CHF", "", 600),
        ("currency", "2,a,1,6,CHF", "--exclude currency=chf", 3000),
        ("code", "2,a,1,6,XYZ", "", 3600),
    ],
)
def test_one_currency_counts(name, later, flags, total):
    save("1,a,1,30,GBP", later, header=f"{PLAIN},{name}")
    assert settled(attempt(*flags.split())) == total


def test_allowing_two_currencies_hides_no_third():
    save("1,a,1,30,GBP 2,a,1,6,CHF", header=f"{PLAIN},currency")
    words = only(attempt().json, "mixed_currency")["answers"][-1]["arguments"]
    save("1,a,1,30,GBP 2,a,1,6,CHF 3,a,1,1,SEK", header=f"{PLAIN},currency")
    assert asked(attempt(*words)) == ["mixed_currency"]


@pytest.mark.parametrize("code", ["JPY", "KRW", "VND", "clp"])
def test_a_currency_with_no_minor_unit(code):
    save(f"1,a,1,300,{code} 2,a,1,45,{code}", header=f"{EXPORT},currency")
    assert prices(attempt(*MAPPED), "unit") == {"--decimals 0": 345, "--decimals 2": 34500}
    assert settled(attempt(*MAPPED, "--decimals", "0")) == 345
    assert settled(attempt(*MAPPED, "--decimals", "2")) == 34500


@pytest.mark.parametrize("name", ["amount_cents", "TotalCents", "Total (cents)", "cents"])
def test_an_amount_that_is_named_as_cents(name):
    assert prices(priced(name), "unit") == {"--decimals 0": 7, "--decimals 2": 700}
    assert settled(priced(name, rows="1,a,1,5.25\n")) == 525


@pytest.mark.parametrize(
    ("header", "cells", "flags", "total"),
    [
        (PLAIN, "300,JPY", [], 30000),
        (EXPORT, "300,GBP", MAPPED, 30000),
        (EXPORT, "300.50,JPY", MAPPED, 30050),
        ("order_id,shop,qty,percents", "300,GBP", ["--column", "amount=percents"], 30000),
    ],
)
def test_no_doubt_about_the_unit(header, cells, flags, total):
    save(f"1,a,1,{cells}", header=f"{header},currency")
    assert settled(attempt(*flags)) == total


def test_one_drop_in_cents():
    usual = "1,a,1,4.10 2,a,1,5.20 3,a,1,6.40"
    save(usual, "4,a,1,430 5,a,1,510 6,a,1,680")
    question = only(attempt().json, "unit")
    assert question["file"] == "2.csv" and "decimals = 0" in question["message"]
    write("feed.toml", '[[source]]\nfiles = "2.csv"\ndecimals = 0\n')
    assert settled(attempt("--options", "feed.toml")) == 1570 + 1620
    (allowing,) = question["answers"]
    assert settled(attempt(*allowing["arguments"])) == 1570 + 162000
    save(usual, "4,a,1,430 5,a,1,510 6,a,1,680", "7,a,1,440 8,a,1,520 9,a,1,690")
    assert [one["file"] for one in open_questions(attempt(*allowing["arguments"]))] == ["3.csv"]


@pytest.mark.parametrize(
    ("later", "total"),
    [("4,a,1,4 5,a,1,7", 1100), ("4,a,1,430.00 5,a,1,510.00", 94000), ("4,a,1,150", 15000)],
    ids=["whole and usual", "large with marks", "one order of 29 times the usual"],
)
def test_a_drop_that_is_not_in_cents(later, total):
    save("1,a,1,4.10 2,a,1,5.20 3,a,1,6.40", later)
    assert settled(attempt()) == 1570 + total


def test_an_orders_total_on_each_of_its_rows():
    save(" ".join(f"{n},a,{qty},{10 * n}" for n in (1, 2, 4) for qty in (1, 2)))
    once, each = only(attempt("--duplicates", "sum").json, "repeated_total")["answers"]
    for answer, total in [(once, 7000), (each, 14000)]:
        outcome = attempt("--duplicates", "sum", *answer["arguments"])
        assert answer["amount_cents"] == settled(outcome) == total


def test_allowing_one_repeated_column_hides_no_other():
    save(
        " ".join(f"{n},a,{q},{10 * n},1" for n in (1, 2, 4) for q in (1, 2)), header=f"{PLAIN},post"
    )
    flags = ["--duplicates", "sum", "--add", "post", "--allow", "repeated_total:amount"]
    assert [one["column"] for one in open_questions(attempt(*flags))] == ["post"]


def test_a_negative_column_that_is_subtracted():
    save("1,a,1,30,-2,-1 2,a,1,6,0,0", header=f"{PLAIN},fee,tax")
    turning, allowing = only(attempt("--subtract", "fee").json, "double_negative")["answers"]
    for answer, total in [(turning, 3400), (allowing, 3800)]:
        flags = ["--subtract", "fee", *answer["arguments"]]
        assert answer["amount_cents"] == settled(attempt(*flags)) == total
        assert [one["column"] for one in open_questions(attempt(*flags, "--subtract", "tax"))] == [
            "tax"
        ]


def test_converting_one_currency_leaves_the_question_of_the_others():
    text = "order_id,shop,qty,amount,currency\nA,s,1,10.50,USD\nB,s,1,10.00,EUR\n"
    converting = ["--let", 'amount = amount * 1.1 if currency == "EUR" else amount']
    assert settled(run(text, *converting)) == 1050 + 1100
    offered = prices(run(f"{text}C,s,1,1000,JPY\n", *converting), "mixed_currency")
    assert offered["--only currency=USD --only currency=EUR"] == 1050 + 1100


@pytest.mark.parametrize("odd", ["-", "N/A", "BTC"])
def test_one_odd_cell_does_not_hide_a_column_of_currencies(odd):
    text = f"order_id,shop,qty,amount,unit\n1,s,1,10.00,USD\n2,s,1,20.00,EUR\n3,s,1,0.00,{odd}\n"
    assert prices(run(text), "mixed_currency")["--only unit=EUR"] == 2000


def test_the_fee_of_a_refund_does_not_hide_a_double_negative():
    text = "order_id,shop,qty,amount,fee\nA,s,1,100,-3\nB,s,1,50,-2\nC,s,1,-100,3\n"
    offered = prices(run(text, "--subtract", "fee"), "double_negative")
    assert offered["--let fee = -fee"] == 100 * (97 + 48 - 97)


def test_a_refunded_order_does_not_hide_a_repeated_total():
    rows = "A,s,1,10 A,s,1,10 B,s,1,20 B,s,1,20 C,s,1,31 C,s,1,31 D,s,1,8 D,s,1,-8"
    text = "order_id,shop,qty,amount\n" + rows.replace(" ", "\n") + "\n"
    offered = prices(run(text, "--duplicates", "sum"), "repeated_total")
    assert min(offered.values()) == 100 * (10 + 20 + 31 + 8 - 8)
