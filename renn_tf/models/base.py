"""The abstract base of every model: its task, its records, its serialization and its deployed protocol."""

import abc
import copy
import dataclasses
import secrets
import typing
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self, get_args

import keras
import numpy as np
from keras import ops

from renn_tf import facts
from renn_tf._utils import internals
from renn_tf._utils.types import Config, Shape, Tensor
from renn_tf.data.provenance import DataProvenance
from renn_tf.errors import RennError, make_unknown_name_error
from renn_tf.migrations import models as migration
from renn_tf.models import replicas, training_state, validation
from renn_tf.models.protocol import Protocol
from renn_tf.models.provenance import Provenance
from renn_tf.ood_detector import Familiarity

NO_BOUND_STATEMENT = "No limit on the leak is proven."
# The entries of a config that are plain JSON, in which "dtype" and "class_name" mean nothing to Keras.
JSON_CONFIG_KEYS = ("metadata", "provenance")


class ProtectionMethod(typing.Protocol):
    """The part of `renn_tf.methods.Method` that a model depends on."""

    def protection(self, model: Any) -> str:
        """Return the privacy statement for `model`."""


# `renn_tf.methods.REGISTRY`. It is defined here because a model stores only the name of its method.
METHOD_REGISTRY: dict[str, ProtectionMethod] = {}


class BaseSplitModel(keras.Model, metaclass=abc.ABCMeta):
    """The interface that training, export and the audit use. `SplitModel` documents the arguments.

    A subclass connects the `extractor`, the `processor` and the `head`, and implements `protocol` and
    `guarantee`.

    Attributes:
        rounds: The number of round trips for one image.
        servers: The number of servers, which divide the d components among them.
        encoding: Whether the features are sent as "numbers", or as secret "shares".
    """

    rounds = 1
    servers = 1
    encoding: facts.Encoding = "numbers"
    can_pack = False
    is_for_access_control = False  # if True, export requires an OOD score

    def __init__(
        self,
        extractor: keras.Model,
        processor: keras.Model,
        head: keras.Model,
        *,
        method: str,
        noise: keras.Layer | None = None,
        generator: keras.Model | None = None,
        class_names: Sequence[str] | None = None,
        multi_label: bool = False,
        output_kind: facts.OutputKind = "probabilities",
        image_fit: facts.ImageFit = facts.STRETCH,
        needs_training: bool = True,
        check_parts: bool = True,
        metadata: dict[str, Any] | None = None,
        provenance: Provenance | None = None,
        familiarity: Familiarity | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        if output_kind not in get_args(facts.OutputKind):
            raise make_unknown_name_error("output_kind", output_kind, get_args(facts.OutputKind))
        if check_parts and processor is not None:
            validation.check_parts(extractor, processor, head, output_kind, multi_label)
        self.method = method
        self.multi_label = multi_label
        self.output_kind = output_kind
        self.image_fit = image_fit
        # Keras would wrap a dict that is an attribute of the model in a tracking class of its own.
        self._untracked = SimpleNamespace(provenance=copy.deepcopy(provenance or Provenance()))
        self._untracked.metadata = self.provenance.to_config() | copy.deepcopy(metadata or {})
        self._connect_submodels(extractor, processor, head, noise, generator)
        self.class_names = class_names
        self.familiarity = familiarity
        self.needs_training = needs_training
        self._training_seeds = keras.random.SeedGenerator()
        # Only simulates a device: these values never leave the call. A deployed encoder takes `entropy`.
        self._inference_seeds = keras.random.SeedGenerator(secrets.randbits(31))
        self.built = True

    @abc.abstractmethod
    def _connect_submodels(
        self,
        extractor: keras.Model,
        processor: keras.Model,
        head: keras.Model,
        noise: keras.Layer | None,
        generator: keras.Model | None,
    ) -> None:
        """Connect the submodels, and set `processor`."""

    @property
    @abc.abstractmethod
    def extractor(self) -> keras.Model:
        """The submodel that computes the clean feature from an image."""

    @property
    @abc.abstractmethod
    def head(self) -> keras.Model:
        """The submodel that computes the scores from a processed feature."""

    @property
    def noise(self) -> keras.Layer | None:
        """The layer that adds noise to the feature, or None."""
        return None

    @property
    def generator(self) -> keras.Model | None:
        """The submodel that generates counterparts, or None."""
        return None

    @property
    def image_shape(self) -> tuple[int, ...]:
        """`(height, width, channels)`."""
        return tuple(self.extractor.input_shape[1:])

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of one sent component before it is flattened."""
        return tuple(self.extractor.output_shape[1:])

    @property
    def num_classes(self) -> int:
        """The number of scores."""
        return int(self.head.output_shape[-1])

    @property
    def class_names(self) -> list[str]:
        """A name for each score."""
        return list(self._class_names)

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        if names is None:
            names = [str(index) for index in range(self.num_classes)]
        class_names = [str(name) for name in names]
        if len(class_names) != self.num_classes:
            raise RennError(
                f"`class_names` must have one name for each of the {self.num_classes} classes. Received: "
                f"{len(class_names)} names"
            )
        self._class_names = class_names

    @property
    def metadata(self) -> dict[str, Any]:
        """The user's own JSON object, which is saved with the model. The library never reads it.

        It also receives a copy of each field of `provenance` when that is set or loaded.
        """
        return self._untracked.metadata

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "metadata":  # Keras would wrap the dict in a tracking class before a setter received it
            self._untracked.metadata = copy.deepcopy(value)
        else:
            super().__setattr__(name, value)

    @property
    def provenance(self) -> Provenance:
        """How the model was built, trained and compressed. Change it with `update_provenance`."""
        return self._untracked.provenance

    def update_provenance(self, **fields: Any) -> None:
        """Set fields of `provenance`, and their copies in `metadata`. None clears a field."""
        previous = self.provenance
        self._untracked.provenance = dataclasses.replace(previous, **copy.deepcopy(fields))
        for name, value in fields.items():
            if value is not None:
                self.metadata[name] = copy.deepcopy(value)
            elif getattr(previous, name) is not None:
                self.metadata.pop(name, None)

    @property
    def data_origin(self) -> DataProvenance:
        """The record of the training data. It is empty unless `training.train` trained the model."""
        return self.provenance.data or DataProvenance()

    @property
    def needs_training(self) -> bool:
        """Whether the model is untrained since it was built, or converted in a way that changes its outputs.

        It becomes False as soon as any training changes a weight, and you can also set it to False. Export
        rejects a model for which it is True.
        """
        return self._initial_weights is not None and self._initial_weights.matches(
            self._get_learnable_weights()
        )

    @needs_training.setter
    def needs_training(self, needs_training: bool) -> None:
        self._record_initial_weights(
            training_state.filter_learnable_weights(self._get_learnable_weights()) if needs_training else []
        )

    @property
    def counterparts(self) -> str | None:
        """The type of the decoy features: "generated", "images", "gaussian", or None."""
        if self.d <= max(self.servers, 1):  # each server gets one component, so nothing is mixed
            return None
        return "gaussian" if self.generator is None else "generated"

    @property
    @abc.abstractmethod
    def entropy_size(self) -> int:
        """The number of uniform values that the first device step takes for each request."""

    @property
    @abc.abstractmethod
    def entropy_layout(self) -> dict[str, tuple[int, int]]:
        """The `(start, stop)` range of the entropy for each of its uses."""

    @abc.abstractmethod
    def guarantee(self) -> facts.Guarantee | None:
        """Return the proven bound on what a server learns, or None if nothing is proven."""

    def protection(self) -> str:
        """Return a statement of what protects the features, and of how strong that protection is."""
        method = METHOD_REGISTRY.get(self.method)
        return NO_BOUND_STATEMENT if method is None else method.protection(self)

    @abc.abstractmethod
    def protocol(self) -> Protocol:
        """Return the device and server steps of the deployed model, from which a bundle is exported."""

    @abc.abstractmethod
    def device_parts(self) -> list[keras.Layer]:
        """Return the models and layers that run on the device."""

    def count_server_weights(self) -> int:
        """Return the number of weights in a server's graph, computed from their shapes."""
        return self.processor.count_params() if self.servers else 0

    def adapt(self, images: np.ndarray) -> None:
        """Compute the state that a method derives from training images before `fit`, if it has any."""

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """As in Keras, and also refresh each `Normalization`, which computes with a copy of its weights."""
        super().set_weights(weights)
        for layer in internals.list_sublayers(self):
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()

    def train_step(self, *args: Any) -> Any:
        *state, batch = args  # only JAX passes a state
        with internals.enable_onednn_kernels(self):
            return super().train_step(*state, replicas.fill_empty_batch(batch))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *self.head.output_shape[1:])

    def _get_learnable_submodels(self) -> list[keras.Model]:
        """Return the deployed submodels whose weights require training."""
        return [submodel for submodel in (self.extractor, self.processor, self.head) if submodel is not None]

    def _get_learnable_weights(self) -> list[keras.Variable]:
        return [weight for submodel in self._get_learnable_submodels() for weight in submodel.weights]

    def _record_initial_weights(self, weights: Sequence[keras.Variable]) -> None:
        """Mark the model as untrained until one of `weights` changes, or as trained if there are none."""
        self._initial_weights = None
        if weights:
            self._initial_weights = training_state.InitialWeightsChecksum.compute(
                self._get_learnable_weights(), weights
            )

    def _validate_images(self, images: Tensor) -> Tensor:
        """Return `images` in float32 with a channel axis. Raise unless they match `image_shape`."""
        shape = tuple(images.shape[1:])
        if (*shape, 1) == self.image_shape:
            images = ops.expand_dims(images, -1)
            shape = self.image_shape
        is_compatible = len(shape) == len(self.image_shape) and all(
            size in (None, expected) for size, expected in zip(shape, self.image_shape, strict=True)
        )
        if not is_compatible:
            raise RennError(
                f"This model takes batches of {self.image_shape} images. Received: "
                f"images.shape={tuple(images.shape)}"
            )
        return ops.cast(images, "float32")

    def get_config(self) -> Config:
        provenance = self.provenance.to_config()
        # Loading restores the unedited copies of the provenance, so they are not stored twice.
        metadata = {
            name: value
            for name, value in self.metadata.items()
            if name not in provenance or value != provenance[name]
        }
        config = {
            "format_version": migration.FORMAT_VERSION,
            "name": self.name,
            "dtype": self.dtype_policy.name,
            "method": self.method,
            "class_names": self.class_names,
            "multi_label": self.multi_label,
            "output_kind": self.output_kind,
            "image_fit": dataclasses.asdict(self.image_fit),
            "first_weights": None,
            "metadata": copy.deepcopy(metadata),
            "provenance": provenance,
            "familiarity": None if self.familiarity is None else self.familiarity.to_config(),
        }
        if self._initial_weights is not None and self.needs_training:
            config["first_weights"] = dataclasses.asdict(self._initial_weights)
        for name in ("extractor", "processor", "head", "noise", "generator"):
            config[name] = keras.saving.serialize_keras_object(getattr(self, name))
        return config

    @classmethod
    def from_config(cls, config: Config, custom_objects: dict[str, Any] | None = None) -> Self:
        arguments = migration.migrate_model_config(config)
        initial_weights = arguments.pop("first_weights")
        arguments["image_fit"] = facts.ImageFit(**arguments["image_fit"])
        arguments["provenance"] = Provenance(**arguments["provenance"])
        for name, value in arguments.items():
            if name not in JSON_CONFIG_KEYS and isinstance(value, dict) and "class_name" in value:
                arguments[name] = _deserialize_submodel(value, custom_objects)
        if arguments["familiarity"] is not None:
            arguments["familiarity"] = Familiarity.from_config(arguments["familiarity"])
        model = cls(**arguments, needs_training=False, check_parts=False)
        if initial_weights is None:
            model._record_initial_weights(
                migration.find_training_indicator_weights(config, model._get_learnable_submodels())
            )
        else:
            model._initial_weights = training_state.InitialWeightsChecksum(**initial_weights)
        return model


def _deserialize_submodel(serialized: Config, custom_objects: dict[str, Any] | None) -> keras.Layer:
    """Deserialize and build a submodel. Keras builds a Sequential one too late, after the outer model."""
    submodel = keras.saving.deserialize_keras_object(serialized, custom_objects=custom_objects)
    if isinstance(submodel, keras.Sequential) and not submodel.built:
        submodel.build(serialized["build_config"]["input_shape"])
    return submodel
