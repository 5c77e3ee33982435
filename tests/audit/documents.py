"""Load real audits as JSON documents that a test can modify and reinterpret, without Keras."""

from pathlib import Path

import msgspec

from renn_tf.audit.evaluation.interpretation import interpret_measurements, read_audit
from renn_tf.audit.records import Measurements

FIXTURES = Path(__file__).parent.parent / "fixtures"
LEGACY_AUDIT = FIXTURES / "da10f46" / "audits" / "preset.json"


def load_document(path):
    return msgspec.json.decode(msgspec.json.encode(read_audit(path)))


def interpret_document(document):
    return interpret_measurements(msgspec.convert(document, Measurements))


def set_figure(estimate, value, margin=0.002, p_value=0.0, count=500):
    estimate.update(value=value, low=value - margin, high=value + margin, p_value=p_value, count=count)
