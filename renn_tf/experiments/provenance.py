"""Describe the settings and hardware of runs, which accompany every reported value."""

import re
from collections import defaultdict

from renn_tf.experiments import markdown
from renn_tf.experiments.results import Ancestor, Result, Results, Stage

_SHOWN_SETTINGS = ("epochs", "batch_size", "optimizer", "learning_rate", "weight_decay", "shift", "flip")


def format_provenance(results: Results) -> str:
    """Return a table of the runs' conditions, followed by the warnings of their audits."""
    text = _format_conditions_table(results)
    warnings = _list_warnings(results)
    if warnings:
        text += "\n\nThe audits add these cautions:\n\n" + "\n".join(warnings)
    return text


def _format_conditions_table(results: Results) -> str:
    names_by_conditions = defaultdict(list)
    for name, result in results.items():
        names_by_conditions[_describe_training(result), _describe_audit(result)].append(f"`{name}`")
    rows = [[", ".join(names), training, audit] for (training, audit), names in names_by_conditions.items()]
    return markdown.format_table(["Runs", "Training", "Audit"], rows)


def _list_warnings(results: Results) -> list[str]:
    """Return each reason why an audit may underestimate leakage, with the runs that it applies to."""
    names_by_warning = defaultdict(list)
    for name, result in results.items():
        if result.audit is not None:
            for warning in result.audit.cautions:
                names_by_warning[warning].append(f"`{name}`")
    return [f"- {', '.join(names)}: {warning}" for warning, names in names_by_warning.items()]


def _describe_training(result: Result) -> str:
    settings = result.settings
    if settings is None or result.training is None or result.test is None:
        return f"none, width {result.untrained.width:g}" if result.untrained else "none"
    if settings.start is not None and settings.start.name == f"{result.name}-twin":
        return f"none: it is `{settings.start.name}`, converted"
    source = re.sub(r"[^\w.-]", " ", result.training.source)  # a user's file name must not break the table
    data = f"{result.training.images:,} images of `{source}`, tested on {result.test.images:,}"
    recipe = [f"{name} {settings.recipe[name]}".lower() for name in _SHOWN_SETTINGS]
    if "width" in settings.options:
        recipe.append(f"width {settings.options['width']}")
    if settings.recipe.get("cutout"):
        recipe.append(f"cutout {settings.recipe['cutout']}")
    if settings.recipe.get("bfloat16"):
        recipe.append("kernels rounded to bfloat16")
    recipe.append(f"seed {settings.seed}")
    if settings.start is not None:
        recipe.append(f"begun from {_describe_ancestor(settings.start)}")
    if settings.teacher is not None:
        recipe.append(f"distilled from {_describe_ancestor(settings.teacher)}")
    return f"{data}; {', '.join(recipe)}; {_describe_machine(result.training)}"


def _describe_ancestor(ancestor: Ancestor) -> str:
    """Return a model's name and hash. A preset can be retrained under the same name."""
    return f"`{ancestor.name}` with SHA-256 {ancestor.sha256[:8]}…"


def _describe_audit(result: Result) -> str:
    descriptions = []
    if result.audit is not None:
        gallery_size = result.audit.summary["gallery_size"]
        descriptions.append(f"effort {result.audit.settings.effort}, a gallery of {gallery_size:,}")
        descriptions.append(_describe_machine(result.audit))
    if result.time is not None:
        descriptions.append(f"timed on {_describe_machine(result.time)}")
    return "; ".join(descriptions)


def _describe_machine(stage: Stage) -> str:
    versions = stage.versions
    return f"{stage.hardware} (Keras {versions['keras']}, {stage.backend} {versions[stage.backend]})"
