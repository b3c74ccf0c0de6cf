"""Real processes under real faults: no drop and no earlier good output may be damaged."""

import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from helpers import (
    FIXTURES,
    HEADER,
    RUSHING_CLOCK,
    cli,
    die_at_write,
    driver,
    edited_script,
    example_drops,
    forked,
    kinds,
    on_a_terminal,
    process_words,
    snapshot,
    spawn,
    totals,
    write,
)
from internals import WHEN_SUMMING, wrap

import lineage


def at_the_second_drop(patch, action):
    def read(original, source, **options):
        if source.name.endswith("02.csv"):
            action()
        return original(source, **options)

    wrap(patch, "read a drop", read)


def use_forks():
    multiprocessing.set_start_method("fork", force=True)


def temporaries():
    return list(Path().rglob("*.tmp"))


def test_a_kill_at_each_step_of_writing(scratch, monkeypatch):
    again = ["run", "drops", "--min-qty", "2", "--keep", "kept"]
    again += ["--contract", FIXTURES / "contract.toml", "--conformed", "rows.jsonl"]
    caught = 0
    for step in itertools.count():
        (scratch / str(step)).mkdir()
        monkeypatch.chdir(scratch / str(step))
        lineage.run(example_drops(), keep="kept")
        drops, old = snapshot("drops"), totals()
        if forked(*again, before=partial(die_at_write, step)).code == 0:
            break
        after_kill, verified = totals(), cli("verify", "shops.csv").code
        assert all(lineage.verify(home / "shops.csv")["ok"] for home in Path("kept").glob("[!.]*"))
        assert verified == 1 or (verified, after_kill) == (0, old)
        caught += verified
        assert (cli(*again).code, cli("verify", "shops.csv").code) == (0, 0)
        assert after_kill in (old, totals())
        assert (snapshot("drops"), temporaries()) == (drops, [])
    assert step > 10
    assert caught == 2  # after the first and after the second of the three renames


@pytest.mark.parametrize("flags", [[], ["--keep", "kept"]])
def test_a_write_that_fails_leaves_the_previous_pair(flags):
    lineage.run(example_drops())
    before = snapshot()
    outcome = forked(
        "run",
        "drops",
        "--min-qty",
        "2",
        *flags,
        before=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
    )
    assert (outcome.code, snapshot(), temporaries()) == (2, before, [])
    assert "cannot be written" in outcome.err


def test_a_rename_that_fails_undoes_the_earlier_one(monkeypatch):
    lineage.run(example_drops())
    before, replace = snapshot(), os.replace

    def refuse_the_output(source, target):
        if target.endswith("shops.csv"):
            raise PermissionError(13, "open in a spreadsheet")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse_the_output)
    assert (cli("run", "drops", "--min-qty", "2").code, snapshot()) == (2, before)


def test_racing_runs_leave_one_runs_pair():
    # Each run dawdles between its renames, the later ones less, which mixes unlocked files.
    def race(n):
        replace = os.replace
        os.replace = lambda *names: (replace(*names), time.sleep(0.3 - n / 20))
        sys.exit(cli("run", "drops", "--keep", "kept", "--min-qty", n).code)

    example_drops()
    racers = [multiprocessing.get_context("fork").Process(target=race, args=[n]) for n in range(6)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 6
    runs = list(Path("kept").glob("[!.]*"))
    assert (cli("verify", "shops.csv").code, temporaries(), len(runs)) == (0, [], 6)


@pytest.mark.parametrize(
    "flags",
    [
        ["--out", "drops/orders-2026-03-01.csv"],
        ["--out", "link.csv"],
        ["--out", "notes.txt"],
        ["--out", "drops"],
        ["--out", "new/"],
        ["--out", os.devnull],
        ["--out", "shops.tsv"],  # its manifest would be that of shops.csv
        ["--out", "app.csv"],
        ["--out", "x.manifest.json"],
        ["--contract", FIXTURES / "contract.toml", "--conformed", "drops/orders-2026-03-01.csv"],
        ["--contract", FIXTURES / "contract.toml", "--conformed", "shops.csv"],
    ],
)
def test_only_an_earlier_output_is_replaced(flags):
    lineage.run(example_drops())
    Path("link.csv").symlink_to("drops/orders-2026-03-01.csv")
    write("notes.txt", "mine")
    write("app.manifest.json", '{"name": "a web app"}')
    before = snapshot()
    assert (cli("run", "drops", *flags).code, snapshot()) == (2, before)


@pytest.mark.parametrize(
    ("output", "manifest"),
    [("", ""), ("shop,orders,qty,amount_cents\nold,1,1,1\n", '{"manifest_version": 1, "ru')],
)
def test_what_is_empty_or_damaged_is_replaced(output, manifest):
    write("shops.csv", output).chmod(0o600)
    write("shops.manifest.json", manifest)
    assert (cli("run", example_drops()).code, cli("verify", "shops.csv").code) == (0, 0)
    assert Path("shops.csv").stat().st_mode & 0o777 == 0o600


def test_outputs_inside_the_drop_folder_are_not_read():
    options = {
        "contract": FIXTURES / "contract.toml",
        "conformed": "drops/rows.jsonl",
        "keep": "drops/kept",
    }
    first = lineage.run(example_drops(), out="drops/shops.csv", **options)
    for paths in ("drops", sorted(Path("drops").glob("*.*"))):
        again = lineage.run(paths, out="drops/shops.csv", **options)
        assert (again["manifest"]["run_id"], again["findings"]) == (
            first["manifest"]["run_id"],
            first["findings"],
        )
    assert len(lineage.run("drops", out="drops/other.csv")["manifest"]["inputs"]) == 3
    assert lineage.verify("drops/shops.csv")["findings"] == []


def test_a_closed_pipe():
    write("a.csv", HEADER + "".join(f"{n},a,1,1\n" for n in range(5000)))
    reader, writer = os.pipe()
    os.close(reader)
    for words in (["run", "a.csv"], ["trace", "shops.csv", "--shop", "a", "--all"], ["--help"]):
        done = subprocess.run(process_words(*words), stdout=writer, stderr=subprocess.PIPE)
        assert (done.returncode in (0, 2), done.stderr) == (True, b"")
    os.close(writer)
    assert cli("verify", "shops.csv").code == 0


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
    setting = f"    import multiprocessing\n    multiprocessing.set_start_method({method!r})\n"
    script = edited_script(entry, entry + setting)
    words = ["run", example_drops(), "--json", "--jobs"]
    alone = cli(*words, 1, script=script)
    assert (alone.code, spawn(*words, 2, script=script)) == (0, alone)


def test_progress_is_shown_on_a_terminal_only():
    script = driver(RUSHING_CLOCK)
    assert "reading" not in spawn("run", example_drops(), script=script).err
    assert b"reading drop 2 of 3" in on_a_terminal("run", "drops", script=script)
