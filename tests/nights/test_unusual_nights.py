"""The cron recipe is silent on an ordinary night, and has a word for every bad one."""

import os
import random
import re
import shutil
from pathlib import Path

import pytest
from helpers import HEADER, cli, kinds, only, rounds, sized, write
from nights import at, folder, keep, moment, warnings

import lineage

RECIPE = ["run", "in/", "--keep", "kept", "--quiet", "--allow", "input_changed"]
# Each shop's share of the orders, and its median order in cents.
SHOPS = {"giant": (65, 2500), "large": (24, 9000), "small": (10, 600), "rare": (1, 20000)}
INCIDENTS = {
    "half": lambda rows: rows[: len(rows) // 2],
    "hundredfold": lambda rows: [(shop, cents * 100) for shop, cents in rows],
    "one shop": lambda rows: [(shop, c * 100 if shop == "small" else c) for shop, c in rows],
    "shop gone": lambda rows: [row for row in rows if row[0] != "large"],
}


def trade(chance, night):
    """Weekends have six tenths of a weekday's orders, and all grows by half in 120 nights."""
    weekday = 0.6 if moment(night).weekday() > 4 else 1
    count = round(150 * weekday * 1.5 ** (night / 120) * chance.gauss(1, 0.07))
    shops = chance.choices(list(SHOPS), [share for share, _ in SHOPS.values()], k=count)
    return [(shop, round(SHOPS[shop][1] * chance.lognormvariate(0, 0.7))) for shop in shops]


def text(night, rows):
    lines = (f"{night}-{n},{shop},1,{cents / 100:.2f}\n" for n, (shop, cents) in enumerate(rows))
    return HEADER + "".join(lines)


def mailed(night, rows, name="orders.csv"):
    write(Path("in", name), text(night, rows))
    with at(night):
        done = cli(*RECIPE)
    assert (done.code, done.out) == (0, "")
    return done.err


@pytest.mark.parametrize("seed", rounds(1, 10))
def test_the_recipe_over_a_season(seed):
    chance = random.Random(seed)
    # 17 is a Saturday, and 24 must not be judged by it.
    bad = {9: "half", 12: "hundredfold", 13: "shop gone", 17: "half", 22: "one shop", 45: "half"}
    bad |= {52: "one shop", 66: "shop gone", 90: "one shop", 91: "hundredfold", 111: "half"}
    nights = set(range(1, sized(24, 120) + 1)) - {19, 20, 76, 77, 78, 100}
    expected = nights & {*bad, 21, 79, 101}  # these follow a gap
    loud = set()
    for night in sorted(nights):
        if mailed(night, INCIDENTS.get(bad.get(night), list)(trade(chance, night))):
            loud.add(night)
    assert loud >= expected
    assert len(loud - expected) <= sized(0, 2)


@pytest.mark.parametrize("seed", rounds(1, 5))
def test_a_folder_that_accumulates_dated_files(seed):
    chance = random.Random(seed)
    bad = {9: "hundredfold", 10: "half", 12: "shop gone", 13: "one shop"}
    loud = set()
    for night in range(1, sized(14, 60)):
        rows = INCIDENTS.get(bad.get(night), list)(trade(chance, night))
        if mailed(night, rows, f"{moment(night):%F}.csv"):
            loud.add(night)
    assert loud >= set(bad)
    assert len(loud - set(bad)) <= 1


STEADY = [("a", 1000), ("a", 3000), ("b", 500)] * 40  # 120 rows, at 15.00 an order


def unusual(night, rows=STEADY, name="orders.csv", **options):
    report = keep(night, text(night, rows), name, **options)
    return [found["message"] for found in report["findings"] if found["kind"] == "unusual_night"]


def figures(message):
    return [float(figure.replace(",", "")) for figure in re.findall(r"\d[\d,]*\.?\d*", message)]


@pytest.fixture(scope="module")
def fortnight(workspace):
    with pytest.MonkeyPatch.context() as patch:
        (home := workspace / "fortnight").mkdir()
        patch.chdir(home)
        assert not any(unusual(night) for night in range(1, 15))
    return home


@pytest.fixture
def steady(fortnight):
    """Nights 1 to 14 were all alike."""

    def share(source, target):  # a link is quicker, and safe for what is never written again
        (shutil.copy if os.stat(source).st_mode & 0o200 else os.link)(source, target)

    shutil.copytree(fortnight, ".", copy_function=share, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("rows", "tonight", "usual"),
    [
        (STEADY[:60], 60, 120),
        (STEADY * 3, 360, 120),
        ([], 0, 120),
        (INCIDENTS["hundredfold"](STEADY), 1500, 15),
        ([(shop, cents // 100) for shop, cents in STEADY], 0.15, 15),
        ([(shop, 5 if shop == "b" else cents) for shop, cents in STEADY], 0.05, 5),
        ([(shop, 0) for shop, _ in STEADY], 0, 15),
    ],
    ids=["half", "triple", "no rows", "hundredfold", "hundredth", "one shop", "no money"],
)
def test_it_gives_tonights_figure_and_the_usual_range(steady, rows, tonight, usual):
    told = [figures(message) for message in unusual(15, rows)]
    assert any(found[0] == tonight and found[-2] <= usual <= found[-1] for found in told)


def test_it_is_a_warning_under_keep_and_is_not_stored(steady):
    write("drops/orders.csv", text(15, STEADY[:30]))
    assert "unusual_night" not in kinds(lineage.run("drops"))
    report = keep(15)
    assert only(report, "unusual_night")["severity"] == "warn"
    for home in (".", folder(report)):
        assert "unusual_night" not in Path(home, "shops.manifest.json").read_text()
    assert warnings(keep(15, hour=3, allow="unusual_night")) == []
    assert "unusual_night" not in kinds(lineage.run("kept", out="all.csv", keep="kept"))


def test_it_takes_seven_nights_of_the_same_source():
    for night in range(1, 7):
        unusual(night)
    unusual(6, hour=9)  # a second run is no further night
    wrong = INCIDENTS["hundredfold"](STEADY)
    assert unusual(7, wrong) == []
    assert unusual(8, wrong, paths="other") == []
    assert unusual(8, wrong)


def test_flagged_nights_do_not_shift_the_range(steady):
    rows = INCIDENTS["hundredfold"](STEADY[:30])
    nights = [unusual(night, rows) for night in (15, 16, 17)]
    assert len(nights[0]) == 1 + 3  # rows, and money in all and in both shops
    assert nights == nights[:1] * 3
    assert unusual(18) == []


def test_a_change_that_lasts_a_week_is_the_new_usual(steady):
    told = [len(unusual(night, [("a", 200000)] * 30)) for night in range(15, sized(24, 60))]
    # Rows, money in all, money in a, and b gone.
    assert told == [4] * 7 + [0] * (len(told) - 7)


def test_a_gap_is_told_once_and_a_refused_night_is_none(steady):
    (message,) = unusual(18)
    assert "2026-01-15" in message and "2026-01-17" in message
    with pytest.raises(lineage.LineageError):
        keep(19, {1: "ten"})
    assert unusual(20) == []


def test_a_feed_that_rests_at_weekends_has_no_gap():
    workdays = [night for night in range(1, 14) if moment(night).weekday() < 5]
    assert not any(map(unusual, workdays))
    assert unusual(15)


def test_a_clock_that_was_set_back_makes_no_gap(steady):
    assert unusual(-400) == []
    assert unusual(15) == []


def test_a_night_without_a_delivery_does_not_shift_what_a_growing_folder_adds():
    for night in range(1, 11):
        if night in (2, 8):
            assert warnings(keep(night)) == ["nothing_new"]
        else:
            assert unusual(night, STEADY[:60], f"{night}.csv") == []


def test_a_folder_that_holds_the_last_five_days_is_judged_by_what_it_gains():
    for night in range(1, 10):
        Path(f"drops/{night - 5}.csv").unlink(missing_ok=True)
        assert unusual(night, STEADY, f"{night}.csv") == []
    Path("drops/5.csv").unlink()
    assert unusual(10, STEADY[:30], "10.csv")


def test_deleted_and_edited_runs_are_passed_over(steady):
    first, second, *_ = sorted(Path("kept").glob("[!.]*"))
    shutil.rmtree(first)
    (second / "shops.csv").unlink()
    assert unusual(15) == []
    assert unusual(16, STEADY[:30])


def test_a_refund_that_is_a_small_shops_only_row_is_ordinary(steady):
    assert unusual(15, [("a", 2000)] * 120 + [("b", -500)]) == []


def test_a_small_feed_may_vary_as_chance_has_it():
    counts = [10, 6, 13, 8, 12, 7, 11, 4, 15]
    assert not any(unusual(night, STEADY[:1] * rows) for night, rows in enumerate(counts, 1))


def test_a_file_that_holds_every_order_so_far_grows_as_usual():
    assert not any(unusual(night, STEADY[:30] * night) for night in range(1, 11))
    assert unusual(11, STEADY[:30])


def test_seven_times_the_money_is_unusual(steady):
    assert unusual(15, [(shop, 7 * cents) for shop, cents in STEADY])


def test_a_run_that_slips_past_midnight_misses_no_day(steady):
    assert unusual(15, hour=23) == []
    assert unusual(17, hour=0) == []
    assert unusual(19, hour=0)


def test_a_run_in_the_afternoon_does_not_hide_the_missed_night_after_it(steady):
    assert unusual(14, hour=15) == []
    assert unusual(16)


@pytest.mark.parametrize(("rows", "is_told"), [(79, True), (80, False), (240, False), (241, True)])
def test_rows_may_be_from_two_thirds_to_twice_the_usual(steady, rows, is_told):
    assert bool(unusual(15, (STEADY * 3)[:rows])) == is_told


@pytest.mark.parametrize(
    ("orders", "cents", "is_told"),
    [(5, 2500, False), (5, 2501, True), (5, 99, True), (4, 50, False)],
)
def test_money_may_be_five_times_off_and_four_orders_say_nothing(steady, orders, cents, is_told):
    assert bool(unusual(15, [("a", 2000)] * 110 + [("b", cents)] * orders)) == is_told
