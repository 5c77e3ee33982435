"""The result file of one run. Each stage adds a record to it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from renn_tf._utils.files import write_json
from renn_tf.audit.records import Figure, Recogniser, Summary, Verdict
from renn_tf.errors import RennError

type Setting = bool | int | float | str | None
type Settings = dict[str, Setting]


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The base class of the records in a result file."""


class Stage(Record, frozen=True, kw_only=True):
    """The machine that a stage ran on, as returned by `describe_machine`."""

    hardware: str
    backend: str
    versions: dict[str, str]


class Ancestor(Record, frozen=True, kw_only=True):
    """The source of a run's initial weights, or its teacher: a preset or another run."""

    name: str
    sha256: str


class TrainingSettings(Record, frozen=True, kw_only=True):
    """The settings that determine a run's training. `limit` is the maximum image count per split."""

    architecture: str
    data: str
    method: str
    options: Settings
    recipe: Settings
    seed: int
    limit: int | None
    start: Ancestor | None = None
    teacher: Ancestor | None = None


class ModelCosts(Record, frozen=True, kw_only=True):
    """The fields of `costs.Costs` that the tables display."""

    parameters: int
    device_macs: int
    server_macs: int
    request_bytes: int
    device_share: float
    device_parameters: int | None = None
    reply_bytes: int | None = None


class TrainedModel(Record, frozen=True, kw_only=True):
    """The model that a run produced. `options` include the method's defaults."""

    d: int
    options: Settings
    guarantee: dict[str, float | int | str | list[str]] | None
    costs: ModelCosts
    sha256: str


class Training(Stage, frozen=True, kw_only=True):
    """The training data and duration."""

    source: str
    images: int
    seconds: float
    validation_accuracy: float | None


class Score(Record, frozen=True, kw_only=True):
    """The test accuracy, and that of the majority-class baseline."""

    accuracy: float
    images: int
    majority_accuracy: float


class Timing(Stage, frozen=True, kw_only=True):
    """The latency of one request."""

    seconds: float


class Untrained(Record, frozen=True, kw_only=True):
    """Marks a run that was timed with random weights."""

    width: float


class AuditSettings(Record, frozen=True, kw_only=True):
    """The settings that determine a run's audit."""

    effort: str
    seed: int


class Audit(Stage, frozen=True, kw_only=True):
    """The subset of an audit that the tables use.

    Attributes:
        paper: The results of the paper's attackers, by attack and metric.
        strongest: The strongest attack's result for each metric, on the model's primary request path.
        summary: The worst-case values over all paths, which the audit's thresholds are checked against.
    """

    settings: AuditSettings
    verdict: Verdict | None = None
    summary: Summary
    findings: list[str]
    cautions: list[str]
    samples: dict[str, int | None]
    recogniser: Recogniser | None = None
    paper: dict[str, dict[str, Figure]]
    strongest: dict[str, Figure]
    keyed_rmse: Figure | None = None


class Budget(NamedTuple):
    """The training budget. Only runs with equal budgets are compared."""

    epochs: int
    images: int
    width: float


class Result(Record, frozen=True, kw_only=True):
    """The records of a run. The record of a stage that has not run is None."""

    format_version: Literal[1]
    name: str
    settings: TrainingSettings | None = None
    model: TrainedModel | None = None
    training: Training | None = None
    test: Score | None = None
    audit: Audit | None = None
    untrained: Untrained | None = None
    time: Timing | None = None

    @property
    def budget(self) -> Budget | None:
        """The epochs, training images and width, or None if the run is not trained."""
        if self.settings is None or self.training is None:
            return None
        return Budget(
            epochs=msgspec.convert(self.settings.recipe["epochs"], int),
            images=self.training.images,
            width=msgspec.convert(self.settings.options.get("width", 1), float),
        )


type Results = Mapping[str, Result]


def read_result(path: Path) -> Result:
    """Read one run's result file."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=Result)
    except msgspec.DecodeError as error:
        raise RennError(
            f"This version cannot read the result file {str(path)!r}: {error}. Move or delete it."
        ) from error


def write_result(path: Path, result: Result) -> None:
    """Write one run's result file."""
    write_json(path, msgspec.to_builtins(result))


def index_by_variant(results: Results, network: str) -> dict[str, Result]:
    """Return the results named NETWORK-VARIANT, indexed by variant."""
    prefix = f"{network}-"
    return {name.removeprefix(prefix): result for name, result in results.items() if name.startswith(prefix)}
