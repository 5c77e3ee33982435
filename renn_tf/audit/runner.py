"""The audit's entry point: load the target, simulate its requests, run the attacks and save the report."""

import datetime
import os
import warnings
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from renn_tf.audit.evaluation import summary
from renn_tf.audit.evaluation.evaluator import Evaluator
from renn_tf.audit.evaluation.interpretation import interpret_measurements
from renn_tf.audit.evaluation.model import describe_declared_model, describe_model, evaluate_on_device_model
from renn_tf.audit.records import (
    FORMAT_VERSION,
    Measurements,
    ModelResult,
    Recogniser,
    Samples,
    ViewResult,
)
from renn_tf.audit.report.example_collection import compute_phase_sweep, create_examples
from renn_tf.audit.report.result import Report
from renn_tf.audit.report.saving import check_disk_space, save_with_fallback
from renn_tf.audit.scheduler import run_attacks
from renn_tf.audit.simulation.budget import AttackBudget, get_budget, is_small_target
from renn_tf.audit.simulation.context import View
from renn_tf.audit.simulation.simulator import simulate
from renn_tf.audit.simulation.target import Target
from renn_tf.audit.simulation.target_loading import Source, load_target
from renn_tf.data.class_mapping import match_model
from renn_tf.data.dataset import Data
from renn_tf.errors import RennError
from renn_tf.version import __version__

_MAX_THREADS = 5


def run(
    model: Source,
    data: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    effort: str | AttackBudget = "quick",
    seed: int = 0,
    pixel_range: tuple[float, float] | None = None,
) -> Report:
    """Attack a model as a server that has all weights and the training data, but no key.

    A two-server model is attacked as each server separately.

    Args:
        model: A split model, a `.keras` file, a preset name, or a bundle, whose exported files are attacked.
            Any other Keras model, `.keras` file or `.tflite` file is treated as a standalone encoder, all of
            whose outputs are sent.
        data: From `renn_tf.data`. Attackers train on its training split and are scored on its test split. It
            is optional for a model that sends nothing, where it only measures the accuracy.
        out: The output directory for `report.html`, `audit.json` and `reconstructions.png`.
        effort: "quick", "full" (the paper's networks; for a GPU) or "tiny" (for tests; it proves nothing).
        seed: Seeds the sampling, the simulated keys and the attackers' training.
        pixel_range: A standalone encoder's input values for black and white, such as `(0, 1)`. Required
            unless the encoder is a LiteRT file with a quantized or 8-bit input.

    Raises:
        RennError: If any attack fails, since a report without it would understate the leak. Also if `out` has
            too little disk space, which is checked first. If saving still fails, the error's `report`
            attribute holds the result.

    Example:
        >>> model = zoo.build("lenet", (28, 28, 1), 10, method="plain", width=0.125)
        >>> report = audit.run(model, data.load("sample"), out="audit", effort="tiny")
        >>> report.verdict["person"]["level"]
        'exposed'
    """
    effort = get_budget(effort)
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise RennError(f"`seed` must be a non-negative integer. Received: seed={seed!r}")
    if data is not None and not isinstance(data, Data):
        raise RennError(
            "`data` must come from `data.load` or `data.from_arrays`. "
            f"Received: type(data)={type(data).__name__}"
        )
    target = load_target(model, data.image_shape[:2] if data else None, pixel_range)
    if data is not None and target.source != "encoder":
        data = match_model(data, target)

    if target.rounds == 0:
        report = _audit_without_attacks(target, data, effort, int(seed))
    elif data is None:
        raise RennError(
            f"{target.name} sends requests to a server, so its audit needs data to attack. Pass `data`."
        )
    else:
        if out is not None:
            check_disk_space(Path(out), target.image_shape)
        report = _audit_with_attacks(target, data, effort, int(seed))
    if out is not None:
        save_with_fallback(report, Path(out))
    return report


def _audit_without_attacks(target: Target, data: Data | None, budget: AttackBudget, seed: int) -> Report:
    model = describe_declared_model(target)
    if data is not None:
        model = replace(model, accuracy=evaluate_on_device_model(target, data, budget, seed))
    measurements = _create_measurements(model, Samples(), data, budget, seed)
    measurements = replace(measurements, summary=summary.build_summary(measurements, gallery_size=None))
    return Report(interpret_measurements(measurements), examples=None)


def _audit_with_attacks(target: Target, data: Data, budget: AttackBudget, seed: int) -> Report:
    thread_count = _choose_thread_count(target, budget)
    with (
        threadpool_limits(1 if thread_count > 1 else None, "blas"),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        simulation = simulate(target, data, budget, seed)
        evaluators = [Evaluator(view) for view in simulation.views]
        main_evaluator = evaluators[0]
        examples = create_examples(main_evaluator, data)
        attacks, skipped = run_attacks(evaluators, examples, data.private_names or [], thread_count)
        examples.sweep = compute_phase_sweep(main_evaluator.view)
        classifier_result = Recogniser(
            label=main_evaluator.classifier_label, originals=main_evaluator.score_classifier_on_originals()
        )
        model = describe_model(target, simulation, attacks)
    measurements = replace(
        _create_measurements(model, _count_samples(main_evaluator, data), data, budget, seed),
        recogniser=classifier_result,
        strongest=summary.select_strongest(attacks),
        keyed=summary.select_strongest(attacks, keyed=True),
        repeats=summary.summarize_repeats(attacks, model),
        attributes=summary.select_strongest_attributes(attacks),
        views={view.name: _summarize_view(view, attacks) for view in simulation.views},
        attacks=attacks,
        skipped=skipped,
    )
    measurements = replace(
        measurements, summary=summary.build_summary(measurements, len(main_evaluator.context.gallery))
    )
    return Report(interpret_measurements(measurements), examples)


def _choose_thread_count(target: Target, budget: AttackBudget) -> int:
    """Return the number of concurrent attacks. Large features leave memory for only one per server."""
    if budget.uses_paper_networks:
        return 1
    return _MAX_THREADS if is_small_target(target) else target.servers


def _create_measurements(
    model: ModelResult, samples: Samples, data: Data | None, budget: AttackBudget, seed: int
) -> Measurements:
    """Return a `Measurements` record without attack results."""
    return Measurements(
        format_version=FORMAT_VERSION,
        renn_tf=__version__,
        date=datetime.datetime.now(datetime.UTC).date().isoformat(),
        effort=budget.name,
        seed=seed,
        data=data.name if data else None,
        samples=samples,
        model=model,
        summary={},
    )


def _summarize_view(view: View, attacks: summary.Attacks) -> ViewResult:
    view_attacks = {name: result for name, result in attacks.items() if result.view == view.name}
    strongest = summary.select_strongest(view_attacks, keyed=view.role == "control")
    return ViewResult(name=view.name, title=view.title, role=view.role, strongest=strongest)


def _count_samples(evaluator: Evaluator, data: Data) -> Samples:
    context = evaluator.context
    is_test = evaluator.view.is_test
    return Samples(
        train_images=min(len(data.train), len(context.train.images)),
        labelled_images=len(context.labelled.features),
        train=len(context.train.images),
        validation=len(context.validation.images),
        choosing=int(np.sum(~is_test)),
        test=int(is_test.sum()),
        test_available=len(data.test),
        resent=int(is_test[: len(context.resent)].sum()),
        gallery_places=evaluator.gallery_top_k,
    )
