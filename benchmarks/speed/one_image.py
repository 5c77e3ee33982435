"""Time one image, and a pack of d, through a bundle's three exported submodels, without a transport."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.fixtures import Fixtures, Row, make_random_images
from benchmarks.speed.timing import time_interleaved
from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor

PARTS = ("encoder", "processor", "decoder")


class LocalPipeline:
    """A bundle's encoder and decoder in LiteRT, and its processor in TensorFlow."""

    def __init__(self, bundle: Path) -> None:
        self.device = Device(bundle)
        self.processor = LocalProcessor(bundle)
        self.manifest = self.device.manifest
        self.macs = self.manifest.costs["device_macs"] + self.manifest.costs["server_macs"]

    def predict_unpacked(self, images: np.ndarray) -> np.ndarray:
        """Return the scores of `images`, with one request row per image."""
        features, keys = self.device.encode(images)
        return self.device.decode(self.processor(features), keys)

    def predict_packed(self, images: np.ndarray) -> np.ndarray:
        """Return the scores of d images that share a row."""
        features, keys = self.device.encode_pack(images)
        return self.device.decode_pack(self.processor(features), keys)

    def make_part_calls(self, image: np.ndarray) -> dict[str, Callable[[], object]]:
        """Return a call for each of `PARTS`."""
        features, keys = self.device.encode(image)
        calls = (
            functools.partial(self.device.encode, image),
            functools.partial(self.processor, features),
            functools.partial(self.device.decode, self.processor(features), keys),
        )
        return dict(zip(PARTS, calls, strict=True))


def measure(fixtures: Fixtures) -> Row:
    """Return seconds and multiply-adds per image. A pack is compared with a baseline batch of d."""
    network = fixtures.config.deep_architecture
    images = make_random_images(max(fixtures.config.d_values), fixtures.config.image_shape)
    baseline = LocalPipeline(fixtures.get_bundle(network, "extra_layers"))
    pipelines = {"extra_layers": baseline} | {
        f"d{d}": LocalPipeline(fixtures.get_bundle(network, d=d)) for d in fixtures.config.d_values
    }

    calls: dict[str, Callable[[], object]] = {}
    measurements: dict[str, dict[str, Any]] = {}

    def add_variant(name: str, call: Callable[[np.ndarray], object], count: int, macs: float) -> None:
        calls[name] = functools.partial(call, images[:count])
        measurements[name] = {"images": count, "macs": macs}

    for name, pipeline in pipelines.items():
        add_variant(name, pipeline.predict_unpacked, 1, pipeline.macs)
    for d in fixtures.config.d_values:
        pipeline = pipelines[f"d{d}"]
        add_variant(f"extra_layers_batch{d}", baseline.predict_unpacked, d, baseline.macs)
        # A pack needs the baseline's MACs and the rotation, and no counterparts.
        rotation_macs = d * (pipeline.manifest.feature_size + pipeline.manifest.processed_size)
        add_variant(f"d{d}_packed", pipeline.predict_packed, d, baseline.macs + rotation_macs)
    for name, pipeline in pipelines.items():
        for part, call in pipeline.make_part_calls(images[:1]).items():
            calls[f"{name}_{part}"] = call
            measurements[f"{name}_{part}"] = {"images": 1}

    for name, samples in time_interleaved(calls, fixtures.config.quick).items():
        measurements[name]["seconds"] = [seconds / measurements[name]["images"] for seconds in samples]
    return {"network": network, "figures": measurements}
