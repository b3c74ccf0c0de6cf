"""The READMEs: their examples, their links and their size.

Each README runs from top to bottom in a folder of its own, which stands for a fresh clone:

console   `$ command` lines, each followed by its stderr and stdout. A line of `...` stands for any
          number of lines. A command must exit 0, unless the next one is `echo $?`.
          A block that runs a program of fixtures/table/ is skipped without PyIceberg.
python    is executed.
crontab   the command after `&&` must exit 0.

With UPDATE_EXAMPLES=1, output that differs is rewritten in place, and the `...` lines stay.
"""

import contextlib
import difflib
import importlib.util
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import lineage

ROOT = Path(__file__).resolve().parent.parent
README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("fixtures/**/*.md"), *ROOT.glob("tests/**/*.md")])
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
EXAMPLE = re.compile(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)")
GAP = re.compile(r"(?m)^( *\.\.\.\n)")
OUR_COMMAND = re.compile(r"(?:(\w+)=(\S+) )?python3 lineage\.py (.*?)(?: > (\S+))?")
NEEDS_PYICEBERG = re.compile(r"(?m)^\$ python fixtures/table/")
HAS_PYICEBERG = all(map(importlib.util.find_spec, ["fastavro", "pyarrow", "pyiceberg"]))
TEST_COMMAND = "python3 -m venv .venv && .venv/bin/pip install -q pytest && .venv/bin/pytest -q"

each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix()
)


def read(page):
    return page.read_text(encoding="utf-8")


def execute(command):
    """A command's exit code and what a terminal shows. Only other programs get a process."""
    if command.startswith("export "):
        variable, _, value = command.removeprefix("export ").partition("=")
        os.environ[variable] = value
        return 0, ""
    ours = OUR_COMMAND.fullmatch(command.replace("\\\n", ""))
    if not ours:
        done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return done.returncode, done.stdout.decode()
    variable, value, words, target = ours.groups()
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with contextlib.ExitStack() as stack:
        if variable:
            stack.enter_context(pytest.MonkeyPatch.context()).setenv(variable, value)
        out = stack.enter_context(open(target, "w", encoding="utf-8")) if target else terminal
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(terminal):
            code = lineage._main(shlex.split(words))
    return code, terminal.buffer.getvalue().decode()


def matches(shown, output):
    pattern = r"(?:.*\n)*?".join(map(re.escape, GAP.split(shown)[::2]))
    return re.fullmatch(pattern, output) is not None


def refreshed(shown, output):
    """`shown`, with each passage between its gaps replaced by the likest lines of the output."""
    if matches(shown, output):
        return shown
    parts = GAP.split(shown)
    if len(parts) == 1:
        return output
    rest = output.splitlines(keepends=True)
    for index in range(0, len(parts), 2):
        length = parts[index].count("\n")
        last_start = max(len(rest) - length, 0)
        if index == 0:
            start = 0
        elif index == len(parts) - 1:
            start = last_start
        else:
            passages = ["".join(rest[at : at + length]) for at in range(last_start + 1)]
            (likest,) = difflib.get_close_matches(parts[index], passages, n=1, cutoff=0)
            start = passages.index(likest)
        parts[index] = "".join(rest[start : start + length])
        rest = rest[start + length :]
    return "".join(parts)


def replayed_console(text):
    assert text.startswith("$ ")
    examples = EXAMPLE.findall(text)
    next_commands = [command for command, _ in examples[1:]] + [None]
    code, replay = 0, ""
    for (command, shown), next_command in zip(examples, next_commands, strict=True):
        if command == "echo $?":
            assert shown == f"{code}\n"  # an exit code is promised, so it is never refreshed
            output = shown
        else:
            code, output = execute(command)
            assert code == 0 or next_command == "echo $?", f"{command}\n{output}"
        replay += f"$ {command}\n{refreshed(shown, output)}"
    return replay


def replayed(block):
    """Run a fenced block, and return it as it should read."""
    language, text = block.groups()
    if NEEDS_PYICEBERG.search(text) and not HAS_PYICEBERG:
        return block[0]
    if language == "console":
        text = replayed_console(text)
    elif language == "python":
        exec(text, {"__name__": "__main__"})
    elif language == "crontab":
        code, output = execute(text.partition(" && ")[2].strip())
        assert code == 0, output
    else:
        assert text.strip() == TEST_COMMAND, "no test runs this block"
    return f"```{language}\n{text}```"


@each_page
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fixtures").symlink_to(ROOT / "fixtures")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with mock.patch.dict(os.environ):  # which undoes each `export`
        replay = BLOCK.sub(replayed, read(page))
    if os.environ.get("UPDATE_EXAMPLES") == "1" and replay != read(page):
        page.write_bytes(replay.encode())
    assert read(page) == replay, "to rewrite the shown output, set UPDATE_EXAMPLES=1"
    if NEEDS_PYICEBERG.search(replay) and not HAS_PYICEBERG:
        pytest.skip("its other examples need PyIceberg")


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("", "one\ntwo 2\nthree\n"),
        ("...\n", "...\n"),
        ("one\n...\ntwo 2\n...\n", "one\n...\ntwo 2\n...\n"),
        ("...\ntwo 3\n  ...\n", "...\ntwo 2\n  ...\n"),
        ("two 2\n...\n", "one\n...\n"),
        ("...\ntwo 2\n", "...\nthree\n"),
    ],
)
def test_only_output_that_differs_is_refreshed(shown, expected):
    assert refreshed(shown, "one\ntwo 2\nthree\n") == expected


@each_page
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", read(page)):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", read(path).lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_worked_example():
    for page in ROOT.glob("fixtures/*/README.md"):
        assert f"]({page.relative_to(ROOT).as_posix()}" in read(README)


def test_the_manual_is_short():
    assert len(read(README).splitlines()) <= 300
    assert README.stat().st_size <= 20_000
    assert sum(page.stat().st_size for page in PAGES) < 48_000


def test_ci_calls_the_test_command():
    assert TEST_COMMAND in read(README)
    assert TEST_COMMAND in read(ROOT / ".ci/run")
