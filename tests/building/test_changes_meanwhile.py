"""Files that change between two steps of one command."""

from pathlib import Path

from helpers import (
    HEADER,
    cli,
    example_drops,
    kinds,
    write,
)
from internals import wrap

import lineage


def before_building(monkeypatch, interfere):
    def call(build, *args, **options):
        interfere()
        return build(*args, **options)

    wrap(monkeypatch, "build", call)


def test_a_drop_that_changes_between_hashing_and_parsing_is_refused(monkeypatch):
    lineage.run(write("a.csv", HEADER + "1,a,1,1\n"))
    # The same sums under another id, so only the second hash can tell.
    before_building(monkeypatch, lambda: write("a.csv", HEADER + "2,a,1,1\n"))
    outcome = cli("trace", "shops.csv", "--shop", "a", "--json")
    assert (outcome.code, kinds(outcome.json)) == (1, ["input_modified"])


def test_a_file_that_appears_while_the_drops_are_read_is_not_replaced(monkeypatch):
    before_building(monkeypatch, lambda: write("shops.csv", "my notes"))
    outcome = cli("run", example_drops(), "--json")
    assert (outcome.code, kinds(outcome.json)) == (2, ["would_overwrite"])
    assert Path("shops.csv").read_text() == "my notes"
