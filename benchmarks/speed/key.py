"""Measure the fraction of the LiteRT encoder's time spent on key generation and rotation."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from benchmarks.speed import macs
from benchmarks.speed.fixtures import Fixtures, Row
from benchmarks.speed.timing import time_interleaved
from renn_tf import layers
from renn_tf.cli.startup import suppress_native_stderr
from renn_tf.export.litert import converter as litert_converter
from renn_tf.export.litert import steps
from renn_tf.models import SplitModel


def measure(fixtures: Fixtures) -> Row:
    """For each d, time the encoder and its key and rotation alone. The rest is their difference."""
    calls = {}
    mac_counts = {}
    for d in fixtures.config.key_d_values:
        model = fixtures.build_model(fixtures.config.key_architecture, d=d)
        key = trace_key_and_rotation(model)
        encoder = macs.trace_function(
            lambda *inputs, model=model: model.encoder(list(inputs)),
            (1, *model.image_shape),
            (1, model.entropy_size),
        )
        with suppress_native_stderr():
            converter = tf.lite.TFLiteConverter.from_concrete_functions([key], tf.Module())
            calls[f"d{d}_key"] = make_invoker(converter.convert())
            encode, _ = steps.make_device_steps(model, model.protocol())
            calls[f"d{d}_encoder"] = make_invoker(litert_converter.convert_step(encode))
        mac_counts[f"d{d}_key"] = macs.count_graph_macs(key)
        mac_counts[f"d{d}_encoder"] = macs.count_graph_macs(encoder)

    samples = time_interleaved(calls, fixtures.config.quick)
    measurements = {}
    for d in fixtures.config.key_d_values:
        key_name = f"d{d}_key"
        encoder_name = f"d{d}_encoder"
        rest = np.subtract(samples[encoder_name], samples[key_name]).tolist()
        measurements[key_name] = {"seconds": samples[key_name], "macs": mac_counts[key_name]}
        measurements[f"d{d}_rest"] = {
            "seconds": rest,
            "macs": mac_counts[encoder_name] - mac_counts[key_name],
        }
    return {"network": fixtures.config.key_architecture, "figures": measurements}


def trace_key_and_rotation(model: SplitModel) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
    """Return the encoder's own two layers as a graph: stacked features, entropy -> rotated features, key."""
    (rotate,) = (layer for layer in model.encoder.layers if isinstance(layer, layers.Rotate))

    def run(stacked: tf.Tensor, entropy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        key = model.encoder.get_layer("key")(entropy)
        return rotate([stacked, key]), key

    return macs.trace_function(run, (1, *model.processor.input_shape[1:]), (1, model.entropy_size))


def make_invoker(model_bytes: bytes) -> Callable[[], None]:
    """Return a function that invokes a LiteRT model on preloaded inputs, so that no copy is timed."""
    interpreter = Interpreter(model_content=model_bytes)
    interpreter.allocate_tensors()
    rng = np.random.default_rng(0)
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], rng.random(detail["shape"], np.float32))
    return interpreter.invoke
