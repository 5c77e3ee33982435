"""Measure training speed against the unprotected baselines, and for ResNet-20 against PyTorch."""

import functools
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import Any

from benchmarks import pages
from benchmarks.speed import macs
from benchmarks.speed.fixtures import CLASSES, CORES, Fixtures, Row
from benchmarks.speed.timing import time_interleaved
from benchmarks.speed.trainer import SteppedTrainer
from renn_tf.errors import RennError
from renn_tf.zoo import recipes

# With oneDNN, TensorFlow reuses freed memory. These variables make glibc do the same for PyTorch, which
# avoids page faults.
_MEMORY_REUSE_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def measure(fixtures: Fixtures, architecture: str, pytorch: bool = False) -> Row:
    """Return each variant's seconds and forward multiply-adds per training image."""
    variants: dict[str, dict[str, Any]] = {name: {"method": name} for name in ("plain", "extra_layers")}
    tuned = recipes.model_options(architecture, width=fixtures.config.width)
    del tuned["width"]
    for d in fixtures.config.d_values:
        variants[f"d{d}_critic_off"] = {"method": "renn", "d": d, "critic_weight": 0}
        variants[f"d{d}"] = {"method": "renn", "d": d}
        variants[f"d{d}_recipe"] = {"method": "renn", "d": d, **tuned}
    batch_size = fixtures.config.batch_size or recipes.for_model(architecture).batch_size

    steps: dict[str, Callable[[], object]] = {}
    images_per_step: dict[str, int] = {}
    macs_per_image: dict[str, float] = {}
    models = {}
    versions = {}
    with ExitStack() as stack:
        for name, options in variants.items():
            recipe = recipes.for_model(architecture, options["method"], batch_size=batch_size)
            build = functools.partial(fixtures.build_model, architecture, **options)
            trainer = stack.enter_context(SteppedTrainer.start(build, fixtures.config.image_shape, recipe))
            steps[name] = trainer.step
            images_per_step[name] = trainer.images_per_step
            models[name] = trainer.model
            macs_per_image[name] = macs.count_training_macs(trainer.model, batch_size) / batch_size
        if pytorch:
            parameter_count = sum(
                math.prod(weight.shape) for weight in models["extra_layers"].trainable_weights
            )
            steps["pytorch"] = stack.enter_context(
                _start_pytorch_baseline(fixtures.config.image_size, batch_size, parameter_count)
            )
            images_per_step["pytorch"] = batch_size
            macs_per_image["pytorch"] = macs_per_image["extra_layers"]
            versions["torch"] = metadata.version("torch")
        samples = time_interleaved(steps, fixtures.config.slow)

    measurements = {
        name: {
            "seconds": [seconds / images_per_step[name] for seconds in samples[name]],
            "macs": macs_per_image[name],
        }
        for name in steps
    }
    return {"network": architecture, "batch_size": batch_size, "versions": versions, "figures": measurements}


@contextmanager
def _start_pytorch_baseline(
    image_size: int, batch_size: int, parameter_count: int
) -> Iterator[Callable[[], str]]:
    """Yield a function that runs one step in a subprocess, so that the libraries share no thread pool."""
    arguments = (image_size, batch_size, CLASSES, CORES)
    command = [sys.executable, "-m", "benchmarks.speed.torch_baseline", *map(str, arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command,
        stdin=pipe,
        stdout=pipe,
        text=True,
        cwd=pages.ROOT,
        env=os.environ | _MEMORY_REUSE_ENVIRONMENT,
    ) as process:

        def read_reply() -> str:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            reply = process.stdout.readline()
            if not reply:
                raise RennError("The PyTorch baseline exited. See its error above.")
            return reply

        actual_count = int(read_reply())
        if actual_count != parameter_count:
            raise RennError(
                f"The PyTorch baseline has {actual_count} parameters and extra_layers has {parameter_count}. "
                "Update benchmarks/speed/torch_baseline.py to match the zoo's layers."
            )
        yield read_reply
