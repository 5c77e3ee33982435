"""The datasets of the runs, loaded from tensorflow-datasets or from a local copy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from renn_tf import data
from renn_tf.errors import RennError

_CIFAR10_VEHICLES = (0, 1, 8, 9)  # airplane, automobile, ship and truck


@dataclass(frozen=True)
class Dataset:
    """A classification task.

    Attributes:
        source: The name passed to `renn_tf.data.load`, and the key of a local copy.
        class_count: The required number of classes, so that results from a wrong file never enter a table.
        vehicle_classes: If not empty, the task is to predict whether the class is one of these, and the
            original class becomes the private label.
    """

    title: str
    source: str
    shape: tuple[int, int, int]
    class_count: int
    vehicle_classes: tuple[int, ...] = ()

    def load(
        self, local_datasets: Mapping[str, str], data_dir: Path | None, manual_dir: Path | None
    ) -> data.Data:
        """Load the local copy if `local_datasets` has one, and otherwise the TFDS dataset."""
        source = local_datasets.get(self.source, self.source)
        if self.source in local_datasets or source == "sample":
            dataset = data.load(source, self.shape)
        else:
            dataset = data.load(source, self.shape, data_dir=data_dir, manual_dir=manual_dir)
        if dataset.num_classes != self.class_count:
            raise RennError(
                f"A local copy of {self.source} must have {self.class_count} classes. "
                f"Received: {source!r}, with {dataset.num_classes} classes"
            )
        if not self.vehicle_classes:
            return dataset
        return replace(
            dataset,
            class_names=["animal", "vehicle"],
            private_names=dataset.class_names,
            train=self._relabel_as_vehicle(dataset.train),
            validation=self._relabel_as_vehicle(dataset.validation),
            test=self._relabel_as_vehicle(dataset.test),
        )

    def _relabel_as_vehicle(self, split: data.Split) -> data.Split:
        is_vehicle = np.isin(split.labels, self.vehicle_classes).astype(int)
        return replace(split, labels=is_vehicle, private_labels=split.labels)


DATASETS = {
    "cifar10": Dataset("CIFAR-10", "cifar10", shape=(32, 32, 3), class_count=10),
    "cifar10_vehicles": Dataset(
        "CIFAR-10, vehicle or animal",
        "cifar10",
        shape=(32, 32, 3),
        class_count=10,
        vehicle_classes=_CIFAR10_VEHICLES,
    ),
    "cifar100": Dataset("CIFAR-100", "cifar100", shape=(32, 32, 3), class_count=100),
    "cifar100_coarse": Dataset(
        "CIFAR-100, 20 superclasses", "cifar100_coarse", shape=(32, 32, 3), class_count=20
    ),
    "cub": Dataset("CUB-200-2011", "caltech_birds2011", shape=(224, 224, 3), class_count=200),
    "celeba": Dataset("CelebA", "celeb_a", shape=(224, 224, 3), class_count=30),
    "fashion_mnist": Dataset("Fashion-MNIST", "fashion_mnist", shape=(28, 28, 1), class_count=10),
    "flowers64": Dataset("flowers at 64 pixels", "tf_flowers", shape=(64, 64, 3), class_count=5),
    "flowers128": Dataset("flowers at 128 pixels", "tf_flowers", shape=(128, 128, 3), class_count=5),
}
