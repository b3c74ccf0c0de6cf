"""overlap and similar_ids: one sale may be in two drops, and count twice. And the fill {cells}."""

import pytest
from answers import asked, prices, settled
from exports import attempt, save
from helpers import cli, only, totals, write

SUM = ["--duplicates", "sum"]
NO_IDS = "shop,qty,amount,item"
BY_ROW = ["--fill", "order_id={row}"]
BY_CELLS = ["--fill", "order_id={cells}"]


def allowing(outcome, kind):
    (words,) = [words for words in prices(outcome, kind) if words.startswith(f"--allow {kind}:")]
    return words.split()


def test_items_that_a_later_drop_repeats():
    save("7,a,1,1 7,a,1,2", "7,a,1,1 7,a,1,2 8,a,1,40")
    outcome = attempt(*SUM)
    assert prices(outcome, "overlap") == {
        "--duplicates last-drop": 4300,
        " ".join(allowing(outcome, "overlap")): 4600,
    }
    assert settled(attempt(*SUM, "--duplicates", "last-drop")) == 4300


@pytest.mark.parametrize("later", ["8,a,1,5", "7,b,1,5", "7,a,2,5", "7,a,1,6"])
def test_a_row_that_differs_in_one_figure_is_no_overlap(later):
    save("7,a,1,5", later)
    assert settled(attempt(*SUM)) == 500 + 100 * int(later[-1])


def test_rows_that_do_not_count_are_no_overlap():
    save("7,a,0,5 8,a,1,2", "7,a,0,5")
    assert settled(attempt(*SUM)) == 200


def test_allowing_one_overlap_hides_none_of_a_later_drop():
    save("7,a,1,5", "7,a,1,5 8,a,1,2")
    words = allowing(attempt(*SUM), "overlap")
    assert settled(attempt(*SUM, *words)) == 1200
    save("7,a,1,5", "7,a,1,5 8,a,1,2", "8,a,1,2 9,a,1,1")
    assert asked(attempt(*SUM, *words)) == ["overlap"]


def test_rows_without_ids_overlap_where_every_cell_is_equal():
    save("a,1,1,pen a,1,2,ink", "a,1,2,ink a,1,40,pad", header=NO_IDS)
    totals_by_words = prices(attempt(*BY_ROW), "overlap")
    assert totals_by_words.pop("--fill order_id={cells}") == 4300
    assert list(totals_by_words.values()) == [4500]
    assert settled(attempt(*BY_ROW, *BY_CELLS)) == 4300


@pytest.mark.parametrize("drops", [["a,1,2,ink a,1,2,ink"], ["a,1,2,ink", "a,1,2,pen"]])
def test_rows_without_ids_in_one_drop_or_with_another_cell_do_not(drops):
    save(*drops, header=NO_IDS)
    assert settled(attempt(*BY_ROW)) == 400


@pytest.mark.parametrize(("earlier", "later"), [(1, 1), (2, 3), (3, 1)])
def test_cells_counts_equal_rows_as_often_as_the_drop_that_has_most(earlier, later):
    save("a,1,2,ink " * earlier, "b,1,9,pad " + "a,1,2,ink " * later, header=NO_IDS)
    most = max(earlier, later)
    assert settled(attempt(*BY_CELLS)) == 200 * most + 900
    assert totals()["a"] == (most, most, 200 * most)
    assert cli("verify", "shops.csv").code == 0


def test_cells_do_not_run_together():
    save("a,1,2,x,yz", "a,1,2,xy,z", header=f"{NO_IDS},size")
    assert settled(attempt(*BY_CELLS)) == 400


def test_cells_know_a_row_under_reordered_columns():
    save("a,1,2,ink", header=NO_IDS)
    write("d/2.csv", "item,amount,qty,shop\nink,2,1,a\n")
    assert settled(attempt(*BY_CELLS)) == 200


def test_an_id_made_of_cells_shows_none_of_them():
    save("a,1,2,kim@example.org", header=NO_IDS)
    assert settled(attempt(*BY_CELLS)) == 200
    assert "example.org" not in cli("trace", "shops.csv", "--shop", "a", "--json").out


@pytest.mark.parametrize(
    ("one", "other"), [("0073", "73"), ("73", "073"), ("073", "0073"), ("73.0", "73"), ("0A", "A")]
)
def test_two_spellings_of_an_id(one, other):
    save(f"{one},a,1,5", f"{other},a,1,6")
    as_one, as_two = only(attempt().json, "similar_ids")["answers"]
    assert (as_one["arguments"][0], as_one["amount_cents"]) == ("--let", 600)
    assert settled(attempt(*as_one["arguments"], "--duplicates", "last")) == 600
    assert as_two["amount_cents"] == settled(attempt(*as_two["arguments"])) == 1100


def test_an_id_that_a_spreadsheet_gave_two_decimals():
    save("73,a,1,5", "73.00,a,1,6")
    assert asked(attempt()) == ["similar_ids"]


@pytest.mark.parametrize(
    "drops", [["073,a,1,5 73,a,1,6"], ["73,a,1,5", "730,a,1,6"], ["73,a,1,5", "73.5,a,1,6"]]
)
def test_ids_in_one_drop_or_with_other_digits_are_two_orders(drops):
    save(*drops)
    assert settled(attempt()) == 1100


def test_similar_ids_of_two_shops_under_a_key_are_two_orders():
    save("073,a,1,5", "73,b,1,6")
    assert settled(attempt("--key", "shop")) == 1100


def test_allowing_two_spellings_hides_none_of_a_later_drop():
    save("073,a,1,5", "73,a,1,6 074,a,1,1")
    words = allowing(attempt(), "similar_ids")
    save("073,a,1,5", "73,a,1,6 074,a,1,1", "74,a,1,2")
    assert asked(attempt(*words)) == ["similar_ids"]
