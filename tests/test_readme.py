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
    """A run_id and a code hash change with every edit."""
    return re.sub(r"\b[0-9a-f]{16}\b|(?<=code )[0-9a-f]{12}", "...", text)


def test_examples():
    shutil.copytree(FIXTURES, "fixtures")
    shutil.copy(SCRIPT, ".")
    Path("bin").mkdir()
    Path("bin/python").symlink_to(os.path.realpath(sys.executable))
    env = os.environ | {"PATH": f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}"}

    env["SOURCE_DATE_EPOCH"] = "1775088000"  # 2026-04-02

    def shell(command):
        return subprocess.run(
            command, shell=True, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    for language, text in BLOCKS:
        if language == "console":
            for command, expected in re.findall(
                r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text
            ):
                assert without_code_hashes(shell(command).stdout.decode()) == without_code_hashes(
                    expected
                )
        elif language == "crontab":
            _, command = text.split("&& python3")
            assert shell(f"cp -R fixtures/won in && python {command}").returncode == 0
            shell("rm -rf in nightly night.*")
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


def test_every_kind_of_finding_is_in_the_manual():
    makers = r"(?:_finding|_data_error|_cannot_run|\.warning|_Concern)"
    kinds = re.findall(rf'{makers}\(\s*"(\w+)"', SCRIPT.read_text(encoding="utf-8"))
    assert len(kinds) > 80
    assert {kind for kind in kinds if f"`{kind}`" not in README} == set()
