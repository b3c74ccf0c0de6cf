"""A business with three channels, which differ in columns, dates, decimal mark and decimals."""

from helpers import cli, write

DROPS = {
    "web-1.csv": (
        "order_id,shop,qty,amount,order_date,paid_by\n"
        "W1,web,2,10.50,2026-03-02,card\n"
        "W2,web,1,20.00,2026-04-03,cash\n"
    ),
    "market-1.txt": (
        "order-id\tBetrag\tDatum\tpaid_by\n"
        "M1\t1.300,25\t02.03.2026\tcard\n"
        "M2\t4,00\t04.03.2026\tbank\n"
    ),
    "till-1.csv": "Receipt,Store,Units,Sum,Day,paid_by\nT1,quay,3,5075,03/04/2026,cash\n",
}
MARKET = """
[[source]]
files = "market-*.txt"
column = ["order_id=order-id", "qty=", "amount=Betrag", "date=Datum"]
fill = ["shop=market"]
decimal-mark = ","
date-format = "%d.%m.%Y"
"""
TILL = """
[[source]]
files = "till-*.csv"
column = ["order_id=Receipt", "shop=Store", "qty=Units", "amount=Sum", "date=Day"]
decimals = 0
date-format = "%m/%d/%Y"
"""
SHOPS = {"market": (2, 2, 130025 + 400), "quay": (1, 3, 5075), "web": (2, 3, 1050 + 2000)}
TOTAL = 130025 + 400 + 5075 + 1050 + 2000
# The same orders, as plain drops.
BOOKS = (
    "order_id,shop,qty,amount,order_date\n"
    "W1,web,2,10.50,2026-03-02\n"
    "W2,web,1,20.00,2026-04-03\n"
    "M1,market,1,1300.25,2026-03-02\n"
    "M2,market,1,4.00,2026-03-04\n"
    "T1,quay,3,50.75,2026-03-04\n"
)


def deliver(drops=DROPS):
    for name, text in drops.items():
        write(f"drops/{name}", text)


def run_with(options, *words):
    """Run the folder of drops with an options file that has this text."""
    return cli("run", "drops", "--options", write("feed.toml", options), *words, "--json")


def made(options, *words):
    """The manifest of such a run, which must succeed."""
    done = run_with(options, *words)
    assert done.code == 0, done.err
    return done.json["manifest"]


def cents(options, *words):
    return made(options, *words)["ledger"]["counted"]["amount_cents"]
