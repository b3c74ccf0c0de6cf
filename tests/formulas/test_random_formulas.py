"""Random expressions against an oracle that parses nothing: each is built with its meaning."""

import math
import operator
import random
from fractions import Fraction

import pytest
from helpers import rounds, write

import lineage

# A cell's text and its value. None is no number.
CELLS = {"": 0, "0.00": 0, "1": 1, "3": 3, "-7": -7, "(2.50)": Fraction(-5, 2), "1,200": 1200}
CELLS |= {"0.0625": Fraction(1, 16), "19.99": Fraction(1999, 100), "0.1": Fraction(1, 10)}
CELLS |= {"98765432109876.54": Fraction(9876543210987654, 100), "tbd": None}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne}
COMPARISONS |= {">": operator.gt, ">=": operator.ge}


def rounded(value, digits, mode):
    scaled = abs(value) * 10**digits
    whole = round(scaled) if mode == "half-even" else math.floor(scaled + Fraction(1, 2))
    return Fraction(-whole if value < 0 else whole, 10**digits)


def number(rng, depth, names, mode):
    """(text, function of a row). The function raises where the row is bad."""
    if depth == 0:
        if rng.random() < 0.3:
            text = rng.choice(["0", "2", "3", "0.1", "0.029", "1.005", "100"])
            return text, lambda row: Fraction(text)
        name = rng.choice(names)
        return name, lambda row: Fraction(row[name])
    (a, f), (b, g) = (number(rng, rng.randrange(depth), names, mode) for _ in range(2))
    form = rng.choice([*ARITHMETIC, *ARITHMETIC, "negate", "abs", "round", "if", "if"])
    if form == "negate":
        return f"(-{a})", lambda row: -f(row)
    if form == "abs":
        return f"abs({a})", lambda row: abs(f(row))
    if form == "round":
        digits = rng.randrange(4)
        return f"round({a}, {digits})", lambda row: rounded(f(row), digits, mode)
    if form == "if":
        c, h = condition(rng, depth - 1, names, mode)
        return f"({a} if {c} else {b})", lambda row: f(row) if h(row) else g(row)
    return f"({a} {form} {b})", lambda row: ARITHMETIC[form](f(row), g(row))


def condition(rng, depth, names, mode):
    form = rng.choice(["compare", "in", "and", "or", "not"]) if depth else "compare"
    if form in ("compare", "in"):
        (a, f), (b, g) = (number(rng, depth, names, mode) for _ in range(2))
        if form == "in":
            return f"({a} in (0, 3, -7))", lambda row: f(row) in (0, 3, -7)
        sign = rng.choice(list(COMPARISONS))
        # Adding 0 asks for numbers, where two bare cells could be compared as text.
        return f"({a} + 0 {sign} {b})", lambda row: COMPARISONS[sign](f(row), g(row))
    (a, f), (b, g) = (condition(rng, depth - 1, names, mode) for _ in range(2))
    return {
        "and": (f"({a} and {b})", lambda row: f(row) and g(row)),
        "or": (f"({a} or {b})", lambda row: f(row) or g(row)),
        "not": (f"(not {a})", lambda row: not f(row)),
    }[form]


def attempt(function, row):
    try:
        return function(row)
    except (TypeError, ZeroDivisionError):
        return None


@pytest.mark.parametrize("seed", rounds(8, 1000))
def test_each_row_has_the_fate_and_the_money_of_the_oracle(seed):
    rng = random.Random(seed)
    mode, decimals = rng.choice(["half-up", "half-even"]), rng.choice([0, 2, 3])
    names = ["x", "y", "z"]
    step, step_of = number(rng, 2, names, mode)
    amount, amount_of = number(rng, 4, [*names, "step"], mode)
    where, is_kept = condition(rng, 2, [*names, "step"], mode)
    # Few distinct cells or many, since a column may be worked out once for each value.
    pool = rng.sample(list(CELLS), rng.choice([2, 4, len(CELLS)]))
    lines, expected = [], {}
    for _ in range(40):
        cells = [rng.choice(pool) for _ in names]
        row = {name: CELLS[cell] for name, cell in zip(names, cells, strict=True)}
        row["step"] = attempt(step_of, row)
        value, kept = attempt(amount_of, row), attempt(is_kept, row)
        if kept is False:
            outcome = "excluded", None
        elif kept is None or value is None:
            outcome = "rejected", None
        else:
            outcome = "counted", rounded(value, decimals, mode) * 10**decimals
        is_full = [fate for fate, _ in expected.values()].count("rejected") == 10
        if (outcome[0] == "rejected" and is_full) or abs(value or 0) > 10**26:
            continue  # more would stop the run, and larger is past the limit on digits
        expected[len(lines) + 2] = outcome
        lines.append(f"{len(lines)},a,1," + ",".join(f'"{cell}"' for cell in cells) + "\n")
    drop = write("a.csv", "order_id,shop,qty,x,y,z\n" + "".join(lines))
    let = [f"step = {step}", f"amount = {amount} + 0"]  # a blank is 0 only in arithmetic
    lineage.run(drop, let=let, where=[where], round=mode, decimals=decimals, bad_rows="skip")
    rows = lineage.trace("shops.csv", shop="a", all=True)["rows"]
    found = {
        row["line"]: (row["fate"], row["amount_cents"] if row["fate"] == "counted" else None)
        for row in rows
    }
    assert found == expected, (let, where)
