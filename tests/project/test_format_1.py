"""Runs stored in format 1, which every later lineage.py must open. Never regenerate them.

Made by 1.0: `contract` under a TOML contract and kept, `table` under an Iceberg table, and
`options` with the remaining options. Made by 1.1: `export` and `workbook` with the options that it
added, and `nights`, a kept folder with its log and the sum of it. Made by 1.2: `formulas` with
--let and --where, and `refusals`, a kept folder with a refused night and a withdrawn drop, and its
sum. Made by 2.0: `sources`, from an options file that is gone and with answers to questions, and
`quarter`, a kept folder whose nights were read in different ways, and its sum, and
`refused-sources`, a night with a source that was refused, from an options file that is gone.
The kept runs lack their lineage.py, which these tests would not execute.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from answers import questions
from helpers import FIXTURES, HEADER, cli, kinds, rewrite, totals, typed, write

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
    # Price + Tax - Fee. At +09:00 order #1 is in March and #4 in April; #3 and #5 are excluded.
    "export": {"Harbor": (1, 2, 1000 + 100 - 30 + 500), "서울상회": (1, 2, 2500 + 250 - 60 + 700)},
    "workbook": {"tokyo": (2, 2 + 1, 1200 + 3400)},
    # The second night corrects order 1 from 10.00 to 12.00.
    "nights": {"Harbor": (2, 1 + 2, 1200 + 4000), "서울상회": (2, 1 + 1, 2000 + 8000)},
    # Postage counts once, a refund is negative, and 0.335 is rounded before it is multiplied.
    "formulas": {"Harbor": (1, 3, 2 * 1000 + 300 + 450), "서울상회": (2, 31, -800 + 30 * 34)},
    # The second night was refused, and the third is withdrawn.
    "refusals": {"Harbor": (1, 1, 1000), "서울상회": (2, 2, 2000 + 8000)},
    # The web's amounts are in cents, and its failed order is left out. Of the till's equal rows,
    # two are in one drop and count, and the later drop sends one of them again.
    "sources": {"Harbor": (3, 2 + 2 + 1, 2 * 2 * 350 + 900), "web": (2, 2, 1250 + 4000)},
    # The first night excludes a test order, the second has another heading, the third was refused.
    "quarter": {"Harbor": (1, 1, 1000), "서울상회": (1, 2, 2050)},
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
    lineage.run(
        "drops",
        out="today.csv",
        contract="contract.toml",
        bad_rows="skip",
        duplicates="last",
        allow="not_revenue",
    )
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
    assert kinds(report) == [kind for kind in kinds(stored) if kind != "repeated_id"] != []
    for key in ("output", "conformed"):
        assert report["manifest"][key] == stored[key]


@pytest.mark.parametrize("name", ["export", "workbook", "formulas"])
def test_stored_options_make_the_same_output_again(name):
    enter(name)
    lineage.run("drops", like="shops.csv", out="again.csv")
    assert Path("again.csv").read_bytes() == Path("shops.csv").read_bytes()


def test_a_stored_yaml_contract_means_what_it_meant():
    enter("export")
    stored = json.loads(Path("shops.manifest.json").read_bytes())
    report = lineage.run("drops", like="shops.csv", contract="contract.yml", out="again.csv")
    assert report["manifest"]["params"]["contract"] == stored["params"]["contract"]
    assert "add_allowed_value" in kinds(report)


def test_a_stored_log_lists_its_nights():
    enter("nights")
    runs = lineage.trace("kept")["runs"]
    assert [(run["kept_at"][:10], run["amount_cents"]) for run in runs] == [
        ("2026-03-01", 1000 + 2000),
        ("2026-03-02", 4000 + 1200),
        ("2026-03-03", 4000 + 1200),  # nothing was delivered, which only the log knows
        ("2026-03-04", 8000),
        ("2026-04-02", 2000 + 4000 + 1200 + 8000),
    ]


def test_a_stored_folder_lacks_only_its_code():
    enter("nights")
    faults = lineage.verify("kept")["findings"]
    assert [Path(fault["file"]).name for fault in faults] == ["lineage.py"] * 4
    for folder in Path("kept").glob("[0-9a-f]*"):
        assert lineage.verify(folder, ignore_code=True)["ok"]


def test_a_stored_folder_takes_another_night():
    enter("nights")
    write("in/orders.csv", HEADER + "3,Harbor,2,41.00\n")
    lineage.run("in", keep="kept", out="night.csv")
    lineage.run("kept")
    assert totals() == SHOPS["nights"] | {"Harbor": (2, 1 + 2, 1200 + 4100)}


def test_a_stored_refusal_and_withdrawal_still_hold_and_the_night_can_be_run_again():
    enter("refusals")
    assert list(questions(cli("run", "kept", "--json").json)) == ["refused_night"]
    assert "withdrawn" in kinds(lineage.run("kept", allow="refused_night"))
    assert totals() == SHOPS["refusals"]
    (night,) = lineage.trace("kept")["refused"]
    assert (night["kept_at"][:10], night["kinds"]) == ("2026-03-02", ["bad_row"])
    assert typed(night["command"] + " --bad-rows skip").code == 0
    assert "refused_night" not in kinds(lineage.run("kept"))
    assert totals() == SHOPS["refusals"] | {"Harbor": (2, 1 + 2, 1000 + 4000)}


def test_stored_sources_and_answers_are_carried():
    enter("sources")
    lineage.run("drops", like="shops.csv", out="again.csv")
    assert Path("again.csv").read_bytes() == Path("shops.csv").read_bytes()


def test_stored_nights_are_read_as_then_and_a_file_beside_a_refused_one_is_missed():
    enter("quarter")
    (night,) = lineage.trace("kept")["refused"]
    assert {file["name"] for file in night["inputs"]} == {"orders.csv", "late.txt"}
    assert cli("run", "kept", "--out", "again.csv").code == 1
    lineage.run("kept", out="again.csv", allow="refused_night")
    assert totals("again.csv") == SHOPS["quarter"]


def test_a_stored_refusal_holds_the_sources_of_its_night():
    enter("refused-sources")
    (night,) = lineage.trace("kept")["refused"]
    assert typed(night["command"] + " --bad-rows skip").code == 0
    assert totals("night-2026-03-01.csv") == {"Harbor": (1, 1, 1000), "web": (1, 2, 1250)}
