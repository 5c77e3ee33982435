"""Find and prepare a tensorflow-datasets builder, and fail fast if its files are unavailable."""

import difflib
import importlib.util
import logging
import os
import sys
import threading
import urllib.error
import urllib.request
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from renn_tf.errors import RennError

PROBE_TIMEOUT_SECONDS = 4
_MAX_LISTED_FILES = 6
# Builders that import cv2 only after their download, which is over 1 GB.
_OPENCV_BUILDERS = ("caltech_birds2011", "sun397")

# A URL or a path, or a list or dict of them, as a builder passes it to the download manager.
type UrlTree = Any
type PathLike = str | os.PathLike[str]

log = logging.getLogger(__name__)


def find_builder(name: str, data_dir: PathLike | None) -> tfds.core.DatasetBuilder:
    """Return the builder for `name[/config][:version]`, from TFDS's code or from files in `data_dir`."""
    try:
        return tfds.builder(name, data_dir=os.path.expanduser(data_dir) if data_dir else None)
    except tfds.core.DatasetNotFoundError:
        extra_names = ["sample", "cifar100_coarse", "celeb_a_identities"]
        close_matches = difflib.get_close_matches(
            name, extra_names + tfds.list_builders(with_community_datasets=False), n=1
        )
        suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        raise RennError(f"{name!r} is not a file, a directory or a TFDS dataset.{suggestion}") from None
    except (ValueError, AssertionError) as error:
        raise RennError(f"TFDS cannot open {name!r}: {_summarize_error(error)}") from None


def prepare(builder: tfds.core.DatasetBuilder, manual_dir: PathLike | None) -> None:
    """Download and prepare the dataset, unless it is already prepared."""
    if builder.is_prepared():
        return
    if builder.name in _OPENCV_BUILDERS and importlib.util.find_spec("cv2") is None:
        raise _make_opencv_error(builder)
    manual_directory = Path(manual_dir or Path(builder.data_dir_root, "downloads", "manual")).expanduser()
    missing_files = {
        name: url
        for name, url in _list_required_files(builder).items()
        if not (manual_directory / name).is_file()
    }
    file_list = ", ".join(list(missing_files)[:_MAX_LISTED_FILES]) or "its files"
    if len(missing_files) > _MAX_LISTED_FILES:
        file_list += " and others"
    remedy = (
        f"Put {file_list} from {builder.info.homepage} in a directory and pass it as `manual_dir`, or set "
        "`data_dir`."
    )
    url = next(iter(missing_files.values()), None)
    if url and not _is_reachable(url):
        raise RennError(
            f"{builder.name} is not in {builder.data_dir_root}, and {url} cannot be reached.\n{remedy}"
        )

    log.info("Preparing %s in %s. This happens once.", builder.name, builder.data_dir)
    config = tfds.download.DownloadConfig(manual_dir=manual_directory, try_download_gcs=False)
    try:
        with redirect_stdout(sys.stderr):
            builder.download_and_prepare(download_config=config)
    except Exception as error:  # a builder may raise anything, and TFDS's own errors share no base class
        if isinstance(error, ImportError) and "cv2" in str(error):
            raise _make_opencv_error(builder) from error
        raise RennError(
            f"{builder.name} could not be prepared: {_summarize_error(error)}\n{remedy}"
        ) from error


def _make_opencv_error(builder: tfds.core.DatasetBuilder) -> RennError:
    return RennError(
        f'Preparing {builder.name} requires OpenCV. Install it with: pip install "renn-tf[opencv]"'
    )


class _RecordingDownloadManager:
    """A stub of TFDS's download manager that records each URL and returns a nonexistent path."""

    def __init__(self) -> None:
        self.urls: list[str] = []

    def download(self, urls: UrlTree) -> UrlTree:
        if isinstance(urls, dict):
            return {name: self.download(item) for name, item in urls.items()}
        if isinstance(urls, list | tuple):
            return [self.download(item) for item in urls]
        self.urls.append(str(getattr(urls, "url", urls)))
        return Path(os.devnull, "absent")

    download_and_extract = download

    def extract(self, paths: UrlTree) -> UrlTree:
        return paths


def _list_required_files(builder: tfds.core.DatasetBuilder) -> dict[str, str]:
    """Return the URL of each file that the builder requests, by filename.

    The builder's checksum list is unsuitable: it also has obsolete files and those of other configs.
    """
    from renn_tf._utils.internals import run_tfds_split_generators  # imports Keras

    download_manager = _RecordingDownloadManager()
    with suppress(Exception):  # the builder raises an arbitrary error at the first file that it reads
        run_tfds_split_generators(builder, download_manager)
    url_infos = builder.url_infos or {}
    return {getattr(url_infos.get(url), "filename", None) or url: url for url in download_manager.urls}


def _is_reachable(url: str) -> bool:
    """Return True if the host responds within `PROBE_TIMEOUT_SECONDS`, even with an HTTP error.

    TFDS itself would retry for minutes. The request runs in a thread, since a DNS lookup has no timeout.
    """
    response_event = threading.Event()

    def send_request() -> None:
        with suppress(OSError):
            with suppress(urllib.error.HTTPError):
                urllib.request.build_opener().open(urllib.request.Request(url, method="HEAD")).close()
            response_event.set()

    thread = threading.Thread(target=send_request, daemon=True)
    thread.start()
    thread.join(PROBE_TIMEOUT_SECONDS)
    return response_event.is_set()


def _summarize_error(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
