"""trace --reconcile: how their side is read, and how its orders and shops meet ours."""

import hashlib
import shutil
from pathlib import Path

import pytest
from helpers import HEADER, cli, kinds, only, rewrite, snapshot, write
from ledgers import PLAIN, causes, gaps, orders, ours, reconcile, shop_gaps, table

import lineage

ROWS = "1,a,5 2,a,7 3,b,9"


def command(*words):
    return cli("trace", "shops.csv", "--json", "--reconcile", *words)


@pytest.mark.parametrize(
    ("header", "rows", "level", "code", "gap"),
    [
        (PLAIN, ROWS, "order", 0, 0),
        (PLAIN, "1,a,5 2,a,7 3,b,8", "order", 1, 100),
        (PLAIN, "1,a,7 2,a,5 3,b,9", "order", 1, 0),
        (PLAIN, "1,b,5 2,a,7 3,b,9", "order", 1, 0),
        ("order_id,amount", "1,5 2,7 3,9", "order", 0, 0),
        ("order_id,amount", "1,7 2,5 3,9", "order", 1, 0),
        ("shop,amount", "a,12 b,4 b,5", "shop", 0, 0),
        ("shop,amount", "a,9 b,12", "shop", 1, 0),
        ("shop,amount", "a,12 b,9 c,1", "shop", 1, -100),
        ("memo,amount", "x,20 y,1", "total", 0, 0),
        ("memo,amount", "x,20", "total", 1, 100),
    ],
)
def test_level_and_exit_code(header, rows, level, code, gap):
    ours(ROWS)
    report = reconcile(rows, header)
    assert (report["level"], report["ok"], report["delta_cents"]) == (level, not code, gap)
    assert level == "order" or report["bridge"] == []
    outcome = command("ledger.csv")
    assert (outcome.code, outcome.json) == (code, report)


def test_answer_names_rows_and_files_and_writes_nothing():
    ours(ROWS)
    ledger = table("ledger.csv", PLAIN, "3,b,9 2,a,4 2,a,1.50 1,a,5")
    before = snapshot()
    report = command(ledger).json
    assert (report["ours_cents"], report["theirs_cents"]) == (2100, 1950)
    assert (report["agreed"]["orders"], report["agreed"]["amount_cents"]) == (2, 1400)
    (other,), (order,) = report["other"], report["orders"]
    assert other["sha256"] == hashlib.sha256(ledger.read_bytes()).hexdigest()
    assert [(row["file"], row["line"]) for row in order["ours"] + order["theirs"]] == [
        ("1.csv", 3),
        (other["name"], 3),
        ("ledger.csv", 4),
    ]
    assert (shop_gaps(report), snapshot()) == ({"a": 150}, before)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, []),
        ("", []),
        (b"order_id,shop,amount\n1,\xff,5\n", []),
        ("order_id,shop,total\n1,a,5\n", []),
        (f"{PLAIN}\n1,a,five\n", []),
        (f"{PLAIN}\n1,a,5\n", ["--decimals", "0"]),
        (f"{PLAIN}\n1,a,5\n", ["--column", "shop=branch"]),
        (f"{PLAIN}\n1,a,5\n", ["--column", "order_id=ref"]),
        (f"{PLAIN}\n1,a,5\n", ["--column", "shop=", "--shop", "a"]),
        (f"{PLAIN}\n1,a,5\n", ["--expect", "5"]),
        (f"{PLAIN}\n1,a,5\n", ["--against", "shops.csv"]),
        ("order_id,amount\n1,5\n", ["--shop", "a"]),
        ("order_id,amount\n1,5\n", ["--column", "shop=shop"]),
        ("shop,amount\na,5\n", ["--column", "order_id=order_id"]),
    ],
)
def test_no_answer_is_exit_2(content, words):
    ours(ROWS)
    if content is not None:
        write("ledger.csv", content)
    outcome = command("ledger.csv", *words)
    assert (outcome.code, outcome.json["ok"]) == (2, False)


def test_function_raises_where_there_is_no_answer():
    ours(ROWS)
    with pytest.raises(lineage.LineageError) as caught:
        lineage.trace("shops.csv", reconcile="nowhere.csv")
    assert caught.value.exit_code == 2


def test_their_defaults_are_those_of_a_ledger_and_not_ours():
    ours("1,a,500,1,ok", header=f"{PLAIN},qty,status", decimals=0, exclude={"status": ["x"]})
    report = reconcile("1,a,400,0,x 1,a,400,many,x 1,a,-300,-1,x", f"{PLAIN},qty,status")
    assert (report["ok"], report["theirs_cents"]) == (True, 500)


def test_their_folder_is_read_with_the_options_given():
    ours(ROWS)
    table("books/1.txt", "Ref;Branch;Net", "1;a;€5,00 2;a;€1,00")
    table("books/2.txt", "Ref;Branch;Net", "2;a;€7,00 3;b;€9,00")
    words = "--column order_id=Ref --column shop=Branch --column amount=Net --glob *.txt"
    words += " --decimal-mark , --currency-sign € --duplicates last"
    report = command("books", *words.split()).json
    assert (report["ok"], [file["name"] for file in report["other"]]) == (True, ["1.txt", "2.txt"])


def test_like_reads_their_file_as_that_run_did():
    ours("1,a,5,ok 1,a,6,ok 2,a,7,x", header=f"{PLAIN},status", exclude={"status": ["x"]})
    assert command("d", "--like", "shops.csv").code == 0
    assert gaps(lineage.trace("shops.csv", reconcile="d", like="shops.csv", duplicates="sum")) == [
        ("superseded", -500)
    ]
    report = command("d", "--like", "shops.csv", "--exclude", "none").json
    assert gaps(report) == [("excluded", -700)]


@pytest.mark.parametrize("other", ["books.csv", "books.manifest.json", "kept"])
def test_other_as_a_run_keeps_its_own_options(other):
    ours(ROWS)
    table("b/1.csv", "order_id,shop,qty,amount", "1,a,1,4 1,a,1,5 2,a,0,7 3,b,1,9")
    run_id = lineage.run("b", out="books.csv", keep="kept", duplicates="last")["manifest"]["run_id"]
    shutil.rmtree("b")
    report = lineage.trace("shops.csv", reconcile=other.replace("kept", f"kept/{run_id}"))
    assert gaps(report) == [("their_left_out", 700)]


@pytest.mark.parametrize("flaw", ["decimals", "changed"])
def test_other_run_that_cannot_be_compared(flaw):
    ours(ROWS)
    table("b/1.csv", "order_id,shop,qty,amount", "1,a,1,5")
    lineage.run("b", out="books.csv", decimals=0 if flaw == "decimals" else 2)
    if flaw == "changed":
        rewrite("b/1.csv", ",5", ",6")
    assert command("books.csv").code == 2


@pytest.mark.parametrize("keep", ["kept", None])
def test_our_side_is_the_recorded_bytes(keep):
    ours(ROWS, keep=keep)
    rewrite("d/1.csv", ",5", ",6")
    outcome = command(table("ledger.csv", PLAIN, ROWS))
    assert (outcome.code, outcome.json.get("ours_cents")) == ((0, 2100) if keep else (1, None))


def test_drops_that_moved():
    ours(ROWS)
    Path("d").rename("moved")
    assert command(table("ledger.csv", PLAIN, ROWS), "--drops", "moved").code == 0


def notes(report):
    return " ".join(f["message"] for f in report["findings"] if f["severity"] == "note")


def test_note_where_only_we_have_a_period():
    header, row = f"{PLAIN},order_date", "1,a,5,2026-03-01"
    ours(row, header=header, period="2026-03-01")
    assert "--period" in notes(reconcile(row, header))
    assert "--period" not in notes(reconcile(row, header, period="2026-03-01"))


@pytest.mark.parametrize(
    ("header", "role"), [("order_id,Other,amount", "shop"), ("Other,shop,amount", "order_id")]
)
def test_note_on_a_lacking_column(header, role):
    ours(ROWS)
    note = notes(reconcile(ROWS, header))
    assert f"--column {role}=" in note
    assert "Other" in note
    assert notes(reconcile(ROWS, header, columns={role: "Other"})) == ""


def test_shops_left_out_on_purpose():
    ours(ROWS)
    assert reconcile("1,x,5 2,y,7 3,z,9", columns={"shop": ""})["ok"]


def test_a_column_that_only_some_of_their_files_lack_is_not_ignored():
    ours(ROWS)
    table("books/1.csv", "order_id,amount", "1,5")
    table("books/2.csv", PLAIN, "2,b,7 3,a,9")
    outcome = command("books")
    assert outcome.code or "shop" in notes(outcome.json)


@pytest.mark.parametrize("side", ["ours", "theirs", "both"])
def test_a_side_with_only_made_ids_has_none(side):
    fill, blank = {"fill": {"order_id": "{row}"}}, ",a,5 ,a,7 ,b,9"
    ours(ROWS) if side == "theirs" else ours(blank, **fill)
    report = reconcile(ROWS) if side == "ours" else reconcile(blank, **fill)
    assert (report["ok"], report["level"]) == (True, "shop")


def test_rows_with_made_ids_pair_off_by_their_amounts():
    ours("1,a,5 ,a,7", fill={"order_id": "{row}"})
    report = lineage.trace("shops.csv", reconcile="d", like="shops.csv")
    assert (report["ok"], "not_compared" in kinds(report)) == (True, True)


@pytest.mark.parametrize(
    ("one", "other"),
    [("A-1", "a-1"), ("A1", "Ａ１"), ("#7", "7"), ("007", "7"), ("7", "7.0"), ("#007", "７.0")],
)
def test_id_spelling(one, other):
    ours(f"{one},a,5 X,a,1")
    report = reconcile(f"{other},a,5 X,a,1")
    assert (report["ok"], report["agreed"]["orders"]) == (True, 2)
    assert only(report, "id_spelling")["severity"] == "note"


@pytest.mark.parametrize(
    ("our_ids", "their_ids", "matched"),
    [
        ("7", "70", 0),
        ("1", "1.01", 0),
        ("1.1", "1.10", 0),
        ("A-1", "A1", 0),
        ("A-01", "A-1", 0),
        ("07 007", "7", 0),
        ("7", "07 007", 0),
        ("7 07", "7", 1),
        ("7 07", "7 007", 2),
    ],
)
def test_ids_match_only_where_there_is_no_doubt(our_ids, their_ids, matched):
    ours([f"{order},a,5" for order in our_ids.split()])
    report = reconcile([f"{order},a,5" for order in their_ids.split()])
    assert report["agreed"]["orders"] == matched
    assert set(causes(report).values()) <= {"only_ours", "only_theirs"}


@pytest.mark.parametrize(("shared", "warned"), [(0, True), (1, True), (2, False)])
def test_few_matches(shared, warned):
    ours(orders([500] * 20, first=7700))
    report = reconcile(orders([500] * shared, first=7700) + orders([5] * (4 - shared), first=8800))
    assert ("few_matches" in kinds(report)) == warned
    if warned:
        finding = only(report, "few_matches")
        assert finding["severity"] == "warn"
        assert all(start in finding["message"] for start in ["77", "88"])


def test_shops_that_number_their_own_orders():
    ours("1,a,5 1,b,7 2,a,9", key=["shop"])
    assert reconcile("01,A,5 1,b,7 2,a,9")["ok"]
    assert sorted(gaps(reconcile("1,a,7 1,b,5 2,b,9"))) == [
        ("amount", -200),
        ("amount", 200),
        ("only_ours", 900),
        ("only_theirs", -900),
    ]
    assert command(table("ledger.csv", "order_id,amount", "1,12 2,9")).code == 2


def test_a_new_shop_with_its_own_numbers_is_not_one_that_they_already_have():
    ours(orders([999] * 6), key=["shop"])
    report = reconcile(orders([999] * 6) + orders([999] * 6, "new"))
    assert (gaps(report), shop_gaps(report)) == ([("only_theirs", -999)] * 6, {"new": -5994})


def test_another_key_does_not_split_an_order():
    ours("1,a,5,1 1,a,7,2", header=f"{PLAIN},line", key=["line"])
    assert reconcile("1,a,12")["ok"]


@pytest.mark.parametrize("name", ["HARBOR", "Ｈａｒｂｏｒ"])
@pytest.mark.parametrize("header", [PLAIN, "memo,shop,amount"])
def test_shop_names_are_folded(name, header):
    ours("1,Harbor,5 2,b,7")
    assert reconcile(f"1,{name},5 2,b,7", header)["ok"]
    assert reconcile(f"1,{name},4 2,b,1", header, shop="Harbor")["delta_cents"] == 100


def test_our_shops_that_differ_only_in_case_stay_apart():
    ours("1,ab,5 2,AB,7")
    assert reconcile("1,ab,5 2,AB,7")["ok"]
    assert shop_gaps(reconcile("1,AB,5 2,AB,7")) == {"ab": 500, "AB": -500}


@pytest.mark.parametrize(
    ("most", "rest", "paired"), [(5, 0, True), (4, 0, False), (9, 1, True), (8, 1, False)]
)
def test_their_own_name_for_a_shop(most, rest, paired):
    ours(orders([500] * most, "Harbor") + orders([500] * rest, "Hill", first=most + 1))
    report = reconcile(orders([500] * (most + rest), "HB-7"))
    assert gaps(report) == [("other_shop", 0)] * (rest if paired else most + rest)
    assert ("shop_spelling" in kinds(report)) == paired
    if paired:
        assert all(name in only(report, "shop_spelling")["message"] for name in ["Harbor", "HB-7"])


def test_a_name_that_we_use_too_stands_for_no_other_shop():
    ours([*orders([500] * 6), "7,b,1"])
    assert gaps(reconcile(orders([500] * 6, "b"))).count(("other_shop", 0)) == 6


@pytest.mark.parametrize(
    ("shop", "found"),
    [("a", []), ("b", [("amount", 113)]), ("c", [("only_theirs", -400)])],
)
def test_one_shop(shop, found):
    ours(ROWS)
    report = reconcile("1,a,5 2,a,7 3,b,7.87 4,c,4", shop=shop)
    assert (report["ok"], gaps(report)) == (not found, found)


def test_a_shop_that_nobody_has_does_not_agree():
    ours(ROWS)
    assert command(table("ledger.csv", PLAIN, ROWS), "--shop", "typo").code != 0


@pytest.mark.parametrize(("renamed", "severity"), [(5, "warn"), (20, "note")])
def test_a_name_beside_ours_may_be_a_wrong_shop(renamed, severity):
    write("ours.txt", HEADER + "".join(f"{n},Osaka,1,10\n" for n in range(20)))
    rows = (f"{n},{'Kyoto' if n < renamed else 'Osaka'},1,10\n" for n in range(20))
    write("theirs.txt", HEADER + "".join(rows))
    lineage.run("ours.txt")
    report = lineage.trace("shops.csv", reconcile="theirs.txt")
    assert only(report, "shop_spelling")["severity"] == severity


def test_an_orders_rejected_rows_are_listed_last():
    ours("1,a,x 1,a,10", bad_rows="skip")
    (order,) = reconcile("1,a,12")["orders"]
    assert [(row["line"], row["fate"]) for row in order["ours"]] == [
        (3, "counted"),
        (2, "rejected"),
    ]
