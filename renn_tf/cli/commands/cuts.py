"""`renn cuts`: list the valid cuts of a network, with their costs."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Option

from renn_tf.cli.options import method as method_options
from renn_tf.cli.options import source as source_options
from renn_tf.cli.options.planning import DeviceSize
from renn_tf.cli.output import format_compact_bytes, format_paragraph, format_table
from renn_tf.cli.startup import load_keras

if TYPE_CHECKING:
    from renn_tf.planning.plan import CutSummary

_HEADER = (
    "",
    "encoder until",
    "processor until",
    "feature",
    "device",
    "MACs",
    "bytes",
    "rounds",
    "break-even",
    "blocked by",
)
_ALIGNMENTS = "<<<>>>>>><"
_LEGEND = """
device, MACs: the device's layers in int8, and its fraction of the MACs, without the layers the method adds.
bytes: all requests and replies for one image, with 4 bytes per float.
break-even: the number of images that together transfer fewer bytes than the cut saves on the device."""


def command(
    source: source_options.Source,
    method: Annotated[str, Option(help="The method whose cuts are listed.")] = "renn",
    device_size: DeviceSize = None,
    image_size: source_options.ImageSize = None,
    d: method_options.D = None,
    channels: method_options.Channels = None,
    option: method_options.ExtraOptions = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """List every valid cut of a network, with the longest processor that can follow it."""
    options = method_options.collect_options(option, channels, d=d)
    image_shape = source_options.parse_image_size(image_size)
    load_keras()
    from renn_tf.cli.main import translate_for_command
    from renn_tf.conversion.source import SourceModel
    from renn_tf.costs import estimate_int8_bytes
    from renn_tf.models import SplitModel
    from renn_tf.planning.plan import get_conversion_method, list_cuts
    from renn_tf.zoo.model_sources import check_channel_count, load_for_cost_estimation

    get_conversion_method(method)
    network = load_for_cost_estimation(source, image_shape)
    if isinstance(network, SplitModel):
        raise source_options.make_already_split_error(source)
    graph = SourceModel(network, None if image_shape is None else image_shape[:2]).graph
    check_channel_count(image_shape, graph.image_shape)
    rows, rejection_reason = list_cuts(graph, method, options, device_size)
    if rejection_reason is not None:
        rejection_reason = translate_for_command(rejection_reason, "convert")
    unsplit_bytes = estimate_int8_bytes(node.layer for node in graph.nodes)
    if as_json:
        document = {
            "method": method,
            "image_shape": graph.input.shape[1:],
            "whole_bytes": unsplit_bytes,
            "cuts": [_serialize_cut(row) for row in rows],
            "none_chosen": rejection_reason,
        }
        print(json.dumps(document, indent=2))
        return

    print(format_table([_HEADER, *map(_format_row, rows)], _ALIGNMENTS))
    print(_LEGEND)
    print(f"The unsplit network takes {format_compact_bytes(unsplit_bytes)} in int8.")
    if rejection_reason is None:
        print("*: the pair that `renn convert` selects, with the options that it then uses.")
    else:
        print(format_paragraph(f"`renn convert` selects none of these automatically. {rejection_reason}"))


def _serialize_cut(row: CutSummary) -> dict[str, object]:
    costs = row.costs  # if it is None, each `costs and ...` is None too
    return {
        "encoder_until": row.encoder_until,
        "shape": row.shape,
        "chosen": row.chosen,
        "processor_until": row.processor_until,
        "device_bytes": costs and costs.device_bytes,
        "device_weights": costs and costs.device_parameters / costs.parameters,
        "device_work": costs and costs.work_left,
        "rounds": costs and costs.rounds,
        "request_bytes": costs and costs.request_bytes,
        "reply_bytes": costs and costs.reply_bytes,
        "pictures_that_pay": costs and costs.pictures_that_pay,
        "blocked_by": row.blocked_by,
    }


def _format_row(row: CutSummary) -> list[str]:
    marker = "*" if row.chosen else ""
    feature_shape = "x".join(map(str, row.shape))
    cost_cells = ["-"] * 5
    if row.costs is not None:
        cost_cells = [
            format_compact_bytes(row.costs.device_bytes),
            f"{row.costs.work_left:.1%}",
            f"{row.costs.traffic:,}",
            str(row.costs.rounds),
            f"{row.costs.pictures_that_pay:,}",
        ]
    return [
        marker,
        row.encoder_until,
        row.processor_until or "-",
        feature_shape,
        *cost_cells,
        _format_unsupported_layers(row),
    ]


def _format_unsupported_layers(row: CutSummary) -> str:
    """Name the first layer that the server cannot run, and count the others."""
    descriptions = [f"{name} ({reason})" for name, reason in row.blocked_by.items()]
    if not descriptions:
        return ""
    if len(descriptions) == 1:
        return descriptions[0]
    return f"{descriptions[0]} and {len(descriptions) - 1} more"
