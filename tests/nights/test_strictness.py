"""--strict, --allow and --quiet: what a run says, and whether a warning stops it."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import FIXTURES, HEADER, cli, kinds, only, snapshot, totals, write
from nights import drop, keep, warnings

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
    Path("drops/old").mkdir()
    assert severities(lineage.run("drops", strict=True)) == {"unread_folder": "note"}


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


def test_the_flags_leave_no_mark_on_the_manifest_and_like_does_not_carry_them():
    write("drops/orders.csv", BAD_ROW)
    plain = keep(1, bad_rows="skip")
    manifest = Path("shops.manifest.json").read_bytes()
    allowed = keep(1, bad_rows="skip", allow=warnings(plain), strict=True, quiet=True)
    assert warnings(allowed) == []
    assert Path("shops.manifest.json").read_bytes() == manifest
    assert allowed["manifest"] == plain["manifest"]
    assert re.search(r'"bad_row",\s+"severity": "warn"', manifest.decode())
    assert lineage.verify("shops.csv")["ok"]
    assert warnings(lineage.run("drops", like="shops.csv")) == warnings(plain)


@pytest.mark.parametrize(
    "kind", ["missing_column", "strict", "withdrawn", "bad_withdrawal", "input-changed", "a,b", ""]
)
def test_a_kind_that_is_never_a_warning_is_exit_2(kind):
    write("drops/orders.csv", drop({1: 10}))
    done = cli("run", "drops", "--keep", "kept", "--allow", kind, "--json")
    assert (done.code, kinds(done.json)) == (2, ["usage"])
    with pytest.raises(lineage.LineageError) as refusal:
        lineage.run("drops", allow=[kind])
    assert refusal.value.exit_code == 2
    assert list(snapshot()) == ["drops/orders.csv"]


def test_every_warning_of_a_run_can_be_allowed():
    of_contracts = [case.name for case in (FIXTURES / "breaches").iterdir()]
    others = """
        bad_row came_back dropped_field duplicate_drop input_changed input_gone kept_damaged
        mixed_currency mixed_sources no_drops no_match nothing_counted nothing_new options_differ
        output_among_drops partly_excluded read_otherwise refused_night rejected_money repeated_id
        repeated_option repeated_row resent return_left_out row_above_header rows_in_cell run_gone
        scientific_id shop_unit similar_ids similar_shops split_amount totals_row unit unit_decimals
        unknown_sequence unread_file unread_folder unusual_night unworked_formula
    """
    write("drops/orders.csv", drop({1: 10}))
    assert lineage.run("drops", allow=[*of_contracts, *others.split()])["findings"] == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEADER + "1,a,1,10\n1,b,1,20\n", []),
        (HEADER + "1,Harbor,1,10\n2,harbor,1,20\n", []),
        (HEADER + "1,a,1,10\n2,a,-1,-10\n", []),
        (HEADER + "1,a,1,10\n2,a,1,20\nTotal,,2,30\n", SKIP),
        (HEADER + "1,a,1,10\n", ["--only", "shop=b"]),
        (HEADER + "1,a,1,10\n", ["--decimals", "0", "--decimals", "2"]),
    ],
)
def test_what_a_run_warns_of_is_what_allow_takes(text, words):
    write("drops/orders.csv", text)
    write("drops/notes.pdf", "%PDF")
    warned = warnings(cli("run", "drops", *words, "--json").json)
    assert len(warned) > 1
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
    Path("drops/old").mkdir()
    findings = cli("run", "drops", *words, "--json").json["findings"]
    done = cli("run", "drops", *words, "--quiet")
    assert (done.code, done.out) == (code, "")
    shown = " ".join(done.err.split())
    assert {found["severity"] for found in findings} > {"note"}
    for found in findings:
        assert (found["message"] in shown) == (found["severity"] != "note")


def test_quiet_takes_nothing_from_json_or_from_the_function():
    shutil.copytree(FIXTURES / "drops", "drops")
    Path("drops/old").mkdir()
    printed = cli("run", "drops", "--quiet", "--json").json
    assert only(printed, "unread_folder") == only(lineage.run("drops", quiet=True), "unread_folder")
