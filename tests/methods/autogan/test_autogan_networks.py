import keras
import pytest
from typer.testing import CliRunner

from renn_tf import zoo
from renn_tf.cli.main import app
from renn_tf.errors import RennError
from tests.data.mock_tfds import mock_dataset


@pytest.mark.parametrize(
    ("name", "shape", "convolution_count"),
    [("cnn", (28, 28, 1), 4), ("vgg16", (64, 64, 3), 13), ("vgg19", (37, 22, 1), 16)],
)
def test_architecture_maps_image_to_code_and_back(name, shape, convolution_count):
    model = zoo.build(name, shape, 4, "autogan", width=0.03, code_size=3, epsilon=None, d=None)
    assert (
        sum(isinstance(layer, keras.layers.Conv2D) for layer in model.extractor.layers) == convolution_count
    )
    assert (model.d, model.feature_shape, model.num_classes) == (1, (3,), 4)
    assert model.reconstructor.output_shape[1:] == model.discriminator.input_shape[1:] == shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "lenet"}, "Choose from: cnn, vgg16, vgg19"),
        ({"code_size": 0}, "from 1 to 1024"),
        ({"code_size": 65}, "from 1 to 64"),
        ({"code_size": 2.5}, "an integer"),
        ({"channels": 8}, "no option 'channels'"),
        ({"method": "pca", "epsilon": 0.1}, "It takes: code_size"),
        ({"method": "pca_laplace", "noise_scale": 0}, "positive number"),
        ({"beta": -1}, "`beta` must be"),
        ({"gamma": "much"}, "`gamma` must be"),
        ({"alpha": float("nan")}, "`alpha` must be"),
        ({"epsilon": 8}, "mean squared error"),
        ({"local_steps": [5, 5]}, "or four"),
        ({"local_steps": 10**6}, "up to 100"),
        ({"local_steps": 0}, "nothing would be trained"),
    ],
)
def test_build_names_invalid_option(options, message):
    with pytest.raises(RennError, match=message):
        zoo.build(
            **{"name": "cnn", "input_shape": (8, 8, 1), "num_classes": 2, "method": "autogan"} | options
        )


@pytest.mark.slow
def test_celeba_experiment_runs_from_command_line(tmp_path, eager):
    command = ["train", "cnn", "--method", "autogan", "--data", "celeb_a_identities", "--groups", 2]
    size_options = [
        "--width",
        0.1,
        "--epochs",
        1,
        "--option",
        "local_steps=[1,1,2,1]",
        "--option",
        "epsilon=0.03",
    ]
    with mock_dataset("celeb_a", tmp_path, 160, max_value=24):
        arguments = [*command, *size_options, "--data-dir", tmp_path, "--out", tmp_path / "run"]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    model = zoo.load(result.stdout.strip())
    assert (model.image_shape, model.feature_shape) == ((64, 64, 3), (7,))
    assert (model.game.epsilon, model.game.local_steps) == (0.03, (1, 1, 2, 1))
    assert model.images_seen.numpy() > 0 and model.metadata["data"]["groups"] == 2
