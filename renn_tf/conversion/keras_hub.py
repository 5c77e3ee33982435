"""Rebuild keras-hub's ViT and DINOv2 from built-in layers, and read the resizing of its preprocessors.

keras-hub wraps all transformer blocks in one layer, which cannot be cut or partially frozen. ViT's embedding
cannot be created from its config, and DINOv2's loses its fine-tuning when saved. The rebuilt network has none
of these limitations, and loads without keras-hub. This module does not import keras-hub.
"""

import keras
import numpy as np
from keras import layers, ops

from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, ImageFit
from renn_tf.models.non_equivariant_layers import TokenOffsets


def rebuild_with_builtin_layers(model: keras.Model, shape: tuple[int, ...]) -> keras.Model:
    """Rebuild a ViT or DINOv2 backbone for images of `shape`. Return any other model unchanged.

    If `shape` differs from the backbone's input shape, the position embeddings are interpolated.
    """
    rebuilders = {"ViTBackbone": _rebuild_vit, "DINOV2Backbone": _rebuild_dinov2}
    model_class = type(model)
    if not model_class.__module__.startswith("keras_hub.") or model_class.__name__ not in rebuilders:
        return model
    image = keras.Input(shape)
    rebuilt = keras.Model(image, rebuilders[model_class.__name__](model, image), name=model.name)
    rebuilt.trainable = model.trainable
    return rebuilt


def get_image_fit(model: keras.Model) -> ImageFit:
    """Return the model's `image_fit` attribute, or else the resizing that its preprocessor applies."""
    if hasattr(model, "image_fit"):
        return model.image_fit
    return get_preprocessor_image_fit(getattr(model, "preprocessor", None))


def get_preprocessor_image_fit(preprocessor: keras.Layer | None) -> ImageFit:
    """Return the resizing that a keras-hub preprocessor or image converter applies."""
    converter = getattr(preprocessor, "image_converter", preprocessor)
    if converter is None or getattr(converter, "image_size", None) is None:
        return STRETCH
    if converter.pad_to_aspect_ratio:
        raise RennError(
            f"The preprocessor {converter.name!r} pads images, but clients only stretch or crop them. "
            "Give the model an image converter without `pad_to_aspect_ratio`."
        )
    crop = 1.0 if converter.crop_to_aspect_ratio else None
    return ImageFit(crop=crop, interpolation=converter.interpolation)


def _rebuild_vit(backbone: keras.Model, image: Tensor) -> Tensor:
    embedding = backbone.get_layer("vit_patching_and_embedding")
    encoder = backbone.get_layer("vit_encoder")
    positions = embedding.position_embedding.embeddings.numpy()
    prefix_tokens = positions[:0]  # the tokens before the patches: none, or the class token
    if embedding.use_class_token:
        prefix_tokens = embedding.class_token.numpy()[0] + positions[:1]
    rows = embedding.image_size[0] // embedding.patch_size[0]
    position_grid = positions[len(prefix_tokens) :].reshape(rows, -1, positions.shape[1])

    x = _embed_patches(image, embedding.patch_embedding, prefix_tokens, position_grid, antialias=False)
    for number, block in enumerate(encoder.encoder_layers, 1):
        name = f"block{number}"
        branch = _apply_attention(_apply_layer_norm(x, block.layer_norm_1, f"{name}_norm1"), block.mha, name)
        x = _add_residual(x, branch, block.dropout_rate, f"{name}_attended")
        branch = _apply_layer_norm(x, block.layer_norm_2, f"{name}_norm2")
        branch = _apply_dense(branch, block.mlp.dense_1, f"{name}_widen")
        branch = _apply_dense(branch, block.mlp.dense_2, f"{name}_narrow")
        x = _add_residual(x, branch, block.dropout_rate, f"{name}_out")
    return _apply_layer_norm(x, encoder.layer_norm, "norm")


def _rebuild_dinov2(backbone: keras.Model, image: Tensor) -> Tensor:
    embedding = backbone.embeddings
    positions = embedding.interpolated_position_embeddings.numpy()[0]
    prefix_tokens = embedding.cls_token.numpy()[0] + positions[:1]
    if embedding.num_register_tokens:
        prefix_tokens = np.concatenate([prefix_tokens, embedding.register_tokens.numpy()[0]])
    rows = embedding.image_shape[0] // embedding.patch_size
    position_grid = positions[1:].reshape(rows, -1, positions.shape[1])

    projection = embedding.patch_embeddings.projection
    x = _embed_patches(
        image, projection, prefix_tokens, position_grid, antialias=embedding.antialias_in_interpolation
    )
    for number, block in enumerate(backbone.encoder.layers, 1):
        name = f"block{number}"
        branch = _apply_attention(
            _apply_layer_norm(x, block.norm1, f"{name}_norm1"), block.attention.attention, name
        )
        branch = _apply_layer_scale(branch, block.layer_scale1.lambda1, f"{name}_scale1")
        x = _add_residual(x, branch, block.dropout_rate, f"{name}_attended")
        branch = _apply_layer_norm(x, block.norm2, f"{name}_norm2")
        if block.use_swiglu_ffn:
            gate, value = ops.split(_apply_dense(branch, block.mlp.weights_in, f"{name}_widen"), 2, axis=-1)
            branch = _apply_dense(ops.silu(gate) * value, block.mlp.weights_out, f"{name}_narrow")
        else:
            branch = _apply_dense(branch, block.mlp.fc1, f"{name}_widen")
            branch = _apply_dense(branch, block.mlp.fc2, f"{name}_narrow")
        branch = _apply_layer_scale(branch, block.layer_scale2.lambda1, f"{name}_scale2")
        x = _add_residual(x, branch, 0.0, f"{name}_out")
    return _apply_layer_norm(x, backbone.layernorm, "norm")


def _embed_patches(
    image: Tensor,
    projection: layers.Conv2D,
    prefix_tokens: np.ndarray,
    position_grid: np.ndarray,
    antialias: bool,
) -> Tensor:
    """Return `prefix_tokens`, followed by each patch embedding plus its entry of `position_grid`."""
    if any(
        size < patch_size for size, patch_size in zip(image.shape[1:3], projection.kernel_size, strict=True)
    ):
        raise RennError(
            f"Images cannot be smaller than one patch of {projection.kernel_size}. "
            f"Received: image_size={image.shape[1:3]}"
        )
    patches = layers.Conv2D.from_config(projection.get_config() | {"name": "patches"})
    x = patches(image)
    patches.set_weights(projection.get_weights())

    _, rows, columns, channels = x.shape
    if position_grid.shape[:2] != (rows, columns):
        resized = ops.image.resize(
            position_grid, (rows, columns), interpolation="bicubic", antialias=antialias
        )
        position_grid = ops.convert_to_numpy(resized)
    x = layers.Reshape((rows * columns, channels), name="patch_tokens")(x)
    if len(prefix_tokens):
        x = layers.ZeroPadding1D((len(prefix_tokens), 0), name="leading_tokens")(x)
    positions = TokenOffsets(name="positions")
    x = positions(x)
    positions.set_weights([np.concatenate([prefix_tokens, position_grid.reshape(-1, channels)])])
    return x


def _apply_attention(x: Tensor, attention: layers.MultiHeadAttention, name: str) -> Tensor:
    """Express self-attention with `Dense` layers, which quantization, pruning and cost estimation support."""
    _, token_count, channels = x.shape
    head_count, head_dim = attention.num_heads, attention.key_dim

    def project_to_heads(
        role: str, projection: layers.EinsumDense, axis_order: tuple[int, int, int]
    ) -> Tensor:
        y = _apply_dense(x, projection, f"{name}_{role}", units=head_count * head_dim)
        y = layers.Reshape((token_count, head_count, head_dim), name=f"{name}_{role}_heads")(y)
        return layers.Permute(axis_order, name=f"{name}_{role}_by_head")(y)

    # Queries and values become (heads, tokens, head_dim), and keys (heads, head_dim, tokens).
    queries = project_to_heads("query", attention.query_dense, (2, 1, 3))
    keys = project_to_heads("key", attention.key_dense, (2, 3, 1))
    values = project_to_heads("value", attention.value_dense, (2, 1, 3))
    queries = layers.Rescaling(head_dim**-0.5, name=f"{name}_query_scale")(queries)
    attention_weights = layers.Softmax(name=f"{name}_shares")(ops.matmul(queries, keys))
    y = layers.Permute((2, 1, 3), name=f"{name}_by_token")(ops.matmul(attention_weights, values))
    y = layers.Reshape((token_count, head_count * head_dim), name=f"{name}_joined")(y)
    return _apply_dense(y, attention.output_dense, f"{name}_mix", units=channels)


def _apply_dense(x: Tensor, original: keras.Layer, name: str, units: int | None = None) -> Tensor:
    """Apply a clone of a `Dense` layer, or of an `EinsumDense` layer with its heads flattened to `units`."""
    dense = layers.Dense(
        units or original.units,
        activation=original.activation,
        use_bias=original.bias is not None,
        kernel_initializer="zeros",
        name=name,
    )
    y = dense(x)
    for weight, values in zip(dense.weights, original.get_weights(), strict=True):
        weight.assign(values.reshape(weight.shape))
    return y


def _apply_layer_norm(x: Tensor, original: layers.LayerNormalization, name: str) -> Tensor:
    norm = layers.LayerNormalization(epsilon=original.epsilon, name=name)
    y = norm(x)
    norm.set_weights(original.get_weights())
    return y


def _apply_layer_scale(x: Tensor, factors: keras.Variable, name: str) -> Tensor:
    return layers.Rescaling(factors.numpy().tolist(), name=name)(x)


def _add_residual(x: Tensor, branch: Tensor, dropout_rate: float, name: str) -> Tensor:
    if dropout_rate:
        branch = layers.Dropout(dropout_rate, name=f"{name}_dropout")(branch)
    return layers.Add(name=name)([x, branch])
