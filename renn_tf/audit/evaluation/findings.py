"""Describe the strongest attacks' results, and the reasons why an audit may understate the leakage."""

from renn_tf.audit.evaluation.controls import find_private_label_problem, find_problems
from renn_tf.audit.evaluation.levels import estimate_sample_size, is_undecided
from renn_tf.audit.evaluation.metrics import format_metric, format_percentage
from renn_tf.audit.evaluation.statistics import get_worst_case, is_interval_beyond, is_leak, is_marginal
from renn_tf.audit.evaluation.verdict import format_bits
from renn_tf.audit.records import Figure, Measurements

_MIN_TRAIN_IMAGES = 1000
_REPEAT_TEMPLATES = {
    "reconstruction_rmse": "the RMSE falls to {}",
    "gallery_hit_rate": "gallery hits reach {}",
    "label_accuracy": "the label is correct {} of the time",
    "private_label_accuracy": "the private label is correct {} of the time",
}


def describe_findings(audit: Measurements) -> list[str]:
    """Return one sentence for the proven bound, and one for each of the strongest attacks' results."""
    if audit.model.sends_nothing:
        return []
    sentences = [
        _describe_bound(audit),
        _describe_reconstruction(audit),
        _describe_best_candidate(audit),
        _describe_gallery(audit),
        _describe_membership(audit),
        _describe_label(audit, "label_accuracy", "the task's label"),
        _describe_label(audit, "private_label_accuracy", "the private label"),
        _describe_repeats(audit),
        _describe_collusion(audit),
    ]
    return [sentence for sentence in sentences if sentence]


def collect_warnings(audit: Measurements) -> list[str]:
    """Return the reasons why `audit` may understate the leakage."""
    if audit.model.sends_nothing:
        return []
    warnings = [*find_problems(audit), find_private_label_problem(audit) or _describe_weak_classifier(audit)]
    guarantee = audit.model.limit
    can_leak_more = guarantee is None or guarantee["bits"] > 0
    if can_leak_more and audit.samples.train_images < _MIN_TRAIN_IMAGES:
        warnings.append(
            f"The attackers learned from {audit.samples.train_images} images. A server may have more."
        )
    if audit.model.pixel_range:
        min_value, max_value = audit.model.pixel_range
        warnings.append(
            f"The encoder received pixels from {min_value:.3g} to {max_value:.3g}. If your app scales them "
            "otherwise, audit it again with `--pixel-range`."
        )
    return [note for note in warnings if note]


def _describe_weak_classifier(audit: Measurements) -> str | None:
    if audit.recogniser is None:
        return None
    originals = audit.recogniser.originals
    if originals.value <= originals.baseline / 2:
        return None
    label_name = "the private details" if audit.recogniser.label == "private_label" else "the answer"
    return (
        f"Even from the original images, the attackers get {label_name} wrong {originals.value:.0%} "
        "of the time. Better attackers would learn more."
    )


def _describe_null_result(task: str, metric: str, estimate: Figure) -> str:
    """Describe an estimate that is not a leak. Its value is omitted, so that it is not read as a finding."""
    if is_undecided(metric, estimate):
        sample_size = estimate_sample_size(metric, estimate)
        return f"{task} is undecided on {estimate.count:,} test images. About {sample_size:,} are needed."
    if is_marginal(metric, estimate):
        return f"{task} scored slightly better than guessing, but not significantly (p >= 0.0001)."
    return f"{task} scored no better than guessing."


def _describe_bound(audit: Measurements) -> str | None:
    guarantee = audit.model.limit
    if guarantee is None:
        return None
    if guarantee["proof"] == "secret_sharing":
        return "Proven limit: each server alone receives 0 bits about the image."
    key_clause = ", even to someone with the key" if audit.model.is_rotated else ""
    return (
        f"Proven limit: a request carries at most {format_bits(guarantee['bits'])} bits about the image, "
        f"on average over images{key_clause}."
    )


def _describe_reconstruction(audit: Measurements) -> str:
    estimate = audit.strongest["reconstruction_rmse"]
    if not is_leak("reconstruction_rmse", estimate):
        return _describe_null_result("Reconstructing the image in one guess", "reconstruction_rmse", estimate)
    return (
        f"The strongest attack's image has a root mean squared error (RMSE) of {estimate.value:.3f}, where "
        f"the mean image scores {estimate.baseline:.3f}."
    )


def _describe_best_candidate(audit: Measurements) -> str | None:
    best = audit.strongest["best_candidate_rmse"]
    is_better = best.value < 0.9 * audit.strongest["reconstruction_rmse"].value
    if not (audit.model.is_rotated and is_better and is_leak("best_candidate_rmse", best)):
        return None
    d = audit.model.d
    sentence = (
        f"The best of an attack's {d} candidates has an RMSE of {best.value:.3f}, where the best of {d} "
        f"typical images scores {best.baseline:.3f}."
    )
    selection = audit.strongest["which_of_d_accuracy"]
    if not is_leak("which_of_d_accuracy", selection):
        return f"{sentence} {_describe_null_result('Picking that one', 'which_of_d_accuracy', selection)}"
    return f"{sentence} It is picked {selection.value:.1%} of the time; chance is {selection.baseline:.1%}."


def _describe_gallery(audit: Measurements) -> str:
    hits = audit.strongest["gallery_hit_rate"]
    gallery_size = audit.summary["gallery_size"]
    if not is_leak("gallery_hit_rate", hits):
        return _describe_null_result(
            f"Finding the image among {gallery_size:,} known ones", "gallery_hit_rate", hits
        )
    top_k = audit.samples.gallery_places
    rank_text = "first" if top_k == 1 else f"among the first {top_k}"
    return (
        f"Given {gallery_size:,} known images, an attack ranks the correct one {rank_text} in "
        f"{format_percentage(hits.value)} of requests; chance is {format_percentage(hits.baseline)}."
    )


def _describe_membership(audit: Measurements) -> str | None:
    auc = audit.strongest.get("membership_auc")
    if auc is None:
        return None
    if not is_leak("membership_auc", auc):
        return _describe_null_result("Telling whether a request holds one known image", "membership_auc", auc)
    sentence = (
        "Asked whether a request holds one known image, an attack scores an area under the curve (AUC) of "
        f"{auc.value:.3f}; chance is 0.5."
    )
    hits = audit.strongest["membership_hit_rate"]
    if is_leak("membership_hit_rate", hits):
        sentence += f" It detects {hits.value:.1%} of true cases at {hits.baseline:.0%} false positives."
    return sentence


def _describe_label(audit: Measurements, metric: str, name: str) -> str | None:
    estimate = audit.strongest.get(metric)
    if estimate is None:
        return None
    if not is_leak(metric, estimate):
        return _describe_null_result(f"Reading {name}", metric, estimate)
    is_multi_label = audit.model.multi_label if metric == "label_accuracy" else bool(audit.attributes)
    if is_multi_label:
        name = f"each of {name}s"
    return (
        f"An attack reads {name} {estimate.value:.1%} of the time; the majority label scores "
        f"{estimate.baseline:.1%}."
    )


def _describe_repeats(audit: Measurements) -> str | None:
    """Describe the metrics that leak significantly more at two requests, or else at the maximum count."""
    for repeat in (audit.repeats[1], audit.repeats[-1]):
        changes = []
        for metric, estimate in repeat.figures.items():
            single_request_bound = get_worst_case(metric, audit.strongest[metric])
            if is_leak(metric, estimate) and is_interval_beyond(metric, estimate, single_request_bound):
                changes.append(_REPEAT_TEMPLATES[metric].format(format_metric(metric, estimate.value)))
        if changes:
            return f"Sending one image {repeat.requests} times leaks more: {'; '.join(changes)}."
    return None


def _describe_collusion(audit: Measurements) -> str | None:
    estimate = audit.keyed["reconstruction_rmse"]
    if not (audit.model.sends_shares and is_leak("reconstruction_rmse", estimate)):
        return None
    return (
        f"The two servers together reconstruct the image with a root mean squared error (RMSE) of "
        f"{estimate.value:.3f}, where the mean image scores {estimate.baseline:.3f}."
    )
