import hashlib
import io
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds

from renn_tf import data
from renn_tf.data.readers import tfds_download
from renn_tf.errors import RennError

IMAGES = np.random.default_rng(0).integers(0, 256, (24, 5, 7, 3), dtype=np.uint8)
_buffer = io.BytesIO()
np.save(_buffer, IMAGES)
ARCHIVE = _buffer.getvalue()
URL = "http://127.0.0.1:9/tiles.npy"
URL_INFOS = {
    URL: tfds.download.checksums.UrlInfo(len(ARCHIVE), hashlib.sha256(ARCHIVE).hexdigest(), "tiles.npy")
}


class RennTiles(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    url_infos = URL_INFOS

    def _info(self):
        features = {"photo": tfds.features.Image(), "kind": tfds.features.ClassLabel(names=["even", "odd"])}
        return self.dataset_info_from_configs(
            features=tfds.features.FeaturesDict(features), supervised_keys=("photo", "kind")
        )

    def _split_generators(self, dl_manager):
        images = np.load(dl_manager.download(URL))
        return {
            "train": self._generate_examples(images[:20], True),
            "validation": self._generate_examples(images[20:], True),
            "test": self._generate_examples(images[:3], False),
        }

    def _generate_examples(self, images, labeled):
        for index, image in enumerate(images):
            yield index, {"photo": image, "kind": int(image[0, 0, 0] % 2) if labeled else -1}


pytestmark = pytest.mark.usefixtures("offline")


def test_load_prepares_builder_from_manual_files_and_reuses_result(tmp_path, capsys):
    (tmp_path / "tiles.npy").write_bytes(ARCHIVE)
    first_data = data.load("renn_tiles", data_dir=tmp_path / "prepared", manual_dir=tmp_path)
    (tmp_path / "tiles.npy").unlink()
    second_data = data.load("renn_tiles", data_dir=tmp_path / "prepared")
    assert (
        first_data.class_names == ["even", "odd"] and len(first_data.train) + len(first_data.validation) == 20
    )
    images, labels, _ = first_data.test.arrays()
    assert sorted(map(bytes, images)) == sorted(map(bytes, IMAGES[20:]))
    np.testing.assert_array_equal(labels, images[:, 0, 0, 0] % 2)
    np.testing.assert_array_equal(first_data.train.arrays()[0], second_data.train.arrays()[0])
    assert capsys.readouterr().out == ""


def test_load_reports_manual_file_with_wrong_checksum(tmp_path):
    (tmp_path / "tiles.npy").write_text("<html>Quota exceeded</html>")
    with pytest.raises(RennError, match=r"tiles\.npy.*wrong checksum"):
        data.load("renn_tiles", data_dir=tmp_path / "prepared", manual_dir=tmp_path)


def test_load_names_opencv_extra_before_downloading_cub(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(RennError, match=r"caltech_birds2011 requires.*\[opencv\]"):
        data.load("caltech_birds2011", data_dir=tmp_path)


def test_load_names_opencv_extra_when_builder_fails_to_import_cv2(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.setattr(RennTiles, "_generate_examples", lambda *_: tfds.core.lazy_imports.cv2)
    (tmp_path / "tiles.npy").write_bytes(ARCHIVE)
    with pytest.raises(RennError, match=r"renn_tiles requires.*\[opencv\]"):
        data.load("renn_tiles", data_dir=tmp_path / "prepared", manual_dir=tmp_path)


def test_load_offline_lists_missing_files(tmp_path):
    (tmp_path / "img_align_celeba.zip").touch()
    with pytest.raises(
        RennError, match=r"cannot be reached\.\n.*identity_CelebA\.txt.*`manual_dir`"
    ) as error:
        data.load("celeb_a", data_dir=tmp_path / "prepared", manual_dir=tmp_path)
    assert "img_align_celeba.zip" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "url", "files"),
    [
        ("caltech_birds2011", "data.caltech.edu", "CUB_200_2011.tgz, segmentations.tgz"),
        ("imagenette", "imagenette2.tgz", "imagenette2.tgz"),
        ("imagenette/160px", "imagenette-160.tgz", "imagenette-160.tgz"),
    ],
)
def test_load_probes_and_lists_only_requested_files(name, url, files, tmp_path):
    with pytest.raises(RennError, match=rf"{url}\S* cannot be reached\.\nPut {files} from"):
        data.load(name, data_dir=tmp_path)


def test_load_times_out_on_unresponsive_host(offline, tmp_path, monkeypatch):
    offline.listen()
    monkeypatch.setattr(tfds_download, "PROBE_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(RennError, match=r"cifar-10-binary\.tar\.gz"):
        data.load("cifar10", data_dir=tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar_10", "Did you mean 'cifar10'"),
        ("mnist:0.0.1", "cannot open"),
        ("iris", "not an image classification dataset"),
    ],
)
def test_load_rejects_invalid_dataset_name(name, message, tmp_path):
    with pytest.raises(RennError, match=message):
        data.load(name, data_dir=tmp_path)


def test_load_rejects_corrupt_tfrecord(tmp_path):
    (tmp_path / "tiles.npy").write_bytes(ARCHIVE)
    data.load("renn_tiles", data_dir=tmp_path / "prepared", manual_dir=tmp_path)
    (path,) = tmp_path.rglob("*-train.tfrecord*")
    file_bytes = bytearray(path.read_bytes())
    file_bytes[100] ^= 1
    path.write_bytes(file_bytes)
    with pytest.raises(RennError, match="fail their checksum"):
        data.load("renn_tiles", data_dir=tmp_path / "prepared")
