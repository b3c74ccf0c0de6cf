"""What a run may replace, and that it never reads what it wrote."""

import os
from pathlib import Path

import pytest
from helpers import (
    FIXTURES,
    cli,
    example_drops,
    snapshot,
    write,
)

import lineage


@pytest.mark.parametrize(
    "flags",
    [
        ["--out", "drops/orders-2026-03-01.csv"],
        ["--out", "link.csv"],
        ["--out", "notes.txt"],
        ["--out", "drops"],
        ["--out", "new/"],
        ["--out", os.devnull],
        ["--out", "shops.tsv"],  # its manifest would be that of shops.csv
        ["--out", "app.csv"],
        ["--out", "x.manifest.json"],
        ["--contract", FIXTURES / "contract.toml", "--conformed", "drops/orders-2026-03-01.csv"],
        ["--contract", FIXTURES / "contract.toml", "--conformed", "shops.csv"],
    ],
)
def test_only_an_earlier_output_is_replaced(flags):
    lineage.run(example_drops())
    Path("link.csv").symlink_to("drops/orders-2026-03-01.csv")
    write("notes.txt", "mine")
    write("app.manifest.json", '{"name": "a web app"}')
    before = snapshot()
    assert (cli("run", "drops", *flags).code, snapshot()) == (2, before)


@pytest.mark.parametrize(
    ("output", "manifest"),
    [("", ""), ("shop,orders,qty,amount_cents\nold,1,1,1\n", '{"manifest_version": 1, "ru')],
)
def test_what_is_empty_or_damaged_is_replaced(output, manifest):
    write("shops.csv", output).chmod(0o600)
    write("shops.manifest.json", manifest)
    assert (cli("run", example_drops()).code, cli("verify", "shops.csv").code) == (0, 0)
    assert Path("shops.csv").stat().st_mode & 0o777 == 0o600


def test_outputs_inside_the_drop_folder_are_not_read():
    options = {
        "contract": FIXTURES / "contract.toml",
        "conformed": "drops/rows.jsonl",
        "keep": "drops/kept",
    }
    first = lineage.run(example_drops(), out="drops/shops.csv", **options)
    for paths in ("drops", sorted(Path("drops").glob("*.*"))):
        again = lineage.run(paths, out="drops/shops.csv", **options)
        assert (again["manifest"]["run_id"], again["findings"]) == (
            first["manifest"]["run_id"],
            first["findings"],
        )
    assert len(lineage.run("drops", out="drops/other.csv")["manifest"]["inputs"]) == 3
    assert lineage.verify("drops/shops.csv")["findings"] == []
