"""What scripts and programs rely on, and how text reaches a terminal."""

import ast
import re
import sys
import unicodedata

import pytest
from helpers import HEADER, SCRIPT, cli, example_drops, source_tree, write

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


def test_control_characters_are_shown_escaped():
    write(
        "d/a\x1b[2J.csv", "order_id,shop,qty,amount,m\x07\n\x1b[31m,a\u202eb,1,1,\n2,a,1,\x9b1,\n"
    )
    commands = [
        "run d --bad-rows skip",
        "trace shops.csv --shop a\u202eb",
        "trace shops.csv",
        "probe shops.csv",
    ]
    text = "".join(
        outcome.out + outcome.err for outcome in (cli(*command.split()) for command in commands)
    )
    assert text.replace("\n", "").isprintable()
    assert all(escape in text for escape in ("\\x1b[2J", "\\x1b[31m", "\\u202e", "\\x9b", "\\x07"))


def test_tables_line_up_with_wide_characters():
    lineage.run(
        write("a.csv", HEADER + "注文一,s,1,1\nab,s,1,2\n주문,s,1,4\nq\u0323\u0307,s,1,8\n")
    )
    rows = [
        line
        for line in cli("trace", "shops.csv", "--shop", "s").out.splitlines()
        if "a.csv:" in line
    ]
    cells = {"注": 2, "文": 2, "一": 2, "주": 2, "문": 2}
    widths = {sum(cells.get(c, not unicodedata.combining(c)) for c in row) for row in rows}
    assert (len(rows), widths) == (4, {len("a.csv:2  ------  qty  amount  counted")})


def test_only_the_standard_library_is_imported():
    nodes = list(ast.walk(source_tree()))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names


def sections_by_group():
    """Each section's group in the module's map, and its code."""
    groups, group = [], "top"
    for line in lineage.__doc__.splitlines():
        if re.fullmatch(r"[A-Z][a-z ]+:", line):
            group = line
        elif re.match(r" ?\d+\. ", line):
            groups.append(group)
    _, *texts = re.split(r"(?m)^# ==== \d+\. .*$", SCRIPT.read_text(encoding="utf-8"))
    return list(zip(groups, map(ast.parse, texts), strict=True))


def defined_in(section):
    names = {node.name for node in section.body if hasattr(node, "name")}
    for node in section.body:
        for target in getattr(node, "targets", [getattr(node, "target", ast.Pass())]):
            names |= {name.id for name in ast.walk(target) if isinstance(name, ast.Name)}
    return names


def test_calls_go_down_the_map():
    _records, *sections = sections_by_group()
    for place, (group, section) in enumerate(sections):
        used = {node.id for node in ast.walk(section) if isinstance(node, ast.Name)}
        for other_place, (other_group, other) in enumerate(sections):
            if group == "Around the engine:" and other_group == "The engine:":
                continue
            is_above = other_place < place and group != "Outside:"
            is_beyond_the_engine = group == "The engine:" and other_group == "Around the engine:"
            is_outside = other_group == "Outside:" and group not in ("top", "Outside:")
            if is_above or is_beyond_the_engine or is_outside:
                assert {name for name in used & defined_in(other) if name[0] == "_"} == set()
