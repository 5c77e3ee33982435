"""Transfer learning: turn a pretrained network and a dataset into a split model for fine-tuning."""

import logging
from typing import Any

import keras
import numpy as np

from renn_tf import layers, scoring
from renn_tf._convert import split_and_verify
from renn_tf._utils.hashing import compute_weights_checksum
from renn_tf._utils.internals import list_sublayers
from renn_tf.conversion import Parts
from renn_tf.conversion.keras_hub import get_image_fit
from renn_tf.conversion.outputs import OutputSpec
from renn_tf.conversion.partition import Cut
from renn_tf.conversion.source import SourceModel
from renn_tf.data import Data
from renn_tf.errors import RennError
from renn_tf.models import SplitModel, training_state
from renn_tf.models.non_equivariant_layers import TokenOffsets
from renn_tf.planning.cut_enumeration import CutEnumerator
from renn_tf.planning.plan import make_plan
from renn_tf.training.data_matching import apply_image_fit
from renn_tf.zoo.heads import fit_output_layer, remove_head

FROZEN_FRACTION = 1 / 3
HEAD_SAMPLE_SIZE = 2048
MIN_HEAD_IMAGES_PER_CLASS = 4
MAX_MOMENTUM = 0.9
# The learning rates that suit a convolutional network destroy a transformer's pretrained weights.
TRANSFORMER_LEARNING_RATE = 3e-5

log = logging.getLogger(__name__)


def unfreeze(model: keras.Model) -> None:
    """Make every layer trainable. Setting `trainable` on an already trainable model does not propagate."""
    for layer in list_sublayers(model):
        layer.trainable = True


def cap_batch_norm_momentum(model: SplitModel) -> None:
    """Cap the batch norm momentum. At ImageNet's momentum, a short run ends with stale statistics."""
    for layer in list_sublayers(model):
        if isinstance(layer, keras.layers.BatchNormalization | layers.BatchNormalization) and layer.trainable:
            layer.momentum = min(layer.momentum, MAX_MOMENTUM)


def is_transformer(model: keras.Model) -> bool:
    """Return True if the model has attention layers, or is a ViT or DINOv2 rebuilt from built-in layers."""
    return any(
        isinstance(layer, TokenOffsets) or "attention" in type(layer).__name__.lower()
        for layer in list_sublayers(model)
    )


class Transfer:
    """A pretrained network with a new output layer fitted to `data`, and the plan for splitting it.

    Args:
        model: An unsplit Keras model, with or without an output layer. It is traced at the data's image size,
            and is not modified. If it has an `image_fit`, as a hub model does, the images are resized
            accordingly.
        method, encoder_until, processor_until, preprocess, device_size: As for `convert`, as are the method's
            options.
        freeze: Freeze the first third of the weights, or all of a transformer's weights that the method
            leaves unchanged. Otherwise every layer is trainable.

    Attributes:
        teacher: The unsplit network with its new output layer, if the method changes the network. Otherwise
            None.

    Example:
        >>> clothes = data.load("sample")
        >>> network = keras.Sequential([keras.Input((28, 28, 1)), Conv2D(8, 4, 4), Conv2D(32, 3)])
        >>> start = Transfer(network, clothes, "masked")
        >>> recipe = recipes.for_model("transfer", epochs=1)
        >>> model = training.train(start.build, clothes, recipe, "tuned", teacher=start.teacher)
    """

    def __init__(
        self,
        model: keras.Model,
        data: Data,
        method: str = "renn",
        encoder_until: str | None = None,
        processor_until: str | None = None,
        *,
        preprocess: keras.Layer | None = None,
        device_size: float | None = None,
        freeze: bool = True,
        **options: Any,
    ) -> None:
        self._source = SourceModel(model, data.image_shape[:2], preprocess)
        self._data = apply_image_fit(data, get_image_fit(model))
        channels = self._source.graph.image_shape[2]
        if channels != data.image_shape[2]:
            raise RennError(
                f"{model.name!r} takes {channels} channels, and {data.name} has {data.image_shape[2]}."
            )
        self._source.check()

        graph = self._source.graph
        old_layer = remove_head(graph)
        device_only_cut = Cut(
            encoder=list(graph.nodes),
            sent=graph.output,
            processor=[],
            returned=graph.output,
            decoder=[],
        )
        backbone = Parts(graph, device_only_cut, self._source.preprocess).extractor()
        activation = "sigmoid" if data.multi_label else "softmax"
        new_layer = keras.layers.Dense(data.num_classes, activation, dtype="float32", name="new_output")
        graph.append(new_layer)
        change = "new_output: a new output layer"
        if old_layer is not None:
            change += f", in place of {old_layer.name}"
        self._source.changes.append(change)

        self._plan = make_plan(
            graph,
            method,
            encoder_until,
            processor_until,
            options,
            device_size=device_size,
            outputs=OutputSpec(multi_label=data.multi_label),
            will_train=True,
        )
        self._frozen_count = self._count_frozen_nodes() if freeze else 0
        self._fit_head(new_layer, backbone)
        self.teacher = None
        if not self._plan.method.exact:
            self.teacher = keras.Model(backbone.input, new_layer(backbone.output))
            self.teacher.class_names = data.class_names

    def build(self) -> SplitModel:
        """Return a new split model, with the frozen prefix marked as not trainable."""
        data = self._data
        model = split_and_verify(
            self._source, self._plan, OutputSpec(multi_label=data.multi_label), data.class_names
        )
        unfreeze(model)
        for node in self._source.graph.nodes[: self._frozen_count]:
            if isinstance(node.clone, keras.Layer):
                node.clone.trainable = False
        cap_batch_norm_momentum(model)
        if training_state.is_randomly_initialized(self._source.model):
            model.needs_training = True

        model.image_fit = data.fit or model.image_fit
        model.update_provenance(
            changes=[line for line in model.provenance.changes or [] if "stays frozen" not in line],
            source={
                "weights": compute_weights_checksum(self._source.model.weights),
                "frozen_layers": self._frozen_count,
            },
            data=data.origin(),
        )
        if self._plan.cuts is not None:
            model.update_provenance(cuts=list(self._plan.cuts))
        return model

    def _fit_head(self, new_layer: keras.layers.Dense, backbone: keras.Model) -> None:
        sample = self._data.train.sample(HEAD_SAMPLE_SIZE, per_class=MIN_HEAD_IMAGES_PER_CLASS)
        log.info("Fitting a new output layer to the features of %d images.", len(sample))
        features = scoring.map_batches(
            lambda images: backbone.predict_on_batch(images.astype(np.float32)), sample
        )
        fit_output_layer(new_layer, features.astype(np.float32, copy=False), sample.labels)

    def _count_frozen_nodes(self) -> int:
        """Count the nodes to freeze. A node that the method changes, and every later node, must train."""
        graph = self._source.graph
        unchanged_count = len(graph.nodes) - 1  # all but the new output layer
        if not self._plan.method.exact and self._plan.cuts is not None:
            unchanged_count = graph.nodes.index(graph.find_node(self._plan.cuts[0])) + 1
        if is_transformer(self._source.model):
            return unchanged_count
        cut = CutEnumerator(graph).find_best_cut(FROZEN_FRACTION)
        return 0 if cut is None else min(len(cut.encoder), unchanged_count)
