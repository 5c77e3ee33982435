"""Execute the stages of runs. Each stage adds a record to the run's result file, and is not repeated."""

import json
import logging
import shutil
import statistics
import timeit
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import keras
import msgspec

from renn_tf import audit, costs, scoring, training, zoo
from renn_tf._utils.files import replace_atomically
from renn_tf._utils.hashing import compute_file_sha256
from renn_tf.audit import records
from renn_tf.data import Data
from renn_tf.errors import RennError
from renn_tf.experiments import machine, warm_start
from renn_tf.experiments.datasets import DATASETS
from renn_tf.experiments.plan import Run
from renn_tf.experiments.results import (
    Ancestor,
    Audit,
    AuditSettings,
    ModelCosts,
    Result,
    Score,
    Setting,
    Settings,
    Timing,
    TrainedModel,
    Training,
    TrainingSettings,
    Untrained,
    read_result,
    write_result,
)
from renn_tf.models import SplitModel
from renn_tf.zoo import recipes
from renn_tf.zoo.loading import PRESET_DIRECTORY

_PAPER_METRICS = (
    "reconstruction_rmse",
    "recogniser_failure_rate",
    "first_phase_error",
    "rank",
    "private_label_accuracy",
)
_TIMED_IMAGES = 60  # divisible by every d of the grid, so all packs are full
_TIMED_REPEATS = 7

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runner:
    """Executes runs with the settings of one command.

    Attributes:
        out: Contains a directory per run, with its checkpoint, model and audit report.
        results: Contains `NAME.json` for each run.
        local_datasets: Maps a dataset's TFDS name to a local source.
        recipe: Overrides that take precedence over a run's recipe. None values are ignored.
        width: The channel multiplier of every model.
        limit: The maximum number of images sampled from each split.
        overwrite: Whether to replace a stage that ran with other settings, instead of raising.
    """

    out: Path
    results: Path
    local_datasets: Mapping[str, str] = field(default_factory=dict)
    recipe: Mapping[str, Setting] = field(default_factory=dict)
    width: float | None = None
    limit: int | None = None
    effort: str = "quick"
    seed: int = 0
    data_dir: Path | None = None
    manual_dir: Path | None = None
    overwrite: bool = False
    _data_cache: dict[str, Data] = field(default_factory=dict, repr=False)

    def run(self, runs: Iterable[Run], stages: Iterable[str]) -> list[str]:
        """Execute `stages` for each run, continuing after failures, and return the failed runs' names."""
        actions = {"train": self.train, "audit": self.audit, "time": self.time}
        failed_names = []
        for run in runs:
            try:
                for stage in stages:
                    actions[stage](run)
            except RennError as error:
                log.error("%s: %s", run.name, error)
                failed_names.append(run.name)
            keras.backend.clear_session()
        return failed_names

    def train(self, run: Run) -> None:
        """Train the model, resuming from its last completed epoch, and evaluate it on the test split."""
        if run.converted_run is not None:
            self.train(run.converted_run)
        run = self._apply_width(run)
        settings = self._make_training_settings(run)
        stored = self._read_result(run)
        if self._is_done(run, "trained", _get_stored_settings(stored, settings), _flatten_settings(settings)):
            return
        data = self.load_data(run, self.limit)
        if stored.settings is not None:
            run.build(data)  # validate the options before deleting the existing run
            # If only `epochs` differed, training would resume the old checkpoint with a wrong schedule.
            shutil.rmtree(self.out / run.name, ignore_errors=True)
            self._get_result_path(run).unlink()
        if run.converted_run is None:
            model, record = self._fit(run, data, training.Recipe(**settings.recipe))  # type: ignore[arg-type]
        else:
            model, record = self._convert(run, data, run.converted_run)
        score = msgspec.convert(scoring.evaluate(model.predict_on_batch, data.test, model.d), Score)
        result = Result(
            format_version=1,
            name=run.name,
            settings=settings,
            model=describe_model(model, self._get_model_path(run)),
            training=record,
            test=score,
        )
        write_result(self._get_result_path(run), result)
        log.info("%s: test accuracy %.2f%%", run.name, 100 * score.accuracy)

    def audit(self, run: Run) -> None:
        """Audit the trained model. The full report is written to the run's directory."""
        if not run.audited:
            return
        result = self.get_trained_result(run)
        settings = AuditSettings(effort=self.effort, seed=self.seed)
        stored = msgspec.structs.asdict(result.audit.settings) if result.audit else None
        if self._is_done(run, "audited", stored, msgspec.structs.asdict(settings)):
            return
        log.info("%s: auditing", run.name)
        record = run_audit(
            self.load_model(run), self.load_training_data(run), self.out / run.name / "audit", settings
        )
        write_result(self._get_result_path(run), msgspec.structs.replace(result, audit=record))

    def time(self, run: Run) -> None:
        """Time the deployed path in Keras, as in the paper's Table 3. The machine must be idle.

        An untrained run uses random weights, which have the same latency.
        """
        result = self._read_result(run)
        if result.time is not None and not self.overwrite:
            return
        run = self._apply_width(run)
        data = self.load_data(run, None)
        if result.test is not None:
            model = self.load_model(run)
        else:
            model = run.build(data)
            width = model.provenance.width
            assert width is not None  # `zoo.build` records it
            result = msgspec.structs.replace(result, untrained=Untrained(width=width))
        images, _, _ = data.test.arrays(_TIMED_IMAGES)
        model.predict_on_batch(images)  # the first call traces the model, so it is not timed
        seconds = timeit.repeat(lambda: model.predict_on_batch(images), number=1, repeat=_TIMED_REPEATS)
        # A packed request classifies d images, and the paper's request classifies one.
        images_per_request = model.d if model.counterparts == "images" else 1
        request_count = len(images) / images_per_request
        timing = Timing(seconds=statistics.median(seconds) / request_count, **machine.describe_machine())
        write_result(self._get_result_path(run), msgspec.structs.replace(result, time=timing))

    def get_trained_result(self, run: Run) -> Result:
        """Return the run's result, or raise `RennError` if the run is not trained."""
        result = self._read_result(run)
        if result.test is None:
            path = str(self._get_result_path(run))
            raise RennError(f"There is no trained run in {path!r}. Run the train stage first.")
        return result

    def load_model(self, run: Run) -> SplitModel:
        """Load the run's model, after verifying its SHA-256 against the result."""
        path = self._get_model_path(run)
        model_record = self.get_trained_result(run).model
        if model_record is None or not path.exists() or compute_file_sha256(path) != model_record.sha256:
            raise RennError(
                f"{str(path)!r} is missing, or is not the model of {str(self._get_result_path(run))!r}. "
                "Set `out` to the directory that it was trained in, or delete that result and train again."
            )
        return zoo.load(path)

    def load_data(self, run: Run, limit: int | None) -> Data:
        """Return the run's data, with at most `limit` images in each split."""
        if run.data not in self._data_cache:
            self._data_cache.clear()
            self._data_cache[run.data] = DATASETS[run.data].load(
                self.local_datasets, self.data_dir, self.manual_dir
            )
        data = self._data_cache[run.data]
        return replace(
            data,
            train=data.train.sample(limit),
            validation=data.validation.sample(limit),
            test=data.test.sample(limit),
        )

    def load_training_data(self, run: Run) -> Data:
        """Return the data with the `limit` that the run was trained with."""
        settings = self.get_trained_result(run).settings
        return self.load_data(run, settings.limit if settings else None)

    def _fit(self, run: Run, data: Data, recipe: training.Recipe) -> tuple[SplitModel, Training | None]:
        log.info("%s: training on %r", run.name, data)
        if run.start is None:
            build = partial(run.build, data)
        else:
            build = partial(warm_start.build_from_pretrained, run, data, zoo.load(run.start))
        run_directory = self.out / run.name
        teacher = None if run.teacher is None else zoo.load(run.teacher)
        model = training.train(
            build, data, recipe, run_directory, self.seed, overwrite=self.overwrite, teacher=teacher
        )
        history = json.loads((run_directory / "history.json").read_text(encoding="utf-8"))
        validation = scoring.evaluate(model.predict_on_batch, data.validation, model.d)
        record = Training(
            source=data.name,
            images=len(data.train),
            seconds=round(sum(epoch["seconds"] for epoch in history), 1),
            validation_accuracy=validation["accuracy"],
            **machine.describe_machine(),
        )
        return model, record

    def _convert(self, run: Run, data: Data, baseline: Run) -> tuple[SplitModel, Training | None]:
        log.info("%s: converting %s", run.name, baseline.name)
        model = warm_start.convert_baseline(run, data, self.load_model(baseline))
        with replace_atomically(self._get_model_path(run)) as temporary:
            model.save(temporary)
        return model, self.get_trained_result(baseline).training

    def _make_training_settings(self, run: Run) -> TrainingSettings:
        trained_run = run.converted_run or run
        overrides = {name: value for name, value in self.recipe.items() if value is not None}
        recipe = recipes.for_model(
            trained_run.architecture, trained_run.method, **{**trained_run.recipe, **overrides}
        )
        return TrainingSettings(
            architecture=run.architecture,
            data=run.data,
            method=run.method,
            options=run.resolve_options(),
            recipe=asdict(recipe),
            seed=self.seed,
            limit=self.limit,
            start=self._describe_ancestor(run.converted_run or run.start),
            teacher=self._describe_ancestor(run.teacher),
        )

    def _describe_ancestor(self, source: str | Run | None) -> Ancestor | None:
        if source is None:
            return None
        if isinstance(source, Run):
            return Ancestor(name=source.name, sha256=compute_file_sha256(self._get_model_path(source)))
        return Ancestor(name=source, sha256=compute_file_sha256(PRESET_DIRECTORY / f"{source}.keras"))

    def _is_done(self, run: Run, verb: str, stored: Settings | None, requested: Settings) -> bool:
        """Return True if the stage ran with `requested`. Raise if it ran with others, unless `overwrite`."""
        if stored is None:
            return False
        if stored == requested:
            log.info("%s: already %s", run.name, verb)
            return True
        if self.overwrite:
            return False
        changed = [name for name in requested | stored if stored.get(name) != requested.get(name)]
        stored_values = ", ".join(f"{name}={stored.get(name)}" for name in changed)
        raise RennError(
            f"The run was {verb} with {stored_values}. Use the same settings, or pass `overwrite=True`."
        )

    def _apply_width(self, run: Run) -> Run:
        return run if self.width is None else replace(run, options={**run.options, "width": self.width})

    def _read_result(self, run: Run) -> Result:
        path = self._get_result_path(run)
        return read_result(path) if path.exists() else Result(format_version=1, name=run.name)

    def _get_result_path(self, run: Run) -> Path:
        return self.results / f"{run.name}.json"

    def _get_model_path(self, run: Run) -> Path:
        return self.out / run.name / "model.keras"


def describe_model(model: SplitModel, path: Path) -> TrainedModel:
    """Return the record of a model that is saved at `path`."""
    return TrainedModel(
        d=model.d,
        options=model.provenance.options or {},
        guarantee=msgspec.to_builtins(model.guarantee()),
        costs=msgspec.convert(costs.measure(model), ModelCosts, from_attributes=True),
        sha256=compute_file_sha256(path),
    )


def _flatten_settings(settings: TrainingSettings) -> Settings:
    """Return the settings as a flat dict, so that an error can name those that differ."""
    return {
        "architecture": settings.architecture,
        "data": settings.data,
        "method": settings.method,
        **settings.options,
        **asdict(training.Recipe(**settings.recipe)),  # type: ignore[arg-type]
        "seed": settings.seed,
        "limit": settings.limit,
        "start": settings.start.sha256 if settings.start else None,
        "teacher": settings.teacher.sha256 if settings.teacher else None,
    }


def _get_stored_settings(result: Result, requested: TrainingSettings) -> Settings | None:
    """Return the settings that `result` was trained with, or None if it is not trained.

    An option in `requested` that the result left at its default has the value recorded for its model.
    """
    if result.settings is None or result.model is None:
        return None
    defaults = {name: value for name, value in result.model.options.items() if name in requested.options}
    return defaults | _flatten_settings(result.settings)


def run_audit(model: SplitModel, data: Data, output_directory: Path | None, settings: AuditSettings) -> Audit:
    """Audit `model`, write the full report to `output_directory`, and return the tables' subset."""
    audit_result = audit.run(model, data, output_directory, settings.effort, settings.seed).result
    return Audit(
        **machine.describe_machine(),
        settings=settings,
        verdict=audit_result.verdict,
        summary=audit_result.summary,
        findings=audit_result.findings,
        cautions=audit_result.cautions,
        samples=msgspec.structs.asdict(audit_result.samples),
        recogniser=audit_result.recogniser,
        paper=_get_paper_figures(audit_result),
        strongest=_get_primary_path_figures(audit_result),
        keyed_rmse=audit_result.keyed.get("reconstruction_rmse"),
    )


def _get_paper_figures(audit_result: records.Audit) -> dict[str, records.Figures]:
    return {
        name: {metric: attack.figures[metric] for metric in _PAPER_METRICS if metric in attack.figures}
        for name, attack in audit_result.attacks.items()
        if attack.group == "paper"
    }


def _get_primary_path_figures(audit_result: records.Audit) -> records.Figures:
    """Return the results on the model's primary request path, or the worst case of several servers."""
    servers = [view for view in audit_result.views.values() if view.role == "server"]
    return servers[0].strongest if len(servers) == 1 else audit_result.strongest
