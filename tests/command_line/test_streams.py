"""Standard input and output: pipes, full devices and terminals."""

import hashlib
import os
import pty
import subprocess
import unicodedata

import pytest
from helpers import (
    HEADER,
    RUSHING_CLOCK,
    cli,
    driver,
    example_drops,
    on_a_terminal,
    process_words,
    spawn,
    write,
)

import lineage


@pytest.mark.parametrize("data", [b"", b"a\r\n\xff"])
def test_digest_reads_standard_input(data):
    expected = f"{hashlib.sha256(data).hexdigest()}  -\n"
    assert spawn("digest", "-", input=data) == (0, expected, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no full device")
@pytest.mark.parametrize(
    ("words", "unbuffered"),
    [("digest drops", ""), ("verify shops.csv --json", "1"), ("--help", ""), ("--version", "1")],
)
def test_a_full_stdout(words, unbuffered):
    write("drops/a.csv", HEADER + "1,a,1,5\n")
    lineage.run("drops")
    with open("/dev/full", "wb") as full:
        done = subprocess.run(
            process_words(*words.split()),
            stdout=full,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            timeout=60,
        )
    (message,) = done.stderr.decode().splitlines()
    assert (done.returncode, message.startswith("error")) == (2, True)


def test_digest_escapes_names_only_on_a_terminal():
    controls = "\x1b\x07\x9b\u202e"
    name = write(f"a{controls}z.csv", "")
    screen, terminal = pty.openpty()
    try:
        subprocess.run(process_words("digest", name), stdout=terminal, check=True)
        shown = os.read(screen, 4096).decode()
    finally:
        os.close(screen)
        os.close(terminal)
    assert shown.startswith(hashlib.sha256(b"").hexdigest()) and "z.csv" in shown
    assert not set(controls) & set(shown)
    assert str(name) in cli("digest", name).out


def test_a_closed_pipe():
    write("a.csv", HEADER + "".join(f"{n},a,1,1\n" for n in range(5000)))
    reader, writer = os.pipe()
    os.close(reader)
    for words in (["run", "a.csv"], ["trace", "shops.csv", "--shop", "a", "--all"], ["--help"]):
        done = subprocess.run(process_words(*words), stdout=writer, stderr=subprocess.PIPE)
        assert (done.returncode in (0, 2), done.stderr) == (True, b"")
    os.close(writer)
    assert cli("verify", "shops.csv").code == 0


def test_progress_is_shown_on_a_terminal_only():
    script = driver(RUSHING_CLOCK)
    assert "reading" not in spawn("run", example_drops(), script=script).err
    assert b"reading drop 2 of 3" in on_a_terminal("run", "drops", script=script)


def test_control_characters_are_shown_escaped():
    write(
        "d/a\x1b[2J.csv", "order_id,shop,qty,amount,m\x07\n\x1b[31m,a\u202eb,1,1,\n2,a,1,\x9b1,\n"
    )
    commands = [
        "run d --bad-rows skip",
        "trace shops.csv --shop a\u202eb",
        "trace shops.csv",
        "probe shops.csv",
    ]
    text = "".join(
        outcome.out + outcome.err for outcome in (cli(*command.split()) for command in commands)
    )
    assert text.replace("\n", "").isprintable()
    assert all(escape in text for escape in ("\\x1b[2J", "\\x1b[31m", "\\u202e", "\\x9b", "\\x07"))


def test_tables_line_up_with_wide_characters():
    lineage.run(
        write("a.csv", HEADER + "注文一,s,1,1\nab,s,1,2\n주문,s,1,4\nq\u0323\u0307,s,1,8\n")
    )
    rows = [
        line
        for line in cli("trace", "shops.csv", "--shop", "s").out.splitlines()
        if "a.csv:" in line
    ]
    cells = {"注": 2, "文": 2, "一": 2, "주": 2, "문": 2}
    widths = {sum(cells.get(c, not unicodedata.combining(c)) for c in row) for row in rows}
    assert (len(rows), widths) == (4, {len("a.csv:2  ------  qty  amount  counted")})
