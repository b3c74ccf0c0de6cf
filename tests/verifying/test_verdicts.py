"""What verify says of a check that failed, and where it finds a manifest."""

import os
import re
from pathlib import Path

import pytest
from helpers import (
    cli,
    rewrite,
    tattling_script,
    typed,
    write,
)

import lineage

pytestmark = pytest.mark.usefixtures("one_run")


@pytest.mark.parametrize("name", ["record.json", "record", "record.csv", "x.manifest.json"])
def test_a_manifest_is_known_under_any_name(name):
    os.rename("shops.manifest.json", name)
    assert lineage.verify(name)["ok"]
    assert lineage.trace(name, shop="a")["totals"]["amount_cents"] == 120050
    assert lineage.trace(name, against=name)["delta_cents"] == 0
    assert lineage.probe(name)["total_rows"] == 3


@pytest.mark.parametrize("name", ["record.json", "record", "record.txt"])
def test_a_manifest_serves_as_a_contract_under_any_name(name):
    contract = write("c.json", '{"required_columns": [{"name": "shop"}]}')
    first = lineage.run("drops", contract=contract)["manifest"]
    os.rename("shops.manifest.json", name)
    assert lineage.run("drops", contract=name)["manifest"]["run_id"] == first["run_id"]


@pytest.mark.parametrize(
    ("check", "file", "old", "new"),
    [
        ("manifest", "shops.manifest.json", '"rows": 3', '"rows": 4'),
        ("code", "shops.manifest.json", '"code_sha256": "', '"code_sha256": "0'),
        ("inputs", "drops/a.csv", "7.00", "8.00"),
        ("rebuild", "drops/a.csv", "7.00", "8.00"),
        ("output", "shops.csv", "700", "800"),
    ],
)
def test_a_failed_check_does_not_say_what_should_have_held(check, file, old, new):
    held = re.search(f"(?m)^ok +{check} +(.+)", cli("verify", "shops.csv").out)[1]
    rewrite(file, old, new)
    assert held not in re.search(f"(?m)^FAILED +{check} +(.+)", cli("verify", "shops.csv").out)[1]


@pytest.mark.parametrize(
    ("old", "new", "in_drop", "in_total", "reason"),
    [
        ("0,9.00", "0,11.00", 200, 0, r"below_min_qty \+2\.00"),
        ("2,b,3,7.00", "2,b,0,8.00", 100, -700, r"below_min_qty \+8\.00"),
        ("2,b,3,7.00", "2,b,0,7.00", 0, -700, r"below_min_qty \+7\.00"),
        ("2,b,3,7.00", "2,b,3,7.00\n2,b,3,1.00", 100, 100 - 700, r"superseded \+7\.00"),
        ("7.00", "8.00", 100, 100, None),
    ],
)
def test_verify_says_why_the_drop_and_the_total_moved_apart(old, new, in_drop, in_total, reason):
    rewrite("drops/a.csv", old, new)
    report = lineage.verify("shops.csv")
    assert report["inputs"][0]["delta_cents"] == in_drop
    assert sum(shop["delta_cents"] for shop in report["shops"]) == in_total
    text = cli("verify", "shops.csv").out
    assert re.search(reason, text) if reason else "not counted" not in text


@pytest.mark.parametrize("place", ["beside", "inside", "copied"])
def test_verify_prints_the_command_that_uses_the_runs_own_code(place, monkeypatch):
    assert cli("run", "drops", "--keep", "kept", script=tattling_script()).code == 0
    (home,) = Path("kept").glob("[!.]*")
    if place == "copied":
        home = home.rename("audit")
    if place != "beside":
        monkeypatch.chdir(home)
    outcome = cli("verify", "shops.csv")
    (command,) = [line for line in outcome.out.splitlines() if "lineage.py verify" in line]
    assert (outcome.code, typed(command).code) == (1, 0)
