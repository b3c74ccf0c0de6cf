"""Drops as people save them: a folder for each form, under fixtures/valid and fixtures/invalid."""

import os
import tomllib
from pathlib import Path

import pytest
from answers import counted, offers, questions
from helpers import FIXTURES, HEADER, cli, only, write


def cases(group):
    return pytest.mark.parametrize(
        "case", sorted((FIXTURES / group).glob("[!.]*")), ids=lambda case: case.name
    )


def attempt(case):
    expected = tomllib.loads((case / "expected.toml").read_text(encoding="utf-8"))
    return cli("run", case / "drops", "--json", *expected.get("flags", [])), expected


@cases("valid")
def test_valid(case):
    outcome, expected = attempt(case)
    assert outcome.code == 0
    assert Path("shops.csv").read_text(encoding="utf-8").splitlines()[1:] == expected["shops"]
    assert [f"{f['severity']} {f['kind']}" for f in outcome.json["findings"]] == expected[
        "findings"
    ]
    assert cli("verify", "shops.csv").code == 0
    assert cli("probe", "shops.csv").code == 0


@cases("invalid")
def test_invalid(case):
    outcome, expected = attempt(case)
    assert (outcome.code, os.listdir()) == (1, [])
    finding = only(outcome.json, expected["kind"])
    assert (finding["severity"], finding["line"]) == ("stop", expected.get("line"))
    assert finding["file"].startswith("orders.")
    assert [words for words in expected["says"] if words not in finding["message"]] == []


@pytest.mark.parametrize(
    ("name", "cents"),
    [("row-above-header", 3075), ("rows-in-a-cell", 900), ("unquoted-comma-on-every-row", 2100)],
)
def test_what_looks_damaged_is_not_read_unasked(name, cents):
    outcome = cli("run", FIXTURES / "valid" / name / "drops", "--json")
    assert list(offers(questions(outcome.json)["damaged_rows"]).values()) == [cents]
    assert (outcome.code, os.listdir()) == (1, [])


def test_a_drop_that_came_twice_raises_one_question():
    outcome, _ = attempt(FIXTURES / "invalid" / "same-drop-twice-summed")
    assert list(offers(questions(outcome.json)["overlap"]).values()) == [3075, 2 * 3075]
    assert list(questions(outcome.json)) == ["overlap"]


@pytest.mark.parametrize(
    ("amount", "is_money"),
    [(amount, True) for amount in ("US$5", "5 €", "￥5", "\\5", "5円", "5원", "₩5", "5 CHF")]
    + [(amount, False) for amount in ("1万", "1万円", "3천원", "5k", "5%", "5CR", "ー5")],
)
def test_a_mark_is_a_bad_row_and_no_multiplier_or_minus_is_called_a_sign(amount, is_money):
    outcome = cli("run", write("a.csv", f"{HEADER}1,a,1,{amount}\n"), "--json")
    assert (outcome.code, only(outcome.json, "bad_row")["column"]) == (1, "amount")
    assert is_money or "--currency-sign" not in outcome.err


@pytest.mark.parametrize(
    ("amounts", "summed"),
    [
        ([10, 20, 31, 10 + 20 + 31], 3),
        ([500, -490, 20, 31, 500 - 490 + 20 + 31], 4),
        ([-10, -20, -31, -10 - 20 - 31], 3),
        ([7, 10, 10, 10, 30], None),  # as prices from a list do on an ordinary night
        ([*[2] * 1500, 2 * 1500], 1500),
        ([7, 10, 20, 31, 20 + 31], None),
        ([7, 10, 20, 31, 62], None),
        ([7, 10, 20, -30, 0], None),
    ],
)
def test_an_exports_last_row_that_sums_three_or_more_above_it_is_asked_about(amounts, summed):
    rows = "".join(f"{n},a,1,{amount}\n" for n, amount in enumerate(amounts))
    drop = write("a.csv", "no,shop,qty,amount\n" + rows)
    outcome = cli("run", drop, "--column", "order_id=no", "--json")
    if summed is None:
        assert (counted(outcome), outcome.json["findings"]) == (100 * sum(amounts), [])
    else:
        question = questions(outcome.json)["totals_row"]
        assert list(offers(question).values()) == [100 * sum(amounts[:-1]), 100 * sum(amounts)]
        assert question["line"] == 1 + len(amounts)
        assert f"sum of the {summed:,} above" in question["message"]
