"""An earlier version wrote `a;=1+1;b` as it is, where today's output has `a;'=1+1;b`."""

import hashlib
from pathlib import Path

import pytest
from helpers import HEADER, cli, editing_manifest, only, run_id_of, write

import lineage

SHOP = "a;=1+1;b"


def store(cents=1000, code="0" * 64, shop=SHOP):
    """A run as if other code had written this output."""
    write("drops/a.csv", f"{HEADER}1,{shop},2,10.00\n")
    lineage.run("drops")
    data = f"shop,orders,qty,amount_cents\n{shop},1,2,{cents}\n".encode()
    assert Path("shops.csv").read_bytes() != data
    write("shops.csv", data)
    with editing_manifest() as manifest:
        manifest["output"].update(sha256=hashlib.sha256(data).hexdigest(), bytes=len(data))
        manifest["code_sha256"] = code or manifest["code_sha256"]
        manifest["run_id"] = run_id_of(manifest)


@pytest.mark.parametrize("shop", [SHOP, "a;-b", "a;@b;+c"])
def test_it_verifies_under_ignore_code_and_traces(shop):
    store(shop=shop)
    assert cli("verify", "shops.csv").code == 1
    assert cli("verify", "shops.csv", "--ignore-code").code == 0
    traced = cli("trace", "shops.csv", "--shop", shop, "--json")
    assert (traced.code, traced.json["totals"]["amount_cents"]) == (0, 1000)


def test_a_new_run_does_not_differ_from_it():
    store()
    lineage.run("drops", out="new.csv")
    report = lineage.trace("new.csv", against="shops.csv")
    assert (report["delta_cents"], report["shops"]) == (0, [])
    assert lineage.trace("new.csv", reconcile="shops.csv")["ok"]


def test_other_figures_still_fail():
    store(cents=1001)
    done = cli("verify", "shops.csv", "--ignore-code", "--json")
    assert (done.code, only(done.json, "rebuild_differs")["severity"]) == (1, "stop")


def test_a_run_of_this_code_must_have_its_spelling():
    store(code=None)
    assert not lineage.verify("shops.csv", ignore_code=True)["checks"]["rebuild"]


def test_other_code_that_is_ignored_is_not_shown_as_a_failure():
    store()
    text = cli("verify", "shops.csv", "--ignore-code").out
    assert ("ignored" in text, "FAILED" in text) == (True, False)


def test_it_is_not_said_to_rebuild_byte_for_byte():
    store()
    assert "to the same figures" in cli("verify", "shops.csv", "--ignore-code").out
    assert (
        only(lineage.verify("shops.csv", ignore_code=True), "output_respelt")["severity"] == "note"
    )
