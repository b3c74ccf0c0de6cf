"""--period, and how a cell becomes a day."""

import zoneinfo
from datetime import datetime

import pytest
from exports import cents, fates, refusal, run, save
from helpers import cli, kinds, write

import lineage

DATED = "order_id,shop,qty,amount,order_date"
DAY_FIRST = {"date_format": "%d/%m/%Y"}
SEOUL = {"timezone": "+09:00"}
needs_zones = pytest.mark.skipif(not zoneinfo.available_timezones(), reason="no time zones")


def run_on(cell, **options):
    return lineage.run(write("a.csv", f'{DATED}\n1,a,1,5,"{cell}"\n'), **options)


@pytest.mark.parametrize(
    ("period", "first", "last"),
    [
        ("2026", "2026-01-01", "2026-12-31"),
        ("2026-Q1", "2026-01-01", "2026-03-31"),
        ("2026-Q4", "2026-10-01", "2026-12-31"),
        ("2024-02", "2024-02-01", "2024-02-29"),
        ("2026-03-14", "2026-03-14", "2026-03-14"),
        ("2025-Q4..2026-02", "2025-10-01", "2026-02-28"),
        ("2026-03-14..2026", "2026-03-14", "2026-12-31"),
    ],
)
def test_a_period_holds_its_first_and_last_day(period, first, last):
    start, end = (datetime.fromisoformat(day).toordinal() for day in (first, last))
    days = [datetime.fromordinal(day).date() for day in (start - 1, start, end, end + 1)]
    rows = " ".join(f"{n},a,1,5,{day}" for n, day in enumerate(days))
    manifest = run(rows, header=DATED, period=period)["manifest"]
    assert manifest["params"]["period"] == [first, last]
    assert fates() == ["out_of_period", "counted", "counted", "out_of_period"]
    assert lineage.run("d", period=[first, last])["manifest"]["run_id"] == manifest["run_id"]


@pytest.mark.parametrize(
    "flags",
    [
        *(
            f"--period {p}"
            for p in ["26", "2026-13", "2026-Q5", "2026-02-30", "2027..2026", "2026.."]
        ),
        *(f"--period 2026 --timezone {zone}" for zone in ["Mars/Base", "+25:00", "Asia"]),
        *(f"--period 2026 --date-format {codes}" for codes in ["%Q", "%d/%m", "dd/mm/yyyy"]),
        "--period 2026 --source-timezone UTC",
    ],
)
def test_a_wrong_option_is_exit_2(flags):
    assert cli("run", save("1,a,1,5,2026-03-01", header=DATED), *flags.split()).code == 2


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        *((cell, {}) for cell in ["2026/3/1", "2026.03.01", "20260301", "２０２６－０３－０１"]),
        *((cell, {}) for cell in ["2026年3月1日", "2026년 3월 1일", "2026年3月1日 23:59"]),
        *((cell, {}) for cell in ["2026. 3. 1.", "2026/3/1 0:05", "20260301T235959Z"]),
        ("2026-03-01T23:59:59.999999999-05:00", {}),
        ("2026-03-01 00:00:00 +0900", {}),
        ("2026-02-28T15:00:00Z", SEOUL),
        ("2026-03-01 14:59:59 UTC", SEOUL),
        ("2026/2/28 10:00:00 -0500", SEOUL),
        ("2026-03-02T04:59Z", {"timezone": "-05:00"}),
        ("2026-03-01 23:00", SEOUL | {"source_timezone": "+09:00"}),
        ("2026-02-28 15:00", SEOUL | {"source_timezone": "UTC"}),
        ("2026-03-01T23:00+09:00", SEOUL | {"source_timezone": "UTC"}),
        ("2026-03-01", {"timezone": "-05:00", "source_timezone": "+09:00"}),
        ("01/03/2026", DAY_FIRST),
        ("1/3/2026", DAY_FIRST | {"timezone": "-05:00", "source_timezone": "+09:00"}),
        ("3/1/26", {"date_format": "%m/%d/%y"}),
        ("Sun, 1 March 2026", {"date_format": "%a, %d %B %Y"}),
        ("Feb 28, 2026 3:00 PM +0000", SEOUL | {"date_format": "%b %d, %Y %I:%M %p %z"}),
        ("Mar 1, 2026 12:30 AM -0500", SEOUL | {"date_format": "%b %d, %Y %I:%M %p %z"}),
        ("28.02.2026 15:00 UTC", SEOUL | {"date_format": "%d.%m.%Y %H:%M %Z"}),
        ("28.02.2026 15:00", SEOUL | {"date_format": "%d.%m.%Y %H:%M", "source_timezone": "UTC"}),
    ],
)
def test_the_first_of_march(cell, options):
    run_on(cell, period="2026-03-01", **options)
    assert cents() == {"a": 500}


@needs_zones
@pytest.mark.parametrize(
    ("cell", "zone", "source", "day"),
    [
        ("2026-03-01T04:30Z", "America/New_York", None, "2026-02-28"),
        ("2026-07-01T04:30Z", "America/New_York", None, "2026-07-01"),
        ("2026-01-31 10:30", "Asia/Seoul", "America/New_York", "2026-02-01"),
        ("2026-07-31 10:30", "Asia/Seoul", "America/New_York", "2026-07-31"),
    ],
)
def test_summer_time(cell, zone, source, day):
    run_on(cell, period=day, timezone=zone, source_timezone=source)
    assert cents() == {"a": 500}


def test_a_negative_offset_is_a_value_on_the_command_line():
    save("1,a,1,5,2026-04-01T04:00Z", header=DATED)
    assert cli("run", "d", "--period", "2026-03", "--timezone", "-05:00").code == 0
    assert cents() == {"a": 500}


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        *((cell, {}) for cell in ["", "01/03/2026", "13/03/2026", "26-03-01", "2026-03", "46082"]),
        *((cell, {}) for cell in ["2026-02-30", "2026-03-01 25:00", "2026-03-01 10:00 XYZ"]),
        ("2026-03-01", DAY_FIRST),
        ("03/13/2026", DAY_FIRST),
    ],
)
def test_any_other_date_is_a_bad_row_but_only_under_a_period(cell, options):
    ledger = run_on(cell, period="2026", bad_rows="skip", **options)["manifest"]["ledger"]
    assert ledger["rejected"]["rows"] == 1
    assert run_on(cell)["manifest"]["inputs"][0]["ignored_columns"] == ["order_date"]


def test_refusals_name_their_flags():
    assert "--date-format" in refusal("1,a,1,5,01/03/2026", header=DATED, period="2026")[1]
    assert "--column date=" in refusal("1,a,1,5", period="2026")[1]


def test_the_date_is_a_role():
    rows = "1,a,1,5,2026-03-31,2026-04-01"
    report = run(rows, header=f"{DATED},Paid", period="2026-04", columns={"date": "paid"})
    assert cents() == {"a": 500}
    assert "order_date" not in report["manifest"]["row_filters"]


def test_out_of_period_comes_between_superseded_and_excluded():
    rows = "1,a,0,5,2026-04-01 1,a,0,5,2026-04-01 2,a,0,5,2026-03-01"
    run(rows, header=DATED, period="2026-03", exclude={"shop": ["a"]})
    assert fates() == ["superseded", "out_of_period", "excluded"]


@pytest.mark.parametrize("duplicates", ["last", "last-drop"])
def test_a_correction_moves_an_order_out_of_march(duplicates):
    drops = "1,a,1,5,2026-03-31 2,a,1,7,2026-03-31", "1,a,1,5,2026-04-01"
    report = run(*drops, header=DATED, period="2026-03", duplicates=duplicates)
    assert cents() == {"a": 700}
    assert report["manifest"]["ledger"]["superseded"]["amount_cents"] == 500


@pytest.mark.parametrize(
    ("now", "options", "empty"),
    [
        ("2026-03-01T12:00Z", {}, []),
        ("2026-03-03T20:00Z", {}, ["2026-03-02"]),
        ("2026-03-03T20:00Z", SEOUL, ["2026-03-02", "2026-03-04"]),
        ("2026-09-01T00:00Z", {}, ["2026-03-02", "2026-03-04"]),
    ],
)
def test_empty_days_go_up_to_the_runs_date_and_are_not_stored(monkeypatch, now, options, empty):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(int(datetime.fromisoformat(now).timestamp())))
    rows = "1,a,1,5,2026-03-01 2,a,0,5,2026-03-03 3,a,1,5,2026-03-05"
    report = run(rows, header=DATED, period="2026-03-01..2026-03-05", **options)
    notes = [finding for finding in report["findings"] if finding["kind"] == "empty_days"]
    assert [note["severity"] for note in notes] == ["note"] * bool(empty)
    days = [f"2026-03-0{day}" for day in range(1, 6)]
    assert [day for day in days for note in notes if day in note["message"]] == empty
    assert "empty_days" not in kinds(report["manifest"])


def test_a_contract_reads_dates_by_the_date_format():
    write("c.toml", '[[required_columns]]\nname = "order_date"\ntype = "date"\n')
    run_on("01/03/2026", period="2026-03", contract="c.toml", conformed="r.jsonl", **DAY_FIRST)
    with open("r.jsonl", encoding="utf-8") as file:
        assert '"2026-03-01"' in file.read()
