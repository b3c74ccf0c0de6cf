"""Versions of one name: withdrawn, resent, come back, read otherwise, or in a doubtful order."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
from answers import offers
from helpers import FIXTURES, HEADER, cli, kinds, only, rewrite, sized, snapshot, write
from nights import LOG, asked, drop, folder, keep, listed, moment, money, prices, settled, warnings
from workbooks import write_workbook

import lineage

WITHDRAWN = Path("kept/.withdrawn")
WRONG, RIGHT = {1: 99}, {1: 10}


def sha256(orders):
    return hashlib.sha256(drop(orders).encode()).hexdigest()


def keep_each(*nights):
    return [keep(night, orders) for night, orders in enumerate(nights, 1)]


def summed(**options):
    return lineage.run("kept", out="all.csv", **options)


def lines_of(question):
    """Those that it offers for .withdrawn."""
    return "\n".join(re.findall(r"`([0-9a-f]{8}[^`]*)`", question["message"]))


def size(finding):
    return finding["rows"], finding["amount_cents"]


def test_a_withdrawn_drop_is_left_out_and_nothing_is_deleted():
    test_data = {2: 200, 3: 3000}
    keep_each({1: 10}, test_data, {4: 5})
    lineage.run("kept", out="earlier.csv")
    write(WITHDRAWN, f"{sha256(test_data)[:8]} test data, says Kim\n")
    before = snapshot("kept")
    report = summed(strict=True)
    assert money() == {"a": 10 + 5}
    note = only(report, "withdrawn")
    assert (note["severity"], size(note)) == ("note", (2, 320000))
    assert "test data, says Kim" in note["message"] and "3,200.00" in note["message"]
    (record,) = report["manifest"]["context"]["withdrawn"]
    assert (record["sha256"], record["reason"]) == (sha256(test_data), "test data, says Kim")
    assert snapshot("kept") == before
    assert all(lineage.verify(output)["ok"] for output in ("kept", "earlier.csv", "all.csv"))

    WITHDRAWN.unlink()
    assert lineage.verify("all.csv")["ok"]
    assert "withdrawn" not in summed()["manifest"]["context"]
    assert money() == {"a": 10 + 3200 + 5}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("{short} 중복", "utf-8"),
        ("{short} 중복\r\n\r\n", "utf-8-sig"),
        ("# why\r{short} 중복\r", "utf-8"),
        ("\n  {upper}\t중복  \n", "utf-8"),
        ("{short}\u3000중복\n", "utf-8"),
        ("{whole}  중복\n{short} 중복\n", "utf-8"),
    ],
)
def test_withdrawn_is_read_as_editors_save_it(text, encoding):
    keep_each(RIGHT, WRONG)
    whole = sha256(WRONG)
    write(
        WITHDRAWN, text.format(short=whole[:8], whole=whole, upper=whole.upper()).encode(encoding)
    )
    (record,) = summed()["manifest"]["context"]["withdrawn"]
    assert (money(), record["reason"]) == ({"a": 10}, "중복")


def test_withdrawn_in_utf_16_is_refused_with_the_encoding_that_is_read():
    keep_each(RIGHT, WRONG)
    write(WITHDRAWN, f"{sha256(WRONG)[:12]} twice\r\n".encode("utf-16"))
    outcome = cli("run", "kept", "--out", "all.csv")
    assert (outcome.code, "UTF-8" in outcome.err) == (2, True)


def test_a_reason_in_another_encoding_does_not_spoil_its_hash():
    keep_each(RIGHT, WRONG)
    write(WITHDRAWN, f"{sha256(WRONG)[:12]} zurück\n".encode("cp1252"))
    assert size(only(summed(), "withdrawn")) == (1, 9900)
    assert money() == {"a": 10}


def test_a_list_that_notepad_gave_a_suffix_is_not_passed_over_in_silence():
    keep_each(RIGHT, WRONG)
    write("kept/.withdrawn.txt", f"{sha256(WRONG)} wrong\n")
    report = cli("run", "kept", "--out", "all.csv", "--json").json
    assert any(".withdrawn" in found["message"] for found in report["findings"])


@pytest.mark.parametrize("start", ["{short}", "0000000000", "orders.csv", "{run_id}", "{whole}0"])
def test_a_line_that_names_no_kept_drop_is_exit_2(start):
    _, night = keep_each(RIGHT, WRONG)
    whole = sha256(WRONG)
    line = start.format(short=whole[:7], whole=whole, run_id=folder(night).name)
    write(WITHDRAWN, f"{whole} fine\n\n{line} wrong\n")
    done = cli("run", "kept", "--out", "all.csv", "--json")
    assert (done.code, only(done.json, "bad_withdrawal")["line"]) == (2, 3)
    assert not Path("all.csv").exists()
    assert keep(3, {3: 3})["ok"]  # a slip in the list must not cost a night


def test_a_line_that_names_several_drops_is_exit_2():
    one, other = {1: 3996}, {1: 31066}  # found by search
    assert sha256(one)[:8] == sha256(other)[:8]
    keep_each(one, other)
    write(WITHDRAWN, f"{sha256(one)[:8]} which?")
    done = cli("run", "kept", "--out", "all.csv", "--json")
    assert (done.code, kinds(done.json)) == (2, ["bad_withdrawal"])
    write(WITHDRAWN, f"{sha256(one)[:12]} this")
    summed()
    assert money() == {"a": sum(other.values())}


def test_with_every_drop_withdrawn_there_is_no_total():
    keep_each(WRONG)
    write(WITHDRAWN, sha256(WRONG))
    done = cli("run", "kept", "--out", "all.csv", "--json")
    assert (done.code, only(done.json, "no_drops")["severity"]) == (2, "stop")


def test_a_withdrawn_drop_stays_out_when_it_comes_again_or_its_run_is_deleted():
    first, *_ = keep_each(WRONG, RIGHT, WRONG)
    keep(4, WRONG, "copy.csv")
    write(WITHDRAWN, f"{sha256(WRONG)} wrong")
    assert (warnings(summed()), money()) == ([], {"a": 10})
    shutil.rmtree(folder(first))
    assert (warnings(summed()), money()) == ([], {"a": 10})


@pytest.mark.parametrize("between", [0, 3])
def test_resent_looks_at_every_earlier_version_and_its_line_withdraws(between):
    first, again = {1: 1, 2: 2, 3: 400}, {1: 1, 2: 20}
    keep_each(first, *({night: 1000} for night in range(10, 10 + between)), again)
    resent = asked()["resent"]
    assert (size(resent), prices(resent)) == ((1, 40000), [1 + 20 + 400 + 1000 * between])
    line = lines_of(resent)
    assert sha256(first).startswith(line.split()[0])
    write(WITHDRAWN, line)
    assert (warnings(summed()), money()) == ([], {"a": 1 + 20 + 1000 * between})


def test_resent_gives_a_line_for_each_version_that_was_replaced():
    keep_each({1: 1, 2: 2, 3: 40}, {5: 5, 6: 6, 7: 700}, {1: 1, 2: 2}, {5: 5, 6: 6})
    resent = asked()["resent"]
    assert size(resent) == (2, 74000)
    write(WITHDRAWN, lines_of(resent))
    assert (warnings(summed()), money()) == ([], {"a": 1 + 2 + 5 + 6})


def test_resent_is_found_in_a_large_version_in_another_order():
    first = dict.fromkeys(range(1000), 1)
    keep_each(first, {"x": 1}, dict.fromkeys(range(998, 0, -1), 1))
    assert size(asked()["resent"]) == (2, 200)


def test_came_back_at_night_and_in_the_sum():
    *before, last = keep_each(WRONG, RIGHT, {2: 200}, WRONG)
    assert not any("came_back" in kinds(night) for night in before)
    assert size(only(last, "came_back")) == (1, 9900)
    assert "came_back" not in Path("shops.manifest.json").read_text()
    found = asked()["came_back"]
    assert (prices(found), "210.00" in found["message"]) == ([99 + 200], True)
    write(WITHDRAWN, lines_of(found))
    assert settled() == 10 + 200


@pytest.mark.parametrize(
    "nights", [(WRONG, WRONG), (WRONG, WRONG, RIGHT), ({}, RIGHT, {}), (RIGHT, WRONG, {1: "10.0"})]
)
def test_nothing_came_back(nights):
    assert not any("came_back" in kinds(report) for report in [*keep_each(*nights), summed()])


def test_came_back_is_said_when_the_first_version_counts():
    keep_each(RIGHT, WRONG, RIGHT)
    assert asked("--duplicates", "first") or money() == {"a": 10}


@pytest.mark.parametrize(
    ("tonight", "is_stale"),
    [
        (drop({2: 20, 1: 10}), True),
        ("\ufeff" + drop({1: 10, 2: 20}).replace("\n", "\r\n"), True),
        (HEADER.strip() + ",exported\n1,a,1,10.00,Tue\n2,a,1,20.00,Tue\n", True),
        (drop({3: 10, 4: 20}), False),
        (drop({1: 10, 3: 20}), False),
        (drop({1: 10, 2: 21}), False),
    ],
)
def test_nothing_new_in_other_bytes(tonight, is_stale):
    _, report = keep_each({1: 10, 2: 20}, tonight)
    assert ("nothing_new" in warnings(report)) == is_stale


def test_nothing_new_when_yesterdays_orders_come_under_todays_name():
    keep(1, {1: 10, 2: 20}, "01.csv")
    assert "nothing_new" in warnings(keep(2, {2: 20, 1: 10}, "02.csv"))


def test_read_otherwise_names_the_nights_and_prices_each_reading():
    keep(1, {1: 1200}, decimals=0)
    keep(2, {2: 34}, decimals=0)
    keep(3, {3: 5})
    found = asked()["read_otherwise"]
    assert re.findall(r"2026-01-\d\d", found["message"]) == [f"2026-01-0{n}" for n in (1, 2, 3)]
    assert offers(found) == {
        "--decimals 0": 1239,
        "--decimals 2": 123900,
        "--allow read_otherwise:decimals=0,2": 1234 + 500,
    }
    for words, cents in offers(found).items():
        assert settled(*words.split()) == cents / 100


def test_a_price_that_was_multiplied_on_its_night_is_multiplied_in_the_sum():
    keep(1, HEADER + "1,a,3,7\n", unit_price=True)
    keep(2, HEADER + "2,a,2,500\n")
    assert settled() == 3 * 7 + 500
    assert settled("--unit-price") == 3 * 7 + 2 * 500
    assert settled("--no-unit-price") == 7 + 500


@pytest.mark.parametrize("options", [{"min_qty": None}, {"bom": True}, {"round": "half-up"}])
def test_options_that_give_the_same_money_are_not_read_otherwise(options):
    keep(1, {1: 10}, **options)
    keep(2, {2: 20})
    assert warnings(summed()) == []


def test_a_correction_wins_though_the_clock_was_set_back():
    keep(400, WRONG)
    keep(1, RIGHT)
    assert (warnings(summed()), money()) == ([], {"a": 10})
    assert listed("amount_cents") == [9900, 1000]
    assert "nothing_new" in warnings(keep(2))


DAMAGES = {
    "gone": lambda lines: LOG.unlink(),
    "emptied": lambda lines: write(LOG, ""),
    "first line lost": lambda lines: write(LOG, lines[1]),
    "last line lost": lambda lines: write(LOG, lines[0]),
    "last line torn": lambda lines: write(LOG, lines[0] + lines[1][:50]),
    "zeroed": lambda lines: write(LOG, b"\0" * len(lines[0]) + lines[1]),
}
each_damage = pytest.mark.parametrize("damage", list(DAMAGES)[:: sized(4, 1)])


@each_damage
def test_a_damaged_log_is_asked_about_where_the_order_decides_the_total(damage):
    keep(5, WRONG)
    keep(4, RIGHT)
    DAMAGES[damage](LOG.read_bytes().splitlines(keepends=True))
    assert prices(asked()["unknown_sequence"]) == [99]  # by the clock, which was wrong
    keep(6, {2: 200})  # a new line does not bring the lost ones back
    assert "unknown_sequence" in asked()
    write(WITHDRAWN, f"{sha256(WRONG)} wrong")
    assert (warnings(summed()), money()) == ([], {"a": 10 + 200})


@each_damage
def test_a_damaged_log_is_no_matter_where_the_versions_agree(damage):
    keep_each({1: 10, 2: 20, 3: 30}, {3: 30, 4: 400})
    DAMAGES[damage](LOG.read_bytes().splitlines(keepends=True))
    assert (warnings(summed()), money()) == ([], {"a": 460})


def test_a_lost_log_hides_that_the_right_version_came_back():
    keep_each(RIGHT, WRONG, RIGHT)
    LOG.unlink()
    assert "unknown_sequence" in asked()


def test_a_torn_line_does_not_give_the_next_night_the_drops_of_the_night_before():
    keep_each(WRONG, RIGHT, RIGHT)
    first, second, third = LOG.read_bytes().splitlines(keepends=True)
    write(LOG, first + second[:50] + b"\n" + third)
    assert "came_back" not in asked()
    assert settled("--allow", "unknown_sequence") == 10
    assert [inputs[0]["sha256"] for inputs in listed("inputs")] == [
        sha256(orders) for orders in (WRONG, RIGHT, RIGHT)
    ]


def test_a_log_that_an_editor_saved_is_whole():
    keep_each(WRONG, RIGHT)
    write(LOG, "\ufeff" + LOG.read_text().replace("\n", "\r\n"))
    assert (warnings(summed()), money()) == ([], {"a": 10})


def test_a_folder_of_version_1_1_takes_new_nights():
    shutil.copytree(FIXTURES / "format-1/nights/kept", "kept")
    before = snapshot("kept")
    old = 12 + 20 + 40 + 80
    last, first = (
        Path("kept", run, "drops/orders.csv").read_text(encoding="utf-8")
        for run in ("5904c729b6cdb5e1", "bccb96f3dd007318")
    )
    assert "nothing_new" in warnings(keep(64, last, paths="in"))  # 5 March
    assert warnings(keep(65, {5: "1000.00"}, paths="in", allow="input_changed")) == []
    assert settled() == old + 1000
    assert "came_back" in warnings(keep(66, first, paths="in"))
    assert prices(asked()["came_back"]) == [old - 2 + 1000]
    write(WITHDRAWN, hashlib.sha256(first.encode()).hexdigest())
    assert (warnings(summed()), sum(money().values())) == ([], old - 20 + 1000)
    assert LOG.read_bytes().startswith(before.pop(str(LOG)))
    assert before.items() <= snapshot("kept").items()


def test_a_folder_of_version_1_0_has_no_log_and_takes_new_nights():
    shutil.copytree(FIXTURES / "format-1/contract", ".", dirs_exist_ok=True)
    (old,) = Path("kept").iterdir()
    created_at = json.loads((old / "shops.manifest.json").read_bytes())["created_at"]
    header = Path("drops/day-9.csv").read_text(encoding="utf-8").partition("\n")[0]
    keep(
        4000,
        f"{header}\n8,new,1,70,paid,\n9,new,1,30,paid,\n",
        "day-11.csv",
        like=old,
        duplicates="last",
        out="night.csv",
    )
    assert listed("kept_at") == [created_at, moment(4000).isoformat()]
    report = summed(like=old)
    assert money() == {"'=Harbor": 45.25, "new": 100, "東京商店": 99, "서울상회": 1200.5 + 250.25}
    assert not {"unknown_sequence", "read_otherwise"} & set(kinds(report))


def test_read_otherwise_shows_each_total_with_the_decimals_of_its_answer():
    keep(1, {1: 1200}, decimals=0)
    keep(2, {2: 34}, decimals=3)
    shown = cli("run", "kept").err
    assert re.findall(r"(?m)--decimals (\d) +([\d,.]+)$", shown) == [
        ("0", "1,234"),
        ("3", "1,234.000"),
    ]


@pytest.mark.parametrize(
    ("stale", "correction", "total"),
    [(WRONG, RIGHT, 10), ({1: 10, 2: 20, 3: 500}, {1: 10, 2: 20}, 30)],
    ids=["amount", "dropped order"],
)
def test_a_stale_version_that_came_back_is_asked_about(stale, correction, total):
    keep_each(stale, correction, stale)
    found = asked()
    assert "came_back" in found
    assert prices(found["came_back"]) == [sum(stale.values())]
    write(WITHDRAWN, lines_of(found["came_back"]))
    assert settled() == total


def test_resent_gives_what_a_version_that_came_back_has_dropped():
    short = {1: 10, 2: 10, 3: 10}
    keep_each(short, short | {4: 99}, short)
    assert size(asked()["resent"]) == (1, 9900)


def test_the_runs_of_a_version_that_wrote_no_log_are_in_no_doubtful_order():
    shutil.copytree(FIXTURES / "format-1/contract", ".", dirs_exist_ok=True)
    (old,) = Path("kept").iterdir()
    rewrite("drops/day-9.csv", "45.25", "46.25")
    keep(4000, like=old, duplicates="last", out="night.csv")
    assert settled() == 46.25 + 99 + 1200.5 + 250.25


STATED = "order_id,shop,qty,amount,state\n"
RETURNED = STATED + "1,a,1,10,返品\n2,a,1,5,ok\n"


@pytest.mark.parametrize(
    ("text", "then", "today", "sums"),
    [
        (
            RETURNED,
            {"exclude": {"state": ["返品"]}},
            {"exclude": {"state": ["ok", "返品"]}},
            (5, 0),
        ),
        (RETURNED, {"where": "state == 'ok'"}, {"where": "state != 'ok'"}, (5, 10)),
        (
            "order_id,shop,qty,amount,order_date\n1,a,1,10,03/04/2026\n",
            {"period": "2026-03", "date_format": "%m/%d/%Y"},
            {"period": "2026-03", "date_format": "%d/%m/%Y"},
            (10, 0),
        ),
    ],
    ids=["exclude", "where", "date format"],
)
def test_an_option_given_now_outranks_that_of_the_night(text, then, today, sums):
    keep(1, text, **then)
    for options, expected in zip([{"period": then.get("period")}, today], sums, strict=True):
        summed(**options)
        assert sum(money().values()) == expected


def test_a_period_and_a_rule_for_duplicates_read_no_drop_otherwise():
    keep(
        1,
        "order_id,shop,qty,amount,order_date\n1,a,1,10,1/4/2026\n1,a,1,7,1/5/2026\n",
        duplicates="last",
    )
    report = summed(period="2026-04", date_format="%d/%m/%Y", duplicates="sum")
    assert (money(), "read_otherwise" in kinds(report)) == ({"a": 10}, False)


@pytest.mark.parametrize("duplicates", ["last", "first"])
def test_resent_gives_the_total_that_its_lines_lead_to(duplicates):
    keep_each({1: 1, 2: 20, 3: 300}, {2: 25, 3: 300, 4: 4000})
    resent = asked("--duplicates", duplicates)["resent"]
    assert prices(resent) == [4326 if duplicates == "last" else 4321]
    assert "would be 4,325.00" in resent["message"]
    write(WITHDRAWN, lines_of(resent))
    summed(duplicates=duplicates)
    assert money() == {"a": 25 + 300 + 4000}


def test_a_night_keeps_its_columns_under_a_period_that_it_could_not_have_read():
    keep(
        1, "order_id,shop,qty,amount,net,paid\n1,a,1,1000,9,2026-03-01\n", columns={"amount": "net"}
    )
    assert settled("--period", "2026-03", "--let", "order_date = paid") == 9


def test_merged_money_is_not_read_otherwise():
    rows = [["order_id", "shop", "qty", "amount"], ["1", "a", 1, 90], ["2", "a", 1]]
    Path("drops").mkdir()
    write_workbook("drops/a.xlsx", {"s": rows}, merged=["D2:D3"])
    keep(1, glob="*.xlsx")
    assert "read_otherwise" not in kinds(summed(bad_rows="skip"))
