"""Random orders, and what they must add up to: a row at a time, sharing no code with lineage.py."""

import csv
import io
import json
import re
import shutil
import unicodedata
from collections import defaultdict
from decimal import Decimal
from typing import NamedTuple

from helpers import write

SHOPS = ["Harbor", "서울상회", "東京商店", "Quay, North"]
# Random orders have ids such as 7 and 07, and any sign. With these, they count as they stand.
AS_THEY_STAND = ["similar_ids", "not_revenue", "overlap", "repeated_total"]


class Order(NamedTuple):
    order_id: str
    shop: str
    qty: int
    cents: int
    status: str


def random_order(rng):
    # Few ids, so that they repeat. Some share a hash, and long ones take another path to theirs.
    order_id = rng.choice(["", "A", "K", "0", "注", "x" * 70]) + str(rng.randrange(8))
    status = rng.choice(["paid", "paid", "cancelled", "Cancelled"])
    return Order(order_id, rng.choice(SHOPS), rng.randint(-1, 4), rng.randint(-5000, 90000), status)


def random_drops(rng):
    days = rng.sample(range(1, 13), rng.randint(1, 4))
    return {day: [random_order(rng) for _ in range(rng.randint(1, 25))] for day in days}


def random_options(rng):
    return {
        "min_qty": rng.choice([None, 0, 1, 3]),
        "duplicates": rng.choice(["last", "first", "sum"]),
        "exclude": rng.choice([{}, {"status": ["CANCELLED"]}]),
        "unit_price": rng.choice([False, True]),
    }


def save(drops, folder="drops"):
    shutil.rmtree(folder, ignore_errors=True)
    for day, orders in drops.items():
        lines = ["order_id,shop,qty,amount,status\n"]
        for order_id, shop, qty, cents, status in orders:
            amount = f"{'-' * (cents < 0)}{abs(cents) // 100}.{abs(cents) % 100:02}"
            lines.append(
                ",".join([order_id, f'"{shop}"' if "," in shop else shop, str(qty), amount, status])
                + "\n"
            )
        write(f"{folder}/day-{day}.csv", "".join(lines))
    return folder


def judge(drops, options):
    """(file, line, order, fate) for every row, in run order."""
    rows = [
        (f"day-{day}.csv", line, order)
        for day in sorted(drops)
        for line, order in enumerate(drops[day], 2)
    ]
    judged = []
    for file, line, order in rows:
        rivals = [row[:2] for row in rows if row[2].order_id == order.order_id]
        winners = {"last": rivals[-1:], "first": rivals[:1], "sum": rivals}[options["duplicates"]]
        if (file, line) not in winners:
            fate = "superseded"
        elif options["exclude"] and order.status != "paid":
            fate = "excluded"
        elif options["min_qty"] is not None and order.qty < options["min_qty"]:
            fate = "below_min_qty"
        else:
            fate = "counted"
        cents = order.cents * order.qty if options["unit_price"] else order.cents
        judged.append((file, line, order._replace(cents=cents), fate))
    return judged


def counted(drops, options):
    return [order for _, _, order, fate in judge(drops, options) if fate == "counted"]


def shop_totals(drops, options):
    return sum_by_shop(counted(drops, options))


def sum_by_shop(counted_rows):
    shops = defaultdict(list)
    for order in counted_rows:
        shops[order.shop].append(order)
    return {
        shop: (
            len({o.order_id for o in orders}),
            sum(o.qty for o in orders),
            sum(o.cents for o in orders),
        )
        for shop, orders in shops.items()
    }


def records_by_line(path, skipped):
    lines = io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")
    if path.suffix == ".jsonl":
        wanted = [text for n, text in enumerate(lines, 1) if text.strip() and n not in skipped]
        return [json.loads(text, parse_int=str, parse_float=str) for text in wanted]
    reader, header, records, line = csv.reader(lines), None, [], 1
    for cells in reader:
        if header is None:
            header = cells if "shop" in cells else None
        elif "".join(cells).strip() and line not in skipped:
            records.append(dict(zip(header, cells, strict=False)))
        line = reader.line_num + 1
    return records


def totals_of_file(path, skipped=()):
    """What a run with no options makes of one file, read with csv, json and Decimal."""

    def number(text):
        return Decimal(re.sub(r"^(.*)-$", r"-\1", text).replace(",", ""))

    latest = {}
    for record in records_by_line(path, skipped):
        cells = {re.sub("[ _-]", "", key).lower(): value for key, value in record.items()}
        order_id, shop, qty, amount = (
            unicodedata.normalize("NFC", cells[key].strip())
            for key in ("orderid", "shop", "qty", "amount")
        )
        latest[order_id] = shop, number(qty), number(amount) * 100
    shops = defaultdict(lambda: (0, 0, 0))
    for shop, qty, cents in latest.values():
        if qty >= 1:
            shops[shop] = (shops[shop][0] + 1, shops[shop][1] + qty, shops[shop][2] + cents)
    return dict(shops)
