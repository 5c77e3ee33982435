"""Get the files of a hub model from huggingface.co, from its cache, or from a local directory."""

import hashlib
import re
from http import HTTPStatus
from pathlib import Path

import msgspec

from renn_tf.errors import RennError

PREFIX = "hf://"

# The cache names a blob by its Git object ID (SHA-1), or by its SHA-256 if it is stored with Git LFS.
_BLOB_NAME = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_SHA256_LENGTH = 64
_MAX_REASON_LENGTH = 600


def is_hub_model(name: str) -> bool:
    """Return True for `hf://OWNER/NAME`, and for a directory that contains such a model's files."""
    return name.startswith(PREFIX) or Path(name, "config.json").is_file()


def get_file(name: str, filename: str) -> Path:
    """Return the path of a required file of the model, after downloading and verifying it."""
    path = find_file(name, filename)
    if path is None:
        raise RennError(f"The model {name!r} has no {filename}.")
    return path


def find_file(name: str, filename: str) -> Path | None:
    """Return the path of an optional file of the model, or None if the file is known not to exist.

    Any other failure raises `RennError`: an unavailable hub says nothing about which files it has.
    """
    path = _download_file(name, filename) if name.startswith(PREFIX) else Path(name, filename)
    if path is None or not path.is_file():
        return None
    _verify_blob(path)
    return path


def _download_file(name: str, filename: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository = name.removeprefix(PREFIX)
    try:
        return Path(hf_hub_download(repository, filename))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        # This wraps every failed HEAD request, including the 404 of a mirror that sends no error code.
        cause = error.__cause__ or error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND:
            return None
        # The cache returns a sentinel, neither a path nor None, for a file that the hub reported as absent.
        if not isinstance(try_to_load_from_cache(repository, filename), str | None):
            return None
        raise _make_download_error(name, filename, cause) from error
    except Exception as error:  # the errors of httpx2, Xet and the file system share no other base class
        raise _make_download_error(name, filename, error) from error


def _make_download_error(name: str, filename: str, cause: BaseException) -> RennError:
    reason = " ".join(str(cause).split())[:_MAX_REASON_LENGTH]  # it can be on any line of the message
    return RennError(f"Cannot get {filename} of {name}: {type(cause).__name__}: {reason}")


def _verify_blob(path: Path) -> None:
    """Raise `RennError` if `path` links to a blob in the hub's cache that does not match its hash."""
    if not path.is_symlink():
        return
    blob = path.parent / path.readlink()
    if blob.parent.name != "blobs" or not _BLOB_NAME.fullmatch(blob.name):
        return
    if len(blob.name) == _SHA256_LENGTH:
        digest = hashlib.sha256()
    else:
        digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    with path.open("rb") as stream:
        actual_hash = hashlib.file_digest(stream, lambda: digest).hexdigest()
    if actual_hash != blob.name:
        raise RennError(
            f"{str(path)!r} is corrupt: its hash must be {blob.name}. Delete {str(path.resolve())!r} to "
            f"download it again. Received: hash={actual_hash}"
        )


def read_config[Config](name: str, filename: str, config_type: type[Config]) -> Config:
    """Decode one of the model's JSON files as `config_type`."""
    try:
        return msgspec.json.decode(get_file(name, filename).read_bytes(), type=config_type)
    except msgspec.DecodeError as error:
        raise RennError(f"The {filename} of {name} cannot be read: {error}.") from None


def make_unsupported_error(name: str, setting: str, value: object) -> RennError:
    """Return the error for an unsupported config setting that affects the outputs."""
    return RennError(
        f"The config of {name} has {setting} = {value!r}, which renn-tf does not support. Ignoring it would "
        "change the model's predictions."
    )
