"""A run's directory: its settings, checkpoint, history, model and training curves."""

import importlib
import json
import logging
import math
import os
import platform
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import keras
import msgspec
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from renn_tf._utils.files import lock_directory, replace_atomically, write_json
from renn_tf.errors import RennError
from renn_tf.migrations.models import get_provenance
from renn_tf.models.provenance import CompressionRecord
from renn_tf.training import distributed
from renn_tf.training.checkpoint import Checkpoint
from renn_tf.training.distributed import Strategy
from renn_tf.training.settings import Settings
from renn_tf.version import __version__

_OVERWRITE_HINT = "Choose another `out`, or pass `overwrite=True`."
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile)
_MAX_PANEL_COLUMNS = 3
_PANEL_SIZE_INCHES = (4, 3)

log = logging.getLogger(__name__)


class RunDirectory:
    """Reads and writes a run directory for all workers. Only the chief accesses the disk."""

    def __init__(self, path: str | os.PathLike[str], strategy: Strategy | None) -> None:
        self.path = Path(path)
        self.model_path = self.path / "model.keras"
        self._backup_model_path = self.path / "model.before-overwrite.keras"
        self._checkpoint_path = self.path / "checkpoint.npz"
        self._settings_path = self.path / "settings.json"
        self._strategy = strategy
        self._is_chief = distributed.is_chief(strategy)

    def read_legacy_settings(self) -> Settings | None:
        """Return the stored settings if release 0.1 started the run, and otherwise None."""
        settings = self.read_settings()
        return settings if settings and settings.earlier_release else None

    def read_settings(self) -> Settings | None:
        """Return the stored settings if the run has a checkpoint, and otherwise None."""
        file_bytes = b""
        if self._is_chief and self._checkpoint_path.is_file() and self._settings_path.is_file():
            file_bytes = self._settings_path.read_bytes()
        try:
            return Settings.from_json(json.loads(distributed.broadcast_bytes(self._strategy, file_bytes)))
        except (*_READ_ERRORS, msgspec.ValidationError):  # `open` reports the cause
            return None

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory against other processes."""
        with lock_directory(self.path) if self._is_chief else nullcontext():
            yield

    def open(
        self, settings: Settings, compression: CompressionRecord | None, overwrite: bool
    ) -> Checkpoint | None:
        """Return the checkpoint that matches `settings`, or None for a new run.

        Another run's files are replaced only with `overwrite`, and files that no run wrote are never
        replaced. `compression` is what this run will apply at its end.
        """
        self._raise_on_all_workers(self._describe_foreign_file() if self._is_chief else None)
        if not overwrite:
            self._raise_on_all_workers(
                self._describe_lost_compression(compression) if self._is_chief else None
            )
        try:
            return self._read_matching_checkpoint(settings)
        except RennError:
            if not overwrite:
                raise
        if self._is_chief:
            self._checkpoint_path.unlink(missing_ok=True)
        return None

    def start(self, settings: Settings) -> None:
        """Write the settings, and remove the partial files of a killed run.

        Another run's model is renamed until `finish`, so that it is not mistaken for this run's.
        """
        if not self._is_chief:
            return
        is_new_run = not self._checkpoint_path.exists()
        if is_new_run and self.model_path.exists():
            self.model_path.replace(self._backup_model_path)
            log.info("The existing model is kept as %r until this run ends.", str(self._backup_model_path))
        for partial_file in self.path.glob(".partial-*"):
            if partial_file.is_file():
                partial_file.unlink()
        write_json(self._settings_path, {**settings.to_json(), "versions": _get_versions()})

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write the checkpoint and its history."""
        if self._is_chief:
            checkpoint.write(self._checkpoint_path)
            write_json(self.path / "history.json", checkpoint.history)

    def finish(self, model: keras.Model, checkpoint: Checkpoint) -> None:
        """Write the model and the curves."""
        if self._is_chief:
            with replace_atomically(self.model_path) as temporary:
                model.save(temporary)
            self._backup_model_path.unlink(missing_ok=True)
            plot_curves(checkpoint.history, self.path / "curves.png")

    def _raise_on_all_workers(self, reason: str | None) -> None:
        """Raise the chief's `reason`, if it has one, on every worker."""
        message = distributed.broadcast_bytes(
            self._strategy, (reason or "").encode(errors="backslashreplace")
        )
        if message:
            raise RennError(message.decode())

    def _describe_foreign_file(self) -> str | None:
        """Return an error message if the run would replace a file that no run wrote."""
        try:
            if json.loads(self._settings_path.read_bytes())["versions"]["renn-tf"]:
                return None
        except _READ_ERRORS:
            pass
        paths = [self._settings_path]
        if not self._checkpoint_path.exists():
            paths += [self.path / "history.json", self.path / "curves.png"]
        for path in paths:
            if os.path.lexists(path):
                return (
                    f"{str(path)!r} is not from a training run, which would replace it. Choose another `out`."
                )
        return None

    def _describe_lost_compression(self, requested: CompressionRecord | None) -> str | None:
        """Return an error message if the stored model has compression that `requested` lacks."""
        try:
            with zipfile.ZipFile(self.model_path) as archive:
                applied = get_provenance(json.loads(archive.read("config.json"))["config"])["compression"]
            sparsity, quantize_aware = applied["sparsity"], applied["quantize_aware"]
        except _READ_ERRORS:
            return None
        requested = requested or CompressionRecord(sparsity=None, quantize_aware=False)
        lost_settings = []
        if sparsity and sparsity != requested["sparsity"]:
            lost_settings.append(f"`sparsity={sparsity}`")
        if quantize_aware and not requested["quantize_aware"]:
            lost_settings.append("`quantize_aware=True`")
        if not lost_settings:
            return None
        return (
            f"{str(self.model_path)!r} was made with {' '.join(lost_settings)}, and would be replaced. "
            f"{_OVERWRITE_HINT}"
        )

    def _read_matching_checkpoint(self, settings: Settings) -> Checkpoint | None:
        has_checkpoint = self._is_chief and self._checkpoint_path.is_file()
        file_bytes = distributed.broadcast_bytes(
            self._strategy, self._checkpoint_path.read_bytes() if has_checkpoint else b""
        )
        if not file_bytes:
            has_model = self._is_chief and self.model_path.exists()
            self._raise_on_all_workers(
                f"{str(self.model_path)!r} exists already. {_OVERWRITE_HINT}" if has_model else None
            )
            return None
        checkpoint = Checkpoint.parse(file_bytes, self._checkpoint_path)
        difference = checkpoint.settings.find_difference(settings, len(checkpoint.history))
        if difference:
            raise RennError(f"{str(self.path)!r} holds another run, with {difference}. {_OVERWRITE_HINT}")
        return checkpoint


def _get_versions() -> dict[str, str]:
    backend = keras.backend.backend()
    return {
        "renn-tf": __version__,
        "python": platform.python_version(),
        "keras": keras.__version__,
        backend: importlib.import_module(backend).__version__,
        "numpy": np.__version__,
    }


def plot_curves(history: list[dict[str, float]], path: Path) -> None:
    """Draw a panel for the loss, the accuracy and each of a method's own metrics."""
    names = [name for name in history[-1] if not name.startswith("val_") and name not in ("epoch", "seconds")]
    names.sort(key=lambda name: name not in ("loss", "accuracy"))  # these two come first
    columns = min(len(names), _MAX_PANEL_COLUMNS)
    rows = math.ceil(len(names) / columns)
    width, height = _PANEL_SIZE_INCHES
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    for panel_number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, panel_number)
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            epochs = [row["epoch"] for row in history if key in row]
            values = [row[key] for row in history if key in row]
            if values:
                axes.plot(epochs, values, marker=".", label=label)
        axes.set(title=name.replace("_", " "), xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    with replace_atomically(path) as temporary:
        figure.savefig(temporary, dpi=100)
