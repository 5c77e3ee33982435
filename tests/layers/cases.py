"""A factory for every equivariant layer, and test inputs."""

import keras
import numpy as np

from renn_tf import layers

FEATURE_MAP_SHAPE = (7, 6, 4)
CASES = {
    "conv": lambda: layers.Conv2D(5, 3, strides=2, padding="same"),
    "grouped_conv": lambda: layers.Conv2D(6, 3, groups=2),
    "dilated_conv": lambda: layers.Conv2D(2, 2, dilation_rate=2),
    "transposed_conv": lambda: layers.Conv2DTranspose(2, 3, strides=2),
    "depthwise_conv": lambda: layers.DepthwiseConv2D(3, depth_multiplier=2),
    "separable_conv": lambda: layers.SeparableConv2D(3, 3),
    "channelwise_conv": lambda: layers.Conv2D(8, 3, groups=4),
    "dense": lambda: layers.Dense(3),
    "relu": lambda: layers.ReLU(c=1.5),
    "norm": lambda: layers.BatchNormalization(),
    "norm_per_element": lambda: layers.BatchNormalization(per_element=True, scale=False),
    "norm_and_relu": lambda: layers.BatchNormalization(activation="relu"),
    "layer_norm": lambda: layers.LayerNormalization(),
    "layer_scale": lambda: layers.LayerScale(0.5),
    "rescaling": lambda: layers.Rescaling([1.0, -2.0, 3.0, 0.5]),
    "max_pool": lambda: layers.MaxPooling2D(2),
    "max_pool_same": lambda: layers.MaxPooling2D(2, padding="same"),
    "max_pool_overlapping": lambda: layers.MaxPooling2D(3, 2, padding="same"),
    "average_pool": lambda: layers.AveragePooling2D(2, padding="same"),
    "global_average_pool": lambda: layers.GlobalAveragePooling2D(),
    "global_max_pool": lambda: layers.GlobalMaxPooling2D(),
    "dropout": lambda: layers.Dropout(0.5),
    "spatial_dropout": lambda: layers.SpatialDropout2D(0.25),
    "flatten": lambda: layers.Flatten(),
    "reshape": lambda: layers.Reshape((-1, 8)),
    "padding": lambda: layers.ZeroPadding2D(((1, 0), (2, 1))),
    "cropping": lambda: layers.Cropping2D(1),
    "upsampling": lambda: layers.UpSampling2D(2, interpolation="bilinear"),
}


def make_features(d=3, shape=FEATURE_MAP_SHAPE, batch_size=4, seed=0):
    return np.random.default_rng(seed).standard_normal((batch_size, d, *shape)).astype("float32")


def build_all_layers_model(d=3):
    """Return a model that runs every case, the merge layers and a gate in parallel branches."""
    x = keras.Input((d, *FEATURE_MAP_SHAPE))
    branch = layers.Conv2D(4, 1)(x)
    outputs = [build_layer()(branch) for build_layer in CASES.values()]
    outputs += [merge()([x, branch]) for merge in (layers.Add, layers.Subtract, layers.Average)]
    pooled = keras.layers.GlobalAveragePooling2D()(layers.Norms()(branch))
    outputs.append(layers.Gate()([branch, keras.layers.Dense(4, activation="sigmoid")(pooled)]))
    return keras.Model(x, layers.Concatenate()([layers.Flatten()(output) for output in outputs]))
