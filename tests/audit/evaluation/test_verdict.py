import re

import msgspec
import numpy as np
import pytest

from renn_tf import facts
from renn_tf.audit.evaluation.levels import estimate_sample_size, get_level
from renn_tf.audit.evaluation.statistics import estimate_balanced_accuracy, estimate_mean
from tests.audit.documents import interpret_document, load_document, set_figure
from tests.audit.report_text import JARGON


@pytest.fixture
def document(audited_bundle):
    """A real audit of a model that appears trained, with every keyless metric set to its baseline."""
    modified = load_document(audited_bundle.directory) | {"effort": "quick"}
    modified["samples"].update(test=500, train_images=4000)
    model = modified["model"]
    model["accuracy"] = modified["keyed"]["label_accuracy"]
    set_figure(model["server_gain"], 0.1, margin=0.05)
    for estimates in get_keyless_estimates(modified):
        for metric in estimates:
            if "phase" not in metric:
                set_figure(estimates[metric], estimates[metric]["baseline"], p_value=0.5)
    return modified


def get_keyless_estimates(document):
    repeats = [repeat["figures"] for repeat in document["repeats"]]
    return [document["strongest"], document["views"]["packed"]["strongest"], *repeats]


def get_checked_verdict(document):
    verdict = interpret_document(document).verdict
    sentences = [verdict.decision, verdict.proof, verdict.server, re.sub("`.*?`", "", verdict.next_step)]
    assert not JARGON.search(" ".join(sentences + [topic.sentence for topic in verdict.topics.values()]))
    return verdict


def test_verdict_reports_failed_attacks_as_guessing_without_claiming_safety(document):
    set_figure(document["strongest"]["label_accuracy"], 0.12, p_value=0.2)
    verdict = get_checked_verdict(document)
    assert "does not show that the model is safe" in verdict.decision
    for topic in verdict.topics.values():
        assert topic.level == "at chance" and "no better than guessing" in topic.sentence
        assert "%" not in topic.sentence
    assert all("no better than guessing" in finding for finding in interpret_document(document).findings)


@pytest.mark.parametrize(
    ("metric", "value", "topic", "level", "expected_text"),
    [
        ("reconstruction_rmse", 0.10, "picture", "exposed", "a close copy of the user's image"),
        ("reconstruction_rmse", 0.19, "picture", "exposed", "a clear likeness"),
        ("best_candidate_rmse", 0.10, "picture", "exposed", "can reconstruct 3 images"),
        ("reconstruction_rmse", 0.25, "picture", "partly hidden", "rough likeness"),
        (
            "gallery_100_hit_rate",
            0.04,
            "person",
            "partly hidden",
            "4.0% of the time, where guessing gets 1.0%",
        ),
        ("membership_auc", 0.9, "person", "exposed", "from another that it knows 90.0% of the time"),
        ("gallery_hit_rate", 0.1, "person", "partly hidden", "narrows 200 known images to 3"),
        ("label_accuracy", 0.3, "label", "partly hidden", "the correct answer 30.0% of the time"),
    ],
)
def test_topic_reports_worst_metric(document, metric, value, topic, level, expected_text):
    set_figure(document["strongest"][metric], value)
    verdict = get_checked_verdict(document)
    assert verdict.topics[topic].level == level and expected_text in verdict.topics[topic].sentence
    assert verdict.decision.startswith("Do not ship" if level == "exposed" else "Ship this model only if")
    assert "two server operators who do not share" in verdict.next_step
    assert "--method on_device" in verdict.command


def test_verdict_distinguishes_marginal_result_from_guessing(document):
    label = document["strongest"]["label_accuracy"]
    set_figure(label, label["baseline"] + 0.05, margin=0.03, p_value=0.001)
    assert (
        get_checked_verdict(document).label.level == "at chance"
        and "allowing for sampling error" in get_checked_verdict(document).label.sentence
    )
    assert "slightly better than guessing, but not significantly" in " ".join(
        interpret_document(document).findings
    )


def test_label_topic_describes_multi_label_predictions(document):
    document["model"]["multi_label"] = True
    set_figure(document["strongest"]["label_accuracy"], 0.9)
    assert "each of the model's yes-or-no answers 90.0%" in get_checked_verdict(document).label.sentence


def test_label_topic_includes_packed_requests(document):
    set_figure(document["views"]["packed"]["strongest"]["best_candidate_label_accuracy"], 0.78)
    verdict = get_checked_verdict(document).label
    assert verdict.level == "exposed" and "78.0%" in verdict.sentence


def test_verdict_reports_proven_bound_with_conditions(document):
    guarantee = facts.make_noisy_channel_guarantee(8.0, code_size=4, power=15.0)
    document["model"]["guarantee"] = guarantee
    verdict = get_checked_verdict(document)
    assert "8 yes-or-no questions" in verdict.proof and verdict.conditions == guarantee["conditions"]
    assert "proven limit" in verdict.decision
    assert (
        interpret_document(document).findings[0].startswith("Proven limit: a request carries at most 8 bits")
    )


def test_verdict_is_undecided_for_wide_interval(document):
    set_figure(document["strongest"]["label_accuracy"], 0.25, margin=0.2, p_value=0.01)
    verdict = get_checked_verdict(document)
    assert verdict.label.level == "undecided" and "cannot decide" in verdict.decision
    assert (
        verdict.pictures_needed > 500 and f"{verdict.pictures_needed:,} are needed" in verdict.label.sentence
    )


def test_verdict_is_undecided_for_small_sample_without_hits(document):
    document["samples"].update(test=9, test_available=9)
    for estimates in get_keyless_estimates(document):
        for metric, estimate in estimates.items():
            if metric.endswith(("rate", "accuracy")):
                estimate.update(
                    msgspec.to_builtins(estimate_mean(np.zeros(9), estimate["baseline"], rate=True))
                )
            estimate["count"] = 9
    verdict = get_checked_verdict(document)
    assert {topic.level for topic in verdict.topics.values()} == {"undecided"}
    assert verdict.pictures_needed == 80 and "has 9 for testing, and needs about 80" in verdict.next_step
    sentences = [
        *interpret_document(document).findings,
        *(topic.sentence for topic in verdict.topics.values()),
    ]
    assert all("80 are needed" in sentence and "%" not in sentence for sentence in sentences)


@pytest.mark.parametrize("chance", [0.5, 0.25, 0.01])
def test_estimated_sample_size_suffices_for_decision(chance):
    rng = np.random.default_rng(0)

    def simulate_guessing(count):
        return estimate_mean(rng.random(count) < chance, chance, rate=True)

    sample_size = estimate_sample_size("label_accuracy", simulate_guessing(9))
    assert (
        np.mean(
            [get_level("label_accuracy", simulate_guessing(sample_size)) == "at chance" for _ in range(100)]
        )
        >= 0.95
    )


def test_small_leak_does_not_mask_undecided_attribute(document):
    set_figure(document["strongest"]["gallery_100_hit_rate"], 0.04)
    rare = estimate_balanced_accuracy(np.zeros(500, bool), np.arange(500) == 0)
    document["attributes"] = {"Bald": msgspec.to_builtins(rare)}
    assert "cannot decide" in get_checked_verdict(document).decision


def test_decision_warns_of_repeated_request_leak(document):
    set_figure(document["repeats"][-1]["figures"]["label_accuracy"], 0.6)
    assert "never send an image twice" in get_checked_verdict(document).decision
    set_figure(document["strongest"]["label_accuracy"], 0.3)
    assert re.match(
        "Ship this model only if.*never send an image twice", get_checked_verdict(document).decision
    )


@pytest.mark.parametrize(
    ("gain", "margin", "expected_text"),
    [
        (-0.04, 0.02, "adds nothing"),
        (0.08, 0.13, "too few"),
        (-0.01, 0.1, "too few"),
        (0.03, 0.02, "adds 3.0"),
    ],
)
def test_next_step_recommends_on_device_when_server_adds_nothing(document, gain, margin, expected_text):
    set_figure(document["strongest"]["reconstruction_rmse"], 0.1)
    set_figure(document["model"]["server_gain"], gain, margin)
    verdict = get_checked_verdict(document)
    assert expected_text in verdict.server
    assert verdict.next_step.startswith("Do not split") == (expected_text == "adds nothing")
