"""Random exports, and what fills, keys, periods and money columns make of them.

It works a row at a time, and shares no code with lineage.py.
"""

import csv
import io
import re
import shutil
import unicodedata
from datetime import datetime, timedelta, timezone
from decimal import ROUND_HALF_EVEN, ROUND_HALF_UP, Decimal
from typing import NamedTuple

from helpers import write
from oracle import sum_by_shop

COLUMNS = ["order_id", "line", "shop", "qty", "amount", "tax", "fee", "status", "via", "order_date"]
SHOPS = ["Harbor", "서울상회", "Quay, North"]
# What random rows raise by chance. The oracle takes the default reading of each.
DOUBTS = ["drop_order", "overlap", "partly_excluded", "not_revenue", "totals_row", "mixed_zones"]
DOUBTS += ["double_negative", "repeated_total", "timezone_unused"]
HOURS = {"+09:00": 9, "-05:00": -5, "+05:30": 5.5, "UTC": 0}
DAYS = {
    "2026-03": ("2026-03-01", "2026-03-31"),
    "2026-Q2": ("2026-04-01", "2026-06-30"),
    "2026-02-28..2026-03-01": ("2026-02-28", "2026-03-01"),
}


class Row(NamedTuple):
    file: str
    line: int
    order_id: str | None
    shop: str | None
    qty: int | None
    cents: int
    fate: str


def may_be_thousands(cell):
    return re.fullmatch(r"-?[1-9]\d{0,2}\.\d\d0", cell)


def random_row(rng):
    def or_blank(cell, chance=0.06):
        return "" if rng.random() < chance else cell

    def money():
        return str(Decimal(rng.randint(-5000, 90000)).scaleb(-rng.choice([2, 2, 2, 3])))

    day = rng.choice(["2026-02-28", "2026-03-01", "2026-03-15", "2026-03-31", "2026-04-01"])
    clock = f"T{rng.randrange(24):02}:{rng.choice(['00', '45'])}:00"
    return {
        "order_id": or_blank(rng.choice(["", "注", "x" * 70]) + str(rng.randrange(1, 4))),
        "line": rng.choice("12"),
        "shop": or_blank(rng.choice(SHOPS)),
        "qty": or_blank(str(rng.randint(-1, 4))),
        "amount": or_blank(money()),
        "tax": or_blank(money(), 0.3),
        "fee": or_blank(money(), 0.3),
        "status": rng.choice(["paid", "PAID", "ｐａｉｄ", "sent", "void", ""]),
        "via": rng.choice(["web", "web", "Web", "till"]),
        "order_date": or_blank(day + rng.choice(["", clock, clock + "Z", clock + "+09:00"])),
    }


def random_drops(rng):
    """In run order. None has over 10 rows, so that all bad rows may be skipped."""
    drops = {}
    for name in ["old/day-9.csv", "old/day-10.csv", "day-1.csv", "day-2.csv"][rng.randrange(3) :]:
        rows = drops[name] = [random_row(rng) for _ in range(rng.randint(1, 9))]
        is_plain = all(row["amount"] and not may_be_thousands(row["amount"]) for row in rows)
        if len(rows) >= 3 and is_plain and rng.random() < 0.3:
            total = sum(Decimal(row["amount"]) for row in rows)
            rows.append(dict.fromkeys(COLUMNS, "") | {"order_id": "Total", "amount": str(total)})
    return drops


def random_options(rng):
    fills = {
        "order_id": ["{row}", "{above}"],
        "shop": ["Harbor", "{file}", "{above}", "{order}"],
        "qty": ["1"],
        "fee": ["0.30"],
        "status": ["paid", "{above}", "{order}"],
        "order_date": ["2026-03-02", "{above}", "{order}"],
    }
    options = {
        "glob": ["**/*.csv"],
        "bad_rows": "skip",
        "fill": {name: rng.choice(fills[name]) for name in fills if rng.random() < 0.5},
        "duplicates": rng.choice(["last", "first", "sum", "last-drop", "last-drop"]),
        "key": rng.choice([[], [], ["line"], ["shop"], ["shop", "line"]]),
        "min_qty": rng.choice([None, 1, 2]),
        "only": rng.choice(
            [{}, {"status": ["Paid", "sent"]}, {"status": ["paid"], "via": ["WEB"]}]
        ),
        "exclude": rng.choice([{}, {}, {"via": ["till"]}]),
        "add": rng.choice([[], ["tax"]]),
        "subtract": rng.choice([[], ["fee"]]),
        "unit_price": rng.random() < 0.3,
        "round": rng.choice([None, "half-up", "half-even"]),
        "bom": rng.random() < 0.3,
    }
    if rng.random() < 0.7:
        options["period"] = rng.choice(list(DAYS))
        options["timezone"] = rng.choice([None, *HOURS])
        options["source_timezone"] = options["timezone"] and rng.choice([None, *HOURS])
    return options


def save(drops, folder="drops"):
    shutil.rmtree(folder, ignore_errors=True)
    for name, rows in drops.items():
        writer = csv.DictWriter(text := io.StringIO(), COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write(f"{folder}/{name}", text.getvalue())
    return folder


def ends_in_total(rows):
    *above, last = rows
    if len(above) < 3 or (last["order_id"] and last["shop"]) or not last["amount"]:
        return False
    return Decimal(last["amount"]) == sum(Decimal(row["amount"] or 0) for row in above)


def filled(file, rows, options):
    done = []
    for line, row in enumerate(map(dict, rows), 2):
        for column in COLUMNS:
            word = options["fill"].get(column)
            if word is None or row[column]:
                continue
            same = ["order_id"]
            if "shop" in options["key"] and options["fill"].get("shop") != "{order}":
                same.append("shop")  # shops number their own orders
            order = [r for r in done if row["order_id"] and all(r[c] == row[c] for c in same)]
            row[column] = {
                "{row}": f"{file}:{line}",
                "{file}": file.split("/")[-1].removesuffix(".csv"),
                "{above}": done[-1][column] if done else "",
                "{order}": order[0][column] if order else "",
            }.get(word, word)
        done.append(row)
    return done


def cents_of(row, options):
    """None if the row's money cannot be told."""
    if not (row["amount"] or options["add"] or options["subtract"]):
        return None
    cells = [row[column] for column in ["amount", *options["add"], *options["subtract"]]]
    if not options["round"] and any(map(may_be_thousands, cells)):
        return None
    money = Decimal(row["amount"] or 0) * (int(row["qty"]) if options["unit_price"] else 1)
    money += sum(Decimal(row[column] or 0) for column in options["add"])
    money -= sum(Decimal(row[column] or 0) for column in options["subtract"])
    rounding = ROUND_HALF_UP if options["round"] == "half-up" else ROUND_HALF_EVEN
    cents = int((money * 100).to_integral(rounding))
    return cents if options["round"] or cents == money * 100 else None


def in_period(cell, options):
    def zone(key):
        return timezone(timedelta(hours=HOURS[options[key]]))

    moment = datetime.fromisoformat(cell)
    if "T" in cell and moment.tzinfo is None and options["source_timezone"]:
        moment = moment.replace(tzinfo=zone("source_timezone"))
    if moment.tzinfo and options["timezone"]:
        moment = moment.astimezone(zone("timezone"))
    first, last = DAYS[options["period"]]
    return first <= moment.date().isoformat() <= last


def matches(cell, values):
    return unicodedata.normalize("NFKC", cell).lower() in [value.lower() for value in values]


def judge(drops, options):
    """Every row with its fate."""
    needed = ["order_id", "shop", "qty", *["order_date"] * ("period" in options)]
    judged, good = [], []
    for file, rows in drops.items():
        body = filled(file, rows[:-1] if ends_in_total(rows) else rows, options)
        for line, row in enumerate([*body, None][: len(rows)], 2):
            if row and all(row[name] for name in needed) and cents_of(row, options) is not None:
                good.append((file, line, row))
            else:
                judged.append(Row(file, line, None, None, None, 0, "rejected"))
    for file, line, row in good:
        identity = ["order_id", *options["key"]]
        rivals = [(f, n) for f, n, other in good if all(other[c] == row[c] for c in identity)]
        winners = {
            "last": rivals[-1:],
            "first": rivals[:1],
            "sum": rivals,
            "last-drop": [rival for rival in rivals if rival[0] == rivals[-1][0]],
        }[options["duplicates"]]
        is_wanted = all(matches(row[c], values) for c, values in options["only"].items())
        if (file, line) not in winners:
            fate = "superseded"
        elif "period" in options and not in_period(row["order_date"], options):
            fate = "out_of_period"
        elif not is_wanted or any(matches(row[c], v) for c, v in options["exclude"].items()):
            fate = "excluded"
        elif options["min_qty"] is not None and int(row["qty"]) < options["min_qty"]:
            fate = "below_min_qty"
        else:
            fate = "counted"
        cents = cents_of(row, options)
        judged.append(Row(file, line, row["order_id"], row["shop"], int(row["qty"]), cents, fate))
    return judged


def shop_totals(judged):
    return sum_by_shop(row for row in judged if row.fate == "counted")


def total(drops, options):
    return sum(row.cents for row in judge(drops, options) if row.fate == "counted")
