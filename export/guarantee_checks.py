"""Verify the assumptions of the manifest's `guarantee` on the exported device files."""

import math

import numpy as np

from renn_tf.client.device import Device, ProcessFn
from renn_tf.errors import RennError
from renn_tf.export.reference import get_stage_inputs, make_seeded_entropy, run_files
from renn_tf.facts import Guarantee
from renn_tf.modular import HALF_MODULUS, MODULUS, combine_shares

_NOISE_DRAWS = 8  # for each image
_TOLERANCE = 1e-3  # relative to the noise's standard deviation
_FLOAT32_ERROR = 4e-6  # relative to the largest component, after a rotation and its inverse


def check_guarantee(device: Device, process: ProcessFn, images: np.ndarray) -> None:
    """Raise `RennError` unless the files keep the manifest's bound on `images` and on extreme images."""
    manifest = device.manifest
    guarantee = manifest.guarantee
    if guarantee is None:
        return
    if guarantee["proof"] == "noisy_channel":
        _check_noisy_channel(device, guarantee, np.concatenate([images, _make_extreme_images(images[0])]))
    elif guarantee["proof"] == "secret_sharing":
        _check_secret_sharing(device, process, images)
    elif manifest.rounds:
        raise _make_error("The files must send nothing", f"rounds={manifest.rounds}")


def _check_noisy_channel(device: Device, guarantee: Guarantee, images: np.ndarray) -> None:
    """Check that a request is `key @ [code + stddev * normals; counterparts]`, within the stated capacity."""
    manifest = device.manifest
    code_size = manifest.feature_size
    start, stop = manifest.entropy_layout.get("noise", (0, 0))
    if stop - start < code_size:
        raise _make_error(f"Each of {code_size} values must get noise", f"entropy_range={[start, stop]}")
    # Only the image and the noise vary, so the key and the counterparts must not.
    draw_count = len(images) * _NOISE_DRAWS
    entropy = make_seeded_entropy(1, manifest.entropy_size).repeat(draw_count, axis=0)
    entropy[:, start:stop] = make_seeded_entropy(draw_count, stop - start, seed=1)
    features, keys = device.encode(images.repeat(_NOISE_DRAWS, axis=0), entropy)
    components = np.linalg.pinv(keys.astype(np.float64)) @ features
    sent = components[:, 0].reshape(len(images), _NOISE_DRAWS, code_size)
    normals = _compute_normals(entropy[:, start:stop])[:, :code_size].reshape(sent.shape)

    # The noise is known, so least squares gives its scale with no sampling error.
    centered = normals - normals.mean(axis=1, keepdims=True)
    signed_stddev = np.sum(sent * centered) / np.sum(centered**2)
    stddev = abs(signed_stddev)
    draws = sent - signed_stddev * normals
    codes = draws.mean(axis=1, keepdims=True)
    tolerance = _TOLERANCE * stddev + _FLOAT32_ERROR * np.abs(components).max()

    residual = np.abs(draws - codes).max()
    if not residual <= tolerance:
        raise _make_error("The noise must be additive and Gaussian", f"residual={residual:.3g}")
    # The first term is zero only if every request has the same key.
    side_channel = max(
        np.abs(features - keys[0] @ components).max(), np.ptp(components[:, 1:], axis=0).max(initial=0)
    )
    if not side_channel <= 2 * tolerance:
        raise _make_error(
            "The key and the counterparts must be independent of the image and the noise",
            f"variation={side_channel:.3g}",
        )
    signal = np.sqrt(np.mean(codes**2, axis=2)).max()
    max_signal = math.sqrt(2 ** (2 * guarantee["bits"] / code_size) - 1) * stddev
    if not signal <= max_signal * (1 + _TOLERANCE) + tolerance:
        raise _make_error(
            f"The signal-to-noise ratio must be within that of {guarantee['bits']:.4g} bits",
            f"signal_rms={signal:.4g}, noise_stddev={stddev:.4g}",
        )


def _check_secret_sharing(device: Device, process: ProcessFn, images: np.ndarray) -> None:
    """Check that each round sends `mask` and `mask + values` modulo 2^24, with a new mask for each value."""
    manifest = device.manifest
    if manifest.encoding != "shares" or manifest.servers != manifest.d or manifest.d != 2:
        raise _make_error(
            "Two servers must each get one share",
            f"encoding={manifest.encoding!r}, servers={manifest.servers}, d={manifest.d}",
        )
    rounds = run_files(device, process, images).rounds
    for index, exchange in enumerate(rounds):
        entropy = make_seeded_entropy(len(images), exchange.entropy.shape[1], seed=1, round_index=index)
        shares = device.run_stage(index, get_stage_inputs(images, rounds[:index]), entropy)["features"]
        masks = (entropy[:, : shares.shape[2]].astype(np.float64) - 0.5) * MODULUS
        is_residue = (shares == np.floor(shares)) & (shares >= -HALF_MODULUS) & (shares < HALF_MODULUS)
        values_are_equal = np.array_equal(combine_shares(shares), combine_shares(exchange.features))
        if not (np.array_equal(shares[:, 0], masks) and is_residue.all() and values_are_equal):
            raise _make_error("Each value must get its own uniform mask", f"other shares in round {index}")


def _make_extreme_images(image: np.ndarray) -> np.ndarray:
    """Return black, white, uniform noise and binary noise, in the shape of `image`."""
    noise = make_seeded_entropy(1, image.size).reshape(image.shape)
    return 255 * np.array([0 * noise, 0 * noise + 1, noise, noise > 0.5], np.float32)


def _compute_normals(uniform: np.ndarray) -> np.ndarray:
    """Apply the Box-Muller transform in float64, independently of the graph that is being checked."""
    radius_entropy, angle_entropy = np.split(uniform.astype(np.float64), 2, axis=1)
    radii = np.sqrt(-2 * np.log(np.maximum(radius_entropy, 2.0**-25)))
    angles = 2 * np.pi * angle_entropy
    return np.concatenate([radii * np.cos(angles), radii * np.sin(angles)], axis=1)


def _make_error(rule: str, received: str) -> RennError:
    return RennError(
        f"The exported files do not keep the bound that `guarantee()` states. {rule}. Nothing was written. "
        f"Received: {received}"
    )
