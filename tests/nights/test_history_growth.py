"""The work on a folder of kept runs as it fills, which is counted and not timed."""

import builtins
import contextlib
import os
import pty
import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
from helpers import driver, spawn
from nights import keep

import lineage

UNITS = {
    "manifests loaded": (lineage, "_load_manifest"),
    "files hashed": (lineage, "_hash_stream"),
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
    return Counter({unit: spy.call_count for unit, spy in spies.items()})


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Each command's work after 4 nights, and after 40."""
    commands = {
        "verify": lambda: lineage.verify("kept"),
        "trace": lambda: lineage.trace("kept"),
        "sum": lambda: lineage.run("kept", out="all.csv"),
        "a new night": lambda: keep(100, {100: 1}),
        "nothing new": lambda: keep(101),
        "the first file again": lambda: keep(102, {0: 1}, min_qty=None),
    }
    counts = {name: [] for name in commands}
    for nights in (4, 40):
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
    assert many["manifests loaded"] >= 40
    for unit in UNITS:
        assert many[unit] <= 12 * few[unit], unit


def test_verify_shows_progress_on_a_terminal_only():
    for night in (1, 2, 3):
        keep(night, {night: 1})
    # A second passes at each look at the clock.
    script = driver("import itertools, time\ntime.monotonic = itertools.count().__next__")
    assert spawn("verify", "kept", script=script).err == ""
    screen, terminal = pty.openpty()
    command = [sys.executable, script, "verify", "kept"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
        while chunk := file.read(999):
            shown += chunk
    assert b"run 2 of 3" in shown
