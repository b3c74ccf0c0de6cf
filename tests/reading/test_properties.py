"""Seeded property tests of reading: spellings, damage, shop names, and the fast paths."""

import csv
import io
import json
import random
import unicodedata
from decimal import ROUND_HALF_EVEN, ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path

import oracle
import pytest
from helpers import FIXTURES, HEADER, cli, example_drops, rounds, sized, totals, write
from internals import make_all_ids_collide, switch_off

import lineage


def write_rows(path, rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([HEADER.strip().split(","), *rows])
    return write(path, text.getvalue())


def spell(rng, cents, decimals, mark):
    whole, fraction = divmod(abs(cents), 10**decimals)
    fraction = f"{fraction:0{decimals}}" if decimals else ""
    text = f"{whole:,}".replace(
        ",", rng.choice(["", " ", "\u00a0", "'", "," if mark == "." else "."])
    )
    if fraction := rng.choice([fraction, fraction.rstrip("0"), fraction + "0000"]):
        text += mark + fraction
    if rng.random() < 0.2:
        digits = str(abs(cents))
        text = f"{digits[0]}{mark}{digits[1:]}0{rng.choice('eE')}{len(digits) - 1 - decimals:+03}"
    text = rng.choice(["{}", "{}", "₩{}", "{} ₩"]).format(text)
    text = rng.choice(
        ["-{}", "−{}", "({})", "▲{}", "△ {}", "{}-"] if cents < 0 else ["{}", "+{}", " {} "]
    ).format(text)
    return (
        "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in text)
        if rng.random() < 0.2
        else text
    )


@pytest.mark.parametrize("decimals", [0, 2, 3])
@pytest.mark.parametrize("mark", ".,")
def test_any_amount_in_any_spelling_reads_back_exactly(decimals, mark):
    rng = random.Random(f"{decimals}{mark}")
    amounts = [
        rng.choice([1, -1]) * rng.randrange(10 ** rng.randint(1, 24)) for _ in rounds(400, 1500)
    ]
    write_rows(
        "a.csv",
        [(n, f"s{n}", 1, spell(rng, cents, decimals, mark)) for n, cents in enumerate(amounts)],
    )
    lineage.run("a.csv", decimals=decimals, decimal_mark=mark, currency_sign="₩")
    assert totals() == {f"s{n}": (1, 1, cents) for n, cents in enumerate(amounts)}


@pytest.mark.parametrize(
    ("name", "rounding"), [("half-up", ROUND_HALF_UP), ("half-even", ROUND_HALF_EVEN)]
)
def test_unit_prices_are_multiplied_and_then_rounded(name, rounding):
    rng = random.Random(name)
    rows = [
        (
            n,
            f"s{n}",
            rng.randint(1, 9),
            Decimal(rng.randint(-9999, 9999)).scaleb(-rng.randint(0, 4)),
        )
        for n in range(900)
    ]
    lineage.run(write_rows("a.csv", rows), unit_price=True, round=name)
    with localcontext(rounding=rounding):
        assert totals() == {
            shop: (1, qty, (qty * price * 100).to_integral()) for _, shop, qty, price in rows
        }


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


def test_any_shop_name_survives():
    rng = random.Random(3)
    alphabet = "'''=+--@\",;|\t\r\n\x1b\x00\u2028\u202e \\aA1서店😀e\u0301"
    names = {"".join(rng.choices(alphabet, k=rng.randint(1, 6))) for _ in range(120)} | {
        "--",
        "--json",
        "-h",
    }
    names = sorted({unicodedata.normalize("NFC", name.strip()) for name in names} - {""})
    lineage.run(write_rows("a.csv", [(n, name, 1, n) for n, name in enumerate(names)]))
    cells = list(totals())
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)
    assert [
        cell[1:] if cell.lstrip("'").startswith(("=", "+", "-", "@")) else cell for cell in cells
    ] == names
    for n, name in enumerate(names):
        report = cli("trace", "shops.csv", "--shop", name, "--json").json
        assert (report["shop"], report["totals"]["amount_cents"]) == (name, n * 100)
    write("a.csv", HEADER)  # verify now has to read the names back from shops.csv
    assert {shop["shop"]: shop["delta_cents"] for shop in lineage.verify("shops.csv")["shops"]} == {
        name: -n * 100 for n, name in enumerate(names) if n
    }


def nearly_plain_drop(rng):
    """A drop that suits a fast path, often with a blemish that must make that path step aside."""
    decimals, quote = rng.choice([[0], [2], [0, 1, 2], [3], [2, 4]]), rng.choice(["", '"'])
    rows = [["order_id", "shop", "qty", "amount", "status"]]
    for order in (oracle.random_order(rng) for _ in range(rng.randint(1, 80))):
        amount = f"{order.cents / 100:.{rng.choice(decimals)}f}"
        rows.append([order.order_id[-5:], order.shop[:4], str(order.qty), amount, order.status])
    rows = [[quote + cell + quote for cell in row] for row in rows]
    for _ in range(rng.choice([0, 1, 1, 2])):
        row = rng.choice(rows)
        blemishes = [
            "",
            " ",
            '""',
            '"',
            'a"b"',
            '"a""b"',
            '"1\n2"',
            '"1,2"',
            ' "1"',
            "1,",
            "-",
            "1.",
            "1-1",
            "01",
            "1_0",
        ]
        row[rng.randrange(len(row))] = rng.choice([*blemishes, "9" * 20, "1.2.3", "-0", "1.50"])
    if rng.random() < 0.2:
        rows.insert(rng.randint(0, len(rows)), rng.choice([[], [""] * 5, [" "] * 5]))
    end = rng.choice(["\n", "\r\n", "\r"])
    return end.join(map(",".join, rows)) + rng.choice(["", end, end, end * 2])


def everything(*flags):
    outcome = cli("run", "d", "--json", *flags)
    traces = [
        cli("trace", "shops.csv", "--shop", shop[:4], "--json")
        for shop in oracle.SHOPS
        if outcome.code == 0
    ]
    for name in ("shops.csv", "shops.manifest.json", "rows.jsonl"):
        Path(name).unlink(missing_ok=True)
    return outcome, traces


@pytest.mark.parametrize("seed", rounds(10, 150))
def test_fast_paths_and_workers_agree_with_the_general_path(seed, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    rng = random.Random(seed)
    for day in range(3):
        write(f"d/{day}.csv", nearly_plain_drop(rng))
    columns = [
        {"name": "amount", "type": "decimal", "min": 0},
        {"name": "shop"},
        {"name": "qty", "type": "integer"},
    ]
    write("c.json", json.dumps({"required_columns": columns, "on_change": {"range": "warn"}}))
    flags = ["--bad-rows", "skip", "--duplicates", rng.choice(["last", "first", "sum"])]
    flags += rng.choice(
        [
            [],
            ["--round", "half-even"],
            ["--round", "half-up", "--contract", "c.json", "--conformed", "rows.jsonl"],
        ]
    )
    fast = everything(*flags, "--jobs", 1 + seed % sized(2, 4))
    for step in ("split quickly", "amounts by shape", "cast a plain column"):
        switch_off(monkeypatch, step)
    make_all_ids_collide(monkeypatch)
    assert everything(*flags, "--jobs", 1) == fast
