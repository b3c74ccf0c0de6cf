"""What differs between versions of Python, and must not show."""

import signal
from pathlib import Path

import pytest
from answers import counted, run
from helpers import HEADER, driver, kinds, only, spawn, totals, write
from internals import WHEN_SUMMING

DATED = "order_id,shop,qty,amount,order_date\n"


@pytest.fixture
def drops(scratch):
    for day in (1, 2, 3):
        write(f"d/{day}.csv", f"{HEADER}{day},a,1,{day}\n")
    return "d"


@pytest.mark.parametrize(
    "time",
    ["2026-04-30T24:00:00", "2026-04-30T24:00", "2026-04-30 24:00:00+00:00", "2026/4/30 24:00"],
)
@pytest.mark.parametrize("others", [0, 40], ids=["alone", "among others"])
def test_the_end_of_a_day_is_the_start_of_the_next(time, others):
    rows = "".join(f"{n},a,1,1,{time.replace('24:', '23:')}\n" for n in range(others))
    assert counted(run(f"{DATED}{rows}x,a,1,5,{time}\n", "--period", "2026-05")) == 500


@pytest.mark.parametrize("time", ["2026-04-30T24", "20260430T240000", "20260430T2400"])
def test_a_terse_end_of_a_day_is_refused(time):
    outcome = run(f"{DATED}1,a,1,5,{time}\n", "--period", "2026")
    assert (outcome.code, kinds(outcome.json)) == (1, ["bad_row"])


def test_the_end_of_a_day_is_no_timestamp_for_a_contract():
    contract = write("c.toml", 'required_columns = [{name = "order_date", type = "timestamp"}]')
    outcome = run(DATED + "1,a,1,5,2026-04-30T24:00:00\n", "--contract", contract)
    assert (outcome.code, only(outcome.json, "change_type")["line"]) == (1, 2)


@pytest.mark.parametrize("script", ["-", "unguarded.py"])
def test_workers_of_a_script_without_a_main_guard(drops, script):
    source = write("unguarded.py", f"import lineage\nlineage.run({drops!r}, jobs=2)\nprint('done')")
    assert spawn(script=script, input=source.read_bytes()) == (0, "done\n", "")
    assert totals() == {"a": (3, 3, 600)}


def test_ctrl_c_with_workers_that_start_in_the_usual_way(drops):
    script = driver(
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        + WHEN_SUMMING.format(f"os.killpg(0, {signal.SIGINT:d})")
    )
    outcome = spawn("run", drops, "--jobs", "2", "--json", script=script, start_new_session=True)
    assert (outcome.code, kinds(outcome.json)) == (2, ["interrupted"])
    assert not Path("shops.csv").exists()
