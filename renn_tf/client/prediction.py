"""The prediction for one image, built from the device's outputs."""

from dataclasses import dataclass, field

import numpy as np

from renn_tf.client.device import DeviceOutputs
from renn_tf.client.manifest import Manifest
from renn_tf.probabilities import to_probabilities

NONE_OF_THESE = "none of these"
_MULTI_LABEL_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class Answer:
    """The prediction for one image. `str` formats it, as "none of these" if it is out-of-distribution.

    Attributes:
        label: The class with the highest score, or None if `known` is False. A multi-label model lists its
            labels over 50% by probability, and a regression has None.
        nearest_label: The class with the highest score, even if `known` is False. It is for diagnostics, and
            must not decide who is admitted. A regression has None.
        scores: The image's row of `Client.predict`.
        known: Whether the image is in-distribution. It is None if the model has no familiarity score.
        familiarity: The out-of-distribution score, where higher means in-distribution, or None.
    """

    label: str | list[str] | None
    nearest_label: str | None
    scores: np.ndarray
    known: bool | None
    familiarity: float | None
    _summary: str = field(repr=False)

    def __str__(self) -> str:
        return NONE_OF_THESE if self.known is False else self._summary


def make_answers(manifest: Manifest, outputs: DeviceOutputs) -> list[Answer]:
    """Return an `Answer` for each row of the device's outputs."""
    answers = []
    for index, scores in enumerate(outputs.scores):
        known = None
        familiarity = None
        if manifest.familiarity is not None and outputs.familiarity is not None:
            familiarity = float(outputs.familiarity[index])
            known = familiarity >= float(np.float32(manifest.familiarity.limit))
        label, summary = _get_label_and_summary(manifest, scores)
        if known is False:
            label = None
        nearest_label = None if manifest.output_kind == "values" else manifest.class_names[scores.argmax()]
        answers.append(Answer(label, nearest_label, scores, known, familiarity, summary))
    return answers


def _get_label_and_summary(manifest: Manifest, scores: np.ndarray) -> tuple[str | list[str] | None, str]:
    class_names = manifest.class_names
    if manifest.output_kind == "values":
        return None, _format_values(class_names, scores)

    class_probabilities = to_probabilities(scores, manifest.output_kind, manifest.multi_label)
    if not manifest.multi_label:
        best_index = int(scores.argmax())
        return class_names[best_index], f"{class_names[best_index]} ({class_probabilities[best_index]:.1%})"

    sorted_indices = np.argsort(-class_probabilities, kind="stable")
    positive_indices = sorted_indices[class_probabilities[sorted_indices] > _MULTI_LABEL_THRESHOLD]
    summary = ", ".join(
        f"{class_names[index]} ({class_probabilities[index]:.1%})" for index in positive_indices
    )
    labels = [class_names[index] for index in positive_indices]
    return labels, summary or f"no label is over {_MULTI_LABEL_THRESHOLD:.0%}"


def _format_values(class_names: list[str], values: np.ndarray) -> str:
    has_default_names = class_names == [str(index) for index in range(len(class_names))]
    if has_default_names:
        return ", ".join(f"{value:.6g}" for value in values)
    return ", ".join(f"{name} = {value:.6g}" for name, value in zip(class_names, values, strict=True))
