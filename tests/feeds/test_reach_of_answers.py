"""An answer holds for the drops that it was given for, and takes nothing from any."""

import re

import pytest
from answers import asked, counted, offers, run
from helpers import HEADER, cli, only, write
from internals import never_ask
from nights import sum_kept

MAPPED = ["--column", "order_id=Id", "--column", "shop=Store", "--column", "amount=Price"]


def night(rows, *flags):
    write("in/o.csv", f"Id,Store,qty,Price\n{rows}\n")
    assert cli("run", "in", "--keep", "kept", *MAPPED, *flags).code == 0


def keep_a_night_that_was_never_asked(rows, patch):
    """As an earlier version did."""
    with patch.context() as silent:
        never_ask(silent)
        night(rows)


@pytest.mark.parametrize(
    ("first", "second", "answer", "kind", "cents"),
    [
        ("1,a,2,10", "2,a,3,1", ["--unit-price"], "unit_price", 2 * 1000 + 3 * 100),
        ("1,a,0,10", "2,a,1,1", ["--min-qty", "none"], "below_min_qty", 1000 + 100),
    ],
)
def test_the_newest_nights_answer_does_not_silence_an_older_night(
    monkeypatch, first, second, answer, kind, cents
):
    keep_a_night_that_was_never_asked(first, monkeypatch)
    night(second, *answer)
    assert kind in asked(sum_kept())
    assert counted(sum_kept("--no-unit-price", *answer)) == cents


def test_the_advice_for_one_kept_night_can_be_followed(monkeypatch):
    keep_a_night_that_was_never_asked("1,a,2,5", monkeypatch)
    night("2,a,3,30", "--no-unit-price")
    files = re.search(r"files = \[.*?\]", only(sum_kept().json, "unit_price")["message"])[0]
    options = write("o.toml", f"[[source]]\n{files}\nunit-price = true\n")
    assert counted(sum_kept("--options", options)) == 2 * 500 + 3000


def test_no_answer_is_offered_that_would_drop_a_sources_own_formula():
    write("d/a1.csv", "order_id,shop,qty,amount,fee\n0452,a,1,10,0\n9,a,1,100,4\n")
    source = '[[source]]\nfiles = "a1*"\nlet = ["amount = amount - fee"]\n'
    options = write("o.toml", f'duplicates = "last"\n{source}')
    outcome = run(HEADER + "452,a,1,10\n", "--options", options, name="a2.csv")
    question = only(outcome.json, "similar_ids")
    assert list(offers(question).values()) == [1000 + 9600 + 1000]  # only "two orders"
    assert "[[source]]" in question["message"]


def test_duplicates_none_is_no_answer():
    drop = HEADER + "1,a,1,10\n1,a,1,5\n"
    assert asked(run(drop, "--duplicates", "none")) == ["repeated_id"]
    assert counted(run(drop, "--duplicates", "sum")) == 1500
    assert asked(run(drop, "--like", "shops.csv", "--duplicates", "none")) == ["repeated_id"]
