"""Evaluate a hub model on ImageNet images, resized as its config specifies and stretched.

FOLDER must contain one image of each of the 1,000 classes, with names that sort in class order, as in the
repository EliSchwartz/imagenet-sample-images.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks import pages
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH
from renn_tf.images import read_image

CLASSES = 1000
BATCH_SIZE = 20

app = pages.create_app(__doc__)


@app.command()
def main(
    directory: Annotated[Path, typer.Argument(metavar="FOLDER", exists=True, file_okay=False)],
    source: str = "hf://timm/resnet18.a1_in1k",
) -> None:
    """Print the model's top-1 accuracy with each image fit."""
    from renn_tf.zoo import backbones

    paths = sorted(directory.glob("n*.JPEG"))
    if len(paths) != CLASSES:
        raise RennError(
            f"{str(directory)!r} must contain {CLASSES} images named n*.JPEG. Received: {len(paths)} images"
        )
    model = backbones.load(source)
    for fit in (model.image_fit, STRETCH):
        predictions = []
        for start in range(0, CLASSES, BATCH_SIZE):
            images = [
                read_image(path, model.input_shape[1:], fit) for path in paths[start : start + BATCH_SIZE]
            ]
            predictions.extend(model.predict_on_batch(np.array(images, "float32")).argmax(axis=1))
        print(f"{fit}: {np.mean(np.array(predictions) == np.arange(CLASSES)):.1%}")


if __name__ == "__main__":
    pages.run_app(app)
