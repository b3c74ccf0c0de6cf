"""An output that somebody has edited is saved before a run replaces it."""

import hashlib
import os
from pathlib import Path

import pytest
from answers import counted, run
from helpers import HEADER, cli, kinds, only, snapshot, totals, write

MONDAY, TUESDAY = HEADER + "1,a,1,5\n", HEADER + "1,a,1,5\n2,a,1,7\n"


def annotate(note=b"ask Mina,,,\n", path="shops.csv"):
    """The copy that is now due, as {name: bytes}."""
    data = Path(path).read_bytes() + note
    write(path, data)
    return {f"{path}.{hashlib.sha256(data).hexdigest()[:8]}.bak": data}


def copies():
    return {name: data for name, data in snapshot().items() if name.endswith(".bak")}


@pytest.mark.parametrize("drop", [MONDAY, TUESDAY], ids=["same drop", "new drop"])
def test_the_copy_is_named_by_its_hash_and_noted(drop):
    run(MONDAY)
    due = annotate()
    outcome = run(drop)
    note = only(outcome.json, "output_edited")
    assert (outcome.code, copies(), note["severity"]) == (0, due, "note")
    assert next(iter(due)) in note["message"]
    assert cli("verify", "shops.csv").code == 0


def test_an_output_that_was_not_edited_is_just_replaced():
    run(MONDAY)
    assert (counted(run(TUESDAY)), copies()) == (1200, {})


def test_each_edit_has_its_own_copy():
    run(MONDAY)
    due = {}
    for note in (b"one", b"two", b"one"):
        due |= annotate(note)
        run(MONDAY)
    assert (len(due), copies()) == (2, due)


def test_an_edit_is_saved_though_the_manifest_is_gone():
    run(MONDAY)
    due = annotate()
    os.remove("shops.manifest.json")
    assert (run(TUESDAY).code, copies()) == (0, due)


def test_the_copy_of_a_private_output_is_private():
    run(MONDAY)
    (name,) = annotate()
    os.chmod("shops.csv", 0o600)
    run(TUESDAY)
    assert os.stat(name).st_mode & 0o777 == 0o600


@pytest.mark.parametrize("rows", ["2,a,1,oops\n", "1,b,1,7\n"], ids=["refused", "asked"])
def test_a_run_that_stops_leaves_the_edit_where_it_is(rows):
    run(MONDAY)
    (edited,) = annotate().values()
    assert (run(MONDAY + rows).code, copies(), snapshot()["shops.csv"]) == (1, {}, edited)


@pytest.mark.parametrize("flags", [[], ["--glob", "*"]], ids=len)
def test_a_copy_among_the_drops_is_no_drop(flags):
    flags = ["--out", "d/shops.csv", *flags]
    run(MONDAY, *flags)
    due = annotate(path="d/shops.csv")
    run(MONDAY, *flags)
    assert (kinds(run(MONDAY, *flags).json), copies()) == ([], due)
    assert totals("d/shops.csv") == {"a": (1, 1, 500)}


@pytest.mark.parametrize("separator", ",;")
def test_an_output_with_a_column_of_notes_is_no_drop(separator):
    run(MONDAY)
    text = "shop,orders,qty,amount_cents,notes\na,1,1,500,geprüft\n".replace(",", separator)
    write("shops.csv", text.encode("cp1252"))
    assert (run(TUESDAY).code, list(copies().values())) == (0, [text.encode("cp1252")])
