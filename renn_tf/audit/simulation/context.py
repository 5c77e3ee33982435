"""An attack's input (`AttackContext`) and output (`Guess`), and the ground truth for scoring."""

import functools
import math
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from renn_tf.audit.records import Role
from renn_tf.audit.simulation.budget import AttackBudget
from renn_tf.audit.simulation.target import Target

type Labels = dict[str, np.ndarray]
"""Maps "label", and "private_label" if the data has one, to an array with one row per image."""


@dataclass
class Requests:
    """A batch of requests with their ground truth.

    Attributes:
        images: The input images, as uint8.
        features: The features that were sent, `(count, d, n)`.
        keys: The rotation matrices, `(count, d, d)`.
        input_features: Each input's feature with noise and before rotation, `(count, n)`.
        clean_features: `input_features` without the noise.
        counterpart_indices: For packed requests, the indices of the other images, `(count, d - 1)`.
    """

    images: np.ndarray
    labels: Labels
    features: np.ndarray
    keys: np.ndarray
    input_features: np.ndarray
    clean_features: np.ndarray
    counterpart_indices: np.ndarray | None = None

    @property
    def phases(self) -> np.ndarray:
        """The true phases, `(count, d)`."""
        return self.keys[:, :, 0]

    def unrotate(self, rows: slice | np.ndarray) -> np.ndarray:
        """Return the requests at `rows` unrotated: the input first, then the counterparts."""
        return self.keys[rows].transpose(0, 2, 1) @ self.features[rows]


class LabeledFeatures(NamedTuple):
    """Pooled device features, one vector per image, and their labels."""

    features: np.ndarray
    labels: Labels


@dataclass
class AttackContext:
    """What an honest-but-curious server knows: the weights, the training data and intercepted requests.

    Attributes:
        effort: The attack budget.
        label_sizes: The number of classes or attributes of each label type.
        train: Requests that the server generated itself, so it knows their keys.
        validation: More such requests, for selecting hyperparameters.
        labelled: Pooled features of training images, with their labels.
        intercepted: Requests for held-out images, `(count, d, n)`.
        resent: Ten requests for each of the first of those images, `(repeated_count, 10, d, n)`. The first of
            the ten is the intercepted request.
        gallery: The noise-free features of known images, including the inputs, `(size, n)`.
        parent: The context of the audit's first view, or None in that context.
    """

    target: Target
    effort: AttackBudget
    seed: int
    label_sizes: dict[str, int]
    train: Requests
    validation: Requests
    labelled: LabeledFeatures
    intercepted: np.ndarray
    resent: np.ndarray
    gallery: np.ndarray
    parent: AttackContext | None = None
    cache: dict[object, object] = field(default_factory=dict, init=False)
    locks: dict[object, threading.Lock] = field(default_factory=dict, init=False)

    @property
    def main(self) -> AttackContext:
        """The context of the audit's first view, which caches the results that all views share."""
        return self.parent or self

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a generator seeded by `purpose`, so that attacks do not affect each other's results."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    def shaped(self, features: np.ndarray) -> np.ndarray:
        """Reshape the last axis of `features` to the target's `feature_shape`."""
        return features.reshape(*features.shape[:-1], *self.target.feature_shape)

    def first_tensor(self, features: np.ndarray) -> np.ndarray:
        """Return the first tensor of `features` `(count, ...)`, unflattened. Most targets send only one."""
        shape = self.target.first_tensor_shape
        return features.reshape(len(features), -1)[:, : math.prod(shape)].reshape(-1, *shape)

    def label_columns(self) -> dict[str, slice]:
        """Return the column slice of each label type in `targets()`."""
        columns = {}
        start = 0
        for label_type, size in self.label_sizes.items():
            columns[label_type] = slice(start, start + size)
            start += size
        return columns

    def targets(self, labels: Labels | None = None) -> np.ndarray:
        """Return `labels` (by default the training labels) as concatenated one-hot or multi-hot rows."""
        columns = []
        for label_type, values in (labels or self.train.labels).items():
            if values.ndim == 1:
                values = values[:, None] == np.arange(self.label_sizes[label_type])
            columns.append(values)
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def prior(self, kind: str) -> np.ndarray:
        """Return the fraction of training images in each class, or with each attribute, `(1, size)`."""
        labels = self.labelled.labels[kind]
        if labels.ndim == 2:
            return labels.mean(axis=0, keepdims=True)
        return np.bincount(labels, minlength=self.label_sizes[kind])[None] / len(labels)

    def split_labels(self, scores: np.ndarray) -> Labels:
        """Split `scores`, which has the column layout of `targets()`, by label type."""
        return {label_type: scores[:, columns] for label_type, columns in self.label_columns().items()}


@dataclass
class Guess:
    """An attack's predictions for the first `count` intercepted requests. Every field is optional.

    Attributes:
        phases: k candidate phases per request, the most likely first, `(count, k, d)`.
        images: The reconstruction at each candidate phase, in [0, 1], `(count, k, H, W, C)`.
        labels: Scores for each label type. An attribute is predicted present above 0.5.
        gallery: A score for each gallery image, higher if more likely, `(count, size)`.
        candidate_labels: Scores for each label type at each candidate phase, `(count, k, classes)`.
    """

    phases: np.ndarray | None = None
    images: np.ndarray | None = None
    labels: Labels = field(default_factory=dict)
    gallery: np.ndarray | None = None
    candidate_labels: Labels = field(default_factory=dict)


@dataclass
class View:
    """One party's observations and their ground truth. Only rows with `is_test` count toward a metric.

    `role` is "server", "other path" (packed requests for a model built for single images, or the reverse) or
    "control" (two colluding servers, the equivalent of an attacker with the key).
    """

    name: str
    title: str
    context: AttackContext
    truth: Requests
    is_test: np.ndarray
    role: Role = "server"


def shared[Result](build: Callable[[AttackContext], Result]) -> Callable[[AttackContext], Result]:
    """Decorate `build` so that it runs once per context. The cache is shared by all attacks and threads."""

    @functools.wraps(build)
    def get_or_build(context: AttackContext) -> Result:
        with context.locks.setdefault(build, threading.Lock()):
            if build not in context.cache:
                context.cache[build] = build(context)
        return cast(Result, context.cache[build])

    return get_or_build
