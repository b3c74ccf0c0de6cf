"""verify, trace and probe of a run with sources, whose options file is gone."""

import json
import os

import pytest
from channels import BOOKS, MARKET, TILL, TOTAL, deliver, made
from helpers import cli, editing_manifest, rewrite, write

import lineage

OPTIONS = MARKET + TILL


@pytest.fixture(autouse=True)
def manifest(scratch):
    deliver()
    manifest = made(OPTIONS)
    os.remove("feed.toml")
    return manifest


def groups(by):
    return [
        (one["value"], one["amount_cents"]) for one in lineage.trace("shops.csv", by=by)["groups"]
    ]


def gaps(report):
    return [(one["order_id"], one["delta_cents"]) for one in report["orders"]]


def test_it_verifies():
    report = lineage.verify("shops.csv")
    assert (report["ok"], report["findings"]) == (True, [])


def test_verify_reads_a_changed_drop_by_its_source():
    rewrite("drops/market-1.txt", "4,00", "4,50")
    rewrite("drops/till-1.csv", "5075", "5082")
    report = lineage.verify("shops.csv")
    assert report["shops"] == [
        {"shop": "market", "delta_cents": 50},
        {"shop": "quay", "delta_cents": 7},
    ]
    (till,) = [found for found in report["findings"] if found["file"] == "till-1.csv"]
    assert "+0.07" in till["message"]


def test_a_renamed_drop_is_still_read_by_its_source():
    os.rename("drops/till-1.csv", "drops/old.csv")
    assert lineage.verify("shops.csv")["ok"]
    assert lineage.trace("shops.csv", shop="quay")["totals"]["amount_cents"] == 5075


def test_an_edited_source_fails():
    with editing_manifest() as edited:
        edited["params"]["sources"][1]["decimals"] = 2
    assert not lineage.verify("shops.csv")["checks"]["manifest"]


@pytest.mark.parametrize(
    ("question", "rows"),
    [
        ({"shop": "market"}, [("market-1.txt", 2, 130025), ("market-1.txt", 3, 400)]),
        ({"order": "T1"}, [("till-1.csv", 2, 5075)]),
        ({"order": "W2"}, [("web-1.csv", 3, 2000)]),
    ],
)
def test_trace_leads_to_the_rows(question, rows):
    found = lineage.trace("shops.csv", **question)["rows"]
    assert [(row["file"], row["line"], row["amount_cents"]) for row in found] == rows


def test_trace_shows_a_source_in_cents_as_money_of_the_run():
    assert "50.75" in cli("trace", "shops.csv", "--order", "T1").out


def test_by_a_column_that_all_have():
    assert groups("paid_by") == [("card", 130025 + 1050), ("cash", 5075 + 2000), ("bank", 400)]


def test_by_a_column_that_one_has():
    assert dict(groups("Store")) == {"quay": 5075, "": TOTAL - 5075}


def test_by_date_reads_each_sources_column_and_format():
    assert groups("date") == [
        ("2026-03-02", 1050 + 130025),
        ("2026-03-04", 400 + 5075),
        ("2026-04-03", 2000),
    ]


def test_the_lineage_names_the_columns_of_every_source(manifest):
    assert {"amount", "Betrag", "Sum"} <= set(manifest["column_lineage"]["amount_cents"])


def test_openlineage_gives_each_drop_its_own_money_column():
    _, complete = map(json.loads, cli("trace", "shops.csv", "--openlineage").out.splitlines())
    fields = complete["outputs"][0]["facets"]["columnLineage"]["fields"]["amount_cents"]
    summed = {
        (os.path.basename(field["name"]), field["field"])
        for field in fields["inputFields"]
        if any(way["type"] == "DIRECT" for way in field["transformations"])
    }
    assert summed == {("web-1.csv", "amount"), ("market-1.txt", "Betrag"), ("till-1.csv", "Sum")}


@pytest.mark.parametrize("subject", ["the run", "the drops"])
def test_probe_measures_every_source(subject):
    words = ["shops.csv"] if subject == "the run" else ["drops", "--options", write("o", OPTIONS)]
    report = cli("probe", *words, "--json").json
    assert (report["ok"], report["undeclared"], report["total_rows"]) == (True, [], 5)
    assert {"amount", "Betrag", "Sum"} <= set(report["measured"]["amount_cents"])
    assert "paid_by" in report["unused"]


def test_against_tells_a_changed_drop_from_a_changed_source():
    made(OPTIONS, "--keep", "kept")
    rewrite("drops/till-1.csv", "5075", "5082")
    made(MARKET + 'exclude = ["paid_by=bank"]' + TILL, "--out", "new.csv")
    os.remove("feed.toml")
    report = lineage.trace("new.csv", against="shops.csv")
    assert report["causes"] == {"code": 0, "inputs": 7, "params": -400}
    assert cli("trace", "new.csv", "--against", "shops.csv").code == 0


def test_against_a_run_from_before_a_source_was_added():
    lineage.run("drops/web-1.csv", out="old.csv")
    report = lineage.trace("shops.csv", against="old.csv")
    assert report["delta_cents"] == sum(report["causes"].values()) == TOTAL - 3050


def test_reconcile_with_sources_on_our_side():
    assert lineage.trace("shops.csv", reconcile=write("books.csv", BOOKS))["ok"]
    rewrite("books.csv", "50.75", "50.70")
    assert gaps(lineage.trace("shops.csv", reconcile="books.csv")) == [("T1", 5)]


@pytest.mark.parametrize("side", ["their drops", "their output"])
def test_reconcile_with_sources_on_their_side(side):
    lineage.run(write("books/b.csv", BOOKS.replace("4.00", "4.30")), out="ours.csv")
    theirs = {"reconcile": "drops", "options": write("feed.toml", OPTIONS)}
    report = lineage.trace(
        "ours.csv", **theirs if side == "their drops" else {"reconcile": "shops.csv"}
    )
    assert gaps(report) == [("M2", 30)]


@pytest.mark.parametrize("by", ["date", "amount"])
def test_reconcile_without_ids_with_sources_on_our_side(by):
    assert lineage.trace("shops.csv", reconcile=write("books.csv", BOOKS), by=by)["ok"]
    rewrite("books.csv", "50.75", "50.70")
    report = lineage.trace("shops.csv", reconcile="books.csv", by=by)
    assert (report["ok"], report["delta_cents"]) == (False, 5)


@pytest.mark.parametrize("by", ["date", "amount"])
def test_reconcile_without_ids_with_sources_on_their_side(by):
    lineage.run(write("books/b.csv", BOOKS), out="ours.csv")
    theirs = {"reconcile": "drops", "options": write("feed.toml", OPTIONS), "by": by}
    assert lineage.trace("ours.csv", **theirs)["ok"]
    rewrite("drops/till-1.csv", "5075", "5070")
    assert lineage.trace("ours.csv", **theirs)["delta_cents"] == 5
