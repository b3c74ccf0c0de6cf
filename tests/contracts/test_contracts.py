"""Contracts: each kind of breach, bad contracts, and drafts."""

import json
import os
import random
import tomllib

import pytest
from answers import offers, questions
from helpers import (
    FIXTURES,
    HEADER,
    cli,
    example_drops,
    kinds,
    only,
    rewrite,
    rounds,
    totals,
    write,
)

import lineage

EXAMPLE = (FIXTURES / "contract.toml").read_text(encoding="utf-8")
WITH_STATUS = "order_id,shop,qty,amount,status\n"


def check(drop, contract=EXAMPLE, *flags):
    return cli("run", drop, "--contract", write("c.toml", contract), "--json", *flags)


def test_the_example_drops_pass_the_example_contract():
    outcome = check(example_drops())
    assert (outcome.code, only(outcome.json, "not_revenue")["severity"]) == (0, "note")
    assert kinds(outcome.json) == ["not_revenue"]  # of the cancelled order


@pytest.mark.parametrize("reaction", [None, "stop", "warn", "pass"])
@pytest.mark.parametrize(
    "case", sorted((FIXTURES / "breaches").glob("[!.]*")), ids=lambda case: case.name
)
def test_each_kind_of_breach(case, reaction):
    expected = tomllib.loads((case / "expected.toml").read_text(encoding="utf-8"))
    contract = EXAMPLE.partition("[on_change]")[0] + (
        f'[on_change]\n{case.name} = "{reaction}"\n' if reaction else ""
    )
    outcome = check(case / "drops", contract)
    (finding,) = [found for found in outcome.json["findings"] if found["kind"] != "not_revenue"]
    severity = {None: expected["default"], "pass": "note"}.get(reaction, reaction)
    assert (finding["kind"], finding["severity"], outcome.code) == (
        case.name,
        severity,
        severity == "stop",
    )
    assert [finding[key] for key in ("column", "rows", "affects")] == [
        expected.get("column"),
        expected["rows"],
        expected["affects"],
    ]
    assert finding["owner"] == "sales-systems@example.com"
    assert [
        words for words in [*expected["says"], finding["owner"]] if words not in finding["message"]
    ] == []
    if severity == "stop":
        assert os.listdir() == ["c.toml"]
    else:
        assert only(outcome.json["manifest"], case.name) == finding
        assert cli("verify", "shops.csv").code == 0


@pytest.mark.parametrize(("last", "kind"), [("price", "rename_column"), ("memo", "drop_column")])
def test_a_column_that_the_run_needs_stops_it_whatever_the_contract_says(last, kind):
    drop = write("a.csv", f"March\norder_id,shop,qty,status,{last}\n1,a,1,paid,50\n2,a,1,paid,60\n")
    outcome = check(drop, EXAMPLE + 'drop_column = "pass"\nrename_column = "pass"\n')
    assert (outcome.code, kinds(outcome.json)) == (1, [kind])
    assert only(outcome.json, kind)["affects"] == ["amount_cents"]
    outcome = check(drop, 'owner = "sales"')
    assert (outcome.code, kinds(outcome.json)[0]) == (1, "drop_column")


def test_an_alias_is_read_and_the_name_wins():
    write("d/1.csv", "order_id,shop,qty,total,status\n1,a,1,100,paid\n2,a,1,200,paid\n")
    write("d/2.csv", "order_id,shop,qty,total,amount,status\n3,a,1,9,400,paid\n4,a,1,9,800,paid\n")
    row = '{{"order_id": {}, "shop": "a", "qty": 1, "{}": 50, "status": "paid"}}\n'
    write("d/3.jsonl", row.format(5, "total") + row.format(6, "amount"))
    report = check("d").json
    assert (report["findings"], totals()) == (
        [],
        {"a": (6, 6, (100 + 200 + 400 + 800 + 50 + 50) * 100)},
    )
    assert [entry["ignored_columns"] for entry in report["manifest"]["inputs"]] == [
        ["status"],
        ["total", "status"],
        ["status"],
    ]
    assert lineage.probe("shops.csv")["measured"]["amount_cents"] == ["amount", "order_id", "shop"]


def test_rejected_rows_are_not_checked_again():
    drop = write("a.csv", WITH_STATUS + "1,a,1,50,paid\n2,a,1,60,paid\n3,a,1,,odd\n")
    assert kinds(check(drop, EXAMPLE, "--bad-rows", "skip").json) == ["bad_row"]
    assert kinds(check(drop).json) == ["bad_row", "null", "add_allowed_value"]


def test_yen_with_decimals_is_a_question():
    yen = EXAMPLE.replace("USD", "JPY")
    drop = write("a.csv", WITH_STATUS + "1,a,1,50,paid\n2,a,1,60,paid\n")
    question = questions(check(drop, yen).json)["unit"]
    assert offers(question) == {"--decimals 0": 110, "--decimals 2": 11000}
    assert kinds(check(drop, yen, "--decimals", "0").json) == []


@pytest.mark.parametrize(
    ("amounts", "code"), [([1, 39], 0), ([1, 38], 1), ([1, 20, 9000], 0), ([50, 2001, 9000], 1)]
)
def test_the_median_at_its_edges(amounts, code):
    assert (
        check(write("a.csv", WITH_STATUS + "".join(f"{n},a,1,{n},paid\n" for n in amounts))).code
        == code
    )


def test_toml_and_json_are_one_contract():
    from_toml = check(example_drops(), "\ufeff" + EXAMPLE).json["manifest"]
    write("c.json", json.dumps(tomllib.loads(EXAMPLE), default=str))
    assert lineage.run("drops", contract="c.json")["manifest"]["run_id"] == from_toml["run_id"]
    recorded = from_toml["params"]["contract"]
    assert (recorded["updated"], recorded["required_columns"][4]["max_null_rate"]) == (
        "2026-03-01",
        "0.05",
    )


def test_the_contract_file_is_not_needed_afterwards():
    check(example_drops())
    os.remove("c.toml")
    assert [cli(command, "shops.csv").code for command in ("verify", "trace", "probe")] == [0, 0, 0]


def test_verify_gives_the_money_of_a_drop_that_now_breaks_the_contract():
    check(example_drops())
    rewrite("drops/orders-2026-03-03.csv", "131.25", "-31.25")
    assert lineage.verify("shops.csv")["shops"] == [
        {"shop": "Harbor Books", "delta_cents": -3125 - 13125}
    ]


COLUMN = '[[required_columns]]\nname = "x"\n'


@pytest.mark.parametrize(
    ("contract", "words"),
    [
        ('onwer = "x"', "onwer is not a known key"),
        ("owner = 5", "owner must be text"),
        ("owner = ", "not a readable contract"),
        ('[[required_columns]]\ntype = "string"', "required_columns[0].name is missing"),
        (COLUMN + "nulable = false", "required_columns[0].nulable"),
        (COLUMN + 'nullable = "no"', "nullable must be true or false"),
        (COLUMN + 'type = "float"', '"float"'),
        (COLUMN + 'type = "integer"\nmin = "low"', "required_columns[0].min"),
        (COLUMN + 'type = "integer"\nmin = 5\nmax = 1', "min must not be above max"),
        (COLUMN + 'type = "decimal"\nmax = nan', "required_columns[0].max"),
        (COLUMN + 'type = "string"\nmin = 5', "min and max need a type"),
        (COLUMN + 'type = "decimal"\nmedian = [5]', "median must be [low, high]"),
        (COLUMN + 'type = "decimal"\nmedian = [5, 1]', "median must be [low, high]"),
        (COLUMN + "max_null_rate = 5", "max_null_rate must be from 0 to 1"),
        (COLUMN + '[[optional_columns]]\nname = "y"\naliases = ["X"]', "two columns"),
        ('[on_change]\nnul = "warn"', "on_change.nul"),
        ('[on_change]\nnull = "ignore"', "on_change.null must be one of stop, warn, pass"),
        ("[row_count]\nmin = 1", "row_count.min"),
        ("# cut off before its first rule", "is empty"),
        ("[row_count]\ndaily_min = 5\ndaily_max = 1", "daily_min is above daily_max"),
    ],
)
def test_a_bad_contract_gets_a_message_that_names_the_key(contract, words):
    outcome = check(write("a.csv", HEADER), contract)
    assert (outcome.code, words in outcome.err) == (2, True)


def ordinary_day(seed, factor=1):
    rng = random.Random(seed)
    rows = [
        f"{seed}-{n},s{rng.randrange(seed + 2)},{rng.randint(1, 5)},"
        f"{round(rng.lognormvariate(8, 1)) * factor},"
        f"{rng.choice(['paid', 'void'])},{rng.random()}\n"
        for n in range(rng.randint(30, 200))
    ]
    return write(f"{seed}.csv", 'order_id,shop,qty,amount,status,"비고 ""\x7f"""\n' + "".join(rows))


@pytest.mark.parametrize("seed", rounds(3, 10))
def test_a_draft_passes_tomorrow_and_stops_a_hundredfold_day(seed):
    flags = ["--exclude", "status=void"]
    draft = cli("probe", ordinary_day(seed), "--draft-contract", *flags).out
    content = tomllib.loads(draft)
    assert [column["name"] for column in content["required_columns"]] == [
        "amount",
        "order_id",
        "qty",
        "shop",
        "status",
    ]
    assert content["known_columns"] == ['비고 "\x7f"']
    assert kinds(check(ordinary_day(seed + 1), draft, *flags).json) == []
    assert kinds(check(ordinary_day(seed + 2, factor=100), draft, *flags).json) == ["change_unit"]


def test_a_draft_leaves_out_what_too_few_rows_support():
    outcome = cli("probe", example_drops(), "--draft-contract")
    assert "median =" not in outcome.out
    assert "too few rows" in outcome.err
    assert check("drops", outcome.out).code == 0


@pytest.mark.parametrize(("blanks", "code"), [(3, 0), (4, 1)])
def test_max_null_rate_allows_exactly_that_rate(blanks, code):
    rows = "".join(f"{n},a,1,{2**n},{'' if n < blanks else 'x'}\n" for n in range(10))
    write("a.csv", "order_id,shop,qty,amount,memo\n" + rows)
    write("c.toml", '[[required_columns]]\nname = "memo"\nmax_null_rate = 0.3\n')
    assert cli("run", "a.csv", "--contract", "c.toml").code == code


@pytest.mark.parametrize(
    "flags", [["--let", "spare = memo"], ["--key", "memo", "--duplicates", "sum"]], ids=str
)
def test_a_needed_column_that_feeds_no_output_stops_the_run_too(flags):
    drop = write("a.csv", HEADER + "1,a,1,5\n")
    outcome = check(drop, '[on_change]\ndrop_column = "warn"', *flags)
    assert (outcome.code, only(outcome.json, "drop_column")["column"]) == (1, "memo")


def test_a_draft_lists_no_allowed_values_for_a_column_of_money():
    rows = "".join(f"{n},a,1,{n % 3}\n" for n in range(30))
    drop = write("a.csv", "order_id,shop,qty,gross\n" + rows)
    flags = ["--let", "amount = gross", "--exclude", "gross=0"]
    outcome = cli("probe", drop, "--draft-contract", *flags)
    assert (outcome.code, "allowed" in outcome.out) == (0, False)
