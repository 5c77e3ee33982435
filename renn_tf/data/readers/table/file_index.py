"""Resolve a table cell to the image file that it references."""

import os
import re
import urllib.parse
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from renn_tf.data import csv_parsing
from renn_tf.data.examples import TEST, TRAIN
from renn_tf.data.readers.directory_tree import Directory, decode_filename, has_image_suffix, is_image_file
from renn_tf.data.readers.split_names import parse_split_name

# Label Studio prefixes the name of each uploaded file with eight hexadecimal digits.
_UPLOAD_PREFIX = re.compile(r"(/upload/(?:[0-9]+/)?)[0-9a-f]{8}-")


class _IndexEntry(NamedTuple):
    directories: list[str]  # the ancestors' names, normalized by `to_key`
    path: str


class FileIndex:
    """An index of the images under a directory. A cell can never resolve to a file outside it.

    A cell is a filename, with or without its extension and parent directories, or a longer path or URL that
    ends with the image's relative path.
    """

    def __init__(self, root: Directory) -> None:
        self.root = root
        self.paths = [path for path in root.walk() if is_image_file(path)]
        self._entries_by_name: dict[str, list[_IndexEntry]] = defaultdict(list)
        self._test_paths: set[str] = set()
        for path in self.paths:
            *directories, name = map(decode_filename, Path(path).relative_to(root.path).parts)
            entry = _IndexEntry([csv_parsing.to_key(directory) for directory in directories], path)
            for key in {csv_parsing.to_key(name), csv_parsing.to_key(os.path.splitext(name)[0])}:
                self._entries_by_name[key].append(entry)
            if TEST in map(parse_split_name, entry.directories):
                self._test_paths.add(path)
        self._test_reuses_names = any(map(self._has_test_and_other_paths, self._entries_by_name.values()))

    def find(self, cell: str, table_path: Path, split_id: int = TRAIN) -> list[str]:
        """Return the paths that best match `cell`.

        Among files with the same name, those in the row's split `split_id` are preferred.
        """
        matches = self._find_path(cell, table_path, split_id)
        if matches or "/" not in cell:
            return matches
        # An annotation tool records the URL at which it served the image.
        path = _extract_url_path(cell)
        matches = self._find_path(path, table_path, split_id)
        if matches or "/upload/" not in path:
            return matches
        uploaded_name = path.rpartition("/")[2]
        original_name = _UPLOAD_PREFIX.sub(r"\1", path).rpartition("/")[2]
        matches = self._find_path(uploaded_name, table_path, split_id)
        return matches or self._find_path(original_name, table_path, split_id)

    def is_from_other_split(self, cell: str, path: str, split_id: int) -> bool:
        """Return True if `path` only shares its name with the target, as `test/7.png` with `train/7.png`."""
        is_bare_name = "/" not in cell.replace("\\", "/").removeprefix("./")
        is_in_another_split = (path in self._test_paths) != (split_id == TEST)
        return is_bare_name and self._test_reuses_names and is_in_another_split

    def is_image_reference(self, cell: str, table_path: Path) -> bool:
        """Return True if `cell` references an image, even a missing one."""
        return has_image_suffix(cell) or bool(self.find(cell, table_path))

    def _has_test_and_other_paths(self, entries: list[_IndexEntry]) -> bool:
        return len({entry.path in self._test_paths for entry in entries}) > 1

    def _find_path(self, cell: str, table_path: Path, split_id: int) -> list[str]:
        *components, name = cell.replace("\\", "/").split("/")
        directory_keys = [
            csv_parsing.to_key(component) for component in components if component not in ("", ".")
        ]
        matches = [
            entry
            for entry in self._entries_by_name.get(csv_parsing.to_key(name), ())
            if _has_same_suffix(entry.directories, directory_keys)
        ]
        if len(matches) > 1:
            relative_directory = os.path.normpath(table_path.parent.joinpath(*components))
            preferences = (
                lambda entry: os.path.dirname(os.path.normpath(entry.path)) == relative_directory,
                lambda entry: len(entry.directories) >= len(directory_keys),
                lambda entry: split_id in map(parse_split_name, entry.directories),
                lambda entry: name in (Path(entry.path).name, Path(entry.path).stem),
            )
            for is_preferred in preferences:
                preferred = [entry for entry in matches if is_preferred(entry)]
                if preferred:
                    matches = preferred
        return [entry.path for entry in matches]


def _has_same_suffix(first: list[str], second: list[str]) -> bool:
    return all(a == b for a, b in zip(reversed(first), reversed(second), strict=False))


def _extract_url_path(url: str) -> str:
    """Return the file path in a URL such as `https://host/a%20b.jpg?x=1` or `/files/?d=a/b.jpg`."""
    path, _, query = url.partition("?")
    local_file = urllib.parse.parse_qs(query).get("d")
    return local_file[0] if local_file else urllib.parse.unquote(path)
