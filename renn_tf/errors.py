"""The exceptions for errors that the user can fix, and helpers that format their messages."""

import difflib
import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class RennError(ValueError):
    """An error in the caller's input or environment. The message states the cause and the remedy.

    The command line prints it without a traceback.
    """


class DiskFullError(RennError, OSError):
    """A disk is full, or a temporary file cannot be written for another reason."""


@contextmanager
def translate_disk_full_errors() -> Iterator[None]:
    """Raise `DiskFullError` for a full disk, which TensorFlow and HDF5 report with their own exceptions."""
    try:
        yield
    except RennError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        if os.strerror(errno.ENOSPC) not in cause and os.strerror(errno.EDQUOT) not in cause:
            raise
        raise DiskFullError(
            f"A disk is full: {cause[:300]}\n"
            "Free some disk space. If the temporary directory is full, set TMPDIR to another directory."
        ) from error


def escape_control_characters(text: str, keep: str = "") -> str:
    """Escape the control characters in untrusted text, so that a terminal cannot interpret them.

    Characters in `keep`, such as a message's own line breaks, are not escaped.
    """
    pieces = []
    for character in text:
        if character.isprintable() or character in keep:
            pieces.append(character)
        else:
            pieces.append(ascii(character).strip("'"))
    return "".join(pieces)


def make_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> RennError:
    """Return the error for a `name` that is not in `valid_names`, suggesting the closest match."""
    choices = list(valid_names)
    close_matches = difflib.get_close_matches(str(name).lower(), choices, n=1)
    suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return RennError(f"Unknown {category} {name!r}.{suggestion} Choose from: {', '.join(choices)}.")
