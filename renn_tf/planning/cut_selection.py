"""Select the best cut for a device's storage budget, or explain why no cut reaches break-even.

A split reaches break-even if its device files are substantially smaller than the unsplit int8 network, and
one image transfers fewer bytes than that saving. Otherwise, downloading the unsplit network is cheaper even
for a single image.
"""

import dataclasses
import math
from dataclasses import dataclass

import keras

from renn_tf import costs, facts
from renn_tf._utils.formatting import format_bytes, format_count
from renn_tf.conversion import Parts, partition
from renn_tf.conversion.graph import Graph, Node, Value
from renn_tf.conversion.outputs import OutputSpec
from renn_tf.conversion.partition import Cut
from renn_tf.costs import Costs
from renn_tf.errors import RennError
from renn_tf.familiarity import feature_extraction, mahalanobis, quality
from renn_tf.methods.base import Method
from renn_tf.models import SplitModel
from renn_tf.options import Options
from renn_tf.planning.cut_enumeration import CutEnumerator

# The fraction of the unsplit size that a split must save, unless a smaller saving makes it fit the budget.
MIN_SAVED_FRACTION = 0.1
# Without a budget, a cut that exceeds `Method.device_share` is a fallback for the cuts within it only if its
# break-even count is at least this many images.
MIN_FALLBACK_IMAGE_COUNT = 10
# A network below this int8 size is assumed to be an experiment. With no budget it is exempt from break-even.
SMALL_MODEL_BYTES = 100_000
_MAX_CANDIDATES_FOR_HINT = 4


@dataclass(frozen=True)
class CutCandidate:
    """A cut and its costs.

    Attributes:
        guarantee: The guarantee of the model that was built to measure the costs.
        rejection_reason: Set if the cut is unacceptable, and is returned only as the closest candidate.
    """

    cut: Cut
    costs: Costs
    guarantee: facts.Guarantee | None = None
    rejection_reason: str | None = None

    @property
    def layer_names(self) -> tuple[str, str]:
        """The names of the last layers of the encoder and of the processor."""
        return self.cut.encoder[-1].name, self.cut.processor[-1].name


class CutSelector:
    """Evaluates and selects the cuts of a graph for one method.

    Args:
        outputs: The meaning of the graph's scores.
        budget: The maximum size of the int8 device files in bytes, or None for no maximum.
        will_train: Whether the model will be trained even if its method needs no training.

    Attributes:
        unsupported_nodes: The nodes that the method's server cannot run, each with a description.
    """

    def __init__(
        self,
        graph: Graph,
        method: Method,
        options: Options,
        outputs: OutputSpec | None = None,
        budget: int | None = None,
        will_train: bool = False,
    ) -> None:
        self.unsupported_nodes = method.blockers(graph, options)
        self.enumerator = CutEnumerator(graph, self.unsupported_nodes, method.offloaded)
        self._graph = graph
        self._method = method
        self._options = options
        self._outputs = outputs or OutputSpec()
        self._budget = budget
        self._will_train = will_train or not method.exact
        self._unsplit_bytes = costs.estimate_int8_bytes(node.layer for node in graph.nodes)
        self._node_bytes = {node: costs.estimate_layer_bytes(node.layer) for node in graph.nodes}
        self._measurement_cache: dict[tuple[Value, Value], CutCandidate] = {}

    def estimate_costs(self, cut: Cut) -> Costs:
        """Estimate the costs from the graph alone. This is fast, but omits the method's added layers."""
        enumerator = self.enumerator
        offloaded = self._method.offloaded(cut)
        rounds, request_bytes, reply_bytes = self._method.traffic(cut, self._options)
        parameters = sum(enumerator.weight_counts.values())
        whole_macs = sum(enumerator.mac_counts.values())
        server_macs = sum(enumerator.mac_counts[node] for node in offloaded)
        return Costs(
            parameters=parameters,
            device_parameters=parameters - sum(enumerator.weight_counts[node] for node in offloaded),
            device_macs=whole_macs - server_macs,
            server_macs=server_macs,
            device_share=1 - server_macs / max(whole_macs, 1),
            rounds=rounds,
            request_bytes=request_bytes,
            reply_bytes=reply_bytes,
            device_bytes=self._unsplit_bytes - sum(self._node_bytes[node] for node in offloaded),
            whole_bytes=self._unsplit_bytes,
            whole_macs=whole_macs,
        )

    def measure_cut(self, cut: Cut) -> CutCandidate:
        """Measure the costs, including the layers that the method adds, by building a temporary model."""
        cache_key = (cut.sent, cut.returned)
        if cache_key not in self._measurement_cache:
            self._measurement_cache[cache_key] = self._build_and_measure(cut)
        return self._measurement_cache[cache_key]

    def evaluate_cut(self, cut: Cut) -> CutCandidate:
        """Measure a cut that the user specified. It must fit the budget, but need not reach break-even."""
        candidate = self.measure_cut(cut)
        if self._is_within_budget(candidate.costs):
            return candidate
        return dataclasses.replace(
            candidate,
            rejection_reason=f"The device's files would take {self._format_size_and_budget(candidate)}.",
        )

    def select_cut(self, processor_end: Node | None = None) -> CutCandidate | None:
        """Return the best cut within the budget that reaches break-even.

        If there is none, return the closest candidate with `rejection_reason` set, or None if no cut offloads
        any MACs. If the user specified `processor_end`, the cut need not reach break-even.
        """
        candidates = [
            CutCandidate(cut, self.estimate_costs(cut)) for cut in self.enumerator.list_cuts(processor_end)
        ]
        if not candidates:
            return None
        default = self._select_default(candidates)
        if self._budget is None and (processor_end is not None or self._is_small_model_cut(default)):
            return self.measure_cut(default.cut)

        def is_acceptable(cut_costs: Costs) -> bool:
            return self._is_within_budget(cut_costs) and (
                processor_end is not None or self._is_break_even(cut_costs)
            )

        # Measuring is slow, so skip the cuts that would fail with the overhead of the last one measured.
        shortlist = [
            candidate for candidate in self._sort_candidates(candidates) if is_acceptable(candidate.costs)
        ]
        smallest = min(shortlist, key=_get_device_bytes, default=None)
        overhead_bytes = 0
        for candidate in shortlist:
            is_feasible = is_acceptable(candidate.costs.with_more_bytes(device=overhead_bytes, whole=0))
            if not is_feasible and candidate is not smallest and candidate is not default:
                continue
            measured = self.measure_cut(candidate.cut)
            if is_acceptable(measured.costs):
                return measured
            overhead_bytes = measured.costs.device_bytes - candidate.costs.device_bytes
        return self._reject_closest_candidate(candidates)

    def _build_and_measure(self, cut: Cut) -> CutCandidate:
        final_cut = cut
        if cut.processor:
            final_cut = partition.partition_graph(self._graph, cut.encoder[-1].name, cut.processor[-1].name)
        parts = Parts(self._graph, final_cut, outputs=self._outputs)
        try:
            model = self._method.split(
                parts,
                self._options,
                method=self._method.name,
                multi_label=self._outputs.multi_label,
                # Costs do not depend on it, and `list_cuts` does not know if the scores are probabilities.
                output_kind="values" if self._outputs.kind == "values" else "logits",
            )
        except RennError:
            if cut.processor:
                raise
            # With no server, a network that cannot be cloned still converts, by reusing its layers.
            return CutCandidate(cut, self.estimate_costs(cut), facts.make_on_device_guarantee())
        finally:
            for node in self._graph.nodes:
                node.clone = None
        model_costs = costs.measure(model)
        if not self._method.exact:  # the layers that the method adds are not in the unsplit network
            whole_macs = sum(self.enumerator.mac_counts.values())
            model_costs = dataclasses.replace(
                model_costs, whole_bytes=self._unsplit_bytes, whole_macs=whole_macs
            )
        if self._will_train:
            model_costs = estimate_trained_costs(model_costs, model)
        return CutCandidate(cut, model_costs, model.guarantee())

    def _is_small_model_cut(self, candidate: CutCandidate) -> bool:
        """Whether the network is below `SMALL_MODEL_BYTES`, and the cut offloads enough of its weights."""
        weight_fraction, _ = self.enumerator.compute_device_fractions(candidate.cut)
        return self._unsplit_bytes < SMALL_MODEL_BYTES and weight_fraction <= 1 - MIN_SAVED_FRACTION

    def _sort_candidates(self, candidates: list[CutCandidate]) -> list[CutCandidate]:
        """Return the eligible candidates, best first."""
        if not all(map(self._is_over_device_share, candidates)):
            candidates = [
                candidate
                for candidate in candidates
                if not self._is_over_device_share(candidate)
                or candidate.costs.pictures_that_pay >= MIN_FALLBACK_IMAGE_COUNT
            ]
        return sorted(candidates, key=self._rank_candidate)

    def _select_default(self, candidates: list[CutCandidate]) -> CutCandidate:
        """Return the best candidate within the budget regardless of break-even, or else the smallest."""
        within_budget = [candidate for candidate in candidates if self._is_within_budget(candidate.costs)]
        return (
            min(within_budget, key=self._rank_candidate)
            if within_budget
            else min(candidates, key=_get_device_bytes)
        )

    def _rank_candidate(self, candidate: CutCandidate) -> tuple[float, ...]:
        """Return a sort key that puts the best cut first."""
        if self._is_over_device_share(candidate):
            return 1, *self.enumerator.rank_by_device_weights(candidate.cut)
        return 0, candidate.costs.rounds, *self.enumerator.rank_by_preference(candidate.cut)

    def _is_over_device_share(self, candidate: CutCandidate) -> bool:
        """Whether there is no budget, and the device keeps more than `device_share` of the weights."""
        max_parameters = self._method.device_share * candidate.costs.parameters
        return self._budget is None and candidate.costs.device_parameters > max_parameters

    def _is_within_budget(self, cut_costs: Costs) -> bool:
        return self._budget is None or cut_costs.device_bytes <= self._budget

    def _is_break_even(self, cut_costs: Costs) -> bool:
        return cut_costs.pictures_that_pay >= 1 and self._has_sufficient_saving(cut_costs)

    def _has_sufficient_saving(self, cut_costs: Costs) -> bool:
        fits_only_if_split = (
            self._budget is not None and cut_costs.device_bytes <= self._budget < cut_costs.whole_bytes
        )
        return fits_only_if_split or cut_costs.saved_bytes >= MIN_SAVED_FRACTION * cut_costs.whole_bytes

    def _reject_closest_candidate(self, candidates: list[CutCandidate]) -> CutCandidate:
        closest = self.measure_cut(self._select_default(candidates).cut)
        smallest = min(candidates, key=_get_device_bytes)
        if not self._is_within_budget(closest.costs):
            closest = self.measure_cut(smallest.cut)
        if self._is_within_budget(closest.costs):
            encoder_until, processor_until = closest.layer_names
            reason = (
                f"Cut after {encoder_until!r} and {processor_until!r}, the split does not reach break-even. "
                f"{self._explain_no_break_even(closest.costs)}"
            )
        else:
            reason = f"No cut is small enough: the smallest takes {self._format_size_and_budget(closest)}."
        return dataclasses.replace(
            closest, rejection_reason=reason + self._format_budget_hint(candidates, closest.costs)
        )

    def _explain_no_break_even(self, cut_costs: Costs) -> str:
        if self._has_sufficient_saving(cut_costs):
            return cut_costs.against_whole()
        return (
            f"It offloads too little: in int8 the device would hold {format_bytes(cut_costs.device_bytes)}, "
            f"and the unsplit network is {format_bytes(cut_costs.whole_bytes)}."
        )

    def _format_budget_hint(self, candidates: list[CutCandidate], rejected_costs: Costs) -> str:
        """Return a sentence with the smallest budget at which a cut reaches break-even, if there is one."""
        if rejected_costs.saved_bytes <= 0:
            return ""
        shortlist = sorted(
            (candidate for candidate in candidates if self._is_break_even(candidate.costs)),
            key=_get_device_bytes,
        )
        for candidate in shortlist[:_MAX_CANDIDATES_FOR_HINT]:
            cut_costs = self.measure_cut(candidate.cut).costs
            if self._is_break_even(cut_costs):
                break
        else:
            return ""
        megabytes = math.ceil(cut_costs.device_bytes / 1e4) / 100  # rounded up to two decimals
        return (
            f" With a device size of {megabytes:g} MB, an image would take "
            f"{format_count(cut_costs.rounds, 'round trip')} and {format_bytes(cut_costs.traffic)}, for a "
            f"break-even count of {format_count(cut_costs.pictures_that_pay, 'image')}."
        )

    def _format_size_and_budget(self, candidate: CutCandidate) -> str:
        assert self._budget is not None
        size = format_bytes(candidate.costs.device_bytes)
        return f"{size} in int8, and the device size is {format_bytes(self._budget)}"


def estimate_trained_costs(model_costs: Costs, model: SplitModel) -> Costs:
    """Add the bytes of an OOD score and of int8 calibration, which a model gains from its training data."""
    location = feature_extraction.find_deepest_features(model)
    layer = getattr(model, location.part)
    for name in location.path:
        layer = layer.get_layer(name)
    tensor = keras.tree.flatten(layer.input if location.side == "input" else layer.output)[0]
    feature_count = feature_extraction.to_feature_vectors(
        keras.ops.zeros((1, *tensor.shape[1:])), location
    ).shape[1]
    centroid_count = min(model.num_classes, mahalanobis.MAX_CENTROIDS)
    score_bytes = costs.estimate_ood_score_bytes(
        feature_count, mahalanobis.choose_component_count(model, feature_count), centroid_count
    )
    score_bytes += costs.estimate_detector_bytes(feature_count, quality.can_read_image(model, location))
    submodels = [
        submodel for submodel in (model.extractor, model.processor, model.head) if submodel is not None
    ]
    return model_costs.with_more_bytes(
        device=score_bytes + costs.estimate_calibration_bytes(model.device_parts()),
        whole=score_bytes + costs.estimate_calibration_bytes(submodels),
    )


def _get_device_bytes(candidate: CutCandidate) -> int:
    return candidate.costs.device_bytes
