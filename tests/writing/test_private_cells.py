"""What is said and recorded quotes no cell of a column that the run does not use."""

import json
import re

import pytest
from helpers import cli, kinds, snapshot, write
from workbooks import Raw, write_workbook

HOME = "Wisteria Lane"
NAMES = "order_id,shop,qty,amount,address\n"
GOOD = NAMES + "1,a,1,10.00,@\n2,a,1,20.00,@\n3,a,1,40.00,@\n"
EXPORT = GOOD.replace("order_id", "no")
AS_EXPORT = ["--column", "order_id=no"]
ROW = '{"order_id": 1, "shop": "a", "qty": 1, "amount": 5, "address": "@"}'

# By name: the file, its text with @ for an address, the flags, and a finding that must come.
DROPS = {
    "bad amount": ("a.csv", GOOD + "4,a,1,oops,@\n", [], "bad_row"),
    "too many cells": ("a.csv", GOOD + "4,a,1,5,@,@\n", [], "bad_row"),
    "too few cells": ("a.csv", GOOD + "4,@\n", [], "bad_row"),
    "open quote": ("a.csv", GOOD + '4,a,1,5,"@\n5,a,1,5,@\n', [], None),
    "stray quote": ("a.csv", GOOD + '4,a,1,5,"@"@\n', [], None),
    "rows in a cell": ("a.csv", GOOD + '4,a,1,5,"@\n5,a,1,5,@\n6,a,1,5,@"\n', [], "damaged_rows"),
    "above the header": ("a.csv", "9,a,1,5.00,@\n" + GOOD, [], "damaged_rows"),
    "split amount": ("a.csv", GOOD + "4,a,1,1,200.00,@\n", [], None),
    "cut off": (
        "a.csv",
        "address,order_id,shop,qty,amount\n" + "@,1,a,1,1.50\n" * 3 + "@,4,a,1,1",
        [],
        "damaged_rows",
    ),
    "no header": ("a.csv", GOOD.removeprefix(NAMES), [], None),
    "missing column": ("a.csv", GOOD.replace("amount", "sum"), [], None),
    "bad byte": ("a.csv", GOOD + "4,a,1,5,@\udce9@\n", [], None),
    "nul": ("a.csv", GOOD + "4,a,1,5,@\0@\n", [], None),
    "repeated id": ("a.csv", GOOD + "1,b,1,5,@\n", [], "repeated_id"),
    "return": ("a.csv", GOOD + "4,a,-1,-5,@\n", [], "below_min_qty"),
    "wrong total": ("a.csv", GOOD + "Total,a,3,99,@\n", [], "totals_row"),
    "label in a text": (
        "a.csv",
        GOOD + "4,a,1,70,Total Care @\n5,a,1,9,@\n",
        ["--fill", "qty=1"],
        "totals_row",
    ),
    "word in a text": ("a.csv", EXPORT + "4,a,1,5,cancelled by @\n", AS_EXPORT, "not_revenue"),
    "word in a plain drop": ("a.csv", GOOD + "4,a,1,5,cancelled by @\n", [], "not_revenue"),
    "ids from cells": (
        "a.csv",
        EXPORT + "4,a,-1,-5,@\n",
        ["--fill", "order_id={cells}"],
        "below_min_qty",
    ),
    "broken json": ("a.jsonl", f"{ROW}\n{ROW[:-3]}\n", [], "bad_row"),
    "no object": ("a.jsonl", f'{ROW}\n["@"]\n', [], "bad_row"),
    "broken array": ("a.json", f"[{ROW} {ROW}]", [], "bad_json"),
}


def assert_private(*outcomes):
    """Neither in what was said, nor in any file that is no copy of a drop."""
    texts = [text for outcome in outcomes for text in outcome[1:]]
    for name, data in snapshot().items():
        if re.search(r"manifest\.json$|\.log\.jsonl$|\.html$", name):
            texts.append(data.decode())
    leaks = [leak for text in texts for leak in re.findall("(?i).{0,90}wisteria.{0,30}", text)]
    assert leaks[:1] == []


@pytest.mark.parametrize("case", DROPS)
def test_a_drop_that_something_is_said_of(case):
    name, text, flags, kind = DROPS[case]
    drop = write(f"d/{name}", text.replace("@", HOME).encode(errors="surrogateescape"))
    first = cli("run", drop, *flags, "--keep", "kept", "--json")
    assert kind is None or kind in kinds(first.json)
    allowing = [word for kind in kinds(first.json) for word in ("--allow", kind)]
    second = cli("run", drop, *flags, *allowing, "--bad-rows", "skip", "--json")
    later = [cli(command, "shops.csv", "--json") for command in ("trace", "verify")]
    assert_private(first, second, *later)


@pytest.mark.parametrize(
    "rules",
    [{"type": kind} for kind in ("integer", "decimal", "date", "timestamp", "boolean")]
    + [{"unique": True}, {"allowed": ["unknown"]}],
    ids=str,
)
def test_a_breach_of_a_contract(rules):
    rows = "".join(f"{n},a,1,{n + 10},{n % 5} {HOME}\n" for n in range(9))
    contract = {"required_columns": [{"name": "address", **rules}]}
    contract["on_change"] = dict.fromkeys(["change_type", "unique", "add_allowed_value"], "warn")
    flags = ["--contract", write("c.json", json.dumps(contract)), "--json"]
    outcome = cli("run", write("a.csv", NAMES + rows), *flags)
    assert set(kinds(outcome.json)) & set(contract["on_change"])
    assert_private(outcome)


@pytest.mark.parametrize(
    "rows",
    [
        [[9, "a", 1, 7, HOME], NAMES.strip().split(","), [1, "a", 1, 5, HOME]],
        [NAMES.strip().split(","), [1, "a", 1, "oops", HOME, HOME]],
        [NAMES.strip().split(","), [1, "a", 1, 5, Raw(f"<v>{HOME}</v>")]],
    ],
    ids=["above the header", "bad amount", "text stored as a number"],
)
def test_a_workbook(rows):
    outcome = cli("run", write_workbook("a.xlsx", {"s": rows}), "--json")
    assert outcome.code == 1
    assert_private(outcome)


def test_the_other_commands():
    text = GOOD.replace("@", HOME)
    assert cli("run", write("d/a.csv", text), "--keep", "kept", "--out", "old.csv").code == 0
    write("d/a.csv", text.replace("20.00", "25.00"))
    outcomes = [cli("verify", "old.csv", "--json"), cli("run", "d", "--json")]
    for question in (["--shop", "a"], ["--order", "2"], ["--against", "old.csv"]):
        outcomes.append(cli("trace", "shops.csv", *question, "--json", "--report", "page.html"))
    outcomes += [cli("trace", "shops.csv", "--openlineage"), cli("probe", "d", "--json")]
    assert [outcome.code for outcome in outcomes[1:]] == [0] * 6
    assert_private(*outcomes)
