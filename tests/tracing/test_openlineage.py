"""trace --openlineage."""

import hashlib
import json
import uuid
from pathlib import Path

from helpers import cli, example_drops, rewrite

import lineage


def events(output="shops.csv"):
    return [json.loads(line) for line in cli("trace", output, "--openlineage").out.splitlines()]


def ways(fields):
    return {
        field["field"]: [(t["type"], t["subtype"]) for t in field["transformations"]]
        for field in fields
    }


def test_events_describe_the_run():
    lineage.run(example_drops(), exclude={"status": ["cancelled"]})
    start, complete = events()
    assert (start["eventType"], complete["eventType"], start["run"]) == (
        "START",
        "COMPLETE",
        complete["run"],
    )
    for dataset in complete["inputs"] + complete["outputs"]:
        data = Path(dataset["name"]).read_bytes()
        assert dataset["facets"]["version"]["datasetVersion"] == hashlib.sha256(data).hexdigest()
        (statistics,) = (dataset.get("inputFacets") or dataset["outputFacets"]).values()
        assert (statistics["size"], statistics["rowCount"]) == (len(data), data.count(b"\n") - 1)
    facets = complete["outputs"][0]["facets"]
    assert [field["name"] for field in facets["schema"]["fields"]] == [
        "shop",
        "orders",
        "qty",
        "amount_cents",
    ]
    assert ways(facets["columnLineage"]["fields"]["amount_cents"]["inputFields"]) == {
        "amount": [("DIRECT", "AGGREGATION")],
        "order_id": [("INDIRECT", "WINDOW")],
        "shop": [("INDIRECT", "GROUP_BY")],
    }
    assert ways(facets["columnLineage"]["dataset"]) == {
        name: [("INDIRECT", "FILTER")] for name in ("qty", "status")
    }


def test_the_run_uuid_follows_from_run_id_and_time(monkeypatch):
    example_drops()
    ids = []
    for epoch, min_qty in (("1", 1), ("1", 1), ("2", 1), ("1", 2)):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", epoch)
        lineage.run("drops", min_qty=min_qty)
        ids.append(uuid.UUID(events()[0]["run"]["runId"]))
    assert ids[0] == ids[1]
    assert len(set(ids)) == 3


def test_no_events_for_a_run_that_is_not_as_recorded():
    lineage.run(example_drops())
    rewrite("shops.csv", "20200", "20300")
    assert cli("trace", "shops.csv", "--openlineage")[:2] == (1, "")


def test_each_output_of_one_run_id_has_a_run_uuid_of_its_own(monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1")
    drops, outputs = example_drops(), ["shops.csv", "other.csv", "sub/shops.csv"]
    Path("sub").mkdir()
    assert len({lineage.run(drops, out=out)["manifest"]["run_id"] for out in outputs}) == 1
    assert len({events(out)[0]["run"]["runId"] for out in outputs}) == 3


def test_the_run_uuid_does_not_depend_on_how_the_output_is_named():
    lineage.run(example_drops())
    names = ["shops.csv", "drops/../shops.csv", "shops.manifest.json"]
    ids = {name: events(name)[0]["run"]["runId"] for name in names}
    assert ids == dict.fromkeys(names, ids["shops.csv"])
