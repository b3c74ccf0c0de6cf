"""Runs stored in format 1, which every later lineage.py must open. Never regenerate them.

`contract` was made under a TOML contract and kept, `table` under an Iceberg table, and `options`
with the remaining options. The kept run lacks its lineage.py, which these tests would not execute.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import FIXTURES, cli, kinds, rewrite

import lineage

# (orders, qty, cents), worked out from the drops.
SHOPS = {
    "contract": {
        "=Harbor": (1, 1, 4525),
        "東京商店": (1, 3, 9900),
        "서울상회": (2, 2 + 1, 120050 + 25025),
    },
    # Half-even rounds 3 * 1000.5 up to 3002, and 2.5 down to 2.
    "options": {"大阪屋": (1, 1, 2), "東京商店": (2, 3 + 1 + 1 - 1, 3002 + 200 + 500 - 500)},
    "table": {"Harbor Books": (1, 2, 4800), "서울상회": (1, 1, 950)},
}


def enter(name):
    os.chdir(shutil.copytree(FIXTURES / "format-1" / name, name))


def assert_opens(shops):
    verdict = cli("verify", "shops.csv", "--ignore-code", "--json")
    failed = {name for name, held in verdict.json["checks"].items() if not held}
    assert (verdict.code, failed - {"code"}) == (0, set())
    for shop, (orders, qty, cents) in shops.items():
        traced = cli("trace", "shops.csv", "--shop", shop, "--json").json
        assert traced["totals"] == {"orders": orders, "qty": qty, "amount_cents": cents}


@pytest.mark.parametrize("name", SHOPS)
def test_a_stored_run_verifies_and_traces(name):
    enter(name)
    assert_opens(SHOPS[name])
    assert cli("probe", "shops.csv").code == 0


def test_a_kept_run_verifies_and_traces():
    enter("contract")
    shutil.rmtree("drops")
    os.chdir(*Path("kept").iterdir())
    assert_opens(SHOPS["contract"])


def test_kept_drops_stand_in_and_explain_a_difference():
    enter("contract")
    rewrite("drops/day-9.csv", "1,200.50", "1,100.50")
    rows = lineage.trace("shops.csv", shop="서울상회")["rows"]
    assert [(row["file"], row["line"], row["amount_cents"], row["fate"]) for row in rows] == [
        ("day-9.csv", 2, 120050, "counted"),
        ("day-9.csv", 3, 30000, "superseded"),
        ("day-10.jsonl", 1, 25025, "counted"),
    ]
    lineage.run("drops", out="today.csv", contract="contract.toml", bad_rows="skip")
    causes = lineage.trace("today.csv", against="shops.csv")["causes"]
    assert causes == {
        "code": 0,
        "inputs": 110050 - 120050,
        "params": 6000,
    }  # the cancelled order now counts


@pytest.mark.parametrize(("name", "contract"), [("contract", "contract.toml"), ("table", ".")])
def test_a_stored_contract_means_what_it_meant(name, contract):
    enter(name)
    stored = json.loads(Path("shops.manifest.json").read_bytes())
    report = lineage.run(
        "drops", conformed="rows.jsonl", **stored["params"] | {"contract": contract}
    )
    assert kinds(report) == kinds(stored) != []
    for key in ("output", "conformed"):
        assert report["manifest"][key] == stored[key]
