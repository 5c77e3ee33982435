"""`renn plan`: recommend the most private deployment of a network that fits a device."""

import dataclasses
import json
import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from renn_tf import facts, options
from renn_tf._utils.formatting import format_bytes
from renn_tf._utils.source_detection import PRETRAINED_SOURCE_TYPES
from renn_tf.cli.options import source as source_options
from renn_tf.cli.options.planning import DeviceSize
from renn_tf.cli.output import LINE_WIDTH, format_compact_bytes, format_paragraph, format_table
from renn_tf.cli.startup import load_keras
from renn_tf.errors import escape_control_characters

if TYPE_CHECKING:
    from renn_tf.zoo.deployments import Deployment, DeploymentComparison

_MAX_CLASSES = 200_000
_HEADER_ROWS = [
    ["", "A server", "Device", "", "Traffic", "Round", "Link", "Needs", "Ruled"],
    ["Method", "learns", "size", "MACs", "/ image", "trips", "time", "training", "out by"],
]
_ALIGNMENTS = "<<>>>>><<"


def command(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE", help=f"An architecture or preset from `renn models`, {PRETRAINED_SOURCE_TYPES}."
        ),
    ],
    device_size: DeviceSize = None,
    operators: Annotated[
        int, Option(min=0, metavar="N", help="The number of non-colluding parties that can run a server.")
    ] = 1,
    image_size: source_options.ImageSize = None,
    classes: Annotated[
        int | None,
        Option(min=2, max=_MAX_CLASSES, metavar="N", help="Plan for a new output layer with N classes."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compare the methods for a network, and recommend the most private one that fits."""
    image_shape = source_options.parse_image_size(image_size)
    load_keras(onednn=False)
    from renn_tf.zoo.deployments import DeploymentConstraints, compare_deployments

    constraints = DeploymentConstraints(
        source=source, device_size=device_size, operators=operators, image_size=image_shape, classes=classes
    )
    comparison = compare_deployments(constraints)
    if as_json:
        print(json.dumps(_serialize_comparison(comparison), indent=2))
    else:
        print(_format_comparison(comparison))


def _format_comparison(comparison: DeploymentComparison) -> str:
    """Format the table, its legend and the recommendation."""
    rows = [*_HEADER_ROWS, *map(_format_row, comparison.deployments)]
    sections = [_format_title(comparison), format_table(rows, _ALIGNMENTS), _format_legend(comparison)]
    rejection_reasons = [
        _format_violations(deployment)
        for deployment in comparison.deployments
        if deployment.violations and _may_be_private(deployment)
    ]
    if rejection_reasons:
        sections.append("\n".join(rejection_reasons))

    recommended = comparison.select_recommended()
    if recommended is None:
        sections.append(format_paragraph(_format_verdict(comparison)))
    else:
        sections.append(format_paragraph(f"Recommended: {recommended.method}. {_format_verdict(comparison)}"))
        sections.append("\n".join(map(_wrap_command, _make_commands(comparison, recommended))))
    notes = _make_notes(comparison)
    if recommended is not None and recommended.needs_training:
        notes.insert(0, "DATA is your dataset, such as a directory with a subdirectory for each class.")
    sections.append(format_paragraph(" ".join(notes)))
    return "\n\n".join(section for section in sections if section)


def _serialize_comparison(comparison: DeploymentComparison) -> dict[str, object]:
    from renn_tf.costs import MOBILE_LINK

    recommended = comparison.select_recommended()
    return {
        "source": comparison.constraints.source,
        "image_shape": comparison.image_shape,
        "classes": comparison.class_count,
        "device_size": comparison.constraints.device_size,
        "operators": comparison.constraints.operators,
        "link": dataclasses.asdict(MOBILE_LINK),
        "methods": [_serialize_deployment(comparison, deployment) for deployment in comparison.deployments],
        "recommended": None if recommended is None else recommended.method,
        "verdict": _format_verdict(comparison),
        "commands": [] if recommended is None else _make_commands(comparison, recommended),
        "notes": _make_notes(comparison),
    }


def _serialize_deployment(comparison: DeploymentComparison, deployment: Deployment) -> dict[str, object]:
    costs = deployment.costs  # None if the method has no valid cut, and each `costs and ...` is then None
    return {
        "method": deployment.method,
        "server_learns": costs and facts.describe_leakage(deployment.guarantee),
        "guarantee": deployment.guarantee,
        "private": facts.protects(deployment.guarantee),
        "servers": deployment.servers,
        "cuts": deployment.cuts,
        "device_bytes": costs and costs.device_bytes,
        "whole_bytes": costs and costs.whole_bytes,
        "device_work": costs and costs.work_left,
        "bytes_per_picture": costs and costs.traffic,
        "rounds": costs and costs.rounds,
        "link_seconds": costs and costs.link_seconds(),
        "pictures_that_pay": costs and costs.pictures_that_pay,
        "needs_training": deployment.needs_training,
        "fits": not deployment.violations,
        "obstacles": {name: _translate_to_flags(reason) for name, reason in deployment.violations.items()},
        "commands": _make_commands(comparison, deployment),
    }


def _translate_to_flags(text: str) -> str:
    """Replace parameters with the flags of this command, or else with those of `renn convert`."""
    from renn_tf.cli.main import translate_for_command

    return translate_for_command(translate_for_command(text, "plan"), "convert")


def _make_notes(comparison: DeploymentComparison) -> list[str]:
    notes = [_translate_to_flags(note) for note in comparison.notes]
    if comparison.has_unknown_pixel_range:
        notes.append(
            "If the network expects an input range other than 0..255, add --pixel-range to the first "
            "command, as in --pixel-range 0,1."
        )
    return notes


def _format_verdict(comparison: DeploymentComparison) -> str:
    """Describe the privacy of the recommended deployment, or state that there is none."""
    recommended = comparison.select_recommended()
    if recommended is None:
        return _format_no_recommendation(comparison)
    assert recommended.guarantee is not None and recommended.costs is not None
    match recommended.guarantee["proof"]:
        case "nothing_sent":
            return "The full network runs on the device, so nothing is sent and no server is needed."
        case "secret_sharing":
            return (
                "Each server sees only random numbers. If the two operators collude, they can "
                f"reconstruct the image. {recommended.costs.against_whole()}"
            )
        case "noisy_channel":
            return (
                f"On average the server learns at most {_format_bits(recommended.guarantee)} from a request, "
                "which can be the image's class. The device performs the actual classification, so a smaller "
                "network with on_device may be as accurate, and sends nothing."
            )


def _format_no_recommendation(comparison: DeploymentComparison) -> str:
    sentences = ["Nothing private fits."]
    for deployment in comparison.deployments:
        if deployment.servers == 0 and deployment.costs is not None:
            size = format_bytes(deployment.costs.device_bytes)
            sentences.append(f"The unsplit network needs {size}: allow that size, or use a smaller network.")
    if any(not deployment.violations for deployment in comparison.deployments):
        sentences.append(
            "The methods that fit have no proven privacy bound: assume that the server can reconstruct the "
            "image. `renn export` rejects them unless you pass --trust-server."
        )
    return " ".join(sentences)


def _format_title(comparison: DeploymentComparison) -> str:
    constraints = comparison.constraints
    shape = "x".join(map(str, comparison.image_shape))
    budget = "no limit" if constraints.device_size is None else f"{constraints.device_size:g} MB"
    network = format_paragraph(f"{constraints.source}: {shape} images, {comparison.class_count:,} classes")
    return f"{network}\nDevice size: {budget}. Server operators: {constraints.operators}."


def _format_row(deployment: Deployment) -> list[str]:
    cost_cells = ["-"] * 5
    if deployment.costs is not None:
        cost_cells = [
            format_compact_bytes(deployment.costs.device_bytes),
            f"{deployment.costs.work_left:.0%}",
            format_compact_bytes(deployment.costs.traffic),
            str(deployment.costs.rounds),
            _format_duration(deployment.costs.link_seconds()),
        ]
    needs_training = "yes" if deployment.needs_training else "no"
    first_violation = next(iter(deployment.violations), "")
    return [deployment.method, _format_leakage(deployment), *cost_cells, needs_training, first_violation]


def _format_leakage(deployment: Deployment) -> str:
    if deployment.costs is None:
        return "-"
    if not facts.protects(deployment.guarantee):
        return "no bound"
    return _format_bits(deployment.guarantee) if deployment.servers else "nothing"


def _format_bits(guarantee: facts.Guarantee) -> str:
    return f"{round(guarantee['bits'], 1):g} bits"


def _format_duration(seconds: float) -> str:
    if seconds < 0.9995:  # a longer duration would round to "1000 ms"
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.3g} s"


def _format_legend(comparison: DeploymentComparison) -> str:
    from renn_tf.costs import MOBILE_LINK

    text = (
        "Bits are a proven bound for each server. With no bound, assume that it can reconstruct the image. "
        "Sizes are of int8 files, and the device's MACs are a fraction of the unsplit network's. Link time "
        f"excludes computation, and assumes {MOBILE_LINK}. No method hides the weights from the device."
    )
    if any("no gain" in deployment.violations for deployment in comparison.deployments):
        text += " No gain means that downloading the unsplit network is as cheap."
    return format_paragraph(text)


def _may_be_private(deployment: Deployment) -> bool:
    """Return True if it has a useful privacy bound, or is a main method without a valid cut to measure."""
    return facts.protects(deployment.guarantee) or (
        deployment.costs is None and deployment.method in options.MAIN_METHODS
    )


def _format_violations(deployment: Deployment) -> str:
    reasons = _translate_to_flags(" ".join(deployment.violations.values()))
    return format_paragraph(f"- {deployment.method}: {reasons}", hanging_indent="  ")


def _make_commands(comparison: DeploymentComparison, deployment: Deployment) -> list[str]:
    """Return the command lines that produce the deployment's bundle. DATA is the user's dataset."""
    if deployment.costs is None:
        return []
    constraints = comparison.constraints
    if comparison.source_type == "split_model":
        return _make_split_model_commands(constraints.source, deployment)
    if comparison.source_type == "architecture":
        flags = _make_method_flags(deployment, comparison.image_shape)
        return _make_training_commands(constraints.source, flags, deployment)

    flags = _make_method_flags(deployment, constraints.image_size)
    if constraints.device_size is not None:
        flags += ["--device-size", f"{constraints.device_size:.12g}"]
    if comparison.source_type == "backbone":
        return _make_training_commands(constraints.source, flags, deployment)
    model_path = f"{deployment.method}.keras"
    convert_command = shlex.join(["renn", "convert", constraints.source, *flags, "--out", model_path])
    return [convert_command, *_make_split_model_commands(model_path, deployment)]


def _make_method_flags(deployment: Deployment, image_shape: tuple[int, ...] | None) -> list[str]:
    """Return the flags that set the method, its options and the image size."""
    flags = ["--method", deployment.method]
    for name, value in deployment.options.items():
        flags += [f"--{name}", str(value)]
    if image_shape is not None:
        is_square = len(image_shape) == 2 and image_shape[0] == image_shape[1]
        flags += ["--image-size", str(image_shape[0]) if is_square else "x".join(map(str, image_shape))]
    return flags


def _make_split_model_commands(model: str, deployment: Deployment) -> list[str]:
    if deployment.needs_training:
        return _make_training_commands(model, [], deployment)
    return [_make_export_command(model, deployment)]


def _make_training_commands(source: str, flags: list[str], deployment: Deployment) -> list[str]:
    train_command = shlex.join(["renn", "train", source, "--data", "DATA", *flags, "--out", "run"])
    return [train_command, _make_export_command("run", deployment, with_data=True)]


def _make_export_command(model: str, deployment: Deployment, with_data: bool = False) -> str:
    arguments = ["renn", "export", model, "--quantize", "int8"]
    if with_data:
        arguments += ["--data", "DATA"]
    arguments += ["--out", "bundle"]
    if not facts.protects(deployment.guarantee):
        arguments.append("--trust-server")
    return shlex.join(arguments)


def _wrap_command(command_line: str) -> str:
    """Indent a command, and wrap it with line continuations. A flag stays on one line with its value."""
    segments: list[str] = []
    for argument in shlex.split(command_line):
        if argument.startswith("--") or not segments:
            segments.append(shlex.quote(argument))
        else:
            segments[-1] += f" {shlex.quote(argument)}"
    lines = [f"  {segments[0]}"]
    for segment in segments[1:]:
        if len(f"{lines[-1]} {segment} \\") <= LINE_WIDTH:
            lines[-1] += f" {segment}"
        else:
            lines[-1] += " \\"
            lines.append(f"      {segment}")
    return "\n".join(map(escape_control_characters, lines))
