"""unread_file and damaged_rows: whether all of the orders were read."""

import gzip
import hashlib
import json

import pytest
from answers import asked, prices, run, settled
from exports import attempt, save
from helpers import HEADER, only, write
from workbooks import pack, workbook_parts

MORE = HEADER + "2,a,1,6\n"
ORDER = {"order_id": "2", "shop": "a", "qty": 1, "amount": 6}
MEMO = "order_id,shop,qty,amount,memo\n"
CUT = HEADER + "1,a,1,1.25\n2,a,1,2.50\n3,a,1,8.00\n4,a,1,3"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("2.txt", MORE),
        ("2.csv.gz", gzip.compress(MORE.encode())),
        ("2.json", json.dumps([ORDER])),
        ("2.xlsx", pack(workbook_parts({"s": [list(ORDER), list(ORDER.values())]}))),
        ("late/2.csv", MORE),
        ("late [b]/deep/2.csv", MORE),
    ],
    ids=["text", "gzip", "json", "workbook", "subfolder", "odd subfolder"],
)
def test_a_file_with_orders_that_would_not_be_read(name, content):
    save("1,a,1,30")
    write(f"d/{name}", content)
    taking, leaving = only(attempt().json, "unread_file")["answers"]
    assert taking["arguments"][0] == "--glob"
    assert taking["amount_cents"] == settled(attempt(*taking["arguments"])) == 3600
    assert leaving["amount_cents"] == settled(attempt(*leaving["arguments"])) == 3000
    assert settled(attempt("--glob", "*.csv")) == 3000


@pytest.mark.parametrize("name", ["2.zip", "2.xls", "2.xlsx"])
def test_a_file_that_cannot_be_opened_has_no_answer_that_takes_it(name):
    save("1,a,1,30")
    write(f"d/{name}", b"PK\x03\x04\0 and no more")
    assert prices(attempt(), "unread_file") == {f"--allow unread_file:{name}": 3000}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("README.txt", "Each file holds one day.\nAsk the office if one is late.\n"),
        ("settings.json", '{"retries": 3}'),
        ("logo.png", b"\x89PNG\r\n"),
        ("docs/README.md", "# Drops\n"),
        (".cache/2.csv", MORE),
    ],
    ids=["text", "json", "picture", "subfolder", "hidden"],
)
def test_a_file_that_reads_as_something_else_is_passed_over_in_silence(name, content):
    save("1,a,1,30")
    write(f"d/{name}", content)
    outcome = attempt()
    assert (settled(outcome), outcome.json["findings"]) == (3000, [])


def test_a_compressed_copy_of_a_drop_changes_nothing():
    write("d/2.csv", MORE)
    write("d/2.csv.gz", gzip.compress(MORE.encode()))
    assert settled(attempt()) == 600


def test_allowing_one_file_hides_no_other():
    save("1,a,1,30")
    write("d/2.txt", MORE)
    write("d/3.txt", HEADER + "3,a,1,1\n")
    outcome = attempt("--allow", "unread_file:2.txt")
    assert asked(outcome) == ["unread_file"]
    assert "3.txt" in only(outcome.json, "unread_file")["message"]


@pytest.mark.parametrize(
    ("text", "as_read"),
    [
        (MEMO + '1,a,1,1,"size 5\n2,a,1,2,x\n3,a,1,4,7 inch"\n4,a,1,8,y\n', 900),
        ("9,a,1,4\n" + HEADER + "1,a,1,1\n", 100),
        (MEMO + "1,a,1,5.00,\n2,a,1,1,200.00\n3,a,1,2.00,gift\n", 800),
        (HEADER + "1.23457E+15,a,1,1\n1.23457E+15,a,1,1\n", 100),
        (CUT, 1475),
    ],
    ids=["swallowed", "above the header", "split amount", "rounded ids", "cut"],
)
def test_a_damaged_file_is_allowed_by_its_hash(text, as_read):
    ((words, total),) = prices(run(text), "damaged_rows").items()
    digits = words.removeprefix("--allow damaged_rows:")
    whole_hash = hashlib.sha256(text.encode()).hexdigest()
    assert len(digits) >= 8 and whole_hash.startswith(digits)
    assert total == settled(run(text, *words.split())) == as_read
    assert settled(run(text, "--allow", f"damaged_rows:{whole_hash}")) == as_read


def test_allowing_one_cut_file_hides_no_other_of_its_name():
    (words,) = prices(run(CUT), "damaged_rows")
    assert asked(run(CUT.replace("1.25", "1.35"), *words.split())) == ["damaged_rows"]


@pytest.mark.parametrize(
    ("text", "total"),
    [
        (CUT + "\n", 1475),
        (CUT + ".00", 1475),
        (CUT.replace("8.00", "8"), 1475),
        (HEADER + "1,a,1,1.25\n2,a,1,2.50\n4,a,1,3", 675),
        (MEMO + '1,a,1,1,"Ring twice,\nthen wait"\n', 100),
        ("Sales of May 2026\n" + HEADER + "1,a,1,1\n", 100),
        (HEADER + "1.23457E+15,a,1,1\n1.23458E+15,a,1,2\n", 300),
    ],
    ids=["line break", "decimals", "whole above", "two above", "memo", "title", "distinct ids"],
)
def test_a_sound_file(text, total):
    assert settled(run(text)) == total


@pytest.mark.parametrize(
    ("name", "content", "is_asked"),
    [
        ("2.txt", "No\tStore\tTotal\n2\ta\t6\n", True),
        ("2.txt", "注文,店,金額\n2,a,6\n".encode("cp932"), True),
        ("2.txt", MORE.encode("utf-16"), True),
        ("2.json", '{"data": [{"no": 2, "total": 6}]}', True),
        ("2.dat", MEMO + "".join(f'{n},a,1,1,"{"x" * 999}"\n' for n in range(2, 400)), True),
        ("staff.txt", "name,room,phone\nKim,4,555\n", False),
        ("limits.json", '{"amount": 3}', False),
        ("2.csv.part", MORE, False),
        ("empty.txt", "", False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_is_judged_by_its_headings(name, content, is_asked):
    save("1,a,1,30")
    write(f"d/{name}", content)
    assert asked(attempt()) == ["unread_file"] * is_asked


def test_a_file_in_a_sources_subfolder_is_not_lost():
    save("1,a,1,30")
    write("d/eu/2.xlsx", pack(workbook_parts({"s": [list(ORDER), list(ORDER.values())]})))
    options = write("o.toml", '[[source]]\nfiles = "eu/*.txt"\n')
    assert sorted(prices(attempt("--options", options), "unread_file").values()) == [3000, 3600]


@pytest.mark.parametrize(
    ("row", "further", "answer", "cents"),
    [
        ("2,a,-1,-6", "below_min_qty", "--min-qty none", 3000 - 600),
        ("1,b,1,6", "repeated_id", "--duplicates sum", 3000 + 600),
    ],
    ids=["a return", "an id that starts again"],
)
def test_an_unread_file_whose_rows_only_a_default_would_leave_out(row, further, answer, cents):
    write("d/b.csv", HEADER + "1,a,1,30\n")
    write("d/a/b.csv", f"{HEADER}{row}\n")
    taking, _ = only(attempt().json, "unread_file")["answers"]
    assert prices(attempt(*taking["arguments"]), further)[answer] == cents
    assert settled(attempt("--allow", "unread_file:a")) == 3000
