"""Nights with sources, and their sum."""

import os
import shutil

from channels import DROPS, MARKET, SHOPS, TILL, TOTAL, deliver, run_with
from helpers import HEADER, cli, totals, typed, write
from nights import asked, at, keep, settled

import lineage


def night(number, drops, options=MARKET + TILL, code=0):
    shutil.rmtree("drops", ignore_errors=True)
    deliver(drops)
    with at(number):
        done = run_with('keep = "kept"\n' + options)
    assert done.code == code, done.err


def rerun():
    (refused,) = lineage.trace("kept")["refused"]
    done = typed(refused["command"])
    assert done.code == 0, done.err


def test_the_sum_reads_each_drop_by_its_nights_source():
    for number, (name, text) in enumerate(DROPS.items(), 1):
        night(number, {name: text})
    os.remove("feed.toml")
    assert (settled(), totals("all.csv")) == (TOTAL / 100, SHOPS)
    assert settled("--period", "2026-03-04") == 54.75
    assert lineage.verify("kept")["ok"] and lineage.verify("all.csv")["ok"]
    assert lineage.probe("all.csv")["ok"]


def test_a_source_that_was_changed_later_holds_as_it_was_on_each_night():
    night(1, {"till-1.csv": DROPS["till-1.csv"]})
    later = DROPS["till-1.csv"].replace("T1", "T2").replace("5075", "1.25")
    night(2, {"till-1.csv": later}, TILL.replace("decimals = 0\n", ""))
    assert settled() == 50.75 + 1.25


def test_a_source_given_now_outranks_the_nights_for_its_drops_alone():
    night(1, DROPS)
    options = write("now.toml", '[[source]]\nfiles = "market-*"\nexclude = ["paid_by=card"]')
    assert settled("--options", options) == (TOTAL - 130025) / 100


def test_the_nights_own_file_may_be_given_to_the_sum():
    night(1, DROPS)
    assert settled("--options", write("same.toml", MARKET + TILL)) == TOTAL / 100


def test_an_id_of_two_sources_on_two_nights_is_asked_about():
    options = 'duplicates = "last"' + MARKET + TILL
    night(1, {"till-1.csv": DROPS["till-1.csv"]}, options)
    night(2, {"market-1.txt": DROPS["market-1.txt"].replace("M2", "T1")}, options)
    assert list(asked()) == ["repeated_id"]
    assert settled("--key", "shop") == (5075 + 130425) / 100


def test_a_night_with_a_bad_options_file_is_kept_and_runs_once_that_is_mended():
    night(1, DROPS, "duplicate = 1" + MARKET + TILL, code=2)
    shutil.rmtree("drops")
    write("feed.toml", MARKET + TILL)
    rerun()
    assert settled() == TOTAL / 100


def test_a_night_whose_only_new_drop_is_a_sources_is_missed_when_the_file_is_bad():
    night(1, {"web-1.csv": DROPS["web-1.csv"]})
    both = {name: DROPS[name] for name in ("web-1.csv", "market-1.txt")}
    night(2, both, "duplicate = 1" + MARKET, code=2)
    assert list(asked()) == ["refused_night"]


def test_a_refused_night_runs_again_with_its_sources():
    night(1, DROPS | {"x.csv": HEADER + "9,x,1,oops\n"}, code=1)
    (refused,) = lineage.trace("kept")["refused"]
    assert typed(refused["command"] + " --bad-rows skip").code == 0
    assert settled() == TOTAL / 100


def test_like_a_sum_of_nights_reads_the_same_folder_alike():
    night(1, DROPS)
    keep(2, {9: "7.00"}, paths="other")
    assert settled() == (TOTAL + 700) / 100
    assert cli("run", "kept", "--like", "all.csv", "--out", "again.csv").code == 0
    assert totals("again.csv") == totals("all.csv")


def test_a_refused_night_keeps_its_sources_when_their_file_changes():
    night(1, DROPS | {"x.csv": HEADER + "9,x,1,oops\n"}, code=1)
    write("feed.toml", MARKET + TILL.replace("decimals = 0\n", ""))
    (refused,) = lineage.trace("kept")["refused"]
    assert typed(refused["command"] + " --bad-rows skip").code == 0
    assert settled() == TOTAL / 100
    assert lineage.verify("kept")["ok"]


def test_a_refused_night_takes_a_source_that_was_mended_for_it():
    night(1, DROPS, MARKET + TILL.replace("Sum", "Summe"), code=1)
    (refused,) = lineage.trace("kept")["refused"]
    mended = write("mended.toml", MARKET + TILL)
    assert typed(f"{refused['command']} --options {mended}").code == 0
    assert settled() == TOTAL / 100
