"""Layers that commute with every rotation and reflection of a d-ary feature.

They take tensors of shape `(batch, d, ...)`, channels last, and have the names and arguments of the
built-in Keras layers. No weight depends on d, so one layer runs at any d.
"""

from renn_tf.layers.channel import AddNoise, NormLimit
from renn_tf.layers.dropout import Dropout, SpatialDropout2D
from renn_tf.layers.keys import MakeKey, Normals, Rotate, Unrotate, VoidIfConstant
from renn_tf.layers.linear import Conv2D, Conv2DTranspose, Dense, DepthwiseConv2D, SeparableConv2D
from renn_tf.layers.merging import Add, Average, Concatenate, Subtract
from renn_tf.layers.normalization import BatchNormalization, ReLU
from renn_tf.layers.pooling import AveragePooling2D, GlobalAveragePooling2D, GlobalMaxPooling2D, MaxPooling2D
from renn_tf.layers.reshaping import Cropping2D, Flatten, Reshape, UpSampling2D, ZeroPadding2D
from renn_tf.layers.scaling import Gate, LayerNormalization, LayerScale, Norms, Rescaling

__all__ = [
    "Add",
    "AddNoise",
    "Average",
    "AveragePooling2D",
    "BatchNormalization",
    "Concatenate",
    "Conv2D",
    "Conv2DTranspose",
    "Cropping2D",
    "Dense",
    "DepthwiseConv2D",
    "Dropout",
    "Flatten",
    "Gate",
    "GlobalAveragePooling2D",
    "GlobalMaxPooling2D",
    "LayerNormalization",
    "LayerScale",
    "MakeKey",
    "MaxPooling2D",
    "NormLimit",
    "Normals",
    "Norms",
    "ReLU",
    "Rescaling",
    "Reshape",
    "Rotate",
    "SeparableConv2D",
    "SpatialDropout2D",
    "Subtract",
    "Unrotate",
    "UpSampling2D",
    "VoidIfConstant",
    "ZeroPadding2D",
]
