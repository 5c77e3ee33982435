"""Collect the report's example images during the attacks.

This is separate from `example_images`, which must be importable without Keras.
"""

import numpy as np

from renn_tf.audit.attack_models.decoding import fit_feature_inverter
from renn_tf.audit.evaluation.evaluator import Evaluator
from renn_tf.audit.measures import compute_rmse
from renn_tf.audit.report.example_images import EXAMPLE_COUNT, Examples
from renn_tf.audit.simulation.context import Guess, View
from renn_tf.audit.simulation.phase_geometry import extend_to_basis, project_onto_phase
from renn_tf.data.dataset import Data

_SWEEP_IMAGE_COUNT = 3
_SWEEP_DEGREES = (0, 15, 30, 45, 60, 90, 135, 180)
_MAX_CAPTION_LABELS = 3


def create_examples(evaluator: Evaluator, data: Data) -> Examples:
    """Return the first test images with their label names, and no reconstructions yet."""
    indices = _get_example_indices(evaluator.view)
    labels = evaluator.truth.labels
    captions = []
    for index in indices:
        caption = _format_label(labels["label"][index], data.class_names)
        if data.private_names and labels["private_label"].ndim == 1:
            caption += f" / {_format_label(labels['private_label'][index], data.private_names)}"
        captions.append(caption)
    return Examples(evaluator.images[indices], captions, evaluator.mean_image)


def add_reconstructions(examples: Examples, name: str, guess: Guess, view: View) -> None:
    """Add an attack's first candidates to `examples`, and its best candidates if it has several."""
    if guess.images is None:
        return
    indices = _get_example_indices(view)
    candidates = guess.images[indices[indices < len(guess.images)]]
    examples.first[name] = candidates[:, 0].copy()
    if candidates.shape[1] > 1:
        best = compute_rmse(candidates, examples.originals[: len(candidates), None]).argmin(axis=1)
        examples.best[name] = candidates[np.arange(len(best)), best]


def compute_phase_sweep(view: View) -> dict[int, np.ndarray]:
    """Return reconstructions by phase error in degrees, as in Figure 4 of the RENN paper."""
    context = view.context
    if context.target.d == 1:
        return {}
    indices = _get_example_indices(view)[:_SWEEP_IMAGE_COUNT]
    features = view.truth.features[indices]
    bases = extend_to_basis(view.truth.phases[indices, None])
    sweep = {}
    for degrees in _SWEEP_DEGREES:
        angle = np.radians(degrees)
        phases = (np.cos(angle) * bases[:, 0] + np.sin(angle) * bases[:, 1]).astype(np.float32)
        sweep[degrees] = fit_feature_inverter(context)(context.shaped(project_onto_phase(features, phases)))
    return sweep


def _get_example_indices(view: View) -> np.ndarray:
    return np.flatnonzero(view.is_test)[:EXAMPLE_COUNT]


def _format_label(label: np.ndarray, names: list[str]) -> str:
    """Return one image's class name, or the first `_MAX_CAPTION_LABELS` names of a multi-label image."""
    if label.ndim == 0:
        return names[int(label)]
    present_names = [names[class_index] for class_index in np.flatnonzero(label > 0.5)]
    if len(present_names) > _MAX_CAPTION_LABELS:
        omitted_count = len(present_names) - _MAX_CAPTION_LABELS
        return f"{', '.join(present_names[:_MAX_CAPTION_LABELS])} and {omitted_count} more"
    return ", ".join(present_names) or "no label"
