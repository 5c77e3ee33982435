import json
import os
import subprocess
import sys

import pytest

AUDIT_WITHOUT_TENSORFLOW_SCRIPT = """
import sys

sys.modules["tensorflow"] = sys.modules["ai_edge_litert"] = None
import keras
from renn_tf import audit, data, zoo

keras.utils.set_random_seed(0)
model = zoo.build("lenet", (28, 28, 1), 10, d=2, width=0.125)
audit.run(model, data.load("sample"), sys.argv[1], effort="tiny")
"""

CONCURRENT_READ_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
from renn_tf.audit.batching import predict_in_batches, get_weights_with_lock

network = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(2)])
expected_weights = network.get_weights()
with ThreadPoolExecutor() as pool:
    future = pool.submit(predict_in_batches, network, np.ones((2000, 8)), batch_size=2)
    while not future.done():
        assert all(map(np.array_equal, get_weights_with_lock(network), expected_weights))
assert future.result().shape == (2000, 2)
"""


@pytest.mark.slow
def test_get_weights_with_lock_is_safe_during_concurrent_prediction_on_jax():
    subprocess.run(
        [sys.executable, "-c", CONCURRENT_READ_SCRIPT], env=os.environ | {"KERAS_BACKEND": "jax"}, check=True
    )


@pytest.mark.slow
def test_run_audits_keras_model_on_jax_without_tensorflow(tmp_path):
    subprocess.run(
        [sys.executable, "-c", AUDIT_WITHOUT_TENSORFLOW_SCRIPT, tmp_path],
        env=os.environ | {"KERAS_BACKEND": "jax"},
        check=True,
    )
    summary = json.loads((tmp_path / "audit.json").read_text())["summary"]
    assert summary["phase_error"] < 0.25
    assert summary["reconstruction_rmse"] < 0.7 * summary["mean_image_rmse"]
