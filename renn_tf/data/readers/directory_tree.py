"""A cached listing of a data directory, without hidden files, system files, backups and renn-tf's output."""

import functools
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from renn_tf.data.examples import get_natural_sort_key
from renn_tf.errors import RennError
from renn_tf.images import read_image_shape

# Entries that archivers, Synology, Windows and file systems create, apart from dotfiles.
_SYSTEM_ENTRIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
# Each of these files identifies the output directory of a training run, an audit or an export.
_OUTPUT_MARKER_FILES = (
    "checkpoint.npz",
    "model.keras",
    "audit.json",
    "device/encoder.tflite",
    "device/model.tflite",
)
_IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".heic",
    ".heif",
    ".avif",
    ".webp",
    ".tif",
    ".tiff",
    ".pgm",
    ".ppm",
    ".pbm",
    ".pnm",
    ".bmp",
    ".gif",
    ".jp2",
)
# Matches `a.jpg.bak`, `3.pgm.bad`, `a.jpg~`, `a.jpg_original` and `a.bak`, but not a download's `a.jpg?w=64`.
_BACKUP_NAME = re.compile(
    rf".*(({'|'.join(map(re.escape, _IMAGE_SUFFIXES))})[^a-z0-9?].*"
    r"|\.(bak|backup|bad|old|orig|tmp|temp|part|partial|crdownload|deleted|disabled)[0-9]*|~)",
    re.IGNORECASE,
)

log = logging.getLogger(__name__)


def has_image_suffix(name: str) -> bool:
    """Return True if `name` has the extension of an image format."""
    return name.lower().endswith(_IMAGE_SUFFIXES)


def is_image_file(path: str) -> bool:
    """Return True if the file's extension, or else its header, identifies it as an image."""
    try:
        return has_image_suffix(path) or bool(read_image_shape(path))
    except RennError:
        return False


def _is_backup_image(path: Path) -> bool:
    """Return True for an image whose name marks it as a backup, as disabled or as partly downloaded."""
    has_backup_name = not has_image_suffix(path.name) and _BACKUP_NAME.fullmatch(path.name)
    return bool(has_backup_name) and path.is_file() and is_image_file(str(path))


def list_image_files(directory: Path) -> list[str]:
    """Return the image files under `directory`, recursively, in natural order and without hidden files."""
    return [path for path in Directory(directory).walk() if is_image_file(path)]


def decode_filename(name: str) -> str:
    """Return `name` as valid Unicode in NFC form. macOS stores filenames in decomposed form."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))


class Directory:
    """A directory whose entries are listed lazily, in natural order.

    `skipped` is shared by the entire tree, and collects the hidden entries visited so far. `backups` likewise
    collects files such as `a.jpg.bak`, unless `keeps_backups` lists them as regular files.
    """

    def __init__(self, path: Path, parent: Directory | None = None, *, keeps_backups: bool = False) -> None:
        self.path = path
        self.name = decode_filename(path.name)
        self.skipped: list[str] = parent.skipped if parent else []
        self.backups: list[str] = parent.backups if parent else []
        self._keeps_backups: bool = parent._keeps_backups if parent else keeps_backups
        self._resolved_path = path.resolve()
        self._ancestor_paths: set[Path] = {self._resolved_path}
        if parent:
            self._ancestor_paths |= parent._ancestor_paths
        self._contains_output = False

    def __repr__(self) -> str:
        return repr(str(self.path))

    @functools.cached_property
    def entries(self) -> list[Directory | str]:
        """The subdirectories and file paths. A link to an ancestor is skipped, since it forms a cycle."""
        entries: list[Directory | str] = []
        for entry in sorted(
            os.scandir(self.path), key=lambda entry: get_natural_sort_key(decode_filename(entry.name))
        ):
            path = Path(entry.path)
            is_broken_link = not path.exists()
            if entry.name.startswith(".") or entry.name in _SYSTEM_ENTRIES:
                self.skipped.append(entry.path)
            elif not self._keeps_backups and _is_backup_image(path):
                self.backups.append(entry.path)
            elif path.is_file() or (is_broken_link and has_image_suffix(entry.name)):
                entries.append(entry.path)
            elif not path.is_dir() or path.resolve() in self._ancestor_paths:
                self.skipped.append(entry.path)
            elif any(os.path.isfile(path / marker_file) for marker_file in _OUTPUT_MARKER_FILES):
                log.info("Skipped %r, which contains a run, an audit or a bundle.", entry.path)
                self._contains_output = True
            else:
                entries.append(Directory(path, self))
        return entries

    @property
    def files(self) -> list[str]:
        """The paths of the files directly in this directory."""
        return [entry for entry in self.entries if isinstance(entry, str)]

    @property
    def subdirectories(self) -> list[Directory]:
        """The immediate subdirectories."""
        return [entry for entry in self.entries if isinstance(entry, Directory)]

    @property
    def is_output_directory(self) -> bool:
        """True if a training run has started in this directory, or it contains an output directory."""
        return any(Path(path).name == "settings.json" for path in self.walk()) or self._contains_output

    @functools.cached_property
    def has_images(self) -> bool:
        """True if the directory contains an image at any depth."""
        return any(map(is_image_file, self.walk()))

    @functools.cached_property
    def image_subdirectories(self) -> list[Directory]:
        """The immediate subdirectories that contain an image at any depth."""
        return [directory for directory in self.subdirectories if directory.has_images]

    def walk(self, visited: set[Path] | None = None) -> Iterator[str]:
        """Yield the file paths recursively. A directory that several links point to is visited once."""
        visited = set() if visited is None else visited
        for entry in self.entries:
            if isinstance(entry, str):
                yield entry
            elif entry._resolved_path not in visited:
                visited.add(entry._resolved_path)
                yield from entry.walk(visited)
