"""Each limit holds at its edge, and beyond it gives a refusal within 1 GiB of memory."""

import gzip
import os

import pytest
from helpers import HEADER, sized, with_memory, write

MIB = 1 << 20


def capped(*words):
    return with_memory(1000 * MIB, *words)  # a new interpreter takes the rest of 1 GiB


def json_row(memo):
    return f'{{"order_id": 1, "shop": "a", "qty": 1, "amount": 1, "memo": {memo}}}\n'


def wide(columns):
    return (
        HEADER.strip()
        + "".join(f",c{n}" for n in range(columns - 4))
        + "\n1,a,1,1"
        + "," * (columns - 4)
        + "\n"
    )


SHAPES = {
    "cell": (
        "a.csv",
        MIB,
        "1 MiB",
        lambda n: f"order_id,shop,qty,amount,memo\n1,a,1,1,{'x' * n}\n",
    ),
    "quoted cell": (
        "a.csv",
        MIB,
        "1 MiB",
        lambda n: f'order_id,shop,qty,amount,memo\n1,a,1,1,"{"," * n}"\n',
    ),
    "header cell": (
        "a.csv",
        MIB,
        "1 MiB",
        lambda n: f"order_id,shop,qty,amount,{'x' * n}\n1,a,1,1,\n",
    ),
    "json cell": ("a.jsonl", MIB, "1 MiB", lambda n: json_row(f'"{"x" * n}"')),
    "columns": ("a.csv", 4096, "4,096", wide),
    "json columns": (
        "a.jsonl",
        4096,
        "4,096",
        lambda n: json_row("1" + "".join(f', "c{i}": 1' for i in range(n - 5))),
    ),
    "digits": ("a.csv", 30, "30 digits", lambda n: f"{HEADER}1,a,1,{'9' * n}\n"),
    "exponent": ("a.csv", 30, "30 digits", lambda n: f"{HEADER}1,a,1,1e{n - 1}\n"),
    "depth": ("a.jsonl", 64, "64 levels", lambda n: json_row("[" * (n - 1) + "]" * (n - 1))),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_edge_of_each_limit(shape):
    name, limit, words, make = SHAPES[shape]
    assert capped("run", write(name, make(limit))).code == 0
    for size in (limit + 1, sized(3, 20) * MIB if limit == MIB else sized(10_000, 500_000)):
        outcome = capped("run", write(name, make(size)))
        assert (outcome.code, words in outcome.err) == (1, True)
        assert len(outcome.err) < 2000


@pytest.mark.parametrize(
    ("name", "size", "words", "code", "limit"),
    [
        ("big.csv", 2048 * MIB, ["run", "big.csv"], 1, "2 GiB"),
        ("x.manifest.json", 64 * MIB, ["verify", "x.csv"], 2, "64 MiB"),
        ("c.toml", 64 * MIB, ["run", "a.csv", "--contract", "c.toml"], 2, "64 MiB"),
    ],
)
def test_a_file_that_is_too_large(name, size, words, code, limit):
    write("a.csv", HEADER)
    os.truncate(write(name, ""), size + 1)
    outcome = capped(*words)
    assert (outcome.code, limit in outcome.err) == (code, True)


def test_metadata_that_unpacks_to_too_much():
    table = write("v1.gz.metadata.json", gzip.compress(bytes(65 * MIB), compresslevel=1))
    outcome = capped("run", write("a.csv", HEADER), "--contract", table)
    assert (outcome.code, "64 MiB" in outcome.err) == (2, True)


def test_a_named_pipe_is_refused_instead_of_waited_for():
    os.mkfifo("a.csv")
    assert "not an ordinary file" in capped("run", "a.csv").err
