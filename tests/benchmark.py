"""Time lineage.py against DuckDB and Polars, and against itself. Linux only.

    python -m pip install ".[benchmark]"
    python tests/benchmark.py [--rounds N] [--only shapes,forms,asking,reconcile,growth,history]
                              [--before OTHER_LINEAGE_PY]

Each figure is a whole process, start-up included. The contestants of a comparison take turns, and a
ratio is the median of the rounds' ratios, so that a slow moment of the machine weighs on both
sides. Peak memory comes from an untimed run: the largest sampled sum of proportional set sizes over
the process and its children.
"""

import argparse
import contextlib
import gzip
import json
import os
import py_compile
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).resolve().parent.parent / "lineage.py"
DAY = 30_000
HEADER = ["order_id", "shop", "qty", "amount", "status", "order_date"]
TITLES = ['"Mug, 12"" tall"', '"Kettle, steel, 1.7 l"', "Tea towel", '"Print, ""Harbor"" (A3)"']
STATUSES = ["paid", "shipped", "paid", "failed", "delivered", "paid", "shipped"]
MAPPED = ["order_id=Ref", "shop=Store", "qty=Units", "amount=Paid"]
MAPPED = [word for pair in MAPPED for word in ("--column", pair)]
ANSWERS = ["--duplicates", "last", "--min-qty", "1", "--exclude", "status=failed"]
# No row is a refund or void, so the totals are those of the plain run.
FORMULAS = ["--let", 'amount = -amount if status == "refund" else amount']
FORMULAS += ("--duplicates", "last", "--min-qty", "1")  # a computed amount makes it an export
FORMULAS += ["--where", 'status != "void"']

# ---- Seeded drops: six columns, 200 shops, and 1% of rows that correct an earlier qty and amount


def day_of_orders(rng, day):
    earlier = range(max(day - 3, 0) * DAY, day * DAY)
    corrected = iter(rng.sample(earlier, DAY // 100) if day else ())
    dates = [
        time.strftime("%Y-%m-%d", time.gmtime(1_767_225_600 + 86_400 * n)) for n in range(day + 1)
    ]
    for number in range(day * DAY, (day + 1) * DAY):
        order = next(corrected, number) if number % 100 == 0 else number
        shop = f"shop-{scrambled(order, 10**9 + 7) % 200:03}"
        yield order, shop, rng.randrange(10), rng.randrange(100, 300_000), dates[order // DAY]


def scrambled(order, modulus):
    return (order + 1) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % modulus


def plain_cells(order, shop, qty, cents, date):
    return [f"O{order:09}", shop, str(qty), f"{cents // 100}.{cents % 100:02}", "paid", date]


def hex_cells(order, *rest):
    return [f"{scrambled(order, 2**128):032x}", *plain_cells(order, *rest)[1:]]


def export_cells(order, shop, qty, cents, date):
    digits = f"{scrambled(order, 10**14 - 27):014}"
    amount = f"${cents // 100:,}.{cents % 100:02}"
    amount = f'"{amount}"' if "," in amount else amount
    return [f"702-{digits[:7]}-{digits[7:]}", shop, str(qty), amount, TITLES[order % 4], date]


def status_cells(order, *rest):
    *cells, _, date = plain_cells(order, *rest)
    return [*cells, STATUSES[order % len(STATUSES)], date]


def timestamp_cells(order, *rest):
    *cells, date = plain_cells(order, *rest)
    second = scrambled(order, 86_399)
    return [*cells, f"{date}T{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}-05:00"]


def as_csv(rows):
    return ".csv", "".join(",".join(row) + "\n" for row in [HEADER, *rows]).encode()


def under_other_names(rows):
    return ".csv", as_csv(rows)[1].replace(b"order_id,shop,qty,amount", b"Ref,Store,Units,Paid", 1)


def as_gzip(rows):
    return ".csv.gz", gzip.compress(as_csv(rows)[1], compresslevel=6)


def as_json_lines(rows):
    lines = (json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in rows)
    return ".jsonl", "".join(lines).encode()


def with_row(bad):
    return lambda rows: as_csv([*rows[:999], bad, *rows[999:]])


def write_drops(name, days, cells=plain_cells, encode=as_csv):
    folder = Path(name)
    if not folder.exists():
        folder.mkdir()
        rng = random.Random(1)
        for day in range(days):
            suffix, data = encode([cells(*order) for order in day_of_orders(rng, day)])
            (folder / f"orders-{day:03}{suffix}").write_bytes(data)
    return folder


def as_one_file(drops):
    folder = Path(f"{drops}-one")
    folder.mkdir(exist_ok=True)
    with open(folder / "orders.csv", "wb") as file:
        file.write(as_csv([])[1])
        for path in sorted(drops.iterdir()):
            file.write(path.read_bytes().partition(b"\n")[2])
    return folder


# ---- The peers. Each hashes the files, keeps each order's last row and leaves out qty < 1

PRELUDE = """
import glob, hashlib, sys
files = sorted(glob.glob(sys.argv[1] + "/*.csv"))
is_export = "export" in sys.argv[1]
for name in files + sys.argv[2:]:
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
duckdb.execute("SET enable_progress_bar = false")
money = "DECIMAL(18, 2)"
amount = f"replace(replace(amount, '$', ''), ',', '')::{money}" if is_export else "amount"
scan = f'''SELECT order_id, shop, qty, {amount} AS amount FROM read_csv(
    {files}, header = true, auto_detect = false, quote = '"', escape = '"', columns = {{
    order_id: 'VARCHAR', shop: 'VARCHAR', qty: 'INTEGER',
    amount: '{"VARCHAR" if is_export else money}', status: 'VARCHAR', day: 'DATE'}})'''
sums = "SELECT shop, count(*), sum(qty), sum(amount) * 100 FROM"
"""
DUCKDB_TABLE = """
duckdb.execute(f"CREATE TEMP TABLE t AS {scan}")
last = "FROM t WHERE rowid IN (SELECT max(rowid) FROM t GROUP BY order_id)"
"""
DUCKDB_WINDOW = """
last = f'''FROM (SELECT *, row_number() OVER () AS n FROM ({scan}))
    QUALIFY row_number() OVER (PARTITION BY order_id ORDER BY n DESC) = 1'''
"""
DUCKDB_SUMS = """
rows = duckdb.execute(f"{sums} ({last}) WHERE qty >= 1 GROUP BY shop").fetchall()
"""
DUCKDB_JOIN = """
ours = f"SELECT order_id, shop, amount FROM ({last}) WHERE qty >= 1"
theirs = f'''SELECT voucher AS order_id, shop, sum(credit) AS credit FROM read_csv(
    '{sys.argv[2]}', header = true, auto_detect = false, columns = {{
    voucher: 'VARCHAR', shop: 'VARCHAR', credit: '{money}', posted: 'DATE'}}) GROUP BY ALL'''
gaps = duckdb.execute(f'''SELECT order_id, coalesce(amount, 0) - coalesce(credit, 0) AS gap
    FROM ({ours}) FULL OUTER JOIN ({theirs}) USING (order_id, shop) WHERE gap <> 0''').fetchall()
print(len(gaps), int(100 * sum(gap for _, gap in gaps)))
"""
POLARS = """
import polars as pl
money = pl.Decimal(18, 2)
types = {"order_id": pl.String, "shop": pl.Categorical, "qty": pl.Int32}
types["amount"] = pl.String if is_export else money
orders = pl.scan_csv(files, schema_overrides=types, infer_schema=False).select(*types)
if is_export:
    orders = orders.with_columns(pl.col("amount").str.replace_many(["$", ","], [""]).cast(money))
orders = orders.unique("order_id", keep="last").filter(pl.col("qty") >= 1)
rows = orders.group_by("shop").agg(pl.len(), pl.sum("qty"), pl.sum("amount") * 100).collect().rows()
"""
# DuckDB is fastest with a table and leanest with a window, so it competes both ways.
DUCKDB_WAYS = {"DuckDB, table": DUCKDB + DUCKDB_TABLE, "DuckDB, window": DUCKDB + DUCKDB_WINDOW}
PEERS = {name: code + DUCKDB_SUMS for name, code in DUCKDB_WAYS.items()} | {"Polars": POLARS}

# ---- Measuring


def script(*words):
    return [sys.executable, SCRIPT, *words]


def installed(*words):
    """As pip leaves it: compiled."""
    return [sys.executable, "-c", "import sys, lineage; sys.exit(lineage._main())", *words]


def run(drops, *flags):
    return ["run", drops, "--out", f"{drops}.csv", *flags]


def stdout_of(command):
    done = subprocess.run(command, capture_output=True)
    is_meant_to_ask = list(command[-len(MAPPED) :]) == list(MAPPED)
    is_answer = "--reconcile" in command or is_meant_to_ask
    assert done.returncode == 0 or is_answer, done.stderr.decode()
    return done.stdout


def seconds(command):
    start = time.perf_counter()
    stdout_of(command)
    return time.perf_counter() - start


def tree_kib(pid):
    with contextlib.suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return own + sum(map(tree_kib, children))
    return 0


def peak_mib(command):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        peak = max(peak, tree_kib(process.pid))
        time.sleep(0.002)
    return peak // 1024


def compare(title, commands, bases, rounds):
    """Print each command's time and memory, and its ratio to the fastest of the bases."""
    earlier = {}
    contestants = {}
    memory = {}
    for name, command in commands.items():
        contestants[name], memory[name] = command, peak_mib(command)  # which warms the cache too
        if as_before(command):
            earlier[name] = contestants[name, "before"] = as_before(command)
            memory[name, "before"] = peak_mib(earlier[name])
    turns = [{name: seconds(words) for name, words in contestants.items()} for _ in range(rounds)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in commands}
    base = min(bases, key=medians.get)
    print(f"\n{title}: seconds, peak MiB, this / {base}")
    for name in commands:
        ratio = statistics.median(turn[name] / turn[base] for turn in turns)
        line = f"  {name:22}{medians[name]:8.3f}{memory[name]:7}{ratio:7.2f}"
        if name in earlier:
            gain = statistics.median(turn[name] / turn[name, "before"] for turn in turns)
            line += (
                f"    before: time x{gain:.2f}, memory x{memory[name] / memory[name, 'before']:.2f}"
            )
        print(line, flush=True)


def as_before(command):
    """The same call of the module under before/, on files of its own. None for a peer's."""
    words = list(map(str, command))
    if (
        not os.path.isdir("before")
        or "--lag" in words
        or not {"run", "trace", "verify"} & set(words[:4])
    ):
        return None
    if words[1] == "-c":
        words[2] = f"import sys; sys.path.insert(0, 'before'); {words[2]}"
    else:
        words[1] = "before/lineage.py"
    if "--out" in words:
        words[words.index("--out") + 1] = "before/" + words[words.index("--out") + 1]
    else:  # it reads an output, which only its own code is sure to accept
        output = next((word for word in words if word.endswith(".csv")), None)
        if not output or not os.path.exists(f"before/{output}"):
            return None
        words[words.index(output)] = f"before/{output}"
    return words


def race(title, drops, rounds, *flags):
    ours = {"script": script(*run(drops, *flags)), "installed": installed(*run(drops, *flags))}
    peers = {
        name: [sys.executable, "-c", PRELUDE + code + EPILOGUE, drops]
        for name, code in PEERS.items()
    }
    stdout_of(ours["script"])
    for name, command in peers.items():
        assert stdout_of(command) == Path(f"{drops}.csv").read_bytes(), f"{name} has other totals"
    compare(title, ours | peers, DUCKDB_WAYS, rounds)


def shapes(rounds):
    dollars = ("--currency-sign", "$")
    race("A day", write_drops("day", 1), 3 * rounds)
    race("A day as an export", write_drops("export-day", 1, export_cells), 3 * rounds, *dollars)
    race("A quarter", write_drops("quarter", 90), rounds)
    race("A quarter with hex ids", write_drops("hex", 90, hex_cells), rounds)
    race("A quarter as an export", write_drops("export", 90, export_cells), rounds, *dollars)
    race(
        "A quarter with hex ids, as one file",
        as_one_file(Path("hex")),
        rounds,
        "--duplicates",
        "last",
    )


def forms(rounds):
    skip = ("--bad-rows", "skip")
    period = ("--period", "2026", "--timezone", "Asia/Seoul")
    bad_amount = with_row(["X", "shop-001", "1", "n/a", "paid", "2026-01-01"])
    runs = {
        "plain": run(write_drops("quarter", 90)),
        "period, with a zone": run(write_drops("timestamps", 90, timestamp_cells), *period),
        "gzip": run(write_drops("gzip", 90, encode=as_gzip), "--glob", "*.gz"),
        "a bad amount a drop": run(write_drops("bad", 90, encode=bad_amount), *skip),
        "a cut row a drop": run(write_drops("cut", 90, encode=with_row(["X", "shop"])), *skip),
        "JSON Lines": run(write_drops("json", 90, encode=as_json_lines)),
        "--let and --where": ["run", "quarter", "--out", "formulas.csv", *FORMULAS],
    }
    commands = {name: script(*words) for name, words in runs.items()}
    commands["verify"] = script("verify", "quarter.csv")
    commands["trace --shop"] = script("trace", "quarter.csv", "--shop", "shop-007")
    compare("A quarter, otherwise", commands, ["plain"], rounds)
    for name, words in runs.items():
        same = Path(words[3]).read_bytes() == Path("quarter.csv").read_bytes()
        assert same, f"{name} has other totals"


def asking(rounds):
    """An export with other headings and a status. Unanswered, it raises three questions."""
    drops = write_drops("mapped", 90, status_cells, under_other_names)
    answered = script(*run(drops, *MAPPED, *ANSWERS))
    compare("A quarter with mapped columns", {"answered": answered}, ["answered"], rounds)
    unanswered = script("run", drops, *MAPPED)
    compare("Its questions", {"answered": answered, "asking": unanswered}, ["answered"], rounds)


def prepare(*words):
    for command in filter(None, [script(*words), as_before(script(*words))]):
        stdout_of(command)


def write_ledger(days, name="ledger.csv"):
    """The counted orders. Of every 300, one is left out, one doubled and one changed."""
    rng = random.Random(1)
    latest = {order: rest for day in range(days) for order, *rest in day_of_orders(rng, day)}
    with open(name, "w") as file:
        file.write("voucher,shop,credit,posted\n")
        for order, (shop, qty, cents, date) in latest.items():
            cents += rng.randrange(5, 5000) * (order % 300 == 3)
            line = f"O{order:09},{shop},{cents // 100}.{cents % 100:02},{date}\n"
            file.write(line * {1: 0, 2: 2}.get(order % 300, 1) * (qty >= 1))


def reconcile(rounds):
    days = 38  # a million counted orders
    drops = write_drops("month", days)
    write_ledger(days)
    prepare(*run(drops))
    columns = ("--column", "order_id=voucher", "--column", "amount=credit")
    ours = script("trace", "month.csv", "--reconcile", "ledger.csv", *columns)
    report = json.loads(stdout_of([*ours, "--json"]))
    peers = {
        name: [sys.executable, "-c", PRELUDE + code + DUCKDB_JOIN, drops, "ledger.csv"]
        for name, code in DUCKDB_WAYS.items()
    }
    for name, command in peers.items():
        gaps = list(map(int, stdout_of(command).split()))
        assert gaps == [len(report["orders"]), report["delta_cents"]], f"{name} has other gaps"
    compare("A million orders a side", {"trace --reconcile": ours} | peers, peers, rounds)


def history(rounds):
    nights = """
import os, sys, lineage
os.makedirs("in", exist_ok=True)
for night in range(int(sys.argv[1])):
    os.environ["SOURCE_DATE_EPOCH"] = str(1_600_000_000 + 86_400 * night)
    with open("in/orders.csv", "w") as file:
        print("order_id,shop,qty,amount", f"{night},a,1,{night}", sep="\\n", file=file)
    lineage.run("in", out="night.csv", keep=f"kept-{sys.argv[1]}")
"""
    # Each run reads a drop that no earlier one has.
    new_night = 'printf "order_id,shop,qty,amount\\n$$,a,1,$$\\n" > in/orders.csv && exec "$@"'
    commands = {}
    for count in (1, 100, 1000):
        kept = f"kept-{count}"
        shutil.rmtree(kept, ignore_errors=True)
        stdout_of([sys.executable, "-c", nights, str(count)])
        keep = script("run", "in", "--out", "night.csv", "--keep", kept)
        commands[f"run --keep, {count}"] = ["sh", "-c", new_night, "sh", *keep]
        commands[f"trace, {count}"] = script("trace", kept)
        commands[f"verify, {count}"] = script("verify", kept)
    compare("Kept nights", commands, ["run --keep, 1"], rounds)


def growth(rounds):
    """Ten times the rows, for each way to compute and to match."""
    theirs = ("--column", "order_id=voucher", "--column", "amount=credit")
    ways = {
        "by id": (),
        "--match": ("--match", r"\d+"),
        "--by date": ("--by", "date", "--column", "date=posted"),
        "--by date --lag": ("--by", "date", "--column", "date=posted", "--lag", "3"),
        "--by amount": ("--by", "amount"),
        "--by amount --lag": ("--by", "amount", "--lag", "3"),
    }
    commands = {way: {} for way in ["--let", "trace --by", *ways]}
    for days in (2, 20):
        drops = write_drops(f"days-{days}", days)
        write_ledger(days, f"ledger-{days}.csv")
        size = f"{days * DAY:,} rows"
        commands["--let"][size] = installed(*run(drops, *FORMULAS))
        prepare(*run(drops, *FORMULAS))
        trace = installed("trace", f"{drops}.csv")
        commands["trace --by"][size] = [*trace, "--by", "date"]
        for way, flags in ways.items():
            commands[way][size] = [*trace, "--reconcile", f"ledger-{days}.csv", *theirs, *flags]
    for way, sizes in commands.items():
        compare(f"Growth with {way}", sizes, list(sizes)[:1], rounds)


PARTS = {part.__name__: part for part in (shapes, forms, asking, reconcile, growth, history)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default=",".join(PARTS))
    parser.add_argument("--folder", help="keep the generated drops here, for another time")
    parser.add_argument("--before", type=os.path.abspath, help="another lineage.py, to time too")
    options = parser.parse_args()
    os.makedirs(options.folder or ".", exist_ok=True)
    cores = len(os.sched_getaffinity(0))
    print(f"Python {sys.version.split()[0]}, {cores} cores, {options.rounds} rounds")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(options.folder or scratch):
        py_compile.compile(shutil.copy(SCRIPT, "."))
        shutil.rmtree("before", ignore_errors=True)
        if options.before:
            os.mkdir("before")
            py_compile.compile(shutil.copy(options.before, "before/lineage.py"))
        for part in options.only.split(","):
            PARTS[part](options.rounds)


if __name__ == "__main__":
    main()
