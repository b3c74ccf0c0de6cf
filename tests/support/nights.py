"""Ways to keep one run a night. Night 1 is 1 January 2026."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

from helpers import HEADER, totals, write

import lineage

LOG = Path("kept/.log.jsonl")


def moment(night, hour=2):
    return datetime(2026, 1, 1, hour, tzinfo=UTC) + timedelta(days=night - 1)


def at(night, hour=2):
    epoch = int(moment(night, hour).timestamp())
    return mock.patch.dict(os.environ, SOURCE_DATE_EPOCH=str(epoch))


def drop(orders):
    """A drop of the shop `a`, from whole amounts by order id."""
    return HEADER + "".join(f"{order},a,1,{amount}\n" for order, amount in orders.items())


def keep(night, content=None, name="orders.csv", *, paths="drops", hour=2, **options):
    """Deliver these orders or this text, if any, and keep that night's run."""
    if content is not None:
        write(Path(paths, name), drop(content) if isinstance(content, dict) else content)
    with at(night, hour):
        return lineage.run(paths, keep="kept", **options)


def run_id(report):
    return report["manifest"]["run_id"]


def folder(report):
    return Path("kept", run_id(report))


def listed(key, home="kept", **question):
    return [run[key] for run in lineage.trace(home, **question)["runs"]]


def money(output="all.csv"):
    """The whole amount of each shop."""
    return {shop: cents / 100 for shop, (_, _, cents) in totals(output).items()}


def warnings(report):
    return [found["kind"] for found in report["findings"] if found["severity"] == "warn"]


def notes(report):
    return " ".join(found["message"] for found in report["findings"] if found["severity"] == "note")
