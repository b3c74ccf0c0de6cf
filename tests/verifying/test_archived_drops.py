"""A recorded drop that was moved to a subfolder, or compressed, is found by its hash."""

import gzip
from pathlib import Path

import pytest
from helpers import cli, write
from nights import drop

import lineage

DATA = drop({1: 10}).encode()
OTHER = drop({1: 90}).encode()


def run_and_remove(**options):
    write("drops/1.csv", DATA)
    write("drops/2.csv", drop({2: 200}))
    lineage.run("drops", **options)
    Path("drops/1.csv").unlink()


def statuses(report):
    return [entry["status"] for entry in report["inputs"]]


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("name", ["archive/1.csv", "old/2026/x.bak", "1.csv.gz", "old/01/x.gz"])
def test_an_archived_drop_is_renamed(name, moved):
    run_and_remove()
    write(f"drops/{name}", gzip.compress(DATA) if name.endswith(".gz") else DATA)
    write("drops/0-cut-off.gz", gzip.compress(DATA)[:-12])
    write("drops/0/1.csv", OTHER)
    where = {"drops": Path("drops").rename("elsewhere")} if moved else {}
    report = lineage.verify("shops.csv", **where)
    assert (report["ok"], statuses(report)) == (True, ["renamed", "ok"])
    assert lineage.trace("shops.csv", shop="a", **where)["totals"]["amount_cents"] == 21000
    assert lineage.probe("shops.csv", **where)["total_rows"] == 2


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("drops/archive/1.csv", OTHER),
        ("drops/1.csv.gz", gzip.compress(OTHER)),
        ("drops/1.csv.gz", gzip.compress(DATA) + gzip.compress(b"3,a,1,5\n")),
        ("archive/1.csv", DATA),
    ],
    ids=["other bytes", "other bytes compressed", "more bytes compressed", "outside the source"],
)
def test_what_is_not_the_drop_leaves_it_missing(name, data):
    run_and_remove()
    write(name, data)
    report = lineage.verify("shops.csv")
    assert (report["ok"], statuses(report)) == (False, ["missing", "ok"])
    assert cli("trace", "shops.csv").code == 1


def test_a_kept_copy_is_no_archive():
    run_and_remove(keep="drops/kept")
    report = lineage.verify("shops.csv")
    assert (report["ok"], statuses(report)) == (False, ["missing", "ok"])


def test_an_archived_copy_does_not_excuse_an_overwritten_drop():
    run_and_remove()
    write("drops/archive/1.csv", DATA)
    write("drops/1.csv", OTHER)
    report = lineage.verify("shops.csv")
    assert (report["ok"], statuses(report)) == (False, ["modified", "ok"])
    assert report["inputs"][0]["delta_cents"] == 9000 - 1000


def test_an_archived_drop_fills_with_its_recorded_name():
    data = write("drops/east.csv", "order_id,qty,amount\n1,1,10\n").read_bytes()
    lineage.run("drops", fill={"shop": "{file}"})
    Path("drops/east.csv").unlink()
    write("drops/old/west.csv.gz", gzip.compress(data))
    assert lineage.verify("shops.csv")["ok"]
    assert lineage.trace("shops.csv", shop="east")["totals"]["amount_cents"] == 1000
