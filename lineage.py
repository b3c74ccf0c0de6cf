#!/usr/bin/env python3
"""Sum order files by shop, exactly, and prove where each number came from.

The five commands are also functions. Each returns the object that `--json` prints, and prints
nothing. These words are used throughout:

drop      one file of order rows
fate      what became of a row: it was counted, or left out for one reason
ledger    every row of a run with its fate; its money adds up to all that was read
output    shops.csv, which holds the counted rows summed by shop
manifest  the record beside an output: hashes of drops, code and output, the params, the fates
params    the options that can change a result, as a manifest records them
plan      the params, worked out once: the formulas for a row's money, its qty and each filter
build     drops and a plan in, a result out; every command but digest rests on it
contract  what we rely on in upstream's files; a conformed file holds rows cast to its types
kept run  a folder that stands alone, with an output, its manifest, its drops and its code
night     one time that a run on live drops was kept; its home is the folder of kept runs
finding   an error ("stop"), a warning or a note

 1. Records            findings, errors, and the data that crosses sections
 2. The five commands  each a short list of steps: start here
The engine:
 3. Options            one table of flags, and the plan that is made from them
 4. The build          drops to a result, in worker processes where that pays
 5. Doubts             warnings about a total whose rows were all readable
 6. The ledger         rows to final fates and totals, and the questions that it answers
 7. Rows               a table to rows with first fates; footers, fills and bad rows
 8. Formulas           --let, --where and the shorter flags, parsed and computed by column
 9. Contract files     TOML, JSON, YAML and Iceberg tables to one form
10. Contracts          holding a drop against one, and casting cells to its types
11. Readers            bytes to a table of cells, with one reader for each format
Around the engine:
12. Reconciliation     why our total is not accounting's: keys, matching, causes and leads
13. Explanations       a number to its rows, and a difference to its causes
14. Experiments        column lineage by disturbing cells, and contracts drafted from drops
15. Evidence           finding a stored run's bytes again, and the checks of verify
16. Folders            which files are drops, which may be replaced, and saving a run
17. Nights             keeping a run, judging it beside earlier ones, and summing them all
18. The catalogue      what a folder of kept runs holds, in order
19. Stored runs        what a path is, and manifests
Underneath:
20. Files              hashing, paths and safe writing
21. Shapes             parsed data against a type
22. Dates              cells to days
23. Numbers            cells to exact integers
24. Text               cleaning, folding and quoting
25. Columns            packed lists
Outside:
26. Presentation       reports to a terminal, a page or a sheet
27. Command line       the only place that parses arguments, prints or picks an exit code

Calls go down this list, and every section uses the records. The sections around the engine also
call the engine, which never calls them. The two outside may call anything.

A feature is an entry in a table, and one function:

an option            `_Params` and `_OPTION_GROUPS`
an input format      `_FORMATS`
a word for --fill    `_FILL_WORDS`
a warning on a run   `_LEDGER_CHECKS`, and its kind in `_WARNING_KINDS`
a cause of a gap     `_ORDER_RULES`, and its wording in `_PLAIN_WORDS`
a kind of answer     `_LAYOUTS`

Start-up is half of a day's run, so a module that only some runs need is imported where it is used.
"""

from __future__ import annotations

import sys

if sys.version_info < (3, 11):  # noqa: UP036  (so that it gets here, the file uses no `match`)
    sys.stderr.write(
        f"error: lineage.py needs Python 3.11 or later, not {sys.version.split()[0]}\n"
    )
    sys.exit(2)

import codecs
import csv
import gc
import hashlib
import io
import json
import os
import re
import struct
import threading
import time
import unicodedata
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache, partial, reduce, wraps
from itertools import (
    accumulate,
    chain,
    compress,
    count,
    cycle,
    dropwhile,
    filterfalse,
    islice,
    pairwise,
    permutations,
    product,
    repeat,
    starmap,
    takewhile,
)
from operator import (
    add,
    attrgetter,
    eq,
    ge,
    gt,
    itemgetter,
    le,
    lt,
    methodcaller,
    mul,
    ne,
    neg,
    sub,
    truediv,
)
from types import UnionType
from typing import (
    Any,
    Literal,
    NamedTuple,
    NotRequired,
    ParamSpec,
    TypedDict,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

__version__ = "1.2.0"
__all__ = ["Finding", "LineageError", "digest", "probe", "run", "trace", "verify"]


# ==== 1. Records ==================================================================================
#
# The data that crosses sections, and the one way to say that something is wrong: a finding.
#
#     {"kind": "bad_row", "severity": "stop", "message": 'a.csv:3: amount "n/a" is not a number'}
#
# Scripts rely on a finding's kind and keys, never on its words. Its message stands alone: it gives
# the place and what was seen, with figures, and never recommends a way of counting money.

_T = TypeVar("_T")
_P = ParamSpec("_P")
_Path = str | os.PathLike[str]
_Json = Mapping[str, Any]  # a JSON object that is only read
_Severity = Literal["stop", "warn", "note"]

# A row that cannot be read is rejected. Any other gets the first fate here that leaves it out.
_FATES = ("counted", "superseded", "out_of_period", "excluded", "below_min_qty", "rejected")
_COUNTED, _SUPERSEDED, _OUT_OF_PERIOD, _EXCLUDED, _BELOW_MIN_QTY, _REJECTED = range(len(_FATES))

_ONE_IF_COUNTED = b"\1" + bytes(255)  # for `bytes.translate` on fates

_VERSION, _, _ = __version__.rpartition(".")
_Duplicates = Literal["last", "first", "sum", "last-drop"]
# Which cells the rows keep: those that warnings need, all that are not summed, or all.
_Keeps = Literal["watched", "others", "all"]

_OUTPUT_COLUMNS = ("shop", "orders", "qty", "amount_cents")
_ROLES = ("order_id", "shop", "qty", "amount")


_FORMULA_HELP = (
    'columns by name or in `backticks`, numbers, "text", + - * /, comparisons, in (a, b), and, or, '
    'not, a if test else b, abs(x), round(x, digits), join(a, b, ...), find("pattern", text) '
    "and first()"
)


_EVERY_ROW = "*"  # stands for the output column where an input decides which rows count
_MAX_LIKE_FINDINGS = 20

_SHOW_PROGRESS: ContextVar[Callable[[str], None]] = ContextVar("progress", default=lambda _: None)


class _BasicFinding(TypedDict):
    kind: str
    severity: _Severity
    message: str
    file: str | None
    line: int | None
    column: str | None


class Finding(_BasicFinding, total=False):
    """Something that a command noticed. The message stands alone: it repeats the file and line."""

    rows: int
    amount_cents: int
    affects: list[str]
    owner: str | None
    arguments: list[str]


class LineageError(Exception):
    """There is no answer. `exit_code` is 1 if the data or the record is wrong, and otherwise 2."""

    def __init__(self, findings: list[Finding], exit_code: int = 1) -> None:
        super().__init__(findings, exit_code)
        self.findings = findings
        self.exit_code = exit_code

    def __str__(self) -> str:
        return "\n".join(finding["message"] for finding in _stops(self.findings))


class _Report(TypedDict):
    """What every command's answer starts with."""

    ok: bool
    findings: list[Finding]


class _Sum(TypedDict):
    rows: int
    amount_cents: int


class _Totals(TypedDict):
    orders: int
    qty: int
    amount_cents: int


class _NamedHash(TypedDict):
    name: str
    sha256: str


class _File(_NamedHash):
    bytes: int


class _Output(_File):
    rows: int


class _Input(_Output):
    amount_cents: int
    ignored_columns: list[str]


class _Row(TypedDict):
    file: str
    line: int
    order_id: str | None
    shop: str | None
    qty: int | None
    amount_cents: int
    fate: str
    superseded_by: NotRequired[dict[str, Any]]
    cells: NotRequired[dict[str, str]]  # behind a computed amount


class _Params(TypedDict):
    """`_OPTIONS` says what each means."""

    columns: dict[str, str]
    decimals: int
    duplicates: _Duplicates
    period: list[str] | None
    let: list[str]
    where: list[str]
    min_qty: int | None
    exclude: dict[str, list[str]]
    only: dict[str, list[str]]
    key: list[str]
    unit_price: bool
    add: list[str]
    subtract: list[str]
    round: Literal["half-up", "half-even"] | None
    decimal_mark: Literal[".", ","]
    currency_sign: str | None
    date_format: str | None
    timezone: str | None
    source_timezone: str | None
    encoding: str
    sheet: str | None
    no_header: bool
    fill: dict[str, str]
    bom: bool
    bad_rows: Literal["stop", "skip"]
    contract: dict[str, Any] | None


class _Settings(NamedTuple):
    """All that a caller's options come to."""

    params: _Params
    contract_file: str | None
    globs: list[str]
    findings: list[Finding]


class _Source(NamedTuple):
    """A drop that is yet to be read."""

    name: str  # as the manifest records it
    path: str
    sha256: str | None = None  # what the bytes must hash to, where that is known
    is_archived: bool = False  # the file is a .gz that was made of the drop since


class _Filter(NamedTuple):
    """A reason to leave rows out."""

    leaves_out: _Term
    fate: int
    spares: bool = False  # whether such a row may be unreadable


class _Edge(NamedTuple):
    """A claim that an input column feeds an output column."""

    input: str
    output: str
    how: str  # in OpenLineage's words


class _Plan(NamedTuple):
    params: _Params
    roles: dict[str, str]  # the column of each role that is in use
    made: dict[str, _Term]  # the columns that --let makes
    qty: _Term
    amount: _Term  # a row's money
    addends: dict[str, _Term]  # its parts, by their columns
    filters: list[_Filter]
    needed: list[str]  # every column of the file that the run reads
    aliases: dict[str, list[str]]  # for a column's key, the keys that it may go by, best first
    table_fields: dict[str, list[str]]  # the names in an Iceberg table, by their key
    # A stored run is rebuilt as its version read drops. 1.0 knew fewer guards against spreadsheets,
    # and 1.0 and 1.1 refused some numbers and dates that are read today.
    version: str
    keeps: _Keeps = "watched"

    @property
    def money_columns(self) -> list[str]:
        """The file's own that hold a row's money."""
        columns = [name for name in self.amount.summed if name not in self.qty.summed]
        return columns or [self.roles["amount"]]

    @property
    def required(self) -> list[str]:
        """The needed columns that no fill supplies."""
        return [name for name in self.needed if self.fill_of(name) in (None, *_COPYING_WORDS)]

    @property
    def edges(self) -> list[_Edge]:
        return _distinct(_declare_lineage(self))

    def term(self, column: str) -> _Term:
        return _term_for(self.made, column)

    def keys_of(self, column: str) -> list[str]:
        key = _column_key(column)
        return self.aliases.get(key, [key])

    def computes(self, column: str) -> bool:
        return bool(_same_column(column, self.made))

    def is_a_sum(self, column: str) -> bool:
        """Whether a merged cell of it is money, whatever multiplies it. Else it may be a price."""
        has_qty = self.amount.factors_of(column).intersection(self.qty.summed)
        return bool(_same_column(column, [self.roles["amount"]])) and not has_qty

    def money(self, cents: int) -> str:
        return _money(cents, self.params["decimals"])

    def size(self, rows: int, cents: int) -> str:
        return f"{_plural(rows, 'row')}, {self.money(cents)} in all"

    def allows_line_items(self) -> bool:
        return self.params["duplicates"] in ("sum", "last-drop")

    def fill_of(self, column: str) -> str | None:
        return _if_given(self.params["fill"].get, _same_column(column, self.params["fill"]))

    def fills_with(self, *words: str) -> bool:
        return any(value in words for value in self.params["fill"].values())

    def is_keyed_by_shop(self) -> bool:
        return _column_key(self.roles["shop"]) in map(_column_key, self.params["key"])

    def roles_of_an_order(self) -> list[str]:
        """Those by which the fill {order} tells one order from another."""
        has_own_shop = self.is_keyed_by_shop() and self.fill_of(self.roles["shop"]) != "{order}"
        return ["order_id", "shop"] if has_own_shop else ["order_id"]


class _Strictness(NamedTuple):
    """What --strict and --allow make of findings."""

    is_strict: bool
    allowed: Collection[str]

    def soften(self, findings: list[Finding]) -> list[Finding]:
        return [
            finding | {"severity": "note"}
            if finding["severity"] == "warn" and finding["kind"] in self.allowed
            else finding
            for finding in findings
        ]

    def refusing_kinds(self, findings: list[Finding]) -> list[str]:
        """Those of the errors or, failing that, of the warnings that --strict refuses."""
        warnings = [found for found in self.soften(findings) if found["severity"] == "warn"]
        refusing = _stops(findings) or (warnings if self.is_strict else [])
        return sorted({finding["kind"] for finding in refusing})

    def judge(self, findings: list[Finding]) -> list[Finding]:
        findings = self.soften(findings)
        _raise_if_stopped(findings)
        if kinds := self.refusing_kinds(findings):
            cause = f"--strict refuses the run for {', '.join(kinds)}; the output stays as it was"
            raise LineageError([*findings, _finding("strict", "stop", cause)])
        return findings


def _finding(
    kind: str,
    severity: _Severity,
    cause: str,
    file: str | None = None,
    line: int | None = None,
    column: str | None = None,
) -> Finding:
    place = f"{file}:{line}" if line else file
    message = f"{place}: {cause}" if place else cause
    return Finding(
        kind=kind, severity=severity, message=message, file=file, line=line, column=column
    )


def _with_size(finding: Finding, rows: int, cents: int) -> Finding:
    return finding | {"rows": rows, "amount_cents": cents}


def _named_hashes(files: Iterable[_File]) -> list[_NamedHash]:
    return [_NamedHash(name=file["name"], sha256=file["sha256"]) for file in files]


def _place(row: _Json) -> str:
    return f"{row['file']}:{row['line']}"


def _data_error(
    kind: str, cause: str, file: str | None = None, line: int | None = None
) -> LineageError:
    return LineageError([_finding(kind, "stop", cause, file, line)], exit_code=1)


def _cannot_run(
    kind: str, cause: str, file: str | None = None, line: int | None = None
) -> LineageError:
    return LineageError([_finding(kind, "stop", cause, file, line)], exit_code=2)


def _usage_error(cause: str, file: str | None = None) -> LineageError:
    return _cannot_run("usage", cause, file)


def _stops(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding["severity"] == "stop"]


def _raise_if_stopped(findings: list[Finding]) -> None:
    if _stops(findings):
        raise LineageError(findings)


def _cap_findings(findings: Iterable[Finding]) -> list[Finding]:
    """The first few findings of each kind in each file, and then how many there were."""
    seen: Counter[tuple[str, _Severity, str | None]] = Counter()
    shown = []
    for finding in findings:
        group = (finding["kind"], finding["severity"], finding["file"])
        seen[group] += 1
        if seen[group] <= _MAX_LIKE_FINDINGS:
            shown.append(finding)
    for (kind, severity, file), total in seen.items():
        if total > _MAX_LIKE_FINDINGS:
            cause = f"{total} {kind} findings in all; the first {_MAX_LIKE_FINDINGS} are shown"
            shown.append(_finding(kind, severity, cause, file))
    return shown


def _without_repeats(findings: Iterable[Finding]) -> list[Finding]:
    return list({finding["message"]: finding for finding in findings}.values())


def _show_progress(what: str, number: int, total: int) -> None:
    _SHOW_PROGRESS.get()(f"{what} {number:,} of {total:,}")


@contextmanager
def _progress_shown_by(show: Callable[[str], None]) -> Iterator[None]:
    token = _SHOW_PROGRESS.set(show)
    try:
        yield
    finally:
        _SHOW_PROGRESS.reset(token)


def _public(command: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make LineageError the only error that a command raises."""

    @wraps(command)
    def guarded(*positional: _P.args, **keywords: _P.kwargs) -> _T:
        try:
            _check_keywords(keywords)
            return command(*positional, **keywords)
        except OSError as error:
            file = None if error.filename is None else _path_to_text(error.filename)
            raise _cannot_run("system_error", error.strerror or str(error), file) from error
        except MemoryError:
            cause = "out of memory; split the largest drop, or run fewer drops at a time"
            raise _cannot_run("limit", cause) from None

    return guarded


# ==== 2. The five commands ========================================================================
#
# In come paths and options, from a program or from the command line. Out goes the object that
# --json prints, or a LineageError.
#
#     run("drops")  ->  {"ok": True, "findings": [], "manifest": {...}, "paths": {...}}
#
# They must never disagree with each other. So verify, trace and probe do not believe a manifest's
# figures: they make the same build as run, from the recorded bytes and params.


@_public
def digest(paths: _Path | Iterable[_Path]) -> _DigestReport:
    """Hash files. A folder stands for its drops, in run order, and "-" for standard input."""
    listing = _list_drops(_as_paths(paths), is_digest=True)
    files = [_hash_stdin() if path == _STDIN else _hash_file(path) for path in listing.paths]
    return _DigestReport(ok=True, findings=listing.findings, files=files)


@_public
def run(
    paths: _Path | Iterable[_Path],
    *,
    out: _Path = "shops.csv",
    conformed: _Path | None = None,
    keep: _Path | None = None,
    jobs: int | None = None,
    strict: bool = False,
    allow: str | list[str] | None = None,
    quiet: bool = False,
    **options: Any,
) -> _RunReport:
    """Sum the drops by shop, and write the output beside its manifest.

    A folder of kept runs stands for every drop that was kept there. `options` are `like`, `glob`
    and the keys of `params`. `quiet` changes only what the command line prints.
    """
    settings = _settle_options(options)
    if conformed is not None and settings.params["contract"] is None:
        raise _usage_error("--conformed needs a --contract to conform to")
    plan = _make_plan(settings.params)
    files = _RunFiles.of(out, conformed, settings.contract_file, keep)
    _check_replaceable(files, plan)

    batch = _find_drops(_as_paths(paths), settings, own_files=files.by_role().values())
    result = _build(batch.sources, plan, "check" if conformed is None else "conform", jobs)
    findings = [*batch.findings, *result.findings, *_compare_versions(result, batch.kept)]
    return _save_run(result, batch, files, findings, _Strictness(strict, _as_list(allow)))


@_public
def verify(
    output: _Path, *, drops: _Path | None = None, ignore_code: bool = False
) -> _Verdict | _HistoryVerdict:
    """Rehash, rebuild and compare one run, or each in a folder of kept runs.

    A check that fails raises nothing: it makes `ok` false.
    """
    path = _as_path(output)
    if drops is None and _classify(path) == "home":
        return _verify_history(path, partial(_verify_run, drops=None, ignore_code=True))
    stored = _load_run(path)
    verdict = _verify_run(stored, drops, ignore_code)
    if not verdict["checks"]["code"]:
        _offer_kept_code(stored, verdict)
    return verdict


def _verify_run(stored: _StoredRun, drops: _Path | None, ignore_code: bool) -> _Verdict:
    evidence = _gather_evidence(stored, drops)
    rebuilt = _rebuild(stored, evidence)
    drift = _measure_drift(stored, evidence, rebuilt)
    checks = {
        "manifest": _check_manifest(stored, evidence, rebuilt),
        "code": _check_code(stored, "warn" if ignore_code else "stop"),
        "inputs": _check_inputs(stored, evidence, "stop", drift.by_drop),
        "output": _check_outputs(stored, rebuilt),
        "rebuild": _check_rebuild(stored, evidence, rebuilt),
    }
    return _verdict(stored, evidence, checks, drift)


@_public
def trace(
    output: _Path,
    *,
    shop: str | None = None,
    order: str | None = None,
    by: str | None = None,
    against: _Path | None = None,
    reconcile: _Path | Iterable[_Path] | None = None,
    match: str | None = None,
    expect: str | int | None = None,
    reads: _Path | None = None,
    openlineage: bool = False,
    drops: _Path | None = None,
    report: _Path | None = None,
    all: bool = False,
    **options: Any,
) -> _TraceReport | _Difference | _Reconciliation | _HistoryReport:
    """Lead from a number to its rows or from a difference to its causes, or list kept runs.

    `options` are those of `run`, and say how to read the files of `reconcile`. If the two sides
    differ, `ok` is false.
    """
    path = _as_path(output)
    question = _Question(
        shop=_if_given(_clean_text, shop),
        order=_if_given(_clean_text, order),
        by=_if_given(_clean_text, by),
        against=_if_given(os.fspath, against),
        reconcile=_if_given(_as_paths, reconcile),
        match=match,
        expect=_if_given(lambda amount: str(amount).strip(), expect),
        reads=_if_given(os.fspath, reads),
        openlineage=openlineage,
        drops=_if_given(os.fspath, drops),
        report=_if_given(os.fspath, report),
        all=all,
        options=options,
    )
    if _classify(path) == "home":
        _check_question(question, about_history=True)
        return _list_history(path, question)

    _check_question(question, about_history=False)
    stored = _load_run(path)
    answer: _TraceReport | _Difference | _Reconciliation
    if question.against is not None:
        answer = _explain_difference(_load_run(question.against), stored, question)
    elif question.reconcile is not None or question.expect is not None:
        answer = _reconcile(stored, question)
    else:
        answer = _trace_rows(stored, question)
    if question.report is not None:
        _write_report(question.report, answer, _repeat_command(path, question))
        answer["findings"] += _check_place(question.report, [stored.source_folder()], "--report")
    return answer


@_public
def probe(
    paths: _Path | Iterable[_Path],
    *,
    rows: int = 2000,
    drops: _Path | None = None,
    draft_contract: bool = False,
    **options: Any,
) -> _ProbeReport:
    """Measure by experiment which input columns reach which output columns.

    One that the code does not declare makes `ok` false.
    """
    sources, plan, findings = _probe_subject(_as_paths(paths), drops, options)
    result = _build(sources, plan)
    _raise_if_stopped(result.findings)

    report = _compare_with_declared(_Bench(result, rows), findings)
    if draft_contract:
        report["contract"], notes = _draft_contract(result, report)
        report["findings"] += notes
    return report


# ==== 3. Options ==================================================================================
#
# A flag can come from a command line, from a program, from --like or from a manifest. In come
# values in any of these spellings. Out go the params, and the plan that is made from them.
#
#     --exclude status=void   ->   {"exclude": {"status": ["void"]}}   ->   a filter on status
#
# The hard part is that params are hashed into the run_id and kept for years. So each has one tidy
# form, and its default, which is also what a manifest without it means, is the oldest behaviour.


# The column of each role, unless --column names another. The date is needed only for a period, and
# the currency is read only to warn of a mix.
_DEFAULT_COLUMNS = {role: role for role in _ROLES} | {"date": "order_date", "currency": "currency"}


class _Flag(NamedTuple):
    """Its key in the table is also its keyword in the functions, and in `params` if it is one."""

    form: str  # switch, text, path, integer, or the repeatable texts, paths, pairs and lists
    placeholder: str
    help: str
    default: Any = None
    rule: str = ""  # what `is_valid` demands beyond the type
    is_valid: Callable[[Any], object] = lambda value: True
    tidy: Callable[[Any], Any] = lambda value: value


def _flag_name(key: str) -> str:
    return "--column" if key == "columns" else f"--{key.replace('_', '-')}"


def _switch(help: str) -> _Flag:
    return _Flag("switch", "", help, False)


def _column_list(help: str) -> _Flag:
    return _Flag("texts", "COLUMN", help, [], "the name of a column", _are_named, _tidy_names)


def _cell_match(help: str) -> _Flag:
    rule = "the name of a column, and values"
    return _Flag("lists", "COLUMN=VALUE", help, {}, rule, _are_named, _tidy_lists)


def _zone(help: str) -> _Flag:
    return _Flag("text", "Z", help, tidy=str.strip)


def _are_named(names: Iterable[str]) -> bool:
    return all(map(str.strip, names))


def _tidy_names(names: list[str]) -> list[str]:
    return sorted(set(map(str.strip, names)))


def _tidy_lists(lists: dict[str, list[str]]) -> dict[str, list[str]]:
    return {column: sorted(set(texts)) for column, texts in sorted(lists.items())}


def _tidy_fills(fills: dict[str, str]) -> dict[str, str]:
    last_pairs = {_column_key(name): (name.strip(), text.strip()) for name, text in fills.items()}
    return {name: text for name, text in sorted(last_pairs.values()) if text}


def _is_text_encoding(name: str) -> bool:
    try:
        return "0".encode(name).decode(name) == "0"
    except (LookupError, ValueError):
        return False


def _are_named_roles(columns: dict[str, str]) -> bool:
    unnamed = {role for role, name in columns.items() if not name.strip()}
    return columns.keys() <= _DEFAULT_COLUMNS.keys() and unnamed <= {"qty", "currency"}


def _are_fills(fills: dict[str, str]) -> bool:
    with_braces = {value.strip() for value in fills.values() if re.search(r"\{\w+\}", value)}
    return _are_named(fills) and with_braces <= _FILL_WORDS.keys()


# What --allow takes.
_WARNING_KINDS = """
    add_allowed_value add_column bad_row balanced_journal came_back change_type change_unit
    code_changed double_negative drop_column dropped_field duplicate_drop few_matches input_changed
    input_gone input_missing input_modified input_renamed kept_damaged merged_cells merged_ids
    mixed_currency mixed_sources no_drops no_match nothing_counted nothing_new null options_differ
    output_among_drops output_in_kept_run output_renamed partly_excluded range read_otherwise
    refused_night rejected_money rename_column repeated_id repeated_option repeated_row
    repeated_total resent return_left_out row_above_header row_count rows_in_cell run_gone
    scientific_id shop_spelling shop_unit similar_ids similar_shops split_amount timezone_unused
    totals_row unique unit unit_decimals unknown_sequence unread_file unread_folder unusual_night
    unworked_formula
""".split()  # noqa: SIM905

_DATE_OPTIONS = {
    "date_format": _Flag(
        "text",
        "F",
        "strptime codes, such as %d/%m/%Y; month names are English under any locale, and %p also "
        "takes 午後 and 오후 (default: the year first, as in 2026/3/1, 20260301 or 2026년 3월 1일)",
        rule="strptime codes for a year, a month and a day, such as %d/%m/%Y (not %c, %x or %X)",
        is_valid=lambda codes: _is_date_format(codes),
    ),
    "timezone": _zone(
        "the zone whose days count, such as Asia/Seoul or +09:00: a time with an offset, or with "
        "letters such as PST, is moved there (default: the day as written)"
    ),
    "source_timezone": _zone("the zone of times that have no offset; a bare date never moves"),
}
# The params, by their heading in --help.
_OPTION_GROUPS = {
    "common": {
        "columns": _Flag(
            "pairs",
            "ROLE=NAME",
            "your name for order_id, shop, qty, amount, date (default: order_date) or currency; "
            "qty= makes each row one unit",
            _DEFAULT_COLUMNS,
            "order_id, shop, qty, amount, date or currency, and a NAME (which qty may lack)",
            _are_named_roles,
            lambda named: {role: name.strip() for role, name in (_DEFAULT_COLUMNS | named).items()},
        ),
        "decimals": _Flag(
            "integer",
            "N",
            "digits of the minor unit; 0 for yen, won, or amounts that are in cents already",
            2,
            "0 to 18",
            range(19).__contains__,
        ),
        "duplicates": _Flag(
            "text",
            "last|first|sum|last-drop",
            "which rows count when they share an order_id, across all drops: the last, the first, "
            "all of them, or all in the last drop that has the id",
            "last",
        ),
        "period": _Flag(
            "text",
            "P",
            "count only these days: 2026, 2026-Q1, 2026-03, 2026-03-14, or A..B",
            rule="2026, 2026-Q1, 2026-03, 2026-03-14, or an earlier and a later one as A..B",
            is_valid=lambda days: _parse_period("..".join(days)) == days,
        ),
    },
    "computed columns": {
        "let": _Flag(
            "texts",
            "'NAME = EXPR'",
            f"make or replace a column, after fills and earlier --let. EXPR has {_FORMULA_HELP}",
            [],
            tidy=lambda texts: list(map(str.strip, texts)),
        ),
        "where": _Flag(
            "texts",
            "EXPR",
            "leave out the rows where this is false, even if they cannot be read",
            [],
            tidy=lambda texts: list(map(str.strip, texts)),
        ),
    },
    "which rows count": {
        "min_qty": _Flag("integer", "N|none", "leave out rows with a smaller qty", 1),
        "exclude": _cell_match("leave out such rows, in any letter case or width"),
        "only": _cell_match("leave out the rows that lack one of these values in each such column"),
        "key": _column_list("rows are duplicates only if this column matches too"),
    },
    "money": {
        "unit_price": _switch("amount is the price of one unit, so multiply it by qty"),
        "add": _column_list("add this column's money; a blank money cell is then 0"),
        "subtract": _column_list("subtract this column's money; a blank money cell is then 0"),
        "round": _Flag(
            "text",
            "half-up|half-even",
            "round each row to the minor unit instead of refusing it; half-up is away from zero",
        ),
        "decimal_mark": _Flag("text", ".|,", "the decimal mark, which is never guessed", "."),
        "currency_sign": _Flag(
            "text",
            "S",
            "the one sign allowed before or after an amount, such as $ or 円",
            rule="a sign that is no part of a number",
            is_valid=partial(re.fullmatch, r"[^\d\s.,()+−▲△-][^\d()+−▲△-]*"),
        ),
    },
    "dates": _DATE_OPTIONS,
    "files": {
        "encoding": _Flag(
            "text",
            "NAME",
            "such as cp932, cp949 or utf-16",
            "utf-8",
            "a text encoding",
            _is_text_encoding,
        ),
        "sheet": _Flag(
            "text", "NAME", "a workbook's sheet (default: the visible one with the needed columns)"
        ),
        "no_header": _switch("the first line is data, and the columns are A, B, ... AA"),
        "fill": _Flag(
            "pairs",
            "COLUMN=VALUE",
            "the value of a blank cell or an absent column: text; {row}, the file and line; "
            "{file}, the drop's name without its suffix; {folder}, its folder; {above}, the "
            "nearest value above; or {order}, the value in the order's first row in this drop",
            {},
            "a column, and text or one of {row}, {file}, {folder}, {above} and {order}",
            _are_fills,
            _tidy_fills,
        ),
        "bom": _switch("start the output with a BOM, so that Excel shows Japanese and Korean"),
        "bad_rows": _Flag(
            "text",
            "stop|skip",
            "skip warns of bad rows and books them as rejected, but stops at over 10 rows and over "
            "5% of a drop",
            "stop",
        ),
        "contract": _Flag(
            "path",
            "PATH",
            "check each drop, after the fills, against a TOML, YAML or JSON file, an Iceberg "
            "table, or a manifest's contract",
        ),
    },
}
_OPTIONS = {key: option for group in _OPTION_GROUPS.values() for key, option in group.items()}

# A command has those that are keywords of its function. None of them changes a result.
_COMMAND_FLAGS = {
    "json": _switch("print the result as one JSON object"),
    "out": _Flag("path", "FILE", "the output; its manifest goes beside it", "shops.csv"),
    "conformed": _Flag("path", "FILE", "also write the rows as JSON Lines, cast to the contract"),
    "keep": _Flag(
        "path",
        "DIR",
        "also save the run, with its drops and code, as DIR/<run_id>/; refused drops are kept too",
    ),
    "jobs": _Flag(
        "integer",
        "N",
        "processes that read drops (default: one a core, up to 4, from 8 MiB of drops)",
        rule="a number of processes, 1 or more",
        is_valid=lambda jobs: jobs > 0,
    ),
    "strict": _switch("any warning is exit 1, and the output and manifest stay as they were"),
    "allow": _Flag(
        "texts",
        "KIND",
        "report warnings of this kind as notes; an error stays one",
        rule=f"a kind of warning ({', '.join(_WARNING_KINDS)})",
        is_valid=set(_WARNING_KINDS).issuperset,
    ),
    "quiet": _switch("print only warnings and errors"),
    "drops": _Flag("path", "DIR", "the folder where the run's drops are now"),
    "ignore_code": _switch(
        "accept another lineage.py, as after an upgrade, if it gives the same bytes"
    ),
    "shop": _Flag("text", "NAME", "this shop and its rows; it narrows the other questions too"),
    "order": _Flag("text", "ID", "this order's rows, and what became of each"),
    "by": _Flag(
        "text",
        "COLUMN",
        "the counted money by this column's values, by date, or by '*', every column with 2 to 20. "
        "With --reconcile: compare sums by date or by our COLUMN, or pair equal amounts by amount",
    ),
    "against": _Flag(
        "path", "OLD", "split OUTPUT minus the output OLD into code, inputs and params"
    ),
    "reconcile": _Flag(
        "paths",
        "OTHER",
        "explain the gap to their file, folder or output; the options below say how to read their "
        "files, by default with --duplicates sum, --min-qty none, no qty and our --decimals; "
        "--column shop= compares no shops",
    ),
    "match": _Flag(
        "text",
        "REGEX",
        "with --reconcile: on both sides, the id is what this finds in the id cell (its first "
        "group, if it has one), in any case; a cell with several joins those orders",
    ),
    "expect": _Flag("text", "AMOUNT", "seek leads on the gap to this total, such as 1,234.50"),
    "reads": _Flag("path", "X", "list the kept runs that read this file's bytes, or this hash"),
    "openlineage": _switch("print the run as OpenLineage START and COMPLETE events, one a line"),
    "report": _Flag(
        "path",
        "FILE",
        "also write the answer as a .html page or a .csv file; a page replaces only an earlier "
        "page, and a CSV that differs is never replaced",
        rule="a file whose name ends in .html or .csv",
        is_valid=lambda path: path.lower().endswith((".html", ".csv")),
    ),
    "all": _switch("list every row or order, not only the largest"),
    "rows": _Flag(
        "integer",
        "N",
        "experiment on N evenly spaced rows; 0 for all",
        2000,
        "a number of rows, or 0 for all",
        lambda rows: rows >= 0,
    ),
    "draft_contract": _switch("print a contract drawn from these drops, for the columns in use"),
    "glob": _Flag(
        "texts",
        "PATTERN",
        "which files of a folder are drops, such as '*.xlsx' or '**/*.csv*'; a subfolder's drops "
        "come before the files beside it",
        rule="patterns inside the folder, such as '*.xlsx'",
        is_valid=lambda globs: not any(re.search(r"^/|^$|(^|/)\.\.(/|$)", glob) for glob in globs),
    ),
    "like": _Flag(
        "path",
        "OUTPUT",
        "start from that run's options; --column and --fill replace one role or column (--fill "
        "COLUMN= clears it), other flags their whole option, which the value none clears",
    ),
}
_FLAGS = _COMMAND_FLAGS | _OPTIONS


# ---- Checking and tidying values -----------------------------------------------------------------

_SHAPES_OF_FORMS: dict[str, Any] = {"switch": int | bool, "integer": int, "texts": list[str]}


def _check_keywords(keywords: _Json) -> None:
    """Those that are no params. `trace` itself reads `reconcile` and `expect`."""
    for key, value in keywords.items():
        flag = _COMMAND_FLAGS.get(key)
        if not flag or key in ("reconcile", "expect") or (value is None and not flag.default):
            continue
        value = _as_path(value, key) if flag.form == "path" else _accept(key, value)
        if not _has_shape(value, _SHAPES_OF_FORMS.get(flag.form, str)) or not flag.is_valid(value):
            raise _usage_error(_why_refused(key, value))


def _accept(key: str, value: Any) -> Any:
    """What a program means by a value, which it may give as it would on a command line."""
    if key == "period" and isinstance(value, str):
        return _parse_period(value) or value
    is_list = isinstance(value, tuple) or (_FLAGS[key].form == "texts" and isinstance(value, str))
    return _as_list(value) if is_list else value


def _why_refused(key: str, value: Any) -> str:
    flag = _FLAGS[key]
    wanted = flag.rule or flag.placeholder or "true or false"
    is_pairs = _has_shape(value, dict[str, str])
    shown = " ".join(map("=".join, value.items())) if is_pairs else value
    return f"{_flag_name(key)} takes {wanted}, not {shown}"


def _make_params(options: _Json) -> _Params:
    """Every parameter, checked and tidied, with defaults for those that were not given."""
    faults = [f"there is no option {key}" for key in options if key not in _OPTIONS]
    params: Any = {}
    for key, option in _OPTIONS.items():
        value = _accept(key, options.get(key, option.default))
        is_default = type(value) is type(option.default) and value == option.default
        fits = is_default or _has_shape(value, _field_types(_Params)[key])
        if is_default or (fits and (value is None or option.is_valid(value))):
            params[key] = _if_given(option.tidy, value)
        else:
            faults.append(_why_refused(key, value))
    faults = faults or list(_find_conflicts(params))
    if faults:
        raise _usage_error("; ".join(faults))
    return cast(_Params, params)


def _find_conflicts(params: _Params) -> Iterator[str]:
    columns = params["columns"]
    money = [columns["amount"], *params["add"], *params["subtract"]]
    if len(set(map(_column_key, money))) < len(money):
        yield "a column can be only one of the amount, an --add and a --subtract"
    if params["source_timezone"] and not params["timezone"]:
        yield "--source-timezone needs --timezone, the zone whose days count"
    for column, value in params["fill"].items():
        if value in _COPYING_WORDS and _same_column(column, [*money, columns["qty"]]):
            yield f"--fill {column}={value} would count one cell several times"
        if value == "{order}" and _same_column(column, [columns["order_id"]]):
            yield f"--fill {column}={value} needs the id that it fills"


# ---- Spelling values as a command line has them --------------------------------------------------


def _spell(key: str, value: Any) -> list[str]:
    name = _flag_name(key)
    if isinstance(value, bool) or (key == "contract" and isinstance(value, dict)):
        return [name] if value else []  # a contract is recorded by its content, not by its path
    if isinstance(value, dict):
        value = [f"{column}={text}" for column, texts in value.items() for text in _as_list(texts)]
    elif key == "period" and isinstance(value, list | tuple):
        value = "..".join(value)
    words = ["none"] if value is None else _as_list(value)
    return [part for word in words for part in (name, str(word))]


def _spell_option(params: _Json, key: str) -> list[str]:
    """Nothing for a default that stands for no value."""
    value = params[key]
    if key == "columns":
        value = {role: name for role, name in value.items() if name != _DEFAULT_COLUMNS[role]}
    return [] if value is _OPTIONS[key].default is None else _spell(key, value)


def _spell_options(params: _Json, always: Collection[str] = ()) -> list[str]:
    shown = [key for key in _OPTIONS if params[key] != _OPTIONS[key].default or key in always]
    return [word for key in shown for word in _spell_option(params, key)]


def _describe_option_changes(old: _Json, new: _Json) -> str:
    changes = []
    for key in _OPTIONS:
        if old[key] != new[key]:
            before, after = (
                " ".join(_spell_option(side, key)) or f"no {_flag_name(key)}" for side in (old, new)
            )
            changes.append(f"another {before}" if before == after else f"{before} -> {after}")
    return ", ".join(changes)


# ---- What trace is asked -------------------------------------------------------------------------


class _Question(NamedTuple):
    """None, or False for a switch, stands for what was not given."""

    shop: str | None
    order: str | None
    by: str | None
    against: str | None
    reconcile: list[str] | None
    match: str | None
    expect: str | None
    reads: str | None
    openlineage: bool
    drops: str | None
    report: str | None
    all: bool
    options: dict[str, Any]

    def given(self) -> dict[str, Any]:
        flags = {key: value for key, value in self._asdict().items() if value not in (None, False)}
        del flags["options"]
        return flags | self.options


_NARROWING_FLAGS = ("shop", "report")
_HISTORY_FLAGS = ("shop", "reads", "period", "timezone")
# Each question, and what else it takes. The first that is asked decides.
_QUESTIONS = {
    "reconcile": (*_NARROWING_FLAGS, "by", "match", "glob", "like", *_OPTIONS),
    "openlineage": (),
    **dict.fromkeys(["against", "expect", "order", "by"], _NARROWING_FLAGS),
}


def _check_question(question: _Question, about_history: bool) -> None:
    given = question.given()
    asked = next(filter(given.__contains__, _QUESTIONS), None)
    takes = _QUESTIONS[asked] if asked else _NARROWING_FLAGS
    allowed = _HISTORY_FLAGS if about_history else (asked, "drops", *takes)
    for key in given:
        if key in allowed or key == "all":
            continue
        if about_history:
            why = "takes one run; name it as DIR/<run_id>, or by its start"
        elif key == "reads":
            why = "picks runs, so it takes a folder of kept runs"
        elif asked and key in (*_QUESTIONS, *_NARROWING_FLAGS):
            why = f"does not go with {_flag_name(asked)}; ask one question at a time"
        else:
            why = "goes with --reconcile; an output is traced under its recorded options"
        raise _usage_error(f"{_flag_name(key)} {why}")


# ---- The plan ------------------------------------------------------------------------------------


def _make_plan(params: _Params, version: str = _VERSION) -> _Plan:
    for zone in filter(None, [params["timezone"], params["source_timezone"]]):
        _load_zone(zone)
    in_use = [*_ROLES, "date"] if params["period"] else _ROLES
    roles = {role: params["columns"][role] for role in in_use if params["columns"][role]}

    made = _parse_lets(params)
    if "date" in roles and _same_column("date", made) and not _same_column(roles["date"], made):
        raise _usage_error(f"--let makes date, but --period reads {roles['date']}; make that one")
    term = partial(_term_for, made)
    qty = _Term(_whole_number, "number", term(roles["qty"])) if "qty" in roles else _number_term(1)
    addends = _make_addends(params, term, qty)
    amount = reduce(partial(_operation, add), addends.values())
    filters = list(_make_filters(params, term, qty))
    deciding = [*(row_filter.leaves_out for row_filter in filters), *map(term, params["key"])]
    _check_first(params, amount, [term(roles["order_id"]), term(roles["shop"]), qty, *deciding])

    copied = [term(column) for column, value in params["fill"].items() if value in _COPYING_WORDS]
    terms = [*map(term, roles.values()), amount, *deciding, *copied, *made.values()]
    needed = _gathered(terms, "columns")
    table_fields = _group_by(_column_key, _table_field_names(params["contract"]))
    plan = _Plan(
        params=params,
        roles=roles,
        made=made,
        qty=qty,
        amount=amount,
        addends=addends,
        filters=filters,
        needed=needed,
        aliases=_column_aliases([*needed, *params["fill"]], params["contract"], table_fields),
        table_fields=table_fields,
        version=version,
    )
    _check_fill_by_order(plan)
    return plan


def _parse_lets(params: _Params) -> dict[str, _Term]:
    """A column that is made again keeps its first spelling."""
    made: dict[str, _Term] = {}
    for text in params["let"]:
        match = re.fullmatch(r"(?s)\s*(?:`([^`]+)`\s*|([^-+*/=`<>!:]+))=(?!=)(.*)", text)
        name = match and _clean_text(match[1] or match[2])
        if not match or not name:
            raise _usage_error(f"--let takes 'NAME = EXPR', not {_quote(text)}")
        _check_role_is_unmapped(name, params["columns"])
        term = _FormulaParser("--let", match[3], partial(_term_for, made)).parse()
        filled = _same_column(name, params["fill"])
        if filled and term.kind != "number":
            term = _Term(_filled_result, "cell", term, value=filled)
            term.needs_orders |= params["fill"][filled] == "{order}"
        made[_same_column(name, made) or name] = term
    return made


def _check_role_is_unmapped(name: str, columns: dict[str, str]) -> None:
    for role, column in columns.items():
        usual = _DEFAULT_COLUMNS[role]
        if _same_column(name, [role, usual]) and not _same_column(column, [name, usual]):
            cause = f"--let makes {name}, but --column {role}={column} reads another; make that one"
            raise _usage_error(cause)


def _make_addends(params: _Params, term: Callable[[str], _Term], qty: _Term) -> dict[str, _Term]:
    """The parts of a row's money, each with its sign."""
    column = params["columns"]["amount"]
    amount = term(column)
    if params["unit_price"]:
        stands_alone = not params["add"] and not params["subtract"]
        price = _Term(_not_blank, "number", amount) if stands_alone else amount
        amount = _operation(mul, price, qty)
    signs = dict.fromkeys(params["add"], add) | dict.fromkeys(params["subtract"], sub)
    others = {name: _operation(sign, _number_term(0), term(name)) for name, sign in signs.items()}
    return {column: amount} | others


def _make_filters(params: _Params, term: Callable[[str], _Term], qty: _Term) -> Iterator[_Filter]:
    """Where several leave a row out, the last gives it its fate."""
    if params["min_qty"] is not None:
        yield _Filter(_operation(lt, qty, _number_term(params["min_qty"])), _BELOW_MIN_QTY)
    for column, cells, leaves_out in _cell_matches(params):
        among = _is_among(term(column), list(map(_text_term, cells)))
        yield _Filter(among if leaves_out else _negation(among), _EXCLUDED)
    for text in params["where"]:
        yield _Filter(_negation(_FormulaParser("--where", text, term).parse()), _EXCLUDED, True)
    if params["period"]:
        date = term(params["columns"]["date"])
        yield _Filter(
            _Term(_outside_period, "number", date, value=params["period"]), _OUT_OF_PERIOD
        )


def _check_first(params: _Params, amount: _Term, others: list[_Term]) -> None:
    is_misplaced = any(term.uses_first for term in others)
    if is_misplaced or (amount.uses_first and params["duplicates"] in ("last", "first")):
        raise _usage_error("first() may feed only the amount, under --duplicates sum or last-drop")


def _check_fill_by_order(plan: _Plan) -> None:
    for role in plan.roles_of_an_order():
        if plan.term(plan.roles[role]).needs_orders:
            raise _usage_error(f"--fill with {{order}} needs the {role} that is made from it")


def _column_aliases(
    needed: list[str], contract: _Json | None, table_fields: Collection[str]
) -> dict[str, list[str]]:
    aliases = {_column_key(name): [_column_key(name)] for name in needed}
    for field in _contract_fields(contract):
        keys = _field_keys(field)
        aliases |= {key: _distinct([key, *keys]) for key in keys}
    # As a last resort `_shop` supplies `shop`, and the other way round. But never in an Iceberg
    # table, where a document's `_id` is not the order's `id`.
    for key, keys in aliases.items():
        twins = [alias[1:] if alias.startswith("_") else f"_{alias}" for alias in keys]
        if key not in table_fields:
            keys += [twin for twin in twins if twin not in aliases]
    return aliases


def _declare_lineage(plan: _Plan) -> Iterator[_Edge]:
    """What the formulas claim, and probe puts to the test."""
    shop, order_id = plan.term(plan.roles["shop"]), plan.term(plan.roles["order_id"])
    identity = [order_id, *map(plan.term, plan.params["key"])]
    claims = [
        (shop, "shop", "TRANSFORMATION" if shop.parts else "IDENTITY"),
        (order_id, "orders", "AGGREGATION"),
        (plan.qty, "qty", "AGGREGATION"),
        (plan.amount, "amount_cents", "AGGREGATION"),
        *((shop, output, "GROUP_BY") for output in _OUTPUT_COLUMNS[1:]),
        *((row_filter.leaves_out, _EVERY_ROW, "FILTER") for row_filter in plan.filters),
    ]
    if plan.params["duplicates"] != "sum":
        claims += product(identity, _OUTPUT_COLUMNS, ["WINDOW"])
    for term, output, how in claims:
        yield from (_Edge(column, output, how) for column in term.columns)
        if term.needs_orders:
            yield from (_Edge(name, output, "WINDOW") for one in identity for name in one.columns)


# ==== 4. The build ================================================================================
#
# Every command but digest needs the same thing: the drops read and summed under a plan. In come
# sources and a plan. Out goes a result, with the ledger, the output's bytes and all findings.
#
#     monday.csv  -> table -> rows --+
#     tuesday.csv -> table -> rows --+-> ledger -> shops.csv
#
# The hard part is speed without a second answer. Drops are read in worker processes, and a large
# one in pieces, but all rows meet in one ledger, in run order.

# Each task includes the one before it. "check" is against the contract, if there is one.
_Task = Literal["sum", "check", "conform"]


class _Drop(NamedTuple):
    """A drop that has been read."""

    source: _Source
    input: _Input
    findings: list[Finding]
    content_sha256: str = ""  # of its bytes once they are unpacked
    parts: Sequence[_Rows] = ()  # none if it could not be read
    conformed: bytes = b""
    names_in_file: Mapping[str, list[str]] = {}  # for each column that the plan asks for
    has_merged_cells: bool = False


class _Result(NamedTuple):
    plan: _Plan
    drops: list[_Drop]
    ledger: _Ledger
    output: bytes
    conformed: bytes
    findings: list[Finding]

    def inputs(self) -> list[_Input]:
        return [drop.input for drop in self.drops]


def _build(
    sources: Sequence[_Source], plan: _Plan, task: _Task = "sum", jobs: int | None = None
) -> _Result:
    """Read the drops and sum them. Whatever is wrong with them is in the result's findings."""
    _check_folder_fill(sources, plan)
    drops, index = _read_drops(sources, plan, task, jobs)
    ledger = _Ledger(plan, [rows for drop in drops for rows in drop.parts], index)
    if any(drop.has_merged_cells for drop in drops):  # only now is it known which rows count
        drops = [_with_merged_money_once(drop, ledger, task) for drop in drops]
        ledger = _Ledger(plan, [rows for drop in drops for rows in drop.parts])
        ledger.totals_by_way.clear()  # under another way, other rows would hold the money

    findings = _without_repeats(finding for drop in drops for finding in drop.findings)
    across_drops = list(_find_duplicate_drops(drops, plan))
    if not _stops(findings):  # or they would judge by a part of the rows
        across_drops += [finding for check in _LEDGER_CHECKS for finding in check(ledger)]
    return _Result(
        plan=plan,
        drops=drops,
        ledger=ledger,
        output=_format_output(ledger.totals, plan),
        conformed=b"".join(drop.conformed for drop in drops),
        findings=findings + _cap_findings(across_drops),
    )


def _read_drops(
    sources: Sequence[_Source], plan: _Plan, task: _Task, jobs: int | None
) -> tuple[list[_Drop], _IdIndex | None]:
    """While the workers read, this process indexes the ids that have come in.

    That index is of no use if a drop had to be read again.
    """
    total_bytes = sum(os.path.getsize(source.path) for source in sources)
    work: list[_Work] = []
    piece_counts = []
    for source in sources:
        pieces = _cut_into_pieces(source, plan) if _can_be_cut(source, plan, task) else []
        work += pieces or [partial(_read_drop, source, plan, task)]
        piece_counts.append(len(pieces))
    index = _IdIndex()

    def indexed(drop: _Drop) -> _Drop:
        for rows in drop.parts:
            index.add(rows, expected=len(rows.lines) * total_bytes // drop.input["bytes"])
        return drop

    drops = []
    is_indexed = True
    with _done_in_workers(work, jobs or _default_jobs(total_bytes)) as outcomes:
        arrivals = map(indexed, outcomes)
        for source, number in zip(sources, piece_counts, strict=True):
            drop = _join_pieces(source, islice(arrivals, number)) if number else next(arrivals)
            if drop is None:
                drop = _read_drop(source, plan, task)
                is_indexed = False
            drops.append(drop)
            _show_progress("reading drop", len(drops), len(sources))
    return drops, index if is_indexed else None


def _find_duplicate_drops(drops: list[_Drop], plan: _Plan) -> Iterator[Finding]:
    both_count = plan.params["duplicates"] == "sum" or plan.fills_with("{row}")
    severity: _Severity = "stop" if both_count else "warn"
    with_rows = (drop for drop in drops if drop.input["rows"])
    for first, *twins in _group_by(attrgetter("content_sha256"), with_rows).values():
        for twin in twins:
            cause = f"has the same bytes as {first.source.name}"
            yield _finding("duplicate_drop", severity, cause, twin.source.name)


# ---- One drop ------------------------------------------------------------------------------------


def _read_drop(
    source: _Source, plan: _Plan, task: _Task = "sum", counted_lines: set[int] | None = None
) -> _Drop:
    try:
        if _is_large_text(source, plan):
            _check_start(source, plan)
        stored, sha256 = _read_source(source)
        data = _unpack(source.name, stored)
        file = _File(name=source.name, sha256=sha256, bytes=len(stored))
        content_sha256 = sha256 if data is stored else _sha256(data)
        table = _read_table(source.name, data, plan)
    except LineageError as error:
        return _unread_drop(source, error.findings)
    del stored, data  # the table has the text
    drop = _parse_drop(source, file, table._replace(counted_lines=counted_lines), plan, task)
    return drop._replace(content_sha256=content_sha256)


def _unread_drop(source: _Source, findings: list[Finding]) -> _Drop:
    entry = _Input(name=source.name, sha256="", bytes=0, rows=0, amount_cents=0, ignored_columns=[])
    return _Drop(source, entry, findings)


def _read_source(source: _Source) -> tuple[bytes, str]:
    """A drop's bytes and their hash, so that what is hashed is what is parsed."""
    data = _read_file(source.path, _MAX_DROP_BYTES)
    if source.is_archived:
        data = _unpack(source.name, data)
    sha256 = _sha256(data)
    if source.sha256 not in (None, sha256):
        cause = "changed while this command was reading it; try again"
        raise _data_error("input_modified", cause, source.name)
    return data, sha256


def _parse_drop(source: _Source, file: _File, table: _Table, plan: _Plan, task: _Task) -> _Drop:
    contract = plan.params["contract"]
    checks_contract = task != "sum" and contract is not None
    missing = list(filterfalse(table.find, plan.required))
    filled, fill_notes = _apply_fills(_without_footers(table, plan), plan)
    parts: list[_Rows] = []
    findings = table.findings
    if not missing:
        parts, row_findings = _parse_rows(filled, plan)
        findings = filled.findings + row_findings + fill_notes
    elif not checks_contract:  # a contract has more to say about them
        findings = [*findings, *_missing_columns(table, missing, plan)]

    entry = _Input(
        **file,
        rows=len(table.lines) + len(table.broken),
        amount_cents=sum(sum(rows.cents_by_fate) for rows in parts),
        ignored_columns=table.names_other_than(plan.needed),
    )
    conformed = b""
    breaches: list[Finding] = []
    if checks_contract:
        skipped = _rejected_lines(parts) if plan.params["bad_rows"] == "skip" else ()
        kept = filled.without_lines(skipped)
        conformed, breaches = _enforce_contract(kept, entry["rows"], plan, task == "conform")
    wanted = [*plan.needed, *(field["name"] for field in _contract_fields(contract))]
    return _Drop(
        source=source._replace(sha256=file["sha256"]),
        input=entry,
        findings=_cap_findings(findings + breaches),
        parts=parts,
        conformed=conformed,
        names_in_file={name: _look_up_all(table.find(name), table.names) for name in wanted},
        has_merged_cells=bool(table.merged),
    )


def _rejected_lines(parts: Iterable[_Rows]) -> set[int]:
    return {rows.lines[at] for rows in parts for at in _places_of(_REJECTED, rows.fates)}


def _missing_columns(table: _Table, names: list[str], plan: _Plan) -> Iterator[Finding]:
    if tuple(table.names.values()) == _OUTPUT_COLUMNS:
        cause = "is an output, not a drop"
        yield _finding("missing_column", "stop", cause, table.file, column=names[0])
        return
    for name in names:
        cause = f"the column {_quote(name)} {_why_missing(table, name, plan)}"
        yield _finding("missing_column", "stop", cause, table.file, column=name)
    if table.lines:
        cells = [f"{name} {_quote(table.cells(key)[0])}" for key, name in table.names.items()]
        yield _finding("next_try", "note", f"a first row reads: {', '.join(cells[:80])}")


def _with_merged_money_once(drop: _Drop, ledger: _Ledger, task: _Task) -> _Drop:
    if not drop.has_merged_cells or not drop.parts:
        return drop
    counted = ledger.counted(ledger.spans[drop.source.name])
    return _read_drop(drop.source, ledger.plan, task, {ledger.row(at)["line"] for at in counted})


def _reread_table(drop: _Drop, plan: _Plan) -> _Table:
    """A drop once more, as cells: filled, and without its rejected rows."""
    name = drop.source.name
    data, _ = _read_source(drop.source)
    table, _ = _apply_fills(_read_table(name, _unpack(name, data), plan), plan)
    return table.without_lines(_rejected_lines(drop.parts))


# ---- A large drop, in pieces ---------------------------------------------------------------------
#
# The fast path for a drop of many megabytes: the workers share it, and nobody holds all its cells.
# It is only for a drop in which every line after the first is a good row. At any doubt the drop
# is read whole, and so every finding comes from there.

_LARGE_DROP_BYTES = 8 << 20
_PIECE_BYTES = 1 << 20
# In these, the byte 0x0A is always a line end.
_CUTTABLE_ENCODINGS = ("utf-8", "utf-8-sig", "cp932", "cp949", "cp1252")


def _is_large_text(source: _Source, plan: _Plan) -> bool:
    if not _LARGE_DROP_BYTES < os.path.getsize(source.path) <= _MAX_DROP_BYTES:
        return False
    is_packed = _read_start(source.path, 4).startswith(_BINARY_MAGICS)
    return not is_packed and codecs.lookup(plan.params["encoding"]).name in _CUTTABLE_ENCODINGS


def _check_start(source: _Source, plan: _Plan) -> None:
    """Refuse a large file that is no drop, before it is loaded."""
    start = _read_start(source.path, 4 * _MAX_CELL_CHARS)
    whole_lines = start[: 1 + max(start.rfind(b"\n"), start.rfind(b"\r"))]
    if not whole_lines and start.startswith(b"{"):  # one long line of JSON
        return
    try:
        table = _read_table(source.name, whole_lines or start, plan)
    except LineageError as error:
        if error.findings[0]["kind"] in ("unclosed_quote", "empty_file"):  # may be due to the cut
            return
        raise
    missing = list(filterfalse(table.find, plan.required))
    if missing and (plan.params["contract"] is None or missing == plan.required):
        raise LineageError(list(_missing_columns(table, missing, plan)))


def _can_be_cut(source: _Source, plan: _Plan, task: _Task) -> bool:
    params = plan.params
    looks_across_rows = params["fill"] or params["no_header"] or plan.amount.uses_first
    if looks_across_rows or (task != "sum" and params["contract"] is not None):
        return False
    if _format_of(source.name) is not _DELIMITED or not _is_large_text(source, plan):
        return False
    with open(source.path, "rb") as stream:
        header = stream.readline(_MAX_CELL_CHARS)
    try:
        table = _read_table(source.name, header, plan)
    except LineageError:
        return False
    return not table.lines and all(map(table.find, plan.needed))


def _cut_into_pieces(source: _Source, plan: _Plan) -> list[_Work]:
    size = os.path.getsize(source.path)
    starts = range(0, size - _PIECE_BYTES // 2, _PIECE_BYTES)  # the last is never too short
    return [partial(_read_piece, source, plan, *span) for span in pairwise([*starts, size])]


def _read_piece(source: _Source, plan: _Plan, start: int, stop: int) -> _Drop:
    """From the first line end after `start` to the first after `stop`, under the file's header.

    At any doubt, it is left unread.
    """
    with open(source.path, "rb") as stream:
        header = stream.readline(_MAX_CELL_CHARS)
        stream.seek(start)
        chunk = stream.read(stop - start) + stream.readline(_MAX_CELL_CHARS)
    _, _, body = chunk.partition(b"\n")
    file = _File(name=source.name, sha256=_sha256(header + body), bytes=len(body))
    data = header + body.removesuffix(b"\n") + b"\n"
    try:
        table = _read_table(source.name, data, plan)
    except LineageError:
        return _unread_drop(source, [])
    piece = _parse_drop(source, file, table, plan, "sum")
    is_regular = table.lines == range(2, data.count(b"\n") + 1)
    is_sound = is_regular and not piece.findings and not _may_have_subtotals(table, plan)
    return piece if is_sound else _unread_drop(source, [])


def _join_pieces(source: _Source, pieces: Iterable[_Drop]) -> _Drop | None:
    """Hash the file while the pieces come in. They must have been made of just these bytes."""
    parts = []
    line = 1
    cents = 0
    is_sound = True
    with open(source.path, "rb") as stream:
        header = stream.readline(_MAX_CELL_CHARS)
        hasher = hashlib.sha256(header)
        for piece in pieces:
            body = stream.read(piece.input["bytes"])
            hasher.update(body)
            is_sound &= piece.input["sha256"] == _sha256(header + body)
            cents += piece.input["amount_cents"]
            for rows in piece.parts:
                parts.append(rows._replace(lines=range(line + 1, line + 1 + len(rows.lines))))
                line += len(rows.lines)
        sha256 = hasher.hexdigest()
        size = stream.tell()
        if not is_sound or stream.read(1) or source.sha256 not in (None, sha256):
            return None
    entry = piece.input | {"sha256": sha256, "bytes": size, "rows": line - 1, "amount_cents": cents}
    return piece._replace(
        source=source._replace(sha256=sha256),
        input=entry,
        findings=[] if body.endswith(b"\n") else [_no_line_end(source.name, line)],
        content_sha256=sha256,
        parts=parts,
    )


# ---- Worker processes ----------------------------------------------------------------------------


_BYTES_WORTH_WORKERS = 8 << 20
_MAX_WORKERS = 4  # more would only wait for the one process that holds the ledger


_Work = partial[_Drop]  # whose first argument is a source


def _default_jobs(total_bytes: int) -> int:
    if total_bytes < _BYTES_WORTH_WORKERS:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_WORKERS)


@contextmanager
def _done_in_workers(work: Sequence[_Work], jobs: int) -> Iterator[Iterator[_Drop]]:
    """The outcomes in order. Workers take turns and wait at a full pipe, so none runs far ahead."""
    jobs = min(jobs, len(work))
    if jobs <= 1 or not _may_have_children():
        yield (item() for item in work)
        return
    import multiprocessing

    with ExitStack() as stack:
        pipes = []
        for turn in range(jobs):
            our_end, their_end = multiprocessing.Pipe(duplex=False)
            pipes.append(stack.enter_context(our_end))

            worker = multiprocessing.Process(
                target=_work, args=(their_end, pipes, work[turn::jobs])
            )
            with their_end:
                _start_worker(worker)
            stack.callback(worker.join)
            stack.callback(worker.kill)
        yield map(_receive, work, cycle(pipes))


def _may_have_children() -> bool:
    import multiprocessing

    # A fork copies the locks that other threads hold, and nothing in the child would release them.
    method = multiprocessing.get_start_method(allow_none=True)
    forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    if forks and threading.active_count() > 1:
        return False
    return not multiprocessing.current_process().daemon


def _start_worker(worker: Any) -> None:
    """A spawned worker is slow to reach `_work`, so it ignores Ctrl-C from birth."""
    import multiprocessing
    import signal

    handler = signal.getsignal(signal.SIGINT)
    may_set_handler = handler and threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        if multiprocessing.get_start_method() == "spawn" and may_set_handler:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGINT, handler)
        worker.start()


def _work(pipe: Any, inherited: list[Any], work: Sequence[_Work]) -> None:
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to report
    for end in inherited:
        end.close()  # so that the parent's death breaks the pipe, and ends this process too
    # Python would hand each drop's memory back to the system, and fault it in again for the next.
    # A few scattered objects keep its arenas, and one large block stops malloc from doing the same.
    # That saves a tenth of a quarter's run.
    _ballast = [bytes(400) for _ in range(40_000)][::1000], len(bytes(16 << 20))
    with suppress(OSError):
        try:
            for item in work:
                pipe.send(item())
        except Exception as error:
            pipe.send(error)


def _receive(item: _Work, pipe: Any) -> Any:
    try:
        outcome = pipe.recv()
    except (EOFError, OSError):
        cause = "the worker process that was reading it died, perhaps out of memory"
        raise _cannot_run("worker_died", f"{cause}; try run --jobs 1", item.args[0].name) from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


# ==== 5. Doubts ===================================================================================
#
# Every row may be readable and the total still wrong. In comes the ledger. Out go warnings, each
# with its rows, their money and the place of the first.
#
#     A  30.00, A  30.00, B  12.00, B  12.00, ...   summed    is the order's total on every line?
#
# The hard part is that only the user knows what the file means. So a warning says what was seen,
# gives the total under each way to count, and recommends none.

_MIN_ORDERS_FOR_PATTERN = 3


def _check_repeated_ids(ledger: _Ledger) -> Iterator[Finding]:
    for (kind, what), rows in sorted(ledger.clashes.items()):
        rival = _place(ledger.row(ledger.rivals[min(rows)]))
        cause = f"order {_quote(ledger.id_at(min(rows)))} {what.format(rival)}"
        remark = "" if kind == "similar_ids" else _ways_to_count(ledger)
        yield ledger.warning(kind, rows, cause, ledger.plan.roles["order_id"], remark)


def _ways_to_count(ledger: _Ledger) -> str:
    totals = [f"{way} {ledger.plan.money(cents)}" for way, cents in ledger.totals_by_way.items()]
    return f"; the total under each --duplicates: {', '.join(totals)}" if totals else ""


def _two_totals(ledger: _Ledger, other_way: str, change: int) -> str:
    total, other = map(ledger.plan.money, [ledger.total(), ledger.total() + change])
    is_exact = len(ledger.addends) == 1 or not ledger.plan.params["round"]  # parts round otherwise
    return (
        f"; the total is {total}, and {other_way} it would be {'' if is_exact else 'about '}{other}"
    )


def _check_returns(ledger: _Ledger) -> Iterator[Finding]:
    may_be_negative = not isinstance(ledger.qtys, bytes)
    below = _places_of(_BELOW_MIN_QTY, ledger.fates) if may_be_negative else []
    rows = [row for row in below if ledger.qtys[row] < 0]
    if rows:
        cause = (
            f"order {_quote(ledger.id_at(rows[0]))} has a negative qty, and --min-qty leaves it out"
        )
        remark = _two_totals(ledger, "with such rows", ledger.money(rows))
        yield ledger.warning("return_left_out", rows, cause, ledger.plan.roles["qty"], remark)


def _check_repeated_totals(ledger: _Ledger) -> Iterator[Finding]:
    for column, rows in ledger.copies.items():
        copying = ledger.copying_orders[column]
        if copying.total() >= _MIN_ORDERS_FOR_PATTERN and 10 * copying[True] >= 9 * copying.total():
            cause = (
                f"{column} is the same on every row in {copying[True]:,} of the "
                f"{copying.total():,} orders that have it and several rows, and counts on each"
            )
            added = ledger.addends[column]
            excess = sum(_look_up_all(rows, added))
            remark = _two_totals(ledger, f"with {column} taken once an order", -excess)
            yield ledger.warning("repeated_total", rows, cause, column, remark, added)


def _check_double_negatives(ledger: _Ledger) -> Iterator[Finding]:
    for column in ledger.plan.params["subtract"]:
        added = ledger.addends[column]
        rows = ledger.counted(compress(count(), added)) if min(added, default=0) >= 0 else []
        if rows:
            cause = f"{column} has negative values and no positive one, so subtracting it adds"
            change = -2 * sum(_look_up_all(rows, added))
            remark = _two_totals(ledger, f"under --add {column}", change)
            yield ledger.warning("double_negative", rows, cause, column, remark, added)


def _check_zone_is_used(ledger: _Ledger) -> Iterator[Finding]:
    if set(ledger.join(attrgetter("offsets"))) == {False}:
        cause = (
            f"no time has an offset, so --timezone {ledger.plan.params['timezone']} moves none; "
            "--source-timezone names the zone in which they are written"
        )
        yield _finding("timezone_unused", "warn", cause, column=ledger.plan.roles["date"])


def _check_totals_rows(ledger: _Ledger) -> Iterator[Finding]:
    """Those that count as orders. One with an id, a shop and no label shows by its sum alone."""
    for file, span in ledger.spans.items():
        part = ledger.parts_by_file[file][0]
        suspects = _indexes_of(part.totals, part.lines) if part.totals else ()
        causes = {span[at]: part.totals[part.lines[at]] for at in suspects}
        last = next((row for row in reversed(span) if ledger.fates[row] != _REJECTED), span.start)
        above = last - span.start - ledger.fates.count(_REJECTED, span.start, last)
        if above >= _MIN_ROWS_IN_TOTAL and _is_sum_of_the_rest(ledger, last, file):
            causes.setdefault(last, f"is the sum of the {above:,} above it")
        rows = ledger.counted(causes)
        if rows:
            whys = [f"line {ledger.row(row)['line']} {causes[row]}" for row in rows[:3]]
            cause = f"rows that count as orders look like totals: {'; '.join(whys)}"
            yield ledger.warning("totals_row", rows, cause, ledger.plan.money_columns[0])


def _is_sum_of_the_rest(ledger: _Ledger, row: int, file: str) -> bool:
    """In the rows' money, or in the only part of it that this row has."""
    span = ledger.spans[file]
    if ledger.is_marked(span[-1], "totals"):  # then the drop has another total
        return False
    if sum(ledger.cents_by_fate[file]) == 2 * ledger.cents[row] != 0:
        return True
    parts = ledger.addends.values() if len(ledger.addends) > 1 else []
    addends = (cents for cents in parts if cents[row] == ledger.cents[row])
    return any(sum(cents[span.start : span.stop]) == 2 * cents[row] != 0 for cents in addends)


def _check_rounded_ids(ledger: _Ledger) -> Iterator[Finding]:
    ids = ledger.ids() if any("+" in rows.ids.joined for rows in ledger.parts) else []
    rows = list(compress(count(), map(re.compile(r"\d([.,]\d+)?[eE]\+\d+").fullmatch, ids)))
    if rows:
        cause = f"the id {ids[rows[0]]} looks rounded by a spreadsheet, so orders may share it"
        yield ledger.warning(
            "scientific_id", rows, cause, ledger.plan.roles["order_id"], "; export the ids as text"
        )


def _check_similar_shops(ledger: _Ledger) -> Iterator[Finding]:
    for names in _group_by(_fold, sorted(ledger.all_shops)).values():
        if len(names) > 1:
            cause = (
                f"the shops {_quote_list(names)} differ only in letter case, width or spacing, "
                "and are kept apart"
            )
            yield _finding("similar_shops", "warn", cause, column=ledger.plan.roles["shop"])


def _check_currencies(ledger: _Ledger) -> Iterator[Finding]:
    column = ledger.plan.params["columns"]["currency"]
    if len(ledger.folded_values(column) - {""}) < 2:
        return
    cells = ledger.labels(column)
    named = filter(cells.__getitem__, ledger.counted())
    currencies = list(_group_by(_convert_cached(_fold, cells).__getitem__, named).values())
    if len(currencies) > 1:
        sums = [
            f"{_quote(cells[rows[0]])} {ledger.plan.money(ledger.money(rows))}"
            for rows in currencies[:20]
        ]
        _, *rarer = sorted(currencies, key=len, reverse=True)
        cause = f"the total adds up different currencies in {column}: {', '.join(sums)}"
        yield ledger.warning("mixed_currency", list(chain(*rarer)), cause, column)


def _check_named_cells(ledger: _Ledger) -> Iterator[Finding]:
    for column, named, _ in _cell_matches(ledger.plan.params):
        values = ledger.folded_values(column)
        others = sorted(values.difference(map(_fold, named)))
        for cell in named:
            if _fold(cell) in values:
                continue
            cause = f"no row has {_quote(cell)} in {column}"
            near = _find_near_spelling(_fold(cell), others)
            if near:
                cells = ledger.labels(column)
                rows = list(_indexes_of({near}, _convert_cached(_fold, cells)))
                cause += f", but {_quote(cells[rows[0]])} occurs"
                yield ledger.warning("no_match", rows, cause, column)
            else:
                yield _finding("no_match", "note", cause, column=column)


def _check_split_orders(ledger: _Ledger) -> Iterator[Finding]:
    """Exports often give an order's status on its first line only."""
    for column, named, leaves_out in _cell_matches(ledger.plan.params):
        if not ledger.plan.allows_line_items() or "" not in ledger.folded_values(column):
            continue
        cells = _convert_cached(_fold, ledger.labels(column))
        wanted = set(map(_fold, named))
        fates = {cell: _EXCLUDED if (cell in wanted) == leaves_out else _COUNTED for cell in cells}
        decided = [row for row, cell in enumerate(cells) if ledger.fates[row] == fates[cell]]
        orders = ledger.orders()
        opposed = {orders[row] for row in decided if ledger.fates[row] != fates[""]}
        rows = [row for row in decided if not cells[row] and orders[row] in opposed]
        if rows:
            cause = (
                f"order {_quote(ledger.id_at(rows[0]))} is excluded only in part, since {column} "
                "is blank in some of its rows"
            )
            change = ledger.money(rows) * (1 if fates[""] == _EXCLUDED else -1)
            remark = _two_totals(ledger, f"under --fill {column}={{order}}", change)
            yield ledger.warning("partly_excluded", rows, cause, column, remark)


def _check_rejected_money(ledger: _Ledger) -> Iterator[Finding]:
    rows = list(filter(ledger.cents.__getitem__, _places_of(_REJECTED, ledger.fates)))
    if rows:
        cause = "skipped rows hold money that is in no total"
        yield ledger.warning("rejected_money", rows, cause, ledger.plan.roles["amount"])


def _check_something_counts(ledger: _Ledger) -> Iterator[Finding]:
    if ledger.fates and _COUNTED not in ledger.fates:
        fates = [f"{rows:,} {_FATES[fate]}" for fate, rows in sorted(Counter(ledger.fates).items())]
        cause = f"no row is counted: {', '.join(fates)}"
        yield ledger.warning("nothing_counted", range(len(ledger.fates)), cause, None)


def _check_amount_name(ledger: _Ledger) -> Iterator[Finding]:
    plan = ledger.plan
    column = plan.roles["amount"]
    is_in_cents = re.search(r"(?<!\bper)cents\W*$", _fold(column)) and not plan.computes(column)
    if is_in_cents and plan.params["decimals"] and ledger.totals:
        cause = f"the name {column} speaks of cents, and its cells are read as whole units"
        yield ledger.warning("unit", ledger.counted(), cause, column, _in_either_unit(ledger))


def _check_contract_unit(ledger: _Ledger) -> Iterator[Finding]:
    field = _amount_field(ledger.plan)
    params = ledger.plan.params
    if field and params["decimals"] and field.get("unit", "").upper() in ("JPY", "KRW"):
        cause = f"{field['unit']} has no minor unit{_in_either_unit(ledger)}"
        yield _finding("unit_decimals", "warn", cause, column=field["name"]) | {
            "rows": len(ledger.fates),
            "affects": ["amount_cents"],
            "owner": (params["contract"] or {}).get("owner"),
        }


def _in_either_unit(ledger: _Ledger) -> str:
    total = ledger.total()
    whole = total // 10 ** ledger.plan.params["decimals"]
    return f"; amount_cents adds up to {total:,}, and under --decimals 0 to {whole:,}"


_LEDGER_CHECKS = (
    _check_repeated_ids,
    _check_returns,
    _check_repeated_totals,
    _check_double_negatives,
    _check_zone_is_used,
    _check_totals_rows,
    _check_rounded_ids,
    _check_similar_shops,
    _check_currencies,
    _check_named_cells,
    _check_split_orders,
    _check_rejected_money,
    _check_something_counts,
    _check_amount_name,
    _check_contract_unit,
)


def _find_empty_days(ledger: _Ledger, created_at: str) -> Iterator[Finding]:
    """This depends on the day of the run, and so it is never stored."""
    params = ledger.plan.params
    if params["period"]:
        first, last = map(_day_number, params["period"])
        today = _parse_day(created_at, _Calendar(zone=params["timezone"]))
        gaps = _gaps_between(set(ledger.join(attrgetter("days"))), first, min(last, today))
        if gaps:
            cause = f"no row falls on {_describe_gaps(gaps)}; is a drop missing?"
            yield _finding("empty_days", "note", cause, column=ledger.plan.roles["date"])


# ==== 6. The ledger ===============================================================================
#
# An order can arrive more than once: a later drop corrects an earlier one. In come the rows of all
# drops, in order, each with a first fate. Out goes one ledger, in which each row has a number and
# a final fate. The output, the warnings, trace, --against and --reconcile all query it.
#
#     monday.csv   A  qty 2  10.00   superseded
#     tuesday.csv  A  qty 0  10.00   below_min_qty      so order A counts for nothing
#
# The hard part is the order of the two rules. Filtering first would bring Monday's row back.

# How a row can clash with its rival: a finding's kind, and the end of "The order ...".
_CORRECTED = ("repeated_id", "is superseded by a different row, {}")
_OTHER_SUM = ("repeated_id", "is superseded by rows with another sum, at {}")
_OVERLAP = ("repeated_id", "is also in another drop, at {}, and both count")


_OTHER_FIRST = ("repeated_id", "has another --key at {}, but first() is true once in each drop")

_EQUAL_ROW = ("repeated_row", "is superseded by an equal row in the same drop, {}")
_LOST_ZEROS = ("similar_ids", "differs only in leading zeros from the id at {}, and stays apart")


class _Ledger:
    """All rows of all drops, as columns. A `row` here is an index into them."""

    def __init__(self, plan: _Plan, parts: list[_Rows], index: _IdIndex | None = None) -> None:
        self.plan = plan
        self.parts = parts
        self.parts_by_file = _group_by(attrgetter("file"), parts)
        self.starts = list(accumulate((len(rows.lines) for rows in parts), initial=0))
        self.all_shops = {shop for rows in parts for shop in rows.shops.values if shop}
        self.qtys = _join_ints([rows.qtys for rows in parts])
        self.cents = _join_ints([rows.cents for rows in parts])  # of a rejected row too

        # These start as if each row were an order of its own, and `_settle` corrects them.
        self.fates = bytearray().join(rows.fates for rows in parts)
        self.totals = _sum_by_shop(parts)
        self.totals_by_way = dict.fromkeys(get_args(_Duplicates), self.total())
        self.cents_by_fate = {
            file: list(map(sum, zip(*(rows.cents_by_fate for rows in own), strict=True)))
            for file, own in self.parts_by_file.items()
        }

        # What it notices on the way, for the warnings.
        self.rivals = array("I", [0]) * len(self.fates)  # such as the row that superseded each
        self.clashes: defaultdict[tuple[str, str], array[int]] = defaultdict(partial(array, "I"))
        # By addend: whether orders have it the same on every row, and the later rows of those.
        self.copying_orders: dict[str, Counter[bool]] = defaultdict(Counter)
        self.copies = {name: array("I") for name in self.addends}
        _settle(self, index or _IdIndex.of(parts))

    @cached_property
    def spans(self) -> dict[str, range]:
        """The rows of each drop."""
        stops = {rows.file: stop for rows, stop in zip(self.parts, self.starts[1:], strict=True)}
        return dict(zip(stops, starmap(range, pairwise([0, *stops.values()])), strict=True))

    @cached_property
    def columns(self) -> list[str]:
        """Those whose cells are kept, each in its first spelling."""
        spellings = _group_by(_column_key, self.join(attrgetter("cells")))
        return [names[0] for names in spellings.values()]

    @cached_property
    def addends(self) -> dict[str, Sequence[int]]:
        """The parts of each row's money, by their columns."""
        if len(self.plan.addends) == 1:
            return {self.plan.roles["amount"]: self.cents}
        return {
            name: _join_ints([rows.addends.get(name, rows.cents) for rows in self.parts])
            for name in self.plan.addends
        }

    @cached_property
    def shops(self) -> list[str]:
        return self.join(lambda rows: rows.shops.unpack())

    @cached_property
    def files(self) -> list[str]:
        return self.join(lambda rows: [rows.file] * len(rows.lines))

    def join(self, column_of: Callable[[_Rows], Iterable[_T]], file: str | None = None) -> list[_T]:
        """A column of one drop, or of all."""
        column: list[_T] = []
        for rows in self.parts if file is None else self.parts_by_file[file]:
            column += column_of(rows)
        return column

    def locate(self, row: int) -> tuple[_Rows, int]:
        part = bisect_right(self.starts, row) - 1
        return self.parts[part], row - self.starts[part]

    def id_at(self, row: int) -> str:
        rows, at = self.locate(row)
        return rows.ids.at(at)

    def shop_at(self, row: int) -> str:
        rows, at = self.locate(row)
        return rows.shops.at(at)

    def key_at(self, row: int) -> str:
        rows, at = self.locate(row)
        return rows.keys.at(at) if rows.keys else ""

    def row(self, row: int) -> _Row:
        rows, at = self.locate(row)
        fate = self.fates[row]
        described = _Row(
            file=rows.file,
            line=rows.lines[at],
            order_id=rows.ids.at(at) or None,
            shop=rows.shops.at(at) or None,
            qty=None if fate == _REJECTED else self.qtys[row],
            amount_cents=0 if fate == _REJECTED else self.cents[row],
            fate=_FATES[fate],
        )
        if fate == _SUPERSEDED:
            rows, at = self.locate(self.rivals[row])
            described["superseded_by"] = {"file": rows.file, "line": rows.lines[at]}
        return described

    def ids(self) -> list[str]:
        return self.join(lambda rows: rows.ids.unpack())

    def orders(self) -> Sequence[Any]:
        """Each row's id, and also its shop where shops number their own orders."""
        ids = self.ids()
        return list(zip(ids, self.shops, strict=True)) if self.plan.is_keyed_by_shop() else ids

    def cells(self, name: str) -> list[str]:
        """Blank where a drop lacks the column, or the plan did not keep it."""
        return self.join(lambda rows: self._cells_in(rows, name).unpack())

    def labels(self, name: str) -> list[str]:
        return _clean_texts(self.cells(name))

    def cells_at(self, name: str, rows: Iterable[int]) -> list[str]:
        return [self._cells_in(part, name).at(at) for part, at in map(self.locate, rows)]

    def first_cells(self, name: str, most: int) -> list[str]:
        return self.cells_at(name, range(len(self.fates))[:most])

    def has_column(self, name: str) -> bool:
        keys = self.plan.keys_of(name)
        return any(_column_key(own) in keys for own in self.columns)

    def is_marked(self, row: int, mark: Literal["excluded", "unpriced", "totals"]) -> bool:
        rows, at = self.locate(row)
        return rows.lines[at] in getattr(rows, mark)

    def sums_by(self, labels: Sequence[_T], rows: Iterable[int]) -> dict[_T, _Sum]:
        """The largest first, whatever their sign."""
        sums = {
            label: _Sum(rows=len(group), amount_cents=self.money(group))
            for label, group in _group_by(labels.__getitem__, rows).items()
        }
        return dict(sorted(sums.items(), key=lambda item: -abs(item[1]["amount_cents"])))

    def folded_values(self, name: str) -> set[str]:
        with_cells = (self._cells_in(rows, name) for rows in self.parts if rows.cells)
        return set(map(_fold, {cell for cells in with_cells for cell in cells.distinct()}))

    def _cells_in(self, rows: _Rows, name: str) -> _Texts:
        keys = self.plan.keys_of(name)
        found = (cells for own, cells in rows.cells.items() if _column_key(own) in keys)
        return rows.cells.get(name) or next(found, _blank_texts(len(rows.lines)))

    def counted(self, rows: Iterable[int] | None = None) -> list[int]:
        if rows is None:
            return list(compress(count(), self.fates.translate(_ONE_IF_COUNTED)))
        return [row for row in rows if self.fates[row] == _COUNTED]

    def money(self, rows: Iterable[int]) -> int:
        return sum(map(self.cents.__getitem__, rows))

    def amounts(self) -> dict[str, int]:
        return {shop: totals["amount_cents"] for shop, totals in self.totals.items()}

    def total(self) -> int:
        return sum(self.amounts().values())

    def by_fate(self, file: str | None = None) -> dict[str, _Sum]:
        """The rows and money under each fate, in one drop or in all."""
        span = range(len(self.fates)) if file is None else self.spans[file]
        sums = self.cents_by_fate.values() if file is None else [self.cents_by_fate[file]]
        return {
            name: _Sum(
                rows=self.fates.count(fate, span.start, span.stop),
                amount_cents=sum(cents[fate] for cents in sums),
            )
            for fate, name in enumerate(_FATES)
        }

    def warning(
        self,
        kind: str,
        rows: Sequence[int],
        cause: str,
        column: str | None,
        remark: str = "",
        addend: Sequence[int] = (),
    ) -> Finding:
        """The one way from rows to a finding. It gives their money, or this part of it."""
        first = self.row(min(rows))
        cents = sum(map((addend or self.cents).__getitem__, rows))
        cause = f"{cause} ({self.plan.size(len(rows), cents)}){remark}"
        finding = _finding(kind, "warn", cause, first["file"], first["line"], column)
        return _with_size(finding, len(rows), cents)


# ---- Final fates ---------------------------------------------------------------------------------
#
# Workers have summed each row as an order of its own. Only the rows that share an id are visited
# here, and what they should not have added is taken back.


def _sum_by_shop(parts: list[_Rows]) -> dict[str, _Totals]:
    totals: dict[str, _Totals] = defaultdict(partial(_add_up, _Totals, []))
    for rows in parts:
        for shop, orders, qty, cents in rows.shop_sums:
            _book(totals[shop], orders, qty, cents)
    return totals


def _book(totals: _Totals, orders: int, qty: int, cents: int) -> None:
    totals["orders"] += orders
    totals["qty"] += qty
    totals["amount_cents"] += cents


def _settle(ledger: _Ledger, index: _IdIndex) -> None:
    for rows in index.rows_with_one_hash():
        by_id: dict[str, list[int]] = {}
        for row in rows:
            if ledger.fates[row] != _REJECTED:
                by_id.setdefault(ledger.id_at(row), []).append(row)
        by_id.pop("", None)  # a row that --where leaves out may have no id
        if len(by_id) > 1:
            _note_lost_zeros(ledger, by_id.values())
        for same_id in by_id.values():
            _settle_id(ledger, same_id)
    ledger.totals = {shop: sums for shop, sums in sorted(ledger.totals.items()) if sums["orders"]}


def _settle_id(ledger: _Ledger, rows: list[int]) -> None:
    by_key = _group_by(ledger.key_at, rows).values() if ledger.plan.params["key"] else [rows]
    for duplicates in by_key:
        if len(duplicates) > 1:
            _settle_duplicates(ledger, duplicates)
    counted = ledger.counted(rows)
    if len(counted) > 1:  # an order counts once in each shop
        for shop, times in Counter(map(ledger.shop_at, counted)).items():
            ledger.totals[shop]["orders"] -= times - 1
        if ledger.plan.allows_line_items():
            _note_copies(ledger, counted)
    if len(by_key) > 1 and ledger.plan.amount.uses_first:
        _note_other_firsts(ledger, rows)


def _settle_duplicates(ledger: _Ledger, rows: list[int]) -> None:
    files = ledger.files
    first, last = rows[0], rows[-1]
    for row in rows:
        if ledger.fates[row] == _COUNTED:
            cents = ledger.cents[row]
            if row != last:
                ledger.totals_by_way["last"] -= cents
            if row != first:
                ledger.totals_by_way["first"] -= cents
            if files[row] != files[last]:
                ledger.totals_by_way["last-drop"] -= cents

    way = ledger.plan.params["duplicates"]
    if way == "last":
        _supersede_rows(ledger, rows[:-1], last)
    elif way == "first":
        _supersede_rows(ledger, rows[1:], first)
    elif way == "last-drop":
        *earlier, latest = _group_by(files.__getitem__, rows).values()
        for in_one_drop in earlier:
            _supersede_order(ledger, in_one_drop, latest)
    else:
        for row in rows:
            if files[row] != files[first]:
                _note_clash(ledger, _OVERLAP, row, first)


def _supersede_rows(ledger: _Ledger, losers: list[int], winner: int) -> None:
    def shop_qty_and_fate(row: int) -> tuple[str, int, int]:
        return ledger.shop_at(row), ledger.qtys[row], ledger.fates[row]

    for row in losers:
        has_same_money = ledger.cents[row] == ledger.cents[winner]
        if not has_same_money or shop_qty_and_fate(row) != shop_qty_and_fate(winner):
            ledger.clashes[_CORRECTED].append(row)
        elif ledger.fates[row] == _COUNTED and ledger.files[row] == ledger.files[winner]:
            ledger.clashes[_EQUAL_ROW].append(row)
        _supersede(ledger, row, winner)


def _supersede_order(ledger: _Ledger, losers: list[int], winners: list[int]) -> None:
    """All of an order's rows in one drop stand or fall together."""

    def sums(rows: list[int]) -> tuple[int, int]:
        return ledger.money(rows), ledger.money(ledger.counted(rows))

    if sums(losers) != sums(winners):
        ledger.clashes[_OTHER_SUM].extend(losers)
    for row in losers:
        _supersede(ledger, row, winners[-1])


def _supersede(ledger: _Ledger, row: int, winner: int) -> None:
    cents = ledger.cents[row]
    fate = ledger.fates[row]
    by_fate = ledger.cents_by_fate[ledger.files[row]]
    by_fate[fate] -= cents
    by_fate[_SUPERSEDED] += cents
    if fate == _COUNTED:
        _book(ledger.totals[ledger.shop_at(row)], -1, -ledger.qtys[row], -cents)
    ledger.fates[row] = _SUPERSEDED
    ledger.rivals[row] = winner


def _note_clash(ledger: _Ledger, clash: tuple[str, str], row: int, rival: int) -> None:
    ledger.clashes[clash].append(row)
    ledger.rivals[row] = rival


def _note_copies(ledger: _Ledger, rows: list[int]) -> None:
    """An order that has 0 throughout, as with free shipping, shows nothing either way."""
    orders = [rows]
    if ledger.plan.params["key"]:  # then another shop or drop may use the id for another order
        orders = list(
            _group_by(lambda row: (ledger.shop_at(row), ledger.files[row]), rows).values()
        )
    for order, (name, cents) in product(orders, ledger.addends.items()):
        figures = set(_look_up_all(order, cents))
        if len(order) > 1 and figures != {0}:
            ledger.copying_orders[name][len(figures) == 1] += 1
            ledger.copies[name].extend(order[1:] if len(figures) == 1 else ())


def _note_other_firsts(ledger: _Ledger, rows: list[int]) -> None:
    """A --key may tell apart the items of one order, or two orders that share an id."""
    for *earlier, last in _group_by(ledger.shop_at, rows).values():
        for row in ledger.counted(earlier):
            if ledger.key_at(row) != ledger.key_at(last):
                _note_clash(ledger, _OTHER_FIRST, row, last)


def _note_lost_zeros(ledger: _Ledger, rows_by_id: Iterable[list[int]]) -> None:
    """Of ids such as 007 and 7, the rival is the one that would have won."""
    latest_wins = ledger.plan.params["duplicates"].startswith("last")
    winners = sorted(map(max if latest_wins else min, rows_by_id), reverse=latest_wins)
    for rival, *others in _group_by(lambda row: ledger.id_at(row).lstrip("0"), winners).values():
        for row in others:
            is_elsewhere = ledger.files[row] != ledger.files[rival]
            if is_elsewhere and ledger.key_at(row) == ledger.key_at(rival):
                _note_clash(ledger, _LOST_ZEROS, row, rival)


_MAX_EXPECTED_ROWS = 1 << 25


class _IdIndex:
    """Finds the rows whose ids have the same hash.

    A dict of all ids would double the memory of a run. Instead, an open hash table holds the
    latest row with each hash, and each row points to the one before it. Rows count from 1 here.
    """

    def __init__(self) -> None:
        self.slots = array("I", [0])
        self.hashes = array("I", [0])
        self.earlier = array("I", [0])
        self.repeats = array("I")

    @staticmethod
    def of(parts: list[_Rows]) -> _IdIndex:
        index = _IdIndex()
        rows = sum(len(part.lines) for part in parts)
        for part in parts:
            index.add(part, expected=rows)
        return index

    def add(self, rows: _Rows, expected: int) -> None:
        """A poor guess at the number of all rows costs time, and changes no answer."""
        start = len(self.hashes)
        # Python computes in half the time with 30 bits, which saves a tenth of a quarter's run.
        codes = bytearray(rows.id_hashes)
        codes[3::4] = codes[3::4].translate(bytes(range(64)) * 4)
        self.hashes.frombytes(codes)
        self.earlier += array("I", [0]) * len(rows.lines)
        if 2 * len(self.hashes) > len(self.slots):
            room = max(len(self.hashes), min(expected, _MAX_EXPECTED_ROWS))
            self.slots = array("I", [0]) * (4 * room + 1)
            del self.repeats[:]
            start = 1
        self._insert(start)

    def _insert(self, start: int) -> None:
        slots = self.slots
        hashes = self.hashes
        size = len(slots)
        step = size // 4  # far, so that it leaves a stretch of consecutive ids at once
        for row, code in enumerate(hashes[start:], start):
            slot = code % size
            while other := slots[slot]:
                if hashes[other] == code:
                    self.earlier[row] = other
                    self.repeats.append(row)
                    break
                slot = (slot + step) % size
            slots[slot] = row

    def rows_with_one_hash(self) -> Iterator[list[int]]:
        """In groups of two or more, counted from 0. It can be asked only once."""
        del self.slots, self.hashes  # which makes room for the ledger's columns
        for row in reversed(self.repeats):
            group = [row - 1]
            while self.earlier[row]:
                self.earlier[row], row = 0, self.earlier[row]
                group.append(row - 1)
            if len(group) > 1:
                yield group[::-1]


# ---- The output file -----------------------------------------------------------------------------

_OUTPUT_HEADER = ",".join(_OUTPUT_COLUMNS)
_OUTPUT_ROW = r"""(?mx)
    ^ (?: " (?P<quoted> [^"]* (?: "" [^"]* )* ) " | (?P<bare> [^",\n]* ) )
    , (?P<orders> \d{1,99} ) , -?\d+ , (?P<cents> -?\d{1,999} ) \r? $
"""


def _format_output(shops: dict[str, _Totals], plan: _Plan) -> bytes:
    lines = [f"{_OUTPUT_HEADER}\n"]
    for shop, totals in shops.items():
        cell = _spreadsheet_cell(shop, plan.version)
        lines.append(f"{cell},{totals['orders']},{totals['qty']},{totals['amount_cents']}\n")
    return "".join(lines).encode("utf-8-sig" if plan.params["bom"] else "utf-8")


def _formula_sign(version: str = _VERSION) -> str:
    return "[-=+@]" if version == "1.0" else "[-=+@－＝＋＠]"


def _spreadsheet_cell(text: str, version: str = _VERSION) -> str:
    """A first cell that no spreadsheet takes for a formula, even one that splits at ; or a tab."""
    sign = _formula_sign(version)
    if re.match(f"'*{sign}", text):
        text = f"'{text}"
    hides_formula = version != "1.0" and re.search(rf"[;\t]\s*{sign}", text)
    if hides_formula or re.search('[,"\r\n]', text):  # csv would leave a lone CR unquoted
        return '"' + text.replace('"', '""') + '"'
    return text


def _parse_output(output: bytes, version: str, figure: str = "cents") -> dict[str, int]:
    """Each shop's money, or its orders. Lines that an edit has mangled are passed over."""
    figures = {}
    for row in re.finditer(_OUTPUT_ROW, output.decode(errors="replace")):
        cell = row["bare"] if row["quoted"] is None else row["quoted"].replace('""', '"')
        figures[re.sub(f"^'(?='*{_formula_sign(version)})", "", cell)] = int(row[figure])
    return figures


# ==== 7. Rows =====================================================================================
#
# In comes one drop's table of cells. Out go its rows as packed columns, each with a first fate.
#
#     A,s,2,10.00   counted          B,s,0,5.00   below_min_qty
#     C,s,1,n/a     rejected         ,,3,15.00    rejected, if it is the sum of the rows above
#
# The hard part is that a fill can make a footer look like an order. So footers come off first,
# then the fills apply, and only then is anything computed.

_MAX_SKIPPED_ROWS = 10  # more may be skipped only while they are a small share of the drop
_MAX_SKIPPED_PERCENT = 5


class _Rows(NamedTuple):
    """Rows of one drop as packed columns: some 30 bytes a row, and quick to send."""

    file: str
    lines: Sequence[int]
    ids: _PackedTexts
    id_hashes: array[int]
    shops: _CodedTexts
    qtys: Sequence[int]
    cents: Sequence[int]
    fates: bytearray
    cents_by_fate: Sequence[int] = bytes(len(_FATES))  # rejected rows book none
    shop_sums: Sequence[tuple[str, int, int, int]] = ()  # counted rows, their qty and their money
    keys: _Texts | None = None  # the cells of all --key columns, as one text
    addends: Mapping[str, Sequence[int]] = {}  # if a row's money has several parts
    cells: Mapping[str, _Texts] = {}  # of the columns that the plan keeps
    days: Collection[int] = ()  # on which a row falls, if there is a period
    offsets: Collection[bool] = ()  # whether its times have one, where that matters
    excluded: Collection[int] = ()  # the lines that are, or would be if they were in the period
    unpriced: Collection[int] = ()  # the lines whose amount cannot be read
    totals: Mapping[int, str] = {}  # by line, why a row looks like the sum of others


def _parse_rows(table: _Table, plan: _Plan) -> tuple[list[_Rows], list[Finding]]:
    """The rows that have cells and, as a second part, the lines that have none."""
    calculator = _Calculator(table, plan)
    sieve = _Sieve(calculator)
    parts = [_with_days(_compute_rows(calculator, sieve), calculator)]
    if table.broken or table.footers:
        parts.append(_rows_without_cells(table))
    return parts, list(_report_bad_rows(table, sieve.faults, plan))


def _rows_without_cells(table: _Table) -> _Rows:
    lines = sorted([*table.broken, *table.footers])
    size = len(lines)
    return _Rows(
        file=table.file,
        lines=lines,
        ids=_PackedTexts.of([""] * size),
        id_hashes=array("I", [0]) * size,
        shops=_blank_texts(size),
        qtys=bytes(size),
        cents=bytes(size),
        fates=bytearray([_REJECTED]) * size,
        totals=dict.fromkeys(table.footers, ""),
    )


class _Sieve:
    """Gives each row of a table its first fate: by the filters, and then by its faults."""

    def __init__(self, calculator: _Calculator) -> None:
        self.fates = bytearray([_COUNTED]) * len(calculator.table.lines)
        self.faults: dict[int, list[_Fault]] = defaultdict(list)  # of each bad row, by its index
        self.tests = [calculator.read(one.leaves_out, "test") for one in calculator.plan.filters]
        self.wheres = []
        for row_filter, test in zip(calculator.plan.filters, self.tests, strict=True):
            for index in compress(count(), test.values):
                self.fates[index] = row_filter.fate
            if row_filter.spares:
                self.wheres.append(test)

    def reject_faulty(self, *columns: _Computed) -> None:
        """But never a row that --where leaves out."""
        for column in columns:
            for index, fault in column.faults.items():
                if not any(test.values[index] and index not in test.faults for test in self.wheres):
                    self.faults[index].append(fault)
                    self.fates[index] = _REJECTED

    def mark_first_rows(self, orders: Sequence[Any]) -> list[bool]:
        """Whether each is its order's first row that counts or, if none does, its very first.

        So an order that is left out whole has its whole money under its fate.
        """
        firsts: dict[Any, int] = {}
        for index in [*_places_of(_COUNTED, self.fates), *range(len(orders))]:
            firsts.setdefault(orders[index], index)
        return _with_values_at(firsts.values(), True, [False] * len(orders))


def _compute_rows(calculator: _Calculator, sieve: _Sieve) -> _Rows:
    table, plan = calculator.table, calculator.plan
    ids = calculator.name(plan.roles["order_id"])
    shops, shop_cells = _read_shops(calculator)
    keys = list(map(calculator.texts, plan.params["key"]))
    key_texts = [_clean_texts(key.values) for key in keys]
    sieve.reject_faulty(ids, shop_cells, calculator.read(plan.qty, "number"), *keys, *sieve.tests)

    qtys = _with_merged_cells_once(calculator, plan.qty).read(plan.qty, "number").values

    # The money comes last, since first() depends on which rows count.
    summer = _with_merged_cells_once(calculator, plan.amount)
    if plan.amount.uses_first:
        sieve.reject_faulty(_money_in_any_place(table, plan))
        # Under a --key, an order is what the output counts as one: an id in a shop.
        orders = list(zip(ids.values, shops.unpack(), strict=True)) if keys else ids.values
        summer.first_rows = sieve.mark_first_rows(orders)
    money = summer.minor_units(plan.amount, plan.params["round"])
    sieve.reject_faulty(money)
    bad_subtotals = (index for index in sieve.faults if table.lines[index] in table.subtotals)
    unpriced = [*money.faults, *bad_subtotals]
    cents = _with_values_at(unpriced, 0, money.values)
    shop_sums, cents_by_fate = _sum_rows(shops, qtys, cents, sieve.fates)

    return _Rows(
        file=table.file,
        lines=table.lines if isinstance(table.lines, range) else array("I", table.lines),
        ids=_PackedTexts.of(_with_values_at(ids.faults, "", ids.values)),
        id_hashes=_hash_ids(ids.values),
        shops=shops,
        qtys=_compact_ints(qtys),
        cents=_compact_ints(cents),
        fates=sieve.fates,
        cents_by_fate=cents_by_fate,
        shop_sums=shop_sums,
        keys=_pack_texts(list(map(repr, zip(*key_texts, strict=True)))) if keys else None,
        addends=_keep_addends(summer),
        cells=_keep_cells(calculator),
        excluded=_find_excluded_lines(table, sieve.tests, plan),
        unpriced=set(_look_up_all(unpriced, table.lines)),
        totals=table.suspects,
    )


def _read_shops(calculator: _Calculator) -> tuple[_CodedTexts, _Computed]:
    """Packed, and as cells with their faults. Only the distinct names are cleaned."""
    column = calculator.plan.roles["shop"]
    cells = calculator.texts(column)
    written = _CodedTexts.of(cells.values)
    shops = written._replace(values=_clean_texts(written.values))
    return shops, calculator.name(column) if "" in shops.values else cells


def _money_in_any_place(table: _Table, plan: _Plan) -> _Computed:
    """It has the faults that a row has whether or not it is its order's first."""
    as_first = _Calculator(table, plan).read(plan.amount, "amount")
    if not as_first.faults:
        return as_first
    as_later = _Calculator(table, plan, is_first=False).read(plan.amount, "amount")
    faults = {at: fault for at, fault in as_later.faults.items() if at in as_first.faults}
    return as_later._replace(faults=faults)


def _with_merged_cells_once(calculator: _Calculator, term: _Term) -> _Calculator:
    """A merged cell holds for each of its rows, but its money or qty stays in one that counts.

    A price or a rate, which multiplies a cell that each row has for itself, stays in all.
    """
    table, plan = calculator.table, calculator.plan
    if table.counted_lines is None:
        return calculator
    for name in term.summed:
        spans = table.merged_alike(name, () if plan.is_a_sum(name) else term.factors_of(name))
        table = table.with_column(name, table.column_once(name, spans))
    return _Calculator(table, plan)


def _sum_rows(
    shops: _CodedTexts, qtys: list[int], cents: list[int], fates: bytearray
) -> tuple[list[tuple[str, int, int, int]], list[int]]:
    """By shop and by fate. Workers do this, to spare the one process that holds the ledger."""
    qty_sums = [0] * len(shops.values)
    amounts: list[list[int]] = [[] for _ in shops.values]
    by_fate = [0] * len(_FATES)
    for code, qty, amount, fate in zip(shops.codes, qtys, cents, fates, strict=True):
        if fate:
            by_fate[fate] += amount
        else:
            qty_sums[code] += qty
            amounts[code].append(amount)
    cent_sums = list(map(sum, amounts))
    by_fate[_COUNTED], by_fate[_REJECTED] = sum(cent_sums), 0
    return list(zip(shops.values, map(len, amounts), qty_sums, cent_sums, strict=True)), by_fate


def _keep_addends(calculator: _Calculator) -> dict[str, Sequence[int]]:
    addends = calculator.plan.addends
    return {
        name: _compact_ints(calculator.minor_units(term, "half-up").values)
        for name, term in addends.items()
        if len(addends) > 1
    }


def _keep_cells(calculator: _Calculator) -> dict[str, _Texts]:
    table = calculator.table
    has_typed_cells = table.is_json or table.is_workbook  # whose classes packing would lose
    kept = {}
    for name in _columns_to_keep(table, calculator.plan):
        cells = calculator.texts(name).values
        kept[name] = (
            _CodedTexts(cells, range(len(cells))) if has_typed_cells else _pack_texts(cells)
        )
    return kept


def _columns_to_keep(table: _Table, plan: _Plan) -> list[str]:
    if plan.keeps == "watched":
        watched = [
            plan.params["columns"]["currency"],
            *plan.params["exclude"],
            *plan.params["only"],
        ]
        return [name for name in watched if table.find(name) or plan.computes(name)]
    summed = [*(plan.roles.get(role, "") for role in _ROLES), *plan.addends]
    left_out = summed if plan.keeps == "others" else []
    made = [name for name in plan.made if not _same_column(name, left_out)]
    return table.names_other_than(left_out + made) + made


def _find_excluded_lines(table: _Table, tests: list[_Computed], plan: _Plan) -> set[int]:
    if plan.keeps == "watched" or not plan.params["period"]:
        return set()
    excluding = compress(tests, (row_filter.fate == _EXCLUDED for row_filter in plan.filters))
    return {line for test in excluding for line in compress(table.lines, test.values)}


def _cell_matches(params: _Params) -> Iterator[tuple[str, list[str], bool]]:
    """Each column of --exclude and --only, its values, and whether they leave a row out."""
    for column, cells in params["exclude"].items():
        yield column, cells, True
    for columns in _group_by(_column_key, params["only"]).values():  # Status is status
        yield columns[0], [cell for column in columns for cell in params["only"][column]], False


def _with_days(rows: _Rows, calculator: _Calculator) -> _Rows:
    plan = calculator.plan
    if "date" not in plan.roles:
        return rows
    column = plan.roles["date"]
    rows = rows._replace(days=set(calculator.read(plan.term(column), "day").values))
    if not plan.params["timezone"] or plan.params["source_timezone"]:
        return rows
    cells = calculator.texts(column).values
    offsets = _have_offsets(cells[:1], _calendar_of(plan))  # one offset shows that the zone is used
    if not any(offsets):
        offsets = _have_offsets(cells, _calendar_of(plan))
    return rows._replace(offsets=offsets)


_MAX_SHORT_ID = 18
# A line break becomes a comma, and any other byte a digit.
_LINES_AS_DIGITS = bytes(44 if byte == 10 else 48 + (byte - 48) % 10 for byte in range(256))


def _hash_ids(ids: list[str]) -> array[int]:
    """`_hash_id` of each, a column at a time where they are all short or all long."""
    hashes = _hash_short_ids(ids)
    if hashes:
        return hashes
    stems = list(map(str.lstrip, ids, repeat("0")))
    if min(map(len, stems), default=0) > _MAX_SHORT_ID:
        return _pack_hashes(map(zlib.crc32, map(str.encode, stems)), len(ids))
    return _hash_short_ids(stems) or _pack_hashes(map(_hash_id, stems), len(ids))


def _pack_hashes(hashes: Iterable[int], size: int) -> array[int]:
    return array("I", struct.pack(f"<{size}I", *hashes))  # in half the time that array takes


def _hash_short_ids(stems: list[str]) -> array[int] | None:
    lines = "\n1".join(["", *stems]) if stems and len(stems[0]) <= _MAX_SHORT_ID else ""
    if not lines or not lines.isascii() or "\n10" in lines:
        return None
    try:
        numbers = _parse_integers(lines[1:].encode().translate(_LINES_AS_DIGITS))
        return array("I", struct.pack(f"<{len(stems)}q", *numbers))[::2]
    except (struct.error, ValueError):  # an id is long after all, or has a line break
        return None


def _hash_id(stem: str) -> int:
    """The same in every process. `stem` is an id without its leading zeros.

    A short one is read as a number, so that consecutive ids share the processor's cache. That
    saves an eighth of a quarter's run.
    """
    data = stem.encode()
    if len(data) > _MAX_SHORT_ID or b"\n" in data or not stem.isascii():
        return zlib.crc32(data)
    return int(b"1" + data.translate(_LINES_AS_DIGITS)) % 2**32


# ---- Bad rows ------------------------------------------------------------------------------------


def _report_bad_rows(
    table: _Table, faults: dict[int, list[_Fault]], plan: _Plan
) -> Iterator[Finding]:
    skips = plan.params["bad_rows"] == "skip"
    causes = dict(table.broken)
    columns = {}
    for index, found in faults.items():
        line = table.lines[index]
        causes[line] = "; ".join(_distinct(fault.describe(table, index) for fault in found))
        if all(_column_key(table.cells(key)[index]) == key for key in table.names):
            causes[line] = "the header is repeated here, as when two files are joined"
        if line in table.suspects:
            causes[line] += f"; it {table.suspects[line]}"
        columns[line] = next((name for fault in found for name in fault.term.columns), None)
    for line, cause in sorted(causes.items()):
        cause += ". The row is left out" if skips else ""
        severity: _Severity = "warn" if skips else "stop"
        yield _finding("bad_row", severity, cause, table.file, line, columns.get(line))

    bad = len(causes.keys() - table.subtotals)
    total = len(table.lines) + len(table.broken)
    if skips and bad > _MAX_SKIPPED_ROWS and 100 * bad > _MAX_SKIPPED_PERCENT * total:
        cause = (
            f"{bad:,} of {total:,} rows are bad, over the {_MAX_SKIPPED_ROWS} rows and "
            f"{_MAX_SKIPPED_PERCENT}% that may be skipped"
        )
        yield _finding("too_many_bad_rows", "stop", cause, table.file)


# ---- Footers, which are taken off, and subtotals, which are pointed out --------------------------

_MIN_ROWS_IN_TOTAL = 3  # fewer add up to the next one too often by chance
_MAX_FOOTERS = 10


def _without_footers(table: _Table, plan: _Plan) -> _Table:
    """Take the totals rows off the end, and note as `suspects` the others that look like one."""
    footers, suspects = _judge_closing_rows(table, plan)
    findings = list(table.findings)
    for line, why in footers.items():
        is_guess = line not in table.footers and _fills_would_complete(table, line, plan)
        severity: _Severity = "warn" if is_guess else "note"
        cause = f"{why}, and is not counted"
        findings.append(
            _finding("totals_row", severity, cause, table.file, line, plan.money_columns[0])
        )
    table = table.without_lines(footers)
    subtotals = _find_subtotals(table, plan)
    for line, rows in subtotals.items():
        suspects[line] = _is_sum_of(rows)
    last_id = _fold("".join(table.column(plan.roles["order_id"])[-1:]))
    if re.search(_TOTAL_LABEL, last_id) and not re.search(r"\d", last_id):
        suspects.setdefault(table.lines[-1], "has the label of a total for an id")
    return table._replace(
        footers=list(footers), subtotals=subtotals, suspects=suspects, findings=findings
    )


def _is_sum_of(rows: int) -> str:
    return f"is a totals row, the sum of the {_plural(rows, 'row')} above it"


def _judge_closing_rows(table: _Table, plan: _Plan) -> tuple[dict[int, str], dict[int, str]]:
    """Those that are the sum of the orders above, and those that only may be: by line, why."""
    marked = dict.fromkeys(table.footers, "is the totals row of the sheet's table")
    footers = marked.copy()
    suspects: dict[int, str] = {}
    calculator = _Calculator(table, plan)
    for index in _find_closing_rows(table, plan):
        line = table.lines[index]
        for values, scale, faults in _amounts_a_total_may_sum(calculator, index):
            own = values[index]
            is_order = (
                table.lines[at] not in footers and faults.get(at, _IS_BLANK) == _IS_BLANK
                for at in range(index)
            )
            above = list(compress(values, is_order))
            # A spreadsheet sums in floating point, so a thousandth of the minor unit may be off.
            error = abs(sum(above) - own) * 1000 * 10 ** plan.params["decimals"]
            if len(above) >= _MIN_ROWS_IN_TOTAL and error < 10**scale:
                footers.setdefault(line, _is_sum_of(len(above)))
                suspects.pop(line, None)
                break
            if own and (footers or _may_be_a_total(own, above)):
                figures = f"{_money(own, scale)}, and the rows above it {_money(sum(above), scale)}"
                suspects.setdefault(line, f"may be a totals row: it says {figures}")
    if plan.version < "1.2" and footers and max([table.lines[-1], *table.broken]) not in footers:
        # It took only the last line for a total. To count another was wrong if that has a label.
        sure = (line for line in footers if _has_total_label(table, bisect_left(table.lines, line)))
        return {line: footers[line] for line in [*marked, *sure]}, suspects
    return footers, suspects


def _may_be_a_total(own: int, above: list[int]) -> bool:
    """It is the sum of too few rows to be sure, or lies beyond them all."""
    if len(above) < 2:
        return False
    return own == sum(above) or own > max(0, *above) or -own > max(map(abs, above))


def _find_closing_rows(table: _Table, plan: _Plan) -> list[int]:
    """The last rows, as long as they have a blank id or shop before the fills."""
    if not table.lines:
        return []
    end = table._replace(
        lines=table.lines[-_MAX_FOOTERS:], cells=lambda key: table.cells(key)[-_MAX_FOOTERS:]
    )
    names = [plan.roles["order_id"], plan.roles["shop"]]
    columns = [end.column(name) for name in names if table.find(name)]
    if len(columns) < len(names):  # then any column will do that all the rows above fill
        others = table.names_other_than(plan.money_columns)
        columns += [
            end.column(name) for name in others if _is_blank_only_at_end(table.column(name))
        ]
    for term in map(plan.term, filter(plan.computes, names)):
        unfilled = term.parts[0] if term.compute is _filled_result else term
        columns.append(_Calculator(end, plan).read(unfilled, "text").values)
    upwards = range(-1, -1 - len(end.lines), -1)
    closing = takewhile(lambda at: not all(cells[at].strip() for cells in columns), upwards)
    return sorted(len(table.lines) + at for at in closing)


def _is_blank_only_at_end(cells: list[str]) -> bool:
    if cells[-1].strip() or not cells[0].strip():
        return False
    return not any(dropwhile(bool, map(str.strip, cells)))


def _fills_would_complete(table: _Table, line: int, plan: _Plan) -> bool:
    index = bisect_left(table.lines, line)
    blank = [name for name in plan.roles.values() if not table.column(name)[index].strip()]
    are_supplied = all(plan.fill_of(name) or plan.computes(name) for name in blank)
    return are_supplied and bool(plan.params["fill"])


def _amounts_a_total_may_sum(calculator: _Calculator, index: int) -> Iterator[_Numbers]:
    """The first money column in which this row has more than 0. With a label, also the net."""
    table, plan = calculator.table, calculator.plan
    columns = [table.column_once(name, table.merged_in(name)) for name in plan.money_columns]
    cells = next((cells for cells in columns if re.search("[1-9１-９]", cells[index])), columns[0])
    written = _parse_numbers(cells[: index + 1], _money_notation(plan))
    if index not in written.faults:
        yield written
    if plan.amount.parts and not table.merged and _has_total_label(table, index):
        money = calculator.minor_units(plan.amount, "half-up")
        if money.values[index] and index not in money.faults:
            yield _Numbers(money.values, money.scale, dict.fromkeys(money.faults, ""))


_ROWS_SAMPLED_FOR_SUBTOTALS = 200
_TOTAL_LABEL = r"\b(?:(?:sub)?totals?|計|계)\b|[小合総集月日累]計|[소합총누월일]계|요약$|summe$"


def _find_subtotals(table: _Table, plan: _Plan) -> dict[int, int]:
    """By line, how many rows each adds up."""
    if not _may_have_subtotals(table, plan):
        return {}
    blocks = dict(_match_sums_of_blocks(table, len(table.lines), plan))
    rows = sum(blocks.values())
    # Very few rows add up by chance, and then only a label tells.
    labels = (_has_total_label(table, index) for index in blocks)
    is_sure = rows >= _MIN_ROWS_IN_TOTAL or (rows > 1 and any(labels))
    return {table.lines[index]: size for index, size in blocks.items() if is_sure}


def _may_have_subtotals(table: _Table, plan: _Plan) -> bool:
    """A look at the top and at the last row, which spares a plain drop the search."""
    if not table.lines:
        return False
    last_cells = [_fold(table.column(name)[-1]) for name in plan.roles.values() if table.find(name)]
    ends_oddly = any(not cell or re.search(_TOTAL_LABEL, cell) for cell in last_cells)
    if plan.params["fill"] or ends_oddly:
        return True
    return any(_match_sums_of_blocks(table, _ROWS_SAMPLED_FOR_SUBTOTALS, plan))


def _match_sums_of_blocks(table: _Table, rows: int, plan: _Plan) -> Iterator[tuple[int, int]]:
    """The index of each subtotal in the first rows, and how many items it adds up.

    A block starts at the top or after any subtotal. In 1, 2, (3), 4, (4), (7) the last starts at
    the top again.
    """
    name = plan.money_columns[0]
    cells = table.column_once(name, table.merged_in(name))[:rows]
    amounts = _parse_numbers(cells, _money_notation(plan)).values
    items: list[int] = []
    net = gross = 0
    start_by_net = {0: (0, 0)}
    for index, amount in compress(enumerate(amounts), amounts):
        items_above, gross_above = start_by_net.get(net - amount, (None, 0))
        # Where most of the money cancels, as in a journal, any amount may be the sum.
        is_sum = items_above is not None and gross - gross_above <= 2 * abs(amount)
        if is_sum and _is_unlike_items(table, index, items[items_above:]):
            yield index, len(items[items_above:])
            start_by_net[net] = len(items), gross
        else:
            items.append(index)
            net += amount
            gross += abs(amount)


def _is_unlike_items(table: _Table, index: int, items: list[int]) -> bool:
    if _has_total_label(table, index):
        return True
    blank_columns = (cells for cells in map(table.cells, table.names) if not cells[index].strip())
    return len(items) > 1 and any(all(cells[at].strip() for at in items) for cells in blank_columns)


def _has_total_label(table: _Table, index: int) -> bool:
    """Such as 小計. A shop that is called Total has that name in the first row too."""
    columns = (cells for cells in map(table.cells, table.names) if cells[index] != cells[0])
    return any(re.search(_TOTAL_LABEL, _fold(cells[index])) for cells in columns)


# ---- Fills ---------------------------------------------------------------------------------------


def _apply_fills(table: _Table, plan: _Plan) -> tuple[_Table, list[Finding]]:
    """Those of the file's own columns. The calculator fills a column that only --let makes."""
    fills = plan.params["fill"].items()
    counts = {}
    for column, value in sorted(fills, key=lambda fill: fill[1] == "{order}"):  # it needs the ids
        is_only_made = plan.computes(column) and column not in plan.needed
        if table.find(column) or not (is_only_made or value in _COPYING_WORDS):
            filled_before = table.count_filled(column)
            table = table.with_column(column, _filled(table.column(column), value, table, plan))
            counts[column] = table.count_filled(column) - filled_before
    filled = [f"{column} in {_plural(rows, 'row')}" for column, rows in counts.items() if rows]
    if not filled:
        return table, []
    finding = _finding("filled", "note", f"--fill gave {', '.join(filled)}", table.file)
    return table, [finding | {"rows": max(counts.values())}]


def _check_folder_fill(sources: Iterable[_Source], plan: _Plan) -> None:
    for source in sources:
        if plan.fills_with("{folder}") and "/" not in _own_name(source.name):
            cause = (
                "has no folder in its name for {folder}; "
                "name the folder above, with a --glob such as '*/*.csv'"
            )
            raise _usage_error(cause, source.name)


# ==== 8. Formulas =================================================================================
#
# A row's money, its qty and each filter are formulas over columns, whether the user wrote them
# with --let and --where or with a shorter flag. In come a formula's text and a table. Out goes a
# column of exact values, and the fault of each row that has none.
#
#     amount = -amount if type == "refund" else amount       200.50, REFUND  ->  -200.50
#
# The hard part is trust: a manifest may come from anyone. So `ast` only parses, the tree becomes
# terms of our own, and nothing is ever executed. A term is computed for a whole column at once.

_MAX_FORMULA_CHARS = 2000
_MAX_FORMULA_DEPTH = 50
_MAX_CHAIN_DEPTH = 200  # through every --let that a formula uses
_MAX_COMPUTED_CHARS = 10_000
_QUOTIENT_SCALE = 19  # finer than any currency, so that a quotient is always checked for a rest

# How a term is asked to be read. "amount" refuses a blank, which "number" takes for 0. "fine" also
# takes 4.000 for four, and "count" knows no currency sign.
_Reading = Literal["text", "folded", "test", "day", "amount", "number", "fine", "count"]


class _Term:
    """A step of a formula. Its `kind` decides how it compares: as a "cell", "text" or "number"."""

    def __init__(self, compute: _Compute, kind: str, *parts: _Term, value: Any = None) -> None:
        self.compute = compute
        self.kind = kind
        self.parts = parts
        self.value = value
        self.depth: int = 1 + max((part.depth for part in parts), default=0)
        self.leaves: list[_Term] = _gathered(parts, "leaves") or [self]
        self.uses_first = any(leaf.compute is _first for leaf in self.leaves)
        self.needs_orders: bool = compute is _first or any(part.needs_orders for part in parts)
        self.columns = _distinct(leaf.value for leaf in self.leaves if leaf.compute is _cells)
        # The columns whose figures reach the result.
        self.summed: list[str] = (
            _gathered(self._reaching_parts(), "summed") if parts else self.columns
        )

    @cached_property
    def products(self) -> list[tuple[str, str]]:
        """Each pair of columns that multiply each other, in both orders."""
        sides = permutations(self.parts) if self.value is mul else ()
        own = (pair for one, other in sides for pair in product(one.summed, other.summed))
        return _distinct([*own, *_gathered(self._reaching_parts(), "products")])

    def factors_of(self, column: str) -> set[str]:
        return {other for own, other in self.products if own == column}

    def _reaching_parts(self) -> Sequence[_Term]:
        """A test or a divisor only steers the result."""
        if self.compute in (_comparison, _membership):
            return ()
        if self.compute is _choice:
            return self.parts[1:]
        return self.parts[:1] if self.value is truediv else self.parts

    def is_quoted(self) -> bool:
        return self.kind == "text" and not self.parts


class _Fault(NamedTuple):
    term: _Term
    why: str  # completes the sentence "The cell ..."

    def describe(self, table: _Table, index: int) -> str:
        cells = {name: _clean_text(table.column(name)[index]) for name in self.term.columns}
        shown = ", ".join(f"{name} {_quote(cell)}" for name, cell in cells.items())
        if self.term.compute is not _cells:
            return f"what is computed from {shown or 'it'} {self.why}"
        return f"{self.term.value if self.why == _IS_BLANK else shown} {self.why}"


class _Computed(NamedTuple):
    """Numbers, each its value divided by 10 ** scale, or texts. A test's values are numbers."""

    values: list[Any]  # a quotient is a Fraction
    faults: dict[int, _Fault]  # by the row's index
    scale: int = 0
    is_text: bool = False

    def at_scale(self, scale: int) -> list[Any]:
        return _times(self.values, 10 ** (scale - self.scale))

    def blaming(self, term: _Term, faults: Mapping[int, str]) -> _Computed:
        blamed = {index: _Fault(term, why) for index, why in faults.items()}
        return self._replace(faults=blamed | self.faults)

    def taking(self, numbers: _Numbers, term: _Term) -> _Computed:
        return _Computed(numbers.values, self.faults, numbers.scale).blaming(term, numbers.faults)

    def rescaled(self, scale: int, rounding: str | None, term: _Term, why: str = "") -> _Computed:
        return self.taking(
            _rescale(_Numbers(self.values, self.scale, {}), scale, rounding, why), term
        )


class _Calculator:
    """Computes terms on one table, and each only once."""

    def __init__(self, table: _Table, plan: _Plan, is_first: bool = True) -> None:
        self.table = table
        self.plan = plan
        self.first_rows = [is_first] * len(table.lines)
        self.known: dict[tuple[_Term, _Reading], _Computed] = {}

    def read(self, term: _Term, reading: _Reading) -> _Computed:
        if (term, reading) not in self.known:
            column = term.compute(self, term, reading)
            if column.is_text:
                column = self._read_texts(column, term, reading)
            elif reading in ("text", "folded", "day") and term.compute is not _choice:
                column = self._read_texts(_as_texts(column, term), term, reading)
            self.known[term, reading] = column
        return self.known[term, reading]

    def texts(self, column: str) -> _Computed:
        return self.read(self.plan.term(column), "text")

    def name(self, column: str) -> _Computed:
        """An id or a shop, which may not be blank."""
        cells = self.texts(column)
        texts = _clean_texts(cells.values)
        blanks = dict.fromkeys([] if all(texts) else _indexes_of({""}, texts), _IS_BLANK)
        return cells._replace(values=texts).blaming(self.plan.term(column), blanks)

    def minor_units(self, term: _Term, rounding: str | None) -> _Computed:
        decimals = self.plan.params["decimals"]
        why = f"is finer than the minor unit ({decimals} decimals); see --round and --decimals"
        money = self.read(term, "amount").rescaled(decimals, rounding, term, why)
        return _within_limit(money, term, digits=900)

    def _read_texts(self, texts: _Computed, term: _Term, reading: _Reading) -> _Computed:
        cells = texts.values
        money = _money_notation(self.plan)
        if reading == "text":
            return texts
        if reading == "folded":
            return _Computed(_convert_cached(_fold, cells), texts.faults)
        if reading == "day":
            return texts.taking(_parse_days(cells, _calendar_of(self.plan)), term)
        if reading == "amount":
            return texts.taking(_parse_numbers(cells, money), term)
        if reading == "count":
            return texts.taking(_parse_numbers(cells, _count_notation(self.plan)), term)

        if reading == "number":
            numbers = self.read(term, "amount")
        else:
            numbers = texts.taking(_parse_numbers(cells, money._replace(is_wary=False)), term)
        faults = {at: fault for at, fault in numbers.faults.items() if fault.why != _IS_BLANK}
        if reading == "test":  # text that is no number is true, but for a sheet's or JSON's false
            true = [at for at in faults if _fold(cells[at]) != "false"]
            return _Computed(_with_values_at(true, 1, numbers.values), texts.faults)
        return numbers._replace(faults=faults)


_Compute = Callable[[_Calculator, _Term, _Reading], _Computed]


def _as_texts(numbers: _Computed, term: _Term) -> _Computed:
    from decimal import MAX_PREC, Context

    scale = numbers.scale + 99  # a quotient's decimals have ended by then, or never do
    values = numbers.at_scale(scale)
    exactly = Context(MAX_PREC)

    def spell(value: int) -> str:
        return _TypedNumber(f"{exactly.scaleb(value, -scale).normalize(exactly):f}")

    endless = {at: "has no end to its decimals" for at, value in enumerate(values) if value % 1}
    texts = _convert_cached(spell, map(int, values))
    return _Computed(texts, numbers.faults, is_text=True).blaming(term, endless)


def _within_limit(numbers: _Computed, term: _Term, digits: int) -> _Computed:
    """A chain of --let could square a number until it fills the memory."""
    if term.depth < 5:  # too few steps to grow that far
        return numbers
    bound = 10**digits
    is_too_fine = numbers.scale > digits
    too_long = [
        index
        for index, value in enumerate(numbers.values)
        if is_too_fine or abs(value.numerator) >= bound or value.denominator >= bound
    ]
    values = _with_values_at(too_long, 0, numbers.values)
    within = _Computed(values, numbers.faults, 0 if is_too_fine else numbers.scale)
    return within.blaming(term, _longer_than(digits, too_long))


def _longer_than(limit: int, indexes: list[int]) -> dict[int, str]:
    return dict.fromkeys(indexes, f"is longer than the limit of {limit:,} characters")


# ---- What a term can compute ---------------------------------------------------------------------


def _cells(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    table = calculator.table
    cells = _Computed(table.column(term.value), {}, is_text=True)
    return cells.blaming(term, table.faults_in(term.value))


def _constant(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    size = len(calculator.table.lines)
    if term.kind == "text":
        return _Computed([term.value] * size, {}, is_text=True)
    value, scale = term.value
    return _Computed([value] * size, {}, scale)


def _first(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    return _Computed(calculator.first_rows, {})


def _choice(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    """Both branches are computed, but only the one that is taken can make a row bad."""
    test = calculator.read(term.parts[0], "test")
    yes, no = (calculator.read(part, reading) for part in term.parts[1:])
    scale = max(yes.scale, no.scale)
    rows = zip(test.values, yes.at_scale(scale), no.at_scale(scale), strict=True)
    faults = {index: fault for index, fault in yes.faults.items() if test.values[index]}
    faults |= {index: fault for index, fault in no.faults.items() if not test.values[index]}
    values = [one if holds else other for holds, one, other in rows]
    return _Computed(values, faults | test.faults, scale, yes.is_text)


def _arithmetic(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    left, right = (calculator.read(part, _as_operand(reading)) for part in term.parts)
    if term.value is mul:
        values = list(map(mul, left.values, right.values))
        result = _Computed(values, right.faults | left.faults, left.scale + right.scale)
    elif term.value is truediv:
        result = _divide(left, right, term)
    else:
        result = _at_one_scale(term.value, left, right)
    return _within_limit(result, term, _MAX_COMPUTED_CHARS)


def _as_operand(reading: _Reading) -> _Reading:
    return "fine" if reading == "fine" else "number"


def _at_one_scale(operator: Any, left: _Computed, right: _Computed) -> _Computed:
    scale = max(left.scale, right.scale)
    values = list(map(operator, left.at_scale(scale), right.at_scale(scale)))
    return _Computed(values, right.faults | left.faults, scale)


def _divide(left: _Computed, right: _Computed, term: _Term) -> _Computed:
    from fractions import Fraction

    zeros = dict.fromkeys(_indexes_of({0}, right.values), "is a division by 0")
    dividends = _times(left.values, 10 ** (right.scale + _QUOTIENT_SCALE))
    values = list(map(Fraction, dividends, _with_values_at(zeros, 1, right.values)))
    quotients = _Computed(values, right.faults | left.faults, left.scale + _QUOTIENT_SCALE)
    return quotients.blaming(term, zeros)


def _comparison(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    def compare(how: _Reading) -> _Computed:
        sides = (calculator.read(part, how) for part in term.parts)
        return _at_one_scale(term.value, *sides)._replace(scale=0)

    kinds = {part.kind for part in term.parts}
    if "text" in kinds:
        return compare("folded")
    result = compare(_as_operand(reading))
    if "number" not in kinds and result.faults:  # two cells, of which one may be text
        as_texts = compare("folded")
        for index in compare("fine").faults.keys() - as_texts.faults:
            result.values[index] = as_texts.values[index]
            result.faults.pop(index, None)
    return result


def _membership(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    """Whether a cell is among the texts that follow it. Each distinct cell is judged once."""
    cells = calculator.read(term.parts[0], "text")
    texts = {_fold(part.value) for part in term.parts[1:]}
    verdicts = {cell: (_fold(cell) in texts) == term.value for cell in set(cells.values)}
    return _Computed(_look_up_all(cells.values, verdicts), cells.faults)


def _outside_period(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    days = calculator.read(term.parts[0], "day")
    first, last = map(_day_number, term.value)
    verdicts = {day: day and not first <= day <= last for day in set(days.values)}
    return _Computed(_look_up_all(days.values, verdicts), days.faults)


def _rounded(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    rounding = calculator.plan.params["round"] or "half-up"
    rounded = calculator.read(term.parts[0], "fine").rescaled(term.value, rounding, term)
    return rounded.rescaled(max(term.value, 0), None, term)


def _whole_number(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    (part,) = term.parts
    whole = calculator.read(part, "count").rescaled(0, None, part, "is not a whole number")
    return _within_limit(whole, part, digits=90)


def _not_blank(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    return calculator.read(term.parts[0], "amount")


def _joined(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    parts = [calculator.read(part, "text") for part in term.parts]
    columns = [
        part.values if own.kind == "text" else _clean_texts(part.values)
        for own, part in zip(term.parts, parts, strict=True)
    ]
    rows = list(zip(*columns, strict=True))
    too_long = [at for at, row in enumerate(rows) if sum(map(len, row)) > _MAX_COMPUTED_CHARS]
    texts = list(map("".join, _with_values_at(too_long, (), rows)))
    faults = {index: fault for part in parts for index, fault in part.faults.items()}
    joined = _Computed(texts, faults, is_text=True)
    return joined.blaming(term, _longer_than(_MAX_COMPUTED_CHARS, too_long))


def _found(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    cells = calculator.read(term.parts[0], "text")
    matches = _convert_cached(term.value.search, _clean_texts(cells.values))
    if reading == "test":
        return _Computed(list(map(bool, matches)), cells.faults)
    return cells._replace(values=[_text_found(match) if match else "" for match in matches])


def _text_found(match: re.Match[str]) -> str:
    return next(filter(None, match.groups()), match[0])


def _filled_result(calculator: _Calculator, term: _Term, reading: _Reading) -> _Computed:
    table, plan = calculator.table, calculator.plan
    cells = calculator.read(term.parts[0], "text")
    if table.find(term.value):  # then the fill came first
        return cells
    value = plan.params["fill"][term.value]
    return cells._replace(values=_filled(cells.values, value, table, plan))


# ---- What --fill offers for a blank cell ---------------------------------------------------------


def _filled(cells: list[str], value: str, table: _Table, plan: _Plan) -> list[str]:
    offers = _FILL_WORDS[value](table, cells, plan) if value in _FILL_WORDS else repeat(value)
    return [cell if cell.strip() else offer for cell, offer in zip(cells, offers, strict=False)]


def _offer_places(table: _Table, cells: list[str], plan: _Plan) -> Iterable[str]:
    return (f"{table.file}:{line}" for line in table.lines)


def _offer_file_name(table: _Table, cells: list[str], plan: _Plan) -> Iterable[str]:
    stem, _ = os.path.splitext(_strip_gz(table.file).split("/")[-1])
    return repeat(stem)


def _offer_folder_name(table: _Table, cells: list[str], plan: _Plan) -> Iterable[str]:
    return repeat(_own_name(table.file).split("/")[-2])


def _offer_values_above(table: _Table, cells: list[str], plan: _Plan) -> Iterable[str]:
    # A broken line may have held a new value, so none is carried past it.
    after_broken = {bisect_left(table.lines, line) for line in table.broken}
    above = ""
    for index, cell in enumerate(cells):
        if cell.strip() or index in after_broken:
            above = cell
        yield above


def _offer_values_of_order(table: _Table, cells: list[str], plan: _Plan) -> Iterable[str]:
    calculator = _Calculator(table, plan)
    orders = calculator.name(plan.roles["order_id"]).values
    if "shop" in plan.roles_of_an_order():
        shops = calculator.name(plan.roles["shop"]).values
        orders = [order and (order, shop) for order, shop in zip(orders, shops, strict=True)]
    firsts = {"": ""}  # rows with no id are not one order
    return map(firsts.setdefault, orders, cells)


# Each offers a value for every row, which is taken where the cell is blank.
_FILL_WORDS = {
    "{row}": _offer_places,
    "{file}": _offer_file_name,
    "{folder}": _offer_folder_name,
    "{above}": _offer_values_above,
    "{order}": _offer_values_of_order,
}
_COPYING_WORDS = ("{above}", "{order}")
_NAMING_WORDS = ("{row}", "{file}", "{folder}")


# ---- Making terms --------------------------------------------------------------------------------


@cache
def _column_term(name: str) -> _Term:
    return _Term(_cells, "cell", value=name)


def _term_for(made: dict[str, _Term], name: str) -> _Term:
    own = _same_column(name, made)
    return made[own] if own else _column_term(name)


def _number_term(value: int, scale: int = 0) -> _Term:
    return _Term(_constant, "number", value=(value, scale))


def _text_term(text: str) -> _Term:
    return _Term(_constant, "text", value=text)


def _operation(operator: Any, left: _Term, right: _Term) -> _Term:
    if operator in (eq, ne) and right.is_quoted():
        return _Term(_membership, "number", left, right, value=operator is eq)
    compute = _arithmetic if operator in (add, sub, mul, truediv) else _comparison
    return _Term(compute, "number", left, right, value=operator)


def _either(test: _Term, yes: _Term, no: _Term) -> _Term:
    kind = min(yes.kind, no.kind, key=["number", "cell", "text"].index)
    return _Term(_choice, kind, test, yes, no)


def _negation(test: _Term) -> _Term:
    if test.compute is _membership:
        return _Term(_membership, "number", *test.parts, value=not test.value)
    return _either(test, _number_term(0), _number_term(1))


def _chained(terms: list[_Term], is_or: bool) -> _Term:
    """`a or b` is `a if a else b`. Halving keeps a long chain shallow."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    left, right = _chained(terms[:half], is_or), _chained(terms[half:], is_or)
    return _either(left, left, right) if is_or else _either(left, right, left)


def _is_among(term: _Term, choices: list[_Term]) -> _Term:
    if all(choice.is_quoted() for choice in choices):
        return _Term(_membership, "number", term, *choices, value=True)
    return _chained([_operation(eq, term, choice) for choice in choices], is_or=True)


_QUOTED = r""""[^"]*"|'[^']*'|`[^`]+`"""
_PLAIN_NUMBER = r"[0-9]*\.[0-9]+|[0-9]+\.?"
_OPERATORS = {
    "Add": add,
    "Sub": sub,
    "Mult": mul,
    "Div": truediv,
    "Eq": eq,
    "NotEq": ne,
    "Lt": lt,
    "LtE": le,
    "Gt": gt,
    "GtE": ge,
}


class _FormulaParser:
    """`term_of` gives the term that a column's name stands for."""

    def __init__(self, flag: str, text: str, term_of: Callable[[str], _Term]) -> None:
        self.flag = flag
        self.text = _clean_text(text)
        self.term_of = term_of

    def parse(self) -> _Term:
        import ast

        if len(self.text) > _MAX_FORMULA_CHARS:
            raise self._error(f"it is over the limit of {_MAX_FORMULA_CHARS:,} characters")
        # ast would rewrite names, escapes and numbers. So it sees only their lengths.
        masked = re.sub(rf"{_QUOTED}|(?:{_PLAIN_NUMBER})(?!\w)|\w+|[\s#\\]", _mask_token, self.text)
        open_brackets = accumulate({"(": 1, ")": -1}.get(char, 0) for char in masked)
        if max(open_brackets, default=0) > _MAX_FORMULA_DEPTH:
            raise self._too_deep()
        try:
            term = self._term(ast.parse(masked, mode="eval").body, 0)
        except (SyntaxError, ValueError) as error:
            place = getattr(error, "offset", 0) or len(self.text)
            raise self._error(f"it cannot be read at character {place}") from None
        except (RecursionError, MemoryError):
            raise self._too_deep() from None
        if term.depth > _MAX_CHAIN_DEPTH:
            raise self._error(
                f"with the --let before it, it is over {_MAX_CHAIN_DEPTH} levels deep"
            )
        return term

    def _error(self, cause: str) -> LineageError:
        return _usage_error(f"{self.flag} {_quote(self.text)}: {cause}. Allowed: {_FORMULA_HELP}")

    def _too_deep(self) -> LineageError:
        return self._error(f"it is over the limit of {_MAX_FORMULA_DEPTH} levels")

    def _source(self, node: Any) -> str:
        return self.text[node.col_offset : node.end_col_offset]

    def _term(self, node: Any, depth: int) -> _Term:
        if depth > _MAX_FORMULA_DEPTH:
            raise self._too_deep()
        read = getattr(self, f"_read_{type(node).__name__.lower()}", None)
        term: _Term | None = read and read(node, partial(self._term, depth=depth + 1))
        if term is None:
            source = _quote(self._source(node))
            raise self._error(f"{source} at character {node.col_offset + 1} is not allowed")
        return term

    # Each of these reads the `ast` node of its name, and returns None for what is not allowed.

    def _read_name(self, node: Any, inner: _Inner) -> _Term | None:
        source = self._source(node)
        if re.fullmatch(_PLAIN_NUMBER, source):
            return _number_term(*_parse_number(source, _Notation()))
        return self.term_of(source) if re.fullmatch(r"(?!\d)\w+", source) else None

    def _read_constant(self, node: Any, inner: _Inner) -> _Term | None:
        source = self._source(node)
        if not re.fullmatch(_QUOTED, source):
            return None
        return self.term_of(source[1:-1].strip()) if source[0] == "`" else _text_term(source[1:-1])

    def _read_binop(self, node: Any, inner: _Inner) -> _Term | None:
        operator = _OPERATORS.get(type(node.op).__name__)
        left, right = inner(node.left), inner(node.right)
        has_text = left.is_quoted() or right.is_quoted()
        return _operation(operator, left, right) if operator and not has_text else None

    def _read_unaryop(self, node: Any, inner: _Inner) -> _Term | None:
        name = type(node.op).__name__
        if name == "Not":
            return _negation(inner(node.operand))
        operator = _OPERATORS.get(name.removeprefix("U"))
        return operator and _operation(operator, _number_term(0), inner(node.operand))

    def _read_boolop(self, node: Any, inner: _Inner) -> _Term:
        return _chained(list(map(inner, node.values)), is_or=type(node.op).__name__ == "Or")

    def _read_ifexp(self, node: Any, inner: _Inner) -> _Term:
        return _either(inner(node.test), inner(node.body), inner(node.orelse))

    def _read_compare(self, node: Any, inner: _Inner) -> _Term | None:
        tests = []
        sides = pairwise([node.left, *node.comparators])
        for op, (left, right) in zip(node.ops, sides, strict=True):
            name = type(op).__name__
            if name in _OPERATORS:
                tests.append(_operation(_OPERATORS[name], inner(left), inner(right)))
            elif name in ("In", "NotIn") and type(right).__name__ == "Tuple":
                among = _is_among(inner(left), list(map(inner, right.elts)))
                tests.append(among if name == "In" else _negation(among))
            else:
                return None
        return _chained(tests, is_or=False)

    def _read_call(self, node: Any, inner: _Inner) -> _Term | None:
        name = "" if node.keywords else self._source(node.func)
        parts = list(map(inner, node.args))
        if name == "first" and not parts:
            return _Term(_first, "number")
        if name == "join" and parts:
            return _Term(_joined, "cell", *parts)
        if name == "abs" and len(parts) == 1:
            zero = _number_term(0)
            number = _operation(add, zero, parts[0])
            return _either(_operation(lt, number, zero), _operation(sub, zero, parts[0]), number)
        if name == "round" and len(parts) in (1, 2):
            digits = "".join(map(self._source, node.args[1:])) or "0"
            is_plain = re.fullmatch("-?(1[0-8]|[0-9])", digits)
            return _Term(_rounded, "number", parts[0], value=int(digits)) if is_plain else None
        if name == "find" and len(parts) == 2 and parts[0].is_quoted():
            return _Term(
                _found, "cell", parts[1], value=_compile_pattern(self.flag, parts[0].value)
            )
        return None


_Inner = Callable[[Any], _Term]


def _mask_token(token: re.Match[str]) -> str:
    from keyword import iskeyword

    text = token[0]
    if text.isspace():
        return " "
    if text in ("#", "\\"):  # no comments, and no joined lines
        return "?"
    if text[0] in "\"'`":
        return f'"{"x" * (len(text) - 2)}"'
    return text if iskeyword(text) else "x" * len(text)


def _compile_pattern(flag: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise _usage_error(f"{flag}: the pattern {_quote(pattern)} is not valid: {error}") from None


# ==== 9. Contract files ===========================================================================
#
# A contract may be TOML, JSON, YAML or an Iceberg table. In comes its path, and out goes the one
# form in which params record it.
#
#     nullable: no   (YAML)      "required": true   (Iceberg)      ->   {"nullable": false}
#
# The hard part is YAML, which the standard library lacks. A small part of it is read here, and all
# else is refused with its line. A scalar gets the type that its key calls for, so NO stays text.


def _find_contract_file(path: _Path) -> str:
    path = _as_path(path, "contract")
    return _newest_table_metadata(path) if os.path.isdir(path) else path


def _load_contract(path: str) -> dict[str, Any]:
    content = _load_document(path, "contract", _contract_parser(path))
    may_be_table = "format-version" in content or "manifest_version" in content
    if not content:
        raise _bad_contract(path, "is empty, so it would let every change pass")
    try:
        if content.get("format-version", 0) > _NEWEST_ICEBERG_FORMAT:
            cause = f"has a format-version above {_NEWEST_ICEBERG_FORMAT}, which is not supported"
            raise _bad_contract(path, cause)
        if "format-version" in content:
            content = _table_contract(content)
        elif "manifest_version" in content:
            content = content["params"]["contract"]
        faults = _contract_faults(content, may_be_table)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        faults = [f"holds no readable schema ({error!r})"]
    if faults:
        raise _bad_contract(path, *faults)
    return content


def _bad_contract(path: str, *faults: str) -> LineageError:
    findings = (_finding("bad_contract", "stop", fault, path) for fault in faults)
    return LineageError(_cap_findings(findings), exit_code=2)


def _contract_parser(path: str) -> Callable[[str], Any]:
    """Each leaves fractions and dates as text, which is how params holds them."""
    name = path.lower()
    if name.endswith(".toml"):
        return _parse_toml
    if name.endswith((".yml", ".yaml")):
        return _parse_yaml_contract
    if name.endswith((".json", ".json.gz")):
        return _parse_contract_json
    if os.path.isfile(path) and re.match(rb'\s*{\s+"manifest_version":', _read_start(path, 50)):
        return _parse_contract_json
    raise _bad_contract(path, "is no contract: use .toml, .yml, .yaml, .json or an Iceberg table")


def _parse_toml(text: str) -> Any:
    import tomllib

    content = tomllib.loads(text, parse_float=lambda number: number.replace("_", ""))
    return json.loads(json.dumps(content, default=lambda date: date.isoformat()))


def _parse_contract_json(text: str) -> Any:
    return json.loads(text, parse_float=str, parse_constant=str, object_pairs_hook=_unique_keys)


def _contract_faults(contract: Any, may_be_table: bool) -> list[str]:
    faults = list(_shape_errors(contract, _Contract, closed=True))
    if faults:
        return faults
    for group in ("required_columns", "optional_columns"):
        for index, field in enumerate(contract.get(group, [])):
            faults += _field_faults(field, f"{group}[{index}]", may_be_table)
    if faults:
        return faults
    keys = Counter(key for field in _contract_fields(contract) for key in _field_keys(field))
    table_names = _table_field_names(contract)  # a table may have both ship_to and shipTo
    for key, times in (Counter(table_names) or keys).items():
        if times > 1:
            faults.append(f"the name or alias {_quote(key)} belongs to two columns")
    limits = contract.get("row_count", {})
    if limits.get("daily_min", 0) > limits.get("daily_max", sys.maxsize):
        faults.append("row_count.daily_min is above daily_max")
    return faults


def _field_faults(
    field: Any, path: str, may_be_table: bool, is_optional: bool = False
) -> list[str]:
    """`is_optional` says that a field around this one may be null."""
    faults = list(_shape_errors(field, _Field if may_be_table else _FileField, path, closed=True))
    if faults:
        return faults
    kind = _field_type(field)
    is_optional = is_optional or field.get("nullable", False)
    is_usable = (is_optional or _is_supported_type(kind)) if may_be_table else kind in _FILE_TYPES
    if not is_usable:
        cause = f"{path}.type: {field['name']} has the type {_quote(kind)}, which is not supported"
        return [cause if may_be_table else f"{cause} (use {', '.join(_FILE_TYPES)})"]
    parts = field.get("fields", [])
    expected_parts = {"list": 1, "map": 2}.get(kind, len(parts))
    if len(parts) != expected_parts or path.count(".fields[") > _MAX_DEPTH:
        return [f"{path}.fields does not describe a {kind} within {_MAX_DEPTH} levels"]
    for index, part in enumerate(parts):
        faults += _field_faults(part, f"{path}.fields[{index}]", may_be_table, is_optional)
    return faults or [f"{path}.{fault}" for fault in _rule_faults(field, kind)]


def _rule_faults(field: _Field, kind: str) -> Iterator[str]:
    rules = {}
    for rule in sorted(field.keys() & {"min", "max", "allowed", "median", "max_null_rate"}):
        try:
            rules[rule] = _rule_values(field, rule)
        except ValueError as error:
            yield f"{rule} {_json_text(field.get(rule))} {error}"
    if not field["name"].strip():
        yield "name is blank"
    if "median" in rules:
        ends = rules["median"]
        if not kind.startswith(_NUMERIC_TYPES) or len(ends) != 2 or ends != sorted(ends):
            yield "median must be [low, high], on a number"
    if not all(0 <= rate <= 1 for rate in rules.get("max_null_rate", [])):
        yield "max_null_rate must be from 0 to 1"
    if rules.keys() & {"min", "max"} and kind in ("string", "boolean"):
        yield "min and max need a type with an order"
    if "max" in rules and rules.get("min", []) > rules["max"]:
        yield "min must not be above max"
    if "default" in field:
        caster = _Caster(_Notation(), [])
        caster.cast(_ABSENT, field, field["name"])
        yield from (f"default: {breach.column} {breach.cause}" for breach in caster.breaches)


# ---- YAML: the part of it that contracts use -----------------------------------------------------

# No pattern here is possessive, since Python 3.11.0 to 3.11.4 match those wrongly.
_YAML_QUOTED = r"""  " (?: [^"\\] | \\[\s\S] )* "  |  ' (?: [^'] | '' )* ' (?! ' )  """
_YAML_START = r"(?: [^-?:,\[\]{}\#&*!|>'\"%@`\s] | [-?:] (?= [^\s,\[\]{}] ) )"  # of a plain scalar
_YAML_KEY = rf"""
    ( " (?: [^"\\\n] | \\. )* " | ' (?: [^'\n] | '' )* ' | {_YAML_START} (?: (?! \s\# ) . )*? )
    [ \t]* : (?: [ \t]+ | $ )"""
_YAML_SCALAR = rf"""{_YAML_QUOTED}
    | {_YAML_START} (?: (?! [ \t\n]\# | :[ \t] | :$ ) [\s\S] )* (?<! [ \t\n] )"""
_YAML_LINE_END = r"(?: [ \t]+ \# .* | [ \t]* $ )"
_YAML_GAP = r"(?: \s | (?<= \s ) \# .* $ )* (?! \s | (?<= \s ) \# )"
_YAML_ITEM = rf"""{_YAML_GAP} (?! , )
    (?P<item> {_YAML_QUOTED} | {_YAML_START} (?: (?! \s+ [\#,\]] | :[\s,\]] ) [^,\[\]{{}}] )* )?
    {_YAML_GAP} (?: , | (?P<last> \] ) )"""
_YAML_BREAK = r"[ \t]*\n[ \t\n]*"
_YAML_ESCAPE_OR_BREAK = r"""(?x)
    \\ (?: x [0-9a-fA-F]{2}
         | (?: u | U0000 ) (?! [dD][89a-fA-F] ) [0-9a-fA-F]{4}  # not half of a surrogate pair
         | U (?: 000[1-9a-fA-F] | 0010 ) [0-9a-fA-F]{4}
         | \n [ \t\n]*
         | . )
    | [ \t]* \n [ \t\n]*
"""
_YAML_ESCAPES = dict(
    zip('0abt\tnvfre "/\\N_LP', '\0\a\b\t\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029', strict=True)
)
_YAML_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Unquoted(str):
    """A YAML scalar that gets the type which its key calls for."""


def _parse_yaml_contract(text: str) -> Any:
    return _type_yaml(_YamlReader(text).read_document())


def _type_yaml(node: Any, key: str = "", column_type: str = "string") -> Any:
    if isinstance(node, dict):
        column_type = str(_field_type(cast(_Field, node)))
        return {str(name): _type_yaml(item, name, column_type) for name, item in node.items()}
    if isinstance(node, list):
        return [_type_yaml(item, key, column_type) for item in node]
    if not isinstance(node, _Unquoted):
        return node
    if key in ("nullable", "unique") or (key, column_type) == ("allowed", "boolean"):
        return _YAML_BOOLEANS.get(node.lower(), str(node))
    is_value = key in ("min", "max", "median", "allowed") and column_type in ("integer", "decimal")
    if is_value or key in ("max_null_rate", "daily_min", "daily_max"):
        number = re.sub(r"(?<=\d)_(?=\d)", "", node)
        return int(number) if re.fullmatch("[-+]?[0-9]+", number) else str(number)
    return str(node)


class _YamlReader:
    """A cursor in the text. Each `parent` is the indent of the key or dash that owns the value."""

    def __init__(self, text: str) -> None:
        self.text = _unify_line_ends(text)
        self.at = 0

    def read_document(self) -> Any:
        self._take_at(0, f"--- {_YAML_LINE_END}")
        document = self._read_block(parent=-1)
        self._take_at(0, rf"\.\.\. {_YAML_LINE_END}")
        if self._next_indent() >= 0:
            raise self._error("a second document, a line that is no `key: value`, or its indent")
        return document or {}

    def _error(self, what: str) -> ValueError:
        """json's error is borrowed, because it turns a position into a line."""
        return json.JSONDecodeError(f"{what} is outside the YAML that is read", self.text, self.at)

    def _take(self, pattern: str, end: int = sys.maxsize) -> re.Match[str] | None:
        """Move past the pattern, if it comes next."""
        match = re.compile(f"(?mx){pattern}").match(self.text, self.at, end)
        if match:
            self.at = match.end()
        return match

    def _take_at(self, indent: int, pattern: str) -> re.Match[str] | None:
        return self._take(pattern) if self._next_indent() == indent else None

    def _next_indent(self) -> int:
        """Move past blank lines and comments. Returns -1 at the end."""
        self._take(r"(?: [ \t]* (?: \# .* )? $ \n? )* [ ]*")
        if self._take("[\t\u3000\u00a0]"):
            raise self._error("indentation by a tab or a wide space")
        line_start = self.text.rfind("\n", 0, self.at) + 1
        return self.at - line_start if self.at < len(self.text) else -1

    def _end_within(self, parent: int) -> int:
        """Where the next line starts that is neither blank nor further in than the parent."""
        outside = re.compile(rf"\n(?! {{{parent + 1}}})(?=.*\S)").search(self.text, self.at)
        return outside.end() if outside else len(self.text)

    def _read_block(self, parent: int) -> Any:
        indent = self._next_indent()
        if indent <= parent:
            return None
        return self._read_list(indent) or self._read_mapping(indent) or self._read_value(parent)

    def _read_list(self, indent: int) -> list[Any]:
        items = []
        while self._take_at(indent, r"- (?! \S )"):
            items.append(self._read_block(indent))
        return items

    def _read_mapping(self, indent: int) -> dict[str, Any]:
        mapping = {}
        while match := self._take_at(indent, _YAML_KEY):
            key = self._scalar(match[1])
            if key in mapping:
                raise self._error(f"the repeated key {_quote(key)}")
            if self._take(r"\# .* | $"):  # the value is on the lines below
                mapping[key] = self._read_list(indent) or self._read_block(indent)
            else:
                mapping[key] = self._read_value(indent)
        return mapping

    def _read_value(self, parent: int) -> str | list[str]:
        value: str | list[str]
        if header := self._take(rf"(?P<style> [|>] ) (?P<ending> [-+]? ) {_YAML_LINE_END}"):
            return self._read_paragraphs(header, parent)
        if self._take(r"\["):
            value = list(self._read_brackets(self._end_within(parent - 1)))
        elif scalar := self._take(_YAML_SCALAR, self._end_within(parent)):
            value = self._scalar(scalar[0])
        else:
            raise self._error("an anchor, alias or tag, braces, or an unclosed quote")
        if not self._take(_YAML_LINE_END):
            raise self._error('an unquoted ": ", a key indented too far, or text after a value')
        return value

    def _read_brackets(self, end: int) -> Iterator[str]:
        while match := self._take(_YAML_ITEM, end):
            if match["item"]:
                yield self._scalar(match["item"])
            if match["last"]:
                return
        raise self._error("a list in brackets that is unclosed, or not of simple values")

    def _read_paragraphs(self, header: re.Match[str], parent: int) -> str:
        first = re.compile(r"\n( *).*\S").search(self.text, self.at, self._end_within(parent))
        margin = len(first[1]) if first else len(self.text)
        self.at = self._end_within(margin - 1)
        text = re.sub(f"(?m)^.{{0,{margin}}}", "", self.text[header.end() + 1 : self.at])
        if header["style"] == ">":  # only lines at the margin are folded
            between = r"(?m)^([^ \t\n].*)\n(\n*)(?=[^ \t\n])"
            text = re.sub(between, lambda gap: gap[1] + (gap[2] or " "), text)
        if header["ending"] == "+":
            return text
        body = text.rstrip("\n")
        return text[: len(body) + 1] if body and not header["ending"] else body

    def _scalar(self, source: str) -> str:
        if source[0] == '"':
            return re.sub(_YAML_ESCAPE_OR_BREAK, self._resolve, source[1:-1])
        text = re.sub(_YAML_BREAK, self._resolve, source)
        return text[1:-1].replace("''", "'") if source[0] == "'" else _Unquoted(text)

    def _resolve(self, match: re.Match[str]) -> str:
        """What an escape, or a gap that holds line breaks, stands for."""
        text = match[0]
        if "\n" in text:
            blank_lines = "\n" * (text.count("\n") - 1)
            return blank_lines if text[0] == "\\" else blank_lines or " "
        if len(text) > 2:
            return chr(int(text[2:], 16))
        if text[1] not in _YAML_ESCAPES:
            raise self._error(f"the escape {text}")
        return _YAML_ESCAPES[text[1]]


# ---- Iceberg tables as contracts -----------------------------------------------------------------

# Such as v3.metadata.json or 00003-<uuid>.metadata.json. Either may be gzipped.
_METADATA_NAME = r"(?:v?(?P<version>\d+)\b|[^.]).*\.metadata\.json(?:\.gz)?"
_NEWEST_ICEBERG_FORMAT = 3
_TABLE_CONTRACT_KEYS = {"source", "required_columns", "optional_columns"}


def _newest_table_metadata(table: str) -> str:
    folder = os.path.join(table, "metadata")
    if not os.path.isdir(folder):
        folder = table
    ages = {}
    uuids = set()
    for name in sorted(os.listdir(folder)):
        match = re.fullmatch(_METADATA_NAME, name)
        if match:
            path = os.path.join(folder, name)
            metadata = _peek_at_document(path)
            # A commit that lost a race leaves a second file with the same number.
            ages[path] = (int(match["version"] or -1), str(metadata.get("last-updated-ms")))
            if uuid := metadata.get("table-uuid"):
                uuids.add(str(uuid))
    if not ages:
        raise _bad_contract(folder, "is no Iceberg table: it holds no *.metadata.json file")
    if len(uuids) > 1:
        raise _bad_contract(
            folder,
            f"holds the metadata of several tables (table-uuid {_quote_list(sorted(uuids))}); "
            "name the current *.metadata.json file with --contract",
        )
    return max(ages, key=ages.__getitem__)


def _table_field_names(contract: _Json | None) -> list[str]:
    """Empty unless the contract has just the form that `_table_contract` gives it."""
    if contract is None or contract.keys() - {"owner"} != _TABLE_CONTRACT_KEYS:
        return []
    fields = _contract_fields(contract)
    plain_keys = {"name", "type", "nullable"}
    if any(field.keys() - {"fields", "default", "aliases"} != plain_keys for field in fields):
        return []
    return [field["name"] for field in fields]


def _table_contract(metadata: dict[str, Any]) -> dict[str, Any]:
    contract = {
        "source": metadata.get("location", ""),
        "required_columns": [],
        "optional_columns": [],
    }
    if "owner" in metadata.get("properties", {}):
        contract["owner"] = metadata["properties"]["owner"]
    names = _group_by(itemgetter("id"), _fields_with_ids(metadata.get("schemas", [])))
    for field in _table_fields(_current_schema(metadata)["fields"], names):
        may_be_absent = field["nullable"] or "default" in field
        contract["optional_columns" if may_be_absent else "required_columns"].append(field)
    return contract


def _fields_with_ids(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        if "id" in node and "name" in node:
            yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _fields_with_ids(child)


def _current_schema(metadata: dict[str, Any]) -> Any:
    if "current-schema-id" not in metadata:  # format version 1 may have a lone schema
        return metadata["schema"]
    schemas = {schema.get("schema-id"): schema for schema in metadata.get("schemas", [])}
    return schemas[metadata["current-schema-id"]]


def _table_fields(sources: list[Any], versions: dict[int, list[Any]]) -> Iterator[_Field]:
    """A field keeps its id when it is renamed, so its `versions` give its older names."""
    taken = {_column_key(source["name"]) for source in sources}
    for source in sources:
        kind = source["type"]
        type_name = kind if isinstance(kind, str) else kind["type"]
        field = _Field(name=source["name"], type=type_name, nullable=not source["required"])
        if type_name == "timestamp":  # it must have no zone, while a contract file's may
            field["type"] = "timestamp_ntz"
        names = [version["name"] for version in versions.get(source.get("id"), [])]
        older = {_column_key(name): name for name in names if _column_key(name) not in taken}
        if older:
            field["aliases"] = list(older.values())
            taken.update(older)
        if parts := _table_type_parts(kind):
            field["fields"] = list(_table_fields(parts, versions))
        if source.get("write-default") is not None:
            field["default"] = _table_default(source["write-default"], kind)
        yield field


def _table_type_parts(kind: Any) -> list[dict[str, Any]]:
    if isinstance(kind, str):
        return []
    if kind["type"] == "struct":
        return list(kind["fields"])
    names = {"list": ["element"], "map": ["key", "value"]}.get(kind["type"], [])
    return [
        {"name": name, "type": kind[name], "required": kind.get(f"{name}-required", True)}
        for name in names
    ]


def _table_default(value: Any, kind: Any) -> Any:
    """A default as a drop would spell it. Iceberg has a struct by id, and a map as two lists."""
    parts = _table_type_parts(kind)
    if value is None or not parts:
        return value
    if kind["type"] == "list":
        return [_table_default(item, kind["element"]) for item in value]
    if kind["type"] == "map":
        return [
            {"key": _table_default(key, kind["key"]), "value": _table_default(item, kind["value"])}
            for key, item in zip(value["keys"], value["values"], strict=False)
        ]
    given = [part for part in parts if str(part["id"]) in value]
    return {part["name"]: _table_default(value[str(part["id"])], part["type"]) for part in given}


# ==== 10. Contracts ===============================================================================
#
# Upstream changes its files without telling. In come a drop's table and a contract. Out go the
# breaches, each with its owner and the outputs that it reaches, and on request the rows, cast.
#
#     amount: median [5, 500]      tonight's median is 4,200      ->   change_unit
#
# The hard part is to check and to conform by one rule, so that what passed is what is written. Both
# are the same cast. Rows that were skipped as bad are not checked again.

_BreachKind = Literal[
    "drop_column",
    "rename_column",
    "change_type",
    "change_unit",
    "shop_unit",
    "row_count",
    "null",
    "range",
    "unique",
    "add_allowed_value",
    "add_column",
    "dropped_field",
]
_Reaction = Literal["stop", "warn", "pass"]

_MIN_ROWS_FOR_SHOP_MEDIAN = 20

# Any other kind stops the run, unless the contract's `on_change` says otherwise.
_DEFAULT_REACTIONS: dict[str, _Reaction] = {
    "shop_unit": "warn",
    "add_allowed_value": "warn",
    "add_column": "pass",
    "dropped_field": "warn",
}


class _Contract(TypedDict, total=False):
    """The one form that every kind of contract takes in params."""

    source: str
    owner: str
    updated: str
    known_columns: list[str]
    required_columns: list[dict[str, Any]]
    optional_columns: list[dict[str, Any]]
    row_count: dict[Literal["daily_min", "daily_max"], int]
    change_policy: dict[_BreachKind, str]
    on_change: dict[_BreachKind, _Reaction]


class _NamedField(TypedDict):
    name: str


class _FileField(_NamedField, total=False):
    """A column, as a contract file may describe it."""

    aliases: list[str]
    type: str
    unit: str
    nullable: bool
    max_null_rate: int | str
    min: int | str
    max: int | str
    unique: bool
    allowed: list[str | int | bool]
    median: list[int | str]
    note: str


class _Field(_FileField, total=False):
    """A column, or a part of one, with what an Iceberg table may add."""

    default: Any
    fields: list[Any]  # a struct's fields, a list's element, or a map's key and value


class _Breach(NamedTuple):
    kind: _BreachKind
    column: str | None  # or the path of a nested field
    cause: str
    rows: int = 1
    line: int | None = None


def _contract_fields(contract: _Json | None) -> list[Any]:
    if contract is None:
        return []
    return [*contract.get("required_columns", []), *contract.get("optional_columns", [])]


def _field_keys(field: _Field) -> list[str]:
    return _distinct(map(_column_key, [field["name"], *field.get("aliases", [])]))


def _field_type(field: _Field) -> str:
    has_numeric_rule = field.keys() & {"min", "max", "median"}
    return field.get("type", "decimal" if has_numeric_rule else "string")


def _rule_values(field: _Field, rule: str) -> list[Any]:
    """A rule's values, ready to be compared with cells. There are none if the field lacks it."""
    kind = _field_type(field)
    if rule == "max_null_rate" or kind.startswith(_NUMERIC_TYPES):
        kind = "decimal"
    texts = map(_json_cell, _as_list(field.get(rule)))
    return [_cast_scalar(_clean_text(text), kind, _Notation()) for text in texts]


# ---- Holding a drop against its contract ---------------------------------------------------------


def _enforce_contract(
    table: _Table, rows: int, plan: _Plan, conform: bool
) -> tuple[bytes, list[Finding]]:
    """The conformed rows, if they were asked for, and the findings. `rows` counts bad rows too."""
    contract = cast(_Contract, plan.params["contract"])
    breaches = [
        *_check_column_names(table, rows, contract, plan),
        *_check_row_count(rows, contract),
    ]
    columns = {}
    for field in _contract_fields(contract):
        name = field["name"]
        if table.find(name):
            columns[name], column_breaches = _check_column(table, name, field, plan)
            breaches += column_breaches
            if field == _amount_field(plan):
                breaches += _check_shop_medians(table, columns[name], field, plan)
        else:
            columns[name] = [_Caster(_Notation(), []).cast(_ABSENT, field, name)] * len(table.lines)
    if conform:
        breaches = _with_dropped_fields(breaches, table, contract)
    findings = [_breach_finding(breach, table.file, contract, plan) for breach in breaches]
    if not conform or _stops(findings):
        return b"", findings
    return _format_conformed(columns, len(table.lines)), findings


def _format_conformed(columns: dict[str, list[Any]], rows: int) -> bytes:
    encoder = json.JSONEncoder(ensure_ascii=False, default=lambda decimal: f"{decimal:f}")
    records = ({name: values[index] for name, values in columns.items()} for index in range(rows))
    text = "".join(f"{encoder.encode(record)}\n" for record in records)
    return text.encode("utf-8", "backslashreplace")


def _check_column_names(
    table: _Table, rows: int, contract: _Contract, plan: _Plan
) -> Iterator[_Breach]:
    """The columns that are missing or new. A missing one was renamed if a new one fits it."""
    known = {
        *chain(*plan.aliases.values()),
        *map(_column_key, contract.get("known_columns", [])),
        *map(_exact_key, chain(*plan.table_fields.values())),
    }
    new_names = [name for key, name in table.names.items() if key not in known]
    for name, field in _required_columns(contract, plan).items():
        if table.find(name):
            continue
        new_name = field and _likely_new_name(table, field, new_names, plan)
        if new_name:
            new_names.remove(new_name)
            cause = (
                f"is missing, and the new column {_quote(new_name)} fits its rules; "
                "if it is the same, add an alias"
            )
            yield _Breach("rename_column", name, cause, rows)
        else:
            yield _Breach("drop_column", name, _why_missing(table, name, plan), rows)
    for name in new_names:
        yield _Breach("add_column", name, "is new", table.count_filled(name))


def _required_columns(contract: _Json, plan: _Plan) -> dict[str, _Field | None]:
    """The columns that the contract or the run needs, with the contract's field for each."""
    fields = {key: field for field in _contract_fields(contract) for key in _field_keys(field)}
    required = {field["name"]: field for field in contract.get("required_columns", [])}
    for name in plan.needed:
        field = fields.get(_column_key(name))
        required[field["name"] if field else name] = field
    return required


def _likely_new_name(table: _Table, field: _Field, new_names: list[str], plan: _Plan) -> str | None:
    for name in _most_alike_first(field["name"], new_names):
        _, breaches = _check_column(table, name, field, plan)
        if table.count_filled(name) and not breaches:
            return name
    return None


def _check_row_count(rows: int, contract: _Contract) -> Iterator[_Breach]:
    for rule, limit in contract.get("row_count", {}).items():
        is_beyond = lt if rule == "daily_min" else gt
        if is_beyond(rows, limit):
            cause = f"it has {_plural(rows, 'row')}, and {rule} is {limit:,}"
            yield _Breach("row_count", None, cause, rows)


class _CastColumn(NamedTuple):
    name: str  # in the contract
    lines: Sequence[int]
    cells: list[str]
    values: list[Any]  # None where the cell is blank, or does not fit
    present: list[Any]  # the values that are not None

    def breach(self, kind: _BreachKind, indexes: Iterable[int], cause: str) -> _Breach:
        lines = [self.lines[index] for index in indexes]
        return _Breach(kind, self.name, cause, len(lines), lines[0])


def _check_column(
    table: _Table, name: str, field: _Field, plan: _Plan
) -> tuple[list[Any], list[_Breach]]:
    """Cast a column, and hold its values against the field's rules."""
    values, breaches = _cast_column(table, name, field, plan)
    present = [value for value in values if value is not None]
    column = _CastColumn(field["name"], table.lines, table.column(name), values, present)
    for check in (_check_range, _check_unique, _check_allowed, _check_null_rate):
        breaches += check(column, field)
    if why := _why_unit_changed(present, field):
        breaches.append(_Breach("change_unit", field["name"], why, len(present)))
    return values, breaches


def _check_range(column: _CastColumn, field: _Field) -> Iterator[_Breach]:
    for rule, extreme, is_beyond in (("min", min, lt), ("max", max, gt)):
        for bound in _rule_values(field, rule):
            if is_beyond(extreme(column.present, default=bound), bound):
                beyond = [value for value in column.present if is_beyond(value, bound)]
                cause = f"{beyond[0]} is beyond the {rule} of {field.get(rule)}"
                yield column.breach("range", _indexes_of(set(beyond), column.values), cause)


def _check_unique(column: _CastColumn, field: _Field) -> Iterator[_Breach]:
    if not field.get("unique") or len(set(column.present)) == len(column.present):
        return
    firsts: dict[Any, int] = {}
    repeats = [
        index
        for index, value in enumerate(column.values)
        if value is not None and firsts.setdefault(value, index) != index
    ]
    value = column.values[repeats[0]]
    cause = (
        f"{_quote(str(value))} is also on line {column.lines[firsts[value]]}, and must be unique"
    )
    yield column.breach("unique", repeats, cause)


def _check_allowed(column: _CastColumn, field: _Field) -> Iterator[_Breach]:
    if "allowed" in field and (new := set(column.present) - set(_rule_values(field, "allowed"))):
        cause = (
            f"has the new value {_quote_list(sorted(map(str, new)))}; "
            f"allowed: {_quote_list(map(str, field['allowed']))}"
        )
        yield column.breach("add_allowed_value", _indexes_of(new, column.values), cause)


def _check_null_rate(column: _CastColumn, field: _Field) -> Iterator[_Breach]:
    rows = len(column.values)
    for rate in _rule_values(field, "max_null_rate"):
        if field.get("nullable", True) and len(column.present) < rows:
            blanks = list(_indexes_of({""}, map(str.strip, column.cells)))
            allowed, among = rate.as_integer_ratio()
            if len(blanks) * among > allowed * rows:
                cause = f"is empty in {len(blanks) / rows:.1%} of rows; max_null_rate is {rate}"
                yield column.breach("null", blanks, cause)


def _check_shop_medians(
    table: _Table, amounts: list[Any], field: _Field, plan: _Plan
) -> Iterator[_Breach]:
    """One shop's change of unit barely moves the drop's median."""
    with_amount = [index for index, amount in enumerate(amounts) if amount is not None]
    if "median" not in field or _why_unit_changed(_look_up_all(with_amount, amounts), field):
        return
    shops = _clean_texts(table.column(plan.roles["shop"]))
    for shop, indexes in _group_by(shops.__getitem__, with_amount).items():
        if shop and len(indexes) >= _MIN_ROWS_FOR_SHOP_MEDIAN:
            why = _why_unit_changed(_look_up_all(indexes, amounts), field)
            if why:
                cause = f"of the shop {_quote(shop)} {why}"
                yield _Breach(
                    "shop_unit", field["name"], cause, len(indexes), table.lines[indexes[0]]
                )


def _why_unit_changed(values: list[Any], field: _Field) -> str | None:
    if "median" not in field or not values:
        return None
    low, high = _rule_values(field, "median")
    below = sum(map(low.__gt__, values))
    above = sum(map(high.__lt__, values))
    if 2 * max(below, above) < len(values):  # counting spares most drops the sort
        return None
    median = _exact_median(values)
    if low <= median <= high:
        return None
    return (
        f"has a median of {float(median):,.12g}, outside {low:,f} to {high:,f}, "
        f"so it may no longer be in {field.get('unit', 'the same unit')}"
    )


def _exact_median(values: list[Any]) -> Any:
    from fractions import Fraction
    from statistics import median_high, median_low

    return (Fraction(median_low(values)) + Fraction(median_high(values))) / 2


def _with_dropped_fields(
    breaches: list[_Breach], table: _Table, contract: _Contract
) -> list[_Breach]:
    """Add each field that the conformed file will lack, in place of a mere note that it is new."""
    defined = [field["name"] for field in _contract_fields(contract)]
    undefined = {name: table.count_filled(name) for name in table.names_other_than(defined)}
    is_mere_note = _breach_severity("add_column", contract) == "note"
    kept = []
    for breach in breaches:
        if breach.kind == "add_column" and breach.rows:
            undefined[str(breach.column)] = breach.rows
            if is_mere_note:
                continue
        kept.append(breach)
    cause = "is not in the contract, so the conformed file lacks it"
    return kept + [_Breach("dropped_field", path, cause, n) for path, n in undefined.items() if n]


def _breach_severity(kind: _BreachKind, contract: _Contract) -> _Severity:
    reaction = contract.get("on_change", {}).get(kind) or _DEFAULT_REACTIONS.get(kind, "stop")
    return "note" if reaction == "pass" else reaction


def _breach_finding(breach: _Breach, file: str, contract: _Contract, plan: _Plan) -> Finding:
    """A breach, with what was agreed, which of our figures it reaches, and whom to call."""
    kind, column, cause, rows, line = breach
    affects = _outputs_affected_by(column, plan)
    owner = contract.get("owner")
    sentences = {
        kind: f"{column} {cause} ({_plural(rows, 'row')})" if column else cause,
        "Agreed": contract.get("change_policy", {}).get(kind),
        "Affects": ", ".join(affects) or "no output column",
        "Owner": owner,
    }
    message = ". ".join(f"{label}: {text}" for label, text in sentences.items() if text)
    lacks_needed_column = affects and kind in ("drop_column", "rename_column")
    severity = "stop" if lacks_needed_column else _breach_severity(kind, contract)
    finding = _finding(kind, severity, message, file, line, column)
    return finding | {"rows": rows, "affects": affects, "owner": owner}


def _outputs_affected_by(column: str | None, plan: _Plan) -> list[str]:
    if not column:
        return sorted(_OUTPUT_COLUMNS)
    keys = plan.keys_of(column)
    outputs = {edge.output for edge in plan.edges if _column_key(edge.input) in keys}
    return sorted(_OUTPUT_COLUMNS if _EVERY_ROW in outputs else outputs)


def _amount_field(plan: _Plan) -> _Field | None:
    keys = plan.keys_of(plan.money_columns[0])
    fields = _contract_fields(plan.params["contract"])
    return next((field for field in fields if _column_key(field["name"]) in keys), None)


# ---- Casts, which check a type and conform a value in one step -----------------------------------

_NUMERIC_TYPES = ("int", "long", "float", "double", "decimal")  # as prefixes
_FILE_TYPES = ("string", "integer", "decimal", "boolean", "date", "timestamp")
_SUPPORTED_TYPE = r"""(?x)
    string | boolean | uuid | int | integer | long | float | double
    | decimal | decimal \( \d\d? , [ ]? \d\d? \)
    | date | time | timestamp | timestamp_ntz | timestamptz
    | struct | list | map
"""
_INTEGER_BOUNDS = {"int": 2**31, "long": 2**63}


@cache
def _is_supported_type(kind: str) -> bool:
    return bool(re.fullmatch(_SUPPORTED_TYPE, kind))


def _cast_column(
    table: _Table, name: str, field: _Field, plan: _Plan
) -> tuple[list[Any], list[_Breach]]:
    """A column cast to a field, and what did not fit."""
    cells = table.column(name)
    notation = _count_notation(plan)._replace(
        sign=plan.params["currency_sign"], date_format=plan.params["date_format"]
    )
    if not table.is_json and not table.faults_in(name):
        plain = _cast_plain_column(cells, _field_type(field), notation)
        if plain:
            return plain, []

    def cast_cell(cell: str) -> tuple[Any, list[_Breach]]:
        caster = _Caster(notation, [])
        return caster.cast(_cell_value(cell), field, field["name"]), caster.breaches

    outcomes = _convert_cached(cast_cell, cells)
    values = [value for value, _ in outcomes]
    by_line = zip(table.lines, outcomes, strict=True)
    found = (breach._replace(line=line) for line, (_, breaches) in by_line for breach in breaches)
    return values, list(_merge_breaches(found))


def _cast_plain_column(cells: list[str], kind: str, notation: _Notation) -> list[Any] | None:
    """The fast path: a whole column at once, where one look shows that every cell fits."""
    if kind == "string":
        texts = _clean_texts(cells)
        return texts if all(texts) else None
    if kind == "integer":
        numbers = _parse_numbers(cells, notation)
        return numbers.values if not numbers.faults and numbers.scale == 0 else None
    plain = rb"-?0{1,15}(\.0{1,15})?"
    if kind == "decimal" and notation.mark == "." and _all_match(plain, _distinct_shapes(cells)):
        from decimal import Decimal

        return [value or value.copy_abs() for value in map(Decimal, cells)]  # no negative zero
    return None


def _cell_value(cell: str) -> Any:
    if isinstance(cell, _Nested):
        return cell.value
    if type(cell) is not str:  # its class says what it is, and cleaning would lose that
        return cell
    return _clean_text(cell) or None


def _merge_breaches(breaches: Iterable[_Breach]) -> Iterator[_Breach]:
    """One breach for each kind and path: the first, with the number of lines that have one."""
    for alike in _group_by(attrgetter("kind", "column"), breaches).values():
        lines = {breach.line for breach in alike if breach.rows}
        yield alike[0]._replace(rows=len(lines))


class _Caster(NamedTuple):
    """Casts a value at every depth. What does not fit becomes null, and `breaches` says so."""

    notation: _Notation
    breaches: list[_Breach]

    def cast(self, value: Any, field: _Field, path: str) -> Any:
        kind = _field_type(field)
        if value is _ABSENT and "default" in field:
            return _Caster(_Notation(), self.breaches).cast(field["default"], field, path)
        is_blank = kind != "string" and isinstance(value, str) and not value.strip()
        if value is None or value is _ABSENT or is_blank:
            if field.get("nullable") is False:
                self.breaches.append(_Breach("null", path, "is empty, and may not be"))
            return None
        try:
            if kind in ("struct", "list", "map"):
                return self._cast_nested(value, kind, field.get("fields", []), path)
            return _cast_scalar(_json_cell(value), kind, self.notation)
        except (ValueError, OverflowError, RecursionError) as error:
            cause = f"{_quote(_json_cell(value))} {error}; its type is {kind}"
            self.breaches.append(_Breach("change_type", path, cause))
            return None

    def _cast_nested(self, value: Any, kind: str, parts: list[_Field], path: str) -> Any:
        if isinstance(value, str):  # a CSV cell may hold JSON
            value = _parse_json(value)
        if kind == "list" and isinstance(value, list):
            return [self.cast(item, parts[0], path) for item in value]
        if kind == "struct" and isinstance(value, dict):
            return self._cast_struct(value, parts, path)
        if kind == "map" and isinstance(value, dict):
            value = [{"key": key, "value": item} for key, item in value.items()]
        if kind == "map" and _has_shape(value, list[dict[str, Any]]):
            return self._cast_map(value, parts, path)
        raise ValueError(f"is not a {kind}")

    def _cast_map(self, pairs: list[dict[str, Any]], parts: list[_Field], path: str) -> list[Any]:
        entries = [self._cast_struct(pair, parts, path) for pair in pairs]
        keys = [repr(entry["key"]) for entry in entries if entry["key"] is not None]
        if len(set(keys)) < len(keys):
            raise ValueError("has a key twice")
        return entries

    def _cast_struct(self, value: dict[str, Any], fields: list[_Field], path: str) -> Any:
        """An exact name matches first. A field that has none takes a like one that is left over."""
        exact_names = {field["name"] for field in fields}
        rest = {name: item for name, item in value.items() if name not in exact_names}
        struct = {}
        for field in fields:
            name = field["name"]
            alike = (
                other for key in _field_keys(field) for other in rest if _column_key(other) == key
            )
            item = value[name] if name in value else rest.pop(next(alike, name), _ABSENT)
            struct[name] = self.cast(item, field, f"{path}.{name}")
        for name, item in rest.items():
            rows = 0 if item is None else 1
            self.breaches.append(_Breach("add_column", f"{path}.{name}", "is new", rows))
        return struct


def _cast_scalar(cell: str, kind: str, notation: _Notation) -> Any:
    """A ValueError completes the sentence "The cell ..."."""
    if not _is_supported_type(kind):
        raise ValueError("is of a type that is not supported, and so can only be left empty")
    if isinstance(cell, _Nested):
        raise ValueError("is not a single value")
    if isinstance(cell, _Faulty):
        raise ValueError(cell.why)
    if kind == "string":
        return str(cell)
    if kind in ("float", "double"):
        return _cast_float(cell, kind, notation._replace(is_wary=False))
    if kind == "decimal":
        return _as_decimal(*_parse_number(cell, notation._replace(is_wary=False)))
    if kind.startswith(_NUMERIC_TYPES):
        return _cast_fixed_point(cell, kind, notation)
    if kind.startswith(("date", "time")):
        return _cast_time(cell, kind, notation.date_format)
    text = _fold(cell)
    if kind == "boolean" and text in ("true", "t", "yes", "1"):
        return True
    if kind == "boolean" and text in ("false", "f", "no", "0"):
        return False
    if kind == "uuid" and re.fullmatch("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text):
        return text
    raise ValueError(f"is not a {kind}")


def _as_decimal(value: int, scale: int) -> Any:
    from decimal import Decimal

    return Decimal(f"{value}E-{scale}")  # made from text and only compared, so it never rounds


def _cast_float(cell: str, kind: str, notation: _Notation) -> float:
    if re.fullmatch("nan|[-+]?inf(inity)?", _fold(cell)):
        return float(_fold(cell))
    value, scale = _parse_table_number(cell, notation)
    exact = _as_decimal(value, scale)
    (stored,) = array("f" if kind == "float" else "d", [float(exact)])
    if abs(stored) == float("inf") or (value and not stored):
        raise ValueError("is out of range")
    if notation.is_legacy:
        from decimal import Decimal

        digits = len(str(abs(value)).rstrip("0"))
        if Decimal(f"{stored:.{digits}g}") != exact:
            raise ValueError("would lose digits")
    return float(exact)


def _parse_table_number(cell: str, notation: _Notation) -> tuple[int, int]:
    """The type sets the limit here. The smallest double has some 340 decimals."""
    return _parse_number(cell, notation, _MAX_DIGITS if notation.is_legacy else 400)


def _cast_fixed_point(cell: str, kind: str, notation: _Notation) -> Any:
    """For the integer types, and for a decimal with a precision, such as decimal(9,2)."""
    precision, places = map(int, re.findall(r"\d+", kind) or (_MAX_DIGITS, 0))
    notation = notation._replace(is_wary=notation.is_wary and places < 3)
    value, scale = _parse_table_number(cell, notation)
    value, lost = divmod(value * 10**places, 10**scale)
    if lost:
        raise ValueError("would lose digits")
    bound = _INTEGER_BOUNDS.get(kind)
    fits = -bound <= value < bound if bound else abs(value) < 10**precision
    if not fits:
        raise ValueError("is too large")
    return _as_decimal(value, places) if kind.startswith("decimal") else value


def _cast_time(cell: str, kind: str, date_format: str | None) -> str:
    """ISO text, in UTC where there is a zone, so that it sorts as time does."""
    moment = _parse_formatted(cell, date_format) if date_format and kind != "time" else None
    moment = moment or _parse_moment(_fold(f"2000-1-1 {cell}" if kind == "time" else cell))
    if moment.tzinfo:
        if kind not in ("timestamp", "timestamptz"):
            raise ValueError("has a time zone, which would be lost")
        moment = _in_zone(moment, "UTC")
    elif kind == "timestamptz":
        raise ValueError("has no time zone")
    iso: str = moment.isoformat()
    day, clock = iso.split("T")
    if kind == "date" and clock != "00:00:00":
        raise ValueError("has a time of day, which would be lost")
    return {"date": day, "time": clock}.get(kind, iso)


# ==== 11. Readers =================================================================================
#
# In come a drop's bytes: delimited text, JSON Lines or a workbook. Out goes a table of text cells,
# by column, with the line on which each row starts.
#
#     Sales in March
#     Order ID;Shop;Amount      ->   orderid: ["A"]   shop: ["s"]   amount: ["1,50"]   lines: [3]
#     A;s;"1,50"
#
# The hard part is that a file as people save it must give the same table as a clean one, and a line
# that could be read in two ways must give none. Each fast path steps aside at the first doubt.

_MAX_CELL_CHARS = 1 << 20
_MAX_COLUMNS = 4096
_MAX_DEPTH = 64
_MAX_HEADER_LINE = 50


class _Absent(str):
    """The blank cell of a column that a row does not have at all."""


class _Nested(str):
    """A JSON object or array in a cell: its text, with the parsed `value`."""

    value: Any


class _Faulty(str):
    """A cell that its format marks as holding no value, and `why`."""

    why = "is an error value"


class _UnsavedFormula(_Faulty):
    why = "is a formula with no saved value (open it in Excel, and save)"


_ABSENT = _Absent()


class _Table(NamedTuple):
    """A drop as columns of text cells. This is what every reader returns."""

    file: str
    names: dict[str, str]  # each column's name as written, by its `_column_key`
    cells: Callable[[str], list[str]]  # a column, by its key; it is made only when asked for
    lines: Sequence[int]  # the physical line on which each row starts
    broken: dict[int, str]  # the lines that hold something, but no row, and why
    findings: list[Finding]
    aliases: dict[str, list[str]]
    is_json: bool = False
    is_workbook: bool = False
    footers: Sequence[int] = ()  # the lines of its totals rows
    subtotals: Mapping[int, int] = {}  # by line, how many rows above it a row adds up
    suspects: Mapping[int, str] = {}  # by line, why a row looks like a total; subtotals are too
    merged: Mapping[str, list[list[int]]] = {}  # by column key, the lines of each merged cell
    counted_lines: set[int] | None = None  # once they are known, where cells are merged

    def find(self, name: str) -> list[str]:
        """The keys of the columns that supply this name. Only in JSON can there be several."""
        key = _column_key(name)
        candidates = [_exact_key(name), *self.aliases.get(key, [key])]
        keys = [candidate for candidate in candidates if candidate in self.names]
        return keys if self.is_json else keys[:1]

    def column(self, name: str) -> list[str]:
        columns = map(self.cells, self.find(name))
        cells = next(columns, None) or [_ABSENT] * len(self.lines)
        for others in columns:
            pairs = zip(cells, others, strict=True)
            cells = [other if cell is _ABSENT else cell for cell, other in pairs]
        return cells

    def merged_in(self, name: str) -> list[list[int]]:
        return [lines for key in self.find(name) for lines in self.merged.get(key, [])]

    def merged_alike(self, name: str, others: Iterable[str]) -> list[list[int]]:
        """Its merged cells over whose rows each of the others is one cell too."""
        spans = self.merged_in(name)
        for other in others:
            theirs = {line: lines for lines in self.merged_in(other) for line in lines}
            spans = [lines for lines in spans if lines[-1] in theirs.get(lines[0], ())]
        return spans

    def column_once(self, name: str, spans: list[list[int]]) -> list[str]:
        """Each of these merged cells is 0 but in one row, which is a counted one if it can be."""
        counted = self.counted_lines or ()
        copies = []
        for lines in spans:
            indexes = range(bisect_left(self.lines, lines[0]), bisect_right(self.lines, lines[-1]))
            copies += sorted(indexes, key=lambda index: self.lines[index] not in counted)[1:]
        return _with_values_at(copies, "0", self.column(name))

    def faults_in(self, name: str) -> dict[int, str]:
        cells = self.column(name) if self.is_workbook else []
        return {index: cell.why for index, cell in enumerate(cells) if isinstance(cell, _Faulty)}

    def with_column(self, name: str, cells: list[str]) -> _Table:
        key = next(iter(self.find(name)), _column_key(name))
        return self._replace(
            names={**self.names, key: self.names.get(key, name)},
            cells=lambda asked: cells if asked == key else self.cells(asked),
        )

    def count_filled(self, name: str) -> int:
        return sum(1 for cell in self.column(name) if cell.strip())

    def finding(
        self,
        kind: str,
        severity: _Severity,
        lines: list[int],
        cause: str,
        column: str | None = None,
    ) -> Finding:
        cause = f"{cause} ({_plural(len(lines), 'row')})"
        return _finding(kind, severity, cause, self.file, lines[0], column) | {"rows": len(lines)}

    def names_other_than(self, names: Iterable[str]) -> list[str]:
        used = {key for name in names for key in self.find(name)}
        return [name for key, name in self.names.items() if key not in used]

    def without_lines(self, lines: Collection[int]) -> _Table:
        if not lines:
            return self
        places = {line: bisect_left(self.lines, line) for line in sorted(lines)}
        indexes = [at for line, at in places.items() if line in self.lines[at : at + 1]]
        return self._replace(
            cells=cache(lambda key: _without_indexes(indexes, self.cells(key))),
            lines=_without_indexes(indexes, self.lines),
            broken={line: why for line, why in self.broken.items() if line not in lines},
        )


def _read_table(file: str, data: bytes, plan: _Plan) -> _Table:
    table = _format_of(file).read(file, data, plan)
    if not table.lines and not table.broken:
        table.findings.append(_finding("no_rows", "note", "has no rows", file))
    return table


def _format_of(file: str) -> _Format:
    fitting = (entry for entry in _FORMATS if _strip_gz(file).lower().endswith(entry.suffixes))
    return next(fitting, _DELIMITED)


def _read_text(
    parse: Callable[[str, str, _Plan], _Table], file: str, data: bytes, plan: _Plan
) -> _Table:
    text = _decode(file, data, plan.params["encoding"])
    if not text or text.isspace():
        cause = f"is empty ({len(data)} bytes); has its export or upload failed?"
        raise _data_error("empty_file", cause, file)
    table = parse(file, text, plan)
    if not text.endswith(("\n", "\r")):
        last_line = max([1, *table.lines[-1:], *table.broken])
        table.findings.append(_no_line_end(file, last_line))
    return table


def _no_line_end(file: str, line: int) -> Finding:
    cause = "the last line has no line end; check that the file was not cut off"
    return _finding("no_line_end", "note", cause, file, line)


def _decode(file: str, data: bytes, encoding: str) -> str:
    if data.startswith(_OLE_MAGIC):
        cause = "is an old (.xls) or encrypted Excel workbook; save it as .xlsx with no password"
        raise _data_error("not_text", cause, file)
    if data.startswith(_ZIP_MAGIC):
        cause = "is a workbook (Excel) or a zip archive, not text; name it .xlsx, or unpack it"
        raise _data_error("not_text", cause, file)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        bad_bytes = error.object[error.start : error.end].hex(" ")
        line = len(data[: error.start + 1].splitlines())
        cause = (
            f"the bytes {bad_bytes} do not decode as {encoding}; name the file's encoding with "
            "--encoding (Excel saves Japanese as cp932, Korean as cp949, Western languages as "
            "cp1252, Unicode as utf-16)"
        )
        raise _data_error("encoding", cause, file, line) from None


def _unify_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


# ---- Headers -------------------------------------------------------------------------------------


def _name_columns(header: Sequence[str], plan: _Plan, file: str, line: int) -> dict[str, str]:
    """Names by key. A column that is unnamed or repeated goes by its number: "name (column 3)"."""
    _check_width(len(header), file, line)
    header = _clean_texts(list(header))
    exact_keys = _keys_for_table_fields(header, plan)
    names: dict[str, str] = {}
    for number, name in enumerate(header, 1):
        numbered = _numbered(name, number)
        if _column_key(numbered) in plan.aliases:
            name = numbered
        key = exact_keys.get(name) or _column_key(name)
        if key in names and (key in plan.aliases or name in exact_keys):
            first = _numbered(names[key], list(names).index(key) + 1)
            cause = (
                f"the column {_quote(name)} is there twice (also as {_quote(names[key])}); "
                f"rename one, or name the right one as {_quote(first)} or {_quote(numbered)} "
                "in --column"
            )
            raise _data_error("duplicate_column", cause, file, line)
        while not name or key in names:
            name = _numbered(name, number)
            key = _column_key(name)
        names[key] = name
    return names


def _numbered(name: str, number: int) -> str:
    return f"{name} (column {number})".strip()


def _keys_for_table_fields(header: Sequence[str], plan: _Plan) -> dict[str, str]:
    """In an Iceberg table exact names match first, and loose ones pair only what is left over."""
    keys: dict[str, str] = {}
    for key, names in _group_by(_column_key, header if plan.table_fields else []).items():
        fields = plan.table_fields.get(key, [])
        matched = set(names) & set(fields)
        spare_names = [name for name in names if name not in matched]
        spare_fields = [field for field in fields if field not in matched]
        if len(fields) > 1:
            keys |= {name: _exact_key(name) for name in names}
            keys |= dict(zip(spare_names, map(_exact_key, spare_fields), strict=False))
        elif matched:
            keys |= {name: _exact_key(name) for name in spare_names}
    return keys


def _exact_key(name: str) -> str:
    return f" {name}"  # no `_column_key` has a space


def _check_width(columns: int, file: str, line: int) -> None:
    if columns > _MAX_COLUMNS:
        cause = f"has more columns than the limit of {_MAX_COLUMNS:,}"
        raise _data_error("limit", cause, file, line)


class _HeaderFit(NamedTuple):
    """How much a line looks like the header. Of two fits the greater is the better."""

    needed_columns: int
    all_columns: int  # 0 where no needed one is missing, so that the first such line wins


def _header_fit(cells: Iterable[str], plan: _Plan) -> _HeaderFit:
    keys = set(map(_column_key, cells)) - {""}
    found = [name for name in plan.needed if keys.intersection(plan.keys_of(name))]
    return _HeaderFit(len(found), 0 if found == plan.needed else len(keys))


def _why_missing(table: _Table, name: str, plan: _Plan) -> str:
    """Completes the sentence "The column ..."."""
    remedy = ""
    for role, column in plan.roles.items():
        if _column_key(column) == _column_key(name):
            way = _WAYS_TO_DO_WITHOUT.get(role, "").format(name)
            remedy = f"; --column {role}=NAME names another{way}"
            break
    if "\0" in "".join(table.names):
        remedy = "; the NUL bytes suggest --encoding utf-16-le"
    on_one_line = (" ".join(name.split()) for name in table.names.values())
    return f"is missing{remedy}. Found: {_quote_list(on_one_line, most=80) or 'no column'}"


_WAYS_TO_DO_WITHOUT = {
    "order_id": ", and --fill '{}={{row}}' numbers the rows",
    "shop": ", and --fill {}=NAME gives all rows one",
    "qty": ", and --column qty= reads none",
}


# ---- Delimited text: CSV and its kin -------------------------------------------------------------

_SEPARATORS = ",;\t|"


class _Grid(NamedTuple):
    """Delimited text, cut up."""

    header: list[str]
    cells: list[str]  # row after row
    lines: Sequence[int]
    broken: dict[int, str]
    findings: list[Finding]
    has_spare_separator: bool = False  # after every row, but not after the header


_Records = dict[int, list[str]]  # the cells of each record, by the line on which it starts


def _parse_delimited(file: str, text: str, plan: _Plan) -> _Table:
    with _csv_cell_limit():
        above: list[str] = []
        if plan.params["no_header"]:
            letters, separator = _make_up_header(text, plan)
            body = f"{letters}\n{text}"
            header_line = 0
        else:
            above, separator = _find_header(file, text, plan)
            body = text.removeprefix("".join(above))
            header_line = len(above) + 1
        grid = _split_quickly(body, separator, header_line)
        grid = grid or _split_any(file, body, separator, header_line)
        rows_above = [next(csv.reader([line], delimiter=separator), []) for line in above]
    if plan.version != "1.0" and "=" in text and '="' in text:  # the first search is far quicker
        grid = grid._replace(header=_strip_guards(grid.header), cells=_strip_guards(grid.cells))
    names = _name_columns(grid.header, plan, file, header_line)
    places = {key: slice(place, None, len(names)) for place, key in enumerate(names)}
    cells = cache(lambda key: grid.cells[places[key]])
    table = _Table(file, names, cells, grid.lines, grid.broken, [], plan.aliases)
    findings = [*_find_rows_above_header(table, enumerate(rows_above, 1), plan), *grid.findings]
    if separator == ",":
        findings += _find_split_amounts(table, grid.has_spare_separator, plan)
    return table._replace(findings=findings)


_CSV_LIMIT_LOCK = threading.Lock()


@contextmanager
def _csv_cell_limit() -> Iterator[None]:
    """The csv module has one limit for the whole process, so borrow it and give it back."""
    with _CSV_LIMIT_LOCK:
        old_limit = csv.field_size_limit(_MAX_CELL_CHARS)
        try:
            yield
        finally:
            csv.field_size_limit(old_limit)


def _strip_guards(cells: list[str]) -> list[str]:
    """Exporters write ="00452" so that a spreadsheet keeps the zeros."""
    guarded = re.compile(r'\s*="([^"]*(?:""[^"]*)*)"\s*').fullmatch
    return [
        match[1].replace('""', '"') if '="' in cell and (match := guarded(cell)) else cell
        for cell in cells
    ]


def _find_header(file: str, text: str, plan: _Plan) -> tuple[list[str], str]:
    """The lines above the header, and its separator.

    The header is the first line that has all the needed columns or, failing that, the closest one.
    """
    lines = _first_lines(text, 2 * _MAX_HEADER_LINE)  # a header cell may hold line breaks
    best_fit = _HeaderFit(0, 0)
    closest: tuple[list[str], str] = ([], ",")
    for start, separator in product(range(min(len(lines), _MAX_HEADER_LINE)), _SEPARATORS):
        try:
            cells = next(csv.reader(lines[start:], delimiter=separator, skipinitialspace=True))
        except csv.Error:  # a cell over the limit: if no header turns up, splitting will say so
            fit = _HeaderFit(len(plan.needed), 0)
        else:
            spare_cells = cells[-1:].count("")
            _check_width(len(cells) - spare_cells, file, start + 1)
            fit = _header_fit(_strip_guards(cells), plan)
            if fit.needed_columns == len(plan.needed):
                return lines[:start], separator
        if fit > best_fit:
            best_fit = fit
            closest = (lines[:start], separator)
    return closest


def _first_lines(text: str, most: int) -> list[str]:
    """With their ends. `str.splitlines` would also split at a form feed or U+2028."""
    line = re.compile(r"(?=[\s\S])[^\r\n]*(?:\r\n?|\n)?")
    return [match[0] for match in islice(line.finditer(text, 0, 8 * _MAX_CELL_CHARS), most)]


def _make_up_header(text: str, plan: _Plan) -> tuple[str, str]:
    """A line of column letters, and the separator that splits the text's lines most evenly."""
    lines = _first_lines(text, _MAX_HEADER_LINE)
    fits = {}
    for separator in "\t;|,":  # a comma is the likeliest to stand inside a cell too
        records = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        widths = Counter({1: 0})
        with suppress(csv.Error):  # splitting will report it
            widths.update(len(cells) for cells in records if cells)
        ((width, rows),) = widths.most_common(1)
        letters = _column_letters(min(width, _MAX_COLUMNS + 1))
        found = _header_fit(letters, plan).needed_columns
        fits[separator.join(letters), separator] = (found, width > 1, rows)
    return max(fits, key=fits.__getitem__)


def _split_quickly(text: str, separator: str, header_line: int) -> _Grid | None:
    """The fast path: one split, if each line is a row. It makes no list for each, as csv does."""
    text = _unify_line_ends(text)
    if not text.endswith("\n") or text.endswith("\n\n"):
        text = text.rstrip("\n") + "\n"
    if _may_hold_oversized_cell(text):
        return None
    stretches = text.split('"') if '"' in text else [text]  # every second one is inside quotes
    outside = '"'.join(stretches[::2])
    skeleton = outside.encode().translate(None, bytes(set(range(256)) - {ord(separator), 10}))
    width = skeleton.find(b"\n") + 1
    rows = skeleton.count(f"{separator * (width - 1)}\n".encode())
    lines: Sequence[int] = range(header_line + 1, header_line + rows)
    broken: dict[int, str] = {}
    if len(stretches) > 1:
        is_regular = rows * width == len(skeleton) and rows == text.count("\n")
        cells = _split_quoted(stretches, outside, separator) if is_regular else None
    elif rows * width == len(skeleton):
        cells = text.replace("\n", separator).split(separator)
    else:
        cells, lines, broken = _split_around_odd_lines(text, skeleton, separator, header_line)
    if not cells or not lines or len(cells) != (1 + len(lines)) * width + 1:  # a cell holds a NUL
        return None
    header = cells[:width]
    del cells[:width], cells[-1]
    has_spare_separator = not header[-1].strip()
    has_full_column = any(all(map(str.strip, cells[place::width])) for place in range(width))
    if has_spare_separator or not has_full_column:  # then a row may be blank
        return None
    return _Grid(header, cells, lines, broken, [])


def _split_quoted(stretches: list[str], outside: str, separator: str) -> list[str] | None:
    """NUL takes the place of each separator outside quotes. None unless quotes wrap whole cells."""
    marked = outside.replace("\n", "\0").replace(separator, "\0")
    between = marked.split('"')
    quoted_cells = len(between) - 1 - between[1:].count("")  # nothing lies between a doubled quote
    opening = marked.count('\0"') + marked.startswith('"')
    if len(stretches) % 2 == 0 or not opening == marked.count('"\0') == quoted_cells:
        return None
    stretches[::2] = [between[0], *[text or '"' for text in between[1:]]]
    return "".join(stretches).split("\0")


def _split_around_odd_lines(
    text: str, skeleton: bytes, separator: str, header_line: int
) -> tuple[list[str], list[int], dict[int, str]]:
    """Keeps a drop that has a few blank or broken lines on the fast path."""
    lines = text.split("\n")
    shapes = skeleton.split(b"\n")[:-1]
    odd = list(_indexes_of(set(shapes) - {shapes[0]}, shapes))
    rows = {header_line + index: lines[index].split(separator) for index in odd}
    broken = {
        line: _explain_row_length(row, len(shapes[0]) + 1, separator)
        for line, row in rows.items()
        if "".join(row).strip()
    }
    numbers = _without_indexes(odd, range(header_line, header_line + len(shapes)))
    return separator.join(_without_indexes(odd, lines)).split(separator), numbers[1:], broken


def _may_hold_oversized_cell(text: str) -> bool:
    span = _MAX_CELL_CHARS // 2
    return any(text.find("\n", start, start + span) < 0 for start in range(0, len(text), span))


def _split_any(file: str, text: str, separator: str, header_line: int) -> _Grid:
    try:
        records = _read_records(file, text, separator, header_line)
    except LineageError:
        records = _read_bare_tabs(text, header_line) if separator == "\t" else {}
        if not records:
            raise
    if separator == "\t" and not _are_one_width(records):
        records = _read_bare_tabs(text, header_line) or records
    return _arrange_records(file, records, separator, has_quotes='"' in text)


def _are_one_width(records: _Records) -> bool:
    return len(set(map(len, records.values()))) == 1


def _read_bare_tabs(text: str, first_line: int) -> _Records:
    """Tab-separated text in which a quote is just a character. Nothing, unless all lines fit."""
    lines = _unify_line_ends(text).split("\n")
    records = {at: line.split("\t") for at, line in enumerate(lines, first_line) if line.strip()}
    is_bare = '"' not in lines[0] and max(map(len, lines)) <= _MAX_CELL_CHARS
    return records if is_bare and _are_one_width(records) else {}


def _arrange_records(file: str, records: _Records, separator: str, has_quotes: bool) -> _Grid:
    header, *rows = records.values() or [[]]
    width = max((place for place, name in enumerate(header, 1) if name.strip()), default=0)
    length = _usual_row_length(Counter(map(len, rows)), width, len(header))
    cells = []
    lines = []
    broken = {}
    for line, row in islice(records.items(), 1, None):
        overflows = len(row) > width and "".join(row[width:]).strip()
        if len(row) == length and not overflows:
            cells += row[:width]
            lines.append(line)
        else:
            broken[line] = _explain_row_length(row, width if overflows else length, separator)
    findings = list(_find_rows_in_cells(file, records, separator, width)) if has_quotes else []
    return _Grid(header[:width], cells, lines, broken, findings, length > len(header))


def _usual_row_length(lengths: Counter[int], width: int, header_length: int) -> int:
    """All rows end in a spare separator, or none does: on one alone, it is an unquoted 1,234."""
    expected = [length for length in (width, header_length) if length in lengths]
    return max(width, max(expected or lengths, key=lengths.__getitem__, default=0))


def _explain_row_length(row: list[str], expected: int, separator: str) -> str:
    fault = "too few cells"
    if len(row) >= expected:
        fault = f"too many cells (an unquoted {_quote(separator)}?)"
    return f"{_quote(separator.join(row))} has {fault}: {len(row)} instead of {expected}"


def _read_records(file: str, text: str, separator: str, first_line: int) -> _Records:
    """Every record that is not blank."""
    stream = io.StringIO(_strip_around_quotes(text, separator), newline="")
    reader = csv.reader(stream, delimiter=separator, strict=True)
    records = {}
    line = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                records[line] = cells
            line = first_line + reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            cause = "a cell is over the limit of 1 MiB, or a quote is never closed"
            raise _data_error("limit", cause, file, line) from None
        cause = (
            'unclosed quote: a cell that starts with " must end with one, '
            'and a " inside it is written twice'
        )
        raise _data_error("unclosed_quote", cause, file, line) from None
    return records


def _strip_around_quotes(text: str, separator: str) -> str:
    """csv cannot read spaces outside a cell's quotes."""
    space = rf"[^\S\r\n{separator}]"
    if not re.search(rf'"(?:{space}|(?<={space}"))', text):
        return text
    in_cell = rf"[^\r\n{separator}]"
    quoted = r'"[^"]*(?:""[^"]*)*"'
    return re.sub(rf"(?<!{in_cell}){space}*({quoted}){space}*(?!{in_cell})", r"\1", text)


def _find_rows_in_cells(
    file: str, records: _Records, separator: str, width: int
) -> Iterator[Finding]:
    def holds_a_row(texts: list[str]) -> bool:
        return any(text.count(separator) >= width - 1 for text in texts)

    cause = (
        "a quoted cell holds lines shaped like rows, which are not counted; is there a stray quote?"
    )
    for line, cells in records.items():
        _, *later_lines = _unify_line_ends(separator.join(cells)).split("\n")
        if later_lines and holds_a_row(later_lines) and holds_a_row(cells):
            yield _finding("rows_in_cell", "warn", cause, file, line)


def _find_rows_above_header(
    table: _Table, above: Iterable[tuple[int, list[str]]], plan: _Plan
) -> Iterator[Finding]:
    around = rf"\W{{0,9}}(?:{re.escape(plan.params['currency_sign'] or '$')}\W{{0,9}})?"
    is_number = re.compile(rf"{around}\d[\d.,' ]{{0,99}}{around}").fullmatch
    amount_keys = table.find(plan.money_columns[0])
    for line, cells in above:
        filled = [cell.strip() for cell in cells if cell.strip()]
        is_full = len(filled) >= len(table.names) > 2 and any(map(is_number, filled))
        by_key = dict(zip(table.names, cells, strict=False))
        has_amount = any(is_number(by_key.get(key, "")) for key in amount_keys)
        if is_full or (has_amount and len(filled) > 2):
            shown = _quote(", ".join(filled))
            cause = f"{shown} looks like a row, but stands above the header and is not read"
            yield _finding("row_above_header", "warn", cause, table.file, line)


def _find_split_amounts(table: _Table, has_spare_comma: bool, plan: _Plan) -> Iterator[Finding]:
    """An unquoted 1,200.00 falls into two cells. It goes unnoticed if a blank cell makes way."""
    money = {key: name for name in plan.money_columns for key in table.find(name)}
    used = {*money, *(key for name in plan.roles.values() for key in table.find(name))}
    for key, next_key in pairwise(table.names):
        if key not in money or (next_key in used and not has_spare_comma):
            continue
        heads = table.cells(key)
        if "".join(heads).count(".") == len(heads):  # each has its decimals
            continue
        tails = table.cells(next_key)
        split = _find_cut_numbers(heads, tails, has_spare_comma)
        if split:
            cause = f'"{heads[split[0]]},{tails[split[0]]}" looks like one amount, cut at its comma'
            yield table.finding(
                "split_amount", "warn", _look_up_all(split, table.lines), cause, money[key]
            )


def _find_cut_numbers(heads: list[str], tails: list[str], has_spare_comma: bool) -> list[int]:
    """The rows in which two cells make one number, if that is the only reason for a tail's digits.

    Where that is so in every row, it may well be a column of numbers, unless a cell is left over.
    """
    is_tail = re.compile(r"(\d\d|\d{3}(\.\d+)?)[^\w.,:/-]*[円원]?").fullmatch
    is_head = re.compile(r"\D*\d{1,3}" if not has_spare_comma else r"\D*\d+").fullmatch
    is_number = re.compile(r"[-+]?[\d.]+").fullmatch
    if not re.search(r"\n\d\d\d?(?![\d:/-])", "\n".join(["", *tails])):
        return []  # which spares most other drops the loop
    cut = []
    for index, (head, tail) in enumerate(zip(heads, tails, strict=True)):
        if is_tail(tail) and is_head(head):
            cut.append(index)
        elif is_number(tail.strip()):
            return []
    return cut if has_spare_comma or len(cut) < len(heads) else []


# ---- JSON Lines ----------------------------------------------------------------------------------


def _parse_json_lines(file: str, text: str, plan: _Plan) -> _Table:
    if text.lstrip().startswith("["):
        cause = "is a JSON array; JSON Lines has one object on each line"
        raise _data_error("not_json_lines", cause, file)
    text = _unify_line_ends(text).rstrip("\n")
    return _parse_uniform_json(file, text, plan) or _parse_any_json(file, text, plan)


def _parse_uniform_json(file: str, text: str, plan: _Plan) -> _Table | None:
    """The fast path: one parse, if each line is a flat object and all have the same keys."""
    rows = text.count("\n") + 1
    is_flat = text.count("}\n{") + 1 == text.count("{") == rows and "[" not in text
    if not is_flat or re.search(r"\\u[dD]", text) or _may_hold_oversized_cell(f"{text}\n"):
        return None
    try:
        objects = _exact_json_decoder(list).decode("[{}]".format(text.replace("\n", ",\n")))
    except ValueError:
        return None
    if set(map(type, objects)) != {list} or len(set(map(len, objects))) != 1:
        return None
    flat = list(chain.from_iterable(chain.from_iterable(objects)))  # key, value, key, value
    layout = [key for key, _ in objects[0]]
    if flat[::2] != layout * rows or len(set(layout)) < len(layout):
        return None
    names = _name_columns(layout, plan, file, 1)
    places = {key: slice(2 * place + 1, None, 2 * len(names)) for place, key in enumerate(names)}
    if any(bool in map(type, flat[places[key]]) for key in _role_keys(plan) & names.keys()):
        return None

    @cache
    def cells(key: str) -> list[str]:
        values = flat[places[key]]
        are_texts = set(map(type, values)) <= {str, _TypedNumber}
        return values if are_texts else list(map(_json_cell, values))

    return _Table(file, names, cells, range(1, rows + 1), {}, [], plan.aliases, is_json=True)


def _role_keys(plan: _Plan) -> set[str]:
    names = filterfalse(plan.computes, plan.roles.values())
    return {key for name in names for key in plan.keys_of(name)}


def _parse_any_json(file: str, text: str, plan: _Plan) -> _Table:
    role_keys = _role_keys(plan)
    layouts: dict[tuple[str, ...], dict[str, str]] = {}
    names: dict[str, str] = {}
    records = {}
    broken = {}
    for line, source in enumerate(map(str.strip, text.split("\n")), 1):
        if not source:
            continue
        try:
            record = _parse_json_object(source)
        except (RecursionError, OverflowError) as error:
            raise _data_error("limit", str(error), file, line) from None
        except ValueError as error:
            broken[line] = f"{_quote(source)} {error}"
            continue
        layout = tuple(record)
        if layout not in layouts:
            layouts[layout] = _name_columns(layout, plan, file, line)
            names |= {key: name for key, name in layouts[layout].items() if key not in names}
            _check_width(len(names), file, line)
        by_key = dict(zip(layouts[layout], record.values(), strict=True))
        unfit = [names[key] for key in role_keys if isinstance(by_key.get(key), (dict, list, bool))]
        if unfit:
            broken[line] = f"{min(unfit)} is neither text nor a number"
        else:
            records[line] = by_key
    if not records:
        bad_rows = (_finding("bad_row", "stop", why, file, line) for line, why in broken.items())
        raise LineageError(_cap_findings(bad_rows))

    @cache
    def cells(key: str) -> list[str]:
        return [_json_cell(record.get(key, _ABSENT)) for record in records.values()]

    return _Table(file, names, cells, list(records), broken, [], plan.aliases, is_json=True)


def _parse_json_object(source: str) -> dict[str, Any]:
    record = _parse_json(source)
    if not isinstance(record, dict):
        raise ValueError("is not a JSON object")
    is_long = len(source) > _MAX_CELL_CHARS
    if is_long and any(len(_json_cell(value)) > _MAX_CELL_CHARS for value in record.values()):
        raise OverflowError("a cell is over the limit of 1 MiB")
    return record


def _parse_json(text: str) -> Any:
    """Numbers stay as written. A ValueError completes the sentence "The text ..."."""
    if _is_nested_too_deep(text):
        raise RecursionError(f"is nested deeper than the limit of {_MAX_DEPTH} levels")
    try:
        value = _exact_json_decoder(_unique_keys).decode(text)
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError:
        raise ValueError("is not valid JSON") from None
    except UnicodeEncodeError:
        raise ValueError("holds half of a \\u surrogate pair, which is no character") from None
    return value


def _is_nested_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= _MAX_DEPTH:
        return False
    brackets = re.sub(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[^][{}"]+', "", text)
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    return max(depths, default=0) > _MAX_DEPTH


@cache
def _exact_json_decoder(from_pairs: Callable[[Any], Any]) -> json.JSONDecoder:
    return json.JSONDecoder(
        parse_int=str, parse_float=_TypedNumber, parse_constant=str, object_pairs_hook=from_pairs
    )


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"has the key {_quote(repeated)} twice")
    return record


def _json_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list):
        nested = _Nested(json.dumps(value, ensure_ascii=False))
        nested.value = value
        return nested
    return "" if value is None else json.dumps(value)


# ---- Workbooks -----------------------------------------------------------------------------------

_SIGNIFICANT_DIGITS = 15  # all that Excel shows or keeps
# The number formats that a workbook need not spell out. Those from 27 are Japanese and Korean.
_BUILT_IN_FORMATS = {
    **dict.fromkeys([*range(14, 18), *range(27, 32), *range(34, 37), *range(50, 59)], "ymd"),
    **dict.fromkeys([*range(18, 22), 32, 33, 45, 47], "hms"),
    22: "ymd hms",
}


class _Sheet(NamedTuple):
    name: str
    part: str
    is_visible: bool


class _SheetRow(NamedTuple):
    line: int
    cells: dict[int, str]  # those that are not blank, by their column from 0
    is_hidden: bool

    def as_list(self) -> list[str]:
        return [self.cells.get(place, "") for place in range(max(self.cells) + 1)]


class _Placeholder(str):
    """The 0 that some libraries save for every formula, asking Excel to work it out."""


def _read_workbook(file: str, data: bytes, plan: _Plan) -> _Table:
    import zipfile

    if data.startswith(_OLE_MAGIC) or b"\0" not in data[:100]:  # every zip archive has a NUL
        return _DELIMITED.read(file, data, plan)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            book = _Workbook(file, archive)
            sheet, findings = _choose_sheet(book, plan)
            table = _read_sheet(book, sheet, plan)
    except (
        *(zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, OSError),
        *(SyntaxError, LookupError, ValueError, ArithmeticError),
    ) as error:
        cause = f"is damaged, encrypted or no Excel workbook ({error}); export it again"
        raise _data_error("bad_workbook", cause, file) from None
    return table._replace(findings=findings + table.findings)


def _choose_sheet(book: _Workbook, plan: _Plan) -> tuple[_Sheet, list[Finding]]:
    if plan.params["sheet"] is not None:
        return _sheet_named(plan.params["sheet"], book), []
    headers = {
        sheet: row.cells.values()
        for sheet in book.sheets
        if sheet.is_visible and (row := _find_header_row(book, sheet, plan))
    }
    if not headers:
        raise _data_error("empty_file", "has no visible sheet that holds a cell", book.file)
    without_fills = plan._replace(needed=plan.required)
    fitting = [
        sheet
        for sheet, header in headers.items()
        if _header_fit(header, without_fills).needed_columns == len(plan.required)
    ]
    if len(fitting) > 1:
        cause = (
            f"the sheets {_sheet_names(fitting)} all have the needed columns; "
            "choose one with --sheet NAME"
        )
        raise _data_error("several_sheets", cause, book.file)
    chosen = max(fitting or headers, key=lambda sheet: _header_fit(headers[sheet], plan))
    others = [sheet for sheet in (headers if fitting else book.sheets) if sheet != chosen]
    cause = f"the sheet {_quote(chosen.name)} is read, and not {_sheet_names(others)}; see --sheet"
    return chosen, [_finding("unread_sheet", "note", cause, book.file)] if others else []


def _sheet_names(sheets: list[_Sheet]) -> str:
    return _quote_list((sheet.name for sheet in sheets), most=80)


def _sheet_named(name: str, book: _Workbook) -> _Sheet:
    alike = [sheet for sheet in book.sheets if _fold(sheet.name) == _fold(name)]
    if not alike:
        cause = f"has no sheet {_quote(name)}; --sheet takes one of {_sheet_names(book.sheets)}"
        raise _data_error("missing_sheet", cause, book.file)
    return max(alike, key=lambda sheet: sheet.name == name)


def _find_header_row(book: _Workbook, sheet: _Sheet, plan: _Plan) -> _SheetRow | None:
    first_rows = list(islice(book.rows(sheet), _MAX_HEADER_LINE))
    if first_rows and plan.params["no_header"]:
        width = max(max(row.cells) for row in first_rows) + 1
        return _SheetRow(0, dict(enumerate(_column_letters(width))), is_hidden=False)
    return max(first_rows, key=lambda row: _header_fit(row.cells.values(), plan), default=None)


def _column_letters(width: int) -> list[str]:
    names = (product("ABCDEFGHIJKLMNOPQRSTUVWXYZ", repeat=length) for length in count(1))
    return list(map("".join, islice(chain.from_iterable(names), width)))


def _read_sheet(book: _Workbook, sheet: _Sheet, plan: _Plan) -> _Table:
    header = _find_header_row(book, sheet, plan)
    if header is None:
        raise _data_error("empty_file", f"the sheet {_quote(sheet.name)} is empty", book.file)
    names = _name_columns(header.as_list(), plan, book.file, header.line)
    cells: dict[str, list[str]] = {key: [] for key in names}
    above = []
    lines = []
    noted = defaultdict(list)
    for row in book.rows(sheet):
        if row.line < header.line:
            above.append((row.line, row.as_list()))
        elif max(row.cells) >= len(names):
            noted["unheaded_cells"].append(row.line)
        if row.line > header.line and min(row.cells) < len(names):  # not a note on the side
            lines.append(row.line)
            if row.is_hidden:
                noted["hidden_rows"].append(row.line)
            for place, column in enumerate(cells.values()):
                column.append(row.cells.get(place, ""))
    keys = dict(zip(_column_letters(len(names)), names, strict=True))
    keys = {letters: key for letters, key in keys.items() if _is_spread(names[key], plan)}
    merged = _spread_merged_cells(book.merged, keys, cells, lines)
    if merged:
        spans = chain(*merged.values())
        noted["merged_cells"] = sorted(set(chain(*spans)))
    footers = [line for line in book.totals_rows(sheet) if line in lines]
    table = _Table(
        book.file,
        names,
        cells.__getitem__,
        lines,
        {},
        [],
        plan.aliases,
        is_workbook=True,
        footers=footers,
        merged=merged,
    )
    findings = [
        *_find_rows_above_header(table, above, plan),
        *_find_rounded_ids(table, plan),
        *_find_unworked_formulas(table, plan),
        *_find_merged_factors(table, plan),
        *(table.finding(kind, "note", noted[kind], _SHEET_NOTES[kind]) for kind in noted),
    ]
    return table._replace(findings=findings)


_SHEET_NOTES = {
    "hidden_rows": "hidden or filtered rows are read like the others",
    "unheaded_cells": "cells to the right of the header's last are not read",
    "merged_cells": "a merged cell holds for each of its rows; a sum counts once, a price on each",
}


def _is_spread(column: str, plan: _Plan) -> bool:
    """Version 1.1 took the later rows of a merged cell for blank, to be filled or skipped."""
    was_blank = plan.fill_of(column) or plan.params["bad_rows"] == "skip"
    return plan.version >= "1.2" or not was_blank


def _spread_merged_cells(
    references: list[str], keys: dict[str, str], cells: dict[str, list[str]], lines: list[int]
) -> dict[str, list[list[int]]]:
    """Copy each down its rows, in the columns with these letters. Returns their lines, by key."""
    merged = defaultdict(list)
    for letters, first, last in re.findall(r"([A-Z]+)(\d+):[A-Z]+(\d+)", " ".join(references)):
        start = bisect_left(lines, int(first))
        spanned = lines[start : bisect_right(lines, int(last))]
        if letters in keys and len(spanned) > 1 and spanned[0] == int(first):
            column = cells[keys[letters]]
            column[start : start + len(spanned)] = [column[start]] * len(spanned)
            merged[keys[letters]].append(spanned)
    return dict(merged)


def _find_merged_factors(table: _Table, plan: _Plan) -> Iterator[Finding]:
    """What multiplies a qty is a price, and the amount a rate. Of another factor, nothing tells."""
    known = [*plan.qty.summed, plan.roles["amount"]]
    for name in plan.amount.summed if table.merged else ():
        factors = plan.amount.factors_of(name)
        lines = set(chain(*table.merged_in(name))).difference(*table.merged_alike(name, factors))
        if lines and not any(_same_column(other, known) for other in factors):
            way = "a sum, which counts once" if plan.is_a_sum(name) else "a price for each row"
            cause = f"{name} is merged, multiplies {min(factors)}, and is taken for {way}"
            yield table.finding("merged_cells", "warn", sorted(lines), cause, name)


def _find_rounded_ids(table: _Table, plan: _Plan) -> Iterator[Finding]:
    for name in _gathered(map(plan.term, [plan.roles["order_id"], *plan.params["key"]]), "summed"):
        long = {
            line: cell
            for line, cell in zip(table.lines, table.column(name), strict=True)
            if type(cell) is _TypedNumber and len(cell) > _SIGNIFICANT_DIGITS and cell.isdigit()
        }
        if long and all(map(_may_be_rounded, long.values())):
            cause = (
                f"{name} {min(long.values())} is a number that seems to have lost digits, so "
                "orders may share it; export the ids as text"
            )
            is_sure = len(long) > 1 and plan.version >= "1.2"  # one id may look so by chance
            severity: _Severity = "stop" if is_sure else "warn"
            yield table.finding("scientific_id", severity, list(long), cause, name)


def _may_be_rounded(digits: str) -> bool:
    """By Excel, or by a program that held it as a float."""
    return not digits[_SIGNIFICANT_DIGITS:].strip("0") or int(digits) == int(float(digits)) > 2**53


def _find_unworked_formulas(table: _Table, plan: _Plan) -> Iterator[Finding]:
    for name in plan.needed:
        indexes = _indexes_of({_Placeholder}, map(type, table.column(name)))
        lines = [table.lines[index] for index in indexes]
        if lines:
            cause = f"{name} is a formula's 0 that may never have been worked out; save it in Excel"
            yield table.finding("unworked_formula", "warn", lines, cause, name)


class _Workbook:
    """An .xlsx file: a zip archive of XML parts. Tags are matched in any namespace."""

    def __init__(self, file: str, archive: Any) -> None:
        self.file = file
        self.archive = archive
        self.parts = {part.filename.lower().replace("\\", "/"): part for part in archive.infolist()}
        self._check_size()
        (main,) = self._related("", "officeDocument").values()
        sheet_parts = self._related(main, "worksheet")
        self.sheets = [
            _Sheet(tag["name"], sheet_parts[tag["id"]], tag.get("state", "visible") == "visible")
            for tag in self._attributes(main, "sheet")
            if tag["id"] in sheet_parts
        ]
        self.counts_from_1904 = self._is_set(main, "workbookPr", "date1904")
        self.awaits_calculation = self._is_set(main, "calcPr", "fullCalcOnLoad")
        self.strings = {
            str(number): _rich_text(item)
            for part in self._related(main, "sharedStrings").values()
            for number, item in enumerate(self._elements(part, "si"))
        }
        self.date_styles = dict(self._read_date_styles(main))

    def rows(self, sheet: _Sheet) -> Iterator[_SheetRow]:
        """Those that are not blank, as they come out of the archive."""
        line = 0
        self.merged: list[str] = []  # such as A2:A4; they are known after the last row
        for row in self._elements(sheet.part, "row", "mergeCell"):
            if row.tag.endswith("mergeCell"):
                self.merged.append(row.get("ref", ""))
                continue
            previous, line = line, int(row.get("r", line + 1))
            if not previous < line < 1 << 31:
                raise ValueError(f"row {line} comes after row {previous}")
            cells = self._read_cells(row)
            if cells:
                yield _SheetRow(line, cells, row.get("hidden") in ("1", "true"))

    def totals_rows(self, sheet: _Sheet) -> Iterator[int]:
        for part in self._related(sheet.part, "table").values():
            for table in self._attributes(part, "table"):
                if int(table.get("totalsRowCount", 0)):
                    yield int(re.sub(r".*\D", "", table["ref"]))

    def _read_cells(self, row: Any) -> dict[int, str]:
        namespace = row.tag.removesuffix("row")
        cells = {}
        place = -1
        for cell in row.iterfind(f"{namespace}c"):
            reference = cell.get("r")
            place = _column_place(reference.rstrip("0123456789")) if reference else place + 1
            if place in cells:
                raise ValueError(f"it has the cell {reference} twice")
            text = self._read_cell(cell, namespace)
            if len(text) > _MAX_CELL_CHARS:
                raise _data_error("limit", "a cell is over the limit of 1 MiB", self.file)
            if text.strip():
                cells[place] = text
        return cells

    def _read_cell(self, cell: Any, namespace: str) -> str:
        kind = cell.get("t", "n")
        saved: str | None = cell.findtext(f"{namespace}v")
        if kind == "inlineStr" and saved is None:
            return "".join(map(_rich_text, cell.iterfind(f"{namespace}is")))
        if not saved or (saved == "0" and kind == "n" and self.awaits_calculation):
            return _unsaved_cell(cell.findtext(f"{namespace}f"), saved, kind)
        if kind == "s":
            return self.strings[saved.strip()]
        if kind == "n":
            if codes := self.date_styles.get(cell.get("s", "0")):
                return _sheet_date(saved, codes, self.counts_from_1904)
            return _sheet_number(saved)
        if kind == "b":
            return "TRUE" if saved in ("1", "true") else "FALSE"
        if kind == "e":
            return _Faulty(saved)
        return _TypedDate(saved) if kind == "d" else _unescape_sheet_text(saved)

    def _check_size(self) -> None:
        """zipfile stops at a part's stated size, so a size that lies only fails the checksum."""
        if sum(part.file_size for part in self.archive.infolist()) > _MAX_DROP_BYTES:
            raise _unpacks_too_far(self.file)
        if any(part.compress_type not in (0, 8) for part in self.parts.values()):
            raise ValueError("it is packed in a way that Excel does not use")

    def _elements(self, name: str, *tags: str) -> Iterator[Any]:
        """Each is whole when it is yielded, and is emptied afterwards."""
        part = self.parts.get(name.lower())
        if part is None:
            raise ValueError(f"it lacks the part {name}")
        with self.archive.open(part) as stream:
            _refuse_doctype(stream)
        endings = tuple(f"}}{tag}" for tag in tags)
        with self.archive.open(part) as stream:
            for element in _xml_elements(stream):
                if element.tag.endswith(endings) or element.tag in tags:
                    yield element
                    element.clear()

    def _attributes(self, name: str, tag: str) -> list[dict[str, str]]:
        return [
            {key.rpartition("}")[2]: value for key, value in element.items()}
            for element in self._elements(name, tag)
        ]

    def _is_set(self, name: str, tag: str, key: str) -> bool:
        return any(found.get(key) in ("1", "true") for found in self._attributes(name, tag))

    def _related(self, name: str, kind: str) -> dict[str, str]:
        """The parts of this kind that a part refers to, by their id."""
        import posixpath

        folder, base = posixpath.split(name)
        listing = posixpath.join(folder, "_rels", f"{base}.rels")
        if listing.lower() not in self.parts:
            return {}
        return {
            link["Id"]: posixpath.normpath(posixpath.join(folder, link["Target"])).lstrip("/")
            for link in self._attributes(listing, "Relationship")
            if posixpath.basename(link["Type"]) == kind
        }

    def _read_date_styles(self, main: str) -> Iterator[tuple[str, str]]:
        """Each style's number, with its `_date_codes`."""
        formats = dict(_BUILT_IN_FORMATS)
        for part in self._related(main, "styles").values():
            for group in self._elements(part, "numFmts", "cellXfs"):
                for own in group.iterfind("{*}numFmt"):
                    formats[int(own.get("numFmtId", 0))] = _date_codes(own.get("formatCode", ""))
                for number, style in enumerate(group.iterfind("{*}xf")):
                    yield str(number), formats.get(int(style.get("numFmtId", 0)), "")


def _xml_elements(stream: Any) -> Iterator[Any]:
    """Each as it ends. `iterparse` would gather a text of any length."""
    from xml.etree.ElementTree import XMLPullParser

    parser: Any = XMLPullParser()
    last_end = 0
    while block := stream.read(1 << 16):
        parser.feed(block)
        elements = [element for _, element in parser.read_events()]
        if elements:
            last_end = stream.tell()
        elif stream.tell() - last_end > 16 * _MAX_CELL_CHARS:
            raise ValueError("a text in it is far over the limit of 1 MiB")
        yield from elements
    parser.close()
    yield from (element for _, element in parser.read_events())


def _refuse_doctype(stream: Any) -> None:
    """A DOCTYPE can define entities that swell without limit. It stands before the first tag."""
    from xml.parsers import expat

    def refuse(*declaration: object) -> None:
        raise ValueError("its XML has a DOCTYPE")

    tags = []
    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = refuse
    parser.StartElementHandler = lambda tag, attributes: tags.append(tag)
    try:
        while not tags:
            block = stream.read(1 << 12)
            parser.Parse(block, not block)
    except expat.ExpatError as error:
        raise ValueError(error) from None


@cache
def _column_place(letters: str) -> int:
    if not re.fullmatch("[A-Z]{1,3}", letters):
        raise ValueError(f"a cell is in the column {_quote(letters)}")
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _rich_text(item: Any) -> str:
    """Its runs of text, without the phonetic guides that stand beside them."""
    runs = [run for run in item if not run.tag.endswith("rPh")]
    texts = (part.text or "" for run in runs for part in run.iter() if part.tag[-2:] in ("}t", "t"))
    return _unescape_sheet_text("".join(texts))


def _unescape_sheet_text(text: str) -> str:
    if "_x" not in text:
        return text
    units = re.sub("_x([0-9A-Fa-f]{4})_", lambda match: chr(int(match[1], 16)), text)
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _unsaved_cell(formula: str | None, saved: str | None, kind: str) -> str:
    if formula is None or (kind == "str" and saved == ""):
        return _TypedNumber(saved) if saved else ""
    return _Placeholder(saved) if saved else _UnsavedFormula(f"={formula}")


@lru_cache(maxsize=1 << 12)
def _sheet_number(saved: str) -> str:
    if "_" in saved:  # which float would take
        raise ValueError(f"{_quote(saved)} is stored as a number")
    if re.fullmatch("[1-9][0-9]{0,99}", saved):  # an id may have more digits than Excel shows
        return _TypedNumber(saved)
    number = float(saved) + 0.0  # which turns -0 into 0
    digits = 16 if 10**15 < number < 2**53 else _SIGNIFICANT_DIGITS  # a float holds such an id
    text = f"{number:.{digits}g}"
    if "e" in text:
        from decimal import Decimal

        text = f"{Decimal(text):f}"
    return _TypedNumber(text)


def _date_codes(number_format: str) -> str:
    """Its letters for a day or a time. There are none for a number or a duration."""
    if re.search(r"(?i)\[(h+|m+|s+)\]", number_format):
        return ""
    first_section, _, _ = re.sub(r'"[^"]*"|\[[^]]*\]|[\\_*].', "", number_format).partition(";")
    is_number = re.search(r"#|0[.,]0", first_section)
    return "" if is_number else re.sub("[^ymdhs]", "", first_section.lower())


@lru_cache(maxsize=1 << 12)
def _sheet_date(saved: str, codes: str, counts_from_1904: bool) -> str:
    from datetime import datetime, timedelta

    days = float(saved)
    if not 0 <= days < 2_958_466:  # up to 9999-12-31
        return _sheet_number(saved)
    # The 1900 system has a 29 February 1900, which the calendar has not.
    epoch = datetime(1899, 12, 31 if days < 60 else 30)
    if counts_from_1904:
        epoch = datetime(1904, 1, 1)
    moment = epoch + timedelta(milliseconds=round(days * 86_400_000))
    if days < 1 and not {"y", "d"} & set(codes):
        return _TypedDate(moment.time().isoformat())
    is_bare_date = days.is_integer() and "h" not in codes
    return _TypedDate((moment.date() if is_bare_date else moment).isoformat())


# ---- The table of formats ------------------------------------------------------------------------


class _Format(NamedTuple):
    suffixes: tuple[str, ...]
    read: Callable[[str, bytes, _Plan], _Table]
    is_default: bool = True  # whether a folder stands for such files without a --glob


# This one is also for a file of any other suffix that the user names.
_DELIMITED = _Format((".csv", ".tsv"), partial(_read_text, _parse_delimited))
_FORMATS = (
    _DELIMITED,
    _Format((".jsonl", ".ndjson"), partial(_read_text, _parse_json_lines)),
    _Format((".xlsx", ".xlsm"), _read_workbook, is_default=False),
)
_DROP_SUFFIXES = tuple(
    suffix for entry in _FORMATS if entry.is_default for suffix in entry.suffixes
)
_READABLE_SUFFIXES = tuple(suffix for entry in _FORMATS for suffix in entry.suffixes)


# ==== 12. Reconciliation ==========================================================================
#
# Our total is not accounting's. In come our ledger and their files. Out goes a bridge: steps, each
# with a cause and its orders, that add up to the difference exactly.
#
#     ours    A 10.00   B 20.00 excluded   C 40.00          ours        50.00
#     theirs  A 10.00   B 20.00                             excluded   +20.00
#                                                           only_ours  -40.00
#
# The hard part is that their books seldom have our ids. So the key can be found in a memo, or be a
# day, a payout or the amount itself. After that there is one mechanism, and an "order" below is
# whatever shares a key. A cause is claimed only where it is proved to the cent.

_OURS, _THEIRS = "ours", "theirs"


class _CausePart(TypedDict):
    cause: str
    amount_cents: int
    detail: str | None


class _OrderGap(TypedDict):
    order_id: str
    cause: str
    detail: str | None
    delta_cents: int
    parts: NotRequired[list[_CausePart]]
    ours: list[_Row]
    theirs: list[_Row]


class _BridgeStep(TypedDict):
    cause: str
    detail: str | None
    orders: int
    delta_cents: int


class _Lead(TypedDict):
    by: str
    column: str | None
    value: str | None
    cause: str | None
    shop: str | None
    rows: int | None
    amount_cents: int
    fate: NotRequired[str]  # of the group's rows, where only totals are known
    orders: NotRequired[int]  # the group's orders that have the cause
    of_orders: NotRequired[int]  # all its orders


class _Reconciliation(_Report):
    """Every `delta_cents` is ours minus theirs."""

    run_id: str
    params: _Params
    inputs: list[_NamedHash]
    other: list[_NamedHash]
    other_params: _Params | None
    shop: str | None
    level: Literal["order", "shop", "total"]
    by: str | None
    ours_cents: int
    theirs_cents: int
    delta_cents: int
    agreed: dict[str, int]
    bridge: list[_BridgeStep]
    orders: list[_OrderGap]
    shops: list[_ShopChange]
    leads: list[_Lead]


def _reconcile(stored: _StoredRun, question: _Question) -> _Reconciliation:
    pattern = _if_given(partial(_compile_pattern, "--match"), question.match)
    result, findings = _rebuild_as_recorded(stored, question.drops, keeps="others")
    ours = _Side(_OURS, result)
    our_cents = _money_of(question.shop, ours.amounts())
    report = _Reconciliation(
        ok=True,
        findings=findings,
        run_id=stored.manifest["run_id"],
        params=stored.params,
        inputs=_named_hashes(result.inputs()),
        other=[],
        other_params=None,
        shop=question.shop,
        level="total",
        by=question.by,
        ours_cents=our_cents,
        theirs_cents=0,
        delta_cents=0,
        agreed={"orders": 0, "amount_cents": 0},
        bridge=[],
        orders=[],
        shops=[],
        leads=[],
    )
    if question.expect is None:
        _compare_with_files(report, ours, question, pattern)
    else:
        _check_shop_exists(question.shop, ours.ledger.all_shops)
        report["theirs_cents"] = _parse_expected(question.expect, result.plan)
    report["delta_cents"] = our_cents - report["theirs_cents"]
    if report["level"] != "order":
        report["leads"] = _leads_from_totals(ours, report)
    report["ok"] = not (report["delta_cents"] or report["orders"] or report["shops"])
    return report


def _parse_expected(text: str, plan: _Plan) -> int:
    decimals = plan.params["decimals"]
    notation = _Notation(".", plan.params["currency_sign"] or "", is_wary=decimals < 3)
    cents = _rescale(_parse_numbers([text], notation), decimals, None, "is too fine")
    if cents.faults:
        example = plan.money(123456789)
        raise _usage_error(f"--expect takes an amount such as {example}, not {_quote(text)}")
    return cents.values[0]


def _compare_with_files(
    report: _Reconciliation, ours: _Side, question: _Question, pattern: re.Pattern[str] | None
) -> None:
    theirs, findings = _read_their_side(question, ours.plan)
    _refuse_incomparable(ours, theirs, question)
    report["other"] = _named_hashes(theirs.result.inputs())
    report["other_params"] = theirs.plan.params
    report["findings"] += [
        *findings,
        *_check_periods(ours.plan.params, theirs.plan.params),
        *_check_keyless_rows(ours, question),
        *_check_keyless_rows(theirs, question),
        *_match_sides(ours, theirs, question, pattern),
    ]
    their_amounts = theirs.amounts()
    _check_shop_exists(question.shop, {*ours.ledger.all_shops, *their_amounts})
    report["theirs_cents"] = _money_of(question.shop, their_amounts)
    if theirs.has_shops:
        report["shops"] = _shop_changes(their_amounts, ours.amounts(), question.shop)
        report["level"] = "shop"
    if question.by is not None or (ours.has_ids and theirs.has_ids):
        _compare_orders(report, ours, theirs)


def _compare_orders(report: _Reconciliation, ours: _Side, theirs: _Side) -> None:
    shop = report["shop"]
    journal = list(_check_balanced_journal(theirs))
    rules = [rule for rule in _ORDER_RULES if not journal or rule is not _refund]
    if report["by"] == "amount":  # with no key, nothing more can be proved
        rules = [_on_one_side]
    differing, counted_orders = _find_differing_orders(ours, theirs, shop)
    _explain_orders(differing, rules)
    gaps = list(map(_describe_gap, differing))
    report["findings"] += journal
    report["level"] = "order"
    report["orders"] = _largest_first(gaps, then_by="order_id")
    report["bridge"] = _build_bridge(gaps)
    report["agreed"] = {
        "orders": counted_orders - len(differing),
        "amount_cents": report["ours_cents"] - sum(order.ours.asked_cents for order in differing),
    }
    for side in (ours, theirs):
        report["leads"] += _leads_for_lone_orders(side, differing, shop)


def _describe_gap(order: _Order) -> _OrderGap:
    half = order.ours if order.ours.rows else order.theirs
    main, *others = order.parts
    gap = _OrderGap(
        order_id=half.side.labels[half.rows[0]],
        cause=main.cause,
        detail=main.detail,
        delta_cents=order.asked_gap,
        ours=order.ours.describe(),
        theirs=order.theirs.describe(),
    )
    if others:
        gap["parts"] = [
            _CausePart(cause=part.cause, amount_cents=part.cents, detail=part.detail)
            for part in order.parts
        ]
    return gap


def _booked_parts(orders: list[_OrderGap]) -> dict[tuple[str, str | None], list[_CausePart]]:
    """What the bridge books under each cause and detail."""
    parts = []
    for gap in orders:
        whole = _CausePart(
            cause=gap["cause"], amount_cents=gap["delta_cents"], detail=gap["detail"]
        )
        parts += gap.get("parts", [whole])
    return _group_by(itemgetter("cause", "detail"), parts)


def _build_bridge(orders: list[_OrderGap]) -> list[_BridgeStep]:
    steps = [
        _BridgeStep(
            cause=cause,
            detail=detail,
            orders=len(parts),
            delta_cents=sum(part["amount_cents"] for part in parts),
        )
        for (cause, detail), parts in _booked_parts(orders).items()
    ]
    return _largest_first(steps, then_by="cause")


# ---- The two sides -------------------------------------------------------------------------------

_NO_SHOP = "(no shop)"
_STAND_INS = {"order_id": "{row}", "shop": _NO_SHOP}  # the fills for columns that they lack
_SEE_BY = "; --by date, --by COLUMN and --by amount compare without ids"


class _Side:
    """A ledger, and what matching adds to it."""

    def __init__(self, name: str, result: _Result, has_shops: bool = True) -> None:
        self.name = name
        self.result = result
        self.plan = result.plan
        self.ledger = ledger = result.ledger
        self.has_shops = has_shops
        self.shops = ledger.shops  # by our names for them
        self.our_shop_names: dict[str, str] = {}  # where they differ from this side's
        self.labels = ledger.ids()  # each row's key, as the answer shows it
        self.keyless = set() if all(self.labels) else set(_indexes_of({""}, self.labels))
        if self.plan.fill_of(self.plan.roles["order_id"]) == "{row}":  # which no other file knows
            places = ledger.join(lambda rows: (f"{rows.file}:{line}" for line in rows.lines))
            self.keyless.update(compress(count(), map(eq, self.labels, places)))
        self.has_ids = not self.labels or len(self.keyless) < len(self.labels)
        self.is_grouped = False  # whether a key stands for many orders
        self.numbers: list[int] = []  # of each row's order, shared with the other side

    def number_orders(
        self, numbers: dict[str, int], start: int, by_shop: bool, ignores_case: bool = False
    ) -> None:
        """A key that `numbers` lacks gets the place of its first row, counted from `start`."""
        keys = list(map(str.casefold, self.labels)) if ignores_case else self.labels.copy()
        for row in self.keyless:
            keys[row] = f"{self.name}{row}\0{self.labels[row]}"
        scoped = map("{}\0{}".format, self.shops, keys) if by_shop else keys
        self.numbers = list(map(numbers.setdefault, scoped, count(start)))

    def renumber(self, numbers: dict[int, int]) -> None:
        if numbers:
            self.numbers = list(map(numbers.get, self.numbers, self.numbers))

    def counted_mask(self, shop: str | None) -> bytearray:
        """1 for each row that is counted, in this shop or in any."""
        counted = self.ledger.fates.translate(_ONE_IF_COUNTED)
        if shop is None:
            return counted
        return bytearray(map(mul, counted, map(shop.__eq__, self.shops)))

    def amounts(self) -> dict[str, int]:
        amounts: Counter[str] = Counter()
        for shop, cents in self.ledger.amounts().items():
            amounts[self.our_shop_names.get(shop, shop)] += cents
        return amounts

    def rename_shops(self, our_names: dict[str, str]) -> None:
        if our_names:
            self.our_shop_names |= our_names
            self.shops = list(map(our_names.get, self.shops, self.shops))

    def unused_money_columns(self) -> list[str]:
        used = set(map(_column_key, [*self.plan.needed, *self.plan.made]))
        return [
            name
            for name in self.ledger.columns
            if _column_key(name) not in used and self._holds_money(name)
        ]

    def _holds_money(self, column: str) -> bool:
        cells = self.ledger.first_cells(column, 100)
        return 2 * len(self.as_money(cells).faults) <= len(cells)

    def as_money(self, cells: list[str]) -> _Numbers:
        params = self.plan.params
        notation = _money_notation(self.plan)._replace(is_wary=False)
        numbers = _parse_numbers([cell if cell.strip() else "0" for cell in cells], notation)
        return _rescale(numbers, params["decimals"], params["round"] or "half-up", "")


def _read_their_side(question: _Question, ours: _Plan) -> tuple[_Side, list[Finding]]:
    paths = question.reconcile or []
    try:
        if not _names_one_run(paths):
            return _read_their_files(paths, question, ours)
        if question.options:
            raise _usage_error("is an output, and is read under its recorded options", paths[0])
        result, findings = _rebuild_as_recorded(_load_run(paths[0]), None, keeps="others")
        return _Side(_THEIRS, result), findings
    except LineageError as error:
        raise LineageError(error.findings, exit_code=2) from None  # 1 says that the sides differ


def _read_their_files(
    paths: list[str], question: _Question, ours: _Plan
) -> tuple[_Side, list[Finding]]:
    """Like any drops, but that they may lack the id or the shop."""
    options = question.options
    named = options["columns"] if _has_shape(options.get("columns"), dict[str, str]) else {}
    waived = []
    if named.get("shop") == "":
        waived = ["shop"]
        options = options | {"columns": named | {"shop": _NO_SHOP}}
    settings = _settle_options(options, _defaults_for_books(options, ours))
    batch = _find_drops(paths, settings)

    result = _build_with_stand_ins(waived, batch.sources, settings.params)
    lacking = [
        role
        for role in _STAND_INS
        if role == settings.params["columns"][role]
        and role in result.plan.required
        and role not in named
        if all(drop.names_in_file.get(role) == [] for drop in result.drops)
    ]
    if lacking:
        result = _build_with_stand_ins(lacking + waived, batch.sources, settings.params)
    findings = [*batch.findings, *result.findings, *_compare_versions(result, batch.kept)]
    if not settings.params["fill"]:
        findings = [finding for finding in findings if finding["kind"] != "filled"]
    _raise_if_stopped(findings)
    if "order_id" in lacking and question.by is None:
        findings.append(_not_compared("order_id", f"orders are not compared{_SEE_BY}", result))
    if "shop" in lacking:
        findings.append(_not_compared("shop", "shops are not compared", result))
    return _Side(_THEIRS, result, has_shops="shop" not in lacking + waived), findings


def _defaults_for_books(options: _Json, ours: _Plan) -> dict[str, Any]:
    """All their rows count, in our unit of money, and need a qty only if an option uses it."""
    makes_qty = re.search(r"(?im)^\W*qty\W*=", "\n".join(map(str, _as_list(options.get("let")))))
    needs_qty = makes_qty or options.get("unit_price") or options.get("min_qty") is not None
    return {
        "duplicates": "sum",
        "min_qty": None,
        "decimals": ours.params["decimals"],
        "columns": {} if needs_qty else {"qty": ""},
    }


def _build_with_stand_ins(roles: list[str], sources: list[_Source], params: _Params) -> _Result:
    fill = params["fill"] | {params["columns"][role]: _STAND_INS[role] for role in roles}
    return _build(sources, _make_plan(params | {"fill": fill})._replace(keeps="others"), "check")


def _not_compared(role: str, consequence: str, theirs: _Result) -> Finding:
    cause = (
        f'their side has no column "{role}", so {consequence}. --column {role}=NAME names one. '
        f"Other columns: {_quote_list(theirs.ledger.columns, 80) or 'none'}"
    )
    return _finding("not_compared", "note", cause, column=role)


def _refuse_incomparable(ours: _Side, theirs: _Side, question: _Question) -> None:
    decimals = ours.plan.params["decimals"]
    if decimals != theirs.plan.params["decimals"]:
        raise _cannot_run(
            "incomparable", f"the two sides have other --decimals; ours has {decimals}"
        )
    if theirs.has_shops:
        return
    need = "needs their shops; name the column with --column shop=NAME"
    if question.shop is not None:
        raise _usage_error(f"--shop {need}")
    if question.by is None and ours.has_ids and theirs.has_ids and ours.plan.is_keyed_by_shop():
        raise _usage_error(f"our --key {ours.plan.roles['shop']} {need}")


def _check_periods(ours: _Params, theirs: _Params) -> Iterator[Finding]:
    if ours["period"] and not theirs["period"]:
        period = "..".join(ours["period"])
        cause = (
            f"we count {period}, and their rows of every day count; --period {period} cuts theirs"
        )
        yield _finding("no_period", "note", cause)


def _check_keyless_rows(side: _Side, question: _Question) -> Iterator[Finding]:
    ledger = side.ledger
    rejected = [
        row
        for row in side.keyless
        if ledger.fates[row] == _REJECTED and not ledger.is_marked(row, "totals")
    ]
    if rejected:
        cause = (
            f"rejected rows of {side.name} with no readable id match no order, so one that "
            "seems to be on the other side only may be among them"
        )
        yield ledger.warning("unmatched_rows", rejected, cause, None) | {"severity": "note"}
    rows = len(ledger.counted(side.keyless))
    if rows and question.by is None and (side.name == _OURS or side.has_ids):
        cause = f"{_plural(rows, 'row')} of {side.name} cannot be matched by an id{_SEE_BY}"
        yield _finding("not_compared", "note", cause)


def _check_balanced_journal(theirs: _Side) -> Iterator[Finding]:
    ledger = theirs.ledger
    if min(ledger.cents[:1000], default=0) >= 0:
        return
    rows = list(filter(ledger.cents.__getitem__, ledger.counted()))
    keys: Sequence[Any] = ledger.ids() if theirs.is_grouped and theirs.has_ids else theirs.numbers
    entries = _group_by(keys.__getitem__, rows).values()
    balanced = list(map(ledger.money, entries)).count(0)
    if balanced < 2 or 10 * balanced < 9 * len(entries):
        return

    columns = {name: ledger.sums_by(ledger.labels(name), rows) for name in ledger.columns}
    columns[ledger.plan.roles["shop"]] = ledger.sums_by(ledger.shops, rows)
    of_money = theirs.unused_money_columns()

    def likeness_to_accounts(name: str) -> tuple[bool, int, int, bool]:
        """Accounts are so named, keep debits and credits apart, are few, and are not amounts."""
        sums = [abs(total["amount_cents"]) for total in columns[name].values()]
        is_named = any(sums) and bool(re.search("account|konto|科目|계정", _fold(name)))
        return is_named, sum(sums), -len(sums), name not in of_money

    column = max(columns, key=likeness_to_accounts)
    accounts = [
        f"{_quote(account)} {ledger.plan.money(total['amount_cents'])}"
        for account, total in islice(columns[column].items(), _MAX_LABELS)
    ]
    cause = (
        f"their rows net to 0 for {balanced:,} of {_plural(len(entries), 'id')}, as in a whole "
        f"journal. By {column}: {', '.join(accounts)}. --where picks rows"
    )
    yield _finding("balanced_journal", "warn", cause, column=column)


# ---- Keys ----------------------------------------------------------------------------------------

_MIN_ORDERS_FOR_SHOP_NAME = 5


def _match_sides(
    ours: _Side, theirs: _Side, question: _Question, pattern: re.Pattern[str] | None
) -> list[Finding]:
    """Change both sides: their shops get our names, and all orders get shared numbers."""
    by = question.by
    if theirs.has_shops:
        theirs.rename_shops(_pair_shops_by_spelling(ours, theirs))
    if by is not None and by != "amount":
        _key_by_column(ours, theirs, by)
    our_keys = ours.labels
    findings = list(_key_by_pattern(ours, theirs, pattern)) if pattern else []

    if by == "amount":
        findings.append(_match_amounts(ours, theirs))
    elif by is not None:
        findings += _match_keys(ours, theirs, bool(pattern), by_shop=question.shop is not None)
    elif ours.has_ids and theirs.has_ids:
        findings += _match_ids(ours, theirs, bool(pattern))

    lacks_key = _has_few_matches(findings) or (by is None and not theirs.has_ids)
    if lacks_key and by != "date":
        wanted = set(_with_values_at(ours.keyless, "", our_keys)) - {""}
        findings += _find_key(wanted, theirs, as_it_is=["--match", ".+"] if pattern else [])
    return [*findings, *_describe_shop_names(theirs)]


def _match_ids(ours: _Side, theirs: _Side, ignores_case: bool) -> list[Finding]:
    """The ids show which of their shops are ours. Only then can shops tell equal ids apart."""
    findings = _match_keys(ours, theirs, ignores_case, by_shop=False)
    if theirs.has_shops:
        theirs.rename_shops(_pair_shops_by_orders(ours, theirs))
    if ours.plan.is_keyed_by_shop():
        return _match_keys(ours, theirs, ignores_case, by_shop=True)
    return findings


def _has_few_matches(findings: list[Finding]) -> bool:
    return any(finding["kind"] == "few_matches" for finding in findings)


def _key_by_column(ours: _Side, theirs: _Side, by: str) -> None:
    """Their key is their id column, unless they have our column too and name no other ids."""
    ours.is_grouped = theirs.is_grouped = True
    roles = ours.plan.roles
    is_shop = _column_key(by) in ("shop", _column_key(roles["shop"]))
    ours.labels = ours.shops if is_shop else _labels_by(by, ours.ledger, "our")
    ours.keyless = set()
    they_have_it = theirs.has_shops if is_shop else theirs.ledger.has_column(by)
    names_other_ids = theirs.plan.roles["order_id"] not in (roles["order_id"], "order_id")
    if by != "date" and theirs.has_ids and (names_other_ids or not they_have_it):
        return
    theirs.labels = (
        theirs.shops if is_shop and they_have_it else _labels_by(by, theirs.ledger, "their")
    )
    theirs.keyless = set()


def _key_by_pattern(ours: _Side, theirs: _Side, pattern: re.Pattern[str]) -> Iterator[Finding]:
    """Where one cell names several of our orders, they all get one key, such as "A+B"."""
    our_ids, their_ids = _find_ids(ours, pattern), _find_ids(theirs, pattern)
    known = {_fold_id(found): found for ids in our_ids.values() for found in ids}
    joins = _find_joins(ours, our_ids, known) | _find_joins(theirs, their_ids, known)
    their_ids |= {cell: [known[orders[0]]] for cell, orders in joins.items()}
    keys = _keys_of_groups(joins.values(), known)
    for side, found in ((ours, our_ids), (theirs, their_ids)):
        labels = {
            cell: keys.get(_fold_id(ids[0]), "+".join(_distinct(ids)))
            for cell, ids in found.items()
        }
        side.labels = list(map(labels.get, side.labels, side.labels))

    by_id = _group_by(lambda cell: our_ids[cell][0].casefold(), our_ids)
    clashes = [cells for cells in by_id.values() if len(cells) > 1]
    # A year or a count in every memo may also be an id of ours, and then it links them all.
    joined = {frozenset(orders) for orders in joins.values() if len(orders) > 1}
    times = Counter(chain(*joined))
    links = [order for order in times if times[order] > 2]  # two transfers may well share one
    clashes += [key.split("+") for key in sorted(set(_look_up_all(links, keys)))]
    if clashes:
        cause = (
            f"the pattern makes one id of our {_quote_list(clashes[0])}, so they are compared as "
            f"one order ({_plural(len(clashes), 'such id')})"
        )
        yield _finding("merged_ids", "warn", cause) | {"rows": sum(map(len, clashes))}


def _find_ids(side: _Side, pattern: re.Pattern[str]) -> dict[str, list[str]]:
    """What the pattern finds in each id cell, at any width. One with no match stays as it is."""

    def find(text: str) -> list[str]:
        return list(filter(None, map(_text_found, pattern.finditer(text))))

    cells = filter(None, _distinct(_with_values_at(side.keyless, "", side.labels)))
    return {cell: find(cell) or find(cell.translate(_TO_NARROW)) or [cell] for cell in cells}


def _find_joins(
    side: _Side, found: dict[str, list[str]], known: Collection[str]
) -> dict[str, list[str]]:
    """Our orders in each cell that has several ids. A date in a memo may be one, but is no order.

    An excluded row, as of another account, joins no orders that this side counts: it would hide
    their differences. If it names only such orders, it goes with the first.
    """
    ledger = side.ledger
    several = {cell: _distinct(map(_fold_id, ids)) for cell, ids in found.items() if len(ids) > 1}
    included = {
        side.labels[row]
        for row in _indexes_of(several, side.labels)
        if ledger.fates[row] != _EXCLUDED and not ledger.is_marked(row, "excluded")
    }
    counted = compress(side.labels, side.counted_mask(None)) if several.keys() - included else ()
    booked = {_fold_id(order) for cell in counted for order in found.get(cell, [])}
    joins = {}
    for cell, ids in several.items():
        if orders := [order for order in ids if order in known]:
            free = [order for order in orders if cell in included or order not in booked]
            joins[cell] = free or orders[:1]
    return joins


def _keys_of_groups(joins: Iterable[list[str]], known: dict[str, str]) -> dict[str, str]:
    groups: dict[str, list[str]] = {}  # each member's entry is the one list of its whole group
    for members in joins:
        largest = max((groups.setdefault(member, [member]) for member in members), key=len)
        for member in members:
            if groups[member] is not largest:
                largest += groups[member]
                groups.update(dict.fromkeys(groups[member], largest))
    keys: dict[str, str] = {}
    for order, group in groups.items():
        if order not in keys:
            keys |= dict.fromkeys(group, "+".join(sorted(_look_up_all(group, known))))
    return keys


def _find_key(ids: set[str], theirs: _Side, as_it_is: list[str]) -> Iterator[Finding]:
    """Try each of their columns, as it is and through a pattern of the shape of our ids."""
    wanted = set(map(_fold_id, ids))
    shape = _pattern_for(ids)
    columns = {theirs.plan.roles["order_id"]: set(theirs.ledger.ids())} if theirs.has_ids else {}
    columns |= {name: set(theirs.ledger.labels(name)) for name in theirs.ledger.columns}
    trials = []
    for name, cells in columns.items():
        text = "\n".join(cells)
        inside = re.findall(f"(?i){shape}", f"{text}\n{text.translate(_TO_NARROW)}")
        for texts, match in ((cells, as_it_is), (inside, ["--match", shape])):
            trials.append((len(wanted.intersection(map(_fold_id, texts))), name, match))
    found, column, match = max(trials, key=itemgetter(0), default=(0, "", []))
    is_in_use = column == theirs.plan.roles["order_id"] and not match
    if found and 2 * found >= min(len(wanted), len(theirs.labels)) and not is_in_use:
        fill = ["--fill", f"{column}={{row}}"] if "" in columns[column] else []
        arguments = ["--column", f"order_id={column}", *fill, *match]
        cause = (
            f"their column {_quote(column)} holds {found:,} of our {_plural(len(wanted), 'id')} "
            f"({found / len(wanted):.0%}); {_quote_command(*arguments)} reads them"
        )
        yield _finding("key_found", "note", cause, column=column) | {"arguments": arguments}


def _pattern_for(ids: Collection[str]) -> str:
    """Such as WEB\\-\\d{4,5}. Where ids have many shapes, their letters vary too."""
    for varying in (r"\d", "[0-9A-Za-z]"):
        shapes = {tuple(re.split(f"{varying}+", order_id.removeprefix("#"))) for order_id in ids}
        if len(shapes) <= 10:
            break
    lengths = set(map(len, re.findall(f"{varying}+", "\n".join(ids)))) or {1}
    run = f"{varying}{{{min(lengths)},{max(lengths)}}}"
    longest_first = sorted(shapes, key=lambda shape: (-len("0".join(shape)), shape))[:50]
    choices = "|".join(run.join(map(re.escape, shape)) for shape in longest_first)
    if choices == run:  # a bare number, which must not be a part of a date or a time
        before, after = r"(?<!\b\d[-/.:])(?<!\b\d\d[-/.:])", r"[-/.:]\d\d?(?!\d)|[年月日년월일]"
        return f"(?<!{varying}){before}{run}(?!{varying}|{after})"
    return f"(?<!{varying})(?:{choices})(?!{varying})"


# ---- Matching ------------------------------------------------------------------------------------


def _match_keys(ours: _Side, theirs: _Side, ignores_case: bool, by_shop: bool) -> list[Finding]:
    numbers: dict[str, int] = {}
    ours.number_orders(numbers, 0, by_shop, ignores_case)
    our_orders = len(numbers)
    theirs.number_orders(numbers, len(ours.labels), by_shop, ignores_case)
    they_lack = bytearray([True]) * (len(ours.labels) + len(theirs.labels))
    for number in theirs.numbers:
        they_lack[number] = False
    only_ours = {key: number for key, number in numbers.items() if they_lack[number]}
    only_theirs = dict(islice(reversed(numbers.items()), len(numbers) - our_orders))

    pairs = _pair_ids_by_spelling(only_ours, only_theirs)
    renumbered = {only_theirs.pop(their): only_ours.pop(our) for their, our in pairs}
    theirs.renumber(renumbered | _pair_by_amount(ours, theirs, ours.keyless, theirs.keyless))
    findings = []
    if pairs:
        their, our = map(_quote_key, pairs[0])
        cause = f"{_plural(len(pairs), 'id')} matched in another spelling, as {their} does {our}"
        findings.append(_finding("id_spelling", "note", cause) | {"rows": len(pairs)})
    if not only_ours:  # then their rows without an id can be none of ours
        theirs.keyless = set()
    matched = our_orders - len(only_ours)
    if matched < min(len(only_ours) - len(ours.keyless), len(only_theirs) - len(theirs.keyless)):
        cause = (
            f"only {_plural(matched, 'order')} matched: our ids are like "
            f"{_quote_key(min(only_ours))}, and theirs like {_quote_key(min(only_theirs))}. "
            "Without --match, ids may differ only in case, width, a # or zeros at the very start, "
            "and a closing .0"
        )
        findings.append(_finding("few_matches", "warn", cause))
    return findings


def _quote_key(key: str) -> str:
    _scope, _, order_id = key.rpartition("\0")
    return _quote(order_id)


def _pair_ids_by_spelling(ours: Collection[str], theirs: Collection[str]) -> list[tuple[str, str]]:
    def fold(key: str) -> tuple[str, str]:
        prefix, _, order_id = key.rpartition("\0")
        return prefix, _fold_id(order_id)

    our_keys = _group_by(fold, ours if theirs else [])
    return [
        (their_keys[0], our_keys[folded][0])
        for folded, their_keys in _group_by(fold, theirs).items()
        if len(their_keys) == len(our_keys.get(folded, [])) == 1
    ]


def _match_amounts(ours: _Side, theirs: _Side) -> Finding:
    ours.number_orders({}, 0, by_shop=theirs.has_shops)
    theirs.number_orders({}, len(ours.labels), by_shop=theirs.has_shops)
    pairs = _pair_by_amount(ours, theirs, range(len(ours.labels)), range(len(theirs.labels)))
    theirs.renumber(pairs)
    cause = f"{_plural(len(pairs), 'pair')} inferred from equal amounts; no key proves them"
    for side in (ours, theirs):
        if not _likely_date_column(side.ledger):
            cause += f". No dates were read in {side.name}, so equal amounts pair in their order"
    return _finding("pairs_inferred", "note", cause) | {"rows": len(pairs)}


def _pair_by_amount(
    ours: _Side, theirs: _Side, our_rows: Collection[int], their_rows: Collection[int]
) -> dict[int, int]:
    """Our number for each of their orders that has the shop and the money of one of ours."""
    if not our_rows or not their_rows:
        return {}
    days = {side: _days_of(side.ledger) for side in (ours, theirs)}
    are_dated = all(days.values())
    alike: dict[tuple[str, int], _Waiting] = defaultdict(dict)
    for side, rows in ((ours, our_rows), (theirs, their_rows)):
        orders = _group_by(side.numbers.__getitem__, side.ledger.counted(sorted(rows)))
        for number, order in reversed(orders.items()):
            shop = side.shops[order[0]] if theirs.has_shops else ""
            day = days[side][order[0]] if are_dated else 0
            alike[shop, side.ledger.money(order)].setdefault((day, side.name), []).append(number)
    return dict(chain.from_iterable(map(_pair_nearest_days, alike.values())))


_Waiting = dict[tuple[int, str], list[int]]  # order numbers by day and side, the first at the end


def _pair_nearest_days(waiting: _Waiting) -> Iterator[tuple[int, int]]:
    """Their number and ours. The nearest two of opposite sides are always neighbours in time."""
    while neighbours := [
        (next_day - day, {side: waiting[day, side], next_side: waiting[next_day, next_side]})
        for (day, side), (next_day, next_side) in pairwise(sorted(filter(waiting.get, waiting)))
        if side != next_side
    ]:
        nearest = min(distance for distance, _ in neighbours)
        for distance, numbers in neighbours:
            while distance == nearest and all(numbers.values()):
                yield numbers[_THEIRS].pop(), numbers[_OURS].pop()


def _describe_shop_names(theirs: _Side) -> Iterator[Finding]:
    names = theirs.our_shop_names
    if not names:
        return
    pairs = [f"{_quote(their)} is {_quote(our)}" for their, our in names.items()]
    cause = f"their shops by our names: {', '.join(pairs)}"
    doubtful = [
        their
        for their, our in names.items()
        if our in theirs.ledger.all_shops and _fold_id(their) != _fold_id(our)
    ]
    if doubtful:
        cause += (
            f". They also use our name for {_quote_list(doubtful)}, "
            "so these may be orders that were booked under another shop"
        )
    yield _finding("shop_spelling", "warn" if doubtful else "note", cause)


def _pair_shops_by_spelling(ours: _Side, theirs: _Side) -> dict[str, str]:
    our_names = _group_by(_fold_id, ours.ledger.all_shops)
    strange = sorted(theirs.ledger.all_shops - ours.ledger.all_shops)
    alike = {name: our_names.get(_fold_id(name), []) for name in strange}
    return {name: names[0] for name, names in alike.items() if len(names) == 1}


def _pair_shops_by_orders(ours: _Side, theirs: _Side) -> dict[str, str]:
    """A name that only they use stands for our shop that has nine in ten of its orders."""
    strange = theirs.ledger.all_shops.difference(ours.ledger.all_shops, theirs.our_shop_names)
    if not strange:
        return {}

    def orders_and_shops(side: _Side) -> Iterator[tuple[Any, str]]:
        """Where shops share ids, the money tells their orders apart."""
        priced = zip(side.numbers, side.ledger.cents, strict=True)
        return zip(
            priced if ours.plan.is_keyed_by_shop() else side.numbers, side.shops, strict=True
        )

    is_current = map(_SUPERSEDED.__ne__, ours.ledger.fates)
    our_shops = dict(compress(orders_and_shops(ours), is_current))
    booked = set(orders_and_shops(theirs))
    votes = defaultdict(list)
    for order, name in booked:
        # An order that they also have under our name says nothing.
        if name in strange and our_shops.get(order) and (order, our_shops[order]) not in booked:
            votes[name].append(our_shops[order])
    return {
        name: our_name
        for name, shops in sorted(votes.items())
        for our_name, orders in Counter(shops).most_common(1)
        if orders >= _MIN_ORDERS_FOR_SHOP_NAME and 10 * orders >= 9 * len(shops)
    }


# ---- The orders that differ ----------------------------------------------------------------------


class _Half:
    """What one side has of an order.

    Its cause is sought in all shops, so it is the same whichever shop is asked about.
    """

    def __init__(self, side: _Side, rows: list[int], shop: str | None) -> None:
        self.side = side
        self.ledger = ledger = side.ledger
        self.rows = rows
        self.counted = ledger.counted(rows)
        self.cents = ledger.money(self.counted)
        self.asked = [row for row in self.counted if shop in (None, side.shops[row])]
        self.asked_cents = ledger.money(self.asked)

    def describe(self) -> list[_Row]:
        rejected_last = sorted(self.rows, key=lambda row: self.ledger.fates[row] == _REJECTED)
        rows = map(self.ledger.row, rejected_last)
        return [row if self.side.has_shops else row | {"shop": None} for row in rows]

    def with_fates(self, *fates: int) -> list[int]:
        return [row for row in self.rows if self.ledger.fates[row] in fates]

    def content(self, row: int) -> tuple[Any, ...]:
        """Equal for a row and its copy, but not for rows of two orders that share a key."""
        side, ledger = self.side, self.ledger
        has_own_ids = side.name == _OURS or (side.is_grouped and side.has_ids)
        order_id = ledger.id_at(row) if has_own_ids else ""
        return order_id, side.shops[row], ledger.qtys[row], ledger.cents[row], ledger.key_at(row)

    def part(self, cause: str, cents: int, rows: list[int], detail: str | None = None) -> _Part:
        """`cents` is how much more this side counts for that reason."""
        name = self.side.name
        return _Part(cause, cents if name == _OURS else -cents, detail, name, rows)


class _Order:
    def __init__(self, ours: _Half, theirs: _Half) -> None:
        self.ours = ours
        self.theirs = theirs
        self.halves = ours, theirs
        self.gap = ours.cents - theirs.cents
        self.asked_gap = ours.asked_cents - theirs.asked_cents
        # How far rounding each row can move it. Over a day's many rows, most of that cancels.
        rows = max(len(ours.counted), len(theirs.counted))
        self.leeway = min(rows, round(2 * rows**0.5)) if ours.side.is_grouped else rows
        self.parts: list[_Part] = []  # that explain the gap, the larger first
        self.spare_parts: list[_Part] = []  # that do not explain it alone

    def consider(self, parts: Iterable[_Part]) -> None:
        for part in parts:
            if part.cents == self.gap:
                self.parts = [part]
                return
            if part.cents:
                self.spare_parts.append(part)


def _find_differing_orders(
    ours: _Side, theirs: _Side, shop: str | None
) -> tuple[list[_Order], int]:
    """Also returns how many orders either side counts."""
    size = len(ours.labels) + len(theirs.labels)
    first_shops: list[str | None] = [None] * size
    gaps = [0] * size  # of each order in its first shop, which is nearly always its only one
    gaps_elsewhere: Counter[tuple[int, str]] = Counter()
    for side, signed in ((ours, ours.ledger.cents), (theirs, map(neg, theirs.ledger.cents))):
        rows = zip(
            side.numbers, side.shops if theirs.has_shops else repeat(""), signed, strict=False
        )
        for number, row_shop, cents in compress(rows, side.counted_mask(shop)):
            if first_shops[number] is None:
                first_shops[number] = row_shop
                gaps[number] = cents
            elif first_shops[number] == row_shop:
                gaps[number] += cents
            else:
                gaps_elsewhere[number, row_shop] += cents
    differing = set(compress(count(), gaps))
    differing.update(number for (number, _), gap in gaps_elsewhere.items() if gap)

    def halves(side: _Side) -> list[_Half]:
        rows = _group_by(side.numbers.__getitem__, _indexes_of(differing, side.numbers))
        return [_Half(side, rows.get(number, []), shop) for number in sorted(differing)]

    return list(map(_Order, halves(ours), halves(theirs))), size - first_shops.count(None)


# ---- Causes --------------------------------------------------------------------------------------
#
# A rule offers parts: a cause, and the money that it would account for. A part that equals the gap
# is the order's cause. Failing that, so are two parts that add up to it, if no other two do.

_SCALES = (10, 100, 1000)
_MIN_AMOUNTS_FOR_RATE = 5
_MIN_CENTS_FOR_RATE = 2000  # below this, any gap fits some rate
_LEFT_OUT_FATES = (_OUT_OF_PERIOD, _EXCLUDED, _BELOW_MIN_QTY, _REJECTED)


class _Part(NamedTuple):
    cause: str
    cents: int  # of the gap
    detail: str | None = None
    side: str = ""
    rows: Sequence[int] = ()  # of that side, that it rests on

    def rank(self) -> tuple[int, str, str]:
        return abs(self.cents), self.cause, str(self.detail)


_Rule = Callable[[_Order], Iterator[_Part]]


def _explain_orders(orders: list[_Order], rules: list[_Rule]) -> None:
    """Give each order its parts."""
    for order in orders:
        order.consider(part for rule in rules for part in rule(order))
    for find_pattern in (_by_column, _by_rate, _by_value):
        while pattern := find_pattern([order for order in orders if not order.parts]):
            for order, part in pattern:
                order.consider([part])
    for order in orders:
        order.parts = order.parts or _find_only_pair(order) or [_Part("amount", order.gap)]


def _find_only_pair(order: _Order) -> list[_Part]:
    """The two parts that add up to the gap, if no other two do and it is all in the asked shop."""
    distinct = {(part.cause, part.cents, part.detail): part for part in order.spare_parts}.values()
    by_cents = _group_by(attrgetter("cents"), distinct)
    pairs = [
        [one, other]
        for one in distinct
        for other in by_cents.get(order.gap - one.cents, [])
        if one.rank() > other.rank()
        if (one.cause, one.detail) != (other.cause, other.detail)
        if one.side != other.side or set(one.rows).isdisjoint(other.rows)
    ]
    return pairs[0] if len(pairs) == 1 and order.asked_gap == order.gap else []


def _other_shop(order: _Order) -> Iterator[_Part]:
    yield _Part("other_shop", 0)


def _left_out(order: _Order) -> Iterator[_Part]:
    """Rows that one side has, but does not count."""
    yield from _left_out_by(order.ours, order.theirs)
    params = order.theirs.side.plan.params
    if not order.ours.rows and (params["where"] or params["only"]):
        return  # the other account of a journal's entry cancels it, and yet explains nothing
    for part in _left_out_by(order.theirs, order.ours):
        yield part._replace(cause="their_left_out", detail=part.cause)


def _left_out_by(half: _Half, other: _Half) -> Iterator[_Part]:
    ledger = half.ledger
    if half.counted == half.rows:
        return
    for fate in _LEFT_OUT_FATES:
        rows = half.with_fates(fate)
        yield half.part(_FATES[fate], -ledger.money(rows), rows, _also_excluded(ledger, rows))
    if other.rows:
        for change in _changes_by_older_versions(half):
            yield half.part("superseded", -change, half.rows)
    current = half.with_fates(*_LEFT_OUT_FATES)
    if current and not half.counted:  # then that is the cause, whatever the amounts are
        main = max(
            current, key=lambda row: (ledger.fates[row] != _REJECTED, abs(ledger.cents[row]))
        )
        amounts = {other.cents, other.ledger.money(other.with_fates(_COUNTED, *_LEFT_OUT_FATES))}
        detail = _also_excluded(ledger, [main])
        if ledger.is_marked(main, "unpriced"):
            detail = "the amount cannot be read"
        elif amounts.isdisjoint(map(ledger.money, [current, half.rows])):
            detail = "the amount differs too"
        yield half.part(_FATES[ledger.fates[main]], -other.cents, current, detail)


def _also_excluded(ledger: _Ledger, rows: list[int]) -> str | None:
    are_both = all(
        ledger.fates[row] == _OUT_OF_PERIOD and ledger.is_marked(row, "excluded") for row in rows
    )
    return "also excluded" if are_both else None


def _changes_by_older_versions(half: _Half) -> Iterator[int]:
    """What this side's money would change by, if superseded rows counted as well or instead."""
    ledger = half.ledger
    superseded = half.with_fates(_SUPERSEDED)
    in_drops = {(ledger.files[row], half.content(row)) for row in half.rows}

    def is_mere_copy(row: int) -> bool:
        winners_file = ledger.files[ledger.rivals[row]]
        return winners_file != ledger.files[row] and (winners_file, half.content(row)) in in_drops

    versions = list(filterfalse(is_mere_copy, superseded))
    yield ledger.money(versions)  # all of them as well
    if ledger.plan.params["duplicates"] != "last-drop":
        for row in versions:  # one row instead of its winner
            yield ledger.cents[row] - ledger.money(ledger.counted([ledger.rivals[row]]))
    for in_one_drop in _group_by(ledger.files.__getitem__, superseded).values():
        if not all(map(is_mere_copy, in_one_drop)) or ledger.plan.allows_line_items():
            yield ledger.money(in_one_drop) - half.cents  # one drop's rows instead of all


def _on_one_side(order: _Order) -> Iterator[_Part]:
    if not order.theirs.rows:
        yield _Part("only_ours", order.gap)
    if not order.ours.rows:
        yield _Part("only_theirs", order.gap)


def _without_id(order: _Order) -> Iterator[_Part]:
    """Nothing shows that the other side lacks a row that has no id."""
    for half in order.halves:
        if not half.side.keyless.isdisjoint(half.rows):
            yield _Part("amount", order.gap, "it has no id")


def _repeated(order: _Order) -> Iterator[_Part]:
    for half in order.halves:
        if len(half.counted) > 1:
            copies = [
                row for rows in _group_by(half.content, half.counted).values() for row in rows[1:]
            ]
            yield half.part("repeated", half.ledger.money(copies), copies)


def _refund(order: _Order) -> Iterator[_Part]:
    for half in order.halves:
        refunds = [row for row in half.counted if half.ledger.cents[row] < 0]
        if refunds and not _are_called_deductions(half, refunds):
            yield half.part("refund", half.ledger.money(refunds), refunds)


_DEDUCTION = r"""(?x)
    ^ (?! .* (?: refund | return | 返金 | 返品 | 取消 | 환불 | 반품 | 취소 ) )
    .* (?: (?<! f ) fees? \b | commission | discount | coupon | withh[eo]ld
         | 手数料 | 値引 | 割引 | クーポン | 源泉 | 수수료 | 할인 | 쿠폰 )
"""


def _are_called_deductions(half: _Half, rows: list[int]) -> bool:
    """In cells that not all rows of the order share, as they do a customer's name."""
    words = dict.fromkeys(half.counted, "")
    for detail, some in _split_by_each_column(half.ledger, half.counted):
        for row in some:
            words[row] += f" {detail.partition('=')[2]}"
    return all(re.match(_DEDUCTION, _fold(words[row]).replace("_", " ")) for row in rows)


def _misread(order: _Order) -> Iterator[_Part]:
    ours, theirs = order.ours.cents, order.theirs.cents
    if ours == -theirs:
        yield _Part("sign", order.gap)
    if any(ours == theirs * factor or theirs == ours * factor for factor in _SCALES):
        yield _Part("scale", order.gap)
    if abs(order.gap) <= order.leeway:
        yield _Part("rounding", order.gap)


# These judge an order alone, and the first that fits is its cause.
_ORDER_RULES: list[_Rule] = [
    _other_shop,
    _without_id,
    _left_out,
    _on_one_side,
    _repeated,
    _refund,
    _misread,
]

# The next three could fit one order by chance. So each returns only the offers of the cause that
# fits the most of these orders, if that is enough of them.
_Offers = list[tuple[_Order, _Part]]


def _best_pattern(by_detail: Mapping[str, _Offers], fewest: float) -> _Offers:
    def fitting(offers: _Offers) -> int:
        return len({order for order, part in offers if part.cents == order.gap})

    best = max(by_detail.values(), key=fitting, default=[])
    return best if fitting(best) >= max(fewest, _MIN_ORDERS_FOR_PATTERN) else []


def _by_column(orders: list[_Order]) -> _Offers:
    offers: dict[str, _Offers] = defaultdict(list)
    for halves in zip(*(order.halves for order in orders), strict=True):
        side = halves[0].side
        rows = [row for half in halves for row in half.counted]
        for name in side.unused_money_columns():
            values = iter(side.as_money(side.ledger.cells_at(name, rows)).values)
            for order, half in zip(orders, halves, strict=True):
                cents = sum(islice(values, len(half.counted)))
                offers[name] += [(order, _Part("column", part, name)) for part in (cents, -cents)]
    return _best_pattern(offers, len(orders) / 10)


def _by_rate(orders: list[_Order]) -> _Offers:
    ways = {
        "ours = theirs": [(order, order.ours.cents, order.theirs.cents) for order in orders],
        "theirs = ours": [(order, order.theirs.cents, order.ours.cents) for order in orders],
    }
    rates = []
    for formula, amounts in ways.items():
        nearest = Counter(
            (2000 * cents + base) // (2 * base)
            for _, cents, base in amounts
            if abs(base) >= _MIN_CENTS_FOR_RATE
        )
        rates += [(per_mille, formula) for per_mille, _ in nearest.most_common(3) if per_mille > 0]
    offers = {}
    # Of two ways to say one rate, 1.100 is likelier than 0.909, and 1.250 than 0.800.
    for per_mille, formula in sorted(rates, key=lambda rate: (rate[0] % 10 != 0, rate[0] < 1000)):
        bases = {
            order: base
            for order, cents, base in ways[formula]
            if abs(1000 * cents - per_mille * base) <= 1000 * order.leeway
        }
        if _prove_a_rate(bases):
            detail = f"{formula} × {_money(per_mille, 3)}"
            offers[detail] = [(order, _Part("rate", order.gap, detail)) for order in bases]
    return _best_pattern(offers, len(orders) / 10)


def _prove_a_rate(bases: dict[_Order, int]) -> bool:
    """Gaps of a few cents fit some small rate by chance, and so does one flat fee."""
    gaps = {
        base: abs(order.gap)
        for order, base in bases.items()
        if abs(base) >= _MIN_CENTS_FOR_RATE and abs(order.gap) >= 10 * order.leeway
    }
    return len(gaps) >= _MIN_AMOUNTS_FOR_RATE and len(set(gaps.values())) > 1


def _by_value(orders: list[_Order]) -> _Offers:
    offers = defaultdict(list)
    for order in orders:
        for half in order.halves:
            for detail, rows in _split_by_each_column(half.ledger, half.counted):
                offers[detail].append(
                    (order, half.part("value", half.ledger.money(rows), rows, detail))
                )
    return _best_pattern(offers, 0)


def _split_by_each_column(ledger: _Ledger, rows: list[int]) -> Iterator[tuple[str, list[int]]]:
    """Such as "kind=postage" and its rows, where these are only some of the rows."""
    if len(rows) > 1:
        for name in ledger.columns:
            cells = dict(zip(rows, _clean_texts(ledger.cells_at(name, rows)), strict=True))
            for value, some in _group_by(cells.get, rows).items():
                if some != rows:
                    yield f"{name}={value}", some


# ---- Leads, which are hints and no part of the bridge --------------------------------------------

_MAX_LEADS = 5
_MAX_LABELS = 50  # a column with more values holds no labels, so one of them alone says nothing


class _Grouping(NamedTuple):
    """A way to sort a side's rows into groups."""

    by: str
    column: str | None
    values: Sequence[str | None]  # of each row

    def is_telling(self, value: str | None, fate: int) -> bool:
        """Whether it says anything that the gap equals the rows of this value and fate."""
        if self.by == "fate":
            return fate != _COUNTED
        if self.by == "column":
            return fate == _COUNTED
        return bool(value) or (self.by == "value" and fate != _REJECTED)

    def lead(self, value: str | None, shop: str | None, rows: int | None, cents: int) -> _Lead:
        return _Lead(
            by=self.by,
            column=self.column,
            value=value,
            cause=None,
            shop=shop,
            rows=rows,
            amount_cents=cents,
        )


def _groupings(side: _Side) -> Iterator[_Grouping]:
    ledger = side.ledger
    yield _Grouping("drop", None, ledger.files)
    if side.has_shops:
        yield _Grouping("value", side.plan.roles["shop"], side.shops)
    date_column = _likely_date_column(ledger)
    for name in ledger.columns:
        if name == date_column:
            yield _Grouping("day", None, _day_texts(_days_of(ledger)))
        else:
            yield _Grouping("value", name, ledger.labels(name))


def _days_of(ledger: _Ledger) -> list[int]:
    """None at all if there is no column of dates."""
    column = _likely_date_column(ledger)
    return _parse_days(ledger.cells(column), _calendar_of(ledger.plan)).values if column else []


def _likely_date_column(ledger: _Ledger) -> str | None:
    """The one with that role or, failing that, the first that starts with a date."""
    wanted = _column_key(ledger.plan.params["columns"]["date"])
    for name in sorted(ledger.columns, key=lambda name: _column_key(name) != wanted):
        start = ledger.first_cells(name, 1)
        is_number = "".join(start).isdigit() and _column_key(name) != wanted
        if start and not is_number and not _parse_days(start, _calendar_of(ledger.plan)).faults:
            return name
    return None


def _leads_for_lone_orders(side: _Side, orders: list[_Order], shop: str | None) -> list[_Lead]:
    """The groups nine in ten of whose orders only this side has."""
    cause = f"only_{side.name}"
    lone = [order for order in orders if order.parts[0].cause == cause]
    if len(lone) < _MIN_ORDERS_FOR_PATTERN:
        return []
    lone_rows = sorted(row for order in lone for row in order.ours.asked + order.theirs.asked)
    is_other = side.counted_mask(shop)
    for row in lone_rows:
        is_other[row] = False
    leads = []
    for grouping in _groupings(side):
        groups = _group_by(grouping.values.__getitem__, lone_rows)
        sizes = {
            value: len(set(_look_up_all(rows, side.numbers))) for value, rows in groups.items()
        }
        likely = {value for value in sizes if sizes[value] >= _MIN_ORDERS_FOR_PATTERN}
        for step in (97, 1):  # one row in a hundred rules out most groups
            sample = compress(range(0, len(is_other), step), is_other[::step]) if likely else ()
            other_orders = {
                (grouping.values[row], side.numbers[row])
                for row in sample
                if grouping.values[row] in likely
            }
            others = Counter(value for value, _ in other_orders)
            likely = {value for value in likely if 9 * others[value] <= sizes[value]}
        for value in filter(likely.__contains__, groups):
            lead = grouping.lead(value, shop, len(groups[value]), side.ledger.money(groups[value]))
            lead["cause"] = cause
            leads.append(lead | {"orders": sizes[value], "of_orders": sizes[value] + others[value]})
    return sorted(leads, key=lambda lead: -abs(lead["amount_cents"]))[:_MAX_LEADS]


def _leads_from_totals(ours: _Side, report: _Reconciliation) -> list[_Lead]:
    """For the whole, and then for each shop that differs."""
    totals: list[_Json] = [report, *report["shops"]]
    gaps = {total["shop"]: total["delta_cents"] for total in totals if total["delta_cents"]}
    if not gaps:
        return []
    ledger = ours.ledger
    fates = _Grouping("fate", None, _look_up_all(ledger.fates, _FATES))
    leads: list[_Lead] = []
    for grouping in chain([fates], _groupings(ours), [_Grouping("order", None, ledger.ids())]):
        leads += _groups_that_equal(gaps, ledger, grouping, ledger.cents)
    for name in ours.unused_money_columns():
        whole = _Grouping("column", name, [None] * len(ledger.fates))
        leads += _groups_that_equal(gaps, ledger, whole, ours.as_money(ledger.cells(name)).values)
    for shop, gap in gaps.items():
        cents = _money_of(shop, ledger.amounts())
        for by, formula in _ratios_between(cents, cents - gap, ours.counted_mask(shop).count(1)):
            leads.append(_Grouping(by, None, []).lead(formula, shop, None, gap))
    by_shop = _group_by(itemgetter("shop"), leads)
    return [lead for shop in gaps for lead in by_shop.get(shop, [])]


def _groups_that_equal(
    gaps: dict[str | None, int], ledger: _Ledger, grouping: _Grouping, cents: Sequence[int]
) -> Iterator[_Lead]:
    """A group is the rows of one fate with one value, in one shop or in all."""
    by_scope: dict[str | None, dict[Any, list[int]]] = {shop: defaultdict(list) for shop in gaps}
    for shop, value, fate, amount in zip(
        ledger.shops, grouping.values, ledger.fates, cents, strict=True
    ):
        for scope in (None, shop):
            if scope in gaps:
                by_scope[scope][value, fate].append(amount)
    holds_labels = grouping.by != "value" or len(set(grouping.values)) <= _MAX_LABELS
    for scope, groups in by_scope.items():
        leads = [
            grouping.lead(value, scope, len(amounts), sum(amounts)) | {"fate": _FATES[fate]}
            for (value, fate), amounts in groups.items()
            if abs(sum(amounts)) == abs(gaps[scope])
            if grouping.is_telling(value, fate) and (holds_labels or len(amounts) > 1)
        ]
        yield from leads[:_MAX_LEADS]


def _ratios_between(our_cents: int, their_cents: int, rows: int) -> Iterator[tuple[str, str]]:
    """A scale, or else a whole percent, that leads from one total to the other."""
    if our_cents * their_cents <= 0:
        return
    ways = [("ours = theirs", our_cents, their_cents), ("theirs = ours", their_cents, our_cents)]
    for formula, cents, base in sorted(ways, key=lambda way: -abs(way[1])):
        if cents in [base * factor for factor in _SCALES]:
            yield "scale", f"{formula} × {cents // base:,}"
            return
        percent = (200 * cents + base) // (2 * base)
        # Rounding each row moves a total, but the leeway must stay far below one percent.
        leeway = min(rows, max(int(rows**0.5), abs(base) // 400_000), abs(base) // 80_000)
        if percent not in (0, 100) and abs(100 * cents - percent * base) <= 50 + 100 * leeway:
            yield "rate", f"{formula} × {_money(percent, 2)}"
            return


# ==== 13. Explanations ============================================================================
#
# Someone asks where a number came from, or why it changed. In comes a stored run, or two. Out go
# the rows behind the number, its parts by a column, or the difference split into three causes.
#
#     old 100.00   + code 0.00   + inputs 30.00   + params -5.00   = new 125.00
#
# The hard part is that drops, options and code may all have changed at once. So the way from the
# old run to the new is walked in builds that each change one thing, and the steps add up.

# ---- From a number to its rows -------------------------------------------------------------------

_MAX_VALUES_SHOWN = 20


class _DropShare(_NamedHash, _Sum):
    """What one drop adds to the traced number."""

    ledger: NotRequired[dict[str, _Sum]]
    kept_at: NotRequired[str]  # when it was first kept, if it was read from a kept run


class _Group(_Sum):
    column: str
    value: str


class _TraceReport(_Report):
    run_id: str
    created_at: str
    code_sha256: str
    params: _Params
    shop: str | None
    order_id: NotRequired[str]
    totals: _Totals
    inputs: list[_DropShare]
    rows: list[_Row]
    ledger: NotRequired[dict[str, _Sum]]
    groups: NotRequired[list[_Group]]
    events: NotRequired[list[dict[str, Any]]]


def _trace_rows(stored: _StoredRun, question: _Question) -> _TraceReport:
    keeps: _Keeps = "watched" if question.by is None else "all"
    result, findings = _rebuild_as_recorded(stored, question.drops, keeps)
    ledger = result.ledger
    manifest = stored.manifest
    _check_shop_exists(question.shop, ledger.all_shops)
    rows = _rows_asked_about(ledger, question)
    shops = [totals for name, totals in ledger.totals.items() if question.shop in (None, name)]
    report = _TraceReport(
        ok=True,
        findings=findings,
        run_id=manifest["run_id"],
        created_at=manifest["created_at"],
        code_sha256=manifest["code_sha256"],
        params=stored.params,
        shop=question.shop,
        totals=_add_up(_Totals, shops),
        inputs=[],
        rows=[],
    )
    is_whole = question.shop is None and question.order is None
    by_file = _group_by(ledger.files.__getitem__, rows)
    kept_at = manifest["context"].get("kept_at", {})
    for drop in result.drops:
        name = drop.source.name
        its_rows = by_file.get(name, [])
        counted = ledger.counted(ledger.spans[name] if is_whole else its_rows)
        share = _DropShare(
            name=name,
            sha256=drop.input["sha256"],
            rows=len(counted),
            amount_cents=ledger.money(counted),
        )
        if is_whole:
            share["ledger"] = ledger.by_fate(name)
        if name in kept_at:
            share["kept_at"] = kept_at[name]
        report["inputs"].append(share)
        report["rows"] += _describe_rows(drop, its_rows, ledger)
    if is_whole:
        report["ledger"] = ledger.by_fate()
    if question.order is not None:
        report["order_id"] = question.order
        report["totals"] = _totals_of_order(ledger, ledger.counted(rows))
    if question.by is not None:
        counted = ledger.counted(None if is_whole else rows)
        report["groups"] = list(_group_money(ledger, counted, question.by))
    if question.openlineage:
        report["events"] = _openlineage_events(stored, result)
    return report


def _rows_asked_about(ledger: _Ledger, question: _Question) -> list[int]:
    """An order's or a shop's rows or, for neither, the rejected ones. A report can have all."""
    if question.order is not None:
        in_any_shop = _indexes_of({question.order} - {""}, ledger.ids())
        if rows := [row for row in in_any_shop if question.shop in (None, ledger.shops[row])]:
            return rows
        raise _data_error("unknown_order", f"no row has the order {_quote(question.order)}")
    if question.shop is not None:
        return list(_indexes_of({question.shop}, ledger.shops))
    if question.all and question.report:
        return list(range(len(ledger.fates)))
    return _places_of(_REJECTED, ledger.fates)


def _describe_rows(drop: _Drop, rows: list[int], ledger: _Ledger) -> list[_Row]:
    """Where --let makes the amount, each row also shows the cells behind it."""
    described = sorted(map(ledger.row, rows), key=itemgetter("line"))
    plan = ledger.plan
    if rows and any(map(plan.computes, plan.addends)):
        table = _reread_table(drop, plan)
        columns = {name: table.column(name) for name in plan.amount.columns}
        for row in described:
            if row["fate"] != "rejected":
                at = bisect_left(table.lines, row["line"])
                row["cells"] = {name: _clean_text(cells[at]) for name, cells in columns.items()}
    return described


def _totals_of_order(ledger: _Ledger, counted: list[int]) -> _Totals:
    return _Totals(
        orders=len(set(_look_up_all(counted, ledger.shops))),
        qty=sum(_look_up_all(counted, ledger.qtys)),
        amount_cents=ledger.money(counted),
    )


def _group_money(ledger: _Ledger, rows: list[int], by: str) -> Iterator[_Group]:
    for column in ledger.columns if by == "*" else [by]:
        labels = ledger.labels(column) if by == "*" else _labels_by(by, ledger, "the")
        if by != "*" or 2 <= len(set(_look_up_all(rows, labels))) <= _MAX_VALUES_SHOWN:
            for value, total in ledger.sums_by(labels, rows).items():
                yield _Group(column=column, value=value, **total)


def _check_shop_exists(shop: str | None, shops: set[str]) -> None:
    if shop is not None and shop not in shops:
        cause = (
            f"there is no shop {_quote(shop)}; there are {_quote_list(sorted(shops), 20) or 'none'}"
        )
        raise _data_error("unknown_shop", cause)


def _labels_by(by: str, ledger: _Ledger, whose: str) -> list[str]:
    """What --by takes from each row: a column's cell, or the day."""
    columns = ledger.plan.params["columns"]
    if by == "order_id" or _column_key(by) == _column_key(columns["order_id"]):
        return ledger.ids()
    names = [columns["date"], by] if by == "date" else [by, columns.get(by, "")]
    column = next(filter(ledger.has_column, names), None)
    if column is None:
        remedy = "; --column date=NAME names one" if by == "date" else ""
        found = _quote_list(_distinct([*ledger.plan.required, *ledger.columns]), 80)
        raise _usage_error(
            f"--by {by}: {whose} drops have no such column{remedy}. They have {found}"
        )
    if by != "date":
        return ledger.labels(column)
    cells = ledger.cells(column)
    days = _parse_days(cells, _calendar_of(ledger.plan))
    for row in ledger.counted(days.faults):
        place = ledger.row(row)
        cause = f"--by date: {column} {_quote(cells[row])} {days.faults[row]}"
        if whose != "their":
            cause += ". An output is read under its recorded options, so others take a new run"
        if whose != "the" or cells[row].strip():  # a blank is a group, but can match no day
            raise _cannot_run("usage", cause, place["file"], place["line"])
    return _day_texts(days.values)


# ---- From a difference between two runs to its causes --------------------------------------------


class _OrderChange(TypedDict):
    order_id: str
    delta_cents: int
    before: list[_Row]
    after: list[_Row]


class _ComparedRun(TypedDict):
    run_id: str
    params: _Params
    inputs: list[_NamedHash]
    amount_cents: int


class _Difference(_Report):
    shop: str | None
    old: _ComparedRun
    new: _ComparedRun
    delta_cents: int
    causes: dict[str, int]
    shops: list[_ShopChange]
    orders: list[_OrderChange]


def _explain_difference(old: _StoredRun, new: _StoredRun, question: _Question) -> _Difference:
    shop = question.shop
    drops = question.drops
    if old.params["decimals"] != new.params["decimals"]:
        raise _incomparable(old, new, "their money is in different units", [])
    old_sources, findings = _recorded_sources(old, drops if _moved_along(old, new) else None)
    new_sources, new_findings = _recorded_sources(new, drops)

    old_run, new_drops, new_run = walk = _walk_between(old, old_sources, new, new_sources)
    old_amounts = _recorded_amounts(old, old_run)
    new_amounts = _recorded_amounts(new, new_run)
    if old_amounts is None or new_amounts is None:
        cause = "an output changed while this command was reading it; try again"
        raise _data_error("output_edited", cause)
    rebuilt_shops = (name for stage in walk for name in stage.ledger.all_shops)
    _check_shop_exists(shop, {*old_amounts, *new_amounts, *rebuilt_shops})

    stages = [old_amounts, *(stage.ledger.amounts() for stage in walk), new_amounts]
    old_total, before, between, after, new_total = (_money_of(shop, stage) for stage in stages)
    return _Difference(
        ok=True,
        findings=_without_repeats(findings + new_findings),
        shop=shop,
        old=_compared_run(old, old_total),
        new=_compared_run(new, new_total),
        delta_cents=new_total - old_total,
        causes={
            "code": (before - old_total) + (new_total - after),
            "inputs": between - before,
            "params": after - between,
        },
        shops=_shop_changes(old_amounts, new_amounts, shop),
        orders=_order_changes(old_run, new_drops, shop),
    )


def _compared_run(stored: _StoredRun, cents: int) -> _ComparedRun:
    return _ComparedRun(
        run_id=stored.manifest["run_id"],
        params=stored.params,
        inputs=_named_hashes(stored.manifest["inputs"]),
        amount_cents=cents,
    )


def _moved_along(old: _StoredRun, new: _StoredRun) -> bool:
    """Whether --drops, which says where the new run's drops are, speaks for the old run too."""
    folder = old.source_folder()
    return not os.path.isdir(folder) or _is_same_path(folder, new.source_folder())


def _walk_between(
    old: _StoredRun, old_sources: list[_Source], new: _StoredRun, new_sources: list[_Source]
) -> list[_Result]:
    """Under today's code: the old run, the new drops under the old options, and the new run."""
    old_run = _build(old_sources, _make_plan(old.params))
    _raise_if_stopped(old_run.findings)

    new_drops = old_run if new_sources == old_sources else _build(new_sources, old_run.plan)
    if stops := _stops(new_drops.findings):
        raise _incomparable(old, new, "the new drops cannot be read under the old options", stops)

    new_run = new_drops if new.params == old.params else _build(new_sources, _make_plan(new.params))
    _raise_if_stopped(new_run.findings)
    return [old_run, new_drops, new_run]


def _incomparable(
    old: _StoredRun, new: _StoredRun, why: str, findings: list[Finding]
) -> LineageError:
    changes = _describe_option_changes(old.params, new.params)
    cause = f"these runs cannot be compared: {why} ({changes})"
    return LineageError([*findings, _finding("incomparable", "stop", cause)], exit_code=2)


def _order_changes(before: _Result, after: _Result, shop: str | None) -> list[_OrderChange]:
    """The orders whose counted money differs in some shop, largest difference first."""
    hashes = _id_hashes_in_changed_drops(before, after)
    old, new = before.ledger, after.ledger
    old_orders, new_orders = _orders_with_hashes(old, hashes), _orders_with_hashes(new, hashes)
    changes = []
    for order_id in old_orders | new_orders:
        old_rows = old_orders.get(order_id, [])
        new_rows = new_orders.get(order_id, [])
        moves: Counter[str] = Counter()
        for row in old.counted(old_rows):
            moves[old.shops[row]] -= old.cents[row]
        for row in new.counted(new_rows):
            moves[new.shops[row]] += new.cents[row]
        if any(cents for name, cents in moves.items() if shop in (None, name)):
            change = _OrderChange(
                order_id=order_id,
                delta_cents=_money_of(shop, moves),
                before=list(map(old.row, old_rows)),
                after=list(map(new.row, new_rows)),
            )
            changes.append(change)
    return _largest_first(changes, then_by="order_id")


def _orders_with_hashes(ledger: _Ledger, hashes: set[int]) -> dict[str, list[int]]:
    rows = _indexes_of(hashes, chain.from_iterable(part.id_hashes for part in ledger.parts))
    return _group_by(ledger.id_at, (row for row in rows if ledger.fates[row] != _REJECTED))


def _id_hashes_in_changed_drops(before: _Result, after: _Result) -> set[int]:
    """An order that is only in drops that both runs share, in the same order, cannot differ."""

    def identify(drop: _Drop) -> object:
        if drop.has_merged_cells:  # which may give other rows from the same bytes
            return id(drop)
        name = drop.source.name if before.plan.fills_with(*_NAMING_WORDS) else ""
        return drop.source.sha256, name

    old = list(map(identify, before.drops))
    new = list(map(identify, after.drops))
    shared = set(old) & set(new)
    if [drop for drop in old if drop in shared] != [drop for drop in new if drop in shared]:
        shared = set()
    changed = [drop for drop in before.drops + after.drops if identify(drop) not in shared]
    return {code for drop in changed for rows in drop.parts for code in rows.id_hashes}


# ---- A run as OpenLineage events -----------------------------------------------------------------

_PRODUCER = f"urn:lineage-py:{__version__}"
_FACET_SCHEMAS = {
    "version": ("1-0-1", "DatasetVersionDatasetFacet"),
    "inputStatistics": ("1-0-0", "InputStatisticsInputDatasetFacet"),
    "outputStatistics": ("1-0-2", "OutputStatisticsOutputDatasetFacet"),
    "schema": ("1-2-0", "SchemaDatasetFacet"),
    "columnLineage": ("1-2-0", "ColumnLineageDatasetFacet"),
    "executionParameters": ("1-0-0", "ExecutionParametersRunFacet"),
}


def _openlineage_events(stored: _StoredRun, result: _Result) -> list[dict[str, Any]]:
    import uuid

    manifest = stored.manifest
    settings = {"run_id": manifest["run_id"], "code_sha256": manifest["code_sha256"]}
    parameters = [
        {"key": key, "value": value if isinstance(value, str) else _json_text(value)}
        for key, value in {**settings, **stored.params}.items()
    ]
    urn = f"urn:lineage-py:run:{manifest['run_id']}:{manifest['created_at']}"
    inputs = [
        _dataset(_resolve_name(stored.source_folder(), entry["name"]), entry, "input")
        for entry in result.inputs()
    ]
    event = {
        "eventTime": manifest["created_at"],
        "producer": _PRODUCER,
        "schemaURL": "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent",
        "run": {
            "runId": str(uuid.uuid5(uuid.NAMESPACE_URL, urn)),
            "facets": _facet("executionParameters", parameters=parameters),
        },
        "job": {"namespace": "lineage.py", "name": manifest["output"]["name"]},
        "inputs": inputs,
        "outputs": list(_written_datasets(stored, result, [dataset["name"] for dataset in inputs])),
    }
    return [{"eventType": state, **event} for state in ("START", "COMPLETE")]


def _written_datasets(
    stored: _StoredRun, result: _Result, input_names: list[str]
) -> Iterator[_Json]:
    def input_fields(edges: Sequence[_Edge], output: str) -> list[_Json]:
        """Each drop's columns that feed the output, under the names that the drop gives them."""
        ways = _group_by(attrgetter("input"), (edge for edge in edges if edge.output == output))
        return [
            {
                "namespace": "file",
                "name": input_name,
                "field": name_in_file,
                "transformations": list(map(_transformation, ways[name])),
            }
            for input_name, drop in zip(input_names, result.drops, strict=True)
            for name in sorted(ways)
            for name_in_file in drop.names_in_file[name]
        ]

    def describe(
        path: str, entry: _Output, schema: list[_Json], edges: Sequence[_Edge], **more: Any
    ) -> _Json:
        names = map(itemgetter("name"), schema)
        fields = {name: {"inputFields": input_fields(edges, name)} for name in names}
        dataset = _dataset(path, entry, "output")
        dataset["facets"] |= _facet("schema", fields=schema)
        dataset["facets"] |= _facet("columnLineage", fields=fields, **more)
        return dataset

    entry = _describe_output("", result.output, len(result.ledger.totals))
    schema: list[_Json] = [
        {"name": name, "type": "string" if name == "shop" else "integer"}
        for name in _OUTPUT_COLUMNS
    ]
    edges = result.plan.edges
    yield describe(
        stored.output_path, entry, schema, edges, dataset=input_fields(edges, _EVERY_ROW)
    )
    if "conformed" in stored.manifest:
        entry = stored.manifest["conformed"]
        schema = list(map(_schema_field, _contract_fields(stored.params["contract"])))
        edges = [_Edge(field["name"], field["name"], "TRANSFORMATION") for field in schema]
        yield describe(stored.path_of(entry["name"]), entry, schema, edges)


def _transformation(edge: _Edge) -> _Json:
    is_direct = edge.how in ("IDENTITY", "TRANSFORMATION", "AGGREGATION")
    return {"type": "DIRECT" if is_direct else "INDIRECT", "subtype": edge.how}


def _schema_field(field: _Field) -> _Json:
    described = {"name": field["name"], "type": _field_type(field).removesuffix("_ntz")}
    parts = list(map(_schema_field, field.get("fields", [])))
    return {**described, "fields": parts} if parts else described


def _dataset(path: str, entry: _Output, side: Literal["input", "output"]) -> dict[str, Any]:
    return {
        "namespace": "file",
        "name": _path_to_text(os.path.abspath(path)).replace(os.sep, "/"),
        "facets": _facet("version", datasetVersion=entry["sha256"]),
        f"{side}Facets": _facet(
            f"{side}Statistics", rowCount=entry["rows"], size=entry["bytes"], fileCount=1
        ),
    }


def _facet(key: str, **content: Any) -> dict[str, Any]:
    version, schema = _FACET_SCHEMAS[key]
    url = f"https://openlineage.io/spec/facets/{version}/{schema}.json#/$defs/{schema}"
    return {key: {"_producer": _PRODUCER, "_schemaURL": url, **content}}


# ==== 14. Experiments =============================================================================
#
# A manifest declares which input columns feed which output columns, but a declaration can be wrong.
# In come drops and a plan. Out goes what was measured: each column is disturbed in turn, the real
# rows and ledger are made again, and the outputs that moved are noted.
#
#     shift the values of `fee`   ->   amount_cents moves   ->   fee feeds amount_cents
#
# The hard part is a column that decides which rows count, since it then moves every output. Such an
# experiment shows only that the column is a filter, and is repeated on the counted rows alone.


class _Outcome(NamedTuple):
    fates: bytearray
    outputs: dict[str, list[Any]]  # each output column, sorted, since rows may change places


class _Trial(NamedTuple):
    """What came of disturbing one column in one way."""

    experiment: str
    moved: list[str]  # the output columns
    crosses_filter: bool

    @staticmethod
    def between(before: _Outcome, after: _Outcome, experiment: str) -> _Trial:
        moved = [name for name in _OUTPUT_COLUMNS if before.outputs[name] != after.outputs[name]]
        changes = set(zip(before.fates, after.fates, strict=True))
        crosses = any(fates.count(_COUNTED) == 1 and _SUPERSEDED not in fates for fates in changes)
        return _Trial(experiment, moved, crosses)


class _Effect(TypedDict):
    input: str
    output: str
    experiment: str


class _ProbeReport(_Report):
    rows: int
    total_rows: int
    measured: dict[str, list[str]]
    row_filters: list[str]
    moves: dict[str, list[str]]  # every output column that an input moves, through filters too
    evidence: list[_Effect]
    unused: list[str]
    undeclared: list[list[str]]
    unconfirmed: list[list[str]]
    contract: NotRequired[str]


def _probe_subject(
    paths: list[str], drops: _Path | None, options: dict[str, Any]
) -> tuple[list[_Source], _Plan, list[Finding]]:
    """What to probe: a run as it was recorded, or drops under the given options."""
    if _names_one_run(paths):
        if options:
            raise _usage_error(
                "an output is probed under its recorded options; to try others, name the drops"
            )
        stored = _load_run(paths[0])
        sources, findings = _recorded_sources(stored, drops)
        return sources, stored.plan(), findings
    if drops is not None:
        raise _usage_error("--drops goes with an output; name the drops themselves as PATH")
    settings = _settle_options(options)
    batch = _find_drops(paths, settings)
    return batch.sources, _make_plan(settings.params), batch.findings


class _Bench:
    """Evenly spaced rows of all drops, in run order, as they are after the fills."""

    def __init__(self, result: _Result, most_rows: int) -> None:
        self.plan = plan = result.plan
        self.total_rows = len(result.ledger.fates) - result.ledger.fates.count(_REJECTED)
        self.rows = min(most_rows or self.total_rows, self.total_rows)
        self.names = {_column_key(name): name for name in reversed(plan.needed)}
        self.columns: dict[str, list[str]] = defaultdict(lambda: [_ABSENT] * self.rows)
        self.drops: dict[str, range] = {}
        self.columns_read: set[str] = set()
        picks = [step * self.total_rows // self.rows for step in range(self.rows)]
        start = 0
        for drop in result.drops:
            table = _reread_table(drop, plan)
            first, last = bisect_left(picks, start), bisect_left(picks, start + len(table.lines))
            for name in table.names_other_than(plan.needed):
                self.names.setdefault(_column_key(name), name)
            for name in self.names.values():
                cells = table.column(name)
                self.columns[name][first:last] = [cells[pick - start] for pick in picks[first:last]]
            self.drops[table.file] = range(first, last)
            start += len(table.lines)

    def outcome(self, replaced: dict[str, list[str]]) -> _Outcome | None:
        """None if a row is bad."""
        parts = []
        for file, lines in self.drops.items():
            table = _Table(
                file, self.names, partial(self._cells, replaced, lines), lines, {}, [], {}
            )
            try:
                parts += _parse_rows(table, self.plan)[0]
            except (ValueError, ArithmeticError):  # how an edited rule may refuse a cell
                return None
            if _REJECTED in parts[-1].fates:
                return None
        ledger = _Ledger(self.plan, parts)
        shops: list[Any] = [{"shop": shop, **totals} for shop, totals in ledger.totals.items()]
        outputs = {output: sorted(shop[output] for shop in shops) for output in _OUTPUT_COLUMNS}
        return _Outcome(ledger.fates, outputs)

    def _cells(self, replaced: dict[str, list[str]], lines: range, key: str) -> list[str]:
        name = self.names[key]
        self.columns_read.add(name)
        return replaced.get(name, self.columns[name])[lines.start : lines.stop]


def _run_experiments(bench: _Bench) -> dict[str, list[_Trial]]:
    """Disturb each column in turn, knowing nothing of its role."""
    trials: dict[str, list[_Trial]] = {name: [] for name in sorted(bench.columns)}
    plain = bench.outcome({})
    if not plain or not bench.rows:
        return trials
    backgrounds: list[dict[str, list[str]]] = [{}]
    # One shop could never show that a column decides which shops there are.
    if len(plain.outputs["shop"]) == 1 and bench.plan.params["duplicates"] != "sum":
        for name in bench.plan.term(bench.plan.roles["shop"]).columns:
            backgrounds.append({bench.names[_column_key(name)]: _distinct_cells(bench.rows)})
    names = sorted(bench.columns_read)  # a column that the code never asked for can move nothing
    for background in backgrounds:
        baseline = bench.outcome(background)
        for number, name in enumerate(names, 1):
            _show_progress("probing column", number, len(names))
            if baseline and name not in background:
                trials[name] += _experiment_on(name, bench, baseline, background)
    return trials


def _distinct_cells(size: int) -> list[str]:
    return [f"{number}000000000" for number in range(1, size + 1)]


def _experiment_on(
    name: str, bench: _Bench, baseline: _Outcome, background: dict[str, list[str]]
) -> Iterator[_Trial]:
    cells = bench.columns[name]
    setting = ", with a shop for each row" if background else ""
    for experiment, disturbed in _disturbances(cells, baseline, bench.plan):
        if disturbed == cells or not (outcome := bench.outcome(background | {name: disturbed})):
            continue
        trial = _Trial.between(baseline, outcome, experiment + setting)
        yield trial
        if trial.crosses_filter:
            rows = zip(baseline.fates, disturbed, cells, strict=True)
            in_counted_rows = [new if fate == _COUNTED else old for fate, new, old in rows]
            if outcome := bench.outcome(background | {name: in_counted_rows}):
                yield _Trial.between(
                    baseline, outcome, f"{experiment}, in the counted rows{setting}"
                )


def _disturbances(
    cells: list[str], baseline: _Outcome, plan: _Plan
) -> Iterator[tuple[str, list[str]]]:
    counted = _places_of(_COUNTED, baseline.fates)
    shifted = list(cells)
    for index, next_index in pairwise(counted + counted[:1]):
        shifted[index] = cells[next_index]
    yield "shift the counted rows' values", shifted
    yield "make all equal", [cells[counted[0] if counted else 0]] * len(cells)
    yield "make all distinct", _distinct_cells(len(cells))
    yield "push numbers far down", ["-1000000000000"] * len(cells)
    terms = [*plan.made.values(), *(row_filter.leaves_out for row_filter in plan.filters)]
    trials = {leaf.value for term in terms for leaf in term.leaves if leaf.kind == "text"}
    if plan.params["period"]:
        trials |= {_TypedDate(plan.params["period"][0]), _TypedDate("0001-01-01")}
    for cell in sorted(trials):
        yield f"write in {_quote(cell)}", [cell] * len(cells)


def _compare_with_declared(bench: _Bench, findings: list[Finding]) -> _ProbeReport:
    trials = _run_experiments(bench)
    first_experiments = {
        (name, output): trial.experiment
        for name in trials
        for trial in reversed(trials[name])
        for output in ([_EVERY_ROW] if trial.crosses_filter else trial.moved)
    }
    measured = set(first_experiments)
    declared = {(bench.names[_column_key(edge.input)], edge.output) for edge in bench.plan.edges}
    undeclared = sorted(map(list, measured - declared))
    unconfirmed = sorted(map(list, declared - measured))
    return _ProbeReport(
        ok=not undeclared,
        findings=[*findings, *_find_disagreements(undeclared, unconfirmed)],
        rows=bench.rows,
        total_rows=bench.total_rows,
        measured={output: _inputs_feeding(measured, output) for output in _OUTPUT_COLUMNS},
        row_filters=_inputs_feeding(measured, _EVERY_ROW),
        moves={
            name: [
                out for out in _OUTPUT_COLUMNS if any(out in trial.moved for trial in trials[name])
            ]
            for name in trials
        },
        evidence=[
            _Effect(input=name, output=output, experiment=experiment)
            for (name, output), experiment in sorted(first_experiments.items())
        ],
        unused=sorted(trials.keys() - {name for name, _ in measured}),
        undeclared=undeclared,
        unconfirmed=unconfirmed,
    )


def _find_disagreements(
    undeclared: list[list[str]], unconfirmed: list[list[str]]
) -> Iterator[Finding]:
    def claim(name: str, output: str) -> str:
        effect = "decides which rows count" if output == _EVERY_ROW else f"feeds {output}"
        return f"{_quote(name)} {effect}"

    for name, output in undeclared:
        cause = f"{claim(name, output)}, but the code does not declare that"
        yield _finding("undeclared", "stop", cause, column=name)
    if unconfirmed:
        claims = ", ".join(starmap(claim, unconfirmed))
        cause = f"these rows could not show all that the code declares: {claims}"
        yield _finding("unconfirmed", "note", cause)


# ---- A contract drafted from drops ---------------------------------------------------------------

_MIN_ROWS_FOR_RULES = 20
_MAX_ALLOWED_VALUES = 20
_MIN_ROWS_PER_ALLOWED_VALUE = 5
_MEDIAN_LEEWAY = 5  # room for an ordinary day, and not for a hundredfold one
_ROW_COUNT_LEEWAY = 10


def _draft_contract(result: _Result, probed: _ProbeReport) -> tuple[str, list[Finding]]:
    """A contract that these drops pass, as TOML, and a note of the rules that they cannot give."""
    plan = result.plan
    fields = {effect["input"]: _draft_field(effect["input"], plan) for effect in probed["evidence"]}
    row_counts, medians = _fit_fields_to_drops(fields, result)
    rows = sum(row_counts)
    left_out = _why_no_median(rows, medians)

    tables: list[tuple[str, _Json]] = [("[[required_columns]]", field) for field in fields.values()]
    if rows >= _MIN_ROWS_FOR_RULES:
        fewest, most = min(row_counts) // _ROW_COUNT_LEEWAY, max(row_counts) * _ROW_COUNT_LEEWAY
        tables.append(("[row_count]", {"daily_min": fewest, "daily_max": most}))
    if not left_out and (amount := _drafted_amount(fields, plan)):
        ends = (min(medians) / _MEDIAN_LEEWAY, max(medians) * _MEDIAN_LEEWAY)
        amount["median"] = [f"{float(end):.3g}" for end in ends]
        if any(_has_unusual_shop(_reread_table(drop, plan), amount, plan) for drop in result.drops):
            tables.append(("[on_change]", {"shop_unit": "pass"}))

    notes = []
    lines = [f"# Drafted from {_plural(rows, 'row')}. Review it, and add an owner."]
    if left_out:
        notes.append(_finding("rule_left_out", "note", left_out))
        lines.append(f"# {left_out}")
    lines.append(_toml_line("known_columns", probed["unused"]))
    for heading, content in tables:
        lines += ["", heading]
        lines += [_toml_line(key, value) for key, value in content.items() if value != []]
    return "\n".join(lines) + "\n", notes


def _fit_fields_to_drops(fields: dict[str, _Field], result: _Result) -> tuple[list[int], list[Any]]:
    """Also returns the drops' numbers of rows, and their median amounts."""
    plan = result.plan
    filtered = fields.keys() & {*plan.params["exclude"], *plan.params["only"]}
    labels: dict[str, set[Any]] = {
        name: set() for name in filtered.difference(plan.roles.values(), plan.addends)
    }
    row_counts = []
    medians = []
    for drop in result.drops:
        table = _reread_table(drop, plan)
        row_counts.append(len(table.lines))
        for name, values in labels.items():
            values.update(_cast_column(table, name, fields[name], plan)[0])
        if plan.params["let"] or plan.params["where"]:  # a formula may spare cells that do not fit
            for name, field in fields.items():
                _, breaches = _cast_column(table, name, field, plan)
                if breaches:
                    field.update({"type": "string", "nullable": True})
        if amount := _drafted_amount(fields, plan):
            amounts, _ = _cast_column(table, amount["name"], amount, plan)
            if present := [value for value in amounts if value is not None]:
                medians.append(_exact_median(present))
    for name, values in labels.items():
        _draft_label_rules(fields[name], values, sum(row_counts), plan)
    return row_counts, medians


def _drafted_amount(fields: dict[str, _Field], plan: _Plan) -> _Field | None:
    field = fields.get(plan.money_columns[0])
    return field if field and field["type"] == "decimal" else None


def _draft_field(name: str, plan: _Plan) -> _Field:
    types = {plan.roles.get("qty"): "integer"} | dict.fromkeys(plan.money_columns, "decimal")
    keys = plan.keys_of(name)
    blank_is_zero = name in plan.addends and len(plan.addends) > 1
    return _Field(
        name=name,
        type=types.get(name, "string"),
        nullable=blank_is_zero or name not in plan.roles.values(),
        aliases=[key for key in keys[1:] if key.lstrip("_") != keys[0].lstrip("_")],
    )


def _has_unusual_shop(table: _Table, field: _Field, plan: _Plan) -> bool:
    amounts, _ = _cast_column(table, field["name"], field, plan)
    return any(_check_shop_medians(table, amounts, field, plan))


def _draft_label_rules(field: _Field, values: set[Any], rows: int, plan: _Plan) -> None:
    has_enough_rows = rows >= _MIN_ROWS_FOR_RULES
    field["nullable"] = None in values or not has_enough_rows
    labels = values - {None}
    most_labels = min(rows // _MIN_ROWS_PER_ALLOWED_VALUE, _MAX_ALLOWED_VALUES)
    if has_enough_rows and 0 < len(labels) <= most_labels:
        field["allowed"] = sorted(labels.union(plan.params["exclude"].get(field["name"], [])))


def _why_no_median(rows: int, medians: list[Any]) -> str | None:
    if rows < _MIN_ROWS_FOR_RULES:
        return (
            "The draft has no median, allowed or row_count rule: "
            f"too few rows ({rows}, where they need {_MIN_ROWS_FOR_RULES})."
        )
    if medians and 0 < _MEDIAN_LEEWAY * max(medians) < 99 * min(medians):
        return None
    return (
        "The draft has no median, so a change of unit would pass: "
        "the drops' medians are unknown, not positive, or too far apart."
    )


def _toml_line(key: str, value: Any) -> str:
    if key == "median":
        low, high = map(float, value)
        return f"{key} = [{low:.12g}, {high:.12g}]"
    chars = (char if char.isprintable() else f"\\U{ord(char):08x}" for char in _json_text(value))
    return f"{key} = {''.join(chars)}"


# ==== 15. Evidence ================================================================================
#
# Months later, a run's drops may have been moved, zipped or overwritten. In comes a stored run. Out
# go its drops' bytes, wherever they are now, and for verify five checks and a verdict.
#
#     orders.csv   recorded 3f2a...   today 91bc...   ->   modified, +30.00; the kept copy is used
#
# The hard part is to trust nothing but hashes. Names, sizes and times only say where to look, and
# the code in a kept run is never executed.

# ---- Finding a stored run's drops again ----------------------------------------------------------


class _Whereabouts(NamedTuple):
    """What has become of a recorded drop."""

    input: _Input
    status: Literal["ok", "modified", "renamed", "missing"]
    today: _Source | None  # the file that stands for it now
    recorded: _Source | None  # a file that holds the recorded bytes


class _Evidence(NamedTuple):
    folder: str
    drops: list[_Whereabouts]

    def todays_sources(self) -> list[_Source]:
        return [drop.today for drop in self.drops if drop.today]

    def is_complete(self) -> bool:
        return all(drop.recorded for drop in self.drops)

    def best_sources(self) -> list[_Source]:
        """The recorded bytes if all of them can be had, and otherwise today's."""
        recorded = [drop.recorded for drop in self.drops if drop.recorded]
        return recorded if self.is_complete() else self.todays_sources()


def _gather_evidence(stored: _StoredRun, drops: _Path | None) -> _Evidence:
    """Hash what stands in each recorded drop's place, and seek the bytes that are not there."""
    folder = stored.source_folder() if drops is None else os.fspath(drops)
    if drops is not None and not os.path.isdir(folder):
        raise _usage_error("is no folder; --drops names the folder where the drops are now", folder)
    inputs = stored.manifest["inputs"]
    places = [_resolve_name(folder, entry["name"]) for entry in inputs]
    taken = set(map(os.path.normpath, places))
    parents = _distinct(map(os.path.dirname, places))
    nearby = chain(chain.from_iterable(map(_files_in, parents)), _files_below(folder))
    others = _FilesByHash(path for path in nearby if path not in taken)
    home = stored.kept_folder()
    kept = _FilesByHash(_files_below(os.path.join(home, "drops")) if home else [])

    found = []
    for entry, path in zip(inputs, places, strict=True):
        today = _Source(entry["name"], path, _hash_at(path))
        if today.sha256 == entry["sha256"]:
            drop = _Whereabouts(entry, "ok", today, today)
        elif today.sha256:
            drop = _Whereabouts(entry, "modified", today, kept.find(entry) or others.find(entry))
        elif renamed := others.take(entry):
            drop = _Whereabouts(entry, "renamed", renamed, renamed)
        else:
            drop = _Whereabouts(entry, "missing", None, kept.find(entry))
        found.append(drop)
        _show_progress("hashing drop", len(found), len(inputs))
    return _Evidence(folder, found)


def _recorded_sources(
    stored: _StoredRun, drops: _Path | None
) -> tuple[list[_Source], list[Finding]]:
    """The recorded bytes of a run's drops. Raises unless they and the run's files are sound."""
    evidence = _gather_evidence(stored, drops)
    findings = [
        *_check_run_id(stored),
        *_check_code(stored, "note"),
        *_check_inputs(stored, evidence, "warn", {}),
        *_check_output_file(stored),
    ]
    if _stops(findings):
        cause = "there is no answer without the recorded bytes; `verify` shows what has changed"
        findings.append(_finding("not_as_recorded", "stop", cause, stored.output_path))
        raise LineageError(findings)
    return evidence.best_sources(), findings


def _rebuild_as_recorded(
    stored: _StoredRun, drops: _Path | None, keeps: _Keeps
) -> tuple[_Result, list[Finding]]:
    """The result behind a stored output. Raises unless it gives that very output."""
    sources, findings = _recorded_sources(stored, drops)
    result = _build(sources, stored.plan()._replace(keeps=keeps))
    _raise_if_stopped(result.findings)
    if not stored.wrote(result.output):
        cause = f"this code does not rebuild it{_both_totals(stored, result)}"
        raise LineageError(
            [*findings, _finding("rebuild_differs", "stop", cause, stored.output_path)]
        )
    return result, findings


def _both_totals(stored: _StoredRun, rebuilt: _Result) -> str:
    money = rebuilt.plan.money
    text = (
        f": the recorded total is {money(stored.cents_of('counted'))}, "
        f"the rebuilt one {money(rebuilt.ledger.total())}"
    )
    if not stored.was_made_by_this_code():
        text += ", and the code has changed"
    if recorded := stored.read_amounts():
        text += _describe_changes(recorded, rebuilt.ledger.amounts(), rebuilt.plan)
    return text


def _rebuild(stored: _StoredRun, evidence: _Evidence) -> _Result:
    task: _Task = "conform" if "conformed" in stored.manifest else "check"
    return _build(evidence.best_sources(), stored.plan(), task)


# ---- How far the money has moved since a run -----------------------------------------------------


class _ShopChange(TypedDict):
    shop: str
    delta_cents: int


class _Drift(NamedTuple):
    """Today's drops minus the record."""

    by_drop: dict[str, int | None]  # of the changed ones; None for one that can no longer be read
    by_shop: list[_ShopChange]
    by_fate: dict[str, int]  # where the money is not counted
    new_errors: list[Finding]  # in today's drops, and not in the rebuild


def _measure_drift(stored: _StoredRun, evidence: _Evidence, rebuilt: _Result) -> _Drift:
    changed = [drop.input for drop in evidence.drops if drop.status in ("modified", "missing")]
    today = rebuilt
    if (changed and evidence.is_complete()) or _stops(rebuilt.findings):
        # Without the contract, so that a drop that now breaks it still shows how its money moved.
        today = _build(evidence.todays_sources(), rebuilt.plan, "sum")
    errors = _stops(today.findings)
    unreadable = {error["file"] for error in errors}
    amounts = {entry["name"]: entry["amount_cents"] for entry in today.inputs()}
    by_drop = {}
    for entry in changed:
        name = entry["name"]
        by_drop[name] = None if name in unreadable else amounts.get(name, 0) - entry["amount_cents"]
    if errors:
        known = {finding["message"] for finding in rebuilt.findings}
        return _Drift(by_drop, [], {}, [error for error in errors if error["message"] not in known])

    before = _recorded_amounts(stored, rebuilt)
    by_shop = [] if before is None else _shop_changes(before, today.ledger.amounts())
    by_fate = {
        fate: cents
        for fate, total in today.ledger.by_fate().items()
        if changed
        and fate != "counted"
        and (cents := total["amount_cents"] - stored.cents_of(fate))
    }
    return _Drift(by_drop, by_shop, by_fate, [])


def _recorded_amounts(stored: _StoredRun, rebuilt: _Result) -> dict[str, int] | None:
    """Each shop's money in the recorded output, if those bytes can still be had."""
    return rebuilt.ledger.amounts() if stored.wrote(rebuilt.output) else stored.read_amounts()


def _shop_changes(
    before: Mapping[str, int], after: Mapping[str, int], only: str | None = None
) -> list[_ShopChange]:
    """The shops whose money differs, largest difference first."""
    shops = {*before, *after} if only is None else [only]
    deltas = {shop: after.get(shop, 0) - before.get(shop, 0) for shop in shops}
    changes = [_ShopChange(shop=shop, delta_cents=delta) for shop, delta in deltas.items() if delta]
    return _largest_first(changes, then_by="shop")


_Change = TypeVar("_Change", bound=_Json)


def _largest_first(changes: list[_Change], then_by: str) -> list[_Change]:
    return sorted(changes, key=lambda change: (-abs(change["delta_cents"]), change[then_by]))


# ---- The five checks. Each yields what is wrong, and so nothing if all is well -------------------


def _check_manifest(stored: _StoredRun, evidence: _Evidence, rebuilt: _Result) -> Iterator[Finding]:
    edits = list(_check_run_id(stored))
    yield from edits
    if not edits and evidence.is_complete():
        yield from _check_figures(stored, rebuilt)


def _check_run_id(stored: _StoredRun) -> Iterator[Finding]:
    if _compute_run_id(stored.manifest) != stored.manifest["run_id"]:
        cause = "was edited: its run_id does not follow from its content"
        yield _finding("manifest_edited", "stop", cause, stored.manifest_path)


def _check_figures(stored: _StoredRun, rebuilt: _Result) -> Iterator[Finding]:
    """Compare what run_id does not cover with the manifest of the rebuilt run."""
    recorded = stored.manifest
    names = [entry["name"] for entry in _written_files(recorded)]
    again = _describe_run(rebuilt, names, recorded["created_at"], recorded["context"])
    keys = ["inputs", "ledger", "column_lineage", "row_filters", "not_compared"]
    for key in ("output", "conformed"):
        if _identity(again).get(key) == _identity(recorded).get(key):  # or else the rebuild fails
            keys.append(key)
    if stored.was_made_by_this_code():
        keys += ["findings", *(key for key in recorded if key not in again)]
        differing = [key for key in keys if again.get(key) != recorded.get(key)]
        why = "it was edited"
    else:  # other code may word its findings otherwise, and record less
        differing = [key for key in keys if not _bears_out(recorded.get(key), again.get(key))]
        why = "it was edited, or this code counts otherwise"
    if differing:
        cause = f"differs from the rebuilt manifest in {', '.join(differing)}: {why}"
        yield _finding("manifest_edited", "stop", cause, stored.manifest_path)


def _bears_out(recorded: Any, rebuilt: Any) -> bool:
    """Whether a rebuild agrees with all that was recorded.

    It may have more keys, as a later release does, but no rows under a fate that the record lacks.
    """
    if isinstance(recorded, list) and isinstance(rebuilt, list):
        return len(recorded) == len(rebuilt) and all(map(_bears_out, recorded, rebuilt))
    if isinstance(recorded, dict) and isinstance(rebuilt, dict):
        if any(rebuilt[fate]["rows"] for fate in rebuilt.keys() & _FATES - recorded.keys()):
            return False
        return all(_bears_out(value, rebuilt.get(key)) for key, value in recorded.items())
    return bool(recorded == rebuilt)


def _check_code(stored: _StoredRun, severity: _Severity) -> Iterator[Finding]:
    if not stored.was_made_by_this_code():
        ours = _code_sha256()[:12]
        theirs = stored.manifest["code_sha256"][:12]
        cause = f"this lineage.py ({ours}) is not the one that made the run ({theirs})"
        if severity == "stop":
            cause += "; --ignore-code accepts it if it gives the same bytes"
        yield _finding("code_changed", severity, cause)


def _check_inputs(
    stored: _StoredRun, evidence: _Evidence, if_kept: _Severity, deltas: Mapping[str, int | None]
) -> Iterator[Finding]:
    """`if_kept` is how much a changed drop matters where a kept copy stands in for it."""
    kept_folder = stored.kept_folder()
    for drop in evidence.drops:
        if drop.status == "ok":
            continue
        name = drop.input["name"]
        kind = f"input_{drop.status}"
        copy = drop.recorded and _path_to_text(drop.recorded.path)
        if drop.status == "renamed":
            yield _finding(kind, "warn", f"is now named {copy}, with the same bytes", name)
            continue
        cause = _explain_changed_drop(drop, deltas.get(name), stored.params["decimals"])
        if copy:
            which = "the kept copy" if _kept_run_around(copy) else f"its copy {copy}"
            yield _finding(kind, if_kept, f"{cause}; {which} is used", name)
            continue
        yield _finding(kind, "stop", cause, name)
        if kept_folder:
            path = _resolve_name(kept_folder, f"drops/{name}")
            yield _kept_damaged(path, "stop", "it cannot stand in for the drop")


def _explain_changed_drop(drop: _Whereabouts, delta: int | None, decimals: int) -> str:
    if drop.today is None:
        return "is missing; if the drops have moved, use --drops DIR"
    cause = "was modified since the run"
    if _differs_only_in_line_ends(drop.today.path, drop.input):
        return f"{cause}, but only in its line ends (LF and CRLF), as git or a file transfer may do"
    if delta is not None:
        return f"{cause}, and its money has changed by {_signed_money(delta, decimals)}"
    return cause


def _differs_only_in_line_ends(path: str, recorded: _File) -> bool:
    if os.path.getsize(path) > min(2 * recorded["bytes"], _MAX_DROP_BYTES):
        return False
    with_lf = _read_file(path, _MAX_DROP_BYTES).replace(b"\r\n", b"\n")
    with_crlf = with_lf.replace(b"\n", b"\r\n")
    return recorded["sha256"] in (_sha256(with_lf), _sha256(with_crlf))


def _check_outputs(stored: _StoredRun, rebuilt: _Result) -> Iterator[Finding]:
    for finding in _check_output_file(stored):
        if finding["kind"] == "output_edited" and stored.wrote(rebuilt.output):
            data = _read_start(stored.output_path, 2 * len(rebuilt.output) + 4096)
            edited = _parse_output(data, stored.version())
            finding["message"] += _describe_changes(rebuilt.ledger.amounts(), edited, rebuilt.plan)
        yield finding
    if entry := stored.manifest.get("conformed"):
        yield from _check_written_file(stored.path_of(entry["name"]), entry)


def _check_output_file(stored: _StoredRun) -> list[Finding]:
    entry = stored.manifest["output"]
    faults = _check_written_file(stored.output_path, entry)
    if not faults and _path_to_text(os.path.basename(stored.output_path)) != entry["name"]:
        cause = f"was written as {entry['name']}, with the same bytes"
        return [_finding("output_renamed", "warn", cause, stored.output_path)]
    return faults


def _check_written_file(path: str, entry: _Output) -> list[Finding]:
    sha256 = _hash_at(path)
    if sha256 is None:
        return [_finding("output_missing", "stop", "is missing; `run` writes it again", path)]
    cause = "is not the file that the run wrote: it was edited, or a run was killed while writing"
    return [] if sha256 == entry["sha256"] else [_finding("output_edited", "stop", cause, path)]


def _describe_changes(before: dict[str, int], after: dict[str, int], plan: _Plan) -> str:
    decimals = plan.params["decimals"]
    return "".join(
        f"; {_quote(change['shop'])} is off by {_signed_money(change['delta_cents'], decimals)}"
        for change in _shop_changes(before, after)[:3]
    )


def _check_rebuild(stored: _StoredRun, evidence: _Evidence, rebuilt: _Result) -> Iterator[Finding]:
    yield from _stops(rebuilt.findings)
    drops = "the recorded drops" if evidence.is_complete() else "today's drops"
    contents = [rebuilt.output, rebuilt.conformed]
    for entry, data in zip(_written_files(stored.manifest), contents, strict=False):
        if _sha256(data) != entry["sha256"]:
            cause = f"this code does not rebuild it from {drops}{_both_totals(stored, rebuilt)}"
            yield _finding("rebuild_differs", "stop", cause, entry["name"])


# ---- The verdict ---------------------------------------------------------------------------------


class _DropStatus(TypedDict):
    name: str
    status: str
    delta_cents: int | None


class _Verdict(_Report):
    run_id: str
    params: _Params
    checks: dict[str, bool]
    inputs: list[_DropStatus]
    shops: list[_ShopChange]
    uncounted: dict[str, int]  # by fate: the part of the drops' change that the total lacks
    commands: dict[str, list[str]]  # what the user may want to do next, by purpose


def _verdict(
    stored: _StoredRun, evidence: _Evidence, checks: dict[str, Iterator[Finding]], drift: _Drift
) -> _Verdict:
    outcomes = {name: list(check) for name, check in checks.items()}
    passed = {name: not _stops(findings) for name, findings in outcomes.items()}
    passed["code"] = stored.was_made_by_this_code()  # even where that is tolerated
    findings = [*chain(*outcomes.values()), *drift.new_errors]

    folder = evidence.folder
    todays = [os.path.normpath(source.path) for source in evidence.todays_sources()]
    listed = _list_folder(folder, stored.globs()).paths if os.path.isdir(folder) else []
    in_folder = list(map(os.path.normpath, listed))
    for path in filterfalse(set(todays).__contains__, in_folder):
        name = _relative_name(path, folder)
        findings.append(_finding("input_new", "note", "is not part of this run", name))

    commands: dict[str, list[str]] = {}
    if not passed["inputs"] and evidence.is_complete() and todays:
        paths = [folder] if stored.globs() or in_folder == todays else todays
        today = stored.manifest_path.removesuffix(_MANIFEST_SUFFIX) + "-today.csv"
        commands["against"] = [
            _shell_command("run", *paths, "--like", stored.output_path, "--out", today),
            _shell_command("trace", today, "--against", stored.output_path),
        ]

    statuses = {drop.input["name"]: drop.status for drop in evidence.drops}
    return _Verdict(
        ok=not _stops(findings),
        findings=findings,
        run_id=stored.manifest["run_id"],
        params=stored.params,
        checks=passed,
        inputs=[
            _DropStatus(name=name, status=status, delta_cents=drift.by_drop.get(name, 0))
            for name, status in statuses.items()
        ],
        shops=drift.by_shop,
        uncounted=drift.by_fate,
        commands=commands,
    )


def _offer_kept_code(stored: _StoredRun, verdict: _Verdict) -> None:
    """How to verify with the run's own code. That is the user's decision: we never run it."""
    folder = stored.kept_folder()
    kept = _load_kept_run(folder) if folder else stored
    script = kept.path_of("lineage.py") if kept else str(folder)
    if kept and _hash_at(script) == stored.manifest["code_sha256"]:
        verdict["commands"]["kept_code"] = [
            _shell_command("verify", kept.output_path, script=script)
        ]
    elif folder or _is_kept_run(stored.path_of(".")):
        verdict["findings"].append(_kept_damaged(script, "warn", "do not run it"))


# ==== 16. Folders =================================================================================
#
# Drops, outputs and clutter share folders. In come the paths that the user named, and out go the
# drops in run order. Later in comes a result, and out go its files.
#
#     drops/   orders-9.csv  orders-10.csv  .DS_Store  notes.txt   ->   9, 10, and a warning
#
# The hard part is to lose nothing: no file may be passed over in silence, and none may be replaced
# unless an earlier run wrote it.

# ---- Which files are drops -----------------------------------------------------------------------

_CLUTTER = r"""(?isx)
    \.DS_Store | Thumbs\.db | desktop\.ini | (\._ | ~\$ | \.~lock\. | \.git) .* | .*\.manifest\.json
    | \.log\.jsonl | \.refused | \.withdrawn | \.lineage-[0-9a-f]{16}\.tmp
"""


class _DigestReport(_Report):
    files: list[_File]


class _Listing(NamedTuple):
    paths: list[str]
    findings: list[Finding]  # about what was passed over


class _Batch(NamedTuple):
    """The drops of one run, in run order. Those from kept runs come first."""

    folder: str  # their names are relative to it
    sources: list[_Source]
    findings: list[Finding]
    roots: list[str]  # the folders in which they were sought
    globs: list[str]
    kept: _KeptDrops


def _find_drops(paths: list[str], settings: _Settings, own_files: Collection[str] = ()) -> _Batch:
    globs = settings.globs
    own = set(map(os.path.realpath, own_files))
    roots = list(filter(os.path.isdir, paths))
    homes = [root for root in roots if _classify(root) == "home"]
    if all(_list_folder(home, globs, own).paths for home in homes):
        files, findings = _list_drops(paths, globs, own)
        findings += _find_strays_among_kept_runs(homes)
        kept = _order_named_kept_drops(files)
    elif len(paths) > 1:
        raise _usage_error("holds kept runs, so name it alone, or name its drops", homes[0])
    else:
        kept = _gather_kept_drops(homes[0], settings)
        files, findings = [], kept.findings

    given = {_absolute_path(path): path for path in filterfalse(_kept_run_around, files)}
    bases = [*map(os.path.dirname, given), *(drop.root for drop in kept.drops)]
    folder = _common_folder(bases + roots if globs else bases)
    sources = [
        _Source(_relative_name(drop.path, folder), drop.path, drop.sha256) for drop in kept.drops
    ]
    live = [_Source(_relative_name(absolute, folder), path) for absolute, path in given.items()]
    sources += sorted(live, key=lambda source: _run_order(source.name, bool(globs)))
    return _Batch(folder, sources, settings.findings + findings, [*roots, folder], globs, kept)


def _common_folder(folders: list[str]) -> str:
    try:
        return os.path.commonpath([_absolute_path(os.path.join(one, "")) for one in folders])
    except ValueError:
        raise _usage_error("the drops are on several drives; copy them to one") from None


def _find_strays_among_kept_runs(homes: list[str]) -> Iterator[Finding]:
    """One file that is put beside kept runs makes their folder a folder of drops."""
    for home in homes:
        events = _Catalogue(home, is_thorough=False).events
        sources = {event.source for event in events if not event.is_from_kept()}
        if sources and "." not in sources:
            cause = (
                "holds drops beside its kept runs, so only those drops are read; "
                "move them away to sum the kept runs"
            )
            yield _finding("unread_folder", "warn", cause, _path_to_text(home))


def _list_drops(
    paths: list[str], globs: Sequence[str] = (), own: Collection[str] = (), is_digest: bool = False
) -> _Listing:
    """The files that these paths stand for, apart from the run's own."""
    drops = []
    findings = []
    for path in paths:
        if is_digest and path == _STDIN:
            drops.append(path)
        elif not os.path.lexists(path):
            cause = "there is no such file or folder"
            if os.path.isdir(os.path.join("fixtures", path)):
                cause += f"; there is {os.path.join('fixtures', path)}"
            raise _cannot_run("system_error", cause, _path_to_text(path))
        elif os.path.isdir(path):
            if not is_digest:
                _check_none_is_deleted(path)
            listing = _list_folder(path, globs, own)
            drops += listing.paths
            findings += listing.findings
            if not listing.paths and len(paths) > 1:
                findings.append(_finding("no_drops", "warn", "holds no drops", _path_to_text(path)))
        elif os.path.realpath(path) not in own:
            drops.append(path)
    if not drops:
        cause = (
            f"there are no drops ({', '.join(globs or _DROP_SUFFIXES)}) in {_quote_list(paths)}, "
            "the run's own files aside"
        )
        raise LineageError([*findings, _finding("no_drops", "stop", cause)], exit_code=2)
    return _Listing(drops, findings)


def _list_folder(folder: str, globs: Sequence[str], own: Collection[str] = ()) -> _Listing:
    """A folder's drops in run order, and findings for the other files that are not a run's."""
    drops = []
    findings = []
    unmatched = []
    for name, path in _walk_folder(folder, globs, own):
        if os.path.isdir(path):
            cause = "is a folder, and is not read without a --glob that enters it"
            findings.append(_finding("unread_folder", "note", cause, _path_to_text(path)))
        elif _is_drop_name(name, globs) and (os.path.isfile(path) or not os.path.exists(path)):
            drops.append(path)
        elif not globs or not os.path.isfile(path):
            cause = (
                f"is not read: a drop is an ordinary file whose name ends in "
                f"{', '.join(_DROP_SUFFIXES)}, or fits a --glob"
            )
            findings.append(_finding("unread_file", "warn", cause, _path_to_text(path)))
        elif _strip_gz(name).lower().endswith(_READABLE_SUFFIXES):
            unmatched.append(name)
    return _Listing(drops, [*findings, *_note_unmatched(unmatched)])


def _walk_folder(
    folder: str, globs: Sequence[str], own: Collection[str], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """The name and path of all but clutter and outputs. It enters the folders that a glob may."""
    passed_over = {*own, *_outputs_in(folder)}
    for name in sorted(os.listdir(folder), key=lambda name: _run_order(_path_to_text(name))):
        path = os.path.join(folder, name)
        if re.fullmatch(_CLUTTER, name) or os.path.realpath(path) in passed_over:
            continue
        name = prefix + _path_to_text(name)
        if not os.path.isdir(path) or not _may_enter(path, name, globs):
            yield name, path
        elif not _is_kept_run(path):
            yield from _walk_folder(path, globs, own, f"{name}/")


def _may_enter(path: str, name: str, globs: Sequence[str]) -> bool:
    if os.path.islink(path):  # under **, it could lead round in a circle
        globs = [glob for glob in globs if "**" not in glob]
    return any(_matches_glob(name, glob, as_folder=True) for glob in globs)


def _outputs_in(folder: str) -> Iterator[str]:
    """The real paths of files that a manifest here names, and that really are outputs."""
    for claims in filter(None, map(_claims_of, _manifests_in(folder))):
        if _classify(claims.output) == "output":
            yield claims.output
        if claims.conformed and _hash_at(claims.conformed) in claims.conformed_hashes:
            yield claims.conformed


# ---- Which files may be replaced -----------------------------------------------------------------


class _RunFiles(NamedTuple):
    """The paths that a run deals with, besides its drops."""

    output: str
    manifest: str
    conformed: str | None
    contract: str | None
    kept: str | None

    @staticmethod
    def of(
        out: _Path, conformed: _Path | None, contract: str | None, keep: _Path | None
    ) -> _RunFiles:
        output = os.fspath(out)
        rows = _if_given(os.fspath, conformed)
        home = _if_given(os.fspath, keep)
        return _RunFiles(output, _manifest_path_for(output), rows, contract, home)

    def by_role(self) -> dict[str, str]:
        return {role: path for role, path in self._asdict().items() if path is not None}


class _Claims(NamedTuple):
    """What a manifest says is ours, even if the rest of it is damaged."""

    output: str  # a real path, like the next
    conformed: str | None = None
    conformed_hashes: Sequence[str] = ()


def _claims_of(path: str) -> _Claims | None:
    """None if the manifest is absent, another program's, or too damaged to say."""

    def real_path(entry: _File) -> str:
        return os.path.realpath(_resolve_name(os.path.dirname(path), entry["name"]))

    try:
        content = _load_document(path, "manifest") if _classify(path) == "manifest" else {}
        output = real_path(content["output"])
        if "conformed" not in content:
            return _Claims(output)
        conformed = content["conformed"]
        hashes = [conformed["sha256"], content["context"].get("replaced_conformed", "")]
        return _Claims(output, real_path(conformed), hashes)
    except (LineageError, OSError, LookupError, TypeError, AttributeError, ValueError):
        return None


def _check_replaceable(files: _RunFiles, plan: _Plan) -> None:
    """Refuse to write over anything but an earlier run's files."""
    conformed = _as_list(files.conformed)
    for path in [files.output, *conformed]:
        if os.path.isdir(path) or not os.path.basename(path):
            raise _usage_error("is a folder; --out and --conformed take a file", path)
    written = [files.output, files.manifest, *conformed]
    if len({os.path.realpath(path).casefold() for path in written}) < len(written):
        raise _usage_error(
            "the output, its manifest and the conformed file each need a file name of their own"
        )
    claims = _claims_of(files.manifest)
    for path in filter(os.path.exists, written):
        if cause := _why_not_replaceable(path, files, claims, plan):
            raise _would_overwrite(path, cause)


def _why_not_replaceable(path: str, files: _RunFiles, claims: _Claims | None, plan: _Plan) -> str:
    if not _is_writable_file(path):  # kept files are read-only
        return "is read-only or not an ordinary file"
    if not os.path.getsize(path) or (path == files.output and _classify(path) == "output"):
        return ""
    if path == files.manifest:
        is_ours = _is_same_path(claims.output, files.output) if claims else _is_spoiled(files)
        return "" if is_ours else "is the manifest of something else"
    if claims and _hash_at(path) in claims.conformed_hashes:
        return ""
    if _reads_as_drop(path, plan):
        return "reads as a drop, which a run never replaces"
    is_claimed = claims and os.path.realpath(path) in (claims.output, claims.conformed)
    return "" if is_claimed else "exists and is not an earlier output"


def _is_spoiled(files: _RunFiles) -> bool:
    """Whether a file in the manifest's place, which names no output, is a damaged one of ours."""
    if _classify(files.manifest) == "manifest":
        return True
    start = _read_start(files.manifest, 1 << 20)
    try:
        known = list(_Manifest.__annotations__)
        is_foreign = any(type(key) is not int and key not in known for key in json.loads(start))
    except (ValueError, RecursionError, TypeError):
        is_foreign = len(start) == 1 << 20  # it may be JSON that goes on
    return not is_foreign and _classify(files.output) == "output"


def _would_overwrite(path: str, cause: str) -> LineageError:
    return _cannot_run("would_overwrite", f"{cause}; choose another name", path)


def _reads_as_drop(path: str, plan: _Plan) -> bool:
    """Or would, under other options: it is a table, and not a spoiled output."""
    start = _read_start(path, 1 << 20)
    if start.startswith(_BINARY_MAGICS):
        return True
    # Commas and line ends are ASCII in every encoding, once UTF-16's NULs are out of the way.
    texts = [
        start.decode(plan.params["encoding"], "replace"),
        start.replace(b"\0", b"").decode("ascii", "ignore"),
    ]
    return any(_is_table_of_orders(path, text, plan) for text in texts)


def _is_table_of_orders(name: str, text: str, plan: _Plan) -> bool:
    try:
        table = _read_table(name, text.encode(plan.params["encoding"], "replace"), plan)
    except LineageError as error:
        return error.findings[0]["kind"] in ("duplicate_column", "unclosed_quote")
    has_columns = all(map(table.find, plan.required))
    if table.find("orders") and table.find("amount_cents"):
        return has_columns
    return has_columns or (len(table.names) > 2 and len(table.lines) > len(table.broken))


# ---- Saving a run --------------------------------------------------------------------------------


class _RunReport(_Report):
    manifest: _Manifest
    paths: dict[str, str]


def _save_run(
    result: _Result, batch: _Batch, files: _RunFiles, findings: list[Finding], rules: _Strictness
) -> _RunReport:
    """Write the output, the manifest and the conformed file, and keep the run if that is asked."""
    contents = {files.output: result.output}
    if files.conformed is not None:
        contents[files.conformed] = result.conformed
    errors = _stops(findings)
    folders = [] if errors else [os.path.dirname(path) for path in contents]
    recorded_name = partial(_relative_name, folder=os.path.dirname(files.output))

    with _locked(folders + _as_list(files.kept)):
        context = _describe_context(batch, files, result)
        manifest = _describe_run(result, list(map(recorded_name, contents)), _now(), context)
        if not errors:
            _check_replaceable(files, result.plan)  # again, now that no other run can change them
            findings += _check_surroundings(result, batch, files, manifest["created_at"])
        if files.kept is not None:
            findings = _enter_night(result, batch, files, manifest, findings, rules)
            kept = os.path.join(files.kept, manifest["run_id"])
            files = files._replace(kept=kept)
            context["kept"] = recorded_name(kept)
        findings = rules.judge(findings)
        # The manifest goes first: after a kill, it tells the next run which files are ours.
        _replace_all({files.manifest: _format_manifest(manifest), **contents})

    paths = {role: _path_to_text(path) for role, path in files.by_role().items()}
    return _RunReport(ok=True, findings=findings, manifest=manifest, paths=paths)


def _enter_night(
    result: _Result,
    batch: _Batch,
    files: _RunFiles,
    manifest: _Manifest,
    findings: list[Finding],
    rules: _Strictness,
) -> list[Finding]:
    """Judge it beside the nights before, and keep it, perhaps as refused. Gives all findings."""
    home = _Catalogue(str(files.kept), is_thorough=False)
    source = _relative_name(batch.folder, home.path)
    if not _stops(findings):
        findings = [*findings, *_judge_night(home, manifest, result, source)]
    if kinds := rules.refusing_kinds(findings):
        _keep_refused(home, result, source, kinds, _arguments_of(batch, files, result))
        return findings
    return findings + _keep_night(home, manifest, result, source)


def _arguments_of(batch: _Batch, files: _RunFiles, result: _Result) -> list[str]:
    """With which a folder that holds just these drops is read as they were."""
    are_usual = all("/" not in drop.name and _is_drop_name(drop.name, []) for drop in batch.sources)
    params = result.plan.params | {"contract": _if_given(os.path.abspath, files.contract)}
    return [*_spell_options(params), *_spell("glob", [] if are_usual else "**")]


def _describe_context(batch: _Batch, files: _RunFiles, result: _Result) -> _Context:
    folder = os.path.dirname(files.output)
    kept = zip(batch.sources, batch.kept.drops, strict=False)
    standing = _if_given(_hash_at, files.conformed)
    context = {
        "source": _relative_name(batch.folder, folder),
        "python": sys.version.split()[0],
        "glob": batch.globs,
        "kept_at": {source.name: drop.night.kept_at for source, drop in kept},
        "withdrawn": batch.kept.withdrawn,
        "contract": files.contract and _relative_name(files.contract, folder),
        "replaced_conformed": None if standing == _sha256(result.conformed) else standing,
    }
    return cast(_Context, {key: value for key, value in context.items() if value})


def _check_surroundings(
    result: _Result, batch: _Batch, files: _RunFiles, created_at: str
) -> Iterator[Finding]:
    """What depends on the place or the day of a run, and so is in no manifest."""
    yield from _check_place(files.output, [], "--out")
    if files.conformed:
        drop_folders = {os.path.dirname(source.path) for source in batch.sources}
        yield from _check_place(files.conformed, drop_folders, "--conformed")
    with suppress(LineageError):  # there may be no earlier run
        old = _load_run(files.manifest)
        yield from _cap_findings([*_find_rewritten(old, result), *_find_gone(old, result, batch)])
    yield from _find_empty_days(result.ledger, created_at)


def _check_place(path: str, drop_folders: Iterable[str], flag: str) -> Iterator[Finding]:
    folder = os.path.realpath(os.path.dirname(path))
    ancestors = accumulate(part + os.sep for part in folder.split(os.sep))
    if any(map(_is_kept_run, ancestors)):
        cause = (
            f"lies inside a kept run, which should hold only its own files; move {flag} elsewhere"
        )
        yield _finding("output_in_kept_run", "warn", cause, _path_to_text(path))
    elif _is_drop_name(path, []) and any(_is_same_path(folder, other) for other in drop_folders):
        cause = f"lies among the drops, where a later run could read it; move {flag} elsewhere"
        yield _finding("output_among_drops", "warn", cause, _path_to_text(path))


def _find_rewritten(old: _StoredRun, result: _Result) -> Iterator[Finding]:
    old_inputs = {entry["name"]: entry for entry in old.manifest["inputs"]}
    for entry in result.inputs():
        before = old_inputs.get(entry["name"], entry)
        if before["sha256"] != entry["sha256"]:
            cause = (
                f"was rewritten since run {old.manifest['run_id']}, "
                f"which read {_size_of_input(before, old.params)}; it now has"
            )
            finding = _drop_finding("input_changed", "warn", cause, entry, result.plan.params)
            finding["amount_cents"] -= before["amount_cents"]
            yield finding


def _find_gone(old: _StoredRun, result: _Result, batch: _Batch) -> Iterator[Finding]:
    hashes = {
        sha256 for drop in result.drops for sha256 in (drop.source.sha256, drop.content_sha256)
    }
    folder = old.source_folder()
    for entry in old.manifest["inputs"]:
        path = _resolve_name(folder, entry["name"])
        if entry["sha256"] in hashes or os.path.exists(path):
            continue
        if any(starmap(_is_same_path, product([folder, os.path.dirname(path)], batch.roots))):
            cause = f"is gone since run {old.manifest['run_id']}, so the total lacks its"
            yield _drop_finding("input_gone", "warn", cause, entry, old.params)


# ==== 17. Nights ==================================================================================
#
# Every night a file of the same name overwrites the last, and --keep saves each run in one folder,
# its home. In comes that folder's catalogue. Out go tonight's warnings, a list of the runs, or the
# drops of a whole quarter, each once and in order.
#
#     1 March  orders.csv  A B C        run kept  ->  A B (3 March), C (1 March), D
#     2 March  orders.csv  D                          and a warning: was C withdrawn?
#     3 March  orders.csv  A B
#
# The hard part is that nothing says whether a version is a new night or a correction. So all of
# them count, later ones win, and what looks like a correction is pointed out.

# ---- Keeping tonight's run -----------------------------------------------------------------------


def _keep_night(
    home: _Catalogue, manifest: _Manifest, result: _Result, source: str
) -> list[Finding]:
    """The caller holds the lock on the folder. After a kill, the log may only lack the run."""
    manifest = _standalone_manifest(manifest)
    folder = os.path.join(home.path, manifest["run_id"])
    line = _LogLine(kept_at=manifest["created_at"], run_id=manifest["run_id"], source=source)
    hashes = _kept_hashes(manifest)
    findings = []
    if _is_from_kept(result):
        line["from_kept"] = True
    if os.path.lexists(folder):
        _check_already_kept(folder, manifest)
        line["again"] = True
    else:
        record = {_manifest_path_for(manifest["output"]["name"]): _format_manifest(manifest)}
        findings = _store(home, folder, hashes, record, result)
    home.append(line, hashes)
    return findings


def _keep_refused(
    home: _Catalogue, result: _Result, source: str, kinds: list[str], arguments: list[str]
) -> None:
    """Tomorrow's file will overwrite tonight's."""
    if _is_from_kept(result) or source.startswith(_REFUSED):
        return
    hashes = {
        f"drops/{drop.name}": _hash_file(drop.path)["sha256"]
        for drop in map(attrgetter("source"), result.drops)
        if os.path.isfile(drop.path) and os.path.getsize(drop.path) <= _MAX_DROP_BYTES
    }
    name = _sha256(json.dumps(hashes).encode())[:16]
    line = _LogLine(kept_at=_now(), run_id=name, source=source, refused=kinds, arguments=arguments)
    folder = os.path.join(home.path, _REFUSED, name)
    if not os.path.lexists(folder):
        record = json.dumps({**line, "changes": hashes}).encode()  # in case the log is lost
        _store(home, folder, hashes, {_LOG_NAME: record}, result)
    home.append(line, hashes)


def _is_from_kept(result: _Result) -> bool:
    return any(_kept_run_around(drop.source.path) for drop in result.drops)


def _store(
    home: _Catalogue, folder: str, hashes: dict[str, str], record: dict[str, bytes], result: _Result
) -> list[Finding]:
    """Make a folder of read-only files: the result's that `hashes` names, and the record of them.

    A file that an earlier run has already is a hard link to that copy.
    """
    hashes = hashes | {name: _sha256(data) for name, data in record.items()}
    in_memory = {
        _sha256(data): data for data in (_CODE, result.output, result.conformed, *record.values())
    }
    drops = {f"drops/{drop.source.name}": drop.source for drop in result.drops}
    copies = home.copies_of(hashes.values())
    findings = []
    with _temporary_beside(folder) as staging:
        for name, sha256 in hashes.items():
            path = _resolve_name(staging, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            copy = copies.get(sha256)
            if copy and (os.path.islink(copy) or _hash_at(copy) != sha256):
                findings.append(_kept_damaged(copy, "warn", "the new run does not share it"))
                copy = None
            if not copy or not _try_to_link(copy, path):
                data = in_memory.get(sha256)
                if data is None:
                    data, _ = _read_source(drops[name]._replace(sha256=sha256))
                _write_to_disk(path, data)
            _try_to_set_mode(path, 0o444)
            copies[sha256] = path
        os.rename(staging, folder)
    return findings


def _standalone_manifest(manifest: _Manifest) -> _Manifest:
    """The same manifest, with all its paths inside the kept run."""
    placeless = ("python", "glob", "kept_at", "withdrawn")
    context = {key: value for key, value in manifest["context"].items() if key in placeless}
    manifest = manifest | {"context": cast(_Context, {"source": "drops", **context})}
    if "conformed" in manifest:
        manifest["conformed"] = manifest["conformed"] | {
            "name": os.path.basename(manifest["conformed"]["name"])
        }
    names = ["lineage.py", *(entry["name"] for entry in _written_files(manifest))]
    if len(set(names)) < len(names):
        raise _usage_error(
            "a kept run holds the output, the conformed file and lineage.py, "
            "so their names must differ"
        )
    return manifest


def _check_already_kept(folder: str, manifest: _Manifest) -> None:
    kept = _load_kept_run(folder)
    damaged = [_manifest_path_for(_resolve_name(folder, manifest["output"]["name"]))]
    if kept and kept.manifest["ledger"] == manifest["ledger"]:
        damaged = [
            kept.path_of(name)
            for name, sha256 in _kept_hashes(kept.manifest).items()
            if _hash_at(kept.path_of(name)) != sha256
        ]
    remedy = f"a kept run is never overwritten, so move {_path_to_text(folder)} away and run again"
    _refuse_damaged(damaged, remedy)


def _refuse_damaged(paths: Iterable[str], remedy: str = "restore it from a copy") -> None:
    _raise_if_stopped([_kept_damaged(path, "stop", remedy) for path in paths])


# ---- Tonight beside the nights before ------------------------------------------------------------

_MIN_USUAL_NIGHTS = 7
_MAX_USUAL_NIGHTS = 28
_RECENT_NIGHTS = 13  # their median follows a change once it has lasted a week
_WEEK = 7


def _judge_night(
    home: _Catalogue, manifest: _Manifest, result: _Result, source: str
) -> Iterator[Finding]:
    for refused in home.refused_nights_at(source)[-1:]:
        yield from _check_rerun(refused, result)
    if _is_from_kept(result):
        return
    events = [event for event in home.events if event.source == source and not event.is_from_kept()]
    nights = [event for event in events if not event.is_refused]
    yield from _find_returned_drops(nights, result)
    today = _day_number(manifest["created_at"])
    earlier = [night for night in nights if night.day != today]
    if earlier and _repeats_night(last := earlier[-1], result):
        cause = (
            f"the rows are those of run {last.run_id} of {last.kept_at}; "
            "has upstream not delivered?"
        )
        yield _finding("nothing_new", "warn", cause)
        return

    history = _figures_of(earlier)
    if len(history) < _MIN_USUAL_NIGHTS:
        return
    tonight = _Figures.of(today, manifest, result.output).since(history[-1])
    usual = _what_each_added(history)
    if usual:
        causes = chain(
            _unusual_rows(tonight, usual),
            _unusual_means(tonight, usual, result.plan),
            _absent_shops(tonight, usual),
            _missed_days(manifest["created_at"], usual, events),
        )
        yield from _cap_findings(_finding("unusual_night", "warn", cause) for cause in causes)


def _check_rerun(refused: _Event, result: _Result) -> Iterator[Finding]:
    """A refused night's drops are evidence too."""
    for drop in result.drops:
        if refused.files and drop.source.sha256 not in refused.files.values():
            yield _kept_damaged(drop.source.path, "stop", "it is not the drop of its night")


def _find_returned_drops(nights: list[_Event], result: _Result) -> Iterator[Finding]:
    for entry in result.inputs():
        name = f"drops/{entry['name']}"
        versions = [night for night in nights if name in night.files]
        same = [night for night in versions if night.files[name] == entry["sha256"]]
        if same and same[-1] is not versions[-1] and entry["rows"]:
            cause = (
                f"has the bytes that were kept on {same[-1].kept_at}, and that another version had "
                f"replaced by {versions[-1].kept_at}; they hold"
            )
            yield _drop_finding("came_back", "warn", cause, entry, result.plan.params)


def _repeats_night(night: _Event, result: _Result) -> bool:
    if {entry["sha256"] for entry in result.inputs()} <= set(night.drops().values()):
        return True
    if not night.stored or not night.stored.wrote(result.output):
        return False
    names = (entry["name"] for entry in night.stored.manifest["inputs"])
    sources = list(map(_Source, names, night.stored.kept_drops()))
    try:
        before = _build(sources, night.stored.plan())
    except (LineageError, OSError):
        return False
    return set(before.ledger.ids()) == set(result.ledger.ids())


class _Figures(NamedTuple):
    """What a night's manifest and output say."""

    day: int
    rows: dict[str, int]  # of each drop, by its hash
    orders: Counter[str]  # of each shop
    cents: Counter[str]

    @staticmethod
    def of(day: int, manifest: _Manifest, output: bytes) -> _Figures:
        rows = {entry["sha256"]: entry["rows"] for entry in manifest["inputs"]}
        orders = Counter(_parse_output(output, _VERSION, "orders"))
        return _Figures(day, rows, orders, Counter(_parse_output(output, _VERSION)))

    def since(self, before: _Figures) -> _Figures:
        """Where a folder keeps its old drops, a night is what it adds."""
        rows = {sha256: count for sha256, count in self.rows.items() if sha256 not in before.rows}
        if before.rows.keys() < self.rows.keys():
            return _Figures(self.day, rows, self.orders - before.orders, self.cents - before.cents)
        return self._replace(rows=rows)

    def per_order(self, shop: str | None) -> float:
        return _money_of(shop, self.cents) / max(_money_of(shop, self.orders), 1)


def _figures_of(nights: list[_Event]) -> list[_Figures]:
    """Of the last run on each of the latest days, where its output is intact."""
    last_of_each_day = list({night.day: night for night in nights}.values())
    return [
        _Figures.of(night.day, night.stored.manifest, output)
        for night in last_of_each_day[-_MAX_USUAL_NIGHTS:]
        if night.stored and (output := night.stored.read_output())
    ]


def _what_each_added(history: list[_Figures]) -> list[_Figures]:
    """What the first night added to a folder is unknown, and one that added nothing is no guide."""
    first, second, *_ = history
    added = [night.since(before) for before, night in pairwise(history)]
    if first.rows.keys().isdisjoint(second.rows):
        added.insert(0, first)
    return [night for night in added if night.rows]


# Four ways to be unusual. Medians keep a few odd nights from shifting what is usual.


def _unusual_rows(tonight: _Figures, usual: list[_Figures]) -> Iterator[str]:
    """It works on logarithms, so a leeway of 0.4 is a factor of 1.5."""
    from math import exp, log
    from statistics import median

    logs = {night.day: log(sum(night.rows.values()) + 1) for night in usual}
    peers = [day for day in logs if (tonight.day - day) % _WEEK == 0]

    def as_of_today(day: int) -> float:
        """As if it had been today's weekday, by how the two differed in each week."""
        ahead = (day - tonight.day) % _WEEK
        steps = [logs[peer] - logs[peer + ahead] for peer in peers if peer + ahead in logs]
        return logs[day] + median(steps if len(steps) % 2 else [*steps, 0])

    middle = median(map(as_of_today, list(logs)[-_RECENT_NIGHTS:]))
    changes = [abs(logs[day] - logs[day - _WEEK]) for day in logs if day - _WEEK in logs]
    noise = median(changes) if len(changes) >= _WEEK else 0.15
    # A few rows vary more, by the square root of their number, unless this feed's never have.
    # The factors were fitted on simulated feeds, for about one false night in 120.
    jumps = [abs(new - old) * exp(new / 2) for old, new in pairwise(logs.values())]
    scatter = median(jumps or [0])
    by_chance = min(max(2, 5 * scatter), 3.3) * exp(-middle / 2)
    leeway = max(0.36 + noise / 2, 3.5 * noise - 0.15, by_chance)
    low = int(exp(middle - leeway))
    high = int(exp(middle + leeway + 0.2))
    rows = sum(tonight.rows.values())
    if peers and not low <= rows <= high and not _grows_as_before(rows, usual):
        yield f"{_plural(rows, 'row')} tonight; usual on this weekday: {low:,} to {high:,}"


def _grows_as_before(rows: int, usual: list[_Figures]) -> bool:
    """As a file does that holds every order so far, or the month's."""
    from statistics import median

    counts = [sum(night.rows.values()) for night in usual]
    gains = [new - old for old, new in pairwise(counts) if new > old]
    is_growing = len(gains) >= 0.9 * (len(counts) - 1) > 0
    return is_growing and 0 < rows - counts[-1] <= 3 * median(gains)


def _unusual_means(tonight: _Figures, usual: list[_Figures], plan: _Plan) -> Iterator[str]:
    from statistics import median

    for shop in [None, *tonight.orders]:
        means = [mean for night in usual[-_RECENT_NIGHTS:] if (mean := night.per_order(shop)) > 0]
        mean = tonight.per_order(shop)
        orders = _money_of(shop, tonight.orders)
        if len(means) > _WEEK // 2 and orders >= (1 if mean > 0 else 10):  # few may be refunds
            factor = 3 * 100 ** (orders**-0.5)  # one large order moves the mean of a few
            low, high = median(means) / factor, median(means) * factor
            if not low <= mean <= high:
                figure, least, most = (plan.money(round(cents)) for cents in (mean, low, high))
                where = "all shops" if shop is None else _quote(shop)
                yield f"{figure} an order in {where} tonight; usual: {least} to {most}"


def _absent_shops(tonight: _Figures, usual: list[_Figures]) -> Iterator[str]:
    from statistics import median

    recent = usual[-_RECENT_NIGHTS:]
    peers = [night for night in usual if (tonight.day - night.day) % _WEEK == 0] or recent
    for shop in sorted({shop for night in recent for shop in night.orders} - set(tonight.orders)):
        counts = [night.orders[shop] for night in recent]
        on_this_weekday = median(night.orders[shop] for night in peers)
        if min(median(counts), on_this_weekday) >= 6:  # a shop with fewer has none now and then
            fewest = min(filter(None, counts))
            yield f"no order in {_quote(shop)} tonight; usual: {fewest:,} to {max(counts):,}"


def _missed_days(now: str, usual: list[_Figures], events: list[_Event]) -> Iterator[str]:
    """A run may be two hours late, and so fall on the other side of midnight."""
    from datetime import datetime, timedelta

    last = max((event.kept_at for event in events if event.kept_at <= now), default=now)
    passed = datetime.fromisoformat(now) - datetime.fromisoformat(last) - timedelta(hours=2)
    gap = range(_day_number(last) + 1, _day_number(now))[: max(passed.days, 0)]
    if {day % _WEEK for day in gap} & {night.day % _WEEK for night in usual}:
        yield f"no run was kept on {_describe_gaps([gap])}; usual: none is missed on these weekdays"


# ---- Listing the runs, and verifying them all ----------------------------------------------------


class _ListedRun(TypedDict):
    run_id: str
    kept_at: str
    output: str | None  # None, like the figures, if the run is gone
    amount_cents: int | None
    decimals: int | None
    inputs: list[_NamedHash]
    changed: list[str]


class _RefusedNight(TypedDict):
    kept_at: str
    kinds: list[str]
    inputs: list[_NamedHash]
    command: str


class _HistoryReport(_Report):
    shop: str | None
    runs: list[_ListedRun]
    refused: list[_RefusedNight]


def _list_history(path: str, question: _Question) -> _HistoryReport:
    home = _Catalogue(path)
    is_picked = _make_run_picker(question)
    runs = []
    before = None
    for event in home.runs():
        if is_picked(event):
            runs.append(_describe_event(event, before, question.shop))
        before = event.stored or before
    refused = [
        _RefusedNight(
            kept_at=event.kept_at,
            kinds=event.line["refused"],
            inputs=event.inputs(),
            command=event.command_to_rerun(),
        )
        for event in filter(is_picked, home.refused())
    ]
    shown = [event for event in home.runs() if not event.kept_at or is_picked(event)]
    findings = _find_lost_runs(shown, "warn")
    if question.shop is not None and runs and not any(run["amount_cents"] for run in runs):
        cause = f"none of these runs has money for the shop {_quote(question.shop)}"
        findings.append(_finding("unknown_shop", "note", cause))
    if not runs and question.reads and os.path.isfile(question.reads):
        cause = "--reads compares bytes, so a copy that was saved again or mailed may not match"
        findings.append(_finding("no_match", "note", cause, question.reads))
    return _HistoryReport(
        ok=True, findings=findings, shop=question.shop, runs=runs, refused=refused
    )


def _make_run_picker(question: _Question) -> Callable[[_Event], bool]:
    params = _make_params(question.options)
    calendar = _Calendar(zone=params["timezone"] or "UTC")
    _load_zone(calendar.zone)
    starts = _if_given(_hashes_meant_by, question.reads)
    period = params["period"]

    def is_picked(event: _Event) -> bool:
        if starts and not any(sha256.startswith(starts) for sha256 in event.drops().values()):
            return False
        if not event.day or not period:
            return bool(event.day)
        return period[0] <= _day_text(_parse_day(event.kept_at, calendar)) <= period[1]

    return is_picked


def _hashes_meant_by(reads: str) -> tuple[str, ...]:
    """Hashes, or the start of one. An archive stands for its bytes, and for what it unpacks to."""
    if os.path.isfile(reads):
        return _hash_file(reads)["sha256"], _hash_unpacked(reads)
    if not re.fullmatch("[0-9a-fA-F]{8,64}", reads):
        cause = f"--reads takes a file, or a hash of 8 digits or more, not {_quote(reads)}"
        raise _usage_error(cause)
    return (reads.lower(),)


def _describe_event(event: _Event, before: _StoredRun | None, shop: str | None) -> _ListedRun:
    stored = event.stored
    amounts = stored and stored.read_amounts()
    return _ListedRun(
        run_id=event.run_id,
        kept_at=event.kept_at,
        output=_path_to_text(stored.output_path) if stored else None,
        amount_cents=_if_given(partial(_money_of, shop), amounts),
        decimals=stored.params["decimals"] if stored else None,
        inputs=event.inputs(),
        changed=_what_changed(before, stored) if before and stored else [],
    )


def _what_changed(old: _StoredRun, new: _StoredRun) -> list[str]:
    before, after = (_identity(run.manifest) | {"params": run.params} for run in (old, new))
    return [name for name in ("code", "inputs", "params") if before[name] != after[name]]


def _find_lost_runs(events: list[_Event], if_damaged: _Severity) -> list[Finding]:
    findings = []
    for event in _unreadable_runs(events):
        if os.path.lexists(event.folder):
            cause = "the manifest of this kept run is damaged or gone; restore it, or move it away"
            finding = _finding("kept_damaged", if_damaged, cause, _path_to_text(event.folder))
        else:
            cause = f"run {event.run_id} of {event.kept_at} is in the log, but its folder is gone"
            finding = _finding("run_deleted", "note", cause)
        findings.append(finding)
    return findings


def _unreadable_runs(events: list[_Event]) -> Iterable[_Event]:
    return {event.run_id: event for event in events if not event.stored}.values()


class _HistoryVerdict(_Report):
    runs: list[dict[str, Any]]  # run_id and ok


def _verify_history(path: str, verify_run: Callable[[_StoredRun], _Report]) -> _HistoryVerdict:
    events = _Catalogue(path).runs()
    present = {event.run_id: event for event in events if os.path.lexists(event.folder)}
    findings = _find_lost_runs(events, "stop")
    runs = []
    sound_scripts: dict[str, str] = {}
    for number, (run_id, event) in enumerate(present.items(), 1):
        _show_progress("verifying run", number, len(present))
        faults = []
        if event.stored:
            faults += _check_kept_run(event.stored, verify_run)
            faults += _check_kept_code(event.stored, sound_scripts)
        runs.append({"run_id": run_id, "ok": bool(event.stored) and not _stops(faults)})
        findings += [fault | {"message": f"run {run_id}: {fault['message']}"} for fault in faults]
    return _HistoryVerdict(ok=not _stops(findings), findings=findings, runs=runs)


def _check_kept_run(
    stored: _StoredRun, verify_run: Callable[[_StoredRun], _Report]
) -> list[Finding]:
    try:
        with _progress_shown_by(lambda _: None):
            findings = verify_run(stored)["findings"]
    except LineageError as error:
        findings = error.findings
    return [found for found in findings if found["kind"] != "code_changed"]


def _check_kept_code(stored: _StoredRun, sound: dict[str, str]) -> Iterator[Finding]:
    """Most runs link to one file, so `sound` holds a path for each hash that has been seen."""
    script = stored.path_of("lineage.py")
    sha256 = stored.manifest["code_sha256"]
    is_linked = sha256 in sound and _is_same_path(script, sound[sha256])
    if is_linked or _hash_at(script) == sha256:
        sound[sha256] = script
    else:
        yield _kept_damaged(script, "stop", "do not run it")


# ---- Summing every drop that was kept ------------------------------------------------------------


class _KeptDrop(NamedTuple):
    sha256: str
    name: str  # that it was first kept under
    night: _Event  # the first that had it
    place: int  # of that night
    path: str  # empty if no kept run holds it any more
    root: str  # the folder that its name in this run is relative to


class _KeptDrops(NamedTuple):
    drops: list[_KeptDrop]  # in run order
    findings: list[Finding]
    nights: Sequence[_Event] = ()
    withdrawn: Sequence[dict[str, str]] = ()


def _gather_kept_drops(path: str, settings: _Settings) -> _KeptDrops:
    home = _Catalogue(path)
    _raise_if_stopped(_stops(_find_lost_runs(home.runs(), "stop")))
    nights = list(filterfalse(_Event.is_from_kept, home.runs()))
    # A drop is read from the first night that still holds it, or else from a kept sum.
    holders = _hashes_by_path([*filter(_Event.is_from_kept, home.runs()), *reversed(nights)])
    paths = {sha256: path for path, sha256 in holders}
    withdrawn = _read_withdrawn(home)
    drops = [drop for drop in _distinct_drops(nights, paths) if drop.sha256 not in withdrawn]
    globs = settings.globs
    picked = [drop for drop in drops if not globs or _is_drop_name(drop.name, globs)]
    stored = [night.stored for night in nights if night.stored]
    findings = [
        *(_check_options_of_newest(stored[-1], settings.params) if stored else ()),
        *_cap_findings(_check_twins(stored, settings.params)),
        *_check_one_source(nights),
        *_check_nothing_is_gone(nights, {drop.sha256 for drop in picked if not drop.path}),
        *_check_every_day_ran(nights),
        *_check_refused_nights(home, withdrawn),
        *_note_withdrawn(withdrawn.values(), nights),
        *_note_unmatched(sorted({drop.name for drop in drops} - {drop.name for drop in picked})),
    ]
    ordered = _in_run_order(picked, nights)
    if not ordered:
        no_drops = _finding("no_drops", "stop", "holds no kept drops to sum", _path_to_text(path))
        raise LineageError([*findings, no_drops], exit_code=2)
    return _KeptDrops(ordered, findings, nights, list(withdrawn.values()))


def _order_named_kept_drops(paths: list[str]) -> _KeptDrops:
    """Of the paths that lie in kept runs, whose names say nothing of their order."""
    runs = {_absolute_path(path): run for path in paths if (run := _kept_run_around(path))}
    folders = set(runs.values())
    homes = sorted(set(map(os.path.dirname, folders)))
    events = [event for home in homes for event in _Catalogue(home).runs()]
    if len(homes) > 1:
        events.sort(key=attrgetter("kept_at"))
    named = [event for event in events if event.folder in folders]
    _raise_if_stopped(_find_lost_runs(named, "stop"))
    hashes = {path: sha256 for path, sha256 in _hashes_by_path(named) if path in runs}
    for path in runs:
        if path not in hashes:
            raise _data_error("kept_damaged", "lies in a kept run that did not read it", path)
    if len(folders) <= 1:  # its own order and names still hold
        drops = [
            _KeptDrop(sha256, _own_name(path), named[0], 0, path, os.path.dirname(path))
            for path, sha256 in hashes.items()
        ]
        return _KeptDrops(_checked(drops), [])
    nights = list(filterfalse(_Event.is_from_kept, events))
    first_paths = {sha256: path for path, sha256 in reversed(hashes.items())}
    drops = _distinct_drops(nights + named, first_paths)
    return _KeptDrops(_in_run_order(drops, nights), [], nights)


def _hashes_by_path(events: list[_Event]) -> Iterator[tuple[str, str]]:
    for event in events:
        if event.stored:
            yield from event.stored.kept_drops().items()


def _checked(drops: list[_KeptDrop]) -> list[_KeptDrop]:
    """Those that a kept run still holds. Raises if one is damaged."""
    present = [drop for drop in drops if drop.path]
    _refuse_damaged(drop.path for drop in present if _hash_at(drop.path) != drop.sha256)
    return present


def _check_none_is_deleted(folder: str) -> None:
    """Refuse a folder in a kept run that has lost a drop, which a listing would not notice."""
    kept = _if_given(_load_kept_run, _kept_run_around(os.path.join(folder, "any")))
    if kept:
        _refuse_damaged(filterfalse(os.path.isfile, kept.kept_drops()))


def _distinct_drops(nights: list[_Event], paths: dict[str, str]) -> list[_KeptDrop]:
    drops = {}
    for place, night in enumerate(nights):
        for name, sha256 in night.drops().items():
            if sha256 not in drops:
                path = paths.get(sha256, "")
                root = night.home.path
                drops[sha256] = _KeptDrop(sha256, _own_name(name), night, place, path, root)
    return list(drops.values())


def _in_run_order(drops: list[_KeptDrop], nights: list[_Event]) -> list[_KeptDrop]:
    """By name, and the versions of one name by when each last became the current one."""

    def content(drop: _KeptDrop) -> str:  # one that was kept once more as an archive is still one
        return _hash_unpacked(drop.path) if _is_archive(drop.path) else drop.sha256

    drops = [first for first, *_ in _group_by(content, _checked(drops)).values()]
    current: dict[str, str] = {}
    became_current = defaultdict(lambda: -1)  # by name and hash: the night's place in `nights`
    for place, night in enumerate(nights):
        for name, sha256 in night.drops().items():
            if current.get(name) != sha256:
                became_current[name, sha256] = place
            current[name] = sha256
    places = {drop: became_current[drop.name, drop.sha256] for drop in drops}
    has_globs = any(night.stored.globs() for night in nights if night.stored)
    drops.sort(key=lambda drop: (_run_order(drop.name, has_globs), places[drop]))
    for old, new in pairwise(drops):
        if nights and old.name == new.name:
            _check_order_is_known(nights[places[old]], nights[places[new]], old.name)
    return drops


def _check_order_is_known(one: _Event, other: _Event, name: str) -> None:
    are_logged = one.source and other.source
    if one.kept_at == other.kept_at and not are_logged:
        cause = (
            f"the runs {one.run_id} and {other.run_id} were both kept at {one.kept_at} and not "
            f"both logged, so it is unknown which {name} is the later; copy the drops to one "
            "folder, under names that give their order"
        )
        raise _cannot_run("unknown_sequence", cause)


def _read_withdrawn(home: _Catalogue) -> dict[str, dict[str, str]]:
    """What `context` records of each drop that the user has withdrawn, by its hash."""
    path = os.path.join(home.path, _WITHDRAWN)
    if not os.path.lexists(path):
        return {}
    names = {sha256: name for event in home.events for name, sha256 in event.drops().items()}
    withdrawn = {}
    for number, data in enumerate(_read_file(path, _MAX_DOCUMENT_BYTES).splitlines(), 1):
        line = data.decode("utf-8-sig", "replace").strip()
        if not line or line.startswith("#"):
            continue
        start, *reason = line.split(maxsplit=1)
        meant = [sha256 for sha256 in names if sha256.startswith(start.lower())]
        if len(meant) != 1 or len(start) < 8:
            cause = (
                f"{_quote(start)} starts the hash of {_plural(len(meant), 'kept drop')}; a line "
                "holds 8 digits or more of one drop's hash, and a reason, in UTF-8"
            )
            raise _cannot_run("bad_withdrawal", cause, _path_to_text(path), number)
        (sha256,) = meant
        withdrawn[sha256] = {"name": names[sha256], "sha256": sha256, "reason": "".join(reason)}
    return withdrawn


def _note_withdrawn(drops: Iterable[dict[str, str]], nights: list[_Event]) -> Iterator[Finding]:
    readings = _last_readings(nights)
    for drop in drops:
        cause = f"{drop['sha256'][:12]} is withdrawn: {drop['reason'] or 'no reason is given'}"
        if reading := readings.get(drop["sha256"]):
            entry = reading.input | {"name": drop["name"]}
            yield _drop_finding("withdrawn", "note", f"{cause}; it held", entry, reading.params)
        else:
            yield _finding("withdrawn", "note", cause, drop["name"])


class _NightsInput(NamedTuple):
    """What a night made of a drop."""

    kept_at: str
    params: _Params
    input: _Input


def _last_readings(nights: Iterable[_Event]) -> dict[str, _NightsInput]:
    """By the drop's hash."""
    return {
        entry["sha256"]: _NightsInput(night.kept_at, night.stored.params, entry)
        for night in nights
        if night.stored
        for entry in night.stored.manifest["inputs"]
    }


def _newest_drops(inputs: list[_NamedHash]) -> str:
    newest = ", ".join(f"{entry['name']} {entry['sha256'][:12]}" for entry in inputs[-3:])
    return f"{len(inputs) - 3:,} earlier, {newest}" if inputs[3:] else newest


def _check_refused_nights(home: _Catalogue, withdrawn: Collection[str]) -> Iterator[Finding]:
    for night, lacking in home.refused(withdrawn).items():
        cause = (
            f"the night of {night.kept_at} was refused ({', '.join(night.line['refused'])}), and "
            f"the total lacks {_newest_drops(lacking)}. `{night.command_to_rerun(withdrawn)}` "
            f"runs it again, and a drop's hash in {_WITHDRAWN} dismisses that drop"
        )
        yield _finding("refused_night", "warn", cause)


def _check_options_of_newest(newest: _StoredRun, params: _Params) -> Iterator[Finding]:
    changes = _describe_option_changes(_with_period_of(params, newest.params), params)
    if changes:
        flag = _quote_command("--like", newest.path_of("."))
        cause = f"the options differ from the newest kept run's ({changes}), which {flag} has"
        yield _finding("options_differ", "warn", cause)


def _with_period_of(today: _Json, night: _Json) -> Any:
    """A night's params. Unless both have a period, at most one reads dates, and today's count."""
    params = {**night, "period": today["period"]}
    if not (night["period"] and today["period"]):
        params |= {key: today[key] for key in _DATE_OPTIONS}
        params["columns"] = night["columns"] | {"date": today["columns"]["date"]}
    return params


def _check_twins(runs: list[_StoredRun], params: _Params) -> Iterator[Finding]:
    """A kept drop is known by its bytes, though a fill may have told two apart by their names."""
    if {"{file}", "{folder}"}.isdisjoint(params["fill"].values()):
        return
    for stored in runs:
        firsts: dict[str, _Input] = {}
        for entry in stored.manifest["inputs"]:
            first = firsts.setdefault(entry["sha256"], entry)
            if first is not entry and entry["rows"]:
                cause = f"has the same bytes as {first['name']}, and the total has them only once"
                yield _finding("duplicate_drop", "warn", cause, entry["name"])


def _check_one_source(nights: list[_Event]) -> Iterator[Finding]:
    sources = _distinct(event.source for event in nights if event.source)
    if len(sources) > 1:
        cause = (
            f"the runs were made from several sources ({_quote_list(sources)}), so files of one "
            "name may not be versions of each other; keep each feed in a folder of its own"
        )
        yield _finding("mixed_sources", "warn", cause)


def _check_nothing_is_gone(nights: list[_Event], lost: set[str]) -> Iterator[Finding]:
    for event in _unreadable_runs(nights):
        names = [name for name, sha256 in event.drops().items() if sha256 in lost]
        if names or not event.drops():
            cause = (
                f"run {event.run_id} of {event.kept_at} was deleted, so the total lacks its "
                f"{_quote_list(names) or 'drops'}"
            )
            yield _finding("run_gone", "warn", cause)


def _check_every_day_ran(nights: list[_Event]) -> Iterator[Finding]:
    days = {event.day for event in nights if event.day}
    gaps = _gaps_between(days, min(days), max(days)) if days else []
    if gaps:
        yield _finding("days_without_run", "note", f"no run was kept on {_describe_gaps(gaps)}")


def _note_unmatched(names: list[str]) -> Iterator[Finding]:
    if names:
        cause = f"--glob leaves out {_plural(len(names), 'drop')}: {_quote_list(names)}"
        yield _finding("unmatched_drops", "note", cause)


def _is_drop_name(name: str, globs: Sequence[str]) -> bool:
    if globs:
        return any(_matches_glob(name, glob) for glob in globs)
    return name.lower().endswith(_DROP_SUFFIXES)


def _drop_finding(
    kind: str, severity: _Severity, cause: str, entry: _Input, params: _Params
) -> Finding:
    """The drop's rows and money complete the sentence."""
    finding = _finding(kind, severity, f"{cause} {_size_of_input(entry, params)}", entry["name"])
    return _with_size(finding, entry["rows"], entry["amount_cents"])


def _size_of_input(entry: _Input, params: _Params) -> str:
    money = _money(entry["amount_cents"], params["decimals"])
    return f"{_plural(entry['rows'], 'row')} and {money}"


# ---- Versions of one name, once they are read ----------------------------------------------------


def _compare_versions(result: _Result, kept: _KeptDrops) -> list[Finding]:
    if _stops(result.findings):
        return []
    ledger = result.ledger
    drops = dict(zip((drop.source.name for drop in result.drops), kept.drops, strict=False))
    resent = list(_find_resendings(ledger, drops))
    findings = [_describe_resent(resent, ledger, drops)] if resent else []
    if kept.nights:
        findings += _find_doubtful_winners(ledger, drops, kept.nights, resent)
        findings += _find_other_readings(result, kept.nights)
    return findings


class _Resending(NamedTuple):
    old: str
    new: str  # the first later version with most of its orders
    dropped: list[int]  # the rows of the others, which still count
    came_back: bool  # the new one was kept before the old one too


def _describe_resent(
    resent: list[_Resending], ledger: _Ledger, drops: dict[str, _KeptDrop]
) -> Finding:
    """Kept versions of one name are taken for different nights. But one may replace the other."""
    plan = ledger.plan

    def total_and_lines(successors: dict[str, str]) -> str:
        rest = _Ledger(plan, [part for part in ledger.parts if part.file not in successors])
        lines = (
            f"`{drops[old].sha256[:12]} replaced by {drops[new].sha256[:12]}`"
            for old, new in successors.items()
        )
        return f"{plan.money(rest.total())} with {', '.join(lines)}"

    rows = [row for one in resent for row in one.dropped]
    example = next((one for one in resent if one.dropped), resent[0])
    cause = (
        f"holds most of the orders of {example.old} ({_plural(len(resent), 'such version')}); "
        f"those that it dropped, if any, still count ({plan.size(len(rows), ledger.money(rows))})"
    )
    is_summed = plan.params["duplicates"] == "sum"
    has_ids = not plan.fills_with("{row}")
    if is_summed or not has_ids:
        cause += f", and the others count in both{_ways_to_count(ledger)}"
    cause += (
        ". Nothing shows whether it replaces that one or adds to it. "
        f"The total is {plan.money(ledger.total())}, and under lines in {_WITHDRAWN} it would be "
        f"{total_and_lines({one.old: one.new for one in resent[:20]})}"
    )
    if returned := {one.new: one.old for one in resent if one.came_back}:
        cause += f"; or, without what came back, {total_and_lines(returned)}"
    finding = _finding("resent", "stop" if is_summed and has_ids else "warn", cause, example.new)
    return _with_size(finding, len(rows), ledger.money(rows))


def _find_resendings(ledger: _Ledger, drops: dict[str, _KeptDrop]) -> Iterator[_Resending]:
    has_ids = not ledger.plan.fills_with("{row}")

    def orders_in(rows: _Rows) -> Iterable[Any]:
        if not has_ids:
            return zip(rows.lines, rows.shops.unpack(), rows.cents, strict=True)
        return (
            zip(rows.ids.unpack(), rows.keys.unpack(), strict=True)
            if rows.keys
            else rows.ids.unpack()
        )

    # A sample of each version spares most pairs the comparison.
    marks = partial(ledger.join, attrgetter("id_hashes") if has_ids else orders_in)
    samples = {file: set(marks(file)[:: 1 + len(ledger.spans[file]) // 200]) for file in drops}
    sampled = set(chain(*samples.values()))
    present = {file: sampled.intersection(marks(file)) for file in drops}
    for versions in _group_by(lambda file: drops[file].name, drops).values():
        for place, old in enumerate(versions, 1):
            for new in versions[place:]:
                if 3 * len(samples[old] & present[new]) <= len(samples[old]):
                    continue
                orders = ledger.join(orders_in, old)
                dropped = set(orders).difference(ledger.join(orders_in, new))
                if 2 * len(dropped) < len(set(orders)):
                    rows = compress(ledger.spans[old], map(dropped.__contains__, orders))
                    came_back = drops[new].place < drops[old].place
                    yield _Resending(old, new, ledger.counted(rows), came_back)
                    break


def _find_doubtful_winners(
    ledger: _Ledger, drops: dict[str, _KeptDrop], nights: Sequence[_Event], resent: list[_Resending]
) -> Iterator[Finding]:
    """Where versions of one name disagree, their order decides the total."""

    def warning(kind: str, rows: list[int], cause: str) -> Finding:
        winners = ledger.counted({ledger.rivals[row] for row in rows})
        remark = f"; the rows that count instead have {ledger.plan.money(ledger.money(winners))}"
        rival = _place(ledger.row(ledger.rivals[min(rows)]))
        return ledger.warning(kind, rows, f"{cause} {rival} supersedes this row", None, remark)

    returned = []
    contested = []
    for row in chain(ledger.clashes.get(_CORRECTED, ()), ledger.clashes.get(_OTHER_SUM, ())):
        earlier, later = (drops.get(ledger.files[at]) for at in sorted([row, ledger.rivals[row]]))
        if earlier and later and earlier is not later and earlier.name == later.name:
            contested.append(row)
            if earlier.place > later.place:
                returned.append(row)
    if returned:
        cause = "a version came back after a later one had corrected it, and now"
        yield warning("came_back", returned, cause)
    elif one := next(filter(attrgetter("came_back"), resent), None):
        cause = f"this version came back after {one.old} had replaced it"
        yield ledger.warning("came_back", ledger.spans[one.new], cause, None)
    if contested and not all(night.home.is_log_whole for night in nights):
        cause = "the log is gone or torn, so the order of the versions is not certain, and"
        yield warning("unknown_sequence", contested, cause)


def _find_other_readings(result: _Result, nights: Sequence[_Event]) -> Iterator[Finding]:
    readings = _last_readings(nights)
    sources = [drop.source for drop in result.drops if drop.source.sha256 in readings]
    reading_of = {source.name: readings[str(source.sha256)] for source in sources}
    for group in _group_by(lambda source: repr(reading_of[source.name].params), sources).values():
        night = reading_of[group[0].name].params
        # A period is compared only if both have one, and then it is today's.
        today = result.plan.params | {"period": night["period"] and result.plan.params["period"]}
        then = _with_period_of(today, night)
        changed = list(_read_both_ways(group, then, today))
        if not changed:
            continue
        olds, news = zip(*changed, strict=True)
        before, now = (_shop_amounts(side).total() for side in (olds, news))
        where = ", in other shops" if before == now else ""
        days = _distinct(reading_of[drop.source.name].kept_at[:10] for drop in news)
        cause = (
            f"the drops of {_quote_list(days, 20)} held {_money(before, then['decimals'])} as "
            f"their nights read and filtered them (amount_cents {before}), and hold "
            f"{result.plan.money(now)} now (amount_cents {now}){where}: "
            f"{_describe_option_changes(then, today)}"
        )
        finding = _finding("read_otherwise", "warn", cause, news[0].source.name)
        yield _with_size(finding, sum(drop.input["rows"] for drop in news), now - before)


def _read_both_ways(
    sources: list[_Source], then: _Params, today: _Params
) -> Iterator[tuple[_Drop, _Drop]]:
    """Each drop whose money differs, as read then and today."""
    if then | {"duplicates": today["duplicates"], "bom": today["bom"]} == today:
        return
    try:
        olds, news = (_build(sources, _make_plan(params)).drops for params in (then, today))
    except LineageError:  # such as for a time zone that this machine lacks
        return
    for old, new in zip(olds, news, strict=True):
        if not _stops(old.findings) and _shop_amounts([old]) != _shop_amounts([new]):
            yield old, new


def _shop_amounts(drops: Iterable[_Drop]) -> Counter[str]:
    """Of the rows that pass the filters, before any is superseded."""
    totals = _sum_by_shop([rows for drop in drops for rows in drop.parts])
    return Counter({shop: sums["amount_cents"] for shop, sums in totals.items()})


# ==== 18. The catalogue ===========================================================================
#
# In comes a folder of kept runs. Out goes one list of what happened in it, in order.
#
#     kept/.log.jsonl          one line each time that a run was kept or refused
#     kept/<run_id>/           an output, its manifest, its drops and its code
#     kept/.refused/<id>/      the drops of a night that gave no run
#     kept/.withdrawn          written by the user
#
# The hard part is the order. A clock can be set back, so the log's order decides, and the time in a
# manifest only places a run that the log lacks. A manifest is read only when it is asked for.

_REFUSED = ".refused"
_WITHDRAWN = ".withdrawn"


class _LogLine(TypedDict):
    kept_at: str
    run_id: str
    source: str  # relative to the log
    from_kept: NotRequired[bool]
    again: NotRequired[bool]  # the run was kept already, perhaps with other names for its files
    refused: NotRequired[list[str]]  # the kinds of findings that stopped it
    arguments: NotRequired[list[str]]  # of a refused run
    # How the run's files differ from those of its source's line before: a hash, or None if the name
    # is gone. They spare the next run a look into every manifest, and outlive the run's folder.
    changes: NotRequired[dict[str, str | None]]


class _Event:
    """One time that a run was kept or refused."""

    def __init__(self, home: _Catalogue, line: _LogLine, files: dict[str, str]) -> None:
        self.home = home
        self.line = line
        self.files = files  # their hashes, by their names in the folder, as the log has them
        self.run_id = line["run_id"]
        self.kept_at = line["kept_at"]  # empty if neither the log nor a manifest tells
        self.day = _day_number(self.kept_at) if _is_time(self.kept_at) else 0
        self.source = line["source"]  # empty if the log lacks this event
        self.is_refused = "refused" in line
        self.is_rerun = self.source.startswith(_REFUSED)
        self.folder = os.path.join(home.path, _REFUSED if self.is_refused else "", self.run_id)

    @property
    def stored(self) -> _StoredRun | None:
        """None if its folder is gone, or its manifest damaged."""
        return self.home.load(self.folder)

    def drops(self) -> dict[str, str]:
        """Their hashes by their names, as far as they are known."""
        logged = {
            name.removeprefix("drops/"): sha256
            for name, sha256 in self.files.items()
            if name.startswith("drops/")
        }
        if (logged and not self.home.is_thorough) or not self.stored:
            return logged
        recorded = {entry["name"]: entry["sha256"] for entry in self.stored.manifest["inputs"]}
        # A run that was kept again may have had other names, unless a torn line has garbled them.
        is_renamed = "again" in self.line and set(logged.values()) == set(recorded.values())
        return logged if is_renamed else recorded

    def inputs(self) -> list[_NamedHash]:
        return [_NamedHash(name=name, sha256=sha256) for name, sha256 in self.drops().items()]

    def is_from_kept(self) -> bool:
        if self.source:
            return "from_kept" in self.line
        if self.stored and "kept_at" in self.stored.manifest["context"]:
            return True
        return any(_own_name(name) != name for name in self.drops())

    def command_to_rerun(self, withdrawn: Collection[str] = ()) -> str:
        from glob import escape

        arguments = self.line.get("arguments", [])
        globs = [escape(name) for name, sha256 in self.drops().items() if sha256 not in withdrawn]
        if len(globs) < len(self.drops()):
            arguments = [*takewhile("--glob".__ne__, arguments), *_spell("glob", globs)]
        flags = ["--keep", self.home.path, "--out", f"night-{self.kept_at[:10]}.csv"]
        return _shell_command("run", os.path.join(self.folder, "drops"), *flags, *arguments)


class _Catalogue:
    """Unless it `is_thorough`, it knows only what the log says."""

    def __init__(self, path: str, is_thorough: bool = True) -> None:
        self.path = path
        self.is_thorough = is_thorough
        self.load = cache(_load_kept_run)
        self.log = os.path.join(path, _LOG_NAME)
        self.latest_files: dict[str, dict[str, str]] = {}  # by source
        self.events: list[_Event] = []
        data = _read_file(self.log, _MAX_DROP_BYTES) if os.path.lexists(self.log) else b""
        self.ends_in_mid_line = data[-1:] not in (b"", b"\n")
        lines = list(map(_parse_log_line, data.splitlines()))
        self.is_log_whole = all(lines)
        for line in filter(None, lines):
            self._add_logged(line)
        if is_thorough:
            self._add_unlogged()

    def _add_logged(self, line: _LogLine) -> None:
        files = {**self.latest_files.get(line["source"], {}), **line.get("changes", {})}
        present = {name: sha256 for name, sha256 in files.items() if sha256 and "changes" in line}
        self.latest_files[line["source"]] = present
        nights = self.refused_nights_at(line["source"])
        if not nights:
            self.events.append(_Event(self, line, present))
        for night in nights:  # a rerun takes its night's place, after any earlier reruns
            event = _Event(self, line, present)
            event.source, event.kept_at, event.day = night.source, night.kept_at, night.day
            place = self.events.index(night) + 1
            while place < len(self.events) and self.events[place].is_rerun:
                place += 1
            self.events.insert(place, event)

    def _add_unlogged(self) -> None:
        """The log lacks such a run, or knows only that it was kept again on a later day."""
        firsts = {event.run_id: event for event in reversed(self.events)}
        for run_id in _kept_run_ids(self.path):
            first = firsts.get(run_id)
            if first and "again" not in first.line:
                continue
            stored = self.load(os.path.join(self.path, run_id))
            kept_at = stored.manifest["created_at"] if stored else ""
            if not first or "" < kept_at[:10] < first.kept_at[:10]:
                event = _Event(self, _LogLine(kept_at=kept_at, run_id=run_id, source=""), {})
                self._insert_by_time(event)
                had_no_log = stored is not None and stored.version() == "1.0"
                self.is_log_whole &= had_no_log or event.is_from_kept()
        for path in _files_below(os.path.join(self.path, _REFUSED)):
            line = path.endswith(_LOG_NAME) and _parse_log_line(_read_file(path, _MAX_DROP_BYTES))
            if line and line["run_id"] not in firsts and "refused" in line:
                files = cast(dict[str, str], line.get("changes", {}))
                self._insert_by_time(_Event(self, line, files))

    def _insert_by_time(self, event: _Event) -> None:
        later = (at for at, other in enumerate(self.events) if other.kept_at >= event.kept_at)
        self.events.insert(next(later, len(self.events)), event)

    def runs(self) -> list[_Event]:
        return [event for event in self.events if not event.is_refused]

    def refused(self, withdrawn: Collection[str] = ()) -> dict[_Event, list[_NamedHash]]:
        """The refused nights that a sum of the kept runs would lack, each with the drops it lacks.

        So not one whose drops were all kept before, as when --strict refuses `nothing_new`, nor one
        whose drops have been run or withdrawn since.
        """
        ran = {sha256 for event in self.runs() for sha256 in event.drops().values()}
        settled = ran.union(withdrawn)
        return {
            event: lacking
            for event in self.events
            if event.is_refused
            if (lacking := [drop for drop in event.inputs() if drop["sha256"] not in settled])
        }

    def refused_nights_at(self, source: str) -> list[_Event]:
        """Those whose drops were stored in this folder, each by its last try."""
        events = self.events if source.startswith(_REFUSED) else []
        tries = (event for event in events if event.is_refused and event.run_id in source)
        return list({event.day: event for event in tries}.values())

    def copies_of(self, hashes: Iterable[str]) -> dict[str, str]:
        """Where the newest kept run that has them should hold the bytes with these hashes."""
        unseen = set(hashes)
        logged = {event.folder: event.files for event in self.events if "again" not in event.line}
        present = (os.path.join(self.path, run_id) for run_id in _kept_run_ids(self.path))
        copies = {}
        for folder in _distinct(chain(reversed(logged), present)):
            files = logged.get(folder) or _files_if_holding(unseen, folder)
            for name, sha256 in files.items():
                if sha256 in unseen and os.path.isdir(folder):
                    copies[sha256] = _resolve_name(folder, name)
                    unseen.remove(sha256)
            if not unseen:
                break
        return copies

    def append(self, line: _LogLine, files: dict[str, str]) -> None:
        before = self.latest_files.get(line["source"], {})
        line["changes"] = {
            name: files.get(name) for name in files | before if files.get(name) != before.get(name)
        }
        start = "\n" if self.ends_in_mid_line else ""  # as a kill may leave it
        _write_to_disk(self.log, f"{start}{json.dumps(line)}\n".encode(), "ab")


def _parse_log_line(text: bytes) -> _LogLine | None:
    """None for a torn line. Every night reads every line, for which `_has_shape` is too slow."""
    try:
        line: _LogLine = json.loads(text)
        lists = [*line.get("refused", []), *line.get("arguments", [])]
        texts = [line["source"], *filter(None, line.get("changes", {}).values()), *lists]
        is_whole = re.fullmatch(_RUN_ID, line["run_id"]) and _is_time(line["kept_at"])
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return None
    return line if is_whole and set(map(type, texts)) == {str} else None


def _is_time(text: str) -> bool:
    """As `_now` writes it."""
    from datetime import datetime

    try:
        return text.endswith("+00:00") and datetime.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def _files_if_holding(hashes: set[str], folder: str) -> dict[str, str]:
    """A search of a manifest's text takes a small part of the time that loading it does."""
    text = b"".join(_read_start(path, _MAX_DOCUMENT_BYTES) for path in _manifests_in(folder))
    is_named = not hashes.isdisjoint(text.decode("latin-1").split('"'))
    kept = _load_kept_run(folder) if is_named else None
    return _kept_hashes(kept.manifest) if kept else {}


# ==== 19. Stored runs =============================================================================
#
# A run is found again by a path: its output, its manifest, or a kept folder. In comes that path,
# and out goes the run with its params. Or in comes a result, and out goes its manifest.
#
#     shops.csv  ->  shops.manifest.json  ->  {"run_id": ..., "params": ..., "inputs": [...]}
#
# The hard part is age. A manifest may be years old, edited, or another program's. So it is held
# against its shape, and compared only on what it recorded.

_MANIFEST_VERSION = 1
_MANIFEST_SUFFIX = ".manifest.json"
_RUN_ID = "[0-9a-f]{16}"
_LOG_NAME = ".log.jsonl"  # hidden, so that DIR/* still means the runs


class _Context(TypedDict):
    """Paths are relative to the manifest, so that the whole tree can move."""

    source: str  # the drops' folder
    python: NotRequired[str]
    glob: NotRequired[list[str]]
    kept: NotRequired[str]
    kept_at: NotRequired[dict[str, str]]  # of each drop that was read from a kept run
    withdrawn: NotRequired[list[dict[str, str]]]
    contract: NotRequired[str]
    replaced_conformed: NotRequired[str]  # the hash of the file that a kill may leave in its place


class _Manifest(TypedDict):
    manifest_version: int
    run_id: str
    code_sha256: str
    params: _Json
    inputs: list[_Input]
    output: _Output
    conformed: NotRequired[_Output]
    ledger: dict[str, _Sum]
    column_lineage: dict[str, list[str]]
    row_filters: list[str]
    findings: list[Finding]
    created_at: str
    context: _Context
    not_compared: list[str]


class _StoredRun(NamedTuple):
    """A run as it is found on disk."""

    manifest_path: str
    output_path: str
    manifest: _Manifest
    params: _Params  # with defaults for those that an older manifest lacks

    def plan(self) -> _Plan:
        return _make_plan(self.params, self.version())

    def version(self) -> str:
        """Of the code that stored it, which shows in the params that it knew."""
        recorded = self.manifest["params"]
        if "let" in recorded:
            return _VERSION
        return "1.1" if "currency" in recorded.get("columns", {}) else "1.0"

    def path_of(self, name: str) -> str:
        return _resolve_name(os.path.dirname(self.manifest_path), name)

    def source_folder(self) -> str:
        return self.path_of(self.manifest["context"]["source"])

    def globs(self) -> list[str]:
        return self.manifest["context"].get("glob", [])

    def kept_folder(self) -> str | None:
        return _if_given(self.path_of, self.manifest["context"].get("kept"))

    def wrote(self, output: bytes) -> bool:
        return _sha256(output) == self.manifest["output"]["sha256"]

    def cents_of(self, fate: str) -> int:
        ledger = self.manifest["ledger"]
        return ledger[fate]["amount_cents"] if fate in ledger else 0

    def kept_drops(self) -> dict[str, str]:
        """Of a kept run: the path of each drop, and the hash that it should have."""
        return {
            self.path_of(f"drops/{entry['name']}"): entry["sha256"]
            for entry in self.manifest["inputs"]
        }

    def read_output(self) -> bytes | None:
        """None unless it still holds the recorded bytes."""
        path = self.output_path
        size = min(os.path.getsize(path), _MAX_DOCUMENT_BYTES) if os.path.isfile(path) else 0
        data = _read_start(path, size) if size else b""
        return data if self.wrote(data) else None

    def read_amounts(self) -> dict[str, int] | None:
        return _if_given(partial(_parse_output, version=self.version()), self.read_output())

    def was_made_by_this_code(self) -> bool:
        return self.manifest["code_sha256"] == _code_sha256()


# ---- What a path is ------------------------------------------------------------------------------

_PathKind = Literal["kept run", "home", "folder", "output", "manifest", "file", "absent"]


def _classify(path: str) -> _PathKind:
    """By its content, even if that is damaged. A home holds kept runs, or did."""
    if os.path.isdir(path):
        if _is_kept_run(path):
            return "kept run"
        has_log = os.path.lexists(os.path.join(path, _LOG_NAME))
        return "home" if has_log or _kept_run_ids(path) else "folder"
    if not os.path.isfile(path):
        return "absent"
    start = _read_start(path, 1 << 16).removeprefix(codecs.BOM_UTF8)
    if start.partition(b"\n")[0].rstrip() == _OUTPUT_HEADER.encode():
        return "output"
    is_ours = re.match(rb'(?s)\s*\{(\s*"manifest_version": 1,\s*"ru|.*"code_sha256"\s*:)', start)
    return "manifest" if is_ours else "file"


def _is_kept_run(folder: str) -> bool:
    if not re.fullmatch(_RUN_ID, os.path.basename(os.path.abspath(folder))):
        return False
    return os.path.lexists(os.path.join(folder, "lineage.py")) or bool(_manifests_in(folder))


def _manifests_in(folder: str) -> list[str]:
    return [
        path
        for path in _files_in(folder)
        if path.endswith(_MANIFEST_SUFFIX) and os.path.isfile(path)
    ]


def _files_below(folder: str) -> Iterator[str]:
    """It enters no kept run."""
    for parent, folders, names in os.walk(folder or "."):
        folders[:] = sorted(n for n in folders if not _is_kept_run(os.path.join(parent, n)))
        yield from (os.path.normpath(os.path.join(parent, name)) for name in sorted(names))


def _kept_run_ids(home: str) -> list[str]:
    return [name for name in sorted(os.listdir(home)) if _is_kept_run(os.path.join(home, name))]


def _kept_run_around(path: str) -> str | None:
    """The folder of the kept run among whose drops this file lies."""
    separator = re.escape(os.sep)
    match = re.match(
        f"(?s)(.*?{separator}{_RUN_ID}){separator}drops{separator}", _absolute_path(path)
    )
    return match[1] if match and _is_kept_run(match[1]) else None


def _kept_run_named(path: str) -> str | None:
    """The folder that DIR/<run_id>, or a unique start of it, stands for."""
    if os.path.lexists(path):
        return os.path.normpath(path) if _is_kept_run(path) else None
    home, start = os.path.split(os.path.normpath(path))
    if not re.fullmatch("[0-9a-f]{1,15}", start) or not os.path.isdir(home or "."):
        return None
    run_ids = [run_id for run_id in _kept_run_ids(home or ".") if run_id.startswith(start)]
    if len(run_ids) > 1:
        raise _usage_error(f"is the start of several runs: {_quote_list(run_ids)}", path)
    return os.path.join(home, run_ids[0]) if run_ids else None


def _names_one_run(paths: list[str]) -> bool:
    """Not a drop, even one that has somebody's manifest beside it."""
    if len(paths) != 1:
        return False
    (path,) = paths
    kind = _classify(path)
    if kind in ("output", "absent") and os.path.exists(_manifest_path_for(path)):
        return True
    return kind == "manifest" or path.endswith(_MANIFEST_SUFFIX) or bool(_kept_run_named(path))


def _manifest_path_for(output: str) -> str:
    if output.endswith(_MANIFEST_SUFFIX):
        return output
    stem, _ = os.path.splitext(output)
    return stem + _MANIFEST_SUFFIX


# ---- Writing a manifest --------------------------------------------------------------------------


def _describe_run(
    result: _Result, names: Sequence[str], created_at: str, context: _Context
) -> _Manifest:
    """`names` are those of the output and, if there is one, of the conformed file."""
    edges = result.plan.edges
    manifest = _Manifest(
        manifest_version=_MANIFEST_VERSION,
        run_id="",
        code_sha256=_code_sha256(),
        params=result.plan.params,
        inputs=result.inputs(),
        output=_describe_output(names[0], result.output, len(result.ledger.totals)),
        ledger=result.ledger.by_fate(),
        column_lineage={output: _inputs_feeding(edges, output) for output in _OUTPUT_COLUMNS},
        row_filters=_inputs_feeding(edges, _EVERY_ROW),
        findings=result.findings,
        created_at=created_at,
        context=context,
        not_compared=["created_at", "context"],
    )
    if len(names) > 1:
        rows = result.conformed.count(b"\n")
        manifest["conformed"] = _describe_output(names[1], result.conformed, rows)
    manifest["run_id"] = _compute_run_id(manifest)
    return manifest


def _inputs_feeding(edges: Iterable[Sequence[str]], output: str) -> list[str]:
    return sorted({name for name, fed, *_ in edges if fed == output})


def _describe_output(name: str, data: bytes, rows: int) -> _Output:
    return _Output(name=name, sha256=_sha256(data), bytes=len(data), rows=rows)


def _identity(manifest: _Manifest) -> dict[str, Any]:
    written = zip(["output", "conformed"], _written_files(manifest), strict=False)
    return {
        "code": manifest["code_sha256"],
        "params": manifest["params"],
        "inputs": [entry["sha256"] for entry in manifest["inputs"]],
        **{role: entry["sha256"] for role, entry in written},
    }


def _compute_run_id(manifest: _Manifest) -> str:
    text = _json_text(_identity(manifest), sort_keys=True, separators=(",", ":"))
    return _sha256(text.encode())[:16]


def _written_files(manifest: _Manifest) -> list[_Output]:
    conformed = [manifest["conformed"]] if "conformed" in manifest else []
    return [manifest["output"], *conformed]


def _kept_hashes(manifest: _Manifest) -> dict[str, str]:
    """The hash of each file of a kept run, by its name in the run's folder."""
    drops = {f"drops/{entry['name']}": entry["sha256"] for entry in manifest["inputs"]}
    written = {entry["name"]: entry["sha256"] for entry in _written_files(manifest)}
    return drops | written | {"lineage.py": manifest["code_sha256"]}


def _now() -> str:
    epoch = os.environ.get("SOURCE_DATE_EPOCH")
    if epoch and not re.fullmatch("[0-9]{1,11}", epoch):
        cause = f"SOURCE_DATE_EPOCH must be a whole number of seconds, not {_quote(epoch)}"
        raise _usage_error(cause)
    moment = time.gmtime(int(epoch) if epoch else None)
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", moment)


def _format_manifest(manifest: _Manifest) -> bytes:
    data = _json_text(manifest, indent=2).encode() + b"\n"
    if len(data) > _MAX_DOCUMENT_BYTES:
        cause = "the manifest would be over the limit of 64 MiB; run fewer drops at a time"
        raise _cannot_run("limit", cause)
    return data


# ---- Reading a manifest --------------------------------------------------------------------------


def _load_run(output: _Path) -> _StoredRun:
    """Given the output, its manifest, which may have any name, or a kept run."""
    given = os.fspath(output)
    kept = _kept_run_named(given)
    if kept:
        given = next(iter(_manifests_in(kept)), kept)
    kind = _classify(given)
    path = given if kind == "manifest" else _manifest_path_for(given)
    if os.path.isdir(given) or not os.path.exists(path):
        cause = {
            "home": f"holds kept runs; name one as {os.path.join(given, '<run_id>')}",
            "folder": "is a folder, and has no manifest; name an output, such as shops.csv",
        }.get(kind, f"there is no manifest {path}; `run` writes it beside the output")
        raise _cannot_run("no_manifest", cause, given)
    manifest = _load_manifest(path)
    output_path = _output_path_for(path, manifest) if given == path else given
    return _StoredRun(path, output_path, manifest, _recorded_params(manifest, path))


def _load_kept_run(folder: str) -> _StoredRun | None:
    """None if the manifest in a kept run's folder is gone, damaged, or not that run's."""
    run_id = os.path.basename(os.path.abspath(folder))
    for path in _manifests_in(folder):
        with suppress(LineageError):
            kept = _load_run(path)
            if _compute_run_id(kept.manifest) == kept.manifest["run_id"] == run_id:
                return kept
    return None


def _output_path_for(manifest_path: str, manifest: _Manifest) -> str:
    """The file with the manifest's stem, as when both were renamed, or else the recorded one."""
    name = manifest["output"]["name"]
    _, suffix = os.path.splitext(name)
    namesake = manifest_path.removesuffix(_MANIFEST_SUFFIX) + suffix
    if manifest_path.endswith(_MANIFEST_SUFFIX) and os.path.exists(namesake):
        return namesake
    return _resolve_name(os.path.dirname(manifest_path), name)


def _load_manifest(path: str) -> _Manifest:
    content = _load_document(path, "manifest")
    version = content.get("manifest_version", _MANIFEST_VERSION)
    if version != _MANIFEST_VERSION:
        cause = f"has manifest_version {version}: a newer lineage.py wrote it"
        raise _cannot_run("newer_manifest", cause, path)
    for fault in _shape_errors(content, _Manifest):
        raise _cannot_run("bad_manifest", f"is not a readable manifest: {fault}", path)
    return cast(_Manifest, content)


def _recorded_params(manifest: _Manifest, path: str) -> _Params:
    unknown = [key for key in manifest["params"] if key not in _OPTIONS]
    if unknown:
        cause = f"has the parameter {_quote_list(unknown)}: a newer lineage.py wrote it"
        raise _cannot_run("newer_manifest", cause, path)
    try:
        params = _make_params(manifest["params"])
        contract = params["contract"]
        faults = [] if contract is None else _contract_faults(contract, may_be_table=True)
    except LineageError as error:
        faults = [str(error)]
    if faults:
        cause = f"has params that are damaged, or that a newer lineage.py wrote: {faults[0]}"
        raise _cannot_run("bad_manifest", cause, path)
    return params


def _settle_options(options: _Json, defaults: _Json | None = None) -> _Settings:
    """The given options over those of --like or, without it, over these defaults."""
    model = _if_given(_load_run, options.get("like"))
    inherited = model.params if model else defaults or {}
    given = {key: value for key, value in options.items() if key not in ("like", "glob")}
    for key in ("columns", "fill"):
        if given.get(key) and _has_shape(given[key], dict[str, str]):
            given[key] = _amended(inherited.get(key, {}), given[key])
    contract_file = _if_given(_find_contract_file, given.get("contract"))
    if contract_file is not None:
        given["contract"] = _load_contract(contract_file)
    params = _make_params({**inherited, **given})

    globs = model.globs() if model else []
    if options.get("glob") is not None:
        globs = [glob.replace(os.sep, "/") for glob in _as_list(options["glob"]) if glob != "none"]
    if model is None:
        return _Settings(params, contract_file, globs, [])
    words = [*_spell_options(params), *_spell("glob", globs)]
    cause = f"starting from its options gives {_quote_command(*words) if words else 'the defaults'}"
    finding = _finding("like", "note", cause, _path_to_text(model.output_path))
    return _Settings(params, contract_file, globs, [finding])


def _amended(inherited: Any, given: dict[str, str]) -> dict[str, str]:
    replaced = set(map(_column_key, given))
    others = {name: text for name, text in inherited.items() if _column_key(name) not in replaced}
    return others | given


def _kept_damaged(path: str, severity: _Severity, consequence: str) -> Finding:
    cause = f"this kept file is damaged or gone; {consequence}"
    return _finding("kept_damaged", severity, cause, _path_to_text(path))


# ==== 20. Files ===================================================================================
#
# In come paths and bytes. Out go hashes, contents, and files that are written whole or not at all.
#
#     shops.csv   <-   .lineage-<random>.tmp, written in full, flushed, and then renamed
#
# The hard part is that a run may be killed, or meet another, at any moment, and that a name must
# mean the same file under every locale and across links.

# ---- Hashing and reading -------------------------------------------------------------------------

_MAX_DROP_BYTES = 2 << 30
_MAX_UNMEASURED_BYTES = 128 << 20  # of an archive, held before its full size is known
_MAX_DOCUMENT_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_OLE_MAGIC = b"\xd0\xcf\x11\xe0"  # of .xls, and of an encrypted .xlsx
_BINARY_MAGICS = (_GZIP_MAGIC, _ZIP_MAGIC, _OLE_MAGIC)
_STDIN = "-"

# Read at import, so that a later edit is not taken for the code that ran.
with open(__file__, "rb") as _own_file:
    _CODE = _own_file.read()


@cache
def _code_sha256() -> str:
    return _sha256(_CODE)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _hash_file(path: str) -> _File:
    with open(path, "rb") as file:
        return _hash_blocks(_blocks_in(file), _path_to_text(path))


def _hash_stdin() -> _File:
    if sys.stdin is None:
        raise _usage_error("there is no standard input to read")
    return _hash_blocks(_blocks_in(sys.stdin.buffer), _STDIN)


def _blocks_in(stream: Any) -> Iterator[bytes]:
    while block := stream.read(_BLOCK_BYTES):
        yield block


def _hash_blocks(blocks: Iterable[bytes], name: str) -> _File:
    hasher = hashlib.sha256()
    size = 0
    for block in blocks:
        hasher.update(block)
        size += len(block)
    return _File(name=name, sha256=hasher.hexdigest(), bytes=size)


def _hash_at(path: str) -> str | None:
    """None if no ordinary file is there."""
    return _hash_file(path)["sha256"] if os.path.isfile(path) else None


def _hash_unpacked(path: str) -> str:
    with open(path, "rb") as file:
        blocks = _unpacked_blocks(path, file) if _is_archive(path) else _blocks_in(file)
        return _hash_blocks(blocks, path)["sha256"]


class _FilesByHash:
    """Finds a drop's bytes among files, also inside .gz ones. It reads no more than it must."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.unmeasured = iter(paths)
        self.unhashed: defaultdict[int, list[str]] = defaultdict(list)  # by size
        self.unopened: list[str] = []
        self.hashed: defaultdict[str, list[_Source]] = defaultdict(list)

    def find(self, wanted: _File) -> _Source | None:
        for path in filter(os.path.isfile, _distinct(self.unmeasured)):
            self.unhashed[os.path.getsize(path)].append(path)
            if path != _strip_gz(path):
                self.unopened.append(path)
        for path in self.unhashed.pop(wanted["bytes"], []):
            self._add(path, is_archived=False)
        found = self.hashed[wanted["sha256"]]
        while self.unopened and not found:
            self._add(self.unopened.pop(), is_archived=True)
        return found[0]._replace(name=wanted["name"]) if found else None

    def take(self, wanted: _File) -> _Source | None:
        """Like `find`, but each file is given out once."""
        source = self.find(wanted)
        del self.hashed[wanted["sha256"]][:1]
        return source

    def _add(self, path: str, is_archived: bool) -> None:
        with suppress(LineageError, PermissionError):  # what cannot be read is not the drop
            sha256 = _hash_unpacked(path) if is_archived else _hash_file(path)["sha256"]
            self.hashed[sha256].append(_Source("", path, sha256, is_archived))


def _read_file(path: str, limit: int) -> bytes:
    size = os.stat(path).st_size
    if not os.path.isfile(path):
        raise _cannot_run("not_a_file", "is not an ordinary file", path)
    if size > limit:
        allowed = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
        cause = f"is too large: {size:,} bytes, where the limit is {allowed}"
        raise _cannot_run("limit", cause, path)
    with open(path, "rb") as file:
        return file.read()


def _read_start(path: str, most: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(most)


def _strip_gz(name: str) -> str:
    return re.sub(r"(?i)\.gz$", "", name)


def _is_archive(path: str) -> bool:
    return _read_start(path, 2) == _GZIP_MAGIC


def _unpack(name: str, data: bytes) -> bytes:
    """The content of a gzip file. Any other bytes are returned as they are."""
    if not data.startswith(_GZIP_MAGIC):
        return data
    blocks = _unpacked_blocks(name, io.BytesIO(data))
    start = b"".join(islice(blocks, _MAX_UNMEASURED_BYTES // _BLOCK_BYTES))
    bytes_left = sum(map(len, blocks))  # this raises if they are too many to hold
    return b"".join(_unpacked_blocks(name, io.BytesIO(data))) if bytes_left else start


def _unpacked_blocks(name: str, stream: Any) -> Iterator[bytes]:
    import gzip

    try:
        with gzip.open(stream) as file:
            for block in _blocks_in(file):
                if file.tell() > _MAX_DROP_BYTES:
                    raise _unpacks_too_far(name)
                yield block
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        cause = f"is a gzip file that is cut off or damaged ({error}); fetch it again"
        raise _data_error("bad_archive", cause, name) from None


def _unpacks_too_far(name: str) -> LineageError:
    return _data_error("limit", "is too large: it unpacks to more than the limit of 2 GiB", name)


def _load_document(
    path: str, noun: Literal["manifest", "contract"], parse: Callable[[str], Any] = json.loads
) -> dict[str, Any]:
    data = _read_file(path, _MAX_DOCUMENT_BYTES)
    try:
        if data.startswith(_GZIP_MAGIC):  # as Iceberg may write it
            data = zlib.decompressobj(wbits=31).decompress(data, _MAX_DOCUMENT_BYTES + 1)
        if len(data) > _MAX_DOCUMENT_BYTES:
            cause = "is too large: it unpacks to more than the limit of 64 MiB"
            raise _cannot_run("limit", cause, path)
        content = parse(data.decode("utf-8-sig"))
        if not isinstance(content, dict):
            raise ValueError("it must be a set of keys and values")
    except (ValueError, RecursionError, zlib.error) as error:
        line = getattr(error, "lineno", None)
        raise _cannot_run(f"bad_{noun}", f"is not a readable {noun}: {error}", path, line) from None
    return content


def _peek_at_document(path: str) -> dict[str, Any]:
    """Empty if it cannot be read."""
    try:
        return _load_document(path, "manifest")
    except (LineageError, OSError):
        return {}


# ---- Paths ---------------------------------------------------------------------------------------


def _as_paths(paths: _Path | Iterable[_Path]) -> list[str]:
    if isinstance(paths, str | bytes) or not isinstance(paths, Iterable):
        return [_as_path(paths, "paths")]
    return [_as_path(path, "paths") for path in paths]


def _as_path(path: object, keyword: str = "output") -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise _usage_error(f"{keyword} takes a path, not {path!a}")
    return text


def _path_to_text(path: str) -> str:
    """The same text under every locale."""
    return os.fsencode(path).decode("utf-8", "surrogateescape")


def _text_to_path(name: str) -> str:
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", name):
        cause = f"a manifest names the file {name!a}, which no file system allows"
        raise _cannot_run("bad_manifest", cause)
    return os.fsdecode(name.encode("utf-8", "surrogateescape"))


def _decode_argument(word: str) -> str:
    """What the user typed, also where an ASCII locale could not decode it."""
    return word.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")


def _is_same_path(one: str, other: str) -> bool:
    """Also in two spellings, on a volume that ignores case."""
    try:
        return os.path.samefile(one or ".", other or ".")
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def _absolute_path(path: str) -> str:
    parent, name = os.path.split(path)
    # After a symbolic link, only the file system knows where .. leads.
    resolve = os.path.realpath if os.pardir in parent.split(os.sep) else os.path.abspath
    return os.path.join(resolve(parent), name)


def _relative_name(path: str, folder: str) -> str:
    """How a manifest in this folder names a path: with forward slashes, and right across links."""
    name = _path_from(folder, path)
    if not _is_same_path(os.path.join(folder, name), path):
        name = _path_from(os.path.realpath(folder), os.path.realpath(path))
    return _path_to_text(name).replace(os.sep, "/")


def _path_from(folder: str, path: str) -> str:
    try:
        return os.path.relpath(path or ".", folder or ".")
    except ValueError:  # on Windows, no relative path leads to another drive
        return os.path.abspath(path)


def _resolve_name(folder: str, name: str) -> str:
    """The path that `_relative_name` gave this name."""
    path = os.path.join(folder, _text_to_path(name))
    tidy = os.path.normpath(path)
    return tidy if tidy == path or _is_same_path(tidy, path) else path


def _own_name(name: str) -> str:
    """A drop's name without the kept run that it lies in, if it does."""
    return re.sub(r"(?s)^(?:.*/)?[0-9a-f]{16}/drops/", "", name)


def _run_order(name: str, subfolders_first: bool = False) -> list[Any]:
    """Names sort with their numbers taken as numbers, so orders-9 comes before orders-10."""
    if subfolders_first:  # archive/ is older than the files beside it
        *folders, file = map(_run_order, name.split("/"))
        return [*((0, folder) for folder in folders), (1, file)]
    parts = re.split(r"(\d+)", unicodedata.normalize("NFC", name))
    return [[int(part) if place % 2 else part for place, part in enumerate(parts)], name]


def _matches_glob(name: str, glob: str, as_folder: bool = False) -> bool:
    """In any letter case. A folder matches if a file in it could."""
    from fnmatch import fnmatchcase

    def matches(parts: list[str], patterns: list[str]) -> bool:
        if not parts or not patterns:
            return not parts and as_folder == bool(patterns)
        if patterns[0] == "**" and matches(parts, patterns[1:]):
            return True
        is_hidden = parts[0].startswith(".") and not patterns[0].startswith(".")
        if is_hidden or not fnmatchcase(parts[0], patterns[0]):
            return False
        return matches(parts[1:], patterns if patterns[0] == "**" else patterns[1:])

    name, glob = (unicodedata.normalize("NFC", text).lower() for text in (name, glob))
    return matches(name.split("/"), re.sub(r"\*\*$", "**/*", glob.removeprefix("./")).split("/"))


def _files_in(folder: str) -> list[str]:
    parent, _, names = next(os.walk(folder or "."), (folder, [], []))
    return [os.path.normpath(os.path.join(parent, name)) for name in sorted(names)]


def _is_writable_file(path: str) -> bool:
    """By its mode, so that it holds for root too."""
    return os.path.isfile(path) and bool(os.stat(path).st_mode & 0o200)


def _shell_command(*words: str, script: str | None = None) -> str:
    """A command that the user can paste, for this lineage.py or another."""
    import shlex
    import shutil

    python = os.path.basename(sys.executable)
    if not shutil.which(python):
        python = sys.executable
    script = script or min(_path_from(".", __file__), __file__, key=len)
    return _decode_argument(shlex.join([python, script, *words]))


def _quote_command(*words: str) -> str:
    """A command or some flags, as a message names them."""
    import shlex

    return f"`{_decode_argument(shlex.join(words))}`"


# ---- Writing, so that no file is ever seen half written ------------------------------------------


_TEMPORARY = r"\.lineage-[0-9a-f]{16}\.tmp"


@contextmanager
def _locked(folders: Iterable[str]) -> Iterator[None]:
    """Be the only writer in these folders, where the system can lock."""
    by_identity = {}  # two spellings may be one folder, and a second lock would wait for the first
    for folder in map(os.path.realpath, folders):
        os.makedirs(folder, exist_ok=True)
        status = os.stat(folder)
        by_identity[status.st_dev, status.st_ino] = folder
    with ExitStack() as stack:
        # Always in the same order, so that no two runs wait for each other.
        for _, folder in sorted(by_identity.items()):
            with suppress(ImportError, OSError):
                import fcntl

                handle = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX)
                for name in filter(re.compile(_TEMPORARY).fullmatch, os.listdir(folder)):
                    _remove(os.path.join(folder, name))  # a killed run left it
        yield


def _replace_all(contents: dict[str, bytes]) -> None:
    """Write every file in full, then swap them in, in order. If a swap fails, undo the others."""
    with ExitStack() as staging, ExitStack() as undoing:
        swaps = []
        for name, data in contents.items():
            path = os.path.realpath(name)
            new = staging.enter_context(_temporary_beside(path))
            backup = staging.enter_context(_temporary_beside(path))
            _write_to_disk(new, data)
            undo = partial(os.unlink, path)
            if os.path.exists(path):
                undo = partial(os.replace, backup, path)
                _back_up(path, backup)
                _try_to_set_mode(new, os.stat(path).st_mode)  # a private report stays private
            swaps.append((new, path, undo))
        for new, path, undo in swaps:
            os.replace(new, path)
            undoing.callback(undo)
        undoing.pop_all()


def _back_up(path: str, backup: str) -> None:
    if not _try_to_link(path, backup):
        import shutil

        shutil.copyfile(path, backup)
        _try_to_set_mode(backup, os.stat(path).st_mode)


def _try_to_set_mode(path: str, mode: int) -> None:
    with suppress(OSError):  # not every file system has modes
        os.chmod(path, mode)


def _try_to_link(existing: str, path: str) -> bool:
    try:
        os.link(existing, path)
    except (OSError, AttributeError, NotImplementedError):  # there are no hard links here
        return False
    return True


@contextmanager
def _temporary_beside(path: str) -> Iterator[str]:
    temporary = os.path.join(os.path.dirname(path), f".lineage-{os.urandom(8).hex()}.tmp")
    try:
        yield temporary
    except OSError as error:
        cause = f"cannot be written: {error.strerror}"
        raise _cannot_run("write_failed", cause, error.filename2 or path) from error
    finally:
        _remove(temporary)


def _write_to_disk(path: str, data: bytes, mode: str = "xb") -> None:
    with open(path, mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _remove(path: str) -> None:
    if os.path.isdir(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)


# ==== 21. Shapes ==================================================================================
#
# Manifests, contracts and keywords come from outside. In come parsed data and the annotation that
# the code relies on. Out goes each place where they differ.
#
#     {"rows": "7"}  against  _Sum   ->   amount_cents is missing; rows must be a whole number
#
# So a format is written down once, as its type.

_SHAPE_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list"}


def _has_shape(value: Any, shape: Any) -> bool:
    return not any(_shape_errors(value, shape))


def _shape_errors(value: Any, shape: Any, path: str = "", closed: bool = False) -> Iterable[str]:
    """`closed` also refuses the keys that a TypedDict lacks."""
    if shape is Any or type(value) is shape:
        return ()
    if isinstance(value, dict) and is_typeddict(shape):
        return _record_errors(value, shape, f"{path}." if path else "", closed)
    origin = get_origin(shape)
    parts = get_args(shape)
    if origin in (Union, UnionType, NotRequired):
        return min((list(_shape_errors(value, part, path, closed)) for part in parts), key=len)
    if origin is Literal:
        return () if value in parts else [f"{path} must be one of {', '.join(parts)}"]
    if origin and isinstance(value, origin):
        return _item_errors(value, parts, path, closed)
    wanted = _SHAPE_NAMES.get(origin or shape, "a set of keys and values")
    return [f"{path or 'the whole'} must be {wanted}"]


def _item_errors(items: Any, shapes: Sequence[Any], path: str, closed: bool) -> Iterator[str]:
    if isinstance(items, list):
        for index, item in enumerate(items):
            yield from _shape_errors(item, shapes[0], f"{path}[{index}]", closed)
    else:
        for key, item in items.items():
            yield from _shape_errors(key, shapes[0], f"the key {path}.{key}")
            yield from _shape_errors(item, shapes[1], f"{path}.{key}", closed)


def _record_errors(record: dict[str, Any], shape: Any, prefix: str, closed: bool) -> Iterator[str]:
    types = _field_types(shape)
    for key in sorted(shape.__required_keys__ - record.keys()):
        # `__required_keys__` overlooks this mark where annotations are postponed.
        if get_origin(types[key]) is not NotRequired:
            yield f"{prefix}{key} is missing"
    for key, item in record.items():
        if key in types:
            yield from _shape_errors(item, types[key], prefix + key, closed)
        elif closed:
            yield f"{prefix}{key} is not a known key (known: {', '.join(types)})"


@cache
def _field_types(shape: Any) -> dict[str, Any]:
    return get_type_hints(shape, include_extras=True)


# ==== 22. Dates ===================================================================================
#
# In comes a cell, and out goes the day on which its row counts.
#
#     "2026-02-28 17:00 PST"   under --timezone UTC   ->   2026-03-01
#
# The hard part is to read alike on every machine. So no name comes from the locale, and a date with
# the day or the month first needs its format.

_OFF_THE_CALENDAR = "is not on the calendar or the clock"

_MOMENT = r"""(?ax)
    (?P<year> \d{4} ) (?P<mark> [-/.年년] [ ]? )?  # without a mark it is packed, as in 20260301
    (?P<month> (?(mark) \d\d? | \d\d ) ) (?(mark) [-/.月월] [ ]? )
    (?P<day> (?(mark) \d\d? | \d\d ) ) (?(mark) [.日일]? )
    (?: [t ] (?P<hour> \d\d? ) : (?P<minute> \d\d )
        (?: : (?P<second> \d\d ) (?: [.,] (?P<fraction> \d{1,6} ) 0* )? )?
        [ ]? (?P<zone> z | utc | [-+] \d\d (?: :? [0-5]\d )? )? )?
"""
_ISO_MOMENT = (
    "{year}-{month:0>2}-{day:0>2}T{hour:0>2}:{minute:0>2}:{second:0>2}.{fraction:0<6}{zone}"
)


def _parse_moment(folded: str, remedy: str = "") -> Any:
    """A datetime, from ISO or year-first text. A ValueError completes "The cell ..."."""
    from datetime import datetime

    match = re.fullmatch(_MOMENT, folded)
    if not match:
        why = "is not in ISO form or year first, to the microsecond at most"
        if re.match(r"\d\d?[-/.]\d\d?[-/.]\d\d", folded):
            why = (
                "has the day or the month first, or a short year, which is ambiguous "
                "(write the whole year first)"
            )
        raise ValueError(why + remedy)
    iso = _ISO_MOMENT.format_map(match.groupdict(default=""))
    try:
        return datetime.fromisoformat(iso.replace("utc", "Z").upper())
    except ValueError:
        raise ValueError(_OFF_THE_CALENDAR) from None


# ---- Days: each is held as its number, counted from 0001-01-01 -----------------------------------

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAY = r"""(?ix)
    \b (?: mon | tues? | wed(?:nes)? | thu(?:rs)? | fri | sat(?:ur)? | sun ) (?: day )? \b
    | (?<= \( ) [月火水木金土日월화수목금토일]
"""
_HALF_DAY = r"(?i)(?P<am>(?<![a-z])a\.?m\b\.?|午前|오전)|(?<![a-z])p\.?m\b\.?|午後|오후"


class _TypedDate(str):
    """A cell that its format stores as a date. It is ISO text under any options."""

    __slots__ = ()


class _Calendar(NamedTuple):
    """How the cells of a column become days."""

    date_format: str | None = None
    zone: str | None = None
    source_zone: str | None = None
    is_legacy: bool = False  # as version 1.1 read them


def _calendar_of(plan: _Plan) -> _Calendar:
    params = plan.params
    is_legacy = plan.version < "1.2"
    return _Calendar(
        params["date_format"], params["timezone"], params["source_timezone"], is_legacy
    )


def _have_offsets(cells: list[str], calendar: _Calendar) -> set[bool]:
    """Whether the cells that hold a time of day have one. A cell of each shape is enough."""
    offsets = set()
    for cell in {cell.encode().translate(_DIGITS_TO_ZERO): cell for cell in cells}.values():
        try:
            moment, has_clock = _parse_time(cell, calendar)
        except ValueError:
            continue
        if has_clock:
            offsets.add(moment.tzinfo is not None)
    return offsets


def _parse_days(cells: list[str], calendar: _Calendar) -> _Numbers:
    distinct = list(set(cells)) if _is_repetitive(cells) else cells
    days = _parse_iso_days(distinct, calendar)
    if days is None:
        return _parse_each_day(cells, calendar)
    if distinct is not cells:
        days = _look_up_all(cells, dict(zip(distinct, days, strict=True)))
    return _Numbers(days, 0, {})


def _parse_iso_days(cells: list[str], calendar: _Calendar) -> list[int] | None:
    """The fast path: a whole column at once, if all cells are ISO and alike in having a zone."""
    from datetime import datetime

    if calendar.date_format:
        return None
    shapes = _distinct_shapes(cells)
    with_clock = rb"0000-00-00[T ]00:00(:00(\.0{1,6})?)?"
    moments = map(datetime.fromisoformat, cells)
    has_zone = _all_match(with_clock + rb"(Z| ?[-+]00:?00)", shapes)
    if _all_match(with_clock, shapes):
        if calendar.source_zone:
            moments = map(methodcaller("replace", tzinfo=_load_zone(calendar.source_zone)), moments)
            has_zone = True
    elif not has_zone and shapes != {b"0000-00-00"}:
        return None
    if has_zone and calendar.zone:
        moments = map(datetime.astimezone, moments, repeat(_load_zone(calendar.zone)))
    try:
        return list(map(datetime.toordinal, moments))
    except (ValueError, OverflowError):
        return None


def _parse_each_day(cells: list[str], calendar: _Calendar) -> _Numbers:
    def parse(cell: str) -> int | str:
        try:
            return _parse_day(cell, calendar)
        except ValueError as error:
            return str(error)

    outcomes = _convert_cached(parse, cells)
    faults = {index: why for index, why in enumerate(outcomes) if isinstance(why, str)}
    return _Numbers([0 if isinstance(day, str) else day for day in outcomes], 0, faults)


def _parse_day(cell: str, calendar: _Calendar) -> int:
    """A ValueError completes the sentence "The cell ..."."""
    moment, has_clock = _parse_time(cell, calendar)
    if has_clock and calendar.source_zone and not moment.tzinfo:
        moment = moment.replace(tzinfo=_load_zone(calendar.source_zone))
    if has_clock and calendar.zone and moment.tzinfo:
        moment = _in_zone(moment, calendar.zone)
    return int(moment.toordinal())


def _in_zone(moment: Any, zone: str) -> Any:
    try:
        return moment.astimezone(_load_zone(zone))
    except OverflowError:
        raise ValueError(_OFF_THE_CALENDAR) from None


def _parse_time(cell: str, calendar: _Calendar) -> tuple[Any, bool]:
    """A datetime, and whether the cell has a time of day."""
    from datetime import date, timedelta

    if not cell.strip():
        raise ValueError(_IS_BLANK)
    codes = "" if isinstance(cell, _TypedDate) else calendar.date_format or ""
    offset = None
    ends_the_day = 0
    if not calendar.is_legacy:
        cell, offset = _take_zone_letters(cell, codes, calendar)
        cell, ends_the_day = re.subn(_END_OF_DAY, "00", cell)
    if codes:
        moment = _parse_formatted(cell, re.sub(" ?%[zZ]$", "", codes) if offset else codes)
        if moment is None:
            raise ValueError(f"does not fit --date-format {codes}")
        has_clock = bool(re.search("%[HI]", codes))
        closing_letters = re.sub("(?s)%.|[^A-Z]", " ", codes).split(" ")[-1]  # such as Z
        offset = offset or _ZONE_LETTERS.get(closing_letters)
    else:
        moment, has_clock = _parse_year_first(cell, calendar)
    if offset and not moment.tzinfo:
        moment = moment.replace(tzinfo=_load_zone(offset))
    if ends_the_day and moment.date() < date.max:
        moment += timedelta(days=1)
    return moment, has_clock


_END_OF_DAY = r"(?<![\d:+-])24(?=:00(:00(\.0+)?)?(?![.:]?\d))"  # the hour of 24:00


# Those that have one common meaning.
_ZONE_LETTERS = dict(
    re.findall(
        r"([A-Z]+)(\S+)",
        """Z+00 UTC+00 GMT+00 WET+00 WEST+01 CET+01 CEST+02 MEZ+01 MESZ+02 EET+02 EEST+03 MSK+03
        SAST+02 PKT+05 ICT+07 WIB+07 HKT+08 SGT+08 PHT+08 AWST+08 JST+09 KST+09 ACST+09:30
        ACDT+10:30 AEST+10 AEDT+11 NZST+12 NZDT+13 HST-10 AKST-09 AKDT-08 PST-08 PDT-07 MST-07
        MDT-06 CDT-05 EST-05 EDT-04 ADT-03 BRT-03""",
    )
)


_AMBIGUOUS_ZONES = {
    "CST": "the central US or China",
    "IST": "India, Ireland or Israel",
    "BST": "Britain or Bangladesh",
    "AST": "the Atlantic or Arabia",
}


def _take_zone_letters(cell: str, codes: str, calendar: _Calendar) -> tuple[str, str | None]:
    """The text without the letters that follow its time, and their offset."""
    match = re.fullmatch(r"(?s)(.*\d[:時시].*?)\s*\(?(?<![A-Z])([A-Z]{3,4})\)?\s*", cell.upper())
    if not match or codes.upper().endswith(match[2]):
        return cell, None
    text, letters = match.groups()
    if letters in _ZONE_LETTERS:
        return text, _ZONE_LETTERS[letters]
    if letters not in _AMBIGUOUS_ZONES:
        return cell, None
    if calendar.zone:
        raise ValueError(f"ends in {letters}, which may be the time of {_AMBIGUOUS_ZONES[letters]}")
    return text, "+00"  # without --timezone no time is moved, so any offset will do


def _parse_year_first(cell: str, calendar: _Calendar) -> tuple[Any, bool]:
    """Looser spellings are first rewritten to one that `_parse_moment` reads."""
    text, half_day = _take_half_day(_fold(cell))
    if not calendar.is_legacy:
        text = re.sub(_WEEKDAY_OR_SPACE_BEFORE_UNIT, "", text)
    for pattern, replacement in _DATE_REWRITES.items():
        text = re.sub(pattern, replacement, text)
    moment = _parse_moment(text, remedy="; --date-format says how to read it")
    return _in_half_day(moment, half_day), ":" in text


_WEEKDAY_OR_SPACE_BEFORE_UNIT = (
    r" ?\(?[月火水木金土日월화수목금토일](曜日?|요일)\)?|(?<=\d) (?=[年月日년월일])"
)


_DATE_REWRITES = {
    r" ?\(.\)": "",  # the day of the week
    r"(?<=[日일])(?=\d)": " ",
    r"^(\d{8})[t ]?(\d\d)(\d\d)(\d\d)": r"\1 \2:\3:\4",
    r"(\d+)[時시] ?(\d\d)[分분](?: ?\d\d?[秒초])?": r"\1:\2",
    r"(?<=:\d\d)[.,]\d+": "",
    "gmt": "utc",
    r"utc(?=[-+])": "",
    r"^([^:]{8,}?\d) ?(?:z|utc|(?:\+| -)\d\d:?\d\d)$": r"\1",  # a bare date has no zone
}


def _take_half_day(text: str) -> tuple[str, int | None]:
    """The text without its AM or PM, and the hour at which that half of the day starts."""
    match = re.search(_HALF_DAY, text)
    if not match:
        return text, None
    words = text[: match.start()].split() + text[match.end() :].split()
    return " ".join(words), 0 if match["am"] else 12


def _in_half_day(moment: Any, start: int | None) -> Any:
    if start is None or moment.hour > 12:
        return moment
    return moment.replace(hour=moment.hour % 12 + start)


def _parse_formatted(cell: str, date_format: str) -> Any:
    """A datetime, or None. strptime would take the locale's names, so it is given only numbers."""
    from datetime import datetime

    text, codes = (unicodedata.normalize("NFKC", words) for words in (cell, date_format))
    half_day = None
    if "%p" in codes:
        text, half_day = _take_half_day(text)
        codes = codes.replace("%p", " ")
        if half_day is None:
            return None
    if re.search("%[aA]", codes):
        text = re.sub(_WEEKDAY, "", text)
        codes = re.sub("%[aA]", "", codes)
    if re.search("%[bB]", codes):
        text = re.sub("[A-Za-z]{3,9}", _month_as_number, text)
        codes = re.sub("%[bB]", "<%m>", codes)
    if re.search("%[zZ]", codes):
        text = re.sub("UTC$|GMT$", "Z", text.strip())
        codes = codes.replace("%Z", "%z")
    try:
        return _in_half_day(datetime.strptime(text.strip(), codes.strip()), half_day)
    except (ValueError, re.error):
        return None


def _month_as_number(word: re.Match[str]) -> str:
    """Fenced in, or 1Nov would run together into 111."""
    for number, month in enumerate(_MONTHS.split(), 1):
        if month.startswith(word[0].lower()):
            return f"<{number}>"
    return word[0]


def _is_date_format(date_format: str) -> bool:
    """Each code must be known and stand once, and together they must name a day."""
    codes = re.findall("%(.?)", date_format.replace("%%", ""))
    given = set(codes)
    has_day = "j" in given or ("d" in given and given & set("mbB"))
    are_known = given <= set("aAbBdfHIjmMpSyYzZ") and len(given) == len(codes)
    return bool(are_known and has_day and given & set("yY"))


@cache
def _load_zone(name: str) -> Any:
    import datetime
    import zoneinfo

    offset = re.fullmatch(r"([-+])([01]\d|2[0-3]):?([0-5]\d)?|UTC|Z", name)
    if offset:
        span = datetime.timedelta(hours=int(offset[2] or 0), minutes=int(offset[3] or 0))
        return datetime.timezone(-span if offset[1] == "-" else span)
    try:
        return zoneinfo.ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        cause = f"there is no time zone {_quote(name)}; name one like Asia/Seoul"
        if not zoneinfo.available_timezones():
            cause = f"this system has no time zones, so none named {_quote(name)}; install tzdata"
        raise _usage_error(f"{cause}, or give a fixed offset such as +09:00") from None


def _parse_period(text: str) -> list[str] | None:
    """Its first and its last day, in ISO form."""
    start, _, end = unicodedata.normalize("NFKC", text).partition("..")
    try:
        first, _ = _days_spanned(start)
        _, last = _days_spanned(end if ".." in text else start)
    except ValueError:
        return None
    return [first, last] if first <= last else None


def _days_spanned(text: str) -> tuple[str, str]:
    from calendar import monthrange
    from datetime import date

    match = re.fullmatch(r"(?a)(\d{4})(?:-[Qq]([1-4])|-(\d\d?)(?:-(\d\d?))?)?", text.strip())
    if not match:
        raise ValueError(text)
    year, quarter, month, day = match.groups()
    last_month = 3 * int(quarter) if quarter else int(month or 12)
    first_month = last_month - 2 if quarter else int(month or 1)
    _, days_in_month = monthrange(int(year), last_month)
    first = date(int(year), first_month, int(day or 1))
    last = date(int(year), last_month, int(day or days_in_month))
    return str(first), str(last)


def _day_number(iso: str) -> int:
    from datetime import date

    return date.fromisoformat(iso[:10]).toordinal()


def _day_texts(days: list[int]) -> list[str]:
    """A cell that is no date has the number 0, and gets a blank."""
    return _look_up_all(days, {day: _day_text(day) if day else "" for day in set(days)})


def _day_text(number: int) -> str:
    from datetime import date

    return date.fromordinal(number).isoformat()


def _gaps_between(days: Iterable[int], first: int, last: int) -> list[range]:
    """The stretches from the first to the last day that hold none of these days."""
    marks = sorted({first - 1, last + 1, *(day for day in days if first <= day <= last)})
    gaps = (range(before + 1, after) for before, after in pairwise(marks))
    return [gap for gap in gaps if gap and first <= last]


def _describe_gaps(gaps: list[range]) -> str:
    spans = ["..".join(map(_day_text, _distinct([gap[0], gap[-1]]))) for gap in gaps[:12]]
    more = ", ..." if len(gaps) > len(spans) else ""
    return f"{_plural(sum(map(len, gaps)), 'day')} ({', '.join(spans)}{more})"


# ==== 23. Numbers =================================================================================
#
# In come cells. Out go integers and one scale for the column, and never a float.
#
#     "$1,200.50"   "(3)"   "▲0.5"   ->   120050   -300   -50   at scale 2
#
# The hard part is to refuse what is ambiguous: 4.000 may be four or four thousand, and the decimal
# mark is never guessed.

_MAX_DIGITS = 30
_IS_BLANK = "is blank"

# Not NFKC, which would also read 10² as 102.
_TO_NARROW = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},
    **str.maketrans("−–‐△￥￦’\u00a0\u2009\u202f\u3000", "---▲¥₩'    "),
}
_SWAP_MARKS = str.maketrans(".,", ",.")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_LINES_TO_COMMAS = bytes.maketrans(b"\n", b",")
_NO_DIGITS = bytes(set(range(256)) - set(b"0123456789\n"))

_NUMBER = r"""(?x)
    (?P<lead> [-+▲(]? ) [ ]* (?= \.?[0-9] )
    (?P<whole> [0-9]* | [1-9][0-9]{0,2} (?P<group> [,' ] ) [0-9]{3} (?: (?P=group) [0-9]{3} )* )
    (?: \. (?P<fraction> [0-9]* ) )?
    (?: [eE] (?P<exponent> [-+]?[0-9]+ ) )?
    [ ]* (?P<tail> [-)]? )
"""
_SIGNS = {"": 1, "+": 1, "-": -1, "▲": -1, "()": -1}  # by what leads and trails the digits
# What a message may suggest as a currency sign. Not 万, k or CR, which change the amount.
_CURRENCY_SIGN = r"(?:[A-Z]{1,2})?\$|[£¥\\\u20a0-\u20cf฿円元원]|[A-Z]{3}|kr|zł|Kč"


class _TypedNumber(str):
    """A cell that its format stores as a number. Its point is a decimal point under any options."""

    __slots__ = ()


class _Notation(NamedTuple):
    """How the numbers in a column are written."""

    mark: str = "."
    sign: str | None = None  # None where the number is not money, "" where no sign was declared
    is_wary: bool = False  # refuse 4.000, which may be four thousand
    is_legacy: bool = False  # see `_Plan`
    date_format: str | None = None


class _Numbers(NamedTuple):
    """A column of exact numbers: each is its value divided by 10 ** scale."""

    values: list[int]
    scale: int
    faults: dict[int, str]  # why a cell is no number, by its index; its value is 0


def _money_notation(plan: _Plan) -> _Notation:
    params = plan.params
    is_wary = not params["round"] and params["decimals"] < 3
    sign = params["currency_sign"] or ""
    return _Notation(params["decimal_mark"], sign, is_wary, plan.version == "1.0")


def _count_notation(plan: _Plan) -> _Notation:
    return _money_notation(plan)._replace(sign=None, is_wary=not plan.params["round"])


def _parse_numbers(cells: list[str], notation: _Notation) -> _Numbers:
    if notation.mark != "." and _TypedNumber in map(type, cells):  # two notations in one column
        return _parse_each_number(cells, notation)
    if _is_repetitive(cells):  # as quantities are
        distinct = list(set(cells))
        few = _parse_by_shape(distinct, notation)
        if few and not few.faults and few.scale < 3:
            value_of_cell = dict(zip(distinct, few.values, strict=True))
            return few._replace(values=_look_up_all(cells, value_of_cell))
    return _parse_by_shape(cells, notation) or _parse_each_number(cells, notation)


def _parse_by_shape(cells: list[str], notation: _Notation) -> _Numbers | None:
    """The fast path: cells of one shape, such as $0,000.00, share their sign and their scale."""
    lines = "\n".join(cells).encode()
    shapes = lines.translate(_DIGITS_TO_ZERO).split(b"\n")
    distinct = set(shapes)
    if len(shapes) != len(cells) or max(map(len, distinct)) > 4 * _MAX_DIGITS:
        return None
    forms = {shape: form for shape in distinct if (form := _read_shape(shape, notation))}
    digits = lines.translate(_LINES_TO_COMMAS, _NO_DIGITS)
    odd = list(_indexes_of(distinct - forms.keys(), shapes)) if len(forms) < len(distinct) else []
    if any(form.is_grouped for form in forms.values()) and b",0" in b"," + digits:
        odd += _indexes_of({b"0"}, (line[:1] for line in digits.split(b",")))  # 0,123 is no group
    others = _parse_each_number(_look_up_all(odd, cells), notation)

    scale = max([others.scale, *(form.scale for form in forms.values())])
    factors = {shape: form.sign * 10 ** (scale - form.scale) for shape, form in forms.items()}
    values = _parse_integers(b"0" + digits.replace(b",", b",0") if odd else digits)
    if set(factors.values()) - {1}:
        values = list(map(mul, values, map(factors.get, shapes, repeat(0))))
    for index, value in zip(odd, others.values, strict=True):
        values[index] = value * 10 ** (scale - others.scale)
    return _Numbers(values, scale, {odd[place]: why for place, why in others.faults.items()})


class _NumberForm(NamedTuple):
    sign: int
    scale: int
    is_grouped: bool


@lru_cache(maxsize=1 << 12)
def _read_shape(shape: bytes, notation: _Notation) -> _NumberForm | None:
    """None if it is no number, or if that depends on its digits."""
    example = shape.decode().replace("0", "1")
    try:
        value, scale = _parse_number(example, notation)
    except ValueError:
        return None
    has_other_digits = str(abs(value)) != "1" * shape.count(b"0")
    if has_other_digits or re.search(r"e\W?1", _fold(example)) or (notation.is_wary and scale == 3):
        return None
    is_grouped = len(re.findall("1+", example)) > (2 if scale else 1) or not example.isascii()
    return _NumberForm(1 if value > 0 else -1, scale, is_grouped)


def _distinct_shapes(cells: list[str]) -> set[bytes]:
    """With 0 for each digit. A cell that holds a line break would give two."""
    shapes = "\n".join(cells).encode().translate(_DIGITS_TO_ZERO).split(b"\n")
    return set(shapes) if len(shapes) == len(cells) else {b"\n"}  # which fits nothing


def _all_match(pattern: bytes, shapes: set[bytes]) -> bool:
    return all(re.fullmatch(pattern, shape) for shape in shapes)


def _parse_integers(digits: bytes) -> list[int]:
    """Such as 12,5. json reads them in half the time that int takes, but refuses a leading zero."""
    try:
        return cast(list[int], json.loads(b"[%b]" % digits))
    except ValueError:
        return list(map(int, digits.split(b",")))


def _parse_each_number(cells: list[str], notation: _Notation) -> _Numbers:
    def parse(cell: str) -> tuple[int, int, str]:
        try:
            return *_parse_number(cell, notation), ""
        except ValueError as error:
            return 0, 0, str(error)

    parsed = _convert_cached(parse, cells)
    scale = max((own_scale for _, own_scale, _ in parsed), default=0)
    values = [value * 10 ** (scale - own_scale) for value, own_scale, _ in parsed]
    faults = {index: fault for index, (_, _, fault) in enumerate(parsed) if fault}
    return _Numbers(values, scale, faults)


def _parse_number(cell: str, notation: _Notation, max_digits: int = _MAX_DIGITS) -> tuple[int, int]:
    """A number as people write it, as its value and its scale.

    A ValueError completes the sentence "The cell ...".
    """
    if isinstance(cell, _TypedNumber):
        notation = _Notation()
    too_long = f"is longer than the limit of {max_digits} digits, exponent counted"
    text = _strip_decoration(cell.translate(_TO_NARROW).strip(), notation)
    if len(text) > 4 * max_digits:
        raise ValueError(too_long)
    pointed = text if notation.mark == "." else text.translate(_SWAP_MARKS)
    match = re.fullmatch(_NUMBER, pointed)
    sign = match and _SIGNS.get(match["lead"] + match["tail"])
    if not match or not sign:
        raise ValueError(_why_no_number(text, pointed, notation))

    whole = match["whole"].replace(match["group"] or " ", "")
    fraction = match["fraction"] or ""
    exponent = int(match["exponent"] or 0)
    scale = len(fraction) - exponent
    if max(len(whole) + exponent, 0) + max(scale, 0) > max_digits:
        raise ValueError(too_long)
    if notation.is_wary and re.fullmatch(r"\D*[1-9]\d{0,2}\.\d\d0\D*", pointed):
        raise ValueError(
            f'is ambiguous: if "{notation.mark}" marks thousands, use --decimal-mark '
            f"{notation.mark.translate(_SWAP_MARKS)} and if it marks decimals, --round half-up"
        )
    value = int(whole + fraction) * sign
    return (value, scale) if scale >= 0 else (value * 10**-scale, 0)


def _strip_decoration(text: str, notation: _Notation) -> str:
    """Take off a guard against spreadsheets ('-40), a currency sign, and "no cents" (20.-)."""
    if not notation.is_legacy:
        text = text.removeprefix("'")
    text = _strip_currency_sign(text, notation.sign)
    dashes = "-" if notation.is_legacy else "--?|—"
    return re.sub(rf"(?<=\d)[{notation.mark}] ?(?:{dashes})(?=\)?$)", "", text)


def _strip_currency_sign(text: str, sign: str | None) -> str:
    """One sign at the start or the end, where a minus sign or a bracket may stand outside it."""
    if not sign:
        return text
    before, found, after = text.partition(sign.translate(_TO_NARROW).strip())
    is_word = found and unicodedata.category(found[-1]) != "Sc"
    if is_word and re.match(r"[.,] *\d", after):  # Rs.50 is not half a rupee
        longer = found + after[0]
        raise ValueError(f'is ambiguous: if the sign is "{longer}", use --currency-sign {longer}')
    before = before.strip()
    after = after.strip()
    is_outermost = before in ("", "-", "+", "▲", "(") or after in ("", "-", ")")
    return before + after if found and is_outermost else text


def _why_no_number(text: str, pointed: str, notation: _Notation) -> str:
    if not text:
        return _IS_BLANK
    if re.search("[.,]", text) and re.fullmatch(_NUMBER, pointed.translate(_SWAP_MARKS)):
        other = notation.mark.translate(_SWAP_MARKS)
        return (
            f'is not a number with the decimal mark "{notation.mark}"; see --decimal-mark {other}'
        )
    sign = re.sub(r"^[-+▲(\d.,' ]+|[-)\d.,' ]+$", "", text)
    is_money = notation.sign is not None
    if is_money and re.search("[0-9]", text) and re.fullmatch(_CURRENCY_SIGN, sign):
        return (
            f'is not a number; if "{sign}" is the currency sign, '
            "name it with --currency-sign, which allows one"
        )
    return "is not a number"


def _rescale(numbers: _Numbers, scale: int, rounding: str | None, fault: str) -> _Numbers:
    """Without a rounding, a number that would lose digits gets the fault."""
    unit = 10 ** abs(scale - numbers.scale)
    if scale >= numbers.scale:
        return _Numbers(_times(numbers.values, unit), scale, numbers.faults)
    values = []
    faults = dict(numbers.faults)
    for index, value in enumerate(numbers.values):
        whole, rest = divmod(abs(value), unit)
        if rest and not rounding:
            faults[index] = fault
        elif 2 * rest > unit:
            whole += 1
        elif 2 * rest == unit:
            whole += 1 if rounding == "half-up" else whole % 2
        values.append(-whole if value < 0 else whole)
    return _Numbers(values, scale, faults)


# ==== 24. Text ====================================================================================
#
# The same name is typed in many ways. In comes text, and out goes the form in which it is stored,
# compared or quoted.
#
#     " Order  ID "   ->   stored "Order  ID"   compared "order id"   as a column "orderid"
#
# The hard part is how much to fold. Ids and shops are only trimmed and composed, since folding
# could merge two of them. Names that the user types are folded.


def _clean_text(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip())


def _clean_texts(cells: list[str]) -> list[str]:
    """`_clean_text` of each cell. One look at the whole column shows which steps it can skip."""
    joined = "".join(cells)
    has_spaces = joined.split(maxsplit=1) != [joined]
    texts = list(map(str.strip, cells)) if has_spaces else cells
    return texts if joined.isascii() else list(map(partial(unicodedata.normalize, "NFC"), texts))


def _fold(text: str) -> str:
    """Text without regard to letter case, width, spacing and invisible characters."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    if not folded.isascii():
        folded = re.sub("[\u200b\u2060\ufeff]", "", folded)
    return " ".join(folded.split())


def _fold_id(text: str) -> str:
    """Also without what spreadsheets and ledgers add or lose: #, leading zeros and .0."""
    return _fold(text).removeprefix("#").removesuffix(".0").strip().lstrip("0")


@lru_cache(maxsize=1 << 14)
def _column_key(name: str) -> str:
    """What `order_id`, `Order ID` and `ORDER-ID` have in common. A leading `_` counts."""
    folded = _fold(name)
    letters = re.sub("[ _-]", "", folded)
    if not letters:
        return name.strip()
    return f"_{letters}" if folded.startswith("_") else letters


def _same_column(name: str, names: Iterable[str]) -> str | None:
    """The first of the names that is this one, however it is spelled."""
    return next((other for other in names if _column_key(other) == _column_key(name)), None)


def _find_near_spelling(folded: str, others: Iterable[str]) -> str | None:
    """One that may be the same word. Not "unpaid" for "paid", nor "A-1002" for "A-1001"."""
    from difflib import SequenceMatcher

    digits = re.sub(r"\D", "", folded)
    for other in others:
        shorter, longer = sorted([folded, other], key=len)
        if not shorter or longer.endswith(shorter) or re.sub(r"\D", "", other) != digits:
            continue
        is_cut_short = longer.startswith(shorter) and 2 * len(shorter) > len(longer)
        is_jumbled = len(shorter) > 3 and sorted(shorter) == sorted(longer)
        if is_cut_short or is_jumbled or SequenceMatcher(None, folded, other[:200]).ratio() >= 0.8:
            return other
    return None


def _most_alike_first(name: str, names: Iterable[str]) -> list[str]:
    from difflib import SequenceMatcher

    def likeness(other: str) -> float:
        return SequenceMatcher(None, _fold(name), _fold(other)[:200]).ratio()

    return sorted(names, key=lambda other: (-likeness(other), other))


def _quote(text: str) -> str:
    return f'"{text}"' if len(text) <= 60 else f'"{text[:57]}..."'


def _quote_list(names: Iterable[str], most: int = 8) -> str:
    quoted = [_quote(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def _plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def _money_of(shop: str | None, amounts: Mapping[str, int]) -> int:
    """One shop's money or, for None, that of all."""
    return sum(amounts.values()) if shop is None else amounts.get(shop, 0)


def _money(cents: int, decimals: int) -> str:
    whole, fraction = divmod(abs(cents), 10**decimals)
    digits = f"{whole:,}.{fraction:0{decimals}}" if decimals else f"{whole:,}"
    return f"-{digits}" if cents < 0 else digits


def _signed_money(cents: int, decimals: int) -> str:
    return f"+{_money(cents, decimals)}" if cents > 0 else _money(cents, decimals)


def _json_text(value: Any, **style: Any) -> str:
    """The stray bytes of a file name that is not UTF-8 become escapes that read back the same."""
    text = json.dumps(value, ensure_ascii=False, **style)
    return text.encode("utf-8", "backslashreplace").decode()


# ==== 25. Columns =================================================================================
#
# A quarter has millions of rows, and a Python object for each cell would fill the memory. In come
# lists, and out go packed columns that can still be asked for one cell.
#
#     ["a", "b", "a", "a"]   ->   values ["a", "b"], codes b"\0\1\0\0"
#
# Loops over a column are left to the built-in functions wherever they can do the work.


class _PackedTexts(NamedTuple):
    """Texts laid end to end with a NUL between, which costs little more than their characters."""

    joined: str
    starts: Sequence[int]  # as if there were no NULs; the last is the end

    @staticmethod
    def of(texts: list[str]) -> _PackedTexts:
        joined = "\0".join(texts)
        width = len(texts[0]) if texts else 0
        # Texts of one width need no table.
        if (
            width
            and joined[width :: width + 1] == "\0" * joined.count("\0")
            and len(joined) + 1 == (width + 1) * len(texts)
        ):
            return _PackedTexts(joined, range(0, width * len(texts) + 1, width))
        return _PackedTexts(joined, array("I", accumulate(map(len, texts), initial=0)))

    def at(self, index: int) -> str:
        return self.joined[self.starts[index] + index : self.starts[index + 1] + index]

    def unpack(self) -> list[str]:
        texts = self.joined.split("\0")
        size = len(self.starts) - 1
        return texts if len(texts) == size else list(map(self.at, range(size)))

    def distinct(self) -> Iterable[str]:
        return self.unpack()


class _CodedTexts(NamedTuple):
    """A column of few distinct texts: each cell is an index into `values`."""

    values: list[str]
    codes: Sequence[int]

    @staticmethod
    def of(cells: list[str]) -> _CodedTexts:
        code_of: dict[str, int] = defaultdict(count().__next__)
        codes = _compact_ints(_look_up_all(cells, code_of))
        return _CodedTexts(list(code_of), codes)

    def at(self, index: int) -> str:
        return self.values[self.codes[index]]

    def unpack(self) -> list[str]:
        return _look_up_all(self.codes, self.values)

    def distinct(self) -> Iterable[str]:
        return self.values


_Texts = _PackedTexts | _CodedTexts


def _pack_texts(cells: list[str]) -> _Texts:
    return _CodedTexts.of(cells) if _is_repetitive(cells) else _PackedTexts.of(cells)


def _blank_texts(size: int) -> _CodedTexts:
    return _CodedTexts([""] if size else [], bytes(size))


def _compact_ints(values: list[int]) -> Sequence[int]:
    """The smallest kind of sequence that holds them."""
    with suppress(ValueError):
        return bytes(values)
    for code in "iq":
        with suppress(struct.error):
            return array(code, struct.pack(f"{len(values)}{code}", *values))
    return values


def _join_ints(parts: list[Sequence[int]]) -> Sequence[int]:
    if all(isinstance(part, bytes) for part in parts):
        return b"".join(cast(list[bytes], parts))
    for code in "iq":
        with suppress(OverflowError):
            joined = array(code)
            for part in parts:
                joined.extend(part if getattr(part, "typecode", "") == code else iter(part))
            return joined
    return list(chain(*parts))


def _is_repetitive(cells: list[str]) -> bool:
    return len(set(cells[:200])) < 50


def _look_up_all(keys: Sequence[Any], table: Any) -> list[Any]:
    if len(keys) < 2:
        return [table[key] for key in keys]
    return list(itemgetter(*keys)(table))  # faster than any loop


def _indexes_of(wanted: Collection[Any], items: Iterable[Any]) -> Iterator[int]:
    return compress(count(), map(wanted.__contains__, items))


def _places_of(byte: int, data: bytearray) -> list[int]:
    return list(map(re.Match.start, re.finditer(bytes([byte]), data)))


def _with_values_at(indexes: Collection[int], value: Any, items: list[Any]) -> list[Any]:
    changed = items.copy() if indexes else items
    for index in indexes:
        changed[index] = value
    return changed


def _as_list(value: Any) -> list[Any]:
    """One value stands for a list of it, and None for an empty one."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _without_indexes(indexes: list[int], items: Sequence[_T]) -> list[_T]:
    """The indexes are sorted."""
    kept: list[_T] = []
    for before, after in pairwise([-1, *indexes, len(items)]):
        kept += items[before + 1 : after]
    return kept


def _times(values: list[Any], factor: int) -> list[Any]:
    return values if factor == 1 else [value * factor for value in values]


def _convert_cached(convert: Callable[[Any], _T], cells: Iterable[Any]) -> list[_T]:
    """Convert a column, and each of its distinct cells only once."""
    return list(map(lru_cache(maxsize=None, typed=True)(convert), cells))


def _distinct(items: Iterable[_T]) -> list[_T]:
    return list(dict.fromkeys(items))


def _gathered(items: Iterable[Any], attribute: str) -> list[Any]:
    return _distinct(chain(*map(attrgetter(attribute), items)))


def _if_given(convert: Callable[[Any], _T], value: object) -> _T | None:
    return None if value is None else convert(value)


def _group_by(key: Callable[[_T], Any], items: Iterable[_T]) -> dict[Any, list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _add_up(shape: type[_T], records: Collection[Any]) -> _T:
    """The sums, key by key, of records whose TypedDict holds only numbers."""
    return shape(**{key: sum(record[key] for record in records) for key in shape.__annotations__})


# ==== 26. Presentation ============================================================================
#
# In comes a command's report. Out goes text for a terminal, a page for an accountant, or a sheet.
# A report first becomes blocks, which say what is shown but not how.
#
#     {"cause": "excluded", ...}   ->   terminal: excluded     page: Left out as cancelled
#
# The hard part is that users' text must stay text. It may not steer a terminal, become markup in a
# page, or run as a formula in a spreadsheet.

_Cell = str | int | None
_Cells = Sequence[_Cell]


class _Heading(str):
    """Only a page shows it."""


class _Verbatim(str):
    """Text for another program."""


class _Tabular(NamedTuple):
    """A table of items that may be cut short, the largest first. An item has one row or several."""

    header: str  # its cells with | between; one that starts with > is aligned to the right
    groups: Sequence[Sequence[Any]]  # of items; each group is cut short by itself
    rows_of: Callable[[Any], Iterable[_Cells]] = lambda row: [row]
    most: int = sys.maxsize  # of each group, at first sight
    noun: str = "row"  # for an item

    def labels(self) -> list[str]:
        return [label.removeprefix(">") for label in self.header.split("|")]

    def are_numbers(self) -> list[bool]:
        return [label.startswith(">") for label in self.header.split("|")]

    def rows(self, start: int, stop: int) -> list[_Cells]:
        return [
            row for group in self.groups for item in group[start:stop] for row in self.rows_of(item)
        ]

    def how_many(self, start: int, stop: int | None = None) -> str:
        """Such as "3 more orders", or nothing for none."""
        items = sum(len(group[start:stop]) for group in self.groups)
        return _plural(items, f"more {self.noun}") if items else ""


class _Step(NamedTuple):
    name: str
    cents: int
    remark: str = ""


class _Bridge(NamedTuple):
    """A total, the steps that lead from it to another, and that one."""

    first: _Step
    steps: list[_Step]
    last: _Step


_Block = list[str] | _Heading | _Verbatim | _Tabular | _Bridge  # a list holds a paragraph's lines

# Fates, causes and totals as an accountant would call them.
_PLAIN_WORDS = {
    "counted": "In the total",
    "superseded": "Replaced by a later version",
    "out_of_period": "Dated outside the period",
    "excluded": "Left out by a rule",
    "below_min_qty": "Left out for its quantity",
    "rejected": "Unreadable",
    "also excluded": "also left out by a rule",
    "other_shop": "Booked under another shop",
    "their_left_out": "Left out on their side",
    "only_ours": "Only in our files",
    "only_theirs": "Only in their files",
    "repeated": "Twice on one side",
    "refund": "Refund on one side only",
    "sign": "Opposite sign",
    "scale": "Decimal point moved",
    "rounding": "Rounding",
    "column": "Equal to a column",
    "rate": "A fixed rate",
    "value": "Rows of one kind",
    "unexplained": "Unexplained",
    "code": "Changed program",
    "inputs": "Changed files",
    "params": "Changed options",
    "ours": "Our total",
    "theirs": "Their total",
    "old": "Old total",
    "new": "New total",
    "gap": "Gap",
}


class _Wording:
    """How one report's money and terms are written, in a terminal or on a page."""

    def __init__(self, report: _Json, is_page: bool = False, shows_all: bool = False) -> None:
        self.is_page = is_page
        self.is_for_accountant = is_page and "bridge" in report
        self.shows_all = shows_all
        self.params = report.get("new", report.get("manifest", report)).get("params", {})
        self.decimals = self.params.get("decimals", 0)
        self.money = partial(_money, decimals=self.decimals)
        self.signed = partial(_signed_money, decimals=self.decimals)

    def number(self, cents: int) -> str:
        """Money for a spreadsheet to compute with."""
        return _TypedNumber(self.money(cents).replace(",", ""))

    def term(self, name: str, is_ours: bool = True) -> str:
        name = "unexplained" if name == "amount" else name
        if not self.is_page:
            return name
        values = _distinct(chain(*self.params["exclude"].values()))
        has_other_rules = self.params["only"] or self.params["where"]
        if name == "excluded" and is_ours and values and all(values) and not has_other_rules:
            return f"Left out as {' or '.join(values)}"
        return _PLAIN_WORDS.get(name, name)

    def notes(self, findings: list[Finding]) -> Iterator[str]:
        """An accountant gets no clause that names a flag, and no name of a fate."""
        plain = {"superseded": "replaced", "rejected": "unreadable", "excluded": "left out"}
        for line in _render_findings(findings).splitlines():
            if self.is_for_accountant:
                clauses = re.findall(r'(?:"[^"]*"|`[^`]*`|[^;.]|[;.]\S)+[;.]?', line)
                line = "".join(
                    takewhile(lambda text: "--" not in re.sub('"[^"]*"', "", text), clauses)
                )
                line = re.sub(r'"[^"]*"|\S+', lambda word: plain.get(word[0], word[0]), line)
            if line:
                yield line.rstrip(";")

    def options(self, params: _Json) -> str:
        words = _spell_options(params)
        if self.is_for_accountant:
            names = {_flag_name(key): f"· {key.replace('_', ' ')}" for key in _OPTIONS}
            words = list(map(names.get, words, words))
        return " ".join(words) or "none"

    def table(
        self, header: str, records: Sequence[_Json], keys: str, most: int = sys.maxsize
    ) -> _Tabular:
        """A record's cells are written as their keys call for."""
        styles: dict[str, Callable[[Any], _Cell]] = {
            "amount_cents": self.money,
            "delta_cents": lambda cents: "unreadable" if cents is None else self.signed(cents),
            "sha256": itemgetter(slice(12)),
            "fate": self.term,
        }

        def rows_of(record: _Json) -> Iterator[_Cells]:
            yield [
                styles[key](record[key]) if key in styles else record.get(key)
                for key in keys.split()
            ]

        return _Tabular(header, [records], rows_of, most)


# ---- Reports to blocks ---------------------------------------------------------------------------


def _digest_blocks(report: _DigestReport, words: _Wording) -> Iterator[_Block]:
    """As sha256sum writes them: a line whose name is escaped starts with a backslash."""
    escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
    lines = []
    for file in report["files"]:
        name = file["name"].translate(escapes)
        prefix = "" if name == file["name"] else "\\"
        lines.append(f"{prefix}{file['sha256']}  {name}")
    yield _Verbatim("\n".join(lines))


def _run_blocks(report: _RunReport, words: _Wording) -> Iterator[_Block]:
    manifest = report["manifest"]
    yield _fates_table(manifest["ledger"], words)
    yield [
        f"The rejected rows hold {words.money(finding['amount_cents'])} more, "
        "which is in no figure above."
        for finding in report["findings"]
        if finding["kind"] == "rejected_money"
    ]
    yield _Tabular("|", [[("run_id", manifest["run_id"]), *report["paths"].items()]])
    counted = words.money(manifest["ledger"]["counted"]["amount_cents"])
    shops = _plural(manifest["output"]["rows"], "shop")
    yield [f"Counted {counted} in {shops} from {_plural(len(manifest['inputs']), 'drop')}."]


def _fates_table(ledger: dict[str, _Sum], words: _Wording) -> _Tabular:
    sums = ledger | {"all rows read": _add_up(_Sum, ledger.values())}
    records = [
        {"fate": fate, **total}
        for fate, total in sums.items()
        if total["rows"] or fate == "counted"
    ]
    return words.table("fate|>rows|>amount", records, "fate rows amount_cents")


_CHECK_PASSED = {
    "manifest": "the manifest is as it was written",
    "code": "this lineage.py made the run",
    "inputs": "the drops hold the recorded bytes",
    "output": "the output holds the recorded bytes",
    "rebuild": "summing again gives the recorded output",
}
_CHECK_FAILED = {
    "manifest": "the manifest was changed",
    "code": "another lineage.py made the run",
    "inputs": "a drop has changed or is missing",
    "output": "an output has changed or is missing",
    "rebuild": "summing again gives another output",
}
_COMMAND_PURPOSES = {
    "kept_code": "To verify with the run's own code:",
    "against": "To list the orders that changed:",
}


def _verdict_blocks(report: _Verdict, words: _Wording) -> Iterator[_Block]:
    marks = {name: "ok" if passed else "FAILED" for name, passed in report["checks"].items()}
    if ("code_changed", "warn") in map(itemgetter("kind", "severity"), report["findings"]):
        marks["code"] = "ignored"
    checks = [
        (mark, name, _CHECK_PASSED[name] if mark == "ok" else _CHECK_FAILED[name])
        for name, mark in marks.items()
    ]
    yield _Tabular("||", [checks])
    drops = [drop for drop in report["inputs"] if drop["status"] != "ok"]
    yield words.table("drop|status|>today minus record", drops, "name status delta_cents")
    yield words.table("shop|>today minus record", report["shops"], "shop delta_cents")
    for purpose, commands in report["commands"].items():
        yield [_COMMAND_PURPOSES[purpose], *map("  {}".format, commands)]

    subject = f"run {report['run_id']}"
    if report["ok"]:
        inputs = _plural(len(report["inputs"]), "drop")
        lines = [f"VERIFIED: {subject} rebuilds byte for byte from {inputs}."]
    else:
        failed = ", ".join(name for name in marks if marks[name] == "FAILED")
        lines = [f"NOT VERIFIED: {subject} fails on {failed}."]
    if report["shops"] or report["uncounted"]:
        total = sum(shop["delta_cents"] for shop in report["shops"])
        lines.append(f"Today's total differs by {words.signed(total)}.")
    yield lines + [
        f"Of the drops' change, rows that are not counted have: {fate} {words.signed(cents)}."
        for fate, cents in report["uncounted"].items()
    ]


def _trace_blocks(report: _TraceReport, words: _Wording) -> Iterator[_Block]:
    yield _trace_summary(report, words)
    if "groups" in report:
        yield from _group_blocks(report["groups"], words)
        return
    yield _Heading("Where the money comes from")
    if "ledger" in report:
        fates = [
            {"name": share["name"], "fate": fate, **total}
            for share in report["inputs"]
            for fate, total in share["ledger"].items()
            if total["rows"]
        ]
        yield words.table("drop|fate|>rows|>amount", fates, "name fate rows amount_cents")
        yield _fates_table(report["ledger"], words)
    else:
        shares = [share for share in report["inputs"] if share["rows"]]
        kept = "first kept" if any("kept_at" in share for share in shares) else ""
        header = f"drop|sha256|>counted|>amount|{kept}"
        yield words.table(header, shares, "name sha256 rows amount_cents kept_at")
    label, key = ("shop", "shop") if "order_id" in report else ("order", "order_id")
    rows = sorted(report["rows"], key=lambda row: -abs(row["amount_cents"]))
    header = f"row|{label}|>qty|>amount|fate"
    yield _Tabular(header, [rows], lambda row: [_row_cells(row, key, words)], 10)


def _trace_summary(report: _TraceReport, words: _Wording) -> list[str]:
    totals = report["totals"]
    subject = report["shop"] or "All shops"
    source = _plural(totals["orders"], "order")
    if "order_id" in report:
        subject = f"Order {report['order_id']}"
        counted = sum(share["rows"] for share in report["inputs"])
        source = f"{counted:,} of its {_plural(len(report['rows']), 'row')}"
    cents = totals["amount_cents"]
    return [
        f"{subject}: {words.money(cents)} (amount_cents {cents}) from {source}, "
        f"qty {totals['qty']:,}",
        f"run {report['run_id']} of {report['created_at']}, code {report['code_sha256'][:12]}",
        " ".join(_spell_options(words.params, always=("duplicates", "min_qty"))),
    ]


def _group_blocks(groups: list[_Group], words: _Wording) -> Iterator[_Block]:
    for column, values in _group_by(itemgetter("column"), groups).items():
        shown: list[_Json] = [group | {"value": group["value"] or "(blank)"} for group in values]
        rest = values[_MAX_VALUES_SHOWN:]
        if rest and not words.shows_all:
            shown[_MAX_VALUES_SHOWN:] = [
                {"value": _plural(len(rest), "more value"), **_add_up(_Sum, rest)}
            ]
        label = column.replace("|", "¦").lstrip(">")
        yield words.table(f"{label}|>rows|>amount", shown, "value rows amount_cents")


def _row_cells(row: _Json, key: str, words: _Wording) -> _Cells:
    """The place, what the row has under this key, its qty, amount and fate."""
    fate = words.term(row["fate"])
    amount = "" if row["fate"] == "rejected" else words.money(row["amount_cents"])
    if "superseded_by" in row:
        fate = f"superseded by {_place(row['superseded_by'])}"
    if "cells" in row:
        cells = (f"{name} {_quote(cell)}" for name, cell in row["cells"].items())
        fate += f", from {', '.join(cells)}"
    return _place(row), row[key], row["qty"], amount, fate


def _difference_blocks(report: _Difference, words: _Wording) -> Iterator[_Block]:
    def rows_of(order: _Json) -> Iterator[_Cells]:
        lead = (order["order_id"], words.signed(order["delta_cents"]))
        for side in ("before", "after"):
            rows = [_row_cells(row, "shop", words) for row in order[side]]
            for cells in rows or [("no row", "", "", "", "")]:
                yield (*lead, side, *cells)
                lead = ("", "")

    old, new, causes = report["old"], report["new"], report["causes"]
    subject = report["shop"] or "The total"
    delta = words.signed(report["delta_cents"])
    yield [f"{subject} differs by {delta}, and the three causes add up to that."]
    steps = [
        _Step("code", causes["code"]),
        _Step("inputs", causes["inputs"], f"{_plural(len(report['orders']), 'order')} changed"),
        _Step("params", causes["params"], _describe_option_changes(old["params"], new["params"])),
    ]
    yield _Bridge(
        _Step("old", old["amount_cents"], f"run {old['run_id']}"),
        steps,
        _Step("new", new["amount_cents"], f"run {new['run_id']}"),
    )
    header = "order|>change||row|shop|>qty|>amount|fate"
    yield _Tabular(header, [report["orders"]], rows_of, 10, "order")
    yield words.table("shop|>change", report["shops"], "shop delta_cents", 10)


def _reconciliation_blocks(report: _Reconciliation, words: _Wording) -> Iterator[_Block]:
    """As the bridge leads from ours to theirs, every figure here is theirs minus ours."""
    ours, theirs = _Step("ours", report["ours_cents"]), _Step("theirs", report["theirs_cents"])
    whole_gap = [_Step("gap", -report["delta_cents"])] if report["delta_cents"] else []
    answer = _compare_totals(report, words)
    if _has_few_matches(report["findings"]):
        yield [answer, "So few orders could be matched that no causes are shown."]
        yield _Bridge(ours, whole_gap, theirs)
        return
    orders = report["orders"]
    noun = {None: "order", "amount": "order", "date": "day"}.get(report["by"], "group")
    yield [answer, _what_was_compared(report, noun, words)]
    steps = sorted(_cause_steps(orders, noun, words), key=lambda step: -abs(step.cents))
    yield _Bridge(ours, steps or whole_gap, theirs)
    if orders:
        yield _Heading("The largest of each cause")
        groups = list(_group_by(itemgetter("cause", "detail"), orders).values())
        header = f"cause|{noun}|shop|>step|our rows|their rows"
        yield _Tabular(header, groups, partial(_gap_rows, words), 3, noun)
    if not orders or any(order["cause"] == "other_shop" for order in orders):
        shops = [change | {"delta_cents": -change["delta_cents"]} for change in report["shops"]]
        yield words.table("shop|>theirs minus ours", shops, "shop delta_cents", 10)
    if report["leads"]:
        yield _Heading("Leads")
        leads = [f"  {_describe_lead(lead, noun, words)}" for lead in report["leads"]]
        yield ["Leads are hints, not proof:", *leads]
    elif report["level"] != "order" and not report["ok"]:
        yield ["No lead: no group of our rows has just this money."]


def _compare_totals(report: _Reconciliation, words: _Wording) -> str:
    subject = "Our total" if report["shop"] is None else f"Our total for {report['shop']}"
    theirs = f"that of {report['other'][0]['name']}" if len(report["other"]) == 1 else "theirs"
    if delta := report["delta_cents"]:
        direction = "above" if delta > 0 else "below"
        return f"{subject} is {words.money(abs(delta))} {direction} {theirs}."
    if report["ok"]:
        return f"{subject} agrees with {theirs}."
    if _has_few_matches(report["findings"]):
        reservation = ""
    elif any(order["delta_cents"] for order in report["orders"]):
        reservation = ", but only because differences cancel"
    else:
        reservation = ", but it is split otherwise among the shops"
    return f"{subject} equals {theirs}{reservation}."


def _what_was_compared(report: _Reconciliation, noun: str, words: _Wording) -> str:
    if report["level"] != "order":
        return f"Only the {report['level']}s could be compared, and not the orders."
    agreed = report["agreed"]
    inferred = " The pairs are inferred from equal amounts." if report["by"] == "amount" else ""
    return (
        f"{noun.title()}s that differ: {len(report['orders']):,}. {noun.title()}s that agree: "
        f"{agreed['orders']:,}, with {words.money(agreed['amount_cents'])}.{inferred}"
    )


def _cause_steps(orders: list[_OrderGap], noun: str, words: _Wording) -> Iterator[_Step]:
    """Pluses and minuses stay apart, since together they could hide each other."""
    for (cause, detail), parts in _booked_parts(orders).items():
        if cause not in ("column", "value"):  # whose detail is the user's text
            detail = words.term(detail or "", is_ours=False)
        remark = f" ({detail})" if detail else ""
        amounts = map(itemgetter("amount_cents"), parts)
        for same_sign in _group_by(lambda cents: cents > 0, amounts).values():
            yield _Step(cause, -sum(same_sign), _plural(len(same_sign), noun) + remark)


def _gap_rows(words: _Wording, order: _Json) -> Iterator[_Cells]:
    def describe(side: str) -> str:
        rows = order[side]
        text = _describe_places(rows[:4], partial(words.term, is_ours=side == _OURS)) or "none"
        if len(rows) > 4:
            text += f"; {len(rows) - 4:,} more"
        if any(row["fate"] == "counted" for row in rows):
            text += f" = {words.money(_counted_cents(rows))}"
        return text

    ours, theirs = _shops_of(order[_OURS]), _shops_of(order[_THEIRS])
    shop = f"{ours} / {theirs}" if order["cause"] == "other_shop" else ours or theirs
    cause = " + ".join(words.term(part["cause"]) for part in order.get("parts", [order]))
    step = words.signed(-order["delta_cents"])
    yield cause, order["order_id"], shop, step, describe(_OURS), describe(_THEIRS)


def _shops_of(rows: list[_Row]) -> str:
    current = (row["shop"] for row in rows if row["fate"] != "superseded")
    shops = _distinct(filter(None, current))
    return ", ".join(shops) if len(shops) <= 4 else _plural(len(shops), "shop")


def _counted_cents(rows: list[_Row]) -> int:
    return sum(row["amount_cents"] for row in rows if row["fate"] == "counted")


def _describe_places(rows: list[_Row], term: Callable[[str], str]) -> str:
    """Such as "a.csv:3,4; b.csv:9 excluded"."""
    places = []
    for (file, fate), group in _group_by(itemgetter("file", "fate"), rows).items():
        place = f"{file}:{','.join(str(row['line']) for row in group)}"
        places.append(place if fate == "counted" else f"{place} {term(fate)}")
    return "; ".join(places)


def _describe_lead(lead: _Lead, noun: str, words: _Wording) -> str:
    money = words.money(lead["amount_cents"])
    group = {
        "value": f"{lead['column']}={lead['value']}",
        "column": f"the column {lead['column']}",
        "fate": "all rows of one kind",
    }.get(lead["by"], f"the {lead['by']} {lead['value']}")
    if lead["cause"]:
        label = _PLAIN_WORDS[lead["cause"]].lower()
        return (
            f"{lead['orders']:,} of the {lead['of_orders']:,} {noun}s with {group} "
            f"are {label} ({money})"
        )
    scope = "the whole" if lead["shop"] is None else lead["shop"]
    if lead["rows"] is None:
        return f"{scope}: {lead['value']}"
    rows = _plural(lead["rows"], "row")
    return f"{scope}: the gap equals {group} ({words.term(lead['fate'])}: {rows}, {money})"


def _probe_blocks(report: _ProbeReport, words: _Wording) -> Iterator[_Block]:
    marks = dict.fromkeys(product(report["row_filters"], _OUTPUT_COLUMNS), "f")
    marks |= {(effect["input"], effect["output"]): "x" for effect in report["evidence"]}
    for name, output in report["unconfirmed"]:
        marks[name, output] = "?"
    for name, output in report["undeclared"]:
        marks[name, output] = "UNDECLARED"
    matrix = [
        (name, *(marks.get((name, output), ".") for output in (*_OUTPUT_COLUMNS, _EVERY_ROW)))
        for name in sorted({name for name, _ in marks})
    ]
    yield _Tabular("input|>shop|>orders|>qty|>amount_cents|>row filter", [matrix])
    yield [
        "x: disturbing the input moved it",
        "f: the input moves it by deciding which rows count",
        "?: declared, but these rows could not show it",
        f"unused: {', '.join(report['unused']) or 'none'}",
    ]
    scope = (
        "all" if report["rows"] == report["total_rows"] else f"a sample of {report['rows']:,} of"
    )
    verdict = (
        "AS DECLARED: nothing moves but what"
        if report["ok"]
        else "NOT AS DECLARED: more moves than"
    )
    yield [f"{verdict} the code declares, on {scope} {_plural(report['total_rows'], 'row')}."]


def _history_blocks(report: _HistoryReport, words: _Wording) -> Iterator[_Block]:
    if report["shop"] is not None:
        yield [f"The totals are those of {report['shop']}."]
    header = "kept at (UTC)|run_id|>total|changed|read"
    runs = report["runs"]
    yield _Tabular(header, [runs], _listed_run_rows) if runs else ["No kept run matches."]
    for night in report["refused"]:
        kinds = ", ".join(night["kinds"])
        yield [
            f"Refused on {night['kept_at']} ({kinds}): {_newest_drops(night['inputs'])}",
            "To run it again, with any flags that it needs:",
            f"  {night['command']}",
        ]


def _listed_run_rows(run: _ListedRun) -> Iterator[_Cells]:
    money = "gone" if run["output"] is None else "damaged"
    if run["amount_cents"] is not None:
        money = _money(run["amount_cents"], run["decimals"] or 0)
    when = run["kept_at"][:19].replace("T", " ")
    yield when, run["run_id"], money, ", ".join(run["changed"]) or "-", _newest_drops(run["inputs"])


def _history_verdict_blocks(report: _HistoryVerdict, words: _Wording) -> Iterator[_Block]:
    runs = _plural(len(report["runs"]), "kept run")
    if failed := [f"FAILED  {run['run_id']}" for run in report["runs"] if not run["ok"]]:
        yield [*failed, f"NOT VERIFIED: {len(failed):,} of {runs} failed."]
    else:
        yield [f"VERIFIED: all of {runs} rebuild byte for byte."]


# A report gets the layout of the first of these keys that it has.
_LAYOUTS: dict[str, Callable[[Any, _Wording], Iterable[_Block]]] = {
    "files": _digest_blocks,
    "manifest": _run_blocks,
    "checks": _verdict_blocks,
    "events": lambda report, _: [_Verbatim("\n".join(map(_json_for_terminal, report["events"])))],
    "causes": _difference_blocks,
    "bridge": _reconciliation_blocks,
    "totals": _trace_blocks,
    "refused": _history_blocks,
    "runs": _history_verdict_blocks,
    "contract": lambda report, _: [_Verbatim(report["contract"].rstrip("\n"))],
    "measured": _probe_blocks,
    "findings": lambda report, _: [],
}


def _blocks_of(report: _Json, words: _Wording) -> Iterable[_Block]:
    return _LAYOUTS[next(filter(report.__contains__, _LAYOUTS))](report, words)


# ---- Blocks to text ------------------------------------------------------------------------------

_CONTROLS = (
    "[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]"
)


def _render_text(report: _Json, shows_all: bool) -> str:
    words = _Wording(report, shows_all=shows_all)
    texts = ["\n".join(_text_lines(block, words)) for block in _blocks_of(report, words)]
    return "\n".join(f"{text}\n" for text in texts if text)


def _text_lines(block: _Block, words: _Wording) -> Iterable[str]:
    if isinstance(block, _Heading):
        return []
    if isinstance(block, _Verbatim):
        return [block]
    if isinstance(block, list):
        return map(_escape_controls, block)
    if isinstance(block, _Tabular):
        return _table_lines(block, sys.maxsize if words.shows_all else block.most)
    first, last = [
        (name, words.money(cents), remark) for name, cents, remark in (block.first, block.last)
    ]
    steps = [
        (f"  {words.term(name)}", words.signed(cents), remark)
        for name, cents, remark in block.steps
    ]
    return _table_lines(_Tabular("|>|", [[first, *steps, last]]), sys.maxsize)


def _table_lines(table: _Tabular, most: int) -> Iterator[str]:
    rows = table.rows(0, most)
    if rows and any(table.labels()):
        rows.insert(0, table.labels())
    texts = [list(map(_cell_text, row)) for row in rows]
    widths = [max(map(_display_width, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        yield "  ".join(map(_pad, row, widths, table.are_numbers())).rstrip()
    if more := table.how_many(most):
        yield f"... and {more}; --all lists them"


def _pad(text: str, width: int, is_number: bool) -> str:
    padding = " " * (width - _display_width(text))
    return padding + text if is_number else text + padding


def _cell_text(cell: _Cell) -> str:
    return f"{cell:,}" if isinstance(cell, int) else _escape_controls(cell or "")


def _json_for_terminal(value: Any) -> str:
    return re.sub(_CONTROLS, lambda match: f"\\u{ord(match[0]):04x}", _json_text(value))


def _display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = [char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf")]
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def _escape_controls(text: str) -> str:
    """Text that cannot steer a terminal, reorder a line or hide."""
    if text.isprintable():
        return text
    return re.sub(_CONTROLS, lambda match: ascii(match[0])[1:-1], text)


def _render_findings(findings: Iterable[Finding]) -> str:
    labels = {"stop": "error", "warn": "warning", "note": "note"}
    return "".join(
        f"{labels[finding['severity']]}: {_escape_controls(finding['message'])}\n"
        for finding in findings
    )


# ---- Blocks to a web page ------------------------------------------------------------------------

_MAX_ITEMS_IN_PAGE = 200  # of each group
_PAGE_START = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="lineage.py">\n'
_PAGE_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 60rem; margin: 2.5rem auto; padding: 0 1rem; font-variant-numeric: tabular-nums; }
h1 { font-size: 1.7rem; line-height: 1.25; margin: 0 0 .4rem; }
h2 { font-size: 1.1rem; margin: 2.2rem 0 .5rem; break-after: avoid; }
h1, p, td { overflow-wrap: anywhere; word-break: keep-all; }
p { margin: .3rem 0; }
h1 + p, figcaption, summary, th, .rest { color: #566170; }
figure { margin: 1.6rem 0; break-inside: avoid; }
figcaption, .rest { font-size: .85rem; }
svg { display: block; overflow: visible; font-size: 14px; fill: currentColor; }
svg .remark { fill: #566170; font-size: 12px; }
svg .total { fill: #44546a; } svg .up { fill: #1f74b5; } svg .down { fill: #c8551b; }
svg .track { fill: #f0f2f5; } svg .cut { fill: #fff; } svg line { stroke: #8a94a2; }
table { border-collapse: collapse; width: 100%; margin: .6rem 0; font-size: .9rem; }
th, td { text-align: left; vertical-align: top; padding: .35rem .5rem;
  border-bottom: 1px solid #dde1e7; }
th { font-weight: 600; } th::first-letter { text-transform: uppercase; }
.number { text-align: right; } .number, .word { white-space: nowrap; }
tr { break-inside: avoid; }
summary { cursor: pointer; }
footer { font-size: .85rem; } footer td:first-child { width: 28%; }
footer td + td { font-family: ui-monospace, monospace; }
@media screen and (max-width: 44rem) {
  body { margin: 1.2rem auto; } h1 { font-size: 1.35rem; } svg { font-size: 13px; }
  .wide thead { display: none; }
  .wide tr { display: block; padding: .5rem 0; border-bottom: 1px solid #dde1e7; }
  .wide td { display: flex; justify-content: space-between; gap: 1rem; border: 0; padding: 0;
    text-align: right; }
  .wide td:empty { display: none; }
  .wide td::before { content: attr(data-label); color: #566170; white-space: nowrap; }
}
@media print {
  body { margin: 0; font-size: 12px; } table, footer { font-size: 10px; }
  figure { break-inside: auto; } svg { zoom: .68; font-size: 17px; }
}
</style>
"""


def _render_page(answer: _Json, command: str) -> str:
    """An accountant's page has the command only in its source."""
    words = _Wording(answer, is_page=True)
    footer = list(_provenance_blocks(answer, words))
    if not words.is_for_accountant:
        footer += [_Heading("To repeat this"), _Tabular("|", [[("command", command)]])]
    (title, *subtitle), *main = cast(Any, _blocks_of(answer, words))  # it opens with a paragraph
    part = partial(_page_part, words=words)
    lines = [
        f'{_PAGE_START}{_PAGE_HEAD}<meta name="command" content="{_html(command)}">',
        f"<title>{_html(title)}</title>\n<main>\n<h1>{_html(title)}</h1>",
        *map(part, [subtitle, *main]),
        "</main>\n<footer>",
        *map(part, footer),
        "</footer>\n</html>\n",
    ]
    return "\n".join(lines)


def _html(cell: _Cell) -> str:
    from html import escape

    return escape(_cell_text(cell))


def _page_part(block: _Block, words: _Wording) -> str:
    if isinstance(block, str):
        return f"<h2>{_html(block)}</h2>"
    if isinstance(block, list):
        return "\n".join(f"<p>{_html(line)}</p>" for line in block)
    if isinstance(block, _Bridge):
        return _waterfall(block, words)
    html = _page_table(block, 0, block.most)
    if folded := block.how_many(block.most, _MAX_ITEMS_IN_PAGE):
        table = _page_table(block, block.most, _MAX_ITEMS_IN_PAGE)
        html += f"\n<details><summary>{folded}</summary>{table}</details>"
    if omitted := block.how_many(max(block.most, _MAX_ITEMS_IN_PAGE)):
        html += f'\n<p class="rest">Not on this page: {omitted}. A .csv report lists them all.</p>'
    return html


def _page_table(table: _Tabular, start: int, stop: int) -> str:
    styles = ["number" if is_number else "text" for is_number in table.are_numbers()]
    labels = list(map(_html, table.labels()))
    head = "".join(map('<th class="{}">{}</th>'.format, styles, labels)) if any(labels) else ""
    body = "".join(
        f"<tr>{''.join(map(_page_cell, row, styles, labels))}</tr>\n"
        for row in table.rows(start, stop)
    )
    size = "wide" if len(styles) > 4 else ""
    return f'<table class="{size}"><thead><tr>{head}</tr></thead>\n{body}</table>' if body else ""


def _page_cell(cell: _Cell, style: str, label: str) -> str:
    text = _html(cell)
    if style == "text" and re.fullmatch(r"\S{1,16}", text):  # an id must not break at its hyphen
        style = "word"
    return f'<td class="{style}" data-label="{label}">{text}</td>'


_WATERFALL_ROW = """<g transform="translate(0 {top})">
<text y="{baseline}" font-weight="{weight}">{name}</text>
<text class="remark" y="30">{remark}</text>
<text class="{kind}" x="100%" y="{baseline}" text-anchor="end" font-weight="700">{amount}</text>
<rect class="track" y="36" width="100%" height="14"/>
<rect class="{kind}" x="{left:.2f}%" y="36" width="{width:.2f}%" height="14"/>
{cut}</g>"""


_ROW_PIXELS = 64  # a line of text, a remark and a bar


def _waterfall(bridge: _Bridge, words: _Wording) -> str:
    """Positions are percentages and the text keeps its size, so that it fits any width."""
    first, steps, last = bridge
    base, edges = _place_bars([step.cents for step in [first, *steps]])
    bars = zip([first, *steps, last], map(sorted, pairwise(edges)), strict=True)
    cut = f'<rect class="cut" x="{3 if base > 0 else 97}%" y="36" width="4" height="14"/>'
    rows = []
    for place, (step, (left, right)) in enumerate(bars):
        width = max(right - left, 0.5 if step.cents else 0)
        is_total = step is first or step is last
        amount = words.money(step.cents) if is_total else words.signed(step.cents)
        row = _WATERFALL_ROW.format(
            top=place * _ROW_PIXELS,
            baseline=15 if step.remark else 30,
            weight=700 if is_total else 400,
            name=_html(words.term(step.name)),
            remark=_html(re.sub("(?s)(?<=^.{55}).{2,}", "…", step.remark)),
            kind="total" if is_total else {"+": "up", "-": "down"}.get(amount[0], "total"),
            amount=amount,
            left=min(left, 100 - width),
            width=width,
            cut=cut if is_total and base else "",
        )
        rows.append(row)
    axis = f"The bars are cut: the axis starts at {words.money(base)}." if base else ""
    height = len(rows) * _ROW_PIXELS
    svg = f'<svg width="100%" height="{height}" role="group" aria-label="The bridge">'
    return "\n".join(["<figure>", svg, *rows, f"</svg><figcaption>{axis}</figcaption></figure>"])


def _place_bars(amounts: list[int]) -> tuple[int, list[float]]:
    """Where the axis starts, and the way from there through each level and back, in percent."""
    levels = list(accumulate(amounts))
    spread = max(levels) - min(levels) or abs(levels[0]) or 1
    base = _axis_start(min(levels), spread) - _axis_start(-max(levels), spread)
    low = min(base, *levels)
    span = max(base, *levels) - low or 1
    return base, [100 * (level - low) / span for level in [base, *levels, base]]


def _axis_start(lowest: int, spread: int) -> int:
    """A round figure just short of the totals, or steps a thousandth their size would not show."""
    unit: int = 10 ** (len(str(spread // 5)) - 1)
    return max(0, (lowest - spread // 5 - 1) // unit * unit)


# ---- Reports for someone who has no terminal -----------------------------------------------------


def _write_report(path: str, answer: _Json, command: str) -> None:
    is_page = not path.lower().endswith(".csv")
    if is_page:
        data = _render_page(answer, command).encode()
    else:
        lines = (f"{','.join(map(_sheet_cell, cells))}\r\n" for cells in _sheet_rows(answer))
        data = "".join(lines).encode("utf-8-sig", "replace")
    with _locked([os.path.dirname(path)]):
        if os.path.lexists(path) and not _is_writable_file(path):
            raise _would_overwrite(path, "is read-only or not an ordinary file")
        standing = _read_start(path, len(data) + 1) if os.path.exists(path) else b""
        if is_page and standing and not standing.startswith(_PAGE_START.encode()):
            raise _would_overwrite(path, "exists and is not a page that lineage.py wrote")
        if not is_page and standing not in (b"", data):
            raise _would_overwrite(path, "exists and differs, so it may hold somebody's notes")
        _replace_all({path: data})


def _repeat_command(output: str, question: _Question) -> str:
    given = question._replace(report=None, options=dict(sorted(question.options.items()))).given()
    words = ["python", "lineage.py", "trace", output]
    for key, value in given.items():
        words += _spell(key, None if value in ([], {}) else value)
    return _quote_command(*words)[1:-1]


def _provenance_blocks(answer: _Json, words: _Wording) -> Iterator[_Block]:
    if answer["findings"]:
        yield _Heading("Notes")
        yield list(words.notes(answer["findings"]))
    sides = {"Our run": answer}
    if "causes" in answer:
        sides = {"The old run": answer["old"], "The new run": answer["new"]}
    if answer.get("other"):
        sides["Their files"] = {"params": answer["other_params"], "inputs": answer["other"]}
    for title, side in sides.items():
        rows = [("run_id", side["run_id"])] if "run_id" in side else []
        rows.append(("options", words.options(side["params"])))
        rows += [(file["name"], file["sha256"]) for file in side["inputs"]]
        yield _Heading(title)
        yield _Tabular("|", [rows], most=10, noun="file")


def _sheet_rows(answer: _Json) -> Iterator[_Cells]:
    """No column is named order_id, so that the report can never be taken for a drop."""
    words = _Wording(answer)
    if "groups" in answer:
        yield "column", "value", "rows", "amount"
        for group in answer["groups"]:
            yield (
                group["column"],
                group["value"],
                group["rows"],
                words.number(group["amount_cents"]),
            )
    elif "rows" in answer:
        yield "file", "line", "order", "shop", "fate", "superseded_by", "qty", "amount"
        for row in answer["rows"]:
            cells = itemgetter("file", "line", "order_id", "shop", "fate")(row)
            winner = _if_given(_place, row.get("superseded_by"))
            amount = None if row["qty"] is None else words.number(row["amount_cents"])
            yield *cells, winner, row["qty"], amount
    elif "causes" in answer:
        yield from _sheet_of_orders(answer["orders"], ["after", "before"], words)
    elif answer["level"] == "order":
        yield from _sheet_of_orders(answer["orders"], [_OURS, _THEIRS], words)
    else:
        yield "shop", "ours_minus_theirs"
        for change in answer["shops"] or [answer]:
            if change["delta_cents"]:
                yield change["shop"], words.number(change["delta_cents"])


def _sheet_of_orders(orders: list[_Json], sides: list[str], words: _Wording) -> Iterator[_Cells]:
    columns_of_sides = [side + part for side in sides for part in ("", "_shop", "_rows")]
    yield "order", "cause", "detail", "_minus_".join(sides), *columns_of_sides
    for order in orders:
        parts = " and ".join(
            " ".join(
                filter(None, [part["cause"], part["detail"], words.number(part["amount_cents"])])
            )
            for part in order.get("parts", [])
        )
        cause = words.term(order.get("cause", "inputs"))
        cells = [
            order["order_id"],
            cause,
            parts or order.get("detail"),
            words.number(order["delta_cents"]),
        ]
        for rows in _look_up_all(sides, order):
            cells += [
                words.number(_counted_cents(rows)),
                _shops_of(rows),
                _describe_places(rows, str),
            ]
        yield cells


def _sheet_cell(cell: _Cell) -> str:
    """In mid-line, quotes do not help where a spreadsheet splits at ; so a sign there gets a '."""
    if isinstance(cell, int | _TypedNumber):
        return str(cell)
    guarded = re.sub(rf"[;\t\r\n][\s\"]*(?={_formula_sign()})", r"\g<0>'", cell or "")
    return _spreadsheet_cell(guarded)


# ==== 27. Command line ============================================================================
#
# In come the words of a command line. Out go text on stdout, findings on stderr, and an exit code.
#
#     run drops --exclude status=void   ->   run(["drops"], exclude={"status": ["void"]})
#
# The hard part is failing well: a closed pipe, a full disk, Ctrl-C and a bug must each end in a
# plain message and exit code 2, never in a traceback or in 0.


class _Command(NamedTuple):
    function: Any
    purpose: str
    paths_help: str | None  # None if it takes one OUTPUT
    epilog: str


_COMMANDS = {
    "digest": _Command(
        digest,
        "Print SHA-256 hashes as sha256sum does.",
        "a file, a folder of drops, or - for standard input",
        "--json: files (name, sha256, bytes).",
    ),
    "run": _Command(
        run,
        "Sum the drops by shop, and write the output and its manifest.",
        "a drop, a folder of drops, or a folder of kept runs",
        """\
Options name columns as the file does. One that is there twice is named as 'amount (column 3)'.
The header is the first of the first 50 lines that has the needed columns.
A folder of kept runs stands for every distinct drop that it kept, read with the options given
here; --like DIR/<run_id> takes a night's. Each line of DIR/.withdrawn, a drop's hash (8 digits or
more) and a reason, leaves that drop out.

--json: manifest, paths.""",
    ),
    "verify": _Command(
        verify,
        "Rebuild an output from its recorded drops, and compare the bytes.",
        None,
        """\
It writes nothing. A drop is ok, modified, missing or renamed. A renamed one passes with a warning:
its bytes were found under another name, in a subfolder of its source, or inside a .gz. For a folder
of kept runs, it checks each run's hashes, its own lineage.py's too, and rebuilds with today's code.

--json: run_id, params, checks (manifest, code, inputs, output, rebuild), inputs (name, status,
  delta_cents), shops (shop, delta_cents), uncounted, commands. For a folder: runs (run_id, ok).""",
    ),
    "trace": _Command(
        trace,
        "Lead from a number to its rows, or from a difference to its causes.",
        None,
        """\
Without a flag it gives the ledger by drop and the rejected rows. It answers only from the recorded
bytes, and exits 1 if they are gone or do not sum to the output. --reconcile and --expect exit 1 if
any order or shop differs, and 2 if OTHER cannot be read. For a folder of kept runs it lists them;
--period then picks by the run's day (UTC, or --timezone).

--json: run_id, created_at, code_sha256, params, shop, totals, inputs, rows, ledger, events.
  A row: file, line, order_id, shop, qty, amount_cents, fate, superseded_by, and the cells behind
    a computed amount. A rejected row has no qty and adds no money.
  --by: groups (column, value, rows, amount_cents).
  --against: old, new, delta_cents, causes, shops, orders (order_id, delta_cents, before, after).
  --reconcile, --expect: level (order, shop or total), by, ours_cents, theirs_cents, delta_cents
    (ours minus theirs), agreed, other, bridge (cause, detail, orders, delta_cents), orders
    (order_id, cause, detail, delta_cents, parts, ours, theirs), shops, leads.
  A folder: runs (run_id, kept_at, output, amount_cents, inputs, changed), refused (kept_at, kinds,
    inputs, command).""",
    ),
    "probe": _Command(
        probe,
        "Measure which input columns feed which output columns.",
        "drops, a folder, or an output",
        """\
Exit 1 if a column moves an output without being declared.

--json: measured, row_filters, moves, evidence, unused, undeclared, unconfirmed, rows, total_rows,
  contract. In a pair, a row filter's output is *.""",
    ),
}
_EPILOG = """\
Exit status: 0 fine, 1 the data or the record is wrong, 2 the command could not start or finish.
Results go to stdout and findings to stderr, both as UTF-8. With --json, a finding has kind,
severity (stop, warn or note), message, file, line, column, and perhaps rows and amount_cents."""
_REPEATABLE_FORMS = ("texts", "paths", "pairs", "lists")


def _main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(1_000_000)  # rows make many lists and no cycles, so collecting only costs time
    gc.freeze()  # also at exit, where it would go through the whole module once more
    words = _protect_values(sys.argv[1:] if argv is None else argv)
    is_quiet = "--quiet" in words
    try:
        report, exit_code = _perform(words)
        findings = report["findings"]
        if is_quiet:
            findings = [finding for finding in findings if finding["severity"] != "note"]
        _print(sys.stderr, _render_findings(findings))
        if "--json" in words:
            _print(sys.stdout, _json_for_terminal(report) + "\n")
        elif not is_quiet:
            _print_text(_render_text(report, shows_all="--all" in words))
        return exit_code
    except (OSError, KeyboardInterrupt, MemoryError) as error:
        _give_up_printing(error)
        return 2


def _perform(words: list[str]) -> tuple[_Json, int]:
    """A command's report, and the exit code."""
    warnings = []
    try:
        arguments = vars(_make_parser(words).parse_args(words))
        command = _COMMANDS[arguments.pop("command")]
        subject = arguments.pop("subject")
        arguments.pop("json", None)
        keywords = {key: _parse_words(key, given) for key, given in arguments.items()}
        strictness = _Strictness(keywords.get("strict", False), keywords.get("allow", []))
        warnings = strictness.judge(list(_find_overruled_words(arguments)))
        with _progress_line():
            report = command.function(subject, **keywords)
        return report | {"findings": warnings + report["findings"]}, 0 if report["ok"] else 1
    except LineageError as error:
        failure = error
    except KeyboardInterrupt:
        failure = _cannot_run("interrupted", "interrupted")
    except OSError:
        raise  # the help could not be printed
    except Exception as error:
        cause = f"lineage.py has a bug; please report this: {error!r}"
        failure = _cannot_run("internal_error", cause)
    return _Report(ok=False, findings=warnings + failure.findings), failure.exit_code


def _parse_words(key: str, words: Any) -> Any:
    """The value of a flag that was given once for each of these words."""
    flag = _FLAGS[key]
    if flag.form == "switch":
        return words
    if not flag.form.startswith("path"):
        words = list(map(_decode_argument, words))
    last = words[-1]
    if key == "min_qty" and last.lower() == "none":
        return None
    if flag.form == "integer":
        return int(last) if re.fullmatch("[-+]?[0-9]{1,30}", last) else last
    if key in _OPTIONS and words == [last] and last.strip() == "none":
        return flag.default
    if flag.form in ("pairs", "lists"):
        return _parse_pairs(key, words)
    return words if flag.form in _REPEATABLE_FORMS else last


def _parse_pairs(key: str, words: list[str]) -> dict[str, Any]:
    """Each name has a list of its values, or else its last, however the name is spelled."""
    flag = _FLAGS[key]
    if not all("=" in word for word in words):
        raise _usage_error(f"{_flag_name(key)} takes {flag.placeholder}, not {_quote_list(words)}")
    pairs = [word.split("=", 1) for word in words]
    if flag.form == "lists":
        return {name: [text for other, text in pairs if other == name] for name in dict(pairs)}
    return dict({_column_key(pair[0]): pair for pair in pairs}.values())


def _find_overruled_words(arguments: dict[str, Any]) -> Iterator[Finding]:
    """Those that lose to a later one, although their author may expect both to apply."""
    for key, words in arguments.items():
        form = _FLAGS[key].form
        if key not in _OPTIONS or form in ("switch", "texts", "lists"):
            continue
        parts = [word.partition("=") if form == "pairs" else ("", "", word) for word in words]
        winners = {_column_key(name): value for name, _, value in parts}
        for word, (name, _, value) in zip(words, parts, strict=True):
            if winners[_column_key(name)] != value:
                cause = (
                    f"{_flag_name(key)} {_decode_argument(word)} has no effect: a later one wins"
                )
                yield _finding("repeated_option", "warn", cause)


def _protect_values(words: Sequence[str]) -> list[str]:
    """Rewrite the words that argparse would misread."""
    switches = [_flag_name(key) for key, option in _OPTIONS.items() if option.form == "switch"]
    inherits = any(word.startswith("--like") for word in words)
    protected: list[str] = []
    for flag, word in pairwise(["", *words]):
        if flag in _FLAGS_WITH_SIGNED_VALUES:
            protected.append(f" {word}")  # -05:00 is no flag after a space, which is shed later
        elif flag in switches and word == "none" and inherits:
            protected[-1] += " none"
        else:
            protected.append(word)
    return protected


_FLAGS_WITH_SIGNED_VALUES = (
    "--shop",
    "--order",
    "--expect",
    "--where",
    "--timezone",
    "--source-timezone",
)


def _make_parser(words: list[str]) -> Any:
    import argparse

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> Any:
            raise _usage_error(f"{message}; see `{self.prog} --help`")

        def _print_message(self, message: str, file: Any = None) -> None:
            _print(file, message)  # argparse would pass over a full disk

    # A fixed width spares argparse the import of shutil.
    layout = partial(argparse.RawDescriptionHelpFormatter, width=100, max_help_position=32)
    style: dict[str, Any] = {
        "allow_abbrev": False,
        "formatter_class": layout,
        "argument_default": argparse.SUPPRESS,  # what is not given is left to the function
    }
    purpose = "Sum order files (drops) by shop, exactly, and prove where each number came from."
    parser = Parser("lineage", description=purpose, epilog=_EPILOG, **style)
    parser.add_argument("--version", action="version", version=f"lineage.py {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.purpose,
            description=command.purpose,
            usage=f"lineage {name} {'PATH...' if command.paths_help else 'OUTPUT'} [options]",
            epilog=command.epilog,
            **style,
        )
        if name in words:
            _add_arguments(subparser, command)
    return parser


def _add_arguments(parser: Any, command: _Command) -> None:
    """A command's flags are the keywords of its function."""
    if command.paths_help:
        parser.add_argument("subject", nargs="+", metavar="PATH", help=command.paths_help)
    else:
        what = "a run's output or manifest, a kept run (DIR/<run_id>), or a folder of kept runs"
        parser.add_argument("subject", metavar="OUTPUT", help=what)
    keywords = command.function.__annotations__
    takes_options = "options" in keywords
    for key in ["json", *keywords, *(("glob", "like") if takes_options else ())]:
        if key in _COMMAND_FLAGS:
            _add_flag(parser, key)
    for title, options in _OPTION_GROUPS.items() if takes_options else ():
        group = parser.add_argument_group(title)
        for key in options:
            _add_flag(group, key)


def _add_flag(parser: Any, key: str) -> None:
    from argparse import SUPPRESS

    flag, name = _FLAGS[key], _flag_name(key)
    text = flag.help.replace("%", "%%")
    if flag.form == "switch":
        parser.add_argument(name, dest=key, action="store_true", help=text)
        parser.add_argument(f"{name} none", dest=key, action="store_false", help=SUPPRESS)
        return
    if flag.form in _REPEATABLE_FORMS:
        text += " (repeatable)"
    elif flag.default:
        text += f" (default: {flag.default})"
    parser.add_argument(name, dest=key, action="append", metavar=flag.placeholder, help=text)


@contextmanager
def _progress_line() -> Iterator[None]:
    """Show how far long work has come, if a person is watching."""
    start = time.monotonic()

    def show(text: str) -> None:
        if time.monotonic() - start > 0.5 and sys.stderr and sys.stderr.isatty():
            _print(sys.stderr, f"\r{text}\x1b[K")

    try:
        with _progress_shown_by(show):
            yield
    finally:
        show("")


def _print(stream: Any, text: str) -> None:
    data = text.encode("utf-8", "surrogateescape")
    while stream and data:  # an unbuffered stream may take only a part
        data = data[stream.buffer.write(data) :]
        stream.flush()


def _print_text(text: str) -> None:
    """Verbatim text is for programs, and must not steer a terminal either."""
    if sys.stdout and sys.stdout.isatty():
        text = "\n".join(map(_escape_controls, text.split("\n")))
    _print(sys.stdout, text)


def _give_up_printing(error: BaseException) -> None:
    if not isinstance(error, BrokenPipeError):
        cause = str(error) or type(error).__name__
        with suppress(OSError):
            _print(sys.stderr, f"error: the result was not printed: {cause}\n")
    for descriptor in (1, 2):  # or Python would try, and fail, to flush them again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


if __name__ == "__main__":
    sys.exit(_main())
