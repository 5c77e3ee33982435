"""The translation of Python parameters into flags."""

import logging

import pytest
import typer
from typer.testing import CliRunner

from renn_tf.cli.main import translate_for_command
from renn_tf.cli.output import GroupedCommand
from renn_tf.errors import RennError


@pytest.mark.parametrize(
    ("command", "text", "expected"),
    [
        ("train", "Lower `learning_rate`, or `seed`.", "Lower --learning-rate, or --seed."),
        ("train", "`overwrite=True`", "--overwrite"),
        ("train", "`sparsity=0.5`", "--prune 0.5"),
        ("train", "`exclude_classes`", "--exclude-class"),
        ("train", '`encoder_until="block 1"`', '--encoder-until "block 1"'),
        ("export", '`quantize="int8"`', "--quantize int8"),
        ("predict", "`pack=False`", "--no-pack"),
    ],
)
def test_translation_replaces_parameter_with_flag(command, text, expected):
    assert translate_for_command(text, command) == expected


@pytest.mark.parametrize(
    "text", ["`learning_rate`", "`model`", "`renn export`", "`android=False`", "Received: keep=2"]
)
def test_translation_preserves_text_without_matching_flag(text):
    assert translate_for_command(text, "export") == text


@pytest.fixture
def failing_app():
    app = typer.Typer()

    @app.command(cls=GroupedCommand)
    def command(learning_rate: float = 1.0):
        logging.getLogger("renn_tf.training").warning("`learning_rate=%g` is 100%% too high.", learning_rate)
        raise RennError("Lower `learning_rate`.")

    return app


def test_command_translates_error(failing_app):
    assert str(CliRunner().invoke(failing_app).exception) == "Lower --learning-rate."


def test_command_translates_log_only_while_running(failing_app, caplog):
    CliRunner().invoke(failing_app)
    logging.getLogger("renn_tf.training").warning("`learning_rate`")
    assert caplog.messages == ["--learning-rate 1 is 100% too high.", "`learning_rate`"]
