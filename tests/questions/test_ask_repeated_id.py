"""repeated_id: rows share an id, and nothing says what the second one is."""

import pytest
from answers import asked, prices, settled
from exports import EXPORT, MAPPED, attempt, cents, save
from helpers import only, write

DATED = "order_id,shop,qty,amount,order_date"


def test_two_rows_in_one_drop():
    save("7,a,1,3 8,a,1,50 7,a,2,6")
    outcome = attempt()
    assert prices(outcome, "repeated_id") == {
        "--duplicates sum": 300 + 5000 + 600,
        "--duplicates last": 5000 + 600,
        "--duplicates first": 300 + 5000,
    }
    question = only(outcome.json, "repeated_id")
    assert (question["file"], question["line"], question["rows"]) == ("1.csv", 2, 2)
    assert '"7"' in question["message"] and "1.csv:4" in question["message"]


def test_with_several_drops_the_last_drop_is_an_answer():
    save("7,a,1,1", "7,a,1,2 7,a,1,4")
    assert prices(attempt(), "repeated_id") == {
        "--duplicates sum": 700,
        "--duplicates last": 400,
        "--duplicates first": 100,
        "--duplicates last-drop": 200 + 400,
    }


@pytest.mark.parametrize(("rule", "total"), [("last", 600), ("first", 300), ("sum", 900)])
def test_a_given_rule_settles_it_even_if_it_is_the_default(rule, total):
    save("7,a,1,3 7,a,2,6")
    assert settled(attempt("--duplicates", rule)) == total


def test_another_shop_is_no_correction():
    save("7,a,1,3", "7,b,1,6")
    assert prices(attempt(), "repeated_id")["--key shop"] == 900
    assert settled(attempt("--key", "shop")) == 900


def test_a_key_settles_only_the_rows_that_it_tells_apart():
    save("7,a,1,3 7,b,1,6 7,b,1,12")
    assert prices(attempt("--key", "shop"), "repeated_id")["--duplicates last"] == 300 + 1200


@pytest.mark.parametrize("name", ["order_date", "date", "注文日"])
def test_another_day_is_no_correction(name):
    save("7,a,1,3,2026-05-01", "7,a,1,6,2026-05-02", header=f"order_id,shop,qty,amount,{name}")
    answers = only(attempt().json, "repeated_id")["answers"]
    (joining,) = [answer for answer in answers if answer["arguments"][0] == "--let"]
    assert joining["amount_cents"] == settled(attempt(*joining["arguments"])) == 900


@pytest.mark.parametrize("later", ["2026/5/1", "2026-05-01T18:00:00"])
def test_the_same_day_in_another_form_is_a_correction(later):
    save("7,a,1,3,2026-05-01", f"7,a,1,6,{later}", header=DATED)
    assert settled(attempt()) == 600


@pytest.mark.parametrize("later", ["7,a,1,-1", "7,a,-1,-1"])
def test_another_sign_is_no_correction(later):
    save("7,a,1,3", later)
    assert prices(attempt("--min-qty", "none"), "repeated_id")["--duplicates sum"] == 200


@pytest.mark.parametrize(
    ("changed", "new", "is_asked"), [(2, 0, False), (3, 3, True), (3, 4, False), (5, 5, True)]
)
def test_a_drop_that_changes_three_orders_and_half_of_its_ids(changed, new, is_asked):
    later = [f"{n},a,1,{20 + n}" for n in range(changed)] + [f"n{n},a,1,7" for n in range(new)]
    save(" ".join(f"{n},a,1,10" for n in range(6)), " ".join(later))
    outcome = attempt()
    assert asked(outcome) == ["repeated_id"] * is_asked
    total = prices(outcome, "repeated_id")["--duplicates last"] if is_asked else settled(outcome)
    assert total == 100 * (sum(range(20, 20 + changed)) + 10 * (6 - changed) + 7 * new)


def test_a_correction_to_nothing_does_not_hide_another_sign():
    save("7,a,1,3", "7,a,1,0", "7,a,1,-1")
    assert asked(attempt()) == ["repeated_id"]


def test_a_copy_in_one_plain_drop_is_a_resend_only_if_every_cell_is_equal():
    header = "order_id,shop,qty,amount,item"
    save("7,a,1,3,pen 7,a,1,3,pen", header=header)
    assert settled(attempt()) == 300
    save("7,a,1,3,pen 7,a,1,3,ink", header=header)
    assert prices(attempt(), "repeated_id")["--duplicates sum"] == 600


@pytest.mark.parametrize(
    ("drops", "both"),
    [
        (["7,a,1,3,x 7,a,1,3,x"], 600),
        (["7,a,1,3,x", "7,a,1,6,x"], 900),
        (["7,a,1,3,x", "7,a,1,3,y"], 600),
    ],
    ids=["a copy in one drop", "a later amount", "a later cell"],
)
def test_of_an_export_nothing_is_assumed(drops, both):
    save(*drops, header=f"{EXPORT},item")
    assert prices(attempt(*MAPPED), "repeated_id")["--duplicates sum"] == both


def test_a_later_export_may_repeat_a_row_with_its_columns_in_another_order():
    save("7,a,1,3 8,a,1,6", header=EXPORT)
    write("d/2.csv", "paid,units,till,ref\n6,1,a,8\n12,1,a,9\n")
    assert settled(attempt(*MAPPED)) == 300 + 600 + 1200


@pytest.mark.parametrize("flags", ["--column qty=", "--fill shop=a", "--let amount=amount*1"])
def test_an_option_on_one_of_the_four_columns_makes_an_export(flags):
    save("7,a,1,3", "7,a,1,6")
    assert asked(attempt(*flags.split())) == ["repeated_id"]


def test_where_a_plain_drop_and_an_export_share_an_id_the_exports_rule_holds():
    write("d/1.csv", f"{EXPORT}\n7,a,1,3\n")
    write("d/2.csv", "order_id,shop,qty,amount\n7,a,1,6\n")
    columns = '["order_id=ref", "shop=till", "qty=units", "amount=paid"]'
    write("feed.toml", f'[[source]]\nfiles = "1.csv"\ncolumn = {columns}\n')
    assert prices(attempt("--options", "feed.toml"), "repeated_id")["--duplicates sum"] == 900


def test_rows_that_count_in_no_reading_raise_nothing():
    save("7,test,1,3 7,test,1,6 8,a,1,12 9,a,0,1 9,a,0,2")
    assert settled(attempt("--exclude", "shop=test")) == 1200


def test_equal_totals_for_other_shops_are_still_another_output():
    save("7,a,1,3", "7,b,1,3")
    assert asked(attempt()) == ["repeated_id"]
    attempt("--allow", "repeated_id")
    assert cents() == {"b": 300}
