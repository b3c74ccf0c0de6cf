"""The README's examples, run in order in one folder, and its reference held against the program."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import FIXTURES, ROOT, SCRIPT, cli

README = (ROOT / "README.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", README)


def without_code_hashes(text):
    """A run_id and a code hash change with every edit, and the interpreter's name varies."""
    return re.sub(
        r"(run_id +|run |code |kept/)[0-9a-f]{12,16}",
        r"\1...",
        re.sub(r"\S*python[\d.]* ", "python ", text),
    )


def test_examples():
    shutil.copytree(FIXTURES, "fixtures")
    shutil.copy(SCRIPT, ".")
    Path("bin").mkdir()
    Path("bin/python").symlink_to(os.path.realpath(sys.executable))
    env = os.environ | {"PATH": f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}"}

    def shell(command):
        return subprocess.run(
            command, shell=True, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    for language, text in BLOCKS:
        if language == "console":
            for command, expected in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text):
                assert without_code_hashes(shell(command).stdout.decode()) == without_code_hashes(
                    expected
                )
        elif "pyiceberg" in text:  # not a dependency of the tests
            compile(text, "README.md", "exec")
        elif language == "python":
            Path("example.py").write_text(text, encoding="utf-8")
            assert shell("python example.py").stdout == b""
        elif "pip install" not in text:
            assert shell(text).returncode == 0


def test_ci_calls_the_test_command():
    (command,) = [text for _, text in BLOCKS if "pytest" in text]
    assert command.strip() in (ROOT / ".ci/run").read_text(encoding="utf-8")


def test_every_flag_is_in_the_manual():
    helps = "".join(
        cli(command, "--help").out for command in ("digest", "run", "verify", "trace", "probe")
    )
    assert {flag for flag in re.findall(r"--[a-z-]+", helps) if flag not in README} == {"--help"}
