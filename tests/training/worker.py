"""Train in a separate process: python -m tests.training.worker jax|mirrored OUTPUT_DIRECTORY."""

import sys
from pathlib import Path

mode, output_directory = sys.argv[1], Path(sys.argv[2])
if mode == "jax":
    sys.modules["tensorflow"] = None  # simulates a machine without TensorFlow
    strategy = None
else:
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

from dataclasses import replace  # noqa: E402

import numpy as np  # noqa: E402

from renn_tf import training  # noqa: E402
from tests.training.toy_problem import RECIPE, build_toy_model, make_toy_arrays, make_toy_data  # noqa: E402

recipe = replace(RECIPE, epochs=8, steps_per_execution=1 if strategy else 3)
model = training.train(
    lambda: build_toy_model("renn", d=3),
    make_toy_data(),
    recipe,
    output_directory / "renn",
    strategy=strategy,
)
np.save(output_directory / "features.npy", model.extractor(make_toy_arrays()[0].astype(np.float32)))
if strategy:
    training.train(
        build_toy_model,
        make_toy_data(),
        replace(RECIPE, optimizer="sgd"),
        output_directory / "plain",
        strategy=strategy,
    )
