"""Contracts in YAML. Expected values follow YAML 1.2."""

import json
import random

import pytest
from helpers import FIXTURES, HEADER, cli, example_drops, kinds, only, rounds, write

import lineage

EXAMPLE = """\
--- # the twin of fixtures/contract.toml
source: raw.orders
owner: sales-systems@example.com  # named in every finding
updated: 2026-03-01
known_columns: [memo]

required_columns:
  - name: order_id
    type: string
    nullable: false
    unique: true
  -   name: 'shop'
      type: "string"
      nullable: False
  -
    name: qty
    min: 0
    max: 1000
    type: integer
    nullable: false
# a comment at the margin
  - name: amount
    aliases:
    - total
    type: decimal
    unit: USD
    nullable: false
    min: 0
    median: [20, 2000]
    note: >-
      Tax
      included.
  - name: status
    type: string
    max_null_rate: 0.05
    allowed: [
      paid,  # the usual one
      "cancelled",
    ]
optional_columns:
- name: ordered_on
  type: date
row_count:
  daily_min: 2
  daily_max: 50000
change_policy:
  drop_column: two weeks' notice
  rename_column: both names side by side
    for a month
on_change:
  "add_column" : warn
...
"""


def recorded(text, name="c.yml"):
    report = lineage.run(write("a.csv", HEADER), contract=write(name, text))
    return report["manifest"]["params"]["contract"]


def run(text, drop=HEADER):
    return cli("run", write("a.csv", drop), "--contract", write("c.yml", text), "--json")


@pytest.mark.parametrize(
    ("name", "text"),
    [("c.yml", EXAMPLE), ("c.YAML", "\ufeff" + EXAMPLE.replace("\n", "\r\n").rstrip())],
    ids=["plain", "windows"],
)
def test_the_same_contract_in_toml_gives_the_same_run(name, text):
    drops = example_drops()
    twin = lineage.run(drops, contract=FIXTURES / "contract.toml", out="twin.csv")["manifest"]
    path = write(name, text)
    manifest = lineage.run(drops, contract=path, keep="kept")["manifest"]
    assert manifest["params"]["contract"] == twin["params"]["contract"]
    assert manifest["run_id"] == twin["run_id"]
    assert cli("probe", drops, "--contract", path).code == 0
    path.unlink()
    assert cli("verify", "shops.csv").code == 0
    assert lineage.trace("shops.csv", against="twin.csv")["delta_cents"] == 0


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("販売 担当  # comment", "販売 担当"),
        ("a#b, [c] 12:30 http://d", "a#b, [c] 12:30 http://d"),
        *((word, word) for word in ["NO", "true", "010", "1.10", "1_000", "2026-03-01", "-a"]),
        ("a\n  b\n\n  c", "a b\nc"),
        ("\n  a", "a"),
        ("'it''s: #1 \\n'", "it's: #1 \\n"),
        ("'a  \n   b'", "a b"),
        (r'"\"\\\t\n\x41\u6771\U0001F600"', '"\\\t\nA東😀'),
        ('"a\\\n  b\\\n  \\ c"', "ab c"),
        ('"a\\\n\n  b"', "a\nb"),
        ("|\n  a\n   b: # c\n\n", "a\n b: # c\n"),
        ("|- # comment\n  a\n\n", "a"),
        ("|+\n  a\n\n", "a\n\n"),
        ("|\n    \n", ""),
        (">\n  a\n  b\n\n  c\n    d\n  e\n# comment\n", "a b\nc\n  d\ne\n"),
        ("|\n  \u3000a\u2028b\n", "\u3000a\u2028b\n"),
    ],
)
def test_scalars(source, text):
    contract = recorded(f"owner: {source.removesuffix(chr(10))}\nsource: s\n")
    assert (contract["owner"], contract["source"]) == (text, "s")


@pytest.mark.parametrize(
    ("rules", "twin"),
    [
        ("allowed: [NO, 010, 1.0, 'null']", 'allowed = ["NO", "010", "1.0", "null"]'),
        ("allowed: [a, null, ~, nullable, ~a]", 'allowed = ["a", "nullable", "~a"]'),
        ("type: integer; allowed: [1, null]", 'type = "integer"; allowed = [1]'),
        ("type: decimal; min: ~; max: null; unit: Null; note: NULL", 'type = "decimal"'),
        ("type: date; aliases: ~; allowed: null; unique: ~", 'type = "date"'),
        ("allowed: ['a, b', \"]\", c d, e:f]", 'allowed = ["a, b", "]", "c d", "e:f"]'),
        ("aliases: [2026, on]", 'aliases = ["2026", "on"]'),
        ("allowed: [1, -2, 010]; type: integer", 'allowed = [1, -2, 10]; type = "integer"'),
        ("type: boolean; allowed: [true]", 'type = "boolean"; allowed = [true]'),
        ("min: -0.10; max: 1_000", "min = -0.10; max = 1_000"),
        ("median: [0.1, 12345678901234567890.5]", "median = [0.1, 12345678901234567890.5]"),
        ("type: date; min: 2026-03-01", 'type = "date"; min = 2026-03-01'),
        ("nullable: no; unique: TRUE; unit: 100", 'nullable = false; unique = true; unit = "100"'),
    ],
)
def test_a_scalar_has_the_type_that_its_key_calls_for(rules, twin):
    yaml = f"optional_columns:\n- name: 010; {rules}".replace("; ", "\n  ")
    toml = f'[[optional_columns]]; name = "010"; {twin}'.replace("; ", "\n")
    as_text = [json.dumps(c, sort_keys=True) for c in (recorded(yaml), recorded(toml, "c.toml"))]
    assert as_text[0] == as_text[1]  # as text, since True == 1


def test_allowed_values_are_held_against_the_drop_as_text():
    contract = "required_columns:\n- name: shop\n  allowed: [NO, 010]\n"
    assert kinds(run(contract, f"{HEADER}1,NO,1,5\n2,010,1,5\n").json) == []
    report = run(contract, f"{HEADER}1,false,1,5\n2,10,1,5\n3,8,1,5\n").json
    assert only(report, "add_allowed_value")["rows"] == 3


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("source: &a b", 3),
        ("source: *a", 3),
        ("&a source: b", 3),
        ("source: !!str b", 3),
        ("known_columns: [a, *b]", 3),
        ("known_columns:\n- a\n- !x b", 5),
        ("row_count:\n  <<: *a", 4),
        ("---\nsource: b", 3),
        ("...\nsource: b", 4),
        ("'owner': b", 3),
        ("required_columns:\n- name: a\n  name: b", 5),
        ("row_count: {daily_min: 1}", 3),
        ("known_columns: [a, [b]]", 3),
        ("known_columns: [a, , b]", 3),
        ("known_columns: [a, b\nsource: c", 3),
        ("? source\n: b", 3),
        ("row_count:\n\tdaily_min: 1", 4),
        ("row_count:\n\u3000daily_min: 1", 4),
        ("row_count:\n    daily_min: 1\n  daily_max: 2", 5),
        ("  source: b", 3),
        ("source:b", 3),
        ("source: b: c", 3),
        ("source: 'b", 3),
        ("source: 'b' c", 3),
        (r'source: "C:\data"', 3),
        (r'source: "\ud800"', 3),
        (r'source: "\U00110000"', 3),
    ],
)
def test_anything_else_is_refused_with_its_line(text, line):
    outcome = run(f"# comment\nowner: a\n{text}\n")
    finding = only(outcome.json, "bad_contract")
    assert (outcome.code, finding["file"], finding["line"]) == (2, "c.yml", line)


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("", "empty"),
        ("---\n# nothing\n", "empty"),
        ("- a\n", "contract"),
        ("ownr: a\n", "ownr"),
        ("row_count:\n  daily_min: many\n", "daily_min"),
        ("required_columns:\n- name: a\n  nullable: maybe\n", "nullable"),
        ("owner: 販売\n".encode("cp932"), "utf-8"),
        pytest.param("- " * 5000 + "a\n", "contract", id="deep"),
    ],
)
def test_yaml_that_is_no_contract(text, word):
    outcome = run(text)
    message = only(outcome.json, "bad_contract")["message"]
    assert (outcome.code, word in message, "JSON" in message) == (2, True, False)


def test_damage_gives_a_result_or_a_message():
    rng = random.Random(1)
    pieces = [
        *"-:[]{},#&*!|>'\"\\ \t\n\0\ufeff",
        "",
        "- ",
        ": ",
        "\n  ",
        "---\n",
        "[a]",
        "9" * 5000,
    ]
    codes = set()
    for _ in rounds(40, 150):
        text = EXAMPLE
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 1, 20]) :]
        outcome = run(text, "order_id,shop,qty,amount,status\n1,a,1,50,paid\n2,a,1,70,paid\n")
        assert outcome.code == 0 or outcome.json["findings"]
        codes.add(outcome.code)
    assert {0, 2} <= codes <= {0, 1, 2}


@pytest.mark.parametrize("null", ["null", "Null", "NULL", "~", "~  # nobody yet", ""])
def test_a_null_is_as_good_as_no_key(null):
    text = f"source: s\nowner: {null}\nrow_count:\n  daily_max: 5\n  daily_min: {null}\n"
    assert recorded(text) == recorded('source = "s"\n[row_count]\ndaily_max = 5', "c.toml")


@pytest.mark.parametrize("source", ["'null'", '"~"', "nULL", "null null", "|-\n  null"])
def test_what_only_looks_like_a_null_is_text(source):
    assert recorded(f"owner: {source}\n")["owner"] == source.strip("'\"|-\n ")


def test_a_null_among_the_allowed_values_does_not_allow_the_word():
    contract = "required_columns:\n- name: shop\n  allowed: [a, null, ~]\n"
    report = run(contract, HEADER + "1,a,1,5\n2,null,1,5\n3,~,1,5\n").json
    assert only(report, "add_allowed_value")["rows"] == 2


@pytest.mark.parametrize("text", ["required_columns:\n- name: ~\n", "known_columns: [a, null]\n"])
def test_a_null_is_no_name(text):
    outcome = run(text)
    assert (outcome.code, "_columns" in outcome.err) == (2, True)


@pytest.mark.parametrize("blank", [" ", "\t", "\n"], ids=repr)
@pytest.mark.parametrize("form", ["a{}", "'a'{}", "a{} # comment"])
def test_a_long_gap_is_read_like_a_short_one(form, blank):
    assert recorded(f"owner: {form.format(blank * 40_000)}\nsource: s\n")["owner"] == "a"


def test_a_key_may_have_a_sign_of_a_comment_inside_it():
    assert "a#b" in only(run("a#b: c\n").json, "bad_contract")["message"]


@pytest.mark.parametrize(
    ("text", "contract"),
    [
        ("known_columns: [\n  a  # the last\n]\n", {"known_columns": ["a"]}),
        ("known_columns: [a\u3000]\n", {"known_columns": ["a"]}),
        ("owner:\n  担当:\u3000山田\n", {"owner": "担当:\u3000山田"}),
        ("'owner'\t: a\n", {"owner": "a"}),
        ("owner: |+\nsource: s\n", {"owner": "", "source": "s"}),
    ],
)
def test_odd_spacing_is_read_as_earlier_versions_read_it(text, contract):
    assert recorded(text) == contract
