"""What makes the sum of a kept folder incomplete or doubtful is a question."""

import hashlib
import shutil
from pathlib import Path

import pytest
from helpers import HEADER, cli, write
from nights import LOG, asked, at, drop, folder, keep, prices, settled, warnings

import lineage


def refuse(night, order):
    write("drops/orders.csv", drop({order: "ten"}))
    with at(night):
        assert cli("run", "drops", "--keep", "kept").code == 1


# Each makes one doubt about an order and the next ones, and gives the money that it adds.


def refused_night(night, order):
    keep(night, {order: 10})
    refuse(night + 1, order + 1)
    return 10


def run_gone(night, order):
    keep(night, {order: 10})
    shutil.rmtree(folder(keep(night + 1, {order + 1: 20})))
    return 10


def resent(night, order):
    keep(night, {order: 1, order + 1: 20, order + 2: 300})
    keep(night + 1, {order: 1, order + 1: 20})
    return 321


def came_back(night, order):
    for later, amount in enumerate([99, 10, 99]):
        keep(night + later, {order: amount})
    return 99


def unknown_sequence(night, order):
    keep(night, {order: 99})
    keep(night + 1, {order: 10})
    LOG.unlink()
    return 10


each_doubt = pytest.mark.parametrize(
    "make", [refused_night, run_gone, resent, came_back, unknown_sequence]
)


@each_doubt
def test_nothing_is_written_until_it_is_answered(make):
    amount = make(1, 1)
    ((kind, question),) = asked().items()
    assert (kind, prices(question), Path("all.csv").exists()) == (make.__name__, [amount], False)
    assert settled(*question["answers"][0]["arguments"], "--strict") == amount
    assert settled("--like", "all.csv") == amount
    assert settled("--allow", kind) == amount
    assert cli("verify", "all.csv").code == cli("trace", "all.csv").code == 0


@each_doubt
def test_the_answer_hides_nothing_on_a_later_night(make):
    amount = make(1, 1)
    (answer,) = asked()[make.__name__]["answers"]
    amount += make(5, 11)
    answers = asked(*answer["arguments"])[make.__name__]["answers"]
    assert settled(*answer["arguments"], *answers[0]["arguments"]) == amount


@each_doubt
def test_verify_trace_and_probe_of_the_folder_ask_nothing(make):
    make(1, 1)
    assert [cli(name, "kept").code for name in ("verify", "trace", "probe")] == [0, 0, 0]


def test_all_doubts_are_asked_at_once():
    makers = [refused_night, run_gone, resent, came_back]
    amount = sum(make(1 + 3 * at, 10 * at) for at, make in enumerate(makers))
    found = asked()
    assert list(found) == [make.__name__ for make in makers]
    assert settled(*(w for one in found.values() for w in one["answers"][0]["arguments"])) == amount


def test_a_deleted_run_whose_drop_is_withdrawn_is_not_missed():
    run_gone(1, 1)
    assert warnings(lineage.verify("kept")) == ["run_gone"]
    write("kept/.withdrawn", hashlib.sha256(drop({2: 20}).encode()).hexdigest())
    assert (settled(), warnings(lineage.verify("kept"))) == (10, [])


def test_a_night_of_fees_is_no_resend():
    keep(1, {1: 100, 2: 200}, duplicates="sum")
    keep(2, {1: -3, 2: -6}, duplicates="sum")
    assert settled() == 291


def test_a_night_that_repeats_the_orders_with_their_sign_is_a_resend():
    keep(1, {1: 100, 2: 200}, duplicates="sum")
    keep(2, {1: 101, 2: 202}, duplicates="sum")
    assert prices(asked()["resent"]) == [303, 603]


def test_a_file_that_only_grows_is_not_asked_about():
    for night in (1, 2, 3):
        keep(night, dict.fromkeys(range(night + 2), 10))
    assert settled() == 50


def test_a_sum_that_asks_is_no_refused_night():
    resent(1, 1)
    assert list(asked("--keep", "kept")) == ["resent"]
    assert lineage.trace("kept")["refused"] == []


def test_what_a_night_allowed_does_not_hide_that_another_is_missing():
    keep(1, HEADER + "1,a,1,10\n", allow="came_back")
    refuse(2, 2)
    assert list(asked("--allow", "came_back")) == ["refused_night"]


def test_a_deleted_run_whose_drop_another_holds_is_only_noted():
    first = keep(1, {1: 10})
    keep(2, min_qty=None)
    shutil.rmtree(folder(first))
    findings = lineage.verify("kept")["findings"]
    assert [(found["severity"], found["kind"]) for found in findings] == [("note", "run_deleted")]
