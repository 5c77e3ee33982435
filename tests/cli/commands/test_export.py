import subprocess
import sys

import pytest

from renn_tf import RennError
from renn_tf.cli.commands.export import command
from renn_tf.client.manifest import Manifest
from tests.cli.helpers import run_cli
from tests.export.bundles import get_trained_model, make_stub_runtime
from tests.models.factories import build_small_model, mark_trained


def run_export_in_subprocess(*arguments):
    command_line = [sys.executable, "-m", "renn_tf.cli", "export", *map(str, arguments)]
    return subprocess.run(command_line, capture_output=True, text=True)


@pytest.mark.slow
def test_export_prints_summary_without_tensorflow_logs(tmp_path):
    get_trained_model().save(tmp_path / "model.keras")
    options = ["--out", tmp_path / "bundle", "--quantize", "int8", "--data", "sample", "--name", "shop"]
    options += ["--android", "--web-runtime", make_stub_runtime(), "--server", "https://a.invalid"]
    options += ["--page-origin", "https://app.invalid", "--trust-server", "--keep", "0.9"]
    result = run_export_in_subprocess(tmp_path, *options)
    assert result.returncode == 0, result.stderr
    manifest = Manifest.load(tmp_path / "bundle")
    assert (manifest.name, manifest.quantize, manifest.familiarity.kept) == ("shop", "int8", 0.9)
    assert "android/build.gradle.kts" in manifest.files
    assert manifest.read("web/servers.json") == b'["https://a.invalid:443"]'
    assert b"https://app.invalid" in manifest.read("deploy/nginx.conf")
    assert result.stdout.startswith(f"Exported shop, version {manifest.version}")
    for phrase in ("times smaller", "Accuracy on 1,000 test images", "static check: passed", "obfuscation"):
        assert phrase in result.stdout
    assert "Validating the written files" in result.stderr
    assert len(result.stderr.splitlines()) <= 4, result.stderr


def test_export_checks_privacy_of_run_before_reading_data(tmp_path):
    mark_trained(build_small_model("plain")).save(tmp_path / "model.keras")
    with pytest.raises(RennError, match="--trust-server"):
        run_cli("export", tmp_path, "--out", tmp_path / "bundle", "--data", "no-such-data")


@pytest.mark.parametrize(
    ("file", "message"), [("settings.json", "has not finished"), ("manifest.json", "is already a bundle")]
)
def test_export_rejects_unfinished_run_and_bundle(file, message, tmp_path):
    (tmp_path / file).write_text("{}")
    with pytest.raises(RennError, match=message):
        command(str(tmp_path), tmp_path / "bundle")


@pytest.mark.parametrize(
    "option", ["groups", "split_seed", "data_dir", "manual_dir", "file_column", "label_column"]
)
def test_export_rejects_data_option_without_data(option, tmp_path):
    with pytest.raises(RennError, match=f"--{option.replace('_', '-')} is a data loading option"):
        command("model.keras", tmp_path, **{option: 0})


def test_export_reports_invalid_arguments_in_one_line(tmp_path):
    with pytest.raises(RennError, match=r"\A.*absent\.keras.*\Z"):
        command(str(tmp_path / "absent.keras"), tmp_path / "bundle")
    assert not any(tmp_path.iterdir())
    assert (
        "'int4' is not one of"
        in run_export_in_subprocess("model", "--out", tmp_path, "--quantize", "int4").stderr
    )
