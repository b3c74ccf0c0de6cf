"""No kind of finding goes untested, and no kind of question or warning goes unlisted."""

import re
from pathlib import Path

from helpers import FIXTURES, ROOT, SCRIPT

SOURCE = SCRIPT.read_text(encoding="utf-8")


def kinds_after(pattern):
    return set(re.findall(pattern.replace("KIND", r'\(\s*"([a-z_]+)",\s*'), SOURCE))


def test_every_kind_is_named_by_a_test():
    kinds = kinds_after("(?:finding|_data_error|_cannot_run|doubt|note|_Breach)KIND")
    assert {"bad_row", "overlap", "hidden_rows", "usage"} <= kinds
    tests = set((ROOT / "tests").rglob("test_*.py")) - {Path(__file__).resolve()}
    paths = [*tests, *FIXTURES.glob("*/*/expected.toml")]
    text = "".join(path.read_text(encoding="utf-8") for path in paths)
    named = set(re.findall(r'"(?:warn |note )?(\w+)(?=")', text))
    assert kinds - named - {case.name for case in (FIXTURES / "breaches").iterdir()} == set()


def test_the_manual_lists_every_question_and_warning():
    kinds = kinds_after("doubtKIND") | kinds_after('findingKIND"warn"')
    assert {"repeated_id", "similar_shops"} <= kinds
    pages = [FIXTURES / topic / "README.md" for topic in ("questions", "nights")]
    manual = "".join(page.read_text(encoding="utf-8") for page in pages)
    assert {kind for kind in kinds if f"`{kind}`" not in manual} == set()
