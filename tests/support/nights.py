"""Ways to keep one run a night. Night 1 is 1 January 2026."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

from answers import questions
from helpers import HEADER, cli, totals, write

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


def sum_kept(*words):
    """Sum the kept folder into all.csv."""
    return cli("run", "kept", "--out", "all.csv", *words, "--json")


def asked(*words):
    """The questions that stop the sum of the kept folder, by kind."""
    done = sum_kept(*words)
    found = questions(done.json)
    assert done.code == (1 if found else 0), done.err
    return found


def settled(*words):
    """The whole amount of that sum, which must ask nothing."""
    done = sum_kept(*words)
    assert done.code == 0, done.err
    return sum(money().values())


def prices(question):
    """The whole amount under each answer."""
    return [answer["amount_cents"] / 100 for answer in question["answers"]]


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
