"""The AutoGAN-DRP paper's claims, tested on the results of `benchmarks.faces`."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Literal

from benchmarks.claims.verdicts import Claim, Evidence, is_significantly_greater
from benchmarks.faces_plan import (
    CODE_SIZES,
    DATASET_TITLES,
    GROUPS,
    Result,
    Results,
    Setting,
    list_structure_settings,
)
from renn_tf.experiments.metrics import Estimate

PAPER_EPSILONS = {"att": 0.035, "yale": 0.052}


def evaluate_claims(results: Results) -> list[Claim]:
    """Return each claim with its evidence from `results`. Seeds are pooled."""
    return [
        Claim(
            "Seven numbers give 90% accuracy on AT&T and Yale B",
            "Accuracy is above 90% for each number of groups. The paper used VGG, and we use the basic CNN.",
            list(_check_accuracy(results)),
        ),
        Claim(
            "Seven numbers give 80% accuracy on CelebA",
            "Our part of CelebA is too unlike the paper's to test that.",
            [],
        ),
        Claim(
            "Accuracy rises with the code's size",
            f"With {GROUPS[-1]} groups, it is higher at {CODE_SIZES[-1]} numbers than at {CODE_SIZES[0]}.",
            list(_compare_code_sizes(results)),
        ),
        Claim(
            "VGG19 is the most accurate structure",
            f"With {GROUPS[-1]} groups, it beats each of the others. Our VGGs are much narrowed.",
            list(_compare_structures(results)),
        ),
        Claim(
            "The paper's ε is met against the reconstructor of the training",
            "Trained for that ε, the reconstructor's mean squared distance on test images is above it.",
            list(_check_distances(results, "training_reconstructor")),
        ),
        Claim(
            "The paper's ε is met against an attacker with the model and the training data",
            "The same, for a reconstructor that is trained afresh on the finished model.",
            list(_check_distances(results, "fresh_attacker")),
        ),
        Claim(
            "The server cannot tell who the person is",
            "At the paper's ε, the nearest training code names the person within 5 points of what the group "
            "alone gives away.",
            list(_check_identification(results)),
        ),
    ]


def _pool_accuracy(runs: list[Result], name: Literal["accuracy", "person_accuracy"] = "accuracy") -> Estimate:
    return Estimate.from_proportion(fmean(run[name] for run in runs), sum(run["test_images"] for run in runs))


def _check_accuracy(results: Results) -> Iterator[Evidence]:
    for data, title in DATASET_TITLES.items():
        for groups in GROUPS:
            if runs := results.get(Setting(data, groups)):
                accuracy = _pool_accuracy(runs)
                yield Evidence(
                    f"{title}, {groups} groups: {accuracy.value:.1f}%",
                    is_significantly_greater(accuracy, Estimate(90)),
                )


def _compare_accuracy(
    results: Results, better: Setting, worse: Setting, varied_field: str
) -> Iterator[Evidence]:
    if better in results and worse in results:
        accuracies = {setting: _pool_accuracy(results[setting]) for setting in (better, worse)}
        text = " against ".join(
            f"{accuracy.value:.1f}% ({getattr(setting, varied_field)})"
            for setting, accuracy in accuracies.items()
        )
        yield Evidence(
            f"{DATASET_TITLES[better.data]}: {text}",
            is_significantly_greater(accuracies[better], accuracies[worse]),
        )


def _compare_code_sizes(results: Results) -> Iterator[Evidence]:
    for data in DATASET_TITLES:
        longest = Setting(data, GROUPS[-1], code_size=CODE_SIZES[-1])
        yield from _compare_accuracy(results, longest, replace(longest, code_size=CODE_SIZES[0]), "code_size")


def _compare_structures(results: Results) -> Iterator[Evidence]:
    for data in DATASET_TITLES:
        settings = {setting.structure: setting for setting in list_structure_settings(data)}
        for structure in ("cnn", "vgg16"):
            yield from _compare_accuracy(results, settings["vgg19"], settings[structure], "structure")


def _iter_paper_epsilon_results(results: Results) -> Iterator[tuple[Setting, list[Result]]]:
    settings = (Setting(data, 2, epsilon=epsilon) for data, epsilon in PAPER_EPSILONS.items())
    return ((setting, results[setting]) for setting in settings if setting in results)


def _check_distances(results: Results, reconstructor: str) -> Iterator[Evidence]:
    for setting, runs in _iter_paper_epsilon_results(results):
        # At effort "tiny" the attacker is barely trained, so any ε would be met.
        if distances := [run["distances"][reconstructor] for run in runs if run["effort"] != "tiny"]:
            value, low, high = (
                fmean(distance[key] for distance in distances) for key in ("value", "low", "high")
            )
            text = f"{DATASET_TITLES[setting.data]}: {value:.4f} against ε = {setting.epsilon}"
            yield Evidence(
                text, is_significantly_greater(Estimate(value, (high - low) / 2), Estimate(setting.epsilon))
            )


def _check_identification(results: Results) -> Iterator[Evidence]:
    for setting, runs in _iter_paper_epsilon_results(results):
        identification = _pool_accuracy(runs, "person_accuracy")
        group_chance = 100 * setting.groups / runs[0]["people"]
        title = DATASET_TITLES[setting.data]
        text = f"{title}: {identification.value:.1f}% against {group_chance:.1f}% (the group alone)"
        yield Evidence(text, is_significantly_greater(Estimate(group_chance), identification, slack=5))
