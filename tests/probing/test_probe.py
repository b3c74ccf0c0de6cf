"""probe: which columns move which."""

import random

import oracle
import pytest
from helpers import (
    HEADER,
    cli,
    edited_script,
    example_drops,
    kinds,
    rounds,
    snapshot,
    write,
)
from internals import ADDS_TIP, HIDES_CANCELLED, ids_that_probe_samples

import lineage

DOUBTS = ["similar_ids", "overlap", "not_revenue", "repeated_total"]  # that random orders raise


def test_example_drops():
    drops = example_drops()
    before = snapshot()
    report = cli("probe", drops, "--json").json
    assert report["measured"] == {
        "shop": ["order_id", "shop"],
        "orders": ["order_id", "shop"],
        "qty": ["order_id", "qty", "shop"],
        "amount_cents": ["amount", "order_id", "shop"],
    }
    assert (report["row_filters"], report["unused"]) == (["qty"], ["memo", "status"])
    assert (report["ok"], report["undeclared"], report["unconfirmed"]) == (True, [], [])
    assert {"input": "qty", "output": "*", "experiment": "make all equal"} in report["evidence"]
    assert snapshot() == before


@pytest.mark.parametrize("seed", rounds(6, 40))
def test_what_is_measured_is_what_the_manifest_declares(seed):
    rng = random.Random(seed)
    options = oracle.random_options(rng)
    if seed % 4 == 0:  # a column may be a filter and a source at once
        options["exclude"] = {"shop": ["Harbor"]}
    drops = {day: [oracle.random_order(rng) for _ in range(60)] for day in (1, 2)}
    manifest = lineage.run(oracle.save(drops), allow=DOUBTS, **options)["manifest"]
    report = lineage.probe("shops.csv")
    assert (report["measured"], report["row_filters"]) == (
        manifest["column_lineage"],
        manifest["row_filters"],
    )


def test_it_finds_a_column_that_edited_code_adds_to_the_sum():
    write("d/a.csv", "order_id,shop,qty,amount,tip\n1,a,1,10,0\n2,b,1,20,0\n")
    outcome = cli("probe", "d", "--json", script=edited_script(*ADDS_TIP))
    assert (outcome.code, outcome.json["undeclared"]) == (1, [["tip", "amount_cents"]])
    assert '"tip" feeds amount_cents' in outcome.err


def test_it_finds_a_filter_that_edited_code_hides():
    outcome = cli("probe", example_drops(), script=edited_script(*HIDES_CANCELLED))
    assert outcome.code == 1
    assert '"status" decides which rows count' in outcome.err
    assert "UNDECLARED" in outcome.out


def test_what_the_rows_cannot_show_is_a_note():
    write("a.csv", HEADER + "1,a,1,1\n")
    report = lineage.probe("a.csv")
    assert report["ok"]
    assert ["order_id", "orders"] in report["unconfirmed"]
    assert set(kinds(report)) == {"unconfirmed"}
    write("a.csv", HEADER)
    assert lineage.probe("a.csv")["evidence"] == []


def test_the_sample_spans_drops_of_other_shapes_and_leaves_out_rejected_rows():
    write(
        "d/1.csv",
        "Order ID,shop,qty,amount,old\n" + "".join(f"{n},s{n % 3},1,{n},x\n" for n in range(50)),
    )
    write("d/2.jsonl", '{"order_id": "a", "shop": "t", "qty": 1, "amount": "?", "new": {"x": 1}}\n')
    outcome = cli("probe", "d", "--rows", "10", "--bad-rows", "skip")
    assert "a sample of 10 of 50 rows" in outcome.out
    assert "unused: new, old" in outcome.out
    assert "all 50 rows" in cli("probe", "d", "--rows", "0", "--bad-rows", "skip").out
    assert cli("probe", "d").code == 1


def test_probe_samples_evenly_across_drops(monkeypatch):
    write("d/1.csv", HEADER + "".join(f"{n},a,1,1\n" for n in range(30)))
    write("d/2.csv", HEADER + "".join(f"{n},b,1,1\n" for n in range(30, 100)))
    assert ids_that_probe_samples(monkeypatch, "d", rows=5) == ["0", "20", "40", "60", "80"]


OUTPUTS = ["shop", "orders", "qty", "amount_cents"]


def test_probe_marks_what_a_row_filter_moves():
    rows = "1,a,2,5,paid,x\n2,a,3,7,paid,y\n3,b,1,9,paid,z\n4,c,1,4,void,z\n"
    drop = write("b.csv", "order_id,shop,qty,amount,status,memo\n" + rows)
    words = ["probe", drop, "--exclude", "status=void"]
    lines = [line.split() for line in cli(*words).out.splitlines()]
    matrix = {line[0]: "".join(line[1:5]) for line in lines if line}
    assert (matrix["status"], matrix["qty"], matrix["amount"]) == ("ffff", "ffxf", "...x")
    moves = cli(*words, "--json").json["moves"]
    assert sorted(moves["status"]) == sorted(moves["qty"]) == sorted(OUTPUTS)
    assert (moves["amount"], moves.get("memo", [])) == (["amount_cents"], [])


def test_probe_gives_one_note_for_all_that_it_could_not_show():
    report = lineage.probe(write("b.csv", HEADER + "1,a,1,5\n"))
    assert len(report["unconfirmed"]) > 1
    assert kinds(report).count("unconfirmed") == 1
