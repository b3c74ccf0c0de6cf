"""Small pairs of books: our run, and accounting's file. Rows have spaces between them."""

import html
import re
from collections import Counter
from pathlib import Path

from helpers import cli, write

import lineage

PLAIN = "order_id,shop,amount"


def table(path, header, rows):
    rows = rows.split() if isinstance(rows, str) else rows
    return write(path, "".join(f"{row}\n" for row in [header, *rows]))


def ours(*drops, header=PLAIN, **options):
    """Run on d/1.csv, d/2.csv and so on. Without a qty column, each row is one unit."""
    for number, rows in enumerate(drops, 1):
        table(f"d/{number}.csv", header, rows)
    if "qty" not in header:
        options["columns"] = {"qty": ""} | options.get("columns", {})
    answers = {"duplicates": "last", "allow": ["not_revenue", "similar_ids", "totals_row"]}
    return lineage.run("d", **answers | options)


def reconcile(rows, header=PLAIN, **options):
    """Reconcile with ledger.csv, and check that the figures of the answer fit together."""
    report = lineage.trace("shops.csv", reconcile=table("ledger.csv", header, rows), **options)
    return balanced(report)


def balanced(report):
    gap = report["delta_cents"]
    assert gap == report["ours_cents"] - report["theirs_cents"]
    if report["level"] == "order":
        assert sum(step["delta_cents"] for step in report["bridge"]) == gap
        assert sum(order["delta_cents"] for order in report["orders"]) == gap
        booked, bridge = Counter(), Counter()
        for order in report["orders"]:
            assert sum(cents for _, cents in parts(order)) == order["delta_cents"]
            for cause, cents in parts(order):
                booked.update({(cause, "cents"): cents, (cause, "orders"): 1})
        for step in report["bridge"]:
            bridge[step["cause"], "cents"] += step["delta_cents"]
            bridge[step["cause"], "orders"] += step["orders"]
        assert bridge == booked
    if report["shops"]:
        assert sum(shop["delta_cents"] for shop in report["shops"]) == gap
    return report


def parts(order):
    """Each cause of an order with its cents, whether it has one or two."""
    two = [(part["cause"], part["amount_cents"]) for part in order.get("parts") or []]
    return two or [(order["cause"], order["delta_cents"])]


def again(*words):
    """Reconcile with the same ledger.csv on the command line."""
    return cli("trace", "shops.csv", "--reconcile", "ledger.csv", *words)


def visible(path):
    """The words that a reader of a page sees."""
    markup = r"(?s)<style.*?</style>|<[^>]*>"
    return " ".join(html.unescape(re.sub(markup, " ", Path(path).read_text("utf-8"))).split())


def money(cents):
    return f"{'-' * (cents < 0)}{abs(cents) // 100}.{abs(cents) % 100:02}"


def orders(amounts, shop="a", first=1):
    """One row for each amount in cents, with ids that count up."""
    return [f"{n},{shop},{money(cents)}" for n, cents in enumerate(amounts, first)]


def causes(report):
    return {order["order_id"]: order["cause"] for order in report["orders"]}


def gaps(report):
    return [(order["cause"], order["delta_cents"]) for order in report["orders"]]


def entries(report):
    return {order["order_id"]: (order["cause"], order["delta_cents"]) for order in report["orders"]}


def steps(report):
    return {(step["cause"], step["detail"]): step["orders"] for step in report["bridge"]}


def shop_gaps(report):
    return {shop["shop"]: shop["delta_cents"] for shop in report["shops"]}


def leads(report):
    return {(lead["by"], lead["column"], lead["value"]) for lead in report["leads"]}
