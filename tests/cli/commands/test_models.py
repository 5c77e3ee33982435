import json

import pytest
from typer.testing import CliRunner

from renn_tf import zoo
from renn_tf.cli.main import app


def test_models_shows_architecture_costs():
    arguments = ["models", "lenet", "--d", "2", "--width", "0.5"]
    (row,) = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["architectures"]
    assert row["request_bytes"] == 2 * 16 * 16 * 16 * 4
    assert row["device_share"] == row["device_macs"] / (row["device_macs"] + row["server_macs"])
    line = CliRunner().invoke(app, arguments).stdout.splitlines()[2].split()
    assert line[:4] == ["lenet", "32x32x3", "2", f"{row['parameters']:,}"] and line[-1] == "32,768"


@pytest.mark.slow
def test_models_lists_preset_accuracy_size_and_leakage():
    output = CliRunner().invoke(app, ["models", "--width", "0.05"]).stdout
    rows = {line.split()[0]: line for line in output.partition("Architectures")[0].strip().splitlines()}
    for name, card in zoo.presets().items():
        assert f"{card['accuracy']:.2%}" in rows[name]
        assert f"{card['costs']['device_bytes'] / 1e6:.2f} MB" in rows[name]
    assert rows["resnet20_cifar10"].endswith("the picture")
    assert rows["lenet_fashion_mnist_bounded"].endswith("at most 8 bits")
