"""Run the command line in the test process."""

from typer.testing import CliRunner

from renn_tf.cli.main import app


def run_cli(*arguments, **invoke_options):
    """Run `renn`, assert that it succeeds, and return its standard output. Exceptions propagate."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **invoke_options)
    assert result.exit_code == 0, result.output
    return result.stdout
