"""All that the tests know of the inside of lineage.py. When that changes, only this file should."""

import signal
import zipfile
from array import array

import lineage

MAIN = "_main"

# The private functions that tests watch, replace or switch off, by what they do.
STEPS = {
    "build": "_build",
    "read a drop": "_read_drop",
    "read a piece": "_read_piece",
    "load a file": "_read_file",
    # Fast paths, which step aside by giving None.
    "split quickly": "_Splitter._split_quickly",
    "split quoted": "_Splitter._split_quoted",
    "split around odd lines": "_Splitter._split_around_odd_lines",
    "amounts by shape": "_Notation._read_by_shape",
    "iso days": "_Calendar._read_iso",
    "uniform json": "_parse_flat_lines",
    "cast a plain column": "_CastColumn._cast_at_once",
    "join pieces": "_join_pieces",
}
SIZES = {
    "large_drop": "_LARGE_DROP_BYTES",
    "piece": "_PIECE_BYTES",
    "largest_drop": "_MAX_DROP_BYTES",
    "unmeasured_archive": "_MAX_UNMEASURED_BYTES",
    "sparse_cells": "_MAX_SPARSE_CELLS",
}

# Edits of the source, as (old, new), that make another lineage.py.
MIN_QTY_OFF_BY_ONE = "_ComparisonTerm(lt, self.qty, ", "_ComparisonTerm(le, self.qty, "
ADDS_TIP = (
    "self.money_calculator.minor_units(plan.amount, ",
    "self.money_calculator.minor_units(_ArithmeticTerm(add, plan.amount, _ColumnTerm('tip')), ",
)
_IDS = "self.ids = calculator.name(plan.order_id)"
HIDES_CANCELLED = (
    _IDS,
    f"{_IDS}; self.fates = bytearray(_EXCLUDED if cell == 'cancelled' else fate "
    "for cell, fate in zip(table.column('status'), self.fates))",
)

# A line for a driver: it evaluates the expression in place of summing a drop.
WHEN_SUMMING = "lineage._IdIndex.add = lambda *args, **named: {}"


def wrap(patch, step, wrapper):
    """wrapper(original, *args, **options) takes the place of the step."""
    *owners, name = STEPS[step].split(".")
    owner = getattr(lineage, owners[0]) if owners else lineage
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **named: wrapper(original, *args, **named))


def spy_on(patch, step):
    """The list gets what the step returns, so that a test can tell that its path was taken."""
    answers = []
    wrap(patch, step, lambda original, *args: answers.append(original(*args)) or answers[-1])
    return answers


def switch_off(patch, step):
    wrap(patch, step, lambda *args: None)


def set_sizes(patch, **sizes):
    for name, size in sizes.items():
        patch.setattr(lineage, SIZES[name], size)


def hurry_patterns(patch):
    """The clock that a pattern runs against goes fifty times as fast."""
    set_timer = signal.setitimer
    patch.setattr(
        signal, "setitimer", lambda timer, *seconds: set_timer(timer, *(s / 50 for s in seconds))
    )


def build_without_drops(patch):
    wrap(patch, "build", lambda build, sources, *rest: build(sources[:0], *rest))


def never_ask(patch):
    patch.setattr(lineage, "_DOUBTS", [])


def make_all_ids_collide(patch):
    patch.setattr(lineage._IdIndex, "hash_all", lambda ids, _: array("I", [0] * len(ids)))


def reuse_parsers(patch):
    """Making the parser is a third of a small command, and depends only on the command's name."""
    make, parsers = lineage._make_parser, {}

    def reuse(words):
        key = frozenset(lineage.__all__).intersection(words)
        if key not in parsers:
            parsers[key] = make(words)
        return parsers[key]

    patch.setattr(lineage, "_make_parser", reuse)


def ids_that_probe_samples(patch, *paths, **options):
    samples, bench = [], lineage._Bench
    patch.setattr(lineage, "_Bench", lambda *args: samples.append(bench(*args)) or samples[-1])
    lineage.probe(*paths, **options)
    return samples[0].columns["order_id"]


def workbook_number(text):
    return lineage._TypedNumber(text)


def amounts_both_ways(cells, mark, sign, is_rounded):
    """By the fast path and by the plain one, each with its faults, values and scale."""
    notation = lineage._Notation(mark, sign, is_rounded)
    return notation.read_column(cells), notation._read_each(cells)


def days_both_ways(cells, zone, source_zone):
    calendar = lineage._Calendar(None, zone, source_zone)
    return calendar.read_column(cells), calendar._read_each(cells)


def id_hashes_both_ways(ids):
    index = lineage._IdIndex
    at_once = index.hash_all(ids, lineage._PackedTexts.of(ids))
    return list(at_once), [index.hash_one(index.stem(text)) for text in ids]


def columns_of_text(path, any_column):
    """The cells by column, untrimmed, as no command shows them."""
    roles = dict.fromkeys(["order_id", "shop", "qty", "amount"], any_column)
    plan = lineage._Plan(lineage._make_params({"columns": roles}))
    table = lineage._read_table(path.name, path.read_bytes(), plan)
    return {name: table.column(name) for name in table.names.values()}


def cells_of_workbook(path):
    """The cells by sheet, and then by (column from 0, line)."""
    with zipfile.ZipFile(path) as archive:
        book = lineage._Workbook(path.name, archive)
        return {
            sheet: {
                (place, row.line): cell
                for row in book.rows(sheet, merged=set())
                for place, cell in row.cells.items()
            }
            for sheet in book.sheets
        }
