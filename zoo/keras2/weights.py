"""Load the weights of a Keras 2 file into the rebuilt model."""

import h5py
import keras
import numpy as np

from renn_tf.errors import RennError
from renn_tf.zoo.keras2.configs import sanitize_name


def load_weights(file: h5py.File, model: keras.Model) -> None:
    """Assign every weight of a model from `build_model`. A mismatch raises `RennError`."""
    root = _get_member(file, "model_weights")
    saved_names = {sanitize_name(name): name for name in _read_names(root, "layer_names")}
    for layer in model.layers:
        if layer.weights:
            trainable, frozen = _get_weights_in_saved_order(layer)
            _assign_weights(layer, trainable + frozen, _get_member(root, saved_names[layer.name]))
    _finalize_state(model)


def _get_weights_in_saved_order(layer: keras.Layer) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """Return the weights that Keras 2 counted as trainable, and the others. It saved them in that order."""
    if not isinstance(layer, keras.Model):
        return layer.trainable_weights, layer.non_trainable_weights
    layer_by_name = {sublayer.name: sublayer for sublayer in layer.layers}
    trainable: list[keras.Variable] = []
    frozen: list[keras.Variable] = []
    for name in layer.saved_order:
        if name in layer_by_name:
            inner_trainable, inner_frozen = _get_weights_in_saved_order(layer_by_name[name])
            trainable += inner_trainable
            frozen += inner_frozen
    if layer.was_frozen:
        return [], trainable + frozen
    return trainable, frozen


def _assign_weights(layer: keras.Layer, weights: list[keras.Variable], group: h5py.Group) -> None:
    # Some releases saved the state of an augmentation layer's random generator as a weight.
    names = [name for name in _read_names(group, "weight_names") if "StateVar" not in name]
    if len(names) != len(weights):
        raise RennError(f"Its layer {layer.name!r} has {len(weights)} weights, and {len(names)} are saved.")
    for weight, name in zip(weights, names, strict=True):
        dataset = _get_member(group, name)
        base_name = name.rpartition("/")[2]
        if dataset.shape != tuple(weight.shape) or weight.name not in base_name:
            raise RennError(f"Its saved weight {name!r} does not match {weight.path!r}.")
        weight.assign(np.asarray(dataset))


def _finalize_state(model: keras.Model) -> None:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            _finalize_state(layer)
        elif isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # it caches a copy of its weights


def _read_names(group: h5py.Group, attribute: str) -> list[str]:
    """Return a list of names. Keras 2 split a long list into attributes that are numbered from 0."""
    names = list(group.attrs.get(attribute, []))
    chunk_index = 0
    while f"{attribute}{chunk_index}" in group.attrs:
        names.extend(group.attrs[f"{attribute}{chunk_index}"])
        chunk_index += 1
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def _get_member(group: h5py.Group, path: str) -> h5py.Group | h5py.Dataset:
    """Return a group or dataset of this file. Links into other files, which HDF5 allows, are rejected."""
    member = group
    for component in path.split("/"):
        if not isinstance(member.get(component, getlink=True), h5py.HardLink):
            raise RennError(f"It lacks {path!r}, or stores it as a link.")
        member = member[component]
    if isinstance(member, h5py.Dataset) and (member.external or member.is_virtual):
        raise RennError(f"Its weight {path!r} is stored in another file.")
    return member
