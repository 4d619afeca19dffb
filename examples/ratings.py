"""Reads who rated what from a file: one of MovieLens's layouts, or any table of text."""

import csv
import io
import itertools
import json
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path

import numpy as np
from tqdm import tqdm

from opreg import OpregError

NAMES = {"user": "user|customer|reviewer", "item": "item|movie|product|book|song|track|isbn|asin"}


def read_ratings(path: Path, user: str | None = None, item: str | None = None) -> np.ndarray:
    """A row for each rating: its user and its item, both numbered from 0 as they first appear.

    `user` and `item` name columns of the header. Without a header, they are the first two.
    """
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            # Ids are only compared, so bytes that are not UTF-8 can stay as they are.
            lines = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
            return _numbered(_records(lines), user, item)
    except OSError as error:
        raise OpregError(f"{path}: {error.strerror}") from None
    except (ValueError, csv.Error) as error:
        raise OpregError(f"{path}: {error}") from None


def _records(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each record that is not blank."""
    start = list(itertools.islice(lines, 50))
    if any("\0" in line for line in start):
        raise ValueError("it is not UTF-8 text; save it as UTF-8")
    filled = [line.strip() for line in start if line.strip()]
    counts = {mark: sum(mark in line for line in filled) for mark in ("::", "\t", ";", "|", ",")}
    mark = max(counts, key=counts.get)
    lines = itertools.chain(start, lines)
    if 2 * counts[mark] < min(len(filled), sum(" " in line for line in filled)):
        lines, mark = (line.strip() for line in lines), " "
    elif mark == "::":
        lines, mark = (line.replace("::", "\t") for line in lines), "\t"
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=True)
    for record in tqdm(reader, "reading", unit=" lines", delay=1, leave=False, disable=None):
        if any(cells := [cell.strip() for cell in record]):
            yield reader.line_num, cells


def _numbered(
    records: Iterator[tuple[int, list[str]]], user: str | None, item: str | None
) -> np.ndarray:
    start = list(itertools.islice(records, 50))
    title = _title_length([cells for _, cells in start], user, item)
    first, records = start[title], itertools.chain(start[title + 1 :], records)
    if not (user or item) and _has_ids(first[1]):
        header, columns, records = None, (0, 1), itertools.chain([first], records)
    else:
        header = first[1]
        columns = _column(header, "user", user), _column(header, "item", item)
    numbers, pairs = ({}, {}), array("q")
    for line, cells in records:
        if cells == header:
            continue  # The header again, as in files that were joined.
        for column, known in zip(columns, numbers, strict=True):
            if column >= len(cells) or not cells[column]:
                raise ValueError(f"line {line} has nothing in column {column + 1}")
            pairs.append(known.setdefault(_id_in(cells[column]), len(known)))
    return np.array(pairs, np.int64).reshape(-1, 2)


def _title_length(rows: list[list[str]], user: str | None, item: str | None) -> int:
    """How many rows stand above the header or, if there is none, above the first rating."""
    wide = [at for at, cells in enumerate(rows) if sum(map(bool, cells)) > 1]
    if not wide:
        raise ValueError("no line has both a user and an item")
    for at in wide:
        if _matches(rows[at], "user", user) and _matches(rows[at], "item", item):
            return at
        if _has_ids(rows[at]):
            # Words that fill the same columns are a header that we do not know, or a rating.
            above = [each for each in wide if each < at and len(rows[each]) == len(rows[at])]
            return above[-1] if above else at
    return wide[0]


def _has_ids(cells: list[str]) -> bool:
    return all(_id_in(cell).isdigit() for cell in cells[:2])


def _id_in(cell: str) -> str:
    """Programs that hold ids as floats write 7 as 7.0, or as 7e+00."""
    if cell.isascii() and cell.isdigit():
        return cell
    cell = unicodedata.normalize("NFKC", cell)
    if re.fullmatch(r"\d{1,20}(\.0+|(\.\d{1,20})?[eE]\+[01]\d)", cell):
        whole, rest = Decimal(cell).as_integer_ratio()
        return str(whole) if rest == 1 else cell
    return cell


def _matches(header: list[str], role: str, name: str | None) -> list[int]:
    pattern = re.escape(name) if name else rf"({NAMES[role]})s?[\s_-]?(id)?(:\w+)?"
    return [at for at, cell in enumerate(header) if re.fullmatch(pattern, cell, re.IGNORECASE)]


def _column(header: list[str], role: str, name: str | None) -> int:
    if len(found := _matches(header, role, name)) != 1:
        raise ValueError(f"name the {role}'s column with --{role}; the header is {header!r:.200}")
    return found[0]
