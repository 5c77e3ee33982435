import msgspec
import numpy as np
import pytest

from renn_tf import RennError, facts
from renn_tf.audit.evaluation.gate import Threshold, find_gate_failures
from renn_tf.audit.evaluation.model import describe_model
from renn_tf.audit.evaluation.statistics import estimate_mean
from renn_tf.audit.evaluation.summary import build_summary
from renn_tf.audit.simulation.budget import BUDGETS
from renn_tf.audit.simulation.simulator import simulate
from renn_tf.audit.simulation.target_loading import load_target
from tests.audit.documents import interpret_document, load_document, set_figure


@pytest.fixture
def valid_document(audited_bundle):
    """A real audit, modified to resemble a trained model at the quick effort."""
    document = load_document(audited_bundle.directory) | {"effort": "quick"}
    document["samples"].update(test=500, resent=200)
    for estimates in (document["keyed"], document["views"]["packed"]["strongest"]):
        for estimate in estimates.values():
            estimate["count"] = 500
    set_figure(document["keyed"]["label_accuracy"], 0.8, margin=0.04)
    document["model"]["accuracy"] = document["keyed"]["label_accuracy"].copy()
    return document


def run_gate(document, *conditions):
    return " ".join(find_gate_failures(interpret_document(document), list(map(Threshold.parse, conditions))))


def set_to_baseline(estimate):
    set_figure(estimate, estimate["baseline"], p_value=0.5)


def test_gate_requires_entire_interval_to_pass(valid_document):
    rmse = valid_document["strongest"]["reconstruction_rmse"]
    label = valid_document["strongest"]["label_accuracy"]
    valid_document["attacks"] = {}
    assert not run_gate(
        valid_document,
        f" reconstruction_rmse < {rmse['low'] - 1e-3:f} ",
        f"label_accuracy>{label['high'] + 1e-3:%}",
    )
    assert "too small to decide" in run_gate(valid_document, f"reconstruction_rmse<{rmse['low'] + 1e-3:f}")
    assert "too small to decide" in run_gate(valid_document, f"label_accuracy>{label['high'] - 1e-3:f}")
    assert "gallery_hit_rate is 1, which is >= 1" in run_gate(valid_document, "gallery_hit_rate>=100%")


def test_gate_fails_on_leak_of_unselected_attack(valid_document):
    threshold = valid_document["strongest"]["reconstruction_rmse"]["low"] / 2
    assert not run_gate(valid_document, f"reconstruction_rmse<{threshold:f}")
    valid_document["attacks"]["ica"]["figures"]["reconstruction_rmse"].update(
        value=threshold / 2, p_value=0.0
    )
    assert "for the attack 'ica'" in run_gate(valid_document, f"reconstruction_rmse<{threshold:f}")


@pytest.mark.parametrize(
    "condition", ["private_label_accuracy>0.99", "worst_private_attribute_accuracy>0.9", "bits>8"]
)
def test_gate_fails_on_unmeasured_key(valid_document, condition):
    assert "cannot pass" in run_gate(valid_document, condition)


def test_gate_fails_with_too_few_repeated_requests(valid_document):
    assert not run_gate(valid_document, "two_request_reconstruction_rmse<0.001")
    valid_document["samples"]["resent"] = 9
    assert "9 test images were sent twice" in run_gate(
        valid_document, "two_request_reconstruction_rmse<0.001"
    )


@pytest.mark.parametrize(
    ("invalidate", "reason"),
    [
        (lambda document: document.update(effort="tiny"), "tiny effort"),
        (lambda document: document["samples"].update(test=9), "9 test images are too few"),
        (lambda document: set_to_baseline(document["model"]["accuracy"]), "untrained"),
        (lambda document: set_figure(document["model"]["accuracy"], 0.2, margin=0.05), "untrained"),
        (lambda document: set_to_baseline(document["keyed"]["reconstruction_rmse"]), "reconstruct the image"),
        (lambda document: document["keyed"]["reconstruction_rmse"].update(p_value=0.3), "too few"),
        (lambda document: set_to_baseline(document["keyed"]["label_accuracy"]), "read the label"),
        (lambda document: set_to_baseline(document["keyed"]["membership_auc"]), "recognize a known"),
        (lambda document: set_to_baseline(document["views"]["packed"]["strongest"]["phase_error"]), "unmix"),
    ],
)
def test_gate_fails_on_invalid_audit(valid_document, invalidate, reason):
    assert not run_gate(valid_document, "reconstruction_rmse<0.001")
    invalidate(valid_document)
    assert reason in run_gate(valid_document, "reconstruction_rmse<0.001")
    assert not run_gate(valid_document)


@pytest.mark.parametrize(
    ("accuracy", "image_count", "passes"),
    [(0.75, 120, True), (0.5, 120, False), (0.5, 500, False), (0.75, 50, False), (0.95, 20, False)],
)
def test_gate_outcome_is_stable_under_control_sampling_noise(valid_document, accuracy, image_count, passes):
    """The control is a binary task. With 50 images, sampling noise alone would pass only some seeds."""
    valid_document["samples"]["test"] = image_count
    outcomes = set()
    for seed in range(20):
        hits = np.random.default_rng(seed).random(image_count) < accuracy
        valid_document["keyed"]["label_accuracy"] = msgspec.to_builtins(estimate_mean(hits, 0.5, rate=True))
        outcomes.add(not run_gate(valid_document, "reconstruction_rmse<0.001"))
    assert outcomes == {passes}


@pytest.mark.slow
def test_describe_model_detects_capacity_above_declared_bound(small_lenet, clothes, noise_audit):
    target = load_target(small_lenet("bounded", d=3, bits=8))
    simulation = simulate(target, clothes, BUDGETS["tiny"], seed=0)
    valid_result = describe_model(target, simulation, {})
    assert not valid_result.limit_broken and valid_result.measured_bits == pytest.approx(8, abs=0.2)

    target.guarantee["bits"] = 7.5
    document = load_document(noise_audit[1]) | {
        "model": msgspec.to_builtins(describe_model(target, simulation, {}))
    }
    assert "limit of 7.5 bits does not hold" in run_gate(document, "bits>8")
    assert "Proven" not in " ".join(interpret_document(document).findings)
    assert "does not give the protection that it states" in interpret_document(document).verdict.decision


@pytest.mark.parametrize(("bits", "is_protective"), [(64, True), (64.5, False), (4000, False)])
def test_summary_ignores_bound_above_64_bits(valid_document, bits, is_protective):
    valid_document["model"]["guarantee"] = facts.make_noisy_channel_guarantee(bits, code_size=1000, power=1.0)
    valid_document["summary"] = build_summary(interpret_document(valid_document), gallery_size=200)
    result = interpret_document(valid_document)
    assert result.summary["bits"] == (bits if is_protective else None)
    assert ("Proven limit" in result.findings[0]) == is_protective == bool(result.verdict.conditions)
    assert result.verdict.proof.startswith("On average" if is_protective else "Nothing of use")
    assert ("counts as no limit" in run_gate(valid_document, "bits>5000")) != is_protective


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("reconstruction_rmse", "in quotes"),
        ("reconstruction_rmse<nan", "must be a summary key"),
        ("gallery_hit_rate>0,01", "must be a summary key"),
        ("galery_hit_rate>0.1", "Did you mean 'gallery_hit_rate'"),
        ("label_accuracy>35", "add %"),
        ("reconstruction_rmse>0.2", "pass leaking ones"),
        ("keyed_rmse>0.2", "pass leaking ones"),
        ("two_request_gallery_hit_rate<0.1", "pass leaking ones"),
        ("bits<8", "pass leaking ones"),
    ],
)
def test_threshold_parse_rejects_invalid_condition(condition, message):
    with pytest.raises(RennError, match=message):
        Threshold.parse(condition)
