"""What differs on Windows, by simulation: drives, and no hard links, locks or file modes."""

import errno
import os
import sys
from pathlib import Path

import pytest
from helpers import HEADER, cli, snapshot, totals, write

import lineage


@pytest.fixture(autouse=True)
def two_drives(scratch, monkeypatch):
    """The folders C and D stand for drives, and the work is done in C."""
    relpath, commonpath, link = os.path.relpath, os.path.commonpath, os.link

    def on_one_drive(*paths):
        return (
            len({Path(os.path.abspath(path)).is_relative_to(scratch / "D") for path in paths}) < 2
        )

    def relpath_on_one_drive(path, start="."):
        if not on_one_drive(path, start):
            raise ValueError("path is on mount 'D:', start on mount 'C:'")
        return relpath(path, start)

    def commonpath_on_one_drive(paths):
        if not on_one_drive(*paths):
            raise ValueError("Paths don't have the same drive")
        return commonpath(paths)

    def link_on_one_drive(existing, new):
        if not on_one_drive(existing, new):
            raise OSError(errno.EXDEV, "The system cannot move the file to a different disk drive")
        link(existing, new)

    for drive in "CD":
        write(f"{drive}/drops/{drive}.csv", f"{HEADER}{drive},a,1,5.00\n")
        write(f"{drive}/contract.json", '{"required_columns": [{"name": "shop"}]}')
    monkeypatch.chdir("C")
    monkeypatch.setattr(os.path, "relpath", relpath_on_one_drive)
    monkeypatch.setattr(os.path, "commonpath", commonpath_on_one_drive)
    monkeypatch.setattr(os, "link", link_on_one_drive)
    monkeypatch.setitem(sys.modules, "fcntl", None)


def failing(error):
    def call(*_):
        raise error

    return call


@pytest.mark.parametrize("on_d", ["drops", "shops.csv", "kept", "contract.json", "rows.jsonl"])
def test_any_one_path_may_be_on_another_drive(on_d, scratch):
    def at(name):
        return scratch / "D" / name if name == on_d else Path(name)

    out = at("shops.csv")
    flags = ["--out", out, "--keep", at("kept")]
    flags += ["--contract", at("contract.json"), "--conformed", at("rows.jsonl")]
    assert [cli("run", at("drops"), *flags).code for _ in range(2)] == [0, 0]
    assert totals(out) == {"a": (1, 1, 500)}
    (kept,) = at("kept").glob("*/shops.csv")
    for words in (["verify", out], ["verify", kept], ["trace", out, "--openlineage"]):
        assert cli(*words).code == 0
    (drop,) = at("drops").iterdir()
    write(drop, drop.read_text().replace("5.00", "7.00"))
    assert lineage.verify(out)["inputs"][0]["delta_cents"] == 700 - 500
    assert lineage.trace(out, shop="a")["totals"]["amount_cents"] == 500


@pytest.mark.parametrize("command", ["run", "probe"])
def test_drops_on_two_drives_get_a_clear_message(command, scratch):
    before = snapshot(scratch)
    outcome = cli(command, "drops", scratch / "D/drops")
    assert (outcome.code, "drives" in outcome.err, snapshot(scratch)) == (2, True, before)


@pytest.mark.parametrize("error", [OSError(errno.EPERM, "no links"), NotImplementedError(), None])
def test_without_hard_links_runs_are_replaced_and_kept(error, monkeypatch):
    if error:
        monkeypatch.setattr(os, "link", failing(error))
    else:
        monkeypatch.delattr(os, "link")
    for decimals in (2, 0):
        lineage.run("drops", keep="kept", decimals=decimals)
    assert totals() == {"a": (1, 1, 5)}
    assert [lineage.verify(out)["ok"] for out in Path("kept").glob("*/shops.csv")] == [True, True]
    assert list(Path().rglob("*.tmp")) == []


@pytest.mark.parametrize("flags", [[], ["--keep", "kept"]])
def test_without_links_or_modes_as_on_a_memory_stick(flags, monkeypatch):
    for name in ("link", "chmod"):
        monkeypatch.setattr(os, name, failing(PermissionError(errno.EPERM, "not supported")))
    assert [cli("run", "drops", "--decimals", n, *flags).code for n in (2, 0)] == [0, 0]
    assert totals() == {"a": (1, 1, 5)}


def test_without_hard_links_a_failed_rename_is_still_undone(monkeypatch):
    lineage.run("drops")
    before, replace = snapshot(), os.replace

    def refuse_the_output(source, target):
        if target.endswith("shops.csv"):
            raise PermissionError(errno.EACCES, "open in a spreadsheet")
        replace(source, target)

    monkeypatch.setattr(os, "link", failing(OSError(errno.EPERM, "no links")))
    monkeypatch.setattr(os, "replace", refuse_the_output)
    assert (cli("run", "drops", "--decimals", "0").code, snapshot()) == (2, before)
