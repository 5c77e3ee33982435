"""Check that the exported device files return only NaN for the invalid entropy that a buggy app passes."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from renn_tf.client.manifest import PACKER, Manifest, get_step_path
from renn_tf.errors import RennError
from renn_tf.export.reference import make_seeded_entropy

# Kernels differ in how they propagate NaN.
_OP_RESOLVERS = (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)


def make_invalid_entropy(size: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Return `(1, size)` float32 entropy for each plausible mistake, by the mistake's description."""
    generator = np.random.default_rng(seed)
    uniform = generator.random(size, np.float32)
    indices = np.arange(size)
    rows = {
        "all zeros": np.zeros(size),
        "a constant": np.full(size, 0.3),
        "4 unfilled values": np.where(indices < size - 4, uniform, 0),
        "every second value unfilled": np.where(indices % 2, uniform, 0),
        "a repeated block": np.resize(uniform[: size // 2], size),
        "undivided 24-bit integers": uniform * 2**24,
        "undivided bytes": np.floor(uniform * 256),
        "signed values": uniform - 0.5,
        "24-bit integers divided by 2^32": uniform / 256,
        "the lower half of the range": uniform / 2,
        "the upper half of the range": uniform / 2 + 0.5,
        "bytes divided by 255": np.floor(uniform * 256) / 255,
        "16-bit integers divided by 65536": np.floor(uniform * 65536) / 65536,
        "integers divided by 1000": np.floor(uniform * 1000) / 1000,
        "normal values": generator.standard_normal(size),
        "one NaN": np.where(indices < size - 1, uniform, np.nan),
    }
    return {mistake: row.astype(np.float32)[None] for mistake, row in rows.items()}


def check_entropy_guards(manifest: Manifest) -> None:
    """Raise `RennError` unless each file that rotates, masks or adds noise rejects all invalid entropy."""
    noise_start, noise_stop = manifest.entropy_layout.get("noise", (0, 0))
    if manifest.d == 1 and noise_start == noise_stop:
        return
    for op_resolver in _OP_RESOLVERS:
        for round_index, shapes in enumerate(manifest.round_shapes):
            rows = make_invalid_entropy(shapes["entropy"][1])
            _check_returns_nan(manifest, get_step_path(round_index), op_resolver, "entropy", rows)
        if manifest.can_pack:
            _check_returns_nan(manifest, PACKER, op_resolver, "features", _make_invalid_packs(manifest))


def _make_invalid_packs(manifest: Manifest) -> dict[str, np.ndarray]:
    """Return the packer's `features` when the encoder has rejected the first or the last image's entropy."""
    d = manifest.d
    packs = {}
    for image_index in (0, d - 1):
        features = make_seeded_entropy(d * d, manifest.feature_size).reshape(d, d, -1)
        features[image_index] = np.nan
        packs[f"NaN for image {image_index}"] = features
    return packs


def _check_returns_nan(
    manifest: Manifest, path: str, op_resolver: OpResolverType, input_name: str, cases: dict[str, np.ndarray]
) -> None:
    interpreter = Interpreter(model_content=manifest.read(path), experimental_op_resolver_type=op_resolver)
    run = interpreter.get_signature_runner()
    inputs = {name: np.ones(detail["shape"], np.float32) for name, detail in run.get_input_details().items()}
    for description, values in cases.items():
        if not np.isnan(run(**{**inputs, input_name: values})["features"]).all():
            raise RennError(
                f"The exported {path} must return only NaN for invalid entropy, or an app could send "
                f"unprotected features. Nothing was written. Received: features for `{input_name}` with "
                f"{description}"
            )
