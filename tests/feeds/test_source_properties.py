"""A run over several sources with distinct ids is the sum of the runs over each."""

import json
import random
from collections import Counter

import pytest
from helpers import cli, rounds, totals, write

import lineage


def figures(output):
    return Counter(
        {(shop, at): n for shop, row in totals(output).items() for at, n in enumerate(row)}
    )


def make_source(rng, name, expected):
    """Writes its drops, adds March's orders to `expected`, and gives its options."""
    headings = {role: rng.choice([role, f"{name}_{role}"]) for role in ("order_id", "shop", "qty")}
    headings |= {"amount": rng.choice(["amount", "net", "gross"]), "date": f"{name}_day"}
    mark = rng.choice([".", ",", ""])
    date = rng.choice(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y"])
    is_per_unit = rng.random() < 0.5
    left_out = rng.choice("xy")
    for part in range(rng.randint(1, 2)):
        lines = ["\t".join([*headings.values(), "tag"])]
        for row in range(rng.randint(1, 4)):
            shop, qty, cents = rng.choice("abc"), rng.randint(1, 4), rng.randint(100, 9999)
            month, tag = (3, "z") if row == 0 else (rng.choice([3, 4]), rng.choice("xy"))
            day = date.replace("%Y", "2026").replace("%m", f"0{month}").replace("%d", "03")
            amount = f"{cents // 100}{mark}{cents % 100:02}"
            lines.append("\t".join([f"{name}{part}-{row}", shop, str(qty), amount, day, tag]))
            if month == 3 and tag != left_out:
                money = cents * qty if is_per_unit else cents
                expected.update({(shop, 0): 1, (shop, 1): qty, (shop, 2): money})
        write(f"drops/{name}-{part}.tsv", "\n".join(lines) + "\n")
    options = {
        "column": [f"{role}={heading}" for role, heading in headings.items()],
        "decimal-mark": mark or ".",
        "decimals": 2 if mark else 0,
        "date-format": date,
        "unit-price": is_per_unit,
        "exclude": [f"tag={left_out}"],
    }
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())


@pytest.mark.parametrize("seed", rounds(12, 200))
def test_the_whole_is_the_sum_of_its_sources(seed):
    rng = random.Random(seed)
    expected, parts, tables = Counter(), Counter(), ""
    for name in ["web", "till", "mart", "fair"][: rng.randint(2, 4)]:
        options = make_source(rng, name, expected)
        tables += f'[[source]]\nfiles = "{name}-*"\n{options}'
        alone = ["--glob", f"{name}-*", "--options", write("one.toml", options)]
        done = cli("run", "drops", *alone, "--period", "2026-03", "--out", f"{name}.csv")
        assert done.code == 0, done.err
        parts += figures(f"{name}.csv")
    lineage.run("drops", options=write("all.toml", tables), period="2026-03")
    assert figures("shops.csv") == parts == expected
    assert lineage.verify("shops.csv")["ok"]
