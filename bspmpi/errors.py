"""Failures that are shown as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class JobError(Exception):
    """The job cannot go on, and the message says all there is to say."""

    status = 1


class UsageError(JobError):
    """An option, a file or a plug-in is at fault."""

    status = 2

    def __str__(self) -> str:
        return printable(super().__str__())  # It may quote any name from the user's files.


class Unavailable(UsageError):
    """A sound choice that this machine or layout cannot run."""


def printable(text: str) -> str:
    """A name from a file, with no tab, line break or terminal code in it."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
