"""Ten times the input takes at most about twelve times the work, which is counted and not timed."""

import hashlib
import os
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import HEADER, sized, write

import lineage


@pytest.fixture
def measure(monkeypatch):
    """Calls a command, and gives its report with the lines executed and the hashes taken."""
    work = Counter()
    sha256 = hashlib.sha256

    def counting_hash(*data):
        work["hashes taken"] += 1
        return sha256(*data)

    def count_lines(frame, event, _):
        work["lines executed"] += 1
        return count_lines

    def measure(command, *arguments, **keywords):
        command(*arguments, **keywords)  # so that imports and caches do not pad the smaller count
        work.clear()
        tracer = sys.gettrace()
        sys.settrace(count_lines)
        try:
            report = command(*arguments, **keywords)
        finally:
            sys.settrace(tracer)
        return report, dict(work)

    monkeypatch.setattr(hashlib, "sha256", counting_hash)
    return measure


def assert_in_step(work_for, size):
    small, large = work_for(size), work_for(10 * size)
    assert large["lines executed"] > small["lines executed"]
    for unit, count in large.items():
        assert count <= 12 * small[unit], unit


def rename(drop):
    drop.rename(drop.with_stem(f"old-{drop.stem}"))


def overwrite(drop):
    write(drop, drop.read_text().replace("5.00", "6.00"))


def replace_under_another_name(drop):
    overwrite(drop)
    rename(drop)


@pytest.mark.parametrize(
    ("change", "keep", "status"),
    [
        (rename, False, "renamed"),
        (overwrite, True, "modified"),
        (replace_under_another_name, False, "missing"),
        (replace_under_another_name, True, "missing"),
        (os.remove, True, "missing"),
    ],
)
def test_verify_with_many_changed_drops(change, keep, status, measure):
    def work_for(count):
        # All of one size, so that only a hash tells them apart.
        drops = [write(f"{count}/{n}.csv", f"{HEADER}{n:04},a,1,5.00\n") for n in range(count)]
        out = Path(f"{count}.csv")
        lineage.run(str(count), out=out, keep=f"kept-{count}" if keep else None)
        for drop in drops:
            change(drop)
        report, work = measure(lineage.verify, out)
        assert [entry["status"] for entry in report["inputs"]] == [status] * count
        return work

    assert_in_step(work_for, sized(4, 12))


@pytest.mark.parametrize(("drops", "rows"), [(None, 11), (1, None)], ids=["drops", "rows"])
def test_probe_with_bad_rows_in_ever_more(drops, rows, measure):
    def work_for(count):
        # Ten bad rows in each small drop, or one in 25 in a large one: the most that is skipped.
        bad, size = (10, rows) if rows else (count, 25 * count)
        for day in range(drops or count):
            lines = (f"{day}-{n},a,1,{'x' if n < bad else n}\n" for n in range(size))
            write(f"{count}/{day}.csv", HEADER + "".join(lines))
        report, work = measure(lineage.probe, str(count), bad_rows="skip", rows=5)
        assert report["total_rows"] == (drops or count) * (size - bad)
        return work

    assert_in_step(work_for, sized(5, 30))


def test_probe_with_many_columns(measure):
    def work_for(count):
        names = [f"c{n}" for n in range(count)]
        rows = [[f"{n},s{n % 3},1,{n}", *(f"{name}-{n}" for name in names)] for n in range(5)]
        lines = [",".join(cells) + "\n" for cells in [[HEADER.strip(), *names], *rows]]
        report, work = measure(lineage.probe, write(f"{count}.csv", "".join(lines)))
        assert sorted(report["unused"]) == sorted(names)
        return work

    assert_in_step(work_for, 60)
