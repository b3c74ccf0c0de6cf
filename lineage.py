#!/usr/bin/env python3
"""Sum order files by shop, exactly, and prove where each number came from.

The five commands are also functions. Each returns the object that `--json` prints, and prints
nothing. All but digest rest on one build:

    bytes --read--> Table --plan--> rows with first fates --all drops--> Ledger --> output

`run` asks its questions of that, and saves it. `verify` builds again and compares. `trace` selects
from the ledger. `probe` disturbs a table. `--against` swaps drops or plans, an answer is priced
with another plan, and `--reconcile` matches two ledgers. Six things carry it all:

_Plan    the options for one source as formulas: a row's id, money and filters
_Table   one drop as columns of text, with line numbers; a format's quirks end here
_Ledger  every row of a run, with its final fate and its money; a rejected row has none
Finding  what was seen and where: an error ("stop"), a warning or a note
_Run     a manifest, and where its bytes are
_Store   a folder of kept runs, with its log

One row goes through `run`, `_build`, `_read_drop` (or `_read_piece`, in a large drop),
`_read_table` and `_parse_drop` to `_Sieve`, which gets its cents from `_Calculator.minor_units` and
adds them to its shop's sum in that drop. `_Ledger.by_shop` merges those sums and takes back
superseded rows, `_format_output` spells them, and `_Destination.write` puts them on disk. These
words are used throughout:

drop      one file of order rows
export    a drop that is not plain: --column, --fill or --let gives its id, shop, qty or amount
role      what a column is for: order_id, shop, qty, amount, date or currency
fate      what became of a row: it was counted, or left out for one reason
output    shops.csv, which holds the counted rows summed by shop
manifest  the record beside an output: hashes of drops, code and output, the params, the fates
params    the options that say how drops are read and summed, as a manifest records them
source    the drops that are read with the same options, as under [[source]]
channel   a source that the user wrote, and not one that a sum of kept runs made up
question  a stop that gives the total under each way to read the drops, where no option says which
doubt     a question before it is priced; a clue is a cell that could raise one
contract  what we rely on in upstream's files; a conformed file holds rows cast to its types
kept run  a folder that stands alone, with an output, its manifest, its drops and its code
night     one time that a run on live drops was kept

 1. Records            findings, errors, and the data that crosses sections
 2. The five commands  each a short list of steps: start here
The engine:
 3. The plan           the params as formulas, and the column lineage that follows from them
 4. Options            one table of flags, and the layers in which they are given
 5. The build          drops to a result, in worker processes where that pays
 6. The ledger         rows to final fates and totals
 7. Rows               a table to rows with first fates; fills and bad rows
 8. Totals rows        the rows of a drop that add up other rows
 9. Repeated ids       an index that finds them among millions
10. Clues              the cells of a drop that could raise a question
11. Formulas           --let, --where and the shorter flags, parsed and computed by column
12. Contract files     TOML, JSON, YAML and Iceberg tables to one form
13. Contracts          holding a drop against one, and casting cells to its types
14. Readers            bytes to a table of cells, with one reader for each format
Around the engine:
15. Reconciliation     why our total is not accounting's: reading their side, and the bridge
16. Matching           a key for each row of both sides: an id, a memo's id, a day or an amount
17. Causes             the orders that differ, the cause of each, and leads
18. Questions          how a doubt is asked: what is allowed, and the price of each answer
19. Doubts             each way in which a total could be another
20. Explanations       a number to its rows, and a difference to its causes
21. Experiments        column lineage by disturbing cells, and contracts drafted from drops
22. Verification       the checks of verify, on one run or on a store of them
23. Saving a run       which files may be replaced, writing them, and keeping a refused night
24. Folders            which files are drops, and in which order
25. Nights             judging a run beside earlier ones, and summing them all
26. The store          what a folder of kept runs holds, in order, and keeping a run there
27. Stored runs        a run as it is found: its manifest, its drops, and its rebuild
Underneath:
28. Safe writing       files replaced whole, under a lock, and open to nobody new
29. Reading files      bytes, hashes and archives, each with a limit
30. Paths              paths to the names that a manifest records, and back; globs
31. Shapes             parsed data against a type
32. Dates              cells to days
33. Numbers            cells to exact integers
34. Text               cleaning, folding and quoting
35. Columns            packed lists
Outside:
36. Presentation       reports to a terminal, a page or a sheet
37. Command line       the only place that parses arguments, prints or picks an exit code

A section uses the names of those below it, and the records; objects are handed in both directions.
The sections around the engine also use the engine, which never uses them. The two outside may use
anything.

A feature is an entry in a table, and one function. The numbers are those of the sections.

an option          `_Params` (1) and `_OPTION_GROUPS` (4), used in `_Plan` (3). One that leaves rows
                   out is a `_Filter` (3) with the fate "excluded". If it looks across rows,
                   `_can_be_cut` (5). One that changes no result is a keyword of its command, and
                   in `_COMMAND_FLAGS` and, for run, in `_OptionsFile.OF_THE_COMMAND` (4).
an input format    `_FORMATS` (end of 14)
a word for --fill  `_FILL_WORDS` (11)
a question         `_DOUBTS` (end of 19). If it rests on a column that no run sums, such as the date
                   or a status, `_Clues` (10) keeps that.
a cause of a gap   `_ORDER_RULES` (17), or `_PATTERNS` if it takes several orders to prove. An
                   accountant reads it in `_PLAIN_WORDS` (36).
a kind of answer   `_LAYOUTS` (36)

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
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import cache, cached_property, lru_cache, partial, wraps
from itertools import (
    accumulate,
    chain,
    combinations,
    compress,
    count,
    cycle,
    islice,
    pairwise,
    permutations,
    product,
    repeat,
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

__version__ = "2.0.0"
__all__ = ["Finding", "LineageError", "digest", "probe", "run", "trace", "verify"]


# ==== 1. Records ==================================================================================
#
# The data that crosses sections, and the one way to say that something is wrong: a finding.
#
#     {"kind": "bad_row", "severity": "stop", "message": 'a.csv:3: amount "n/a" is not a number'}
#
# Scripts rely on a finding's kind and keys, never on its words. Its message stands alone: it gives
# the place and what was seen, with figures, and never recommends a way of counting money. A stop
# that has `answers` is a question.

_T = TypeVar("_T")
_P = ParamSpec("_P")
_Path = str | os.PathLike[str]
_Json = Mapping[str, Any]  # a JSON object that is only read
_Severity = Literal["stop", "warn", "note"]

# A row that cannot be read is rejected. Any other gets the first fate here that leaves it out.
_FATES = ("counted", "superseded", "out_of_period", "excluded", "below_min_qty", "rejected")
_COUNTED, _SUPERSEDED, _OUT_OF_PERIOD, _EXCLUDED, _BELOW_MIN_QTY, _REJECTED = range(len(_FATES))

_ONE_IF_COUNTED = b"\1" + bytes(255)  # for `bytes.translate` on fates

_Duplicates = Literal["last", "first", "sum", "last-drop"]
# The columns whose cells the rows keep: none, all that are not summed, or all.
_Keeps = Literal["none", "others", "all"]

_OUTPUT_COLUMNS = ("shop", "orders", "qty", "amount_cents")
_ROLES = ("order_id", "shop", "qty", "amount")


_FORMULA_HELP = (
    'columns by name or in `backticks`, numbers, "text", + - * /, comparisons, in (a, b), and, or, '
    'not, a if test else b, abs(x), round(x, digits), join(a, b, ...), find("pattern", text) '
    "and first()"
)


_OURS, _THEIRS = "ours", "theirs"  # the sides of --reconcile
_EVERY_ROW = "*"  # stands for the output column where an input decides which rows count
_MAX_LIKE_FINDINGS = 20
_MIN_ORDERS_FOR_PATTERN = 3  # fewer are alike by chance

_SHOW_PROGRESS: ContextVar[Callable[[str], None]] = ContextVar("progress", default=lambda _: None)


class _BasicFinding(TypedDict):
    kind: str
    severity: _Severity
    message: str
    file: str | None
    line: int | None
    column: str | None


class _Answer(TypedDict):
    meaning: str
    arguments: list[str]  # to add at the end of the command
    amount_cents: int  # the total with only those added


class Finding(_BasicFinding, total=False):
    """Something that a command noticed. The message stands alone: it repeats the file and line."""

    rows: int
    amount_cents: int
    affects: list[str]
    owner: str | None
    detail: str  # the figures of the message, for a page that words the rest anew
    arguments: list[str]
    answers: list[_Answer]  # of a question
    decimals: int  # of the answers' money, unless their arguments set it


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
    in_order: bool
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
    sources: list[dict[str, Any]]


class _DropFile(NamedTuple):
    """Where a drop's bytes are."""

    name: str  # as the manifest records it
    path: str
    sha256: str | None = None  # what the bytes must hash to, where that is known
    is_archived: bool = False  # the file is a .gz that was made of the drop since

    def named(self, name: str) -> _DropFile:
        return _DropFile(name, self.path, self.sha256, self.is_archived)


class _Strictness(NamedTuple):
    """What --strict and --allow make of findings."""

    is_strict: bool
    allowed: Collection[str]

    def soften(self, findings: list[Finding]) -> list[Finding]:
        """A warning that is allowed becomes a note."""
        softened = []
        for finding in findings:
            is_allowed = finding["severity"] == "warn" and finding["kind"] in self.allowed
            softened.append(finding | {"severity": "note"} if is_allowed else finding)
        return softened

    def judge(self, findings: list[Finding]) -> list[Finding]:
        findings = self.soften(findings)
        _raise_if_stopped(findings)
        kinds = sorted({finding["kind"] for finding in findings if finding["severity"] == "warn"})
        if kinds and self.is_strict:
            cause = (
                f"--strict refuses the run for {', '.join(kinds)}; the output stays as it was. "
                "--allow KIND exempts a kind"
            )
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


def _sum_of(sums: Collection[_Sum]) -> _Sum:
    rows = sum(one["rows"] for one in sums)
    return _Sum(rows=rows, amount_cents=sum(one["amount_cents"] for one in sums))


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
def _setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _public(command: Callable[_P, _T]) -> Callable[_P, _T]:
    """Check a command's keywords, and turn the system's errors into a LineageError."""
    subject = next(iter(command.__annotations__))  # its first parameter, which may be named too

    @wraps(command)
    def guarded(*positional: _P.args, **keywords: _P.kwargs) -> _T:
        with _system_errors_as_findings():
            accepted: Any = _accept_keywords(keywords, subject)
            return command(*positional, **accepted)

    return guarded


@contextmanager
def _system_errors_as_findings() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        file = None if error.filename is None else _path_to_text(error.filename)
        raise _cannot_run("system_error", error.strerror or str(error), file) from error
    except MemoryError:
        cause = "out of memory; split the largest drop, or run fewer drops at a time"
        raise _cannot_run("limit", cause) from None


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
    listing = _Listing(_as_paths(paths))
    listing.check_not_empty()
    files = [_hash_stdin() if path == _STDIN else _hash_file(path) for path in listing.paths]
    return _DigestReport(ok=True, findings=listing.findings + listing.note_unread(), files=files)


@_public
def run(
    paths: _Path | Iterable[_Path],
    *,
    out: _Path | None = None,
    conformed: _Path | None = None,
    keep: _Path | None = None,
    jobs: int | None = None,
    strict: bool = False,
    allow: str | list[str] | None = None,
    quiet: bool = False,
    **options: Any,
) -> _RunReport:
    """Sum the drops by shop, and write the output beside its manifest.

    If they can be summed in several ways and no option says which, it raises its questions.
    A folder of kept runs stands for every drop that was kept there. `options` are the keys of
    `params`, and `like`, `glob` and `options`. `quiet` changes only what the command line prints.
    """
    flags = {"out": out, "conformed": conformed, "keep": keep, "jobs": jobs, "strict": strict}
    attempt = _Attempt(
        _as_paths(paths), flags, options | ({} if allow is None else {"allow": allow})
    )
    with attempt.keeping_drops_if_refused():
        batch = attempt.find_drops()
        jobs = attempt.flags.get("jobs")
        task = _Task(checks=True, conforms="conformed" in attempt.flags, seeks_clues=True)
        result = _build(batch.origins, batch.plan, task, jobs)
        questions = _Inquiry(result, batch, jobs).findings()
        return attempt.save(batch, result, [*batch.findings, *result.findings, *questions])


@_public
def verify(
    output: _Path, *, drops: _Path | None = None, ignore_code: bool = False
) -> _Verdict | _StoreVerdict:
    """Rehash, rebuild and compare one run, or each in a folder of kept runs.

    A check that fails raises nothing: it makes `ok` false.
    """
    path = _as_path(output)
    if drops is None and _classify(path) == "store":
        return _StoreVerification(_Store(path)).verdict()
    verification = _Verification(_Run.load(path), drops, ignore_code)
    verdict = verification.verdict()
    verification.offer_kept_code(verdict)
    return verdict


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
    lag: int | None = None,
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
    query = _Query(
        shop=None if shop is None else _clean_text(shop),
        order=None if order is None else _clean_text(order),
        by=None if by is None else _clean_text(by),
        against=None if against is None else os.fspath(against),
        reconcile=None if reconcile is None else _as_paths(reconcile),
        match=match,
        lag=lag,
        expect=None if expect is None else str(expect).strip(),
        reads=None if reads is None else os.fspath(reads),
        openlineage=openlineage,
        drops=None if drops is None else os.fspath(drops),
        report=None if report is None else os.fspath(report),
        all=all,
        options=options,
    )
    if _classify(path) == "store":
        query.check(about_history=True)
        return _History(_Store(path), query).report()

    query.check(about_history=False)
    stored = _Run.load(path)
    answer: _TraceReport | _Difference | _Reconciliation
    if query.against is not None:
        answer = _Comparison(_Run.load(query.against), stored, query).report()
    elif query.reconcile is not None or query.expect is not None:
        answer = _Reconciler(stored, query).report()
    else:
        answer = _Trace(stored, query).report()
    if query.report is not None:
        _write_report(query.report, answer, _repeat_command(path, query))
        answer["findings"] += _check_place(query.report, [stored.drops_folder], "--report")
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
    experiment = _Probe(_as_paths(paths), drops, options)
    report = experiment.report(rows)
    if draft_contract:
        experiment.add_draft(report)
    return report


# ==== 3. The plan =================================================================================
#
# The params say in short flags what to do with a row. In come the params. Out goes a plan, in
# which a row's id, shop, qty and money, and each filter, are formulas over the file's columns.
#
#     --unit-price --subtract fee   ->   money = amount * qty - fee
#
# So a flag and a --let are computed by the same code, and the column lineage is simply the columns
# that the formulas name. A plan belongs to a drop: each source of a run has one of its own.


class _Filter(NamedTuple):
    """A reason to leave rows out."""

    leaves_out: _Term
    fate: int
    is_where: bool = False  # then a row that it leaves out may be unreadable


class _CellMatch(NamedTuple):
    """A column of --exclude or of --only, with its values."""

    column: str
    values: list[str]
    excludes: bool

    def fate_of(self, folded: str) -> int:
        """Of a row with this value, by this filter alone."""
        is_named = folded in [_fold(value) for value in self.values]
        return _EXCLUDED if is_named == self.excludes else _COUNTED


class _Edge(NamedTuple):
    """A claim that an input column feeds an output column."""

    input: str
    output: str
    how: str  # in OpenLineage's words


class _Plan:
    """The options for one source, with its formulas parsed."""

    def __init__(self, params: _Params, own_keys: Collection[str] = ()) -> None:
        self.params = params
        self.own_keys = own_keys  # of a source's plan: the options that the source names
        self.calendar = _Calendar(
            params["date_format"], params["timezone"], params["source_timezone"]
        )
        self.period = _Days.parse("..".join(params["period"])) if params["period"] else None

        in_use = [*_ROLES, "date"] if params["period"] else _ROLES
        self.roles = {role: params["columns"][role] for role in in_use if params["columns"][role]}
        self.written: dict[str, _Term] = {}  # the file's columns, so that each is read only once
        self.made: dict[str, _Term] = {}  # the columns that --let makes
        for text in params["let"]:
            self._make_column(text)

        self.order_id = self.term(self.roles["order_id"])
        self.shop = self.term(self.roles["shop"])
        self.qty: _Term = _NumberTerm(1)
        if "qty" in self.roles:
            self.qty = _QtyTerm(self.term(self.roles["qty"]))
        self.addends = self._make_addends()
        self.amount, *others = self.addends.values()  # a row's money
        for addend in others:
            self.amount = _ArithmeticTerm(add, self.amount, addend)
        self.keys = [self.term(column) for column in params["key"]]
        self.filters = list(self._make_filters())
        self._check_formulas()

        self.needed = self._find_needed_columns()
        self.table_fields = _group_by(_column_key, _table_field_names(params["contract"]))
        self.aliases = self._find_aliases()
        self.sources = _Sources(params["sources"])
        places = range(len(params["sources"]))
        self.source_plans = [self._plan_for(self.sources.options_at(place)) for place in places]

    # ---- Making the plan

    def _make_column(self, text: str) -> None:
        """A column that is made again keeps its first spelling."""
        match = re.fullmatch(r"(?s)\s*(?:`([^`]+)`\s*|([^-+*/=`<>!:]+))=(?!=)(.*)", text)
        name = match and _clean_text(match[1] or match[2])
        if not match or not name:
            raise _usage_error(f"--let takes 'NAME = EXPR', not {_quote(text)}")
        for role, column in self.params["columns"].items():
            usual = _DEFAULT_COLUMNS[role]
            if _column_among(name, [role, usual]) and not _column_among(column, [name, usual]):
                cause = f"--let makes {name}, but --column {role}={column} reads another"
                raise _usage_error(f"{cause}; make that one")

        term = _FormulaParser("--let", match[3], self.term).parse()
        filled = _column_among(name, self.params["fill"])
        if filled and term.kind != "number":
            term = _FillTerm(term, filled, self.params["fill"][filled])
        self.made[_column_among(name, self.made) or name] = term

    def _make_addends(self) -> dict[str, _Term]:
        """The parts of a row's money, each with its sign, by their columns."""
        params = self.params
        amount = self.term(self.roles["amount"])
        if params["unit_price"]:
            if not params["add"] and not params["subtract"]:
                amount = _PriceTerm(amount)
            amount = _ArithmeticTerm(mul, amount, self.qty)
        addends = {self.roles["amount"]: amount}
        for column in params["add"]:
            addends[column] = _ArithmeticTerm.signed(add, self.term(column))
        for column in params["subtract"]:
            addends[column] = _ArithmeticTerm.signed(sub, self.term(column))
        return addends

    def _make_filters(self) -> Iterator[_Filter]:
        """In the reverse order of `_FATES`, since a later one overwrites an earlier one's fate."""
        params = self.params
        if params["min_qty"] is not None:
            too_few = _ComparisonTerm(lt, self.qty, _NumberTerm(params["min_qty"]))
            yield _Filter(too_few, _BELOW_MIN_QTY)
        for match in self.cell_matches:
            yield _Filter(
                _AmongTerm(self.term(match.column), match.values, match.excludes), _EXCLUDED
            )
        for text in params["where"]:
            test = _FormulaParser("--where", text, self.term).parse()
            yield _Filter(test.negated(), _EXCLUDED, is_where=True)
        if self.period:
            yield _Filter(_OutsideTerm(self.term(self.roles["date"])), _OUT_OF_PERIOD)

    def _check_formulas(self) -> None:
        dates = self.roles.get("date")
        if dates and self.computes("date") and not self.computes(dates):
            raise _usage_error(f"--let makes date, but --period reads {dates}; make that one")

        others = [self.order_id, self.shop, self.qty, *self.keys, *self.tests]
        is_misplaced = any(term.uses_first for term in others)
        if is_misplaced or (self.amount.uses_first and not self.allows_line_items):
            cause = "first() may feed only the amount, under --duplicates sum or last-drop"
            raise _usage_error(cause)

        for role in self.roles_of_an_order:
            if self.term(self.roles[role]).needs_orders:
                raise _usage_error(f"--fill with {{order}} needs the {role} that is made from it")

    def _find_needed_columns(self) -> list[str]:
        """Every column of the file that the run reads."""
        terms = [self.term(column) for column in self.roles.values()]
        terms += [self.amount, *self.tests, *self.keys]
        for column, value in self.params["fill"].items():
            if value in _COPYING_WORDS:
                terms.append(self.term(column))
        terms += self.made.values()
        return _distinct(column for term in terms for column in term.columns)

    def _find_aliases(self) -> dict[str, list[str]]:
        """For a column's key, the keys that it may go by in a file, best first."""
        names = [*self.needed, *self.params["fill"]]
        aliases = {_column_key(name): [_column_key(name)] for name in names}
        for field in _contract_fields(self.params["contract"]):
            keys = _field_keys(field)
            aliases |= {key: _distinct([key, *keys]) for key in keys}
        # As a last resort `_shop` supplies `shop`, and the other way round. But never in an Iceberg
        # table, where a document's `_id` is not the order's `id`.
        for key, keys in aliases.items():
            twins = [alias[1:] if alias.startswith("_") else f"_{alias}" for alias in keys]
            if key not in self.table_fields:
                keys += [twin for twin in twins if twin not in aliases]
        return aliases

    # ---- Its columns

    def term(self, column: str) -> _Term:
        """What a name stands for: a column that --let made, or else the file's."""
        made = _column_among(column, self.made)
        return self.made[made] if made else self.term_in_file(column)

    def term_in_file(self, column: str) -> _Term:
        if column not in self.written:
            self.written[column] = _ColumnTerm(column)
        return self.written[column]

    def computes(self, column: str) -> bool:
        return bool(_column_among(column, self.made))

    def keys_of(self, column: str) -> list[str]:
        key = _column_key(column)
        return self.aliases.get(key, [key])

    def fill_of(self, column: str) -> str | None:
        filled = _column_among(column, self.params["fill"])
        return self.params["fill"][filled] if filled else None

    def fills_with(self, *words: str) -> bool:
        return any(value in words for value in self.params["fill"].values())

    @property
    def required(self) -> list[str]:
        """The needed columns that no fill supplies."""
        return [name for name in self.needed if self.fill_of(name) in (None, *_COPYING_WORDS)]

    @property
    def money_columns(self) -> list[str]:
        """The file's own that hold a row's money."""
        columns = [name for name in self.amount.summed if not self.is_qty(name)]
        return columns or [self.roles["amount"]]

    def field_of(self, column: str) -> _Field | None:
        """What the contract says of a column."""
        fields = _contract_fields(self.params["contract"])
        keys = self.keys_of(column)
        return next((field for field in fields if _column_key(field["name"]) in keys), None)

    def is_qty(self, column: str) -> bool:
        return bool(_column_among(column, self.qty.summed))

    def is_row_total(self, column: str) -> bool:
        """Whether it is the amount, and no qty multiplies it. Any other column may be a price."""
        has_qty = any(self.is_qty(factor) for factor in self.amount.factors_of(column))
        return bool(_column_among(column, [self.roles["amount"]])) and not has_qty

    # ---- Which rows count

    @property
    def tests(self) -> list[_Term]:
        return [row_filter.leaves_out for row_filter in self.filters]

    @property
    def cell_matches(self) -> list[_CellMatch]:
        only = self.params["only"]
        matches = [_CellMatch(*pair, excludes=True) for pair in self.params["exclude"].items()]
        for spellings in _group_by(_column_key, only).values():  # Status is status
            values = [value for column in spellings for value in only[column]]
            matches.append(_CellMatch(spellings[0], values, excludes=False))
        return matches

    @property
    def allows_line_items(self) -> bool:
        return self.params["duplicates"] in ("sum", "last-drop")

    @property
    def is_keyed_by_shop(self) -> bool:
        return bool(_column_among(self.roles["shop"], self.params["key"]))

    @property
    def roles_of_an_order(self) -> list[str]:
        """Those by which the fill {order} tells one order from another."""
        if self.is_keyed_by_shop and self.fill_of(self.roles["shop"]) != "{order}":
            return ["order_id", "shop"]
        return ["order_id"]

    def has_all_rules_of(self, other: _Plan) -> bool:
        """Its formulas, filters and added columns, and perhaps more."""

        def rules(params: _Json) -> set[tuple[str, str]]:
            keys = ("let", "where", "exclude", "only", "add", "subtract")
            return {(key, word) for key in keys for word in _FLAGS[key].spell(params[key])}

        return rules(other.params) <= rules(self.params)

    # ---- How its cells are written

    @property
    def money_notation(self) -> _Notation:
        params = self.params
        is_wary = not params["round"] and params["decimals"] < 3
        return _Notation(params["decimal_mark"], params["currency_sign"] or "", is_wary)

    @property
    def count_notation(self) -> _Notation:
        return _Notation(self.params["decimal_mark"], None, is_wary=not self.params["round"])

    def as_money(self, cells: list[str], sign: str | None = None) -> _Numbers:
        """A column that the run does not use, in minor units. A blank is 0."""
        params = self.params
        notation = _Notation(params["decimal_mark"], sign or params["currency_sign"] or "")
        numbers = notation.read_column([cell if cell.strip() else "0" for cell in cells])
        return numbers.rescaled(params["decimals"], params["round"] or "half-up")

    def money(self, cents: int) -> str:
        return _money(cents, self.params["decimals"])

    def size(self, rows: int, cents: int) -> str:
        return f"{_plural(rows, 'row')}, {self.money(cents)} in all"

    # ---- Its column lineage

    @cached_property
    def edges(self) -> list[_Edge]:
        """What the formulas claim, and probe puts to the test."""
        identity = [self.order_id, *self.keys]
        claims = [
            (self.shop, "shop", "TRANSFORMATION" if self.shop.parts else "IDENTITY"),
            (self.order_id, "orders", "AGGREGATION"),
            (self.qty, "qty", "AGGREGATION"),
            (self.amount, "amount_cents", "AGGREGATION"),
        ]
        claims += [(self.shop, output, "GROUP_BY") for output in _OUTPUT_COLUMNS[1:]]
        claims += [(test, _EVERY_ROW, "FILTER") for test in self.tests]
        if self.params["duplicates"] != "sum":
            claims += product(identity, _OUTPUT_COLUMNS, ["WINDOW"])

        edges = []
        for term, output, how in claims:
            edges += [_Edge(column, output, how) for column in term.columns]
            if term.needs_orders:
                columns = [column for part in identity for column in part.columns]
                edges += [_Edge(column, output, "WINDOW") for column in columns]
        return _distinct(edges)

    def outputs_fed_by(self, column: str) -> list[str]:
        keys = self.keys_of(column)
        outputs = {edge.output for edge in self.edges if _column_key(edge.input) in keys}
        return sorted(_OUTPUT_COLUMNS if _EVERY_ROW in outputs else outputs)

    # ---- Its sources

    def _plan_for(self, own: _Json) -> _Plan:
        params = _Options(own, _Options({**self.params, "sources": []})).params
        # A --key that is the run's shop, or another of its roles, is that role in each source.
        roles = self.params["columns"]
        for role, column in roles.items():
            key = _column_among(column, self.params["key"])
            if key and params["columns"][role]:
                params["key"][self.params["key"].index(key)] = params["columns"][role]
        return _Plan(params, own_keys=own.keys())

    def for_drop(self, name: str) -> _Plan:
        place = self.sources.find(name)
        return self if place is None else self.source_plans[place]


# ==== 4. Options ==================================================================================
#
# An option can come from a command line, a file, a program or a manifest. In come values in any of
# these spellings. Out go the params, and which of them the user has given.
#
#     --exclude status=void   ->   {"exclude": {"status": ["void"]}}, and "exclude" was given
#
# The hard part is that params are hashed into the run_id and kept for years. So each has one tidy
# form, and its default, which is also what a manifest without it means, is the oldest behaviour.

# ---- The kinds of flag ---------------------------------------------------------------------------


class _Flag:
    """A flag that takes one text. Its `key` is its keyword in the functions, and in `params`."""

    shape: Any = str  # of its value
    is_repeatable = False

    def __init__(
        self,
        key: str,
        placeholder: str,
        help: str,
        *,
        default: Any = None,
        rule: str = "",  # what `is_valid` demands, in words
        is_valid: Callable[[Any], object] = lambda value: True,
        tidy: Callable[[Any], Any] = lambda value: value,
        is_run_wide: bool = False,  # then no [[source]] can have it
        is_signed: bool = False,  # then its value may start with a minus
        is_single: bool = False,  # then a second one is refused, and does not replace the first
    ) -> None:
        self.key = key
        self.name = "--column" if key == "columns" else f"--{key.replace('_', '-')}"
        self.placeholder = placeholder
        self.help = help
        self.default = default
        self.rule = rule or placeholder
        self.is_valid = is_valid
        self.tidy = tidy
        self.is_run_wide = is_run_wide
        self.is_signed = is_signed
        self.is_single = is_single

    def parse(self, words: list[str]) -> Any:
        """Its value, where a command line has it once with each of these words."""
        if self.is_single and len(set(words)) > 1:
            raise _usage_error(f"{self.name} can be given only once")
        return self.default if self._means_none(words[-1:]) else _decode_argument(words[-1])

    def accept(self, value: Any) -> Any:
        """The tidy form of a value, which a program may give as it would on a command line."""
        if value is None and self.default is None:
            return None
        if not _has_shape(value, self.shape) or not self.is_valid(value):
            raise self.refusal(value)
        return self.tidy(value)

    def spell(self, value: Any) -> list[str]:
        """The words of a command line that give this value."""
        spelt = []
        for word in ["none"] if value is None else self._words_for(value):
            looks_like_a_flag = word.startswith("-") and not word[1:].isdigit()
            is_joined = looks_like_a_flag and not self.is_signed
            spelt += [f"{self.name}={word}"] if is_joined else [self.name, word]
        return spelt

    def over(self, value: Any, inherited: Any) -> Any:
        """What a value comes to on top of one from --like or from a file."""
        return value

    def followed_by(self, value: Any, more: Any) -> Any:
        """What a value comes to if the flag is given once more."""
        return more

    def refusal(self, value: Any) -> LineageError:
        return _usage_error(f"{self.name} takes {self.rule}, not {value}")

    def _words_for(self, value: Any) -> list[str]:
        return [str(item) for item in _as_list(value)]

    @staticmethod
    def _after_none(words: list[str]) -> list[str]:
        """An answer may have been added after the word that clears a list."""
        return words[words.index("none") + 1 :] if "none" in words[:-1] else words

    def _means_none(self, words: list[str]) -> bool:
        return self.key in _OPTIONS and [word.strip() for word in words] == ["none"]


class _ChoiceFlag(_Flag):
    """Its placeholder lists the choices. None is no choice, and so answers no question."""

    def parse(self, words: list[str]) -> Any:
        return None if self._means_none(words[-1:]) else words[-1]

    def accept(self, value: Any) -> Any:
        if value not in [None, *self.placeholder.split("|")]:
            raise self.refusal(value)
        return value or self.default


class _Switch(_Flag):
    shape: Any = bool

    def __init__(self, key: str, help: str, off: str = "", is_run_wide: bool = False) -> None:
        """`off` is the name of a flag that says the opposite."""
        super().__init__(key, "", help, default=False, is_run_wide=is_run_wide)
        self.rule = "true or false"
        self.off = off
        if key not in _Params.__annotations__:  # which is not recorded, and so may be 0 or 1
            self.shape = bool | int

    def parse(self, words: Any) -> Any:
        return words

    def spell(self, value: Any) -> list[str]:
        return [self.name] if value else self.off.split()


class _IntegerFlag(_Flag):
    shape = int

    def parse(self, words: list[str]) -> Any:
        word = words[-1]
        if word.lower() == "none" and "none" in self.placeholder:
            return None
        return int(word) if re.fullmatch("[-+]?[0-9]{1,30}", word) else word

    def accept(self, value: Any) -> Any:
        if isinstance(value, str) and self.parse([value]) != value:
            raise self.refusal(f"the text {_quote(value)}")
        return None if value is None and "none" in self.placeholder else super().accept(value)


class _PathFlag(_Flag):
    def parse(self, words: list[str]) -> Any:
        if self.is_repeatable:
            return words
        return None if self._means_none(words[-1:]) else words[-1]

    def accept(self, value: Any) -> Any:
        return super().accept(_as_path(value, self.key))


class _PathsFlag(_PathFlag):
    is_repeatable = True

    def accept(self, value: Any) -> Any:
        return _as_paths(value)


class _ContractFlag(_PathFlag):
    """It is given as a path, and recorded by its content."""

    shape = dict[str, Any]

    def accept(self, value: Any) -> Any:
        return _Flag.accept(self, value)

    def spell(self, value: Any) -> list[str]:
        return [self.name] if isinstance(value, dict) else super().spell(value)


class _PeriodFlag(_Flag):
    """It is recorded as its first and its last day."""

    def parse(self, words: list[str]) -> Any:
        if len(set(words)) > 1:
            span = f"a span is written A..B, as in {words[0]}..{words[-1]}"
            raise _usage_error(f"{self.name} can be given only once; {span}")
        return super().parse(words)

    def accept(self, value: Any) -> Any:
        if value is None:
            return None
        try:
            days = _day_texts(_Days.parse(value if isinstance(value, str) else "..".join(value)))
        except (ValueError, TypeError):
            raise self.refusal(value) from None
        if not isinstance(value, str) and list(value) != days:
            raise self.refusal(value)
        return days

    def _words_for(self, value: Any) -> list[str]:
        return ["..".join(_as_list(value))]


class _ListFlag(_Flag):
    """Each time that it is given adds a text."""

    shape: Any = list[str]
    is_repeatable = True

    def parse(self, words: list[str]) -> Any:
        words = self._after_none(words)
        return [] if self._means_none(words) else [_decode_argument(word) for word in words]

    def accept(self, value: Any) -> Any:
        return super().accept(_as_list(value) if isinstance(value, str | tuple) else value)

    def followed_by(self, value: Any, more: Any) -> Any:
        return [*_as_list(value), *more]


class _ColumnsFlag(_ListFlag):
    def __init__(self, key: str, help: str, is_run_wide: bool = False) -> None:
        super().__init__(key, "COLUMN", help, default=[], is_run_wide=is_run_wide)
        self.rule = "the name of a column"
        self.is_valid = _are_named
        self.tidy = lambda names: sorted({name.strip() for name in names})


class _FormulasFlag(_ListFlag):
    def __init__(self, key: str, placeholder: str, help: str, is_signed: bool = False) -> None:
        super().__init__(key, placeholder, help, default=[], is_signed=is_signed)
        self.tidy = lambda formulas: [formula.strip() for formula in formulas]

    def over(self, value: Any, inherited: Any) -> Any:
        """Each answer repeats the inherited ones, and two answers must not turn a sign twice."""
        if not inherited:
            return value
        kept: list[Any] = []
        for formula in _as_list(value):
            if formula not in inherited or kept.count(formula) < inherited.count(formula):
                kept.append(formula)
        return kept


class _PairsFlag(_Flag):
    """NAME=VALUE. A later one replaces only that of the same name, however it is spelled."""

    shape: Any = dict[str, str]
    is_repeatable = True

    def parse(self, words: list[str]) -> Any:
        if self._means_none(words):
            return self.default
        if not all("=" in word for word in words):
            raise _usage_error(f"{self.name} takes {self.placeholder}, not {_quote_list(words)}")
        pairs: dict[str, Any] = {}
        for word in words:
            name, _, text = _decode_argument(word).partition("=")
            pairs = self._with_pair(pairs, name, text)
        return pairs

    def over(self, value: Any, inherited: Any) -> Any:
        if not value or not _has_shape(value, self.shape):
            return value
        return self.without(inherited or {}, value) | value

    def followed_by(self, value: Any, more: Any) -> Any:
        return self.over(more, value)

    def refusal(self, value: Any) -> LineageError:
        is_spellable = _has_shape(value, self.shape)
        return super().refusal(" ".join(self._words_for(value)) if is_spellable else value)

    @staticmethod
    def without(pairs: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
        return {name: text for name, text in pairs.items() if not _column_among(name, names)}

    def _with_pair(self, pairs: dict[str, Any], name: str, text: str) -> Any:
        return self.followed_by(pairs, {name: text})

    def _words_for(self, value: Any) -> list[str]:
        return [f"{name}={text}" for name, texts in value.items() for text in _as_list(texts)]


class _ValuesFlag(_PairsFlag):
    """COLUMN=VALUE. Each adds a value to its column's list."""

    shape = dict[str, list[str]]

    def __init__(self, key: str, help: str) -> None:
        super().__init__(key, "COLUMN=VALUE", help, default={}, is_valid=_are_named)
        self.rule = "the name of a column, and values"
        self.tidy = lambda lists: {name: sorted(set(lists[name])) for name in sorted(lists)}

    def parse(self, words: list[str]) -> Any:
        return super().parse(self._after_none(words))

    def over(self, value: Any, inherited: Any) -> Any:
        return value

    def followed_by(self, value: Any, more: Any) -> Any:
        return {name: value.get(name, []) + more.get(name, []) for name in value | more}

    def _with_pair(self, pairs: dict[str, Any], name: str, text: str) -> Any:
        return self.followed_by(pairs, {name: [text]})


class _SourcesFlag(_Flag):
    """Only a file or a program gives it: tables, each with some `files` and their own options."""

    shape = list[dict[str, Any]]

    def accept(self, value: Any) -> Any:
        sources = super().accept(list(value) if isinstance(value, tuple) else value)
        return [self._accept_source(source) for source in sources]

    def spell(self, value: Any) -> list[str]:
        return []

    @staticmethod
    def _accept_source(source: dict[str, Any]) -> dict[str, Any]:
        files = _as_list(source.get("files"))
        if not files or not _has_shape(files, list[str]) or not _stay_inside(files):
            raise _usage_error("a source needs files, a pattern of names such as 'market-*.txt'")
        tidy = {"files": files}
        for key in sorted(source.keys() - {"files"}):
            if key not in _OPTIONS or _OPTIONS[key].is_run_wide:
                raise _usage_error(f"a source cannot have the option {key}")
            tidy[key] = _OPTIONS[key].accept(source[key])
            if key in ("columns", "fill"):  # which amend the run's, and so get no defaults
                tidy[key] = source[key]
        return tidy


# ---- What some of them demand --------------------------------------------------------------------

# The column of each role, unless --column names another. The date is needed only for a period, and
# the currency is read only to notice a mix.
_DEFAULT_COLUMNS = {role: role for role in _ROLES} | {"date": "order_date", "currency": "currency"}


def _are_named(names: Iterable[str]) -> bool:
    return all(name.strip() for name in names)


def _are_named_roles(columns: dict[str, str]) -> bool:
    unnamed = {role for role, name in columns.items() if not name.strip()}
    return columns.keys() <= _DEFAULT_COLUMNS.keys() and unnamed <= {"qty", "currency"}


def _are_fills(fills: dict[str, str]) -> bool:
    with_braces = {value.strip() for value in fills.values() if re.search(r"\{\w+\}", value)}
    return _are_named(fills) and with_braces <= _FILL_WORDS.keys()


def _tidy_fills(fills: dict[str, str]) -> dict[str, str]:
    last_pairs = {_column_key(name): (name.strip(), text.strip()) for name, text in fills.items()}
    return {name: text for name, text in sorted(last_pairs.values()) if text}


def _is_text_encoding(name: str) -> bool:
    try:
        return "0".encode(name).decode(name) == "0"
    except (LookupError, ValueError):
        return False


def _stay_inside(globs: list[str]) -> bool:
    return not any(re.search(r"^/|^$|(^|/)\.\.(/|$)", glob) for glob in globs)


# ---- The tables ----------------------------------------------------------------------------------

# The params, by their heading in --help.
_OPTION_GROUPS: dict[str, list[_Flag]] = {
    "common": [
        _PairsFlag(
            "columns",
            "ROLE=NAME",
            "your name for order_id, shop, qty, amount, date (default: order_date) or currency; "
            "qty= makes each row one unit",
            default=_DEFAULT_COLUMNS,
            rule="order_id, shop, qty, amount, date or currency, and a NAME (which qty may lack)",
            is_valid=_are_named_roles,
            tidy=lambda named: _DEFAULT_COLUMNS | {role: named[role].strip() for role in named},
        ),
        _IntegerFlag(
            "decimals",
            "N",
            "digits of the minor unit; 0 for yen, won, or amounts that are in cents already",
            default=2,
            rule="0 to 18",
            is_valid=lambda decimals: 0 <= decimals <= 18,
        ),
        _ChoiceFlag(
            "duplicates",
            "last|first|sum|last-drop",
            "which rows count when they share an order_id, across all drops: the last, the first, "
            "all of them, or all in the last drop that has the id",
            default="last",
            is_run_wide=True,
        ),
        _PeriodFlag(
            "period",
            "P",
            "count only these days: 2026, 2026-Q1, 2026-03, 2026-03-14, or A..B",
            rule="2026, 2026-Q1, 2026-03, 2026-03-14, or an earlier and a later one as A..B",
            is_run_wide=True,
        ),
    ],
    "computed columns": [
        _FormulasFlag(
            "let",
            "'NAME = EXPR'",
            f"make or replace a column, after fills and earlier --let. EXPR has {_FORMULA_HELP}",
        ),
        _FormulasFlag(
            "where",
            "EXPR",
            "leave out the rows where this is false, even if they cannot be read",
            is_signed=True,
        ),
    ],
    "which rows count": [
        _IntegerFlag("min_qty", "N|none", "leave out rows with a smaller qty", default=1),
        _ValuesFlag("exclude", "leave out such rows, in any letter case or width"),
        _ValuesFlag("only", "leave out the rows that lack one of these values in each such column"),
        _ColumnsFlag(
            "key", "rows are duplicates only if this column matches too", is_run_wide=True
        ),
        _Switch(
            "in_order",
            "the paths count in the order given, oldest first, and not by name",
            is_run_wide=True,
        ),
    ],
    "money": [
        _Switch(
            "unit_price",
            "amount is the price of one unit, so multiply it by qty",
            off="--no-unit-price",
        ),
        _ColumnsFlag("add", "add this column's money; a blank money cell is then 0"),
        _ColumnsFlag("subtract", "subtract this column's money; a blank money cell is then 0"),
        _ChoiceFlag(
            "round",
            "half-up|half-even",
            "round each row to the minor unit instead of refusing it; half-up is away from zero",
        ),
        _ChoiceFlag("decimal_mark", ".|,", "the decimal mark, which is never guessed", default="."),
        _Flag(
            "currency_sign",
            "S",
            "the one sign allowed before or after an amount, such as $ or 円",
            rule="a sign that is no part of a number",
            is_valid=lambda sign: re.fullmatch(r"[^\d\s.,()+−▲△-][^\d()+−▲△-]*", sign),
        ),
    ],
    "dates": [
        _Flag(
            "date_format",
            "F",
            "strptime codes, such as %d/%m/%Y; month names are English under any locale, and %p "
            "also takes 午後 and 오후 (default: the year first, as in 2026/3/1, 20260301 or "
            "2026년 3월 1일)",
            rule="strptime codes for a year, a month and a day, as in %d/%m/%Y (not %c, %x or %X)",
            is_valid=lambda codes: _DateFormat(codes).is_valid(),
        ),
        _Flag(
            "timezone",
            "Z",
            "the zone whose days count, such as Asia/Seoul or +09:00: a time with an offset, or "
            "with letters such as PST, is moved there (default: the day as written)",
            tidy=str.strip,
            is_run_wide=True,
            is_signed=True,
        ),
        _Flag(
            "source_timezone",
            "Z",
            "the zone of times that have no offset; a bare date never moves",
            tidy=str.strip,
            is_signed=True,
        ),
    ],
    "files": [
        _Flag(
            "encoding",
            "NAME",
            "such as cp932, cp949 or utf-16",
            default="utf-8",
            rule="a text encoding",
            is_valid=_is_text_encoding,
        ),
        _Flag(
            "sheet", "NAME", "a workbook's sheet (default: the visible one with the needed columns)"
        ),
        _Switch("no_header", "the first line is data, and the columns are A, B, ... AA"),
        _PairsFlag(
            "fill",
            "COLUMN=VALUE",
            "the value of a blank cell or an absent column: text; {row}, the file and line; "
            "{file}, the drop's name without its suffix; {folder}, its folder; {above}, the "
            "nearest value above; {order}, the value in the order's first row in this drop; or "
            "{cells}, an id made of the row's cells and its rank among equal rows of its drop",
            default={},
            rule="a column, and text or {row}, {file}, {folder}, {above}, {order} or {cells}",
            is_valid=_are_fills,
            tidy=_tidy_fills,
        ),
        _Switch(
            "bom",
            "start the output with a BOM, so that Excel shows Japanese and Korean",
            is_run_wide=True,
        ),
        _ChoiceFlag(
            "bad_rows",
            "stop|skip",
            "skip warns of bad rows and books them as rejected, but stops at over 10 rows and over "
            "5% of a drop",
            default="stop",
        ),
        _ContractFlag(
            "contract",
            "PATH",
            "check each drop, after the fills, against a TOML, YAML or JSON file, an Iceberg "
            "table, or a manifest's contract",
        ),
    ],
}
_OPTIONS = {option.key: option for group in _OPTION_GROUPS.values() for option in group}
_OPTIONS["sources"] = _SourcesFlag("sources", "a list", "", default=[], is_run_wide=True)
_RUN_WIDE = [key for key, option in _OPTIONS.items() if option.is_run_wide]

# The flags that are no params. A command has those that are keywords of its function.
_COMMAND_FLAGS = [
    _Switch("json", "print the result as one JSON object"),
    _PathFlag("out", "FILE", "the output; its manifest goes beside it", default="shops.csv"),
    _PathFlag("conformed", "FILE", "also write the rows as JSON Lines, cast to the contract"),
    _PathFlag(
        "keep",
        "DIR",
        "also save the run, with its drops and code, as DIR/<run_id>/; refused drops are kept too",
    ),
    _IntegerFlag(
        "jobs",
        "N",
        "processes that read drops (default: one a core, up to 4, from 8 MiB of drops)",
        rule="a number of processes, 1 or more",
        is_valid=lambda jobs: jobs > 0,
    ),
    _Switch("strict", "any warning is exit 1, and the output and manifest stay as they were"),
    _ListFlag(
        "allow",
        "KIND",
        "settle questions of this kind by the default reading, and report its warnings as notes; "
        "a question shows a narrower form, KIND:WHAT",
    ),
    _Switch("no_unit_price", "amount is the money of the whole row, though it is called a price"),
    _Switch("quiet", "print only warnings and errors"),
    _PathFlag("drops", "DIR", "the folder where the run's drops are now"),
    _Switch(
        "ignore_code",
        "accept another lineage.py, as after an upgrade, if it gives the same figures",
    ),
    _Flag(
        "shop", "NAME", "this shop and its rows; it narrows the other questions too", is_signed=True
    ),
    _Flag("order", "ID", "this order's rows, and what became of each", is_signed=True),
    _Flag(
        "by",
        "COLUMN",
        "the counted money by this column's values, by date, or by '*', every column with 2 to 20. "
        "With --reconcile: compare sums by date or by our COLUMN, or pair equal amounts by amount",
        is_single=True,
    ),
    _PathFlag("against", "OLD", "split OUTPUT minus the output OLD into code, inputs and params"),
    _PathsFlag(
        "reconcile",
        "OTHER",
        "explain the gap to their file, folder or output; the options below say how to read their "
        "files, by default with --duplicates sum, --min-qty none, no qty and our --decimals; "
        "--column shop= compares no shops",
    ),
    _Flag(
        "match",
        "REGEX",
        "with --reconcile: on both sides, the id is what this finds in the id cell (its first "
        "group, if it has one), in any case; a cell with several joins those orders",
    ),
    _IntegerFlag(
        "lag",
        "N",
        "with --reconcile and --by date or amount: they book up to N days after us, and may pay "
        "several days or sales at once",
        rule="a number of days, 0 to 366",
        is_valid=lambda days: 0 <= days <= 366,
    ),
    _Flag(
        "expect", "AMOUNT", "seek leads on the gap to this total, such as 1,234.50", is_signed=True
    ),
    _PathFlag("reads", "X", "list the kept runs that read this file's bytes, or this hash"),
    _Switch("openlineage", "print the run as OpenLineage START and COMPLETE events, one a line"),
    _PathFlag(
        "report",
        "FILE",
        "also write the answer as a .html page or a .csv file; a page replaces only an earlier "
        "page, and a CSV that differs is never replaced",
        rule="a file whose name ends in .html or .csv",
        is_valid=lambda path: path.lower().endswith((".html", ".csv")),
    ),
    _Switch("all", "list every row or order, not only the largest"),
    _IntegerFlag(
        "rows",
        "N",
        "experiment on N evenly spaced rows; 0 for all",
        default=2000,
        rule="a number of rows, or 0 for all",
        is_valid=lambda rows: rows >= 0,
    ),
    _Switch("draft_contract", "print a contract drawn from these drops, for the columns in use"),
    _ListFlag(
        "glob",
        "PATTERN",
        "which files of a folder are drops, such as '*.xlsx' or '**/*.csv*'; a subfolder's drops "
        "come before the files beside it",
        rule="patterns inside the folder, such as '*.xlsx'",
        is_valid=_stay_inside,
    ),
    _PathFlag(
        "options",
        "FILE",
        "a TOML file whose keys are run's flags, and whose [[source]] tables give some drops "
        "options of their own; a flag outranks it, as it does --like",
    ),
    _PathFlag(
        "like",
        "OUTPUT",
        "start from that run's options and answers; --column and --fill replace one role or "
        "column (--fill COLUMN= clears it), other flags their whole option, which none clears",
    ),
]
_FLAGS = {flag.key: flag for flag in _COMMAND_FLAGS} | _OPTIONS
_READING_FLAGS = ("glob", "like", "options", "no_unit_price")  # wherever the params are flags


# ---- From values to params, and back to words ----------------------------------------------------


def _accept_keywords(keywords: _Json, subject: str) -> dict[str, Any]:
    """Of a command's function. Among its own, None is as good as absent."""
    accepted = {}
    for key, value in keywords.items():
        if key in _OPTIONS or key == subject:  # these are checked where they are used
            accepted[key] = value
        elif key not in _FLAGS:
            raise _usage_error(f"there is no option {key}")
        elif value is not None:
            accepted[key] = _FLAGS[key].accept(str(value) if key == "expect" else value)
    return accepted


def _make_params(values: _Json) -> _Params:
    """Every parameter, checked and tidied, with defaults for those that were not given."""
    faults = [f"there is no option {key}" for key in values if key not in _OPTIONS]
    params: Any = {}
    for key, option in _OPTIONS.items():
        try:
            params[key] = option.accept(values.get(key, option.default))
        except LineageError as error:
            faults.append(str(error))
    faults = faults or list(_find_conflicts(params))
    if faults:
        raise _usage_error("; ".join(faults))
    return cast(_Params, params)


def _find_conflicts(params: _Params) -> Iterator[str]:
    columns = params["columns"]
    money = [columns["amount"], *params["add"], *params["subtract"]]
    if _distinct_columns(money) != money:
        yield "a column can be only one of the amount, an --add and a --subtract"
    if params["source_timezone"] and not params["timezone"]:
        yield "--source-timezone needs --timezone, the zone whose days count"
    for column, value in params["fill"].items():
        if value in _COPYING_WORDS and _column_among(column, [*money, columns["qty"]]):
            yield f"--fill {column}={value} would count one cell several times"
        if value == "{order}" and _column_among(column, [columns["order_id"]]):
            yield f"--fill {column}={value} needs the id that it fills"


def _spell(values: _Json) -> list[str]:
    """The words of a command line that give these values."""
    return [word for key, value in values.items() for word in _FLAGS[key].spell(value)]


def _spell_params(params: _Json, always: Collection[str] = ()) -> list[str]:
    """Those that are not at their defaults, and any that are `always` to be shown."""
    shown = {}
    for key, option in _OPTIONS.items():
        if params[key] != option.default or (key in always and option.default is not None):
            shown[key] = params[key]
    if "columns" in shown:
        roles = params["columns"].items()
        shown["columns"] = {role: name for role, name in roles if name != _DEFAULT_COLUMNS[role]}
    return _spell(shown)


def _describe_option_changes(old: _Json, new: _Json) -> str:
    defaults = _make_params({})
    changes = []
    for key in [key for key in _OPTIONS if old[key] != new[key]]:
        words = [_spell_params({**defaults, key: side[key]}, [key]) for side in (old, new)]
        before, after = (" ".join(one) or f"no {_FLAGS[key].name}" for one in words)
        if key == "sources":
            changes.append("other options for some sources")
        else:
            changes.append(f"another {before}" if before == after else f"{before} -> {after}")
    return ", ".join(changes)


# ---- The layers in which options are given -------------------------------------------------------


class _OptionsFile:
    """A TOML file whose keys are flags of run. Its values are read as their words are."""

    OF_THE_COMMAND = ("out", "conformed", "keep", "jobs", "strict", "quiet")

    def __init__(self, path: _Path) -> None:
        self.path = os.fspath(path)
        self.content = _load_document(self.path, "options", _parse_toml)

    def command_flags(self) -> dict[str, Any]:
        """Those that only run has."""
        table = {key: value for key, value in self.content.items() if key in self.OF_THE_COMMAND}
        return self._keywords(table, self.OF_THE_COMMAND)

    def options(self) -> dict[str, Any]:
        """All others."""
        table = dict(self.content)
        sources = table.pop("source", [])
        if not _has_shape(sources, list[dict[str, Any]]):
            raise self._error("source takes tables, each under a line [[source]]")
        known = [*_OPTIONS, "glob", "like", "allow", "no_unit_price", *self.OF_THE_COMMAND]
        keywords = self._keywords(table, known)
        if sources:
            keywords["sources"] = [self._source(source) for source in sources]
        return {key: value for key, value in keywords.items() if key not in self.OF_THE_COMMAND}

    def _source(self, table: dict[str, Any]) -> dict[str, Any]:
        known = [key for key in [*_OPTIONS, "no_unit_price"] if key not in _RUN_WIDE]
        others = {key: value for key, value in table.items() if key != "files"}
        keywords = self._keywords(others, known, " of a [[source]], besides files")
        try:
            (files,) = _OPTIONS["sources"].accept([{"files": table.get("files")}])
        except LineageError as error:
            raise self._error(str(error)) from None
        return {**files, **keywords}

    def _keywords(self, table: _Json, known: Iterable[str], where: str = "") -> dict[str, Any]:
        flags = {_FLAGS[key].name[2:]: _FLAGS[key] for key in known if key != "sources"}
        keywords = {}
        for name, value in table.items():
            flag = flags.get(name.replace("_", "-"))
            if flag is None:
                raise self._error(
                    f"{_quote(name)} is not among the keys{where}: {', '.join(flags)}"
                )
            try:
                keywords[flag.key] = self._value(flag, value)
            except LineageError as error:
                raise self._error(f"{name}: {error}") from None
        return keywords

    def _value(self, flag: _Flag, value: Any) -> Any:
        items = value if isinstance(value, list) and flag.is_repeatable else [value]
        types = (bool,) if isinstance(flag, _Switch) else (str, int)
        if any(type(item) not in types for item in items):
            raise flag.refusal(_json_text(value))
        if not isinstance(flag, _Switch):
            value = flag.parse([str(item) for item in items] or ["none"])
        if isinstance(flag, _PathFlag):
            return value and os.path.join(os.path.dirname(self.path), value)
        flag.accept(value)
        return value

    def _error(self, cause: str) -> LineageError:
        return _cannot_run("bad_options", cause, _path_to_text(self.path))


class _Options:
    """One layer of options, on top of others: flags on top of --like, or a source's on a run's.

    `own` has keys of the params, and "glob" and "allow". An option is `given` if someone has named
    it, even at its default value, for that answers a question. `_settle_options` stacks a
    command's layers; it is among the stored runs, since --like names one.
    """

    def __init__(
        self, own: _Json, beneath: _Options | None = None, given: Iterable[str] | None = None
    ) -> None:
        self.own = own
        self.beneath = beneath
        self.given = set(own if given is None else given) - {"glob", "allow", "sources"}
        self.values: dict[str, Any] = {}
        self.contract_file: str | None = None
        self.notes: list[Finding] = []
        if beneath:
            self.given |= beneath.given
            self.values |= beneath.values
            self.contract_file = beneath.contract_file
        if self.values.get("sources"):
            self.values["sources"] = [self._overrule(source) for source in self.values["sources"]]
        for key, value in own.items():
            flag = _FLAGS.get(key)
            self.values[key] = flag.over(value, self.values.get(key)) if flag else value
            if value is None and isinstance(flag, _ChoiceFlag):
                self.given.discard(key)

    def _overrule(self, source: _Json) -> dict[str, Any]:
        """A source from beneath, without what this layer says."""
        rest = {key: value for key, value in source.items() if key not in self.own}
        for key in {"columns", "fill"} & source.keys() & self.own.keys():
            if self.own[key] and _has_shape(self.own[key], _PairsFlag.shape):
                pairs = _PairsFlag.without(source[key], self.own[key])
                rest |= {key: pairs} if pairs else {}
        return rest

    @cached_property
    def params(self) -> _Params:
        values = self.values.items()
        return _make_params({key: value for key, value in values if key not in ("glob", "allow")})

    @property
    def globs(self) -> list[str]:
        return [glob.replace(os.sep, "/") for glob in self.values.get("glob", []) if glob != "none"]

    @property
    def allowed(self) -> list[str]:
        return _distinct(word for word in self.values.get("allow", []) if word != "none")

    @cached_property
    def sources(self) -> _Sources:
        return _Sources(_OPTIONS["sources"].accept(self.values.get("sources", [])))

    def for_drop(self, name: str) -> _Options:
        return _Options(self.sources.options_for(name) | {"sources": []}, self)

    def words(self) -> list[str]:
        """The flags that say the same, but for a contract and sources, which take a file."""
        words = _spell_params(self.params, always=self.given)
        return words + _spell({"glob": self.globs, "allow": self.allowed})

    def with_answer(self, additions: _Json, params: _Json) -> tuple[list[str], _Options]:
        """The words that add these options at the end of the command, and what that comes to.

        A flag replaces a list that lies beneath it, as in `params`, so the words repeat that list.
        """
        current = {**params, "glob": self.globs, "allow": self.allowed}
        own = dict(self.own)
        spelt = dict(additions)
        for key, addition in additions.items():
            flag = _FLAGS[key]
            if isinstance(flag, _PairsFlag) and any("=" in column for column in addition):
                raise _usage_error(f"{flag.name} cannot name a column that has = in its name")
            is_list = isinstance(flag, _ListFlag | _ValuesFlag)
            own[key] = flag.followed_by(current[key] if is_list else own.get(key), addition)
            if is_list and key not in self.own:
                spelt[key] = own[key]
        answered = _Options(own, self.beneath)
        answered.contract_file, answered.notes = self.contract_file, self.notes
        return _spell(spelt), answered


class _Sources:
    """The [[source]] tables. A drop belongs to the first whose `files` fit its name."""

    def __init__(self, tables: Sequence[_Json]) -> None:
        self.tables = tables
        self.found: dict[str, int | None] = {}
        patterns = [(glob, place) for place, table in enumerate(tables) for glob in table["files"]]
        # A sum of kept runs names each drop, and those names are looked up and not tried in turn.
        self.names = {glob: place for glob, place in reversed(patterns) if "/drops/" in glob}
        self.globs = [
            (_Glob(glob), place)
            for glob, place in patterns
            if glob not in self.names or _Glob.escape(glob) != glob
        ]
        # Those by which files are picked from a folder.
        self.patterns = [glob for glob, _ in patterns if _own_name(glob) == glob]

    def __bool__(self) -> bool:
        return bool(self.tables)

    def find(self, name: str) -> int | None:
        """The place of a drop's table."""
        if name not in self.found:
            forms = _distinct([name, _own_name(name), name.rpartition("/")[2]])
            fitting = (at for glob, at in self.globs if any(glob.fits(form) for form in forms))
            self.found[name] = self.names.get(name, next(fitting, None))
        return self.found[name]

    def options_at(self, place: int | None) -> dict[str, Any]:
        table = {} if place is None else self.tables[place]
        return {key: value for key, value in table.items() if key != "files"}

    def options_for(self, name: str) -> dict[str, Any]:
        return self.options_at(self.find(name))

    def channel_of(self, name: str) -> str:
        """A name for a drop's source: the patterns that the user wrote for it."""
        place = self.find(name)
        channel = "" if place is None else ",".join(self.tables[place]["files"])
        return channel if channel and _own_name(channel) == channel else "others"

    @staticmethod
    def between(run: _Json, own: _Json, answered: Collection[str] = ()) -> dict[str, Any]:
        """The options of a source that turn the run's params into a drop's own."""
        keys = [key for key in _OPTIONS if key not in _RUN_WIDE]
        source = {key: own[key] for key in keys if own[key] != run[key] or key in answered}
        if "fill" in source:
            source["fill"] = dict.fromkeys(run["fill"], "") | own["fill"]
        return source


# ==== 5. The build ================================================================================
#
# Every command but digest needs the same thing: the drops read and summed under a plan. In come
# files and a plan. Out goes a result, with the ledger, the output's bytes and the findings.
#
#     monday.csv  -> table -> rows --+
#     tuesday.csv -> table -> rows --+-> ledger -> shops.csv
#
# The hard part is speed without a second answer. Drops are read in worker processes, and a large
# one in pieces, but all rows meet in one ledger, in run order.


class _Task(NamedTuple):
    """What a build does besides summing."""

    checks: bool = False  # each drop against the contract, if there is one
    conforms: bool = False  # which needs the check too
    seeks_clues: bool = False  # for the questions
    keeps: _Keeps = "none"


class _Result:
    """Drops that have been read and summed. Whatever is wrong with them is in the findings."""

    def __init__(self, plan: _Plan, drops: list[_Drop], known: _IdIndex | _Ledger) -> None:
        self.plan = plan
        self.drops = drops
        self.ledger = _Ledger(plan, [rows for drop in drops for rows in drop.parts], known)
        self.errors = _stops(finding for drop in drops for finding in drop.findings)

    @cached_property
    def findings(self) -> list[Finding]:
        findings = _once_for_all_drops(
            [finding for drop in self.drops for finding in drop.findings]
        )
        if self.errors:  # the others would judge by a part of the rows
            return findings
        return findings + _cap_findings([*self._note_twins(), *self.ledger.findings()])

    @cached_property
    def output(self) -> bytes:
        return _format_output(self.ledger.by_shop, self.plan.params["bom"])

    @cached_property
    def conformed(self) -> bytes:
        return b"".join(drop.conformed for drop in self.drops)

    @property
    def inputs(self) -> list[_Input]:
        return [drop.input for drop in self.drops]

    @property
    def edges(self) -> list[_Edge]:
        plans = _distinct(self.plan.for_drop(drop.name) for drop in self.drops) or [self.plan]
        return _distinct(edge for plan in plans for edge in plan.edges)

    def twins(self) -> Iterator[tuple[_Drop, _Drop]]:
        """Each drop that has the bytes of an earlier one, after that one."""
        firsts: dict[str, _Drop] = {}
        for drop in self.drops:
            first = firsts.setdefault(drop.content_sha256, drop)
            if first is not drop and drop.input["rows"]:
                yield first, drop

    def _note_twins(self) -> Iterator[Finding]:
        for first, twin in self.twins():
            cause = f"has the same bytes as {first.name}"
            yield _finding("duplicate_drop", "note", cause, twin.name)

    def table_of(self, drop: _Drop) -> _Table:
        """A drop once more, as cells: filled, and without its rejected rows."""
        plan = self.plan.for_drop(drop.name)
        table = _Content.load(drop.origin, plan).table
        totals_rows = [line for rows in drop.parts if rows.are_totals for line in rows.lines]
        filled, _ = _apply_fills(table.without_lines(totals_rows), plan)
        return filled.without_lines(drop.rejected_lines())

    def under_each(self, variants: list[_Variant], jobs: int | None) -> Iterator[_Result]:
        """The results with other files or plans. No drop is read more than once again."""
        merged = {drop.name for drop in self.drops if drop.has_merged_cells}

        def identify(origin: _DropFile, run_plan: _Plan) -> tuple[str, str, str]:
            """Equal where a drop would be read alike. Only merged cells heed --duplicates."""
            params = dict(run_plan.for_drop(origin.name).params)
            del params["in_order"], params["sources"]
            if origin.name not in merged:
                del params["duplicates"]
            return origin.path, origin.name, repr(params)

        known = {identify(drop.origin, self.plan): drop for drop in self.drops}
        wanted: dict[_DropFile, dict[Any, _Plan]] = defaultdict(dict)
        for origins, plan in variants:
            for origin in origins:
                if identify(origin, plan) not in known:
                    wanted[origin][identify(origin, plan)] = plan.for_drop(origin.name)

        requests = [(origin, list(plans.values())) for origin, plans in wanted.items()]
        is_new = not {origin.path for origin in wanted} <= {drop.origin.path for drop in self.drops}
        answers = _read_drops(requests, _Task(checks=is_new), jobs)
        for plans, drops in zip(wanted.values(), answers, strict=True):
            known.update(zip(plans, drops, strict=True))
        for origins, plan in variants:
            yield _Result(plan, [known[identify(origin, plan)] for origin in origins], self.ledger)


def _once_for_all_drops(findings: list[Finding]) -> list[Finding]:
    """What is said of a column, and not of its cells, would be said again for each drop."""

    def gist(finding: Finding) -> object:
        if not finding["kind"].endswith(("_column", "_field")):
            return finding["message"]
        without_file = finding["message"].removeprefix(str(finding["file"]))
        return re.sub(r" \([\d,]+ rows?\)", "", without_file)

    merged = []
    for first, *others in _group_by(gist, findings).values():
        files = _distinct(str(other["file"]) for other in others if other["file"] != first["file"])
        likewise = f". Likewise in {_quote_list(files, 3)}" if files else ""
        merged.append(first | {"message": first["message"] + likewise})
    return merged


_Variant = tuple[list[_DropFile], "_Plan"]


def _build(
    origins: Sequence[_DropFile], plan: _Plan, task: _Task | None = None, jobs: int | None = None
) -> _Result:
    requests = [(origin, [plan.for_drop(origin.name)]) for origin in origins]
    for origin, (own_plan,) in requests:
        _check_folder_fill(origin, own_plan)
    index = _IdIndex()
    answers = _read_drops(requests, task or _Task(), jobs, index)
    return _Result(plan, [drop for (drop,) in answers], index)


def _read_drops(
    requests: list[tuple[_DropFile, list[_Plan]]],
    task: _Task,
    jobs: int | None,
    index: _IdIndex | None = None,
) -> list[list[_Drop]]:
    """Each file under each of its plans. Meanwhile, this process indexes the ids that come in."""
    total_bytes = sum(os.path.getsize(origin.path) for origin, _ in requests)
    work: list[_Work] = []
    piece_counts = []
    for origin, plans in requests:
        spans = _spans_of_pieces(origin, plans, task)
        piece_counts.append(len(spans))
        work += [partial(_read_piece, origin, plans, task, span) for span in spans]
        if not spans:
            work.append(partial(_read_drop, origin, plans, task))

    def arrivals(workers: _Workers) -> Iterator[list[_Drop]]:
        for drops in workers.outcomes():
            if index is not None:
                for rows in drops[0].parts:
                    index.add(rows, len(rows.lines) * total_bytes // drops[0].input["bytes"])
            yield drops

    answers = []
    with _Workers(work, jobs or _Workers.worth_having(total_bytes)) as workers:
        arrived = arrivals(workers)
        for (origin, plans), pieces in zip(requests, piece_counts, strict=True):
            drops = _join_pieces(origin, islice(arrived, pieces)) if pieces else next(arrived)
            answers.append(drops or _read_drop(origin, plans, task))
            _show_progress("reading drop", len(answers), len(requests))
    return answers


# ---- One drop ------------------------------------------------------------------------------------


class _Drop(NamedTuple):
    """A drop that has been read."""

    origin: _DropFile
    input: _Input
    findings: list[Finding]
    content_sha256: str = ""  # of its bytes once they are unpacked
    parts: Sequence[_Rows] = ()  # none if it could not be read
    damage: Sequence[Finding] = ()  # signs that it does not hold the rows that it should
    conformed: bytes = b""
    odd_shops: Sequence[_Breach] = ()  # whose median is outside the contract's
    names_in_file: Mapping[str, list[str]] = {}  # for each column that the plan asks for
    has_merged_cells: bool = False
    suspects: Mapping[int, _Suspect] = {}  # the rows that may be totals, by line

    @staticmethod
    def unread(origin: _DropFile, findings: list[Finding]) -> _Drop:
        file = _File(name=origin.name, sha256="", bytes=0)
        return _Drop(origin, _Input(**file, rows=0, amount_cents=0, ignored_columns=[]), findings)

    @property
    def name(self) -> str:
        return self.origin.name

    def rejected_lines(self) -> set[int]:
        return {line for rows in self.parts for line in rows.rejected_lines()}


class _Content(NamedTuple):
    """A drop's cells, and the bytes that they came from."""

    file: _File
    content_sha256: str
    table: _Table

    @staticmethod
    def load(origin: _DropFile, plan: _Plan) -> _Content:
        if _is_large_text(origin, plan):
            _check_start(origin, plan)
        stored, sha256 = _read_drop_file(origin)
        data = _unpack(origin.name, stored)
        file = _File(name=origin.name, sha256=sha256, bytes=len(stored))
        content_sha256 = sha256 if data is stored else _sha256(data)
        return _Content(file, content_sha256, _read_table(origin.name, data, plan))


def _read_drop_file(origin: _DropFile) -> tuple[bytes, str]:
    """A drop's bytes and their hash, so that what is hashed is what is parsed."""
    data = _read_file(origin.path, _MAX_DROP_BYTES)
    if origin.is_archived:
        data = _unpack(origin.name, data)
    sha256 = _sha256(data)
    if origin.sha256 not in (None, sha256):
        cause = "changed while this command was reading it; try again"
        raise _data_error("input_modified", cause, origin.name)
    return data, sha256


def _read_drop(origin: _DropFile, plans: list[_Plan], task: _Task) -> list[_Drop]:
    drops = []
    content = None
    for plan in plans:
        try:
            # Of two columns with one name, the plan decides which gets it.
            if content is None or content.table.has_numbered_columns():
                content = _Content.load(origin, plan)
        except LineageError as error:
            drops.append(_Drop.unread(origin, error.findings))
        else:
            drops.append(_parse_drop(origin, content, plan, task))
    return drops


def _parse_drop(origin: _DropFile, content: _Content, plan: _Plan, task: _Task) -> _Drop:
    """Totals rows come off first, since a fill could make one look like an order."""
    table = content.table
    contract = plan.params["contract"]
    checks_contract = task.checks and contract is not None
    missing = [name for name in plan.required if not table.find(name)]
    totals = _TotalsRows(table, plan)
    filled, fill_notes = _apply_fills(table.without_lines(totals.rejected), plan)

    parts: list[_Rows] = []
    findings = list(table.notes)
    if not missing:
        sieve = _Sieve(filled, plan, totals)
        parts = sieve.parts(task)
        findings += [*totals.notes(), *sieve.bad_rows(), *fill_notes]
        if task.seeks_clues:  # so a stored run that compared them still rebuilds
            findings += sieve.unsortable_dates()
    elif not checks_contract:  # a contract has more to say about them
        findings += _missing_columns(table, missing, plan)

    size = len(table.lines) + len(table.broken)
    conformed = b""
    odd_shops: list[_Breach] = []
    if checks_contract:
        skips = plan.params["bad_rows"] == "skip"
        skipped = {line for rows in parts for line in rows.rejected_lines()} if skips else set()
        checked = filled.without_lines(skipped)
        inspection = _Inspection(checked, size, plan, task.conforms)
        conformed = inspection.conformed
        odd_shops = inspection.to_ask
        findings += inspection.findings

    wanted = [*plan.needed, *(field["name"] for field in _contract_fields(contract))]
    return _Drop(
        origin=_DropFile(origin.name, origin.path, content.file["sha256"], origin.is_archived),
        input=_Input(
            **content.file,
            rows=size,
            amount_cents=sum(sum(rows.cents_by_fate) for rows in parts),
            ignored_columns=table.names_other_than(plan.needed),
        ),
        findings=_cap_findings(findings),
        content_sha256=content.content_sha256,
        parts=parts,
        damage=table.damage,
        conformed=conformed,
        odd_shops=odd_shops,
        names_in_file={name: table.names_of(name) for name in wanted},
        has_merged_cells=bool(table.merged),
        suspects=totals.suspects,
    )


def _missing_columns(table: _Table, names: list[str], plan: _Plan) -> Iterator[Finding]:
    if tuple(table.names.values()) == _OUTPUT_COLUMNS:
        cause = "is an output, not a drop"
        yield _finding("missing_column", "stop", cause, table.file, column=names[0])
        return
    for name in names:
        cause = f"the column {_quote(name)} {_why_missing(table, name, plan, name == names[-1])}"
        yield _finding("missing_column", "stop", cause, table.file, column=name)


# ---- A large drop, in pieces ---------------------------------------------------------------------
#
# The fast path for a drop of many megabytes: the workers share it, and nobody holds all its cells.
# It is only for a drop in which every line after the first is a good row. At any doubt the drop
# is read whole, and so every finding comes from there.

_LARGE_DROP_BYTES = 8 << 20
_PIECE_BYTES = 1 << 20
# In these, the byte 0x0A is always a line end.
_CUTTABLE_ENCODINGS = ("utf-8", "utf-8-sig", "cp932", "cp949", "cp1252")


def _is_large_text(origin: _DropFile, plan: _Plan) -> bool:
    if not _LARGE_DROP_BYTES < os.path.getsize(origin.path) <= _MAX_DROP_BYTES:
        return False
    is_packed = _read_start(origin.path, 4).startswith(_BINARY_MAGICS)
    if is_packed or not _format_of(origin.name).is_text:
        return False
    return codecs.lookup(plan.params["encoding"]).name in _CUTTABLE_ENCODINGS


def _check_start(origin: _DropFile, plan: _Plan) -> None:
    """Refuse a large file that is no drop, before it is loaded."""
    start = _read_start(origin.path, 4 * _MAX_CELL_CHARS)
    if re.match(rb"(\xef\xbb\xbf)?\s*[\[{]", start) and _format_of(origin.name) is not _DELIMITED:
        return  # in JSON, any row may be the first to have a key
    whole_lines = start[: 1 + max(start.rfind(b"\n"), start.rfind(b"\r"))]
    try:
        table = _read_table(origin.name, whole_lines or start, plan)
    except LineageError as error:
        if error.findings[0]["kind"] in ("unclosed_quote", "empty_file"):  # may be due to the cut
            return
        raise
    missing = [name for name in plan.required if not table.find(name)]
    if missing and (plan.params["contract"] is None or missing == plan.required):
        raise LineageError(list(_missing_columns(table, missing, plan)))


def _spans_of_pieces(origin: _DropFile, plans: list[_Plan], task: _Task) -> list[range]:
    """Empty if the drop is to be read whole."""
    if not all(_can_be_cut(origin, plan, task) for plan in plans):
        return []
    size = os.path.getsize(origin.path)
    starts = range(0, size - _PIECE_BYTES // 2, _PIECE_BYTES)  # the last is never too short
    return [range(start, stop) for start, stop in pairwise([*starts, size])]


def _can_be_cut(origin: _DropFile, plan: _Plan, task: _Task) -> bool:
    params = plan.params
    looks_across_rows = params["fill"] or params["no_header"] or plan.amount.uses_first
    if looks_across_rows or (task.checks and params["contract"] is not None):
        return False
    if _format_of(origin.name) is not _DELIMITED or not _is_large_text(origin, plan):
        return False
    with open(origin.path, "rb") as stream:
        header = stream.readline(_MAX_CELL_CHARS)
    try:
        table = _read_table(origin.name, header, plan)
    except LineageError:
        return False
    return not table.lines and all(table.find(name) for name in plan.needed)


def _read_piece(origin: _DropFile, plans: list[_Plan], task: _Task, span: range) -> list[_Drop]:
    """From the first line end after the span's start to the first after its end, under the header.

    At any doubt, it is left unread.
    """
    with open(origin.path, "rb") as stream:
        header = stream.readline(_MAX_CELL_CHARS)
        stream.seek(span.start)
        chunk = stream.read(len(span)) + stream.readline(_MAX_CELL_CHARS)
    _, _, body = chunk.partition(b"\n")
    data = header + body
    unread = [_Drop.unread(origin, [])] * len(plans)
    try:
        table = _read_table(origin.name, data, plans[0])
    except LineageError:
        return unread
    lines = data.count(b"\n") + (not data.endswith(b"\n"))
    if table.lines != range(2, lines + 1) or table.damage:
        return unread

    content = _Content(_File(name=origin.name, sha256=_sha256(data), bytes=len(body)), "", table)
    pieces = [_parse_drop(origin, content, plan, task) for plan in plans]
    if any(piece.findings or piece.parts[0].may_have_totals for piece in pieces):
        return unread
    return pieces


def _join_pieces(origin: _DropFile, pieces: Iterable[list[_Drop]]) -> list[_Drop] | None:
    """Hash the file while the pieces come in. They must have been made of just these bytes."""
    arrived = []
    is_sound = True
    with open(origin.path, "rb") as stream:
        header = stream.readline(_MAX_CELL_CHARS)
        hasher = hashlib.sha256(header)
        for under_each_plan in pieces:
            entry = under_each_plan[0].input
            body = stream.read(entry["bytes"])
            hasher.update(body)
            is_sound &= entry["sha256"] == _sha256(header + body)
            arrived.append(under_each_plan)
        file = _File(name=origin.name, sha256=hasher.hexdigest(), bytes=stream.tell())
        if not is_sound or stream.read(1) or origin.sha256 not in (None, file["sha256"]):
            return None
    return [_as_one_drop(origin, file, own) for own in zip(*arrived, strict=True)]


def _as_one_drop(origin: _DropFile, file: _File, pieces: Sequence[_Drop]) -> _Drop:
    parts = [rows for piece in pieces for rows in piece.parts]
    line = 2
    for rows in parts:
        rows.lines = range(line, line + len(rows.lines))
        line = rows.lines.stop
    return _Drop(
        origin=_DropFile(origin.name, origin.path, file["sha256"]),
        input=_Input(
            **file,
            rows=sum(piece.input["rows"] for piece in pieces),
            amount_cents=sum(piece.input["amount_cents"] for piece in pieces),
            ignored_columns=pieces[0].input["ignored_columns"],
        ),
        findings=[],
        content_sha256=file["sha256"],
        parts=parts,
        names_in_file=pieces[0].names_in_file,
    )


# ---- Worker processes ----------------------------------------------------------------------------

_BYTES_WORTH_WORKERS = 8 << 20
_MAX_WORKERS = 4  # more would only wait for the one process that holds the ledger

_Work = partial[list[_Drop]]  # whose first argument is a `_DropFile`


class _Workers:
    """Processes that take turns at a list of work. Each waits at its full pipe, so none runs ahead.

    They are killed when the `with` block ends, and they end by themselves if this process dies.
    """

    def __init__(self, work: list[_Work], most: int) -> None:
        self.work = work
        self.number = min(most, len(work))
        self.pipes: list[Any] = []
        self.cleanup = ExitStack()

    @staticmethod
    def worth_having(total_bytes: int) -> int:
        if total_bytes < _BYTES_WORTH_WORKERS:
            return 1
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _MAX_WORKERS)

    def __enter__(self) -> _Workers:
        return self

    def __exit__(self, *error: object) -> None:
        self.cleanup.close()

    def outcomes(self) -> Iterator[list[_Drop]]:
        """In the order of the work."""
        context = self._choose_context() if self.number > 1 else None
        if context is None:
            for item in self.work:
                yield item()
            return
        for turn in range(self.number):
            self._start(context, self.work[turn :: self.number])
        for item, pipe in zip(self.work, cycle(self.pipes)):
            yield self._receive(item, pipe)

    @staticmethod
    def _choose_context() -> Any:
        """None if this process may have no children."""
        import multiprocessing

        # Not Python's own default, which changed in 3.14 to one that a script on stdin cannot use.
        usual = "fork" if sys.platform == "linux" else "spawn"
        method = multiprocessing.get_start_method(allow_none=True) or usual
        # A forked child would get the locks that other threads hold, and never lose them.
        if method == "fork" and threading.active_count() > 1:
            return None
        if multiprocessing.current_process().daemon:
            return None
        return multiprocessing.get_context(method)

    def _start(self, context: Any, work: list[_Work]) -> None:
        import signal

        our_end, their_end = context.Pipe(duplex=False)
        self.pipes.append(self.cleanup.enter_context(our_end))
        arguments = (their_end, self.pipes, work, _PATTERNS_ARE_TIMED.get())
        worker = context.Process(target=_Workers._work, args=arguments)
        handler = signal.getsignal(signal.SIGINT)
        with their_end, ExitStack() as stack:
            # A worker that is not forked is slow to start, so it ignores Ctrl-C from birth.
            if context.get_start_method() != "fork" and handler and _is_main_thread():
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                stack.callback(signal.signal, signal.SIGINT, handler)
            worker.start()
        self.cleanup.callback(worker.join)
        self.cleanup.callback(worker.kill)

    @staticmethod
    def _work(pipe: Any, inherited: list[Any], work: list[_Work], are_timed: bool) -> None:
        """What a worker process does."""
        import signal

        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to report
        _PATTERNS_ARE_TIMED.set(are_timed)
        for end in inherited:
            end.close()  # so that the parent's death breaks the pipe, and ends this process too
        _held = _Workers._keep_memory_warm()
        with suppress(OSError):
            try:
                for item in work:
                    pipe.send(item())
            except Exception as error:
                pipe.send(error)

    @staticmethod
    def _keep_memory_warm() -> list[bytes]:
        """Holding what this returns saves a tenth of a quarter's run.

        Python would hand each drop's memory back to the system, and fault it in again for the
        next. A few scattered objects keep its arenas, and one large block does the same to malloc.
        """
        scattered = [bytes(400) for _ in range(40_000)][::1000]
        bytes(16 << 20)
        return scattered

    @staticmethod
    def _receive(item: _Work, pipe: Any) -> list[_Drop]:
        try:
            outcome: list[_Drop] | Exception = pipe.recv()
        except (EOFError, OSError):
            cause = "the worker process that was reading it died, perhaps out of memory"
            name = item.args[0].name
            raise _cannot_run("worker_died", f"{cause}; try run --jobs 1", name) from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


# ==== 6. The ledger ===============================================================================
#
# An order can arrive more than once: a later drop corrects an earlier one. In come the rows of all
# drops, in order, each with a first fate. Out goes one ledger, in which each row has a number and
# a final fate. The output, the questions, trace, --against and --reconcile all query it.
#
#     monday.csv   A  qty 2  10.00   superseded
#     tuesday.csv  A  qty 0  10.00   below_min_qty      so order A counts for nothing
#
# The hard part is the order of the two rules. Filtering first would bring Monday's row back.


class _Ledger:
    """All rows of all drops, as columns. A `row` here is an index into them.

    Workers have summed each row as an order of its own. Only the rows that share an id are visited
    here, and what they should not have added is taken back. `known` spares the search for those:
    it is an index of these ids, or a ledger that may have the same ones.
    """

    def __init__(
        self, plan: _Plan, parts: list[_Rows], known: _IdIndex | _Ledger | None = None
    ) -> None:
        self.plan = plan
        self.parts = parts
        self.parts_by_file = _group_by(attrgetter("file"), parts)
        self.starts = list(accumulate((len(rows.lines) for rows in parts), initial=0))
        self.first_fates = b"".join(rows.fates for rows in parts)

        self.same_ids: list[Sequence[int]] = []  # the rows of each id that has several
        self.like_ids: list[list[int]] = []  # a row for each of some ids that may be one: 007, 7
        if isinstance(known, _Ledger) and known._has_ids_of(self):
            self.same_ids, self.like_ids = known.same_ids, known.like_ids
        else:
            is_indexed = isinstance(known, _IdIndex) and known.holds(parts)
            self._find_repeats(cast(_IdIndex, known) if is_indexed else _IdIndex.of(parts))

        self.cents = _join_ints([rows.cents for rows in parts])  # of a rejected row too
        self.fates = bytearray(self.first_fates)
        self.superseded = array("I")
        self.winners = array("I")  # the row that superseded each of those
        self._settle_duplicates()

    # ---- Final fates

    def _has_ids_of(self, other: _Ledger) -> bool:
        if [rows.ids for rows in self.parts] != [rows.ids for rows in other.parts]:
            return False
        return _places_of(_REJECTED, self.first_fates) == _places_of(_REJECTED, other.first_fates)

    def _find_repeats(self, index: _IdIndex) -> None:
        for rows in index.rows_with_one_hash():
            by_id: dict[str, list[int]] = {}
            for row in rows:
                if self.first_fates[row] != _REJECTED:
                    by_id.setdefault(self.id_at(row), []).append(row)
            by_id.pop("", None)  # a row that --where leaves out may have no id
            for same_id in by_id.values():
                if len(same_id) > 1:
                    self.same_ids.append(array("I", same_id))
            if len(by_id) > 1:
                self.like_ids.append([row for same_id in by_id.values() for row in same_id])
        self.same_ids.reverse()  # the index goes from the last row to the first

    @cached_property
    def duplicates(self) -> list[Sequence[int]]:
        """The groups of rows that share an id, and also the cells of each --key."""
        if not self.plan.keys:
            return self.same_ids
        by_key = (_group_by(self.key_at, rows).values() for rows in self.same_ids)
        return [rows for groups in by_key for rows in groups if len(rows) > 1]

    def _settle_duplicates(self) -> None:
        way = self.plan.params["duplicates"]
        if way == "sum":
            return
        for rows in self.duplicates:
            if way == "first":
                winner, losers = rows[0], rows[1:]
            elif way == "last":
                winner, losers = rows[-1], rows[:-1]
            else:  # all of an order's rows in one drop stand or fall together
                last_drop = self.spans[self.file_at(rows[-1])]
                winner, losers = rows[-1], rows[: bisect_left(rows, last_drop.start)]
            for row in losers:
                self.fates[row] = _SUPERSEDED
                self.superseded.append(row)
                self.winners.append(winner)

    @cached_property
    def winner_of(self) -> dict[int, int]:
        return dict(zip(self.superseded, self.winners, strict=True))

    # ---- Totals

    def total_cents(self) -> int:
        taken_back = [row for row in self.superseded if self.first_fates[row] == _COUNTED]
        return sum(rows.cents_by_fate[_COUNTED] for rows in self.parts) - self.cents_in(taken_back)

    @cached_property
    def by_shop(self) -> dict[str, _Totals]:
        """The output's rows, in its order."""
        orders: Counter[str] = Counter()
        qtys: Counter[str] = Counter()
        cents: Counter[str] = Counter()
        for rows in self.parts:
            for shop, its_rows, its_qty, its_cents in rows.shop_sums:
                orders[shop] += its_rows
                qtys[shop] += its_qty
                cents[shop] += its_cents

        for row in self.superseded:
            if self.first_fates[row] == _COUNTED:
                rows, at = self.locate(row)
                shop = rows.shops.at(at)
                orders[shop] -= 1
                qtys[shop] -= rows.qtys[at]
                cents[shop] -= rows.cents[at]

        if self.plan.allows_line_items or self.plan.keys:  # an order counts once in each shop
            for same_id in self.same_ids:
                shops = [self.shop_at(row) for row in self.counted(same_id)]
                for shop in shops:
                    orders[shop] -= 1
                for shop in set(shops):
                    orders[shop] += 1
        return {
            shop: _Totals(orders=orders[shop], qty=qtys[shop], amount_cents=cents[shop])
            for shop in sorted(orders)
            if orders[shop]
        }

    def count_orders(self) -> int:
        """An order that has rows in several shops is one, though the output has it in each."""
        orders = sum(totals["orders"] for totals in self.by_shop.values())
        for rows in map(self.counted, self.same_ids):
            orders -= len({self.shop_at(row) for row in rows}) - self.count_orders_among(rows)
        return orders

    def count_orders_among(self, same_id: Sequence[int]) -> int:
        shops = {self.shop_at(row) for row in same_id}
        return len(shops) if self.plan.is_keyed_by_shop else min(len(shops), 1)

    def amounts(self) -> dict[str, int]:
        return _amounts_in(self.by_shop)

    def cents_in(self, rows: Iterable[int]) -> int:
        return sum(map(self.cents.__getitem__, rows))

    @cached_property
    def _cents_by_file_and_fate(self) -> dict[str, list[int]]:
        sums = {file: [0] * len(_FATES) for file in self.parts_by_file}
        for rows in self.parts:
            for fate, cents in enumerate(rows.cents_by_fate):
                sums[rows.file][fate] += cents
        for row in self.superseded:
            by_fate = sums[self.file_at(row)]
            by_fate[self.first_fates[row]] -= self.cents[row]
            by_fate[_SUPERSEDED] += self.cents[row]
        return sums

    def by_fate(self, file: str | None = None) -> dict[str, _Sum]:
        """The rows and money under each fate, in one drop or in all."""
        span = range(len(self.fates)) if file is None else self.spans[file]
        files = list(self.spans) if file is None else [file]
        return {
            name: _Sum(
                rows=self.fates.count(fate, span.start, span.stop),
                amount_cents=sum(self._cents_by_file_and_fate[one][fate] for one in files),
            )
            for fate, name in enumerate(_FATES)
        }

    def sums_by(self, labels: Sequence[_T], rows: Iterable[int]) -> dict[_T, _Sum]:
        """The largest first, whatever their sign."""
        sums = {
            label: _Sum(rows=len(group), amount_cents=self.cents_in(group))
            for label, group in _rows_by(labels, rows).items()
        }
        return dict(sorted(sums.items(), key=lambda item: -abs(item[1]["amount_cents"])))

    # ---- One row

    def locate(self, row: int) -> tuple[_Rows, int]:
        part = bisect_right(self.starts, row) - 1
        return self.parts[part], row - self.starts[part]

    def file_at(self, row: int) -> str:
        return self.parts[bisect_right(self.starts, row) - 1].file

    def files_at(self, rows: Iterable[int]) -> list[str]:
        files = ["", *(part.file for part in self.parts)]
        return [files[bisect_right(self.starts, row)] for row in rows]

    def line_at(self, row: int) -> int:
        rows, at = self.locate(row)
        return rows.lines[at]

    def place_of(self, row: int) -> str:
        return f"{self.file_at(row)}:{self.line_at(row)}"

    def id_at(self, row: int) -> str:
        rows, at = self.locate(row)
        return rows.ids.at(at)

    def shop_at(self, row: int) -> str:
        rows, at = self.locate(row)
        return rows.shops.at(at)

    def qty_at(self, row: int) -> int:
        rows, at = self.locate(row)
        return rows.qtys[at]

    def key_at(self, row: int) -> str:
        rows, at = self.locate(row)
        return rows.keys.at(at) if rows.keys else ""

    def is_excluded(self, row: int) -> bool:
        """Whether a filter leaves it out, even if its fate is out_of_period."""
        rows, at = self.locate(row)
        return self.fates[row] == _EXCLUDED or at in rows.excluded

    def is_unpriced(self, row: int) -> bool:
        rows, at = self.locate(row)
        return at in rows.unpriced

    def row(self, row: int) -> _Row:
        rows, at = self.locate(row)
        fate = self.fates[row]
        is_read = fate != _REJECTED
        described: _Row = {
            "file": rows.file,
            "line": rows.lines[at],
            "order_id": rows.ids.at(at) or None,
            "shop": rows.shops.at(at) or None,
            "qty": rows.qtys[at] if is_read else None,
            "amount_cents": rows.cents[at] if is_read else 0,
            "fate": _FATES[fate],
        }
        if fate == _SUPERSEDED:
            rows, at = self.locate(self.winner_of[row])
            described["superseded_by"] = {"file": rows.file, "line": rows.lines[at]}
        return described

    # ---- A few rows, in their order

    def may_count(self, rows: Iterable[int]) -> bool:
        """Whether one of them would count if it were alone with its id."""
        return _COUNTED in [self.first_fates[row] for row in rows]

    def spans_drops(self, rows: Sequence[int]) -> bool:
        return self.file_at(rows[0]) != self.file_at(rows[-1])

    def sent_again(self, likeness: Callable[[int], Any], rows: Iterable[int]) -> dict[int, int]:
        """Each that is like a row of an earlier drop, with the first such row."""
        again: dict[int, int] = {}
        for first, *others in _group_by(likeness, rows).values():
            again |= {row: first for row in others if self.spans_drops([first, row])}
        return again

    # ---- Whole columns

    @cached_property
    def spans(self) -> dict[str, range]:
        """The rows of each drop."""
        spans: dict[str, range] = {}
        for rows, (start, stop) in zip(self.parts, pairwise(self.starts), strict=True):
            spans[rows.file] = range(spans[rows.file].start if rows.file in spans else start, stop)
        return spans

    def counted(self, rows: Iterable[int] | None = None) -> list[int]:
        if rows is None:
            return list(compress(count(), self.fates.translate(_ONE_IF_COUNTED)))
        return [row for row in rows if self.fates[row] == _COUNTED]

    def join(self, column_of: Callable[[_Rows], Iterable[_T]], file: str | None = None) -> list[_T]:
        """A column of one drop, or of all."""
        column: list[_T] = []
        for rows in self.parts if file is None else self.parts_by_file[file]:
            column += column_of(rows)
        return column

    def ids(self) -> list[str]:
        return self.join(lambda rows: rows.ids.unpack())

    @cached_property
    def shops(self) -> list[str]:
        return self.join(lambda rows: rows.shops.unpack())

    @cached_property
    def all_shops(self) -> set[str]:
        return {shop for rows in self.parts for shop in rows.shops.values if shop}

    @cached_property
    def qtys(self) -> Sequence[int]:
        return _join_ints([rows.qtys for rows in self.parts])

    @cached_property
    def files(self) -> list[str]:
        return self.join(lambda rows: [rows.file] * len(rows.lines))

    @cached_property
    def cells(self) -> _KeptCells:
        return _KeptCells(self)

    # ---- Findings

    def finding(
        self,
        kind: str,
        severity: _Severity,
        rows: Sequence[int],
        cause: str,
        column: str | None = None,
    ) -> Finding:
        """About these rows: it has the place of the first, and the money of all."""
        first = min(rows)
        cents = self.cents_in(rows)
        cause = f"{cause} ({self.plan.size(len(rows), cents)})"
        finding = _finding(kind, severity, cause, self.file_at(first), self.line_at(first), column)
        return _with_size(finding, len(rows), cents)

    def findings(self) -> Iterator[Finding]:
        """The warnings and notes. What puts the total in doubt is a question instead."""
        roles = self.plan.roles
        for names in _group_by(_fold, sorted(self.all_shops)).values():
            if len(names) > 1:
                cause = (
                    f"the shops {_quote_list(names)} differ only in letter case, width or spacing, "
                    "and are kept apart"
                )
                yield _finding("similar_shops", "warn", cause, column=roles["shop"])

        skipped = [row for row in _places_of(_REJECTED, self.fates) if self.cents[row]]
        if skipped:
            cause = "skipped rows hold money that is in no total"
            yield self.finding("rejected_money", "warn", skipped, cause, roles["amount"])

        if self.fates and _COUNTED not in self.fates:
            sums = self.by_fate().items()
            fates = [f"{total['rows']:,} {fate}" for fate, total in sums if total["rows"]]
            cause = f"no row is counted: {', '.join(fates)}"
            yield self.finding("nothing_counted", "note", range(len(self.fates)), cause)


class _KeptCells:
    """The columns that a build was asked to keep, by `_Task.keeps`. That of `run` keeps none."""

    def __init__(self, ledger: _Ledger) -> None:
        self.ledger = ledger
        self.plan = ledger.plan

    @cached_property
    def columns(self) -> list[str]:
        return _distinct_columns(self.ledger.join(attrgetter("cells")))

    def has_column(self, name: str) -> bool:
        keys = self.plan.keys_of(name)
        return any(_column_key(own) in keys for own in self.columns)

    def cells_in(self, rows: _Rows, name: str) -> _Texts:
        """Blank where a drop lacks the column."""
        if name in rows.cells:
            return rows.cells[name]
        keys = self.plan.keys_of(name)
        for own, cells in rows.cells.items():
            if _column_key(own) in keys:
                return cells
        return _blank_texts(len(rows.lines))

    def column(self, name: str) -> list[str]:
        return self.ledger.join(lambda rows: self.cells_in(rows, name).unpack())

    def labels(self, name: str) -> list[str]:
        return _clean_texts(self.column(name))

    def cells_at(self, name: str, rows: Sequence[int]) -> list[str]:
        if 20 * len(rows) > len(self.ledger.fates):  # then the whole column is quicker to get
            cells = self.column(name)
            return [cells[row] for row in rows]
        by_part = {part: self.cells_in(part, name) for part in self.ledger.parts}
        return [by_part[part].at(at) for part, at in map(self.ledger.locate, rows)]

    def money_at(self, name: str, rows: Sequence[int]) -> _Numbers:
        """A column that the run does not use, in minor units, as each source writes money."""
        cells = self.cells_at(name, rows)
        if not self.plan.sources:
            return self.plan.as_money(cells)
        values = [0] * len(rows)
        faults = {}
        plans = _group_by(
            lambda at: self.plan.for_drop(self.ledger.file_at(rows[at])), range(len(rows))
        )
        for plan, places in plans.items():
            numbers = plan.as_money([cells[at] for at in places])
            for at, value in zip(places, numbers.values, strict=True):
                values[at] = value
            faults.update({places[at]: why for at, why in numbers.faults.items()})
        return _Numbers(values, self.plan.params["decimals"], faults)

    def date_column(self, rows: _Rows, may_guess: bool) -> str | None:
        """The one with that role, or called date, or else the first that starts with a date."""
        plan = self.plan.for_drop(rows.file)
        named = [*plan.keys_of(plan.params["columns"]["date"]), "date"]
        by_key = {_column_key(name): name for name in rows.cells}
        for key in named:
            if key in by_key:
                return by_key[key]
        if not may_guess:
            return None
        for name, cells in rows.cells.items():
            start = [cells.at(at) for at in range(len(rows.lines))[:20]]
            start = [cell for cell in start if cell.strip()][:1]
            if start and not start[0].isdigit() and not plan.calendar.read_column(start).faults:
                return name
        return None

    def days(self, may_guess: bool = False) -> _Numbers:
        """Each row's, as its source writes dates, or 0. There are none if no drop has dates."""
        values: list[int] = []
        faults: dict[int, str] = {}
        columns = [self.date_column(rows, may_guess) for rows in self.ledger.parts]
        if not any(columns):
            return _Numbers([], 0, {})
        for rows, column in zip(self.ledger.parts, columns, strict=True):
            cells = rows.cells[column].unpack() if column else [""] * len(rows.lines)
            days = self.plan.for_drop(rows.file).calendar.read_column(cells)
            for at, why in days.faults.items():
                shown = f"{column} {_quote(cells[at])} {why}"
                faults[len(values) + at] = _IS_BLANK if why == _IS_BLANK else shown
            values += days.values
        return _Numbers(values, 0, faults)

    def labels_by(self, by: str, side: str | None = None) -> list[str]:
        """What --by takes from each row: a column's cell, or the day."""
        columns = self.plan.params["columns"]
        if by == "order_id" or _column_among(by, [columns["order_id"]]):
            return self.ledger.ids()
        if by == "date":
            return _day_texts(self.days_for("--by date", side))
        if self.plan.sources and _column_among(by, ["shop", columns["shop"]]):
            return self.ledger.shops  # under whichever heading each source has them
        for name in [by, columns.get(by, "")]:
            if self.has_column(name):
                return self.labels(name)
        raise self._no_such_column(f"--by {by}", side)

    def days_for(self, flag: str, side: str | None) -> list[int]:
        """For a flag that needs them. A blank is a group of its own, but matches no other side."""
        days = self.days()
        if self.ledger.fates and not days.values:
            remedy = "; --column date=NAME names one"
            if side != _THEIRS:
                remedy = "; make the run again with --column date=NAME"
            raise self._no_such_column(flag, side, remedy)
        for row in self.ledger.counted(days.faults):
            is_blank = days.faults[row] == _IS_BLANK
            if is_blank and side is None:
                continue
            cause = f"{flag}: {'its date ' if is_blank else ''}{days.faults[row]}"
            if side != _THEIRS:
                cause += ". An output is read under its recorded options, so others take a new run"
            raise _cannot_run("usage", cause, self.ledger.file_at(row), self.ledger.line_at(row))
        return days.values

    def _no_such_column(self, flag: str, side: str | None, remedy: str = "") -> LineageError:
        whose = side.removesuffix("s") if side else "the"
        found = _quote_list(_distinct([*self.plan.required, *self.columns]), 80)
        return _usage_error(f"{flag}: {whose} drops have no such column{remedy}. They have {found}")


# ---- The output file -----------------------------------------------------------------------------

_OUTPUT_HEADER = ",".join(_OUTPUT_COLUMNS)
_OUTPUT_ROW = r"""(?mx)
    ^ (?: " (?P<quoted> [^"]* (?: "" [^"]* )* ) " | (?P<bare> [^",\n]* ) )
    , (?P<orders> \d{1,99} ) , (?P<qty> -?\d{1,999} ) , (?P<cents> -?\d{1,999} ) \r? $
"""
# Where a spreadsheet may start a cell, since some split at ; or a tab whatever the quotes say.
_CELL_START = r"""(^|[;\t\r\n][ "]*)"""
_FORMULA_START = "'*[-=+@－＝＋＠]"


def _format_output(shops: dict[str, _Totals], has_bom: bool) -> bytes:
    lines = [f"{_OUTPUT_HEADER}\n"]
    for shop, totals in shops.items():
        cell = _spreadsheet_cell(shop)
        lines.append(f"{cell},{totals['orders']},{totals['qty']},{totals['amount_cents']}\n")
    return "".join(lines).encode("utf-8-sig" if has_bom else "utf-8")


def _spreadsheet_cell(text: str) -> str:
    """A CSV cell in which no spreadsheet finds a formula: a ' goes before each."""
    guarded = re.sub(f"{_CELL_START}(?={_FORMULA_START})", r"\1'", text)
    if re.search('[,"\r\n]', guarded):  # csv would leave a lone CR unquoted
        return '"' + guarded.replace('"', '""') + '"'
    return guarded


def _parse_output(output: bytes) -> dict[str, _Totals]:
    """Lines that an edit has mangled are passed over."""
    shops = {}
    for row in re.finditer(_OUTPUT_ROW, output.decode(errors="replace")):
        cell = row["bare"] if row["quoted"] is None else row["quoted"].replace('""', '"')
        shop = re.sub(f"{_CELL_START}'(?={_FORMULA_START})", r"\1", cell)
        orders, qty, cents = (int(row[name]) for name in ("orders", "qty", "cents"))
        shops[shop] = _Totals(orders=orders, qty=qty, amount_cents=cents)
    return shops


def _money_of(shop: str | None, amounts: Mapping[str, int]) -> int:
    """One shop's money or, for None, that of all."""
    return sum(amounts.values()) if shop is None else amounts.get(shop, 0)


def _amounts_in(shops: dict[str, _Totals]) -> dict[str, int]:
    return {shop: totals["amount_cents"] for shop, totals in shops.items()}


class _ShopChange(TypedDict):
    shop: str
    delta_cents: int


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


# ==== 7. Rows =====================================================================================
#
# In comes one drop's table of cells. Out go its rows as packed columns, each with a first fate.
#
#     A,s,2,10.00   counted          B,s,0,5.00   below_min_qty
#     C,s,1,n/a     rejected         ,,3,15.00    rejected, if it is the sum of the rows above
#
# The hard part is that a fill can make a totals row look like an order. So `_parse_drop` takes
# those off first, then the fills apply, and only then does `_Sieve` compute anything.

_MAX_SKIPPED_ROWS = 10  # more may be skipped only while they are a small share of the drop
_MAX_SKIPPED_PERCENT = 5


class _Rows:
    """Rows of one drop as packed columns: some 30 bytes a row, and quick to send.

    They start as lines that were rejected and have no cells. A sieve fills in the others.
    """

    def __init__(self, file: str, lines: Sequence[int], are_totals: bool = False) -> None:
        size = len(lines)
        self.file = file
        self.lines = lines if isinstance(lines, range) else array("I", lines)
        self.are_totals = are_totals
        self.ids = _PackedTexts("\0" * (size - 1), bytes(size + 1))
        self.id_hashes = array("I", [0]) * size
        self.shops = _blank_texts(size)
        self.keys: _Texts | None = None  # the cells of all --key columns, as one text
        self.qtys: Sequence[int] = bytes(size)
        self.cents: Sequence[int] = bytes(size)
        self.fates = bytearray([_REJECTED]) * size

        self.cents_by_fate = [0] * len(_FATES)  # rejected rows book none
        self.shop_sums: list[tuple[str, int, int, int]] = []  # counted rows, their qty and money
        self.cells: dict[str, _Texts] = {}  # of the columns that the task keeps
        self.excluded: set[int] = set()  # those that would be, if they were in the period
        self.unpriced: set[int] = set()  # those whose amount cannot be read
        self.may_have_totals = False  # so that all of its drop's rows must be seen together
        self.clues: _Clues | None = None

    def rejected_lines(self) -> list[int]:
        return [self.lines[at] for at in _places_of(_REJECTED, self.fates)]

    @property
    def has_returns(self) -> bool:
        """Whether some qty is negative, which none is if they fit into bytes."""
        return not isinstance(self.qtys, bytes) and min(self.qtys, default=0) < 0


class _Sieve:
    """Computes each row of a table, and gives it its first fate: by filters, then by faults."""

    def __init__(self, table: _Table, plan: _Plan, totals: _TotalsRows | None = None) -> None:
        self.table = table
        self.plan = plan
        self.totals = totals
        self.calculator = calculator = _Calculator(table, plan)
        self.fates = bytearray([_COUNTED]) * len(table.lines)
        self.faults: dict[int, list[_Fault]] = defaultdict(list)  # of each bad row, by its index

        self.tests = [calculator.read(test, "test") for test in plan.tests]
        for row_filter, test in zip(plan.filters, self.tests, strict=True):
            for index in compress(count(), test.values):
                self.fates[index] = row_filter.fate

        self.ids = calculator.name(plan.order_id)
        self._reject_faulty(self.ids)
        self.shops = self._read_shops()
        self._reject_faulty(calculator.read(plan.qty, "number"))
        self.keys = self._read_keys()
        self._reject_faulty(*self.tests)
        self.qtys = self._counting_merged_cells_once(plan.qty).read(plan.qty, "number").values

        # The money comes last, since first() depends on which rows count.
        self.money_calculator = self._counting_merged_cells_once(plan.amount)
        if plan.amount.uses_first:
            self._mark_first_rows()
        self.money = self.money_calculator.minor_units(plan.amount, plan.params["round"])
        self._reject_faulty(self.money)

    def _reject_faulty(self, *columns: _Computed) -> None:
        """But never a row that --where leaves out."""
        filters = zip(self.plan.filters, self.tests, strict=True)
        wheres = [test for row_filter, test in filters if row_filter.is_where]
        for column in columns:
            for index, fault in column.faults.items():
                if not any(test.values[index] and index not in test.faults for test in wheres):
                    self.faults[index].append(fault)
                    self.fates[index] = _REJECTED

    def _read_shops(self) -> _CodedTexts:
        """Only the distinct names are cleaned."""
        cells = self.calculator.read(self.plan.shop, "text")
        written = _CodedTexts.of(cells.values)
        names = _clean_texts(written.values)
        has_odd_name = not all(0 < len(name) <= _MAX_NAME_CHARS for name in names)
        self._reject_faulty(self.calculator.name(self.plan.shop) if has_odd_name else cells)
        return _CodedTexts([name[:_MAX_NAME_CHARS] for name in names], written.codes)

    def _read_keys(self) -> list[str]:
        columns = [self.calculator.read(key, "text") for key in self.plan.keys]
        self._reject_faulty(*columns)
        texts = [_clean_texts(column.values) for column in columns]
        return texts[0] if len(texts) == 1 else [repr(key) for key in zip(*texts, strict=True)]

    def _mark_first_rows(self) -> None:
        """first() is true on an order's first row that counts or, if none does, on its very first.

        So an order that is left out whole has its whole money under its fate.
        """
        amount = self.plan.amount
        as_first = _Calculator(self.table, self.plan).read(amount, "amount").faults
        if as_first:  # a row that is bad in either place cannot be the first
            as_later = _Calculator(self.table, self.plan, is_first=False).read(amount, "amount")
            faults = {at: fault for at, fault in as_later.faults.items() if at in as_first}
            self._reject_faulty(_Computed([], faults))

        orders: list[Any] = self.ids.values
        if self.keys:  # then an order is what the output counts as one: an id in a shop
            orders = list(zip(orders, self.shops.unpack(), strict=True))
        firsts: dict[Any, int] = {}
        for index in [*_places_of(_COUNTED, self.fates), *range(len(orders))]:
            firsts.setdefault(orders[index], index)
        self.money_calculator.first_rows = _with_values_at(
            firsts.values(), True, [False] * len(orders)
        )

    def _counting_merged_cells_once(self, term: _Term) -> _Calculator:
        """A merged cell holds for each of its rows, but its money or qty stays in one that counts.

        A price or a rate, which multiplies a cell that each row has for itself, stays in all.
        """
        table = self.table
        if not table.merged:
            return self.calculator
        orders = list(zip(self.ids.values, self.keys or repeat(""), strict=False))
        readable = [index for index, fate in enumerate(self.fates) if fate != _REJECTED]
        if self.plan.params["duplicates"] == "first":
            readable.reverse()
        if not self.plan.allows_line_items:
            readable = list({orders[index]: index for index in readable}.values())
        counted = {index for index in readable if self.fates[index] == _COUNTED}
        for name in term.summed:
            factors = () if self.plan.is_row_total(name) else term.factors_of(name)
            table = table.with_column(name, table.column_once(name, factors, counted))
        return _Calculator(table, self.plan)

    # ---- What came of it

    def parts(self, task: _Task) -> list[_Rows]:
        """The rows that have cells and then, as parts of their own, the lines that have none."""
        table = self.table
        parts = [self._pack(task)]
        if table.broken:
            parts.append(_Rows(table.file, sorted(table.broken)))
        if self.totals and self.totals.rejected:
            parts.append(_Rows(table.file, sorted(self.totals.rejected), are_totals=True))
        return parts

    def _pack(self, task: _Task) -> _Rows:
        table = self.table
        rows = _Rows(table.file, table.lines)
        rows.ids = _PackedTexts.of(_with_values_at(self.ids.faults, "", self.ids.values))
        rows.id_hashes = _IdIndex.hash_all(self.ids.values, rows.ids)
        rows.shops = self.shops
        rows.keys = _pack_texts(self.keys) if self.plan.keys else None
        rows.fates = self.fates

        subtotals = self.totals.subtotals if self.totals else ()
        bad_subtotals = [index for index in self.faults if table.lines[index] in subtotals]
        rows.unpriced = {*self.money.faults, *bad_subtotals}
        cents = _with_values_at(rows.unpriced, 0, self.money.values)
        rows.cents = _compact_ints(cents)
        rows.qtys = _compact_ints(self.qtys)
        self._sum(rows, cents)

        rows.may_have_totals = bool(self.totals and self.totals.may_be_there)
        if task.keeps != "none":
            rows.cells = {name: self.keep(name) for name in self._columns_to_keep(task.keeps)}
            rows.excluded = self._find_excluded()
        if task.seeks_clues:
            rows.clues = _Clues(self, rows.ids)
        return rows

    def _sum(self, rows: _Rows, cents: list[int]) -> None:
        """By shop and by fate. Workers do this, to spare the one process that holds the ledger."""
        shops = self.shops
        qty_sums = [0] * len(shops.values)
        amounts: list[list[int]] = [[] for _ in shops.values]
        by_fate = rows.cents_by_fate
        for code, qty, amount, fate in zip(shops.codes, self.qtys, cents, self.fates, strict=True):
            if fate != _COUNTED:
                by_fate[fate] += amount
            else:
                qty_sums[code] += qty
                amounts[code].append(amount)
        for shop, qty, its_amounts in zip(shops.values, qty_sums, amounts, strict=True):
            rows.shop_sums.append((shop, len(its_amounts), qty, sum(its_amounts)))
        by_fate[_COUNTED] = sum(its_cents for *_, its_cents in rows.shop_sums)
        by_fate[_REJECTED] = 0

    def _columns_to_keep(self, keeps: _Keeps) -> list[str]:
        plan = self.plan
        summed = [*(plan.roles.get(role, "") for role in _ROLES), *plan.addends]
        left_out = summed if keeps == "others" else []
        made = [name for name in plan.made if not _column_among(name, left_out)]
        return self.table.names_other_than(left_out + made) + made

    def keep(self, column: str) -> _Texts:
        cells = self.calculator.read(self.plan.term(column), "text").values
        if self.table.has_typed_cells and set(map(type, cells)) - {str}:  # which packing would lose
            return _CodedTexts(cells, range(len(cells)))
        return _pack_texts(cells)

    def _find_excluded(self) -> set[int]:
        excluded: set[int] = set()
        for row_filter, test in zip(self.plan.filters, self.tests, strict=True):
            if row_filter.fate == _EXCLUDED and self.plan.params["period"]:
                excluded.update(compress(count(), test.values))
        return excluded

    def bad_rows(self) -> Iterator[Finding]:
        table = self.table
        skips = self.plan.params["bad_rows"] == "skip"
        causes = dict(table.broken)
        columns = {}
        for index, faults in self.faults.items():
            line = table.lines[index]
            causes[line] = self._explain(index)
            columns[line] = next((name for fault in faults for name in fault.term.columns), None)
        for line, cause in sorted(causes.items()):
            if skips:
                cause += ". The row is left out"
            elif self.totals and line in self.totals.subtotals:
                cause += ". --bad-rows skip leaves it out"
            severity: _Severity = "warn" if skips else "stop"
            yield _finding("bad_row", severity, cause, table.file, line, columns.get(line))

        bad = len(causes.keys() - (self.totals.subtotals if self.totals else set()))
        total = len(table.lines) + len(table.broken)
        if skips and bad > _MAX_SKIPPED_ROWS and 100 * bad > _MAX_SKIPPED_PERCENT * total:
            cause = (
                f"{bad:,} of {total:,} rows are bad, over the {_MAX_SKIPPED_ROWS} rows and "
                f"{_MAX_SKIPPED_PERCENT}% that may be skipped"
            )
            yield _finding("too_many_bad_rows", "stop", cause, table.file)

    def unsortable_dates(self) -> Iterator[Finding]:
        """They have no order until one knows which is the month. No option skips them."""
        dates = self.calculator.unsortable | self.money_calculator.unsortable
        if dates:
            first = min(dates)
            cause = (
                f"< and > order only dates with the year first, not {_quote(dates[first])} "
                f"({_plural(len(dates), 'row')}); see --period and --date-format"
            )
            yield _finding("bad_row", "stop", cause, self.table.file, self.table.lines[first])

    def _explain(self, index: int) -> str:
        table = self.table
        if all(_column_key(table.cells(key)[index]) == key for key in table.names):
            return "the header is repeated here, as when two files are joined"
        causes = _distinct(fault.describe(table, index) for fault in self.faults[index])
        if self.totals and table.lines[index] in self.totals.suspects:
            causes.append(f"it {self.totals.suspects[table.lines[index]].why}")
        return "; ".join(causes)


# ---- Fills ---------------------------------------------------------------------------------------


def _apply_fills(table: _Table, plan: _Plan) -> tuple[_Table, list[Finding]]:
    """Those of the file's own columns. The calculator fills a column that only --let makes."""

    def turn(fill: tuple[str, str]) -> int:
        """{cells} needs the other cells, and {order} the ids."""
        return {"{cells}": 1, "{row}": 2, "{order}": 3}.get(fill[1], 0)

    counts = {}
    for column, value in sorted(plan.params["fill"].items(), key=turn):
        is_only_made = plan.computes(column) and column not in plan.needed
        if table.find(column) or not (is_only_made or value in _COPYING_WORDS):
            filled_before = table.count_filled(column)
            cells = _Filler(table, plan).fill(table.column(column), value)
            table = table.with_column(column, cells)
            counts[column] = table.count_filled(column) - filled_before
    filled = [f"{column} in {_plural(rows, 'row')}" for column, rows in counts.items() if rows]
    if not filled:
        return table, []
    finding = _finding("filled", "note", f"--fill gave {', '.join(filled)}", table.file)
    return table, [finding | {"rows": max(counts.values())}]


def _check_folder_fill(origin: _DropFile, plan: _Plan) -> None:
    if plan.fills_with("{folder}") and "/" not in _own_name(origin.name):
        cause = (
            "has no folder in its name for {folder}; "
            "name the folder above, with a --glob such as '*/*.csv'"
        )
        raise _usage_error(cause, origin.name)


# ==== 8. Totals rows ==============================================================================
#
# In comes a table, before any fill. Out go the rows that add up other rows, or may.
#
# A total stands out, by a label or a blank, and it adds up a block of orders. Either may be chance,
# so a row is rejected only where the two leave no doubt. Any other that may be a total is a
# suspect, which stays and is asked about. After orders of 10, 25 and 5:
#
#     Total,,40   rejected          Total,,44   a suspect          D,tray,40   an order

_MIN_ROWS_IN_TOTAL = 3  # without a label, fewer add up to the next one too often by chance
_MAX_CLOSING_ROWS = 10
_ROWS_SAMPLED_FOR_SUBTOTALS = 200
# A spreadsheet sums in floating point. So amounts are added with nine digits below the minor unit,
# and their sums are compared without the last six.
_EXTRA_DIGITS = 9
_GRAIN = 10**6


class _Mark(NamedTuple):
    """A cell by which a row stands out."""

    column: str
    text: str


class _Suspect(NamedTuple):
    why: str  # completes the sentence "The row ..."
    mark: _Mark | None = None  # which no order has


class _Summed(NamedTuple):
    """The orders that a row adds up."""

    rows: int
    where: str
    is_from_top: bool = False

    def describe(self) -> str:
        return f"is a totals row, the sum of the {_plural(self.rows, 'row')} {self.where} it"


class _TotalsRows:
    """The rows of a drop that are totals, or may be. It looks before any fill."""

    def __init__(self, table: _Table, plan: _Plan) -> None:
        # These three go by line, and all else by a row's index.
        self.rejected = dict.fromkeys(table.totals_rows, "is the totals row of the sheet's table")
        self.suspects: dict[int, _Suspect] = {}
        self.subtotals: set[int] = set()  # the suspects that do add up

        self.table = table.without_lines(self.rejected)
        self.plan = plan
        self.ids = self.table.column(plan.roles["order_id"])
        self.shops = self.table.column(plan.roles["shop"])
        self.written = plan.term_in_file(plan.money_columns[0])
        self.labels = self._find_labels()
        self.closing = self._find_closing_rows()
        self.may_be_there = bool(self.labels or self.closing or self._shows_subtotals())
        if self.may_be_there:
            self._judge()

    def notes(self) -> Iterator[Finding]:
        column = self.plan.money_columns[0]
        for line, why in sorted(self.rejected.items()):
            cause = f"{why}, and is not counted"
            yield _finding("totals_row", "note", cause, self.table.file, line, column)

    def _judge(self) -> None:
        """A total may sum the amounts as they are written, or as they are computed."""
        terms = _distinct([self.written, self.plan.amount])
        columns = [self._read(term, self.table) for term in terms]
        written, computed = columns[0], columns[-1]
        stated = [one or other for one, other in zip(written.values, computed.values, strict=True)]
        readable = [row for row, own in enumerate(stated) if own or row not in computed.faults]

        # Two walks, so that a subtotal which is found by chance cannot spoil a certain total.
        totals: dict[int, _Summed] = {}
        subtotals: dict[int, _Summed] = {}
        for column in reversed(columns):
            sums = self._add_up(readable, stated, column.values, seeks_subtotals=False)
            # Only with a label is the sum of computed amounts certain.
            totals |= {row: sums[row] for row in sums if column is written or self._has_label(row)}
            subtotals |= self._find_subtotals(stated, column.values)
        for row in self._certain_by_label(totals):
            self._reject(row, totals[row])

        sums = totals if self._may_be_chance(subtotals) else subtotals | totals
        doubtful = {*self.labels, *sums, *(subtotals.keys() & self.closing)}
        for row in self._unusual_closing_rows(subtotals):
            if row in totals and totals[row].is_from_top and totals[row].rows >= _MIN_ROWS_IN_TOTAL:
                self._reject(row, totals[row])
            # Tax may follow a total, and a total that is wrong is still the largest.
            follows_a_total = stated[row] and doubtful.intersection(range(self.closing.start, row))
            is_in_a_total = computed.values[row] and row < max(totals, default=0)
            if follows_a_total or (not is_in_a_total and _is_largest(row, written.values)):
                doubtful.add(row)
        self._suspect(doubtful, sums, stated)

    # ---- Which rows stand out

    def _find_labels(self) -> dict[int, _Mark]:
        """Cells that are just a label, and ids that hold one and no number."""
        table = self.table
        labels: dict[int, _Mark] = {}
        for key, name in table.names.items() if table.may_hold_label else []:
            cells = table.cells(key)
            if not _may_hold_label("\n".join(cells)):
                continue
            texts = [cell for cell in set(cells) if len(cell) <= 40 and _may_hold_label(cell)]
            found = {text for text in texts if _is_bare_label(text)}
            if key in table.find(self.plan.roles["order_id"]):
                found |= {one for one in texts if _holds_label(one) and not re.search(r"\d", one)}
            rows = list(_indexes_of(found, cells))
            if len(rows) < max(len(cells), 2):  # or else it is a name, as of the one shop
                labels |= {row: _Mark(name, cells[row]) for row in rows}
        return labels

    def _find_closing_rows(self) -> range:
        """The last rows, as long as they lack an id or a shop, as written or as computed."""
        table, plan = self.table, self.plan
        end = table.sliced(slice(-_MAX_CLOSING_ROWS, None))
        names = [plan.roles["order_id"], plan.roles["shop"]]
        columns = [end.column(name) for name in names if table.find(name)]
        if len(columns) < len(names):  # then any column will do that the earlier rows all fill
            earlier = max(1, len(table.lines) - _MAX_CLOSING_ROWS)
            columns += [end.cells(key) for key in table.names if all(table.cells(key)[:earlier])]
        for term in (plan.order_id, plan.shop):
            if term.parts:
                unfilled = term.parts[0] if isinstance(term, _FillTerm) else term
                columns.append(_Calculator(end, plan).read(unfilled, "text").values)

        size = 0
        while size < len(end.lines) and not all(cells[-1 - size].strip() for cells in columns):
            size += 1
        return range(len(table.lines) - size, len(table.lines))

    def _unusual_closing_rows(self, subtotals: Iterable[int]) -> Iterator[int]:
        """Not those that are like an order above, as a later item of one may be."""
        end_of_plain_orders = min([self.closing.start, *subtotals])
        orders = [row for row in range(end_of_plain_orders) if row not in self.labels]
        for row in self.closing:
            if not self._blank_columns(row) or self._stands_out(row, orders):
                yield row

    def _blank_columns(self, row: int) -> list[list[str]]:
        columns = map(self.table.cells, self.table.names)
        return [cells for cells in columns if not cells[row].strip()]

    def _has_label(self, row: int) -> bool:
        """Also in a longer text. A shop that is called Total has that name in the first row too."""
        columns = map(self.table.cells, self.table.names)
        texts = [cells[row] for cells in columns if cells[row] != cells[0]]
        return row in self.labels or any(_holds_label(text) for text in texts)

    def _stands_out(self, row: int, orders: list[int]) -> bool:
        """By a label, or since none of these orders is blank wherever it is."""
        blank = self._blank_columns(row)
        is_unlike = (any(cells[order].strip() for cells in blank) for order in orders)
        return self._has_label(row) or all(is_unlike)

    # ---- Which rows add up

    def _read(self, term: _Term, table: _Table) -> _Computed:
        for name in term.summed:
            table = table.with_column(name, table.column_once(name, term.factors_of(name)))
        scale = self.plan.params["decimals"] + _EXTRA_DIGITS
        return _Calculator(table, self.plan).read(term, "amount").rescaled(scale, "half-up", term)

    def _add_up(
        self, rows: Iterable[int], stated: list[int], amounts: list[int], seeks_subtotals: bool
    ) -> dict[int, _Summed]:
        """Walk down the rows, and find the block of orders whose amounts each total states.

        A block reaches to another total, or to an end of the drop. In 1, 2, (3), 4, (4), (7) the
        last starts at the top again. A labelled row is no order, whether it adds up or not.
        """
        sums = {}
        orders: list[int] = []
        net = _GRAIN // 2  # so that the divisions round
        gross = 0
        edges = {0: 0}  # how many orders lie above each edge of a block, by their sum
        gross_above = {0: 0}  # at each edge, by the number of orders above it
        ends = {}  # for a label that sums nothing above it: where a block below would end
        for row in rows:
            start = edges.get((net - stated[row]) // _GRAIN)
            is_total = row in self.labels
            if start is not None and not is_total:
                size = len(orders) - start
                # Where most of the money cancels, as in a journal, any amount may be the sum.
                cancels = gross - gross_above[start] > 2 * abs(stated[row])
                if not seeks_subtotals:
                    is_total = row in self.closing and start == 0 and size >= _MIN_ROWS_IN_TOTAL
                elif size < 2:
                    is_total = self._has_label(row)
                elif row in self.closing or not cancels:
                    is_total = self._stands_out(row, orders[start:])

            if is_total:
                edges.setdefault(net // _GRAIN, len(orders))
                gross_above[len(orders)] = gross
                if start is None:
                    ends[row] = (net + stated[row]) // _GRAIN, len(orders)
                else:
                    sums[row] = _Summed(len(orders) - start, "above", is_from_top=start == 0)
            elif amounts[row] or not seeks_subtotals:
                orders.append(row)
                net += amounts[row]
                gross += abs(amounts[row])

        edges[net // _GRAIN] = len(orders)
        for row, (end, above) in ends.items():
            if edges.get(end, 0) > above:
                sums[row] = _Summed(edges[end] - above, "below")
        return sums

    def _find_subtotals(self, stated: list[int], amounts: list[int]) -> dict[int, _Summed]:
        """Those that are not among the labelled rows."""
        sums = self._add_up(compress(count(), stated), stated, amounts, seeks_subtotals=True)
        return {row: sums[row] for row in sums if row not in self.labels}

    def _shows_subtotals(self) -> bool:
        """The last row and a sample spare a plain drop the search. A fill may hide one anywhere."""
        table = self.table
        if _holds_label(" ".join(self.ids[-1:] + self.shops[-1:])):
            return True
        has_blanks = (not all(table.cells(key)) for key in table.names)
        if not (self.plan.params["fill"] and (table.may_hold_label or any(has_blanks))):
            table = table.sliced(slice(_ROWS_SAMPLED_FOR_SUBTOTALS))
        amounts = self._read(self.written, table).values
        return bool(self._find_subtotals(amounts, amounts))

    # ---- What becomes of them

    def _may_be_chance(self, subtotals: dict[int, _Summed]) -> bool:
        """If they sum very few rows, only a label tells."""
        has_label = any(self._has_label(row) for row in subtotals)
        rows = sum(summed.rows for summed in subtotals.values())
        return rows < (2 if has_label else _MIN_ROWS_IN_TOTAL)

    def _certain_by_label(self, totals: dict[int, _Summed]) -> Iterator[int]:
        """A shop or a brand may be called Total, and then some of its rows add up by chance."""
        for label, alike in _group_by(self.labels.get, self.labels).items():
            adding_up = [row for row in alike if row in totals]
            is_chance = len(alike) >= _MIN_ROWS_IN_TOTAL and 2 * len(adding_up) < len(alike)
            if is_chance or not _is_bare_label(label.text):
                continue
            for row in adding_up:
                its_id = self.ids[row]
                has_own_id = its_id.strip() and its_id not in (label.text, self.ids[row - 1])
                fewest = _MIN_ROWS_IN_TOTAL if self.shops[row] == label.text else 2
                if not has_own_id or totals[row].rows >= fewest:
                    yield row

    def _reject(self, row: int, summed: _Summed) -> None:
        self.rejected[self.table.lines[row]] = summed.describe()

    def _suspect(self, doubtful: set[int], sums: dict[int, _Summed], stated: list[int]) -> None:
        lines = self.table.lines
        rows = [row for row in doubtful if lines[row] not in self.rejected]
        if not rows:
            return
        above = list(accumulate(_with_values_at(doubtful, 0, stated)))
        for row, mark in self._find_marks(rows, doubtful).items():
            why = "may be a totals row"
            if row in self.labels:
                why = f"has the label {_quote(self.labels[row].text.strip())}"
            if stated[row]:
                says, total = self._figure(stated[row]), self._figure(above[row])
                why += f": it says {says}, and the rows above it {total}"
            if row in sums:
                self.subtotals.add(lines[row])
                may_be_a_brand = row in self.labels and _is_bare_label(self.labels[row].text)
                why = why if may_be_a_brand else sums[row].describe()
            self.suspects[lines[row]] = _Suspect(why, mark)

    def _figure(self, amount: int) -> str:
        return self.plan.money(round(amount, -_EXTRA_DIGITS) // 10**_EXTRA_DIGITS)

    def _find_marks(self, rows: list[int], doubtful: set[int]) -> dict[int, _Mark | None]:
        """A label, or else a blank, will also fit tomorrow's file. Other cells may be private."""
        marks: dict[int, _Mark | None] = dict.fromkeys(rows)
        for name in self.table.names_other_than(self.plan.made):
            cells = self.table.column(name)
            of_orders = {_fold(cell) for cell in set(_without_indexes(sorted(doubtful), cells))}
            for row in rows:
                cell = cells[row].strip()
                is_label = (_is_bare_label(cell) or _holds_label(cell)) and not _is_free_text(cell)
                is_blank = not (cell or marks[row] or self.plan.fill_of(name))
                if (is_label or is_blank) and _fold(cell) not in of_orders:
                    marks[row] = _Mark(name, cell)
        return marks


def _is_bare_label(cell: str) -> bool:
    return bool(re.fullmatch(_BARE_LABEL, re.sub(r"[\W_]", "", _fold(cell))))


def _holds_label(cell: str) -> bool:
    return bool(re.search(_LABEL_IN_TEXT, _fold(cell)))


def _is_largest(row: int, amounts: list[int]) -> bool:
    """Whether it outdoes two or more rows above it. A large refund among them does not hide it."""
    own, above = amounts[row], amounts[:row]
    return row > 1 and (own > max(0, *above) or -own > max(map(abs, above)))


# ==== 9. Repeated ids =============================================================================
#
# In come the rows of each drop, as they arrive. Out go the few groups of rows that may share an id.
#
#     A  B  007  A  7   ->   rows (0, 3) and (2, 4), which the ledger then compares as texts
#
# The hard part is that a quarter has millions of ids, and that all must pass through one process.

_MAX_EXPECTED_ROWS = 1 << 25
_MAX_SHORT_ID = 18
# A line break becomes a comma, and any other byte a digit.
_LINES_AS_DIGITS = bytes(44 if byte == 10 else 48 + (byte - 48) % 10 for byte in range(256))
_TO_SIX_BITS = bytes(range(64)) * 4


class _IdIndex:
    """Finds the rows whose ids have the same hash. Those of 007, 7 and 7.0 are the same.

    With a plain dict of all ids, a quarter takes twice the time and four times the memory. So an
    open hash table holds the latest row with each hash, and each row points to the one before it.
    Rows count from 1 here. Two more tricks each save a tenth of a quarter's run or more: a short
    id is hashed as a number, so that consecutive ids share the processor's cache, and a hash has
    30 bits, with which Python computes in half the time.
    """

    def __init__(self) -> None:
        self.parts: list[_Rows] = []
        self.slots = array("I", [0])
        self.hashes = array("I", [0])
        self.earlier = array("I", [0])
        self.repeats = array("I")

    @staticmethod
    def of(parts: list[_Rows]) -> _IdIndex:
        index = _IdIndex()
        expected = sum(len(rows.lines) for rows in parts)
        for rows in parts:
            index.add(rows, expected)
        return index

    def holds(self, parts: list[_Rows]) -> bool:
        """Not so if a drop had to be read again."""
        return self.parts == parts

    def add(self, rows: _Rows, expected: int) -> None:
        """A poor guess at the number of all rows costs time, and changes no answer."""
        self.parts.append(rows)
        start = len(self.hashes)
        codes = bytearray(rows.id_hashes)
        codes[3::4] = codes[3::4].translate(_TO_SIX_BITS)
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
                earlier = self.earlier[row]
                self.earlier[row] = 0  # so that no later group starts here
                row = earlier
                group.append(row - 1)
            if len(group) > 1:
                yield group[::-1]

    @staticmethod
    def stem(order_id: str) -> str:
        """What is left of an id once a spreadsheet has taken it for a number."""
        whole, _, fraction = order_id.rpartition(".")
        return (whole if whole and fraction and not fraction.strip("0") else order_id).lstrip("0")

    @staticmethod
    def hash_one(stem: str) -> int:
        """The same in every process."""
        data = stem.encode()
        if len(data) > _MAX_SHORT_ID or b"\n" in data or not stem.isascii():
            return zlib.crc32(data)
        return int(b"1" + data.translate(_LINES_AS_DIGITS)) % 2**32

    @staticmethod
    def hash_all(ids: list[str], packed: _PackedTexts) -> array[int]:
        """That of each id's stem, a column at a time where they are all short or all long."""
        if "." in packed.joined and ".0" in packed.joined:
            ids = [_IdIndex.stem(order_id) for order_id in ids]
        hashes = _IdIndex._hash_short(ids)
        if hashes:
            return hashes
        stems = list(map(str.lstrip, ids, repeat("0")))
        if min(map(len, stems), default=0) > _MAX_SHORT_ID:
            numbers = map(zlib.crc32, map(str.encode, stems))
        elif hashes := _IdIndex._hash_short(stems):
            return hashes
        else:
            numbers = map(_IdIndex.hash_one, stems)
        return array("I", struct.pack(f"<{len(ids)}I", *numbers))  # in half of array's own time

    @staticmethod
    def _hash_short(stems: list[str]) -> array[int] | None:
        lines = "\n1".join(["", *stems]) if stems and len(stems[0]) <= _MAX_SHORT_ID else ""
        if not lines or not lines.isascii() or "\n10" in lines:
            return None
        try:
            numbers = _parse_integers(lines[1:].encode().translate(_LINES_AS_DIGITS))
            return array("I", struct.pack(f"<{len(stems)}q", *numbers))[::2]
        except (struct.error, ValueError):  # an id is long after all, or has a line break
            return None


# ==== 10. Clues ===================================================================================
#
# A question may rest on a column that the run does not use, and the ledger holds none of those. In
# comes one drop, while its cells are at hand. Out go the few that could raise a question.
#
#     Status: Paid, Failed, Paid   ->   kept, for "Failed"          Email: ...   ->   not kept
#
# The hard part is to be brief: every run pays for this look, and most have nothing to ask. The
# words that raise questions are here. They are matched against `_words_of` a cell or a name.

_MAX_LABELS_IN_COLUMN = 20  # a column with more values holds free text

_REFUND_WORDS = r"""(?x)
    \b (?: refund (?:s|ed|ing)? | return (?:s|ed)? | charge \s? backs? | revers (?:ed|als?)
         | (?:rück)? erstatt \w+ | retouren? ) \b
    | 返金 | 返品 | 払い?戻 | 환불 | 반품
"""
_UNSOLD_WORDS = r"""(?x)
    \b (?: cancel (?:s|l?ed|l?ing|l?ations?)? | fail (?:s|ed|ing|ures?)? | void (?:s|ed|ing)?
         | unpaid | not \s paid | declined | denied | rejected | expired | disputed
         | (?:awaiting|pending) \s payment | storn (?:o|iert) | annul[éa] \w* ) \b
    | キャンセル | 取り?消 | 失敗 | 無効 | 未払 | 未入金 | 未決済 | 入金待
    | 취소 | 실패 | 무효 | 미결제 | 미입금 | 미납 | 입금 \s? 대기
"""
_PAYOUT_WORDS = r"""(?x)
    \b (?: pay \s? outs? | transfer (?:s|red)? | withdraw (?:s|n|als?)? | disbursements?
         | auszahlung \w* ) \b
    | 振り?込 | 振替 | 出金 | 送金 | 引き?出 | 출금 | 이체 | 송금 | 인출
"""
_UNSETTLED_WORDS = r"""(?x)
    \b (?: uncaptured | requires \s (?:payment|action|capture|confirmation) | authori[sz]ation
         | draft | blocked | incomplete | abandoned | training | memo | abbruch ) \b
    | (?:決済|支払い?) 待 | 결제 \s? 대기
"""
_OWN_MONEY_WORDS = r"""(?x)
    \b (?: (?:bank|card) \s deposit | top \s? up | currency \s conversion | account \s hold ) \b
"""
_DENIED = r"\b(?:not|no|non|never) (?!paid)(?:yet |been )?\w+|\w+ ?(?:不可|なし|無し|불가|없음)"
_YES = ("true", "yes", "y", "1")  # then the heading speaks, as "Cancelled" does

_STATUS_NAME = r"status|ステータス|状態|状況|進捗|상태"
_STATE_NAME = rf"{_STATUS_NAME}|\b(?:state|type|impact|\w*art|typ)\b"
_NO_METHOD_NAME = r"^(?!.*(?:method|方法|수단|방법))"

# What a cell may say of its row, in which words, and under which headings. The first one holds.
_SAYINGS = [
    ("refund", _REFUND_WORDS, ""),
    ("unsold", _UNSOLD_WORDS, ""),
    ("payout", _PAYOUT_WORDS, _NO_METHOD_NAME),  # a refund may be paid by bank transfer
    ("unsold", _UNSETTLED_WORDS, _STATE_NAME),  # elsewhere a draft may be a beer
    ("on hold", r"\bon hold\b|保留|보류", _STATUS_NAME),  # which may be paid or not
    ("own money", _OWN_MONEY_WORDS, _STATE_NAME),
    ("unsold", "^pending$", "payment|financial"),
    ("unsold", "^(false|no|n|0)$", "^(is )?(paid|captured)$"),
]

# A cell that says nothing but "total", once it is folded and has lost its spaces and punctuation.
# A new word also needs a part of it in `_may_hold_label`.
_BARE_LABEL = (
    "(grand|sub|net|gross)?totals?|sum|(gesamt|zwischen|end)?summe|gesamt"
    "|(総合|[小合総累])?計|(총합|[소합총누])?계"
)
_LABEL_IN_TEXT = r"\b(?:(?:sub)?totals?|計|계)\b|[小合総集月日累]計|[소합총누월일]계|요약$|summe$"

_PRICE_NAME = r"price|preis|prix|precio|prezzo|(?:unit|item) ?cost|単価|価格|値段|단가|가격|판매가"
_TOTAL_NAME = r"total|gesamt|\b(?:line(?! item)|extended|sum)\b|合計|小計|総|합계|총"
_CANCEL_DATE_NAME = (
    r"^(?:cancell?ed|voided) (?:at|on)\b|^cancel\w* date|(?:キャンセル|取消)日|취소 ?일"
)
_NO_MONEY_NAME = (
    r"\b(?:id|no|number|qty|quantity|count|date|at|days|window|period|rate)\b"
    "|番号|数|期間|率|번호|수량|기간"
)
_CENTS_NAME = r"(?<!per )\bcents\b"
_CURRENCY_NAME = r"currency|\bccy\b|währung|devise|moneda|通貨|통화"
_DATE_NAME = (
    r"\b(?:date|day|ordered|created)\b|datum|日付|注文日|売上日|取引日|일자|날짜|주문일|거래일"
)
_OTHER_DATE_NAME = r"updat|modif|export|ship|deliver|cancel|更新|発送|取消|수정|배송|취소"
_ORDERS_NAME = r"\b(?:amount|total|orders?|invoice|sales)\b|金額|売上|注文|금액|매출|주문"

# ISO 4217, without metals and funds. The first have no minor unit.
_WHOLE_CURRENCIES = "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF"
_CURRENCIES = f"""{_WHOLE_CURRENCIES}
    AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BMD BND BOB BRL BSD BTN BWP BYN BZD
    CAD CDF CHF CNY COP CRC CUP CVE CZK DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GTQ
    GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR JMD JOD KES KGS KHR KPW KWD KYD KZT LAK LBP LKR LRD
    LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB
    PEN PGK PHP PKR PLN QAR RON RSD RUB SAR SBD SCR SDG SEK SGD SHP SLE SOS SRD SSP STN SVC SYP SZL
    THB TJS TMT TND TOP TRY TTD TWD TZS UAH USD UYU UZS VES WST XCD XCG YER ZAR ZMW ZWG
"""
_WHOLE_CURRENCY = rf"(?i)\b(?:{_WHOLE_CURRENCIES.replace(' ', '|')}|yen|won|원)\b|[¥₩₫円]|^\\$"


def _words_of(text: str) -> str:
    """Folded, with spaces in PaymentFailed and in partially_refunded."""
    return _fold(re.sub("(?<=[a-z])(?=[A-Z])|[_-]", " ", text[:200]))


class _Saying(NamedTuple):
    kind: str
    word: str

    def is_about(self, cents: int) -> bool:
        """Whether a row with this money would be miscounted as a sale."""
        if self.kind == "own money":
            return cents != 0
        return cents < 0 if self.kind == "payout" else cents > 0


@lru_cache(maxsize=1 << 12)
def _what_it_says(column: str, cell: str) -> _Saying | None:
    """Whether a cell says that its row is no sale. "Not cancelled" does not."""
    heading = _words_of(column)
    words = "" if "@" in cell else _words_of(cell)
    words = re.sub(_DENIED, "", heading if words in _YES else words)
    for kind, pattern, headings in _SAYINGS:
        match = re.search(headings, heading) and re.search(pattern, words)
        if match:
            return _Saying(kind, match[0])
    return None


def _are_codes(column: str, labels: Collection[str]) -> bool:
    """Whether a status is written as 500 or as X, so that no word tells what it means."""
    are_short = all(re.fullmatch(r"(?i)[a-z]{0,2}-?\d{0,4}", _fold(label)) for label in labels)
    return are_short and bool(labels and re.search(_STATUS_NAME, _words_of(column)))


def _is_free_text(cell: str) -> bool:
    """Then it is no label, and may be private."""
    return len(cell.split()) > 3 or len(cell) > (40 if cell.isascii() else 15)


def _is_rounded_id(text: str) -> bool:
    """By Excel, which keeps 15 digits, or by a program that held it as a float."""
    if re.fullmatch("[1-9][0-9]{15,99}", text):
        return not text[15:].strip("0") or int(text) == int(float(text)) > 2**53
    return bool(re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", text))


class _Clues:
    """What one part of a drop holds that could raise a question. Columns go by their names."""

    def __init__(self, sieve: _Sieve, ids: _PackedTexts) -> None:
        table, plan = sieve.table, sieve.plan
        self.is_export = not all(self._has_own(role, table, plan) for role in _ROLES)
        self.cells: dict[str, _Texts] = {}  # of the columns that are named below
        self.labels: dict[str, set[str]] = {}  # the values of each column that has few
        self.crowded: list[str] = []  # the columns that have more
        self.currencies: list[str] = []
        self.refunds: list[str] = []  # unused money that is named so
        self.cancellations: list[str] = []  # unused dates that are named so
        self.date = self._find_date_column(table, plan)  # its cells are always kept

        kept = [match.column for match in plan.cell_matches]
        for name in table.names_other_than([*plan.roles.values(), *plan.amount.summed]):
            if self._look_at(name, table.column(name), plan):
                kept.append(name)
        for name in plan.money_columns:
            self.currencies += table.currency_of(name)
        self.cells = {name: sieve.keep(name) for name in _distinct(kept + self.currencies)}
        if self.date and self.date not in self.cells:
            self.cells[self.date] = self._keep_dates(self.date, sieve)

        self.addends: dict[str, Sequence[int]] = {}  # if a row's money has several parts
        if len(plan.addends) > 1:
            for name, term in plan.addends.items():
                cents = sieve.money_calculator.minor_units(term, "half-up").values
                self.addends[name] = _compact_ints(cents)
        written = sieve.calculator.read(plan.term_in_file(plan.money_columns[0]), "amount")
        self.has_decimal_marks = written.scale > 0
        self.rounded_ids = self._find_rounded_ids(table, plan, ids)

        self.days: set[int] = set()  # this and the next are filled only under --period
        self.offsets: set[int | None] = set()
        if "date" in plan.roles:
            self._look_at_times(sieve)

    @staticmethod
    def _has_own(role: str, table: _Table, plan: _Plan) -> bool:
        """Whether the file's column of this name is read just as it stands."""
        is_named = _column_key(plan.params["columns"][role]) == _column_key(role)
        is_changed = plan.fill_of(role) or plan.computes(role)
        return is_named and not is_changed and _column_key(role) in table.names

    @staticmethod
    def _find_date_column(table: _Table, plan: _Plan) -> str | None:
        """The one with that role or else, by its name, one that may be the day of the order."""
        column = plan.params["columns"]["date"]
        if table.find(column) or plan.computes(column):
            return column
        for name in table.names.values():
            words = _words_of(name)
            is_named = re.search(_DATE_NAME, words) and not re.search(_OTHER_DATE_NAME, words)
            if is_named and re.search(r"\d", "".join(table.column(name)[:20])):
                return name
        return None

    @staticmethod
    def _keep_dates(column: str, sieve: _Sieve) -> _Texts:
        """Where the run has read them, their days take far less memory than times would."""
        if sieve.plan.roles.get("date") != column:
            return sieve.keep(column)
        days = sieve.calculator.read(sieve.plan.term(column), "day").values
        codes = {day: code for code, day in enumerate(set(days))}
        texts: list[str] = [_TypedDate(text) for text in _day_texts(list(codes))]
        return _CodedTexts(texts, _compact_ints([codes[day] for day in days]))

    def _look_at(self, name: str, cells: list[str], plan: _Plan) -> bool:
        """Whether this unused column could raise a question."""
        if name == self.date:
            return False
        values = set(cells[:200])
        if len(values) <= _MAX_LABELS_IN_COLUMN + 1:
            values = set(cells)
        labels = {value.strip() for value in values} - {""}
        if self._is_refunded_money(name, labels, plan):
            self.refunds.append(name)
            return True
        if labels and re.search(_CANCEL_DATE_NAME, _words_of(name)):
            self.cancellations.append(name)
            return True
        if len(labels) > _MAX_LABELS_IN_COLUMN:
            self.crowded.append(name)
        else:
            self.labels[name] = labels
        if labels and self._is_currency(name, labels, plan):
            self.currencies.append(name)
            return True
        if name not in self.labels:
            return False
        return _are_codes(name, labels) or any(_what_it_says(name, label) for label in labels)

    @staticmethod
    def _is_refunded_money(name: str, labels: set[str], plan: _Plan) -> bool:
        words = _words_of(name)
        if re.search(_NO_MONEY_NAME, words) or not re.search(_REFUND_WORDS, words):
            return False
        cells = sorted(labels - {"0", "1"})
        sign = plan.params["currency_sign"] or _currency_sign_in(cells)
        return len(plan.as_money(cells, sign).faults) < len(cells)

    @staticmethod
    def _is_currency(name: str, labels: set[str], plan: _Plan) -> bool:
        named = plan.params["columns"]["currency"]
        if named != "currency":  # then the user has said which it is, or that none is
            return bool(_column_among(name, [named]))
        if re.search(_CURRENCY_NAME, _words_of(name)):  # but not a rate, or a converted amount
            return not any(re.search(r"\d", label) for label in labels)
        codes = set(_CURRENCIES.split())
        if len(labels & codes) >= max(2, len(labels) / 2):  # beside a "-" or an N/A
            return True
        return {_currency_code(label) for label in labels} <= codes

    @staticmethod
    def _find_rounded_ids(table: _Table, plan: _Plan, ids: _PackedTexts) -> set[int]:
        """The rows whose id or key is made from a number that has lost digits."""
        rounded: set[int] = set()
        for name in [name for term in [plan.order_id, *plan.keys] for name in term.summed]:
            cells = table.column(name)
            sample = cells[:: 1 + len(cells) // 200]
            long = [cell for cell in sample if len(cell) > _SIGNIFICANT_DIGITS and cell.isdigit()]
            # One long id in ten ends in 0 by chance, so they must all look rounded.
            are_rounded = bool(long) and all(_is_rounded_id(cell) for cell in long)
            joined = ids.joined if plan.order_id is plan.term_in_file(name) else "".join(cells)
            if are_rounded or "+" in joined:
                found = (at for at, cell in enumerate(cells) if _is_rounded_id(cell.strip()))
                rounded.update(at for at in found if are_rounded or "+" in cells[at])
        return rounded

    def _look_at_times(self, sieve: _Sieve) -> None:
        plan = sieve.plan
        term = plan.term(plan.roles["date"])
        days = sieve.calculator.read(term, "day")
        self.days = set(days.values)
        if not plan.params["source_timezone"]:
            cells = sieve.calculator.read(term, "text").values
            readable = _without_indexes(sorted(days.faults), cells)
            if plan.params["timezone"]:  # then one offset is enough to show that it is used
                self.offsets = plan.calendar.offsets_in(readable[:1])
            if self.offsets <= {None}:
                self.offsets = plan.calendar.offsets_in(readable)


# ==== 11. Formulas ================================================================================
#
# A row's money, its qty and each filter are formulas over columns, whether the user wrote them
# with --let and --where or with a shorter flag. In come a formula's text and a table. Out goes a
# column of exact values, and the fault of each row that has none.
#
#     amount = -amount if type == "refund" else amount       200.50, REFUND  ->  -200.50
#
# The hard part is trust: a manifest may come from anyone. So a formula is parsed here into a tree
# of terms, and nothing is ever executed. Each kind of term computes a whole column at once, since
# row by row takes 25 times as long.

_MAX_FORMULA_CHARS = 2000
_MAX_FORMULA_NESTING = 50
_MAX_TERM_DEPTH = 200  # through every operator, and every --let that a formula uses
_MAX_COMPUTED_CHARS = 10_000
_MAX_COMPUTED_DIGITS = 1000
_MAX_NAME_CHARS = 1000  # of an id or a shop

# A cell has no type, so whoever uses a term says how to read it.
_Reading = Literal[
    "text",
    "folded",  # text, to be compared
    "test",  # true or false
    "day",
    "amount",  # money, where a blank is a fault
    "number",  # money, where a blank is 0
    "trusting",  # a number, where 4.000 is four and not ambiguous
    "count",  # a number without a currency sign
]


class _Fault(NamedTuple):
    """Why a row has no value."""

    term: _Term
    why: str  # completes the sentence "The cell ..."

    def describe(self, table: _Table, index: int) -> str:
        cells = {name: _clean_text(table.column(name)[index]) for name in self.term.columns}
        shown = ", ".join(f"{name} {_quote(cell)}" for name, cell in cells.items())
        if isinstance(self.term, _ColumnTerm):
            return f"{self.term.name if self.why == _IS_BLANK else shown} {self.why}"
        return f"what is computed from {shown} {self.why}" if shown else f"the formula {self.why}"


class _Computed(NamedTuple):
    """Texts, or numbers that are each their value divided by 10 ** scale. A test gives numbers."""

    values: list[Any]  # a quotient is a Fraction
    faults: dict[int, _Fault]  # by the row's index
    scale: int = 0
    is_text: bool = False

    def blaming(self, term: _Term, faults: Mapping[int, str]) -> _Computed:
        """With these faults too, in rows that have none yet."""
        blamed = {index: _Fault(term, why) for index, why in faults.items()}
        return _Computed(self.values, blamed | self.faults, self.scale, self.is_text)

    def read_as(self, numbers: _Numbers, term: _Term) -> _Computed:
        """The numbers that were made of this column, with the faults of both."""
        return _Computed(numbers.values, self.faults, numbers.scale).blaming(term, numbers.faults)

    def at_scale(self, scale: int) -> list[Any]:
        return _times(self.values, 10 ** (scale - self.scale))

    def rescaled(self, scale: int, rounding: str | None, term: _Term, why: str = "") -> _Computed:
        numbers = _Numbers(self.values, self.scale, {})
        return self.read_as(numbers.rescaled(scale, rounding, why), term)

    def combined(self, operator: _Operator, other: _Computed) -> _Computed:
        """A sum, a difference or a comparison, which need one scale."""
        scale = max(self.scale, other.scale)
        values = list(map(operator, self.at_scale(scale), other.at_scale(scale)))
        return _Computed(values, other.faults | self.faults, scale)

    def as_texts(self, term: _Term) -> _Computed:
        # A quotient's decimals have ended after 99 more, or never do. Other numbers get one more,
        # so that each has a point at which the stripping of zeros stops.
        has_quotient = any(value % 1 for value in self.values)
        scale = self.scale + (99 if has_quotient else 1)
        values = self.at_scale(scale)

        def spell(value: Any) -> str:
            digits = _money(int(value), scale).replace(",", "")
            return _TypedNumber(digits.rstrip("0").removesuffix("."))

        endless = {at: "has no end to its decimals" for at, value in enumerate(values) if value % 1}
        texts = _Computed(_convert_cached(spell, values), self.faults, is_text=True)
        return texts.blaming(term, endless)

    def within(self, digits: int, term: _Term) -> _Computed:
        """A chain of --let could square a number until it fills the memory."""
        if term.depth < 5:  # too few steps to grow that far
            return self
        bound = 10**digits
        is_too_fine = self.scale > digits
        too_long = [
            index
            for index, value in enumerate(self.values)
            if is_too_fine or abs(value.numerator) >= bound or value.denominator >= bound
        ]
        values = _with_values_at(too_long, 0, self.values)
        within = _Computed(values, self.faults, 0 if is_too_fine else self.scale)
        return within.blaming(term, _longer_than(digits, too_long, "digits"))


def _longer_than(limit: int, indexes: list[int], unit: str = "characters") -> dict[int, str]:
    return dict.fromkeys(indexes, f"is longer than the limit of {limit:,} {unit}")


class _Calculator:
    """Computes terms on one table, and each only once."""

    def __init__(self, table: _Table, plan: _Plan, is_first: bool = True) -> None:
        self.table = table
        self.plan = plan
        self.is_first = is_first  # what first() says of every row, until `first_rows` is set
        self.first_rows: list[bool] | None = None
        self.known: dict[tuple[_Term, _Reading], _Computed] = {}
        self.unsortable: dict[int, str] = {}  # dates such as 03/05/2026 that met < or >, by row

    def read(self, term: _Term, reading: _Reading) -> _Computed:
        if (term, reading) not in self.known:
            column = term.compute(self, reading)
            wants_text = reading in ("text", "folded", "day") and not isinstance(term, _IfTerm)
            if wants_text and not column.is_text:
                column = column.as_texts(term)
            if column.is_text and reading != "text":
                column = self._convert(column, term, reading)
            self.known[term, reading] = column
        return self.known[term, reading]

    def name(self, term: _Term) -> _Computed:
        """An id or a shop, which may be neither blank nor endless."""
        cells = self.read(term, "text")
        texts = cells.values
        faults = {}
        joined = "\0".join(texts) + "\0"
        if _may_be_longer(_MAX_NAME_CHARS, joined, "\0"):
            too_long = [at for at, text in enumerate(texts) if len(text.strip()) > _MAX_NAME_CHARS]
            faults = _longer_than(_MAX_NAME_CHARS, too_long)
            texts = _with_values_at(too_long, "?", texts)
        texts = _clean_texts(texts, joined)
        if not all(texts):
            faults |= dict.fromkeys(_indexes_of({""}, texts), _IS_BLANK)
        return _Computed(texts, cells.faults, is_text=True).blaming(term, faults)

    def minor_units(self, term: _Term, rounding: str | None) -> _Computed:
        decimals = self.plan.params["decimals"]
        why = f"is finer than the minor unit ({decimals} decimals); see --round and --decimals"
        money = self.read(term, "amount").rescaled(decimals, rounding, term, why)
        return money.within(900, term)

    def _convert(self, texts: _Computed, term: _Term, reading: _Reading) -> _Computed:
        cells = texts.values
        money = self.plan.money_notation
        if reading == "folded":
            return _Computed(_convert_cached(_fold, cells), texts.faults)
        if reading == "day":
            return texts.read_as(self.plan.calendar.read_column(cells), term)
        if reading == "count":
            return texts.read_as(self.plan.count_notation.read_column(cells), term)
        if reading == "amount":
            return texts.read_as(money.read_column(cells), term)

        if reading == "number":
            numbers = self.read(term, "amount")
        else:
            numbers = texts.read_as(_Notation(money.mark, money.sign).read_column(cells), term)
        faults = {at: fault for at, fault in numbers.faults.items() if fault.why != _IS_BLANK}
        if reading == "test":  # text that is no number is true, but for a sheet's or JSON's false
            true = [at for at in faults if _fold(cells[at]) != "false"]
            return _Computed(_with_values_at(true, 1, numbers.values), texts.faults)
        return _Computed(numbers.values, faults, numbers.scale)


# ---- The kinds of term ---------------------------------------------------------------------------

_Operator = Callable[[Any, Any], Any]


class _Term:
    """A step of a formula. What it knows of its parts is gathered once, since --lets share them."""

    kind = (
        "number"  # how it compares: as a "number", as a "text", or as a "cell" that may be either
    )

    def __init__(self, *parts: _Term, figures: Sequence[_Term] | None = None) -> None:
        """`figures` are the parts that reach the result, where others only steer it."""
        figures = parts if figures is None else figures
        self.parts = parts
        self.depth: int = 1 + max((part.depth for part in parts), default=0)
        self.uses_first: bool = any(part.uses_first for part in parts)
        self.uses_qty: bool = any(part.uses_qty for part in parts)
        self.needs_orders: bool = any(part.needs_orders for part in parts)
        self.columns: list[str] = _distinct(name for part in parts for name in part.columns)
        self.texts: list[str] = _distinct(text for part in parts for text in part.texts)
        self.summed: list[str] = _distinct(name for part in figures for name in part.summed)
        # Pairs of groups of columns that multiply each other.
        self.products: list[_Product] = _distinct(one for part in figures for one in part.products)

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        """As texts or as numbers, whichever comes naturally. The calculator converts it."""
        raise NotImplementedError

    def factors_of(self, column: str) -> set[str]:
        return {other for own, others in self.products if column in own for other in others}

    def negated(self) -> _Term:
        return _IfTerm(self, _NumberTerm(0), _NumberTerm(1))


_Product = tuple[frozenset[str], frozenset[str]]


class _ColumnTerm(_Term):
    kind = "cell"

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.columns = self.summed = [name]

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        cells = _Computed(calculator.table.column(self.name), {}, is_text=True)
        return cells.blaming(self, calculator.table.faults_in(self.name))


class _TextTerm(_Term):
    kind = "text"

    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text
        self.texts = [text]

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        return _Computed([self.text] * len(calculator.table.lines), {}, is_text=True)


class _NumberTerm(_Term):
    def __init__(self, value: int, scale: int = 0) -> None:
        super().__init__()
        self.value = value
        self.scale = scale

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        return _Computed([self.value] * len(calculator.table.lines), {}, self.scale)


class _FirstTerm(_Term):
    def __init__(self) -> None:
        super().__init__()
        self.uses_first = self.needs_orders = True

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        size = len(calculator.table.lines)
        return _Computed(calculator.first_rows or [calculator.is_first] * size, {})


class _IfTerm(_Term):
    """Both branches are computed, but only the one that is taken can make a row bad."""

    def __init__(self, test: _Term, yes: _Term, no: _Term) -> None:
        super().__init__(test, yes, no, figures=[yes, no])
        self.kind = min(yes.kind, no.kind, key=["number", "cell", "text"].index)

    @staticmethod
    def chain(word: str, terms: list[_Term]) -> _Term:
        """Joined by "or" or "and": `a or b` is `a if a else b`. Halving keeps a chain shallow."""
        if len(terms) == 1:
            return terms[0]
        half = len(terms) // 2
        left, right = _IfTerm.chain(word, terms[:half]), _IfTerm.chain(word, terms[half:])
        return _IfTerm(left, left, right) if word == "or" else _IfTerm(left, right, left)

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        test = calculator.read(self.parts[0], "test")
        yes, no = (calculator.read(part, reading) for part in self.parts[1:])
        scale = max(yes.scale, no.scale)
        rows = zip(test.values, yes.at_scale(scale), no.at_scale(scale), strict=True)
        values = [one if holds else other for holds, one, other in rows]
        faults = {index: fault for index, fault in yes.faults.items() if test.values[index]}
        faults |= {index: fault for index, fault in no.faults.items() if not test.values[index]}
        return _Computed(values, faults | test.faults, scale, yes.is_text)


class _ArithmeticTerm(_Term):
    QUOTIENT_SCALE = 19  # finer than any currency, so that a quotient is always checked for a rest

    def __init__(self, operator: _Operator, left: _Term, right: _Term) -> None:
        super().__init__(left, right, figures=[left] if operator is truediv else None)
        self.operator = operator
        if operator is mul:
            self.products += permutations([frozenset(left.summed), frozenset(right.summed)], 2)

    @staticmethod
    def signed(operator: _Operator, term: _Term) -> _Term:
        """+term or -term, in which a blank is 0."""
        return _ArithmeticTerm(operator, _NumberTerm(0), term)

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        how: _Reading = "trusting" if reading == "trusting" else "number"
        left, right = (calculator.read(part, how) for part in self.parts)
        if self.operator is truediv:
            result = self._divide(left, right)
        elif self.operator is mul:
            values = list(map(mul, left.values, right.values))
            result = _Computed(values, right.faults | left.faults, left.scale + right.scale)
        else:
            result = left.combined(self.operator, right)
        return result.within(_MAX_COMPUTED_DIGITS, self)

    def _divide(self, left: _Computed, right: _Computed) -> _Computed:
        from fractions import Fraction

        zeros = dict.fromkeys(_indexes_of({0}, right.values), "is a division by 0")
        dividends = _times(left.values, 10 ** (right.scale + self.QUOTIENT_SCALE))
        values = list(map(Fraction, dividends, _with_values_at(zeros, 1, right.values)))
        quotients = _Computed(values, right.faults | left.faults, left.scale + self.QUOTIENT_SCALE)
        return quotients.blaming(self, zeros)


class _ComparisonTerm(_Term):
    """With a text it compares texts, and with a number numbers. Two cells may be either."""

    def __init__(self, operator: _Operator, left: _Term, right: _Term) -> None:
        super().__init__(left, right, figures=[])
        self.operator = operator
        self.as_texts: Sequence[_Term] = self.parts
        quoted = [part.text for part in self.parts if isinstance(part, _TextTerm)]
        any_date = f"{_DATE_YEAR_FIRST}|{_DATE_YEAR_LAST}"
        if operator not in (eq, ne) and all(re.match(any_date, text) for text in quoted):
            self.as_texts = [_SortableTerm(part, is_a_date=bool(quoted)) for part in self.parts]

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        def compare(how: _Reading) -> _Computed:
            sides = self.as_texts if how == "folded" else self.parts
            left, right = (calculator.read(side, how) for side in sides)
            verdicts = left.combined(self.operator, right)
            return _Computed(verdicts.values, verdicts.faults)

        kinds = {part.kind for part in self.parts}
        if "text" in kinds:
            return compare("folded")
        result = compare("trusting" if reading == "trusting" else "number")
        if "number" not in kinds and result.faults:
            as_texts = compare("folded")
            for index in compare("trusting").faults.keys() - as_texts.faults:
                result.values[index] = as_texts.values[index]
                result.faults.pop(index, None)
        return result


class _SortableTerm(_Term):
    """A text whose date is respelt, since as texts 2026/2/5 would come after 2026-03-01."""

    kind = "text"

    def __init__(self, term: _Term, is_a_date: bool) -> None:
        super().__init__(term)
        self.is_a_date = is_a_date  # or else it may be any text

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        cells = calculator.read(self.parts[0], "folded")
        dates = _convert_cached(_with_iso_date, cells.values)
        faults = {}
        for index in list(_indexes_of({None}, dates)):
            dates[index] = text = cells.values[index]
            if re.match(_DATE_YEAR_LAST, text):
                calculator.unsortable.setdefault(index, text)
            elif self.is_a_date:
                faults[index] = "is no date, but is compared with one"
        return _Computed(dates, cells.faults, is_text=True).blaming(self.parts[0], faults)


class _AmongTerm(_Term):
    """Whether a cell is among some texts, or is not. Each distinct cell is judged once."""

    def __init__(self, term: _Term, choices: list[str], is_wanted: bool = True) -> None:
        super().__init__(term, figures=[])
        self.choices = choices
        self.is_wanted = is_wanted
        self.texts += choices

    def negated(self) -> _Term:
        return _AmongTerm(self.parts[0], self.choices, not self.is_wanted)

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        cells = calculator.read(self.parts[0], "text")
        choices = {_fold(text) for text in self.choices}
        verdicts = {cell: (_fold(cell) in choices) == self.is_wanted for cell in set(cells.values)}
        return _Computed([verdicts[cell] for cell in cells.values], cells.faults)


class _OutsideTerm(_Term):
    """Whether a date lies outside the period."""

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        days = calculator.read(self.parts[0], "day")
        period = cast(_Days, calculator.plan.period)
        verdicts = {day: day and not period.holds(day) for day in set(days.values)}
        return _Computed([verdicts[day] for day in days.values], days.faults)


class _RoundTerm(_Term):
    def __init__(self, term: _Term, digits: int) -> None:
        super().__init__(term)
        self.digits = digits

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        rounding = calculator.plan.params["round"] or "half-up"
        rounded = calculator.read(self.parts[0], "trusting").rescaled(self.digits, rounding, self)
        return rounded.rescaled(max(self.digits, 0), None, self)


class _QtyTerm(_Term):
    """A row's qty, which must be whole."""

    def __init__(self, term: _Term) -> None:
        super().__init__(term)
        self.uses_qty = True

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        (part,) = self.parts
        whole = calculator.read(part, "count").rescaled(0, None, part, "is not a whole number")
        return whole.within(90, part)


class _PriceTerm(_Term):
    """A factor that must not be blank."""

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        return calculator.read(self.parts[0], "amount")


class _JoinTerm(_Term):
    kind = "cell"

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        columns = []
        faults: dict[int, _Fault] = {}
        for part in self.parts:
            cells = calculator.read(part, "text")
            columns.append(cells.values if part.kind == "text" else _clean_texts(cells.values))
            faults |= cells.faults
        rows = list(zip(*columns, strict=True))
        too_long = [at for at, row in enumerate(rows) if sum(map(len, row)) > _MAX_COMPUTED_CHARS]
        texts = ["".join(row) for row in _with_values_at(too_long, (), rows)]
        joined = _Computed(texts, faults, is_text=True)
        return joined.blaming(self, _longer_than(_MAX_COMPUTED_CHARS, too_long))


class _FindTerm(_Term):
    kind = "cell"

    def __init__(self, pattern: _Pattern, term: _Term) -> None:
        super().__init__(term)
        self.pattern = pattern

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        cells = calculator.read(self.parts[0], "text")
        texts = _clean_texts(cells.values)
        found = self.pattern.search_each(self.pattern.find_first, texts)
        if reading == "test":
            return _Computed([found[text] is not None for text in texts], cells.faults)
        return _Computed([found[text] or "" for text in texts], cells.faults, is_text=True)


class _FillTerm(_Term):
    """A column that --let makes and --fill completes."""

    kind = "cell"

    def __init__(self, term: _Term, column: str, fill: str) -> None:
        super().__init__(term)
        self.column = column
        self.fill = fill
        self.needs_orders |= fill == "{order}"

    def compute(self, calculator: _Calculator, reading: _Reading) -> _Computed:
        cells = calculator.read(self.parts[0], "text")
        if calculator.table.find(self.column):  # then the fill came first
            return cells
        texts = _Filler(calculator.table, calculator.plan).fill(cells.values, self.fill)
        return _Computed(texts, cells.faults, is_text=True)


# ---- Text to terms -------------------------------------------------------------------------------

_FORMULA_TOKEN = r"""(?x)
      (?P<text> "[^"]*" | '[^']*' )
    | (?P<column> `[^`]+` )
    | (?P<number> (?: [0-9]*\.[0-9]+ | [0-9]+\.? ) (?!\w) )
    | (?P<name> (?!\d) \w+ )
    | (?P<sign> [=!<>]= | \S )
"""
_COMPARISONS = {"==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}
_OPERATORS = {"+": add, "-": sub, "*": mul, "/": truediv}


class _FormulaParser:
    """Each method reads one level of Python's precedence, from the loosest to the tightest.

    `term_of` gives the term that a column's name stands for.
    """

    def __init__(self, flag: str, text: str, term_of: Callable[[str], _Term]) -> None:
        self.flag = flag
        self.text = _clean_text(text)
        self.term_of = term_of
        if len(self.text) > _MAX_FORMULA_CHARS:
            raise self._error(f"it is over the limit of {_MAX_FORMULA_CHARS:,} characters")
        self.tokens = list(re.finditer(_FORMULA_TOKEN, self.text))[::-1]  # the next is last
        self.nesting = 0

    def parse(self) -> _Term:
        term = self._choice()
        if self.tokens:
            raise self._unexpected()
        if term.depth > _MAX_TERM_DEPTH:
            raise self._error(f"with the --lets that it uses, it has over {_MAX_TERM_DEPTH} steps")
        return term

    def _error(self, cause: str) -> LineageError:
        return _usage_error(f"{self.flag} {_quote(self.text)}: {cause}. Allowed: {_FORMULA_HELP}")

    def _unexpected(self, token: re.Match[str] | None = None) -> LineageError:
        if not token and not self.tokens:
            return self._error("it ends too early")
        token = token or self.tokens[-1]
        return self._error(f"{_quote(token[0])} at character {token.start() + 1} is not allowed")

    def _take(self, *words: str) -> str:
        """The next token, if it is one of these."""
        return self.tokens.pop()[0] if self.tokens and self.tokens[-1][0] in words else ""

    def _expect(self, word: str) -> None:
        if not self._take(word):
            raise self._unexpected()

    def _nested(self, read: Callable[[], _T]) -> _T:
        self.nesting += 1
        if self.nesting > _MAX_FORMULA_NESTING:
            raise self._error(f"it is over the limit of {_MAX_FORMULA_NESTING} levels")
        inner = read()
        self.nesting -= 1
        return inner

    def _choice(self) -> _Term:
        yes = self._either()
        if not self._take("if"):
            return yes
        test = self._either()
        self._expect("else")
        return _IfTerm(test, yes, self._nested(self._choice))

    def _either(self) -> _Term:
        """`and` binds more tightly than `or`."""
        groups = [[self._negation()]]
        while word := self._take("or", "and"):
            if word == "or":
                groups.append([])
            groups[-1].append(self._negation())
        return _IfTerm.chain("or", [_IfTerm.chain("and", group) for group in groups])

    def _negation(self) -> _Term:
        return self._nested(self._negation).negated() if self._take("not") else self._comparison()

    def _comparison(self) -> _Term:
        """`a < b < c` is `a < b and b < c`."""
        left = self._sum()
        tests = []
        while word := self._take(*_COMPARISONS):
            right = self._sum()
            tests.append(self._compare(word, left, right))
            left = right
        if self._take("not"):
            self._expect("in")
            tests.append(self._membership(left).negated())
        elif self._take("in"):
            tests.append(self._membership(left))
        return _IfTerm.chain("and", tests) if tests else left

    @staticmethod
    def _compare(word: str, left: _Term, right: _Term) -> _Term:
        if word in ("==", "!=") and isinstance(right, _TextTerm):
            return _AmongTerm(left, [right.text], is_wanted=word == "==")
        return _ComparisonTerm(_COMPARISONS[word], left, right)

    def _membership(self, term: _Term) -> _Term:
        self._expect("(")
        choices = self._nested(self._items)
        texts = [choice.text for choice in choices if isinstance(choice, _TextTerm)]
        if len(texts) == len(choices):
            return _AmongTerm(term, texts)
        return _IfTerm.chain("or", [self._compare("==", term, choice) for choice in choices])

    def _items(self) -> list[_Term]:
        """Up to the closing bracket."""
        items = []
        while not self._take(")"):
            items.append(self._choice())
            if not self._take(","):
                self._expect(")")
                break
        return items

    def _sum(self) -> _Term:
        term = self._product()
        while word := self._take("+", "-"):
            term = self._arithmetic(word, term, self._product())
        return term

    def _product(self) -> _Term:
        term = self._operand()
        while word := self._take("*", "/"):
            term = self._arithmetic(word, term, self._operand())
        return term

    def _arithmetic(self, word: str, left: _Term, right: _Term) -> _Term:
        if isinstance(left, _TextTerm) or isinstance(right, _TextTerm):
            raise self._error(f"{word} is not allowed on a text in quotes")
        return _ArithmeticTerm(_OPERATORS[word], left, right)

    def _operand(self) -> _Term:
        from keyword import iskeyword

        if word := self._take("+", "-"):
            return _ArithmeticTerm.signed(_OPERATORS[word], self._nested(self._operand))
        if self._take("("):
            term = self._nested(self._choice)
            self._expect(")")
            return term
        if not self.tokens or self.tokens[-1]["sign"] or iskeyword(self.tokens[-1][0]):
            raise self._unexpected()
        token = self.tokens.pop()
        if token["text"]:
            return _TextTerm(token[0][1:-1])
        if token["number"]:
            return self._number(token)
        if token["column"]:
            return self.term_of(token[0][1:-1].strip())
        if self._take("("):
            return self._call(token, self._nested(self._items))
        return self.term_of(token[0])

    def _number(self, token: re.Match[str]) -> _Term:
        try:
            return _NumberTerm(*_Notation().read(token[0]))
        except ValueError as error:
            raise self._error(f"{_quote(token[0])} {error}") from None

    def _call(self, token: re.Match[str], parts: list[_Term]) -> _Term:
        name = token[0]
        if name == "first" and not parts:
            return _FirstTerm()
        if name == "join" and parts:
            return _JoinTerm(*parts)
        if name == "abs" and len(parts) == 1:
            plus, minus = (_ArithmeticTerm.signed(sign, parts[0]) for sign in (add, sub))
            return _IfTerm(_ComparisonTerm(lt, plus, _NumberTerm(0)), minus, plus)
        if name == "find" and len(parts) == 2 and isinstance(parts[0], _TextTerm):
            return _FindTerm(_Pattern(self.flag, parts[0].text), parts[1])
        if name == "round" and len(parts) in (1, 2):
            digits = self._small_integer(parts[1]) if len(parts) == 2 else 0
            if digits is not None:
                return _RoundTerm(parts[0], digits)
        raise self._error(f"this call of {name}, at character {token.start() + 1}, is not allowed")

    @staticmethod
    def _small_integer(term: _Term) -> int | None:
        """If it is written as one from -18 to 18."""
        sign = 1
        if isinstance(term, _ArithmeticTerm) and term.operator is sub:
            zero, term = term.parts
            sign = -1 if isinstance(zero, _NumberTerm) and not zero.value else 0
        if sign and isinstance(term, _NumberTerm) and term.value <= 18 and not term.scale:
            return sign * term.value
        return None


# ---- Patterns that the user wrote ----------------------------------------------------------------

_MAX_PATTERN_SECONDS = 5
# Only a signal interrupts `re`, and signals belong to the program. So the command line sets this.
_PATTERNS_ARE_TIMED = ContextVar("timed", default=False)


class _Pattern:
    """That of find() or --match. It is stopped if it sticks, as `(a+)+$` can for years."""

    def __init__(self, flag: str, text: str) -> None:
        try:
            self.regex = re.compile(text, re.IGNORECASE)
        except (re.error, OverflowError, RecursionError) as error:
            cause = f"{flag}: the pattern {_quote(text)} is not valid: {error}"
            raise _usage_error(cause) from None

    def find_first(self, text: str) -> str | None:
        match = self.regex.search(text)
        return self._group_or_whole(match) if match else None

    def find_all(self, text: str) -> list[str]:
        found = [self._group_or_whole(match) for match in self.regex.finditer(text)]
        return [text for text in found if text]

    @staticmethod
    def _group_or_whole(match: re.Match[str]) -> str:
        return next((group for group in match.groups() if group), match[0])

    def search_each(self, search: Callable[[str], _T], cells: list[str]) -> dict[str, _T]:
        """What a search with this pattern gives for each distinct cell."""
        found: dict[str, _T] = {}
        cell = ""
        seconds = 0  # spent on that cell
        overtime = 0.0  # spent on all cells, beyond what so many characters may take

        def count_second() -> None:
            nonlocal seconds, overtime
            seconds += 1
            overtime += 1
            if max(seconds, overtime + 0.5) >= _MAX_PATTERN_SECONDS - 1:  # and one to start and end
                raise self._too_slow(cell)

        with self._each_second(count_second):
            for cell in _distinct(cells):
                seconds = 0
                overtime -= len(cell) / 50_000
                found[cell] = search(cell)
        return found

    def _too_slow(self, cell: str) -> LineageError:
        cause = (
            f"the pattern {_quote(self.regex.pattern)} is too slow: it was stopped after "
            f"some seconds, at a cell of {_plural(len(cell), 'character')}"
        )
        return _cannot_run("limit", cause)

    @staticmethod
    @contextmanager
    def _each_second(call: Callable[[], None]) -> Iterator[None]:
        """Of the processor's time."""
        import signal

        with ExitStack() as undo:
            if _PATTERNS_ARE_TIMED.get() and hasattr(signal, "setitimer") and _is_main_thread():
                handler = signal.signal(signal.SIGVTALRM, lambda number, frame: call())
                undo.callback(signal.signal, signal.SIGVTALRM, handler)
                signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
                undo.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
            yield


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


# ---- What --fill offers for a blank cell ---------------------------------------------------------


class _Filler:
    """Each word offers a value for every row of a table, which is taken where the cell is blank."""

    def __init__(self, table: _Table, plan: _Plan) -> None:
        self.table = table
        self.plan = plan

    def fill(self, cells: list[str], value: str) -> list[str]:
        offers = _FILL_WORDS[value](self, cells) if value in _FILL_WORDS else repeat(value)
        return [cell if cell.strip() else offer for cell, offer in zip(cells, offers, strict=False)]

    def places(self, cells: list[str]) -> Iterable[str]:
        file = self.table.file
        return (f"{file}:{line}" for line in self.table.lines)

    def file_name(self, cells: list[str]) -> Iterable[str]:
        stem, _ = os.path.splitext(_strip_gz(self.table.file).split("/")[-1])
        return repeat(stem)

    def folder_name(self, cells: list[str]) -> Iterable[str]:
        return repeat(_own_name(self.table.file).split("/")[-2])

    def values_above(self, cells: list[str]) -> Iterable[str]:
        # A broken line may have held a new value, so none is carried past it.
        after_broken = {bisect_left(self.table.lines, line) for line in self.table.broken}
        above = ""
        for index, cell in enumerate(cells):
            if cell.strip() or index in after_broken:
                above = cell
            yield above

    def values_of_order(self, cells: list[str]) -> Iterable[str]:
        calculator = _Calculator(self.table, self.plan)
        orders = calculator.name(self.plan.order_id).values
        if "shop" in self.plan.roles_of_an_order:
            shops = calculator.name(self.plan.shop).values
            orders = [order and (order, shop) for order, shop in zip(orders, shops, strict=True)]
        firsts = {"": ""}  # rows with no id are not one order
        return [firsts.setdefault(order, cell) for order, cell in zip(orders, cells, strict=True)]

    def hashes_of_contents(self, cells: list[str]) -> Iterable[str]:
        """Hashed, since the cells may be private."""
        ranks: Counter[str] = Counter()
        for content in self.contents():
            ranks[content] += 1
            yield f"{_sha256(content.encode())[:16]}-{ranks[content]}"

    def contents(self) -> list[str]:
        """A text for each row that is the same in any drop, whatever the order of its columns."""
        table = self.table
        columns = [[""] * len(table.lines)]
        for key, name in sorted(table.names.items()):
            cells = _clean_texts(table.cells(key))
            if self.plan.fill_of(name) == "{row}":
                cells = ["" if cell.startswith(f"{table.file}:") else cell for cell in cells]
            columns.append([cell and f"{key}={cell}" for cell in cells])
        return ["\0".join(filter(None, cells)) for cells in zip(*columns, strict=True)]


_FILL_WORDS = {
    "{row}": _Filler.places,
    "{file}": _Filler.file_name,
    "{folder}": _Filler.folder_name,
    "{above}": _Filler.values_above,
    "{order}": _Filler.values_of_order,
    "{cells}": _Filler.hashes_of_contents,
}
_COPYING_WORDS = ("{above}", "{order}")
_NAMING_WORDS = ("{row}", "{file}", "{folder}")


# ==== 12. Contract files ==========================================================================
#
# A contract may be TOML, JSON, YAML or an Iceberg table. In comes its path, and out goes the one
# form in which params record it.
#
#     nullable: no   (YAML)      "required": true   (Iceberg)      ->   {"nullable": false}
#
# The hard part is YAML, which the standard library lacks. A small part of it is read here, and all
# else is refused with its line. A scalar gets the type that its key calls for, so NO stays text.


def _load_contract(given: _Path) -> dict[str, Any]:
    """From a file, an earlier run's manifest, or an Iceberg table."""
    path = _contract_path(given)
    contract = _load_document(path, "contract", _parser_for_contract(path))
    may_be_table = "format-version" in contract or "manifest_version" in contract
    try:
        if not contract:
            raise ValueError("is empty, so it would let every change pass")
        if "format-version" in contract:
            contract = _IcebergTable(contract).contract()
        elif "manifest_version" in contract:
            contract = contract["params"]["contract"]
        _check_contract(contract, may_be_table)
    except (LookupError, TypeError, AttributeError, RecursionError, json.JSONDecodeError) as error:
        raise _bad_contract(f"holds no readable schema ({error!r})", path) from None
    except ValueError as error:
        raise _bad_contract(str(error), path) from None
    return contract


def _bad_contract(cause: str, path: str) -> LineageError:
    return _cannot_run("bad_contract", cause, path)


def _parser_for_contract(path: str) -> Callable[[str], Any]:
    """Each leaves fractions and dates as text, which is how params holds them."""
    name = path.lower()
    if name.endswith(".toml"):
        return _parse_toml
    if name.endswith((".yml", ".yaml")):
        return lambda text: _type_yaml(_YamlReader(text).read_document())
    start = _read_start(path, 50) if os.path.isfile(path) else b""
    if name.endswith((".json", ".json.gz")) or re.match(rb'\s*{\s+"manifest_version":', start):
        decoder = json.JSONDecoder(
            parse_float=str, parse_constant=str, object_pairs_hook=_unique_keys
        )
        return decoder.decode
    raise _bad_contract("is no contract: use .toml, .yml, .yaml, .json or an Iceberg table", path)


def _parse_toml(text: str) -> Any:
    import tomllib

    content = tomllib.loads(text, parse_float=lambda number: number.replace("_", ""))
    return json.loads(json.dumps(content, default=lambda date: date.isoformat()))


def _check_contract(contract: _Json, may_be_table: bool) -> None:
    """A ValueError names its first fault. A table's may have more types than a file's."""
    for fault in _shape_errors(contract, _Contract, closed=True):
        raise ValueError(fault)
    for group in ("required_columns", "optional_columns"):
        for index, field in enumerate(contract.get(group, [])):
            _check_field(field, f"{group}[{index}]", may_be_table, is_optional=False)

    keys = [key for field in _contract_fields(contract) for key in _field_keys(field)]
    names = _table_field_names(contract) or keys  # a table may have both ship_to and shipTo
    for name, times in Counter(names).items():
        if times > 1:
            raise ValueError(f"the name or alias {_quote(name)} belongs to two columns")
    limits = contract.get("row_count", {})
    if limits.get("daily_min", 0) > limits.get("daily_max", sys.maxsize):
        raise ValueError("row_count.daily_min is above daily_max")


def _check_field(field: _Field, path: str, may_be_table: bool, is_optional: bool) -> None:
    """`is_optional` says that a field around this one may be null."""
    for fault in _shape_errors(field, _Field if may_be_table else _FileField, path, closed=True):
        raise ValueError(fault)
    kind = _field_type(field)
    is_optional = is_optional or field.get("nullable", False) or "default" in field
    unfit = f"{path}.type: {field['name']} has the type {_quote(kind)}, which is not supported"
    if not may_be_table and kind not in _FILE_TYPES:
        raise ValueError(f"{unfit} (use {', '.join(_FILE_TYPES)})")
    if not is_optional and not _is_supported_type(kind):
        raise ValueError(unfit)

    parts = field.get("fields", [])
    if len(parts) != len(_PART_NAMES.get(kind, parts)) or path.count(".") > _MAX_DEPTH:
        raise ValueError(f"{path}.fields does not describe a {kind} within {_MAX_DEPTH} levels")
    for index, part in enumerate(parts):
        _check_field(part, f"{path}.fields[{index}]", may_be_table, is_optional)
    try:
        _check_rules(field, kind)
    except ValueError as error:
        raise ValueError(f"{path}.{error}") from None


def _check_rules(field: _Field, kind: str) -> None:
    if not field["name"].strip():
        raise ValueError("name is blank")
    _rule_values(field, "allowed")
    low, high = _rule_values(field, "min"), _rule_values(field, "max")
    if (low or high) and kind in ("string", "boolean"):
        raise ValueError("min and max need a type with an order")
    if high and low > high:
        raise ValueError("min must not be above max")
    ends = _rule_values(field, "median")
    is_range = kind.startswith(_NUMERIC_TYPES) and len(ends) == 2 and ends == sorted(ends)
    if "median" in field and not is_range:
        raise ValueError("median must be [low, high], on a number")
    if not all(0 <= rate <= 1 for rate in _rule_values(field, "max_null_rate")):
        raise ValueError("max_null_rate must be from 0 to 1")
    if "default" in field:
        _, misfits = _Caster().cast_cell(_ABSENT, field)
        for misfit in misfits:
            raise ValueError(f"default: {misfit.column} {misfit.cell} {misfit.cause}")


# ---- YAML: the part of it that contracts use -----------------------------------------------------

# Its tokens, as verbose patterns in which ^ and $ are the ends of a line.
_YAML_LINE_END = r"[ \t]* (?: \# .* )? $"
_YAML_TO_NEXT_WORD = rf"(?: {_YAML_LINE_END} \n? )* [ ]*"
_YAML_AFTER_MARKER = r"[^\S\n]* (?: [ ]\# .* )? $"
_YAML_QUOTED = r""" " (?: [^"\\] | \\[\s\S] )* " | ' (?: [^'] | '' )* ' """
# A plain scalar starts with none of YAML's signs, unless a word goes on from a dash or the like.
_YAML_PLAIN_START = r""" (?: [^-?:,\[\]{}\#&*!|>'"%@`\s] | [-?:] (?= [^\s,\[\]{}] ) ) """
_YAML_KEY = rf"""
    ( (?: " (?: [^"\\\n] | \\. )* " | ' (?: [^'\n] | '' )* ' ) [ \t]*
    | {_YAML_PLAIN_START} (?: [^\#\n] | (?<= \S ) \# )*? )
    : (?= [ \t] | $ ) [ \t]*
"""
_YAML_SCALAR = rf"""{_YAML_QUOTED}
    | {_YAML_PLAIN_START} (?: [^:\#] | : (?= [^ \t\n] ) | (?<! [ \t\n] ) \# )* (?<! [ \t\n] )
"""
_YAML_ITEM = rf"""{_YAML_QUOTED}
    | {_YAML_PLAIN_START} (?: [^,:\#\[\]{{}}] | : (?! [\s,\]] ) | (?<= \S ) \# )* (?<! \s )
"""
_YAML_BETWEEN_ITEMS = r"(?: \s+ (?: \# .* )? )*"

# What does not stand for itself in a scalar, by its quote.
_YAML_BLANKS = r"[ \t\n]+"
_YAML_SPECIALS = {
    "'": rf"{_YAML_BLANKS}|''",
    '"': rf"{_YAML_BLANKS}|\\(x[0-9a-fA-F]{{2}}|u[0-9a-fA-F]{{4}}|U[0-9a-fA-F]{{8}}|\n[ \t\n]*|.)",
}
_YAML_ESCAPES = dict(
    zip('0abt\tnvfre "/\\N_LP', '\0\a\b\t\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029', strict=True)
)
_YAML_NULLS = ("null", "Null", "NULL", "~")
_YAML_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _YamlError(ValueError):
    def __init__(self, what: str, lineno: int) -> None:
        super().__init__(f"{what} is outside the YAML that is read")
        self.lineno = lineno


class _Unquoted(str):
    """A YAML scalar that gets the type which its key calls for."""


def _type_yaml(node: Any, key: str = "", column_type: str = "string") -> Any:
    """Each unquoted scalar gets the type that its key calls for. A null is as good as absent."""
    if isinstance(node, dict):
        node = {name: item for name, item in node.items() if item is not None}
        column_type = str(_field_type(cast(_Field, node)))
        return {name: _type_yaml(item, name, column_type) for name, item in node.items()}
    if isinstance(node, list):
        items = [item for item in node if item is not None or key != "allowed"]
        return [_type_yaml(item, key, column_type) for item in items]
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
    """Takes token after token. Each `parent` is the column of the key or dash that owns a value."""

    def __init__(self, text: str) -> None:
        self.text = _unify_line_ends(text)
        self.at = 0

    def read_document(self) -> Any:
        self._take_marker("---")
        document = self._read_block(parent=-1)
        self._take_marker(r"\.\.\.")
        if self._next_column() >= 0:
            raise self._error("a second document, a line that is no `key: value`, or its indent")
        return document or {}

    def _error(self, what: str) -> _YamlError:
        return _YamlError(what, self.text.count("\n", 0, self.at) + 1)

    # ---- Tokens

    def _take(self, token: str, end: int = sys.maxsize) -> re.Match[str] | None:
        """Move past it, if it is next."""
        match = re.compile(f"(?mx){token}").match(self.text, self.at, end)
        if match:
            self.at = match.end()
        return match

    def _take_marker(self, marker: str) -> None:
        if self._next_column() == 0:
            self._take(marker + _YAML_AFTER_MARKER)

    def _next_column(self) -> int:
        """Move past blanks and comments. Returns -1 at the end."""
        self._take(_YAML_TO_NEXT_WORD)
        if self.at == len(self.text):
            return -1
        if self.text[self.at] in "\t\u3000\u00a0":
            raise self._error("indentation by a tab or a wide space")
        return self.at - self.text.rfind("\n", 0, self.at) - 1

    def _end_of_lines_beyond(self, column: int) -> int:
        """Of the lines that follow, as long as they are blank or start further in."""
        start_of_other = rf"(?<=\n)(?! {{{column + 1}}})(?=.*\S)|\Z"
        return next(re.compile(start_of_other).finditer(self.text, self.at + 1)).start()

    # ---- Blocks

    def _read_block(self, parent: int) -> Any:
        column = self._next_column()
        if column <= parent:
            return None
        return self._read_list(column) or self._read_mapping(column) or self._read_value(parent)

    def _read_list(self, column: int) -> list[Any]:
        items = []
        while self._next_column() == column and self._take(r"- (?! \S )"):
            items.append(self._read_block(column))
        return items

    def _read_mapping(self, column: int) -> dict[str, Any]:
        mapping = {}
        while self._next_column() == column and (match := self._take(_YAML_KEY)):
            key = str(self._decode(match[1].rstrip()))
            if key in mapping:
                raise self._error(f"the repeated key {_quote(key)}")
            if self._take(_YAML_LINE_END):  # the value is on the lines below
                mapping[key] = self._read_list(column) or self._read_block(column)
            else:
                mapping[key] = self._read_value(column)
        return mapping

    # ---- Values

    def _read_value(self, parent: int) -> Any:
        if header := self._take(r"([|>]) ([-+]?) (?: [^\S\n]+ \# .* | [^\S\n]* ) $"):
            return self._read_paragraphs(header[1], header[2], parent)
        value: Any
        if self._take(r"\["):
            value = self._read_items()
        elif scalar := self._take(_YAML_SCALAR, self._end_of_lines_beyond(parent)):
            value = self._decode(scalar[0])
        else:
            raise self._error("an anchor, alias or tag, braces, or an unclosed quote")
        if not self._take(_YAML_LINE_END):
            raise self._error('an unquoted ": ", a key indented too far, or text after a value')
        return value

    def _read_items(self) -> list[str | None]:
        start = self.at
        items = []
        while self._take(_YAML_BETWEEN_ITEMS) and (item := self._take(_YAML_ITEM)):
            items.append(self._decode(item[0]))
            self._take(_YAML_BETWEEN_ITEMS)
            if not self._take(","):
                break
        if not self._take(r"\]"):
            self.at = start
            raise self._error("a list in brackets that is unclosed, or not of simple values")
        return items

    def _read_paragraphs(self, style: str, ending: str, parent: int) -> str:
        below = self.text[self.at : self._end_of_lines_beyond(parent)]
        first_line = re.search(r"(?m)^(?=.*\S) *", below)
        margin = len(first_line[0] if first_line else below)
        start = self.at + 1
        self.at = self._end_of_lines_beyond(margin - 1 if first_line else parent)
        text = "\n".join(line[margin:] for line in self.text[start : self.at].split("\n"))
        if style == ">":  # only lines at the margin are folded
            between = r"(?m)^([^ \t\n].*)\n(\n*)(?=[^ \t\n])"
            text = re.sub(between, lambda gap: gap[1] + (gap[2] or " "), text)
        if ending == "+":
            return text
        body = text.rstrip("\n")
        return text[: len(body) + 1] if body and not ending else body

    def _decode(self, scalar: str) -> str | None:
        if scalar in _YAML_NULLS:
            return None
        if scalar[0] in _YAML_SPECIALS:
            return re.sub(_YAML_SPECIALS[scalar[0]], self._decode_special, scalar[1:-1])
        return _Unquoted(re.sub(_YAML_BLANKS, self._decode_special, scalar))

    def _decode_special(self, match: re.Match[str]) -> str:
        text = match[0]
        blank_lines = "\n" * (text.count("\n") - 1)
        if not text.startswith("\\"):  # a lone line break is a space
            return (blank_lines or " ") if "\n" in text else text.replace("''", "'")
        code = match[1]
        if "\n" in code:
            return blank_lines
        if code in _YAML_ESCAPES:
            return _YAML_ESCAPES[code]
        number = int(code[1:] or "-1", 16)
        if not 0 <= number <= sys.maxunicode or 0xD800 <= number <= 0xDFFF:
            raise self._error(f"the escape {text}")
        return chr(number)


# ---- Iceberg tables as contracts -----------------------------------------------------------------

# Such as v3.metadata.json or 00003-<uuid>.metadata.json. Either may be gzipped.
_METADATA_NAME = r"[^.].*\.metadata\.json(?:\.gz)?"
_NEWEST_ICEBERG_FORMAT = 3
_TABLE_CONTRACT_KEYS = {"source", "required_columns", "optional_columns"}


def _contract_path(given: _Path) -> str:
    """A table's folder stands for the file that no other lists among its forerunners."""
    folder = _as_path(given, "contract")
    if not os.path.isdir(folder):
        return folder
    inner = os.path.join(folder, "metadata")
    if os.path.isdir(inner):
        folder = inner
    names = [name for name in sorted(os.listdir(folder)) if re.fullmatch(_METADATA_NAME, name)]
    if not names:
        raise _bad_contract("is no Iceberg table: it holds no *.metadata.json file", folder)
    forerunners = set()
    for name in names:
        try:
            for entry in _load_document(os.path.join(folder, name), "contract")["metadata-log"]:
                forerunners.add(re.split(r"[/\\]", entry["metadata-file"])[-1])
        except (LineageError, OSError, LookupError, TypeError):  # a file that cannot say has none
            continue
    current = [name for name in names if name not in forerunners]
    if len(current) != 1:
        cause = (
            f"has no one current file: no metadata-log lists {_quote_list(current or names)}. "
            "Only the catalog knows which holds; name that one with --contract"
        )
        raise _bad_contract(cause, folder)
    return os.path.join(folder, current[0])


def _table_field_names(contract: _Json | None) -> list[str]:
    """Empty unless the contract has just the form that `_IcebergTable` gives it."""
    if contract is None or contract.keys() - {"owner"} != _TABLE_CONTRACT_KEYS:
        return []
    fields = _contract_fields(contract)
    plain_keys = {"name", "type", "nullable"}
    if any(field.keys() - {"fields", "default", "aliases"} != plain_keys for field in fields):
        return []
    return [field["name"] for field in fields]


class _IcebergTable:
    """Turns a table's metadata into a contract."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        if metadata["format-version"] > _NEWEST_ICEBERG_FORMAT:
            raise ValueError(
                f"has a format-version above {_NEWEST_ICEBERG_FORMAT}, which is too new"
            )
        self.metadata = metadata
        self.properties = metadata.get("properties", {})
        self.names: dict[int, list[str]] = defaultdict(list)  # all that a field's id has had
        mapping = json.loads(self.properties.get("schema.name-mapping.default", "[]"))
        self._collect_names([metadata.get("schemas"), mapping])

    def contract(self) -> dict[str, Any]:
        contract = {
            "source": self.metadata.get("location", ""),
            "required_columns": [],
            "optional_columns": [],
        }
        if "owner" in self.properties:
            contract["owner"] = self.properties["owner"]
        for field in self._fields(self._current_schema()["fields"]):
            may_be_absent = field["nullable"] or "default" in field
            contract["optional_columns" if may_be_absent else "required_columns"].append(field)
        return contract

    def _collect_names(self, node: Any) -> None:
        """At any depth of schemas, or of a name mapping."""
        if isinstance(node, dict):
            if "id" in node and "name" in node:
                self.names[node["id"]].append(node["name"])
            if "field-id" in node:
                self.names[node["field-id"]] += node.get("names", [])
            node = list(node.values())
        if isinstance(node, list):
            for child in node:
                self._collect_names(child)

    def _current_schema(self) -> Any:
        if "current-schema-id" not in self.metadata:  # format version 1 may have a lone schema
            return self.metadata["schema"]
        schemas = {schema.get("schema-id"): schema for schema in self.metadata.get("schemas", [])}
        return schemas[self.metadata["current-schema-id"]]

    def _fields(self, sources: list[Any]) -> Iterator[_Field]:
        """A field keeps its id when it is renamed, so all names of that id are its aliases."""
        taken = {_column_key(source["name"]) for source in sources}
        for source in sources:
            kind = source["type"]
            type_name = kind if isinstance(kind, str) else kind["type"]
            field = _Field(name=source["name"], type=type_name, nullable=not source["required"])
            if type_name == "timestamp":  # it must have no zone, while a contract file's may
                field["type"] = "timestamp_ntz"
            names = self.names[source.get("id")]
            older = {_column_key(name): name for name in names if _column_key(name) not in taken}
            if older:
                field["aliases"] = list(older.values())
                taken.update(older)
            if parts := self._parts_of(kind):
                field["fields"] = list(self._fields(parts))
            if source.get("write-default") is not None:
                field["default"] = self._default(source["write-default"], kind)
            yield field

    @staticmethod
    def _parts_of(kind: Any) -> list[dict[str, Any]]:
        if isinstance(kind, str):
            return []
        if kind["type"] == "struct":
            return list(kind["fields"])
        return [
            {"name": name, "type": kind[name], "required": kind.get(f"{name}-required", True)}
            for name in _PART_NAMES.get(kind["type"], [])
        ]

    def _default(self, value: Any, kind: Any) -> Any:
        """As a drop would spell it. Iceberg has a struct by id, and a map as two lists."""
        parts = self._parts_of(kind)
        if value is None or not parts:
            return value
        if kind["type"] == "list":
            return [self._default(item, kind["element"]) for item in value]
        if kind["type"] == "map":
            keys = [self._default(key, kind["key"]) for key in value["keys"]]
            items = [self._default(item, kind["value"]) for item in value["values"]]
            return [{"key": key, "value": item} for key, item in zip(keys, items, strict=False)]
        given = [part for part in parts if str(part["id"]) in value]
        return {part["name"]: self._default(value[str(part["id"])], part["type"]) for part in given}


# ==== 13. Contracts ===============================================================================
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
_MAX_NEW_VALUES_SHOWN = 3  # more are no labels, and may be private

# Unless the contract's `on_change` says otherwise, shop_unit is a question, and any other kind
# stops the run.
_DEFAULT_REACTIONS: dict[str, _Reaction] = {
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
    cell: str = ""  # what `cause` is said of; it is quoted only if the run uses the column
    lines: Sequence[int] = ()  # of all its rows, where a rule picked them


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
    given = field.get(rule)
    try:
        return [_Caster().cast_text(_clean_text(_json_cell(one)), kind) for one in _as_list(given)]
    except ValueError as error:
        raise ValueError(f"{rule} {_json_text(given)} {error}") from None


# ---- Holding a drop against its contract ---------------------------------------------------------


class _Inspection:
    """One drop against its contract. `rows` counts its bad rows too, which the table lacks."""

    def __init__(self, table: _Table, rows: int, plan: _Plan, conforms: bool) -> None:
        self.table = table
        self.plan = plan
        self.contract = cast(_Contract, plan.params["contract"])
        self.reactions = _DEFAULT_REACTIONS | self.contract.get("on_change", {})
        self.columns: dict[str, list[Any]] = {}  # cast to the fields
        self.unmet: dict[str, _Field | None] = {}  # the missing columns that the run needs
        for name in plan.needed:
            if not table.find(name):
                field = plan.field_of(name)
                self.unmet[field["name"] if field else name] = field

        breaches = [*self._check_names(rows), *self._check_row_count(rows)]
        for field in _contract_fields(self.contract):
            breaches += self._cast_column(field)
        if conforms:
            breaches = self._with_dropped_fields(breaches)
        self.to_ask = [breach for breach in breaches if self._is_to_ask(breach)]
        self.findings = [self._describe(one) for one in breaches if not self._is_to_ask(one)]
        self.conformed = self._format_rows() if conforms and not _stops(self.findings) else b""

    def _is_to_ask(self, breach: _Breach) -> bool:
        """A shop may have changed its unit, or may just sell dearer goods."""
        return breach.kind == "shop_unit" and breach.kind not in self.reactions

    def _cast_column(self, field: _Field) -> list[_Breach]:
        name = field["name"]
        if not self.table.find(name):
            default, _ = _Caster(self.plan).cast_cell(_ABSENT, field)
            self.columns[name] = [default] * len(self.table.lines)
            return []
        column = _CastColumn(self.table, name, field, self.plan)
        self.columns[name] = column.values
        return column.breaches

    def _check_names(self, rows: int) -> Iterator[_Breach]:
        """The columns that are missing or new. A missing one was renamed if a new one fits it."""
        table, plan = self.table, self.plan
        known = {key for keys in plan.aliases.values() for key in keys}
        known |= {_column_key(name) for name in self.contract.get("known_columns", [])}
        known |= {_exact_key(name) for names in plan.table_fields.values() for name in names}
        new_names = [name for key, name in table.names.items() if key not in known]

        required: list[Any] = self.contract.get("required_columns", [])
        missing = {one["name"]: one for one in required if not table.find(one["name"])} | self.unmet
        for number, (name, field) in enumerate(missing.items(), 1):
            new_name = field and self._likely_new_name(field, new_names)
            if new_name:
                new_names.remove(new_name)
                cause = (
                    f"is missing, and the new column {_quote(new_name)} fits its rules; "
                    "if it is the same, add an alias"
                )
                yield _Breach("rename_column", name, cause, rows)
            else:
                cause = _why_missing(table, name, plan, lists_columns=number == len(missing))
                yield _Breach("drop_column", name, cause, rows)
        for name in new_names:
            yield _Breach("add_column", name, "is new", table.count_filled(name))

    def _likely_new_name(self, field: _Field, new_names: list[str]) -> str | None:
        from difflib import SequenceMatcher

        def unlikeness(name: str) -> tuple[float, str]:
            return -SequenceMatcher(None, _fold(field["name"]), _fold(name)[:200]).ratio(), name

        for name in sorted(new_names, key=unlikeness):
            column = _CastColumn(self.table, name, field, self.plan)
            if column.present and not column.breaches:
                return name
        return None

    def _check_row_count(self, rows: int) -> Iterator[_Breach]:
        for rule, limit in self.contract.get("row_count", {}).items():
            if rows < limit if rule == "daily_min" else rows > limit:
                cause = f"it has {_plural(rows, 'row')}, and {rule} is {limit:,}"
                yield _Breach("row_count", None, cause, rows)

    def _with_dropped_fields(self, breaches: list[_Breach]) -> list[_Breach]:
        """Add each field that the conformed file will lack, in place of a note that it is new."""
        others = self.table.names_other_than(self.columns)
        lacking: dict[str | None, int] = {name: self.table.count_filled(name) for name in others}
        kept = []
        for breach in breaches:
            is_lost = breach.kind == "add_column" and breach.rows
            if is_lost:
                lacking[breach.column] = breach.rows
            if not is_lost or self.reactions["add_column"] != "pass":
                kept.append(breach)
        cause = "is not in the contract, so the conformed file lacks it"
        return kept + [_Breach("dropped_field", path, cause, n) for path, n in lacking.items() if n]

    def _describe(self, breach: _Breach) -> Finding:
        """With what was agreed, which of our figures it reaches, and whom to call."""
        kind, column, cause = breach.kind, breach.column, breach.cause
        affects = self.plan.outputs_fed_by(column) if column else sorted(_OUTPUT_COLUMNS)
        if breach.cell and affects:
            cause = f"{breach.cell} {cause}"
        owner = self.contract.get("owner")
        sentences = {
            kind: f"{column} {cause} ({_plural(breach.rows, 'row')})" if column else cause,
            "Agreed": self.contract.get("change_policy", {}).get(kind),
            "Affects": ", ".join(affects) or "no output column",
            "Owner": owner,
        }
        message = ". ".join(f"{label}: {text}" for label, text in sentences.items() if text)
        reaction = "stop" if column in self.unmet else self.reactions.get(kind, "stop")
        severity: _Severity = "note" if reaction == "pass" else reaction
        finding = _finding(kind, severity, message, self.table.file, breach.line, column)
        return finding | {"rows": breach.rows, "affects": affects, "owner": owner}

    def _format_rows(self) -> bytes:
        encoder = json.JSONEncoder(ensure_ascii=False, default=lambda decimal: f"{decimal:f}")
        lines = []
        for index in range(len(self.table.lines)):
            record = {name: values[index] for name, values in self.columns.items()}
            lines.append(f"{encoder.encode(record)}\n")
        return "".join(lines).encode("utf-8", "backslashreplace")


class _CastColumn:
    """A column of a drop, cast to a field, and the `breaches` of that field's rules."""

    def __init__(self, table: _Table, name: str, field: _Field, plan: _Plan) -> None:
        self.table = table
        self.field = field
        self.cells = table.column(name)
        self.caster = _Caster(plan)
        self.breaches: list[_Breach] = []
        is_plain = not table.is_json and not table.faults_in(name)
        # A value is None where the cell is blank, or does not fit.
        self.values: list[Any] = (is_plain and self._cast_at_once()) or self._cast_each()
        self.present = [value for value in self.values if value is not None]

        self._check_range()
        if field.get("unique"):
            self._check_unique()
        if "allowed" in field:
            self._check_allowed()
        if field.get("nullable", True):
            self._check_null_rate()
        if "median" in field and self.present:
            why = self._why_unit_changed(self.present)
            if why:
                self.breaches.append(_Breach("change_unit", field["name"], why, len(self.present)))
            elif _column_key(name) in plan.keys_of(plan.money_columns[0]):
                self._check_shops(table.column(plan.roles["shop"]))

    def _cast_at_once(self) -> list[Any] | None:
        """The fast path, where one look shows that every cell fits."""
        from decimal import Decimal

        kind, cells, notation = _field_type(self.field), self.cells, self.caster.notation
        if kind == "string":
            texts = _clean_texts(cells)
            return texts if all(texts) else None
        if kind == "integer":
            numbers = notation.read_column(cells)
            return None if numbers.faults or numbers.scale else numbers.values
        is_plain = kind == "decimal" and notation.mark == "."
        if is_plain and _all_match(rb"-?0{1,15}(\.0{1,15})?", _distinct_shapes(cells)):
            return [value or value.copy_abs() for value in map(Decimal, cells)]  # no negative zero
        return None

    def _cast_each(self) -> list[Any]:
        casts = _convert_cached(lambda cell: self.caster.cast_cell(cell, self.field), self.cells)
        alike = defaultdict(list)
        for line, (_, misfits) in zip(self.table.lines, casts, strict=True):
            for misfit in misfits:
                alike[misfit.kind, misfit.column].append((line, misfit))
        for found in alike.values():
            line, first = found[0]
            rows = len(dict(found))  # a list may hold several in one row
            self.breaches.append(first._replace(rows=rows, line=line))
        return [value for value, _ in casts]

    def _add(self, kind: _BreachKind, indexes: Iterable[int], cause: str, cell: str = "") -> None:
        lines = [self.table.lines[index] for index in indexes]
        name = self.field["name"]
        self.breaches.append(_Breach(kind, name, cause, len(lines), lines[0], cell, lines))

    def _check_range(self) -> None:
        for rule, is_beyond in (("min", lt), ("max", gt)):
            for bound in _rule_values(self.field, rule):
                beyond = [value for value in self.present if is_beyond(value, bound)]
                if beyond:
                    cause = f"is beyond the {rule} of {self.field.get(rule)}"
                    self._add("range", _indexes_of(set(beyond), self.values), cause, str(beyond[0]))

    def _check_unique(self) -> None:
        if len(set(self.present)) == len(self.present):
            return
        firsts: dict[Any, int] = {}
        repeats = []
        for index, value in enumerate(self.values):
            if value is not None and firsts.setdefault(value, index) != index:
                repeats.append(index)
        value = self.values[repeats[0]]
        cause = f"is also on line {self.table.lines[firsts[value]]}, and must be unique"
        self._add("unique", repeats, cause, _quote(str(value)))

    def _check_allowed(self) -> None:
        new = set(self.present).difference(_rule_values(self.field, "allowed"))
        if new:
            seen = f"the new value {_quote_list(sorted(map(str, new)))}"
            if len(new) > _MAX_NEW_VALUES_SHOWN:
                seen = f"{len(new):,} new values"
            cause = f"has {seen}; allowed: {_quote_list(map(str, self.field['allowed']))}"
            self._add("add_allowed_value", _indexes_of(new, self.values), cause)

    def _check_null_rate(self) -> None:
        rows = len(self.cells)
        for rate in _rule_values(self.field, "max_null_rate"):
            blanks = [index for index, cell in enumerate(self.cells) if not cell.strip()]
            allowed, among = rate.as_integer_ratio()
            if len(blanks) * among > allowed * rows:
                cause = f"is empty in {len(blanks) / rows:.1%} of rows; max_null_rate is {rate}"
                self._add("null", blanks, cause)

    def _check_shops(self, shops: list[str]) -> None:
        """One shop's change of unit barely moves the drop's median."""
        with_value = (index for index, value in enumerate(self.values) if value is not None)
        for shop, indexes in _rows_by(_clean_texts(shops), with_value).items():
            if shop and len(indexes) >= _MIN_ROWS_FOR_SHOP_MEDIAN:
                why = self._why_unit_changed([self.values[index] for index in indexes])
                if why:
                    self._add("shop_unit", indexes, f"of the shop {_quote(shop)} {why}")

    def _why_unit_changed(self, values: list[Any]) -> str | None:
        low, high = _rule_values(self.field, "median")
        outside = max(sum(value < low for value in values), sum(value > high for value in values))
        if 2 * outside < len(values):  # counting spares most drops the sort
            return None
        median = _exact_median(values)
        if low <= median <= high:
            return None
        return (
            f"has a median of {float(median):,.12g}, outside {low:,f} to {high:,f}, "
            f"so it may no longer be in {self.field.get('unit', 'the same unit')}"
        )


def _exact_median(values: list[Any]) -> Any:
    from fractions import Fraction
    from statistics import median_high, median_low

    return (Fraction(median_low(values)) + Fraction(median_high(values))) / 2


# ---- Casts, which check a type and conform a value in one step -----------------------------------

_NUMERIC_TYPES = ("int", "long", "float", "double", "decimal")  # as prefixes
_FILE_TYPES = ("string", "integer", "decimal", "boolean", "date", "timestamp")
_SUPPORTED_TYPE = r"""(?x)
    string | boolean | uuid | int | integer | long | float | double
    | decimal | decimal \( \d\d? , [ ]? \d\d? \)
    | date | time | timestamp | timestamp_ntz | timestamptz
    | struct | list | map
"""
_PART_NAMES = {"list": ["element"], "map": ["key", "value"]}  # a struct names its own
_INTEGER_BOUNDS = {"int": 2**31, "long": 2**63}
_TRUE_WORDS = ("true", "t", "yes", "1")
_FALSE_WORDS = ("false", "f", "no", "0")
_MAX_DIGITS_IN_TABLE = 400  # there the type sets the limit; the smallest double has some 340


@cache
def _is_supported_type(kind: str) -> bool:
    return bool(re.fullmatch(_SUPPORTED_TYPE, kind))


class _Caster:
    """Casts a drop's values as its plan says or, without a plan, the contract's own."""

    def __init__(self, plan: _Plan | None = None) -> None:
        params: _Json = plan.params if plan else {}
        self.is_for_drop = bool(plan)
        mark, sign = params.get("decimal_mark", "."), params.get("currency_sign")
        self.notation = _Notation(mark, sign, is_wary=self.is_for_drop and not params["round"])
        self.trusting = _Notation(mark, sign)  # which takes 4.000 for four
        self.date_format = params.get("date_format")
        self.misfits: list[_Breach] = []

    def cast_cell(self, cell: str, field: _Field) -> tuple[Any, list[_Breach]]:
        """Its value, with null for whatever does not fit, and those misfits."""
        self.misfits = []
        value: Any = cell.value if isinstance(cell, _Nested) else cell
        if type(value) is str:  # another's class says what it is, and cleaning would lose that
            value = _clean_text(value) or None
        return self.cast(value, field, field["name"]), self.misfits

    def cast(self, value: Any, field: _Field, path: str) -> Any:
        kind = _field_type(field)
        if value is _ABSENT and "default" in field:
            own = _Caster() if self.is_for_drop else self
            return own.cast(field["default"], field, path)
        if not self.is_for_drop and value is not _ABSENT and not _is_supported_type(kind):
            return value  # as the table spells it
        is_blank = kind != "string" and isinstance(value, str) and not value.strip()
        if value is None or value is _ABSENT or is_blank:
            if field.get("nullable") is False:
                self.misfits.append(_Breach("null", path, "is empty, and may not be"))
            return None
        try:
            if kind in ("struct", "list", "map"):
                return self._cast_nested(value, kind, field.get("fields", []), path)
            return self.cast_text(_json_cell(value), kind)
        except (ValueError, OverflowError, RecursionError) as error:
            cause = f"{error}; its type is {kind}"
            self.misfits.append(_Breach("change_type", path, cause, cell=_quote(_json_cell(value))))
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
        if kind != "map" or not _has_shape(value, list[dict[str, Any]]):
            raise ValueError(f"is not a {kind}")
        entries = [self._cast_struct(pair, parts, path) for pair in value]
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
            if item is not None:
                self.misfits.append(_Breach("add_column", f"{path}.{name}", "is new"))
        return struct

    def cast_text(self, cell: str, kind: str) -> Any:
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
            return self._cast_float(cell, kind)
        if kind == "decimal":
            return _as_decimal(*self.trusting.read(cell))
        if kind.startswith(_NUMERIC_TYPES):
            return self._cast_fixed_point(cell, kind)
        if kind.startswith(("date", "time")):
            return self._cast_time(cell, kind)
        text = _fold(cell)
        if kind == "boolean" and text in _TRUE_WORDS + _FALSE_WORDS:
            return text in _TRUE_WORDS
        if kind == "uuid" and re.fullmatch("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text):
            return text
        raise ValueError(f"is not a {kind}")

    def _cast_float(self, cell: str, kind: str) -> float:
        if re.fullmatch("nan|[-+]?inf(inity)?", _fold(cell)):
            return float(_fold(cell))
        value, scale = self.trusting.read(cell, _MAX_DIGITS_IN_TABLE)
        number = float(f"{value}E-{scale}")
        (stored,) = array("f" if kind == "float" else "d", [number])
        if abs(stored) == float("inf") or (value and not stored):
            raise ValueError("is out of range")
        return number

    def _cast_fixed_point(self, cell: str, kind: str) -> Any:
        """For the integer types, and for a decimal with a precision, such as decimal(9,2)."""
        precision, places = map(int, re.findall(r"\d+", kind) or (_MAX_DIGITS, 0))
        notation = self.notation if places < 3 else self.trusting
        value, scale = notation.read(cell, _MAX_DIGITS_IN_TABLE)
        value, lost = divmod(value * 10**places, 10**scale)
        if lost:
            raise ValueError("would lose digits")
        bound = _INTEGER_BOUNDS.get(kind)
        fits = -bound <= value < bound if bound else abs(value) < 10**precision
        if not fits:
            raise ValueError("is too large")
        return _as_decimal(value, places) if kind.startswith("decimal") else value

    def _cast_time(self, cell: str, kind: str) -> str:
        """ISO text, in UTC where there is a zone, so that it sorts as time does."""
        moment = None
        if self.date_format and kind != "time":
            moment = _DateFormat(self.date_format).fit(cell, self.date_format)
        moment = moment or _parse_moment(_fold(f"2000-1-1 {cell}" if kind == "time" else cell))
        if moment.tzinfo:
            if kind not in ("timestamp", "timestamptz"):
                raise ValueError("has a time zone, which would be lost")
            moment = _Zone("UTC").move(moment)
        elif kind == "timestamptz":
            raise ValueError("has no time zone")
        iso = moment.isoformat()
        day, clock = iso.split("T")
        if kind == "date" and clock != "00:00:00":
            raise ValueError("has a time of day, which would be lost")
        return {"date": day, "time": clock}.get(kind, iso)


def _as_decimal(value: int, scale: int) -> Any:
    from decimal import Decimal

    return Decimal(f"{value}E-{scale}")  # made from text and only compared, so it never rounds


# ==== 14. Readers =================================================================================
#
# In come a drop's bytes: delimited text, JSON or a workbook. Out goes a table of text cells,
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
_MAX_SPARSE_CELLS = 5_000_000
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


class _Table:
    """One drop as columns of text cells. This is what every reader returns."""

    def __init__(
        self,
        file: str,
        names: dict[str, str],
        cells: Callable[[str], list[str]],
        lines: Sequence[int],
        aliases: dict[str, list[str]],
    ) -> None:
        self.file = file
        self.names = names  # each column's name as written, by its `_column_key`
        self.cells = cells  # gives a column by its key, and makes it only when asked
        self.lines = lines  # the physical line on which each row starts
        self.aliases = aliases
        self.broken: dict[int, str] = {}  # the lines that hold something, but no row, and why
        self.notes: list[Finding] = []
        self.damage: list[Finding] = []  # signs that these are not the rows that were exported
        self.may_hold_label = True  # a reader that knows better spares the search for "Total"

        # What only some formats have.
        self.is_json = False
        self.has_typed_cells = False
        self.totals_rows: list[int] = []  # by their lines
        self.merged: dict[str, list[list[int]]] = {}  # by column key, the lines of each merged cell
        self.currencies: set[str] = set()  # the keys of columns such as "amount (currency)"

    # ---- Columns by name

    def find(self, name: str) -> list[str]:
        """The keys of the columns that supply this name. Only in JSON can there be several."""
        key = _column_key(name)
        candidates = [_exact_key(name), *self.aliases.get(key, [key])]
        keys = [one for one in candidates if one in self.names or one in self.currencies]
        return keys if self.is_json else keys[:1]

    def column(self, name: str) -> list[str]:
        """Blank if it is missing."""
        keys = self.find(name)
        cells: list[str] = self.cells(keys[0]) if keys else [_ABSENT] * len(self.lines)
        for key in keys[1:]:
            pairs = zip(cells, self.cells(key), strict=True)
            cells = [other if cell is _ABSENT else cell for cell, other in pairs]
        return cells

    def names_of(self, name: str) -> list[str]:
        """As the file writes it."""
        return [self.names[key] for key in self.find(name) if key in self.names]

    def names_other_than(self, names: Iterable[str]) -> list[str]:
        used = {key for name in names for key in self.find(name)}
        return [name for key, name in self.names.items() if key not in used]

    def has_numbered_columns(self) -> bool:
        return any(re.search(r". \(column \d+\)$", name) for name in self.names.values())

    def currency_of(self, name: str) -> list[str]:
        """The column that holds the currency of this one's number formats, if they show any."""
        names = [f"{own} (currency)" for own in self.names_of(name)]
        return [own for own in names if _column_key(own) in self.currencies]

    def count_filled(self, name: str) -> int:
        return sum(1 for cell in self.column(name) if cell.strip())

    def faults_in(self, name: str) -> dict[int, str]:
        cells = self.column(name) if self.has_typed_cells and not self.is_json else []
        return {index: cell.why for index, cell in enumerate(cells) if isinstance(cell, _Faulty)}

    # ---- Merged cells

    def merged_alike(self, name: str, others: Iterable[str] = ()) -> list[list[int]]:
        """A column's merged cells, over whose rows each of the others is one cell too."""
        spans = [lines for key in self.find(name) for lines in self.merged.get(key, [])]
        for other in others:
            theirs = {line: lines for lines in self.merged_alike(other) for line in lines}
            spans = [lines for lines in spans if lines[-1] in theirs.get(lines[0], ())]
        return spans

    def column_once(
        self, name: str, others: Iterable[str] = (), counted: Collection[int] = ()
    ) -> list[str]:
        """Each of those merged cells is 0 but in one row, which is a counted one if it can be."""
        copies = []
        for lines in self.merged_alike(name, others):
            indexes = range(bisect_left(self.lines, lines[0]), bisect_right(self.lines, lines[-1]))
            copies += sorted(indexes, key=lambda index: index not in counted)[1:]
        return _with_values_at(copies, "0", self.column(name))

    # ---- Other tables made from this one

    def _with_cells(self, cells: Callable[[str], list[str]], lines: Sequence[int]) -> _Table:
        table = _Table(self.file, self.names, cells, lines, self.aliases)
        vars(table).update(vars(self), cells=cells, lines=lines)
        return table

    def with_column(self, name: str, cells: list[str]) -> _Table:
        key = next(iter(self.find(name)), _column_key(name))
        table = self._with_cells(lambda one: cells if one == key else self.cells(one), self.lines)
        table.names = {**self.names, key: self.names.get(key, name)}
        return table

    def sliced(self, rows: slice) -> _Table:
        return self._with_cells(lambda key: self.cells(key)[rows], self.lines[rows])

    def without_lines(self, lines: Collection[int]) -> _Table:
        if not lines:
            return self
        places = {line: bisect_left(self.lines, line) for line in sorted(lines)}
        indexes = [at for line, at in places.items() if line in self.lines[at : at + 1]]
        cells = cache(lambda key: _without_indexes(indexes, self.cells(key)))
        table = self._with_cells(cells, _without_indexes(indexes, self.lines))
        table.broken = {line: why for line, why in self.broken.items() if line not in lines}
        return table

    # ---- What a reader notices

    def note(self, kind: str, lines: list[int], cause: str) -> None:
        if lines:
            self.notes.append(self._finding(kind, "note", lines, cause))

    def doubt(self, lines: list[int], cause: str, column: str | None = None) -> None:
        if lines:
            finding = self._finding("damaged_rows", "stop", lines, cause)
            self.damage.append(finding | {"column": column})

    def _finding(self, kind: str, severity: _Severity, lines: list[int], cause: str) -> Finding:
        cause = f"{cause} ({_plural(len(lines), 'row')})"
        return _finding(kind, severity, cause, self.file, lines[0]) | {"rows": len(lines)}


def _may_hold_label(text: str, start: int = 0) -> bool:
    """A quick look for a part of each word for a total. `_BARE_LABEL` and its kin then decide."""

    def has(letter: str) -> bool:
        return text.find(letter, start) >= 0 or text.find(letter.upper(), start) >= 0

    # One character is found ten times as fast, and its absence settles it.
    parts = ("total", "ｔｏｔａｌ", "sum", "gesamt", "計", "계", "\u1100\u1168", "요약")
    possible = [part for part in parts if all(has(letter) for letter in part)]
    if not possible:
        return False
    # Most of a drop is digits, which are quicker to take out than to search through.
    words = text[start:].encode(errors="replace").translate(None, b'0123456789.-"')
    lowered = words.decode().lower()
    return any(part in lowered for part in possible)


def _read_table(file: str, data: bytes, plan: _Plan) -> _Table:
    table = _format_of(file).read(file, data, plan)
    if not table.lines and not table.broken:
        table.notes.append(_finding("no_rows", "note", "has no rows", file))
    return table


def _format_of(file: str) -> _Format:
    fitting = (entry for entry in _FORMATS if _strip_gz(file).lower().endswith(entry.suffixes))
    return next(fitting, _DELIMITED)


def _read_text(file: str, data: bytes, plan: _Plan) -> str:
    text = _decode(file, data, plan.params["encoding"])
    if not text or text.isspace():
        cause = f"is empty ({len(data)} bytes); has its export or upload failed?"
        raise _data_error("empty_file", cause, file)
    return text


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


def _check_length(cell: str, file: str, line: int) -> None:
    if len(cell) > _MAX_CELL_CHARS:
        raise _data_error("limit", "a cell is over the limit of 1 MiB", file, line)


def _check_density(file: str, rows: int, columns: int, filled: int) -> None:
    """A format that stores no blank cell could describe a vast table in a few bytes."""
    if rows * columns > max(_MAX_SPARSE_CELLS, 20 * filled):
        cause = (
            f"has {rows:,} rows and {columns:,} columns, but only {filled:,} filled cells; "
            f"beyond the limit of {_MAX_SPARSE_CELLS:,} cells, one in 20 must be"
        )
        raise _data_error("limit", cause, file)


class _HeaderFit(NamedTuple):
    """How much a line looks like the header. Of two fits the greater is the better."""

    needed_columns: int
    all_columns: int  # 0 where no needed one is missing, so that the first such line wins


def _header_fit(cells: Iterable[str], plan: _Plan) -> _HeaderFit:
    cells = [cell for cell in cells if cell.strip()]
    found = _found_in(cells, plan.needed, plan)
    return _HeaderFit(len(found), 0 if found == plan.needed else len(set(map(_column_key, cells))))


def _found_in(header: Iterable[str], names: list[str], plan: _Plan) -> list[str]:
    keys = {_column_key(cell) for cell in header}
    return [name for name in names if keys.intersection(plan.keys_of(name))]


def _has_required(headings: Iterable[str], plan: _Plan) -> bool:
    return _found_in(headings, plan.required, plan) == plan.required


def _why_missing(table: _Table, name: str, plan: _Plan, lists_columns: bool) -> str:
    """Completes the sentence "The column ..."."""
    remedy = ""
    for role, column in plan.roles.items():
        if _column_key(column) == _column_key(name):
            way = _WAYS_TO_DO_WITHOUT.get(role, "").format(name)
            remedy = f"; --column {role}=NAME names another{way}"
            break
    if "\0" in "".join(table.names):
        remedy = "; the NUL bytes suggest --encoding utf-16-le"
    if not lists_columns:
        return f"is missing{remedy}"
    names = table.names.values()
    is_a_row = any(re.fullmatch(r"\W?\d[\d.,]*|\S+@\S+", name[:99]) for name in names)
    if is_a_row and not table.is_json and not _found_in(names, plan.needed, plan):  # and so private
        found = f"Found no header, but {len(names):,} cells of data; see --no-header"
        return f"is missing{remedy}. {found}"
    on_one_line = (" ".join(name.split()) for name in names)
    return f"is missing{remedy}. Found: {_quote_list(on_one_line, most=80) or 'no column'}"


_WAYS_TO_DO_WITHOUT = {
    "order_id": ", and --fill '{}={{row}}' numbers the rows",
    "shop": ", and --fill {}=NAME gives all rows one",
    "qty": ", and --column qty= reads none",
}


# ---- Delimited text: CSV and its kin -------------------------------------------------------------

_SEPARATORS = ",;\t|"
_CSV_LIMIT_LOCK = threading.Lock()


def _read_delimited(file: str, data: bytes, plan: _Plan) -> _Table:
    with _csv_cell_limit():
        return _DelimitedText(file, _read_text(file, data, plan), plan).read()


@contextmanager
def _csv_cell_limit() -> Iterator[None]:
    """The csv module has one limit for the whole process, so borrow it and give it back."""
    with _CSV_LIMIT_LOCK:
        old_limit = csv.field_size_limit(_MAX_CELL_CHARS)
        try:
            yield
        finally:
            csv.field_size_limit(old_limit)


def _first_lines(text: str, most: int) -> list[str]:
    """With their ends. `str.splitlines` would also split at a form feed or U+2028."""
    line = re.compile(r"(?=[\s\S])[^\r\n]*(?:\r\n?|\n)?")
    return [match[0] for match in islice(line.finditer(text, 0, 8 * _MAX_CELL_CHARS), most)]


class _DelimitedText:
    """Finds the header and the separator, has the rest cut up, and looks for signs of damage."""

    def __init__(self, file: str, text: str, plan: _Plan) -> None:
        self.file = file
        self.text = text
        self.plan = plan
        self.above: list[str] = []  # the lines above the header
        if plan.params["no_header"]:
            letters, self.separator = self._make_up_header()
            self.body = f"{letters}\n{text}"
            self.header_line = 0
        else:
            self.above, self.separator = self._find_header()
            self.body = text.removeprefix("".join(self.above))
            self.header_line = len(self.above) + 1

    def read(self) -> _Table:
        splitter = _Splitter(self.file, self.body, self.separator, self.header_line)
        grid = splitter.split()
        header, flat = grid.header, grid.cells
        if "=" in self.text and '="' in self.text:  # the first search is far quicker
            header, flat = self._strip_guards(header), self._strip_guards(flat)
        names = _name_columns(header, self.plan, self.file, self.header_line)
        places = {key: slice(place, None, len(names)) for place, key in enumerate(names)}
        cells = cache(lambda key: flat[places[key]])
        table = _Table(self.file, names, cells, grid.lines, self.plan.aliases)
        table.broken = grid.broken
        table.may_hold_label = _may_hold_label(self.body, len(_first_lines(self.body, 1)[0]))
        self._look_for_damage(table, grid)
        return table

    @staticmethod
    def _strip_guards(cells: list[str]) -> list[str]:
        """Exporters write ="00452" so that a spreadsheet keeps the zeros."""
        guarded = re.compile(r'\s*="([^"]*(?:""[^"]*)*)"\s*')
        stripped = cells.copy()
        for index, cell in enumerate(cells):
            if '="' in cell and (match := guarded.fullmatch(cell)):
                stripped[index] = match[1].replace('""', '"')
        return stripped

    # ---- The header

    def _find_header(self) -> tuple[list[str], str]:
        """The lines above it, and its separator.

        It is the first line that has all the needed columns or, failing that, the closest one.
        """
        lines = _first_lines(self.text, 2 * _MAX_HEADER_LINE)  # a header cell may hold line breaks
        needed = len(self.plan.needed)
        best_fit = _HeaderFit(0, 0)
        closest: tuple[list[str], str] = ([], ",")
        for start, separator in product(range(min(len(lines), _MAX_HEADER_LINE)), _SEPARATORS):
            try:
                cells = next(csv.reader(lines[start:], delimiter=separator, skipinitialspace=True))
            except csv.Error:  # a cell over the limit: if no header turns up, splitting says so
                fit = _HeaderFit(needed, 0)
            else:
                spare_cells = cells[-1:].count("")
                _check_width(len(cells) - spare_cells, self.file, start + 1)
                fit = _header_fit(self._strip_guards(cells), self.plan)
                if fit.needed_columns == needed:
                    return lines[:start], separator
            if fit > best_fit:
                best_fit = fit
                closest = (lines[:start], separator)
        return closest

    def _make_up_header(self) -> tuple[str, str]:
        """A line of column letters, and the separator that splits the lines most evenly."""
        lines = _first_lines(self.text, _MAX_HEADER_LINE)
        fits = {}
        for separator in "\t;|,":  # a comma is the likeliest to stand inside a cell too
            records = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            widths = Counter({1: 0})
            with suppress(csv.Error):  # splitting will report it
                widths.update(len(cells) for cells in records if cells)
            ((width, rows),) = widths.most_common(1)
            letters = _column_letters(min(width, _MAX_COLUMNS + 1))
            found = _header_fit(letters, self.plan).needed_columns
            fits[separator.join(letters), separator] = (found, width > 1, rows)
        return max(fits, key=lambda header: fits[header])

    # ---- Signs of damage

    def _look_for_damage(self, table: _Table, grid: _Grid) -> None:
        rows = [next(csv.reader([line], delimiter=self.separator), []) for line in self.above]
        _doubt_rows_above_header(table, enumerate(rows, 1), self.plan)
        if grid.rows_in_cells:
            cause = "a quoted cell holds lines shaped like rows, as after a stray quote"
            table.doubt(grid.rows_in_cells, cause)
        if self.separator == ",":
            self._doubt_split_amounts(table, grid.has_spare_separator)
        if not self.text.endswith(("\n", "\r", '"')):  # as when an upload was cut off
            for name in self.plan.money_columns:
                if table.find(name) == list(table.names)[-1:] and len(table.lines) > 3:
                    self._doubt_last_amount(table, name)

    def _doubt_last_amount(self, table: _Table, name: str) -> None:
        *others, last = table.column(name)
        mark = re.escape(self.plan.params["decimal_mark"])
        fraction = re.search(rf"{mark}(\d*)\D*$", last[-99:])
        decimals = len(fraction[1]) if fraction else 0
        has_more = re.compile(rf"{mark}\d{{{decimals + 1},}}\D*$")
        above = [cell[-99:] for cell in others if cell.strip()]
        if last.strip() and len(above) >= 3 and all(has_more.search(cell) for cell in above):
            cause = (
                f"the file ends without a line break, in the amount {_quote(last)}, which "
                "has fewer decimals than all above it"
            )
            table.doubt([table.lines[-1]], cause, name)

    def _doubt_split_amounts(self, table: _Table, has_spare_comma: bool) -> None:
        """An unquoted 1,200.00 falls into two cells, unnoticed if a blank cell makes way."""
        money = {key: name for name in self.plan.money_columns for key in table.find(name)}
        used = {*money, *(key for name in self.plan.roles.values() for key in table.find(name))}
        for key, next_key in pairwise(table.names):
            if key not in money or (next_key in used and not has_spare_comma):
                continue
            heads = table.cells(key)
            if "".join(heads).count(".") == len(heads):  # each has its decimals
                continue
            tails = table.cells(next_key)
            cut = self._find_cut_numbers(heads, tails, has_spare_comma)
            if cut:
                cause = f'"{heads[cut[0]]},{tails[cut[0]]}" looks like one amount, cut at its comma'
                table.doubt([table.lines[index] for index in cut], cause, money[key])

    @staticmethod
    def _find_cut_numbers(heads: list[str], tails: list[str], has_spare_comma: bool) -> list[int]:
        """The rows in which two cells make one number, if no other row has a number for a tail.

        If all rows are so, it may well be a column of numbers, unless a cell is left over.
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


def _doubt_rows_above_header(
    table: _Table, above: Iterable[tuple[int, list[str]]], plan: _Plan
) -> None:
    around = rf"\W{{0,9}}(?:{re.escape(plan.params['currency_sign'] or '$')}\W{{0,9}})?"
    is_number = re.compile(rf"{around}\d[\d.,' ]{{0,99}}{around}").fullmatch
    amount_keys = table.find(plan.money_columns[0])
    for line, cells in above:
        filled = [cell.strip() for cell in cells if cell.strip()]
        is_full = len(filled) >= len(table.names) > 2 and any(map(is_number, filled))
        by_key = dict(zip(table.names, cells, strict=False))
        has_amount = any(is_number(by_key.get(key, "")) for key in amount_keys)
        if is_full or (has_amount and len(filled) > 2):
            table.doubt([line], "this line looks like a row, but stands above the header")


class _Grid(NamedTuple):
    """Delimited text, cut up."""

    header: list[str]
    cells: list[str]  # row after row
    lines: Sequence[int]
    broken: dict[int, str]
    rows_in_cells: list[int]  # the lines whose quoted cells hold lines that are shaped like rows
    has_spare_separator: bool = False  # after every row, but not after the header


_Records = dict[int, list[str]]  # the cells of each record, by the line on which it starts


class _Splitter:
    """Cuts text that starts with its header into cells."""

    def __init__(self, file: str, text: str, separator: str, header_line: int) -> None:
        self.file = file
        self.text = text
        self.separator = separator
        self.header_line = header_line

    def split(self) -> _Grid:
        return self._split_quickly() or self._arrange(self._read_records())

    def _why_broken(self, row: list[str], expected: int) -> str:
        """It quotes no cell, since nothing tells which are private."""
        fault = "too few cells"
        if len(row) >= expected:
            fault = f"too many cells (an unquoted {_quote(self.separator)}?)"
        return f"the line has {fault}: {len(row)} instead of {expected}"

    # ---- Any text, with the csv module

    def _read_records(self) -> _Records:
        """Between tabs, a quote may be just a character."""
        may_be_bare = self.separator == "\t"
        try:
            records = self._read_quoted()
        except LineageError:
            records = self._read_bare() if may_be_bare else {}
            if not records:
                raise
        if may_be_bare and not self._are_one_width(records):
            return self._read_bare() or records
        return records

    @staticmethod
    def _are_one_width(records: _Records) -> bool:
        return len({len(cells) for cells in records.values()}) == 1

    def _read_quoted(self) -> _Records:
        """Every record that is not blank."""
        stream = io.StringIO(self._strip_around_quotes(), newline="")
        reader = csv.reader(stream, delimiter=self.separator, strict=True)
        records = {}
        line = self.header_line
        try:
            for cells in reader:
                if "".join(cells).strip():
                    records[line] = cells
                line = self.header_line + reader.line_num
        except csv.Error as error:
            if "limit" in str(error):
                cause = "a cell is over the limit of 1 MiB, or a quote is never closed"
                raise _data_error("limit", cause, self.file, line) from None
            cause = (
                'unclosed quote: a cell that starts with " must end with one, '
                'and a " inside it is written twice'
            )
            raise _data_error("unclosed_quote", cause, self.file, line) from None
        return records

    def _strip_around_quotes(self) -> str:
        """csv cannot read spaces outside a cell's quotes."""
        space = rf"[^\S\r\n{self.separator}]"
        if not re.search(rf'"(?:{space}|(?<={space}"))', self.text):
            return self.text
        in_cell = rf"[^\r\n{self.separator}]"
        quoted = r'"[^"]*(?:""[^"]*)*"'
        return re.sub(rf"(?<!{in_cell}){space}*({quoted}){space}*(?!{in_cell})", r"\1", self.text)

    def _read_bare(self) -> _Records:
        """Nothing, unless all lines have one width."""
        lines = _unify_line_ends(self.text).split("\n")
        numbered = enumerate(lines, self.header_line)
        records = {number: line.split("\t") for number, line in numbered if line.strip()}
        is_bare = '"' not in lines[0] and all(len(line) <= _MAX_CELL_CHARS for line in lines)
        return records if is_bare and self._are_one_width(records) else {}

    def _arrange(self, records: _Records) -> _Grid:
        header, *rows = records.values() or [[]]
        width = max((place for place, name in enumerate(header, 1) if name.strip()), default=0)
        # All rows end in a spare separator, or none does: on one alone, it is an unquoted 1,234.
        lengths = Counter(len(row) for row in rows)
        expected = [length for length in (width, len(header)) if length in lengths]
        usual = max(width, max(expected or lengths, key=lambda one: lengths[one], default=0))

        cells = []
        lines = []
        broken = {}
        for line, row in islice(records.items(), 1, None):
            overflows = len(row) > width and "".join(row[width:]).strip()
            if len(row) == usual and not overflows:
                cells += row[:width]
                lines.append(line)
            else:
                broken[line] = self._why_broken(row, width if overflows else usual)
        in_cells = list(self._find_rows_in_cells(records, width)) if '"' in self.text else []
        return _Grid(header[:width], cells, lines, broken, in_cells, usual > len(header))

    def _find_rows_in_cells(self, records: _Records, width: int) -> Iterator[int]:
        def holds_a_row(texts: list[str]) -> bool:
            return any(text.count(self.separator) >= width - 1 for text in texts)

        for line, cells in records.items():
            _, *later_lines = _unify_line_ends(self.separator.join(cells)).split("\n")
            if later_lines and holds_a_row(later_lines) and holds_a_row(cells):
                yield line

    # ---- The fast path, for text in which each line is a row

    def _split_quickly(self) -> _Grid | None:
        """One split of the whole text, where csv would make a list for each row."""
        separator = self.separator
        text = _unify_line_ends(self.text)
        if not text.endswith("\n") or text.endswith("\n\n"):
            text = text.rstrip("\n") + "\n"
        if _may_be_longer(_MAX_CELL_CHARS, text, "\n"):
            return None

        # The skeleton is what is left of the text outside quotes: its separators and line breaks.
        # That of a,b / 1,2 is two lines of one comma. If all are as the first, all rows are whole.
        stretches = text.split('"') if '"' in text else [text]  # every second is inside quotes
        outside = '"'.join(stretches[::2])
        skeleton = outside.encode().translate(None, bytes(set(range(256)) - {ord(separator), 10}))
        width = skeleton.find(b"\n") + 1
        rows = skeleton.count(f"{separator * (width - 1)}\n".encode())
        is_regular = rows * width == len(skeleton)

        lines: Sequence[int] = range(self.header_line + 1, self.header_line + rows)
        broken: dict[int, str] = {}
        if len(stretches) > 1:
            is_regular = is_regular and rows == text.count("\n")
            cells = self._split_quoted(stretches, outside) if is_regular else None
        elif is_regular:
            cells = text.replace("\n", separator).split(separator)
        else:
            cells, lines, broken = self._split_around_odd_lines(text, skeleton)
        if not cells or not lines or len(cells) != (1 + len(lines)) * width + 1:  # as with a NUL
            return None

        header = cells[:width]
        del cells[:width], cells[-1]
        has_spare_separator = not header[-1].strip()
        has_full_column = any(all(map(str.strip, cells[place::width])) for place in range(width))
        if has_spare_separator or not has_full_column:  # then a row may be blank
            return None
        return _Grid(header, cells, lines, broken, [])

    def _split_quoted(self, stretches: list[str], outside: str) -> list[str] | None:
        """NUL stands in for each separator outside quotes. None unless quotes wrap whole cells."""
        marked = outside.replace("\n", "\0").replace(self.separator, "\0")
        between = marked.split('"')
        doubled_quotes = between[1:].count("")
        quoted_cells = len(between) - 1 - doubled_quotes
        opening = marked.count('\0"') + marked.startswith('"')
        if len(stretches) % 2 == 0 or not opening == marked.count('"\0') == quoted_cells:
            return None
        stretches[::2] = [between[0], *[text or '"' for text in between[1:]]]
        return "".join(stretches).split("\0")

    def _split_around_odd_lines(
        self, text: str, skeleton: bytes
    ) -> tuple[list[str], list[int], dict[int, str]]:
        """Keeps a drop that has a few blank or broken lines on the fast path."""
        lines = text.split("\n")
        shapes = skeleton.split(b"\n")[:-1]
        odd = list(_indexes_of(set(shapes) - {shapes[0]}, shapes))
        broken = {}
        for index in odd:
            row = lines[index].split(self.separator)
            if "".join(row).strip():
                broken[self.header_line + index] = self._why_broken(row, len(shapes[0]) + 1)
        numbers = _without_indexes(odd, range(self.header_line, self.header_line + len(shapes)))
        cells = self.separator.join(_without_indexes(odd, lines)).split(self.separator)
        return cells, numbers[1:], broken


# ---- JSON ----------------------------------------------------------------------------------------

_TOO_DEEP = f"is nested deeper than the limit of {_MAX_DEPTH} levels"


def _read_json(file: str, data: bytes, plan: _Plan, may_be_array: bool = True) -> _Table:
    """Objects, all in an array or one on each line."""
    text = _unify_line_ends(_read_text(file, data, plan)).rstrip()
    rows = _JsonRows(file, plan)
    if re.match(r"\s*\[", text):
        if not may_be_array:
            cause = "is a JSON array, where JSON Lines has one object on each line; name it .json"
            raise _data_error("not_json_lines", cause, file)
        rows.add(rows.parse(_split_array(file, text)))
    elif may_be_array and not re.match(r"\s*\{.*\}[^\S\n]*(\n|$)", text):
        raise _data_error("bad_json", "is neither a JSON array of objects nor JSON Lines", file)
    elif records := _parse_flat_lines(text):
        rows.add(enumerate(records, 1))
    else:
        rows.add(rows.parse(enumerate(text.split("\n"), 1)))
    return rows.table()


def _split_array(file: str, text: str) -> Iterable[tuple[int, str]]:
    """The text of each item, after its line or, if items share lines, its place."""
    next_gap = re.compile(r"\s*(?:,\s*|(?P<end>\]$))")
    gap = re.match(r"\s*\[\s*(?P<end>\]$)?", text)
    items, lines = [], []
    line, start = 1, 0
    try:
        while gap and not gap["end"]:
            line += text.count("\n", start, gap.end())
            start = gap.end()
            _, end = _exact_json_decoder(None).raw_decode(text, start)
            items.append(text[start:end])
            lines.append(line)
            gap = next_gap.match(text, end)
        if not gap:
            raise json.JSONDecodeError("Expecting a comma, or a bracket that ends it", text, end)
    except json.JSONDecodeError as error:
        cause = f"is no whole JSON array ({error.msg})"
        raise _data_error("bad_json", cause, file, error.lineno) from None
    except RecursionError:
        raise _data_error("limit", _TOO_DEEP, file, line) from None
    return zip(lines, items, strict=True) if len(set(lines)) == len(lines) else enumerate(items, 1)


def _parse_flat_lines(text: str) -> list[dict[str, Any]] | None:
    """The fast path, in under half the time: one parse, if each line is one flat object."""
    is_flat = text.count("}\n{") + 1 == text.count("{") == text.count("\n") + 1 and "[" not in text
    may_have_surrogates = re.search(r"\\u[dD]", text)
    if not is_flat or may_have_surrogates or _may_be_longer(_MAX_CELL_CHARS, f"{text}\n", "\n"):
        return None
    try:
        records = _exact_json_decoder(None).decode("[" + text.replace("\n", ",\n") + "]")
    except ValueError:
        return None
    # A key that is there twice would leave fewer keys than quotes before a colon.
    keys = text.count('":') + len(re.findall(r":(?<=\s:)", text))
    is_sound = set(map(type, records)) == {dict} and sum(map(len, records)) == keys
    return records if is_sound else None


class _JsonBlock(NamedTuple):
    """Rows that follow each other, and have the same keys."""

    layout: dict[str, int]  # each column's place in a row, by its key
    lines: list[int]
    values: list[Any]  # row after row

    def column(self, key: str) -> list[Any]:
        if key not in self.layout:
            return [_ABSENT] * len(self.lines)
        return self.values[self.layout[key] :: len(self.layout)]


class _JsonRows:
    """Gathers objects into a table. The keys of each are its own header."""

    def __init__(self, file: str, plan: _Plan) -> None:
        self.file = file
        self.plan = plan
        self.names: dict[str, str] = {}
        self.layouts: dict[tuple[str, ...], dict[str, int]] = {}  # by header
        self.blocks: list[_JsonBlock] = []
        self.broken: dict[int, str] = {}

    def parse(self, texts: Iterable[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each object after its line. Any other text is set aside as broken."""
        for line, text in texts:
            if not text.strip():
                continue
            try:
                record = _parse_json(text.strip())
                if not isinstance(record, dict):
                    raise ValueError("is not a JSON object")
            except ValueError as error:
                self.broken[line] = f"the line {error}"
            except RecursionError:
                raise _data_error("limit", _TOO_DEEP, self.file, line) from None
            else:
                if len(text) > _MAX_CELL_CHARS:
                    for value in record.values():
                        _check_length(_json_cell(value), self.file, line)
                yield line, record

    def add(self, records: Iterable[tuple[int, dict[str, Any]]]) -> None:
        header = None
        for line, record in records:
            if tuple(record) != header:
                header = tuple(record)
                layout = self.layouts.get(header) or self._add_layout(header, line)
                block = _JsonBlock(layout, [], [])
                self.blocks.append(block)
            block.lines.append(line)
            block.values.extend(record.values())

    def _add_layout(self, header: tuple[str, ...], line: int) -> dict[str, int]:
        layout = self.layouts[header] = {}
        for key, name in _name_columns(header, self.plan, self.file, line).items():
            layout[key] = len(layout)
            self.names.setdefault(key, name)
        _check_width(len(self.names), self.file, line)
        return layout

    def table(self) -> _Table:
        plan, blocks = self.plan, self.blocks
        lines = [line for block in blocks for line in block.lines]

        @cache
        def values(key: str) -> list[Any]:
            return list(chain.from_iterable(block.column(key) for block in blocks))

        @cache
        def cells(key: str) -> list[str]:
            are_texts = set(map(type, values(key))) <= {str, _TypedNumber}
            return values(key) if are_texts else list(map(_json_cell, values(key)))

        if not blocks:  # an empty array is a day without orders, and lacks no column
            self.names = {_column_key(name): name for name in plan.needed}
        filled = sum(len(block.values) for block in blocks)
        _check_density(self.file, len(lines), len(self.names), filled)
        table = _Table(self.file, self.names, cells, lines, plan.aliases)
        table.is_json = table.has_typed_cells = True

        self._set_aside_unfit(table, values)
        table = table.without_lines(self.broken)
        table.broken = self.broken
        if self.broken and not table.lines:  # there is no header in which to miss a column
            bad = [
                _finding("bad_row", "stop", why, self.file, at) for at, why in self.broken.items()
            ]
            raise LineageError(_cap_findings(bad))
        return table

    def _set_aside_unfit(self, table: _Table, values: Callable[[str], list[Any]]) -> None:
        """The rows that have an object, a list or a boolean where a role is read."""
        roles = [name for name in self.plan.roles.values() if not self.plan.computes(name)]
        role_keys = {key for name in roles for key in table.find(name)}
        for name, key in sorted((self.names[key], key) for key in role_keys):
            if table.cells(key) is not values(key):  # so not all are texts
                cause = f"{name} is neither text nor a number"
                for index in _indexes_of({dict, list, bool}, map(type, values(key))):
                    self.broken.setdefault(table.lines[index], cause)


def _parse_json(text: str) -> Any:
    """Numbers stay as written. A ValueError completes the sentence "The text ..."."""
    if text.count("[") + text.count("{") > _MAX_DEPTH:
        brackets = re.sub(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[^][{}"]+', "", text)
        depths = accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
        if max(depths, default=0) > _MAX_DEPTH:
            raise RecursionError(_TOO_DEEP)
    try:
        value = _exact_json_decoder(_unique_keys).decode(text)
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError:
        raise ValueError("is not valid JSON") from None
    except UnicodeEncodeError:
        raise ValueError("holds half of a \\u surrogate pair, which is no character") from None
    return value


@cache
def _exact_json_decoder(from_pairs: Callable[[Any], Any] | None) -> json.JSONDecoder:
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
_XML_TRUE = ("1", "true")
# The formats of dates that a workbook need not spell out. Those from 27 are Japanese and Korean.
_BUILT_IN_FORMATS = {
    **dict.fromkeys([*range(14, 18), *range(27, 32), *range(34, 37), *range(50, 59)], "ymd"),
    **dict.fromkeys([*range(18, 22), 32, 33, 45, 47], "hms"),
    22: "ymd hms",
}


def _read_workbook(file: str, data: bytes, plan: _Plan) -> _Table:
    import zipfile
    from xml.parsers.expat import ExpatError

    if data.startswith(_OLE_MAGIC) or b"\0" not in data[:100]:  # every zip archive has a NUL
        return _DELIMITED.read(file, data, plan)
    try:
        book = _Workbook(file, zipfile.ZipFile(io.BytesIO(data)))
        if plan.params["sheet"] is None:
            return _read_likeliest_sheet(book, plan)
        return _read_sheet(book, book.find_sheet(plan.params["sheet"]), plan)
    except (
        *(zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, OSError),
        *(ExpatError, LookupError, ValueError, ArithmeticError),
    ) as error:
        cause = f"is damaged, encrypted or no Excel workbook ({str(error)[:200]}); export it again"
        raise _data_error("bad_workbook", cause, file) from None


class _SheetRow(NamedTuple):
    line: int
    cells: dict[int, str]  # those that are not blank, by their column from 0
    is_hidden: bool = False

    def as_list(self) -> list[str]:
        return [self.cells.get(place, "") for place in range(max(self.cells) + 1)]


class _Placeholder(str):
    """The 0 that some libraries save for every formula, asking Excel to work it out."""


class _Range(NamedTuple):
    first_line: int
    last_line: int
    first_place: int
    last_place: int

    @staticmethod
    def parse(reference: str) -> _Range:
        """Such as A2:C4, or A2."""
        corners = re.findall(r"([A-Z]{1,4})(\d+)", reference)
        (left, top), (right, bottom) = corners[0], corners[-1]
        return _Range(int(top), int(bottom), *sorted([_column_place(left), _column_place(right)]))


def _read_likeliest_sheet(book: _Workbook, plan: _Plan) -> _Table:
    """The one visible sheet that has the needed columns or, failing that, the closest one."""
    headers = {}
    for sheet in book.visible_sheets:
        if header := _find_header_row(book, sheet, plan):
            headers[sheet] = header.cells.values()
    if not headers:
        raise _data_error("empty_file", "has no visible sheet that holds a cell", book.file)

    fitting = [sheet for sheet in headers if _has_required(headers[sheet], plan)]
    if len(fitting) > 1:
        cause = (
            f"the sheets {_quote_list(fitting, most=80)} all have the needed columns; "
            "choose one with --sheet NAME"
        )
        raise _data_error("several_sheets", cause, book.file)
    chosen = max(fitting or headers, key=lambda sheet: _header_fit(headers[sheet], plan))
    table = _read_sheet(book, chosen, plan)
    if others := [sheet for sheet in (headers if fitting else book.sheets) if sheet != chosen]:
        cause = f"the sheet {_quote(chosen)} is read, and not {_quote_list(others, most=80)}"
        table.notes.insert(0, _finding("unread_sheet", "note", f"{cause}; see --sheet", book.file))
    return table


def _find_header_row(book: _Workbook, sheet: str, plan: _Plan) -> _SheetRow | None:
    rows = list(islice(book.rows(sheet, merged=set()), _MAX_HEADER_LINE))
    if rows and plan.params["no_header"]:
        width = max(max(row.cells) for row in rows) + 1
        return _SheetRow(0, dict(enumerate(_column_letters(width))))
    return max(rows, key=lambda row: _header_fit(row.cells.values(), plan), default=None)


def _read_sheet(book: _Workbook, sheet: str, plan: _Plan) -> _Table:
    header = _find_header_row(book, sheet, plan)
    if header is None:
        raise _data_error("empty_file", f"the sheet {_quote(sheet)} is empty", book.file)
    names = _name_columns(header.as_list(), plan, book.file, header.line)

    by_place: dict[int, dict[int, str]] = defaultdict(dict)  # and then by line
    merged: set[_Range] = set()
    above, lines, hidden, too_wide = [], [], [], []
    for row in book.rows(sheet, merged):
        if row.line < header.line:
            above.append((row.line, row.as_list()))
        elif max(row.cells) >= len(names):
            too_wide.append(row.line)
        if row.line > header.line and min(row.cells) < len(names):  # not a note on the side
            lines.append(row.line)
            if row.is_hidden:
                hidden.append(row.line)
            for place, cell in row.cells.items():
                by_place[place][row.line] = cell
    _check_density(book.file, len(lines), len(names), sum(map(len, by_place.values())))

    columns = {key: by_place[place] for place, key in enumerate(names)}
    cells = cache(lambda key: [columns[key].get(line, "") for line in lines])
    table = _Table(book.file, names, cells, lines, plan.aliases)
    table.has_typed_cells = True
    table.totals_rows = sorted(set(book.totals_rows(sheet)).intersection(lines))
    table.note("unheaded_cells", too_wide, "cells to the right of the header's last are not read")
    table.note("hidden_rows", hidden, "hidden or filtered rows are read like the others")
    _spread_merged_cells(table, columns, merged)
    _add_currency_columns(table, columns)
    _doubt_rows_above_header(table, above, plan)
    _doubt_placeholders(table, plan)
    _doubt_merged_factors(table, plan)
    return table


def _spread_merged_cells(
    table: _Table, columns: dict[str, dict[int, str]], merged: set[_Range]
) -> None:
    """Copy each down its rows."""
    keys, lines = list(columns), table.lines
    covered_until = [0] * len(keys)
    spread: set[int] = set()
    for first, last, left, right in sorted(merged):
        for place in range(left, min(right + 1, len(keys))):
            if first <= covered_until[place]:
                raise ValueError(f"merged cells overlap in row {first}")
            covered_until[place] = last
        if left >= len(keys):
            continue
        spanned = list(lines[bisect_left(lines, first) : bisect_right(lines, last)])
        if len(spanned) > 1 and spanned[0] == first:
            column = columns[keys[left]]
            column |= dict.fromkeys(spanned, column.get(first, ""))
            table.merged.setdefault(keys[left], []).append(spanned)
            spread.update(spanned)
    cause = "a merged cell holds for each of its rows; a sum counts once, a price on each"
    table.note("merged_cells", sorted(spread), cause)


def _add_currency_columns(table: _Table, columns: dict[str, dict[int, str]]) -> None:
    """Beside "amount" there is "amount (currency)", if its number formats show any."""
    for key, name in table.names.items():
        cells = columns[key].items()
        currencies = {line: cell.currency for line, cell in cells if isinstance(cell, _TypedMoney)}
        if currencies:
            currency_key = _column_key(f"{name} (currency)")
            columns.setdefault(currency_key, currencies)
            table.currencies.add(currency_key)


def _doubt_placeholders(table: _Table, plan: _Plan) -> None:
    for name in plan.needed:
        cells = zip(table.lines, table.column(name), strict=True)
        lines = [line for line, cell in cells if isinstance(cell, _Placeholder)]
        cause = f"{name} is a formula's 0 that may not be worked out until Excel saves it"
        table.doubt(lines, cause, name)


def _doubt_merged_factors(table: _Table, plan: _Plan) -> None:
    """What multiplies a qty is a price, and the amount a rate. Another may be either."""
    known = [*plan.qty.summed, plan.roles["amount"]]
    for name in plan.amount.summed:
        factors = plan.amount.factors_of(name)
        lines = set(chain(*table.merged_alike(name))).difference(*table.merged_alike(name, factors))
        if lines and not any(_column_among(other, known) for other in factors):
            way = "a sum, which counts once" if plan.is_row_total(name) else "a price for each row"
            cause = f"{name} is merged, multiplies {min(factors)}, and is taken for {way}"
            table.doubt(sorted(lines), cause, name)


class _Workbook:
    """An .xlsx file: a zip archive of XML parts."""

    def __init__(self, file: str, archive: Any) -> None:
        self.file = file
        self.archive = archive
        self.parts = {part.filename.lower().replace("\\", "/"): part for part in archive.infolist()}
        # zipfile stops at a part's stated size, so a size that lies only fails the checksum.
        if sum(part.file_size for part in self.parts.values()) > _MAX_DROP_BYTES:
            raise _unpacks_too_far(file)
        if any(part.compress_type not in (0, 8) for part in self.parts.values()):
            raise ValueError("it is packed in a way that Excel does not use")

        (main,) = self._related("", "officeDocument").values()
        self.sheets: dict[str, str] = {}  # the part of each, by its name
        self.visible_sheets: list[str] = []
        self._list_sheets(main)
        self.counts_from_1904 = self._is_set(main, "workbookPr", "date1904")
        self.awaits_calculation = self._is_set(main, "calcPr", "fullCalcOnLoad")
        self.strings = {
            str(number): _rich_text(item)
            for part in self._related(main, "sharedStrings").values()
            for number, item in enumerate(self._elements(part, "si"))
        }
        self.styles = defaultdict(_Style, self._read_styles(main))

    def _list_sheets(self, main: str) -> None:
        parts = self._related(main, "worksheet")  # which leaves out sheets that are charts
        for sheet in self._elements(main, "sheet"):
            tag = {key.rpartition(":")[2]: value for key, value in sheet.items()}
            if tag["name"] in self.sheets:
                raise ValueError("two of its sheets have one name")
            if tag["id"] in parts:
                self.sheets[tag["name"]] = parts[tag["id"]]
                if tag.get("state", "visible") == "visible":
                    self.visible_sheets.append(tag["name"])

    def _is_set(self, part: str, tag: str, key: str) -> bool:
        return any(element.get(key) in _XML_TRUE for element in self._elements(part, tag))

    def _read_styles(self, main: str) -> Iterator[tuple[str, _Style]]:
        """Each with its number."""
        formats = {number: _Style(codes) for number, codes in _BUILT_IN_FORMATS.items()}
        for part in self._related(main, "styles").values():
            for group in self._elements(part, "numFmts", "cellXfs"):
                for number, item in enumerate(group):
                    format_id = int(item.get("numFmtId", 0))
                    if item.tag == "numFmt":
                        formats[format_id] = _Style.of(item.get("formatCode", "")[:255])
                    else:
                        yield str(number), formats.get(format_id, _Style())

    # ---- Sheets

    def find_sheet(self, name: str) -> str:
        for sheet in [name] if name in self.sheets else self.sheets:
            if _fold(sheet) == _fold(name):
                return sheet
        choices = _quote_list(self.sheets, most=80)
        cause = f"has no sheet {_quote(name)}; --sheet takes one of {choices}"
        raise _data_error("missing_sheet", cause, self.file)

    def totals_rows(self, sheet: str) -> Iterator[int]:
        for part in self._related(self.sheets[sheet], "table").values():
            for table in self._elements(part, "table"):
                if int(table.get("totalsRowCount", 0)):
                    yield _Range.parse(table.attrib["ref"]).last_line

    def rows(self, sheet: str, merged: set[_Range]) -> Iterator[_SheetRow]:
        """Those that are not blank. The merged cells, which follow the rows, go into the set."""
        line = 0
        for element in self._elements(self.sheets[sheet], "row", "mergeCell"):
            if element.tag == "mergeCell":
                merged.add(_Range.parse(element.attrib["ref"]))
                continue
            previous, line = line, int(element.get("r", line + 1))
            if not previous < line < 1 << 31:
                raise ValueError(f"row {line} comes after row {previous}")
            cells = {}
            place = -1
            for cell in element.findall("c"):
                reference = cell.get("r")
                place = _column_place(reference.rstrip("0123456789")) if reference else place + 1
                if place in cells:
                    raise ValueError(f"it has the cell {reference} twice")
                text = self._read_cell(cell)
                _check_length(text, self.file, line)
                if text.strip():
                    cells[place] = text
            if cells:
                yield _SheetRow(line, cells, element.get("hidden") in _XML_TRUE)

    def _read_cell(self, cell: Any) -> str:
        kind = cell.get("t", "n")
        saved: str | None = cell.findtext("v")
        formula = cell.findtext("f")
        if kind == "inlineStr" and saved is None:
            return "".join(_rich_text(item) for item in cell.findall("is"))
        if not saved:
            is_blank = formula is None or (kind == "str" and saved == "")
            return "" if is_blank else _UnsavedFormula(f"={formula}")
        if kind == "s":
            return self.strings[saved.strip()]
        if kind == "b":
            return "TRUE" if saved in _XML_TRUE else "FALSE"
        if kind == "e":
            return _Faulty(saved)
        if kind != "n":
            return _TypedDate(saved) if kind == "d" else _unescape_sheet_text(saved)
        if saved == "0" and self.awaits_calculation and formula is not None:
            return _Placeholder(saved)
        return _read_number(saved, self.styles[cell.get("s", "0")], self.counts_from_1904)

    # ---- Parts

    def _related(self, part: str, kind: str) -> dict[str, str]:
        """The parts of this kind that a part refers to, by their id."""
        import posixpath

        folder, base = posixpath.split(part)
        listing = posixpath.join(folder, "_rels", f"{base}.rels")
        parts = {}
        if listing.lower() in self.parts:
            for link in self._elements(listing, "Relationship"):
                if link.attrib["Type"].endswith(f"/{kind}"):
                    path = posixpath.join(folder, link.attrib["Target"])
                    parts[link.attrib["Id"]] = posixpath.normpath(path).lstrip("/")
        return parts

    def _elements(self, part: str, *tags: str) -> Iterator[Any]:
        """Each is whole when it is yielded, and is emptied afterwards. Tags lose their prefixes."""
        if part.lower() not in self.parts:
            raise ValueError(f"it lacks the part {part}")
        with self.archive.open(self.parts[part.lower()]) as stream:
            for element in _xml_elements(stream):
                element.tag = element.tag.rpartition(":")[2]
                if element.tag in tags:
                    yield element
                    element.clear()


def _xml_elements(stream: Any) -> Iterator[Any]:
    """Each as it ends. `iterparse` would gather a text of any length, and expand entities."""
    from xml.etree.ElementTree import TreeBuilder
    from xml.parsers.expat import ParserCreate

    def refuse_doctype(*declaration: object) -> None:
        raise ValueError("its XML has a DOCTYPE")

    ended = []
    builder = TreeBuilder()
    parser = ParserCreate()
    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = refuse_doctype
    parser.StartElementHandler = builder.start
    parser.CharacterDataHandler = builder.data
    parser.EndElementHandler = lambda tag: ended.append(builder.end(tag))
    last_end = 0
    while True:
        block = stream.read(1 << 16)
        parser.Parse(block, not block)
        if ended:
            last_end = stream.tell()
        elif stream.tell() - last_end > 16 * _MAX_CELL_CHARS:
            raise ValueError("a text in it is far over the limit of 1 MiB")
        yield from ended
        ended.clear()
        if not block:
            return


def _rich_text(item: Any) -> str:
    """Its runs of text, without the phonetic guides that stand beside them."""
    runs = [item, *item.findall("r")]
    return _unescape_sheet_text("".join(run.findtext("t", "") for run in runs))


def _unescape_sheet_text(text: str) -> str:
    if "_x" not in text:
        return text
    units = re.sub("_x([0-9A-Fa-f]{4})_", lambda match: chr(int(match[1], 16)), text)
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@cache
def _column_place(letters: str) -> int:
    if not re.fullmatch("[A-Z]{1,3}", letters):
        raise ValueError(f"a cell is in the column {_quote(letters)}")
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _column_letters(width: int) -> list[str]:
    names = (product("ABCDEFGHIJKLMNOPQRSTUVWXYZ", repeat=length) for length in count(1))
    return list(map("".join, islice(chain.from_iterable(names), width)))


# ---- A workbook's numbers, and their formats -----------------------------------------------------


class _Style(NamedTuple):
    """What a number format says of a number."""

    date_codes: str = ""  # its letters for a day or a time
    mask: str = ""  # such as A-00000, in which an id is shown
    currency: str = ""

    @staticmethod
    def of(number_format: str) -> _Style:
        codes = re.sub(r'"[^"]*"|\[[^]]*\]|[\\_*].', "", number_format).partition(";")[0]
        is_duration = re.search(r"(?i)\[(h+|m+|s+)\]", number_format)
        is_number = is_duration or re.search(r"#|0[.,]0", codes)
        date_codes = "" if is_number else re.sub("[^ymdhs]", "", codes.lower())

        section = re.sub(r"[_*].", "", number_format).partition(";")[0]
        shown = re.sub(r'\[\$([^]-]*)[^]]*\]|\[[^]]*\]|["\\]', r"\1", section)
        sign = re.sub(r"[-+0#?.,()\s]", "", shown).replace("￥", "¥")
        if locale := re.search(r"\[\$\$-0*(?!409)(\w+)\]", section):  # not the United States'
            return _Style(date_codes, currency=f"$ ({locale[1]})")
        if re.search(r"\[\$[¥￥]-(0*804|zh-CN)\]", section):  # the yuan has the yen's sign
            return _Style(date_codes, currency="CNY")
        if re.fullmatch(_CURRENCY_SIGN, sign):
            return _Style(date_codes, currency=_currency_code(sign))
        is_mask = re.fullmatch(r"[^#?.,%/@]*0[- ]?0[- ]?0|00", shown)
        has_literal_zero = "0" in "".join(section.split('"')[1::2])
        return _Style(date_codes, shown if is_mask and not has_literal_zero else "")

    def show(self, digits: str) -> str:
        """A whole number, as the sheet shows it."""
        lead, *gaps = self.mask.split("0")
        digits = digits.zfill(len(gaps))
        spare = len(digits) - len(gaps)
        text = lead + digits[:spare] + "".join(map(add, digits[spare:], gaps))
        return _TypedNumber(text) if text.isdigit() else text


@lru_cache(maxsize=1 << 13)
def _read_number(saved: str, style: _Style, counts_from_1904: bool) -> str:
    try:
        number = float(saved.replace("_", "?"))  # float takes 1_0
    except ValueError:  # whose own words would quote the cell
        raise ValueError("a text in it is stored as a number") from None
    if style.date_codes and 0 <= number < 2_958_466:  # up to 9999-12-31
        return _sheet_date(number, style.date_codes, counts_from_1904)

    # An id may have more digits than Excel shows.
    is_whole = re.fullmatch("[1-9][0-9]{0,99}", saved)
    digits = saved if is_whole else _significant_digits(number)
    if style.mask and digits.isdigit():
        return style.show(digits)
    if not style.currency:
        return _TypedNumber(digits)
    money = _TypedMoney(digits)
    money.currency = style.currency
    return money


def _significant_digits(number: float) -> str:
    from decimal import Decimal

    # A subtraction leaves its error in the digits that are saved: 5.09999999999999.
    near = round(number, 4)
    if abs(number - near) < (1e-8 if near else 1e-12):
        number = near
    digits = 16 if 10**15 < number < 2**53 else _SIGNIFICANT_DIGITS  # a float holds such an id
    text = f"{number + 0.0:.{digits}g}"  # which turns -0 into 0
    return f"{Decimal(text):f}" if "e" in text else text


def _sheet_date(days: float, codes: str, counts_from_1904: bool) -> str:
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
    is_text: bool = True  # then its first lines can be read without the rest


# This one is also for a file of any other suffix that the user names.
_DELIMITED = _Format((".csv", ".tsv"), _read_delimited)
_FORMATS = (
    _DELIMITED,
    _Format((".jsonl", ".ndjson"), partial(_read_json, may_be_array=False)),
    _Format((".json",), _read_json, is_default=False),
    _Format((".xlsx", ".xlsm"), _read_workbook, is_default=False, is_text=False),
)
_DROP_SUFFIXES = tuple(
    suffix for entry in _FORMATS if entry.is_default for suffix in entry.suffixes
)
_READABLE_SUFFIXES = tuple(suffix for entry in _FORMATS for suffix in entry.suffixes)


# ==== 15. Reconciliation ==========================================================================
#
# Our total is not accounting's. In come our ledger and their files. Out goes a bridge: steps, each
# with a cause and its orders, that add up to the difference exactly.
#
#     ours    A 10.00   B 20.00 excluded   C 40.00          ours        50.00
#     theirs  A 10.00   B 20.00                             excluded   +20.00
#                                                           only_ours  -40.00
#
# Matching gives each row of both sides a key, and an "order" is whatever shares a key. The hard
# part is size. So the sides stay columns, and only an order that differs becomes an object, for
# which a cause is sought.

_NO_SHOP = "(no shop)"
_STAND_INS = {"order_id": "{row}", "shop": _NO_SHOP}  # the fills for columns that they lack
_MADE_IDS = {"{row}": r"{file}:\d+", "{cells}": r"[0-9a-f]{16}-\d+"}  # by the fill that makes them


class _BridgeStep(TypedDict):
    cause: str
    detail: str | None
    orders: int
    delta_cents: int


class _Reconciliation(_Report):
    run_id: str
    params: _Params
    inputs: list[_NamedHash]
    other: list[_NamedHash]
    other_params: _Params | None
    shop: str | None
    level: Literal["order", "shop", "total"]
    by: str | None
    lag: int | None
    ours_cents: int
    theirs_cents: int
    delta_cents: int
    agreed: dict[str, int]
    bridge: list[_BridgeStep]
    orders: list[_OrderGap]
    shops: list[_ShopChange]
    leads: list[_Lead]


class _Reconciler:
    """Compares as finely as the two sides allow: by order, by shop, or only in total."""

    def __init__(self, run: _Run, query: _Query) -> None:
        self.run = run
        self.query = query
        result, self.findings = run.rebuild(query.drops, "others")
        self.ours = _Side(_OURS, result)

    def report(self) -> _Reconciliation:
        query, ledger = self.query, self.ours.ledger
        report = _Reconciliation(
            ok=True,
            findings=self.findings,
            run_id=self.run.id,
            params=self.run.params,
            inputs=_named_hashes(self.run.manifest["inputs"]),
            other=[],
            other_params=None,
            shop=query.shop,
            level="total",
            by=query.by,
            lag=query.lag,
            ours_cents=_money_of(query.shop, ledger.amounts()),
            theirs_cents=0,
            delta_cents=0,
            agreed={"orders": 0, "amount_cents": 0},
            bridge=[],
            orders=[],
            shops=[],
            leads=[],
        )
        if query.expect is not None:
            query.check_shop(ledger.all_shops)
            report["theirs_cents"] = self._expected_cents(query.expect)
        else:
            self._compare(report, self._read_theirs(query.reconcile or []))

        gap = report["delta_cents"] = report["ours_cents"] - report["theirs_cents"]
        report["ok"] = not (gap or report["orders"] or report["shops"])
        if report["level"] != "order":
            report["leads"] = _TotalLeads(self.ours, [report, *report["shops"]]).find()
        return report

    def _expected_cents(self, text: str) -> int:
        plan = self.ours.plan
        decimals = plan.params["decimals"]
        notation = _Notation(".", plan.params["currency_sign"] or "", is_wary=decimals < 3)
        number = notation.read_column([text]).rescaled(decimals, None)
        if number.faults:
            raise _usage_error(
                f"--expect takes an amount such as {plan.money(123456789)}, not {_quote(text)}"
            )
        return number.values[0]

    # ---- Reading their side

    def _read_theirs(self, paths: list[str]) -> _Side:
        try:
            result = self._rebuild(paths[0]) if _Run.is_named_by(paths) else self._read_files(paths)
        except LineageError as error:  # exit 1 would say that the two sides differ
            raise LineageError(error.findings, exit_code=2) from None
        ours, theirs = self.run.params, result.plan.params
        if theirs["decimals"] != ours["decimals"]:
            cause = f"the two sides have other --decimals; ours has {ours['decimals']}"
            raise _cannot_run("incomparable", cause)
        if ours["period"] and not theirs["period"]:
            period = "..".join(ours["period"])
            cause = f"we count {period}, and their rows of every day count"
            cause += f"; --period {period} cuts theirs"
            self.findings.append(_finding("no_period", "note", cause))
        return _Side(_THEIRS, result)

    def _rebuild(self, output: str) -> _Result:
        if self.query.options:
            raise _usage_error("is an output, and is read under its recorded options", output)
        result, findings = _Run.load(output).rebuild(None, "others")
        self.findings += findings
        return result

    def _read_files(self, paths: list[str]) -> _Result:
        """If all of them lack ids or shops, and no flag names those, a fill stands in."""
        options = self._their_options()
        batch = _Batch(paths, options)
        task = _Task(checks=True, seeks_clues=True, keeps="others")
        result = _build(batch.origins, batch.plan, task)

        named = self.query.options.get("columns") or {}
        missing = Counter(
            error["column"]
            for error in result.errors
            if error["kind"] in ("missing_column", "drop_column")
        )
        fills = {
            role: fill
            for role, fill in _STAND_INS.items()
            if role not in named and missing[role] == len(result.drops)
        }
        if fills:
            batch = batch.under(_Options({"fill": fills}, options))
            result = _build(batch.origins, batch.plan, task)

        has_own_fills = options.params["fill"].keys() - {_NO_SHOP}
        for finding in batch.findings + result.findings:
            if has_own_fills or finding["kind"] != "filled":
                self.findings.append(finding)
        _raise_if_stopped(self.findings)
        self.findings += _Inquiry(result, batch).findings("warn")
        if "order_id" in fills and self.query.by is None:
            self._note_lack("order_id", f"orders are not compared{_SEE_BY}", result)
        if "shop" in fills:
            self._note_lack("shop", "shops are not compared", result)
        return result

    def _their_options(self) -> _Options:
        """All their rows count, in our unit of money, and need a qty only if an option uses it."""
        usual = {"duplicates": "sum", "min_qty": None, "decimals": self.run.params["decimals"]}
        options = self._options_over(usual)
        plan = _Plan(options.params)
        if plan.computes("qty") or any(term.uses_qty for term in [plan.amount, *plan.tests]):
            return options
        return self._options_over(usual | {"columns": {"qty": ""}})

    def _options_over(self, defaults: _Json) -> _Options:
        options = _settle_options(self.query.options, _Options(defaults))
        named = options.values.get("columns")
        if isinstance(named, dict) and named.get("shop") == "":
            return _Options({"columns": {"shop": _NO_SHOP}, "fill": {_NO_SHOP: _NO_SHOP}}, options)
        return options

    def _note_lack(self, role: str, consequence: str, result: _Result) -> None:
        cause = (
            f'their side has no column "{role}", so {consequence}. --column {role}=NAME names one. '
            f"Other columns: {_quote_list(result.ledger.cells.columns, 80) or 'none'}"
        )
        self.findings.append(_finding("not_compared", "note", cause, column=role))

    # ---- Comparing

    def _compare(self, report: _Reconciliation, theirs: _Side) -> None:
        query, ours = self.query, self.ours
        report["other"] = _named_hashes(theirs.inputs)
        report["other_params"] = theirs.plan.params
        if query.shop is not None and not theirs.has_shops:
            raise _usage_error(f"--shop {_NEEDS_SHOPS}")

        matcher = _Matcher(ours, theirs, query)
        self.findings += matcher.match()
        amounts: Counter[str] = Counter()
        for shop, cents in theirs.ledger.amounts().items():
            amounts[matcher.shop_names.ours_for.get(shop, shop)] += cents
        query.check_shop(ours.ledger.all_shops | amounts.keys())
        report["theirs_cents"] = _money_of(query.shop, amounts)
        if theirs.has_shops:
            report["level"] = "shop"
            report["shops"] = _shop_changes(amounts, ours.ledger.amounts(), query.shop)
        if matcher.has_keys:
            self.findings += theirs.check_for_journal()
            self._add_orders(report, _Gaps(ours, theirs, query.shop))

    def _add_orders(self, report: _Reconciliation, gaps: _Gaps) -> None:
        gaps.find_causes()
        differing = self.ours.ledger.cents_in(
            row for order in gaps.orders for row in order.ours.asked
        )
        report["level"] = "order"
        report["agreed"] = {
            "orders": gaps.agreeing,
            "amount_cents": report["ours_cents"] - differing,
        }
        for side in gaps.sides:
            report["leads"] += _leads_on_lone_orders(gaps, side)
        report["orders"] = _largest_first([order.entry() for order in gaps.orders], "order_id")
        steps = [
            _BridgeStep(cause=cause, detail=detail, orders=len(amounts), delta_cents=sum(amounts))
            for (cause, detail), amounts in _booked_parts(report["orders"]).items()
        ]
        report["bridge"] = _largest_first(steps, "cause")


def _booked_parts(orders: list[_OrderGap]) -> dict[tuple[str, str | None], list[int]]:
    """The amounts that the bridge books under each cause and detail."""
    booked = defaultdict(list)
    for order in orders:
        for part in order.get("parts", []):
            booked[part["cause"], part["detail"]].append(part["amount_cents"])
        if "parts" not in order:
            booked[order["cause"], order["detail"]].append(order["delta_cents"])
    return booked


class _Side:
    """Our ledger or theirs, with the columns by which it meets the other."""

    def __init__(self, name: str, result: _Result) -> None:
        self.name = name
        self.sign = 1 if name == _OURS else -1  # of its money in a gap
        self.inputs = result.inputs
        self.ledger = result.ledger
        self.plan = result.plan
        self.has_shops = self.plan.fill_of(self.plan.roles["shop"]) != _NO_SHOP
        self.is_journal = False

        # Matching sets these.
        self.keys: list[str] = []
        self.numbers: list[int] = []  # equal where the keys are, and much quicker to compare
        self.shops = self.ledger.shops  # by our names, and blank if shops are not compared
        self.is_grouped = False  # whether a key stands for many orders, as a day does
        self.in_transit: set[str] = set()  # of its keys

    @cached_property
    def ids(self) -> list[str]:
        """Blank where a fill made one up, since no other file knows that."""

        def real_ids(rows: _Rows) -> list[str]:
            ids = rows.ids.unpack()
            plan = self.plan.for_drop(rows.file)
            fill = plan.fill_of(plan.roles["order_id"])
            if fill not in _MADE_IDS:
                return ids
            made = re.compile(_MADE_IDS[fill].replace("{file}", re.escape(rows.file)))
            return ["" if made.fullmatch(order_id) else order_id for order_id in ids]

        return self.ledger.join(real_ids)

    @cached_property
    def rows_without_ids(self) -> Sequence[int]:
        return array("I", [] if all(self.ids) else _indexes_of({""}, self.ids))

    @property
    def has_ids(self) -> bool:
        return any(self.ids) or not self.ids

    def counted(self, column: Iterable[_T], shop: str | None = None) -> Iterator[_T]:
        """The items of the rows that are counted, in this shop or in any."""
        wanted: Iterable[int] = self.ledger.fates.translate(_ONE_IF_COUNTED)
        if shop is not None:
            wanted = map(mul, wanted, map(eq, self.shops, repeat(shop)))
        return compress(column, wanted)

    @cached_property
    def labels(self) -> dict[str, list[str]]:
        """Each column that the run does not sum."""
        return {name: self.ledger.cells.labels(name) for name in self.ledger.cells.columns}

    @cached_property
    def unused_money_columns(self) -> list[str]:
        ledger = self.ledger
        plans = [self.plan.for_drop(file) for file in ledger.spans]
        used = {name for plan in plans for name in [*plan.needed, *plan.made]}
        sample = range(len(ledger.fates))[:: 1 + len(ledger.fates) // 100]
        return [
            name
            for name in ledger.cells.columns
            if not _column_among(name, used)
            if 2 * len(ledger.cells.money_at(name, sample).faults) <= len(sample)
        ]

    def check_for_journal(self) -> Iterator[Finding]:
        """In a whole journal, each entry's debits cancel its credits. They are no refunds."""
        ledger = self.ledger
        if min(ledger.cents[:1000], default=0) >= 0:
            return
        rows = [row for row in ledger.counted() if ledger.cents[row]]
        entries = _rows_by(self.ids if self.is_grouped and self.has_ids else self.keys, rows)
        balanced = sum(ledger.cents_in(entry) == 0 for entry in entries.values())
        self.is_journal = balanced > 1 and _is_nearly_all(balanced, len(entries))
        if not self.is_journal:
            return
        columns = self.labels | {self.plan.roles["shop"]: ledger.shops}
        sums = {name: ledger.sums_by(labels, rows) for name, labels in columns.items()}
        column = max(sums, key=lambda name: _likeness_to_accounts(name, sums[name].values()))
        accounts = [
            f"{_quote(account)} {self.plan.money(total['amount_cents'])}"
            for account, total in islice(sums[column].items(), _MAX_LABELS)
        ]
        detail = f"By {column}: {', '.join(accounts)}"
        cause = (
            f"their rows net to 0 for {balanced:,} of {_plural(len(entries), 'id')}, "
            f"as in a whole journal. {detail}. --where picks rows"
        )
        yield _finding("balanced_journal", "warn", cause, column=column) | {"detail": detail}


def _likeness_to_accounts(column: str, sums: Iterable[_Sum]) -> tuple[bool, int, int]:
    """They are so named, keep debits and credits apart, and are few."""
    sizes = [abs(total["amount_cents"]) for total in sums]
    is_named = any(sizes) and bool(re.search("account|konto|科目|계정", _fold(column)))
    return is_named, sum(sizes), -len(sizes)


# ==== 16. Matching ================================================================================
#
# Their books seldom have our ids as we write them. In come the two sides. Each row gets a key,
# which is equal for rows that are to be compared, and their shops get our names.
#
#     ours "SO-7"    theirs "paid so-7 by card"    --match 'SO-\d+'    ->   both "SO-7"
#
# A key is an id, a day or a column's cell. Where that is not enough to tell orders apart, a scope
# and a NUL come before it. The hard part is chance: amounts alone can always be made to fit.

_NEEDS_SHOPS = "needs their shops; name the column with --column shop=NAME"
_SEE_BY = "; --by date, --by COLUMN and --by amount compare without ids"
_MIN_ORDERS_FOR_SHOP_NAME = 5


class _Matcher:
    """Sets the keys and the shops of both sides. Each step yields what the user should know."""

    def __init__(self, ours: _Side, theirs: _Side, query: _Query) -> None:
        self.ours = ours
        self.theirs = theirs
        self.sides = [ours, theirs]
        self.query = query
        self.has_keys = query.by is not None or (ours.has_ids and theirs.has_ids)
        self.shop_names = _ShopNames(ours, theirs)

    def match(self) -> Iterator[Finding]:
        ours, theirs, query = self.ours, self.theirs, self.query
        for side in self.sides:
            side.is_grouped = query.by is not None
            side.keys = self._first_keys(side)
        our_labels = ours.keys
        findings = list(self._note_rows_without_ids())
        if query.match is not None:
            findings += _Memos(ours, theirs, query.match).match()

        if query.by == "amount":
            findings.append(_match_amounts(self.sides, query.lag))
            self._number_keys()
        elif query.lag is not None:
            _Calendars(ours, theirs, query.shop).match(query.lag)
            self._number_keys()
        elif self.has_keys:
            findings += self._match_keys()
        yield from findings

        if query.by == "date":
            if query.lag is None:
                yield from _Calendars(ours, theirs, query.shop).note_lag()
        elif _has_few_matches(findings) or not self.has_keys:
            yield from _KeySearch(our_labels, theirs).suggest(query.match is not None)
        yield from self.shop_names.describe()

    def _first_keys(self, side: _Side) -> list[str]:
        """The ids, or the column of --by. Where they lack that or name their ids, those hold it."""
        by, roles = self.query.by, self.ours.plan.roles
        if by is None or by == "amount":
            return side.ids
        is_shop = _column_among(by, ["shop", roles["shop"]])
        has_it = side.has_shops if is_shop else side.ledger.cells.has_column(by)
        names_other_ids = side.plan.roles["order_id"] not in (roles["order_id"], "order_id")
        may_use_ids = side is self.theirs and by != "date" and side.has_ids
        if may_use_ids and (names_other_ids or not has_it):
            return side.ids
        if is_shop and has_it:
            return _renamed(side.ledger.shops, self.shop_names.ours_for)
        return side.ledger.cells.labels_by(by, side.name)

    def _number_keys(self) -> int:
        """Counts them too. A key's number is its first row's, with theirs after ours."""
        numbers: dict[str, int] = {}
        places = count()
        for side in self.sides:
            side.numbers = list(map(numbers.setdefault, side.keys, places))
        return len(numbers) - ("" in numbers)

    def _match_keys(self) -> Iterator[Finding]:
        ours, theirs = self.sides
        if ours.is_grouped:
            yield from self._match_spellings()
            return
        if ours.plan.is_keyed_by_shop:
            self._add_shops_to_keys()
            yield from self._match_spellings()
        else:
            yield from self._match_spellings()
            self.shop_names.learn(ours.keys, theirs.keys)
        if ours.rows_without_ids or theirs.rows_without_ids:
            self._pair_rows_without_ids()

    def _add_shops_to_keys(self) -> None:
        """Until their shops have our names, only the money tells equal ids apart."""
        if not self.theirs.has_shops:
            raise _usage_error(f"our --key {self.ours.plan.roles['shop']} {_NEEDS_SHOPS}")
        orders = [zip(side.keys, side.ledger.cents, strict=True) for side in self.sides]
        self.shop_names.learn(*orders)
        for side in self.sides:
            rows = zip(side.keys, side.shops, strict=True)
            side.keys = [key and f"{shop}\0{key}" for key, shop in rows]

    def _lone_keys(self) -> tuple[set[str], set[str]]:
        """Those that only we have, and those that only they have."""
        ours, theirs = self.sides
        size = len(ours.keys)
        they_have = bytearray(size + len(theirs.keys))  # by number
        for number in theirs.numbers:
            they_have[number] = True
        rows = [row for row in _places_of(0, they_have[:size]) if ours.numbers[row] == row]
        only_ours = {ours.keys[row] for row in rows}
        only_theirs = set(compress(theirs.keys, they_have[size:]))
        return only_ours - {""}, only_theirs - {""}

    def _match_spellings(self) -> Iterator[Finding]:
        """Keys that are left over match if exactly one on each side is alike."""

        def fold(key: str) -> tuple[str, str]:
            scope, _, name = key.rpartition("\0")
            return scope, _fold_id(name)

        orders = self._number_keys()
        only_ours, only_theirs = self._lone_keys()
        alike = _group_by(fold, only_ours if only_theirs else [])
        spellings = {}
        for folded, keys in _group_by(fold, only_theirs).items():
            if len(keys) == len(alike.get(folded, [])) == 1:
                spellings[keys[0]] = alike[folded][0]
        if spellings:
            self.theirs.keys = _renamed(self.theirs.keys, spellings)
            orders = self._number_keys()
            their, our = (_quote(_name_of_key(key)) for key in min(spellings.items()))
            ids = _plural(len(spellings), "id")
            cause = f"{ids} matched in another spelling, as {their} does {our}"
            yield _finding("id_spelling", "note", cause) | {"rows": len(spellings)}

        left = [only_ours - set(spellings.values()), only_theirs - spellings.keys()]
        matched = orders - sum(map(len, left))
        if all(matched < len(keys) for keys in left):
            our, their = (_quote(_name_of_key(min(keys))) for keys in left)
            cause = (
                f"only {_plural(matched, 'order')} matched: our ids are like {our}, and theirs "
                f"like {their}. Without --match, ids may differ only in case, width, a # or zeros "
                "at the very start, and a closing .0"
            )
            yield _finding("few_matches", "warn", cause)

    def _note_rows_without_ids(self) -> Iterator[Finding]:
        for side in self.sides:
            ledger = side.ledger
            rejected = [row for row in side.rows_without_ids if ledger.fates[row] == _REJECTED]
            rejected = [row for row in rejected if not ledger.locate(row)[0].are_totals]
            if rejected:
                cause = (
                    f"rejected rows of {side.name} with no readable id match no order, so one that "
                    "seems to be on the other side only may be among them"
                )
                yield ledger.finding("unmatched_rows", "note", rejected, cause)
            rows = len(ledger.counted(side.rows_without_ids))
            if rows and not side.is_grouped and (side is self.ours or side.has_ids):
                cause = f"{_plural(rows, 'row')} of {side.name} cannot be matched by an id{_SEE_BY}"
                yield _finding("not_compared", "note", cause)

    def _pair_rows_without_ids(self) -> None:
        """Each is an order of its own, unless the other side has such a row of that amount."""
        entries: dict[str, list[_Entry]] = {_OURS: [], _THEIRS: []}
        for side in self.sides:
            ledger = side.ledger
            side.keys = side.keys.copy()
            for row in ledger.counted(side.rows_without_ids):
                key = side.keys[row] = f"{side.name}{row}\0{ledger.id_at(row)}"
                entries[side.name].append(
                    _Entry(0, side.name, key, side.shops[row], ledger.cents[row])
                )
        partners = _pair_in_order(entries[_OURS], entries[_THEIRS], 0)
        self.theirs.keys = _renamed(self.theirs.keys, partners)
        self._number_keys()


class _ShopNames:
    """Gives their shops our names: by spelling at once, and later by the orders that they hold."""

    def __init__(self, ours: _Side, theirs: _Side) -> None:
        self.ours = ours
        self.theirs = theirs
        self.unknown = theirs.ledger.all_shops - ours.ledger.all_shops
        if not theirs.has_shops:
            self.unknown.clear()
            for side in (ours, theirs):
                side.shops = [""] * len(side.shops)
        self.ours_for: dict[str, str] = {}
        self.doubtful: list[str] = []
        folded = _group_by(_fold_id, ours.ledger.all_shops)
        for name in sorted(self.unknown):
            alike = folded.get(_fold_id(name), [])
            if len(alike) == 1:
                self.ours_for[name] = alike[0]
        theirs.shops = _renamed(theirs.shops, self.ours_for)

    def learn(self, our_orders: Iterable[object], their_orders: Iterable[object]) -> None:
        """A name that only they use stands for our shop that has nearly all of its orders."""
        ours, theirs = self.ours, self.theirs
        unknown = self.unknown - self.ours_for.keys()
        if not unknown:
            return
        our_shop_of = dict(ours.counted(zip(our_orders, ours.shops, strict=True)))
        booked = set(zip(their_orders, theirs.shops, strict=True))
        votes: dict[str, Counter[str]] = defaultdict(Counter)
        for order, name in booked:
            shop = our_shop_of.get(order)
            # An order that they also have under our name says nothing.
            if order and shop and name in unknown and (order, shop) not in booked:
                votes[name][shop] += 1
        for name, shops in sorted(votes.items()):
            ((shop, orders),) = shops.most_common(1)
            if orders >= _MIN_ORDERS_FOR_SHOP_NAME and _is_nearly_all(orders, shops.total()):
                self.ours_for[name] = shop
                if shop in theirs.ledger.all_shops:
                    self.doubtful.append(name)
        theirs.shops = _renamed(theirs.shops, self.ours_for)

    def describe(self) -> Iterator[Finding]:
        pairs = [f"{_quote(their)} is {_quote(our)}" for their, our in self.ours_for.items()]
        cause = f"their shops by our names: {', '.join(pairs)}"
        if self.doubtful:
            cause += (
                f". They also use our name for {_quote_list(self.doubtful)}, "
                "so these may be orders that were booked under another shop"
            )
        if pairs:
            yield _finding("shop_spelling", "warn" if self.doubtful else "note", cause)


def _has_few_matches(findings: list[Finding]) -> bool:
    return any(finding["kind"] == "few_matches" for finding in findings)


def _renamed(column: list[str], names: dict[str, str]) -> list[str]:
    return list(map(names.get, column, column)) if names else column


# ---- Ids inside text -----------------------------------------------------------------------------

_MAX_SHAPES = 10
# A number that is part of a date is no id.
_NOT_AFTER_DATE = r"(?<!\b\d[-/.:])(?<!\b\d\d[-/.:])"
_NOT_BEFORE_DATE = r"(?![-/.:]\d\d?(?!\d)|[年月日년월일])"


class _Memos:
    """--match: the key is the id in a cell, and a cell with several joins their orders."""

    def __init__(self, ours: _Side, theirs: _Side, pattern: str) -> None:
        self.ours = ours
        self.theirs = theirs
        self.pattern = _Pattern("--match", pattern)
        self.spellings: dict[str, str] = {}  # the first of each id, by its folded form
        self.several: dict[str, list[str]] = {}  # the ids of each cell that has more than one

    def match(self) -> Iterator[Finding]:
        ours, theirs = self.ours, self.theirs
        our_keys = self.pattern.search_each(self._key_of, ours.keys)
        known = set(self.spellings.values())
        ours.keys = _renamed(ours.keys, our_keys)
        theirs.keys = _renamed(theirs.keys, self.pattern.search_each(self._key_of, theirs.keys))
        joins = self._find_joins(ours, known) | self._find_joins(theirs, known)
        joined = self._keys_of_joined(joins)
        for side in (ours, theirs):
            side.keys = _renamed(side.keys, joined)

        clashes = []
        if len(set(our_keys.values())) < len(our_keys):
            clashes = [ids for ids in _group_by(our_keys.get, our_keys).values() if len(ids) > 1]
        # A year or a count in every memo may also be an id of ours, and then it links them all.
        times = Counter(chain(*{frozenset(ids) for ids in joins.values() if len(ids) > 1}))
        linked = {joined[order_id] for order_id in times if times[order_id] > 2}
        clashes += [key.split("+") for key in sorted(linked)]
        if clashes:
            cause = (
                f"the pattern makes one id of our {_quote_list(clashes[0])}, so they are compared "
                f"as one order ({_plural(len(clashes), 'such id')})"
            )
            yield _finding("merged_ids", "warn", cause) | {"rows": sum(map(len, clashes))}

    def _key_of(self, cell: str) -> str:
        """A cell with several ids is its own key for now."""
        found = self.pattern.find_all(cell) or self.pattern.find_all(cell.translate(_TO_NARROW))
        ids = [self.spellings.setdefault(_fold_id(one), one) for one in found or [cell]]
        if len(ids) > 1 and len(set(ids)) > 1:
            self.several[cell] = ids
            return cell
        return cell and ids[0]

    def _find_joins(self, side: _Side, known: set[str]) -> dict[str, list[str]]:
        """Our orders in each cell that has several ids, of which some may be mere dates.

        An excluded row, as of another account, joins no orders that its side counts: that would
        hide their differences. If it names only such orders, it goes with the first.
        """
        rows = list(_indexes_of(self.several, side.keys))
        included = {side.keys[row] for row in rows if not side.ledger.is_excluded(row)}
        booked = set(side.counted(side.keys) if rows else [])
        booked.update(*(self.several[cell] for cell in included))
        joins = {}
        for cell in [side.keys[row] for row in rows]:
            if ids := [order_id for order_id in self.several[cell] if order_id in known]:
                free = [order_id for order_id in ids if cell in included or order_id not in booked]
                joins[cell] = free or ids[:1]
        return joins

    @staticmethod
    def _keys_of_joined(joins: dict[str, list[str]]) -> dict[str, str]:
        """One key, such as "A+B", for all the cells and ids that are connected."""
        groups: dict[str, list[str]] = {}  # the members of a group all have its one list
        for ids in joins.values():
            met = [groups.setdefault(order_id, [order_id]) for order_id in ids]
            largest = max(met, key=len)
            for group in met:
                if groups[group[0]] is not largest:
                    largest += group
                    groups |= dict.fromkeys(group, largest)
        keys: dict[str, str] = {}
        for order_id, group in groups.items():
            if order_id not in keys:
                names = sorted(group)
                if len(names) > _MAX_LABELS:
                    names[_MAX_LABELS:] = [f"{len(names) - _MAX_LABELS:,} more"]
                keys |= dict.fromkeys(group, "+".join(names))
        return keys | {cell: keys[ids[0]] for cell, ids in joins.items()}


class _KeySearch:
    """Where few orders match: which of their columns holds our ids, and the flags that read it."""

    def __init__(self, our_ids: list[str], theirs: _Side) -> None:
        self.ids = sorted({order_id.removeprefix("#") for order_id in our_ids} - {""})
        self.theirs = theirs

    def suggest(self, has_pattern: bool) -> Iterator[Finding]:
        theirs = self.theirs
        in_use = theirs.plan.roles["order_id"]
        columns = {in_use: theirs.ids} | theirs.labels
        pattern = self._pattern()
        wanted = set(map(_fold_id, self.ids))
        hits: Counter[tuple[str, str]] = Counter()  # by column and --match
        for name, cells in columns.items():
            inside = re.findall(pattern, "\n".join(set(cells)).translate(_TO_NARROW), re.IGNORECASE)
            for match, texts in [(".+" if has_pattern else "", set(cells)), (pattern, inside)]:
                hits[name, match] = len(wanted.intersection(map(_fold_id, texts)))
        (column, match), found = hits.most_common(1)[0]
        is_new = match or column != in_use
        if found and is_new and 2 * found >= min(len(wanted), len(theirs.ids)):
            arguments = ["--column", f"order_id={column}"]
            if "" in columns[column]:
                arguments += ["--fill", f"{column}={{row}}"]
            if match:
                arguments += ["--match", match]
            cause = (
                f"their column {_quote(column)} holds {found:,} of our "
                f"{_plural(len(wanted), 'id')} ({found / len(wanted):.0%}); "
                f"{_quote_command(*arguments)} reads them"
            )
            yield _finding("key_found", "note", cause, column=column) | {"arguments": arguments}

    def _pattern(self) -> str:
        """Our ids' commonest shapes. Their digits vary or, if that takes too many, letters too."""
        for varying in (r"\d", "[0-9A-Za-z]"):
            shapes = Counter(re.sub(varying, "0", "\n".join(self.ids)).split("\n"))
            if len(shapes) <= _MAX_SHAPES:
                break
        commonest = [shape for shape, _ in shapes.most_common(_MAX_SHAPES)]
        choices = "|".join(re.escape(shape) for shape in sorted(commonest, key=len, reverse=True))
        choices = re.sub("0+", lambda run: f"{varying}{{{len(run[0])}}}", choices)
        pattern = f"(?<!{varying})(?:{choices})(?!{varying})"
        if any(shape.isdigit() for shape in commonest):
            return _NOT_AFTER_DATE + pattern + _NOT_BEFORE_DATE
        return pattern


# ---- Days, with a bank that pays later -----------------------------------------------------------

_MAX_LAG_FOUND = 7


class _Settlement(NamedTuple):
    """A day of theirs that equals a run of ours, as the last link of a chain of such."""

    deposit: int
    days: list[int]
    length: int  # of the chain
    before: _Settlement | None


class _Calendars:
    """Each side's counted money by day. A day of theirs is a deposit."""

    def __init__(self, ours: _Side, theirs: _Side, shop: str | None) -> None:
        self.ours = ours
        self.theirs = theirs
        self.shop = shop
        self.sales = self._sums_by_day(ours, shop)
        self.deposits = self._sums_by_day(theirs, shop)

    @staticmethod
    def _sums_by_day(side: _Side, shop: str | None) -> dict[int, int]:
        """In order. A day whose rows are all left out has 0."""
        sums = dict.fromkeys(sorted(set(side.keys) - {""}), 0)
        for day, cents in side.counted(zip(side.keys, side.ledger.cents, strict=True), shop):
            sums[day] += cents
        return {_day_number(day): cents for day, cents in sums.items()}

    @staticmethod
    def _settle(sales: dict[int, int], deposits: dict[int, int], lag: int) -> dict[int, int]:
        """The deposit for each of our days, in the longest chain that keeps both in order."""
        days = [day for day, cents in sales.items() if cents]
        sold_before = [0, *accumulate(sales[day] for day in days)]
        # best[n] is the longest chain, of the deposits so far, that uses only our first n days.
        best = [_Settlement(0, [], 0, None)]
        for deposit, cents in deposits.items():
            reach = range(bisect_left(days, deposit - lag), bisect_right(days, deposit))
            best += [best[-1]] * (reach.stop + 1 - len(best))
            starts = {sold_before[start]: start for start in reach}
            links = {}  # by the place after their last days
            for last in reach:
                start = starts.get(sold_before[last + 1] - cents, len(days))
                if cents and start <= last:
                    before = best[start]
                    run = days[start : last + 1]
                    links[last + 1] = _Settlement(deposit, run, before.length + 1, before)
            for stop, link in links.items():  # the oldest first, so that it wins a tie
                for place in range(stop, len(best)):
                    if link.length > best[place].length:
                        best[place] = link
        deposit_of = {}
        link = best[-1]
        while link.before:
            deposit_of.update(dict.fromkeys(link.days, link.deposit))
            link = link.before
        return deposit_of

    def _days_left_out(self) -> dict[int, int]:
        """The money of each day of which we count nothing, as after the period. It is paid too."""
        ours, ledger = self.ours, self.ours.ledger
        sums = {day: 0 for day, cents in self.sales.items() if not cents}
        for fate in _LEFT_OUT_FATES:
            for row in _places_of(fate, ledger.fates):
                day = _day_number(ours.keys[row]) if ours.keys[row] else 0
                if day in sums and self.shop in (None, ours.shops[row]):
                    sums[day] += ledger.cents[row]
        return sums

    def note_lag(self) -> Iterator[Finding]:
        settled = (
            self._settle(self.sales, self.deposits, lag) for lag in range(_MAX_LAG_FOUND + 1)
        )
        paired = [len(set(deposit_of.values())) for deposit_of in settled]
        if max(paired) - paired[0] >= max(2, (len(self.deposits) - paired[0]) / 4):
            lag = paired.index(max(paired))
            arguments = ["--lag", str(lag)]
            cause = (
                f"they may pay later: of their {_plural(len(self.deposits), 'day')}, "
                f"{paired[0]:,} equal the same day of ours, and {max(paired):,} equal days of ours "
                f"that are up to {lag} earlier; {_quote_command(*arguments)} pairs them so"
            )
            yield _finding("lag_found", "note", cause) | {"arguments": arguments}

    def match(self, lag: int) -> None:
        """Give a deposit and the days that it pays one key: the first of those days."""
        deposit_of = self._settle(self.sales, self.deposits, lag)
        paid = set(deposit_of.values())
        others = {day: cents for day, cents in self.deposits.items() if day not in paid}
        deposit_of |= self._settle(self._days_left_out(), others, lag)
        unpaired = sorted(self.deposits.keys() - deposit_of.values())
        for day in self.sales.keys() - deposit_of.keys():
            for deposit in unpaired[bisect_left(unpaired, day) :][:1]:
                if deposit - day <= lag:
                    deposit_of[day] = deposit
        first_of = {deposit: day for day, deposit in sorted(deposit_of.items(), reverse=True)}
        entry_of = {day: first_of[deposit] for day, deposit in deposit_of.items()}
        self._set_keys(self.ours, entry_of, self.deposits, range(lag + 1))
        self._set_keys(self.theirs, first_of, self.sales, range(-lag, 1))

    @staticmethod
    def _set_keys(
        side: _Side, entry_of: dict[int, int], others: Iterable[int], reach: range
    ) -> None:
        """A day that is left is in transit if its partner may lie beyond the other side's days.

        Days are settled in order, so one between two paired days is missing, and not on its way.
        """
        first, last = min(others, default=0), max(others, default=0)
        earliest, latest = min(entry_of, default=sys.maxsize), max(entry_of, default=0)
        keys = {}
        for text in set(side.keys) - {""}:
            day = _day_number(text)
            if day in entry_of:
                keys[text] = date.fromordinal(entry_of[day]).isoformat()
                continue
            keys[text] = f"{side.name}\0{text}"
            is_early = day + reach[0] < first and day < earliest
            is_late = day + reach[-1] > last > 0 and day > latest
            if is_early or is_late:
                side.in_transit.add(keys[text])
        side.keys = _renamed(side.keys, keys)


# ---- Amounts -------------------------------------------------------------------------------------

_MAX_IN_REACH = 20  # among more, some two or three add up to anything


class _Entry(NamedTuple):
    """An order that only its amount can match."""

    day: int
    side: str
    key: str
    shop: str
    cents: int


_BY_DAY = attrgetter("day")


def _match_amounts(sides: list[_Side], lag: int | None) -> Finding:
    days = {side: _days_of(side, lag) for side in sides}
    undated = [side.name for side in sides if side.keys and not any(days[side])]
    ours, theirs = (
        _key_counted_orders(side, repeat(0) if undated else days[side]) for side in sides
    )
    partners = _pair_in_order(ours, theirs, lag or 0)
    paired = set(partners.values())
    left = [entry for entry in ours if entry.key not in paired]
    left += [entry for entry in theirs if entry.key not in partners]
    left.sort(key=_BY_DAY)
    if lag is None:
        for equal in _group_by(attrgetter("shop", "cents"), left).values():
            partners.update(_pair_nearest(equal))
    else:
        partners |= _pair_sets([entry for entry in left if entry.cents], lag)
    for side in sides:
        side.keys = _renamed(side.keys, partners)

    pairs = len(set(partners.values()))
    cause = f"{_plural(pairs, 'pair')} inferred from equal amounts; no key proves them"
    for name in undated:
        cause += f". No dates were read in {name}, so equal amounts pair in their order"
    return _finding("pairs_inferred", "note", cause) | {"rows": pairs}


def _days_of(side: _Side, lag: int | None) -> list[int]:
    days = side.ledger.cells.days(may_guess=True).values
    if lag is None or (days and all(side.counted(days))):
        return days
    return side.ledger.cells.days_for("--lag", side.name)  # which says what is wrong


def _key_counted_orders(side: _Side, days: Iterable[int]) -> list[_Entry]:
    """Each gets a key that the other side lacks, and the day of its first row."""
    ledger = side.ledger
    rows = zip(count(), days, side.keys, side.shops, ledger.cents)
    side.keys = [""] * len(side.keys)
    entries: dict[str, _Entry] = {}
    for row, day, order_id, shop, cents in side.counted(rows):
        key = side.keys[row] = f"{side.sign}{shop}\0{order_id or ledger.id_at(row)}"
        if key in entries:
            day = entries[key].day
            cents += entries[key].cents
        entries[key] = _Entry(day, side.name, key, shop, cents)
    return sorted(entries.values(), key=_BY_DAY)


def _pair_in_order(ours: list[_Entry], theirs: list[_Entry], lag: int) -> dict[str, str]:
    """Our key for each of theirs. It takes the oldest in reach, which leaves the fewest over."""
    our_shops = _group_by(attrgetter("shop"), reversed(ours))
    partners = {}
    for shop, entries in _group_by(attrgetter("shop"), theirs).items():
        waiting = _group_by(attrgetter("cents"), our_shops.get(shop, []))
        for entry in entries:
            equal = waiting.get(entry.cents, [])
            while equal and equal[-1].day < entry.day - lag:
                equal.pop()
            if equal and equal[-1].day <= entry.day:
                partners[entry.key] = equal.pop().key
    return partners


def _pair_nearest(entries: list[_Entry]) -> Iterator[tuple[str, str]]:
    """The nearest pair are neighbours by day. Once it is taken out, two more are neighbours."""
    from heapq import heappop, heappush

    before = list(range(-1, len(entries)))
    after = list(range(1, len(entries) + 1))
    neighbours: list[tuple[int, int, int]] = []

    def link(left: int, right: int) -> None:
        if left >= 0 and right < len(entries):
            after[left], before[right] = right, left
            if entries[left].side != entries[right].side:
                heappush(neighbours, (entries[right].day - entries[left].day, left, right))

    for place in range(len(entries)):
        link(place, place + 1)
    taken = set()
    while neighbours:
        _, left, right = heappop(neighbours)
        if left not in taken and right not in taken:
            taken |= {left, right}
            link(before[left], after[right])
            keys = {entries[place].side: entries[place].key for place in (left, right)}
            yield keys[_THEIRS], keys[_OURS]


def _pair_sets(entries: list[_Entry], lag: int) -> dict[str, str]:
    """For each key of two or three that add up to one entry of the other side, that entry's."""
    fits: list[list[_Entry]] = []  # an entry, and then its set
    near_fits = 0
    books = _group_by(attrgetter("shop", "side"), entries)
    for (shop, side, day), alone in _group_by(attrgetter("shop", "side", "day"), entries).items():
        others = books.get((shop, _THEIRS if side == _OURS else _OURS), [])
        first = day if side == _OURS else day - lag
        start = bisect_left(others, first, key=_BY_DAY)
        stop = bisect_right(others, first + lag, key=_BY_DAY)
        reach = others[start:stop] if stop - start <= _MAX_IN_REACH else []
        sets = _group_by(
            lambda some: sum(entry.cents for entry in some),
            [*combinations(reach, 2), *combinations(reach, 3)],
        )
        only_set = {cents: found[0] for cents, found in sets.items() if len(found) == 1}
        for entry in alone:
            if entry.cents in only_set:
                fits.append([entry, *only_set[entry.cents]])
            near_fits += sum(entry.cents + error in only_set for error in (-2, -1, 1, 2))
    if near_fits / 4 >= len(fits) / 3:  # then sums that fit are chance
        return {}
    uses = Counter(chain(*fits))
    undisputed = [fit for fit in fits if all(uses[entry] == 1 for entry in fit)]
    return {member.key: entry.key for entry, *members in undisputed for member in members}


# ==== 17. Causes ==================================================================================
#
# An order's money differs between the sides. In come the sides with their keys. Out go the orders
# that differ, each with one cause or two, and leads.
#
#     ours 50.00, and 7.00 excluded    theirs 57.00, -19.00    ->   excluded -7.00, refund +19.00
#
# A rule or a pattern offers a part: some money, with its cause. The hard part is to claim nothing
# false. So parts must make up the gap to the cent, and what could fit one order by chance must fit
# several.

_MAX_LABELS = 50  # a column with more values holds free text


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


class _Part(NamedTuple):
    cause: str
    cents: int  # of the gap, which is ours minus theirs
    detail: str | None = None
    side: str = ""
    rows: Sequence[int] = ()  # of that side, that it rests on


class _Half:
    """An order's rows on one side. Its cause is sought in all shops, whichever was asked about."""

    def __init__(self, side: _Side, rows: list[int], shop: str | None) -> None:
        self.side = side
        self.ledger = ledger = side.ledger
        in_shop = rows if shop is None else [row for row in rows if side.shops[row] == shop]
        self.rows = in_shop if side.is_grouped else rows  # but each shop has its own part of a day
        self.counted = ledger.counted(self.rows)
        self.asked = self.counted if shop is None else ledger.counted(in_shop)
        self.cents = ledger.cents_in(self.counted)
        self.cents_in_all_shops = ledger.cents_in(ledger.counted(rows)) if shop else self.cents

    def with_fates(self, *fates: int) -> list[int]:
        return [row for row in self.rows if self.ledger.fates[row] in fates]

    def likeness(self, row: int) -> object:
        """Equal for a row and its copy, but not for rows of two orders that share a key."""
        side, ledger = self.side, self.ledger
        order_id = side.ids[row] if side.name == _OURS or side.is_grouped else ""
        key = ledger.key_at(row) if side.plan.keys else ""
        return order_id, side.shops[row], ledger.qtys[row], ledger.cents[row], key

    def split_by_each_column(self) -> Iterator[tuple[str, str, list[int]]]:
        """Each column and value with its counted rows, where these are only some of them."""
        if len(self.counted) > 1:
            for column, labels in self.side.labels.items():
                groups = _rows_by(labels, self.counted)
                if 1 < len(groups) <= _MAX_LABELS:
                    for value, rows in groups.items():
                        yield column, value, rows

    def surplus(self, cause: str, rows: list[int], detail: str | None = None) -> _Part:
        """Rows that this side counts, and the other may not."""
        side = self.side
        return _Part(cause, side.sign * self.ledger.cents_in(rows), detail, side.name, rows)

    def shortfall(self, fate: int, rows: list[int], cents: int, detail: str | None = None) -> _Part:
        """Rows that this side leaves out, and for which the other may count so much more."""
        if self.side.name == _THEIRS:
            return _Part("their_left_out", cents, _FATES[fate], _THEIRS, rows)
        if fate == _OUT_OF_PERIOD and all(self.ledger.is_excluded(row) for row in rows):
            detail = detail or "also excluded"
        return _Part(_FATES[fate], -cents, detail, _OURS, rows)

    def describe(self) -> list[_Row]:
        rows = [self.ledger.row(row) for row in self.rows]
        if not self.side.has_shops:
            for row in rows:
                row["shop"] = None
        return sorted(rows, key=lambda row: row["fate"] == "rejected")


class _Order:
    """One whose money differs in some shop."""

    def __init__(self, key: str, ours: _Half, theirs: _Half) -> None:
        self.key = key
        self.ours = ours
        self.theirs = theirs
        self.halves = ours, theirs
        self.gap = ours.cents - theirs.cents
        self.asked_gap = ours.ledger.cents_in(ours.asked) - theirs.ledger.cents_in(theirs.asked)
        # How far rounding each row can move it. Over a day's many rows, most of that cancels.
        rows = max(len(ours.counted), len(theirs.counted))
        self.leeway = min(rows, round(2 * rows**0.5)) if ours.side.is_grouped else rows
        self.parts: list[_Part] = []  # none while it has no cause
        self.spare_parts: list[_Part] = []  # that are not the whole gap

    def half_on(self, side: _Side) -> _Half:
        return self.ours if side.name == _OURS else self.theirs

    def has_cause(self, cause: str) -> bool:
        return [part.cause for part in self.parts] == [cause]

    def consider(self, parts: Iterable[_Part]) -> None:
        """The first that is the whole gap gives the cause."""
        for part in parts:
            if part.cents == self.gap:
                self.parts = [part]
                return
            if part.cents:
                self.spare_parts.append(part)

    def only_pair(self) -> list[_Part]:
        """Two spare parts that make up the gap, share no row, and have no rival, larger first."""
        parts = {(part.cause, part.cents, part.detail): part for part in self.spare_parts}
        earlier: dict[int, list[_Part]] = defaultdict(list)
        pairs = []
        for part in sorted(parts.values(), key=lambda part: (abs(part.cents), part.cause)):
            for other in earlier[self.gap - part.cents]:
                is_apart = other.side != part.side or set(other.rows).isdisjoint(part.rows)
                if is_apart and (other.cause, other.detail) != (part.cause, part.detail):
                    pairs.append([part, other])
            earlier[part.cents].append(part)
        return pairs[0] if len(pairs) == 1 and self.asked_gap == self.gap else []

    def entry(self) -> _OrderGap:
        parts = self.parts or self.only_pair() or [_Part("amount", self.gap)]
        entry = _OrderGap(
            order_id=_name_of_key(self.key),
            cause=parts[0].cause,
            detail=parts[0].detail,
            delta_cents=self.asked_gap,
            ours=self.ours.describe(),
            theirs=self.theirs.describe(),
        )
        if len(parts) > 1:
            entry["parts"] = [
                _CausePart(cause=part.cause, amount_cents=part.cents, detail=part.detail)
                for part in parts
            ]
        return entry


def _name_of_key(key: str) -> str:
    """Without its scope."""
    return key.rpartition("\0")[2]


class _Gaps:
    """The orders that differ, in one shop or in any."""

    def __init__(self, ours: _Side, theirs: _Side, shop: str | None) -> None:
        self.sides = [ours, theirs]
        self.shop = shop
        numbers, self.agreeing = self._find_differing()
        our_rows, their_rows = (
            _rows_by(side.keys, _indexes_of(numbers, side.numbers)) for side in self.sides
        )
        self.orders = [
            _Order(
                key,
                _Half(ours, our_rows.get(key, []), shop),
                _Half(theirs, their_rows.get(key, []), shop),
            )
            for key in our_rows | their_rows
        ]

    def _find_differing(self) -> tuple[set[int], int]:
        """Their numbers, and how many other orders have a counted row."""
        size = sum(len(side.keys) for side in self.sides)
        first_shops: list[str | None] = [None] * size
        gaps = [0] * size  # of each order in its first shop, which is nearly always its only one
        gaps_elsewhere: Counter[tuple[int, str]] = Counter()
        for side in self.sides:
            amounts = side.ledger.cents if side.name == _OURS else map(neg, side.ledger.cents)
            rows = zip(side.numbers, side.shops, amounts, strict=True)
            for number, shop, cents in side.counted(rows, self.shop):
                if first_shops[number] is None:
                    first_shops[number] = shop
                    gaps[number] = cents
                elif first_shops[number] == shop:
                    gaps[number] += cents
                else:
                    gaps_elsewhere[number, shop] += cents
        differing = set(compress(count(), gaps))
        differing.update(number for (number, _), gap in gaps_elsewhere.items() if gap)
        return differing, size - first_shops.count(None) - len(differing)

    def unexplained(self) -> list[_Order]:
        return [order for order in self.orders if not order.parts]

    def find_causes(self) -> None:
        for order in self.orders:
            order.consider(part for rule in _ORDER_RULES for part in rule(order))
        for pattern in _PATTERNS:
            left = len(self.unexplained())
            taken: set[_Order] = set()
            for claim in sorted(pattern(self), key=lambda claim: -len(claim.fitting())):
                fitting = claim.fitting() - taken
                if len(fitting) >= max(claim.fewest, claim.percent * (left - len(taken)) / 100):
                    for order in claim.offers.keys() - taken:
                        order.consider([claim.offers[order]])
                    taken |= fitting


# ---- Causes that one order proves ----------------------------------------------------------------

_LEFT_OUT_FATES = (_OUT_OF_PERIOD, _EXCLUDED, _BELOW_MIN_QTY, _REJECTED)
_STANDING_FATES = (_COUNTED, *_LEFT_OUT_FATES)  # all but superseded
_SCALES = (10, 100, 1000)
_DEDUCTION = r"""(?x)
    ^ (?! .* (?: refund | return | 返金 | 返品 | 取消 | 환불 | 반품 | 취소 ) )
    .* (?: (?<! f ) fees? \b | commission | discount | coupon | withh[eo]ld
         | 手数料 | 値引 | 割引 | クーポン | 源泉 | 수수료 | 할인 | 쿠폰 )
"""


def _other_shop(order: _Order) -> Iterator[_Part]:
    if order.ours.cents_in_all_shops == order.theirs.cents_in_all_shops:
        yield _Part("other_shop", order.gap)


def _without_id(order: _Order) -> Iterator[_Part]:
    """Nothing shows that the other side lacks a row that has no id."""
    for half in order.halves:
        if half.rows and not half.side.is_grouped and not half.side.ids[half.rows[0]]:
            yield _Part("amount", order.gap, "it has no id")


def _left_out(order: _Order) -> Iterator[_Part]:
    """What a side has but does not count, ours first."""
    params = order.theirs.side.plan.params
    if not order.ours.rows and (params["where"] or params["only"]):
        return  # the other account of a journal's entry cancels it, and yet explains nothing
    for half, other in permutations(order.halves):
        if len(half.counted) == len(half.rows):
            continue
        for fate in _LEFT_OUT_FATES:
            rows = half.with_fates(fate)
            yield half.shortfall(fate, rows, half.ledger.cents_in(rows))
        if other.rows:
            for cents in _changes_by_older_versions(half):
                yield half.shortfall(_SUPERSEDED, half.rows, cents)
        if not half.counted and half.with_fates(*_LEFT_OUT_FATES):
            yield _wholly_left_out(half, other)


def _changes_by_older_versions(half: _Half) -> Iterator[int]:
    """What its money would change by, if superseded rows counted as well or instead."""
    ledger = half.ledger
    older = half.with_fates(_SUPERSEDED)
    if not older:
        return
    # A row that another drop has again, unchanged, is no version.
    drop_of = {half.likeness(row): ledger.files[row] for row in half.with_fates(*_STANDING_FATES)}
    versions = {
        row for row in older if drop_of.get(half.likeness(row)) in (None, ledger.files[row])
    }
    yield ledger.cents_in(versions)  # all of them as well
    if not ledger.plan.allows_line_items:
        for row in versions:  # one row instead of its winner
            yield ledger.cents[row] - ledger.cents_in(ledger.counted([ledger.winner_of[row]]))
    for rows in _rows_by(ledger.files, older).values():
        if ledger.plan.allows_line_items or not versions.isdisjoint(rows):
            yield ledger.cents_in(rows) - half.cents  # one drop's rows instead of all


def _wholly_left_out(half: _Half, other: _Half) -> _Part:
    """Then that is the cause, whatever the amounts are."""
    ledger = half.ledger
    rows = half.with_fates(*_LEFT_OUT_FATES)
    main = max(rows, key=lambda row: (ledger.fates[row] != _REJECTED, abs(ledger.cents[row])))
    other_amounts = {other.cents, other.ledger.cents_in(other.with_fates(*_STANDING_FATES))}
    detail = None
    if ledger.is_unpriced(main):
        detail = "the amount cannot be read"
    elif other_amounts.isdisjoint([ledger.cents_in(rows), ledger.cents_in(half.rows)]):
        detail = "the amount differs too"
    return half.shortfall(ledger.fates[main], [main], other.cents, detail)


def _on_one_side(order: _Order) -> Iterator[_Part]:
    for half, other in permutations(order.halves):
        if order.key in half.side.in_transit:
            yield _Part("in_transit", order.gap)
        if not other.rows:
            yield _Part(f"only_{half.side.name}", order.gap)


def _repeated(order: _Order) -> Iterator[_Part]:
    for half in order.halves:
        if len(half.counted) > 1:
            alike = _group_by(half.likeness, half.counted).values()
            yield half.surplus("repeated", [row for rows in alike for row in rows[1:]])


def _refund(order: _Order) -> Iterator[_Part]:
    for half in order.halves:
        negative = [row for row in half.counted if half.ledger.cents[row] < 0]
        if not negative or half.side.is_journal:
            continue
        # What all rows say, such as a customer's name, says nothing of the negative ones.
        columns = half.side.labels.values()
        telling = [labels for labels in columns if len(_rows_by(labels, half.counted)) > 1]
        texts = (" ".join(labels[row][:200] for labels in telling) for row in negative)
        if not all(re.match(_DEDUCTION, _fold(text).replace("_", " ")) for text in texts):
            yield half.surplus("refund", negative)


def _misread(order: _Order) -> Iterator[_Part]:
    ours, theirs = order.ours.cents, order.theirs.cents
    if ours == -theirs:
        yield _Part("sign", order.gap)
    if any(ours == theirs * scale or theirs == ours * scale for scale in _SCALES):
        yield _Part("scale", order.gap)
    if abs(order.gap) <= order.leeway:
        yield _Part("rounding", order.gap)


# Each yields the parts that it sees in an order. The first that is the whole gap gives the cause.
# `_PATTERNS` never see that order, so what can fit by chance belongs among them instead.
_ORDER_RULES: list[Callable[[_Order], Iterator[_Part]]] = [
    _other_shop,
    _without_id,
    _left_out,
    _on_one_side,
    _repeated,
    _refund,
    _misread,
]


# ---- Causes that could fit one order by chance ---------------------------------------------------

_MIN_AMOUNTS_FOR_RATE = 5
_MIN_CENTS_FOR_RATE = 2000  # below this, any gap fits some rate
_RATES_TRIED = 5
_MAX_COLUMNS_IN_SET = 20
_ORDERS_TRIED = 30
_SETS_TRIED = 200  # of each order


class _Claim(NamedTuple):
    """One explanation for several orders. It stands if it is the whole gap of enough of them."""

    offers: dict[_Order, _Part]
    fewest: int = _MIN_ORDERS_FOR_PATTERN
    percent: int = 0  # of the orders that have no cause yet

    def fitting(self) -> set[_Order]:
        return {order for order, part in self.offers.items() if part.cents == order.gap}


def _by_columns(gaps: _Gaps) -> Iterator[_Claim]:
    """The gap is what an unused column holds, or several together."""
    orders = gaps.unexplained()
    for side in gaps.sides:
        columns = _money_by_order(side, orders)
        for sign in (1, -1):
            search = _ColumnSearch(columns, [sign * order.gap for order in orders])
            for names in [*([name] for name in columns), *search.find_set()]:
                if search.count_fits(names):
                    detail = " + ".join(names)
                    parts = [_Part("column", sign * cents, detail) for cents in search.sums(names)]
                    offers = dict(zip(orders, parts, strict=True))
                    yield _Claim(offers, percent=10 if len(names) == 1 else 20)


def _money_by_order(side: _Side, orders: list[_Order]) -> dict[str, list[int]]:
    """Each order's sum in each unused column that has money."""
    halves = [order.half_on(side) for order in orders]
    rows = [row for half in halves for row in half.counted]
    columns = {}
    for name in side.unused_money_columns:
        amounts = iter(side.ledger.cells.money_at(name, rows).values)
        sums = [sum(islice(amounts, len(half.counted))) for half in halves]
        if any(sums):
            columns[name] = sums
    return columns


class _ColumnSearch:
    """Seeks the set of columns whose sum is the gap for the most orders."""

    def __init__(self, columns: dict[str, list[int]], gaps: list[int]) -> None:
        self.columns = columns
        self.names = list(columns)[:_MAX_COLUMNS_IN_SET]
        self.gaps = gaps

    def sums(self, names: list[str], step: int = 1) -> Iterator[int]:
        """For each order or, to be quick, for every so many."""
        return map(sum, zip(*(self.columns[name][::step] for name in names), strict=True))

    def count_fits(self, names: list[str], step: int = 1) -> int:
        return sum(map(eq, self.sums(names, step), self.gaps[::step]))

    def find_set(self) -> Iterator[list[str]]:
        """Small counts add up to anything. So it must fit twice as often as gaps that are off."""
        from math import gcd

        found = self._best_set()
        if len(found) > 1:
            unit = gcd(*chain(*self.columns.values()))
            chance = _ColumnSearch(self.columns, [gap + unit for gap in self.gaps])
            if self.count_fits(found) > 2 * chance.count_fits(chance._best_set()):
                yield found

    def _best_set(self) -> list[str]:
        """The best that fits one of a few orders, and what helps of the columns that it lacks."""
        step = 1 + len(self.gaps) // _ORDERS_TRIED
        candidates: list[list[str]] = []
        for order in range(0, len(self.gaps), step):
            candidates += islice(self._sets_that_fit(order), _SETS_TRIED)
        best = max(candidates, key=lambda names: self.count_fits(names, step), default=[])
        for name in self.names:
            if name not in best and self.count_fits([*best, name]) > self.count_fits(best):
                best.append(name)
        return [name for name in self.names if name in best]

    def _sets_that_fit(self, order: int) -> Iterator[list[str]]:
        """The sums of each half of the columns meet in the middle: 2,000 steps, not a million."""
        names = [name for name in self.names if self.columns[name][order]]
        second_half = _group_by(itemgetter(0), self._subset_sums(names[1::2], order))
        for cents, first in self._subset_sums(names[::2], order):
            for _, second in second_half.get(self.gaps[order] - cents, []):
                yield first + second

    def _subset_sums(self, names: list[str], order: int) -> list[tuple[int, list[str]]]:
        sums: list[tuple[int, list[str]]] = [(0, [])]
        for name in names:
            sums += [(cents + self.columns[name][order], [*some, name]) for cents, some in sums]
        return sums


def _by_rate(gaps: _Gaps) -> Iterator[_Claim]:
    """One side is the other times a multiple of 0.1%, as with a tax."""
    orders = gaps.unexplained()
    rates = []
    for side, other in permutations(gaps.sides):
        amounts = [
            (order, order.half_on(side).cents, order.half_on(other).cents) for order in orders
        ]
        nearest = Counter(
            (2000 * cents + base) // (2 * base)
            for _, cents, base in amounts
            if abs(base) >= _MIN_CENTS_FOR_RATE
        )
        for per_mille, _ in nearest.most_common(_RATES_TRIED):
            bases = {
                order: base
                for order, cents, base in amounts
                if abs(1000 * cents - per_mille * base) <= 1000 * order.leeway
            }
            if per_mille > 0 and _prove_a_rate(bases):
                detail = f"{side.name} = {other.name} × {_money(per_mille, 3)}"
                offers = {order: _Part("rate", order.gap, detail) for order in bases}
                # Of two ways to say a rate, 1.100 is likelier than 0.909, and 1.250 than 0.800.
                rates.append(((per_mille % 10 != 0, per_mille < 1000), offers))
    for _, offers in sorted(rates, key=itemgetter(0)):
        yield _Claim(offers, percent=10)


def _prove_a_rate(bases: dict[_Order, int]) -> bool:
    """Gaps of a few cents fit some small rate by chance, and so does one flat fee."""
    gaps = {
        base: abs(order.gap)
        for order, base in bases.items()
        if abs(base) >= _MIN_CENTS_FOR_RATE and abs(order.gap) >= 10 * order.leeway
    }
    return len(gaps) >= _MIN_AMOUNTS_FOR_RATE and len(set(gaps.values())) > 1


def _by_value(gaps: _Gaps) -> Iterator[_Claim]:
    """The gap is one side's rows with a value, such as kind=postage, that no agreeing order has.

    It outranks `repeated`, since a declined try looks like its payment.
    """
    offers: dict[tuple[_Side, str, str], dict[_Order, _Part]] = defaultdict(dict)
    for order in gaps.orders:
        if not order.parts or order.has_cause("repeated"):
            for half in order.halves:
                for column, value, rows in half.split_by_each_column():
                    part = half.surplus("value", rows, f"{column}={value}")
                    offers[half.side, column, value][order] = part
    differing = {order.key for order in gaps.orders}

    @cache
    def agreeing_values(side: _Side, column: str) -> set[str]:
        rows = zip(side.keys, side.labels[column], side.ledger.cents, strict=True)
        counted = side.counted(rows, gaps.shop)
        return {value for key, value, cents in counted if cents and key not in differing}

    claims = []
    for (side, column, value), parts in offers.items():
        if _Claim(parts).fitting() and value not in agreeing_values(side, column):
            saying = _what_it_says(column, value)
            is_no_sale = saying and saying.kind == "unsold"
            claims.append(_Claim(parts, fewest=1) if is_no_sale else _Claim(parts))
    yield from sorted(claims, key=attrgetter("fewest"))  # so "declined" wins a tie


# Each yields claims, of which the larger has the first pick of the orders.
_PATTERNS: list[Callable[[_Gaps], Iterator[_Claim]]] = [_by_columns, _by_rate, _by_value]


# ---- Leads, which are hints and no part of the bridge --------------------------------------------

_MAX_LEADS = 5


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


class _Grouping(NamedTuple):
    """A way to sort a side's rows into groups."""

    by: str
    column: str | None = None
    values: Sequence[str | None] = ()  # of each row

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
        yield _Grouping("value", side.plan.roles["shop"], ledger.shops)
    if days := ledger.cells.days(may_guess=True).values:
        yield _Grouping("day", None, _day_texts(days))
    dates = {ledger.cells.date_column(rows, may_guess=True) for rows in ledger.parts}
    for column in ledger.cells.columns:
        if column not in dates:
            yield _Grouping("value", column, ledger.cells.labels(column))


def _leads_on_lone_orders(gaps: _Gaps, side: _Side) -> list[_Lead]:
    """The groups of which the other side lacks nearly all orders."""
    cause = f"only_{side.name}"
    lone = [order.half_on(side) for order in gaps.orders if order.has_cause(cause)]
    if len(lone) < _MIN_ORDERS_FOR_PATTERN:
        return []
    lone_rows = sorted(row for half in lone for row in half.asked)
    leads = []
    for grouping in _groupings(side):
        groups = _rows_by(grouping.values, lone_rows)
        sizes = {value: len(_rows_by(side.numbers, rows)) for value, rows in groups.items()}
        likely: dict[str | None, set[int]] = {  # each with all its orders so far
            value: set() for value in sizes if sizes[value] >= _MIN_ORDERS_FOR_PATTERN
        }
        orders_by_value = zip(grouping.values, side.numbers, strict=True)
        for value, order in side.counted(orders_by_value, gaps.shop):
            if value in likely:
                likely[value].add(order)
                if not _is_nearly_all(sizes[value], len(likely[value])):
                    del likely[value]
            elif not likely:
                break
        for value, orders in likely.items():
            rows = groups[value]
            lead = grouping.lead(value, gaps.shop, len(rows), side.ledger.cents_in(rows))
            leads.append(lead | {"cause": cause, "orders": sizes[value], "of_orders": len(orders)})
    return sorted(leads, key=lambda lead: -abs(lead["amount_cents"]))[:_MAX_LEADS]


class _TotalLeads:
    """Where only totals are known, seeks the groups of our rows that have just the gap's money."""

    def __init__(self, ours: _Side, totals: list[_Json]) -> None:
        self.ours = ours
        self.ledger = ours.ledger
        self.gaps = {one["shop"]: one["delta_cents"] for one in totals if one["delta_cents"]}
        self.leads: dict[str | None, list[_Lead]] = {shop: [] for shop in self.gaps}

    def find(self) -> list[_Lead]:
        """Those of the whole, whose shop is None, and then those of each shop."""
        if not self.gaps:
            return []
        ledger = self.ledger
        fates = _Grouping("fate", None, [_FATES[fate] for fate in ledger.fates])
        orders = _Grouping("order", None, self.ours.ids)
        for grouping in chain([fates], _groupings(self.ours), [orders]):
            self._try(grouping, ledger.cents)
        rows = range(len(ledger.fates))
        for name in self.ours.unused_money_columns:
            whole = _Grouping("column", name, [None] * len(rows))
            self._try(whole, ledger.cells.money_at(name, rows).values)
        for shop, leads in self.leads.items():
            leads += islice(self._ratios(shop), 1)
        return list(chain(*self.leads.values()))

    def _try(self, grouping: _Grouping, cents: Sequence[int]) -> None:
        """A group is the rows of one fate with one value, in one shop or in all."""
        ledger = self.ledger
        groups: dict[str | None, dict[Any, list[int]]] = {
            shop: defaultdict(list) for shop in self.gaps
        }
        rows = zip(ledger.shops, grouping.values, ledger.fates, cents, strict=True)
        for shop, value, fate, amount in rows:
            for scope in (None, shop):
                if scope in groups:
                    groups[scope][value, fate].append(amount)
        is_free_text = grouping.by == "value" and len(set(grouping.values)) > _MAX_LABELS
        for scope, gap in self.gaps.items():
            leads = [
                grouping.lead(value, scope, len(amounts), sum(amounts)) | {"fate": _FATES[fate]}
                for (value, fate), amounts in groups[scope].items()
                if abs(sum(amounts)) == abs(gap) and grouping.is_telling(value, fate)
                if len(amounts) > 1 or not is_free_text  # one row's own cell may be private
            ]
            self.leads[scope] += leads[:_MAX_LEADS]

    def _ratios(self, shop: str | None) -> Iterator[_Lead]:
        """A scale or a whole percent that leads from one total to the other."""
        gap = self.gaps[shop]
        ours = _money_of(shop, self.ledger.amounts())
        theirs = ours - gap
        if ours * theirs <= 0:
            return
        rows = sum(self.ours.counted(repeat(1), shop))
        ways = [("ours = theirs", ours, theirs), ("theirs = ours", theirs, ours)]
        for formula, cents, base in sorted(ways, key=lambda way: -abs(way[1])):
            if cents in [base * scale for scale in _SCALES]:
                yield _Grouping("scale").lead(f"{formula} × {cents // base:,}", shop, None, gap)
            percent = (200 * cents + base) // (2 * base)
            # Rounding each row moves a total, but the leeway must stay far below one percent.
            leeway = min(rows, max(int(rows**0.5), abs(base) // 400_000), abs(base) // 80_000)
            if percent not in (0, 100) and abs(100 * cents - percent * base) <= 50 + 100 * leeway:
                yield _Grouping("rate").lead(f"{formula} × {_money(percent, 2)}", shop, None, gap)


def _is_nearly_all(some: int, total: int) -> bool:
    return 10 * some >= 9 * total


# ==== 18. Questions ===============================================================================
#
# Every row may be readable and the total still wrong, since only the user knows what a file means.
# In comes a result. Out go questions, each with what was seen and the total under each answer.
#
#     A 10.00, A 25.00   ->   another item?  --duplicates sum   35.00
#                             a correction?  --duplicates last  25.00
#
# Each function in `_DOUBTS`, at the end of the next section, looks at a `_Feed` and yields doubts.
# `_Inquiry` does the rest: it passes over what is allowed, and prices each answer by a build.


_MAX_DROPS_NAMED = 20


class _Offer(NamedTuple):
    """A choice, with the words that say it and what they make of the run."""

    choice: _Choice
    words: list[str]
    options: _Options
    variant: _Variant


class _Price(NamedTuple):
    """What an offer came to. It keeps no result, for each may be as large as the run's."""

    offer: _Offer
    answer: _Answer | None  # None where its words would stop the run, or reach too far
    advice: str  # what may be said in its place
    is_alike: bool  # to the run in its output, where that can make the question lapse
    moves_rows: bool  # into or out of those that may count


class _Inquiry:
    """Asks the questions of one run."""

    def __init__(self, result: _Result, batch: _Batch, jobs: int | None = None) -> None:
        self.result = result
        self.batch = batch
        self.jobs = jobs
        # The questions whose answers agree on the total, though these change which rows may count.
        self.lapsed: list[tuple[Finding, _Offer]] = []

    def findings(self, severity: _Severity = "stop") -> list[Finding]:
        """Doubts about the other side of --reconcile are only warnings."""
        findings = self._settle_or_ask(severity)
        if any(finding["severity"] == "stop" for finding in findings):
            return findings
        for question, offer in self.lapsed:
            if self._raises_questions(offer):
                why = f' "{offer.choice.meaning.capitalize()}" raises a further question.'
                return [*findings, question | {"message": question["message"] + why}]
        return findings

    def _raises_questions(self, offer: _Offer) -> bool:
        """An unread file of returns leaves the total as it is, but only by a default reading."""
        batch = self.batch.under(offer.options)
        result = _build(batch.origins, batch.plan, _Task(seeks_clues=True), self.jobs)
        findings = _Inquiry(result, batch, self.jobs)._settle_or_ask("stop")
        return any(finding["severity"] == "stop" for finding in findings)

    def _settle_or_ask(self, severity: _Severity) -> list[Finding]:
        if self.result.errors:  # a question would judge by a part of the rows
            return []
        said = []
        to_price = []
        for feed, doubt in self._find_doubts():
            if doubt.finding["severity"] == "note":
                said.append(doubt.finding)
            elif all(feed.allows(doubt.kind, scope) for scope in doubt.scopes or [""]):
                said.append(doubt.worded("note", "; --allow settles it"))
            elif severity == "warn" and not doubt.lapses_if_alike:
                said.append(self._warn(feed, doubt))
            else:
                to_price.append((feed, doubt))
        return said + list(self._ask(to_price, severity))

    def _find_doubts(self) -> Iterator[tuple[_Feed, _Doubt]]:
        result, batch = self.result, self.batch

        def treatment(drop: _Drop) -> tuple[_Plan, object]:
            settled = batch.given_for(drop.name), tuple(batch.allowed_for(drop.name))
            return result.plan.for_drop(drop.name), settled

        alike = _group_by(treatment, result.drops).items()
        feeds = {
            "run": [_Feed(result, batch, result.drops, result.plan)],
            "source": [_Feed(result, batch, drops, plan) for (plan, _), drops in alike],
        }
        for find, reach in _DOUBTS:
            for feed in feeds[reach]:
                for doubt in find(feed):
                    yield feed, doubt

    def _warn(self, feed: _Feed, doubt: _Doubt) -> Finding:
        """Without prices, for which a large ledger would be read twice."""
        ways = {offer.choice.meaning: offer.words for offer in self._offers(feed, doubt)}
        if doubt.default_meaning:
            ways[doubt.default_meaning] = self._allowing(doubt)["arguments"]
        advice = [f' For "{way}", add {_quote_command(*words)}.' for way, words in ways.items()]
        return doubt.worded("warn", f". {doubt.asked}{''.join(advice)}")

    def _ask(self, doubts: list[tuple[_Feed, _Doubt]], severity: _Severity) -> Iterator[Finding]:
        """All answers are priced in one go, so that the drops are read only once more."""
        offers = [self._offers(feed, doubt) for feed, doubt in doubts]
        variants = [offer.variant for own in offers for offer in own]
        outcomes = self.result.under_each(variants, self.jobs)
        for (feed, doubt), own in zip(doubts, offers, strict=True):
            pairs = zip(own, islice(outcomes, len(own)), strict=True)
            prices = [self._price(feed, doubt, offer, outcome) for offer, outcome in pairs]
            question = self._question(doubt, prices, severity)
            may_lapse = doubt.lapses_if_alike and len(prices) == len(doubt.choices)
            if may_lapse and all(price.is_alike for price in prices):
                self.lapsed += [(question, price.offer) for price in prices if price.moves_rows]
            else:
                yield question

    def _price(self, feed: _Feed, doubt: _Doubt, offer: _Offer, outcome: _Result) -> _Price:
        answer = None
        advice = ""
        if feed.is_answered_by(outcome):
            answer = self._answer(offer.choice.meaning, offer.words, outcome)
        elif not feed.is_whole or not outcome.errors:
            advice = self._advice_for_one_source(feed, offer.choice)
        is_alike = doubt.lapses_if_alike and self._is_the_same(outcome)
        moves_rows = is_alike and outcome.ledger.first_fates != self.result.ledger.first_fates
        return _Price(offer, answer, advice, is_alike, moves_rows)

    def _question(self, doubt: _Doubt, prices: list[_Price], severity: _Severity) -> Finding:
        advice = "".join(price.advice for price in prices)
        question = doubt.worded(severity, f". {doubt.asked}{advice}")
        answers = [price.answer for price in prices if price.answer]
        if doubt.default_meaning:
            answers = [*answers[: _MAX_ANSWERS - 1], self._allowing(doubt)]
        if answers:  # or else it is a plain error
            question["answers"] = answers
            question["decimals"] = self.result.plan.params["decimals"]
        return question

    def _offers(self, feed: _Feed, doubt: _Doubt) -> list[_Offer]:
        offers = []
        for choice in doubt.choices:
            origins = [drop.origin for drop in self.result.drops]
            try:
                words, options = self.batch.options.with_answer(choice.options, feed.plan.params)
                if choice.options.keys() & {"glob", "in_order"}:
                    origins = self.batch.under(options).origins
                variant = (origins, self.batch.plan_under(options))
                offers.append(_Offer(choice, words, options, variant))
            except LineageError:  # the run could not even start with it
                continue
        return offers

    def _is_the_same(self, other: _Result) -> bool:
        if other.errors or other.ledger.total_cents() != self.result.ledger.total_cents():
            return False
        return other.ledger.by_shop == self.result.ledger.by_shop

    def _allowing(self, doubt: _Doubt) -> _Answer:
        allowed = [f"{doubt.kind}:{scope}" for scope in doubt.scopes] or [doubt.kind]
        words, _ = self.batch.options.with_answer({"allow": allowed}, {})
        return self._answer(doubt.default_meaning, words, self.result)

    @staticmethod
    def _answer(meaning: str, words: list[str], outcome: _Result) -> _Answer:
        return _Answer(meaning=meaning, arguments=words, amount_cents=outcome.ledger.total_cents())

    def _advice_for_one_source(self, feed: _Feed, choice: _Choice) -> str:
        """Where no flag can say it. A kept drop is picked by its name in the sum."""
        where = "their [[source]]"
        if self.batch.kept.is_a_sum:
            names = _json_text([_Glob.escape(name) for name in feed.drops][:_MAX_DROPS_NAMED])
            more = ", and the others" if len(feed.drops) > _MAX_DROPS_NAMED else ""
            where = f"a [[source]] of an --options file, with files = {names}{more}"
        flags = _quote_command(*_spell(choice.options))
        return f" For {choice.meaning}, add {flags} for these drops alone, in {where}."


# ==== 19. Doubts ==================================================================================
#
# In comes a feed, and out goes each way in which its total could be another. A doubt names its
# rows, what was seen, the question, and the options of each answer. See `_unit_price`.
#
#     Price 5.00, qty 3   ->   "What is it the price of?"   unit_price=True or unit_price=False
#
# The hard part is to ask neither too little nor every night. So each doubt has a given option or a
# narrow --allow that settles it. They are listed in `_DOUBTS`, at the end.

_MAX_ANSWERS = 6
_MAX_TESTS_IN_ANSWER = 300  # each --where is computed for every row


class _Choice(NamedTuple):
    """An answer that is yet to be priced."""

    meaning: str
    options: dict[str, Any]  # to be added to the run's


class _Doubt:
    """A question that is yet to be priced. The finding says what was seen, and may be a note."""

    def __init__(self, finding: Finding, asked: str = "") -> None:
        self.finding = finding
        self.kind = finding["kind"]
        self.asked = asked
        self.choices: list[_Choice] = []
        self.default_meaning = ""
        self.scopes: Sequence[str] = ()
        # Set where the choices are all the readings there are: if they agree, nothing is asked.
        self.lapses_if_alike = False

    def answer(self, meaning: str, **options: Any) -> None:
        self.choices.append(_Choice(meaning, options))

    def answer_by_allowing(self, meaning: str, scopes: Sequence[str]) -> None:
        """The default reading, where no option says it. Each scope makes an --allow KIND:SCOPE."""
        self.default_meaning = meaning
        self.scopes = scopes

    def worded(self, severity: _Severity, ending: str) -> Finding:
        return self.finding | {"severity": severity, "message": self.finding["message"] + ending}


class _Stretch(NamedTuple):
    """A part of a drop, with its clues, and where its rows are in the ledger."""

    span: range
    rows: _Rows
    clues: _Clues


class _Feed:
    """Drops that a doubt looks at together: all of a run, or those that are read alike."""

    def __init__(self, result: _Result, batch: _Batch, drops: list[_Drop], plan: _Plan) -> None:
        self.result = result
        self.ledger = ledger = result.ledger
        self.batch = batch
        self.plan = plan
        self.drops = {drop.name: drop for drop in drops}
        self.is_whole = len(drops) == len(result.drops)
        self.parts = [
            _Stretch(range(start, start + len(rows.lines)), rows, rows.clues)
            for start, rows in zip(ledger.starts, ledger.parts, strict=False)
            if rows.clues and rows.file in self.drops
        ]
        self.exports = [part for part in self.parts if part.clues.is_export]

    # ---- What the user has said

    def is_given(self, key: str) -> bool:
        return all(key in self.batch.given_for(file) for file in self.drops)

    def allows(self, kind: str, scope: str = "", files: Iterable[str] = ()) -> bool:
        """Now, or on the nights of these drops, which by default are all of the feed's."""
        narrow = _fold(f"{kind}:{scope}")
        is_hash = re.fullmatch("[0-9a-f]{12}", scope)  # which may be given in full

        def is_among(words: list[str]) -> bool:
            folded = [_fold(word) for word in words]
            if is_hash:
                folded = [word[: len(narrow)] for word in folded]
            return kind in words or bool(scope and narrow in folded)

        nights = (self.batch.allowed_for(file) for file in files or self.drops)
        return is_among(self.batch.options.allowed) or all(is_among(one) for one in nights)

    def is_settled(self, column: str, value: str | None = None) -> bool:
        """Whether --only, --where or --let uses it.

        A --let that only tests it settles the values that it names, and not tomorrow's new ones.
        """
        plan = self.plan
        used = [*plan.params["only"], *plan.made]
        used += [name for one in plan.filters if one.is_where for name in one.leaves_out.columns]
        used += [name for term in plan.made.values() for name in term.summed]
        if _column_among(column, used):
            return True
        testing = [term for term in plan.made.values() if _column_among(column, term.columns)]
        if value is None:
            return bool(testing)
        return any(_fold(value) == _fold(text) for term in testing for text in term.texts)

    def is_answered_by(self, outcome: _Result) -> bool:
        """Whether an answer runs, and changes nothing but what was asked about.

        A flag outranks every source. So it may reach other drops, or replace a source's own list.
        """
        if outcome.errors:
            return False
        plans = {(self.result.plan.for_drop(one), outcome.plan.for_drop(one)) for one in self.drops}
        if not all(after.has_all_rules_of(before) for before, after in plans):
            return False
        pairs = [] if self.is_whole else zip(self.ledger.parts, outcome.ledger.parts, strict=False)
        others = [(old, new) for old, new in pairs if old.file not in self.drops]
        return all(old.cents == new.cents and old.fates == new.fates for old, new in others)

    # ---- Its rows

    def with_fate(self, fate: int, parts: Iterable[_Stretch]) -> list[int]:
        fates = self.ledger.fates
        return [
            part.span.start + at
            for part in parts
            for at in _places_of(fate, fates[part.span.start : part.span.stop])
        ]

    def orders_with_several_rows(self, in_one_drop: bool = False) -> Iterator[Sequence[int]]:
        """Under a --key, another shop or drop may use the id for another order."""
        ledger = self.ledger
        for rows in ledger.same_ids:
            file = ledger.file_at(rows[0])
            if file == ledger.file_at(rows[-1]) and not self.plan.keys:  # as nearly all are
                yield rows if file in self.drops else []
                continue
            orders = defaultdict(list)
            for row in rows:
                file = ledger.file_at(row)
                shop = ledger.shop_at(row) if self.plan.keys else ""
                if file in self.drops:
                    orders[shop, file if in_one_drop or self.plan.keys else ""].append(row)
            yield from orders.values()

    def cells_of(self, column: str, parts: Iterable[_Stretch]) -> Iterator[tuple[_Stretch, _Texts]]:
        for part in parts:
            name = _column_among(column, part.clues.cells)
            if name:
                yield part, part.clues.cells[name]

    def values_of(self, column: str, parts: Iterable[_Stretch] | None = None) -> dict[str, str]:
        """By their folded form, each in its first spelling."""
        values: dict[str, str] = {}
        for _, cells in self.cells_of(column, self.parts if parts is None else parts):
            for cell in _distinct(cells.distinct()):
                values.setdefault(_fold(cell), _clean_text(cell))
        return values

    def rows_by_value(
        self, column: str, wanted: Collection[str], parts: Iterable[_Stretch] | None = None
    ) -> dict[str, list[int]]:
        """The rows, of any fate, that have each of these folded values."""
        rows: dict[str, list[int]] = {value: [] for value in wanted}
        for part, cells in self.cells_of(column, self.parts if parts is None else parts):
            folded = {cell: _fold(cell) for cell in cells.distinct() if _fold(cell) in wanted}
            for row, cell in zip(part.span, cells.unpack() if folded else (), strict=False):
                if cell in folded:
                    rows[folded[cell]].append(row)
        return rows

    def addend(self, column: str) -> dict[_Rows, Sequence[int]]:
        """That part of the rows' money, by the ledger's parts."""
        return {part.rows: part.clues.addends.get(column, part.rows.cents) for part in self.parts}

    def contents_of(self, rows: Iterable[int]) -> dict[int, str]:
        """A text for each row that is equal only where every cell is. It reads the drops again."""
        contents: dict[int, str] = {}
        for file, own in _group_by(self.ledger.file_at, rows).items():
            table = self.result.table_of(self.drops[file])
            texts = _Filler(table, self.plan.for_drop(file)).contents()
            in_table = dict(zip(table.lines, texts, strict=True))
            contents |= {row: in_table[self.ledger.line_at(row)] for row in own}
        return contents

    # ---- Wording a doubt

    def doubt(
        self, kind: str, rows: Sequence[int], seen: str, asked: str, column: str | None = None
    ) -> _Doubt:
        return _Doubt(self.ledger.finding(kind, "stop", rows, seen, column), asked)

    def order_at(self, row: int) -> str:
        return f"order {_quote(self.ledger.id_at(row))}"

    def hash_of(self, file: str) -> str:
        return self.drops[file].input["sha256"][:12]

    def scopes_of(self, rows: Iterable[int]) -> list[str]:
        """Narrow forms of --allow that hold only for the drops with these rows."""
        return _few_scopes(sorted({self.hash_of(self.ledger.file_at(row)) for row in rows}))


def _few_scopes(scopes: list[str]) -> list[str]:
    """Those, or one hash of them all where they are too many to type."""
    return scopes if len(scopes) <= 3 else [_sha256(json.dumps(scopes).encode())[:12]]


def _in_formula(column: str) -> str:
    from keyword import iskeyword

    is_plain = re.fullmatch(r"(?!\d)\w+", column) and not iskeyword(column)
    return column if is_plain else f"`{column}`"


def _text_in_formula(text: str) -> str:
    return f"'{text}'" if '"' in text else f'"{text}"'


def _remaking(column: str, formula: str) -> list[str]:
    """The --let that makes a column anew. In the formula, @@ stands for its name."""
    return [f"@@ = {formula}".replace("@@", _in_formula(column))]


# ---- Which rows are one order --------------------------------------------------------------------

_ANOTHER_SHOP = "another order, if its shop is another"


class _Version(NamedTuple):
    """One of the rows that share an id."""

    row: int
    file: str
    shop: str
    date: str
    qty: int
    cents: int


class _Repeats:
    """Judges the rows that share an id, where no --duplicates was given.

    In plain drops, a copy is a resend and a later drop corrects an earlier one. Of an export,
    nothing is assumed but that a later drop may send a row again.
    """

    def __init__(self, feed: _Feed) -> None:
        self.feed = feed
        self.ledger = feed.ledger
        self.exports = {part.rows.file for part in feed.exports}
        self.dates = {part.rows: part.clues.cells.get(part.clues.date or "") for part in feed.parts}
        self.clashes: list[tuple[int, int, str]] = []  # two rows, and how they differ
        self.copies: list[tuple[int, int]] = []  # equal as far as the ledger shows
        self.corrections: dict[str, list[tuple[int, int]]] = defaultdict(list)  # by the later drop
        self.copies_in: Counter[str] = Counter()  # within each drop

    def doubts(self) -> Iterator[_Doubt]:
        feed, ledger = self.feed, self.ledger
        settled = {file for file in feed.drops if feed.allows("repeated_id", "duplicates", [file])}
        if feed.is_given("duplicates") or len(settled) == len(feed.drops):
            return
        for rows in ledger.duplicates:
            is_settled = settled and ledger.file_at(rows[-1]) in settled
            if ledger.may_count(rows) and not is_settled and not _spans_channels(feed, rows):
                self._judge(rows)
        self._check_copies()
        self._check_corrections()
        if self.clashes:
            yield self._doubt()

    def _version(self, row: int) -> _Version:
        rows, at = self.ledger.locate(row)
        dates = self.dates[rows]
        day = dates.at(at) if dates else ""
        return _Version(row, rows.file, rows.shops.at(at), day, rows.qtys[at], rows.cents[at])

    def _judge(self, rows: Sequence[int]) -> None:
        """Each row beside the one before it, until two clash.

        plain, one drop      equal: a copy    any difference: a clash
        plain, a later drop  another shop, date or sign: a clash    else a correction
        export, one drop     always a clash
        export, a later one  equal: a copy    any difference: a clash
        """
        is_export = self.exports and any(self.ledger.file_at(row) in self.exports for row in rows)
        old = last_full = self._version(rows[0])
        for row in rows[1:]:
            new = self._version(row)
            difference = self._difference(old, new)
            # A version with 0 or no date must not hide what the one before it had.
            if last_full is not old and self._difference(last_full, new) in ("date", "sign"):
                old, difference = last_full, self._difference(last_full, new)
            in_one_drop = old.file == new.file
            may_be_copy = not in_one_drop if is_export else in_one_drop
            if not difference and may_be_copy:  # which only all of its cells can prove
                self.copies.append((old.row, row))
                self.copies_in[new.file] += in_one_drop
            elif in_one_drop or is_export or difference in ("shop", "date", "sign"):
                how = f"another {difference}" if difference else "the same amount"
                self.clashes.append((old.row, row, f"with {how}"))
                return
            elif difference == "amount":
                self.corrections[new.file].append((old.row, row))
            old = new
            if new.cents and (new.date or not last_full.date):
                last_full = new

    def _difference(self, old: _Version, new: _Version) -> str | None:
        """The first thing in which two rows differ."""
        if old.shop != new.shop:
            return "shop"
        if old.date != new.date and self._are_other_days(old, new):
            return "date"
        if old.cents * new.cents < 0 or old.qty * new.qty < 0:
            return "sign"
        if old.cents != new.cents:
            return "amount"
        return "qty" if old.qty != new.qty else None

    def _are_other_days(self, old: _Version, new: _Version) -> bool:
        if not old.date.strip() or not new.date.strip():
            return False
        plan = self.feed.plan
        try:
            days = {plan.for_drop(one.file).calendar.read(one.date) for one in (old, new)}
        except ValueError:  # as with the day first, and no --date-format
            return old.date.split()[0] != new.date.split()[0]
        return len(days) > 1

    def _check_copies(self) -> None:
        contents = self.feed.contents_of(row for pair in self.copies for row in pair)
        for old, new in self.copies:
            if contents[old] != contents[new]:
                self.clashes.append((old, new, "with the same amount, but other cells"))

    def _check_corrections(self) -> None:
        for file, pairs in self.corrections.items():
            ids = len(self.ledger.spans[file]) - self.copies_in[file]
            ids -= self.ledger.by_fate(file)["rejected"]["rows"]
            if len(pairs) >= _MIN_ORDERS_FOR_PATTERN and 2 * len(pairs) >= ids:
                how = f"with another amount, as are {len(pairs):,} of that drop's {ids:,} ids"
                self.clashes += [(old, new, how) for old, new in pairs]

    def _doubt(self) -> _Doubt:
        feed, ledger, roles = self.feed, self.ledger, self.feed.plan.roles
        self.clashes.sort()
        old, new, how = self.clashes[0]
        seen = f"{feed.order_at(old)} is also at {ledger.place_of(new)}, {how}"
        clashing = {row for row, _, _ in self.clashes}
        orders = [rows for rows in ledger.duplicates if not clashing.isdisjoint(rows)]
        if len(orders) > 1:
            seen += f"; {len(orders):,} orders have such rows"
        rows = [row for order in orders for row in order]
        asked = "What is a second row of an order?"

        doubt = feed.doubt("repeated_id", rows, seen, asked, roles["order_id"])
        doubt.lapses_if_alike = True
        doubt.answer("another item", duplicates="sum")
        doubt.answer("a correction of the first", duplicates="last")
        doubt.answer("a repeat, to be ignored", duplicates="first")
        if len(feed.drops) > 1:
            meaning = "another item, unless a later drop sends the order again"
            doubt.answer(meaning, duplicates="last-drop")
        sample = self.clashes[:: 1 + len(self.clashes) // 1000]
        pairs = [(self._version(old), self._version(new)) for old, new, _ in sample]
        if any(old.shop != new.shop for old, new in pairs):
            doubt.answer(_ANOTHER_SHOP, key=[roles["shop"]])
        for row in [old.row for old, new in pairs if self._are_other_days(old, new)][:1]:
            clues = cast(_Clues, ledger.locate(row)[0].clues)
            joined = _remaking(roles["order_id"], f'join(@@, " ", {_in_formula(str(clues.date))})')
            doubt.answer("another order, if its date is another", let=joined)
        return doubt


def _spans_channels(feed: _Feed, rows: Sequence[int]) -> bool:
    """Whether two sources have this id, for different shops."""
    if not feed.batch.has_channels:
        return False
    channels = {feed.batch.channel_of(feed.ledger.file_at(row)) for row in rows}
    return len(channels) > 1 and len({feed.ledger.shop_at(row) for row in rows}) > 1


def _ids_of_two_sources(feed: _Feed) -> Iterator[_Doubt]:
    """Whatever --duplicates says, it was said of one source's ids."""
    ledger = feed.ledger
    groups = ledger.duplicates if feed.batch.has_channels else []
    shared = [rows for rows in groups if _spans_channels(feed, rows) and ledger.may_count(rows)]
    if not shared:
        return
    first, *_, last = shared[0]
    seen = (
        f"{feed.order_at(first)} is also at {ledger.place_of(last)}, "
        "in another source and for another shop"
    )
    rows = [row for group in shared for row in group]
    channels = sorted({feed.batch.channel_of(ledger.file_at(row)) for row in rows})
    doubt = feed.doubt("repeated_id", rows, seen, "Is it one order?")
    doubt.answer(_ANOTHER_SHOP, key=[feed.plan.roles["shop"]])
    meaning = f"one order, under --duplicates {feed.plan.params['duplicates']}"
    doubt.answer_by_allowing(meaning, ["+".join(channels)])
    yield doubt


class _Rivals:
    """The pairs of drops, the earlier first, of which one supersedes a row of the other."""

    def __init__(self, ledger: _Ledger) -> None:
        self.ledger = ledger
        self.first_wins = ledger.plan.params["duplicates"] == "first"
        rows = [ledger.superseded, ledger.winners]
        earlier, later = rows[::-1] if self.first_wins else rows
        self.pairs = set(zip(ledger.files_at(earlier), ledger.files_at(later), strict=True))

    def contested(self, pairs: Collection[tuple[str, str]]) -> dict[int, tuple[str, str]]:
        """A row of each order that would count otherwise if one of these pairs changed places."""
        contested = {}
        for rows in self.ledger.duplicates if pairs else []:
            versions = _group_by(self.ledger.file_at, rows)
            winner = self.ledger.file_at(rows[0] if self.first_wins else rows[-1])
            for file, own in versions.items():
                pair = (winner, file) if self.first_wins else (file, winner)
                if pair in pairs and self._effect(own) != self._effect(versions[winner]):
                    contested[own[0]] = pair
        return contested

    def _effect(self, rows: list[int]) -> dict[str, tuple[int, int]]:
        """What one drop's rows of an order would add to each shop, if that drop won."""
        ledger = self.ledger
        if not ledger.plan.allows_line_items:
            rows = rows[:1] if self.first_wins else rows[-1:]
        counted = [row for row in rows if ledger.first_fates[row] == _COUNTED]
        return {
            shop: (sum(ledger.qtys[row] for row in own), ledger.cents_in(own))
            for shop, own in _group_by(ledger.shop_at, counted).items()
        }


def _drop_order(feed: _Feed) -> Iterator[_Doubt]:
    rivals = _Rivals(feed.ledger)
    contested = rivals.contested({one for one in rivals.pairs if not feed.batch.knows_order(*one)})
    if not contested:
        return
    earlier, later = contested[min(contested)]
    seen = (
        f"{feed.order_at(min(contested))} differs between {earlier} and {later}, whose names "
        "do not say which is the later"
    )
    asked = f"Is it {later}? If not, name the files, oldest first, and add --in-order"
    doubt = feed.doubt("drop_order", list(contested), seen, asked)
    if not any(os.path.isdir(path) for path in feed.batch.paths):
        doubt.answer("the files are named oldest first", in_order=True)
    scopes = sorted({"<".join(pair) for pair in contested.values()})
    doubt.answer_by_allowing(f"{later} is the later", _few_scopes(scopes))
    yield doubt


class _Overlap:
    """Rows of two drops that are alike and both count. Each is held with the earliest like it."""

    def __init__(self, feed: _Feed) -> None:
        self.feed = feed
        self.ledger = feed.ledger
        self.is_summing = feed.plan.params["duplicates"] == "sum"

    def doubts(self) -> Iterator[_Doubt]:
        feed, ledger = self.feed, self.ledger
        if len(feed.drops) < 2:
            return
        without_ids = self._rows_without_ids()
        by_id = self._alike_with_ids()
        by_cells = self._alike_in_cells(without_ids) | self._in_twins()
        again = {
            row: first
            for row, first in (by_id | by_cells).items()
            if not feed.allows("overlap", files=[ledger.file_at(row)])
        }
        if not again:
            return

        seen = f"this row is also at {ledger.place_of(again[min(again)])}, and both count"
        doubt = feed.doubt("overlap", list(again), seen, "Was it sent again?")
        last_drop = {"duplicates": "last-drop"} if self.is_summing else {}
        if by_id:
            doubt.answer("sent again: the last drop that has an order counts", **last_drop)
        if without_ids and by_cells:
            fills = feed.plan.for_drop(ledger.file_at(without_ids[0])).params["fill"]
            hashed = {name: "{cells}" for name in fills if fills[name] == "{row}"}
            doubt.answer("sent again: a row is known by its cells", fill=hashed, **last_drop)
        doubt.answer_by_allowing("sold again: both count", feed.scopes_of(again))
        yield doubt

    def _figures(self, row: int) -> tuple[str, int, int]:
        return self.ledger.shop_at(row), self.ledger.qtys[row], self.ledger.cents[row]

    def _alike_with_ids(self) -> dict[int, int]:
        ledger = self.ledger
        again: dict[int, int] = {}
        for rows in ledger.duplicates if self.is_summing else []:
            if ledger.spans_drops(rows):
                again |= ledger.sent_again(self._figures, ledger.counted(rows))
        return again

    def _rows_without_ids(self) -> list[int]:
        """The counted ones whose ids come from the fill {row}, and so can match no other."""
        rows = []
        for part in self.feed.parts:
            if self.feed.plan.for_drop(part.rows.file).fills_with("{row}"):
                places = zip(part.span, part.rows.ids.unpack(), strict=True)
                rows += [row for row, order_id in places if f"{part.rows.file}:" in order_id]
        return self.ledger.counted(rows)

    def _alike_in_cells(self, rows: list[int]) -> dict[int, int]:
        groups = _group_by(self._figures, rows).values()
        likely = [row for group in groups if self.ledger.spans_drops(group) for row in group]
        contents = self.feed.contents_of(likely)
        return self.ledger.sent_again(contents.get, sorted(contents))

    def _in_twins(self) -> dict[int, int]:
        """Two drops may have the same bytes, and differ only in a name that a fill takes."""
        ledger = self.ledger
        again = {}
        for first, twin in [] if self.feed.plan.is_keyed_by_shop else self.feed.result.twins():
            for new, old in zip(ledger.spans[twin.name], ledger.spans[first.name], strict=False):
                if ledger.fates[new] == ledger.fates[old] == _COUNTED:
                    again[new] = old
        return again


def _similar_ids(feed: _Feed) -> Iterator[_Doubt]:
    ledger = feed.ledger

    def identity(row: int) -> tuple[str, str]:
        return _IdIndex.stem(ledger.id_at(row)), ledger.key_at(row)

    respelt = {}
    for rows in ledger.like_ids:
        for row, first in ledger.sent_again(identity, sorted(rows)).items():
            if ledger.id_at(row) != ledger.id_at(first):
                respelt[row] = first
    if not respelt:
        return
    row, first = min(respelt.items())
    seen = (
        f"the id {_quote(ledger.id_at(row))} is {_quote(ledger.id_at(first))} at "
        f"{ledger.place_of(first)}, as after a spreadsheet has saved it"
    )
    column = feed.plan.for_drop(ledger.file_at(row)).roles["order_id"]
    doubt = feed.doubt("similar_ids", list(respelt), seen, "Is it one order?", column)
    doubt.lapses_if_alike = True
    doubt.answer("one order", let=_remaking(column, r'find("^0*(.+?)(?:\.0+)?$", @@)'))
    doubt.answer_by_allowing("two orders", feed.scopes_of(respelt))
    yield doubt


def _repeated_totals(feed: _Feed) -> Iterator[_Doubt]:
    several = feed.orders_with_several_rows(in_one_drop=True) if feed.plan.allows_line_items else []
    orders = [counted for rows in several if len(counted := feed.ledger.counted(rows)) > 1]
    for column in feed.plan.addends if orders else []:
        yield from _repeated_total_in(feed, column, orders)


def _repeated_total_in(feed: _Feed, column: str, orders: list[list[int]]) -> Iterator[_Doubt]:
    """Asks if nine in ten of the orders have one figure on all their rows."""
    addend = feed.addend(column)
    copying = []
    others = 0
    has_refunds = False
    for rows in orders:
        figures = {addend[part][at] for part, at in map(feed.ledger.locate, rows)}
        if len(figures) == 2 and min(figures) < 0 < max(figures):  # which shows nothing
            has_refunds = True
        elif len(figures) > 1:
            others += 1
        elif figures != {0}:  # as with free shipping, which shows nothing either way
            copying.append(rows)
        if 10 * others > len(orders):
            return

    # Where first() shows that the export repeats an order's figures, one order is enough.
    is_the_amount = column == feed.plan.roles["amount"]
    fewest = 1 if feed.plan.amount.uses_first and not is_the_amount else _MIN_ORDERS_FOR_PATTERN
    total = len(copying) + others
    if total < fewest or 10 * others > total:
        return
    seen = (
        f"{column} is the same on every row in {len(copying):,} of the {total:,} orders "
        "that have it and several rows"
    )
    later = [row for rows in copying for row in rows[1:]]
    test = "first() or @@ < 0" if has_refunds and is_the_amount else "first()"
    doubt = feed.doubt("repeated_total", later, seen, "Whose figure is it?", column)
    doubt.answer("the order's, once", let=_remaking(column, f"@@ if {test} else 0"))
    doubt.answer_by_allowing("each row's own", [column])
    yield doubt


def _firsts_in_two_drops(feed: _Feed) -> Iterator[_Doubt]:
    """first() knows only its own drop."""
    ledger = feed.ledger
    again: dict[int, int] = {}
    for rows in ledger.same_ids if feed.plan.amount.uses_first else []:
        own = ledger.counted(rows)
        if own and feed.plan.keys:  # a later drop may replace the first row and leave the others
            own += [row for row in rows if row > own[-1]]
        own = [row for row in own if ledger.file_at(row) in feed.drops]
        again |= ledger.sent_again(ledger.shop_at, own)
    if again:
        row, first = min(again.items())
        seen = (
            f"{feed.order_at(row)} is also at {ledger.place_of(first)}, and first() is true once "
            "in each drop"
        )
        doubt = feed.doubt("repeated_total", list(again), seen, "Is that meant?")
        doubt.answer_by_allowing("once in each drop", ["first()"])
        yield doubt


def _partly_excluded(feed: _Feed) -> Iterator[_Doubt]:
    """Exports often give an order's status on its first line only."""
    for match in feed.plan.cell_matches if feed.plan.allows_line_items else []:
        column = match.column
        values = feed.values_of(column)
        if "" not in values:
            continue
        by_value = feed.rows_by_value(column, values)
        decided = {  # the rows that have the fate which their value gives
            value: {row for row in rows if feed.ledger.fates[row] == match.fate_of(value)}
            for value, rows in by_value.items()
        }
        opposite = [value for value in values if match.fate_of(value) != match.fate_of("")]
        opposed = {row for value in opposite for row in decided[value]}
        split = [rows for rows in feed.orders_with_several_rows() if not opposed.isdisjoint(rows)]
        rows = [row for order in split for row in order if row in decided[""]]
        if not rows:
            continue
        seen = (
            f"{feed.order_at(min(rows))} is excluded only in part, since {column} is blank in "
            "some of its rows"
        )
        doubt = feed.doubt("partly_excluded", rows, seen, "What does a blank mean?", column)
        if not feed.plan.fill_of(column):
            doubt.answer("as in the order's first row", fill={column: "{order}"})
        doubt.answer_by_allowing("no value", [column])
        yield doubt


# ---- Which rows are sales ------------------------------------------------------------------------


def _below_min_qty(feed: _Feed) -> Iterator[_Doubt]:
    if feed.is_given("min_qty"):
        return
    ledger = feed.ledger
    returns = [part for part in feed.parts if not part.clues.is_export and part.rows.has_returns]
    rows = [row for row in feed.with_fate(_BELOW_MIN_QTY, returns) if ledger.qtys[row] < 0]
    rows += feed.with_fate(_BELOW_MIN_QTY, feed.exports)
    rows = [row for row in rows if ledger.cents[row]]
    if rows:
        seen = f"{feed.order_at(min(rows))} has money, and a qty of {ledger.qty_at(min(rows))}"
        asked = "Do rows with a qty below 1 count?"
        doubt = feed.doubt("below_min_qty", rows, seen, asked, feed.plan.roles.get("qty"))
        doubt.answer("yes, as returns or charges", min_qty=None)
        doubt.answer("no", min_qty=1)
        yield doubt


class _Labels:
    """A column of few values, such as a status, of which some may say that a row is no sale."""

    def __init__(self, feed: _Feed, column: str) -> None:
        self.feed = feed
        self.ledger = feed.ledger
        self.column = column
        self.is_excluding = bool(_column_among(column, feed.plan.params["exclude"]))

    @staticmethod
    def doubts_in(feed: _Feed) -> Iterator[_Doubt]:
        """In the unused columns that have few values in all drops together, and in --exclude's."""
        values: dict[str, set[str]] = defaultdict(set)
        for part in feed.parts:
            for name, labels in part.clues.labels.items():
                values[_column_key(name)] |= labels
        crowded = {_column_key(name) for part in feed.parts for name in part.clues.crowded}
        crowded |= {key for key in values if len(values[key]) > _MAX_LABELS_IN_COLUMN}

        excluding = feed.plan.params["exclude"]
        names = [name for part in feed.parts for name in part.clues.labels]
        names = [name for name in names if _column_key(name) not in crowded]
        names += [name for name in excluding if not _column_among(name, feed.plan.roles.values())]
        for name in _distinct_columns(names):
            column = _Labels(feed, _column_among(name, excluding) or name)
            yield from column._notes()
            yield from column._ask_about_words()
            yield from column._ask_about_codes()

    def no_sales(self, parts: list[_Stretch]) -> dict[str, list[int]]:
        """The counted rows by their value, where it says so and their money has that sign."""
        feed, ledger = self.feed, self.ledger
        values = feed.values_of(self.column, parts)
        sayings = {}
        for key, value in values.items():
            saying = _what_it_says(self.column, value)
            is_for_contract = saying and saying.kind == "on hold" and self._has_agreed_values()
            if saying and not is_for_contract and not feed.is_settled(self.column, value):
                sayings[key] = saying

        found = {}
        for key, rows in feed.rows_by_value(self.column, sayings, parts).items():
            rows = ledger.counted(rows)
            if sayings[key].kind == "refund":  # one with its sign may include a fee that came back
                orders = _group_by(ledger.id_at, rows).values()
                rows = sorted(
                    row for order in orders if ledger.cents_in(order) >= 0 for row in order
                )
            found[values[key]] = [row for row in rows if sayings[key].is_about(ledger.cents[row])]
        return {value: rows for value, rows in found.items() if rows}

    def _has_agreed_values(self) -> bool:
        """Then the contract says what a new one does to the run."""
        return "allowed" in (self.feed.plan.field_of(self.column) or {})

    def _notes(self) -> Iterator[_Doubt]:
        """Plain drops are not asked about."""
        plain = [part for part in self.feed.parts if not part.clues.is_export]
        for value, rows in self.no_sales([] if self.is_excluding else plain).items():
            seen = (
                f"rows whose {self.column} says {_quote(self._shown(value))} count like any other"
            )
            yield _Doubt(self.ledger.finding("not_revenue", "note", rows, seen, self.column))

    def _ask_about_words(self) -> Iterator[_Doubt]:
        feed, column = self.feed, self.column
        found = self.no_sales(feed.parts if self.is_excluding else feed.exports)
        unsettled = [value for value in found if not feed.allows("not_revenue", self._scope(value))]
        values = unsettled or list(found)
        if not values:
            return
        seen = f"in counted rows, {column} says {self._sums({one: found[one] for one in values})}"
        others = len(feed.values_of(column).keys() - {""}) - len(values)
        if others:
            seen += f", beside {_plural(others, 'other value')} with no such word"
        rows = [row for value in values for row in found[value]]
        doubt = feed.doubt("not_revenue", rows, seen, "Are they sales?", column)
        doubt.answer("no, leave them out", **self._leaving_out(values))
        self._answer_for_refunds(doubt, values)
        doubt.answer_by_allowing("yes", _distinct(self._scope(value) for value in values))
        yield doubt

    def _answer_for_refunds(self, doubt: _Doubt, values: list[str]) -> None:
        plan = self.feed.plan
        refunds = [value for value in values if self._saying(value).kind == "refund"]
        others = [value for value in values if value not in refunds]
        without_others = self._leaving_out(others) if others else {}
        # Where a column holds the refunds, turning the sign would take them off twice.
        if refunds and not _RefundColumns(self.feed).exist():
            meaning = "no, and the refunds are money paid back"
            turn = _remaking(plan.roles["amount"], f"-abs(@@) if {self._test_for(refunds)} else @@")
            doubt.answer(
                meaning if others else "no, money that was paid back", let=turn, **without_others
            )
        if refunds and others:
            allowed = [f"not_revenue:{self._scope(value)}" for value in refunds]
            doubt.answer("only those that were refunded later", **without_others, allow=allowed)

    def _ask_about_codes(self) -> Iterator[_Doubt]:
        """A status such as 500 or 900 has no word to go by. Any filter on it shows a look."""
        feed, column = self.feed, self.column
        codes = feed.values_of(column, feed.exports)
        codes.pop("", None)
        if self.is_excluding or feed.is_settled(column) or not _are_codes(column, codes):
            return
        found = {}
        for key, rows in feed.rows_by_value(column, codes, feed.exports).items():
            if with_money := [row for row in self.ledger.counted(rows) if self.ledger.cents[row]]:
                found[codes[key]] = with_money
        if len(found) < 2:
            return
        rarest_first = sorted(found, key=lambda code: len(found[code]))
        seen = f"in counted rows, {column} has the codes {self._sums(found)}"
        asked = "Are they all sales? --exclude takes any of them"
        rows = [row for code in rarest_first[:-1] for row in found[code]]
        doubt = feed.doubt("not_revenue", rows, seen, asked, column)
        for code in rarest_first[: _MAX_ANSWERS - 1]:
            doubt.answer(f"all but {code}", **self._leaving_out([code]))
        doubt.answer_by_allowing("yes", [self._scope(code) for code in found])
        yield doubt

    def _saying(self, value: str) -> _Saying:
        return cast(_Saying, _what_it_says(self.column, value))

    def _shown(self, value: str) -> str:
        """Of a free text, only the word that raised the question."""
        return self._saying(value).word if _is_free_text(value) else value

    def _scope(self, value: str) -> str:
        return f"{self.column}={self._shown(value)}"

    def _sums(self, found: dict[str, list[int]]) -> str:
        return ", ".join(
            f"{_quote(self._shown(value))} {self.feed.plan.money(self.ledger.cents_in(rows))}"
            for value, rows in found.items()
        )

    def _leaving_out(self, values: list[str]) -> dict[str, Any]:
        if "=" in self.column or any(_is_free_text(value) for value in values):
            return {"where": [f"not ({self._test_for(values)})"]}
        return {"exclude": {self.column: values}}

    def _test_for(self, values: list[str]) -> str:
        name = _in_formula(self.column)
        tests = []
        for value in values:
            if _is_free_text(value):
                tests.append(f'find("{self._shown(value).replace(" ", ".?")}", {name})')
            else:
                tests.append(f"{name} == {_text_in_formula(value)}")
        return " or ".join(_distinct(tests))


class _RefundColumns:
    """The columns of money that are named as refunds or as chargebacks."""

    def __init__(self, feed: _Feed) -> None:
        self.feed = feed
        summed = feed.plan.amount.summed
        self.used = [name for name in summed if re.search(_REFUND_WORDS, _words_of(name))]
        self.unused = _distinct_columns(one for part in feed.exports for one in part.clues.refunds)

    def exist(self) -> bool:
        return bool(self.used or self.unused)

    def doubts(self) -> Iterator[_Doubt]:
        """One of a sort that is used already is likely the same money, in another form."""
        sorts_in_use = {self._is_chargeback(name) for name in self.used}
        for column in self.unused:
            if self._is_chargeback(column) not in sorts_in_use and not self.feed.is_settled(column):
                yield from self._ask_about(column)

    @staticmethod
    def _is_chargeback(column: str) -> bool:
        return bool(re.search(r"charge ?back", _words_of(column)))

    def _ask_about(self, column: str) -> Iterator[_Doubt]:
        feed, plan = self.feed, self.feed.plan
        sign = None
        if not plan.params["currency_sign"]:
            sign = _currency_sign_in(feed.values_of(column, feed.exports).values())
        figures: dict[int, int] = {}
        for part, cells in feed.cells_of(column, feed.exports):
            cents = dict(zip(part.span, plan.as_money(cells.unpack(), sign).values, strict=True))
            figures |= {row: cents[row] for row in feed.with_fate(_COUNTED, [part]) if cents[row]}
        if not figures:
            return
        total = sum(figures.values())
        seen = f"the unused column {column} holds {plan.money(total)} for counted rows"
        options: dict[str, Any] = {"subtract" if total > 0 else "add": [column]}
        if sign:
            options["currency_sign"] = sign
        doubt = feed.doubt("not_revenue", list(figures), seen, "Is it to be taken off?", column)
        doubt.answer("yes", **options)
        doubt.answer_by_allowing("no", [column])
        yield doubt


def _dates_of_cancellation(feed: _Feed) -> Iterator[_Doubt]:
    ledger = feed.ledger
    names = [name for part in feed.exports for name in part.clues.cancellations]
    for column in _distinct_columns(names):
        values = feed.values_of(column)
        dates = {value for value in values if re.search("[1-9]", value)}
        dated = chain(*feed.rows_by_value(column, dates, feed.exports).values())
        rows = [row for row in ledger.counted(dated) if ledger.cents[row] > 0]
        if rows and not feed.is_settled(column):
            seen = f"counted rows have a date in {column}"
            doubt = feed.doubt("not_revenue", rows, seen, "Are they sales?", column)
            doubt.answer("no, leave them out", only={column: sorted(values.keys() - dates) or [""]})
            doubt.answer_by_allowing("yes", [column])
            yield doubt


def _returns_with_positive_money(feed: _Feed) -> Iterator[_Doubt]:
    ledger, roles = feed.ledger, feed.plan.roles
    counted = feed.with_fate(_COUNTED, [part for part in feed.parts if part.rows.has_returns])
    rows = [row for row in counted if ledger.qtys[row] < 0 < ledger.cents[row]]
    if rows:
        seen = f"{feed.order_at(rows[0])} has a negative qty and positive money"
        negative = "abs(@@)" if feed.plan.params["unit_price"] else "-abs(@@)"
        turn = _remaking(roles["amount"], f"{negative} if {_in_formula(roles['qty'])} < 0 else @@")
        doubt = feed.doubt("not_revenue", rows, seen, "Is it a sale?", roles["qty"])
        doubt.answer("no, money that was paid back", let=turn)
        doubt.answer_by_allowing("yes", [f"{roles['qty']}<0"])
        yield doubt


def _misspelt_values(feed: _Feed) -> Iterator[_Doubt]:
    for match in feed.plan.cell_matches:
        column = match.column
        values = feed.values_of(column)
        others = sorted(values.keys() - {_fold(value) for value in match.values})
        for value in match.values:
            if _fold(value) in values or re.search(_LABEL_IN_TEXT, _fold(value)):  # totals are off
                continue
            seen = f"no row has {_quote(value)} in {column}"
            near = _find_near_spelling(_fold(value), others)
            asked_anyway = _Labels(feed, column).no_sales(feed.parts) if near else {}
            if not near or (match.excludes and values[near] in asked_anyway):
                yield _Doubt(_finding("no_match", "note", seen, column=column))
                continue
            rows = feed.rows_by_value(column, [near])[near]
            seen += f", but {_quote(values[near])} occurs"
            doubt = feed.doubt("no_match", rows, seen, "Is that meant too?", column)
            doubt.lapses_if_alike = True
            doubt.answer(
                "yes", **{"exclude" if match.excludes else "only": {column: [values[near]]}}
            )
            doubt.answer_by_allowing("no", [f"{column}={values[near]}"])
            yield doubt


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


def _suspected_totals(feed: _Feed) -> Iterator[_Doubt]:
    ledger = feed.ledger
    suspects: dict[int, _Suspect] = {}
    for file, parts in _group_by(lambda part: part.rows.file, feed.parts).items():
        suspects |= _last_row_if_a_sum(feed, parts)
        for line, suspect in feed.drops[file].suspects.items():  # it was read whole, if it has any
            suspects[parts[0].span[bisect_left(parts[0].rows.lines, line)]] = suspect
    rows = ledger.counted(sorted(suspects))
    if not rows:
        return
    whys = [f"{ledger.place_of(row)} {suspects[row].why}" for row in rows[:3]]
    seen = f"rows that count as orders look like totals: {'; '.join(whys)}"
    doubt = feed.doubt("totals_row", rows, seen, "Are they orders?", feed.plan.money_columns[0])
    marks = {row: suspects[row].mark for row in rows}
    if options := _leaving_out(feed, marks):
        doubt.answer("no, totals", **options)
    # A shop that is called Total will be there on other nights too.
    shop = feed.plan.roles["shop"]
    shops = [
        "=".join(mark) for mark in marks.values() if mark and _column_among(mark.column, [shop])
    ]
    scopes = _distinct(shops) if len(shops) == len(rows) else feed.scopes_of(rows)
    doubt.answer_by_allowing("yes", scopes)
    yield doubt


def _last_row_if_a_sum(feed: _Feed, parts: list[_Stretch]) -> dict[int, _Suspect]:
    """A total that has an id, a shop and no label shows by its sum alone.

    That takes all the parts of a drop, since a large one is read in pieces.
    """
    ledger, last = feed.ledger, parts[-1]
    drop = feed.drops[last.rows.file]
    at = len(last.rows.fates.rstrip(bytes([_REJECTED]))) - 1
    if at < 0 or not last.rows.cents[at]:
        return {}
    totals = [drop.input["amount_cents"]]
    for column, cents in last.clues.addends.items():
        if cents[at] == last.rows.cents[at]:  # all its money is in this column
            totals.append(sum(sum(part.clues.addends[column]) for part in parts))
    if 2 * last.rows.cents[at] not in totals:
        return {}

    rows = range(parts[0].span.start, last.span[at])
    qtys = [ledger.qty_at(row) for row in rows if ledger.fates[row] != _REJECTED]
    is_plain_order = not last.clues.is_export and last.rows.qtys[at] != sum(qtys)
    is_in_a_total = drop.parts[-1].are_totals and drop.parts[-1].lines[-1] > last.rows.lines[at]
    if len(qtys) < _MIN_ROWS_IN_TOTAL or is_plain_order or is_in_a_total:
        return {}
    return {last.span[at]: _Suspect(f"is the sum of the {len(qtys):,} above it")}


def _leaving_out(feed: _Feed, marks: dict[int, _Mark | None]) -> dict[str, Any]:
    """Options that leave each row out: by its mark, by an id of its own, or by id and amount."""
    ledger, plan = feed.ledger, feed.plan
    order_id, amount = (_in_formula(plan.roles[role]) for role in ("order_id", "amount"))
    repeats = [rows for rows in ledger.same_ids if not marks.keys().isdisjoint(rows)]
    shared = {ledger.id_at(row) for rows in repeats for row in rows if row not in marks}
    is_money_the_amount = len(plan.addends) == 1 and not plan.params["unit_price"]
    excluded = []
    tests: list[str] = []
    for row, mark in marks.items():
        its_id = ledger.id_at(row)
        if mark:
            excluded.append(mark)
        elif its_id not in shared and ledger.place_of(row) not in its_id:  # a {row} will recur
            excluded.append(_Mark(plan.roles["order_id"], its_id))
        elif not is_money_the_amount or len(tests) == _MAX_TESTS_IN_ANSWER:
            return {}
        else:
            number = plan.money(ledger.cents[row]).replace(",", "")
            tests.append(f"not ({order_id} == {_text_in_formula(its_id)} and {amount} == {number})")
    exclude = defaultdict(list)
    for mark in _distinct(excluded):
        exclude[mark.column].append(mark.text)
    return {key: value for key, value in [("exclude", exclude), ("where", tests)] if value}


# ---- What the money is ---------------------------------------------------------------------------


def _unit_price(feed: _Feed) -> Iterator[_Doubt]:
    ledger, plan = feed.ledger, feed.plan
    column = plan.money_columns[0]
    words = _words_of(column)
    if feed.is_given("unit_price") or any(plan.is_qty(name) for name in plan.amount.summed):
        return
    if not re.search(_PRICE_NAME, words) or re.search(_TOTAL_NAME, words):
        return
    rows = [row for part in feed.exports for row in part.span if ledger.qtys[row] != 1]
    rows = [row for row in rows if ledger.cents[row] and ledger.fates[row] != _REJECTED]
    if rows:
        seen = f"the amount is called {column}, and here the qty is {ledger.qtys[rows[0]]:,}"
        doubt = feed.doubt("unit_price", rows, seen, "What is it the price of?", column)
        doubt.lapses_if_alike = True
        doubt.answer("one unit", unit_price=True)
        doubt.answer("the whole row", unit_price=False)
        yield doubt


def _double_negatives(feed: _Feed) -> Iterator[_Doubt]:
    amounts = feed.addend(feed.plan.roles["amount"])

    def is_ever_taken_off(rows: _Rows, figures: Sequence[int]) -> bool:
        """Off a sale. A refund has its signs the other way round, and so shows nothing."""
        return any(
            cents < 0 <= amount for cents, amount in zip(figures, amounts[rows], strict=True)
        )

    for column in feed.plan.params["subtract"]:
        addend = feed.addend(column)
        if feed.plan.computes(column) or any(is_ever_taken_off(*one) for one in addend.items()):
            continue
        rows = []
        for part in feed.parts:
            figures = zip(part.span, addend[part.rows], strict=True)
            rows += feed.ledger.counted(row for row, cents in figures if cents > 0)
        if rows:
            seen = f"in sales, {column} is negative and never positive, so subtracting it adds"
            doubt = feed.doubt("double_negative", rows, seen, "Is that meant?", column)
            doubt.answer("no, it is to be taken off", let=_remaking(column, "-@@"))
            doubt.answer_by_allowing("yes", [column])
            yield doubt


class _Currencies:
    """Counted rows in several currencies: within one column, or under several headings."""

    def __init__(self, feed: _Feed) -> None:
        self.feed = feed
        self.plans = _distinct(feed.plan.for_drop(file) for file in feed.drops)

    @staticmethod
    def columns_in(parts: list[_Stretch]) -> list[str]:
        return _distinct_columns(name for part in parts for name in part.clues.currencies)

    def doubts(self) -> Iterator[_Doubt]:
        for column in self.columns_in(self.feed.parts):
            if not all(_column_among(column, plan.params["only"]) for plan in self.plans):
                yield from self._within(column)
        yield from self._under_several_headings()

    def _converted(self, column: str) -> set[str]:
        """Those that a formula for the amount names. The others are still taken for one money."""
        if all(_column_among(column, plan.amount.columns) for plan in self.plans):
            return {_fold(text) for plan in self.plans for text in plan.amount.texts}
        return set()

    def _within(self, column: str) -> Iterator[_Doubt]:
        feed, ledger = self.feed, self.feed.ledger
        values = feed.values_of(column)
        values.pop("", None)
        converted = self._converted(column)
        unconverted = [key for key in values if key not in converted]
        if len(unconverted) < 2:
            return
        groups = feed.rows_by_value(column, unconverted).items()
        counted = {values[key]: ledger.counted(rows) for key, rows in groups}
        names = sorted(filter(counted.get, counted), key=lambda name: -len(counted[name]))
        if len({_currency_code(name) for name in names}) < 2:
            return

        sums = [
            f"{_quote(name)} {feed.plan.money(ledger.cents_in(counted[name]))}" for name in names
        ]
        seen = f"counted rows have several currencies in {column}: {', '.join(sums[:20])}"
        rarer = [row for name in names[1:] for row in counted[name]]
        doubt = feed.doubt("mixed_currency", rarer, seen, "Which count?", column)
        for name in names[: _MAX_ANSWERS - 1]:
            kept = [name, *(values[key] for key in values if key in converted)]
            doubt.answer(f"only {' and '.join(kept)}", only={column: kept})
        doubt.answer_by_allowing("all, as one money", [f"{column}={name}" for name in names])
        yield doubt

    def _under_several_headings(self) -> Iterator[_Doubt]:
        """Each drop, or each column of money, may have one currency under a heading of its own."""
        firsts: dict[str, tuple[str, str]] = {}  # by currency: a drop, and its column
        for part in self.feed.parts:
            formats = [name for name in part.clues.currencies if name.endswith("(currency)")]
            others = [name for name in part.clues.currencies if name not in formats]
            for column in others if len(others) == 1 and len(formats) < 2 else formats:
                if currency := self._first_counted(part, column):
                    firsts.setdefault(_currency_code(currency), (part.rows.file, column))
        if len({_column_key(column) for _, column in firsts.values()}) > 1:
            places = [f"{name} in {column} of {file}" for name, (file, column) in firsts.items()]
            seen = f"counted rows have several currencies: {', '.join(places[:20])}"
            doubt = _Doubt(_finding("mixed_currency", "stop", seen), "Is that meant?")
            doubt.answer_by_allowing("yes, they count as one money", sorted(firsts))
            yield doubt

    def _first_counted(self, part: _Stretch, column: str) -> str:
        for at, row in enumerate(part.span):
            cell = part.clues.cells[column].at(at)
            if self.feed.ledger.fates[row] == _COUNTED and cell.strip():
                return cell
        return ""


def _unit(feed: _Feed) -> Iterator[_Doubt]:
    plan = feed.plan
    why = None if feed.is_given("decimals") else _why_no_cents(feed)
    rows = feed.with_fate(_COUNTED, feed.parts) if why else []
    amounts = {feed.ledger.cents[row] for row in rows}
    if any(amounts) and not any(cents % 10 ** plan.params["decimals"] for cents in amounts):
        seen = f"{why}, and all amounts are whole"
        doubt = feed.doubt("unit", rows, seen, "What is 1 in the file?", plan.money_columns[0])
        doubt.answer("1 in amount_cents", decimals=0)
        doubt.answer("100 in amount_cents", decimals=2)
        yield doubt


def _why_no_cents(feed: _Feed) -> str | None:
    plan = feed.plan
    column = plan.money_columns[0]
    field = plan.field_of(column)
    currencies = [field.get("unit", "")] if field else []
    if feed.exports:
        if re.search(_CENTS_NAME, _words_of(column)) and not plan.computes(plan.roles["amount"]):
            return f"the amount is called {column}"
        currencies += [_words_of(column), plan.params["currency_sign"] or ""]
    for name in _Currencies.columns_in(feed.exports):
        values = feed.values_of(name, feed.exports)
        if any(re.search(_WHOLE_CURRENCY, value) for value in values):
            groups = feed.rows_by_value(name, values, feed.exports).items()
            currencies += [values[key] for key, rows in groups if feed.ledger.counted(rows)]
    for currency in currencies:
        match = re.search(_WHOLE_CURRENCY, currency)
        if match:
            return f"{match[0].upper()} has no minor unit"
    return None


def _drops_in_cents(feed: _Feed) -> Iterator[_Doubt]:
    def median_size(parts: list[_Stretch]) -> int:
        """Of a sample of the amounts that are not 0."""
        samples = (part.rows.cents[:: 1 + len(part.span) // 200] for part in parts)
        sizes = sorted(abs(cents) for sample in samples for cents in sample if cents)
        return sizes[len(sizes) // 2] if sizes else 0

    marked = [part for part in feed.parts if part.clues.has_decimal_marks]
    files = {part.rows.file for part in marked}
    unmarked = [part for part in feed.parts if part.rows.file not in files]
    usual = median_size(marked) if unmarked else 0
    for file, parts in _group_by(lambda part: part.rows.file, unmarked if usual else []).items():
        plan = feed.plan.for_drop(file)
        size = median_size(parts)
        is_settled = "decimals" in plan.own_keys or feed.allows("unit", feed.hash_of(file), [file])
        if 40 * usual <= size <= 300 * usual and not is_settled:
            seen = (
                f"its amounts have no decimal marks and a median of {plan.money(size)}, against "
                f"{plan.money(usual)} in the other drops"
            )
            asked = "Are they in cents? If so, give this drop a [[source]] with decimals = 0"
            rows = [row for part in parts for row in part.span]
            doubt = feed.doubt("unit", rows, seen, asked, plan.money_columns[0])
            doubt.answer_by_allowing("no", [feed.hash_of(file)])
            yield doubt


def _shops_in_other_unit(feed: _Feed) -> Iterator[_Doubt]:
    ledger = feed.ledger
    found: list[tuple[_Breach, list[int]]] = []
    for file, drop in feed.drops.items():
        if drop.odd_shops and not feed.allows("shop_unit", feed.hash_of(file), [file]):
            counted = {ledger.line_at(row): row for row in ledger.counted(ledger.spans[file])}
            for breach in drop.odd_shops:
                own = [counted[line] for line in breach.lines if line in counted]
                if own:
                    found.append((breach, own))
    if not found:
        return
    first, _ = min(found, key=lambda pair: min(pair[1]))  # the finding gives its place
    seen = f"{first.column} {first.cause}"
    if len(found) > 1:
        seen += f", with {_plural(len(found) - 1, 'more such case')}"
    asked = "Is the unit the same? The contract's median or on_change can say so for every night"
    rows = [row for _, own in found for row in own]
    doubt = feed.doubt("shop_unit", rows, seen, asked, first.column)
    doubt.answer_by_allowing("yes", feed.scopes_of(rows))
    yield doubt


# ---- Which day a row is on -----------------------------------------------------------------------


def _mixed_zones(feed: _Feed) -> Iterator[_Doubt]:
    offsets = sorted({one for part in feed.parts for one in part.clues.offsets if one is not None})
    if offsets and offsets[-1] - offsets[0] > 60 and not feed.is_given("timezone"):
        zones = [_Zone.name_of_offset(minutes) for minutes in offsets]
        seen = f"the times have the offsets {', '.join(zones)}"
        finding = _finding("mixed_zones", "stop", seen, column=feed.plan.roles["date"])
        doubt = _Doubt(finding, "Whose days count?")
        doubt.lapses_if_alike = True
        for zone in _distinct(zones[:3] + zones[-2:]):
            doubt.answer(f"those at {zone}", timezone=zone)
        doubt.answer_by_allowing("each time's own, as written", zones)
        yield doubt


def _unused_zone(feed: _Feed) -> Iterator[_Doubt]:
    plan, zone = feed.plan, feed.plan.params["timezone"]
    offsets = {offset for part in feed.parts for offset in part.clues.offsets}
    if offsets != {None} or not zone or not plan.period:
        return
    first, last = plan.period
    days = {day for part in feed.parts for day in part.clues.days}
    if days & {first - 1, first, last, last + 1}:  # no zone moves another across an end
        seen = f"no time has an offset, so --timezone {zone} moves none"
        finding = _finding("timezone_unused", "stop", seen, column=plan.roles["date"])
        doubt = _Doubt(finding, "In which zone are they written? --source-timezone takes any")
        for source_zone in _distinct([zone, "UTC"]):
            doubt.answer(source_zone, source_timezone=source_zone)
        yield doubt


def _empty_days(feed: _Feed) -> Iterator[_Doubt]:
    plan = feed.plan
    if plan.period:
        today = _Calendar(zone=plan.params["timezone"]).read(_now())
        so_far = _Days(plan.period.first, min(plan.period.last, today))
        gaps = so_far.describe_those_without(day for part in feed.parts for day in part.clues.days)
        if gaps:
            cause = f"no row falls on {gaps}"
            yield _Doubt(_finding("empty_days", "note", cause, column=plan.roles["date"]))


# ---- Whether all of it was read ------------------------------------------------------------------


def _unread_files(feed: _Feed) -> Iterator[_Doubt]:
    found = _UnreadFiles(feed.batch).patterns()
    names = [name for name in found if not feed.allows("unread_file", name)] or list(found)
    if not names:
        return
    paths = [feed.batch.unread[name] for name in names]
    seen = f"{_quote_list(names)} may hold orders, and would not be read"
    doubt = _Doubt(_finding("unread_file", "stop", seen) | {"file": paths[0]}, "Is that meant?")
    usual = sorted({f"*{_suffix_of(file)}" for file in feed.drops if _is_drop_name(file)})
    if all(os.path.isfile(path) or _classify(path) == "folder" for path in paths):
        more = [glob for name in names for glob in found[name]]
        doubt.answer("no, they are drops too", glob=_distinct(usual + more))
        doubt.lapses_if_alike = True
    if len(names) > 3 and usual:
        doubt.answer("yes", glob=usual)
    else:
        doubt.answer_by_allowing("yes", names)
    yield doubt


def _damaged_rows(feed: _Feed) -> Iterator[_Doubt]:
    ledger = feed.ledger
    rounded = {part.span[at] for part in feed.parts for at in part.clues.rounded_ids}
    groups = ledger.duplicates if rounded else []
    colliding = _group_by(ledger.file_at, sorted(rounded.intersection(chain(*groups))))
    for file, drop in feed.drops.items():
        signs = list(drop.damage)
        if rows := colliding.get(file):
            seen = (
                f"the id {ledger.id_at(rows[0])} looks rounded by a spreadsheet, and rows share it"
            )
            column = feed.plan.roles["order_id"]
            signs.append(ledger.finding("damaged_rows", "stop", rows, seen, column))
        if signs:
            seen = "; ".join(sign["message"] for sign in signs[:5])
            asked = "Is the file sound as it is read? If not, have it exported again"
            doubt = _Doubt(signs[0] | {"message": seen}, asked)
            doubt.answer_by_allowing("yes", [feed.hash_of(file)])
            yield doubt


# ---- Whether a sum of kept runs is whole ---------------------------------------------------------


def _missing_nights(feed: _Feed) -> Iterator[_Doubt]:
    kept = feed.batch.kept

    def doubt_about(kind: str, seen: str, run_ids: list[str]) -> _Doubt:
        doubt = _Doubt(_finding(kind, "stop", seen), "Is the total to go without?")
        doubt.answer_by_allowing("yes", _few_scopes(run_ids))
        return doubt

    for night, lacking in kept.refused.items():
        seen = (
            f"the night of {night.kept_at} was refused ({', '.join(night.line['refused'])}), and "
            f"the total lacks {_newest_drops(lacking)}. `{night.command_to_rerun(kept.withdrawn)}` "
            f"runs it again, and a drop's hash in {_WITHDRAWN} dismisses that drop"
        )
        yield doubt_about("refused_night", seen, [night.run_id])
    if kept.gone:
        seen = f"{'; '.join(islice(kept.gone.values(), 5))} ({_plural(len(kept.gone), 'such run')})"
        yield doubt_about("run_gone", seen, list(kept.gone))


def _other_readings(feed: _Feed) -> Iterator[_Doubt]:
    """Some options hold for a whole sum, though its nights may have differed in them."""
    params: _Json = feed.plan.params
    for key in ("decimals", "duplicates", "key"):
        nights = feed.batch.kept.nights_by_value(key)
        lost = [value for value in nights if value not in _as_list(params[key])]
        if not lost or key in feed.batch.options.given:
            continue
        uses = [f"--{key} {value} on {_quote_list(days, 3)}" for value, days in nights.items()]
        seen = f"some nights were not summed as the newest: {'; '.join(uses)}"
        doubt = _Doubt(_finding("read_otherwise", "stop", seen), "Which holds for all?")
        doubt.lapses_if_alike = key != "decimals"
        if key == "key":
            doubt.answer("every key", key=lost)
            doubt.answer_by_allowing("the newest night's", [f"key={column}" for column in lost])
        else:
            for value, days in nights.items():
                doubt.answer(f"as on {days[-1]}", **{key: value})
        if key == "decimals":
            scope = "decimals=" + ",".join(str(value) for value in sorted(nights))
            doubt.answer_by_allowing("none: each night's amount_cents stand", [scope])
        yield doubt


class _Versions:
    """Kept drops of one name are taken for different nights. But one may replace another."""

    def __init__(self, feed: _Feed) -> None:
        self.feed = feed
        self.ledger = feed.ledger
        self.kept = feed.batch.kept_by_name

    def doubts(self) -> Iterator[_Doubt]:
        if not self.kept:
            return
        resent: dict[str, str] = {}
        for versions in _group_by(lambda file: self.kept[file].name, self.kept).values():
            if len(versions) > 1:
                resent.update(self._find_resent(versions))
        contested = self._find_contested()
        pairs = [*resent.items(), *contested]
        returned = {new: old for old, new in pairs if self._came_back(new, old)}
        yield from self._ask_which_holds("resent", resent, "has most of the orders of")
        seen = "was kept before, and has come back after it was replaced by"
        yield from self._ask_which_holds("came_back", returned, seen)
        yield from self._ask_about_order(contested)

    def _came_back(self, file: str, after: str) -> bool:
        """Whether a version that counts as the later one was first kept before the other."""
        is_version = self.kept[file].name == self.kept[after].name
        return is_version and self.kept[file].place < self.kept[after].place

    def _orders_in(self, rows: _Rows) -> Iterable[Any]:
        if self.feed.plan.for_drop(rows.file).fills_with("{row}"):
            return zip(rows.lines, rows.shops.unpack(), rows.cents, strict=True)
        columns: list[Iterable[Any]] = [
            rows.ids.unpack(),
            rows.keys.unpack() if rows.keys else repeat(""),
        ]
        if self.feed.plan.params["duplicates"] == "sum":  # a night of fees is no resend
            columns.append(cents < 0 for cents in rows.cents)
        return zip(*columns, strict=False)

    def _marks(self, file: str) -> list[Any]:
        """Equal for equal orders, and quicker to get."""
        has_ids = not self.feed.plan.for_drop(file).fills_with("{row}")
        return self.ledger.join(attrgetter("id_hashes") if has_ids else self._orders_in, file)

    def _find_resent(self, versions: list[str]) -> Iterator[tuple[str, str]]:
        """Each version that matters, with the first later one that has most of its orders.

        A sample of each version spares most pairs the comparison.
        """
        samples = {}
        for file in versions:
            step = 1 + len(self.ledger.spans[file]) // 200
            samples[file] = set(self._marks(file)[::step])
        sampled = set(chain(*samples.values()))
        present = {file: sampled.intersection(self._marks(file)) for file in versions}

        for place, old in enumerate(versions, 1):
            still_counts = self.ledger.by_fate(old)["counted"]["rows"]
            for new in versions[place:]:
                is_likely = 3 * len(samples[old] & present[new]) > len(samples[old])
                matters = is_likely and (still_counts or self._came_back(new, old))
                if matters and self._has_most_orders(new, old):
                    yield old, new
                    break

    def _has_most_orders(self, file: str, of: str) -> bool:
        orders = set(self.ledger.join(self._orders_in, of))
        shared = orders.intersection(self.ledger.join(self._orders_in, file))
        return 2 * len(shared) > len(orders)

    def _find_contested(self) -> list[tuple[str, str]]:
        """The pairs of kept drops whose order decides what some order adds."""
        rivals = _Rivals(self.ledger)
        in_doubt = {
            (earlier, later)
            for earlier, later in rivals.pairs
            if earlier != later and earlier in self.kept and later in self.kept
            if self._came_back(later, earlier) or not self._is_order_logged(earlier, later)
        }
        return _distinct(rivals.contested(in_doubt).values())

    def _is_order_logged(self, earlier: str, later: str) -> bool:
        one, other = self.kept[earlier].night, self.kept[later].night
        if one is other:
            return True
        is_a_tie = one.kept_at == other.kept_at and not (one.source and other.source)
        return one.store.is_log_whole and other.store.is_log_whole and not is_a_tie

    def _ask_which_holds(self, kind: str, others: dict[str, str], seen: str) -> Iterator[_Doubt]:
        """`others` has each version that may not belong, with the one that would stand for it."""
        feed, ledger = self.feed, self.ledger
        if not others:
            return
        rest = _Ledger(feed.plan, [rows for rows in ledger.parts if rows.file not in others])
        if rest.by_shop == ledger.by_shop:
            return
        doubtful, other = next(iter(others.items()))
        subject, target = (other, doubtful) if kind == "resent" else (doubtful, other)
        lines = [f"`{feed.hash_of(one)} replaced by {feed.hash_of(others[one])}`" for one in others]
        cause = (
            f"{seen} {target} ({_plural(len(others), 'such version')}). The total would be "
            f"{feed.plan.money(rest.total_cents())} with these lines in {_WITHDRAWN}: "
            f"{', '.join(lines[:100])}"
        )
        rows = ledger.counted(row for file in others for row in ledger.spans[file])
        finding = _with_size(
            _finding(kind, "stop", cause, subject), len(rows), ledger.cents_in(rows)
        )
        doubt = _Doubt(finding, "Do all versions count?")
        if kind == "resent" and feed.plan.params["duplicates"] == "sum":
            doubt.answer("yes, but of each order only the last version", duplicates="last-drop")
        doubt.answer_by_allowing("yes", _few_scopes([feed.hash_of(file) for file in others]))
        yield doubt

    def _ask_about_order(self, contested: list[tuple[str, str]]) -> Iterator[_Doubt]:
        unlogged = [pair for pair in contested if not self._is_order_logged(*pair)]
        if unlogged:
            earlier, later = unlogged[0]
            seen = (
                f"differs from {earlier} in an order, and the log, which is gone or torn, does not "
                "say which was kept later"
            )
            finding = _finding("unknown_sequence", "stop", seen, later)
            doubt = _Doubt(finding, "Do the times in their manifests hold?")
            hashes = _distinct(self.feed.hash_of(later) for _, later in unlogged)
            doubt.answer_by_allowing("yes", _few_scopes(hashes))
            yield doubt


# Each doubt, in the order of asking, and whether it looks at a whole run or at each source.
_DOUBTS: list[tuple[Callable[[_Feed], Iterator[_Doubt]], Literal["run", "source"]]] = [
    (_missing_nights, "run"),
    (_other_readings, "run"),
    (lambda feed: _Versions(feed).doubts(), "run"),
    (_unread_files, "run"),
    (_damaged_rows, "source"),
    (_suspected_totals, "source"),
    (lambda feed: _Repeats(feed).doubts(), "run"),
    (_ids_of_two_sources, "run"),
    (_drop_order, "run"),
    (lambda feed: _Overlap(feed).doubts(), "run"),
    (_similar_ids, "run"),
    (_repeated_totals, "source"),
    (_firsts_in_two_drops, "source"),
    (_partly_excluded, "source"),
    (_below_min_qty, "source"),
    (_Labels.doubts_in, "source"),
    (lambda feed: _RefundColumns(feed).doubts(), "source"),
    (_dates_of_cancellation, "source"),
    (_returns_with_positive_money, "source"),
    (_misspelt_values, "source"),
    (_unit_price, "source"),
    (_double_negatives, "source"),
    (lambda feed: _Currencies(feed).doubts(), "run"),
    (_unit, "source"),
    (_drops_in_cents, "run"),
    (_shops_in_other_unit, "run"),
    (_mixed_zones, "run"),
    (_unused_zone, "source"),
    (_empty_days, "run"),
]


# ==== 20. Explanations ============================================================================
#
# Someone asks where a number came from, or why it changed. In comes a stored run, or two. Out go
# the rows behind the number, its parts by a column, or the difference split into three causes.
#
#     old 100.00   + code 0.00   + inputs 30.00   + params -5.00   = new 125.00
#
# The hard part is that drops, options and code may all have changed at once. So the way from the
# old run to the new is walked in builds that each change one thing, and the steps add up.

# ---- What trace is asked -------------------------------------------------------------------------

_NARROWING_FLAGS = ("shop", "report")
_HISTORY_FLAGS = ("shop", "reads", "period", "timezone")
# Each question, and what else it takes. The first that is asked decides.
_QUERIES = {
    "reconcile": (*_NARROWING_FLAGS, "by", "match", "lag", *_READING_FLAGS, *_OPTIONS),
    "openlineage": (),
    **dict.fromkeys(["against", "expect", "order", "by"], _NARROWING_FLAGS),
}


class _Query(NamedTuple):
    """None, or False for a switch, stands for what was not given."""

    shop: str | None
    order: str | None
    by: str | None
    against: str | None
    reconcile: list[str] | None
    match: str | None
    lag: int | None
    expect: str | None
    reads: str | None
    openlineage: bool
    drops: str | None
    report: str | None
    all: bool
    options: dict[str, Any]

    def given(self) -> dict[str, Any]:
        flags = {
            key: value
            for key, value in self._asdict().items()
            if value is not None and value is not False
        }
        del flags["options"]
        return flags | self.options

    def check_shop(self, shops: set[str]) -> None:
        if self.shop is not None and self.shop not in shops:
            others = _quote_list(sorted(shops), 20) or "none"
            raise _data_error(
                "unknown_shop", f"there is no shop {_quote(self.shop)}; there are {others}"
            )

    def check(self, about_history: bool) -> None:
        given = self.given()
        if self.match is not None and self.by == "date":
            raise _usage_error("--match finds ids, so it does not go with --by date")
        if self.lag is not None and (self.by not in ("date", "amount") or self.match):
            raise _usage_error(
                "--lag goes with --reconcile and --by date or --by amount, not with ids"
            )
        asked = next((key for key in _QUERIES if key in given), None)
        takes = _QUERIES[asked] if asked else _NARROWING_FLAGS
        allowed = _HISTORY_FLAGS if about_history else (asked, "drops", *takes)
        for key in given:
            if key in allowed or key == "all":
                continue
            if about_history:
                why = "takes one run; name it as DIR/<run_id>, or by its start"
            elif key == "reads":
                why = "picks runs, so it takes a folder of kept runs"
            elif asked and key in (*_QUERIES, *_NARROWING_FLAGS):
                why = f"does not go with {_FLAGS[asked].name}; ask one question at a time"
            else:
                why = "goes with --reconcile; an output is traced under its recorded options"
            raise _usage_error(f"{_FLAGS[key].name} {why}")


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


class _Trace:
    """The rows behind a run's total, one shop's, or one order's."""

    def __init__(self, run: _Run, query: _Query) -> None:
        self.run = run
        self.query = query
        self.result, self.findings = run.rebuild(query.drops, "none" if query.by is None else "all")
        self.ledger = self.result.ledger
        self.is_whole = query.shop is None and query.order is None
        query.check_shop(self.ledger.all_shops)
        self.rows = self._select_rows()

    def report(self) -> _TraceReport:
        query, manifest = self.query, self.run.manifest
        report = _TraceReport(
            ok=True,
            findings=self.findings,
            run_id=self.run.id,
            created_at=manifest["created_at"],
            code_sha256=manifest["code_sha256"],
            params=self.run.params,
            shop=query.shop,
            totals=self._totals(),
            inputs=[],
            rows=[],
        )
        by_file = _rows_by(self.ledger.files, self.rows)
        for drop in self.result.drops:
            report["inputs"].append(self._share(drop, by_file.get(drop.name, [])))
            report["rows"] += self._describe(drop, by_file.get(drop.name, []))
        if self.is_whole:
            report["ledger"] = self.ledger.by_fate()
        if query.order is not None:
            report["order_id"] = query.order
        if query.by is not None:
            report["groups"] = list(self._group(query.by))
        if query.openlineage:
            report["events"] = _OpenLineage(self.run, self.result).events()
        return report

    def _select_rows(self) -> list[int]:
        """An order's or a shop's rows or, for neither, the rejected ones. A report can have all."""
        query, ledger = self.query, self.ledger
        if query.order is not None:
            in_any_shop = _indexes_of({query.order} - {""}, ledger.ids())
            rows = [row for row in in_any_shop if query.shop in (None, ledger.shop_at(row))]
            if not rows:
                raise _data_error("unknown_order", f"no row has the order {_quote(query.order)}")
            return rows
        if query.shop is not None:
            return list(_indexes_of({query.shop}, ledger.shops))
        if query.all and query.report:
            return list(range(len(ledger.fates)))
        return _places_of(_REJECTED, ledger.fates)

    def _totals(self) -> _Totals:
        ledger, shop = self.ledger, self.query.shop
        if self.query.order is not None:
            rows = ledger.counted(self.rows)
            qty = sum(ledger.qtys[row] for row in rows)
            return _Totals(
                orders=ledger.count_orders_among(rows), qty=qty, amount_cents=ledger.cents_in(rows)
            )
        if shop is not None:
            return ledger.by_shop.get(shop, _Totals(orders=0, qty=0, amount_cents=0))
        qty = sum(totals["qty"] for totals in ledger.by_shop.values())
        return _Totals(orders=ledger.count_orders(), qty=qty, amount_cents=ledger.total_cents())

    def _share(self, drop: _Drop, rows: list[int]) -> _DropShare:
        counted = self.ledger.counted(rows)
        share = _DropShare(
            name=drop.name,
            sha256=drop.input["sha256"],
            rows=len(counted),
            amount_cents=self.ledger.cents_in(counted),
        )
        if self.is_whole:
            share["ledger"] = fates = self.ledger.by_fate(drop.name)
            share["rows"] = fates["counted"]["rows"]
            share["amount_cents"] = fates["counted"]["amount_cents"]
        kept_at = self.run.manifest["context"].get("kept_at", {})
        if drop.name in kept_at:
            share["kept_at"] = kept_at[drop.name]
        return share

    def _describe(self, drop: _Drop, rows: list[int]) -> list[_Row]:
        """Where --let makes the amount, each row also shows the cells behind it."""
        described = sorted((self.ledger.row(row) for row in rows), key=itemgetter("line"))
        plan = self.result.plan.for_drop(drop.name)
        if rows and any(plan.computes(column) for column in plan.addends):
            table = self.result.table_of(drop)
            columns = {name: table.column(name) for name in plan.amount.columns}
            for row in [row for row in described if row["fate"] != "rejected"]:
                at = bisect_left(table.lines, row["line"])
                row["cells"] = {name: _clean_text(cells[at]) for name, cells in columns.items()}
        return described

    def _group(self, by: str) -> Iterator[_Group]:
        ledger = self.ledger
        rows = ledger.counted(None if self.is_whole else self.rows)
        for column in ledger.cells.columns if by == "*" else [by]:
            labels = ledger.cells.labels(column) if by == "*" else ledger.cells.labels_by(by)
            if by == "*" and not 2 <= len({labels[row] for row in rows}) <= _MAX_VALUES_SHOWN:
                continue
            sums = ledger.sums_by(labels, rows)
            for value in sorted(sums) if by == "date" else sums:
                yield _Group(column=column, value=value, **sums[value])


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


class _Comparison:
    """Under today's code: the old run, the new drops under the old options, and the new run."""

    def __init__(self, old: _Run, new: _Run, query: _Query) -> None:
        self.old = old
        self.new = new
        self.query = query
        if old.params["decimals"] != new.params["decimals"]:
            raise self._incomparable("their money is in different units", [])
        # --drops says where the new run's drops are, and so where the old one's may be too.
        folder = old.drops_folder
        has_moved_along = not os.path.isdir(folder) or _is_same_path(folder, new.drops_folder)
        old_files, old_findings = old.recorded_files(query.drops if has_moved_along else None)
        new_files, new_findings = new.recorded_files(query.drops)
        self.findings = _without_repeats(old_findings + new_findings)

        self.before = _build(old_files, old.plan)
        _raise_if_stopped(self.before.findings)
        self.between = self.before if new_files == old_files else self._as_before(new_files)
        is_alike = new.params == self.between.plan.params
        self.after = self.between if is_alike else _build(new_files, new.plan)
        _raise_if_stopped(self.after.findings)

    def _as_before(self, files: list[_DropFile]) -> _Result:
        """The old options say nothing of a source that has come since, so that keeps its own."""
        old, new = self.old.params, self.new.plan
        result = _build(files, self.old.plan)
        if result.errors and (old["sources"] or new.sources):
            added = [
                {"files": [_Glob.escape(name)], **_Sources.between(old, new.for_drop(name).params)}
                for name in _distinct(str(error["file"]) for error in result.errors)
            ]
            result = _build(files, _Plan(old | {"sources": added + old["sources"]}))
        if result.errors:
            why = "the new drops cannot be read under the old options"
            raise self._incomparable(why, _stops(result.findings))
        return result

    def _incomparable(self, why: str, findings: list[Finding]) -> LineageError:
        changes = _describe_option_changes(self.old.params, self.new.params)
        cause = f"these runs cannot be compared: {why} ({changes})"
        return LineageError([*findings, _finding("incomparable", "stop", cause)], exit_code=2)

    def report(self) -> _Difference:
        shop = self.query.shop
        old_amounts, new_amounts = self.old.amounts(self.before), self.new.amounts(self.after)
        if old_amounts is None or new_amounts is None:
            cause = "an output changed while this command was reading it; try again"
            raise _data_error("output_edited", cause)
        ledgers = [self.before.ledger, self.between.ledger, self.after.ledger]
        shops = {name for ledger in ledgers for name in ledger.all_shops}
        self.query.check_shop({*old_amounts, *new_amounts, *shops})

        old_total, new_total = _money_of(shop, old_amounts), _money_of(shop, new_amounts)
        before, between, after = (_money_of(shop, ledger.amounts()) for ledger in ledgers)
        return _Difference(
            ok=True,
            findings=self.findings,
            shop=shop,
            old=self._describe(self.old, old_total),
            new=self._describe(self.new, new_total),
            delta_cents=new_total - old_total,
            causes={
                "code": (before - old_total) + (new_total - after),
                "inputs": between - before,
                "params": after - between,
            },
            shops=_shop_changes(old_amounts, new_amounts, shop),
            orders=_largest_first(list(self._changed_orders()), then_by="order_id"),
        )

    @staticmethod
    def _describe(run: _Run, cents: int) -> _ComparedRun:
        inputs = _named_hashes(run.manifest["inputs"])
        return _ComparedRun(run_id=run.id, params=run.params, inputs=inputs, amount_cents=cents)

    def _changed_orders(self) -> Iterator[_OrderChange]:
        """Those whose counted money the new drops change in some shop."""
        old, new, shop = self.before.ledger, self.between.ledger, self.query.shop
        hashes = self._id_hashes_in_changed_drops()
        old_orders, new_orders = self._orders(old, hashes), self._orders(new, hashes)
        for order_id in old_orders | new_orders:
            old_rows, new_rows = old_orders.get(order_id, []), new_orders.get(order_id, [])
            moves: Counter[str] = Counter()
            for row in old.counted(old_rows):
                moves[old.shops[row]] -= old.cents[row]
            for row in new.counted(new_rows):
                moves[new.shops[row]] += new.cents[row]
            if any(cents for name, cents in moves.items() if shop in (None, name)):
                yield _OrderChange(
                    order_id=order_id,
                    delta_cents=_money_of(shop, moves),
                    before=[old.row(row) for row in old_rows],
                    after=[new.row(row) for row in new_rows],
                )

    @staticmethod
    def _orders(ledger: _Ledger, hashes: set[int]) -> dict[str, list[int]]:
        rows = _indexes_of(hashes, chain.from_iterable(part.id_hashes for part in ledger.parts))
        return _group_by(ledger.id_at, (row for row in rows if ledger.fates[row] != _REJECTED))

    def _id_hashes_in_changed_drops(self) -> set[int]:
        """An order that is only in drops that both runs share, in the same order, cannot differ."""
        plan = self.between.plan

        def identify(drop: _Drop) -> tuple[str, str]:
            name_matters = plan.sources or plan.fills_with(*_NAMING_WORDS)
            return drop.input["sha256"], drop.name if name_matters else ""

        old = [identify(drop) for drop in self.before.drops]
        new = [identify(drop) for drop in self.between.drops]
        shared = set(old) & set(new)
        if [drop for drop in old if drop in shared] != [drop for drop in new if drop in shared]:
            shared = set()
        changed = [
            one for one in self.before.drops + self.between.drops if identify(one) not in shared
        ]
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


class _OpenLineage:
    def __init__(self, run: _Run, result: _Result) -> None:
        self.run = run
        self.result = result
        self.inputs = [
            self._dataset(_resolve_name(run.drops_folder, entry["name"]), entry, "input")
            for entry in result.inputs
        ]

    def events(self) -> list[dict[str, Any]]:
        import uuid

        run, manifest = self.run, self.run.manifest
        settings = {"run_id": run.id, "code_sha256": manifest["code_sha256"], **run.params}
        parameters = [
            {"key": key, "value": value if isinstance(value, str) else _json_text(value)}
            for key, value in settings.items()
        ]
        outputs = [self._output(), *map(self._conformed, run.written_files[1:])]
        urn = f"urn:lineage-py:run:{run.id}:{manifest['created_at']}:{outputs[0]['name']!a}"
        event = {
            "eventTime": manifest["created_at"],
            "producer": _PRODUCER,
            "schemaURL": "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent",
            "run": {
                "runId": str(uuid.uuid5(uuid.NAMESPACE_URL, urn)),
                "facets": self._facet("executionParameters", parameters=parameters),
            },
            "job": {"namespace": "lineage.py", "name": manifest["output"]["name"]},
            "inputs": self.inputs,
            "outputs": outputs,
        }
        return [{"eventType": state, **event} for state in ("START", "COMPLETE")]

    def _output(self) -> _Json:
        entry = _describe_output("", self.result.output, len(self.result.ledger.by_shop))
        dataset = self._dataset(self.run.output_path, entry, "output")
        types = dict.fromkeys(_OUTPUT_COLUMNS, "integer") | {"shop": "string"}
        schema = [{"name": name, "type": kind} for name, kind in types.items()]
        fields = {name: {"inputFields": self._input_fields(name)} for name in types}
        dataset["facets"] |= self._facet("schema", fields=schema)
        filters = self._input_fields(_EVERY_ROW)
        dataset["facets"] |= self._facet("columnLineage", fields=fields, dataset=filters)
        return dataset

    def _conformed(self, entry: _Output) -> _Json:
        dataset = self._dataset(self.run.path_of(entry["name"]), entry, "output")
        schema = [self._schema_field(one) for one in _contract_fields(self.run.params["contract"])]
        fields = {}
        for name in [field["name"] for field in schema]:
            fields[name] = {
                "inputFields": self._input_fields(name, [_Edge(name, name, "TRANSFORMATION")])
            }
        dataset["facets"] |= self._facet("schema", fields=schema)
        dataset["facets"] |= self._facet("columnLineage", fields=fields)
        return dataset

    def _input_fields(self, output: str, edges: Sequence[_Edge] = ()) -> list[_Json]:
        """Each drop's columns that feed an output, by default as its plan declares."""
        fields: list[_Json] = []
        for dataset, drop in zip(self.inputs, self.result.drops, strict=True):
            ways = defaultdict(list)
            for edge in edges or self.result.plan.for_drop(drop.name).edges:
                is_direct = edge.how in ("IDENTITY", "TRANSFORMATION", "AGGREGATION")
                if edge.output == output:
                    ways[edge.input].append(
                        {"type": "DIRECT" if is_direct else "INDIRECT", "subtype": edge.how}
                    )
            place = {"namespace": "file", "name": dataset["name"]}
            for column in sorted(ways):
                for name in drop.names_in_file[column]:
                    fields.append({**place, "field": name, "transformations": ways[column]})
        return fields

    def _schema_field(self, field: _Field) -> _Json:
        described = {"name": field["name"], "type": _field_type(field).removesuffix("_ntz")}
        parts = [self._schema_field(part) for part in field.get("fields", [])]
        return {**described, "fields": parts} if parts else described

    def _dataset(self, path: str, entry: _Output, side: str) -> dict[str, Any]:
        statistics = {"rowCount": entry["rows"], "size": entry["bytes"], "fileCount": 1}
        return {
            "namespace": "file",
            "name": _path_to_text(os.path.abspath(path)).replace(os.sep, "/"),
            "facets": self._facet("version", datasetVersion=entry["sha256"]),
            f"{side}Facets": self._facet(f"{side}Statistics", **statistics),
        }

    @staticmethod
    def _facet(key: str, **content: Any) -> dict[str, Any]:
        version, schema = _FACET_SCHEMAS[key]
        url = f"https://openlineage.io/spec/facets/{version}/{schema}.json#/$defs/{schema}"
        return {key: {"_producer": _PRODUCER, "_schemaURL": url, **content}}


# ==== 21. Experiments =============================================================================
#
# A manifest declares which input columns feed which output columns, but a declaration can be wrong.
# In come drops and a plan. Out goes what was measured: each column is disturbed in turn, the real
# rows and ledger are made again, and the outputs that moved are noted.
#
#     shift the values of `fee`   ->   amount_cents moves   ->   fee feeds amount_cents
#
# The hard part is a column that decides which rows count, since it then moves every output. Such an
# experiment shows only that the column is a filter, and is repeated on the counted rows alone.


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


class _Probe:
    """Holds what the plans declare against what a bench measures, one for each source."""

    def __init__(self, paths: list[str], drops: _Path | None, options: _Json) -> None:
        if _Run.is_named_by(paths):
            if options:
                cause = "an output is probed under its recorded options"
                raise _usage_error(f"{cause}; to try others, name the drops")
            run = _Run.load(paths[0])
            files, self.findings = run.recorded_files(drops)
            self.result = _build(files, run.plan)
        elif drops is not None:
            raise _usage_error("--drops goes with an output; name the drops themselves as PATH")
        else:
            batch = _Batch(paths, _settle_options(options))
            self.findings = batch.findings
            self.result = _build(batch.origins, batch.plan)
        _raise_if_stopped(self.result.findings)
        self.drops = _group_by(lambda drop: self.result.plan.for_drop(drop.name), self.result.drops)

    def report(self, most_rows: int) -> _ProbeReport:
        benches = [_Bench(self.result, plan, own, most_rows) for plan, own in self.drops.items()]
        experiments: dict[_InputAndOutput, str] = {}
        moved: set[_InputAndOutput] = set()
        declared: set[_InputAndOutput] = set()
        for bench in benches:
            bench.run_experiments()
            experiments = bench.experiments | experiments
            moved |= bench.moved
            declared |= {(bench.name_of(edge.input), edge.output) for edge in bench.plan.edges}

        inputs = sorted({name for bench in benches for name in bench.columns})
        undeclared = [list(feed) for feed in sorted(experiments.keys() - declared)]
        unconfirmed = [list(feed) for feed in sorted(declared - experiments.keys())]
        for name, output in undeclared:
            cause = f"{self._claim(name, output)}, but the code does not declare that"
            self.findings.append(_finding("undeclared", "stop", cause, column=name))
        if unconfirmed:
            claims = ", ".join(self._claim(*feed) for feed in unconfirmed)
            cause = f"these rows could not show all that the code declares: {claims}"
            self.findings.append(_finding("unconfirmed", "note", cause))
        return _ProbeReport(
            ok=not undeclared,
            findings=self.findings,
            rows=sum(bench.rows for bench in benches),
            total_rows=sum(bench.total_rows for bench in benches),
            measured={output: _inputs_feeding(experiments, output) for output in _OUTPUT_COLUMNS},
            row_filters=_inputs_feeding(experiments, _EVERY_ROW),
            moves={
                name: [output for output in _OUTPUT_COLUMNS if (name, output) in moved]
                for name in inputs
            },
            evidence=[
                _Effect(input=name, output=output, experiment=experiment)
                for (name, output), experiment in sorted(experiments.items())
            ],
            unused=sorted(set(inputs) - {name for name, _ in experiments}),
            undeclared=undeclared,
            unconfirmed=unconfirmed,
        )

    @staticmethod
    def _claim(name: str, output: str) -> str:
        effect = "decides which rows count" if output == _EVERY_ROW else f"feeds {output}"
        return f"{_quote(name)} {effect}"

    def add_draft(self, report: _ProbeReport) -> None:
        plan, *others = self.drops
        if others:
            raise _usage_error("--draft-contract takes the drops of one source")
        draft = _Draft(self.result, plan, [effect["input"] for effect in report["evidence"]])
        report["contract"] = draft.as_toml(known_columns=report["unused"])
        if draft.left_out:
            report["findings"].append(_finding("rule_left_out", "note", draft.left_out))


_InputAndOutput = tuple[str, str]


class _Outcome(NamedTuple):
    fates: bytearray
    outputs: dict[str, list[Any]]  # each output column, sorted, since rows may change places


class _Bench:
    """Evenly spaced rows of one source's drops, in run order, as they are after the fills."""

    def __init__(self, result: _Result, plan: _Plan, drops: list[_Drop], most_rows: int) -> None:
        self.plan = plan
        self.total_rows = sum(drop.input["rows"] - len(drop.rejected_lines()) for drop in drops)
        self.rows = min(most_rows or self.total_rows, self.total_rows)
        self.names = {_column_key(name): name for name in reversed(plan.needed)}
        self.columns: dict[str, list[str]] = defaultdict(lambda: [_ABSENT] * self.rows)
        self.spans: dict[str, range] = {}  # of each drop's rows
        self.columns_read: set[str] = set()
        self.experiments: dict[_InputAndOutput, str] = {}  # the first that showed each
        self.moved: set[_InputAndOutput] = set()  # through a filter too

        picks = [step * self.total_rows // self.rows for step in range(self.rows)]
        start = 0
        for drop in drops:
            table = result.table_of(drop)
            first, last = bisect_left(picks, start), bisect_left(picks, start + len(table.lines))
            for name in table.names_other_than(plan.needed):
                self.names.setdefault(_column_key(name), name)
            for name in self.names.values():
                cells = table.column(name)
                self.columns[name][first:last] = [cells[pick - start] for pick in picks[first:last]]
            self.spans[table.file] = range(first, last)
            start += len(table.lines)

    def name_of(self, column: str) -> str:
        return self.names[_column_key(column)]

    def run_experiments(self) -> None:
        plain = self._outcome({})
        if not plain or not self.rows:
            return
        self._disturb(self.columns_read, plain)  # a column that is never read can move nothing
        # One shop could never show that a column decides which shops there are.
        if len(plain.outputs["shop"]) == 1 and self.plan.params["duplicates"] != "sum":
            real = self.columns
            for column in self.plan.shop.columns:
                shop = self.name_of(column)
                self.columns = real | {shop: self._distinct_cells()}
                if spread := self._outcome({}):
                    self._disturb(self.columns_read - {shop}, spread, ", with a shop for each row")

    def _disturb(self, names: set[str], before: _Outcome, setting: str = "") -> None:
        """Each column in turn, knowing nothing of its role."""
        for number, name in enumerate(sorted(names), 1):
            _show_progress("probing column", number, len(names))
            cells = self.columns[name]
            for experiment, disturbed in self._disturbances(cells, before):
                fed = self._try(before, name, disturbed, experiment + setting)
                if _EVERY_ROW in fed:
                    rows = zip(before.fates, disturbed, cells, strict=True)
                    if_counted = [new if fate == _COUNTED else old for fate, new, old in rows]
                    self._try(
                        before, name, if_counted, f"{experiment}, in the counted rows{setting}"
                    )

    def _disturbances(self, cells: list[str], before: _Outcome) -> Iterator[tuple[str, list[str]]]:
        counted = _places_of(_COUNTED, before.fates)
        shifted = list(cells)
        for index, next_index in pairwise(counted + counted[:1]):
            shifted[index] = cells[next_index]
        yield "shift the counted rows' values", shifted
        yield "make all equal", [cells[counted[0] if counted else 0]] * len(cells)
        yield "make all distinct", self._distinct_cells()
        yield "push numbers far down", ["-1000000000000"] * len(cells)

        texts = {
            text for term in [*self.plan.made.values(), *self.plan.tests] for text in term.texts
        }
        period = self.plan.params["period"]
        if period:
            texts |= {_TypedDate(period[0]), _TypedDate("0001-01-01")}
        for text in sorted(texts):
            yield f"write in {_quote(text)}", [text] * len(cells)

    def _distinct_cells(self) -> list[str]:
        return [f"{number}000000000" for number in range(1, self.rows + 1)]

    def _try(self, before: _Outcome, name: str, cells: list[str], experiment: str) -> list[str]:
        """Note the outputs that these cells show the column to feed, and return them."""
        after = cells != self.columns[name] and self._outcome({name: cells})
        if not after:
            return []
        fed = [one for one in _OUTPUT_COLUMNS if before.outputs[one] != after.outputs[one]]
        self.moved.update((name, output) for output in fed)
        changes = set(zip(before.fates, after.fates, strict=True))
        if any(fates.count(_COUNTED) == 1 and _SUPERSEDED not in fates for fates in changes):
            fed = [_EVERY_ROW]
        for output in fed:
            self.experiments.setdefault((name, output), experiment)
        return fed

    def _outcome(self, replaced: dict[str, list[str]]) -> _Outcome | None:
        """With these columns in place of the real ones. None if that makes a row bad."""
        parts = []
        for file, span in self.spans.items():
            table = _Table(file, self.names, partial(self._cells, replaced, span), span, {})
            try:
                parts += _Sieve(table, self.plan).parts(_Task())
            except (ValueError, ArithmeticError):  # how an edited rule may refuse a cell
                return None
            if _REJECTED in parts[-1].fates:
                return None
        ledger = _Ledger(self.plan, parts)
        shops: list[Any] = [{"shop": shop, **totals} for shop, totals in ledger.by_shop.items()]
        outputs = {output: sorted(shop[output] for shop in shops) for output in _OUTPUT_COLUMNS}
        return _Outcome(ledger.fates, outputs)

    def _cells(self, replaced: dict[str, list[str]], span: range, key: str) -> list[str]:
        name = self.names[key]
        self.columns_read.add(name)
        return replaced.get(name, self.columns[name])[span.start : span.stop]


# ---- A contract drafted from drops ---------------------------------------------------------------

_MIN_ROWS_FOR_RULES = 20
_MIN_ROWS_PER_ALLOWED_VALUE = 5
_MEDIAN_LEEWAY = 5  # room for an ordinary day, and not for a hundredfold one
_ROW_COUNT_LEEWAY = 10


class _Draft:
    """A contract that some drops pass, for the columns that were measured as used."""

    def __init__(self, result: _Result, plan: _Plan, columns: list[str]) -> None:
        self.result = result
        self.plan = plan
        self.fields = {name: self._plain_field(name) for name in columns}
        self.amount = plan.money_columns[0]
        self.row_counts: list[int] = []
        self.medians: list[Any] = []  # of each drop's amounts
        filtered = self.fields.keys() & {match.column for match in plan.cell_matches}
        labelled = filtered.difference(plan.roles.values(), plan.addends, plan.money_columns)
        self.labels: dict[str, set[Any]] = {name: set() for name in labelled}
        for drop in result.drops:
            self._learn_from(result.table_of(drop))

        self.rows = sum(self.row_counts)
        self.tables: dict[str, _Json] = {}  # those that follow the columns
        self.left_out = ""
        if self.rows < _MIN_ROWS_FOR_RULES:
            self.left_out = (
                "The draft has no median, allowed or row_count rule: "
                f"too few rows ({self.rows}, where they need {_MIN_ROWS_FOR_RULES})."
            )
        else:
            self._add_row_count()
            self._add_allowed_values()
            self._add_median()

    def _plain_field(self, name: str) -> _Field:
        plan = self.plan
        types = {plan.roles.get("qty"): "integer"} | dict.fromkeys(plan.money_columns, "decimal")
        own, *others = plan.keys_of(name)
        blank_is_zero = name in plan.addends and len(plan.addends) > 1
        return _Field(
            name=name,
            type=types.get(name, "string"),
            nullable=blank_is_zero or name not in plan.roles.values(),
            aliases=[key for key in others if key.lstrip("_") != own.lstrip("_")],
        )

    def _learn_from(self, table: _Table) -> None:
        plan = self.plan
        self.row_counts.append(len(table.lines))
        has_formulas = plan.params["let"] or plan.params["where"]  # which may spare unfit cells
        for name, field in self.fields.items():
            if has_formulas or name == self.amount or name in self.labels:
                column = _CastColumn(table, name, field, plan)
                if has_formulas and column.breaches:
                    field.update({"type": "string", "nullable": True})
                if name in self.labels:
                    self.labels[name].update(column.values)
                if name == self.amount and field["type"] == "decimal" and column.present:
                    self.medians.append(_exact_median(column.present))

    def _add_row_count(self) -> None:
        self.tables["[row_count]"] = {
            "daily_min": min(self.row_counts) // _ROW_COUNT_LEEWAY,
            "daily_max": max(self.row_counts) * _ROW_COUNT_LEEWAY,
        }

    def _add_allowed_values(self) -> None:
        most = min(self.rows // _MIN_ROWS_PER_ALLOWED_VALUE, _MAX_LABELS_IN_COLUMN)
        for name, values in self.labels.items():
            self.fields[name]["nullable"] = None in values
            values.discard(None)
            if 0 < len(values) <= most:
                excluded = self.plan.params["exclude"].get(name, [])
                self.fields[name]["allowed"] = sorted(values.union(excluded))

    def _add_median(self) -> None:
        low, high = min(self.medians, default=0), max(self.medians, default=0)
        if not 0 < _MEDIAN_LEEWAY * high < 99 * low or self.fields[self.amount]["type"] == "string":
            self.left_out = (
                "The draft has no median, so a change of unit would pass: "
                "the drops' medians are unknown, not positive, or too far apart."
            )
            return
        field = self.fields[self.amount]
        field["median"] = [
            f"{float(end):.3g}" for end in (low / _MEDIAN_LEEWAY, high * _MEDIAN_LEEWAY)
        ]
        for drop in self.result.drops:
            column = _CastColumn(self.result.table_of(drop), self.amount, field, self.plan)
            if any(breach.kind == "shop_unit" for breach in column.breaches):
                self.tables["[on_change]"] = {"shop_unit": "pass"}
                break

    def as_toml(self, known_columns: list[str]) -> str:
        lines = [f"# Drafted from {_plural(self.rows, 'row')}. Review it, and add an owner."]
        if self.left_out:
            lines.append(f"# {self.left_out}")
        lines.append(self._toml_line("known_columns", known_columns))
        columns = [("[[required_columns]]", field) for field in self.fields.values()]
        for heading, content in [*columns, *self.tables.items()]:
            lines += ["", heading]
            lines += [self._toml_line(key, value) for key, value in content.items() if value != []]
        return "\n".join(lines) + "\n"

    @staticmethod
    def _toml_line(key: str, value: Any) -> str:
        if key == "median":
            return f"{key} = [{float(value[0]):.12g}, {float(value[1]):.12g}]"
        text = _json_text(value)
        chars = (char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
        return f"{key} = {''.join(chars)}"


# ==== 22. Verification ============================================================================
#
# In comes a stored run, or a store of them. Out go five checks and a verdict.
#
#     orders.csv   recorded 3f2a...   today 91bc...   ->   modified, +30.00; the kept copy is used
#
# The hard part is to trust nothing but hashes. A manifest whose run_id is wrong is not rebuilt, and
# the code in a kept run is never executed.


class _DropStatus(TypedDict):
    name: str
    status: str
    delta_cents: int | None  # None if it can no longer be read


class _Verdict(_Report):
    run_id: str
    params: _Params
    checks: dict[str, bool]
    inputs: list[_DropStatus]
    shops: list[_ShopChange]
    uncounted: dict[str, int]  # by fate: the part of the drops' change that the total lacks
    commands: dict[str, list[str]]  # what the user may want to do next, by purpose


class _Verification:
    """Each check gives findings, and holds unless one of them is a stop."""

    def __init__(self, run: _Run, drops: _Path | None, ignore_code: bool) -> None:
        self.run = run
        self.ignore_code = ignore_code
        self.evidence = _Evidence(run, drops)

    def verdict(self) -> _Verdict:
        run, evidence = self.run, self.evidence
        verdict = _Verdict(
            ok=True,
            findings=[],
            run_id=run.id,
            params=run.params,
            checks={},
            inputs=[],
            shops=[],
            uncounted={},
            commands={},
        )
        deltas = self._deltas_by_drop() if run.has_its_id else {}
        for drop in evidence.drops:
            delta = 0 if drop.status in ("ok", "renamed") else deltas.get(drop.name)
            verdict["inputs"].append(
                _DropStatus(name=drop.name, status=drop.status, delta_cents=delta)
            )
        checks = {
            "manifest": self._compare_manifests() if run.has_its_id else run.check_id(),
            "code": run.check_code("warn" if self.ignore_code else "stop"),
            "inputs": evidence.check("stop", deltas),
            "output": self._check_outputs(),
            "rebuild": self._check_rebuild(),
        }
        for name, check in checks.items():
            findings = list(check)
            verdict["checks"][name] = not _stops(findings)
            verdict["findings"] += findings
        verdict["checks"]["code"] = run.is_by_this_code  # even where other code is accepted
        if run.has_its_id:
            self._add_drift(verdict)
        self._add_new_drops(verdict)
        verdict["ok"] = not _stops(verdict["findings"])
        return verdict

    @cached_property
    def rebuilt(self) -> _Result:
        task = _Task(checks=True, conforms="conformed" in self.run.manifest)
        return _build(self.evidence.best_files, self.run.plan, task)

    @cached_property
    def today(self) -> _Result:
        """Without the contract, so that a drop that now breaks it still shows its money."""
        if self.evidence.changed and (self.evidence.is_complete or self.rebuilt.errors):
            return _build(self.evidence.todays_files, self.run.plan)
        return self.rebuilt

    def _compare_manifests(self) -> Iterator[Finding]:
        """For what the run_id does not cover. Only a rebuild that holds can judge that."""
        run, recorded = self.run, self.run.manifest
        is_rebuilt = run.is_borne_out_by(self.rebuilt) and not self._conforms_otherwise()
        if not self.evidence.is_complete or not is_rebuilt:
            return
        names = [entry["name"] for entry in run.written_files]
        rebuilt = _Run.describe(self.rebuilt, names, recorded["created_at"], recorded["context"])
        keys = recorded.keys() - {"run_id", "code_sha256", "params"}
        differing = {key for key in keys if recorded.get(key) != rebuilt.get(key)}
        why = "it was edited"
        if not run.is_by_this_code:  # which may have recorded less, in other words and spellings
            differing &= {"inputs", "ledger", "column_lineage", "row_filters", "not_compared"}
            if _rejects_other_rows(recorded["ledger"], rebuilt["ledger"]):
                differing -= {"inputs", "ledger"}
            differing = {
                key for key in differing if not _bears_out(recorded.get(key), rebuilt.get(key))
            }
            why += ", or this code counts otherwise"
        if differing:
            cause = f"differs from the rebuilt manifest in {', '.join(sorted(differing))}: {why}"
            yield _finding("manifest_edited", "stop", cause, run.manifest_path)

    def _check_outputs(self) -> Iterator[Finding]:
        run = self.run
        for finding in run.check_output():
            if finding["kind"] == "output_edited" and run.has_its_id:
                finding["message"] += self._describe_edits()
            yield finding
        if conformed := run.manifest.get("conformed"):
            yield from _check_written(run.path_of(conformed["name"]), conformed)

    def _describe_edits(self) -> str:
        """The first few shops whose money in the output is not what the run wrote."""
        run, rebuilt = self.run, self.rebuilt
        if not run.wrote(rebuilt.output):
            return ""
        edited = _parse_output(_read_start(run.output_path, 2 * len(rebuilt.output) + 4096))
        text = ""
        for change in _shop_changes(rebuilt.ledger.amounts(), _amounts_in(edited))[:3]:
            delta = _signed_money(change["delta_cents"], run.params["decimals"])
            text += f"; {_quote(change['shop'])} is off by {delta}"
        return text

    def _check_rebuild(self) -> Iterator[Finding]:
        run = self.run
        if not run.has_its_id:
            cause = "is not rebuilt from an edited manifest"
            yield _finding("not_as_recorded", "stop", cause, run.output_path)
            return
        drops = "the recorded drops" if self.evidence.is_complete else "today's drops"
        yield from run.check_rebuild(self.rebuilt, drops)
        if self._conforms_otherwise():
            cause = f"this code does not rebuild it from {drops}"
            yield _finding("rebuild_differs", "stop", cause, run.manifest["conformed"]["name"])

    def _conforms_otherwise(self) -> bool:
        entry = self.run.manifest.get("conformed")
        return entry is not None and entry["sha256"] != _sha256(self.rebuilt.conformed)

    # ---- How far the money has moved since the run

    def _deltas_by_drop(self) -> dict[str, int]:
        """Of the changed drops, but for those that can no longer be read."""
        unreadable = {error["file"] for error in self.today.errors}
        amounts = {entry["name"]: entry["amount_cents"] for entry in self.today.inputs}
        return {
            drop.name: amounts.get(drop.name, 0) - drop.input["amount_cents"]
            for drop in self.evidence.changed
            if drop.name not in unreadable
        }

    def _add_drift(self, verdict: _Verdict) -> None:
        today = self.today
        if today.errors:
            verdict["findings"] = _without_repeats(verdict["findings"] + _stops(today.findings))
            return
        recorded = self.run.amounts(self.rebuilt)
        if recorded is not None:
            verdict["shops"] = _shop_changes(recorded, today.ledger.amounts())
        for fate, total in today.ledger.by_fate().items():
            delta = total["amount_cents"] - self.run.cents_of(fate)
            if delta and fate != "counted" and self.evidence.changed:
                verdict["uncounted"][fate] = delta

    def _add_new_drops(self, verdict: _Verdict) -> None:
        """And the commands that list the changed orders, which must leave those drops out."""
        run, evidence = self.run, self.evidence
        listing = _Listing(
            [evidence.folder], run.options.globs, run.claims, run.options.sources.patterns
        )
        listed = [os.path.normpath(path) for path in listing.paths if os.path.isfile(path)]
        todays = [os.path.normpath(file.path) for file in evidence.todays_files]
        for path in sorted(set(listed) - set(todays), key=_run_order):
            name = _relative_name(path, evidence.folder)
            verdict["findings"].append(
                _finding("input_new", "note", "is not part of this run", name)
            )

        if evidence.changed and evidence.is_complete and todays:
            paths = [evidence.folder] if run.options.globs or listed == todays else todays
            old = run.output_path
            new = run.manifest_path.removesuffix(_MANIFEST_SUFFIX) + "-today.csv"
            verdict["commands"]["against"] = [
                _shell_command("run", *paths, "--like", old, "--out", new),
                _shell_command("trace", new, "--against", old),
            ]

    def offer_kept_code(self, verdict: _Verdict) -> None:
        """How to verify with the run's own code. That is the user's decision: we never run it."""
        run = self.run
        if run.is_by_this_code or not run.has_its_id:
            return
        folder = run.kept_folder or run.folder
        script = os.path.join(folder, "lineage.py")
        if _hash_at(script) == run.manifest["code_sha256"]:
            output = (_Run.load_kept(folder) or run).output_path
            verdict["commands"]["kept_code"] = [_shell_command("verify", output, script=script)]
        elif run.kept_folder or _is_kept_run(folder):
            verdict["findings"].append(_kept_damaged(script, "warn", "do not run it"))


def _rejects_other_rows(old: dict[str, _Sum], new: dict[str, _Sum]) -> bool:
    """Whether two ledgers have the same rows and total, though one rejects more."""
    if not {"counted", "rejected"} <= old.keys():
        return False
    has_rows = _sum_of(old.values())["rows"] == _sum_of(new.values())["rows"]
    has_total = old["counted"]["amount_cents"] == new["counted"]["amount_cents"]
    return has_rows and has_total and old["rejected"]["rows"] != new["rejected"]["rows"]


def _bears_out(recorded: Any, rebuilt: Any) -> bool:
    """A rebuild may have more keys, but no rows under a fate that the record lacks."""
    if isinstance(recorded, list) and isinstance(rebuilt, list):
        return len(recorded) == len(rebuilt) and all(map(_bears_out, recorded, rebuilt))
    if isinstance(recorded, dict) and isinstance(rebuilt, dict):
        if any(rebuilt[fate]["rows"] for fate in rebuilt.keys() & _FATES - recorded.keys()):
            return False
        return all(_bears_out(value, rebuilt.get(key)) for key, value in recorded.items())
    return bool(recorded == rebuilt)


class _StoreVerdict(_Report):
    runs: list[dict[str, Any]]  # run_id and ok


class _StoreVerification:
    """Each kept run's hashes, those of its own lineage.py too, and its rebuild by today's code."""

    def __init__(self, store: _Store) -> None:
        self.store = store
        self.sound_scripts: dict[str, str] = {}  # a path for each hash; most runs link to one file

    def verdict(self) -> _StoreVerdict:
        store = self.store
        gone = store.gone(store.read_withdrawn())
        findings = store.find_lost([one for one in store.runs() if one.run_id not in gone], "stop")
        findings += [_finding("run_gone", "warn", cause) for cause in gone.values()]

        present = {one.run_id: one.run for one in store.runs() if os.path.lexists(one.folder)}
        runs = []
        for number, (run_id, run) in enumerate(present.items(), 1):
            _show_progress("verifying run", number, len(present))
            faults = self._faults_of(run) if run else []
            runs.append({"run_id": run_id, "ok": run is not None and not _stops(faults)})
            findings += [one | {"message": f"run {run_id}: {one['message']}"} for one in faults]
        return _StoreVerdict(ok=not _stops(findings), findings=findings, runs=runs)

    def _faults_of(self, run: _Run) -> list[Finding]:
        try:
            with _setting(_SHOW_PROGRESS, lambda _: None):
                findings = _Verification(run, None, ignore_code=True).verdict()["findings"]
        except LineageError as error:
            findings = error.findings
        script, sha256 = run.path_of("lineage.py"), run.manifest["code_sha256"]
        sound = self.sound_scripts.get(sha256)
        if (sound and _is_same_path(script, sound)) or _hash_at(script) == sha256:
            self.sound_scripts[sha256] = script
        else:
            findings.append(_kept_damaged(script, "stop", "do not run it"))
        return [finding for finding in findings if finding["kind"] != "code_changed"]


# ==== 23. Saving a run ============================================================================
#
# In come a command's flags, and later its result. Out go the output, its manifest and the
# conformed file, all of them or none, and a kept run or a refused night in the store.
#
#     shops.csv, edited by hand   ->   shops.csv.3f2a91bc.bak, and a new shops.csv
#
# The hard part is to lose nothing. A file that is not as an earlier run wrote it is refused or
# backed up, and a night that fails keeps its drops, since tomorrow's will overwrite them.


class _RunReport(_Report):
    manifest: _Manifest
    paths: dict[str, str]


class _Attempt:
    """One call of run, from its flags to its files."""

    def __init__(self, paths: list[str], flags: dict[str, Any], keywords: dict[str, Any]) -> None:
        self.paths = paths
        self.flags = {key: value for key, value in flags.items() if value not in (None, False)}
        self.keywords = keywords  # those that say how to read the drops
        # A run may be refused at any step. Until then, these hold what is known so far.
        self.options = _Options({"glob": keywords.get("glob", [])})
        self.batch: _Batch | None = None

    def find_drops(self) -> _Batch:
        if "options" in self.keywords:
            self.flags = _OptionsFile(self.keywords["options"]).command_flags() | self.flags
        self.options = _settle_options(self.keywords)
        destination = _Destination(self.flags)
        others = [self.options.contract_file, self.flags.get("keep")]
        own_files = [*destination.paths.values(), *(path for path in others if path)]
        self.batch = _Batch(self.paths, self.options, own_files)

        params = self.batch.plan.params
        has_own_contracts = any("contract" in source for source in params["sources"])
        if "conformed" in self.flags and (params["contract"] is None or has_own_contracts):
            raise _usage_error("--conformed needs a --contract to conform to, one for all drops")
        destination.check(self.batch.plan)
        return self.batch

    def save(self, batch: _Batch, result: _Result, findings: list[Finding]) -> _RunReport:
        """Write the output, the manifest and the conformed file, and keep the run if asked to."""
        rules = _Strictness("strict" in self.flags, batch.options.allowed)
        _raise_if_stopped(rules.soften(findings))
        destination = _Destination(self.flags)
        paths = dict(destination.paths)
        if batch.options.contract_file:
            paths["contract"] = batch.options.contract_file
        keep = self.flags.get("keep")

        with _locked([os.path.dirname(path) for path in destination.results] + _as_list(keep)):
            destination.check(batch.plan)  # again, now that no other run can write there
            manifest = destination.describe(result, batch)
            findings += [*destination.find_misplaced(batch), *destination.compare(result, batch)]
            if keep is not None:
                store = _Store(keep, is_thorough=False)
                source = _relative_name(batch.folder, keep)
                findings += _Tonight(store, manifest, result, source).findings()
                findings = rules.judge(findings)
                findings += store.keep(manifest, result, source, destination.output)
                paths["kept"] = os.path.join(keep, manifest["run_id"])
                manifest["context"]["kept"] = _relative_name(paths["kept"], destination.folder)
            findings = rules.judge(findings)
            findings += destination.save_edits(manifest)
            destination.write(manifest, result)
        shown = {role: _path_to_text(path) for role, path in paths.items()}
        return _RunReport(ok=True, findings=findings, manifest=manifest, paths=shown)

    @contextmanager
    def keeping_drops_if_refused(self) -> Iterator[None]:
        """Tomorrow's file will overwrite tonight's."""
        try:
            with _system_errors_as_findings():
                yield
        except LineageError as refusal:
            try:
                with _system_errors_as_findings():
                    if "keep" in self.flags:
                        _Refusal(self).keep(refusal.findings)
            except LineageError as failure:
                findings = _without_repeats(refusal.findings + failure.findings)
                raise LineageError(findings, exit_code=2) from None
            raise


class _Refusal:
    """Keeps the drops of a night that gave no run, with the words that run them again."""

    def __init__(self, attempt: _Attempt) -> None:
        self.attempt = attempt
        self.store: str = attempt.flags["keep"]
        self.options = attempt.options
        self.batch = attempt.batch

    def keep(self, findings: list[Finding]) -> None:
        kinds = {finding["kind"] for finding in _stops(findings)}
        if kinds == {"strict"}:
            kinds = {finding["kind"] for finding in findings if finding["severity"] == "warn"}
        if self.batch:
            listing = self.batch.listing
            allowed = self.options.allowed
            suspects = {} if "unread_file" in allowed else self.batch.find_suspects()
            suspects = {
                name: suspects[name] for name in suspects if f"unread_file:{name}" not in allowed
            }
        else:  # without a plan, only its suffix tells whether a file may be a drop
            paths = [
                one
                for one in self.attempt.paths
                if os.path.exists(one) and _classify(one) != "store"
            ]
            listing = _Listing(
                paths, self.options.globs, [self.store], self.options.sources.patterns
            )
            suspects = listing.find_suspects(_is_likely_drop)
        if not suspects and not listing.live:
            return
        folder = _common_folder(listing.given + listing.live)
        drops = listing.in_run_order(folder, self.options)
        beside = [_DropFile(_name_in(folder, path), path) for path in chain(*suspects.values())]

        with _locked([self.store]):
            words = self._words_to_rerun()
            if any("/" in drop.name or not _is_drop_name(drop.name) for drop in drops):
                words += ["--glob", "**"]
            store = _Store(self.store, is_thorough=False)
            store.keep_refused(
                drops, beside, _relative_name(folder, self.store), sorted(kinds), words
            )

    def _words_to_rerun(self) -> list[str]:
        """The night's options, in words that mean the same when their file has changed."""
        options = self.options
        if not self.batch:  # they may be wrong, so they stand as they were given, to be mended
            given = {
                key: self.attempt.keywords[key] for key in _FLAGS if key in self.attempt.keywords
            }
            given.pop("glob", None)
            for key in ("contract", "options", "like"):
                if given.get(key):
                    given[key] = os.path.abspath(given[key])
            return _spell(given)
        if options.sources or (options.params["contract"] and not options.contract_file):
            in_order = options.params["in_order"]
            return _spell({"like": self._save_model(), "in_order": in_order})
        contract = options.contract_file and os.path.abspath(options.contract_file)
        words = _spell_params({**options.params, "contract": contract}, options.given)
        return words + _spell({"allow": options.allowed})

    def _save_model(self) -> str:
        """No flag holds a source or a contract. So --like gets the manifest of a run of nothing."""
        options = self.options
        context = _Context(source=".", given=sorted(options.given), allow=options.allowed)
        data = _Run.as_bytes(_Run.describe(_build([], _Plan(options.params)), ["-"], "", context))
        name = f"{_REFUSED}/{_sha256(data)[:16]}{_MANIFEST_SUFFIX}"
        os.makedirs(os.path.join(self.store, _REFUSED), exist_ok=True)
        with _Replacement() as replacement:
            replacement.write(_resolve_name(self.store, name), data)
        return name


class _Destination:
    """The files that a run is to write, and what stands in their places."""

    def __init__(self, flags: _Json) -> None:
        self.output: str = flags.get("out", _FLAGS["out"].default)
        self.conformed: str | None = flags.get("conformed")
        self.manifest = _manifest_path_for(self.output)
        self.folder = os.path.dirname(self.output)
        self.results = [self.output, *_as_list(self.conformed)]
        self.paths = {"output": self.output, "manifest": self.manifest}
        if self.conformed is not None:
            self.paths["conformed"] = self.conformed

    @cached_property
    def earlier(self) -> _Run | None:
        """The run whose manifest is about to be replaced."""
        return _Run.peek(self.manifest)

    def _claims_on(self, path: str) -> list[str]:
        return self.earlier.claims.get(os.path.realpath(path), []) if self.earlier else []

    def check(self, plan: _Plan) -> None:
        """Refuse to write over anything but an earlier run's files."""
        for path in self.results:
            if os.path.isdir(path) or not os.path.basename(path):
                raise _usage_error("is a folder; --out and --conformed take a file", path)
        paths = self.paths.values()
        if len({os.path.realpath(path).casefold() for path in paths}) < len(paths):
            raise _usage_error(
                "the output, its manifest and the conformed file each need a file name of their own"
            )
        for path in filter(os.path.exists, paths):
            if cause := self._why_not_replaceable(path, plan):
                raise _would_overwrite(path, cause)

    def _why_not_replaceable(self, path: str, plan: _Plan) -> str:
        if not _is_writable_file(path):  # kept files are read-only
            return "is read-only or not an ordinary file"
        if not os.path.getsize(path) or (path == self.output and _is_output(path)):
            return ""
        if path == self.manifest:
            return "" if self._is_our_manifest() else "is the manifest of something else"
        if _hash_at(path) in self._claims_on(path):
            return ""
        if _reads_as_drop(path, plan):
            return "reads as a drop, which a run never replaces"
        return "" if self._claims_on(path) else "exists and is not an earlier output"

    def _is_our_manifest(self) -> bool:
        """A damaged one is known by its start, or by the output beside it."""
        if self.earlier:
            return bool(self._claims_on(self.output))
        try:
            json.loads(_read_file(self.manifest, _MAX_DOCUMENT_BYTES))
        except (ValueError, RecursionError):  # so it is not another program's
            return _is_manifest(self.manifest) or _is_output(self.output)
        return _is_manifest(self.manifest)

    def describe(self, result: _Result, batch: _Batch) -> _Manifest:
        contract = batch.options.contract_file
        standing = self.conformed and _hash_at(self.conformed)
        context = {
            "source": _relative_name(batch.folder, self.folder),
            "python": sys.version.split()[0],
            "glob": batch.options.globs,
            "allow": batch.options.allowed,
            "kept_at": {name: drop.night.kept_at for name, drop in batch.kept_by_name.items()},
            "withdrawn": list(batch.kept.withdrawn.values()),
            "contract": contract and _relative_name(contract, self.folder),
            "replaced_conformed": None if standing == _sha256(result.conformed) else standing,
        }
        context = {key: value for key, value in context.items() if value}
        context["given"] = sorted(batch.given)
        names = [_relative_name(path, self.folder) for path in self.results]
        return _Run.describe(result, names, _now(), cast(_Context, context))

    def find_misplaced(self, batch: _Batch) -> Iterator[Finding]:
        """Among drops, the output does no harm: it is known by the manifest beside it."""
        yield from _check_place(self.output, [], "--out")
        if self.conformed:
            folders = {os.path.dirname(origin.path) for origin in batch.origins}
            yield from _check_place(self.conformed, folders, "--conformed")

    def compare(self, result: _Result, batch: _Batch) -> Iterator[Finding]:
        """Warns of the drops that were rewritten, or are gone, since the earlier run."""
        old = self.earlier
        if not old:
            return
        by_name = {entry["name"]: entry for entry in result.inputs}
        hashes = {one for drop in result.drops for one in (drop.origin.sha256, drop.content_sha256)}
        sought_in = {os.path.realpath(path) for path in [batch.folder, *batch.paths]}
        for before in old.manifest["inputs"]:
            now = by_name.get(before["name"], before)
            path = _resolve_name(old.drops_folder, before["name"])
            if now["sha256"] != before["sha256"]:
                size = _size_of_input(before, old.params)
                cause = f"was rewritten since run {old.id}, which read {size}; it now has"
                finding = _drop_finding("input_changed", "warn", cause, now, batch.plan.params)
                finding["amount_cents"] -= before["amount_cents"]
                yield finding
            elif before["sha256"] not in hashes and not os.path.exists(path):
                folders = [old.drops_folder, os.path.dirname(path)]
                if any(os.path.realpath(folder) in sought_in for folder in folders):
                    cause = f"is gone since run {old.id}, so the total lacks its"
                    yield _drop_finding("input_gone", "warn", cause, before, old.params)

    def save_edits(self, manifest: _Manifest) -> Iterator[Finding]:
        """A file that no run wrote as it stands may hold somebody's notes."""
        for path, new in zip(self.results, _written_files(manifest), strict=True):
            standing = _hash_at(path)
            if standing and standing not in [_sha256(b""), new["sha256"], *self._claims_on(path)]:
                copy = f"{path}.{standing[:8]}.bak"
                if _hash_at(copy) != standing:
                    _copy_file(path, copy)
                cause = f"is not as a run wrote it, so it was first saved as {_path_to_text(copy)}"
                yield _finding("output_edited", "note", cause, _path_to_text(path))

    def write(self, manifest: _Manifest, result: _Result) -> None:
        with _Replacement() as replacement:
            # The manifest goes first: after a kill, it tells the next run which files are ours.
            replacement.write(self.manifest, _Run.as_bytes(manifest))
            replacement.write(self.output, result.output)
            if self.conformed:
                access = _Access.of([drop.origin.path for drop in result.drops], self.conformed)
                replacement.write(self.conformed, result.conformed, access)


def _would_overwrite(path: str, cause: str) -> LineageError:
    return _cannot_run("would_overwrite", f"{cause}; choose another name", _path_to_text(path))


def _check_place(path: str, drop_folders: Iterable[str], flag: str) -> Iterator[Finding]:
    folder = os.path.realpath(os.path.dirname(path))
    advice = f"move {flag} elsewhere"
    ancestors = accumulate(part + os.sep for part in folder.split(os.sep))
    if any(_is_kept_run(ancestor) for ancestor in ancestors):
        cause = f"lies inside a kept run, which should hold only its own files; {advice}"
        yield _finding("output_in_kept_run", "warn", cause, _path_to_text(path))
    elif _is_drop_name(path) and any(_is_same_path(folder, other) for other in drop_folders):
        cause = f"lies among the drops, where a later run could read it; {advice}"
        yield _finding("output_among_drops", "warn", cause, _path_to_text(path))


# ==== 24. Folders =================================================================================
#
# Drops, outputs and clutter share folders. In come the paths that the user named, and out go the
# drops in run order.
#
#     drops/   orders-9.csv  orders-10.csv  .DS_Store  notes.txt   ->   9, 10
#
# The hard part is that no file that may hold orders is passed over in silence, and that none is
# read twice, or read though a run wrote it.

_CLUTTER = r"""(?isx)
    \.DS_Store | Thumbs\.db | desktop\.ini | (\._ | ~\$ | \.~lock\. | \.git) .* | .*\.manifest\.json
    | \.log\.jsonl | \.refused | \.withdrawn | \.lineage-[0-9a-f]{16}\.tmp | .*\.[0-9a-f]{8}\.bak
"""
_MAX_FILES_LOOKED_AT = 200


class _DigestReport(_Report):
    files: list[_File]


class _Listing:
    """The files that some paths stand for, and what their folders hold besides.

    `globs` pick a folder's drops in place of the usual suffixes, and `more_globs` in addition.
    """

    def __init__(
        self,
        paths: list[str],
        globs: Sequence[str] = (),
        own_files: Iterable[str] = (),
        more_globs: Sequence[str] = (),
    ) -> None:
        self.given = paths
        self.globs = globs
        self.patterns = [_Glob(glob) for glob in [*globs, *more_globs]]
        self.own_files = {os.path.realpath(path) for path in own_files}
        self.passed_over: dict[str, str] = {}  # by path, its name in the folder that was given
        self.findings: list[Finding] = []
        self.ranks: dict[str, int] = {}  # for each drop, the place of the path that gave it
        firsts: dict[tuple[str, str], str] = {}
        for rank, path in enumerate(paths):
            for drop in self._drops_at(path):
                folder, name = os.path.split(drop)  # it is one drop, however its folder is reached
                first = firsts.setdefault((os.path.realpath(folder), name), drop)
                self.ranks.setdefault(first, rank)
        self.paths = list(self.ranks)

    def _drops_at(self, path: str) -> list[str]:
        if path == _STDIN or not os.path.isdir(path):
            return [] if os.path.realpath(path) in self.own_files else [path]
        drops = list(self._walk(path, "", set()))
        if not drops:
            cause = "holds no drops"
            self.findings.append(_finding("no_drops", "warn", cause, _path_to_text(path)))
        return drops

    def _walk(self, folder: str, prefix: str, entered: set[object]) -> Iterator[str]:
        """It enters a folder again only if other patterns may then fit, so a loop of links ends."""
        visit = os.path.realpath(folder), tuple(glob.places_after(prefix) for glob in self.patterns)
        if visit in entered:
            return
        entered.add(visit)
        outputs = set(_outputs_in(folder))
        for entry in sorted(os.listdir(folder), key=lambda entry: _run_order(_path_to_text(entry))):
            name, path = prefix + _path_to_text(entry), os.path.join(folder, entry)
            real_path = os.path.realpath(path)
            if re.fullmatch(_CLUTTER, entry) or real_path in self.own_files or real_path in outputs:
                continue
            if self._is_drop(name, path):
                yield path
            elif os.path.isdir(path) and any(glob.may_fit_below(name) for glob in self.patterns):
                if not _is_kept_run(path):
                    yield from self._walk(path, f"{name}/", entered)
            else:
                self.passed_over[path] = name

    def _is_drop(self, name: str, path: str) -> bool:
        is_file = os.path.isfile(path) or not os.path.exists(path)  # a broken link is an error
        is_usual = not self.globs and _is_drop_name(name)
        return is_file and (is_usual or any(glob.fits(name) for glob in self.patterns))

    @cached_property
    def live(self) -> list[str]:
        return [path for path in self.paths if not _kept_run_around(path)]

    def in_run_order(self, folder: str, options: _Options) -> list[_DropFile]:
        """The live drops, named from this folder."""
        drops = [_DropFile(_name_in(folder, path), path) for path in self.live]
        drops.sort(key=lambda drop: _run_order(drop.name, subfolders_first=bool(self.globs)))
        if options.values.get("in_order"):
            drops.sort(key=lambda drop: self.ranks[drop.path])
        return drops

    @cached_property
    def unread(self) -> dict[str, str]:
        """The path of each file or folder that was passed over, by its name."""
        unread: dict[str, str] = {}
        for path, name in self.passed_over.items():
            if os.path.realpath(path) not in self._real_paths:
                unread[_path_to_text(path) if name in unread else name] = path
        return unread

    @cached_property
    def _real_paths(self) -> set[str]:
        return {os.path.realpath(path) for path in self.paths}

    def find_suspects(self, may_hold_orders: Callable[[str], bool]) -> dict[str, list[str]]:
        """For each unread name, the files there that may hold orders."""
        suspects: dict[str, list[str]] = defaultdict(list)
        for name, path in self.unread.items():
            if name.startswith(".") or name == "lost+found":
                continue
            try:
                # An archive may be large, so one file speaks for all that have its suffix.
                for alike in _group_by(_suffix_of, self._files_at(path)).values():
                    if len(alike) > _MAX_FILES_LOOKED_AT or any(map(may_hold_orders, alike)):
                        suspects[name] += alike
            except PermissionError:
                suspects[name].append(path)
        return suspects

    def _files_at(self, path: str) -> list[str]:
        """Of a subfolder, only the unread ones that have a likely suffix."""
        if not os.path.isdir(path):
            return [path]
        if _classify(path) != "folder":
            return []
        files = _Listing([path], ["**"], self.own_files).paths
        likely = [file for file in files if _is_likely_drop(file)]
        return [file for file in likely if os.path.realpath(file) not in self._real_paths]

    def check_not_empty(self) -> None:
        if not self.paths:
            wanted = ", ".join(self.globs or _DROP_SUFFIXES)
            cause = f"there are no drops ({wanted}) in {_quote_list(self.given)}"
            if self.unread:
                cause += f"; it takes a --glob to read {_quote_list(self.unread)}"
            raise _cannot_run("no_drops", cause)

    def note_unread(self) -> list[Finding]:
        """Those that a --glob has left out, or that a command passes over without asking."""
        names = [
            name for name in self.unread if _strip_gz(name).lower().endswith(_READABLE_SUFFIXES)
        ]
        return list(_note_unmatched(names))


def _outputs_in(folder: str) -> Iterator[str]:
    """The real paths of the files that a manifest here claims, and that are still its run's."""
    for manifest in _manifests_in(folder):
        run = _Run.peek(manifest)
        for path, hashes in run.claims.items() if run else []:
            if _is_output(path) or _hash_at(path) in hashes:
                yield path


def _common_folder(paths: list[str]) -> str:
    """Of these folders, and of the folders that hold these files."""
    folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
    try:
        return os.path.commonpath([_absolute_path(os.path.join(one, "")) for one in folders])
    except ValueError:
        raise _usage_error("the drops are on several drives; copy them to one") from None


def _name_in(folder: str, path: str) -> str:
    return _path_to_text(os.path.relpath(_absolute_path(path), folder)).replace(os.sep, "/")


class _Batch:
    """The drops of one run, in run order, and the plan for them. Kept drops come first."""

    def __init__(self, paths: list[str], options: _Options, own_files: Iterable[str] = ()) -> None:
        for path in paths:
            os.stat(path)  # which refuses one that is not there
        self.paths = paths
        self.options = options
        self.listing = _Listing(paths, options.globs, own_files, options.sources.patterns)
        self.findings = list(options.notes)
        self.kept = _KeptDrops()
        self._take_kept_drops()
        is_chosen = options.globs or self.kept.is_a_sum
        self.unread = {} if is_chosen else self.listing.unread  # which is in question

        roots = _distinct(drop.root for drop in self.kept.drops)
        self.folder = _common_folder(paths + self.listing.live + roots)
        self.kept_by_name = {_name_in(self.folder, drop.path): drop for drop in self.kept.drops}
        self.origins = [
            _DropFile(name, drop.path, drop.sha256) for name, drop in self.kept_by_name.items()
        ]
        live = self.listing.in_run_order(self.folder, options)
        self.origins += live
        self.ranks = {drop.name: self.listing.ranks[drop.path] for drop in live}
        self.parse_name = cache(_DropName)

        self.plan = self.plan_under(options)
        self.given = options.given | self.kept.given()
        self.given_for = cache(self._find_given)
        self.channel_of = cache(self._find_channel)
        self.has_channels = len({self.channel_of(origin.name) for origin in self.origins}) > 1
        self.findings += self._note_idle_sources()

    def _take_kept_drops(self) -> None:
        listing = self.listing
        for rank, path in enumerate(self.paths):
            kind = _classify(path)
            if kind == "store" and rank not in listing.ranks.values():
                if len(self.paths) > 1:
                    raise _usage_error("holds kept runs, so name it alone, or name its drops", path)
                self.kept.take_all(_Store(path), self.options)
                self.findings += self.kept.findings
                return
            if kind == "folder":
                _check_none_is_deleted(path)
        listing.check_not_empty()
        self.findings += listing.findings + (listing.note_unread() if listing.globs else [])
        self.kept.take_named(listing.paths)

    def _note_idle_sources(self) -> Iterator[Finding]:
        used = {self.plan.sources.find(origin.name) for origin in self.origins}
        for place, source in enumerate(self.plan.params["sources"]):
            if place not in used:
                cause = f"no drop belongs to the source {_quote_list(source['files'])}"
                yield _finding("no_drops", "note", cause)

    def plan_under(self, options: _Options) -> _Plan:
        if self.kept.is_a_sum:
            return _Plan(self.kept.params_under(options, self.kept_by_name))
        return _Plan(options.params)

    def under(self, options: _Options) -> _Batch:
        return _Batch(self.paths, options, self.listing.own_files)

    def find_suspects(self) -> dict[str, list[str]]:
        if not self.unread:
            return {}
        return self.listing.find_suspects(lambda path: _may_hold_orders(path, self.plan))

    def knows_order(self, earlier: str, later: str) -> bool:
        if earlier == later or {earlier, later} & self.kept_by_name.keys():
            return True
        if self.plan.params["in_order"] and self.ranks[earlier] != self.ranks[later]:
            return True
        return self.parse_name(earlier).is_surely_before(self.parse_name(later))

    def _find_given(self, name: str) -> frozenset[str]:
        """The options that were named for a drop. Another night's answer says nothing of it."""
        given = self.options.given | self.options.sources.options_for(name).keys()
        if self.kept.is_a_sum:
            given |= self.kept.given_for(self.kept_by_name[name])
        return frozenset(given)

    def allowed_for(self, name: str) -> list[str]:
        """What was settled on a kept drop's night."""
        drop = self.kept_by_name.get(name)
        return self.kept.allowed_for(drop) if drop else []

    def _find_channel(self, name: str) -> str:
        """By the [[source]] that a drop belongs to, now or on its night."""
        if self.options.sources or name not in self.kept_by_name:
            return self.options.sources.channel_of(name)
        return _Sources(self.kept.sources_of(self.kept_by_name[name])).channel_of(name)


# ---- What names say of the order -----------------------------------------------------------------

_YEAR_FIRST = r"""(?x) (?<!\d) (?:19|20)\d\d ([-_.]?) (?:0[1-9]|1[0-2]) \1 (?:[0-2]\d|3[01])
    (?: [-_.T ]? \d\d (?: [-_.:]? \d\d ){1,2} )? (?!\d)"""
_DAY_AND_MONTH = (
    "(?:(?:0[1-9]|[12][0-9]|3[01])(?:0[1-9]|1[0-2])|(?:0[1-9]|1[0-2])(?:[12][0-9]|3[01]))"
)
_YEAR_LAST = rf"""(?x) (?<!\d) (?: {_DAY_AND_MONTH} (?:19|20)? \d\d
    | [0-3]?\d ([-_. ]) [0-3]?\d \1 (?:19|20)? \d\d ) (?!\d)"""
_TWO_PARTS_OF_A_DATE = r"(?<!\d)([0-3]\d)[-_.](\d\d|(?:19|20)\d\d)(?!\d)"


def _run_order(name: str, subfolders_first: bool = False) -> list[Any]:
    """Names sort with their numbers taken as numbers, so orders-9 comes before orders-10."""
    if subfolders_first:  # archive/ is older than the files beside it
        *folders, file = map(_run_order, name.split("/"))
        return [*((0, folder) for folder in folders), (1, file)]
    parts = re.split(r"(\d+)", unicodedata.normalize("NFC", name))
    return [[int(part) if place % 2 else part for place, part in enumerate(parts)], name]


class _DropName:
    """What a drop's name says of its place among others."""

    def __init__(self, name: str) -> None:
        stem, _ = os.path.splitext(_strip_gz(name))
        self.counters, _ = _run_order(stem)
        dates = [re.sub(r"\D", "", match[0])[:8] for match in re.finditer(_YEAR_FIRST, stem)]
        self.dates = dates or re.findall(r"(?<!\d)20[0-4]\d(?!\d)", stem)  # or else years

        undated = re.sub(_YEAR_FIRST, "#", stem)
        self.year_last_dates = [match[0] for match in re.finditer(_YEAR_LAST, undated)]
        self.halves_of_dates = re.findall(_TWO_PARTS_OF_A_DATE, undated)

        shape = re.sub("(?<![A-Za-z])[a-z](?![A-Za-z])", "a", _normalize("NFC", stem))
        shape = re.sub("(?<![A-Z])[A-Z](?![A-Za-z])", "A", shape)
        self.shape = re.sub(r"\d+", "0", shape)  # with a stand-in for each counter

    def is_surely_before(self, later: _DropName) -> bool:
        """Whether they differ only in counters, of digits or one letter, and year-first dates."""
        if later.dates and self.dates > later.dates:  # for Q1-2026 sorts before Q4-2025
            return False
        if self.year_last_dates != later.year_last_dates:
            return False
        halves = zip(self.halves_of_dates, later.halves_of_dates, strict=False)
        if any(old[0] != new[0] and old[1] != new[1] for old, new in halves):  # as 31-03 and 01-04
            return False
        return self.shape == later.shape and self.counters != later.counters


# ---- Files that may hold orders ------------------------------------------------------------------

# Those of files that this program cannot open, and that may well hold orders.
_CLOSED_SUFFIXES = r"(?i)\.(xls[bt]?|ods|numbers|zip|7z|rar|tar|tgz|bz2|xz|zst|parquet|avro|orc)$"
_UNFINISHED_SUFFIXES = r"(?i)(\.(part|partial|filepart|crdownload|tmp|bak|swp)|~)(\.gz)?$"


class _UnreadFiles:
    """What lies beside the drops of a batch, and may hold orders."""

    def __init__(self, batch: _Batch) -> None:
        self.batch = batch

    def patterns(self) -> dict[str, list[str]]:
        """For each such name, the patterns for --glob that take it."""
        patterns: dict[str, list[str]] = {name: [] for name in self._hidden_kept_runs()}
        for name, files in self.batch.find_suspects().items():
            path = self.batch.unread[name]
            pattern = _Glob.escape(self.batch.listing.passed_over[path])
            if os.path.isdir(path):
                suffixes = _distinct(_suffix_of(file) for file in files)
                patterns[name] = [f"{pattern}/**/*{suffix}" for suffix in suffixes]
            elif _strip_gz(path).endswith(_READABLE_SUFFIXES) and not path.endswith(".json"):
                patterns[name] = [re.sub(r"[^/]*?(\.\w+(\.gz)?)$", r"*\1", pattern)]
            else:  # another workbook is a drop too, while another .txt or .json may be anything
                patterns[name] = [re.sub(r"\d+", "*", pattern)]
        return patterns

    def _hidden_kept_runs(self) -> list[str]:
        """A stray drop makes a store a folder of drops. That is meant if its nights read it so."""
        unread = self.batch.unread
        names = [name for name in unread if _is_kept_run(unread[name])]
        homes = {os.path.dirname(unread[name]) for name in names}
        nights = [night for home in homes for night in _Store(home, is_thorough=False).nights()]
        return names if any(night.source != "." for night in nights) else []


def _is_likely_drop(path: str) -> bool:
    """By its suffix alone."""
    is_readable = path.lower().endswith((*_READABLE_SUFFIXES, ".txt", ".gz"))
    return is_readable or bool(re.search(_CLOSED_SUFFIXES, path))


def _may_hold_orders(path: str, plan: _Plan) -> bool:
    """Whether a file that would not be read is worth a question."""
    if re.search(_UNFINISHED_SUFFIXES, path):
        return False
    headings = _headings_of(path, plan)
    if headings is None:
        return _is_likely_drop(path)
    if _has_required(headings, plan):
        return True
    if not _is_likely_drop(path) or tuple(headings) == _OUTPUT_COLUMNS:
        return False
    words = " ".join(_words_of(heading) for heading in headings if len(heading.split()) <= 3)
    is_garbled = len(headings) > 2 and "\ufffd" in "".join(headings)  # in another encoding
    names_money = _found_in(headings, plan.money_columns, plan)
    return bool(is_garbled or names_money or re.search(_ORDERS_NAME, words))


def _reads_as_drop(path: str, plan: _Plan) -> bool:
    """Or would, under other options: it is a table, and not an output that was edited."""
    headings = _headings_of(path, plan)
    if headings is None or _has_required(headings, plan):
        return True
    return len(headings) > 2 and not {"orders", "amount_cents"} <= set(headings)


def _headings_of(path: str, plan: _Plan) -> list[str] | None:
    """By a file's start. There are none if it is no table, and None if it cannot be opened."""
    if re.search(_CLOSED_SUFFIXES, _strip_gz(path)) or not os.path.isfile(path):
        return None
    encoding = plan.params["encoding"]
    try:
        if _format_of(path).is_text:
            with _Blocks.inside(path) as blocks:
                start = next(iter(blocks), b"")
            if len(start) == _BLOCK_BYTES:  # and so it may end in mid-line
                start = start.rpartition(b"\n")[0] or start
            # Separators are ASCII in every encoding, once UTF-16's NULs are out of the way.
            text = start.decode(encoding, "replace").replace("\0", "")
            if re.match(r'\W{0,200}{\s*"|\s*$', text):  # JSON, whose rows may lie at any depth
                keys = _distinct(re.findall(r'"([^"]{1,40})"\s*:', text))
                has_rows = re.search(r"[\[}]\s*{", text)
                return keys if has_rows or _has_required(keys, plan) else []
            is_misnamed = "json" in _suffix_of(_strip_gz(path)).lower()
            read = _read_delimited if is_misnamed else _format_of(path).read
            table = read(path, text.encode(encoding, "replace"), plan)
        else:
            table = _Content.load(_DropFile(path, path), plan).table
    except (LineageError, PermissionError):
        return None
    headings = list(table.names.values())
    is_table = len(headings) > 1 and len(table.lines) > len(table.broken)
    return headings if is_table or _has_required(headings, plan) else []


# ==== 25. Nights ==================================================================================
#
# Every night a file of the same name overwrites the last, and --keep saves each run in one store.
# In comes that store. Out go tonight's warnings, a list of the runs, or the drops of a whole
# quarter, each once, in order, and with the options of its night.
#
#     1 March  orders.csv  A B C        run kept  ->  A B (3 March), C (1 March), D
#     2 March  orders.csv  D                          or first a question: was C withdrawn?
#     3 March  orders.csv  A B
#
# The hard part is that nothing says whether a version is a new night or a correction. So all of
# them count, later ones win, and what looks like a correction is asked about.

# ---- Tonight beside the nights before ------------------------------------------------------------

_MIN_USUAL_NIGHTS = 7
_MAX_USUAL_NIGHTS = 28
_FEWEST_ROWS = 2 / 3  # times the usual
_MOST_ROWS = 2
_ROWS_BY_CHANCE = 20  # a smaller difference says nothing
_MONEY_FACTOR = 5
_MIN_ORDERS_FOR_MONEY = 5
_MIN_ORDERS_TO_MISS = 10
_MAX_TIME_BETWEEN_RUNS = timedelta(hours=30)  # so a run may slip past midnight


class _Figures(NamedTuple):
    """What a night's manifest and output say."""

    weekday: int
    rows: dict[str, int]  # of each drop, by its hash
    orders: Counter[str]  # of each shop
    cents: Counter[str]

    @staticmethod
    def of(day: int, manifest: _Manifest, shops: dict[str, _Totals]) -> _Figures:
        rows = {entry["sha256"]: entry["rows"] for entry in manifest["inputs"]}
        orders = Counter({shop: totals["orders"] for shop, totals in shops.items()})
        return _Figures(day % 7, rows, orders, Counter(_amounts_in(shops)))

    def since(self, before: _Figures) -> _Figures:
        """Where a folder keeps its old drops, a night is what it adds."""
        rows = {sha256: count for sha256, count in self.rows.items() if sha256 not in before.rows}
        orders, cents = self.orders.copy(), self.cents.copy()
        if before.rows.keys() < self.rows.keys():
            orders -= before.orders
            cents.subtract(before.cents)  # which, unlike -=, keeps a night of refunds
        return _Figures(self.weekday, rows, orders, cents)

    @property
    def size(self) -> int:
        return sum(self.rows.values())

    def per_order(self, shop: str | None) -> int | None:
        """In one shop or in all. None if there are too few orders to say."""
        orders = _money_of(shop, self.orders)
        return _money_of(shop, self.cents) // orders if orders >= _MIN_ORDERS_FOR_MONEY else None


def _usual(figures: list[int]) -> list[int]:
    """The middle one or two, which a bad night does not move, and the last, which a change does."""
    ranked = sorted(figures)
    return [ranked[(len(ranked) - 1) // 2], ranked[len(ranked) // 2], figures[-1]]


class _Tonight:
    """Warns where a run that is about to be kept is unlike the earlier ones of its source."""

    def __init__(self, store: _Store, manifest: _Manifest, result: _Result, source: str) -> None:
        self.manifest = manifest
        self.result = result
        self.day = _day_number(manifest["created_at"])
        self.attempts = [event for event in store.events if event.source == source]
        self.nights = [event for event in store.nights() if event.source == source]

    def findings(self) -> Iterator[Finding]:
        if _is_made_from_kept(self.manifest):
            return
        yield from self._find_returned_drops()
        earlier = [night for night in self.nights if night.day != self.day]
        if earlier and self._repeats(earlier[-1]):
            cause = f"the rows are those of run {earlier[-1].run_id} of {earlier[-1].kept_at}"
            yield _finding("nothing_new", "warn", f"{cause}; has upstream not delivered?")
        else:
            causes = self._find_unusual(earlier)
            yield from _cap_findings(_finding("unusual_night", "warn", cause) for cause in causes)

    def _find_returned_drops(self) -> Iterator[Finding]:
        for entry in self.result.inputs:
            name = f"drops/{entry['name']}"
            versions = [night for night in self.nights if name in night.files]
            same = [night for night in versions if night.files[name] == entry["sha256"]]
            if same and same[-1] is not versions[-1] and entry["rows"]:
                cause = (
                    f"has the bytes that were kept on {same[-1].kept_at}, and that another version "
                    f"had replaced by {versions[-1].kept_at}; they hold"
                )
                yield _drop_finding("came_back", "warn", cause, entry, self.result.plan.params)

    def _repeats(self, night: _Event) -> bool:
        """In its bytes, or else in its output and its ids."""
        if {entry["sha256"] for entry in self.result.inputs} <= set(night.drops().values()):
            return True
        run = night.run
        if not run or not run.wrote(self.result.output):
            return False
        names = [entry["name"] for entry in run.manifest["inputs"]]
        try:
            before = _build(list(map(_DropFile, names, run.kept_drops())), run.plan)
        except (LineageError, OSError):
            return False
        return set(before.ledger.ids()) == set(self.result.ledger.ids())

    def _find_unusual(self, nights: list[_Event]) -> Iterator[str]:
        history = []
        last_of_each_day = {night.day: night for night in nights}
        for night in list(last_of_each_day.values())[-_MAX_USUAL_NIGHTS:]:
            if night.run and (shops := night.run.read_totals()) is not None:
                history.append(_Figures.of(night.day, night.run.manifest, shops))
        if len(history) < _MIN_USUAL_NIGHTS:
            return
        yield from self._find_missed_days({night.weekday for night in history})

        added = [night.since(before) for before, night in pairwise(history)]
        if history[0].rows.keys().isdisjoint(history[1].rows):  # or else it may hold a backlog
            added.insert(0, history[0])
        added = [night for night in added if night.rows]
        tonight = _Figures.of(self.day, self.manifest, self.result.ledger.by_shop)
        tonight = tonight.since(history[-1])
        peers = [night for night in added if night.weekday == tonight.weekday]
        if peers:
            yield from self._compare_rows(tonight, peers, added[-1])
        if added:
            yield from self._compare_shops(tonight, peers or added)

    @staticmethod
    def _compare_rows(tonight: _Figures, peers: list[_Figures], last: _Figures) -> Iterator[str]:
        usual = _usual([night.size for night in peers])
        fewest = min(usual)
        most = max(*usual, last.size)  # a file of every order so far outgrows its weekday
        low = min(round(fewest * _FEWEST_ROWS), fewest - _ROWS_BY_CHANCE)
        high = max(most * _MOST_ROWS, most + _ROWS_BY_CHANCE)
        if not low <= tonight.size <= high:
            rows = _plural(tonight.size, "row")
            yield f"{rows} tonight; usual on this weekday: {max(low, 0):,} to {high:,}"

    def _compare_shops(self, tonight: _Figures, peers: list[_Figures]) -> Iterator[str]:
        money = self.result.plan.money
        for shop in [None, *peers[-1].orders]:
            where = _quote(shop) if shop else "all shops"
            fewest = min(_usual([_money_of(shop, night.orders) for night in peers]))
            if fewest >= _MIN_ORDERS_TO_MISS and not _money_of(shop, tonight.orders):
                yield f"no order in {where} tonight; usual: {fewest:,} or more"

            mean = tonight.per_order(shop)
            means = [cents for night in peers if (cents := night.per_order(shop)) is not None]
            if mean is None or not means:
                continue
            bounds = []
            for usual in _usual(means):
                bounds += [usual // _MONEY_FACTOR, usual * _MONEY_FACTOR]
            low, high = min(bounds), max(bounds)
            if not low <= mean <= high:
                usual_range = f"{money(low)} to {money(high)}"
                yield f"{money(mean)} an order in {where} tonight; usual: {usual_range}"

    def _find_missed_days(self, weekdays: set[int]) -> Iterator[str]:
        now = self.manifest["created_at"]
        last = max((event.kept_at for event in self.attempts if event.kept_at <= now), default=now)
        passed = datetime.fromisoformat(now) - datetime.fromisoformat(last)
        gap = range(_day_number(last) + 1, self.day)
        if passed > _MAX_TIME_BETWEEN_RUNS and any(day % 7 in weekdays for day in gap):
            yield f"no run was kept on {_Days(gap[0], gap[-1]).describe_those_without([])}"


# ---- Listing the runs ----------------------------------------------------------------------------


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


class _History:
    """The runs and the refused nights of a store that a query picks."""

    def __init__(self, store: _Store, query: _Query) -> None:
        self.store = store
        self.query = query
        self.plan = _Plan(_make_params(query.options))  # for its period and its zone
        self.hashes = () if query.reads is None else self._hashes_meant_by(query.reads)

    def report(self) -> _HistoryReport:
        store, query = self.store, self.query
        runs = []
        before = None
        for event in store.runs():
            if self._picks(event):
                runs.append(self._describe(event, before))
            before = event.run or before
        refused = [
            _RefusedNight(
                kept_at=night.kept_at,
                kinds=night.line["refused"],
                inputs=night.inputs(),
                command=night.command_to_rerun(),
            )
            for night in store.refused()
            if self._picks(night)
        ]
        shown = [event for event in store.runs() if not event.kept_at or self._picks(event)]
        findings = store.find_lost(shown, "warn")
        if not runs and query.reads and os.path.isfile(query.reads):
            cause = "--reads compares bytes, so a copy that was saved again or mailed may not match"
            findings.append(_finding("no_match", "note", cause, query.reads))
        return _HistoryReport(
            ok=True, findings=findings, shop=query.shop, runs=runs, refused=refused
        )

    @staticmethod
    def _hashes_meant_by(reads: str) -> tuple[str, ...]:
        """Or the start of one. An archive stands for its bytes, and for what it unpacks to."""
        if os.path.isfile(reads):
            return _hash_file(reads)["sha256"], _hash_unpacked(reads)
        if not re.fullmatch("[0-9a-fA-F]{8,64}", reads):
            raise _usage_error(
                f"--reads takes a file, or a hash of 8 digits or more, not {_quote(reads)}"
            )
        return (reads.lower(),)

    def _picks(self, event: _Event) -> bool:
        if self.hashes and not any(one.startswith(self.hashes) for one in event.drops().values()):
            return False
        period = self.plan.period
        if not event.day or not period:
            return bool(event.day)
        return period.holds(self.plan.calendar.read(event.kept_at))

    def _describe(self, event: _Event, before: _Run | None) -> _ListedRun:
        run = event.run
        amounts = run.amounts() if run else None
        changed = []
        if run and before:
            old, new = (
                _Run.identity(one.manifest) | {"params": one.params} for one in (before, run)
            )
            changed = [name for name in ("code", "inputs", "params") if old[name] != new[name]]
        return _ListedRun(
            run_id=event.run_id,
            kept_at=event.kept_at,
            output=_path_to_text(run.output_path) if run else None,
            amount_cents=None if amounts is None else _money_of(self.query.shop, amounts),
            decimals=run.params["decimals"] if run else None,
            inputs=event.inputs(),
            changed=changed,
        )


# ---- Summing the drops that were kept ------------------------------------------------------------


class _KeptDrop(NamedTuple):
    sha256: str
    name: str  # that it was first kept under
    night: _Event  # the first that had it
    place: int  # of that night
    path: str  # empty if no kept run holds it any more
    root: str  # the folder that its name in this run is relative to


class _NightsInput(NamedTuple):
    """What a kept run made of one of its drops."""

    run: _Run
    input: _Input
    kept_at: str


class _KeptDrops:
    """The drops of a run that come from kept runs: all of a store's, or some that were named."""

    def __init__(self) -> None:
        self.drops: list[_KeptDrop] = []  # in run order
        self.findings: list[Finding] = []
        self.are_named_apart = False  # whether equal bytes under two names are two drops

        # Only a sum of a whole store has these.
        self.is_a_sum = False
        self.newest = _Options({})  # the newest night's
        self.readings: dict[str, _NightsInput] = {}  # the last of each drop, by its hash
        self.withdrawn: dict[str, dict[str, str]] = {}
        self.refused: dict[_Event, list[_NamedHash]] = {}  # each with the drops that it lacks
        self.gone: dict[str, str] = {}  # by run_id, what was lost with it

    # ---- Which drops, and in which order

    def take_all(self, store: _Store, options: _Options) -> None:
        _raise_if_stopped(_stops(store.find_lost(store.runs(), "stop")))
        self.is_a_sum = True
        self.withdrawn = store.read_withdrawn()
        self.refused = store.refused(self.withdrawn)
        self.gone = store.gone(self.withdrawn)
        nights = store.nights()
        sums = [event for event in store.runs() if event.is_from_kept]
        for event in sums + nights:
            if event.run:
                self.newest = event.run.options
                for entry in event.run.manifest["inputs"]:
                    self.readings[entry["sha256"]] = _NightsInput(event.run, entry, event.kept_at)
        self.are_named_apart = _tell_equal_drops_apart(options.values, nights)

        # A drop is read from the first night that still holds it, or else from a kept sum.
        drops = self._in_order(nights, _hashes_by_path(nights + sums))
        drops = [drop for drop in drops if drop.sha256 not in self.withdrawn]
        globs = options.globs
        left_out = {drop.name for drop in drops if globs and not _is_drop_name(drop.name, globs)}
        self.drops = self._checked([drop for drop in drops if drop.name not in left_out])
        self.findings = [*self._note_omissions(nights), *_note_unmatched(sorted(left_out))]
        if not self.drops:
            cause = "holds no kept drops to sum"
            if self.refused:
                cause += f", and {_plural(len(self.refused), 'refused night')}"
            no_drops = _finding("no_drops", "stop", cause, _path_to_text(store.path))
            raise LineageError([*self.findings, no_drops], exit_code=2)

    def take_named(self, paths: list[str]) -> None:
        """Of the paths that lie in kept runs, whose names say nothing of their order."""
        runs = {_absolute_path(path): _kept_run_around(path) for path in paths}
        folders = {folder for folder in runs.values() if folder}
        homes = sorted({os.path.dirname(folder) for folder in folders})
        events = [event for home in homes for event in _Store(home).runs()]
        if len(homes) > 1:
            events.sort(key=attrgetter("kept_at"))
        named = [event for event in events if event.folder in folders]
        _raise_if_stopped(_Store.find_lost(named, "stop"))
        hashes = {path: sha256 for path, sha256 in _hashes_by_path(named).items() if path in runs}
        for path, folder in runs.items():
            if folder and path not in hashes:
                raise _data_error("kept_damaged", "lies in a kept run that did not read it", path)
        self.are_named_apart = len(folders) == 1 or _tell_equal_drops_apart({}, named)
        if len(folders) == 1:  # its own order and names still hold
            drops = [
                _KeptDrop(sha256, _own_name(path), named[0], 0, path, os.path.dirname(path))
                for path, sha256 in hashes.items()
            ]
        else:
            drops = self._in_order(sorted(events, key=attrgetter("is_from_kept")), hashes)
        self.drops = self._checked(drops)

    def _identity(self, name: str, sha256: str) -> tuple[str, str]:
        return sha256, _strip_gz(_own_name(name)) if self.are_named_apart else ""

    def _in_order(self, nights: list[_Event], hashes: dict[str, str]) -> list[_KeptDrop]:
        """Each drop that one of these paths holds, once, in the order in which they became current.

            night 1: a=X      night 2: a=Y  b=Z      night 3: a=X  b=Z      ->   Y  X  Z

        A night is walked backwards, so that a new or returning drop can be put just before the one
        that followed it that night.
        """
        paths: dict[tuple[str, str], str] = {}
        for path, sha256 in hashes.items():
            paths.setdefault(self._identity(path, sha256), path)
        drops: dict[tuple[str, str], _KeptDrop] = {}
        order: list[tuple[str, str]] = []
        current: dict[str, str] = {}  # the hash that each name last had
        for place, night in enumerate(nights):
            successor = None
            for name, sha256 in reversed(night.drops().items()):
                key = self._identity(name, sha256)
                is_new = key not in drops
                has_changed = current.get(name, sha256) != sha256 and not night.is_from_kept
                is_back = has_changed and not is_new and key != successor
                if is_new:
                    path, root = paths.get(key, ""), night.store.path
                    drops[key] = _KeptDrop(sha256, _own_name(name), night, place, path, root)
                if is_back:
                    order.remove(key)
                if is_new or is_back:
                    order.insert(order.index(successor) if successor else len(order), key)
                current[name] = sha256
                successor = key
        return [drops[key] for key in order if drops[key].path]

    def _checked(self, drops: list[_KeptDrop]) -> list[_KeptDrop]:
        """Raises if one is damaged. One that was kept once more as an archive is still one."""
        _refuse_damaged(drop.path for drop in drops if _hash_in_kept_run(drop.path) != drop.sha256)
        firsts: dict[tuple[str, str], _KeptDrop] = {}
        for drop in sorted(drops, key=attrgetter("place")):
            content = _hash_unpacked(drop.path) if _is_archive(drop.path) else drop.sha256
            if content not in self.withdrawn:
                firsts.setdefault(self._identity(drop.name, content), drop)
        paths = {drop.path for drop in firsts.values()}
        return [drop for drop in drops if drop.path in paths]

    def _note_omissions(self, nights: list[_Event]) -> Iterator[Finding]:
        days = {night.day for night in nights if night.day}
        gaps = _Days(min(days), max(days)).describe_those_without(days) if days else ""
        if gaps:
            yield _finding("days_without_run", "note", f"no run was kept on {gaps}")
        for sha256, drop in self.withdrawn.items():
            cause = f"{sha256[:12]} is withdrawn: {drop['reason'] or 'no reason is given'}"
            reading = self.readings.get(sha256)
            if reading:
                entry = reading.input | {"name": drop["name"]}
                yield _drop_finding(
                    "withdrawn", "note", f"{cause}; it held", entry, reading.run.params
                )
            else:
                yield _finding("withdrawn", "note", cause, drop["name"])

    # ---- With which options

    def given(self) -> set[str]:
        return self.newest.given - {"period", "in_order"}

    def given_for(self, drop: _KeptDrop) -> set[str]:
        """By the newest night for the whole run, and by its own night for reading it."""
        own = self._options_of(drop).for_drop(self.readings[drop.sha256].input["name"]).given
        return self.given().intersection(_RUN_WIDE) | own.difference(_RUN_WIDE)

    def _options_of(self, drop: _KeptDrop) -> _Options:
        """Those of its last night. They hold only in a sum of a whole store."""
        return self.readings[drop.sha256].run.options if self.is_a_sum else self.newest

    def allowed_for(self, drop: _KeptDrop) -> list[str]:
        options = self._options_of(drop)
        answered = ["repeated_id:duplicates"] if "duplicates" in options.given else []
        return options.allowed + answered

    def sources_of(self, drop: _KeptDrop) -> Sequence[_Json]:
        return self._options_of(drop).sources.tables

    def nights_by_value(self, key: str) -> dict[Any, list[str]]:
        """The days on which the drops were read under each value of an option."""
        days = defaultdict(list)
        for drop in self.drops:
            for value in _as_list(self._options_of(drop).values.get(key)):
                days[value].append(self.readings[drop.sha256].kept_at[:10])
        return {value: _distinct(own) for value, own in days.items()}

    def params_under(self, options: _Options, drops: dict[str, _KeptDrop]) -> _Params:
        """The newest night's, with a source for the drops that their own nights read otherwise.

        The options that are given now outrank both.
        """
        given_now = {key: options.values[key] for key in options.given}
        not_carried: dict[str, Any] = {"period": None, "in_order": False, "sources": []}
        of_run: _Json = _Options(not_carried | given_now, self.newest).params
        run_wide = {key: of_run[key] for key in _RUN_WIDE}
        if not of_run["timezone"]:
            run_wide["source_timezone"] = None
        given = options.given | self.given()

        sources: dict[str, dict[str, Any]] = {}
        worked_out: dict[str, dict[str, Any]] = {}  # most nights are read alike
        for name, drop in drops.items():
            its_night = self._options_of(drop).for_drop(self.readings[drop.sha256].input["name"])
            for_drop = given_now | options.sources.options_for(name)
            case = repr([its_night.values, sorted(its_night.given), for_drop])
            if case not in worked_out:
                of_drop = _Options(run_wide | for_drop, its_night).params
                worked_out[case] = _Sources.between(
                    of_run, of_drop, (its_night.given | set(for_drop)) - given
                )
            if source := worked_out[case]:
                table = sources.setdefault(repr(source), {"files": [], **source})
                table["files"].append(_Glob.escape(name))
        return _make_params({**of_run, "sources": list(sources.values())})


def _tell_equal_drops_apart(values: _Json, events: list[_Event]) -> bool:
    """Whether a fill takes cells from a drop's name, or a night was told to count equal drops."""
    runs = [event.run for event in events if event.run]
    for run in runs:
        hashes = [entry["sha256"] for entry in run.manifest["inputs"]]
        allows_overlap = any(word.startswith("overlap") for word in run.options.allowed)
        if allows_overlap and len(set(hashes)) < len(hashes):
            return True
    return bool(re.search("{file}|{folder}", repr([values, *(run.params for run in runs)])))


def _hashes_by_path(events: list[_Event]) -> dict[str, str]:
    hashes = {}
    for event in events:
        if event.run:
            hashes.update(event.run.kept_drops())
    return hashes


def _check_none_is_deleted(folder: str) -> None:
    """Refuse a folder in a kept run that has lost a drop, which a listing would not notice."""
    around = _kept_run_around(os.path.join(folder, "any"))
    kept = _Run.load_kept(around) if around else None
    if kept:
        _refuse_damaged(path for path in kept.kept_drops() if not os.path.isfile(path))


def _note_unmatched(names: list[str]) -> Iterator[Finding]:
    if names:
        cause = (
            f"it takes another --glob to read {_plural(len(names), 'file')}: {_quote_list(names)}"
        )
        yield _finding("unmatched_drops", "note", cause)


def _is_drop_name(name: str, globs: Sequence[str] = ()) -> bool:
    if globs:
        return any(_Glob(glob).fits(name) for glob in globs)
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


# ==== 26. The store ===============================================================================
#
# In comes a folder of kept runs. Out goes one list of what happened in it, in order. Or in comes
# a run, or the drops of a refused night, and it is kept there.
#
#     kept/.log.jsonl          one line each time that a run was kept or refused
#     kept/<run_id>/           an output, its manifest, its drops and its code
#     kept/.refused/<id>/      the drops of a night that gave no run
#     kept/.refused/<id>.manifest.json   its options, if flags cannot say them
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
    beside: NotRequired[list[str]]  # the files of a refused run that only may be drops
    order: NotRequired[list[str]]  # of its drops, where that is not by their names
    # How the run's files differ from those of its source's line before: a hash, or None if the name
    # is gone. They spare the next run a look into every manifest, and outlive the run's folder.
    changes: NotRequired[dict[str, str | None]]


class _Event:
    """One time that a run was kept or refused."""

    def __init__(self, store: _Store, line: _LogLine, files: dict[str, str]) -> None:
        self.store = store
        self.line = line
        self.files = files  # their hashes, by their names in the folder, as the log has them
        self.run_id = line["run_id"]
        self.kept_at = line["kept_at"]  # empty if neither the log nor a manifest tells
        self.day = _day_number(self.kept_at) if _is_time(self.kept_at) else 0
        self.source = line["source"]  # empty if the log lacks this event
        self.is_refused = "refused" in line
        self.is_from_kept = bool(line.get("from_kept"))
        self.folder = os.path.join(store.path, _REFUSED if self.is_refused else "", self.run_id)

    @property
    def run(self) -> _Run | None:
        """None if its folder is gone, or its manifest damaged."""
        return self.store.load(self.folder)

    def drops(self) -> dict[str, str]:
        """Their hashes by their names, as far as they are known."""
        logged = {
            name.removeprefix("drops/"): sha256
            for name, sha256 in self.files.items()
            if name.startswith("drops/")
        }
        if (logged and not self.store.is_thorough) or not self.run:
            return logged
        recorded = {entry["name"]: entry["sha256"] for entry in self.run.manifest["inputs"]}
        # A run that was kept again may have had other names, unless a torn line has garbled them.
        is_renamed = "again" in self.line and set(logged.values()) == set(recorded.values())
        return logged if is_renamed else recorded

    def inputs(self) -> list[_NamedHash]:
        return [_NamedHash(name=name, sha256=sha256) for name, sha256 in self.drops().items()]

    def command_to_rerun(self, withdrawn: Collection[str] = ()) -> str:
        folder = os.path.join(self.folder, "drops")
        arguments = list(self.line.get("arguments", []))
        if len(arguments) > 1 and arguments[0] == "--like":  # whose path may start in this store
            arguments[1] = os.path.join(self.store.path, arguments[1])
        names = [name for name, sha256 in self.drops().items() if sha256 not in withdrawn]
        paths = [os.path.join(folder, name) for name in self.line.get("order", []) if name in names]
        if len(names) < len(self.drops()):
            others = arguments[: arguments.index("--glob")] if "--glob" in arguments else arguments
            arguments = others + _spell({"glob": [_Glob.escape(name) for name in names]})
        flags = ["--keep", self.store.path, "--out", f"night-{self.kept_at[:10]}.csv"]
        return _shell_command("run", *(paths or [folder]), *flags, *arguments)


class _Store:
    """Unless it `is_thorough`, it knows only what the log says."""

    def __init__(self, path: str, is_thorough: bool = True) -> None:
        self.path = path
        self.is_thorough = is_thorough
        self.load = cache(_Run.load_kept)
        self.log = os.path.join(path, _LOG_NAME)
        self.latest_files: dict[str, dict[str, str]] = {}  # by source
        data = _read_file(self.log, _MAX_DROP_BYTES) if os.path.lexists(self.log) else b""
        self.ends_in_mid_line = data[-1:] not in (b"", b"\n")
        lines = [_parse_log_line(text) for text in data.splitlines()]
        self.is_log_whole = all(lines)
        events = self._with_reruns_in_place([self._replay(line) for line in lines if line])
        self.events = self._with_unlogged(events) if is_thorough else events

    def _replay(self, line: _LogLine) -> _Event:
        files = {**self.latest_files.get(line["source"], {}), **line.get("changes", {})}
        present = {name: sha256 for name, sha256 in files.items() if sha256 and "changes" in line}
        self.latest_files[line["source"]] = present
        return _Event(self, line, present)

    def _with_reruns_in_place(self, events: list[_Event]) -> list[_Event]:
        """A rerun of refused drops takes the place of their night, or of each that had them."""
        timeline = []
        last_tries: dict[str, dict[int, _Event]] = defaultdict(dict)  # by id, and then by day
        reruns: dict[_Event, list[_Event]] = defaultdict(list)
        for event in events:
            refused_nights = last_tries[_refused_id_in(event.source)].values()
            for night in refused_nights:
                line = event.line | {"kept_at": night.kept_at, "source": night.source}
                reruns[night].append(_Event(self, line, event.files))
            if not refused_nights:
                timeline.append(event)
                if event.is_refused:
                    last_tries[event.run_id][event.day] = event
        return [one for event in timeline for one in [event, *reruns[event]]]

    def _with_unlogged(self, logged: list[_Event]) -> list[_Event]:
        """The log lacks such a run, or knows only that it was kept again on a later day."""
        from heapq import merge

        firsts = {event.run_id: event for event in reversed(logged)}
        unlogged = []
        for run_id in _kept_run_ids(self.path):
            first = firsts.get(run_id)
            if first and "again" not in first.line:
                continue
            run = self.load(os.path.join(self.path, run_id))
            kept_at = run.manifest["created_at"] if run else ""
            if not first or "" < kept_at[:10] < first.kept_at[:10]:
                is_a_sum = run is not None and self._looks_like_a_sum(run.manifest)
                line = _LogLine(kept_at=kept_at, run_id=run_id, source="", from_kept=is_a_sum)
                unlogged.append(_Event(self, line, {}))
                self.is_log_whole &= is_a_sum or (run is not None and run.predates_logs)
        for path in _files_below(os.path.join(self.path, _REFUSED)):
            own = path.endswith(_LOG_NAME) and _parse_log_line(_read_file(path, _MAX_DROP_BYTES))
            if own and own["run_id"] not in firsts and "refused" in own:
                unlogged.append(_Event(self, own, cast(dict[str, str], own.get("changes", {}))))
        by_time = attrgetter("kept_at")
        return list(merge(sorted(unlogged, key=by_time), logged, key=by_time))

    @staticmethod
    def _looks_like_a_sum(manifest: _Manifest) -> bool:
        """Version 1.0 shows it only in the names of the drops."""
        names = [entry["name"] for entry in manifest["inputs"]]
        return _is_made_from_kept(manifest) or any(name != _own_name(name) for name in names)

    def runs(self) -> list[_Event]:
        return [event for event in self.events if not event.is_refused]

    def nights(self) -> list[_Event]:
        """The runs of drops that were live, and not sums of kept ones."""
        return [event for event in self.runs() if not event.is_from_kept]

    def refused(self, withdrawn: Collection[str] = ()) -> dict[_Event, list[_NamedHash]]:
        """The refused nights that a sum of the kept runs would lack, each with the drops it lacks.

        So not one whose drops were all kept before, as when --strict refuses `nothing_new`, nor one
        whose drops have been run or withdrawn since.
        """
        settled = {sha256 for event in self.runs() for sha256 in event.drops().values()}
        settled.update(withdrawn)
        lasts = {(event.day, event.source): event for event in self.events}
        nights = {}
        for event in [event for event in self.events if event.is_refused]:
            # A run for that night has passed its questions, so what it left unread was no drop.
            was_run = not lasts[event.day, event.source].is_refused
            no_drops = event.line.get("beside", []) if was_run else []
            files = [file for file in event.inputs() if file["name"] not in no_drops]
            lacking = [file for file in files if file["sha256"] not in settled]
            if lacking:
                nights[event] = lacking
        return nights

    def gone(self, withdrawn: Collection[str]) -> dict[str, str]:
        """By run_id: what is lost with each deleted night whose drops no other run holds."""
        held = {sha256 for event in self.runs() if event.run for sha256 in event.drops().values()}
        held.update(withdrawn)
        losses = {}
        for event in [night for night in self.nights() if not os.path.lexists(night.folder)]:
            lost = [drop for drop in event.inputs() if drop["sha256"] not in held]
            if lost or not event.drops():
                losses[event.run_id] = (
                    f"run {event.run_id} of {event.kept_at} was deleted, and no kept run holds its "
                    f"{_newest_drops(lost) or 'drops'}"
                )
        return losses

    @staticmethod
    def find_lost(events: list[_Event], if_damaged: _Severity) -> list[Finding]:
        """Those of these runs whose manifests cannot be had."""
        findings = []
        for event in {event.run_id: event for event in events if not event.run}.values():
            if os.path.lexists(event.folder):
                cause = (
                    "the manifest of this kept run is damaged or gone; restore it, or move it away"
                )
                findings.append(
                    _finding("kept_damaged", if_damaged, cause, _path_to_text(event.folder))
                )
            else:
                cause = (
                    f"run {event.run_id} of {event.kept_at} is in the log, but its folder is gone"
                )
                findings.append(_finding("run_deleted", "note", cause))
        return findings

    def read_withdrawn(self) -> dict[str, dict[str, str]]:
        """What `context` records of each drop that the user has withdrawn, by its hash."""
        path = os.path.join(self.path, _WITHDRAWN)
        for name in os.listdir(self.path):
            if re.fullmatch(r"(?i)\.?withdrawn(\.txt)?", name) and name != _WITHDRAWN:  # by Notepad
                cause = f"is not read: the list of withdrawn drops must be named just {_WITHDRAWN}"
                raise _cannot_run(
                    "bad_withdrawal", cause, _path_to_text(os.path.join(self.path, name))
                )
        if not os.path.lexists(path):
            return {}
        names = {sha256: name for event in self.events for name, sha256 in event.drops().items()}
        withdrawn = {}
        for number, data in enumerate(_read_file(path, _MAX_DOCUMENT_BYTES).splitlines(), 1):
            line = data.decode("utf-8-sig", "replace").strip()
            if not line or line.startswith("#"):
                continue
            start, *reason = line.split(maxsplit=1)
            meant = [sha256 for sha256 in names if sha256.startswith(start.lower())]
            if len(meant) != 1 or len(start) < 8:
                cause = (
                    f"{_quote(start)} starts the hash of {_plural(len(meant), 'kept drop')}; "
                    "a line holds 8 digits or more of one drop's hash, and a reason, in UTF-8"
                )
                raise _cannot_run("bad_withdrawal", cause, _path_to_text(path), number)
            (sha256,) = meant
            withdrawn[sha256] = {"name": names[sha256], "sha256": sha256, "reason": "".join(reason)}
        return withdrawn

    # ---- Keeping. The caller holds the lock. After a kill, the log may only lack the run

    def keep(self, manifest: _Manifest, result: _Result, source: str, output: str) -> list[Finding]:
        self._check_rerun(result, source)
        manifest = _standalone_manifest(manifest)
        folder = os.path.join(self.path, manifest["run_id"])
        line = _LogLine(kept_at=manifest["created_at"], run_id=manifest["run_id"], source=source)
        hashes = _Run.kept_hashes(manifest)
        findings = []
        if _is_made_from_kept(manifest):
            line["from_kept"] = True
        if os.path.lexists(folder):
            self._check_already_kept(folder, manifest)
            line["again"] = True
        else:
            written = zip(_written_files(manifest), [result.output, result.conformed], strict=False)
            contents = {entry["name"]: data for entry, data in written}
            contents[_manifest_path_for(manifest["output"]["name"])] = _Run.as_bytes(manifest)
            drops = [drop.origin for drop in result.drops]
            findings = self._store(folder, drops, contents | {"lineage.py": _CODE}, [output])
        self.append(line, hashes)
        return findings

    def _check_rerun(self, result: _Result, source: str) -> None:
        """Only a refused night's own bytes may take its place."""
        run_id = _refused_id_in(source)
        hashes = {
            one for event in self.events if event.run_id == run_id for one in event.files.values()
        }
        strangers = [drop.origin.path for drop in result.drops if drop.origin.sha256 not in hashes]
        if hashes:
            _refuse_damaged(strangers, "it is not the drop of its night")

    def keep_refused(
        self,
        drops: list[_DropFile],
        beside: list[_DropFile],
        source: str,
        kinds: list[str],
        arguments: list[str],
    ) -> None:
        if source.startswith(_REFUSED):  # a rerun, whose drops are here already
            return
        files = [
            _DropFile(file.name, file.path, _hash_at(file.path))
            for file in drops + beside
            if os.path.isfile(file.path) and os.path.getsize(file.path) <= _MAX_DROP_BYTES
            if os.access(file.path, os.R_OK) and not _leads_out(file.name)
        ]
        hashes = {f"drops/{file.name}": str(file.sha256) for file in files}
        name = _sha256(json.dumps(hashes).encode())[:16]
        line = _LogLine(
            kept_at=_now(), run_id=name, source=source, refused=kinds, arguments=arguments
        )
        if beside:
            line["beside"] = [file.name for file in beside]
        if "--in-order" in arguments:
            line["order"] = [drop.name for drop in drops]
        folder = os.path.join(self.path, _REFUSED, name)
        if not os.path.lexists(folder):
            record = json.dumps({**line, "changes": hashes}).encode()  # in case the log is lost
            self._store(folder, files, {_LOG_NAME: record}, [])
        self.append(line, hashes)

    def _store(
        self, folder: str, drops: list[_DropFile], contents: dict[str, bytes], originals: list[str]
    ) -> list[Finding]:
        """Make a folder, whole or not at all.

        What is made from the drops is open to nobody who may not read them and the `originals`.
        """
        paths = [drop.path for drop in drops] + [path for path in originals if os.path.exists(path)]
        shared = _Access.of(paths, folder)
        with _temporary_beside(folder) as staging:
            new = _NewFolder(staging, self.events)
            for drop in drops:
                new.add(
                    f"drops/{drop.name}", str(drop.sha256), _Access.of([drop.path], folder), drop
                )
            for name, data in contents.items():
                new.add(name, _sha256(data), _Access() if data is _CODE else shared, data)
            os.rename(staging, folder)
        return new.findings

    @staticmethod
    def _check_already_kept(folder: str, manifest: _Manifest) -> None:
        kept = _Run.load_kept(folder)
        damaged = [_manifest_path_for(_resolve_name(folder, manifest["output"]["name"]))]
        if kept and kept.manifest["ledger"] == manifest["ledger"]:
            paths = {
                kept.path_of(name): sha256
                for name, sha256 in _Run.kept_hashes(kept.manifest).items()
            }
            damaged = [path for path in paths if _hash_at(path) != paths[path]]
        remedy = (
            f"a kept run is never overwritten, so move {_path_to_text(folder)} away and run again"
        )
        _refuse_damaged(damaged, remedy)

    def append(self, line: _LogLine, files: dict[str, str]) -> None:
        before = self.latest_files.get(line["source"], {})
        line["changes"] = {
            name: files.get(name) for name in files | before if files.get(name) != before.get(name)
        }
        start = "\n" if self.ends_in_mid_line else ""  # as a kill may leave it
        with open(self.log, "ab") as log:
            _write_to_disk(log, f"{start}{json.dumps(line)}\n".encode())


class _NewFolder:
    """Read-only files. One whose bytes the log knows of is a link to the newest copy of them."""

    def __init__(self, path: str, events: list[_Event]) -> None:
        self.path = path
        self.findings: list[Finding] = []
        self.copies: dict[str, tuple[str, str]] = {}  # a folder and a name, by hash
        for event in events:
            if "again" not in event.line and os.path.isdir(event.folder):
                self.copies |= {
                    sha256: (event.folder, name) for name, sha256 in event.files.items()
                }

    def add(self, name: str, sha256: str, access: _Access, content: bytes | _DropFile) -> None:
        if _leads_out(name):
            raise _usage_error("cannot be kept, since its name leads out of its folder", name)
        path = _resolve_name(self.path, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if sha256 in self.copies:
            copy = _resolve_name(*self.copies[sha256])
            if os.path.islink(copy) or _hash_at(copy) != sha256:
                self.findings.append(_kept_damaged(copy, "warn", "the new run does not share it"))
            elif access.covers(copy) and _try_to_link(copy, path):
                return
        data = content if isinstance(content, bytes) else _read_drop_file(content)[0]
        access.create(path, data, 0o444)
        self.copies[sha256] = self.path, name


def _is_made_from_kept(manifest: _Manifest) -> bool:
    return "kept_at" in manifest["context"]


def _refused_id_in(source: str) -> str:
    """That of the refused night whose drops lie in this folder, or nothing."""
    match = re.match(rf"\{_REFUSED}/({_RUN_ID})", source)
    return match[1] if match else ""


def _standalone_manifest(manifest: _Manifest) -> _Manifest:
    """The same manifest, with all its paths inside the kept run."""
    placeless = ("python", "glob", "given", "allow", "kept_at", "withdrawn")
    context = {key: value for key, value in manifest["context"].items() if key in placeless}
    manifest = manifest | {"context": cast(_Context, {"source": "drops", **context})}
    if "conformed" in manifest:
        entry = manifest["conformed"]
        manifest["conformed"] = entry | {"name": os.path.basename(entry["name"])}
    names = ["lineage.py", *(entry["name"] for entry in _written_files(manifest))]
    if len(set(names)) < len(names):
        cause = "a kept run holds the output, the conformed file and lineage.py"
        raise _usage_error(f"{cause}, so their names must differ")
    return manifest


def _refuse_damaged(paths: Iterable[str], remedy: str = "restore it from a copy") -> None:
    _raise_if_stopped([_kept_damaged(path, "stop", remedy) for path in paths])


def _parse_log_line(text: bytes) -> _LogLine | None:
    """None for a torn line. Every night reads every line, for which `_has_shape` is too slow."""
    try:
        line: _LogLine = json.loads(text)
        lists = [*line.get("refused", []), *line.get("arguments", [])]
        lists += [*line.get("beside", []), *line.get("order", [])]
        texts = [line["source"], *filter(None, line.get("changes", {}).values()), *lists]
        is_whole = re.fullmatch(_RUN_ID, line["run_id"]) and _is_time(line["kept_at"])
        if any(_leads_out(name) for name in line.get("changes", {})):
            return None
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return None
    return line if is_whole and set(map(type, texts)) == {str} else None


def _is_time(text: str) -> bool:
    """As `_now` writes it."""
    try:
        return text.endswith("+00:00") and datetime.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def _newest_drops(inputs: list[_NamedHash]) -> str:
    newest = ", ".join(f"{entry['name']} {entry['sha256'][:12]}" for entry in inputs[-3:])
    return f"{len(inputs) - 3:,} earlier, {newest}" if inputs[3:] else newest


# ==== 27. Stored runs =============================================================================
#
# A run is found again by a path: its output, its manifest, or a kept folder. In comes that path,
# and out goes the run, which can find its drops and be rebuilt.
#
#     shops.csv  ->  shops.manifest.json  ->  {"run_id": ..., "params": ..., "inputs": [...]}
#
# The hard part is age. A manifest may be years old, edited, or another program's. So it is held
# against its shape, and compared only on what it recorded.

_MANIFEST_VERSION = 1
_MANIFEST_SUFFIX = ".manifest.json"
_MANIFEST_START = rb'(?s)(\xef\xbb\xbf)?\s*\{(\s*"manifest_version": 1,\s*"ru|.*"code_sha256"\s*:)'
_RUN_ID = "[0-9a-f]{16}"
_LOG_NAME = ".log.jsonl"  # hidden, so that DIR/* still means the runs


class _Context(TypedDict):
    source: str  # the drops' folder
    python: NotRequired[str]
    glob: NotRequired[list[str]]
    given: NotRequired[list[str]]  # the options that were named, which answers their questions
    allow: NotRequired[list[str]]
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


class _Run:
    """A manifest, and where its bytes are."""

    def __init__(self, manifest_path: str, output_path: str | None = None) -> None:
        self.manifest_path = manifest_path
        self.folder = os.path.dirname(manifest_path)
        self.manifest, self.params = _read_manifest(manifest_path)
        self.id = self.manifest["run_id"]
        self.written_files = _written_files(self.manifest)
        self._check_names()
        self.output_path = output_path or self._find_output()
        # By real path, the hash of each file that it wrote, and one that a kill may have left.
        replaced = self.manifest["context"].get("replaced_conformed", "")
        self.claims = {
            os.path.realpath(self.path_of(entry["name"])): [entry["sha256"], replaced]
            for entry in self.written_files
        }

    def _check_names(self) -> None:
        """A run may be a stranger's. Its drops lie in one folder, as does all of a kept run."""
        names = [entry["name"] for entry in self.manifest["inputs"]]
        if _is_kept_run(self.folder):
            context = self.manifest["context"]
            names += [context["source"], context.get("kept", ""), *self.kept_hashes(self.manifest)]
        for name in filter(_leads_out, names):
            cause = f"this run is damaged: the name {_quote(name)} leads out of its folder"
            raise _data_error("kept_damaged", cause, _path_to_text(self.manifest_path))

    def _find_output(self) -> str:
        """The file with the manifest's stem, as when both were renamed, or the recorded one."""
        name = self.manifest["output"]["name"]
        namesake = self.manifest_path.removesuffix(_MANIFEST_SUFFIX) + _suffix_of(name)
        is_pair = self.manifest_path.endswith(_MANIFEST_SUFFIX) and os.path.exists(namesake)
        return namesake if is_pair else self.path_of(name)

    # ---- Finding one

    @staticmethod
    def load(output: _Path) -> _Run:
        """Given the output, its manifest, which may have any name, or a kept run."""
        path = _kept_run_named(os.fspath(output))
        kind = _classify(path)
        if kind == "kept run":
            if run := _Run.load_kept(path):
                return run
            path = next(iter(_manifests_in(path)), path)  # to say what is wrong with it
        manifest_path = path if _is_manifest(path) else _manifest_path_for(path)
        if os.path.isdir(path) or not os.path.exists(manifest_path):
            cause = {
                "store": f"holds kept runs; name one as {os.path.join(path, '<run_id>')}",
                "folder": "is a folder, and has no manifest; name an output, such as shops.csv",
            }.get(kind, f"there is no manifest {manifest_path}; `run` writes it beside the output")
            raise _cannot_run("no_manifest", cause, path)
        return _Run(manifest_path, None if path == manifest_path else path)

    @staticmethod
    def peek(manifest_path: str) -> _Run | None:
        """None unless a sound manifest is there."""
        try:
            return _Run(manifest_path) if _is_manifest(manifest_path) else None
        except (LineageError, OSError):
            return None

    @staticmethod
    def load_kept(folder: str) -> _Run | None:
        """None if the manifest in a kept run's folder is gone, damaged, or not that run's."""
        run_id = os.path.basename(os.path.abspath(folder))
        for path in _manifests_in(folder):
            run = _Run.peek(path)
            if run and run.id == run_id and run.has_its_id:
                return run
        return None

    @staticmethod
    def is_named_by(paths: list[str]) -> bool:
        """Rather than drops, even one that has somebody's manifest beside it."""
        if len(paths) != 1:
            return False
        path = _kept_run_named(paths[0])
        if _is_kept_run(path) or _is_manifest(path) or path.endswith(_MANIFEST_SUFFIX):
            return True
        is_no_drop = _is_output(path) or not os.path.exists(path)
        return is_no_drop and os.path.exists(_manifest_path_for(path))

    # ---- Its manifest

    @staticmethod
    def describe(
        result: _Result, names: list[str], created_at: str, context: _Context
    ) -> _Manifest:
        """`names` are those of the output and, if there is one, of the conformed file."""
        feeds = [(edge.input, edge.output) for edge in result.edges]
        manifest = _Manifest(
            manifest_version=_MANIFEST_VERSION,
            run_id="",
            code_sha256=_CODE_SHA256,
            params=result.plan.params,
            inputs=result.inputs,
            output=_describe_output(names[0], result.output, len(result.ledger.by_shop)),
            ledger=result.ledger.by_fate(),
            column_lineage={column: _inputs_feeding(feeds, column) for column in _OUTPUT_COLUMNS},
            row_filters=_inputs_feeding(feeds, _EVERY_ROW),
            findings=result.findings,
            created_at=created_at,
            context=context,
            not_compared=["created_at", "context"],
        )
        for name in names[1:]:
            rows = result.conformed.count(b"\n")
            manifest["conformed"] = _describe_output(name, result.conformed, rows)
        manifest["run_id"] = _Run.id_of(manifest)
        return manifest

    @staticmethod
    def identity(manifest: _Manifest) -> dict[str, Any]:
        """All that the run_id covers."""
        identity = {
            "code": manifest["code_sha256"],
            "params": manifest["params"],
            "inputs": [entry["sha256"] for entry in manifest["inputs"]],
            "output": manifest["output"]["sha256"],
        }
        if "conformed" in manifest:
            identity["conformed"] = manifest["conformed"]["sha256"]
        return identity

    @staticmethod
    def id_of(manifest: _Manifest) -> str:
        text = _json_text(_Run.identity(manifest), sort_keys=True, separators=(",", ":"))
        return _sha256(text.encode())[:16]

    @staticmethod
    def as_bytes(manifest: _Manifest) -> bytes:
        data = f"{_json_text(manifest, indent=2)}\n".encode()
        if len(data) > _MAX_DOCUMENT_BYTES:
            cause = "the manifest would be over the limit of 64 MiB; run fewer drops at a time"
            raise _cannot_run("limit", cause)
        return data

    @staticmethod
    def kept_hashes(manifest: _Manifest) -> dict[str, str]:
        """The hash of each file of a kept run, by its name in the run's folder."""
        hashes = {f"drops/{entry['name']}": entry["sha256"] for entry in manifest["inputs"]}
        hashes |= {entry["name"]: entry["sha256"] for entry in _written_files(manifest)}
        return hashes | {"lineage.py": manifest["code_sha256"]}

    @cached_property
    def plan(self) -> _Plan:
        return _Plan(self.params)

    @cached_property
    def options(self) -> _Options:
        """A manifest before 2.0 does not say which were given: all but the defaults, then."""
        context = self.manifest["context"]
        unusual = [key for key, value in self.params.items() if value != _OPTIONS[key].default]
        values = {**self.params, "glob": context.get("glob", []), "allow": context.get("allow", [])}
        return _Options(values, given=context.get("given", unusual))

    @cached_property
    def has_its_id(self) -> bool:
        return self.id == _Run.id_of(self.manifest)

    @property
    def is_by_this_code(self) -> bool:
        return self.manifest["code_sha256"] == _CODE_SHA256

    @property
    def predates_logs(self) -> bool:
        """Version 1.0 wrote none. It shows in the params that it knew."""
        return "currency" not in self.manifest["params"].get("columns", {})

    def cents_of(self, fate: str) -> int:
        ledger = self.manifest["ledger"]
        return ledger[fate]["amount_cents"] if fate in ledger else 0

    # ---- Its files

    def path_of(self, name: str) -> str:
        return _resolve_name(self.folder, name)

    @cached_property
    def drops_folder(self) -> str:
        return self.path_of(self.manifest["context"]["source"])

    @property
    def kept_folder(self) -> str | None:
        kept = self.manifest["context"].get("kept")
        return self.path_of(kept) if kept else None

    def kept_drops(self) -> dict[str, str]:
        """Of a kept run: the path of each drop, and the hash that it should have."""
        inputs = self.manifest["inputs"]
        return {self.path_of(f"drops/{entry['name']}"): entry["sha256"] for entry in inputs}

    def wrote(self, output: bytes) -> bool:
        return _sha256(output) == self.manifest["output"]["sha256"]

    def read_totals(self) -> dict[str, _Totals] | None:
        """None unless the output still holds the recorded bytes."""
        if _hash_at(self.output_path) != self.manifest["output"]["sha256"]:
            return None
        return _parse_output(_read_file(self.output_path, _MAX_DROP_BYTES))

    def amounts(self, rebuilt: _Result | None = None) -> dict[str, int] | None:
        """Each shop's money in the recorded output, if a rebuild or the file still gives that."""
        if rebuilt and self.wrote(rebuilt.output):
            return rebuilt.ledger.amounts()
        totals = self.read_totals()
        return None if totals is None else _amounts_in(totals)

    # ---- Checking it

    def check_id(self) -> Iterator[Finding]:
        if not self.has_its_id:
            cause = "was edited: its run_id does not follow from its content"
            yield _finding("manifest_edited", "stop", cause, self.manifest_path)

    def check_code(self, severity: _Severity) -> Iterator[Finding]:
        if not self.is_by_this_code:
            ours, theirs = _CODE_SHA256[:12], self.manifest["code_sha256"][:12]
            cause = f"this lineage.py ({ours}) is not the one that made the run ({theirs})"
            if severity == "stop":
                cause += "; --ignore-code accepts it if it gives the same figures"
            yield _finding("code_changed", severity, cause)

    def check_output(self) -> Iterator[Finding]:
        entry = self.manifest["output"]
        faults = list(_check_written(self.output_path, entry))
        yield from faults
        if not faults and _path_to_text(os.path.basename(self.output_path)) != entry["name"]:
            cause = f"was written as {entry['name']}, with the same bytes"
            yield _finding("output_renamed", "warn", cause, self.output_path)

    def check_rebuild(self, rebuilt: _Result, drops: str) -> Iterator[Finding]:
        yield from _stops(rebuilt.findings) if rebuilt.errors else []
        if not self.is_borne_out_by(rebuilt):
            money = self.plan.money
            cause = (
                f"this code does not rebuild it from {drops}: the recorded total is "
                f"{money(self.cents_of('counted'))}, "
                f"the rebuilt one {money(rebuilt.ledger.total_cents())}"
            )
            if not self.is_by_this_code:
                cause += ", and the code has changed"
            yield _finding("rebuild_differs", "stop", cause, self.output_path)
        elif not self.wrote(rebuilt.output):
            cause = "this code gives the same shops and figures, but spells them otherwise"
            yield _finding("output_respelt", "note", cause, self.output_path)

    def is_borne_out_by(self, rebuilt: _Result) -> bool:
        """In its bytes or, where other code may have spelt them otherwise, in its figures."""
        if self.wrote(rebuilt.output):
            return True
        return not self.is_by_this_code and self.read_totals() == rebuilt.ledger.by_shop

    # ---- Rebuilding it

    def recorded_files(self, folder: _Path | None) -> tuple[list[_DropFile], list[Finding]]:
        """The recorded bytes of its drops. Raises unless they and the run's files are sound."""
        evidence = _Evidence(self, folder)
        findings = [*self.check_id(), *self.check_code("note")]
        findings += [*evidence.check("warn", {}), *self.check_output()]
        if _stops(findings):
            cause = "there is no answer without the recorded bytes; `verify` shows what has changed"
            findings.append(_finding("not_as_recorded", "stop", cause, self.output_path))
            raise LineageError(findings)
        return evidence.best_files, findings

    def rebuild(self, folder: _Path | None, keeps: _Keeps) -> tuple[_Result, list[Finding]]:
        """The result behind its output. Raises unless it gives those very figures."""
        files, findings = self.recorded_files(folder)
        result = _build(files, self.plan, _Task(keeps=keeps))
        _raise_if_stopped([error for error in result.errors if error["kind"] == "input_modified"])
        findings += self.check_rebuild(result, "the recorded drops")
        _raise_if_stopped(findings)
        return result, findings


def _check_written(path: str, entry: _Output) -> Iterator[Finding]:
    standing = _hash_at(path)
    if not standing:
        yield _finding("output_missing", "stop", "is missing; `run` writes it again", path)
    elif standing != entry["sha256"]:
        cause = (
            "is not the file that the run wrote: it was edited, or a run was killed while writing"
        )
        yield _finding("output_edited", "stop", cause, path)


def _read_manifest(path: str) -> tuple[_Manifest, _Params]:
    """With its params, in which those that it lacks have their defaults."""
    content = _load_document(path, "manifest")
    version = content.get("manifest_version", _MANIFEST_VERSION)
    if version != _MANIFEST_VERSION:
        cause = f"has manifest_version {version}: a newer lineage.py wrote it"
        raise _cannot_run("newer_manifest", cause, path)
    for fault in _shape_errors(content, _Manifest):
        raise _cannot_run("bad_manifest", f"is not a readable manifest: {fault}", path)
    if unknown := [key for key in content["params"] if key not in _OPTIONS]:
        cause = f"has the parameter {_quote_list(unknown)}: a newer lineage.py wrote it"
        raise _cannot_run("newer_manifest", cause, path)
    try:
        params = _make_params(content["params"])
        for source in [params, *params["sources"]]:
            _check_contract(source.get("contract") or {}, may_be_table=True)
    except (LineageError, ValueError) as error:
        cause = f"has params that are damaged, or that a newer lineage.py wrote: {error}"
        raise _cannot_run("bad_manifest", cause, path) from None
    return cast(_Manifest, content), params


def _manifest_path_for(output: str) -> str:
    if output.endswith(_MANIFEST_SUFFIX):
        return output
    return os.path.splitext(output)[0] + _MANIFEST_SUFFIX


def _inputs_feeding(feeds: Iterable[tuple[str, str]], output: str) -> list[str]:
    return sorted({column for column, fed in feeds if fed == output})


def _describe_output(name: str, data: bytes, rows: int) -> _Output:
    return _Output(name=name, sha256=_sha256(data), bytes=len(data), rows=rows)


def _written_files(manifest: _Manifest) -> list[_Output]:
    return [manifest["output"], *_as_list(manifest.get("conformed"))]


def _now() -> str:
    epoch = os.environ.get("SOURCE_DATE_EPOCH")
    if epoch and not re.fullmatch("[0-9]{1,11}", epoch):
        cause = f"SOURCE_DATE_EPOCH must be a whole number of seconds, not {_quote(epoch)}"
        raise _usage_error(cause)
    moment = time.gmtime(int(epoch) if epoch else None)
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", moment)


# ---- Where a run's drops are now -----------------------------------------------------------------


class _Whereabouts(NamedTuple):
    name: str
    input: _Input
    status: Literal["ok", "modified", "renamed", "missing"]
    today: _DropFile | None  # the file that stands for it now
    recorded: _DropFile | None  # a file that holds the recorded bytes


class _Evidence:
    """A run's drops, months later: they may have been moved, zipped or overwritten.

    Names and sizes only say where to look. What is found is known by its hash.
    """

    def __init__(self, run: _Run, folder: _Path | None) -> None:
        """`folder` is where they are now, if they have moved."""
        if folder is not None and not os.path.isdir(folder):
            cause = "is no folder; --drops names the folder where the drops are now"
            raise _usage_error(cause, os.fspath(folder))
        self.run = run
        self.folder = os.fspath(folder or run.drops_folder)
        self.inputs = run.manifest["inputs"]
        self.drops: list[_Whereabouts] = []
        for entry in self.inputs:
            self.drops.append(self._locate(entry))
            _show_progress("hashing drop", len(self.drops), len(self.inputs))

        self.changed = [drop for drop in self.drops if drop.status in ("modified", "missing")]
        self.todays_files = [drop.today for drop in self.drops if drop.today]
        recorded = [drop.recorded for drop in self.drops if drop.recorded]
        self.is_complete = len(recorded) == len(self.drops)
        self.best_files = recorded if self.is_complete else self.todays_files

    def _locate(self, entry: _Input) -> _Whereabouts:
        name, sha256 = entry["name"], entry["sha256"]
        path = _resolve_name(self.folder, name)
        today = _DropFile(name, path, _hash_in_kept_run(path))
        if today.sha256 == sha256:
            return _Whereabouts(name, entry, "ok", today, today)
        if not today.sha256 and self._strays[sha256]:
            stray = self._strays[sha256].pop(0).named(name)  # it cannot stand for two drops
            return _Whereabouts(name, entry, "renamed", stray, stray)
        copies = self._kept[sha256] or self._strays[sha256]
        copy = copies[0].named(name) if copies else None
        if today.sha256:
            return _Whereabouts(name, entry, "modified", today, copy)
        return _Whereabouts(name, entry, "missing", None, copy)

    @cached_property
    def _strays(self) -> dict[str, list[_DropFile]]:
        """The files in and below its folder that have none of the recorded names."""
        named = {os.path.normpath(_resolve_name(self.folder, one["name"])) for one in self.inputs}
        folders = _distinct(os.path.dirname(path) for path in sorted(named))  # which may be links
        paths = _distinct(chain(_files_below(self.folder), *(_files_in(one) for one in folders)))
        return self._by_hash(path for path in paths if path not in named)

    @cached_property
    def _kept(self) -> dict[str, list[_DropFile]]:
        folder = self.run.kept_folder
        return self._by_hash(_files_below(os.path.join(folder, "drops")) if folder else [])

    def _by_hash(self, paths: Iterable[str]) -> dict[str, list[_DropFile]]:
        """Those of a recorded size, and what .gz files hold."""
        sizes = {entry["bytes"] for entry in self.inputs}
        files = defaultdict(list)
        for path in filter(os.path.isfile, paths):
            try:
                if os.path.getsize(path) in sizes:
                    sha256 = _hash_file(path)["sha256"]
                    files[sha256].append(_DropFile("", path, sha256))
                if path != _strip_gz(path) and _is_archive(path):
                    sha256 = _hash_unpacked(path)
                    files[sha256].append(_DropFile("", path, sha256, is_archived=True))
            except (LineageError, PermissionError):  # what cannot be read is not the drop
                continue
        return files

    def check(self, if_copied: _Severity, deltas: dict[str, int]) -> Iterator[Finding]:
        """`if_copied` is how much a changed drop matters where a copy stands in for it."""
        for drop in self.drops:
            if drop.status == "ok":
                continue
            kind = f"input_{drop.status}"
            copy = drop.recorded and _path_to_text(drop.recorded.path)
            if drop.status == "renamed":
                yield _finding(kind, "warn", f"is now named {copy}, with the same bytes", drop.name)
                continue
            cause = self._describe_change(drop, deltas.get(drop.name))
            if copy:
                which = "the kept copy" if _kept_run_around(copy) else f"its copy {copy}"
                yield _finding(kind, if_copied, f"{cause}; {which} is used", drop.name)
                continue
            yield _finding(kind, "stop", cause, drop.name)
            if self.run.kept_folder:
                path = _resolve_name(self.run.kept_folder, f"drops/{drop.name}")
                yield _kept_damaged(path, "stop", "it cannot stand in for the drop")

    def _describe_change(self, drop: _Whereabouts, delta: int | None) -> str:
        if drop.today is None:
            return "is missing; if the drops have moved, use --drops DIR"
        cause = "was modified since the run"
        if os.path.getsize(drop.today.path) <= min(2 * drop.input["bytes"], _MAX_DROP_BYTES):
            with_lf = _read_file(drop.today.path, _MAX_DROP_BYTES).replace(b"\r\n", b"\n")
            if drop.input["sha256"] in (_sha256(with_lf), _sha256(with_lf.replace(b"\n", b"\r\n"))):
                return f"{cause}, but only in its line ends (LF and CRLF), as git or FTP may do"
        if delta is None:
            return cause
        change = _signed_money(delta, self.run.params["decimals"])
        return f"{cause}, and its money has changed by {change}"


# ---- What a path is ------------------------------------------------------------------------------


def _classify(path: str) -> Literal["kept run", "store", "folder", "no folder"]:
    """A store holds kept runs, or did."""
    if not os.path.isdir(path):
        return "no folder"
    if _is_kept_run(path):
        return "kept run"
    has_log = os.path.lexists(os.path.join(path, _LOG_NAME))
    return "store" if has_log or _kept_run_ids(path) else "folder"


def _is_manifest(path: str) -> bool:
    """By its start, so that a large file of another program is never loaded."""
    start = _read_start(path, 1 << 16) if os.path.isfile(path) else b""
    return bool(re.match(_MANIFEST_START, start))


def _is_output(path: str) -> bool:
    start = _read_start(path, 200) if os.path.isfile(path) else b""
    return start.decode("utf-8-sig", "replace").partition("\n")[0].rstrip() == _OUTPUT_HEADER


def _is_kept_run(folder: str) -> bool:
    """Even a damaged one. The name alone does not say so: upstream may number its batches."""
    if not re.fullmatch(_RUN_ID, os.path.basename(os.path.abspath(folder))):
        return False
    return os.path.lexists(os.path.join(folder, "lineage.py")) or bool(_manifests_in(folder))


def _kept_run_ids(home: str) -> list[str]:
    return [name for name in sorted(os.listdir(home)) if _is_kept_run(os.path.join(home, name))]


def _kept_run_named(path: str) -> str:
    """The kept run whose id starts so, if nothing has that very name."""
    home, start = os.path.split(path)
    if os.path.lexists(path) or not start or not os.path.isdir(home or "."):
        return path
    run_ids = [run_id for run_id in _kept_run_ids(home or ".") if run_id.startswith(start)]
    if len(run_ids) > 1:
        raise _usage_error(f"is the start of several runs: {_quote_list(run_ids)}", path)
    return os.path.join(home, run_ids[0]) if run_ids else path


def _kept_run_around(path: str) -> str | None:
    """The folder of the kept run among whose drops this file lies."""
    path = _absolute_path(path)
    for match in re.finditer(rf"{_RUN_ID}(?=[/\\]drops[/\\])", path):
        if _is_kept_run(path[: match.end()]):
            return path[: match.end()]
    return None


def _hash_in_kept_run(path: str) -> str | None:
    """Like `_hash_at`, but None also where a link leads out of the kept run around the path."""
    around = _kept_run_around(path)
    if around and not os.path.realpath(path).startswith(os.path.realpath(around) + os.sep):
        return None
    return _hash_at(path)


def _kept_damaged(path: str, severity: _Severity, consequence: str) -> Finding:
    cause = f"this kept file is damaged or gone; {consequence}"
    return _finding("kept_damaged", severity, cause, _path_to_text(path))


def _manifests_in(folder: str) -> list[str]:
    paths = [path for path in _files_in(folder) if path.endswith(_MANIFEST_SUFFIX)]
    return [path for path in paths if os.path.isfile(path)]


def _files_below(folder: str) -> Iterator[str]:
    """It enters no kept run."""
    for parent, folders, names in os.walk(folder or "."):
        folders[:] = sorted(n for n in folders if not _is_kept_run(os.path.join(parent, n)))
        yield from (os.path.normpath(os.path.join(parent, name)) for name in sorted(names))


# ---- Options that start from those of a run ------------------------------------------------------


def _settle_options(keywords: _Json, defaults: _Options | None = None) -> _Options:
    """A caller's options, on top of its --options, on top of --like or else of these defaults."""
    own = dict(keywords)
    file = own.pop("options", None)
    from_file = _OptionsFile(file).options() if file else {}
    like = own.pop("like", from_file.pop("like", None))
    options = _Run.load(like).options if like else defaults or _Options({})
    for layer in (from_file, own):
        if layer.get("contract"):
            layer["contract"] = _contract_path(layer["contract"])
        options = _Options(_as_params(layer), options)
        if "contract" in layer:
            options.contract_file = layer["contract"]
    if like:
        shown = _quote_command(*options.words()) if options.words() else "the defaults"
        cause = f"starting from its options gives {shown}"
        options.notes = [_finding("like", "note", cause, _path_to_text(like))]
    return options


def _as_params(keywords: _Json) -> dict[str, Any]:
    """With each contract by its content, and --no-unit-price as the param that it sets."""
    values = dict(keywords)
    if values.pop("no_unit_price", False):
        values["unit_price"] = False
    if values.get("contract") is not None:
        values["contract"] = _load_contract(values["contract"])
    if _has_shape(values.get("sources"), list[dict[str, Any]]):
        values["sources"] = [_as_params(source) for source in values["sources"]]
    return values


# ==== 28. Safe writing ============================================================================
#
# In come paths and bytes. Out go files that are written whole or not at all.
#
#     shops.csv   <-   .lineage-<random>.tmp, written in full, flushed, and then renamed
#
# The hard part is that a run may be killed, or meet another, at any moment.

_TEMPORARY = r"\.lineage-[0-9a-f]{16}\.tmp"


class _Replacement:
    """Files that are replaced together when the `with` block ends: all of them, or none."""

    def __init__(self) -> None:
        self.temporaries = ExitStack()
        self.swaps: list[tuple[str, str, str | None]] = []  # a new file, its place, and a backup

    def __enter__(self) -> _Replacement:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self.temporaries:
            if error:
                raise error  # through the temporaries, which say what could not be written
            with self._uninterrupted():
                self._swap()

    def write(self, name: str, data: bytes, access: _Access | None = None) -> None:
        """They take their places in the order in which they are written."""
        path = os.path.realpath(name)
        new = self.temporaries.enter_context(_temporary_beside(path))
        backup = mode = None
        if os.path.exists(path):
            mode = os.stat(path).st_mode & 0o777  # a private report stays private
            backup = self.temporaries.enter_context(_temporary_beside(path))
            if not _try_to_link(path, backup):
                _copy_file(path, backup)
        (access or _Access()).create(new, data, mode)
        self.swaps.append((new, path, backup))

    def _swap(self) -> None:
        with ExitStack() as undo:
            for new, path, backup in self.swaps:
                if backup:
                    undo.callback(os.replace, backup, path)
                else:
                    undo.callback(_remove, path)
                os.replace(new, path)
            undo.pop_all()

    @staticmethod
    @contextmanager
    def _uninterrupted() -> Iterator[None]:
        """Ctrl-C and a polite kill wait until the block has ended."""
        import signal

        with ExitStack() as undo:
            if hasattr(signal, "pthread_sigmask"):
                before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
                undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            yield


@contextmanager
def _locked(folders: Iterable[str]) -> Iterator[None]:
    """Be the only writer in these folders, where the system can lock."""
    by_identity = {}  # two spellings may be one folder, and a second lock would wait for the first
    for folder in folders:
        real_path = os.path.realpath(folder)
        os.makedirs(real_path, exist_ok=True)
        status = os.stat(real_path)
        by_identity[status.st_dev, status.st_ino] = real_path
    with ExitStack() as locks:
        # Always in the same order, so that no two runs wait for each other.
        for _, folder in sorted(by_identity.items()):
            try:
                import fcntl

                handle = os.open(folder, os.O_RDONLY)
                locks.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX)
            except (ImportError, OSError):
                continue
            for name in os.listdir(folder):
                if re.fullmatch(_TEMPORARY, name):  # a killed run left it
                    _remove(os.path.join(folder, name))
        yield


class _Access(NamedTuple):
    """Who may read some files. What is made from them is open to nobody else."""

    mode: int = 0o777
    group: int | None = None  # that the mode's group bits are meant for

    @staticmethod
    def of(paths: Iterable[str], destination: str) -> _Access:
        mode = 0o777
        groups = set()
        for path in {os.path.realpath(path) for path in paths}:
            for gate, needed in _Access._gates(path, os.path.realpath(destination)):
                status = os.stat(gate)
                granted = status.st_mode & needed
                if granted != needed:
                    mode &= 0o750 if granted & 0o070 else 0o700
                    groups.add(status.st_gid)
        if len(groups) > 1:  # a file has only one
            return _Access(0o700)
        return _Access(mode, groups.pop() if groups else None)

    @staticmethod
    def _gates(path: str, destination: str) -> Iterator[tuple[str, int]]:
        """The file and the folders above it, each with the bits that let the group and others in.

        A folder that holds the destination too guards both alike.
        """
        needed = 0o044
        while not destination.startswith(os.path.join(path, "")) and path != os.path.dirname(path):
            yield path, needed
            path, needed = os.path.dirname(path), 0o011

    def covers(self, path: str) -> bool:
        """Whether a file is open to nobody else."""
        status = os.stat(path)
        is_other_group = self.group not in (None, status.st_gid) and status.st_mode & 0o070
        return not status.st_mode & 0o077 & ~self.mode and not is_other_group

    def create(self, path: str, data: bytes, mode: int | None = None) -> None:
        """With this mode or the usual one, but never for a moment open to anybody else."""
        wanted = (0o666 if mode is None else mode) & self.mode
        at_first = wanted if self.group is None else wanted & 0o700
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, at_first)) as file:
            _write_to_disk(file, data)
        with suppress(OSError, AttributeError):  # not every system has modes and groups
            if self.group is not None and wanted & 0o070:
                os.chown(path, -1, self.group)
            if mode is not None or self.group is not None:
                os.chmod(path, wanted)


def _copy_file(path: str, copy: str) -> None:
    with _temporary_beside(copy) as new, open(path, "rb") as file:
        _Access.of([path], copy).create(new, file.read(), os.stat(path).st_mode & 0o777)
        os.rename(new, copy)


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


def _write_to_disk(file: Any, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


def _remove(path: str) -> None:
    if os.path.isdir(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)


def _is_writable_file(path: str) -> bool:
    """By its mode, so that it holds for root too."""
    return os.path.isfile(path) and bool(os.stat(path).st_mode & 0o200)


# ==== 29. Reading files ===========================================================================
#
# In comes a path. Out go its bytes, its hash, or the document that it holds.
#
#     orders.csv.gz   ->   the SHA-256 of the archive, or of what it unpacks to
#
# The hard part is that a few bytes can unpack to terabytes. So every read has a limit.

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
_CODE_SHA256 = hashlib.sha256(_CODE).hexdigest()


class _Blocks:
    """The bytes of an open file, a block at a time, so that a file of any size can be hashed."""

    def __init__(self, name: str, stream: Any, unpacks: bool = False) -> None:
        self.name = name
        self.stream = stream
        self.unpacks = unpacks

    @staticmethod
    @contextmanager
    def inside(path: str) -> Iterator[_Blocks]:
        """What a file holds: if it is a gzip archive, what that unpacks to."""
        with open(path, "rb") as file:
            yield _Blocks(path, file, unpacks=_is_archive(path))

    def __iter__(self) -> Iterator[bytes]:
        return (
            self._unpacked() if self.unpacks else iter(lambda: self.stream.read(_BLOCK_BYTES), b"")
        )

    def describe(self) -> _File:
        hasher = hashlib.sha256()
        size = 0
        for block in self:
            hasher.update(block)
            size += len(block)
        return _File(name=self.name, sha256=hasher.hexdigest(), bytes=size)

    def _unpacked(self) -> Iterator[bytes]:
        import gzip

        try:
            with gzip.open(self.stream) as file:
                while block := file.read(_BLOCK_BYTES):
                    if file.tell() > _MAX_DROP_BYTES:
                        raise _unpacks_too_far(self.name)
                    yield block
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            cause = f"is a gzip file that is cut off or damaged ({error}); fetch it again"
            raise _data_error("bad_archive", cause, self.name) from None


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _hash_file(path: str) -> _File:
    """Of any kind, such as a pipe."""
    with open(path, "rb") as file:
        return _Blocks(_path_to_text(path), file).describe()


def _hash_stdin() -> _File:
    if sys.stdin is None:
        raise _usage_error("there is no standard input to read")
    return _Blocks(_STDIN, sys.stdin.buffer).describe()


def _hash_at(path: str) -> str | None:
    """None if no ordinary file is there."""
    return _hash_file(path)["sha256"] if os.path.isfile(path) else None


def _hash_unpacked(path: str) -> str:
    with _Blocks.inside(path) as blocks:
        return blocks.describe()["sha256"]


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


def _is_archive(path: str) -> bool:
    return _read_start(path, 2) == _GZIP_MAGIC


def _unpack(name: str, data: bytes) -> bytes:
    """The content of a gzip file. Any other bytes are returned as they are."""
    if not data.startswith(_GZIP_MAGIC):
        return data
    blocks = iter(_Blocks(name, io.BytesIO(data), unpacks=True))
    start = b"".join(islice(blocks, _MAX_UNMEASURED_BYTES // _BLOCK_BYTES))
    bytes_left = sum(len(block) for block in blocks)  # this raises if they are too many to hold
    return b"".join(_Blocks(name, io.BytesIO(data), unpacks=True)) if bytes_left else start


def _unpacks_too_far(name: str) -> LineageError:
    return _data_error("limit", "is too large: it unpacks to more than the limit of 2 GiB", name)


def _load_document(
    path: str,
    noun: Literal["manifest", "contract", "options"],
    parse: Callable[[str], Any] = json.loads,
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
        raise _cannot_run(
            f"bad_{noun}", f"is not a readable {noun} file: {error}", path, line
        ) from None
    return content


# ==== 30. Paths ===================================================================================
#
# A *path* is what this system opens, and a *name* is what a manifest records: relative, in UTF-8,
# and with forward slashes. In comes one, and out goes the other.
#
#     /srv/in/orders.csv, for a manifest in /srv/out   <->   ../in/orders.csv
#
# The hard part is that a name must mean the same file under every locale and across links.

_IN_NO_PATH = "[\0\ud800-\udc7f\udd00-\udfff]"  # the other surrogates stand for stray bytes


def _as_paths(paths: _Path | Iterable[_Path]) -> list[str]:
    if isinstance(paths, str | bytes) or not isinstance(paths, Iterable):
        return [_as_path(paths, "paths")]
    return [_as_path(path, "paths") for path in paths]


def _as_path(path: object, keyword: str = "output") -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or re.search(_IN_NO_PATH, text):
        raise _usage_error(f"{keyword} takes a path, not {path!a}")
    return text


def _path_to_text(path: str) -> str:
    """The same text under every locale."""
    return os.fsencode(path).decode("utf-8", "surrogateescape")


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
    if re.search(_IN_NO_PATH, name):
        cause = f"a manifest names the file {name!a}, which no file system allows"
        raise _cannot_run("bad_manifest", cause)
    path = os.path.join(folder, os.fsdecode(name.encode("utf-8", "surrogateescape")))
    tidy = os.path.normpath(path)
    return tidy if tidy == path or _is_same_path(tidy, path) else path


def _own_name(name: str) -> str:
    """A drop's name without the kept run that it lies in, if it does."""
    return re.sub(r"(?s)^(?:.*/)?[0-9a-f]{16}/drops/", "", name)


def _suffix_of(path: str) -> str:
    return os.path.splitext(path)[1]


def _strip_gz(name: str) -> str:
    return re.sub(r"(?i)\.gz$", "", name)


def _leads_out(name: str) -> bool:
    """Whether a recorded name may lead out of its folder, on this system or another."""
    return bool(re.search(r"^[/\\]|^[A-Za-z]:[/\\]|(^|[/\\])\.\.([/\\]|$)", name))


def _files_in(folder: str) -> list[str]:
    parent, _, names = next(os.walk(folder or "."), (folder, [], []))
    return [os.path.normpath(os.path.join(parent, name)) for name in sorted(names)]


def _shell_command(*words: str, script: str | None = None) -> str:
    """A command that the user can paste, for this lineage.py or another."""
    import shutil

    python = os.path.basename(sys.executable)
    if not shutil.which(python):
        python = sys.executable
    script = script or min(_path_from(".", __file__), __file__, key=len)
    return _shell_words([python, script, *words])


class _Glob:
    """A pattern of names in a folder, such as **/*.csv. It ignores letter case."""

    def __init__(self, pattern: str) -> None:
        pattern = _normalize("NFC", pattern).lower().removeprefix("./")
        self.parts = re.sub(r"\*\*$", "**/*", pattern).split("/")

    @staticmethod
    def escape(name: str) -> str:
        """The pattern that fits just this name."""
        return re.sub(r"[*?[]", r"[\g<0>]", name)

    def fits(self, name: str) -> bool:
        return len(self.parts) in self.places_after(name)

    def may_fit_below(self, folder: str) -> bool:
        return any(place < len(self.parts) for place in self.places_after(folder))

    def places_after(self, name: str) -> frozenset[int]:
        """How many of its parts a name may have used up. To follow them all at once is linear."""
        from fnmatch import fnmatchcase

        places = self._with_skips({0})
        for step in filter(None, _normalize("NFC", name).lower().split("/")):
            reached = set()
            for place in places - {len(self.parts)}:
                part = self.parts[place]
                is_hidden = step.startswith(".") and not part.startswith(".")
                if fnmatchcase(step, part) and not is_hidden:
                    reached.add(place if part == "**" else place + 1)
            places = self._with_skips(reached)
        return frozenset(places)

    def _with_skips(self, places: set[int]) -> set[int]:
        """** may stand for no folder at all."""
        for place, part in enumerate(self.parts):
            if place in places and part == "**":
                places.add(place + 1)
        return places


# ==== 31. Shapes ==================================================================================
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


# ==== 32. Dates ===================================================================================
#
# In comes a cell, and out goes the day on which its row counts, as its number from 0001-01-01.
#
#     "2026-02-28 17:00 PST"   under --timezone UTC   ->   2026-03-01
#
# The hard part is to read alike on every machine. So no name comes from the locale, and a date with
# the day or the month first needs its format. A cell with a time of day is read as a `datetime`,
# and one without as a `date`, which no zone moves. A ValueError completes "The cell ...".

_MAX_DATE_CHARS = 200
_A_RECENT_YEAR = 2026  # fixed, since no reading may depend on the clock
_OFF_THE_CALENDAR = "is not on the calendar or the clock"
_END_OF_DAY = r"(?<![\d:+-])24(?=:00(:00(\.0+)?)?(?![.:]?\d))"  # the hour of 24:00


class _TypedDate(str):
    """A cell that its format stores as a date. It is ISO text under any options."""

    __slots__ = ()


class _Calendar:
    """How cells become days: by their format, the zone they are in, and the zone that counts."""

    def __init__(
        self, codes: str | None = None, zone: str | None = None, source_zone: str | None = None
    ) -> None:
        self.format = _DateFormat(codes) if codes else None
        self.zone = _Zone(zone) if zone else None
        self.source_zone = _Zone(source_zone) if source_zone else None
        self.named_zones = [one for one in (self.source_zone, self.zone) if one]

    def read(self, cell: str) -> int:
        moment = self._read_moment(cell)
        if isinstance(moment, datetime):
            if self.source_zone and not moment.tzinfo:
                moment = moment.replace(tzinfo=self.source_zone.info)
            if self.zone and moment.tzinfo:
                moment = self.zone.move(moment)
        return moment.toordinal()

    def read_column(self, cells: list[str]) -> _Numbers:
        distinct = list(set(cells)) if _is_repetitive(cells) else cells
        days = self._read_iso(distinct)
        if days is None:
            return self._read_each(cells)
        if distinct is not cells:
            day_of = dict(zip(distinct, days, strict=True))
            days = [day_of[cell] for cell in cells]
        return _Numbers(days, 0, {})

    def offsets_in(self, cells: list[str]) -> set[int | None]:
        """Of the cells that hold a time of day, in minutes. None stands for a time without one."""
        by_ending = {cell[-7:]: cell for cell in cells}
        samples = {}
        for ending, cell in by_ending.items():
            zone = re.search(r"[-+][\d:]+$|[A-Za-z]*\W*$", ending)
            samples[zone and zone[0], ":" in ending] = cell
        moments = [self._read_moment(cell) for cell in samples.values()]
        offsets = {moment.utcoffset() for moment in moments if isinstance(moment, datetime)}
        return {None if offset is None else offset // timedelta(minutes=1) for offset in offsets}

    def _read_each(self, cells: list[str]) -> _Numbers:
        return _Numbers.read_each(lambda cell: (self.read(cell), 0), cells)

    def _read_iso(self, cells: list[str]) -> list[int] | None:
        """The fast path: a whole column at once, if all are ISO and alike in having a zone."""
        if self.format:
            return None
        with_clock = rb"0000-00-00[T ]00:00(:00(\.0{1,6})?)?"
        shapes = _distinct_shapes(cells)
        are_local = _all_match(with_clock, shapes)
        have_zones = _all_match(with_clock + rb"(Z| ?[-+]00:?00)", shapes)
        if not are_local and not have_zones and shapes != {b"0000-00-00"}:
            return None

        moments: Iterator[datetime] = map(datetime.fromisoformat, cells)
        if are_local and self.source_zone:
            moments = (moment.replace(tzinfo=self.source_zone.info) for moment in moments)
            have_zones = True
        if have_zones and self.zone:
            moments = map(datetime.astimezone, moments, repeat(self.zone.info))
        try:
            return list(map(datetime.toordinal, moments))
        except (ValueError, OverflowError):
            return None

    def _read_moment(self, cell: str) -> date:
        text = cell.strip()
        if not text:
            raise ValueError(_IS_BLANK)
        if len(text) > _MAX_DATE_CHARS:
            raise ValueError(f"is longer than the limit of {_MAX_DATE_CHARS} characters for a date")

        date_format = None if isinstance(cell, _TypedDate) else self.format
        text, letters = self._take_zone_letters(text, date_format.codes if date_format else "")
        text, ends_the_day = re.subn(_END_OF_DAY, "00", text)
        if date_format:
            moment = date_format.read(text, had_letters=bool(letters))
            letters = letters or date_format.zone_letters
        else:
            moment = _read_year_first(text)

        if letters and isinstance(moment, datetime) and not moment.tzinfo:  # or its offset holds
            moment = moment.replace(tzinfo=self._zone_for_letters(letters, moment.year))
        if ends_the_day and moment.toordinal() < date.max.toordinal():
            moment += timedelta(days=1)
        return moment

    def _take_zone_letters(self, text: str, codes: str) -> tuple[str, str]:
        """The text without the letters that follow its time, and those letters, if it has any."""
        match = re.search(r"\(?(?<![A-Z])([A-Z]{3,4})\)?$", text.upper()[-7:])
        has_time = re.search(r"\d[:時시]", text)
        if not match or not has_time or codes.upper().endswith(match[1]):
            return text, ""
        rest = text[: -len(match[0])].rstrip()
        letters = match[1]
        follows_offset = re.search(r":\d\d.*[-+]\d\d:?\d\d$", rest)
        is_common = letters in _ZONE_LETTERS or letters in _AMBIGUOUS_ZONES
        is_named = any(letters in zone.letters(_A_RECENT_YEAR) for zone in self.named_zones)
        if follows_offset or is_common or is_named:
            return rest, letters
        return text, ""

    def _zone_for_letters(self, letters: str, year: int) -> tzinfo:
        """The letters of a zone that the user has named outrank their common meaning."""
        for zone in self.named_zones:
            if letters in zone.letters(year):
                return zone.letters(year)[letters]
        if letters in _ZONE_LETTERS:
            return _Zone(_ZONE_LETTERS[letters]).info
        if self.zone:
            places = _AMBIGUOUS_ZONES.get(letters, "several places")
            raise ValueError(f"ends in {letters}, which may be the time of {places}")
        return UTC  # without --timezone no time is moved, so any offset will do


# ---- Zones ---------------------------------------------------------------------------------------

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


class _Zone:
    """A time zone, by a name such as Asia/Seoul or an offset such as +09:00."""

    def __init__(self, name: str) -> None:
        self.info = self._load(name)
        self.letters_by_year: dict[int, dict[str, tzinfo]] = {}

    @staticmethod
    @cache
    def _load(name: str) -> tzinfo:
        offset = re.fullmatch(r"([-+])([01]\d|2[0-3]):?([0-5]\d)?|UTC|Z", name)
        if offset:
            span = timedelta(hours=int(offset[2] or 0), minutes=int(offset[3] or 0))
            return timezone(-span if offset[1] == "-" else span)

        import zoneinfo

        try:
            return zoneinfo.ZoneInfo(name)
        except (LookupError, ValueError, OSError):
            cause = f"there is no time zone {_quote(name)}; name one like Asia/Seoul"
        if not zoneinfo.available_timezones():
            cause = f"this system has no time zones, so none named {_quote(name)}; install tzdata"
        raise _usage_error(f"{cause}, or give a fixed offset such as +09:00")

    @staticmethod
    def name_of_offset(minutes: int) -> str:
        hours, rest = divmod(abs(minutes), 60)
        return f"{'-' if minutes < 0 else '+'}{hours:02}:{rest:02}"

    def move(self, moment: datetime) -> datetime:
        try:
            return moment.astimezone(self.info)
        except OverflowError:
            raise ValueError(_OFF_THE_CALENDAR) from None

    def letters(self, year: int) -> dict[str, tzinfo]:
        """What it is called in winter and in summer, each with its fixed offset."""
        if year not in self.letters_by_year:
            seasons = [datetime(year, month, 15, tzinfo=self.info) for month in (1, 7)]
            self.letters_by_year[year] = {
                str(one.tzname()): timezone(cast(timedelta, one.utcoffset())) for one in seasons
            }
        return self.letters_by_year[year]


# ---- Dates with the year first, which need no format ---------------------------------------------

_MOMENT = r"""(?ax)
    (?P<year> \d{4} ) (?P<mark> [-/.年년] [ ]? )?  # without a mark it is packed, as in 20260301
    (?P<month> (?(mark) \d\d? | \d\d ) ) (?(mark) [-/.月월] [ ]? )
    (?P<day> (?(mark) \d\d? | \d\d ) ) (?(mark) [.日일]? )
    (?: [t ] (?P<hour> \d\d? ) : (?P<minute> \d\d )
        (?: : (?P<second> \d\d ) (?: [.,] (?P<fraction> \d{1,6} ) 0* )? )?
        [ ]? (?P<zone> z | utc | [-+] \d\d (?: :? [0-5]\d )? )? )?
"""
_DATE_YEAR_FIRST = r"(19\d\d|20\d\d)[-/.年년] ?(\d\d?)(?:[-/.月월] ?(\d\d?)[日일]?)?(?!\d)"
_DATE_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.](19|20)\d\d"
_ISO_MOMENT = (
    "{year}-{month:0>2}-{day:0>2}T{hour:0>2}:{minute:0>2}:{second:0>2}.{fraction:0<6}{zone}"
)
# Looser spellings, and what each becomes so that `_MOMENT` fits it.
_DATE_REWRITES = {
    r" ?\(?[月火水木金土日월화수목금토일](曜日?|요일)\)?| ?\(.\)": "",  # the day of the week
    r"(?<=\d) (?=[年月日년월일])": "",
    r"(?<=[日일])(?=\d)": " ",
    r"^(\d{8})[t ]?(\d\d)(\d\d)(\d\d)": r"\1 \2:\3:\4",
    r"(\d+)[時시] ?(\d\d)[分분](?: ?\d\d?[秒초])?": r"\1:\2",
    r"(?<=:\d\d)[.,]\d+": "",  # a fraction of a second
    "gmt": "utc",
    r"utc(?=[-+])": "",
    r"^([^:]{8,}?\d) ?(?:z|utc|(?:\+| -)\d\d:?\d\d)$": r"\1",  # a bare date has no zone
}


def _read_year_first(cell: str) -> date:
    half_day = _HalfDay(_fold(cell))
    text = half_day.rest
    for pattern, replacement in _DATE_REWRITES.items():
        text = re.sub(pattern, replacement, text)
    moment = _parse_moment(text, remedy="; --date-format says how to read it")
    return half_day.apply(moment) if ":" in text else moment.date()


def _with_iso_date(folded: str) -> str | None:
    """The year, month and perhaps day at its start as 2026-03-01. None if other text is there."""
    match = re.match(_DATE_YEAR_FIRST, folded) or re.match(r"(\d{4})(\d\d)(\d\d)", folded)
    if not match:
        return None if folded else ""
    parts = [part.zfill(2) for part in match.groups() if part]
    return "-".join(parts) + folded[match.end() :]


def _parse_moment(folded: str, remedy: str = "") -> datetime:
    match = re.fullmatch(_MOMENT, folded)
    if not match and re.match(r"\d\d?[-/.]\d\d?[-/.]\d\d", folded):
        why = "has the day or the month first, or a short year, which is ambiguous"
        raise ValueError(f"{why} (write the whole year first){remedy}")
    if not match:
        raise ValueError(f"is not in ISO form or year first, to the microsecond at most{remedy}")
    if match["hour"] == "24":  # which Python takes from 3.14 on
        raise ValueError(_OFF_THE_CALENDAR)
    iso = _ISO_MOMENT.format_map(match.groupdict(default=""))
    try:
        return datetime.fromisoformat(iso.replace("utc", "Z").upper())
    except ValueError:
        raise ValueError(_OFF_THE_CALENDAR) from None


class _HalfDay:
    """The AM or PM in a text, if it has one, and the `rest` of the text."""

    WORDS = r"(?i)(?P<am>(?<![a-z])a\.?m\b\.?|午前|오전)|(?<![a-z])p\.?m\b\.?|午後|오후"

    def __init__(self, text: str) -> None:
        self.word = re.search(self.WORDS, text)
        self.rest = text
        if self.word:
            self.rest = " ".join(text.replace(self.word[0], " ", 1).split())

    def apply(self, moment: datetime) -> datetime:
        if not self.word or moment.hour > 12:
            return moment
        start = 0 if self.word["am"] else 12
        return moment.replace(hour=start + moment.hour % 12)


# ---- Dates in a --date-format --------------------------------------------------------------------

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAY = r"""(?ix)
    \b (?: mon | tues? | wed(?:nes)? | thu(?:rs)? | fri | sat(?:ur)? | sun ) (?: day )? \b
    | (?<= \( ) [月火水木金土日월화수목금토일]
"""
_WIDTHS_OF_CODES = {"Y": [4], "y": [2], "j": [1, 2, 3]} | dict.fromkeys("dmHIMS", (1, 2))


class _DateFormat:
    """strptime would take the locale's names, so it is given only numbers."""

    def __init__(self, codes: str) -> None:
        self.codes = codes
        self.has_clock = "%H" in codes or "%I" in codes
        closing = re.sub("(?s)%.|[^A-Z]", " ", codes).split(" ")[-1]
        self.zone_letters = closing if closing in _ZONE_LETTERS else ""  # such as a fixed Z

    def is_valid(self) -> bool:
        """Each code must be known and stand once, and together they must name a day."""
        codes = re.findall("%(.?)", self.codes.replace("%%", ""))
        given = set(codes)
        has_day = "j" in given or ("d" in given and given & set("mbB"))
        are_known = given <= set("aAbBdfHIjmMpSyYzZ") and len(given) == len(codes)
        return bool(are_known and has_day and given & set("yY"))

    def read(self, text: str, had_letters: bool) -> date:
        """A zone's letters are off already, and may have stood for a closing %Z or %z."""
        for closing in (" ?%Z$", " ?%z$"):
            moment = self.fit(text, re.sub(closing, "", self.codes) if had_letters else self.codes)
            if moment:
                return moment if self.has_clock else moment.date()
        raise ValueError(f"does not fit --date-format {self.codes}")

    def fit(self, text: str, codes: str) -> datetime | None:
        text, codes = _normalize("NFKC", text), _normalize("NFKC", codes)
        half_day = _HalfDay(text if "%p" in codes else "")
        if "%p" in codes:
            if not half_day.word:
                return None
            text, codes = half_day.rest, codes.replace("%p", " ")
        if re.search("%[aA]", codes):
            text, codes = re.sub(_WEEKDAY, "", text), re.sub("%[aA]", "", codes)
        if re.search("%[bB]", codes):
            text = re.sub("[A-Za-z]{3,9}", self._month_as_number, text)
            codes = re.sub("%[bB]", "<%m>", codes)
        if re.search("%[zZ]", codes):
            text, codes = re.sub("UTC$|GMT$", "Z", text.strip()), codes.replace("%Z", "%z")

        text, codes = text.strip(), codes.strip()
        moment = self._strptime(text, codes)
        if moment is None:
            return None
        for touching in re.findall("(?:%[YyjdmHIMS]){2,}", codes):
            self._check_one_split(text, codes, touching)
        return half_day.apply(moment)

    @staticmethod
    def _month_as_number(word: re.Match[str]) -> str:
        """Fenced in, or 1Nov would run together into 111."""
        for number, month in enumerate(_MONTHS.split(), 1):
            if month.startswith(word[0].lower()):
                return f"<{number}>"
        return word[0]

    @staticmethod
    def _strptime(text: str, codes: str) -> datetime | None:
        try:
            return datetime.strptime(text, codes)
        except (ValueError, re.error):
            return None

    def _check_one_split(self, text: str, codes: str, touching: str) -> None:
        """strptime takes 1152026 under %m%d%Y for 5 November, and never tries 15 January."""
        letters = touching[1::2]
        apart = codes.replace(touching, " ".join(f"%{letter}" for letter in letters))
        widths = [_WIDTHS_OF_CODES[letter] for letter in letters]
        longest = sum(max(choices) for choices in widths)
        moments = set()
        for digits in re.finditer(rf"(?<!\d)\d{{2,{longest - 1}}}(?!\d)", text):
            for split in product(*widths):
                if sum(split) == len(digits[0]):
                    cuts = pairwise(accumulate(split, initial=digits.start()))
                    spaced = " ".join(text[start:stop] for start, stop in cuts)
                    respelt = text[: digits.start()] + spaced + text[digits.end() :]
                    moments.add(self._strptime(respelt, apart))
        readings = sorted(str(moment).removesuffix(" 00:00:00") for moment in moments if moment)
        if len(readings) > 1:
            either = " or ".join(readings)
            raise ValueError(f"is ambiguous, since its digits can be split as {either}")


# ---- Days, and stretches of them -----------------------------------------------------------------


class _Days(NamedTuple):
    """From the first day to the last, both included."""

    first: int
    last: int

    @staticmethod
    def parse(text: str) -> _Days:
        """As --period takes it. Raises a ValueError."""
        start, dots, end = _normalize("NFKC", text).partition("..")
        days = _Days(_Days._named_by(start).first, _Days._named_by(end if dots else start).last)
        if days.first > days.last:
            raise ValueError(text)
        return days

    @staticmethod
    def _named_by(text: str) -> _Days:
        """A year, a quarter, a month or a day."""
        from calendar import monthrange

        match = re.fullmatch(r"(?a)(\d{4})(?:-[Qq]([1-4])|-(\d\d?)(?:-(\d\d?))?)?", text.strip())
        if not match:
            raise ValueError(text)
        year, quarter, month, day = match.groups()
        last_month = 3 * int(quarter) if quarter else int(month or 12)
        first_month = last_month - 2 if quarter else int(month or 1)
        _, days_in_month = monthrange(int(year), last_month)
        first = date(int(year), first_month, int(day or 1))
        last = date(int(year), last_month, int(day or days_in_month))
        return _Days(first.toordinal(), last.toordinal())

    def holds(self, day: int) -> bool:
        return self.first <= day <= self.last

    def describe_those_without(self, days: Iterable[int]) -> str:
        """Such as "3 days (2026-03-01, 2026-03-05..2026-03-06)", or nothing if there are none."""
        marks = sorted({self.first - 1, self.last + 1, *(day for day in days if self.holds(day))})
        gaps = [range(before + 1, after) for before, after in pairwise(marks) if after > before + 1]
        if not gaps or self.first > self.last:
            return ""
        shown = ["..".join(_day_texts(_distinct([gap[0], gap[-1]]))) for gap in gaps[:12]]
        more = ", ..." if len(gaps) > len(shown) else ""
        return f"{_plural(sum(len(gap) for gap in gaps), 'day')} ({', '.join(shown)}{more})"


def _day_number(iso: str) -> int:
    return date.fromisoformat(iso[:10]).toordinal()


def _day_texts(days: Sequence[int]) -> list[str]:
    """In ISO form. A cell that is no date has the number 0, and gets a blank."""
    texts = {day: date.fromordinal(day).isoformat() if day else "" for day in set(days)}
    return [texts[day] for day in days]


# ==== 33. Numbers =================================================================================
#
# In come cells. Out go integers and one scale for the column, and never a float.
#
#     "$1,200.50"   "(3)"   "▲0.5"   ->   120050   -300   -50   at scale 2
#
# The hard part is to refuse what is ambiguous: 4.000 may be four or four thousand, and the decimal
# mark is never guessed. A ValueError completes the sentence "The cell ...".

_MAX_DIGITS = 30
_IS_BLANK = "is blank"

# Not NFKC, which would also read 10² as 102.
_TO_NARROW = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},
    **str.maketrans("−–‐△￥￦’\u00a0\u2009\u202f\u3000", "---▲¥₩'    "),
}
_SWAP_MARKS = str.maketrans(".,", ",.")
_NUMBER = r"""(?x)
    (?P<lead> [-+▲(]? ) [ ]* (?= \.?[0-9] )
    (?P<whole> [0-9]* | [1-9][0-9]{0,2} (?P<group> [,' ] ) [0-9]{3} (?: (?P=group) [0-9]{3} )* )
    (?: \. (?P<fraction> [0-9]* ) )?
    (?: [eE] (?P<exponent> [-+]?[0-9]+ ) )?
    [ ]* (?P<tail> [-)]? )
"""
_SIGNS = {"": 1, "+": 1, "-": -1, "▲": -1, "()": -1}  # by what leads and trails the digits


class _TypedNumber(str):
    """A cell that its format stores as a number. Its point is a decimal point under any options."""

    __slots__ = ()


class _TypedMoney(_TypedNumber):
    """One whose number format shows a currency."""

    __slots__ = ("currency",)
    currency: str


class _Numbers(NamedTuple):
    """A column of exact numbers: each is its value divided by 10 ** scale."""

    values: list[int]
    scale: int
    faults: dict[int, str]  # why a cell is no number, by its index; its value is 0

    @staticmethod
    def read_each(read: Callable[[str], tuple[int, int]], cells: list[str]) -> _Numbers:
        """`read` gives a cell's value and its scale, or raises a ValueError."""

        def attempt(cell: str) -> tuple[int, int, str]:
            try:
                return *read(cell), ""
            except ValueError as error:
                return 0, 0, str(error)

        outcomes = _convert_cached(attempt, cells)
        scale = max((own_scale for _, own_scale, _ in outcomes), default=0)
        values = [value * 10 ** (scale - own_scale) for value, own_scale, _ in outcomes]
        faults = {index: fault for index, (_, _, fault) in enumerate(outcomes) if fault}
        return _Numbers(values, scale, faults)

    def rescaled(self, scale: int, rounding: str | None, fault: str = "") -> _Numbers:
        """Without a rounding, a number that would lose digits gets the fault."""
        unit = 10 ** abs(scale - self.scale)
        if scale >= self.scale:
            return _Numbers(_times(self.values, unit), scale, self.faults)
        values = []
        faults = dict(self.faults)
        for index, value in enumerate(self.values):
            whole, rest = divmod(abs(value), unit)
            if rest and not rounding:
                faults[index] = fault
            elif 2 * rest > unit:
                whole += 1
            elif 2 * rest == unit:
                whole += 1 if rounding == "half-up" else whole % 2
            values.append(-whole if value < 0 else whole)
        return _Numbers(values, scale, faults)


class _Notation(NamedTuple):
    """How the numbers in a column are written."""

    mark: str = "."
    sign: str | None = None  # None where the number is not money, "" where no sign was declared
    is_wary: bool = False  # refuse 4.000, which may be four thousand

    def read(self, cell: str, max_digits: int = _MAX_DIGITS) -> tuple[int, int]:
        """A number as people write it, as its value and its scale."""
        if isinstance(cell, _TypedNumber):
            return _Notation().read(str(cell), max_digits)
        too_long = f"is longer than the limit of {max_digits} digits, exponent counted"
        text = self._undecorated(cell)
        if len(text) > 4 * max_digits:
            raise ValueError(too_long)
        pointed = text if self.mark == "." else text.translate(_SWAP_MARKS)
        match = re.fullmatch(_NUMBER, pointed)
        sign = match and _SIGNS.get(match["lead"] + match["tail"])
        if not match or not sign:
            raise ValueError(self._why_no_number(text, pointed))

        whole = match["whole"].replace(match["group"] or " ", "")
        fraction = match["fraction"] or ""
        exponent = int(match["exponent"] or 0)
        scale = len(fraction) - exponent
        if max(len(whole) + exponent, 0) + max(scale, 0) > max_digits:
            raise ValueError(too_long)
        if self.is_wary and re.fullmatch(r"\D*[1-9]\d{0,2}\.\d\d0\D*", pointed):
            raise ValueError(
                f'is ambiguous: if "{self.mark}" marks thousands, use --decimal-mark '
                f"{self.other_mark} and if it marks decimals, --round half-up"
            )
        value = sign * int(whole + fraction)
        return (value, scale) if scale >= 0 else (value * 10**-scale, 0)

    def read_column(self, cells: list[str]) -> _Numbers:
        typed = {_TypedNumber, _TypedMoney}
        if self.mark != "." and typed & set(map(type, cells)):  # two notations in one column
            return self._read_each(cells)
        if _is_repetitive(cells):  # as quantities are
            distinct = list(set(cells))
            few = self._read_by_shape(distinct)
            if few and not few.faults and few.scale < 3:
                value_of = dict(zip(distinct, few.values, strict=True))
                return _Numbers([value_of[cell] for cell in cells], few.scale, {})
        return self._read_by_shape(cells) or self._read_each(cells)

    @property
    def other_mark(self) -> str:
        return self.mark.translate(_SWAP_MARKS)

    def _read_each(self, cells: list[str]) -> _Numbers:
        return _Numbers.read_each(self.read, cells)

    def _undecorated(self, cell: str) -> str:
        """Without a guard against spreadsheets ('-40), a currency sign, and "no cents" (20.-)."""
        text = cell.translate(_TO_NARROW).strip().removeprefix("'")
        if self.sign:
            text = self._without_sign(text, self.sign.translate(_TO_NARROW).strip())
        return re.sub(rf"(?<=\d)[{self.mark}] ?(?:--?|—)(?=\)?$)", "", text)

    @staticmethod
    def _without_sign(text: str, sign: str) -> str:
        """It stands at the start or the end, though a minus or a bracket may stand outside it."""
        before, found, after = text.partition(sign)
        if not found:
            return text
        is_word = unicodedata.category(sign[-1]) != "Sc"
        if is_word and re.match(r"[.,] *\d", after):  # Rs.50 is not half a rupee
            sign += after[0]
            raise ValueError(f'is ambiguous: if the sign is "{sign}", use --currency-sign {sign}')
        before, after = before.strip(), after.strip()
        is_outermost = before in ("", "-", "+", "▲", "(") or after in ("", "-", ")")
        return before + after if is_outermost else text

    def _why_no_number(self, text: str, pointed: str) -> str:
        if not text:
            return _IS_BLANK
        if re.search("[.,]", text) and re.fullmatch(_NUMBER, pointed.translate(_SWAP_MARKS)):
            remedy = f"see --decimal-mark {self.other_mark}"
            return f'is not a number with the decimal mark "{self.mark}"; {remedy}'
        sign = _currency_sign_in([text])
        if sign and self.sign is not None:
            remedy = "name it with --currency-sign, which allows one"
            return f'is not a number; if "{sign}" is the currency sign, {remedy}'
        return "is not a number"

    def _read_by_shape(self, cells: list[str]) -> _Numbers | None:
        """The fast path: cells of one shape, such as $0,000.00, share a sign and a scale.

        So only their digits are read. A cell whose shape does not settle it is read by itself.
        """
        lines = "\n".join(cells).encode()
        zeroed = lines.translate(_DIGITS_TO_ZERO)
        digits = lines.translate(_LINES_TO_COMMAS, _NO_DIGITS)
        if self._are_bare_with_cents(zeroed, len(cells)):
            return _Numbers(_parse_integers(digits), 2, {})

        shapes = zeroed.split(b"\n")
        distinct = set(shapes)
        if len(shapes) != len(cells) or max(map(len, distinct)) > 4 * _MAX_DIGITS:
            return None
        forms = {shape: form for shape in distinct if (form := _NumberForm.of(shape, self))}

        odd = list(_indexes_of(distinct - forms.keys(), shapes)) if distinct - forms.keys() else []
        if any(form.is_grouped for form in forms.values()) and b",0" in b"," + digits:
            first_digits = [number[:1] for number in digits.split(b",")]
            odd += _indexes_of({b"0"}, first_digits)  # 0,123 has no thousands mark
        if odd:
            digits = b"0" + digits.replace(b",", b",0")  # since one may have no digit at all
        others = self._read_each([cells[index] for index in odd])

        scale = max([others.scale, *(form.scale for form in forms.values())])
        factors = {shape: form.sign * 10 ** (scale - form.scale) for shape, form in forms.items()}
        values = _parse_integers(digits)
        if set(factors.values()) - {1}:
            values = list(map(mul, values, map(factors.get, shapes, repeat(0))))
        for index, value in zip(odd, others.rescaled(scale, None).values, strict=True):
            values[index] = value
        return _Numbers(values, scale, {odd[place]: why for place, why in others.faults.items()})

    def _are_bare_with_cents(self, zeroed: bytes, cells: int) -> bool:
        """As 1200.50 is. That is the commonest column, and needs no look at each cell's shape."""
        mark = self.mark.encode()
        shapes = zeroed + b"\n"
        has_nothing_else = shapes.translate(None, b"0") == (mark + b"\n") * cells
        are_short = has_nothing_else and b"0" * 16 not in shapes
        return are_short and shapes.count(mark + b"00\n") == cells


# ---- The shape of a cell is its text with 0 for each digit ---------------------------------------

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_LINES_TO_COMMAS = bytes.maketrans(b"\n", b",")
_NO_DIGITS = bytes(set(range(256)) - set(b"0123456789\n"))


class _NumberForm(NamedTuple):
    """What all numbers of one shape have in common."""

    sign: int
    scale: int
    is_grouped: bool

    @staticmethod
    @lru_cache(maxsize=1 << 12)
    def of(shape: bytes, notation: _Notation) -> _NumberForm | None:
        """None if it is no number, or if that depends on its digits."""
        example = shape.decode().replace("0", "1")
        try:
            value, scale = notation.read(example)
        except ValueError:
            return None
        has_other_digits = str(abs(value)) != "1" * shape.count(b"0")
        has_exponent = re.search(r"e\W?1", _fold(example))
        if has_other_digits or has_exponent or (notation.is_wary and scale == 3):
            return None
        is_grouped = len(re.findall("1+", example)) > (2 if scale else 1) or not example.isascii()
        return _NumberForm(1 if value > 0 else -1, scale, is_grouped)


def _distinct_shapes(cells: list[str]) -> set[bytes]:
    shapes = "\n".join(cells).encode().translate(_DIGITS_TO_ZERO).split(b"\n")
    has_line_break = len(shapes) != len(cells)
    return {b"\n"} if has_line_break else set(shapes)


def _all_match(pattern: bytes, shapes: set[bytes]) -> bool:
    return all(re.fullmatch(pattern, shape) for shape in shapes)


def _parse_integers(digits: bytes) -> list[int]:
    """Such as 12,5. json reads them in half the time that int takes, but refuses a leading zero."""
    try:
        return cast(list[int], json.loads(b"[%b]" % digits))
    except ValueError:
        return list(map(int, digits.split(b",")))


# ---- Money as it is written ----------------------------------------------------------------------

# Not 万, k or CR, which change the amount.
_CURRENCY_SIGN = r"(?:[A-Z]{1,2})?\$|[£¥\\\u20a0-\u20cf฿円元원]|[A-Z]{3}|kr|zł|Kč"
_CODES_OF_SIGNS = {"$": "USD", "€": "EUR", "£": "GBP", "₩": "KRW", "원": "KRW"}
_CODES_OF_SIGNS |= dict.fromkeys("¥円\\", "JPY")


def _currency_sign_in(cells: Iterable[str]) -> str | None:
    """That of the first amount that has one."""
    for cell in islice(cells, 200):
        text = cell[:99].translate(_TO_NARROW)
        sign = re.sub(r"^[-+▲(\d.,' ]+|[-+▲()\d.,' ]+$", "", text)
        if re.search("[0-9]", text) and re.fullmatch(_CURRENCY_SIGN, sign):
            return sign
    return None


def _currency_code(text: str) -> str:
    """One spelling for a currency's code and its usual sign."""
    return _CODES_OF_SIGNS.get(_fold(text), _fold(text).upper())


def _money(cents: int, decimals: int) -> str:
    whole, fraction = divmod(abs(cents), 10**decimals)
    digits = f"{whole:,}.{fraction:0{decimals}}" if decimals else f"{whole:,}"
    return f"-{digits}" if cents < 0 else digits


def _signed_money(cents: int, decimals: int) -> str:
    return f"+{_money(cents, decimals)}" if cents > 0 else _money(cents, decimals)


# ==== 34. Text ====================================================================================
#
# The same name is typed in many ways. In comes text, and out goes the form in which it is stored,
# compared or quoted.
#
#     " Order  ID "   ->   stored "Order  ID"   compared "order id"   as a column "orderid"
#
# The hard part is how much to fold. Ids and shops are only trimmed and composed, since folding
# could merge two of them. Names that the user types are folded.

# ---- As it is stored -----------------------------------------------------------------------------

_LONG_TEXT = 500


def _clean_text(cell: str) -> str:
    return _normalize("NFC", cell.strip())


def _clean_texts(cells: list[str], joined: str | None = None) -> list[str]:
    """`_clean_text` of each cell. One look at the whole column shows which steps it can skip."""
    joined = joined or "".join(cells)
    has_spaces = joined.split(maxsplit=1) != [joined]
    texts = list(map(str.strip, cells)) if has_spaces else cells
    if joined.isascii():
        return texts
    normalize: Any = _normalize if max(map(len, texts)) > _LONG_TEXT else unicodedata.normalize
    return list(map(normalize, repeat("NFC"), texts))


def _normalize(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Sorting a run of combining marks takes quadratic time, so an absurd one is done in pieces."""
    normal = ""
    start = 0
    for cut in range(_LONG_TEXT, len(text), _LONG_TEXT):
        if all(unicodedata.category(char) in ("Mn", "Mc", "Lm") for char in text[cut - 40 : cut]):
            normal += unicodedata.normalize(form, text[start:cut])
            start = cut
    return normal + unicodedata.normalize(form, text[start:])


# ---- As it is compared ---------------------------------------------------------------------------


def _fold(text: str) -> str:
    """Text without regard to letter case, width, spacing and invisible characters."""
    if not text.isascii():
        text = re.sub("[\u200b\u2060\ufeff]", "", _normalize("NFKC", text))
    return " ".join(text.casefold().split())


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


def _column_among(name: str, names: Iterable[str]) -> str | None:
    """The first of the names that is this one, however it is spelled."""
    for other in names:
        if _column_key(other) == _column_key(name):
            return other
    return None


def _distinct_columns(names: Iterable[str]) -> list[str]:
    """Each in its first spelling."""
    return [first for first, *_ in _group_by(_column_key, names).values()]


# ---- As it is quoted -----------------------------------------------------------------------------


def _quote(text: str) -> str:
    return f'"{text}"' if len(text) <= 60 else f'"{text[:57]}..."'


def _quote_list(names: Iterable[str], most: int = 8) -> str:
    quoted = [_quote(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def _quote_command(*words: str) -> str:
    """A command or some flags, as a message names them."""
    return f"`{_shell_words(words)}`"


def _shell_words(words: Iterable[str]) -> str:
    import shlex

    return _decode_argument(shlex.join(words))


def _decode_argument(word: str) -> str:
    """What the user typed, also where an ASCII locale could not decode it."""
    return word.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")


def _plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def _json_text(value: Any, **style: Any) -> str:
    """The stray bytes of a file name that is not UTF-8 become escapes that read back the same."""
    text = json.dumps(value, ensure_ascii=False, **style)
    return text.encode("utf-8", "backslashreplace").decode()


# ==== 35. Columns =================================================================================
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
        may_be_even = width and len(joined) + 1 == (width + 1) * len(texts)
        if may_be_even and joined[width :: width + 1] == "\0" * joined.count("\0"):  # so no table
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
        if not cells or (cells[0] == cells[-1] and cells.count(cells[0]) == len(cells)):
            return _CodedTexts(cells[:1], bytes(len(cells)))  # as the dates of one day's drop are
        code_of: dict[str, int] = defaultdict(count().__next__)  # a new text gets the next code
        codes = list(itemgetter(*cells)(code_of))  # in two thirds of a loop's time
        return _CodedTexts(list(code_of), _compact_ints(codes))

    def at(self, index: int) -> str:
        return self.values[self.codes[index]]

    def unpack(self) -> list[str]:
        values = self.values
        return [values[code] for code in self.codes]

    def distinct(self) -> Iterable[str]:
        return self.values


_Texts = _PackedTexts | _CodedTexts


def _pack_texts(cells: list[str]) -> _Texts:
    return _CodedTexts.of(cells) if _is_repetitive(cells) else _PackedTexts.of(cells)


def _blank_texts(size: int) -> _CodedTexts:
    return _CodedTexts([""] if size else [], bytes(size))


def _compact_ints(values: list[int]) -> Sequence[int]:
    """The smallest kind of sequence that holds them. To try is quicker than to measure."""
    try:
        return bytes(values)
    except ValueError:
        pass
    for code in "iq":
        try:
            return array(code, struct.pack(f"{len(values)}{code}", *values))
        except struct.error:
            continue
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


def _may_be_longer(limit: int, text: str, ending: str) -> bool:
    """Whether a part of the text between two endings may be. It looks only here and there."""
    span = limit // 2
    return any(text.find(ending, start, start + span) < 0 for start in range(0, len(text), span))


def _is_repetitive(cells: list[str]) -> bool:
    return len(set(cells[:200])) < 50


def _indexes_of(wanted: Collection[Any], items: Iterable[Any]) -> Iterator[int]:
    return compress(count(), map(wanted.__contains__, items))


def _places_of(byte: int, data: bytes | bytearray) -> list[int]:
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


def _group_by(key: Callable[[_T], Any], items: Iterable[_T]) -> dict[Any, list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _rows_by(column: Sequence[_T], rows: Iterable[int]) -> dict[_T, list[int]]:
    """These rows, by their values in a column."""
    groups = defaultdict(list)
    for row in rows:
        groups[column[row]].append(row)
    return dict(groups)


# ==== 36. Presentation ============================================================================
#
# In comes a command's report. Out goes text for a terminal, a page for an accountant, or a sheet.
# A layout says what is shown, in paragraphs, tables and bridges. The terminal or the page that it
# writes to decides how that looks, and in which words.
#
#     {"cause": "excluded", ...}   ->   terminal: excluded     page: Left out as cancelled
#
# The hard part is that users' text must stay text. It may not steer a terminal, become markup in a
# page, or run as a formula in a spreadsheet. So layouts escape nothing, and each medium everything.

_Cell = str | int | None
_Cells = Sequence[_Cell]


def _render_text(report: _Json, shows_all: bool) -> str:
    return _Terminal(report, shows_all).render()


def _render_findings(findings: Iterable[Finding]) -> str:
    """Questions come last, where the eye is."""
    lines = []
    questions = []
    for finding in findings:
        if finding["severity"] == "stop" and "answers" in finding:
            questions.append(["", finding["message"], *_answer_lines(finding)])
        else:
            lines += [_labelled(finding), *_answer_lines(finding)]
    if questions:
        subject = f"{len(questions)} questions change" if questions[1:] else "1 question changes"
        lines += [f"Nothing was written: {subject} the total.", *chain(*questions)]
        lines += ["", "Add the words of your answer to the end of the command."]
    return _paragraph(lines)


def _json_for_terminal(value: Any) -> str:
    return re.sub(_CONTROLS, lambda found: f"\\u{ord(found[0]):04x}", _json_text(value))


def _write_report(path: str, answer: _Json, command: str) -> None:
    is_page = not path.lower().endswith(".csv")
    data = _Page(answer).render(command) if is_page else _SheetReport(answer).render()
    with _locked([os.path.dirname(path)]):
        if os.path.lexists(path) and not _is_writable_file(path):
            raise _would_overwrite(path, "is read-only or not an ordinary file")
        standing = _read_start(path, len(data) + 1) if os.path.exists(path) else b""
        if is_page and standing and not standing.startswith(_PAGE_START.encode()):
            raise _would_overwrite(path, "exists and is not a page that lineage.py wrote")
        if not is_page and standing not in (b"", data):
            raise _would_overwrite(path, "exists and differs, so it may hold somebody's notes")
        with _Replacement() as replacement:
            replacement.write(path, data)


def _repeat_command(output: str, query: _Query) -> str:
    given = query.given()
    own = [key for key in given if key not in query.options and key != "report"]
    words = ["python", "lineage.py", "trace", output]
    for key in [*own, *sorted(query.options)]:
        words += _FLAGS[key].spell(None if given[key] in ([], {}) else given[key])
    return _shell_words(words)


# ---- Words and figures ---------------------------------------------------------------------------

_PLAIN_WORDS = {
    "counted": "In the total",
    "superseded": "Replaced by another version",
    "out_of_period": "Dated outside the period",
    "excluded": "Left out by a rule",
    "below_min_qty": "Left out for its quantity",
    "rejected": "Unreadable",
    "also excluded": "also left out by a rule",
    "other_shop": "Booked under another shop",
    "their_left_out": "Left out on their side",
    "in_transit": "In transit at the cut-off",
    "only_ours": "Only in our files",
    "only_theirs": "Only in their files",
    "repeated": "Twice on one side",
    "refund": "Refund on one side only",
    "sign": "Opposite sign",
    "scale": "Decimal point moved",
    "rounding": "Rounding",
    "column": "Equal to a column",
    "columns": "Equal to several columns together",
    "rate": "A fixed rate",
    "value": "Rows of one kind",
    "amount": "Unexplained",
    "code": "Changed program",
    "inputs": "Changed files",
    "params": "Changed options",
    "ours": "Our total",
    "theirs": "Their total",
    "old": "Old total",
    "new": "New total",
    "gap": "Gap",
}
_PLAIN_NOTES = {
    "no_period": "We count one period, and their rows of every day count",
    "not_compared": "Rows that have no id or no shop are not compared by it",
    "unmatched_rows": "Some unreadable rows have no id, and may be orders that seem to be missing",
    "few_matches": "Few orders could be matched, since the two sides' ids look different",
    "key_found": "Our ids seem to be in another of their columns",
    "lag_found": "They seem to pay some days after we sell, which is not allowed for here",
    "balanced_journal": "Their rows cancel each other, as in a whole journal",
    "filled": "Blank cells were filled in",
    "bad_row": "An unreadable row was left out",
    "nothing_counted": "No row is in the total",
    "code_changed": "The total was made with another version of the program",
    "not_revenue": "Some rows that are in a total may be no sales",
    "repeated_total": "Some orders have the same figure on each of their rows, and each counts",
    "mixed_currency": "A total has several currencies in it",
    "totals_row": "A row looks like a total of other rows",
}
_SEVERITY_LABELS = {"stop": "error", "warn": "warning", "note": "note"}
_MAX_ROWS_NAMED = 4  # of one side of an order


class _Step(NamedTuple):
    """A total at one end of a bridge, or a change on the way."""

    name: str
    cents: int
    remark: str = ""


class _Medium:
    """How a report's money, causes and rows are put into words."""

    words: Mapping[str, str] = {"amount": "unexplained", "columns": "column"}

    def __init__(self, report: _Json) -> None:
        self.report = report
        self.parts: list[str] = []

    @cached_property
    def decimals(self) -> int:
        run = self.report.get("manifest") or self.report.get("new") or self.report
        return int(run["params"]["decimals"])

    def money(self, cents: int) -> str:
        return _money(cents, self.decimals)

    def signed(self, cents: int) -> str:
        return _signed_money(cents, self.decimals)

    def term(self, word: str, side: str = _OURS) -> str:
        """A fate, a cause or the name of a total. Never give it a user's text."""
        return self.words.get(word, word)

    def sum_row(self, label: str, part: _Sum) -> _Cells:
        return [label, part["rows"], self.money(part["amount_cents"])]

    def places(self, rows: list[_Row], side: str = _OURS) -> str:
        """Such as `a.csv:2,3; b.csv:7 excluded`."""
        places = []
        for (file, fate), alike in _group_by(itemgetter("file", "fate"), rows).items():
            place = f"{file}:" + ",".join(str(row["line"]) for row in alike)
            places.append(place if fate == "counted" else f"{place} {self.term(fate, side)}")
        return "; ".join(places)


def _labelled(finding: Finding) -> str:
    return f"{_SEVERITY_LABELS[finding['severity']]}: {finding['message']}"


def _counted_cents(rows: list[_Row]) -> int:
    return sum(row["amount_cents"] for row in rows if row["fate"] == "counted")


def _shops_of(rows: list[_Row]) -> str:
    current = (row["shop"] for row in rows if row["fate"] != "superseded")
    shops = _distinct(filter(None, current))
    return ", ".join(shops) if len(shops) <= 4 else _plural(len(shops), "shop")


def _cell_text(cell: _Cell) -> str:
    return f"{cell:,}" if isinstance(cell, int) else _escape_controls(cell or "")


class _Excerpt(NamedTuple):
    """A table that may be too long to show whole. Each group of items is cut short by itself."""

    header: str
    groups: Collection[Sequence[Any]]
    rows_of: Callable[[Any], Iterable[_Cells]]  # an item
    noun: str  # for an item
    most: int = 10  # of each group, at first sight

    def rows(self, start: int, stop: int) -> list[_Cells]:
        items = [item for group in self.groups for item in group[start:stop]]
        return [row for item in items for row in self.rows_of(item)]

    def count_after(self, stop: int) -> str:
        """Such as "3 more rows", or nothing."""
        rest = sum(len(group[stop:]) for group in self.groups)
        return _plural(rest, f"more {self.noun}") if rest else ""


# ---- The terminal --------------------------------------------------------------------------------

_CONTROLS = (
    "[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]"
)


class _Terminal(_Medium):
    """Its parts are paragraphs, with a blank line between."""

    def __init__(self, report: _Json, shows_all: bool) -> None:
        super().__init__(report)
        self.room = sys.maxsize if shows_all else 0  # for items beyond the first sight

    def render(self) -> str:
        _lay_out(self.report, self)
        return "\n".join(part for part in self.parts if part)

    def say(self, *lines: str) -> None:
        self.parts.append(_paragraph(lines))

    def table(self, header: str, rows: Sequence[_Cells], title: str = "") -> None:
        """The header has | between its labels, and > before those of figures. It may be blank."""
        self.parts.append(_paragraph(_align(header, rows)))

    def excerpt(self, excerpt: _Excerpt, title: str = "") -> None:
        most = max(excerpt.most, self.room)
        self.table(excerpt.header, excerpt.rows(0, most))
        if rest := excerpt.count_after(most):
            self.parts[-1] += f"... and {rest}; --all lists them\n"

    def bridge(self, first: _Step, steps: list[_Step], last: _Step) -> None:
        rows = [[f"  {self.term(name)}", self.signed(cents), note] for name, cents, note in steps]
        top, bottom = ([name, self.money(cents), note] for name, cents, note in (first, last))
        self.table("|>|", [top, *rows, bottom])


def _paragraph(lines: Iterable[str]) -> str:
    return "".join(f"{_escape_controls(line)}\n" for line in lines)


def _answer_lines(finding: Finding) -> Iterator[str]:
    rows = []
    for answer in finding.get("answers", []):
        words = answer["arguments"]
        decimals = int(words[1]) if words[0] == "--decimals" else finding["decimals"]
        total = _money(answer["amount_cents"], decimals)
        rows.append(["", answer["meaning"], _shell_words(words), total])
    return _align("|||>", rows)


def _align(header: str, rows: Sequence[_Cells]) -> Iterator[str]:
    """The lines of a table. There are none without rows, and none for a blank header."""
    labels = header.split("|")
    if rows and header.strip("|>"):
        rows = [[label.lstrip(">") for label in labels], *rows]
    texts = [[_cell_text(cell) for cell in row] for row in rows]
    widths = [max(map(_width_on_screen, column)) for column in zip(*texts, strict=True)]
    are_figures = [label.startswith(">") for label in labels]
    for row in texts:
        cells = []
        for text, width, is_figure in zip(row, widths, are_figures, strict=True):
            padding = " " * (width - _width_on_screen(text))
            cells.append(padding + text if is_figure else text + padding)
        yield "  ".join(cells).rstrip()


def _escape_controls(text: str) -> str:
    """Text that cannot steer a terminal, reorder a line or hide."""
    if text.isprintable():
        return text
    return re.sub(_CONTROLS, lambda found: ascii(found[0])[1:-1], text)


def _width_on_screen(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = [char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf")]
    return len(spacing) + sum(unicodedata.east_asian_width(char) in "WF" for char in spacing)


# ---- The page ------------------------------------------------------------------------------------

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
svg { display: block; overflow: visible; }
.bar { font-size: 14px; margin: 0 0 12px; break-inside: avoid; }
.bar p { display: flex; justify-content: space-between; gap: 1rem; margin: 0 0 3px;
  line-height: 1.25; }
.bar small { display: block; color: #566170; font-size: 12px; font-weight: 400; }
.bar b { white-space: nowrap; } .bar b, .bar svg { color: var(--ink); fill: var(--ink); }
.total { --ink: #44546a; font-weight: 700; } .up { --ink: #1f74b5; } .down { --ink: #c8551b; }
.bar + .total { margin-top: 24px; }
.ink { stroke: var(--ink); } .track { fill: #f0f2f5; } .gap { fill: none; }
.cut .total .gap { fill: #fff; stroke: #fff; }
h2:empty, footer thead { display: none; }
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
  body { margin: 1.2rem auto; } h1 { font-size: 1.35rem; }
  .wide thead { display: none; }
  .wide tr { display: block; padding: .5rem 0; border-bottom: 1px solid #dde1e7; }
  .wide td { display: flex; justify-content: space-between; gap: 1rem; border: 0; padding: 0;
    text-align: right; }
  .wide td:empty { display: none; }
  .wide td::before { content: attr(data-label); color: #566170; white-space: nowrap; }
}
@media print {
  body { margin: 0; font-size: 12px; } table, footer { font-size: 10px; }
  figure { break-inside: auto; } .bar { font-size: 12px; margin-bottom: 6px; }
}
</style>
"""
_PAGE_TITLE = "<title>{0}</title>\n<main>\n<h1>{0}</h1>"
_BAR = """<div class="bar {0}">
<p><span>{1}<small>{2}</small></span> <b>{3}</b></p>
<svg width="100%" height="14" aria-hidden="true"><rect class="track" width="100%" height="14"/>
<rect class="ink" x="{4}" width="{5}" height="14"/>
<rect class="gap" x="3%" width="4" height="14"/></svg></div>"""


class _Page(_Medium):
    """One file that stands alone, for someone who has no terminal. Its parts are HTML."""

    words = _PLAIN_WORDS
    room = _MAX_ITEMS_IN_PAGE
    has_title = False  # which is the first line that is said

    def render(self, command: str) -> bytes:
        self._add('<meta name="command" content="{}">', command)
        _lay_out(self.report, self)
        self._add("</main><footer>")
        notes = _distinct(self._note(finding) for finding in self.report["findings"])
        self.table("", [[note] for note in notes], "Notes")
        self._evidence(command)
        self._add("</footer>\n</html>\n")
        return (_PAGE_START + _PAGE_HEAD + "\n".join(self.parts)).encode()

    def _add(self, template: str, *texts: _Cell) -> None:
        """The one way into the page."""
        from html import escape

        self.parts.append(template.format(*[escape(_cell_text(text)) for text in texts]))

    def term(self, word: str, side: str = _OURS) -> str:
        if word == "excluded" and side == _OURS and self.excluded_values:
            return "Left out as " + " or ".join(self.excluded_values)
        return super().term(word)

    @cached_property
    def excluded_values(self) -> list[str]:
        """Those of --exclude, if nothing else excludes a row. Then they say best why it is out."""
        params = self.report.get("params")
        if not params or params["sources"]:
            return []
        filters = [one for one in _Plan(params).filters if one.fate == _EXCLUDED]
        values = _distinct(chain(*params["exclude"].values()))
        return values if len(filters) == len(params["exclude"]) and all(values) else []

    def say(self, *lines: str) -> None:
        for line in lines:
            self._add("<p>{}</p>" if self.has_title else _PAGE_TITLE, line)
            self.has_title = True

    def table(self, header: str, rows: Sequence[_Cells], title: str = "") -> None:
        if not rows:
            return
        labels = header.split("|")
        styles = ["number" if label.startswith(">") else "text" for label in labels]
        labels = [label.lstrip(">") for label in labels]
        size = "wide" if len(labels) > 4 else "narrow"
        self._add('<h2>{}</h2><table class="{}"><thead><tr>', title, size)
        for style, label in zip(styles, labels, strict=True):
            self._add('<th class="{}">{}</th>', style, label)
        self._add("</thead>")
        for row in rows:
            self._add("<tr>")
            for style, label, cell in zip(styles, labels, row, strict=True):
                # An id must not break at a hyphen.
                length = "word" if re.fullmatch(r"\S{1,16}", str(cell)) else "words"
                self._add('<td class="{} {}" data-label="{}">{}</td>', style, length, label, cell)
        self._add("</table>")

    def excerpt(self, excerpt: _Excerpt, title: str = "") -> None:
        self.table(excerpt.header, excerpt.rows(0, excerpt.most), title)
        if folded := excerpt.rows(excerpt.most, self.room):
            self._add("<details><summary>More {}s</summary>", excerpt.noun)
            self.table(excerpt.header, folded)
            self._add("</details>")
        if rest := excerpt.count_after(self.room):
            self._add(
                '<p class="rest">Not on this page: {}. A .csv report lists them all.</p>', rest
            )

    def bridge(self, first: _Step, steps: list[_Step], last: _Step) -> None:
        levels = list(accumulate(step.cents for step in (first, *steps)))
        low, high = min(levels), max(levels)
        # Beside large totals the steps would be slivers, so the axis starts just below them.
        margin = (high - low) // 5
        unit = 10 ** (len(str(margin)) - 1)
        cut = max(0, (low - margin - 1) // unit * unit) if margin else 0
        start = min(low, cut)
        length = max(high, 0) - start or 1

        def draw(step: _Step, kind: str, amount: str, ends: Sequence[int]) -> None:
            left = f"{(min(ends) - start) / length:.4%}"
            width = f"{(max(ends) - min(ends)) / length:.4%}"
            self._add(_BAR, kind, self.term(step.name), step.remark, amount, left, width)

        self._add('<figure class="{}">', "cut" if cut else "whole")
        draw(first, "total", self.money(first.cents), [cut, first.cents])
        for step, ends in zip(steps, pairwise(levels), strict=True):
            draw(step, "down" if step.cents < 0 else "up", self.signed(step.cents), ends)
        draw(last, "total", self.money(last.cents), [cut, last.cents])
        if cut:
            self._add("<figcaption>The bars are cut: the axis starts at {}.", self.money(cut))
        self._add("</figure>")

    def _note(self, finding: Finding) -> str:
        """An accountant cannot use a flag, so such a finding is worded again from its data."""
        plain = _PLAIN_NOTES.get(finding["kind"])
        names_a_flag = re.search("[ `]--[a-z]", finding["message"])
        if "bridge" not in self.report or not (plain or names_a_flag):
            return _labelled(finding)
        text = plain or "Some rows could be read in another way, which would change the total"
        if "detail" in finding:
            return f"{text}. {finding['detail']}."
        facts = [_place(finding) if finding["line"] else finding["file"]]
        if finding["column"]:
            facts.append(f"column {_quote(finding['column'])}")
        if "rows" in finding:
            facts.append(_plural(finding["rows"], "row"))
        if "amount_cents" in finding:
            facts.append(self.money(finding["amount_cents"]))
        known = ", ".join(fact for fact in facts if fact)
        return f"{text} ({known})." if known else f"{text}."

    def _evidence(self, command: str) -> None:
        report = self.report
        if "causes" in report:
            runs = {"The old run": report["old"], "The new run": report["new"]}
        else:
            runs = {"Our run": report}
        if report.get("other"):
            runs["Their files"] = {"params": report["other_params"], "inputs": report["other"]}
        names = {flag.name: flag.name.replace("--", "· ") for flag in _OPTIONS.values()}
        for title, run in runs.items():
            options = [names.get(word, word) for word in _spell_params(run["params"])]
            rows = [("run_id", run.get("run_id")), ("options", " ".join(options))]
            rows += [(drop["name"], drop["sha256"]) for drop in run["inputs"]]
            self.table("|", [(name, value) for name, value in rows if value], title)
        if "bridge" not in report:
            self.table("|", [["command", command]], "To repeat this")


# ---- The sheet -----------------------------------------------------------------------------------


class _SheetReport(_Medium):
    """The list that answers the question. No column is named order_id, so it is never a drop."""

    def render(self) -> bytes:
        lines = (",".join(map(self._cell, cells)) + "\r\n" for cells in self._table())
        return "".join(lines).encode("utf-8-sig", "replace")

    @staticmethod
    def _cell(cell: _Cell) -> str:
        return str(cell) if isinstance(cell, int | _TypedNumber) else _spreadsheet_cell(cell or "")

    def _number(self, cents: int) -> str:
        """Money to compute with, whose minus needs no guard."""
        return _TypedNumber(self.money(cents).replace(",", ""))

    def _table(self) -> Iterator[_Cells]:
        report = self.report
        if "groups" in report:
            yield "column", "value", "rows", "amount"
            for group in report["groups"]:
                amount = self._number(group["amount_cents"])
                yield group["column"], group["value"], group["rows"], amount
        elif "rows" in report:
            yield from self._rows()
        elif "causes" in report:
            yield from self._orders("after", "before")
        elif report["level"] == "order":
            yield from self._orders(_OURS, _THEIRS)
        else:
            yield "shop", "ours_minus_theirs"
            for change in report["shops"] or [report]:
                if change["delta_cents"]:
                    yield change["shop"], self._number(change["delta_cents"])

    def _rows(self) -> Iterator[_Cells]:
        yield "file", "line", "order", "shop", "fate", "superseded_by", "qty", "amount"
        as_they_are = itemgetter("file", "line", "order_id", "shop", "fate")
        for row in self.report["rows"]:
            winner = _place(row["superseded_by"]) if "superseded_by" in row else None
            amount = None if row["qty"] is None else self._number(row["amount_cents"])
            yield *as_they_are(row), winner, row["qty"], amount

    def _orders(self, *sides: str) -> Iterator[_Cells]:
        header = "order cause detail {0}_minus_{1} {0} {0}_shop {0}_rows {1} {1}_shop {1}_rows"
        yield header.format(*sides).split()
        for order in self.report["orders"]:
            cause = self.term(order.get("cause", "inputs"))
            delta = self._number(order["delta_cents"])
            cells = [order["order_id"], cause, self._detail(order), delta]
            for side in sides:
                rows = order[side]
                cells += [self._number(_counted_cents(rows)), _shops_of(rows), self.places(rows)]
            yield cells

    def _detail(self, order: _Json) -> str | None:
        parts = []
        for part in order.get("parts", []):
            words = [part["cause"], part["detail"], self._number(part["amount_cents"])]
            parts.append(" ".join(word for word in words if word))
        return " and ".join(parts) or order.get("detail")


# ---- The layouts of digest, run, verify and probe ------------------------------------------------

_Display = _Terminal | _Page


def _lay_out(report: _Json, out: _Display) -> None:
    for key, layout in _LAYOUTS.items():
        if key in report:
            layout(report, out)
            return


def _show_digests(report: _DigestReport, out: _Terminal) -> None:
    """Byte for byte as sha256sum does, which marks a line whose name it has escaped."""
    text = ""
    for file in report["files"]:
        name = file["name"].replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
        mark = "" if name == file["name"] else "\\"
        text += f"{mark}{file['sha256']}  {name}\n"
    out.parts.append(text)


def _show_events(report: _TraceReport, out: _Terminal) -> None:
    out.say(*[_json_for_terminal(event) for event in report["events"]])


def _show_run(report: _RunReport, out: _Terminal) -> None:
    manifest = report["manifest"]
    _show_ledger(manifest["ledger"], out)
    for finding in report["findings"]:
        if finding["kind"] == "rejected_money":
            money = out.money(finding["amount_cents"])
            out.say(f"The rejected rows hold {money} more, which is in no figure above.")
    out.table("|", [("run_id", manifest["run_id"]), *report["paths"].items()])
    counted = out.money(manifest["ledger"]["counted"]["amount_cents"])
    shops = _plural(manifest["output"]["rows"], "shop")
    out.say(f"Counted {counted} in {shops} from {_plural(len(manifest['inputs']), 'drop')}.")


def _show_ledger(ledger: dict[str, _Sum], out: _Display) -> None:
    shown = [fate for fate in ledger if ledger[fate]["rows"] or fate == "counted"]
    rows = [out.sum_row(out.term(fate), ledger[fate]) for fate in shown]
    rows.append(out.sum_row("all rows read", _sum_of(ledger.values())))
    out.table("fate|>rows|>amount", rows)


def _show_shops(changes: list[_ShopChange], label: str, out: _Display, sign: int = 1) -> None:
    def rows_of(change: _ShopChange) -> Iterator[_Cells]:
        yield [change["shop"], out.signed(sign * change["delta_cents"])]

    out.excerpt(_Excerpt(f"shop|>{label}", [changes], rows_of, "shop"))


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
    "rebuild": "summing again does not give the recorded output",
}
_COMMAND_PURPOSES = {
    "kept_code": "To verify with the run's own code (caution: only if you trust its source):",
    "against": "To list the orders that changed:",
}


def _show_verdict(report: _Verdict, out: _Terminal) -> None:
    marks = {name: "ok" if passed else "FAILED" for name, passed in report["checks"].items()}
    warned = [finding["kind"] for finding in report["findings"] if finding["severity"] == "warn"]
    if "code_changed" in warned:
        marks["code"] = "ignored"
    checks = [
        (mark, name, _CHECK_PASSED[name] if mark == "ok" else _CHECK_FAILED[name])
        for name, mark in marks.items()
    ]
    out.table("||", checks)
    _show_drift(report, out)
    for purpose, commands in report["commands"].items():
        out.say(_COMMAND_PURPOSES[purpose], *[f"  {command}" for command in commands])

    subject = f"run {report['run_id']}"
    if report["ok"]:
        inputs = _plural(len(report["inputs"]), "drop")
        lines = [f"VERIFIED: {subject} rebuilds {_how_exactly(report)} from {inputs}."]
    else:
        failed = ", ".join(name for name in marks if marks[name] == "FAILED")
        lines = [f"NOT VERIFIED: {subject} fails on {failed}."]
    if report["shops"] or report["uncounted"]:
        total = sum(shop["delta_cents"] for shop in report["shops"])
        lines.append(f"Today's total differs by {out.signed(total)}.")
    for fate, cents in report["uncounted"].items():
        change = f"{fate} {out.signed(cents)}"
        lines.append(f"Of the drops' change, rows that are not counted have: {change}.")
    out.say(*lines)


def _show_drift(report: _Verdict, out: _Terminal) -> None:
    drops = []
    for drop in report["inputs"]:
        cents = drop["delta_cents"]
        if drop["status"] != "ok":
            change = "unreadable" if cents is None else out.signed(cents)
            drops.append([drop["name"], drop["status"], change])
    out.table("drop|status|>today minus record", drops)
    shops = [[shop["shop"], out.signed(shop["delta_cents"])] for shop in report["shops"]]
    out.table("shop|>today minus record", shops)


def _how_exactly(verdict: _Report) -> str:
    is_respelt = any(finding["kind"] == "output_respelt" for finding in verdict["findings"])
    return "to the same figures" if is_respelt else "byte for byte"


def _show_store_verdict(report: _StoreVerdict, out: _Terminal) -> None:
    runs = _plural(len(report["runs"]), "kept run")
    if failed := [f"FAILED  {run['run_id']}" for run in report["runs"] if not run["ok"]]:
        out.say(*failed, f"NOT VERIFIED: {len(failed):,} of {runs} failed.")
    else:
        out.say(f"VERIFIED: all of {runs} rebuild {_how_exactly(report)}.")


def _show_probe(report: _ProbeReport, out: _Terminal) -> None:
    marks = dict.fromkeys(product(report["row_filters"], _OUTPUT_COLUMNS), "f")
    marks |= {(effect["input"], effect["output"]): "x" for effect in report["evidence"]}
    for name, output in report["unconfirmed"]:
        marks[name, output] = "?"
    for name, output in report["undeclared"]:
        marks[name, output] = "UNDECLARED"
    rows = [
        (name, *(marks.get((name, output), ".") for output in (*_OUTPUT_COLUMNS, _EVERY_ROW)))
        for name in sorted({name for name, _ in marks})
    ]
    out.table("input|>shop|>orders|>qty|>amount_cents|>row filter", rows)
    out.say(
        "x: disturbing the input moved it",
        "f: the input moves it by deciding which rows count",
        "?: declared, but these rows could not show it",
        f"unused: {', '.join(report['unused']) or 'none'}",
    )
    share = (
        "all" if report["rows"] == report["total_rows"] else f"a sample of {report['rows']:,} of"
    )
    scope = f"{share} {_plural(report['total_rows'], 'row')}"
    if report["ok"]:
        out.say(f"AS DECLARED: nothing moves but what the code declares, on {scope}.")
    else:
        out.say(f"NOT AS DECLARED: more moves than the code declares, on {scope}.")


# ---- The layouts of trace ------------------------------------------------------------------------


def _show_trace(report: _TraceReport, out: _Display) -> None:
    totals = report["totals"]
    subject = report["shop"] or "All shops"
    source = _plural(totals["orders"], "order")
    label, key = "order", "order_id"
    if "order_id" in report:
        subject = f"Order {report['order_id']}"
        counted = sum(drop["rows"] for drop in report["inputs"])
        source = f"{counted:,} of its {_plural(len(report['rows']), 'row')}"
        label = key = "shop"
    headline = "{}: {} (amount_cents {amount_cents}) from {}, qty {qty:,}"
    out.say(
        headline.format(subject, out.money(totals["amount_cents"]), source, **totals),
        "run {run_id} of {created_at}, code {code_sha256:.12}".format_map(report),
        _shell_words(_spell_params(report["params"], always=["duplicates", "min_qty"])),
    )
    if "groups" in report:
        _show_groups(report["groups"], out)
        return

    _show_drops(report, out)
    largest = sorted(report["rows"], key=lambda row: -abs(row["amount_cents"]))
    header = f"row|{label}|>qty|>amount|fate"
    out.excerpt(_Excerpt(header, [largest], lambda row: [_row_cells(row, key, out)], "row"))


def _show_groups(groups: list[_Group], out: _Display) -> None:
    for column, values in _group_by(itemgetter("column"), groups).items():
        # Days are in their order, so the first are not the largest.
        most = len(values) if column == "date" else max(_MAX_VALUES_SHOWN, out.room)
        rows = [out.sum_row(group["value"] or "(blank)", group) for group in values[:most]]
        if rest := values[most:]:
            rows.append(out.sum_row(_plural(len(rest), "more value"), _sum_of(rest)))
        label = column.replace("|", "¦").lstrip(">")
        out.table(f"{label}|>rows|>amount", rows)


def _show_drops(report: _TraceReport, out: _Display) -> None:
    title = "Where the money comes from"
    rows: list[_Cells] = []
    if "ledger" in report:
        for drop in report["inputs"]:
            for fate, part in drop["ledger"].items():
                if part["rows"]:
                    rows.append([drop["name"], *out.sum_row(out.term(fate), part)])
        out.table("drop|fate|>rows|>amount", rows, title)
        _show_ledger(report["ledger"], out)
        return
    for drop in report["inputs"]:
        if drop["rows"]:
            rows.append(
                [drop["name"], *out.sum_row(drop["sha256"][:12], drop), drop.get("kept_at")]
            )
    kept = "first kept" if any("kept_at" in drop for drop in report["inputs"]) else ""
    out.table(f"drop|sha256|>counted|>amount|{kept}", rows, title)


def _row_cells(row: _Json, key: str, out: _Display) -> _Cells:
    """The place, what the row has under this key, its qty, amount and fate."""
    fate = out.term(row["fate"])
    if "superseded_by" in row:
        fate = f"superseded by {_place(row['superseded_by'])}"
    if "cells" in row:
        cells = [f"{name} {_quote(cell)}" for name, cell in row["cells"].items()]
        fate += ", from " + ", ".join(cells)
    amount = None if row["qty"] is None else out.money(row["amount_cents"])
    return _place(row), row[key], row["qty"], amount, fate


def _show_difference(report: _Json, out: _Display) -> None:
    subject = report["shop"] or "The total"
    delta = out.signed(report["delta_cents"])
    out.say(f"{subject} differs by {delta}, and the three causes add up to that.")
    old, new = (
        _Step(side, report[side]["amount_cents"], f"run {report[side]['run_id']}")
        for side in ("old", "new")
    )
    remarks = {
        "code": "",
        "inputs": f"{_plural(len(report['orders']), 'order')} changed",
        "params": _describe_option_changes(report["old"]["params"], report["new"]["params"]),
    }
    steps = [_Step(cause, cents, remarks[cause]) for cause, cents in report["causes"].items()]
    out.bridge(old, steps, new)

    def rows_of(order: _Json) -> Iterator[_Cells]:
        start = [order["order_id"], out.signed(order["delta_cents"])]
        for side in ("before", "after"):
            rows = [_row_cells(row, "shop", out) for row in order[side]]
            for cells in rows or [["no row", "", "", "", ""]]:
                yield [*start, side, *cells]
                start = ["", ""]

    header = "order|>change||row|shop|>qty|>amount|fate"
    out.excerpt(_Excerpt(header, [report["orders"]], rows_of, "order"))
    _show_shops(report["shops"], "change", out)


def _show_history(report: _HistoryReport, out: _Terminal) -> None:
    if report["shop"] is not None:
        out.say(f"The totals are those of {report['shop']}.")
    rows = []
    for run in report["runs"]:
        total = "gone" if run["output"] is None else "damaged"
        if run["amount_cents"] is not None:
            total = _money(run["amount_cents"], run["decimals"] or 0)
        kept_at = run["kept_at"][:19].replace("T", " ")
        changed = ", ".join(run["changed"]) or "-"
        rows.append([kept_at, run["run_id"], total, changed, _newest_drops(run["inputs"])])
    out.table("kept at (UTC)|run_id|>total|changed|read", rows)
    if not rows:
        out.say("No kept run matches.")
    for night in report["refused"]:
        kinds = ", ".join(night["kinds"])
        out.say(
            f"Refused on {night['kept_at']} ({kinds}): {_newest_drops(night['inputs'])}",
            "To run it again, with any flags that it needs:",
            f"  {night['command']}",
        )


# What a lead's group of rows has in common, by the lead's `by`.
_LEAD_GROUPS = {
    "fate": "all rows of one kind",
    "value": "{column}={value}",
    "column": "the column {column}",
}
_LAG_REMARKS = {
    "date": "A deposit may settle one or more of our days, up to {} later. Anything in transit "
    "may be booked before or after the other side's days.",
    "amount": "A deposit may settle up to three sales, up to {} later.",
}


class _GapLayout:
    """A reconciliation. Its steps lead from our total to theirs, so their signs are not JSON's."""

    def __init__(self, report: _Reconciliation, out: _Display) -> None:
        self.report = report
        self.out = out
        self.noun = {None: "order", "amount": "order", "date": "day"}.get(report["by"], "group")
        # With the wrong key nearly every order is on one side only, which explains nothing.
        self.is_unmatched = _has_few_matches(report["findings"])

    def show(self) -> None:
        report, out = self.report, self.out
        out.say(self._headline(), self._basis())
        ours, theirs = _Step(_OURS, report["ours_cents"]), _Step(_THEIRS, report["theirs_cents"])
        gap = [_Step("gap", -report["delta_cents"])] if report["delta_cents"] else []
        if self.is_unmatched:
            out.bridge(ours, gap, theirs)
            return
        steps = sorted(self._steps(), key=lambda step: -abs(step.cents))
        out.bridge(ours, steps or gap, theirs)

        by_cause = _group_by(itemgetter("cause", "detail"), report["orders"])
        header = f"cause|{self.noun}|shop|>step|our rows|their rows"
        orders = _Excerpt(header, by_cause.values(), self._rows_of, self.noun, most=3)
        out.excerpt(orders, "The largest of each cause")
        if not by_cause or any(cause == "other_shop" for cause, _ in by_cause):
            _show_shops(report["shops"], "theirs minus ours", out, sign=-1)
        if report["leads"]:
            leads = [f"  {self._describe_lead(lead)}" for lead in report["leads"]]
            out.say("Leads are hints, not proof:", *leads)
        elif report["level"] != "order" and not report["ok"]:
            out.say("No lead: no group of our rows has just this money.")

    def _headline(self) -> str:
        report = self.report
        subject = "Our total" if report["shop"] is None else f"Our total for {report['shop']}"
        theirs = f"that of {report['other'][0]['name']}" if len(report["other"]) == 1 else "theirs"
        if delta := report["delta_cents"]:
            direction = "above" if delta > 0 else "below"
            return f"{subject} is {self.out.money(abs(delta))} {direction} {theirs}."
        if report["ok"]:
            return f"{subject} agrees with {theirs}."
        if self.is_unmatched:
            return f"{subject} equals {theirs}."
        if any(order["delta_cents"] for order in report["orders"]):
            return f"{subject} equals {theirs}, but only because differences cancel."
        return f"{subject} equals {theirs}, but it is split otherwise among the shops."

    def _basis(self) -> str:
        """What was compared, and how."""
        report = self.report
        if self.is_unmatched:
            return "So few orders could be matched that no causes are shown."
        if report["level"] != "order":
            return f"Only the {report['level']}s could be compared, and not the orders."
        nouns = f"{self.noun.title()}s"
        agreed = report["agreed"]
        money = self.out.money(agreed["amount_cents"])
        text = f"{nouns} that differ: {len(report['orders']):,}."
        text += f" {nouns} that agree: {agreed['orders']:,}, with {money}."
        if report["by"] == "amount":
            text += " The pairs are inferred from equal amounts."
        if report["lag"] is not None:
            text += " " + _LAG_REMARKS[str(report["by"])].format(_plural(report["lag"], "day"))
        return text

    def _steps(self) -> Iterator[_Step]:
        """Pluses and minuses stay apart, since together they could hide each other."""
        for (cause, detail), amounts in _booked_parts(self.report["orders"]).items():
            if detail and cause not in ("column", "value"):  # whose detail is the user's text
                detail = self.out.term(detail, _THEIRS)
            if cause == "column" and " + " in str(detail):
                cause = "columns"
            remark = f" ({detail})" if detail else ""
            for same_sign in _group_by(lambda cents: cents > 0, amounts).values():
                yield _Step(cause, -sum(same_sign), _plural(len(same_sign), self.noun) + remark)

    def _rows_of(self, order: _Json) -> Iterator[_Cells]:
        ours, theirs = _shops_of(order[_OURS]), _shops_of(order[_THEIRS])
        yield (
            " + ".join(self.out.term(part["cause"]) for part in order.get("parts", [order])),
            order["order_id"],
            f"{ours} / {theirs}" if order["cause"] == "other_shop" else ours or theirs,
            self.out.signed(-order["delta_cents"]),
            self._describe_side(order[_OURS], _OURS),
            self._describe_side(order[_THEIRS], _THEIRS),
        )

    def _describe_side(self, rows: list[_Row], side: str) -> str:
        text = self.out.places(rows[:_MAX_ROWS_NAMED], side) or "none"
        if rest := rows[_MAX_ROWS_NAMED:]:
            text += f"; {len(rest):,} more"
        if any(row["fate"] == "counted" for row in rows):
            text += f" = {self.out.money(_counted_cents(rows))}"
        return text

    def _describe_lead(self, lead: _Lead) -> str:
        scope = lead["shop"] or "the whole"
        group = _LEAD_GROUPS.get(lead["by"], "the {by} {value}").format_map(lead)
        money = self.out.money(lead["amount_cents"])
        if lead["cause"]:
            share = "{orders:,} of the {of_orders:,}".format_map(lead)
            cause = _PLAIN_WORDS[lead["cause"]].lower()
            return f"{share} {self.noun}s with {group} are {cause} ({money})"
        if lead["rows"] is None:  # a ratio of the totals
            return f"{scope}: {lead['value']}"
        size = f"{self.out.term(lead['fate'])}: {_plural(lead['rows'], 'row')}, {money}"
        return f"{scope}: the gap equals {group} ({size})"


# The first of these keys that a report has says what kind it is.
_LAYOUTS: dict[str, Callable[[Any, Any], None]] = {
    "files": _show_digests,
    "manifest": _show_run,
    "checks": _show_verdict,
    "events": _show_events,
    "causes": _show_difference,
    "bridge": lambda report, out: _GapLayout(report, out).show(),
    "totals": _show_trace,
    "refused": _show_history,
    "runs": _show_store_verdict,
    "contract": lambda report, out: out.parts.append(report["contract"]),
    "measured": _show_probe,
}


# ==== 37. Command line ============================================================================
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

    def add_arguments(self, parser: Any) -> None:
        """Its flags are the keywords of its function."""
        if self.paths_help:
            parser.add_argument("subject", nargs="+", metavar="PATH", help=self.paths_help)
        else:
            what = "a run's output or manifest, a kept run (DIR/<run_id>), or a folder of kept runs"
            parser.add_argument("subject", metavar="OUTPUT", help=what)
        keywords = self.function.__annotations__
        for key in ["json", *keywords]:
            if key in _FLAGS and key != "options":
                self._add_flag(parser, _FLAGS[key])
        if "options" in keywords:
            for key in _READING_FLAGS:
                self._add_flag(parser, _FLAGS[key])
            for title, options in _OPTION_GROUPS.items():
                group = parser.add_argument_group(title)
                for option in options:
                    self._add_flag(group, option)

    @staticmethod
    def _add_flag(parser: Any, flag: _Flag) -> None:
        from argparse import SUPPRESS

        text = flag.help.replace("%", "%%")
        add = partial(parser.add_argument, dest=flag.key)
        if flag.key == "no_unit_price":  # of the two flags, the later wins
            add(flag.name, dest="unit_price", action="store_false", help=text)
        elif isinstance(flag, _Switch):
            add(flag.name, action="store_true", help=text)
            add(f"{flag.name} none", action="store_false", help=SUPPRESS)
        else:
            if flag.is_repeatable:
                text += " (repeatable)"
            elif flag.default:
                text += f" (default: {flag.default})"
            add(flag.name, action="append", metavar=flag.placeholder, help=text)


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
Where the drops can be summed in several ways and no option says which, nothing is written: run
exits 1 and shows each answer's words, to be added at the end of the command, with its total.
A folder of kept runs stands for every distinct drop that it kept, each read as on its night;
options given here outrank those. Each line of DIR/.withdrawn, a drop's hash (8 digits or more) and
a reason, leaves that drop out.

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
  --reconcile, --expect: level (order, shop or total), by, lag, ours_cents, theirs_cents,
    delta_cents (ours minus theirs), agreed, other, bridge (cause, detail, orders, delta_cents),
    orders (order_id, cause, detail, delta_cents, parts, ours, theirs), shops, leads.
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
severity (stop, warn or note), message, file, line, column, and perhaps rows and amount_cents.
A question is a stop that has answers (meaning, arguments, amount_cents)."""


def _main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(1_000_000)  # rows make many lists and no cycles, so collecting only costs time
    gc.freeze()  # also at exit, where it would go through the whole module once more
    line = _CommandLine(sys.argv[1:] if argv is None else argv)
    try:
        report, exit_code = line.perform()
        line.show(report)
    except (OSError, KeyboardInterrupt, MemoryError) as error:
        _give_up(error)
        return 2
    return exit_code


class _CommandLine:
    """Its words say how to print the answer, also where they cannot be parsed."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = self._protect(words)
        self.start = time.monotonic()

    @staticmethod
    def _protect(words: Sequence[str]) -> list[str]:
        """Rewrite the words that argparse would misread."""
        flags = {flag.name: flag for flag in _FLAGS.values()}
        inherits = any(word.startswith(("--like", "--options")) for word in words)
        protected: list[str] = []
        for before, word in pairwise(["", *words]):
            flag = flags.get(before)
            if flag and flag.is_signed:
                protected.append(f" {word}")  # -05:00 is no flag after a space, which is shed later
            elif isinstance(flag, _Switch) and flag.key in _OPTIONS and word == "none" and inherits:
                protected[-1] += " none"
            else:
                protected.append(word)
        return protected

    def parse(self) -> tuple[_Command, Any, dict[str, Any]]:
        """The command, its path or paths, and the keywords for its function."""
        given = vars(_make_parser(self.words).parse_args(self.words))
        command, subject = _COMMANDS[given.pop("command")], given.pop("subject")
        given.pop("json", None)
        return command, subject, {key: _FLAGS[key].parse(words) for key, words in given.items()}

    def perform(self) -> tuple[_Json, int]:
        """The command's report, and the exit code."""
        try:
            command, subject, keywords = self.parse()
            with _setting(_SHOW_PROGRESS, self._show_progress), _setting(_PATTERNS_ARE_TIMED, True):
                report = command.function(subject, **keywords)
            return report, 0 if report["ok"] else 1
        except LineageError as error:
            failure = error
        except KeyboardInterrupt:
            failure = _cannot_run("interrupted", "interrupted")
        except OSError:
            raise  # the help could not be printed
        except Exception as error:
            cause = f"lineage.py has a bug; please report this: {error!r}"
            failure = _cannot_run("internal_error", cause)
        return _Report(ok=False, findings=failure.findings), failure.exit_code

    def show(self, report: _Json) -> None:
        self._show_progress("")
        is_quiet = "--quiet" in self.words or self._is_quiet_by_file()
        findings = report["findings"]
        if is_quiet:
            findings = [finding for finding in findings if finding["severity"] != "note"]
        _print(sys.stderr, _render_findings(findings))
        if "--json" in self.words:
            _print(sys.stdout, _json_for_terminal(report) + "\n")
        elif not is_quiet:
            text = _render_text(report, shows_all="--all" in self.words)
            if sys.stdout and sys.stdout.isatty():  # which even verbatim text must not steer
                text = "\n".join(_escape_controls(line) for line in text.split("\n"))
            _print(sys.stdout, text)

    def _show_progress(self, text: str) -> None:
        """Of long work, if a person is watching."""
        if time.monotonic() - self.start > 0.5 and sys.stderr and sys.stderr.isatty():
            _print(sys.stderr, f"\r{text}\x1b[K")

    def _is_quiet_by_file(self) -> bool:
        path = None
        for flag, word in pairwise(self.words):
            if flag == "--options" or word.startswith("--options="):
                path = word.removeprefix("--options=")
        if path is None or self.words[0] != "run":
            return False
        try:
            return bool(_OptionsFile(path).command_flags().get("quiet"))
        except (LineageError, OSError):  # which the command has reported
            return False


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
            command.add_arguments(subparser)
    return parser


def _give_up(error: BaseException) -> None:
    if not isinstance(error, BrokenPipeError):
        cause = str(error) or type(error).__name__
        with suppress(OSError):
            _print(sys.stderr, f"error: the result was not printed: {cause}\n")
    for descriptor in (1, 2):  # or Python would try, and fail, to flush them again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _print(stream: Any, text: str) -> None:
    data = text.encode("utf-8", "surrogateescape")
    while stream and data:  # an unbuffered stream may take only a part
        data = data[stream.buffer.write(data) :]
        stream.flush()


if __name__ == "__main__":
    sys.exit(_main())
