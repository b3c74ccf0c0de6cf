"""Warnings about money that may be wrong: what each one counts, and when it keeps quiet."""

import json

import pytest
from helpers import HEADER, cli, kinds, only, totals, write

import lineage

STATUS = "order_id,shop,qty,amount,status\n"
CURRENCY = "order_id,shop,qty,amount,currency\n"
CANCELLED = {"exclude": {"status": ["cancelled"]}}


def run(*drops, header=HEADER, **options):
    """Each drop is its rows, with spaces between them. They are named 1.csv, 2.csv and so on."""
    for number, rows in enumerate(drops, 1):
        write(f"d/{number}.csv", header + "".join(f"{row}\n" for row in rows.split()))
    return lineage.run("d", **options)


def warning(report, kind):
    """Its rows, its money and its first example."""
    finding = only(report, kind)
    assert finding["severity"] == "warn"
    return finding["rows"], finding["amount_cents"], f"{finding['file']}:{finding['line']}"


@pytest.mark.parametrize(("duplicates", "example"), [("last", "1.csv:2"), ("first", "1.csv:3")])
def test_repeated_row(duplicates, example):
    report = run("1,a,1,5 1,a,1,5.00 1,a,1,5 2,a,1,7 2,a,1,7", duplicates=duplicates)
    assert warning(report, "repeated_row") == (3, 500 + 500 + 700, example)
    assert (kinds(report), totals()) == (["repeated_row"], {"a": (2, 2, 500 + 700)})


@pytest.mark.parametrize(
    ("drops", "options"),
    [
        (["1,a,1,5 1,a,1,5"], {"duplicates": "sum"}),
        (["1,a,1,5", "1,a,1,5 2,a,1,7"], {}),
        (["1,a,1,5 1,a,1,6"], {}),
        (["1,a,1,5 2,a,1,5"], {}),
        (["1,a,0,5 1,a,0,5 2,a,1,7"], {}),
    ],
)
def test_no_repeated_row(drops, options):
    assert "repeated_row" not in kinds(run(*drops, **options))


@pytest.mark.parametrize("duplicates", ["last", "first", "sum"])
@pytest.mark.parametrize(("one", "other"), [("007", "7"), ("7", "007"), ("07", "007"), ("0A", "A")])
def test_similar_ids(one, other, duplicates):
    report = run(f"{one},a,1,5", f"{other},a,1,5", duplicates=duplicates)
    assert warning(report, "similar_ids")[:2] == (1, 500)
    assert totals() == {"a": (2, 2, 500 + 500)}


def test_similar_ids_still_supersede_only_their_own_spelling():
    run("7,a,1,1 07,a,1,2 007,a,1,4", "07,a,1,8 0,a,1,16", "7,a,1,32 00,a,1,64 007,a,1,128")
    assert totals() == {"a": (5, 5, 100 * (8 + 16 + 32 + 64 + 128))}


@pytest.mark.parametrize(
    "drops", [["007,a,1,5 7,a,1,6"], ["007,a,1,5", "007,a,1,6"], ["7,a,1,5", "70,a,1,5"]]
)
def test_no_similar_ids(drops):
    assert "similar_ids" not in kinds(run(*drops))


@pytest.mark.parametrize(
    ("name", "columns"), [("currency", {}), ("Currency", {}), ("ccy", {"currency": "ccy"})]
)
def test_mixed_currency_gives_the_sum_of_each(name, columns):
    drops = "1,a,1,10,USD 2,a,1,20,usd 3,a,1,40,USD", "4,a,1,5,EUR 5,a,1,0.25,EUR 6,a,0,9,EUR"
    report = run(*drops, header=CURRENCY.replace("currency", name), columns=columns)
    assert warning(report, "mixed_currency") == (2, 500 + 25, "2.csv:2")
    message = only(report, "mixed_currency")["message"]
    assert "70.00" in message and "5.25" in message
    assert report["manifest"]["inputs"][0]["ignored_columns"] == [name]
    assert totals() == {"a": (5, 5, 1000 + 2000 + 4000 + 500 + 25)}
    assert name in lineage.probe("shops.csv")["unused"]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ("1,a,1,5,USD 2,a,1,6,usd 3,a,1,7,ＵＳＤ", {}),
        ("1,a,1,5,USD 2,a,1,6,", {}),
        ("1,a,1,5,EUR 1,a,1,6,USD", {}),
        ("1,a,1,5,USD 2,a,0,6,EUR", {}),
        ("1,a,1,5,USD 2,a,1,6,EUR", {"exclude": {"currency": ["eur"]}}),
        ("1,a,1,5,USD 2,a,1,6,EUR", {"columns": {"currency": "absent"}}),
    ],
)
def test_no_mixed_currency(rows, options):
    assert "mixed_currency" not in kinds(run(rows, header=CURRENCY, **options))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "order_id,shop,qty,amount,currency,Currency\n1,a,1,5,USD,EUR\n"),
        ("a.jsonl", '{"order_id": 1, "shop": "a", "qty": 1, "amount": 5, "currency": {"a": 1}}\n'),
    ],
)
def test_the_currency_never_causes_a_refusal(name, text):
    lineage.run(write(name, text))
    assert totals() == {"a": (1, 1, 500)}


def test_the_currency_is_unused_for_contracts():
    contract = write("c.json", json.dumps({"required_columns": [{"name": "shop"}]}))
    report = run("1,a,1,5,USD", header=CURRENCY, contract=contract)
    assert only(report, "add_column")["column"] == "currency"
    assert 'name = "currency"' not in lineage.probe("d", draft_contract=True)["contract"]


@pytest.mark.parametrize(
    ("drops", "example"),
    [
        (["1,a,1,5,Cancelled 1,a,1,6, 1,a,1,7, 2,a,1,9,"], "1.csv:3"),
        (["1,a,1,6, 2,a,1,9, 1,a,1,7, 1,a,1,5,cancelled"], "1.csv:2"),
        (["1,a,1,5,cancelled", "1,a,1,6, 1,a,1,7, 2,a,1,9,"], "2.csv:2"),
    ],
)
def test_partly_excluded(drops, example):
    report = run(*drops, header=STATUS, duplicates="sum", **CANCELLED)
    assert totals() == {"a": (2, 3, 600 + 700 + 900)}
    assert "partly_excluded" in kinds(report)
    assert warning(report, "partly_excluded") == (2, 600 + 700, example)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ("1,a,1,5,cancelled 1,a,1,6,paid", {}),
        ("1,a,1,5,cancelled 2,a,1,6,", {}),
        ("1,a,1,5,paid 1,a,1,6, 2,a,1,7,cancelled", {}),
        ("1,a,1,5,cancelled 1,a,0,6,", {}),
        ("1,a,1,5,cancelled 1,a,1,6,", {"duplicates": "last"}),
        pytest.param(
            "1,test,1,5,cancelled 1,test,1,6, 2,a,1,7,paid",
            {"exclude": {"status": ["cancelled"], "shop": ["test"]}},
            id="wholly excluded by another column",
        ),
    ],
)
def test_not_partly_excluded(rows, options):
    report = run(rows, header=STATUS, **{"duplicates": "sum"} | CANCELLED | options)
    assert "partly_excluded" not in kinds(report)


@pytest.mark.parametrize("value", ["canceled", "CANCELED", "cancel", "cancelde"])
def test_no_match_with_a_near_value(value):
    drops = "1,a,1,5,paid 2,a,1,6,cancelled", "3,a,1,7,Cancelled"
    report = run(*drops, header=STATUS, exclude={"status": [value]})
    assert warning(report, "no_match") == (2, 600 + 700, "1.csv:3")
    assert only(report, "no_match")["column"] == "status"
    assert totals() == {"a": (3, 3, 500 + 600 + 700)}


@pytest.mark.parametrize(
    ("values", "severities"),
    [
        (["refunded"], ["note"]),
        (["paid"], ["note"]),  # "unpaid" is another word
        (["cancelled", "canceled"], ["note"]),  # the near one is excluded anyway
        (["ＣＡＮＣＥＬＬＥＤ"], []),
    ],
)
def test_no_match_is_at_most_a_note_with_nothing_near(values, severities):
    report = run("1,a,1,5,unpaid", "2,a,1,6,cancelled", header=STATUS, exclude={"status": values})
    assert [f["severity"] for f in report["findings"] if f["kind"] == "no_match"] == severities


def test_no_match_does_not_deny_a_value_that_a_skipped_row_has():
    report = run("1,a,1,5,paid 2,a,x,6,cancelled", header=STATUS, bad_rows="skip", **CANCELLED)
    assert "no_match" not in kinds(report)


@pytest.mark.parametrize("options", [{"min_qty": 9}, {"exclude": {"shop": ["a"]}}])
def test_nothing_counted(options):
    report = run("", "1,a,1,5 2,a,1,7", **options)
    assert (warning(report, "nothing_counted"), totals()) == ((2, 500 + 700, "2.csv:2"), {})


def test_nothing_counted_where_every_row_is_skipped():
    assert warning(run("1,a,1,x 2,a,1,y", bad_rows="skip"), "nothing_counted") == (2, 0, "1.csv:2")


@pytest.mark.parametrize("drops", [[""], ["1,a,1,0"], ["1,a,0,5", "2,a,1,5"]])
def test_no_nothing_counted(drops):
    assert "nothing_counted" not in kinds(run(*drops))


def test_rejected_money_is_shown_under_an_unchanged_ledger():
    report = run("1,a,1,5 2,,1,70 3,a,1,x", "4,a,many,8.25", bad_rows="skip")
    assert warning(report, "rejected_money") == (2, 7000 + 825, "1.csv:3")
    assert report["manifest"]["ledger"]["rejected"] == {"rows": 3, "amount_cents": 0}
    _, below_ledger = cli("run", "d", "--bad-rows", "skip").out.split("all rows read")
    assert "78.25" in below_ledger


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        ("2,,3,7", {"unit_price": True}, (1, 3 * 700)),
        ("2,,1,7 3,,1,-7", {}, (2, 700 - 700)),
        ("2,,1,7.005", {"round": "half-up"}, (1, 701)),
    ],
)
def test_rejected_money_is_what_would_have_counted(rows, options, expected):
    report = run(f"1,a,1,5 {rows}", bad_rows="skip", **options)
    assert warning(report, "rejected_money")[:2] == expected


@pytest.mark.parametrize("rows", ["", "2,a,1,x", "2,a,1,", "2,a,1"])
def test_no_rejected_money(rows):
    assert "rejected_money" not in kinds(run(f"1,a,1,5 {rows}", bad_rows="skip"))


@pytest.mark.parametrize("name", ["amount_cents", "TotalCents", "Total (cents)", "cents"])
def test_unit(name):
    options = {"header": HEADER.replace("amount", name), "columns": {"amount": name}}
    assert warning(run("1,a,1,5 2,a,1,7", **options), "unit") == (2, 500 + 700, "1.csv:2")
    assert kinds(run("1,a,1,5 2,a,1,7", decimals=0, **options)) == []


@pytest.mark.parametrize("name", ["amount", "cents_and_dollars", "percents"])
def test_no_unit(name):
    report = run("1,a,1,5", header=HEADER.replace("amount", name), columns={"amount": name})
    assert kinds(report) == []


@pytest.mark.parametrize("command", ["run", "probe"])
@pytest.mark.parametrize(
    ("first", "warns"), [("amount=net", True), ("amount=gross", False), ("qty=qty", False)]
)
def test_repeated_option(first, warns, command):
    write("d/a.csv", "order_id,shop,qty,net,gross\n1,a,1,5,6\n")
    report = cli(command, "d", "--column", first, "--column", "amount=gross", "--json").json
    assert (report["ok"], "repeated_option" in kinds(report)) == (True, warns)
    assert totals() == {"a": (1, 1, 600)} if command == "run" else "net" in report["unused"]


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ("--min-qty 2 --min-qty 1", True),
        ("--encoding cp932 --encoding utf-8", True),
        ("--min-qty 1 --min-qty 1", False),
        ("--key qty --key shop", False),
        ("--only shop=a --only shop=b", False),
    ],
)
def test_any_option_of_one_value_warns_when_given_two(flags, warns):
    write("d/a.csv", HEADER + "1,a,1,5\n2,b,1,6\n")
    report = cli("run", "d", *flags.split(), "--json").json
    assert kinds(report) == ["repeated_option"] * warns
    assert totals() == {"a": (1, 1, 500), "b": (1, 1, 600)}
