"""Convert a function of tensors into a float32 LiteRT file."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import keras
import tensorflow as tf

from renn_tf._utils import internals
from renn_tf.client.manifest import Shapes
from renn_tf.errors import RennError, escape_control_characters


@dataclass(frozen=True)
class DeviceStep:
    """The computation of one device file.

    Attributes:
        path: The file's path in the bundle.
        signature: The signature name that an app calls.
        inputs: The shape of each argument of `function`, by name and in order.
        function: Maps float32 tensors to a dict of float32 tensors.
    """

    path: str
    signature: str
    inputs: Shapes
    function: Callable[..., dict[str, tf.Tensor]]


def convert_step(step: DeviceStep) -> bytes:
    """Return the step's file, which has only builtin ops and only the weights that the step reads."""
    specs = [tf.TensorSpec(shape, tf.float32, name) for name, shape in step.inputs.items()]
    traced = tf.function(step.function, input_signature=specs, autograph=False)  # AutoGraph takes seconds
    traced.get_concrete_function()
    archive = keras.export.ExportArchive()
    archive.add_endpoint(step.signature, traced)
    with tempfile.TemporaryDirectory() as directory:
        archive.write_out(directory, verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(directory, signature_keys=[step.signature])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            return converter.convert()
        except Exception as error:
            if not internals.is_converter_error(error):
                raise
            raise RennError(f"{step.path} cannot be converted: {_summarize_error(str(error))}") from error


def _summarize_error(report: str) -> str:
    """Extract the cause from the converter's error report, which can be thousands of lines long."""
    ops = sorted(set(re.findall(r"'tf\.(\w+)' op", report)))
    if not ops:
        first_line = report.strip().partition("\n")[0]
        return f"{escape_control_characters(first_line[:300])}. Replace the layer that caused it."
    # An op's name is the path of its enclosing layers, as in "model_1/block_1/Svd@__inference_12".
    match = re.search(r'"([^"@]+)/[^"/@]+@__inference', report)
    location = "" if match is None else f", in the layer {match[1]!r}"
    return (
        f"LiteRT has no builtin for {', '.join(ops)}{location}. Replace that layer with a built-in Keras "
        "layer."
    )
