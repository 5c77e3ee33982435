"""`renn convert`: split a pretrained network, with no training."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from renn_tf._utils.source_detection import is_split_source
from renn_tf.cli.options import method as method_options
from renn_tf.cli.options import planning as planning_options
from renn_tf.cli.options import source as source_options
from renn_tf.cli.startup import load_keras
from renn_tf.errors import RennError, escape_control_characters

if TYPE_CHECKING:
    from renn_tf.models import SplitModel

_SCORES_PANEL = "Model output"
_MAX_LOGGED_CHANGES = 12

log = logging.getLogger(__name__)


def command(
    source: source_options.Source,
    out: Annotated[Path, Option(dir_okay=False, metavar="MODEL.keras", help="The file to write.")],
    method: method_options.Method = None,
    image_size: source_options.ImageSize = None,
    device_size: planning_options.DeviceSize = None,
    class_names: Annotated[
        str | None,
        Option(metavar="A,B,...|FILE", help="In the order of the scores. A file has one per line."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file at --out.")] = False,
    encoder_until: source_options.EncoderUntil = None,
    processor_until: source_options.ProcessorUntil = None,
    pixel_range: source_options.PixelRange = None,
    weights: source_options.Weights = None,
    output_kind: Annotated[
        str | None,
        Option(
            metavar="probabilities|logits|values",
            help="The type of the scores, if it cannot be inferred.",
            rich_help_panel=_SCORES_PANEL,
        ),
    ] = None,
    multi_label: Annotated[
        bool | None, Option(help="Whether each score is an independent label.", rich_help_panel=_SCORES_PANEL)
    ] = None,
    bits: method_options.Bits = None,
    d: method_options.D = None,
    channels: method_options.Channels = None,
    option: method_options.ExtraOptions = None,
) -> None:
    """Convert a network without training. Methods other than on_device and masked then need training."""
    if out.suffix != ".keras":
        raise RennError(f"--out must end in .keras. Received: {str(out)!r}")
    source_options.check_model_file_exists(source)
    if is_split_source(source):
        raise source_options.make_already_split_error(source)
    if method is None:
        # autogan has its own networks, so it cannot convert one.
        raise method_options.make_missing_method_error(source, excluded_methods=["autogan"])
    options = method_options.collect_options(option, channels, d=d, bits=bits)
    method_options.validate_options(method, options)
    image_shape = source_options.parse_image_size(image_size)
    if out.exists() and not overwrite:
        raise RennError(f"{str(out)!r} already exists. Choose another --out, or pass --overwrite.")

    load_keras()
    import renn_tf
    from renn_tf._utils.files import replace_atomically
    from renn_tf.models import SplitModel
    from renn_tf.planning.plan import get_conversion_method
    from renn_tf.zoo import backbones, model_sources
    from renn_tf.zoo.class_names import read_class_names

    get_conversion_method(method)  # validate before any download
    names = None if class_names is None else read_class_names(class_names)
    preprocess = model_sources.make_rescaling_layer(source, source_options.parse_pixel_range(pixel_range))
    network = model_sources.load_network(
        source, image_shape, weights, multi_label=multi_label, output_kind=output_kind
    )
    if isinstance(network, SplitModel):
        raise source_options.make_already_split_error(source)
    model = renn_tf.convert(
        network,
        encoder_until,
        processor_until,
        method=method,
        device_size=device_size,
        preprocess=preprocess,
        image_size=None if image_shape is None else image_shape[:2],
        class_names=names,
        multi_label=multi_label,
        output_kind=output_kind,
        **options,
    )
    model_sources.check_channel_count(image_shape, model.image_shape)
    with replace_atomically(out) as temporary_path:
        model.save(temporary_path)
    if not backbones.has_builtin_preprocessing(source):
        log.info(
            "The network receives pixels in %s. If it was trained on another range, pass --pixel-range.",
            (pixel_range or "0,255").replace(",", ".."),
        )
    _log_conversion_summary(model)
    print(out)


def _log_conversion_summary(model: SplitModel) -> None:
    changes = model.provenance.changes or []
    for line in changes[:_MAX_LOGGED_CHANGES]:
        log.info("%s", escape_control_characters(line))
    if len(changes) > _MAX_LOGGED_CHANGES:
        log.info("%d more changes are in the model's metadata.", len(changes) - _MAX_LOGGED_CHANGES)
    log.info("%s", model.protection())
    if model.needs_training:
        log.info("This model needs training. Run `renn train` before you export it.")
