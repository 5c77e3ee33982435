"""Migrate a stored `audit.json` to format 2.

Format 1 has two variants. The first release wrote one view of one server. The second added views, two servers
and the verdict. Neither declared the model's encoding, or the proof of its bound.
"""

import copy
from typing import Any

from renn_tf import facts

type Json = dict[str, Any]

_SUMMARY_KEYS_ADDED_AFTER_FIRST_RELEASE = (
    "gallery_100_hit_rate",
    "gallery_10_hit_rate",
    "membership_auc",
    "membership_hit_rate",
    "best_candidate_label_accuracy",
    "best_candidate_private_label_accuracy",
    "worst_private_attribute_accuracy",
    "device_only_accuracy",
)


def migrate_audit(document: Json) -> Json:
    """Return the document of an `audit.json` in the current format, with all its metrics preserved."""
    if document["format_version"] != 1:
        return document
    document = copy.deepcopy(document)
    if "views" not in document:
        _add_single_view(document)
    _add_deployment_properties(document["model"])
    if not facts.protects(document["model"]["guarantee"]):
        document["summary"]["bits"] = None
        for repeat in document["repeats"]:
            repeat["bits"] = None
    document["format_version"] = 2
    return document


def _add_single_view(document: Json) -> None:
    """Add the view, and the other fields that the first release did not record."""
    model = document["model"]
    if model["counterparts"] == "images":
        name = "packed"
        title = "In a pack"
    else:
        name = "single"
        title = "Sent alone"
    view = {"name": name, "title": title, "role": "server", "strongest": document["strongest"]}
    document["views"] = {name: view}
    document["date"] = None
    for attack in document["attacks"].values():
        attack["view"] = name
    for key in _SUMMARY_KEYS_ADDED_AFTER_FIRST_RELEASE:
        document["summary"][key] = None
    model.update(version=None, sha256=None, pixel_range=None, rounds=1, servers=1)


def _add_deployment_properties(model: Json) -> None:
    """In format 1, two servers imply secret shares, and any other bound is that of a noisy channel."""
    has_shares = model["servers"] == 2
    model["encoding"] = "shares" if has_shares else "numbers"
    stored_guarantee = model["guarantee"]
    if stored_guarantee and has_shares:
        model["guarantee"] = facts.make_secret_sharing_guarantee()
    elif stored_guarantee:
        model["guarantee"] = facts.make_noisy_channel_guarantee(
            stored_guarantee["bits"], int(stored_guarantee["code_size"]), stored_guarantee["power"]
        )
    model["multi_label"] = model["accuracy"] is not None and _has_fractional_scores(model["accuracy"])


def _has_fractional_scores(accuracy: Json) -> bool:
    """Return True if some per-image accuracies are between 0 and 1, which implies a multi-label task.

    With one label, each image scores 0 or 1, so the variance is `mean * (1 - mean)`. Fractions give less.
    """
    variance = accuracy["std"] ** 2 * (1 - 1 / accuracy["count"])
    return variance < 0.99 * accuracy["value"] * (1 - accuracy["value"])
