"""Times that name their zone in letters, and dates that strptime reads unevenly."""

from datetime import datetime, timedelta

import pytest
from answers import counted, offers, questions, run, warnings
from helpers import cli, only

HOURS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CDT": -5, "EST": -5, "EDT": -4, "UTC": 0}
HOURS |= {"GMT": 0, "CET": 1, "CEST": 2, "EET": 2, "JST": 9, "KST": 9, "AEST": 10}
JULY = ["--period", "2026-07"]


def dated(*times):
    """Rows of 1, 2, 4, ... cents, so that a total tells which of them count."""
    rows = (f'{n},a,1,{2**n}e-2,"{time}"\n' for n, time in enumerate(times))
    return "order_id,shop,qty,amount,order_date\n" + "".join(rows)


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S", "%b %d, %Y %I:%M:%S %p"])
def test_letters_stand_for_their_offset(form):
    # For each zone, the last second of June in UTC and the first of July.
    times = [
        f"{datetime(2026, 7, 1) + timedelta(hours=hours, seconds=second):{form}} {zone}"
        for zone, hours in HOURS.items()
        for second in (-1, 0)
    ]
    flags = ["--date-format", f"{form} %Z"] if "%b" in form else []
    outcome = run(dated(*times), *JULY, "--timezone", "UTC", *flags)
    assert (counted(outcome), warnings(outcome)) == (sum(2 * 4**n for n in range(len(HOURS))), [])


@pytest.mark.parametrize("zone", ["CST", "IST", "BST"])
def test_letters_with_several_meanings_matter_only_if_the_time_must_move(zone):
    text = dated(f"2026-07-31 23:30 {zone}")
    assert counted(run(text, *JULY)) == 1
    outcome = run(text, *JULY, "--timezone", "UTC")
    message = only(outcome.json, "bad_row")["message"]
    assert (outcome.code, zone in message) == (1, True)
    assert run(text, *JULY, "--timezone", "UTC", "--date-format", "%Y-%m-%d %H:%M %Z").code == 1


def test_letters_that_the_format_spells_out_are_never_ignored_in_silence():
    flags = [*JULY, "--timezone", "UTC", "--date-format"]
    times = dated("2026-07-01 08:59 JST", "2026-07-01 09:00 JST")
    assert counted(run(times, *flags, "%Y-%m-%d %H:%M JST")) == 2
    outcome = run(times.replace("JST", "CST"), *flags, "%Y-%m-%d %H:%M CST")
    assert offers(questions(outcome.json)["timezone_unused"]) == {"--source-timezone UTC": 1 + 2}


def test_unknown_letters_are_not_taken_for_no_zone():
    outcome = run(dated("2026-07-31 23:30 QQT"), *JULY, "--timezone", "UTC")
    assert (outcome.code, only(outcome.json, "bad_row")["line"]) == (1, 2)


@pytest.mark.parametrize("source", [[], ["--source-timezone", "+03:00"]])
def test_a_z_that_ends_the_format_is_utc(source):
    text = dated("01/07/2026 04:59Z", "01/07/2026 05:00Z", "01/08/2026 04:59Z")
    flags = ["--date-format", "%d/%m/%Y %H:%MZ", "--timezone=-05:00", *source]
    outcome = run(text, *JULY, *flags)
    assert (counted(outcome), warnings(outcome)) == (2 + 4, [])


@pytest.mark.parametrize(
    ("time", "form", "day"),
    [
        ("2DEC2026", "%d%b%Y", "2026-12-02"),
        ("21feb2026", "%d%b%Y", "2026-02-21"),
        ("1Oct26", "%d%b%y", "2026-10-01"),
        ("3November2026", "%d%B%Y", "2026-11-03"),
        ("2026Jan12", "%Y%b%d", "2026-01-12"),
        ("2026-12-31T24:00:00", None, "2027-01-01"),
        ("2028-02-28 24:00", None, "2028-02-29"),
        ("2026-06-30T24:00:00.000Z", None, "2026-07-01"),
    ],
)
def test_days(time, form, day):
    assert counted(run(dated(time), "--period", day, *["--date-format", form] * bool(form))) == 1


@pytest.mark.parametrize("time", ["2026-07-01T24:00:01", "2026-07-01T24:30"])
def test_no_time_is_later_than_the_end_of_its_day(time):
    assert only(run(dated(time), *JULY).json, "bad_row")["line"] == 2


def test_the_end_of_a_day_moves_with_its_offset():
    text = dated("2026-06-30T24:00:00+01:00", "2026-06-30T24:00:00Z")
    assert counted(run(text, *JULY, "--timezone", "UTC")) == 2


@pytest.mark.parametrize(
    ("times", "flags", "asks"),
    [
        (["2026-07-31 23:00"], JULY, True),
        (["2026-07-31", "2026-07-31T23:00:00"], JULY, True),
        (["31.07.2026 23:00"], [*JULY, "--date-format", "%d.%m.%Y %H:%M"], True),
        (["2026-07-31 23:00"], [*JULY, "--source-timezone", "UTC"], False),
        (["2026-07-31 23:00", "2026-07-31T23:00:00+02:00"], JULY, False),
        (["2026-07-31T23:00:00+02:00", "2026-07-31 23:00"], JULY, False),
        (["2026-07-31 23:00\n", "2026-07-31T23:00Z", *["2026-07-31 23:00\n"] * 3], JULY, False),
        (["2026-07-31"], JULY, False),
        (["2026-07-15 23:00"], JULY, False),  # in July in every zone
    ],
)
def test_a_zone_that_moves_nothing(times, flags, asks):
    outcome = run(dated(*times), "--timezone", "+02:00", *flags)
    assert (outcome.code, list(questions(outcome.json))) == (asks, ["timezone_unused"] * asks)
    if asks:  # 23:00 in UTC is in August at +02:00
        everything, last = 2 ** len(times) - 1, 2 ** (len(times) - 1)
        assert offers(questions(outcome.json)["timezone_unused"]) == {
            "--source-timezone +02:00": everything,
            "--source-timezone UTC": everything - last,
        }


def test_an_offset_in_any_drop_is_a_use_of_the_zone():
    run(dated("2026-07-31T23:00:00Z").replace("\n0,", "\nx,"), name="b.csv")
    assert counted(run(dated("2026-07-31 23:00"), *JULY, "--timezone", "+02:00")) == 1


@pytest.mark.parametrize(
    ("digits", "form", "day"),
    [
        ("1252026", "%m%d%Y", None),  # 25 January or 5 December
        ("1122026", "%d%m%Y", None),
        ("2026113", "%Y%m%d", None),
        ("11226", "%d%m%y", None),
        ("2026-111", "%Y-%m%d", None),
        ("1252026 09:30", "%m%d%Y %H:%M", None),
        ("1252026 0930", "%m%d%Y %H%M", None),
        ("20261130930", "%Y%m%d%H%M", None),
        ("１２５２０２６", "%m%d%Y", None),
        ("01252026", "%m%d%Y", "2026-01-25"),
        ("3252026", "%m%d%Y", "2026-03-25"),
        ("1302026", "%m%d%Y", "2026-01-30"),
        ("342026", "%m%d%Y", "2026-03-04"),
        ("2532026", "%d%m%Y", "2026-03-25"),
        ("1/2/2026", "%d/%m/%Y", "2026-02-01"),
    ],
)
def test_digits_are_a_date_only_if_they_split_in_one_way(digits, form, day):
    outcome = run(dated(digits), "--period", day or "2026", "--date-format", form)
    if day:
        assert counted(outcome) == 1
    else:
        assert (outcome.code, "ambiguous" in only(outcome.json, "bad_row")["message"]) == (1, True)


@pytest.mark.parametrize(
    ("zone", "letters"),
    [
        ("Asia/Manila", "PST"),
        ("America/Los_Angeles", "PDT"),
        ("Asia/Shanghai", "CST"),
        ("Asia/Kolkata", "IST"),
        ("Europe/Dublin", "IST"),
        ("Europe/London", "BST"),
        ("America/Havana", "CDT"),
        ("Africa/Lagos", "WAT"),
        ("Asia/Makassar", "WITA"),
    ],
)
def test_the_named_zones_own_letters_move_nothing(zone, letters):
    times = ["06-30 23:59", "07-01 00:00", "07-31 23:59", "08-01 00:00"]
    text = dated(*(f"2026-{time} {letters}" for time in times))
    assert counted(run(text, *JULY, "--timezone", zone)) == 2 + 4


def test_the_source_zones_own_letters_outrank_the_common_meaning():
    text = dated("2026-07-01 07:59 PST", "2026-07-01 08:00 PST")
    assert counted(run(text, *JULY, "--timezone", "UTC", "--source-timezone", "Asia/Manila")) == 2


@pytest.mark.parametrize(
    ("ending", "codes"),
    [
        *((ending, None) for ending in ("-0600 CST", "-06:00 (CST)", "-0600 JST", "-0600 GALT")),
        ("-0600 CST", "%z"),
        ("-0600 CST", "%z %Z"),
        ("-0600 GALT", "%z %Z"),
    ],
)
def test_an_offset_outranks_letters(ending, codes):
    text = dated(f"2026-06-30 17:59:59 {ending}", f"2026-06-30 18:00:00 {ending}")
    flags = ["--date-format", f"%Y-%m-%d %H:%M:%S {codes}"] if codes else []
    assert counted(run(text, *JULY, "--timezone", "UTC", *flags)) == 2


def test_a_second_period_is_refused_with_the_form_of_a_range():
    outcome = run(dated("2026-07-02"), *JULY, "--period=2026-08")
    assert (outcome.code, ".." in outcome.err) == (2, True)


def test_a_second_grouping_is_refused():
    assert run(dated("2026-07-02")).code == 0
    outcome = cli("trace", "shops.csv", "--by", "date", "--by", "shop")
    assert (outcome.code, "--by" in outcome.err) == (2, True)


def test_the_letters_of_the_source_zone_are_known_too():
    drop = "order_id,shop,qty,amount,order_date\n1,a,1,5,2026-03-01 08:00 WIT\n"
    zones = ["--timezone", "UTC", "--source-timezone", "Asia/Jayapura"]
    assert counted(run(drop, "--period", "2026-02-28", *zones)) == 500  # +09:00, so 23:00 in UTC
