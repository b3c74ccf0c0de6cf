"""No CSV that is written holds a formula, whichever separator a spreadsheet opens it with."""

import csv
import io
from pathlib import Path

import pytest
from answers import run
from helpers import HEADER, cli, write

import lineage

NAMES = ["=1", "x;=2*3;y", "x\t@A1", "x;+1\t-1", 'x;"=1"', "x\n=1", "x\r=1", "x,=1", 'x",=1']


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def formulas_in(path):
    text = Path(path).read_bytes().decode("utf-8-sig")
    return [
        cell
        for separator in ",;\t"
        for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator)
        for cell in row
        if cell.startswith(("=", "+", "-", "@"))
    ]


@pytest.mark.parametrize(
    ("shop", "cell"),
    [
        *[(f"{start}1", f"'{start}1") for start in ("＝", "＋", "－", "＠", "'＝")],
        ("x;=2*3;y", "x;'=2*3;y"),
        ("a\t+1", "a\t'+1"),
        ("a; @b", "a; '@b"),
        ("a;＝1", "a;'＝1"),
        ("=a;-1", "'=a;'-1"),
        ("a;'=1", "a;''=1"),
        ("a,b;=1", '"a,b;\'=1"'),
        *[(shop, shop) for shop in ("a＝1", "a;b", "a-b", "a;'b")],
    ],
)
def test_a_shop_is_guarded_and_keeps_its_name(shop, cell):
    assert run(f'{HEADER}1,"{shop}",1,5\n').code == 0
    assert Path("shops.csv").read_text(encoding="utf-8").splitlines()[1] == f"{cell},1,1,500"
    assert [row["order_id"] for row in lineage.trace("shops.csv", shop=shop)["rows"]] == ["1"]
    write("d/a.csv", f'{HEADER}1,"{shop}",1,7\n')
    (change,) = lineage.verify("shops.csv")["shops"]
    assert (change["shop"], change["delta_cents"]) == (shop, 700 - 500)


@pytest.mark.parametrize(
    "question",
    [["--by", "shop"], ["--by", "=a;=b"], ["--shop", NAMES[1]], ["--reconcile", "theirs.csv"]],
    ids=" ".join,
)
def test_the_output_and_each_report(question):
    rows = "".join(f"{name},{name},1,5,{name}\n" for name in map(quoted, NAMES))
    assert run("order_id,shop,qty,amount,=a;=b\n" + rows, name="=x;=y.csv").code == 0
    write("theirs.csv", f"{HEADER}1,a,1,0\n")
    cli("trace", "shops.csv", *question, "--report", "report.csv")
    assert "2*3" in Path("report.csv").read_text(encoding="utf-8")
    assert formulas_in("shops.csv") == formulas_in("report.csv") == []
