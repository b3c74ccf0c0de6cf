"""A quarter of nights under one name, in a folder with all, part or none of its log."""

import contextlib
import hashlib
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import HEADER, cli, kinds, totals, write
from nights import LOG, asked, keep, moment, run_id

import lineage

NIGHTS = range(1, 91)
# Night 30 is not delivered, so the file of night 29 still lies there. Night 60 gets 56's again.
FILE_OF = {night: night for night in NIGHTS} | {30: 29, 60: 56}
SHOPS = ["Harbor Books", "서울상회", "東京商店"]


class Row(NamedTuple):
    order: str
    shop: str
    qty: int
    cents: int


def rows_of(night):
    """Four new orders. Every third night corrects one of the night before, or cancels it."""
    rows = [Row(f"{night}-{n}", SHOPS[(night + n) % 3], n + 1, 997 * night + n) for n in range(4)]
    if night % 3 == 0:
        rows.append(Row(f"{night - 1}-1", SHOPS[night % 3], night % 4, 50_000 + night))
    return rows


def text_of(rows):
    lines = (f"{r.order},{r.shop},{r.qty},{r.cents // 100}.{r.cents % 100:02}\n" for r in rows)
    return HEADER + "".join(lines)


def hash_of(night):
    return hashlib.sha256(text_of(rows_of(FILE_OF[night])).encode()).hexdigest()


def counted(nights):
    """Replays the nights into a book of orders, and gives each order's night, line and row."""
    book = {}
    for night in map(FILE_OF.get, nights):
        book |= {row.order: (night, line, row) for line, row in enumerate(rows_of(night), 2)}
    return [(night, line, row) for night, line, row in book.values() if row.qty > 0]


@pytest.fixture(scope="module")
def quarter(tmp_path_factory):
    """The kept folder, and each night's report."""
    root = tmp_path_factory.mktemp("quarter")
    with contextlib.chdir(root):
        reports = {night: keep(night, text_of(rows_of(FILE_OF[night]))) for night in NIGHTS}
    return root / "kept", reports


@pytest.fixture(params=["logged", "no log", "logged from night 46", "copied"])
def known(request, quarter):
    """Lays out `kept`, and gives the nights that it can know of: only the log has a repeat."""
    home, _ = quarter
    is_copy = request.param == "copied"
    shutil.copytree(home, "kept", copy_function=shutil.copyfile if is_copy else os.link)
    if is_copy:
        for number, path in enumerate(sorted(Path("kept").rglob("*"))):
            os.utime(path, (10**9 - number, 10**9 - number))
        return list(NIGHTS)
    first = {"logged": 1, "no log": 91, "logged from night 46": 46}[request.param]
    lines = LOG.read_text().splitlines(keepends=True)[first - 1 :]
    LOG.unlink()
    if lines:
        write(LOG, "".join(lines))
    return [night for night in NIGHTS if night >= first or FILE_OF[night] == night]


def answers(known):
    """Night 60 brings an old file back. Where the log lacks a night, the clock must do."""
    return ["came_back"] * (60 in known) + ["unknown_sequence"] * (30 not in known)


def test_only_the_night_that_was_not_delivered_is_warned_of(quarter):
    _, reports = quarter
    assert [night for night in NIGHTS if "nothing_new" in kinds(reports[night])] == [30]


def test_what_a_day_read_and_where_a_bad_file_went(quarter, known):
    _, reports = quarter
    (run,) = cli("trace", "kept", "--period", "2026-02-14", "--json").json["runs"]
    assert (run["run_id"], run["kept_at"]) == (run_id(reports[45]), moment(45).isoformat())
    assert [(entry["name"], entry["sha256"]) for entry in run["inputs"]] == [
        ("orders.csv", hash_of(45))
    ]
    assert run["amount_cents"] == sum(row.cents for _, _, row in counted([45]))

    bad = write("bad.csv", text_of(rows_of(29)))
    runs = cli("trace", "kept", "--reads", bad, "--json").json["runs"]
    assert [run["kept_at"] for run in runs] == [
        moment(night).isoformat() for night in known if FILE_OF[night] == 29
    ]


def test_the_quarter_is_summed_verified_traced_and_reconciled(quarter, known):
    _, reports = quarter
    book = counted(known)
    expected = {}
    for shop in SHOPS:
        rows = [row for _, _, row in book if row.shop == shop]
        expected[shop] = (len(rows), sum(row.qty for row in rows), sum(row.cents for row in rows))
    assert list(asked()) == answers(known)
    made = cli(
        "run", "kept", "--out", "q1.csv", "--json", *(f"--allow={k}" for k in answers(known))
    )
    assert (made.code, totals("q1.csv")) == (0, expected)
    assert len(made.json["manifest"]["inputs"]) == 88
    assert cli("verify", "q1.csv").code == 0

    traced = lineage.trace("q1.csv", shop=SHOPS[0])["rows"]
    assert {(r["order_id"], r["file"], r["line"]) for r in traced if r["fate"] == "counted"} == {
        (row.order, f"{run_id(reports[night])}/drops/orders.csv", line)
        for night, line, row in book
        if row.shop == SHOPS[0]
    }

    rows = [row for _, _, row in book]
    assert cli("trace", "q1.csv", "--reconcile", write("books.csv", text_of(rows))).code == 0
    gap = lineage.trace("q1.csv", reconcile=write("books.csv", text_of(rows[:-1])))
    assert [(o["order_id"], o["cause"], o["delta_cents"]) for o in gap["orders"]] == [
        (rows[-1].order, "only_ours", rows[-1].cents)
    ]


@pytest.mark.parametrize("known", ["logged", "no log"], indirect=True)
def test_the_drops_named_one_by_one_give_the_same_quarter(known):
    lineage.run(sorted(Path("kept").glob("*/drops")), out="q1.csv", allow=answers(known))
    expected = Counter()
    for _, _, row in counted(known):
        expected[row.shop] += row.cents
    assert {shop: cents for shop, (_, _, cents) in totals("q1.csv").items()} == expected


@pytest.mark.parametrize("known", ["logged from night 46"], indirect=True)
def test_every_night_verifies(quarter, known):
    _, reports = quarter
    runs = lineage.verify("kept")["runs"]
    assert sorted((run["run_id"], run["ok"]) for run in runs) == sorted(
        {(run_id(reports[night]), True) for night in known}
    )
