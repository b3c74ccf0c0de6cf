"""Commands that are used a little wrongly, and what they say."""

import pytest
from helpers import (
    HEADER,
    cli,
    kinds,
    only,
    totals,
    write,
)

import lineage

pytestmark = pytest.mark.usefixtures("one_run")


@pytest.mark.parametrize(
    ("words", "kind", "code", "path"),
    [
        ("verify drops/", "no_manifest", 2, "drops"),
        ("run shops.csv", "no_drops", 2, "shops.csv"),
        ("run shops.csv --out other.csv", "missing_column", 1, "shops.csv"),
        ("run drops --out reports/", "usage", 2, "--out"),
        ("run drops --out drops", "usage", 2, "--out"),
        ("run drop/", "system_error", 2, "drop"),
        ("probe drop/", "system_error", 2, "drop"),
        ("run drops/b.csv", "system_error", 2, "drops/b.csv"),
    ],
)
def test_a_slip_gets_one_message_that_names_what_was_given(words, kind, code, path):
    outcome = cli(*words.split(), "--json")
    (message,) = outcome.err.splitlines()
    assert (outcome.code, kinds(outcome.json), path in message) == (code, [kind], True)


def test_a_folder_has_no_manifest_however_many_runs_are_near():
    lineage.run(write("other/a.csv", HEADER + "1,a,1,5\n"), out="april.csv")
    outcome = cli("verify", "drops/", "--json")
    assert (outcome.code, kinds(outcome.json)) == (2, ["no_manifest"])


@pytest.mark.parametrize(
    "words",
    [
        "",
        "frobnicate",
        "run",
        "run drops --no-such-flag",
        "run drops --min-qty x",
        "run drops --duplicates all",
        "run drops --exclude status",
        "run drops --out",
        "verify a b",
    ],
)
def test_json_on_usage_errors(words):
    outcome = cli(*words.split(), "--json")
    (finding,) = outcome.json["findings"]
    assert (outcome.code, outcome.json["ok"], finding["severity"]) == (2, False, "stop")


@pytest.mark.parametrize(("number", "cents"), [(3, 500), (5, 700)])
def test_a_column_that_is_there_twice_can_be_named_as_the_refusal_says(number, cents):
    drop = write("b.csv", "order_id,shop,amount,qty,amount\n1,a,5,1,7\n")
    name = f"amount (column {number})"
    assert name in only(cli("run", drop, "--json").json, "duplicate_column")["message"]
    assert cli("run", drop, "--column", f"amount={name}").code == 0
    assert totals() == {"a": (1, 1, cents)}


def test_a_header_with_a_line_break_is_listed_as_it_can_be_typed():
    write("a.csv", 'order_id,shop,qty,"net\namount"\n1,a,1,5\n')
    assert '"net amount"' in cli("run", "a.csv").err
    assert cli("run", "a.csv", "--column", "amount=net amount").code == 0


def test_debit_beside_credit_is_refused_until_it_is_subtracted():
    write("a.csv", "order_id,shop,qty,amount,debit\n1,a,1,5,\n2,a,1,,2\n3,a,1,,1\n")
    outcome = cli("run", "a.csv", "--json")
    bad = [(f["line"], f["column"]) for f in outcome.json["findings"] if f["kind"] == "bad_row"]
    assert (outcome.code, bad) == (1, [(3, "amount"), (4, "amount")])
    assert cli("run", "a.csv", "--subtract", "debit").code == 0
    assert totals() == {"a": (3, 3, 500 - 200 - 100)}


def test_an_entry_that_lacks_only_its_id_is_not_called_a_total():
    write("a.csv", "order_id,shop,qty,amount\n1,a,1,5\n,a,1,7\n3,a,1,1\n")
    refusal = cli("run", "a.csv").err
    assert "order_id is blank" in refusal
    assert "total" not in refusal


def test_a_bad_value_is_quoted_as_it_was_typed():
    write("a.csv", "order_id,shop,qty,amount\n1,a,1,5\n")
    assert cli("run", "a.csv", "--column", "order_id=").err.endswith("not order_id=\n")
