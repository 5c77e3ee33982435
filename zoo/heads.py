"""Remove, fit and replace the output layer (the head) of a model.

`remove_head` and `fit_output_layer` adapt a pretrained backbone to new classes. `replace_head` does the same
for a trained split model from `zoo.build`.
"""

from collections.abc import Sequence

import keras
import numpy as np
from scipy import optimize, special

from renn_tf.conversion import rules
from renn_tf.conversion.graph import Graph, Node
from renn_tf.data import Data
from renn_tf.errors import RennError
from renn_tf.familiarity.moments import compute_class_means
from renn_tf.models import SplitModel
from renn_tf.training.data_matching import has_class_names
from renn_tf.zoo.builder import build

_TRAILING_LAYERS = (
    keras.layers.Activation | keras.layers.Softmax | keras.layers.Flatten | keras.layers.Reshape
)
_POOLING_BY_RANK = {3: keras.layers.GlobalAveragePooling1D, 4: keras.layers.GlobalAveragePooling2D}
# Logistic regression allocates several arrays of shape (images, classes), and iterates over them 100 times.
_MAX_LOGITS = 2**22
_MAX_ITERATIONS = 100
_BIAS_PENALTY = 0.01
_SHRINKAGE = 0.1
_CALIBRATION_SAMPLE_SIZE = 256
_MAX_MEAN_CONFIDENCE = 0.9


def remove_head(graph: Graph) -> Node | None:
    """Make `graph` end in a feature vector. Return the removed output layer's node, or None."""
    head = _find_output_layer(graph)
    if head is not None:
        features = head.inputs[0]
        required_nodes = graph.find_dependencies(features.node) if features.node else set()
        graph.nodes = [node for node in graph.nodes if node in required_nodes]
        graph.output = features
    rank = len(graph.output.shape)
    if rank in _POOLING_BY_RANK:
        graph.append(_POOLING_BY_RANK[rank](name="new_pool"))
    return head


def _find_output_layer(graph: Graph) -> Node | None:
    """Return the last node with weights, if it outputs class scores and is not the only node."""
    node = graph.output.node
    while node and isinstance(node.layer, _TRAILING_LAYERS):
        node = node.inputs[0].node
    if node is None or node.inputs[0].node is None:
        return None
    is_linear = isinstance(node.layer, keras.layers.Dense | keras.layers.Conv2D)
    if not is_linear or any(size != 1 for size in node.output.shape[1:-1]):
        return None
    return None if rules.get_activation_name(node.layer) in rules.RECTIFIERS else node


def fit_output_layer(layer: keras.layers.Dense, features: np.ndarray, labels: np.ndarray) -> None:
    """Fit the weights of `layer` to frozen `features`. `labels` are class indices or multi-hot rows."""
    mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    inputs = features - mean
    scale = float(np.sqrt(np.mean(np.square(inputs)))) or 1.0
    inputs /= scale
    if labels.ndim == 1 and len(labels) * layer.units > _MAX_LOGITS:
        kernel, bias = _fit_linear_discriminant(inputs, labels, layer.units)
    else:
        kernel, bias = _fit_logistic_regression(inputs, labels, layer.units)
    kernel = kernel / scale
    layer.set_weights([kernel, bias - mean @ kernel])


def _fit_logistic_regression(
    inputs: np.ndarray, labels: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    multi_label = labels.ndim == 2
    targets = labels
    if not multi_label:
        targets = labels[:, None] == np.arange(class_count)  # one-hot
    feature_count = inputs.shape[1]
    design_matrix = np.pad(inputs.astype(np.float64), ((0, 0), (0, 1)), constant_values=1)
    # An L2 penalty for each row of the weights; the last row is the bias. An input's squared norm is about
    # `feature_count`, so a penalty proportional to it is equally strong for any number of features.
    penalty = np.append(np.full(feature_count, feature_count / 10), _BIAS_PENALTY)[:, None]

    def compute_loss_and_gradient(flat_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat_weights.reshape(feature_count + 1, class_count)
        logits = design_matrix @ weights
        # The logarithm of the denominator of each sigmoid, or of the softmax.
        log_normalizer = (
            np.logaddexp(0, logits) if multi_label else special.logsumexp(logits, axis=1, keepdims=True)
        )
        loss = log_normalizer.sum() - (targets * logits).sum() + (penalty * weights**2).sum() / 2
        gradient = design_matrix.T @ (np.exp(logits - log_normalizer) - targets) + penalty * weights
        return loss, gradient.ravel()

    initial_weights = np.zeros((feature_count + 1) * class_count)
    options = {"maxiter": _MAX_ITERATIONS}
    result = optimize.minimize(
        compute_loss_and_gradient, initial_weights, jac=True, method="L-BFGS-B", options=options
    )
    weights = result.x.reshape(feature_count + 1, class_count)
    return weights[:-1], weights[-1]


def _fit_linear_discriminant(
    inputs: np.ndarray, labels: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fit one Gaussian per class, with a shared covariance. No array is larger than the kernel."""
    present_classes, class_indices = np.unique(labels, return_inverse=True)
    means = compute_class_means(inputs, class_indices)
    residuals = inputs - means[class_indices]
    covariance = residuals.T @ residuals / len(inputs)
    covariance += _SHRINKAGE * np.eye(inputs.shape[1], dtype=np.float32)

    kernel = np.zeros((inputs.shape[1], class_count), np.float32)
    kernel[:, present_classes] = np.linalg.solve(covariance, means.T)
    offsets = -np.sum(means.T * kernel[:, present_classes], axis=0) / 2
    bias = np.full(class_count, offsets.min(), np.float32)  # for a class that has no training image
    bias[present_classes] = offsets

    stride = max(1, len(inputs) // _CALIBRATION_SAMPLE_SIZE)
    calibration_inputs = inputs[::stride]
    logit_scale = _compute_logit_scale(calibration_inputs @ kernel + bias)
    return logit_scale * kernel, logit_scale * bias


def _compute_logit_scale(logits: np.ndarray) -> float:
    """Return a logit scale that removes the discriminant's overconfidence, which destabilizes training."""
    factor = 1.0
    while special.softmax(factor * logits, axis=1).max(axis=1).mean() > _MAX_MEAN_CONFIDENCE:
        factor *= 0.8
    return factor


def can_replace_head(model: SplitModel) -> bool:
    """Return True if the model records the `zoo.build` arguments that created it."""
    return model.provenance.architecture is not None and model.provenance.options is not None


def needs_new_head(model: SplitModel, data: Data) -> bool:
    """Return False if the data has the model's classes, or a subset of them by name."""
    if data.multi_label != model.multi_label:
        return True
    same_count = data.num_classes == model.num_classes
    index_names = {str(index) for index in range(model.num_classes)}
    if not has_class_names(model) or set(data.class_names) <= index_names:
        return not same_count
    if set(data.class_names) <= set(model.class_names):
        return model.multi_label and not same_count
    return True


def replace_head(model: SplitModel, class_names: Sequence[str], multi_label: bool = False) -> SplitModel:
    """Return a copy for `class_names`, reinitializing each weight whose shape depends on the class count.

    Those are the output layer, in whichever submodel it is, and any per-class weights of the method.
    """
    if not can_replace_head(model):
        raise RennError(
            "Only a model from `zoo.build` can get new classes. Train the network that this model was "
            "converted from instead, which gives it a new output layer."
        )
    names = [str(name) for name in class_names]
    if isinstance(class_names, str) or len(set(names)) < len(names):
        raise RennError(
            f"`class_names` must be a list of unique names. Received: class_names={class_names!r}"
        )
    new_model = build_untrained_copy(model, len(names), multi_label)
    new_model.class_names = names

    # A model with a different class count reveals which shapes depend on it.
    probe_model = new_model
    if new_model.num_classes == model.num_classes:
        probe_count = model.num_classes - 1 if model.num_classes > 2 else model.num_classes + 1
        probe_model = build_untrained_copy(model, probe_count, multi_label)
    for old_submodel, new_submodel, probe_submodel in zip(
        _get_submodels(model), _get_submodels(new_model), _get_submodels(probe_model), strict=True
    ):
        if old_submodel is not None and new_submodel is not None and probe_submodel is not None:
            _copy_shared_weights(old_submodel, new_submodel, probe_submodel)

    new_model.set_weights(new_model.get_weights())  # refreshes the layers that cache their weights
    new_model.image_fit = model.image_fit
    new_model.needs_training = True
    return new_model


def build_untrained_copy(model: SplitModel, class_count: int, multi_label: bool = False) -> SplitModel:
    """Return a new model with the same architecture, method and options, and `class_count` outputs."""
    provenance = model.provenance.to_config()
    return build(
        provenance["architecture"],
        model.image_shape,
        class_count,
        model.method,
        width=provenance["width"],
        cut=provenance.get("cut", "paper"),
        multi_label=multi_label,
        **provenance["options"],
    )


def _get_submodels(model: SplitModel) -> list[keras.Model | None]:
    """Return the deployed submodels, and the VAE encoder that the counterpart generator was trained with."""
    return [
        model.extractor,
        model.processor,
        model.head,
        model.generator,
        getattr(model, "vae_encoder", None),
    ]


def _copy_shared_weights(
    old_submodel: keras.Model, new_submodel: keras.Model, probe_submodel: keras.Model
) -> None:
    """Copy each weight whose shape is the same in `probe_submodel`, which has another class count."""
    # A codebook is the last weight of its submodel, and a multi-label model has none, so the lists may differ
    # in length.
    for source, target, probe_weight in zip(
        old_submodel.weights, new_submodel.weights, probe_submodel.weights, strict=False
    ):
        if source.shape == probe_weight.shape:
            target.assign(source)
