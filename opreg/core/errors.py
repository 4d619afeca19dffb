"""Errors and warnings. Each error is an OpregError and also the built-in that fits it."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Sequence
from types import FrameType

OWN_PACKAGES = frozenset({"opreg", "operators", "nd", "sym"})


class OpregError(RuntimeError):
    """The base of every error that opreg raises. It is a RuntimeError, as MXNetError is.

    Example:
        >>> try:
        ...     nd.ones(2) + nd.ones(3)
        ... except mx.OpregError as error:
        ...     print(isinstance(error, ValueError))
        True
    """

    def __str__(self) -> str:
        # Messages quote names from users' files. KeyError's own method would add quotes.
        return _printable_lines(Exception.__str__(self))

    def within(self, place: str) -> "OpregError":
        """The same kind of error, with its place put first."""
        return type(self)(f"{place}: {self}") if place else self


class OpregValueError(OpregError, ValueError):
    """A value, shape or file content that cannot be used."""


class OpregTypeError(OpregError, TypeError, ValueError):
    """An argument of the wrong kind, or a missing or unknown one."""


class OpregAssertionError(OpregTypeError, AssertionError):
    """A wrong argument or order of calls, where MXNet fails an assertion."""


class OpregIndexError(OpregError, IndexError, ValueError):
    """An index out of range."""


class OpregKeyError(OpregError, KeyError):
    """A name that a collection does not hold."""


class OpregAttributeError(OpregError, AttributeError):
    """A name that a namespace does not hold."""


class OpregRuntimeError(OpregError):
    """A call that the present state, or this machine, cannot serve."""


class OpregImportError(OpregError, ImportError):
    """A package that is missing, or shadowed by another."""


class OpregOSError(OpregError, OSError):
    """A file that cannot be opened or written."""


class OpregWarning(UserWarning):
    """The base of every warning that opreg gives.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", mx.OpregWarning)
    """


class StorageFallbackWarning(OpregWarning):
    """Sparse input is being processed at the cost of dense input.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", mx.StorageFallbackWarning)
        >>> nd.exp(nd.sparse.zeros("row_sparse", (1000, 8)))
        Traceback (most recent call last):
        opreg.core.errors.StorageFallbackWarning: exp...
    """


class placed:  # noqa: N801 - As a generator, it would show in the time of small calls.
    """Puts a place first in our errors that are raised inside the block."""

    __slots__ = ("_place",)

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OpregError):
            raise error.within(self._place) from None


def printable(text: str) -> str:
    """The text on one line, with whatever could steer a terminal written as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name; empty if nothing known is near it."""
    spellings = {option.lower(): option for option in known}
    near = difflib.get_close_matches(str(name)[:100].lower(), spellings, n=1)
    return f"; did you mean {spellings[near[0]]!r}?" if near else ""


def listed(names: Sequence[str], most: int = 20) -> str:
    """Names for a message, which stays short however many there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return printable(", ".join(names[:most])) + rest


def warn(message: str, category: type[Warning] = OpregWarning) -> None:
    """Warn at the nearest line of the user's own code."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in OWN_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(_printable_lines(message), category, stacklevel=level)
