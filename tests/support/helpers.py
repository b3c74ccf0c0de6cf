"""Ways to drive lineage.py, and to make and damage its files."""

import contextlib
import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import lineage

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "lineage.py"
FIXTURES = ROOT / "fixtures"
HEADER = "order_id,shop,qty,amount\n"


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*words):
    """Run a command in this process."""
    out, err = (
        io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2)
    )
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = lineage._main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
    return checked(code, out.buffer.getvalue(), err.buffer.getvalue())


def spawn(*words, script=SCRIPT, env=None, **options):
    """Run a command in a process of its own."""
    command = [sys.executable, script, *map(str, words)]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | (env or {}), timeout=120, **options
    )
    return checked(done.returncode, done.stdout, done.stderr)


def checked(code, out, err):
    outcome = Outcome(code, out.decode(errors="surrogateescape"), err.decode())
    assert "Traceback" not in outcome.err
    assert "has a bug" not in outcome.err
    return outcome


def driver(code):
    """A script that runs the command line after this code has had its way with the process."""
    prelude = f"import os, signal, sys\nsys.path.insert(0, {str(ROOT)!r})\nimport lineage\n"
    return write(
        "driver.py", f"{prelude}{code}\nif __name__ == '__main__':\n    sys.exit(lineage._main())\n"
    )


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def example_drops():
    return shutil.copytree(FIXTURES / "drops", Path("drops"))


def rewrite(path, old, new):
    """Edit a file in place, and keep its modification time."""
    path = Path(path)
    times, mode, data = path.stat(), path.stat().st_mode, path.read_bytes()
    assert old.encode() in data
    path.chmod(0o644)
    path.write_bytes(data.replace(old.encode(), new.encode(), 1))
    path.chmod(mode)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def edited_script(old, new):
    source = SCRIPT.read_text(encoding="utf-8")
    assert source.count(old) == 1
    return write("edited/lineage.py", source.replace(old, new))


@contextlib.contextmanager
def editing_manifest(path="shops.manifest.json"):
    manifest = json.loads(Path(path).read_bytes())
    yield manifest
    write(path, json.dumps(manifest))


def totals(path="shops.csv"):
    with open(path, encoding="utf-8", newline="") as file:
        return {shop: tuple(map(int, figures)) for shop, *figures in list(csv.reader(file))[1:]}


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


def only(report, kind):
    (finding,) = [finding for finding in report["findings"] if finding["kind"] == kind]
    return finding


def snapshot(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
