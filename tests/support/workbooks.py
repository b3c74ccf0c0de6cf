"""A small writer of .xlsx files, after ECMA-376."""

import io
import zipfile
from datetime import date, datetime, timedelta
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

from helpers import write

MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
PACKAGE = "http://schemas.openxmlformats.org/package/2006"
FIRST_SHEET = "xl/worksheets/sheet1.xml"


class Raw(NamedTuple):
    """A cell's XML content and its `t`."""

    xml: str
    kind: str = "n"


class Styled(NamedTuple):
    """A number with a format: its code, or the id of a built-in one."""

    number: float
    format: str | int


class Hidden(list):
    """A hidden row, or the rows of a hidden sheet."""


class Table(NamedTuple):
    """A table of the first sheet: its range, such as A1:D5, and its columns' names."""

    cells: str
    names: list
    totals_rows: int = 0


def write_workbook(path, sheets, **options):
    """Write `{name: rows}`. A cell is text, a number, a date, None, a `Raw` or a `Styled`."""
    return write(path, pack(workbook_parts(sheets, **options)))


def pack(parts):
    """The same parts give the same bytes."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in parts.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def workbook_parts(sheets, date1904=False, merged=(), table=None):
    """`merged`, ranges such as A2:A4, and `table` belong to the first sheet."""
    cells = Cells(datetime(1904, 1, 1) if date1904 else datetime(1899, 12, 30))
    parts = {
        f"worksheets/sheet{number}.xml": ("worksheet", cells.sheet(rows))
        for number, rows in enumerate(sheets.values(), 1)
    }
    parts["sharedStrings.xml"] = "sharedStrings", cells.shared_strings()
    parts["styles.xml"] = "styles", cells.styles()
    listing = "".join(
        f'<sheet name={quoteattr(name)} sheetId="{number}" r:id="rId{number}" '
        f'state="{"hidden" if isinstance(rows, Hidden) else "visible"}"/>'
        for number, (name, rows) in enumerate(sheets.items(), 1)
    )
    kinds = {name: kind for name, (kind, _) in parts.items()}
    tables = {"tables/table1.xml": "table"} if table else {}
    files = {
        "[Content_Types].xml": content_types(kinds | tables | {"workbook.xml": "sheet.main"}),
        "_rels/.rels": relations({"xl/workbook.xml": "officeDocument"}),
        "xl/_rels/workbook.xml.rels": relations(kinds),
        "xl/workbook.xml": f'<workbook xmlns="{MAIN}" xmlns:r="{RELATIONS}">'
        f'<workbookPr date1904="{date1904:d}"/><sheets>{listing}</sheets></workbook>',
    } | {f"xl/{name}": xml for name, (_, xml) in parts.items()}
    ending = "".join(f'<mergeCell ref="{cells}"/>' for cells in merged)
    ending = ending and f"<mergeCells>{ending}</mergeCells>"
    if table:
        ending += f'<tableParts><tablePart xmlns:r="{RELATIONS}" r:id="rId1"/></tableParts>'
        files["xl/worksheets/_rels/sheet1.xml.rels"] = relations({"../tables/table1.xml": "table"})
        files["xl/tables/table1.xml"] = table_part(table)
    if ending:
        files[FIRST_SHEET] = files[FIRST_SHEET].replace("</sheetData>", f"</sheetData>{ending}")
    return files


def table_part(table):
    columns = "".join(
        f'<tableColumn id="{number}" name={quoteattr(name)}/>'
        for number, name in enumerate(table.names, 1)
    )
    return (
        f'<table xmlns="{MAIN}" id="1" name="T" displayName="T" ref="{table.cells}" '
        f'totalsRowCount="{table.totals_rows}"><tableColumns>{columns}</tableColumns></table>'
    )


def content_types(kinds):
    family = "application/vnd.openxmlformats"
    overrides = "".join(
        f'<Override PartName="/xl/{name}" '
        f'ContentType="{family}-officedocument.spreadsheetml.{kind}+xml"/>'
        for name, kind in kinds.items()
    )
    return (
        f'<Types xmlns="{PACKAGE}/content-types"><Default Extension="rels" '
        f'ContentType="{family}-package.relationships+xml"/>{overrides}</Types>'
    )


def relations(kinds):
    items = "".join(
        f'<Relationship Id="rId{number}" Type="{RELATIONS}/{kind}" Target="{name}"/>'
        for number, (name, kind) in enumerate(kinds.items(), 1)
    )
    return f'<Relationships xmlns="{PACKAGE}/relationships">{items}</Relationships>'


def column_letters(place):
    """A for 0, AA for 26."""
    return (column_letters(place // 26 - 1) if place > 25 else "") + chr(65 + place % 26)


class Cells:
    """Writes sheets, and gathers the strings and formats that they share."""

    def __init__(self, epoch):
        self.epoch = epoch
        self.strings = {}
        self.formats = {0: 0}

    def sheet(self, rows):
        data = "".join(self.row(line, row) for line, row in enumerate(rows, 1) if row)
        return f'<worksheet xmlns="{MAIN}"><sheetData>{data}</sheetData></worksheet>'

    def row(self, line, row):
        cells = "".join(
            f'<c r="{column_letters(place)}{line}" {self.cell(value)}</c>'
            for place, value in enumerate(row)
            if value is not None
        )
        return f'<row r="{line}" hidden="{isinstance(row, Hidden):d}">{cells}</row>'

    def cell(self, value):
        if isinstance(value, date):
            days = (datetime.fromisoformat(value.isoformat()) - self.epoch) / timedelta(days=1)
            value = Styled(days, 22 if isinstance(value, datetime) else 14)
        if isinstance(value, Styled):
            style = self.formats.setdefault(value.format, len(self.formats))
            return f's="{style}"><v>{value.number}</v>'
        if isinstance(value, str):
            value = Raw(f"<v>{self.strings.setdefault(value, len(self.strings))}</v>", "s")
        if isinstance(value, Raw):
            return f't="{value.kind}">{value.xml}'
        return f't="{"b" if isinstance(value, bool) else "n"}"><v>{value + 0}</v>'

    def shared_strings(self):
        items = (f'<si><t xml:space="preserve">{escape(text)}</t></si>' for text in self.strings)
        return f'<sst xmlns="{MAIN}">{"".join(items)}</sst>'

    def styles(self):
        custom = {code: 164 + n for code, n in self.formats.items() if isinstance(code, str)}
        codes = (f'<numFmt numFmtId="{n}" formatCode={quoteattr(c)}/>' for c, n in custom.items())
        styles = (f'<xf numFmtId="{custom.get(code, code)}"/>' for code in self.formats)
        return (
            f'<styleSheet xmlns="{MAIN}"><numFmts>{"".join(codes)}</numFmts>'
            "<fonts><font/></fonts><fills><fill><patternFill/></fill></fills>"
            f"<borders><border/></borders><cellXfs>{''.join(styles)}</cellXfs></styleSheet>"
        )
