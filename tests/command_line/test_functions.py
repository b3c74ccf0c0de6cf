"""The commands as functions: wrong arguments, and calls from several threads."""

import csv
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import (
    totals,
    write,
)

import lineage

pytestmark = pytest.mark.usefixtures("one_run")


@pytest.mark.parametrize(
    ("command", "subject", "keywords"),
    [
        *[
            (command, subject, {})
            for command in ("digest", "probe", "run", "trace", "verify")
            for subject in (None, 5, b"drops", [5])
        ],
        *[
            ("run", "drops", {key: value})
            for key, value in [
                *[(key, 5) for key in ("out", "keep", "contract", "conformed", "encoding")],
                *[(key, "2") for key in ("jobs", "min_qty", "decimals", "unit_price")],
                *[(key, ["a"]) for key in ("exclude", "columns", "duplicates", "currency_sign")],
                ("min_qty", 1.5),
                ("decimals", True),
                ("exclude", {"shop": 5}),
                ("exclude", {5: ["a"]}),
                ("columns", {"shop": 5}),
            ]
        ],
        ("verify", "shops.csv", {"drops": 5}),
        ("verify", "shops.csv", {"ignore_code": "no"}),
        ("trace", "shops.csv", {"shop": 5}),
        ("trace", "shops.csv", {"against": 5}),
        ("probe", "drops", {"rows": "5"}),
        ("trace", "shops.csv", {"bogus": 1}),
        ("run", "drops", {"bogus": 1}),
    ],
    ids=str,
)
def test_a_wrong_argument_type(command, subject, keywords):
    with pytest.raises(lineage.LineageError) as caught:
        getattr(lineage, command)(subject, **keywords)
    assert caught.value.exit_code == 2


def test_threads_may_call_at_once():
    limit, interval = csv.field_size_limit(), sys.getswitchinterval()
    memo = "x" * (limit + 1)  # too long, unless the process-wide limit stays raised
    barrier = threading.Barrier(4)

    def work(n):
        rows = "".join(f'{row},"s{n}",1,{n},\n' for row in range(500))
        drop = write(f"{n}/a.csv", f'order_id,shop,qty,amount,memo\n{rows}x,s{n},1,1,"a,{memo}"\n')
        barrier.wait(10)
        for _ in range(3):
            lineage.run(drop, out=f"{n}.csv", keep="kept")
        return totals(f"{n}.csv"), lineage.verify(f"{n}.csv")["ok"]

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert results == [({f"s{n}": (501, 501, 500 * n * 100 + 100)}, True) for n in range(4)]
    assert csv.field_size_limit() == limit
