import hashlib

import pytest
from typer.testing import CliRunner

from renn_tf import RennError, zoo
from renn_tf.cli.main import app
from renn_tf.client.manifest import Manifest


def test_audit_command_exits_3_and_saves_report_when_threshold_is_met(audited_bundle):
    command = audited_bundle.command
    assert command.exit_code == 3
    assert command.stdout.startswith("Do not ship")
    assert audited_bundle.result.findings[0] in command.stdout
    assert "Failed: The tiny effort" in command.stderr
    assert "report.html" in command.stdout
    assert "gallery_hit_rate is 1" in command.stderr
    assert "reconstruction_rmse" not in command.stderr


def test_audit_reconstructs_input_from_bundle_files(audited_bundle):
    summary = audited_bundle.result.summary
    assert audited_bundle.result.model.source == "bundle"
    assert summary["reconstruction_rmse"] < summary["keyed_rmse"] + 0.02 < 0.6 * summary["mean_image_rmse"]
    assert summary["gallery_hit_rate"] >= 0.99


def test_report_identifies_audited_bundle(audited_bundle):
    bundle = audited_bundle.directory / "bundle"
    manifest = Manifest.load(bundle)
    sha256 = hashlib.sha256((bundle / "manifest.json").read_bytes()).hexdigest()
    report_html = (audited_bundle.directory / "report.html").read_text()
    for text in (manifest.name, f"Version {manifest.version}", sha256, audited_bundle.result.date):
        assert text in report_html
    sizes = [file.stat().st_size for file in (bundle / "device").iterdir()]
    assert audited_bundle.result.model.costs.device_file_bytes == sum(sizes)


def test_audit_scores_packed_and_single_requests(audited_bundle):
    result = audited_bundle.result
    single, packed = (result.views[name].strongest for name in ("single", "packed"))
    assert single["which_of_d_accuracy"].value > 0.9 > 0.7 > packed["which_of_d_accuracy"].value
    assert packed["membership_hit_rate"].value == 1
    assert result.summary["reconstruction_rmse"] == single["reconstruction_rmse"].value


def test_audit_command_rejects_oversized_model_before_loading_data(tmp_path):
    zoo.build("lenet", (224, 224, 3), 5, d=16, width=0.25, critic_weight=0).save(tmp_path / "large.keras")
    arguments = ["audit", str(tmp_path / "large.keras"), "--data", "missing", "--out", str(tmp_path / "out")]
    with pytest.raises(RennError, match=r"too large for a quick audit.*smaller d"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_audit_command_rejects_invalid_condition_before_loading_model(tmp_path):
    arguments = ["audit", "missing.keras", "--data", "sample", "--out", str(tmp_path / "out")]
    with pytest.raises(RennError, match="summary key"):
        CliRunner().invoke(app, [*arguments, "--fail-if", "rmse<1"], catch_exceptions=False)
    assert not (tmp_path / "out").exists()
