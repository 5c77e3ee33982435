"""The equivariant layers and Muon compute on JAX what they compute on TensorFlow."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from renn_tf.training.muon import Muon
from tests.layers.cases import CASES, make_features


def compute_outputs():
    """Return each layer's output, and the variables after two Muon steps, from seeded NumPy values."""
    rng = np.random.default_rng(0)
    outputs = {}
    for name, build_layer in CASES.items():
        layer = build_layer()
        layer(make_features())
        layer.set_weights([rng.uniform(0.1, 1, weight.shape) for weight in layer.weights])
        outputs[name] = np.asarray(layer(make_features()))

    shapes = [(3, 3, 4, 8), (8,), (1, 1, 2, 8), (3, 3, 4, 8)]  # JAX batches the two kernels of one shape
    variables = [keras.Variable(np.zeros(shape, "float32")) for shape in shapes]
    optimizer = Muon(0.1)
    for _ in range(2):
        gradients = [keras.ops.convert_to_tensor(rng.normal(size=shape), "float32") for shape in shapes]
        optimizer.apply(gradients, variables)
    return outputs | {f"muon_{index}": variable.numpy() for index, variable in enumerate(variables)}


@pytest.mark.slow
def test_jax_outputs_match_tensorflow(tmp_path):
    path = tmp_path / "jax.npz"
    subprocess.run(
        [sys.executable, "-m", "tests.layers.test_jax", path],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "KERAS_BACKEND": "jax"},
        check=True,
    )
    with np.load(path) as actual:
        for name, expected in compute_outputs().items():
            np.testing.assert_allclose(actual[name], expected, rtol=1e-4, atol=1e-4, err_msg=name)


if __name__ == "__main__":
    np.savez(sys.argv[1], **compute_outputs())
