"""The kind, severity and exit code of findings that other tests know only by their effect."""

import gzip
import hashlib
import os
import shutil

import pytest
from helpers import HEADER, cli, editing_manifest, only, rewrite, run_id_of, write
from ledgers import PLAIN, ours, table
from nights import LOG, folder, keep
from workbooks import write_workbook

import lineage

DROP = HEADER + "1,a,1,5\n"
SHEET = [["order_id", "shop", "qty", "amount"], [1, "a", 1, 5]]


def found(kind, words):
    """The exit code, and the finding's severity and file."""
    outcome = cli(*words.split(), "--json")
    finding = only(outcome.json, kind)
    return outcome.code, finding["severity"], finding["file"]


@pytest.fixture
def run():
    write("d/a.csv", DROP)
    lineage.run("d")


@pytest.mark.parametrize(
    ("kind", "name", "data"),
    [
        ("bad_archive", "a.csv.gz", gzip.compress(DROP.encode())[:-9]),
        ("bad_workbook", "a.xlsx", b"PK\x03\x04\0 and no more"),
        ("limit", "a.csv", HEADER.strip() + "".join(f",c{n}" for n in range(4096)) + "\n"),
    ],
    ids=["archive", "workbook", "limit"],
)
def test_a_drop_that_cannot_be_read(kind, name, data):
    write(name, data)
    assert found(kind, f"run {name}") == (1, "stop", name)


def test_too_many_bad_rows():
    write("a.csv", HEADER + "".join(f"{n},a,1,?\n" for n in range(11)))
    assert found("too_many_bad_rows", "run a.csv --bad-rows skip") == (1, "stop", "a.csv")


def test_a_named_pipe_is_not_a_file():
    os.mkfifo("a.csv")
    assert found("not_a_file", "run a.csv") == (1, "stop", "a.csv")


def test_one_of_two_folders_has_no_drops(run):
    os.mkdir("empty")
    assert found("no_drops", "run d empty") == (0, "warn", "empty")


@pytest.mark.parametrize(
    ("kind", "sheets", "flags", "code", "severity"),
    [
        ("several_sheets", {"A": SHEET, "B": SHEET}, "", 1, "stop"),
        ("missing_sheet", {"A": SHEET}, "--sheet B", 1, "stop"),
        ("unread_sheet", {"A": SHEET, "Notes": [["hello"]]}, "", 0, "note"),
        ("unheaded_cells", {"A": [*SHEET, [2, "a", 1, 7, "stray"]]}, "", 0, "note"),
    ],
)
def test_sheets(kind, sheets, flags, code, severity):
    write_workbook("a.xlsx", sheets)
    assert found(kind, f"run a.xlsx {flags}") == (code, severity, "a.xlsx")


@pytest.mark.parametrize(
    ("kind", "words", "code", "severity"),
    [
        ("usage", "run d --min-qty few", 2, "stop"),
        ("no_manifest", "verify d/a.csv", 2, "stop"),
        ("unknown_shop", "trace shops.csv --shop b", 1, "stop"),
        ("unknown_order", "trace shops.csv --order 2", 1, "stop"),
        ("incomparable", "trace shops.csv --reconcile d --decimals 0", 2, "stop"),
        ("not_compared", "trace shops.csv --reconcile ledger.csv", 0, "note"),
        ("rule_left_out", "probe d --draft-contract", 0, "note"),
        ("like", "run d --like shops.csv", 0, "note"),
    ],
)
def test_a_question_about_a_sound_run(run, kind, words, code, severity):
    table("ledger.csv", "order_id,amount", "1,5")
    assert found(kind, words)[:2] == (code, severity)


@pytest.mark.parametrize(
    ("kind", "file", "edit", "code"),
    [
        ("bad_manifest", "shops.manifest.json", ('"inputs"', '"inpots"'), 2),
        ("manifest_edited", "shops.manifest.json", ('"min_qty": 1', '"min_qty": 0'), 1),
        ("output_missing", "shops.csv", None, 1),
        ("input_missing", "d/a.csv", None, 1),
    ],
)
def test_a_damaged_run(run, kind, file, edit, code):
    rewrite(file, *edit) if edit else os.remove(file)
    assert found(kind, "verify shops.csv") == (code, "stop", os.path.basename(file))


def test_a_renamed_output(run):
    os.rename("shops.csv", "march.csv")
    os.rename("shops.manifest.json", "march.manifest.json")
    assert found("output_renamed", "verify march.csv") == (0, "warn", "march.csv")


def test_no_trace_of_a_changed_drop(run):
    rewrite("d/a.csv", ",5", ",6")
    assert found("not_as_recorded", "trace shops.csv") == (1, "stop", "shops.csv")


def test_a_run_of_other_code(run):
    with editing_manifest() as manifest:
        manifest["code_sha256"] = "0" * 64
        manifest["run_id"] = run_id_of(manifest)
    assert found("code_changed", "verify shops.csv")[:2] == (1, "stop")


def test_an_output_that_the_drops_do_not_give_though_its_hash_is_recorded(run):
    output = write("shops.csv", "shop,orders,qty,amount_cents\na,1,1,600\n")
    with editing_manifest() as manifest:
        manifest["output"]["sha256"] = hashlib.sha256(output.read_bytes()).hexdigest()
        manifest["run_id"] = run_id_of(manifest)
    for command in ("verify", "trace"):
        assert found("rebuild_differs", f"{command} shops.csv")[:2] == (1, "stop")


def test_only_we_have_a_period():
    ours("1,a,5,2026-03-01", header=f"{PLAIN},order_date", period="2026-03")
    assert found("no_period", "trace shops.csv --reconcile d")[:2] == (0, "note")


def test_a_rejected_row_without_an_id_matches_no_order():
    ours("1,a,5 ,a,7", bad_rows="skip")
    table("ledger.csv", PLAIN, "1,a,5 2,a,7")
    assert found("unmatched_rows", "trace shops.csv --reconcile ledger.csv") == (1, "note", "1.csv")


def test_gaps_among_kept_runs():
    first, _ = keep(1, {1: 10}), keep(3, {2: 20})
    assert found("days_without_run", "run kept --out all.csv")[:2] == (0, "note")
    shutil.rmtree(folder(first))
    assert found("run_gone", "verify kept")[:2] == (0, "warn")


def test_unlogged_runs_of_one_second():
    keep(1, {1: 10})
    keep(1, {1: 20})
    LOG.unlink()
    assert found("unknown_sequence", "run kept --out all.csv")[:2] == (1, "stop")


@pytest.mark.parametrize(
    ("kind", "call"), [("write_failed", "replace"), ("system_error", "listdir")]
)
def test_the_system_refuses(run, kind, call, monkeypatch):
    def refuse(path, *_):
        raise PermissionError(13, "Permission denied", path)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        assert found(kind, "run d --min-qty 2")[:2] == (2, "stop")


def test_a_bug_is_a_finding_and_no_traceback(run, monkeypatch):
    monkeypatch.setattr(hashlib, "sha256", None)
    outcome = cli("run", "d", "--json", may_have_a_bug=True)
    assert (outcome.code, only(outcome.json, "internal_error")["severity"]) == (2, "stop")
