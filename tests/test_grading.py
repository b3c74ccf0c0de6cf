"""Grades the tool as a course would: through the command line alone, on drops of its own."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
DROPS = {
    "day-1.csv": "order_id,shop,qty,amount,memo\n"
    "1,North,2,10.10,gift\n"
    "2,South,1,0.20,\n"
    "3,North,0,99.00,sample\n",  # below the least qty
    "day-2.csv": "order_id,shop,qty,amount,memo\n"
    "4,North,3,5.05,\n"
    "2,South,4,0.70,corrected\n",  # replaces order 2
}
SHOPS = f"shop,orders,qty,amount_cents\nNorth,2,{2 + 3},{1010 + 505}\nSouth,1,4,70\n"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def tool(*words):
    done = subprocess.run([sys.executable, "-m", "lineage", *words], capture_output=True)
    return done.returncode, done.stdout.decode()


def answer(*words):
    code, text = tool(*words, "--json")
    return code, json.loads(text)


@pytest.fixture(autouse=True)
def drops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("drops").mkdir()
    for name, text in DROPS.items():
        Path("drops", name).write_bytes(text.encode())


def test_digest_gives_the_sha256_of_each_drop():
    lines = [f"{sha256(text.encode())}  drops/{name}\n" for name, text in DROPS.items()]
    assert tool("digest", "drops") == (0, "".join(lines))


def test_run_sums_by_shop_and_records_inputs_code_params_and_output():
    assert tool("run", "drops")[0] == 0
    assert Path("shops.csv").read_bytes() == SHOPS.encode()
    manifest = json.loads(Path("shops.manifest.json").read_bytes())
    assert {drop["name"]: drop["sha256"] for drop in manifest["inputs"]} == {
        name: sha256(text.encode()) for name, text in DROPS.items()
    }
    assert manifest["code_sha256"] == sha256((ROOT / "lineage.py").read_bytes())
    assert manifest["output"]["sha256"] == sha256(SHOPS.encode())
    assert manifest["params"]["min_qty"] == 1


def test_the_run_id_repeats_until_a_param_changes():
    first, again, other = (
        answer("run", "drops", "--min-qty", least)[1]["manifest"]["run_id"] for least in "113"
    )
    assert first == again != other
    assert Path("shops.csv").read_text().splitlines()[1:] == ["North,1,3,505", "South,1,4,70"]


def test_run_refuses_a_bad_row_and_writes_nothing():
    Path("drops/day-3.csv").write_text("order_id,shop,qty,amount\n5,North,1,ten\n")
    code, report = answer("run", "drops")
    first = report["findings"][0]
    assert (code, first["kind"], first["file"], first["line"]) == (1, "bad_row", "day-3.csv", 2)
    assert not Path("shops.csv").exists()


def test_verify_passes_until_a_drop_changes_and_then_gives_the_money():
    tool("run", "drops")
    assert tool("verify", "shops.csv")[0] == 0
    Path("drops/day-2.csv").write_bytes(DROPS["day-2.csv"].replace("5.05", "8.05").encode())
    code, report = answer("verify", "shops.csv")
    assert (code, [drop["status"] for drop in report["inputs"]]) == (1, ["ok", "modified"])
    assert report["shops"] == [{"shop": "North", "delta_cents": 805 - 505}]


def test_trace_gives_the_file_and_line_behind_a_shops_total():
    tool("run", "drops")
    code, report = answer("trace", "shops.csv", "--shop", "North")
    assert (code, report["totals"]["amount_cents"]) == (0, 1010 + 505)
    assert [(r["file"], r["line"], r["amount_cents"], r["fate"]) for r in report["rows"]] == [
        ("day-1.csv", 2, 1010, "counted"),
        ("day-1.csv", 4, 9900, "below_min_qty"),
        ("day-2.csv", 2, 505, "counted"),
    ]


def test_probe_measures_which_columns_feed_the_money():
    code, report = answer("probe", "drops")
    # The id decides which version of an order counts, and the shop where its money goes.
    assert (code, report["measured"]["amount_cents"]) == (0, ["amount", "order_id", "shop"])
    assert (report["row_filters"], report["unused"]) == (["qty"], ["memo"])
