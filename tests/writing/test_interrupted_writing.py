"""Ctrl-C while the files are swapped in replaces all of them, or none."""

import itertools
import os
import signal

import pytest
from helpers import HEADER, cli, forked, snapshot, write

FILES = ["shops.csv", "shops.manifest.json", "rows.jsonl"]
WORDS = ["run", "a.csv", "--contract", "c.toml", "--conformed", "rows.jsonl"]


def signal_after_rename(step, number):
    replace, steps = os.replace, itertools.count()

    def replace_and_signal(*paths):
        replace(*paths)
        if next(steps) == step:
            os.kill(os.getpid(), number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.replace = replace_and_signal


@pytest.mark.parametrize("is_first_run", [False, True])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "kill"])
@pytest.mark.parametrize("step", range(len(FILES)))
def test_all_or_none(step, number, is_first_run):
    write("c.toml", 'required_columns = [{name = "amount", type = "decimal"}]')
    write("a.csv", HEADER + "1,a,1,5\n")
    if not is_first_run:
        assert cli(*WORDS).code == 0
    write("a.csv", HEADER + "1,a,1,7\n")
    before = snapshot()
    outcome = forked(*WORDS, before=lambda: signal_after_rename(step, number))
    after = snapshot()
    assert outcome.code == (2 if number == signal.SIGINT else -number)
    changed = [name for name in FILES if before.get(name) != after.get(name)]
    assert changed in ([], FILES)
    assert not changed or cli("verify", "shops.csv").code == 0
    assert not (changed and "nothing was" in outcome.err.lower())
    if number == signal.SIGINT:
        assert set(after) <= {*before, *FILES}
