"""What scripts and programs rely on, and how text reaches a terminal."""

import pytest
from helpers import HEADER, cli, example_drops, write

import lineage


def test_the_public_names():
    assert sorted(lineage.__all__) == [
        "Finding",
        "LineageError",
        "digest",
        "probe",
        "run",
        "trace",
        "verify",
    ]
    assert "{digest,run,verify,trace,probe}" in cli("--help").out
    assert cli("--version").out == f"lineage.py {lineage.__version__}\n"


def test_functions_return_what_json_prints_and_print_nothing(capfd, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    example_drops()
    for name in ("digest", "run", "verify", "trace", "probe"):
        path = "shops.csv" if name in ("verify", "trace") else "drops"
        assert getattr(lineage, name)(path) == cli(name, path, "--json").json
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("path", "options", "code"),
    [("bad.csv", {}, 1), ("none.csv", {}, 2), ("bad.csv", {"minqty": 1}, 2)],
)
def test_functions_raise_one_kind_of_error(path, options, code):
    write("bad.csv", HEADER + "1,a,1,?\n")
    with pytest.raises(lineage.LineageError) as caught:
        lineage.run(path, **options)
    assert (caught.value.exit_code, str(caught.value)) == (
        code,
        caught.value.findings[0]["message"],
    )


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("run nowhere", "nowhere"),
        ("digest nowhere", "nowhere"),
        ("run empty", "no drops"),
        ("verify drops/orders-2026-03-01.csv", "no manifest"),
        ("verify shops.csv --drops nowhere", "--drops"),
        ("run drops --min-qty few", "--min-qty"),
        ("run drops --decimals -1", "--decimals"),
        ("run drops --decimals none", "--decimals"),
        ("run drops --duplicates all", "--duplicates"),
        ("run drops --encoding rot13", "--encoding"),
        ("run drops --column price=x", "--column"),
        ("run drops --column amount=", "--column"),
        ("run drops --exclude status", "COLUMN=VALUE"),
        ("run drops --currency-sign 1", "--currency-sign"),
        ("run drops --jobs 0", "--jobs"),
        ("run drops --conformed rows.jsonl", "--contract"),
        ("probe drops --rows -1", "--rows"),
        ("probe shops.csv --min-qty 2", "recorded options"),
        ("trace shops.csv --openlineage --shop a", "--openlineage"),
    ],
)
def test_a_command_that_cannot_start(words, says):
    lineage.run(example_drops())
    write("empty/.DS_Store", "")
    outcome = cli(*words.split(), "--json")
    assert (outcome.code, outcome.json["ok"], says in outcome.err) == (2, False, True)
    assert outcome.json["findings"][-1].keys() == {
        "kind",
        "severity",
        "message",
        "file",
        "line",
        "column",
    }


def test_flags_cannot_be_abbreviated():
    assert cli("run", example_drops(), "--min", "2").code == 2


def test_the_first_argument_may_be_given_by_its_name():
    write("d/a.csv", HEADER + "1,a,1,5\n2,b,1,7\n")
    for command in (lineage.digest, lineage.probe, lineage.run):
        assert command(paths="d")["ok"]
    assert lineage.verify(output="shops.csv")["ok"]
    assert lineage.trace(output="shops.csv", shop="b")["totals"]["amount_cents"] == 700
    with pytest.raises(lineage.LineageError, match="there is no option paths"):
        lineage.trace("shops.csv", paths="d")
