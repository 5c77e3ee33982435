"""Resolve which generated clients an export writes. The clients of an existing bundle are always updated."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

from renn_tf.client.manifest import Manifest
from renn_tf.errors import RennError
from renn_tf.export import android, preconditions, web
from renn_tf.export.deploy.origins import check_origin, read_allowed_origin
from renn_tf.export.output_directory import ExistingBundle
from renn_tf.models import SplitModel

log = logging.getLogger(__name__)

type RuntimeSource = bool | str | os.PathLike[str]


@dataclass(frozen=True)
class WebClientConfig:
    """The inputs of `web/`: the LiteRT.js files by name, and the server URLs that the client calls."""

    runtime: dict[str, bytes]
    servers: str | Sequence[str]


@dataclass(frozen=True)
class Clients:
    """The web client and the Android module to write, and the origin that may call the servers."""

    web_client: WebClientConfig | None
    android: bool
    page_origin: str | None

    def write(self, manifest: Manifest) -> None:
        """Write `web/` and `android/`, if requested, under `manifest.root`."""
        if self.web_client is not None:
            web.write_web_client(manifest, self.web_client.runtime, self.web_client.servers)
        if self.android:
            android.write_android_module(manifest)


def resolve_clients(
    model: SplitModel,
    existing: ExistingBundle,
    *,
    runtime: RuntimeSource,
    servers: str | Sequence[str],
    page_origin: str | None,
    add_android: bool,
) -> Clients:
    """Merge the arguments of `save_bundle` with the existing bundle's settings, and validate the result."""
    origin = _resolve_origin(model, existing, page_origin)
    web_client = None
    if runtime or existing.has_web_client:
        try:
            web_client = _resolve_web_client(model, existing, runtime, servers, origin)
        except RennError as error:
            if runtime:
                raise
            raise _make_update_error(existing, web.DIRECTORY, error) from error
    elif servers:
        raise RennError(
            "`servers` sets the URLs that the web client calls, so it requires `web=True`. Received: "
            f"servers={servers!r}"
        )

    has_android = add_android or existing.has_android_module
    if has_android:
        try:
            preconditions.check_app_compatibility(model.image_shape, model.counterparts)
        except RennError as error:
            if add_android:
                raise
            raise _make_update_error(existing, android.DIRECTORY, error) from error
    return Clients(web_client=web_client, android=has_android, page_origin=origin)


def _resolve_origin(model: SplitModel, existing: ExistingBundle, page_origin: str | None) -> str | None:
    if page_origin is None:
        return read_allowed_origin(existing.root)
    if not model.servers:
        raise RennError(
            "`page_origin` configures CORS on the model's server, and this model has no server. Omit it. "
            f"Received: page_origin={page_origin!r}"
        )
    return check_origin(page_origin)


def _resolve_web_client(
    model: SplitModel,
    existing: ExistingBundle,
    runtime: RuntimeSource,
    servers: str | Sequence[str],
    origin: str | None,
) -> WebClientConfig:
    preconditions.check_app_compatibility(model.image_shape, model.counterparts)
    servers = servers or web.read_configured_servers(existing.root)
    web.check_servers(servers, model.servers, model.guarantee(), origin)
    if runtime:
        return WebClientConfig(web.read_runtime(runtime), servers)
    return WebClientConfig(_read_existing_runtime(existing), servers)


def _read_existing_runtime(existing: ExistingBundle) -> dict[str, bytes]:
    """Return the existing web client's LiteRT.js files, so that updating it does not need npm."""
    files = [file for file in (existing.root / web.DIRECTORY / "litert").glob("*") if file.is_file()]
    if not files:
        raise RennError("Its copy of LiteRT.js is missing. Export with `web=True` to fetch it again.")
    return {file.name: file.read_bytes() for file in files}


def _make_update_error(existing: ExistingBundle, directory: str, cause: RennError) -> RennError:
    return RennError(
        f"{existing.root / directory} must not keep running the previous model, and cannot be updated. "
        f"{cause}\nIf you no longer need that directory, delete it."
    )
