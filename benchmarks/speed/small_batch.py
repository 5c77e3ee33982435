"""Compare batch sizes 1 and 2 on every path. oneDNN can select a very slow kernel for batch size 1."""

import functools
from collections.abc import Callable

import numpy as np

from benchmarks.speed.fixtures import CLASSES, Fixtures, Row, make_random_images, start_server
from benchmarks.speed.timing import time_interleaved
from renn_tf.audit.simulation.target_loading import load_target
from renn_tf.client import Client
from renn_tf.entropy import draw_entropy
from renn_tf.zoo.builder import build_network


def measure(fixtures: Fixtures) -> Row:
    """Return the seconds for a call with one image, and with two."""
    config = fixtures.config
    images = make_random_images(2, config.image_shape).astype("float32")
    model = fixtures.build_model(config.key_architecture)
    bundle = fixtures.get_bundle(config.key_architecture, "plain")
    keras_model = build_network(config.key_architecture, config.image_shape, CLASSES, config.width)
    target = load_target(model)
    keras_model(images[:1])  # whatever kernel an eager call picks is cached for the whole process
    with start_server(bundle) as (url, _), Client(bundle) as local, Client(bundle, url) as remote:
        paths: dict[str, Callable[[np.ndarray], object]] = {
            "A split model's `predict_on_batch`": model.predict_on_batch,
            "Another Keras model's, in that process": keras_model.predict_on_batch,
            "`Client` with no server, in that process": local.predict,
            "`Client` and `renn serve`": remote.predict,
            "The audit's encoder": lambda x: target.encode(x, draw_entropy(len(x), target.entropy_size)),
        }
        calls = {
            f"{path}/{count}": functools.partial(call, images[:count])
            for path, call in paths.items()
            for count in (1, 2)
        }
        samples = time_interleaved(calls, config.quick)
    measurements = {name: {"seconds": seconds} for name, seconds in samples.items()}
    return {"network": config.key_architecture, "paths": list(paths), "figures": measurements}
