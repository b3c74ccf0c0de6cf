"""Formulas among the other rules of a run: fates, first(), fills, and files without a header."""

import json
from datetime import date

import pytest
from answers import asked, counted, ledger, lets, run, warnings
from helpers import HEADER, cli, kinds, only, totals, write
from internals import set_sizes
from workbooks import write_workbook

KINDS = "order_id,shop,qty,amount,kind\n"
SALES = ["--where", "kind == 'sale'"]


def test_every_where_must_hold_and_sees_every_let():
    text = HEADER + "1,a,1,10\n2,a,1,30\n3,b,1,50\n"
    flags = ["--where", "twice > 20", "--where", "shop == 'a'", "--let", "twice = amount * 2"]
    assert ledger(run(text, *flags)) == {"counted": (1, 3000), "excluded": (2, 6000)}


@pytest.mark.parametrize("cells", ["2,a,1,pending", "2,,1,5", ",a,1,5", "2,a,1.5,5", "2,a,,0.001"])
@pytest.mark.parametrize("formulas", [[], ["amount = amount * 1"]], ids=["plain", "let"])
def test_a_row_that_is_left_out_is_never_bad(cells, formulas):
    outcome = run(f"{KINDS}1,a,1,10,sale\n{cells},memo\n", *SALES, *lets(*formulas))
    assert (counted(outcome), ledger(outcome)["excluded"][0]) == (1000, 1)
    assert warnings(outcome) == []


@pytest.mark.parametrize("order", [1, -1])
def test_one_false_where_is_enough_though_another_cannot_be_read(order):
    first, second = ["kind == 'sale'", "amount > 0"][::order]
    outcome = run(KINDS + "1,a,1,10,sale\n2,a,1,see,memo\n", "--where", first, "--where", second)
    assert ledger(outcome) == {"counted": (1, 1000), "excluded": (1, 0)}


def test_a_where_that_cannot_be_read_is_a_bad_row():
    outcome = run(KINDS + "1,a,1,10,7\n2,a,1,10,seven\n", "--where", "kind > 0")
    assert (outcome.code, only(outcome.json, "bad_row")["line"]) == (1, 3)


@pytest.mark.parametrize("amount", ["10", "gone"])
def test_a_row_that_is_left_out_supersedes_by_its_id(amount):
    write("d/1.csv", KINDS + "1,a,1,10,sale\n2,a,1,20,sale\n")
    write("d/2.csv", KINDS + f"1,a,1,{amount},void\n")
    fates = ledger(cli("run", "d", *SALES, "--json"))
    assert (fates["counted"], fates["superseded"]) == ((1, 2000), (1, 1000))


def test_rows_without_an_id_supersede_nothing():
    outcome = run(KINDS + ",a,1,1,fee\n1,a,1,10,sale\n,a,1,2,fee\n", *SALES)
    assert ledger(outcome) == {"counted": (1, 1000), "excluded": (2, 300)}


def test_every_role_can_be_computed():
    text = "ref,packs,cents,y,m,d\nn/7,2,150,2026,5,31\nn/7,1,250,2026,5,31\ns/8,1,9,2026,6,1\n"
    formulas = lets(
        r"order_id = find('\d+', ref)",
        "shop = find('^(.)/', ref)",
        "qty = packs * 6",
        "amount = cents / 100",
        "order_date = join(y, '/', m, '/', d)",
    )
    fates = ledger(run(text, *formulas, "--period", "2026-05", "--duplicates", "last"))
    assert fates == {"counted": (1, 250), "superseded": (1, 150), "out_of_period": (1, 9)}
    assert totals() == {"n": (1, 6, 250)}


def test_the_older_options_see_computed_columns():
    text = KINDS + "1,a,2,10,x-1\n1,a,1,20,x-2\n2,a,1,40,y-1\n"
    formulas = lets(
        "amount = amount + 1", "fee = qty / 2", "line = find('.$', kind)", "k = find('.', kind)"
    )
    flags = ["--unit-price", "--subtract", "fee", "--key", "line", "--exclude", "k=y"]
    assert counted(run(text, *formulas, *flags)) == (2 * 1100 - 100) + (2100 - 50)


def test_json_lines_have_formulas_too():
    rows = [{"order_id": 1, "net": 0.1, "tax": 0.2}, {"order_id": 2, "net": 4, "tax": None}]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    formulas = lets("amount = net + tax", "shop = 'web'", "qty = 1")
    assert counted(run(text, *formulas, name="a.jsonl")) == 30 + 400


def test_a_contract_judges_the_files_own_columns():
    rule = '[[required_columns]]\nname = "amount"\ntype = "decimal"\nmin = 0\n'
    flags = ["--contract", write("c.toml", rule), "--let", "amount = -amount"]
    assert counted(run(HEADER + "1,a,1,5\n", *flags)) == -500
    outcome = run(HEADER + "1,a,1,-5\n", *flags)
    assert (outcome.code, kinds(outcome.json)) == (1, ["range"])


POSTED = "order_id,shop,qty,amount,post,kind,order_date\n"
ITEMS = POSTED + (
    "7,a,0,1,100,sale,2026-05-01\n"
    "8,a,1,2,200,sale,2026-05-01\n"
    "7,a,1,4,300,gift,2026-05-01\n"
    "7,a,1,8,400,sale,2026-04-30\n"
    "7,a,1,16,500,sale,2026-05-01\n"
)
ONCE = ["--let", "amount = amount + (post if first() else 0)"]


@pytest.mark.parametrize(
    ("flags", "order_7"),
    [
        (["--min-qty", "none"], 100 + 1 + 4 + 8 + 16),
        ([], 300 + 4 + 8 + 16),
        (SALES, 400 + 8 + 16),
        (["--exclude", "kind=gift"], 400 + 8 + 16),
        (["--only", "kind=sale", "--period", "2026-05"], 500 + 16),
    ],
)
def test_first_is_the_first_row_that_the_filters_keep(flags, order_7):
    outcome = run(ITEMS, "--duplicates", "sum", "--min-qty", "1", *ONCE, *flags)
    assert counted(outcome) == 100 * (order_7 + 202)
    assert cli("verify", "shops.csv").code == 0


@pytest.mark.parametrize(("rule", "total"), [("sum", 101 + 2 + 204 + 8), ("last-drop", 204 + 8)])
def test_each_drop_has_its_own_first(rule, total):
    write("d/1.csv", POSTED + "7,a,1,1,100,,\n7,a,1,2,100,,\n")
    write("d/2.csv", POSTED + "7,a,1,4,200,,\n7,a,1,8,200,,\n")
    words = ["run", "d", "--duplicates", rule, *ONCE, "--json"]
    assert asked(cli(*words)) == ["repeated_total"] * (rule == "sum")
    assert counted(cli(*words, "--allow", "repeated_total:first()")) == 100 * total


def test_a_rejected_row_does_not_take_its_orders_figure_away():
    text = POSTED + "7,,1,1,100,,\n7,a,1,2,100,,\n"
    assert counted(run(text, "--duplicates", "sum", *ONCE, "--bad-rows", "skip")) == 10200


def test_first_goes_by_the_computed_id_and_may_feed_an_added_column():
    text = POSTED + "7-1,a,1,1,100,,\n7-2,a,1,2,100,,\n"
    formulas = lets("post = post if first() else 0", "order_id = find('^.', order_id)")
    assert counted(run(text, "--duplicates", "sum", *formulas, "--add", "post")) == 10300


@pytest.mark.parametrize(
    "flags",
    [
        ONCE,
        [*ONCE, "--duplicates", "first"],
        *(
            ["--duplicates", "sum", *flags]
            for flags in [
                ["--where", "first()"],
                [*ONCE, "--where", "amount > 0"],
                ["--let", "qty = 1 if first() else 2"],
                lets("n = 1 if first() else 2", "shop = join(shop, n)"),
                ["--let", "order_id = order_id if first() else 'x'"],
                ["--let", "kind = 'a' if first() else 'b'", "--exclude", "kind=b"],
            ]
        ),
    ],
)
def test_first_feeds_only_the_amount_of_orders_that_are_summed(flags):
    outcome = run(ITEMS, *flags)
    assert (outcome.code, "first()" in outcome.err) == (2, True)


def test_fills_come_before_formulas():
    text = "order_id,shop,qty,amount,rate\n1,a,1,10,2\n2,a,1,10,\n3,a,1,,3\n"
    fills = ["--fill", "rate={above}", "--fill", "amount=7", "--fill", "tip=1"]
    outcome = run(text, *fills, "--let", "amount = amount * rate + tip")
    assert counted(outcome) == 2100 + 2100 + 2200


@pytest.mark.parametrize(("fill", "shop"), [("other", "other"), ("{above}", "x"), ("{file}", "a")])
def test_a_fill_of_a_computed_column_applies_to_its_result(fill, shop):
    text = "order_id,memo,qty,amount\n1,@x,1,1\n2,none,1,2\n3,@y,1,4\n"
    assert run(text, "--let", "shop = find('@(.)', memo)", "--fill", f"shop={fill}").code == 0
    shops = {name: cents for name, (_, _, cents) in totals().items()}
    assert shops == {"x": 100, "y": 400} | {shop: 300 if shop == "x" else 200}


def test_an_order_fill_goes_by_the_computed_id():
    text = "ref,shop,qty,amount\n7-1,a,1,4\n8-1,b,1,2\n7-2,,1,1\n"
    flags = ["--let", "order_id = find('^.', ref)", "--fill", "shop={order}"]
    assert run(text, *flags, "--duplicates", "sum").code == 0
    assert totals() == {"a": (1, 2, 500), "b": (1, 1, 200)}


BY_LETTER = ["--no-header", "--column", "order_id=A", "--column", "shop=B", "--column", "qty="]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_without_a_header_the_first_line_is_data(separator):
    lines = [[str(n), "a", *["0"] * 24, f"{n}0", "1"] for n in (1, 2)]
    text = "\ufeff" + "".join(separator.join(line) + "\n" for line in lines)
    assert counted(run(text, *BY_LETTER, "--let", "amount = AA - AB")) == 900 + 1900
    rows = cli("trace", "shops.csv", "--shop", "a", "--json").json["rows"]
    assert [(row["line"], row["order_id"]) for row in rows] == [(1, "1"), (2, "2")]
    assert cli("probe", "shops.csv", "--json").json["undeclared"] == []


def test_without_a_header_a_workbooks_columns_have_their_own_letters():
    rows = [[], [None, "x", 1.5, date(2026, 5, 1)], [None, "y", 2, date(2026, 5, 2), "note"]]
    roles = ["order_id=B", "shop=B", "amount=C", "date=D", "qty="]
    flags = [word for role in roles for word in ("--column", role)]
    book = write_workbook("a.xlsx", {"s": rows})
    outcome = cli("run", book, "--no-header", *flags, "--period", "2026-05", "--json")
    assert ledger(outcome) == {"counted": (2, 350)}
    assert cli("verify", "shops.csv").code == 0


@pytest.mark.parametrize(("column", "kind"), [("D", "bad_row"), ("E", "missing_column")])
def test_no_header_on_a_file_that_has_one_or_too_few_columns(column, kind):
    outcome = run(HEADER + "1,a,1,5\n", *BY_LETTER, "--column", f"amount={column}")
    assert (outcome.code, kinds(outcome.json)[0]) == (1, kind)


@pytest.mark.parametrize(("has_header", "jobs"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("once", ["first()", "C > 100"])
def test_workers_and_pieces_change_nothing(once, has_header, jobs, monkeypatch):
    # Each of 7 orders has rows all through both drops, so first() must see across the pieces.
    numbers = [n for n in range(1, 121) if n % 5]
    postage = 7 * 1000 if once == "first()" else sum(1000 for n in numbers if n > 100)
    text = "A,B,C\n" * has_header + "".join(
        f"{n % 7},{'a' if n % 5 else 'z'},{n}\n" for n in range(1, 121)
    )
    write("d/1.csv", text)
    write("d/2.csv", text.replace("a", "b"))
    flags = [*BY_LETTER[has_header:], "--duplicates", "sum", "--where", "B != 'z'"]
    flags += ["--let", f"amount = C + (1000 if {once} else 0)", "--jobs", jobs]
    set_sizes(monkeypatch, large_drop=100, piece=200)
    outcome = cli("run", "d", *flags, "--json")
    assert ledger(outcome)["counted"] == (2 * len(numbers), 2 * 100 * (sum(numbers) + postage))


@pytest.mark.parametrize(
    ("rows", "key", "units"),
    [
        ("7,a,1,1,100,pen,\n7,a,1,2,100,ink,\n", "kind", 100 + 1 + 2),
        ("7,a,1,1,100,east,\n7,b,1,2,100,west,\n", "kind", 101 + 102),
        ("7,a,1,1,100,,\n7,b,1,2,100,,\n", "shop", 101 + 102),
        ("7,a,1,1,100,pen,\n7,b,1,2,100,pen,\n7,b,1,4,100,ink,\n", "kind", 101 + 102 + 4),
    ],
    ids=["items", "stores", "shops", "items in two shops"],
)
def test_a_key_makes_another_first_only_in_another_shop(rows, key, units):
    outcome = run(POSTED + rows, "--duplicates", "sum", "--key", key, *ONCE)
    assert counted(outcome) == 100 * units
    assert cli("probe", "shops.csv", "--json").json["undeclared"] == []


def test_a_row_whose_own_amount_is_bad_does_not_take_its_orders_figure_away():
    text = POSTED + "7,a,1,n/a,100,,\n7,a,1,2,100,,\n"
    assert counted(run(text, "--duplicates", "sum", *ONCE, "--bad-rows", "skip")) == 10200


def test_a_cell_that_only_the_other_rows_need_may_be_bad_in_the_first():
    text = POSTED + "7,a,1,n/a,100,,\n7,a,1,2,n/a,,\n"
    formula = lets("amount = post if first() else amount")
    assert counted(run(text, "--duplicates", "sum", *formula)) == 10200


def test_a_made_date_that_the_period_would_not_read_is_refused():
    text = "order_id,shop,qty,amount,order_date,paid\n1,a,1,10,2026-02-28,2026-03-01\n"
    outcome = run(text, "--period", "2026-03", "--let", "date = paid")
    assert (outcome.code, "order_date" in outcome.err) == (2, True)
    assert counted(run(text, "--period", "2026-03", "--let", "order_date = paid")) == 1000


def test_the_false_of_json_and_of_a_sheet_is_false():
    flags = [True, False, None, "FALSE", "no"]
    rows = [[str(n), "a", 1, 2**n, flag] for n, flag in enumerate(flags)]
    names = ["order_id", "shop", "qty", "amount", "refunded"]
    lines = "".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)
    for drop in (write("a.jsonl", lines), write_workbook("a.xlsx", {"s": [names, *rows]})):
        assert counted(cli("run", drop, "--where", "not refunded", "--json")) == 100 * (2 + 4 + 8)


@pytest.mark.parametrize(
    "later", ["7,a,1,4,100,pad,", "7,a,0,1,100,pen,"], ids=["added", "cancelled"]
)
def test_an_order_that_goes_on_in_a_later_drop_has_no_one_first_row(later):
    write("d/1.csv", POSTED + "7,a,1,1,100,pen,\n7,a,1,2,100,ink,\n")
    flags = ["--duplicates", "last-drop", "--key", "kind", "--min-qty", "1"]
    outcome = run(f"{POSTED}{later}\n", *flags, *ONCE, name="2.csv")
    assert asked(outcome) == ["repeated_total"]  # or the postage counts twice, or not at all
