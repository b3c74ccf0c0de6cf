"""shop_unit: one shop's median leaves the contract's, while the drop's stays inside."""

import os

import nights
import pytest
from answers import asked, prices, run, settled, warnings
from helpers import HEADER, cli, kinds, only, write

import lineage

OTHERS = 50 * 5000  # shop a has 50 orders of 50.00


def contract(reaction=None):
    rules = '[[required_columns]]\nname = "amount"\nmedian = [10, 500]\n'
    return write("c.toml", rules + (f'[on_change]\nshop_unit = "{reaction}"' if reaction else ""))


def drop(rows=20, amount=5000, day=1):
    """Shop b has this many rows of this amount, beside shop a's."""
    lines = [f"a{day}-{n},a,1,50\n" for n in range(50)]
    lines += [f"b{day}-{n},b,1,{amount}\n" for n in range(rows)]
    return HEADER + "".join(lines)


def attempt(text, *flags, reaction=None, name="1.csv"):
    return run(text, "--contract", contract(reaction), *flags, name=name)


def answer(outcome):
    return only(outcome.json, "shop_unit")["answers"][0]["arguments"]


@pytest.mark.parametrize(("amount", "cents"), [(5000, 500000), (0.5, 50)])
def test_a_shop_that_changes_unit_is_asked_about(amount, cents):
    outcome = attempt(drop(amount=amount))
    assert list(prices(outcome, "shop_unit").values()) == [OTHERS + 20 * cents]
    assert not os.path.exists("shops.csv")
    question = only(outcome.json, "shop_unit")
    assert (question["line"], question["rows"], question["amount_cents"]) == (52, 20, 20 * cents)
    assert 'amount of the shop "b"' in question["message"]

    assert settled(attempt(drop(amount=amount), *answer(outcome))) == OTHERS + 20 * cents
    assert lineage.verify("shops.csv")["ok"]


def test_the_answer_hides_nothing_in_a_later_drop():
    words = answer(attempt(drop()))
    question = only(attempt(drop(day=2), *words, name="2.csv").json, "shop_unit")
    assert (question["file"], question["rows"]) == ("2.csv", 20)


def test_many_drops_make_one_question():
    for day in range(1, 6):
        outcome = attempt(drop(day=day), name=f"{day}.csv")
    assert asked(outcome) == ["shop_unit"]
    assert "4 more such cases" in only(outcome.json, "shop_unit")["message"]
    assert settled(attempt(drop(), *answer(outcome))) == 5 * (OTHERS + 20 * 500000)


def test_each_nights_answer_holds_in_the_sum_of_the_nights():
    for night in (1, 2):
        path = write("drops/orders.csv", drop(day=night))
        words = answer(cli("run", path, "--contract", contract(), "--json"))
        nights.keep(night, contract="c.toml", allow=words[1:])
    assert nights.settled() == 2 * (50 * 50 + 20 * 5000)


def test_rows_that_do_not_count_raise_no_question():
    assert settled(attempt(drop(), "--exclude", "shop=b")) == OTHERS


@pytest.mark.parametrize(("rows", "amount"), [(19, 5000), (20, 500), (20, 10)])
def test_too_few_rows_or_a_median_on_the_bound(rows, amount):
    assert "shop_unit" not in kinds(attempt(drop(rows, amount)).json)


@pytest.mark.parametrize(
    ("reaction", "severity", "code"),
    [("pass", "note", 0), ("warn", "warn", 0), ("stop", "stop", 1)],
)
def test_on_change_settles_it(reaction, severity, code):
    outcome = attempt(drop(), reaction=reaction)
    assert (only(outcome.json, "shop_unit")["severity"], outcome.code) == (severity, code)
    assert asked(outcome) == []


def test_a_drafted_contract_is_quiet_on_its_own_unusual_shop():
    write("d/1.csv", drop())
    write("draft.toml", lineage.probe("d", draft_contract=True)["contract"])
    outcome = run(drop(), "--contract", "draft.toml", name="1.csv")
    assert (outcome.code, warnings(outcome)) == (0, [])
