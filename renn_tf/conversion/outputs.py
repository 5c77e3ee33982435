"""Infer whether a model outputs probabilities, logits or regression values."""

import json
import re
from dataclasses import dataclass

import keras
import numpy as np

from renn_tf._utils.internals import is_op
from renn_tf._utils.types import Tensor
from renn_tf.conversion import rules
from renn_tf.conversion.graph import Node
from renn_tf.errors import RennError, make_unknown_name_error

OUTPUT_KINDS = ("probabilities", "logits", "values")
_CLASSIFICATION_LOSSES = ("crossentropy", "bce", "hinge", "kl_divergence", "kldivergence")
_REGRESSION_LOSS = re.compile(r'"m(se|ae|sle|ape)"|mean_?(squared|absolute)|huber|log_?cosh')
_SUM_TOLERANCE = 0.02  # the rounding error of a sum of probabilities in 16-bit arithmetic


@dataclass(frozen=True)
class OutputSpec:
    """The meaning of a model's scores. With `binary`, one score covers two classes and is expanded to two."""

    kind: str = "probabilities"
    multi_label: bool = False
    binary: bool = False
    changes: tuple[str, ...] = ()

    def expand_binary_score(self, score: Tensor) -> Tensor:
        """Return `[1 - p, p]` for a probability p, and `[0, z]` for a logit z."""
        if self.kind == "probabilities":
            first_class = keras.layers.Rescaling(-1.0, offset=1.0, dtype="float32", name="first_class")
        else:
            first_class = keras.layers.Rescaling(0.0, offset=0.0, dtype="float32", name="first_class")
        return keras.layers.Concatenate(dtype="float32", name="both_classes")([first_class(score), score])


def infer_output_spec(
    nodes: list[Node],
    scores: np.ndarray,
    loss: str,
    class_name_count: int,
    kind: str | None,
    multi_label: bool | None,
) -> OutputSpec:
    """Validate the caller's `kind` and `multi_label`, and infer each one that is None.

    Args:
        nodes: The model's nodes, whose last activation is the strongest evidence.
        scores: The model's outputs for some images.
        loss: The result of `serialize_loss`.
        class_name_count: The number of class names that the caller provided, or 0.
    """
    if kind not in (None, *OUTPUT_KINDS):
        raise make_unknown_name_error("output_kind", kind, OUTPUT_KINDS)
    last_node = _find_last_computing_node(nodes)
    has_single_score = scores.shape[1] == 1
    changes = []

    if kind == "probabilities" and not _is_in_unit_interval(scores):
        raise RennError(
            f'`output_kind="probabilities"` requires scores in [0, 1], but the model gives scores from '
            f"{scores.min():.3g} to {scores.max():.3g}. Use 'logits' or 'values'."
        )
    if _is_softmax(last_node) and (multi_label or kind in ("logits", "values")):
        argument = "`multi_label=True`" if multi_label else f'`output_kind="{kind}"`'
        raise RennError(
            "The model ends in a softmax, which outputs the probabilities of mutually exclusive classes. "
            f"Omit {argument}."
        )
    if kind is None:
        kind = _infer_kind(
            last_node, scores, loss, has_classes=class_name_count > 0 or multi_label is not None
        )
    if kind is None:
        # Without a loss the JSON is `null`, which has no quotes. `_infer_kind` handled classification losses.
        is_compiled = '"' in loss
        is_scalar = has_single_score and class_name_count != 2 and not multi_label
        kind = "values" if is_compiled or is_scalar else "logits"
        changes.append(
            f"{last_node.name}: its scores are assumed to be {kind}. If they are not, set output_kind"
        )

    if kind == "values":
        if multi_label:
            raise RennError(
                'A regression has no labels, so `output_kind="values"` excludes `multi_label=True`.'
            )
        return OutputSpec(kind, changes=tuple(changes))
    if multi_label is None and has_single_score:
        multi_label = class_name_count == 1
    elif multi_label is None:
        has_binary_loss = "binary" in loss or "bce" in loss
        multi_label = _is_sigmoid(last_node) or (kind == "logits" and has_binary_loss)
    binary = has_single_score and not multi_label
    if binary:
        changes.append(
            f"{last_node.name}: its one score became two. The original score is the second class's"
        )
    return OutputSpec(kind, multi_label=bool(multi_label), binary=binary, changes=tuple(changes))


def _infer_kind(last_node: Node, scores: np.ndarray, loss: str, has_classes: bool) -> str | None:
    """Infer the output kind from the last activation, `scores` and `loss`. Return None if it is ambiguous."""
    # A sigmoid with a regression loss and no class information may be a regression onto [0, 1].
    may_be_regression = _REGRESSION_LOSS.search(loss) is not None and not has_classes
    if _is_sigmoid(last_node) and not may_be_regression:
        return "probabilities"
    sums_to_one = scores.min() >= 0 and np.abs(scores.sum(axis=1) - 1).max() < _SUM_TOLERANCE
    if _is_softmax(last_node) or (sums_to_one and scores.shape[1] > 1):
        return "probabilities"
    if '"from_logits": true' in loss or "hinge" in loss:
        return "logits"
    if any(loss_name in loss for loss_name in _CLASSIFICATION_LOSSES):
        return "probabilities" if _is_in_unit_interval(scores) else "logits"
    return None


def _is_in_unit_interval(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _is_softmax(node: Node) -> bool:
    if isinstance(node.layer, keras.layers.Softmax) or is_op(node.layer, "Softmax"):
        return True
    return rules.get_activation_name(node.layer) == "softmax"


def _is_sigmoid(node: Node) -> bool:
    return "sigmoid" in rules.get_activation_name(node.layer) or is_op(node.layer, "Sigmoid")


def _find_last_computing_node(nodes: list[Node]) -> Node:
    """Return the last node that is not a cast, a reshape or an identity at inference."""
    layers = keras.layers
    for node in reversed(nodes):
        layer = node.layer
        is_cast = isinstance(layer, layers.Activation) and layer.activation is keras.activations.linear
        is_passthrough = isinstance(layer, layers.Identity | layers.Flatten | layers.Reshape | layers.Dropout)
        if not is_cast and not is_passthrough:
            return node
    return nodes[0]


def serialize_loss(model: keras.Model) -> str:
    """Return the loss that `model` was compiled or saved with, as lowercase JSON."""
    config = keras.saving.serialize_keras_object(getattr(model, "loss", None))
    return getattr(model, "saved_loss", json.dumps(config, default=str)).lower()
