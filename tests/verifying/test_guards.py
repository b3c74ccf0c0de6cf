"""Checks that matter only at a boundary, or when the world changes between two steps."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    HEADER,
    cli,
    driver,
    editing_manifest,
    example_drops,
    kinds,
    run_id_of,
    source_tree,
    spawn,
    write,
)
from internals import ids_that_probe_samples, wrap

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


def test_a_kept_run_never_shares_a_symbolic_link_to_a_live_drop():
    drop = write("d/a.csv", HEADER + "1,a,2,1\n")
    copy = Path(lineage.run("d", keep="kept")["paths"]["kept"], "drops/a.csv")
    copy.unlink()
    copy.symlink_to(drop.resolve())
    report = lineage.run("d", keep="kept", min_qty=2)
    new_copy = Path(report["paths"]["kept"], "drops/a.csv")
    assert "kept_damaged" in kinds(report)
    assert not new_copy.is_symlink()
    assert not os.path.samefile(new_copy, drop)


@pytest.mark.parametrize(("blanks", "code"), [(3, 0), (4, 1)])
def test_max_null_rate_allows_exactly_that_rate(blanks, code):
    rows = "".join(f"{n},a,1,{2**n},{'' if n < blanks else 'x'}\n" for n in range(10))
    write("a.csv", "order_id,shop,qty,amount,memo\n" + rows)
    write("c.toml", '[[required_columns]]\nname = "memo"\nmax_null_rate = 0.3\n')
    assert cli("run", "a.csv", "--contract", "c.toml").code == code


def test_probe_samples_evenly_across_drops(monkeypatch):
    write("d/1.csv", HEADER + "".join(f"{n},a,1,1\n" for n in range(30)))
    write("d/2.csv", HEADER + "".join(f"{n},b,1,1\n" for n in range(30, 100)))
    assert ids_that_probe_samples(monkeypatch, "d", rows=5) == ["0", "20", "40", "60", "80"]


def test_an_older_python_gets_one_line_and_exit_2():
    script = write("old.py", "import sys\nsys.version_info = (3, 10, 14)\n")
    script.write_text(script.read_text() + driver("").read_text())
    outcome = spawn("--version", script=script)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert "3.11" in outcome.err


def test_an_older_python_can_parse_the_file_and_so_reach_that_line():
    assert source_tree().body


def as_if_made_by_other_code(edit):
    shutil.rmtree("drops", ignore_errors=True)
    lineage.run(example_drops())
    with editing_manifest() as manifest:
        edit(manifest)
        manifest["code_sha256"] = "0" * 64
        manifest["run_id"] = run_id_of(manifest)
    return lineage.verify("shops.csv", ignore_code=True)


def test_a_manifest_is_compared_on_what_it_recorded():
    assert as_if_made_by_other_code(lambda m: m["ledger"].pop("excluded"))["ok"]
    assert as_if_made_by_other_code(lambda m: m["column_lineage"].pop("qty"))["ok"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest["ledger"].pop("below_min_qty"),
        lambda manifest: manifest["ledger"]["counted"].update(rows=11),
        lambda manifest: manifest["inputs"][0].update(amount_cents=1),
        lambda manifest: manifest["row_filters"].clear(),
    ],
)
def test_an_edited_figure_fails_under_other_code_too(edit):
    assert not as_if_made_by_other_code(edit)["checks"]["manifest"]
