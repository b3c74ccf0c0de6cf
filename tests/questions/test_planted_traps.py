"""Random sales whose total is known, written down in ways that invite a wrong one."""

import random

import pytest
from answers import counted, open_questions, settled
from exports import MAPPED, attempt
from helpers import cli, rounds, write

MAY = ["--period", "2026-05"]


class Export:
    """Two drops of honest sales. A trap changes how they are written, and never the truth."""

    def __init__(self, rng):
        self.rng = rng
        self.flags = list(MAPPED)
        self.header = {}  # other names for columns
        self.names = ["1.csv", "2.csv"]
        self.drops = [
            [self.sale(f"{100 * day + n}", day) for n in range(rng.randint(4, 7))] for day in (1, 2)
        ]
        self.truth = sum(row["paid"] for row in self.rows())

    def sale(self, ref, day=2, **cells):
        units = self.rng.randint(2, 4)
        row = {"ref": ref, "till": self.rng.choice(["Harbor", "Quay"]), "units": units}
        row |= {"paid": units * self.rng.randint(500, 9000), "order_date": f"2026-05-1{day}"}
        return row | cells

    def rows(self):
        return [row for drop in self.drops for row in drop]

    def insert(self, row):
        drop = self.rng.choice(self.drops)
        drop.insert(self.rng.randint(1, len(drop) - 1), row)

    def give_all(self, **cells):
        for row in self.rows():
            row |= cells

    def save(self):
        def text(name, cell):
            is_money = name in ("paid", "fee", "refunded") and isinstance(cell, int)
            return f"{cell / 100:.2f}" if is_money else str(cell)

        for file, rows in zip(self.names, self.drops, strict=True):
            lines = [[self.header.get(name, name) for name in rows[0]]]
            lines += [[text(name, row[name]) for name in rows[0]] for row in rows]
            write(f"d/{file}", "".join(",".join(line) + "\n" for line in lines))


def line_items(export):
    for drop in export.drops:
        drop[1] |= {"ref": drop[0]["ref"], "till": drop[0]["till"]}


def a_correction(export):
    right = export.rng.choice(export.drops[0])
    export.drops[1].insert(1, dict(right))
    right["paid"] += 700


def shops_count_their_own_ids(export):
    one, other = export.drops[0][0], export.drops[1][0]
    other |= {"ref": one["ref"], "till": "Pier"}


def ids_start_again(export):
    for old, new in zip(*export.drops, strict=False):
        new |= {"ref": old["ref"], "till": old["till"]}


def items_sent_again(export):
    line_items(export)
    export.drops[1][:0] = map(dict, export.drops[0][:2])


def no_ids_and_an_overlap(export):
    export.drops[1][:0] = map(dict, export.drops[0][-2:])
    export.give_all(ref="")
    export.flags += ["--fill", "ref={row}"]


def respelt_ids(export):
    row = export.rng.choice(export.drops[0])
    export.drops[1].insert(1, row | {"ref": export.rng.choice(["00{}", "{}.0"]).format(row["ref"])})


def names_that_give_no_order(export):
    a_correction(export)
    export.names = ["april.csv", "may.csv"]


def the_total_on_each_row(export):
    for drop in export.drops:
        drop[:] = [row | {"units": units} for row in drop for units in (1, 2)]


def negative_fees(export):
    for row in export.rows():
        fee = export.rng.randint(1, 99)
        row |= {"paid": row["paid"] + fee, "fee": -fee}
    export.flags += ["--subtract", "fee"]


def a_state_on_the_first_line(export):
    export.give_all(state="ok")
    export.drops[0][1:1] = [export.sale("x", state="test"), export.sale("x", state="")]
    export.flags += ["--duplicates", "sum", "--exclude", "state=test"]


def a_misspelt_filter(export):
    export.give_all(state="ok")
    export.insert(export.sale("x", state="internal"))
    export.flags += ["--exclude", "state=internl"]


def a_return(export):
    export.drops[0][0]["paid"] += 300
    export.insert(export.sale("x", units=-1, paid=export.rng.choice([300, -300])))


def postage_without_a_qty(export):
    export.rng.choice(export.rows())["units"] = 0


def failed_payments(export):
    export.give_all(state="paid")
    for ref in "xy":
        export.insert(
            export.sale(ref, state=export.rng.choice(["Failed", "voided", "取消", "취소"]))
        )


def a_refund_with_positive_money(export):
    export.give_all(state="sale")
    export.drops[0][0]["paid"] += 300
    export.insert(export.sale("x", paid=300, state="refund"))
    export.insert(export.sale("y", state="failed"))


def a_payout(export):
    export.give_all(state="sale")
    export.insert(export.sale("x", paid=-export.truth // 2, state="payout"))


def refunds_in_a_column(export):
    export.give_all(refunded=0)
    row = export.rng.choice(export.rows())
    row |= {"paid": row["paid"] + 250, "refunded": 250}


def unit_prices(export):
    for row in export.rows():
        row["paid"] //= row["units"] or 1
    export.header["paid"] = "price"
    export.flags.append("--column=amount=price")


def another_currency(export):
    export.give_all(money="GBP")
    export.insert(export.sale("x", money="SEK"))


def yen(export):
    for row in export.rows():
        row |= {"paid": str(row["paid"]), "currency": "JPY"}


def a_totals_row(export):
    drop = export.drops[1]
    total = sum(row["paid"] for row in drop) + export.rng.choice([0, 1, 5000])
    drop.insert(export.rng.choice([0, len(drop)]), export.sale("Total", paid=total))


def times_in_two_zones(export):
    export.give_all(order_date="2026-05-12T10:00+09:00")
    export.drops[0][0]["order_date"] = "2026-04-30T20:00Z"
    export.flags += MAY


def times_in_utc_with_no_offset(export):
    export.drops[0][0]["order_date"] = "2026-04-30T20:00"
    export.flags += [*MAY, "--timezone", "+09:00"]


def an_unread_drop(export):
    export.names[1] = export.rng.choice(["2.txt", "late/2.csv"])


TRAPS = [
    *[line_items, a_correction, shops_count_their_own_ids, ids_start_again, items_sent_again],
    *[no_ids_and_an_overlap, respelt_ids, names_that_give_no_order, the_total_on_each_row],
    *[negative_fees, a_state_on_the_first_line, a_misspelt_filter, a_return],
    *[postage_without_a_qty, failed_payments, a_refund_with_positive_money, a_payout],
    *[refunds_in_a_column, unit_prices, another_currency, yen, a_totals_row],
    *[times_in_two_zones, times_in_utc_with_no_offset, an_unread_drop],
]


def planted(seed, *traps):
    export = Export(random.Random(seed))
    for trap in traps:
        trap(export)
    export.save()
    return export


def reachable_totals(flags, depth=3):
    """The total of each run that some chain of shown answers leads to."""
    outcome = attempt(*flags)
    if outcome.code == 0:
        yield settled(outcome)
    elif depth:
        for answer in open_questions(outcome)[0]["answers"]:
            yield from reachable_totals([*flags, *answer["arguments"]], depth - 1)


@pytest.mark.parametrize("seed", rounds(2, 20))
def test_honest_sales_raise_nothing(seed):
    export = planted(seed)
    assert settled(attempt(*export.flags)) == export.truth


@pytest.mark.parametrize("trap", TRAPS)
@pytest.mark.parametrize("seed", rounds(2, 20))
def test_a_trap_gives_the_true_total_or_a_question_that_leads_to_it(seed, trap):
    export = planted(f"{seed} {trap.__name__}", trap)
    outcome = attempt(*export.flags)
    if outcome.code == 0:
        assert settled(outcome) == export.truth
    else:
        assert export.truth in reachable_totals(export.flags)


@pytest.mark.parametrize("trap", TRAPS)
@pytest.mark.parametrize("seed", rounds(1, 20))
def test_every_answer_gives_the_total_that_it_states(seed, trap):
    # A second trap puts other doubts beside the first. They keep their default readings.
    rng = random.Random(f"{seed} {trap.__name__}")
    other = rng.choice([line_items, a_correction, postage_without_a_qty, an_unread_drop])
    export = planted(rng.random(), *{other} - {trap}, trap)
    questions = open_questions(attempt(*export.flags))
    assert questions
    for question in questions:
        for answer in question["answers"]:
            words = [*export.flags, *answer["arguments"]]
            outcome = attempt(*words)
            allowing = [f"--allow={left['kind']}" for left in open_questions(outcome)]
            if allowing:
                outcome = attempt(*words, *allowing)
            assert counted(outcome) == answer["amount_cents"], words


def test_the_shown_answers_lead_to_the_totals_of_a_real_shop(public):
    roles = ["order_id=InvoiceNo", "shop=Country", "qty=Quantity", "amount=UnitPrice"]
    words = ["run", public / "online-retail", "--json", *(f"--column={role}" for role in roles)]
    meant = [["--duplicates", "sum"], ["--min-qty", "none"], ["--unit-price"]]
    for question in open_questions(cli(*words)):
        (chosen,) = [one["arguments"] for one in question["answers"] if one["arguments"] in meant]
        words += chosen
    assert settled(cli(*words)) == 10484284
    with open("shops.csv", "rb") as output:
        assert output.read() == (public / "online-retail.expected.csv").read_bytes()
