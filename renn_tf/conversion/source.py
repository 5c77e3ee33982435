"""Validate the model to convert, resolve its image size and preprocessing, and trace its graph."""

from collections.abc import Callable, Sequence

import keras
import numpy as np

from renn_tf._utils.types import Tensor
from renn_tf.conversion import augmentation, equivalence
from renn_tf.conversion.graph import Graph, Nested, format_error_cause
from renn_tf.conversion.outputs import serialize_loss
from renn_tf.errors import RennError

MAX_IMAGE_SIZE = 2048

# No preprocessor resizes to this size, so a probe image that retains it was not resized.
_SENTINEL_HEIGHT = 61
_SENTINEL_WIDTH = 67


class SourceModel:
    """A user's model, traced at one image size.

    Attributes:
        graph: Its nodes, with each augmentation layer replaced by its inference behavior.
        preprocess: The layer that runs before the graph, if any. keras-hub keeps a model's preprocessor
            outside its graph. That preprocessor becomes `preprocess`, unless the caller provides one.
        loss: The result of `serialize_loss`.
        changes: One description for each difference between the graph and the model.
    """

    def __init__(
        self,
        model: keras.Model,
        image_size: int | Sequence[int] | None = None,
        preprocess: keras.Layer | None = None,
    ) -> None:
        _validate_model(model)
        self.model = model
        self.preprocess = preprocess
        self.loss = serialize_loss(model)
        self.changes: list[str] = []
        self._model_preprocessor = getattr(model, "preprocessor", None)
        self._uses_model_preprocessor = self._model_preprocessor is not None and preprocess is None

        size = parse_image_size(image_size)
        if self._uses_model_preprocessor:
            size = self._convert_preprocessor(size)
        elif self._model_preprocessor is not None:
            self.changes.append("preprocessor: omitted, since preprocess replaces it")
        if size is None and None in model.inputs[0].shape[1:3]:
            raise RennError(
                f"{model.name!r} takes images of any size, but a split model needs a fixed size. Pass "
                "`image_size`."
            )
        # `model.predict` is verified at the model's input size, if that is static.
        input_shape = tuple(model.inputs[0].shape[1:])
        self._predict_shape = input_shape
        if size and None in input_shape:
            self._predict_shape = (*size, *input_shape[2:])

        self._cannot_predict = augmentation.has_random_crop(model) and not self._can_predict()
        self._replacer = augmentation.AugmentationReplacer(crop_as_documented=self._cannot_predict)
        if self.preprocess is not None:
            self.preprocess = self._replacer.replace_recursively(self.preprocess)
        self.graph = Graph(model, size, self._replacer)
        self.changes.extend(self._replacer.changes)
        _check_data_format(self.graph)

    def compute_probe_scores(self, check_clones: bool = False) -> np.ndarray:
        """Return the graph's scores for the probe images. `check_clones` also verifies each cloned layer."""
        images = equivalence.make_probe_images(self.graph.input.shape[1:])
        return keras.ops.convert_to_numpy(
            equivalence.run_graph(self.graph, self._preprocess_images(images), check_clones)
        )

    def check(self) -> None:
        """Raise `RennError` unless `model.predict` is equivalent to running the graph."""
        if self._cannot_predict:  # Keras skips the model's crop, so there is no reference output
            return
        graph = self.graph
        if graph.input.shape[1:] != self._predict_shape:
            graph = Graph(self.model, replace_layer=self._replacer)
        images = equivalence.make_probe_images(self._predict_shape)
        graph_scores = equivalence.run_graph(graph, self._preprocess_images(images))
        with equivalence.preserve_state(self.model):
            model_scores = self._predict(images)
            error = self.compute_relative_error(graph_scores, model_scores)
            if not error:
                return
            is_stochastic = self.compute_relative_error(model_scores, self._predict(images)) > 0
        if not is_stochastic:
            cause = "its custom `call` or `predict`"
            if self._uses_model_preprocessor:
                cause = repr(self.model.preprocessor.name)
            raise RennError(
                f"The scores from the layers of {self.model.name!r} differ from its `predict` by "
                f"{error:.1%}: {cause} does more than can be copied. Add that computation to the model as "
                "layers."
            )

    def compute_relative_error(self, first: Tensor, second: Tensor) -> float:
        """As `equivalence.compute_relative_error`, with a wider tolerance if any layer is 16-bit."""
        error = equivalence.compute_relative_error(first, second)
        layers = [node.layer for node in self.graph.nodes if isinstance(node.layer, keras.Layer)]
        is_half_precision = any(layer.compute_dtype in equivalence.HALF_PRECISION_DTYPES for layer in layers)
        if is_half_precision and error <= equivalence.HALF_PRECISION_TOLERANCE:
            return 0.0
        return error

    def _preprocess_images(self, images: np.ndarray) -> Tensor:
        if self.preprocess is None:
            return images
        preprocessed = self.preprocess(keras.ops.convert_to_tensor(images), training=False)
        if tuple(preprocessed.shape) != images.shape:
            raise RennError(
                f"`preprocess` must preserve the image shape, but {self.preprocess.name!r} maps "
                f"{images.shape[1:]} to {tuple(preprocessed.shape[1:])}. Add that layer to the model instead."
            )
        return preprocessed

    def _can_predict(self) -> bool:
        try:
            with equivalence.preserve_state(self.model):
                self._predict(equivalence.make_probe_images(self._predict_shape))
        except RennError:
            return False
        return True

    def _predict(self, images: np.ndarray) -> Tensor:
        """Return the original model's scores for `images`, with preprocessing."""
        inputs = images if self._uses_model_preprocessor else self._preprocess_images(images)
        try:
            return self._run_model(inputs)
        except Exception as error:
            raise RennError(
                f"The `predict` of {self.model.name!r} fails on images of {images.shape[1:]}: "
                f"{format_error_cause(error)}."
            ) from error

    def _run_model(self, inputs: Tensor) -> Tensor:
        model = self.model
        static_batch_size = model.inputs[0].shape[0]
        # For a built-in model class, a direct call equals `predict` and avoids seconds of tracing.
        is_builtin = type(model).__module__.startswith("keras.") and not static_batch_size
        skips_preprocessor = self._model_preprocessor is not None and not self._uses_model_preprocessor
        if is_builtin or skips_preprocessor:
            return keras.tree.flatten(model(_pack_inputs(model, inputs), training=False))[0]
        row_count = len(inputs)
        batch = np.resize(inputs, (max(static_batch_size or 0, row_count), *inputs.shape[1:]))
        scores = model.predict(_pack_inputs(model, batch), batch_size=static_batch_size, verbose=0)
        return keras.tree.flatten(scores)[0][:row_count]

    def _convert_preprocessor(self, size: tuple[int, int] | None) -> tuple[int, int] | None:
        """Set `preprocess` from `model.preprocessor`. Return the size that it resizes to, or else `size`."""
        preprocessor = self.model.preprocessor
        height, width, *channels = self.model.inputs[0].shape[1:]
        probe_size = size or (height or _SENTINEL_HEIGHT, width or _SENTINEL_WIDTH)
        shape = (*probe_size, *channels)
        output_size = tuple(preprocessor(equivalence.make_probe_images(shape)).shape[1:3])
        if size is not None and output_size != size:
            raise RennError(
                f"The preprocessor {preprocessor.name!r} resizes images to {output_size}. Set "
                f"`preprocessor.image_size` to {size}."
            )
        self.preprocess = to_rescaling_layer(preprocessor, shape)
        self.changes.append(f"{preprocessor.name}: became a Rescaling at the start of the encoder")
        return size if output_size == probe_size else output_size


def parse_image_size(image_size: int | Sequence[int] | None) -> tuple[int, int] | None:
    """Validate an integer or a (height, width) pair, and return it as a pair."""
    if image_size is None:
        return None
    sizes = np.ravel(image_size).tolist()
    if len(sizes) not in (1, 2) or not all(isinstance(n, int) and 0 < n <= MAX_IMAGE_SIZE for n in sizes):
        raise RennError(
            f"`image_size` must be an integer or (height, width), each 1 to {MAX_IMAGE_SIZE}. "
            f"Received: image_size={image_size!r}"
        )
    return sizes[0], sizes[-1]


def to_rescaling_layer(
    function: Callable[[np.ndarray], Tensor], shape: tuple[int, ...]
) -> keras.layers.Rescaling:
    """Return the `Rescaling` layer that matches `function` on a black and a white image of `shape`.

    The two are equivalent only if `function` is a per-channel affine map, which the caller must verify.
    """
    black_and_white = np.stack([np.zeros(shape, "float32"), np.full(shape, 255, "float32")])
    outputs = keras.ops.convert_to_numpy(function(black_and_white)).astype("float64")
    black = outputs[0, 0, 0]
    white = outputs[1, 0, 0]
    scale = (white - black) / 255
    return keras.layers.Rescaling(scale.tolist(), offset=black.tolist(), name="preprocess")


def check_channels_last() -> None:
    """Raise if Keras defaults to channels_first, which the layers that a method adds would inherit."""
    if keras.config.image_data_format() != "channels_last":
        raise RennError(
            "Keras's `image_data_format` is channels_first, probably from keras.json, but split models are "
            'channels_last. Call `keras.config.set_image_data_format("channels_last")` first.'
        )


def _pack_inputs(model: keras.Model, inputs: Tensor) -> Nested:
    """Wrap `inputs` in the list or dict structure of the model's single input."""
    if isinstance(model, keras.Sequential):
        return inputs
    return keras.tree.pack_sequence_as(model.input, [inputs])


def _validate_model(model: keras.Model) -> None:
    check_channels_last()
    if any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__):
        raise RennError(
            "This is a Keras 2 model, from tf_keras. Save it with `model.save('model.h5')`, and convert the "
            "result of `renn_tf.zoo.backbones.load('model.h5')`."
        )
    if not isinstance(model, keras.Sequential | keras.Function) or not model.built:
        raise RennError(
            "`model` must be a functional model, or a Sequential model that starts with an Input."
        )
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise RennError(
            f"`model` must have one input and one output. Received: {model.name!r} with "
            f"inputs={len(model.inputs)}, outputs={len(model.outputs)}"
        )
    shape = tuple(model.inputs[0].shape)
    if len(shape) not in (3, 4) or None in shape[3:]:
        raise RennError(
            f"The model's input must be a fixed (height, width[, channels]). Received: shape={shape[1:]}"
        )


def _check_data_format(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.layer, keras.layers.Flatten):  # its `data_format` only sets the output order
            continue
        if getattr(node.layer, "data_format", None) == "channels_first":
            raise RennError(
                f"Layer {node} is channels_first, but a split model takes (height, width, channels). Build "
                "the model with channels_last, and copy the weights with `set_weights`."
            )
