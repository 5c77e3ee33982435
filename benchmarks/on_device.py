"""Fine-tune ResNet-18 `on_device`, and compare its int8 bundle with a manual LiteRT conversion."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import keras
import numpy as np
import tensorflow as tf
import typer
from ai_edge_litert.interpreter import Interpreter

from benchmarks import commands, pages, pretrained_page
from renn_tf import costs, data, scoring, zoo
from renn_tf._utils.files import write_json
from renn_tf.client import Client
from renn_tf.data.class_mapping import match_model
from renn_tf.experiments import machine
from renn_tf.models import SplitModel

SOURCE = "hf://timm/resnet18.a1_in1k"
IMAGE_SIZE = 128
CALIBRATION_IMAGES = 256
TIMED_IMAGES = 300
RESULT = pages.RESULTS / "on_device.json"

type Predict = Callable[[np.ndarray], np.ndarray]

app = pages.create_app(__doc__)


@dataclass(frozen=True, kw_only=True)
class Result:
    """Test accuracies, sizes in bytes, and median CPU seconds per image."""

    images: int
    keras_accuracy: float
    bundle_accuracy: float
    hand_accuracy: float
    bundle_bytes: int
    planned_bytes: int
    hand_bytes: int
    seconds: dict[str, float]
    machine: machine.Machine


@app.command()
def main(
    data_source: Annotated[str, typer.Option("--data", help="The flowers dataset, with train/ and test/.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="For the run and bundle. Reuses existing ones.")],
    result: Annotated[
        Path, typer.Option(dir_okay=False, help="Only the default path updates the page.")
    ] = RESULT,
) -> None:
    run = out / "run"
    bundle = out / "bundle"
    if not (run / "model.keras").exists():
        commands.run_renn(
            "train",
            SOURCE,
            "--data",
            data_source,
            "--image-size",
            IMAGE_SIZE,
            "--method",
            "on_device",
            "--out",
            run,
        )
    if not bundle.exists():
        commands.run_renn("export", run, "--quantize", "int8", "--data", data_source, "--out", bundle)
    model = zoo.load(run / "model.keras")
    measured = measure_bundle(model, bundle, match_model(data.load(data_source, model.image_shape), model))
    write_json(result, asdict(measured))
    print(measured)
    if result == RESULT:
        pretrained_page.write_page()


def measure_bundle(model: SplitModel, bundle: Path, dataset: data.Data) -> Result:
    """Evaluate and time the bundle and the manual conversion, calibrated on the same images."""
    manual_model = convert_manually(model, dataset.train.arrays(CALIBRATION_IMAGES)[0])
    predict_manual = make_predictor(manual_model)
    client = Client(bundle)
    images, labels, _ = dataset.test.arrays()
    pixels = images.astype(np.float32)
    predictors = {
        "hand": predict_manual,
        "file": make_predictor((bundle / "device" / "model.tflite").read_bytes()),
        "client": client.predict,
    }
    return Result(
        images=len(images),
        keras_accuracy=scoring.accuracy(model.predict(pixels, verbose=0), labels),
        bundle_accuracy=scoring.accuracy(client.predict(images), labels),
        hand_accuracy=scoring.accuracy(
            np.concatenate([predict_manual(sample[None]) for sample in pixels]), labels
        ),
        bundle_bytes=commands.get_device_bytes(bundle),
        planned_bytes=costs.measure(model).device_bytes,
        hand_bytes=len(manual_model),
        seconds=measure_median_seconds(predictors, pixels[:TIMED_IMAGES]),
        machine=machine.describe_machine(),
    )


def convert_manually(model: SplitModel, calibration: np.ndarray) -> bytes:
    """Convert the network to int8 at batch size 1, with TensorFlow's post-training quantization."""
    image = keras.Input(model.image_shape)
    network = keras.Model(image, model.head(model.extractor(image)))
    with TemporaryDirectory() as directory:
        network.export(directory, input_signature=[tf.TensorSpec((1, *model.image_shape))], verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(directory)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: (
            [sample[None].astype(np.float32)] for sample in calibration
        )
        return converter.convert()


def make_predictor(model_bytes: bytes) -> Predict:
    """Return a single-threaded function that maps one image to the LiteRT model's first output."""
    interpreter = Interpreter(model_content=model_bytes, num_threads=1)
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    output_index = interpreter.get_output_details()[0]["index"]

    def predict(pixels: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(input_index, pixels)
        interpreter.invoke()
        return interpreter.get_tensor(output_index)

    return predict


def measure_median_seconds(predictors: dict[str, Predict], pixels: np.ndarray) -> dict[str, float]:
    """Return each predictor's median CPU seconds per image. Interleaving spreads machine load evenly."""
    times: dict[str, list[float]] = {name: [] for name in predictors}
    for image in pixels:
        for name, predict in predictors.items():
            start_time = time.process_time()
            predict(image[None])
            times[name].append(time.process_time() - start_time)
    return {name: float(np.median(seconds)) for name, seconds in times.items()}


if __name__ == "__main__":
    pages.run_app(app)
