"""Preconditions of an export: the model is trained, has a privacy bound, and suits the requested clients."""

from collections.abc import Sequence

from renn_tf.data.class_mapping import get_data_provenance
from renn_tf.errors import RennError
from renn_tf.export.report import Accuracy
from renn_tf.facts import MAX_PROTECTIVE_BITS, protects
from renn_tf.models import SplitModel

# With fewer test images, or fewer outside the majority class, a valid model can score badly by chance.
_MIN_TEST_IMAGES = 30
_MIN_MINORITY_IMAGES = 10
_COLLAPSE_THRESHOLD = 0.1  # an accuracy drop too large to come from a few near-ties

_SAFER_METHODS = f"""\
Train or convert the model with one of these methods instead (`renn plan SOURCE` compares their costs):
  on_device   The full network runs on the phone, and nothing is sent.
  masked      Two servers with different operators each receive only uniformly random values.
  bounded     One server learns at most `bits` bits of each image, up to {MAX_PROTECTIVE_BITS}.
If the server may see your users' images, pass `trust_server=True`."""


def check_exportable(model: SplitModel, trust_server: bool) -> None:
    """Raise `RennError` unless `model` is trained, and has a privacy bound or `trust_server` is set."""
    check_trained(model)
    if not protects(model.guarantee()) and not trust_server:
        raise RennError(f"{_describe_unbounded_leakage(model)} Nothing was written.\n{_SAFER_METHODS}")


def check_trained(model: SplitModel) -> None:
    """Raise `RennError` if `model` has new layers that have never been trained."""
    if model.needs_training:
        raise RennError(
            f"This {model.method} model has had no training since it was built or converted, so its "
            "predictions would be wrong, however confident. Train it with `renn train` or `fit`. The "
            "methods on_device and masked need no training for a trained network."
        )


def check_accuracy(model: SplitModel, accuracy: Accuracy, quantize: str | None) -> None:
    """Raise `RennError` if a converted network, or only the exported files, fall to the majority baseline."""
    if model.multi_label:
        return
    minority_count = round(accuracy.images * (1 - accuracy.majority))
    if accuracy.images < _MIN_TEST_IMAGES or minority_count < _MIN_MINORITY_IMAGES:
        return
    # The margin of half an image absorbs the rounding error of the float sums.
    baseline = accuracy.majority + 0.5 / accuracy.images
    worst_accuracy = min(accuracy.keras, accuracy.bundle)
    if worst_accuracy > baseline:
        return

    summary = (
        f"{worst_accuracy:.1%} of {accuracy.images:,} test images right, and the majority baseline is "
        f"{accuracy.majority:.1%}. Nothing was written."
    )
    only_files_fail = accuracy.keras > baseline and accuracy.keras - accuracy.bundle > _COLLAPSE_THRESHOLD
    if quantize is not None and only_files_fail:
        raise RennError(
            f"The {quantize} files get {summary} In Keras the model gets {accuracy.keras:.1%}. Export with "
            'another mode, such as `quantize="float32"`, or use quantization-aware fine-tuning.'
        )
    if only_files_fail:
        raise RennError(
            f"The exported files get {summary} In Keras the model gets {accuracy.keras:.1%}, so this "
            "method's rounding destroys its accuracy. Choose other cuts, or another method."
        )
    is_converted = model.provenance.is_converted
    if is_converted and not get_data_provenance(model):  # training here fixes the pixel range and class order
        raise RennError(
            f"The model gets {summary} Convert the network again with the pixel range that it was trained "
            "on, and with its class names in the order of its scores (`preprocess` and `class_names` of "
            "`convert`)."
        )


def _describe_unbounded_leakage(model: SplitModel) -> str:
    guarantee = model.guarantee()
    if guarantee is None:
        return (
            f"This {model.method} model has no proven bound on what its server learns. Assume that the "
            "server can reconstruct each image from the request, recognize it, and infer the prediction."
        )
    return (
        f"This {model.method} model's bound is {guarantee['bits']:,.4g} bits per request, and a bound above "
        f"{MAX_PROTECTIVE_BITS} protects nothing. Assume that the server can distinguish each image from "
        "every other, reconstruct it, and infer the prediction."
    )


def check_app_compatibility(image_shape: Sequence[int], counterparts: str | None) -> None:
    """Raise `RennError` unless the single-image Android and web clients can run the model as it was built."""
    channels = image_shape[2]
    if channels not in (1, 3):
        raise RennError(
            "The Android module and the web client require images of 1 or 3 channels. Omit `android` and "
            f"`web`. Received: channels={channels}"
        )
    if counterparts == "images":
        raise RennError(
            'This model was built with counterparts="images": it hides each image among the others in a '
            "packed request. The Android module and the web client send single-image requests, which leak "
            "more. Omit `android` and `web` and send packed requests with the Python client, or build the "
            'model with counterparts="generated".'
        )
