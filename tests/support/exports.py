"""Small drops, written in one line each."""

import pytest
from helpers import HEADER, cli, totals, write

import lineage

# The same four columns under other names make a drop an export.
EXPORT = "ref,till,units,paid"
MAPPED = ["--column=order_id=ref", "--column=shop=till", "--column=qty=units"]
MAPPED += ["--column=amount=paid"]


def save(*drops, header=HEADER):
    """Each drop is its rows, with spaces between them. They are named 1.csv, 2.csv and so on."""
    for number, rows in enumerate(drops, 1):
        write(f"d/{number}.csv", "\n".join([header.strip(), *rows.split(), ""]))
    return "d"


def run(*drops, header=HEADER, **options):
    return lineage.run(save(*drops, header=header), **options)


def attempt(*flags):
    """Run the saved drops on the command line, where a question is no exception."""
    return cli("run", "d", *flags, "--json")


def refusal(*drops, **options):
    """Its exit code, and all that it says."""
    with pytest.raises(lineage.LineageError) as caught:
        run(*drops, **options)
    return caught.value.exit_code, "\n".join(f["message"] for f in caught.value.findings)


def cents(path="shops.csv"):
    return {shop: figures[2] for shop, figures in totals(path).items()}


def fates(shop="a"):
    rows = lineage.trace("shops.csv", shop=shop)["rows"]
    return [row["fate"] for row in sorted(rows, key=lambda row: (row["file"], row["line"]))]
