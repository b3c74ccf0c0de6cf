"""Manifests that another version of lineage.py wrote."""

import shutil

import pytest
from helpers import (
    editing_manifest,
    example_drops,
    run_id_of,
)

import lineage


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
