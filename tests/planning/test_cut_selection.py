"""Cut selection follows the device's budget, and rejects a split that does not reach break-even."""

import keras
import pytest
from keras import layers

from renn_tf import RennError, convert, costs


def build_network(image_size, class_count=4):
    """Build four convolutions with 2k, 74k, 147k and 590k weights. The last three have stride 2."""
    stages = [
        layers.Conv2D(filters, 3, 1 + (stage > 1), "same", activation="relu", name=f"conv{stage}")
        for stage, filters in enumerate((64, 128, 128, 512), start=1)
    ]
    head = [layers.GlobalAveragePooling2D(name="pool"), layers.Dense(class_count, "softmax", name="out")]
    return keras.Sequential(
        [keras.Input((image_size, image_size, 3)), layers.Rescaling(1 / 255), *stages, *head]
    )


class OpaqueBlock(keras.Layer):
    """Hides its weights in a sublayer that no method can offload, as a transformer block does."""

    def build(self, shape):
        self.dense = layers.Dense(400)
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x)


def test_selection_uses_fewer_rounds_with_larger_budget():
    source = build_network(8)
    models = [convert(source, method="masked", device_size=size) for size in (0.12, 0.2, 0.3)]
    assert [model.metadata["cuts"][0] for model in models] == ["conv1", "conv2", "conv3"]
    assert [model.rounds for model in models] == [3, 2, 1]
    for model, size in zip(models, (0.12, 0.2, 0.3), strict=True):
        assert costs.measure(model).device_bytes <= size * 1e6


def test_selection_offloads_only_large_output_layer():
    model = convert(build_network(8, class_count=5000), method="masked", device_size=1.2)
    assert (model.metadata["cuts"], model.rounds) == (["pool", "out"], 1)
    assert costs.measure(model).pictures_that_pay > 50


def test_selection_rejects_cut_below_break_even_with_working_hints():
    source = build_network(56)
    with pytest.raises(RennError) as error:
        convert(source, method="masked")
    traffic = 6 * (28 * 28 * 128 + 2 * 14 * 14 * 128 + 7 * 7 * 512)
    for phrase in (
        f"2 round trips and {traffic / 1e6:.2f} MB",
        "one image transfers more bytes than the split saves",
        '`encoder_until="conv2"` and `processor_until="pool"`',
    ):
        assert phrase in str(error.value)
    assert costs.measure(convert(source, "conv2", "pool", method="masked")).pictures_that_pay == 0

    suggested_size = float(str(error.value).split("With a device size of ")[1].split()[0])
    assert costs.measure(convert(source, method="masked", device_size=suggested_size)).pictures_that_pay == 1


def test_selection_rejects_cut_with_negligible_saving():
    stack = [layers.Flatten(), OpaqueBlock(), OpaqueBlock(), layers.Dense(20, "softmax")]
    with pytest.raises(RennError, match="offloads too little"):
        convert(keras.Sequential([keras.Input((8, 8, 3)), *stack]), method="masked")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"method": "on_device", "device_size": 0.5},
            r"would take 8\d\d\.\d kB in int8, and the device size is",
        ),
        ({"method": "masked", "device_size": 0.001}, "No cut is small enough"),
        ({"method": "plain", "encoder_until": "conv3", "device_size": 0.1}, "the device size is 100.0 kB"),
        (
            {"method": "plain", "encoder_until": "conv3", "processor_until": "pool", "device_size": 0.1},
            "take",
        ),
        ({"method": "plain", "processor_until": "conv3", "device_size": 0.1}, "No cut is small enough"),
        ({"method": "on_device", "device_size": -1}, "positive number of megabytes"),
        ({"method": "masked", "device_size": float("nan")}, "positive number of megabytes"),
    ],
)
def test_convert_enforces_device_size(arguments, message):
    with pytest.raises(RennError, match=message):
        convert(build_network(8), **arguments)


def test_added_layers_count_toward_device_size_only():
    source = build_network(8)
    assert convert(source, method="plain", device_size=0.25).metadata["cuts"][0] == "conv3"
    model = convert(source, method="extra_layers", device_size=0.25)
    assert model.metadata["cuts"][0] in ("conv1", "conv2")
    unsplit_costs = costs.measure(convert(source, method="on_device"))
    split_costs = costs.measure(model)
    assert split_costs.whole_macs == unsplit_costs.device_macs
    assert split_costs.whole_bytes == pytest.approx(unsplit_costs.device_bytes, rel=0.01)
