"""Finds the lines of text files that hold items, and turns a batch of them into arrays."""

import itertools
import operator
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from opreg.core.errors import OpregError, OpregValueError
from opreg.core.files import PathLike, naming, reading_text
from opreg.storage import Storage

Line: TypeAlias = tuple["Origin", int, str]
"""Its file, its number and its text, which is empty for an empty row."""

text_of = operator.itemgetter(2)


class Format:
    """A kind of text file. A layout is what it has learnt of one file, such as its separator."""

    def rows(self, lines: Iterator[str]) -> tuple[object, Iterator[tuple[int, str]]]:
        """A file's layout, and the number and the text of each line but headings and comments."""
        raise NotImplementedError

    def parse(self, runs: Sequence[tuple[object, list[str]]]) -> Sequence[Storage]:
        """Arrays with a row for each line, given runs of lines with their layouts."""
        raise NotImplementedError


class Origin(NamedTuple):
    path: Path
    layout: object


def place_of(line: Line) -> str:
    return f"{line[0].path}: line {line[1]}"


class Source(NamedTuple):
    """A file, or the files of a folder in order of name."""

    path: PathLike
    format: Format

    def items(self) -> Iterator[Line]:
        return filter(text_of, self.rows())

    def rows(self) -> Iterator[Line]:
        for path in self._files():
            with reading_text(path) as file:
                layout, rows = self.format.rows(file)
                # Python code for each line would cost more than parsing it does.
                yield from map(operator.add, itertools.repeat((Origin(path, layout),)), rows)

    def _files(self) -> list[Path]:
        with naming(self.path):
            mode = os.stat(self.path).st_mode
            if stat.S_ISDIR(mode):
                return sorted(filter(os.path.isfile, Path(self.path).glob("[!.]*")))
            if not stat.S_ISREG(mode):
                raise OpregValueError(
                    "a pipe can be read only once, and each epoch reads anew; save it as a file"
                )
        return [Path(self.path)]

    def parse(self, lines: Sequence[Line]) -> Sequence[Storage]:
        """Parses all lines at once, and only after a failure each alone, to name the bad one."""
        try:
            return self._parse(lines)
        except OpregError:
            for line in lines:
                try:
                    self._parse([line])
                except OpregError as error:
                    raise error.within(place_of(line)) from None
            raise

    def _parse(self, lines: Iterable[Line]) -> Sequence[Storage]:
        runs = itertools.groupby(lines, operator.itemgetter(0))
        return self.format.parse([(origin.layout, [*map(text_of, own)]) for origin, own in runs])


def check_pairing(data: Source, labels: Source) -> None:
    """Reads both through, so that no item is ever given with another's label.

    Empty rows are skipped. If each file has one where the other has none, then each has probably
    lost an item, and between the two places all pairs would be wrong.
    """
    lone_gaps: dict[int, Line] = {}
    for pair in itertools.zip_longest(_after_gaps(data), _after_gaps(labels)):
        if None in pair:
            line, _ = next(filter(None, pair))
            raise OpregValueError(f"{place_of(line)}: the other file has ended")
        (first, first_gap), (second, second_gap) = pair
        if first_gap != second_gap:
            side = int(second_gap > first_gap)
            lone_gaps.setdefault(side, (first, second)[side])
            if len(lone_gaps) == 2:
                raise OpregValueError(
                    f"the data has an empty row before {place_of(lone_gaps[0])}, and the labels "
                    f"before {place_of(lone_gaps[1])}; fill them, or remove those items from both"
                )


def _after_gaps(source: Source) -> Iterator[tuple[Line, int]]:
    """Each item, with the number of empty rows just before it."""
    gap = 0
    for line in source.rows():
        if text_of(line):
            yield line, gap
            gap = 0
        else:
            gap += 1
