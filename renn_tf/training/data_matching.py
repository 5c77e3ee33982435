"""Match a dataset to a model: the classes, their order, the image fit and the splits."""

import logging
from contextlib import suppress

from renn_tf.data import Data
from renn_tf.data.class_mapping import Classifier, get_data_provenance, match_model
from renn_tf.data.split_restoration import apply_split_hashes
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, ImageFit
from renn_tf.models import SplitModel

log = logging.getLogger(__name__)


def apply_image_fit(data: Data, fit: ImageFit) -> Data:
    """Return `data` with a model's image fit, such as a pretrained network's center crop.

    The data keeps its own fit if `fit` is the default, or if its arrays were resized on loading.
    """
    if fit != STRETCH:
        with suppress(RennError):
            return data.with_fit(fit)
    return data


def match_data_to_model(data: Data, model: SplitModel) -> Data:
    """Return `data` with its classes in the order of the model's outputs, if that order is fixed."""
    if model.output_kind == "values":
        raise RennError(
            f"The model is a regression, and {data.name} has classes. Train it with your own `fit`, or "
            "convert it with output_kind='logits' if it returns logits."
        )
    if _has_fixed_class_order(model, data):
        data = match_model(data, model, uses_test_split=False)
    data = apply_split_hashes(data, get_data_provenance(model))
    if _describe_task(model) != _describe_task(data):
        message = f"The model is for {_describe_task(model)}, and {data.name} has {_describe_task(data)}."
        if model.num_classes != data.num_classes:
            message += (
                " It needs a new output layer: use zoo.load with class_names for one of the zoo's models, "
                "and otherwise train the network that it was made from."
            )
        raise RennError(message)
    if has_class_names(model) and model.class_names != data.class_names:
        log.warning("The model names none of these classes, so its outputs are retrained for them.")
    return data


def has_class_names(model: SplitModel) -> bool:
    """Return False if the model has only its default class names, which are indices."""
    return model.class_names != _get_default_class_names(model)


def _has_fixed_class_order(model: SplitModel, data: Data) -> bool:
    """Return True if the model names some of these classes, or has no class names and has been trained."""
    if model.multi_label != data.multi_label or model.num_classes < data.num_classes:
        return False
    if has_class_names(model):
        return not {*model.class_names, *_get_default_class_names(model)}.isdisjoint(data.class_names)
    if model.num_classes != data.num_classes or model.provenance.architecture is not None:
        return False
    return _is_output_layer_trained(model)


def _is_output_layer_trained(model: SplitModel) -> bool:
    """Return True if the last bias is nonzero, since Keras initializes biases to zero."""
    submodels = [
        submodel for submodel in (model.extractor, model.processor, model.head) if submodel is not None
    ]
    biases = [weight for submodel in submodels for weight in submodel.weights if weight.name == "bias"]
    return not biases or bool(biases[-1].numpy().any())


def _get_default_class_names(model: SplitModel) -> list[str]:
    return [str(index) for index in range(model.num_classes)]


def _describe_task(classifier: Classifier) -> str:
    noun = "labels" if classifier.multi_label else "classes"
    return f"images of {tuple(classifier.image_shape)} and {classifier.num_classes} {noun}"
