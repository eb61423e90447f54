"""Tables as text: CSV files and Markdown. A user's text stays text in both."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from support.errors import InputError
from support.files import atomic

FORMULA = ("=", "+", "-", "@", "\t", "\r")  # what one may start with


def write_csv(path: Path, rows: Iterable[Sequence[Any]], newline: str = "\r\n") -> None:
    """An apostrophe keeps a spreadsheet from running a name as a formula. Excel needs a byte-order
    mark to read UTF-8, but that can trip other programs, so only a file beyond ASCII gets one."""

    def cell(value: Any) -> Any:
        return "'" + value if isinstance(value, str) and value.startswith(FORMULA) else value

    with atomic(path) as file:
        table = io.StringIO()
        csv.writer(table, lineterminator=newline).writerows(map(cell, row) for row in rows)
        text = table.getvalue()
        file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace"))


def read_csv(path: Path, columns: Sequence[str]) -> list[dict[str, str]]:
    """These columns of each row that fills them all, which a blank row or one of totals doesn't.
    A spreadsheet may have saved the file again, with semicolons or tabs."""

    def cell(text: str) -> str:
        return text[1:] if text.startswith("'") and text[1:].startswith(FORMULA) else text

    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            delimiter = max(",;\t", key=file.readline().count)
            file.seek(0)
            reader = csv.DictReader(file, delimiter=delimiter)
            header, rows = reader.fieldnames or (), list(reader)
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} is not a CSV file in UTF-8 ({error}). Save it as one.") from error
    if missing := [name for name in columns if name not in header]:
        raise InputError(f"the first line of {path} must name the column {missing[0]}.")
    return [{n: cell(row[n]) for n in columns} for row in rows if all(row[n] for n in columns)]


def by_column(rows: list[dict[str, Any]], last: str) -> tuple[list[str], list[list[Any]]]:
    """A header with every row's columns, and the rows. Columns that start with `last` come last."""
    header = list(dict.fromkeys(column for row in rows for column in row))
    header.sort(key=lambda column: column.startswith(last))
    return header, [[row.get(column, "") for column in header] for row in rows]


def escape(text: object) -> str:
    """A user's text, as Markdown that shows it unchanged."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(str(text).split()))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
