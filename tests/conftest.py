import itertools
import os
import py_compile
from pathlib import Path

import pytest
from helpers import HEADER, ROOT, SCRIPT, write
from internals import reuse_parsers

import lineage

FOLDER_NUMBERS = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def workspace(tmp_path_factory):
    """The folder that holds every test's own."""
    # Child processes then need not compile it, even where Python is told to write no bytecode.
    py_compile.compile(SCRIPT, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SOURCE_DATE_EPOCH", raising=False)
        patch.setenv("PYTHONPATH", str(ROOT))
        reuse_parsers(patch)
        patch.setattr(os, "fsync", os.fstat)  # no test cuts the power, so none waits for the disk
        yield tmp_path_factory.mktemp("work")


@pytest.fixture(autouse=True)
def scratch(workspace, monkeypatch):
    """Every test works in an empty folder. tmp_path would list all earlier ones to name it."""
    folder = workspace / str(next(FOLDER_NUMBERS))
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def one_run(scratch):
    write("drops/a.csv", HEADER + "1,a,2,1200.50\n2,b,3,7.00\n3,b,0,9.00\n")
    lineage.run("drops")


@pytest.fixture
def public():
    """The folder of public data sets, which are not part of the repository."""
    if not (folder := os.environ.get("LINEAGE_PUBLIC_DATA")):
        pytest.skip("LINEAGE_PUBLIC_DATA is not set")
    return Path(folder)
