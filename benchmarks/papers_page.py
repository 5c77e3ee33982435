"""Write papers.md from the presets' cards, and the results of `renn reproduce` and of `benchmarks.faces`."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks import faces_plan, frontier, pages
from benchmarks.claims import autogan_paper, renn_paper
from benchmarks.preset_cards import TRAINED, Card, read_cards
from renn_tf._utils.files import write_text
from renn_tf.experiments import markdown
from renn_tf.experiments.grid import GRID, PAPER_VALUES, TITLES, format_network_title
from renn_tf.experiments.metrics import TABLE_METRICS
from renn_tf.experiments.results import Results, index_by_variant

_COMPARED_NETWORK = "lenet-cifar10"  # the only network that has every variant of the paper at full size


def _to_preset_name(network: str) -> str:
    return network.replace("-", "_")


def _format_preset_table(cards: Mapping[str, Card]) -> str:
    rows = []
    for network, paper_errors in PAPER_VALUES["error"].items():
        name = _to_preset_name(network)
        if name in cards:
            errors = (100 * (1 - cards[name].accuracy), paper_errors["d3"], paper_errors["plain"])
            rows.append([format_network_title(network), f"`{name}`", *(f"{error:.2f}%" for error in errors)])
    header = ["Network", "Preset", "d = 3, ours", "d = 3, paper", "Plain, paper"]
    return markdown.format_table(header, rows)


def _format_variant_table(results: Results) -> str:
    rows = []
    for variant, paper_error in PAPER_VALUES["error"][_COMPARED_NETWORK].items():
        result = results.get(f"{_COMPARED_NETWORK}-{variant}")
        if result is None:
            continue
        attackers = (
            PAPER_VALUES["inversion_1"][_COMPARED_NETWORK],
            PAPER_VALUES["inversion_2"][_COMPARED_NETWORK],
        )
        paper_rmse = min(
            rmse_by_variant[variant] for rmse_by_variant in attackers if variant in rmse_by_variant
        )
        rows.append(
            [
                TITLES[variant],
                f"{paper_error:.2f}%",
                TABLE_METRICS["error"].format_value(result),
                f"{paper_rmse:.3f}",
                TABLE_METRICS["best_inversion"].format_value(result),
                TABLE_METRICS["candidate"].format_value(result),
            ]
        )
    header = ["Variant", "Error, paper", "Error, ours", "RMSE, paper", "RMSE, ours", "RMSE, strongest attack"]
    return markdown.format_table(header, rows)


def _collect_extra_runs(directory: Path, cards: Mapping[str, Card]) -> dict[str, Results]:
    """Return the `renn` runs outside the paper's grid and their baselines, by title and variant."""
    extra_runs: dict[str, Results] = {}
    for name, card in cards.items():
        if card.method == "renn":
            baseline = {} if card.twin is None else {"plain": card.twin}
            extra_runs[f"The preset `{name}`"] = {"d3_generated": card.run, **baseline}
    fashion = index_by_variant(frontier.PLAN.read_results(directory / "frontier"), "lenet")
    if fashion:
        extra_runs["LeNet, Fashion-MNIST"] = {"d3_generated": fashion["renn"], "plain": fashion["plain"]}
    return extra_runs


def render_page(directory: Path) -> str:
    """Return papers.md. `directory` contains `paper/`, `faces/` and `frontier/`."""
    cards = read_cards(TRAINED)
    results = GRID.read_results(directory / "paper")
    untrained = [network for network in PAPER_VALUES["error"] if _to_preset_name(network) not in cards]
    return pages.render_template(
        "papers.md.j2",
        presets=_format_preset_table(cards),
        variants=_format_variant_table(results),
        compared=results.get(f"{_COMPARED_NETWORK}-d3"),
        renn_claims=renn_paper.evaluate_claims(results, _collect_extra_runs(directory, cards)),
        min_epochs=renn_paper.MIN_EPOCHS,
        autogan_claims=autogan_paper.evaluate_claims(faces_plan.read_results(directory / "faces")),
        untrained=[format_network_title(network).replace(", ", " on ") for network in untrained],
    )


app = pages.create_app(__doc__)


@app.command()
def write_page(
    results: pages.ResultsDirectory = pages.RESULTS, to: pages.PageDirectory = pages.DIRECTORY
) -> None:
    """Write papers.md."""
    write_text(to / "papers.md", render_page(results))


if __name__ == "__main__":
    pages.run_app(app)
