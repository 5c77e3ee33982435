"""Compute the output of an encoder's frozen prefix once per image, and train the rest on that cache."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from renn_tf._utils.progress import track_progress
from renn_tf.conversion.graph import Graph, Node, Value
from renn_tf.data import Split
from renn_tf.data.image_store import DiskCache
from renn_tf.models import SplitModel

MAX_CACHE_BYTES = 8 * 2**30
_BYTES_PER_ELEMENT = 2
_MAX_BATCH_PIXELS = 2**19
_MIN_BATCH_SIZE = 2  # on some processors oneDNN is far slower on a single image


def get_frozen_prefix(model: SplitModel, view_count: int) -> keras.Model | None:
    """Return the frozen prefix of the extractor.

    Return None if it has no weights, or if `view_count` of its features would exceed `MAX_CACHE_BYTES`.
    """
    graph = Graph(model.extractor)
    nodes = _find_frozen_nodes(graph)
    if not nodes or _BYTES_PER_ELEMENT * view_count * math.prod(nodes[-1].output.shape[1:]) > MAX_CACHE_BYTES:
        return None
    return _build_submodel(nodes, graph.input, "frozen")


class TrainableSuffix:
    """Holds `model`: `full_model` without its frozen prefix. It takes features, and shares the layers."""

    def __init__(self, full_model: SplitModel) -> None:
        graph = Graph(full_model.extractor)
        frozen_nodes = _find_frozen_nodes(graph)
        config = {
            **full_model.get_config(),
            "extractor": _build_submodel(
                graph.nodes[len(frozen_nodes) :], frozen_nodes[-1].output, "extractor"
            ),
            "first_weights": None,
            "processor": full_model.processor,
            "head": full_model.head,
            "noise": full_model.noise,
            "generator": full_model.generator,
        }
        self.model = type(full_model).from_config(config)
        self._full_model = full_model

    def update_full_model(self) -> None:
        """Copy the weights that are not shared, such as a critic's, to the full model."""
        for target, source in zip(
            _get_training_only_weights(self._full_model), _get_training_only_weights(self.model), strict=True
        ):
            target.assign(source)


class FeatureCache:
    """A float16 disk cache of the features that `frozen_prefix` computes from a split's images.

    View 2i is image i, and view 2i + 1 is its horizontal flip.
    """

    def __init__(self, frozen_prefix: keras.Model, split: Split) -> None:
        self.shape = tuple(frozen_prefix.output_shape[1:])
        self._frozen_prefix = frozen_prefix
        self._split = split
        self._disk_cache = DiskCache()
        self._scales = np.ones(2 * len(split), np.float32)

    def fill(self, indices: np.ndarray, flipped: np.ndarray) -> None:
        """Compute and store the views that `indices` and `flipped` select."""
        views = np.unique(2 * indices + flipped)
        max_batch_size = _MAX_BATCH_PIXELS // math.prod(self._frozen_prefix.input_shape[1:3])
        batch_size = max(min(max_batch_size, len(views)), _MIN_BATCH_SIZE)
        for offset in track_progress(range(0, len(views), batch_size), "Caching features"):
            batch = views[offset : offset + batch_size]
            # The last batch is padded with repeats, so that there is only one shape to trace.
            features = self._compute_features(np.resize(batch, batch_size))
            for view, feature in zip(batch.tolist(), features[: len(batch)], strict=True):
                self._scales[view] = np.abs(feature).max() or 1  # so that float16 cannot overflow
                self._disk_cache[view] = (feature / self._scales[view]).astype(np.float16).tobytes()

    def get_features(self, indices: np.ndarray, flipped: np.ndarray) -> np.ndarray:
        """Return stored views, as float32 `(n, *shape)`."""
        views = 2 * indices + flipped
        feature_bytes = b"".join(self._disk_cache[view] for view in views.tolist())
        stored = np.frombuffer(feature_bytes, np.float16).reshape(len(views), -1)
        return (stored * self._scales[views, None]).reshape(-1, *self.shape)

    def _compute_features(self, views: np.ndarray) -> np.ndarray:
        images = self._split.images(views // 2).astype(np.float32)
        flipped = views % 2 == 1
        images[flipped] = images[flipped, :, ::-1]
        return np.asarray(self._frozen_prefix.predict_on_batch(images), np.float32)


def _find_frozen_nodes(graph: Graph) -> list[Node]:
    """Return the nodes up to the last cut before a trainable or stochastic layer, if any has weights."""
    cut_nodes = set(graph.find_cut_nodes())
    nodes: list[Node] = []
    for index, node in enumerate(graph.nodes):
        if _is_trainable_or_random(node.layer):
            break
        is_vector_or_map = node in cut_nodes and len(node.output.shape) in (2, 4)
        if is_vector_or_map:
            nodes = graph.nodes[: index + 1]
    has_weights = any(getattr(node.layer, "weights", ()) for node in nodes)
    return nodes if has_weights else []


def _is_trainable_or_random(layer: keras.Operation) -> bool:
    if not isinstance(layer, keras.Layer):
        return False
    if layer.weights and layer.trainable:
        return True
    if isinstance(layer, keras.layers.Dropout) and not layer.trainable:
        return False
    # A variable that is not a weight is a seed state, so the layer is stochastic.
    return len(layer.variables) > len(layer.weights)


def _build_submodel(nodes: Sequence[Node], first_value: Value, name: str) -> keras.Model:
    inputs = keras.Input(first_value.shape[1:], name=f"{name}_input")
    tensors = {first_value: keras.layers.Identity(name=f"{name}_start")(inputs)}
    for node in nodes:
        tensors.update(node.run(node.layer, tensors))
    last_value = nodes[-1].output if nodes else first_value
    return keras.Model(inputs, tensors[last_value], name=name)


def _get_training_only_weights(model: SplitModel) -> list[keras.Variable]:
    """Return the weights that belong to no deployed submodel."""
    submodels = (model.extractor, model.processor, model.head, model.noise, model.generator)
    deployed = {id(weight) for submodel in submodels if submodel is not None for weight in submodel.weights}
    return [weight for weight in model.weights if id(weight) not in deployed]
