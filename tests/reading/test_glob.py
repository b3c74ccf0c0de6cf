"""--glob: which files of a folder are drops, under what names and in what order."""

import shutil
from pathlib import Path

import pytest
from answers import offers, questions
from exports import cents
from helpers import HEADER, cli, kinds, only, write

import lineage

FILES = ["old/deep/a.csv", "old/b.csv", "old/c.txt", "a9.csv", "a10.csv", "b.tsv", "c.txt", "d.dat"]


@pytest.fixture
def tree():
    for number, name in enumerate(FILES):
        write(f"d/{name}", f"{HEADER}{number},a,1,{2**number}\n")


def names(report):
    return [drop["name"] for drop in report["manifest"]["inputs"]]


@pytest.mark.parametrize(
    ("globs", "expected"),
    [
        ([], "a9.csv a10.csv b.tsv"),
        (["*.csv"], "a9.csv a10.csv"),
        (["*.csv*"], "a9.csv a10.csv"),
        (["./*.csv"], "a9.csv a10.csv"),
        (["a?.csv"], "a9.csv"),
        (["[bd].*"], "b.tsv d.dat"),
        (["*.dat", "*.txt"], "c.txt d.dat"),
        (["*.csv", "a*"], "a9.csv a10.csv"),
        (["*/*.csv"], "old/b.csv"),
        (["old/*"], "old/b.csv old/c.txt"),
        (["**/*.txt"], "old/c.txt c.txt"),
        (["**/*.csv"], "old/deep/a.csv old/b.csv a9.csv a10.csv"),
    ],
)
def test_patterns_pick_and_order_the_drops(tree, globs, expected):
    assert names(lineage.run("d", glob=globs, allow=["unread_file"])) == expected.split()
    assert cents() == {"a": sum(100 * 2 ** FILES.index(name) for name in expected.split())}
    assert lineage.verify("shops.csv")["ok"]
    flags = [word for glob in globs for word in ("--glob", glob)]
    assert cli("probe", "d", *flags, "--json").json["total_rows"] == len(expected.split())


def test_a_subfolder_is_older_than_the_files_beside_it_once_that_is_confirmed():
    write("d/zz/9.csv", HEADER + "1,a,1,5\n")
    write("d/1.csv", HEADER + "1,a,1,7\n")
    assert list(questions(cli("run", "d", "--glob", "**/*.csv", "--json").json)) == ["drop_order"]
    lineage.run("d", glob="**/*.csv", allow=["drop_order"])
    assert cents() == {"a": 700}


def test_it_is_context_and_no_param(tree):
    picked = lineage.run("d", glob=["*.csv"])["manifest"]
    named = lineage.run(["d/a9.csv", "d/a10.csv"], out="named.csv")["manifest"]
    assert picked["context"]["glob"] == ["*.csv"]
    assert "glob" not in picked["params"]
    assert picked["run_id"] == named["run_id"]


def test_drops_left_out_are_one_note(tree):
    report = lineage.run("d", glob=["*.txt"])
    note = only(report, "unmatched_drops")
    assert note["severity"] == "note" and "3 files" in note["message"]


def test_no_match_is_refused_with_the_pattern(tree):
    outcome = cli("run", "d", "--glob", "*.nope")
    assert outcome.code != 0 and "*.nope" in outcome.err
    assert not Path("shops.csv").exists()


def test_the_unread_files_are_one_question(tree):
    question = only(cli("run", "d", "--json").json, "unread_file")
    assert all(f'"{name}"' in question["message"] for name in ("c.txt", "d.dat", "old"))
    usual = sum(100 * 2 ** FILES.index(name) for name in ("a9.csv", "a10.csv", "b.tsv"))
    assert list(offers(question).values()) == [100 * (2 ** len(FILES) - 1), usual]


@pytest.mark.parametrize("glob", ["**/*.csv", "**/*"])
def test_a_second_run_reads_nothing_that_the_first_wrote(glob):
    write("d/old/1.csv", HEADER + "1,a,1,5\n")
    for _ in range(2):
        report = lineage.run("d", glob=[glob], keep="d/kept", out="d/shops.csv", duplicates="sum")
        assert (names(report), cents("d/shops.csv")) == (["old/1.csv"], {"a": 500})


def test_a_kept_run_holds_drops_of_one_name_from_two_folders(tree):
    kept = lineage.run("d", glob=["**/*.txt"], keep="kept")["paths"]["kept"]
    shutil.rmtree("d")
    assert lineage.verify(f"{kept}/shops.csv")["ok"]
    rows = lineage.trace("shops.csv", shop="a")["rows"]
    assert {row["file"]: row["amount_cents"] for row in rows} == {"old/c.txt": 400, "c.txt": 6400}


def test_verify_follows_the_pattern(tree):
    lineage.run("d", glob=["**/*.txt"])
    Path("d").rename("moved")
    write("moved/old/new.txt", HEADER + "77,a,1,5\n")
    report = lineage.verify("shops.csv", drops="moved")
    told = " ".join(finding["message"] for finding in report["findings"])
    assert report["ok"] and "new.txt" in told and "a9.csv" not in told


def test_clutter_is_no_drop():
    for name in ("1.csv", "._1.csv", "~$1.csv", "__MACOSX/._1.csv"):
        write(f"d/{name}", HEADER + "1,a,1,5\n")
    report = lineage.run("d", glob=["**/*.csv"])
    assert names(report) == ["1.csv"] and "unmatched_drops" not in kinds(report)


@pytest.mark.parametrize("pattern", ["**/" * 40 + "*.csv", "**/a/" * 12 + "*.csv"], ids=len)
def test_many_double_stars_are_not_tried_in_every_way(pattern):
    write("d/" + "a/" * 30 + "1.csv", HEADER + "1,a,1,5\n")
    write("d/" + "a/" * 30 + "notes.md", "no drop")
    lineage.run("d", glob=[pattern])
    assert (cents(), lineage.verify("shops.csv")["ok"]) == ({"a": 500}, True)
