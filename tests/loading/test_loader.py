"""fixtures/table/load.py on an SQLite catalog. Rows are read back through PyIceberg."""

import gzip
import hashlib
import importlib.util
import io
import json
import math
import os
import struct
import subprocess
import sys
import tempfile
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest
from helpers import FIXTURES, HEADER, Outcome, cli, write

fastavro = pytest.importorskip("fastavro")
pytest.importorskip("pyarrow")
pytest.importorskip("pyiceberg")

from pyiceberg.catalog import load_catalog  # noqa: E402
from pyiceberg.exceptions import CommitFailedException  # noqa: E402
from pyiceberg.schema import Schema  # noqa: E402
from pyiceberg.types import BinaryType, DateType, StringType  # noqa: E402

LOADER = FIXTURES / "table/load.py"
EXAMPLE = FIXTURES / "table/example"
specification = importlib.util.spec_from_file_location("load", LOADER)
loader = importlib.util.module_from_spec(specification)
specification.loader.exec_module(loader)

ORDER = {"order_id": "1", "shop": "a", "qty": 1, "amount": "5"}
AVRO_ORDER = {"order_id": "string", "shop": "string", "qty": "int", "amount": "string"}
TABLE_ORDER = {"order_id": "string", "shop": "string", "qty": "long", "amount": "decimal(9, 2)"}
AN_ID = UUID("12345678-1234-4234-8234-123456789abc")


class Lake:
    """A catalog with the table raw.orders."""

    def __init__(self, capsys):
        self.capsys = capsys
        Path("demo").mkdir()
        self.catalog = load_catalog(
            "demo", type="sql", uri="sqlite:///demo/catalog.db", warehouse="demo/warehouse"
        )
        self.catalog.create_namespace("raw")

    def create(self, properties=None, **types):
        schema = Schema.model_validate(record(TABLE_ORDER | types, 1))
        return self.catalog.create_table("raw.orders", schema, properties=properties or {})

    @property
    def table(self):
        return self.catalog.load_table("raw.orders")

    def load(self, *words):
        code = loader.main(["--catalog", "demo", "raw.orders", *map(str, words or ["drops"])])
        return Outcome(code, *self.capsys.readouterr())

    def rows(self):
        return self.table.scan().to_arrow().sort_by("order_id").to_pylist()

    def ids(self):
        return [row["order_id"] for row in self.rows()]


@pytest.fixture
def lake(capsys, monkeypatch):
    """It also checks that no load leaves a temporary file."""
    lake = Lake(capsys)
    monkeypatch.setattr(loader, "load_catalog", lambda name: lake.catalog)
    temporary = Path("tmp").absolute()
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield lake
    assert list(temporary.iterdir()) == []
    lake.catalog.close()


def record(types, first_id):
    fields = [
        {"id": number, "name": name, "type": kind, "required": False}
        for number, (name, kind) in enumerate(types.items(), first_id)
    ]
    return {"type": "struct", "fields": fields}


def list_of(kind):
    return {"type": "list", "element-id": 20, "element": kind, "element-required": False}


def map_of(key, value):
    ids = {"key-id": 30, "value-id": 31}
    return {"type": "map", "key": key, "value": value, "value-required": False} | ids


def avro_record(name, types):
    fields = [{"name": field, "type": kind} for field, kind in types.items()]
    return {"type": "record", "name": name, "fields": fields}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


def avro(path, *rows, codec="null", **types):
    file = io.BytesIO()
    schema = avro_record("order", AVRO_ORDER | types)
    fastavro.writer(file, schema, [ORDER | row for row in rows], codec=codec)
    return write(path, file.getvalue())


def jsonl(path, *rows):
    return write(path, "".join(json.dumps(ORDER | row) + "\n" for row in rows))


def orders(path, *ids):
    return write(path, HEADER + "".join(f"{number},a,1,5\n" for number in ids))


def hash_of(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def python(*words):
    """As in a fresh clone, where nothing says where lineage.py is."""
    environment = os.environ | {"PYICEBERG_HOME": str(EXAMPLE), "PYTHONPATH": ""}
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, env=environment)
    return Outcome(done.returncode, done.stdout, done.stderr)


def test_the_worked_example_holds_each_row_once(lake):
    assert python(EXAMPLE / "table.py", "create").code == 0
    assert [lake.load(EXAMPLE / "march").code for _ in range(2)] == [0, 0]
    assert python(EXAMPLE / "table.py", "add", "coupon").code == 0
    assert [lake.load(EXAMPLE / "april").code for _ in range(2)] == [0, 0]
    assert lake.load(EXAMPLE / "bad").code == 1
    assert [tuple(row.values()) for row in lake.rows()] == [
        ("1", "Books", 2, Decimal("48.00"), date(2026, 3, 1), None),
        ("2", "Cafe", 1, Decimal("3.50"), date(2026, 3, 2), None),
        ("3", "Books", 1, Decimal("12.25"), date(2026, 3, 2), None),
        ("4", "Cafe", 1, Decimal("7.25"), date(2026, 4, 1), "SPRING"),
    ]
    assert len(lake.table.snapshots()) == 2
    months = {task.file.partition[0] for task in lake.table.scan().plan_files()}
    assert months == {56 * 12 + 2, 56 * 12 + 3}  # since January 1970
    assert sorted(os.listdir()) == ["demo", "tmp"]


# ---- Avro ----------------------------------------------------------------------------------------

DAY = 20_513  # 2026-03-01 is 56 years with 14 leap days, and 59 days, after 1970-01-01
SECOND = DAY * 86_400 + 1
LOCAL = datetime(2026, 3, 1, 0, 0, 1, 5000)
INSTANT = LOCAL.replace(tzinfo=UTC)
WIDE = logical("bytes", "decimal", precision=38, scale=2)
# A column's Avro type, the value as Avro stores it, the table's type, and the value there.
VALUES = {
    "wide": (WIDE, (10**38 - 1).to_bytes(16), "decimal(38, 2)", Decimal("9" * 36 + ".99")),
    "overfull": (WIDE | {"precision": 3}, (12345).to_bytes(2), "string", "123.45"),
    "negative": (
        logical("fixed", "decimal", name="d", size=2, precision=4, scale=2),
        (-150).to_bytes(2, signed=True),
        "decimal(9, 3)",
        Decimal("-1.5"),
    ),
    "day": (logical("int", "date"), DAY, "date", date(2026, 3, 1)),
    "time_ms": (logical("int", "time-millis"), 1005, "time", time(0, 0, 1, 5000)),
    "time_us": (logical("long", "time-micros"), 1_000_005, "time", time(0, 0, 1, 5)),
    **{
        f"{prefix}{unit}".replace("-", "_"): (
            logical("long", f"{prefix}timestamp-{unit}"),
            (SECOND * 1000 + 5) * factor,
            kind,
            moment,
        )
        for unit, factor in [("millis", 1), ("micros", 10**3), ("nanos", 10**6)]
        for prefix, kind, moment in [("", "timestamptz", INSTANT), ("local-", "timestamp", LOCAL)]
    },
    "text_id": (logical("string", "uuid"), str(AN_ID), "uuid", AN_ID),
    "fixed_id": (logical("fixed", "uuid", name="u", size=16), AN_ID.bytes, "uuid", AN_ID),
    "span": (
        logical("fixed", "duration", name="s", size=12),
        struct.pack("<III", 1, 2, 3004),
        "string",
        "P1M2DT3.004S",
    ),
    "nothing": (["null", "long"], None, "long", None),
    "either": (["null", "long", "string"], 7, "string", "7"),
    "state": ({"type": "enum", "name": "e", "symbols": ["NEW", "PAID"]}, "PAID", "string", "PAID"),
    "raw": ("bytes", b"\x00\xff", "string", "0x00ff"),
    "flag": ("boolean", True, "boolean", True),
    "endless": ("double", -math.inf, "double", -math.inf),
    "memo": ("string", "서울\u2028상회\nb", "string", "서울\u2028상회\nb"),
    "buyer": (
        avro_record("buyer", {"born": logical("int", "date")}),
        {"born": -1},
        record({"born": "date"}, 100),
        {"born": date(1969, 12, 31)},
    ),
    "sizes": ({"type": "array", "items": ["null", "int"]}, [1, None], list_of("long"), [1, None]),
    "stock": ({"type": "map", "values": "int"}, {"7": 3}, map_of("long", "int"), [(7, 3)]),
}


def test_avro_values_arrive_as_they_were(lake):
    avro_types, stored, table_types, expected = (
        dict(zip(VALUES, column, strict=True)) for column in zip(*VALUES.values(), strict=True)
    )
    lake.create(**table_types)
    avro("drops/a.avro", stored, **avro_types)
    outcome = lake.load()
    assert (outcome.code, outcome.err) == (0, "")
    assert lake.rows() == [ORDER | {"amount": Decimal(5)} | expected]


def test_nan_is_kept(lake):
    lake.create(score="float")
    avro("drops/a.avro", {"score": math.nan}, score="float")
    assert lake.load().code == 0
    assert math.isnan(lake.rows()[0]["score"])


@pytest.mark.parametrize("codec", ["deflate", "snappy", "zstandard"])
def test_compressed_avro(lake, codec):
    lake.create()
    avro("drops/a.avro", {}, codec=codec)
    assert (lake.load().code, lake.ids()) == (0, ["1"])


def test_options_for_text_do_not_change_avro(lake):
    lake.create()
    amount = logical("bytes", "decimal", precision=9, scale=3)
    avro("drops/a.avro", {"shop": "東京", "amount": Decimal("1.250")}, amount=amount)
    assert lake.load("drops", "--decimal-mark", ",", "--encoding", "cp932").code == 0
    assert lake.rows() == [ORDER | {"shop": "東京", "amount": Decimal("1.25")}]


@pytest.mark.parametrize(
    ("avro_type", "good", "bad", "table_type"),
    [
        (logical("long", "timestamp-nanos"), 1000, 1001, "timestamptz"),
        (["null", logical("long", "local-timestamp-millis")], None, 1, "timestamptz"),
        (["null", "bytes"], None, b"\x12", "long"),
        (["null", "bytes"], None, b"\x12", "binary"),
        ({"type": "map", "values": "int"}, {"7": 1}, {"x": 1}, map_of("long", "int")),
    ],
)
def test_a_value_that_cannot_be_cast_stops_all_drops(lake, avro_type, good, bad, table_type):
    lake.create(x=table_type)
    orders("drops/day-1.csv", 9)
    avro("drops/day-2.avro", {"x": good}, {"order_id": "2", "x": bad}, x=avro_type)
    outcome = lake.load()
    assert (outcome.code, lake.table.snapshots()) == (1, [])
    assert "error: day-2.avro:2: " in outcome.err


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-20], lambda data: data + b"\x80", lambda data: b"", lambda data: b"a,b\n"],
    ids=["cut in a block", "cut in a block's count", "empty", "text"],
)
def test_damaged_avro_is_refused_by_name(lake, damage):
    lake.create()
    write("drops/a.avro", damage(avro("drops/a.avro", {}).read_bytes()))
    outcome = lake.load()
    assert (outcome.code, "a.avro" in outcome.err, lake.ids()) == (1, True, [])


def test_avro_without_records_is_no_error(lake):
    lake.create()
    avro("drops/a.avro")
    orders("drops/b.csv", 1)
    outcome = lake.load()
    assert (outcome.code, "a.avro holds no records" in outcome.err, lake.ids()) == (0, True, ["1"])


def test_mixed_drops_are_read_in_order_and_recorded_by_their_own_hashes(lake):
    lake.create()
    drops = [
        jsonl("drops/day-8.jsonl", {"amount": "8"}),
        avro("drops/day-9.avro", {"amount": "9"}),
        write("drops/day-10.csv", HEADER + "1,a,1,10\n"),
        avro("drops/day-11.avro", {"amount": "11"}),
    ]
    assert lake.load("drops", "--out", "shops.csv").code == 0
    manifest = json.loads(Path("shops.manifest.json").read_bytes())
    assert [entry["amount_cents"] for entry in manifest["inputs"]] == [800, 900, 1000, 1100]
    assert sorted(row["amount"] for row in lake.rows()) == [8, 9, 10, 11]  # superseded ones too
    (snapshot,) = lake.table.snapshots()
    assert snapshot.summary["lineage.run_id"] == manifest["run_id"]
    for drop in drops:
        assert snapshot.summary[f"lineage.drop.{hash_of(drop)}"] == drop.name


def test_a_question_names_the_drops_and_in_order_answers_it(lake):
    lake.create()
    drops = [avro("d/west.avro", {"amount": "7"}), avro("d/east.avro", {"amount": "9"})]
    outcome = lake.load(*drops)
    assert (outcome.code, lake.ids()) == (1, [])
    assert "west.avro" in outcome.err
    assert "ndjson" not in outcome.err
    assert lake.load(*drops, "--in-order", "--out", "shops.csv").code == 0
    assert Path("shops.csv").read_text().endswith("a,1,1,900\n")


# ---- Each drop once ------------------------------------------------------------------------------


def test_only_new_bytes_are_appended(lake):
    lake.create()
    first = avro("drops/day-1.avro", {})
    second = orders("drops/day-2.csv", 2)
    write("drops/day-3.csv", second.read_bytes())
    outcome = lake.load("drops", "--duplicates", "sum")
    assert (outcome.code, lake.ids()) == (0, ["1", "2"])
    assert "day-3.csv is a copy of day-2.csv" in outcome.err

    first.rename("drops/renamed.avro")
    orders("drops/day-4.csv", 4)
    assert lake.load().out == (
        "Already in raw.orders: day-2.csv, day-3.csv, renamed.avro.\n"
        "Appended 1 row to raw.orders from day-4.csv.\n"
    )
    assert lake.load(write("old.csv.gz", gzip.compress(second.read_bytes()))).code == 0
    assert (lake.ids(), len(lake.table.snapshots())) == (["1", "2", "4"], 2)


def three_loads(lake):
    for number in (1, 2, 3):
        orders(f"drops/{number}.csv", number)
        assert lake.load().code == 0
    return [snapshot.snapshot_id for snapshot in lake.table.snapshots()]


@pytest.mark.parametrize("expires", [False, True])
def test_drops_that_were_rolled_back_are_loaded_again(lake, expires):
    lake.create()
    first, *later = three_loads(lake)
    lake.table.manage_snapshots().rollback_to_snapshot(first).commit()
    if expires:
        lake.table.maintenance.expire_snapshots().by_ids(later).commit()
    assert lake.ids() == ["1"]
    assert (lake.load().code, lake.ids()) == (0, ["1", "2", "3"])


@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.parametrize("expired", [slice(0, 2), slice(1, 2)], ids=["oldest", "middle"])
def test_drops_are_known_after_their_snapshots_expire(lake, expired, version):
    lake.create({"format-version": version})
    snapshots = three_loads(lake)
    lake.table.maintenance.expire_snapshots().by_ids(snapshots[expired]).commit()
    assert (lake.load().code, lake.ids()) == (0, ["1", "2", "3"])


@pytest.mark.parametrize(("rival", "ids"), [((1,), ["1", "2"]), ((3,), ["1", "2", "3"])])
def test_the_loser_of_a_race_looks_again(lake, monkeypatch, rival, ids):
    lake.create({"commit.retry.min-wait-ms": "0"})
    orders("drops/1.csv", 1)
    orders("drops/2.csv", 2)
    commit = lake.catalog.commit_table

    def commit_after_a_rival(*arguments):
        monkeypatch.setattr(lake.catalog, "commit_table", commit)
        assert lake.load(orders("rival.csv", *rival)).code == 0
        return commit(*arguments)

    monkeypatch.setattr(lake.catalog, "commit_table", commit_after_a_rival)
    assert (lake.load().code, lake.ids()) == (0, ids)


def test_a_commit_whose_answer_was_lost_is_not_made_again(lake, monkeypatch):
    lake.create({"commit.retry.min-wait-ms": "0"})
    commit = lake.catalog.commit_table

    def commit_and_deny_it(*arguments):
        commit(*arguments)
        raise CommitFailedException

    monkeypatch.setattr(lake.catalog, "commit_table", commit_and_deny_it)
    assert (lake.load(orders("a.csv", 1)).code, lake.ids()) == (0, ["1"])


def test_a_drop_that_changes_during_the_load_is_not_appended(lake, monkeypatch):
    lake.create()
    orders("drops/a.csv", 1)
    run = loader.lineage.run

    def run_after_an_upload(*paths, **keywords):
        orders("drops/a.csv", 1, 2)
        return run(*paths, **keywords)

    monkeypatch.setattr(loader.lineage, "run", run_after_an_upload)
    assert (lake.load().code, lake.ids()) == (2, [])


# ---- Tables --------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("kind", "transform", "values"),
    [
        ("string", "identity", ["a/b", "서울"]),
        ("string", "truncate[1]", ["ab", "cd"]),
        ("long", "bucket[1000]", [1, 2]),
        ("uuid", "identity", [str(AN_ID), str(UUID(int=1))]),
        ("uuid", "bucket[1000]", [str(AN_ID), str(UUID(int=1))]),
        ("timestamptz", "day", ["2026-03-01 23:00:00+00:00", "2026-03-02 01:00:00+00:00"]),
    ],
)
def test_partitions(lake, kind, transform, values):
    with lake.create(x=kind).update_spec() as update:
        update.add_field("x", transform, "part")
    values = [*values, None]
    jsonl("drops/a.jsonl", *({"order_id": str(n), "x": x} for n, x in enumerate(values)))
    outcome = lake.load()
    assert (outcome.code, outcome.err) == (0, "")
    assert [str(row["x"]) for row in lake.rows()] == [str(value) for value in values]
    assert len(list(lake.table.scan().plan_files())) == 3


def test_a_nan_as_a_partition_is_refused(lake):
    with lake.create(x="double").update_spec() as update:
        update.add_identity("x")
    jsonl("drops/a.jsonl", {"x": 0.0}, {"order_id": "2", "x": math.nan})
    outcome = lake.load()
    assert (outcome.code, "partition" in outcome.err, lake.ids()) == (1, True, [])


def test_nested_uuids(lake):
    lake.create(s=record({"id": "uuid"}, 100), ids=list_of("uuid"), m=map_of("uuid", "uuid"))
    text = str(AN_ID)
    jsonl("drops/a.jsonl", {"s": {"id": text}, "ids": [text], "m": {text: text}}, {"order_id": "2"})
    outcome = lake.load()
    assert (outcome.code, outcome.err) == (0, "")
    assert [(row["s"], row["ids"], row["m"]) for row in lake.rows()] == [
        ({"id": AN_ID}, [AN_ID], [(AN_ID, AN_ID)]),
        (None, None, None),
    ]


@pytest.mark.parametrize(
    ("kind", "empty"),
    [(list_of(record({"n": "int"}, 100)), []), (map_of("string", record({"n": "int"}, 100)), {})],
    ids=["list", "map"],
)
def test_a_null_that_is_stored_as_empty_is_a_warning(lake, kind, empty):
    lake.create(cart=record({"items": kind}, 200))
    outcome = lake.load(jsonl("a.jsonl", {"cart": {"items": empty}}, {"order_id": "2"}))
    assert (outcome.code, outcome.err) == (0, "")
    drop = jsonl("b.jsonl", {"order_id": "3", "cart": {"items": None}})
    assert (lake.load(drop, "--strict").code, lake.ids()) == (1, ["1", "2"])
    outcome = lake.load(drop)
    assert outcome.code == 0
    assert outcome.err.startswith("warning: cart.items: PyIceberg stores a null")
    assert [row["cart"] for row in lake.rows()] == [{"items": []}, None, {"items": []}]
    drop = jsonl("c.jsonl", {"order_id": "4", "cart": {"items": None}})
    outcome = lake.load(drop, "--strict", "--allow", "null_as_empty")
    assert (outcome.code, outcome.err) == (0, "")


def test_defaults_fill_what_is_missing_but_not_a_null(lake):
    with lake.create().update_schema() as update:
        update.add_column("region", StringType(), default_value="KR")
        update.add_column("since", DateType(), default_value="2026-03-01")
        update.add_column("blob", BinaryType(), default_value=b"\x00\xff")
    jsonl("drops/a.jsonl", {}, {"order_id": "2", "region": None})
    assert lake.load().code == 0
    assert [(row["region"], row["since"], row["blob"]) for row in lake.rows()] == [
        ("KR", date(2026, 3, 1), b"\x00\xff"),
        (None, date(2026, 3, 1), b"\x00\xff"),
    ]


def test_the_schema_is_the_catalogs_and_not_the_folders(lake):
    with lake.create(zip="string").update_schema() as update:
        update.rename_column("zip", "postcode")
    write(Path(lake.table.metadata_location).with_name("99999-failed.metadata.json"), "{}")
    jsonl("drops/a.jsonl", {"zip": "N1"})
    assert (lake.load().code, lake.rows()[0]["postcode"]) == (0, "N1")


def test_what_is_left_out_is_said_and_strict_refuses_it(lake):
    lake.create(buyer=record({"region": "string"}, 100))
    jsonl("drops/a.jsonl", {"buyer": {"tier": 1}, "coupon": "X"}, {"order_id": "2", "qty": "?"})
    assert (lake.load("drops", "--bad-rows", "skip", "--strict").code, lake.ids()) == (1, [])
    assert lake.load("drops", "--bad-rows", "skip").out == (
        "Appended 1 row to raw.orders from a.jsonl.\n"
        "Rejected rows, which were left out: 1.\n"
        "The table lacks: buyer.tier, coupon.\n"
    )


# ---- Files and flags -----------------------------------------------------------------------------


@pytest.mark.parametrize("name", ["late.xlsx", "late.json", "late.avro.gz", "late/a.avro"])
def test_an_unread_file_stops_a_load_even_if_no_drop_is_new(lake, name):
    lake.create()
    orders("drops/a.csv", 1)
    write("drops/README.md", "Orders land here.")
    assert lake.load().code == 0
    write(f"drops/{name}", "?")
    name = Path(name).parts[0]  # a folder is named as a whole, as in a run
    outcome = lake.load()
    assert (outcome.code, name in outcome.err) == (1, True)
    for answer in (["--allow", f"unread_file:{name}"], ["--glob", "*.csv"]):
        outcome = lake.load("drops", *answer)
        assert (outcome.code, name in outcome.err) == (0, True)


@pytest.mark.parametrize("glob", ["*.csv", "**/*.csv", "*/b*", "./old/**", "old/*/*.csv"])
def test_a_glob_chooses_what_it_does_in_a_run(lake, glob):
    lake.create()
    names = ["A.CSV", "old/b.csv", "old/2025/c.csv", "old/.d.csv", ".trash/e.csv", "../far/b.csv"]
    for number, name in enumerate(names):
        orders(f"drops/{name}", number)
    Path("drops/link").symlink_to("../far")
    Path("drops/old/loop").symlink_to("..")
    inputs = cli("run", "drops", "--glob", glob, "--json").json["manifest"]["inputs"]
    report = lake.load("drops", "--glob", glob, "--json").json
    assert report["appended"] == [entry["name"] for entry in inputs]


def test_folders_without_orders_are_no_question(lake):
    lake.create()
    write("drops/docs/README.md", "Orders land here.")
    orders("drops/.trash/old.csv", 9)
    for number in (1, 2):
        orders(f"drops/{number}.csv", number)
        assert lake.load("drops", "--keep", "drops/kept").code == 0
    assert lake.ids() == ["1", "2"]


def test_like_a_load_of_avro_does_not_read_every_file(lake):
    lake.create()
    avro("drops/1.avro", {})
    assert lake.load("drops", "--out", "shops.csv").code == 0
    orders("drops/old/2.csv", 2)
    assert (lake.load("drops", "--like", "shops.csv").code, lake.ids()) == (1, ["1"])


def test_a_drop_keeps_its_folder_when_it_is_the_only_new_one(lake):
    lake.create()
    words = ["drops", "--glob", "**/*.csv", "--glob", "**/*.avro", "--fill", "shop={folder}"]
    write("drops/east/a.csv", "order_id,qty,amount\n1,1,5\n")
    assert lake.load(*words).code == 0
    avro("drops/west/a.avro", {"order_id": "2", "shop": ""})
    assert lake.load(*words).code == 0
    assert [row["shop"] for row in lake.rows()] == ["east", "west"]


def test_an_options_file_and_like_choose_drops_too(lake):
    lake.create()
    text = 'glob = "day-*"\nout = "s.csv"\n[[source]]\nfiles = "web-*.*"\nfill = ["shop=web"]\n'
    orders("drops/other.csv", 9)
    orders("drops/day-1.csv", 1)
    avro("drops/web-1.avro", {"order_id": "2", "shop": ""})
    assert lake.load("drops", "--options", write("feed/options.toml", text)).code == 0
    avro("drops/web-2.avro", {"order_id": "3", "shop": ""})
    assert lake.load("drops", "--like", "feed/s.csv").code == 0
    assert [row["shop"] for row in lake.rows()] == ["a", "web", "web"]


def test_an_output_among_the_drops_verifies_and_is_not_loaded(lake):
    lake.create()
    orders("drops/a.csv", 1)
    assert lake.load("drops", "--out", "drops/shops.csv").code == 0
    assert cli("verify", "drops/shops.csv").code == 0
    assert (lake.load().code, lake.ids()) == (0, ["1"])


def test_kept_runs_verify_and_are_not_loaded(lake):
    lake.create()
    for number in ("1", "2"):
        avro("drops/a.avro", {"order_id": number})
        assert lake.load("drops", "--keep", "kept").code == 0
    assert cli("verify", "kept").code == 0
    assert lake.load("kept").code == 2
    assert (lake.load("kept", "--glob", "**/*.ndjson").code, lake.ids()) == (2, ["1", "2"])


def test_a_long_list_of_lacking_fields_says_that_it_is_cut(lake):
    lake.create()
    outcome = lake.load(jsonl("a.jsonl", {f"extra{number}": 1 for number in range(50)}))
    assert outcome.out.endswith(" and more.\n")


def test_json_and_quiet(lake):
    lake.create()
    report = lake.load(orders("a.csv", 1, 2), "--json").json
    assert (report["ok"], report["rows"], report["appended"]) == (True, 2, ["a.csv"])
    assert lake.load(orders("b.csv", 3), "--quiet") == (0, "", "")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["a.csv", "--colour"], "--colour"),
        (["a.csv", "--decimals", "many"], "many"),
        (["a.csv", "--contract", "c.toml"], "--contract"),
        (["a.csv", "--options", "absent.toml"], "absent.toml"),
        (["absent"], "absent"),
        (["tmp"], "no drops"),
    ],
)
def test_a_wrong_flag_or_path_is_exit_2(lake, words, named):
    lake.create()
    orders("a.csv", 1)
    outcome = lake.load(*words)
    assert (outcome.code, named in outcome.err, lake.ids()) == (2, True, [])


@pytest.mark.parametrize(("catalog", "table"), [("absent", "raw.orders"), ("demo", "raw.absent")])
def test_a_wrong_catalog_or_table_is_one_line_and_exit_2(lake, catalog, table):
    outcome = python(LOADER, "--catalog", catalog, table, orders("a.csv", 1))
    assert (outcome.code, outcome.err.count("\n"), "absent" in outcome.err) == (2, 1, True)
