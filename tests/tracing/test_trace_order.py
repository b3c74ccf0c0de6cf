"""trace --order: one order's rows, and what became of each."""

import pytest
from helpers import cli
from ledgers import ours

import lineage


@pytest.fixture(autouse=True)
def run(scratch):
    ours("7,a,5 70,a,1 7,a,oops", "8,a,2 7,b,6", bad_rows="skip", duplicates="last")


def test_rows_and_fates():
    report = lineage.trace("shops.csv", order="7")
    assert {(row["file"], row["line"], row["fate"]) for row in report["rows"]} == {
        ("1.csv", 2, "superseded"),
        ("1.csv", 4, "rejected"),
        ("2.csv", 3, "counted"),
    }
    assert report["totals"]["amount_cents"] == 600
    assert cli("trace", "shops.csv", "--order", "7", "--json").json == report


def test_text():
    outcome = cli("trace", "shops.csv", "--order", "7")
    assert (outcome.code, "1.csv:3" in outcome.out) == (0, False)
    assert all(word in outcome.out for word in ["1.csv:2", "superseded", "1.csv:4", "2.csv:3"])


@pytest.mark.parametrize(
    "words", [["7", "--expect", "5"], ["7", "--reconcile", "d"], ["7", "--min-qty", "2"]]
)
def test_refusals(words):
    assert cli("trace", "shops.csv", "--order", *words).code == 2


def test_unknown_order_fails_as_an_unknown_shop_does():
    order, shop = (cli("trace", "shops.csv", flag, "9") for flag in ["--order", "--shop"])
    assert order.code == shop.code != 0
