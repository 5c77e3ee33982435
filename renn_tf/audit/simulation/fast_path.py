"""A fast replacement for two servers, for when the audit needs the model's output but not the real replies.

The servers' step is linear, and the device uses only the difference of their replies, so it suffices to run
the step once on the difference of the two shares. Those values are small enough to be exact in float32, whose
convolutions are many times faster than int32 convolutions.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from renn_tf.modular import center

if TYPE_CHECKING:
    from tensorflow.core.framework.function_pb2 import FunctionDef

log = logging.getLogger(__name__)

type ServerFunction = Callable[[np.ndarray], np.ndarray]
_VERIFIED_ROW_COUNT = 2


class LinearFastPath:
    """Replaces one round's servers. The first call verifies it, and a mismatch falls back to the servers.

    Args:
        process: The real servers, which map shares `(batch, 2, n)` to replies `(batch, 2, m)`.
        linear: The same step for an even number of rows `(rows, 1, n)` of small values. By default each real
            server processes half of the rows.
    """

    def __init__(self, process: ServerFunction, linear: ServerFunction | None = None) -> None:
        self._process = process
        self._linear = linear or (lambda rows: process(rows.reshape(len(rows) // 2, 2, -1)))
        self._is_equivalent: bool | None = None

    def __call__(self, shares: np.ndarray) -> np.ndarray:
        if self._is_equivalent is None:
            self._is_equivalent = self._is_equal_to_servers(shares[:_VERIFIED_ROW_COUNT])
        return self._compute_replies(shares) if self._is_equivalent else self._process(shares)

    def _compute_replies(self, shares: np.ndarray) -> np.ndarray:
        """Return the replies that the servers would send if all masks were zero."""
        count, _, size = shares.shape
        differences = center(shares[:, 1] - shares[:, 0])
        even_count = count + count % 2
        rows = np.resize(differences, (even_count, 1, size))
        results = self._linear(rows).reshape(len(rows), -1)[:count]
        return np.stack([np.zeros_like(results), results], axis=1)

    def _is_equal_to_servers(self, shares: np.ndarray) -> bool:
        server_replies = self._process(shares)
        is_equivalent = np.array_equal(
            self._compute_replies(shares)[:, 1], center(server_replies[:, 1] - server_replies[:, 0])
        )
        if not is_equivalent:
            log.info("The servers' step is not linear, so the audit runs both servers in full.")
        return is_equivalent


def load_float_steps(saved_model: Path) -> list[ServerFunction]:
    """Return each round's step of an exported processor, with its int32 convolutions run in float32."""
    import tensorflow as tf

    from renn_tf.client import wire
    from renn_tf.client.local_processor import read_meta_graph

    meta_graph = read_meta_graph(saved_model)
    for function in meta_graph.graph_def.library.function:
        _convolve_in_float(function)
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(meta_graph.graph_def, name="")
    session = tf.compat.v1.Session(graph=graph)

    def create_step(index: int) -> ServerFunction:
        signature = meta_graph.signature_def[wire.get_signature_name(index, numeric=True)]
        (input_name,) = (tensor.name for tensor in signature.inputs.values())
        (output_name,) = (tensor.name for tensor in signature.outputs.values())
        return lambda rows: session.run(output_name, {input_name: rows})

    return [create_step(index) for index in range(len(meta_graph.signature_def) // 2)]


def _convolve_in_float(function: FunctionDef) -> None:
    """Rewrite each int32 convolution in `function` as a float32 convolution between casts.

    An exported graph has all of its convolutions in library functions.
    """
    import tensorflow as tf

    int32 = tf.int32.as_datatype_enum
    float32 = tf.float32.as_datatype_enum
    nodes = function.node_def

    def add_cast(name: str, source: str, from_type: int, to_type: int) -> str:
        cast = nodes.add(name=name, op="Cast", input=[source])
        cast.attr["SrcT"].type = from_type
        cast.attr["DstT"].type = to_type
        return f"{name}:y:0"

    for node in [node for node in nodes if node.op == "Conv2D" and node.attr["T"].type == int32]:
        name = node.name
        node.name = f"{name}_in_float"
        node.attr["T"].type = float32
        node.input[0] = add_cast(f"{name}_values", node.input[0], int32, float32)
        node.input[1] = add_cast(f"{name}_kernel", node.input[1], int32, float32)
        result = add_cast(f"{name}_result", f"{node.name}:output:0", float32, int32)
        # Consumers refer to "NAME:output:0", which an Identity node also provides.
        nodes.add(name=name, op="Identity", input=[result]).attr["T"].type = int32
