"""The rows that close a file: totals, and what only looks like one."""

import pytest
from answers import counted, ledger, offers, questions, run
from helpers import HEADER, cli, only
from internals import set_sizes

ORDERS = HEADER + "1,a,1,12.50\n2,b,1,7\n3,a,2,40\n"
FILLS = ["--fill", "order_id={row}", "--fill", "shop={above}", "--fill", "qty=1"]


def footers(outcome):
    return [found for found in outcome.json["findings"] if found["kind"] == "totals_row"]


def totals_without_and_with(outcome):
    """What the question about a totals row gives if the row is none of the orders, and if it is."""
    assert (outcome.code, list(questions(outcome.json))) == (1, ["totals_row"])
    answers = offers(questions(outcome.json)["totals_row"])
    assert [words.split()[0] for words in answers] in (
        ["--exclude", "--allow"],
        ["--where", "--allow"],
    )
    return tuple(answers.values())


@pytest.mark.parametrize("flags", [[], FILLS, ["--let", "amount = amount * 1"]], ids=len)
@pytest.mark.parametrize(
    "closing",
    [",,,59.50\n", "Sum,,4,59.5\n", ",All,,59.50\n\n", "Gross,,,59.50\n\n,Due,4,59.50\n,,,59.50\n"],
)
def test_each_closing_row_that_is_the_sum_is_rejected(closing, flags):
    outcome = run(ORDERS + closing, *flags)
    assert ledger(outcome) == {"counted": (3, 5950), "rejected": (closing.count("59.5"), 0)}
    assert footers(outcome)


def test_a_total_of_refunds_is_one_too():
    outcome = run(HEADER + "1,a,1,-1\n2,a,1,-2\n3,a,1,-4\n,,,(7.00)\n", *FILLS)
    assert ledger(outcome) == {"counted": (3, -700), "rejected": (1, 0)}


def test_the_sum_is_of_all_order_rows_whatever_their_fate():
    outcome = run(ORDERS + "4,a,0,0.50\n,,,60\n", *FILLS, "--exclude", "shop=b", "--min-qty", "1")
    assert (counted(outcome), ledger(outcome)["rejected"]) == (5250, (1, 0))


def test_two_rows_are_too_few_to_be_sure_of_a_total():
    outcome = run(HEADER + "1,a,1,3\n2,a,1,4\n3,,1,7\n", *FILLS)
    assert totals_without_and_with(outcome) == (700, 1400)


def test_a_closing_row_that_a_fill_completes_and_that_exceeds_all_others():
    outcome = run(ORDERS + "Total,,,65.45\n", *FILLS)
    (finding,) = footers(outcome)
    assert (totals_without_and_with(outcome), finding["line"]) == ((5950, 5950 + 6545), 5)
    assert all(figure in finding["message"] for figure in ["65.45", "59.50"])


def test_a_total_is_found_among_other_closing_rows():
    outcome = run(ORDERS + "Net,,,59.50\nTax,,,5.95\nGross,,,66.45\n", *FILLS)
    assert totals_without_and_with(outcome) == (5950, 5950 + 595 + 6645)
    assert "66.45" in outcome.err


@pytest.mark.parametrize("amount", ["39.99", "40"])
def test_an_ordinary_last_row_that_a_fill_completes_is_left_in_peace(amount):
    outcome = run(ORDERS + f"4,,1,{amount}\n", *FILLS)
    assert (outcome.code, footers(outcome)) == (0, [])


def test_without_a_fill_a_wrong_total_is_a_bad_row():
    outcome = run(ORDERS + ",,,59.51\n")
    assert (outcome.code, only(outcome.json, "bad_row")["line"]) == (1, 5)


def test_a_whole_order_that_equals_the_sum_counts():
    assert counted(run(ORDERS + "4,a,1,59.50\n")) == 2 * 5950


@pytest.mark.parametrize(
    "closing", ["too,many,cells,on,this,line\n4,a,4,59.50\n", "4,a,4,59.50\nPrinted today,,,\n"]
)
def test_a_skipped_line_does_not_hide_an_order_that_equals_the_sum(closing):
    assert totals_without_and_with(run(ORDERS + closing, "--bad-rows", "skip")) == (5950, 11900)


def test_an_order_that_equals_the_sum_is_no_suspect_if_the_total_includes_it():
    assert counted(run(ORDERS + "4,a,4,59.50\n,,,119\n")) == 11900


@pytest.mark.parametrize(
    ("formulas", "cents"),
    [
        (["--let", "amount = amount - 0.30"], 5950 - 3 * 30),
        (["--let", "amount = amount * qty"], 1250 + 700 + 8000),
        (["--let", "shop = 'web'", "--let", "order_id = join('w', order_id)"], 5950),
    ],
    ids=["fee", "product", "names"],
)
def test_a_formula_does_not_turn_a_total_into_an_order(formulas, cents):
    outcome = run(ORDERS + ",,4,59.50\n", *formulas)
    assert outcome.code == 1 or counted(outcome) == cents


def test_footers_of_a_drop_in_pieces(monkeypatch):
    set_sizes(monkeypatch, large_drop=100, piece=150)
    outcome = run(HEADER + "".join(f"{n},a,1,3\n" for n in range(99)) + "Total,,,297\n" * 2)
    assert ledger(outcome) == {"counted": (99, 29700), "rejected": (2, 0)}
    assert cli("verify", "shops.csv").code == 0


@pytest.mark.parametrize(
    "flags", [["--fill", "shop=a"], ["--let", "shop = 'a'"]], ids=["fill", "let"]
)
def test_a_total_in_a_file_without_shops_is_rejected(flags):
    outcome = run("order_id,qty,amount\n1,1,1\n2,1,2\n3,1,4\nTotal,3,7\n", *flags)
    assert ledger(outcome) == {"counted": (3, 700), "rejected": (1, 0)}


def test_a_trailer_line_does_not_hide_the_total_above_it():
    outcome = run(ORDERS + "Total,,4,59.50\nPrinted today\n", *FILLS, "--bad-rows", "skip")
    assert ledger(outcome) == {"counted": (3, 5950), "rejected": (2, 0)}


@pytest.mark.parametrize("fill", [[], ["--fill", "order_id={row}"]], ids=len)
def test_a_total_shows_by_the_blank_id_that_a_formula_makes(fill):
    text = "memo,shop,qty,amount\n#1,a,1,10\n#2,a,1,20\n#3,a,1,40\n合計,a,3,70\n"
    outcome = run(text, "--let", r'order_id = find("#(\d+)", memo)', *fill)
    assert ledger(outcome) == {"counted": (3, 7000), "rejected": (1, 0)}


def test_a_large_refund_does_not_hide_a_closing_row_that_exceeds_the_others():
    outcome = run(HEADER + "1,a,1,10\n2,a,1,-500\n3,a,1,40\nTotal,,3,50\n", *FILLS)
    assert totals_without_and_with(outcome) == (1000 - 50000 + 4000, 1000 - 50000 + 4000 + 5000)


@pytest.mark.parametrize(
    ("rows", "flags", "cents"),
    [
        (
            ["USD 10,", "USD 20,", "USD 30,", "USD 60,"],
            ["--let", r'amount = find("\d+", amount)'],
            6000,
        ),
        (["100,", "70,", "30,R", "140,"], ["--let", "amount = -amount if x else amount"], 14000),
        (["100,3", "50,2", "30,1", "174,"], ["--subtract", "x"], 17400),
    ],
    ids=["text", "refund", "fee"],
)
def test_a_total_may_sum_what_is_computed(rows, flags, cents):
    lines = (
        f"{n},{shop},1,{row}\n"
        for n, shop, row in zip([*"123", "Total"], [*"aaa", ""], rows, strict=True)
    )
    outcome = run("order_id,shop,qty,amount,x\n" + "".join(lines), "--fill", "shop=a", *flags)
    assert ledger(outcome) == {"counted": (3, cents), "rejected": (1, 0)}


def test_a_last_row_with_a_totals_label_for_an_id_is_asked_about():
    outcome = run(HEADER + "0,b,1,50\n" + ORDERS[len(HEADER) :] + "Total,a,4,59.50\n")
    assert totals_without_and_with(outcome) == (5000 + 5950, 5000 + 2 * 5950)


def test_a_filled_sum_of_two_rows_is_asked_about_though_one_is_larger():
    outcome = run(HEADER + "1,a,1,50\n2,a,1,-10\n,,2,40\n", *FILLS)
    assert totals_without_and_with(outcome) == (4000, 8000)


def test_a_fee_that_equals_the_fees_above_is_no_total():
    text = "order_id,shop,qty,amount,fee\n1,a,1,12,0\n2,a,1,25,0\n3,b,1,7,1\n4,b,1,9,1\n"
    assert counted(run(text, "--subtract", "fee")) == 100 * (12 + 25 + 7 + 9 - 2)


def test_a_skipped_row_is_not_one_of_the_three_that_a_total_needs():
    outcome = run(HEADER + "1,a,1,10\n2,a,1,10\n3,b,x,7\n4,b,1,20\n", "--bad-rows", "skip")
    assert (counted(outcome), footers(outcome)) == (4000, [])


def test_footers_are_found_where_no_row_has_a_shop():
    text = HEADER + "1,,1,10\n2,,1,20\n3,,1,5\nSubtotal,,3,35\nTotal,,3,35\n"
    assert counted(run(text, "--fill", "shop=a")) == 3500


def test_an_unlabelled_order_that_equals_the_computed_sum_is_not_rejected_unasked():
    text = HEADER + "1,a,1,10\n2,,1,10\n3,,1,10\n4,,3,10\n"
    outcome = run(text, "--fill", "shop={above}", "--unit-price")
    assert totals_without_and_with(outcome) == (3000, 6000)


@pytest.mark.parametrize(
    "rows", ["TOTAL-1,a,1,5\nTOTAL-2,a,1,7\n", "1,a,1,-10\n2,a,1,-20\n3,a,1,-40\n4,,1,-5\n"]
)
def test_numbered_ids_and_a_small_refund_look_like_no_total(rows):
    outcome = run(HEADER + rows, *FILLS)
    assert (outcome.code, footers(outcome)) == (0, [])


def test_a_later_item_that_equals_the_sum_is_not_rejected_unasked():
    text = HEADER + "1,a,1,10\n2,,1,10\n3,b,1,10\n4,,1,30\n"
    assert totals_without_and_with(run(text, "--fill", "shop={above}")) == (3000, 6000)


def test_the_largest_order_is_no_suspect_if_the_total_includes_it():
    outcome = run(HEADER + "1,a,1,3\n2,,1,4\n3,,1,9\nTotal,,3,16\n", *FILLS)
    assert ledger(outcome) == {"counted": (3, 1600), "rejected": (1, 0)}


def test_tax_between_two_labelled_totals_is_asked_about():
    outcome = run(ORDERS + "Subtotal,,,59.50\nTax,,,5.95\nTotal,,,65.45\n", *FILLS)
    assert totals_without_and_with(outcome) == (5950, 6545)


def test_leaving_a_total_out_spares_the_rows_that_share_its_id():
    text = "no,shop,qty,amount\n1,a,1,1\n2,a,1,2\n3,a,1,4\n3,a,3,7\n"
    outcome = run(text, "--column", "order_id=no", "--duplicates", "sum")
    assert totals_without_and_with(outcome) == (700, 1400)


def test_a_total_of_amounts_that_were_never_rounded():
    rows = "".join(f"{n},a,1,0.333333333333333\n" for n in range(300))
    outcome = run(f"{HEADER}{rows},,,100\n", "--round", "half-up")
    assert ledger(outcome) == {"counted": (300, 300 * 33), "rejected": (1, 0)}


def test_a_shop_called_total_may_be_allowed_for_every_night():
    question = only(run(ORDERS + "4,Total,1,5\n").json, "totals_row")
    assert "--allow totals_row:shop=Total" in offers(question)


def test_a_skipped_row_that_equals_only_two_others_keeps_its_money():
    outcome = run(HEADER + "1,a,1,3\n2,a,1,4\n3,,1,7\n", "--bad-rows", "skip")
    assert only(outcome.json, "rejected_money")["amount_cents"] == 700


@pytest.mark.parametrize(
    "label", ["GESAMT", "sum", "ＴＯＴＡＬ", "tOTAL", "\u1112\u1161\u11b8\u1100\u1168"]
)
def test_a_label_in_any_case_or_width_between_orders(label):
    rows = f"A,a,1,10\nB,a,1,20\nC,a,1,40\nX,{label},3,70\nD,a,1,5\n"
    assert counted(run(HEADER + rows)) == 1000 + 2000 + 4000 + 500
