"""The work on a folder of kept runs as it fills, which is counted and not timed."""

import builtins
import contextlib
import hashlib
import os
from collections import Counter
from unittest import mock

import pytest
from helpers import RUSHING_CLOCK, driver, on_a_terminal, spawn, write
from nights import folder, keep

import lineage

UNITS = {
    "hashes taken": (hashlib, "sha256"),
    "files opened": (builtins, "open"),
    "folders listed": (os, "listdir"),
}


def work_of(command):
    with contextlib.ExitStack() as stack:
        spies = {
            unit: stack.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))
            for unit, (owner, name) in UNITS.items()
        }
        assert command()["ok"]
    work = Counter({unit: spy.call_count for unit, spy in spies.items()})
    opened = [str(call.args[0]) for call in spies["files opened"].call_args_list]
    work["manifests loaded"] = sum(name.endswith(".manifest.json") for name in opened)
    return work


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Each command's work after 30 nights, of which a run looks at 28, and after 60."""
    commands = {
        "verify": lambda: lineage.verify("kept"),
        "trace": lambda: lineage.trace("kept"),
        "sum": lambda: lineage.run("kept", out="all.csv"),
        "a new night": lambda: keep(100, {100: 1}),
        "nothing new": lambda: keep(101),
        "the first file again": lambda: keep(102, {0: 1}, min_qty=None),
    }
    counts = {name: [] for name in commands}
    for nights in (30, 60):
        with contextlib.chdir(tmp_path_factory.mktemp("nights")):
            for night in range(nights):
                keep(night, {night: 1})
            for name, command in commands.items():
                counts[name].append(work_of(command))
    return counts


@pytest.mark.parametrize("command", ["a new night", "nothing new", "the first file again"])
def test_one_more_night_takes_no_more_work(work, command):
    few, many = work[command]
    assert few["manifests loaded"] > 0
    assert many <= few


@pytest.mark.parametrize("command", ["verify", "trace", "sum"])
def test_questions_grow_in_step_with_the_nights(work, command):
    few, many = work[command]
    assert many["manifests loaded"] >= 60
    for unit in many:
        assert many[unit] <= 2.4 * few[unit], unit


def test_verify_shows_progress_on_a_terminal_only():
    for night in (1, 2, 3):
        keep(night, {night: 1})
    script = driver(RUSHING_CLOCK)
    assert spawn("verify", "kept", script=script).err == ""
    assert b"run 2 of 3" in on_a_terminal("verify", "kept", script=script)


def test_code_that_runs_share_is_hashed_once_and_a_damaged_copy_is_still_found():
    first, second, third = (folder(keep(night, {night: 1})) / "lineage.py" for night in (1, 2, 3))
    with mock.patch.object(builtins, "open", wraps=open) as spy:
        assert lineage.verify("kept")["ok"]
    assert [call.args[0] for call in spy.call_args_list if "lineage.py" in call.args[0]] == [
        str(first)
    ]
    second.unlink()
    write(second, third.read_bytes() + b"#")
    assert [run["ok"] for run in lineage.verify("kept")["runs"]] == [True, False, True]
