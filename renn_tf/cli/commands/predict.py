"""`renn predict`: classify images with a bundle."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from renn_tf.cli.options import server as server_options
from renn_tf.cli.options.server import PANEL
from renn_tf.cli.startup import load_keras, suppress_native_stderr
from renn_tf.errors import RennError, escape_control_characters

if TYPE_CHECKING:
    from renn_tf.client import Answer

log = logging.getLogger(__name__)


def command(
    bundle: Annotated[Path, typer.Argument(help="The directory that `renn export` wrote.")],
    images: Annotated[
        list[str],
        typer.Argument(metavar="IMAGE_OR_FOLDER...", help="Image files of any size, or directories of them."),
    ],
    server: server_options.Servers = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a list of file, label, nearest_label, scores and known.")
    ] = False,
    payload: Annotated[
        str, typer.Option(help="The wire data type: float32, float16 or int8.", rich_help_panel=PANEL)
    ] = "float32",
    pack: Annotated[
        bool | None,
        typer.Option(
            help="Send every d images as each other's counterparts. The server can recover all of them.",
            rich_help_panel=PANEL,
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            help="Seconds for all images, rounds and attempts. Default: 30 for every 32 images.",
            rich_help_panel=PANEL,
        ),
    ] = None,
    retries: Annotated[int, typer.Option(help="Retries after a transient error.", rich_help_panel=PANEL)] = 3,
    authorization: server_options.Authorization = None,
    ca_file: server_options.CaFile = None,
) -> None:
    """Classify images with a bundle, as an app would."""
    from renn_tf.client import Client, ServerError
    from renn_tf.client.inputs import read_pixels
    from renn_tf.client.manifest import Manifest

    manifest = Manifest.load(bundle, check=None)
    files = [file for path in images for file in _expand_image_path(path)]
    pixels = read_pixels(files, manifest)
    if manifest.servers and not server:
        load_keras(onednn=False)
    with suppress_native_stderr():
        client = Client(
            bundle,
            server or None,
            payload=payload,
            timeout=timeout,
            retries=retries,
            authorization=server_options.parse_authorization(authorization, server),
            ca_file=ca_file,
        )
    with client:
        try:
            answers = client.classify(pixels, pack)
        except ServerError as error:
            if not error.answers:
                raise
            _print_answers(files, error.answers, as_json)
            failed_files = ", ".join(repr(files[index]) for index in error.indices)
            raise RennError(f"{error}\nFiles with no answer: {failed_files}") from error

    _print_answers(files, answers, as_json)
    if manifest.familiarity is None and not as_json:
        log.info(
            "This model cannot reject out-of-distribution images: it has no familiarity score, so it "
            "predicts a class for any image. Export it with --data to add one."
        )


def _print_answers(files: list[str], answers: Sequence[Answer | None], as_json: bool) -> None:
    answered_files = [
        (file, answer) for file, answer in zip(files, answers, strict=True) if answer is not None
    ]
    if not as_json:
        for file, answer in answered_files:
            print(escape_control_characters(f"{file}: {answer}"))
        return
    rows = [
        {
            "file": file,
            "label": answer.label,
            "nearest_label": answer.nearest_label,
            "scores": answer.scores.tolist(),
            "known": answer.known,
        }
        for file, answer in answered_files
    ]
    print(json.dumps(rows))


def _expand_image_path(path: str) -> list[str]:
    """Return `[path]` for a file, or all image files under a directory."""
    if not Path(path).is_dir():
        return [path]
    from renn_tf.data.readers.directory_tree import list_image_files

    files = list_image_files(Path(path))
    if not files:
        raise RennError(f"The directory {path!r} contains no images.")
    return files
