"""Which rows are the same, and which are wanted: --key, --duplicates last-drop and --only."""

import pytest
from exports import cents, fates, refusal, run
from helpers import cli, kinds, only, totals

LINES = "order_id,shop,qty,amount,line"
STATUS = "order_id,shop,qty,amount,status,via"


@pytest.mark.parametrize(
    ("key", "duplicates", "expected"),
    [
        (["shop"], "last", {"a": (1, 1, 1600), "b": (1, 1, 400)}),
        (["Shop"], "first", {"a": (1, 1, 100), "b": (1, 1, 400)}),
        (["line"], "last", {"a": (1, 2, 200 + 1600)}),
        (["shop", "line"], "last", {"a": (1, 2, 200 + 1600), "b": (1, 1, 400)}),
        (["shop", "line"], "sum", {"a": (1, 4, 100 + 200 + 800 + 1600), "b": (1, 1, 400)}),
        ([], "last-drop", {"a": (1, 2, 800 + 1600)}),
        (["shop"], "last-drop", {"a": (1, 2, 800 + 1600), "b": (1, 1, 400)}),
        (["line"], "last-drop", {"a": (1, 3, 200 + 800 + 1600)}),
    ],
)
def test_rows_are_the_same_only_if_their_keys_match(key, duplicates, expected):
    drops = "1,a,1,1,1 1,a,1,2,2 1,b,1,4,1", "1,a,1,8,1 1,a,1,16,1"
    run(*drops, header=LINES, key=key, duplicates=duplicates)
    assert totals() == expected


@pytest.mark.parametrize(
    "rows", ["1,a,1,5,23 12,a,1,7,3", "1,a,1,5, 1,a,1,7,0", "1,a,1,5,\0x 1\0,a,1,7,x"]
)
def test_id_and_key_do_not_run_together(rows):
    run(rows, header=LINES, key=["line"])
    assert cents() == {"a": 1200}


def test_keys_are_trimmed_and_normalised_like_ids():
    run('1,a,1,5,\u00e9 1,a,1,7,"e\u0301"', header=LINES, key=["line"], duplicates="last")
    assert fates() == ["superseded", "counted"]


@pytest.mark.parametrize("options", [{"key": ["till"]}, {"only": {"till": ["1"]}}])
def test_a_missing_column_is_refused(options):
    code, said = refusal("1,a,1,5", **options)
    assert code == 1 and "till" in said


@pytest.mark.parametrize("duplicates", ["last", "sum", "last-drop"])
def test_shops_that_number_their_own_orders_cause_no_warning(duplicates):
    assert kinds(run("1,a,1,5", "1,b,1,7", key=["shop"], duplicates=duplicates)) == []


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ("1,a,1,5 1,a,1,5", 1000),
        ("1,a,1,6 1,a,1,4", 1000),
        ("1,a,1,5", 500),
        ("1,a,1,5 1,a,1,5 1,a,1,5", 1500),
    ],
)
def test_last_drop_replaces_all_rows_of_an_order(later, expected):
    report = run("1,a,1,5 2,b,1,7 1,a,1,5", f"3,c,1,9 {later}", duplicates="last-drop")
    assert cents() == {"a": expected, "b": 700, "c": 900}
    assert fates() == ["superseded"] * 2 + ["counted"] * len(later.split())
    assert kinds(report) == []


def test_last_drop_takes_one_drop_twice_once():
    run("1,a,1,5 1,a,1,7", "1,a,1,5 1,a,1,7", duplicates="last-drop")
    assert totals() == {"a": (1, 2, 1200)}


def test_a_last_drop_that_cancels_an_order_removes_it():
    drops = "1,a,1,5,paid, 1,a,1,7,paid, 2,a,1,1,paid,", "1,a,1,5,void, 1,a,1,7,void,"
    report = run(*drops, header=STATUS, duplicates="last-drop", only={"status": ["paid"]})
    assert cents() == {"a": 100}
    assert report["manifest"]["ledger"]["superseded"]["amount_cents"] == 500 + 700


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--only status=paid", 1 + 2),
        ("--only STATUS=ＰＡＩＤ", 1 + 2),
        ("--only status=paid --only status=sent", 1 + 2 + 4),
        ("--only status=paid --only Status=sent", 1 + 2 + 4),
        ("--only status=paid --only status=sent --only via=web", 1 + 4),
        ("--only status=paid --exclude via=web", 2),
        ("--only status=", 16),
        ("--only order_id=3", 4),
    ],
)
def test_only(flags, expected):
    run(
        "1,a,1,1,paid,web 2,a,1,2,Ｐaid,till 3,a,1,4,sent,web 4,a,1,8,unpaid,web 5,a,1,16,,web",
        header=STATUS,
    )
    ledger = cli("run", "d", *flags.split(), "--json").json["manifest"]["ledger"]
    assert cents() == {"a": 100 * expected}
    assert ledger["excluded"]["amount_cents"] == 100 * (31 - expected)


def test_an_only_value_that_matches_nothing():
    report = run("1,a,1,5,shipped,", header=STATUS, only={"status": ["zzz"]})
    assert only(report, "no_match")["severity"] == "note"
    assert "nothing_counted" in kinds(report)


def test_only_on_line_items_with_the_status_on_the_first_line():
    options = {"header": STATUS, "duplicates": "sum", "only": {"status": ["paid"]}}
    rows = "1,a,1,5,paid, 1,a,1,7,, 2,a,1,1,void, 2,a,1,2,,"
    assert refusal(rows, **options)[0] == 1
    assert "partly_excluded" not in kinds(run(rows, fill={"status": "{order}"}, **options))
    assert cents() == {"a": 500 + 700}
