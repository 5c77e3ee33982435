"""Load a trained preset or a saved Keras model. No code from the file is executed."""

import json
import os
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import keras

from renn_tf._utils.files import verify_zip
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.models import SplitModel
from renn_tf.zoo import keras2
from renn_tf.zoo.heads import replace_head
from renn_tf.zoo.limits import check_tensor_sizes, limit_weight_count

PRESET_DIRECTORY = Path(__file__).parent / "trained"
HUB_INSTALL_HINT = 'Install it with: pip install "renn-tf[hub]"'

# An archive may decompress to this many bytes, or to this multiple of its file size if that is larger. Keras
# itself writes without compression.
_MAX_UNCOMPRESSED_BYTES = 2**26
_MAX_COMPRESSION_RATIO = 20
_RESAVE_REMEDY = "Load it with tf_keras, save it with model.save('model.h5'), and pass that file."


def presets() -> dict[str, dict[str, Any]]:
    """Return the card of each trained preset, by name.

    Example:
        >>> zoo.presets()["lenet_fashion_mnist"]["method"]
        'renn'
    """
    return {
        path.stem: json.loads(path.read_text("utf-8")) for path in sorted(PRESET_DIRECTORY.glob("*.json"))
    }


def load(
    name: str | os.PathLike[str], class_names: Sequence[str] | None = None, multi_label: bool = False
) -> SplitModel:
    """Return a preset by name, or the model in a `.keras` file, uncompiled. No code from the file is run.

    Args:
        name: A preset's name, or a path.
        class_names: New class names. The model then gets a new output layer and keeps its other weights, so
            it needs training. This applies to presets, and to other models from `zoo.build`.
        multi_label: With `class_names`, whether each name is an independent binary label.

    Example:
        >>> zoo.load("lenet_fashion_mnist").class_names[:2]
        ['T-shirt/top', 'Trouser']
        >>> zoo.load("lenet_fashion_mnist", class_names=["hat", "scarf", "glove"]).needs_training
        True
    """
    cards = presets()
    path = PRESET_DIRECTORY / f"{name}.keras" if str(name) in cards else Path(name)
    if not (path.exists() or path.suffix or len(path.parts) > 1):
        raise make_unknown_name_error("preset", str(name), cards)
    model = load_model_file(path)
    if not isinstance(model, SplitModel):
        raise RennError(f"{str(path)!r} contains an unsplit Keras model. Split it with `renn convert` first.")
    if class_names is None:
        if multi_label:
            raise RennError("`multi_label` applies only to new classes, so it requires `class_names`.")
        return model
    if list(class_names) == model.class_names and multi_label == model.multi_label:
        return model
    return replace_head(model, class_names, multi_label)


@dataclass(frozen=True, kw_only=True)
class _FileInfo:
    """A model file's metadata. `size` is its uncompressed size in bytes, and `loss` is a JSON config."""

    suffix: str
    size: int
    keras_version: str
    loss: str

    @property
    def is_keras_2(self) -> bool:
        return self.keras_version.startswith("2.")


def load_model_file(path: Path) -> keras.Model:
    """Return the model in a `.keras` or HDF5 file, uncompiled, regardless of the file's extension.

    The file must be large enough for the weights that it declares, and must match its checksums.
    """
    _check_model_path(path)
    remedy = ""
    try:
        file_info = _inspect_file(path)
        if file_info.is_keras_2 and file_info.suffix == ".keras":
            remedy = f" It is a Keras {file_info.keras_version} model. {_RESAVE_REMEDY}"
        with limit_weight_count(file_info.size, "The file is too small to contain them."):
            model = _deserialize_model(path, file_info)
        check_tensor_sizes(model)
    except Exception as error:  # a corrupt archive can fail anywhere in Keras, zipfile or h5py
        raise RennError(f"Cannot open {str(path)!r}: {_describe_root_cause(error)}{remedy}") from error
    model.saved_loss = file_info.loss  # lets `convert` distinguish logits from a regression
    return model


def verify_model_archive(archive: zipfile.ZipFile) -> None:
    """Raise `RennError` unless a `.keras` archive matches its checksums, which Keras does not verify."""
    try:
        verify_zip(archive)
    except zipfile.BadZipFile as error:
        raise RennError(f"The file is corrupt: {error}. Copy or download it again.") from None


def _check_model_path(path: Path) -> None:
    quoted_path = repr(str(path))
    if not path.exists():
        raise RennError(f"There is no model file {quoted_path}.")
    if (path / "saved_model.pb").is_file():
        if (path / "keras_metadata.pb").is_file():
            remedy = _RESAVE_REMEDY
        else:
            remedy = "Pass the .keras file that it was exported from."
        raise RennError(
            f"{quoted_path} is a TensorFlow SavedModel, which Keras 3 cannot open as layers. {remedy}"
        )


def _deserialize_model(path: Path, file_info: _FileInfo) -> keras.Model:
    if file_info.is_keras_2 and file_info.suffix == ".h5":
        return keras2.read_h5(path)
    if path.suffix == file_info.suffix:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    with tempfile.TemporaryDirectory() as directory:  # Keras infers the format from the extension
        link = Path(directory, f"model{file_info.suffix}")
        link.symlink_to(path.resolve())
        return keras.saving.load_model(link, compile=False, safe_mode=True)


def _inspect_file(path: Path) -> _FileInfo:
    if h5py.is_hdf5(path):
        return _inspect_hdf5(path)
    if zipfile.is_zipfile(path):
        return _inspect_archive(path)
    raise RennError("It is not a valid .keras or .h5 file. Pass a saved Keras model.")


def _inspect_hdf5(path: Path) -> _FileInfo:
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise RennError("It contains weights and no layers. Load them into their model, and save that.")
        training_config = json.loads(file.attrs.get("training_config", "{}"))
        version = file.attrs.get("keras_version", "")
    return _FileInfo(
        suffix=".h5",
        size=path.stat().st_size,
        keras_version=version.decode() if isinstance(version, bytes) else str(version),
        loss=json.dumps(training_config.get("loss")),
    )


def _inspect_archive(path: Path) -> _FileInfo:
    with zipfile.ZipFile(path) as archive:
        uncompressed_size = sum(member.file_size for member in archive.infolist())
        max_size = max(_MAX_UNCOMPRESSED_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size)
        if uncompressed_size > max_size:
            raise RennError(
                f"It decompresses to {uncompressed_size:,} bytes. The limit for its size is {max_size:,}."
            )
        if not {"config.json", "metadata.json"} <= set(archive.namelist()):
            raise RennError("It is a zip archive with no Keras model in it.")
        verify_model_archive(archive)
        metadata = json.loads(archive.read("metadata.json"))
        config = archive.read("config.json")
    if b'"module": "keras_hub.' in config and find_spec("keras_hub") is None:
        raise RennError(f"It contains layers of keras-hub, which is not installed. {HUB_INSTALL_HINT}")
    training_config = json.loads(config).get("compile_config") or {}
    return _FileInfo(
        suffix=".keras",
        size=uncompressed_size,
        keras_version=str(metadata.get("keras_version", "")),
        loss=json.dumps(training_config.get("loss")),
    )


def _describe_root_cause(error: BaseException) -> str:
    """Return the first line of the innermost error, which Keras wraps in others."""
    while error.__context__ is not None and not isinstance(error, RennError):
        error = error.__context__
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0][:300].rstrip(".") + "."
