"""Worker processes: Ctrl-C, deaths, and each way of starting them."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest
from helpers import (
    HEADER,
    cli,
    driver,
    edited_script,
    example_drops,
    forked,
    kinds,
    spawn,
    write,
)
from internals import WHEN_SUMMING, wrap


def at_the_second_drop(patch, action):
    def read(original, source, *rest):
        if source.name.endswith("02.csv"):
            action()
        return original(source, *rest)

    wrap(patch, "read a drop", read)


def use_forks():
    multiprocessing.set_start_method("fork", force=True)


# A background job inherits a Ctrl-C that is ignored.
AT_A_TERMINAL = """
if __name__ == "__main__":
    import multiprocessing
    multiprocessing.set_start_method({!r})
    signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ctrl_c(method):
    press = WHEN_SUMMING.format("os.killpg(0, signal.SIGINT)")
    script = driver(AT_A_TERMINAL.format(method) + press)
    outcome = spawn(
        "run", example_drops(), "--jobs", "2", "--json", script=script, start_new_session=True
    )
    assert (outcome.code, kinds(outcome.json), Path("shops.csv").exists()) == (
        2,
        ["interrupted"],
        False,
    )


def test_a_worker_that_is_still_starting_leaves_ctrl_c_to_the_parent():
    script = driver(
        AT_A_TERMINAL.format("spawn") + "else:\n    os.kill(os.getpid(), signal.SIGINT)"
    )
    assert spawn("run", example_drops(), "--jobs", "2", script=script).code == 0


def test_a_dead_worker_is_an_error(monkeypatch):
    at_the_second_drop(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGKILL))
    outcome = forked("run", example_drops(), "--jobs", "2", "--json", before=use_forks)
    assert (outcome.code, kinds(outcome.json), Path("shops.csv").exists()) == (
        2,
        ["worker_died"],
        False,
    )


def test_workers_do_not_outlive_a_killed_parent():
    for day in range(8):  # enough to fill the workers' pipes
        write(f"d/{day}.csv", HEADER + "".join(f"{day}-{n},a,1,1\n" for n in range(12_000)))
    script = driver(WHEN_SUMMING.format("os.kill(os.getpid(), signal.SIGKILL)"))
    # The workers hold the captured stdout open, so spawn returns only once they have ended.
    assert spawn("run", "d", "--jobs", "2", script=script).code == -signal.SIGKILL


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_where_processes_are_not_forked(method, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    # As a script, since its workers must find their functions in a file that is not imported.
    entry = '\nif __name__ == "__main__":\n'
    setting = "    import multiprocessing as m\n    m.set_start_method(os.environ['METHOD'])\n"
    monkeypatch.setenv("METHOD", method)
    script = edited_script(entry, entry + setting)
    words = ["run", example_drops(), "--json", "--jobs"]
    alone = cli(*words, 1, script=script)
    assert (alone.code, spawn(*words, 2, script=script)) == (0, alone)
