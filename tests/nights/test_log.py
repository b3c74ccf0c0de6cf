"""The log of a kept folder: its lines, its warning, and what races and kills leave of it."""

import itertools
import json
import multiprocessing
import shutil
import signal
from pathlib import Path

import pytest
from helpers import cli, die_at_write, kinds, write
from nights import LOG, drop, folder, keep, listed, moment, money, run_id, warnings

import lineage

A, B = {1: 10}, {2: 200}
FORK = multiprocessing.get_context("fork")


def test_each_run_appends_a_line_also_when_it_was_already_kept():
    reports = [keep(1, A), keep(2, B)]
    before = LOG.read_bytes()
    reports.append(keep(3, A))
    lineage.run("drops")
    assert LOG.read_bytes().startswith(before)
    lines = list(map(json.loads, LOG.read_text().splitlines()))
    assert [(line["kept_at"], line["run_id"]) for line in lines] == [
        (moment(night).isoformat(), run_id(report)) for night, report in enumerate(reports, 1)
    ]
    assert all(Path("kept", line["source"]).samefile("drops") for line in lines)
    assert set(Path("kept").glob("[!.]*")) == set(map(folder, reports))


def test_a_run_that_is_refused_is_logged_apart_from_the_runs():
    keep(1, A)
    before = LOG.read_bytes()
    write("drops/orders.csv", drop({1: "ten"}))
    assert cli("run", "drops", "--keep", "kept").code == 1
    assert LOG.read_bytes().startswith(before)
    report = cli("trace", "kept", "--json").json
    assert (len(report["runs"]), report["refused"][0]["kinds"]) == (1, ["bad_row"])


@pytest.mark.parametrize(
    "tear",
    [
        lambda line: line[:1],
        lambda line: line[:60],
        lambda line: line[:-2],
        lambda line: b"\0" * len(line),
        lambda line: b"\xff\xfe\n[]\nnull\n{}\n\n",
    ],
)
def test_a_torn_line_is_passed_over_and_spoils_no_other(tear):
    keep(1, A)
    keep(2, B)
    first, second = LOG.read_bytes().splitlines(keepends=True)
    write(LOG, first + tear(second))
    keep(3, A)
    assert listed("kept_at") == [moment(night).isoformat() for night in (1, 2, 3)]
    assert listed("amount_cents") == [1000, 20000, 1000]
    assert lineage.verify("kept")["ok"]


@pytest.mark.parametrize(
    ("runs", "warned"),
    [
        pytest.param([(1, 2, A), (2, 2, A)], True, id="next day"),
        pytest.param([(1, 23, A), (2, 0, A)], True, id="past midnight"),
        pytest.param([(1, 2, A), (9, 2, A)], True, id="next week"),
        pytest.param([(1, 2, A), (2, 2, A), (2, 3, A)], True, id="retried in vain"),
        pytest.param([(1, 2, A), (1, 3, B), (2, 2, B)], True, id="the day's last run"),
        pytest.param([(1, 0, A), (1, 23, A)], False, id="same day"),
        pytest.param([(1, 2, A), (2, 2, B)], False, id="delivered"),
        pytest.param([(1, 2, A), (2, 2, B), (2, 3, B)], False, id="delivered and run twice"),
        pytest.param([(1, 2, A), (2, 2, B), (3, 2, A)], False, id="an older file"),
    ],
)
def test_nothing_new(runs, warned):
    *_, last = [keep(night, orders, hour=hour) for night, hour, orders in runs]
    assert ("nothing_new" in warnings(last)) == warned


def test_nothing_new_is_about_all_the_drops_whatever_the_options_and_is_not_stored():
    keep(1, A)
    assert "nothing_new" not in kinds(keep(2, B, "more.csv"))
    report = keep(3, min_qty=None)
    assert "nothing_new" in warnings(report)
    for manifest in (Path("shops.manifest.json"), folder(report) / "shops.manifest.json"):
        assert "nothing_new" not in manifest.read_text()


def test_nothing_new_goes_by_source():
    keep(1, A)
    assert "nothing_new" not in kinds(keep(2, A, paths="other"))
    keep(3, B, paths="other")
    assert "nothing_new" in kinds(keep(4, paths=Path("drops").resolve()))


def test_a_run_of_kept_drops_gets_no_nothing_new_and_hides_none():
    keep(1, A)
    keep(2, B)
    for night in (2, 3):
        assert "nothing_new" not in kinds(keep(night, paths="kept", hour=9, out="all.csv"))
    assert "nothing_new" in kinds(keep(4))


def test_a_run_of_kept_drops_and_a_live_one_does_not_count_for_nothing_new():
    live = Path("orders.csv")
    homes = [folder(keep(n, paths=write(live, drop(o)))) for n, o in enumerate([A, B], 1)]
    paths = [*(home / "drops" for home in homes), write("extra.csv", drop({3: 5}))]
    keep(2, paths=paths, hour=9, out="all.csv")
    assert "nothing_new" not in kinds(keep(3, paths=write(live, drop(A))))


def test_racing_runs_are_all_logged_and_kept():
    orders = [1, 2, 3, 4, 1, 2]  # two pairs race to keep the same run
    start = FORK.Barrier(len(orders))

    def race(number, order):
        start.wait(60)
        keep(1, {order: order}, paths=f"drops-{number}", out=f"out-{number}/shops.csv")

    racers = [FORK.Process(target=race, args=pair) for pair in enumerate(orders)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 6
    assert len(list(map(json.loads, LOG.read_text().splitlines()))) == 6
    assert sorted(listed("amount_cents")) == [100, 100, 200, 200, 300, 400]
    assert [run["ok"] for run in lineage.verify("kept")["runs"]] == [True] * 4
    lineage.run("kept", out="all.csv")
    assert money() == {"a": 1 + 2 + 3 + 4}


def keep_until_killed(step, orders):
    die_at_write(step)
    keep(3, orders)


@pytest.mark.parametrize("amount", [30, 10], ids=["a new run", "one that is already kept"])
def test_a_kill_at_each_step_loses_no_run(amount):
    outcomes = set()
    for step in itertools.count():
        shutil.rmtree("kept", ignore_errors=True)
        keep(1, {1: 10})
        keep(2, {1: 20})
        child = FORK.Process(target=keep_until_killed, args=(step, {1: amount}))
        child.start()
        child.join()
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
        cents = listed("amount_cents")
        assert cents in ([1000, 2000], [1000, 2000, 100 * amount])
        assert set(listed("run_id")) == {path.name for path in Path("kept").glob("[!.]*")}
        assert lineage.verify("kept")["ok"]
        lineage.run("kept", out="all.csv", allow="came_back")
        assert money() == {"a": cents[-1] / 100}
        keep(3, hour=3)
        lineage.run("kept", out="all.csv", allow="came_back")
        assert money() == {"a": amount}
        outcomes.add(len(cents))
    assert 3 in outcomes
    assert step > 3
