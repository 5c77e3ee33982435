import json

import numpy as np
import pytest
from typer.testing import CliRunner

from renn_tf import data, zoo
from renn_tf.audit.epsilon import Distance, EpsilonReport, check_epsilon
from renn_tf.cli.main import app
from renn_tf.errors import RennError
from tests.methods import faces

IMAGES, IDENTITIES = faces.make_faces()
FACES = data.from_arrays(IMAGES, IDENTITIES, groups=2)


def test_epsilon_command_fails_when_only_training_reconstructor_is_weak(tmp_path):
    model = zoo.build(
        "cnn", faces.IMAGE_SHAPE, 2, "autogan", width=0.25, epsilon=0.02, class_names=FACES.class_names
    )
    # An untrained generator is a random projection, which separates six identities. The large bias makes the
    # reconstructor output a white image.
    model.reconstructor.weights[-1].assign([50.0])
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "people.npz", x=IMAGES, y=IDENTITIES)
    arguments = [
        tmp_path / "model.keras",
        "--data",
        tmp_path / "people.npz",
        "--groups",
        2,
        "--effort",
        "tiny",
    ]
    result = CliRunner().invoke(app, ["epsilon", *map(str, arguments), "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["epsilon"], report["met"]) == (3, 0.02, False)

    train, test = (split.arrays()[0] / 255 for split in (FACES.train, FACES.test))
    assert report["training_reconstructor"]["value"] == pytest.approx(np.mean((1 - test) ** 2), rel=1e-3)
    assert report["mean_image"]["value"] == pytest.approx(np.mean((train.mean(0) - test) ** 2), rel=1e-3)
    assert report["fresh_attacker"]["value"] < 0.005 < 0.02 < report["mean_image"]["low"]


def test_check_epsilon_is_met_when_noise_dominates_code():
    model = zoo.build("cnn", faces.IMAGE_SHAPE, 2, "pca_laplace", code_size=5, noise_scale=100)
    model.adapt(IMAGES)
    report = check_epsilon(model, FACES, 0.02, "tiny")
    assert report.met and report.training_reconstructor is None
    assert report.fresh_attacker.value == pytest.approx(report.mean_image.value, rel=0.15)


@pytest.mark.parametrize(
    ("epsilon", "training_error", "met", "expected_text"),
    [
        (0.008, 0.2, True, "is met against this fresh attacker"),
        (0.0095, 0.2, False, "within the sampling error"),
        (0.015, 0.2, False, "NOT met. The largest that is met is 0.0090"),
        (0.035, 0.2, False, "no encoder can meet it"),
        (0.008, 0.005, False, "NOT met"),
        (None, 0.2, None, "The largest epsilon"),
    ],
)
def test_epsilon_report_verdict(epsilon, training_error, met, expected_text):
    distances = (Distance(value, value - 0.001, value + 0.001) for value in (training_error, 0.01, 0.023))
    report = EpsilonReport(epsilon, *distances, 60, "quick")
    assert report.met is met and expected_text in str(report)


def test_check_epsilon_rejects_rotating_model():
    with pytest.raises(RennError, match="renn audit"):
        check_epsilon(zoo.build("lenet", (12, 12, 1), 2, "renn", width=0.1), FACES)


def test_check_epsilon_rejects_invalid_arguments():
    model = zoo.build("cnn", (8, 8, 1), 2, "autogan", width=0.1)
    with pytest.raises(RennError, match=r"image_shape=model\.image_shape"):
        check_epsilon(model, FACES)
    with pytest.raises(RennError, match="`epsilon` must be"):
        check_epsilon(model, FACES, -1)
    with pytest.raises(RennError, match="every split"):
        check_epsilon(model, data.from_arrays(IMAGES[:12], IDENTITIES[:12], image_shape=(8, 8)))
