"""What all questions share: their form, what they leave behind, and who asks them."""

import shlex
from pathlib import Path

import pytest
from answers import asked, prices, questions, run, settled, warnings
from exports import EXPORT, MAPPED, attempt, save
from helpers import cli, only, snapshot, write

import lineage

TWO_DOUBTS = "7,a,1,1000 7,a,1,600 8,a,-1,-4"


def test_all_are_asked_at_once_and_each_answer_is_priced_alone():
    save(TWO_DOUBTS)
    outcome = attempt()
    assert (outcome.json["ok"], asked(outcome)) == (False, ["repeated_id", "below_min_qty"])
    assert prices(outcome, "repeated_id")["--duplicates sum"] == 160000
    assert prices(outcome, "below_min_qty")["--min-qty none"] == 60000 - 400
    for question in outcome.json["findings"]:
        assert question["severity"] == "stop"
        for answer in question["answers"]:
            assert answer.keys() == {"meaning", "arguments", "amount_cents"}
    assert settled(attempt("--duplicates", "sum", "--min-qty", "none")) == 160000 - 400


def test_a_run_that_asks_writes_nothing():
    lineage.run(save("1,a,1,5"))
    save(TWO_DOUBTS)
    before = snapshot()
    assert (attempt().code, snapshot()) == (1, before)


def test_a_night_that_asks_keeps_its_drops():
    save(TWO_DOUBTS)
    assert attempt("--keep", "kept").code == 1
    assert Path("d/1.csv").read_bytes() in snapshot("kept").values()
    assert not Path("shops.csv").exists()


def test_the_function_raises_its_questions():
    with pytest.raises(lineage.LineageError) as caught:
        lineage.run(save(TWO_DOUBTS))
    assert caught.value.exit_code == 1
    assert [one["kind"] for one in caught.value.findings] == ["repeated_id", "below_min_qty"]
    assert caught.value.findings == attempt().json["findings"]
    manifest = lineage.run("d", duplicates="last", min_qty=1)["manifest"]
    assert manifest["ledger"]["counted"]["amount_cents"] == 60000


@pytest.mark.parametrize("flags", [[], ["--quiet"]])
def test_on_the_terminal(flags):
    outcome = cli("run", save(TWO_DOUBTS), *flags)
    assert (outcome.code, outcome.out) == (1, "")
    assert outcome.err.startswith("Nothing was written: 2 questions change the total.\n")
    answers = [line.split()[-3:] for line in outcome.err.splitlines() if line.startswith("  ")]
    assert answers == [
        ["--duplicates", "sum", "1,600.00"],
        ["--duplicates", "last", "600.00"],
        ["--duplicates", "first", "1,000.00"],
        ["--min-qty", "none", "596.00"],
        ["--min-qty", "1", "600.00"],
    ]


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("Order state", "refunded in full"),
        ("state", "buyer's refund; $HOME *"),
        ("state", 'refund "late"'),
        ("state", "refund\\new"),
        ("if", "refund, late"),
        ("状態", "返金 済"),
        ("-state", "refund"),
        ("state (1=ok)", "refund"),
    ],
)
def test_the_words_on_the_terminal_can_be_typed_into_a_shell(name, state):
    cell = state.replace('"', '""')
    write("d/a.csv", f'{EXPORT},{name}\n1,a,1,30,ok\n2,a,1,6,"{cell}"\n')
    lines = [line for line in cli("run", "d", *MAPPED).err.splitlines() if line.startswith("  ")]
    typed = [shlex.split(line[line.index("  --") :])[:-1] for line in lines]
    answers = only(attempt(*MAPPED).json, "not_revenue")["answers"]
    assert typed == [answer["arguments"] for answer in answers]
    totals = [settled(attempt(*MAPPED, *words)) for words in typed]
    assert totals == [answer["amount_cents"] for answer in answers] == [3000, 2400, 3600]


def test_a_question_quotes_no_unused_cell_but_its_word():
    outcome = run(f"{EXPORT},state,mail\n1,a,1,6,failed,kim@example.org\n", *MAPPED)
    assert "failed" in outcome.err and "example.org" not in outcome.err + outcome.out


def test_at_most_six_answers():
    codes = ["GBP", "CHF", "SEK", "NOK", "DKK", "PLN", "CZK", "HUF"]
    rows = " ".join(f"{n},a,1,5,{code}" for n, code in enumerate(codes))
    save(rows, header="order_id,shop,qty,amount,currency")
    assert len(prices(attempt(), "mixed_currency")) == 6


def test_an_answer_under_which_the_run_would_stop_is_left_out():
    save("1,a,1,30")
    write("d/2.txt", "order_id,shop,qty,amount\n2,a,1,soon\n")
    assert prices(attempt(), "unread_file") == {"--allow unread_file:2.txt": 3000}


@pytest.mark.parametrize(
    ("word", "left"),
    [
        ("repeated_id", ["below_min_qty"]),
        ("below_min_qty", ["repeated_id"]),
        ("repeated_idd", ["repeated_id", "below_min_qty"]),
    ],
)
def test_allow_settles_its_own_kind_alone(word, left):
    save(TWO_DOUBTS)
    assert asked(attempt("--allow", word)) == left


def test_allow_takes_the_default_reading_and_satisfies_strict():
    save(TWO_DOUBTS)
    flags = ["--allow", "repeated_id", "--allow", "below_min_qty", "--strict"]
    assert settled(attempt(*flags)) == 60000


@pytest.mark.parametrize(
    "words",
    [
        "verify shops.csv",
        "trace shops.csv",
        "trace shops.csv --order 7",
        "trace shops.csv --against shops.csv",
        "probe shops.csv",
        "probe d",
        "probe d --draft-contract",
    ],
)
def test_only_run_asks(words):
    lineage.run(save(TWO_DOUBTS), allow=["repeated_id", "below_min_qty"])
    write("d/2.zip", b"PK")
    outcome = cli(*words.split(), "--json")
    assert (outcome.code, questions(outcome.json)) == (0, {})


def test_a_doubt_about_the_other_side_of_a_reconciliation_is_a_warning():
    lineage.run(save("7,a,1,600"))
    write("theirs.csv", "8,a,1,4\norder_id,shop,qty,amount\n7,a,1,600\n")
    outcome = cli("trace", "shops.csv", "--reconcile", "theirs.csv", "--json")
    assert (outcome.code, warnings(outcome)) == (0, ["damaged_rows"])
