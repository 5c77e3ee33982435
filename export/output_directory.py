"""The output directory of an export: its existing bundle, and the transactional installation of a new one.

A failed export leaves the existing bundle intact. The directory itself and `server/` are never replaced,
because a running TF Serving polls them and Docker mounts them.
"""

import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from renn_tf._utils.files import lock_directory
from renn_tf._utils.hashing import compute_file_sha256
from renn_tf.client.manifest import MANIFEST, Manifest, NewerFormatError
from renn_tf.client.wire import check_name
from renn_tf.errors import RennError, translate_disk_full_errors
from renn_tf.export import android, web
from renn_tf.facts import protects
from renn_tf.models import SplitModel

log = logging.getLogger(__name__)

# Subdirectories of an export's scratch directory. The first is renamed to the second after validation.
_STAGING_NAME = "new"
_VALIDATED_NAME = "checked"
_BACKUP_NAME = "old"
_ABANDONED_AFTER_SECONDS = 24 * 3600  # on a network drive, the lock may not cover another host's export

_SCRATCH_PREFIX = ".partial-"

_NGINX_FILES = ("deploy/nginx.conf", "deploy/kubernetes.yaml")  # the second embeds a copy of the first
_ANDROID_ASSETS = f"{android.DIRECTORY}/{android.ASSETS}"
_DEVICE_DIRECTORIES = ("device", f"{web.DIRECTORY}/device", f"{_ANDROID_ASSETS}/device")
_NEW_DIRECTORY_HINT = (
    "Export into a new directory, and shut down the old deployment once no installed app calls it. If it "
    "was never deployed, delete the directory first."
)


@dataclass(frozen=True)
class ExistingBundle:
    """The contents of the output directory before an export.

    Attributes:
        manifest: None if the manifest is missing or corrupt.
        processors: The directory of each version under `server/`.
    """

    root: Path
    manifest: Manifest | None
    processors: list[Path]

    @classmethod
    def read(cls, root: Path) -> ExistingBundle:
        """Read the manifest and list the processor versions under `root`, which may be empty."""
        processors = [directory for directory in root.glob("server/*/*") if directory.name.isdecimal()]
        return cls(root, _read_manifest(root), processors)

    @property
    def has_web_client(self) -> bool:
        """Whether `web/` holds a model."""
        return (self.root / web.DIRECTORY / "device").is_dir()

    @property
    def has_android_module(self) -> bool:
        """Whether `android/` holds a model."""
        return (self.root / _ANDROID_ASSETS).is_dir()

    def check_replaceable(self) -> None:
        """Raise `RennError` unless the directory has a readable manifest, or only hidden entries.

        Without the manifest, the method and the bound of the deployed versions are unknown.
        """
        if self.manifest is None and any(self.root.glob("[!.]*")):
            raise RennError(
                f"{self.root} is not empty and is not a bundle with a readable {MANIFEST}. "
                "Export into a new or empty directory."
            )

    def choose_name(self, name: str | None, default: str) -> str:
        """Return the model name. An existing bundle keeps its name, since installed apps request it."""
        if self.manifest is None:
            return check_name(default if name is None else name)
        if name not in (None, self.manifest.name):
            raise RennError(
                f"{self.root} holds the model {self.manifest.name!r}, and cannot become {name!r}. "
                "Omit `name`, or export into a new directory."
            )
        return check_name(self.manifest.name)

    def choose_version(self) -> int:
        """Return the Unix time in milliseconds, or the latest existing version plus 1 if that is larger."""
        versions = [int(directory.name) for directory in self.processors]
        if self.manifest is not None:
            versions.append(self.manifest.version)
        now = time.time_ns() // 10**6
        return max(now, max(versions, default=0) + 1)

    def check_same_protection(self, model: SplitModel) -> None:
        """Raise `RennError` if `model` would change the privacy protection of the deployed name.

        The deployment declared one method to its users and operators, and installed apps still use it.
        """
        if self.manifest is None:
            return
        name = self.manifest.name
        if model.method != self.manifest.method:
            raise RennError(
                f"{self.root} deploys {name!r} with the method {self.manifest.method}, and this model's is "
                f"{model.method}. A deployed name keeps its method. {_NEW_DIRECTORY_HINT}"
            )
        deployed_guarantee = self.manifest.guarantee
        new_guarantee = model.guarantee()
        if not protects(deployed_guarantee):
            if protects(new_guarantee):
                raise RennError(
                    f"{self.root} deploys {name!r} with no effective privacy bound. That version would still "
                    f"be served, under a name that now claims a proof. {_NEW_DIRECTORY_HINT}"
                )
            return
        if not protects(new_guarantee):
            raise RennError(
                f"{self.root} deploys {name!r} with a proven bound of {deployed_guarantee['bits']:.4g} bits, "
                "and this model has no effective bound. A deployed name keeps its proof. "
                f"{_NEW_DIRECTORY_HINT}"
            )
        if round(new_guarantee["bits"] - deployed_guarantee["bits"], 4) > 0:
            raise RennError(
                f"{self.root} deploys {name!r} with a proven bound of {deployed_guarantee['bits']:.4g} bits, "
                f"and a new version must not raise it. {_NEW_DIRECTORY_HINT} Received: "
                f"bits={new_guarantee['bits']:.4g}"
            )

    def check_web_client_isolation(self, new: Manifest) -> None:
        """Raise `RennError` if `new` has a privacy bound and a user-edited nginx file serves `web/`."""
        if not protects(new.guarantee):
            return
        for path in _NGINX_FILES:
            if path not in new.files or not self.is_user_edited(path, new):
                continue
            file = self.root / path
            text = file.read_text(encoding="utf-8", errors="replace")
            directives = re.sub(r"(^|\s)#.*", "", text, flags=re.MULTILINE)
            if re.search(r"\b(root|alias)\s+\S*/web\b", directives):
                raise RennError(
                    f"{file} must not serve the web client: its host can read the image, which defeats "
                    "this model's proven bound. Nothing was written. Remove that location and export again."
                )

    def find_looser_version(self, new: Manifest) -> Manifest | None:
        """Return the existing manifest if it is still served and its bound exceeds that of `new`."""
        previous = self.manifest
        if previous is None or not protects(previous.guarantee) or not protects(new.guarantee):
            return None
        has_decreased = round(previous.guarantee["bits"] - new.guarantee["bits"], 4) > 0
        return previous if has_decreased and previous.saved_model.is_dir() else None

    def is_user_edited(self, path: str, new: Manifest) -> bool:
        """Return whether `path` is a user-edited configuration file, which `new` must not replace."""
        is_configuration = path.startswith("deploy/") or path.endswith((".config", ".gradle.kts"))
        file = self.root / path
        if not is_configuration or not file.is_file():
            return False
        return compute_file_sha256(file) not in (self._get_file_hashes().get(path), new.files[path])

    def list_stale_files(self, new: Manifest) -> set[Path]:
        """Return the files to delete after `new` is installed.

        These are all other `.tflite` files in the device directories, and the unedited files of the previous
        export. Previous processors are kept for the apps that still call them.
        """
        stale_files: set[Path] = set()
        for directory in _DEVICE_DIRECTORIES:
            stale_files.update((self.root / directory).glob("*.tflite"))
        for path, digest in self._get_file_hashes().items():
            file = self.root / path
            if not path.startswith("server/") and file.is_file() and compute_file_sha256(file) == digest:
                stale_files.add(file)
        return stale_files - {self.root / path for path in new.files}

    def _get_file_hashes(self) -> dict[str, str]:
        return {} if self.manifest is None else self.manifest.files


def _read_manifest(root: Path) -> Manifest | None:
    """Return the manifest under `root`, or None if it is missing or corrupt. A newer format is an error."""
    try:
        return Manifest.load(root, check=None)
    except NewerFormatError:
        raise
    except RennError:
        return None


@dataclass(frozen=True)
class Destination:
    """The bundle that the output directory holds now, and an empty directory in which to stage a new one."""

    existing: ExistingBundle
    staging_directory: Path


@contextmanager
def stage_export(path: str | os.PathLike[str]) -> Iterator[Destination]:
    """Lock the directory `path` and yield a `Destination`. If the block succeeds, install the staged bundle.

    The directory must be absent, empty or a bundle. An export that was killed during its final renames is
    completed first.
    """
    root = Path(path)
    if root.exists() and not root.is_dir():
        raise RennError(f"`path` must be a directory, but {root} is a file. Choose another path.")
    with lock_directory(root), translate_disk_full_errors():
        _complete_killed_exports(root)
        existing = ExistingBundle.read(root)
        existing.check_replaceable()
        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=root) as scratch_directory:
            staging_directory = Path(scratch_directory, _STAGING_NAME)
            staging_directory.mkdir()
            yield Destination(existing, staging_directory)
            _install(staging_directory.rename(Path(scratch_directory, _VALIDATED_NAME)), existing)
        for directory in root.glob(f"{_SCRATCH_PREFIX}*"):
            if time.time() - directory.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(directory, ignore_errors=True)


def hash_files(root: Path) -> dict[str, str]:
    """Return the SHA-256 of each file under `root`, keyed by relative path."""
    files = [file for file in sorted(root.rglob("*")) if file.is_file()]
    return {file.relative_to(root).as_posix(): compute_file_sha256(file) for file in files}


def _complete_killed_exports(root: Path) -> None:
    for validated_directory in root.glob(f"{_SCRATCH_PREFIX}*/{_VALIDATED_NAME}"):
        # The manifest moves last, so a staging directory without one has been fully installed.
        if _read_manifest(validated_directory) is not None:
            log.info("Completing an export into %s that was killed.", root)
            _install(validated_directory, ExistingBundle.read(root))
        shutil.rmtree(validated_directory.parent)


def _install(validated_directory: Path, existing: ExistingBundle) -> None:
    """Rename the staged files into the bundle, and roll back every step on a failure or an interrupt."""
    manifest = Manifest.load(validated_directory, check=None)
    backup_directory = validated_directory.with_name(_BACKUP_NAME)
    pending_paths = [path for path in _order_moves(manifest) if (validated_directory / path).exists()]
    targets = {path: _resolve_target(path, manifest, existing) for path in pending_paths}
    stale_files = existing.list_stale_files(manifest)

    with ExitStack() as rollback:
        for path, target in targets.items():
            for directory in reversed(target.parents):
                if not directory.exists():
                    directory.mkdir()
                    rollback.callback(directory.rmdir)
            if target.exists():
                (backup_directory / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(target, backup_directory / path)
        for path, target in targets.items():
            rollback.callback(_undo_move, validated_directory / path, target, backup_directory / path)
            os.replace(validated_directory / path, target)
        rollback.pop_all()

    for file in stale_files:
        _delete_file(file, existing.root)


def _order_moves(manifest: Manifest) -> list[str]:
    """Return the staged paths: the processor first, so that no encoder lacks it, and the manifest last."""
    processors = []
    files = list(manifest.files)
    if manifest.servers:
        processor = manifest.saved_model.relative_to(manifest.root).as_posix()
        processors.append(processor)
        files = [path for path in files if not path.startswith(f"{processor}/")]
    device_files = [path for path in files if path.startswith("device/")]
    other_files = [path for path in files if not path.startswith("device/")]
    return [*processors, *other_files, *device_files, MANIFEST]


def _resolve_target(path: str, manifest: Manifest, existing: ExistingBundle) -> Path:
    """Return the destination of a staged file, which is `FILE.new` if the user edited the existing file."""
    target = existing.root / path
    if not existing.is_user_edited(path, manifest):
        return target
    log.warning(
        "Kept your edited %s. The newly generated file is next to it, as %s.new.", target, target.name
    )
    return target.with_name(f"{target.name}.new")


def _undo_move(source: Path, target: Path, backup: Path) -> None:
    if source.exists():
        return  # the move never happened
    if backup.exists():
        os.replace(backup, target)
    else:
        os.replace(target, source)


def _delete_file(file: Path, root: Path) -> None:
    """Delete `file`, and any parent directories below `root` that become empty."""
    file.unlink(missing_ok=True)
    for directory in file.parents:
        if directory == root or directory.is_symlink() or any(directory.iterdir()):
            return
        directory.rmdir()
