from dataclasses import replace

import keras
import numpy as np

from renn_tf import scoring, training
from renn_tf.training.muon import Muon, orthogonalize_matrices
from tests.training.toy_problem import RECIPE, build_toy_model, compute_max_difference, make_toy_data


def test_orthogonalize_matrices_keeps_singular_vectors_and_equalizes_values():
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=(36, 8)), full_matrices=False)
    matrix = np.float32(left * np.geomspace(1, 0.02, 8) @ right)
    for input_matrix, to_diagonal in (
        (matrix, lambda x: left.T @ x @ right.T),
        (matrix.T, lambda x: right @ x @ left),
    ):
        result = to_diagonal(
            np.asarray(orthogonalize_matrices(keras.ops.convert_to_tensor(input_matrix[None]))[0])
        )
        singular_values = np.diag(result)
        assert singular_values.min() > 0.65 and singular_values.max() < 1.25
        np.testing.assert_allclose(result, np.diag(singular_values), atol=1e-3)


def test_muon_differs_from_adam_only_for_convolution_kernels():
    shapes = [(3, 3, 4, 8), (3, 3, 4, 8), (4, 8), (8,)]
    random = np.random.default_rng(0)
    gradients = [np.float32(random.normal(size=shape)) for shape in shapes]
    gradients[1] *= 0
    steps = []
    for optimizer in (Muon(0.1), keras.optimizers.Adam(0.1)):
        variables = [keras.Variable(np.zeros(shape, "float32")) for shape in shapes]
        optimizer.apply([keras.ops.convert_to_tensor(gradient) for gradient in gradients], variables)
        steps.append([variable.numpy() for variable in variables])
    (kernel, zero_gradient_kernel, *others), (_, _, *adam_values) = steps

    assert 0.014 < np.sqrt(np.mean(kernel**2)) < 0.024 and np.vdot(kernel, gradients[0]) < 0
    assert not zero_gradient_kernel.any()
    assert compute_max_difference(others, adam_values) == 0


def test_train_with_muon_resumes_with_momentum(tmp_path):
    recipe = replace(RECIPE, optimizer="muon", schedule="constant", epochs=4)
    uninterrupted = training.train(build_toy_model, make_toy_data(), recipe, tmp_path / "unbroken")
    training.train(build_toy_model, make_toy_data(), replace(recipe, epochs=2), tmp_path / "resumed")
    resumed = training.train(build_toy_model, make_toy_data(), recipe, tmp_path / "resumed")
    assert scoring.evaluate(uninterrupted.predict_on_batch, make_toy_data().test)["accuracy"] == 1
    assert compute_max_difference(uninterrupted.get_weights(), resumed.get_weights()) < 1e-6
