import keras
import numpy as np
import pytest
from keras import layers

from renn_tf import RennError, costs, zoo
from renn_tf.export.reference import make_seeded_entropy, run_keras
from renn_tf.layers.entropy_validation import MIN_ENTROPY_SIZE
from renn_tf.methods.masked import secret_sharing
from tests.methods.masked.networks import convert_layers, get_masked_model, get_source_model, make_images
from tests.training.toy_problem import make_toy_arrays


def test_schedule_offloads_linear_layers_with_parallel_branches_in_one_round():
    schedule = get_masked_model().schedule
    assert [{op.layer.name for op in round_ops} for round_ops in schedule.server_ops] == [
        {"main", "skip"},
        {"second"},
        {"logits"},
    ]
    # The shared input is sent once, without its padding.
    assert schedule.compute_message_sizes(0) == (12 * 12 * 8, 2 * 6 * 6 * 16)


def test_costs_count_offloaded_weights_and_traffic():
    model_costs = costs.measure(get_masked_model())
    assert (
        model_costs.parameters - model_costs.device_parameters == 9 * 8 * 16 + 8 * 16 + 9 * 16 * 16 + 144 * 4
    )
    assert (model_costs.request_bytes, model_costs.reply_bytes) == (
        6 * (1152 + 576 + 144),
        6 * (1152 + 576 + 4),
    )


def test_protection_states_conditions_and_costs():
    model_costs = costs.measure(get_masked_model())
    for phrase in ("two operators", "3 round trips and 21.6 kB", model_costs.against_whole()):
        assert phrase in get_masked_model().protection()


def test_protocol_matches_source_within_rounding():
    expected = get_source_model()(make_images(8)).numpy()
    np.testing.assert_allclose(get_masked_model()(make_images(8)), expected, atol=1e-6)
    first, second = (run_keras(get_masked_model().protocol(), make_images(8), seed).scores for seed in (0, 1))
    np.testing.assert_array_equal(first, second)  # the masks cancel exactly
    np.testing.assert_allclose(first, expected, atol=0.01)
    assert expected.std(axis=0).max() > 0.03


@pytest.mark.parametrize(
    "build_layers",
    [
        lambda: [layers.Conv2D(3, (2, 3), 2, "same")],
        lambda: [layers.ZeroPadding2D(((0, 1), (2, 1))), layers.Conv2D(3, 3, 3)],
        lambda: [layers.Conv2D(3, 3, dilation_rate=2, padding="same", use_bias=False)],
        lambda: [layers.Conv2D(6, 3, groups=2, activation="tanh")],
        lambda: [layers.SeparableConv2D(3, 3, 2, "same", depth_multiplier=2)],
        lambda: [layers.Reshape((90, 4)), layers.Conv1D(3, 4, padding="causal", dilation_rate=2)],
        lambda: [layers.Dense(3)],
    ],
    ids=["strided", "padded", "dilated", "grouped", "separable", "causal", "pointwise"],
)
def test_linear_layer_is_exact_on_shares(build_layers):
    masked = convert_layers(*build_layers())
    x = np.random.default_rng(0).normal(size=(2, 9, 10, 4)).astype("float32")
    (single_round,) = (protocol := masked.protocol()).rounds
    trace = run_keras(protocol, x)
    np.testing.assert_array_equal(trace.rounds[0].processed, single_round.exact(trace.rounds[0].features))
    np.testing.assert_allclose(trace.scores, masked(x), atol=0.005)


@pytest.mark.parametrize("magnitude", [1e-25, 1.0, 1e20])
@pytest.mark.parametrize("kernel_type", ["equal", "random", "one"])
def test_sums_do_not_overflow_when_input_equals_filter(kernel_type, magnitude):
    """Cauchy-Schwarz holds with equality for this input, so the sum is as close to 2^23 as possible."""
    masked = convert_layers(conv := layers.Conv2D(1, 3, use_bias=False), shape=(3, 3, 2048))
    kernel = (
        np.random.default_rng(0).normal(size=conv.kernel.shape)
        if kernel_type == "random"
        else np.ones(conv.kernel.shape)
    )
    kernel.flat[1:] *= kernel_type != "one"
    masked.processor.set_weights([kernel])
    x = np.stack([kernel[..., 0], -kernel[..., 0]]) * magnitude
    trace = run_keras(masked.protocol(), x)
    sums = np.asarray(secret_sharing.combine_shares(trace.rounds[0].processed))[:, 0]
    assert 0.93 * 2**23 < sums[0] < 2**23 and sums[1] == -sums[0]
    np.testing.assert_allclose(
        trace.scores[:, 0], np.sum(kernel**2) * magnitude * np.array([1, -1]), rtol=0.05
    )


def test_secret_sharing_is_exact_at_range_limits():
    limits = np.array([-(2**23), 1 - 2**23, -4097, -1, 0, 1, 4097, 2**23 - 2, 2**23 - 1])
    values, masks = (grid.reshape(1, -1) for grid in np.meshgrid(limits, limits))
    shares = np.asarray(
        secret_sharing.split_into_shares(values.astype("f4"), (masks / 2**24 + 0.5).astype("f4"))
    )
    assert (shares[:, 0] == masks).all() and (shares[:, 1] == (values + masks + 2**23) % 2**24 - 2**23).all()
    assert (np.asarray(secret_sharing.combine_shares(shares)) == values).all()


@pytest.mark.parametrize(
    "corrupt",
    [
        np.zeros_like,
        lambda entropy: np.concatenate([entropy[:, :-8], np.zeros((1, 8))], axis=1),
        lambda entropy: np.floor(entropy * 256) / 256,
        lambda entropy: np.floor(entropy * 2**23) / 2**23,
        lambda entropy: entropy - 0.5,
        lambda entropy: entropy * np.nan,
    ],
    ids=["unfilled", "partly filled", "8 bits", "23 bits", "negative", "nan"],
)
def test_is_valid_mask_entropy_rejects_malformed_entropy(corrupt):
    entropy = make_seeded_entropy(200, MIN_ENTROPY_SIZE)
    assert np.all(secret_sharing.is_valid_mask_entropy(entropy))
    assert not np.any(secret_sharing.is_valid_mask_entropy(corrupt(entropy[:1]).astype("float32")))


def test_convert_rejects_cuts_without_server_layers():
    with pytest.raises(RennError, match="No convolution or dense layer"):
        convert_layers(layers.DepthwiseConv2D(3), layers.Conv2D(4, 3, groups=4))


def test_reloaded_protocol_uses_trained_weights(tmp_path):
    x, y = make_toy_arrays()
    trained = zoo.build("lenet", (6, 6, 1), 2, "masked", width=0.1)
    trained.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    trained.fit(x, y, batch_size=8, epochs=4, verbose=0)
    trained.save(tmp_path / "model.keras")
    loaded = zoo.load(tmp_path / "model.keras")
    assert (loaded.method, loaded.rounds, loaded.servers) == ("masked", 4, 2)
    np.testing.assert_array_equal(loaded(x), trained(x))
    assert (run_keras(loaded.protocol(), x).scores.argmax(axis=1) == y).all()
