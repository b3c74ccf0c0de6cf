"""not_revenue: rows that count may be no sales."""

import pytest
from answers import asked, counted, prices, run, settled, warnings
from exports import EXPORT, MAPPED, attempt, save
from helpers import only, write

STATE = f"{EXPORT},state"
CANCELLED_AT = f"{EXPORT},Cancelled at\n1,a,1,30,\n2,a,1,6,2026-03-02 10:00\n"


def with_state(state, money="6", *flags, name="state"):
    return run(f"{EXPORT},{name}\n1,a,1,30,ok\n2,a,1,{money},{state}\n", *MAPPED, *flags)


@pytest.mark.parametrize(
    "state",
    [
        *["cancelled", "Canceled", "FAILED", "void", "voided", "unpaid", "payment_failed"],
        *[
            "PaymentFailed",
            "Cancelled by buyer",
            "キャンセル済み",
            "未払い",
            "주문취소",
            "결제실패",
        ],
    ],
)
def test_a_word_that_says_no_sale(state):
    assert prices(with_state(state), "not_revenue") == {
        f"--exclude state={state}": 3000,
        f"--allow not_revenue:state={state}": 3600,
    }


@pytest.mark.parametrize("state", ["Cancelled - no stock", "Refunded (not as described)"])
def test_a_reason_with_no_or_not_does_not_deny_the_word(state):
    assert asked(with_state(state)) == ["not_revenue"]


@pytest.mark.parametrize("state", ["avoider", "paid", "failsafe", "non-refundable", "transfer", ""])
def test_other_words(state):
    assert settled(with_state(state)) == 3600


@pytest.mark.parametrize("state", ["Refunded", "返金", "환불"])
def test_a_refund_with_positive_money_may_have_its_sign_turned(state):
    assert prices(with_state(state), "not_revenue") == {
        f"--exclude state={state}": 3000,
        f'--let paid = -abs(paid) if state == "{state}" else paid': 3000 - 600,
        f"--allow not_revenue:state={state}": 3600,
    }


@pytest.mark.parametrize("state", ["payout", "Transfer", "withdrawal", "振込み", "출금"])
def test_a_payout_with_negative_money(state):
    assert prices(with_state(state, "-6"), "not_revenue") == {
        f"--exclude state={state}": 3000,
        f"--allow not_revenue:state={state}": 2400,
    }


@pytest.mark.parametrize(("state", "units"), [("refund", -6), ("cancelled", 0), ("payout", 0)])
def test_money_that_fits_its_word(state, units):
    assert settled(with_state(state, units)) == 3000 + 100 * units


@pytest.mark.parametrize("state", ["on-hold", "wc-on-hold", "On hold", "保留", "보류"])
def test_an_order_on_hold(state):
    assert prices(with_state(state, name="Status"), "not_revenue") == {
        f"--exclude Status={state}": 3000,
        f"--allow not_revenue:Status={state}": 3600,
    }


def test_a_contract_that_lists_the_values_says_what_on_hold_does():
    contract = write("c.toml", '[[required_columns]]\nname = "Status"\nallowed = ["ok"]\n')
    outcome = with_state("on hold", "6", "--contract", contract, name="Status")
    assert (counted(outcome), warnings(outcome)) == (3600, ["add_allowed_value"])
    assert asked(with_state("failed", "6", "--contract", contract, name="Status")) == [
        "not_revenue"
    ]


@pytest.mark.parametrize("units", [6, -6])
@pytest.mark.parametrize("kind", ["Bank Deposit to Account", "Currency Conversion", "top_up"])
def test_the_sellers_own_money_in_either_direction(kind, units):
    totals = prices(with_state(kind, units, name="Type"), "not_revenue").values()
    assert list(totals) == [3000, 3000 + 100 * units]


@pytest.mark.parametrize("name", ["Payment method", "支払方法", "결제수단"])
def test_a_refund_by_bank_transfer_is_no_payout(name):
    assert settled(with_state("bank transfer", "-6", name=name)) == 2400


def with_codes(name, codes, *flags):
    rows = [f"{n},a,1,{2**n},{code}\n" for n, code in enumerate(codes.split())]
    return run(f"{EXPORT},{name}\n{''.join(rows)}", *MAPPED, *flags)


@pytest.mark.parametrize("name", ["Order Status", "注文ステータス", "주문상태"])
@pytest.mark.parametrize(("usual", "rare"), [("500", "900"), ("C", "X"), ("1", "0"), ("S1", "S9")])
def test_a_status_of_codes_has_no_word_to_go_by(name, usual, rare):
    allowing = f"--allow not_revenue:{name}={usual} --allow not_revenue:{name}={rare}"
    assert prices(with_codes(name, f"{usual} {usual} {rare}"), "not_revenue") == {
        f"--exclude {name}={rare}": 100 + 200,
        f"--exclude {name}={usual}": 400,
        allowing: 100 + 200 + 400,
    }


def test_codes_that_were_allowed_do_not_hide_a_new_one():
    allowing = ["--allow", "not_revenue:status=5", "--allow", "not_revenue:status=7"]
    assert settled(with_codes("status", "5 7", *allowing)) == 300
    assert asked(with_codes("status", "5 7 9", *allowing)) == ["not_revenue"]


@pytest.mark.parametrize(
    ("name", "codes", "flags", "cents"),
    [
        ("status", "5 5", [], 300),
        ("state", "CA NY", [], 300),
        ("floor", "1 2", [], 300),
        ("status", "paid shipped", [], 300),
        ("status", "5 7 9", ["--exclude", "status=9"], 300),
        ("status", "5 7 9", ["--where", "status < 8"], 300),
    ],
)
def test_codes_that_raise_no_question(name, codes, flags, cents):
    assert settled(with_codes(name, codes, *flags)) == cents


@pytest.mark.parametrize(("values", "is_asked"), [(20, True), (21, False)])
def test_a_column_of_over_twenty_values_is_free_text(values, is_asked):
    rows = [f"{n},a,1,3,note{n}" for n in range(values - 1)]
    save(" ".join([*rows, "x,a,1,5,failed"]), header=STATE)
    assert asked(attempt(*MAPPED)) == ["not_revenue"] * is_asked


@pytest.mark.parametrize("name", ["Next day payment", "Created as"])
def test_a_column_of_words_whose_name_suggests_a_date(name):
    assert asked(with_state("failed", name=name)) == ["not_revenue"]


def test_one_failed_row_among_many():
    rows = [f"{n},a,1,3,{'failed' if n == 700 else 'ok'}" for n in range(900)]
    save(" ".join(rows), header=STATE)
    assert prices(attempt(*MAPPED), "not_revenue")["--exclude state=failed"] == 899 * 300


@pytest.mark.parametrize(
    ("flags", "total"),
    [
        (["--only", "state=ok", "--only", "state=failed"], 3600),
        (["--where", "state != 'test'"], 3600),
        (["--let", "paid = paid if state in ('ok', 'failed') else 0"], 3600),
        (["--exclude", "state=FAILED"], 3000),
        (["--exclude", "ref=2"], 3000),
        (["--allow", "not_revenue"], 3600),
    ],
)
def test_what_settles_a_column(flags, total):
    assert settled(with_state("failed", "6", *flags)) == total


def test_a_settled_column_hides_no_other():
    save("1,a,1,30,ok,ok 2,a,1,6,ok,failed", header=f"{STATE},payment")
    outcome = attempt(*MAPPED, "--only", "state=ok")
    assert prices(outcome, "not_revenue")["--exclude payment=failed"] == 3000


@pytest.mark.parametrize("settling", ["--exclude=state=void", "--allow=not_revenue:state=void"])
def test_a_settled_value_hides_no_other(settling):
    save("1,a,1,30,ok 2,a,1,6,void 3,a,1,1,failed", header=STATE)
    void = 600 * ("allow" in settling)
    assert prices(attempt(*MAPPED, settling), "not_revenue") == {
        "--exclude state=failed": 3000 + void,
        "--allow not_revenue:state=failed": 3100 + void,
    }


def test_a_plain_drop_is_asked_only_about_a_column_that_exclude_names():
    save("1,a,1,30,test 2,a,1,6,cancelled 3,a,1,1,ok", header="order_id,shop,qty,amount,state")
    outcome = attempt()
    note = only(outcome.json, "not_revenue")
    assert (settled(outcome), note["severity"], note["amount_cents"]) == (3700, "note", 600)
    outcome = attempt("--exclude", "state=test")
    assert prices(outcome, "not_revenue")["--exclude state=cancelled"] == 100


@pytest.mark.parametrize("name", ["refunds", "Amount Refunded", "返金額", "환불금액"])
def test_an_unused_column_of_refunds(name):
    text = f"{EXPORT},{name}\n1,a,1,30,0.00\n2,a,1,6,2.50\n3,a,1,1,\n"
    assert prices(run(text, *MAPPED), "not_revenue") == {
        f"--subtract {name}": 3700 - 250,
        f"--allow not_revenue:{name}": 3700,
    }
    assert settled(run(text, *MAPPED, "--subtract", name)) == 3700 - 250


def test_a_column_of_negative_refunds_is_taken_off_too():
    save("1,a,1,30,0 2,a,1,6,-2.50", header=f"{EXPORT},refunds")
    assert sorted(prices(attempt(*MAPPED), "not_revenue").values()) == [3600 - 250, 3600]


@pytest.mark.parametrize(
    ("names", "cells", "flags", "total"),
    [
        ("refunds", "0.00", [], 3000),
        ("refund_id", "48213", [], 3000),
        ("refunds,refunds_eur", "2.50,2.30", ["--subtract", "refunds"], 2750),
    ],
)
def test_a_column_of_refunds_that_raises_nothing(names, cells, flags, total):
    save(f"1,a,1,30,{cells}", header=f"{EXPORT},{names}")
    assert settled(attempt(*MAPPED, *flags)) == total


def test_a_negative_qty_with_positive_money_in_any_drop():
    save("1,a,1,30 2,a,-1,6 3,a,-1,-1")
    turning, allowing = only(attempt("--min-qty", "none").json, "not_revenue")["answers"]
    for answer, total in [(turning, 3000 - 600 - 100), (allowing, 3000 + 600 - 100)]:
        outcome = attempt("--min-qty", "none", *answer["arguments"])
        assert answer["amount_cents"] == settled(outcome) == total


def test_a_negative_qty_times_a_unit_price_is_negative_already():
    save("1,a,1,30 2,a,-2,6")
    assert settled(attempt("--min-qty", "none", "--unit-price")) == 3000 - 1200


def test_a_let_settles_only_the_values_that_it_names():
    turning = ["--let", 'paid = -abs(paid) if state == "refunded" else paid']
    assert settled(with_state("refunded", "6", *turning)) == 3000 - 600
    next_night = with_state("failed", "6", *turning)
    assert prices(next_night, "not_revenue")["--exclude state=failed"] == 3000


@pytest.mark.parametrize(
    "state", ["Uncaptured", "requires_payment_method", "General Authorization", "Draft", "결제대기"]
)
def test_an_unsettled_state_is_asked_about_in_a_column_of_states(state):
    assert prices(with_state(state), "not_revenue")[f"--exclude state={state}"] == 3000
    assert settled(with_state(state, name="product")) == 3600


def test_a_payment_that_was_not_captured():
    text = f"{EXPORT},Captured\n1,a,1,30,true\n2,a,1,6,false\n"
    assert prices(run(text, *MAPPED), "not_revenue")["--exclude Captured=false"] == 3000


def test_the_question_counts_the_values_that_it_cannot_judge():
    message = only(with_state("failed").json, "not_revenue")["message"]
    assert "1 other value" in message
    assert '"ok"' not in message


def test_a_date_of_cancellation():
    assert prices(run(CANCELLED_AT, *MAPPED), "not_revenue") == {
        "--only Cancelled at=": 3000,
        "--allow not_revenue:Cancelled at": 3600,
    }
    assert settled(run(CANCELLED_AT, *MAPPED, "--only", "Cancelled at=")) == 3000


def test_a_date_of_cancellation_on_an_orders_first_row_leads_on_to_the_others():
    flags = [*MAPPED, "--duplicates", "sum", "--only", "Cancelled at="]
    outcome = run(f"{CANCELLED_AT}2,a,1,4,\n", *flags)
    assert prices(outcome, "partly_excluded")["--fill Cancelled at={order}"] == 3000


def test_a_refund_that_has_its_sign_may_include_a_fee_that_came_back():
    text = f"{STATE}\n1,a,1,10.50,Order\n2,a,1,-10,Refund\n2,a,1,1.50,Refund\n"
    assert settled(run(text, *MAPPED, "--duplicates", "sum")) == 1050 - 1000 + 150


def test_no_two_answers_take_one_refund_off_twice():
    text = f"{STATE},Amount Refunded\n1,a,1,30,paid,0\n2,a,1,6,refunded,6\n"
    findings = run(text, *MAPPED).json["findings"]
    flags = {answer["arguments"][0] for one in findings for answer in one.get("answers", [])}
    assert flags == {"--exclude", "--subtract", "--allow"}


def test_a_refund_on_each_row_of_one_order_is_asked_about_where_its_total_repeats_too():
    text = f"{EXPORT},Refund\n1,a,1,30.50,5\n1,a,1,30.50,5\n2,a,1,20,0\n2,a,1,20,0\n"
    flags = ["--duplicates", "sum", "--let", "paid = paid if first() else 0"]
    outcome = run(text, *MAPPED, *flags, "--subtract", "Refund")
    once = "--let Refund = Refund if first() else 0"
    assert prices(outcome, "repeated_total")[once] == 3050 - 500 + 2000


def test_an_items_cost_is_a_price():
    text = "order_id,shop,qty,Item Cost\n1,a,2,15.50\n"
    outcome = run(text, "--column", "amount=Item Cost")
    assert prices(outcome, "unit_price") == {"--unit-price": 3100, "--no-unit-price": 1550}


def test_subtracting_refunds_leaves_the_question_of_chargebacks():
    text = f"{EXPORT},refund,converted refund,chargeback\n1,a,1,100,10,9,30\n"
    assert prices(run(text, *MAPPED, "--subtract", "refund"), "not_revenue") == {
        "--subtract chargeback": 10000 - 1000 - 3000,
        "--allow not_revenue:chargeback": 10000 - 1000,
    }


@pytest.mark.parametrize(("cell", "sign"), [("5円", "円"), ("$5.00", "$"), ("5.00 USD", "USD")])
def test_a_column_of_refunds_with_a_sign_that_the_amounts_lack(cell, sign):
    outcome = run(f"{EXPORT},返金額\n1,a,1,30.50,\n2,a,1,20,{cell}\n", *MAPPED)
    assert prices(outcome, "not_revenue")[f"--subtract 返金額 --currency-sign {sign}"] == 5050 - 500


def test_the_days_allowed_for_a_refund_are_no_money():
    assert settled(run(f"{EXPORT},Refund window days\n1,a,1,30,14\n", *MAPPED)) == 3000
