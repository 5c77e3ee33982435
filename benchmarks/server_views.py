"""Render the README's image: the audit's reconstructions of the same images under three methods."""

from dataclasses import replace
from tempfile import TemporaryDirectory

from benchmarks import pages
from renn_tf._utils.files import replace_atomically
from renn_tf.cli.startup import load_keras

OUTPUT_PATH = pages.ROOT / "docs" / "images" / "server_views.png"


def main() -> None:
    """Audit two presets and a `masked` LeNet on the same test images."""
    load_keras()
    from renn_tf import audit, data, training, zoo
    from renn_tf.audit.report import plots
    from renn_tf.audit.report.example_images import EXAMPLE_COUNT, get_main_rows
    from renn_tf.zoo import recipes

    sample = data.load("sample")
    with TemporaryDirectory() as run_directory:
        recipe = recipes.for_model("lenet", epochs=2)
        masked = training.train(
            lambda: zoo.build("lenet", (28, 28, 1), 10, "masked"), sample, recipe, run_directory
        )
    models = {
        "The server, under renn": "lenet_fashion_mnist",
        "The server, under bounded": "lenet_fashion_mnist_bounded",
        "One server, under masked": masked,
    }
    rows = []
    for title, model in models.items():
        report = audit.run(model, replace(sample, test=sample.test.sample(EXAMPLE_COUNT)))
        assert report.examples is not None
        originals = report.examples.originals
        order = originals.sum(axis=(1, 2, 3)).argsort()  # each audit has its own order
        server_row = get_main_rows(report.result, report.examples)[0]
        rows.append((title, server_row.images[order]))
    with replace_atomically(OUTPUT_PATH) as temporary:
        temporary.write_bytes(plots.render_grid([("The user's picture", originals[order]), *rows]))


if __name__ == "__main__":
    main()
