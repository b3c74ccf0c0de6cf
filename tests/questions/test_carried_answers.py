"""What a manifest records of the answers, and what --like makes of it."""

import pytest
from answers import asked, open_questions, prices, settled
from exports import EXPORT, MAPPED, attempt, save
from helpers import cli, editing_manifest, only

LIKE = ["--like", "model.csv"]
STATES = f"{EXPORT},state,payment"


def model(*flags):
    outcome = attempt(*flags, "--out", "model.csv")
    assert outcome.code == 0, outcome.err
    return outcome.json["manifest"]


def test_the_context_records_them_outside_the_run_id():
    save("1,a,1,5")
    bare = model()
    answered = model("--min-qty", "1", "--duplicates", "last", "--allow", "unit")
    assert (bare["context"]["given"], bare["context"].get("allow", [])) == ([], [])
    assert answered["context"]["given"] == ["duplicates", "min_qty"]
    assert answered["context"]["allow"] == ["unit"]
    assert answered["run_id"] == bare["run_id"]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("", ["repeated_id", "below_min_qty", "unit_price"]),
        ("--duplicates last", ["below_min_qty", "unit_price"]),
        ("--min-qty 1", ["repeated_id", "unit_price"]),
        ("--no-unit-price", ["repeated_id", "below_min_qty"]),
        ("--allow repeated_id --allow unit_price", ["below_min_qty"]),
    ],
)
def test_like_carries_what_was_said_and_no_default(flags, left):
    header = "order_id,shop,qty,price"
    save("1,a,1,5", header=header)
    model("--column", "amount=price", *flags.split())
    model(*LIKE)  # also through a second run
    save("1,a,2,5 1,a,3,6 2,a,0,1", header=header)
    assert asked(attempt(*LIKE)) == left


@pytest.mark.parametrize(("rule", "left"), [("last", ["repeated_id"]), ("first", [])])
def test_in_an_earlier_manifest_only_what_is_not_the_default_was_given(rule, left):
    save("1,a,1,5")
    model("--duplicates", rule)
    with editing_manifest("model.manifest.json") as manifest:
        del manifest["context"]["given"]
    save("1,a,1,5 1,a,1,6")
    assert asked(attempt(*LIKE)) == left


def test_answers_repeat_the_list_that_they_replace():
    save("1,a,1,1,test,ok 2,a,1,2,void,ok 3,a,1,4,ok,ok", header=STATES)
    model(*MAPPED, "--exclude", "state=test", "--allow", "not_revenue:state=void")
    save("1,a,1,1,test,ok 2,a,1,2,void,ok 3,a,1,4,ok,ok 4,a,1,80,failed,ok", header=STATES)
    totals = prices(attempt(*LIKE), "not_revenue")
    assert totals == {
        "--exclude state=test --exclude state=failed": 600,
        "--allow not_revenue:state=void --allow not_revenue:state=failed": 8600,
    }
    for words, total in totals.items():
        assert settled(attempt(*LIKE, *words.split())) == total


@pytest.mark.parametrize("second", range(3), ids=["exclude", "let", "allow"])
@pytest.mark.parametrize("first", range(3), ids=["exclude", "let", "allow"])
def test_two_answers_are_added_at_once(first, second):
    usual = "1,a,1,1,test,ok 2,a,1,2,void,ok 3,a,1,400,ok,ok"
    save(usual, header=STATES)
    doubling = ["--let", "paid = paid * 2"]
    model(*MAPPED, *doubling, "--exclude", "state=test", "--allow", "not_revenue:state=void")
    save(f"{usual} 4,a,1,10,refund,ok 5,a,1,30,ok,chargeback", header=STATES)
    one, other = open_questions(attempt(*LIKE))
    assert (one["column"], other["column"]) == ("state", "payment")
    words = one["answers"][first]["arguments"] + other["answers"][second]["arguments"]
    signs = [0, -1, 1]
    total = 2 * (40200 + 1000 * signs[first] + 3000 * signs[second])
    assert settled(attempt(*LIKE, *words)) == total
    assert cli("verify", "shops.csv").code == 0


def test_an_answer_after_an_answer():
    save("1,a,1,50,-1,-2", header="order_id,shop,qty,amount,fee,tax")
    model("--let", "amount = amount * 2")
    words = [*LIKE, "--subtract", "fee", "--subtract", "tax"]
    for _ in ("fee", "tax"):
        words += open_questions(attempt(*words))[0]["answers"][0]["arguments"]
    assert settled(attempt(*words)) == 10000 - 100 - 200


def test_a_column_to_subtract_joins_those_of_the_model():
    save("1,a,1,50,1,0.00", header=f"{EXPORT},fee,refunds")
    model(*MAPPED, "--subtract", "fee")
    save("1,a,1,50,1,8.00", header=f"{EXPORT},fee,refunds")
    answer = only(attempt(*LIKE).json, "not_revenue")["answers"][0]
    assert answer["amount_cents"] == settled(attempt(*LIKE, *answer["arguments"])) == 4100
