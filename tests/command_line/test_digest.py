"""digest: the lines of sha256sum."""

import io
import shutil
import subprocess

import pytest
from helpers import cli, write

import lineage

ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # the example in FIPS 180


def test_a_folder_stands_for_its_drops_in_run_order():
    for name in ("d/o-10.csv", "d/o-9.JSONL", "d/notes.txt"):
        write(name, "abc")
    assert (
        cli("digest", "d", "d/notes.txt").out
        == f"{ABC}  d/o-9.JSONL\n{ABC}  d/o-10.csv\n{ABC}  d/notes.txt\n"
    )
    assert cli("digest", "d/o-10.csv", "--json").json["files"] == [
        {"name": "d/o-10.csv", "sha256": ABC, "bytes": 3}
    ]


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
def test_lines_are_those_of_sha256sum():
    names = [
        write(name, "abc")
        for name in ("plain", "back\\slash", "new\nline", "注文 1", "latin-\udce9")
    ]
    expected = subprocess.run(["sha256sum", *names], capture_output=True, check=True).stdout
    assert cli("digest", *names).out.encode(errors="surrogateescape") == expected


def test_a_dash_is_standard_input_even_beside_a_folder_of_that_name(monkeypatch):
    write("-/a.csv", "x")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"abc")))
    (file,) = lineage.digest("-")["files"]
    assert file["sha256"] == ABC
