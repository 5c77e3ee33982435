"""Initialize a run's model with the weights of a trained model."""

from collections.abc import Iterator

import keras

from renn_tf import familiarity
from renn_tf.data import Data
from renn_tf.experiments.plan import Run
from renn_tf.models import SplitModel
from renn_tf.zoo.architectures import resnet

# The layers of these submodels have generated names, so their weights are copied by position.
_AUXILIARY_SUBMODELS = ("generator", "vae_encoder", "critic")


def build_from_pretrained(run: Run, data: Data, pretrained: SplitModel) -> SplitModel:
    """Build the run's model, and copy the weights of each layer that `pretrained` also has.

    The additional blocks of a deeper ResNet start with a zero residual, so its initial accuracy is close to
    that of `pretrained`. It is not equal, because each additional norm ReLU shrinks small-norm elements
    again.
    """
    model = run.build(data)
    _copy_weights_by_name(pretrained, model)
    pretrained_names = {layer.name for layer in _iter_network_layers(pretrained)}
    for layer in _iter_network_layers(model):
        if layer.name not in pretrained_names and resnet.is_last_branch_norm(layer.name):
            layer.gamma.assign(keras.ops.zeros_like(layer.gamma))
    for name in _AUXILIARY_SUBMODELS:
        source, target = getattr(pretrained, name, None), getattr(model, name, None)
        if (
            source is not None
            and target is not None
            and _get_weight_shapes(source) == _get_weight_shapes(target)
        ):
            target.set_weights(source.get_weights())
    return model


def convert_baseline(run: Run, data: Data, baseline: SplitModel) -> SplitModel:
    """Return the run's model with all the weights of its `plain` baseline, ready to be saved."""
    model = run.build(data)
    unmatched_names = _copy_weights_by_name(baseline, model)
    if unmatched_names:
        raise ValueError(
            f"{run.name} needs training: its baseline has no weights for {', '.join(unmatched_names)}."
        )
    model.class_names = baseline.class_names
    model.update_provenance(data=baseline.provenance.data)
    model.familiarity = familiarity.fit(model, data)
    return model


def _copy_weights_by_name(pretrained: SplitModel, model: SplitModel) -> list[str]:
    """Copy the weights of layers with equal names and shapes. Return the other layers' names."""
    sources = {layer.name: layer for layer in _iter_network_layers(pretrained)}
    unmatched_names = []
    for layer in _iter_network_layers(model):
        source = sources.get(layer.name)
        if source is not None and _get_weight_shapes(source) == _get_weight_shapes(layer):
            layer.set_weights(source.get_weights())
        else:
            unmatched_names.append(layer.name)
    return unmatched_names


def _iter_network_layers(model: SplitModel) -> Iterator[keras.Layer]:
    """Yield the layers with weights between the input image and the scores."""
    for submodel in (model.extractor, model.processor, model.head):
        if submodel is not None:
            yield from _iter_weighted_layers(submodel)


def _iter_weighted_layers(submodel: keras.Model) -> Iterator[keras.Layer]:
    for layer in submodel.layers:
        if isinstance(layer, keras.Model):
            yield from _iter_weighted_layers(layer)
        elif layer.weights:
            yield layer


def _get_weight_shapes(layer: keras.Layer) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in layer.weights]
