"""Runs that 1.x stored of files that are now read otherwise. Never regenerate them."""

import os
import shutil
from pathlib import Path

import pytest
from answers import counted
from helpers import FIXTURES, THOROUGH, cli, kinds, only


def enter(name):
    os.chdir(shutil.copytree(FIXTURES / "earlier-runs" / name, name))
    (drop,) = Path().glob("a.*")
    return drop


@pytest.mark.parametrize(
    ("name", "cents", "answer"),
    [
        ("long-id", 300 + 900, []),
        ("merged-cells-skipped", 9000 + 700, []),
        ("footers-skipped", 5950, []),
        ("repeated-total", 8 * 500, ["--allow", "repeated_total"]),
    ],
)
def test_a_result_with_todays_figures_verifies(name, cents, answer):
    drop = enter(name)
    assert cli("verify", "shops.csv", "--ignore-code").code == 0
    assert cli("trace", "shops.csv", "--json").json["totals"]["amount_cents"] == cents
    assert not THOROUGH or cli("probe", "shops.csv").code == 0
    again = cli("run", drop, "--like", "shops.csv", *answer, "--out", "new.csv", "--json")
    assert counted(again) == cents
    causes = cli("trace", "new.csv", "--against", "shops.csv", "--json").json["causes"]
    assert causes == {"code": 0, "inputs": 0, "params": 0}


@pytest.mark.parametrize(
    ("name", "then", "now"),
    [
        ("footers-filled", "178.50", "59.50"),  # two totals rows were counted
        ("literal-z", "12.00", "7.00"),  # 5.00 was paid in August at +09:00
        ("merged-filter", "3.00", "0.00"),  # the excluded value spans both rows
        ("total-above-trailer", "140.00", "70.00"),
        ("table-total", "24.00", "12.00"),
        ("zone-letters-skipped", "7.00", "12.00"),  # a row of 5.00 was skipped
        ("end-of-day-skipped", "7.00", "12.00"),
        ("merged-id-filled", "30.00", "20.00"),  # one id now, whose last row wins
    ],
)
def test_a_wrong_result_fails_with_both_figures(name, then, now):
    enter(name)
    verdict = cli("verify", "shops.csv", "--ignore-code", "--json")
    message = only(verdict.json, "rebuild_differs")["message"]
    assert (verdict.code, "code_changed" in kinds(verdict.json)) == (1, True)
    assert (then in message, now in message) == (True, True)
    traced = cli("trace", "shops.csv")
    shown = traced.out + traced.err
    assert (traced.code, then in shown, now in shown) == (1, True, True)


def test_a_misread_run_is_not_said_to_have_been_edited():
    enter("zone-letters-skipped")
    verdict = cli("verify", "shops.csv", "--ignore-code")
    assert (verdict.code, "the manifest was changed" in verdict.out) == (1, False)


def test_against_lays_a_misreading_to_the_code():
    drop = enter("zone-letters-skipped")
    assert counted(cli("run", drop, "--like", "shops.csv", "--out", "new.csv", "--json")) == 1200
    causes = cli("trace", "new.csv", "--against", "shops.csv", "--json").json["causes"]
    assert causes == {"code": 1200 - 700, "inputs": 0, "params": 0}


def test_a_run_that_ordered_dates_with_the_year_last_verifies_but_is_not_made_again():
    drop = enter("year-last-dates")
    assert cli("verify", "shops.csv", "--ignore-code").code == 0
    assert cli("trace", "shops.csv", "--json").json["totals"]["amount_cents"] == 1000
    again = cli("run", drop, "--like", "shops.csv", "--out", "new.csv")
    assert (again.code, "year first" in again.err) == (1, True)
