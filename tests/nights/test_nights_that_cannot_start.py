"""A night's drops are kept when it asks, and on exit 2 once the command line has parsed."""

import os
import shutil

import pytest
from helpers import HEADER, cli, snapshot, typed, write
from nights import asked, at, drop, keep, prices, settled

import lineage


def stopped(*words):
    with at(2):
        return cli("run", "drops", "--keep", "kept", *words)


def rerun(more=""):
    shutil.rmtree("drops")
    (night,) = lineage.trace("kept")["refused"]
    with at(5):
        done = typed(f"{night['command']} {more}")
    assert done.code == 0, done.err


@pytest.mark.parametrize(
    ("words", "mend"),
    [
        (["--contract", "c.toml"], lambda: write("c.toml", '[[required_columns]]\nname = "shop"')),
        (["--options", "feed.toml"], lambda: write("feed.toml", "")),
        (["--like", "model.csv"], lambda: lineage.run("drops", out="model.csv")),
        (["--out", "notes.txt"], None),
        (["--out", "drops"], None),
        (["--conformed", "rows.jsonl"], None),
    ],
    ids=["contract", "options", "like", "another's file", "a folder", "conformed"],
)
def test_the_printed_command_runs_the_night_once_the_cause_is_mended(words, mend):
    keep(1, {1: 10})
    write("notes.txt", "mine")
    write("drops/orders.csv", drop({2: 20}))
    assert stopped(*words).code == 2
    assert prices(asked()["refused_night"]) == [10]
    if mend:
        mend()
    rerun()
    assert settled() == 30


@pytest.mark.parametrize(
    ("words", "mended"),
    [
        (["--timezone", "Mars/Olympus"], "--timezone +09:00"),
        (["--encoding", "utf-9"], "--encoding utf-8"),
        (["--let", "amount = ("], ""),
        (["--where", "qty >"], ""),
    ],
)
def test_a_night_with_a_wrong_value_can_be_run_again(words, mended):
    write("drops/orders.csv", drop({2: 20}))
    assert stopped(*words).code == 2
    (night,) = lineage.trace("kept")["refused"]
    command = night["command"] if mended else night["command"].partition(f" {words[0]}")[0]
    assert typed(f"{command} {mended}").code == 0
    assert settled() == 20


def test_a_command_line_that_does_not_parse_keeps_nothing():
    write("drops/orders.csv", drop({2: 20}))
    assert (stopped("--no-such-flag").code, os.listdir()) == (2, ["drops"])


def test_the_drops_of_one_path_are_kept_when_another_is_missing():
    write("drops/orders.csv", drop({2: 20}))
    assert cli("run", "drops", "absent", "--keep", "kept").code == 2
    rerun()
    assert settled() == 20


def test_a_night_that_asks_is_kept_and_takes_its_answer():
    keep(1, {1: 10})
    write("drops/orders.csv", HEADER + "2,a,-1,-4\n")
    assert stopped().code == 1
    assert lineage.trace("kept")["refused"][0]["kinds"] == ["below_min_qty"]
    rerun("--min-qty none")
    assert settled() == 6


def test_a_night_with_nothing_but_a_file_of_another_suffix_is_kept():
    write("drops/orders.txt", drop({2: 20}))
    assert stopped().code == 2
    rerun("--glob '*.txt'")
    assert settled() == 20


def test_a_night_that_asked_about_a_file_beside_old_drops_is_missed():
    keep(1, {1: 10})
    write("drops/late.txt", drop({2: 20}))
    assert stopped().code == 1
    assert drop({2: 20}).encode() in snapshot("kept").values()
    assert list(asked()) == ["refused_night"]


def test_a_subfolder_that_is_named_too_is_not_asked_about():
    write("drops/a.csv", drop({1: 10}))
    write("drops/late/b.csv", drop({2: 20}))
    done = cli("run", "drops", "drops/late", "--keep", "kept")
    assert done.code == 0, done.err
    assert settled() == 30


def test_a_night_that_names_a_subfolder_too_and_leaves_a_file_unread_is_kept():
    write("drops/a.csv", drop({1: 10}))
    write("drops/late/b.csv", drop({2: 20}))
    write("drops/c.txt", drop({3: 300}))
    done = cli("run", "drops", "drops/late", "--keep", "kept")
    assert done.code == 1, done.err
    assert len(lineage.trace("kept")["refused"]) == 1
