"""Drops as people save them: a folder for each form, under fixtures/valid and fixtures/invalid."""

import os
import tomllib
from pathlib import Path

import pytest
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
def test_a_last_row_that_sums_three_or_more_above_it_is_warned_of(amounts, summed):
    drop = write(
        "a.csv", HEADER + "".join(f"{i},a,1,{amount}\n" for i, amount in enumerate(amounts))
    )
    report = cli("run", drop, "--json").json
    assert report["manifest"]["ledger"]["counted"]["amount_cents"] == 100 * sum(amounts)
    if summed is None:
        assert report["findings"] == []
    else:
        finding = only(report, "totals_row")
        assert finding["line"] == 1 + len(amounts)
        assert f"sum of the {summed:,} above" in finding["message"]
