"""trace --by: what a total is made of."""

import csv
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from answers import run
from helpers import cli, rewrite, rounds, write

import lineage

DROP = """order_id,shop,qty,amount,Paid By,order_date,same
1,a,1,999,card,2026-07-01,x
1,a,1,30,cash,2026-07-01T23:30:00Z,x
2,b,1,-80,bank,2026/7/2,x
3,a,1,15,cash,2026-07-01 08:00,x
4,b,1,4,,2026-07-02,x
5,a,0,500,gift,2026-07-03,x
"""
LAST = ["--duplicates", "last"]


def groups(*flags):
    outcome = cli("trace", "shops.csv", "--by", *flags, "--json")
    assert outcome.code == 0
    return [(one["value"], one["rows"], one["amount_cents"]) for one in outcome.json["groups"]]


@pytest.mark.parametrize("name", ["Paid By", "paid_by"])
def test_counted_money_is_largest_first_whatever_its_sign(name):
    run(DROP, *LAST)
    assert groups(name) == [("bank", 1, -8000), ("cash", 2, 4500), ("", 1, 400)]
    assert groups(name, "--shop", "b") == [("bank", 1, -8000), ("", 1, 400)]


@pytest.mark.parametrize(
    ("flags", "days"),
    [
        ([], [("2026-07-01", 2, 4500), ("2026-07-02", 2, -7600)]),
        (
            ["--period", "2026", "--timezone", "+01:00"],
            [("2026-07-01", 1, 1500), ("2026-07-02", 3, -4600)],
        ),
    ],
)
def test_by_date_takes_the_day_as_the_run_does(flags, days):
    run(DROP, *LAST, *flags)
    assert groups("date") == days


def test_a_day_that_cannot_be_read_is_shown():
    run(DROP.replace("2026/7/2", "soon"), *LAST)
    outcome = cli("trace", "shops.csv", "--by", "date")
    assert (outcome.code, "a.csv:4" in outcome.err, "soon" in outcome.err) == (2, True, True)


def test_a_star_takes_the_columns_with_2_to_20_values():
    rows = "".join(f"{n},a,1,1,{n % 2},{n % 20},{n % 21}\n" for n in range(42))
    run("order_id,shop,qty,amount,two,twenty,more\n" + rows)
    sums = Counter()
    for group in lineage.trace("shops.csv", by="*")["groups"]:
        sums[group["column"]] += group["amount_cents"]
    assert sums == {"two": 4200, "twenty": 4200}


def test_the_terminal_shows_twenty_and_the_rest_as_one_line():
    run("order_id,shop,qty,amount\n" + "".join(f"id{n:02},a,1,{n}.01\n" for n in range(1, 26)))
    shown = cli("trace", "shops.csv", "--by", "order_id").out
    assert [n for n in range(1, 26) if f"id{n:02}" in shown] == list(range(6, 26))
    assert ("15.05" in shown, len(groups("order_id"))) == (True, 25)  # 1.01 + ... + 5.01


def test_a_drop_that_lacks_the_column_has_it_blank():
    write("d/b.jsonl", '{"order_id": 9, "shop": "a", "qty": 1, "amount": 100}\n')
    run(DROP, *LAST)
    assert groups("Paid By")[0] == ("", 2, 10400)


def test_an_unknown_column_is_refused_with_the_known_ones():
    run(DROP, *LAST)
    outcome = cli("trace", "shops.csv", "--by", "channel")
    assert (outcome.code != 0, "Paid By" in outcome.err) == (True, True)


def test_only_the_recorded_bytes_answer():
    run(DROP, *LAST)
    rewrite("d/a.csv", "bank", "card")
    assert cli("trace", "shops.csv", "--by", "Paid By").code == 1


def test_a_report_holds_the_groups():
    run(DROP, *LAST)
    assert cli("trace", "shops.csv", "--by", "Paid By", "--report", "by.csv").code == 0
    rows = list(csv.reader(Path("by.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert (len(rows), "bank" in rows[1], "cash" in rows[2]) == (4, True, True)


@pytest.mark.parametrize("seed", rounds(2, 100))
def test_groups_of_random_drops(seed):
    rng = random.Random(seed)
    rows = [
        (rng.randrange(30), rng.randrange(3), rng.randint(-99, 99), rng.choice("wxyz"))
        for _ in range(60)
    ]
    for day in (0, 1):
        lines = (f"{n},a,{qty},{amount},{k}\n" for n, qty, amount, k in rows[30 * day :][:30])
        write(f"d/{day}.csv", "order_id,shop,qty,amount,k\n" + "".join(lines))
    lineage.run("d", duplicates="last")
    sums = Counter()
    for _, qty, amount, k in {row[0]: row for row in rows}.values():
        if qty:
            sums[k] += 100 * amount
    assert {value: cents for value, _, cents in groups("k")} == dict(sums)


def test_rows_without_a_date_are_a_group():
    run("order_id,shop,qty,amount,order_date\n1,a,1,10,2026-07-01\n2,a,1,7,\n")
    groups = lineage.trace("shops.csv", by="date")["groups"]
    assert [(one["value"], one["amount_cents"]) for one in groups] == [
        ("", 700),
        ("2026-07-01", 1000),
    ]


def test_a_date_that_the_run_could_not_read_takes_a_new_run():
    run("order_id,shop,qty,amount,order_date\n1,a,1,10,03/01/2026\n")
    outcome = cli("trace", "shops.csv", "--by", "date")
    assert (outcome.code, "new run" in outcome.err) == (2, True)


def test_days_are_in_the_calendars_order_however_they_are_written():
    rows = "1,a,1,9,1/10/2026\n2,a,1,1,2/9/2026\n3,a,1,50,10/9/2026\n4,a,1,5,31/12/2025\n"
    run("order_id,shop,qty,amount,order_date\n" + rows, "--date-format", "%d/%m/%Y")
    days = ["2025-12-31", "2026-09-02", "2026-09-10", "2026-10-01"]
    assert [day for day, _, _ in groups("date")] == days
    shown = cli("trace", "shops.csv", "--by", "date", "--report", "by.html").out
    for text in (shown, Path("by.html").read_text(encoding="utf-8")):
        assert [day for day in re.findall(r"\d{4}-\d\d-\d\d", text) if day in days] == days


@pytest.mark.parametrize("flags", [[], ["--by", "date"], ["--by", "shop"]], ids=" ".join)
def test_an_order_in_two_shops_is_one_order(flags):
    rows = "1,a,1,1,2026-07-01\n1,b,1,2,2026-07-01\n1,c,1,4,2026-07-02\n2,a,1,9,2026-07-02\n"
    run("order_id,shop,qty,amount,order_date\n" + rows, "--duplicates", "sum")
    assert cli("trace", "shops.csv", *flags, "--json").json["totals"]["orders"] == 2
    assert "4 orders" not in cli("trace", "shops.csv", *flags).out


def test_the_terminal_shows_every_day():
    rows = "".join(f"{n},a,1,{n},2026-07-{n:02}\n" for n in range(1, 32))
    run("order_id,shop,qty,amount,order_date\n" + rows)
    assert "2026-07-31" in cli("trace", "shops.csv", "--by", "date").out


def test_a_column_may_have_any_name_on_a_page():
    run("order_id,shop,qty,amount,>a|{b}\n1,a,1,5,x\n")
    assert cli("trace", "shops.csv", "--by", ">a|{b}", "--report", "by.html").code == 0
    assert "5.00</td>" in Path("by.html").read_text(encoding="utf-8")
