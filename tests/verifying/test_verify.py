"""verify: each check, against each kind of change."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    HEADER,
    cli,
    edited_script,
    editing_manifest,
    example_drops,
    kinds,
    only,
    rewrite,
    run_id_of,
    snapshot,
    tattling_script,
    write,
)
from internals import MIN_QTY_OFF_BY_ONE

import lineage

ADDED_FINDING = {"kind": "checked", "severity": "note", "message": "by accounting"}
ADDED_FINDING |= dict.fromkeys(["file", "line", "column"])
THIRD = "drops/orders-2026-03-03.csv"


@pytest.fixture(autouse=True)
def report(scratch):
    lineage.run(example_drops())


def verdict(*flags, script=None):
    words = ["verify", "shops.csv", "--json", *flags]
    outcome = cli(*words, script=script)
    report = outcome.json
    assert outcome.code == (not report["ok"])
    return report, [name for name, held in report["checks"].items() if not held]


def test_an_untouched_run_passes_and_nothing_is_written():
    before = snapshot()
    report, failed = verdict()
    assert (report["ok"], failed, report["findings"], report["shops"]) == (True, [], [], [])
    assert list(report["checks"]) == ["manifest", "code", "inputs", "output", "rebuild"]
    assert cli("verify", "shops.manifest.json").code == 0
    assert snapshot() == before


def test_a_drop_rewritten_with_the_same_size_and_time():
    rewrite(THIRD, "131.25", "931.25")
    report, failed = verdict()
    assert failed == ["inputs", "rebuild"]
    assert report["inputs"][2] == {
        "name": "orders-2026-03-03.csv",
        "status": "modified",
        "delta_cents": 80000,
    }
    assert report["shops"] == [{"shop": "Harbor Books", "delta_cents": 80000}]
    text = cli("verify", "shops.csv").out
    assert all(
        word in text
        for word in ("orders-2026-03-03.csv", "Harbor Books", "+800.00", "NOT VERIFIED")
    )


def test_a_drop_that_no_longer_reads_gives_no_figures():
    rewrite(THIRD, "131.25", "13x.25")
    report, _ = verdict()
    assert (report["inputs"][2]["delta_cents"], report["shops"]) == (None, [])
    assert only(report, "bad_row")["line"] == 2


def test_changed_line_ends_are_named():
    write(THIRD, Path(THIRD).read_bytes().replace(b"\n", b"\r\n"))
    report, failed = verdict()
    assert failed == ["inputs"]
    assert "CRLF" in only(report, "input_modified")["message"]


def test_a_missing_drop():
    os.remove(THIRD)
    report, failed = verdict()
    assert failed == ["inputs", "rebuild"]
    assert report["inputs"][2]["status"] == "missing"
    assert sum(shop["delta_cents"] for shop in report["shops"]) == -(13125 + 64000 + 7500)


def test_a_renamed_drop_keeps_its_place_and_a_new_one_is_a_note():
    os.rename(
        "drops/orders-2026-03-01.csv", "drops/z.csv"
    )  # as the last drop, it would undo the correction
    write("drops/orders-2026-03-04.csv", HEADER + "9,a,1,1\n")
    report, failed = verdict()
    assert (report["ok"], failed, report["inputs"][0]["status"]) == (True, [], "renamed")
    assert [(f["kind"], f["severity"]) for f in report["findings"]] == [
        ("input_renamed", "warn"),
        ("input_new", "note"),
    ]


def test_one_file_cannot_stand_for_two_drops():
    shutil.copy(THIRD, "drops/twin.csv")
    lineage.run("drops")
    os.remove(THIRD)
    os.rename("drops/twin.csv", "drops/other.csv")
    assert [entry["status"] for entry in verdict()[0]["inputs"]] == [
        "ok",
        "ok",
        "renamed",
        "missing",
    ]


def test_a_backup_does_not_hide_a_modified_drop():
    shutil.copy(THIRD, "drops/backup.csv")
    rewrite(THIRD, "131.25", "931.25")
    assert verdict()[0]["inputs"][2]["status"] == "modified"


def test_an_edited_output():
    rewrite("shops.csv", "20200", "20300")
    report, failed = verdict()
    assert failed == ["output"]
    assert '"Harbor Books" is off by +1.00' in only(report, "output_edited")["message"]
    os.remove("shops.csv")
    assert verdict()[1] == ["output"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m["ledger"]["counted"].update(amount_cents=1),
        lambda m: m["inputs"][0].update(rows=99),
        lambda m: m["output"].update(rows=99),
        lambda m: m["column_lineage"].update(qty=[]),
        lambda m: m.update(row_filters=[]),
        lambda m: m["findings"].append(ADDED_FINDING),
        lambda m: m.update(approved=True),
        lambda m: m["not_compared"].append("ledger"),
    ],
)
def test_an_edited_manifest(edit):
    with editing_manifest() as manifest:
        edit(manifest)
    assert verdict()[1] == ["manifest"]


@pytest.mark.parametrize(
    "edit", [lambda m: m.update(run_id="0" * 16), lambda m: m["params"].update(bad_rows="skip")]
)
def test_a_manifest_whose_run_id_is_wrong_is_not_rebuilt(edit):
    with editing_manifest() as manifest:
        edit(manifest)
    assert verdict()[1] == ["manifest", "rebuild"]


def test_when_and_where_are_not_compared():
    with editing_manifest() as manifest:
        manifest["created_at"], manifest["context"]["python"] = "2001-01-01T00:00:00+00:00", "9.9"
    assert verdict()[0]["ok"]


def test_changed_code():
    newer = tattling_script()
    report, failed = verdict(script=newer)
    assert (report["ok"], failed) == (False, ["code"])
    report, failed = verdict("--ignore-code", script=newer)
    assert (report["ok"], failed) == (True, ["code"])


def test_ignore_code_does_not_excuse_another_result():
    report, failed = verdict("--ignore-code", script=edited_script(*MIN_QTY_OFF_BY_ONE))
    assert not report["ok"]
    assert "rebuild" in failed


def test_moved_trees_and_moved_drops():
    Path("tree").mkdir()
    for name in ("drops", "shops.csv", "shops.manifest.json"):
        shutil.move(name, "tree")
    assert cli("verify", "tree/shops.csv").code == 0
    shutil.move("tree/drops", "archive")
    assert cli("verify", "tree/shops.csv").code == 1
    assert [
        cli(name, "tree/shops.csv", "--drops", "archive").code
        for name in ("verify", "trace", "probe")
    ] == [0] * 3


def test_a_param_that_an_older_manifest_lacks_takes_its_default():
    with editing_manifest() as m:
        del m["params"]["unit_price"]
        m["run_id"] = run_id_of(m)
    assert verdict()[0]["ok"]


@pytest.mark.parametrize(
    "edit", [lambda m: m.update(manifest_version=2), lambda m: m["params"].update(tax=1)]
)
def test_a_newer_manifest_is_refused(edit):
    with editing_manifest() as manifest:
        edit(manifest)
    outcome = cli("verify", "shops.csv", "--json")
    assert (outcome.code, kinds(outcome.json)) == (2, ["newer_manifest"])
    assert "a newer lineage.py" in outcome.err


def test_a_renamed_pair_is_found_by_its_manifest():
    os.rename("shops.csv", "march.csv")
    os.rename("shops.manifest.json", "march.manifest.json")
    lineage.run("drops", min_qty=2)
    assert kinds(lineage.verify("march.manifest.json")) == ["output_renamed"]


def test_a_damaged_contract_in_a_manifest_is_refused():
    with editing_manifest() as manifest:
        manifest["params"]["contract"] = {"required_columns": [5]}
        manifest["run_id"] = run_id_of(manifest)
    outcome = cli("verify", "shops.csv", "--json")
    assert (outcome.code, kinds(outcome.json)) == (2, ["bad_manifest"])


def test_trace_needs_no_conformed_file():
    contract = write("c.toml", '[[required_columns]]\nname = "shop"\n')
    lineage.run("drops", contract=contract, conformed="rows.jsonl")
    os.remove("rows.jsonl")
    assert (cli("trace", "shops.csv").code, verdict()[1]) == (0, ["output"])
