"""Drops that are packed: gzip files, and what workbooks share with them."""

import gzip
import hashlib
import io
import json
import random
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import pytest
from answers import offers, questions
from helpers import HEADER, THOROUGH, cli, kinds, only, sized, totals, with_memory, write
from internals import set_sizes
from workbooks import FIRST_SHEET, pack, workbook_parts

import lineage

MIB = 1 << 20
COLUMNS = HEADER.strip().split(",")
TEXT = f"{HEADER}1,a,1,5\n2,a,1,7\n".encode()
ROWS = [["1", "a", 1, 5], ["2", "a", 2, 7.5]]


def drop(path, rows):
    """Write the rows in the format that the name calls for."""
    suffixes = Path(path).suffixes
    if ".xlsx" in suffixes:
        data = pack(workbook_parts({"Orders": [COLUMNS, *rows]}))
    elif ".jsonl" in suffixes:
        data = "".join(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in rows)
    else:
        data = "".join(",".join(map(str, row)) + "\n" for row in [COLUMNS, *rows])
    data = data if isinstance(data, bytes) else data.encode()
    return write(path, gzip.compress(data, mtime=0) if ".gz" in suffixes else data)


@pytest.fixture(params=[".csv.gz", ".xlsx"])
def suffix(request):
    return request.param


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".gz", ".jsonl.gz", ".xlsx", ".xlsx.gz"])
def test_the_same_rows_give_the_same_output_in_any_format(suffix):
    rng = random.Random(1)
    shops = ["Harbor & Co", "東京商店", "서울상회"]
    rows = [
        (rng.randrange(300), rng.choice(shops), rng.randrange(4), rng.randint(-999, 10**8))
        for _ in range(500)
    ]
    sums = {shop: [0, 0, 0] for shop in sorted(shops)}
    for _, shop, qty, cents in {row[0]: row for row in rows}.values():
        if qty:
            sums[shop] = [a + b for a, b in zip(sums[shop], (1, qty, cents), strict=True)]
    cells = [[*row[:3], row[3] / 100] for row in rows]
    paths = [drop(f"1{suffix}", cells[:250]), drop(f"2{suffix}", cells[250:])]
    assert cli("run", *paths, "--jobs", 2, "--duplicates", "last").code == 0
    assert list(totals().items()) == [(shop, tuple(figures)) for shop, figures in sums.items()]


# ---- Which files are drops


def test_a_folder_stands_for_them_only_with_a_glob(suffix):
    drop("drops/1.csv", [["9", "b", 1, 1]])
    drop(f"drops/2{suffix}", ROWS)
    assert offers(questions(cli("run", "drops", "--json").json)["unread_file"]) == {
        f"--glob *.csv --glob *{suffix}": 100 + 1250,
        f"--allow unread_file:2{suffix}": 100,
    }
    lineage.run("drops", glob=["*.csv", f"*{suffix}"])
    assert totals() == {"a": (2, 3, 1250), "b": (1, 1, 100)}


def test_a_folder_of_nothing_else_names_the_glob(suffix):
    drop(f"drops/1{suffix}", ROWS)
    outcome = cli("run", "drops")
    assert (outcome.code > 0, "--glob" in outcome.err) == (True, True)


def test_text_under_their_names_is_text(suffix):
    assert lineage.run(write(f"a{suffix}", TEXT))["ok"]
    assert totals() == {"a": (2, 2, 1200)}


def test_the_fill_from_the_name_drops_the_suffixes(suffix):
    lineage.run(drop(f"north.v2{suffix}", [["1", "", 1, 5]]), fill={"shop": "{file}"})
    assert totals() == {"north.v2": (1, 1, 500)}


def test_the_output_never_replaces_one(suffix):
    other = drop(f"other{suffix}", ROWS)
    before = other.read_bytes()
    assert cli("run", write("a.csv", TEXT), "--out", other).code == 2
    assert other.read_bytes() == before


# ---- The other commands


def test_the_hash_is_that_of_the_file_as_stored(suffix):
    path = drop(f"a{suffix}", ROWS)
    stored = hashlib.sha256(path.read_bytes()).hexdigest(), path.stat().st_size
    for entry in lineage.run(path)["manifest"]["inputs"][0], lineage.digest(path)["files"][0]:
        assert (entry["sha256"], entry["bytes"]) == stored


def test_verify_trace_and_against_after_a_drop_is_overwritten(suffix):
    drop(f"drops/a{suffix}", ROWS)
    lineage.run("drops", glob=[f"*{suffix}"], keep="kept")
    assert cli("verify", "shops.csv").code == 0
    drop(f"drops/a{suffix}", [ROWS[0], ["2", "a", 2, 9]])
    (entry,) = lineage.verify("shops.csv")["inputs"]
    assert (entry["status"], entry["delta_cents"]) == ("modified", 900 - 750)
    rows = lineage.trace("shops.csv", shop="a")["rows"]
    assert {row["line"]: row["amount_cents"] for row in rows} == {2: 500, 3: 750}
    lineage.run("drops", like="shops.csv", out="new.csv")
    (order,) = lineage.trace("new.csv", against="shops.csv")["orders"]
    assert (order["order_id"], order["delta_cents"]) == ("2", 900 - 750)


def test_a_kept_run_holds_the_stored_bytes_and_stands_alone(suffix):
    path = drop(f"drops/a{suffix}", ROWS)
    shutil.copytree(lineage.run(path, keep="kept")["paths"]["kept"], "copy")
    assert Path("copy/drops", path.name).read_bytes() == path.read_bytes()
    path.unlink()
    shutil.rmtree("kept")
    assert cli("verify", "copy/shops.csv", script="copy/lineage.py").code == 0


def test_verify_finds_one_that_was_renamed_and_fails_one_that_was_cut_off(suffix):
    path = drop(f"drops/a{suffix}", ROWS)
    lineage.run(path)
    moved = path.rename(f"drops/b{suffix}")
    assert lineage.verify("shops.csv")["inputs"][0]["status"] == "renamed"
    write(path, moved.read_bytes()[:-30])
    moved.unlink()
    (entry,) = lineage.verify("shops.csv")["inputs"]
    assert (entry["status"], entry["delta_cents"]) == ("modified", None)


def test_probe_measures_what_it_does_in_text(suffix):
    rows = [[n, "ab"[n % 2], n % 4, n * 1.25] for n in range(12)]
    report, plain = (lineage.probe(drop(name, rows)) for name in (f"a{suffix}", "a.csv"))
    assert (report["ok"], report["rows"], report["unconfirmed"]) == (True, 12, [])
    assert report["measured"] == plain["measured"]


def test_a_drafted_contract_passes_its_drop_and_stops_a_change_of_unit(suffix):
    rows = [[f"A-{n}", "a", 1, 10 + n / 4] for n in range(30)]
    contract = write("c.toml", cli("probe", drop(f"a{suffix}", rows), "--draft-contract").out)
    assert kinds(lineage.run(f"a{suffix}", contract=contract)) == []
    cents = drop(f"b{suffix}", [[*row[:3], row[3] * 100] for row in rows])
    outcome = cli("run", cents, "--contract", contract, "--json")
    assert (outcome.code, "change_unit" in kinds(outcome.json)) == (1, True)


# ---- gzip


@pytest.mark.parametrize("twin", [TEXT, gzip.compress(TEXT, 1, mtime=1)], ids=["plain", "packed"])
def test_two_drops_that_unpack_to_the_same_bytes_are_one_drop_twice(twin):
    name = "b.csv" if twin == TEXT else "b.csv.gz"
    paths = write("a.csv.gz", gzip.compress(TEXT, mtime=0)), write(name, twin)
    assert only(lineage.run(paths), "duplicate_drop")["severity"] == "note"
    assert totals() == {"a": (2, 2, 1200)}
    assert cli("run", *paths, "--duplicates", "sum").code == 1
    assert cli("run", *paths, "--column", "order_id=n", "--fill", "n={row}").code == 1


def test_every_member_is_read_in_the_named_encoding():
    data = f"{HEADER}1,東京,1,5\n2,東京,1,7\n".encode("cp932")
    path = write("A.CSV.GZ", gzip.compress(data[:28]) + gzip.compress(data[28:]) + bytes(512))
    lineage.run(path, encoding="cp932")
    assert totals() == {"東京": (2, 2, 1200)}


def test_an_archive_cut_off_anywhere_is_refused():
    data = gzip.compress(TEXT)
    for size in range(len(data)):
        outcome = cli("run", write("a.csv.gz", data[:size]), "--bad-rows", "skip")
        assert (outcome.code, "a.csv.gz" in outcome.err) == (1, True)
    assert not Path("shops.csv").exists()


def test_damaged_bytes_give_the_right_total_or_a_message(suffix):
    rng = random.Random(1)
    whole = drop(f"a{suffix}", ROWS).read_bytes()
    codes = set()
    for _ in range(120):
        data = bytearray(whole)
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
        outcome = cli("run", write(f"a{suffix}", bytes(data)))
        assert f"a{suffix}" in outcome.err if outcome.code else totals() == {"a": (2, 3, 1250)}
        codes.add(outcome.code)
    assert codes == {0, 1}


# ---- The limit holds for what a file unpacks to


LIMIT_MIB = sized(64, 2048)


@pytest.fixture
def run_in_half_the_limit(monkeypatch):
    """Unpacking the real 2 GiB takes seconds, so limits and memory shrink together."""
    if not THOROUGH:
        set_sizes(monkeypatch, largest_drop=LIMIT_MIB * MIB, unmeasured_archive=4 * MIB)
    return lambda path: with_memory(LIMIT_MIB * MIB // 2, "run", path)


def test_an_archive_that_unpacks_past_the_limit(run_in_half_the_limit):
    members = gzip.compress(TEXT) + gzip.compress(b"\n" * MIB) * LIMIT_MIB
    outcome = run_in_half_the_limit(write("a.csv.gz", members))
    assert (outcome.code, "2 GiB" in outcome.err) == (1, True)


def swollen_workbook(stated_size):
    """Its sheet unpacks to a MiB more than the limit, from one block of spaces packed once."""
    parts = workbook_parts({"Orders": [COLUMNS, *ROWS]})
    start, tag, end = parts.pop(FIRST_SHEET).encode().partition(b"</sheetData>")
    packer = zlib.compressobj(wbits=-15)
    head, block = (
        packer.compress(data) + packer.flush(zlib.Z_FULL_FLUSH) for data in (start, b" " * MIB)
    )
    stream = head + block * (LIMIT_MIB + 1) + packer.compress(tag + end) + packer.flush()
    file = io.BytesIO(pack(parts))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(FIRST_SHEET, stream)
    data = bytearray(file.getvalue())
    for method_at in archive.getinfo(FIRST_SHEET).header_offset + 8, data.rfind(b"PK\1\2") + 10:
        struct.pack_into("<H", data, method_at, zipfile.ZIP_DEFLATED)
        struct.pack_into("<I", data, method_at + 14, stated_size)
    return bytes(data)


@pytest.mark.parametrize(
    ("stated_size", "words"),
    [((LIMIT_MIB + 1) * MIB + 500, "2 GiB"), (1000, "a.xlsx"), ((LIMIT_MIB - 1) * MIB, "a.xlsx")],
    ids=["too large", "said to be small", "said to be just within"],
)
def test_a_workbook_that_unpacks_past_the_limit(stated_size, words, run_in_half_the_limit):
    outcome = run_in_half_the_limit(write("a.xlsx", swollen_workbook(stated_size)))
    assert (outcome.code, words in outcome.err) == (1, True), outcome.err
