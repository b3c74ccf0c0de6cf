"""Rows of one kind, two causes in one order, whole journals, and what must not be claimed."""

import pytest
from helpers import kinds, only
from ledgers import PLAIN, again, causes, entries, gaps, ours, parts, reconcile, steps, table

import lineage

KINDS = f"{PLAIN},kind"
FULL = f"{PLAIN},status,order_date"
RULES = {"period": "2026-03", "exclude": {"status": ["void"]}, "duplicates": "sum"}
GOODS = [f"{n},a,{40 + 13 * n},goods" for n in range(1, 7)]
POSTAGE = ["1,a,3.10,postage", "2,a,9.70,postage", "3,a,2,postage", "3,a,2.55,postage"]


@pytest.mark.parametrize(("holder", "sign"), [("ours", 1), ("theirs", -1)])
def test_value(holder, sign):
    mine, theirs = (GOODS + POSTAGE, GOODS)[::sign]
    ours(mine, header=KINDS, duplicates="sum")
    report = reconcile(theirs, KINDS)
    assert entries(report) == {
        order: ("value", sign * cents) for order, cents in {"1": 310, "2": 970, "3": 455}.items()
    }
    assert steps(report) == {("value", "kind=postage"): 3}


@pytest.mark.parametrize(
    "extra",
    [
        POSTAGE[1:],
        [*POSTAGE[:2], "3,a,2,wrapping"],
        [*POSTAGE[:3], "3,a,0.40,wrapping"],
    ],
    ids=["two orders in three rows", "another value", "not to the cent"],
)
def test_value_needs_three_orders_that_fit(extra):
    ours(GOODS, header=KINDS)
    assert set(causes(reconcile(GOODS + extra, KINDS)).values()) == {"amount"}


def test_two_values_each_explain_their_orders():
    ours(GOODS, header=KINDS)
    tips = ["4,a,1.11,tip", "5,a,7.20,tip", "6,a,0.90,tip"]
    assert steps(reconcile(GOODS + POSTAGE + tips, KINDS)) == {
        ("value", "kind=postage"): 3,
        ("value", "kind=tip"): 3,
    }


def test_value_on_days():
    rows = [
        f"{n},a,{row.partition(',a,')[2]},2026-03-0{row[0]}"
        for n, row in enumerate(GOODS + POSTAGE)
    ]
    ours(rows, header=f"{KINDS},order_date")
    days = [f"2026-03-0{n},{40 + 13 * n}" for n in range(1, 7)]
    assert steps(reconcile(days, "order_date,amount", by="date")) == {("value", "kind=postage"): 3}


def one_order(mine, theirs):
    """Our lines are amounts, marked v where void and l where late. Order 9 agrees."""
    marks = {"v": "void,2026-03-01", "l": "paid,2026-04-01", "b": "void,2026-04-01"}
    rows = [f"1,a,{n.rstrip('vlb')},{marks.get(n[-1], 'paid,2026-03-01')}" for n in mine.split()]
    ours([*rows, "9,a,1,paid,2026-03-01"], header=FULL, **RULES)
    (order,) = reconcile(["9,a,1", *(f"1,a,{n}" for n in theirs.split())])["orders"]
    return order


@pytest.mark.parametrize(
    ("mine", "theirs", "larger", "smaller"),
    [
        ("50 7v 19l", "76", ("out_of_period", -1900), ("excluded", -700)),
        ("50 19v 7l", "76", ("excluded", -1900), ("out_of_period", -700)),
        ("50 7v", "50 50 7", ("repeated", -5000), ("excluded", -700)),
        ("50 50 7v", "57", ("repeated", 5000), ("excluded", -700)),
        ("50 7v", "57 -19", ("refund", 1900), ("excluded", -700)),
        ("50 -7", "50 50", ("repeated", -5000), ("refund", -700)),
    ],
)
def test_two_causes(mine, theirs, larger, smaller):
    order = one_order(mine, theirs)
    assert (order["cause"], sorted(parts(order))) == (larger[0], sorted([larger, smaller]))
    assert all(set(part) == {"cause", "amount_cents", "detail"} for part in order["parts"])


@pytest.mark.parametrize(
    ("mine", "theirs", "cause", "cents"),
    [
        ("50 7v 19l", "57", "excluded", -700),
        ("50 7v 19l", "76.40", "amount", -2640),
        ("50 7v", "58.30", "amount", -830),
        ("50 7v 19l", "76 -3", "amount", -2300),
        ("50 7v 7l", "57 -19", "amount", 1200),
    ],
    ids=["one is enough", "a pair and a rest", "one and a rest", "three", "two pairs fit"],
)
def test_no_parts(mine, theirs, cause, cents):
    assert parts(one_order(mine, theirs)) == [(cause, cents)]


def test_rows_that_agree_are_not_counted_under_two_causes():
    # Without one -5 they have 45, and without both 50. Nothing gives 55.
    assert parts(one_order("55", "50 -5 -5")) == [("amount", 1500)]


def test_a_value_is_one_of_two_causes():
    ours([*GOODS, "4,a,17,void"], header=KINDS, duplicates="sum", exclude={"kind": ["void"]})
    report = reconcile([*GOODS, *POSTAGE, "4,a,17,goods", "4,a,6.05,postage"], KINDS)
    bridge = {(step["cause"], step["detail"]): step["delta_cents"] for step in report["bridge"]}
    postage = 310 + 970 + 455 + 605
    assert bridge == {("value", "kind=postage"): -postage, ("excluded", None): -1700}


@pytest.mark.parametrize(("mine", "detail"), [("50b", "also excluded"), ("50l", None)])
def test_late_and_also_excluded(mine, detail):
    order = one_order(mine, "50")
    assert (order["cause"], order["detail"]) == ("out_of_period", detail)


@pytest.mark.parametrize(
    ("mine", "theirs", "differs"),
    [("50v", "50", False), ("50v", "51", True), ("50v 7l", "57", False), ("50b 7l", "57", False)],
)
def test_the_amount_differs_only_where_it_does(mine, theirs, differs):
    one_order(mine, theirs)
    assert ("differs too" in again().out) == differs


@pytest.mark.parametrize("mine", ["1,a,50,goods 1,a,7,tax", "1,a,50,goods 1,a,7,postage"])
def test_only_the_filters_differ(mine):
    ours(
        f"{mine} 9,a,1,x",
        header=KINDS,
        duplicates="sum",
        exclude={"kind": ["goods", "tax", "postage"]},
    )
    report = reconcile(f"{mine} 9,a,1,x", KINDS, exclude={"kind": ["tax", "postage"]})
    assert gaps(report) == [("excluded", -5000)]
    assert "differs too" not in str(report["orders"])


@pytest.mark.parametrize(
    ("rows", "header", "cancel"),
    [
        ("1,a,11 2,b,22", PLAIN, True),
        ("1,a,10 2,b,23", PLAIN, False),
        ("1,b,10 2,b,23", PLAIN, False),
        ("x,33", "memo,amount", False),
    ],
)
def test_differences_cancel_only_where_there_are_some(rows, header, cancel):
    ours("1,a,10 2,b,23")
    assert reconcile(rows, header)["delta_cents"] == 0
    assert ("cancel" in again().out) == cancel


def test_made_ids_get_no_cause_even_in_a_file_of_the_same_name():
    fill = {"fill": {"order_id": "{row}"}}
    ours(",a,5 ,a,70 ,a,9", **fill)
    table("theirs/1.csv", PLAIN, ",a,50 ,a,-70 ,a,9.01")  # by line: scale, sign and rounding
    report = lineage.trace("shops.csv", reconcile="theirs", **fill)
    assert (report["orders"], report["delta_cents"]) == ([], 8400 - (5000 - 7000 + 901))
    assert "--by" in only(report, "not_compared")["message"]


def test_a_row_with_a_made_id_is_not_said_to_be_missing_from_the_other_side():
    ours("1,a,10 2,a,23 3,a,47")
    report = reconcile("1,a,10 2,a,23 ,a,47", fill={"order_id": "{row}"})  # order 3, with no id
    assert "only_theirs" not in causes(report).values()
    assert "--by" in only(report, "not_compared")["message"]


def journal(balanced, others=0):
    """Orders of 20.00 and up, each credited to Sales, and debited to Bank less a fee of 1.00."""
    ours([f"{n},a,{20 + n}" for n in range(balanced + others)])
    rows = [f"{n},a,{20 + n},Sales" for n in range(balanced + others)]
    rows += [f"{n},a,{cell}" for n in range(balanced) for cell in (f"-{19 + n},Bank", "-1,Fees")]
    return rows, f"{PLAIN},account"


def test_a_whole_journal_lists_its_accounts():
    report = reconcile(*journal(10))
    warning = only(report, "balanced_journal")
    assert (warning["severity"], report["theirs_cents"]) == ("warn", 0)
    words = ["Sales", " 245.00", "Bank", "-235.00", "Fees", "-10.00"]
    assert [word for word in words if word not in warning["message"]] == []


@pytest.mark.parametrize(
    ("balanced", "others", "whole"), [(10, 0, True), (49, 1, True), (10, 10, False), (1, 9, False)]
)
def test_refunds_are_claimed_only_outside_a_whole_journal(balanced, others, whole):
    report = reconcile(*journal(balanced, others))
    claimed = "refund" in [step["cause"] for step in report["bridge"]]
    assert ("balanced_journal" in kinds(report), claimed) == (whole, not whole)


@pytest.mark.parametrize("options", [{"only": {"account": ["sales"]}}, {"where": ["amount > 0"]}])
def test_one_account_of_a_journal_agrees(options):
    report = reconcile(*journal(10), **options)
    assert (report["ok"], "balanced_journal" in kinds(report)) == (True, False)


@pytest.mark.parametrize("by", ["amount", "shop"])
def test_a_journal_is_noticed_under_another_key(by):
    report = reconcile(*journal(10), by=by)
    assert "refund" not in causes(report).values()
    assert "balanced_journal" in kinds(report)


def test_free_orders_are_no_journal():
    rows = [f"{n},a,0" for n in range(12)]
    ours(rows)
    assert "balanced_journal" not in kinds(reconcile(rows))


def test_the_other_account_of_an_entry_is_no_cause_of_an_order_that_we_lack():
    ours(["1,a,10"])
    rows = ["1,a,10,Sales", "1,a,-10,Bank", "2,a,45,Sales", "2,a,-45,Bank"]
    report = reconcile(rows, f"{PLAIN},account", where='account == "Sales"')
    assert entries(report) == {"2": ("only_theirs", -4500)}


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("手数料", "value"),
        ("stripe_fee", "value"),
        ("할인", "value"),
        ("coffee", "refund"),
        ("ProcessingFee", "value"),
        ("refund less fee", "refund"),
    ],
)
def test_a_row_that_is_called_a_fee_is_no_refund(kind, cause):
    ours(GOODS, header=KINDS)
    report = reconcile([*GOODS, *(f"{n},a,-{n}.75,{kind}" for n in range(1, 5))], KINDS)
    assert set(causes(report).values()) == {cause}


def test_a_journals_accounts_are_listed_and_not_its_two_sides():
    ours("1,a,10 2,a,10 3,a,10")
    entry = ["10,D,Bank", "-9,C,Sales", "-1,C,VAT"]
    report = reconcile([f"{n},a,{line}" for n in "123" for line in entry], f"{PLAIN},dc,勘定科目")
    assert '"Sales" -27.00' in only(report, "balanced_journal")["message"]


def test_a_customers_name_makes_no_refund_a_discount():
    ours(["1,a,50,Discount Tyres"], header=KINDS)
    report = reconcile(["1,a,50,Discount Tyres", "1,a,-20,Discount Tyres"], KINDS)
    assert gaps(report) == [("refund", 2000)]
