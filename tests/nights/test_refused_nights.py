"""Tomorrow's file overwrites tonight's, so drops that stop a run are kept as well."""

import gzip
import hashlib
import itertools
import shlex
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from helpers import HEADER, cli, die_at_write, forked, kinds, sized, snapshot, typed, write
from nights import LOG, asked, at, drop, keep, listed, moment, money, prices, sum_kept, warnings

import lineage

BAD = drop({1: 20, 2: 300, 3: "ten"})
SKIP = " --bad-rows skip"


def refuse(night, content, *words, name="orders.csv"):
    write(Path("drops", name), content)
    with at(night):
        done = cli("run", "drops", "--keep", "kept", "--json", *words)
    assert done.code
    return done


def refused():
    return lineage.trace("kept")["refused"]


def rerun(night, more="", which=0):
    with at(night):
        return typed(refused()[which]["command"] + more)


def total(*words):
    """The sum of the kept runs by the default reading, and what it asks or warns of."""
    doubts = list(asked(*words))
    done = sum_kept(*words, *(f"--allow={kind}" for kind in doubts))
    assert done.code == 0
    return sum(money().values()), doubts + warnings(done.json)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("orders.csv", BAD.encode()),
        ("orders.csv", b"order_id,shop,qty,price\n1,a,1,20\n"),
        ("orders.csv", (HEADER + "1,서울,1,20\n").encode("cp949")),
        ("orders.csv", (HEADER + '1,"a,1,20\n').encode()),
        ("orders.csv", b""),
        ("more.jsonl", b'{"order_id": 1, "sh'),
        ("more.csv.gz", gzip.compress(drop({5: 5}).encode(), mtime=0)[:-9]),
        ("more.xlsx", b"PK\3\4 cut short"),
    ],
    ids=["row", "column", "encoding", "quote", "empty", "json", "archive", "workbook"],
)
def test_whatever_stops_a_night_its_bytes_outlive_the_next(name, content):
    keep(1, {1: 10})
    before = Path("shops.csv").read_bytes(), Path("shops.manifest.json").read_bytes()
    errors = refuse(2, content, "--glob", "*", name=name).json["findings"]
    assert (Path("shops.csv").read_bytes(), Path("shops.manifest.json").read_bytes()) == before
    write(Path("drops", name), "overwritten in place")
    (night,) = refused()
    assert night["kept_at"] == moment(2).isoformat()
    assert set(night["kinds"]) == {e["kind"] for e in errors if e["severity"] == "stop"}
    assert {"name": name, "sha256": hashlib.sha256(content).hexdigest()} in night["inputs"]
    assert content in snapshot("kept").values()
    assert listed("amount_cents") == [1000]
    assert lineage.verify("kept")["ok"]
    assert total() == (10, ["refused_night"])
    assert set(night["kinds"]) <= set(kinds(rerun(3, " --json").json))
    assert len(refused()) == 1


def test_the_printed_command_reruns_and_the_rerun_takes_its_nights_place():
    keep(1, {1: 10, 7: 0, 8: 0})
    refuse(2, BAD)
    keep(3, {1: 40, 9: 5000})
    command = refused()[0]["command"]
    assert command in cli("trace", "kept").out
    assert command in refusal()
    assert prices(asked()["refused_night"]) == [40 + 5000]
    latest = Path("shops.csv").read_bytes()

    assert rerun(9, SKIP).code == 0
    assert Path("shops.csv").read_bytes() == latest
    assert refused() == []
    assert listed("kept_at") == [moment(night).isoformat() for night in (1, 2, 3)]
    assert listed("amount_cents") == [1000, 32000, 504000]
    # Order 1 is the third night's, though the second night's ran last.
    amount, warned = total()
    assert amount == 40 + 300 + 5000
    assert not {"refused_night", "came_back", "unknown_sequence"} & set(warned)
    assert lineage.verify("kept")["ok"]
    assert "nothing_new" in kinds(keep(10))


@pytest.mark.parametrize("first", [0, 1])
def test_two_refused_nights_keep_their_order_whichever_is_rerun_first(first):
    refuse(1, drop({1: 10, 2: "ten"}))
    refuse(2, drop({1: 99, 3: "ten"}))
    assert (rerun(5, SKIP, first).code, rerun(6, SKIP).code) == (0, 0)
    assert total()[0] == 99


def test_the_rerun_has_the_nights_options_and_names():
    text = "No;Betrag netto\n1;1,50\n2;zehn\n".replace(";", "\t")
    words = shlex.split(
        "--column order_id=No --column 'amount=Betrag netto' --column qty= --decimal-mark , "
        "--fill shop={folder} --glob **/*.tsv --let 'x = \"it`s $5\"'"
    )
    assert "bad_row" in kinds(refuse(1, text, *words, name="Café Süd/-1.tsv").json)
    shutil.rmtree("drops")
    assert rerun(2, SKIP).code == 0
    assert money(listed("output")[0]) == {"Café Süd": 1.5}


def test_a_night_that_strict_refused_is_kept_and_reruns_as_printed():
    keep(1, {1: 10})
    assert "strict" in kinds(refuse(2, drop({2: 20}), "--strict").json)
    assert refused()[0]["kinds"] == ["input_changed"]
    keep(3, {3: 300})
    assert total() == (310, ["refused_night"])
    assert rerun(4).code == 0
    assert total() == (330, [])


def test_bytes_that_were_refused_twice_take_the_later_nights_place():
    refuse(1, BAD)
    keep(2, {1: 40})
    refuse(3, BAD)
    assert rerun(4, SKIP).code == 0
    amount, _ = total()
    assert amount == 20 + 300


def test_a_night_that_is_mended_in_place_is_no_longer_refused():
    refuse(1, drop({1: "0.001", 2: 10}))
    assert listed("run_id") == []
    keep(1, hour=9, round="half-up")
    assert refused() == []
    assert total() == (10, [])


def test_a_refused_drop_that_is_withdrawn_is_no_longer_asked_about():
    keep(1, {1: 10})
    refuse(2, BAD)
    assert cli("run", "kept", "--out", "all.csv", "--strict").code == 1
    write("kept/.withdrawn", refused()[0]["inputs"][0]["sha256"] + " garbled")
    assert total("--strict") == (10, [])


def test_retries_store_the_bytes_once():
    for night in (1, 1, 2):
        refuse(night, BAD)
    copies = [path for path, data in snapshot("kept").items() if data == BAD.encode()]
    assert len({Path(path).stat().st_ino for path in copies}) == 1
    assert rerun(3, SKIP).code == 0
    assert refused() == []


def test_a_rerun_is_listed_once_for_each_night_however_often_it_was_tried():
    for night in (1, 1, 1, 2):
        refuse(night, BAD)
    assert rerun(3, SKIP).code == 0
    assert listed("kept_at") == [moment(1).isoformat(), moment(2).isoformat()]
    assert total()[0] == 20 + 300


def test_trace_finds_the_refused_night_that_had_a_file():
    keep(1, {1: 10})
    refuse(2, BAD)
    found = lineage.trace("kept", reads="drops/orders.csv")
    assert (found["runs"], len(found["refused"])) == ([], 1)
    assert lineage.trace("kept", period="2026-01-01")["refused"] == []


def test_a_damaged_refused_drop_does_not_pass_for_the_nights():
    keep(1, {1: 10})
    refuse(2, BAD)
    (copy,) = [Path(path) for path, data in snapshot("kept").items() if data == BAD.encode()]
    copy.chmod(0o644)
    write(copy, BAD.replace("300", "900"))
    done = rerun(3, SKIP + " --json")
    assert (done.code, "kept_damaged" in kinds(done.json)) == (1, True)


def test_a_refused_night_is_still_missed_when_the_log_is_gone():
    keep(1, {1: 10})
    refuse(2, BAD)
    keep(3, {4: 40})
    LOG.unlink()
    amount, warned = total()
    assert amount == 50
    assert {"refused_night", "unknown_sequence"} & set(warned)


def test_a_kill_at_each_step_of_a_refusal_loses_nothing():
    keep(1, {1: 10})
    write("drops/orders.csv", BAD)
    shutil.copytree("kept", "before")
    for step in itertools.count(0, sized(4, 1)):
        shutil.rmtree("kept")
        shutil.copytree("before", "kept")
        with at(2):
            code = forked("run", "drops", "--keep", "kept", before=partial(die_at_write, step)).code
        if code != -signal.SIGKILL:
            break
        assert total()[0] == 10
        assert lineage.verify("kept")["ok"]
        refuse(2, BAD)
        assert rerun(3, SKIP).code == 0
        assert listed("amount_cents") == [1000, 32000]
    assert (code, step > 1) == (1, True)


def test_a_kill_at_each_step_of_a_rerun_never_lets_it_overrule_a_later_night():
    refuse(1, BAD)
    keep(2, {1: 40})
    words = shlex.split(refused()[0]["command"] + SKIP)[2:]
    shutil.copytree("kept", "before")
    for step in itertools.count(0, sized(4, 1)):
        shutil.rmtree("kept")
        shutil.copytree("before", "kept")
        with at(5):
            if forked(*words, before=partial(die_at_write, step)).code != -signal.SIGKILL:
                break
        amount, warned = total()
        assert amount == 40 + 300 or {"refused_night", "unknown_sequence"} & set(warned)
        with at(6):
            assert cli(*words).code == 0
        assert total()[0] == 40 + 300
    assert step > 1


def test_a_night_that_strict_refused_is_not_listed_if_its_drops_were_all_kept_before():
    keep(1, {1: 10})
    assert {"nothing_new", "strict"} <= set(kinds(refuse(2, drop({1: 10}), "--strict").json))
    assert (refused(), total()) == ([], (10, []))


def short_hash(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def refusal():
    return asked()["refused_night"]["message"]


def test_the_question_names_no_drop_that_is_in_the_total():
    keep(1, {9: 10}, "1.csv")
    refuse(2, BAD, name="2.csv")
    assert short_hash(BAD) in refusal()
    assert short_hash(drop({9: 10})) not in refusal()


def test_the_good_drop_of_a_night_runs_once_its_broken_one_is_withdrawn():
    keep(1, {9: 10}, "a.csv")
    write("drops/a.csv", drop({8: 40}))
    refuse(2, "<html>502</html>", name="b.csv")
    write("kept/.withdrawn", short_hash("<html>502</html>"))
    with at(5):
        assert typed(refusal().split("`")[1]).code == 0
    assert total() == (10 + 40, [])


def test_a_rerun_takes_the_place_of_each_night_that_had_its_bytes():
    keep(1, {1: 10})
    refuse(2, drop({1: "€20"}))
    keep(3, {1: 30})
    refuse(4, drop({1: "€20"}))
    assert rerun(9, " --currency-sign €").code == 0
    assert listed("kept_at") == [moment(night).isoformat() for night in (1, 2, 3, 4)]
    units, warned = total()
    assert (units, "came_back" in warned) == (20, True)


def test_the_drops_that_are_not_withdrawn_run_under_their_own_names():
    write("drops/east/a[1].csv", HEADER + "8,,1,40\n")
    refuse(1, BAD, "--glob", "*/*.csv", "--fill", "shop={folder}", name="west/b.csv")
    keep(2, {9: 10}, "west/b.csv", paths="other", glob="*/*.csv")
    write("kept/.withdrawn", short_hash(BAD))
    with at(5):
        assert typed(refusal().split("`")[1]).code == 0
    assert money("night-2026-01-01.csv") == {"east": 40}


def test_two_refused_nights_that_are_run_together_are_in_the_sum():
    refuse(1, drop({1: 10, 2: "ten"}))
    refuse(2, drop({3: 300, 4: "ten"}))
    keep(3, paths=sorted(Path("kept/.refused").glob("*/drops")), bad_rows="skip")
    assert total()[0] == 310


def test_a_rerun_keeps_the_contract_that_came_with_like():
    contract = write("c.toml", '[[required_columns]]\nname = "amount"\nmax = 100\n')
    keep(1, {1: 10}, contract=contract, out="model.csv")
    (breach,) = {*kinds(refuse(2, drop({2: 500}), "--like", "model.csv").json)} - {"like"}
    assert breach in kinds(rerun(3, " --json").json)
    assert rerun(3, " --contract none").code == 0


@pytest.mark.parametrize(
    ("flags", "names"),
    [([], {"orders.csv", "late.txt"}), (["--allow", "unread_file:late.txt"], {"orders.csv"})],
)
def test_a_night_with_a_bad_row_keeps_a_file_that_it_had_no_time_to_ask_about(flags, names):
    write("drops/late.txt", drop({9: 90}))
    refuse(1, drop({1: "ten"}), *flags)
    (night,) = lineage.trace("kept")["refused"]
    assert {file["name"] for file in night["inputs"]} == names
