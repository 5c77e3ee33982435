"""Each documented dataset, through its TFDS builder, from small archives with the real layout."""

import gzip
import hashlib
import io
import tarfile
import zipfile

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.datasets.celeb_a.celeb_a_dataset_builder import ATTR_HEADINGS, LANDMARK_HEADINGS
from tensorflow_datasets.image_classification import mnist

from renn_tf import data
from renn_tf.data.dataset import concatenate_splits
from renn_tf.data.readers.tfds import PRIVATE_ATTRIBUTES


@pytest.fixture
def load(tmp_path, monkeypatch, offline):
    """Return `data.load` for a builder whose downloads are these files. Only the checksums are replaced."""

    def load_dataset(name, builder, files, **options):
        for file, file_bytes in files.items():
            (tmp_path / file).write_bytes(file_bytes)
        infos = {
            url: tfds.download.checksums.UrlInfo(
                len(file_bytes), hashlib.sha256(file_bytes).hexdigest(), file
            )
            for url, info in tfds.builder_cls(builder).url_infos.items()
            if (file_bytes := files.get(file := info.filename))
        }
        monkeypatch.setattr(tfds.builder_cls(builder), "url_infos", infos)
        return data.load(name, data_dir=tmp_path / "prepared", manual_dir=tmp_path, **options)

    return load_dataset


def make_tgz(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, file_bytes in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(file_bytes)
            archive.addfile(member, io.BytesIO(file_bytes))
    return buffer.getvalue()


def encode_image(pixel_value, size=(12, 9), mode="RGB", image_format="JPEG"):
    buffer = io.BytesIO()
    Image.new("L", size, pixel_value).convert(mode).save(buffer, image_format)
    return buffer.getvalue()


def encode_lines(rows):
    return "".join(f"{row}\n" for row in rows).encode()


def get_labeled_pixel_values(loaded, split=None):
    images, labels, _ = (split or loaded.test).arrays()
    return {(loaded.class_names[y], int(x[0, 0, 0])) for x, y in zip(images, labels, strict=True)}


@pytest.mark.parametrize(("name", "last_class"), [("mnist", "9"), ("fashion_mnist", "Ankle boot")])
def test_load_reads_mnist_and_fashion_mnist(name, last_class, load, monkeypatch):
    monkeypatch.setattr(mnist, "_TRAIN_EXAMPLES", 10)
    monkeypatch.setattr(mnist, "_TEST_EXAMPLES", 1)
    files = {}
    for split, labels in (("train", bytes(range(10))), ("t10k", bytes([9]))):
        pixels = b"".join(bytes([20 * label]) * 784 for label in labels)
        files[f"{split}-images-idx3-ubyte.gz"] = gzip.compress(bytes(16) + pixels)
        files[f"{split}-labels-idx1-ubyte.gz"] = gzip.compress(bytes(8) + labels)
    loaded = load(name, name, files)
    assert (loaded.image_shape, loaded.num_classes, get_labeled_pixel_values(loaded)) == (
        (28, 28, 1),
        10,
        {(last_class, 180)},
    )


def test_load_reads_cifar10(load):
    files = {f"data_batch_{n}.bin": bytes([n]) * 3073 for n in range(1, 6)}
    files |= {
        "test_batch.bin": bytes([3]) + bytes([70]) * 3072,
        "batches.meta.txt": encode_lines("abcdefghij"),
    }
    archive = make_tgz({f"cifar-10-batches-bin/{name}": file_bytes for name, file_bytes in files.items()})
    loaded = load("cifar10", "cifar10", {"cifar-10-binary.tar.gz": archive})
    assert (loaded.image_shape, len(loaded.train), get_labeled_pixel_values(loaded)) == (
        (32, 32, 3),
        5,
        {("d", 70)},
    )


def test_load_reads_cifar100_fine_and_coarse(load):
    files = {
        "train.bin": bytes([1]) * 3074 + bytes([2]) * 3074,
        "test.bin": bytes([19, 99]) + bytes([70]) * 3072,
        "coarse_label_names.txt": encode_lines(f"coarse{n}" for n in range(20)),
        "fine_label_names.txt": encode_lines(f"fine{n}" for n in range(100)),
    }
    archive = {"cifar-100-binary.tar.gz": make_tgz({f"cifar-100-binary/{k}": v for k, v in files.items()})}
    fine, coarse = (load(name, "cifar100", archive) for name in ("cifar100", "cifar100_coarse"))
    assert (get_labeled_pixel_values(fine), get_labeled_pixel_values(coarse)) == (
        {("fine99", 70)},
        {("coarse19", 70)},
    )
    assert coarse.private_names == fine.class_names and coarse.test.private_labels.tolist() == [99]


def test_load_reads_cub_species_names(load):
    birds = {"001.Sooty_Albatross": 40, "200.Common_Yellowthroat": 200}
    paths = {f"{bird}/{bird[4:]}_{n}": pixel_value for bird, pixel_value in birds.items() for n in range(2)}
    images = {
        f"CUB_200_2011/images/{path}.jpg": encode_image(pixel_value) for path, pixel_value in paths.items()
    }
    lists = {
        "CUB_200_2011/images.txt": encode_lines(f"{n} {path}.jpg" for n, path in enumerate(paths)),
        "CUB_200_2011/train_test_split.txt": encode_lines(f"{n} {n % 2}" for n in range(4)),
        "CUB_200_2011/bounding_boxes.txt": encode_lines(f"{n} 1.0 1.0 5.0 5.0" for n in range(4)),
    }
    masks = {f"segmentations/{path}.png": encode_image(255, mode="L", image_format="PNG") for path in paths}
    files = {"CUB_200_2011.tgz": make_tgz(images | lists), "segmentations.tgz": make_tgz(masks)}
    loaded = load("caltech_birds2011", "caltech_birds2011", files)
    assert loaded.num_classes == 200
    assert get_labeled_pixel_values(loaded) == {("sooty_albatross", 40), ("common_yellowthroat", 200)}


def test_load_reads_imagenette_from_single_archive(load):
    names = ("train/n01440764/a", "train/n02102040/b", "val/n02102040/c")
    archive = make_tgz({f"imagenette2-160/{name}.JPEG": encode_image(60 * n) for n, name in enumerate(names)})
    loaded = load("imagenette/160px-v2", "imagenette", {"imagenette2-160.tgz": archive})
    assert (loaded.num_classes, get_labeled_pixel_values(loaded)) == (10, {("n02102040", 120)})


def test_load_reads_celeba_attributes_and_identities(load):
    names, identities = [f"{n:06}.jpg" for n in range(8)], [3, 3, 3, 80, 80, 80, 81, 81]
    attributes = np.random.default_rng(0).choice([-1, 1], (8, 40))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for n, name in enumerate(names):
            archive.writestr(f"img_align_celeba/{name}", encode_image(10 * n, (178, 218)))

    def encode_table(rows, *header_rows):
        return encode_lines(
            [*header_rows, *(" ".join(map(str, (n, *row))) for n, row in zip(names, rows, strict=True))]
        )

    files = {
        "img_align_celeba.zip": buffer.getvalue(),
        "list_eval_partition.txt": encode_table([[n % 3] for n in range(8)]),
        "list_attr_celeba.txt": encode_table(attributes, 8, " ".join(ATTR_HEADINGS)),
        "list_landmarks_align_celeba.txt": encode_table(
            np.ones((8, 10), int), 8, " ".join(LANDMARK_HEADINGS)
        ),
        "identity_CelebA.txt": encode_table([[identity] for identity in identities]),
    }
    loaded = load("celeb_a", "celeb_a", files)
    images, public, private = loaded.test.arrays()
    rows = images[:, 0, 0, 0] // 10
    assert sorted(rows) == [2, 5] and len(loaded.validation) == 3
    assert loaded.num_classes == 30 and loaded.private_names == list(PRIVATE_ATTRIBUTES)
    for labels, columns in ((public, loaded.class_names), (private, loaded.private_names)):
        np.testing.assert_array_equal(
            labels, attributes[rows][:, list(map(ATTR_HEADINGS.index, columns))] > 0
        )

    faces = load("celeb_a_identities", "celeb_a", files)
    assert faces.image_shape == (64, 64, 3) and set(faces.test.labels) == set(faces.train.labels) == {0, 1}
    all_samples = get_labeled_pixel_values(
        faces, concatenate_splits(faces.train, faces.validation, faces.test)
    )
    assert all_samples == {(str(identity), 10 * n) for n, identity in enumerate(identities[:6])}
