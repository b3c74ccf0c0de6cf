"""Commands that are used a little wrongly, or in odd surroundings, and what they say."""

import csv
import hashlib
import os
import pty
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import (
    HEADER,
    cli,
    kinds,
    only,
    process_words,
    rewrite,
    spawn,
    tattling_script,
    totals,
    typed,
    write,
)

import lineage

OUTPUTS = ["shop", "orders", "qty", "amount_cents"]


@pytest.fixture(autouse=True)
def one_run(scratch, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(31 * 24 * 3600))  # 1 February 1970
    write("drops/a.csv", HEADER + "1,a,2,1200.50\n2,b,3,7.00\n3,b,0,9.00\n")
    lineage.run("drops")


@pytest.mark.parametrize("name", ["record.json", "record", "record.csv", "x.manifest.json"])
def test_a_manifest_is_known_under_any_name(name):
    os.rename("shops.manifest.json", name)
    assert lineage.verify(name)["ok"]
    assert lineage.trace(name, shop="a")["totals"]["amount_cents"] == 120050
    assert lineage.trace(name, against=name)["delta_cents"] == 0
    assert lineage.probe(name)["total_rows"] == 3


@pytest.mark.parametrize("name", ["record.json", "record", "record.txt"])
def test_a_manifest_serves_as_a_contract_under_any_name(name):
    contract = write("c.json", '{"required_columns": [{"name": "shop"}]}')
    first = lineage.run("drops", contract=contract)["manifest"]
    os.rename("shops.manifest.json", name)
    assert lineage.run("drops", contract=name)["manifest"]["run_id"] == first["run_id"]


@pytest.mark.parametrize(
    ("words", "kind", "code", "path"),
    [
        ("verify drops/", "no_manifest", 2, "drops"),
        ("run shops.csv", "usage", 2, "shops.csv"),
        ("run shops.csv --out other.csv", "missing_column", 1, "shops.csv"),
        ("run drops --out reports/", "usage", 2, "--out"),
        ("run drops --out drops", "usage", 2, "--out"),
        ("run drop/", "usage", 2, "drop"),
        ("probe drop/", "usage", 2, "drop"),
        ("run drops/b.csv", "usage", 2, "drops/b.csv"),
    ],
)
def test_a_slip_gets_one_message_that_names_what_was_given(words, kind, code, path):
    outcome = cli(*words.split(), "--json")
    (message,) = outcome.err.splitlines()
    assert (outcome.code, kinds(outcome.json), path in message) == (code, [kind], True)


def test_a_folder_has_no_manifest_however_many_runs_are_near():
    lineage.run(write("other/a.csv", HEADER + "1,a,1,5\n"), out="april.csv")
    outcome = cli("verify", "drops/", "--json")
    assert (outcome.code, kinds(outcome.json)) == (2, ["no_manifest"])


@pytest.mark.parametrize("data", [b"", b"a\r\n\xff"])
def test_digest_reads_standard_input(data):
    expected = f"{hashlib.sha256(data).hexdigest()}  -\n"
    assert spawn("digest", "-", input=data) == (0, expected, "")


@pytest.mark.parametrize(
    "words",
    [
        "",
        "frobnicate",
        "run",
        "run drops --no-such-flag",
        "run drops --min-qty x",
        "run drops --duplicates all",
        "run drops --exclude status",
        "run drops --out",
        "verify a b",
    ],
)
def test_json_on_usage_errors(words):
    outcome = cli(*words.split(), "--json")
    (finding,) = outcome.json["findings"]
    assert (outcome.code, outcome.json["ok"], finding["severity"]) == (2, False, "stop")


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
                ("out", None),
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
        ("probe", "drops", {"rows": None}),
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


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no full device")
@pytest.mark.parametrize(
    ("words", "unbuffered"),
    [("digest drops", ""), ("verify shops.csv --json", "1"), ("--help", ""), ("--version", "1")],
)
def test_a_full_stdout(words, unbuffered):
    with open("/dev/full", "wb") as full:
        done = subprocess.run(
            process_words(*words.split()),
            stdout=full,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            timeout=60,
        )
    (message,) = done.stderr.decode().splitlines()
    assert (done.returncode, message.startswith("error")) == (2, True)


def test_digest_escapes_names_only_on_a_terminal():
    controls = "\x1b\x07\x9b\u202e"
    name = write(f"a{controls}z.csv", "")
    screen, terminal = pty.openpty()
    try:
        subprocess.run(process_words("digest", name), stdout=terminal, check=True)
        shown = os.read(screen, 4096).decode()
    finally:
        os.close(screen)
        os.close(terminal)
    assert shown.startswith(hashlib.sha256(b"").hexdigest()) and "z.csv" in shown
    assert not set(controls) & set(shown)
    assert str(name) in cli("digest", name).out


@pytest.mark.parametrize(("number", "cents"), [(3, 500), (5, 700)])
def test_a_column_that_is_there_twice_can_be_named_as_the_refusal_says(number, cents):
    drop = write("b.csv", "order_id,shop,amount,qty,amount\n1,a,5,1,7\n")
    name = f"amount (column {number})"
    assert name in only(cli("run", drop, "--json").json, "duplicate_column")["message"]
    assert cli("run", drop, "--column", f"amount={name}").code == 0
    assert totals() == {"a": (1, 1, cents)}


@pytest.mark.parametrize(
    ("check", "file", "old", "new"),
    [
        ("manifest", "shops.manifest.json", '"rows": 3', '"rows": 4'),
        ("code", "shops.manifest.json", '"code_sha256": "', '"code_sha256": "0'),
        ("inputs", "drops/a.csv", "7.00", "8.00"),
        ("rebuild", "drops/a.csv", "7.00", "8.00"),
        ("output", "shops.csv", "700", "800"),
    ],
)
def test_a_failed_check_does_not_say_what_should_have_held(check, file, old, new):
    held = re.search(f"(?m)^ok +{check} +(.+)", cli("verify", "shops.csv").out)[1]
    rewrite(file, old, new)
    assert held not in re.search(f"(?m)^FAILED +{check} +(.+)", cli("verify", "shops.csv").out)[1]


@pytest.mark.parametrize(
    ("old", "new", "in_drop", "in_total", "reason"),
    [
        ("0,9.00", "0,11.00", 200, 0, r"below_min_qty \+2\.00"),
        ("2,b,3,7.00", "2,b,0,8.00", 100, -700, r"below_min_qty \+8\.00"),
        ("2,b,3,7.00", "2,b,0,7.00", 0, -700, r"below_min_qty \+7\.00"),
        ("2,b,3,7.00", "2,b,3,7.00\n2,b,3,1.00", 100, 100 - 700, r"superseded \+7\.00"),
        ("7.00", "8.00", 100, 100, None),
    ],
)
def test_verify_says_why_the_drop_and_the_total_moved_apart(old, new, in_drop, in_total, reason):
    rewrite("drops/a.csv", old, new)
    report = lineage.verify("shops.csv")
    assert report["inputs"][0]["delta_cents"] == in_drop
    assert sum(shop["delta_cents"] for shop in report["shops"]) == in_total
    text = cli("verify", "shops.csv").out
    assert re.search(reason, text) if reason else "not counted" not in text


@pytest.mark.parametrize("place", ["beside", "inside", "copied"])
def test_verify_prints_the_command_that_uses_the_runs_own_code(place, monkeypatch):
    assert cli("run", "drops", "--keep", "kept", script=tattling_script()).code == 0
    (home,) = Path("kept").glob("[!.]*")
    if place == "copied":
        home = home.rename("audit")
    if place != "beside":
        monkeypatch.chdir(home)
    outcome = cli("verify", "shops.csv")
    (command,) = [line for line in outcome.out.splitlines() if "lineage.py verify" in line]
    assert (outcome.code, typed(command).code) == (1, 0)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ([], ["min_qty 1", "duplicates last"]),
        (["--min-qty", "none", "--duplicates", "sum"], ["min_qty none", "duplicates sum"]),
    ],
)
def test_trace_of_a_shop_shows_the_date_the_settings_and_the_outputs_figure(flags, settings):
    assert cli("run", "drops", *flags).code == 0
    text = cli("trace", "shops.csv", "--shop", "a").out
    for expected in ["1970-02-01", "amount_cents 120050", *settings]:
        assert expected in text


def test_probe_marks_what_a_row_filter_moves():
    rows = "1,a,2,5,paid,x\n2,a,3,7,paid,y\n3,b,1,9,paid,z\n4,c,1,4,void,z\n"
    drop = write("b.csv", "order_id,shop,qty,amount,status,memo\n" + rows)
    words = ["probe", drop, "--exclude", "status=void"]
    lines = [line.split() for line in cli(*words).out.splitlines()]
    matrix = {line[0]: "".join(line[1:5]) for line in lines if line}
    assert (matrix["status"], matrix["qty"], matrix["amount"]) == ("ffff", "ffxf", "...x")
    moves = cli(*words, "--json").json["moves"]
    assert sorted(moves["status"]) == sorted(moves["qty"]) == sorted(OUTPUTS)
    assert (moves["amount"], moves.get("memo", [])) == (["amount_cents"], [])


def test_probe_gives_one_note_for_all_that_it_could_not_show():
    report = lineage.probe(write("b.csv", HEADER + "1,a,1,5\n"))
    assert len(report["unconfirmed"]) > 1
    assert kinds(report).count("unconfirmed") == 1


def test_a_header_with_a_line_break_is_listed_as_it_can_be_typed():
    write("a.csv", 'order_id,shop,qty,"net\namount"\n1,a,1,5\n')
    assert '"net amount"' in cli("run", "a.csv").err
    assert cli("run", "a.csv", "--column", "amount=net amount").code == 0


def test_debit_beside_credit_is_refused_until_it_is_subtracted():
    write("a.csv", "order_id,shop,qty,amount,debit\n1,a,1,5,\n2,a,1,,2\n3,a,1,,1\n")
    outcome = cli("run", "a.csv", "--json")
    bad = [(f["line"], f["column"]) for f in outcome.json["findings"] if f["kind"] == "bad_row"]
    assert (outcome.code, bad) == (1, [(3, "amount"), (4, "amount")])
    assert cli("run", "a.csv", "--subtract", "debit").code == 0
    assert totals() == {"a": (3, 3, 500 - 200 - 100)}


def test_an_entry_that_lacks_only_its_id_is_not_called_a_total():
    write("a.csv", "order_id,shop,qty,amount\n1,a,1,5\n,a,1,7\n3,a,1,1\n")
    refusal = cli("run", "a.csv").err
    assert "order_id is blank" in refusal
    assert "total" not in refusal


def test_a_bad_value_is_quoted_as_it_was_typed():
    write("a.csv", "order_id,shop,qty,amount\n1,a,1,5\n")
    assert cli("run", "a.csv", "--column", "order_id=").err.endswith("not order_id=\n")


def test_a_copy_with_other_line_ends_matches_no_run():
    drop = write("in/a.csv", "order_id,shop,qty,amount\n1,a,1,5\n")
    assert cli("run", "in", "--keep", "kept").code == 0
    copy = write("copy.txt", drop.read_bytes().replace(b"\n", b"\r\n"))
    outcome = cli("trace", "kept", "--reads", copy)
    assert (outcome.code, outcome.out) == (0, "No kept run matches.\n")
    assert only(lineage.trace("kept", reads=copy), "no_match")["file"] == "copy.txt"
