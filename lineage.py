#!/usr/bin/env python3
"""Sum order files by shop, exactly, and prove where each number came from.

The five commands are also functions. Each returns the object that `--json` prints, and prints nothing.

A section uses only names from the sections above it:

 1. Records          the data that is passed around, stored and returned
 2. Parameters       one table that yields the flags, the defaults and their validation
 3. Files            hashing, naming, reading and safe writing
 4. Values           text and exact numbers
 5. Tables           a drop as columns of cells, found by name
 6. Delimited text   CSV and its kin to a table
 7. JSON Lines       the same for JSON, with numbers left as written
 8. Rows             cells to values, and the rows that have to be rejected
 9. Aggregation      rows to fates and totals, beside the lineage that it declares
10. Casts            the one recursive cast that checks a type and conforms a value
11. Contract files   TOML, JSON and Iceberg to one contract
12. Contract checks  a drop against its contract
13. Building         drops and params in, a result out: every command but digest rests on `_build`
14. Manifests        recording a result, and reading the record
15. Folders          which files are drops, and which may be replaced
16. Kept runs        a run as a folder that stands alone
17. Evidence         finding a record's bytes again, and saying what has changed
18. digest and run   hash; sum and write
19. verify           five checks of a record
20. Differences      two runs, subtracted cause by cause
21. OpenLineage      a run as events
22. trace            a number to its rows
23. Drafts           a contract drawn from drops
24. probe            column lineage by experiment
25. Text             results, laid out for people
26. Command line     the only place that parses arguments, prints or picks an exit code

Start-up is half of a day's run, so a module that only some runs need is imported where it is used.
"""

import csv
import gc
import hashlib
import io
import json
import os
import re
import sys
import time
import unicodedata
import zlib
from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import accumulate, chain, compress, count, cycle, islice, pairwise, product
from operator import gt, itemgetter, lt, mul
from types import UnionType
from typing import Any, Literal, NamedTuple, NotRequired, Required, TypedDict, Union, cast, get_args, get_origin

__version__ = "1.0.0"
__all__ = ["Finding", "LineageError", "digest", "probe", "run", "trace", "verify"]


# ---- 1. Records ------------------------------------------------------------------------------------------------------

_Path = str | os.PathLike[str]
_Severity = Literal["stop", "warn", "note"]
_FATES = ("counted", "superseded", "excluded", "below_min_qty", "rejected")
_COUNTED, _SUPERSEDED, _EXCLUDED, _BELOW_MIN_QTY = range(4)
_OUTPUT_COLUMNS = ("shop", "orders", "qty", "amount_cents")
_LIKE_FINDINGS = 20


class Finding(TypedDict):
    """Something that a command noticed. The message stands alone: it repeats the file and line."""

    kind: str
    severity: _Severity
    message: str
    file: str | None
    line: int | None
    column: str | None
    rows: NotRequired[int]
    amount_cents: NotRequired[int]
    affects: NotRequired[list[str]]
    owner: NotRequired[str | None]


class LineageError(Exception):
    """A command has no answer: the data or the record is wrong (`exit_code` 1), or it could not work (2)."""

    def __init__(self, findings: list[Finding], exit_code: int = 1) -> None:
        super().__init__(findings, exit_code)
        self.findings = findings
        self.exit_code = exit_code

    def __str__(self) -> str:
        return "\n".join(finding["message"] for finding in _stops(self.findings))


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


class _Report(TypedDict):
    ok: bool
    findings: list[Finding]


def _finding(
    kind: str,
    severity: _Severity,
    cause: str,
    file: str | None = None,
    line: int | None = None,
    column: str | None = None,
) -> Finding:
    place = f"{file}:{line}: " if line else f"{file}: " if file else ""
    return Finding(kind=kind, severity=severity, message=place + cause, file=file, line=line, column=column)


def _wrong(kind: str, cause: str, file: str | None = None, line: int | None = None) -> LineageError:
    return LineageError([_finding(kind, "stop", cause, file, line)], 1)


def _cannot(kind: str, cause: str, file: str | None = None) -> LineageError:
    return LineageError([_finding(kind, "stop", cause, file)], 2)


def _stops(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding["severity"] == "stop"]


def _capped(findings: Iterable[Finding]) -> list[Finding]:
    """The first few findings of each kind in each file, then how many there were."""
    seen: Counter[tuple[str, _Severity, str | None]] = Counter()
    kept = []
    for finding in findings:
        like = finding["kind"], finding["severity"], finding["file"]
        seen[like] += 1
        if seen[like] <= _LIKE_FINDINGS:
            kept.append(finding)
    return kept + [
        _finding(kind, severity, f"{total} {kind} findings in all; the first {_LIKE_FINDINGS} are shown", file)
        for (kind, severity, file), total in seen.items()
        if total > _LIKE_FINDINGS
    ]


def _added(shape: type, records: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """The sums, key by key, of records whose TypedDict holds only numbers."""
    records = list(records)
    return {key: sum(record[key] for record in records) for key in shape.__annotations__}


def _misfits(value: Any, shape: Any, path: str = "", closed: bool = False) -> Iterator[str]:
    """Where parsed data departs from a type annotation. `closed` also refuses keys that a TypedDict lacks."""
    origin, args = get_origin(shape), get_args(shape)
    prefix = f"{path}." if path else ""
    if hasattr(shape, "__required_keys__") and isinstance(value, dict):
        shapes = shape.__annotations__
        yield from (f"{prefix}{key} is missing" for key in sorted(shape.__required_keys__ - value.keys()))
        for key, item in value.items():
            if key in shapes:
                yield from _misfits(item, shapes[key], prefix + key, closed)
            elif closed:
                yield f"{prefix}{key} is not a known key (known: {', '.join(shapes)})"
    elif origin is list and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _misfits(item, args[0], f"{path}[{index}]", closed)
    elif origin in (dict, Mapping) and isinstance(value, dict):
        for key, item in value.items():
            yield from _misfits(key, args[0], f"the key {prefix}{key}")
            yield from _misfits(item, args[1], f"{prefix}{key}", closed)
    elif origin in (Union, UnionType, Required, NotRequired):
        yield from min((list(_misfits(value, option, path, closed)) for option in args), key=len)
    elif origin is Literal:
        if value not in args:
            yield f"{path} must be one of {', '.join(args)}"
    elif shape is not Any and type(value) is not shape:
        wanted = {str: "text", int: "a whole number", bool: "true or false", list: "a list"}
        yield f"{path or 'the whole'} must be {wanted.get(origin or shape, 'a set of keys and values')}"


# ---- 2. Parameters ---------------------------------------------------------------------------------------------------

_ROLES = ("order_id", "shop", "qty", "amount")


class _Params(TypedDict):
    min_qty: int | None
    duplicates: Literal["last", "first", "sum"]
    exclude: dict[str, list[str]]
    columns: dict[str, str]
    unit_price: bool
    decimals: int
    round: Literal["half-up", "half-even"] | None
    decimal_mark: Literal[".", ","]
    currency_sign: str | None
    encoding: str
    bad_rows: Literal["stop", "skip"]
    contract: dict[str, Any] | None


class _Option(NamedTuple):
    flag: str
    value: str  # how help names the value; a switch has none
    default: Any  # also what an older manifest without the key means, so a new default must be the old behaviour
    help: str
    rule: str = ""  # what `holds` demands beyond the type
    holds: Callable[[Any], object] = lambda value: True


def _is_text_encoding(name: str) -> bool:
    try:
        return "0".encode(name).decode(name) == "0"
    except (LookupError, ValueError):
        return False


_OPTIONS = {
    "min_qty": _Option("--min-qty", "N|none", 1, "leave out rows with a smaller qty; none counts returns too"),
    "duplicates": _Option(
        "--duplicates", "last|first|sum", "last", "which rows count when they share an order_id; sum is for line items"
    ),
    "exclude": _Option(
        "--exclude",
        "COLUMN=VALUE",
        {},
        "leave out such rows, in any letter case (repeatable)",
        "the name of a column, and values",
        lambda exclude: all(map(str.strip, exclude)),
    ),
    "columns": _Option(
        "--column",
        "ROLE=NAME",
        {role: role for role in _ROLES},
        "your name for order_id, shop, qty or amount (repeatable); qty= makes each row one unit",
        "order_id, shop, qty or amount as ROLE, and a NAME (which only qty may lack)",
        lambda columns: all(role in _ROLES and (name.strip() or role == "qty") for role, name in columns.items()),
    ),
    "unit_price": _Option("--unit-price", "", False, "amount is the price of one unit, so multiply it by qty"),
    "decimals": _Option(
        "--decimals", "N", 2, "digits of the minor unit; 0 for yen and won", "0 to 18", range(19).__contains__
    ),
    "round": _Option("--round", "half-up|half-even", None, "round each row to the minor unit instead of refusing it"),
    "decimal_mark": _Option("--decimal-mark", ".|,", ".", "the decimal mark, which is never guessed"),
    "currency_sign": _Option(
        "--currency-sign",
        "S",
        None,
        "the one sign allowed before or after an amount, such as $ or 円",
        "a sign that is no part of a number",
        lambda sign: sign is None or re.fullmatch(r"[^\d\s.,()+−▲△-][^\d()+−▲△-]*", sign),
    ),
    "encoding": _Option(
        "--encoding", "NAME", "utf-8", "such as cp932, cp949 or utf-16", "a text encoding", _is_text_encoding
    ),
    "bad_rows": _Option("--bad-rows", "stop|skip", "stop", "skip warns of bad rows and books them as rejected"),
    "contract": _Option("--contract", "PATH", None, "check each drop against a TOML or JSON file or an Iceberg table"),
}


def _params(options: Mapping[str, Any]) -> _Params:
    """Every parameter, checked, and in the one spelling that run_id is made from."""
    given = {key: option.default for key, option in _OPTIONS.items()} | dict(options)
    faults = [f"there is no option {key}" for key in options if key not in _OPTIONS]
    for key, option in _OPTIONS.items():
        if any(_misfits(given[key], _Params.__annotations__[key])) or not option.holds(given[key]):
            faults.append(f"{option.flag} takes {option.rule or option.value or 'true or false'}, not {given[key]}")
    if faults:
        raise _cannot("usage", "; ".join(faults))
    given["columns"] = {role: given["columns"].get(role, role).strip() for role in _ROLES}
    given["exclude"] = {column: sorted(set(values)) for column, values in sorted(given["exclude"].items())}
    return cast(_Params, given)


def _flags(params: Mapping[str, Any], keys: Iterable[str] = ()) -> list[str]:
    """The command-line words for these keys of params or, by default, for all that were not left at their default."""
    words = []
    for key in keys or [key for key, option in _OPTIONS.items() if params[key] != option.default]:
        option, value = _OPTIONS[key], params[key]
        if key == "columns":
            values = [f"{role}={name}" for role, name in value.items() if name != role]
        elif key == "exclude":
            values = [f"{column}={text}" for column, texts in value.items() for text in texts]
        else:
            values = ["none"] if key == "min_qty" and value is None else [] if value is None else [str(value)]
        if option.value and key != "contract":
            words += [word for text in values for word in (option.flag, text)]
        elif value:
            words.append(option.flag)
    return words


def _needed(params: _Params) -> list[str]:
    """The columns that a run reads."""
    return list(dict.fromkeys(name for name in [*params["columns"].values(), *params["exclude"]] if name))


# ---- 3. Files --------------------------------------------------------------------------------------------------------

_MAX_DROP = 2 << 30
_MAX_DOCUMENT = 64 << 20
_TEMPORARY = re.compile(r"\.lineage-[0-9a-f]{16}\.tmp")

with open(__file__, "rb") as _own_file:  # at import, so that a later edit is not taken for the code that ran
    _CODE = _own_file.read()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _hash_file(path: str) -> _File:
    with open(path, "rb") as file:
        sha256, size = hashlib.sha256(), 0
        while block := file.read(1 << 18):
            sha256.update(block)
            size += len(block)
    return _File(name=path, sha256=sha256.hexdigest(), bytes=size)


def _holds(path: str, sha256: str) -> bool:
    return os.path.isfile(path) and _hash_file(path)["sha256"] == sha256


def _read(path: str, limit: int) -> bytes:
    size = os.stat(path).st_size
    if not os.path.isfile(path):
        raise _cannot("not_a_file", "is not an ordinary file", path)
    if size > limit:
        allowed = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
        raise _cannot("limit", f"is too large: {size:,} bytes, where the limit is {allowed}", path)
    with open(path, "rb") as file:
        return file.read()


def _json(value: Any, **style: Any) -> bytes:
    """UTF-8 JSON. The stray bytes of a file name that is not UTF-8 become escapes that read back the same."""
    return json.dumps(value, ensure_ascii=False, **style).encode("utf-8", "backslashreplace")


def _load_document(path: str, noun: str, parse: Callable[[str], Any] = json.loads) -> dict[str, Any]:
    """Read a manifest or a contract."""
    data = _read(path, _MAX_DOCUMENT)
    try:
        if data.startswith(b"\x1f\x8b"):  # gzip, as Iceberg may write it
            data = zlib.decompressobj(wbits=31).decompress(data, _MAX_DOCUMENT + 1)
            if len(data) > _MAX_DOCUMENT:
                raise _cannot("limit", "is too large: it unpacks to more than the limit of 64 MiB", path)
        content = parse(data.decode("utf-8-sig"))
    except (ValueError, RecursionError, zlib.error) as error:
        raise _cannot(f"bad_{noun}", f"is not a readable {noun}: {error}", path) from None
    if not isinstance(content, dict):
        raise _cannot(f"bad_{noun}", f"is not a readable {noun}: it must be a JSON object", path)
    return content


def _paths(paths: _Path | Iterable[_Path]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _portable(path: str) -> str:
    """A path as text that is the same under every locale."""
    return os.fsencode(path).decode("utf-8", "surrogateescape")


def _typed(word: str) -> str:
    """What the user typed, also where an ASCII locale could not decode it."""
    return word.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")


def _native(name: str) -> str:
    """The path that `_portable` gave this text."""
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", name):
        raise _cannot("bad_manifest", f"a manifest names the file {name!a}, which no file system allows")
    return os.fsdecode(name.encode("utf-8", "surrogateescape"))


def _relative(path: str, folder: str) -> str:
    """How a manifest in this folder names a path: with forward slashes, and right across symbolic links."""
    name = os.path.relpath(path or ".", folder or ".")
    if os.path.realpath(os.path.join(folder, name)) != os.path.realpath(path):
        name = os.path.relpath(os.path.realpath(path), os.path.realpath(folder))
    return _portable(name).replace(os.sep, "/")


def _resolve(folder: str, name: str) -> str:
    """The path that `_relative` gave this name."""
    path = os.path.join(folder, _native(name))
    short = os.path.normpath(path)
    return short if os.path.realpath(short) == os.path.realpath(path) else path


@contextmanager
def _operation() -> Iterator[None]:
    """Turn the system's errors into LineageError."""
    try:
        yield
    except OSError as error:
        file = None if error.filename is None else _portable(error.filename)
        raise _cannot("system_error", error.strerror or str(error), file) from error
    except MemoryError:
        raise _cannot("limit", "out of memory; split the largest drop, or run fewer drops at a time") from None


def _create(path: str, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _remove(path: str) -> None:
    if os.path.isdir(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)


@contextmanager
def _locked(folders: Iterable[str]) -> Iterator[None]:
    """Be the only writer in these folders, where the system can lock, and clear what killed runs left there."""
    with ExitStack() as stack:
        for folder in sorted(set(map(os.path.realpath, folders))):  # in one order, so that no two runs wait forever
            os.makedirs(folder, exist_ok=True)
            with suppress(ImportError, OSError):
                import fcntl

                handle = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX)
                for name in filter(_TEMPORARY.fullmatch, os.listdir(folder)):
                    _remove(os.path.join(folder, name))
        yield


@contextmanager
def _staged(path: str) -> Iterator[str]:
    """A temporary name beside path, which is gone afterwards."""
    temporary = os.path.join(os.path.dirname(path), f".lineage-{os.urandom(8).hex()}.tmp")
    try:
        yield temporary
    except OSError as error:
        raise _cannot("write_failed", f"cannot be written: {error.strerror}", error.filename2 or path) from error
    finally:
        _remove(temporary)


def _replace_all(files: dict[str, bytes]) -> None:
    """Write every file in full, then swap them in, in order. If a swap fails, the earlier ones are undone."""
    with ExitStack() as staging, ExitStack() as undo:
        swaps = []
        for name, data in files.items():
            path = os.path.realpath(name)
            new, old = staging.enter_context(_staged(path)), staging.enter_context(_staged(path))
            _create(new, data)
            with suppress(OSError):  # there may be no old file, or no hard links
                os.chmod(new, os.stat(path).st_mode)  # a private report stays private
                os.link(path, old)
            swaps.append((path, new, old, os.path.exists(path)))
        for path, new, old, existed in swaps:
            os.replace(new, path)
            undo.callback(partial(os.replace, old, path) if existed else partial(os.unlink, path))
        undo.pop_all()


# ---- 4. Values -------------------------------------------------------------------------------------------------------

_MAX_DIGITS = 30
_TOO_LONG = f"is longer than the limit of {_MAX_DIGITS} digits, exponent counted"
# Not NFKC, which would also read 10² as 102.
_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)} | {
    ord(odd): ord(plain) for odd, plain in zip("−–‐△￥￦’\u00a0\u2009\u202f\u3000", "---▲¥₩'    ", strict=True)
}
_SWAP_MARKS = str.maketrans(".,", ",.")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_SIGNS = {("", ""): 1, ("+", ""): 1, ("-", ""): -1, ("▲", ""): -1, ("(", ")"): -1, ("", "-"): -1}
# What a message may suggest as a currency sign. Not 万, k or CR: passing over those would change the amount.
_CURRENCY = r"(?:[A-Z]{1,2})?\$|[£¥\\\u20a0-\u20cf฿円元원]|[A-Z]{3}|kr|zł|Kč"
_NUMBER = r"""(?x)
    (?P<lead> [-+▲(]? ) [ ]*+ (?= \.?[0-9] )
    (?P<whole> [0-9]* | [1-9][0-9]{0,2} (?P<group> [,' ] ) [0-9]{3} (?: (?P=group) [0-9]{3} )* )
    (?: \. (?P<fraction> [0-9]* ) )? (?: [eE] (?P<exponent> [-+]?[0-9]+ ) )?
    [ ]*+ (?P<tail> [-)]? )
"""


class _JsonFloat(str):
    """A JSON number with a fraction or an exponent, as written. Its point is a decimal point, whatever the options."""


class _Notation(NamedTuple):
    mark: str = "."
    sign: str | None = None  # None where the number is not money, "" where no sign was declared
    wary: bool = False  # refuse 4.000, which may be four thousand


class _Numbers(NamedTuple):
    """A column of exact numbers: each is its value divided by 10 ** scale."""

    values: list[int]
    scale: int
    faults: dict[int, str]  # why a cell is no number, by its index; its value is 0


def _quote(text: str) -> str:
    return f'"{text}"' if len(text) <= 60 else f'"{text[:57]}..."'


def _listing(names: Iterable[str], most: int = 8) -> str:
    quoted = [_quote(name) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")


def _several(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _money(cents: int, decimals: int, signed: bool = False) -> str:
    whole, fraction = divmod(abs(cents), 10**decimals)
    sign = "-" if cents < 0 else "+" if signed and cents else ""
    return f"{sign}{whole:,}.{fraction:0{decimals}}" if decimals else f"{sign}{whole:,}"


def _texts(cells: list[str]) -> list[str]:
    """Cells without the spaces around them, in NFC."""
    joined = "".join(cells)
    texts = cells if joined.split(maxsplit=1) == [joined] else list(map(str.strip, cells))
    return texts if joined.isascii() else list(map(partial(unicodedata.normalize, "NFC"), texts))


def _fold(text: str) -> str:
    """Text without regard to letter case, width, spacing and invisible characters."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join((folded if folded.isascii() else re.sub("[\u200b\u2060\ufeff]", "", folded)).split())


@lru_cache(maxsize=1 << 14)
def _key(name: str) -> str:
    """What `order_id`, `Order ID` and `ORDER-ID` have in common."""
    return re.sub("[ _-]", "", _fold(name)) or name.strip()


def _looked_up(keys: list[Any], table: Mapping[Any, Any]) -> list[Any]:
    """The table's value for each key. One itemgetter is the fastest way."""
    return list(itemgetter(*keys)(table)) if len(keys) > 1 else [table[key] for key in keys]


def _nearest(name: str, names: Iterable[str]) -> list[str]:
    """These names, the most alike first."""
    from difflib import SequenceMatcher

    return sorted(sorted(names), key=lambda other: -SequenceMatcher(None, _fold(name), _fold(other)[:200]).ratio())


def _each(convert: Callable[[str], Any], cells: Iterable[str]) -> list[Any]:
    """Convert a column, and each of its distinct cells only once."""
    return list(map(lru_cache(maxsize=None, typed=True)(convert), cells))


def _number(cell: str, notation: _Notation) -> tuple[int, int]:
    """A number as people write it, as (value, scale). A ValueError completes the sentence "The cell ..."."""
    mark, sign, wary = _Notation() if isinstance(cell, _JsonFloat) else notation
    text = _without_sign(cell.translate(_NARROW).strip(), sign)
    pointed = text if mark == "." else text.translate(_SWAP_MARKS)
    if len(text) > 4 * _MAX_DIGITS:
        raise ValueError(_TOO_LONG)
    match = re.fullmatch(_NUMBER, pointed)
    if not match or (match["lead"], match["tail"]) not in _SIGNS:
        raise ValueError(_why_no_number(text, pointed, notation))
    whole, fraction = match["whole"].replace(match["group"] or " ", ""), match["fraction"] or ""
    exponent = int(match["exponent"] or 0)
    if max(len(whole) + exponent, 0) + max(len(fraction) - exponent, 0) > _MAX_DIGITS:
        raise ValueError(_TOO_LONG)
    if wary and re.fullmatch(r"\D*[1-9]\d{0,2}\.\d\d0\D*", pointed):
        thousands = f'if "{mark}" marks thousands, use --decimal-mark {mark.translate(_SWAP_MARKS)}'
        raise ValueError(f"is ambiguous: {thousands} and if it marks decimals, --round half-up")
    value, scale = int(whole + fraction) * _SIGNS[match["lead"], match["tail"]], len(fraction) - exponent
    return (value, scale) if scale >= 0 else (value * 10**-scale, 0)


def _without_sign(text: str, sign: str | None) -> str:
    """Take one currency sign from the start or the end, where a minus sign or bracket may stand outside it."""
    if sign:
        before, found, after = map(str.strip, text.partition(sign.translate(_NARROW).strip()))
        if found and (before in ("", "-", "+", "▲", "(") or after in ("", "-", ")")):
            return before + after
    return text


def _why_no_number(text: str, pointed: str, notation: _Notation) -> str:
    if not text:
        return "is blank"
    if re.search("[.,]", text) and re.fullmatch(_NUMBER, pointed.translate(_SWAP_MARKS)):
        other = notation.mark.translate(_SWAP_MARKS)
        return f'is not a number with the decimal mark "{notation.mark}"; see --decimal-mark {other}'
    sign = re.sub(r"^[-+▲(\d.,' ]+|[-)\d.,' ]+$", "", text)
    if notation.sign is not None and re.search("[0-9]", text) and re.fullmatch(_CURRENCY, sign):
        return f'is not a number; if "{sign}" is the currency sign, name it with --currency-sign, which allows one'
    return "is not a number"


def _integers(lines: bytes) -> list[int]:
    """Lines of digits as numbers. json reads them in half the time that int takes, but refuses a leading zero."""
    try:
        return cast(list[int], json.loads(b"[%b]" % lines.replace(b"\n", b",")))
    except ValueError:
        return list(map(int, lines.split()))


def _plain_numbers(cells: list[str], notation: _Notation) -> _Numbers | None:
    """A column read all at once, if each cell has a plain shape such as -00.0."""
    joined, mark = "\n".join(cells).encode(), notation.mark.encode()
    shapes = joined.translate(_DIGITS_TO_ZERO).split(b"\n")
    scales = {shape: len(shape.partition(mark)[2]) for shape in set(shapes)}
    is_plain = re.compile(rb"-?0{1,15}(?:[%b]0{1,15})?" % mark).fullmatch
    if len(shapes) != len(cells) or not all(map(is_plain, scales)) or (notation.wary and 3 in scales.values()):
        return None
    values, scale = _integers(joined.replace(mark, b"")), max(scales.values())
    if min(scales.values()) < scale:
        factors = {shape: 10 ** (scale - own) for shape, own in scales.items()}
        values = list(map(mul, values, _looked_up(shapes, factors)))
    return _Numbers(values, scale, {})


def _numbers(cells: list[str], notation: _Notation) -> _Numbers:
    """Read a column all at once where it is plain, else cell by cell."""
    repetitive = len(set(cells[:200])) < 50  # as quantities are
    if repetitive and (few := _plain_numbers(distinct := list(set(cells)), notation)):
        return few._replace(values=_looked_up(cells, dict(zip(distinct, few.values, strict=True))))
    if plain := _plain_numbers(cells, notation):
        return plain

    def read(cell: str) -> tuple[int, int, str]:
        try:
            return *_number(cell, notation), ""
        except ValueError as error:
            return 0, 0, str(error)

    numbers = _each(read, cells)
    scale = max((own for _, own, _ in numbers), default=0)
    faults = {index: cause for index, (_, _, cause) in enumerate(numbers) if cause}
    return _Numbers([value * 10 ** (scale - own) for value, own, _ in numbers], scale, faults)


def _rescaled(numbers: _Numbers, scale: int, rounding: str | None, inexact: str) -> _Numbers:
    """The numbers at another scale. Without a rounding, one that would lose digits gets the fault `inexact`."""
    unit = 10 ** abs(scale - numbers.scale)
    if scale >= numbers.scale:
        return numbers if unit == 1 else _Numbers([value * unit for value in numbers.values], scale, numbers.faults)
    values, faults = [], dict(numbers.faults)
    for index, value in enumerate(numbers.values):
        whole, rest = divmod(abs(value), unit)
        if rest and not rounding:
            faults[index] = inexact
        elif 2 * rest > unit or (2 * rest == unit and (rounding == "half-up" or whole % 2)):
            whole += 1
        values.append(-whole if value < 0 else whole)
    return _Numbers(values, scale, faults)


def _notation(params: _Params, money: bool) -> _Notation:
    wary = not params["round"] and (params["decimals"] < 3 or not money)
    return _Notation(params["decimal_mark"], (params["currency_sign"] or "") if money else None, wary)


# ---- 5. Tables -------------------------------------------------------------------------------------------------------

_JSON_SUFFIXES = (".jsonl", ".ndjson")
_DROP_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES)
_HEADER_LINES = 50
_MAX_CELL = 1 << 20
_MAX_COLUMNS = 4096
_MAX_DEPTH = 64


class _Absent(str):
    """The blank cell of a column that a row does not have at all."""


class _Nested(str):
    """A JSON object or array in a cell: its text, with the parsed `value`."""

    value: Any


_ABSENT = _Absent()


class _Table(NamedTuple):
    """A drop as columns of text cells."""

    file: str
    names: dict[str, str]  # each column's name as written, by its key
    cells: Callable[[str], list[str]]  # a column, by its key; made only when asked for
    lines: Sequence[int]  # the physical line on which each row starts
    broken: dict[int, str]  # lines that hold something, but no row, and why
    findings: list[Finding]
    aliases: dict[str, list[str]]
    is_json: bool = False

    def find(self, name: str) -> list[str]:
        """The keys of the columns that supply this name. Only in JSON may that differ from row to row."""
        keys = [key for key in self.aliases.get(_key(name), [_key(name)]) if key in self.names]
        return keys if self.is_json else keys[:1]

    def column(self, name: str) -> list[str]:
        columns = [self.cells(key) for key in self.find(name)] or [[_ABSENT] * len(self.lines)]
        if len(columns) == 1:
            return columns[0]
        return [next((cell for cell in row if cell is not _ABSENT), _ABSENT) for row in zip(*columns, strict=True)]

    def others(self, names: Iterable[str]) -> list[str]:
        """The columns that supply none of these names."""
        used = {key for name in names for key in self.find(name)}
        return [name for key, name in self.names.items() if key not in used]

    def without(self, rejected: Iterable[_Row]) -> "_Table":
        if not (gone := {row["line"] for row in rejected if row["file"] == self.file}):
            return self
        stays = [line not in gone for line in self.lines]
        lines = list(compress(self.lines, stays))
        return self._replace(cells=lambda key: list(compress(self.cells(key), stays)), lines=lines, broken={})


def _fields(contract: Mapping[str, Any] | None) -> list[Any]:
    return [*contract.get("required_columns", []), *contract.get("optional_columns", [])] if contract else []


def _spellings(field: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(map(_key, [field["name"], *field.get("aliases", [])])))


def _aliases(params: _Params) -> dict[str, list[str]]:
    """For each column that the run reads or its contract names, the keys that it may go by, best first."""
    aliases = {_key(name): [_key(name)] for name in _needed(params)}
    for field in _fields(params["contract"]):
        aliases |= {key: list(dict.fromkeys([key, *_spellings(field)])) for key in _spellings(field)}
    return aliases


def _column_names(header: Sequence[str], params: _Params, file: str, line: int) -> dict[str, str]:
    """Names by key. A column that nothing reads may lack a name or repeat one: its number then sets it apart."""
    _check_width(len(header), file, line)
    names: dict[str, str] = {}
    for number, name in enumerate(_texts(list(header)), 1):
        if _key(name) in names and _key(name) in _aliases(params):
            cause = f"the column {_quote(name)} is there twice (also as {_quote(names[_key(name)])}); rename one"
            raise _wrong("duplicate_column", cause, file, line)
        while not name or _key(name) in names:
            name = f"{name} (column {number})".strip()
        names[_key(name)] = name
    return names


def _lacks(table: _Table, name: str, params: _Params) -> str:
    """Completes the sentence "The column ..."."""
    roles = [role for role, column in params["columns"].items() if _key(column) == _key(name)]
    remedy = f"; name the right one with --column {roles[0]}=NAME" if roles else ""
    if roles == ["qty"]:
        remedy += ", or count each row as one unit with --column qty="
    if any("\0" in found for found in table.names):
        remedy = "; the NUL bytes suggest --encoding utf-16-le"
    return f"is missing{remedy}. Found: {_listing(table.names.values(), 80) or 'no column'}"


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _check_width(columns: int, file: str, line: int) -> None:
    if columns > _MAX_COLUMNS:
        raise _wrong("limit", f"has more columns than the limit of {_MAX_COLUMNS:,}", file, line)


# ---- 6. Delimited text -----------------------------------------------------------------------------------------------


class _Grid(NamedTuple):
    """Delimited text, cut up."""

    header: list[str]
    cells: list[str]  # row after row
    lines: Sequence[int]
    broken: dict[int, str]
    findings: list[Finding]
    spare_comma: bool = False  # after every row, but not after the header


def _delimited_table(file: str, text: str, params: _Params) -> _Table:
    limit = csv.field_size_limit(_MAX_CELL)
    try:
        above, separator = _find_header(file, text, params)
        body, line = text[sum(map(len, above)) :], len(above) + 1
        grid = _split_plain(body, separator, line) or _split_any(file, body, separator, line)
    finally:
        csv.field_size_limit(limit)
    names = _column_names(grid.header, params, file, line)
    places = {key: slice(place, None, len(names)) for place, key in enumerate(names)}
    findings = [*_rows_above(file, above, separator, len(names)), *grid.findings]
    table = _Table(
        file, names, lambda key: grid.cells[places[key]], grid.lines, grid.broken, findings, _aliases(params)
    )
    if grid.spare_comma:
        table.findings.extend(_split_amounts(table, params["columns"]["amount"]))
    return table


def _split_amounts(table: _Table, name: str) -> Iterator[Finding]:
    """An unquoted 1,234 or 12,50 on every row pushes a blank last cell out, which then looks like a spare comma."""
    for key, following in pairwise(table.names):
        if key in table.find(name):
            joined = list(map(",".join, zip(table.cells(key), table.cells(following), strict=True)))
            if joined and all(re.fullmatch(r"\D*\d+,(\d\d|\d{3}(\.\d+)?)\D*", text) for text in joined):
                cause = f"every row has a cell more than the header; if {_quote(joined[0])} is one amount, quote it"
                yield _finding("split_amount", "warn", cause, table.file, table.lines[0], name)


def _rows_above(file: str, above: list[str], separator: str, width: int) -> Iterator[Finding]:
    for line, text in enumerate(above, 1):
        cells = [cell for cell in text.split(separator) if cell.strip()]
        if len(cells) >= width > 2 and any(re.fullmatch(r'["\s]*-?[\d.,]+["\s]*', cell) for cell in cells):
            cause = f"{_quote(text.strip())} looks like a row, but stands above the header and is not read"
            yield _finding("row_above_header", "warn", cause, file, line)


def _find_header(file: str, text: str, params: _Params) -> tuple[list[str], str]:
    """The lines above the header, and its separator. Where no line has all the needed columns, the closest one."""
    physical = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+").finditer(text, 0, 8 * _MAX_CELL)
    lines = [match[0] for match in islice(physical, 2 * _HEADER_LINES)]  # a header cell may hold line breaks
    aliases = _aliases(params)
    needed = [aliases[_key(name)] for name in _needed(params)]
    best, closest = (0, 0), (list[str](), ",")
    for start, separator in product(range(min(len(lines), _HEADER_LINES)), ",;\t|"):
        try:
            cells = next(csv.reader(lines[start:], delimiter=separator, skipinitialspace=True))
        except csv.Error:  # a cell over the limit: if no header turns up, splitting from here will say so
            score = len(needed), 0
        else:
            _check_width(len(cells) - (cells[-1:] == [""]), file, start + 1)
            keys = set(map(_key, cells)) - {""}
            score = sum(not keys.isdisjoint(spellings) for spellings in needed), len(keys)
            if score[0] == len(needed):
                return lines[:start], separator
        if score > best:
            best, closest = score, (lines[:start], separator)
    return closest


def _split_plain(text: str, separator: str, line: int) -> _Grid | None:
    """Cut text up in one go, if each line is one whole row and quotes only ever wrap a simple cell."""
    text = _with_lf(text).rstrip("\n") + "\n"
    if any(text.find("\n", start, start + _MAX_CELL // 2) < 0 for start in range(0, len(text), _MAX_CELL // 2)):
        return None  # a line is so long that it may hold a cell over the limit
    marks = text.encode().translate(None, bytes(set(range(256)) - set(f'{separator}"\n'.encode())))
    text = text.replace("\n", separator)
    if quotes := marks.count(b'"'):  # half must open a cell, half must close one, and no separator lies between
        opening = text.count(f'{separator}"') + text.startswith('"')
        if not 2 * opening == 2 * text.count(f'"{separator}') == quotes:
            return None
        marks, text = marks.replace(b'""', b""), text.replace('"', "")
    width = marks.index(b"\n") + 1
    rows = marks.count(f"{separator * (width - 1)}\n".encode())
    if rows * width != len(marks):
        return None
    cells = text.split(separator)
    header = cells[:width]
    del cells[:width], cells[-1]
    no_blank_row = any(all(map(str.strip, cells[place::width])) for place in range(width))
    return _Grid(header, cells, range(line + 1, line + rows), {}, []) if no_blank_row and header[-1].strip() else None


def _split_any(file: str, text: str, separator: str, first: int) -> _Grid:
    records = _delimited_records(file, text, separator, first)
    header = records[0][1] if records else []
    width = max((place for place, name in enumerate(header, 1) if name.strip()), default=0)
    # All rows end in a spare separator, or none does: on one row alone, it is what an unquoted 1,234 looks like.
    lengths = Counter(len(row) for _, row in records[1:])
    length = max(width, len(header), key=lengths.__getitem__)
    if lengths and not lengths[length]:
        length = max(width, lengths.most_common(1)[0][0])
    cells, lines, broken = [], [], {}
    for line, row in records[1:]:
        overflows = len(row) > width and "".join(row[width:]).strip()
        if len(row) == length and not overflows:
            cells += row[:width]
            lines.append(line)
        else:
            expected = width if overflows else length
            cause = "too few cells" if len(row) < expected else f"too many cells (an unquoted {_quote(separator)}?)"
            broken[line] = f"{_quote(separator.join(row))} has {cause}: {len(row)} instead of {expected}"
    cause = "a quoted cell holds lines shaped like rows, which are not counted; is there a stray quote?"
    swallowing = [line for line, row in records if _swallows_rows(row, separator, width)] if '"' in text else []
    findings = [_finding("rows_in_cell", "warn", cause, file, line) for line in swallowing]
    return _Grid(header[:width], cells, lines, broken, findings, separator == "," and length > len(header))


def _delimited_records(file: str, text: str, separator: str, first: int) -> list[tuple[int, list[str]]]:
    """Every record that is not blank, with the line on which it starts."""
    space, edge = rf"[^\S\r\n{separator}]", rf"[^\r\n{separator}]"
    if re.search(rf'"(?:{space}|(?<={space}"))', text):  # csv cannot read spaces outside a cell's quotes
        text = re.sub(rf'(?<!{edge}){space}*+("[^"]*+(?:""[^"]*+)*"){space}*+(?!{edge})', r"\1", text)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    records, line = [], first
    try:
        for row in reader:
            if "".join(row).strip():
                records.append((line, row))
            line = first + reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            raise _wrong("limit", "a cell is over the limit of 1 MiB, or a quote is never closed", file, line) from None
        cause = 'unclosed quote: a cell that starts with " must end with one, and a " inside it is written twice'
        raise _wrong("unclosed_quote", cause, file, line) from None
    return records


def _swallows_rows(row: list[str], separator: str, width: int) -> bool:
    """Whether one cell holds a row's worth of separators, and so does one of the record's later lines."""
    if "\n" not in (joined := _with_lf(separator.join(row))):
        return False
    return all(max(part.count(separator) for part in parts) >= width - 1 for parts in (row, joined.split("\n")[1:]))


# ---- 7. JSON Lines ---------------------------------------------------------------------------------------------------


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"has the key {_quote(Counter(key for key, _ in pairs).most_common(1)[0][0])} twice")
    return record


_EXACT_JSON = json.JSONDecoder(
    parse_int=str, parse_float=_JsonFloat, parse_constant=str, object_pairs_hook=_unique_keys
)


def _json_value(text: str) -> Any:
    """Parse JSON, leaving numbers as written. A ValueError completes the sentence "The text ..."."""
    if text.count("[") + text.count("{") > _MAX_DEPTH:
        brackets = re.sub(r'"[^"\\]*+(?:\\.[^"\\]*+)*"?|[^][{}"]++', "", text)
        if any(depth > _MAX_DEPTH for depth in accumulate(1 if mark in "[{" else -1 for mark in brackets)):
            raise RecursionError(f"is nested deeper than the limit of {_MAX_DEPTH} levels")
    try:
        value = _EXACT_JSON.decode(text)
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError:
        raise ValueError("is not valid JSON") from None
    except UnicodeEncodeError:
        raise ValueError("holds half of a \\u surrogate pair, which is no character") from None
    return value


def _json_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list):
        nested = _Nested(json.dumps(value, ensure_ascii=False))
        nested.value = value
        return nested
    return "" if value is None else json.dumps(value)


def _json_table(file: str, text: str, params: _Params) -> _Table:
    if text.lstrip().startswith("["):
        raise _wrong("not_json_lines", "is a JSON array; JSON Lines has one object on each line", file)
    aliases = _aliases(params)
    roles = {key for name in params["columns"].values() if name for key in aliases[_key(name)]}
    layouts: dict[tuple[str, ...], dict[str, str]] = {}
    names: dict[str, str] = {}
    records, broken = {}, {}
    for line, record in _json_records(file, text):
        if isinstance(record, str):
            broken[line] = record
            continue
        if (layout := tuple(record)) not in layouts:
            layouts[layout] = _column_names(layout, params, file, line)
            names |= {key: name for key, name in layouts[layout].items() if key not in names}
            _check_width(len(names), file, line)
        by_key = dict(zip(layouts[layout], record.values(), strict=True))
        if odd := [names[key] for key in roles if isinstance(by_key.get(key), (dict, list, bool))]:
            broken[line] = f"{min(odd)} is neither text nor a number"
        else:
            records[line] = by_key
    if not records:
        raise LineageError(_capped(_finding("bad_row", "stop", why, file, line) for line, why in broken.items()))

    def column(key: str) -> list[str]:
        return [_json_cell(record.get(key, _ABSENT)) for record in records.values()]

    return _Table(file, names, column, list(records), broken, [], aliases, is_json=True)


def _json_records(file: str, text: str) -> Iterator[tuple[int, dict[str, Any] | str]]:
    """Each line that is not blank: its object, or why it holds none."""
    for line, source in enumerate(map(str.strip, _with_lf(text).split("\n")), 1):
        if not source:
            continue
        try:
            if not isinstance(record := _json_value(source), dict):
                raise ValueError("is not a JSON object")
        except RecursionError as error:
            raise _wrong("limit", str(error), file, line) from None
        except ValueError as error:
            yield line, f"{_quote(source)} {error}"
            continue
        if len(source) > _MAX_CELL and any(len(_json_cell(value)) > _MAX_CELL for value in record.values()):
            raise _wrong("limit", "a cell is over the limit of 1 MiB", file, line)
        yield line, record


# ---- 8. Rows ---------------------------------------------------------------------------------------------------------

_AS_DIGITS = bytes(ord("0") + (byte - ord("0")) % 10 for byte in range(256))
_LONGEST_SUBTOTAL = 1000  # rows; looking further up would slow every drop


class _Rows(NamedTuple):
    """A drop's readable rows as packed columns, which cost some 30 bytes a row and pass between processes at once."""

    file: str
    lines: Sequence[int]
    ids: str  # all of them, end to end
    id_ends: Sequence[int]
    id_hashes: Sequence[int]
    shops: list[str]
    shop_codes: Sequence[int]  # indexes into `shops`
    qtys: Sequence[int]
    cents: Sequence[int]
    fates: bytearray

    def order_id(self, index: int) -> str:
        return self.ids[self.id_ends[index] : self.id_ends[index + 1]]

    def shop(self, index: int) -> str:
        return self.shops[self.shop_codes[index]]

    def content(self, index: int) -> tuple[str, int, int, int]:
        return self.shop(index), self.qtys[index], self.cents[index], self.fates[index]

    def place(self, index: int) -> str:
        return f"{self.file}:{self.lines[index]}"

    def row(self, index: int) -> _Row:
        shop, qty, cents, fate = self.content(index)
        file, line, order_id = self.file, self.lines[index], self.order_id(index)
        return _Row(file=file, line=line, order_id=order_id, shop=shop, qty=qty, amount_cents=cents, fate=_FATES[fate])


def _parse(table: _Table, params: _Params) -> tuple[_Rows, list[_Row], list[Finding]]:
    """The readable rows, the rejected rows, and what there is to say about them."""
    names = params["columns"]
    ids = _texts(table.column(names["order_id"]))
    shops, shop_codes = _coded(table.column(names["shop"]))
    qtys = _numbers(table.column(names["qty"]) if names["qty"] else ["1"] * len(ids), _notation(params, money=False))
    qtys = _rescaled(qtys, 0, None, "is not a whole number")
    written = _numbers(table.column(names["amount"]), _notation(params, money=True))
    amounts = _in_minor_units(written, qtys.values, params)
    blank_shops = _blanks([shops[code] for code in shop_codes]) if "" in shops else {}
    faults = {"order_id": _blanks(ids), "shop": blank_shops, "qty": qtys.faults, "amount": amounts.faults}
    if table.broken or any(faults.values()):
        rejected, findings = _reject(table, params, faults)
        rows, _, doubts = _parse(table.without(rejected), params)
        return rows, rejected, findings + doubts
    rows = _Rows(
        file=table.file,
        lines=table.lines if isinstance(table.lines, range) else array("I", table.lines),
        ids="".join(ids),
        id_ends=_ends(ids),
        id_hashes=_id_hashes(ids),
        shops=shops,
        shop_codes=_packed(shop_codes),
        qtys=_packed(qtys.values),
        cents=_packed(amounts.values),
        fates=_filter(table, qtys.values, params),
    )
    return rows, [], list(_doubts(rows, ids, written.values, params))


def _coded(cells: list[str]) -> tuple[list[str], list[int]]:
    """A column's distinct texts, and each cell's index among them."""
    spellings = list(set(cells))
    texts = _texts(spellings)
    codes = {text: code for code, text in enumerate(sorted(set(texts)))}
    return list(codes), _looked_up(cells, dict(zip(spellings, _looked_up(texts, codes), strict=True)))


def _in_minor_units(amounts: _Numbers, qtys: list[int], params: _Params) -> _Numbers:
    finer = f"is finer than the minor unit ({params['decimals']} decimals); see --round, --decimals and --decimal-mark"
    if params["unit_price"]:
        amounts, finer = amounts._replace(values=list(map(mul, amounts.values, qtys))), f"times qty {finer}"
    return _rescaled(amounts, params["decimals"], params["round"], finer)


def _blanks(texts: list[str]) -> dict[int, str]:
    return {} if all(texts) else {index: "is blank" for index, text in enumerate(texts) if not text}


def _packed(values: list[int]) -> Sequence[int]:
    with suppress(ValueError):
        return bytes(values)
    for code in "iq":
        with suppress(OverflowError):
            return array(code, values)
    return values


def _ends(ids: list[str]) -> Sequence[int]:
    """Where each id ends when they are joined, after a leading 0. Ids of one width need no table."""
    if len(set(map(len, ids))) == 1:
        return range(0, len(ids) * len(ids[0]) + 1, len(ids[0]))
    return array("I", accumulate(map(len, ids), initial=0))


def _id_hashes(ids: list[str]) -> Sequence[int]:
    """A 1 and then each id's bytes, read as decimal digits. Consecutive order numbers so get neighbouring slots."""
    with suppress(OverflowError, ValueError):  # all at once, unless an id is long or holds a line break
        joined = "\n1".join(["", *ids]).encode().translate(_AS_DIGITS[:10] + b"\n" + _AS_DIGITS[11:])
        if joined.count(b"\n") == len(ids):
            return array("q", _integers(joined[1:]))
    # The same numbers: modulo 2**63, only the last 63 digits matter.
    return array("q", [int(f"1{text}".encode()[-63:].translate(_AS_DIGITS)) % 2**63 for text in ids])


def _filter(table: _Table, qtys: list[int], params: _Params) -> bytearray:
    """The fate of each row, unless another supersedes it."""
    least = params["min_qty"]
    fates = [_COUNTED] * len(qtys) if least is None else [_BELOW_MIN_QTY if qty < least else _COUNTED for qty in qtys]
    for name, values in params["exclude"].items():
        cells, unwanted = table.column(name), set(map(_fold, values))
        matches = {cell for cell in set(cells) if _fold(cell) in unwanted}
        for index in compress(count(), map(matches.__contains__, cells)):
            fates[index] = _EXCLUDED
    return bytearray(fates)


def _reject(table: _Table, params: _Params, faults: dict[str, dict[int, str]]) -> tuple[list[_Row], list[Finding]]:
    """One rejected row and one finding for each line that cannot be read. `faults` is by role, then by row."""
    names, file, skipping = params["columns"], table.file, params["bad_rows"] == "skip"
    cells = {role: _texts(table.column(name)) for role, name in names.items() if name}
    indexes = {table.lines[index]: index for index in set().union(*faults.values())}
    rejected, findings = [], []
    for line in sorted([*indexes, *table.broken]):
        row = _Row(file=file, line=line, order_id=None, shop=None, qty=None, amount_cents=0, fate="rejected")
        cause, column = table.broken.get(line, ""), None
        if (index := indexes.get(line)) is not None:
            row["order_id"], row["shop"] = cells["order_id"][index] or None, cells["shop"][index] or None
            wrong = [(names[role], cells[role][index], faults[role][index]) for role in cells if index in faults[role]]
            cause, column = _why_bad(table, wrong, has_money=index not in faults["amount"]), wrong[0][0]
        remedy = "The row is left out" if skipping else "Mend the row, or use --bad-rows skip"
        rejected.append(row)
        findings.append(_finding("bad_row", "warn" if skipping else "stop", f"{cause}. {remedy}", file, line, column))
    bad, total = len(rejected), len(table.lines) + len(table.broken)
    if skipping and bad > 10 and 20 * bad > total:
        cause = f"{bad:,} of {total:,} rows are bad, over the 10 rows and 5% that may be skipped; check the options"
        findings.append(_finding("too_many_bad_rows", "stop", cause, file))
    return rejected, findings


def _why_bad(table: _Table, wrong: list[tuple[str, str, str]], has_money: bool) -> str:
    """The cause of a bad row, from the (column, cell, fault) of each of its bad cells."""
    if any(_key(cell) in table.find(name) for name, cell, _ in wrong):
        return "the header is repeated here, as when two files are joined"
    cause = "; ".join(f"{name} {_quote(cell)} {why}" if cell else f"{name} {why}" for name, cell, why in wrong)
    return f"{cause} (a totals row?)" if has_money and not any(cell for _, cell, _ in wrong) else cause


def _summed_by_last(amounts: Sequence[int]) -> int:
    """How many of the amounts just above the last one add up to it: 3 or more, or else 0."""
    if len(amounts) <= 3 or not (last := amounts[-1]):
        return 0
    if sum(amounts) == 2 * last:
        return len(amounts) - 1
    nearest = islice(reversed(amounts), 1, 1 + _LONGEST_SUBTOTAL)
    return next((rows for rows, total in enumerate(accumulate(nearest), 1) if total == last and rows >= 3), 0)


def _doubts(rows: _Rows, ids: list[str], written: list[int], params: _Params) -> Iterator[Finding]:
    """Rows that are read as written, but may not be what their author meant."""
    names, scientific = params["columns"], re.compile(r"\d([.,]\d+)?[eE]\+\d+")
    if "+" in rows.ids and (rounded := [index for index, text in enumerate(ids) if scientific.fullmatch(text)]):
        cause = (
            f"{names['order_id']} {_quote(ids[rounded[0]])} looks rounded by a spreadsheet, so different orders may "
            f"share it ({_several(len(rounded), 'row')}); export the ids as text"
        )
        yield _finding("scientific_id", "warn", cause, rows.file, rows.lines[rounded[0]], names["order_id"])
    amounts = [written, rows.cents] if params["unit_price"] or params["round"] else [written]
    if summed := max(map(_summed_by_last, amounts)):
        cause = f"the last row's amount is the sum of the {summed:,} above it; if it is a totals row, remove it"
        yield _finding("totals_row", "warn", cause, rows.file, rows.lines[-1], names["amount"])


# ---- 9. Aggregation --------------------------------------------------------------------------------------------------

_OUTPUT_HEADER = ",".join(_OUTPUT_COLUMNS)

_At = tuple[_Rows, int]
_Watch = Callable[[_Rows], Iterable[int]]  # picks the rows that a caller wants to see, with their fates


class _FirstRows:
    """The first row offered for each order id. A dict of all ids would double the memory of a run.

    Rows are numbered from 1, and a table indexed by hash holds the number of the first row that came to each slot.
    Hashes only choose the slot: ids are compared in full, and those whose slot another id has taken go to a dict.
    """

    def __init__(self) -> None:
        self.slots = array("I", [0])
        self.displaced: dict[str, int] = {}
        self.drops: list[_Rows] = []
        self.starts = [1]

    def expect(self, rows: int) -> None:
        """Size the table, while it is empty. A poor guess costs time or memory, and never changes an answer."""
        if not self.drops:
            self.slots = array("I", [0]) * (4 * rows + 1)

    def at(self, number: int) -> _At:
        drop = bisect_right(self.starts, number) - 1
        return self.drops[drop], number - self.starts[drop]

    def repeats(self, rows: _Rows, step: int) -> dict[int, _At]:
        """Offer rows, forwards or backwards. For each whose id was offered before, the row that had it first."""
        slots, size, start, hashes = self.slots, len(self.slots), self.starts[-1], rows.id_hashes
        self.drops.append(rows)
        self.starts.append(start + len(hashes))
        clashes, repeats = [], {}
        for number, code in zip(range(start, self.starts[-1])[::step], hashes[::step], strict=True):
            if slots[slot := code % size]:
                clashes.append(number - start)
            else:
                slots[slot] = number
        for index in clashes:
            order_id = rows.order_id(index)
            other, place = self.at(slots[hashes[index] % size])
            if other.id_hashes[place] == hashes[index] and other.order_id(place) == order_id:
                repeats[index] = other, place
            elif (number := self.displaced.setdefault(order_id, start + index)) != start + index:
                repeats[index] = self.at(number)
        if len(repeats) == len(hashes):  # nothing points into this drop, so let it go
            del self.drops[-1], self.starts[-1]
        return repeats


class _Tally:
    """The one aggregation. Drops are added winners first, so each row's fate is final when its drop is added."""

    def __init__(self, params: _Params) -> None:
        self.params = params
        self.step = -1 if params["duplicates"] == "last" else 1
        self.first_rows = _FirstRows()
        self.shops: defaultdict[str, _Totals] = defaultdict(lambda: _Totals(orders=0, qty=0, amount_cents=0))
        self.split_orders: set[tuple[str, str]] = set()  # (shop, id), counted otherwise than through the id's first row
        self.warned: dict[str, _Sum] = {}
        self.examples: dict[str, tuple[_At, _At | None]] = {}

    def add(self, rows: _Rows, watch: _Watch | None = None) -> tuple[dict[str, _Sum], list[_Row]]:
        """Settle the fates of these rows and count them. Returns their ledger, and the rows that `watch` picks."""
        repeats = self.first_rows.repeats(rows, self.step)
        (self._merge if self.params["duplicates"] == "sum" else self._supersede)(rows, repeats)
        self._warn_of_returns(rows)
        ledger = self._count(rows)
        watched = []
        for index in watch(rows) if watch else ():
            watched.append(row := rows.row(index))
            if rows.fates[index] == _SUPERSEDED:
                winner, place = repeats[index]
                row["superseded_by"] = {"file": winner.file, "line": winner.lines[place]}
        return ledger, watched

    def _supersede(self, rows: _Rows, repeats: dict[int, _At]) -> None:
        for index, (winner, place) in repeats.items():
            if rows.content(index) != winner.content(place):
                self._warn("repeated_id", (rows, index), (winner, place))
            rows.fates[index] = _SUPERSEDED

    def _merge(self, rows: _Rows, repeats: dict[int, _At]) -> None:
        """Let every row count, but an order only once in each shop."""
        for index, (first, place) in repeats.items():
            if first is not rows:
                self._warn("repeated_id", (rows, index), (first, place))
            if rows.fates[index] == _COUNTED:
                order = shop, _ = rows.shop(index), rows.order_id(index)
                if (first.fates[place] == _COUNTED and first.shop(place) == shop) or order in self.split_orders:
                    self.shops[shop]["orders"] -= 1
                else:
                    self.split_orders.add(order)

    def _count(self, rows: _Rows) -> dict[str, _Sum]:
        orders, qtys, cents = ([0] * len(rows.shops) for _ in range(3))
        by_fate = [0] * len(_FATES)
        for code, qty, amount, fate in zip(rows.shop_codes, rows.qtys, rows.cents, rows.fates, strict=True):
            if fate:
                by_fate[fate] += amount
            else:
                orders[code] += 1
                qtys[code] += qty
                cents[code] += amount
        by_fate[_COUNTED] = sum(cents)
        for code, shop in enumerate(rows.shops):
            totals = self.shops[shop]
            totals["orders"] += orders[code]
            totals["qty"] += qtys[code]
            totals["amount_cents"] += cents[code]
        return {name: _Sum(rows=rows.fates.count(fate), amount_cents=by_fate[fate]) for fate, name in enumerate(_FATES)}

    def _warn_of_returns(self, rows: _Rows) -> None:
        left_out = [match.start() for match in re.finditer(bytes([_BELOW_MIN_QTY]), rows.fates)]
        for index in left_out[:: self.step]:
            if rows.qtys[index] < 0:
                self._warn("return_left_out", (rows, index))

    def _warn(self, kind: str, at: _At, other: _At | None = None) -> None:
        total = self.warned.setdefault(kind, _Sum(rows=0, amount_cents=0))
        total["rows"] += 1
        total["amount_cents"] += at[0].cents[at[1]]
        if kind not in self.examples or self.step < 0:  # the earliest row, whichever way the drops are taken
            self.examples[kind] = at, other

    def counted(self) -> dict[str, _Totals]:
        return {shop: totals for shop, totals in sorted(self.shops.items()) if totals["orders"]}

    def findings(self) -> Iterator[Finding]:
        """One warning for each way in which money was left out, or summed twice."""
        for kind, total in sorted(self.warned.items()):
            (rows, index), other = self.examples[kind]
            if other is None:
                what, remedy = "has a negative qty, and is left out", "--min-qty none counts returns"
            elif self.params["duplicates"] == "sum":
                what, remedy = f"is also at {other[0].place(other[1])}, and both count", "do the drops overlap?"
            else:
                what = f"is superseded by a different row, {other[0].place(other[1])}"
                remedy = "if such rows are line items or returns, use --duplicates sum"
            size = f"{_several(total['rows'], 'row')}, {_money(total['amount_cents'], self.params['decimals'])} in all"
            cause = f"order {_quote(rows.order_id(index))} {what} ({size}); {remedy}"
            column = self.params["columns"]["order_id" if other else "qty"]
            yield cast(Finding, _finding(kind, "warn", cause, rows.file, rows.lines[index], column) | total)


def _similar_shops(shops: Iterable[str], params: _Params) -> Iterator[Finding]:
    lookalikes = defaultdict(list)
    for shop in sorted(shops):
        lookalikes[_fold(shop)].append(shop)
    for names in lookalikes.values():
        if len(names) > 1:
            cause = f"the shops {_listing(names)} differ only in letter case, width or spacing, and are kept apart"
            yield _finding("similar_shops", "warn", cause, column=params["columns"]["shop"])


def _derivations(params: _Params) -> list[tuple[str, str, str]]:
    """The declared lineage, which probe puts to the test: (input column, output column, how). `*` is every row."""
    edges = [("shop", "shop", "IDENTITY"), ("order_id", "orders", "AGGREGATION"), ("qty", "qty", "AGGREGATION")]
    edges += [("amount", "amount_cents", "AGGREGATION")]
    edges += [("shop", output, "GROUP_BY") for output in _OUTPUT_COLUMNS[1:]]
    if params["unit_price"]:
        edges += [("qty", "amount_cents", "AGGREGATION")]
    if params["duplicates"] != "sum":
        edges += [("order_id", output, "WINDOW") for output in _OUTPUT_COLUMNS]
    if params["min_qty"] is not None:
        edges += [("qty", "*", "FILTER")]
    named = [(params["columns"][role], output, how) for role, output, how in edges if params["columns"][role]]
    return named + [(name, "*", "FILTER") for name in params["exclude"]]


def _sources_of(edges: Iterable[Sequence[str]], output: str) -> list[str]:
    return sorted({edge[0] for edge in edges if edge[1] == output})


def _write_totals(shops: dict[str, _Totals]) -> bytes:
    lines = [_OUTPUT_HEADER]
    for shop, totals in shops.items():
        cell = f"'{shop}" if shop.lstrip("'").startswith(("=", "+", "-", "@")) else shop
        if re.search('[,"\r\n]', cell):  # by hand, since csv would leave a lone CR unquoted
            cell = '"' + cell.replace('"', '""') + '"'
        lines.append(f"{cell},{totals['orders']},{totals['qty']},{totals['amount_cents']}")
    return "\n".join([*lines, ""]).encode()


def _read_amounts(output: bytes) -> dict[str, int]:
    """Each shop's money in an output. Lines that an edit has mangled are passed over."""
    row = r'(?m)^(?:"([^"]*+(?:""[^"]*+)*)"|([^",\n]*+)),\d+,-?\d+,(-?\d{1,99})\r?$'
    rows = re.findall(row, output.decode(errors="replace"))
    return {re.sub("^'(?='*[=+@-])", "", bare or quoted.replace('""', '"')): int(cents) for quoted, bare, cents in rows}


# ---- 10. Casts -------------------------------------------------------------------------------------------------------

_Kind = Literal[
    "drop_column", "rename_column", "change_type", "change_unit", "row_count", "null", "range", "unique",
    "add_allowed_value", "add_column", "dropped_field",
]  # fmt: skip
_Reaction = Literal["stop", "warn", "pass"]
_NUMERIC_TYPES = ("int", "long", "float", "double", "decimal")  # as prefixes
_BOOLEANS = {"true": True, "t": True, "yes": True, "1": True, "false": False, "f": False, "no": False, "0": False}
_DATE = r"(\d{4})(?:[-/.年년] ?(\d\d?)[-/.月월] ?(\d\d?)[.日일]?|(\d\d)(\d\d))"
_TIME = r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,6})0*)?)?"


class _Field(TypedDict, total=False):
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


class _TableField(_Field, total=False):
    default: Any
    fields: list[Any]  # a struct's fields, a list's element, or a map's key and value


class _Contract(TypedDict, total=False):
    source: str
    owner: str
    updated: str
    known_columns: list[str]
    required_columns: list[dict[str, Any]]
    optional_columns: list[dict[str, Any]]
    row_count: dict[Literal["daily_min", "daily_max"], int]
    change_policy: dict[_Kind, str]
    on_change: dict[_Kind, _Reaction]


class _Breach(NamedTuple):
    kind: _Kind
    column: str | None  # or the path of a nested field
    cause: str
    rows: int = 1
    line: int | None = None


def _type(field: _Field) -> str:
    return field.get("type", "string" if field.keys().isdisjoint(["min", "max", "median"]) else "decimal")


def _cast(value: Any, field: _TableField, path: str, notation: _Notation, breaches: list[_Breach]) -> Any:
    """The value in the field's type, at every depth. What does not fit becomes null, and a breach says so."""
    kind, parts = _type(field), field.get("fields", [])
    if value is _ABSENT and "default" in field:
        value, notation = field["default"], _Notation()
    if value is None or value is _ABSENT or (kind != "string" and isinstance(value, str) and not value.strip()):
        if not field.get("nullable", True):
            breaches.append(_Breach("null", path, "is empty, and may not be"))
        return None
    try:
        if kind not in ("struct", "list", "map"):
            return _cast_scalar(_json_cell(value), kind, notation)
        nested = _json_value(value) if isinstance(value, str) else value  # a CSV cell may hold JSON
        if kind == "list" and isinstance(nested, list):
            return [_cast(item, parts[0], path, notation, breaches) for item in nested]
        if kind == "struct" and isinstance(nested, dict):
            return _cast_struct(nested, parts, path, notation, breaches)
        if kind == "map" and (pairs := _map_pairs(nested)) is not None:
            entries = [_cast_struct(pair, parts, path, notation, breaches) for pair in pairs]
            keys = [repr(entry["key"]) for entry in entries if entry["key"] is not None]
            if len(set(keys)) < len(keys):
                raise ValueError("has a key twice")
            return entries
        raise ValueError(f"is not a {kind}")
    except (ValueError, OverflowError, RecursionError) as error:
        breaches.append(_Breach("change_type", path, f"{_quote(_json_cell(value))} {error}; its type is {kind}"))
        return None


def _map_pairs(value: Any) -> list[dict[str, Any]] | None:
    """The entries of a map, given as an object or as the list that a conformed file holds."""
    if isinstance(value, dict):
        return [{"key": key, "value": item} for key, item in value.items()]
    return value if isinstance(value, list) and all(isinstance(pair, dict) for pair in value) else None


def _cast_struct(
    value: dict[str, Any], fields: list[_TableField], path: str, notation: _Notation, breaches: list[_Breach]
) -> dict[str, Any]:
    rest, struct = dict(value), {}
    for field in fields:
        name = field["name"]
        given = name if name in rest else next((other for other in rest if _key(other) == _key(name)), name)
        struct[name] = _cast(rest.pop(given, _ABSENT), field, f"{path}.{name}", notation, breaches)
    breaches += (
        _Breach("add_column", f"{path}.{name}", "is new", int(item is not None)) for name, item in rest.items()
    )
    return struct


def _cast_scalar(cell: str, kind: str, notation: _Notation) -> Any:
    if isinstance(cell, _Nested):
        raise ValueError("is not a single value")
    if kind == "string":
        return str(cell)
    if kind.startswith(_NUMERIC_TYPES):
        return _cast_number(cell, kind, notation)
    text = _fold(cell)
    if kind.startswith(("date", "time")):
        return _cast_time(text, kind)
    if kind == "boolean" and text in _BOOLEANS:
        return _BOOLEANS[text]
    if kind == "uuid" and re.fullmatch("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text):
        return text
    raise ValueError(f"is not a {kind}")


def _cast_number(cell: str, kind: str, notation: _Notation) -> Any:
    from decimal import Decimal  # only ever built from text and compared, so its context never rounds

    if kind in ("decimal", "float", "double"):
        value, scale = _number(cell, notation._replace(wary=False))
        exact = Decimal(f"{value}E-{scale}")
        if kind == "decimal":
            return exact
        stored = array("f" if kind == "float" else "d", [float(exact)])[0]
        if Decimal(f"{stored:.{max(len(str(abs(value)).rstrip('0')) - 1, 0)}e}") != exact:
            raise ValueError("would lose digits")
        return float(exact)
    precision, places = map(int, re.findall(r"\d+", kind) or (_MAX_DIGITS, 0))
    value, scale = _number(cell, notation._replace(wary=notation.wary and places < 3))
    value, rest = divmod(value * 10**places, 10**scale)
    if rest:
        raise ValueError("would lose digits")
    bound = {"int": 2**31, "long": 2**63}.get(kind)
    if not (-bound <= value < bound if bound else abs(value) < 10**precision):
        raise ValueError("is too large")
    return Decimal(f"{value}E-{places}") if kind.startswith("decimal") else value


def _cast_time(text: str, kind: str) -> str:
    """ISO text, in UTC where there is a zone, so that it sorts as time does."""
    from datetime import UTC, datetime

    pattern = rf"{_DATE}(?:[t ]{_TIME} ?(z|utc|[-+]\d\d(?::?[0-5]\d)?)?)?"
    if not (match := re.fullmatch(pattern, f"2000-1-1 {text}" if kind == "time" else text, re.ASCII)):
        if re.match(r"\d\d?[-/.]\d\d?[-/.]\d\d", text):
            raise ValueError("has the day or the month first, which is ambiguous (write the year first)")
        raise ValueError("is not in ISO form or year first, to the microsecond at most")
    year, month, day = (part.zfill(2) for part in match.groups()[:5] if part)
    hour, minute, second, fraction, zone = (part or "" for part in match.groups()[5:])
    offset = "+00:00" if zone in ("z", "utc") else zone
    try:
        moment = datetime.fromisoformat(
            f"{year}-{month}-{day}T{hour:0>2}:{minute:0>2}:{second:0>2}.{fraction:0<6}{offset}"
        )
        iso = (moment.astimezone(UTC) if zone else moment).isoformat()
    except (ValueError, OverflowError):
        raise ValueError("is not on the calendar or the clock") from None
    if kind != "timestamp" and bool(zone) != (kind == "timestamptz"):
        raise ValueError("has a time zone, which would be lost" if zone else "has no time zone")
    if kind == "date" and not iso.endswith("T00:00:00"):
        raise ValueError("has a time of day, which would be lost")
    return iso[:10] if kind == "date" else iso[11:] if kind == "time" else iso


def _plain_cast(cells: list[str], kind: str, notation: _Notation) -> list[Any] | None:
    """A whole column at once, where one look shows that every cell fits."""
    if kind == "string":
        return texts if all(texts := _texts(cells)) else None
    if kind == "integer" and (numbers := _plain_numbers(cells, notation)) and not numbers.scale:
        return numbers.values
    if kind == "decimal" and notation.mark == "." and _plain_numbers(cells, _Notation()):
        from decimal import Decimal

        return [value or value.copy_abs() for value in map(Decimal, cells)]  # no negative zero
    return None


def _cast_column(table: _Table, name: str, field: _TableField, params: _Params) -> tuple[list[Any], list[_Breach]]:
    """A column cast to a field, and what did not fit."""
    cells, notation = table.column(name), _notation(params, money=False)._replace(sign=params["currency_sign"])
    if not table.is_json and (plain := _plain_cast(cells, _type(field), notation)):
        return plain, []

    def convert(cell: str) -> tuple[Any, list[_Breach]]:
        value = cell.value if isinstance(cell, _Nested) else (_texts([cell])[0] or None) if type(cell) is str else cell
        breaches: list[_Breach] = []
        return _cast(value, field, field["name"], notation, breaches), breaches

    results = _each(convert, cells)
    faulty = compress(zip(table.lines, map(itemgetter(1), results), strict=True), map(itemgetter(1), results))
    return list(map(itemgetter(0), results)), _gathered(faulty)


def _gathered(by_line: Iterable[tuple[int, list[_Breach]]]) -> list[_Breach]:
    """One breach for each kind and path: the first, with the number of rows that have one."""
    first: dict[tuple[str, str | None], _Breach] = {}
    rows: Counter[tuple[str, str | None]] = Counter()
    for line, breaches in by_line:
        rows.update({(breach.kind, breach.column) for breach in breaches if breach.rows})
        for breach in breaches:
            if (breach.kind, breach.column) not in first:
                first[breach.kind, breach.column] = breach._replace(line=line)
    return [breach._replace(rows=rows[like]) for like, breach in first.items()]


def _rule(field: Mapping[str, Any], key: str) -> list[Any]:
    """The value or values of a rule, ready to compare with the field's cells."""
    kind = _type(cast(_Field, field))
    kind = "decimal" if key == "max_null_rate" or kind.startswith(_NUMERIC_TYPES) else kind
    values = field[key] if isinstance(field[key], list) else [field[key]]
    return [_cast_scalar(text, kind, _Notation()) for text in _texts(list(map(_json_cell, values)))]


# ---- 11. Contract files ----------------------------------------------------------------------------------------------

_FILE_TYPES = "string|integer|decimal|boolean|date|timestamp"
# Iceberg's timestamp must not have a zone, while a contract file's may. So a table's is recorded as timestamp_ntz.
_TABLE_TYPES = r"int|long|float|double|decimal\(\d\d?, ?\d\d?\)|time|timestamp_ntz|timestamptz|uuid|struct|list|map"


def _with_contract(options: dict[str, Any]) -> tuple[_Params, str | None]:
    """The params, with the content of the contract in place of its path, and the file that was read for it."""
    content, path = (None, None) if options.get("contract") is None else _load_contract(os.fspath(options["contract"]))
    return _params(options | {"contract": content}), path


def _load_contract(path: str) -> tuple[dict[str, Any], str]:
    """The one form that every kind of contract takes in params, and the file that it came from."""
    if os.path.isdir(path):
        path = _newest_metadata(path)
    if not path.lower().endswith((".toml", ".json", ".json.gz")):
        raise _cannot("bad_contract", "is no contract: use .toml, .json or an Iceberg table (YAML is not read)", path)
    parse_json = partial(json.loads, parse_float=str, parse_constant=str, object_pairs_hook=_unique_keys)
    content = _load_document(path, "contract", _parse_toml if path.lower().endswith(".toml") else parse_json)
    if not content:
        raise _cannot("bad_contract", "is empty, so it would let every change pass", path)
    try:
        if is_table := "format-version" in content:
            content = _table_contract(content)
        elif is_table := "manifest_version" in content:  # whose contract may be a table's
            content = content["params"]["contract"]
        faults = _contract_faults(content, is_table)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        faults = [f"holds no readable schema ({type(error).__name__}: {error})"]
    if faults:
        raise LineageError(_capped(_finding("bad_contract", "stop", fault, path) for fault in faults), 2)
    return content, path


def _parse_toml(text: str) -> Any:
    """TOML, with its fractions and dates as text, as params holds them."""
    import tomllib

    content = tomllib.loads(text, parse_float=lambda number: number.replace("_", ""))
    return json.loads(json.dumps(content, default=lambda date: date.isoformat()))


def _contract_faults(contract: Any, is_table: bool) -> list[str]:
    if faults := list(_misfits(contract, _Contract, closed=True)):
        return faults
    for group in ("required_columns", "optional_columns"):
        for index, field in enumerate(contract.get(group, [])):
            faults += _field_faults(field, f"{group}[{index}]", is_table)
    if faults:
        return faults
    keys = Counter(key for field in _fields(contract) for key in _spellings(field))
    faults += [f"the name or alias {_quote(key)} belongs to two columns" for key, times in keys.items() if times > 1]
    counts = contract.get("row_count", {})
    if counts.get("daily_min", 0) > counts.get("daily_max", sys.maxsize):
        faults.append("row_count.daily_min is above daily_max")
    return faults


def _field_faults(field: Any, path: str, is_table: bool) -> list[str]:
    if faults := list(_misfits(field, _TableField if is_table else _Field, path, closed=True)):
        return faults
    kind, parts = _type(field), field.get("fields", [])
    if not re.fullmatch(f"{_FILE_TYPES}|{_TABLE_TYPES}" if is_table else _FILE_TYPES, kind):
        choices = "" if is_table else f" (use {_FILE_TYPES.replace('|', ', ')})"
        return [f"{path}.type: {field['name']} has the type {_quote(kind)}, which is not supported{choices}"]
    if len(parts) != {"list": 1, "map": 2}.get(kind, len(parts)) or path.count(".fields[") > _MAX_DEPTH:
        return [f"{path}.fields does not describe a {kind} within {_MAX_DEPTH} levels"]
    for index, part in enumerate(parts):
        faults += _field_faults(part, f"{path}.fields[{index}]", is_table)
    return faults or [f"{path}.{fault}" for fault in _rule_faults(field)]


def _rule_faults(field: _TableField) -> Iterator[str]:
    rules, is_number = {}, _type(field).startswith(_NUMERIC_TYPES)
    for key in sorted(field.keys() & {"min", "max", "allowed", "median", "max_null_rate"}):
        try:
            rules[key] = _rule(field, key)
        except ValueError as error:
            yield f"{key} {_json(field.get(key)).decode()} {error}"
    if not field["name"].strip():
        yield "name is blank"
    if "median" in rules and not (is_number and len(ends := rules["median"]) == 2 and ends[0] <= ends[1]):
        yield "median must be [low, high], on a number"
    if "max_null_rate" in rules and not 0 <= rules["max_null_rate"][0] <= 1:
        yield "max_null_rate must be from 0 to 1"
    if rules.keys() & {"min", "max"} and _type(field) in ("string", "boolean"):
        yield "min and max need a type with an order"
    if "min" in rules and "max" in rules and rules["min"] > rules["max"]:
        yield "min must not be above max"
    if "default" in field:
        _cast(_ABSENT, field, field["name"], _Notation(), breaches := list[_Breach]())
        yield from (f"default: {breach.column} {breach.cause}" for breach in breaches)


def _newest_metadata(table: str) -> str:
    """Iceberg numbers its metadata files: v3.metadata.json, or 00003-<uuid>.metadata.json. Either may be gzipped."""
    folder = os.path.join(table, "metadata") if os.path.isdir(os.path.join(table, "metadata")) else table
    versions = defaultdict(list)
    for name in sorted(os.listdir(folder)):
        if match := re.fullmatch(r"(?:v?(\d+)\b|[^.]).*\.metadata\.json(?:\.gz)?", name):
            versions[int(match[1] or -1)].append(os.path.join(folder, name))
    if not versions:
        raise _cannot("bad_contract", "is no Iceberg table: it holds no *.metadata.json file", folder)
    rivals = versions[max(versions)]  # a commit that lost a race leaves a second file with the same number
    return max(rivals, key=lambda path: str(_load_document(path, "contract").get("last-updated-ms")))


def _table_contract(metadata: dict[str, Any]) -> dict[str, Any]:
    """An Iceberg table's current schema as a contract. Format version 1 may have a lone `schema`."""
    schemas = {schema.get("schema-id"): schema for schema in metadata.get("schemas", [])}
    schema = schemas[metadata["current-schema-id"]] if "current-schema-id" in metadata else metadata["schema"]
    contract = {"source": metadata.get("location", ""), "required_columns": [], "optional_columns": []}
    if "owner" in metadata.get("properties", {}):
        contract["owner"] = metadata["properties"]["owner"]
    for field in map(_table_field, schema["fields"]):
        contract["optional_columns" if field["nullable"] or "default" in field else "required_columns"].append(field)
    return contract


def _table_parts(kind: Any) -> list[dict[str, Any]]:
    """The fields inside an Iceberg type."""
    if isinstance(kind, str):
        return []
    if kind["type"] == "struct":
        return list(kind["fields"])
    names = {"list": ["element"], "map": ["key", "value"]}.get(kind["type"], [])
    return [{"name": name, "type": kind[name], "required": kind.get(f"{name}-required", True)} for name in names]


def _table_field(source: dict[str, Any]) -> _TableField:
    kind = source["type"] if isinstance(source["type"], str) else source["type"]["type"]
    kind = "timestamp_ntz" if kind == "timestamp" else kind
    field = _TableField(name=source["name"], type=kind, nullable=not source["required"])
    if parts := _table_parts(source["type"]):
        field["fields"] = list(map(_table_field, parts))
    if source.get("write-default") is not None:
        field["default"] = _table_default(source["write-default"], source["type"])
    return field


def _table_default(value: Any, kind: Any) -> Any:
    """A default as a drop would spell it. Iceberg spells a struct by field id, and a map as two lists."""
    if value is None or not (parts := _table_parts(kind)):
        return value
    if kind["type"] == "list":
        return [_table_default(item, kind["element"]) for item in value]
    if kind["type"] == "map":
        pairs = zip(value["keys"], value["values"], strict=False)
        return [{"key": _table_default(k, kind["key"]), "value": _table_default(v, kind["value"])} for k, v in pairs]
    return {p["name"]: _table_default(value[str(p["id"])], p["type"]) for p in parts if str(p["id"]) in value}


# ---- 12. Contract checks ---------------------------------------------------------------------------------------------

_REACTIONS: dict[str, _Reaction] = {"add_allowed_value": "warn", "add_column": "pass", "dropped_field": "warn"}


def _median(values: list[Any]) -> Any:
    from fractions import Fraction

    ordered = sorted(values)
    return (Fraction(ordered[len(ordered) // 2]) + Fraction(ordered[~(len(ordered) // 2)])) / 2


def _check_column(table: _Table, name: str, field: _TableField, params: _Params) -> tuple[list[Any], list[_Breach]]:
    """Cast a column, and hold its values against the field's rules."""
    values, breaches = _cast_column(table, name, field, params)
    present = [value for value in values if value is not None]
    broken = list(_broken_rules(field, values, present, table.lines)) if present else []
    if "max_null_rate" in field and field.get("nullable", True) and len(present) < len(values):
        blank = [index for index, cell in enumerate(table.column(name)) if not cell.strip()]
        allowed, among = _rule(field, "max_null_rate")[0].as_integer_ratio()
        if len(blank) * among > allowed * len(values):
            cause = f"is empty in {len(blank) / len(values):.1%} of rows; max_null_rate is {field['max_null_rate']}"
            broken.append(("null", blank, cause))
    breaches += (_Breach(kind, field["name"], cause, len(at), table.lines[at[0]]) for kind, at, cause in broken)
    if "median" in field and present:
        breaches += _check_median(field, present)
    return values, breaches


def _broken_rules(
    field: Mapping[str, Any], values: list[Any], present: list[Any], lines: Sequence[int]
) -> Iterator[tuple[_Kind, list[int], str]]:
    """Each rule about single values that is broken, with the indexes of the rows that break it."""
    for key, extreme, beyond in (("min", min, lt), ("max", max, gt)):
        if key in field and beyond(extreme(present), bound := _rule(field, key)[0]):
            outside = [index for index, value in enumerate(values) if value is not None and beyond(value, bound)]
            yield "range", outside, f"{values[outside[0]]} is beyond the {key} of {field[key]}"
    if field.get("unique") and len(set(present)) < len(present):
        first: dict[Any, int] = {}
        again = [i for i, value in enumerate(values) if value is not None and first.setdefault(value, i) != i]
        value = values[again[0]]
        yield "unique", again, f"{_quote(str(value))} is also on line {lines[first[value]]}, and must be unique"
    if "allowed" in field and (new := set(present).difference(_rule(field, "allowed"))):
        cause = f"has the new value {_listing(sorted(map(str, new)))}; allowed: {_listing(map(str, field['allowed']))}"
        yield "add_allowed_value", [index for index, value in enumerate(values) if value in new], cause


def _check_median(field: _Field, values: list[Any]) -> Iterator[_Breach]:
    low, high = _rule(field, "median")
    strays = max(sum(map(low.__gt__, values)), sum(map(high.__lt__, values)))  # counting spares most sorts
    if 2 * strays >= len(values) and not low <= (median := _median(values)) <= high:
        cause = f"has a median of {float(median):,.12g}, outside {low:,f} to {high:,f}"
        cause += f", so it may no longer be in {field.get('unit', 'the same unit')}"
        yield _Breach("change_unit", field["name"], cause, len(values))


def _check_columns(table: _Table, rows: int, params: _Params) -> Iterator[_Breach]:
    """The columns that are missing or new. A missing one was renamed if a new one fits its rules."""
    contract = cast(_Contract, params["contract"])
    known = {*chain(*table.aliases.values()), *map(_key, contract.get("known_columns", []))}
    new = [name for key, name in table.names.items() if key not in known]
    fields = {key: field for field in _fields(contract) for key in _spellings(field)}
    required = [field["name"] for field in contract.get("required_columns", [])]
    required += [fields[_key(name)]["name"] if _key(name) in fields else name for name in _needed(params)]
    for name in dict.fromkeys(name for name in required if not table.find(name)):
        if _key(name) in fields and (other := _successor(table, fields[_key(name)], new, params)):
            new.remove(other)
            cause = f"is missing, and the new column {_quote(other)} fits its rules; if it is the same, add an alias"
            yield _Breach("rename_column", name, cause, rows)
        else:
            yield _Breach("drop_column", name, _lacks(table, name, params), rows)
    yield from (_Breach("add_column", name, "is new", _filled(table, name)) for name in new)


def _successor(table: _Table, field: _TableField, new: list[str], params: _Params) -> str | None:
    for name in _nearest(field["name"], new):
        if _filled(table, name) and not _check_column(table, name, field, params)[1]:
            return name
    return None


def _filled(table: _Table, name: str) -> int:
    return sum(map(bool, map(str.strip, table.column(name))))


def _check_row_count(rows: int, limits: Mapping[Any, int]) -> Iterator[_Breach]:
    for key, beyond in (("daily_min", lt), ("daily_max", gt)):
        if key in limits and beyond(rows, limits[key]):
            yield _Breach("row_count", None, f"it has {_several(rows, 'row')}, and {key} is {limits[key]:,}", rows)


def _enforce(table: _Table, rows: int, params: _Params, conform: bool) -> tuple[bytes, list[Finding]]:
    """Hold a drop of so many rows against the contract. Returns its conformed rows, if asked for, and the findings."""
    contract, columns = cast(_Contract, params["contract"]), {}
    breaches = [*_check_columns(table, rows, params), *_check_row_count(rows, contract.get("row_count", {}))]
    for field in _fields(contract):
        if table.find(name := field["name"]):
            columns[name], more = _check_column(table, name, field, params)
            breaches += more
        else:
            columns[name] = [_cast(_ABSENT, field, name, _Notation(), [])] * len(table.lines)
    if conform:
        breaches = _with_losses(breaches, table, contract)
    findings = [_breach_finding(breach, table, params) for breach in breaches]
    if not conform or _stops(findings):
        return b"", findings
    encode = json.JSONEncoder(ensure_ascii=False, default=lambda decimal: f"{decimal:f}").encode
    records = ({name: values[index] for name, values in columns.items()} for index in range(len(table.lines)))
    return "".join(f"{encode(record)}\n" for record in records).encode("utf-8", "backslashreplace"), findings


def _with_losses(breaches: list[_Breach], table: _Table, contract: _Contract) -> list[_Breach]:
    """Add each field that the conformed file will lack. That makes a mere note of its being new superfluous."""
    undefined = {name: _filled(table, name) for name in table.others(field["name"] for field in _fields(contract))}
    undefined |= {str(breach.column): breach.rows for breach in breaches if breach.kind == "add_column"}
    lost = {path: rows for path, rows in undefined.items() if rows}
    if _severity("add_column", contract) == "note":
        breaches = [breach for breach in breaches if breach.kind != "add_column" or breach.column not in lost]
    cause = "is not in the contract, so the conformed file lacks it"
    return breaches + [_Breach("dropped_field", path, cause, rows) for path, rows in lost.items()]


def _severity(kind: _Kind, contract: _Contract) -> _Severity:
    reaction = contract.get("on_change", {}).get(kind) or _REACTIONS.get(kind, "stop")
    return "note" if reaction == "pass" else reaction


def _breach_finding(breach: _Breach, table: _Table, params: _Params) -> Finding:
    """A breach, with what was agreed, which of our figures it reaches and whom to call."""
    contract, keys = cast(_Contract, params["contract"]), table.aliases.get(_key(breach.column or ""), [])
    reached = {output for name, output, _ in _derivations(params) if _key(name) in keys or not breach.column}
    affects = sorted(_OUTPUT_COLUMNS if "*" in reached else reached)
    is_needed = reached and breach.kind in ("drop_column", "rename_column")
    what = f"{breach.column} {breach.cause} ({_several(breach.rows, 'row')})" if breach.column else breach.cause
    sentences = {
        breach.kind: what,
        "Agreed": contract.get("change_policy", {}).get(breach.kind),
        "Affects": ", ".join(affects) or "no output column",
        "Owner": contract.get("owner"),
    }
    message = ". ".join(f"{label}: {text}" for label, text in sentences.items() if text)
    severity = "stop" if is_needed else _severity(breach.kind, contract)
    finding = _finding(breach.kind, severity, message, table.file, breach.line, breach.column)
    finding["rows"], finding["affects"], finding["owner"] = breach.rows, affects, contract.get("owner")
    return finding


def _check_units(inputs: list[_Input], params: _Params) -> Iterator[Finding]:
    amount = _aliases(params)[_key(params["columns"]["amount"])]
    for field in _fields(params["contract"]):
        if params["decimals"] and field.get("unit", "").upper() in ("JPY", "KRW") and _key(field["name"]) in amount:
            cause = f"{field['unit']} has no minor unit, so amount_cents is {10 ** params['decimals']} times the amount"
            finding = _finding("unit_decimals", "warn", f"{cause}; use --decimals 0", column=field["name"])
            finding["rows"] = sum(entry["rows"] for entry in inputs)
            finding["affects"], finding["owner"] = ["amount_cents"], (params["contract"] or {}).get("owner")
            yield finding


# ---- 13. Building ----------------------------------------------------------------------------------------------------

_Task = Literal["sum", "check", "conform"]  # each does the one before it too; "check" is against the contract
_LARGE = 8 << 20  # bytes of drops from which worker processes repay their start
_MOST_WORKERS = 4  # more would only wait for the one process that aggregates
_PROGRESS: ContextVar[Callable[[str], None]] = ContextVar("progress", default=lambda text: None)


class _Source(NamedTuple):
    name: str
    path: str
    sha256: str | None = None  # what the bytes must hash to, where that is known


class _Drop(NamedTuple):
    """What one drop yields. Once the tally has seen its rows, their ledger takes their place."""

    input: _Input
    findings: list[Finding]
    rows: _Rows | None = None
    rejected: Sequence[_Row] = ()
    conformed: bytes = b""
    ledger: dict[str, _Sum] | None = None
    watched: Sequence[_Row] = ()


class _Result(NamedTuple):
    inputs: list[_Input]
    ledgers: list[dict[str, _Sum]]  # one for each input
    shops: dict[str, _Totals]  # those with a counted row
    all_shops: set[str]
    output: bytes
    conformed: bytes
    watched: list[_Row]
    rejected: list[_Row]
    findings: list[Finding]

    def ledger(self) -> dict[str, _Sum]:
        return {fate: cast(_Sum, _added(_Sum, (ledger[fate] for ledger in self.ledgers))) for fate in _FATES}

    def amounts(self) -> dict[str, int]:
        return {shop: totals["amount_cents"] for shop, totals in self.shops.items()}

    def sound(self) -> "_Result":
        if _stops(self.findings):
            raise LineageError(self.findings)
        return self


def _read_source(source: _Source) -> tuple[bytes, str]:
    """A drop's bytes and their hash, so that what is hashed is what is parsed."""
    data = _read(source.path, _MAX_DROP)
    if source.sha256 not in (None, sha256 := _sha256(data)):
        raise _wrong("input_modified", "changed while this command was reading it; try again", source.name)
    return data, sha256


def _read_table(file: str, data: bytes, params: _Params) -> _Table:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise _wrong("not_text", "is a workbook (Excel) or a zip archive, not text; save it as CSV", file)
    try:
        text = data.decode(params["encoding"]).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        cause = (
            f"the bytes {error.object[error.start : error.end].hex(' ')} do not decode as {params['encoding']}; name "
            "the file's encoding with --encoding (Excel saves Japanese as cp932, Korean as cp949, Unicode as utf-16)"
        )
        raise _wrong("encoding", cause, file, len(data[: error.start + 1].splitlines())) from None
    if not text or text.isspace():
        raise _wrong("empty_file", f"is empty ({len(data)} bytes); has its export or upload failed?", file)
    table = (_json_table if file.lower().endswith(_JSON_SUFFIXES) else _delimited_table)(file, text, params)
    if not table.lines and not table.broken:
        table.findings.append(_finding("no_rows", "note", "has no rows", file))
    if not text.endswith(("\n", "\r")):
        cause = "the last line has no line end; check that the file was not cut off"
        table.findings.append(_finding("no_line_end", "note", cause, file, max([*table.lines[-1:], *table.broken, 1])))
    return table


def _read_drop(source: _Source, params: _Params, task: _Task = "sum") -> _Drop:
    entry = _Input(name=source.name, sha256="", bytes=0, rows=0, amount_cents=0, ignored_columns=[])
    try:
        data, entry["sha256"] = _read_source(source)
        entry["bytes"] = len(data)
        table = _read_table(source.name, data, params)
    except LineageError as error:
        return _Drop(entry, error.findings)
    del data
    entry["rows"], entry["ignored_columns"] = len(table.lines) + len(table.broken), table.others(_needed(params))
    checking = task != "sum" and params["contract"] is not None
    rows, rejected, findings, conformed = None, list[_Row](), list[Finding](), b""
    if all(map(table.find, _needed(params))):
        rows, rejected, findings = _parse(table, params)
        entry["amount_cents"] = sum(rows.cents)
    elif not checking:  # a contract has more to say about them
        findings += _missing_columns(table, params)
    if checking:
        checked = table.without(rejected) if params["bad_rows"] == "skip" else table
        conformed, breaches = _enforce(checked, entry["rows"], params, conform=task == "conform")
        findings += breaches
    return _Drop(entry, _capped(table.findings + findings), rows, rejected, conformed)


def _missing_columns(table: _Table, params: _Params) -> Iterator[Finding]:
    for name in _needed(params):
        if not table.find(name):
            cause = f"the column {_quote(name)} {_lacks(table, name, params)}"
            yield _finding("missing_column", "stop", cause, table.file, column=name)


def _serve(pipe: Any, inherited: list[Any], read: Callable[[_Source], _Drop], sources: Sequence[_Source]) -> None:
    """A worker process."""
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to report
    for end in inherited:  # with these closed, the parent's death breaks the pipe and ends this process too
        end.close()
    # Python would hand each drop's memory back to the system, and fault it in again for the next. A few scattered
    # objects keep its arenas, and one large block raises the size from which malloc does the same.
    _ballast = [bytes(400) for _ in range(40_000)][::1000], len(bytes(16 << 20))
    with suppress(OSError):
        try:
            for source in sources:
                pipe.send(read(source))
        except Exception as error:
            pipe.send(error)


def _start(worker: Any) -> None:
    """Start a worker. A spawned one is slow to reach `_serve`, so it ignores Ctrl-C from birth."""
    import multiprocessing
    import signal

    with ExitStack() as stack:
        if multiprocessing.get_start_method() == "spawn" and (handler := signal.getsignal(signal.SIGINT)):
            with suppress(ValueError):  # only the main thread may
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                stack.callback(signal.signal, signal.SIGINT, handler)
        worker.start()


@contextmanager
def _in_workers(read: Callable[[_Source], _Drop], sources: Sequence[_Source], jobs: int) -> Iterator[Iterable[_Drop]]:
    """The drops in order. Workers take turns, and wait at a full pipe, so that none runs far ahead."""
    if (jobs := min(jobs, len(sources))) > 1:
        import multiprocessing
    if jobs <= 1 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield map(read, sources)
        return
    with ExitStack() as stack:
        pipes = []
        for turn in range(jobs):
            ours, theirs = multiprocessing.Pipe(duplex=False)
            pipes.append(stack.enter_context(ours))
            with suppress(ImportError, AttributeError, OSError):  # on Linux, make room for a whole drop
                import fcntl

                fcntl.fcntl(theirs, fcntl.F_SETPIPE_SZ, 1 << 20)
            worker = multiprocessing.Process(target=_serve, args=(theirs, pipes, read, sources[turn::jobs]))
            with theirs:
                _start(worker)
            stack.callback(worker.join)
            stack.callback(worker.kill)
        yield map(_receive, sources, cycle(pipes))


def _receive(source: _Source, pipe: Any) -> _Drop:
    try:
        drop: _Drop | Exception = pipe.recv()
    except (EOFError, OSError):
        cause = "the worker process that was reading it died, perhaps out of memory; try run --jobs 1"
        raise _cannot("worker_died", cause, source.name) from None
    if isinstance(drop, Exception):
        raise drop
    return drop


def _default_jobs(size: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_WORKERS) if size >= _LARGE else 1


def _build(
    sources: Sequence[_Source], params: _Params, task: _Task = "sum", watch: _Watch | None = None, jobs: int = 0
) -> _Result:
    """Read the drops and sum them. Whatever is wrong with them is in the result's findings."""
    tally, size = _Tally(params), sum(os.path.getsize(source.path) for source in sources)
    read, drops = partial(_read_drop, params=params, task=task), list[_Drop]()
    with _in_workers(read, sources[:: tally.step], jobs or _default_jobs(size)) as reading:
        for drop in reading:
            _PROGRESS.get()(f"reading drop {len(drops) + 1:,} of {len(sources):,}")
            if drop.rows:
                tally.first_rows.expect(len(drop.rows.lines) * size // drop.input["bytes"])
                ledger, watched = tally.add(drop.rows, watch)
                ledger["rejected"]["rows"] = len(drop.rejected)
                drop = drop._replace(rows=None, ledger=ledger, watched=watched)
            drops.append(drop)
    drops, shops = drops[:: tally.step], tally.counted()
    inputs = [drop.input for drop in drops]
    rejected = [row for drop in drops for row in drop.rejected]
    across = [*_copies(inputs, params), *tally.findings(), *_similar_shops(tally.shops, params)]
    across += _check_units(inputs, params)
    return _Result(
        inputs=inputs,
        ledgers=[drop.ledger for drop in drops if drop.ledger],
        shops=shops,
        all_shops={*tally.shops, *(row["shop"] for row in rejected if row["shop"])},
        output=_write_totals(shops),
        conformed=b"".join(drop.conformed for drop in drops),
        watched=[row for drop in drops for row in drop.watched],
        rejected=rejected,
        findings=[finding for drop in drops for finding in drop.findings] + _capped(across),
    )


def _copies(inputs: list[_Input], params: _Params) -> Iterator[Finding]:
    first: dict[str, str] = {}
    for entry in inputs:
        if entry["rows"] and (other := first.setdefault(entry["sha256"], entry["name"])) != entry["name"]:
            cause = f"has the same bytes as {other}; remove one of them"
            yield _finding("duplicate_drop", "stop" if params["duplicates"] == "sum" else "warn", cause, entry["name"])


# ---- 14. Manifests ---------------------------------------------------------------------------------------------------

_MANIFEST_VERSION = 1
_MANIFEST_SUFFIX = ".manifest.json"


class _Context(TypedDict):
    source: str
    python: NotRequired[str]
    kept: NotRequired[str]
    contract: NotRequired[str]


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


class _Record(NamedTuple):
    """A manifest as found on disk."""

    path: str
    output: str
    manifest: _Manifest
    params: _Params  # with any that an older manifest lacks

    def beside(self, name: str) -> str:
        return _resolve(os.path.dirname(self.path), name)

    def source(self) -> str:
        return self.beside(self.manifest["context"]["source"])

    def kept(self) -> str | None:
        return self.beside(self.manifest["context"]["kept"]) if "kept" in self.manifest["context"] else None

    def wrote(self, output: bytes) -> bool:
        return _sha256(output) == self.manifest["output"]["sha256"]


def _run_id(manifest: _Manifest) -> str:
    identity = {
        "code": manifest["code_sha256"],
        "params": manifest["params"],
        "inputs": [entry["sha256"] for entry in manifest["inputs"]],
        "output": manifest["output"]["sha256"],
    }
    if "conformed" in manifest:
        identity["conformed"] = manifest["conformed"]["sha256"]
    return _sha256(_json(identity, sort_keys=True, separators=(",", ":")))[:16]


def _now() -> str:
    epoch = os.environ.get("SOURCE_DATE_EPOCH")
    if epoch and not re.fullmatch("[0-9]{1,11}", epoch):
        raise _cannot("usage", f"SOURCE_DATE_EPOCH must be a whole number of seconds, not {_quote(epoch)}")
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(int(epoch) if epoch else None))


def _output_entry(name: str, data: bytes, rows: int) -> _Output:
    return _Output(name=name, sha256=_sha256(data), bytes=len(data), rows=rows)


def _describe(result: _Result, params: _Params, names: Sequence[str], created_at: str, context: _Context) -> _Manifest:
    """The manifest of a result. `names` are those of the output and, if there is one, the conformed file."""
    edges = _derivations(params)
    manifest = _Manifest(
        manifest_version=_MANIFEST_VERSION,
        run_id="",
        code_sha256=_sha256(_CODE),
        params=params,
        inputs=result.inputs,
        output=_output_entry(names[0], result.output, len(result.shops)),
        ledger=result.ledger(),
        column_lineage={output: _sources_of(edges, output) for output in _OUTPUT_COLUMNS},
        row_filters=_sources_of(edges, "*"),
        findings=result.findings,
        created_at=created_at,
        context=context,
        not_compared=["created_at", "context"],
    )
    if len(names) > 1:
        manifest["conformed"] = _output_entry(names[1], result.conformed, result.conformed.count(b"\n"))
    manifest["run_id"] = _run_id(manifest)
    return manifest


def _outputs(manifest: _Manifest) -> list[_Output]:
    return [manifest["output"], *([manifest["conformed"]] if "conformed" in manifest else [])]


def _manifest_bytes(manifest: _Manifest) -> bytes:
    data = _json(manifest, indent=2) + b"\n"
    if len(data) > _MAX_DOCUMENT:
        raise _cannot("limit", "the manifest would be over the limit of 64 MiB; run fewer drops at a time")
    return data


def _manifest_path(output: str) -> str:
    return output if output.endswith(_MANIFEST_SUFFIX) else os.path.splitext(output)[0] + _MANIFEST_SUFFIX


def _load_record(output: _Path) -> _Record:
    """Read the manifest of an output, given either file."""
    output = os.fspath(output)
    path = _manifest_path(output)
    if not os.path.exists(path):
        hint = "name the output in this folder" if os.path.isdir(output) else "`run` writes it beside the output"
        raise _cannot("no_manifest", f"there is no manifest {path}; {hint}", output)
    manifest = _load_document(path, "manifest")
    version = manifest.get("manifest_version", _MANIFEST_VERSION)
    if version != _MANIFEST_VERSION:
        raise _cannot("newer_manifest", f"has manifest_version {version}: a newer lineage.py wrote it", path)
    if fault := next(_misfits(manifest, _Manifest), None):
        raise _cannot("bad_manifest", f"is not a readable manifest: {fault}", path)
    if unknown := [key for key in manifest["params"] if key not in _OPTIONS]:
        raise _cannot("newer_manifest", f"has the parameter {_listing(unknown)}: a newer lineage.py wrote it", path)
    try:
        params = _params(manifest["params"])
        faults = [] if params["contract"] is None else _contract_faults(params["contract"], is_table=True)
    except LineageError as error:
        faults = [str(error)]
    if faults:
        raise _cannot(
            "bad_manifest", f"has params that are damaged, or that a newer lineage.py wrote: {faults[0]}", path
        )
    if output == path:
        output = path.removesuffix(_MANIFEST_SUFFIX) + os.path.splitext(manifest["output"]["name"])[1]
    return _Record(path, output, cast(_Manifest, manifest), params)


# ---- 15. Folders -----------------------------------------------------------------------------------------------------

_CLUTTER = r"(?is)\.DS_Store|Thumbs\.db|desktop\.ini|(\._|~\$|\.~lock\.|\.git).*|.*\.manifest\.json"


def _claims(path: str) -> list[str] | None:
    """The real paths of the files that a manifest names as outputs. None if it is absent or too damaged to say."""
    try:
        content = _load_document(path, "manifest")
        if content and content.keys().isdisjoint(["manifest_version", "run_id", "output"]):
            return []  # some other program's file
        names = [entry["name"] for entry in _outputs(cast(_Manifest, content))]
        return [os.path.realpath(_resolve(os.path.dirname(path), name)) for name in names]
    except (LineageError, OSError, LookupError, TypeError, AttributeError, ValueError):
        return None


def _check_replaceable(files: dict[str, str]) -> None:
    """Refuse to write over anything but an earlier run's files."""
    paths = {role: files[role] for role in ("output", "manifest", "conformed") if role in files}
    if len(set(map(os.path.realpath, paths.values()))) < len(paths) or not all(map(os.path.basename, paths.values())):
        raise _cannot("usage", "the output, its manifest and the conformed file each need a file name of their own")
    claims = _claims(paths["manifest"])
    if claims is not None and os.path.realpath(paths["output"]) not in claims[:1]:
        raise _cannot("would_overwrite", "is the manifest of something else; choose another --out", paths["manifest"])
    for role, path in paths.items():
        if not os.path.exists(path):
            continue
        if not os.path.isfile(path) or not os.stat(path).st_mode & 0o200:  # kept files are read-only
            raise _cannot("would_overwrite", "is read-only or not an ordinary file; choose another name", path)
        with open(path, "rb") as file:
            start = file.readline(100)
        is_report = role == "output" and start.removeprefix(b"\xef\xbb\xbf").rstrip() == _OUTPUT_HEADER.encode()
        if start and role != "manifest" and not is_report and os.path.realpath(path) not in (claims or []):
            raise _cannot("would_overwrite", "exists and is not an earlier output; choose another name", path)


def _files_under(folder: str, deep: bool) -> Iterator[str]:
    for parent, _, names in islice(os.walk(folder or "."), None if deep else 1):
        yield from (os.path.normpath(os.path.join(parent, name)) for name in sorted(names))


def _run_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", unicodedata.normalize("NFC", name))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def _list_folder(folder: str, own: Iterable[str] = ()) -> tuple[list[str], list[Finding]]:
    """A folder's drops in run order, and a finding for each other file. Runs' own files are neither."""
    names = sorted(os.listdir(folder), key=lambda name: _run_order(_portable(name)))
    manifests = [os.path.join(folder, name) for name in names if name.endswith(_MANIFEST_SUFFIX)]
    passed_over = {*own, *(path for manifest in manifests for path in _claims(manifest) or [])}
    drops, findings = [], []
    for name in names:
        path = os.path.join(folder, name)
        if re.fullmatch(_CLUTTER, name) or _TEMPORARY.fullmatch(name) or os.path.realpath(path) in passed_over:
            continue
        if os.path.isdir(path):
            findings.append(_finding("unread_folder", "note", "is a folder, and is not read", _portable(path)))
        elif name.lower().endswith(_DROP_SUFFIXES):
            drops.append(path)
        else:
            cause = f"is not read: the name of a drop ends in {', '.join(_DROP_SUFFIXES)}"
            findings.append(_finding("unread_file", "warn", cause, _portable(path)))
    return drops, findings


def _list_drops(paths: list[str], own: Iterable[str] = ()) -> tuple[list[str], list[Finding]]:
    """The files that these paths stand for, apart from the run's own."""
    own = set(map(os.path.realpath, own))
    drops, findings = [], []
    for path in paths:
        if os.path.isdir(path):
            found, unread = _list_folder(path, own)
            drops += found
            findings += unread
            if not found and len(paths) > 1:
                findings.append(_finding("no_drops", "warn", "holds no drops", _portable(path)))
        elif os.path.realpath(path) not in own:
            drops.append(path)
    if not drops:
        cause = f"there are no drops ({', '.join(_DROP_SUFFIXES)}) in {_listing(paths)}"
        raise LineageError([*findings, _finding("no_drops", "stop", cause)], 2)
    return drops, findings


def _name_sources(drops: list[str]) -> tuple[str, list[_Source]]:
    """The drops' common folder, and the drops in run order, named from there."""
    given = {}
    for path in drops:
        parent, name = os.path.split(path)
        # After a symbolic link, only the file system knows where .. leads.
        parent = os.path.realpath(parent) if os.pardir in parent.split(os.sep) else os.path.abspath(parent)
        given[os.path.join(parent, name)] = path
    folder = os.path.commonpath(list(map(os.path.dirname, given)))
    sources = [_Source(_relative(absolute, folder), path) for absolute, path in given.items()]
    return folder, sorted(sources, key=lambda source: _run_order(source.name))


# ---- 16. Kept runs ---------------------------------------------------------------------------------------------------


def _kept_files(manifest: _Manifest) -> dict[str, str]:
    """The hash of each file of a kept run, by its name in the run's folder."""
    files = {f"drops/{entry['name']}": entry["sha256"] for entry in manifest["inputs"]}
    files |= {entry["name"]: entry["sha256"] for entry in _outputs(manifest)}
    return files | {"lineage.py": manifest["code_sha256"]}


def _kept_record(home: str) -> _Record | None:
    """The manifest in a kept run's folder, unless it is gone or is not that run's."""
    for path in _files_under(home, deep=False):
        with suppress(LineageError):
            record = _load_record(path) if path.endswith(_MANIFEST_SUFFIX) else None
            if record and _run_id(record.manifest) == record.manifest["run_id"] == os.path.basename(home):
                return record
    return None


def _damaged(path: str, severity: _Severity, outcome: str) -> Finding:
    return _finding("kept_damaged", severity, f"this kept file is damaged or gone; {outcome}", _portable(path))


def _keep(home: str, manifest: _Manifest, sources: list[_Source], outputs: list[bytes]) -> list[Finding]:
    """Save a run as a folder that stands alone. Hold the lock on the folder above it."""
    if os.path.lexists(home):
        _check_kept(home, manifest)
        return []
    manifest = manifest.copy()
    manifest["context"] = _Context(source="drops", python=manifest["context"]["python"])
    if "conformed" in manifest:
        manifest["conformed"] = manifest["conformed"] | {"name": manifest["conformed"]["name"].rpartition("/")[2]}
    if len(_kept_files(manifest)) < len(sources) + len(outputs) + 1:
        raise _cannot(
            "usage", "a kept run holds the output, the conformed file and lineage.py, so their names must differ"
        )
    in_hand = {_sha256(data): data for data in [_CODE, *outputs]}
    live = {e["sha256"]: s._replace(sha256=e["sha256"]) for s, e in zip(sources, manifest["inputs"], strict=True)}
    copies, findings = _kept_copies(os.path.dirname(home)), list[Finding]()
    with _staged(home) as staging:
        for name, sha256 in _kept_files(manifest).items():
            path = _resolve(staging, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if not _link(copies[sha256], sha256, path, findings):
                _create(path, in_hand[sha256] if sha256 in in_hand else _read_source(live[sha256])[0])
            os.chmod(path, 0o444)
            copies[sha256].append(path)
        _create(path := _manifest_path(_resolve(staging, manifest["output"]["name"])), _manifest_bytes(manifest))
        os.chmod(path, 0o444)
        os.rename(staging, home)
    return findings


def _check_kept(home: str, manifest: _Manifest) -> None:
    record = _kept_record(home)
    if record and record.manifest["ledger"] == manifest["ledger"]:
        files = {record.beside(name): sha256 for name, sha256 in _kept_files(record.manifest).items()}
        damaged = [path for path, sha256 in files.items() if not _holds(path, sha256)]
    else:
        damaged = [_manifest_path(_resolve(home, manifest["output"]["name"]))]
    if damaged:
        outcome = f"a kept run is never overwritten, so move {_portable(home)} away and run again"
        raise LineageError([_damaged(path, "stop", outcome) for path in damaged])


def _kept_copies(folder: str) -> defaultdict[str, list[str]]:
    """Where the runs kept in this folder should hold the bytes with each hash."""
    copies = defaultdict(list)
    for record in filter(None, (_kept_record(os.path.join(folder, name)) for name in sorted(os.listdir(folder)))):
        for name, sha256 in _kept_files(record.manifest).items():
            copies[sha256].append(os.path.join(os.path.dirname(record.path), _native(name)))
    return copies


def _link(copies: list[str], sha256: str, path: str, findings: list[Finding]) -> bool:
    """Make path a hard link to the first copy that is sound."""
    for copy in copies:
        if os.path.islink(copy) or not _holds(copy, sha256):
            findings.append(_damaged(copy, "warn", "the new run does not share it"))
            continue
        with suppress(OSError):
            os.link(copy, path)
            return True
        break
    return False


# ---- 17. Evidence ----------------------------------------------------------------------------------------------------


class _Change(TypedDict):
    shop: str
    delta_cents: int


class _Found(NamedTuple):
    """What has become of a recorded drop."""

    input: _Input
    status: str
    today: _Source | None  # the file that stands for it now
    recorded: _Source | None  # a file that holds the recorded bytes


def _locate(record: _Record, folder: str) -> list[_Found]:
    """Hash what stands in each recorded drop's place, and look for the recorded bytes where they are not there."""
    paths = [_resolve(folder, entry["name"]) for entry in record.manifest["inputs"]]
    taken, kept, found = set(map(os.path.normpath, paths)), record.kept(), list[_Found]()
    for entry, path in zip(record.manifest["inputs"], paths, strict=True):
        _PROGRESS.get()(f"hashing drop {len(found) + 1:,} of {len(paths):,}")
        name, sha256 = entry["name"], entry["sha256"]
        if os.path.isfile(path):
            today: _Source | None = _Source(name, path, actual := _hash_file(path)["sha256"])
            status = "ok" if actual == sha256 else "modified"
        elif moved := _holder((p for p in _files_under(os.path.dirname(path), deep=False) if p not in taken), entry):
            taken.add(moved)
            today, status = _Source(name, moved, sha256), "renamed"
        else:
            today, status = None, "missing"
        recorded = today if status in ("ok", "renamed") else None
        if not recorded and kept and (copy := _holder(_files_under(os.path.join(kept, "drops"), deep=True), entry)):
            recorded = _Source(name, copy, sha256)
        found.append(_Found(entry, status, today, recorded))
    return found


def _holder(paths: Iterable[str], entry: _Input) -> str | None:
    """The first of these files that holds an input's bytes. The size only spares hashing the others."""
    fitting = (path for path in paths if os.path.isfile(path) and os.path.getsize(path) == entry["bytes"])
    return next((path for path in fitting if _holds(path, entry["sha256"])), None)


def _drops_folder(record: _Record, drops: _Path | None) -> str:
    if drops is not None and not os.path.isdir(drops):
        raise _cannot("usage", "is no folder; --drops names the folder where the drops are now", os.fspath(drops))
    return record.source() if drops is None else os.fspath(drops)


def _changes(before: Mapping[str, int], after: Mapping[str, int]) -> list[_Change]:
    """The shops whose money differs, largest difference first."""
    deltas = {shop: after.get(shop, 0) - before.get(shop, 0) for shop in sorted({*before, *after})}
    changes = [_Change(shop=shop, delta_cents=delta) for shop, delta in deltas.items() if delta]
    return sorted(changes, key=lambda change: -abs(change["delta_cents"]))


def _recorded_amounts(record: _Record, rebuilt: _Result) -> dict[str, int] | None:
    """Each shop's money in the recorded output, if those bytes can still be had."""
    if record.wrote(rebuilt.output):
        return rebuilt.amounts()
    data = _read(record.output, _MAX_DROP) if os.path.isfile(record.output) else b""
    return _read_amounts(data) if record.wrote(data) else None


def _check_run_id(record: _Record) -> Iterator[Finding]:
    if _run_id(record.manifest) != record.manifest["run_id"]:
        cause = "was edited: its run_id does not follow from its content"
        yield _finding("manifest_edited", "stop", cause, record.path)


def _check_code(record: _Record, severity: _Severity) -> Iterator[Finding]:
    if (recorded := record.manifest["code_sha256"]) != _sha256(_CODE):
        cause = f"this lineage.py ({_sha256(_CODE)[:12]}) is not the one that made the run ({recorded[:12]})"
        remedy = "; --ignore-code accepts it if it gives the same bytes" if severity == "stop" else ""
        yield _finding("code_changed", severity, cause + remedy)


def _check_inputs(
    record: _Record, found: list[_Found], if_kept: _Severity, deltas: dict[str, int | None]
) -> Iterator[Finding]:
    """What is amiss with each drop. `if_kept` is how much that matters where a kept copy stands in."""
    for entry, status, today, recorded in found:
        name = entry["name"]
        if today and status == "renamed":
            yield _finding("input_renamed", "warn", f"is now named {_portable(today.path)}, with the same bytes", name)
        elif status != "ok":
            cause = "was modified since the run" if today else "is missing; if the drops have moved, use --drops DIR"
            if today and _only_line_ends_differ(today.path, entry):
                cause += ", but only in its line ends (LF and CRLF), as git or a file transfer may do"
            elif today and (delta := deltas.get(name)) is not None:
                cause += f", and its money has changed by {_money(delta, record.params['decimals'], signed=True)}"
            severity = if_kept if recorded else "stop"
            yield _finding(f"input_{status}", severity, cause + ("; the kept copy is used" if recorded else ""), name)
            if not recorded and (kept := record.kept()):
                yield _damaged(_resolve(kept, f"drops/{name}"), "stop", "it cannot stand in for the drop")


def _only_line_ends_differ(path: str, entry: _Input) -> bool:
    if os.path.getsize(path) > _MAX_DROP:
        return False
    unix = _read(path, _MAX_DROP).replace(b"\r\n", b"\n")
    return entry["sha256"] in (_sha256(unix), _sha256(unix.replace(b"\n", b"\r\n")))


def _check_outputs(record: _Record, entries: list[_Output], rebuilt: _Result | None = None) -> Iterator[Finding]:
    for entry in entries:
        is_report = entry is record.manifest["output"]
        path = record.output if is_report else record.beside(entry["name"])
        if not os.path.isfile(path):
            yield _finding("output_missing", "stop", "is missing; `run` writes it again", path)
        elif not _holds(path, entry["sha256"]):
            cause = "is not the file that the run wrote: it was edited, or a run was killed while writing"
            if is_report and rebuilt and record.wrote(rebuilt.output):
                for edit in _changes(rebuilt.amounts(), _read_amounts(_read(path, _MAX_DROP)))[:3]:
                    delta = _money(edit["delta_cents"], record.params["decimals"], signed=True)
                    cause += f"; {_quote(edit['shop'])} is off by {delta}"
            yield _finding("output_edited", "stop", cause, path)
        elif is_report and _portable(os.path.basename(path)) != entry["name"]:
            yield _finding("output_renamed", "warn", f"was written as {entry['name']}, with the same bytes", path)


def _recorded_sources(record: _Record, drops: _Path | None) -> tuple[list[_Source], list[Finding]]:
    """The recorded bytes of a run's drops. Raises unless the manifest, the output and all of those are sound."""
    found = _locate(record, _drops_folder(record, drops))
    findings = [
        *_check_run_id(record),
        *_check_code(record, "note"),
        *_check_inputs(record, found, "warn", {}),
        *_check_outputs(record, [record.manifest["output"]]),
    ]
    if _stops(findings):
        cause = "there is no answer without the recorded bytes; `verify` shows what has changed"
        raise LineageError([*findings, _finding("not_as_recorded", "stop", cause, record.output)])
    return [f.recorded for f in found if f.recorded], findings


# ---- 18. digest and run ----------------------------------------------------------------------------------------------


class _Digest(_Report):
    files: list[_File]


@_operation()
def digest(paths: _Path | Iterable[_Path]) -> _Digest:
    """Hash files. A folder stands for its drops, in run order."""
    drops, findings = _list_drops(_paths(paths))
    return _Digest(ok=True, findings=findings, files=[_hash_file(path) | {"name": _portable(path)} for path in drops])


class _Run(_Report):
    manifest: _Manifest
    paths: dict[str, str]


@_operation()
def run(
    paths: _Path | Iterable[_Path],
    *,
    out: _Path = "shops.csv",
    conformed: _Path | None = None,
    keep: _Path | None = None,
    jobs: int | None = None,
    **options: Any,
) -> _Run:
    """Sum the drops by shop, and write the output beside its manifest. `options` are the keys of `params`."""
    params, contract = _with_contract(options)
    if conformed is not None and contract is None:
        raise _cannot("usage", "--conformed needs a --contract to conform to")
    if jobs is not None and jobs < 1:
        raise _cannot("usage", "--jobs takes a number of processes, 1 or more")
    manifest = _manifest_path(os.fspath(out))
    roles = {"output": out, "manifest": manifest, "conformed": conformed, "contract": contract, "kept": keep}
    files = {role: os.fspath(path) for role, path in roles.items() if path is not None}
    _check_replaceable(files)
    drops, findings = _list_drops(_paths(paths), own=files.values())
    folder, sources = _name_sources(drops)
    result = _build(sources, params, "check" if conformed is None else "conform", jobs=jobs or 0)
    findings += result.findings
    if _stops(findings):
        raise LineageError(findings)
    report = _save(result, params, files, folder, sources)
    return report | {"findings": findings + report["findings"]}


def _save(result: _Result, params: _Params, files: dict[str, str], folder: str, sources: list[_Source]) -> _Run:
    """Write a result to `files`, which are by role, and keep it if they say where. The drops are in `folder`."""
    contents = {"output": result.output, "conformed": result.conformed}
    outputs = {files[role]: data for role, data in contents.items() if role in files}
    named, created_at = partial(_relative, folder=os.path.dirname(files["output"])), _now()
    with _locked([*map(os.path.dirname, outputs), *([files["kept"]] if "kept" in files else [])]):
        _check_replaceable(files)  # again, now that no other run can change them
        context = _Context(source=named(folder), python=sys.version.split()[0])
        manifest = _describe(result, params, list(map(named, outputs)), created_at, context)
        findings = list(_overwritten(manifest, files["manifest"]))
        if "contract" in files:
            context["contract"] = named(files["contract"])
        if "kept" in files:
            files = files | {"kept": os.path.join(files["kept"], manifest["run_id"])}
            findings += _keep(files["kept"], manifest, sources, list(outputs.values()))
            context["kept"] = named(files["kept"])
        # The manifest goes first: after a kill it names the other files, so the next run may replace them.
        _replace_all({files["manifest"]: _manifest_bytes(manifest), **outputs})
    paths = {role: _portable(path) for role, path in files.items()}
    return _Run(ok=True, findings=findings, manifest=manifest, paths=paths)


def _overwritten(manifest: _Manifest, path: str) -> Iterator[Finding]:
    """The drops that the manifest at path, which this one replaces, recorded with other bytes."""
    try:
        old = _load_record(path)
    except LineageError:
        return
    before = {entry["name"]: entry for entry in old.manifest["inputs"]}
    for entry in manifest["inputs"]:
        if (was := before.get(entry["name"])) and was["sha256"] != entry["sha256"]:
            cause = (
                f"was rewritten since run {old.manifest['run_id']}, which read {_several(was['rows'], 'row')} and "
                f"{_money(was['amount_cents'], old.params['decimals'])}; it now has {_several(entry['rows'], 'row')} "
                f"and {_money(entry['amount_cents'], manifest['params']['decimals'])}"
            )
            finding = _finding("input_changed", "warn", cause, entry["name"])
            finding["rows"], finding["amount_cents"] = entry["rows"], entry["amount_cents"] - was["amount_cents"]
            yield finding


# ---- 19. verify ------------------------------------------------------------------------------------------------------


class _Status(TypedDict):
    name: str
    status: str
    delta_cents: int | None


class _Verdict(_Report):
    run_id: str
    params: _Params
    checks: dict[str, bool]
    inputs: list[_Status]
    shops: list[_Change]
    commands: dict[str, list[str]]


@_operation()
def verify(output: _Path, *, drops: _Path | None = None, ignore_code: bool = False) -> _Verdict:
    """Rehash, rebuild and compare. A check that fails raises nothing: it makes `ok` false."""
    record = _load_record(output)
    folder = _drops_folder(record, drops)
    found = _locate(record, folder)
    present, recorded = [f.today for f in found if f.today], [f.recorded for f in found if f.recorded]
    complete = len(recorded) == len(found)
    task: _Task = "conform" if "conformed" in record.manifest else "check"
    sources = recorded if complete else present
    rebuilt = _build(sources, record.params, task)
    # Without the contract's rules, so that a drop that now breaks them still shows how much its money moved.
    today = rebuilt if present == sources and not _stops(rebuilt.findings) else _build(present, record.params)
    inputs = _statuses(found, today)
    reports = {
        "manifest": list(_check_run_id(record)) or list(_check_figures(record, rebuilt) if complete else []),
        "code": list(_check_code(record, "warn" if ignore_code else "stop")),
        "inputs": list(_check_inputs(record, found, "stop", {entry["name"]: entry["delta_cents"] for entry in inputs})),
        "output": list(_check_outputs(record, _outputs(record.manifest), rebuilt)),
        "rebuild": list(_check_rebuild(record, rebuilt, complete)),
    }
    checks = {name: not _stops(report) for name, report in reports.items()} | {"code": not reports["code"]}
    findings = [*chain(*reports.values()), *(stop for stop in _stops(today.findings) if stop not in rebuilt.findings)]
    arrivals = _arrivals(folder, present)
    findings += (_finding("input_new", "note", "is not part of this run", _relative(path, folder)) for path in arrivals)
    commands = {} if checks["code"] else _kept_code_command(record, findings)
    if complete and present and not checks["inputs"]:
        commands["against"] = _against_commands(record, [source.path for source in present] if arrivals else [folder])
    before = _recorded_amounts(record, rebuilt)
    return _Verdict(
        ok=not _stops(findings),
        findings=findings,
        run_id=record.manifest["run_id"],
        params=record.params,
        checks=checks,
        inputs=inputs,
        shops=[] if before is None or _stops(today.findings) else _changes(before, today.amounts()),
        commands=commands,
    )


def _statuses(found: list[_Found], today: _Result) -> list[_Status]:
    unreadable = {finding["file"] for finding in _stops(today.findings)}
    amounts = {entry["name"]: entry["amount_cents"] for entry in today.inputs}
    statuses = []
    for entry, status, _, _ in found:
        name = entry["name"]
        delta = None if name in unreadable else amounts.get(name, 0) - entry["amount_cents"]
        statuses.append(_Status(name=name, status=status, delta_cents=0 if status in ("ok", "renamed") else delta))
    return statuses


def _arrivals(folder: str, present: list[_Source]) -> list[str]:
    known = {os.path.normpath(source.path) for source in present}
    drops = _list_folder(folder)[0] if os.path.isdir(folder) else []
    return [path for path in drops if os.path.normpath(path) not in known]


def _check_figures(record: _Record, rebuilt: _Result) -> Iterator[Finding]:
    """Compare what run_id does not cover with the manifest of the rebuilt run."""
    manifest, outputs = record.manifest, _outputs(record.manifest)
    again = _describe(rebuilt, record.params, [entry["name"] for entry in outputs], "", manifest["context"])
    keys, cause = ["inputs", "ledger", "column_lineage", "row_filters", "not_compared"], "it was edited"
    if [entry["sha256"] for entry in _outputs(again)] == [entry["sha256"] for entry in outputs]:
        keys += ["output", "conformed"]
    if again["code_sha256"] == manifest["code_sha256"]:  # other code may word its findings otherwise
        keys += ["findings", *(key for key in manifest if key not in again)]
    else:
        cause += ", or this code counts otherwise"
    if differing := [key for key in keys if again.get(key) != manifest.get(key)]:
        cause = f"differs from the rebuilt manifest in {', '.join(differing)}: {cause}"
        yield _finding("manifest_edited", "stop", cause, record.path)


def _check_rebuild(record: _Record, rebuilt: _Result, complete: bool) -> Iterator[Finding]:
    yield from _stops(rebuilt.findings)
    for entry, data in zip(_outputs(record.manifest), [rebuilt.output, rebuilt.conformed], strict=False):
        if _sha256(data) != entry["sha256"]:
            drops = "the recorded drops" if complete else "today's drops"
            yield _finding("rebuild_differs", "stop", f"this code does not rebuild it from {drops}", entry["name"])


def _command(script: str, *words: str) -> str:
    import shlex
    import shutil

    python = os.path.basename(sys.executable)
    return _typed(shlex.join([python if shutil.which(python) else sys.executable, script, *words]))


def _kept_code_command(record: _Record, findings: list[Finding]) -> dict[str, list[str]]:
    """How to verify with the run's own code. That is for the user to decide: kept code is never run from here."""
    if home := record.kept():
        script, kept = os.path.join(home, "lineage.py"), _kept_record(home)
        if kept and _holds(script, record.manifest["code_sha256"]):
            return {"kept_code": [_command(script, "verify", kept.output)]}
        findings.append(_damaged(script if kept else home, "warn", "do not run it"))
    return {}


def _against_commands(record: _Record, paths: list[str]) -> list[str]:
    """How to list the orders that differ between the record and today's drops."""
    script = min(os.path.relpath(__file__), __file__, key=len)
    today = record.path.removesuffix(_MANIFEST_SUFFIX) + "-today.csv"
    flags = [f"--contract={record.path}" if word == "--contract" else word for word in _flags(record.params)]
    return [
        _command(script, "run", *paths, *flags, "--out", today),
        _command(script, "trace", today, "--against", record.output),
    ]


# ---- 20. Differences -------------------------------------------------------------------------------------------------


def _check_shop(shop: str | None, shops: set[str]) -> None:
    if shop is not None and shop not in shops:
        nearest = _listing(_nearest(shop, shops)[:3]) or "none"
        raise _wrong("unknown_shop", f"there is no shop {_quote(shop)}; nearest: {nearest}")


class _Order(TypedDict):
    order_id: str
    delta_cents: int
    before: list[_Row]
    after: list[_Row]


class _Side(TypedDict):
    run_id: str
    params: _Params
    amount_cents: int


class _Difference(_Report):
    shop: str | None
    old: _Side
    new: _Side
    delta_cents: int
    causes: dict[str, int]
    shops: list[_Change]
    orders: list[_Order]


def _difference(old: _Record, new: _Record, shop: str | None, drops: _Path | None) -> _Difference:
    """Walk from OLD's output to NEW's, changing one thing at a time, so that the steps add up to the whole."""
    if old.params["decimals"] != new.params["decimals"]:
        raise _incomparable(old, new, "their money is in different units", [])
    moved_too = not os.path.isdir(old.source()) or os.path.realpath(old.source()) == os.path.realpath(new.source())
    old_drops, findings = _recorded_sources(old, drops if moved_too else None)
    new_drops, more = _recorded_sources(new, drops)
    watch = _changed_orders(old_drops, new_drops, old.params)
    before = _build(old_drops, old.params, watch=watch).sound()
    after = before if new_drops == old_drops else _build(new_drops, old.params, watch=watch)
    if _stops(after.findings):
        raise _incomparable(old, new, "the new drops cannot be read under the old options", _stops(after.findings))
    rebuilt = after if new.params == old.params else _build(new_drops, new.params).sound()
    first, last = _recorded_amounts(old, before), _recorded_amounts(new, rebuilt)
    if first is None or last is None:
        raise _wrong("output_edited", "an output changed while this command was reading it; try again")
    _check_shop(shop, {*first, *last, *before.all_shops, *after.all_shops, *rebuilt.all_shops})
    stages = [first, before.amounts(), after.amounts(), rebuilt.amounts(), last]
    sums = [sum(cents for name, cents in stage.items() if shop in (None, name)) for stage in stages]
    steps = [later - earlier for earlier, later in pairwise(sums)]
    return _Difference(
        ok=True,
        findings=findings + [finding for finding in more if finding not in findings],
        shop=shop,
        old=_Side(run_id=old.manifest["run_id"], params=old.params, amount_cents=sums[0]),
        new=_Side(run_id=new.manifest["run_id"], params=new.params, amount_cents=sums[-1]),
        delta_cents=sums[-1] - sums[0],
        causes={"code": steps[0] + steps[3], "inputs": steps[1], "params": steps[2]},
        shops=[change for change in _changes(first, last) if shop in (None, change["shop"])],
        orders=_order_changes(before.watched, after.watched, shop),
    )


def _option_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    def spell(params: Mapping[str, Any], key: str) -> str:
        return " ".join(_flags(params, [key])) or f"no {_OPTIONS[key].flag}"

    changes = [(spell(old, key), spell(new, key)) for key in _OPTIONS if old[key] != new[key]]
    return ", ".join(f"another {was}" if was == now else f"{was} -> {now}" for was, now in changes)


def _incomparable(old: _Record, new: _Record, why: str, findings: list[Finding]) -> LineageError:
    cause = f"these runs cannot be compared: {why} ({_option_changes(old.params, new.params)})"
    return LineageError([*findings, _finding("incomparable", "stop", cause)], 2)


def _changed_orders(old: list[_Source], new: list[_Source], params: _Params) -> _Watch:
    """Pick all rows of each order that may differ: one that is only in drops that both runs share cannot."""
    shared = {source.sha256 for source in old} & {source.sha256 for source in new}
    if [s.sha256 for s in old if s.sha256 in shared] != [s.sha256 for s in new if s.sha256 in shared]:
        shared = set()  # they were taken in another order
    hashes: set[int] = set()
    for source in old + new:
        if source.sha256 not in shared and (rows := _read_drop(source, params).rows):
            hashes.update(rows.id_hashes)
    return lambda rows: compress(count(), map(hashes.__contains__, rows.id_hashes))


def _order_changes(before: list[_Row], after: list[_Row], shop: str | None) -> list[_Order]:
    """The orders whose counted money differs in some shop, largest difference first."""
    orders: dict[str, _Order] = {}
    moves: Counter[tuple[str, str | None]] = Counter()
    for sign, rows in ((-1, before), (1, after)):
        for row in rows:
            order_id = str(row["order_id"])
            order = orders.setdefault(order_id, _Order(order_id=order_id, delta_cents=0, before=[], after=[]))
            (order["before"] if sign < 0 else order["after"]).append(row)
            if row["fate"] == "counted" and shop in (None, row["shop"]):
                order["delta_cents"] += sign * row["amount_cents"]
                moves[order_id, row["shop"]] += sign * row["amount_cents"]
    changed = [orders[order_id] for order_id in {order_id for (order_id, _), cents in moves.items() if cents}]
    return sorted(changed, key=lambda order: (-abs(order["delta_cents"]), order["order_id"]))


# ---- 21. OpenLineage -------------------------------------------------------------------------------------------------

_PRODUCER = f"urn:lineage-py:{__version__}"
_FACETS = {
    "version": ("1-0-1", "DatasetVersionDatasetFacet"),
    "inputStatistics": ("1-0-0", "InputStatisticsInputDatasetFacet"),
    "outputStatistics": ("1-0-2", "OutputStatisticsOutputDatasetFacet"),
    "schema": ("1-2-0", "SchemaDatasetFacet"),
    "columnLineage": ("1-2-0", "ColumnLineageDatasetFacet"),
    "executionParameters": ("1-0-0", "ExecutionParametersRunFacet"),
}


def _facet(key: str, **content: Any) -> dict[str, Any]:
    url = "https://openlineage.io/spec/facets/{0}/{1}.json#/$defs/{1}".format(*_FACETS[key])
    return {key: {"_producer": _PRODUCER, "_schemaURL": url, **content}}


def _dataset(path: str, entry: _Output, side: str) -> dict[str, Any]:
    return {
        "namespace": "file",
        "name": _portable(os.path.abspath(path)).replace(os.sep, "/"),
        "facets": _facet("version", datasetVersion=entry["sha256"]),
        f"{side}Facets": _facet(f"{side}Statistics", rowCount=entry["rows"], size=entry["bytes"], fileCount=1),
    }


def _input_fields(inputs: list[dict[str, Any]], params: _Params, output: str) -> list[dict[str, Any]]:
    ways = defaultdict(list)
    for name, target, how in dict.fromkeys(_derivations(params)):
        if target == output:
            ways[name].append({"type": "DIRECT" if how in ("IDENTITY", "AGGREGATION") else "INDIRECT", "subtype": how})
    return [
        {"namespace": dataset["namespace"], "name": dataset["name"], "field": name, "transformations": ways[name]}
        for dataset in inputs
        for name in sorted(ways)
    ]


def _openlineage(record: _Record, result: _Result) -> list[dict[str, Any]]:
    """The run as OpenLineage START and COMPLETE events."""
    import uuid

    manifest, params = record.manifest, record.params
    inputs = [_dataset(_resolve(record.source(), entry["name"]), entry, "input") for entry in result.inputs]
    report = _dataset(record.output, _output_entry("", result.output, len(result.shops)), "output")
    schema = [{"name": name, "type": "string" if name == "shop" else "integer"} for name in _OUTPUT_COLUMNS]
    lineage = {name: {"inputFields": _input_fields(inputs, params, name)} for name in _OUTPUT_COLUMNS}
    report["facets"] |= _facet("schema", fields=schema)
    report["facets"] |= _facet("columnLineage", fields=lineage, dataset=_input_fields(inputs, params, "*"))
    settings = {"run_id": manifest["run_id"], "code_sha256": manifest["code_sha256"], **params}
    parameters = [{"key": k, "value": v if isinstance(v, str) else _json(v).decode()} for k, v in settings.items()]
    run_id = uuid.uuid5(uuid.NAMESPACE_URL, f"urn:lineage-py:run:{manifest['run_id']}:{manifest['created_at']}")
    event = {
        "eventTime": manifest["created_at"],
        "producer": _PRODUCER,
        "schemaURL": "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent",
        "run": {"runId": str(run_id), "facets": _facet("executionParameters", parameters=parameters)},
        "job": {"namespace": "lineage.py", "name": manifest["output"]["name"]},
        "inputs": inputs,
        "outputs": [report, *(_dataset(record.beside(e["name"]), e, "output") for e in _outputs(manifest)[1:])],
    }
    return [{"eventType": state, **event} for state in ("START", "COMPLETE")]


# ---- 22. trace -------------------------------------------------------------------------------------------------------


class _Share(TypedDict):
    name: str
    sha256: str
    rows: int
    amount_cents: int
    ledger: NotRequired[dict[str, _Sum]]


class _Trace(_Report):
    run_id: str
    code_sha256: str
    params: _Params
    shop: str | None
    totals: _Totals
    inputs: list[_Share]
    rows: list[_Row]
    ledger: NotRequired[dict[str, _Sum]]
    events: NotRequired[list[dict[str, Any]]]


@_operation()
def trace(
    output: _Path,
    *,
    shop: str | None = None,
    against: _Path | None = None,
    drops: _Path | None = None,
    openlineage: bool = False,
) -> _Trace | _Difference:
    """Lead from a run's numbers to its rows or, with `against`, from the difference between two runs to its causes."""
    if openlineage and (shop, against) != (None, None):
        raise _cannot("usage", "--openlineage describes one whole run, so it takes neither --shop nor --against")
    record = _load_record(output)
    shop = None if shop is None else _texts([shop])[0]
    if against is not None:
        return _difference(_load_record(against), record, shop, drops)
    sources, findings = _recorded_sources(record, drops)
    result = _build(sources, record.params, watch=None if shop is None else partial(_rows_of_shop, shop)).sound()
    if not record.wrote(result.output):
        cause = "this code's sums of the recorded drops differ from the output; `verify` shows by how much"
        raise LineageError([*findings, _finding("rebuild_differs", "stop", cause, record.output)])
    _check_shop(shop, result.all_shops)
    report = _account(record, result, shop, findings)
    if openlineage:
        report["events"] = _openlineage(record, result)
    return report


def _rows_of_shop(shop: str, rows: _Rows) -> Iterable[int]:
    if shop not in rows.shops:
        return ()
    return compress(count(), map(rows.shops.index(shop).__eq__, rows.shop_codes))


def _account(record: _Record, result: _Result, shop: str | None, findings: list[Finding]) -> _Trace:
    shares = {e["name"]: _Share(name=e["name"], sha256=e["sha256"], rows=0, amount_cents=0) for e in result.inputs}
    places = {name: place for place, name in enumerate(shares)}
    rows = result.watched + [row for row in result.rejected if shop in (None, row["shop"])]
    shops = [totals for name, totals in result.shops.items() if shop in (None, name)]
    answer = _Trace(
        ok=True,
        findings=findings,
        run_id=record.manifest["run_id"],
        code_sha256=record.manifest["code_sha256"],
        params=record.params,
        shop=shop,
        totals=cast(_Totals, _added(_Totals, shops)),
        inputs=list(shares.values()),
        rows=sorted(rows, key=lambda row: (places[row["file"]], row["line"])),
    )
    if shop is None:
        answer["ledger"] = result.ledger()
        for share, ledger in zip(shares.values(), result.ledgers, strict=False):
            share["rows"], share["amount_cents"] = ledger["counted"]["rows"], ledger["counted"]["amount_cents"]
            share["ledger"] = ledger
    for row in result.watched:
        if row["fate"] == "counted":
            shares[row["file"]]["rows"] += 1
            shares[row["file"]]["amount_cents"] += row["amount_cents"]
    return answer


# ---- 23. Drafts ------------------------------------------------------------------------------------------------------

_ENOUGH_ROWS = 20


def _draft(tables: Iterable[_Table], used: list[str], unused: list[str], params: _Params) -> tuple[str, list[Finding]]:
    """A contract that these drops pass, as TOML, and a note of the rules that they could not support."""
    names = params["columns"]
    types = {names["qty"]: "integer", names["amount"]: "decimal"}
    fields = {name: _TableField(name=name, type=types.get(name, "string"), nullable=False) for name in used}
    filters: dict[str, set[Any]] = {name: set() for name in used if name not in names.values()}
    sizes, medians = [], []
    for table in tables:
        sizes.append(len(table.lines))
        for name, values in filters.items():
            values.update(_cast_column(table, name, fields[name], params)[0])
        if table.lines and names["amount"] in used:
            medians.append(_median(_cast_column(table, names["amount"], fields[names["amount"]], params)[0]))
    rows, gap = sum(sizes), None
    for name, values in filters.items():
        fields[name]["nullable"] = None in values or rows < _ENOUGH_ROWS
        if rows >= _ENOUGH_ROWS and 0 < len(labels := values - {None}) <= min(rows // 5, 20):
            fields[name]["allowed"] = sorted(labels.union(params["exclude"].get(name, [])))
    if rows < _ENOUGH_ROWS:
        gap = f"has no median, allowed or row_count rule: too few rows ({rows}, where they need {_ENOUGH_ROWS})"
    elif medians and 0 < 5 * max(medians) < 99 * min(medians):  # room for an ordinary day, not for a hundredfold one
        fields[names["amount"]]["median"] = [f"{float(end):.3g}" for end in (min(medians) / 5, max(medians) * 5)]
    else:
        gap = "has no median, so a change of unit would pass: the drops' medians are not positive, or too far apart"
    notes = [_finding("rule_left_out", "note", f"The draft {gap}.")] if gap else []
    comments = [f"Drafted from {_several(rows, 'row')}. Review it, and add an owner.", *(n["message"] for n in notes)]
    rules = [{**field, "aliases": _aliases(params).get(_key(name), [])[1:]} for name, field in fields.items()]
    row_count = {"daily_min": min(sizes) // 10, "daily_max": max(sizes) * 10} if rows >= _ENOUGH_ROWS else {}
    return _toml(comments, unused, rules, row_count), notes


def _toml(comments: list[str], known: list[str], required: list[dict[str, Any]], row_count: dict[str, int]) -> str:
    lines = [*(f"# {comment}" for comment in comments), _toml_line("known_columns", known)]
    for rules in required:
        lines += ["", "[[required_columns]]", *(_toml_line(key, value) for key, value in rules.items() if value != [])]
    if row_count:
        lines += ["", "[row_count]", *(_toml_line(key, value) for key, value in row_count.items())]
    return "\n".join([*lines, ""])


def _toml_line(key: str, value: Any) -> str:
    text = f"[{', '.join(f'{float(end):.12g}' for end in value)}]" if key == "median" else _json(value).decode()
    return f"{key} = " + "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


# ---- 24. probe -------------------------------------------------------------------------------------------------------


class _Outcome(NamedTuple):
    fates: bytearray
    outputs: dict[str, list[Any]]  # each output column, sorted, since rows may change places


class _Evidence(TypedDict):
    input: str
    output: str
    experiment: str


class _Probe(_Report):
    rows: int
    total_rows: int
    measured: dict[str, list[str]]
    row_filters: list[str]
    evidence: list[_Evidence]
    unused: list[str]
    undeclared: list[list[str]]
    unconfirmed: list[list[str]]
    contract: NotRequired[str]


@_operation()
def probe(
    paths: _Path | Iterable[_Path],
    *,
    rows: int = 2000,
    drops: _Path | None = None,
    draft_contract: bool = False,
    **options: Any,
) -> _Probe:
    """Measure by experiment which input columns reach which output columns. An undeclared one makes `ok` false."""
    if rows < 0:
        raise _cannot("usage", "--rows takes a number of rows, or 0 for all")
    sources, params, findings = _probe_subject(_paths(paths), drops, options)
    result = _build(sources, params).sound()
    total = sum(entry["rows"] for entry in result.inputs) - len(result.rejected)
    size = min(rows or total, total)
    sample = _sample(_tables(sources, result, params), {step * total // size for step in range(size)}, params)
    evidence = list(_experiments(sample, params))
    moved = {(item["input"], item["output"]) for item in evidence}
    names, used = {_key(name): name for name in sample}, sorted({name for name, _ in moved})
    declared = {(names[_key(name)], output) for name, output, _ in _derivations(params)}
    report = _Probe(
        ok=moved <= declared,
        findings=[*findings, *_disagreements(moved, declared)],
        rows=size,
        total_rows=total,
        measured={output: _sources_of(moved, output) for output in _OUTPUT_COLUMNS},
        row_filters=_sources_of(moved, "*"),
        evidence=evidence,
        unused=sorted(sample.keys() - used),
        undeclared=sorted(map(list, moved - declared)),
        unconfirmed=sorted(map(list, declared - moved)),
    )
    if draft_contract:
        report["contract"], notes = _draft(_tables(sources, result, params), used, report["unused"], params)
        report["findings"] += notes
    return report


def _disagreements(moved: set[tuple[str, str]], declared: set[tuple[str, str]]) -> Iterator[Finding]:
    for name, output in sorted(moved ^ declared):
        edge = f"{_quote(name)} decides which rows count" if output == "*" else f"{_quote(name)} feeds {output}"
        if (name, output) in moved:
            yield _finding("undeclared", "stop", f"{edge}, but the code does not declare that", column=name)
        else:
            cause = f"the code declares that {edge}, but these rows could not show it"
            yield _finding("unconfirmed", "note", cause, column=name)


def _probe_subject(
    paths: list[str], drops: _Path | None, options: dict[str, Any]
) -> tuple[list[_Source], _Params, list[Finding]]:
    """What to probe: drops under the given options, or a run as recorded."""
    manifest = _manifest_path(paths[0]) if len(paths) == 1 and not os.path.isdir(paths[0]) else ""
    if not os.path.exists(manifest) or _claims(manifest) == []:
        if drops is not None:
            raise _cannot("usage", "--drops goes with an output; name the drops themselves as PATH")
        files, findings = _list_drops(paths)
        return _name_sources(files)[1], _with_contract(options)[0], findings
    if options:
        raise _cannot("usage", "an output is probed under its recorded options; to try others, name the drops")
    record = _load_record(paths[0])
    sources, findings = _recorded_sources(record, drops)
    return sources, record.params, findings


def _tables(sources: list[_Source], result: _Result, params: _Params) -> Iterator[_Table]:
    """The drops of a result once more, as cells, without their rejected rows."""
    for source, entry in zip(sources, result.inputs, strict=True):
        table = _read_table(source.name, _read_source(source._replace(sha256=entry["sha256"]))[0], params)
        yield table.without(result.rejected)


def _sample(tables: Iterable[_Table], picks: set[int], params: _Params) -> dict[str, list[str]]:
    """The picked rows of all drops, in run order, as one set of columns by name."""
    names = {_key(name): name for name in reversed(_needed(params))}
    columns: defaultdict[str, list[str]] = defaultdict(list)
    passed = size = 0
    for table in tables:
        indexes = [index for index in range(len(table.lines)) if passed + index in picks]
        names = {_key(name): name for name in table.others(_needed(params))} | names
        for name in names.values():
            cells = table.column(name)
            columns[name] += [_ABSENT] * (size - len(columns[name])) + [cells[index] for index in indexes]
        passed, size = passed + len(table.lines), size + len(indexes)
    return dict(sorted(columns.items()))


def _experiments(sample: dict[str, list[str]], params: _Params) -> Iterator[_Evidence]:
    """Disturb each column in turn, knowing nothing of its role, and report the first experiment to move each output."""
    if not (baseline := _outcome(sample, params)):
        return
    counted = [index for index, fate in enumerate(baseline.fates) if fate == _COUNTED]
    for number, (name, cells) in enumerate(sample.items(), 1):
        _PROGRESS.get()(f"probing column {number:,} of {len(sample):,}")
        shown: dict[str, str] = {}
        for experiment, disturbed in _disturbances(cells, counted, params):
            moved = _moved(baseline, _outcome(sample | {name: disturbed}, params)) if disturbed != cells else []
            shown = dict.fromkeys(moved, experiment) | shown
            if moved == ["*"]:  # rows that cross a filter move every output, and so hide what else the column feeds
                rows = zip(baseline.fates, disturbed, cells, strict=True)
                within = [new if fate == _COUNTED else cell for fate, new, cell in rows]
                moved = _moved(baseline, _outcome(sample | {name: within}, params))
                shown = dict.fromkeys(moved, f"{experiment}, in the counted rows") | shown
        yield from (_Evidence(input=name, output=output, experiment=how) for output, how in sorted(shown.items()))


def _disturbances(cells: list[str], counted: list[int], params: _Params) -> Iterator[tuple[str, list[str]]]:
    shifted = list(cells)
    for index, following in pairwise(counted + counted[:1]):
        shifted[index] = cells[following]
    yield "shift the counted rows' values", shifted
    yield "make all equal", [cells[index] for index in counted[:1] or [0] if cells] * len(cells)
    yield "make all distinct", [f"{number}000000000" for number in range(1, len(cells) + 1)]
    yield "push numbers far down", ["-1000000000000"] * len(cells)
    for value in sorted(set(chain(*params["exclude"].values()))):
        yield f"write in {_quote(value)}", [value] * len(cells)


def _outcome(columns: dict[str, list[str]], params: _Params) -> _Outcome | None:
    """What the real parsing and aggregation make of these cells. None if a row is bad."""
    names, size = {_key(name): name for name in columns}, max(map(len, columns.values()))
    table = _Table("sample", names, lambda key: columns[names[key]], range(1, size + 1), {}, [], {})
    try:
        rows, rejected, _ = _parse(table, params)
    except (ValueError, ArithmeticError):  # how an edited rule may refuse a cell
        return None
    if rejected:
        return None
    tally = _Tally(params)
    tally.first_rows.expect(size)
    tally.add(rows)
    report: list[dict[str, Any]] = [{"shop": shop, **totals} for shop, totals in tally.counted().items()]
    return _Outcome(rows.fates, {output: sorted(row[output] for row in report) for output in _OUTPUT_COLUMNS})


def _moved(before: _Outcome, after: _Outcome | None) -> list[str]:
    """The output columns that hold other values or, if rows crossed a filter, `*` alone."""
    if after is None or after == before:
        return []
    changes = map(set, set(zip(before.fates, after.fates, strict=True)))
    if any(change in ({_COUNTED, _EXCLUDED}, {_COUNTED, _BELOW_MIN_QTY}) for change in changes):
        return ["*"]
    return [output for output in _OUTPUT_COLUMNS if after.outputs[output] != before.outputs[output]]


# ---- 25. Text --------------------------------------------------------------------------------------------------------

_SHOWN = 10


def _safe(text: str) -> str:
    """Text that cannot steer a terminal, reorder a line or hide."""
    unsafe = "[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]"
    return text if text.isprintable() else re.sub(unsafe, lambda match: ascii(match[0])[1:-1], text)


def _width(text: str) -> int:
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in visible)


def _aligned(sides: str, rows: Iterable[Sequence[str | int | None]]) -> list[str]:
    """A table and a blank line. `sides` has < or > for each column; whole numbers get separators."""
    texts = [[f"{cell:,}" if isinstance(cell, int) else _safe(cell or "") for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*texts, strict=True)]
    lines = []
    for row in texts:
        pads = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + pad if side == "<" else pad + cell for cell, pad, side in zip(row, pads, sides, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return [*lines, ""]


def _largest(
    sides: str, header: Sequence[str], items: Sequence[Any], rows: Callable[[Any], list[Any]], every: bool
) -> list[str]:
    """A table of sorted items, each of which gives some rows. Unless `every`, only the first few. Nothing if none."""
    shown = items if every else items[:_SHOWN]
    lines = _aligned(sides, [header, *chain.from_iterable(map(rows, shown))]) if items else []
    if len(shown) < len(items):
        lines.insert(-1, f"... and {_several(len(items) - len(shown), f'more {header[0]}')}; --all lists them")
    return lines


def _digest_text(report: _Digest) -> Iterator[str]:
    for file in report["files"]:
        name = file["name"].translate(str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"}))
        yield "\\" * (name != file["name"]) + f"{file['sha256']}  {name}"


def _ledger_rows(ledger: Mapping[str, Mapping[str, Any]], decimals: int) -> list[tuple[str, int, str]]:
    return [(fate, total["rows"], _money(total["amount_cents"], decimals)) for fate, total in ledger.items()]


def _ledger_text(ledger: dict[str, _Sum], decimals: int) -> list[str]:
    rows = _ledger_rows({**ledger, "all rows read": _added(_Sum, ledger.values())}, decimals)
    return _aligned("<>>", [("fate", "rows", "amount"), *rows])


def _run_text(report: _Run) -> Iterator[str]:
    manifest = report["manifest"]
    decimals = manifest["params"]["decimals"]
    yield from _ledger_text(manifest["ledger"], decimals)
    yield from _aligned("<<", [("run_id", manifest["run_id"]), *report["paths"].items()])
    yield (
        f"Counted {_money(manifest['ledger']['counted']['amount_cents'], decimals)} in "
        f"{_several(manifest['output']['rows'], 'shop')} from {_several(len(manifest['inputs']), 'drop')}."
    )


_CLAIMS = {
    "manifest": "the manifest is as it was written",
    "code": "this lineage.py made the run",
    "inputs": "the drops hold the recorded bytes",
    "output": "the output holds the recorded bytes",
    "rebuild": "summing again gives the recorded output",
}
_PURPOSES = {"kept_code": "To verify with the run's own code:", "against": "To list the orders that changed:"}


def _verdict_text(report: _Verdict) -> Iterator[str]:
    def signed(cents: int | None) -> str:
        return "unreadable" if cents is None else _money(cents, report["params"]["decimals"], signed=True)

    marks = {name: "ok" if held else "FAILED" for name, held in report["checks"].items()}
    if any(finding["kind"] == "code_changed" and finding["severity"] != "stop" for finding in report["findings"]):
        marks["code"] = "ignored"
    yield from _aligned("<<<", [(mark, name, _CLAIMS[name]) for name, mark in marks.items()])
    if drops := [(e["name"], e["status"], signed(e["delta_cents"])) for e in report["inputs"] if e["status"] != "ok"]:
        yield from _aligned("<<>", [("drop", "status", "today minus record"), *drops])
    if shops := [(change["shop"], signed(change["delta_cents"])) for change in report["shops"]]:
        yield from _aligned("<>", [("shop", "today minus record"), *shops])
    for purpose, commands in report["commands"].items():
        yield from [_PURPOSES[purpose], *(f"  {_safe(command)}" for command in commands), ""]
    subject = f"run {_safe(report['run_id'])}"
    if report["ok"]:
        yield f"VERIFIED: {subject} rebuilds byte for byte from {_several(len(report['inputs']), 'drop')}."
    else:
        yield f"NOT VERIFIED: {subject} fails on {', '.join(name for name in marks if marks[name] == 'FAILED')}."
        if shops:
            yield f"Today's total differs by {signed(sum(change['delta_cents'] for change in report['shops']))}."


def _row_cells(row: _Row, label: str | None, decimals: int) -> tuple[str, str | None, int | None, str, str]:
    winner = row.get("superseded_by")
    fate = f"superseded by {winner['file']}:{winner['line']}" if winner else row["fate"]
    amount = "" if row["fate"] == "rejected" else _money(row["amount_cents"], decimals)
    return f"{row['file']}:{row['line']}", label, row["qty"], amount, fate


def _trace_text(report: _Trace, every: bool) -> Iterator[str]:
    decimals, totals = report["params"]["decimals"], report["totals"]
    money = partial(_money, decimals=decimals)
    subject = "All shops" if report["shop"] is None else _safe(report["shop"])
    orders = _several(totals["orders"], "order")
    yield f"{subject}: {money(totals['amount_cents'])} from {orders}, qty {totals['qty']:,}"
    options = " ".join(_flags(report["params"])) or "none"
    yield from [_safe(f"run {report['run_id']}, code {report['code_sha256'][:12]}, options: {options}"), ""]
    if "ledger" in report:
        fates = [
            (share["name"], *line) for share in report["inputs"] for line in _ledger_rows(share["ledger"], decimals)
        ]
        yield from _aligned("<<>>", [("drop", "fate", "rows", "amount"), *(line for line in fates if line[2])])
        yield from _ledger_text(report["ledger"], decimals)
    elif shares := [
        (s["name"], s["sha256"][:12], s["rows"], money(s["amount_cents"])) for s in report["inputs"] if s["rows"]
    ]:
        yield from _aligned("<<>>", [("drop", "sha256", "counted", "amount"), *shares])
    rows = sorted(report["rows"], key=lambda row: -abs(row["amount_cents"]))
    header = ("row", "order", "qty", "amount", "fate")
    yield from _largest("<<>><", header, rows, lambda row: [_row_cells(row, row["order_id"], decimals)], every)


def _difference_text(report: _Difference, every: bool) -> Iterator[str]:
    old, new, decimals = report["old"], report["new"], report["new"]["params"]["decimals"]
    signed = partial(_money, decimals=decimals, signed=True)
    notes = {
        "code": "",
        "inputs": f"{_several(len(report['orders']), 'order')} changed",
        "params": _option_changes(old["params"], new["params"]),
    }
    steps = [(f"  {cause}", signed(cents), notes[cause]) for cause, cents in report["causes"].items()]
    first = ("old", _money(old["amount_cents"], decimals), f"run {old['run_id']}")
    last = ("new", _money(new["amount_cents"], decimals), f"run {new['run_id']}")
    yield from _aligned("<><", [first, *steps, last])
    header = ("order", "change", "", "row", "shop", "qty", "amount", "fate")
    yield from _largest("<><<<>><", header, report["orders"], partial(_order_rows, decimals=decimals), every)
    shops = [(change["shop"], signed(change["delta_cents"])) for change in report["shops"]]
    yield from _largest("<>", ("shop", "change"), shops, lambda row: [row], every)
    subject = "The total" if report["shop"] is None else _safe(report["shop"])
    yield f"{subject} differs by {signed(report['delta_cents'])}, and the three causes add up to that."


def _order_rows(order: _Order, decimals: int) -> list[tuple[Any, ...]]:
    lines: list[tuple[Any, ...]] = []
    for when, rows in (("before", order["before"]), ("after", order["after"])):
        for cells in [_row_cells(row, row["shop"], decimals) for row in rows] or [("no row", "", None, "", "")]:
            lead = ("", "") if lines else (order["order_id"], _money(order["delta_cents"], decimals, signed=True))
            lines.append((*lead, when, *cells))
    return lines


def _probe_text(report: _Probe) -> Iterator[str]:
    marks = {(item["input"], item["output"]): "x" for item in report["evidence"]}
    for mark, pairs in (("?", report["unconfirmed"]), ("UNDECLARED", report["undeclared"])):
        marks |= {(pair[0], pair[1]): mark for pair in pairs}
    matrix = [
        (name, *(marks.get((name, output), ".") for output in (*_OUTPUT_COLUMNS, "*")))
        for name in sorted({name for name, _ in marks})
    ]
    yield from _aligned("<>>>>>", [("input", *_OUTPUT_COLUMNS, "row filter"), *matrix])
    yield "x: disturbing the input moved it"
    if report["unconfirmed"]:
        yield "?: declared, but these rows could not show it"
    yield from [_safe(f"unused: {', '.join(report['unused']) or 'none'}"), ""]
    scope = "all" if report["rows"] == report["total_rows"] else f"a sample of {report['rows']:,} of"
    verdict = "AS DECLARED: nothing moves but what" if report["ok"] else "NOT AS DECLARED: more moves than"
    yield f"{verdict} the code declares, on {scope} {_several(report['total_rows'], 'row')}."


def _text(command: str, report: Any, every: bool) -> Iterable[str]:
    if "events" in report:
        return [_json(event).decode() for event in report["events"]]
    if "contract" in report:
        return [report["contract"]]
    if command == "trace":
        return (_difference_text if "causes" in report else _trace_text)(report, every)
    layouts: dict[str, Callable[[Any], Iterable[str]]] = {
        "run": _run_text,
        "verify": _verdict_text,
        "probe": _probe_text,
    }
    return layouts.get(command, _digest_text)(report)


# ---- 26. Command line ------------------------------------------------------------------------------------------------


def _parser() -> Any:
    import argparse

    # A fixed width spares argparse importing shutil. An option that is not given is left to the function's default.
    layout = partial(argparse.HelpFormatter, width=100, max_help_position=32)
    style: dict[str, Any] = {"allow_abbrev": False, "formatter_class": layout, "argument_default": argparse.SUPPRESS}
    parser = argparse.ArgumentParser(
        "lineage",
        description="Sum order files (drops) by shop, exactly, and prove where each number came from.",
        epilog="Exit status: 0 fine, 1 the data or the record is wrong, 2 the command could not start or finish.",
        **style,
    )
    parser.add_argument("--version", action="version", version=f"lineage.py {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, paths: str = "") -> Callable[..., object]:
        add = commands.add_parser(name, help=purpose, description=purpose, **style).add_argument
        if paths:
            add("paths", nargs="+", metavar="PATH", help=paths)
        else:
            add("output", metavar="OUTPUT", help="a run's output, or its manifest")
        add("--json", action="store_true", help="print the result as one JSON object")
        if name not in ("digest", "run"):
            add("--drops", metavar="DIR", help="the folder where the run's drops are now")
        return add

    command("digest", "Print SHA-256 hashes as sha256sum does.", "a file, or a folder of drops")
    add = command(
        "run", "Sum the drops by shop, and write the output and its manifest.", "a drop, or a folder of drops"
    )
    add("--out", metavar="FILE", help="the output; its manifest goes beside it (default: shops.csv)")
    add("--conformed", metavar="FILE", help="also write the rows as JSON Lines, cast to the contract")
    add("--keep", metavar="DIR", help="also save the run, with its drops and code, as DIR/<run_id>/")
    add("--jobs", metavar="N", type=int, help="processes that read drops (default: up to 4, for large inputs)")
    _add_options(add)
    add = command("verify", "Rebuild an output from its recorded drops, and compare the bytes.")
    add("--ignore-code", action="store_true", help="accept another lineage.py, if it gives the same bytes")
    add = command("trace", "Lead from a number to its rows, or from a difference to its causes.")
    add("--shop", metavar="NAME", help="this shop and its rows, instead of the ledger of all shops")
    add("--against", metavar="OLD", help="split OUTPUT minus the output OLD into code, inputs and params")
    add("--all", action="store_true", help=f"list every row, not only the {_SHOWN} largest")
    add("--openlineage", action="store_true", help="print the run as OpenLineage events, one on each line")
    add = command("probe", "Measure which input columns feed which output columns.", "drops, a folder, or an output")
    add("--rows", metavar="N", type=int, help="experiment on a sample of N rows; 0 for all (default: 2000)")
    add("--draft-contract", action="store_true", help="print a contract drawn from these drops")
    _add_options(add)
    return parser


def _add_options(add: Callable[..., object]) -> None:
    for key, option in _OPTIONS.items():
        if not option.value:
            add(option.flag, dest=key, action="store_true", help=option.help)
        elif isinstance(option.default, dict):
            add(option.flag, dest=key, action="append", metavar=option.value, help=option.help)
        else:
            default = "" if option.default is None else f" (default: {option.default})"
            add(option.flag, dest=key, metavar=option.value, help=option.help + default)


def _argument(key: str, given: Any) -> Any:
    """A parsed flag as its function's argument."""
    if key in ("exclude", "columns"):
        pairs = [_typed(word).partition("=") for word in given]
        if not all(sign for _, sign, _ in pairs):
            raise _cannot("usage", f"{_OPTIONS[key].flag} takes {_OPTIONS[key].value}; it got {_listing(given)}")
        values = {name: [value for other, _, value in pairs if other == name] for name, _, _ in pairs}
        return values if key == "exclude" else {role: names[-1] for role, names in values.items()}
    if key in ("min_qty", "decimals"):
        return int(given) if re.fullmatch("[-+]?[0-9]{1,30}", given) else None if given.lower() == "none" else given
    return _typed(given) if key in ("shop", "currency_sign") else given


def _perform(command: str, arguments: dict[str, Any]) -> tuple[Mapping[str, Any], int, bool]:
    """Call a command's function. Returns its report, the exit code, and whether the report holds an answer."""
    operations: dict[str, Any] = {"digest": digest, "run": run, "verify": verify, "trace": trace, "probe": probe}
    try:
        with _progress_line():
            report = operations[command](**{key: _argument(key, given) for key, given in arguments.items()})
        return report, int(not report["ok"]), True
    except LineageError as error:
        failure = error
    except KeyboardInterrupt:
        failure = _cannot("interrupted", "interrupted")
    except Exception as error:
        failure = _cannot("internal_error", f"lineage.py has a bug; please report this: {error!r}")
    return _Report(ok=False, findings=failure.findings), failure.exit_code, False


def _print(stream: Any, text: str) -> None:
    if stream and text:
        stream.buffer.write(text.encode("utf-8", "surrogateescape"))
        stream.flush()


@contextmanager
def _progress_line() -> Iterator[None]:
    """Show how far long work has come, if a person is watching."""
    start = time.monotonic()

    def show(text: str) -> None:
        if time.monotonic() - start > 0.5 and sys.stderr and sys.stderr.isatty():
            _print(sys.stderr, f"\r{text}\x1b[K")

    token = _PROGRESS.set(show)
    try:
        yield
    finally:
        _PROGRESS.reset(token)
        show("")


def _main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(1_000_000)  # rows make many lists and no cycles, so frequent collections only cost time
    words = list(sys.argv[1:] if argv is None else argv)
    # A shop may be named "-5%". After a space, which the name sheds again, argparse does not take it for a flag.
    words = [f" {word}" if flag == "--shop" else word for flag, word in pairwise(["", *words])]
    try:
        arguments = vars(_parser().parse_args(words))
        command, as_json, every = (arguments.pop(key, False) for key in ("command", "json", "all"))
        report, exit_code, answered = _perform(command, arguments)
        labels = {"stop": "error", "warn": "warning", "note": "note"}
        _print(sys.stderr, "".join(f"{labels[f['severity']]}: {_safe(f['message'])}\n" for f in report["findings"]))
        if as_json:
            _print(sys.stdout, _json(report).decode() + "\n")
        elif answered:
            _print(sys.stdout, "\n".join(_text(command, report, every)).rstrip("\n") + "\n")
        return exit_code
    except (OSError, KeyboardInterrupt, MemoryError) as error:
        if not isinstance(error, BrokenPipeError):
            with suppress(OSError):
                _print(sys.stderr, f"error: the result was not printed: {str(error) or type(error).__name__}\n")
        for descriptor in (1, 2):  # or Python would try, and fail, to flush them again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return 2


if __name__ == "__main__":
    sys.exit(_main())
