"""Run definitions, and their selection by name, set or pattern."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from renn_tf.errors import RennError
from renn_tf.experiments.results import Result, Setting, Settings, read_result

if TYPE_CHECKING:
    from renn_tf.data import Data
    from renn_tf.models import SplitModel


@dataclass(frozen=True)
class Run:
    """One model on one dataset.

    Attributes:
        data: A key of `DATASETS`.
        options: Keyword arguments of `zoo.build`.
        recipe: Overrides of the zoo's recipe for this architecture and method.
        audited: False to skip the audit stage.
        tuned: Whether `options` are merged into those of `recipes.model_options`.
        start: The preset that provides the initial weights, or None for random initialization.
        teacher: The preset to distill from, in addition to the labels.
        converted_run: Another run, whose trained network this run converts instead of training.
    """

    name: str
    architecture: str
    data: str
    method: str
    options: Mapping[str, Setting] = field(default_factory=dict)
    recipe: Mapping[str, Setting] = field(default_factory=dict)
    audited: bool = True
    tuned: bool = False
    start: str | None = None
    teacher: str | None = None
    converted_run: Run | None = None

    def resolve_options(self) -> Settings:
        """Return the arguments of `zoo.build`: `options`, plus the recipe's if the run is `tuned`."""
        from renn_tf.zoo import recipes

        if self.tuned:
            return recipes.model_options(self.architecture, self.method, **self.options)
        return dict(self.options)

    def build(self, data: Data) -> SplitModel:
        """Return the untrained model."""
        from renn_tf import zoo

        return zoo.build(
            self.architecture,
            data.image_shape,
            data.num_classes,
            self.method,
            multi_label=data.multi_label,
            **self.resolve_options(),  # type: ignore[arg-type]
        )


class Plan:
    """Runs indexed by name, and named sets of runs."""

    def __init__(self, runs: Iterable[Run], sets: Mapping[str, Sequence[str]] | None = None) -> None:
        self.runs = {run.name: run for run in runs}
        self.sets = dict(sets or {})

    def select(self, patterns: Iterable[str]) -> list[Run]:
        """Return the distinct runs that match `patterns`: set names, run names or shell-style patterns."""
        selected: dict[str, Run] = {}
        for pattern in patterns:
            names = self.sets.get(pattern) or fnmatch.filter(self.runs, pattern)
            if not names:
                sets = f" The sets are {', '.join(self.sets)}." if self.sets else ""
                raise RennError(
                    f"No run matches {pattern!r}.{sets} List the run names with `list_runs=True`."
                )
            selected |= {name: self.runs[name] for name in names}
        return list(selected.values())

    def read_results(self, directory: Path) -> dict[str, Result]:
        """Return the results in `directory`, by run name and in the plan's order."""
        paths = {name: directory / f"{name}.json" for name in self.runs}
        return {name: read_result(path) for name, path in paths.items() if path.exists()}
