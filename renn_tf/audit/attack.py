"""The API for writing an attack: a function in `attacks/` that maps an `AttackContext` to a `Guess`."""

from collections.abc import Callable
from dataclasses import dataclass

from renn_tf.audit.attack_models.decoding import from_phases
from renn_tf.audit.attack_models.phase_scorer import input_first, ordered, orient
from renn_tf.audit.records import Group
from renn_tf.audit.simulation.context import AttackContext, Guess, shared
from renn_tf.audit.simulation.target import MAX_SHORT_CODE_SIZE

__all__ = [
    "AttackContext",
    "Guess",
    "NotApplicable",
    "attack",
    "from_phases",
    "input_first",
    "ordered",
    "orient",
    "require_rotation",
    "require_short_code",
    "shared",
]

type AttackFunction = Callable[..., Guess]


class NotApplicable(Exception):
    """Raised by an attack that does not apply to the target. The message is stored in `audit.json`."""


@dataclass(frozen=True, kw_only=True)
class Attack:
    """A registered attack. The `attack` decorator documents the fields."""

    name: str
    title: str
    description: str
    run: AttackFunction
    group: Group = "stronger"
    requests: int = 1
    both_paths: bool = False
    slow: bool = False
    without_rotation: str | None = None

    @property
    def needs_key(self) -> bool:
        """Whether `run` also receives the true phases."""
        return self.group == "keyed"


ATTACK_REGISTRY: dict[str, Attack] = {}


def attack(
    name: str,
    title: str,
    description: str,
    group: Group = "stronger",
    requests: int = 1,
    both_paths: bool = False,
    slow: bool = False,
    without_rotation: str | None = None,
) -> Callable[[AttackFunction], AttackFunction]:
    """Return a decorator that registers an attack function.

    Args:
        name: The attack's key in `audit.json`.
        title: Its display name in the report.
        description: A one-sentence description for the report.
        group: The report group. Attacks in the group "keyed" also receive the true phases.
        requests: The number of requests per image that the attack observes.
        both_paths: Whether to also attack the model's alternate path: packed requests, or single-image
            requests if the model is built for packing.
        slow: Whether the attack trains large networks. Slow attacks are scheduled first.
        without_rotation: The description for a target with `d == 1`, if `description` would be wrong for it.
    """

    def register(run: AttackFunction) -> AttackFunction:
        ATTACK_REGISTRY[name] = Attack(
            name=name,
            title=title,
            description=description,
            run=run,
            group=group,
            requests=requests,
            both_paths=both_paths,
            slow=slow,
            without_rotation=without_rotation,
        )
        return run

    return register


def require_rotation(context: AttackContext) -> None:
    """Raise `NotApplicable` if the target does not rotate its features (`d == 1`)."""
    if context.target.d == 1:
        raise NotApplicable("Nothing is rotated, so there is no phase to find.")


def require_short_code(context: AttackContext) -> None:
    """Raise `NotApplicable` unless the code is short enough for training samples to cover its space."""
    if not context.target.has_short_code:
        raise NotApplicable(f"It is for codes of at most {MAX_SHORT_CODE_SIZE} numbers.")
