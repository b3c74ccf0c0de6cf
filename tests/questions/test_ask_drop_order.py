"""drop_order: two drops disagree, and their names do not say which is later. And --in-order."""

import pytest
from answers import asked, prices, run, settled
from exports import attempt
from helpers import HEADER, cli, only, write


def deliver(older, newer, later_row="7,a,1,6"):
    return write(f"d/{older}", HEADER + "7,a,1,3\n"), write(f"d/{newer}", f"{HEADER}{later_row}\n")


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("day-9", "day-10"),
        ("part-a", "part-b"),
        ("2025-12-31", "2026-01-01"),
        ("x_20251231", "x_20260101"),
        ("x-2026-05-01T0930", "x-2026-05-01T1800"),
        ("x-2025-12", "x-2026-01"),
    ],
)
def test_counters_and_year_first_dates_give_the_order(older, newer):
    deliver(f"{older}.csv", f"{newer}.csv")
    assert settled(attempt()) == 600


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("march", "april"),
        ("sales", "sales (2)"),
        ("sales-old", "sales-new"),
        ("x-30112025", "x-01122025"),
        ("x-12312025", "x-01012026"),
        ("x-30.11.2025", "x-01.12.2025"),
        ("x-30-11-25", "x-01-12-25"),
        ("x-301125", "x-011225"),
        ("x-12-2025", "x-01-2026"),
        ("x-122025", "x-012026"),
        ("west-1", "east-2"),
    ],
)
def test_other_names_do_not(older, newer):
    paths = deliver(f"{older}.csv", f"{newer}.csv")
    outcome = attempt()
    assert asked(outcome) == ["drop_order"]
    assert "--in-order" in only(outcome.json, "drop_order")["message"]
    assert settled(cli("run", *paths, "--in-order", "--json")) == 600


def test_named_files_have_their_order_as_an_answer():
    outcome = cli("run", *deliver("march.csv", "april.csv"), "--json")
    assert prices(outcome, "drop_order") == {
        "--in-order": 600,
        "--allow drop_order:april.csv<march.csv": 300,
    }


@pytest.mark.parametrize("later_row", ["7,a,1,3", "8,a,1,3"])
def test_it_is_not_asked_where_the_order_changes_nothing(later_row):
    deliver("march.csv", "april.csv", later_row)
    assert settled(attempt()) == (300 if later_row[0] == "7" else 600)


@pytest.mark.parametrize("rule", ["last", "first", "last-drop", "sum"])
def test_only_a_sum_makes_the_order_irrelevant(rule):
    deliver("march.csv", "april.csv")
    assert asked(attempt("--duplicates", rule)) == ["drop_order"] * (rule != "sum")


def test_allowing_one_pair_hides_no_other():
    deliver("march.csv", "april.csv")
    allowing = ["--allow", "drop_order:april.csv<march.csv"]
    assert settled(attempt(*allowing)) == 300
    write("d/may.csv", HEADER + "7,a,1,12\n")
    assert asked(attempt(*allowing)) == ["drop_order"]


def test_in_order_outranks_the_names_and_is_recorded():
    older, newer = deliver("day-2.csv", "day-1.csv")
    manifest = cli("run", older, newer, "--in-order", "--json").json["manifest"]
    assert [drop["name"] for drop in manifest["inputs"]] == ["day-2.csv", "day-1.csv"]
    assert manifest["ledger"]["counted"]["amount_cents"] == 600
    assert manifest["params"]["in_order"] is True
    assert cli("verify", "shops.csv").code == 0
    assert cli("trace", "shops.csv", "--json").json["totals"]["amount_cents"] == 600


def test_in_order_says_nothing_of_the_files_within_a_folder():
    deliver("march.csv", "april.csv")
    assert asked(attempt("--in-order")) == ["drop_order"]


def test_in_order_ranks_folders():
    deliver("z/x.csv", "a/x.csv")
    assert settled(cli("run", "d/z", "d/a", "--in-order", "--json")) == 600


def test_kept_drops_take_the_order_of_their_nights():
    for path in deliver("march.csv", "april.csv"):
        assert cli("run", path, "--keep", "kept").code == 0
    assert settled(cli("run", "kept", "--out", "all.csv", "--json")) == 600


@pytest.mark.parametrize(
    ("older", "newer"),
    [("till2-2026-03-01", "till1-2026-03-02"), ("Q4-2025", "Q1-2026"), ("w52-2025", "w1-2026")],
)
def test_a_counter_that_contradicts_the_date_says_nothing(older, newer):
    run("order_id,shop,qty,amount\nA,s,1,100.00\n", name=f"{older}.csv")
    outcome = run("order_id,shop,qty,amount\nA,s,1,10.00\n", name=f"{newer}.csv")
    assert asked(outcome) == ["drop_order"]
