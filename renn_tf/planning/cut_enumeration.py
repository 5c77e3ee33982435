"""Enumerate the valid cuts of a graph, and rank them by weights and MACs."""

import math
from collections.abc import Callable, Collection, Iterable

import keras

from renn_tf import costs
from renn_tf.conversion.graph import Graph, Node
from renn_tf.conversion.partition import Cut, find_encoder_ends, make_cut

MAX_DEVICE_MAC_FRACTION = 0.8


class CutEnumerator:
    """Enumerates the cuts of `graph` whose processor contains none of the `unsupported_nodes`.

    Args:
        get_offloaded_nodes: Returns the nodes of a cut whose weights and MACs leave the device. By default,
            all nodes of the processor.

    Attributes:
        weight_counts: The number of weights of each node.
        mac_counts: The MACs per image of each node.
    """

    def __init__(
        self,
        graph: Graph,
        unsupported_nodes: Collection[Node] = (),
        get_offloaded_nodes: Callable[[Cut], Iterable[Node]] = lambda cut: cut.processor,
    ) -> None:
        self.graph = graph
        self.weight_counts = {node: costs.count_weights(node.layer) for node in graph.nodes}
        self.mac_counts = {
            node: costs.count_operation_macs(node.layer, node.inputs, node.output) for node in graph.nodes
        }
        self._unsupported_nodes = unsupported_nodes
        self._get_offloaded_nodes = get_offloaded_nodes
        self._cut_nodes = graph.find_cut_nodes()
        self._indices = {node: index for index, node in enumerate(graph.nodes)}
        indices_with_macs = [index for node, index in self._indices.items() if self.mac_counts[node]]
        self._first_layer_index = min(indices_with_macs, default=0)
        self._output_layer_index = max(indices_with_macs, default=0)

    def compute_device_fractions(self, cut: Cut) -> tuple[float, float]:
        """Return the fractions of the source's weights and of its MACs that remain on the device."""
        offloaded = list(self._get_offloaded_nodes(cut))
        return _compute_remaining_fraction(self.weight_counts, offloaded), _compute_remaining_fraction(
            self.mac_counts, offloaded
        )

    def find_unsupported_nodes(self, encoder_end: Node) -> list[Node]:
        """Return the unsupported nodes after `encoder_end`, up to and including the output layer."""
        downstream = self.graph.nodes[self._indices[encoder_end] + 1 : self._output_layer_index + 1]
        return [node for node in downstream if node in self._unsupported_nodes]

    def is_output_layer_offloaded(self, cut: Cut) -> bool:
        """Whether the processor includes the output layer."""
        return self._indices[cut.processor[-1]] >= self._output_layer_index

    def find_cut_after(self, encoder_end: Node) -> Cut | None:
        """Return the cut with the longest processor after `encoder_end`, or None if it would have no MACs.

        The output layer stays on the device if the processor has MACs without it.
        """
        return self._find_longest_cut(encoder_end, self._output_layer_index - 1) or self._find_longest_cut(
            encoder_end, self._output_layer_index
        )

    def list_cuts(self, processor_end: Node | None = None) -> list[Cut]:
        """Return the candidate cuts, from the longest encoder to the shortest.

        Each possible end of the encoder yields two candidates: the longest processor without the output
        layer, and the longest with it. With `processor_end`, it yields only the processor that ends there.
        """
        cuts = []
        for encoder_end in reversed(find_encoder_ends(self.graph)):
            if self._indices[encoder_end] < self._first_layer_index:  # that would send the image itself
                continue
            if processor_end is not None:
                cuts.append(self._find_cut_between(encoder_end, processor_end))
                continue
            shorter = self._find_longest_cut(encoder_end, self._output_layer_index - 1)
            longer = self._find_longest_cut(encoder_end, self._output_layer_index)
            cuts.append(shorter)
            if longer is not None and self.is_output_layer_offloaded(longer):
                cuts.append(longer)
        return [cut for cut in cuts if cut is not None]

    def rank_by_preference(self, cut: Cut) -> tuple[bool, bool, int]:
        """Return a sort key for cuts that are small enough for the device.

        The best cut is within `MAX_DEVICE_MAC_FRACTION`, then keeps the output layer on the device, and then
        sends the smallest feature.
        """
        _, mac_fraction = self.compute_device_fractions(cut)
        return (
            mac_fraction > MAX_DEVICE_MAC_FRACTION,
            self.is_output_layer_offloaded(cut),
            math.prod(cut.sent.shape[1:]),
        )

    def rank_by_device_weights(self, cut: Cut) -> tuple[bool, float, int]:
        """Return a sort key that prefers an on-device output layer, then fewer weights on the device."""
        weight_fraction, _ = self.compute_device_fractions(cut)
        return self.is_output_layer_offloaded(cut), round(weight_fraction, 2), math.prod(cut.sent.shape[1:])

    def find_best_cut(self, max_weight_fraction: float) -> Cut | None:
        """Return the preferred cut within `max_weight_fraction` and `MAX_DEVICE_MAC_FRACTION`.

        If there is none, return the first by `rank_by_device_weights`. Break-even is not considered.
        """
        cuts = self.list_cuts()
        feasible_cuts = []
        for cut in cuts:
            weight_fraction, mac_fraction = self.compute_device_fractions(cut)
            if weight_fraction <= max_weight_fraction and mac_fraction <= MAX_DEVICE_MAC_FRACTION:
                feasible_cuts.append(cut)
        if feasible_cuts:
            return min(feasible_cuts, key=self.rank_by_preference)
        return min(cuts, key=self.rank_by_device_weights, default=None)

    def _find_longest_cut(self, encoder_end: Node, max_index: int) -> Cut | None:
        """Return the cut with the longest processor that ends by `max_index`, if it has any MACs."""
        for unsupported_node in self.find_unsupported_nodes(encoder_end):
            max_index = min(max_index, self._indices[unsupported_node] - 1)
        processor_ends = [
            node
            for node in self._cut_nodes
            if self._indices[encoder_end] < self._indices[node] <= max_index
            and not isinstance(node.layer, keras.layers.Dropout)
        ]
        if not processor_ends:
            return None
        return self._require_server_macs(make_cut(self.graph, encoder_end, processor_ends[-1]))

    def _find_cut_between(self, encoder_end: Node, processor_end: Node) -> Cut | None:
        cut = make_cut(self.graph, encoder_end, processor_end)
        if not cut.processor or any(node in self._unsupported_nodes for node in cut.processor):
            return None
        return self._require_server_macs(cut)

    def _require_server_macs(self, cut: Cut) -> Cut | None:
        """Return `cut`, or None if it offloads no MACs."""
        return cut if any(self.mac_counts[node] for node in self._get_offloaded_nodes(cut)) else None


def _compute_remaining_fraction(counts: dict[Node, int], offloaded: list[Node]) -> float:
    return 1 - sum(counts[node] for node in offloaded) / max(sum(counts.values()), 1)
