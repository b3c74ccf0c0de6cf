"""Reports and outputs: whole, harmless to open, and in a safe place."""

import csv
import json
import os
import signal
from pathlib import Path

import pytest
from answers import run, warnings
from helpers import HEADER, cli, forked, write


def report(*flags):
    assert cli("trace", "shops.csv", *flags, "--report", "r.csv").code in (0, 1)
    return Path("r.csv").read_text(encoding="utf-8-sig")


@pytest.mark.parametrize("flags", [["--all"], ["--by", "shop"], ["--reconcile", "b.csv"]], ids=len)
def test_no_cell_of_a_report_is_a_formula_where_semicolons_separate(flags):
    run(HEADER + '"x;=A;+A;-A;@A","y;=A;+A;-A;@A",1,5\n')
    write("b.csv", HEADER + "1,a,1,5\n")
    text = report(*flags)
    for sign in "=+-@":
        assert (f"{sign}A" in text, f";{sign}A" in text) == (True, False)


def test_a_report_of_all_has_every_row_of_every_fate():
    rows = "".join(f"n{n},s{n % 3},{n % 2},{n}\n" for n in range(150)) + "n1,a,1,5\nbad,a,1,x\n"
    run(HEADER + rows, "--bad-rows", "skip", "--duplicates", "last")
    rows = list(csv.DictReader(report("--all").splitlines()))
    assert sorted(int(row["line"]) for row in rows) == list(range(2, 154))
    assert {row["fate"] for row in rows} == {"counted", "superseded", "below_min_qty", "rejected"}


@pytest.mark.parametrize("control", "\x9b\x90\u202e\u202d\u2066")
def test_json_escapes_what_would_steer_a_terminal(control):
    shop = f"東{control}京"
    run(HEADER + f"1,{shop},1,5\n")
    outcome = cli("trace", "shops.csv", "--by", "shop", "--json")
    assert control not in outcome.out
    assert json.loads(outcome.out)["groups"][0]["value"] == shop
    assert control not in run(HEADER + f"1,a,1,{shop}\n").out


@pytest.mark.parametrize("place", ["", "drops"])
@pytest.mark.parametrize(
    "words", [["run", "d", "--out"], ["trace", "shops.csv", "--report"]], ids=len
)
def test_writing_into_a_kept_run_is_warned_of(words, place):
    folder = Path("kept", run(HEADER + "1,a,1,5\n", "--keep", "kept").json["manifest"]["run_id"])
    assert "output_in_kept_run" in warnings(cli(*words, folder / place / "new.csv", "--json"))
    assert warnings(cli(*words, "new.csv", "--json")) == []


def test_two_spellings_of_one_folder_do_not_wait_for_each_other(monkeypatch):
    # As on a volume that ignores case: one folder, and names that realpath leaves different.
    write("d/a.csv", HEADER + "1,a,1,5\n")
    Path("out").mkdir()
    if not Path("OUT").exists():
        Path("OUT").symlink_to("out")
    monkeypatch.setattr(os.path, "realpath", lambda path, **_: os.path.abspath(path))
    words = ["run", "d", "--out", "out/shops.csv", "--keep", "OUT"]

    def be_impatient():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(5)

    assert forked(*words, before=be_impatient).code == 0
