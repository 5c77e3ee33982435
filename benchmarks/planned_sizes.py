"""Compare the device sizes that `renn plan` estimates for ResNet-18 with those of int8 exports."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import keras
import numpy as np
import typer

from benchmarks import commands, pages, pretrained_page
from renn_tf import convert, data, export
from renn_tf._utils.files import write_json
from renn_tf.experiments import machine
from renn_tf.zoo import backbones, deployments

SOURCE = "hf://timm/resnet18.a1_in1k"
IMAGE_SIZE = 128
METHODS = ("on_device", "masked", "bounded", "renn")
CLASSES = 5
IMAGE_COUNT = 120
RESULT = pages.RESULTS / "planned_sizes.json"

app = pages.create_app(__doc__)


@app.command()
def main(
    result: Annotated[
        Path, typer.Option(dir_okay=False, help="Only the default path updates the page.")
    ] = RESULT,
) -> None:
    source = build_network()
    with TemporaryDirectory() as directory:
        file = Path(directory) / "resnet18.keras"
        source.save(file)
        constraints = deployments.DeploymentConstraints(
            source=str(file), device_size=None, operators=2, image_size=None, classes=None
        )
        comparison = deployments.compare_deployments(constraints)
    rows = {}
    for deployment in comparison.deployments:
        if deployment.method in METHODS and deployment.costs is not None:
            rows[deployment.method] = {
                "planned": deployment.costs.device_bytes,
                "exported": measure_exported_bytes(source, deployment.method),
            }
            print(deployment.method, rows[deployment.method])
    write_json(result, {"rows": rows, "machine": machine.describe_machine()})
    if result == RESULT:
        pretrained_page.write_page()


def build_network() -> keras.Model:
    """Return the pretrained backbone with an output layer for a few classes."""
    pretrained = backbones.load(SOURCE, IMAGE_SIZE)
    features = pretrained.get_layer("avg_pool").output
    return keras.Model(pretrained.input, keras.layers.Dense(CLASSES, "softmax", name="scores")(features))


def measure_exported_bytes(source: keras.Model, method: str) -> int:
    """Export as the plan's commands do, and return the size of the device files.

    The size depends on neither the weights nor the images. So training is skipped, and random images replace
    those on which export calibrates the model and fits its OOD detector.
    """
    model = convert(source, method=method)
    noise = None
    if model.needs_training:
        model.needs_training = False
        images = np.random.default_rng(0).integers(0, 256, (IMAGE_COUNT, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        noise = data.from_arrays(images, np.arange(IMAGE_COUNT) % CLASSES)
    with TemporaryDirectory() as directory:
        export.save_bundle(model, directory, quantize="int8", data=noise, trust_server=True)
        return commands.get_device_bytes(Path(directory))


if __name__ == "__main__":
    pages.run_app(app)
