"""The models and versions under a bundle's `server/`, with the request checks that REST and gRPC share."""

import gc
import logging
import math
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from renn_tf.client import wire
from renn_tf.client.local_processor import Servable
from renn_tf.client.manifest import Manifest
from renn_tf.errors import RennError

log = logging.getLogger(__name__)

_MAX_MESSAGE_LENGTH = 500

_POLL_SECONDS = 1  # as in TF Serving


class RequestError(Exception):
    """A rejected request. `code` is the name of its gRPC status."""

    def __init__(self, message: str, code: str = "INVALID_ARGUMENT") -> None:
        super().__init__(message[:_MAX_MESSAGE_LENGTH])
        self.code = code


class SignatureRunner:
    """One signature of one model, with one input and one output.

    Attributes:
        seconds_per_row: The per-row latency of the last run, or infinity before the first.
    """

    def __init__(self, servable: Servable, signature: str, max_rows: int) -> None:
        definition = servable.signatures[signature]
        (self.input,) = definition.inputs
        (self.output,) = definition.outputs
        self.signature = signature
        self.takes_bytes = wire.is_bytes_signature(signature)
        self.row_shape = tuple(dim.size for dim in definition.inputs[self.input].tensor_shape.dim[1:])
        self.seconds_per_row = math.inf
        self._servable = servable
        self._max_rows = max_rows

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `RequestError` unless the signature accepts `shape`. Call it before converting the input."""
        if not shape or shape[1:] != self.row_shape or shape[0] < 0:
            expected = [-1, *self.row_shape]
            raise RequestError(
                f"Input {self.input!r} must have shape {expected}. Received: shape={list(shape)}"
            )
        if shape[0] > self._max_rows:
            raise RequestError(f"A request holds at most {self._max_rows} rows. Received: rows={shape[0]}")

    def run(self, values: list[bytes] | np.ndarray) -> np.ndarray:
        """Map byte strings to an array of byte strings, or a float32 array to another."""
        start_time = time.perf_counter()
        try:
            result = self._servable.run(self.signature, values)
        except RennError as error:
            raise RequestError(str(error), "INTERNAL") from error
        self.seconds_per_row = (time.perf_counter() - start_time) / max(len(values), 1)
        return result


class Version:
    """One version of one model, loaded and warmed up."""

    def __init__(self, directory: Path, max_rows: int) -> None:
        self.number = int(directory.name)
        self.directory = directory
        self.servable = Servable(directory)
        self._signatures = {
            name: SignatureRunner(self.servable, name, max_rows) for name in self.servable.signatures
        }
        self.max_rows = max_rows
        self.row_shapes = [runner.row_shape for runner in self._signatures.values()]
        self.max_body_size = max(wire.get_max_body_size(math.prod(shape)) for shape in self.row_shapes)
        for name, runner in self._signatures.items():
            if runner.takes_bytes:
                self.servable.run(name, [b""])  # a signature's first run also optimizes its graph

    def get_signature(self, signature: str) -> SignatureRunner:
        """Return the signature named `signature`, or the default one for an empty name."""
        name = signature or "serving_default"
        if name not in self._signatures:
            message = f'Serving signature name: "{signature}" not found in signature def'
            raise RequestError(message, "FAILED_PRECONDITION")
        return self._signatures[name]


class VersionKey(NamedTuple):
    """A model's name, and the number of one of its versions."""

    model: str
    number: int


class _FileState(NamedTuple):
    """The size and ctime of a file, which detect a change."""

    size: int
    ctime_ns: int


@dataclass(frozen=True)
class _LoadAttempt:
    """A version, or None if it failed to load, and the state of its file at that time."""

    file_state: _FileState | None
    version: Version | None


def find_versions(server_directory: Path) -> dict[VersionKey, Path]:
    """Return each version's directory. As in TF Serving, a name that is not an integer is ignored."""
    return {
        VersionKey(directory.parent.name, int(directory.name)): directory
        for directory in server_directory.glob("*/*/")
        if wire.NAME.fullmatch(directory.parent.name) and re.fullmatch("[0-9]{1,18}", directory.name)
    }


class ModelRepository:
    """Keeps every version loaded, and tracks versions that are added, deleted or still being copied."""

    def __init__(self, manifest: Manifest, max_rows: int = wire.MAX_ROWS) -> None:
        self._server_directory = manifest.root / "server"
        self.max_rows = max_rows
        self._lock = threading.Lock()
        # A version that fails to load is an error at startup. Later it is only skipped.
        self._attempts = {
            name: _LoadAttempt(_read_file_state(directory), Version(directory, max_rows))
            for name, directory in find_versions(self._server_directory).items()
        }
        self.find_version(manifest.name, manifest.version).servable.check_shapes(manifest)

    @property
    def max_body_size(self) -> int:
        """The maximum request size in bytes, which is that of the largest version."""
        max_sizes = [attempt.version.max_body_size for attempt in self._attempts.values() if attempt.version]
        return max(max_sizes, default=wire.get_max_body_size(0))

    def check_size(self, size: int) -> None:
        """Raise `RequestError` if `size` exceeds the maximum, after loading any new, larger version."""
        if size > self.max_body_size:
            self.refresh()
        max_size = self.max_body_size
        if size > max_size:
            raise RequestError(
                f"The request is larger than the limit of {max_size} bytes.", "RESOURCE_EXHAUSTED"
            )

    def get_loaded_version(self, model: str, number: int) -> Version | None:
        """Return the version if it is loaded and still on disk, or else None. This never blocks."""
        attempt = self._attempts.get(VersionKey(model, number))
        if attempt is None or attempt.version is None or not attempt.version.directory.is_dir():
            return None
        return attempt.version

    def find_version(self, model: str, number: int | None, label: str | None = None) -> Version:
        """Return the requested version, or the newest if `number` is None."""
        if label:
            raise RequestError(f"Unrecognized servable version label: {label}")
        if number is not None:
            version = self.get_loaded_version(model, number)
            if version is not None:
                return version
        for candidate in self.get_availability(model):
            if number is None or candidate == number:
                version = self.get_loaded_version(model, candidate)
                if version is not None:
                    return version
        description = f"Latest({model})" if number is None else f"Specific({model}, {number})"
        raise RequestError(f"Servable not found for request: {description}", "NOT_FOUND")

    def get_availability(self, model: str) -> dict[int, bool]:
        """Return whether each version of a model has loaded, newest first."""
        self.refresh()
        attempts = self._attempts
        names = sorted((name for name in attempts if name.model == model), reverse=True)
        return {name.number: attempts[name].version is not None for name in names}

    def refresh(self) -> None:
        """Load the versions that are new or changed since the last attempt, and free the deleted ones."""
        with self._lock:
            directories = find_versions(self._server_directory)
            attempts = {name: self._try_load(name, directory) for name, directory in directories.items()}
            has_retired_version = any(
                previous.version and attempts.get(name) is not previous
                for name, previous in self._attempts.items()
            )
            self._attempts = attempts
        if has_retired_version:
            gc.collect()  # a graph has reference cycles, and holds the weights

    @contextmanager
    def poll_in_background(self) -> Iterator[None]:
        """Call `refresh` every second within the block, so that versions load even without requests."""
        stopped = threading.Event()

        def poll() -> None:
            while not stopped.wait(_POLL_SECONDS):
                with suppress(OSError):  # the directory changed while it was being listed
                    self.refresh()

        thread = threading.Thread(target=poll, name="renn-serve-versions", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def _try_load(self, name: VersionKey, directory: Path) -> _LoadAttempt:
        file_state = _read_file_state(directory)
        previous = self._attempts.get(name)
        if previous and previous.file_state == file_state:
            return previous
        try:
            return _LoadAttempt(file_state, Version(directory, self.max_rows))
        except (RennError, OSError) as error:
            log.warning("Not serving version %d of %s until it changes. %s", name.number, name.model, error)
            return _LoadAttempt(file_state, None)


def _read_file_state(directory: Path) -> _FileState | None:
    try:
        status = (directory / "saved_model.pb").stat()
    except OSError:
        return None
    return _FileState(status.st_size, status.st_ctime_ns)
