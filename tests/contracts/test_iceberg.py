"""Iceberg tables as contracts: how names pair, the edges of types, and the facets that follow."""

import gzip
import hashlib
import json
from pathlib import Path

import pytest
from helpers import HEADER, cli, kinds, only, totals, write

import lineage

ORDER = {"order_id": "1", "shop": "a", "qty": 1, "amount": "5"}
ORDER_TYPES = {"order_id": "string", "shop": "string", "qty": "long", "amount": "decimal(9,2)"}


def struct(types, required=()):
    fields = [
        {"id": number, "name": name, "type": kind, "required": name in required}
        for number, (name, kind) in enumerate(types.items(), 1)
    ]
    return {"type": "struct", "fields": fields}


def metadata(types, required=(), version=2, uuid="u1"):
    schema = struct(ORDER_TYPES | types, required) | {"schema-id": 0}
    table = {"format-version": version, "table-uuid": uuid, "location": "warehouse/orders"}
    return json.dumps(table | {"current-schema-id": 0, "schemas": [schema]})


def conform(types, *rows, form="jsonl", **table):
    rows = [ORDER | {"order_id": str(number)} | row for number, row in enumerate(rows)]
    lines = map(json.dumps, rows)
    if form == "csv":
        lines = [",".join(map(str, cells)) for cells in [rows[0], *map(dict.values, rows)]]
    drop = write(f"d/a.{form}", "\n".join(lines) + "\n")
    contract = write("t.metadata.json", metadata(types, **table))
    return cli("run", drop, "--contract", contract, "--conformed", "rows.jsonl", "--json")


def conformed():
    rows = map(json.loads, Path("rows.jsonl").read_bytes().splitlines())
    return [{name: value for name, value in row.items() if name not in ORDER} for row in rows]


@pytest.mark.parametrize("form", ["jsonl", "csv", "nested"])
@pytest.mark.parametrize(
    ("given", "expected", "dropped"),
    [
        ({"shipTo": "x"}, {"ship_to": "x"}, False),
        ({"shipTo": "x", "ship_to": "y"}, {"ship_to": "y"}, True),
        ({"ship_to": "y", "shipTo": "x"}, {"ship_to": "y"}, True),
        ({"shipTo": "x", "ship_to": "y"}, {"ship_to": "y", "shipTo": "x"}, False),
        ({"shipTo": "x"}, {"ship_to": None, "shipTo": "x"}, False),
        ({"SHIP-TO": "y", "shipTo": "x"}, {"shipTo": "x", "ship_to": "y"}, False),
        ({"_id": "x"}, {"id": None}, True),
        ({"id": "x"}, {"_id": None}, True),
        ({"_id": "x", "id": "y"}, {"id": "y", "_id": "x"}, False),
        ({"_id": "x", "ID": "y"}, {"id": "y"}, True),
    ],
)
def test_exact_names_match_first(given, expected, dropped, form):
    types = dict.fromkeys(expected, "string")
    if form == "nested":
        types, given, expected = {"s": struct(types)}, {"s": given}, {"s": expected}
    outcome = conform(types, given, form=form.replace("nested", "jsonl"))
    assert (outcome.code, conformed()) == (0, [expected])
    assert ("dropped_field" in kinds(outcome.json)) == dropped


def test_a_field_that_is_spelt_otherwise_in_a_later_json_row_still_lands():
    assert conform({"ship_to": "string"}, {"ship_to": "x"}, {"shipTo": "y"}).code == 0
    assert conformed() == [{"ship_to": "x"}, {"ship_to": "y"}]


def test_a_leading_underscore_does_not_supply_a_needed_column():
    drop = write("a.csv", "_order_id,shop,qty,amount\n1,a,1,5\n")
    assert cli("run", drop, "--contract", write("t.metadata.json", metadata({}))).code == 1


@pytest.mark.parametrize("kind", ["binary", "fixed[16]", "variant", "timestamp_ns"])
def test_an_optional_field_of_an_unsupported_type_can_only_be_null(kind):
    types = {"blob": kind, "s": struct({"blob": kind})}
    assert conform(types, {}, {"blob": None, "s": {}}, {"blob": ""}).code == 0
    nulls = [{"blob": None, "s": inner} for inner in (None, {"blob": None}, None)]
    assert conformed() == nulls
    for given in ({"blob": "00"}, {"s": {"blob": "00"}}):
        outcome = conform(types, given)
        assert (outcome.code, "blob" in outcome.err) == (1, True)
    outcome = conform(types, {}, required=["blob"])
    assert (outcome.code, kind in outcome.err) == (2, True)


@pytest.mark.parametrize("form", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("decimal(38,0)", 10**38 - 1, "9" * 38),
        ("decimal(38,0)", 1 - 10**38, "-" + "9" * 38),
        ("decimal(38,10)", f"{'1' * 28}.{'2' * 10}", f"{'1' * 28}.{'2' * 10}"),
        ("double", 1.7976931348623157e308, 1.7976931348623157e308),
        ("double", 5e-324, 5e-324),
        ("double", 0.1 + 0.2, 0.1 + 0.2),
        ("double", -1e100, -1e100),
        ("double", 2**53 + 1, float(2**53)),
        ("float", 3.4028235e38, pytest.approx(3.4028235e38)),
        ("float", 0.123456789, pytest.approx(0.123456789)),
    ],
)
def test_a_number_at_the_edge_of_its_type(kind, given, expected, form):
    assert conform({"n": kind}, {"n": given}, form=form).code == 0
    assert conformed() == [{"n": expected}]


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("decimal(38,0)", 10**38),
        ("double", "1e309"),
        ("float", "3.5e38"),
    ],
)
def test_a_number_beyond_its_type(kind, given):
    outcome = conform({"n": kind}, {"n": given})
    assert (outcome.code, only(outcome.json, "change_type")["column"]) == (1, "n")


@pytest.mark.parametrize(("version", "code"), [(2, 0), (3, 0), (4, 2), (10, 2)])
def test_a_format_version_above_3_is_refused(version, code):
    outcome = conform({}, {}, version=version)
    assert (outcome.code, "format-version" in outcome.err) == (code, code == 2)


@pytest.mark.parametrize("name", ["v1.metadata.json", "00001-a.gz.metadata.json"])
def test_a_folder_with_the_metadata_of_two_tables_is_refused(name):
    older = metadata({}, uuid="u2").encode()
    write(f"t/metadata/{name}", gzip.compress(older) if ".gz" in name else older)
    newest = write("t/metadata/v2.metadata.json", metadata({}))
    drop = write("a.csv", HEADER + "1,a,1,5\n")
    outcome = cli("run", drop, "--contract", "t")
    assert (outcome.code, name in outcome.err, newest.name in outcome.err) == (2, True, True)
    assert cli("run", drop, "--contract", newest).code == 0
    assert totals() == {"a": (1, 1, 500)}


def test_conformed_text_is_trimmed_and_in_nfc():
    assert conform({"memo": "string"}, {"memo": " cafe\u0301 "}).code == 0
    assert conformed() == [{"memo": "caf\xe9"}]


def outputs():
    *_, complete = lineage.trace("shops.csv", openlineage=True)["events"]
    return {Path(dataset["name"]).name: dataset for dataset in complete["outputs"]}


def sources(fields):
    return {(Path(field["name"]).name, field["field"]) for field in fields}


def test_an_input_field_has_the_name_that_its_file_gives_it():
    write("d/a.csv", "Order ID,SHOP,Qty,Net Total\n1,a,1,5\n")
    write("d/b.jsonl", '{"orderId": 2, "shop": "a", "QTY": 1, "net_total": 7}\n')
    lineage.run("d", columns={"amount": "net-total"})
    facet = outputs()["shops.csv"]["facets"]["columnLineage"]
    assert sources(facet["fields"]["amount_cents"]["inputFields"]) == {
        *[("a.csv", name) for name in ("Order ID", "SHOP", "Net Total")],
        *[("b.jsonl", name) for name in ("orderId", "shop", "net_total")],
    }
    assert sources(facet["dataset"]) == {("a.csv", "Qty"), ("b.jsonl", "QTY")}


def test_the_conformed_file_has_its_facets():
    types = {"ship_to": "string", "absent": "long", "buyer": struct({"region": "string"})}
    assert conform(types, {"shipTo": "x"}, {"shipTo": "y"}).code == 0
    dataset, data = outputs()["rows.jsonl"], Path("rows.jsonl").read_bytes()
    facets, statistics = dataset["facets"], dataset["outputFacets"]["outputStatistics"]
    assert facets["version"]["datasetVersion"] == hashlib.sha256(data).hexdigest()
    assert (statistics["rowCount"], statistics["size"]) == (2, len(data))
    schema = {field["name"]: field for field in facets["schema"]["fields"]}
    assert list(schema) == [*ORDER, *types]
    assert (schema["absent"]["type"], schema["buyer"]["fields"][0]["name"]) == ("long", "region")
    fields = facets["columnLineage"]["fields"]
    assert sources(fields["ship_to"]["inputFields"]) == {("a.jsonl", "shipTo")}
    assert fields["absent"]["inputFields"] == []


def test_the_conformed_schema_has_the_tables_own_types():
    types = {"local": "timestamp", "utc": "timestamptz", "day": "date", "n": "int"}
    assert conform(types, {}).code == 0
    schema = outputs()["rows.jsonl"]["facets"]["schema"]["fields"]
    assert {field["name"]: field["type"] for field in schema if field["name"] in types} == types
