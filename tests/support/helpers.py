"""Ways to drive lineage.py, and to make and damage its files."""

import ast
import contextlib
import csv
import functools
import hashlib
import io
import itertools
import json
import os
import pickle
import pty
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from internals import MAIN

import lineage

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "lineage.py"
FIXTURES = ROOT / "fixtures"
HEADER = "order_id,shop,qty,amount\n"
# For a driver: a second passes at each look at the clock.
RUSHING_CLOCK = "import itertools, time\ntime.monotonic = itertools.count().__next__"
THOROUGH = bool(os.environ.get("LINEAGE_THOROUGH"))


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def sized(quick, thorough):
    """How large an input is, without and with LINEAGE_THOROUGH=1."""
    return thorough if THOROUGH else quick


def rounds(quick, thorough):
    """The seeds or turns of a random test. LINEAGE_THOROUGH=1 continues the same sequence."""
    return range(sized(quick, thorough))


def cli(*words, script=None, may_have_a_bug=False):
    """Run a command in this process, with lineage.py or with a changed copy of it."""
    module = load(Path(script).read_bytes(), os.path.abspath(script)) if script else lineage
    out, err = (
        io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2)
    )
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = getattr(module, MAIN)([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
    return checked(code, out.buffer.getvalue(), err.buffer.getvalue(), may_have_a_bug)


@functools.cache
def compiled(source):
    return compile(source, "lineage.py", "exec")


def load(source, path):
    module = sys.modules["other_lineage"] = ModuleType("other_lineage")
    module.__file__ = path
    exec(compiled(source), vars(module))
    return module


def forked(*words, before):
    """Run a command in a copy of this process, which before() may limit or doom."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            before()
            with open(writer, "wb") as pipe:
                pickle.dump(cli(*words), pipe)
        except BaseException:
            os._exit(1)
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code <= 0, "the child raised an exception"
    return Outcome(code, "", "") if code else pickle.loads(answer)


def die_at_write(step):
    """For a forked process: be killed at this step, from 0, of making files last."""
    steps = itertools.count()

    def deadly(call):
        def wrapper(*arguments):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments)

        return wrapper

    for name in ("fsync", "replace", "rename", "link"):
        setattr(os, name, deadly(getattr(os, name)))


def with_memory(size, *words):
    """Run a command that may take this many bytes beyond what the tests already hold."""

    def limit():
        usage = Path("/proc/self/statm")
        held = int(usage.read_text().split()[0]) * resource.getpagesize() if usage.exists() else 0
        resource.setrlimit(resource.RLIMIT_AS, (held + size, held + size))

    return forked(*words, before=limit)


def process_words(*words, script=None):
    """The words that start a process. A module's bytecode is cached, and a script's is not."""
    return [sys.executable, *([script] if script else ["-m", "lineage"]), *map(str, words)]


def spawn(*words, script=None, env=None, **options):
    """Run a command in a new interpreter, which takes as long as ten in this one."""
    done = subprocess.run(
        process_words(*words, script=script),
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=120,
        **options,
    )
    return checked(done.returncode, done.stdout, done.stderr)


def on_a_terminal(*words, script):
    """What a command shows on stderr, where that is a terminal."""
    screen, terminal = pty.openpty()
    process = process_words(*words, script=script)
    subprocess.run(process, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
        while chunk := file.read(999):
            shown += chunk
    return shown


def typed(line):
    """Run a command line that lineage.py printed, as a shell would split it."""
    python, script, *words = shlex.split(line)
    assert shutil.which(python)
    return cli(*words, script=None if SCRIPT.samefile(script) else script)


def checked(code, out, err, may_have_a_bug=False):
    outcome = Outcome(code, out.decode(errors="surrogateescape"), err.decode())
    assert "Traceback" not in outcome.err
    assert may_have_a_bug or not re.search("has a bug|internal_error", outcome.err + outcome.out)
    return outcome


def driver(code):
    """A script that runs the command line after this code has had its way with the process."""
    ending = f"if __name__ == '__main__':\n    sys.exit(lineage.{MAIN}())\n"
    return write("driver.py", f"import os, signal, sys\nimport lineage\n{code}\n{ending}")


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


@functools.cache
def source_tree():
    """Parsed as Python 3.9 would, which has to get as far as the refusal of that version."""
    return ast.parse(SCRIPT.read_bytes(), feature_version=(3, 9))


def edited_script(old, new):
    source = SCRIPT.read_text(encoding="utf-8")
    assert source.count(old) == 1
    return write("edited/lineage.py", source.replace(old, new))


def tattling_script():
    """A lineage.py that sums as ours does, and leaves a file named `ran` whenever it is run."""
    entry = '\nif __name__ == "__main__":'
    return edited_script(entry, f"\nopen('ran', 'w').close(){entry}")


def run_id_of(manifest):
    """As the README defines it."""
    identity = {key: manifest[key]["sha256"] for key in ("output", "conformed") if key in manifest}
    identity["code"], identity["params"] = manifest["code_sha256"], manifest["params"]
    identity["inputs"] = [drop["sha256"] for drop in manifest["inputs"]]
    text = json.dumps(identity, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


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
