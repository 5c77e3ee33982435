"""The runs of `benchmarks.faces`, and the loading of their results."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from benchmarks import pages

if TYPE_CHECKING:
    from renn_tf.experiments.machine import Machine

RESULTS = pages.RESULTS / "faces"
DATASET_TITLES = {"att": "AT&T", "yale": "Yale B"}
CELEBA = "celeba"  # only a subset, so it is excluded from the comparisons on `DATASET_TITLES`
BITS = 8.0
SEEDS = {"att": (0, 1, 2), "yale": (0,), CELEBA: (0,)}  # AT&T has only 60 test images
METHODS = {"autogan": "AutoGAN", "pca": "PCA", "pca_laplace": "PCA + Laplace"}
GROUPS = (2, 4, 8)
CODE_SIZES = (3, 4, 5, 6, 7)
# The paper reports meeting 0.035 on AT&T and 0.052 on Yale B.
EPSILONS = {"att": (0.0, 0.015, 0.025, 0.035, 0.05), "yale": (0.0, 0.035, 0.052, 0.07, 0.09)}
WIDTHS = {"cnn": 0.5, "vgg16": 0.125, "vgg19": 0.125}


class Result(TypedDict):
    """The metrics of one run. Its file also contains the fields of its `Setting`.

    Attributes:
        person_accuracy: The identification accuracy of a 1-NN classifier on the training codes.
        distances: The mean squared error of each reconstructor, with its confidence interval.
        met: Whether the run meets its ε, or None if it has none.
        audit: For an audited setting, the JSON of an `experiments.results.Audit`.
    """

    steps: int
    effort: str
    seed: int
    accuracy: float
    validation_accuracy: float
    test_images: int
    people: int
    person_accuracy: float
    distances: dict[str, dict[str, float]]
    met: bool | None
    device_macs: int
    recipe: dict[str, object]
    seconds: int
    machine: Machine
    audit: NotRequired[dict[str, Any]]


@dataclass(frozen=True)
class Setting:
    """Everything that defines a run, except its seed."""

    data: str
    groups: int
    method: str = "autogan"
    structure: str = "cnn"
    width: float = WIDTHS["cnn"]
    code_size: int = 7
    epsilon: float = 0.0
    bits: float | None = None
    audited: bool = False

    def format_name(self, seed: int) -> str:
        """Return the name of the run, and of its result file."""
        model = self.structure if self.method == "autogan" else self.method
        components = [self.data, model, f"g{self.groups}", f"n{self.code_size}", f"e{self.epsilon:g}"]
        if self.bits:
            components.append(f"b{self.bits:g}")
        if self.audited:
            components.append("audited")
        return "-".join([*components, f"s{seed}"])

    @property
    def seeds(self) -> tuple[int, ...]:
        """The seeds to run. The slowest settings use only one."""
        is_slow = self.structure != "cnn" or (self.audited and not self.bits)
        return SEEDS[self.data][:1] if is_slow else SEEDS[self.data]


type Results = dict[Setting, list[Result]]


def list_code_size_settings(data: str, method: str) -> list[Setting]:
    """Return the settings of the paper's Figure 4, on the hardest task."""
    return [Setting(data, GROUPS[-1], method, code_size=size) for size in CODE_SIZES]


def list_epsilon_settings(data: str) -> list[Setting]:
    """Return the settings of the paper's Figure 5, which has two groups."""
    return [Setting(data, 2, epsilon=epsilon) for epsilon in EPSILONS[data]]


def list_structure_settings(data: str) -> list[Setting]:
    """Return a setting for each of the paper's three architectures."""
    return [Setting(data, GROUPS[-1], structure=name, width=width) for name, width in WIDTHS.items()]


def list_audited_settings(data: str) -> list[Setting]:
    """Return the fully audited settings: the paper's model, and one with a `bits` bound."""
    return [Setting(data, GROUPS[-1], bits=bits, audited=True) for bits in (None, BITS)]


def list_runs() -> list[tuple[Setting, int]]:
    """Return the distinct (setting, seed) pairs: the main results first, and slow runs before fast ones."""
    settings = [Setting(data, groups) for data in DATASET_TITLES for groups in GROUPS]
    settings += [setting for data in DATASET_TITLES for setting in list_audited_settings(data)]
    settings += [Setting(CELEBA, groups) for groups in GROUPS]
    settings += [setting for data in DATASET_TITLES for setting in list_structure_settings(data)]
    settings += [setting for data in DATASET_TITLES for setting in list_epsilon_settings(data)]
    settings += [
        Setting(data, groups, method) for method in METHODS for data in DATASET_TITLES for groups in GROUPS
    ]
    for method in ("autogan", "pca"):
        for data in DATASET_TITLES:
            settings += list_code_size_settings(data, method)
    distinct = dict.fromkeys(settings)
    return [(setting, seed) for setting in distinct for seed in setting.seeds]


def read_results(directory: Path) -> Results:
    """Return the results in `directory`, one per seed of each setting."""
    results: Results = {}
    for setting, seed in list_runs():
        path = directory / f"{setting.format_name(seed)}.json"
        if path.exists():
            results.setdefault(setting, []).append(json.loads(path.read_text("utf-8")))
    return results
