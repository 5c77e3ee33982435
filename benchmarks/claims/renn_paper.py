"""The RENN paper's claims, and the rule by which each is tested."""

from collections.abc import Mapping

from benchmarks.claims import rules
from benchmarks.claims.rules import LessThan, NoLeak, Rule
from benchmarks.claims.verdicts import Claim
from renn_tf.experiments.grid import NETWORKS, ROTATED_VARIANTS, TITLES, format_network_title
from renn_tf.experiments.results import Results, index_by_variant

MIN_EPOCHS = 5  # a shorter run measures early convergence, not final accuracy
_RENN_VARIANTS = (*ROTATED_VARIANTS, "d3_generated", "d3_recipe", "d3_generated_recipe")

RULES = [
    Rule(
        "The rotation costs little accuracy",
        "Test error at d = 3 and 5 is at most 1 point above the plain network's.",
        [LessThan("error", variant, "plain", slack=1) for variant in _RENN_VARIANTS if variant != "d2"],
    ),
    Rule(
        "d = 3 and 5 are more accurate than the complex network",
        "Their test error is below that at d = 2.",
        [LessThan("error", variant, "d2") for variant in ("d3", "d5")],
    ),
    Rule(
        "Noise costs more accuracy than the rotation",
        "Test error at d = 3 is below that of each noisy network, as in Table 2.",
        [LessThan("error", "d3", f"noisy_{gamma}") for gamma in (0.2, 0.5, 1.0)],
    ),
    Rule(
        "The paper's inversion attackers do worse on a RENN than on the baselines",
        "The better attacker's RMSE is lower on each baseline than at d = 3.",
        [LessThan("best_inversion", variant, "d3") for variant in ("plain", "extra_layers", "noisy_1.0")],
    ),
    Rule(
        "A larger d hides more from those attackers",
        "The better attacker's RMSE rises from d = 2 to 3, and from 3 to 5.",
        [LessThan("best_inversion", "d2", "d3"), LessThan("best_inversion", "d3", "d5")],
    ),
    Rule(
        "A larger d gives the critic's guess a worse rank",
        "The rank rises from d = 2 to 3, and from 3 to 5. So does that of a random guess.",
        [LessThan("rank", "d2", "d3"), LessThan("rank", "d3", "d5")],
    ),
    Rule(
        "The paper's inference attackers do worse on a RENN",
        "The best one's error on the private label is lower with extra layers than with the rotation.",
        [LessThan("best_inference", "extra_layers", variant) for variant in ROTATED_VARIANTS],
    ),
    Rule(
        "Without the key, an attacker cannot find the phase",
        "The best of the strongest attack's d phases shows no leak.",
        [NoLeak("phase", variant) for variant in _RENN_VARIANTS],
    ),
    Rule(
        "Without the key, an attacker cannot recover the input",
        "The best of the strongest attack's d pictures shows no leak.",
        [NoLeak("candidate", variant) for variant in _RENN_VARIANTS],
    ),
    Rule(
        "Without the key, an attacker can extract no information about the input",
        "How often the strongest attack puts the input in a gallery's first d shows no leak.",
        [NoLeak("gallery", variant) for variant in _RENN_VARIANTS],
    ),
    Rule(
        "Without the key, an attacker cannot infer private attributes",
        "The strongest attack's guess of the private label shows no leak.",
        [NoLeak("private", variant) for variant in _RENN_VARIANTS],
    ),
    Rule(
        "The GAN makes attacks harder",
        "The best of the strongest attack's d pictures has a lower RMSE without the critic than with it.",
        [LessThan("candidate", "d3_no_critic", "d3")],
    ),
    Rule(
        "Inference costs about what an ordinary network's does",
        "A request at d = 3, with the device's work on one image, takes at most 2.75 times the multiply-adds "
        "of the network with extra layers. That is the ratio of the paper's times in Table 3.",
        [LessThan("macs", "d3", "extra_layers", factor=2.75)],
    ),
]


def evaluate_claims(results: Results, extra_networks: Mapping[str, Results]) -> list[Claim]:
    """Return each claim with evidence from the grid's `results`, and from `extra_networks` by title."""
    networks = dict(extra_networks)
    for network in NETWORKS:
        variants = index_by_variant(results, network)
        networks[_format_title(network, variants)] = variants
    return rules.evaluate_rules(RULES, networks, TITLES, MIN_EPOCHS)


def _format_title(network: str, variants: Results) -> str:
    """Return the network's title, with a suffix if its width is reduced."""
    widths = [result.settings.options.get("width", 1) for result in variants.values() if result.settings]
    is_narrowed = any(width != 1 for width in widths)
    return f"{format_network_title(network)}, narrowed" if is_narrowed else format_network_title(network)
