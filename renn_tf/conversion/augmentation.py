"""Replace Keras's augmentation layers with their inference behavior, which is usually the identity.

An unchanged clone would augment in a direct call, and would leave random ops in an exported file.
"""

import keras
import numpy as np

from renn_tf._utils.internals import is_preprocessing_layer, list_sublayers

# These layers, and all `Random*` layers, are active only in training. Others, such as `AutoContrast`, are
# always active.
_TRAINING_ONLY = ("AugMix", "CutMix", "Equalization", "MixUp", "Mosaic", "RandAugment", "Solarization")


def is_augmentation(layer: keras.Operation) -> bool:
    """Whether `layer` is a built-in augmentation layer. Subclasses are excluded: they can override `call`."""
    layer_class = type(layer)
    if not is_preprocessing_layer(layer):
        return False
    return layer_class.__name__.startswith("Random") or layer_class.__name__ in _TRAINING_ONLY


def has_random_crop(model: keras.Layer) -> bool:
    """Whether `model` contains a `RandomCrop` at any depth."""
    return any(type(layer) is keras.layers.RandomCrop for layer in list_sublayers(model))


class AugmentationReplacer:
    """A callable that maps an augmentation layer to its replacement, and any other layer to None.

    Keras documents that at inference `RandomCrop` resizes the largest centered window, but Keras 3.16 returns
    its input unchanged. The replacement matches the installed Keras, unless `crop_as_documented` is set.

    Attributes:
        changes: One description per replaced layer.
    """

    def __init__(self, crop_as_documented: bool = False) -> None:
        self.changes: list[str] = []
        self._crop_as_documented = crop_as_documented
        self._replacements: dict[int, keras.Layer] = {}

    def __call__(self, layer: keras.Operation) -> keras.Layer | None:
        if not is_augmentation(layer):
            return None
        if id(layer) not in self._replacements:
            self._replacements[id(layer)] = self._create_replacement(layer)
        return self._replacements[id(layer)]

    def replace_recursively(self, layer: keras.Layer) -> keras.Layer:
        """Replace the augmentation in a layer, `Pipeline` or `Sequential`. Return `layer` if it has none."""
        replacement = self(layer)
        if replacement is not None:
            return replacement
        is_sequential = type(layer) in (keras.Sequential, keras.layers.Pipeline)
        if not is_sequential or not any(map(is_augmentation, list_sublayers(layer))):
            return layer
        return type(layer)([self.replace_recursively(sublayer) for sublayer in layer.layers], name=layer.name)

    def _create_replacement(self, layer: keras.Layer) -> keras.Layer:
        if isinstance(layer, keras.layers.RandomCrop) and (
            self._crop_as_documented or _is_cropped_at_inference()
        ):
            self.changes.append(f"{layer.name}: became a center crop, resized to the layer's output size")
            return keras.layers.Resizing(
                layer.height,
                layer.width,
                crop_to_aspect_ratio=True,
                name=layer.name,
                dtype=layer.dtype_policy.name,
            )
        self.changes.append(f"{layer.name}: became the identity, as in predict, and no longer augments")
        return keras.layers.Identity(name=layer.name, dtype=layer.dtype_policy.name)


def _is_cropped_at_inference() -> bool:
    """Whether the installed Keras's `RandomCrop` changes the image size when `training=False`."""
    image = np.zeros((1, 2, 2, 1), "float32")
    cropped = keras.layers.RandomCrop(1, 1, seed=0)(image, training=False)
    return tuple(cropped.shape) != image.shape
