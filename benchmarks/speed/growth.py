"""Measure how training and prediction time and memory scale with d, batch size and pixel count."""

import functools
import gc
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import tensorflow as tf

from benchmarks.speed import macs, memory
from benchmarks.speed.fixtures import CLASSES, BenchmarkConfig, Fixtures, Row, make_random_images
from benchmarks.speed.timing import Schedule, time_interleaved
from benchmarks.speed.trainer import SteppedTrainer
from renn_tf import zoo
from renn_tf.cli.startup import suppress_native_stderr
from renn_tf.zoo import recipes

NETWORK = "lenet"


class Point(NamedTuple):
    """One combination of d, batch size and image size."""

    d: int
    batch_size: int
    height: int
    width: int

    @property
    def name(self) -> str:
        """The point's key in the results."""
        return f"d{self.d}_batch{self.batch_size}_{self.height}x{self.width}"


def make_axes(config: BenchmarkConfig) -> dict[str, dict[int, Point]]:
    """Return each axis's points by their value on it. All three axes start from one base point."""
    base = Point(
        config.growth_d_values[0], config.growth_batch_sizes[0], config.image_size, config.image_size
    )
    larger = base._replace(height=config.image_size * 5 // 2, width=config.image_size * 4)
    return {
        "d": {d: base._replace(d=d) for d in config.growth_d_values},
        "batch size": {count: base._replace(batch_size=count) for count in config.growth_batch_sizes},
        "pixels": {point.height * point.width: point for point in (base, larger)},
    }


def measure(fixtures: Fixtures) -> Row:
    """Measure in a new process, because the allocator is selected at startup."""
    with (
        suppress_native_stderr(),
        mock.patch.dict(os.environ, memory.EXACT_ALLOCATION),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_measure_in_process, fixtures.config).result()


def _measure_in_process(config: BenchmarkConfig) -> Row:
    gc.freeze()  # a full collection would otherwise traverse all of TensorFlow's objects
    grid = make_axes(config)
    calls: dict[str, Callable[[], object]] = {}
    mac_counts = {}
    all_points = [point for points in grid.values() for point in points.values()]
    with ExitStack() as stack:
        for point in dict.fromkeys(all_points):  # the base point lies on every axis, and is measured once
            shape = (point.height, point.width, 3)
            build = functools.partial(zoo.build, NETWORK, shape, CLASSES, d=point.d, width=config.width)
            recipe = recipes.for_model(NETWORK, batch_size=point.batch_size, steps_per_execution=1)
            trainer = stack.enter_context(SteppedTrainer.start(build, shape, recipe))
            images = tf.constant(make_random_images(point.batch_size, shape), tf.float32)
            predict = macs.trace_function(trainer.model, images.shape)
            calls[f"training_{point.name}"] = trainer.step
            mac_counts[f"training_{point.name}"] = macs.count_training_macs(trainer.model, point.batch_size)
            calls[f"prediction_{point.name}"] = functools.partial(predict, images)
            mac_counts[f"prediction_{point.name}"] = macs.count_graph_macs(predict)

        for call in calls.values():
            call()  # the first call traces, which takes memory too
        peak_increases = {name: memory.measure_peak_increase(call) for name, call in calls.items()}
        memory.enable_memory_reuse()
        samples = time_interleaved(calls, Schedule(config.slow.rounds, config.quick.sample_seconds))

    return {
        "network": NETWORK,
        "axes": {
            axis: [[value, point.name] for value, point in points.items()] for axis, points in grid.items()
        },
        "base": next(iter(grid["pixels"].values()))._asdict(),
        "figures": {
            name: {"seconds": samples[name], "bytes": [peak_increases[name]], "macs": mac_counts[name]}
            for name in calls
        },
    }
