"""Measure accuracy, leakage and the device's share of the work for every method, on Fashion-MNIST.

python -m benchmarks.frontier run '*' [--data fashion_mnist=FOLDER]
python -m benchmarks.frontier page
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from benchmarks import frontier_plot, pages, preset_cards
from benchmarks.claims import rules
from benchmarks.claims.rules import LessThan, NoLeak, Rule
from renn_tf._utils.files import write_text
from renn_tf.cli.options.run import make_run_command
from renn_tf.cli.output import GroupedCommand
from renn_tf.data import Data
from renn_tf.experiments import markdown
from renn_tf.experiments.grid import STRONG_CRITIC_WEIGHT
from renn_tf.experiments.metrics import TABLE_METRICS
from renn_tf.experiments.plan import Plan, Run
from renn_tf.experiments.results import Result, Results, Settings, index_by_variant

if TYPE_CHECKING:
    from renn_tf.models import SplitModel

RESULTS = pages.RESULTS / "frontier"
PLOT = "images/frontier.png"
BITS = (4, 8, 12)
# ResNet-20 has nine runs, so each is sized to take minutes on one core.
RESNET_WIDTH = 0.5
_LENET_RECIPE: Settings = {"epochs": 10, "batch_size": 256}
_RESNET_RECIPE: Settings = {"epochs": 3, "batch_size": 128, "shift": 0.0, "flip": False}
_AUTOGAN_RECIPE: Settings = {"epochs": 2, "batch_size": 256}  # each batch updates every part five times


class Network(NamedTuple):
    """An architecture at one cut, and the recipe of all its runs."""

    title: str
    architecture: str
    options: Settings
    recipe: Settings


NETWORKS = {
    "lenet": Network("LeNet", "lenet", {"cut": "paper"}, _LENET_RECIPE),  # its two cuts coincide
    "resnet20_paper": Network(
        "ResNet-20, paper cut", "resnet20", {"cut": "paper", "width": RESNET_WIDTH}, _RESNET_RECIPE
    ),
    "resnet20_thin": Network(
        "ResNet-20, thin cut", "resnet20", {"cut": "thin", "width": RESNET_WIDTH}, _RESNET_RECIPE
    ),
    "cnn": Network("AutoGAN-DRP's CNN", "cnn", {}, _AUTOGAN_RECIPE),
}
BOUNDED = {f"bounded_{bits}": bits for bits in BITS}
TITLES = {
    "plain": "plain",
    "noisy": "noisy, γ = 1",
    "renn": "renn, d = 3",
    **{name: f"bounded, {bits} bits" for name, bits in BOUNDED.items()},
    "on_device": "not split",
    "autogan": "autogan",
}
_MIN_BITS_VARIANT, _MID_BITS_VARIANT, _MAX_BITS_VARIANT = BOUNDED
_PRESET = "lenet_fashion_mnist_bounded"

RULES = [
    Rule(
        "With `bounded`, the server's work buys accuracy",
        f"At {BITS[-1]} bits, test error is below that of the model that is not split.",
        [LessThan("error", _MAX_BITS_VARIANT, "on_device")],
    ),
    Rule(
        "`bounded` is nearly as accurate as `plain`",
        f"At {BITS[1]} bits, test error is at most 1.5 points higher.",
        [LessThan("error", _MID_BITS_VARIANT, "plain", slack=1.5)],
    ),
    Rule(
        "More bits buy accuracy",
        f"Test error is lower at {BITS[-1]} bits than at {BITS[0]}.",
        [LessThan("error", _MAX_BITS_VARIANT, _MIN_BITS_VARIANT)],
    ),
    Rule(
        "`bounded` hides the picture better than `renn` and `noisy`",
        f"The strongest attack's best candidate has a higher RMSE at {BITS[1]} bits than with either.",
        [LessThan("candidate", name, _MID_BITS_VARIANT) for name in ("renn", "noisy")],
    ),
    *(
        Rule(
            f"`{variant.partition('_')[0]}` keeps a known picture from being recognised",
            "The strongest attack's hits in a gallery of 5,000, or of 100, show no leak.",
            [NoLeak("gallery", variant), NoLeak("gallery_100", variant)],
        )
        for variant in ("noisy", "renn", "autogan", _MID_BITS_VARIANT)
    ),
    Rule(
        "`bounded` keeps the answer from the server",
        "The strongest attack's guess of the label shows no leak.",
        [NoLeak("label", _MID_BITS_VARIANT)],
    ),
]


@dataclass(frozen=True)
class OnDeviceRun(Run):
    """The unsplit baseline: a `bounded` encoder that outputs class scores instead of its code.

    It has no noise and no bottleneck, and sends nothing. Its processor is an identity, so that it uses the
    same training loop as the other runs.
    """

    def build(self, data: Data) -> SplitModel:
        import keras

        from renn_tf.models import SplitModel

        encoder = super().build(data).extractor
        classes = data.num_classes
        code = [layer for layer in encoder.layers if isinstance(layer, keras.layers.Dense)][-1]
        extractor = keras.Model(encoder.input, keras.layers.Dense(classes)(code.input), name="extractor")
        processor = keras.Sequential([keras.Input((1, classes)), keras.layers.Identity()], name="processor")
        head = keras.Sequential([keras.Input((classes,)), keras.layers.Softmax()], name="head")
        return SplitModel(extractor, processor, head, method="plain")


def _make_run(network: str, variant: str, method: str, options: Settings, run_class: type[Run] = Run) -> Run:
    return run_class(
        name=f"{network}-{variant}",
        architecture=NETWORKS[network].architecture,
        data="fashion_mnist",
        method=method,
        options=options | NETWORKS[network].options,
        recipe=NETWORKS[network].recipe,
        audited=run_class is not OnDeviceRun,
    )


def _iter_runs() -> Iterator[Run]:
    yield _make_run("lenet", "plain", "plain", {})
    yield _make_run("lenet", "noisy", "noisy", {"gamma": 1.0})
    yield _make_run("lenet", "renn", "renn", {"d": 3, "critic_weight": STRONG_CRITIC_WEIGHT})
    yield _make_run("resnet20_paper", "plain", "plain", {})
    for network in ("lenet", "resnet20_paper", "resnet20_thin"):
        for variant, bits in BOUNDED.items():
            yield _make_run(
                network, variant, "bounded", {"bits": bits, "critic_weight": STRONG_CRITIC_WEIGHT}
            )
        yield _make_run(network, "on_device", "bounded", {}, OnDeviceRun)
    yield _make_run("cnn", "autogan", "autogan", {})


PLAN = Plan(_iter_runs())


def _group_by_network(results: Results) -> dict[str, dict[str, Result]]:
    """Return the results by the network's title, and then by variant."""
    networks = {}
    for name, network in NETWORKS.items():
        variants = index_by_variant(results, name)
        if "on_device" in variants:
            variants["on_device"] = _clear_request_bytes(variants["on_device"])
        if variants:
            networks[network.title] = variants
    return networks


def _clear_request_bytes(baseline: Result) -> Result:
    """Set `request_bytes` to 0: the input of the baseline's identity processor stays on the device."""
    if baseline.model is None:
        return baseline
    costs = msgspec.structs.replace(baseline.model.costs, request_bytes=0)
    return msgspec.structs.replace(baseline, model=msgspec.structs.replace(baseline.model, costs=costs))


def _format_table(networks: dict[str, dict[str, Result]], *names: str) -> str:
    """Return a table with a row per run, and a column per metric in `names`."""
    metrics = [TABLE_METRICS[name] for name in names]
    rows = []
    for network, variants in networks.items():
        for variant, result in variants.items():
            rows.append(
                [f"{network}: {TITLES[variant]}", *(metric.format_value(result) for metric in metrics)]
            )
    return markdown.format_table(["Run", *(metric.title for metric in metrics)], rows)


def render_page(results: Results) -> str:
    """Return methods.md."""
    networks = _group_by_network(results)
    compared = dict(networks)
    thin = NETWORKS["resnet20_thin"].title
    if thin in networks and "resnet20_paper-plain" in results:
        # A plain network computes the same wherever it is cut.
        compared[thin] = networks[thin] | {"plain": results["resnet20_paper-plain"]}
    compared["LeNet, the preset"] = {
        _MID_BITS_VARIANT: preset_cards.read_cards(preset_cards.TRAINED)[_PRESET].run
    }
    return pages.render_template(
        "methods.md.j2",
        results=results,
        metrics=TABLE_METRICS,
        leakage=_format_table(networks, "accuracy", "rmse", "candidate", "gallery", "label", "keyed"),
        work=_format_table(networks, "device_macs", "server_macs", "device_share", "request_bytes"),
        claims=rules.evaluate_rules(RULES, compared, TITLES),
        plot=PLOT,
        width=RESNET_WIDTH,
    )


app = pages.create_app(__doc__)
app.command("run", cls=GroupedCommand)(
    make_run_command("Start or resume runs.", lambda: PLAN, Path("runs/frontier"), RESULTS)
)


@app.command("page")
def write_page(results: pages.ResultsDirectory = RESULTS, to: pages.PageDirectory = pages.DIRECTORY) -> None:
    """Write methods.md and its plot from the results."""
    stored_results = PLAN.read_results(results)
    frontier_plot.write_plot(_group_by_network(stored_results), to / PLOT)
    write_text(to / "methods.md", render_page(stored_results))


if __name__ == "__main__":
    pages.run_app(app)
