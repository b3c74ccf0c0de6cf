"""Each cause of a gap between our order and theirs, and the near misses that are not it."""

import pytest
from helpers import cli
from ledgers import PLAIN, causes, gaps, money, orders, ours, reconcile, shop_gaps, steps

FULL = "order_id,shop,amount,qty,status,order_date"
RULES = {"period": "2026-03", "exclude": {"status": ["void"]}, "bad_rows": "skip"}
PAID = "1,paid,2026-03-01"
LEFT_OUT = {
    "out_of_period": "1,paid,2026-04-01",
    "excluded": "1,void,2026-03-01",
    "below_min_qty": "0,paid,2026-03-01",
    "rejected": "two,paid,2026-03-01",
}
PRICES = [2_000, 3_170, 4_530, 7_790, 12_310]


def lines(amounts):
    return ["9,a,1", *(f"1,a,{amount}" for amount in amounts.split())]


@pytest.mark.parametrize(
    ("our_lines", "their_lines", "cause", "gap"),
    [
        ("5", "", "only_ours", 500),
        ("", "5", "only_theirs", -500),
        ("5", "0", "amount", 500),
        ("0", "5", "amount", -500),
        ("5 5", "5", "repeated", 500),
        ("5 7", "5 5 5 7", "repeated", -1000),
        ("5 5 7 7", "12", "repeated", 1200),
        ("5 5 7 7", "17", "amount", 700),
        ("5", "10", "amount", -500),
        ("5 -2", "5", "refund", -200),
        ("5", "5 -2 -1", "refund", 300),
        ("5", "5 -5", "refund", 500),
        ("5", "5 -2 -1 0.50", "amount", 250),
        ("5 -2 -1", "4", "amount", -200),
        ("5", "-5", "sign", 1000),
        ("-2 -3", "5", "sign", -1000),
        ("5", "-5.01", "amount", 1001),
        ("5", "50", "scale", -4500),
        ("500", "5", "scale", 49_500),
        ("-5", "-5000", "scale", 499_500),
        ("5", "50000", "amount", -4_999_500),
        ("5", "-50", "amount", 5500),
        ("5", "50.01", "amount", -4501),
        ("5", "5.01", "rounding", -1),
        ("5", "5.02", "amount", -2),
        ("1 2 3", "5.97", "rounding", 3),
        ("6.03", "1 2 3", "rounding", 3),
        ("1 2 3", "2 3.96", "amount", 4),
        # Where two causes hold, the earlier one is given.
        ("0.01", "", "only_ours", 1),
        ("5 -2 -2", "3", "repeated", -200),
        ("5 -10", "5", "refund", -1000),
        ("5 " * 10, "5", "repeated", 4500),
        ("5 -0.01", "5", "refund", -1),
    ],
)
def test_cause_of_one_order(our_lines, their_lines, cause, gap):
    ours(lines(our_lines), duplicates="sum")
    assert gaps(reconcile(lines(their_lines))) == [(cause, gap)]


@pytest.mark.parametrize(("our_lines", "their_lines"), [("2 3", "5"), ("5 -5", ""), ("", "0")])
def test_equal_money_needs_no_cause(our_lines, their_lines):
    ours(lines(our_lines), duplicates="sum")
    report = reconcile(lines(their_lines))
    assert (report["ok"], report["orders"]) == (True, [])


@pytest.mark.parametrize(
    ("options", "cause"), [({"duplicates": "sum"}, "repeated"), ({"key": ["item"]}, "amount")]
)
def test_only_a_key_sets_two_items_at_one_price_apart(options, cause):
    ours("1,a,5,pen 1,a,5,ink", header=f"{PLAIN},item", **options)
    assert gaps(reconcile("1,a,5")) == [(cause, 500)]


@pytest.mark.parametrize(("shop", "gap"), [(None, 0), ("a", 500), ("b", -500)])
def test_other_shop(shop, gap):
    ours("1,a,5 2,a,7 3,b,9")
    report = reconcile("1,b,5 2,a,7 3,b,9", shop=shop)
    assert (report["ok"], gaps(report)) == (False, [("other_shop", gap)])


def test_other_shop_needs_the_money_to_agree():
    ours("1,a,5 2,a,7 3,b,9")
    report = reconcile("1,b,6.13 2,a,7 3,b,9")
    assert (gaps(report), shop_gaps(report)) == ([("amount", -113)], {"a": 500, "b": -613})


@pytest.mark.parametrize("fate", LEFT_OUT)
class TestRowsLeftOut:
    def test_they_close_the_gap(self, fate):
        ours(f"1,a,5,{PAID} 1,a,2,{LEFT_OUT[fate]}", header=FULL, duplicates="sum", **RULES)
        assert steps(reconcile("1,a,7")) == {(fate, None): 1}
        assert gaps(reconcile("1,a,7.50")) == [("amount", -250)]
        assert gaps(reconcile("1,a,3")) == [("amount", 200)]
        assert reconcile("1,a,5")["ok"]

    def test_we_count_none_of_the_order(self, fate):
        ours(f"9,a,1,{PAID} 1,a,5,{LEFT_OUT[fate]}", header=FULL, **RULES)
        assert steps(reconcile(lines("5"))) == {(fate, None): 1}
        (order,) = reconcile(lines("6"))["orders"]
        assert (order["cause"], order["delta_cents"]) == (fate, -600)
        assert "amount" in order["detail"]
        assert reconcile(lines(""))["ok"]

    def test_on_their_side(self, fate):
        ours("1,a,5 2,a,7 9,a,1")
        rows = f"9,a,1,{PAID} 1,a,5,{LEFT_OUT[fate]} 2,a,4,{PAID} 2,a,3,{LEFT_OUT[fate]}"
        report = reconcile(rows, FULL, columns={"qty": "qty"}, min_qty=1, **RULES)
        assert steps(report) == {("their_left_out", fate): 2}

    def test_a_copy_of_the_winner_is_no_version(self, fate):
        row = f"1,a,5,{LEFT_OUT[fate]}"
        ours(f"9,a,1,{PAID} {row}", row, header=FULL, **RULES)
        assert gaps(reconcile(lines("5"))) == [(fate, -500)]


def test_an_unreadable_amount_closes_no_gap():
    ours("1,a,5 1,a,oops 2,a,oops", duplicates="sum", bad_rows="skip")
    assert causes(reconcile("1,a,7 2,a,3")) == {"1": "amount", "2": "rejected"}


@pytest.mark.parametrize(
    ("drops", "theirs", "cause"),
    [
        (["1,a,5 1,a,7"], "12", "superseded"),
        (["1,a,5 1,a,5"], "10", "superseded"),
        (["1,a,5", "1,a,7"], "5", "superseded"),
        (["1,a,5", "1,a,6.10", "1,a,7"], "6.10", "superseded"),
        (["1,a,5", "1,a,7"], "6", "amount"),
        (["1,a,5", "1,a,5"], "5 5", "repeated"),
        (["1,a,5", "1,a,5"], "10", "amount"),
    ],
)
def test_superseded(drops, theirs, cause):
    ours(*drops, "9,a,1")
    assert causes(reconcile(lines(theirs))) == {"1": cause}


@pytest.mark.parametrize(("theirs", "cause"), [("5", "superseded"), ("3", "amount")])
def test_an_older_version_of_line_items_is_all_its_lines(theirs, cause):
    ours("1,a,2 1,a,3", "1,a,2 1,a,4.50 9,a,1", duplicates="last-drop")
    assert causes(reconcile(lines(theirs))) == {"1": cause}


def test_they_hold_no_older_version_of_an_order_that_they_lack():
    ours("1,a,0 9,a,1", "1,a,5")
    assert gaps(reconcile("9,a,1")) == [("only_ours", 500)]


@pytest.mark.parametrize(("shop", "gap"), [(None, 200), ("a", -500), ("b", 700)])
def test_they_hold_the_version_from_before_a_move(shop, gap):
    ours("1,a,5 9,a,1", "1,b,7")
    assert gaps(reconcile("1,a,5 9,a,1", shop=shop)) == [("superseded", gap)]


def test_an_order_booked_to_another_shop_is_not_explained_by_a_column():
    ours("1,a,7,7 2,a,8,8 3,a,9,9 9,b,1,1", header=f"{PLAIN},subtotal")
    assert steps(reconcile("1,b,6 2,b,5.50 3,b,2.20 9,b,1", shop="a")) == {("amount", None): 3}


def test_an_order_cancelled_later_is_excluded():
    ours(f"9,a,1,{PAID} 1,a,5,{PAID}", f"1,a,5,{LEFT_OUT['excluded']}", header=FULL, **RULES)
    assert steps(reconcile(lines("5"))) == {("excluded", None): 1}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("holder", ["ours", "theirs"])
def test_column(holder, sign):
    with_fee, other = "1,a,20,1.10 2,a,30,0.70 2,a,5,0.20 3,a,40,2.30", [2000, 3500, 4000]
    rows = orders(cents + sign * fee for cents, fee in zip(other, [110, 90, 230], strict=True))
    sides = [(with_fee, f"{PLAIN},Fee"), (rows, PLAIN)][:: 1 if holder == "ours" else -1]
    ours(sides[0][0], header=sides[0][1], duplicates="sum")
    assert steps(reconcile(*sides[1])) == {("column", "Fee"): 3}


@pytest.mark.parametrize(
    ("fitting", "others", "found"), [(2, 0, 0), (3, 27, 3), (3, 28, 0), (4, 36, 4)]
)
def test_column_needs_three_orders_and_a_tenth(fitting, others, found):
    ours([f"{row},0.70" for row in orders([1000] * (fitting + others))], header=f"{PLAIN},fee")
    report = reconcile(orders([1070] * fitting + [1100 + n for n in range(others)]))
    assert steps(report).get(("column", "fee"), 0) == found


def test_the_column_that_explains_most_wins():
    ours("1,a,9,1,1 2,a,9,2,2 3,a,9,3,3 4,a,9,0,4", header=f"{PLAIN},fee,tax")
    assert steps(reconcile("1,a,10 2,a,11 3,a,12 4,a,13")) == {("column", "tax"): 4}


@pytest.mark.parametrize(
    ("name", "options"), [("fee", {"add": ["fee"]}), ("qty", {}), ("line", {"key": ["line"]})]
)
def test_a_column_that_a_run_used_explains_nothing(name, options):
    ours("1,a,9,1 2,a,9,2 3,a,9,3", header=f"{PLAIN},{name}", **options)
    theirs = "1,a,11 2,a,13 3,a,15" if name == "fee" else "1,a,10 2,a,11 3,a,12"
    assert steps(reconcile(theirs)) == {("amount", None): 3}


@pytest.mark.parametrize("larger", ["ours", "theirs"])
@pytest.mark.parametrize("rate", [1100, 1080, 1077, 1210, 2000])
def test_rate(rate, larger):
    sides = [[(cents * rate + 500) // 1000 for cents in PRICES], PRICES]
    ours(orders(sides[larger == "theirs"]))
    (step,) = reconcile(orders(sides[larger == "ours"]))["bridge"]
    assert (step["cause"], step["orders"]) == ("rate", 5)
    assert step["detail"].startswith(larger)
    assert step["detail"].endswith(f"{rate / 1000:.3f}")


@pytest.mark.parametrize(
    ("theirs", "rate", "off", "others", "found"),
    [
        (PRICES, 1.1, 1, 0, 5),
        (PRICES, 1.1, 0, 45, 5),
        (PRICES, 1.1, 0, 46, 0),
        (PRICES, 1.1, 2, 0, 0),
        (PRICES[:4], 1.1, 0, 0, 0),
        (PRICES[:4] * 3, 1.1, 0, 0, 0),
        ([1_000, *PRICES[1:]], 1.1, 0, 0, 0),
        ([100 * cents for cents in PRICES], 1.1005, 0, 0, 0),
        ([-cents for cents in PRICES], 1.1, 0, 0, 5),
    ],
)
def test_rate_and_its_near_misses(theirs, rate, off, others, found):
    noise = [700 + n for n in range(others)]
    ours(orders([round(cents * rate) + off for cents in theirs] + noise))
    report = reconcile(orders(theirs + [500] * others))
    assert list(causes(report).values()).count("rate") == found


def test_a_flat_fee_is_no_rate():
    amounts = range(9_000, 11_000, 20)
    ours(orders(amounts))
    assert steps(reconcile(orders(cents + 30 for cents in amounts))) == {("amount", None): 100}


def test_a_tax_column_comes_before_its_rate():
    ours(
        [f"{n},a,{money(c)},{money(c // 10)}" for n, c in enumerate(PRICES)], header=f"{PLAIN},tax"
    )
    report = reconcile(orders([cents * 11 // 10 for cents in PRICES], first=0))
    assert steps(report) == {("column", "tax"): 5}


def test_text_leads_from_ours_to_theirs_with_pluses_and_minuses_apart():
    ours("1,a,50 2,a,70 3,a,9")
    reconcile("2,a,67.75 1,a,53.13")
    text = cli("trace", "shops.csv", "--reconcile", "ledger.csv").out
    places = [text.index(word) for word in ["129.00", "-9.00", "120.88", "1.csv:2"]]
    assert places == sorted(places)
    bridge = text[places[0] : places[2]]
    assert all(word in bridge for word in ["unexplained", "+3.13", "-2.25"])
    assert any("1.csv:2" in line and "ledger.csv:3" in line for line in text.splitlines())
