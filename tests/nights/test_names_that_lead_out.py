"""No name in a kept manifest or in the log leads out of its folder."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import cli, editing_manifest, kinds, run_id_of, snapshot, write
from nights import LOG, drop, folder, keep, money

import lineage

ORDERS = {1: 10}


@pytest.fixture(params=["relative", "absolute"])
def outside(request):
    """From a kept run's drops, the name of a file outside that has the kept drop's bytes."""
    path = write("outside/orders.csv", drop(ORDERS))
    return str(path.resolve()) if request.param == "absolute" else f"../../../{path}"


def edited(edit):
    """A kept run whose manifest is edited, and whose run_id still holds."""
    home = folder(keep(1, ORDERS))
    path = home / "shops.manifest.json"
    path.chmod(0o644)
    with editing_manifest(path) as manifest:
        edit(manifest)
    assert run_id_of(manifest) == home.name
    (home / "drops/orders.csv").unlink()
    return home


def all_but_kept():
    return {name: data for name, data in snapshot().items() if not name.startswith("kept")}


@pytest.mark.parametrize("place", ["input", "source", "output"])
def test_such_a_run_is_damaged_for_every_command(outside, place):
    edits = {
        "input": lambda m: m["inputs"][0].update(name=outside),
        "source": lambda m: m["context"].update(
            source=str(Path(outside).parent).replace("../", "", 1)
        ),
        "output": lambda m: m["output"].update(name=outside),
    }
    home = edited(edits[place])
    before = all_but_kept()
    for words in (
        ["verify", home],
        ["trace", home],
        ["probe", home / "shops.csv"],
        ["verify", "kept"],
        ["run", "kept", "--keep", "kept", "--out", "all.csv"],
    ):
        done = cli(*words, "--json")
        assert (done.code, "kept_damaged" in kinds(done.json)) == (1, True), words
    assert all_but_kept() == before


def test_a_copy_of_such_a_run_under_another_name_is_damaged_too(outside):
    home = edited(lambda m: m["inputs"][0].update(name=outside))
    shutil.copytree(home, "audit/march")
    assert cli("verify", "audit/march/shops.csv").code == 1


def test_a_new_night_shares_no_file_outside_that_the_log_names(outside):
    home = folder(keep(1, ORDERS))
    line = json.loads(LOG.read_text())
    name = outside if Path(outside).is_absolute() else f"drops/{outside}"
    line["changes"][name] = line["changes"].pop("drops/orders.csv")
    write(LOG, json.dumps(line) + "\n")
    shutil.rmtree(home / "drops")
    new = folder(keep(2, min_qty=None))
    assert Path("outside/orders.csv").stat().st_nlink == 1
    assert lineage.verify(new)["ok"]


def test_a_run_id_in_the_log_names_no_folder_outside():
    theirs = lineage.run(write("theirs/a.csv", drop({2: 200})), keep="other", out="theirs.csv")
    keep(1, ORDERS)
    line = json.loads(Path("other/.log.jsonl").read_text())
    line["run_id"] = f"../other/{theirs['manifest']['run_id']}"
    write(LOG, LOG.read_text() + json.dumps(line) + "\n")
    lineage.run("kept", out="all.csv")
    assert money() == {"a": 10}


def test_the_command_for_a_refused_night_names_no_file_outside(outside):
    write("drops/orders.csv", drop({1: "ten"}))
    assert cli("run", "drops", "--in-order", "--keep", "kept").code == 1
    line = json.loads(LOG.read_text())
    write(LOG, json.dumps(line | {"order": [outside]}) + "\n")
    (night,) = lineage.trace("kept")["refused"]
    assert "outside" not in night["command"]


def test_a_link_in_a_kept_run_leads_to_no_drop_outside():
    copy = folder(keep(1, ORDERS)) / "drops/orders.csv"
    copy.unlink()
    copy.symlink_to(write("outside/orders.csv", drop(ORDERS)).resolve())
    assert cli("run", "kept", "--out", "all.csv").code == cli("verify", "kept").code == 1
