"""The device and server computations of each `masked` round, and the device state between rounds."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import keras
import numpy as np
from keras import ops

from renn_tf._utils.types import Tensor
from renn_tf.conversion.graph import Value, replace_leaves
from renn_tf.layers.entropy_validation import MIN_ENTROPY_SIZE
from renn_tf.methods.masked import secret_sharing
from renn_tf.methods.masked.freivalds import FreivaldsCheck
from renn_tf.methods.masked.linear import QuantizedLinearOp
from renn_tf.methods.masked.schedule import Schedule, count_elements
from renn_tf.models.protocol import Protocol, Round
from renn_tf.modular import center
from renn_tf.rotations import slice_columns

type TensorMap = dict[Value, Tensor]

_ENTROPY_PREFIX_SIZE = 3  # the next step compares this many values, to detect a buffer that was not refilled


@dataclass(frozen=True, kw_only=True)
class DeviceState:
    """The state that the device keeps during a round. It never leaves the device.

    Each tensor has shape `(batch, n)`. The round's key is their concatenation, in field order.

    Attributes:
        valid: 1 while every value has been finite and every reply has passed its check, and then 0.
        entropy_prefix: The first values of the round's entropy.
        scales: The quantization scale of each input that was sent.
        expected: For each server op, the values that its Freivalds check expects.
        retained: The tensors that a later step reads, such as a skip connection.
    """

    valid: Tensor
    entropy_prefix: Tensor
    scales: list[Tensor]
    expected: list[Tensor]
    retained: list[Tensor]

    def to_key(self) -> Tensor:
        """Concatenate the fields into one row per image."""
        segments = [self.valid, self.entropy_prefix, *self.scales, *self.expected, *self.retained]
        return ops.concatenate(segments, axis=1)

    @classmethod
    def from_key(cls, key: Tensor, schedule: Schedule, round_index: int) -> Self:
        """Split a round's `key` into its fields."""
        segments = iter(_split_columns(key, _compute_key_segment_sizes(schedule, round_index)))
        return cls(
            valid=next(segments),
            entropy_prefix=next(segments),
            scales=[next(segments) for _ in schedule.get_sent_values(round_index)],
            expected=[next(segments) for _ in schedule.server_ops[round_index]],
            retained=list(segments),
        )


class MaskedProtocol:
    """The device and server functions for a schedule, with a snapshot of the offloaded kernels.

    Non-finite pixels, or a reply that fails its check, only clear `DeviceState.valid`, which makes the scores
    NaN. The remaining requests are still sent, since a server could observe an early abort.
    """

    def __init__(self, extractor: keras.Model, schedule: Schedule, head: keras.Model) -> None:
        self._extractor = extractor
        self._schedule = schedule
        self._head = head
        self._quantized_ops = [
            [QuantizedLinearOp(op) for op in round_ops] for round_ops in schedule.server_ops
        ]
        self._checks = [
            [FreivaldsCheck(quantized) for quantized in round_ops] for round_ops in self._quantized_ops
        ]

    def to_protocol(self) -> Protocol:
        """Return the functions as the `Protocol` that export and the audit consume."""
        rounds = [
            Round(
                send=self._run_first_step
                if round_index == 0
                else functools.partial(self._run_middle_step, round_index),
                process=functools.partial(self._process_shares, round_index),
                shapes=compute_round_shapes(self._schedule, round_index),
                exact=functools.partial(self._process_shares_reference, round_index),
            )
            for round_index in range(len(self._quantized_ops))
        ]
        return Protocol(rounds, self._run_last_step)

    def _run_first_step(self, image: Tensor, entropy: Tensor) -> tuple[Tensor, Tensor]:
        image = ops.cast(image, "float32")
        start = self._schedule.start
        tensors = {start: _reshape_like(self._extractor(image, training=False), start)}
        valid = secret_sharing.to_flag(secret_sharing.is_finite(_flatten(image)))
        return self._build_request(0, tensors, valid, entropy, previous_prefix=None)

    def _run_middle_step(
        self, round_index: int, processed: Tensor, key: Tensor, entropy: Tensor
    ) -> tuple[Tensor, Tensor]:
        state = DeviceState.from_key(key, self._schedule, round_index - 1)
        tensors, valid = self._decode_replies(round_index - 1, processed, state)
        return self._build_request(round_index, tensors, valid, entropy, state.entropy_prefix)

    def _run_last_step(self, processed: Tensor, key: Tensor) -> Tensor:
        last_index = len(self._quantized_ops) - 1
        tensors, valid = self._decode_replies(
            last_index, processed, DeviceState.from_key(key, self._schedule, last_index)
        )
        self._run_device_nodes(last_index + 1, tensors)
        head_input = ops.reshape(tensors[self._schedule.end], (-1, *self._head.input_shape[1:]))
        return secret_sharing.set_nan_unless_valid(valid, self._head(head_input, training=False))

    def _run_device_nodes(self, round_index: int, tensors: TensorMap) -> None:
        """Run the device's nodes that precede a round, and add their outputs to `tensors`."""
        for node in self._schedule.device_nodes[round_index]:
            args, kwargs = replace_leaves((node.args, node.kwargs), Value, tensors.__getitem__)
            if isinstance(node.layer, keras.Layer):
                kwargs = {"training": False, **kwargs}
            outputs = keras.tree.flatten(node.layer(*args, **kwargs))
            tensors.update(zip(keras.tree.flatten(node.output), outputs, strict=True))

    def _build_request(
        self,
        round_index: int,
        tensors: TensorMap,
        valid: Tensor,
        entropy: Tensor,
        previous_prefix: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return a round's two shares, and its key."""
        self._run_device_nodes(round_index, tensors)
        quantized_inputs = {}
        scales = []
        for value in self._schedule.get_sent_values(round_index):
            x = _flatten(tensors[value])
            finite_mask = secret_sharing.is_finite(x)
            valid = valid * secret_sharing.to_flag(finite_mask)
            consumers = [
                quantized for quantized in self._quantized_ops[round_index] if quantized.op.source is value
            ]
            quantized_inputs[value], scale = _quantize_inputs(ops.where(finite_mask, x, 0.0), consumers)
            scales.append(scale)

        entropy = ops.convert_to_tensor(entropy, "float32")
        entropy_prefix = slice_columns(entropy, 0, _ENTROPY_PREFIX_SIZE)
        entropy_is_valid = secret_sharing.is_valid_mask_entropy(entropy)
        if previous_prefix is not None:
            entropy_is_valid = entropy_is_valid * _is_different(entropy_prefix, previous_prefix)
        shares = secret_sharing.split_into_shares(
            ops.concatenate(list(quantized_inputs.values()), axis=1), entropy
        )

        ops_and_checks = zip(self._schedule.server_ops[round_index], self._checks[round_index], strict=True)
        state = DeviceState(
            valid=valid,
            entropy_prefix=entropy_prefix,
            scales=scales,
            expected=[check.compute_expected(quantized_inputs[op.source]) for op, check in ops_and_checks],
            retained=[_flatten(tensors[value]) for value in self._schedule.get_retained_values(round_index)],
        )
        return secret_sharing.set_nan_unless_valid(entropy_is_valid, shares), state.to_key()

    def _decode_replies(
        self, round_index: int, processed: Tensor, state: DeviceState
    ) -> tuple[TensorMap, Tensor]:
        """Unmask and verify a round's replies. Return the available tensors, and the updated `valid` flag."""
        retained = zip(self._schedule.get_retained_values(round_index), state.retained, strict=True)
        tensors = {value: ops.cast(_reshape_like(x, value), "float32") for value, x in retained}
        scales = dict(zip(self._schedule.get_sent_values(round_index), state.scales, strict=True))
        round_ops = self._quantized_ops[round_index]
        sums_by_op = _split_columns(
            secret_sharing.combine_shares(processed),
            [count_elements(quantized.op.output) for quantized in round_ops],
        )

        check_results = []
        for quantized, check, sums, expected in zip(
            round_ops, self._checks[round_index], sums_by_op, state.expected, strict=True
        ):
            tensors[quantized.op.output] = quantized.compute_layer_output(sums, scales[quantized.op.source])
            check_results.append(check.verify_sums(sums, expected))
        # A client's known-answer test uses synthetic replies, and still needs finite scores.
        is_self_test = 1.0 - _is_different(state.entropy_prefix, _get_self_test_prefix(round_index))
        all_passed = functools.reduce(ops.minimum, check_results)
        return tensors, state.valid * ops.maximum(all_passed, is_self_test)

    def _process_shares(self, round_index: int, shares: Tensor) -> Tensor:
        sent_values = self._schedule.get_sent_values(round_index)
        rows = ops.cast(ops.reshape(shares, (-1, shares.shape[2])), "int32")
        inputs = dict(
            zip(
                sent_values,
                _split_columns(rows, [count_elements(value) for value in sent_values]),
                strict=True,
            )
        )
        results = [
            quantized.apply(inputs[quantized.op.source]) for quantized in self._quantized_ops[round_index]
        ]
        sums = ops.concatenate(results, axis=1)
        # Multiplying by 256 discards the top 8 bits and centers the low 24, without integer division.
        centered = ops.cast(sums * 256, "float32") * (1 / 256)
        return ops.reshape(centered, (-1, shares.shape[1], sums.shape[1]))

    def _process_shares_reference(self, round_index: int, shares: np.ndarray) -> np.ndarray:
        sent_values = self._schedule.get_sent_values(round_index)
        stops = np.cumsum([count_elements(value) for value in sent_values])
        rows = shares.reshape(-1, stops[-1])
        inputs = dict(zip(sent_values, np.split(rows, stops[:-1], axis=1), strict=True))
        results = [
            quantized.apply_reference(inputs[quantized.op.source])
            for quantized in self._quantized_ops[round_index]
        ]
        centered = center(np.concatenate(results, axis=1))
        return centered.astype(np.float32).reshape(*shares.shape[:2], -1)


def compute_round_shapes(schedule: Schedule, round_index: int) -> dict[str, list[int]]:
    """Return the shapes of a round's tensors, at batch size 1."""
    request_size, reply_size = schedule.compute_message_sizes(round_index)
    return {
        "entropy": [1, max(request_size, MIN_ENTROPY_SIZE)],
        "features": [1, 2, request_size],
        "key": [1, sum(_compute_key_segment_sizes(schedule, round_index))],
        "processed": [1, 2, reply_size],
    }


def _compute_key_segment_sizes(schedule: Schedule, round_index: int) -> list[int]:
    """Return the size of each tensor of a round's `DeviceState`."""
    scale_sizes = [1 for _ in schedule.get_sent_values(round_index)]
    expected_sizes = [math.prod(op.output_grid) for op in schedule.server_ops[round_index]]
    retained_sizes = [count_elements(value) for value in schedule.get_retained_values(round_index)]
    return [1, _ENTROPY_PREFIX_SIZE, *scale_sizes, *expected_sizes, *retained_sizes]


def _split_columns(rows: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Split `(batch, n)` along its last axis into segments of `sizes`."""
    stops = itertools.accumulate(sizes)
    return [slice_columns(rows, stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]


def _quantize_inputs(x: Tensor, consumers: list[QuantizedLinearOp]) -> tuple[Tensor, Tensor]:
    """Quantize the flat `x` to integers, and return them with their scale.

    The scale is the smallest for which no sum overflows in any of `consumers`.
    """
    # Normalize to [-1, 1] first, so that the squares neither overflow nor underflow.
    max_magnitude = ops.maximum(ops.max(ops.abs(x), axis=1, keepdims=True), 1e-30)
    x = x / max_magnitude
    min_scales = [
        ops.maximum(consumer.compute_patch_norm_bound(x), 1.0) / consumer.max_patch_norm
        for consumer in consumers
    ]
    scale = functools.reduce(ops.maximum, min_scales)
    return ops.floor(x / scale + 0.5), scale * max_magnitude


def _get_self_test_prefix(round_index: int) -> np.ndarray:
    """Return the prefix of the known-answer test's public entropy, which secure entropy does not match."""
    from renn_tf.client.known_answer import get_test_entropy  # only export needs the client

    return get_test_entropy(round_index, [1, _ENTROPY_PREFIX_SIZE])


def _is_different(first: Tensor, second: Tensor) -> Tensor:
    return secret_sharing.to_flag(ops.sum(ops.abs(first - second), axis=1, keepdims=True) > 0.0)


def _flatten(x: Tensor) -> Tensor:
    return ops.cast(ops.reshape(x, (-1, math.prod(x.shape[1:]))), "float32")


def _reshape_like(x: Tensor, value: Value) -> Tensor:
    return ops.reshape(x, (-1, *value.shape[1:]))
