"""Fetch or read LiteRT.js, which runs the device files in a browser."""

import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from renn_tf.errors import RennError

log = logging.getLogger(__name__)

PACKAGES = ("@litertjs/core@2.5.3", "@litertjs/wasm-utils@2.5.3")

# Each file's name in the web client, and its path under node_modules/@litertjs.
_FILES = {
    "core.js": "core/dist/index.js",
    "wasm-utils.js": "wasm-utils/dist/index.js",
    "litert_wasm_internal.js": "core/wasm/litert_wasm_internal.js",
    "litert_wasm_internal.wasm": "core/wasm/litert_wasm_internal.wasm",
    # A browser without relaxed SIMD loads this build instead of the one above.
    "litert_wasm_compat_internal.js": "core/wasm/litert_wasm_compat_internal.js",
    "litert_wasm_compat_internal.wasm": "core/wasm/litert_wasm_compat_internal.wasm",
}
_NOTICE = """\
These files are LiteRT.js (@litertjs/core and @litertjs/wasm-utils), from
https://github.com/google-ai-edge/LiteRT, under the Apache License 2.0:
https://www.apache.org/licenses/LICENSE-2.0
In core.js, the import of wasm-utils has been changed to a relative path.
"""


def read_runtime(source: bool | str | os.PathLike[str]) -> dict[str, bytes]:
    """Return LiteRT.js's files by name, from a `node_modules` directory, or from npm if `source` is True."""
    if not isinstance(source, bool):
        return _read_installed_files(Path(source))
    with tempfile.TemporaryDirectory() as directory:
        _install_packages(directory)
        return _read_installed_files(Path(directory))


def _install_packages(directory: str) -> None:
    npm = shutil.which("npm")
    if npm is None:
        raise RennError(
            "The web client needs LiteRT.js, and npm is not installed. Install npm, or pass a node_modules "
            "directory that contains LiteRT.js."
        )
    log.info("Fetching LiteRT.js with npm.")
    options = ["--prefix", directory, "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"]
    result = subprocess.run([npm, "install", *options, *PACKAGES], capture_output=True, text=True)
    if result.returncode:
        reason = " ".join(result.stderr.split())[:200]
        raise RennError(
            f"npm could not fetch LiteRT.js: {reason}\n"
            "To work offline, pass a node_modules directory that contains LiteRT.js."
        )


def _read_installed_files(directory: Path) -> dict[str, bytes]:
    modules_directory = directory / "node_modules" if (directory / "node_modules").is_dir() else directory
    try:
        files = {name: (modules_directory / "@litertjs" / path).read_bytes() for name, path in _FILES.items()}
    except OSError as error:
        raise RennError(
            f"{directory} does not contain LiteRT.js: {error.filename} cannot be read. "
            f"Get it with `npm install --prefix DIRECTORY {PACKAGES[0]}`."
        ) from error
    # An import map would do this too, but it is an inline script, which the page's policy forbids.
    files["core.js"] = files["core.js"].replace(b'"@litertjs/wasm-utils"', b'"./wasm-utils.js"')
    files["NOTICE.txt"] = _NOTICE.encode()
    return files
