"""Files written by Keras 2, with the model structures of its tutorials and of typical user scripts."""

import json

import h5py
import numpy as np
import pytest
import tensorflow as tf
import tf_keras as k
from tf_keras import layers

from renn_tf import RennError, convert, zoo
from renn_tf.zoo import backbones

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")

SHAPE = (12, 12, 3)
PIXELS = np.random.default_rng(0).uniform(0, 255, (2, *SHAPE)).astype("float32")


def make_base(frozen_count=0, shape=(None, None, 3)):
    """Return a model whose layers have equal weight shapes, so misordered weights load without an error."""
    image = k.Input(shape)
    x = layers.BatchNormalization(name="conv1/bn")(layers.Conv2D(3, 1, name="conv1/conv")(image))
    y = layers.BatchNormalization()(layers.Conv2D(3, 1)(layers.LeakyReLU(0.1)(x)))
    model = k.Model(image, layers.Add()([x, layers.DepthwiseConv2D(3, padding="same")(y)]))
    for layer in model.layers[:frozen_count]:
        layer.trainable = False
    return model


def freeze(model, except_indices=()):
    model.trainable = False
    for index in except_indices:
        model.layers[index].trainable = True
    return model


def make_head_layers():
    return [layers.GlobalAveragePooling2D(), layers.Dropout(0.2), layers.Dense(3, kernel_regularizer="l2")]


def make_functional(body):
    image = k.Input(SHAPE)
    x = body(image)
    for layer in make_head_layers():
        x = layer(x)
    return k.Model(image, x)


def make_sequential(*body_layers):
    return k.Sequential([k.Input(SHAPE), *body_layers, *make_head_layers()])


def apply_tutorial_body(x):
    x = k.Sequential([layers.RandomFlip("horizontal"), layers.RandomRotation(0.2), layers.RandomZoom(0.1)])(x)
    return freeze(make_base())(k.applications.mobilenet_v2.preprocess_input(x), training=False)


def apply_shared_base(x):
    shared_base = make_base()
    return shared_base(layers.ReLU()(shared_base(x / 255)))


def apply_gated_ops(x):
    x = layers.Conv2D(3, 1)(x / 255)
    x = layers.Multiply(name="multiply")([x, x])  # the name that Keras 3 gives its first such op
    return tf.concat([x * (tf.nn.relu6(x + 3.0) * (1 / 6)), 1.0 - tf.nn.sigmoid(x)], axis=-1)


def make_deferred_model():
    model = k.Sequential([layers.Rescaling(1 / 255), make_base(), *make_head_layers()])
    model.build((None, *SHAPE))
    return model


def make_normalized_model():
    normalization = layers.Normalization()
    normalization.build((None, *SHAPE))
    return make_sequential(k.Sequential([normalization, make_base()]))


MODEL_FACTORIES = {
    "sequential": lambda: k.Sequential([freeze(make_base(shape=SHAPE)), *make_head_layers()]),
    "tutorial": lambda: make_functional(apply_tutorial_body),
    "fine-tuned": lambda: make_sequential(make_base(frozen_count=3)),
    "unfrozen-in-part": lambda: make_sequential(
        k.Sequential([freeze(make_base(), except_indices=[4]), layers.Conv2D(3, 1)])
    ),
    "teachable-machine": lambda: k.Sequential(
        [k.Sequential([make_base(shape=SHAPE)]), k.Sequential(make_head_layers())]
    ),
    "built-late": make_deferred_model,
    "bgr": lambda: make_functional(lambda x: make_base()(k.applications.resnet50.preprocess_input(x))),
    "torch": lambda: make_functional(lambda x: make_base()(k.applications.densenet.preprocess_input(x))),
    "lambda": lambda: make_sequential(layers.Lambda(k.applications.vgg16.preprocess_input), make_base()),
    "shared": lambda: make_functional(apply_shared_base),
    "ops": lambda: make_functional(apply_gated_ops),
    "normalized": make_normalized_model,
    "crop": lambda: make_sequential(
        layers.RandomCrop(8, 6), layers.RandomHeight(0.1), layers.SeparableConv2D(3, 3)
    ),
    "hard-sigmoid": lambda: make_sequential(
        layers.Rescaling(0.01), layers.Conv2D(3, 1, activation="hard_sigmoid")
    ),
    "swish": lambda: make_sequential(layers.Conv2DTranspose(3, 2, activation="swish"), layers.PReLU()),
}


def randomize_and_save(model, path):
    rng = np.random.default_rng(1)
    for weight in model.weights:
        if weight.dtype == "float32":
            weight.assign(rng.uniform(0.1, 1, weight.shape))
    for layer in model.submodules:
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()
    model.save(path)
    return model(PIXELS, training=False).numpy()


@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
def test_load_h5_matches_keras_2_outputs(model_name, tmp_path):
    expected = randomize_and_save(MODEL_FACTORIES[model_name](), tmp_path / "model.h5")
    loaded = backbones.load(tmp_path / "model.h5")
    np.testing.assert_allclose(loaded(PIXELS, training=False), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_name", ["tutorial", "bgr"])
def test_h5_model_converts_and_reloads(model_name, tmp_path):
    expected = randomize_and_save(MODEL_FACTORIES[model_name](), tmp_path / "model.h5")
    convert(backbones.load(tmp_path / "model.h5"), method="on_device").save(tmp_path / "model.keras")
    np.testing.assert_allclose(zoo.load(tmp_path / "model.keras")(PIXELS), expected, rtol=1e-4)


def test_load_h5_reads_tensorflow_2_3_format(tmp_path):
    """TensorFlow 2.3 saved ops as graph nodes, a functional model as "Model", and attributes as bytes."""
    expected = randomize_and_save(make_functional(apply_tutorial_body), tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"].replace('"Functional"', '"Model"'))
        for layer in config["config"]["layers"]:
            if layer["class_name"] == "TFOpLambda":
                ((*reference, arguments),) = layer["inbound_nodes"]
                op = {"math.truediv": "RealDiv", "math.subtract": "Sub"}[layer["config"]["function"]]
                layer["config"].update(node_def={"op": op}, constants={"1": arguments["y"]})
                layer.update(class_name="TensorFlowOpLayer", inbound_nodes=[[[*reference, {}]]])
        file.attrs.update(model_config=np.bytes_(json.dumps(config)), keras_version=np.bytes_("2.3.0-tf"))
    np.testing.assert_allclose(backbones.load(tmp_path / "model.h5")(PIXELS), expected, rtol=1e-4)


class CustomLayer(layers.Layer):
    pass


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: k.Sequential([layers.Lambda(lambda y: y / 2, name="half")])(x), "'half' is a Lambda"),
        (lambda x: layers.TimeDistributed(layers.Lambda(lambda y: y, name="in"))(x), "'in' is a Lambda"),
        (lambda x: CustomLayer(name="mine")(x), "'mine' is a CustomLayer, which is not a Keras 3 layer"),
        (tf.math.cos, r"op tf\.math\.cos"),
    ],
)
def test_load_h5_rejects_layers_that_require_code(body, message, tmp_path):
    make_functional(body).save(tmp_path / "model.h5")
    with pytest.raises(RennError, match=message):
        backbones.load(tmp_path / "model.h5")


def test_load_h5_rejects_external_link(tmp_path):
    model = make_sequential(layers.Conv2D(3, 1, name="conv"))
    model.save(tmp_path / "model.h5")
    model.save(tmp_path / "other.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        del file["model_weights/conv"]
        file["model_weights/conv"] = h5py.ExternalLink(tmp_path / "other.h5", "model_weights/conv")
    with pytest.raises(RennError, match="stores it as a link"):
        backbones.load(tmp_path / "model.h5")
