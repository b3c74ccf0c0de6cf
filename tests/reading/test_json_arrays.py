"""A .json file that holds an array of objects is read as JSON Lines are."""

import gzip
import json
import os

import pytest
from answers import counted, ledger, offers, questions, run
from helpers import HEADER, cli, kinds, only, totals, write

import lineage

ORDERS = [
    {"order_id": 1, "shop": "a", "qty": 2, "amount": 10.1, "memo": '"}, {"]'},
    {"Amount": "2.20", "qty": "1", "shop": "東京", "Order ID": "2"},
    {"order_id": 3, "shop": "a", "qty": 1, "amount": -0.3, "items": [{"x": [1]}, None]},
]
TOTALS = {"a": (2, 3, 1010 - 30), "東京": (1, 1, 220)}
LINES = [json.dumps(order) for order in ORDERS]
ONE_A_LINE = "[\n" + ",\n".join(LINES) + "\n]\n"
FORMS = {
    "one line": json.dumps(ORDERS, separators=(",", ":")),
    "one a line": ONE_A_LINE,
    "indented": json.dumps(ORDERS, indent=2, ensure_ascii=False),
    "windows": "\ufeff" + ONE_A_LINE.replace("\n", "\r\n"),
    "leading commas": "\n [ " + "\n, ".join(LINES) + " ] \n\n",
    "json lines": "\n".join(LINES),
}


def read(text, *flags):
    return cli("run", write("a.json", text), *flags, "--json")


@pytest.mark.parametrize("form", FORMS)
def test_any_layout(form):
    assert (kinds(read(FORMS[form]).json), totals()) == ([], TOTALS)
    assert cli("verify", "shops.csv").code == 0


@pytest.mark.parametrize("name", ["A.JSON", "a.json.gz"])
def test_other_names(name):
    data = ONE_A_LINE.encode()
    lineage.run(write(name, gzip.compress(data) if name.endswith(".gz") else data), keep="kept")
    assert (totals(), cli("probe", "shops.csv").code) == (TOTALS, 0)


def test_numbers_are_exact():
    text = '[{"order_id": 1, "shop": "a", "qty": 1, "amount": 12345678901234567890.01}]'
    assert counted(read(text)) == 1234567890123456789001


@pytest.mark.parametrize(("form", "lines"), [("one a line", [2, 4]), ("one line", [1, 3])])
def test_a_row_is_known_by_its_line_or_else_by_its_place(form, lines):
    read(FORMS[form])
    assert [row["line"] for row in lineage.trace("shops.csv", shop="a")["rows"]] == lines


def test_rows_on_one_line_get_ids_of_their_own():
    text = json.dumps([{"shop": "a", "qty": 1, "amount": 5}] * 3)
    assert ledger(read(text, "--fill", "order_id={row}")) == {"counted": (3, 1500)}


@pytest.mark.parametrize("text", ["[]", " [\n]\n"])
def test_an_empty_array_is_a_day_without_orders(text):
    assert (read(text).code, totals()) == (0, {})


@pytest.mark.parametrize("item", ["7", "null", '"x"', "[]", "{}", '{"qty": 1, "qty": 2}'])
def test_an_item_that_is_no_order_is_a_bad_row(item):
    text = f"[\n{LINES[0]},\n{item}\n]"
    assert only(read(text).json, "bad_row")["line"] == 3
    assert ledger(read(text, "--bad-rows", "skip")) == {"counted": (1, 1010), "rejected": (1, 0)}


@pytest.mark.parametrize(
    "text",
    [
        "[",
        f"[{LINES[0]}",
        f"[{LINES[0]},",
        f"[{LINES[0]},]",
        f"[{LINES[0]}, {LINES[1][:20]}",
        f"[{LINES[0]}]\n[{LINES[1]}]\n",
        f"[{LINES[0]}]\n{LINES[1]}\n",
        f"[]\n[{LINES[1]}]\n",
        "[" * 5000 + "]" * 5000,
    ],
    ids=len,
)
def test_what_is_no_whole_array_is_refused_and_not_skipped(text):
    assert (read(text, "--bad-rows", "skip").code, os.listdir()) == (1, ["a.json"])


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_inside_an_object_is_not_passed_over_in_silence(indent):
    write("d/b.json", json.dumps({"orders": ORDERS}, indent=indent))
    assert list(questions(run(HEADER + "9,b,1,1\n").json)) == ["unread_file"]
    assert cli("run", "d/b.json", "--bad-rows", "skip").code == 1


def test_an_array_beside_the_drops_is_asked_about():
    write("d/b.json", ONE_A_LINE)
    question = questions(run(HEADER + "9,b,1,1\n").json)["unread_file"]
    assert list(offers(question).values()) == [100 + 1010 + 220 - 30, 100]


@pytest.mark.parametrize(
    "ending",
    ['"amount": 2}', '"amount" : 2}', '"amount"\t: 2}', '"order_date": true}'],
)
def test_a_key_twice_or_a_truth_for_a_date_is_a_bad_row_among_flat_lines(ending):
    start = '{"order_id": 1, "shop": "a", "qty": 1, "amount": 1, '
    text = f'{start}"order_date": "2026-03-01"}}\n{start}{ending}\n'
    finding = only(read(text, "--period", "2026").json, "bad_row")
    assert (finding["line"], "blank" in finding["message"]) == (2, False)


def test_lines_of_which_none_is_a_row_miss_no_column():
    assert kinds(read('{"qty": 1, "qty": 2}\n').json) == ["bad_row"]
