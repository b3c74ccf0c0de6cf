"""trace: the rows behind a total."""

import os
import random

import oracle
import pytest
from helpers import (
    HEADER,
    cli,
    edited_script,
    editing_manifest,
    example_drops,
    only,
    rewrite,
    rounds,
    write,
)
from internals import MIN_QTY_OFF_BY_ONE

import lineage

DOUBTS = ["similar_ids", "overlap", "not_revenue", "repeated_total"]  # that random orders raise


@pytest.mark.parametrize("seed", rounds(8, 30))
def test_rows_and_shares_equal_the_oracle(seed):
    rng = random.Random(seed)
    drops, options = oracle.random_drops(rng), oracle.random_options(rng)
    lineage.run(oracle.save(drops), allow=DOUBTS, **options)
    judged = oracle.judge(drops, options)
    winners = {
        order.order_id: {"file": file, "line": line}
        for file, line, order, fate in judged
        if fate != "superseded"
    }
    for shop in {order.shop for _, _, order, _ in judged}:
        report = lineage.trace("shops.csv", shop=shop)
        expected = [
            (file, line, o.order_id, o.qty, o.cents, fate)
            for file, line, o, fate in judged
            if o.shop == shop
        ]
        keys = ("file", "line", "order_id", "qty", "amount_cents", "fate")
        assert [tuple(row[key] for key in keys) for row in report["rows"]] == expected
        assert tuple(report["totals"].values()) == oracle.shop_totals(drops, options).get(
            shop, (0, 0, 0)
        )
        for share in report["inputs"]:
            cents = [row[4] for row in expected if row[0] == share["name"] and row[5] == "counted"]
            assert (share["rows"], share["amount_cents"]) == (len(cents), sum(cents))
        for row in report["rows"]:
            assert row.get("superseded_by") == (
                winners[row["order_id"]] if row["fate"] == "superseded" else None
            )


def test_lines_are_physical():
    write(
        "a.csv",
        'Title\n\norder_id,shop,qty,amount,memo\r\n1,a,1,1,"x\ny\r\nz"\n\n2,a,1,2,p\u2028q\x0c\r3,a,1,4,\n',
    )
    lineage.run("a.csv")
    assert [row["line"] for row in lineage.trace("shops.csv", shop="a")["rows"]] == [4, 8, 9]


def test_without_a_shop_it_gives_the_ledger_and_the_rejected_rows():
    write("a.csv", HEADER + "1,a,1,1\n2,b,1,?\n3,a\n4,a,0,8\n")
    manifest = lineage.run("a.csv", bad_rows="skip")["manifest"]
    report = cli("trace", "shops.csv", "--json").json
    assert (report["shop"], report["totals"]) == (
        None,
        {"orders": 1, "qty": 1, "amount_cents": 100},
    )
    assert report["ledger"] == report["inputs"][0]["ledger"] == manifest["ledger"]
    assert [(row["line"], row["fate"]) for row in report["rows"]] == [
        (3, "rejected"),
        (4, "rejected"),
    ]
    assert "a.csv:4" in cli("trace", "shops.csv").out
    assert [row["line"] for row in lineage.trace("shops.csv", shop="b")["rows"]] == [3]


def test_text_shows_the_largest_rows():
    write("a.csv", HEADER + "".join(f"id{n:02},a,1,{n * 1000}\n" for n in range(1, 14)))
    lineage.run("a.csv")
    text = cli("trace", "shops.csv", "--shop", "a").out
    assert text.startswith("a: 91,000.00 (amount_cents 9100000) from 13 orders")
    assert ("id04" in text, "id03" in text, "3 more rows" in text) == (True, False, True)
    assert "id01" in cli("trace", "shops.csv", "--shop", "a", "--all").out


def test_a_name_near_a_shops_is_an_unknown_shop():
    lineage.run(example_drops())
    outcome = cli("trace", "shops.csv", "--shop", "harbour books")
    assert (outcome.code, outcome.out) == (1, "")
    report = cli("trace", "shops.csv", "--shop", "harbour books", "--json").json
    assert "harbour books" in only(report, "unknown_shop")["message"]


def edit_a_parameter():
    with editing_manifest() as manifest:
        manifest["params"]["bad_rows"] = "skip"


@pytest.mark.parametrize(
    "damage",
    [
        lambda: rewrite("drops/orders-2026-03-01.csv", "gift", "lift"),
        lambda: os.remove("drops/orders-2026-03-01.csv"),
        lambda: rewrite("shops.csv", "20200", "20300"),
        edit_a_parameter,
    ],
)
def test_no_answer_without_the_recorded_bytes(damage):
    lineage.run(example_drops())
    damage()
    assert cli("trace", "shops.csv", "--shop", "서울상회")[:2] == (1, "")


def test_no_answer_from_code_that_sums_otherwise():
    lineage.run(example_drops())
    outcome = cli("trace", "shops.csv", script=edited_script(*MIN_QTY_OFF_BY_ONE))
    assert (outcome.code, outcome.out) == (1, "")
    assert "does not rebuild it" in outcome.err


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ([], ["min-qty 1", "duplicates last"]),
        (["--min-qty", "none", "--duplicates", "sum"], ["min-qty none", "duplicates sum"]),
    ],
)
def test_text_shows_the_date_the_settings_and_the_outputs_figure(flags, settings, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(31 * 24 * 3600))  # 1 February 1970
    write("drops/a.csv", HEADER + "1,a,2,1200.50\n2,b,3,7.00\n3,b,0,9.00\n")
    assert cli("run", "drops", *flags).code == 0
    text = cli("trace", "shops.csv", "--shop", "a").out
    for expected in ["1970-02-01", "amount_cents 120050", *settings]:
        assert expected in text
