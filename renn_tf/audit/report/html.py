"""Render self-contained HTML reports. Every value is escaped, so user-provided names cannot inject markup."""

import base64
import io

import jinja2
import numpy as np
from markupsafe import Markup, escape
from PIL import Image

from renn_tf._utils.formatting import format_bytes
from renn_tf.audit.evaluation.gate import has_too_few_repeats
from renn_tf.audit.evaluation.levels import is_undecided
from renn_tf.audit.evaluation.metrics import METRICS, format_metric
from renn_tf.audit.evaluation.statistics import is_leak, is_marginal
from renn_tf.audit.evaluation.summary import HEADLINE_METRICS
from renn_tf.audit.evaluation.verdict import format_bits, format_level
from renn_tf.audit.records import TOPICS, Audit, Costs
from renn_tf.audit.report.example_images import Examples, get_attack_rows, get_main_rows, to_rgb
from renn_tf.audit.simulation.budget import MIN_TEST_IMAGES

MAX_THUMBNAIL_SIZE = 128


def render_template(template: str, **values: object) -> str:
    """Render a file in `templates/` with `values`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("renn_tf.audit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        MIN_TEST_IMAGES=MIN_TEST_IMAGES,
        METRICS=METRICS,
        TOPICS=TOPICS,
        format_level=format_level,
        format_traffic=format_traffic,
        format_device_size=format_device_size,
        is_undecided=is_undecided,
        is_leak=is_leak,
        is_marginal=is_marginal,
        format_metric=format_metric,
        format_bytes=format_bytes,
    )
    environment.filters.update(
        thumbnail=_image_to_data_uri, png=_png_to_data_uri, inline_code=_format_inline_code, bits=format_bits
    )
    return environment.get_template(template).render(**values)


def render_report(audit: Audit, examples: Examples | None) -> str:
    """Return `report.html`, with the sections that apply. `examples` is None if the model sends nothing."""
    if examples is None:
        return render_template("report.html.j2", audit=audit)
    model = audit.model
    has_key = model.is_rotated or model.sends_shares
    attacks = {name: result for name, result in audit.attacks.items() if has_key or result.group != "keyed"}
    metrics = [name for name in METRICS if name in audit.strongest]
    if not model.is_rotated:  # the only candidate is then the first
        metrics = [name for name in metrics if "best_candidate" not in name]
    return render_template(
        "attacked.html.j2",
        audit=audit,
        examples=examples,
        attacks=attacks,
        metrics=metrics,
        headline=[name for name in HEADLINE_METRICS if name in metrics],
        columns=sorted(audit.views.values(), key=lambda view: view.role == "control"),
        main_rows=get_main_rows(audit, examples),
        attack_rows=get_attack_rows(audit, examples, list(attacks)),
        has_too_few_repeats=has_too_few_repeats(audit),
    )


def format_device_size(costs: Costs) -> str:
    """Format the size of the device files, or an int8 estimate if there is no bundle."""
    if costs.device_file_bytes:
        return format_bytes(costs.device_file_bytes)
    estimated_bytes = costs.device_bytes or costs.device_parameters
    return f"about {format_bytes(estimated_bytes)} in int8" if estimated_bytes else "unknown"


def format_traffic(costs: Costs) -> str:
    """Format the bytes sent and received per image, over all rounds and servers."""
    if costs.request_bytes is None:
        return "unknown"
    if costs.reply_bytes is None:
        return f"over {format_bytes(costs.request_bytes)}"
    return format_bytes(costs.request_bytes + costs.reply_bytes)


def _format_inline_code(text: str) -> Markup:
    """Escape `text`, and wrap its backtick-delimited spans in `<code>`."""
    parts = [escape(part) for part in text.split("`")]
    parts[1::2] = [Markup("<code>{}</code>").format(part) for part in parts[1::2]]
    return Markup().join(parts)


def _png_to_data_uri(png_bytes: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png_bytes).decode()}"


def _image_to_data_uri(image: np.ndarray) -> str:
    buffer = io.BytesIO()
    thumbnail = Image.fromarray(np.round(255 * to_rgb(image)).astype(np.uint8))
    thumbnail.thumbnail((MAX_THUMBNAIL_SIZE, MAX_THUMBNAIL_SIZE))
    thumbnail.save(buffer, "PNG", compress_level=3)
    return _png_to_data_uri(buffer.getvalue())
