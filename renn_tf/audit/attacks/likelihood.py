"""The near-optimal Bayesian attack on short codes."""

from renn_tf.audit.attack import AttackContext, Guess, attack, require_short_code
from renn_tf.audit.attack_models.likelihood import infer_posterior


@attack(
    "likelihood",
    "Likelihood",
    "Bayes' rule, with each code's likelihood averaged over all phases.",
    without_rotation="Bayes' rule, with the training images as the prior.",
)
def run_likelihood_attack(context: AttackContext) -> Guess:
    require_short_code(context)
    return infer_posterior(context, context.intercepted[:, None])
