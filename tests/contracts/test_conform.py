"""--conformed: rows cast to a table."""

import gzip
import json
from pathlib import Path

import pytest
from helpers import HEADER, cli, kinds, only, rewrite, write

import lineage

ORDER = {"order_id": "1", "shop": "a", "qty": 1, "amount": "5"}


def field(name, kind, required=False, **more):
    return {"id": sum(name.encode()), "name": name, "type": kind, "required": required, **more}


def struct(*fields):
    return {"type": "struct", "fields": list(fields)}


def list_of(element):
    return {"type": "list", "element-id": 1, "element": element, "element-required": True}


def map_of(key, value):
    return {
        "type": "map",
        "key-id": 2,
        "key": key,
        "value-id": 3,
        "value": value,
        "value-required": False,
    }


def metadata(*fields):
    base = [
        field("order_id", "string", True),
        field("shop", "string", True),
        field("qty", "long", True),
    ]
    schemas = [
        struct(*base, field("amount", "decimal(12, 2)", True), *fields) | {"schema-id": 7},
        struct() | {"schema-id": 8},
    ]
    return json.dumps(
        {
            "format-version": 2,
            "location": "warehouse/orders",
            "current-schema-id": 7,
            "schemas": schemas,
        }
    )


def conform(fields, *rows):
    """Returns the outcome, and the conformed rows without the four columns that every order has."""
    write(
        "d/a.jsonl",
        "".join(json.dumps(ORDER | {"order_id": n} | row) + "\n" for n, row in enumerate(rows)),
    )
    table = write("t.metadata.json", metadata(*fields))
    outcome = cli("run", "d/a.jsonl", "--contract", table, "--conformed", "rows.jsonl", "--json")
    return outcome, [
        {k: v for k, v in row.items() if k not in ORDER} for row in written()
    ] if outcome.code == 0 else None


def written():
    return [json.loads(line) for line in Path("rows.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("int", "42", 42),
        ("int", -(2**31), -(2**31)),
        ("int", 12.0, 12),
        ("long", 2**63 - 1, 2**63 - 1),
        ("long", " ", None),
        ("string", 42, "42"),
        ("string", True, "true"),
        ("boolean", "TRUE", True),
        ("boolean", False, False),
        ("double", "0.1", 0.1),
        ("float", 16777216, 16777216.0),
        ("decimal(5,2)", "-999.9", "-999.90"),
        ("decimal(20, 10)", 1e-10, "0.0000000001"),
        ("date", "2026/3/1", "2026-03-01"),
        ("date", "2026年3月1日", "2026-03-01"),
        ("date", "2026. 3. 1.", "2026-03-01"),
        ("date", 20260301, "2026-03-01"),
        ("time", "9:05", "09:05:00"),
        ("timestamp", "2026/3/1 9:05:07.25", "2026-03-01T09:05:07.250000"),
        ("timestamptz", "2026-03-01T08:00:00+09:00", "2026-02-28T23:00:00+00:00"),
        ("timestamptz", "2026-03-01T08:00Z", "2026-03-01T08:00:00+00:00"),
        ("uuid", "F79C3E09-677C-4BBD-A479-3F349CB785E7", "f79c3e09-677c-4bbd-a479-3f349cb785e7"),
        (list_of("int"), "[1, 2]", [1, 2]),
        (list_of("string"), ["", " a "], ["", " a "]),
        (
            map_of("long", list_of("date")),
            {"7": ["2026/3/1"]},
            [{"key": 7, "value": ["2026-03-01"]}],
        ),
        (map_of("long", "int"), [{"key": 7, "value": None}], [{"key": 7, "value": None}]),
    ],
)
def test_what_fits_is_cast(kind, given, expected):
    outcome, rows = conform([field("x", kind)], {"x": given})
    assert (kinds(outcome.json), repr(rows)) == ([], repr([{"x": expected}]))


@pytest.mark.parametrize(
    ("kind", "given", "path", "cause"),
    [
        ("int", 2**31, "x", "too large"),
        ("long", 2**63, "x", "too large"),
        ("long", 1.5, "x", "lose digits"),
        ("long", "1.000", "x", "ambiguous"),
        ("long", True, "x", "not a number"),
        ("float", 1e39, "x", "out of range"),
        ("double", "1e309", "x", "out of range"),
        ("decimal(5,2)", 1000, "x", "too large"),
        ("decimal(5,2)", 1.001, "x", "lose digits"),
        ("string", {"a": 1}, "x", "not a single value"),
        ("boolean", "maybe", "x", "not a boolean"),
        ("date", "2026-02-30", "x", "calendar"),
        ("date", "1/3/2026", "x", "day or the month first"),
        ("date", "2026-03-01 09:00", "x", "time of day"),
        ("timestamp", "2026-03-01T09:00+09:00", "x", "has a time zone"),
        ("timestamp", "2026-03-01T09:00:00.1234567", "x", "microsecond"),
        ("timestamptz", "2026-03-01T09:00", "x", "no time zone"),
        (struct(field("id", "long")), [1], "x", "not a struct"),
        (
            list_of(struct(field("grams", "int"))),
            [{"grams": 1}, {"grams": "heavy"}],
            "x.grams",
            "not a number",
        ),
        (map_of("long", "int"), {"seven": 1}, "x.key", "not a number"),
        (map_of("long", "int"), {"7": 1, "07": 2}, "x", "key twice"),
    ],
)
def test_what_does_not_fit_stops_the_run(kind, given, path, cause):
    outcome, _ = conform([field("x", kind)], {}, {"x": given})
    finding = only(outcome.json, "change_type")
    assert (outcome.code, finding["column"], finding["line"], cause in finding["message"]) == (
        1,
        path,
        2,
        True,
    )
    assert not Path("rows.jsonl").exists()


def test_a_missing_field_takes_its_write_default_at_any_depth():
    region = field("region", "string", True, **{"write-default": "KR", "initial-default": "old"})
    fields = [
        field("buyer", struct(field("id", "long"), region), **{"write-default": {}}),
        field("fee", "decimal(4, 2)", True, **{"write-default": "1.50"}),
        field(
            "stock",
            map_of("int", struct(region)),
            **{"write-default": {"keys": [1], "values": [{str(region["id"]): "JP"}]}},
        ),
    ]
    _, rows = conform(fields, {}, {"buyer": {"id": "3"}, "fee": 0, "stock": None})
    assert rows == [
        {
            "buyer": {"id": None, "region": "KR"},
            "fee": "1.50",
            "stock": [{"key": 1, "value": {"region": "JP"}}],
        },
        {"buyer": {"id": 3, "region": "KR"}, "fee": "0.00", "stock": None},
    ]
    outcome, _ = conform(fields, {"buyer": {"region": None}})
    assert only(outcome.json, "null")["column"] == "buyer.region"


def test_a_required_field_without_a_default_must_be_there():
    assert kinds(conform([field("x", "int", True)], {})[0].json) == ["drop_column"]
    assert kinds(conform([field("x", "int", True)], {"x": 1}, {})[0].json) == ["null"]


def test_an_undefined_field_is_never_left_out_silently():
    items = [
        {"sku": "a", "color": None},
        {"sku": "b", "color": "red"},
        {"sku": "c", "color": "blue"},
    ]
    outcome, _ = conform(
        [field("items", list_of(struct(field("sku", "string"))))],
        {"items": items},
        {"tier": 1},
        {"tier": 2},
    )
    found = [(f["kind"], f["severity"], f["column"], f["rows"]) for f in outcome.json["findings"]]
    assert found == [
        ("dropped_field", "warn", "tier", 2),
        ("dropped_field", "warn", "items.color", 1),
    ]


def test_every_row_that_is_not_rejected_is_written_and_verified():
    write("d/1.csv", HEADER + '1,a,1,5\n2,a,0,"1,000"\n3,a,1,?\n')
    write("d/2.csv", HEADER + "1,a,1,$6\n")
    options = {
        "bad_rows": "skip",
        "currency_sign": "$",
        "contract": write("t.metadata.json", metadata()),
    }
    manifest = lineage.run("d", conformed="rows.jsonl", **options)["manifest"]
    assert [(row["order_id"], row["amount"]) for row in written()] == [
        ("1", "5.00"),
        ("2", "1000.00"),
        ("1", "6.00"),
    ]
    assert (manifest["conformed"]["name"], manifest["conformed"]["rows"]) == ("rows.jsonl", 3)
    assert lineage.run("d", out="plain.csv", **options)["manifest"]["run_id"] != manifest["run_id"]
    assert lineage.verify("shops.csv")["ok"]
    rewrite("rows.jsonl", "5.00", "9.00")
    assert only(lineage.verify("shops.csv"), "output_edited")["file"] == "rows.jsonl"


@pytest.mark.parametrize(
    "kind", ["binary", "fixed[16]", "variant", "timestamp_ns", "geometry(srid:4326)"]
)
def test_an_unsupported_type_is_refused_by_name(kind):
    outcome, _ = conform([field("x", list_of(struct(field("deep", kind, True))), True)], {})
    assert (outcome.code, kind in outcome.err, "deep" in outcome.err) == (2, True, True)


@pytest.mark.parametrize(
    "newest", ["v10.metadata.json", "00010-1f.gz.metadata.json", "00010-1f.metadata.json.gz"]
)
def test_a_table_folder_stands_for_its_newest_metadata(newest):
    write("orders/metadata/v9.metadata.json", metadata())
    log = {"metadata-log": [{"metadata-file": "s3://lake/orders/metadata/v9.metadata.json"}]}
    data = json.dumps(json.loads(metadata(field("x", "int"))) | log).encode()
    write(f"orders/metadata/{newest}", gzip.compress(data) if "gz" in newest else data)
    outcome = cli(
        "run",
        write("a.csv", HEADER + "1,a,1,5\n"),
        "--contract",
        "orders",
        "--conformed",
        "rows.jsonl",
    )
    assert newest in outcome.out
    assert written() == [{"order_id": "1", "shop": "a", "qty": 1, "amount": "5.00", "x": None}]


def test_format_version_one_has_a_lone_schema():
    table = write(
        "t.metadata.json",
        json.dumps({"format-version": 1, "schema": struct(field("shop", "string"))}),
    )
    lineage.run(write("a.csv", HEADER + "1,a,1,5\n"), contract=table, conformed="rows.jsonl")
    assert written() == [{"shop": "a"}]


def test_a_default_that_omits_a_field_of_an_unsupported_type_leaves_it_null():
    _, rows = conform([field("s", struct(field("blob", "binary")), **{"write-default": {}})], {})
    assert rows == [{"s": {"blob": None}}]
