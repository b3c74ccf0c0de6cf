"""The other side of --reconcile is read alike, whether whole or in pieces."""

import pytest
from helpers import HEADER, cli, write
from internals import set_sizes, spy_on

ORDERS = [{"order_id": n, "shop": "ab"[n % 2], "qty": 1, "amount": n + 1} for n in range(60)]


@pytest.mark.parametrize(
    ("names", "flags"),
    [
        ("order_id,shop,amount", []),
        ("order_id,amount", []),
        ("shop,amount", []),
        ("qty,amount", []),
        ("amount", []),
        ("order_id,shop,amount", ["--column", "shop="]),
        ("order_id,amount", ["--match", r"\d+"]),
    ],
    ids=str,
)
def test_the_size_changes_nothing(monkeypatch, names, flags):
    def table(names, orders):
        rows = (",".join(str(order[name]) for name in names.split(",")) for order in orders)
        return "\n".join([names, *rows, ""])

    assert cli("run", write("a.csv", table(HEADER.strip(), ORDERS))).code == 0
    theirs = write("b.csv", table(names, ORDERS[:40] + ORDERS[41:]))
    words = ["trace", "shops.csv", "--reconcile", theirs, *flags, "--json"]
    whole = cli(*words)
    assert (whole.code, whole.json["delta_cents"]) == (1, 4100)
    set_sizes(monkeypatch, large_drop=100, piece=60)
    pieces = spy_on(monkeypatch, "read a piece")
    assert cli(*words) == whole
    assert pieces
