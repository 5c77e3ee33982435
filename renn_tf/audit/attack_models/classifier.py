"""Classifiers that predict the task label and the private label jointly."""

from collections.abc import Callable, Sequence

import numpy as np
from keras import ops
from scipy import special

from renn_tf._utils.types import Tensor
from renn_tf.audit.attack_models import architectures
from renn_tf.audit.attack_models.downsampling import fit_downsampler
from renn_tf.audit.attack_models.linear import fit_ridge
from renn_tf.audit.attack_models.training import AttackNetwork, train_network
from renn_tf.audit.batching import ArrayFunction, identity, map_chunks, predict_in_batches
from renn_tf.audit.measures import compute_balanced_accuracies, compute_sample_accuracy
from renn_tf.audit.simulation.context import AttackContext, Labels

type Classifier = Callable[[np.ndarray], Labels]


def fit_classifier(
    context: AttackContext,
    training: np.ndarray,
    validation: np.ndarray,
    purpose: str,
    transform: ArrayFunction = identity,
    use_paper_network: bool = False,
    labels: Labels | None = None,
) -> Classifier:
    """Train a network that predicts probabilities for each label type.

    Args:
        training: One input for each of the first training requests of `context`.
        validation: One input for each validation request.
        purpose: Seeds the network's random generator; see `AttackContext.rng`.
        transform: Maps a batch of inputs to the network's input.
        use_paper_network: Whether to use the RENN paper's ResNet instead of a compact network.
        labels: The training labels. Defaults to those of the training requests.
    """
    budget = context.effort
    targets = context.targets(labels)
    columns = context.label_columns()
    is_multi_label = {label_type: values.ndim == 2 for label_type, values in context.train.labels.items()}
    is_mlp = transform(training[:2]).ndim != 4 and not use_paper_network
    preprocess = _fit_preprocessor(training, transform, None if use_paper_network else budget.pca_size)
    training = preprocess(training)
    validation = preprocess(validation)

    inputs, x = architectures.build_standardized_input(training[:256])
    if use_paper_network:
        outputs = architectures.build_paper_resnet(x, targets.shape[1], context.target.image_shape)
    else:
        outputs = architectures.build_compact_classifier(x, targets.shape[1], budget.width)
    network = AttackNetwork(inputs, outputs)

    def compute_loss(true_labels: Tensor, logits: Tensor) -> Tensor:
        losses = []
        for label_type, span in columns.items():
            if is_multi_label[label_type]:
                attribute_losses = ops.binary_crossentropy(
                    true_labels[:, span], logits[:, span], from_logits=True
                )
                losses.append(ops.mean(attribute_losses, axis=1))
            else:
                losses.append(
                    ops.categorical_crossentropy(true_labels[:, span], logits[:, span], from_logits=True)
                )
        return sum(losses)

    def classify(network_inputs: np.ndarray) -> Labels:
        logits = context.split_labels(predict_in_batches(network, network_inputs))
        return {
            label_type: special.expit(values)
            if is_multi_label[label_type]
            else special.softmax(values, axis=1)
            for label_type, values in logits.items()
        }

    def compute_validation_error() -> float:
        scores = classify(validation)
        if not all(np.isfinite(values).all() for values in scores.values()):
            return np.nan
        return -sum(
            _compute_validation_accuracy(context, label_type, scores[label_type]).mean()
            for label_type in scores
        )

    train_network(
        network,
        compute_loss,
        get_batch=lambda rows: (training[rows].astype(np.float32, copy=False), targets[rows]),
        validate=compute_validation_error,
        row_count=len(training),
        steps=3 * budget.classifier_steps // 2 if is_mlp else budget.classifier_steps,
        rng=context.rng(purpose),
        batch_size=256 if is_mlp else 64,
        learning_rate=2e-3 if use_paper_network else 6e-3,
    )
    return lambda values: classify(preprocess(values))


def fit_linear_classifier(
    context: AttackContext, training: np.ndarray, labels: Labels | None = None
) -> Classifier:
    """Fit a ridge regression to the labels, which beats a network when classes have few images."""
    predict = fit_ridge(training, context.targets(labels)[: len(training)], context.effort.pca_size)
    return lambda values: context.split_labels(predict(values))


def select_best_classifier[Input](
    context: AttackContext, classifiers: Sequence[Callable[[Input], Labels]], validation: Input
) -> Callable[[Input], Labels]:
    """Combine the classifiers that score best on `validation`, per label type or private attribute."""
    predictions = [classify(validation) for classify in classifiers]
    best_indices: dict[str, list[int]] = {}  # the best classifier for each column of each label type
    for label_type, size in context.label_sizes.items():
        accuracies = np.full((len(classifiers), size), -1.0)
        for index, prediction in enumerate(predictions):
            if label_type in prediction:
                accuracies[index] = _compute_validation_accuracy(context, label_type, prediction[label_type])
        best_indices[label_type] = accuracies.argmax(axis=0).tolist()
    # Drop the references to the other classifiers, to free their memory.
    selected = {index: classifiers[index] for indices in best_indices.values() for index in indices}

    def classify(values: Input) -> Labels:
        outputs = {index: classifier(values) for index, classifier in selected.items()}
        return {
            label_type: np.stack(
                [outputs[index][label_type][:, column] for column, index in enumerate(indices)], axis=1
            )
            for label_type, indices in best_indices.items()
        }

    return classify


def _fit_preprocessor(training: np.ndarray, transform: ArrayFunction, pca_size: int | None) -> ArrayFunction:
    """Return the network's preprocessing: `transform`, then downsampling unless `pca_size` is None."""
    downsample: ArrayFunction = identity
    if pca_size is not None:
        sample = transform(training[:2])
        if sample.ndim != 4:  # PCA of vectors is fitted on all rows
            sample = training if transform is identity else map_chunks(transform, training)
        downsample = fit_downsampler(sample, pca_size)
    if transform is identity and downsample is identity:
        return identity
    return lambda values: map_chunks(lambda chunk: downsample(transform(chunk)), values)


def _compute_validation_accuracy(context: AttackContext, label_type: str, scores: np.ndarray) -> np.ndarray:
    """Return the accuracy on the validation requests, or each private attribute's balanced accuracy."""
    labels = context.validation.labels[label_type]
    if label_type == "private_label" and labels.ndim == 2:
        return compute_balanced_accuracies(scores > context.prior(label_type), labels > 0.5)
    return compute_sample_accuracy(scores, labels).mean()
