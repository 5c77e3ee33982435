"""Resolve a method's options and cuts for a graph, and list the costs of each cut."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from renn_tf.conversion.graph import Graph, Node
from renn_tf.conversion.outputs import OutputSpec
from renn_tf.conversion.partition import check_cut_order, find_cut_node, find_encoder_ends, make_cut
from renn_tf.costs import Costs
from renn_tf.errors import RennError, escape_control_characters
from renn_tf.methods import base, on_device
from renn_tf.options import Options
from renn_tf.planning.cut_selection import CutCandidate, CutSelector

NO_SERVER_LAYERS_MESSAGE = "No such pair of cuts gives a server a convolution or a dense layer to run."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConversionPlan:
    """A method, its resolved options, and the layer names of the two cuts.

    Attributes:
        cuts: None for a method with no server.
        chosen: Whether at least one cut was selected automatically.
    """

    method: base.Method
    options: Options
    cuts: tuple[str, str] | None
    chosen: bool = False


@dataclass(frozen=True, kw_only=True)
class CutSummary:
    """A layer that can end the encoder, with the longest processor that can follow it.

    Attributes:
        shape: The shape of the feature at the cut.
        chosen: Whether `convert` selects this cut by default.
        processor_until, costs: None if no processor can follow. The costs omit the method's added layers.
        blocked_by: The downstream layers that the method's server cannot run, each with a description.
    """

    encoder_until: str
    shape: tuple[int, ...]
    chosen: bool
    processor_until: str | None
    costs: Costs | None
    blocked_by: dict[str, str]


def get_conversion_method(name: str) -> base.Method:
    """Return the method called `name`. Raise if it cannot convert an arbitrary Keras model."""
    method = base.get(name)
    if method.networks:
        raise RennError(
            f"The {name} method has networks of its own ({', '.join(method.networks)}). Create one with "
            "`zoo.build` or `renn train`."
        )
    return method


def to_budget_bytes(device_size: float | None) -> int | None:
    """Validate `device_size`, and convert it from megabytes to bytes."""
    if device_size is None:
        return None
    if isinstance(device_size, bool) or not isinstance(device_size, Real) or not 0 < device_size < math.inf:
        raise RennError(
            f"`device_size` must be a positive number of megabytes. Received: device_size={device_size!r}"
        )
    return round(device_size * 1e6)


def make_plan(
    graph: Graph,
    method_name: str,
    encoder_until: str | None,
    processor_until: str | None,
    option_overrides: Mapping[str, object],
    *,
    device_size: float | None = None,
    outputs: OutputSpec | None = None,
    will_train: bool = False,
) -> ConversionPlan:
    """Validate the specified cuts, and select the others.

    A split must fit `device_size`. It must also reach break-even against the unsplit int8 network, unless the
    user specified a cut.

    Args:
        encoder_until, processor_until: The last layer of each partition, or None to select it.
        option_overrides: Values for the method's options. None means the default.
        device_size: The maximum size of the int8 device files, in megabytes.
        outputs, will_train: As for `CutSelector`.
    """
    method = get_conversion_method(method_name)
    options = resolve_options(method, option_overrides, cut_is_chosen=encoder_until is None)
    budget = to_budget_bytes(device_size)
    selector = CutSelector(graph, method, options, outputs, budget, will_train)
    if not method.servers:
        if encoder_until is not None or processor_until is not None:
            raise RennError(
                f"The {method_name} method has no cuts. Omit `encoder_until` and `processor_until`."
            )
        if budget is not None:
            _check_budget(selector.evaluate_cut(on_device.make_on_device_cut(graph)))
        return ConversionPlan(method, options, cuts=None)

    encoder_end = None if encoder_until is None else find_cut_node(graph, encoder_until, ends_encoder=True)
    processor_end = (
        None if processor_until is None else find_cut_node(graph, processor_until, ends_encoder=False)
    )
    if encoder_end is not None and processor_end is not None:
        check_cut_order(graph, encoder_end, processor_end)
        cut = make_cut(graph, encoder_end, processor_end)
        unsupported = {
            node: description
            for node, description in selector.unsupported_nodes.items()
            if node in cut.processor
        }
        if unsupported:
            raise _make_unsupported_layers_error(unsupported, selector, method)
        if budget is not None:
            _check_budget(selector.evaluate_cut(cut))
        return ConversionPlan(method, options, (encoder_end.name, processor_end.name))

    candidate = _select_remaining_cuts(selector, method, encoder_end, processor_end)
    encoder_name, processor_name = map(escape_control_characters, candidate.layer_names)
    log.info('Cuts: `encoder_until="%s"` `processor_until="%s"`.', encoder_name, processor_name)
    log.info("%s", candidate.costs.against_whole())
    return ConversionPlan(method, options, candidate.layer_names, chosen=True)


def resolve_options(method: base.Method, overrides: Mapping[str, object], cut_is_chosen: bool) -> Options:
    """Return the method's validated options. If `cut_is_chosen`, `Method.with_chosen_cuts` sets defaults."""
    values = dict(method.with_chosen_cuts) if cut_is_chosen else {}
    values.update({name: value for name, value in overrides.items() if value is not None})
    return method.options(values)


def list_cuts(
    graph: Graph, method_name: str, option_overrides: Mapping[str, object], device_size: float | None = None
) -> tuple[list[CutSummary], str | None]:
    """Summarize each cut that can end the encoder. If `convert` would select none, also return the reason."""
    method = get_conversion_method(method_name)
    if not method.servers:
        raise RennError(f"The {method_name} method has no cuts: the full network runs on the device.")
    manual_selector = CutSelector(
        graph, method, resolve_options(method, option_overrides, cut_is_chosen=False)
    )
    automatic_selector = CutSelector(
        graph,
        method,
        resolve_options(method, option_overrides, cut_is_chosen=True),
        budget=to_budget_bytes(device_size),
    )
    try:
        selected = automatic_selector.select_cut()
        rejection_reason = NO_SERVER_LAYERS_MESSAGE if selected is None else selected.rejection_reason
    except RennError as error:
        selected = None
        rejection_reason = str(error)

    summaries = []
    for encoder_end in find_encoder_ends(graph):
        cut = manual_selector.enumerator.find_cut_after(encoder_end)
        selector = manual_selector
        if selected is not None and rejection_reason is None and selected.cut.sent is encoder_end.output:
            cut = selected.cut
            selector = automatic_selector
        summaries.append(
            CutSummary(
                encoder_until=encoder_end.name,
                shape=encoder_end.output.shape[1:],
                chosen=selector is automatic_selector,
                processor_until=None if cut is None else cut.processor[-1].name,
                costs=None if cut is None else selector.estimate_costs(cut),
                blocked_by={
                    node.name: manual_selector.unsupported_nodes[node]
                    for node in manual_selector.enumerator.find_unsupported_nodes(encoder_end)
                },
            )
        )
    return summaries, rejection_reason


def _select_remaining_cuts(
    selector: CutSelector, method: base.Method, encoder_end: Node | None, processor_end: Node | None
) -> CutCandidate:
    """Return the best pair of cuts that includes `encoder_end` or `processor_end`, if either is specified."""
    if encoder_end is None:
        candidate = selector.select_cut(processor_end)
    else:
        cut = selector.enumerator.find_cut_after(encoder_end)
        candidate = None if cut is None else selector.evaluate_cut(cut)
    if candidate is None:
        if selector.unsupported_nodes:
            raise _make_unsupported_layers_error(selector.unsupported_nodes, selector, method)
        raise RennError(
            f"{NO_SERVER_LAYERS_MESSAGE} The on_device method runs the full network on the device."
        )
    if encoder_end is not None or processor_end is not None:
        _check_budget(candidate)
    if candidate.rejection_reason is not None:
        encoder_until, processor_until = candidate.layer_names
        raise RennError(
            f"{candidate.rejection_reason}\nThe on_device method runs the full network on the device, and "
            "`renn plan` compares the methods. To make this split anyway, omit `device_size` and pass "
            f'`encoder_until="{encoder_until}"` and `processor_until="{processor_until}"`.'
        )
    return candidate


def _check_budget(candidate: CutCandidate) -> None:
    if candidate.rejection_reason is not None:
        raise RennError(f"{candidate.rejection_reason} `renn plan` shows what fits.")


def _make_unsupported_layers_error(
    unsupported: dict[Node, str], selector: CutSelector, method: base.Method
) -> RennError:
    # A layer that is called several times is listed once.
    labels = list(
        dict.fromkeys(f"{node.name!r} ({description})" for node, description in unsupported.items())
    )
    subject = f"Layer {labels[0]} has" if len(labels) == 1 else f"Layers {', '.join(labels)} have"
    alternative = selector.enumerator.find_best_cut(method.device_share)
    if alternative is None:
        hint = "since no other cuts offload any computation"
    else:
        hint = f"or cut after {alternative.encoder[-1].name!r} and {alternative.processor[-1].name!r} instead"
    return RennError(f"{subject} no equivariant form. Use `renn_tf.register_rule`, {hint}.")
