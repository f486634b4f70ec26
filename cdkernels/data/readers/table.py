"""Reads CSV files as spreadsheets and people write them."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cdkernels._errors import InputError
from cdkernels._files import read_text
from cdkernels.data.labels import plain_word

MOST_TITLE_LINES = 50
_END = "\x03"  # a last line, which an open quote swallows


class Row(NamedTuple):
    place: str  # for messages
    cells: list[str]  # as many as there are columns


def _header(path: Path, lines: list[str], required: str) -> tuple[int, str]:
    """The index and the separator of the first line that has the required column."""
    for index, line in enumerate(lines[:MOST_TITLE_LINES]):
        for separator in sorted(",;\t", key=line.count, reverse=True):
            if required in map(plain_word, line.split(separator)):
                return index, separator
    raise InputError(
        f"{path}, line 1: expected a header with a column named {required}, in UTF-8 and separated by "
        f"commas, semicolons or tabs, got {''.join(lines[:1]).strip()[:60]!r}"
    )


def _swallows_rows(cell: str, separator: str, columns: int) -> bool:
    """A note may have several lines, but not ones that look like rows."""
    later_lines = cell.splitlines()[1:]
    return cell.endswith(_END) or any(
        line.count(separator) >= max(columns - 1, 1) for line in later_lines
    )


def _records(path: Path, lines: list[str], first: int, separator: str) -> Iterator[Row]:
    reader = csv.reader([*lines[first:], "\n", _END], delimiter=separator, skipinitialspace=True)
    place, columns = f"{path}, line {first + 1}", 0
    unclosed = "a quote opens here and is not closed on this row, so it would swallow later rows"
    try:
        for cells in reader:
            if cells == [_END]:
                return
            broken = [cell for cell in cells if "\n" in cell or "\r" in cell]
            is_header, columns = not columns, columns or len(cells)
            if any(is_header or _swallows_rows(cell, separator, columns) for cell in broken):
                raise InputError(f"{place}: {unclosed}")
            yield Row(place, [cell.strip() for cell in cells])
            place = f"{path}, line {first + reader.line_num + 1}"
    except csv.Error as error:
        cause = unclosed if "field limit" in str(error) else "not valid CSV"
        raise InputError(f"{place}: {cause} ({error})") from error


def read_table(path: Path, required: str) -> tuple[Row, list[Row]]:
    """The header, in lower case and without spaces or punctuation, and the rows that are not blank."""
    lines = io.StringIO(read_text(path, newline=""), newline="").readlines()
    header, *records = _records(path, lines, *_header(path, lines, required))
    if required not in (names := list(map(plain_word, header.cells))):
        raise InputError(f"{header.place}: expected a column named {required}, got {header.cells}")
    columns, rows = len(names), []
    for place, cells in records:
        if any(cells[columns:]):
            raise InputError(f"{place}: {len(cells)} cells under {columns} columns")
        if any(cells):
            rows.append(Row(place, (cells + [""] * columns)[:columns]))
    if not rows:
        raise InputError(f"{path}: has a header and no rows")
    return Row(header.place, names), rows
