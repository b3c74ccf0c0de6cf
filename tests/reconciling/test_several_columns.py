"""A gap that is the sum of several columns, and values that are no cause."""

import random
from pathlib import Path

import pytest
from helpers import rounds
from ledgers import PLAIN, ours, reconcile


def money(cents):
    return f"{cents / 100:.2f}"


def causes(report):
    return {order["order_id"]: (order["cause"], order["detail"]) for order in report["orders"]}


def books(amounts, columns, gaps, **options):
    """Our rows have the columns, and theirs are less by the gaps."""
    names = ",".join(f"c{place}" for place in range(len(columns[0])))
    rows = [
        f"{n},a,{money(cents)},{','.join(map(money, cells))}"
        for n, (cents, cells) in enumerate(zip(amounts, columns, strict=True))
    ]
    ours(rows, header=f"{PLAIN},{names}")
    theirs = [f"{n},a,{money(amounts[n] - gap)}" for n, gap in enumerate(gaps)]
    return reconcile(theirs, **options)


@pytest.mark.parametrize("seed", rounds(4, 60))
def test_a_dozen_fees_among_twenty_columns_are_found_and_errors_are_not_explained(seed):
    rng = random.Random(seed)
    sign = rng.choice([1, -1])
    fees = sorted(rng.sample(range(20), 12))
    shares = [rng.choice([1, 0.5, 0.1]) for _ in range(20)]  # of the orders that have each
    shares[fees[0]] = 1
    columns = [
        [sign * rng.randrange(10, 3000) * (rng.random() < share) for share in shares]
        for _ in range(150)
    ]
    gaps = [sign * sum(cells[place] for place in fees) for cells in columns]
    wrong = rng.sample(range(150), 15)
    for order in wrong:
        gaps[order] += rng.randrange(40_000, 50_000)
    amounts = [rng.randrange(100_000, 900_000) for _ in gaps]
    detail = " + ".join(f"c{place}" for place in fees)
    assert causes(books(amounts, columns, gaps)) == {
        str(n): ("amount", None) if n in wrong else ("column", detail) for n in range(150)
    }


@pytest.mark.parametrize(("unit", "most"), [(1, 3000), (100, 6)], ids=["cents", "small counts"])
@pytest.mark.parametrize("seed", rounds(2, 30))
def test_unrelated_columns_explain_nothing(seed, unit, most):
    rng = random.Random(seed)
    columns = [[unit * rng.randrange(1, most) for _ in range(14)] for _ in range(15)]
    gaps = [unit * rng.randrange(3 * most, 5 * most) for _ in columns]
    amounts = [rng.randrange(100_000, 900_000) for _ in gaps]
    assert set(causes(books(amounts, columns, gaps)).values()) == {("amount", None)}


@pytest.mark.parametrize(("fitting", "others", "is_found"), [(2, 0, 0), (3, 12, 1), (3, 13, 0)])
def test_a_set_must_fit_three_orders_and_a_fifth(fitting, others, is_found):
    rng = random.Random(1)
    columns = [[rng.randrange(100, 3000) for _ in "ab"] for _ in range(fitting + others)]
    gaps = [sum(cells) + 7001 * n * (n >= fitting) for n, cells in enumerate(columns)]
    report = books([rng.randrange(500_000, 900_000) for _ in gaps], columns, gaps)
    assert list(causes(report).values()).count(("column", "c0 + c1")) == fitting * is_found


def test_the_page_names_the_columns():
    columns = [[110, 23], [370, 41], [950, 67]]
    books([5000, 6100, 7300], columns, list(map(sum, columns)), report="gap.html")
    page = Path("gap.html").read_text(encoding="utf-8")
    assert "Equal to several columns together" in page
    assert "3 orders (c0 + c1)" in page


@pytest.mark.parametrize("tries", [1, 3])
@pytest.mark.parametrize("first", [0, 1])
def test_a_declined_try_beside_its_payment_is_no_double_booking(tries, first):
    ours([f"{n},a,{10 + n}" for n in range(tries)])
    outcomes = ["declined", "ok"] if first else ["ok", "declined"]
    rows = [f"{n},a,{10 + n},{outcome}" for n in range(tries) for outcome in outcomes]
    found = causes(reconcile(rows, f"{PLAIN},outcome"))
    assert found == {str(n): ("value", "outcome=declined") for n in range(tries)}


@pytest.mark.parametrize(("agreeing", "cause"), [("till", "value"), ("web", "repeated")])
def test_a_value_that_agreeing_orders_have_too_is_no_cause(agreeing, cause):
    ours([f"{n},a,{10 + n}" for n in range(5)])
    rows = [f"{n},a,{10 + n},{channel}" for n in range(3) for channel in ("till", "web")]
    rows += ["3,a,13,till", f"4,a,14,{agreeing}"]
    found = causes(reconcile(rows, f"{PLAIN},channel"))
    assert set(found.values()) == {(cause, "channel=web" if cause == "value" else None)}
