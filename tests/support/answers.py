"""One drop, one run, and the parts of its answer that most tests look at."""

from helpers import cli, only, write


def run(text, *flags, name="a.csv"):
    """Write a drop into the folder d, and run the folder."""
    return cli("run", write(f"d/{name}", text).parent, *flags, "--json")


def ledger(outcome):
    """(rows, cents) of each fate that some row has."""
    assert outcome.code == 0, outcome.err
    fates = outcome.json["manifest"]["ledger"]
    return {
        fate: (sums["rows"], sums["amount_cents"]) for fate, sums in fates.items() if sums["rows"]
    }


def counted(outcome):
    return ledger(outcome).get("counted", (0, 0))[1]


def warnings(outcome):
    return [found["kind"] for found in outcome.json["findings"] if found["severity"] == "warn"]


def questions(report):
    """By kind. Of several questions of one kind, the last."""
    stops = [found for found in report["findings"] if found["severity"] == "stop"]
    return {found["kind"]: found for found in stops if "answers" in found}


def offers(question):
    """The total under each answer, by its words."""
    return {" ".join(one["arguments"]): one["amount_cents"] for one in question["answers"]}


def open_questions(outcome):
    return [found for found in outcome.json["findings"] if "answers" in found]


def asked(outcome):
    """The kind of each question, in the order asked."""
    return [question["kind"] for question in open_questions(outcome)]


def prices(outcome, kind):
    """The total under each answer to the one question of this kind."""
    assert outcome.code == 1, outcome.err
    return offers(only(outcome.json, kind))


def settled(outcome):
    """The total of a run that neither asks nor warns."""
    assert outcome.code == 0, outcome.err
    assert warnings(outcome) == []
    return counted(outcome)


def lets(*formulas):
    return [word for formula in formulas for word in ("--let", formula)]
