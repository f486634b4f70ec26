"""Reads CSV files as spreadsheets and people write them."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from cdkernels._errors import InputError
from cdkernels._files import read_text
from cdkernels.data.image_set import SPLITS
from cdkernels.data.labels import plain_word, split_named

MOST_TITLE_LINES = 50
_END = "\x03"  # a last line, which an open quote swallows

Row = tuple[str, dict[str, str]]  # its place, for messages, and its cells by column
_Record = tuple[str, list[str]]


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
    separators = (line.count(separator) for line in cell.splitlines()[1:])
    return cell.endswith(_END) or max(separators, default=0) >= max(columns - 1, 1)


def _records(path: Path, lines: list[str], first: int, separator: str) -> Iterator[_Record]:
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
            yield place, [cell.strip() for cell in cells]
            place = f"{path}, line {first + reader.line_num + 1}"
    except csv.Error as error:
        cause = unclosed if "field limit" in str(error) else "not valid CSV"
        raise InputError(f"{place}: {cause} ({error})") from error


def read_table(path: Path, required: str) -> tuple[str, list[Row]]:
    """The header's place, and the rows that are not blank. Columns go by their `plain_word`."""
    lines = io.StringIO(read_text(path, newline=""), newline="").readlines()
    (top, header), *records = _records(path, lines, *_header(path, lines, required))
    if required not in (names := list(map(plain_word, header))):
        raise InputError(f"{top}: expected a column named {required}, got {header}")
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{top}: two columns give the {twice}")
    rows = []
    for place, cells in records:
        if any(cells[len(names) :]):
            raise InputError(f"{place}: {len(cells)} cells under {len(names)} columns")
        if any(cells):
            rows.append((place, dict(zip(names, cells + [""] * len(names), strict=False))))
    if not rows:
        raise InputError(f"{path}: has a header and no rows")
    return top, rows


def by_split(rows: list[Row], column: str) -> dict[str, list[Row]]:
    """Without that column, every row trains."""
    parts: dict[str, list[Row]] = {}
    for place, cells in rows:
        if (split := split_named(word := cells.get(column, "train"))) is None:
            raise InputError(f"{place}: expected a split among {', '.join(SPLITS)}, got {word!r}")
        parts.setdefault(split, []).append((place, cells))
    return parts
