"""Command-line behavior that needs no TensorFlow import."""

import subprocess
import sys

import pytest
import typer.main
from typer.testing import CliRunner

from renn_tf import options
from renn_tf._utils.source_detection import is_split_source
from renn_tf.cli.main import app
from renn_tf.errors import RennError
from tests.training.toy_problem import build_toy_model

NO_TENSORFLOW_SCRIPT = """
import sys
from renn_tf.cli.main import main
try:
    main()
finally:
    assert not {"keras", "tensorflow"} & sys.modules.keys()
"""


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "choices"),
    [
        (["train", "lenet", "--data", "sample", "--out", "run"], options.MAIN_METHODS),
        (["convert", "ResNet50", "--out", "model.keras"], ("on_device", "masked", "bounded", "renn")),
    ],
)
def test_missing_method_lists_choices_without_importing_tensorflow(arguments, choices, tmp_path):
    command = [sys.executable, "-c", NO_TENSORFLOW_SCRIPT, *arguments[:-1], str(tmp_path / arguments[-1])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    first_line, *lines, last_line = result.stderr.splitlines()
    assert result.returncode == 1 and "--method" in first_line and f"renn plan {arguments[1]}" in last_line
    assert [line.split(None, 1) for line in lines] == [
        [name, options.BY_METHOD[name].summary] for name in choices
    ]
    assert not list(tmp_path.iterdir())


def test_is_split_source_distinguishes_split_from_unsplit_models(tmp_path):
    model = build_toy_model()
    model.save(tmp_path / "split.keras")
    model.extractor.save(tmp_path / "unsplit.keras")
    (tmp_path / "damaged.keras").write_bytes(b"PK")
    assert is_split_source(str(tmp_path / "split.keras")) and is_split_source("lenet_cifar10")
    for name in ("lenet", tmp_path / "unsplit.keras", tmp_path / "damaged.keras", tmp_path):
        assert not is_split_source(str(name))


def test_train_rejects_missing_model_file(tmp_path):
    with pytest.raises(RennError, match="no model file"):
        invoke_cli("train", tmp_path / "absent.keras", "--data", "sample", "--out", tmp_path / "run")


@pytest.mark.parametrize("command", [[], *([name] for name in typer.main.get_command(app).commands)])
def test_commands_accept_short_help_flag(command):
    result = invoke_cli(*command, "-h")
    assert result.exit_code == 0 and result.stdout == invoke_cli(*command, "--help").stdout


def test_train_help_lists_essential_flags_first():
    first_group = invoke_cli("train", "-h").stdout.split("Options:\n")[1].split("\n\n")[0]
    flags = [line.split()[0] for line in first_group.splitlines() if line.startswith("  -")]
    assert flags == ["--data", "--out", "--method", "--image-size", "--device-size", "--epochs", "-h,"]


def test_train_help_lists_every_method_option():
    text = " ".join(invoke_cli("train", "-h").stdout.split())
    for options_class in options.BY_METHOD.values():
        for name in options_class.describe():
            assert name in text or f"--{name.replace('_', '-')} " in text
    assert f"Default: {options.RennOptions().critic_weight}." in text
