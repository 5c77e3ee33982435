"""Attacks that find phases by descent on a learned scorer, then select or average the d candidates."""

import numpy as np

from renn_tf.audit.attack import AttackContext, Guess, attack, from_phases, ordered, require_rotation
from renn_tf.audit.attack_models.phase_descent import find_phases, separate_components
from renn_tf.audit.attack_models.phase_scorer import INPUT_COMPONENT_OUTPUT, PhaseScorer, fit_distance_scorer
from renn_tf.audit.simulation.phase_geometry import normalize, sample_phases


@attack(
    "phase_search",
    "Phase search",
    "Descent on a learned scorer unmixes the d components.",
    both_paths=True,
    slow=True,
)
def run_phase_search_attack(context: AttackContext) -> Guess:
    require_rotation(context)
    return from_phases(context, separate_components(context))


@attack("input_search", "Search for the input", "Descent on a learned distance to the input's own phase.")
def run_input_search_attack(context: AttackContext) -> Guess:
    require_rotation(context)
    score_phases = fit_distance_scorer(context).bind(context.intercepted)
    return from_phases(context, find_phases(context, score_phases, [INPUT_COMPONENT_OUTPUT]))


@attack("blend", "Blend of the candidates", "The phase search's d images and labels are averaged.")
def run_blend_attack(context: AttackContext) -> Guess:
    """Average the candidates: the best single prediction if the input cannot be identified."""
    require_rotation(context)
    guess = from_phases(context, separate_components(context))
    labels = {label_type: scores.mean(axis=1) for label_type, scores in guess.candidate_labels.items()}
    return Guess(images=np.mean(np.asarray(guess.images), axis=1, keepdims=True), labels=labels)


@attack("which_of_d", "Which of d", "A discriminator picks the input among the phase search's candidates.")
def run_which_of_d_attack(context: AttackContext) -> Guess:
    require_rotation(context)
    d = context.target.d
    rng = context.rng("which of d")

    def sample_perturbed_phases(count: int) -> np.ndarray:
        """Return the d true phases of unrotated requests, perturbed to mimic the error of a search."""
        noise_scale = rng.uniform(0, 0.3, (count, 1, 1))
        return normalize(np.eye(d) + noise_scale * sample_phases(rng, count, d, d))

    discriminator = PhaseScorer(context, output_count=1, grid_size=7)
    discriminator.fit_ranking(sample_perturbed_phases, context.effort.classifier_steps, rng)
    candidates = separate_components(context)
    scores = discriminator.bind(context.intercepted)(candidates)[..., 0]
    return from_phases(context, ordered(candidates, -scores))
