"""--options: the keys of the file are run's flags."""

import os
import shlex
from pathlib import Path

import pytest
from answers import counted
from channels import cents, made, run_with
from helpers import HEADER, cli, kinds, totals, write
from nights import warnings

import lineage

STATED = "order_id,shop,qty,amount,state\n1,a,2,1.00,x\n1,a,1,20.00,y\n2,a,-1,-300.00,z\n"


@pytest.fixture(autouse=True)
def drops(scratch):
    write("drops/a.csv", HEADER + "1,a,2,10.00\n2,a,1,5.00\n")


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ('duplicates = "sum"\nmin-qty = "none"', "--duplicates sum --min-qty none", 21 - 300),
        ('duplicates = "first"\nmin_qty = 1', "--duplicates first --min-qty 1", 1),
        ('only = "state=x"\nunit-price = true', "--only state=x --unit-price", 2),
        ('exclude = ["state=x", "state=z"]', "--exclude state=x --exclude state=z", 20),
        ("where = ['state == \"y\"']", "--where 'state == \"y\"'", 20),
    ],
)
def test_a_file_and_its_flags_make_the_same_run(text, flags, expected):
    write("drops/a.csv", STATED if "duplicates" in text else STATED.replace("1,a,1", "3,a,1"))
    by_flags = cli("run", "drops", *shlex.split(flags), "--json")
    assert counted(by_flags) == 100 * expected
    assert made(text)["run_id"] == by_flags.json["manifest"]["run_id"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('duplicate = "sum"', ["duplicate", "duplicates", "min-qty"]),
        ('duplicates = "add"', ["duplicates", "add", "last-drop"]),
        ('duplicates = ["sum", "last"]', ["duplicates"]),
        ('decimals = "two"', ["decimals", "two"]),
        ("decimals = 2.5", ["decimals"]),
        ("decimals = true", ["decimals"]),
        ('unit-price = "yes"', ["unit-price"]),
        ('column = ["price=amount"]', ["column", "order_id"]),
        ('column = ["amount"]', ["column", "="]),
        ('[column]\namount = "price"', ["column"]),
        ('period = "March"', ["period"]),
        ("jobs = 0", ["jobs"]),
        ('options = "feed.toml"', ["options", "duplicates"]),
        ('duplicates = "sum', []),
        ('[source]\nfiles = "*.csv"', ["[[source]]"]),
        ('[[sources]]\nfiles = "*.csv"', ["sources"]),
        ("[[source]]\ndecimals = 0", ["files"]),
        ('[[source]]\nfiles = "../*.csv"', ["files"]),
        ('[[source]]\nfiles = "*.csv"\ncolumns = []', ["columns", "fill", "encoding"]),
        ('[[source]]\nfiles = "*.csv"\ndecimal-mark = ";"', ["decimal-mark"]),
    ],
)
def test_a_bad_file_is_exit_2_and_names_the_key_and_what_is_allowed(text, said):
    done = run_with(text)
    assert (done.code, Path("shops.csv").exists()) == (2, False)
    assert [word for word in ["feed.toml", *said] if word not in done.err] == []


def test_a_bad_file_has_a_kind_of_its_own():
    write("feed.toml", "colour = 1")
    outcome = cli("run", ".", "--options", "feed.toml", "--json")
    assert [found["kind"] for found in outcome.json["findings"]] == ["bad_options"]


@pytest.mark.parametrize(
    "line", ['duplicates = "sum"', 'key = "shop"', 'period = "2026"', "bom = true", 'out = "x.csv"']
)
def test_a_source_cannot_hold_what_concerns_the_whole_run(line):
    done = run_with(f'[[source]]\nfiles = "*.csv"\n{line}')
    assert (done.code, f'"{line.split()[0]}"' in done.err) == (2, True)


@pytest.mark.parametrize("path", ["absent.toml", "drops"])
def test_a_file_that_cannot_be_read_is_exit_2(path):
    done = cli("run", "drops", "--options", path)
    assert (done.code, path in done.err) == (2, True)


def test_an_empty_file_changes_nothing():
    assert made("")["run_id"] == lineage.run("drops")["manifest"]["run_id"]


def test_a_file_that_notepad_saved_is_read():
    assert cents("\ufeffunit-price = true\r\n") == 2 * 1000 + 500


def test_a_period_may_be_a_toml_date():
    write("drops/a.csv", HEADER.strip() + ",order_date\n1,a,1,1,2026-03-01\n2,a,1,20,2026-03-02\n")
    assert cents("period = 2026-03-02") == 2000


def test_paths_are_relative_to_the_file():
    write("conf/c.toml", '[[required_columns]]\nname = "shop"\n')
    text = 'out = "out/sum.csv"\nkeep = "../kept"\ncontract = "c.toml"\nconformed = "rows.jsonl"'
    report = lineage.run("drops", options=write("conf/feed.toml", text))
    assert totals("conf/out/sum.csv") == {"a": (2, 3, 1500)}
    assert Path("conf/rows.jsonl").read_text().count("\n") == 2
    assert Path("kept", report["manifest"]["run_id"]).is_dir()
    assert sorted(os.listdir()) == ["conf", "drops", "kept"]
    assert lineage.verify("conf/out/sum.csv")["ok"]


def test_like_and_a_sources_contract_are_relative_to_the_file():
    lineage.run("drops", unit_price=True, out="conf/model.csv")
    lineage.run("drops", options=write("conf/feed.toml", 'like = "model.csv"'))
    assert totals() == {"a": (2, 3, 2500)}
    write("conf/c.toml", '[[required_columns]]\nname = "tax"\n')
    write("conf/feed.toml", '[[source]]\nfiles = "a.csv"\ncontract = "c.toml"')
    done = cli("run", "drops", "--options", "conf/feed.toml")
    assert (done.code, "tax" in done.err) == (1, True)


def test_quiet_strict_and_allow_hold_from_the_file():
    words = ["run", "drops", "--options", write("feed.toml", "quiet = true\nstrict = true\n")]
    assert cli(*words) == (0, "", "")
    write("drops/a.csv", HEADER + "3,a,1,7.00\n")
    assert kinds(cli(*words, "--json").json) == ["input_changed", "strict"]
    write("feed.toml", 'quiet = true\nstrict = true\nallow = ["input_changed"]')
    assert (cli(*words), totals()) == ((0, "", ""), {"a": (1, 1, 700)})


def test_a_flag_outranks_the_file_and_the_file_outranks_like():
    write("drops/a.csv", HEADER + "1,a,1,1.00\n1,a,1,20.00\n")
    lineage.run("drops", duplicates="first", out="model.csv")
    assert cents("", "--like", "model.csv") == 100
    assert cents('duplicates = "sum"', "--like", "model.csv") == 2100
    assert cents('duplicates = "sum"', "--like", "model.csv", "--duplicates", "last") == 2000


def test_a_flag_outranks_the_files_paths_and_switches():
    text = 'out = "a.csv"\nkeep = "here"\nunit-price = true'
    assert cents(text, "--out", "b.csv", "--keep", "there", "--no-unit-price") == 1500
    assert sorted(os.listdir()) == ["b.csv", "b.manifest.json", "drops", "feed.toml", "there"]


def test_a_flag_replaces_a_list_but_amends_the_columns():
    write("drops/a.csv", "id,shop,qty,gross,net,state\n1,a,1,2,1,x\n2,a,1,40,30,y\n")
    text = 'column = ["order_id=id", "amount=gross"]\nexclude = ["state=x"]'
    assert cents(text) == 4000
    assert cents(text, "--column", "amount=net") == 3000
    assert cents(text, "--exclude", "state=y") == 200
    assert cents(text, "--exclude", "none") == 4200


def test_a_default_that_the_file_names_settles_its_question():
    write("drops/a.csv", HEADER + "1,a,1,1.00\n1,a,1,20.00\n")
    assert kinds(run_with("").json) == ["repeated_id"]
    done = run_with('duplicates = "last"')
    assert (counted(done), warnings(done.json)) == (2000, [])


def test_probe_and_reconcile_pass_over_the_keys_that_only_run_has():
    lineage.run("drops")
    path = write("feed.toml", 'out = "x.csv"\nkeep = "kept"\nstrict = true\nallow = ["unit"]')
    assert cli("probe", "drops", "--options", path).code == 0
    assert cli("trace", "shops.csv", "--reconcile", "drops", "--options", path).code == 0
    assert sorted(os.listdir()) == ["drops", "feed.toml", "shops.csv", "shops.manifest.json"]
