"""Formulas in the other commands: what is recorded, carried, measured and shown."""

from pathlib import Path

import pytest
from answers import counted, lets, run, warnings
from helpers import HEADER, cli, totals, write

import lineage

DROP = """order_id,shop,qty,gross,Card Fee,kind,memo,idle
1,a,1,100.00,3.00,sale,ref 11 north,x
2,a,2,40.00,1.00,refund,ref 12 south,y
3,b,1,"1,000.00",,sale,ref 13 north,z
3,b,3,8.00,2.00,sale,ref 14 south,z
4,b,1,7.00,0.50,test,ref 15 north,x
"""
NET = lets("net = gross - `Card Fee`", "amount = -net if kind == 'refund' else net")
FLAGS = [*NET, "--where", "kind != 'test'", "--duplicates", "sum"]
TOTAL = 9700 - 3900 + 100000 + 600
KEYS = ["order_id", "shop"]


def test_the_defaults_are_recorded():
    params = run(HEADER + "1,a,1,5\n").json["manifest"]["params"]
    assert (params["let"], params["where"], params["no_header"]) == ([], [], False)


def test_the_keywords_make_the_same_run():
    manifest = run(DROP, *FLAGS).json["manifest"]
    again = lineage.run("d", let=NET[1::2], where=["kind != 'test'"], duplicates="sum")
    assert again["manifest"]["run_id"] == manifest["run_id"]
    assert manifest["ledger"]["counted"]["amount_cents"] == TOTAL
    assert sorted(manifest["inputs"][0]["ignored_columns"]) == ["idle", "memo"]
    assert lineage.verify("shops.csv")["ok"]


@pytest.mark.parametrize(
    ("flags", "feeds", "filters"),
    [
        (FLAGS, ["Card Fee", "gross", "kind", "shop"], ["kind", "qty"]),
        (lets("amount = idle", "amount = gross", "spare = memo"), ["gross", *KEYS], ["qty"]),
        (
            lets("amount = gross", "shop = find('north|south', memo)"),
            ["gross", "memo", "order_id"],
            ["qty"],
        ),
        (
            [*lets("amount = gross", "big = `Card Fee` > 1"), "--where", "big"],
            ["gross", *KEYS],
            ["Card Fee", "qty"],
        ),
        (
            [*lets("amount = gross", "side = find('n.*h', memo)"), "--only", "side=north"],
            ["gross", *KEYS],
            ["memo", "qty"],
        ),
        (
            ["--let", "amount = gross + (`Card Fee` if first() else 0)", "--duplicates", "sum"],
            ["Card Fee", "gross", *KEYS],
            ["qty"],
        ),
    ],
)
def test_the_files_columns_are_declared_and_probe_measures_them(flags, feeds, filters):
    outcome = run(DROP, "--duplicates", "last", "--allow", "not_revenue:kind=refund", *flags)
    manifest = outcome.json["manifest"]
    declared = manifest["column_lineage"]["amount_cents"], manifest["row_filters"]
    assert declared == (sorted(feeds), filters)
    report = cli("probe", "shops.csv", "--json").json
    assert (report["ok"], report["undeclared"], "idle" in report["unused"]) == (True, [], True)
    assert set(feeds) - set(KEYS) <= set(report["measured"]["amount_cents"])
    assert report["row_filters"] == filters


def test_probe_takes_formulas_with_drops():
    report = cli("probe", write("a.csv", DROP), *FLAGS, "--json").json
    assert (report["undeclared"], report["unused"]) == ([], ["idle", "memo"])


def test_openlineage_names_the_files_columns():
    run(DROP, *FLAGS)
    *_, event = lineage.trace("shops.csv", openlineage=True)["events"]
    fields = event["outputs"][0]["facets"]["columnLineage"]["fields"]["amount_cents"]["inputFields"]
    assert {field["field"] for field in fields} == {"gross", "Card Fee", "kind", "shop"}


def test_trace_shows_the_cells_behind_an_amount():
    run(DROP, *FLAGS)
    row = cli("trace", "shops.csv", "--order", "3", "--json").json["rows"][0]
    assert row["cells"] == {"gross": "1,000.00", "Card Fee": "", "kind": "sale"}
    shown = cli("trace", "shops.csv", "--order", "2").out
    assert all(text in shown for text in ["-39.00", "40.00", "1.00", "refund"])


def test_trace_shows_the_cell_that_a_formula_replaced():
    run(HEADER + "1,a,1,5.00\n", "--let", "amount = -amount")
    (row,) = lineage.trace("shops.csv", shop="a")["rows"]
    assert (row["amount_cents"], row["cells"]) == (-500, {"amount": "5.00"})


def test_trace_groups_by_a_computed_column():
    run(DROP, *FLAGS, "--let", "side = find('north|south', memo)")
    groups = lineage.trace("shops.csv", by="side")["groups"]
    sums = [(group["value"], group["amount_cents"]) for group in groups]
    assert sums == [("north", 9700 + 100000), ("south", -3900 + 600)]


@pytest.mark.parametrize(
    ("flags", "total"),
    [
        ([], TOTAL),
        (["--where", "none"], TOTAL + 650),
        (["--where", "shop == 'b'"], 100000 + 600 + 650),
        (["--let", "amount = qty"], 700),
    ],
)
def test_like_carries_formulas_and_a_flag_replaces_them_all(flags, total):
    run(DROP, *FLAGS)
    assert counted(run(DROP, "--like", "shops.csv", *flags)) == total


def test_like_carries_no_header():
    formulas = lets("order_id = A", "shop = 'a'", "qty = 1", "amount = B")
    run("1,5\n", "--no-header", *formulas)
    assert counted(run("2,6\n3,7\n", "--like", "shops.csv")) == 1300


def test_against_books_a_changed_formula_under_params():
    run(DROP, *FLAGS, "--out", "old.csv")
    write("d/b.csv", DROP.splitlines()[0] + "\n9,a,1,20.00,,sale,,\n")
    cli("run", "d", "--like", "old.csv", "--let", "amount = gross")
    causes = lineage.trace("shops.csv", against="old.csv")["causes"]
    assert causes == {"code": 0, "inputs": 2000, "params": 10000 + 4000 + 100000 + 800 - TOTAL}


def test_a_kept_run_keeps_its_formulas():
    run(DROP, *FLAGS, "--keep", "kept")
    Path("d/a.csv").unlink()
    assert cli("verify", "kept").code == 0
    assert counted(cli("run", "kept", "--like", "shops.csv", "--out", "all.csv", "--json")) == TOTAL


BOOKS = """account,text,debit,credit
sales,Invoice 1,,97.00
bank,Invoice 1,97.00,
sales,Credit note 2,39.00,
sales,Invoice 3,,{}
bank,charges,n/a,
"""
THEIRS = lets(r"order_id = find('\d+', text)", "amount = credit - debit")
THEIRS += ["--where", "account == 'sales'", "--column", "shop="]


@pytest.mark.parametrize(("credit", "deltas"), [("1006.00", {}), ("1005.99", {"3": 1})])
def test_each_side_of_a_reconciliation_has_its_own_formulas(credit, deltas):
    run(DROP, *FLAGS)
    books = write("books.csv", BOOKS.format(credit))
    outcome = cli("trace", "shops.csv", "--reconcile", books, *THEIRS, "--json")
    assert (outcome.code, outcome.json["ours_cents"]) == (len(deltas), TOTAL)
    assert {order["order_id"]: order["delta_cents"] for order in outcome.json["orders"]} == deltas


def test_an_output_agrees_with_its_own_drops_and_formulas():
    run(DROP, *FLAGS)
    outcome = cli("trace", "shops.csv", "--reconcile", "d", "--like", "shops.csv", "--json")
    assert (outcome.code, outcome.json["theirs_cents"], warnings(outcome)) == (0, TOTAL, [])


def test_what_our_where_left_out_is_a_cause():
    run(HEADER + "1,a,1,5\n2,a,1,700\n", "--where", "amount < 100")
    (order,) = lineage.trace("shops.csv", reconcile="d")["orders"]
    assert (order["order_id"], order["cause"], order["delta_cents"]) == ("2", "excluded", -70000)


def test_their_file_may_have_no_header():
    run(HEADER + "1,a,1,5\n2,a,1,7\n")
    flags = ["--no-header", "--column", "order_id=A", "--let", "amount = B / 100"]
    books = write("books.csv", "1,500\n2,700\n")
    outcome = cli("trace", "shops.csv", "--reconcile", books, *flags, "--json")
    assert (outcome.code, outcome.json["theirs_cents"]) == (0, totals()["a"][2])


MEMOS = "order_id,shop,qty,amount,memo\n1,s,1,5,at north\n1,s,1,7,\n2,s,1,11,at south\n"
SIDE = [*lets(r"side = find('at (\w+)', memo)"), "--fill", "side={order}", "--duplicates", "sum"]


def test_the_id_feeds_a_made_column_that_is_filled_by_order():
    manifest = run(MEMOS, *SIDE, "--let", "shop = side").json["manifest"]
    assert {shop: total[2] for shop, total in totals().items()} == {"north": 1200, "south": 1100}
    assert manifest["column_lineage"]["shop"] == ["memo", "order_id"]
    assert cli("probe", "shops.csv", "--json").json["undeclared"] == []


@pytest.mark.parametrize(
    "flags", [lets("order_id = side"), [*lets("shop = side"), "--key", "shop"]]
)
def test_what_tells_orders_apart_cannot_be_filled_by_order(flags):
    outcome = cli("run", write("a.csv", MEMOS), *SIDE, *flags)
    assert (outcome.code, "that is made from it" in outcome.err) == (2, True)
    assert not Path("shops.csv").exists()
