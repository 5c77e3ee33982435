"""Baselines without a phase search: unrotated features, and a stolen key (the other attacks' upper bound)."""

import numpy as np

from renn_tf.audit.attack import AttackContext, Guess, NotApplicable, attack, from_phases, require_short_code
from renn_tf.audit.attack_models.likelihood import infer_posterior
from renn_tf.audit.attacks.gallery import compute_gallery_scores
from renn_tf.audit.simulation.phase_geometry import project_onto_phase


@attack("direct", "Direct reading", "The image and the labels are predicted from the unmodified request.")
def run_direct_attack(context: AttackContext) -> Guess:
    if context.target.d > 1:
        raise NotApplicable("The feature is rotated, so its phase must be found first.")
    return from_phases(context, np.ones((len(context.intercepted), 1, 1), np.float32))


@attack(
    "keyed",
    "With the key",
    "The protection is undone, and the feature inverted and classified.",
    group="keyed",
)
def run_keyed_attack(context: AttackContext, phases: np.ndarray) -> Guess:
    guess = from_phases(context, phases[:, None])
    input_features = project_onto_phase(context.intercepted, phases)
    return Guess(
        images=guess.images,
        labels=guess.labels,
        gallery=compute_gallery_scores(input_features[:, None], context.gallery),
    )


@attack("keyed_likelihood", "With the key, likelihood", "Bayes' rule on the unrotated code.", group="keyed")
def run_keyed_likelihood_attack(context: AttackContext, phases: np.ndarray) -> Guess:
    require_short_code(context)
    return infer_posterior(context, project_onto_phase(context.intercepted, phases)[:, None, None])
