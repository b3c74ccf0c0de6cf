"""Warnings and notes about money: what each one counts, and when it keeps quiet."""

import json

import pytest
from exports import run
from helpers import cli, kinds, only, totals, write

import lineage

STATUS = "order_id,shop,qty,amount,status\n"
CURRENCY = "order_id,shop,qty,amount,currency\n"
CANCELLED = {"exclude": {"status": ["cancelled"]}}


def warning(report, kind, severity="warn"):
    """Its rows, its money and its first example."""
    finding = only(report, kind)
    assert finding["severity"] == severity
    return finding["rows"], finding["amount_cents"], f"{finding['file']}:{finding['line']}"


def test_similar_ids_still_supersede_only_their_own_spelling():
    drops = "7,a,1,1 07,a,1,2 007,a,1,4", "07,a,1,8 0,a,1,16", "7,a,1,32 00,a,1,64 007,a,1,128"
    run(*drops, allow="similar_ids")
    assert totals() == {"a": (5, 5, 100 * (8 + 16 + 32 + 64 + 128))}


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


def test_no_match_does_not_deny_a_value_that_a_skipped_row_has():
    report = run("1,a,1,5,paid 2,a,x,6,cancelled", header=STATUS, bad_rows="skip", **CANCELLED)
    assert "no_match" not in kinds(report)


@pytest.mark.parametrize("options", [{"min_qty": 9}, {"exclude": {"shop": ["a"]}}])
def test_nothing_counted(options):
    report = run("", "1,a,1,5 2,a,1,7", **options)
    assert (warning(report, "nothing_counted", "note"), totals()) == ((2, 500 + 700, "2.csv:2"), {})


def test_nothing_counted_where_every_row_is_skipped():
    report = run("1,a,1,x 2,a,1,y", bad_rows="skip")
    assert warning(report, "nothing_counted", "note") == (2, 0, "1.csv:2")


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


@pytest.mark.parametrize(
    "flags",
    [
        "--column amount=net --column amount=gross",
        "--column amount=gross --min-qty 2 --min-qty 1",
        "--column amount=gross --encoding utf-16 --encoding utf-8",
    ],
)
def test_a_later_flag_replaces_an_earlier_one_in_silence(flags):
    write("d/a.csv", "order_id,shop,qty,net,gross\n1,a,1,5,6\n")
    assert kinds(cli("run", "d", *flags.split(), "--json").json) == []
    assert totals() == {"a": (1, 1, 600)}
    assert "net" in cli("probe", "d", *flags.split(), "--json").json["unused"]
