"""The preset definitions, and the card that ships with each preset."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import msgspec

from benchmarks import pages
from renn_tf._utils.files import write_json
from renn_tf.audit.records import Summary
from renn_tf.experiments.plan import Plan, Run
from renn_tf.experiments.results import Result, Settings

TRAINED = pages.ROOT / "zoo" / "trained"


class Definition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of zoo/presets.json.

    Attributes:
        start: The preset that provides the initial weights.
        teacher: The preset to distill from, in addition to the labels.
        twin: "compared" also trains an unprotected baseline with the same recipe. "converted" trains only
            that baseline and converts it, for a method that needs no training.
    """

    architecture: str
    data: str
    method: str
    recipe: Settings
    options: Settings = {}
    start: str | None = None
    teacher: str | None = None
    twin: Literal["compared", "converted"] | None = None


class Card(msgspec.Struct, frozen=True, kw_only=True):
    """A preset's entry in `zoo.presets()`.

    Attributes:
        accuracy: On the full test split, with the exported float32 files.
        twin_accuracy: The accuracy of the `plain` baseline, if one was trained.
        costs: The fields of `renn_tf.costs.Costs`.
        changed_answers: The fraction of test images whose predicted label changes in a repeated request.
        server_learns: A short description of what a server can learn.
        protection: The full description, from `model.protection()`.
        audit: The summary of `run`'s audit.
    """

    architecture: str
    method: str
    d: int
    input_shape: tuple[int, ...]
    data: str
    credit: str
    accuracy: float
    twin_accuracy: float | None
    device_share: float
    costs: dict[str, int | float]
    changed_answers: float
    server_learns: str
    protection: str
    audit: Summary
    run: Result
    twin: Result | None


DEFINITIONS = msgspec.json.decode(
    (pages.ROOT / "zoo" / "presets.json").read_bytes(), type=dict[str, Definition]
)


def _iter_runs(name: str, preset: Definition) -> Iterator[Run]:
    run = Run(
        name=name,
        architecture=preset.architecture,
        data=preset.data,
        method=preset.method,
        options=preset.options,
        recipe=preset.recipe,
        start=preset.start,
        teacher=preset.teacher,
    )
    if preset.twin is not None:
        shared_options = {
            option: value for option, value in preset.options.items() if option in ("width", "cut")
        }
        baseline = replace(run, name=f"{name}-twin", method="plain", options=shared_options, audited=False)
        yield baseline
        if preset.twin == "converted":
            run = replace(run, converted_run=baseline)
    yield run


PLAN = Plan(run for name, preset in DEFINITIONS.items() for run in _iter_runs(name, preset))


def read_cards(directory: Path) -> dict[str, Card]:
    """Return the cards in `directory`, in definition order."""
    paths = {name: directory / f"{name}.json" for name in DEFINITIONS}
    return {
        name: msgspec.json.decode(path.read_bytes(), type=Card)
        for name, path in paths.items()
        if path.exists()
    }


def write_card(directory: Path, name: str, card: Card) -> None:
    """Write a preset's card."""
    write_json(directory / f"{name}.json", msgspec.to_builtins(card))
