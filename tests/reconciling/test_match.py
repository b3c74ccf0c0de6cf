"""--match reads ids out of text, and key_found says where to look."""

import random

import pytest
from helpers import cli, kinds, only, rounds
from ledgers import PLAIN, again, balanced, entries, gaps, money, ours, reconcile, table, visible

MEMO = "order_id,amount"
SO = r"SO-\d+"
FOUR = "SO-1,a,10 SO-2,a,23 SO-3,a,47 SO-4,a,95"


@pytest.mark.parametrize(
    ("pattern", "our_id", "cell"),
    [
        (SO, "SO-7", "Paid SO-7 by card"),
        (SO, "SO-7", "paid so-7"),
        (r"so-\d+", "web/SO-7/eu", "SO-7"),
        (r"SO-(\d+)", "SO-7", "SO-007"),
        (r"(?:SO-|order )(\d+)", "SO-7", "ORDER 7 of 2026"),
        (r"(\d+)-(\w+)", "7-web", "7-bank"),
        (r"order (\S+)", "7", "order #7"),
        (SO, "X9", "X9"),
        (SO, "SO-7", "SO-7 (again: so-7)"),
        (r"注文(\d+)", "7", "注文７の入金"),
        (r"\d*", "SO-7", "paid 7"),
        (r"SO-(\d+)|cash", "cash", "cash"),
    ],
)
def test_one_id_in_a_cell(pattern, our_id, cell):
    ours([f"{our_id},a,10"])
    report = reconcile([f"{cell},10"], MEMO, match=pattern)
    assert (report["ok"], report["agreed"]) == (True, {"orders": 1, "amount_cents": 1000})
    assert "merged_ids" not in kinds(report)


@pytest.mark.parametrize("pattern", [SO, r"SO-(\d+)"])
def test_cells_with_no_match_stay_apart(pattern):
    ours("SO-1,a,10")
    report = reconcile(["for SO-1,10", "Bank fee,-2", "Card fee,-3"], MEMO, match=pattern)
    assert entries(report) == {"Bank fee": ("only_theirs", 200), "Card fee": ("only_theirs", 300)}


def test_an_id_is_not_the_start_of_a_longer_one():
    ours("SO-1,a,10 SO-2,a,5")
    report = reconcile(["for SO-12,10", "for SO-2,5"], MEMO, match=SO)
    assert sorted(gaps(report)) == [("only_ours", 1000), ("only_theirs", -1000)]


@pytest.mark.parametrize(
    ("cells", "joined"),
    [
        (["SO-1 and SO-2,33", "SO-3,47", "SO-4,95"], 2),
        (["SO-2 so-1,30", "SO-1,3", "SO-3,47", "SO-4,95"], 2),
        (["SO-1 SO-2,20", "SO-2 SO-3,60", "SO-4,95"], 3),
        (["SO-1 SO-2,20", "SO-3 SO-4,100", "SO-4 SO-1,55"], 4),
    ],
    ids=["one transfer", "and the rest", "chain", "two chains meet"],
)
def test_a_cell_with_several_ids_joins_their_orders(cells, joined):
    ours(FOUR)
    report = reconcile(cells, MEMO, match=SO)
    assert (report["ok"], report["agreed"]["amount_cents"]) == (True, 17500)
    assert "merged_ids" not in kinds(report)
    (entry,) = reconcile([*cells, "SO-2,0.77"], MEMO, match=SO)["orders"]
    assert (entry["cause"], entry["delta_cents"]) == ("amount", -77)
    named = [n for n in range(1, 5) if f"SO-{n}" in entry["order_id"].upper()]
    assert named == list(range(1, joined + 1))


def test_a_transfer_that_also_pays_a_cancelled_order():
    ours("SO-1,a,10,paid SO-2,a,23,void", header=f"{PLAIN},status", exclude={"status": ["void"]})
    assert gaps(reconcile(["SO-1 SO-2,33"], MEMO, match=SO)) == [("excluded", -2300)]


def test_joined_orders_are_spelled_as_freely_as_single_ones():
    ours("1,a,10 2,a,23")
    assert reconcile(["for 001 and 002,33"], MEMO, match=r"\d+")["ok"]


@pytest.mark.parametrize("seed", rounds(3, 200))
def test_joined_entries_are_the_connected_orders(seed):
    rng = random.Random(seed)
    cents = {f"SO-{n}": rng.randint(100, 9999) for n in range(10, 22)}
    ours([f"{order},a,{money(amount)}" for order, amount in cents.items()])
    paid = [(rng.sample(list(cents), rng.randint(1, 3)), rng.randint(100, 9999)) for _ in range(9)]
    groups = [{order} for order in cents]
    for ids, _ in paid:
        touched = [group for group in groups if group & set(ids)]
        groups = [group for group in groups if group not in touched] + [set().union(*touched)]
    expected = [
        sum(map(cents.get, group)) - sum(amount for ids, amount in paid if ids[0] in group)
        for group in groups
    ]
    report = reconcile([f"{' & '.join(ids)},{money(n)}" for ids, n in paid], MEMO, match=SO)
    assert sorted(gap for _, gap in gaps(report)) == sorted(filter(None, expected))


def test_two_of_our_ids_made_one():
    ours("EU-7,a,10 US-7,a,23 EU-8,a,5")
    report = reconcile("7,33 8,5", MEMO, match=r"\d+")
    warning = only(report, "merged_ids")
    assert (report["ok"], warning["severity"]) == (True, "warn")
    assert [name in warning["message"] for name in ("EU-7", "US-7", "EU-8")] == [True, True, False]


def test_instalments_and_line_items_merge_no_ids():
    ours("SO-1,a,4 SO-1,a,6", duplicates="sum")
    report = reconcile(["deposit SO-1,3", "rest of SO-1,7"], MEMO, match=SO)
    assert (report["ok"], "merged_ids" in kinds(report)) == (True, False)


def test_a_pattern_does_not_change_which_rows_count():
    ours("EU-7,a,10 US-7,a,23")
    report = reconcile("x7,10 y7,23", MEMO, match=r"\d+", duplicates="last")
    assert (report["ours_cents"], report["theirs_cents"]) == (3300, 3300)


@pytest.mark.parametrize("pattern", ["(", "[a", "*", r"\d{9999999999999}", "(?<=a+)b"])
def test_a_bad_pattern_is_exit_2(pattern):
    ours(FOUR)
    table("ledger.csv", PLAIN, FOUR)
    outcome = again("--match", pattern, "--json")
    assert (outcome.code, kinds(outcome.json)) == (2, ["usage"])


def test_match_needs_a_reconciliation():
    ours(FOUR)
    assert cli("trace", "shops.csv", "--match", SO).code == 2


def books(spell, memo, found=12, header="order_id,Notes,amount"):
    """Twelve orders of 20.00 to 31.00. Their file numbers its own entries, and names `found`."""
    ours([f"{spell(n)},a,{20 + n}" for n in range(12)])
    notes = [memo.format(spell(n)) if n < found else "cash" for n in range(12)]
    return reconcile([f"J{n}x,{note},{20 + n}" for n, note in enumerate(notes)], header)


IDS = {
    "prefix": lambda n: f"SO-{1000 + n}",
    "growing": lambda n: f"SO-{95 + n}",
    "digits": lambda n: f"{48100 + n}",
    "hash": lambda n: f"#{48100 + n}",
    "two prefixes": lambda n: f"{'EU' if n % 2 else 'WEB'}-{1000 + n}",
    "pattern signs": lambda n: f"A.({1000 + n})+",
    "hex": lambda n: f"{(n + 1) * 2654435761 % 16**8:08x}",
    "three parts": lambda n: f"114-{3941689 + n}-{8772232 - n}",
    "korean": lambda n: f"주문{1000 + n}",
}


@pytest.mark.parametrize(
    ("name", "memo"),
    [("prefix", "{}"), ("hex", "{}"), *((name, "Paid {} on 2026-03-01 ref 77") for name in IDS)],
)
def test_the_arguments_of_key_found_work(name, memo):
    first = books(IDS[name], memo)
    note = only(first, "key_found")
    assert ("few_matches" in kinds(first), note["severity"]) == (True, "note")
    assert note["arguments"][:2] == ["--column", "order_id=Notes"]
    second = again(*note["arguments"], "--json")
    assert (second.code, second.json["agreed"]) == (0, {"orders": 12, "amount_cents": 30600})
    assert not {"few_matches", "key_found", "merged_ids"} & set(kinds(second.json))


@pytest.mark.parametrize(
    ("header", "memo", "words"),
    [
        ("entry,Notes,amount", "Paid {}", []),
        ("entry,Notes,amount", "Paid {}", ["--column", "order_id=entry"]),
        ("entry,order_id,amount", "Paid {}", []),
        ("order_id,Bank's note = text,amount", "Paid {}", []),
        ("order_id,Notes,amount", "Paid {}", ["--match", r"J\d+"]),
        ("order_id,Notes,amount", "{}", ["--match", r"\w+-|J"]),
        ("entry,Notes,amount", "Paid {}", ["--fill", "order_id={row}"]),
        ("order_id,Notes,amount", "INV{}_paid", []),
    ],
    ids=str,
)
def test_the_arguments_work_after_a_wrong_try(header, memo, words):
    books(IDS["prefix"], memo, header=header)
    arguments = only(again(*words, "--json").json, "key_found")["arguments"]
    second = again(*words, *arguments, "--json")
    assert (second.code, second.json.get("agreed")) == (0, {"orders": 12, "amount_cents": 30600})


def test_key_found_gives_the_share_of_our_orders():
    note = only(books(IDS["prefix"], "Paid {}", found=9), "key_found")
    assert "75%" in note["message"]
    assert balanced(again(*note["arguments"], "--json").json)["agreed"]["orders"] == 9


def test_the_arguments_work_where_a_fee_has_no_memo():
    books(IDS["prefix"], "Paid {}")
    rows = [f"J{n}x,Paid SO-{1000 + n},{20 + n}" for n in range(12)]
    note = only(reconcile([*rows, "J99x,,-3"], "order_id,Notes,amount"), "key_found")
    second = again(*note["arguments"], "--json")
    assert (second.code, second.json.get("delta_cents")) == (1, 300)


def test_no_key_is_found_where_there_is_none():
    assert {"few_matches", "key_found"} & set(kinds(books(IDS["prefix"], "", 0))) == {"few_matches"}


def test_few_matches_hide_causes_from_people_but_not_from_programs():
    report = books(IDS["prefix"], "Paid {}")
    assert [cause for cause, _ in sorted(gaps(report))] == ["only_ours"] * 12 + ["only_theirs"] * 12
    terminal = again("--report", "r.html")
    assert terminal.code == 1
    for text in (terminal.out, visible("r.html")):
        assert text.count("306.00") == 2
        assert [word for word in ("only_", "Only in", "31.00", "csv:") if word in text] == []
    again("--report", "r.csv")
    with open("r.csv", encoding="utf-8") as sheet:
        assert sum(",only_" in line for line in sheet) == 24


def test_few_matches_do_not_claim_that_differences_cancel():
    books(IDS["prefix"], "Paid {}")  # every order is in their file, to the cent
    assert "cancel" not in again().out


@pytest.mark.parametrize(
    "options", [{"where": 'account == "Sales"'}, {"only": {"account": ["Sales"]}}]
)
def test_a_row_that_is_left_out_joins_no_orders_that_are_compared(options):
    ours("SO-1,a,10 SO-2,a,5")
    rows = ["SO-1,5,Sales", "SO-2,10,Sales", "Payout SO-1 SO-2,15,Bank"]
    report = reconcile(rows, f"{MEMO},account", match=SO, **options)
    assert {name: gap for name, (_, gap) in entries(report).items()} == {"SO-1": 500, "SO-2": -500}


def test_a_transfer_of_the_next_month_explains_both_its_orders():
    ours("SO-1,a,10 SO-2,a,5")
    report = reconcile(
        ["SO-1 SO-2,15,2026-04-01"], f"{MEMO},order_date", match=SO, period="2026-03"
    )
    assert gaps(report) == [("their_left_out", 1500)]


def test_a_year_that_is_also_an_id_does_not_join_all_orders_in_silence():
    ids = range(2023, 2027)
    ours([f"{n},a,10" for n in ids])
    report = reconcile([f"Order {n} paid 2026-03-01,10" for n in ids], MEMO, match=r"\d{4}")
    assert only(report, "merged_ids")["rows"] == 4


def test_ids_in_full_width_memos_are_found():
    ours(FOUR)
    rows = [
        f"J{n}x,振込 ＳＯ－{digit} ヤマダ,{n}"
        for digit, n in zip("１２３４", (10, 23, 47, 95), strict=True)
    ]
    note = only(reconcile(rows, "order_id,memo,amount"), "key_found")
    assert again(*note["arguments"], "--json").json["agreed"] == {
        "orders": 4,
        "amount_cents": 17500,
    }


def test_the_key_of_a_group_is_found_too():
    ours([f"{n},a,10,P{n // 2}" for n in range(8)], header=f"{PLAIN},payout")
    report = reconcile([f"J{n}x,P{n},20" for n in range(4)], "order_id,memo,amount", by="payout")
    assert again("--by", "payout", *only(report, "key_found")["arguments"]).code == 0


@pytest.mark.parametrize(
    "memo", ["2026-03-01 order {}", "order {} of 1/3/2026", "2026年3月1日 注文{}"]
)
def test_the_pattern_of_key_found_takes_no_part_of_a_date_for_an_id(memo):
    ours([f"{n},a,10" for n in range(2024, 2029)])
    amounts = dict.fromkeys(range(2024, 2029), 10) | {2029: 500, 2030: -500}
    rows = [f"J{n}x,{memo.format(n)},{units}" for n, units in amounts.items()]
    note = only(reconcile(rows, "order_id,memo,amount"), "key_found")
    found = entries(again(*note["arguments"], "--json").json)
    assert found == {"2029": ("only_theirs", -50000), "2030": ("only_theirs", 50000)}


def test_cells_that_share_only_a_year_and_name_none_of_ours_stay_apart():
    ours("1001,a,10")
    rows = ["2026 order 1001,10", "2026 order 1006,500", "2026 order 1007,-500"]
    assert len(reconcile(rows, MEMO, match=r"\d{4}")["orders"]) == 2


def test_the_column_that_is_in_use_is_not_offered_as_the_key():
    ours("1,a,10 2,a,20 3,a,30", key=["shop"])
    found = kinds(reconcile("1,x,10 2,y,20 3,z,30"))
    assert ("few_matches" in found, "key_found" in found) == (True, False)


def test_a_memo_may_name_twice_an_order_that_we_lack():
    ours("1001,a,10")
    rows = ["1001,10", "Order 1009,50", "Refund 1009 (order 1009),-50"]
    assert reconcile(rows, MEMO, match=r"\d{4}")["ok"]


@pytest.mark.parametrize(
    ("where", "expected"),
    [([], [("their_left_out", 1200)]), (["account == 'Sales'"], [("amount", 600)] * 2)],
)
def test_a_balance_of_the_next_month_joins_unless_it_is_excluded_too(where, expected):
    ours("SO-1,a,10 SO-2,a,11")
    rows = ["SO-1,4,2026-03-01,Sales", "SO-2,5,2026-03-01,Sales", "SO-1 SO-2,12,2026-04-01,Bank"]
    header = f"{MEMO},order_date,account"
    assert gaps(reconcile(rows, header, match=SO, period="2026-03", where=where)) == expected


def test_a_number_after_a_year_and_a_slash_is_found():
    ours([f"{n},a,10" for n in range(1001, 1005)])
    rows = [f"J{n}x,INV 2026/{n},10" for n in range(1001, 1005)]
    note = only(reconcile(rows, "order_id,memo,amount"), "key_found")
    assert again(*note["arguments"]).code == 0
