"""Listing and verifying a folder of kept runs, and naming one of them."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    HEADER,
    cli,
    kinds,
    only,
    rewrite,
    snapshot,
    tattling_script,
    write,
)
from internals import build_without_drops
from nights import LOG, at, drop, folder, keep, listed, moment, money, notes, run_id, warnings

import lineage

DROPS = [drop({1: 10}), drop({2: 200}) + "3,=b,1,5\n", drop({4: 3000})]
HASHES = [hashlib.sha256(text.encode()).hexdigest() for text in DROPS]


@pytest.fixture
def homes():
    """Runs at 20:00 UTC on 30 January, 31 January and 1 February."""
    return [folder(keep(night, text, hour=20)) for night, text in enumerate(DROPS, 30)]


def keep_with_other_code(night):
    """That code leaves a file named `ran` whenever it is run."""
    with at(night):
        report = cli("run", "drops", "--keep", "kept", "--json", script=tattling_script()).json
    os.remove("ran")
    return report


def test_the_list_comes_without_the_drops(homes):
    for home in [Path(), *homes]:
        shutil.rmtree(home / "drops")
    outcome = cli("trace", "kept", "--json")
    assert (outcome.code, outcome.json) == (0, lineage.trace("kept"))
    assert listed("run_id") == [home.name for home in homes]
    assert listed("kept_at") == [moment(night, 20).isoformat() for night in (30, 31, 32)]
    assert listed("amount_cents") == [1000, 20500, 300000]
    assert list(map(Path, listed("output"))) == [home / "shops.csv" for home in homes]
    assert [(read["name"], read["sha256"]) for (read,) in listed("inputs")] == [
        ("orders.csv", sha256) for sha256 in HASHES
    ]
    (line,) = [line for line in cli("trace", "kept").out.splitlines() if homes[1].name in line]
    for word in ("2026-01-31", "205.00", "orders.csv", HASHES[1][:8], "inputs"):
        assert word in line


def test_the_list_is_in_the_order_of_the_log_whatever_the_clock_said():
    for night in (3, 1, 2):
        keep(night, {night: night})
    assert listed("amount_cents") == [300, 100, 200]


def test_an_unlogged_run_keeps_its_day_when_it_is_kept_again():
    first = keep(1, {1: 10})
    LOG.unlink()
    assert listed("kept_at") == [first["manifest"]["created_at"]]
    keep(2)
    assert listed("run_id", period="2026-01-01") == [run_id(first)]


def test_what_changed_since_the_run_before():
    keep(1, {1: 10})
    keep(2)
    keep(3, {2: 20})
    keep(4, min_qty=None)
    keep(5, {3: 30})
    keep_with_other_code(6)
    assert listed("changed") == [[], [], ["inputs"], ["params"], ["inputs", "params"], ["code"]]
    assert listed("changed", period="2026-01-04") == [["params"]]


@pytest.mark.parametrize(
    ("question", "cents"),
    [
        ({"period": "2026-01"}, [1000, 20500]),
        ({"period": "2026-01-31..2026-02-01"}, [20500, 300000]),
        ({"period": "2026-01", "timezone": "+09:00"}, [1000]),
        ({"period": "2026-01", "timezone": "+03:59"}, [1000, 20500]),
        ({"reads": "drops/orders.csv"}, [300000]),
        ({"reads": HASHES[1]}, [20500]),
        ({"reads": HASHES[1][:8].upper()}, [20500]),
        ({"shop": "a"}, [1000, 20000, 300000]),
        ({"shop": "=b"}, [0, 500, 0]),
        ({"shop": "a", "reads": HASHES[1], "period": "2026-Q1"}, [20000]),
        ({"period": "2025"}, []),
        ({"reads": HASHES[1][1:9]}, []),
        ({"reads": HASHES[2], "period": "2026-01"}, []),
    ],
)
def test_picking_runs(homes, question, cents):
    assert listed("amount_cents", **question) == cents
    words = ["trace", "kept", *(f"--{flag}={value}" for flag, value in question.items())]
    assert [run["amount_cents"] for run in cli(*words, "--json").json["runs"]] == cents
    outcome = cli(*words)
    assert (outcome.code, "no kept run" in outcome.out.lower()) == (0, not cents)


@pytest.mark.parametrize(
    "words",
    [
        ["kept", "--reads", HASHES[0][:7]],
        ["kept", "--reads", "absent.csv"],
        ["kept", "--period", "March"],
        ["kept", "--against", "shops.csv"],
        ["kept", "--min-qty", "2"],
        ["shops.csv", "--reads", HASHES[0]],
    ],
)
def test_questions_that_cannot_be_answered(homes, words):
    assert cli("trace", *words).code == 2


def test_a_file_reaches_the_runs_that_were_made_from_kept_drops(homes):
    quarter = keep(33, paths="kept", out="all.csv")
    assert listed("run_id", reads=HASHES[0]) == [homes[0].name, run_id(quarter)]


def test_a_file_reached_a_run_that_was_deleted_since():
    reports = [keep(night, {night: 1}, f"{night}.csv") for night in (1, 2, 3)]
    shutil.rmtree(folder(reports[1]))
    report = lineage.trace("kept", reads="drops/1.csv")
    assert run_id(reports[1]) in [run["run_id"] for run in report["runs"]] or (
        run_id(reports[1]) in notes(report)
    )


def test_an_edited_output_is_not_listed_as_the_total(homes):
    rewrite(homes[0] / "shops.csv", "1000", "9000")
    assert listed("amount_cents")[0] in (None, 1000)


@pytest.mark.parametrize("spell", [str, "{}/".format, lambda home: str(home)[:-8]])
def test_a_kept_run_serves_as_an_output(homes, spell):
    old, new = map(spell, homes[:2])
    shutil.rmtree("drops")
    assert lineage.verify(new)["ok"]
    assert lineage.trace(new, shop="a")["totals"]["amount_cents"] == 20000
    assert lineage.trace(new, against=old)["delta_cents"] == 20500 - 1000
    assert lineage.trace(new, reconcile=old)["delta_cents"] == 20500 - 1000
    assert lineage.probe(new)["total_rows"] == 2
    yen = folder(keep(40, {1: 7}, decimals=0, out="yen.csv"))
    assert lineage.run("drops", like=spell(yen))["manifest"]["params"]["decimals"] == 0


def test_the_start_of_several_runs_or_of_none_is_refused():
    by_digit = {}
    for night in range(1, 18):  # 17 ids, and 16 digits to start with
        name = run_id(keep(night, {night: 1}))
        if rival := by_digit.get(name[0]):
            break
        by_digit[name[0]] = name
    outcome = cli("verify", f"kept/{name[0]}")
    assert (outcome.code, name in outcome.err, rival in outcome.err) == (2, True, True)
    assert cli("verify", "kept/0123456789ab").code == 2


def test_a_sound_folder_verifies_and_is_left_alone(homes):
    keep(33)
    shutil.rmtree("drops")
    before = snapshot()
    outcome = cli("verify", "kept", "--json")
    assert (outcome.code, outcome.json, snapshot()) == (0, lineage.verify("kept"), before)
    assert [(run["run_id"], run["ok"]) for run in outcome.json["runs"]] == [
        (home.name, True) for home in homes
    ]
    assert outcome.json["findings"] == []


@pytest.mark.parametrize("is_logged", [True, False])
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("drops/orders.csv", ("200", "900")),
        ("drops/orders.csv", None),
        ("shops.csv", ("20000", "90000")),
        ("shops.csv", None),
        ("shops.manifest.json", ("20500", "90500")),
        ("shops.manifest.json", ("{", "")),
        ("shops.manifest.json", None),
        ("lineage.py", ("import csv", "import os")),
        ("lineage.py", None),
    ],
)
def test_damage_fails_that_run_alone(homes, name, edit, is_logged):
    path = homes[1] / name
    data = path.read_bytes()
    path.unlink()  # it may be linked to the other runs' files
    if edit:
        rewrite(write(path, data), *edit)
    if not is_logged:
        LOG.unlink()
    report = lineage.verify("kept")
    assert {run["run_id"]: run["ok"] for run in report["runs"]} == {
        home.name: home != homes[1] for home in homes
    }
    outcome = cli("verify", "kept")
    assert (report["ok"], outcome.code, homes[1].name in outcome.out) == (False, 1, True)


def test_a_run_of_other_code_is_rebuilt_by_todays_and_its_own_is_never_run(homes):
    keep_with_other_code(40)
    assert [run["ok"] for run in lineage.verify("kept")["runs"]] == [True] * 4
    lineage.run("kept", out="all.csv")
    assert (money(), Path("ran").exists()) == ({"a": 3210, "'=b": 5}, False)


def test_a_run_that_todays_code_sums_otherwise_fails(homes, monkeypatch):
    build_without_drops(monkeypatch)
    assert [run["ok"] for run in lineage.verify("kept")["runs"]] == [False] * 3


@pytest.mark.parametrize("deleted", [1, 3], ids=["one", "all"])
def test_a_deleted_run_is_warned_of_and_stays_in_the_list(homes, deleted):
    for home in homes[:deleted]:
        shutil.rmtree(home)
    outcome = cli("verify", "kept", "--json")
    assert (outcome.code, warnings(outcome.json)) == (0, ["run_gone"] * deleted)
    assert "kept_damaged" not in kinds(outcome.json)
    assert all(home.name in outcome.err for home in homes[:deleted])
    assert listed("run_id") == [home.name for home in homes]


def test_a_total_is_printed_with_its_own_runs_decimals():
    keep(1, HEADER + "1,a,1,1234\n", decimals=0)
    keep(2)
    _, yen, dollars = cli("trace", "kept").out.splitlines()
    assert ("1,234" in yen.split(), "1,234.00" in dollars.split()) == (True, True)


def test_a_copy_with_other_line_ends_matches_no_run():
    drop = write("in/a.csv", "order_id,shop,qty,amount\n1,a,1,5\n")
    assert cli("run", "in", "--keep", "kept").code == 0
    copy = write("copy.txt", drop.read_bytes().replace(b"\n", b"\r\n"))
    outcome = cli("trace", "kept", "--reads", copy)
    assert (outcome.code, outcome.out) == (0, "No kept run matches.\n")
    assert only(lineage.trace("kept", reads=copy), "no_match")["file"] == "copy.txt"
