"""The page of a reconciliation is in an accountant's words, and leaves their own words alone."""

import re
from pathlib import Path

import pytest
from helpers import write
from ledgers import PLAIN, again, ours, table, visible

JARGON = r"out_of_period|below_min_qty|superseded|their_left_out|only_ours|only_theirs|other_shop"
# A flag is no plainer for having brackets in place of its dashes.
FLAGS = r"--[a-z]+|\[(?:column|match|by|where|period|exclude|fill|duplicates|min.qty)\]"
MINE = """
    1,a,10,1,paid,2026-03-01 2,a,23,1,cancelled,2026-03-01 3,a,47,1,paid,2026-04-01
    4,a,95,0,paid,2026-03-02 5,a,7,1,paid,2026-03-02 5,a,61,1,paid,2026-03-02
    6,a,13,two,paid,2026-03-02 7,a,19,1,paid,2026-03-03 8,a,29,1,cancelled,2026-04-02
"""
THEIRS = "1,b,10 2,a,23 3,a,47 4,a,95 5,a,7 6,a,13 8,a,29 9,a,3"


def page(*words):
    assert again(*words, "--report", "r.html").code == 1
    return visible("r.html")


@pytest.fixture
def books():
    rules = {"period": "2026-03", "exclude": {"status": ["cancelled"]}, "bad_rows": "skip"}
    ours(MINE, header=f"{PLAIN},qty,status,order_date", **rules)
    table("ledger.csv", f"{PLAIN},order_date", [f"{row},2026-03-01" for row in THEIRS.split()])


@pytest.mark.parametrize(
    "words", [[], ["--by", "date"], ["--by", "amount"], ["--where", "amount != 10"]], ids=str
)
def test_no_fate_or_flag_is_named(books, words):
    assert re.findall(rf"{JARGON}|\bexcluded\b|--[a-z]+", page(*words)) == []


def test_a_filter_is_told_by_its_value(books):
    assert "left out as cancelled" in page().lower()


def test_notes_give_an_accountant_no_command_to_type():
    ours([f"SO-{100 + n},a,{20 + n}" for n in range(12)])
    table("ledger.csv", "order_id,memo,amount", [f"J{n},for SO-{100 + n},9" for n in range(12)])
    notes = page().partition("run_id")[0]  # the evidence after it lists the options
    assert re.findall(rf"{FLAGS}|\\d", notes) == []


@pytest.mark.parametrize(
    "text", ["<b>x</b>&amp;{0}%s", "x --period y", "out_of_period", "excluded"]
)
def test_their_words_stay_as_written(text):
    rows = [f"{n},{text} shop,{20 + n},paid" for n in range(3)]
    ours(
        [*rows, f"{text} id,{text} shop,7,{text}"],
        header=f"{PLAIN},status",
        exclude={"status": [text]},
    )
    extra = [f"{n},{text} shop,{n * n + 1}.37,{text}" for n in range(3)]
    table("ledger.csv", f"{PLAIN},kind", [*rows, *extra, f"{text} id,{text} shop,7,paid"])
    shown = page()
    expected = [f"{text} id", f"{text} shop", f"as {text}", f"kind={text}", f"status={text}"]
    assert [words for words in expected if words not in shown] == []
    assert "<b>x" not in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("text", ["<i>Bank</i>", "Bank --main", "out_of_period"])
def test_their_words_in_a_warning_stay_as_written(text):
    ours([f"{n},a,{20 + n}" for n in range(10)])
    rows = [f"{n},a,{cell}" for n in range(10) for cell in (f"{20 + n},Sales", f"-{20 + n},{text}")]
    table("ledger.csv", f"{PLAIN},account", rows)
    assert f'"{text}" -245.00' in page()


def test_a_source_with_its_own_filter_is_not_told_by_the_runs_value():
    options = (
        'exclude = ["status=cancelled"]\n[[source]]\nfiles = "2.csv"\nexclude = ["status=test"]'
    )
    header = f"{PLAIN},status"
    ours("1,a,10,paid", "2,a,23,test", header=header, options=write("o.toml", options))
    table("ledger.csv", PLAIN, "1,a,10 2,a,23")
    shown = page()
    assert ("Left out by a rule" in shown, "as cancelled" in shown) == (True, False)


def test_their_filter_is_not_told_by_our_value():
    ours("1,a,10,paid", header=f"{PLAIN},status", exclude={"status": ["cancelled"]})
    table("ledger.csv", f"{PLAIN},status", "1,a,10,held")
    assert "as cancelled" not in page("--exclude", "status=held")
