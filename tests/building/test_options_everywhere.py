"""Each option for exports, taken through every command."""

import json
import shlex
import shutil
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from exports import cents
from helpers import cli, editing_manifest, kinds, rewrite, write

import lineage

COLUMNS = "order_id,shop,qty,amount,fee,status,line,order_date,paid\n"
DROPS = {
    "d/1.csv": "1,a,1,1,0.01,paid,1,2026-03-01,01/04/2026\n"
    "1,a,1,2,0.02,paid,2,2026-03-01,01/04/2026\n"
    "2,b,2,4,0.04,void,1,2026-03-31T20:00Z,01/03/2026\n",
    "d/2.csv": "3,a,1,8,,paid,1,2026-03-31 20:00,02/03/2026\n"
    "3,a,3,16,0.16,,2,2026-03-31 20:00,02/03/2026\n"
    "4,b,1,32,0.32,paid,1,2026-04-02,03/03/2026\n",
}
PLAIN = 200 + 400 + 1600 + 3200
MARCH = {"period": "2026-03"}
SEOUL = MARCH | {"timezone": "+09:00"}
# Flags, the same as keywords, the total, and a column that the option brings into use.
CASES = [
    ("--add fee", {"add": ["fee"]}, PLAIN + 54, "fee"),
    ("--subtract fee", {"subtract": ["fee"]}, PLAIN - 54, "fee"),
    ("--only status=paid", {"only": {"status": ["paid"]}}, 200 + 3200, "status"),
    (
        "--only status=paid --fill status={order}",
        {"only": {"status": ["paid"]}, "fill": {"status": "{order}"}},
        200 + 1600 + 3200,
        "status",
    ),
    ("--add tip --fill tip=1", {"add": ["tip"], "fill": {"tip": "1"}}, PLAIN + 400, "tip"),
    ("--key line", {"key": ["line"]}, PLAIN + 100 + 800, "line"),
    ("--duplicates last-drop", {"duplicates": "last-drop"}, PLAIN + 100 + 800, "amount"),
    ("--period 2026-03", MARCH, PLAIN - 3200, "order_date"),
    ("--period 2026-03 --timezone +09:00", SEOUL, 200 + 1600, "order_date"),
    (
        "--period 2026-03 --timezone +09:00 --source-timezone UTC",
        SEOUL | {"source_timezone": "UTC"},
        200,
        "order_date",
    ),
    (
        "--period 2026-03 --column date=paid --date-format %d/%m/%Y",
        MARCH | {"columns": {"date": "paid"}, "date_format": "%d/%m/%Y"},
        PLAIN - 200,
        "paid",
    ),
    ("--bom", {"bom": True}, PLAIN, "amount"),
]
LAST = {"duplicates": "last"}  # orders 1 and 3 have two rows
each_option = pytest.mark.parametrize(
    ("flags", "options", "total", "column"),
    [(f"--duplicates last {flags}", LAST | options, *rest) for flags, options, *rest in CASES],
    ids=[case[0] for case in CASES],
)


@pytest.fixture(autouse=True)
def drops(scratch):
    for name, rows in DROPS.items():
        write(name, COLUMNS + rows)


@each_option
def test_run_keep_verify_and_trace(flags, options, total, column):
    manifest = cli("run", "d", *flags.split(), "--out", "flags.csv", "--json").json["manifest"]
    report = lineage.run("d", keep="kept", **options)
    assert report["manifest"]["run_id"] == manifest["run_id"]
    assert sum(cents().values()) == total
    assert column not in manifest["inputs"][0]["ignored_columns"]
    assert (
        lineage.run("d", like="shops.csv", out="like.csv")["manifest"]["run_id"]
        == manifest["run_id"]
    )
    lineage.run("d", out="plain.csv", **LAST)
    causes = lineage.trace("shops.csv", against="plain.csv")["causes"]
    assert (causes["code"], causes["inputs"], causes["params"]) == (0, 0, total - PLAIN)
    shutil.rmtree("d")
    assert lineage.verify(f"{report['paths']['kept']}/shops.csv")["ok"]
    assert lineage.trace("shops.csv")["totals"]["amount_cents"] == total


@each_option
def test_the_command_that_verify_prints_repeats_the_options(flags, options, total, column):
    params = lineage.run("d", keep="kept", **options)["manifest"]["params"]
    rewrite("d/1.csv", "1,a,1,2,", "1,a,1,3,")
    commands = chain(*lineage.verify("shops.csv")["commands"].values())
    (command,) = [command for command in commands if " run " in command]
    words = shlex.split(command)
    assert cli(*words[words.index("run") :], "--json").json["manifest"]["params"] == params


@each_option
def test_probe_measures_what_is_declared(flags, options, total, column):
    manifest = lineage.run("d", **options)["manifest"]
    assert column in manifest["row_filters"] + manifest["column_lineage"]["amount_cents"]
    for report in (lineage.probe("shops.csv"), lineage.probe("d", **options)):
        assert report["ok"] and report["undeclared"] == []
        assert "amount_cents" in report["moves"][column]


@each_option
def test_the_drafted_contract_passes_and_conforms(flags, options, total, column):
    write("c.toml", cli("probe", "d", *flags.split(), "--draft-contract").out)
    report = lineage.run("d", contract="c.toml", conformed="rows.jsonl", **options)
    assert sum(cents().values()) == total
    assert not {"add_column", "add_allowed_value"} & set(kinds(report))
    rows = [json.loads(line) for line in Path("rows.jsonl").read_bytes().splitlines()]
    assert len(rows) == 6 and column in rows[0]
    assert lineage.verify("shops.csv")["ok"]


def test_a_draft_invents_no_aliases():
    draft = tomllib.loads(lineage.probe("d", draft_contract=True)["contract"])
    assert [name for field in draft["required_columns"] for name in field.get("aliases", [])] == []


DEFAULTS = {"fill": {}, "add": [], "subtract": [], "only": {}, "key": [], "bom": False}
DEFAULTS |= dict.fromkeys(["period", "date_format", "timezone", "source_timezone"])


def test_defaults_are_recorded():
    params = lineage.run("d", **LAST)["manifest"]["params"]
    assert {key: params[key] for key in DEFAULTS} == DEFAULTS
    assert params["columns"]["date"] == "order_date"


@pytest.mark.parametrize("key", [*DEFAULTS, "glob", "like"])
def test_a_keyword_of_the_wrong_type_is_exit_2(key):
    with pytest.raises(lineage.LineageError) as caught:
        lineage.run("d", **{key: 1.5})
    assert caught.value.exit_code == 2


def test_an_edited_out_of_period_figure_fails_verify():
    lineage.run("d", **MARCH, **LAST)
    with editing_manifest() as manifest:
        manifest["ledger"]["out_of_period"]["amount_cents"] += 1
    assert not lineage.verify("shops.csv")["ok"]


def test_a_bom_is_all_that_bom_adds_and_such_an_output_is_no_drop():
    lineage.run("d", **LAST)
    for _ in range(2):
        lineage.run("d", bom=True, out="d/out.csv", **LAST)
        assert Path("d/out.csv").read_bytes() == b"\xef\xbb\xbf" + Path("shops.csv").read_bytes()
        Path("d/out.manifest.json").unlink()
