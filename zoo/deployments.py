"""Compare the deployments of a model source: each method at its best cut, under the user's constraints."""

import math
from dataclasses import dataclass, field
from typing import Literal

import keras

from renn_tf import facts, methods, options, zoo
from renn_tf._utils.formatting import format_bytes
from renn_tf.conversion.graph import Graph
from renn_tf.conversion.outputs import OutputSpec, infer_output_spec
from renn_tf.conversion.source import SourceModel
from renn_tf.costs import Costs
from renn_tf.costs import measure as measure_costs
from renn_tf.errors import RennError
from renn_tf.methods import Method, on_device
from renn_tf.models import SplitModel
from renn_tf.planning.cut_selection import CutSelector, estimate_trained_costs
from renn_tf.planning.plan import NO_SERVER_LAYERS_MESSAGE, resolve_options, to_budget_bytes
from renn_tf.zoo import backbones, model_sources, recipes
from renn_tf.zoo.heads import remove_head

Violation = Literal["size", "servers", "no gain", "no cut"]
# A "classifier" is a pretrained network that keeps its output layer, and a "backbone" gets a new one.
SourceType = Literal["architecture", "classifier", "backbone", "split_model"]

DEFAULT_CLASS_COUNT = 10
FACE_IMAGE_SHAPE = (64, 64, 1)  # the methods that have their own networks classify faces

_DEFAULT_BITS = 8
_MARGIN_BITS = 2  # in addition to log2(class_count)


@dataclass(frozen=True, kw_only=True)
class DeploymentConstraints:
    """The user's network and the constraints on its deployment.

    Attributes:
        device_size: The maximum size of the device's int8 files in MB, or None for no maximum.
        operators: The number of non-colluding parties that can each run a server.
        image_size: (height, width[, channels]).
        classes: The class count of a new output layer, or None to keep the network's output layer.
    """

    source: str
    device_size: float | None
    operators: int
    image_size: tuple[int, ...] | None
    classes: int | None

    def is_within_budget(self, costs: Costs) -> bool:
        """Return True if the device's files fit in `device_size`."""
        budget = to_budget_bytes(self.device_size)
        return budget is None or costs.device_bytes <= budget


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """One method at its best cut.

    Attributes:
        options: The options that must be passed explicitly to reproduce this deployment.
        costs: None if the method has no valid cut in the network.
        violations: The reason for each violated constraint.
    """

    method: str
    servers: int
    needs_training: bool
    options: dict[str, int | str] = field(default_factory=dict)
    guarantee: facts.Guarantee | None = None
    costs: Costs | None = None
    cuts: tuple[str, str] | None = None
    violations: dict[Violation, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class DeploymentComparison:
    """The deployments of one network.

    Attributes:
        notes: The assumptions that were made about the network.
        has_unknown_pixel_range: True for a network without built-in preprocessing.
    """

    constraints: DeploymentConstraints
    source_type: SourceType
    image_shape: tuple[int, ...]
    class_count: int
    deployments: list[Deployment]
    notes: list[str]
    has_unknown_pixel_range: bool = False

    def select_recommended(self) -> Deployment | None:
        """Return the most private deployment without violations, or None if no private one remains."""
        # Rank by bits, then by server count, then by index.
        sort_keys = [
            (deployment.guarantee["bits"], deployment.servers, index)
            for index, deployment in enumerate(self.deployments)
            if facts.protects(deployment.guarantee) and not deployment.violations
        ]
        if not sort_keys:
            return None
        _, _, index = min(sort_keys)
        return self.deployments[index]


def compare_deployments(constraints: DeploymentConstraints) -> DeploymentComparison:
    """Resolve `constraints.source`, and estimate the costs of each method that supports it."""
    source = constraints.source
    if source in zoo.ARCHITECTURES:
        input_shape = zoo.ARCHITECTURES[source].input_shape
        return _compare_architecture(constraints, _list_conversion_methods(), input_shape)
    if source in zoo.presets():
        return _compare_split_model(constraints, zoo.load(source))
    if not backbones.is_source(source):
        supporting_methods = [method for method in methods.REGISTRY.values() if source in method.networks]
        if supporting_methods:
            return _compare_architecture(constraints, supporting_methods, FACE_IMAGE_SHAPE)
        raise model_sources.make_unknown_source_error(source, [*zoo.ARCHITECTURES, *zoo.presets()])
    model = model_sources.load_for_cost_estimation(
        source, constraints.image_size, top=constraints.classes is None
    )
    if isinstance(model, SplitModel):
        return _compare_split_model(constraints, model)
    return _compare_network(constraints, model)


def _list_conversion_methods() -> list[Method]:
    """Return the methods that support any network, the most private first."""
    names = dict.fromkeys([*options.BY_METHOD, *methods.REGISTRY])
    return [methods.get(name) for name in names if not methods.get(name).networks]


def _compare_network(constraints: DeploymentConstraints, model: keras.Model) -> DeploymentComparison:
    """Compare the methods for a pretrained network, with its own output layer or with a new one."""
    input_size = model_sources.resolve_input_size(constraints.source, model, constraints.image_size)
    source_model = SourceModel(model, input_size)
    model_sources.check_channel_count(constraints.image_size, source_model.graph.image_shape)
    source_model.check()
    notes = []

    headless_graph = SourceModel(model, input_size).graph
    has_output_layer = remove_head(headless_graph) is not None and len(source_model.graph.output.shape) == 2
    keeps_head = has_output_layer and constraints.classes is None
    if keeps_head:
        graph = source_model.graph
        output_spec = infer_output_spec(
            graph.nodes,
            source_model.compute_probe_scores(),
            source_model.loss,
            0,
            kind=None,
            multi_label=None,
        )
        notes.append("This keeps the network's classes. To train it for N other classes, pass `classes=N`.")
    else:
        graph = headless_graph
        output_spec = OutputSpec()
        class_count = constraints.classes or DEFAULT_CLASS_COUNT
        # An all-zero bias takes no space in a file, unlike a trained one.
        graph.append(keras.layers.Dense(class_count, "softmax", bias_initializer="ones", name="new_output"))
        if constraints.classes is None:
            notes.append(
                f"The network has no output layer. One with {class_count} classes is assumed: see `classes`."
            )
    return DeploymentComparison(
        constraints=constraints,
        source_type="classifier" if keeps_head else "backbone",
        image_shape=graph.image_shape,
        class_count=2 if output_spec.binary else graph.output.shape[-1],
        deployments=[
            _plan_conversion(constraints, graph, output_spec, method, keeps_head)
            for method in _list_conversion_methods()
        ],
        notes=notes,
        has_unknown_pixel_range=not backbones.has_builtin_preprocessing(constraints.source),
    )


def _plan_conversion(
    constraints: DeploymentConstraints,
    graph: Graph,
    output_spec: OutputSpec,
    method: Method,
    keeps_head: bool,
) -> Deployment:
    explicit_options = _make_bits_option(method, graph.output.shape[-1])
    needs_training = not (method.exact and keeps_head)
    selector = CutSelector(
        graph,
        method,
        resolve_options(method, explicit_options, cut_is_chosen=True),
        output_spec,
        to_budget_bytes(constraints.device_size),
        will_train=needs_training,
    )
    try:
        if method.servers:
            candidate = selector.select_cut()
        else:
            candidate = selector.evaluate_cut(on_device.make_on_device_cut(graph))
        if candidate is None:
            raise RennError(NO_SERVER_LAYERS_MESSAGE)
    except RennError as error:
        return Deployment(
            method=method.name,
            servers=method.servers,
            needs_training=needs_training,
            violations={"no cut": str(error)},
        )

    violations = _find_operator_violation(constraints, method.servers)
    if candidate.rejection_reason is not None:
        if constraints.is_within_budget(candidate.costs):
            violations["no gain"] = candidate.rejection_reason
        else:
            violations["size"] = candidate.rejection_reason
    return Deployment(
        method=method.name,
        servers=method.servers,
        needs_training=needs_training,
        options=explicit_options,
        guarantee=candidate.guarantee,
        costs=candidate.costs,
        cuts=candidate.layer_names if method.servers else None,
        violations=violations,
    )


def _compare_architecture(
    constraints: DeploymentConstraints, candidate_methods: list[Method], default_shape: tuple[int, ...]
) -> DeploymentComparison:
    """Compare the methods for an untrained zoo architecture, at its named cuts."""
    requested_size = constraints.image_size or ()
    image_shape = (*requested_size, *default_shape[len(requested_size) :])
    class_count = constraints.classes or DEFAULT_CLASS_COUNT
    notes = ["This is an untrained architecture, which is split only at its named cuts."]
    if constraints.classes is None:
        notes.append(f"It is assumed to have {class_count} classes: see `classes`.")
    return DeploymentComparison(
        constraints=constraints,
        source_type="architecture",
        image_shape=image_shape,
        class_count=class_count,
        deployments=[
            _plan_architecture(constraints, method, image_shape, class_count) for method in candidate_methods
        ],
        notes=notes,
    )


def _plan_architecture(
    constraints: DeploymentConstraints, method: Method, image_shape: tuple[int, ...], class_count: int
) -> Deployment:
    """Return the deployment at the "paper" cut, or at the "thin" cut if that exceeds `device_size`."""
    deployment = _plan_named_cut("paper", constraints, method, image_shape, class_count)
    if "size" not in deployment.violations or deployment.cuts is None:
        return deployment
    if zoo.ARCHITECTURES[constraints.source].cuts["thin"] == deployment.cuts:
        return deployment
    return _plan_named_cut("thin", constraints, method, image_shape, class_count)


def _plan_named_cut(
    cut: str,
    constraints: DeploymentConstraints,
    method: Method,
    image_shape: tuple[int, ...],
    class_count: int,
) -> Deployment:
    architecture = constraints.source
    explicit_options = _make_bits_option(method, class_count)
    if cut != "paper":
        explicit_options["cut"] = cut
    model_options = recipes.model_options(architecture, method.name, **explicit_options)
    model = zoo.build(architecture, image_shape, class_count, method.name, **model_options)
    costs = estimate_trained_costs(measure_costs(model), model)

    has_cut = model.rounds > 0 and not method.networks
    violations = _find_operator_violation(constraints, model.servers) | _find_size_violation(
        constraints, costs
    )
    if has_cut and constraints.is_within_budget(costs) and not costs.pictures_that_pay:
        violations["no gain"] = costs.against_whole()
    return Deployment(
        method=method.name,
        servers=model.servers,
        needs_training=True,
        options=explicit_options,
        guarantee=model.guarantee(),
        costs=costs,
        cuts=zoo.ARCHITECTURES[architecture].cuts[cut] if has_cut else None,
        violations=violations,
    )


def _compare_split_model(constraints: DeploymentConstraints, model: SplitModel) -> DeploymentComparison:
    """Return the single deployment of a model whose method and cuts are fixed."""
    requested_size = constraints.image_size or ()
    has_other_size = requested_size != model.image_shape[: len(requested_size)]
    if has_other_size or constraints.classes not in (None, model.num_classes):
        raise RennError(
            f"{constraints.source!r} is already split, for {model.image_shape} images and "
            f"{model.num_classes} classes. Omit `image_size` and `classes`."
        )
    costs = measure_costs(model)
    if model.needs_training and model.familiarity is None:
        costs = estimate_trained_costs(costs, model)
    violations = _find_operator_violation(constraints, model.servers) | _find_size_violation(
        constraints, costs
    )
    deployment = Deployment(
        method=model.method,
        servers=model.servers,
        needs_training=model.needs_training,
        guarantee=model.guarantee(),
        costs=costs,
        violations=violations,
    )
    note = (
        "This model already has a method. To compare the others, pass the network or architecture that it "
        "was built from."
    )
    return DeploymentComparison(
        constraints=constraints,
        source_type="split_model",
        image_shape=model.image_shape,
        class_count=model.num_classes,
        deployments=[deployment],
        notes=[note],
    )


def _make_bits_option(method: Method, class_count: int) -> dict[str, int | str]:
    """Return a `bits` option large enough to distinguish the classes, if the method has that option."""
    if "bits" not in method.options_class.describe():
        return {}
    return {"bits": max(_DEFAULT_BITS, math.ceil(math.log2(class_count)) + _MARGIN_BITS)}


def _find_operator_violation(constraints: DeploymentConstraints, server_count: int) -> dict[Violation, str]:
    if server_count <= constraints.operators:
        return {}
    if server_count == 1:
        return {"servers": "It needs a server."}
    return {"servers": f"It needs {server_count} non-colluding operators: see `operators`."}


def _find_size_violation(constraints: DeploymentConstraints, costs: Costs) -> dict[Violation, str]:
    if constraints.is_within_budget(costs):
        return {}
    return {"size": f"The device's files would take {format_bytes(costs.device_bytes)} in int8."}
