"""Time lineage.py against DuckDB, Polars and pandas, and against itself. Linux only.

    python -m pip install ".[benchmark]"
    python tests/benchmark.py [--rounds N] [--only day,quarter,...]

Each figure is a whole process, start-up included. The contestants of a comparison take turns, and a ratio is the median
of the rounds' ratios, so that a slow moment of the machine weighs on both sides. Peak memory comes from an untimed run:
the largest sampled sum of proportional set sizes over the process and its children.
"""

# ruff: noqa: E501
import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DAY = 30_000
FORMS = {
    "quoted": [],
    "CRLF": [],
    "0 to 2 decimals": [],
    "currency sign": ["--currency-sign", "$"],
    "JSON Lines": [],
}

# Each peer hashes the files, keeps the last row of each order, drops qty < 1 and prints the rows of shops.csv.
PRELUDE = """
import glob, hashlib, sys
files = sorted(glob.glob(sys.argv[1] + "/*.csv"))
for name in files:
    with open(name, "rb") as file:
        print(hashlib.file_digest(file, "sha256").hexdigest(), file=sys.stderr)
"""
EPILOGUE = """
print("shop,orders,qty,amount_cents")
for row in sorted(rows):
    print(row[0], *map(int, row[1:]), sep=",")
"""
DUCKDB = """
import duckdb
scan = f'''SELECT order_id, shop, qty, amount FROM read_csv({files}, header = true, auto_detect = false, columns = {{
    order_id: 'VARCHAR', shop: 'VARCHAR', qty: 'INTEGER', amount: 'DECIMAL(18, 2)', status: 'VARCHAR', day: 'DATE'}})'''
sums = "SELECT shop, count(*), sum(qty), sum(amount) * 100 FROM"
"""
PEERS = {
    # DuckDB is fastest with a table and leanest with a window, so it competes both ways.
    "DuckDB (table)": DUCKDB
    + """
duckdb.execute(f"CREATE TEMP TABLE t AS {scan}")
last = "SELECT max(rowid) FROM t GROUP BY order_id"
rows = duckdb.execute(f"{sums} t WHERE rowid IN ({last}) AND qty >= 1 GROUP BY shop").fetchall()
""",
    "DuckDB (window)": DUCKDB
    + """
last = f'''FROM (SELECT *, row_number() OVER () AS n FROM ({scan}))
    QUALIFY row_number() OVER (PARTITION BY order_id ORDER BY n DESC) = 1'''
rows = duckdb.execute(f"{sums} ({last}) WHERE qty >= 1 GROUP BY shop").fetchall()
""",
    "Polars": """
import polars as pl
types = {"order_id": pl.String, "shop": pl.Categorical, "qty": pl.Int32, "amount": pl.Decimal(18, 2)}
orders = pl.scan_csv(files, schema_overrides=types, infer_schema=False).select(*types).unique("order_id", keep="last")
sums = orders.filter(pl.col("qty") >= 1).group_by("shop").agg(pl.len(), pl.sum("qty"), pl.sum("amount") * 100)
rows = sums.collect().rows()
""",
    "pandas": """
import pandas as pd
types = {"order_id": "string[pyarrow]", "shop": "string[pyarrow]", "qty": "int32", "amount": "float64"}
orders = pd.concat([pd.read_csv(name, usecols=list(types), dtype=types, engine="pyarrow") for name in files])
orders = orders.drop_duplicates("order_id", keep="last")
orders = orders[orders["qty"] >= 1]
orders["cents"] = (orders["amount"] * 100).round().astype("int64")
rows = list(orders.groupby("shop").agg(n=("qty", "size"), qty=("qty", "sum"), cents=("cents", "sum")).itertuples())
""",
}


def write_drops(folder, days, form="plain", extra=0):
    """Seeded drops. Every form holds the same orders."""
    folder.mkdir()
    rng = random.Random(1)
    shops = [f"shop-{number:03}" for number in range(200)]
    header = [
        "order_id",
        "shop",
        "qty",
        "amount",
        "status",
        "ordered_on",
        *(f"c{n}" for n in range(extra)),
    ]
    for day in range(days):
        rows, date = [], f"2026-{day // 28 % 12 + 1:02}-{day % 28 + 1:02}"
        corrected = iter(
            rng.sample(range(max(day - 3, 0) * DAY, day * DAY), DAY // 100) if day else ()
        )
        for number in range(day * DAY, (day + 1) * DAY):
            order = next(corrected, number) if number % 100 == 0 else number
            amount = spell(rng.randrange(100, 50_000), form)
            others = [f"v{number % (n + 2)}" for n in range(extra)]
            rows.append(
                [
                    f"O{order:09}",
                    rng.choice(shops),
                    str(rng.randrange(10)),
                    amount,
                    "paid",
                    date,
                    *others,
                ]
            )
        save(folder / f"orders-{day:03}", header, rows, form)
    return folder


def spell(cents, form):
    amount = f"{'$' * (form == 'currency sign')}{cents // 100}.{cents % 100:02}"
    return amount.rstrip("0").rstrip(".") if form == "0 to 2 decimals" else amount


def save(path, header, rows, form):
    if form == "JSON Lines":
        suffix, lines = (
            ".jsonl",
            [json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows],
        )
    else:
        quote, end = '"' * (form == "quoted"), "\r\n" if form == "CRLF" else "\n"
        suffix, lines = (
            ".csv",
            [quote + f"{quote},{quote}".join(row) + quote + end for row in [header, *rows]],
        )
    path.with_suffix(suffix).write_bytes("".join(lines).encode())


def lineage(*words):
    return [sys.executable, ROOT / "lineage.py", *words]


def run(drops, *flags):
    return lineage("run", drops, "--out", f"{drops}.csv", *flags)


def seconds(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start


def tree_kib(pid):
    with contextlib.suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        return own + sum(
            map(tree_kib, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        )
    return 0


def peak_mib(command):
    process, peak = (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        0,
    )
    while process.poll() is None:
        peak = max(peak, tree_kib(process.pid))
        time.sleep(0.002)
    return peak // 1024


def compare(title, commands, rounds, inverse=False):
    """Print each command's time and memory, and its ratio to the first (or, inverse, the first's ratio to it)."""
    memory = {
        name: peak_mib(command) for name, command in commands.items()
    }  # also warms the file cache
    times = [{name: seconds(command) for name, command in commands.items()} for _ in range(rounds)]
    first = next(iter(commands))
    print(f"\n{title}: seconds, peak MiB, " + (f"{first} / this" if inverse else f"this / {first}"))
    for name in commands:
        ratio = statistics.median(
            (turn[name] / turn[first]) ** (-1 if inverse else 1) for turn in times
        )
        print(
            f"  {name:18}{statistics.median(turn[name] for turn in times):8.3f}{memory[name]:7}{ratio:7.2f}",
            flush=True,
        )


def race(title, drops, rounds):
    peers = {
        name: [sys.executable, "-c", PRELUDE + code + EPILOGUE, drops]
        for name, code in PEERS.items()
    }
    seconds(run(drops))
    for name, command in peers.items():
        totals = subprocess.run(command, check=True, capture_output=True).stdout
        assert totals == Path(f"{drops}.csv").read_bytes(), f"{name} has other totals"
    compare(title, {"run": run(drops), **peers}, rounds, inverse=True)


def variations(title, drops, days, rounds):
    forms = {form: write_drops(Path(f"{drops} {form}"), days, form) for form in FORMS}
    commands = {
        "run": run(drops),
        "verify": lineage("verify", f"{drops}.csv"),
        "trace --shop": lineage("trace", f"{drops}.csv", "--shop", "shop-007"),
        **{form: run(folder, *FORMS[form]) for form, folder in forms.items()},
        "contract": lineage(
            "run",
            drops,
            "--out",
            f"{drops}-checked.csv",
            "--contract",
            ROOT / "fixtures/contract.toml",
        ),
    }
    compare(title, commands, rounds)
    for form, folder in forms.items():
        assert Path(f"{folder}.csv").read_bytes() == Path(f"{drops}.csv").read_bytes(), (
            f"{form} has other totals"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="day,quarter,forms,probe,scale")
    options = parser.parse_args()
    parts, rounds = options.only.split(","), options.rounds
    print(f"Python {sys.version.split()[0]}, {len(os.sched_getaffinity(0))} cores, {rounds} rounds")
    with tempfile.TemporaryDirectory() as scratch:
        day, quarter = (
            write_drops(Path(scratch, "day"), 1),
            write_drops(Path(scratch, "quarter"), 90),
        )
        if "day" in parts:
            race("A day", day, rounds)
        if "quarter" in parts:
            race("A quarter", quarter, rounds)
        if "forms" in parts:
            variations("A day, otherwise", day, 1, rounds)
            variations("A quarter, otherwise", quarter, 90, rounds)
        if "probe" in parts:
            wide = write_drops(Path(scratch, "wide"), 1, extra=64)
            compare("Probe", {"run": run(day), "probe, 70 columns": lineage("probe", wide)}, rounds)
        if "scale" in parts:
            tenfold = write_drops(Path(scratch, "tenfold"), 900)
            compare(
                "Ten times the rows",
                {"90 days": run(quarter), "900 days": run(tenfold)},
                min(rounds, 3),
            )


if __name__ == "__main__":
    main()
