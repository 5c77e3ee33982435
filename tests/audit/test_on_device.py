import re

import numpy as np
import pytest
from typer.testing import CliRunner

from renn_tf import RennError, audit
from renn_tf.audit.epsilon import check_epsilon
from renn_tf.audit.evaluation.interpretation import read_audit
from renn_tf.audit.evaluation.summary import SUMMARY_KEYS
from renn_tf.cli.main import app
from tests.audit.documents import LEGACY_AUDIT
from tests.audit.report_text import JARGON, extract_visible_text
from tests.models.factories import mark_trained


@pytest.fixture(scope="module")
def model(small_lenet):
    return mark_trained(small_lenet("on_device"))


def run_audit_command(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments)], catch_exceptions=False)


def test_audit_command_needs_no_data_and_passes_leak_conditions(model, tmp_path):
    model.save(tmp_path / "model.keras")
    (tmp_path / "reconstructions.png").write_text("from a previous audit")
    result = run_audit_command(
        tmp_path, "--out", tmp_path, "--fail-if", "bits>0", "--fail-if", "gallery_hit_rate>1%"
    )
    assert result.exit_code == 0 and result.stdout.startswith("Nothing is sent")
    audit_record = read_audit(tmp_path)
    assert (
        not audit_record.attacks
        and set(audit_record.summary) == set(SUMMARY_KEYS)
        and audit_record.summary["bits"] == 0
    )
    assert not (tmp_path / "reconstructions.png").exists()
    text = extract_visible_text((tmp_path / "report.html").read_text())
    assert text.count("not sent") == 3 and not re.search("attackers|guess|We played", text)
    assert not JARGON.search(text[: text.index("What the proof rests on")])

    assert run_audit_command(tmp_path, "--out", tmp_path, "--fail-if", "accuracy<0.5").exit_code == 3
    with pytest.raises(RennError, match="need --data"):
        run_audit_command(tmp_path, "--out", tmp_path, "--split-seed", 0)


def test_run_with_data_reports_accuracy_and_ranks_first_in_comparison(model, clothes, tmp_path):
    report = audit.run(model, clothes, effort="tiny")
    images, labels, _ = clothes.test.arrays(report.result.model.accuracy.count)
    assert report.summary["accuracy"] == np.mean(model.predict_on_batch(images).argmax(axis=1) == labels)
    text = extract_visible_text(audit.compare([LEGACY_AUDIT, report], tmp_path).read_text())
    assert "leaks least: it sends nothing" in text and "the device does all the work" in text


def test_run_requires_data_for_model_that_sends_requests(small_lenet):
    with pytest.raises(RennError, match="needs data"):
        audit.run(small_lenet("plain"))


def test_check_epsilon_rejects_on_device_model(model, clothes):
    with pytest.raises(RennError, match="sends nothing"):
        check_epsilon(model, clothes)
