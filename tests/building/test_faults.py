"""Kills, races and failed writes: no drop and no earlier good output may be damaged."""

import itertools
import multiprocessing
import os
import resource
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from helpers import (
    FIXTURES,
    cli,
    die_at_write,
    example_drops,
    forked,
    snapshot,
    totals,
)

import lineage


def temporaries():
    return list(Path().rglob("*.tmp"))


def test_a_kill_at_each_step_of_writing(scratch, monkeypatch):
    again = ["run", "drops", "--min-qty", "2", "--keep", "kept"]
    again += ["--contract", FIXTURES / "contract.toml", "--conformed", "rows.jsonl"]
    caught = 0
    for step in itertools.count():
        (scratch / str(step)).mkdir()
        monkeypatch.chdir(scratch / str(step))
        lineage.run(example_drops(), keep="kept")
        drops, old = snapshot("drops"), totals()
        if forked(*again, before=partial(die_at_write, step)).code == 0:
            break
        after_kill, verified = totals(), cli("verify", "shops.csv").code
        assert all(lineage.verify(home / "shops.csv")["ok"] for home in Path("kept").glob("[!.]*"))
        assert verified == 1 or (verified, after_kill) == (0, old)
        caught += verified
        assert (cli(*again).code, cli("verify", "shops.csv").code) == (0, 0)
        assert after_kill in (old, totals())
        assert (snapshot("drops"), temporaries()) == (drops, [])
    assert step > 10
    assert caught == 2  # after the first and after the second of the three renames


@pytest.mark.parametrize("flags", [[], ["--keep", "kept"]])
def test_a_write_that_fails_leaves_the_previous_pair(flags):
    lineage.run(example_drops())
    before = snapshot()
    outcome = forked(
        "run",
        "drops",
        "--min-qty",
        "2",
        *flags,
        before=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
    )
    outside_kept = {name: data for name, data in snapshot().items() if not name.startswith("kept")}
    assert (outcome.code, outside_kept, temporaries()) == (2, before, [])
    assert list(Path("kept").glob("[!.]*")) == []  # the drops may be kept, but no run
    assert "cannot be written" in outcome.err


def test_a_rename_that_fails_undoes_the_earlier_one(monkeypatch):
    lineage.run(example_drops())
    before, replace = snapshot(), os.replace

    def refuse_the_output(source, target):
        if target.endswith("shops.csv"):
            raise PermissionError(13, "open in a spreadsheet")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse_the_output)
    assert (cli("run", "drops", "--min-qty", "2").code, snapshot()) == (2, before)


def test_racing_runs_leave_one_runs_pair():
    # Each run dawdles between its renames, the later ones less, which mixes unlocked files.
    def race(n):
        replace = os.replace
        os.replace = lambda *names: (replace(*names), time.sleep(0.3 - n / 20))
        sys.exit(cli("run", "drops", "--keep", "kept", "--min-qty", n).code)

    example_drops()
    racers = [multiprocessing.get_context("fork").Process(target=race, args=[n]) for n in range(6)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 6
    runs = list(Path("kept").glob("[!.]*"))
    assert (cli("verify", "shops.csv").code, temporaries(), len(runs)) == (0, [], 6)
