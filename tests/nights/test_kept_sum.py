"""Summing all the drops of a folder of kept runs."""

import gzip
import re
import shutil
from pathlib import Path

import pytest
from answers import offers, questions
from helpers import HEADER, cli, kinds, only, rewrite, totals, write
from nights import LOG, asked, drop, folder, keep, money, notes, prices, run_id, settled, warnings

import lineage


def total(paths="kept", **options):
    report = lineage.run(paths, out="all.csv", **options)
    assert lineage.verify("all.csv")["ok"]
    return report


def named(pattern="*/drops"):
    return sorted(Path("kept").glob(pattern))


def versions(*amounts):
    """One order that is corrected each night."""
    return [folder(keep(night, {1: amount})) for night, amount in enumerate(amounts, 1)]


def hashes(report):
    return [entry["sha256"] for entry in report["manifest"]["inputs"]]


@pytest.mark.parametrize("pattern", [None, "*/drops", "*/drops/orders.csv"])
@pytest.mark.parametrize(
    ("amounts", "order"),
    [
        ([5, 3, 8, 1, 7, 2], [5, 3, 8, 1, 7, 2]),
        ([1, 2, 1], [2, 1]),
        ([1, 1, 2, 3, 2, 2], [1, 3, 2]),
    ],
)
def test_versions_go_by_when_each_last_became_the_current_one(amounts, order, pattern):
    versions(*amounts)
    allowed = ["came_back"] if len(order) < len(amounts) else []
    inputs = total(named(pattern) if pattern else "kept", allow=allowed)["manifest"]["inputs"]
    assert [entry["amount_cents"] / 100 for entry in inputs] == order
    assert money() == {"a": order[-1]}


def test_names_come_before_times_and_a_drop_counts_once():
    keep(1, {1: 100}, "orders-10.csv")
    keep(2, {1: 20, 2: 3}, "orders-9.csv")
    keep(3, min_qty=None)
    for paths in ("kept", named()):
        total(paths)
        assert money() == {"a": 100 + 3}
        total(paths, duplicates="sum")
        assert money() == {"a": 100 + 20 + 3}


def test_a_drop_goes_by_its_first_name():
    keep(1, "order_id,qty,amount\n1,1,10\n", "east.csv", fill={"shop": "x"})
    Path("drops/east.csv").rename("drops/west.csv")
    keep(2, "order_id,qty,amount\n2,1,200\n", "north.csv", fill={"shop": "x"})
    total(fill={"shop": "x"}, glob=["e*"])
    assert money() == {"x": 10}
    assert cli("run", "kept", "--glob", "w*").code == 2
    assert cli("run", "kept", "--fill", "shop={folder}").code == 2


def test_a_renamed_drop_is_not_counted_twice_when_the_sum_fills_in_file_names():
    keep(1, "order_id,qty,amount\n1,1,10\n", "east.csv", fill={"shop": "x"})
    Path("drops/east.csv").rename("drops/west.csv")
    keep(2, "order_id,qty,amount\n2,1,200\n", "north.csv", fill={"shop": "x"})
    words = ["--fill", "shop={file}", "--duplicates", "sum"]
    assert list(asked(*words)) == ["overlap"]


def test_old_bytes_under_another_name_do_not_undo_a_correction():
    versions(10, 20)
    keep(3, paths=write("drops/backup.csv", drop({1: 10})))
    total()
    assert money() == {"a": 20}


def test_folders_and_rows_are_filled_as_on_the_night():
    options = {"glob": ["**/*.csv"], "fill": {"shop": "{folder}", "order_id": "{row}"}}
    for night, (shop, amount) in enumerate([("east", 1), ("west", 20), ("east", 300)], 1):
        keep(night, f"qty,amount\n1,{amount}\n", f"{shop}/orders.csv", **options)
    total(**options)
    assert money() == {"east": 301, "west": 20}
    total(fill=options["fill"], glob=["east/*"])
    assert money() == {"east": 301}


def test_a_drop_that_was_kept_again_as_an_archive_is_not_counted_twice():
    options = {"glob": ["**/*.csv*"], "duplicates": "sum"}
    keep(1, {1: 10}, **options)
    write("drops/archive/1.csv.gz", gzip.compress(drop({1: 10}).encode()))
    keep(2, {2: 200}, **options)
    total(duplicates="sum")
    assert money() == {"a": 210}


@pytest.mark.parametrize(("unlogged", "code"), [(0, 0), (1, 1), (2, 1)])
def test_within_one_second_only_the_log_knows_the_order(unlogged, code):
    keep(1, {1: 20})
    keep(1, {1: 10})
    write(LOG, "".join(LOG.read_text().splitlines(keepends=True)[unlogged:]))
    for paths in (["kept"], named()):
        done = cli("run", *paths, "--out", "all.csv", "--json")
        assert (done.code, list(questions(done.json))) == (code, ["unknown_sequence"] * code)
        assert not Path("all.csv").exists() if code else money() == {"a": 10}


def test_without_a_log_the_names_of_two_nights_drops_do_not_give_their_order():
    keep(1, {1: 20}, "b.csv")
    Path("drops/b.csv").unlink()
    keep(1, {1: 10}, "a.csv")
    assert settled() == 10
    LOG.unlink()
    assert list(asked()) == ["unknown_sequence"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda home: rewrite(home / "drops/orders.csv", "10", "90"),
        lambda home: (home / "drops/orders.csv").unlink(),
        lambda home: (home / "shops.manifest.json").unlink(),
    ],
    ids=["edited drop", "deleted drop", "deleted manifest"],
)
@pytest.mark.parametrize("pattern", [None, "*/drops"])
def test_a_damaged_kept_drop_stops_the_run(damage, pattern):
    write("drops/other.csv", drop({4: 4}))
    home = folder(keep(1, {1: 10}))
    keep(2, {2: 200})
    keep(3, {3: 3000})
    damage(home)
    outcome = cli("run", *(named() if pattern else ["kept"]), "--out", "all.csv")
    assert (outcome.code, home.name in outcome.err) == (1, True)
    assert not Path("all.csv").exists()


def test_a_damaged_drop_is_reported_when_one_kept_run_is_named():
    (home,) = versions(10)
    rewrite(home / "drops/orders.csv", "10", "90")
    assert "kept_damaged" in kinds(cli("run", home / "drops", "--out", "all.csv", "--json").json)


@pytest.mark.parametrize("is_logged", [True, False])
@pytest.mark.parametrize("which", ["all", "two nights", "one night"])
def test_a_run_made_from_kept_drops_adds_none(which, is_logged):
    first, second, _ = versions(10, 20, 30)
    before = hashes(total())
    paths = {"all": "kept", "two nights": [first / "drops", second / "drops"]}
    keep(9, paths=paths.get(which, first / "drops"), min_qty=None, out="again.csv")
    if not is_logged:
        LOG.unlink()
    report = total(allow=[] if is_logged else ["unknown_sequence"])
    assert (money(), hashes(report)) == ({"a": 30}, before)


def test_a_kept_sum_stands_alone():
    versions(5, 3, 8, 1)
    home = shutil.copytree(folder(keep(9, paths="kept")), "elsewhere")
    shutil.rmtree("kept")
    assert lineage.verify(f"{home}/shops.csv")["ok"]
    assert lineage.trace(f"{home}/shops.csv")["totals"]["amount_cents"] == 100


def test_the_drops_of_a_kept_sum_keep_their_order():
    versions(*range(1, 13))
    quarter = keep(20, paths="kept")
    again = total(named(f"{run_id(quarter)}/drops/*/drops"))
    assert hashes(again) == hashes(quarter)
    assert money() == {"a": 12}


def test_an_output_inside_the_folder_is_no_drop():
    versions(10, 20)
    for _ in range(2):
        lineage.run("kept", out="kept/all.csv")
        assert money("kept/all.csv") == {"a": 20}


def test_a_period_goes_by_the_orders_dates_and_not_by_the_nights():
    header = HEADER.strip() + ",order_date\n"
    keep(90, header + "1,a,1,1,2026-03-30\n2,a,1,20,2026-03-31\n")
    keep(91, header + "2,a,1,20,2026-04-01\n3,a,1,300,2026-03-31\n")
    assert list(asked("--period", "2026-Q1")) == ["repeated_id"]  # order 2 has moved to April
    total(period="2026-Q1", duplicates="last")
    assert money() == {"a": 301}


def test_clean_nights_give_no_finding():
    for night in (1, 2, 3):
        keep(night, {night: night})
    assert (total()["findings"], money()) == ([], {"a": 6})


@pytest.mark.parametrize(("period", "expected"), [(None, 1 + 3 * 10), ("2026-01-01", 1)])
def test_the_newest_nights_period_and_unit_price_are_not_those_of_the_sum(period, expected):
    header = HEADER.strip() + ",order_date\n"
    keep(1, header + "1,a,3,1,2026-01-01\n")
    keep(2, header + "2,a,3,10,2026-01-02\n", unit_price=True, period="2026-01-02")
    assert (warnings(total(period=period)), money()) == ([], {"a": expected})


def test_nights_of_two_folders_are_summed_together():
    keep(1, {1: 10})
    keep(2, {2: 200}, paths="other")
    assert (warnings(total()), money()) == ([], {"a": 210})


@pytest.mark.parametrize("gone", [0, 1, 2])
def test_run_gone(gone):
    amounts = [1, 20, 300]
    homes = [folder(keep(night, {night: amount})) for night, amount in enumerate(amounts, 1)]
    shutil.rmtree(homes[gone])
    ((kind, question),) = asked().items()
    assert (kind, prices(question)) == ("run_gone", [321 - amounts[gone]])
    assert homes[gone].name in question["message"]


@pytest.mark.parametrize("holder", ["drops", "kept"], ids=["a later night", "a kept sum"])
def test_a_deleted_run_is_not_missed_while_another_holds_its_drops(holder):
    first = folder(keep(1, {1: 10}, "1.csv"))
    if holder == "kept":
        Path("drops/1.csv").unlink()
    keep(2, {2: 200}, "2.csv")
    keep(3, paths=holder)
    shutil.rmtree(first)
    assert (warnings(total()), money()) == ([], {"a": 210})


@pytest.mark.parametrize("pattern", [None, "*/drops"])
@pytest.mark.parametrize("duplicates", ["last", "first", "last-drop"])
def test_resent_gives_the_total_with_and_without_the_dropped_orders(duplicates, pattern):
    keep(1, {1: 1, 2: 20, 3: 300, 4: 4000, 5: 50000})
    keep(2, {1: 1, 2: 20, 3: 300, 6: 600000})
    paths = named() if pattern else ["kept"]
    found = questions(cli("run", *paths, "--duplicates", duplicates, "--json").json)["resent"]
    assert prices(found) == [654321]
    assert "600,321.00" in found["message"]  # without orders 4 and 5


def test_an_order_that_came_back_is_not_counted_as_dropped():
    for night, ids in enumerate(["1234", "123", "1234"], 1):
        keep(night, dict.fromkeys(ids, night))
    assert settled("--duplicates", "last") == 4 * 3


@pytest.mark.parametrize(
    ("ids", "name"), [("1256", "orders.csv"), ("5678", "orders.csv"), ("123", "other.csv")]
)
def test_half_of_the_ids_or_another_name_is_not_resent(ids, name):
    keep(1, dict.fromkeys("1234", 1))
    Path("drops/orders.csv").unlink()
    keep(2, dict.fromkeys(ids, 10), name)
    assert "resent" not in kinds(total(duplicates="sum"))
    assert money() == {"a": 4 + 10 * len(ids)}


def test_resent_line_items_are_refused_until_last_drop_is_given():
    keep(1, HEADER + "1,a,1,1\n1,a,1,20\n2,a,1,300\n", duplicates="sum")
    keep(2, HEADER + "1,a,1,1\n1,a,1,20\n2,a,1,400\n", duplicates="sum")
    for paths in (["kept"], named()):
        outcome = cli("run", *paths, "--duplicates", "sum", "--out", "all.csv", "--json")
        assert (outcome.code, Path("all.csv").exists()) == (1, False)
        assert offers(only(outcome.json, "resent"))["--duplicates last-drop"] == 42100
    total(duplicates="last-drop")
    assert money() == {"a": 421}


def test_days_without_a_run_are_a_note():
    for night in (1, 2, 4, 5, 7):
        keep(night, {night: 1})
    keep(3, paths="kept", out="early.csv")
    report = total()
    assert warnings(report) == []
    assert re.findall(r"2026-\d\d-\d\d", notes(report)) == ["2026-01-03", "2026-01-06"]


@pytest.mark.parametrize("names", [["a.csv", "late/b.csv"], ["late/b.csv", "a.csv"]])
def test_drops_keep_the_order_that_their_night_gave_them(names):
    write(f"d/{names[0]}", HEADER + "1,a,1,10\n")
    write(f"d/{names[1]}", HEADER + "1,a,1,12\n")
    lineage.run([f"d/{name}" for name in names], in_order=True, keep="kept", out="night.csv")
    lineage.run("kept")
    assert totals() == totals("night.csv") == {"a": (1, 1, 1200)}


def test_equal_drops_that_only_their_names_told_apart_both_count():
    for shop in ("osaka", "tokyo"):
        write(f"d/{shop}.csv", "order_id,qty,amount\n1,1,10\n")
    lineage.run("d", keep="kept", fill={"shop": "{file}"}, key=["shop"], allow="overlap")
    total()
    assert money() == {"osaka": 10, "tokyo": 10}


def test_equal_rows_of_two_shops_are_no_overlap():
    for shop in ("osaka", "tokyo"):
        write(f"d/{shop}.csv", "order_id,qty,amount\n1,1,10\n")
    done = cli("run", "d", "--keep", "kept", "--fill", "shop={file}", "--key", "shop")
    assert done.code == 0, done.err
    assert money("shops.csv") == {"osaka": 10, "tokyo": 10}


@pytest.mark.parametrize(("source", "expected"), [("d", ["unread_file"]), ("kept", [])])
def test_a_stray_drop_that_hides_kept_runs_is_asked_about(source, expected):
    write(f"{source}/a.csv", HEADER + "1,a,1,10\n")
    lineage.run(source, keep="kept", out="night.csv")
    lineage.run("kept", keep="kept")
    write("kept/ledger.csv", HEADER + "2,a,1,12\n")
    assert list(asked()) == expected


def test_resent_drops_on_their_side_are_warned_of():
    for last in (3, 4):
        write("d/a.csv", HEADER + "".join(f"{n},a,1,10\n" for n in range(last)))
        lineage.run("d", keep="kept")
    outcome = cli("trace", "shops.csv", "--reconcile", "kept", "--json")
    assert (outcome.code, only(outcome.json, "resent")["severity"]) == (1, "warn")
    assert cli("trace", "shops.csv", "--reconcile", "kept", "--duplicates", "last-drop").code == 0


def test_a_drop_that_stays_does_not_overtake_an_overwritten_correction():
    write("drops/m.csv", drop({1: 99}))
    write("drops/z.csv", drop({1: 10}))
    keep(1, {2: 200}, "a.csv")
    write("drops/z.csv", drop({4: 4000}))
    keep(2, {3: 300}, "a.csv")
    assert settled() == 10 + 200 + 300 + 4000


def test_a_withdrawn_drop_stays_out_when_it_is_kept_again_as_an_archive():
    first = keep(1, {1: 10}, glob="**/*.csv*")
    write("drops/archive/1.csv.gz", gzip.compress(drop({1: 10}).encode()))
    keep(2, {2: 200}, glob="**/*.csv*")
    write("kept/.withdrawn", hashes(first)[0])
    assert settled() == 200


def test_named_drops_that_only_their_names_told_apart_both_count():
    options = {"fill": {"shop": "{file}"}, "key": ["shop"]}
    for night, shop in enumerate(["osaka", "tokyo"], 1):
        keep(night, "order_id,qty,amount\n1,1,10\n", f"{shop}.csv", paths=shop, **options)
    total(named(), **options)
    assert money() == {"osaka": 10, "tokyo": 10}


def test_a_resend_without_ids_is_known_by_its_lines():
    for night, amounts in enumerate([(1, 20, 300), (1, 20)], 1):
        rows = "".join(f"a,1,{amount},{night}\n" for amount in amounts)
        keep(night, f"shop,qty,amount,exported\n{rows}", fill={"order_id": "{row}"})
    assert "resent" in asked()


def test_equal_drops_that_a_night_was_told_to_count_both_count_in_the_sum():
    for name in ("a.csv", "b.csv"):
        write(f"twins/{name}", "order_id,shop,qty,amount\n1,east,1,5\n")
    night = lineage.run("twins", keep="kept", duplicates="sum", allow="overlap", out="night.csv")
    summed = lineage.run("kept", out="all.csv")
    counted = [one["manifest"]["ledger"]["counted"]["amount_cents"] for one in (night, summed)]
    assert counted == [2 * 500, 2 * 500]
