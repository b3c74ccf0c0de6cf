"""mixed_zones and timezone_unused: on which day a row falls."""

import pytest
from answers import asked, prices, settled
from exports import attempt, save

DATED = "order_id,shop,qty,amount,order_date"
MAY = ["--period", "2026-05"]
# Order 1 is in May only at -04:00, and order 2 only at +02:00.
AT_BOTH_ENDS = "1,a,1,1,2026-06-01T01:00+02:00 2,a,1,2,2026-04-30T22:00-04:00 3,a,1,8,2026-05-09"


def test_offsets_that_are_hours_apart():
    save(AT_BOTH_ENDS, header=DATED)
    totals = prices(attempt(*MAY), "mixed_zones")
    assert (totals["--timezone -04:00"], totals["--timezone +02:00"]) == (900, 1000)
    assert sorted(totals.values()) == [800, 900, 1000]
    for words, total in totals.items():
        assert settled(attempt(*MAY, *words.split())) == total


def test_without_a_period_no_day_matters():
    save(AT_BOTH_ENDS, header=DATED)
    assert settled(attempt()) == 1100


@pytest.mark.parametrize(
    ("rows", "total"),
    [
        ("1,a,1,1,2026-06-01T00:30+02:00 2,a,1,2,2026-05-01T00:30+01:00", 200),
        ("1,a,1,1,2026-05-10T01:00+09:00 2,a,1,2,2026-05-20T22:00-04:00", 300),
    ],
    ids=["summer time", "far from the ends"],
)
def test_offsets_that_raise_nothing(rows, total):
    save(rows, header=DATED)
    assert settled(attempt(*MAY)) == total


def test_allowing_two_offsets_hides_no_third():
    save(AT_BOTH_ENDS, header=DATED)
    (words,) = [words for words in prices(attempt(*MAY), "mixed_zones") if "allow" in words]
    save(AT_BOTH_ENDS, "4,a,1,16,2026-05-01T01:00+09:00", header=DATED)
    assert asked(attempt(*MAY, *words.split())) == ["mixed_zones"]


def test_a_zone_that_moves_no_time():
    save("1,a,1,1,2026-05-31T20:00 2,a,1,2,2026-05-09T10:00", header=DATED)
    flags = [*MAY, "--timezone", "+09:00"]
    totals = prices(attempt(*flags), "timezone_unused")
    assert totals == {"--source-timezone +09:00": 300, "--source-timezone UTC": 200}
    for words, total in totals.items():
        assert settled(attempt(*flags, *words.split())) == total


@pytest.mark.parametrize("cell", ["2026-05-31", "2026-05-09T10:00", "2026-05-31T10:00Z"])
def test_a_zone_that_leaves_no_doubt(cell):
    save(f"1,a,1,1,{cell}", header=DATED)
    assert settled(attempt(*MAY, "--timezone", "+09:00")) == 100
