"""A table's folder as a contract: its current metadata, its name mapping and its defaults."""

import json
from pathlib import Path

import pytest
from helpers import HEADER, cli, write

ORDER_FIELDS = [
    {"id": number, "name": name, "type": "string", "required": True}
    for number, name in enumerate(["order_id", "shop", "qty", "amount"], 1)
]


def write_metadata(name, field, forerunners=(), properties=None):
    """The table has one field besides an order's four."""
    field = {"id": 5, "type": "string", "required": False} | field
    metadata = {
        "format-version": 2,
        "table-uuid": "u",
        "location": "t",
        "current-schema-id": 0,
        "schemas": [{"type": "struct", "schema-id": 0, "fields": [*ORDER_FIELDS, field]}],
        "metadata-log": [
            {"timestamp-ms": 0, "metadata-file": f"warehouse/t/metadata/{older}.metadata.json"}
            for older in forerunners
        ],
        "properties": properties or {},
    }
    write(f"t/metadata/{name}.metadata.json", json.dumps(metadata))


def conform(text=HEADER + "1,a,1,5\n"):
    return cli("run", write("a.csv", text), "--contract", "t", "--conformed", "rows.jsonl")


def fifth_field():
    return list(json.loads(Path("rows.jsonl").read_bytes()).items())[4]


def test_the_current_metadata_is_the_one_that_no_log_lists_whatever_its_number():
    write_metadata("v8", {"name": "oldest"})
    write_metadata("v9", {"name": "older"}, ["v8"])
    write_metadata("v1", {"name": "current"}, ["v9"])  # a log may be cut short
    assert conform().code == 0
    assert fifth_field() == ("current", None)


def test_two_files_that_no_log_lists_are_both_named():
    write_metadata("00001-a", {"name": "old"})
    write_metadata("00002-won", {"name": "x"}, ["00001-a"])
    write_metadata("00002-lost", {"name": "y"}, ["00001-a"])
    outcome = conform()
    assert outcome.code == 2
    assert "00002-won" in outcome.err
    assert "00002-lost" in outcome.err
    assert not Path("rows.jsonl").exists()


@pytest.mark.parametrize(("column", "expected"), [("zip", "N1"), ("plz", "N1"), ("city", None)])
def test_the_name_mapping_gives_aliases(column, expected):
    mapping = json.dumps([{"field-id": 5, "names": ["zip", "plz"]}])
    write_metadata("v1", {"name": "postcode"}, properties={"schema.name-mapping.default": mapping})
    assert conform(f"order_id,shop,qty,amount,{column}\n1,a,1,5,N1\n").code == 0
    assert fifth_field() == ("postcode", expected)


@pytest.mark.parametrize(
    ("kind", "default"),
    [("binary", "00FF"), ("fixed[2]", "0102"), ("timestamp_ns", "2026-03-01T00:00:00.000000001")],
)
def test_a_default_on_a_type_that_is_not_cast_is_passed_on(kind, default):
    write_metadata("v1", {"name": "extra", "type": kind, "write-default": default})
    assert conform().code == 0
    assert fifth_field() == ("extra", default)
