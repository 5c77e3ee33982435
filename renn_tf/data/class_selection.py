"""Decide which of a source's labels are classes, and raise an error for an ambiguous name."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from renn_tf.data import exclusion_labels
from renn_tf.data.provenance import DataProvenance
from renn_tf.errors import RennError


class AmbiguousClassError(RennError):
    """A name may or may not be a class, and neither the user nor a model has decided it."""


@dataclass(frozen=True, kw_only=True)
class ClassDefaults:
    """The decisions that apply where `exclude_classes` and `include_classes` do not list a name.

    Attributes:
        excludes_undecided: Exclude an undecided name that resembles an exclusion label, instead of raising an
            error. This reproduces the data of a model or a run that recorded no decision.
    """

    excluded: Sequence[str] = ()
    included: Sequence[str] = ()
    excludes_undecided: bool = False

    @classmethod
    def from_provenance(
        cls,
        provenance: DataProvenance,
        class_names: Sequence[str] | None = None,
        *,
        excludes_undecided: bool = False,
    ) -> ClassDefaults:
        """Return the decisions that a model recorded. Each of its `class_names` is a class."""
        return cls(
            excluded=provenance.get("excluded_classes", ()),
            included=[*provenance.get("included_classes", ()), *(class_names or ())],
            excludes_undecided=excludes_undecided,
        )


class ClassSelection:
    """The decisions on class names for one load. It records those that it applies, for `Data.origin`."""

    def __init__(
        self,
        exclude_classes: str | Sequence[str] | None = None,
        include_classes: str | Sequence[str] | None = None,
        defaults: ClassDefaults | None = None,
    ) -> None:
        defaults = defaults or ClassDefaults()
        self._arguments = {
            "exclude_classes": _index_names(exclude_classes),
            "include_classes": _index_names(include_classes),
        }
        excluded, included = self._arguments.values()
        if conflicts := excluded.keys() & included.keys():
            raise RennError(
                "`exclude_classes` and `include_classes` must not share a name. "
                f"Received: name={excluded[min(conflicts)]!r}"
            )
        self._is_excluded = {
            **dict.fromkeys(_index_names(defaults.included), False),
            **dict.fromkeys(_index_names(defaults.excluded), True),
            **dict.fromkeys(included, False),
            **dict.fromkeys(excluded, True),
        }
        self._listed_exclusions = {*excluded, *_index_names(defaults.excluded)}
        self._excludes_undecided = defaults.excludes_undecided
        self._applied: dict[str, bool] = {}

    @property
    def excluded_classes(self) -> tuple[str, ...]:
        """The names that a decision has excluded so far."""
        return tuple(sorted(name for name, is_excluded in self._applied.items() if is_excluded))

    @property
    def included_classes(self) -> tuple[str, ...]:
        """The ambiguous names that a decision has included so far."""
        return tuple(sorted(name for name, is_excluded in self._applied.items() if not is_excluded))

    def get_decision(self, name: str) -> bool | None:
        """Return True if `name` is excluded, False if it is included, and None if it is undecided."""
        is_excluded = self._is_excluded.get(_normalize_name(name))
        if is_excluded is not None:
            self._applied[name] = is_excluded
        return is_excluded

    def require_decision(self, name: str, alternative: str = "an exclusion label") -> bool:
        """Return True if the ambiguous `name` is excluded. If it is undecided, raise an error."""
        is_excluded = self.get_decision(name)
        if is_excluded is not None:
            return is_excluded
        if self._excludes_undecided:
            return True
        raise AmbiguousClassError(
            f"{name!r} could be a class or {alternative}. Add it to `include_classes` to train on its "
            "images, or to `exclude_classes` to exclude them."
        )

    def find_excluded(self, names: Iterable[str]) -> set[str]:
        """Return the labels among `names` whose images are excluded."""
        distinct_names = set(names)
        return {name for name in sorted(distinct_names) if self._is_excluded_label(name, distinct_names)}

    def check_arguments_applied(self, source: str) -> None:
        """Raise for a name in the arguments that had no effect, which is probably a typo."""
        applied_keys = _index_names(list(self._applied))
        rules = {
            "exclude_classes": f"must name classes of {source}",
            "include_classes": (
                f"must name labels of {source} that resemble an exclusion label, since every other class is "
                "included already"
            ),
        }
        for parameter, names in self._arguments.items():
            if unused_names := [name for key, name in names.items() if key not in applied_keys]:
                raise RennError(f"`{parameter}` {rules[parameter]}. Received: {parameter}={unused_names}")

    def _is_excluded_label(self, name: str, labels: set[str]) -> bool:
        if not exclusion_labels.is_exclusion_label(name):
            return _normalize_name(name) in self._listed_exclusions and bool(self.get_decision(name))
        is_excluded = self.get_decision(name)
        if is_excluded is not None:
            return is_excluded
        if self._excludes_undecided:
            return name in exclusion_labels.find_legacy_exclusions(labels)
        if exclusion_labels.is_unambiguous_exclusion(name, labels):
            return True
        return not exclusion_labels.is_unambiguous_class(name, labels) and self.require_decision(name)


def _index_names(names: str | Sequence[str] | None) -> dict[str, str]:
    """Return each name under its normalized form."""
    name_list = [names] if isinstance(names, str) else [str(name) for name in names or ()]
    return {_normalize_name(name): name for name in name_list}


def _normalize_name(name: str) -> str:
    """Return the lookup key of `name`. Case and punctuation are ignored only for exclusion labels."""
    return (
        exclusion_labels.to_alphanumeric(name)
        if exclusion_labels.is_exclusion_label(name)
        else unicodedata.normalize("NFC", name)
    )
