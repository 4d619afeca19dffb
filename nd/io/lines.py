"""Reads the lines of text files in blocks, and turns those that hold items into arrays."""

import itertools
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from opreg.core.errors import OpregError, OpregValueError, placed
from opreg.core.files import PathLike, naming, reading_text
from opreg.storage import Storage

_SAMPLE = 100  # the lines in which a file's headings and its way to write numbers are looked for
_BLOCK = 1 << 16  # characters


class Block(NamedTuple):
    """Some lines of one file."""

    path: Path
    layout: Any
    """What the format has learnt of the file, such as its separator."""
    numbers: Sequence[int]
    texts: list[str]

    def part(self, lines: slice) -> "Block":
        return Block(self.path, self.layout, self.numbers[lines], self.texts[lines])

    def only(self, kept: Sequence[object]) -> "Block":
        numbers, texts = (
            itertools.compress(self.numbers, kept),
            itertools.compress(self.texts, kept),
        )
        return Block(self.path, self.layout, list(numbers), list(texts))

    def place(self, line: int) -> str:
        return f"{self.path}: line {self.numbers[line]}"


class Format:
    """A kind of text file."""

    def trimmed(self, lines: list[str]) -> list[str]:
        """Without padding and comments. An empty row becomes an empty text."""
        raise NotImplementedError

    def examine(self, sample: list[str]) -> tuple[Any, int]:
        """A file's layout, and how many lines its headings take, from its first trimmed lines."""
        return None, 0

    def parse(self, blocks: Sequence[Block]) -> Sequence[Storage]:
        """Arrays with a row for each line."""
        raise NotImplementedError


class Source(NamedTuple):
    """A file, or the files of a folder in order of name."""

    path: PathLike
    format: Format

    def rows(self) -> Iterator[Block]:
        """All lines below the headings, empty ones included."""
        for path in self._files():
            with reading_text(path) as file:
                sample = self.format.trimmed([*itertools.islice(file, _SAMPLE)])
                layout, start = self.format.examine(sample)
                headings, texts = set(filter(None, sample[:start])), sample[start:]
                while texts or (texts := self.format.trimmed(_next_lines(file))):
                    block = Block(path, layout, range(start + 1, start + 1 + len(texts)), texts)
                    if headings and not headings.isdisjoint(texts):  # Joined files repeat them.
                        block = block.only([text not in headings for text in texts])
                    yield block
                    start, texts = start + len(texts), []

    def items(self, first: int = 0, step: int = 1) -> Iterator[Block]:
        """The lines that hold an item: one in `step`, from the item `first` on."""
        for block in self.rows():
            filled = block if all(block.texts) else block.only(block.texts)
            count = len(filled.texts)
            if first < count:
                yield filled.part(slice(first, None, step))
                first = (first - count) % step
            else:
                first -= count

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

    def parse(self, blocks: Sequence[Block]) -> Sequence[Storage]:
        """Parses all lines at once, and only after a failure each alone, to name the bad one."""
        try:
            return self.format.parse(blocks)
        except OpregError:
            for block in blocks:
                for line in range(len(block.texts)):
                    with placed(block.place(line)):
                        self.format.parse([block.part(slice(line, line + 1))])
            raise


def _next_lines(file: TextIO) -> list[str]:
    text = file.read(_BLOCK) + file.readline()
    return text.removesuffix("\n").split("\n") if text else []


class Reader:
    """Hands out the lines of some blocks, so many at a time."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks, self._used = blocks, 0
        self._current: Block | None = None

    def take(self, count: int) -> list[Block]:
        """There are fewer lines only at the end."""
        taken = []
        while count:
            if self._current is None or self._used == len(self._current.texts):
                self._current, self._used = next(self._blocks, None), 0
                if self._current is None:
                    break
            taken.append(part := self._current.part(slice(self._used, self._used + count)))
            self._used, count = self._used + len(part.texts), count - len(part.texts)
        return taken


def count_of(blocks: Iterable[Block]) -> int:
    return sum(len(block.texts) for block in blocks)


def check_pairing(data: Source, labels: Source) -> None:
    """Reads both through, so that no item is ever given with another's label.

    Empty rows are skipped. If each file has one where the other has none, then each has probably
    lost an item, and between the two places all pairs would be wrong.
    """
    (count, gaps), (label_count, label_gaps) = _survey(data), _survey(labels)
    if count != label_count:
        longer = data if count > label_count else labels
        raise OpregValueError(
            f"{_place_of(longer, min(count, label_count))}: the other file has ended"
        )
    if (lone := gaps - label_gaps) and (lone_labels := label_gaps - gaps):
        raise OpregValueError(
            f"the data has an empty row before {_place_of(data, min(lone))}, and the labels before "
            f"{_place_of(labels, min(lone_labels))}; fill them, or remove those items from both"
        )


def _survey(source: Source) -> tuple[int, Counter[int]]:
    """The number of items, and for each item the number of empty rows just before it."""
    count, gaps = 0, Counter[int]()
    for block in source.rows():
        if all(block.texts):
            count += len(block.texts)
            continue
        for text in block.texts:
            if text:
                count += 1
            else:
                gaps[count] += 1
    del gaps[count]  # Empty rows at the end shift nothing.
    return count, gaps


def _place_of(source: Source, item: int) -> str:
    return next(source.items(item)).place(0)
