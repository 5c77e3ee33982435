"""Time one image through a `masked` ResNet-18 and two servers, against the unsplit model in LiteRT."""

import functools
from collections.abc import Callable
from contextlib import ExitStack

import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from benchmarks.masked import CUTS, IMAGE_SIZE
from benchmarks.speed.fixtures import Fixtures, Row, export_bundle, make_random_images, start_server
from benchmarks.speed.link import Link
from benchmarks.speed.timing import Schedule, time_interleaved
from renn_tf import convert
from renn_tf.cli.startup import suppress_native_stderr
from renn_tf.client import Client
from renn_tf.zoo import backbones

ROUND_TRIP = 0.03  # seconds
BANDWIDTH = 20e6  # bits per second


def measure(fixtures: Fixtures) -> Row:
    """Return the seconds from pixels to scores, on loopback and over a simulated link."""
    name, cuts = next(iter(CUTS.items()))
    source = backbones.load(name, IMAGE_SIZE)
    image = make_random_images(1, (IMAGE_SIZE, IMAGE_SIZE, 3)).astype("float32")
    bundle = export_bundle(convert(source, *cuts, method="masked"), fixtures.directory / "masked")
    with suppress_native_stderr():
        source.export(
            fixtures.directory / "whole",
            input_signature=[tf.TensorSpec(image.shape, name="image")],
            verbose=False,
        )
        unsplit_model = tf.lite.TFLiteConverter.from_saved_model(
            str(fixtures.directory / "whole"), ["serve"]
        ).convert()
    run = Interpreter(model_content=unsplit_model, num_threads=1).get_signature_runner()

    loopback_calls: dict[str, Callable[[], object]] = {"whole": functools.partial(run, image=image)}
    link_calls = {}
    link = Link(ROUND_TRIP, BANDWIDTH)
    with ExitStack() as stack:
        servers = [stack.enter_context(start_server(bundle)) for _ in range(2)]
        for transport, urls in zip(("rest", "grpc"), zip(*servers, strict=True), strict=True):
            client = stack.enter_context(Client(bundle, urls))
            link_client = stack.enter_context(
                Client(bundle, [stack.enter_context(link.proxy(url)) for url in urls])
            )
            loopback_calls[transport] = functools.partial(client.predict, image)
            link_calls[f"{transport}_link"] = functools.partial(link_client.predict, image)
        samples = time_interleaved(
            loopback_calls, Schedule(rounds=fixtures.config.quick.rounds, sample_seconds=0.25)
        )
        samples |= time_interleaved(link_calls, Schedule(rounds=3, sample_seconds=0))
    return {
        "side": IMAGE_SIZE,
        "rounds": client.manifest.rounds,
        "costs": client.manifest.costs,
        "link": {"round_trip": ROUND_TRIP, "bandwidth": BANDWIDTH},
        "figures": {name: {"seconds": seconds} for name, seconds in samples.items()},
    }
