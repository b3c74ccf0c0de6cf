"""--fill, its words, and the totals rows that a fill would disguise."""

import gzip
import json
from pathlib import Path

import pytest
from answers import asked, offers
from exports import attempt, cents, fates, refusal, run, save
from helpers import HEADER, cli, kinds, only, totals, write

import lineage

ROW_IDS = {"fill": {"order_id": "{row}"}}
NO_IDS = "shop,qty,amount"


@pytest.mark.parametrize(
    ("fill", "expected"),
    [
        ("x", {"a": 100, "b": 200, "x": 400 + 800}),
        ("x=y", {"a": 100, "b": 200, "x=y": 400 + 800}),
        ("{file}", {"a": 100, "b": 200, "1": 400 + 800}),
        ("{above}", {"a": 100, "b": 200 + 400 + 800}),
        ("{order}", {"a": 100 + 400, "b": 200 + 800}),
    ],
)
def test_blank_cells_are_filled_and_counted_in_a_note(fill, expected):
    save('1,a,1,1 2,b,1,2 1,,1,4 2,"",1,8 3,c,1,16')
    report = cli("run", "d", "--fill", f"shop={fill}", "--duplicates", "sum", "--json").json
    assert cents() == expected | {"c": 1600}
    assert (only(report, "filled")["severity"], only(report, "filled")["rows"]) == ("note", 2)


@pytest.mark.parametrize("cell", ["", ', "shop": null', ', "shop": " "'])
def test_json_lines_are_filled(cell):
    line = f'{{"order_id": 1, "amount": 5{cell}}}\n'
    lineage.run(write("a.jsonl", line), fill={"shop": "x", "qty": "2"})
    assert totals() == {"x": (1, 2, 500)}


def test_a_column_is_absent_from_one_drop_and_spelt_otherwise_in_another():
    write("d/1.csv", "order_id,qty,amount\n1,1,5\n")
    write("d/2.csv", "order_id,SHOP,qty,amount\n2,a,1,7\n3,,1,11\n")
    lineage.run("d", fill={"shop": "x"})
    assert cents() == {"a": 700, "x": 500 + 1100}


def test_columns_are_named_as_in_the_file_and_filtered_after_the_fill():
    options = {"fill": {"store": "x", "state": "paid"}, "only": {"state": ["PAID"]}}
    header = "order_id,store,qty,amount,state"
    run("1,,1,5, 2,,1,7,void", header=header, columns={"shop": "store"}, **options)
    assert cents() == {"x": 500}


def test_nothing_to_fill_is_no_note():
    assert kinds(run("1,a,1,5", fill={"shop": "x"})) == []


def test_row_ids_keep_equal_rows_apart():
    report = run("a,1,5 a,1,5", "a,1,5", header=NO_IDS, allow="overlap", **ROW_IDS)
    assert totals() == {"a": (3, 3, 1500)}
    assert all(finding["severity"] == "note" for finding in report["findings"])


def test_row_ids_differ_between_drops_of_one_name():
    write("x/1.csv", "shop,qty,amount\na,1,5\n")
    write("y/1.csv", "shop,qty,amount\na,1,7\n")
    lineage.run(["x", "y"], **ROW_IDS)
    assert totals() == {"a": (2, 2, 1200)}


@pytest.mark.parametrize("duplicates", ["last", "first", "sum", "last-drop"])
def test_row_ids_refuse_one_drop_twice(duplicates):
    code, said = refusal("a,1,5", "a,1,5", header=NO_IDS, duplicates=duplicates, **ROW_IDS)
    assert code == 1 and "1.csv" in said and "2.csv" in said


@pytest.mark.parametrize(
    ("name", "word", "shop"),
    [
        ("Harbor.csv", "{file}", "Harbor"),
        ("St.Ives.2026.txt", "{file}", "St.Ives.2026"),
        ("x/서울.csv.gz", "{file}", "서울"),
        ("2026/Quay/1.csv", "{folder}", "Quay"),
    ],
)
def test_names_fill_cells_also_in_a_kept_run(name, word, shop):
    data = b"order_id,qty,amount\n1,1,5\n"
    drop = write(f"d/{name}", gzip.compress(data) if name.endswith(".gz") else data)
    kept = lineage.run("d", glob=["**/*"], fill={"shop": word}, keep="kept")["paths"]["kept"]
    assert cents() == {shop: 500}
    drop.unlink()
    assert lineage.verify(f"{kept}/shops.csv")["ok"]
    assert lineage.trace("shops.csv", shop=shop)["totals"]["amount_cents"] == 500


def test_a_renamed_drop_fills_with_its_recorded_name():
    run("1,,1,5", fill={"shop": "{file}"})
    Path("d/1.csv").rename("d/2.csv")
    assert lineage.verify("shops.csv")["ok"]
    lineage.run("d", fill={"shop": "{file}"}, out="new.csv")
    moved = lineage.trace("new.csv", against="shops.csv")["shops"]
    assert {shop["shop"]: shop["delta_cents"] for shop in moved} == {"1": -500, "2": 500}


def test_equal_bytes_under_two_names_are_two_kept_runs():
    write("a/1.csv", HEADER + "1,,1,5\n")
    write("b/2.csv", HEADER + "1,,1,5\n")
    for folder, shop in ("a1", "b2"):
        kept = lineage.run(folder, fill={"shop": "{file}"}, keep="kept")["paths"]["kept"]
        assert cents(f"{kept}/shops.csv") == {shop: 500}


def test_a_name_without_a_folder_is_refused():
    code, said = refusal("1,,1,5", fill={"shop": "{folder}"})
    assert code == 2 and "--glob" in said


@pytest.mark.parametrize(
    ("drops", "word"),
    [
        (["1,a,1,5", "1,,1,7"], "{above}"),
        (["1,a,1,5", "1,,1,7"], "{order}"),
        (["1,a,1,5 2,,1,7"], "{order}"),
        (["1,,1,5 1,a,1,7"], "{order}"),
    ],
)
def test_with_nothing_to_copy_the_row_is_bad(drops, word):
    assert refusal(*drops, fill={"shop": word})[0] == 1


@pytest.mark.parametrize("word", ["{above}", "{order}"])
@pytest.mark.parametrize("column", ["Total", "total", "qty", "tax", "fee"])
def test_money_and_qty_are_never_copied(column, word):
    options = {"columns": {"amount": "Total"}, "add": ["tax"], "subtract": ["fee"]}
    header = "order_id,shop,qty,Total,tax,fee"
    assert refusal("1,a,1,5,1,1", header=header, fill={column: word}, **options)[0] == 2


@pytest.mark.parametrize("flag", ["shop", "=x", "shop={rows}"])
def test_a_malformed_fill_is_refused(flag):
    assert cli("run", save("1,,1,5"), "--fill", flag).code == 2


@pytest.mark.parametrize(
    ("header", "rows", "fill"),
    [
        (HEADER, "1,a,1,1 2,a,1,2 3,a,1,4 Total,,3,7", {"shop": "{above}"}),
        (HEADER, "1,a,1,1 2,a,1,2 3,a,1,4 ,,3,7", {"shop": "a", "order_id": "{row}"}),
        (HEADER, "1,a,1,1 2,a,1,2 3,a,1,4 ,,3,7", {"shop": "a"}),
        (HEADER, "1,a,1,1 2,a,1,2 3,a,1,4 Total,,,7", {"shop": "a"}),
        (NO_IDS, "a,1,1 a,1,2 a,1,4 ,3,7", {"order_id": "{row}"}),
        ("day,amount", "x,1 x,2 x,4 ,7", {"order_id": "{row}", "shop": "a", "qty": "1"}),
    ],
)
def test_a_totals_row_is_recognised_before_the_fills(header, rows, fill):
    report = run(rows, header=header, fill=fill)
    assert totals() == {"a": (3, 3, 100 + 200 + 400)}
    assert only(report, "totals_row")["severity"] == "note"
    assert report["manifest"]["ledger"]["rejected"]["rows"] == 1
    assert "rejected_money" not in kinds(report)


def test_an_absent_column_makes_no_totals_row():
    save("a,1,1 a,1,2 a,1,4 a,1,7", header=NO_IDS)
    assert asked(attempt("--fill", "order_id={row}")) == ["totals_row"]
    lineage.run("d", allow="totals_row", **ROW_IDS)
    assert cents() == {"a": 1400}


@pytest.mark.parametrize(
    ("last", "is_asked"), [(300, True), (303, True), (201, True), (200, False), (150, False)]
)
def test_a_filled_last_row_above_every_other_may_be_a_total(last, is_asked):
    save(f"1,a,1,100 2,a,1,200 3,,1,{last}")
    assert asked(attempt("--fill", "shop={above}")) == ["totals_row"] * is_asked
    lineage.run("d", fill={"shop": "{above}"}, allow="totals_row")
    assert cents() == {"a": 100 * (300 + last)}


def test_a_filled_total_of_unit_prices_times_qty_is_no_order():
    rows = f"1,a,2,10 2,a,3,20 3,a,2,5 Total,,7,{2 * 10 + 3 * 20 + 2 * 5}"
    assert "totals_row" in kinds(run(rows, unit_price=True, fill={"shop": "{above}"}))
    assert cents() == {"a": 9000}


def test_a_filled_total_that_includes_a_skipped_row_is_asked_about():
    save("1,a,1,100 2,a,1,67.370 3,a,1,200 4,a,1,50 Total,,4,417.37")
    question = only(attempt("--bad-rows", "skip", "--fill", "shop={above}").json, "totals_row")
    assert list(offers(question).values()) == [35000, 35000 + 41737]


def test_one_row_above_is_no_sum():
    assert "totals_row" not in kinds(run("1,a,1,5 2,,1,5", fill={"shop": "a"}))
    assert fates() == ["counted", "counted"]


def test_contracts_and_conformed_rows_see_filled_cells():
    write("c.toml", '[[required_columns]]\nname = "shop"\nnullable = false\nallowed = ["x"]\n')
    options = {"fill": {"shop": "x"}, "contract": "c.toml", "conformed": "rows.jsonl"}
    report = run("1,1,5", header="order_id,qty,amount", **options)
    assert "add_allowed_value" not in kinds(report)
    assert json.loads(Path("rows.jsonl").read_bytes())["shop"] == "x"


def test_the_last_fill_of_a_column_wins_however_it_is_spelled():
    fills = ["--fill", "shop=a", "--fill", "Shop=b", "--fill", "shop=c"]
    cli("run", write("a.csv", HEADER + "1,,1,5\n"), *fills)
    assert totals() == {"c": (1, 1, 500)}
