"""The RENN paper's grid and its reported values (Zhang et al., arXiv 2006.13016, Tables 1 to 6)."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from renn_tf.experiments.datasets import DATASETS
from renn_tf.experiments.plan import Plan, Run
from renn_tf.experiments.results import Settings

# Indexed by metric, network and variant, in the paper's units.
PAPER_VALUES: dict[str, dict[str, dict[str, float]]] = json.loads(
    Path(__file__).with_name("paper.json").read_text(encoding="utf-8")
)

# Ten times the default, for the runs that test the paper's claims about its critic.
STRONG_CRITIC_WEIGHT = 0.1


class Variant(NamedTuple):
    """A column of the paper's tables."""

    title: str
    method: str
    options: Settings
    tuned: bool = False


def _make_paper_options(d: int) -> Settings:
    # The counterparts are other images, as in the authors' code. Generated counterparts are easier to
    # distinguish from the input, so they would bias the comparison against the paper.
    return {"d": d, "counterparts": "images", "critic_weight": STRONG_CRITIC_WEIGHT}


VARIANTS = {
    "plain": Variant("plain", "plain", {}),
    "extra_layers": Variant("extra layers", "extra_layers", {}),
    "noisy_0.2": Variant("noisy 0.2", "noisy", {"gamma": 0.2}),
    "noisy_0.5": Variant("noisy 0.5", "noisy", {"gamma": 0.5}),
    "noisy_1.0": Variant("noisy 1.0", "noisy", {"gamma": 1.0}),
    "d2": Variant("d = 2", "renn", _make_paper_options(2)),
    "d3": Variant("d = 3", "renn", _make_paper_options(3)),
    "d5": Variant("d = 5", "renn", _make_paper_options(5)),
    "d3_no_critic": Variant("d = 3, no critic", "renn", _make_paper_options(3) | {"critic_weight": 0}),
    "d3_recipe": Variant("d = 3, our recipe", "renn", {"d": 3, "counterparts": "images"}, tuned=True),
    "d3_generated": Variant(
        "d = 3, generated", "renn", _make_paper_options(3) | {"counterparts": "generated"}
    ),
    "d3_generated_recipe": Variant(
        "d = 3, generated, our recipe", "renn", {"d": 3, "counterparts": "generated"}, tuned=True
    ),
    "bounded": Variant("bounded", "bounded", {"critic_weight": STRONG_CRITIC_WEIGHT}),
}
TITLES = {name: variant.title for name, variant in VARIANTS.items()}
ROTATED_VARIANTS = ("d2", "d3", "d5")

CIFAR10_RESNETS = tuple(f"resnet{depth}-cifar10" for depth in (20, 32, 44, 56, 110))
OTHER_NETWORKS = (
    "lenet-cifar10",
    "lenet-cifar100",
    "resnet56-cifar100",
    "resnet110-cifar100",
    "vgg16-cub",
    "alexnet-celeba",
)
PRIVATE_LABEL_NETWORKS = (
    "resnet56-cifar100_coarse",
    "resnet20-cifar100_coarse",
    "alexnet-celeba",
    "lenet-cifar10_vehicles",
)
FLOWER_NETWORKS = ("alexnet-flowers128", "vgg16-flowers64")  # small enough for a CPU
NETWORKS = tuple(
    dict.fromkeys((*OTHER_NETWORKS, *CIFAR10_RESNETS, *PRIVATE_LABEL_NETWORKS, *FLOWER_NETWORKS))
)

# The zoo's LeNet recipe is for Fashion-MNIST, and has no augmentation.
_RECIPES: dict[str, Settings] = {"lenet": {"epochs": 15, "batch_size": 256, "shift": 0.1, "flip": True}}
_FAMILY_TITLES = {"lenet": "LeNet", "resnet": "ResNet-", "vgg": "VGG-", "alexnet": "AlexNet", "cnn": "CNN"}


def format_architecture_title(architecture: str) -> str:
    """Return the paper's spelling of an architecture's name."""
    family = architecture.rstrip("0123456789")
    return _FAMILY_TITLES[family] + architecture.removeprefix(family)


def format_network_title(network: str) -> str:
    """Return the title of an ARCHITECTURE-DATASET name, such as "lenet-cifar10"."""
    architecture, data = network.split("-")
    return f"{format_architecture_title(architecture)}, {DATASETS[data].title}"


def _iter_runs() -> Iterator[Run]:
    for network in NETWORKS:
        architecture, data = network.split("-")
        for name, variant in VARIANTS.items():
            yield Run(
                name=f"{network}-{name}",
                architecture=architecture,
                data=data,
                method=variant.method,
                options=variant.options,
                recipe=_RECIPES.get(architecture, {}),
                tuned=variant.tuned,
            )


def _iter_paper_run_names() -> Iterator[str]:
    """Yield the name of each run for which the paper reports a value."""
    for network in NETWORKS:
        for variant in VARIANTS:
            if any(variant in table.get(network, {}) for table in PAPER_VALUES.values()):
                yield f"{network}-{variant}"


GRID = Plan(
    _iter_runs(),
    sets={
        "paper": list(_iter_paper_run_names()),
        "short": [
            *(f"lenet-cifar10-{variant}" for variant in VARIANTS if "generated" not in variant),
            "lenet-cifar10_vehicles-extra_layers",
            "lenet-cifar10_vehicles-d3",
        ],
        "short-resnet20": [f"resnet20-cifar10-{name}" for name in ("plain", "extra_layers", "d2", "d3")],
    },
)
