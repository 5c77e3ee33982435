"""Each fixture is an `audit.json` that the named commit wrote. `preset.json` has had its attacks removed."""

import json
from pathlib import Path

import pytest

from renn_tf import audit, facts
from renn_tf.audit.evaluation.gate import Threshold, find_gate_failures
from renn_tf.audit.evaluation.interpretation import read_audit
from renn_tf.audit.evaluation.summary import SUMMARY_KEYS
from renn_tf.migrations.audits import migrate_audit
from tests.audit.documents import FIXTURES, load_document

AUDIT_PATHS = [
    FIXTURES / "da10f46" / "audits" / "bounded.json",
    FIXTURES / "da10f46" / "audits" / "preset.json",
    FIXTURES / "1db9ac0" / "audits" / "bounded.json",
    FIXTURES / "1db9ac0" / "audits" / "masked.json",
]
# These are recomputed from the metrics.
DERIVED_KEYS = ("format_version", "verdict", "problems", "findings", "cautions")


def format_test_id(path):
    return f"{path.parts[-3]}-{path.stem}"


def assert_contains(actual, expected, json_path=""):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{json_path}/{key}")
    elif isinstance(expected, list):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(actual_item, expected_item, f"{json_path}/{index}")
    else:
        assert actual == expected, json_path


@pytest.mark.parametrize("path", AUDIT_PATHS, ids=format_test_id)
def test_migrate_audit_preserves_every_metric(path):
    original = json.loads(path.read_text("utf-8"))
    migrated = load_document(path)
    assert original["format_version"] == 1 and migrated["format_version"] == 2
    assert_contains(migrated, {key: value for key, value in original.items() if key not in DERIVED_KEYS})
    assert set(migrated["summary"]) == set(SUMMARY_KEYS)
    assert migrate_audit(migrated) == migrated


@pytest.mark.parametrize("path", AUDIT_PATHS[2:], ids=format_test_id)
def test_migrate_audit_preserves_verdict_levels(path):
    stored_verdict = json.loads(path.read_text("utf-8"))["verdict"]
    for topic, finding in read_audit(path).verdict.topics.items():
        assert finding.level == stored_verdict[topic]["level"]


def test_migrate_audit_declares_encoding_and_proof():
    masked = read_audit(AUDIT_PATHS[3])
    assert (
        masked.model.encoding == "shares" and masked.model.guarantee == facts.make_secret_sharing_guarantee()
    )
    assert masked.verdict.decision.startswith("It is proven") and not masked.model.multi_label
    assert find_gate_failures(masked, [Threshold.parse("bits>0")]) == []
    for path in (AUDIT_PATHS[0], AUDIT_PATHS[2]):
        bound = read_audit(path).model.limit
        assert bound["proof"] == "noisy_channel" and bound["bits"] == pytest.approx(8)


def test_migrate_audit_drops_bound_above_64_bits(tmp_path):
    document = json.loads(AUDIT_PATHS[2].read_text("utf-8"))
    document["model"]["guarantee"]["bits"] = document["summary"]["bits"] = 4000.0
    Path(tmp_path, "audit.json").write_text(json.dumps(document), "utf-8-sig")
    result = read_audit(tmp_path)
    assert result.summary["bits"] is None and result.model.limit is None


def test_format_2_audit_preserves_metrics_and_levels():
    path = FIXTURES / "0b6dc33" / "audits" / "bounded.json"
    expected = json.loads(path.read_text("utf-8"))
    assert_contains(
        load_document(path), {key: value for key, value in expected.items() if key not in DERIVED_KEYS}
    )
    for topic, finding in read_audit(path).verdict.topics.items():
        assert finding.level == expected["verdict"][topic]["level"]


def test_compare_accepts_format_1_audits(tmp_path):
    html = audit.compare(AUDIT_PATHS, tmp_path).read_text("utf-8")
    assert "Model 4. resnet18_masked leaks least: the picture is hidden" in html
    assert "8 round trips" in html
