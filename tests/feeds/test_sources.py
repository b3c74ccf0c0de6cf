"""[[source]]: options that belong to some drops."""

import gzip
import os
from pathlib import Path

import pytest
from channels import DROPS, MARKET, SHOPS, TILL, TOTAL, cents, deliver, made, run_with
from helpers import HEADER, cli, kinds, run_id_of, totals, write
from nights import notes
from workbooks import write_workbook

import lineage

NOTED = "order_id,shop,qty,amount,fee,state\n"


def two_drops():
    deliver(
        {
            "a.csv": NOTED + "1,a,2,10.00,1.00,x\n2,a,1,20.00,2.00,y\n",
            "b.csv": NOTED + "3,b,2,40.00,4.00,x\n4,b,1,80.00,8.00,y\n",
        }
    )


def test_each_drop_is_read_by_its_source_and_the_others_by_the_runs_options():
    deliver()
    done = run_with(MARKET + TILL)
    assert (done.code, totals()) == (0, SHOPS)


def test_the_period_is_the_runs_and_the_dates_format_each_sources():
    deliver()
    assert cents('period = "2026-03-04"' + MARKET + TILL) == 400 + 5075


@pytest.mark.parametrize(
    ("line", "in_b"),
    [
        ('exclude = ["state=x"]', 8000),
        ('only = ["state=x"]', 4000),
        ("where = ['fee > 5']", 8000),
        ("min-qty = 2", 4000),
        ("let = ['amount = amount * 3']", 36000),
        ("unit-price = true", 16000),
        ('add = ["fee"]', 13200),
        ('subtract = ["fee"]', 10800),
        ('column = ["amount=fee"]', 1200),
    ],
)
def test_a_sources_option_holds_for_its_drops_alone(line, in_b):
    two_drops()
    assert cents(f'[[source]]\nfiles = "b.csv"\n{line}') == 3000 + in_b
    assert lineage.verify("shops.csv")["ok"]


def test_a_source_has_its_own_encoding_sign_sheet_and_header():
    write("drops/jp.csv", (HEADER + "1,東京,1,12.00円\n").encode("cp932"))
    write("drops/bare.csv", "2,서울,1,3.00\n")
    header = HEADER.strip().split(",")
    sheets = {"old": [header, ["3", "x", 1, 99]], "new": [header, ["3", "x", 1, 4.5]]}
    write_workbook("drops/book.xlsx", sheets)
    made("""
        [[source]]
        files = "jp.csv"
        encoding = "cp932"
        currency-sign = "円"
        [[source]]
        files = ["bare.csv", "naked.csv"]
        no-header = true
        column = ["order_id=A", "shop=B", "qty=C", "amount=D"]
        [[source]]
        files = "*.xlsx"
        sheet = "new"
    """)
    assert totals() == {"東京": (1, 1, 1200), "서울": (1, 1, 300), "x": (1, 1, 450)}


def test_the_first_source_that_fits_applies_and_no_other():
    two_drops()
    narrow = '[[source]]\nfiles = "b*"\nadd = ["fee"]\n'
    wide = '[[source]]\nfiles = "*.csv"\nunit-price = true\n'
    assert cents(narrow + wide) == 4000 + 13200
    assert cents(wide + narrow) == 4000 + 16000


def test_a_sources_option_replaces_the_runs_and_a_flag_outranks_both():
    two_drops()
    text = 'exclude = ["state=x"]\n[[source]]\nfiles = "b.csv"\nexclude = ["state=y"]'
    assert cents(text) == 2000 + 4000
    assert cents(text, "--exclude", "state=x") == 2000 + 8000
    assert cents('add = ["fee"]\n[[source]]\nfiles = "b.csv"\nadd = []') == 3300 + 12000


def test_a_sources_columns_and_fills_amend_the_runs():
    deliver({"a.csv": "id,net\n1,1.00\n", "b.csv": "id,gross,net\n2,20.00,15.00\n"})
    text = """
        column = ["order_id=id", "amount=net"]
        fill = ["shop=a", "qty=2"]
        [[source]]
        files = "b.csv"
        column = ["amount=gross"]
        fill = ["shop=b"]
    """
    made(text)
    assert totals() == {"a": (1, 2, 100), "b": (1, 2, 2000)}
    made(text, "--column", "amount=net")
    assert totals() == {"a": (1, 2, 100), "b": (1, 2, 1500)}


def test_a_source_without_drops_is_a_note():
    deliver({"web-1.csv": DROPS["web-1.csv"]})
    done = run_with(MARKET, "--strict")
    assert (done.code, "market-*.txt" in notes(done.json)) == (0, True)


def test_a_source_reads_its_drops_in_a_subfolder():
    deliver({"web-1.csv": DROPS["web-1.csv"], "eu/market-1.txt": DROPS["market-1.txt"]})
    assert cents(MARKET.replace("market-*", "eu/*")) == 3050 + 130425
    assert lineage.verify("shops.csv")["ok"]


def test_a_source_fits_a_drop_that_is_named_by_its_path():
    deliver({"eu/market-1.txt": DROPS["market-1.txt"]})
    path = write("feed.toml", MARKET.replace("market-*", "eu/*"))
    lineage.run("drops", options=path)
    assert totals() == {"market": SHOPS["market"]}
    lineage.run("drops/eu/market-1.txt", options=write("feed.toml", MARKET))
    assert totals() == {"market": SHOPS["market"]}


def test_a_drop_that_was_archived_still_verifies_by_its_source():
    deliver()
    made(MARKET + TILL)
    till = Path("drops/till-1.csv")
    write("drops/till-1.csv.gz", gzip.compress(till.read_bytes()))
    till.unlink()
    assert lineage.verify("shops.csv")["ok"]


def test_the_params_record_the_sources_and_the_run_id_covers_them():
    deliver()
    manifest = made(MARKET + TILL)
    market, till = manifest["params"]["sources"]
    assert (market["files"], market["decimal_mark"], till["decimals"]) == (["market-*.txt"], ",", 0)
    assert manifest["run_id"] == run_id_of(manifest)
    assert made("# the same\n" + MARKET + TILL)["run_id"] == manifest["run_id"]
    assert made(MARKET + TILL.replace("%m/%d", "%d/%m"))["run_id"] != manifest["run_id"]


def test_the_recorded_params_are_keywords_of_the_function():
    deliver()
    manifest = made(MARKET + TILL)
    assert lineage.run("drops", **manifest["params"])["manifest"]["run_id"] == manifest["run_id"]


def test_like_carries_the_sources_to_new_drops_without_the_file():
    deliver()
    made(MARKET + TILL)
    os.remove("feed.toml")
    write("drops/market-2.txt", "order-id\tBetrag\tDatum\nM3\t0,07\t05.03.2026\n")
    assert cli("run", "drops", "--like", "shops.csv", "--out", "new.csv").code == 0
    assert totals("new.csv") == SHOPS | {"market": (3, 3, 130425 + 7)}


def test_under_like_a_flag_outranks_a_source_and_a_files_sources_replace_all():
    two_drops()
    made('[[source]]\nfiles = "b.csv"\nexclude = ["state=y"]', "--out", "model.csv")
    assert cents("", "--like", "model.csv") == 3000 + 4000
    assert cents("", "--like", "model.csv", "--exclude", "state=x") == 2000 + 8000
    assert cents('[[source]]\nfiles = "a.csv"\nadd = ["fee"]', "--like", "model.csv") == 15300


def test_workers_read_each_drop_by_its_source():
    deliver()
    assert cents(MARKET + TILL, "--jobs", "2") == TOTAL


def test_a_bad_row_is_judged_and_skipped_by_its_own_source():
    deliver({"a.csv": HEADER + "1,a,1,1.00\n2,a,1,x\n", "b.csv": HEADER + "3,b,1,20.00\n4,b,1,x\n"})
    done = run_with('[[source]]\nfiles = "a.csv"\nbad-rows = "skip"')
    stops = [found["file"] for found in done.json["findings"] if found["severity"] == "stop"]
    assert (done.code, stops, "bad_row" in kinds(done.json)) == (1, ["b.csv"], True)
