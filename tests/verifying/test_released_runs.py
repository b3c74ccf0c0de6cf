"""Runs that 1.0 and 1.1 stored of files that are now read otherwise. Never regenerate them."""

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
    ("name", "then", "now"),
    [
        ("zone-letters-skipped", 700, 700 + 500),
        ("end-of-day-skipped", 700, 700 + 500),
        ("long-id", 300 + 900, 300 + 900),
        ("merged-cells-skipped", 9000 + 700, 9000 + 700),
        ("merged-id-filled", 1000 + 2000, 2000),  # one id now, whose last row wins
        ("footers-skipped", 5950, 5950),
        ("repeated-total", 8 * 500, 8 * 500),
    ],
)
def test_a_result_that_was_not_wrong_is_rebuilt_in_the_old_way(name, then, now):
    drop = enter(name)
    assert cli("verify", "shops.csv", "--ignore-code").code == 0
    assert cli("trace", "shops.csv", "--json").json["totals"]["amount_cents"] == then
    assert not THOROUGH or cli("probe", "shops.csv").code == 0
    assert counted(cli("run", drop, "--like", "shops.csv", "--out", "new.csv", "--json")) == now
    causes = cli("trace", "new.csv", "--against", "shops.csv", "--json").json["causes"]
    assert causes == {"code": now - then, "inputs": 0, "params": 0}


@pytest.mark.parametrize(
    ("name", "then", "now"),
    [
        ("footers-filled", "178.50", "59.50"),  # two totals rows were counted
        ("literal-z", "12.00", "7.00"),  # 5.00 was paid in August at +09:00
        ("merged-filter", "3.00", "0.00"),  # the excluded value spans both rows
        ("total-above-trailer", "140.00", "70.00"),
        ("table-total", "24.00", "12.00"),
    ],
)
def test_a_wrong_result_fails_with_both_figures(name, then, now):
    enter(name)
    verdict = cli("verify", "shops.csv", "--ignore-code", "--json")
    message = only(verdict.json, "rebuild_differs")["message"]
    assert (verdict.code, "code_changed" in kinds(verdict.json)) == (1, True)
    assert (then in message, now in message) == (True, True)
