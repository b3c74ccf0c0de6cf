"""No kind of finding goes untested."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest
from helpers import FIXTURES, ROOT, source_tree

# They show where the module keeps its kinds, so a new kind need not be added here.
KNOWN = set(
    re.findall(
        r"\w+",
        """
        add_allowed_value add_column bad_archive bad_contract bad_manifest bad_row bad_workbook
        change_type change_unit code_changed days_without_run drop_column dropped_field
        duplicate_column duplicate_drop empty_days empty_file encoding few_matches filled
        hidden_rows id_spelling incomparable input_changed input_gone input_missing input_modified
        input_new input_renamed internal_error interrupted kept_damaged like limit manifest_edited
        missing_column missing_sheet mixed_currency mixed_sources newer_manifest next_try no_drops
        no_line_end no_manifest no_match no_period no_rows not_a_file not_as_recorded not_compared
        not_json_lines not_text nothing_counted nothing_new null options_differ output_among_drops
        output_edited output_missing output_renamed partly_excluded range rebuild_differs
        rejected_money rename_column repeated_id repeated_option repeated_row resent return_left_out
        row_above_header row_count rows_in_cell rule_left_out run_deleted run_gone scientific_id
        several_sheets shop_spelling shop_unit similar_ids similar_shops split_amount system_error
        too_many_bad_rows totals_row unclosed_quote unconfirmed undeclared unheaded_cells unique
        unit unit_decimals unknown_order unknown_sequence unknown_shop unmatched_drops
        unmatched_rows unread_file unread_folder unread_sheet unworked_formula usage worker_died
        would_overwrite write_failed
        """,
    )
)


def slots(tree):
    """Groups of expressions that play one part, such as all first arguments of one function."""
    groups = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            callee = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            for place, value in [*enumerate(node.args), *((k.arg, k.value) for k in node.keywords)]:
                groups[callee, place].append(value)
        elif isinstance(node, ast.Dict):
            yield from (node.keys, node.values)
        elif isinstance(node, ast.ClassDef):
            yield [line.value for line in node.body if isinstance(line, ast.Assign)]
        elif isinstance(node, ast.Tuple | ast.List | ast.Set):
            yield node.elts
            yield from zip(*(row.elts for row in node.elts if hasattr(row, "elts")), strict=False)
    yield from groups.values()


def words_in(node):
    if isinstance(node, ast.IfExp):
        return words_in(node.body) | words_in(node.orelse)
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return {node.value} if is_text and re.fullmatch(r"[a-z_]+", node.value) else set()


def kinds_in(tree):
    """Any word that stands where mostly known kinds do, whatever the names around it."""
    kinds = set()
    for slot in slots(tree):
        words = set().union(*map(words_in, slot))
        if len(words & KNOWN) > len(words) / 2:
            kinds |= words
    return kinds


def named_by_tests():
    tests = set((ROOT / "tests").rglob("test_*.py")) - {Path(__file__).resolve()}
    paths = [*tests, *FIXTURES.glob("*/*/expected.toml")]
    text = "".join(path.read_text(encoding="utf-8") for path in paths)
    names = re.findall(r'"(?:warn |note )?(\w+)(?=")', text)
    return {*names, *(case.name for case in (FIXTURES / "breaches").iterdir())}


def test_every_kind_is_named_by_a_test():
    kinds = kinds_in(source_tree())
    assert len(kinds & KNOWN) > 0.9 * len(KNOWN), "the search has lost sight of the kinds"
    assert (kinds | KNOWN) - named_by_tests() == set()


@pytest.mark.parametrize(
    "source",
    [
        'say("bad_row", 1); say("no_rows", 2); log.say("novel", 3); other("word")',
        'Note(kind="bad_row"); Note(kind="no_rows" if x else "novel", severity="word")',
        'TEXTS = {"bad_row": "word", "no_rows": "a b", "novel": "c d"}',
        'Kind = Literal["bad_row", "no_rows", "novel"]',
        'ROWS = [("bad_row", "word"), ("no_rows", "word"), ("novel", "word")]',
        'class Kind(StrEnum): A = "bad_row"; B = "no_rows"; C = "novel"',
    ],
)
def test_a_new_kind_is_noticed_however_kinds_are_written(source):
    assert kinds_in(ast.parse(source)) - KNOWN == {"novel"}
