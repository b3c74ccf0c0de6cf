"""Cells and rows as exporters write them: each gives the right number, a question or a refusal."""

import json
from pathlib import Path

import pytest
from answers import offers, questions
from helpers import HEADER, cli, kinds, only, totals, write

import lineage

WITH_MEMO = "order_id,shop,qty,amount,memo\n"
THREE_ROWS = "1,a,1,10.00\n2,a,2,20.00\n3,a,3,30.50\n"
THEIR_SUM = 1000 + 2000 + 3050
COMMA = ["--decimal-mark", ","]


def run(text, *flags, name="a.csv"):
    return cli("run", write(f"d/{name}", text), *flags, "--json")


def sign(text):
    return ["--currency-sign", text]


def ids_of(shop):
    return sorted(row["order_id"] for row in lineage.trace("shops.csv", shop=shop)["rows"])


@pytest.mark.parametrize(
    ("cell", "flags", "cents"),
    [
        *[(cell, [], 2000) for cell in ("20.-", "20.–", "20.—", "20.--", "20.––", "２０．－")],
        *[(cell, COMMA, 2000) for cell in ("20,-", "20,--", "20,–")],
        *[(cell, [], -2000) for cell in ("20-", "20.00-", "20.0-", "-20.-", "(20.-)")],
        ("20,00-", COMMA, -2000),
        ("1'200.-", [], 120000),
        ("1.200,-", COMMA, 120000),
        ("CHF 20.-", sign("CHF"), 2000),
        ("20,- €", [*COMMA, *sign("€")], 2000),
        ("$.50", sign("$"), 50),
        ("Rs50", sign("Rs"), 5000),
        ("Rs 0.50", sign("Rs"), 50),
        ("Rs.50", sign("Rs."), 5000),
        ("Rs. 1,200.50", sign("Rs."), 120050),
        ("'-40.00", [], -4000),
        ("'+40.00", [], 4000),
        ("'-40,00", COMMA, -4000),
        ("'-$40.00", sign("$"), -4000),
        ('="-40.00"', [], -4000),
    ],
)
def test_an_amount(cell, flags, cents):
    outcome = run(f"order_id;shop;qty;amount\n1;a;1;{cell}\n2;b;1;3\n", *flags)
    assert (outcome.code, kinds(outcome.json)) == (0, [])
    assert totals() == {"a": (1, 1, cents), "b": (1, 1, 300)}


@pytest.mark.parametrize(
    ("cell", "flags"),
    [
        ("20,-", []),
        ("20.-", COMMA),
        (".-", []),
        ("=40+2", []),
        *[(cell, sign("Rs")) for cell in ("Rs.50", "-Rs.50", "Rs. 50", "Rs.1,200.50")],
        ("руб.50", sign("руб")),
        ("रु.50", sign("रु")),  # the letter ends in a vowel mark
    ],
)
def test_an_amount_that_is_a_bad_row(cell, flags):
    outcome = run(f"order_id;shop;qty;amount\n1;a;1;{cell}\n", *flags)
    finding = only(outcome.json, "bad_row")
    assert (outcome.code, finding["line"], finding["column"]) == (1, 2, "amount")
    assert cell in finding["message"]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + '="00452",a,1,5.00\n',
        HEADER + '"=""00452""",a,1,5.00\n',
        HEADER + '="00452",="a",="1",="5.00"\n',
        '="order_id",="shop",="qty",="amount"\n="00452",a,1,5.00\n',
        (HEADER + '="00452",a,1,5.00\n').replace(",", "\t"),
    ],
)
def test_a_guarded_id_is_the_same_order_as_the_plain_one(text):
    write("d/0.csv", HEADER + "00452,a,1,9.00\n")
    write("d/1.csv", text)
    lineage.run("d")
    assert (totals(), ids_of("a")) == ({"a": (1, 1, 500)}, ["00452", "00452"])


def test_a_guarded_qty_is_a_number_but_a_name_keeps_its_apostrophe():
    assert run(HEADER + "1,'t Hoekje,'-2,'-40.00\n", "--min-qty", "none").code == 0
    assert totals() == {"'t Hoekje": (1, -2, -4000)}


@pytest.mark.parametrize(("title", "end"), [("", "\n"), ("March\n", "\r\n")])
@pytest.mark.parametrize(
    "shops",
    [
        ('"Big" Deli', "b", "c"),
        ('"open', "b", "c"),
        ("a", "b", '"open'),
        ('"one', '"two', "c"),
        ('12" Pizza', '"Big" Deli', '7"'),
    ],
)
def test_bare_quotes_between_tabs_are_characters(shops, title, end):
    rows = [f"{n}\t{shop}\t1\t{n}.00" for n, shop in enumerate(shops, 1)]
    text = title + end.join([HEADER.strip().replace(",", "\t"), *rows, ""])
    outcome = run(text, name="a.tsv")
    assert (outcome.code, kinds(outcome.json)) == (0, [])
    assert totals() == {shop: (1, 1, 100 * n) for n, shop in enumerate(shops, 1)}


def test_well_quoted_cells_between_tabs_stay_quoted():
    assert run((HEADER + '1,"a,b",1,5\n2,"c ""d""",1,6\n').replace(",", "\t")).code == 0
    assert totals() == {"a\tb": (1, 1, 500), 'c "d"': (1, 1, 600)}


@pytest.mark.parametrize(
    "text",
    [(HEADER + '1,"open,1,5\n2,b,1\n').replace(",", "\t"), HEADER + '1,"open,1,5\n2,b,1,6\n'],
)
def test_any_other_unclosed_quote_is_refused(text):
    assert run(text, "--bad-rows", "skip").code == 1


@pytest.mark.parametrize(
    ("above", "flags", "asks"),
    [
        ("7,a,1,5.00,gift", [], True),
        ("7,a,1,5.00,", [], True),
        ("7,a,1,5.00", [], True),
        ("7,,1,5.00,", [], True),
        ('7,a,1,"1,200.00",', [], True),
        ("7,a,1,$5.00,", sign("$"), True),
        ("7,a,1,500円,", sign("円"), True),
        ("7,a,1,CHF 5.00,", sign("CHF"), True),
        ("Orders of March 2026,,,,", [], False),
        ("Exported,2026-03-01,,,", [], False),
        ("Page,1", [], False),
    ],
)
def test_a_row_above_the_header(above, flags, asks):
    text = f"{above}\n{WITH_MEMO}1,a,1,3,\n"
    outcome = run(text, *flags)
    assert (outcome.code, kinds(outcome.json)) == (asks, ["damaged_rows"] * asks)
    if asks:
        ((words, cents),) = offers(questions(outcome.json)["damaged_rows"]).items()
        assert (cents, run(text, *flags, *words.split()).code) == (300, 0)
    assert totals() == {"a": (1, 1, 300)}


@pytest.mark.parametrize(
    ("rows", "flags", "asks"),
    [
        ("1,a,1,1,200.00\n2,a,1,5.00,gift\n", [], True),
        ("1,a,1,1,200.00\n2,a,1,5.00,\n", [], True),
        ("1,a,1,-1,200.00\n2,a,1,5.00,\n", [], True),
        ("1,a,1,$1,200.00\n2,a,1,$5.00,\n", sign("$"), True),
        ("1,a,1,12,000\n2,a,1,500,gift\n", ["--decimals", "0"], True),
        ("1,a,1,1,200.00\n2,a,1,5.00,test\n", ["--exclude", "memo=test"], True),
        ("1,a,1,1,200.00\n2,a,1,2,300.00\n3,a,1,5.00,\n", [], True),
        ("1,a,1,1,200.00,\n2,a,1,2,300.00,\n", [], True),
        ('1,a,1,"1,200.00",\n2,a,1,5.00,gift\n', [], False),
        ("1,a,1,1,200.00\n2,a,1,5.00,7.50\n", [], False),
        ("1,a,1,1.00,200.00\n2,a,1,5.00,\n", [], False),
        ("1,a,1,1,2026-03-01\n2,a,1,5,\n", [], False),
    ],
)
def test_an_amount_cut_in_two_at_its_comma(rows, flags, asks):
    outcome = run(WITH_MEMO + rows, *flags)
    found = [(finding["kind"], finding["line"]) for finding in outcome.json["findings"]]
    assert (outcome.code, found) == (asks, [("damaged_rows", 2)] * asks)


@pytest.mark.parametrize("flags", [[], ["--bad-rows", "skip"], ["--duplicates", "sum"]])
@pytest.mark.parametrize(
    "last",
    [",,,60.50", "Total,,6,60.50", ",Total,,60.5", " , ,6,60.50\n,,,", ",,,60.50000000000001"],
)
def test_a_closing_totals_row_is_booked_as_rejected(last, flags):
    report = run(f"{HEADER}{THREE_ROWS}{last}\n", *flags).json
    note = only(report, "totals_row")
    assert (kinds(report), note["severity"], note["line"]) == (["totals_row"], "note", 5)
    assert report["manifest"]["ledger"]["rejected"] == {"rows": 1, "amount_cents": 0}
    assert totals() == {"a": (3, 1 + 2 + 3, THEIR_SUM)}
    assert lineage.verify("shops.csv")["ok"]
    assert [row["line"] for row in lineage.trace("shops.csv")["rows"]] == [5]


@pytest.mark.parametrize(
    ("flags", "cents"),
    [
        (["--unit-price"], 1 * 1000 + 2 * 2000 + 3 * 3050),
        (["--min-qty", "2"], 2000 + 3050),
        (["--decimals", "0", "--round", "half-up"], 10 + 20 + 31),
    ],
)
def test_a_totals_row_is_the_sum_of_the_cells_as_written(flags, cents):
    assert kinds(run(f"{HEADER}{THREE_ROWS},,,60.50\n", *flags).json) == ["totals_row"]
    assert totals()["a"][2] == cents


def test_a_totals_row_in_json_lines():
    rows = [{"order_id": n, "shop": "a", "qty": 1, "amount": n} for n in (1, 2, 4)]
    text = "".join(json.dumps(row) + "\n" for row in [*rows, {"amount": 1 + 2 + 4}])
    assert kinds(run(text, name="a.jsonl").json) == ["totals_row"]
    assert totals() == {"a": (3, 3, 700)}


def test_a_totals_row_is_kept_from_contracts_and_probe():
    columns = [{"name": "order_id", "nullable": False}, {"name": "amount", "max": 40}]
    columns += [{"name": "shop"}, {"name": "qty"}]
    contract = write("c.json", json.dumps({"required_columns": columns}))
    flags = ["--contract", contract, "--conformed", "rows.jsonl"]
    assert kinds(run(f"{HEADER}{THREE_ROWS},,,60.50\n", *flags).json) == ["totals_row"]
    assert len(Path("rows.jsonl").read_bytes().splitlines()) == 3
    report = lineage.probe("shops.csv")
    assert (report["ok"], report["total_rows"]) == (True, 3)


def test_a_totals_row_is_not_rejected_money():
    report = run(f"{HEADER}{THREE_ROWS}4,a,x,9.00\n,,,69.50\n", "--bad-rows", "skip").json
    assert only(report, "totals_row")["line"] == 6
    assert only(report, "rejected_money")["amount_cents"] == 900


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param("1,a,1,10\n2,a,1,20\n,,,30\n", id="of two rows"),
        pytest.param(THREE_ROWS + ",,,60.50\n4,a,1,1\n", id="not last"),
        pytest.param(THREE_ROWS + ",,,60.51\n", id="a cent off"),
        pytest.param(THREE_ROWS + ",,,-60.50\n", id="other sign"),
        pytest.param("1,a,1,10\n2,a,1,20\n3,a,1,-30\n,Total,,\n", id="no amount"),
    ],
)
def test_what_is_no_totals_row_is_a_bad_row(rows):
    outcome = run(HEADER + rows)
    assert (outcome.code, kinds(outcome.json)) == (1, ["bad_row"])


def test_unreadable_amounts_do_not_make_a_totals_row_of_an_order():
    report = run(HEADER + "1,a,1,x\n2,a,1,y\n3,a,1,7\n4,,1,7\n", "--bad-rows", "skip").json
    assert "totals_row" not in kinds(report)
    assert only(report, "rejected_money")["amount_cents"] == 700


def test_a_wrong_total_is_refused_with_both_figures_or_skipped_with_its_money():
    text = f"{HEADER}{THREE_ROWS},,,75.25\n"
    message = only(run(text).json, "bad_row")["message"]
    assert "75.25" in message and "60.50" in message
    assert only(run(text, "--bad-rows", "skip").json, "rejected_money")["amount_cents"] == 7525


def test_a_last_row_with_an_id_and_a_shop_counts_even_if_it_is_the_sum():
    assert run(f"{HEADER}{THREE_ROWS}4,a,1,60.50\n").code == 0
    assert totals() == {"a": (4, 1 + 2 + 3 + 1, 2 * THEIR_SUM)}
