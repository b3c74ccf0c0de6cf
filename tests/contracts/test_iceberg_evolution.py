"""Tables whose schema has changed since a drop was written, and floats that are no number."""

import json
import math
from pathlib import Path

import pytest
from answers import run, warnings
from helpers import write

ROLES = {1: "order_id", 2: "shop", 3: "qty", 4: "amount"}
ORDER = {"order_id": "1", "shop": "a", "qty": "1", "amount": "5"}


def struct(names, kind="string"):
    fields = [{"id": n, "name": name, "type": kind, "required": False} for n, name in names.items()]
    return {"type": "struct", "fields": fields}


def conform(cells, *schemas, form="jsonl"):
    """The last schema is the current one."""
    schemas = [
        {"type": "struct", "schema-id": n, "fields": struct(ROLES)["fields"] + schema["fields"]}
        for n, schema in enumerate(schemas)
    ]
    table = {"format-version": 2, "table-uuid": "u", "location": "t", "schemas": schemas}
    contract = write("t.metadata.json", json.dumps(table | {"current-schema-id": len(schemas) - 1}))
    row = ORDER | cells
    text = json.dumps(row) if form == "jsonl" else f"{','.join(row)}\n{','.join(row.values())}"
    outcome = run(text + "\n", "--contract", contract, "--conformed", "r.jsonl", name=f"a.{form}")
    assert outcome.code == 0, outcome.err
    row = json.loads(Path("r.jsonl").read_bytes())
    return {name: row[name] for name in row if name not in ORDER}, warnings(outcome)


@pytest.mark.parametrize("form", ["jsonl", "csv"])
@pytest.mark.parametrize("name", ["zip", "postal", "postcode"])
def test_a_field_is_found_under_each_name_that_its_id_has_had(name, form):
    schemas = [struct({5: name}) for name in ("zip", "postal", "postcode")]
    assert conform({name: "N1"}, *schemas, form=form) == ({"postcode": "N1"}, [])


def test_a_renamed_field_of_a_struct():
    schemas = [struct({5: "to"}, struct({6: name})) for name in ("zip", "postcode")]
    assert conform({"to": {"zip": "N1"}}, *schemas) == ({"to": {"postcode": "N1"}}, [])


def test_a_dropped_field_does_not_feed_the_one_that_came_after():
    answer = conform({"zip": "N1"}, struct({5: "zip"}), struct({6: "postcode"}))
    assert answer == ({"postcode": None}, ["dropped_field"])


def test_an_old_name_that_another_field_has_now_is_that_fields():
    schemas = struct({5: "note"}), struct({5: "old_note", 6: "note"})
    assert conform({"note": "x"}, *schemas)[0] == {"old_note": None, "note": "x"}


@pytest.mark.parametrize("kind", ["float", "double"])
@pytest.mark.parametrize(("cell", "form"), [("NaN", "csv"), ("NaN", "jsonl"), (math.nan, "jsonl")])
def test_nan_is_kept(cell, form, kind):
    row, warned = conform({"score": cell}, struct({5: "score"}, kind), form=form)
    assert (math.isnan(float(row["score"])), warned) == (True, [])
