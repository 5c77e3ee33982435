"""Count the MACs, file bytes and network traffic of layers and of split models.

File sizes are estimates for LiteRT with int8 kernels. The baseline of a split model is the unsplit network on
the device, also in int8.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import keras

from renn_tf._utils.formatting import format_bytes, format_count
from renn_tf._utils.internals import is_op, list_sublayers
from renn_tf._utils.types import Shape
from renn_tf.conversion.graph import Nested
from renn_tf.models import SplitModel

_FLOAT32_BYTES = 4
_ZERO_POINT_BYTES = 8

# The overhead of a LiteRT file beyond its weights, measured on exported files.
_BYTES_PER_FILE = 1_100
_BYTES_PER_LAYER = 300  # the operator, and its tensors' names and shapes
_BYTES_PER_FILTER = 16  # a scale, a zero point and a bias
_BYTES_PER_BATCH_NORM_CHANNEL = 4  # most batch norms fold into the preceding convolution
_BYTES_PER_CALIBRATED_BIAS = 12  # a scale and a zero point
_LAYERS_WITHOUT_OPS = (keras.Model, keras.layers.InputLayer, keras.layers.Dropout, keras.layers.Identity)

# The size of the ops that a method or an OOD score adds to the device files, measured on exported files.
_OOD_SCORE_OP_BYTES = 9_000
_IMAGE_DETECTOR_BYTES = 12_000
_FEATURE_DETECTOR_BYTES = 1_600
_DETECTOR_BYTES_PER_FEATURE = 36  # 16 float16 weights and a float32 mean
_ROTATION_BYTES_PER_COMPONENT = 2_500
_SECRET_SHARING_BYTES_PER_ROUND = 23_000
_DEQUANTIZATION_BYTES_PER_SERVER_LAYER = 6_000


@dataclass(frozen=True, kw_only=True)
class Link:
    """A network link between a device and its servers. `up` and `down` are in bits per second."""

    round_trip_seconds: float
    up: float
    down: float

    def seconds(self, rounds: int, request_bytes: int, reply_bytes: int) -> float:
        """Return the network time for one image, over connections that are already open."""
        upload_seconds = 8 * request_bytes / self.up
        download_seconds = 8 * reply_bytes / self.down
        return rounds * self.round_trip_seconds + upload_seconds + download_seconds

    def __str__(self) -> str:
        return (
            f"{1000 * self.round_trip_seconds:g} ms per round trip, "
            f"{self.up / 1e6:g} Mbit/s up and {self.down / 1e6:g} Mbit/s down"
        )


MOBILE_LINK = Link(round_trip_seconds=0.05, up=10e6, down=30e6)


@dataclass(frozen=True, kw_only=True)
class Costs:
    """A model's storage cost on the device, and its compute and network costs per image.

    MACs (multiply-accumulate operations) cover the kernels and the rotation. A field with a default is 0 if
    it was loaded from a file that did not record it.

    Attributes:
        parameters: The number of deployed weights, which excludes the critic.
        device_macs: The device's MACs per image, including its counterpart generator.
        server_macs: One server's MACs, over all the components that it receives.
        request_bytes: The size of the float32 features or the secret shares, over all rounds and servers.
        device_share: `device_macs` as a fraction of `device_macs + server_macs`.
        device_parameters: The number of weights on the device.
        reply_bytes: As `request_bytes`, for the replies.
        rounds: The round trips per image.
        device_bytes: The estimated size of the device files, exported with int8 kernels.
        whole_bytes: The same estimate for the unsplit network.
        whole_macs: The MACs of the unsplit network.
    """

    parameters: int
    device_macs: int
    server_macs: int
    request_bytes: int
    device_share: float
    device_parameters: int = 0
    reply_bytes: int = 0
    rounds: int = 0
    device_bytes: int = 0
    whole_bytes: int = 0
    whole_macs: int = 0

    @property
    def traffic(self) -> int:
        """The bytes of all requests and replies for one image."""
        return self.request_bytes + self.reply_bytes

    @property
    def saved_bytes(self) -> int:
        """`whole_bytes - device_bytes`. The layers that a method adds can make it negative."""
        return self.whole_bytes - self.device_bytes

    @property
    def work_left(self) -> float:
        """The device's MACs as a fraction of the unsplit network's. It can exceed 1."""
        return self.device_macs / self.whole_macs if self.whole_macs else self.device_share

    @property
    def pictures_that_pay(self) -> int:
        """The break-even count: the largest number of images whose total `traffic` is below `saved_bytes`."""
        if self.saved_bytes <= 0 or not self.traffic:
            return 0
        return (self.saved_bytes - 1) // self.traffic

    def with_more_bytes(self, device: int, whole: int) -> Costs:
        """Return a copy with `device` added to `device_bytes` and `whole` added to `whole_bytes`."""
        return dataclasses.replace(
            self, device_bytes=self.device_bytes + device, whole_bytes=self.whole_bytes + whole
        )

    def link_seconds(self, link: Link = MOBILE_LINK) -> float:
        """Return the network time for one image, excluding computation."""
        return link.seconds(self.rounds, self.request_bytes, self.reply_bytes)

    def against_whole(self) -> str:
        """Compare these costs with the unsplit network on the device, in up to three sentences."""
        unsplit_size = format_bytes(self.whole_bytes)
        if not self.rounds:
            return f"The device holds the full network, about {unsplit_size} in int8, and sends nothing."
        summary = (
            f"In int8 the device holds about {format_bytes(self.device_bytes)}, and the unsplit network "
            f"would be {unsplit_size}. An image takes {format_count(self.rounds, 'round trip')} and "
            f"{format_bytes(self.traffic)}."
        )
        if self.saved_bytes <= 0:
            return f"{summary} So the split saves the device no space."
        if not self.pictures_that_pay:
            return f"{summary} So one image transfers more bytes than the split saves."
        images = format_count(self.pictures_that_pay + 1, "image")
        return f"{summary} From {images} on, downloading the unsplit network would transfer fewer bytes."


def measure(model: SplitModel) -> Costs:
    """Return the costs of deploying `model` and of classifying one image with it.

    Example:
        >>> costs.measure(zoo.load("lenet_fashion_mnist_bounded")).request_bytes
        128
    """
    costs = measure_network(model) if model.rounds else _measure_on_device(model)
    if model.familiarity is None:
        return costs
    feature_count, component_count = model.familiarity.shape.projection.shape
    size = estimate_ood_score_bytes(feature_count, component_count, len(model.familiarity.shape.centres))
    if model.familiarity.quality_detector is not None:
        size += estimate_detector_bytes(feature_count, model.familiarity.quality_detector.reads_image)
    return costs.with_more_bytes(device=size, whole=size)  # the unsplit network would also have an OOD score


@functools.singledispatch
def measure_network(model: SplitModel) -> Costs:
    """Return the costs without the OOD score. A model class with a custom protocol registers an overload."""
    request_size = model.processor.input_shape[2]
    reply_size = model.processor.output_shape[2]
    device_macs = count_macs(model.extractor) + count_macs(model.head)
    device_bytes = estimate_int8_bytes([model.encoder]) + estimate_int8_bytes([model.decoder])
    if model.d > 1:
        device_bytes += _ROTATION_BYTES_PER_COMPONENT * model.d
        rotation_macs = model.d * model.d * request_size
        inverse_rotation_macs = model.d * reply_size
        device_macs += rotation_macs + inverse_rotation_macs
    if model.generator is not None:
        device_macs += (model.d - 1) * count_macs(model.generator)
    server_macs = count_macs(model.processor)
    device_parameters = model.encoder.count_params() + model.decoder.count_params()
    whole_bytes, whole_macs = _measure_unsplit_network(model)
    return Costs(
        parameters=device_parameters + model.processor.count_params(),
        device_parameters=device_parameters,
        device_macs=device_macs,
        server_macs=server_macs,
        device_share=device_macs / max(1, device_macs + server_macs),
        rounds=model.rounds,
        request_bytes=_FLOAT32_BYTES * model.d * request_size,
        reply_bytes=_FLOAT32_BYTES * model.d * reply_size,
        device_bytes=device_bytes,
        whole_bytes=whole_bytes,
        whole_macs=whole_macs,
    )


def _measure_on_device(model: SplitModel) -> Costs:
    submodels = model.device_parts()
    parameters = sum(submodel.count_params() for submodel in submodels)
    macs = sum(map(count_macs, submodels))
    size = estimate_int8_bytes(submodels)
    return Costs(
        parameters=parameters,
        device_parameters=parameters,
        device_macs=macs,
        server_macs=0,
        device_share=1.0,
        request_bytes=0,
        device_bytes=size,
        whole_bytes=size,
        whole_macs=macs,
    )


def _measure_unsplit_network(model: SplitModel) -> tuple[int, int]:
    """Return the bytes and the MACs of the network that `model` was split from.

    A conversion records them, without the layers that its method adds. Otherwise, sum over the submodels.
    """
    if recorded := model.provenance.whole:
        return recorded["bytes"], recorded["macs"]
    size = estimate_int8_bytes([model.extractor, model.processor, model.head])
    macs_per_component = count_macs(model.processor) // model.d
    return size, count_macs(model.extractor) + macs_per_component + count_macs(model.head)


def count_macs(layer: keras.Operation) -> int:
    """Return the MACs per sample of a layer or a functional model. A shared layer counts once."""
    if isinstance(layer, keras.Function):
        return sum(count_macs(sublayer) for sublayer in layer.operations)
    if isinstance(layer, keras.Sequential):
        return sum(count_macs(sublayer) for sublayer in layer.layers)
    if isinstance(layer, keras.layers.InputLayer):
        return 0
    return count_operation_macs(layer, layer.input, layer.output)


def count_operation_macs(operation: keras.Operation, inputs: Nested, outputs: Nested) -> int:
    """Return the MACs per sample of one call of a layer's kernels or of a matrix product.

    The leaves of `inputs` and `outputs` only need a `shape`.
    """
    if is_op(operation, "Matmul"):
        left = keras.tree.flatten(inputs)[0]
        inner_dimension = _count_elements(left.shape[-1:])
        return _count_elements(outputs.shape[1:]) * inner_dimension
    kernel_weight_count = count_kernel_weights(operation)
    if not kernel_weight_count:
        return 0
    # A kernel is applied once per output position, and a transposed kernel once per input position.
    tensors = inputs if isinstance(operation, keras.layers.Conv2DTranspose) else outputs
    position_count = _count_elements(keras.tree.flatten(tensors)[0].shape[1:-1])
    return kernel_weight_count * position_count


def count_weights(operation: keras.Operation) -> int:
    """Return the number of scalar weights in a layer, or 0 for an op."""
    return sum(math.prod(weight.shape) for weight in getattr(operation, "weights", ()))


def count_kernel_weights(operation: keras.Operation) -> int:
    """Return the number of scalar weights in a layer's kernels, or 0 for an op."""
    weights = getattr(operation, "weights", ())
    return sum(math.prod(weight.shape) for weight in weights if weight.name.endswith("kernel"))


def _count_elements(shape: Shape) -> int:
    """Return the product of the dimensions of `shape`. An unknown dimension counts as 1."""
    return math.prod(dimension or 1 for dimension in shape)


def estimate_int8_bytes(operations: Iterable[keras.Operation]) -> int:
    """Estimate the size of one LiteRT file with these layers, models and ops, and with int8 kernels.

    Example:
        >>> round(estimate_int8_bytes([keras.Sequential([keras.Input((1000,)), Dense(1000)])]) / 1e6, 1)
        1.0
    """
    unique = {id(nested): nested for operation in operations for nested in _flatten_operation(operation)}
    return _BYTES_PER_FILE + sum(map(_estimate_direct_bytes, unique.values()))


def estimate_layer_bytes(operation: keras.Operation) -> int:
    """Estimate the bytes that one layer or op adds to a LiteRT file with int8 kernels."""
    return estimate_int8_bytes([operation]) - _BYTES_PER_FILE


def estimate_calibration_bytes(operations: Iterable[keras.Operation]) -> int:
    """Estimate the bytes that int8 activations add to a LiteRT file with int8 kernels."""
    unique = {id(nested): nested for operation in operations for nested in _flatten_operation(operation)}
    filter_count = 0
    for nested in unique.values():
        if isinstance(nested, keras.layers.Dense):  # its bias has a per-tensor scale, or stays in float32
            continue
        kernels = [weight for weight in _get_direct_weights(nested) if weight.name.endswith("kernel")]
        filter_count += sum(_count_filters(nested, kernel) for kernel in kernels)
    return _BYTES_PER_CALIBRATED_BIAS * filter_count


def estimate_ood_score_bytes(feature_count: int, component_count: int, centroid_count: int) -> int:
    """Estimate the bytes that an OOD score adds to int8 files: two int8 matrices, two vectors and its ops."""
    matrix_bytes = (feature_count + centroid_count) * component_count
    return matrix_bytes + _FLOAT32_BYTES * (feature_count + centroid_count) + _OOD_SCORE_OP_BYTES


def estimate_detector_bytes(feature_count: int, reads_image: bool) -> int:
    """Estimate the bytes that the OOD score's quality detector adds to int8 files."""
    if reads_image:
        return _IMAGE_DETECTOR_BYTES
    return _FEATURE_DETECTOR_BYTES + _DETECTOR_BYTES_PER_FEATURE * feature_count


def estimate_secret_sharing_bytes(rounds: int, server_layers: Sequence[keras.Layer]) -> int:
    """Estimate the net bytes that secret sharing adds to the device files, apart from the offloaded kernels.

    It adds the ops that mask, unmask and verify. For each offloaded filter, the device drops the zero point
    and stores the scale and the bias. It drops the bias too if all biases of the layer are zero.
    """
    total = _SECRET_SHARING_BYTES_PER_ROUND * rounds
    for layer in server_layers:
        filter_count = layer.units if isinstance(layer, keras.layers.Dense) else layer.filters
        total += _DEQUANTIZATION_BYTES_PER_SERVER_LAYER - _ZERO_POINT_BYTES * filter_count
        if not layer.use_bias or not layer.bias.numpy().any():
            total -= _FLOAT32_BYTES * filter_count
    return total


def _flatten_operation(operation: keras.Operation) -> list[keras.Operation]:
    """Return `operation` and all the layers and ops that are nested in it."""
    flattened = [operation]
    for layer in list_sublayers(operation):
        flattened.append(layer)
        if isinstance(layer, keras.Function):
            flattened.extend(layer.operations)
    return flattened


def _estimate_direct_bytes(operation: keras.Operation) -> int:
    """Estimate the bytes of a layer, excluding its sublayers."""
    if isinstance(operation, _LAYERS_WITHOUT_OPS):
        return 0
    if isinstance(operation, keras.layers.BatchNormalization) and operation.built:
        return _BYTES_PER_BATCH_NORM_CHANNEL * operation.moving_mean.shape[0]
    total = _BYTES_PER_LAYER
    for weight in _get_direct_weights(operation):
        size = math.prod(weight.shape)
        if weight.name.endswith("kernel"):
            total += size + _BYTES_PER_FILTER * _count_filters(operation, weight)
        elif weight.name != "bias":
            total += 4 * size  # it stays in float32
    return total


def _get_direct_weights(operation: keras.Operation) -> list[keras.Variable]:
    sublayer_weight_ids = {id(weight) for layer in list_sublayers(operation)[1:] for weight in layer.weights}
    return [weight for weight in getattr(operation, "weights", ()) if id(weight) not in sublayer_weight_ids]


def _count_filters(operation: keras.Operation, kernel: keras.Variable) -> int:
    if isinstance(operation, keras.layers.DepthwiseConv2D) or kernel.name == "depthwise_kernel":
        return math.prod(kernel.shape[-2:])
    return kernel.shape[-1]
