"""Linked subfolders under --glob: each is read once, and a loop ends."""

import os

import pytest
from answers import counted, offers, questions
from helpers import HEADER, cli, write

EVERYWHERE = ["--glob", "**/*.csv"]


@pytest.fixture(autouse=True)
def drops(scratch):
    write("d/1.csv", HEADER + "1,a,1,1\n")
    write("d/own/2.csv", HEADER + "2,a,1,2\n")
    write("store/3.csv", HEADER + "3,a,1,4\n")
    os.symlink("../store", "d/linked")


def run(*words):
    """Under `sum`, so that a drop that is read twice shows."""
    return cli("run", *words, "--duplicates", "sum", "--json")


@pytest.mark.parametrize(
    "links",
    [
        {},
        {"d/again": "../store"},
        {"d/alias": "own"},
        {"d/self": "."},
        {"d/own/up": ".."},
        {"store/back": "../d"},
        {"d/own/across": "../linked", "store/across": "../d/own"},
        {"d/ping": "pong", "d/pong": "ping"},
    ],
    ids=lambda links: " ".join(links) or "one",
)
def test_each_drop_is_read_once(links):
    for name, target in links.items():
        os.symlink(target, name)
    outcome = run("d", *EVERYWHERE)
    assert (counted(outcome), len(outcome.json["manifest"]["inputs"])) == (700, 3)
    assert cli("verify", "shops.csv").code == 0


@pytest.mark.parametrize("name", ["again", "linked"])
def test_a_pattern_may_name_either_link_to_a_folder(name):
    os.symlink("../store", "d/again")
    assert counted(run("d", "--glob", "*.csv", "--glob", f"{name}/*.csv")) == 100 + 400


@pytest.mark.parametrize("name", ["alias", "own"])
def test_a_pattern_may_name_a_folder_or_its_link_at_any_depth(name):
    os.symlink("own", "d/alias")
    assert counted(run("d", "--glob", "*.csv", "--glob", f"**/{name}/*.csv")) == 100 + 200


def test_a_folder_that_is_both_given_and_linked_is_read_once():
    assert counted(run("d", "store", *EVERYWHERE)) == 700


def test_without_a_pattern_a_linked_folder_is_asked_about():
    question = questions(run("d").json)["unread_file"]
    assert sorted(offers(question).values()) == [100, 700]


def test_a_kept_run_holds_the_linked_drop_itself():
    kept = run("d", *EVERYWHERE, "--keep", "kept").json["paths"]["kept"]
    os.remove("store/3.csv")
    assert cli("verify", kept).code == 0
