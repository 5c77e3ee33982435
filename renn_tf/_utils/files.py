"""Write files atomically and under a lock, and verify the checksums of stored archives."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from renn_tf.errors import RennError

LOCK_FILE = ".renn.lock"


@contextmanager
def lock_directory(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Hold an exclusive write lock on `directory` during the block, or raise `RennError` immediately.

    The operating system holds the lock, so a stale lock file from a killed process blocks nothing. The lock
    is not reentrant. A missing directory is created, and is removed again if it stays empty.
    """
    path = Path(directory)
    new_directories = [ancestor for ancestor in (path, *path.parents) if not ancestor.exists()]
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise RennError(
            f"{str(path)!r} is in use: another command is writing to it. Wait for that command to finish, "
            "or choose another directory."
        ) from None
    try:
        yield
    finally:
        # Delete the file before releasing it. filelock never grants a lock on a file that has been
        # deleted, so two writers cannot both hold this name. On Windows, `release` deletes the file.
        with suppress(OSError):
            (path / LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):  # stops at the first directory that is not empty
            for new_directory in new_directories:
                new_directory.rmdir()


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same extension, and rename it to `path` if the block succeeds."""
    target_path = Path(path)
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target_path.with_name(f".partial-{os.getpid()}-{target_path.name}")
    try:
        yield temporary_path
        os.replace(temporary_path, target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 text atomically."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: str | os.PathLike[str], value: object) -> None:
    """Write `value` as strict JSON, atomically."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def verify_zip(archive: zipfile.ZipFile) -> None:
    """Raise `zipfile.BadZipFile` unless every member of `archive` matches its CRC-32.

    `zipfile` compares a checksum only after a sequential read of the whole member. HDF5 seeks, and NumPy
    stops at the length that an array's header declares, so neither is certain to trigger that comparison.
    """
    try:
        corrupt_member = archive.testzip()
    except Exception as error:  # each decompressor has its own error type, and a bad offset is an OSError
        raise zipfile.BadZipFile(f"a member cannot be decompressed: {error}") from None
    if corrupt_member is not None:
        raise zipfile.BadZipFile(f"the member {corrupt_member!r} fails its CRC-32 checksum")
