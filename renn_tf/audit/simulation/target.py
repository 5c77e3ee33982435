"""The common interface of everything that can be audited: a Keras model, a bundle or a standalone encoder."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from renn_tf.audit.records import Costs, SourceKind
from renn_tf.audit.simulation.phase_geometry import project_onto_phase
from renn_tf.audit.simulation.protocol_runner import ProtocolRunner
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, Encoding, Guarantee, ImageFit
from renn_tf.modular import center
from renn_tf.probabilities import to_probabilities

MAX_SHORT_CODE_SIZE = 64
_NOISE_SAMPLE_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class Target:
    """The computations available to a server that has all weights, on NumPy arrays of any batch size.

    Most attributes mirror the model attributes of the same name.

    Attributes:
        source: The type of the source. A standalone "encoder" has one round, and no processor or decoder.
        feature_shape: The shape of one component. It is flat if the component joins several tensors or
            rounds.
        first_tensor_shape: The shape of the first of those tensors.
        extract: A fast path for `extract_features`, if the model has one.
        has_internal_noise: Whether the feature has randomness that the entropy input does not determine.
        pixel_range: A standalone encoder's input values for black and white.
    """

    name: str
    source: SourceKind
    sha256: str
    version: int | None = None
    method: str
    protection: str
    servers: int = 1
    encoding: Encoding = "numbers"
    guarantee: Guarantee | None = None
    costs: Costs = field(default_factory=Costs)
    data_origin: Mapping[str, object] = field(default_factory=dict)

    protocol_runner: ProtocolRunner
    extract: Callable[[np.ndarray], np.ndarray] | None = None
    quantize: str | None = None

    image_shape: tuple[int, ...]
    image_fit: ImageFit = STRETCH
    pixel_range: tuple[float, float] | None = None

    feature_shape: tuple[int, ...]
    first_tensor_shape: tuple[int, ...]
    d: int = 1
    counterparts: str | None = None
    can_pack: bool = False
    entropy_layout: Mapping[str, Sequence[int]] = field(default_factory=dict)
    has_internal_noise: bool = False

    class_names: list[str] = field(default_factory=list)
    num_classes: int = 0
    multi_label: bool = False
    output_kind: str = "probabilities"

    @property
    def rounds(self) -> int:
        """The number of round trips per image."""
        return len(self.protocol_runner.rounds)

    @property
    def sends_shares(self) -> bool:
        """Whether each server receives a secret share of the features."""
        return self.encoding == "shares"

    @property
    def has_readable_reply(self) -> bool:
        """Whether the server's reply to the first request is the decoder's input."""
        return self.source != "encoder" and self.rounds == 1 and not self.sends_shares

    @property
    def entropy_size(self) -> int:
        """The number of uniform random values that the first request consumes."""
        return self.protocol_runner.rounds[0].entropy_size

    @property
    def feature_size(self) -> int:
        """n, the number of elements in one component."""
        return math.prod(self.feature_shape)

    @property
    def has_short_code(self) -> bool:
        """Whether the feature has few enough elements for samples to cover its distribution."""
        return not self.sends_shares and self.feature_size <= MAX_SHORT_CODE_SIZE

    @property
    def is_noisy(self) -> bool:
        """Whether the encoder adds noise to the input's feature."""
        noise = self.get_entropy_slice("noise")
        return noise.stop > noise.start or self.has_internal_noise

    def get_entropy_slice(self, purpose: str) -> slice:
        """Return the slice of the entropy for `purpose`: "key", "counterparts" or "noise"."""
        start, stop = self.entropy_layout.get(purpose, (0, 0))
        return slice(start, stop)

    def sample_entropy(self, row_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return seeded entropy, for reproducibility. Simulated requests never leave the process."""
        return rng.random((row_count, self.entropy_size), dtype=np.float32)

    def encode(self, images: np.ndarray, entropy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features `(batch, d, n)` and keys of each image's first request."""
        features, keys = self.protocol_runner.rounds[0].send(images, entropy)
        if not np.isfinite(features).all():
            raise RennError(f"The encoder of {self.name} returns NaN or infinity. Train the model again.")
        return features, keys

    def process(self, features: np.ndarray) -> np.ndarray:
        """Return the server's replies to first-round `features`."""
        return self.protocol_runner.rounds[0].process(features)

    def decode(self, processed: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Decode the last round's replies to probabilities."""
        return self.to_probabilities(self.protocol_runner.decode(processed, keys))

    def classify(self, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the full model's probabilities for `images` in [0, 255], each sent as its own request."""
        return self.to_probabilities(self.protocol_runner.run(images, rng).scores)

    def to_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Convert the model's `scores` to probabilities if they are logits."""
        return to_probabilities(scores, self.output_kind, self.multi_label)

    def extract_features(self, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the device features `(batch, n)` before any noise, rotation or masking."""
        if self.extract and not self.is_noisy:
            return self.extract(images).reshape(len(images), -1)
        entropy = self.sample_entropy(len(images), rng)
        features, keys = self.encode(images, entropy)
        if self.sends_shares:
            return center(features[:, 1] - features[:, 0])
        return self.remove_noise(project_onto_phase(features, keys[:, :, 0]), images, entropy)

    def remove_noise(self, noisy_features: np.ndarray, images: np.ndarray, entropy: np.ndarray) -> np.ndarray:
        """Remove the noise from `noisy_features` `(batch, n)`, which `images` and `entropy` produced.

        Adding pi to the Box-Muller angles negates the noise, so the mean of the two features is noise-free.
        This needs only the exported encoder. Internal noise can only be reduced by averaging.
        """
        if not self.is_noisy:
            return noisy_features
        if self.has_internal_noise:
            samples = [self.encode(images, entropy)[0][:, 0] for _ in range(_NOISE_SAMPLE_COUNT)]
            return np.mean(samples, axis=0)
        noise_slice = self.get_entropy_slice("noise")
        angle_slice = slice((noise_slice.start + noise_slice.stop) // 2, noise_slice.stop)
        antithetic_entropy = entropy.copy()
        antithetic_entropy[:, angle_slice] = (entropy[:, angle_slice] + 0.5) % 1
        features, keys = self.encode(images, antithetic_entropy)
        return (noisy_features + project_onto_phase(features, keys[:, :, 0])) / 2
