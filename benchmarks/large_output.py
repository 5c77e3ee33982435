"""Measure `masked` where it saves storage: a backbone on the device, and 50,000 classes on two servers."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import keras
import numpy as np
import typer

from benchmarks import commands, pages, pretrained_page
from renn_tf import convert, costs, data, export
from renn_tf._utils.files import write_json
from renn_tf.client import Client
from renn_tf.client.codec import Codec
from renn_tf.experiments import machine
from renn_tf.export import serving
from renn_tf.zoo import backbones

SOURCE = "hf://timm/resnet18.a1_in1k"
IMAGE_SIZE = 128
CLASSES = 50_000
DEVICE_SIZE = 15
IMAGE_COUNT = 100
RESULT = pages.RESULTS / "large_output.json"

app = pages.create_app(__doc__)


@dataclass(frozen=True, kw_only=True)
class Row:
    """One method's int8 bundle.

    Attributes:
        planned_bytes: The size of the device files that `renn plan` estimates.
        traffic: The request and reply bytes per image, before any base64 encoding.
        link_seconds: Their computed transfer time on `costs.MOBILE_LINK`.
        same_label: The fraction of images on which the bundle and the Keras model predict the same class.
    """

    device_bytes: int
    planned_bytes: int
    rounds: int
    traffic: int
    link_seconds: float
    same_label: float


@app.command()
def main(
    data_source: Annotated[str, typer.Option("--data", help="Any images. Their labels are not used.")],
    result: Annotated[
        Path, typer.Option(dir_okay=False, help="Only the default path updates the page.")
    ] = RESULT,
) -> None:
    images = data.load(data_source, (IMAGE_SIZE, IMAGE_SIZE, 3)).test.arrays(IMAGE_COUNT)[0]
    source = build_network()
    labels = source.predict(images.astype(np.float32), verbose=0).argmax(axis=1)
    rows = {
        "on_device": measure_method(source, "on_device", None, images, labels),
        "masked": measure_method(source, "masked", DEVICE_SIZE, images, labels),
    }
    record = {
        "classes": CLASSES,
        "pictures": len(images),
        "distinct_labels": len(set(labels)),
        "link": str(costs.MOBILE_LINK),
        "rows": {method: asdict(row) for method, row in rows.items()},
        "machine": machine.describe_machine(),
    }
    write_json(result, record)
    print(record)
    if result == RESULT:
        pretrained_page.write_page()


def build_network() -> keras.Model:
    """Return the pretrained backbone with a random output layer. Costs do not depend on the weights."""
    keras.utils.set_random_seed(0)
    pretrained = backbones.load(SOURCE, IMAGE_SIZE)
    features = pretrained.get_layer("avg_pool").output
    return keras.Model(pretrained.input, keras.layers.Dense(CLASSES, "softmax", name="products")(features))


def measure_method(
    source: keras.Model, method: str, device_size: float | None, images: np.ndarray, labels: np.ndarray
) -> Row:
    """Export `source` with `method`, and run `images` through the bundle and its loopback servers."""
    model = convert(source, method=method, device_size=device_size)
    with TemporaryDirectory() as directory, ExitStack() as stack:
        manifest = export.save_bundle(model, directory, quantize="int8").manifest
        urls = [stack.enter_context(serving.running(directory)).url for _ in range(model.servers)]
        scores = Client(directory, server=urls or None).predict(images)
        device_bytes = commands.get_device_bytes(Path(directory))
    codecs = [Codec(manifest, round_index) for round_index in range(model.rounds)]
    sent_bytes = model.servers * sum(codec.request_size for codec in codecs)
    received_bytes = model.servers * sum(codec.reply_size for codec in codecs)
    return Row(
        device_bytes=device_bytes,
        planned_bytes=costs.measure(model).device_bytes,
        rounds=model.rounds,
        traffic=sent_bytes + received_bytes,
        link_seconds=costs.MOBILE_LINK.seconds(model.rounds, sent_bytes, received_bytes),
        same_label=float(np.mean(scores.argmax(axis=1) == labels)),
    )


if __name__ == "__main__":
    pages.run_app(app)
