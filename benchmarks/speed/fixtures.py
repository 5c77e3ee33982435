"""The benchmark's configuration, and the models, images and bundles that its rows share."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.timing import Schedule
from renn_tf import export, zoo
from renn_tf.cli.startup import suppress_native_stderr
from renn_tf.errors import RennError
from renn_tf.models import SplitModel

CLASSES = 10
CORES = os.process_cpu_count() or 1
RENN = Path(sys.executable).with_name("renn")
_SLOW = Schedule(rounds=5, sample_seconds=0.15)
_QUICK = Schedule(rounds=15, sample_seconds=0.03)

# A row's result. "figures" has each variant's samples of "seconds", and its "macs" or "bytes".
type Row = dict[str, Any]


@dataclass(frozen=True)
class BenchmarkConfig:
    """The sizes of the measurements. The defaults produce the published results; tests reduce them.

    Attributes:
        image_size: The image height and width.
        width: The channel multiplier of the networks.
        batch_size: The training batch size, or None for the recipe's.
        d_values: The values of d in the training and one-image rows.
        deep_architecture: The network of the one-image and cold-start rows.
        key_architecture, key_d_values: The network and the values of d in the key row.
        growth_d_values, growth_batch_sizes: The points of the growth row. The first of each is the base.
        encrypted_images: The number of images for TenSEAL, which takes seconds for each.
        slow, quick: The schedules for calls that take about a second, and about a millisecond.
    """

    image_size: int = 32
    width: float = 1.0
    batch_size: int | None = None
    d_values: tuple[int, ...] = (3, 5)
    deep_architecture: str = "resnet56"
    key_architecture: str = "resnet20"
    key_d_values: tuple[int, ...] = (2, 3, 4, 5)
    growth_d_values: tuple[int, ...] = (2, 4, 8, 16)
    growth_batch_sizes: tuple[int, ...] = (16, 128)
    encrypted_images: int = 10
    slow: Schedule = _SLOW
    quick: Schedule = _QUICK

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """CIFAR's shape, at the default size."""
        return (self.image_size, self.image_size, 3)


@dataclass(frozen=True)
class Fixtures:
    """Builds untrained models, which are as fast as trained ones, and caches bundles in `directory`."""

    config: BenchmarkConfig
    directory: Path

    def build_model(self, architecture: str, method: str = "renn", **options: Any) -> SplitModel:
        """Return a new model of the zoo."""
        return zoo.build(
            architecture, self.config.image_shape, CLASSES, method, width=self.config.width, **options
        )

    def get_bundle(self, architecture: str, method: str = "renn", d: int | None = None) -> Path:
        """Return the directory of a model's float32 bundle, which is exported on first use."""
        path = self.directory / f"{architecture}-{method}-{d}"
        if not path.exists():
            export_bundle(self.build_model(architecture, method, d=d), path)
        return path


def export_bundle(model: SplitModel, path: Path) -> Path:
    """Export a bundle as `renn export` does. Random weights are as fast as trained ones."""
    model.needs_training = False
    with suppress_native_stderr():
        return export.save_bundle(model, path, trust_server=True).path


def make_random_images(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return seeded uint8 noise."""
    return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)


@contextmanager
def start_server(bundle: Path) -> Iterator[list[str]]:
    """Run `renn serve` on free loopback ports, and yield its URLs for REST and for gRPC."""
    command = [str(RENN), "serve", str(bundle), "--port", "0", "--grpc-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            urls = re.findall(r"\w+://\S+", server.stdout.readline() if server.stdout else "")
            if not urls:
                raise RennError("`renn serve` did not start. See its error above.")
            yield urls
        finally:
            server.terminate()
