"""Projected descent on the sphere of phases, toward those that the learned scorer rates as unmixed."""

from functools import partial

import numpy as np

from renn_tf.audit.attack_models.phase_scorer import (
    ANY_COMPONENT_OUTPUT,
    PHASE_BATCH_SIZE,
    ScoreFunction,
    fit_distance_scorer,
    input_first,
    ordered,
)
from renn_tf.audit.batching import ArrayFunction
from renn_tf.audit.simulation.context import AttackContext, shared
from renn_tf.audit.simulation.phase_geometry import normalize, orthogonalize, sample_phases


@shared
def separate_components(context: AttackContext) -> np.ndarray:
    """Return the d phases `(count, d, d)` that unmix each intercepted request, most likely input first."""
    score_phases = fit_distance_scorer(context).bind(context.intercepted)
    bases = find_phases(context, score_phases, [ANY_COMPONENT_OUTPUT] * context.target.d)
    step_sizes = np.geomspace(0.15, 0.01, num=10)
    refined = _run_projected_descent(
        score_phases, ANY_COMPONENT_OUTPUT, bases, orthogonalize, step_sizes, axis=(1, 2)
    )
    return input_first(context, context.intercepted, refined)


def find_phases(context: AttackContext, score_phases: ScoreFunction, output_indices: list[int]) -> np.ndarray:
    """Find one phase for each scorer output in `output_indices`, each orthogonal to the previous ones.

    The true phases are the columns of an orthogonal key, so each result reduces the search space by a
    dimension.
    """
    count, d, _ = context.intercepted.shape
    rng = context.rng("search")
    found_phases = np.zeros((count, 0, d), np.float32)
    for output_index in output_indices:
        project = partial(_project_onto_complement, found_phases)
        free_dimensions = d - found_phases.shape[1]
        candidates = project(sample_phases(rng, count, PHASE_BATCH_SIZE * min(free_dimensions, 4), d))
        if free_dimensions > 1:
            retained_count = max(2, PHASE_BATCH_SIZE // (2 * d))  # each gradient costs 2 d probes
            candidates = ordered(candidates, score_phases(candidates)[..., output_index])[:, :retained_count]
            step_sizes = np.geomspace(0.3, 0.01, num=6 + 2 * min(free_dimensions, 8))
            candidates = _run_projected_descent(score_phases, output_index, candidates, project, step_sizes)
        best = ordered(candidates, score_phases(candidates)[..., output_index])[:, :1]
        found_phases = np.concatenate([found_phases, best], axis=1)
    return found_phases


def _project_onto_complement(found_phases: np.ndarray, phases: np.ndarray) -> np.ndarray:
    return normalize(phases - phases @ found_phases.transpose(0, 2, 1) @ found_phases)


def _run_projected_descent(
    score_phases: ScoreFunction,
    output_index: int,
    phases: np.ndarray,
    project: ArrayFunction,
    step_sizes: np.ndarray,
    axis: int | tuple[int, int] = 2,
) -> np.ndarray:
    """Run normalized gradient descent with `step_sizes`, applying `project` after each step.

    The step is normalized along `axis`: per phase, or over all phases of a request. Gradients are central
    differences, which are backend-independent and smooth the scorer's nondifferentiable points.
    """
    count, k, d = phases.shape
    offsets = np.concatenate([np.eye(d), -np.eye(d)])
    for step_size in step_sizes:
        probe_distance = max(step_size, 0.08)
        probes = normalize(phases[:, :, None] + probe_distance * offsets).reshape(count, -1, d)
        costs = score_phases(probes)[..., output_index].reshape(count, k, 2, d)
        forward_costs = costs[:, :, 0]
        backward_costs = costs[:, :, 1]
        direction = project(phases + 0.1 * (backward_costs - forward_costs)) - phases
        norm = np.linalg.norm(direction, axis=axis, keepdims=True)
        phases = project(phases + step_size * direction / (norm + 1e-9))
    return phases
