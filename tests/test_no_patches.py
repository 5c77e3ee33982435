"""Importing and using this package does not monkey-patch Keras or TensorFlow."""

import inspect
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

WATCHED_NAMESPACES = (keras, keras.ops, keras.layers, keras.saving, keras.Layer, keras.Model, keras.Variable)
WATCHED_NAMESPACES += (
    keras.layers.Conv2D,
    keras.layers.Dense,
    tf,
    tf.nn,
    tf.Graph,
    tf.Operation,
    tf.Variable,
)


def snapshot_callables():
    """Return every function and class in the watched modules and classes, and on the default graph."""
    owners = [base for owner in WATCHED_NAMESPACES for base in getattr(owner, "__mro__", [owner])]
    attributes = {(repr(owner), name): value for owner in owners for name, value in vars(owner).items()}
    graph = tf.compat.v1.get_default_graph()
    for name, _ in inspect.getmembers(tf.Graph, inspect.isfunction):
        if inspect.isfunction(getattr(graph, name)):  # not a bound method, so it was set on this one graph
            attributes["the graph", name] = getattr(graph, name)
    return {key: value for key, value in attributes.items() if callable(value)}


def find_patches(before, after):
    """Return the changed keys, and those from this package. TensorFlow adds its own names lazily."""
    changed = [key for key, value in before.items() if after.get(key) != value]
    injected = [key for key, value in after.items() if "renn_tf" in str(getattr(value, "__module__", ""))]
    return changed + injected


@keras.saving.register_keras_serializable(package="tests")
class SnapshotLayer(keras.Layer):
    """Takes a snapshot while this package builds it, and while this package traces it."""

    snapshots = []

    def build(self, input_shape):
        SnapshotLayer.snapshots.append(snapshot_callables())

    def call(self, x):
        SnapshotLayer.snapshots.append(snapshot_callables())
        return x


def test_convert_load_and_train_patch_nothing(tmp_path, monkeypatch):
    from renn_tf import convert, zoo

    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    before = snapshot_callables()
    source_layers = [SnapshotLayer(name="a"), keras.layers.Conv2D(2, 3, name="b"), keras.layers.Flatten()]
    source = keras.Sequential([keras.Input((4, 4, 1)), *source_layers, keras.layers.Dense(2, "softmax")])
    convert(source, "a", "b", method="plain").save(tmp_path / "model.keras")
    SnapshotLayer.snapshots.clear()
    model = zoo.load(tmp_path / "model.keras")
    assert SnapshotLayer.snapshots
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.train_on_batch(np.ones((2, 4, 4, 1)), np.arange(2))
    for snapshot in [*SnapshotLayer.snapshots, snapshot_callables()]:
        assert not find_patches(before, snapshot)


@pytest.mark.slow
def test_import_patches_nothing():
    script = """if True:
        import os, sys
        from tests.test_no_patches import snapshot_callables, keras, find_patches
        assert "renn_tf" not in sys.modules
        def get_settings():
            return dict(os.environ), keras.config.dtype_policy().name, keras.config.image_data_format()
        before, initial_settings = snapshot_callables(), get_settings()
        import renn_tf.audit.runner, renn_tf.export.bundle, renn_tf.training, renn_tf.zoo
        assert not find_patches(before, snapshot_callables()) and get_settings() == initial_settings
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])
