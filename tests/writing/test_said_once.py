"""What holds for many columns or many drops is said once."""

import pytest
from helpers import cli, totals, write


def test_the_files_columns_are_listed_once_however_many_are_missing():
    outcome = cli("run", write("a.csv", "Beleg,Laden,Menge,Betrag,Zebra\n1,a,1,5,x\n"))
    assert (outcome.code, outcome.err.count("Zebra")) == (1, 1)
    assert all(role in outcome.err for role in ("order_id", "shop", "qty", "amount"))


def test_the_same_columns_are_listed_once_for_all_drops():
    for day in range(1, 6):
        write(f"d/{day}.csv", f"order_id,shop,qty,Betrag,Zebra\n{day},a,1,5,x\n")
    outcome = cli("run", "d")
    assert (outcome.code, outcome.err.count("Zebra")) == (1, 1)


@pytest.mark.parametrize(("aliases", "lines"), [('["state"]', 0), ("[]", 1)])
def test_a_renamed_column_is_not_mentioned_for_each_drop(aliases, lines):
    for day in range(1, 6):
        write(f"d/{day}.csv", f"order_id,shop,qty,amount,state\n{day},a,1,5,paid\n")
    contract = f'required_columns = [{{name = "status", aliases = {aliases}}}]\n'
    contract += 'on_change = {rename_column = "warn"}'
    outcome = cli("run", "d", "--contract", write("c.toml", contract))
    assert totals() == {"a": (5, 5, 2500)}
    assert sum("state" in line for line in (outcome.out + outcome.err).splitlines()) == lines
