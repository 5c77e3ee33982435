"""Resolve a model source for training: an architecture, a pretrained network or a split model."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from renn_tf import methods, zoo
from renn_tf._utils.hashing import compute_weights_checksum
from renn_tf._utils.source_detection import PRETRAINED_SOURCE_TYPES, is_split_source
from renn_tf.conversion.keras_hub import get_image_fit
from renn_tf.conversion.source import SourceModel
from renn_tf.data import Data
from renn_tf.data.class_mapping import get_data_provenance
from renn_tf.data.provenance import DataProvenance
from renn_tf.data.split_restoration import apply_split_hashes, check_fine_tuning_data, restore_training_splits
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.facts import STRETCH, ImageFit
from renn_tf.models import SplitModel
from renn_tf.planning.plan import get_conversion_method
from renn_tf.training.settings import Settings
from renn_tf.zoo import backbones, heads, recipes, transfer
from renn_tf.zoo.backbones.applications import CONSTRUCTORS
from renn_tf.zoo.loading import load_model_file

_IMAGENET_SIZE = (224, 224)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    """The arguments that describe the model to train. An omitted argument is None.

    Attributes:
        options: The method's options, and an architecture's `width` and `cut`.
        image_size: (height, width[, channels]).
        weights: "imagenet", "none" or a file, for a `keras.applications` name.
        legacy_settings: The settings of the run in the output directory, if a previous release started it.
        is_resumed: True if the output directory has a checkpoint to resume from.
    """

    source: str
    method: str | None
    options: dict[str, Any]
    image_size: tuple[int, ...] | None
    encoder_until: str | None
    processor_until: str | None
    device_size: float | None
    pixel_range: tuple[float, float] | None
    weights: str | None
    unfreeze: bool
    teacher: Path | None
    legacy_settings: Settings | None
    is_resumed: bool = False

    def reject_arguments(self, source_description: str, *names: str) -> None:
        """Raise `RennError` if any argument in `names` is set, since it does not apply to this source."""
        for name in names:
            value = self.options.get(name, getattr(self, name, None))
            if value is not None and value is not False:
                raise RennError(f"`{name}` does not apply to {self.source!r}, which is {source_description}.")

    def get_matching_legacy_settings(self, method: str) -> Settings | None:
        """Return `legacy_settings` if they have this `method` and conflict with none of `options`."""
        if self.legacy_settings is None or self.legacy_settings.model.get("method") != method:
            return None
        stored_options = self.legacy_settings.options
        if any(stored_options.get(name, value) != value for name, value in self.options.items()):
            return None
        return self.legacy_settings


@dataclass(frozen=True)
class TrainingInputs:
    """The arguments of `training.train` that depend on both the source and the data."""

    build: Callable[[], SplitModel]
    data: Data
    teacher: keras.Model | None = None


class TrainingSource(ABC):
    """A resolved source. Its constructor validates everything that does not depend on the data.

    Attributes:
        architecture: With `method` and `learning_rate`, it selects the recipe.
        image_shape: With `image_fit` and `data_provenance`, it determines how the data is loaded.
        accepts_pixel_range: Whether `ModelRequest.pixel_range` applies to the source.
    """

    architecture: str
    method: str
    learning_rate: float | None = None
    image_shape: tuple[int, ...] | None
    image_fit: ImageFit = STRETCH
    data_provenance: DataProvenance = {}
    accepts_pixel_range = False

    @abstractmethod
    def prepare_training(self, data: Data) -> TrainingInputs:
        """Return the model builder, the data and the teacher for training on `data`."""


class ArchitectureSource(TrainingSource):
    """An untrained zoo architecture."""

    def __init__(self, request: ModelRequest, method: str) -> None:
        name = request.source
        request.reject_arguments(
            "an architecture with named cuts", "encoder_until", "processor_until", "device_size"
        )
        description = "an untrained architecture"
        if backbones.has_builtin_preprocessing(name):
            description += f" ({name.upper()} is the pretrained network)"
            log.warning("%r is %s.", name, description)
        request.reject_arguments(description, "unfreeze")
        if request.weights != "none":
            request.reject_arguments(description, "weights")

        self.architecture = name
        self.method = method
        self.image_shape = request.image_size
        self._options = recipes.model_options(name, method, **request.options)
        legacy_settings = request.get_matching_legacy_settings(method)
        if legacy_settings is not None and legacy_settings.model.get("architecture") == name:
            _log_legacy_resume()
            self._options = {**legacy_settings.options, **request.options}

    def prepare_training(self, data: Data) -> TrainingInputs:
        def build_model() -> SplitModel:
            return zoo.build(
                self.architecture,
                data.image_shape,
                data.num_classes,
                self.method,
                multi_label=data.multi_label,
                **self._options,
            )

        return TrainingInputs(build_model, data)


class PretrainedSource(TrainingSource):
    """An unsplit pretrained network, which gets a new output layer and is then split."""

    architecture = "transfer"

    def __init__(self, request: ModelRequest, network: keras.Model, method: str) -> None:
        request.reject_arguments("a pretrained network", "width", "cut")
        get_conversion_method(method).options(request.options)
        self.method = method
        self._network = network
        self._options = request.options
        self._cuts = (request.encoder_until, request.processor_until)
        self._device_size = request.device_size
        self._freeze = not request.unfreeze and request.weights != "none"
        if request.unfreeze and transfer.is_transformer(network):
            self.learning_rate = transfer.TRANSFORMER_LEARNING_RATE

        self.accepts_pixel_range = not backbones.has_builtin_preprocessing(request.source)
        self._preprocess = None
        if self.accepts_pixel_range:
            self._preprocess = make_rescaling_layer(request.source, request.pixel_range)
        input_size = resolve_input_size(request.source, network, request.image_size)
        image_shape = SourceModel(network, input_size, self._preprocess).graph.image_shape
        check_channel_count(request.image_size, image_shape)
        self.image_shape = image_shape
        self.image_fit = get_image_fit(network)

        legacy_settings = request.get_matching_legacy_settings(method)
        if legacy_settings is not None and legacy_settings.cuts is not None:
            _log_legacy_resume()
            encoder_until, processor_until = legacy_settings.cuts
            self.image_fit = STRETCH
            self._cuts = (request.encoder_until or encoder_until, request.processor_until or processor_until)
            self._options = {**legacy_settings.options, **request.options}

    def prepare_training(self, data: Data) -> TrainingInputs:
        transfer_setup = transfer.Transfer(
            self._network,
            data,
            self.method,
            *self._cuts,
            preprocess=self._preprocess,
            device_size=self._device_size,
            freeze=self._freeze,
            **self._options,
        )
        return TrainingInputs(transfer_setup.build, data, transfer_setup.teacher)


class SplitModelSource(TrainingSource):
    """A preset or a split model file. A zoo model gets a new output layer if the classes differ."""

    def __init__(self, request: ModelRequest, model: SplitModel) -> None:
        description = f"already a {model.method} model for {model.image_shape} images"
        request.reject_arguments(
            description, "encoder_until", "processor_until", "device_size", "weights", *request.options
        )
        if request.method != model.method:
            request.reject_arguments(description, "method")
        image_size = request.image_size
        if image_size is not None and image_size != model.image_shape[: len(image_size)]:
            request.reject_arguments(description, "image_size")

        self.architecture = model.provenance.architecture or "transfer"
        self.method = model.method
        self.image_shape = model.image_shape
        self.image_fit = model.image_fit
        self.data_provenance = get_data_provenance(model)
        self._request = request
        self._model = model

    def prepare_training(self, data: Data) -> TrainingInputs:
        is_new_task = heads.can_replace_head(self._model) and heads.needs_new_head(self._model, data)
        if is_new_task:
            log.info("The model gets a new output layer for these classes, and keeps its other weights.")
            data = apply_split_hashes(data, self.data_provenance)
            if not self._request.is_resumed:
                check_fine_tuning_data(data, self.data_provenance, self._model.class_names)
        else:
            data = restore_training_splits(data, self.data_provenance, uses_test_split=False)

        def build_model() -> SplitModel:
            if is_new_task:
                model = heads.replace_head(self._model, data.class_names, data.multi_label)
            else:
                model = zoo.load(self._request.source)
            model.update_provenance(source={"weights": compute_weights_checksum(self._model.weights)})
            model.update_provenance(compression=None)  # training makes pruned weights nonzero again
            if self._request.unfreeze:
                transfer.unfreeze(model)
            elif model.processor is not None:
                transfer.unfreeze(model.processor)
            transfer.cap_batch_norm_momentum(model)
            return model

        return TrainingInputs(build_model, data)


def resolve_training_source(request: ModelRequest) -> TrainingSource:
    """Detect the type of `request.source`, and load it."""
    source, method = request.source, request.method
    if method is None or is_split_source(source):
        return SplitModelSource(request, zoo.load(source))
    architectures = methods.get(method).networks or zoo.ARCHITECTURES
    if source in architectures:
        return ArchitectureSource(request, method)
    if not backbones.is_source(source):
        raise make_unknown_source_error(source, architectures)
    get_conversion_method(method)  # validate before any download
    network = load_network(source, request.image_size, request.weights, top=False)
    return PretrainedSource(request, network, method)


def load_teacher(request: ModelRequest, source: TrainingSource) -> keras.Model | None:
    """Load `request.teacher` as a model of pixels in 0..255.

    Raises:
        RennError: If `request.pixel_range` applies neither to the teacher nor to `source`.
    """
    teacher = None if request.teacher is None else load_model_file(request.teacher)
    if request.pixel_range is None:
        return teacher
    if teacher is not None and not isinstance(teacher, SplitModel):
        rescaling = make_rescaling_layer(str(request.teacher), request.pixel_range)
        return keras.Sequential([rescaling, teacher])
    if not source.accepts_pixel_range:
        request.reject_arguments("built for pixels in 0..255", "pixel_range")
    return teacher


def load_network(
    source: str,
    image_size: tuple[int, ...] | None,
    weights: str | None = None,
    top: bool = True,
    multi_label: bool | None = None,
    output_kind: str | None = None,
) -> keras.Model:
    """Load a pretrained network. `weights` is as in `ModelRequest`, and `top` keeps the classifier head."""
    if weights is not None and not _is_keras_application(source):
        raise RennError(
            f"`weights` applies only to a keras.applications name, and {source!r} has its own weights. To "
            "use other weights, call load_weights on the model in Python, and save it."
        )
    if weights == "none":
        weights = None
    elif not weights:
        weights = "imagenet"
    return backbones.load(
        source,
        None if image_size is None else image_size[:2],
        top=top,
        weights=weights,
        multi_label=multi_label,
        output_kind=output_kind,
    )


def load_for_cost_estimation(
    source: str, image_size: tuple[int, ...] | None, top: bool = True
) -> keras.Model:
    """Load `source` without downloading `keras.applications` weights, which do not affect costs."""
    return load_network(source, image_size, "none" if _is_keras_application(source) else None, top)


def make_rescaling_layer(source: str, pixel_range: tuple[float, float] | None) -> keras.Layer | None:
    """Return the layer that maps pixels from 0..255 to `pixel_range`, or None if that is None."""
    if pixel_range is None:
        return None
    if backbones.has_builtin_preprocessing(source):
        raise RennError(f"{source} has built-in preprocessing, so `pixel_range` does not apply.")
    low, high = pixel_range
    return keras.layers.Rescaling((high - low) / 255, low, name="pixel_range")


def resolve_input_size(
    source: str, network: keras.Model, image_size: tuple[int, ...] | None
) -> tuple[int, ...] | None:
    """Return (height, width) from `image_size`, or ImageNet's for a named network of variable size."""
    if image_size is not None:
        return image_size[:2]
    if backbones.has_builtin_preprocessing(source) and network.input_shape[1] is None:
        return _IMAGENET_SIZE
    return None


def check_channel_count(image_size: tuple[int, ...] | None, network_shape: tuple[int, ...]) -> None:
    """Raise `RennError` if `image_size` has a channel count other than that of `network_shape`."""
    if image_size is not None and len(image_size) == 3 and image_size[2] != network_shape[2]:
        raise RennError(
            f"`image_size` must have the network's channel count, which is {network_shape[2]}. "
            f"Received: image_size={image_size}"
        )


def make_unknown_source_error(source: str, known_names: Collection[str]) -> RennError:
    """Return the error for a source that is neither in `known_names` nor a pretrained network."""
    error = make_unknown_name_error("architecture", source, known_names)
    return RennError(f"{error} A pretrained network is {PRETRAINED_SOURCE_TYPES}.")


def _is_keras_application(source: str) -> bool:
    return source.lower() in (name.lower() for name in CONSTRUCTORS)


def _log_legacy_resume() -> None:
    log.info("A previous release started the run in `out`. It resumes with its stored options and cuts.")
