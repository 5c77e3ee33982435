"""Declare, validate and describe the options of a method."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Self, TypeGuard

import numpy as np

from renn_tf.errors import RennError


@dataclass(frozen=True)
class Constraint:
    """A predicate on an option's value, and a `description` that completes "The value must be ..."."""

    description: str
    accepts: Callable[[object], bool]


def is_integer(value: object) -> TypeGuard[int]:
    """Whether `value` is an integer other than a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_finite(value: object) -> TypeGuard[float]:
    """Whether `value` is a finite real number other than a bool."""
    return isinstance(value, Real) and not isinstance(value, bool) and -math.inf < float(value) < math.inf


def make_range_constraint(min_value: int, max_value: int) -> Constraint:
    """Return a constraint that accepts the integers from `min_value` to `max_value`, inclusive."""
    return Constraint(
        f"an integer from {min_value} to {max_value}",
        lambda value: is_integer(value) and min_value <= value <= max_value,
    )


def make_choice_constraint(*choices: str) -> Constraint:
    """Return a constraint that accepts only `choices`."""
    return Constraint(f"one of {', '.join(choices)}", lambda value: value in choices)


BOOLEAN = Constraint("true or false", lambda value: isinstance(value, bool))
POSITIVE_INTEGER = Constraint("a positive integer", lambda value: is_integer(value) and value > 0)
POSITIVE_NUMBER = Constraint("a positive number", lambda value: is_finite(value) and value > 0)
NON_NEGATIVE_NUMBER = Constraint("a non-negative number", lambda value: is_finite(value) and value >= 0)


@dataclass(frozen=True)
class Option:
    """The specification of one option. If `default` is None, `help` describes the default behavior."""

    default: object
    constraint: Constraint
    help: str


def option(default: object, constraint: Constraint, help: str) -> Any:
    """Declare a field of an `Options` class, as `dataclasses.field` does for a dataclass."""
    metadata = {"option": Option(default, constraint, help)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of one method. The constructor raises `RennError` for a value that violates its constraint.

    Attributes:
        summary: A one-line description of the method, for a user who is choosing between methods.

    Example:
        >>> from renn_tf import options
        >>> options.BoundedOptions(bits=6).code_size
        4
        >>> options.BY_METHOD["renn"].describe()["critic_weight"].default
        0.01
    """

    summary: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, spec in self.describe().items():
            value = getattr(self, name)
            if isinstance(value, np.generic):  # options are saved as JSON
                value = value.item()
                self._set_field(name, value)
            is_unset = value is None and spec.default is None
            if not is_unset and not spec.constraint.accepts(value):
                raise RennError(f"`{name}` must be {spec.constraint.description}. Received: {name}={value!r}")

    @classmethod
    def describe(cls) -> dict[str, Option]:
        """Map each option's name to its default, constraint and help text."""
        return {field.name: field.metadata["option"] for field in dataclasses.fields(cls)}

    @classmethod
    def complete(cls, method: str, given: Mapping[str, object]) -> dict[str, Any]:
        """Return the defaults, overridden by the values in `given` that are not None."""
        values = {name: spec.default for name, spec in cls.describe().items()}
        for name, value in given.items():
            if value is None:
                continue
            if name not in values:
                valid_names = ", ".join(values) or "no options"
                raise RennError(f"The {method} method has no option {name!r}. It takes: {valid_names}.")
            values[name] = value
        return values

    @classmethod
    def parse(cls, method: str, given: Mapping[str, object]) -> Self:
        """Create validated options from the overrides in `given`. `method` is used in error messages."""
        return cls(**cls.complete(method, given))

    def as_dict(self) -> dict[str, Any]:
        """Map each option's name to its value, as stored in `model.provenance.options`."""
        return dataclasses.asdict(self)

    def _set_field(self, name: str, value: object) -> None:
        """Set a field of the frozen dataclass, from `__post_init__`."""
        object.__setattr__(self, name, value)
