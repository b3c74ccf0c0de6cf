"""below_min_qty, partly_excluded and no_match: a filter may not do what was meant."""

import pytest
from answers import asked, prices, settled
from exports import EXPORT, MAPPED, attempt, save
from helpers import only

STATE = "order_id,shop,qty,amount,state"
SUM = ["--duplicates", "sum"]


def test_a_negative_qty_with_money():
    save("1,a,1,30 2,a,-1,-6 3,a,0,1")
    assert prices(attempt(), "below_min_qty") == {"--min-qty none": 2500, "--min-qty 1": 3000}


def test_a_qty_of_0_with_money_is_asked_only_of_an_export():
    save("1,a,1,30 2,a,0,6")
    assert settled(attempt()) == 3000
    save("1,a,1,30 2,a,0,6", header=EXPORT)
    assert prices(attempt(*MAPPED), "below_min_qty") == {
        "--min-qty none": 3600,
        "--min-qty 1": 3000,
    }


@pytest.mark.parametrize(
    ("row", "flags", "total"),
    [
        ("2,a,-1,0", "", 3000),
        ("2,a,0,0", "", 3000),
        ("2,a,0,6", "--unit-price", 3000),
        ("2,b,-1,-6", "--exclude till=b", 3000),
        ("2,a,-1,-6", "--min-qty 1", 3000),
        ("2,a,-1,-6", "--min-qty 0", 3000),
        ("2,a,-1,-6", "--min-qty none", 2400),
        ("2,a,-1,-6", "--allow below_min_qty", 3000),
    ],
)
def test_no_question_without_money_or_with_an_answer(row, flags, total):
    save(f"1,a,1,30 {row}", header=EXPORT)
    assert settled(attempt(*MAPPED, *flags.split())) == total


@pytest.mark.parametrize(
    ("flags", "as_written"), [("--exclude state=test", 200 + 400 + 800), ("--only state=ok", 400)]
)
def test_a_state_on_the_first_line_of_an_order(flags, as_written):
    save("1,a,1,1,test 1,a,1,2, 2,a,1,4,ok 2,a,1,8,", header=STATE)
    totals = prices(attempt(*SUM, *flags.split()), "partly_excluded")
    assert totals == {"--fill state={order}": 1200, "--allow partly_excluded:state": as_written}
    for words, total in totals.items():
        assert settled(attempt(*SUM, *flags.split(), *words.split())) == total


@pytest.mark.parametrize(
    "drops", [["1,a,1,2, 1,a,1,1,test"], ["1,a,1,1,test", "1,a,1,2,"]], ids=["last", "earlier"]
)
def test_a_fill_that_cannot_reach_the_state_does_not_settle_it(drops):
    save(*drops, header=STATE)
    flags = [*SUM, "--exclude", "state=test"]
    assert asked(attempt(*flags)) == ["partly_excluded"]
    assert asked(attempt(*flags, "--fill", "state={order}")) == ["partly_excluded"]


@pytest.mark.parametrize(
    ("rows", "flags", "total"),
    [
        ("1,a,1,1,test 1,a,1,2,ok", "", 200),
        ("1,a,1,1,test 2,a,1,2,", "", 200),
        ("1,a,1,1,ok 1,a,1,2, 2,a,1,4,test", "", 300),
        ("1,a,1,1,test 1,a,0,2,", "", 0),
        ("1,a,1,1,test 1,a,1,2,", "--duplicates last", 200),
        ("1,b,1,1,test 1,b,1,2, 2,a,1,4,ok", "--exclude shop=b", 400),
    ],
)
def test_no_order_is_excluded_in_part(rows, flags, total):
    save(rows, header=STATE)
    assert settled(attempt(*SUM, "--exclude", "state=test", *flags.split())) == total


@pytest.mark.parametrize("value", ["sampel", "SAMPLES", "sampl"])
@pytest.mark.parametrize(("flag", "meant", "as_typed"), [("exclude", 3000, 3600), ("only", 600, 0)])
def test_a_value_that_occurs_only_in_a_near_spelling(flag, meant, as_typed, value):
    save("1,a,1,30,ok 2,a,1,6,Sample", header=STATE)
    typed = [f"--{flag}", f"state={value}"]
    totals = prices(attempt(*typed), "no_match")
    assert totals == {f"--{flag} state=Sample": meant, "--allow no_match:state=Sample": as_typed}
    for words, total in totals.items():
        assert settled(attempt(*typed, *words.split())) == total


def test_a_near_spelling_of_cancelled_is_one_question():
    save("1,a,1,30,ok 2,a,1,6,cancelled", header=STATE)
    outcome = attempt("--exclude", "state=canceled")
    (kind,) = asked(outcome)
    assert prices(outcome, kind)["--exclude state=cancelled"] == 3000


def test_a_near_spelling_of_refund_on_negative_money():
    save("1,a,1,30,ok 2,a,1,-6,Refund", header=STATE)
    outcome = attempt("--exclude", "state=refunds")
    assert asked(outcome) == ["no_match"]
    assert prices(outcome, "no_match")["--exclude state=Refund"] == 3000


@pytest.mark.parametrize(
    ("cell", "value"), [("sample", "gift"), ("unsent", "sent"), ("till-12", "till-11")]
)
def test_a_value_with_nothing_near_is_a_note(cell, value):
    save(f"1,a,1,30,{cell}", header=STATE)
    outcome = attempt("--exclude", f"state={value}")
    assert (settled(outcome), only(outcome.json, "no_match")["severity"]) == (3000, "note")


def test_a_near_spelling_in_rows_that_do_not_count_changes_nothing():
    save("1,a,1,30,ok 2,a,0,6,sample", header=STATE)
    assert settled(attempt("--exclude", "state=sampel")) == 3000


def test_a_misspelt_value_whose_rows_only_a_default_would_leave_out():
    save("1,a,1,50,sale 2,a,-1,-20,return", header=STATE)
    flags = ["--only", "state=sale", "--only", "state=retrun"]
    meant, _ = only(attempt(*flags).json, "no_match")["answers"]
    answered = attempt(*flags, *meant["arguments"])
    assert prices(answered, "below_min_qty") == {"--min-qty none": 3000, "--min-qty 1": 5000}
