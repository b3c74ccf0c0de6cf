"""--keep: one kept run."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import (
    FIXTURES,
    HEADER,
    cli,
    example_drops,
    kinds,
    only,
    rewrite,
    sized,
    snapshot,
    spawn,
    tattling_script,
    typed,
    write,
)

import lineage

THIRD = "orders-2026-03-03.csv"


def keep(**options):
    return Path(lineage.run("drops", keep="kept", **options)["paths"]["kept"])


@pytest.fixture
def home():
    example_drops()
    return keep()


def test_a_kept_run_stands_alone():
    example_drops()
    home = keep(contract=shutil.copy(FIXTURES / "contract.toml", "."), conformed="else/rows.jsonl")
    assert sorted(os.listdir(home)) == [
        "drops",
        "lineage.py",
        "rows.jsonl",
        "shops.csv",
        "shops.manifest.json",
    ]
    copy = shutil.copytree(home, "another/machine")
    for folder in ("drops", "kept", "else"):
        shutil.rmtree(folder)
    assert spawn("verify", "shops.csv", script="lineage.py", cwd=copy).code == 0


def test_many_runs_keep_each_drop_once():
    days = range(1, 1 + sized(12, 90))
    for day in days:
        write(f"drops/day-{day}.csv", f"{HEADER}{day},a,1,1\n")
        keep()
    drops = list(Path("kept").glob("*/drops/*"))
    assert len(drops) == sum(days)
    assert len({path.stat().st_ino for path in drops}) == len(days)
    assert len({path.stat().st_ino for path in Path("kept").glob("*/lineage.py")}) == 1
    assert not any(path.stat().st_mode & 0o222 for path in drops)


def test_where_links_fail_it_copies(home, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    assert lineage.verify(keep(min_qty=2) / "shops.csv")["ok"]


def test_overwriting_a_live_drop_changes_no_kept_one(home):
    before = snapshot("kept")
    rewrite(f"drops/{THIRD}", "131.25", "931.25")
    assert snapshot("kept") == before
    report = lineage.verify("shops.csv")
    assert [name for name, held in report["checks"].items() if not held] == ["inputs"]
    assert (report["ok"], report["shops"]) == (
        False,
        [{"shop": "Harbor Books", "delta_cents": 80000}],
    )
    shutil.rmtree("drops")
    assert (
        lineage.trace("shops.csv", shop="Harbor Books")["totals"]["amount_cents"]
        == 4800 + 2275 + 13125
    )
    assert lineage.verify("shops.csv")["checks"]["rebuild"]


@pytest.mark.parametrize("arrival", [False, True])
def test_verify_prints_commands_that_list_the_changed_orders(arrival):
    example_drops()
    keep(
        exclude={"memo": ["gift wrap"]},
        min_qty=None,
        currency_sign="$",
        contract=FIXTURES / "contract.toml",
    )
    rewrite(f"drops/{THIRD}", "131.25", "931.25")
    if arrival:
        write("drops/later.csv", HEADER + "B-1,a,1,1\n")
    commands = lineage.verify("shops.csv")["commands"]["against"]
    assert all(command in cli("verify", "shops.csv").out for command in commands)
    outcomes = [typed(command) for command in commands]
    assert {outcome.code for outcome in outcomes} == {0}
    text = "".join(outcome.out for outcome in outcomes)
    assert "A-1009  +800.00" in text
    assert "The total differs by +800.00" in text


def test_a_run_that_is_already_kept_is_left_alone_and_found_by_hash(home):
    before = snapshot(home)
    os.rename(f"drops/{THIRD}", "drops/renamed.csv")
    assert keep(out="other.csv") == home
    assert (snapshot(home), list(Path("kept").glob("[!.]*"))) == (before, [home])
    shutil.rmtree("drops")
    assert lineage.trace("other.csv")["inputs"][2]["name"] == "renamed.csv"


def test_a_kept_output_is_not_replaced(home):
    assert cli("run", "drops", "--min-qty", "2", "--out", home / "shops.csv").code == 2


def test_a_damaged_kept_drop_is_reported_and_never_trusted_or_linked(home):
    rewrite(home / "drops" / THIRD, "131.25", "931.25")
    other = lineage.run("drops", out="other.csv", keep="kept", min_qty=2)
    assert only(other, "kept_damaged")["severity"] == "warn"
    assert lineage.verify(Path(other["paths"]["kept"], "other.csv"))["ok"]
    outcome = cli("run", "drops", "--keep", "kept", "--json")
    assert (outcome.code, only(outcome.json, "kept_damaged")["file"]) == (
        1,
        str(home / "drops" / THIRD),
    )
    os.remove(f"drops/{THIRD}")
    outcome = cli("trace", "shops.csv", "--json")
    assert (outcome.code, "kept_damaged" in kinds(outcome.json)) == (1, True)


def test_kept_code_is_offered_and_never_run():
    outcome = cli("run", example_drops(), "--keep", "kept", "--json", script=tattling_script())
    home = outcome.json["paths"]["kept"]
    os.remove("ran")
    (command,) = lineage.verify("shops.csv")["commands"]["kept_code"]
    assert cli("trace", "shops.csv", "--against", f"{home}/shops.csv").code == 0
    assert not Path("ran").exists()
    assert subprocess.run(command, shell=True, capture_output=True).returncode == 0
    assert Path("ran").exists()
    rewrite(f"{home}/lineage.py", "'ran'", "'run'")
    report = lineage.verify("shops.csv")
    assert (report["commands"], "kept_damaged" in kinds(report)) == ({}, True)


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


def test_an_output_elsewhere_is_not_in_the_kept_run_that_the_user_stands_in(home, monkeypatch):
    out = Path("elsewhere.csv").resolve()
    monkeypatch.chdir(home)
    assert "output_in_kept_run" not in kinds(lineage.run("drops", out=out))
