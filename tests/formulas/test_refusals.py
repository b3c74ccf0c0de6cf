"""What an expression may not be. It comes with other people's manifests, so it is never code."""

import time
from pathlib import Path

import pytest
from answers import counted, lets, run
from helpers import HEADER, cli, editing_manifest, kinds, only, run_id_of

import lineage

GOOD = HEADER + "1,a,1,5\n"
UNREADABLE = b"\xff\xfe\x00"  # exit 1, if it were read
LEAVES_A_FILE = "open('ran', 'w')"


@pytest.mark.parametrize(
    "formula",
    [
        *["amount ** 2", "amount % 2", "amount // 2", "qty << 1", "qty & 1", "~qty", "qty is qty"],
        *["shop[0]", "shop.real", "[qty]", "{qty}", "(qty, 1)", "lambda: 1", "(x := 1)"],
        *["f'{qty}'", "b'a'", "1j", "0x10", "...", "[n for n in shop]", "abs(*shop)"],
        *["max(qty, 1)", "abs()", "abs(1, 2)", "abs(x=1)", "first(1)", "find('a')", "abs(1)(2)"],
        *["find('(', shop)", "find('a{99999999999}', shop)", "'a' in shop", "qty = 1", "1; 2"],
        *["", "qty +", "`qty", "'a", "qty\0", "round(amount, 999999999)", "1e999999999"],
        LEAVES_A_FILE,
        f"1 if qty else {LEAVES_A_FILE}",
    ],
)
def test_anything_else_is_refused_before_a_row_is_read(formula):
    outcome = run(UNREADABLE, "--let", f"amount = {formula}")
    assert (outcome.code, kinds(outcome.json), Path("ran").exists()) == (2, ["usage"], False)


@pytest.mark.parametrize("let", ["amount", "= 1", "amount == 1", "amount += 1", "amount *= 2"])
def test_a_let_needs_a_name_and_a_sign(let):
    assert run(GOOD, "--let", let).code == 2


def test_a_refusal_says_what_is_allowed():
    outcome = run(GOOD, "--where", "len(shop)")
    assert outcome.code == 2
    assert all(word in outcome.err for word in ["len", "abs", "round", "join", "find", "first"])


@pytest.mark.parametrize(
    "formula",
    [
        "shop != '" + "x" * 1991 + "'",
        "-" * 60 + "qty",
        "-" * 1990 + "qty",
        "not " * 490 + "qty",
        "abs(" * 390 + "1" + ")" * 390,
        "(" * 990 + "1" + ")" * 990,
        "1 if 1 else " * 160 + "1",
        "qty" + "+1" * 990,
    ],
    ids=lambda formula: f"{formula[:5]}{len(formula)}",
)
def test_what_is_too_long_or_too_deep_is_refused_at_once(formula):
    start = time.process_time()
    assert run(UNREADABLE, "--where", formula).code == 2
    assert time.process_time() - start < 1


@pytest.mark.parametrize("formula", ["shop != '" + "x" * 1990 + "'", "-" * 48 + "qty"], ids=len)
def test_what_is_within_the_limits_is_read(formula):
    assert counted(run(GOOD, "--where", formula)) == 500


def test_a_chain_of_formulas_may_be_deeper_than_one_but_has_an_end():
    assert counted(run(GOOD, *lets(*["amount = amount + 1"] * 80))) == 500 + 80 * 100
    assert run(GOOD, *lets(*["amount = amount + 1"] * 1000)).code == 2  # not a stack overflow


@pytest.mark.parametrize(
    "formulas",
    [
        ["shop = join(shop, shop)"] * 60,
        ["amount = amount * amount"] * 60,
        ["amount = 1 / amount", *["amount = amount * amount"] * 60],
    ],
    ids=["text", "number", "fraction"],
)
def test_a_value_that_keeps_doubling_is_a_bad_row_and_soon(formulas):
    start = time.process_time()
    outcome = run(GOOD, *lets(*formulas))
    assert (outcome.code, kinds(outcome.json)) == (1, ["bad_row"])
    assert (time.process_time() - start < 1, len(outcome.err) < 2000) == (True, True)


@pytest.mark.parametrize(("tail", "code"), [("", 0), ("x", 1)])
def test_a_computed_text_may_have_10000_characters(tail, code):
    text = f"order_id,shop,qty,amount,memo\n1,a,1,5,{'s' * 5000}\n"
    assert run(text, "--where", f"join(memo, memo, '{tail}') != 'x'").code == code


@pytest.mark.parametrize("role", ["shop", "amount", "qty"])
def test_a_number_that_python_will_not_print_is_no_crash(role):
    # 5 ** 8192 has 5,726 digits, and str() stops at 4,300.
    outcome = run(GOOD, *lets("n = amount", *["n = n * n"] * 13, f"{role} = n"))
    assert (outcome.code, kinds(outcome.json)) in [(0, []), (1, ["bad_row"])]


@pytest.mark.parametrize(
    "flags",
    [
        ["--where", "tariff > 0"],
        ["--let", "amount = amount if qty else tariff"],
        ["--let", "idle = tariff"],
        lets("amount = tariff", "tariff = 1"),
    ],
)
def test_an_unknown_column_is_a_missing_one(flags):
    outcome = run(GOOD, *flags)
    message = only(outcome.json, "missing_column")["message"]
    assert (outcome.code, "tariff" in message, "order_id" in message) == (1, True, True)


def test_a_role_that_is_mapped_to_another_column_cannot_be_made():
    text = "order_id,shop,qty,Net\n1,a,1,5\n"
    assert run(text, "--column", "amount=Net", "--let", "amount = Net * 2").code == 2
    assert counted(run(text, "--column", "amount=Net", "--let", "Net = Net * 2")) == 1000


@pytest.mark.parametrize(
    "params",
    [{"let": [f"amount = {LEAVES_A_FILE}"]}, {"where": [LEAVES_A_FILE]}, {"let": [7]}],
    ids=["let", "where", "no text"],
)
def test_a_formula_in_a_manifest_is_never_run(params):
    run(GOOD)
    with editing_manifest() as manifest:
        manifest["params"] |= params
        manifest["run_id"] = run_id_of(manifest)
    for words in (["verify"], ["trace"], ["probe"], ["run", "d", "--like"]):
        assert cli(*words, "shops.csv").code in (1, 2)
    assert not Path("ran").exists()


def test_a_function_raises_what_the_command_refuses(recwarn):
    run(GOOD)
    with pytest.raises(lineage.LineageError) as refusal:
        lineage.run("d", where=["qty ** 2"])
    assert refusal.value.exit_code == 2
    # Python's own parser would warn of this escape.
    assert lineage.run("d", where=[r'find("\d", order_id)'])["ok"]
    assert not recwarn.list
