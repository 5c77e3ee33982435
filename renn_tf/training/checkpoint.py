"""The complete state of a run after an epoch, in one file that is replaced atomically.

Keras's `BackupAndRestore` stores the weights and the epoch in two files, omits the state of random number
generators, and cannot tell whether a backup belongs to this run.
"""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import keras
import msgspec
import numpy as np

from renn_tf._utils.files import replace_atomically, verify_zip
from renn_tf.errors import RennError
from renn_tf.training.settings import Settings

type History = list[dict[str, float]]


@dataclass(frozen=True)
class Checkpoint:
    """A run's settings, one history row per finished epoch, and the values of `get_state_variables`."""

    settings: Settings
    history: History
    values: list[np.ndarray]

    @classmethod
    def capture(cls, model: keras.Model, settings: Settings, history: History) -> Self:
        """Copy the model's current state."""
        return cls(settings, history, [np.array(variable.numpy()) for variable in get_state_variables(model)])

    @classmethod
    def parse(cls, file_bytes: bytes, path: Path) -> Self:
        """Read the bytes of the file at `path`."""
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(file_bytes), allow_pickle=False) as archive:
                assert archive.zip is not None
                verify_zip(archive.zip)
                record = json.loads(archive["record"].tobytes())
                values = [archive[f"arr_{index}"] for index in range(len(archive.files) - 1)]
            return cls(Settings.from_json(record["settings"]), record["history"], values)
        except RennError:
            raise
        except zipfile.BadZipFile, KeyError, ValueError, EOFError, msgspec.ValidationError:
            raise RennError(f"{str(path)!r} is damaged. Pass `overwrite=True` to restart the run.") from None

    @property
    def is_finite(self) -> bool:
        """Whether no value is NaN or infinite."""
        return all(np.isfinite(value).all() for value in self.values)

    def write(self, path: Path) -> None:
        """Replace the file at `path`."""
        record = json.dumps({"settings": self.settings.to_json(), "history": self.history}).encode()
        with replace_atomically(path) as temporary:
            np.savez(temporary, *self.values, record=np.frombuffer(record, np.uint8))

    def restore(self, model: keras.Model) -> None:
        """Assign this state to a compiled model."""
        variables = get_state_variables(model)
        if [tuple(variable.shape) for variable in variables] != [value.shape for value in self.values]:
            raise RennError(
                "The run's checkpoint is for a model with other layers. Repeat the run's original options, "
                "or choose another `out`."
            )
        for variable, value in zip(variables, self.values, strict=True):
            variable.assign(value)


def get_state_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the weights, the seed states, and the variables of every optimizer, each once."""
    variables = list(model.variables)
    for optimizer in _get_optimizers(model):
        variables.extend(optimizer.variables)
    variables_by_id = {id(variable): variable for variable in variables}
    return list(variables_by_id.values())


def _get_optimizers(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    """Return every optimizer that the model holds: as an attribute, or in a list or a dict."""
    candidates: list[object] = []
    for _, attribute in sorted(vars(model).items()):
        if isinstance(attribute, dict):
            candidates.extend(attribute.values())
        elif isinstance(attribute, list):
            candidates.extend(attribute)
        else:
            candidates.append(attribute)
    return [item for item in candidates if isinstance(item, keras.optimizers.Optimizer)]
