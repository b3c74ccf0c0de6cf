"""trace --report: the answer as a page or a sheet, for someone who has no terminal."""

import csv
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import cli, snapshot, write
from ledgers import PLAIN, orders, ours, table

import lineage

QUESTIONS = {
    "plain": [],
    "shop": ["--shop", "<script>"],
    "formula shop": ["--shop", "=1+1"],
    "order": ["--order", "@2"],
    "against": ["--against", "old.csv"],
    "reconcile": ["--reconcile", "ledger.csv"],
    "expect": ["--expect", "1,234.50"],
}
question = pytest.mark.parametrize("words", QUESTIONS.values(), ids=QUESTIONS)
suffix = pytest.mark.parametrize("name", ["r.html", "r.csv"])


class Page(HTMLParser):
    def __init__(self, path="r.html"):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.source = Path(path).read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        if ("name", "command") in attributes:
            self.line = dict(attributes)["content"]

    def handle_data(self, data):
        self.texts.append(data)

    def command(self):
        return shlex.split(self.line)[2:]


def sheet():
    data = Path("r.csv").read_bytes().decode()
    assert data.startswith("\ufeff")
    return list(csv.reader(data[1:].splitlines()))[1:]


def trace(*words):
    return cli("trace", "shops.csv", *words)


@pytest.fixture(autouse=True)
def run(scratch):
    """Counts 21.00, where the old run had 15.00 and the ledger has 23.13."""
    table("o/1.csv", PLAIN, "<img>,<script>,4 @2,=1+1,2 3,서울,9")
    lineage.run("o", out="old.csv", columns={"qty": ""})
    table("ledger.csv", PLAIN, "<img>,<script>,6.13 3,서울,9 +4,=1+1,8")
    return ours("<img>,<script>,5 @2,=1+1,7 3,서울,9")["manifest"]


@question
@suffix
def test_the_answer_is_unchanged_and_the_bytes_repeat(words, name, monkeypatch):
    assert trace(*words, "--report", name).code == trace(*words).code < 2
    first = Path(name).read_bytes()
    assert trace(*words, "--report", name).code < 2
    Path(name).unlink()
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    trace(*words, "--report", name, "--json")
    assert Path(name).read_bytes() == first


@question
def test_page_stands_alone_and_names_its_evidence(words, run):
    trace(*words, "--report", "r.html")
    page = Page()
    assert not page.tags & {"script", "img", "link", "iframe", "object", "embed", "form"}
    assert not [name for name in page.attributes if re.search("^on|src|href", name)]
    assert not re.search(r"url\(|@import|https?:", page.source)
    assert run["run_id"] in page.text
    assert run["inputs"][0]["sha256"] in page.text
    assert re.search(r"columns? qty=", page.text)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("plain", ["21.00", "1.csv"]),
        ("shop", ["5.00", "<script>", "<img>", "1.csv:2"]),
        ("against", ["15.00", "+6.00", "21.00", "<img>"]),
        ("reconcile", ["21.00", "+8.00", "-7.00", "+1.13", "23.13", "<img>", "ledger.csv:2"]),
        ("expect", ["21.00", "1,234.50", "1,213.50"]),
    ],
)
def test_page_shows_the_answer(name, shown):
    trace(*QUESTIONS[name], "--report", "r.html")
    page = Page()
    assert [word for word in shown if word not in page.text] == []
    assert "svg" in page.tags or name not in {"against", "reconcile"}


@pytest.mark.parametrize(
    "words",
    [
        *QUESTIONS.values(),
        ["--shop=-x y"],
        ["--expect=-1,234.50", "--shop", "서울"],
        ["--against", "old.csv", "--shop", "=1+1"],
        ["--reconcile", "old.csv"],
        ["--reconcile", "ledger.csv", "--column", "shop="],
        ["--reconcile", "ledger.csv", "--exclude", "shop=<script>", "--fill", "memo=it's"],
        ["--reconcile", "twice", "--glob", "*.txt"],
        ["--reconcile", "twice", "--glob", "*.txt", "--duplicates", "last", "--min-qty", "1"],
        ["--reconcile", "twice/1.txt", "--like", "old.csv"],
        ["--reconcile", "twice/1.txt", "--like", "shops.csv", "--exclude", "none"],
        ["--reconcile", "ledger.csv", "--drops", "d"],
    ],
    ids=" ".join,
)
def test_the_command_in_the_page_repeats_it(words):
    table("twice/1.txt", f"{PLAIN},qty", "3,서울,4,1 3,서울,9,1 4,서울,2,0")
    ours("<img>,<script>,5 @2,=1+1,7 3,서울,9", ["5,-x y,1"], exclude={"amount": ["4"]})
    first = trace(*words, "--report", "r.html")
    again = cli(*Page().command(), "--report", "again.html")
    assert again.code == first.code < 2
    assert Path("again.html").read_bytes() == Path("r.html").read_bytes()


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("formula shop", [{"'@2", "'=1+1", "7.00"}]),
        ("order", [{"'@2", "counted", "7.00"}]),
        ("against", [{"'@2", "5.00"}, {"<img>", "1.00"}]),
        ("reconcile", [{"'+4", "'=1+1", "-8.00"}, {"'@2", "only_ours"}, {"<img>", "-1.13"}]),
        ("expect", [{"-1213.50"}]),
    ],
)
def test_sheet_lists_the_answer_and_guards_formulas(name, rows):
    trace(*QUESTIONS[name], "--report", "r.csv")
    found = sheet()
    assert [cells for cells in rows if not any(cells <= set(row) for row in found)] == []
    assert not [cell for row in found for cell in row if re.match(r"[=+@]|-(?![\d.]+$)", cell)]


def test_sheet_of_a_plain_trace_lists_the_rejected_rows():
    ours("1,a,5 2,=1+1,oops", bad_rows="skip")
    trace("--report", "r.csv")
    (row,) = sheet()
    assert {"1.csv", "3", "'=1+1", "rejected"} <= set(row)


def test_a_page_is_folded_and_capped_and_a_sheet_is_whole():
    ours(orders(range(100, 3100)))
    for name in ["r.html", "r.csv"]:
        lineage.trace("shops.csv", reconcile=table("ledger.csv", PLAIN, "1,a,1"), report=name)
    page = Page()
    assert ("details" in page.tags, "2,999" in page.text) == (True, True)
    assert page.source.count("<tr") < 2999 == len(sheet())


def test_a_page_replaces_an_earlier_page():
    trace("--report", "r.html")
    assert trace("--reconcile", "ledger.csv", "--report", "r.html").code == 1
    assert "23.13" in Page().text


@pytest.mark.parametrize(
    "name", ["mine.html", "r.csv", "ledger.csv", "shops.csv", "d/1.csv", "r.pdf", "folder.html"]
)
def test_nothing_else_is_replaced(name):
    write("mine.html", "<!doctype html><p>Made by hand, about lineage.py")
    write("folder.html/x", "")
    trace("--reconcile", "ledger.csv", "--report", "r.csv")
    write("r.csv", Path("r.csv").read_bytes() + b"asked Kim\n")
    before = snapshot()
    assert trace("--reconcile", "ledger.csv", "--report", name).code == 2
    assert snapshot() == before


@suffix
def test_no_answer_leaves_no_report(name):
    assert trace("--reconcile", "nowhere.csv", "--report", name).code == 2
    assert not Path(name).exists()


@suffix
def test_an_empty_file_is_replaced(name):
    write(name, "")
    assert trace("--report", name).code == 0
    assert Path(name).read_bytes()


def test_a_sheet_keeps_its_bytes_so_that_an_earlier_one_is_not_taken_for_notes():
    trace("--expect", "20", "--report", "r.csv")
    assert Path("r.csv").read_bytes().decode() == "\ufeffshop,ours_minus_theirs\r\n,1.00\r\n"


def test_a_doubt_about_their_file_is_printed_as_a_warning_with_its_answers():
    table("twice.csv", PLAIN, "3,서울,4 3,서울,9")
    shown = trace("--reconcile", "twice.csv", "--like", "old.csv").err
    assert "Nothing was written" not in shown
    assert re.search(r"(?m)^warning: twice.csv:2: .*\n  .*--duplicates sum +13\.00$", shown)
