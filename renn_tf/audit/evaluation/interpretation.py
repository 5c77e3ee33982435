"""Add the verdict to new or stored measurements."""

import os
from pathlib import Path

import msgspec

from renn_tf.audit.evaluation.controls import find_problems
from renn_tf.audit.evaluation.findings import collect_warnings, describe_findings
from renn_tf.audit.evaluation.metrics import METRICS
from renn_tf.audit.evaluation.verdict import build_verdict
from renn_tf.audit.records import FORMAT_VERSION, Audit, Measurements
from renn_tf.errors import RennError
from renn_tf.migrations.audits import migrate_audit

_MAX_AUDIT_BYTES = 16 << 20


def interpret_measurements(measurements: Measurements) -> Audit:
    """Return an `Audit` with the problems, verdict, findings and warnings for `measurements`."""
    fields = {name: getattr(measurements, name) for name in Measurements.__struct_fields__}
    return Audit(
        **fields,
        problems=find_problems(measurements),
        verdict=build_verdict(measurements),
        findings=describe_findings(measurements),
        cautions=collect_warnings(measurements),
    )


def read_audit(path: str | os.PathLike[str]) -> Audit:
    """Load an audit directory or its `audit.json`, in the current or a legacy format.

    The stored measurements are kept. The verdict is recomputed, so that audits from different releases are
    comparable.
    """
    audit_path = Path(path, "audit.json") if Path(path).is_dir() else Path(path)
    if not audit_path.is_file():
        raise RennError(
            f"There is no audit at {path}. Make one with `renn audit MODEL --data DATA --out DIR`."
        )
    corrupt_error = RennError(f"{audit_path} is not an audit.json, or it is damaged. Run `renn audit` again.")
    if audit_path.stat().st_size > _MAX_AUDIT_BYTES:
        raise corrupt_error
    try:
        document = msgspec.json.decode(audit_path.read_text("utf-8-sig"))
        is_newer = document["format_version"] > FORMAT_VERSION and "summary" in document
        if not is_newer:
            return interpret_measurements(
                _validate_measurements(msgspec.convert(migrate_audit(document), Measurements))
            )
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise corrupt_error from error
    raise RennError(f"{audit_path} comes from a later release of renn-tf. Upgrade to open it.")


def _validate_measurements(measurements: Measurements) -> Measurements:
    unknown_metrics = set(measurements.strongest) - set(METRICS)
    if unknown_metrics or "gallery_size" not in measurements.summary:
        raise ValueError("The audit's keys do not match any released format.")
    return measurements
