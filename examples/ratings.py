"""Reads who rated what from a file: one of MovieLens's layouts, or CSV with a header."""

import csv
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator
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
        # Ids are only compared, so bytes that are not UTF-8 can stay as they are.
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            return _numbered(_records(file), user, item)
    except OSError as error:
        raise OpregError(f"{path}: {error.strerror}") from None
    except (ValueError, csv.Error) as error:
        raise OpregError(f"{path}: {error}") from None


def _records(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each record that is not blank."""
    start = list(itertools.islice(lines, 50))
    if any("\0" in line for line in start):
        raise ValueError("it is not UTF-8 text; save it as UTF-8")
    mark = max(("::", "\t", ";", "|", ","), key=lambda each: sum(each in line for line in start))
    lines = itertools.chain(start, lines)
    if mark == "::":
        lines, mark = (line.replace("::", "\t") for line in lines), "\t"
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=True)
    for record in tqdm(reader, "reading", unit=" lines", delay=1, leave=False, disable=None):
        if any(cells := [cell.strip() for cell in record]):
            yield reader.line_num, cells


def _numbered(
    records: Iterator[tuple[int, list[str]]], user: str | None, item: str | None
) -> np.ndarray:
    # A title above the header fills one cell.
    first = next((each for each in records if sum(map(bool, each[1])) > 1), None)
    if first is None:
        raise ValueError("no line has both a user and an item")
    if not (user or item) and all(cell.isdigit() for cell in first[1][:2]):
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
            pairs.append(known.setdefault(cells[column], len(known)))
    return np.array(pairs, np.int64).reshape(-1, 2)


def _column(header: list[str], role: str, name: str | None) -> int:
    pattern = re.escape(name) if name else rf"({NAMES[role]})s?[\s_-]?(id)?(:\w+)?"
    found = [at for at, cell in enumerate(header) if re.fullmatch(pattern, cell, re.IGNORECASE)]
    if len(found) != 1:
        raise ValueError(f"name the {role}'s column with --{role}; the header is {header!r:.200}")
    return found[0]
