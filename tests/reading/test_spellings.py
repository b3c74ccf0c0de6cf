"""Seeded amounts and shop names, in any spelling, read back exactly."""

import csv
import io
import random
import re
import unicodedata
from decimal import ROUND_HALF_EVEN, ROUND_HALF_UP, Decimal, localcontext

import pytest
from helpers import HEADER, cli, rounds, totals, write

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
    pieces = [piece for cell in cells for piece in re.split("[;\t\r\n]", cell)]
    assert not any(piece.startswith(("=", "+", "-", "@")) for piece in pieces)
    assert [cell.replace("'", "") for cell in cells] == [name.replace("'", "") for name in names]
    for n, name in enumerate(names):
        report = cli("trace", "shops.csv", "--shop", name, "--json").json
        assert (report["shop"], report["totals"]["amount_cents"]) == (name, n * 100)
    write("a.csv", HEADER)  # verify now has to read the names back from shops.csv
    assert {shop["shop"]: shop["delta_cents"] for shop in lineage.verify("shops.csv")["shops"]} == {
        name: -n * 100 for n, name in enumerate(names) if n
    }
