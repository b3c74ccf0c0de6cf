"""Drops as people save them: one folder for each form, under fixtures/valid and fixtures/invalid."""

import os
import tomllib
from pathlib import Path

import pytest
from helpers import FIXTURES, cli, only


def cases(group):
    return pytest.mark.parametrize("case", sorted((FIXTURES / group).glob("[!.]*")), ids=lambda case: case.name)


def attempt(case):
    expected = tomllib.loads((case / "expected.toml").read_text(encoding="utf-8"))
    return cli("run", case / "drops", "--json", *expected.get("flags", [])), expected


@cases("valid")
def test_valid(case):
    outcome, expected = attempt(case)
    assert outcome.code == 0
    assert Path("shops.csv").read_text(encoding="utf-8").splitlines()[1:] == expected["shops"]
    assert [f"{f['severity']} {f['kind']}" for f in outcome.json["findings"]] == expected["findings"]
    assert cli("verify", "shops.csv").code == 0
    assert cli("probe", "shops.csv").code == 0


@cases("invalid")
def test_invalid(case):
    outcome, expected = attempt(case)
    assert (outcome.code, os.listdir()) == (1, [])
    finding = only(outcome.json, expected["kind"])
    assert (finding["severity"], finding["line"]) == ("stop", expected.get("line"))
    assert finding["file"].startswith("orders.")
    assert [words for words in expected["says"] if words not in finding["message"]] == []
