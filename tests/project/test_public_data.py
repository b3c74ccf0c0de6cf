"""Checks against public files, which tests/README.md lists.

They skip unless LINEAGE_PUBLIC_DATA names a folder with these, none of which is in the repository:

supermarket/supermarket_sales.csv
    plotly/datasets (MIT)
online-retail/2010-12-01.csv, 2010-12-02.csv
    UCI Online Retail, by day, from databricks/Spark-The-Definitive-Guide (Apache-2.0)
supermarket.expected.csv, online-retail.expected.csv
    their totals, computed with DuckDB in decimal arithmetic
csv-spectrum/
    max-mapper/csv-spectrum 2.0.0 (BSD-2-Clause)
workbooks/
    the test files of dilshod/xlsx2csv (MIT), each beside the cells that openpyxl finds in it
iceberg-orders.metadata.json
    the metadata of an orders table, written by PyIceberg 0.12
orders.yml
    a YAML contract from a public article on data contracts
"""

import csv
import json
import shlex
from decimal import Decimal
from pathlib import Path

import pytest
from helpers import cli, kinds, only, totals, write
from internals import cells_of_workbook, columns_of_text
from workbooks import column_letters

import lineage

OPTIONS = {
    "supermarket": "--round half-up --column 'order_id=Invoice ID' --column shop=Branch "
    "--column qty=Quantity --column amount=Total",
    "online-retail": "--duplicates sum --unit-price --min-qty none --column order_id=InvoiceNo "
    "--column shop=Country --column qty=Quantity --column amount=UnitPrice",
}


@pytest.mark.parametrize("name", OPTIONS)
def test_real_orders_give_the_expected_bytes(public, name):
    assert cli("run", public / name, *shlex.split(OPTIONS[name])).code == 0
    expected = (public / f"{name}.expected.csv").read_bytes()
    assert Path("shops.csv").read_bytes() == expected
    assert cli("verify", "shops.csv").code == 0
    shop, *_, cents = expected.decode().splitlines()[-1].split(",")
    assert lineage.trace("shops.csv", shop=shop)["totals"]["amount_cents"] == int(cents)
    report = lineage.probe("shops.csv")
    assert (report["undeclared"], report["unconfirmed"]) == ([], [])


def test_csv_spectrum(public):
    samples = sorted((public / "csv-spectrum").glob("*.csv"))
    assert len(samples) == 11
    for sample in samples:
        expected = json.loads(sample.with_suffix(".json").read_bytes())
        assert columns_of_text(sample, next(iter(expected[0]))) == {
            name: [row[name] for row in expected] for name in expected[0]
        }


def test_a_contract_drafted_from_one_real_day(public):
    first, second = sorted((public / "online-retail").iterdir())
    flags = shlex.split(OPTIONS["online-retail"])
    flags += [
        "--contract",
        write("c.toml", cli("probe", first, "--draft-contract", *flags).out),
        "--json",
    ]
    assert kinds(cli("run", second, *flags).json) == []
    header, *rows = csv.reader(second.read_text(encoding="utf-8").splitlines())
    with open("pence.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [header, *([*row[:5], Decimal(row[5]) * 100, *row[6:]] for row in rows)]
        )
    outcome = cli("run", "pence.csv", *flags)
    assert (outcome.code, kinds(outcome.json)) == (1, ["change_unit"])


def test_drops_of_different_ages_conform_to_a_real_table(public):
    table = public / "iceberg-orders.metadata.json"
    order = {"shop": "a", "qty": 1, "amount": "5.00"}
    write("drops/1.csv", "order_id,shop,qty,amount\n1,a,1,5\n")
    write(
        "drops/2.jsonl",
        json.dumps(order | {"order_id": 2, "buyer": {"id": "42"}, "items": [{"sku": "x"}]}) + "\n",
    )
    write(
        "drops/3.jsonl",
        json.dumps(
            order | {"order_id": 3, "buyer": {"region": "KR", "tier": "gold"}, "stock": {"7": "1"}}
        )
        + "\n",
    )
    report = lineage.run("drops", contract=table, conformed="rows.jsonl", keep="kept")
    assert [(f["kind"], f["column"], f["rows"]) for f in report["findings"]] == [
        ("dropped_field", "buyer.tier", 1)
    ]
    blank = order | {"buyer": None, "items": None, "stock": None}
    assert list(map(json.loads, Path("rows.jsonl").read_bytes().splitlines())) == [
        blank | {"order_id": "1"},
        blank
        | {
            "order_id": "2",
            "buyer": {"id": 42, "region": None},
            "items": [{"sku": "x", "grams": None}],
        },
        blank
        | {
            "order_id": "3",
            "buyer": {"id": None, "region": "KR"},
            "stock": [{"key": 7, "value": 1}],
        },
    ]
    wider = json.loads(table.read_bytes())
    wider["schemas"][1]["fields"][4]["type"]["fields"].append(
        {"id": 15, "name": "tier", "type": "string", "required": False}
    )
    contract = write("wider.metadata.json", json.dumps(wider))
    assert (
        lineage.run(
            Path(report["paths"]["kept"], "drops"), contract=contract, conformed="rows.jsonl"
        )["findings"]
        == []
    )
    assert json.loads(Path("rows.jsonl").read_bytes().splitlines()[2])["buyer"]["tier"] == "gold"


def test_workbooks_saved_by_several_programs(public):
    samples = sorted((public / "workbooks").glob("*.xlsx"))
    assert len(samples) == 11
    for sample in samples:
        found = {
            name: {f"{column_letters(place)}{line}": cell for (place, line), cell in cells.items()}
            for name, cells in cells_of_workbook(sample).items()
        }
        expected = {
            name: {at: cell.removesuffix("T00:00:00") for at, cell in cells.items()}
            for name, cells in json.loads(sample.with_suffix(".json").read_bytes()).items()
        }
        if sample.name == "float2.xlsx":  # two of its formats fill a number with zeros
            for at, width in {"A1": 8, "B1": 16}.items():
                expected["Sheet2"][at] = expected["Sheet2"][at].zfill(width)
        assert found == expected, sample.name


def test_a_published_yaml_contract_runs_unchanged(public):
    header = "order_id,shop,qty,amount,order_date,status\n"
    rows = [f"{n},a,1,300,2026-09-01,paid\n" for n in range(5000)]
    flags = ["--contract", public / "orders.yml", "--decimals", 0, "--json"]
    report = cli("run", write("a.csv", header + "".join(rows)), *flags).json
    assert (kinds(report), totals()) == ([], {"a": (5000, 5000, 5000 * 300)})
    _, _, amount, status = report["manifest"]["params"]["contract"]["required_columns"]
    assert (amount["unit"], amount["min"], len(status["allowed"])) == ("JPY", 0, 4)
    outcome = cli("run", write("b.csv", header + "".join(rows[1:])), *flags)
    assert (outcome.code, only(outcome.json, "row_count")["severity"]) == (1, "stop")
