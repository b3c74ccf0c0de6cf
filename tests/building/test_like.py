"""--like: starting from another run's options."""

from pathlib import Path

import pytest
from exports import cents
from helpers import cli, write

import lineage

DROP = """no,store,qty,amount,net,tax,fee,status,order_date
1,a,1,10,9,1,0.10,paid,2026-03-01
2,,,20,18,2,0.20,paid,2026-03-02
3,a,1,40,36,4,0.40,void,2026-03-03
4,a,1,80,72,8,0.80,paid,2026-04-01
"""
FLAGS = """--glob *.txt --column order_id=no --column shop=store --fill store=b --fill qty=1
--add tax --only status=paid --period 2026-03 --timezone +09:00 --key status --bom
--contract c.toml"""


@pytest.fixture(autouse=True)
def march(scratch):
    write("d/1.txt", DROP)
    write("c.toml", '[[required_columns]]\nname = "amount"\nmax = 100\n')
    return cli("run", "d", *FLAGS.split(), "--out", "march.csv", "--json").json["manifest"]


def like(flags=""):
    return cli("run", "d", "--like", "march.csv", *flags.split())


@pytest.mark.parametrize("model", ["march.csv", "march.manifest.json"])
def test_alone_it_repeats_the_run(march, model):
    Path("c.toml").unlink()
    assert lineage.run("d", like=model)["manifest"]["run_id"] == march["run_id"]
    assert cents() == {"a": 1000 + 100, "b": 2000 + 200}


def test_it_shows_what_it_took():
    shown = like().err
    for words in ("--add tax", "status=paid", "2026-03", "*.txt", "store=b", "--bom", "contract"):
        assert words in shown


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--column amount=net", {"a": 900 + 100, "b": 1800 + 200}),
        ("--fill store=c", {"a": 1100, "c": 2200}),
        ("--fill Store=c", {"a": 1100, "c": 2200}),
        ("--add fee", {"a": 1010, "b": 2020}),
        ("--subtract fee", {"a": 1100 - 10, "b": 2200 - 20}),
        ("--only status=void", {"a": 4400}),
        ("--only no=1", {"a": 1100}),
        ("--period 2026-04", {"a": 8800}),
        ("--period none", {"a": 1100 + 8800, "b": 2200}),
        ("--only none --allow not_revenue", {"a": 1100 + 4400, "b": 2200}),
        ("--add none", {"a": 1000, "b": 2000}),
        ("--add none --subtract tax", {"a": 900, "b": 1800}),
        ("--fill none --bad-rows skip", {"a": 1100}),
    ],
)
def test_a_flag_replaces_its_part(flags, expected):
    assert like(flags).code == 0
    assert cents() == expected
    assert lineage.verify("shops.csv")["ok"]


@pytest.mark.parametrize(("key", "cleared"), [("key", []), ("timezone", None), ("contract", None)])
def test_none_clears_one_option(march, key, cleared):
    params = like(f"--{key} none --json").json["manifest"]["params"]
    assert params == march["params"] | {key: cleared}


@pytest.mark.parametrize("flags", ["--glob none --allow unread_file", "--glob *.csv"])
def test_the_pattern_is_replaced_too(flags):
    write("d/2.csv", DROP.replace("1,a,1,10", "1,a,1,11"))
    assert [drop["name"] for drop in like(f"{flags} --json").json["manifest"]["inputs"]] == [
        "2.csv"
    ]


def test_a_default_given_again_wins():
    lineage.run("d", like="march.csv", min_qty=2, duplicates="sum", out="march.csv")
    assert like("--min-qty 1 --duplicates last").code == 0
    assert cents() == {"a": 1100, "b": 2200}


def test_keywords_clear_options():
    lineage.run("d", like="march.csv", period=None, only={}, add=[], bom=False, allow="not_revenue")
    assert Path("shops.csv").read_bytes().startswith(b"shop,")
    assert cents() == {"a": 1000 + 4000 + 8000, "b": 2000}


def test_the_contract_still_stops_a_drop():
    write("d/1.txt", DROP.replace(",10,", ",101,"))
    assert (like().code, like("--contract none").code) == (1, 0)


def test_it_needs_only_the_manifest_and_also_serves_probe():
    Path("march.csv").unlink()
    report = lineage.probe("d", like="march.csv")
    assert report["ok"] and "tax" in report["measured"]["amount_cents"]


def test_a_kept_run_is_a_model_too(march):
    kept = lineage.run("d", like="march.csv", keep="kept")["paths"]["kept"]
    assert lineage.run("d", like=f"{kept}/shops.csv")["manifest"]["run_id"] == march["run_id"]


@pytest.mark.parametrize("model", ["nowhere.csv", "d/1.txt"])
def test_a_model_without_a_manifest_is_refused(model):
    assert cli("run", "d", "--like", model).code == 2
