"""A kept copy or a conformed file is never open to more people than its drops."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import cli, rewrite, write
from nights import drop, folder, keep

import lineage

SECRET = drop({"secret": 10})


def deliver(mode, text=SECRET, name="drops/orders.csv"):
    write(name, text).chmod(mode)
    return Path(name)


def openness(home="kept"):
    """The bits for group and others of each file that holds the secret order."""
    files = [path for path in Path(home).rglob("*") if path.is_file()]
    return {path.stat().st_mode & 0o077 for path in files if b"secret" in path.read_bytes()}


def conform(paths="drops", **options):
    contract = write("c.toml", '[[required_columns]]\nname = "order_id"\n')
    return lineage.run(paths, contract=contract, conformed="out/rows.jsonl", **options)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def other_group():
    groups = [os.getegid() + 1] if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    return min(groups) if groups else pytest.skip("this user has only one group")


@pytest.mark.parametrize(("mode", "bits"), [(0o600, 0), (0o640, 0o040), (0o644, 0o044), (0o604, 0)])
def test_copies_and_conformed_files_follow_the_drops_mode(mode, bits):
    deliver(mode)
    conform(keep="kept")
    assert openness("kept") == openness("out") == {bits}


@pytest.mark.parametrize("words", [[], ["--contract", "absent.toml"]], ids=["exit 1", "exit 2"])
def test_a_refused_night_and_its_rerun_stay_private(words):
    deliver(0o600, SECRET + "2,a,1,x\n")
    assert cli("run", "drops", "--keep", "kept", *words).code == 1 + bool(words)
    assert openness() == {0}
    (copy,) = Path("kept/.refused").glob("*/drops")
    lineage.run(copy, keep="kept", bad_rows="skip")
    assert openness() == {0}


def test_a_private_folder_hides_its_drops():
    deliver(0o644).parent.chmod(0o700)
    conform(keep="kept")
    assert openness("kept") == openness("out") == {0}


def test_a_link_is_as_private_as_its_target():
    target = deliver(0o644, name="vault/orders.csv")
    target.parent.chmod(0o700)
    Path("drops").mkdir()
    Path("drops/orders.csv").symlink_to(target.resolve())
    keep(1)
    assert openness() == {0}


def test_one_private_drop_makes_the_conformed_file_private():
    deliver(0o600)
    deliver(0o644, drop({2: 20}), "drops/open.csv")
    home = folder(conform(keep="kept"))
    assert openness("kept") == openness("out") == {0}
    assert (home / "drops/open.csv").stat().st_mode & 0o044 == 0o044


def test_an_open_conformed_file_is_closed_when_a_private_drop_replaces_it():
    deliver(0o644, drop({1: 1}))
    conform()
    deliver(0o600)
    conform()
    assert openness("out") == {0}


def test_the_saved_copy_of_an_edited_conformed_file_stays_private():
    deliver(0o600)
    conform()
    rewrite("out/rows.jsonl", "secret", "secret!")
    conform()
    assert (len(list(Path("out").iterdir())), openness("out")) == (2, {0})


def test_a_private_drop_shares_no_link_with_an_open_copy():
    deliver(0o644)
    first = folder(keep(1))
    deliver(0o600)
    second = folder(keep(2, min_qty=None))
    assert (openness(first), openness(second)) == ({0o044}, {0})


def test_an_open_drop_does_not_open_a_private_copy():
    deliver(0o600)
    first = folder(keep(1))
    deliver(0o644)
    keep(2, min_qty=None)
    assert openness(first) == {0}


def test_a_sum_of_private_nights_is_private():
    deliver(0o600)
    keep(1)
    shutil.rmtree("drops")
    conform("kept", keep="quarters")
    assert openness("quarters") == openness("out") == {0}


def test_the_groups_bits_are_for_the_drops_group(other_group):
    os.chown(deliver(0o640), -1, other_group)
    home = folder(conform(keep="kept"))
    for path in (home / "drops/orders.csv", home / "rows.jsonl", Path("out/rows.jsonl")):
        assert (path.stat().st_mode & 0o077, path.stat().st_gid) == (0o040, other_group)


def test_drops_of_two_groups_give_a_file_for_neither(other_group):
    deliver(0o640)
    os.chown(deliver(0o640, drop({2: 20}), "drops/other.csv"), -1, other_group)
    conform()
    assert openness("out") == {0}


def test_the_kept_output_of_a_private_drop_is_private():
    deliver(0o600, drop({1: 10}).replace(",a,", ",secret,"))
    keep(1)
    assert openness() == {0}
