"""Each limit holds at its edge, and beyond it gives a refusal within 1 GiB of memory."""

import gzip
import json
import os

import pytest
from answers import counted, ledger, lets, run
from helpers import HEADER, cli, only, sized, with_memory, write
from internals import hurry_patterns, set_sizes
from workbooks import FIRST_SHEET, pack, workbook_parts, write_workbook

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
    "id": ("a.csv", 1000, "1,000", lambda n: f"{HEADER}{'x' * n},a,1,1\n"),
    "shop": ("a.csv", 1000, "1,000", lambda n: f"{HEADER}1, {'店' * n} ,1,1\n"),
    "shop of tabs": ("a.csv", 1000, "1,000", lambda n: f"{HEADER}1,a{chr(9) * (n - 2)}b,1,1\n"),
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


@pytest.mark.parametrize("row", ["{}x,a,1,2", "2,{}x,1,2"], ids=["id", "shop"])
def test_a_name_beyond_the_limit_is_not_cut_to_anothers(row):
    name = "x" * 1000
    text = f"{HEADER}{name},{name},1,1\n{row.format(name)}\n"
    assert ledger(run(text, "--bad-rows", "skip")) == {"counted": (1, 100), "rejected": (1, 0)}


def test_a_computed_name_has_the_same_limit():
    flags = lets("shop = join(shop, shop)")
    assert counted(run(f"{HEADER}1,{'x' * 400},1,1\n", *flags)) == 100
    outcome = run(f"{HEADER}1,{'x' * 501},1,1\n", *flags)
    assert (outcome.code, "1,000" in outcome.err) == (1, True)


def test_the_longest_date():
    def attempt(length):
        time = "2026-07-01T10:00:00.".ljust(length, "0")
        return run(f"order_id,shop,qty,amount,order_date\n1,a,1,1,{time}\n", "--period", "2026")

    assert counted(attempt(200)) == 100
    assert "limit of 200" in only(attempt(201).json, "bad_row")["message"]


@pytest.mark.parametrize(("squares", "code"), [(9, 0), (10, 1), (60, 1)])
def test_the_longest_computed_number(squares, code):
    # 10 squared nine times has 513 digits, and ten times 1,025.
    steps = [f"x{n + 1} = x{n} * x{n}" for n in range(squares)]
    flags = lets("x0 = amount", *steps, f"amount = 7 if x{squares} > 0 else 0")
    outcome = capped("run", write("a.csv", HEADER + "1,a,1,10\n"), *flags, "--json")
    assert (outcome.code, "limit of 1,000" in outcome.err) == (code, bool(code))
    assert code or counted(outcome) == 700


def sparse_drop(suffix, rows, columns):
    """Each row fills five of the columns."""
    names = [*HEADER.strip().split(","), *(f"c{n}" for n in range(columns - 4))]
    records = [
        dict(zip(names, [n, "a", 1, 5], strict=False)) | {f"c{n % (columns - 4)}": "x"}
        for n in range(rows)
    ]
    if suffix == ".xlsx":
        cells = [[record.get(name) for name in names] for record in records]
        return write_workbook("a.xlsx", {"s": [names, *cells]})
    lines = "\n".join(map(json.dumps, records))
    return write(f"a{suffix}", json.dumps(records) if suffix == ".json" else lines)


@pytest.mark.parametrize("suffix", [".xlsx", ".jsonl", ".json"])
def test_beyond_a_size_one_cell_in_twenty_must_be_filled(monkeypatch, suffix):
    set_sizes(monkeypatch, sparse_cells=100 * 101)
    for rows, columns in [(100, 101), (120, 5 * 20)]:
        assert counted(cli("run", sparse_drop(suffix, rows, columns), "--json")) == 500 * rows
    outcome = cli("run", sparse_drop(suffix, 101, 101), "--json")
    assert (outcome.code, "one in 20" in only(outcome.json, "limit")["message"]) == (1, True)


def test_the_size_from_which_cells_must_be_filled():
    outcome = capped("run", sparse_drop(".jsonl", 2300, 2200))
    assert (outcome.code, "5,000,000" in outcome.err) == (1, True)


@pytest.mark.parametrize(
    ("merged", "code"),
    [
        (["D2:D3", "D4:D5"], 0),
        (["D2:D4", "D4:D5"], 1),
        (["D2:D5", "D3:D4"], 1),
        (["C2:D3", "D3:D5"], 1),
    ],
    ids=str,
)
def test_merged_cells_may_touch_but_not_overlap(merged, code):
    rows = [HEADER.strip().split(","), *([n, "a", 1, 2**n] for n in range(4))]
    outcome = cli("run", write_workbook("a.xlsx", {"s": rows}, merged=merged), "--json")
    assert (outcome.code, "overlap" in outcome.err) == (code, bool(code))
    assert code or counted(outcome) == 100 + 400


def test_a_reference_has_at_most_three_letters():
    parts = workbook_parts({"s": [HEADER.strip().split(","), [1, "a", 1, 5]]})
    parts[FIRST_SHEET] = parts[FIRST_SHEET].replace('"D2"', f'"{"D" * 100_000}2"')
    outcome = capped("run", write("a.xlsx", pack(parts)))
    assert (outcome.code, "damaged" in outcome.err, len(outcome.err) < 500) == (1, True, True)


@pytest.mark.parametrize(
    "words",
    [
        ["run", "b.csv", "--let", 'shop = find("(x+)+y", shop)'],
        ["run", "b.csv", "--where", 'find("(x+)+y", shop)', "--bad-rows", "skip"],
        ["run", "a.csv", "b.csv", "--where", 'find("(x+)+y", shop)', "--jobs", "2"],
        ["trace", "shops.csv", "--reconcile", "b.csv", "--match", "(x+)+y"],
    ],
    ids=["let", "where", "workers", "match"],
)
def test_a_pattern_that_is_stuck_on_a_cell_is_named(monkeypatch, words):
    assert cli("run", write("a.csv", HEADER + "xy,xy,1,5\n")).code == 0
    write("b.csv", f"{HEADER}{'x' * 28},{'x' * 28},1,5\n")
    hurry_patterns(monkeypatch)
    outcome = cli(*words)
    assert (outcome.code, "(x+)+y" in outcome.err, "too slow" in outcome.err) == (2, True, True)
