from types import SimpleNamespace

import keras
import numpy as np
import pytest

from renn_tf import data
from renn_tf.data.class_mapping import match_model
from renn_tf.errors import RennError
from tests.data.readers.test_arrays import NAMES, X, Y
from tests.data.readers.test_image_directory import write_image


def make_data(labels, **options):
    labels = np.repeat(list(labels), 2)
    return data.from_arrays(X[: len(labels)], labels, X[: len(labels)], labels, **options)


def match_classes(loaded, num_classes, class_names, multi_label):
    model = SimpleNamespace(num_classes=num_classes, class_names=class_names, multi_label=multi_label)
    return match_model(loaded, model)


def get_output_indices(loaded, count, names=None):
    return match_classes(loaded, count, names, False).test.labels[::2].tolist()


def test_match_model_maps_classes_by_name():
    loaded = make_data(NAMES)
    assert get_output_indices(loaded, 4, ["cow", "doe", "ant", "bee"]) == [2, 3, 0]
    with pytest.raises(RennError, match="without 'cow'"):
        match_classes(loaded, 3, ["ant", "bee", "doe"], False)
    with pytest.raises(RennError, match="several labels"):
        match_classes(loaded, 3, NAMES.tolist(), True)


def test_match_model_reorders_multi_label_columns_by_name():
    loaded = data.from_arrays(X, X[:, 0, 0] > 127, class_names=NAMES)
    matched = match_classes(loaded, 3, ["cow", "ant", "bee"], True)
    np.testing.assert_array_equal(matched.test.labels, loaded.test.labels[:, [2, 0, 1]])


@pytest.mark.parametrize(
    "names",
    [
        [f"s{n}" for n in range(1, 12)],
        list(map(str, range(11))),
        list(map(str, range(1, 11))),
        ["ant", "Bee"],
    ],
)
def test_match_model_requires_names_if_keras_order_differs(names, tmp_path):
    for pixel_value, name in enumerate(names):
        for file in ("a.png", "b.png"):
            write_image(tmp_path, f"{name}/{file}", pixel_value)
    keras_names = keras.utils.image_dataset_from_directory(tmp_path, verbose=False).class_names
    loaded = data.load(tmp_path)
    matched = match_classes(loaded, len(names), keras_names, False)
    images, labels, _ = matched.test.arrays()
    assert [keras_names[label] for label in labels] == [
        names[pixel_value] for pixel_value in images[:, 0, 0, 0]
    ]
    for default_names in (None, list(map(str, range(len(names))))):
        with pytest.raises(RennError, match=r"order of the classes .* is ambiguous"):
            match_classes(loaded, len(names), default_names, False)


def test_match_model_maps_unambiguous_order_by_position():
    identities = [f"s{n}" for n in range(1, 12)]
    assert get_output_indices(make_data(NAMES), 3) == [0, 1, 2]
    assert get_output_indices(make_data([f"{n:02}" for n in range(11)]), 11) == list(range(11))
    assert get_output_indices(make_data(identities, class_names=identities), 11) == list(range(11))
    assert (
        get_output_indices(make_data(range(12)), 12)
        == get_output_indices(make_data(range(1, 13)), 12)
        == list(range(12))
    )
    assert get_output_indices(make_data([0, 2]), 4, list("abcd")) == [0, 2]


@pytest.mark.parametrize("names", [None, list("abcdefghij")])
def test_match_model_rejects_labels_without_zero(names):
    with pytest.raises(RennError, match="label 1 could be the first output or the second"):
        get_output_indices(make_data(range(1, 10)), 10, names)
    with pytest.raises(RennError, match="label 1 could be the first output or the second"):
        get_output_indices(make_data([3, 5]), 10, names)
    assert get_output_indices(make_data(range(1, 10)), 10, list(map(str, range(1, 11)))) == list(range(9))


def test_match_model_treats_recorded_numeric_classes_as_names():
    names = list(map(str, range(11)))
    model = SimpleNamespace(num_classes=11, class_names=names, multi_label=False)
    loaded = make_data(names[1:])
    with pytest.raises(RennError, match="label 1 could be"):
        match_model(loaded, model)
    model.data_origin = data.from_arrays(X, Y).origin()
    matched = match_model(loaded, model)
    assert matched.test.labels[::2].tolist() == get_output_indices(matched, 11) == list(range(1, 11))
