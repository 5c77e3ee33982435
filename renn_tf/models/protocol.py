"""The deployed computation of any model: device steps, separated by round trips to the servers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import keras
import numpy as np

from renn_tf._utils.types import Tensor


@dataclass(frozen=True)
class Round:
    """One request and its reply. Every tensor is float32, with the batch first.

    Attributes:
        send: The device's step, `(image, entropy)` in the first round and `(processed, key, entropy)` later,
            to `(features, key)`. The key is the state that the device retains for its next step.
        process: The servers' step, `(batch, d, n)` to `(batch, d, m)`. Where the components go to different
            servers, it also accepts one server's components alone.
        shapes: The shapes of "entropy", "features", "key" and "processed", at a batch size of 1.
        variables: The variables that `process` reads.
        exact: For integer arithmetic, a NumPy reference of `process`, to verify the exported graph.
    """

    send: Callable[..., tuple[Tensor, Tensor]]
    process: Callable[[Tensor], Tensor]
    shapes: dict[str, list[int]]
    variables: Sequence[keras.Variable] = ()
    exact: Callable[[np.ndarray], np.ndarray] | None = None


@dataclass(frozen=True)
class Protocol:
    """The rounds in order, and the device's last step, which returns the scores.

    Each device step takes the previous step's result. So `decode` takes the last round's `(processed, key)`,
    or the image if there is no round, and one loop runs any model:

        inputs = [image]
        for round_spec in protocol.rounds:
            features, key = round_spec.send(*inputs, entropy)
            inputs = [round_spec.process(features), key]
        scores = protocol.decode(*inputs)
    """

    rounds: list[Round]
    decode: Callable[..., Tensor]
