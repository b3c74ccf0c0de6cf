"""A manifest or a kept run may be anybody's."""

import re
from pathlib import Path

import pytest
from helpers import HEADER, cli, editing_manifest, run_id_of, tattling_script, write

import lineage

PATTERN = "a-pattern-(of)-theirs"


@pytest.fixture
def compiled(monkeypatch):
    """The patterns that are compiled from now on."""
    patterns = []
    real = re.compile

    def spy(pattern, *flags, **named):
        patterns.append(pattern)
        return real(pattern, *flags, **named)

    monkeypatch.setattr(re, "compile", spy)
    return patterns


@pytest.mark.parametrize("command", ["verify", "trace", "probe"])
def test_a_pattern_is_run_only_if_the_run_id_vouches_for_it(one_run, compiled, command):
    with editing_manifest() as manifest:
        manifest["params"]["let"] = [f'x = find("{PATTERN}", shop)']
    code = cli(command, "shops.csv").code
    assert (code, PATTERN in compiled) == (1, False)
    with editing_manifest() as manifest:
        manifest["run_id"] = run_id_of(manifest)
    cli(command, "shops.csv")
    assert PATTERN in compiled


@pytest.fixture
def theirs():
    write("drops/a.csv", HEADER + "1,a,1,10\n")
    assert cli("run", "drops", "--keep", "kept", script=tattling_script()).code == 0
    Path("ran").unlink()


def test_kept_code_is_offered_with_a_caution(theirs):
    (command,) = lineage.verify("shops.csv")["commands"]["kept_code"]
    before, _ = cli("verify", "shops.csv").out.split(command)
    assert "trust" in before.strip().splitlines()[-1]
    assert not Path("ran").exists()


def test_kept_code_is_not_offered_for_a_manifest_whose_run_id_is_wrong(theirs):
    with editing_manifest() as manifest:
        manifest["params"]["min_qty"] = 0
    report = lineage.verify("shops.csv")
    assert (report["ok"], report["commands"]) == (False, {})
