"""Parse a model's class names from a comma-separated list or from a `labels.txt`."""

import re
from pathlib import Path

from renn_tf.data.csv_parsing import normalize_cell, read_text
from renn_tf.errors import RennError

_MAX_BYTES = 16 * 2**20
# A number, a separator and a name, as in "0 cat", "0: cat", "0. cat" or "0 - cat".
_NUMBERED_LINE = re.compile(r"([0-9]{1,9})(?:\s*[:,;)=]\s*|\.\s+|\s+-\s+|\s+)(\S.*)")


def read_class_names(text: str) -> list[str]:
    """Return the class names in output order.

    Args:
        text: Comma-separated names, or the path of a file with one name on each line. If every line starts
            with an output index, as in `0 cat` or `0: cat`, the indices define the order.

    Example:
        >>> read_class_names("cat, dog")
        ['cat', 'dog']
    """
    if not _is_file(text):
        if "," not in text:
            raise RennError(f"`class_names` must be a list A,B,... or a file, but there is no file {text!r}.")
        return [name.strip() for name in text.split(",") if name.strip()]

    lines = [normalize_cell(line) for line in read_text(Path(text), _MAX_BYTES).splitlines()]
    lines = [line for line in lines if line]
    if not lines:
        raise RennError(f"{text!r} contains no class names.")
    matches = [_NUMBERED_LINE.fullmatch(line) for line in lines]
    indexed_names = [(int(match[1]), match[2]) for match in matches if match]
    if len(indexed_names) == len(lines):
        return _sort_by_index(text, indexed_names, lines)
    # A few names may start with a number, such as "7 Up". If most do, starting at 0 or 1, the list is
    # malformed.
    most_are_numbered = 2 * len(indexed_names) > len(lines)
    if most_are_numbered and min(index for index, _ in indexed_names) <= 1:
        unnumbered_line = lines[matches.index(None)]
        raise RennError(
            f"Most lines of {text!r} start with a number, but {unnumbered_line!r} does not. Fix that line."
        )
    return lines


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file()
    except OSError:  # a long list of names exceeds the maximum path length
        return False


def _sort_by_index(filename: str, indexed_names: list[tuple[int, str]], lines: list[str]) -> list[str]:
    indices = sorted(index for index, _ in indexed_names)
    if indices == list(range(len(indices))):
        return [name for _, name in sorted(indexed_names)]
    if indices[0] > 1:  # such as "20 km/h" and "30 km/h"
        return lines
    raise RennError(
        f"The lines of {filename!r} start with numbers from {indices[0]} to {indices[-1]}, which do not "
        f"index its {len(lines)} classes from 0. Number them 0 to {len(lines) - 1}, in output order. If the "
        "numbers are part of the names, prefix the lines with 0, 1, 2."
    )
