"""Randomly damaged drops, manifests and contracts give a result or a message."""

import json
import random
from pathlib import Path

import oracle
import pytest
from helpers import FIXTURES, cli, example_drops, rounds, totals, write

import lineage


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        junk = rng.choice(
            [
                b"",
                b'"',
                b",",
                b"\n",
                b"\r",
                b"\0",
                b"\xff",
                b"-",
                b"9",
                b"[",
                b"}",
                b"\\",
                b"e9",
                b"null",
            ]
        )
        data[at : at + rng.choice([0, 1, 1, 5, 10_000])] = junk
    return bytes(data)


@pytest.mark.parametrize(
    "sample", ["drops/orders-2026-03-02.csv", "valid/json-lines/drops/orders.jsonl"]
)
def test_a_damaged_drop_gives_a_result_or_a_message(sample):
    rng, accepted = random.Random(sample), 0
    for _ in (turns := rounds(50, 250)):
        drop = write(f"d/a{Path(sample).suffix}", damaged(rng, (FIXTURES / sample).read_bytes()))
        flags = rng.choice([[], ["--bad-rows", "skip"], ["--contract", FIXTURES / "contract.toml"]])
        outcome = cli("run", drop, *flags, "--json")
        assert (outcome.code, "error: " in outcome.err) in [(0, False), (1, True)]
        if outcome.code == 0:
            accepted += 1
            skipped = {f["line"] for f in outcome.json["findings"] if f["kind"] == "bad_row"}
            assert totals() == oracle.totals_of_file(drop, skipped)
    assert accepted > len(turns) / 5


def replace_a_value(rng, tree):
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if tree[key] and isinstance(tree[key], dict | list) and rng.random() < 0.8:
        replace_a_value(rng, tree[key])
    else:
        tree[key] = rng.choice(
            [
                None,
                True,
                -1,
                1.5,
                10**40,
                "",
                "x",
                "..",
                "/",
                "\0",
                "\ud800",
                [],
                [[]],
                {},
                {"a": 1},
            ]
        )
    return tree


def test_a_damaged_manifest_gives_a_result_or_a_message():
    lineage.run(
        example_drops(), contract=FIXTURES / "contract.toml", conformed="rows.jsonl", keep="kept"
    )
    rng, path = random.Random(1), Path("shops.manifest.json")
    sound = path.read_bytes()
    for turn in rounds(60, 500):
        write(
            path,
            damaged(rng, sound)
            if turn % 4 == 0
            else json.dumps(replace_a_value(rng, json.loads(sound))),
        )
        command = rng.choice(
            [
                ["verify", "shops.csv"],
                ["trace", "shops.csv"],
                ["probe", "shops.csv"],
                ["run", "drops"],
            ]
        )
        outcome = cli(*command)
        assert (outcome.code, "error: " in outcome.err) in [(0, False), (1, True), (2, True)]


def test_a_damaged_contract_gives_a_result_or_a_message():
    rng, drops = random.Random(2), example_drops()
    sound = lineage.run(drops, contract=FIXTURES / "contract.toml")["manifest"]["params"][
        "contract"
    ]
    for _ in rounds(50, 300):
        write("c.json", json.dumps(replace_a_value(rng, json.loads(json.dumps(sound)))))
        outcome = cli("run", drops, "--contract", "c.json")
        assert (outcome.code, "error: " in outcome.err) in [(0, False), (1, True), (2, True)]
