"""Which files a run may replace, which it passes over, and which it misses."""

import gzip
import json
import os
import signal
import tracemalloc
from functools import partial
from pathlib import Path

import pytest
from helpers import HEADER, cli, forked, kinds, only, snapshot, totals, write

import lineage

DROP = HEADER + "9,b,1,7.00\n"
JSON_DROP = '{"order_id": "9", "shop": "b", "qty": 1, "amount": "7.00"}\n'
CONFORM = ["--contract", "contract.json", "--conformed"]


def die_after(renames):
    left, replace = iter(range(renames - 1, -1, -1)), os.replace

    def deadly(*names):
        replace(*names)
        if not next(left):
            os.kill(os.getpid(), signal.SIGKILL)

    os.replace = deadly


def impatient():
    signal.alarm(10)


@pytest.fixture(autouse=True)
def one_drop(scratch):
    write("d/a.csv", HEADER + "1,a,1,5.00\n")
    columns = [{"name": name} for name in HEADER.strip().split(",")]
    write("contract.json", json.dumps({"required_columns": columns}))


def assert_refused(*words):
    before = snapshot()
    outcome = cli(*words, "--json")
    assert (outcome.code, kinds(outcome.json), snapshot()) == (2, ["would_overwrite"], before)


@pytest.mark.parametrize("named_by_manifest", [False, True])
@pytest.mark.parametrize("place", ["shops.csv", "d/shops.csv"])
@pytest.mark.parametrize(
    "drop",
    [
        pytest.param(DROP, id="plain"),
        pytest.param(HEADER, id="no rows"),
        pytest.param("\ufeffMarch\n" + DROP.replace(",", ";"), id="title"),
        pytest.param("id,store,n,total\n9,b,1,7.00\n", id="other names"),
        pytest.param(DROP.encode("utf-16"), id="utf-16"),
        pytest.param((HEADER + "9,東京,1,7\n").encode("cp932"), id="cp932"),
        pytest.param("shop,orders,qty,amount_cents,order_id,amount\nb,1,1,700,9,7\n", id="wider"),
    ],
)
def test_a_drop_in_the_outputs_place_is_untouched(drop, place, named_by_manifest):
    if named_by_manifest:
        lineage.run("d", out=place)
    write(place, drop)
    assert_refused("run", "d", "--out", place)


@pytest.mark.parametrize("named_by_manifest", [False, True])
@pytest.mark.parametrize("place", ["rows.jsonl", "d/rows.jsonl"])
@pytest.mark.parametrize(
    "drop",
    [
        pytest.param(JSON_DROP, id="plain"),
        pytest.param(JSON_DROP + JSON_DROP[:20], id="cut off"),
        pytest.param(JSON_DROP * 20_000, id="over a mebibyte"),
    ],
)
def test_a_drop_in_the_conformed_files_place_is_untouched(drop, place, named_by_manifest):
    if named_by_manifest:
        assert cli("run", "d", *CONFORM, place).code == 0
    write(place, drop)
    assert_refused("run", "d", *CONFORM, place)


@pytest.mark.parametrize("place", ["rows.jsonl", "d/rows.jsonl"])
@pytest.mark.parametrize("kills", [(), (1,), (2,), (3,), (1, 1), (1, 2)], ids=str)
def test_an_earlier_conformed_file_is_known_also_after_kills(kills, place):
    command = ["run", "d", *CONFORM, place]
    assert cli(*command).code == 0
    for number, renames in enumerate(kills):
        write("d/a.csv", HEADER + f"old-{number},a,1,6.00\n")
        killed = forked(*command, before=partial(die_after, renames))
        assert killed.code == -signal.SIGKILL
    write("d/a.csv", HEADER + "2,a,1,8.00\n")
    assert (cli(*command).code, cli("verify", "shops.csv").code) == (0, 0)
    assert totals() == {"a": (1, 1, 800)}
    assert json.loads(Path(place).read_bytes())["order_id"] == "2"


@pytest.mark.parametrize(
    "manifest", ["", "not JSON", '{"rows": 1}', '{"output": {"name": "b.csv"}}', None]
)
def test_a_drop_with_anybodys_manifest_beside_it_is_read(manifest):
    if manifest is None:
        lineage.run("d", out="d/b.csv")
    else:
        write("d/b.manifest.json", manifest)
    write("d/b.csv", DROP)
    lineage.run("d")
    assert totals() == {"a": (1, 1, 500), "b": (1, 1, 700)}
    assert [Path(file["name"]).name for file in lineage.digest("d")["files"]] == ["a.csv", "b.csv"]
    assert lineage.probe("d/b.csv")["total_rows"] == 1


def test_another_runs_files_are_passed_over_only_while_they_are_its_own():
    assert cli("run", "d", "--out", "d/old.csv", *CONFORM, "d/rows.jsonl").code == 0
    lineage.run("d", duplicates="sum")
    assert totals() == {"a": (1, 1, 500)}
    write("d/rows.jsonl", JSON_DROP)
    lineage.run("d", duplicates="sum")
    assert totals() == {"a": (1, 1, 500), "b": (1, 1, 700)}


@pytest.mark.parametrize("beside_an_output", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        '{"name": "a web app"}',
        '{"manifest_version": 3, "name": "a browser extension"}',
        '{"run_id": "17", "job": "export"}',
        '[{"file": "shops.csv"}]',
        '\ufeff{"name": "saved with a BOM"}',
    ],
)
def test_somebody_elses_manifest_is_untouched(content, beside_an_output):
    if beside_an_output:
        lineage.run("d")
    write("shops.manifest.json", content)
    assert_refused("run", "d")


@pytest.mark.parametrize("content", ["my notes", b"\xff\x00", '{"name": "cut o'])
def test_an_unreadable_manifest_is_replaced_only_beside_an_earlier_output(content):
    write("shops.manifest.json", content)
    assert_refused("run", "d")
    write("shops.csv", "shop,orders,qty,amount_cents\n")
    assert (cli("run", "d").code, cli("verify", "shops.csv").code) == (0, 0)


def test_an_empty_manifest_is_replaced():
    write("shops.manifest.json", "")
    assert (cli("run", "d").code, cli("verify", "shops.csv").code) == (0, 0)


@pytest.mark.parametrize(
    ("source", "place", "warns"),
    [
        ("d", "d/rows.jsonl", True),
        ("d", "d/ROWS.NDJSON", True),
        ("d", "link/rows.jsonl", True),
        ("d/a.csv", "d/rows.jsonl", True),
        ("d", "rows.jsonl", False),
        ("d", "d/below/rows.jsonl", False),
        ("d", "d/rows.txt", False),
    ],
)
def test_output_among_drops(source, place, warns):
    Path("link").symlink_to("d")
    outcome = cli("run", source, *CONFORM, place, "--json")
    assert (outcome.code, "output_among_drops" in kinds(outcome.json)) == (0, warns)


@pytest.mark.parametrize("out", ["shops.csv", "d/shops.csv", "reports/shops.csv"])
@pytest.mark.parametrize("moved_to", ["b.csv", "d/b.csv.bak"])
def test_input_gone_is_told_once_and_not_stored(moved_to, out):
    write("d/b.csv", DROP + "10,b,1,2.50\n")
    lineage.run("d", out=out)
    os.rename("d/b.csv", moved_to)
    report = lineage.run("d", out=out)
    gone = only(report, "input_gone")
    assert (gone["severity"], gone["file"]) == ("warn", "b.csv")
    assert (gone["rows"], gone["amount_cents"]) == (2, 700 + 250)
    assert "input_gone" not in kinds(report["manifest"])
    assert lineage.verify(out)["ok"]
    assert "input_gone" not in kinds(lineage.run("d", out=out))


@pytest.mark.parametrize(
    ("change", "source"),
    [
        pytest.param(lambda: os.rename("d/b.csv", "d/c.csv"), "d", id="renamed"),
        pytest.param(lambda: write("d/b.csv", HEADER), "d", id="rewritten"),
        pytest.param(lambda: None, "d/a.csv", id="not named"),
        pytest.param(lambda: (os.remove("d/b.csv"), write("e/x.csv", HEADER)), "e", id="elsewhere"),
    ],
)
def test_an_input_that_is_not_gone(change, source):
    write("d/b.csv", DROP)
    lineage.run("d")
    change()
    assert "input_gone" not in kinds(lineage.run(source))


@pytest.mark.parametrize("name", ["pipe", "pipe.csv", "a.manifest.json"])
def test_a_named_pipe_among_the_drops_hangs_nothing(name):
    os.mkfifo(f"d/{name}")
    is_named_as_a_drop = name.endswith(".csv")
    assert forked("run", "d", before=impatient).code == is_named_as_a_drop
    assert forked("run", "d", "--allow", "unread_file:pipe.csv", before=impatient).code == 0
    assert totals() == {"a": (1, 1, 500)}
    os.rename("d/a.csv", "d/b.csv")  # so that verify has to search the folder
    assert forked("verify", "shops.csv", before=impatient).code == 0


@pytest.mark.parametrize("name", ["shops.csv", "shops.manifest.json"])
def test_a_named_pipe_is_not_replaced(name):
    os.mkfifo(name)
    assert forked("run", "d", before=impatient).code == 2
    assert Path(name).is_fifo()


@pytest.mark.parametrize("name", ["backup.bin", "dump.json", "a.manifest.json"])
def test_a_huge_unrelated_file_is_never_loaded(name):
    size = 48 << 20
    os.truncate(write(f"d/{name}", '{"dump": "'), size)
    tracemalloc.start()
    try:
        lineage.run("d", keep="kept")
        os.rename("d/a.csv", "d/b.csv")
        assert lineage.verify("shops.csv")["ok"]
        assert lineage.probe("d")["total_rows"] == len(lineage.digest("d")["files"]) == 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 4


def test_a_broken_link_among_the_drops_is_an_error():
    Path("d/b.csv").symlink_to("nowhere.csv")
    assert cli("run", "d").code == 2


def test_a_drop_that_was_compressed_is_not_gone():
    lineage.run("d")
    write("d/a.csv.gz", gzip.compress(Path("d/a.csv").read_bytes()))
    os.remove("d/a.csv")
    assert "input_gone" not in kinds(lineage.run("d", glob="*.gz"))


def test_a_folder_that_was_emptied_changes_no_name_and_its_drop_is_gone():
    write("e/b.csv", DROP)
    lineage.run(["d", "e"])
    os.remove("e/b.csv")
    report = lineage.run(["d", "e"])
    assert only(report, "input_gone")["file"] == "e/b.csv"
    assert [entry["name"] for entry in report["manifest"]["inputs"]] == ["d/a.csv"]


def test_without_a_glob_a_subfolder_takes_its_place_by_name():
    write("d/late/b.csv", DROP)
    inputs = lineage.run(["d/late", "d"])["manifest"]["inputs"]
    assert [entry["name"] for entry in inputs] == ["a.csv", "late/b.csv"]


def test_the_runs_contract_is_no_drop():
    os.rename("contract.json", "d/contract.json")
    lineage.run("d", glob="*", contract="d/contract.json")
    assert totals() == {"a": (1, 1, 500)}
