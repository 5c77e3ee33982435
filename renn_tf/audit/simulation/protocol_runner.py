"""Run a target's protocol on NumPy arrays with seeded entropy, and record the request of every round."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from renn_tf.errors import RennError

type Arrays = tuple[np.ndarray, ...]


class RoundFunctions(NamedTuple):
    """The device's and the servers' functions for one round trip.

    Attributes:
        send: Maps the image (or the previous reply and key) and the entropy to features and keys.
        process: The servers' step, from `(batch, d, n)` to `(batch, d, m)`.
        entropy_size: The number of uniform random values that `send` consumes per image.
        size: n, the number of elements in each of the d components.
        fast_process: A faster `process`, whose replies decode to the same result.
    """

    send: Callable[..., tuple[np.ndarray, np.ndarray]]
    process: Callable[[np.ndarray], np.ndarray]
    entropy_size: int
    size: int
    fast_process: Callable[[np.ndarray], np.ndarray] | None = None


class Transcript(NamedTuple):
    """The features `(batch, d, n)` that were sent in each round, and the final scores."""

    requests: list[np.ndarray]
    scores: np.ndarray


@dataclass(frozen=True)
class ProtocolRunner:
    """A model's rounds and its final device step. Without rounds, `decode` takes the image.

    `unload_servers` frees the memory held by the rounds' `process` functions. The next call reloads them.
    """

    rounds: list[RoundFunctions]
    decode: Callable[..., np.ndarray]
    unload_servers: Callable[[], None] | None = None

    def run(self, images: np.ndarray, rng: np.random.Generator, use_real_servers: bool = False) -> Transcript:
        """Run all rounds on `images`. With `use_real_servers`, never use `fast_process`."""
        inputs: Arrays = (images,)
        requests = []
        for index, round_spec in enumerate(self.rounds):
            entropy = rng.random((len(images), round_spec.entropy_size), dtype=np.float32)
            features, keys = round_spec.send(*inputs, entropy)
            if not np.isfinite(features).all():
                raise RennError(
                    f"In round {index}, the encoder returns NaN or infinity. Train the model again."
                )
            requests.append(features)
            process = (
                round_spec.process
                if use_real_servers or round_spec.fast_process is None
                else round_spec.fast_process
            )
            inputs = (process(features), keys)
        return Transcript(requests, self.decode(*inputs))
