"""What an expression means, on one row."""

import csv
import io

import pytest
from answers import counted, ledger, lets, run
from helpers import kinds, only, totals


def row(**cells):
    cells = {"order_id": "1", "shop": "a", "qty": "1", "amount": "1"} | cells
    text = io.StringIO()
    csv.writer(text).writerows([cells, cells.values()])
    return text.getvalue()


@pytest.mark.parametrize(
    ("formula", "x", "y", "cents"),
    [
        ("x + y * 2", "1", "3", 700),
        ("(x + y) * 2", "1", "3", 800),
        ("x - y - 1", "10", "3", 600),
        ("x / y / 2", "12", "3", 200),
        ("-x - -y", "1", "3", 200),
        ("x + y", "1", "2", 300),  # not the text 12
        ("x + y", "", " ", 0),
        ("x + y", "(1,200.50)", "▲３", -120350),
        ("x + y", "20-", "1.5E+02", 13000),
        ("abs(x) - abs(y)", "-7", "2", 500),
        ("x / 7 * 7", "0.01", "", 1),
        ("x / y + x / y + x / y", "1", "3", 100),
        ("x * 1.1", "1.10", "", 121),  # 1.2100000000000002 in floats
        ("x * y", "0.0000125", "80000", 100),
        ("x + 0.01", "12345678901234567890123456.78", "", 1234567890123456789012345679),
        ("x * 9007199254740993", "0.01", "", 2**53 + 1),
        ("(x + 0.00000000000000000000000001 - x) * y", "12345", "1" + "0" * 26, 100),
        ("round(x, 2)", "2.675", "", 268),  # 2.67 in floats
        ("round(x, 2)", "-0.125", "", -13),
        ("round(x, 0)", "2.5", "", 300),
        ("round(round(x, 2), 1)", "0.4451", "", 50),
        ("round(x * 2, 2)", "7.000", "", 1400),
        ("x / y if y else 0", "5", "0.00", 0),
        ("y if x == 'n/a' else x", "n/a", "4", 400),
        ("1 if x > 5 else 2 if x > 3 else 3", "4", "", 200),
        (r"find('(\d+\.\d+) net', x) * 2", "9.99 gross, 8.25 NET", "", 1650),
        ("join(x, '.', y)", "12", "05", 1205),
    ],
)
def test_arithmetic(formula, x, y, cents):
    assert counted(run(row(x=x, y=y), "--let", f"amount = {formula}")) == cents


@pytest.mark.parametrize(
    ("test", "x", "y", "holds"),
    [
        ("x == 42", "042.0", "", True),
        ("x == '42'", "042", "", False),
        ("x == '042'", "042", "", True),
        ("x == 'void'", " ＶＯＩＤ ", "", True),
        ("x != 'café'", "CAFE\u0301", "", False),
        ("x == ''", "", "", True),
        ("x == ''", "0", "", False),
        ("x == 0", "", "", True),
        ("x == y", "1,000", "1000.00", True),
        ("x < y", "9", "10", True),
        ("x < y", "9", "10a", False),
        ("x == y", "Web", "WEB", True),
        ("x >= '2026-03-09'", "2026-03-10", "", True),
        ("x / 3 == 0.1", "0.3", "", True),
        ("1 < x <= 3", "3", "", True),
        ("1 < x <= 3", "4", "", False),
        ("x in ('a', 'b')", "B", "", True),
        ("x in ('ab',)", "a", "", False),
        ("x not in (1, -2)", "(2.00)", "", False),
        ("'sales' in (x, y)", "bank", "Sales", True),
        ("x", "", "", False),
        ("x", "-0.00", "", False),
        ("x", "0.0001", "", True),
        ("x", "no", "", True),
        ("not x or y and 0", "", "1", True),
        ("x and 1 / x > 2", "0", "", False),
        ("x == 'n/a' or x > 2", "n/a", "", True),
        ("find('^web', x)", "WEB-1", "", True),
        ("find('0', x)", "a0", "", True),  # it finds, though what it finds reads as 0
        ("find('(z)?a', x)", "a", "", True),
        ("find('z', x)", "a", "", False),
        (r"x == 'a\n'", r"a\n", "", True),
        ("x == '`y`'", "`y`", "b", True),
        ("x == 'a # b = c'", "a # b = c", "", True),
    ],
)
def test_tests(test, x, y, holds):
    fates = ledger(run(row(x=x, y=y), "--where", test))
    assert fates == {"counted" if holds else "excluded": (1, 100)}


@pytest.mark.parametrize(
    ("formula", "x", "text"),
    [
        ("join(x, '-', shop, 7)", "007", "007-a7"),
        (r"find('\d+', x)", "no. 0451, 9", "0451"),
        ("find('(e.)-(..)', x)", "EU-de", "EU"),
        ("join('<', find('z', x), '>')", "a", "<>"),
        ("x if x else 'none'", "", "none"),
        (r"'C:\temp\new'", "", r"C:\temp\new"),
        ("join('東京', x, 0.1)", "é", "東京é0.1"),
        ("x + 1", "41", "42"),
    ],
)
def test_text(formula, x, text):
    assert run(row(x=x), "--let", f"shop = {formula}").code == 0
    assert list(totals()) == [text]


@pytest.mark.parametrize("name", ["Net (EUR)", "if", "a=b", "it's", 'a "b"', "2026", "#", "a\\b"])
def test_any_name_can_stand_in_backticks(name):
    formulas = lets(f"`{name}` = `{name}` * 2", f"amount = `{name}` + 1")
    assert counted(run(row(**{name: "3"}), *formulas)) == 700


@pytest.mark.parametrize("name", ["ｾｲｷｭｳ", "金額１", "round", "first", "µ"])
def test_a_bare_name_is_taken_as_it_is_typed(name):
    assert counted(run(row(**{name: "3"}), "--let", f"amount = {name} * 1.5")) == 450


def test_a_column_that_is_there_twice_is_named_by_its_place():
    text = "order_id,shop,qty,net,net\n1,a,1,10,3\n"
    assert counted(run(text, "--let", "amount = `net (column 4)` - `net (column 5)`")) == 700
    assert run(text, "--let", "amount = net").code == 1


def test_later_formulas_see_earlier_ones_exactly():
    formulas = lets("third = amount / 3", "amount = third * 6", "amount = amount + third * 3")
    assert counted(run(row(amount="10"), *formulas)) == 2000 + 1000


@pytest.mark.parametrize(("mode", "cents"), [("half-up", 13 + 63), ("half-even", 12 + 62)])
def test_round_and_the_final_rounding_share_a_mode(mode, cents):
    assert run(row(), "--let", "amount = round(amount / 8, 2)", "--round", mode).code == 0
    inner = totals()["a"][2]
    assert inner + counted(run(row(), "--let", "amount = 5 / 8", "--round", mode)) == cents


def test_cells_follow_the_notation_and_numbers_in_a_formula_do_not():
    flags = ["--decimal-mark", ",", "--currency-sign", "€"]
    formulas = lets("net = x * 0.5", "amount = net + 1.25")
    assert counted(run(row(x="1.000,50 €"), *flags, *formulas)) == 50025 + 125


@pytest.mark.parametrize(
    ("formula", "x", "shown"),
    [
        ("amount = amount - x", "waived", "waived"),
        ("amount = 1 if x > 0 else 2", "tbd", "tbd"),
        ("amount = x + 1", "1_000", "1_000"),
        ("amount = x + 1", "12,5", "12,5"),
        ("amount = abs(x)", "NaN", "NaN"),
        ("amount = amount / x", "0.00", "0.00"),
        ("amount = x * 2", "7.250", "7.250"),
        ("amount = x + round(x, 2)", "7.250", "7.250"),
        ("amount = x * 0.029", "12.34", "--round"),
        ("qty = x / 2", "37", "37"),
    ],
)
def test_a_bad_row_shows_its_cell(formula, x, shown):
    outcome = run(row(x=x), "--let", formula)
    finding = only(outcome.json, "bad_row")
    assert (outcome.code, finding["line"]) == (1, 2)
    assert shown in finding["message"]


def test_a_bad_cell_is_shown_through_a_chain():
    outcome = run(row(x="free"), *lets("a = x * 2", "b = a + 1", "amount = b"))
    finding = only(outcome.json, "bad_row")
    assert (finding["column"], "free" in finding["message"]) == ("x", True)


@pytest.mark.parametrize("formulas", [["a = x", "amount = -a"], ["a = x * 1", "amount = a"]])
def test_what_may_be_thousands_stays_refused_through_a_chain(formulas):
    assert kinds(run(row(x="7.000"), *lets(*formulas)).json) == ["bad_row"]
    assert abs(counted(run(row(x="7.000"), *lets(*formulas), "--round", "half-up"))) == 700


def test_what_may_be_thousands_is_not_compared_with_another_cell_by_a_guess():
    outcome = run(row(x="4.000", y="50"), "--where", "x > y")
    assert (outcome.code, kinds(outcome.json)) == (1, ["bad_row"])


@pytest.mark.parametrize("bound", ["2026-03-01", "2026/3/1", "2026-03"])
@pytest.mark.parametrize("form", ["{}-{:02}-05 10:00", "{}/{}/5", "{}年{}月5日", "{}{:02}05"])
def test_dates_are_ordered_as_dates_however_they_are_spelt(form, bound):
    rows = [f"{month},a,1,{month},{form.format(2026, month)}\n" for month in (2, 3, 10)]
    drop = "order_id,shop,qty,amount,day\n" + "".join(rows)
    assert counted(run(drop, "--where", f'day >= "{bound}"')) == 300 + 1000


@pytest.mark.parametrize(
    ("cell", "bound"), [("05/02/2026", "2026-03-01"), ("05/02/2026", "01/03/2026")]
)
def test_a_date_with_the_day_first_cannot_be_ordered(cell, bound):
    outcome = run(f"order_id,shop,qty,amount,day\n1,a,1,5,{cell}\n", "--where", f'day < "{bound}"')
    assert (outcome.code, "--period" in outcome.err) == (1, True)


@pytest.mark.parametrize("flags", [(), ("--bad-rows", "skip")])
def test_two_cells_with_the_year_last_cannot_be_ordered(flags):
    outcome = run(row(x="12/30/2025", y="01/02/2026"), "--where", "x < y", *flags)
    assert (outcome.code, '"12/30/2025" (1 row)' in outcome.err) == (1, True)


def test_two_cells_are_ordered_as_dates():
    drop = (
        "order_id,shop,qty,amount,x,y\n1,a,1,5,2026/9/5,2026/10/2\n2,a,1,7,2026/3/10,2026-03-09\n"
    )
    assert counted(run(drop, "--where", "x < y")) == 500


def test_a_word_is_not_ordered_against_a_date():
    outcome = run(row(x="pending"), "--where", 'x >= "2026-03-01"')
    assert (outcome.code, "is no date" in outcome.err) == (1, True)


@pytest.mark.parametrize(
    ("formula", "x", "text"),
    [
        ("x * 10", "100", "1000"),
        ("x * 1", "1,200.00", "1200"),
        ("x - 100", "100", "0"),
        ("x * 0.010", "-0.50", "-0.005"),
        ("x / 4", "400", "100"),
        ("x / 1024", "1", "0.0009765625"),
    ],
)
def test_a_computed_number_as_text_has_no_spare_zeros(formula, x, text):
    outcome = run(row(x=x), *lets(f'shop = join("v", {formula})'))
    with open("shops.csv") as output:
        shops = [line["shop"] for line in csv.DictReader(output)]
    assert (outcome.code, shops) == (0, [f"v{text}"])


def test_a_third_has_no_text():
    outcome = run(row(x="1"), *lets('shop = join("v", x / 3)'))
    assert (outcome.code, "has no end to its decimals" in outcome.err) == (1, True)
