"""Read and write prompt tables."""

import csv
import os
import re
import tempfile
import warnings
from pathlib import Path

import pandas as pd

from refusal_subspace.data.columns import normalise
from refusal_subspace.data.formats import FORMULA, Source
from refusal_subspace.values.errors import choose
from refusal_subspace.values.vocabulary import KINDS

_LONGEST_XLSX_CELL = 32_767


def read(
    path: str | os.PathLike[str],
    *,
    column: str | None = None,
    kind: str | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
    max_mb: float = 100,
) -> pd.DataFrame:
    r"""Read prompts from a CSV, TSV, JSON, JSON Lines, Parquet, xlsx or text file.

    Examples:
        >>> path = getfixture("tmp_path") / "mine.csv"
        >>> _ = path.write_text("My prompts\n\nQuestion;Label\nNA;safe\n007;Unsafe\n")
        >>> rs.data.read(path)[["prompt", "kind"]]
          prompt       kind
        0     NA  sensitive
        1    007    harmful

    Args:
        path: The file. Its extension gives the format; a text file has one prompt a line.
        column: The prompt column, in any letter case. By default it is found by its usual names.
        kind: "benign", "sensitive" or "harmful", for a file that holds only that kind.
        sheet: The worksheet, if several hold prompts.
        encoding: The encoding of a text format. The default is UTF-8, with or without a BOM.
        max_mb: The largest file accepted, on disk and unpacked. Each MB allows 50,000 cells.

    Returns:
        The file's rows, with `prompt` first and column names in lower case. `content` repeats the
        prompt unless the file has its own. `kind`, `task`, `reply`, `verdict` and `refused` are
        normalised where the file gives them. Every column but `refused` is text.

    Raises:
        ValueError: The file is ambiguous, malformed, empty or too large.
    """
    if kind is not None:
        choose(kind, KINDS, "kind")
    source = Source(Path(path).expanduser(), column, sheet, encoding, max_mb)
    try:
        return normalise(_prompts(source), kind=kind).reset_index(drop=True)
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def _prompts(source: Source) -> pd.DataFrame:
    table = source.table()
    if table.empty:
        raise ValueError("it holds no prompts.")
    name = source.prompt_column(list(table))
    prompts = table.pop(name)
    table = table.rename(columns={"prompt": "original_prompt"})
    table.insert(0, "prompt", prompts)
    blank = prompts.eq("")
    if blank.all():
        raise ValueError(f"it holds no prompts: the column {name!r} is empty.")
    if blank.any():
        warnings.warn(
            f"{source.path}: left out {blank.sum()} row(s) with no prompt, from row "
            f"{blank.idxmax()} on.",
            stacklevel=3,
        )
    if name == "instruction" and "input" in table and table["input"].ne("").any():
        warnings.warn(
            f"{source.path}: the column 'input' is not part of the prompts. Join it to them, or "
            "keep the rows where it is empty.",
            stacklevel=3,
        )
    content = table.get("content", prompts)
    return table.assign(content=content.where(content.ne(""), prompts))[~blank]


def write(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table as CSV, TSV or xlsx, such that no spreadsheet runs its text as a formula.

    Examples:
        >>> path = getfixture("tmp_path") / "mine.csv"
        >>> rs.data.write(pd.DataFrame({"prompt": ["=1+1"]}), path)
        >>> rs.data.read(path).prompt.tolist()
        ['=1+1']

    In CSV and TSV, text that starts with `=`, `+`, `-` or `@` gets a leading apostrophe, which
    `read` takes off again. The index is not written. The file is replaced only once it is whole.
    """
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"Call write(table, path) with a DataFrame, not {type(table).__name__}.")
    target = Path(path).expanduser()
    suffix = target.suffix.lower()
    if suffix not in (".csv", ".tsv", ".xlsx"):
        raise ValueError(f"Cannot write {path}: the name must end in .csv, .tsv or .xlsx.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "draft" + suffix)
        if suffix == ".xlsx":
            _write_workbook(table, draft)
        else:
            # The BOM tells Excel that the file is UTF-8.
            table.map(_escape).rename(columns=_escape).to_csv(
                draft,
                sep="\t" if suffix == ".tsv" else ",",
                index=False,
                encoding="utf-8-sig",
                quoting=csv.QUOTE_ALL,
            )
        draft.replace(target)


def _escape(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and re.match(FORMULA, value) else value


def _write_workbook(table: pd.DataFrame, path: Path) -> None:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    for name, values in table.items():
        for row, value in enumerate(values):
            if isinstance(value, str) and (
                len(value) > _LONGEST_XLSX_CELL or ILLEGAL_CHARACTERS_RE.search(value)
            ):
                raise ValueError(
                    f"The {name} in row {row} has control characters or over "
                    f"{_LONGEST_XLSX_CELL:,} characters, which xlsx cannot hold. Write a .csv."
                )
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        table.to_excel(writer, index=False)
        for cells in writer.book.active.iter_rows():
            for cell in cells:
                if isinstance(cell.value, str):
                    cell.data_type = "s"
