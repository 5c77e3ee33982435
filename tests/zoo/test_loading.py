import resource
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

from renn_tf import RennError, convert, zoo
from renn_tf.zoo import backbones


def test_load_reports_cause_of_failure(tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save(tmp_path / "unsplit.keras")
    (tmp_path / "truncated.keras").write_bytes((tmp_path / "unsplit.keras").read_bytes()[:-200])
    (tmp_path / "legacy.h5").write_bytes(b"\x89HDF")
    cases = {
        "no_such_preset": "Unknown preset",
        tmp_path / "absent.keras": "no model file",
        tmp_path / "unsplit.keras": "Split it with `renn convert`",
        tmp_path / "truncated.keras": "not a valid .keras or .h5 file",
        tmp_path / "legacy.h5": "not a valid .keras or .h5 file",
    }
    for source, message in cases.items():
        with pytest.raises(RennError, match=message):
            zoo.load(source)


def test_load_does_not_execute_lambda_code(tmp_path):
    layers = keras.layers
    source = keras.Sequential(
        [
            keras.Input((4, 4, 1)),
            layers.Lambda(lambda x: x * 2),
            layers.Flatten(name="a"),
            layers.Dense(2, name="b"),
        ]
    )
    convert(source, "a", "b", method="plain").save(tmp_path / "code.keras")
    with pytest.raises(RennError, match=r"Cannot open .*Lambda"):
        zoo.load(tmp_path / "code.keras")


def make_small_model():
    return keras.Sequential(
        [keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(3, name="last")]
    )


def test_backbones_load_detects_format_from_content(tmp_path):
    source, images = make_small_model(), np.ones((1, 4, 4, 1))
    source.compile(loss="mean_squared_error")
    source.save(tmp_path / "old.h5")
    source.save(tmp_path / "new.keras")
    shutil.copy(tmp_path / "old.h5", tmp_path / "hdf5.keras")  # as TensorFlow 2.12 and earlier wrote it
    for name in ("old.h5", "hdf5.keras", "new.keras"):
        loaded = backbones.load(tmp_path / name)
        np.testing.assert_array_equal(loaded(images), source(images))
        assert convert(loaded, loaded.layers[0].name, "last", method="plain").output_kind == "values"


def test_backbones_load_reports_unsupported_format(tmp_path):
    make_small_model().save_weights(tmp_path / "only.weights.h5")
    (tmp_path / "exported").mkdir()
    (tmp_path / "exported" / "saved_model.pb").touch()
    with zipfile.ZipFile(tmp_path / "two.keras", "w") as archive:
        archive.writestr("metadata.json", '{"keras_version": "2.15.0"}')
        archive.writestr(
            "config.json",
            '{"module": "keras.src.engine.functional", "class_name": "Functional", "config": {}}',
        )
    cases = {
        "only.weights.h5": "weights and no layers",
        "exported": "SavedModel",
        "two.keras": "a Keras 2.15.0 model",
    }
    for name, message in cases.items():
        with pytest.raises(RennError, match=message):
            backbones.load(tmp_path / name)


def test_oversized_models_are_rejected_under_memory_limit(tmp_path):
    make_small_model().save(tmp_path / "small.keras")
    with zipfile.ZipFile(tmp_path / "small.keras") as original:
        members = {name: original.read(name) for name in original.namelist()}
    config = members["config.json"].replace(b'"units": 3', b'"units": 200000000')
    for name, overrides in {"units": {"config.json": config}, "packed": {"padding": bytes(2**26)}}.items():
        with zipfile.ZipFile(tmp_path / f"{name}.keras", "w", zipfile.ZIP_DEFLATED) as modified:
            for member, file_bytes in (members | overrides).items():
                modified.writestr(member, file_bytes)
    keras.Sequential([keras.Input((4, 4, 1)), keras.layers.UpSampling2D(10**4)]).save(tmp_path / "maps.keras")
    cases = {
        r"'last', the model exceeds .* too small to contain": lambda: zoo.load(tmp_path / "units.keras"),
        "decompresses to": lambda: zoo.load(tmp_path / "packed.keras"),
        r"outputs \(40000, 40000, 1\)": lambda: zoo.load(tmp_path / "maps.keras"),
        "up to 16": lambda: zoo.build("lenet", (28, 28, 1), 10, width=1000),
        "Lower the width": lambda: zoo.build("lenet", (28, 28, 1), 10, block_width=10**7),
    }
    limits, page_count = (
        resource.getrlimit(resource.RLIMIT_AS),
        int(Path("/proc/self/statm").read_text().split()[0]),
    )
    resource.setrlimit(resource.RLIMIT_AS, (page_count * resource.getpagesize() + 2**30, limits[1]))
    try:
        for message, load_model in cases.items():
            with pytest.raises(RennError, match=message):
                load_model()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
