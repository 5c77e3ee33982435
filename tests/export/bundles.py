"""Small models and their bundles, cached per process. A test that modifies a bundle copies it first."""

import functools
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from renn_tf import data, export, zoo
from renn_tf._utils.files import write_text
from renn_tf.export.output_directory import hash_files, stage_export
from renn_tf.export.web import runtime
from tests.models.factories import mark_trained

SHAPE = (12, 12, 3)
KERNELS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}

_DIRECTORY = tempfile.TemporaryDirectory(prefix="renn-bundles-")


def make_images(count, shape=SHAPE, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape)).astype(np.float32)


def make_entropy(count, size, seed=1):
    return np.random.default_rng(seed).random((count, size), np.float32)


@functools.cache
def make_noise_data():
    labels = np.arange(64) % 4
    return data.from_arrays(
        make_images(64).astype(np.uint8), labels, make_images(16, seed=5).astype(np.uint8), labels[:16]
    )


def build_untrained_model(method="renn", architecture="lenet", **options):
    """Return a model whose scores depend clearly on the image, unlike those of fresh weights."""
    return _build_untrained_model(method, architecture, **options)


@functools.cache
def _build_untrained_model(method, architecture, **options):
    keras.utils.set_random_seed(0)
    model = zoo.build(architecture, SHAPE, 4, method, width=0.25, **options)
    weights = (*model.processor.weights, *model.decoder.weights)
    kernel = [weight for weight in weights if weight.name == "kernel"][-1]
    features, key = model.encoder([make_images(8), make_entropy(8, model.entropy_size)])
    for _ in range(20):
        if np.asarray(model.decoder([model.processor(features), key])).std(axis=0).max() > 0.03:
            return mark_trained(model)
        kernel.assign(2 * kernel)
    raise AssertionError("The scores hardly depend on the image.")


def export_untrained(method="renn", quantize=None, calibrated=False, **options):
    """Return the cached report of an untrained model's export."""
    return _export_untrained(method, quantize, calibrated, **options)


@functools.cache
def _export_untrained(method, quantize, calibrated, **options):
    directory = tempfile.mkdtemp(dir=_DIRECTORY.name)
    calibration_data = make_noise_data() if calibrated else None
    return export.save_bundle(
        build_untrained_model(method, **options),
        directory,
        quantize=quantize,
        data=calibration_data,
        trust_server=True,
    )


@functools.cache
def load_sample():
    loaded = data.load("sample")
    return replace(loaded, test=loaded.test.sample(400))


@functools.cache
def get_trained_model():
    keras.utils.set_random_seed(0)
    model = zoo.build(
        "lenet", (28, 28, 1), 10, width=0.25, critic_weight=0, class_names=load_sample().class_names
    )
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 338)),
        "sparse_categorical_crossentropy",
    )
    model.fit(load_sample().train.dataset(32, shuffle=True), epochs=2, verbose=0, shuffle=False)
    return model


@functools.cache
def export_trained_int8():
    return export.save_bundle(
        get_trained_model(),
        tempfile.mkdtemp(dir=_DIRECTORY.name),
        quantize="int8",
        data=load_sample(),
        trust_server=True,
    )


@functools.cache
def make_stub_runtime():
    """Return a node_modules directory with stubs of LiteRT.js's files, for tests that open no browser."""
    for path in runtime._FILES.values():
        write_text(Path(_DIRECTORY.name, "node_modules/@litertjs", path), path)
    return Path(_DIRECTORY.name, "node_modules")


def copy_bundle(report, tmp_path):
    return Path(shutil.copytree(report.path, tmp_path / "bundle"))


def install_next_version(bundle, source):
    """Install the files of the export `source` over `bundle`, without converting anything again."""
    with stage_export(bundle) as destination:
        staging_directory = destination.staging_directory
        name = destination.existing.choose_name(None, "model")
        version = destination.existing.choose_version()
        ignored = shutil.ignore_patterns("manifest.json", source.manifest.name)
        shutil.copytree(source.path, staging_directory, dirs_exist_ok=True, ignore=ignored)
        manifest = replace(source.manifest, root=staging_directory, name=name, version=version)
        shutil.copytree(source.manifest.saved_model, manifest.saved_model)
        replace(manifest, files=hash_files(staging_directory)).save()


def take_snapshot(directory):
    return {
        path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")
    }


def load_raw_encoder(report, kernels="xnnpack"):
    """Return the encoder's signature runner, as an app calls it, without the checks of `Device`."""
    path = str(report.path / "device/encoder.tflite")
    interpreter = Interpreter(path, experimental_op_resolver_type=KERNELS[kernels])
    return interpreter.get_signature_runner("encode")
