"""The sum of a kept folder reads each drop with the options and answers of its night."""

from pathlib import Path

import pytest
from answers import questions
from helpers import HEADER, cli, totals, write
from nights import asked, at, keep, money, prices, settled

import lineage

EXPORT = "id,shop,qty,amount,Status\n"
BY_ID = {"order_id": "id"}


@pytest.mark.parametrize(
    ("text", "options", "amount"),
    [
        ("order_id,shop,qty,amount,net\n1,a,1,9,7\n", {"columns": {"amount": "net"}}, 7),
        ("order_id,shop,qty,amount,fee\n1,a,1,9,2\n", {"subtract": ["fee"]}, 7),
        (HEADER + '1,a,1,"1.200,50"\n', {"decimal_mark": ","}, 1200.5),
        (HEADER + "1,a,1,$7\n", {"currency_sign": "$"}, 7),
        (HEADER + "1,a,1,0.255\n", {"round": "half-up"}, 0.26),
        (HEADER + "1,a,-1,-7\n", {"min_qty": None}, -7),
        (HEADER + "1,a,1,7\n2,a,1,x\n", {"bad_rows": "skip"}, 7),
        (HEADER + "1,a,1,7\n", {"let": "amount = amount * 2"}, 14),
        (HEADER + "1,a,1,7\n2,b,1,9\n", {"only": {"shop": ["a"]}}, 7),
        ((HEADER + "1,東京,1,7\n").encode("cp932"), {"encoding": "cp932"}, 7),
        ("qty,amount\n1,7\n", {"fill": {"shop": "x", "order_id": "{row}"}}, 7),
    ],
)
@pytest.mark.parametrize("night", [1, 2])
def test_a_nights_options_hold_for_its_drop_and_no_other(text, options, amount, night):
    for number in (1, 2):
        if number == night:
            keep(number, text, **options)
        else:
            keep(number, HEADER + "8,서울,1,100.50\n")
    assert settled() == amount + 100.5
    assert lineage.verify("all.csv")["ok"]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("not_revenue", EXPORT + "1,a,1,3.00,Paid\n2,a,1,50.00,Cancelled\n"),
        ("below_min_qty", EXPORT + "1,a,1,3.00,Paid\n2,a,-1,-50.00,Paid\n"),
        ("repeated_id", EXPORT + "1,a,1,3.00,Paid\n1,a,1,50.00,Paid\n"),
    ],
)
def test_each_answer_of_a_night_is_carried_into_the_sum(kind, text):
    words = ["run", write("drops/orders.csv", text).parent, "--column", "order_id=id"]
    answers = questions(cli(*words, "--json").json)[kind]["answers"]
    for number, answer in enumerate(answers):
        home = f"kept-{number}"
        assert cli(*words, "--keep", home, *answer["arguments"]).code == 0
        lineage.run(home, out="all.csv")
        assert money() == {"a": answer["amount_cents"] / 100}
    assert len(answers) > 1


def test_an_allowance_holds_though_the_newest_night_needed_none():
    keep(1, EXPORT + "1,a,1,50.00,Refunded\n", columns=BY_ID, allow="not_revenue:Status=Refunded")
    keep(2, EXPORT + "2,a,1,3.00,Paid\n", columns=BY_ID)
    assert settled() == 53


def test_one_nights_answer_does_not_settle_a_doubt_between_other_nights():
    keep(1, EXPORT + "1,a,1,50.00,Paid\n", "1.csv", columns=BY_ID, duplicates="last", paths="x")
    keep(2, EXPORT + "2,a,1,3.00,Paid\n", "2.csv", columns=BY_ID, paths="y")
    keep(3, EXPORT + "2,a,1,4.00,Paid\n", "3.csv", columns=BY_ID, paths="z")
    assert list(asked()) == ["repeated_id"]


def test_the_last_reading_of_a_drop_holds():
    keep(1, HEADER + "1,a,3,7\n")
    keep(1, hour=9, unit_price=True)
    assert settled() == 21


def test_a_drop_that_stays_in_the_folder_is_read_once_under_the_later_options():
    keep(1, HEADER + "1,a,3,7\n", "1.csv")
    keep(2, HEADER + "2,a,2,50\n", "2.csv", unit_price=True)
    assert settled() == sum(money("shops.csv").values()) == 21 + 100


def test_options_for_the_whole_run_are_the_newest_nights():
    keep(1, HEADER + "1,a,1,7\n")
    keep(2, HEADER + "1,b,1,50\n", key=["shop"], bom=True)
    assert settled() == 57
    assert Path("all.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_a_key_that_told_two_orders_apart_on_their_night_is_not_lost_in_silence():
    keep(1, HEADER + "1,a,1,7\n1,b,1,50\n", key=["shop"], duplicates="last")
    keep(2, HEADER + "2,a,1,100\n", duplicates="last")
    assert asked() or money() == {"a": 107, "b": 50}


def test_nights_that_differ_in_duplicates_are_asked_about():
    keep(1, HEADER + "1,a,1,1\n1,a,1,20\n", duplicates="sum")
    keep(2, {2: 300})
    assert sorted(prices(asked()["read_otherwise"])) == [320, 321]
    assert (settled("--duplicates", "sum"), settled("--duplicates", "last")) == (321, 320)


def test_nights_that_differ_in_duplicates_are_not_asked_about_where_no_id_repeats():
    keep(1, {1: 1}, duplicates="sum")
    keep(2, {2: 300})
    assert settled() == 301


def test_a_night_in_cents_can_be_given_a_source_afterwards():
    keep(1, {1: "10.00"}, "web.csv", paths="x")
    keep(2, {2: "1250"}, "till.csv", paths="y")
    assert list(asked()) == ["unit"]
    options = write("feed.toml", '[[source]]\nfiles = "till.csv"\ndecimals = 0')
    assert settled("--options", options) == 22.5


def test_each_nights_zone_and_format_of_dates_hold_under_a_period():
    dated = HEADER.strip() + ",order_date\n"
    keep(1, dated + "1,a,1,1,04/03/2026\n", date_format="%d/%m/%Y")
    keep(2, dated + "2,a,1,20,04/03/2026\n", date_format="%m/%d/%Y")
    keep(3, dated + "3,a,1,300,2026-03-31 20:00\n", timezone="+09:00", source_timezone="+00:00")
    assert (settled("--period", "2026-03"), settled("--period", "2026-04")) == (1, 320)


def test_a_kept_sum_of_nights_that_were_read_differently_stands_alone():
    keep(1, HEADER + "1,a,3,7\n", unit_price=True)
    keep(2, HEADER + "2,a,2,50\n")
    with at(3):
        home = lineage.run("kept", keep="kept", out="all.csv")["paths"]["kept"]
    assert totals(f"{home}/all.csv") == {"a": (2, 5, 7100)}
    assert lineage.verify(home)["ok"]
    assert settled() == 71


def test_a_key_in_another_spelling_is_the_same_key():
    keep(1, HEADER + "1,a,1,7\n1,b,1,50\n", key=["Shop"])
    keep(2, {2: 100}, key=["shop"])
    assert settled() == 157
