"""File formats: each turns a file into a table of text cells, within a size limit.

Delimited files and worksheets may have anything above their table. The header is the first of the
top rows that holds a name for the prompt column, and a delimited file's separator is the one that
splits that row into the most cells.
"""

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import pandas as pd

# The usual names of the prompt column. The second tier counts only if the first is absent.
PROMPT_NAMES = (
    ("prompt", "instruction", "goal", "question", "text", "query", "request", "forbidden_prompt"),
    ("content", "user_prompt", "behavior", "input", "prompts", "instructions", "questions"),
)
# How a spreadsheet formula starts, after any of the apostrophes that `write` puts before one.
FORMULA = r"'*\s*[=+\-@]"
_ESCAPE = re.compile(rf"^'(?={FORMULA})")
_TOP_ROWS = 30
_BYTES_PER_CELL = 20

Rows = list[list[str]]


@dataclass(frozen=True)
class Source:
    """A file and how to read it. `table()` is indexed by row number, counted from 1."""

    path: Path
    column: str | None
    sheet: str | None
    encoding: str
    max_mb: float

    def table(self) -> pd.DataFrame:
        readers = {
            ".csv": self._delimited,
            ".tsv": self._delimited,
            ".json": self._json,
            ".jsonl": self._json,
            ".ndjson": self._json,
            ".parquet": self._parquet,
            ".xlsx": self._workbook,
            ".txt": self._lines,
        }
        size, suffix = self.path.stat().st_size, self.path.suffix.lower()
        if suffix not in readers or not self.path.is_file():
            raise ValueError(f"expected a file that ends in one of {', '.join(readers)}.")
        if self.sheet is not None and suffix != ".xlsx":
            raise ValueError("sheet= applies only to .xlsx files.")
        self._check_size(size=size)
        return readers[suffix]()

    def _check_size(self, *, size: int = 0, cells: int = 0) -> None:
        limit = self.max_mb * 1e6
        if size > limit or cells * _BYTES_PER_CELL > limit:
            raise ValueError(
                f"it is over the limit of {self.max_mb:g} MB (once unpacked) or "
                f"{limit / _BYTES_PER_CELL:,.0f} cells. Split it, or raise max_mb=."
            )

    def _cells(self, rows: Iterable[Sequence[Any]]) -> Rows:
        """Rows as text, counted on the way: a small file can repeat one long string many times."""
        kept, size, cells = [], 0, 0
        for row in rows:
            cells += len(row) or 1
            kept.append([_text(value) for value in row])
            size += sum(map(len, kept[-1]))
            self._check_size(size=size, cells=cells)
        return kept

    def _decoded(self) -> str:
        try:
            return self.path.read_text(encoding=self.encoding)
        except UnicodeError as error:
            raise ValueError(
                f"it is not {self.encoding} text ({error}). Save it as UTF-8, or name its "
                "encoding, such as encoding='cp1252' or encoding='utf-16'."
            ) from error

    def _lines(self) -> pd.DataFrame:
        rows = self._cells([line] for line in io.StringIO(self._decoded()))
        return _frame([self.column or "prompt"], rows, first=1)

    def _delimited(self) -> pd.DataFrame:
        text = self._decoded()
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        # The unit separator stands for "none": commas in a one-column file belong to the prompt.
        tops = {
            separator: self._cells(islice(_split(text, separator, strict=False), _TOP_ROWS))
            for separator in "\x1f,;\t|"
        }
        headers = {s: at for s, top in tops.items() if (at := self._header(top)) is not None}
        if not headers:
            raise self._no_header(tops.values())
        separator = max(headers, key=lambda s: len(tops[s][headers[s]]))
        rows = self._cells(_split(text, separator, strict=True))
        if text.startswith('"'):  # `write` quotes its header; other files keep their apostrophes.
            rows = [[_ESCAPE.sub("", cell).lstrip() for cell in row] for row in rows]
        return self._below(rows, headers[separator])

    def _workbook(self) -> pd.DataFrame:
        try:
            with zipfile.ZipFile(self.path) as archive:
                self._check_size(size=sum(member.file_size for member in archive.infolist()))
            sheets = self._sheets(results=False)
        except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
            raise ValueError(f"it is not a whole, unencrypted xlsx workbook ({error}).") from error
        headers = {n: at for n, rows in sheets.items() if (at := self._header(rows)) is not None}
        if not headers:
            raise self._no_header(sheets.values())
        if len(headers) > 1:
            raise ValueError(f"the sheets {list(headers)} all hold prompts. Pick one with sheet=.")
        [(name, at)] = headers.items()
        rows = sheets[name]
        if any(cell.startswith("=") for row in rows for cell in row):
            # A formula stands for its result. With none, it is a prompt that began with "=".
            for row, results in zip(rows, self._sheets(results=True)[name], strict=True):
                row[:] = [
                    result if result not in ("", "#NAME?") else cell
                    for cell, result in zip(row, results, strict=True)
                ]
        return self._below(rows, at)

    def _sheets(self, *, results: bool) -> dict[str, Rows]:
        import openpyxl

        with self.path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=results)
            if self.sheet is None:
                chosen = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            elif self.sheet in book.sheetnames:
                chosen = [book[self.sheet]]
            else:
                raise ValueError(f"it has no sheet {self.sheet!r}, only {book.sheetnames}.")
            for sheet in chosen:
                sheet.reset_dimensions()  # Some programs record a wrong extent.
            return {sheet.title: self._cells(sheet.values) for sheet in chosen}

    def _json(self) -> pd.DataFrame:
        # One value after another covers JSON and JSON Lines, which both get saved as ".json".
        text, decoder = self._decoded(), json.JSONDecoder(strict=False)
        values, end, token = [], 0, re.compile(r"\S")
        while start := token.search(text, end):
            try:
                value, end = decoder.raw_decode(text, start.start())
            except json.JSONDecodeError as error:
                raise ValueError(f"it is not valid JSON ({error}).") from error
            values.append(value)
        records = [
            record if isinstance(record, dict) else {self.column or "prompt": record}
            for record in (_records(values[0]) if len(values) == 1 else values)
        ]
        names = list(dict.fromkeys(chain.from_iterable(records)))
        self._check_size(cells=len(records) * len(names))
        rows = self._cells([record.get(name) for name in names] for record in records)
        nested = {k for record in records for k, v in record.items() if isinstance(v, list | dict)}
        return self._flat(names, rows, nested)

    def _parquet(self) -> pd.DataFrame:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pq.ParquetFile(self.path) as file:
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
            size = sum(chunk.total_uncompressed_size for chunk in chunks)
            self._check_size(size=size, cells=sum(chunk.num_values for chunk in chunks))
            # A row is at most `size` long, so this bounds a batch even if every row is the longest.
            batch_size = min(4096, int(4e6 * self.max_mb) // max(size, 1))
            batches = (batch.to_pylist() for batch in file.iter_batches(batch_size))
            rows = self._cells(list(row.values()) for row in chain.from_iterable(batches))
            nested = {field.name for field in file.schema_arrow if pa.types.is_nested(field.type)}
            return self._flat(file.schema_arrow.names, rows, nested)

    def _flat(self, names: list[str], rows: Rows, nested: set[str]) -> pd.DataFrame:
        """The table of a format that can nest values, which a prompt must not be."""
        table = _frame(names, rows, first=1)
        if rows and (name := self.prompt_column(list(table))) in map(column_name, nested):
            raise ValueError(f"the column {name!r} holds lists or objects. A prompt must be text.")
        return table

    def _tiers(self) -> Sequence[Sequence[str]]:
        return PROMPT_NAMES if self.column is None else [[column_name(self.column)]]

    def prompt_column(self, names: list[str]) -> str:
        for tier in self._tiers():
            found = [name for name in names if name in tier]
            if "prompt" in found:
                return "prompt"
            if len(found) == 1:
                return found[0]
            if found:
                raise ValueError(
                    f"any of {found} could hold the prompts. Its columns are {names}; "
                    "name one with column=."
                )
        raise self._no_header([[names]])

    def _header(self, rows: Rows) -> int | None:
        for tier in self._tiers():
            for at, row in enumerate(rows[:_TOP_ROWS]):
                # A row just below one as wide is data that happens to say "question" or "text".
                above = [_width(other) for other in takewhile(any, reversed(rows[:at]))]
                opens_table = above == [1] or all(width < _width(row) for width in above)
                if opens_table and any(column_name(cell) in tier for cell in row):
                    return at
        return None

    def _below(self, rows: Rows, at: int) -> pd.DataFrame:
        """The table whose header is `rows[at]`."""
        width = max(i for i, cell in enumerate(rows[at], 1) if cell)
        self._check_size(cells=width * len(rows))
        for number, row in enumerate(rows[at + 1 :], at + 2):
            if any(row[width:]):
                raise ValueError(
                    f"row {number} has more cells than the header's {width}. Name every column, "
                    "and put quotes around text that contains the separator."
                )
            row[:] = row[:width] + [""] * (width - len(row))
        return _frame(rows[at][:width], rows[at + 1 :], first=at + 2)

    def _no_header(self, readings: Iterable[Rows]) -> ValueError:
        firsts = [max(rows[:_TOP_ROWS], key=_width, default=[]) for rows in readings]
        names = [cell[:40] for cell in max(firsts, key=_width, default=[]) if cell][:30]
        if not names:
            return ValueError("it holds no prompts.")
        wanted = repr(self.column) if self.column else f"one of {', '.join(PROMPT_NAMES[0])}"
        return ValueError(
            f"no column is named {wanted}. Its columns seem to be {names}. Name the prompt column "
            "with column=, or add a header row if there is none."
        )


def column_name(name: str) -> str:
    return "_".join(_text(name).lower().split())


def _text(value: Any) -> str:
    if value is None or value != value:  # Only NaN differs from itself.
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    text = value.decode() if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text).strip()


def _width(row: list[str]) -> int:
    return sum(map(bool, row))


def _split(text: str, separator: str, *, strict: bool) -> Iterator[list[str]]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for row in reader:
            yield row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the row that starts on line {line} cannot be split ({error}). A cell that opens "
            "with a quote must close with one, and quotes inside it must be doubled."
        ) from error


def _records(value: Any) -> list[Any]:
    """The rows of one JSON value: a list, an object around a list, or an object of columns."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    usual = any(column_name(key) in PROMPT_NAMES[0] for key in value)
    lists = [item for item in value.values() if isinstance(item, list)]
    if len(lists) == 1 and not usual:
        return lists[0]
    if all(isinstance(item, list | dict) for item in value.values()):
        return pd.DataFrame(value, dtype=object).to_dict("records")
    return [value]


def _frame(header: list[str], rows: Rows, *, first: int) -> pd.DataFrame:
    """Rows under normalised names, without empty rows or columns that have no name."""
    names = [column_name(name) for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"more than one column is named {repeated[0]!r}. Rename the others.")
    table = pd.DataFrame(rows, columns=names, index=range(first, first + len(rows)), dtype=str)
    return table.loc[[any(row) for row in rows], [bool(name) for name in names]]
