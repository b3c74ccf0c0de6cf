"""What a workbook's numbers mean beyond their digits: residue of floats, and currencies."""

import random

import pytest
from answers import counted, offers, questions
from helpers import HEADER, cli, kinds, only, totals, write
from workbooks import Raw, Styled, write_workbook

NAMES = ["order_id", "shop", "qty", "amount"]
DOLLARS, EUROS = '"$"#,##0.00', "#,##0.00\\ [$€-407]"


def book(path, *amounts, first_id=0):
    rows = [[n, "a", 1, amount] for n, amount in enumerate(amounts, first_id)]
    return write_workbook(path, {"s": [NAMES, *rows]})


def run(*words):
    return cli("run", *words, "--json")


def saved(text):
    return Raw(f"<f>A9-B9</f><v>{text}</v>")


@pytest.mark.parametrize(
    ("text", "cents"),
    [
        ("5.09999999999999", 510),
        ("-7.20000000000002", -720),
        ("0.0100000000000051", 1),
        ("0.0999999999994543", 10),  # 5000.2 - 5000.1
        ("0.100000000093132", 10),  # 1000000.3 - 1000000.2
        ("0.100000000558794", 10),  # 5000000.2 - 5000000.1
        ("123456.779999999", 12345678),
        ("5.55111512312578E-17", 0),  # 0.1 + 0.2 - 0.3
    ],
)
def test_the_residue_of_a_subtraction_is_no_fraction_of_a_cent(text, cents):
    assert counted(run(book("a.xlsx", saved(text)))) == cents


def test_differences_of_prices_as_libreoffice_saves_them():
    rng = random.Random(1)
    pairs = [(cents, cents - rng.randint(1, 999)) for cents in rng.sample(range(10**6), 300)]
    cells = [saved(f"{a / 100 - b / 100:.15g}") for a, b in pairs]
    assert counted(run(book("a.xlsx", *cells))) == sum(a - b for a, b in pairs)


@pytest.mark.parametrize("text", ["5.099", "5.0999", "5.099999", "0.00001"])
def test_a_real_fraction_of_a_cent_is_still_refused(text):
    assert only(run(book("a.xlsx", saved(text))).json, "bad_row")["line"] == 2


def test_a_filled_id_is_the_same_order_as_in_a_text_drop():
    write("d/1.csv", HEADER + "00452,a,1,9\n")
    write_workbook("d/2.xlsx", {"s": [NAMES, [Styled(452, "00000"), "a", 1, 5]]})
    assert counted(run("d", "--glob", "*")) == 500


@pytest.mark.parametrize("mark", ".,")
def test_zeros_in_a_format_change_no_qty_or_amount(mark):
    rows = [[1, "a", Styled(2, "000"), Styled(7, "00000")], [2, "a", 1, Styled(-0.5, "00000")]]
    assert run(write_workbook("a.xlsx", {"s": [NAMES, *rows]}), "--decimal-mark", mark).code == 0
    assert totals() == {"a": (2, 3, 700 - 50)}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (DOLLARS, EUROS),
        ("[$$-409]#,##0.00", "[$£-809]#,##0.00"),
        ('#,##0"円"', '#,##0"원"'),
        ("[$USD] 0.00", "[$CHF] 0.00"),
        ('0.00 "SEK"', '0.00 "NOK"'),
        ('0.00" SEK"', '0.00" NOK"'),
        ('_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "_-* #,##0.00\\ \\€_-"),
        (DOLLARS, '"HK$"#,##0.00'),
        (DOLLARS, '"R$"\\ #,##0.00'),
        (EUROS, '#,##0.00\\ "zł"'),
        (EUROS, '#,##0.00\\ "kr"'),
        ("[$$-409]#,##0.00", "[$$-1009]#,##0.00"),  # of the United States, and of Canada
        ("[$¥-411]0", "[$¥-804]0.00"),
    ],
)
def test_two_currencies_are_a_question_whose_answers_work(one, other):
    path = book("a.xlsx", Styled(1.5, one), Styled(2, one), Styled(8, other))
    outcome = run(path)
    assert list(questions(outcome.json)) == ["mixed_currency"]
    answers = questions(outcome.json)["mixed_currency"]["answers"]
    assert [answer["amount_cents"] for answer in answers] == [350, 800, 1150]
    assert counted(run(path, *answers[1]["arguments"])) == 800
    assert cli("verify", "shops.csv").code == 0


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (DOLLARS, "[$$-409]#,##0.00;[Red]-[$$-409]#,##0.00"),
        (DOLLARS, "General"),
        (DOLLARS, "#,##0.00_€"),  # only a space as wide as the sign
        (DOLLARS, "[$-409]0.00"),
        (EUROS, "[$€-40C]0.00"),
        (EUROS, "#,##0.00\\ [$EUR]"),
        ('#,##0"円"', "[$￥-411]#,##0"),
    ],
)
def test_one_currency_in_two_formats_is_no_question(one, other):
    outcome = run(book("a.xlsx", Styled(1, one), Styled(2, other)), "--decimals", "2")
    assert (kinds(outcome.json), totals()) == ([], {"a": (2, 2, 300)})


def test_two_workbooks_with_a_currency_each():
    paths = book("1.xlsx", Styled(1, DOLLARS)), book("2.xlsx", Styled(2, EUROS), first_id=9)
    question = questions(run(*paths).json)["mixed_currency"]
    assert sorted(offers(question).values()) == [100, 200, 300]


def test_only_the_counted_rows_and_the_used_columns_matter():
    rows = [[1, "a", 1, Styled(1, DOLLARS), Styled(3, EUROS)], [2, "b", 1, Styled(2, EUROS)]]
    rows.append([3, "a", 1, Styled(4, DOLLARS), Styled(3, DOLLARS)])
    path = write_workbook("a.xlsx", {"s": [[*NAMES, "cost"], *rows]})
    assert counted(run(path, "--exclude", "shop=b")) == 500


def test_a_fee_in_another_currency_than_its_amount():
    rows = [[*NAMES, "fee"], [1, "a", 1, Styled(9, DOLLARS), Styled(1, EUROS)]]
    outcome = run(write_workbook("a.xlsx", {"s": rows}), "--subtract", "fee")
    assert (outcome.code, kinds(outcome.json)) == (1, ["mixed_currency"])


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_number_with_a_currency_keeps_its_point_under_a_decimal_comma(jobs):
    paths = [book(f"{n}.xlsx", Styled(1.234, EUROS), first_id=n) for n in range(2)]
    flags = ["--decimal-mark", ",", "--decimals", 3, "--jobs", jobs]
    assert counted(run(*paths, *flags)) == 2 * 1234


def test_a_merged_amount_has_its_currency_in_each_row():
    rows = [NAMES, [1, "a", 1, Styled(5, EUROS)], [2, "a", 1], [3, "a", 1, Styled(7, DOLLARS)]]
    path = write_workbook("a.xlsx", {"s": rows}, merged=["D2:D3"])
    run(path, "--only", "amount (currency)=EUR")
    assert totals() == {"a": (2, 2, 500)}


@pytest.mark.parametrize("code", ["[h]:mm", '"10"000'])
def test_neither_a_duration_nor_a_digit_in_quotes_changes_a_number(code):
    assert counted(run(book("a.xlsx", Styled(2, code)))) == 200
