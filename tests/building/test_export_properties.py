"""Random exports under random options, against the oracle."""

import random
from pathlib import Path

import export_oracle as oracle
import pytest
from helpers import rounds, totals

import lineage


def run(folder, **options):
    return lineage.run(folder, allow=oracle.DOUBTS, **options)


def case(seed):
    rng = random.Random(seed)
    drops = oracle.random_drops(rng)
    oracle.save(drops)
    return rng, drops, oracle.random_options(rng)


@pytest.mark.parametrize("seed", rounds(15, 100))
def test_every_row_and_cent_has_the_fate_that_the_oracle_gives(seed):
    _, drops, options = case(seed)
    judged = oracle.judge(drops, options)
    manifest = run("drops", **options)["manifest"]
    assert totals() == oracle.shop_totals(judged)

    for fate, booked in manifest["ledger"].items():
        cents = [row.cents for row in judged if row.fate == fate]
        assert (booked["rows"], booked["amount_cents"]) == (len(cents), sum(cents)), fate
    assert sum(b["rows"] for b in manifest["ledger"].values()) == sum(map(len, drops.values()))
    assert [(drop["name"], drop["amount_cents"]) for drop in manifest["inputs"]] == [
        (name, sum(row.cents for row in judged if row.file == name)) for name in drops
    ]

    shops = {row.shop for row in judged} | {None}
    traced = {
        (row["file"], row["line"], row["amount_cents"] or 0, row["fate"])
        for shop in shops
        for row in lineage.trace("shops.csv", shop=shop)["rows"]
    }
    assert traced == {(row.file, row.line, row.cents, row.fate) for row in judged}
    assert lineage.verify("shops.csv")["ok"]


@pytest.mark.parametrize("seed", rounds(6, 30))
def test_probe_finds_nothing_undeclared(seed):
    _, _, options = case(100 + seed)
    assert lineage.probe("drops", **options)["undeclared"] == []


@pytest.mark.parametrize("seed", rounds(6, 30))
def test_a_difference_splits_into_inputs_and_params(seed):
    rng, old_drops, old = case(200 + seed)
    run("drops", out="old.csv", keep="kept", **old)
    new_drops, new = oracle.random_drops(rng), oracle.random_options(rng)
    run(oracle.save(new_drops), out="new.csv", **new)
    causes = lineage.trace("new.csv", against="old.csv")["causes"]
    assert causes["inputs"] == oracle.total(new_drops, old) - oracle.total(old_drops, old)
    assert causes["params"] == oracle.total(new_drops, new) - oracle.total(new_drops, old)
    assert causes["code"] == 0


@pytest.mark.parametrize("seed", rounds(2, 6))
def test_jobs_change_nothing(seed):
    _, drops, options = case(300 + seed)
    results = []
    for jobs in (1, 2):
        manifest = run("drops", jobs=jobs, **options)["manifest"]
        results.append((manifest | {"created_at": None}, Path("shops.csv").read_bytes()))
    assert results[0] == results[1]
    assert totals() == oracle.shop_totals(oracle.judge(drops, options))
