import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Every test works in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SOURCE_DATE_EPOCH", raising=False)


@pytest.fixture
def public():
    """The folder of public data sets, which are not part of the repository."""
    if not (folder := os.environ.get("LINEAGE_PUBLIC_DATA")):
        pytest.skip("LINEAGE_PUBLIC_DATA is not set")
    return Path(folder)
