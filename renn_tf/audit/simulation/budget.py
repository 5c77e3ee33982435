"""The attack budgets behind the `effort` option, and their scaling to the size of a target's requests."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from renn_tf.errors import RennError, make_unknown_name_error

if TYPE_CHECKING:  # the CLI validates `effort` before it imports SciPy
    from renn_tf.audit.simulation.target import Target

# With fewer test images, an attack at chance cannot be distinguished from one that achieves a quarter of the
# possible advantage.
MIN_TEST_IMAGES = 80
# The number of requests for each image that is sent repeatedly.
MAX_REPEATS = 10
_MIN_TRAIN_REQUESTS = 100
_MIN_VALIDATION_COUNT = 16
_MIN_REPEATED_COUNT = 12
_MAX_SMALL_TARGET_BYTES = 1 << 18
_FLOAT_BYTES = 4
# Chance accuracy has the highest variance with few classes, so ruling out label leakage needs more images.
_MIN_TEST_IMAGES_BY_CLASS_COUNT = {2: 250, 3: 130}


@dataclass(frozen=True, kw_only=True)
class AttackBudget:
    """Upper bounds on an audit's sample counts, and the size and training length of its attack models.

    Attributes:
        train_count: The number of requests that attack models train on.
        labeled_count: The number of images for classifiers of pooled features, if above `train_count`.
        validation_count: The number of requests on which attackers select hyperparameters.
        test_count: The number of images on which attacks are scored.
        repeated_count: The number of images that are sent repeatedly.
        gallery_size: The number of known images among which an attacker searches for a request's input.
        memory_bytes: The memory limit for the training requests. The other counts scale down with them.
        width: The base channel count of attack networks.
        pca_size: The number of principal components that linear attack models use.
        inverter_steps: Training steps for a network that reconstructs images.
        classifier_steps: Training steps for a network that predicts labels.
        scorer_steps: Training steps for a network that scores phases.
        uses_paper_networks: Whether the RENN paper's attacks use its U-Net and ResNets, not compact networks.
    """

    name: str
    train_count: int
    labeled_count: int = 0
    validation_count: int
    test_count: int
    repeated_count: int
    gallery_size: int
    memory_bytes: int
    width: int
    pca_size: int
    inverter_steps: int
    classifier_steps: int
    scorer_steps: int
    uses_paper_networks: bool = False


_MEBIBYTE = 1 << 20
_TINY = AttackBudget(
    name="tiny",
    train_count=400,
    validation_count=48,
    test_count=48,
    repeated_count=44,
    gallery_size=200,
    memory_bytes=640 * _MEBIBYTE,
    width=8,
    pca_size=48,
    inverter_steps=40,
    classifier_steps=30,
    scorer_steps=150,
)
_QUICK = AttackBudget(
    name="quick",
    train_count=4000,
    labeled_count=12000,
    validation_count=250,
    test_count=500,
    repeated_count=266,
    gallery_size=5000,
    memory_bytes=640 * _MEBIBYTE,
    width=32,
    pca_size=256,
    inverter_steps=500,
    classifier_steps=300,
    scorer_steps=600,
)
_FULL = AttackBudget(
    name="full",
    train_count=50000,
    validation_count=1000,
    test_count=2000,
    repeated_count=666,
    gallery_size=5000,
    memory_bytes=8192 * _MEBIBYTE,
    width=64,
    pca_size=1024,
    inverter_steps=10000,
    classifier_steps=10000,
    scorer_steps=10000,
    uses_paper_networks=True,
)
BUDGETS = {budget.name: budget for budget in (_TINY, _QUICK, _FULL)}


def get_budget(effort: str | AttackBudget) -> AttackBudget:
    """Return the budget named `effort`. An `AttackBudget` is returned unchanged."""
    if isinstance(effort, AttackBudget):
        return effort
    if effort not in BUDGETS:
        raise make_unknown_name_error("effort", effort, BUDGETS)
    return BUDGETS[effort]


def compute_bytes_per_request(target: Target) -> int:
    """Return the memory for one training request, including its image and every view of its feature."""
    view_count = target.servers + 1 if target.sends_shares else 1
    return _FLOAT_BYTES * ((target.d + view_count) * target.feature_size + math.prod(target.image_shape))


def compute_inference_batch_size(target: Target, max_size: int) -> int:
    """Return the number of images per call of `target`: a multiple of 64, or 16 for large requests."""
    batch_count = (1 << 20) // compute_bytes_per_request(target)
    return min(64 * batch_count, max_size) if batch_count else 16


def is_small_target(target: Target) -> bool:
    """Return whether requests and reconstructions are small enough to run several attacks concurrently."""
    return compute_bytes_per_request(target) + _compute_prediction_bytes(target) <= _MAX_SMALL_TARGET_BYTES


def scale_budget(budget: AttackBudget, target: Target) -> AttackBudget:
    """Raise the sample counts for short codes, whose leaks are small, and lower them to fit in memory.

    Raises:
        RennError: If too few requests fit in `budget.memory_bytes` to train the attack models.
    """
    max_requests = budget.memory_bytes // compute_bytes_per_request(target)
    if max_requests < _MIN_TRAIN_REQUESTS:
        raise _create_too_large_error(budget, target, max_requests)
    if target.has_short_code:
        budget = replace(
            budget,
            train_count=3 * budget.train_count,
            validation_count=4 * budget.validation_count,
            test_count=4 * budget.test_count,
            repeated_count=2 * budget.repeated_count,
        )
    if target.sends_shares:  # each sample runs every round on both servers
        budget = replace(
            budget,
            train_count=budget.train_count // 2,
            repeated_count=budget.repeated_count // 4,
            gallery_size=budget.gallery_size // 5,
        )
    affordable_test_count = min(
        2 * max_requests // 5, budget.memory_bytes // (4 * _compute_prediction_bytes(target))
    )
    required_test_count = min(
        _MIN_TEST_IMAGES_BY_CLASS_COUNT.get(target.num_classes, MIN_TEST_IMAGES), max_requests
    )
    test_count = min(budget.test_count, max(affordable_test_count, required_test_count))
    target_sample_count = test_count + test_count // 3  # one validation image per three test images
    return replace(
        budget,
        train_count=min(budget.train_count, max_requests),
        validation_count=min(budget.validation_count, max(max_requests // 6, _MIN_VALIDATION_COUNT)),
        test_count=test_count,
        repeated_count=max(
            min(budget.repeated_count, max_requests // (2 * MAX_REPEATS)), _MIN_REPEATED_COUNT
        ),
        gallery_size=max(min(budget.gallery_size, 5 * max_requests // 4), target_sample_count),
    )


def _compute_prediction_bytes(target: Target) -> int:
    """Return the memory for an attack's d candidate reconstructions of one request."""
    return _FLOAT_BYTES * target.d * math.prod(target.image_shape)


def _create_too_large_error(budget: AttackBudget, target: Target, max_requests: int) -> RennError:
    message = (
        f"{target.name} is too large for a {budget.name} audit: at {target.d} x {target.feature_size:,} "
        f"elements per request, only {max_requests} requests fit in memory, and the attackers need "
        f"{_MIN_TRAIN_REQUESTS}. Audit a model with smaller images, a later cut or a smaller d"
    )
    for candidate in BUDGETS.values():
        if candidate.memory_bytes // compute_bytes_per_request(target) >= _MIN_TRAIN_REQUESTS:
            return RennError(
                f'{message}, or use `effort="{candidate.name}"`, which takes more memory and time.'
            )
    return RennError(f"{message}.")
