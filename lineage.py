#!/usr/bin/env python3
"""Sum order files by shop, exactly, and prove where each number came from.

The five commands are also functions. Each returns the object that `--json` prints, and prints
nothing. These words are used throughout:

drop      one file of order rows
fate      what became of a row: it was counted, or left out for one reason
ledger    the rows and money under each fate; it adds up to all that was read
output    shops.csv, which holds the counted rows summed by shop
manifest  the record beside an output: hashes of drops, code and output, the params, the ledger
params    the options that can change a result, as a manifest records them
plan      the params, worked out once: which columns have which roles, and which filters apply
build     drops and a plan in, a result out; every command but digest rests on it
contract  what we rely on in upstream's files; a conformed file holds rows cast to its types
kept run  a folder that stands alone, with an output, its manifest, its drops and its code
night     one time that a run on live drops was kept; its home is the folder of kept runs
finding   an error ("stop"), a warning or a note

 1. Records            findings, errors, and the data that crosses sections
 2. The five commands  each a short list of steps: start here
The engine:
 3. Options            one table of options, and the plan that is made from them
 4. The build          drops to a result, in worker processes where that pays
 5. Aggregation        rows to final fates and totals, and the lineage that this declares
 6. Rows               cells to values and first fates
 7. Contracts          reading one, holding a drop against it, and casting cells to its types
 8. Readers            bytes to a table of cells, with one reader for each format
Around the engine:
 9. Reconciliation     why our total is not accounting's: matching, causes and leads
10. Explanations       a number to its rows, and a difference to its causes
11. Experiments        column lineage by disturbing cells, and contracts drafted from drops
12. Evidence           finding a stored run's bytes again, and the checks of verify
13. Folders            which files are drops, which may be replaced, and saving a run
14. History            a folder of kept runs: adding to it, its log, and questions about it
15. Stored runs        manifests and kept runs
Underneath:
16. Files and values   hashing, safe writing, text and exact numbers
Outside:
17. Presentation       reports to blocks (a paragraph, a table), and blocks to text
18. Command line       the only place that parses arguments, prints or picks an exit code

Calls go down this list, and every section uses the records. The sections around the engine also
call the engine, which never calls them. The two outside may call anything.

A feature is an entry in a table, and one function:

an option            `_Params` and `_OPTIONS`
a row filter         `_FILTER_MAKERS`, and `_FATES` if its rows have a fate of their own
an input format      `_FORMATS`
a word for --fill    `_FILL_WORDS`
a warning on a run   `_RESULT_CHECKS`
a cause of a gap     `_ORDER_RULES` or `_PATTERN_RULES`, and its wording in `_CAUSE_TEXTS`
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
from functools import cache, lru_cache, partial, wraps
from itertools import (
    accumulate,
    chain,
    compress,
    count,
    cycle,
    islice,
    pairwise,
    product,
    repeat,
    takewhile,
)
from operator import gt, itemgetter, lt, methodcaller, mul, neg, not_
from types import UnionType
from typing import (
    Any,
    Literal,
    NamedTuple,
    NotRequired,
    ParamSpec,
    Required,
    TypedDict,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

__version__ = "1.1.0"
__all__ = ["Finding", "LineageError", "digest", "probe", "run", "trace", "verify"]


# ==== 1. Records ==================================================================================

_T = TypeVar("_T")
_P = ParamSpec("_P")
_Path = str | os.PathLike[str]
_Severity = Literal["stop", "warn", "note"]

# A row that cannot be read is rejected. Any other gets the first fate here that leaves it out.
_FATES = ("counted", "superseded", "out_of_period", "excluded", "below_min_qty", "rejected")
_COUNTED, _SUPERSEDED, _OUT_OF_PERIOD, _EXCLUDED, _BELOW_MIN_QTY, _REJECTED = range(len(_FATES))

_ONE_IF_COUNTED = bytes(fate == _COUNTED for fate in range(256))  # for `bytes.translate`

_OUTPUT_COLUMNS = ("shop", "orders", "qty", "amount_cents")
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


class _File(TypedDict):
    name: str
    sha256: str
    bytes: int


class _NamedHash(TypedDict):
    name: str
    sha256: str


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


class _Params(TypedDict):
    """`_OPTIONS` says what each means."""

    columns: dict[str, str]
    decimals: int
    duplicates: Literal["last", "first", "sum", "last-drop"]
    period: list[str] | None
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

    column: str
    fate: int
    rows_left_out: Callable[[_Table, _Values], Iterable[int]]
    trial_cells: Sequence[str] = ()  # what probe writes into the column to make the filter act
    named_cells: Sequence[str] = ()  # what the user expects to occur in the column
    needs_days: bool = False  # dates are parsed only if a filter asks for them


class _Edge(NamedTuple):
    """A claim that an input column feeds an output column."""

    input: str
    output: str
    how: str  # in OpenLineage's words


class _Plan(NamedTuple):
    params: _Params
    roles: dict[str, str]  # the column of each role that is in use
    terms: dict[str, int]  # the columns that make a row's money, each with its sign
    filters: list[_Filter]
    needed: list[str]  # every column that the run reads
    required: list[str]  # those that a drop must have, since no fill supplies them
    aliases: dict[str, list[str]]  # for a column's key, the keys that it may go by, best first
    table_fields: dict[str, list[str]]  # the names in an Iceberg table, by their key
    edges: list[_Edge]
    # To rebuild a run that version 1.0 stored: it knew fewer guards against spreadsheets, both in
    # drops and in its output, and refused some numbers that are read today.
    is_legacy: bool = False
    keeps_cells: bool = False  # of the columns that have no role, to seek causes in

    def money(self, cents: int) -> str:
        return _money(cents, self.params["decimals"])

    def size(self, rows: int, cents: int) -> str:
        return f"{_plural(rows, 'row')}, {self.money(cents)} in all"

    def allows_line_items(self) -> bool:
        return self.params["duplicates"] in ("sum", "last-drop")

    def fill_of(self, column: str) -> str | None:
        fills = {_column_key(name): value for name, value in self.params["fill"].items()}
        return fills.get(_column_key(column))

    def fills_with(self, *words: str) -> bool:
        return any(value in words for value in self.params["fill"].values())

    def is_keyed_by_shop(self) -> bool:
        return _column_key(self.roles["shop"]) in map(_column_key, self.params["key"])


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


def _place(row: Mapping[str, Any]) -> str:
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
            _check_keyword_types(keywords)
            return command(*positional, **keywords)
        except OSError as error:
            file = None if error.filename is None else _path_to_text(error.filename)
            raise _cannot_run("system_error", error.strerror or str(error), file) from error
        except MemoryError:
            cause = "out of memory; split the largest drop, or run fewer drops at a time"
            raise _cannot_run("limit", cause) from None

    return guarded


# ==== 2. The five commands ========================================================================


@_public
def digest(paths: _Path | Iterable[_Path]) -> _DigestReport:
    """Hash files. A folder stands for its drops, in run order, and "-" for standard input."""
    listing = _list_drops(_as_paths(paths), "digest")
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
    **options: Any,
) -> _RunReport:
    """Sum the drops by shop, and write the output beside its manifest.

    A folder of kept runs stands for every drop that was kept there.
    `options` are `like`, `glob` and the keys of `params`.
    """
    settings = _settle_options(options)
    if conformed is not None and settings.params["contract"] is None:
        raise _usage_error("--conformed needs a --contract to conform to")
    if jobs is not None and jobs < 1:
        raise _usage_error("--jobs takes a number of processes, 1 or more")
    plan = _make_plan(settings.params)
    files = _RunFiles.of(out, conformed, settings.contract_file, keep)
    _check_replaceable(files, plan)

    batch = _find_drops(_as_paths(paths), settings, own_files=files.by_role().values())
    task: _Task = "check" if conformed is None else "conform"
    result = _build(batch.sources, plan, task, jobs)
    findings = [*batch.findings, *result.findings, *_find_resent(result)]
    _raise_if_stopped(findings)

    saved = _save_run(result, batch, files)
    return saved | {"findings": findings + saved["findings"]}


@_public
def verify(
    output: _Path, *, drops: _Path | None = None, ignore_code: bool = False
) -> _Verdict | _HistoryVerdict:
    """Rehash, rebuild and compare one run, or each in a folder of kept runs.

    A check that fails raises nothing: it makes `ok` false.
    """
    path = _as_path(output, "output")
    if drops is None and _holds_kept_runs(path):
        return _verify_history(path, partial(_verify_run, drops=None, ignore_code=True))
    return _verify_run(_load_run(path), drops, ignore_code)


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
    against: _Path | None = None,
    reconcile: _Path | Iterable[_Path] | None = None,
    expect: str | int | None = None,
    reads: _Path | None = None,
    openlineage: bool = False,
    drops: _Path | None = None,
    report: _Path | None = None,
    **options: Any,
) -> _TraceReport | _Difference | _Reconciliation | _HistoryReport:
    """Lead from a number to its rows or from a difference to its causes, or list kept runs.

    `options` are those of `run`, and say how to read the files of `reconcile`. If the two sides
    differ, `ok` is false.
    """
    path = _as_path(output, "output")
    question = _Question(
        shop=_if_given(_clean_text, shop),
        order=_if_given(_clean_text, order),
        against=_if_given(os.fspath, against),
        reconcile=_if_given(_as_paths, reconcile),
        expect=_if_given(lambda amount: str(amount).strip(), expect),
        reads=_if_given(os.fspath, reads),
        openlineage=bool(openlineage),
        drops=_if_given(os.fspath, drops),
        report=_if_given(os.fspath, report),
        options=options,
    )
    if _holds_kept_runs(path):
        _check_question_about_history(question)
        return _list_history(path, question)

    _check_question_about_run(question)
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
    if rows < 0:
        raise _usage_error("--rows takes a number of rows, or 0 for all")
    sources, plan, findings = _probe_subject(_as_paths(paths), drops, options)
    result = _build(sources, plan)
    _raise_if_stopped(result.findings)

    sample = _draw_sample(result, rows)
    effects = _run_experiments(sample, plan)
    report = _compare_with_declared(effects, sample, plan, findings)
    if draft_contract:
        report["contract"], notes = _draft_contract(result, report)
        report["findings"] += notes
    return report


# ==== 3. Options ==================================================================================

_ROLES = ("order_id", "shop", "qty", "amount")

# The column of each role, unless --column names another. The date is needed only for a period, and
# the currency is read only to warn of a mix.
_DEFAULT_COLUMNS = {role: role for role in _ROLES} | {"date": "order_date", "currency": "currency"}


# ---- How a value is written on a command line ----------------------------------------------------


class _Form:
    """One word of text. Each subclass is another way to write an option's value."""

    none_clears = True

    def parse(self, words: list[str]) -> Any:
        """The value of a flag that was given once for each of these words, or a ValueError."""
        return words[-1]

    def accept(self, value: Any) -> Any:
        """What a program means by a value, which it may give as it would on a command line."""
        return value

    def overruled(self, words: list[str]) -> list[str]:
        """The words that lose to a later one, although their author may expect both to apply."""
        return [word for word in words if word != words[-1]]

    def amend(self, inherited: Any, given: Any) -> Any:
        """The value where --like brings one, and another is given."""
        return given

    def spell(self, flag: str, value: Any) -> list[str]:
        return [] if value is None else [flag, str(value)]

    def tidy(self, value: Any) -> Any:
        """The one way of writing this value that run_id is made from."""
        return value


class _Switch(_Form):
    def spell(self, flag: str, value: Any) -> list[str]:
        return [flag] if value else []


class _FileContent(_Switch):
    """Given as a path and recorded as the file's content, so that only the flag can be spelt."""


class _Integer(_Form):
    none_clears = False

    def parse(self, words: list[str]) -> Any:
        word = words[-1]
        if re.fullmatch("[-+]?[0-9]{1,30}", word):
            return int(word)
        return None if word.lower() == "none" else word

    def spell(self, flag: str, value: Any) -> list[str]:
        return [flag, "none" if value is None else str(value)]


class _Zone(_Form):
    def tidy(self, value: Any) -> Any:
        return value and value.strip()


class _Period(_Form):
    def accept(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return list(value)
        return (_parse_period(value) or value) if isinstance(value, str) else value

    def spell(self, flag: str, value: Any) -> list[str]:
        return [] if value is None else [flag, "..".join(value)]


class _Repeatable(_Form):
    def overruled(self, words: list[str]) -> list[str]:
        return []


class _Names(_Repeatable):
    def parse(self, words: list[str]) -> Any:
        return words

    def accept(self, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def spell(self, flag: str, value: Any) -> list[str]:
        return _repeat_flag(flag, value)

    def tidy(self, value: Any) -> Any:
        return sorted({name.strip() for name in value})


class _ValuesByColumn(_Repeatable):
    def parse(self, words: list[str]) -> Any:
        values = defaultdict(list)
        for column, value in _split_pairs(words):
            values[column].append(value)
        return dict(values)

    def spell(self, flag: str, value: Any) -> list[str]:
        pairs = [f"{column}={text}" for column, texts in value.items() for text in texts]
        return _repeat_flag(flag, pairs)

    def tidy(self, value: Any) -> Any:
        return {column: sorted(set(texts)) for column, texts in sorted(value.items())}


class _ValueByName(_Form):
    def parse(self, words: list[str]) -> Any:
        return dict(_split_pairs(words))

    def overruled(self, words: list[str]) -> list[str]:
        pairs = _split_pairs(words)
        winners = {_column_key(name): value for name, value in pairs}
        return [f"{name}={value}" for name, value in pairs if winners[_column_key(name)] != value]

    def amend(self, inherited: Any, given: Any) -> Any:
        if not given or not _has_shape(given, dict[str, str]):
            return given
        replaced = set(map(_column_key, given))
        lasting = [name for name in inherited if _column_key(name) not in replaced]
        return {name: inherited[name] for name in lasting} | given

    def spell(self, flag: str, value: Any) -> list[str]:
        return _repeat_flag(flag, [f"{name}={text}" for name, text in value.items()])

    def tidy(self, value: Any) -> Any:
        last_pairs = {
            _column_key(name): (name.strip(), text.strip()) for name, text in value.items()
        }
        return {name: text for name, text in sorted(last_pairs.values()) if text}


class _NameByRole(_ValueByName):
    def spell(self, flag: str, value: Any) -> list[str]:
        named = {role: name for role, name in value.items() if name != _DEFAULT_COLUMNS[role]}
        return super().spell(flag, named)

    def tidy(self, value: Any) -> Any:
        return {role: name.strip() for role, name in (_DEFAULT_COLUMNS | value).items()}


def _split_pairs(words: list[str]) -> list[tuple[str, str]]:
    if not all("=" in word for word in words):
        raise ValueError(words)
    parts = (word.partition("=") for word in words)
    return [(name, value) for name, _, value in parts]


def _repeat_flag(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


# ---- The table of options ------------------------------------------------------------------------


class _Option(NamedTuple):
    flag: str
    placeholder: str  # how help names the value; a switch has none
    help: str
    # Also what a manifest without the key means, so a new option's default is the old behaviour.
    default: Any = None
    form: _Form = _Form()
    rule: str = ""  # what `is_valid` demands beyond the type in `_Params`
    is_valid: Callable[[Any], object] = lambda value: True


def _is_text_encoding(name: str) -> bool:
    try:
        return "0".encode(name).decode(name) == "0"
    except (LookupError, ValueError):
        return False


def _is_currency_sign(sign: str | None) -> bool:
    return sign is None or bool(re.fullmatch(r"[^\d\s.,()+−▲△-][^\d()+−▲△-]*", sign))


def _are_named_roles(columns: dict[str, str]) -> bool:
    unnamed = {role for role, name in columns.items() if not name.strip()}
    return columns.keys() <= _DEFAULT_COLUMNS.keys() and unnamed <= {"qty", "currency"}


def _are_column_names(names: Iterable[str]) -> bool:
    return all(name.strip() for name in names)


def _are_fills(fills: dict[str, str]) -> bool:
    with_braces = {value.strip() for value in fills.values() if re.search(r"\{\w+\}", value)}
    return _are_column_names(fills) and with_braces <= _FILL_WORDS.keys()


def _is_period(days: list[str] | None) -> bool:
    return days is None or _parse_period("..".join(days)) == days


def _column_list_option(flag: str, help: str) -> _Option:
    rule = "the name of a column"
    return _Option(flag, "COLUMN", f"{help} (repeatable)", [], _Names(), rule, _are_column_names)


def _cell_match_option(flag: str, help: str) -> _Option:
    help = f"{help}, in any letter case (repeatable)"
    rule = "the name of a column, and values"
    return _Option(flag, "COLUMN=VALUE", help, {}, _ValuesByColumn(), rule, _are_column_names)


_COMMON_OPTIONS = {
    "columns": _Option(
        "--column",
        "ROLE=NAME",
        "your name for order_id, shop, qty, amount, date or currency (repeatable); "
        "qty= makes each row one unit",
        default=_DEFAULT_COLUMNS,
        form=_NameByRole(),
        rule=f"one of {', '.join(_DEFAULT_COLUMNS)} as ROLE, and a NAME (which qty may lack)",
        is_valid=_are_named_roles,
    ),
    "decimals": _Option(
        "--decimals",
        "N",
        "digits of the minor unit; 0 for yen and won",
        default=2,
        form=_Integer(),
        rule="0 to 18",
        is_valid=lambda decimals: 0 <= decimals <= 18,
    ),
    "duplicates": _Option(
        "--duplicates",
        "last|first|sum|last-drop",
        "which rows count when they share an order_id; sum is for line items, and last-drop for "
        "line items in exports that overlap",
        default="last",
    ),
    "period": _Option(
        "--period",
        "P",
        "count only these days: 2026, 2026-Q1, 2026-03, 2026-03-14, or A..B; "
        "the date is in order_date, or --column date=NAME",
        form=_Period(),
        rule="2026, 2026-Q1, 2026-03, 2026-03-14, or an earlier and a later one with .. between",
        is_valid=_is_period,
    ),
}
_ROW_OPTIONS = {
    "min_qty": _Option(
        "--min-qty",
        "N|none",
        "leave out rows with a smaller qty; none counts returns too",
        default=1,
        form=_Integer(),
    ),
    "exclude": _cell_match_option("--exclude", "leave out such rows"),
    "only": _cell_match_option("--only", "leave out all other rows"),
    "key": _column_list_option("--key", "rows are duplicates only if this column matches too"),
}
_MONEY_OPTIONS = {
    "unit_price": _Option(
        "--unit-price",
        "",
        "amount is the price of one unit, so multiply it by qty",
        default=False,
        form=_Switch(),
    ),
    "add": _column_list_option("--add", "add this column's money, such as tax"),
    "subtract": _column_list_option("--subtract", "subtract this column's money, such as a debit"),
    "round": _Option(
        "--round",
        "half-up|half-even",
        "round each row to the minor unit instead of refusing it",
    ),
    "decimal_mark": _Option(
        "--decimal-mark",
        ".|,",
        "the decimal mark, which is never guessed",
        default=".",
    ),
    "currency_sign": _Option(
        "--currency-sign",
        "S",
        "the one sign allowed before or after an amount, such as $ or 円",
        rule="a sign that is no part of a number",
        is_valid=_is_currency_sign,
    ),
}
_DATE_OPTIONS = {
    "date_format": _Option(
        "--date-format",
        "F",
        "strptime codes, such as %d/%m/%Y, for dates that do not start with the year",
        rule="strptime codes for a year, a month and a day, such as %d/%m/%Y (not %c, %x or %X)",
        is_valid=lambda codes: codes is None or _is_date_format(codes),
    ),
    "timezone": _Option(
        "--timezone",
        "Z",
        "the zone whose days count, such as Asia/Seoul or +09:00 (default: the day as written)",
        form=_Zone(),
    ),
    "source_timezone": _Option(
        "--source-timezone", "Z", "the zone of times that have no offset", form=_Zone()
    ),
}
_FILE_OPTIONS = {
    "encoding": _Option(
        "--encoding",
        "NAME",
        "such as cp932, cp949 or utf-16",
        default="utf-8",
        rule="a text encoding",
        is_valid=_is_text_encoding,
    ),
    "sheet": _Option(
        "--sheet", "NAME", "a workbook's sheet (default: the one that has the needed columns)"
    ),
    "fill": _Option(
        "--fill",
        "COLUMN=VALUE",
        "the value of a blank cell or an absent column: text, {row}, {file}, {folder}, {above} "
        "or {order} (repeatable)",
        default={},
        form=_ValueByName(),
        rule="a column, and text or one of {row}, {file}, {folder}, {above} and {order}",
        is_valid=_are_fills,
    ),
    "bom": _Option(
        "--bom",
        "",
        "start the output with a BOM, so that Excel shows Japanese and Korean",
        default=False,
        form=_Switch(),
    ),
    "bad_rows": _Option(
        "--bad-rows",
        "stop|skip",
        "skip warns of bad rows and books them as rejected",
        default="stop",
    ),
    "contract": _Option(
        "--contract",
        "PATH",
        "check each drop against a TOML, YAML or JSON file, or an Iceberg table",
        form=_FileContent(),
    ),
}
_OPTION_GROUPS = {
    "common": _COMMON_OPTIONS,
    "which rows count": _ROW_OPTIONS,
    "money": _MONEY_OPTIONS,
    "dates": _DATE_OPTIONS,
    "files": _FILE_OPTIONS,
}

_OPTIONS = {key: option for group in _OPTION_GROUPS.values() for key, option in group.items()}

_PATH_KEYWORDS = (
    *("out", "conformed", "keep", "contract", "drops"),
    *("against", "like", "report", "reads"),
)
_KEYWORD_TYPES = {
    **dict.fromkeys(["shop", "order"], str),
    **dict.fromkeys(["jobs", "rows"], int),
    **dict.fromkeys(["ignore_code", "openlineage", "draft_contract"], bool),
}


def _check_keyword_types(keywords: Mapping[str, Any]) -> None:
    for key, value in keywords.items():
        if value is None and key not in ("out", "rows"):
            continue
        if key in _PATH_KEYWORDS:
            _as_path(value, key)
        kind = _KEYWORD_TYPES.get(key, object)
        if not isinstance(value, int if kind is bool else kind):
            raise _usage_error(f"{key} takes {_SHAPE_NAMES[kind]}, not {value!r}")


def _resolve_options(
    options: Mapping[str, Any], inherited: Mapping[str, Any]
) -> tuple[_Params, str | None]:
    """The params that a caller's options mean, and the contract file that was read for them."""
    values = {**inherited, **options}
    for key in options.keys() & inherited.keys():
        values[key] = _OPTIONS[key].form.amend(inherited[key], options[key])
    contract_file = None
    if options.get("contract") is not None:
        contract_file = _find_contract_file(os.fspath(options["contract"]))
        values["contract"] = _load_contract(contract_file)
    return _make_params(values), contract_file


def _make_params(options: Mapping[str, Any]) -> _Params:
    """Every parameter, checked and tidied, with defaults for those that were not given."""
    faults = [f"there is no option {key}" for key in options if key not in _OPTIONS]
    params = {}
    for key, option in _OPTIONS.items():
        value = option.form.accept(options.get(key, option.default))
        if _has_shape(value, _field_types(_Params)[key]) and option.is_valid(value):
            params[key] = option.form.tidy(value)
        else:
            wanted = option.rule or option.placeholder or "true or false"
            faults.append(f"{option.flag} takes {wanted}, not {_as_typed(value)}")
    faults = faults or list(_find_conflicts(cast(_Params, params)))
    if faults:
        raise _usage_error("; ".join(faults))
    return cast(_Params, params)


def _as_typed(value: object) -> str:
    if _has_shape(value, dict[str, str]):
        return " ".join(f"{name}={text}" for name, text in cast(dict[str, str], value).items())
    return str(value)


def _find_conflicts(params: _Params) -> Iterator[str]:
    columns = params["columns"]
    money = [*map(_column_key, [columns["amount"], *params["add"], *params["subtract"]])]
    if len(set(money)) < len(money):
        yield "a column can be only one of the amount, an --add and a --subtract"
    if params["source_timezone"] and not params["timezone"]:
        yield "--source-timezone needs --timezone, the zone whose days count"
    for column, value in params["fill"].items():
        if value in _COPYING_WORDS and _column_key(column) in [*money, _column_key(columns["qty"])]:
            yield f"--fill {column}={value} would count one cell several times; fill it with 0 or 1"
        if value == "{order}" and _column_key(column) == _column_key(columns["order_id"]):
            yield f"--fill {column}={value} needs the id that it fills; use {{above}} or {{row}}"


def _spell_option(params: Mapping[str, Any], key: str) -> list[str]:
    option = _OPTIONS[key]
    return option.form.spell(option.flag, params[key])


def _spell_keyword(key: str, value: Any) -> list[str]:
    """The command-line words for one of the `options` of a command's function."""
    if key in _PATH_KEYWORDS or key == "glob":
        values = value if isinstance(value, list) else [value]
        return _repeat_flag(f"--{key}", [os.fspath(word or "none") for word in values or [None]])
    option = _OPTIONS[key]
    form = _ValueByName() if key == "columns" else option.form  # also a role under its usual name
    words = form.spell(option.flag, form.accept(value))
    return words or ([option.flag, "none"] if option.placeholder else [])


def _spell_options(params: Mapping[str, Any], without: Collection[str] = ()) -> list[str]:
    """The command-line words for all that was not left at its default."""
    changed = [key for key, option in _OPTIONS.items() if params[key] != option.default]
    return [word for key in changed if key not in without for word in _spell_option(params, key)]


def _describe_option_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    changes = []
    for key, option in _OPTIONS.items():
        if old[key] != new[key]:
            before = " ".join(_spell_option(old, key)) or f"no {option.flag}"
            after = " ".join(_spell_option(new, key)) or f"no {option.flag}"
            changes.append(f"another {before}" if before == after else f"{before} -> {after}")
    return ", ".join(changes)


# ---- What trace is asked -------------------------------------------------------------------------


class _Question(NamedTuple):
    shop: str | None
    order: str | None
    against: str | None
    reconcile: list[str] | None
    expect: str | None
    reads: str | None
    openlineage: bool
    drops: str | None
    report: str | None
    options: dict[str, Any]

    def flags(self) -> list[str]:
        """Those that were given, the options of `run` aside."""
        values = self._replace(options={})._asdict()
        return [f"--{key}" for key, value in values.items() if value or value in ("", [])]

    def option_flags(self) -> list[str]:
        return [_OPTIONS[key].flag if key in _OPTIONS else f"--{key}" for key in self.options]


def _check_question_about_run(question: _Question) -> None:
    flags = [flag for flag in question.flags() if flag != "--drops"]
    kinds = [flag for flag in flags if flag not in ("--shop", "--report")]
    if question.reads is not None:
        raise _usage_error("--reads picks runs, so it takes a folder of kept runs")
    if question.openlineage and len(flags) > 1:
        flags.remove("--openlineage")
        raise _usage_error(f"--openlineage describes one whole run, so it takes no {flags[0]}")
    if len(kinds) > 1:
        raise _usage_error(f"{' and '.join(kinds)} are different questions; ask one at a time")
    if question.options and question.reconcile is None:
        raise _usage_error(
            f"{question.option_flags()[0]} says how to read the other side of --reconcile; "
            "an output is traced under its recorded options"
        )
    if question.report is not None and not question.report.lower().endswith((".html", ".csv")):
        raise _usage_error("--report takes a file whose name ends in .html or .csv")


def _check_question_about_history(question: _Question) -> None:
    for flag in question.flags() + question.option_flags():
        if flag not in ("--shop", "--reads", "--period", "--timezone"):
            raise _usage_error(f"{flag} takes one run; name it as DIR/<run_id>, or by its start")


# ---- The plan ------------------------------------------------------------------------------------


def _make_plan(params: _Params, is_legacy: bool = False) -> _Plan:
    for zone in filter(None, [params["timezone"], params["source_timezone"]]):
        _load_zone(zone)
    filters = [row_filter for make in _FILTER_MAKERS for row_filter in make(params)]
    needs_days = any(row_filter.needs_days for row_filter in filters)
    in_use = [*_ROLES, "date"] if needs_days else _ROLES
    roles = {role: params["columns"][role] for role in in_use if params["columns"][role]}
    terms = dict.fromkeys([roles["amount"], *params["add"]], 1)
    terms |= dict.fromkeys(params["subtract"], -1)
    filtered = [row_filter.column for row_filter in filters if row_filter.column]
    copied = [column for column, value in params["fill"].items() if value in _COPYING_WORDS]
    needed = _distinct([*roles.values(), *terms, *filtered, *params["key"], *copied])
    supplied = {_column_key(column) for column in params["fill"] if column not in copied}
    table_fields = _group_by(_column_key, _table_field_names(params["contract"]))
    return _Plan(
        params=params,
        roles=roles,
        terms=terms,
        filters=filters,
        needed=needed,
        required=[column for column in needed if _column_key(column) not in supplied],
        aliases=_column_aliases([*needed, *params["fill"]], params["contract"], table_fields),
        table_fields=table_fields,
        edges=_declare_lineage(params, roles, filtered),
        is_legacy=is_legacy,
    )


def _column_aliases(
    needed: list[str], contract: Mapping[str, Any] | None, table_fields: Collection[str]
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


def _min_qty_filters(params: _Params) -> Iterator[_Filter]:
    if params["min_qty"] is not None:
        rows_left_out = partial(_rows_below_qty, params["min_qty"])
        yield _Filter(params["columns"]["qty"], _BELOW_MIN_QTY, rows_left_out)


def _exclude_filters(params: _Params) -> Iterator[_Filter]:
    for column, cells in params["exclude"].items():
        yield _Filter(column, _EXCLUDED, partial(_rows_matching, column, cells, True), cells, cells)


def _only_filters(params: _Params) -> Iterator[_Filter]:
    for columns in _group_by(_column_key, params["only"]).values():  # Status is status
        cells = [cell for column in columns for cell in params["only"][column]]
        rows_left_out = partial(_rows_matching, columns[0], cells, False)
        yield _Filter(columns[0], _EXCLUDED, rows_left_out, cells, cells)


def _period_filters(params: _Params) -> Iterator[_Filter]:
    if params["period"]:
        first, last = params["period"]
        rows_left_out = partial(_rows_outside, _day_number(first), _day_number(last))
        trial_cells = [_TypedDate(first), _TypedDate("0001-01-01")]
        column = params["columns"]["date"]
        yield _Filter(column, _OUT_OF_PERIOD, rows_left_out, trial_cells, needs_days=True)


# The needed columns, the declared lineage and probe's experiments all follow from these.
_FILTER_MAKERS = (_min_qty_filters, _exclude_filters, _only_filters, _period_filters)


# ==== 4. The build ================================================================================

# Each task includes the one before it. "check" is against the contract, if there is one.
_Task = Literal["sum", "check", "conform"]

_BYTES_WORTH_WORKERS = 8 << 20
_MAX_WORKERS = 4  # more would only wait for the one process that aggregates


class _Drop(NamedTuple):
    """A drop that has been read."""

    source: _Source
    input: _Input
    findings: list[Finding]
    content_sha256: str = ""  # of its bytes once they are unpacked
    rows: _Rows | None = None  # None if it could not be read
    rejected: Sequence[_Rejected] = ()
    conformed: bytes = b""
    sightings: Sequence[_Sighting] = ()
    names_in_file: Mapping[str, list[str]] = {}  # for each column that the plan asks for
    other_cells: Mapping[str, str | list[str]] = {}  # if the plan keeps them; see `_pack_cells`

    def rejected_lines(self) -> set[int]:
        return {rejected.row["line"] for rejected in self.rejected}


class _Result(NamedTuple):
    plan: _Plan
    drops: list[_Drop]
    ledgers: dict[str, dict[str, _Sum]]  # by the drop's name
    shops: dict[str, _Totals]  # those with a counted row
    all_shops: set[str]
    output: bytes
    conformed: bytes
    findings: list[Finding]

    def inputs(self) -> list[_Input]:
        return [drop.input for drop in self.drops]

    def ledger(self) -> dict[str, _Sum]:
        ledgers = self.ledgers.values()
        return {fate: _add_up(_Sum, [ledger[fate] for ledger in ledgers]) for fate in _FATES}

    def amounts(self) -> dict[str, int]:
        return {shop: totals["amount_cents"] for shop, totals in self.shops.items()}

    def pick_rows(self, pick: Callable[[_Rows], Iterable[int]]) -> list[_Row]:
        """Some of the readable rows, with their fates. `pick` gives their indexes in a drop."""
        readable = [drop.rows for drop in self.drops if drop.rows]
        return [rows.row(index) for rows in readable for index in pick(rows)]


def _build(
    sources: Sequence[_Source], plan: _Plan, task: _Task = "sum", jobs: int | None = None
) -> _Result:
    """Read the drops and sum them. Whatever is wrong with them is in the result's findings."""
    _check_folder_fill(sources, plan)
    total_bytes = sum(os.path.getsize(source.path) for source in sources)
    tally = _Tally(plan)
    winners_first = sources[:: tally.direction]
    drops: list[_Drop] = []
    with _reading(winners_first, plan, task, jobs or _default_jobs(total_bytes)) as reading:
        for drop in reading:
            drops.append(drop)
            _SHOW_PROGRESS.get()(f"reading drop {len(drops):,} of {len(sources):,}")
            if drop.rows:
                tally.expect(rows=len(drop.rows.lines) * total_bytes // drop.input["bytes"])
                tally.add(drop.rows, len(drop.rejected))
    return _gather_result(drops[:: tally.direction], tally, plan)


@contextmanager
def _reading(
    sources: Sequence[_Source], plan: _Plan, task: _Task, jobs: int
) -> Iterator[Iterable[_Drop]]:
    """The drops in order. Each is one piece of work, or several if it is large."""
    all_spans = [_cut_into_spans(source, plan, task) for source in sources]
    work: list[_Work] = []
    for source, spans in zip(sources, all_spans, strict=True):
        pieces = [_Work(source.name, partial(_read_piece, source, span, plan)) for span in spans]
        work += pieces or [_Work(source.name, partial(_read_drop, source, plan=plan, task=task))]

    def collect(source: _Source, spans: list[_Span]) -> _Drop:
        if not spans:
            return cast(_Drop, next(outcomes))
        joined = _join_pieces(source, spans, islice(outcomes, len(spans)), plan)
        return joined or _read_drop(source, plan=plan, task=task)

    with _done_in_workers(work, jobs) as outcomes:
        yield map(collect, sources, all_spans)


def _gather_result(drops: list[_Drop], tally: _Tally, plan: _Plan) -> _Result:
    shops = tally.counted_shops()
    rejected_shops = {rejected.row["shop"] for drop in drops for rejected in drop.rejected}
    result = _Result(
        plan=plan,
        drops=drops,
        ledgers=tally.ledgers,
        shops=shops,
        all_shops={shop for shop in [*tally.shops, *rejected_shops] if shop},
        output=_format_output(shops, plan),
        conformed=b"".join(drop.conformed for drop in drops),
        findings=_without_repeats(finding for drop in drops for finding in drop.findings),
    )
    across_drops = [*_find_duplicate_drops(result), *tally.concerns.findings()]
    if not _stops(result.findings):  # or they would judge by a part of the rows
        across_drops += [finding for check in _RESULT_CHECKS for finding in check(result)]
    return result._replace(findings=result.findings + _cap_findings(across_drops))


def _find_duplicate_drops(result: _Result) -> Iterator[Finding]:
    both_count = result.plan.params["duplicates"] == "sum" or result.plan.fills_with("{row}")
    severity: _Severity = "stop" if both_count else "warn"
    first_names: dict[str, str] = {}
    for drop in result.drops:
        name = drop.source.name
        first_name = first_names.setdefault(drop.content_sha256, name)
        if drop.input["rows"] and first_name != name:
            cause = f"has the same bytes as {first_name}; remove one of them"
            yield _finding("duplicate_drop", severity, cause, name)


def _check_similar_shops(result: _Result) -> Iterator[Finding]:
    for names in _group_by(_fold, sorted(result.all_shops)).values():
        if len(names) > 1:
            cause = (
                f"the shops {_quote_list(names)} differ only in letter case, width or spacing, "
                "and are kept apart"
            )
            yield _finding("similar_shops", "warn", cause, column=result.plan.roles["shop"])


def _check_currencies(result: _Result) -> Iterator[Finding]:
    shares = [share for drop in result.drops if drop.rows for share in _currency_shares(drop.rows)]
    by_currency = _group_by(lambda share: _fold(share.cell), shares)
    if len(by_currency) < 2:
        return
    currencies = [_merge_shares(group) for group in by_currency.values()]
    commonest, *others = sorted(currencies, key=lambda share: -share.rows)
    column = result.plan.params["columns"]["currency"]
    sums = [f"{_quote(share.cell)} {result.plan.money(share.cents)}" for share in currencies]
    cause = (
        f"the total adds up different currencies: {', '.join(sums[:20])}; "
        f"count one of them with --only {column}={commonest.cell}"
    )
    yield _merge_shares(others).warning("mixed_currency", cause, column)


def _check_named_cells(result: _Result) -> Iterator[Finding]:
    sightings = [sighting for drop in result.drops for sighting in drop.sightings]
    for (column, cell), group in _group_by(itemgetter(0, 1), sightings).items():
        if any(sighting.occurs for sighting in group):
            continue
        cause = f"no row has {_quote(cell)} in {column}"
        near = [sighting.near for sighting in group if sighting.near]
        if not near:
            yield _finding("no_match", "note", cause, column=column)
            continue
        share = _merge_shares(near)
        size = result.plan.size(share.rows, share.cents)
        cause += f", but {_quote(share.cell)} occurs ({size}); is the option misspelt?"
        yield share.warning("no_match", cause, column)


def _check_split_orders(result: _Result) -> Iterator[Finding]:
    readable = [drop.rows for drop in result.drops if drop.rows]
    for column in readable[0].filter_marks if readable else ():
        shares = list(_split_order_shares(readable, column, result.plan.is_keyed_by_shop()))
        if shares:
            share = _merge_shares(shares)
            cause = (
                f"order {_quote(share.cell)} is excluded only in part, since {column} is blank in "
                f"some of its rows ({result.plan.size(share.rows, share.cents)}); "
                f"--fill {column}={{order}} gives them the value of its first row"
            )
            yield share.warning("partly_excluded", cause, column)


def _split_order_shares(drops: list[_Rows], column: str, by_shop: bool) -> Iterator[_Share]:
    """The rows that fare otherwise than the rest of their order, for being blank in this column."""

    def marked(rows: _Rows, mark: int, fate: int) -> Iterator[int]:
        return (i for i in _indexes_of({mark}, rows.filter_marks[column]) if rows.fates[i] == fate)

    def order(rows: _Rows, index: int) -> tuple[str, str]:
        return rows.ids.at(index), rows.shops.at(index) if by_shop else ""

    counted, excluded = (0, _COUNTED), (_LEFT_OUT_MARK, _EXCLUDED)
    for (mark, fate), opposite in ((counted, excluded), (excluded, counted)):
        if any(mark | _BLANK_MARK in rows.filter_marks[column] for rows in drops):
            orders = {order(rows, index) for rows in drops for index in marked(rows, *opposite)}
            for rows in drops:
                blanks = marked(rows, mark | _BLANK_MARK, fate)
                split = [index for index in blanks if order(rows, index) in orders]
                if split:
                    yield rows.share(rows.ids.at(split[0]), split)


def _check_rejected_money(result: _Result) -> Iterator[Finding]:
    shares = [
        _Share("", rejected.row["file"], rejected.row["line"], 1, rejected.cents)
        for drop in result.drops
        for rejected in drop.rejected
        if rejected.cents
    ]
    if shares:
        share = _merge_shares(shares)
        size = result.plan.size(share.rows, share.cents)
        cause = f"skipped rows hold money that is in no total ({size}); mend them to count it"
        yield share.warning("rejected_money", cause, result.plan.roles["amount"])


def _check_something_counts(result: _Result) -> Iterator[Finding]:
    ledger = {fate: total for fate, total in result.ledger().items() if total["rows"]}
    if not ledger or "counted" in ledger:
        return
    drop = next(drop for drop in result.drops if drop.input["rows"])
    line = min([*(drop.rows.lines[:1] if drop.rows else []), *drop.rejected_lines()])
    total = _add_up(_Sum, ledger.values())
    fates = ", ".join(f"{left_out['rows']:,} {fate}" for fate, left_out in ledger.items())
    cause = f"no row is counted ({fates}; {result.plan.money(total['amount_cents'])} in all)"
    share = _Share("", drop.source.name, line, total["rows"], total["amount_cents"])
    yield share.warning("nothing_counted", f"{cause}; check the options", None)


def _check_amount_name(result: _Result) -> Iterator[Finding]:
    column = result.plan.roles["amount"]
    decimals = result.plan.params["decimals"]
    readable = [drop.rows for drop in result.drops if drop.rows and drop.rows.lines]
    if readable and decimals and re.search(r"(?<!\bper)cents\W*$", _fold(column)):
        counted = result.ledger()["counted"]
        cause = (
            f"{column} seems to be in cents already, so the total is {10**decimals} times too "
            "large; use --decimals 0"
        )
        first = readable[0]
        share = _Share("", first.file, first.lines[0], counted["rows"], counted["amount_cents"])
        yield share.warning("unit", cause, column)


def _check_contract_unit(result: _Result) -> Iterator[Finding]:
    field = _amount_field(result.plan)
    params = result.plan.params
    if field and params["decimals"] and field.get("unit", "").upper() in ("JPY", "KRW"):
        cause = (
            f"{field['unit']} has no minor unit, so amount_cents is {10 ** params['decimals']} "
            "times the amount; use --decimals 0"
        )
        yield _finding("unit_decimals", "warn", cause, column=field["name"]) | {
            "rows": sum(entry["rows"] for entry in result.inputs()),
            "affects": ["amount_cents"],
            "owner": (params["contract"] or {}).get("owner"),
        }


_RESULT_CHECKS = (
    _check_similar_shops,
    _check_currencies,
    _check_named_cells,
    _check_split_orders,
    _check_rejected_money,
    _check_something_counts,
    _check_amount_name,
    _check_contract_unit,
)


def _find_empty_days(result: _Result, created_at: str) -> Iterator[Finding]:
    """This depends on the day of the run, and so it is never stored."""
    params = result.plan.params
    if params["period"]:
        first, last = map(_day_number, params["period"])
        today = _parse_day(created_at, _Calendar(zone=params["timezone"]))
        days = {day for drop in result.drops if drop.rows for day in drop.rows.days}
        gaps = _gaps_between(days, first, min(last, today))
        if gaps:
            cause = f"no row falls on {_describe_gaps(gaps)}; is a drop missing?"
            yield _finding("empty_days", "note", cause, column=result.plan.roles["date"])


# ---- One drop ------------------------------------------------------------------------------------


def _read_drop(source: _Source, plan: _Plan, task: _Task = "sum") -> _Drop:
    try:
        _check_start(source, plan)
        stored, sha256 = _read_source(source)
        data = _unpack(source.name, stored)
        file = _File(name=source.name, sha256=sha256, bytes=len(stored))
        content_sha256 = sha256 if data is stored else _sha256(data)
        table = _read_table(source.name, data, plan)
    except LineageError as error:
        unread = _File(name=source.name, sha256="", bytes=0)
        return _Drop(source, _describe_input(unread, 0, []), error.findings)
    del stored, data  # the table has the text
    drop = _describe_drop(source, file, table, plan)._replace(content_sha256=content_sha256)
    return _with_table(drop, table, plan, task)


def _describe_input(file: _File, rows: int, ignored_columns: list[str]) -> _Input:
    return _Input(**file, rows=rows, amount_cents=0, ignored_columns=ignored_columns)


def _describe_drop(source: _Source, file: _File, table: _Table, plan: _Plan) -> _Drop:
    """As far as its table tells, before a cell is parsed."""
    rows = len(table.lines) + len(table.broken)
    wanted = [*plan.needed, *(field["name"] for field in _contract_fields(plan.params["contract"]))]
    return _Drop(
        source=source._replace(sha256=file["sha256"]),
        input=_describe_input(file, rows, table.names_other_than(plan.needed)),
        findings=list(table.findings),
        names_in_file={name: [table.names[key] for key in table.find(name)] for name in wanted},
    )


def _with_table(drop: _Drop, table: _Table, plan: _Plan, task: _Task) -> _Drop:
    has_contract = task != "sum" and plan.params["contract"] is not None
    missing = [name for name in plan.required if not table.find(name)]
    if missing and not has_contract:  # a contract has more to say about them
        drop.findings.extend(_missing_columns(table, missing, drop.source, plan))
    table, totals_rows, findings = _complete_table(table, plan)
    if not missing:
        drop = _with_rows(drop._replace(rejected=totals_rows), table, plan)
        drop.findings.extend(findings)
    if has_contract:
        drop = _with_contract_checked(drop, table, plan, conform=task == "conform")
    return drop._replace(findings=_cap_findings(drop.findings))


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


def _with_rows(drop: _Drop, table: _Table, plan: _Plan) -> _Drop:
    parsed = _parse_rows(table, plan)
    counted_totals = list(_find_counted_subtotals(parsed.rows, table.subtotals, plan))
    if not counted_totals:
        counted_totals += _find_counted_total(parsed.rows, parsed.written.values, plan)
    return drop._replace(
        input=drop.input | {"amount_cents": sum(parsed.rows.cents)},
        findings=[*drop.findings, *parsed.findings, *counted_totals],
        rows=parsed.rows,
        rejected=[*parsed.rejected, *drop.rejected],
        sightings=list(_sight_named_cells(table, parsed, plan)),
        other_cells=_keep_other_cells(parsed.table, plan),
    )


def _keep_other_cells(table: _Table, plan: _Plan) -> dict[str, str | list[str]]:
    summed = [*(name for role, name in plan.roles.items() if role != "date"), *plan.terms]
    names = table.names_other_than(summed) if plan.keeps_cells else []
    if table.is_json or table.has_faulty_cells:  # packing would lose the classes of their cells
        return {name: table.column(name) for name in names}
    return {name: _pack_cells(table.column(name)) for name in names}


def _with_contract_checked(drop: _Drop, table: _Table, plan: _Plan, conform: bool) -> _Drop:
    if plan.params["bad_rows"] == "skip":
        table = table.without_lines(drop.rejected_lines())
    conformed, findings = _enforce_contract(table, drop.input["rows"], plan, conform)
    return drop._replace(conformed=conformed, findings=drop.findings + findings)


def _missing_column(table: _Table, name: str, plan: _Plan) -> Finding:
    cause = f"the column {_quote(name)} {_missing_column_advice(table, name, plan)}"
    return _finding("missing_column", "stop", cause, table.file, column=name)


def _missing_columns(
    table: _Table, names: list[str], source: _Source, plan: _Plan
) -> list[Finding]:
    if tuple(table.names.values()) == _OUTPUT_COLUMNS or _starts_like_manifest(source.path):
        meant = _quote_command("verify", source.path)
        cause = f"is an output or its manifest, not a drop; did you mean {meant}?"
        return [_finding("missing_column", "stop", cause, table.file, column=names[0])]
    findings = [_missing_column(table, name, plan) for name in names]
    return [*findings, *_advise_on_unfamiliar(table, plan)]


def _reread_tables(result: _Result) -> Iterator[_Table]:
    return (_reread_table(drop, result.plan) for drop in result.drops)


def _reread_table(drop: _Drop, plan: _Plan) -> _Table:
    """A drop once more, as cells: filled, and without its rejected rows."""
    name = drop.source.name
    data, _ = _read_source(drop.source)
    table, _ = _apply_fills(_read_table(name, _unpack(name, data), plan), plan)
    return table.without_lines(drop.rejected_lines())


# ---- A large drop, in pieces ---------------------------------------------------------------------
#
# The fast path for a drop of many megabytes: the workers share it, and nobody holds all its cells.
# It is only for a drop in which every line after the first is a good row. At any doubt the drop
# is read whole, and so every finding comes from there.

_LARGE_DROP_BYTES = 8 << 20
_PIECE_BYTES = 1 << 20
# In these, the byte 0x0A is always a line end.
_CUTTABLE_ENCODINGS = ("utf-8", "utf-8-sig", "cp932", "cp949", "cp1252")


class _Span(NamedTuple):
    header: bytes
    start: int
    stop: int


class _Piece(NamedTuple):
    drop: _Drop  # as if the header and the span were the whole file
    rows: _Rows
    written: Sequence[int]
    scale: int  # of `written`


def _is_large_text(source: _Source, plan: _Plan) -> bool:
    if not _LARGE_DROP_BYTES < os.path.getsize(source.path) <= _MAX_DROP_BYTES:
        return False
    is_packed = _read_start(source.path, 4).startswith(_BINARY_MAGICS)
    return not is_packed and codecs.lookup(plan.params["encoding"]).name in _CUTTABLE_ENCODINGS


def _check_start(source: _Source, plan: _Plan) -> None:
    """Refuse a large file that is no drop, before it is loaded."""
    if not _is_large_text(source, plan):
        return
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
    missing = [name for name in plan.required if not table.find(name)]
    if missing and (plan.params["contract"] is None or missing == plan.required):
        raise LineageError(_missing_columns(table, missing, source, plan))


def _cut_into_spans(source: _Source, plan: _Plan, task: _Task) -> list[_Span]:
    """At line ends. There are none if the drop is to be read whole."""
    needs_whole = plan.params["fill"] or (task != "sum" and plan.params["contract"] is not None)
    if needs_whole or _format_of(source.name) is not _DELIMITED or not _is_large_text(source, plan):
        return []
    size = os.path.getsize(source.path)
    with open(source.path, "rb") as file:
        header = file.readline(_PIECE_BYTES)
        cuts = [len(header)]
        while cuts[-1] < size:
            file.seek(cuts[-1] + _PIECE_BYTES)
            if not file.readline(_MAX_CELL_CHARS).endswith(b"\n") and file.tell() < size:
                return []
            cuts.append(min(file.tell(), size))
    try:
        table = _read_table(source.name, header, plan)
    except LineageError:
        return []
    is_header = header.endswith(b"\n") and not table.lines and all(map(table.find, plan.needed))
    return [_Span(header, start, stop) for start, stop in pairwise(cuts)] if is_header else []


def _read_piece(source: _Source, span: _Span, plan: _Plan) -> _Piece | None:
    with open(source.path, "rb") as stream:
        stream.seek(span.start)
        body = stream.read(span.stop - span.start)
    file = _File(name=source.name, sha256=_sha256(body), bytes=len(body))
    data = span.header + body.removesuffix(b"\n") + b"\n"
    try:
        table = _read_table(source.name, data, plan)
    except LineageError:
        return None
    if table.findings or table.lines != range(2, data.count(b"\n") + 1):
        return None
    parsed = _parse_rows(table, plan)
    if parsed.findings or _may_have_subtotals(table, plan):
        return None
    drop = _describe_drop(source, file, table, plan)._replace(
        sightings=list(_sight_named_cells(table, parsed, plan)),
        other_cells=_keep_other_cells(table, plan),
    )
    return _Piece(drop, parsed.rows, _compact_ints(parsed.written.values), parsed.written.scale)


def _join_pieces(
    source: _Source, spans: list[_Span], outcomes: Iterable[_Piece | None], plan: _Plan
) -> _Drop | None:
    """Hash the file while the pieces come in. Each must have been made of just these bytes."""
    pieces = []
    with open(source.path, "rb") as stream:
        body = stream.read(len(spans[0].header))
        is_same_file = body == spans[0].header
        hasher = hashlib.sha256(body)
        for span, piece in zip(spans, outcomes, strict=True):
            body = stream.read(span.stop - span.start)
            hasher.update(body)
            if piece and piece.drop.input["sha256"] == _sha256(body):
                pieces.append(piece)
        is_same_file &= not stream.read(1) and source.sha256 in (None, hasher.hexdigest())
    if not is_same_file or len(pieces) < len(spans):
        return None
    file = _File(name=source.name, sha256=hasher.hexdigest(), bytes=spans[-1].stop)
    return _drop_from_pieces(file, pieces, body.endswith(b"\n"), plan)


def _drop_from_pieces(file: _File, pieces: list[_Piece], has_line_end: bool, plan: _Plan) -> _Drop:
    rows = _join_rows([piece.rows for piece in pieces])
    scale = max(piece.scale for piece in pieces)
    written = _join_ints([_times(piece.written, 10 ** (scale - piece.scale)) for piece in pieces])
    findings = [] if has_line_end else [_no_line_end(file["name"], rows.lines[-1])]
    rows_above = accumulate((len(piece.rows.lines) for piece in pieces), initial=0)
    first = pieces[0].drop
    entry = _describe_input(file, len(rows.lines), first.input["ignored_columns"])
    return first._replace(
        source=first.source._replace(sha256=file["sha256"]),
        input=entry | {"amount_cents": sum(rows.cents)},
        findings=[*findings, *_find_counted_total(rows, written, plan)],
        content_sha256=file["sha256"],
        rows=rows,
        sightings=[
            sighting.moved_down(lines)
            for piece, lines in zip(pieces, rows_above, strict=False)
            for sighting in piece.drop.sightings
        ],
        other_cells={
            name: _join_packed_cells([piece.drop.other_cells[name] for piece in pieces])
            for name in first.other_cells
        },
    )


def _join_rows(parts: list[_Rows]) -> _Rows:
    first = parts[0]
    return first._replace(
        lines=range(first.lines[0], first.lines[0] + sum(len(part.lines) for part in parts)),
        ids=_PackedTexts.join([part.ids for part in parts]),
        id_hashes=array("I", b"".join(part.id_hashes for part in parts)),
        shops=_CodedTexts.join([part.shops for part in parts]),
        qtys=_join_ints([part.qtys for part in parts]),
        cents=_join_ints([part.cents for part in parts]),
        fates=bytearray().join(part.fates for part in parts),
        keys=first.keys and _CodedTexts.join([part.keys for part in parts if part.keys]),
        currencies=first.currencies
        and _CodedTexts.join([part.currencies for part in parts if part.currencies]),
        first_sums=_FirstSums.join([part.first_sums for part in parts]),
        days=set().union(*(part.days for part in parts)),
        has_returns=any(part.has_returns for part in parts),
        filter_marks={
            name: b"".join(part.filter_marks[name] for part in parts) for name in first.filter_marks
        },
    )


# ---- Worker processes ----------------------------------------------------------------------------


def _default_jobs(total_bytes: int) -> int:
    if total_bytes < _BYTES_WORTH_WORKERS:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_WORKERS)


class _Work(NamedTuple):
    file: str
    do: Callable[[], Any]


@contextmanager
def _done_in_workers(work: Sequence[_Work], jobs: int) -> Iterator[Iterator[Any]]:
    """The outcomes in order. Workers take turns and wait at a full pipe, so none runs far ahead."""
    jobs = min(jobs, len(work))
    if jobs <= 1 or not _may_have_children():
        yield (item.do() for item in work)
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
                pipe.send(item.do())
        except Exception as error:
            pipe.send(error)


def _receive(item: _Work, pipe: Any) -> Any:
    try:
        outcome = pipe.recv()
    except (EOFError, OSError):
        cause = "the worker process that was reading it died, perhaps out of memory"
        raise _cannot_run("worker_died", f"{cause}; try run --jobs 1", item.file) from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


# ==== 5. Aggregation ==============================================================================


_MAX_EXPECTED_ROWS = 1 << 25


class _Tally:
    """The one aggregation.

    Drops are added winners first, so each row's fate is final once its drop has been added.
    """

    def __init__(self, plan: _Plan) -> None:
        self.plan = plan
        self.direction = -1 if plan.params["duplicates"] in ("last", "last-drop") else 1
        self.first_rows = _FirstRows()
        self.keyed_rows: dict[tuple[str, str], _RowRef] = {}  # those that are not their id's first
        self.order_sums: dict[str, _OrderSums] = {}  # by drop, for last-drop
        self.shops: defaultdict[str, _Totals] = defaultdict(lambda: _add_up(_Totals, []))
        self.ledgers: dict[str, dict[str, _Sum]] = {}
        # Each (shop, id) that was counted through another row than the id's first.
        self.later_orders: set[tuple[str, str]] = set()
        self.concerns = _Concerns(plan, self.direction)

    def expect(self, rows: int) -> None:
        """A poor guess costs time, and changes no answer."""
        self.first_rows.expected_rows = min(rows, _MAX_EXPECTED_ROWS)

    def add(self, rows: _Rows, rejected: int = 0) -> None:
        """Settle the fates of a drop's rows, and count them."""
        self._book(rows, rejected)
        same_id, lookalikes = self.first_rows.find_repeats(rows, self.direction)
        duplicates = self._with_same_key(rows, same_id) if rows.keys else same_id
        rules = {"sum": self._note_overlaps, "last-drop": self._supersede_orders}
        rules.get(self.plan.params["duplicates"], self._supersede_rows)(rows, duplicates)
        self._count_orders_once(rows, same_id)
        self._note_doubts(rows, lookalikes)

    def counted_shops(self) -> dict[str, _Totals]:
        return {shop: totals for shop, totals in sorted(self.shops.items()) if totals["orders"]}

    def _with_same_key(self, rows: _Rows, same_id: dict[int, _RowRef]) -> dict[int, _RowRef]:
        duplicates = {}
        for index, first in same_id.items():
            key = rows.key(index)
            if key != first.key():
                own = _RowRef(rows, index)
                first = self.keyed_rows.setdefault((rows.ids.at(index), key), own)
                if first is own:
                    continue
            duplicates[index] = first
        return duplicates

    def _supersede_orders(self, rows: _Rows, repeats: dict[int, _RowRef]) -> None:
        """All of an order's rows in one drop stand or fall together."""
        self.order_sums[rows.file] = _OrderSums.of(rows, repeats)
        losers = sorted(index for index, first in repeats.items() if first.rows is not rows)
        for indexes in _group_by(lambda index: repeats[index].place(), losers).values():
            winner = repeats[indexes[0]]
            counted = [index for index in indexes if rows.fates[index] == _COUNTED]
            sums = sum(_look_up_all(indexes, rows.cents)), sum(_look_up_all(counted, rows.cents))
            if sums != self.order_sums[winner.rows.file].at(winner.position):
                for index in indexes:
                    self.concerns.note(_OTHER_SUM, rows, index, winner)
        for index in losers:
            self._supersede(rows, index, repeats[index])

    def _supersede_rows(self, rows: _Rows, repeats: dict[int, _RowRef]) -> None:
        for index, winner in repeats.items():
            if rows.content(index) != winner.rows.content(winner.position):
                self.concerns.note(_CORRECTED, rows, index, winner)
            elif winner.rows is rows and rows.fates[index] == _COUNTED:
                self.concerns.note(_EQUAL_ROW, rows, index, winner)
        for index, winner in sorted(repeats.items()):
            self._supersede(rows, index, winner)

    def _note_overlaps(self, rows: _Rows, repeats: dict[int, _RowRef]) -> None:
        for index, first in repeats.items():
            if first.rows is not rows:
                self.concerns.note(_OVERLAP, rows, index, first)

    def _count_orders_once(self, rows: _Rows, repeats: dict[int, _RowRef]) -> None:
        """`_book` takes each row for an order, so take back those that their shop has already."""
        for index, first in repeats.items():
            if rows.fates[index] != _COUNTED:
                continue
            shop = rows.shops.at(index)
            order = (shop, rows.ids.at(index))
            if first.is_counted_in(shop) or order in self.later_orders:
                self.shops[shop]["orders"] -= 1
            else:
                self.later_orders.add(order)

    def _note_doubts(self, rows: _Rows, lookalikes: dict[int, _RowRef]) -> None:
        for index, other in lookalikes.items():
            if other.rows is not rows and other.key() == rows.key(index):
                self.concerns.note(_LOST_ZEROS, rows, index, other)
        for index in rows.indexes_with_fate(_BELOW_MIN_QTY) if rows.has_returns else ():
            if rows.qtys[index] < 0:
                self.concerns.note(_RETURN, rows, index)

    def _book(self, rows: _Rows, rejected: int) -> None:
        """Under their first fates."""
        for shop, sums in rows.first_sums.shops.items():
            totals = self.shops[shop]
            totals["orders"] += sums["orders"]
            totals["qty"] += sums["qty"]
            totals["amount_cents"] += sums["amount_cents"]
        self.ledgers[rows.file] = {
            name: _Sum(
                rows=rows.fates.count(fate), amount_cents=rows.first_sums.cents_by_fate[fate]
            )
            for fate, name in enumerate(_FATES)
        }
        self.ledgers[rows.file]["rejected"]["rows"] = rejected

    def _supersede(self, rows: _Rows, index: int, winner: _RowRef) -> None:
        """Book a row anew."""
        cents = rows.cents[index]
        ledger = self.ledgers[rows.file]
        for fate, sign in ((rows.fates[index], -1), (_SUPERSEDED, 1)):
            ledger[_FATES[fate]]["rows"] += sign
            ledger[_FATES[fate]]["amount_cents"] += sign * cents
        if rows.fates[index] == _COUNTED:
            totals = self.shops[rows.shops.at(index)]
            totals["orders"] -= 1
            totals["qty"] -= rows.qtys[index]
            totals["amount_cents"] -= cents
        rows.supersede(index, winner)


class _OrderSums(NamedTuple):
    """The money of each order in a drop, at the index of the row that was offered first."""

    all_rows: Sequence[int]
    counted: Sequence[int]

    @staticmethod
    def of(rows: _Rows, repeats: dict[int, _RowRef]) -> _OrderSums:
        all_rows = list(rows.cents)
        counted = rows.counted_cents()
        for index, first in repeats.items():
            if first.rows is rows:
                all_rows[first.position] += all_rows[index]
                counted[first.position] += counted[index]
        return _OrderSums(_compact_ints(all_rows), _compact_ints(counted))

    def at(self, index: int) -> tuple[int, int]:
        return self.all_rows[index], self.counted[index]


class _FirstRows:
    """The first row that was offered for each order id.

    A dict of all ids would double the memory of a run. Instead, rows are numbered from 1, and an
    open hash table holds the number of the first row with each hash. A hash only narrows the
    search: ids are compared in full, and one whose hash is taken goes to a dict.
    Leading zeros are set aside until the last step, which also finds ids that differ only in them.
    """

    def __init__(self) -> None:
        self.slots = array("I", [0])
        self.hashes = array("I", [0])  # of each row, by its number
        self.displaced: dict[str, int] = {}
        self.respelt: dict[str, int] = {}  # ids that came after one with other leading zeros
        self.drops: list[_Rows] = []
        self.first_numbers: list[int] = []  # of each drop
        self.expected_rows = 0

    def find_repeats(
        self, rows: _Rows, direction: int
    ) -> tuple[dict[int, _RowRef], dict[int, _RowRef]]:
        """Offer a drop's rows. By index: the first row with its id, and with a lookalike of it."""
        start = len(self.hashes)
        self.drops.append(rows)
        self.first_numbers.append(start)
        self.hashes += rows.id_hashes
        self._make_room()
        numbers = range(start, len(self.hashes))
        repeats = {}
        lookalikes = {}
        for number, other in self._insert(numbers[::direction], rows.id_hashes[::direction]):
            index = number - start
            order_id = rows.ids.at(index)
            stem = order_id.lstrip("0")
            first = self._row(other)
            if first.order_id().lstrip("0") != stem:
                if self.displaced.setdefault(stem, number) == number:
                    continue
                first = self._row(self.displaced[stem])
            if first.order_id() != order_id:
                if self.respelt.setdefault(order_id, number) == number:
                    lookalikes[index] = first
                    continue
                first = self._row(self.respelt[order_id])
            repeats[index] = first
        return repeats, lookalikes

    def _make_room(self) -> None:
        if 2 * len(self.hashes) > len(self.slots):
            numbers = list(filter(None, self.slots))
            self.slots = array("I", [0]) * (4 * max(len(self.hashes), self.expected_rows) + 1)
            self._insert(numbers, _look_up_all(numbers, self.hashes))

    def _insert(self, numbers: Iterable[int], hashes: Iterable[int]) -> list[tuple[int, int]]:
        """Returns each row whose hash was there already, and the row that has it."""
        slots = self.slots
        size = len(slots)
        step = size // 4  # far, so that it leaves a stretch of consecutive ids at once
        known = self.hashes
        clashes = []
        for number, code in zip(numbers, hashes, strict=True):
            slot = code % size
            while other := slots[slot]:
                if known[other] == code:
                    clashes.append((number, other))
                    break
                slot = (slot + step) % size
            else:
                slots[slot] = number
        return clashes

    def _row(self, number: int) -> _RowRef:
        drop = bisect_right(self.first_numbers, number) - 1
        return _RowRef(self.drops[drop], number - self.first_numbers[drop])


# ---- Warnings about money that was left out, or summed twice -------------------------------------


class _Concern(NamedTuple):
    """A way in which an order's money may have been left out, or summed twice."""

    kind: str
    what: str  # completes "The order ..."; {other} is the place of the row that it clashes with
    remedy: str
    role: str = "order_id"


_CORRECTED = _Concern(
    "repeated_id",
    "is superseded by a different row, {other}",
    "if such rows are line items or returns, use --duplicates sum",
)

_OTHER_SUM = _Concern(
    "repeated_id",
    "is superseded by rows with another sum, at {other}",
    "if the later drop has only some of the order's rows, use --duplicates sum",
)

_OVERLAP = _Concern("repeated_id", "is also at {other}, and both count", "do the drops overlap?")
_EQUAL_ROW = _Concern(
    "repeated_row",
    "is superseded by an equal row in the same drop, {other}",
    "if they are two line items, use --duplicates sum",
)
_LOST_ZEROS = _Concern(
    "similar_ids",
    "differs only in leading zeros from the id at {other}, and is taken for another order",
    "has a spreadsheet dropped the zeros?",
)
_RETURN = _Concern(
    "return_left_out",
    "has a negative qty, and is left out",
    "--min-qty none counts returns",
    role="qty",
)


class _Concerns:
    """Gathers rows into one warning for each concern."""

    def __init__(self, plan: _Plan, direction: int) -> None:
        self.plan = plan
        self.direction = direction
        self.rows: Counter[_Concern] = Counter()
        self.cents: Counter[_Concern] = Counter()
        self.examples: dict[_Concern, tuple[_Rows, int, _RowRef | None]] = {}

    def note(
        self, concern: _Concern, rows: _Rows, index: int, other: _RowRef | None = None
    ) -> None:
        self.rows[concern] += 1
        self.cents[concern] += rows.cents[index]
        example_rows, example_index, _ = self.examples.setdefault(concern, (rows, index, other))
        is_earlier = index < example_index if rows is example_rows else self.direction < 0
        if is_earlier:
            self.examples[concern] = (rows, index, other)

    def findings(self) -> Iterator[Finding]:
        for concern in sorted(self.examples, key=lambda concern: concern.kind):
            rows, index, other = self.examples[concern]
            column = self.plan.params["columns"][concern.role]
            what = concern.what.format(other=other and other.place())
            share = _Share(
                "", rows.file, rows.lines[index], self.rows[concern], self.cents[concern]
            )
            size = self.plan.size(share.rows, share.cents)
            cause = f"order {_quote(rows.ids.at(index))} {what} ({size}); {concern.remedy}"
            yield share.warning(concern.kind, cause, column)


# ---- The declared lineage, which probe puts to the test ------------------------------------------


def _declare_lineage(params: _Params, roles: dict[str, str], filtered: list[str]) -> list[_Edge]:
    by_role = [
        ("shop", "shop", "IDENTITY"),
        ("order_id", "orders", "AGGREGATION"),
        ("qty", "qty", "AGGREGATION"),
        ("amount", "amount_cents", "AGGREGATION"),
        *(("shop", output, "GROUP_BY") for output in _OUTPUT_COLUMNS[1:]),
    ]
    if params["unit_price"]:
        by_role.append(("qty", "amount_cents", "AGGREGATION"))
    edges = [_Edge(roles[role], output, how) for role, output, how in by_role if role in roles]
    for column in params["add"] + params["subtract"]:
        edges.append(_Edge(column, "amount_cents", "AGGREGATION"))
    if params["duplicates"] != "sum":
        identity = [roles["order_id"], *params["key"]]
        edges += [
            _Edge(column, out, "WINDOW") for column, out in product(identity, _OUTPUT_COLUMNS)
        ]
    edges += [_Edge(column, _EVERY_ROW, "FILTER") for column in filtered]
    return _distinct(edges)


def _inputs_feeding(edges: Iterable[Sequence[str]], output: str) -> list[str]:
    return sorted({name for name, fed, *_ in edges if fed == output})


# ---- The output file -----------------------------------------------------------------------------

_OUTPUT_HEADER = ",".join(_OUTPUT_COLUMNS)
_OUTPUT_ROW = r"""(?mx)
    ^ (?: " (?P<quoted> [^"]*+ (?: "" [^"]*+ )* ) " | (?P<bare> [^",\n]*+ ) )
    , \d+ , -?\d+ , (?P<cents> -?\d{1,99} ) \r? $
"""


def _format_output(shops: dict[str, _Totals], plan: _Plan) -> bytes:
    lines = [_OUTPUT_HEADER]
    for shop, totals in shops.items():
        figures = f"{totals['orders']},{totals['qty']},{totals['amount_cents']}"
        lines.append(f"{_spreadsheet_cell(shop, plan.is_legacy)},{figures}")
    encoding = "utf-8-sig" if plan.params["bom"] else "utf-8"
    return "".join(f"{line}\n" for line in lines).encode(encoding)


def _formula_sign(is_legacy: bool) -> str:
    return "[-=+@]" if is_legacy else "[-=+@－＝＋＠]"


def _spreadsheet_cell(text: str, is_legacy: bool = False) -> str:
    """A CSV cell that no spreadsheet takes for a formula, even one that splits at ; or a tab."""
    sign = _formula_sign(is_legacy)
    if re.match(f"'*{sign}", text):
        text = f"'{text}"
    hides_formula = not is_legacy and re.search(rf"[;\t]\s*{sign}", text)
    if hides_formula or re.search('[,"\r\n]', text):  # csv would leave a lone CR unquoted
        return '"' + text.replace('"', '""') + '"'
    return text


def _parse_output_amounts(output: bytes, is_legacy: bool) -> dict[str, int]:
    """Each shop's money in an output. Lines that an edit has mangled are passed over."""
    amounts = {}
    for row in re.finditer(_OUTPUT_ROW, output.decode(errors="replace")):
        cell = row["bare"] if row["quoted"] is None else row["quoted"].replace('""', '"')
        shop = re.sub(f"^'(?='*{_formula_sign(is_legacy)})", "", cell)
        amounts[shop] = int(row["cents"])
    return amounts


# ==== 6. Rows =====================================================================================

_MAX_SKIPPED_ROWS = 10  # more may be skipped only while they are a small share of the drop
_MAX_SKIPPED_PERCENT = 5
_MIN_ROWS_IN_TOTAL = 3  # fewer add up to the next one too often by chance
_MAX_ROWS_IN_SUBTOTAL = 1000  # looking further up would slow every drop


class _Rows(NamedTuple):
    """A drop's readable rows as packed columns: some 30 bytes a row, and quick to send."""

    file: str
    lines: Sequence[int]
    ids: _PackedTexts
    id_hashes: array[int]
    shops: _CodedTexts
    qtys: Sequence[int]
    cents: Sequence[int]
    fates: bytearray
    winners: _Winners
    keys: _CodedTexts | None  # the cells of all --key columns, as one text
    currencies: _CodedTexts | None
    days: set[int]  # on which a row falls, if there is a period
    has_returns: bool
    filter_marks: dict[str, bytes]  # see `_mark_filtered_cells`
    first_sums: _FirstSums

    def content(self, index: int) -> tuple[str, int, int, int]:
        return self.shops.at(index), self.qtys[index], self.cents[index], self.fates[index]

    def key(self, index: int) -> str:
        return self.keys.at(index) if self.keys else ""

    def counted_cents(self) -> list[int]:
        """With 0 for each row that is left out."""
        return list(map(mul, self.cents, self.fates.translate(_ONE_IF_COUNTED)))

    def indexes_with_fate(self, fate: int) -> list[int]:
        return [match.start() for match in re.finditer(bytes([fate]), self.fates)]

    def share(self, cell: str, indexes: list[int]) -> _Share:
        cents = sum(_look_up_all(indexes, self.cents))
        return _Share(cell, self.file, self.lines[indexes[0]], len(indexes), cents)

    def supersede(self, index: int, winner: _RowRef) -> None:
        """Call this in the order of the indexes."""
        self.fates[index] = _SUPERSEDED
        self.winners.losers.append(index)
        self.winners.files.append(winner.rows.file)
        self.winners.lines.append(winner.line())

    def row(self, index: int) -> _Row:
        row = _Row(
            file=self.file,
            line=self.lines[index],
            order_id=self.ids.at(index),
            shop=self.shops.at(index),
            qty=self.qtys[index],
            amount_cents=self.cents[index],
            fate=_FATES[self.fates[index]],
        )
        if self.fates[index] == _SUPERSEDED:
            row["superseded_by"] = self.winners.place_for(index)
        return row


class _FirstSums(NamedTuple):
    """What rows add up to under their first fates. Workers do this, to spare the one aggregator."""

    shops: dict[str, _Totals]  # of the counted rows, with each row as an order
    cents_by_fate: list[int]

    @staticmethod
    def of(values: _Values, fates: bytearray) -> _FirstSums:
        names = values.shops.values
        orders = [0] * len(names)
        qtys = [0] * len(names)
        cents = [0] * len(names)
        cents_by_fate = [0] * len(_FATES)
        columns = zip(values.shops.codes, values.qtys, values.cents, fates, strict=True)
        for code, qty, amount, fate in columns:
            if fate:
                cents_by_fate[fate] += amount
            else:
                orders[code] += 1
                qtys[code] += qty
                cents[code] += amount
        cents_by_fate[_COUNTED] = sum(cents)
        shops = {
            name: _Totals(orders=orders[code], qty=qtys[code], amount_cents=cents[code])
            for code, name in enumerate(names)
        }
        return _FirstSums(shops, cents_by_fate)

    @staticmethod
    def join(parts: list[_FirstSums]) -> _FirstSums:
        by_shop = _group_by(itemgetter(0), (item for part in parts for item in part.shops.items()))
        shops = {name: _add_up(_Totals, [item[1] for item in by_shop[name]]) for name in by_shop}
        by_fate = zip(*(part.cents_by_fate for part in parts), strict=True)
        return _FirstSums(shops, list(map(sum, by_fate)))


class _Winners(NamedTuple):
    """Where the row is that each superseded row lost to."""

    losers: array[int]
    files: list[str]
    lines: array[int]

    def place_for(self, loser: int) -> dict[str, Any]:
        position = bisect_left(self.losers, loser)
        return {"file": self.files[position], "line": self.lines[position]}


class _RowRef(NamedTuple):
    rows: _Rows
    position: int

    def order_id(self) -> str:
        return self.rows.ids.at(self.position)

    def key(self) -> str:
        return self.rows.key(self.position)

    def line(self) -> int:
        return self.rows.lines[self.position]

    def place(self) -> str:
        return f"{self.rows.file}:{self.line()}"

    def is_counted_in(self, shop: str) -> bool:
        is_counted = self.rows.fates[self.position] == _COUNTED
        return is_counted and self.rows.shops.at(self.position) == shop


class _Values(NamedTuple):
    """What the cells of a table mean, column by column."""

    ids: list[str]
    shops: _CodedTexts
    qtys: Sequence[int]
    written: _Numbers  # the amount cells, before the unit price, other columns and rounding
    cents: list[int]
    days: list[int]  # empty unless a filter needs them
    faults: dict[str, dict[int, str]]  # why a cell is bad, by its column and then by its row


class _Parsed(NamedTuple):
    table: _Table  # without the rejected rows
    rows: _Rows
    written: _Numbers
    rejected: list[_Rejected]
    findings: list[Finding]


class _Rejected(NamedTuple):
    row: _Row
    cents: int | None = None  # its amount, if that is readable; the ledger does not book it
    is_total: bool = False


class _Share(NamedTuple):
    """Rows that have something in common, and where the first of them is."""

    cell: str
    file: str
    line: int
    rows: int
    cents: int

    def warning(self, kind: str, cause: str, column: str | None) -> Finding:
        finding = _finding(kind, "warn", cause, self.file, self.line, column)
        return _with_size(finding, self.rows, self.cents)


def _merge_shares(shares: list[_Share]) -> _Share:
    rows = sum(share.rows for share in shares)
    return shares[0]._replace(rows=rows, cents=sum(share.cents for share in shares))


def _parse_rows(table: _Table, plan: _Plan) -> _Parsed:
    rejected: list[_Rejected] = []
    findings: list[Finding] = []
    values = _parse_values(table, plan)
    if table.broken or any(values.faults.values()):
        rejected, findings = _reject_bad_rows(table, values, plan)
        table = table.without_lines({bad.row["line"] for bad in rejected})
        values = _without_bad_values(values)
    rows = _pack_rows(table, values, plan)
    findings += _find_rounded_ids(rows, values, plan)
    return _Parsed(table, rows, values.written, rejected, findings)


def _without_bad_values(values: _Values) -> _Values:
    without = partial(_without_indexes, sorted(set(chain(*values.faults.values()))))
    return _Values(
        ids=without(values.ids),
        shops=values.shops._replace(codes=_compact_ints(without(values.shops.codes))),
        qtys=_compact_ints(without(values.qtys)),
        written=_Numbers(without(values.written.values), values.written.scale, {}),
        cents=without(values.cents),
        days=without(values.days),
        faults={},
    )


def _pack_rows(table: _Table, values: _Values, plan: _Plan) -> _Rows:
    currency = plan.params["columns"]["currency"]
    has_currency = currency and table.find(currency)
    qtys = values.qtys
    fates = _first_fates(table, values, plan.filters)
    return _Rows(
        file=table.file,
        lines=table.lines if isinstance(table.lines, range) else array("I", table.lines),
        ids=_PackedTexts.of(values.ids),
        id_hashes=_hash_ids(values.ids),
        shops=values.shops,
        qtys=qtys,
        cents=_compact_ints(values.cents),
        fates=fates,
        first_sums=_FirstSums.of(values, fates),
        winners=_Winners(array("I"), [], array("I")),
        keys=_join_keys(table, plan),
        currencies=_CodedTexts.of(table.column(currency)) if has_currency else None,
        days=set(values.days),
        has_returns=not isinstance(qtys, bytes) and min(qtys) < 0,
        filter_marks=_mark_filtered_cells(table, values, plan) if plan.allows_line_items() else {},
    )


# ---- Cells to values -----------------------------------------------------------------------------


def _parse_values(table: _Table, plan: _Plan) -> _Values:
    roles = plan.roles
    ids = _clean_texts(table.column(roles["order_id"]))
    shops = _CodedTexts.of(table.column(roles["shop"]))
    qtys = _parse_qtys(table, plan)
    money = {column: _parse_money(table, column, plan) for column in plan.terms}
    cents = _to_minor_units(money, qtys.values, plan)
    days = _Numbers([], scale=0, faults={})
    if "date" in roles:
        days = _parse_days(table.column(roles["date"]), _calendar_of(plan.params))
    faults: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for column, found in [
        (roles["order_id"], _blank_faults(ids)),
        (roles["shop"], _blank_faults(shops.unpack()) if "" in shops.values else {}),
        (roles.get("qty", ""), qtys.faults),
        (roles["amount"], cents.faults),
        *((column, numbers.faults) for column, numbers in money.items()),
        (roles.get("date", ""), days.faults),
        *((column, table.faults_in(column)) for column in plan.needed),
    ]:
        faults[column] |= found
    written = money[roles["amount"]]
    return _Values(
        ids, shops, _compact_ints(qtys.values), written, cents.values, days.values, faults
    )


def _parse_money(table: _Table, column: str, plan: _Plan) -> _Numbers:
    cells = table.column(column)
    if len(plan.terms) > 1:
        cells = [cell if cell.strip() else "0" for cell in cells]
    return _parse_numbers(cells, _money_notation(plan))


def _calendar_of(params: _Params) -> _Calendar:
    return _Calendar(params["date_format"], params["timezone"], params["source_timezone"])


def _parse_qtys(table: _Table, plan: _Plan) -> _Numbers:
    if "qty" not in plan.roles:
        return _Numbers([1] * len(table.lines), scale=0, faults={})
    qtys = _parse_numbers(table.column(plan.roles["qty"]), _count_notation(plan))
    return _rescale(qtys, 0, rounding=None, fault="is not a whole number")


def _to_minor_units(money: dict[str, _Numbers], qtys: list[int], plan: _Plan) -> _Numbers:
    params = plan.params
    fault = (
        f"is finer than the minor unit ({params['decimals']} decimals); "
        "see --round, --decimals and --decimal-mark"
    )
    total = money[plan.roles["amount"]]._replace(faults={})
    if len(money) > 1:
        fault = f"with the other money columns {fault}"
    if params["unit_price"]:
        total = total._replace(values=list(map(mul, total.values, qtys)))
        fault = f"times qty {fault}"
    for column, sign in islice(plan.terms.items(), 1, None):
        total = _add_numbers(total, money[column], sign)
    return _rescale(total, params["decimals"], params["round"], fault)


def _join_keys(table: _Table, plan: _Plan) -> _CodedTexts | None:
    columns = [_clean_texts(table.column(name)) for name in plan.params["key"]]
    return _CodedTexts.of(list(map(repr, zip(*columns, strict=True)))) if columns else None


def _blank_faults(texts: list[str]) -> dict[int, str]:
    if all(texts):
        return {}
    return {index: "is blank" for index, text in enumerate(texts) if not text}


_MAX_SHORT_ID = 18
_LINES_AS_DIGITS = bytes(10 if byte == 10 else 48 + (byte - 48) % 10 for byte in range(256))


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
    if not lines or not lines.isascii() or "\n10" in lines or lines.count("\n") != len(stems):
        return None
    try:
        numbers = _parse_digit_lines(lines[1:].encode().translate(_LINES_AS_DIGITS))
        return array("I", struct.pack(f"<{len(stems)}q", *numbers))[::2]
    except (struct.error, ValueError):  # a long id after all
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


# ---- Filters -------------------------------------------------------------------------------------


def _first_fates(table: _Table, values: _Values, filters: list[_Filter]) -> bytearray:
    """The fate of each row, unless another row turns out to supersede it."""
    fates = bytearray([_COUNTED]) * len(table.lines)
    for row_filter in sorted(filters, key=lambda row_filter: -row_filter.fate):
        fate = row_filter.fate
        for index in row_filter.rows_left_out(table, values):
            fates[index] = fate
    return fates


def _rows_below_qty(least: int, table: _Table, values: _Values) -> Iterable[int]:
    def below(qtys: Iterable[int]) -> list[int]:
        return [index for index, qty in enumerate(qtys) if qty < least]

    if not isinstance(values.qtys, bytes):
        return below(values.qtys)
    is_below = bytearray(256)  # the fast path: judge each possible byte once
    for qty in below(range(256)):
        is_below[qty] = 1
    return map(re.Match.start, re.finditer(b"\1", values.qtys.translate(is_below)))


def _rows_matching(
    column: str, texts: list[str], should_match: bool, table: _Table, values: _Values
) -> Iterable[int]:
    cells = table.column(column)
    wanted = set(map(_fold, texts))
    picked = {cell for cell in set(cells) if (_fold(cell) in wanted) == should_match}
    return _indexes_of(picked, cells)


def _rows_outside(first: int, last: int, table: _Table, values: _Values) -> Iterable[int]:
    outside = {day for day in set(values.days) if not first <= day <= last}
    return _indexes_of(outside, values.days) if outside else ()


_BLANK_MARK, _LEFT_OUT_MARK = 1, 2


def _mark_filtered_cells(table: _Table, values: _Values, plan: _Plan) -> dict[str, bytes]:
    """For each column that excludes rows: which cells are blank, and which leave their row out."""
    marks: dict[str, bytearray] = {}
    for row_filter in plan.filters:
        if row_filter.fate == _EXCLUDED:
            blanks = bytearray(map(not_, map(str.strip, table.column(row_filter.column))))
            column = marks.setdefault(row_filter.column, blanks)
            for index in row_filter.rows_left_out(table, values):
                column[index] |= _LEFT_OUT_MARK
    return {name: bytes(column) for name, column in marks.items()}


class _Sighting(NamedTuple):
    """What one drop has of a cell that an option names."""

    column: str
    cell: str
    occurs: bool
    near: _Share | None = None  # the rows with a cell that is spelt almost so

    def moved_down(self, lines: int) -> _Sighting:
        return self._replace(near=self.near and self.near._replace(line=self.near.line + lines))


def _sight_named_cells(table: _Table, parsed: _Parsed, plan: _Plan) -> Iterator[_Sighting]:
    for row_filter in plan.filters:
        if not row_filter.named_cells:
            continue
        cells = parsed.table.column(row_filter.column)
        spellings = _group_by(_fold, sorted(set(cells)))
        unnamed = sorted(spellings.keys() - set(map(_fold, row_filter.named_cells)))
        occurring = set(map(_fold, set(table.column(row_filter.column))))  # also in bad rows
        for named in row_filter.named_cells:
            occurs = _fold(named) in occurring
            near = None if occurs else _find_near_spelling(_fold(named), unnamed)
            share = None
            if near:
                indexes = list(_indexes_of(set(spellings[near]), cells))
                share = parsed.rows.share(spellings[near][0].strip(), indexes)
            yield _Sighting(row_filter.column, named, occurs, share)


def _currency_shares(rows: _Rows) -> Iterator[_Share]:
    """The counted rows in each currency."""
    if rows.currencies is None:
        return
    counted = list(_indexes_of({_COUNTED}, rows.fates))
    by_code = {0: counted}
    if len(rows.currencies.values) > 1:
        by_code = _group_by(rows.currencies.codes.__getitem__, counted)
    for code, indexes in by_code.items():
        if indexes and rows.currencies.values[code]:
            yield rows.share(rows.currencies.values[code], indexes)


# ---- Bad rows ------------------------------------------------------------------------------------


class _BadCell(NamedTuple):
    column: str
    text: str
    fault: str

    def describe(self) -> str:
        quoted = [_quote(self.text)] if self.text else []
        return " ".join([self.column, *quoted, self.fault])


def _reject_bad_rows(
    table: _Table, values: _Values, plan: _Plan
) -> tuple[list[_Rejected], list[Finding]]:
    """One rejected row and one finding for each line that cannot be read."""
    cells = {name: table.column(name) for name in plan.needed}
    bad_indexes = {table.lines[index]: index for index in chain(*values.faults.values())}
    rejected = []
    findings = []
    for line in sorted([*bad_indexes, *table.broken]):
        if line in table.broken:
            rejected.append(_Rejected(_rejected_row(table.file, line)))
            findings.append(_bad_row(table.file, line, table.broken[line], None, plan))
            continue
        index = bad_indexes[line]
        bad_cells = [
            _BadCell(column, _clean_text(cells[column][index]), faults[index])
            for column, faults in values.faults.items()
            if index in faults
        ]
        row = _rejected_row(table.file, line, values.ids[index], values.shops.at(index))
        is_total = line in table.subtotals
        cents = None if is_total else _readable_cents(values, index, plan)
        rejected.append(_Rejected(row, cents, is_total))
        cause = _explain_bad_row(table, values, index, bad_cells, plan)
        findings.append(_bad_row(table.file, line, cause, bad_cells[0].column, plan))
    findings += _check_bad_share(table, sum(not bad.is_total for bad in rejected), plan)
    if _stops(findings):
        findings += _advise_on_faults(table, values, plan)
    return rejected, findings


def _readable_cents(values: _Values, index: int, plan: _Plan) -> int | None:
    columns = [*plan.terms, plan.roles.get("qty", "")] if plan.params["unit_price"] else plan.terms
    return None if any(index in values.faults[name] for name in columns) else values.cents[index]


def _rejected_row(file: str, line: int, order_id: str = "", shop: str = "") -> _Row:
    return _Row(
        file=file,
        line=line,
        order_id=order_id or None,
        shop=shop or None,
        qty=None,
        amount_cents=0,
        fate=_FATES[_REJECTED],
    )


def _bad_row(file: str, line: int, cause: str, column: str | None, plan: _Plan) -> Finding:
    if plan.params["bad_rows"] == "skip":
        return _finding("bad_row", "warn", f"{cause}. The row is left out", file, line, column)
    remedy = "Mend the row, or use --bad-rows skip"
    return _finding("bad_row", "stop", f"{cause}. {remedy}", file, line, column)


def _explain_bad_row(
    table: _Table, values: _Values, index: int, bad_cells: list[_BadCell], plan: _Plan
) -> str:
    if any(_column_key(cell.text) in table.find(cell.column) for cell in bad_cells):
        return "the header is repeated here, as when two files are joined"
    summed = table.subtotals.get(table.lines[index])
    if summed:
        return f"is a totals row, the sum of {_plural(summed, 'row')} above it"
    cause = "; ".join(cell.describe() for cell in bad_cells) + _totals_row_hint(values, index, plan)
    if any(cell.fault == "is blank" for cell in bad_cells):
        cause += "; --fill gives blank cells a value"
    return cause


def _totals_row_hint(values: _Values, index: int, plan: _Plan) -> str:
    is_nameless = not values.ids[index] or not values.shops.at(index)
    if not is_nameless or index in values.faults[plan.roles["amount"]]:
        return ""
    if index == 0 or index < len(values.ids) - 1:
        return "" if values.ids[index] or values.shops.at(index) else " (a totals row?)"
    *above, last = values.written.values
    own = _money(last, values.written.scale)
    total = _money(sum(above), values.written.scale)
    return f" (a totals row? It says {own}, and the {_plural(index, 'row')} above it {total})"


def _check_bad_share(table: _Table, bad: int, plan: _Plan) -> Iterator[Finding]:
    total = len(table.lines) + len(table.broken)
    are_many = bad > _MAX_SKIPPED_ROWS and 100 * bad > _MAX_SKIPPED_PERCENT * total
    if are_many and plan.params["bad_rows"] == "skip":
        cause = (
            f"{bad:,} of {total:,} rows are bad, over the {_MAX_SKIPPED_ROWS} rows and "
            f"{_MAX_SKIPPED_PERCENT}% that may be skipped; check the options"
        )
        yield _finding("too_many_bad_rows", "stop", cause, table.file)


# ---- Advice, so that one refusal names all the flags that are still missing ----------------------

_CELLS_FOR_ADVICE = 300


def _advise_on_unfamiliar(table: _Table, plan: _Plan) -> Iterator[Finding]:
    """We cannot know which column is the amount, so say what each of the candidates would need."""
    hints = []
    for name in table.names_other_than(plan.roles[role] for role in ("order_id", "shop"))[:80]:
        cells = table.column(name)[: 100 * _CELLS_FOR_ADVICE]
        flags = _flags_to_read_money(cells, plan)
        if flags:
            hints.append(f"as money, {_quote(name)} needs {_quote_command(*flags)}")
        needs_format = "date" in plan.roles and not plan.params["date_format"]
        if needs_format and cells and re.match(_DAY_OR_MONTH_FIRST, cells[0]):
            hints.append(f"as the date, {_quote(name)} needs a --date-format, such as %d/%m/%Y")
    if not all(map(table.find, plan.roles.values())):
        hints.append("if an order has several rows, use --duplicates sum")
        hints.append("if the amount is the price of one unit, use --unit-price")
    if hints:
        yield _next_try(hints)


def _advise_on_faults(table: _Table, values: _Values, plan: _Plan) -> Iterator[Finding]:
    """Only the first bad rows are shown, and the later ones may need other flags."""
    hints = []
    money = [cell for column in plan.terms for cell in table.column(column)]
    flags = _flags_to_read_money(money, plan)
    if flags:
        hints.append(f"the money reads with {_quote_command(*flags)}")
    for role, column in plan.roles.items():
        faults = Counter(
            fault
            for index, fault in values.faults[column].items()
            if table.lines[index] not in table.subtotals  # a fill would make them count
        )
        if faults.pop("is blank", 0) > 1:
            hints.append(_advice_on_blanks(role, column))
        if role == "date" and faults.total() > 1:
            hints.append(f"{column} needs a --date-format that fits it, such as %d/%m/%Y")
    if hints:
        yield _next_try(hints)


def _advice_on_blanks(role: str, column: str) -> str:
    fills = [_quote_command("--fill", f"{column}={value}") for value in _USUAL_FILLS[role]]
    advice = f"a blank {column} is filled by {' or '.join(fills)}"
    if role == "amount":
        return f"if debit stands beside credit, name the other with --subtract; else {advice}"
    return advice


_USUAL_FILLS = {
    "order_id": ["{row}", "{above}"],
    "shop": ["NAME", "{order}", "{above}"],
    "qty": ["1"],
    "amount": ["0"],
    "date": ["{order}", "{above}"],
}


def _next_try(hints: list[str]) -> Finding:
    return _finding("next_try", "note", f"for the next try: {'; '.join(hints)}")


def _flags_to_read_money(column: list[str], plan: _Plan) -> list[str]:
    """The fewest further flags under which the most of these cells are money, if most are."""
    by_shape = {re.sub("[1-9]", "1", cell): cell for cell in sorted(set(column)) if cell.strip()}
    cells = sorted(by_shape.values())[:: 1 + len(by_shape) // _CELLS_FOR_ADVICE]
    signs = Counter(sign for cell in cells for sign in re.findall(f"￥|￦|{_CURRENCY_SIGN}", cell))
    given = plan.params
    trials: list[Any] = [
        given | {"round": rounding, "currency_sign": sign, "decimal_mark": mark}
        for rounding in _distinct([given["round"], given["round"] or "half-up"])
        for sign in [given["currency_sign"], *(sign for sign, _ in signs.most_common(1))]
        for mark in (given["decimal_mark"], given["decimal_mark"].translate(_SWAP_MARKS))
    ]

    def readable(params: _Params) -> int:
        numbers = _parse_numbers(cells, _money_notation(plan._replace(params=params)))
        return len(cells) - len(_rescale(numbers, params["decimals"], params["round"], "").faults)

    best = max(trials, key=readable)
    if 2 * readable(best) <= len(cells):
        return []
    if best["currency_sign"] in _SIGNS_WITHOUT_CENTS and best["decimal_mark"] not in "".join(cells):
        best["decimals"] = 0
    keys = [key for key in best if best[key] != given.get(key)]
    return [word for key in keys for word in (f"--{key.replace('_', '-')}", str(best[key]))]


_SIGNS_WITHOUT_CENTS = ("円", "¥", "￥", "JPY", "원", "₩", "￦", "KRW", "\\")


# ---- Totals and subtotals among the rows ---------------------------------------------------------
#
# Only the first of these is sure enough to change a total. The others are pointed out.
#
# the last row, nameless, the sum of all above     `_reject_totals_row`
# the last row, filled, near that sum              `_find_filled_total`
# any row, labelled or part blank, a block's sum   `_find_subtotals`, `_find_counted_subtotals`
# the last row, whole, the sum of those above      `_find_counted_total`


def _reject_totals_row(table: _Table, plan: _Plan) -> tuple[list[_Rejected], list[Finding]]:
    """It is the last row, it lacks an id or a shop, and its amount is the sum of all above it."""
    if len(table.lines) <= _MIN_ROWS_IN_TOTAL or max(table.broken, default=0) > table.lines[-1]:
        return [], []
    if not _ends_in_nameless_row(table, plan):
        return [], []
    column, amounts = _closing_amounts(table, plan)
    *above, last = amounts.values
    # A spreadsheet sums in floating point, so a thousandth of the minor unit may be off.
    error = abs(sum(above) - last) * 1000 * 10 ** plan.params["decimals"]
    summed = len(above) - sum(fault != "is blank" for fault in amounts.faults.values())
    if len(above) in amounts.faults or summed < _MIN_ROWS_IN_TOTAL or error >= 10**amounts.scale:
        return [], []
    line = table.lines[-1]
    cause = f"is a totals row, the sum of the {summed:,} rows above it, and is not counted"
    blank = [name for name in plan.roles.values() if not table.column(name)[-1].strip()]
    could_count = plan.params["fill"] and all(map(plan.fill_of, blank))
    finding = _finding(
        "totals_row", "warn" if could_count else "note", cause, table.file, line, column
    )
    return [_Rejected(_rejected_row(table.file, line), is_total=True)], [finding]


def _ends_in_nameless_row(table: _Table, plan: _Plan) -> bool:
    names = [plan.roles[role] for role in ("order_id", "shop")]
    present = [name for name in names if table.find(name)]
    if not all(table.column(name)[-1].strip() for name in present):
        return True
    if present == names:
        return False
    # With no id or no shop to be blank, any column will do that all the other rows fill.
    others = map(table.column, table.names_other_than(plan.terms))
    return any(not cells[-1].strip() and all(map(str.strip, cells[:-1])) for cells in others)


def _closing_amounts(table: _Table, plan: _Plan) -> tuple[str, _Numbers]:
    """The first column in which the last row has money, and its numbers."""
    notation = _money_notation(plan)
    filled = (name for name in plan.terms if re.search("[1-9１-９]", table.column(name)[-1]))
    column = next(filled, plan.roles["amount"])
    return column, _parse_numbers(table.column(column), notation)


def _find_filled_total(table: _Table, plan: _Plan) -> Iterator[Finding]:
    """A totals row that is a little off stays a bad row, unless a fill makes an order of it."""
    names = [plan.roles[role] for role in ("order_id", "shop")]
    filled = [name for name in names if plan.fill_of(name)]
    if len(table.lines) < 3 or all(table.column(name)[-1].strip() for name in filled):
        return
    column, amounts = _closing_amounts(table, plan)
    *above, last = amounts.values
    totals = [sum(above)]
    if plan.params["unit_price"]:
        totals.append(sum(map(mul, above, _parse_qtys(table, plan).values)))
    near = [total for total in totals if 100 * abs(total - last) <= abs(total)]
    has_unread_money = table.broken or set(amounts.faults.values()) - {"is blank"}
    if not last or _rows_summed_by_last(amounts.values):  # which has its own warning
        return
    if near or (has_unread_money and 0 < totals[0] < last):
        cause = (
            f"the last row says {_money(last, amounts.scale)}, the readable rows above it "
            f"{_money((near or totals)[0], amounts.scale)}, and it counts as an order; "
            "if it is a totals row, remove it"
        )
        yield _finding("totals_row", "warn", cause, table.file, table.lines[-1], column)


_ROWS_SAMPLED_FOR_SUBTOTALS = 200
_TOTAL_LABEL = r"\b(?:(?:sub)?totals?|計|계)\b|[小合総集月日累]計|[소합총누월일]계|요약$|summe$"


def _find_subtotals(table: _Table, plan: _Plan) -> dict[int, int]:
    """By line, how many rows each adds up."""
    if not _may_have_subtotals(table, plan):
        return {}
    subtotals = dict(_match_sums_of_blocks(table, len(table.lines), plan))
    if sum(subtotals.values()) >= _MIN_ROWS_IN_TOTAL:
        is_closing_total = list(subtotals) == [table.lines[-1]]  # which has its own rules
        return {} if is_closing_total else subtotals
    # So few rows add up by chance, and only a label tells.
    indexes = _indexes_of(set(subtotals), table.lines) if sum(subtotals.values()) > 1 else []
    return subtotals if any(_has_total_label(table, index) for index in indexes) else {}


def _may_have_subtotals(table: _Table, plan: _Plan) -> bool:
    """A look at the top and at the last row, which spares a plain drop the search."""
    if not table.lines:
        return False
    last_cells = [_fold(table.column(name)[-1]) for name in plan.roles.values()]
    ends_oddly = any(not cell or re.search(_TOTAL_LABEL, cell) for cell in last_cells)
    if plan.params["fill"] or ends_oddly:
        return True
    return any(_match_sums_of_blocks(table, _ROWS_SAMPLED_FOR_SUBTOTALS, plan))


class _BlockStart(NamedTuple):
    items_above: int
    gross_above: int  # their amounts without signs


def _match_sums_of_blocks(table: _Table, rows: int, plan: _Plan) -> Iterator[tuple[int, int]]:
    """The line of each subtotal in the first rows, and how many items it adds up.

    A block starts at the top or after any subtotal. In 1, 2, (3), 4, (4), (7) the last starts at
    the top again.
    """
    cells = table.column(plan.roles["amount"])[:rows]
    amounts = _parse_numbers(cells, _money_notation(plan)).values
    items: list[int] = []
    net = gross = 0
    start_by_net = {net: _BlockStart(len(items), gross)}
    for index, amount in compress(enumerate(amounts), amounts):
        start = start_by_net.get(net - amount)
        # Where most of the money cancels, as in a journal, any amount may be the sum.
        is_sum = start and gross - start.gross_above <= 2 * abs(amount)
        if start and is_sum and _is_unlike_items(table, index, items[start.items_above :]):
            yield table.lines[index], len(items) - start.items_above
            start_by_net[net] = _BlockStart(len(items), gross)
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


def _find_counted_total(rows: _Rows, written: Sequence[int], plan: _Plan) -> Iterator[Finding]:
    summed = _rows_summed_by_last(written)
    if plan.params["unit_price"] or plan.params["round"] or len(plan.terms) > 1:
        summed = max(summed, _rows_summed_by_last(rows.cents))
    if summed:
        cause = (
            f"the last row's amount is the sum of the {summed:,} above it; "
            "if it is a totals row, remove it"
        )
        yield _finding("totals_row", "warn", cause, rows.file, rows.lines[-1], plan.roles["amount"])


def _find_counted_subtotals(
    rows: _Rows, subtotals: Mapping[int, int], plan: _Plan
) -> Iterator[Finding]:
    marked = _indexes_of(set(subtotals), rows.lines) if subtotals else []
    indexes = [index for index in marked if rows.fates[index] == _COUNTED]
    if indexes:
        share = rows.share("", indexes)
        cause = (
            f"looks like a subtotal, the sum of {_plural(subtotals[share.line], 'row')} above it, "
            f"and counts as an order ({plan.size(share.rows, share.cents)}); "
            "remove such rows, or --exclude them by their label"
        )
        yield share.warning("totals_row", cause, plan.roles["amount"])


def _rows_summed_by_last(amounts: Sequence[int]) -> int:
    """How many of the amounts just above the last one add up to it, or 0."""
    if len(amounts) <= _MIN_ROWS_IN_TOTAL or amounts[-1] == 0:
        return 0
    last = amounts[-1]
    if sum(amounts) - last == last:
        return len(amounts) - 1
    upwards = islice(reversed(amounts), 1, 1 + _MAX_ROWS_IN_SUBTOTAL)
    for rows, subtotal in enumerate(accumulate(upwards), 1):
        if subtotal == last and rows >= _MIN_ROWS_IN_TOTAL:
            return rows
    return 0


# ---- Fills ---------------------------------------------------------------------------------------


def _complete_table(table: _Table, plan: _Plan) -> tuple[_Table, list[_Rejected], list[Finding]]:
    """Take off a closing totals row and mark subtotals, before the fills disguise them."""
    totals_rows, findings = _reject_totals_row(table, plan)
    table = table.without_lines({total.row["line"] for total in totals_rows})
    table = table._replace(subtotals=_find_subtotals(table, plan))
    ends_in_subtotal = table.lines and table.lines[-1] in table.subtotals
    if not totals_rows and not ends_in_subtotal:
        findings += _find_filled_total(table, plan)
    table, fill_notes = _apply_fills(table, plan)
    return table, totals_rows, findings + fill_notes


def _apply_fills(table: _Table, plan: _Plan) -> tuple[_Table, list[Finding]]:
    fills = plan.params["fill"].items()
    counts = {}
    for column, value in sorted(fills, key=lambda fill: fill[1] == "{order}"):  # it needs the ids
        if value not in _COPYING_WORDS or table.find(column):
            table, counts[column] = _fill_column(table, column, value, plan)
    filled = [f"{column} in {_plural(rows, 'row')}" for column, rows in counts.items() if rows]
    if not filled:
        return table, []
    finding = _finding("filled", "note", f"--fill gave {', '.join(filled)}", table.file)
    return table, [finding | {"rows": max(counts.values())}]


def _fill_column(table: _Table, column: str, value: str, plan: _Plan) -> tuple[_Table, int]:
    """Also returns how many cells were filled."""
    cells = table.column(column)
    offers = _FILL_WORDS[value](table, cells, plan) if value in _FILL_WORDS else repeat(value)
    filled = [cell if cell.strip() else offer for cell, offer in zip(cells, offers, strict=False)]
    table_after = table.with_column(column, filled)
    return table_after, table_after.count_filled(column) - table.count_filled(column)


def _offer_places(table: _Table, cells: list[str], plan: _Plan) -> Iterable[str]:
    return (f"{table.file}:{line}" for line in table.lines)


def _offer_file_name(table: _Table, cells: list[str], plan: _Plan) -> Iterable[str]:
    _, _, name = _strip_gz(table.file).rpartition("/")
    stem, _ = os.path.splitext(name)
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
    firsts = {"": ""}  # rows with no id are not one order
    return map(firsts.setdefault, _order_of_each_row(table, plan), cells)


def _order_of_each_row(table: _Table, plan: _Plan) -> Sequence[Any]:
    """Its id, and also its shop where shops number their own orders."""
    ids = _clean_texts(table.column(plan.roles["order_id"]))
    if not plan.is_keyed_by_shop() or plan.fill_of(plan.roles["shop"]) == "{order}":
        return ids
    shops = _clean_texts(table.column(plan.roles["shop"]))
    return [order_id and (order_id, shop) for order_id, shop in zip(ids, shops, strict=True)]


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


def _check_folder_fill(sources: Iterable[_Source], plan: _Plan) -> None:
    for source in sources if plan.fills_with("{folder}") else ():
        if "/" not in _own_name(source.name):
            cause = (
                "has no folder in its name for {folder}; "
                "name the folder above, with a --glob such as '*/*.csv'"
            )
            raise _usage_error(cause, source.name)


# ---- Rows that are read as written, but may not be what their author meant -----------------------


def _find_rounded_ids(rows: _Rows, values: _Values, plan: _Plan) -> Iterator[Finding]:
    if "+" not in rows.ids.joined:
        return
    is_scientific = re.compile(r"\d([.,]\d+)?[eE]\+\d+").fullmatch
    rounded = [index for index, text in enumerate(values.ids) if is_scientific(text)]
    if rounded:
        column = plan.roles["order_id"]
        cause = (
            f"{column} {_quote(values.ids[rounded[0]])} looks rounded by a spreadsheet, so "
            f"different orders may share it ({_plural(len(rounded), 'row')}); "
            "export the ids as text"
        )
        yield _finding("scientific_id", "warn", cause, rows.file, rows.lines[rounded[0]], column)


# ==== 7. Contracts ================================================================================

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


class _FileField(TypedDict, total=False):
    """A column, as a contract file may describe it."""

    name: Required[str]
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


def _contract_fields(contract: Mapping[str, Any] | None) -> list[Any]:
    if contract is None:
        return []
    return [*contract.get("required_columns", []), *contract.get("optional_columns", [])]


def _field_keys(field: _Field) -> list[str]:
    return _distinct(map(_column_key, [field["name"], *field.get("aliases", [])]))


def _field_type(field: _Field) -> str:
    has_numeric_rule = field.keys() & {"min", "max", "median"}
    return field.get("type", "decimal" if has_numeric_rule else "string")


def _rule_values(field: Mapping[str, Any], rule: str) -> list[Any]:
    """The value or values of a rule, ready to be compared with the field's cells."""
    kind = _field_type(cast(_Field, field))
    if rule == "max_null_rate" or kind.startswith(_NUMERIC_TYPES):
        kind = "decimal"
    values = field[rule] if isinstance(field[rule], list) else [field[rule]]
    return [_cast_scalar(_clean_text(_json_cell(value)), kind, _Notation()) for value in values]


# ---- Holding a drop against its contract ---------------------------------------------------------


def _enforce_contract(
    table: _Table, rows: int, plan: _Plan, conform: bool
) -> tuple[bytes, list[Finding]]:
    """The conformed rows, if they were asked for, and the findings. `rows` counts bad rows too."""
    contract = cast(_Contract, plan.params["contract"])
    breaches = [*_check_column_names(table, rows, plan), *_check_row_count(rows, contract)]
    columns = {}
    for field in _contract_fields(contract):
        name = field["name"]
        if table.find(name):
            columns[name], column_breaches = _check_column(table, name, field, plan)
            breaches += column_breaches
            if field == _amount_field(plan):
                breaches += _check_shop_medians(table, columns[name], field, plan)
        else:
            columns[name] = [_Caster(_Notation()).cast(_ABSENT, field, name)] * len(table.lines)
    if conform:
        breaches = _with_dropped_fields(breaches, table, contract)
    findings = [_breach_finding(breach, table, plan) for breach in breaches]
    if not conform or _stops(findings):
        return b"", findings
    return _format_conformed(columns, len(table.lines)), findings


def _format_conformed(columns: dict[str, list[Any]], rows: int) -> bytes:
    encoder = json.JSONEncoder(ensure_ascii=False, default=lambda decimal: f"{decimal:f}")
    records = ({name: values[index] for name, values in columns.items()} for index in range(rows))
    text = "".join(f"{encoder.encode(record)}\n" for record in records)
    return text.encode("utf-8", "backslashreplace")


def _check_column_names(table: _Table, rows: int, plan: _Plan) -> Iterator[_Breach]:
    """The columns that are missing or new. A missing one was renamed if a new one fits it."""
    contract = cast(_Contract, plan.params["contract"])
    known = {*chain(*plan.aliases.values()), *map(_column_key, contract.get("known_columns", []))}
    known.update(_exact_key(name) for names in plan.table_fields.values() for name in names)
    new_names = [name for key, name in table.names.items() if key not in known]
    for name, field in _required_columns(plan).items():
        if table.find(name):
            continue
        new_name = _likely_new_name(table, field, new_names, plan) if field else None
        if new_name:
            new_names.remove(new_name)
            cause = (
                f"is missing, and the new column {_quote(new_name)} fits its rules; "
                "if it is the same, add an alias"
            )
            yield _Breach("rename_column", name, cause, rows)
        else:
            yield _Breach("drop_column", name, _missing_column_advice(table, name, plan), rows)
    for name in new_names:
        yield _Breach("add_column", name, "is new", table.count_filled(name))


def _required_columns(plan: _Plan) -> dict[str, _Field | None]:
    """The columns that the contract or the run needs, with the contract's field for each."""
    contract = plan.params["contract"] or {}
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
    limits: Mapping[Any, int] = contract.get("row_count", {})
    for rule, is_beyond in (("daily_min", lt), ("daily_max", gt)):
        if rule in limits and is_beyond(rows, limits[rule]):
            cause = f"it has {_plural(rows, 'row')}, and {rule} is {limits[rule]:,}"
            yield _Breach("row_count", None, cause, rows)


class _CastColumn(NamedTuple):
    table: _Table
    name: str  # in the table
    field: _Field
    values: list[Any]  # None where the cell is blank, or does not fit
    present: list[Any]  # the values that are not None

    def breach(self, kind: _BreachKind, indexes: list[int], cause: str) -> _Breach:
        return _Breach(kind, self.field["name"], cause, len(indexes), self.table.lines[indexes[0]])


def _check_column(
    table: _Table, name: str, field: _Field, plan: _Plan
) -> tuple[list[Any], list[_Breach]]:
    """Cast a column, and hold its values against the field's rules."""
    values, breaches = _cast_column(table, name, field, plan)
    present = [value for value in values if value is not None]
    column = _CastColumn(table, name, field, values, present)
    for check in (_check_range, _check_unique, _check_allowed, _check_null_rate, _check_median):
        breaches += check(column)
    return values, breaches


def _check_range(column: _CastColumn) -> Iterator[_Breach]:
    for rule, extreme, is_beyond in (("min", min, lt), ("max", max, gt)):
        if rule not in column.field or not column.present:
            continue
        (bound,) = _rule_values(column.field, rule)
        if is_beyond(extreme(column.present), bound):
            beyond = {value for value in column.present if is_beyond(value, bound)}
            indexes = list(_indexes_of(beyond, column.values))
            cause = f"{column.values[indexes[0]]} is beyond the {rule} of {column.field.get(rule)}"
            yield column.breach("range", indexes, cause)


def _check_unique(column: _CastColumn) -> Iterator[_Breach]:
    if not column.field.get("unique") or len(set(column.present)) == len(column.present):
        return
    first_indexes: dict[Any, int] = {}
    repeats = []
    for index, value in enumerate(column.values):
        if value is not None and first_indexes.setdefault(value, index) != index:
            repeats.append(index)
    value = column.values[repeats[0]]
    first_line = column.table.lines[first_indexes[value]]
    cause = f"{_quote(str(value))} is also on line {first_line}, and must be unique"
    yield column.breach("unique", repeats, cause)


def _check_allowed(column: _CastColumn) -> Iterator[_Breach]:
    if "allowed" not in column.field:
        return
    new_values = set(column.present) - set(_rule_values(column.field, "allowed"))
    if new_values:
        new = _quote_list(sorted(map(str, new_values)))
        allowed = _quote_list(map(str, column.field["allowed"]))
        indexes = list(_indexes_of(new_values, column.values))
        yield column.breach(
            "add_allowed_value", indexes, f"has the new value {new}; allowed: {allowed}"
        )


def _check_null_rate(column: _CastColumn) -> Iterator[_Breach]:
    field = column.field
    rows = len(column.values)
    if "max_null_rate" not in field or field.get("nullable") is False:
        return
    if len(column.present) == rows:
        return
    cells = column.table.column(column.name)
    blanks = [index for index, cell in enumerate(cells) if not cell.strip()]
    (rate,) = _rule_values(field, "max_null_rate")
    allowed, among = rate.as_integer_ratio()
    if len(blanks) * among > allowed * rows:
        share = len(blanks) / rows
        cause = f"is empty in {share:.1%} of rows; max_null_rate is {field['max_null_rate']}"
        yield column.breach("null", blanks, cause)


def _check_median(column: _CastColumn) -> Iterator[_Breach]:
    if "median" in column.field and column.present:
        cause = _why_unit_changed(column.present, column.field)
        if cause:
            yield _Breach("change_unit", column.field["name"], cause, len(column.present))


def _check_shop_medians(
    table: _Table, amounts: list[Any], field: _Field, plan: _Plan
) -> Iterator[_Breach]:
    """One shop's change of unit barely moves the drop's median."""
    present = [amount for amount in amounts if amount is not None]
    if "median" not in field or not present or _why_unit_changed(present, field):
        return
    shops = _clean_texts(table.column(plan.roles["shop"]))
    with_amount = (index for index, amount in enumerate(amounts) if amount is not None)
    for shop, indexes in _group_by(shops.__getitem__, with_amount).items():
        if shop and len(indexes) >= _MIN_ROWS_FOR_SHOP_MEDIAN:
            cause = _why_unit_changed(_look_up_all(indexes, amounts), field)
            if cause:
                cause = f"of the shop {_quote(shop)} {cause}"
                line = table.lines[indexes[0]]
                yield _Breach("shop_unit", field["name"], cause, len(indexes), line)


def _why_unit_changed(values: list[Any], field: _Field) -> str | None:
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
    for breach in breaches:
        if breach.kind == "add_column":
            undefined[str(breach.column)] = breach.rows
    dropped = {path: rows for path, rows in undefined.items() if rows}
    if _breach_severity("add_column", contract) == "note":
        breaches = [
            breach
            for breach in breaches
            if breach.kind != "add_column" or breach.column not in dropped
        ]
    cause = "is not in the contract, so the conformed file lacks it"
    return breaches + [_Breach("dropped_field", path, cause, n) for path, n in dropped.items()]


def _breach_severity(kind: _BreachKind, contract: _Contract) -> _Severity:
    reaction = contract.get("on_change", {}).get(kind) or _DEFAULT_REACTIONS.get(kind, "stop")
    return "note" if reaction == "pass" else reaction


def _breach_finding(breach: _Breach, table: _Table, plan: _Plan) -> Finding:
    """A breach, with what was agreed, which of our figures it reaches, and whom to call."""
    contract = cast(_Contract, plan.params["contract"])
    affects = _outputs_affected_by(breach.column, plan)
    what = breach.cause
    if breach.column:
        what = f"{breach.column} {breach.cause} ({_plural(breach.rows, 'row')})"
    sentences = {
        breach.kind: what,
        "Agreed": contract.get("change_policy", {}).get(breach.kind),
        "Affects": ", ".join(affects) or "no output column",
        "Owner": contract.get("owner"),
    }
    message = ". ".join(f"{label}: {text}" for label, text in sentences.items() if text)
    lacks_needed_column = affects and breach.kind in ("drop_column", "rename_column")
    severity = "stop" if lacks_needed_column else _breach_severity(breach.kind, contract)
    finding = _finding(breach.kind, severity, message, table.file, breach.line, breach.column)
    return finding | {"rows": breach.rows, "affects": affects, "owner": contract.get("owner")}


def _outputs_affected_by(column: str | None, plan: _Plan) -> list[str]:
    if not column:
        return sorted(_OUTPUT_COLUMNS)
    keys = plan.aliases.get(_column_key(column), [])
    outputs = {edge.output for edge in plan.edges if _column_key(edge.input) in keys}
    return sorted(_OUTPUT_COLUMNS if _EVERY_ROW in outputs else outputs)


def _amount_field(plan: _Plan) -> _Field | None:
    keys = plan.aliases[_column_key(plan.roles["amount"])]
    fields = _contract_fields(plan.params["contract"])
    return next((field for field in fields if _column_key(field["name"]) in keys), None)


# ---- Casts, which check a type and conform a value in one step -----------------------------------

_NUMERIC_TYPES = ("int", "long", "float", "double", "decimal")  # as prefixes
_NESTED_TYPES = ("struct", "list", "map")
_INTEGER_BOUNDS = {"int": 2**31, "long": 2**63}
_BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "1"], True),
    **dict.fromkeys(["false", "f", "no", "0"], False),
}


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
        caster = _Caster(notation)
        return caster.cast(_cell_value(cell), field, field["name"]), caster.breaches

    outcomes = _convert_cached(cast_cell, cells)
    values = [value for value, _ in outcomes]
    by_line = zip(table.lines, outcomes, strict=True)
    return values, _merge_breaches({line: breaches for line, (_, breaches) in by_line if breaches})


def _cast_plain_column(cells: list[str], kind: str, notation: _Notation) -> list[Any] | None:
    """The fast path: a whole column at once, where one look shows that every cell fits."""
    if kind == "string":
        texts = _clean_texts(cells)
        return texts if all(texts) else None
    if kind == "integer":
        numbers = _parse_numbers(cells, notation)
        return numbers.values if not numbers.faults and numbers.scale == 0 else None
    if kind == "decimal" and notation.mark == "." and _are_plain_numbers(cells):
        from decimal import Decimal

        return [value or value.copy_abs() for value in map(Decimal, cells)]  # no negative zero
    return None


def _cell_value(cell: str) -> Any:
    if isinstance(cell, _Nested):
        return cell.value
    if type(cell) is not str:  # its class says what it is, and cleaning would lose that
        return cell
    return _clean_text(cell) or None


def _merge_breaches(by_line: dict[int, list[_Breach]]) -> list[_Breach]:
    """One breach for each kind and path: the first, with the number of rows that have one."""
    firsts: dict[tuple[str, str | None], _Breach] = {}
    rows: Counter[tuple[str, str | None]] = Counter()
    for line, breaches in by_line.items():
        rows.update({(breach.kind, breach.column) for breach in breaches if breach.rows})
        for breach in breaches:
            if (breach.kind, breach.column) not in firsts:
                firsts[breach.kind, breach.column] = breach._replace(line=line)
    return [breach._replace(rows=rows[group]) for group, breach in firsts.items()]


class _Caster:
    """Casts a value at every depth. What does not fit becomes null, and `breaches` says so."""

    def __init__(self, notation: _Notation, breaches: list[_Breach] | None = None) -> None:
        self.notation = notation
        self.breaches = [] if breaches is None else breaches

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
            if kind in _NESTED_TYPES:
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
        exact_names = {field["name"] for field in fields}
        rest = {name: item for name, item in value.items() if name not in exact_names}
        struct = {}
        for field in fields:
            name = field["name"]
            alike = (other for other in rest if _column_key(other) == _column_key(name))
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
    if kind == "boolean" and text in _BOOLEANS:
        return _BOOLEANS[text]
    if kind == "uuid" and re.fullmatch("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text):
        return text
    raise ValueError(f"is not a {kind}")


def _as_decimal(value: int, scale: int) -> Any:
    from decimal import Decimal

    return Decimal(f"{value}E-{scale}")  # made from text and only compared, so it never rounds


def _cast_float(cell: str, kind: str, notation: _Notation) -> float:
    value, scale = _parse_table_number(cell, notation)
    exact = _as_decimal(value, scale)
    (stored,) = array("f" if kind == "float" else "d", [float(exact)])
    if abs(stored) == float("inf") or (value and not stored):
        raise ValueError("is out of range")
    digits = max(len(str(abs(value)).rstrip("0")), 1)
    if notation.is_legacy and type(exact)(f"{stored:.{digits - 1}e}") != exact:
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
    from datetime import UTC

    moment = _parse_formatted(cell, date_format) if date_format and kind != "time" else None
    moment = moment or _parse_moment(_fold(f"2000-1-1 {cell}" if kind == "time" else cell))
    has_zone = moment.tzinfo is not None
    try:
        iso = (moment.astimezone(UTC) if has_zone else moment).isoformat()
    except OverflowError:
        raise ValueError(_OFF_THE_CALENDAR) from None
    if has_zone and kind not in ("timestamp", "timestamptz"):
        raise ValueError("has a time zone, which would be lost")
    if kind == "timestamptz" and not has_zone:
        raise ValueError("has no time zone")
    day, _, clock = str(iso).partition("T")
    if kind == "date" and clock != "00:00:00":
        raise ValueError("has a time of day, which would be lost")
    return {"date": day, "time": clock}.get(kind, f"{day}T{clock}")


# ---- Contract files ------------------------------------------------------------------------------

_FILE_TYPES = ("string", "integer", "decimal", "boolean", "date", "timestamp")
# Iceberg's timestamp must have no zone, while a contract file's may. So it becomes timestamp_ntz.
_TABLE_TYPES = (
    *_FILE_TYPES,
    *_NESTED_TYPES,
    *("int", "long", "float", "double", r"decimal\(\d\d?, ?\d\d?\)"),
    *("time", "timestamp_ntz", "timestamptz", "uuid"),
)


def _find_contract_file(path: str) -> str:
    return _newest_table_metadata(path) if os.path.isdir(path) else path


def _load_contract(path: str) -> dict[str, Any]:
    content = _load_document(path, "contract", _contract_parser(path))
    if not content:
        raise _cannot_run("bad_contract", "is empty, so it would let every change pass", path)
    may_be_table = "format-version" in content or "manifest_version" in content
    try:
        if content.get("format-version", 0) > _NEWEST_ICEBERG_FORMAT:
            cause = f"has a format-version above {_NEWEST_ICEBERG_FORMAT}, which is not supported"
            raise _cannot_run("bad_contract", cause, path)
        if "format-version" in content:
            content = _table_contract(content)
        elif "manifest_version" in content:
            content = content["params"]["contract"]
        faults = _contract_faults(content, may_be_table)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        faults = [f"holds no readable schema ({type(error).__name__}: {error})"]
    if faults:
        findings = [_finding("bad_contract", "stop", fault, path) for fault in faults]
        raise LineageError(_cap_findings(findings), exit_code=2)
    return content


def _contract_parser(path: str) -> Callable[[str], Any]:
    """Each leaves fractions and dates as text, which is how params holds them."""
    parsers = {
        ".toml": _parse_toml,
        ".yml": _parse_yaml_contract,
        ".yaml": _parse_yaml_contract,
        ".json": _parse_contract_json,
        ".json.gz": _parse_contract_json,
    }
    for suffix, parse in parsers.items():
        if path.lower().endswith(suffix):
            return parse
    if os.path.isfile(path) and _starts_like_manifest(path):
        return _parse_contract_json
    cause = "is no contract: use .toml, .yml, .yaml, .json or an Iceberg table"
    raise _cannot_run("bad_contract", cause, path)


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
    unsupported = (
        f"{path}.type: {field['name']} has the type {_quote(kind)}, which is not supported"
    )
    if not may_be_table and kind not in _FILE_TYPES:
        return [f"{unsupported} (use {', '.join(_FILE_TYPES)})"]
    if not is_optional and not _is_supported_type(kind):
        return [unsupported]
    parts = field.get("fields", [])
    expected_parts = {"list": 1, "map": 2}.get(kind, len(parts))
    if len(parts) != expected_parts or path.count(".fields[") > _MAX_DEPTH:
        return [f"{path}.fields does not describe a {kind} within {_MAX_DEPTH} levels"]
    for index, part in enumerate(parts):
        faults += _field_faults(part, f"{path}.fields[{index}]", may_be_table, is_optional)
    return faults or [f"{path}.{fault}" for fault in _rule_faults(field)]


@cache
def _is_supported_type(kind: str) -> bool:
    return bool(re.fullmatch("|".join(_TABLE_TYPES), kind))


def _rule_faults(field: _Field) -> Iterator[str]:
    rules = {}
    for rule in sorted(field.keys() & {"min", "max", "allowed", "median", "max_null_rate"}):
        try:
            rules[rule] = _rule_values(field, rule)
        except ValueError as error:
            yield f"{rule} {_json_text(field.get(rule))} {error}"
    if not field["name"].strip():
        yield "name is blank"
    yield from _bound_faults(rules, _field_type(field))
    if "default" in field:
        caster = _Caster(_Notation())
        caster.cast(_ABSENT, field, field["name"])
        yield from (f"default: {breach.column} {breach.cause}" for breach in caster.breaches)


def _bound_faults(rules: dict[str, list[Any]], kind: str) -> Iterator[str]:
    if "median" in rules:
        ends = rules["median"]
        if not kind.startswith(_NUMERIC_TYPES) or len(ends) != 2 or ends[0] > ends[1]:
            yield "median must be [low, high], on a number"
    if "max_null_rate" in rules and not 0 <= rules["max_null_rate"][0] <= 1:
        yield "max_null_rate must be from 0 to 1"
    if rules.keys() & {"min", "max"} and kind in ("string", "boolean"):
        yield "min and max need a type with an order"
    if "min" in rules and "max" in rules and rules["min"] > rules["max"]:
        yield "min must not be above max"


# ---- YAML: the part of it that contracts use -----------------------------------------------------

_YAML_QUOTED = r"""  " (?: [^"\\] | \\. )*+ "  |  ' (?: [^'] | '' )*+ '  """
_YAML_START = r"(?: [^-?:,\[\]{}\#&*!|>'\"%@`\s] | [-?:] (?= [^\s,\[\]{}] ) )"  # of a plain scalar
_YAML_KEY = (
    rf"(?x) ( {_YAML_QUOTED} | {_YAML_START} (?: (?! \s\# ) . )*? ) [ \t]* : (?: [ \t]+ | $ )"
)
_YAML_GAP = r"(?: \s | (?<= \s ) \# [^\n]* )*+"
_YAML_ITEM = rf"""(?xs) {_YAML_GAP}
    (?P<item> {_YAML_QUOTED} | {_YAML_START} (?: (?! \s+ [\#,\]] | :[\s,\]] ) [^,\[\]{{}}] )* )?
    {_YAML_GAP} (?P<end> [,\]] )"""
_YAML_ESCAPES = dict(
    zip('0abt\tnvfre "/\\N_LP', '\0\a\b\t\t\n\v\f\r\x1b "/\\\x85\xa0\u2028\u2029', strict=True)
)
_YAML_BOOLEANS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
}


class _YamlError(ValueError):
    lineno: int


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
    """Each `parent` is the indent of the key or dash that the value belongs to."""

    def __init__(self, text: str) -> None:
        self.lines = _unify_line_ends(text).split("\n")
        self.at = 0

    def read_document(self) -> Any:
        self._skip_marker("---")
        document = self._read_block(parent=-1)
        self._skip_marker("...")
        if self._next_indent() >= 0:
            is_marker = self.lines[self.at].startswith("---")
            raise self._error("a second document" if is_marker else "this indentation")
        return document or {}

    def _error(self, what: str) -> _YamlError:
        error = _YamlError(f"{what} on line {self.at + 1} is outside the YAML that is read")
        error.lineno = self.at + 1
        return error

    def _next_indent(self) -> int:
        """Move on to the next line that has content. Returns -1 at the end."""
        while self.at < len(self.lines):
            line = self.lines[self.at]
            if line.strip(" \t") and not line.lstrip(" \t").startswith("#"):
                if re.match(" *[\t\u3000\u00a0]", line):
                    raise self._error("indentation by a tab or a wide space")
                return len(line) - len(line.lstrip(" "))
            self.at += 1
        return -1

    def _looks_at(self, pattern: str, indent: int) -> re.Match[str] | None:
        is_there = self._next_indent() == indent
        return re.match(pattern, self.lines[self.at][indent:]) if is_there else None

    def _skip_marker(self, marker: str) -> None:
        if self._looks_at(rf"{re.escape(marker)}\s*(\s#.*)?$", 0):
            self.at += 1

    def _read_block(self, parent: int) -> Any:
        indent = self._next_indent()
        if indent <= parent:
            return None
        if self._looks_at(r"-(\s|$)", indent):
            return self._read_list(indent)
        if self._looks_at(_YAML_KEY, indent):
            return self._read_mapping(indent)
        return self._read_value(indent, parent)

    def _read_list(self, indent: int) -> list[Any]:
        items = []
        while self._looks_at(r"-(\s|$)", indent):
            self.lines[self.at] = self.lines[self.at].replace("-", " ", 1)
            items.append(self._read_block(indent))
        return items

    def _read_mapping(self, indent: int) -> dict[str, Any]:
        mapping = {}
        while self._next_indent() == indent and not self._looks_at(r"(---|\.\.\.)(\s|$)", 0):
            match = self._looks_at(_YAML_KEY, indent)
            if not match:
                raise self._error("a line that is no `key: value`")
            key = self._scalar(match[1])
            if key in mapping:
                raise self._error(f"the repeated key {_quote(key)}")
            start = indent + match.end()
            if self.lines[self.at][start:].partition("#")[0]:
                mapping[key] = self._read_value(start, indent)
                continue
            self.at += 1
            is_flush_list = self._looks_at(r"-(\s|$)", indent)
            mapping[key] = self._read_list(indent) if is_flush_list else self._read_block(indent)
        return mapping

    def _read_value(self, start: int, parent: int) -> Any:
        text = self.lines[self.at][start:]
        if text[0] in "|>":
            return self._read_paragraphs(text, parent)
        if text[0] not in "\"'[":
            return self._read_unquoted(text, parent)
        text = "\n".join([text, *self._lines_within(parent - 1 if text[0] == "[" else parent)])
        value, end = self._parse_brackets(text) if text[0] == "[" else self._parse_quoted(text)
        self.at += text.count("\n", 0, end)
        if not re.match(r"[ \t]*(\n|$)|[ \t]+#", text[end:]):
            raise self._error("text after a closing quote or bracket")
        self.at += 1
        return value

    def _lines_within(self, parent: int) -> list[str]:
        """The lines after this one, as long as they are blank or further in than the parent."""
        margin = " " * (parent + 1)
        following = (self.lines[at] for at in range(self.at + 1, len(self.lines)))
        return list(takewhile(lambda line: line.startswith(margin) or not line.strip(), following))

    def _parse_quoted(self, text: str) -> tuple[str, int]:
        match = re.match(f"(?xs){_YAML_QUOTED}", text)
        if not match:
            raise self._error("an unclosed quote")
        return self._scalar(match[0]), match.end()

    def _parse_brackets(self, text: str) -> tuple[list[str], int]:
        items = []
        position = 1
        while True:
            match = re.compile(_YAML_ITEM).match(text, position)
            if not match or (not match["item"] and match["end"] == ","):
                raise self._error("a list in brackets that is unclosed, or not of simple values")
            if match["item"]:
                items.append(self._scalar(match["item"]))
            position = match.end()
            if match["end"] == "]":
                return items, position

    def _read_unquoted(self, text: str, parent: int) -> str:
        if not re.match(f"(?x){_YAML_START}", text):
            names = {"&": "an anchor", "*": "an alias", "!": "a tag", "{": "a mapping in braces"}
            raise self._error(names.get(text[0], f"a value that starts with {text[0]}"))
        parts = []
        for line in [text, *self._lines_within(parent)]:
            part, *comment = re.split(r"(?:^|[ \t])#", line, maxsplit=1)
            if re.search(r":([ \t]|$)", part):
                raise self._error(
                    'a value with an unquoted ": ", or a key that is indented too far,'
                )
            parts.append(part)
            self.at += 1
            if comment:
                break
        return self._scalar("\n".join(parts).strip(" \t\n"))

    def _read_paragraphs(self, header: str, parent: int) -> str:
        match = re.fullmatch(r"([|>])([-+]?)(?:[ \t]+#.*|[ \t]*)", header)
        if not match:
            raise self._error(f"the block header {_quote(header)}")
        first = next((line for line in self._lines_within(parent) if line.strip()), "")
        margin = max(len(first) - len(first.lstrip(" ")), parent + 1)
        lines = self._lines_within(margin - 1)
        self.at += 1 + len(lines)
        text = "\n".join(line[margin:] if first else "" for line in lines)
        if lines and self.at < len(self.lines):
            text += "\n"
        body = text.rstrip("\n")
        ending = {"-": "", "": text[len(body) :][: bool(body)], "+": text[len(body) :]}[match[2]]
        if match[1] == ">":  # only lines at the margin are folded
            between = r"(?m)^([^ \t\n].*)\n(\n*)(?=[^ \t\n])"
            body = re.sub(between, lambda gap: gap[1] + (gap[2] or " "), body)
        return body + ending

    def _scalar(self, source: str) -> str:
        gap = r"[ \t]*\n[ \t\n]*"
        if source[0] == '"':
            escape = (
                r"(?x) \\ (?: \n [ \t\n]* | (?: x | u\w\w | U(?: 000\w | 0010 )\w\w ) \w\w | . )"
            )
            escape = escape.replace(r"\w", "[0-9a-fA-F]")
            return re.sub(f"{escape}|{gap}", self._resolve, source[1:-1])
        text = re.sub(gap, self._resolve, source)
        return text[1:-1].replace("''", "'") if source[0] == "'" else _Unquoted(text)

    def _resolve(self, match: re.Match[str]) -> str:
        """What an escape, or a gap that holds line breaks, stands for."""
        text = match[0]
        if text[0] != "\\":
            return "\n" * (text.count("\n") - 1) or " "
        if text[1] == "\n":
            return "\n" * (text.count("\n") - 1)
        if len(text) > 2 and not 0xD800 <= int(text[2:], 16) <= 0xDFFF:
            return chr(int(text[2:], 16))
        if text[1:] not in _YAML_ESCAPES:
            raise self._error(f"the escape {text}")
        return _YAML_ESCAPES[text[1:]]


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
            metadata = _peek_at_document(path) or {}
            # A commit that lost a race leaves a second file with the same number.
            ages[path] = (int(match["version"] or -1), str(metadata.get("last-updated-ms")))
            uuids.add(str(metadata.get("table-uuid") or ""))
    if not ages:
        cause = "is no Iceberg table: it holds no *.metadata.json file"
        raise _cannot_run("bad_contract", cause, folder)
    uuids.discard("")
    if len(uuids) > 1:
        cause = (
            f"holds the metadata of several tables (table-uuid {_quote_list(sorted(uuids))}); "
            "name the current *.metadata.json file with --contract"
        )
        raise _cannot_run("bad_contract", cause, folder)
    return max(ages, key=lambda path: ages[path])


def _table_field_names(contract: Mapping[str, Any] | None) -> list[str]:
    """Empty unless the contract has just the form that `_table_contract` gives it."""
    if contract is None or contract.keys() - {"owner"} != _TABLE_CONTRACT_KEYS:
        return []
    fields = _contract_fields(contract)
    plain_keys = {"name", "type", "nullable"}
    if any(field.keys() - {"fields", "default"} != plain_keys for field in fields):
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
    for field in map(_table_field, _current_schema(metadata)["fields"]):
        may_be_absent = field["nullable"] or "default" in field
        contract["optional_columns" if may_be_absent else "required_columns"].append(field)
    return contract


def _current_schema(metadata: dict[str, Any]) -> Any:
    if "current-schema-id" not in metadata:  # format version 1 may have a lone schema
        return metadata["schema"]
    schemas = {schema.get("schema-id"): schema for schema in metadata.get("schemas", [])}
    return schemas[metadata["current-schema-id"]]


def _table_field(source: dict[str, Any]) -> _Field:
    kind = source["type"]
    type_name = kind if isinstance(kind, str) else kind["type"]
    if type_name == "timestamp":
        type_name = "timestamp_ntz"
    field = _Field(name=source["name"], type=type_name, nullable=not source["required"])
    parts = _table_type_parts(kind)
    if parts:
        field["fields"] = [_table_field(part) for part in parts]
    if source.get("write-default") is not None:
        field["default"] = _table_default(source["write-default"], kind)
    return field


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
        keys = [_table_default(key, kind["key"]) for key in value["keys"]]
        items = [_table_default(item, kind["value"]) for item in value["values"]]
        return [{"key": key, "value": item} for key, item in zip(keys, items, strict=False)]
    given = [part for part in parts if str(part["id"]) in value]
    return {part["name"]: _table_default(value[str(part["id"])], part["type"]) for part in given}


# ==== 8. Readers ==================================================================================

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

    why: str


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
    has_faulty_cells: bool = False
    subtotals: Mapping[int, int] = {}  # by line, how many rows above it a row adds up

    def find(self, name: str) -> list[str]:
        """The keys of the columns that supply this name. Only in JSON can there be several."""
        key = _column_key(name)
        candidates = [_exact_key(name), *self.aliases.get(key, [key])]
        keys = [candidate for candidate in candidates if candidate in self.names]
        return keys if self.is_json else keys[:1]

    def column(self, name: str) -> list[str]:
        columns = [self.cells(key) for key in self.find(name)]
        if not columns:
            return [_ABSENT] * len(self.lines)
        if len(columns) == 1:
            return columns[0]
        return [_first_present(cells) for cells in zip(*columns, strict=True)]

    def faults_in(self, name: str) -> dict[int, str]:
        cells = self.column(name) if self.has_faulty_cells else []
        return {index: cell.why for index, cell in enumerate(cells) if isinstance(cell, _Faulty)}

    def with_column(self, name: str, cells: list[str]) -> _Table:
        key = next(iter(self.find(name)), _column_key(name))
        return self._replace(
            names={**self.names, key: self.names.get(key, name)},
            cells=lambda asked: cells if asked == key else self.cells(asked),
        )

    def count_filled(self, name: str) -> int:
        return sum(1 for cell in self.column(name) if cell.strip())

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


def _first_present(cells: Iterable[str]) -> str:
    return next((cell for cell in cells if cell is not _ABSENT), _ABSENT)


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
    numbers: dict[str, int] = {}
    for number, name in enumerate(header, 1):
        if _column_key(_numbered(name, number)) in plan.aliases:
            name = _numbered(name, number)
        key = exact_keys.get(name) or _column_key(name)
        if key in names and (key in plan.aliases or name in exact_keys):
            choices = _quote(_numbered(names[key], numbers[key])), _quote(_numbered(name, number))
            cause = (
                f"the column {_quote(name)} is there twice (also as {_quote(names[key])}); "
                f"rename one, or name the right one as {' or '.join(choices)} in --column"
            )
            raise _data_error("duplicate_column", cause, file, line)
        while not name or key in names:
            name = _numbered(name, number)
            key = _column_key(name)
        names[key] = name
        numbers[key] = number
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
    """How much a line looks like the header. The greater of two fits is the better."""

    needed_columns: int
    all_columns: int


def _header_fit(cells: Iterable[str], plan: _Plan) -> _HeaderFit:
    keys = set(map(_column_key, cells)) - {""}
    found = [name for name in plan.needed if keys.intersection(plan.aliases[_column_key(name)])]
    return _HeaderFit(len(found), len(keys))


def _has_columns(cells: Iterable[str], names: list[str], plan: _Plan) -> bool:
    return _header_fit(cells, plan._replace(needed=names)).needed_columns == len(names)


def _missing_column_advice(table: _Table, name: str, plan: _Plan) -> str:
    """Completes the sentence "The column ..."."""
    key = _column_key(name)
    roles = [role for role, column in plan.roles.items() if _column_key(column) == key]
    remedy = ""
    if roles:
        remedy = f"; name the right one with --column {roles[0]}=NAME"
        remedy += _WAYS_TO_DO_WITHOUT.get(roles[0], "").replace("COLUMN", name)
    if any("\0" in found for found in table.names):
        remedy = "; the NUL bytes suggest --encoding utf-16-le"
    on_one_line = (" ".join(name.split()) for name in table.names.values())
    found = _quote_list(on_one_line, most=80) or "no column"
    return f"is missing{remedy}. Found: {found}"


_WAYS_TO_DO_WITHOUT = {
    "order_id": ", or make each row an order with --fill 'COLUMN={row}'",
    "shop": ", or give all rows one shop with --fill COLUMN=NAME or --fill 'COLUMN={file}'",
    "qty": ", or count each row as one unit with --column qty=",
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
    has_spare_comma: bool = False  # after every row, but not after the header


class _Record(NamedTuple):
    line: int
    cells: list[str]


def _parse_delimited(file: str, text: str, plan: _Plan) -> _Table:
    with _csv_cell_limit():
        above, separator = _find_header(file, text, plan)
        body = text[sum(map(len, above)) :]
        header_line = len(above) + 1
        grid = _split_quickly(body, separator, header_line)
        grid = grid or _split_any(file, body, separator, header_line)
        rows_above = [next(csv.reader([line], delimiter=separator), []) for line in above]
    if not plan.is_legacy and "=" in text and '="' in text:  # the first search is far quicker
        grid = grid._replace(header=_strip_guards(grid.header), cells=_strip_guards(grid.cells))
    names = _name_columns(grid.header, plan, file, header_line)
    places = {key: slice(place, None, len(names)) for place, key in enumerate(names)}
    table = _Table(
        file=file,
        names=names,
        cells=cache(lambda key: grid.cells[places[key]]),
        lines=grid.lines,
        broken=grid.broken,
        findings=[],
        aliases=plan.aliases,
    )
    table.findings.extend(_find_rows_above_header(table, enumerate(rows_above, 1), plan))
    table.findings.extend(grid.findings)
    if separator == ",":
        table.findings.extend(_find_split_amounts(table, grid.has_spare_comma, plan))
    return table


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
    guarded = re.compile(r'\s*="((?:[^"]|"")*+)"\s*').fullmatch
    matches = (guarded(cell) if '="' in cell else None for cell in cells)
    return [
        match[1].replace('""', '"') if match else cell
        for cell, match in zip(cells, matches, strict=True)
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
            spare_cells = 1 if cells[-1:] == [""] else 0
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
    line = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")
    return [match[0] for match in islice(line.finditer(text, 0, 8 * _MAX_CELL_CHARS), most)]


def _split_quickly(text: str, separator: str, header_line: int) -> _Grid | None:
    text = _unify_line_ends(text).rstrip("\n") + "\n"
    if _may_hold_oversized_cell(text):
        return None
    grid = _split_plain(text, separator, header_line)
    grid = grid or (_split_quoted(text, separator, header_line) if '"' in text else None)
    return None if grid is None or _has_blank_row(grid) else grid


def _has_blank_row(grid: _Grid) -> bool:
    """Or may have: no column is filled throughout."""
    width = len(grid.header)
    return not any(all(map(str.strip, grid.cells[place::width])) for place in range(width))


def _split_plain(text: str, separator: str, header_line: int) -> _Grid | None:
    """The fast path: one split, if each line is a whole row and quotes wrap only simple cells."""
    other_bytes = bytes(set(range(256)) - set(f'{separator}"\n'.encode()))
    skeleton = text.encode().translate(None, other_bytes)
    quotes = skeleton.count(b'"')
    skeleton = skeleton.replace(b'""', b"")  # a quote remains if a separator lay between two
    width = skeleton.index(b"\n") + 1
    whole_row = f"{separator * (width - 1)}\n".encode()
    if b'"' in skeleton:
        return None
    if skeleton.count(whole_row) * width != len(skeleton):
        return None if quotes else _split_around_odd_lines(text, skeleton, separator, header_line)
    text = text.replace("\n", separator)
    if quotes:
        opening = text.count(f'{separator}"') + text.startswith('"')
        closing = text.count(f'"{separator}')
        if not 2 * opening == 2 * closing == quotes:
            return None
        text = text.replace('"', "")
    cells = text.split(separator)
    del cells[-1]
    return _regular_grid(cells, width, header_line)


def _split_around_odd_lines(
    text: str, skeleton: bytes, separator: str, header_line: int
) -> _Grid | None:
    """Keeps a drop that has a few blank or broken lines on the fast path."""
    lines = text.split("\n")[:-1]
    shapes = skeleton.split(b"\n")[:-1]
    odd = list(_indexes_of(set(shapes) - {shapes[0]}, shapes))
    cells = separator.join(_without_indexes(odd, lines)).split(separator)
    grid = _regular_grid(cells, len(shapes[0]) + 1, header_line)
    if not grid or not grid.lines:
        return None
    rows = {header_line + index: lines[index].split(separator) for index in odd}
    broken = {
        line: _explain_row_length(row, len(grid.header), separator)
        for line, row in rows.items()
        if "".join(row).strip()
    }
    numbers = _without_indexes(odd, range(header_line, header_line + len(lines)))
    return grid._replace(lines=numbers[1:], broken=broken)


def _split_quoted(text: str, separator: str, header_line: int) -> _Grid | None:
    """The fast path for cells with separators and quotes inside, if each line is a whole row."""
    space = rf"[^\S\n{separator}]"
    if re.search(rf'"(?<={space}")(?!"[^"\s{separator}])', text):  # it may open a cell
        return None
    lines = text.split("\n")[:-1]
    try:
        rows = list(csv.reader(lines, delimiter=separator, strict=True))
    except csv.Error:
        return None
    if len(rows) != len(lines) or len(set(map(len, rows))) != 1 or not rows[0]:
        return None
    return _regular_grid(list(chain.from_iterable(rows)), len(rows[0]), header_line)


def _regular_grid(cells: list[str], width: int, header_line: int) -> _Grid | None:
    """None if there is a spare separator."""
    header = cells[:width]
    del cells[:width]
    lines = range(header_line + 1, header_line + 1 + len(cells) // width)
    return _Grid(header, cells, lines, {}, []) if header[-1].strip() else None


def _may_hold_oversized_cell(text: str) -> bool:
    span = _MAX_CELL_CHARS // 2
    return any(text.find("\n", start, start + span) < 0 for start in range(0, len(text), span))


def _split_any(file: str, text: str, separator: str, header_line: int) -> _Grid:
    try:
        records = _read_records(file, text, separator, header_line)
    except LineageError:
        records = _read_bare_tabs(text, header_line) if separator == "\t" else []
        if not records:
            raise
    if separator == "\t" and len({len(record.cells) for record in records}) > 1:
        records = _read_bare_tabs(text, header_line) or records
    return _arrange_records(file, records, separator, has_quotes='"' in text)


def _read_bare_tabs(text: str, first_line: int) -> list[_Record]:
    """Tab-separated text in which a quote is just a character. Nothing, unless all lines fit."""
    lines = _unify_line_ends(text).split("\n")
    records = [
        _Record(number, line.split("\t"))
        for number, line in enumerate(lines, first_line)
        if line.strip()
    ]
    widths = {len(record.cells) for record in records}
    fits = len(widths) == 1 and '"' not in lines[0] and max(map(len, lines)) <= _MAX_CELL_CHARS
    return records if fits else []


def _arrange_records(file: str, records: list[_Record], separator: str, has_quotes: bool) -> _Grid:
    header = records[0].cells if records else []
    width = max((place for place, name in enumerate(header, 1) if name.strip()), default=0)
    length = _usual_row_length(records[1:], width, len(header))
    cells = []
    lines = []
    broken = {}
    for line, row in records[1:]:
        overflows = len(row) > width and "".join(row[width:]).strip()
        if len(row) == length and not overflows:
            cells += row[:width]
            lines.append(line)
        else:
            broken[line] = _explain_row_length(row, width if overflows else length, separator)
    findings = list(_find_rows_in_cells(file, records, separator, width)) if has_quotes else []
    has_spare_comma = separator == "," and length > len(header)
    return _Grid(header[:width], cells, lines, broken, findings, has_spare_comma)


def _usual_row_length(records: list[_Record], width: int, header_length: int) -> int:
    """All rows end in a spare separator, or none does: on one alone, it is an unquoted 1,234."""
    lengths = Counter(len(record.cells) for record in records)
    length = max(width, header_length, key=lambda candidate: lengths[candidate])
    if lengths and not lengths[length]:
        ((commonest, _),) = lengths.most_common(1)
        return max(width, commonest)
    return length


def _explain_row_length(row: list[str], expected: int, separator: str) -> str:
    fault = "too few cells"
    if len(row) >= expected:
        fault = f"too many cells (an unquoted {_quote(separator)}?)"
    return f"{_quote(separator.join(row))} has {fault}: {len(row)} instead of {expected}"


def _read_records(file: str, text: str, separator: str, first_line: int) -> list[_Record]:
    """Every record that is not blank."""
    stream = io.StringIO(_strip_around_quotes(text, separator), newline="")
    reader = csv.reader(stream, delimiter=separator, strict=True)
    records = []
    line = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                records.append(_Record(line, cells))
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
    quoted = r'"[^"]*+(?:""[^"]*+)*"'
    return re.sub(rf"(?<!{in_cell}){space}*+({quoted}){space}*+(?!{in_cell})", r"\1", text)


def _find_rows_in_cells(
    file: str, records: list[_Record], separator: str, width: int
) -> Iterator[Finding]:
    def holds_a_row(texts: list[str]) -> bool:
        return any(text.count(separator) >= width - 1 for text in texts)

    cause = (
        "a quoted cell holds lines shaped like rows, which are not counted; is there a stray quote?"
    )
    for line, cells in records:
        _, *later_lines = _unify_line_ends(separator.join(cells)).split("\n")
        if later_lines and holds_a_row(later_lines) and holds_a_row(cells):
            yield _finding("rows_in_cell", "warn", cause, file, line)


def _find_rows_above_header(
    table: _Table, above: Iterable[tuple[int, list[str]]], plan: _Plan
) -> Iterator[Finding]:
    around = rf"(?:{re.escape(plan.params['currency_sign'] or '$')}|\W)*+"
    is_number = re.compile(rf"{around}\d[\d.,' ]*{around}").fullmatch
    amount_keys = table.find(plan.roles["amount"])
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
    money = {key: name for name in plan.terms for key in table.find(name)}
    used = {key for name in [*plan.roles.values(), *plan.terms] for key in table.find(name)}
    for key, next_key in pairwise(table.names):
        if key not in money or (next_key in used and not has_spare_comma):
            continue
        if "".join(table.cells(key)).count(".") == len(table.lines):  # each has its decimals
            continue
        split = _find_cut_numbers(table.cells(key), table.cells(next_key), has_spare_comma)
        if split:
            rejoined = f"{table.cells(key)[split[0]]},{table.cells(next_key)[split[0]]}"
            cause = (
                f"{_quote(rejoined)} looks like one amount that is cut in two at its comma "
                f"({_plural(len(split), 'row')}); if it is, quote it"
            )
            line = table.lines[split[0]]
            yield _finding("split_amount", "warn", cause, table.file, line, money[key])


def _find_cut_numbers(heads: list[str], tails: list[str], has_spare_comma: bool) -> list[int]:
    """The rows in which two cells make one number, if that is the only reason for a tail's digits.

    Where that is so in every row, it may well be a column of numbers, unless a cell is left over.
    """
    is_tail = re.compile(r"(\d\d|\d{3}(\.\d+)?)[^\w.,:/-]*[円원]?").fullmatch
    is_head = re.compile(r"\D*\d{1,3}" if not has_spare_comma else r"\D*\d+").fullmatch
    is_number = re.compile(r"[-+]?[\d.]+").fullmatch
    if not re.search(r"\n\d\d\d?(?![\d:/-])", "\n".join(["", *tails])):
        return []  # which spares most drops the loop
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
    return _parse_uniform_json(file, text, plan) or _parse_any_json(file, text, plan)


def _parse_uniform_json(file: str, text: str, plan: _Plan) -> _Table | None:
    """The fast path: one parse, if each line is a flat object and all have the same keys."""
    text = _unify_line_ends(text).rstrip("\n")
    rows = text.count("\n") + 1
    is_flat = text.count("}\n{") + 1 == text.count("{") == rows and "[" not in text
    if not is_flat or re.search(r"\\u[dD]", text) or _may_hold_oversized_cell(f"{text}\n"):
        return None
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=_TypedNumber, parse_constant=str, object_pairs_hook=list
    )
    try:
        objects = decoder.decode("[{}]".format(text.replace("\n", ",\n")))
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
    return {key for name in plan.roles.values() for key in plan.aliases[_column_key(name)]}


def _parse_any_json(file: str, text: str, plan: _Plan) -> _Table:
    role_keys = _role_keys(plan)
    layouts: dict[tuple[str, ...], dict[str, str]] = {}
    names: dict[str, str] = {}
    records = {}
    objects, broken = _read_json_objects(file, text)
    for line, record in objects.items():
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
        bad_rows = [
            _finding("bad_row", "stop", broken[line], file, line) for line in sorted(broken)
        ]
        raise LineageError(_cap_findings(bad_rows))

    @cache
    def cells(key: str) -> list[str]:
        return [_json_cell(record.get(key, _ABSENT)) for record in records.values()]

    return _Table(file, names, cells, list(records), broken, [], plan.aliases, is_json=True)


def _read_json_objects(file: str, text: str) -> tuple[dict[int, dict[str, Any]], dict[int, str]]:
    """By line: the objects, and why each other line that is not blank holds none."""
    objects = {}
    broken = {}
    for line, source in enumerate(map(str.strip, _unify_line_ends(text).split("\n")), 1):
        if not source:
            continue
        try:
            objects[line] = _parse_json_object(source)
        except (RecursionError, OverflowError) as error:
            raise _data_error("limit", str(error), file, line) from None
        except ValueError as error:
            broken[line] = f"{_quote(source)} {error}"
    return objects, broken


def _parse_json_object(source: str) -> dict[str, Any]:
    record = _parse_json(source)
    if not isinstance(record, dict):
        raise ValueError("is not a JSON object")
    if len(source) > _MAX_CELL_CHARS:
        longest = max((len(_json_cell(value)) for value in record.values()), default=0)
        if longest > _MAX_CELL_CHARS:
            raise OverflowError("a cell is over the limit of 1 MiB")
    return record


def _parse_json(text: str) -> Any:
    """Numbers stay as written. A ValueError completes the sentence "The text ..."."""
    if _is_nested_too_deep(text):
        raise RecursionError(f"is nested deeper than the limit of {_MAX_DEPTH} levels")
    try:
        value = _exact_json_decoder().decode(text)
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
    brackets = re.sub(r'"[^"\\]*+(?:\\.[^"\\]*+)*"?|[^][{}"]++', "", text)
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    return any(depth > _MAX_DEPTH for depth in depths)


@cache
def _exact_json_decoder() -> json.JSONDecoder:
    return json.JSONDecoder(
        parse_int=str, parse_float=_TypedNumber, parse_constant=str, object_pairs_hook=_unique_keys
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
    visible = [sheet for sheet in book.sheets if sheet.is_visible]
    headers = {sheet: _find_header_row(book, sheet, plan) for sheet in visible}
    cells = {sheet: list(row.cells.values()) for sheet, row in headers.items() if row}
    if not cells:
        raise _data_error("empty_file", "has no visible sheet that holds a cell", book.file)
    fitting = [sheet for sheet in cells if _has_columns(cells[sheet], plan.required, plan)]
    if len(fitting) > 1:
        names = _quote_list((sheet.name for sheet in fitting), most=80)
        cause = f"the sheets {names} all have the needed columns; choose one with --sheet NAME"
        raise _data_error("several_sheets", cause, book.file)
    chosen = max(fitting or cells, key=lambda sheet: _header_fit(cells[sheet], plan))
    others = [sheet.name for sheet in (cells if fitting else book.sheets) if sheet != chosen]
    cause = f"the sheet {_quote(chosen.name)} is read, and not {_quote_list(others)}; see --sheet"
    if not fitting:
        cause += ", which is needed if several have the same columns"
    return chosen, [_finding("unread_sheet", "note", cause, book.file)] if others else []


def _sheet_named(name: str, book: _Workbook) -> _Sheet:
    alike = [sheet for sheet in book.sheets if _fold(sheet.name) == _fold(name)]
    if not alike:
        names = _quote_list((sheet.name for sheet in book.sheets), most=80)
        cause = f"has no sheet {_quote(name)}; --sheet takes one of {names}"
        raise _data_error("missing_sheet", cause, book.file)
    return max(alike, key=lambda sheet: sheet.name == name)


def _find_header_row(book: _Workbook, sheet: _Sheet, plan: _Plan) -> _SheetRow | None:
    first_rows = list(islice(book.rows(sheet), _MAX_HEADER_LINE))
    complete = (row for row in first_rows if _has_columns(row.cells.values(), plan.needed, plan))
    closest = max(first_rows, key=lambda row: _header_fit(row.cells.values(), plan), default=None)
    return next(complete, closest)


def _read_sheet(book: _Workbook, sheet: _Sheet, plan: _Plan) -> _Table:
    header = _find_header_row(book, sheet, plan)
    if header is None:
        raise _data_error("empty_file", f"the sheet {_quote(sheet.name)} is empty", book.file)
    names = _name_columns(header.as_list(), plan, book.file, header.line)
    columns: list[list[str]] = [[] for _ in names]
    above = []
    lines = []
    hidden = []
    unheaded = []
    for row in book.rows(sheet):
        if row.line < header.line:
            above.append((row.line, row.as_list()))
        elif max(row.cells) >= len(columns):
            unheaded.append(row.line)
        if row.line > header.line and min(row.cells) < len(columns):  # not a note on the side
            lines.append(row.line)
            hidden += [row.line] * row.is_hidden
            for place, column in enumerate(columns):
                column.append(row.cells.get(place, ""))
    cells = dict(zip(names, columns, strict=True)).__getitem__
    table = _Table(book.file, names, cells, lines, {}, [], plan.aliases, has_faulty_cells=True)
    table.findings.extend(_find_rows_above_header(table, above, plan))
    table.findings.extend(_find_doubtful_cells(table, plan))
    for kind, what, found in (
        ("hidden_rows", "hidden or filtered rows are read like the others", hidden),
        ("unheaded_cells", "cells to the right of the header's last are not read", unheaded),
    ):
        if found:
            cause = f"{what} ({_plural(len(found), 'row')})"
            note = _finding(kind, "note", cause, book.file, found[0])
            table.findings.append(note | {"rows": len(found)})
    return table


def _find_doubtful_cells(table: _Table, plan: _Plan) -> Iterator[Finding]:
    def is_long_number(cell: str) -> bool:
        return type(cell) is _TypedNumber and len(cell) > _SIGNIFICANT_DIGITS and cell.isdigit()

    rounded = (
        f"is a number of over {_SIGNIFICANT_DIGITS} digits, which Excel has rounded, so different "
        "orders may share it; export the ids as text"
    )
    unworked = (
        "is the saved value of a formula that may never have been worked out; save it in Excel"
    )
    doubts = [
        ("scientific_id", [plan.roles["order_id"], *plan.params["key"]], is_long_number, rounded),
        ("unworked_formula", plan.needed, _Placeholder.__instancecheck__, unworked),
    ]
    for kind, names, is_doubtful, why in doubts:
        for name in names:
            cells = table.column(name)
            indexes = list(compress(count(), map(is_doubtful, cells)))
            if indexes:
                cause = f"{name} {_quote(cells[indexes[0]])} {why} ({_plural(len(indexes), 'row')})"
                finding = _finding(kind, "warn", cause, table.file, table.lines[indexes[0]], name)
                yield finding | {"rows": len(indexes)}


class _Workbook:
    """An .xlsx file: a zip archive of XML parts. Tags are matched in any namespace."""

    def __init__(self, file: str, archive: Any) -> None:
        self.file = file
        self.archive = archive
        self.parts = {part.filename.lower().replace("\\", "/"): part for part in archive.infolist()}
        self._check_size()
        (main,) = _targets_of("officeDocument", self._relations(""))
        relations = self._relations(main)
        self.sheets = [
            _Sheet(
                sheet["name"], relations[sheet["id"]][1], sheet.get("state", "visible") == "visible"
            )
            for sheet in self._attributes(main, "sheet")
            if relations.get(sheet["id"], [""])[0] == "worksheet"
        ]
        self.counts_from_1904 = self._is_set(main, "workbookPr", "date1904")
        self.awaits_calculation = self._is_set(main, "calcPr", "fullCalcOnLoad")
        self.strings = {
            str(number): _rich_text(item)
            for part in _targets_of("sharedStrings", relations)
            for number, item in enumerate(self._elements(part, "si"))
        }
        self.date_styles = {
            style: codes
            for part in _targets_of("styles", relations)
            for style, codes in self._read_date_styles(part)
        }

    def rows(self, sheet: _Sheet) -> Iterator[_SheetRow]:
        """Those that are not blank, as they come out of the archive."""
        line = 0
        for row in self._elements(sheet.part, "row"):
            previous, line = line, int(row.get("r", line + 1))
            if not previous < line < 1 << 31:
                raise ValueError(f"row {line} comes after row {previous}")
            cells = self._read_cells(row)
            if cells:
                yield _SheetRow(line, cells, row.get("hidden") in ("1", "true"))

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
            codes = self.date_styles.get(cell.get("s", "0"))
            return (
                _sheet_date(saved, codes, self.counts_from_1904) if codes else _sheet_number(saved)
            )
        if kind == "b":
            return "TRUE" if saved in ("1", "true") else "FALSE"
        if kind == "e":
            return _faulty(saved, "is an error value")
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

    def _relations(self, name: str) -> dict[str, tuple[str, str]]:
        """The type and the part of each thing that a part refers to, by its id."""
        import posixpath

        folder, base = posixpath.split(name)
        listing = posixpath.join(folder, "_rels", f"{base}.rels")
        return {
            relation["Id"]: (
                posixpath.basename(relation["Type"]),
                posixpath.normpath(posixpath.join(folder, relation["Target"])).lstrip("/"),
            )
            for relation in self._attributes(listing, "Relationship")
        }

    def _read_date_styles(self, part: str) -> Iterator[tuple[str, str]]:
        formats = dict(_BUILT_IN_FORMATS)
        for element in self._elements(part, "numFmts", "cellXfs"):
            for custom in element.iterfind("{*}numFmt"):
                formats[int(custom.get("numFmtId", 0))] = _date_codes(custom.get("formatCode", ""))
            for number, style in enumerate(element.iterfind("{*}xf")):
                yield str(number), formats.get(int(style.get("numFmtId", 0)), "")


def _targets_of(kind: str, relations: dict[str, tuple[str, str]]) -> list[str]:
    return [part for its_kind, part in relations.values() if its_kind == kind]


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
    return sum(26**power * (ord(letter) - 64) for power, letter in enumerate(letters[::-1])) - 1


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


def _faulty(text: str, why: str) -> _Faulty:
    cell = _Faulty(text)
    cell.why = why
    return cell


def _unsaved_cell(formula: str | None, saved: str | None, kind: str) -> str:
    if formula is None or (kind == "str" and saved == ""):
        return _TypedNumber(saved) if saved else ""
    if saved:
        return _Placeholder(saved)
    return _faulty(f"={formula}", "is a formula with no saved value (open it in Excel, and save)")


@lru_cache(maxsize=1 << 12)
def _sheet_number(saved: str) -> str:
    if "_" in saved:  # which float would take
        raise ValueError(f"{_quote(saved)} is stored as a number")
    text = f"{float(saved) + 0.0:.{_SIGNIFICANT_DIGITS}g}"  # adding 0.0 turns -0 into 0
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
    epoch = datetime(1904, 1, 1) if counts_from_1904 else datetime(1899, 12, 30 + (days < 60))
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


# ==== 9. Reconciliation ===========================================================================

_OURS, _THEIRS = "ours", "theirs"


class _OrderGap(TypedDict):
    order_id: str
    cause: str
    detail: str | None
    delta_cents: int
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
    ours_cents: int
    theirs_cents: int
    delta_cents: int
    agreed: dict[str, int]
    bridge: list[_BridgeStep]
    orders: list[_OrderGap]
    shops: list[_ShopChange]
    leads: list[_Lead]


def _reconcile(stored: _StoredRun, question: _Question) -> _Reconciliation:
    result, findings = _rebuild_as_recorded(stored, question.drops, keeps_cells=True)
    ours = _Side(_OURS, result)
    our_cents = _money_of(question.shop, result.amounts())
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
        _compare_with_files(report, ours, question)
    else:
        _check_shop_exists(question.shop, result.all_shops)
        report["theirs_cents"] = _parse_expected(question.expect, result.plan)
    report["delta_cents"] = our_cents - report["theirs_cents"]
    if report["level"] != "order":
        report["leads"] = _leads_from_totals(ours, _differing_totals(report, ours))
    report["ok"] = not (report["delta_cents"] or report["orders"] or report["shops"])
    return report


def _parse_expected(text: str, plan: _Plan) -> int:
    notation = _money_notation(plan)._replace(mark=".", is_legacy=False)
    amounts = _parse_numbers([text], notation._replace(is_wary=plan.params["decimals"] < 3))
    cents = _rescale(amounts, plan.params["decimals"], None, "is too fine")
    if cents.faults:
        example = plan.money(123456789)
        raise _usage_error(f"--expect takes an amount such as {example}, not {_quote(text)}")
    return cents.values[0]


def _compare_with_files(report: _Reconciliation, ours: _Side, question: _Question) -> None:
    theirs, findings = _read_their_side(question, ours.plan)
    report["other"] = _named_hashes(theirs.result.inputs())
    report["other_params"] = theirs.plan.params
    report["findings"] += [*findings, *_check_comparable(ours, theirs, question.shop)]
    report["findings"] += _match_sides(ours, theirs)
    _check_shop_exists(question.shop, {*ours.result.all_shops, *theirs.amounts()})
    report["theirs_cents"] = _money_of(question.shop, theirs.amounts())
    if theirs.has_shops:
        changes = _shop_changes(theirs.amounts(), ours.amounts())
        report["shops"] = [change for change in changes if question.shop in (None, change["shop"])]
        report["level"] = "shop"
    if ours.has_ids and theirs.has_ids:
        _compare_orders(report, ours, theirs)


def _compare_orders(report: _Reconciliation, ours: _Side, theirs: _Side) -> None:
    shop = report["shop"]
    differing, counted_orders = _find_differing_orders(ours, theirs, shop)
    causes = _assign_causes(differing)
    orders = list(map(_describe_gap, differing, causes, repeat(shop)))
    report["level"] = "order"
    report["orders"] = sorted(orders, key=lambda gap: (-abs(gap["delta_cents"]), gap["order_id"]))
    report["bridge"] = _build_bridge(orders)
    report["agreed"] = {
        "orders": counted_orders - len(differing),
        "amount_cents": report["ours_cents"] - sum(o.ours.cents_in(shop) for o in differing),
    }
    for side in (ours, theirs):
        cause = f"only_{side.name}"
        has_cause = (found.name == cause for found in causes)
        numbers = {order.number for order in compress(differing, has_cause)}
        report["leads"] += _leads_for_cause(side, numbers, cause, shop)


def _describe_gap(order: _Order, cause: _Cause, shop: str | None) -> _OrderGap:
    return _OrderGap(
        order_id=(order.ours.rows or order.theirs.rows)[0].row["order_id"] or "",
        cause=cause.name,
        detail=cause.detail,
        delta_cents=order.gap_in(shop),
        ours=[entry.row for entry in order.ours.rows],
        theirs=[entry.row for entry in order.theirs.rows],
    )


def _build_bridge(orders: list[_OrderGap]) -> list[_BridgeStep]:
    steps = [
        _BridgeStep(
            cause=cause,
            detail=detail,
            orders=len(group),
            delta_cents=sum(order["delta_cents"] for order in group),
        )
        for (cause, detail), group in _group_by(itemgetter("cause", "detail"), orders).items()
    ]
    return sorted(steps, key=lambda step: (-abs(step["delta_cents"]), step["cause"]))


# ---- The two sides -------------------------------------------------------------------------------

# What their files are read under, besides our --decimals.
_LEDGER_DEFAULTS = {"duplicates": "sum", "min_qty": None}
_NO_SHOP = "(no shop)"


class _Side:
    """All rows of a result, as columns that run through its drops. Rejected rows come last."""

    def __init__(self, name: str, result: _Result, has_shops: bool = True) -> None:
        self.name = name
        self.result = result
        self.plan = result.plan
        self.drops = [drop.rows for drop in result.drops if drop.rows]
        self.starts = list(accumulate((len(rows.lines) for rows in self.drops), initial=0))
        self.rejected = [bad for drop in result.drops for bad in drop.rejected if not bad.is_total]
        self.shops = list(chain.from_iterable(rows.shops.unpack() for rows in self.drops))
        self.shops += [bad.row["shop"] or "" for bad in self.rejected]
        rejected_cents = [bad.cents or 0 for bad in self.rejected]
        self.cents = _join_ints([*(rows.cents for rows in self.drops), rejected_cents])
        self.fates = b"".join(rows.fates for rows in self.drops)
        self.fates += bytes([_REJECTED]) * len(self.rejected)
        self.has_shops = has_shops
        self.has_ids = not self.fates or not all("\0" in order_id for order_id in self.ids())
        self.our_shop_names: dict[str, str] = {}  # where they differ from this side's
        self.numbers: Sequence[int] = ()  # of each row's order, shared with the other side

    def ids(self) -> Iterator[str]:
        """A blank one, or one that {row} made, gets a prefix so that it matches none."""
        ids = chain.from_iterable(rows.ids.unpack() for rows in self.drops)
        if self.plan.fill_of(self.plan.roles["order_id"]) == "{row}":
            places = (f"{rows.file}:{line}" for rows in self.drops for line in rows.lines)
            ids = chain(map(self._set_apart, ids, places))
        rejected = (self._set_apart(bad.row["order_id"], _place(bad.row)) for bad in self.rejected)
        return chain(ids, rejected)

    def _set_apart(self, order_id: str | None, place: str) -> str:
        return order_id if order_id and order_id != place else f"{self.name}\0{place}"

    def files(self) -> list[str]:
        files = chain.from_iterable(repeat(rows.file, len(rows.lines)) for rows in self.drops)
        return [*files, *(bad.row["file"] for bad in self.rejected)]

    def entry(self, index: int) -> _Entry:
        drop = bisect_right(self.starts, index) - 1
        position = index - self.starts[drop]
        if drop == len(self.drops):
            row, key = self.rejected[position].row, ""
        else:
            row, key = self.drops[drop].row(position), self.drops[drop].key(position)
        row = row if self.has_shops else row | {"shop": None}
        return _Entry(index, self.shops[index], self.cents[index], self.fates[index], row, key)

    def is_unreadable(self, index: int) -> bool:
        return index >= self.starts[-1] and self.rejected[index - self.starts[-1]].cents is None

    def counted_mask(self, shop: str | None) -> bytes:
        """1 for each row that is counted, in this shop or in any."""
        counted = self.fates.translate(_ONE_IF_COUNTED)
        return counted if shop is None else bytes(map(mul, counted, map(shop.__eq__, self.shops)))

    def amounts(self) -> dict[str, int]:
        amounts: Counter[str] = Counter()
        for shop, cents in self.result.amounts().items():
            amounts[self.our_shop_names.get(shop, shop)] += cents
        return amounts

    def rename_shops(self, our_names: dict[str, str]) -> None:
        if our_names:
            self.our_shop_names |= our_names
            self.shops = list(map(our_names.get, self.shops, self.shops))

    def column_names(self) -> list[str]:
        """Those that have no part in the sums, though they may decide which rows count."""
        names = (name for drop in self.result.drops for name in drop.other_cells)
        return [spellings[0] for spellings in _group_by(_column_key, names).values()]

    def unused_money_columns(self) -> list[str]:
        used = set(map(_column_key, self.plan.needed))
        unused = [name for name in self.column_names() if _column_key(name) not in used]
        return list(filter(self._looks_like_money, unused))

    def column(self, name: str) -> list[str]:
        cells: list[str] = []
        for drop, rows in zip(self.result.drops, self.drops, strict=True):
            cells += _unpack_cells(next(self._cells_of(drop, name), [""] * len(rows.lines)))
        cells += [""] * len(self.rejected)
        return cells

    def as_money(self, cells: list[str]) -> _Numbers:
        params = self.plan.params
        notation = _money_notation(self.plan)._replace(is_wary=False)
        numbers = _parse_numbers([cell if cell.strip() else "0" for cell in cells], notation)
        return _rescale(numbers, params["decimals"], params["round"] or "half-up", "")

    def _looks_like_money(self, name: str) -> bool:
        """By its first cells, which spares a column of text the unpacking."""
        packed = (cells for drop in self.result.drops for cells in self._cells_of(drop, name))
        start = _unpack_cells(next(packed, [])[:1000])[:100]
        return 2 * len(self.as_money(start).faults) <= len(start)

    def _cells_of(self, drop: _Drop, name: str) -> Iterator[str | list[str]]:
        keys = self.plan.aliases.get(_column_key(name), [_column_key(name)])
        return (packed for own, packed in drop.other_cells.items() if _column_key(own) in keys)


def _read_their_side(question: _Question, ours: _Plan) -> tuple[_Side, list[Finding]]:
    paths = question.reconcile or []
    try:
        if len(paths) != 1 or not _names_a_run(paths[0]):
            return _read_their_files(paths, question.options, ours)
        if question.options:
            raise _usage_error("is an output, and is read under its recorded options", paths[0])
        result, findings = _rebuild_as_recorded(_load_run(paths[0]), None, keeps_cells=True)
        return _Side(_THEIRS, result), findings
    except LineageError as error:
        raise LineageError(error.findings, exit_code=2) from None  # 1 says that the sides differ


def _read_their_files(
    paths: list[str], options: dict[str, Any], ours: _Plan
) -> tuple[_Side, list[Finding]]:
    """Like any drops, but that they may lack the id or the shop."""
    named = options["columns"] if _has_shape(options.get("columns"), dict[str, str]) else {}
    declared_missing = {"shop"} if named.get("shop") == "" else set()
    if declared_missing:
        options = options | {"columns": named | {"shop": _NO_SHOP}}
    needs_qty = options.get("unit_price") or options.get("min_qty") is not None
    defaults = {"decimals": ours.params["decimals"], "columns": {} if needs_qty else {"qty": ""}}
    settings = _settle_options(options, _LEDGER_DEFAULTS | defaults)
    batch = _find_drops(paths, settings, command="trace")

    result = _build_with_stand_ins(declared_missing, batch.sources, settings.params)
    columns = settings.params["columns"]
    unnamed = {role for role in ("order_id", "shop") if columns[role] == role and role not in named}
    found_missing = _roles_that_all_lack(result)
    if found_missing and found_missing <= unnamed:
        missing = declared_missing | found_missing
        result = _build_with_stand_ins(missing, batch.sources, settings.params)
    findings = [*batch.findings, *result.findings, *_find_resent(result)]
    if not settings.params["fill"]:
        findings = [finding for finding in findings if finding["kind"] != "filled"]
    _raise_if_stopped(findings)
    findings += [_note_lacking_column(role, result) for role in sorted(found_missing)]
    has_shops = "shop" not in declared_missing | found_missing
    return _Side(_THEIRS, result, has_shops), findings


def _build_with_stand_ins(roles: set[str], sources: list[_Source], params: _Params) -> _Result:
    stand_ins = {"order_id": "{row}", "shop": _NO_SHOP}
    fill = params["fill"] | {params["columns"][role]: stand_ins[role] for role in sorted(roles)}
    plan = _make_plan(params | {"fill": fill})
    return _build(sources, plan._replace(keeps_cells=True), "check")


def _roles_that_all_lack(result: _Result) -> set[str]:
    plan = result.plan
    return {
        role
        for role, name in plan.roles.items()
        if name in plan.required
        and all(drop.names_in_file.get(name) == [] for drop in result.drops)
    }


def _note_lacking_column(role: str, result: _Result) -> Finding:
    found = _distinct(name for entry in result.inputs() for name in entry["ignored_columns"])
    what = {"shop": "shops", "order_id": "orders"}[role]
    cause = (
        f"their side has no column {_quote(role)}, so {what} are not compared; name one with "
        f"--column {role}=NAME. Unused columns: {_quote_list(found, most=80) or 'none'}"
    )
    return _finding("not_compared", "note", cause, column=role)


def _check_comparable(ours: _Side, theirs: _Side, shop: str | None) -> Iterator[Finding]:
    our_params = ours.plan.params
    if our_params["decimals"] != theirs.plan.params["decimals"]:
        cause = f"the two sides have other --decimals; read theirs with {our_params['decimals']}"
        raise _cannot_run("incomparable", cause)
    matches_by_shop = ours.plan.is_keyed_by_shop() and ours.has_ids and theirs.has_ids
    if not theirs.has_shops and (shop is not None or matches_by_shop):
        flag = "--shop" if shop is not None else f"our --key {ours.plan.roles['shop']}"
        raise _usage_error(f"{flag} needs their shops; name the column with --column shop=NAME")
    if our_params["period"] and not theirs.plan.params["period"]:
        period = " ".join(_spell_option(our_params, "period"))
        cause = (
            "we count one period, and all their rows count; "
            f"to cut theirs likewise, add {period} --column date=NAME"
        )
        yield _finding("no_period", "note", cause)
    for side in (ours, theirs):
        nameless = [bad.row for bad in side.rejected if not bad.row["order_id"]]
        if nameless:
            cause = (
                f"rejected rows with no readable id ({len(nameless):,} of {side.name}) match no "
                "order, so one that seems to be on the other side only may be among them"
            )
            yield _finding(
                "unmatched_rows", "note", cause, nameless[0]["file"], nameless[0]["line"]
            )
    if not ours.has_ids:
        yield _finding("not_compared", "note", "our side has no ids, so orders are not compared")


# ---- Matching ------------------------------------------------------------------------------------

_MIN_ORDERS_FOR_SHOP_NAME = 5


def _match_sides(ours: _Side, theirs: _Side) -> list[Finding]:
    """Change both sides: their shops get our names, and all orders get shared numbers."""
    findings = []
    if theirs.has_shops:
        theirs.rename_shops(_pair_shops_by_spelling(ours, theirs))
    if ours.has_ids and theirs.has_ids:
        findings = _match_orders(ours, theirs, by_shop=False)
        if theirs.has_shops:
            theirs.rename_shops(_pair_shops_by_orders(ours, theirs))
        if ours.plan.is_keyed_by_shop():
            findings = _match_orders(ours, theirs, by_shop=True)
    return [*findings, *_describe_shop_names(theirs)]


def _describe_shop_names(theirs: _Side) -> Iterator[Finding]:
    names = theirs.our_shop_names
    if not names:
        return
    pairs = [f"{_quote(their)} is {_quote(our)}" for their, our in names.items()]
    cause = f"their shops by our names: {', '.join(pairs)}"
    doubtful = [
        their
        for their, our in names.items()
        if our in theirs.result.all_shops and _fold_id(their) != _fold_id(our)
    ]
    if doubtful:
        cause += (
            f". They also use our name for {_quote_list(doubtful)}, "
            "so these may be orders that were booked under another shop"
        )
    yield _finding("shop_spelling", "warn" if doubtful else "note", cause)


def _pair_shops_by_spelling(ours: _Side, theirs: _Side) -> dict[str, str]:
    our_names = _group_by(_fold_id, ours.result.all_shops)
    strange = sorted(theirs.result.all_shops - ours.result.all_shops)
    alike = {name: our_names.get(_fold_id(name), []) for name in strange}
    return {name: names[0] for name, names in alike.items() if len(names) == 1}


def _pair_shops_by_orders(ours: _Side, theirs: _Side) -> dict[str, str]:
    """A name that only they use stands for our shop that has nine in ten of its orders."""
    strange = theirs.result.all_shops - ours.result.all_shops - theirs.our_shop_names.keys()
    if not strange:
        return {}

    def marks(side: _Side) -> Iterable[Any]:  # where shops share ids, the money tells them apart
        by_shop = ours.plan.is_keyed_by_shop()
        return zip(side.numbers, side.cents, strict=True) if by_shop else side.numbers

    is_current = map(_SUPERSEDED.__ne__, ours.fates)
    our_shops = dict(compress(zip(marks(ours), ours.shops, strict=True), is_current))
    for shop, mark in zip(theirs.shops, marks(theirs), strict=True):
        if our_shops.get(mark) == shop:  # they have that order under our name already
            del our_shops[mark]
    is_strange = map(strange.__contains__, theirs.shops)
    their_orders = set(compress(zip(theirs.shops, marks(theirs), strict=True), is_strange))
    votes = Counter((name, our_shops[mark]) for name, mark in their_orders if our_shops.get(mark))
    matched: Counter[str] = Counter()
    for (name, _), orders in votes.items():
        matched[name] += orders
    return {
        name: our_name
        for (name, our_name), orders in sorted(votes.items())
        if orders >= _MIN_ORDERS_FOR_SHOP_NAME and 10 * orders >= 9 * matched[name]
    }


def _match_orders(ours: _Side, theirs: _Side, by_shop: bool) -> list[Finding]:
    matched, only_ours, only_theirs = _number_orders(ours, theirs, by_shop)
    pairs = _pair_ids_by_spelling(only_ours, only_theirs)
    findings = []
    if pairs:
        renumbered = {only_theirs.pop(their): only_ours.pop(our) for their, our in pairs}
        theirs.numbers = array("I", map(renumbered.get, theirs.numbers, theirs.numbers))
        their, our = (_quote(key.rpartition("\0")[2]) for key in pairs[0])
        cause = f"{_plural(len(pairs), 'id')} matched in another spelling, as {their} does {our}"
        findings.append(_finding("id_spelling", "note", cause) | {"rows": len(pairs)})
    return [*findings, *_check_matches(matched + len(pairs), only_ours, only_theirs)]


def _number_orders(
    ours: _Side, theirs: _Side, by_shop: bool
) -> tuple[int, dict[str, int], dict[str, int]]:
    """Returns how many orders match exactly, and the numbers of the rest on each side."""

    def number(side: _Side, start: int) -> array[int]:
        keys = map("{}\0{}".format, side.shops, side.ids()) if by_shop else side.ids()
        return array("i", list(map(numbers.setdefault, keys, count(start))))

    numbers: dict[str, int] = {}  # an order goes by the place of its first row
    ours.numbers = number(ours, start=0)
    our_orders = len(numbers)
    theirs.numbers = number(theirs, start=len(ours.fates))
    is_left_over = [True] * (len(ours.fates) + len(theirs.fates))
    for shared in theirs.numbers:
        is_left_over[shared] = False
    only_ours = dict(compress(numbers.items(), map(is_left_over.__getitem__, numbers.values())))
    newest_first = reversed(numbers.items())
    only_theirs = dict(islice(newest_first, len(numbers) - our_orders))
    return our_orders - len(only_ours), only_ours, only_theirs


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


def _check_matches(
    matched: int, ours: Collection[str], theirs: Collection[str]
) -> Iterator[Finding]:
    """`ours` and `theirs` are the orders that did not match."""
    if matched < min(len(ours), len(theirs)):
        our, their = (_quote(min(keys).rpartition("\0")[2]) for keys in (ours, theirs))
        cause = (
            f"only {_plural(matched, 'order')} matched: our ids are like {our}, and theirs like "
            f"{their}; does --column order_id=NAME name the right column? Ids may differ "
            "only in case, width, a # or zeros at the very start, and a closing .0"
        )
        yield _finding("few_matches", "warn", cause)


# ---- The orders that differ ----------------------------------------------------------------------


class _Entry(NamedTuple):
    position: int  # in its side
    shop: str  # by our name for it
    cents: int  # of a rejected row too
    fate: int
    row: _Row
    key: str

    def content(self) -> tuple[str, int | None, int, str]:
        return self.shop, self.row["qty"], self.cents, self.key


class _Half(NamedTuple):
    """What one side has of an order, in all shops."""

    side: _Side
    rows: list[_Entry]
    counted: list[_Entry]
    cents: int  # counted

    @staticmethod
    def of(side: _Side, indexes: list[int]) -> _Half:
        rows = list(map(side.entry, indexes))
        counted = [entry for entry in rows if entry.fate == _COUNTED]
        return _Half(side, rows, counted, _sum_entries(counted))

    def with_fate(self, fate: int) -> list[_Entry]:
        return [entry for entry in self.rows if entry.fate == fate]

    def cents_in(self, shop: str | None) -> int:
        return _sum_entries(entry for entry in self.counted if shop in (None, entry.shop))


class _Order(NamedTuple):
    """Its cause is the same whichever shop is asked about, and only its share of the gap is not."""

    number: int
    ours: _Half
    theirs: _Half

    def gap(self) -> int:
        return self.ours.cents - self.theirs.cents

    def gap_in(self, shop: str | None) -> int:
        return self.ours.cents_in(shop) - self.theirs.cents_in(shop)

    def both_ways(self) -> tuple[tuple[_Half, _Half], ...]:
        return (self.ours, self.theirs), (self.theirs, self.ours)

    def most_rows(self) -> int:
        return max(len(self.ours.counted), len(self.theirs.counted))

    def differs(self, shop: str | None) -> bool:
        if self.gap_in(shop) or shop is not None or not self.theirs.side.has_shops:
            return bool(self.gap_in(shop))
        return any(self.gap_in(entry.shop) for entry in self.ours.counted + self.theirs.counted)


def _sum_entries(entries: Iterable[_Entry]) -> int:
    return sum(entry.cents for entry in entries)


def _find_differing_orders(
    ours: _Side, theirs: _Side, shop: str | None
) -> tuple[list[_Order], int]:
    """Also returns how many orders either side counts."""
    suspects, counted_orders = _find_suspects(ours, theirs, shop)
    our_rows, their_rows = (
        _group_by(side.numbers.__getitem__, _indexes_of(suspects, side.numbers))
        for side in (ours, theirs)
    )
    orders = (
        _Order(
            number,
            _Half.of(ours, our_rows.get(number, [])),
            _Half.of(theirs, their_rows.get(number, [])),
        )
        for number in sorted(suspects)
    )
    return [order for order in orders if order.differs(shop)], counted_orders


def _find_suspects(ours: _Side, theirs: _Side, shop: str | None) -> tuple[set[int], int]:
    """The orders that have a gap or several shops. No other needs its rows looked at."""
    size = len(ours.fates) + len(theirs.fates)
    gaps = [0] * size
    first_shops: list[str | None] = [None] * size
    suspects = set()
    for side, signed_cents in ((ours, ours.cents), (theirs, map(neg, theirs.cents))):
        shops = side.shops if theirs.has_shops else repeat("")
        rows = zip(side.numbers, shops, signed_cents, strict=False)
        for number, row_shop, cents in compress(rows, side.counted_mask(shop)):
            gaps[number] += cents
            if first_shops[number] is None:
                first_shops[number] = row_shop
            elif first_shops[number] != row_shop:
                suspects.add(number)
    suspects.update(compress(count(), gaps))
    return suspects, size - first_shops.count(None)


# ---- Causes --------------------------------------------------------------------------------------

_SCALES = (10, 100, 1000)
_MIN_ORDERS_FOR_COLUMN = 3
_MIN_AMOUNTS_FOR_RATE = 5
_MIN_CENTS_FOR_RATE = 2000  # below this, any gap fits some rate
_AMOUNT_DIFFERS = "the amount differs too"


class _Cause(NamedTuple):
    name: str
    detail: str | None = None


class _Offer(NamedTuple):
    """A cause that fits several orders."""

    cause: _Cause
    orders: set[int]
    plausibility: int = 0  # decides between offers that fit equally many

    def strength(self) -> tuple[int, int]:
        return len(self.orders), self.plausibility


def _other_shop(order: _Order) -> _Cause | None:
    return None if order.gap() else _Cause("other_shop")


def _we_left_out(order: _Order) -> _Cause | None:
    return _left_out_by(order.ours, order.theirs)


def _they_left_out(order: _Order) -> _Cause | None:
    cause = _left_out_by(order.theirs, order.ours)
    return _Cause("their_left_out", cause.name) if cause else None


def _on_one_side(order: _Order) -> _Cause | None:
    alone = (half for half, other in order.both_ways() if not other.rows)
    return next((_Cause(f"only_{half.side.name}") for half in alone), None)


def _repeated(order: _Order) -> _Cause | None:
    def once_each(half: _Half) -> int:
        return _sum_entries({entry.content(): entry for entry in half.counted}.values())

    closes = any(once_each(half) == other.cents for half, other in order.both_ways())
    return _Cause("repeated") if closes else None


def _refund(order: _Order) -> _Cause | None:
    def without_refunds(half: _Half) -> int:
        return sum(max(entry.cents, 0) for entry in half.counted)

    closes = any(without_refunds(half) == other.cents for half, other in order.both_ways())
    return _Cause("refund") if closes else None


def _sign(order: _Order) -> _Cause | None:
    return _Cause("sign") if order.ours.cents == -order.theirs.cents else None


def _scale(order: _Order) -> _Cause | None:
    pairs = product(order.both_ways(), _SCALES)
    holds = any(half.cents == other.cents * factor for (half, other), factor in pairs)
    return _Cause("scale") if holds else None


def _rounding(order: _Order) -> _Cause | None:
    return _Cause("rounding") if abs(order.gap()) <= order.most_rows() else None


def _by_column(orders: list[_Order]) -> Iterator[_Offer]:
    fitting = defaultdict(set)
    for halves in ([order.ours for order in orders], [order.theirs for order in orders]):
        side = halves[0].side
        positions = [entry.position for half in halves for entry in half.counted]
        for name in side.unused_money_columns():
            numbers = side.as_money(_look_up_all(positions, side.column(name)))
            cents = iter(numbers.values)
            for order, half in zip(orders, halves, strict=True):
                if abs(sum(islice(cents, len(half.counted)))) == abs(order.gap()):
                    fitting[name].add(order.number)
    for name, fits in fitting.items():
        if len(fits) >= _MIN_ORDERS_FOR_COLUMN:
            yield _Offer(_Cause("column", name), fits)


def _by_rate(orders: list[_Order]) -> Iterator[_Offer]:
    for way, formula in enumerate(["ours = theirs", "theirs = ours"]):
        pairs = [[half.cents for half in order.both_ways()[way]] for order in orders]
        large = [(cents, base) for cents, base in pairs if abs(base) >= _MIN_CENTS_FOR_RATE]
        nearest = Counter((2000 * cents + base) // (2 * base) for cents, base in large)
        for per_mille, _ in nearest.most_common(3):
            fits = [
                (order, base)
                for order, (cents, base) in zip(orders, pairs, strict=True)
                if abs(1000 * cents - per_mille * base) <= 1000 * order.most_rows()
            ]
            if per_mille > 0 and _bear_witness_to_rate(fits):
                cause = _Cause("rate", f"{formula} × {_money(per_mille, 3)}")
                # Of two ways to say one rate, 1.100 is likelier than 0.909, and 1.250 than 0.800.
                plausibility = 2 * (per_mille % 10 == 0) + (per_mille >= 1000)
                yield _Offer(cause, {order.number for order, _ in fits}, plausibility)


def _bear_witness_to_rate(fits: list[tuple[_Order, int]]) -> bool:
    """Gaps of a few cents fit some small rate by chance, and so does one flat fee."""
    gaps = {
        base: abs(order.gap())
        for order, base in fits
        if abs(base) >= _MIN_CENTS_FOR_RATE and abs(order.gap()) >= 10 * order.most_rows()
    }
    return len(gaps) >= _MIN_AMOUNTS_FOR_RATE and len(set(gaps.values())) > 1


# An order gets the first cause that holds. These rules judge it alone.
_ORDER_RULES = (
    _other_shop,
    _we_left_out,
    _they_left_out,
    _on_one_side,
    _repeated,
    _refund,
    _sign,
    _scale,
    _rounding,
)
# These could fit one order by chance, so they offer causes with all the orders that each fits.
_PATTERN_RULES = (_by_column, _by_rate)
_UNEXPLAINED = _Cause("amount")


def _assign_causes(orders: list[_Order]) -> list[_Cause]:
    causes = {
        order.number: next(filter(None, (rule(order) for rule in _ORDER_RULES)), _UNEXPLAINED)
        for order in orders
    }
    for rule in _PATTERN_RULES:
        while left := [order for order in orders if causes[order.number] is _UNEXPLAINED]:
            best = max(rule(left), key=_Offer.strength, default=None)
            if best is None or 10 * len(best.orders) < len(left):
                break
            causes |= dict.fromkeys(best.orders, best.cause)
    return list(causes.values())


def _left_out_by(half: _Half, other: _Half) -> _Cause | None:
    """The fate of rows that this side has, but does not count."""
    shortfall = other.cents - half.cents
    for fate in range(_SUPERSEDED + 1, len(_FATES)):
        if _sum_entries(half.with_fate(fate)) == shortfall:
            return _Cause(_FATES[fate])
    if other.rows and shortfall in _changes_by_older_versions(half):
        return _Cause(_FATES[_SUPERSEDED])
    return _left_out_wholly(half, other)


def _left_out_wholly(half: _Half, other: _Half) -> _Cause | None:
    """The fate of an order of which no row counts, even if its amount would not close the gap."""
    current = [entry for entry in half.rows if entry.fate != _SUPERSEDED]
    if not current or any(entry.fate == _COUNTED for entry in current):
        return None
    main_row = max(current, key=lambda entry: (entry.fate != _REJECTED, abs(entry.cents)))
    detail = None if _sum_entries(current) == other.cents else _AMOUNT_DIFFERS
    if half.side.is_unreadable(main_row.position):
        detail = "the amount cannot be read"
    return _Cause(_FATES[main_row.fate], detail)


def _changes_by_older_versions(half: _Half) -> Iterator[int]:
    """What this side's money would change by, if superseded rows counted as well or instead."""
    superseded = half.with_fate(_SUPERSEDED)
    in_drops = {(entry.row["file"], entry.content()) for entry in half.rows}

    def is_mere_copy(entry: _Entry) -> bool:
        winners_file = entry.row["superseded_by"]["file"]
        return winners_file != entry.row["file"] and (winners_file, entry.content()) in in_drops

    versions = [entry for entry in superseded if not is_mere_copy(entry)]
    yield _sum_entries(versions)  # all of them as well
    if half.side.plan.params["duplicates"] != "last-drop":
        counted = {_place(entry.row): entry.cents for entry in half.counted}
        for entry in versions:  # one row instead of its winner
            yield entry.cents - counted.get(_place(entry.row["superseded_by"]), 0)
    for in_one_drop in _group_by(lambda entry: entry.row["file"], superseded).values():
        if not all(map(is_mere_copy, in_one_drop)) or half.side.plan.allows_line_items():
            yield _sum_entries(in_one_drop) - half.cents  # one drop's rows instead of all


# ---- Leads, which are hints and no part of the bridge --------------------------------------------

_MAX_LEADS = 5
_MIN_ORDERS_FOR_LEAD = 3
_MAX_LABELS = 50  # a column with more values holds no labels, so one of them alone says nothing


class _Grouping(NamedTuple):
    """A way to sort a side's rows into groups."""

    by: str
    column: str | None
    values: Sequence[str]  # of each row


def _groupings(side: _Side) -> Iterator[_Grouping]:
    yield _Grouping("drop", None, side.files())
    if side.has_shops:
        yield _Grouping("value", side.plan.roles["shop"], side.shops)
    calendar = _calendar_of(side.plan.params)
    date_column = _date_column(side, calendar)
    for name in side.column_names():
        cells = side.column(name)
        if name == date_column:
            days = _parse_days(cells[: side.starts[-1]], calendar).values + [0] * len(side.rejected)
            texts = {day: _day_text(day) if day else "" for day in set(days)}
            yield _Grouping("day", None, _look_up_all(days, texts))
        else:
            yield _Grouping("value", name, _clean_texts(cells))


def _date_column(side: _Side, calendar: _Calendar) -> str | None:
    """The one with that role or, failing that, the first that starts with a date."""
    wanted = _column_key(side.plan.params["columns"]["date"])
    first_drop = next((drop for drop in side.result.drops if drop.input["rows"]), None)
    candidates = first_drop.other_cells if first_drop else {}
    for name in sorted(candidates, key=lambda name: _column_key(name) != wanted):
        start = _unpack_cells(candidates[name][:100])[:1]
        is_number = "".join(start).isdigit() and _column_key(name) != wanted
        if start and not is_number and not _parse_days(start, calendar).faults:
            return name
    return None


def _leads_for_cause(
    side: _Side, with_cause: set[int], cause: str, shop: str | None
) -> list[_Lead]:
    """The groups nine in ten of whose orders are among these."""
    if len(with_cause) < _MIN_ORDERS_FOR_LEAD:
        return []
    is_counted = side.counted_mask(shop)
    indexes = [index for index in _indexes_of(with_cause, side.numbers) if is_counted[index]]
    leads = []
    for by, column, values in _groupings(side):
        groups = _group_by(values.__getitem__, indexes)
        sizes = {
            value: len(set(_look_up_all(rows, side.numbers))) for value, rows in groups.items()
        }
        counted_rows = compress(zip(values, side.numbers, strict=True), is_counted)
        for value, others in _nearly_pure_groups(sizes, counted_rows, with_cause).items():
            cents = sum(_look_up_all(groups[value], side.cents))
            lead = _lead(by, column, value, shop, len(groups[value]), cents)
            lead["cause"] = cause
            leads.append(lead | {"orders": sizes[value], "of_orders": sizes[value] + len(others)})
    return sorted(leads, key=lambda lead: -abs(lead["amount_cents"]))[:_MAX_LEADS]


def _nearly_pure_groups(
    sizes: dict[str, int], rows: Iterable[tuple[str, int]], with_cause: set[int]
) -> dict[str, set[int]]:
    """The other orders of each group that has few. `sizes` counts a group's orders of this kind."""
    others: dict[str, set[int]] = {
        value: set() for value, size in sizes.items() if size >= _MIN_ORDERS_FOR_LEAD
    }
    for value, number in rows:
        if value in others and number not in with_cause:
            others[value].add(number)
            if 9 * len(others[value]) > sizes[value]:
                del others[value]
        if not others:
            break
    return others


def _lead(
    by: str, column: str | None, value: str | None, shop: str | None, rows: int | None, cents: int
) -> _Lead:
    return _Lead(
        by=by, column=column, value=value, cause=None, shop=shop, rows=rows, amount_cents=cents
    )


def _differing_totals(report: _Reconciliation, ours: _Side) -> dict[str | None, tuple[int, int]]:
    """Our total and theirs, for each shop that differs and for the whole."""
    amounts = ours.amounts()
    totals: dict[str | None, tuple[int, int]] = {}
    if report["delta_cents"]:
        totals[report["shop"]] = report["ours_cents"], report["theirs_cents"]
    for change in report["shops"]:
        our_cents = amounts.get(change["shop"], 0)
        totals[change["shop"]] = our_cents, our_cents - change["delta_cents"]
    return totals


def _leads_from_totals(ours: _Side, totals: dict[str | None, tuple[int, int]]) -> list[_Lead]:
    if not totals:
        return []
    gaps = {shop: abs(our_cents - their_cents) for shop, (our_cents, their_cents) in totals.items()}
    fates = _look_up_all(ours.fates, _FATES)
    leads = _groups_that_equal(gaps, ours, _Grouping("fate", None, fates), ours.cents)
    ids = [_Grouping("order", None, [order_id.rpartition("\0")[2] for order_id in ours.ids()])]
    for grouping in chain(_groupings(ours), ids):
        leads += _groups_that_equal(gaps, ours, grouping, ours.cents)
    for name in ours.unused_money_columns():
        whole = _Grouping("column", name, [""] * len(ours.fates))
        leads += _groups_that_equal(gaps, ours, whole, ours.as_money(ours.column(name)).values)
    for shop, (our_cents, their_cents) in totals.items():
        for by, formula in _ratios_between(
            our_cents, their_cents, ours.counted_mask(shop).count(1)
        ):
            leads.append(_lead(by, None, formula, shop, None, our_cents - their_cents))
    places = {shop: place for place, shop in enumerate(totals)}
    return sorted(leads, key=lambda lead: places[lead["shop"]])


def _groups_that_equal(
    gaps: dict[str | None, int], side: _Side, grouping: _Grouping, cents: Sequence[int]
) -> list[_Lead]:
    """A group is the rows of one fate with one value, in one shop or in all."""
    sums: Counter[tuple[str | None, str, int]] = Counter()
    rows: Counter[tuple[str | None, str, int]] = Counter()
    for shop, value, fate, amount in zip(
        side.shops, grouping.values, side.fates, cents, strict=True
    ):
        for scope in (None, shop):
            if scope in gaps:
                sums[scope, value, fate] += amount
                rows[scope, value, fate] += 1
    holds_labels = grouping.by != "value" or len(set(grouping.values)) <= _MAX_LABELS
    leads = []
    for (scope, value, fate), total in sums.items():
        size = rows[scope, value, fate]
        is_telling = _is_telling(grouping.by, value, fate) and (holds_labels or size > 1)
        if abs(total) == gaps[scope] and is_telling:
            named = None if grouping.by == "column" else value
            lead = _lead(grouping.by, grouping.column, named, scope, size, total)
            leads.append(lead | {"fate": _FATES[fate]})
    by_scope = _group_by(itemgetter("shop"), leads)
    return [lead for group in by_scope.values() for lead in group[:_MAX_LEADS]]


def _is_telling(by: str, value: str, fate: int) -> bool:
    if by in ("fate", "column"):
        return (fate == _COUNTED) == (by == "column")
    return bool(value) or (by == "value" and fate != _REJECTED)


def _ratios_between(our_cents: int, their_cents: int, rows: int) -> Iterator[tuple[str, str]]:
    """A scale, or else a whole percent, that leads from one total to the other."""
    from math import isqrt

    if our_cents * their_cents <= 0:
        return
    ways = [("ours = theirs", our_cents, their_cents), ("theirs = ours", their_cents, our_cents)]
    for formula, cents, base in sorted(ways, key=lambda way: -abs(way[1])):
        if cents in [base * factor for factor in _SCALES]:
            yield "scale", f"{formula} × {cents // base:,}"
            return
        percent = (200 * cents + base) // (2 * base)
        # Rounding each row moves a total, but the leeway must stay far below one percent.
        leeway = min(rows, max(isqrt(rows), abs(base) // 400_000), abs(base) // 80_000)
        if percent not in (0, 100) and abs(100 * cents - percent * base) <= 50 + 100 * leeway:
            yield "rate", f"{formula} × {_money(percent, 2)}"
            return


# ==== 10. Explanations ============================================================================

# ---- From a number to its rows -------------------------------------------------------------------


class _DropShare(TypedDict):
    """What one drop adds to the traced number."""

    name: str
    sha256: str
    rows: int
    amount_cents: int
    ledger: NotRequired[dict[str, _Sum]]
    kept_at: NotRequired[str]  # when it was first kept, if it was read from a kept run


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
    events: NotRequired[list[dict[str, Any]]]


def _trace_rows(stored: _StoredRun, question: _Question) -> _TraceReport:
    result, findings = _rebuild_as_recorded(stored, question.drops)
    _check_shop_exists(question.shop, result.all_shops)
    rows_by_drop = [_rows_to_show(drop, question) for drop in result.drops]
    shops = [totals for name, totals in result.shops.items() if question.shop in (None, name)]
    report = _TraceReport(
        ok=True,
        findings=findings,
        run_id=stored.manifest["run_id"],
        created_at=stored.manifest["created_at"],
        code_sha256=stored.manifest["code_sha256"],
        params=stored.params,
        shop=question.shop,
        totals=_add_up(_Totals, shops),
        inputs=list(map(_share_of_drop, result.inputs(), rows_by_drop)),
        rows=list(chain(*rows_by_drop)),
    )
    if question.order is not None:
        _check_order_exists(question.order, report["rows"], result)
        report["order_id"] = question.order
        report["totals"] = _totals_of_order(report["rows"])
    elif question.shop is None:
        report["ledger"] = result.ledger()
        for share in report["inputs"]:
            share["ledger"] = result.ledgers[share["name"]]
            share["rows"] = share["ledger"]["counted"]["rows"]
            share["amount_cents"] = share["ledger"]["counted"]["amount_cents"]
    kept_times = stored.manifest["context"].get("kept_at", {})
    for share in report["inputs"]:
        if share["name"] in kept_times:
            share["kept_at"] = kept_times[share["name"]]
    if question.openlineage:
        report["events"] = _openlineage_events(stored, result)
    return report


def _share_of_drop(entry: _Input, rows: list[_Row]) -> _DropShare:
    counted = [row["amount_cents"] for row in rows if row["fate"] == "counted"]
    return _DropShare(
        name=entry["name"], sha256=entry["sha256"], rows=len(counted), amount_cents=sum(counted)
    )


def _totals_of_order(rows: list[_Row]) -> _Totals:
    counted = [row for row in rows if row["fate"] == "counted"]
    return _Totals(
        orders=len({row["shop"] for row in counted}),
        qty=sum(row["qty"] or 0 for row in counted),
        amount_cents=sum(row["amount_cents"] for row in counted),
    )


def _check_order_exists(order_id: str, rows: list[_Row], result: _Result) -> None:
    if not rows:
        ids = (other for drop in result.drops if drop.rows for other in drop.rows.ids.unpack())
        alike = _distinct(other for other in ids if _fold_id(other) == _fold_id(order_id))
        hint = f"; nearest: {_quote_list(alike)}" if alike and order_id not in alike else ""
        raise _data_error("unknown_order", f"no row has the order {_quote(order_id)}{hint}")


def _rows_to_show(drop: _Drop, question: _Question) -> list[_Row]:
    """An order's or a shop's rows or, for neither, only the rejected ones."""
    rows = [rejected.row for rejected in drop.rejected]
    if drop.rows and question.order is not None:
        rows += map(drop.rows.row, _indexes_of({question.order}, drop.rows.ids.unpack()))
    elif drop.rows and question.shop is not None:
        rows += map(drop.rows.row, drop.rows.shops.indexes_of(question.shop))
    rows = [row for row in rows if question.shop in (None, row["shop"])]
    rows = [row for row in rows if question.order in (None, row["order_id"])]
    return sorted(rows, key=itemgetter("line"))


def _check_shop_exists(shop: str | None, shops: set[str]) -> None:
    if shop is not None and shop not in shops:
        nearest = _quote_list(_most_alike_first(shop, shops)[:3]) or "none"
        raise _data_error("unknown_shop", f"there is no shop {_quote(shop)}; nearest: {nearest}")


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


class _Walk(NamedTuple):
    """The builds on the way from an old run to a new one. Each changes one thing."""

    old_run: _Result  # the old drops and options, under today's code
    new_drops: _Result  # the new drops, still under the old options
    new_run: _Result


def _explain_difference(old: _StoredRun, new: _StoredRun, question: _Question) -> _Difference:
    """Since one thing changes at a time, the causes add up to the whole."""
    shop = question.shop
    drops = question.drops
    if old.params["decimals"] != new.params["decimals"]:
        raise _incomparable(old, new, "their money is in different units", [])
    old_sources, findings = _recorded_sources(old, drops if _moved_along(old, new) else None)
    new_sources, new_findings = _recorded_sources(new, drops)
    findings += [finding for finding in new_findings if finding not in findings]

    walk = _walk_between(old, old_sources, new, new_sources)
    old_amounts = _recorded_amounts(old, walk.old_run)
    new_amounts = _recorded_amounts(new, walk.new_run)
    if old_amounts is None or new_amounts is None:
        cause = "an output changed while this command was reading it; try again"
        raise _data_error("output_edited", cause)
    _check_shop_exists(shop, set(chain(old_amounts, new_amounts, *(s.all_shops for s in walk))))

    stages = [old_amounts, *(stage.amounts() for stage in walk), new_amounts]
    totals = [_money_of(shop, amounts) for amounts in stages]
    old_code, inputs, params, new_code = (after - before for before, after in pairwise(totals))
    shops = _shop_changes(old_amounts, new_amounts)
    return _Difference(
        ok=True,
        findings=findings,
        shop=shop,
        old=_compared_run(old, totals[0]),
        new=_compared_run(new, totals[-1]),
        delta_cents=totals[-1] - totals[0],
        causes={"code": old_code + new_code, "inputs": inputs, "params": params},
        shops=[change for change in shops if shop in (None, change["shop"])],
        orders=_order_changes(walk.old_run, walk.new_drops, shop),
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
) -> _Walk:
    old_plan = _make_plan(old.params)
    old_run = _build(old_sources, old_plan)
    _raise_if_stopped(old_run.findings)

    new_drops = old_run if new_sources == old_sources else _build(new_sources, old_plan)
    if _stops(new_drops.findings):
        why = "the new drops cannot be read under the old options"
        raise _incomparable(old, new, why, _stops(new_drops.findings))

    new_run = new_drops if new.params == old.params else _build(new_sources, _make_plan(new.params))
    _raise_if_stopped(new_run.findings)
    return _Walk(old_run, new_drops, new_run)


def _incomparable(
    old: _StoredRun, new: _StoredRun, why: str, findings: list[Finding]
) -> LineageError:
    changes = _describe_option_changes(old.params, new.params)
    cause = f"these runs cannot be compared: {why} ({changes})"
    return LineageError([*findings, _finding("incomparable", "stop", cause)], exit_code=2)


def _order_changes(before: _Result, after: _Result, shop: str | None) -> list[_OrderChange]:
    """The orders whose counted money differs in some shop, largest difference first."""
    hashes = _id_hashes_in_changed_drops(before, after)

    def suspect_orders(result: _Result) -> dict[str, list[_Row]]:
        rows = result.pick_rows(lambda rows: _indexes_of(hashes, rows.id_hashes))
        return _group_by(itemgetter("order_id"), rows)

    old_orders = suspect_orders(before)
    new_orders = suspect_orders(after)
    changes = []
    for order_id in old_orders.keys() | new_orders.keys():
        old_rows = old_orders.get(order_id, [])
        new_rows = new_orders.get(order_id, [])
        old_money = _counted_by_shop(old_rows, shop)
        new_money = _counted_by_shop(new_rows, shop)
        if old_money != new_money:
            delta = sum(new_money.values()) - sum(old_money.values())
            changes.append(
                _OrderChange(order_id=order_id, delta_cents=delta, before=old_rows, after=new_rows)
            )
    return sorted(changes, key=lambda order: (-abs(order["delta_cents"]), order["order_id"]))


def _id_hashes_in_changed_drops(before: _Result, after: _Result) -> set[int]:
    """An order that is only in drops that both runs share, in the same order, cannot differ."""

    def identify(drop: _Drop) -> tuple[str | None, str]:
        names_matter = before.plan.fills_with(*_NAMING_WORDS)
        return drop.source.sha256, drop.source.name if names_matter else ""

    old = list(map(identify, before.drops))
    new = list(map(identify, after.drops))
    shared = set(old) & set(new)
    if [drop for drop in old if drop in shared] != [drop for drop in new if drop in shared]:
        shared = set()
    hashes: set[int] = set()
    for drop in before.drops + after.drops:
        if drop.rows and identify(drop) not in shared:
            hashes.update(drop.rows.id_hashes)
    return hashes


def _counted_by_shop(rows: Iterable[_Row], shop: str | None) -> dict[str, int]:
    """The counted money of each shop that has any. A `shop` leaves out the others."""
    money: Counter[str] = Counter()
    for row in rows:
        if row["fate"] == "counted" and shop in (None, row["shop"]):
            money[row["shop"] or ""] += row["amount_cents"]
    return {name: cents for name, cents in money.items() if cents}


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
    manifest = stored.manifest
    inputs = [
        _dataset(_resolve_name(stored.source_folder(), entry["name"]), entry, "input")
        for entry in result.inputs()
    ]
    input_fields = partial(_input_fields, list(zip(inputs, result.drops, strict=True)))
    outputs = [_output_dataset(stored, result, input_fields)]
    if "conformed" in manifest:
        outputs.append(_conformed_dataset(stored, input_fields))
    event = {
        "eventTime": manifest["created_at"],
        "producer": _PRODUCER,
        "schemaURL": "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent",
        "run": _openlineage_run(stored),
        "job": {"namespace": "lineage.py", "name": manifest["output"]["name"]},
        "inputs": inputs,
        "outputs": outputs,
    }
    return [{"eventType": state, **event} for state in ("START", "COMPLETE")]


def _openlineage_run(stored: _StoredRun) -> dict[str, Any]:
    import uuid

    manifest = stored.manifest
    settings = {"run_id": manifest["run_id"], "code_sha256": manifest["code_sha256"]}
    parameters = [
        {"key": key, "value": value if isinstance(value, str) else _json_text(value)}
        for key, value in {**settings, **stored.params}.items()
    ]
    name = f"urn:lineage-py:run:{manifest['run_id']}:{manifest['created_at']}"
    return {
        "runId": str(uuid.uuid5(uuid.NAMESPACE_URL, name)),
        "facets": _facet("executionParameters", parameters=parameters),
    }


def _output_dataset(
    stored: _StoredRun, result: _Result, input_fields: Callable[[list[_Edge]], Any]
) -> dict[str, Any]:
    entry = _describe_output("", result.output, len(result.shops))
    dataset = _dataset(stored.output_path, entry, "output")
    schema = [
        {"name": name, "type": "string" if name == "shop" else "integer"}
        for name in _OUTPUT_COLUMNS
    ]
    edges = _group_by(lambda edge: edge.output, result.plan.edges)
    fields = {name: {"inputFields": input_fields(edges.get(name, []))} for name in _OUTPUT_COLUMNS}
    filters = input_fields(edges.get(_EVERY_ROW, []))
    dataset["facets"] |= _facet("schema", fields=schema)
    dataset["facets"] |= _facet("columnLineage", fields=fields, dataset=filters)
    return dataset


def _conformed_dataset(
    stored: _StoredRun, input_fields: Callable[[list[_Edge]], Any]
) -> dict[str, Any]:
    entry = stored.manifest["conformed"]
    dataset = _dataset(stored.path_of(entry["name"]), entry, "output")
    schema = [_schema_field(field) for field in _contract_fields(stored.params["contract"])]
    names = [field["name"] for field in schema]
    fields = {
        name: {"inputFields": input_fields([_Edge(name, name, "TRANSFORMATION")])} for name in names
    }
    dataset["facets"] |= _facet("schema", fields=schema)
    dataset["facets"] |= _facet("columnLineage", fields=fields)
    return dataset


def _schema_field(field: _Field) -> dict[str, Any]:
    parts = [_schema_field(part) for part in field.get("fields", [])]
    return {
        "name": field["name"],
        "type": _field_type(field).removesuffix("_ntz"),
        **({"fields": parts} if parts else {}),
    }


def _input_fields(
    inputs: list[tuple[dict[str, Any], _Drop]], edges: list[_Edge]
) -> list[dict[str, Any]]:
    """Each drop's columns at the start of these edges, under the names that the drop gives them."""
    ways = defaultdict(list)
    for edge in edges:
        is_direct = edge.how in ("IDENTITY", "TRANSFORMATION", "AGGREGATION")
        ways[edge.input].append(
            {"type": "DIRECT" if is_direct else "INDIRECT", "subtype": edge.how}
        )
    return [
        {
            "namespace": dataset["namespace"],
            "name": dataset["name"],
            "field": name_in_file,
            "transformations": ways[name],
        }
        for dataset, drop in inputs
        for name in sorted(ways)
        for name_in_file in drop.names_in_file[name]
    ]


def _dataset(path: str, entry: _Output, side: Literal["input", "output"]) -> dict[str, Any]:
    statistics = {"rowCount": entry["rows"], "size": entry["bytes"], "fileCount": 1}
    return {
        "namespace": "file",
        "name": _path_to_text(os.path.abspath(path)).replace(os.sep, "/"),
        "facets": _facet("version", datasetVersion=entry["sha256"]),
        f"{side}Facets": _facet(f"{side}Statistics", **statistics),
    }


def _facet(key: str, **content: Any) -> dict[str, Any]:
    version, schema = _FACET_SCHEMAS[key]
    url = f"https://openlineage.io/spec/facets/{version}/{schema}.json#/$defs/{schema}"
    return {key: {"_producer": _PRODUCER, "_schemaURL": url, **content}}


# ==== 11. Experiments =============================================================================


class _Sample(NamedTuple):
    """Evenly spaced rows of all drops, in run order, as they are after the fills."""

    columns: dict[str, list[str]]  # by name
    drops: list[slice]  # the rows of each
    rows: int
    total_rows: int


class _Outcome(NamedTuple):
    """What the real parsing and aggregation make of a sample."""

    fates: bytearray
    outputs: dict[str, list[Any]]  # each output column, sorted, since rows may change places


class _Effect(TypedDict):
    input: str
    output: str
    experiment: str


class _Effects(NamedTuple):
    evidence: list[_Effect]
    moves: dict[str, list[str]]  # every output column that an input moves, through filters too


class _Bench:
    """Runs the real parsing and aggregation on a sample, with one column replaced."""

    def __init__(self, sample: _Sample, plan: _Plan) -> None:
        self.sample = sample
        self.plan = plan
        self.names = {_column_key(name): name for name in sample.columns}
        self.columns_read: set[str] = set()

    def outcome(self, replaced: dict[str, list[str]]) -> _Outcome | None:
        """None if a row is bad."""
        drops = []
        for span in self.sample.drops:
            try:
                table = self._table(span, replaced)
                values = _parse_values(table, self.plan)
                if any(values.faults.values()):
                    return None
                drops.append(_pack_rows(table, values, self.plan))
            except (ValueError, ArithmeticError):  # how an edited rule may refuse a cell
                return None
        tally = _Tally(self.plan)
        tally.expect(self.sample.rows)
        for rows in drops[:: tally.direction]:
            tally.add(rows)
        shops: list[dict[str, Any]] = [
            {"shop": shop, **totals} for shop, totals in tally.counted_shops().items()
        ]
        outputs = {output: sorted(shop[output] for shop in shops) for output in _OUTPUT_COLUMNS}
        return _Outcome(bytearray().join(rows.fates for rows in drops), outputs)

    def _table(self, span: slice, replaced: dict[str, list[str]]) -> _Table:
        def cells(key: str) -> list[str]:
            name = self.names[key]
            self.columns_read.add(name)
            return replaced.get(name, self.sample.columns[name])[span]

        lines = range(span.start, span.stop)
        return _Table(f"sample {span.start}", self.names, cells, lines, {}, [], {})


class _ProbeReport(_Report):
    rows: int
    total_rows: int
    measured: dict[str, list[str]]
    row_filters: list[str]
    moves: dict[str, list[str]]
    evidence: list[_Effect]
    unused: list[str]
    undeclared: list[list[str]]
    unconfirmed: list[list[str]]
    contract: NotRequired[str]


def _probe_subject(
    paths: list[str], drops: _Path | None, options: dict[str, Any]
) -> tuple[list[_Source], _Plan, list[Finding]]:
    """What to probe: a run as it was recorded, or drops under the given options."""
    if len(paths) == 1 and _names_a_run(paths[0]):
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
    batch = _find_drops(paths, settings, command="probe")
    return batch.sources, _make_plan(settings.params), batch.findings


def _draw_sample(result: _Result, most_rows: int) -> _Sample:
    needed = result.plan.needed
    total = sum(len(drop.rows.lines) for drop in result.drops if drop.rows)
    size = min(most_rows or total, total)
    picks = [step * total // size for step in range(size)]
    names = {_column_key(name): name for name in reversed(needed)}
    columns: dict[str, list[str]] = {}
    spans = []
    start = 0
    for table in _reread_tables(result):
        end = start + len(table.lines)
        first, last = bisect_left(picks, start), bisect_left(picks, end)
        for name in table.names_other_than(needed):
            names.setdefault(_column_key(name), name)
        for name in names.values():
            if name not in columns:
                columns[name] = [_ABSENT] * size
            cells = table.column(name)
            columns[name][first:last] = [cells[pick - start] for pick in picks[first:last]]
        spans += [slice(first, last)] * (first < last)
        start = end
    return _Sample(dict(sorted(columns.items())), spans, size, total)


def _run_experiments(sample: _Sample, plan: _Plan) -> _Effects:
    """Disturb each column in turn, knowing nothing of its role."""
    bench = _Bench(sample, plan)
    baseline = bench.outcome({})
    effects = _Effects([], {name: [] for name in sample.columns})
    if baseline is None:
        return effects
    names = sorted(bench.columns_read)  # a column that the code never asked for can move nothing
    for number, name in enumerate(names, 1):
        _SHOW_PROGRESS.get()(f"probing column {number:,} of {len(names):,}")
        first_experiments: dict[str, str] = {}
        moved = set()
        for experiment, outcome in _experiment_on(name, bench, baseline):
            changed = _outputs_changed(baseline, outcome)
            moved.update(changed)
            for output in [_EVERY_ROW] if _crosses_filter(baseline, outcome) else changed:
                first_experiments.setdefault(output, experiment)
        for output, experiment in sorted(first_experiments.items()):
            effects.evidence.append(_Effect(input=name, output=output, experiment=experiment))
        effects.moves[name] = [output for output in _OUTPUT_COLUMNS if output in moved]
    return effects


def _experiment_on(name: str, bench: _Bench, baseline: _Outcome) -> Iterator[tuple[str, _Outcome]]:
    cells = bench.sample.columns[name]
    for experiment, disturbed in _disturbances(cells, baseline, bench.plan):
        outcome = bench.outcome({name: disturbed}) if disturbed != cells else None
        if outcome is None:
            continue
        yield experiment, outcome
        if _crosses_filter(baseline, outcome):
            # That moves every output, which hides what else the column feeds.
            rows = zip(baseline.fates, disturbed, cells, strict=True)
            in_counted_rows = [new if fate == _COUNTED else old for fate, new, old in rows]
            outcome = bench.outcome({name: in_counted_rows})
            if outcome:
                yield f"{experiment}, in the counted rows", outcome


def _crosses_filter(before: _Outcome, after: _Outcome) -> bool:
    changes = set(zip(before.fates, after.fates, strict=True))
    return any(change.count(_COUNTED) == 1 and _SUPERSEDED not in change for change in changes)


def _outputs_changed(before: _Outcome, after: _Outcome) -> list[str]:
    return [name for name in _OUTPUT_COLUMNS if after.outputs[name] != before.outputs[name]]


def _disturbances(
    cells: list[str], baseline: _Outcome, plan: _Plan
) -> Iterator[tuple[str, list[str]]]:
    if not cells:
        return
    counted = list(_indexes_of({_COUNTED}, baseline.fates))
    shifted = list(cells)
    for index, next_index in pairwise(counted + counted[:1]):
        shifted[index] = cells[next_index]
    yield "shift the counted rows' values", shifted
    yield "make all equal", [cells[counted[0] if counted else 0]] * len(cells)
    yield "make all distinct", [f"{number}000000000" for number in range(1, len(cells) + 1)]
    yield "push numbers far down", ["-1000000000000"] * len(cells)
    for cell in sorted({cell for row_filter in plan.filters for cell in row_filter.trial_cells}):
        yield f"write in {_quote(cell)}", [cell] * len(cells)


def _compare_with_declared(
    effects: _Effects, sample: _Sample, plan: _Plan, findings: list[Finding]
) -> _ProbeReport:
    names = {_column_key(name): name for name in sample.columns}
    declared = {(names[_column_key(edge.input)], edge.output) for edge in plan.edges}
    measured = {(effect["input"], effect["output"]) for effect in effects.evidence}
    return _ProbeReport(
        ok=measured <= declared,
        findings=[*findings, *_find_disagreements(measured, declared)],
        rows=sample.rows,
        total_rows=sample.total_rows,
        measured={output: _inputs_feeding(measured, output) for output in _OUTPUT_COLUMNS},
        row_filters=_inputs_feeding(measured, _EVERY_ROW),
        moves=effects.moves,
        evidence=effects.evidence,
        unused=sorted(sample.columns.keys() - {name for name, _ in measured}),
        undeclared=sorted(map(list, measured - declared)),
        unconfirmed=sorted(map(list, declared - measured)),
    )


def _find_disagreements(
    measured: set[tuple[str, str]], declared: set[tuple[str, str]]
) -> Iterator[Finding]:
    def claim(name: str, output: str) -> str:
        effect = "decides which rows count" if output == _EVERY_ROW else f"feeds {output}"
        return f"{_quote(name)} {effect}"

    for name, output in sorted(measured - declared):
        cause = f"{claim(name, output)}, but the code does not declare that"
        yield _finding("undeclared", "stop", cause, column=name)
    unconfirmed = [claim(name, output) for name, output in sorted(declared - measured)]
    if unconfirmed:
        cause = f"these rows could not show all that the code declares: {', '.join(unconfirmed)}"
        yield _finding("unconfirmed", "note", cause)


# ---- A contract drafted from drops ---------------------------------------------------------------

_MIN_ROWS_FOR_RULES = 20
_MAX_ALLOWED_VALUES = 20
_MIN_ROWS_PER_ALLOWED_VALUE = 5
_MEDIAN_LEEWAY = 5  # room for an ordinary day, and not for a hundredfold one
_ROW_COUNT_LEEWAY = 10


class _Survey(NamedTuple):
    """What the drops hold."""

    row_counts: list[int]  # of each drop
    medians: list[Any]  # of each drop's amounts
    labels: dict[str, set[Any]]  # the values of each column that --exclude or --only names


def _draft_contract(result: _Result, probed: _ProbeReport) -> tuple[str, list[Finding]]:
    """A contract that these drops pass, as TOML, and a note of the rules that they cannot give."""
    plan = result.plan
    fields = {effect["input"]: _draft_field(effect["input"], plan) for effect in probed["evidence"]}
    survey = _survey_drops(result, fields)
    rows = sum(survey.row_counts)

    for name, labels in survey.labels.items():
        _draft_label_rules(fields[name], labels, rows, plan)
    left_out = _why_no_median(survey)
    if not left_out:
        ends = (min(survey.medians) / _MEDIAN_LEEWAY, max(survey.medians) * _MEDIAN_LEEWAY)
        fields[plan.roles["amount"]]["median"] = [f"{float(end):.3g}" for end in ends]

    notes = [_finding("rule_left_out", "note", f"The draft {left_out}.")] if left_out else []
    lines = [f"# Drafted from {_plural(rows, 'row')}. Review it, and add an owner."]
    lines += [f"# {note['message']}" for note in notes]
    lines.append(_toml_line("known_columns", probed["unused"]))
    for field in fields.values():
        lines += _toml_table("[[required_columns]]", field)
    if rows >= _MIN_ROWS_FOR_RULES:
        fewest = min(survey.row_counts) // _ROW_COUNT_LEEWAY
        most = max(survey.row_counts) * _ROW_COUNT_LEEWAY
        lines += _toml_table("[row_count]", {"daily_min": fewest, "daily_max": most})
    if not left_out and _has_unusual_shop(result, fields[plan.roles["amount"]]):
        lines += _toml_table("[on_change]", {"shop_unit": "pass"})
    return "".join(f"{line}\n" for line in lines), notes


def _draft_field(name: str, plan: _Plan) -> _Field:
    types = {plan.roles.get("qty"): "integer"} | dict.fromkeys(plan.terms, "decimal")
    keys = plan.aliases.get(_column_key(name), [])
    blank_is_zero = name in plan.terms and len(plan.terms) > 1
    return _Field(
        name=name,
        type=types.get(name, "string"),
        nullable=blank_is_zero or name not in plan.roles.values(),
        aliases=[key for key in keys[1:] if key.lstrip("_") != keys[0].lstrip("_")],
    )


def _has_unusual_shop(result: _Result, field: _Field) -> bool:
    for table in _reread_tables(result):
        amounts, _ = _cast_column(table, field["name"], field, result.plan)
        if any(_check_shop_medians(table, amounts, field, result.plan)):
            return True
    return False


def _survey_drops(result: _Result, fields: dict[str, _Field]) -> _Survey:
    plan = result.plan
    amount = plan.roles["amount"]
    matched = {row_filter.column for row_filter in plan.filters if row_filter.named_cells}
    labelled = matched & fields.keys() - {*plan.roles.values(), *plan.terms}
    survey = _Survey([], [], {name: set() for name in labelled})
    for table in _reread_tables(result):
        survey.row_counts.append(len(table.lines))
        for name, labels in survey.labels.items():
            values, _ = _cast_column(table, name, fields[name], plan)
            labels.update(values)
        if amount in fields:
            amounts, _ = _cast_column(table, amount, fields[amount], plan)
            present = [value for value in amounts if value is not None]
            survey.medians.extend([_exact_median(present)] if present else [])
    return survey


def _draft_label_rules(field: _Field, values: set[Any], rows: int, plan: _Plan) -> None:
    has_enough_rows = rows >= _MIN_ROWS_FOR_RULES
    field["nullable"] = None in values or not has_enough_rows
    labels = values - {None}
    most_labels = min(rows // _MIN_ROWS_PER_ALLOWED_VALUE, _MAX_ALLOWED_VALUES)
    if has_enough_rows and 0 < len(labels) <= most_labels:
        field["allowed"] = sorted(labels.union(plan.params["exclude"].get(field["name"], [])))


def _why_no_median(survey: _Survey) -> str | None:
    rows = sum(survey.row_counts)
    if rows < _MIN_ROWS_FOR_RULES:
        return (
            "has no median, allowed or row_count rule: "
            f"too few rows ({rows}, where they need {_MIN_ROWS_FOR_RULES})"
        )
    if survey.medians and 0 < _MEDIAN_LEEWAY * max(survey.medians) < 99 * min(survey.medians):
        return None
    return (
        "has no median, so a change of unit would pass: "
        "the drops' medians are not positive, or too far apart"
    )


def _toml_table(heading: str, content: Mapping[str, Any]) -> list[str]:
    return ["", heading, *(_toml_line(key, value) for key, value in content.items() if value != [])]


def _toml_line(key: str, value: Any) -> str:
    if key == "median":
        low, high = map(float, value)
        return f"{key} = [{low:.12g}, {high:.12g}]"
    chars = (char if char.isprintable() else f"\\U{ord(char):08x}" for char in _json_text(value))
    return f"{key} = {''.join(chars)}"


# ==== 12. Evidence ================================================================================

# ---- Finding a stored run's drops again ----------------------------------------------------------


class _Whereabouts(NamedTuple):
    """What has become of a recorded drop."""

    input: _Input
    status: Literal["ok", "modified", "renamed", "missing"]
    today: _Source | None  # the file that stands for it now
    recorded: _Source | None  # a file that holds the recorded bytes

    def is_intact(self) -> bool:
        return self.status in ("ok", "renamed")


class _Evidence(NamedTuple):
    folder: str
    drops: list[_Whereabouts]

    def todays_sources(self) -> list[_Source]:
        return [drop.today for drop in self.drops if drop.today]

    def recorded_sources(self) -> list[_Source]:
        return [drop.recorded for drop in self.drops if drop.recorded]

    def is_complete(self) -> bool:
        return all(drop.recorded for drop in self.drops)


def _gather_evidence(stored: _StoredRun, drops: _Path | None) -> _Evidence:
    """Hash what stands in each recorded drop's place, and seek the bytes that are not there."""
    if drops is not None and not os.path.isdir(drops):
        cause = "is no folder; --drops names the folder where the drops are now"
        raise _usage_error(cause, os.fspath(drops))
    folder = stored.source_folder() if drops is None else os.fspath(drops)
    finder = _DropFinder(stored, folder)
    inputs = stored.manifest["inputs"]
    found = []
    for number, entry in enumerate(inputs, 1):
        _SHOW_PROGRESS.get()(f"hashing drop {number:,} of {len(inputs):,}")
        found.append(finder.locate(entry))
    return _Evidence(folder, found)


class _DropFinder:
    def __init__(self, stored: _StoredRun, folder: str) -> None:
        self.folder = folder
        inputs = stored.manifest["inputs"]
        self.places = {os.path.normpath(_resolve_name(folder, entry["name"])) for entry in inputs}
        self.neighbours: dict[str, _FilesByHash] = {}  # by folder
        self.archive = _FilesByHash(self._others_among(_files_outside_kept_runs(folder)))
        kept = stored.kept_folder()
        self.kept = _FilesByHash(_files_below(os.path.join(kept, "drops")) if kept else [])

    def locate(self, entry: _Input) -> _Whereabouts:
        name = entry["name"]
        path = _resolve_name(self.folder, name)
        if os.path.isfile(path):
            today = _Source(name, path, _hash_file(path)["sha256"])
            if today.sha256 == entry["sha256"]:
                return _Whereabouts(entry, "ok", today, today)
            copy = self.kept.find(entry) or self.archive.find(entry)
            return _Whereabouts(entry, "modified", today, copy)
        renamed = self._files_beside(path).take(entry) or self.archive.take(entry)
        if renamed:
            return _Whereabouts(entry, "renamed", renamed, renamed)
        return _Whereabouts(entry, "missing", None, self.kept.find(entry))

    def _files_beside(self, path: str) -> _FilesByHash:
        folder = os.path.dirname(path)
        if _is_same_path(folder, self.folder):
            return self.archive  # which starts with them
        if folder not in self.neighbours:
            self.neighbours[folder] = _FilesByHash(self._others_among(_files_in(folder)))
        return self.neighbours[folder]

    def _others_among(self, paths: Iterable[str]) -> Iterator[str]:
        return (path for path in paths if path not in self.places)


def _files_outside_kept_runs(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder or "."):
        folders[:] = sorted(
            name for name in folders if not _is_kept_run(os.path.join(parent, name))
        )
        yield from (os.path.normpath(os.path.join(parent, name)) for name in sorted(names))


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
    return evidence.recorded_sources(), findings


def _rebuild_as_recorded(
    stored: _StoredRun, drops: _Path | None, keeps_cells: bool = False
) -> tuple[_Result, list[Finding]]:
    """The result behind a stored output. Raises unless it gives that very output."""
    sources, findings = _recorded_sources(stored, drops)
    result = _build(sources, stored.plan()._replace(keeps_cells=keeps_cells))
    _raise_if_stopped(result.findings)
    if not stored.wrote(result.output):
        cause = (
            "this code's sums of the recorded drops differ from the output; "
            "`verify` shows by how much"
        )
        findings.append(_finding("rebuild_differs", "stop", cause, stored.output_path))
        raise LineageError(findings)
    return result, findings


def _rebuild(stored: _StoredRun, evidence: _Evidence) -> _Result:
    """From the recorded bytes if all of them can be had, and otherwise from today's."""
    sources = evidence.recorded_sources() if evidence.is_complete() else evidence.todays_sources()
    return _build(sources, stored.plan(), "conform" if "conformed" in stored.manifest else "check")


# ---- How far the money has moved since a run -----------------------------------------------------


class _ShopChange(TypedDict):
    shop: str
    delta_cents: int


class _Drift(NamedTuple):
    """Today's drops minus the record."""

    by_drop: dict[str, int | None]  # None for a drop that can no longer be read
    by_shop: list[_ShopChange]
    by_fate: dict[str, int]  # where the money is not counted
    new_errors: list[Finding]  # in today's drops, and not in the rebuild


def _measure_drift(stored: _StoredRun, evidence: _Evidence, rebuilt: _Result) -> _Drift:
    today = rebuilt
    have_changed = not all(drop.is_intact() for drop in evidence.drops)
    rebuilt_from_kept = have_changed and evidence.is_complete()
    if rebuilt_from_kept or _stops(rebuilt.findings):
        # Without the contract, so that a drop that now breaks it still shows how its money moved.
        today = _build(evidence.todays_sources(), rebuilt.plan, "sum")
    errors = _stops(today.findings)
    unreadable = {finding["file"] for finding in errors}
    amounts = {entry["name"]: entry["amount_cents"] for entry in today.inputs()}
    by_drop: dict[str, int | None] = {}
    for drop in evidence.drops:
        name = drop.input["name"]
        if drop.is_intact():
            by_drop[name] = 0
        elif name in unreadable:
            by_drop[name] = None
        else:
            by_drop[name] = amounts.get(name, 0) - drop.input["amount_cents"]
    before = _recorded_amounts(stored, rebuilt)
    by_shop = [] if before is None or errors else _shop_changes(before, today.amounts())
    by_fate = _uncounted_changes(stored, today) if have_changed and not errors else {}
    known = {finding["message"] for finding in rebuilt.findings}
    new_errors = [error for error in errors if error["message"] not in known]
    return _Drift(by_drop, by_shop, by_fate, new_errors)


def _uncounted_changes(stored: _StoredRun, today: _Result) -> dict[str, int]:
    changes = {}
    for fate, total in today.ledger().items():
        recorded = stored.manifest["ledger"].get(fate, _add_up(_Sum, []))
        if fate != "counted" and total["amount_cents"] != recorded["amount_cents"]:
            changes[fate] = total["amount_cents"] - recorded["amount_cents"]
    return changes


def _recorded_amounts(stored: _StoredRun, rebuilt: _Result) -> dict[str, int] | None:
    """Each shop's money in the recorded output, if those bytes can still be had."""
    if stored.wrote(rebuilt.output):
        return rebuilt.amounts()
    if not _has_hash(stored.output_path, stored.manifest["output"]["sha256"]):
        return None
    data = _read_file(stored.output_path, _MAX_DROP_BYTES)
    return _parse_output_amounts(data, stored.is_legacy()) if stored.wrote(data) else None


def _shop_changes(before: Mapping[str, int], after: Mapping[str, int]) -> list[_ShopChange]:
    """The shops whose money differs, largest difference first."""
    deltas = {shop: after.get(shop, 0) - before.get(shop, 0) for shop in sorted({*before, *after})}
    changes = [_ShopChange(shop=shop, delta_cents=delta) for shop, delta in deltas.items() if delta]
    return sorted(changes, key=lambda change: -abs(change["delta_cents"]))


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
    if _written_hashes(again) == _written_hashes(recorded):
        keys += ["output", "conformed"]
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
        name = drop.input["name"]
        if drop.today and drop.status == "renamed":
            cause = f"is now named {_path_to_text(drop.today.path)}, with the same bytes"
            yield _finding("input_renamed", "warn", cause, name)
        if drop.is_intact():
            continue
        kind = f"input_{drop.status}"
        cause = _explain_changed_drop(drop, deltas.get(name), stored.params["decimals"])
        if drop.recorded:
            path = _path_to_text(drop.recorded.path)
            copy = "the kept copy" if _lies_in_kept_run(path) else f"its copy {path}"
            yield _finding(kind, if_kept, f"{cause}; {copy} is used", name)
            continue
        yield _finding(kind, "stop", cause, name)
        if kept_folder:
            copy = _resolve_name(kept_folder, f"drops/{name}")
            yield _kept_damaged(copy, "stop", "it cannot stand in for the drop")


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
            finding["message"] += _describe_edits(stored, rebuilt)
        yield finding
    if "conformed" in stored.manifest:
        entry = stored.manifest["conformed"]
        yield from _check_written_file(stored.path_of(entry["name"]), entry)


def _check_output_file(stored: _StoredRun) -> list[Finding]:
    entry = stored.manifest["output"]
    faults = _check_written_file(stored.output_path, entry)
    if not faults and _path_to_text(os.path.basename(stored.output_path)) != entry["name"]:
        cause = f"was written as {entry['name']}, with the same bytes"
        return [_finding("output_renamed", "warn", cause, stored.output_path)]
    return faults


def _check_written_file(path: str, entry: _Output) -> list[Finding]:
    if not os.path.isfile(path):
        return [_finding("output_missing", "stop", "is missing; `run` writes it again", path)]
    if not _has_hash(path, entry["sha256"]):
        cause = (
            "is not the file that the run wrote: it was edited, or a run was killed while writing"
        )
        return [_finding("output_edited", "stop", cause, path)]
    return []


def _describe_edits(stored: _StoredRun, rebuilt: _Result) -> str:
    data = _read_start(stored.output_path, 2 * len(rebuilt.output) + 4096)
    edited = _parse_output_amounts(data, stored.is_legacy())
    text = ""
    for edit in _shop_changes(rebuilt.amounts(), edited)[:3]:
        delta = _signed_money(edit["delta_cents"], stored.params["decimals"])
        text += f"; {_quote(edit['shop'])} is off by {delta}"
    return text


def _check_rebuild(stored: _StoredRun, evidence: _Evidence, rebuilt: _Result) -> Iterator[Finding]:
    yield from _stops(rebuilt.findings)
    drops = "the recorded drops" if evidence.is_complete() else "today's drops"
    contents = [rebuilt.output, rebuilt.conformed]
    for entry, data in zip(_written_files(stored.manifest), contents, strict=False):
        if _sha256(data) != entry["sha256"]:
            cause = f"this code does not rebuild it from {drops}"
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

    arrivals = _drops_arrived_since(evidence, stored.globs())
    for path in arrivals:
        name = _relative_name(path, evidence.folder)
        findings.append(_finding("input_new", "note", "is not part of this run", name))

    commands: dict[str, list[str]] = {}
    if not passed["code"]:
        commands, damage = _kept_code_commands(stored)
        findings += damage
    todays_paths = [source.path for source in evidence.todays_sources()]
    if not passed["inputs"] and evidence.is_complete() and todays_paths:
        is_whole_folder = stored.globs() or (not arrivals and _are_default_drops(evidence))
        paths = [evidence.folder] if is_whole_folder else todays_paths
        commands["against"] = _comparison_commands(stored, paths)

    return _Verdict(
        ok=not _stops(findings),
        findings=findings,
        run_id=stored.manifest["run_id"],
        params=stored.params,
        checks=passed,
        inputs=[_drop_status(drop, drift) for drop in evidence.drops],
        shops=drift.by_shop,
        uncounted=drift.by_fate,
        commands=commands,
    )


def _drop_status(drop: _Whereabouts, drift: _Drift) -> _DropStatus:
    name = drop.input["name"]
    return _DropStatus(name=name, status=drop.status, delta_cents=drift.by_drop[name])


def _drops_arrived_since(evidence: _Evidence, globs: list[str]) -> list[str]:
    if not os.path.isdir(evidence.folder):
        return []
    known = {os.path.normpath(source.path) for source in evidence.todays_sources()}
    drops = _list_folder(evidence.folder, globs).paths
    return [path for path in drops if os.path.normpath(path) not in known]


def _are_default_drops(evidence: _Evidence) -> bool:
    """Whether their folder stands for them by itself."""
    names = [source.name.lower() for source in evidence.todays_sources()]
    return all("/" not in name and name.endswith(_DROP_SUFFIXES) for name in names)


def _kept_code_commands(stored: _StoredRun) -> tuple[dict[str, list[str]], list[Finding]]:
    """How to verify with the run's own code. That is the user's decision: we never run it."""
    folder = stored.kept_folder()
    kept = stored if folder is None else _load_kept_run(folder)
    if kept is None:
        return {}, [_kept_damaged(folder or "", "warn", "do not run it")]
    script = kept.path_of("lineage.py")
    if _has_hash(script, stored.manifest["code_sha256"]):
        return {"kept_code": [_shell_command("verify", kept.output_path, script=script)]}, []
    return {}, [_kept_damaged(script, "warn", "do not run it")] if kept.is_kept_copy() else []


def _comparison_commands(stored: _StoredRun, paths: list[str]) -> list[str]:
    """How to list the orders that differ between the record and today's drops."""
    today = stored.manifest_path.removesuffix(_MANIFEST_SUFFIX) + "-today.csv"
    return [
        _shell_command("run", *paths, "--like", stored.output_path, "--out", today),
        _shell_command("trace", today, "--against", stored.output_path),
    ]


# ==== 13. Folders =================================================================================

# ---- Which files are drops -----------------------------------------------------------------------

_CLUTTER = r"""(?isx)
    \.DS_Store | Thumbs\.db | desktop\.ini | (\._ | ~\$ | \.~lock\. | \.git) .* | .*\.manifest\.json
    | \.log\.jsonl
"""


class _DigestReport(_Report):
    files: list[_File]


class _Listing(NamedTuple):
    paths: list[str]
    findings: list[Finding]  # about what was passed over


class _Batch(NamedTuple):
    """The drops of one run, in run order."""

    folder: str  # their names are relative to it
    sources: list[_Source]
    findings: list[Finding]
    roots: list[str]  # the folders in which they were sought
    globs: list[str]
    kept_at: dict[str, str]  # when each was first kept, by its name, if they are kept drops


def _find_drops(
    paths: list[str], settings: _Settings, own_files: Collection[str] = (), command: str = "run"
) -> _Batch:
    globs = settings.globs
    kept = _find_kept_drops(paths, settings, own_files)
    if kept:
        listing = _Listing([], [*kept.findings])
    else:
        listing = _list_drops(paths, command, globs, own_files)
        listing.findings.extend(_find_strays_among_kept_runs(paths))
        kept = _order_named_kept_drops(listing.paths)
    others = [path for path in listing.paths if not kept or not _lies_in_kept_run(path)]
    kept_drops = kept.drops if kept else []

    roots = list(filter(os.path.isdir, paths))
    searched = [_absolute_path(os.path.join(root, "")) for root in roots if globs]
    given = {_absolute_path(path): path for path in others}
    homes = [_absolute_path(os.path.join(drop.home, "")) for drop in kept_drops]
    folder = _common_folder([*map(os.path.dirname, given), *searched, *homes])

    sources = [
        _Source(_relative_name(drop.path, folder), drop.path, drop.sha256) for drop in kept_drops
    ]
    kept_at = {source.name: drop.kept_at for source, drop in zip(sources, kept_drops, strict=True)}
    live = [_Source(_relative_name(absolute, folder), path) for absolute, path in given.items()]
    sources += sorted(live, key=lambda source: _run_order(source.name, bool(globs)))
    findings = settings.findings + listing.findings
    return _Batch(folder, sources, findings, [*roots, folder], globs, kept_at)


def _find_kept_drops(
    paths: list[str], settings: _Settings, own_files: Collection[str]
) -> _KeptDrops | None:
    """None unless the one path is a folder that holds kept runs and no drops."""
    own = set(map(os.path.realpath, own_files))
    for path in filter(_holds_kept_runs, paths):
        if _list_folder(path, settings.globs, own).paths:
            continue
        if len(paths) > 1:
            raise _usage_error("holds kept runs, so name it alone, or name its drops", path)
        return _gather_kept_drops(path, settings)
    return None


def _find_strays_among_kept_runs(paths: list[str]) -> Iterator[Finding]:
    """One file that is put beside kept runs makes their folder a folder of drops."""
    for path in filter(_holds_kept_runs, paths):
        nights = [event for event in _read_log(path) if not event.is_from_kept()]
        sources = {night.line["source"] for night in nights if night.line}
        if sources and "." not in sources:
            cause = (
                "holds drops beside its kept runs, so only those drops are read; "
                "move them away to sum the kept runs"
            )
            yield _finding("unread_folder", "warn", cause, _path_to_text(path))


def _common_folder(folders: list[str]) -> str:
    try:
        return os.path.commonpath(folders)
    except ValueError:
        raise _usage_error("the drops are on several drives; copy them to one") from None


def _list_drops(
    paths: list[str], command: str, globs: Sequence[str] = (), own_files: Iterable[str] = ()
) -> _Listing:
    """The files that these paths stand for, apart from the run's own."""
    own = set(map(os.path.realpath, own_files))
    drops = []
    findings = []
    for path in paths:
        if (command, path) == ("digest", _STDIN):
            drops.append(path)
        elif not os.path.lexists(path):
            raise _no_such_path(path, command)
        elif os.path.isdir(path):
            if command != "digest":
                _check_none_is_deleted(path)
            listing = _list_folder(path, globs, own)
            drops += listing.paths
            findings += listing.findings
            if not listing.paths and len(paths) > 1:
                findings.append(_finding("no_drops", "warn", "holds no drops", _path_to_text(path)))
        elif os.path.realpath(path) not in own:
            drops.append(path)
    if not drops:
        raise LineageError([*findings, _no_drops(paths, globs)], exit_code=2)
    return _Listing(drops, findings)


def _no_such_path(path: str, command: str) -> LineageError:
    parent, name = os.path.split(os.path.normpath(path))
    names = os.listdir(parent or ".") if os.path.isdir(parent or ".") else []
    is_file_name = name.lower().endswith(_DROP_SUFFIXES)
    is_candidate = os.path.isfile if is_file_name else _holds_drops
    candidates = [other for other in names if is_candidate(os.path.join(parent, other))]
    cause = f"there is no such file or folder; name your drops: {_quote_command(command, 'FOLDER')}"
    if candidates:
        nearest = os.path.join(parent, _most_alike_first(name, candidates)[0])
        cause = f"there is no such file or folder; did you mean {_quote_command(command, nearest)}?"
    return _cannot_run("system_error", cause, _path_to_text(path))


def _holds_drops(folder: str) -> bool:
    return any(path.lower().endswith(_DROP_SUFFIXES) for path in _files_in(folder))


def _no_drops(paths: list[str], globs: Sequence[str]) -> Finding:
    if len(paths) == 1 and os.path.isfile(paths[0]):
        cause = (
            f"is one of the run's own files, not a drop; did you mean "
            f"{_quote_command('verify', paths[0])}, or {_quote_command('run', 'FOLDER')}?"
        )
        return _finding("no_drops", "stop", cause, _path_to_text(paths[0]))
    cause = f"there are no drops ({', '.join(globs or _DROP_SUFFIXES)}) in {_quote_list(paths)}"
    return _finding("no_drops", "stop", cause)


def _list_folder(folder: str, globs: Sequence[str] = (), own: Collection[str] = ()) -> _Listing:
    """A folder's drops in run order, and findings for the other files that are not a run's."""
    entries = dict(_walk_folder(folder, globs, own))
    findings = []
    files = {}
    for name, path in entries.items():
        if os.path.isdir(path):
            flag = _quote_command("--glob", f"{name}/*")
            cause = f"is a folder, and is not read without a pattern such as {flag}"
            findings.append(_finding("unread_folder", "note", cause, _path_to_text(path)))
        elif os.path.exists(path) and not os.path.isfile(path):
            cause = "is not read: it is not an ordinary file"
            findings.append(_finding("unread_file", "warn", cause, _path_to_text(path)))
        else:
            files[name] = path
    drops = {name: path for name, path in files.items() if _is_drop_name(name, globs)}
    others = {name: path for name, path in files.items() if name not in drops}
    findings += _note_unmatched(others) if globs else _warn_of_unread(others, drops)
    return _Listing(list(drops.values()), findings)


def _walk_folder(
    folder: str, globs: Sequence[str], own: Collection[str], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """The name and path of all but clutter and outputs. It enters the folders that a glob may."""
    names = sorted(os.listdir(folder), key=lambda name: _run_order(_path_to_text(name)))
    paths = [os.path.join(folder, name) for name in names]
    passed_over = {*own, *_outputs_among(paths)}
    for name, path in zip(names, paths, strict=True):
        if _is_clutter(name) or os.path.realpath(path) in passed_over:
            continue
        name = prefix + _path_to_text(name)
        if not os.path.isdir(path) or not _may_enter(path, name, globs):
            yield name, path
        elif not _is_kept_run(path):
            yield from _walk_folder(path, globs, own, f"{name}/")


def _may_enter(path: str, name: str, globs: Sequence[str]) -> bool:
    inviting = [glob for glob in globs if _matches_glob(name, glob, as_folder=True)]
    # Under **, a link could lead round in a circle.
    return any("**" not in glob or not os.path.islink(path) for glob in inviting)


def _is_drop_name(name: str, globs: Sequence[str]) -> bool:
    if globs:
        return any(_matches_glob(name, glob) for glob in globs)
    return name.lower().endswith(_DROP_SUFFIXES)


def _warn_of_unread(others: dict[str, str], drops: Iterable[str]) -> Iterator[Finding]:
    patterns = _distinct(map(_glob_for, drops))
    for name, path in others.items():
        flags = _quote_command(*_repeat_flag("--glob", [*patterns, _glob_for(name)]))
        cause = (
            f"is not read: the name of a drop ends in {', '.join(_DROP_SUFFIXES)}; "
            f"{flags} would read it"
        )
        yield _finding("unread_file", "warn", cause, _path_to_text(path))


def _glob_for(name: str) -> str:
    suffix = re.search(r"(?i)\.\w+(\.gz)?$", name)
    return f"*{suffix[0].lower()}" if suffix else name


def _note_unmatched(others: dict[str, str]) -> Iterator[Finding]:
    drops = [name for name in others if _strip_gz(name).lower().endswith(_READABLE_SUFFIXES)]
    if drops:
        cause = f"--glob leaves out {_plural(len(drops), 'drop')}: {_quote_list(drops)}"
        yield _finding("unmatched_drops", "note", cause)


def _outputs_among(paths: list[str]) -> Iterator[str]:
    """The real paths of files that a manifest among these names, and that really are outputs."""
    for path in paths:
        claims = _claims_of(path) if path.endswith(_MANIFEST_SUFFIX) else None
        if claims and _starts_like_output(claims.output):
            yield claims.output
        if claims and claims.conformed and claims.knows_as_conformed(claims.conformed):
            yield claims.conformed


def _is_clutter(name: str) -> bool:
    return bool(re.fullmatch(_CLUTTER, name) or re.fullmatch(_TEMPORARY_NAME, name))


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
        return _RunFiles(
            output=os.fspath(out),
            manifest=_manifest_path_for(os.fspath(out)),
            conformed=None if conformed is None else os.fspath(conformed),
            contract=contract,
            kept=None if keep is None else os.fspath(keep),
        )

    def by_role(self) -> dict[str, str]:
        return {role: path for role, path in self._asdict().items() if path is not None}

    def written(self) -> list[str]:
        return [path for path in (self.output, self.manifest, self.conformed) if path is not None]


def _check_replaceable(files: _RunFiles, plan: _Plan) -> None:
    """Refuse to write over anything but an earlier run's files."""
    _check_file_names(files)
    standing = [path for path in files.written() if os.path.exists(path)]
    for path in standing:
        if not _is_writable_file(path):  # kept files are read-only
            raise _would_overwrite(path, "is read-only or not an ordinary file")
    claims = _claims_of(files.manifest)
    for path in filter(os.path.getsize, standing):
        if path == files.manifest:
            _check_manifest_replaceable(files, claims)
        else:
            _check_output_replaceable(path, files, claims, plan)


def _check_file_names(files: _RunFiles) -> None:
    for flag, path, name in (
        ("--out", files.output, "shops.csv"),
        ("--conformed", files.conformed, "rows.jsonl"),
    ):
        if path is not None and (os.path.isdir(path) or not os.path.basename(path)):
            meant = os.path.join(path, name)
            raise _usage_error(f"{flag} takes a file, not a folder; did you mean {flag} {meant}?")
    if len(set(map(os.path.realpath, files.written()))) < len(files.written()):
        raise _usage_error(
            "the output, its manifest and the conformed file each need a file name of their own"
        )


def _check_manifest_replaceable(files: _RunFiles, claims: _Claims | None) -> None:
    if claims:
        is_replaceable = _is_same_path(claims.output, files.output)
    elif _is_foreign_json(files.manifest):
        is_replaceable = False
    else:  # spoiled
        is_replaceable = _starts_like_manifest(files.manifest) or _starts_like_output(files.output)
    if not is_replaceable:
        cause = "is the manifest of something else; choose another --out"
        raise _cannot_run("would_overwrite", cause, files.manifest)


def _check_output_replaceable(
    path: str, files: _RunFiles, claims: _Claims | None, plan: _Plan
) -> None:
    if path == files.output and _starts_like_output(path):
        return
    if claims and claims.knows_as_conformed(path):
        return
    if _reads_as_drop(path, plan):
        raise _would_overwrite(path, "reads as a drop, which a run never replaces")
    if not claims or os.path.realpath(path) not in (claims.output, claims.conformed):
        raise _would_overwrite(path, "exists and is not an earlier output")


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


def _save_run(result: _Result, batch: _Batch, files: _RunFiles) -> _RunReport:
    """Write the output, the manifest and the conformed file, and keep the run if that is asked."""
    contents = {files.output: result.output}
    if files.conformed is not None:
        contents[files.conformed] = result.conformed
    folders = [os.path.dirname(path) for path in contents]
    if files.kept is not None:
        folders.append(files.kept)
    recorded_name = partial(_relative_name, folder=os.path.dirname(files.output))

    with _locked(folders):
        created_at = _now()
        _check_replaceable(files, result.plan)  # again, now that no other run can change them
        context = _describe_context(batch, files, result)
        manifest = _describe_run(result, list(map(recorded_name, contents)), created_at, context)
        drop_folders = {os.path.dirname(source.path) for source in batch.sources}
        findings = [
            *_check_place(files.conformed, drop_folders, "--conformed"),
            *_compare_with_replaced(files.manifest, result, batch),
            *_find_empty_days(result, created_at),
        ]
        if files.kept is not None:
            run_folder = os.path.join(files.kept, manifest["run_id"])
            findings += _keep_and_log(files.kept, manifest, result, batch.folder)
            context["kept"] = recorded_name(run_folder)
            files = files._replace(kept=run_folder)
        # The manifest goes first: after a kill, it tells the next run which files are ours.
        _replace_all({files.manifest: _format_manifest(manifest), **contents})

    paths = {role: _path_to_text(path) for role, path in files.by_role().items()}
    return _RunReport(ok=True, findings=findings, manifest=manifest, paths=paths)


def _describe_context(batch: _Batch, files: _RunFiles, result: _Result) -> _Context:
    folder = os.path.dirname(files.output)
    context = _Context(source=_relative_name(batch.folder, folder), python=sys.version.split()[0])
    if batch.globs:
        context["glob"] = batch.globs
    if batch.kept_at:
        context["kept_at"] = batch.kept_at
    if files.contract is not None:
        context["contract"] = _relative_name(files.contract, folder)
    if files.conformed is not None and os.path.isfile(files.conformed):
        standing = _hash_file(files.conformed)["sha256"]
        if standing != _sha256(result.conformed):
            context["replaced_conformed"] = standing
    return context


def _check_place(path: str | None, drop_folders: Iterable[str], flag: str) -> Iterator[Finding]:
    if path is None or not path.lower().endswith(_DROP_SUFFIXES):
        return
    if any(_is_same_path(os.path.dirname(path), folder) for folder in drop_folders):
        cause = f"lies among the drops, where a later run could read it; move {flag} elsewhere"
        yield _finding("output_among_drops", "warn", cause, _path_to_text(path))


def _compare_with_replaced(manifest_path: str, result: _Result, batch: _Batch) -> list[Finding]:
    """Warn of drops that have changed or gone since the run whose manifest is being replaced."""
    try:
        old = _load_run(manifest_path)
        return _cap_findings([*_find_rewritten(old, result), *_find_gone(old, result, batch)])
    except LineageError:
        return []


def _find_rewritten(old: _StoredRun, result: _Result) -> Iterator[Finding]:
    old_inputs = {entry["name"]: entry for entry in old.manifest["inputs"]}
    for entry in result.inputs():
        before = old_inputs.get(entry["name"])
        if before and before["sha256"] != entry["sha256"]:
            cause = (
                f"was rewritten since run {old.manifest['run_id']}, "
                f"which read {_size_of_input(before, old.params['decimals'])}; "
                f"it now has {_size_of_input(entry, result.plan.params['decimals'])}"
            )
            finding = _finding("input_changed", "warn", cause, entry["name"])
            yield _with_size(finding, entry["rows"], entry["amount_cents"] - before["amount_cents"])


def _find_gone(old: _StoredRun, result: _Result, batch: _Batch) -> Iterator[Finding]:
    hashes = {
        sha256 for drop in result.drops for sha256 in (drop.source.sha256, drop.content_sha256)
    }
    old_folder = old.source_folder()
    is_same_source = any(_is_same_path(old_folder, root) for root in batch.roots)
    for entry in old.manifest["inputs"]:
        path = _resolve_name(old_folder, entry["name"])
        if entry["sha256"] in hashes or os.path.exists(path):
            continue
        if is_same_source or any(
            _is_same_path(os.path.dirname(path), root) for root in batch.roots
        ):
            cause = (
                f"is gone since run {old.manifest['run_id']}, which read "
                f"{_size_of_input(entry, old.params['decimals'])} from it; the total lacks them"
            )
            finding = _finding("input_gone", "warn", cause, entry["name"])
            yield _with_size(finding, entry["rows"], entry["amount_cents"])


def _size_of_input(entry: _Input, decimals: int) -> str:
    return f"{_plural(entry['rows'], 'row')} and {_money(entry['amount_cents'], decimals)}"


# ==== 14. History =================================================================================


class _LogLine(TypedDict):
    kept_at: str
    run_id: str
    source: str  # relative to the log
    from_kept: NotRequired[bool]
    again: NotRequired[bool]  # the run was kept already, perhaps with other names for its files
    # How the run's files differ from those of its source's line before: a hash, or None if the name
    # is gone. They spare the next run a look into every manifest, and outlive the run's folder.
    changes: NotRequired[dict[str, str | None]]


class _Event(NamedTuple):
    """One time that a run was kept."""

    kept_at: str
    run_id: str
    home: str  # the folder of kept runs
    line: _LogLine | None  # None if the log lacks it
    logged_files: dict[str, str]  # their hashes, by their names in a kept run
    stored: _StoredRun | None = None  # None if its folder is gone, or its manifest damaged

    def folder(self) -> str:
        return os.path.join(self.home, self.run_id)

    def is_repeat(self) -> bool:
        return bool(self.line and self.line.get("again"))

    def drops(self) -> dict[str, str]:
        """Their hashes by their names, as far as they are known."""
        if self.stored and not self.is_repeat():
            return {entry["name"]: entry["sha256"] for entry in self.stored.manifest["inputs"]}
        names = [name for name in self.logged_files if name.startswith("drops/")]
        return {name.removeprefix("drops/"): self.logged_files[name] for name in names}

    def is_from_kept(self) -> bool:
        if self.line:
            return bool(self.line.get("from_kept"))
        is_marked = self.stored and "kept_at" in self.stored.manifest["context"]
        return bool(is_marked) or any(_own_name(name) != name for name in self.drops())


def _read_log(home: str) -> list[_Event]:
    path = os.path.join(home, _LOG_NAME)
    data = _read_file(path, _MAX_DROP_BYTES) if os.path.lexists(path) else b""
    files_by_source: dict[str, dict[str, str]] = {}
    events = []
    for line in filter(None, map(_parse_log_line, data.splitlines())):
        files = {**files_by_source.get(line["source"], {}), **line.get("changes", {})}
        present = {name: sha256 for name, sha256 in files.items() if sha256 and "changes" in line}
        files_by_source[line["source"]] = present
        events.append(_Event(line["kept_at"], line["run_id"], home, line, present))
    return events


def _parse_log_line(text: bytes) -> _LogLine | None:
    """None for a torn line."""
    try:
        line: _LogLine = json.loads(text)
        texts = [line["source"], *filter(None, line.get("changes", {}).values())]
        is_whole = re.fullmatch(_RUN_ID, line["run_id"]) and _is_time(line["kept_at"])
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return None
    return line if is_whole and set(map(type, texts)) == {str} else None


def _is_time(text: str) -> bool:
    """As `_now` writes it, and so in the order of its text."""
    from datetime import datetime

    try:
        return text.endswith("+00:00") and datetime.fromisoformat(text).isoformat() == text
    except ValueError:
        return False


def _read_history(home: str) -> list[_Event]:
    """In time order. It reads the log and the manifests, and no drop."""
    run_ids = _kept_run_ids(home)
    log = _read_log(home)
    first_events = {event.run_id: event for event in reversed(log)}
    runs = {}
    unlogged = []
    for number, run_id in enumerate(run_ids, 1):
        _SHOW_PROGRESS.get()(f"reading manifest {number:,} of {len(run_ids):,}")
        stored = runs[run_id] = _load_kept_run(os.path.join(home, run_id))
        created_at = stored.manifest["created_at"] if stored else ""
        if _was_first_kept_unlogged(first_events.get(run_id), created_at):
            unlogged.append(_Event(created_at, run_id, home, None, {}, stored))
    logged = [event._replace(stored=runs.get(event.run_id)) for event in log]
    return sorted(unlogged + logged, key=lambda event: event.kept_at)


def _was_first_kept_unlogged(first_logged: _Event | None, created_at: str) -> bool:
    """The log lacks the run, or knows only that it was kept again on a later day."""
    if first_logged is None:
        return True
    return first_logged.is_repeat() and "" < created_at[:10] < first_logged.kept_at[:10]


def _find_lost_runs(events: list[_Event], if_damaged: _Severity) -> Iterator[Finding]:
    for event in {event.run_id: event for event in events if not event.stored}.values():
        if os.path.lexists(event.folder()):
            cause = "the manifest of this kept run is damaged or gone; restore it, or move it away"
            yield _finding("kept_damaged", if_damaged, cause, _path_to_text(event.folder()))
        else:
            cause = f"run {event.run_id} of {event.kept_at} is in the log, but its folder is gone"
            yield _finding("run_deleted", "note", cause)


# ---- Adding a run --------------------------------------------------------------------------------


def _keep_and_log(home: str, manifest: _Manifest, result: _Result, source: str) -> list[Finding]:
    """The caller holds the lock on the folder. After a kill, the log may only lack the run."""
    manifest = _standalone_manifest(manifest)
    hashes = _kept_hashes(manifest)
    folder = os.path.join(home, manifest["run_id"])
    line = _LogLine(
        kept_at=manifest["created_at"],
        run_id=manifest["run_id"],
        source=_relative_name(source, home),
    )
    log = _read_log(home)
    of_source = [event for event in log if event.line and event.line["source"] == line["source"]]
    findings: list[Finding] = []
    if any(_lies_in_kept_run(drop.source.path) for drop in result.drops):
        line["from_kept"] = True
    else:
        findings += _check_something_is_new(manifest, of_source)
    if os.path.lexists(folder):
        _check_already_kept(folder, manifest)
        line["again"] = True
    else:
        findings += _keep_run(folder, manifest, result, _kept_copies(home, hashes, log))
    before = of_source[-1].logged_files if of_source else {}
    names = [name for name in hashes | before if hashes.get(name) != before.get(name)]
    line["changes"] = {name: hashes.get(name) for name in names}
    _append_line(os.path.join(home, _LOG_NAME), json.dumps(line))
    return findings


def _check_something_is_new(manifest: _Manifest, of_source: list[_Event]) -> Iterator[Finding]:
    today, _, _ = manifest["created_at"].partition("T")
    earlier = [event for event in of_source if event.kept_at < today and not event.is_from_kept()]
    last = max(reversed(earlier), key=lambda event: event.kept_at, default=None)
    if last and {entry["sha256"] for entry in manifest["inputs"]} <= set(last.drops().values()):
        cause = (
            f"every drop is as it was in run {last.run_id} of {last.kept_at}; "
            "has upstream not delivered?"
        )
        yield _finding("nothing_new", "warn", cause)


def _kept_copies(
    home: str, hashes: dict[str, str], log: list[_Event]
) -> defaultdict[str, list[str]]:
    """Where the newest kept run that has them should hold the bytes with each of these hashes."""
    unseen = set(hashes.values())
    run_ids = set(filter(re.compile(_RUN_ID).fullmatch, os.listdir(home)))
    logged = {event.run_id: event.logged_files for event in log if not event.is_repeat()}
    copies: defaultdict[str, list[str]] = defaultdict(list)
    for run_id in [*reversed(logged), *sorted(run_ids - logged.keys())]:
        if unseen and run_id in run_ids:
            files = logged.get(run_id) or _files_if_holding(unseen, os.path.join(home, run_id))
            found = unseen.intersection(files.values())
            for name in compress(files, map(found.__contains__, files.values())) if found else ():
                copies[files[name]].append(os.path.join(home, run_id, _text_to_path(name)))
            unseen -= found
    return copies


def _files_if_holding(hashes: set[str], folder: str) -> dict[str, str]:
    """A search of a manifest's text takes a small part of the time that loading it does."""
    manifests = [path for path in _files_in(folder) if path.endswith(_MANIFEST_SUFFIX)]
    text = b"".join(
        _read_start(path, os.path.getsize(path)) for path in manifests if os.path.isfile(path)
    )
    is_named = not hashes.isdisjoint(text.decode("latin-1").split('"'))
    kept = _load_kept_run(folder) if is_named else None
    return _kept_hashes(kept.manifest) if kept else {}


# ---- Listing the runs ----------------------------------------------------------------------------


class _ListedRun(TypedDict):
    run_id: str
    kept_at: str
    output: str | None  # None, like the figures, if the run is gone
    amount_cents: int | None
    decimals: int | None
    inputs: list[_NamedHash]
    changed: list[str]


class _HistoryReport(_Report):
    shop: str | None
    runs: list[_ListedRun]


def _list_history(home: str, question: _Question) -> _HistoryReport:
    events = _read_history(home)
    is_picked = _make_run_picker(question)
    picked = []
    runs = []
    before = None
    for event in events:
        if is_picked(event):
            picked.append(event)
            runs.append(_describe_event(event, before, question.shop))
        before = event.stored or before
    findings = list(_find_lost_runs([e for e in events if not e.kept_at] + picked, "warn"))
    if question.shop is not None and runs and not any(run["amount_cents"] for run in runs):
        cause = f"none of these runs has money for the shop {_quote(question.shop)}"
        findings.append(_finding("unknown_shop", "note", cause))
    if not runs and question.reads and os.path.isfile(question.reads):
        cause = "--reads compares bytes, so a copy that was saved again or mailed may not match"
        findings.append(_finding("no_match", "note", cause, question.reads))
    return _HistoryReport(ok=True, findings=findings, shop=question.shop, runs=runs)


def _make_run_picker(question: _Question) -> Callable[[_Event], bool]:
    params = _make_params(question.options)
    calendar = _Calendar(zone=params["timezone"] or "UTC")
    _load_zone(calendar.zone)
    starts = _if_given(_hashes_meant_by, question.reads)

    def is_picked(event: _Event) -> bool:
        if not _is_time(event.kept_at):
            return False
        if starts and not any(sha256.startswith(starts) for sha256 in event.drops().values()):
            return False
        if not params["period"]:
            return True
        first, last = map(_day_number, params["period"])
        return first <= _parse_day(event.kept_at, calendar) <= last

    return is_picked


def _hashes_meant_by(reads: str) -> tuple[str, ...]:
    """Hashes, or the start of one. An archive stands for its bytes, and for what it unpacks to."""
    if os.path.isfile(reads):
        return _hash_file(reads)["sha256"], *([_hash_unpacked(reads)] if _is_archive(reads) else [])
    if not re.fullmatch("[0-9a-fA-F]{8,64}", reads):
        cause = f"--reads takes a file, or a hash of 8 digits or more, not {_quote(reads)}"
        raise _usage_error(cause)
    return (reads.lower(),)


def _describe_event(event: _Event, before: _StoredRun | None, shop: str | None) -> _ListedRun:
    stored = event.stored
    return _ListedRun(
        run_id=event.run_id,
        kept_at=event.kept_at,
        output=_path_to_text(stored.output_path) if stored else None,
        amount_cents=_recorded_money(stored, shop) if stored else None,
        decimals=stored.params["decimals"] if stored else None,
        inputs=[_NamedHash(name=name, sha256=sha256) for name, sha256 in event.drops().items()],
        changed=_what_changed(before, stored) if before and stored else [],
    )


def _recorded_money(stored: _StoredRun, shop: str | None) -> int | None:
    """From the output, which run_id vouches for. None if that is damaged."""
    path = stored.output_path
    data = _read_file(path, _MAX_DROP_BYTES) if os.path.isfile(path) else b""
    if not stored.wrote(data):
        return None
    return _money_of(shop, _parse_output_amounts(data, stored.is_legacy()))


def _what_changed(old: _StoredRun, new: _StoredRun) -> list[str]:
    def aspects(stored: _StoredRun) -> dict[str, Any]:
        hashes = [entry["sha256"] for entry in stored.manifest["inputs"]]
        return {"code": stored.manifest["code_sha256"], "inputs": hashes, "params": stored.params}

    before = aspects(old)
    return [name for name, value in aspects(new).items() if value != before[name]]


# ---- Verifying them all --------------------------------------------------------------------------


class _RunStatus(TypedDict):
    run_id: str
    ok: bool


class _HistoryVerdict(_Report):
    runs: list[_RunStatus]


def _verify_history(home: str, verify_run: Callable[[_StoredRun], _Report]) -> _HistoryVerdict:
    events = _read_history(home)
    present = {event.run_id: event for event in events if os.path.lexists(event.folder())}
    findings = list(_find_lost_runs(events, "stop"))
    runs = []
    for number, (run_id, event) in enumerate(present.items(), 1):
        _SHOW_PROGRESS.get()(f"verifying run {number:,} of {len(present):,}")
        faults = _check_kept_run(event.stored, verify_run) if event.stored else []
        runs.append(_RunStatus(run_id=run_id, ok=bool(event.stored) and not _stops(faults)))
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
    findings = [
        found for found in findings if found["kind"] not in ("code_changed", "kept_damaged")
    ]
    script = stored.path_of("lineage.py")
    if not _has_hash(script, stored.manifest["code_sha256"]):
        findings.append(_kept_damaged(script, "stop", "do not run it"))
    return findings


# ---- Summing every drop that was kept ------------------------------------------------------------


class _KeptDrop(NamedTuple):
    sha256: str
    name: str  # that it was first kept under
    kept_at: str  # first
    home: str
    path: str  # empty if no kept run holds it any more


class _KeptDrops(NamedTuple):
    drops: list[_KeptDrop]  # in run order
    findings: list[Finding]


def _gather_kept_drops(home: str, settings: _Settings) -> _KeptDrops:
    events = _read_history(home)
    _raise_if_stopped(_stops(_find_lost_runs(events, "stop")))
    nights = [event for event in events if not event.is_from_kept()]
    drops = _distinct_drops(nights, events)
    globs = settings.globs
    picked = [d for d in drops if not globs or any(_matches_glob(d.name, glob) for glob in globs)]
    present = [drop for drop in picked if drop.path]
    findings = [
        *_check_options_of_newest(nights, settings.params),
        *_cap_findings(_check_twins(nights, settings.params)),
        *_check_one_source(nights),
        *_check_nothing_is_gone(nights, {drop.sha256 for drop in picked if not drop.path}),
        *_check_every_day_ran(nights),
    ]
    if len(picked) < len(drops):
        left_out = _distinct(drop.name for drop in set(drops) - set(picked))
        cause = f"--glob leaves out the kept drops named {_quote_list(sorted(left_out))}"
        findings.append(_finding("unmatched_drops", "note", cause))
    if not present:
        no_drops = _finding("no_drops", "stop", "holds no kept drops to sum", _path_to_text(home))
        raise LineageError([*findings, no_drops], exit_code=2)
    return _KeptDrops(_in_run_order(_sound_and_distinct(present), nights), findings)


def _order_named_kept_drops(paths: list[str]) -> _KeptDrops | None:
    """The names of kept runs say nothing of their order. None if no path lies in a kept run."""
    runs = {_absolute_path(path): _kept_run_around(path) for path in paths}
    folders = set(filter(None, runs.values()))
    events = _events_of(folders)
    named = [event for event in events if event.folder() in folders]
    if not named:
        return None
    _raise_if_stopped(list(_find_lost_runs(named, "stop")))
    hashes = {path: sha256 for event in named for path, sha256 in _drop_paths(event).items()}
    strays = [path for path, folder in runs.items() if folder and path not in hashes]
    if strays:
        raise _data_error("kept_damaged", "lies in a kept run that did not read it", strays[0])
    hashes = {path: sha256 for path, sha256 in hashes.items() if path in runs}
    if len(folders) == 1:  # its own order and names still hold
        drops = [
            _KeptDrop(sha256, "", named[0].kept_at, os.path.dirname(path), path)
            for path, sha256 in hashes.items()
        ]
        _check_kept_drops(drops)
        return _KeptDrops(drops, [])
    paths_by_hash = {sha256: path for path, sha256 in reversed(hashes.items())}
    nights = [event for event in events if not event.is_from_kept()]
    drops = [
        drop._replace(path=paths_by_hash[drop.sha256])
        for drop in _distinct_drops([*nights, *named], [])
        if drop.sha256 in paths_by_hash
    ]
    return _KeptDrops(_in_run_order(_sound_and_distinct(drops), nights), [])


def _events_of(folders: set[str]) -> list[_Event]:
    """As much of history as it takes to order the drops of these kept runs."""
    if len(folders) == 1:
        (folder,) = folders
        home, run_id = os.path.split(folder)
        stored = _load_kept_run(folder)
        if not stored:
            return []
        return [_Event(stored.manifest["created_at"], run_id, home, None, {}, stored)]
    homes = sorted(set(map(os.path.dirname, folders)))
    return sorted(chain(*map(_read_history, homes)), key=lambda event: event.kept_at)


def _check_kept_drops(drops: list[_KeptDrop]) -> None:
    damaged = [drop.path for drop in drops if not _has_hash(drop.path, drop.sha256)]
    _raise_if_stopped([_kept_damaged(path, "stop", "restore it from a copy") for path in damaged])


def _check_none_is_deleted(folder: str) -> None:
    """Refuse a folder in a kept run that has lost a drop, which a listing would not notice."""
    run_folder = _kept_run_around(os.path.join(folder, "any"))
    for event in _events_of({run_folder}) if run_folder else ():
        paths = [path for path in _drop_paths(event) if not os.path.isfile(path)]
        _raise_if_stopped([_kept_damaged(path, "stop", "restore it from a copy") for path in paths])


def _drop_paths(event: _Event) -> dict[str, str]:
    """The hash that each file should have."""
    folder = os.path.join(event.folder(), "drops")
    return {
        os.path.join(folder, *_text_to_path(entry["name"]).split("/")): entry["sha256"]
        for entry in (event.stored.manifest["inputs"] if event.stored else [])
    }


def _distinct_drops(nights: list[_Event], holders: list[_Event]) -> list[_KeptDrop]:
    paths: dict[str, str] = {}
    for event in sorted(holders, key=_Event.is_from_kept):
        for path, sha256 in _drop_paths(event).items():
            paths.setdefault(sha256, path)
    drops: dict[str, _KeptDrop] = {}
    for event in nights:
        for name, sha256 in event.drops().items():
            if sha256 not in drops:
                path = paths.get(sha256, "")
                drops[sha256] = _KeptDrop(sha256, _own_name(name), event.kept_at, event.home, path)
    return list(drops.values())


def _in_run_order(drops: list[_KeptDrop], nights: list[_Event]) -> list[_KeptDrop]:
    """By name, and the versions of one name by when each last became the current one."""
    names = {drop.sha256: drop.name for drop in drops}
    current: dict[str, str] = {}
    became_current = dict.fromkeys(names, -1)  # the night's place in `nights`
    for place, event in enumerate(nights):
        for name, sha256 in event.drops().items():
            if current.get(name) != sha256 and names.get(sha256) == name:
                became_current[sha256] = place
            current[name] = sha256
    _check_order_is_known(nights, names, became_current)
    contexts = [event.stored.manifest["context"] for event in nights if event.stored]
    by_name = partial(_run_order, subfolders_first=any(c.get("glob") for c in contexts))
    return sorted(drops, key=lambda drop: (by_name(drop.name), became_current[drop.sha256]))


def _sound_and_distinct(drops: list[_KeptDrop]) -> list[_KeptDrop]:
    _check_kept_drops(drops)
    return [alike[0] for alike in _group_by(_content_hash, drops).values()]


def _content_hash(drop: _KeptDrop) -> str:
    """A drop that was kept once more as an archive is still one drop."""
    return _hash_unpacked(drop.path) if _is_archive(drop.path) else drop.sha256


def _check_order_is_known(
    nights: list[_Event], names: dict[str, str], became_current: dict[str, int]
) -> None:
    """Within one second, only the log knows which run came first."""
    for kept_at, events in _group_by(lambda event: event.kept_at, nights).items():
        if all(event.line for event in events):
            continue
        versions = {
            sha256
            for event in events
            for name, sha256 in event.drops().items()
            if names.get(sha256) == name and nights[became_current[sha256]].kept_at <= kept_at
        }
        for name, rivals in sorted(_group_by(names.get, versions).items()):
            if len(rivals) > 1:
                cause = (
                    f"the runs {', '.join(event.run_id for event in events)} were all kept at "
                    f"{kept_at} and not all logged, so it is unknown which {name} is the later; "
                    "copy the drops to one folder, under names that give their order"
                )
                raise _cannot_run("unknown_sequence", cause)


def _check_options_of_newest(nights: list[_Event], params: _Params) -> Iterator[Finding]:
    newest = next((event for event in reversed(nights) if event.stored), None)
    if newest is None or newest.stored is None:
        return
    kept: dict[str, Any] = dict(newest.stored.params)
    given: dict[str, Any] = dict(params)
    ignored = ["period"]
    if not kept["period"] or not given["period"]:  # then how dates are read matters to only one
        ignored += _DATE_OPTIONS
        kept["columns"] = kept["columns"] | {"date": given["columns"]["date"]}
    changes = _describe_option_changes(kept | {key: given[key] for key in ignored}, given)
    if not changes:
        return
    period = _spell_option(given, "period")
    if kept["period"] and not period:
        period = ["--period", "none"]
    command = _quote_command("run", newest.home, "--like", newest.folder(), *period)
    cause = f"the options differ from the newest kept run's ({changes}); {command} takes those"
    yield _finding("options_differ", "warn", cause)


def _check_twins(nights: list[_Event], params: _Params) -> Iterator[Finding]:
    """A kept drop is known by its bytes, though a fill may have told two apart by their names."""
    if not {"{file}", "{folder}"} & set(params["fill"].values()):
        return
    for stored in (event.stored for event in nights if event.stored):
        inputs = [entry for entry in stored.manifest["inputs"] if entry["rows"]]
        for first, *twins in _group_by(itemgetter("sha256"), inputs).values():
            for twin in twins:
                cause = f"has the same bytes as {first['name']}, and the total has them only once"
                yield _finding("duplicate_drop", "warn", cause, twin["name"])


def _check_one_source(nights: list[_Event]) -> Iterator[Finding]:
    sources = _distinct(event.line["source"] for event in nights if event.line)
    if len(sources) > 1:
        cause = (
            f"the runs were made from several sources ({_quote_list(sources)}), so files of one "
            "name may not be versions of each other; keep each feed in a folder of its own"
        )
        yield _finding("mixed_sources", "warn", cause)


def _check_nothing_is_gone(nights: list[_Event], lost: set[str]) -> Iterator[Finding]:
    for event in {event.run_id: event for event in nights if not event.stored}.values():
        names = [name for name, sha256 in event.drops().items() if sha256 in lost]
        if names or not event.drops():
            cause = (
                f"run {event.run_id} of {event.kept_at} was deleted, so the total lacks its "
                f"{_quote_list(names) or 'drops'}"
            )
            yield _finding("run_gone", "warn", cause)


def _check_every_day_ran(nights: list[_Event]) -> Iterator[Finding]:
    days = {_day_number(event.kept_at[:10]) for event in nights if _is_time(event.kept_at)}
    gaps = _gaps_between(days, min(days), max(days)) if days else []
    if gaps:
        yield _finding("days_without_run", "note", f"no run was kept on {_describe_gaps(gaps)}")


def _find_resent(result: _Result) -> Iterator[Finding]:
    """Kept versions of one name are taken for different nights. But one may replace the other."""
    plan = result.plan
    resent = list(_find_resent_versions(result))
    if not resent:
        return
    rows = sum(len(version.dropped_cents) for version in resent)
    cents = sum(sum(version.dropped_cents) for version in resent)
    cause = f"holds most of the orders of {resent[0].old} ({_plural(len(resent), 'such version')})"
    severity: _Severity = "warn"
    if plan.fills_with("{row}"):
        cause += ", going by their lines and amounts; as {row} sets all rows apart, both count"
    elif plan.params["duplicates"] == "sum":
        severity = "stop"
        cause += ", and they would count twice; use --duplicates last-drop"
    elif rows:
        cause += f"; those that it dropped still count ({plan.size(rows, cents)})"
    else:
        cause += "; it dropped none that count, and each counts once"
    yield _with_size(_finding("resent", severity, cause, resent[0].new), rows, cents)


class _ResentVersion(NamedTuple):
    old: str
    new: str
    dropped_cents: list[int]  # of each counted row that only the old one has


def _find_resent_versions(result: _Result) -> Iterator[_ResentVersion]:
    all_rows = [drop.rows for drop in result.drops if drop.rows]
    kept = [rows for rows in all_rows if _own_name(rows.file) != rows.file]
    for old, new in pairwise(kept):
        if _own_name(old.file) != _own_name(new.file):
            continue
        left = _rows_left_behind(old, new, result.plan)
        if left is not None:
            yield _ResentVersion(old.file, new.file, [old.cents[index] for index in left])


def _rows_left_behind(old: _Rows, new: _Rows, plan: _Plan) -> list[int] | None:
    """The old version's counted rows that the new one lacks. None unless it has most of them."""

    def orders(rows: _Rows) -> list[Any]:
        if plan.fills_with("{row}"):
            return list(zip(rows.lines, rows.shops.unpack(), rows.cents, strict=True))
        keys = rows.keys.unpack() if rows.keys else repeat("")
        return list(zip(rows.ids.unpack(), keys, strict=False))

    hashes = set(old.id_hashes)
    may_overlap = 2 * len(hashes.intersection(new.id_hashes)) > len(hashes)  # a quick first look
    if not may_overlap and not plan.fills_with("{row}"):
        return None
    old_orders = orders(old)
    dropped = set(old_orders).difference(orders(new))
    if 2 * len(dropped) >= len(set(old_orders)):
        return None
    return [index for index in _indexes_of(dropped, old_orders) if old.fates[index] == _COUNTED]


# ==== 15. Stored runs =============================================================================

_MANIFEST_VERSION = 1
_MANIFEST_SUFFIX = ".manifest.json"


class _Context(TypedDict):
    """Paths are relative to the manifest, so that the whole tree can move."""

    source: str
    python: NotRequired[str]
    glob: NotRequired[list[str]]
    kept: NotRequired[str]
    kept_at: NotRequired[dict[str, str]]  # of each drop that was read from a kept run
    contract: NotRequired[str]
    replaced_conformed: NotRequired[str]  # the hash of the file that a kill may leave in its place


class _Manifest(TypedDict):
    manifest_version: int
    run_id: str
    code_sha256: str
    params: Mapping[str, Any]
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
        return _make_plan(self.params, self.is_legacy())

    def is_legacy(self) -> bool:
        """Whether version 1.0 stored it. Every later one records the currency's column."""
        return "currency" not in self.manifest["params"].get("columns", {})

    def is_kept_copy(self) -> bool:
        folder = os.path.dirname(os.path.abspath(self.manifest_path))
        return os.path.basename(folder) == self.manifest["run_id"]

    def path_of(self, name: str) -> str:
        return _resolve_name(os.path.dirname(self.manifest_path), name)

    def source_folder(self) -> str:
        return self.path_of(self.manifest["context"]["source"])

    def globs(self) -> list[str]:
        return self.manifest["context"].get("glob", [])

    def kept_folder(self) -> str | None:
        name = self.manifest["context"].get("kept")
        return None if name is None else self.path_of(name)

    def wrote(self, output: bytes) -> bool:
        return _sha256(output) == self.manifest["output"]["sha256"]

    def was_made_by_this_code(self) -> bool:
        return self.manifest["code_sha256"] == _code_sha256()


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
        output=_describe_output(names[0], result.output, len(result.shops)),
        ledger=result.ledger(),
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


def _describe_output(name: str, data: bytes, rows: int) -> _Output:
    return _Output(name=name, sha256=_sha256(data), bytes=len(data), rows=rows)


def _compute_run_id(manifest: _Manifest) -> str:
    identity = {
        "code": manifest["code_sha256"],
        "params": manifest["params"],
        "inputs": [entry["sha256"] for entry in manifest["inputs"]],
        "output": manifest["output"]["sha256"],
    }
    if "conformed" in manifest:
        identity["conformed"] = manifest["conformed"]["sha256"]
    return _sha256(_json_text(identity, sort_keys=True, separators=(",", ":")).encode())[:16]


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
    given = _as_path(output, "output")
    kept = _kept_run_named(given)
    if kept:
        manifests = [path for path in _files_in(kept) if path.endswith(_MANIFEST_SUFFIX)]
        given = next(iter(manifests), kept)
    path = _manifest_path_for(given)
    if path != given and _is_manifest_in_disguise(given):
        path = given
    if os.path.isdir(given) or not os.path.exists(path):
        raise _no_manifest(given, path)
    manifest = _load_manifest(path)
    output_path = _output_path_for(path, manifest) if given == path else given
    return _StoredRun(path, output_path, manifest, _recorded_params(manifest, path))


def _is_manifest_in_disguise(path: str) -> bool:
    return os.path.isfile(path) and "manifest_version" in (_peek_at_manifest(path) or {})


def _output_path_for(manifest_path: str, manifest: _Manifest) -> str:
    """The file with the manifest's stem, as when both were renamed, or else the recorded one."""
    name = manifest["output"]["name"]
    _, suffix = os.path.splitext(name)
    namesake = manifest_path.removesuffix(_MANIFEST_SUFFIX) + suffix
    if manifest_path.endswith(_MANIFEST_SUFFIX) and os.path.exists(namesake):
        return namesake
    return _resolve_name(os.path.dirname(manifest_path), name)


def _no_manifest(given: str, path: str) -> LineageError:
    cause = f"there is no manifest {path}; `run` writes it beside the output"
    if _holds_kept_runs(given):
        cause = f"holds kept runs; name one as {os.path.join(given, '<run_id>')}"
    elif os.path.isdir(given):
        nearby = [*_files_in(given), *_files_in(".")]
        runs = [run for run in _load_runs(nearby) if _has_to_do_with(run, given)]
        meant = ("verify", runs[0].output_path) if runs else ("run", given)
        cause = f"is a folder and has no manifest; did you mean {_quote_command(*meant)}?"
    return _cannot_run("no_manifest", cause, given)


def _has_to_do_with(stored: _StoredRun, folder: str) -> bool:
    places = [stored.source_folder(), os.path.dirname(stored.manifest_path)]
    return any(_is_same_path(place, folder) for place in places)


def _load_runs(files: Iterable[str]) -> Iterator[_StoredRun]:
    """Those of the manifests among these files that can be read."""
    for path in files:
        if path.endswith(_MANIFEST_SUFFIX):
            with suppress(LineageError):
                yield _load_run(path)


def _manifest_path_for(output: str) -> str:
    if output.endswith(_MANIFEST_SUFFIX):
        return output
    stem, _ = os.path.splitext(output)
    return stem + _MANIFEST_SUFFIX


def _load_manifest(path: str) -> _Manifest:
    content = _load_document(path, "manifest")
    version = content.get("manifest_version", _MANIFEST_VERSION)
    if version != _MANIFEST_VERSION:
        cause = f"has manifest_version {version}: a newer lineage.py wrote it"
        raise _cannot_run("newer_manifest", cause, path)
    fault = next(_shape_errors(content, _Manifest), None)
    if fault:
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


def _names_a_run(path: str) -> bool:
    """Not a drop, even one that has somebody's manifest beside it."""
    manifest = _manifest_path_for(path)
    if _kept_run_named(path):
        return True
    if os.path.isdir(path):
        return False
    if path == manifest or _is_manifest_in_disguise(path):
        return True
    return os.path.exists(manifest) and (_starts_like_output(path) or not os.path.exists(path))


def _starts_like_output(path: str) -> bool:
    start = _read_start(path, 100) if os.path.isfile(path) else b""
    first_line, _, _ = start.partition(b"\n")
    return first_line.decode("utf-8-sig", "replace").rstrip() == _OUTPUT_HEADER


# ---- Taking over a stored run's options ----------------------------------------------------------


def _settle_options(options: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> _Settings:
    """The given options over those of --like or, without it, over these defaults."""
    given = {key: value for key, value in options.items() if key not in ("like", "glob")}
    model = None if options.get("like") is None else _load_run(options["like"])
    params, contract_file = _resolve_options(given, model.params if model else defaults)
    globs = model.globs() if model else []
    if options.get("glob") is not None:
        globs = _as_globs(options["glob"])
    if model is None:
        return _Settings(params, contract_file, globs, [])
    words = [*_spell_options(params), *_repeat_flag("--glob", globs)]
    cause = f"starting from its options gives {_quote_command(*words) if words else 'the defaults'}"
    finding = _finding("like", "note", cause, _path_to_text(model.output_path))
    return _Settings(params, contract_file, globs, [finding])


def _as_globs(given: Any) -> list[str]:
    globs = [given] if isinstance(given, str) else given
    leaves_folder = re.compile(r"^/|^$|(^|/)\.\.(/|$)").search
    if not _has_shape(globs, list[str]) or any(map(leaves_folder, globs)):
        cause = f"--glob takes patterns inside the folder, such as '*.xlsx', not {given}"
        raise _usage_error(cause)
    return [] if globs == ["none"] else [glob.replace(os.sep, "/") for glob in globs]


# ---- What a manifest says is ours, even if the rest of it is damaged -----------------------------


class _Claims(NamedTuple):
    output: str  # a real path, like the next
    conformed: str | None
    conformed_hashes: list[str]

    def knows_as_conformed(self, path: str) -> bool:
        return os.path.isfile(path) and _hash_file(path)["sha256"] in self.conformed_hashes


def _claims_of(manifest_path: str) -> _Claims | None:
    """None if the manifest is absent, another program's, or too damaged to say."""
    content = _peek_at_manifest(manifest_path) or {}
    if not content.keys() >= {"run_id", "code_sha256"}:
        return None
    folder = os.path.dirname(manifest_path)
    try:
        written = _written_files(cast(_Manifest, content))
        paths = [os.path.realpath(_resolve_name(folder, entry["name"])) for entry in written]
        if len(written) == 1:
            return _Claims(paths[0], None, [])
        hashes = [written[1]["sha256"], content["context"].get("replaced_conformed")]
        return _Claims(paths[0], paths[1], hashes)
    except (LineageError, OSError, LookupError, TypeError, AttributeError, ValueError):
        return None


def _peek_at_manifest(path: str) -> dict[str, Any] | None:
    """A large file is loaded only if it starts as ours do."""
    if not os.path.isfile(path):
        return None
    start = _read_start(path, 1 << 16)
    is_object = start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    if not is_object or (len(start) == 1 << 16 and b'"code_sha256"' not in start):
        return None
    return _peek_at_document(path)


def _is_foreign_json(path: str) -> bool:
    """Whether it is well-formed and holds something that no manifest of ours ever did."""
    if os.path.getsize(path) > 1 << 20:
        return b'"code_sha256"' not in _read_start(path, 1 << 16)
    try:
        content = json.loads(_read_file(path, 1 << 20))
    except (ValueError, RecursionError):
        return False
    if isinstance(content, dict):
        return "code_sha256" not in content and not content.keys() <= _field_types(_Manifest).keys()
    return isinstance(content, list) and any(isinstance(item, dict | str) for item in content)


def _written_files(manifest: _Manifest) -> list[_Output]:
    conformed = [manifest["conformed"]] if "conformed" in manifest else []
    return [manifest["output"], *conformed]


def _written_hashes(manifest: _Manifest) -> list[str]:
    return [entry["sha256"] for entry in _written_files(manifest)]


def _bears_out(recorded: Any, rebuilt: Any) -> bool:
    """Whether a rebuild agrees with all that was recorded.

    It may have more keys, as a later release does, but no rows under a fate that the record lacks.
    """
    if isinstance(recorded, list) and isinstance(rebuilt, list):
        return len(recorded) == len(rebuilt) and all(map(_bears_out, recorded, rebuilt))
    if isinstance(recorded, dict) and isinstance(rebuilt, dict):
        later_fates = [fate for fate in _FATES if fate in rebuilt and fate not in recorded]
        if any(rebuilt[fate]["rows"] for fate in later_fates):
            return False
        return all(_bears_out(value, rebuilt.get(key)) for key, value in recorded.items())
    return bool(recorded == rebuilt)


# ---- Kept runs -----------------------------------------------------------------------------------

_READ_ONLY = 0o444
_RUN_ID = "[0-9a-f]{16}"

_LOG_NAME = ".log.jsonl"  # hidden, so that DIR/* still means the runs


def _keep_run(
    folder: str, manifest: _Manifest, result: _Result, copies: defaultdict[str, list[str]]
) -> list[Finding]:
    """Save a run as a folder that stands alone, sharing files with these copies, by their hash."""
    in_memory = {_sha256(data): data for data in (_CODE, result.output, result.conformed)}
    live_drops = {drop.source.sha256: drop.source for drop in result.drops}

    findings: list[Finding] = []
    with _temporary_beside(folder) as staging:
        for name, sha256 in _kept_hashes(manifest).items():
            path = _resolve_name(staging, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if not _link_to_sound_copy(copies[sha256], sha256, path, findings):
                data = in_memory.get(sha256)
                if data is None:
                    data, _ = _read_source(live_drops[sha256])
                _create_file(path, data)
            _try_to_set_mode(path, _READ_ONLY)
            copies[sha256].append(path)
        path = _manifest_path_for(_resolve_name(staging, manifest["output"]["name"]))
        _create_file(path, _format_manifest(manifest))
        _try_to_set_mode(path, _READ_ONLY)
        os.rename(staging, folder)
    return findings


def _standalone_manifest(manifest: _Manifest) -> _Manifest:
    """The same manifest, with all its paths inside the kept run."""
    manifest = manifest.copy()
    timeless = ("python", "glob", "kept_at")
    context = {key: value for key, value in manifest["context"].items() if key in timeless}
    manifest["context"] = cast(_Context, {"source": "drops", **context})
    if "conformed" in manifest:
        _, _, name = manifest["conformed"]["name"].rpartition("/")
        manifest["conformed"] = manifest["conformed"] | {"name": name}
    names = ["lineage.py", *(entry["name"] for entry in _written_files(manifest))]
    if len(set(names)) < len(names):
        raise _usage_error(
            "a kept run holds the output, the conformed file and lineage.py, "
            "so their names must differ"
        )
    return manifest


def _kept_hashes(manifest: _Manifest) -> dict[str, str]:
    """The hash of each file of a kept run, by its name in the run's folder."""
    drops = {f"drops/{entry['name']}": entry["sha256"] for entry in manifest["inputs"]}
    written = {entry["name"]: entry["sha256"] for entry in _written_files(manifest)}
    return drops | written | {"lineage.py": manifest["code_sha256"]}


def _is_kept_run(folder: str) -> bool:
    """Even a damaged one."""
    if not re.fullmatch(_RUN_ID, os.path.basename(os.path.abspath(folder))):
        return False
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return any(name == "lineage.py" or name.endswith(_MANIFEST_SUFFIX) for name in names)


def _kept_run_ids(home: str) -> list[str]:
    return [name for name in sorted(os.listdir(home)) if _is_kept_run(os.path.join(home, name))]


def _holds_kept_runs(path: str) -> bool:
    """Or did, before they were deleted."""
    names = os.listdir(path) if os.path.isdir(path) else []
    return _LOG_NAME in names or any(_is_kept_run(os.path.join(path, name)) for name in names)


def _kept_run_around(path: str) -> str | None:
    """The folder of the kept run among whose drops this file lies."""
    separator = re.escape(os.sep)
    match = re.match(
        f"(?s)(.*?{separator}{_RUN_ID}){separator}drops{separator}", _absolute_path(path)
    )
    return match[1] if match and _is_kept_run(match[1]) else None


def _lies_in_kept_run(path: str) -> bool:
    return _kept_run_around(path) is not None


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


def _load_kept_run(folder: str) -> _StoredRun | None:
    """None if the manifest in a kept run's folder is gone, damaged, or not that run's."""
    run_id = os.path.basename(os.path.abspath(folder))
    for kept in _load_runs(_files_in(folder)):
        if _compute_run_id(kept.manifest) == kept.manifest["run_id"] == run_id:
            return kept
    return None


def _check_already_kept(folder: str, manifest: _Manifest) -> None:
    kept = _load_kept_run(folder)
    if kept and kept.manifest["ledger"] == manifest["ledger"]:
        hashes = {
            kept.path_of(name): sha256 for name, sha256 in _kept_hashes(kept.manifest).items()
        }
        damaged = [path for path, sha256 in hashes.items() if not _has_hash(path, sha256)]
    else:
        damaged = [_manifest_path_for(_resolve_name(folder, manifest["output"]["name"]))]
    if damaged:
        remedy = (
            f"a kept run is never overwritten, so move {_path_to_text(folder)} away and run again"
        )
        raise LineageError([_kept_damaged(path, "stop", remedy) for path in damaged])


def _link_to_sound_copy(copies: list[str], sha256: str, path: str, findings: list[Finding]) -> bool:
    """Make `path` a hard link, if that can be done. Damaged copies are added to `findings`."""
    for copy in copies:
        if os.path.islink(copy) or not _has_hash(copy, sha256):
            findings.append(_kept_damaged(copy, "warn", "the new run does not share it"))
            continue
        return _try_to_link(copy, path)
    return False


def _kept_damaged(path: str, severity: _Severity, consequence: str) -> Finding:
    cause = f"this kept file is damaged or gone; {consequence}"
    return _finding("kept_damaged", severity, cause, _path_to_text(path))


# ==== 16. Files and values ========================================================================

# ---- Hashing and reading -------------------------------------------------------------------------

_MAX_DROP_BYTES = 2 << 30

_MAX_UNMEASURED_BYTES = 128 << 20  # of an archive, held before its full size is known

_MAX_DOCUMENT_BYTES = 64 << 20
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
        return _hash_stream(file, _path_to_text(path))


def _hash_stdin() -> _File:
    if sys.stdin is None:
        raise _usage_error("there is no standard input to read")
    return _hash_stream(sys.stdin.buffer, _STDIN)


def _hash_stream(stream: Any, name: str) -> _File:
    hasher = hashlib.sha256()
    size = 0
    while block := stream.read(1 << 18):
        hasher.update(block)
        size += len(block)
    return _File(name=name, sha256=hasher.hexdigest(), bytes=size)


def _has_hash(path: str, sha256: str) -> bool:
    return os.path.isfile(path) and _hash_file(path)["sha256"] == sha256


class _FilesByHash:
    """Finds a drop's bytes among files, also inside .gz ones. Each is hashed at most once."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.unmeasured = iter(paths)
        self.unhashed: defaultdict[int, list[str]] = defaultdict(list)  # by size
        self.unopened: list[str] = []
        self.hashed: defaultdict[str, list[_Source]] = defaultdict(list)

    def find(self, wanted: _File) -> _Source | None:
        for path in filter(os.path.isfile, self.unmeasured):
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


def _hash_unpacked(path: str) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        for block in _unpacked_blocks(path, file):
            hasher.update(block)
    return hasher.hexdigest()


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


def _starts_like_manifest(path: str) -> bool:
    return (
        re.match(rb'(\xef\xbb\xbf)?\{\s*"manifest_version": 1,\s*"ru', _read_start(path, 100))
        is not None
    )


def _strip_gz(name: str) -> str:
    return re.sub(r"(?i)\.gz$", "", name)


def _is_archive(path: str) -> bool:
    return _read_start(path, 2) == _GZIP_MAGIC


def _unpack(name: str, data: bytes) -> bytes:
    """The content of a gzip file. Any other bytes are returned as they are."""
    if not data.startswith(_GZIP_MAGIC):
        return data
    blocks = []
    size = 0
    for block in _unpacked_blocks(name, io.BytesIO(data)):
        size += len(block)
        if size <= _MAX_UNMEASURED_BYTES:
            blocks.append(block)
    if size > _MAX_UNMEASURED_BYTES:  # now that it is known to be within the limit
        blocks = list(_unpacked_blocks(name, io.BytesIO(data)))
    return b"".join(blocks)


def _unpacked_blocks(name: str, stream: Any) -> Iterator[bytes]:
    import gzip

    try:
        with gzip.open(stream) as file:
            while block := file.read(1 << 22):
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


def _peek_at_document(path: str) -> dict[str, Any] | None:
    try:
        return _load_document(path, "manifest")
    except (LineageError, OSError):
        return None


# ---- Paths ---------------------------------------------------------------------------------------


def _as_paths(paths: _Path | Iterable[_Path]) -> list[str]:
    if isinstance(paths, str | bytes) or not isinstance(paths, Iterable):
        return [_as_path(paths, "paths")]
    return [_as_path(path, "paths") for path in paths]


def _as_path(path: object, keyword: str) -> str:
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


def _shortest_path(path: str) -> str:
    return min(_path_from(".", path), path, key=len)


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


def _files_below(folder: str) -> Iterator[str]:
    for parent, _, names in os.walk(folder or "."):
        yield from (os.path.normpath(os.path.join(parent, name)) for name in sorted(names))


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
    return _decode_argument(shlex.join([python, script or _shortest_path(__file__), *words]))


def _quote_command(*words: str) -> str:
    """A command or some flags, as a message names them."""
    import shlex

    return f"`{_decode_argument(shlex.join(words))}`"


# ---- Writing, so that no file is ever seen half written ------------------------------------------

_TEMPORARY_NAME = r"\.lineage-[0-9a-f]{16}\.tmp"


@contextmanager
def _locked(folders: Iterable[str]) -> Iterator[None]:
    """Be the only writer in these folders, where the system can lock."""
    with ExitStack() as stack:
        # Always in the same order, so that no two runs wait for each other.
        for folder in sorted(set(map(os.path.realpath, folders))):
            os.makedirs(folder, exist_ok=True)
            with suppress(ImportError, OSError):
                import fcntl

                handle = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX)
                _clear_leftovers_of_killed_runs(folder)
        yield


def _clear_leftovers_of_killed_runs(folder: str) -> None:
    for name in filter(re.compile(_TEMPORARY_NAME).fullmatch, os.listdir(folder)):
        _remove(os.path.join(folder, name))


def _replace_all(contents: dict[str, bytes]) -> None:
    """Write every file in full, then swap them in, in order. If a swap fails, undo the others."""
    with ExitStack() as staging, ExitStack() as undoing:
        swaps = []
        for name, data in contents.items():
            path = os.path.realpath(name)
            new = staging.enter_context(_temporary_beside(path))
            backup = staging.enter_context(_temporary_beside(path))
            _create_file(new, data)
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


def _create_file(path: str, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _append_line(path: str, line: str) -> None:
    """If a kill has torn the last line, this one still starts a line of its own."""
    with open(path, "a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        start = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(start + line.encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def _remove(path: str) -> None:
    if os.path.isdir(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)


# ---- Shapes: holding parsed data against a type annotation ---------------------------------------

_SHAPE_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list"}


def _has_shape(value: Any, shape: Any) -> bool:
    return not any(_shape_errors(value, shape))


def _shape_errors(value: Any, shape: Any, path: str = "", closed: bool = False) -> Iterator[str]:
    """`closed` also refuses the keys that a TypedDict lacks."""
    if shape is Any or type(value) is shape:
        return
    origin = get_origin(shape)
    parts = get_args(shape)
    prefix = f"{path}." if path else ""
    if is_typeddict(shape) and isinstance(value, dict):
        yield from _record_errors(value, shape, prefix, closed)
    elif origin is list and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _shape_errors(item, parts[0], f"{path}[{index}]", closed)
    elif origin in (dict, Mapping) and isinstance(value, dict):
        for key, item in value.items():
            yield from _shape_errors(key, parts[0], f"the key {prefix}{key}")
            yield from _shape_errors(item, parts[1], f"{prefix}{key}", closed)
    elif origin in (Union, UnionType, Required, NotRequired):
        yield from min((list(_shape_errors(value, part, path, closed)) for part in parts), key=len)
    elif origin is not Literal:
        wanted = _SHAPE_NAMES.get(origin or shape, "a set of keys and values")
        yield f"{path or 'the whole'} must be {wanted}"
    elif value not in parts:
        yield f"{path} must be one of {', '.join(parts)}"


def _record_errors(record: dict[str, Any], shape: Any, prefix: str, closed: bool) -> Iterator[str]:
    types = _field_types(shape)
    for key in sorted(_required_keys(shape) - record.keys()):
        yield f"{prefix}{key} is missing"
    for key, item in record.items():
        if key in types:
            yield from _shape_errors(item, types[key], prefix + key, closed)
        elif closed:
            yield f"{prefix}{key} is not a known key (known: {', '.join(types)})"


@cache
def _field_types(shape: Any) -> dict[str, Any]:
    return get_type_hints(shape, include_extras=True)


@cache
def _required_keys(shape: Any) -> set[str]:
    """`__required_keys__` overlooks these two marks where annotations are postponed."""
    marks = {key: get_origin(hint) for key, hint in _field_types(shape).items()}
    required = {key for key, mark in marks.items() if mark is Required}
    return required | {key for key in shape.__required_keys__ if marks[key] is not NotRequired}


# ---- Columns -------------------------------------------------------------------------------------


class _PackedTexts(NamedTuple):
    """Texts laid end to end, which costs little more than their characters."""

    joined: str
    ends: Sequence[int]  # after a leading 0

    @staticmethod
    def of(texts: list[str]) -> _PackedTexts:
        joined = "".join(texts)
        if len(set(map(len, texts))) == 1:  # texts of one width need no table
            return _PackedTexts(joined, range(0, len(joined) + 1, len(texts[0])))
        return _PackedTexts(joined, array("I", accumulate(map(len, texts), initial=0)))

    @staticmethod
    def join(parts: list[_PackedTexts]) -> _PackedTexts:
        joined = "".join(part.joined for part in parts)
        widths = {part.ends.step if isinstance(part.ends, range) else 0 for part in parts}
        if len(widths) == 1 and 0 not in widths:
            return _PackedTexts(joined, range(0, len(joined) + 1, widths.pop()))
        ends = array("I", [0])
        for part in parts:
            ends.extend(map(ends[-1].__add__, part.ends[1:]))
        return _PackedTexts(joined, ends)

    def at(self, index: int) -> str:
        return self.joined[self.ends[index] : self.ends[index + 1]]

    def unpack(self) -> Iterator[str]:
        return map(self.joined.__getitem__, map(slice, self.ends, self.ends[1:]))


class _CodedTexts(NamedTuple):
    """A column of few distinct texts: each cell is an index into `values`."""

    values: list[str]
    codes: Sequence[int]

    @staticmethod
    def of(cells: list[str]) -> _CodedTexts:
        spellings = list(set(cells))
        texts = _clean_texts(spellings)
        codes = {text: code for code, text in enumerate(sorted(set(texts)))}
        code_of_spelling = dict(zip(spellings, _look_up_all(texts, codes), strict=True))
        return _CodedTexts(list(codes), _compact_ints(_look_up_all(cells, code_of_spelling)))

    @staticmethod
    def join(parts: list[_CodedTexts]) -> _CodedTexts:
        values = sorted({value for part in parts for value in part.values})
        codes = {value: code for code, value in enumerate(values)}

        def recode(part: _CodedTexts) -> Sequence[int]:
            if part.values == values:
                return part.codes
            return _compact_ints(_look_up_all(part.codes, _look_up_all(part.values, codes)))

        return _CodedTexts(values, _join_ints(list(map(recode, parts))))

    def at(self, index: int) -> str:
        return self.values[self.codes[index]]

    def unpack(self) -> list[str]:
        return _look_up_all(self.codes, self.values)

    def indexes_of(self, text: str) -> Iterable[int]:
        return _indexes_of({self.values.index(text)}, self.codes) if text in self.values else ()


def _pack_cells(cells: list[str]) -> str | list[str]:
    """As one text, or with equal cells shared, they take a sixth of the memory."""
    if _is_repetitive(cells):
        return _look_up_all(cells, {cell: cell for cell in set(cells)})
    joined = "\0".join(cells)
    return joined if joined.count("\0") == len(cells) - 1 else cells


def _unpack_cells(packed: str | list[str]) -> list[str]:
    return packed.split("\0") if isinstance(packed, str) else packed


def _join_packed_cells(parts: list[str | list[str]]) -> str | list[str]:
    texts = [part for part in parts if isinstance(part, str)]
    return "\0".join(texts) if len(texts) == len(parts) else [*chain(*map(_unpack_cells, parts))]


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


def _without_indexes(indexes: list[int], items: Sequence[_T]) -> list[_T]:
    """The indexes are sorted."""
    kept: list[_T] = []
    for before, after in pairwise([-1, *indexes, len(items)]):
        kept += items[before + 1 : after]
    return kept


def _times(values: Sequence[int], factor: int) -> Sequence[int]:
    return values if factor == 1 else [value * factor for value in values]


def _convert_cached(convert: Callable[[str], _T], cells: Iterable[str]) -> list[_T]:
    """Convert a column, and each of its distinct cells only once."""
    return list(map(lru_cache(maxsize=None, typed=True)(convert), cells))


def _distinct(items: Iterable[_T]) -> list[_T]:
    return list(dict.fromkeys(items))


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


# ---- Text ----------------------------------------------------------------------------------------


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


# ---- Exact numbers -------------------------------------------------------------------------------

_MAX_DIGITS = 30

# Not NFKC, which would also read 10² as 102.
_TO_NARROW = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},
    **str.maketrans("−–‐△￥￦’\u00a0\u2009\u202f\u3000", "---▲¥₩'    "),
}
_SWAP_MARKS = str.maketrans(".,", ",.")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")

_NO_DIGITS = bytes(set(range(256)) - set(b"0123456789\n"))

_NUMBER = r"""(?x)
    (?P<lead> [-+▲(]? ) [ ]*+ (?= \.?[0-9] )
    (?P<whole> [0-9]* | [1-9][0-9]{0,2} (?P<group> [,' ] ) [0-9]{3} (?: (?P=group) [0-9]{3} )* )
    (?: \. (?P<fraction> [0-9]* ) )?
    (?: [eE] (?P<exponent> [-+]?[0-9]+ ) )?
    [ ]*+ (?P<tail> [-)]? )
"""
_SIGN_BY_LEAD_AND_TAIL = {
    **dict.fromkeys([("", ""), ("+", "")], 1),
    **dict.fromkeys([("-", ""), ("▲", ""), ("(", ")"), ("", "-")], -1),
}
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
    return _Notation(params["decimal_mark"], params["currency_sign"] or "", is_wary, plan.is_legacy)


def _count_notation(plan: _Plan) -> _Notation:
    return _Notation(plan.params["decimal_mark"], None, not plan.params["round"], plan.is_legacy)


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
    digits = lines.translate(None, _NO_DIGITS)
    odd = list(_indexes_of(distinct - forms.keys(), shapes)) if len(forms) < len(distinct) else []
    if any(form.is_grouped for form in forms.values()) and b"\n0" in b"\n" + digits:
        odd += _indexes_of({b"0"}, (line[:1] for line in digits.split(b"\n")))  # 0,123 is no group
    others = _parse_each_number(_look_up_all(odd, cells), notation)

    scale = max([others.scale, *(form.scale for form in forms.values())])
    factors = {shape: form.sign * 10 ** (scale - form.scale) for shape, form in forms.items()}
    values = _parse_digit_lines(b"0" + digits.replace(b"\n", b"\n0") if odd else digits)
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


def _shapes_of(cells: list[str]) -> set[bytes]:
    """With 0 for each digit. A line break in a cell makes a shape that fits nothing."""
    shapes = "\n".join(cells).encode().translate(_DIGITS_TO_ZERO).split(b"\n")
    return set(shapes) if len(shapes) == len(cells) else {b"\n"}


def _are_plain_numbers(cells: list[str]) -> bool:
    return all(re.fullmatch(rb"-?0{1,15}(?:\.0{1,15})?", shape) for shape in _shapes_of(cells))


def _parse_digit_lines(lines: bytes) -> list[int]:
    """json reads them in half the time that int takes, but refuses a leading zero."""
    try:
        return cast(list[int], json.loads(b"[%b]" % lines.replace(b"\n", b",")))
    except ValueError:
        return list(map(int, lines.split()))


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
    if not match or (match["lead"], match["tail"]) not in _SIGN_BY_LEAD_AND_TAIL:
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
    value = int(whole + fraction) * _SIGN_BY_LEAD_AND_TAIL[match["lead"], match["tail"]]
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
        return "is blank"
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


def _add_numbers(left: _Numbers, right: _Numbers, sign: int) -> _Numbers:
    scale = max(left.scale, right.scale)
    left_factor = 10 ** (scale - left.scale)
    right_factor = 10 ** (scale - right.scale) * sign
    pairs = zip(left.values, right.values, strict=True)
    return _Numbers([one * left_factor + other * right_factor for one, other in pairs], scale, {})


def _rescale(numbers: _Numbers, scale: int, rounding: str | None, fault: str) -> _Numbers:
    """Without a rounding, a number that would lose digits gets the fault."""
    if scale == numbers.scale:
        return numbers
    unit = 10 ** abs(scale - numbers.scale)
    if scale > numbers.scale:
        return _Numbers([value * unit for value in numbers.values], scale, numbers.faults)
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


# ---- Dates and times -----------------------------------------------------------------------------

_OFF_THE_CALENDAR = "is not on the calendar or the clock"

_DAY_OR_MONTH_FIRST = r"\d\d?[-/.]\d\d?[-/.]\d\d"

_MOMENT = r"""(?ax)
    (?P<year> \d{4} )
    (?: [-/.年년] [ ]? (?P<month> \d\d? ) [-/.月월] [ ]? (?P<day> \d\d? ) [.日일]?
      | (?P<packed_month> \d\d ) (?P<packed_day> \d\d ) )
    (?: [t ] (?P<hour> \d\d? ) : (?P<minute> \d\d )
        (?: : (?P<second> \d\d ) (?: [.,] (?P<fraction> \d{1,6} ) 0* )? )?
        [ ]? (?P<zone> z | utc | [-+] \d\d (?: :? [0-5]\d )? )? )?
"""


def _parse_moment(folded: str) -> Any:
    """A datetime, from ISO or year-first text. A ValueError completes "The cell ..."."""
    from datetime import datetime

    match = re.fullmatch(_MOMENT, folded)
    if not match and re.match(_DAY_OR_MONTH_FIRST, folded):
        raise ValueError(
            "has the day or the month first, or a short year, which is ambiguous "
            "(write the whole year first)"
        )
    if not match:
        raise ValueError("is not in ISO form or year first, to the microsecond at most")
    part = match.groupdict(default="")
    month = part["month"] or part["packed_month"]
    day = part["day"] or part["packed_day"]
    clock = f"{part['hour']:0>2}:{part['minute']:0>2}:{part['second']:0>2}.{part['fraction']:0<6}"
    offset = "+00:00" if part["zone"] in ("z", "utc") else part["zone"]
    try:
        return datetime.fromisoformat(f"{part['year']}-{month:0>2}-{day:0>2}T{clock}{offset}")
    except ValueError:
        raise ValueError(_OFF_THE_CALENDAR) from None


# ---- Days: each is held as its number, counted from 0001-01-01 -----------------------------------

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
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

    iso = rb"0000-00-00(?P<clock>[T ]00:00(?::00(?:\.0{1,6})?)?(?P<zone>Z| ?[-+]00:?00)?)?"
    matches = [re.fullmatch(iso, shape) for shape in _shapes_of(cells)]
    kinds = {match and (bool(match["clock"]), bool(match["zone"])) for match in matches}
    kind = kinds.pop() if len(kinds) == 1 else None
    if calendar.date_format or not kind:
        return None
    has_clock, has_zone = kind
    moments = map(datetime.fromisoformat, cells)
    if has_clock and not has_zone and calendar.source_zone:
        source_zone = _load_zone(calendar.source_zone)
        moments = map(methodcaller("replace", tzinfo=source_zone), moments)
        has_zone = True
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
    if not cell.strip():
        raise ValueError("is blank")
    if calendar.date_format and not isinstance(cell, _TypedDate):
        moment = _parse_formatted(cell, calendar.date_format)
        if moment is None:
            raise ValueError(f"does not fit --date-format {calendar.date_format}")
        has_clock = bool(re.search("%[HI]", calendar.date_format))
    else:
        moment, has_clock = _parse_year_first(cell)
    if has_clock and calendar.source_zone and moment.tzinfo is None:
        moment = moment.replace(tzinfo=_load_zone(calendar.source_zone))
    try:
        if has_clock and calendar.zone and moment.tzinfo is not None:
            moment = moment.astimezone(_load_zone(calendar.zone))
    except OverflowError:
        raise ValueError(_OFF_THE_CALENDAR) from None
    return int(moment.toordinal())


def _parse_year_first(cell: str) -> tuple[Any, bool]:
    """A datetime, and whether the cell has a time of day. It reads more than a cast may."""
    text, half_day = _take_half_day(_fold(cell))
    text = re.sub(r" ?\(.\)", "", text)  # the day of the week
    text = re.sub(r"(?<=[日일])(?=\d)", " ", text)
    text = re.sub(r"^(\d{8})[t ]?(\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4", text)
    text = re.sub(r"(\d+)[時시] ?(\d\d)[分분](?: ?\d\d?[秒초])?", r"\1:\2", text)
    text = re.sub(r"(?<=:\d\d)[.,]\d+", "", text).replace("gmt", "utc")
    text = re.sub(r"utc(?=[-+])", "", text)
    text = re.sub(r"^([^:]{8,}?\d) ?(?:z|utc|(?:\+| -)\d\d:?\d\d)$", r"\1", text)  # a bare date
    try:
        moment = _parse_moment(text)
    except ValueError as error:
        remedy = "" if str(error) == _OFF_THE_CALENDAR else "; --date-format says how to read it"
        raise ValueError(f"{error}{remedy}") from None
    return _in_half_day(moment, half_day), ":" in text


def _take_half_day(text: str) -> tuple[str, int | None]:
    """The text without its AM or PM, and the hour at which that half of the day starts."""
    match = re.search(_HALF_DAY, text)
    if not match:
        return text, None
    rest = f"{text[: match.start()]} {text[match.end() :]}"
    return " ".join(rest.split()), 0 if match["am"] else 12


def _in_half_day(moment: Any, start: int | None) -> Any:
    is_settled = start is None or moment.hour > 12
    return moment if is_settled else moment.replace(hour=moment.hour % 12 + start)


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
        codes = re.sub("%[bB]", "%m", codes)
    if re.search("%[zZ]", codes):
        text = re.sub("UTC$|GMT$", "Z", text.strip())
        codes = codes.replace("%Z", "%z")
    try:
        return _in_half_day(datetime.strptime(text.strip(), codes.strip()), half_day)
    except (ValueError, re.error):
        return None


def _month_as_number(word: re.Match[str]) -> str:
    numbers = (f"{n:02}" for n, month in enumerate(_MONTHS, 1) if month.startswith(word[0].lower()))
    return next(numbers, word[0])


def _is_date_format(date_format: str) -> bool:
    codes = re.findall("%(.?)", date_format.replace("%%", ""))
    if not set(codes) <= set("aAbBdfHIjmMpSyYzZ") or len(set(codes)) < len(codes):
        return False
    has_day = "j" in codes or ("d" in codes and not set(codes).isdisjoint("mbB"))
    return has_day and not set(codes).isdisjoint("yY")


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
    year, quarter, month, day = (None if part is None else int(part) for part in match.groups())
    first_month, last_month = (1, 12) if month is None else (month, month)
    if quarter:
        first_month, last_month = 3 * quarter - 2, 3 * quarter
    _, days_in_month = monthrange(year or 0, last_month)
    first = date(year or 0, first_month, 1 if day is None else day)
    last = date(year or 0, last_month, days_in_month if day is None else day)
    return first.isoformat(), last.isoformat()


def _day_number(iso: str) -> int:
    from datetime import date

    return date.fromisoformat(iso).toordinal()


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


# ==== 17. Presentation ============================================================================

# ---- Blocks, which say what is shown but not how -------------------------------------------------

_Cell = str | int | None
_Cells = Sequence[_Cell]


class _Term(str):
    """A cause's name, which a page shows by its `label`."""

    label: str

    @staticmethod
    def of(cause: str) -> _Term:
        term = _Term(_cause_name(cause))
        term.label = _CAUSE_TEXTS[cause].label
        return term


class _Paragraph(NamedTuple):
    lines: Sequence[str]


class _Answer(NamedTuple):
    """The whole answer in a sentence, and what stands under it."""

    sentence: str
    lines: Sequence[str] = ()


class _Heading(NamedTuple):
    """For a page. In a terminal, a table's header says enough."""

    text: str


class _Step(NamedTuple):
    name: str  # for a terminal
    label: str  # for a page
    cents: int
    remark: str


class _Bridge(NamedTuple):
    """Steps that lead from one total to another."""

    start: _Step
    steps: list[_Step]
    end: _Step
    decimals: int

    def as_table(self) -> _Tabular:
        start, end = (
            (total.name, _money(total.cents, self.decimals), total.remark)
            for total in (self.start, self.end)
        )
        steps = [
            (f"  {step.name}", _signed_money(step.cents, self.decimals), step.remark)
            for step in self.steps
        ]
        return _Tabular("<><", (), [start, *steps, end])


class _Verbatim(NamedTuple):
    """Text for another program to read."""

    text: str


class _Tabular(NamedTuple):
    alignment: str  # < or > for each column
    header: _Cells  # empty if there is none
    rows: Iterable[_Cells]


class _Ranking(NamedTuple):
    """A table that may be cut short. It lists items, the largest first, in one row or several."""

    alignment: str
    header: _Cells
    noun: str  # for an item
    groups: Sequence[Sequence[Any]]  # of items; each is cut short by itself
    rows_of: Callable[[Any], Iterable[_Cells]]
    most: int = 10  # of each group, at first sight

    def cut(self, start: int, stop: int | None) -> _Tabular:
        items = (item for group in self.groups for item in group[start:stop])
        return _Tabular(
            self.alignment, self.header, [row for item in items for row in self.rows_of(item)]
        )

    def count_from(self, start: int) -> int:
        return sum(len(group[start:]) for group in self.groups)


_Block = _Paragraph | _Answer | _Heading | _Verbatim | _Tabular | _Bridge | _Ranking


# ---- Reports to blocks ---------------------------------------------------------------------------


def _digest_blocks(report: _DigestReport) -> Iterator[_Block]:
    """As sha256sum writes them: a line whose name is escaped starts with a backslash."""
    escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
    lines = []
    for file in report["files"]:
        name = file["name"].translate(escapes)
        prefix = "" if name == file["name"] else "\\"
        lines.append(f"{prefix}{file['sha256']}  {name}")
    yield _Verbatim("\n".join(lines))


def _run_blocks(report: _RunReport) -> Iterator[_Block]:
    manifest = report["manifest"]
    decimals = manifest["params"]["decimals"]
    yield _ledger_table(manifest["ledger"], decimals)
    for finding in report["findings"]:
        if finding["kind"] == "rejected_money":
            money = _money(finding["amount_cents"], decimals)
            yield _Paragraph([f"The rejected rows hold {money} more, which is in no figure above."])
    yield _Tabular("<<", (), [("run_id", manifest["run_id"]), *report["paths"].items()])
    counted = _money(manifest["ledger"]["counted"]["amount_cents"], decimals)
    shops = _plural(manifest["output"]["rows"], "shop")
    drops = _plural(len(manifest["inputs"]), "drop")
    yield _Paragraph([f"Counted {counted} in {shops} from {drops}."])


def _ledger_table(ledger: dict[str, _Sum], decimals: int) -> _Tabular:
    sums = {fate: total for fate, total in ledger.items() if total["rows"] or fate == "counted"}
    sums["all rows read"] = _add_up(_Sum, ledger.values())
    rows = [(fate, *_sum_cells(total, decimals)) for fate, total in sums.items()]
    return _Tabular("<>>", ("fate", "rows", "amount"), rows)


def _sum_cells(total: _Sum | _DropShare, decimals: int) -> _Cells:
    return total["rows"], _money(total["amount_cents"], decimals)


# What to say of a check that passed, and of one that did not.
_CHECK_TEXTS = {
    "manifest": ("the manifest is as it was written", "the manifest was changed"),
    "code": ("this lineage.py made the run", "another lineage.py made the run"),
    "inputs": ("the drops hold the recorded bytes", "a drop has changed or is missing"),
    "output": ("the output holds the recorded bytes", "an output has changed or is missing"),
    "rebuild": ("summing again gives the recorded output", "summing again gives another output"),
}
_COMMAND_PURPOSES = {
    "kept_code": "To verify with the run's own code:",
    "against": "To list the orders that changed:",
}


def _verdict_blocks(report: _Verdict) -> Iterator[_Block]:
    def change(cents: int | None) -> str:
        return "unreadable" if cents is None else _signed_money(cents, report["params"]["decimals"])

    marks = _check_marks(report)
    checks = [(mark, name, _CHECK_TEXTS[name][mark != "ok"]) for name, mark in marks.items()]
    yield _Tabular("<<<", (), checks)
    drops = [drop for drop in report["inputs"] if drop["status"] != "ok"]
    if drops:
        rows = [(drop["name"], drop["status"], change(drop["delta_cents"])) for drop in drops]
        yield _Tabular("<<>", ("drop", "status", "today minus record"), rows)
    if report["shops"]:
        shops = [(shop["shop"], change(shop["delta_cents"])) for shop in report["shops"]]
        yield _Tabular("<>", ("shop", "today minus record"), shops)
    for purpose, commands in report["commands"].items():
        yield _Paragraph([_COMMAND_PURPOSES[purpose], *(f"  {command}" for command in commands)])
    yield _Paragraph(list(_verdict_sentences(report)))


def _verdict_sentences(report: _Verdict) -> Iterator[str]:
    signed = partial(_signed_money, decimals=report["params"]["decimals"])
    subject = f"run {report['run_id']}"
    if report["ok"]:
        drops = _plural(len(report["inputs"]), "drop")
        yield f"VERIFIED: {subject} rebuilds byte for byte from {drops}."
        return
    failed = [name for name, mark in _check_marks(report).items() if mark == "FAILED"]
    yield f"NOT VERIFIED: {subject} fails on {', '.join(failed)}."
    if report["shops"] or report["uncounted"]:
        total = sum(shop["delta_cents"] for shop in report["shops"])
        yield f"Today's total differs by {signed(total)}."
    if report["uncounted"]:
        fates = [f"{fate} {signed(cents)}" for fate, cents in report["uncounted"].items()]
        yield f"The rest of the drops' change is in rows that are not counted: {', '.join(fates)}."


def _check_marks(report: _Verdict) -> dict[str, str]:
    marks = {name: "ok" if passed else "FAILED" for name, passed in report["checks"].items()}
    stopping_kinds = {finding["kind"] for finding in _stops(report["findings"])}
    if not report["checks"]["code"] and "code_changed" not in stopping_kinds:
        marks["code"] = "ignored"
    return marks


def _trace_blocks(report: _TraceReport) -> Iterator[_Block]:
    decimals = report["params"]["decimals"]
    yield _trace_summary(report)
    if "ledger" in report:
        yield _Heading("What became of the rows")
        yield _fates_by_drop_table(report["inputs"], decimals)
        yield _ledger_table(report["ledger"], decimals)
    elif report["totals"]["orders"]:
        yield _Heading("Where the money comes from")
        yield _shares_table(report["inputs"], decimals)
    if report["rows"]:
        label: Any = "shop" if "order_id" in report else "order_id"
        yield _Heading("The rows")
        yield _Ranking(
            "<<>><",
            ("row", label.removesuffix("_id"), "qty", "amount", "fate"),
            "row",
            [sorted(report["rows"], key=lambda row: -abs(row["amount_cents"]))],
            lambda row: [_row_cells(row, row[label], decimals)],
        )


def _trace_summary(report: _TraceReport) -> _Answer:
    params = report["params"]
    totals = report["totals"]
    subject = "All shops" if report["shop"] is None else report["shop"]
    source = _plural(totals["orders"], "order")
    if "order_id" in report:
        subject = f"Order {report['order_id']}"
        counted = sum(share["rows"] for share in report["inputs"])
        source = f"{counted:,} of its {_plural(len(report['rows']), 'row')}"
    money = _money(totals["amount_cents"], params["decimals"])
    settings = [f"min_qty {params['min_qty']}".lower(), f"duplicates {params['duplicates']}"]
    other_options = _spell_options(params, without=("min_qty", "duplicates"))
    if other_options:
        settings.append(" ".join(other_options))
    return _Answer(
        f"{subject}: {money} (amount_cents {totals['amount_cents']}) from {source}, "
        f"qty {totals['qty']:,}",
        [
            f"run {report['run_id']} of {report['created_at']}, code {report['code_sha256'][:12]}",
            ", ".join(settings),
        ],
    )


def _fates_by_drop_table(shares: list[_DropShare], decimals: int) -> _Tabular:
    rows = [
        (share["name"], fate, *_sum_cells(total, decimals))
        for share in shares
        for fate, total in share["ledger"].items()
        if total["rows"]
    ]
    return _Tabular("<<>>", ("drop", "fate", "rows", "amount"), rows)


def _shares_table(shares: list[_DropShare], decimals: int) -> _Tabular:
    rows = [
        (share["name"], share["sha256"][:12], *_sum_cells(share, decimals), share.get("kept_at"))
        for share in shares
        if share["rows"]
    ]
    header = ("drop", "sha256", "counted", "amount", "first kept")
    width = len(header) if any(row[-1] for row in rows) else len(header) - 1
    return _Tabular("<<>><"[:width], header[:width], [row[:width] for row in rows])


def _row_cells(row: _Row, label: str | None, decimals: int) -> _Cells:
    """The place, the label, qty, amount and fate."""
    fate = row["fate"]
    amount = "" if fate == "rejected" else _money(row["amount_cents"], decimals)
    if "superseded_by" in row:
        fate = f"superseded by {_place(row['superseded_by'])}"
    return _place(row), label, row["qty"], amount, fate


def _difference_blocks(report: _Difference) -> Iterator[_Block]:
    old = report["old"]
    new = report["new"]
    decimals = new["params"]["decimals"]
    subject = "The total" if report["shop"] is None else report["shop"]
    delta = _signed_money(report["delta_cents"], decimals)
    yield _Answer(f"{subject} differs by {delta}, and the three causes add up to that.")
    texts = {
        "code": ("Changed program", ""),
        "inputs": ("Changed files", f"{_plural(len(report['orders']), 'order')} changed"),
        "params": ("Changed options", _describe_option_changes(old["params"], new["params"])),
    }
    yield _Bridge(
        _Step("old", "Old total", old["amount_cents"], f"run {old['run_id']}"),
        [
            _Step(name, texts[name][0], cents, texts[name][1])
            for name, cents in report["causes"].items()
        ],
        _Step("new", "New total", new["amount_cents"], f"run {new['run_id']}"),
        decimals,
    )
    if report["orders"]:
        yield _Heading("The orders that changed")
        yield _order_ranking(report["orders"], decimals)
    yield from _shop_blocks(report["shops"], "change", 1, decimals)


def _order_ranking(orders: list[_OrderChange], decimals: int) -> _Ranking:
    def rows_of(order: Mapping[str, Any]) -> Iterator[_Cells]:
        lead = (order["order_id"], _signed_money(order["delta_cents"], decimals))
        for side in ("before", "after"):
            rows = [_row_cells(row, row["shop"], decimals) for row in order[side]]
            for cells in rows or [("no row", "", "", "", "")]:
                yield (*lead, side, *cells)
                lead = ("", "")

    header = ("order", "change", "", "row", "shop", "qty", "amount", "fate")
    return _Ranking("<><<<>><", header, "order", [orders], rows_of)


def _shop_blocks(
    changes: list[_ShopChange], title: str, sign: int, decimals: int
) -> Iterator[_Block]:
    def rows_of(change: _ShopChange) -> Iterator[_Cells]:
        yield change["shop"], _signed_money(sign * change["delta_cents"], decimals)

    if changes:
        yield _Heading("The shops that differ")
        yield _Ranking("<>", ("shop", title), "shop", [changes], rows_of)


class _CauseText(NamedTuple):
    label: str
    advice: str  # {detail} is the cause's, and {filters} and {period} are our options


_CAUSE_TEXTS = {
    "other_shop": _CauseText("Booked under another shop", "agree on the shop; the total stays"),
    "out_of_period": _CauseText(
        "Dated outside our period", "a wider --period, or another --timezone, would count them"
    ),
    "excluded": _CauseText("Excluded by us", "a run without {filters} would count them"),
    "below_min_qty": _CauseText("Below our least quantity", "--min-qty none would count them"),
    "rejected": _CauseText("Unreadable in our files", "mend these rows, and run again"),
    "superseded": _CauseText(
        "Superseded in our files",
        "send them the correction; if the rows are line items, use --duplicates sum",
    ),
    "their_left_out": _CauseText(
        "Left out on their side", "check the options that their file is read with"
    ),
    "only_ours": _CauseText("Only in our files", "ask whether they are yet to be booked"),
    "only_theirs": _CauseText(
        "Only in their files", "look for a manual entry of theirs, or a file that we did not get"
    ),
    "repeated": _CauseText("Twice on one side", "if it is a double booking, reverse one entry"),
    "refund": _CauseText("Refund on one side only", "book the refund on the other side too"),
    "sign": _CauseText("Opposite sign", "check debit against credit"),
    "scale": _CauseText("Decimal point moved", "check the unit of the amount"),
    "rounding": _CauseText("Rounding", "agree on how to round; see --round"),
    "column": _CauseText(
        "Equal to a column", "--add or --subtract {detail} on the side that lacks it"
    ),
    "rate": _CauseText("A fixed rate", "check whether one side includes a tax or a fee"),
    "amount": _CauseText("Unexplained", "compare these rows by hand"),
}


def _reconciliation_blocks(report: _Reconciliation) -> Iterator[_Block]:
    """As the bridge leads from ours to theirs, every figure here is theirs minus ours."""
    decimals = report["params"]["decimals"]
    by_cause = _group_by(itemgetter("cause", "detail"), report["orders"])
    groups = [by_cause[step["cause"], step["detail"]] for step in report["bridge"]]
    steps = [step for orders in groups for step in _cause_steps(orders)]
    if report["level"] != "order" and report["delta_cents"]:
        steps = [_Step("gap", "Gap", -report["delta_cents"], "")]
    yield _reconciliation_summary(report)
    yield _Bridge(
        _Step("ours", "Our total", report["ours_cents"], ""),
        sorted(steps, key=lambda step: -abs(step.cents)),
        _Step("theirs", "Their total", report["theirs_cents"], ""),
        decimals,
    )
    if groups:
        yield _Heading("The largest orders of each cause")
        header = ("cause", "order", "shop", "step", "our rows", "their rows")
        yield _Ranking("<<<><<", header, "order", groups, partial(_gap_rows, decimals), most=3)
        yield _Heading("What to do next")
        yield _Tabular("<<", ("cause", "next"), _distinct(_advice_rows(report)))
    if not groups or any(step["cause"] == "other_shop" for step in report["bridge"]):
        yield from _shop_blocks(report["shops"], "theirs minus ours", -1, decimals)
    yield from _lead_blocks(report)


def _reconciliation_summary(report: _Reconciliation) -> _Answer:
    money = partial(_money, decimals=report["params"]["decimals"])
    subject = "Our total" if report["shop"] is None else f"Our total for {report['shop']}"
    names = [file["name"] for file in report["other"]]
    theirs = f"that of {names[0]}" if len(names) == 1 else "theirs"
    delta = report["delta_cents"]
    sentence = f"{subject} is {money(abs(delta))} {'above' if delta > 0 else 'below'} {theirs}."
    if report["ok"]:
        sentence = f"{subject} agrees with {theirs}."
    elif not delta:
        sentence = f"{subject} equals {theirs}, but only because differences cancel."
    if report["level"] != "order":
        compared = "shops" if report["level"] == "shop" else "totals"
        return _Answer(sentence, [f"Only the {compared} could be compared, and not the orders."])
    agreed = report["agreed"]
    return _Answer(
        sentence,
        [
            f"Orders that differ: {len(report['orders']):,}. "
            f"Orders that agree: {agreed['orders']:,}, with {money(agreed['amount_cents'])}."
        ],
    )


def _cause_name(cause: str) -> str:
    return "unexplained" if cause == _UNEXPLAINED.name else cause


def _cause_steps(orders: list[_OrderGap]) -> Iterator[_Step]:
    """Pluses and minuses stay apart, since together they could hide each other."""
    cause = orders[0]["cause"]
    detail = f" ({orders[0]['detail']})" if orders[0]["detail"] else ""
    for group in _group_by(lambda order: order["delta_cents"] > 0, orders).values():
        cents = -sum(order["delta_cents"] for order in group)
        yield _Step(
            _cause_name(cause),
            _CAUSE_TEXTS[cause].label,
            cents,
            _plural(len(group), "order") + detail,
        )


def _gap_rows(decimals: int, order: _OrderGap) -> Iterator[_Cells]:
    def describe(rows: list[_Row]) -> str:
        places = _describe_places(rows, most=4) or "none"
        is_counted = any(row["fate"] == "counted" for row in rows)
        return f"{places} = {_money(_counted_cents(rows), decimals)}" if is_counted else places

    step = _signed_money(-order["delta_cents"], decimals)
    is_moved = order["cause"] == "other_shop"
    shops = [_shops_of(rows) for rows in (order["ours"], order["theirs"])]
    shop = " / ".join(shops) if is_moved else shops[0] or shops[1]
    sides = map(describe, (order["ours"], order["theirs"]))
    yield _Term.of(order["cause"]), order["order_id"], shop, step, *sides


def _shops_of(rows: list[_Row]) -> str:
    current = (row["shop"] for row in rows if row["fate"] != "superseded")
    return ", ".join(_distinct(filter(None, current)))


def _counted_cents(rows: list[_Row]) -> int:
    return sum(row["amount_cents"] for row in rows if row["fate"] == "counted")


def _describe_places(rows: list[_Row], most: int | None = None) -> str:
    """Such as "a.csv:3,4; b.csv:9 excluded"."""
    places = []
    for (file, fate), group in _group_by(itemgetter("file", "fate"), rows[:most]).items():
        lines = ",".join(str(row["line"]) for row in group)
        places.append(f"{file}:{lines}" if fate == "counted" else f"{file}:{lines} {fate}")
    more = [f"{len(rows) - most:,} more"] if most and len(rows) > most else []
    return "; ".join(places + more)


def _advice_rows(report: _Reconciliation) -> Iterator[_Cells]:
    filters = [word for key in ("exclude", "only") for word in _spell_option(report["params"], key)]
    for step in report["bridge"]:
        advice = _CAUSE_TEXTS[step["cause"]].advice
        yield (
            _Term.of(step["cause"]),
            advice.format(detail=step["detail"], filters=" ".join(filters)),
        )


def _lead_blocks(report: _Reconciliation) -> Iterator[_Block]:
    lines = [f"  {_describe_lead(lead, report['params']['decimals'])}" for lead in report["leads"]]
    if lines:
        yield _Heading("Leads")
        yield _Paragraph(["Leads are hints, not proof:", *lines])
    elif report["level"] != "order" and not report["ok"]:
        yield _Paragraph(
            ["No lead: no group of our rows has just this money. Ask for their orders."]
        )


def _describe_lead(lead: _Lead, decimals: int) -> str:
    money = _money(lead["amount_cents"], decimals)
    group = {
        "value": f"{lead['column']}={lead['value']}",
        "column": f"the column {lead['column']}",
    }.get(lead["by"], f"the {lead['by']} {lead['value']}")
    if lead["cause"]:
        share = "all" if lead["orders"] == lead["of_orders"] else f"{lead['orders']:,} of the"
        label = _CAUSE_TEXTS[lead["cause"]].label.lower()
        return f"{share} {lead['of_orders']:,} orders with {group} are {label} ({money})"
    scope = "the whole" if lead["shop"] is None else lead["shop"]
    if lead["rows"] is None:
        return f"{scope}: {lead['value']}"
    rows = _plural(lead["rows"], "row" if lead["by"] == "fate" else f"{lead['fate']} row")
    return f"{scope}: the gap equals {group} ({rows}, {money})"


def _probe_blocks(report: _ProbeReport) -> Iterator[_Block]:
    marks = {(name, output): "f" for name in report["row_filters"] for output in _OUTPUT_COLUMNS}
    marks |= {(effect["input"], effect["output"]): "x" for effect in report["evidence"]}
    for mark, pairs in (("?", report["unconfirmed"]), ("UNDECLARED", report["undeclared"])):
        for name, output in pairs:
            marks[name, output] = mark
    matrix = [
        (name, *(marks.get((name, output), ".") for output in (*_OUTPUT_COLUMNS, _EVERY_ROW)))
        for name in sorted({name for name, _ in marks})
    ]
    yield _Tabular("<>>>>>", ("input", *_OUTPUT_COLUMNS, "row filter"), matrix)

    legend = ["x: disturbing the input moved it"]
    if report["row_filters"]:
        legend.append("f: the input moves it by deciding which rows count")
    if report["unconfirmed"]:
        legend.append("?: declared, but these rows could not show it")
    yield _Paragraph([*legend, f"unused: {', '.join(report['unused']) or 'none'}"])

    is_whole = report["rows"] == report["total_rows"]
    scope = "all" if is_whole else f"a sample of {report['rows']:,} of"
    rows = _plural(report["total_rows"], "row")
    verdict = "NOT AS DECLARED: more moves than"
    if report["ok"]:
        verdict = "AS DECLARED: nothing moves but what"
    yield _Paragraph([f"{verdict} the code declares, on {scope} {rows}."])


def _history_blocks(report: _HistoryReport) -> Iterator[_Block]:
    if not report["runs"]:
        yield _Paragraph(["No kept run matches."])
        return
    header = ("kept at (UTC)", "run_id", report["shop"] or "total", "changed", "read")
    yield _Tabular("<<><<", header, list(map(_listed_run_cells, report["runs"])))


def _listed_run_cells(run: _ListedRun) -> _Cells:
    money = "gone" if run["output"] is None else "damaged"
    if run["amount_cents"] is not None:
        money = _money(run["amount_cents"], run["decimals"] or 0)
    newest = [f"{entry['name']} {entry['sha256'][:12]}" for entry in run["inputs"][-3:]]
    earlier = len(run["inputs"]) - len(newest)
    read = ", ".join([f"{earlier:,} earlier"] * bool(earlier) + newest)
    when = run["kept_at"][:19].replace("T", " ")
    return when, run["run_id"], money, ", ".join(run["changed"]) or "-", read


def _history_verdict_blocks(report: _HistoryVerdict) -> Iterator[_Block]:
    failed = [run["run_id"] for run in report["runs"] if not run["ok"]]
    runs = _plural(len(report["runs"]), "kept run")
    yield _Tabular("<<", (), [("FAILED", run_id) for run_id in failed])
    verdict = f"NOT VERIFIED: {len(failed):,} of {runs} failed."
    yield _Paragraph([verdict if failed else f"VERIFIED: all of {runs} rebuild byte for byte."])


def _event_blocks(report: _TraceReport) -> Iterator[_Block]:
    yield _Verbatim("\n".join(map(_json_text, report["events"])))


def _draft_blocks(report: _ProbeReport) -> Iterator[_Block]:
    yield _Verbatim(report["contract"].rstrip("\n"))


# A report gets the first layout whose keys it has.
_LAYOUTS: dict[tuple[str, ...], Callable[[Any], Iterator[_Block]]] = {
    ("files",): _digest_blocks,
    ("manifest",): _run_blocks,
    ("checks",): _verdict_blocks,
    ("events",): _event_blocks,
    ("causes",): _difference_blocks,
    ("bridge",): _reconciliation_blocks,
    ("totals",): _trace_blocks,
    ("runs", "shop"): _history_blocks,
    ("runs",): _history_verdict_blocks,
    ("contract",): _draft_blocks,
    ("measured",): _probe_blocks,
}


def _blocks_of(report: Mapping[str, Any]) -> list[_Block]:
    """Empty for a report that has only findings."""
    for keys, lay_out in _LAYOUTS.items():
        if all(key in report for key in keys):
            return list(lay_out(report))
    return []


# ---- Blocks to text ------------------------------------------------------------------------------

_CONTROLS = (
    "[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]"
)


def _render_text(blocks: Iterable[_Block], show_all: bool) -> str:
    texts = ["\n".join(_text_lines(block, show_all)) for block in blocks]
    return "\n".join(f"{text}\n" for text in texts if text)


def _text_lines(block: _Block, show_all: bool) -> list[str]:
    if isinstance(block, _Verbatim):
        return [block.text]
    if isinstance(block, _Paragraph):
        return [_escape_controls(line) for line in block.lines]
    if isinstance(block, _Answer):
        return [_escape_controls(line) for line in (block.sentence, *block.lines)]
    if isinstance(block, _Tabular):
        return _align_table(block)
    if isinstance(block, _Bridge):
        return _align_table(block.as_table())
    return _ranking_lines(block, show_all) if isinstance(block, _Ranking) else []


def _ranking_lines(ranking: _Ranking, show_all: bool) -> list[str]:
    rest = 0 if show_all else ranking.count_from(ranking.most)
    if not rest:
        return _align_table(ranking.cut(0, None))
    more = _plural(rest, f"more {ranking.noun}")
    return [*_align_table(ranking.cut(0, ranking.most)), f"... and {more}; --all lists them"]


def _align_table(table: _Tabular) -> list[str]:
    rows = [table.header, *table.rows] if table.header else table.rows
    texts = [[_cell_text(cell) for cell in row] for row in rows]
    widths = [max(map(_display_width, column)) for column in zip(*texts, strict=True)]
    return ["  ".join(map(_pad, row, widths, table.alignment)).rstrip() for row in texts]


def _cell_text(cell: _Cell) -> str:
    return f"{cell:,}" if isinstance(cell, int) else _escape_controls(cell or "")


def _pad(text: str, width: int, alignment: str) -> str:
    padding = " " * (width - _display_width(text))
    return text + padding if alignment == "<" else padding + text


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


def _render_page(blocks: list[_Block], footer: list[_Block]) -> str:
    title = next(block.sentence for block in blocks if isinstance(block, _Answer))
    lines = [
        f"<title>{_html(title)}</title>",
        *("<main>", *map(_page_part, blocks), "</main>"),
        *("<footer>", *map(_page_part, footer), "</footer>"),
        "</html>\n",
    ]
    return _PAGE_START + _PAGE_HEAD + "\n".join(lines)


def _html(cell: _Cell) -> str:
    from html import escape

    return escape(_cell_text(cell.label if isinstance(cell, _Term) else cell))


def _page_part(block: _Block) -> str:
    if isinstance(block, _Verbatim):
        return f"<pre>{_html(block.text)}</pre>"
    if isinstance(block, _Paragraph):
        return "\n".join(f"<p>{_html(line)}</p>" for line in block.lines)
    if isinstance(block, _Answer):
        return f"<h1>{_html(block.sentence)}</h1>\n<p>{'<br>'.join(map(_html, block.lines))}</p>"
    if isinstance(block, _Heading):
        return f"<h2>{_html(block.text)}</h2>"
    if isinstance(block, _Tabular):
        return _page_table(block)
    return _waterfall(block) if isinstance(block, _Bridge) else "\n".join(_page_ranking(block))


def _page_ranking(ranking: _Ranking) -> Iterator[str]:
    yield _page_table(ranking.cut(0, ranking.most))
    omitted = ranking.count_from(_MAX_ITEMS_IN_PAGE)
    folded = ranking.count_from(ranking.most) - omitted
    if folded:
        yield f"<details><summary>{_plural(folded, f'more {ranking.noun}')}</summary>"
        yield _page_table(ranking.cut(ranking.most, _MAX_ITEMS_IN_PAGE))
        yield "</details>"
    if omitted:
        more = _plural(omitted, f"more {ranking.noun}")
        yield f'<p class="rest">Not on this page: {more}. A .csv report lists them all.</p>'


def _page_table(table: _Tabular) -> str:
    styles = ["number" if side == ">" else "text" for side in table.alignment]
    labels = list(map(_html, table.header or [""] * len(styles)))
    lines = ['<table class="wide">' if len(styles) > 4 else "<table>"]
    if table.header:
        cells = "".join(map('<th class="{}">{}</th>'.format, styles, labels))
        lines.append(f"<thead><tr>{cells}</tr></thead>")
    lines += [f"<tr>{''.join(map(_page_cell, row, styles, labels))}</tr>" for row in table.rows]
    return "\n".join([*lines, "</table>"])


def _page_cell(cell: _Cell, style: str, label: str) -> str:
    text = _html(cell)
    if style == "text" and re.fullmatch(r"\S{1,16}", text):  # an id must not break at its hyphen
        style = "word"
    return f'<td class="{style}" data-label="{label}">{text}</td>'


_WATERFALL_ROW = 64  # pixels: a line of text, a remark and a bar


def _waterfall(bridge: _Bridge) -> str:
    """Positions are percentages and the text keeps its size, so that it fits any width."""
    levels = list(accumulate((step.cents for step in bridge.steps), initial=bridge.start.cents))
    spread = max(levels) - min(levels) or abs(levels[0]) or 1
    base = _axis_start(min(levels), spread) - _axis_start(-max(levels), spread)
    low = min(base, *levels)
    span = max(base, *levels) - low or 1
    spans = [(base, levels[0]), *pairwise(levels), (base, levels[-1])]
    parts = []
    for place, step in enumerate([bridge.start, *bridge.steps, bridge.end]):
        start, end = (100 * (level - low) / span for level in spans[place])
        is_total = place in (0, len(spans) - 1)
        parts.append(f'<g transform="translate(0 {place * _WATERFALL_ROW})">')
        parts += _waterfall_row(step, start, end, is_total, bridge.decimals)
        if is_total and base:
            parts.append(
                f'<rect class="cut" x="{abs(start - 3):.2f}%" y="36" width="4" height="14"/>'
            )
        parts.append("</g>")
    axis = f"The bars are cut: the axis starts at {_money(base, bridge.decimals)}." if base else ""
    height = len(spans) * _WATERFALL_ROW
    svg = f'<svg width="100%" height="{height}" role="group" aria-label="The bridge">'
    return "\n".join(["<figure>", svg, *parts, f"</svg><figcaption>{axis}</figcaption></figure>"])


def _axis_start(lowest: int, spread: int) -> int:
    """A round figure just short of the totals, or steps a thousandth their size would not show."""
    unit: int = 10 ** (len(str(spread // 5)) - 1)
    return max(0, (lowest - spread // 5 - 1) // unit * unit)


def _waterfall_row(
    step: _Step, start: float, end: float, is_total: bool, decimals: int
) -> Iterator[str]:
    direction = "up" if step.cents > 0 else "down"
    kind = "total" if is_total or not step.cents else direction
    weight = 700 if is_total else 400
    amount = (_money if is_total else _signed_money)(step.cents, decimals)
    remark = step.remark if len(step.remark) <= 56 else f"{step.remark[:55]}…"
    width = max(abs(end - start), 0.5 if step.cents else 0)
    left = min(start, end, 100 - width)
    yield f'<text y="{15 if remark else 30}" font-weight="{weight}">{_html(step.label)}</text>'
    yield f'<text class="remark" y="30">{_html(remark)}</text>'
    yield (
        f'<text class="{kind}" x="100%" y="{15 if remark else 30}" text-anchor="end" '
        f'font-weight="700">{amount}</text>'
    )
    yield '<rect class="track" y="36" width="100%" height="14"/>'
    yield f'<rect class="{kind}" x="{left:.2f}%" y="36" width="{width:.2f}%" height="14"/>'


# ---- Reports for someone who has no terminal -----------------------------------------------------


def _write_report(path: str, answer: Mapping[str, Any], command: str) -> None:
    is_page = not path.lower().endswith(".csv")
    if is_page:
        data = _render_page(_blocks_of(answer), list(_provenance_blocks(answer, command))).encode()
    else:
        lines = (f"{','.join(cells)}\r\n" for cells in _sheet_rows(answer))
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
    words = ["python", "lineage.py", "trace", output]
    for flag in question._replace(report=None).flags():
        value = getattr(question, flag.removeprefix("--"))
        words += _repeat_flag(flag, value if isinstance(value, list) else [value])
    for key, value in sorted(question.options.items()):
        words += _spell_keyword(key, value)
    return _quote_command(*words).strip("`")


def _provenance_blocks(answer: Mapping[str, Any], command: str) -> Iterator[_Block]:
    if answer["findings"]:
        yield _Heading("Notes")
        yield _Paragraph(_render_findings(answer["findings"]).split("\n")[:-1])
    sides = {"Our run": answer}
    if "causes" in answer:
        sides = {"The old run": answer["old"], "The new run": answer["new"]}
    if answer.get("other"):
        sides["Their files"] = {"params": answer["other_params"], "inputs": answer["other"]}
    for title, side in sides.items():
        rows = [("run_id", side["run_id"])] if "run_id" in side else []
        rows.append(("options", " ".join(_spell_options(side["params"])) or "none"))
        rows += [(file["name"], file["sha256"]) for file in side["inputs"]]
        yield _Heading(title)
        yield _Ranking("<<", (), "file", [rows], lambda row: [row])
    yield _Heading("To repeat this")
    yield _Tabular("<<", (), [("command", command)])


def _sheet_rows(answer: Mapping[str, Any]) -> Iterator[list[str]]:
    """No column is named order_id, so that the report can never be taken for a drop."""
    decimals = answer.get("new", answer)["params"]["decimals"]
    sides = ("after", "before") if "causes" in answer else (_OURS, _THEIRS)
    if "rows" in answer:
        return _sheet_of_rows(answer["rows"], decimals)
    if answer.get("level", "order") == "order":
        return _sheet_of_orders(answer["orders"], sides, decimals)
    whole = [answer] if answer["delta_cents"] else []
    return _sheet_of_shops(answer["shops"] or whole, sides, decimals)


def _sheet_of_rows(rows: list[Any], decimals: int) -> Iterator[list[str]]:
    yield ["file", "line", "order", "shop", "fate", "superseded_by", "qty", "amount"]
    for row in rows:
        labels = [row[key] for key in ("file", "line", "order_id", "shop", "fate")]
        winner = _place(row["superseded_by"]) if "superseded_by" in row else None
        figures = ["", ""]
        if row["qty"] is not None:
            figures = [str(row["qty"]), _sheet_money(row["amount_cents"], decimals)]
        yield [*_sheet_texts(*labels, winner), *figures]


def _sheet_of_orders(
    orders: list[Any], sides: tuple[str, str], decimals: int
) -> Iterator[list[str]]:
    columns_of_sides = [f"{side}{part}" for side in sides for part in ("", "_shop", "_rows")]
    yield ["order", "cause", "detail", "_minus_".join(sides), *columns_of_sides]
    for order in orders:
        cause = _cause_name(order.get("cause", "inputs"))
        cells = _sheet_texts(order["order_id"], cause, order.get("detail"))
        cells.append(_sheet_money(order["delta_cents"], decimals))
        for rows in (order[side] for side in sides):
            cells.append(_sheet_money(_counted_cents(rows), decimals))
            cells += _sheet_texts(_shops_of(rows), _describe_places(rows))
        yield cells


def _sheet_of_shops(
    changes: list[Any], sides: tuple[str, str], decimals: int
) -> Iterator[list[str]]:
    yield ["shop", "_minus_".join(sides)]
    for change in changes:
        yield [*_sheet_texts(change["shop"]), _sheet_money(change["delta_cents"], decimals)]


def _sheet_money(cents: int, decimals: int) -> str:
    return _money(cents, decimals).replace(",", "")


def _sheet_texts(*cells: object) -> list[str]:
    return [_spreadsheet_cell("" if cell is None else str(cell)) for cell in cells]


# ==== 18. Command line ============================================================================


class _Flag(NamedTuple):
    """A flag that is no option of the build. It is passed on as the keyword of the same name."""

    name: str
    placeholder: str  # a switch has none
    help: str
    parse: Callable[[str], Any] = str
    is_repeatable: bool = False


class _Command(NamedTuple):
    function: Callable[..., Any]
    purpose: str
    paths_help: str | None  # None if it takes one OUTPUT
    flags: Sequence[_Flag] = ()
    takes_options: bool = False


_JSON_FLAG = _Flag("--json", "", "print the result as one JSON object")
_DROPS_FLAG = _Flag("--drops", "DIR", "the folder where the run's drops are now")
_INPUT_FLAGS = (
    _Flag(
        "--glob",
        "PATTERN",
        "which files of a folder are drops, such as '*.xlsx' or '**/*.csv*' (repeatable)",
        _decode_argument,
        is_repeatable=True,
    ),
    _Flag("--like", "OUTPUT", "start from that run's options; the value none clears one"),
)
_COMMANDS = {
    "digest": _Command(
        digest, "Print SHA-256 hashes as sha256sum does.", "a file, or a folder of drops"
    ),
    "run": _Command(
        run,
        "Sum the drops by shop, and write the output and its manifest.",
        "a drop, or a folder of drops",
        [
            _Flag("--out", "FILE", "the output; its manifest goes beside it (default: shops.csv)"),
            _Flag("--conformed", "FILE", "also write the rows as JSON Lines, cast to the contract"),
            _Flag("--keep", "DIR", "also save the run, with its drops and code, as DIR/<run_id>/"),
            _Flag(
                "--jobs", "N", "processes that read drops (default: up to 4, for large inputs)", int
            ),
        ],
        takes_options=True,
    ),
    "verify": _Command(
        verify,
        "Rebuild an output from its recorded drops, and compare the bytes.",
        None,
        [
            _DROPS_FLAG,
            _Flag("--ignore-code", "", "accept another lineage.py, if it gives the same bytes"),
        ],
    ),
    "trace": _Command(
        trace,
        "Lead from a number to its rows, or from a difference to its causes.",
        None,
        [
            _DROPS_FLAG,
            _Flag(
                "--shop",
                "NAME",
                "this shop and its rows, instead of the ledger of all shops",
                _decode_argument,
            ),
            _Flag(
                "--against", "OLD", "split OUTPUT minus the output OLD into code, inputs and params"
            ),
            _Flag("--order", "ID", "this order's rows, and what became of each", _decode_argument),
            _Flag(
                "--reconcile",
                "OTHER",
                "explain the gap to their file, folder or output; the options below say how to "
                "read their files, by default with --duplicates sum, no qty and our --decimals",
                is_repeatable=True,
            ),
            _Flag(
                "--expect",
                "AMOUNT",
                "seek leads on the gap to this total, such as 1,234.50",
                _decode_argument,
            ),
            _Flag("--reads", "X", "list the kept runs that read this file's bytes, or this hash"),
            _Flag("--report", "FILE", "also write the answer as a .html page or a .csv file"),
            _Flag("--all", "", "list every row or order, not only the largest"),
            _Flag("--openlineage", "", "print the run as OpenLineage events, one on each line"),
        ],
        takes_options=True,
    ),
    "probe": _Command(
        probe,
        "Measure which input columns feed which output columns.",
        "drops, a folder, or an output",
        [
            _DROPS_FLAG,
            _Flag(
                "--rows", "N", "experiment on a sample of N rows; 0 for all (default: 2000)", int
            ),
            _Flag("--draft-contract", "", "print a contract drawn from these drops"),
        ],
        takes_options=True,
    ),
}


def _main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(1_000_000)  # rows make many lists and no cycles, so collecting only costs time
    words = _protect_values(sys.argv[1:] if argv is None else argv)
    try:
        report, exit_code = _perform(words)
        _print(sys.stderr, _render_findings(report["findings"]))
        if "--json" in words:
            _print(sys.stdout, _json_text(report) + "\n")
        else:
            _print_text(_render_text(_blocks_of(report), show_all="--all" in words))
        return exit_code
    except (OSError, KeyboardInterrupt, MemoryError) as error:
        _give_up_printing(error)
        return 2


def _perform(words: list[str]) -> tuple[Mapping[str, Any], int]:
    """A command's report, and the exit code."""
    warnings = []
    try:
        arguments = vars(_make_parser(words).parse_args(words))
        command = _COMMANDS[arguments.pop("command")]
        keywords = {
            key: _parse_option(key, given)
            for key, given in arguments.items()
            if key not in ("json", "all")
        }
        warnings = list(_find_overruled_options(arguments))
        with _progress_line():
            report = command.function(**keywords)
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


def _find_overruled_options(arguments: dict[str, Any]) -> Iterator[Finding]:
    for key, option in _OPTIONS.items():
        words = arguments.get(key, []) if option.placeholder else []
        for word in option.form.overruled(words) if len(words) > 1 else ():
            cause = f"{option.flag} {_decode_argument(word)} has no effect, since a later one wins"
            yield _finding("repeated_option", "warn", cause)


def _parse_option(key: str, given: Any) -> Any:
    """`given` is a list of words, if this is an option of the build that takes a value."""
    option = _OPTIONS.get(key)
    if option is None or not option.placeholder:
        return given
    if option.form.none_clears and [word.strip() for word in given] == ["none"]:
        return option.default
    is_path = isinstance(option.form, _FileContent)
    try:
        return option.form.parse(given if is_path else list(map(_decode_argument, given)))
    except ValueError:
        cause = f"{option.flag} takes {option.placeholder}; it got {_quote_list(given)}"
        raise _usage_error(cause) from None


def _protect_values(words: Sequence[str]) -> list[str]:
    """Rewrite the words that argparse would misread."""
    switches = [option.flag for option in _OPTIONS.values() if not option.placeholder]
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


_FLAGS_WITH_SIGNED_VALUES = ("--shop", "--order", "--expect", "--timezone", "--source-timezone")


def _make_parser(words: list[str]) -> Any:
    import argparse

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> Any:
            raise _usage_error(f"{message}; see `{self.prog} --help`")

        def _print_message(self, message: str, file: Any = None) -> None:
            _print(file, message)  # argparse would pass over a full disk

    style: dict[str, Any] = {
        "allow_abbrev": False,
        # A fixed width spares argparse the import of shutil.
        "formatter_class": partial(argparse.HelpFormatter, width=100, max_help_position=32),
        # What is not given is left to the function's default.
        "argument_default": argparse.SUPPRESS,
    }
    parser = Parser(
        "lineage",
        description="Sum order files (drops) by shop, exactly, "
        "and prove where each number came from.",
        epilog="Exit status: 0 fine, 1 the data or the record is wrong, "
        "2 the command could not start or finish.",
        **style,
    )
    parser.add_argument("--version", action="version", version=f"lineage.py {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        purpose = command.purpose
        usage = f"lineage {name} {'PATH...' if command.paths_help else 'OUTPUT'} [options]"
        subparser = subparsers.add_parser(
            name, help=purpose, description=purpose, usage=usage, **style
        )
        if name in words:
            _add_arguments(subparser, command)
    return parser


def _add_arguments(parser: Any, command: _Command) -> None:
    if command.paths_help:
        parser.add_argument("paths", nargs="+", metavar="PATH", help=command.paths_help)
    else:
        what = "a run's output or manifest, a kept run (DIR/<run_id>), or a folder of kept runs"
        parser.add_argument("output", metavar="OUTPUT", help=what)
    for flag in (_JSON_FLAG, *command.flags, *(_INPUT_FLAGS if command.takes_options else ())):
        _add_flag(parser, flag)
    for title, options in _OPTION_GROUPS.items() if command.takes_options else ():
        group = parser.add_argument_group(title)
        for key, option in options.items():
            _add_option(group, key, option)


def _add_flag(parser: Any, flag: _Flag) -> None:
    if not flag.placeholder:
        parser.add_argument(flag.name, action="store_true", help=flag.help)
        return
    action = "append" if flag.is_repeatable else "store"
    parser.add_argument(
        flag.name, action=action, metavar=flag.placeholder, type=flag.parse, help=flag.help
    )


def _add_option(parser: Any, key: str, option: _Option) -> None:
    from argparse import SUPPRESS

    text = option.help.replace("%", "%%")
    if not option.placeholder:
        parser.add_argument(option.flag, dest=key, action="store_true", help=text)
        parser.add_argument(f"{option.flag} none", dest=key, action="store_false", help=SUPPRESS)
        return
    if isinstance(option.default, str | int):
        text += f" (default: {option.default})"
    parser.add_argument(
        option.flag, dest=key, action="append", metavar=option.placeholder, help=text
    )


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
