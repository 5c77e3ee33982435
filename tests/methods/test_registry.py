"""A custom method needs only its classes and one call of `register`."""

from dataclasses import dataclass

import keras
import numpy as np
import pytest
from typer.testing import CliRunner

from renn_tf import audit, data, export, methods, zoo
from renn_tf.cli.main import app
from renn_tf.client import Client
from renn_tf.errors import RennError
from renn_tf.models import SplitModel
from renn_tf.options import POSITIVE_NUMBER, Options, option
from tests.models.factories import mark_trained
from tests.training.toy_problem import make_toy_arrays


@dataclass(frozen=True, kw_only=True)
class ClippedOptions(Options):
    max_value: float = option(1.0, POSITIVE_NUMBER, "The largest value that is sent.")


class Clipped(methods.Method):
    name = "clipped"
    options_class = ClippedOptions
    statement = "The feature is clipped, which protects nothing."

    def split(self, parts, options, **settings):
        extractor = parts.extractor(keras.layers.ReLU(options.max_value), "a clip")
        return SplitModel(extractor, parts.processor(), parts.head(), **settings)

    def recipe(self, architecture):
        return {"epochs": 4, "batch_size": 4, "learning_rate": 0.02}


@pytest.fixture
def registered_method():
    methods.register(Clipped())
    yield
    del methods.REGISTRY["clipped"]


@pytest.mark.slow
def test_registered_method_works_in_train_export_client_and_audit(registered_method, tmp_path):
    images, labels = make_toy_arrays()
    np.savez(tmp_path / "toy.npz", x=images, y=labels)
    arguments = f"train lenet --method clipped --option max_value=0.5 --width 0.1 --data {tmp_path}/toy.npz"
    CliRunner().invoke(app, [*arguments.split(), "--out", f"{tmp_path}/run"], catch_exceptions=False)
    model = zoo.load(tmp_path / "run/model.keras")
    assert np.max(model.extractor(images)) == 0.5

    bundle = export.save_bundle(mark_trained(model), tmp_path / "bundle", trust_server=True).path
    client = Client(bundle)
    assert client.manifest.protection == Clipped.statement
    assert (client.predict(images).argmax(axis=1) == labels).all()
    report = audit.run(bundle, data.load(str(tmp_path / "toy.npz")), effort="tiny")
    assert report.document["model"]["method"] == "clipped" and report.summary["label_accuracy"] == 1
    with pytest.raises(RennError, match=r"no option 'bits'\. It takes: max_value"):
        zoo.build("lenet", (6, 6, 1), 2, "clipped", bits=1)
