"""Assign each node between the cuts to the device or to the servers, and to a round."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import keras
from keras import layers, ops

from renn_tf.conversion.graph import Node, Value
from renn_tf.methods.masked import freivalds
from renn_tf.methods.masked.linear import LinearOp

type Task = Node | LinearOp

_BYTES_PER_SHARE_PAIR = 6  # 24 bits for each of two servers


class Schedule:
    """An as-soon-as-possible schedule of `nodes`, so parallel branches use the same round.

    Attributes:
        server_ops: For each round, the linear operations that the servers run.
        device_nodes: The nodes that the device runs before each round, and after the last.
    """

    def __init__(self, nodes: Sequence[Node], start: Value, end: Value) -> None:
        self.start = start
        self.end = end
        gate_values = _find_gate_values(nodes)
        tasks: list[Task] = []
        for node in nodes:
            if _get_outputs(node)[0] in gate_values:
                tasks.append(node)
            else:
                tasks.extend(_split_into_tasks(node, start))

        self._available_from = {start: 0}  # the first device step that can read each value
        self._last_use = {end: math.inf}  # the last device step that reads it
        server_ops: dict[int, list[LinearOp]] = defaultdict(list)
        device_nodes: dict[int, list[Node]] = defaultdict(list)
        for task in _remove_unused_tasks(tasks, end):
            round_index = max((self._available_from[value] for value in task.inputs), default=0)
            for value in task.inputs:
                self._last_use[value] = max(round_index, self._last_use.get(value, 0))
            if isinstance(task, LinearOp):
                server_ops[round_index].append(task)
                self._available_from[task.output] = round_index + 1
            else:
                device_nodes[round_index].append(task)
                self._available_from.update(dict.fromkeys(_get_outputs(task), round_index))
        round_count = len(server_ops)
        self.server_ops = [server_ops[round_index] for round_index in range(round_count)]
        self.device_nodes = [device_nodes[round_index] for round_index in range(round_count + 1)]

    def get_sent_values(self, round_index: int) -> list[Value]:
        """Return the values that a round sends. An input of several layers appears once."""
        return list(dict.fromkeys(op.source for op in self.server_ops[round_index]))

    def get_retained_values(self, round_index: int) -> list[Value]:
        """Return the values that the device retains across a round, such as a skip connection."""
        available = [value for value, first_step in self._available_from.items() if first_step <= round_index]
        return [value for value in available if round_index < self._last_use.get(value, 0)]

    def compute_message_sizes(self, round_index: int) -> tuple[int, int]:
        """Return the number of elements in each server's request and reply in a round."""
        request_size = sum(count_elements(value) for value in self.get_sent_values(round_index))
        reply_size = sum(count_elements(op.output) for op in self.server_ops[round_index])
        return request_size, reply_size

    @property
    def all_server_ops(self) -> list[LinearOp]:
        """The servers' operations of all rounds, in order."""
        return [op for round_ops in self.server_ops for op in round_ops]

    @property
    def traffic(self) -> tuple[int, int]:
        """The total request bytes and the total reply bytes for one image."""
        sizes = [self.compute_message_sizes(round_index) for round_index in range(len(self.server_ops))]
        request_size = sum(size for size, _ in sizes)
        reply_size = sum(reply_size for _, reply_size in sizes)
        return _BYTES_PER_SHARE_PAIR * request_size, _BYTES_PER_SHARE_PAIR * reply_size

    @property
    def server_weight_count(self) -> int:
        """The number of weights that move from the device to the servers. A shared layer counts once."""
        kernel_sizes = {id(op.layer): math.prod(op.kernel_shape) for op in self.all_server_ops}
        return sum(kernel_sizes.values())

    @property
    def check_bytes(self) -> int:
        """The bytes that the device stores for Freivalds' check."""
        return sum(freivalds.count_stored_bytes(op) for op in self.all_server_ops)

    @property
    def server_macs(self) -> int:
        """One server's MACs per image."""
        return sum(math.prod(op.kernel_shape) * _count_positions(op.output) for op in self.all_server_ops)


def count_elements(value: Value) -> int:
    """Return the number of elements of `value` per image."""
    return math.prod(value.shape[1:])


def _count_positions(value: Value) -> int:
    return math.prod(value.shape[1:-1])


def _get_outputs(task: Task) -> list[Value]:
    return keras.tree.flatten(task.output)


def _find_gate_values(nodes: Sequence[Node]) -> set[Value]:
    """Return the vectors that are eventually combined with a feature map, as in squeeze-and-excitation.

    Their layers have too few weights to justify a round trip.
    """
    gate_values: set[Value] = set()
    for node in reversed(nodes):
        has_feature_map_input = any(_count_positions(value) > 1 for value in node.inputs)
        has_gate_output = not gate_values.isdisjoint(_get_outputs(node))
        if has_feature_map_input or has_gate_output:
            gate_values.update(value for value in node.inputs if _count_positions(value) == 1)
    return gate_values


def _split_into_tasks(node: Node, start: Value) -> list[Task]:
    """Express `node` as a device node, a server op, or both. A subclass always runs on the device."""
    layer = node.layer
    layer_class = type(layer)
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        return [node]
    if layer_class is layers.SeparableConv2D:
        depthwise = _make_depthwise_node(node)
        return [depthwise, LinearOp.from_pointwise(layer, "pointwise_kernel", depthwise.output, node.output)]
    if layer_class is layers.Dense and not layer.quantization_mode:
        return [LinearOp.from_pointwise(layer, "kernel", node.inputs[0], node.output)]
    if layer_class in (layers.Conv1D, layers.Conv2D):
        is_depthwise = layer.groups > 1 and layer.kernel.shape[-2] == 1
        if not is_depthwise:
            return [LinearOp.from_convolution(layer, node.inputs[0], node.output, start)]
    return [node]


def _make_depthwise_node(node: Node) -> Node:
    """Return the depthwise stage of a separable convolution, which has few weights and runs on the device."""
    layer = node.layer
    convolve = functools.partial(
        ops.depthwise_conv,
        kernel=layer.depthwise_kernel,
        strides=layer.strides,
        padding=layer.padding,
        dilation_rate=layer.dilation_rate,
    )
    depthwise = Node(f"{node.name}_depthwise", convolve, node.args, {})
    channels = layer.pointwise_kernel.shape[2]
    depthwise.output = Value((*node.output.shape[:-1], channels), depthwise)
    return depthwise


def _remove_unused_tasks(tasks: list[Task], end: Value) -> list[Task]:
    """Remove the tasks that `end` does not depend on: zero padding that was folded into a server op."""
    live_values = {end}
    live_tasks = []
    for task in reversed(tasks):
        if live_values.intersection(_get_outputs(task)):
            live_values.update(task.inputs)
            live_tasks.append(task)
    return live_tasks[::-1]
