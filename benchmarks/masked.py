"""Measure the accuracy loss of pretrained ResNets under `masked`, with the exported files."""

import json
from tempfile import TemporaryDirectory
from typing import Annotated

import keras
import numpy as np
import typer
from sklearn.linear_model import LogisticRegression

from benchmarks import pages, pretrained_page
from renn_tf import convert, costs, data, export
from renn_tf._utils.files import write_json
from renn_tf.client import Client
from renn_tf.experiments import machine
from renn_tf.zoo import backbones

IMAGE_SIZE = 160
HEAD_IMAGES = 1000
# The last two stages and the output layer go to the servers.
CUTS = {
    "hf://timm/resnet18.a1_in1k": ("conv3_block2_out", "predictions"),
    "hf://timm/resnet50.a1_in1k": ("conv3_block4_out", "predictions"),
}

app = pages.create_app(__doc__)


@app.command()
def main(
    data_source: Annotated[str, typer.Option("--data", help="The flowers dataset, with train/ and test/.")],
    sources: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(CUTS)}; by default both.")
    ] = None,
    results: pages.ResultsDirectory = pages.RESULTS,
) -> None:
    """Measure each network, and merge the results into masked.json."""
    dataset = data.load(data_source, (IMAGE_SIZE, IMAGE_SIZE, 3))
    file = results / "masked.json"
    for name in sources or CUTS:
        row = {**measure_network(name, dataset), "data": dataset.name, **machine.describe_machine()}
        rows = json.loads(file.read_text("utf-8")) if file.exists() else {}
        write_json(file, rows | {name: row})
        print(name, row)
    if results == pages.RESULTS:
        pretrained_page.write_page()


def measure_network(name: str, dataset: data.Data) -> dict[str, float]:
    """Fit a linear head on `dataset`, and compare the bundle's predictions with the source model's.

    One bundle has that head and the ImageNet head, concatenated. Quantization is per filter, so neither
    affects the other's outputs.
    """
    source = backbones.load(name, IMAGE_SIZE)
    backbone = keras.Model(source.input, source.get_layer("avg_pool").output)
    images, labels, _ = dataset.train.arrays(HEAD_IMAGES)
    linear_head = LogisticRegression(max_iter=1000).fit(backbone.predict(images, verbose=0), labels)
    imagenet_kernel, imagenet_bias = source.get_layer("predictions").get_weights()
    combined = _add_head(
        backbone,
        np.hstack([linear_head.coef_.T, imagenet_kernel]),
        np.hstack([linear_head.intercept_, imagenet_bias]),
    )

    images, labels, _ = dataset.test.arrays()
    expected = combined.predict(images, verbose=0)
    with TemporaryDirectory() as directory:
        export.save_bundle(convert(combined, *CUTS[name], method="masked"), directory)
        scores = Client(directory).predict(images)
    flower_columns = slice(None, dataset.num_classes)
    imagenet_columns = slice(dataset.num_classes, None)

    deployed = convert(
        _add_head(backbone, linear_head.coef_.T, linear_head.intercept_), *CUTS[name], method="masked"
    )
    model_costs = costs.measure(deployed)
    same_label = scores[:, imagenet_columns].argmax(axis=1) == expected[:, imagenet_columns].argmax(axis=1)
    return {
        "test_images": len(images),
        "source_accuracy": float(np.mean(expected[:, flower_columns].argmax(axis=1) == labels)),
        "bundle_accuracy": float(np.mean(scores[:, flower_columns].argmax(axis=1) == labels)),
        "same_imagenet_label": float(np.mean(same_label)),
        "device_weight_share": model_costs.device_parameters / model_costs.parameters,
        "device_mac_share": model_costs.device_share,
        "rounds": model_costs.rounds,
        "bytes": model_costs.traffic,
    }


def _add_head(backbone: keras.Model, kernel: np.ndarray, bias: np.ndarray) -> keras.Model:
    dense = keras.layers.Dense(len(bias), name="predictions")
    model = keras.Model(backbone.input, dense(backbone.output))
    dense.set_weights([kernel, bias])
    return model


if __name__ == "__main__":
    pages.run_app(app)
