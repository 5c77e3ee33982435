"""Gates and scales between the cuts, unsupported layers, and the listing of cuts."""

import keras
import numpy as np
import pytest
from keras import layers as keras_layers

from renn_tf import RennError, convert, costs
from renn_tf.conversion.graph import Graph
from renn_tf.planning.plan import list_cuts
from renn_tf.testing import assert_equivariant
from tests.conversion.test_convert import IMAGES, build_branched_model, build_sequential_model


def wrap_block(block):
    image = keras.Input((12, 12, 3))
    x = keras_layers.GlobalAveragePooling2D(name="last")(
        block(keras_layers.Conv2D(4, 3, name="first")(image))
    )
    return keras.Model(image, keras_layers.Dense(3, activation="softmax")(x))


def apply_squeeze_excite(x):
    gate = keras_layers.Dense(2, activation="relu", bias_initializer="ones")(
        keras_layers.GlobalAveragePooling2D()(x)
    )
    return keras_layers.Multiply()([keras_layers.Dense(4, activation="sigmoid")(gate), x])


BLOCKS = {
    "squeeze_excite": apply_squeeze_excite,
    "hard_swish": lambda x: x * (keras_layers.ReLU(6.0)(x + 3.0) / 6.0),
    "spatial_gate": lambda x: x * keras_layers.Conv2D(1, 3, padding="same", activation="sigmoid")(x),
    "constants": lambda x: keras_layers.Rescaling(2.0)(0.5 * x + x / 4.0) * np.array([1, 2, 3, 4], "float32"),
    "layer_norm": lambda x: keras_layers.LayerNormalization(gamma_initializer="random_normal")(x),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_equivariant_block_matches_source_on_one_positive_component(name):
    source = wrap_block(BLOCKS[name])
    processor = convert(source, "first", "last", d=2, critic_weight=0).processor
    assert_equivariant(processor, training=True)
    feature = np.random.default_rng(0).uniform(0, 2, (2, 10, 10, 4)).astype("float32")
    middle = keras.Model(source.get_layer("first").output, source.get_layer("last").output)
    request = np.stack([feature, 0 * feature], axis=1).reshape(2, 2, -1)
    np.testing.assert_allclose(processor(request)[:, 0], middle(feature), atol=1e-5)


def test_unsupported_layer_error_lists_all_layers_and_valid_cuts():
    sequence = [
        keras_layers.Reshape((100, 4), name="rows"),
        keras_layers.Conv1D(4, 3, name="a"),
        keras_layers.Conv1D(4, 3, name="b"),
    ]
    source = build_sequential_model(*sequence)
    with pytest.raises(
        RennError, match=r"Layers 'a' \(Conv1D\), 'b' \(Conv1D\) have no.*after 'last' and 'out'"
    ):
        convert(source, "first", "last")
    with pytest.raises(
        RennError, match=r"'a' has output shape \(98, 4\)\. Valid cuts nearby: 'first' \(before it\); 'last' "
    ):
        convert(source, "a", "out")
    assert convert(source).metadata["cuts"] == ["last", "out"]


def test_convert_rejects_added_constant_between_cuts():
    with pytest.raises(RennError, match=r"\(Add of a constant\)"):
        convert(wrap_block(lambda x: x + 3.0), "first", "last")


def test_find_cut_nodes_excludes_bypassed_nodes():
    graph = Graph(build_branched_model())
    assert graph.find_cut_nodes() == [node for node in graph.nodes if not graph.find_crossing_node(node)]


def build_pyramid_model():
    convs = [
        keras_layers.Conv2D(n, 3, 1 + (n == 8), "same", use_bias=False, name=f"conv{n}")
        for n in (4, 8, 16, 32)
    ]
    head = [
        keras_layers.GlobalAveragePooling2D(name="pool"),
        keras_layers.Dropout(0.1),
        keras_layers.Dense(3, name="out"),
    ]
    return keras.Sequential([keras.Input((12, 12, 3)), *convs, *head])


def test_list_cuts_costs_match_converted_model():
    rows, rejection_reason = list_cuts(Graph(build_pyramid_model()), "plain", {})
    assert rejection_reason is None
    assert [row.encoder_until for row in rows if row.chosen] == ["conv8"]  # the smallest feature
    for row in rows[:3]:
        model = convert(build_pyramid_model(), row.encoder_until, method="plain")
        measured = costs.measure(model)
        assert model.metadata["cuts"] == [row.encoder_until, row.processor_until]
        assert (row.processor_until, row.costs.rounds, row.costs.reply_bytes) == ("pool", 1, 4 * 32)
        for name in ("request_bytes", "device_share", "work_left", "parameters", "device_parameters"):
            assert getattr(row.costs, name) == pytest.approx(getattr(measured, name))


def test_selection_keeps_specified_processor_until():
    assert (
        convert(build_pyramid_model(), processor_until="conv16", method="plain").metadata["cuts"][1]
        == "conv16"
    )


def test_channels_option_narrows_request_and_stays_equivariant():
    wide, narrow, auto = (
        convert(build_pyramid_model(), "conv8"),
        convert(build_pyramid_model(), "conv8", channels=2),
        convert(build_pyramid_model()),
    )
    assert [model.feature_shape for model in (wide, narrow, auto)] == [(6, 6, 8), (6, 6, 2), (6, 6, 4)]
    (row,) = (row for row in list_cuts(Graph(build_pyramid_model()), "renn", {})[0] if row.chosen)
    assert row.costs.request_bytes == costs.measure(auto).request_bytes
    assert_equivariant(narrow.processor)
    assert narrow(IMAGES, training=True).shape == (3, 3)


def test_convert_rejects_invalid_channels():
    for channels, message in ((9, "1 to 8"), ("few", "positive integer")):
        with pytest.raises(RennError, match=message):
            convert(build_pyramid_model(), "conv8", channels=channels)
