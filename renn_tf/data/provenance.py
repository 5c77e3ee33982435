"""The record of a model's training data, which keeps its training images out of later test splits."""

from typing import TypedDict

from renn_tf.data.exclusion_labels import is_exclusion_label
from renn_tf.data.split_hashes import SplitHashes


class DataProvenance(TypedDict, total=False):
    """The value of a model's `metadata["data"]`. A bundle's manifest holds only its public entries.

    Attributes:
        name: The name of the directory, file or dataset.
        split_seed: The seed of the random splits and of the random access groups.
        groups: The number of random access groups, if any.
        listed_groups: True if the classes are access groups that the user listed, as in a CSV file.
        people: With random groups, a checksum of the list of identities. Their names are never stored.
        name_checksum, pictures_checksum: If the test split is random, checksums of the name and of all images
            and labels. Different images give a different split.
        copies_together: True if the data had duplicate images, and each set of duplicates is in one split.
            Release 0.1 did not ensure that, and its models lack this key.
        excluded_classes, included_classes: The user's `exclude_classes` and `include_classes` decisions.
        split_hashes: The hashes of the images in each split, for this training run and all previous runs.
        split_restored: True if the `split_hashes` of a previous run changed the split, so that the seed alone
            does not reproduce it.
        omits_split_hashes: True in a manifest whose model has `split_hashes`.
    """

    name: str
    split_seed: int
    groups: int | None
    listed_groups: bool
    people: int
    name_checksum: int
    pictures_checksum: int
    copies_together: bool
    excluded_classes: list[str]
    included_classes: list[str]
    split_hashes: SplitHashes
    split_restored: bool
    omits_split_hashes: bool


def get_public_provenance(provenance: DataProvenance) -> DataProvenance:
    """Return the entries that may ship to every device.

    The hashes would let anyone test whether an image was trained on. With access groups, a class name is a
    person's name.
    """
    public_provenance = provenance.copy()
    public_provenance.pop("name", None)
    if public_provenance.pop("split_hashes", None):
        public_provenance["omits_split_hashes"] = True
    if provenance.get("groups") or provenance.get("listed_groups"):
        for key in ("excluded_classes", "included_classes"):
            if key in provenance:
                public_provenance[key] = [name for name in provenance[key] if is_exclusion_label(name)]
    return public_provenance
