"""Excel workbooks as drops."""

import json
import random
import re
import zipfile
from datetime import date, datetime
from pathlib import Path

import pytest
from answers import offers, questions
from helpers import HEADER, cli, kinds, only, rounds, totals, write
from workbooks import FIRST_SHEET, MAIN, Hidden, Raw, Styled, pack, workbook_parts, write_workbook

import lineage

COLUMNS = ["order_id", "shop", "qty", "amount"]
ONE = [COLUMNS, [1, "a", 1, 5]]
OTHER = [COLUMNS, [2, "b", 1, 7]]
MARCH_1 = 46082  # 126 years of 365 days, 31 leap days, 59 days of 2026, and Excel's 2 more
ERROR = Raw("<f>1/0</f><v>#DIV/0!</v>", "e")
UNSAVED = Raw("<f>2+3</f><v/>")


def run_sheets(sheets, *flags, **options):
    return cli("run", write_workbook("a.xlsx", sheets, **options), "--json", *flags)


def run(rows, *flags, **options):
    return run_sheets({"Orders": rows}, *flags, **options)


def run_parts(parts):
    return cli("run", write("a.xlsx", pack(parts)), "--json")


def edited(part, old, new):
    parts = workbook_parts({"Orders": ONE})
    assert old in parts[part]
    return parts | {part: parts[part].replace(old, new, 1)}


def traced(key, shop="a"):
    return [row[key] for row in lineage.trace("shops.csv", shop=shop)["rows"]]


def stop(outcome):
    """The first finding that stopped the run."""
    assert (outcome.code, Path("shops.csv").exists()) == (1, False)
    return next(finding for finding in outcome.json["findings"] if finding["severity"] == "stop")


def conformed(cell, kind, *flags, **options):
    """The cell as the conformed file has it, in a column of this type."""
    contract = write("c.toml", f'required_columns = [{{name = "x", type = "{kind}"}}]')
    rows = [[*COLUMNS, "x"], [1, "a", 1, 5, cell]]
    outcome = run(rows, "--contract", contract, "--conformed", "rows.jsonl", *flags, **options)
    assert outcome.code == 0, outcome.json["findings"]
    return json.loads(Path("rows.jsonl").read_bytes())["x"]


# ---- Rows


def test_the_header_is_found_below_titles_and_lines_are_row_numbers():
    header = [None, "Amount", "QTY", "Order ID", "Shop"]
    rows = [["Sales"], [], header, [None, 5, 1, 1, "a"], [], [" "], [None, 7, 2, 2, "a"]]
    assert kinds(run(rows).json) == []
    assert (totals(), sorted(traced("line"))) == ({"a": (2, 3, 1200)}, [4, 7])


def test_a_row_above_the_header_is_a_question():
    question = only(run([[9, "a", 1, 7], *ONE]).json, "damaged_rows")
    assert (question["line"], list(offers(question).values())) == (1, [500])


def test_hidden_rows_are_read_with_a_note():
    note = only(run([*ONE, Hidden([2, "a", 1, 7]), Hidden([3, "a", 1, 9])]).json, "hidden_rows")
    assert (note["severity"], note["line"], note["rows"]) == ("note", 3, 2)
    assert totals() == {"a": (3, 3, 500 + 700 + 900)}


def test_a_row_that_slipped_past_the_last_column_is_not_lost_in_silence():
    assert kinds(run([*ONE, [None] * 4 + [2, "a", 1, 7]]).json) != []


def test_a_closing_sum_is_not_counted():
    rows = [[n, "a", 1, amount] for n, amount in enumerate([0.1, 0.2, 1299.3])]
    closing = [None, "Total", None, Raw("<f>SUM(D2:D4)</f><v>1299.6000000000001</v>")]
    assert only(run([COLUMNS, *rows, closing]).json, "totals_row")["line"] == 5
    assert totals() == {"a": (3, 3, 129960)}


def test_merged_cells_are_filled_from_above():
    assert run([*ONE, [2, None, 1, 7]], "--fill", "shop={above}").code == 0
    assert totals() == {"a": (2, 2, 1200)}


@pytest.mark.parametrize(
    "change",
    [
        lambda xml: re.sub(r' r="\w+"', "", xml),
        lambda xml: re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x="),
        lambda xml: xml.replace(MAIN, "http://purl.oclc.org/ooxml/spreadsheetml/main"),
        lambda xml: xml.replace('Target="work', 'Target="/xl/work'),
        lambda xml: xml.replace("<sheetData>", '<dimension ref="A1"/><sheetData>'),
        lambda xml: xml.replace("><", ">\n <"),
        lambda xml: xml.encode("utf-16"),
    ],
    ids=["no references", "prefix", "strict", "absolute", "false dimension", "indented", "utf-16"],
)
def test_other_writers_xml(change):
    parts = {name: change(xml) for name, xml in workbook_parts({"Orders": ONE}).items()}
    assert (kinds(run_parts(parts).json), totals()) == ([], {"a": (1, 1, 500)})


# ---- Strings and numbers

GUIDE = '<rPh sb="0" eb="2"><t>トウキョウ</t></rPh><phoneticPr fontId="1"/>'


@pytest.mark.parametrize("is_inline", [False, True])
@pytest.mark.parametrize(
    ("xml", "text"),
    [
        ("<t>A &amp; B</t>", "A & B"),
        (f"<t>東京</t>{GUIDE}", "東京"),
        (f'<r><t>東京</t></r><r><rPr><rFont val="x"/></rPr><t>商店</t></r>{GUIDE}', "東京商店"),
        ("<t>a_x000A_b_x005F_x0041_</t>", "a\nb_x0041_"),
    ],
)
def test_strings(is_inline, xml, text):
    parts = edited("xl/sharedStrings.xml", '<t xml:space="preserve">a</t>', xml)
    if is_inline:
        parts = edited(FIRST_SHEET, 't="s"><v>4</v>', f't="inlineStr"><is>{xml}</is>')
    assert (run_parts(parts).code, totals()) == (0, {text: (1, 1, 500)})


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize(
    ("cell", "cents"),
    [
        (1299.6000000000004, 129960),
        (0.1 + 0.2, 30),
        (-19.989999999999998, -1999),
        (Raw("<v>7.0000000000000007E-2</v>"), 7),
        (Raw("<v>1.5E+17</v>"), 15 * 10**18),
        (9999999999999.99, 999999999999999),
        (Raw("<f>2+3.5</f><v>5.5</v>"), 550),
        (Raw('<f>"12"</f><v>12</v>', "str"), 1200),
    ],
)
def test_a_number_is_its_value_at_15_digits_under_any_mark(mark, cell, cents):
    assert run([COLUMNS, [1, "a", 1, cell]], "--decimal-mark", mark).code == 0
    assert totals() == {"a": (1, 1, cents)}


@pytest.mark.parametrize(
    "code",
    [3, 9, 44, 49, "General", '#,##0"円"', "[$₩-412]0", "[Red]0", '0 "days"', "0\\h", "0.0E+0"],
)
def test_a_format_does_not_change_a_number(code):
    assert run([COLUMNS, [1, "a", 1, Styled(1234.56, code)]]).code == 0
    assert totals() == {"a": (1, 1, 123456)}


@pytest.mark.parametrize(
    ("flags", "figure"),
    [
        ([], 1234 + 1_234_000),
        (["--unit-price"], 2 * (1234 + 1_234_000)),
        (["--add", "fee"], 1234 + 1_234_000 + 2125),
        (["--add", "fee", "--fill", "fee=1.000"], 1234 + 1_234_000 + 2125 + 1_000_000),
        (["--fill", "amount=0", "--currency-sign", "€"], 1234 + 1_234_000),
    ],
)
def test_the_decimal_mark_applies_to_text_cells_only(flags, figure):
    rows = [[*COLUMNS, "fee"], [1, "a", 2, 1.234, 2.125], [2, "a", 2, "1.234"]]
    assert run(rows, "--decimal-mark", ",", "--decimals", 3, *flags).code == 0
    assert totals() == {"a": (2, 4, figure)}
    assert cli("verify", "shops.csv").code == cli("probe", "shops.csv").code == 0


def test_a_contract_reads_numbers_under_any_mark():
    assert conformed(1.234, "decimal", "--decimal-mark", ",") == "1.234"


@pytest.mark.parametrize("cell", [1.005, True, date(2026, 3, 1), Raw("<v>NaN</v>"), 1e300, None])
def test_what_is_no_amount_is_a_bad_row(cell):
    assert stop(run([*ONE, [2, "a", 1, cell]]))["line"] == 3


@pytest.mark.parametrize(
    ("cell", "order_id"),
    [
        (1001.0, "1001"),
        (Raw("<v>1.23456789012345E+14</v>"), "123456789012345"),
        (Raw("<v>2.02603011234567E+15</v>"), "2026030112345670"),
        (1234567890123456789, "1234567890123456789"),
        (Raw("<v>1.234567890123457E+18</v>"), "1234567890123460000"),
        ("1234567890123456789", "1234567890123456789"),
        ("007", "007"),
        (Styled(452, "00000"), "00452"),
        (Styled(452, "00000;@"), "00452"),
        (Styled(0, "000"), "000"),
        (Styled(123456, "00000"), "123456"),
        (Styled(452, "0"), "452"),
        (Styled(452, "00000_ "), "00452"),
        (Styled(452, "[$-409]00000"), "00452"),
        (Styled(452, '"A-"00000'), "A-00452"),
        (Styled(452, "000\\-000"), "000-452"),
    ],
)
def test_ids(cell, order_id):
    assert kinds(run([COLUMNS, [cell, "a", 1, 5]]).json) == []
    assert traced("order_id") == [order_id]


def test_numbers_and_booleans_match_the_values_of_options():
    rows = [[*COLUMNS, "x"], [1, "a", 1, 5, True], [2, "a", 1, 7, 3.0], [3, "a", 1, 9, False]]
    assert run(rows, "--exclude", "x=true", "--exclude", "x=3").code == 0
    assert totals() == {"a": (1, 1, 900)}


# ---- Dates


@pytest.mark.parametrize(
    "code",
    [
        *(14, 17, 31, 55, 57, "YYYYMMDD", "dd\\.mm\\.yyyy;@", 'yyyy"년" m"월" d"일"'),
        *('[$-411]ggge"年"m"月"d"日"', "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy"),
    ],
)
def test_date_formats(code):
    assert conformed(Styled(MARCH_1, code), "date") == "2026-03-01"


@pytest.mark.parametrize("code", [22, "yyyy-mm-dd hh:mm:ss.000", "yyyy-mm-dd hh:mm:ss,000"])
def test_time_formats(code):
    assert conformed(Styled(MARCH_1 + 0.75, code), "timestamp") == "2026-03-01T18:00:00"


@pytest.mark.parametrize(
    ("cell", "date1904", "day"),
    [
        (Styled(1, 14), False, "1900-01-01"),
        (Styled(59, 14), False, "1900-02-28"),
        (Styled(61, 14), False, "1900-03-01"),
        (Styled(2958465, 14), False, "9999-12-31"),  # the last one, which stands for "no end"
        (Styled(0, 14), True, "1904-01-01"),
        (Styled(MARCH_1 - 1462, 14), True, "2026-03-01"),
        (Raw("<v>2026-03-01</v>", "d"), True, "2026-03-01"),
    ],
)
def test_both_date_systems(cell, date1904, day):
    assert conformed(cell, "date", date1904=date1904) == day


@pytest.mark.parametrize("date1904", [False, True])
@pytest.mark.parametrize(
    ("flags", "amount"),
    [
        ([], 2 + 4 + 8),
        (["--date-format", "%d/%m/%Y"], 2 + 4 + 8),
        (["--source-timezone", "+00:00", "--timezone", "+09:00"], 1 + 2 + 4),
        (["--source-timezone", "+09:00", "--timezone", "+00:00"], 2 + 8 + 16),
    ],
)
def test_periods(date1904, flags, amount):
    dates = {
        1: datetime(2026, 2, 28, 23, 59, 59),
        2: date(2026, 3, 1),
        4: datetime(2026, 3, 1),
        8: datetime(2026, 3, 31, 23, 59, 59),
        16: datetime(2026, 4, 1),
    }
    rows = [[*COLUMNS, "order_date"], *([n, "a", 1, n, day] for n, day in dates.items())]
    assert run(rows, "--period", "2026-03", *flags, date1904=date1904).code == 0
    assert totals()["a"][2] == amount * 100


def test_a_plain_number_is_not_taken_for_a_date():
    rows = [[*COLUMNS, "order_date"], [1, "a", 1, 5, MARCH_1]]
    assert stop(run(rows, "--period", "2026"))["line"] == 2


# ---- Formulas and error values


@pytest.mark.parametrize(("cell", "words"), [(ERROR, "error value"), (UNSAVED, "no saved value")])
@pytest.mark.parametrize(
    ("place", "flags"),
    [
        *((place, []) for place in range(4)),
        (1, ["--fill", "shop=b"]),
        (4, ["--add", "x"]),
        (4, ["--key", "x"]),
        (4, ["--exclude", "x=1"]),
        (4, ["--only", "x=20260301"]),
        (4, ["--period", "2026", "--column", "date=x"]),
    ],
)
def test_a_cell_with_no_value_makes_a_bad_row(cell, words, place, flags):
    rows = [[*COLUMNS, "x"], [1, "a", 1, 5, 20260301], [2, "a", 1, 7, 20260301]]
    rows[1][place] = cell
    finding = stop(run(rows, *flags))
    assert (finding["line"], words in finding["message"]) == (2, True)
    assert run(rows, *flags, "--bad-rows", "skip").json["manifest"]["ledger"]["rejected"]["rows"]
    assert totals()["a"][:2] == (1, 1)


@pytest.mark.parametrize("cell", [ERROR, UNSAVED])
@pytest.mark.parametrize("column", ["memo", "currency"])
def test_a_cell_with_no_value_does_no_harm_in_an_unused_column(cell, column):
    assert run([[*COLUMNS, column], [1, "a", 1, 5, cell]]).code == 0
    assert totals() == {"a": (1, 1, 500)}


@pytest.mark.parametrize("cell", [ERROR, UNSAVED], ids=["error", "unsaved"])
def test_a_cell_with_no_value_does_not_pass_a_contract_as_text(cell):
    contract = write("c.toml", 'required_columns = [{name = "x", nullable = false}]')
    rows = [[*COLUMNS, "x"], [1, "a", 1, 5, cell]]
    assert stop(run(rows, "--contract", contract, "--conformed", "rows.jsonl"))["line"] == 2


def test_a_formula_that_gives_no_text_is_a_blank():
    assert kinds(run([*ONE, [Raw('<f>""</f><v></v>', "str")] * 4]).json) == []


def test_a_zero_that_waits_to_be_worked_out_is_a_question():
    parts = edited("xl/workbook.xml", "</sheets>", '</sheets><calcPr fullCalcOnLoad="1"/>')
    parts[FIRST_SHEET] = parts[FIRST_SHEET].replace("<v>5</v>", "<f>2+3</f><v>0</v>")
    assert "formula" in questions(run_parts(parts).json)["damaged_rows"]["message"]


# ---- Sheets


def test_the_one_visible_sheet_with_the_columns_is_read():
    sheets = {"Cover": [["shop", "amount"]], "Old": Hidden(OTHER), "Empty": [], "New": ONE}
    assert run_sheets(sheets).json["manifest"]["params"]["sheet"] is None
    assert totals() == {"a": (1, 1, 500)}


def test_the_options_decide_which_columns_a_sheet_needs():
    sheets = {"A": ONE, "B": [["order_id", "shop", "qty", "total"], OTHER[1]]}
    assert run_sheets(sheets, "--column", "amount=total").code == 0
    assert totals() == {"b": (1, 1, 700)}


@pytest.mark.parametrize(
    ("sheets", "flags", "words"),
    [
        ({"3月": ONE, "4月": OTHER}, [], ["3月", "4月", "--sheet"]),
        ({"3月": ONE, "4月": OTHER}, ["--sheet", "5月"], ["3月", "4月", "5月"]),
        ({"Cover": [["hello"]], "Data": [COLUMNS[:3]]}, [], ["amount", "--column"]),
        ({"Empty": [], "Data": ONE}, ["--sheet", "Empty"], ["Empty"]),
        ({"Empty": []}, [], ["sheet"]),
        ({"Cover": [["hello"]], "Data": Hidden(ONE)}, [], ["--sheet"]),
    ],
    ids=["several", "unknown", "column missing", "empty by name", "empty", "hidden"],
)
def test_a_refusal_says_what_to_choose(sheets, flags, words):
    outcome = run_sheets(sheets, *flags)
    assert outcome.code == 1
    assert [word for word in words if word not in str(outcome.json["findings"])] == []


@pytest.mark.parametrize("rows", [OTHER, Hidden(OTHER)], ids=["visible", "hidden"])
def test_a_named_sheet_is_recorded_and_used_again(rows):
    book = write_workbook("a.xlsx", {"March": ONE, "April": rows})
    assert lineage.run(book, sheet="April")["manifest"]["params"]["sheet"] == "April"
    assert totals() == {"b": (1, 1, 700)}
    assert cli("verify", "shops.csv").code == cli("probe", book, "--sheet", "April").code == 0
    lineage.run(book, like="shops.csv", out="same.csv")
    assert totals("same.csv") == totals()
    lineage.run(book, like="shops.csv", sheet="March", out="march.csv")
    difference = lineage.trace("march.csv", against="shops.csv")
    assert difference["delta_cents"] == difference["causes"]["params"] == 500 - 700


def test_a_text_drop_beside_a_named_sheet():
    book = write_workbook("a.xlsx", {"March": ONE, "April": OTHER})
    lineage.run([book, write("b.csv", f"{HEADER}3,b,1,1\n")], sheet="April")
    assert totals() == {"b": (2, 2, 800)}


def test_a_sheet_is_named_in_any_case():
    assert run_sheets({"March": ONE, "April": OTHER}, "--sheet", "APRIL").code == 0
    assert totals() == {"b": (1, 1, 700)}


def test_parts_are_named_in_any_case_and_with_either_slash():
    parts = workbook_parts({"Orders": ONE})
    parts = {name.upper().replace("/", "\\"): xml for name, xml in parts.items()}
    assert (run_parts(parts).code, totals()) == (0, {"a": (1, 1, 500)})


# ---- Files that are refused

OLE = bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504)  # both .xls and encrypted .xlsx start so


@pytest.mark.parametrize(
    ("name", "data", "word"),
    [
        ("a.xls", OLE, ".xlsx"),
        ("a.xlsx", OLE, "encrypted"),
        ("a.xlsx", b"", "empty"),
        ("a.xlsx", pack({"a.csv": HEADER}), "workbook"),
        ("a.xlsx", pack(workbook_parts({"Orders": ONE}))[:-30], "damaged"),
        ("a.csv", pack(workbook_parts({"Orders": ONE})), "workbook"),
    ],
    ids=["xls", "encrypted", "empty", "other zip", "cut off", "renamed"],
)
def test_what_is_no_workbook(name, data, word):
    assert word in stop(cli("run", write(name, data), "--json", "--bad-rows", "skip"))["message"]


def test_two_sheets_of_one_name_are_refused():
    parts = workbook_parts({"A": ONE, "B": OTHER})
    parts["xl/workbook.xml"] = parts["xl/workbook.xml"].replace('name="B"', 'name="A"')
    assert stop(run_parts(parts))["kind"] == "bad_workbook"


def test_a_packing_that_cannot_be_unpacked_bit_by_bit_is_refused():
    with zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_BZIP2) as archive:
        for name, xml in workbook_parts({"Orders": ONE}).items():
            archive.writestr(name, xml)
    assert "packed" in stop(cli("run", "a.xlsx", "--json"))["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("part", list(workbook_parts({"Orders": ONE}))[1:])
def test_a_doctype_is_refused(part, encoding):
    parts = workbook_parts({"Orders": ONE})
    parts[part] = f'<!--{" " * 9000}--><!DOCTYPE x [<!ENTITY e "e">]>{parts[part]}'.encode(encoding)
    assert "DOCTYPE" in stop(run_parts(parts))["message"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("</sheetData></worksheet>", ""),
        ('<row r="2"', '<row r="1"'),
        ("<v>4</v>", "<v>99</v>"),
        ("<v>4</v>", "<v>-1</v>"),
        ("<v>5</v>", "<v>five</v>"),
        ("<v>5</v>", "<v>1_0</v>"),
        ("<v>5</v></c>", '<v>5</v></c><c r="D2"><v>9</v></c>'),
    ],
    ids=["cut off", "row twice", "no such string", "string -1", "word", "1_0", "cell twice"],
)
def test_a_damaged_sheet_is_refused(old, new):
    assert stop(run_parts(edited(FIRST_SHEET, old, new)))["file"] == "a.xlsx"


@pytest.mark.parametrize(
    ("rows", "limit"),
    [([*ONE, [2, "x" * (2**20 + 1), 1, 5]], "1 MiB"), ([COLUMNS + [None] * 4092 + ["x"]], "4,096")],
    ids=["cell", "columns"],
)
def test_the_limits_of_text_hold(rows, limit):
    assert limit in stop(run(rows))["message"]


def test_damaged_xml_gives_a_result_or_a_message():
    rng = random.Random(1)
    rows = [[*COLUMNS, "x"], [1, "a", 1, 5.5, date(2026, 3, 1)], [2, "a", 1, Styled(7, "0"), ERROR]]
    whole = workbook_parts({"Orders": rows, "Notes": [["hello"]]})
    values = [
        "",
        "0",
        "-1",
        "1e999",
        "nan",
        "9" * 30,
        "s",
        "d",
        "b",
        "inlineStr",
        "ZZZ1",
        "..",
        "é",
    ]
    codes = set()
    for _ in rounds(50, 200):
        name = rng.choice([*whole, *[FIRST_SHEET] * 5])
        pattern, new = rng.choice(
            [
                (r'(?<==")[^"]*|(?<=<v>)[^<]*', rng.choice(values)),
                (r' [\w:]+="[^"]*"|<[^>]*/>|<(\w+)\b[^>]*>.*?</\1>', ""),
                (r"<[^>]*/>|<(c|row|si)\b.*?</\1>", r"\g<0>\g<0>"),
                (r".", rng.choice("<>&\0")),
            ]
        )
        xml = whole[name]
        if matches := list(re.finditer(pattern, xml)):
            match = rng.choice(matches)
            xml = xml[: match.start()] + match.expand(new) + xml[match.end() :]
        outcome = run_parts(whole | {name: xml})
        assert outcome.code == 0 or outcome.json["findings"]
        codes.add(outcome.code)
    assert codes == {0, 1}
