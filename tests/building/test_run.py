"""run: the sums, the manifest and the run id."""

import hashlib
import json
import os
import random
import shutil
from pathlib import Path

import oracle
import pytest
from helpers import (
    HEADER,
    SCRIPT,
    cli,
    example_drops,
    kinds,
    only,
    rewrite,
    rounds,
    snapshot,
    spawn,
    tattling_script,
    totals,
    write,
)

import lineage


def test_example_drops():
    assert cli("run", example_drops()).code == 0
    assert Path("shops.csv").read_bytes().decode() == (
        "shop,orders,qty,amount_cents\n"
        f"Harbor Books,3,8,{4800 + 2275 + 13125}\n"
        f"東京商店,3,7,{31000 + 112000 + 64000}\n"
        f"서울상회,4,7,{8990 + 120550 + 43000 + 7500}\n"
    )


@pytest.mark.parametrize("seed", rounds(20, 80))
def test_totals_and_ledger_equal_the_oracle(seed):
    rng = random.Random(seed)
    drops, options = oracle.random_drops(rng), oracle.random_options(rng)
    manifest = lineage.run(oracle.save(drops), allow=oracle.AS_THEY_STAND, **options)["manifest"]
    assert totals() == oracle.shop_totals(drops, options)
    ledger = {fate: {"rows": 0, "amount_cents": 0} for fate in manifest["ledger"]}
    read = {f"day-{day}.csv": [0, 0] for day in sorted(drops)}
    for file, _, order, fate in oracle.judge(drops, options):
        ledger[fate]["rows"] += 1
        ledger[fate]["amount_cents"] += order.cents
        read[file] = [read[file][0] + 1, read[file][1] + order.cents]
    assert manifest["ledger"] == ledger
    assert [(e["name"], [e["rows"], e["amount_cents"]]) for e in manifest["inputs"]] == list(
        read.items()
    )


def test_manifest_records_hashes_and_every_parameter(monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86461")
    drop = write("in/a.csv", "order_id,shop,qty,amount,memo\n1,a,2,1.50,x\n")
    report = cli("run", "in", "--out", "out/q1.csv", "--json").json
    manifest = json.loads(Path("out/q1.manifest.json").read_bytes())
    assert report["manifest"] == manifest
    code, data, output = (
        hashlib.sha256(p.read_bytes()).hexdigest() for p in (SCRIPT, drop, Path("out/q1.csv"))
    )
    assert manifest["params"] == {
        "let": [],
        "where": [],
        "no_header": False,
        "min_qty": 1,
        "duplicates": "last",
        "exclude": {},
        "columns": {role: role for role in ("order_id", "shop", "qty", "amount", "currency")}
        | {"date": "order_date"},
        **dict.fromkeys(["sheet", "period", "date_format", "timezone", "source_timezone"]),
        **{"fill": {}, "only": {}, "add": [], "subtract": [], "key": [], "bom": False},
        "in_order": False,
        "sources": [],
        "unit_price": False,
        "decimals": 2,
        "round": None,
        "decimal_mark": ".",
        "currency_sign": None,
        "encoding": "utf-8",
        "bad_rows": "stop",
        "contract": None,
    }
    identity = {"code": code, "params": manifest["params"], "inputs": [data], "output": output}
    canonical = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert manifest["run_id"] == hashlib.sha256(canonical.encode()).hexdigest()[:16]
    assert manifest["inputs"] == [
        {
            "name": "a.csv",
            "sha256": data,
            "bytes": 43,
            "rows": 1,
            "amount_cents": 150,
            "ignored_columns": ["memo"],
        }
    ]
    assert manifest["output"] == {"name": "q1.csv", "sha256": output, "bytes": 39, "rows": 1}
    assert manifest["column_lineage"]["amount_cents"] == ["amount", "order_id", "shop"]
    assert manifest["row_filters"] == ["qty"]
    assert manifest["created_at"] == "1970-01-02T00:01:01+00:00"
    assert manifest["context"]["source"] == "../in"


def test_same_bytes_whatever_the_surroundings():
    write(example_drops() / "注文-4.csv", HEADER + "9,부산,1,1\n8,부산,1,x\n")
    surroundings = [
        {"PYTHONHASHSEED": "1", "TZ": "Asia/Seoul", "LC_ALL": "C.UTF-8"},
        {
            "PYTHONHASHSEED": "2",
            "TZ": "America/Lima",
            "LC_ALL": "C",
            "PYTHONUTF8": "0",
            "PYTHONCOERCECLOCALE": "0",
        },
    ]
    results = []
    for number, env in enumerate(surroundings):
        folder = Path(f"place {number}")
        for drop in shutil.copytree("drops", folder / "drops").iterdir():
            os.utime(drop, (number * 10**9, number * 10**9))
        flags = ["--exclude", "shop=東京商店", "--bad-rows", "skip"]
        assert (
            spawn("run", "drops", *flags, cwd=folder, env=env | {"SOURCE_DATE_EPOCH": "0"}).code
            == 0
        )
        assert spawn("trace", "shops.csv", "--shop", "부산", cwd=folder, env=env).out.startswith(
            "부산: 1.00"
        )
        results.append(
            [(folder / name).read_bytes() for name in ("shops.csv", "shops.manifest.json")]
        )
    assert results[0] == results[1]


def test_any_change_gives_another_run_id():
    drop = write("d/a.csv", "order_id,shop,qty,amount,memo\n1,a,2,5,x\n")
    write("c.toml", 'owner = "x"\n')
    changes = [
        [],
        ["--min-qty", "0"],
        ["--duplicates", "first"],
        ["--exclude", "memo=y"],
        ["--column", "shop=Shop"],
        ["--unit-price"],
        ["--in-order"],
        ["--decimals", "0"],
        ["--round", "half-up"],
        ["--decimal-mark", ","],
        ["--currency-sign", "$"],
        ["--encoding", "cp932"],
        ["--bad-rows", "skip"],
        ["--contract", "c.toml"],
    ]
    ids = [cli("run", "d", "--json", *flags).json["manifest"]["run_id"] for flags in changes]
    other_code = tattling_script()
    ids.append(cli("run", "d", "--json", script=other_code).json["manifest"]["run_id"])
    rewrite(drop, ",x", ",y")
    ids.append(lineage.run("d")["manifest"]["run_id"])
    assert len(set(ids)) == len(changes) + 2


def test_drops_are_taken_in_natural_order_and_once():
    write("d/orders-10.csv", HEADER + "1,a,1,10\n")
    write("d/orders-9.csv", HEADER + "1,a,1,9\n")
    write("d/deeper/orders-11.csv", HEADER + "1,a,1,11\n")
    paths = ["d/orders-10.csv", "d", "./d/orders-9.csv"]
    manifest = lineage.run(paths, allow="unread_file:deeper")["manifest"]
    assert [entry["name"] for entry in manifest["inputs"]] == ["orders-9.csv", "orders-10.csv"]
    assert totals() == {"a": (1, 1, 1000)}


def test_drops_in_several_folders_are_named_from_their_common_one():
    write("in/east/o.csv", HEADER + "1,a,1,1\n")
    write("in/west/o.csv", HEADER + "2,a,1,2\n")
    manifest = lineage.run(["in/west", "in/east"], keep="kept")["manifest"]
    assert [entry["name"] for entry in manifest["inputs"]] == ["east/o.csv", "west/o.csv"]
    assert lineage.verify("shops.csv")["ok"]
    assert lineage.verify(f"kept/{manifest['run_id']}/shops.csv")["ok"]


def test_an_output_folder_behind_a_symbolic_link():
    Path("far/away").mkdir(parents=True)
    Path("out").symlink_to("far/away")
    lineage.run(example_drops(), out="out/shops.csv")
    assert lineage.verify("out/shops.csv")["ok"]
    assert lineage.verify("far/away/shops.csv")["ok"]


def test_without_a_qty_column_each_row_is_one_unit():
    write("a.csv", "order_id,shop,amount\n1,a,1\n2,a,2\n")
    manifest = cli("run", "a.csv", "--column", "qty=", "--json").json["manifest"]
    assert totals() == {"a": (2, 2, 300)}
    assert (manifest["params"]["columns"]["qty"], manifest["row_filters"]) == ("", [])


def test_a_later_cancellation_removes_the_order():
    write("a.csv", "order_id,shop,qty,amount,status\n1,a,1,10,paid\n1,a,1,10, CANCELLED\n")
    report = lineage.run("a.csv", exclude={"status": ["cancelled"]}, duplicates="last")
    assert totals() == {}
    assert kinds(report) == ["nothing_counted"]


def test_the_next_run_warns_of_a_rewritten_drop():
    lineage.run(example_drops())
    rewrite("drops/orders-2026-03-03.csv", "131.25", "931.25")
    report = lineage.run("drops")
    finding = only(report, "input_changed")
    assert (finding["file"], finding["amount_cents"]) == ("orders-2026-03-03.csv", 80000)
    assert "input_changed" not in kinds(report["manifest"])


def test_bad_rows_are_all_reported_and_nothing_is_written():
    lineage.run(example_drops())
    write("drops/x.csv", HEADER + "".join(f"{n},a,1,oops\n" for n in range(25)))
    write("drops/y.csv", "")
    before = snapshot()
    outcome = cli("run", "drops", "--json")
    assert (outcome.code, outcome.json["ok"], snapshot()) == (1, False, before)
    bad = [finding for finding in outcome.json["findings"] if finding["kind"] == "bad_row"]
    assert [finding["line"] for finding in bad] == [*range(2, 22), None]
    assert bad[0]["column"] == "amount"
    assert "25" in bad[-1]["message"]
    assert "empty_file" in kinds(outcome.json)


@pytest.mark.parametrize(("bad", "good", "code"), [(10, 0, 0), (11, 209, 0), (11, 208, 1)])
def test_skipping_stops_above_ten_rows_and_five_percent(bad, good, code):
    write(
        "a.csv", HEADER + "".join(f"{n},a,1,{'?' if n < bad else 1}\n" for n in range(bad + good))
    )
    outcome = cli("run", "a.csv", "--bad-rows", "skip", "--json")
    assert outcome.code == code
    if code == 0:
        assert outcome.json["manifest"]["ledger"]["rejected"] == {"rows": bad, "amount_cents": 0}


def test_a_shop_never_becomes_a_formula():
    write("a.csv", HEADER + "1,=1+1,1,1\n2,'@x,1,1\n3,'plain,1,1\n4,-5%,1,1\n")
    lineage.run("a.csv")
    assert list(totals()) == ["''@x", "'plain", "'-5%", "'=1+1"]
