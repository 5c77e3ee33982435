"""Check that a layer, a model or a function commutes with rotations."""

import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import ops
from scipy.stats import ortho_group

from renn_tf._utils.equivariance import compute_equivariance_error, rotate_array
from renn_tf._utils.types import Tensor

_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


def assert_equivariant(
    layer: Callable[..., Tensor],
    inputs: Tensor = None,
    *,
    training: bool | None = None,
    tolerance: float | None = None,
    trials: int = 2,
    seed: int = 0,
) -> None:
    """Raise `AssertionError` unless `layer(R @ x)` equals `R @ layer(x)`, with a different R for each row.

    It also fails if the output is not finite or all zero, since either would pass a bare comparison.
    A Keras layer's state is restored after every call, so dropout repeats its mask and batch norm keeps
    its statistics.

    Args:
        layer: Maps `(batch, d, ...)`, or a list of such tensors, to `(batch, d, ...)`.
        inputs: An array, a list of arrays, or a shape `(batch, d, ...)` to fill with normal values.
            A model's own input shape is the default.
        training: Passed on to `layer`, unless None.
        tolerance: The maximum norm of the difference, relative to the output's. By default 1e-4, and more
            for half-precision outputs. Rounding can flip a near-tie in a max-pool, so a deep processor may
            need more.
        trials: The number of sets of rotations to test. Half of the matrices are reflections.
        seed: For the rotations and the random inputs.

    Example:
        >>> assert_equivariant(layers.Conv2D(8, 3), (4, 3, 16, 16, 2))
    """
    rng = np.random.default_rng(seed)
    if inputs is None:
        inputs = (4, *layer.input_shape[1:])  # type: ignore[attr-defined]
    if isinstance(inputs, tuple) and all(isinstance(size, int) for size in inputs):
        inputs = rng.standard_normal(inputs)
    inputs = keras.tree.map_structure(lambda x: np.asarray(x, "float32"), inputs)
    batch_size, d = keras.tree.flatten(inputs)[0].shape[:2]

    output, dtype = _call_preserving_state(layer, inputs, training)
    if output.shape[:2] != (batch_size, d):
        raise AssertionError(
            f"The output must be (batch, d, ...) = ({batch_size}, {d}, ...), not {output.shape}."
        )
    if not output.any():
        raise AssertionError("The output is all zero, so it shows nothing about equivariance.")
    tolerance = _TOLERANCES[dtype] if tolerance is None else tolerance
    for trial in range(trials):
        keys = ortho_group.rvs(d, size=batch_size, random_state=rng).reshape(batch_size, d, d)
        # Flip a row where needed, so that rotations and reflections alternate.
        target_determinants = (-1) ** (np.arange(batch_size) + trial)
        keys[:, 0] *= (np.linalg.det(keys) * target_determinants)[:, None]
        rotated_inputs = keras.tree.map_structure(functools.partial(rotate_array, keys=keys), inputs)
        rotated_output, _ = _call_preserving_state(layer, rotated_inputs, training)
        error = compute_equivariance_error(output, rotated_output, keys)
        if not error <= tolerance:
            raise AssertionError(f"Not equivariant: the relative error is {error:.3g}, above {tolerance:g}.")


def _call_preserving_state(
    layer: Callable[..., Tensor], inputs: Tensor, training: bool | None
) -> tuple[np.ndarray, str]:
    inputs = keras.tree.map_structure(ops.convert_to_tensor, inputs)
    if isinstance(layer, keras.Layer) and not layer.built:
        layer(inputs)
    state = [(variable, variable.numpy()) for variable in getattr(layer, "non_trainable_variables", ())]
    output = layer(inputs) if training is None else layer(inputs, training=training)
    for variable, value in state:
        variable.assign(value)
    values = ops.convert_to_numpy(output).astype("float64")
    if not np.isfinite(values).all():
        raise AssertionError("The output contains NaN or infinity.")
    return values, keras.backend.standardize_dtype(output.dtype)
