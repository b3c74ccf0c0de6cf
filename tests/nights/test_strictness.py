"""--strict, --allow and --quiet: what a run says, and whether a warning stops it."""

from pathlib import Path

import pytest
from helpers import HEADER, cli, kinds, snapshot, totals, write
from nights import drop, keep, notes, warnings

import lineage

BAD_ROW = drop({1: 10, 2: "ten", 3: 5})
SKIP = ("--bad-rows", "skip")


def severities(report):
    return {found["kind"]: found["severity"] for found in report["findings"]}


@pytest.fixture
def rewritten():
    """A second run would warn input_changed, and of nothing else."""
    write("drops/orders.csv", drop({1: 10}))
    lineage.run("drops")
    write("drops/orders.csv", drop({2: 20}))


def test_strict_makes_a_warning_exit_1_and_writes_nothing(rewritten):
    before = snapshot()
    done = cli("run", "drops", "--strict", "--json")
    assert (done.code, done.json["ok"]) == (1, False)
    assert severities(done.json) == {"input_changed": "warn", "strict": "stop"}
    with pytest.raises(lineage.LineageError) as refusal:
        lineage.run("drops", strict=True)
    assert (refusal.value.exit_code, refusal.value.findings) == (1, done.json["findings"])
    assert snapshot() == before


def test_strict_refuses_a_first_run_without_leaving_a_file():
    write("drops/orders.csv", BAD_ROW)
    before = snapshot()
    assert cli("run", "drops", *SKIP, "--strict", "--out", "new/shops.csv").code == 1
    assert snapshot() == before


def test_strict_passes_a_note():
    write("drops/orders.csv", drop({1: 10}))
    write("drops/old.tsv", drop({2: 20}))
    assert list(severities(lineage.run("drops", glob="*.csv", strict=True)).values()) == ["note"]


@pytest.mark.parametrize(
    "allow", ["input_changed", ["resent", "input_changed"], ("input_changed",)]
)
def test_an_allowed_warning_is_a_note_that_strict_passes(rewritten, allow):
    report = lineage.run("drops", strict=True, allow=allow)
    assert severities(report) == {"input_changed": "note"}
    assert totals() == {"a": (1, 1, 2000)}


def test_allow_softens_only_the_kinds_that_it_names(rewritten):
    write("drops/orders.csv", BAD_ROW)
    words = ["run", "drops", *SKIP, "--strict", "--json", "--allow", "input_changed"]
    done = cli(*words)
    assert (done.code, severities(done.json)["input_changed"]) == (1, "note")
    assert "bad_row" in warnings(done.json)
    assert cli(*words, *(f"--allow={kind}" for kind in warnings(done.json))).code == 0


def test_allow_never_softens_an_error():
    write("drops/orders.csv", BAD_ROW)
    done = cli("run", "drops", "--allow", "bad_row", "--strict", "--json")
    assert (done.code, severities(done.json)) == (1, {"bad_row": "stop"})
    assert not Path("shops.csv").exists()


def test_the_flags_are_no_part_of_the_run_id_and_like_carries_only_what_was_allowed():
    write("drops/orders.csv", BAD_ROW)
    plain = keep(1, bad_rows="skip")
    assert "bad_row" in warnings(plain)
    allowed = keep(1, bad_rows="skip", allow=warnings(plain), strict=True, quiet=True)
    assert warnings(allowed) == []
    assert allowed["manifest"] | {"context": {}} == plain["manifest"] | {"context": {}}
    assert severities(allowed["manifest"])["bad_row"] == "warn"
    assert lineage.verify("shops.csv")["ok"]
    write("drops/orders.csv", BAD_ROW + "4,a,1,1\n")
    assert warnings(lineage.run("drops", like="shops.csv")) == ["input_changed"]


@pytest.mark.parametrize("word", ["missing_column", "strict", "input-changed", "a,b", ""])
def test_allow_takes_any_word_and_a_misspelt_one_allows_nothing(rewritten, word):
    done = cli("run", "drops", "--strict", "--allow", word, "--json")
    assert (done.code, kinds(done.json)) == (1, ["input_changed", "strict"])
    assert cli("run", "drops", "--allow", word).code == 0


@pytest.mark.parametrize(
    ("text", "words"), [(HEADER + "1,Harbor,1,10\n2,harbor,1,20\n", []), (BAD_ROW, SKIP)]
)
def test_what_a_run_warns_of_is_what_allow_takes(text, words):
    write("drops/orders.csv", text)
    warned = warnings(cli("run", "drops", *words, "--json").json)
    assert warned
    done = cli("run", "drops", *words, "--strict", "--quiet", *(f"--allow={k}" for k in warned))
    assert done == (0, "", "")


def test_quiet_prints_nothing_on_a_good_night(rewritten):
    Path("drops/old").mkdir()
    done = cli("run", "drops", "--keep", "kept", "--quiet", "--allow", "input_changed")
    assert done == (0, "", "")
    assert totals() == {"a": (1, 1, 2000)}


@pytest.mark.parametrize(("words", "code"), [(SKIP, 0), ((), 1), ((*SKIP, "--strict"), 1)])
def test_quiet_prints_every_warning_and_error_and_no_note(words, code):
    write("drops/orders.csv", BAD_ROW)
    write("drops/old.tsv", drop({2: 20}))
    words = [*words, "--glob", "*.csv"]
    findings = cli("run", "drops", *words, "--json").json["findings"]
    done = cli("run", "drops", *words, "--quiet")
    assert (done.code, done.out) == (code, "")
    shown = " ".join(done.err.split())
    assert {found["severity"] for found in findings} > {"note"}
    for found in findings:
        assert (found["message"] in shown) == (found["severity"] != "note")


def test_quiet_takes_nothing_from_json_or_from_the_function():
    write("drops/orders.csv", drop({1: 10}))
    write("drops/old.tsv", drop({2: 20}))
    printed = cli("run", "drops", "--glob", "*.csv", "--quiet", "--json").json
    assert "old.tsv" in notes(printed)
    assert printed["findings"] == lineage.run("drops", glob="*.csv", quiet=True)["findings"]
