"""`convert`, the entry point that turns a Keras model into a split model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from renn_tf import costs
from renn_tf.conversion import Parts, equivalence
from renn_tf.conversion.graph import Graph
from renn_tf.conversion.keras_hub import get_image_fit
from renn_tf.conversion.outputs import OutputSpec, infer_output_spec, serialize_loss
from renn_tf.conversion.partition import partition_graph
from renn_tf.conversion.source import SourceModel, parse_image_size
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, ImageFit
from renn_tf.methods import on_device
from renn_tf.models import SplitModel, training_state
from renn_tf.planning.plan import ConversionPlan, get_conversion_method, make_plan


def convert(
    model: keras.Model,
    encoder_until: str | None = None,
    processor_until: str | None = None,
    d: int | None = None,
    *,
    method: str = "renn",
    device_size: float | None = None,
    preprocess: keras.Layer | None = None,
    image_size: int | Sequence[int] | None = None,
    image_fit: ImageFit | None = None,
    class_names: Sequence[str] | None = None,
    multi_label: bool | None = None,
    output_kind: str | None = None,
    **method_options: Any,
) -> SplitModel:
    """Split a Keras model after two of its layers, and apply `method` to the tensors that cross the cuts.

    The result has copies of the weights that still apply, and `metadata["changes"]` lists the differences.
    Each copied layer is tested against its original, and a mismatch raises `RennError`. `model` is not
    modified. `on_device`, `masked` and `plain` compute the same scores as `model`. The other methods set
    `needs_training`, as does any conversion of a network that `backbones.load` initialized randomly.

    Args:
        model: A Sequential or functional model from one image to one vector of scores. `on_device` also
            accepts a subclassed model, and layers that cannot be copied.
        encoder_until: The last layer on the device before the request. No skip connection may bypass it.
        processor_until: The last layer on the server. An omitted cut is selected automatically, and
            `metadata["cuts"]` then has both names. If no cut reaches break-even against the unsplit int8
            network, the error reports the costs. Cuts that you specify need not reach break-even.
        d: The number of components that are rotated together, up to 16. The default is 3 for `renn` and 8
            for `bounded`. The other methods rotate nothing, and reject it.
        method: "on_device", "masked", "bounded", "renn", "plain", "noisy" or "extra_layers".
        device_size: The maximum size of the int8 device files, in megabytes. The cuts are selected to fit
            it, and a model that does not fit is rejected.
        preprocess: A layer to prepend, such as `keras.layers.Rescaling(1 / 255)`. Bundles receive pixels
            in [0, 255], so pass one unless the model expects that range.
        image_size: An integer or (height, width), for a model with a dynamic input size or to override it.
        image_fit: How an image of another size is resized to the input. By default as in a hub model's
            config, and otherwise stretched.
        class_names: One name per score, in the model's order.
        multi_label: Whether each score is an independent label. By default True for several sigmoid outputs.
            Otherwise a single score represents two classes, and is expanded to two scores.
        output_kind: "probabilities", "logits" or "values". By default inferred from the last activation and
            the loss.
        **method_options: The fields of the method's class in `renn_tf.options`.

    Example:
        >>> stack = [Conv2D(4, 3, name="stem"), Conv2D(8, 3, name="body"), Flatten(), Dense(5, "softmax")]
        >>> source = keras.Sequential([keras.Input((16, 16, 3)), *stack])
        >>> model = convert(source, "stem", "body", method="masked", preprocess=Rescaling(1 / 255))
        >>> model.servers, model.rounds
        (2, 1)
    """
    # A hub model has these attributes from its config.
    if class_names is None:
        class_names = getattr(model, "class_names", None)
    if multi_label is None:
        multi_label = getattr(model, "multi_label", None)
    if output_kind is None:
        output_kind = getattr(model, "output_kind", None)

    def convert_network(network: keras.Model) -> SplitModel:
        source = SourceModel(network, image_size, preprocess)
        graph = source.graph
        if len(graph.output.shape) != 2:
            raise RennError(
                "The model must end in a vector of scores. `renn train` adds a head to a backbone. "
                f"Received: output_shape={graph.output.shape[1:]}"
            )
        class_name_count = 0 if class_names is None else len(class_names)
        source.check()
        outputs = infer_output_spec(
            graph.nodes,
            source.compute_probe_scores(),
            source.loss,
            class_name_count,
            output_kind,
            multi_label,
        )
        options = {"d": d, **method_options}
        plan = make_plan(
            graph, method, encoder_until, processor_until, options, device_size=device_size, outputs=outputs
        )
        return split_and_verify(source, plan, outputs, class_names)

    if get_conversion_method(method).servers:
        result = convert_network(model)
    else:
        result = _convert_with_opaque_fallback(convert_network, model, image_size)
    if image_fit is not None:
        result.image_fit = image_fit
    if training_state.is_randomly_initialized(model):
        result.needs_training = True
    return result


def split_and_verify(
    source: SourceModel, plan: ConversionPlan, outputs: OutputSpec, class_names: Sequence[str] | None
) -> SplitModel:
    """Apply `split_graph` to a user's model, and verify each cloned layer against its original.

    If cloning fails and the method has no server, the model shares the source's layers instead.
    """
    try:
        return _build_verified_model(source, plan, outputs, class_names)
    except RennError as error:
        if plan.method.servers:
            raise
        fallback_plan = dataclasses.replace(plan, method=on_device.SharedLayersOnDevice(str(error)))
        return _build_verified_model(source, fallback_plan, outputs, class_names)


def split_graph(
    graph: Graph,
    plan: ConversionPlan,
    outputs: OutputSpec,
    class_names: Sequence[str] | None,
    name: str,
    preprocess: keras.Layer | None = None,
) -> SplitModel:
    """Build a new split model from `graph`, with the method, options and cuts of `plan`."""
    method = plan.method
    cut = on_device.make_on_device_cut(graph) if plan.cuts is None else partition_graph(graph, *plan.cuts)
    parts = Parts(graph, cut, preprocess, outputs=outputs)
    model = method.split(
        parts,
        plan.options,
        method=method.name,
        name=f"{name}_{method.name}",
        class_names=class_names,
        multi_label=outputs.multi_label,
        output_kind=outputs.kind,
        needs_training=not method.exact,
        check_parts=False,  # each cloned layer and each rule is verified separately
    )
    model.update_provenance(options=plan.options.as_dict(), changes=parts.changes)
    if not method.exact:  # the method's layers would otherwise count toward the unsplit network
        model.update_provenance(
            whole={
                "bytes": costs.estimate_int8_bytes(node.layer for node in graph.nodes),
                "macs": sum(
                    costs.count_operation_macs(node.layer, node.inputs, node.output) for node in graph.nodes
                ),
            }
        )
    if plan.cuts is not None and plan.chosen:
        model.update_provenance(cuts=list(plan.cuts))
    return model


def _build_verified_model(
    source: SourceModel, plan: ConversionPlan, outputs: OutputSpec, class_names: Sequence[str] | None
) -> SplitModel:
    model = split_graph(source.graph, plan, outputs, class_names, source.model.name, source.preprocess)
    model.image_fit = get_image_fit(source.model)
    model.update_provenance(changes=[*source.changes, *outputs.changes, *(model.provenance.changes or [])])
    expected = source.compute_probe_scores(check_clones=True)
    if not plan.method.exact:
        return model

    images = equivalence.make_probe_images(model.image_shape)
    with equivalence.preserve_state(model):
        scores = model(images)
        repeated_scores = model(images)
    actual = scores[:, -expected.shape[1] :]  # a binary score was expanded to two, and is the last column
    error = source.compute_relative_error(expected, actual)
    is_stochastic = source.compute_relative_error(scores, repeated_scores) > 0
    if not error or is_stochastic:
        return model
    if plan.cuts is None:
        raise RennError(f"Copied layer by layer, the model's scores have a relative error of {error:.1%}.")
    raise RennError(
        f"Cut after {plan.cuts[0]!r} and {plan.cuts[1]!r}, the model's scores have a relative error of "
        f"{error:.1%}. Only one float tensor crosses a cut, without its Keras mask. Move the cuts."
    )


def _convert_with_opaque_fallback(
    convert_network: Callable[[keras.Model], SplitModel],
    model: keras.Model,
    image_size: int | Sequence[int] | None,
) -> SplitModel:
    """Convert a model that needs no cut. If it cannot be converted layer by layer, treat it as one node."""
    if not isinstance(model, keras.Sequential | keras.Function):
        return convert_network(_wrap_opaque_model(model, image_size))
    try:
        return convert_network(model)
    except RennError as original_error:
        try:
            return convert_network(_wrap_opaque_model(model, image_size))
        except RennError:
            raise original_error from None


def _wrap_opaque_model(model: keras.Model, image_size: int | Sequence[int] | None) -> keras.Model:
    """Return a functional model whose only layer is `model`, which may be subclassed."""
    if not isinstance(model, keras.Model):
        raise RennError(
            "`model` must be a Keras 3 model. Save a Keras 2 model with `model.save('model.h5')`, and "
            "convert the result of `renn_tf.zoo.backbones.load('model.h5')`. "
            f"Received: type={type(model).__name__}"
        )
    for name in ("predict", "predict_step"):
        if getattr(type(model), name) is not getattr(keras.Model, name):
            raise RennError(
                f"{model.name!r} overrides `{name}`, which cannot be converted. Move that logic into its "
                "`call`."
            )
    shape = _get_input_shape(model)
    size = parse_image_size(image_size) or shape[:2]
    if None in size:
        raise RennError(f"{model.name!r} takes images of any size. Pass `image_size`.")

    image = keras.Input((*size, *shape[2:]), name="image")
    try:
        wrapper = keras.Model(image, model(image), name=model.name)
    except Exception as error:  # a custom `call` can raise anything
        raise RennError(f"{model.name!r} cannot take images of {image.shape[1:]}: {error}") from error
    wrapper.saved_loss = serialize_loss(model)
    wrapper.image_fit = getattr(model, "image_fit", STRETCH)
    return wrapper


def _get_input_shape(model: keras.Model) -> tuple[int | None, ...]:
    """Return the input shape that `model` was built with, without the batch axis."""
    if not model.built:
        raise RennError(
            f"{model.name!r} has no weights yet. Call it on a batch of images, or load it, first."
        )
    if isinstance(model, keras.Sequential | keras.Function):
        shape = model.inputs[0].shape
    else:
        shape = (model.get_build_config() or {}).get("input_shape", ())
    if len(shape) not in (3, 4) or not all(size is None or isinstance(size, int) for size in shape):
        raise RennError(
            f"The input shape of {model.name!r} is unknown. Pass `keras.Model(image, model(image))` to "
            "`convert`, where `image` is a `keras.Input`."
        )
    return tuple(shape[1:])
