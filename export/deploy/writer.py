"""Write TF Serving's configuration, and the files that run it behind nginx under Compose or Kubernetes."""

import math
import os
import re
from pathlib import Path

import jinja2
from google.protobuf import text_encoding

from renn_tf._utils.files import write_text
from renn_tf.client import wire
from renn_tf.client.manifest import Manifest
from renn_tf.export.deploy.origins import check_origin
from renn_tf.facts import protects

SERVING_IMAGE = "tensorflow/serving:2.20.0"
NGINX_IMAGE = "nginx:stable-alpine"
_WEB_MOUNT = "/srv/web"

_MODELS_MOUNT = "/models"
_CONFIGURATION_MOUNT = "/etc/renn"
_NGINX_BASE_MEBIBYTES = 640
_MAX_LARGE_BODIES = 32  # the `limit_conn large` of nginx.conf

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def write_deployment(
    bundle_dir: str | os.PathLike[str], manifest: Manifest, page_origin: str | None = None
) -> None:
    """Write `server/{models,batching}.config`, and in `deploy/` the files for nginx, Compose and Kubernetes.

    Args:
        page_origin: The web origin that may call this server, such as "https://app.example".
    """
    if page_origin is not None:
        page_origin = check_origin(page_origin)
    bundle = Path(bundle_dir)
    name = wire.check_name(manifest.name)
    write_configs(bundle / "server", [name], _MODELS_MOUNT)

    # The host of the web client can read the image, so a server with a proven bound must not serve it.
    serves_web_client = (bundle / "web").is_dir() and not protects(manifest.guarantee)
    uses_secret_shares = manifest.encoding == "shares"
    max_body_size = wire.get_max_body_size(
        max(math.prod(shapes["features"]) for shapes in manifest.round_shapes)
    )
    settings: dict[str, object] = {
        "name": name,
        "label": _make_kubernetes_label(name),
        "root": _MODELS_MOUNT,
        "configuration": _CONFIGURATION_MOUNT,
        "web": _WEB_MOUNT if serves_web_client else None,
        "page_origin": page_origin,
        "rounds": manifest.rounds,
        "servers": manifest.servers,
        "uses_secret_shares": uses_secret_shares,
        "body_limit": max_body_size,
        "nginx_mebibytes": _NGINX_BASE_MEBIBYTES + _MAX_LARGE_BODIES * max_body_size // 2**20,
        "max_rows": wire.MAX_ROWS,
        "flat_body": _make_flat_body_pattern(),
        "flags": make_serving_flags(_MODELS_MOUNT, port=8501, grpc_port=8500),
        "serving_image": SERVING_IMAGE,
        "nginx_image": NGINX_IMAGE,
    }
    # The Compose and Kubernetes files embed these.
    settings["nginx_conf"] = _render_template("nginx.conf", **settings)
    settings["run_nginx"] = _render_template("run-nginx.sh")
    settings["health_check"] = _render_template("health-check.sh", **settings)

    file_names = ["nginx.conf", "run-nginx.sh", "compose.yaml", "kubernetes.yaml"]
    if uses_secret_shares:
        file_names.append("README.md")
    for file_name in file_names:
        write_text(bundle / "deploy" / file_name, _render_template(file_name, **settings))


def write_configs(directory: Path, names: list[str], root: str) -> None:
    """Write the model and batching configuration for a server that sees the named models under `root`."""
    escaped_root = text_encoding.CEscape(os.fsencode(root), as_utf8=False)
    for file_name in ("models.config", "batching.config"):
        write_text(
            directory / file_name,
            _render_template(file_name, names=names, root=escaped_root, max_rows=wire.MAX_ROWS),
        )


def make_serving_flags(config_directory: str, port: int, grpc_port: int) -> list[str]:
    """Return the arguments of a `tensorflow_model_server` whose configuration is in `config_directory`."""
    return [
        f"--port={grpc_port}",
        f"--rest_api_port={port}",
        f"--model_config_file={config_directory}/models.config",
        "--model_config_file_poll_wait_seconds=60",
        "--enable_batching=true",
        f"--batching_parameters_file={config_directory}/batching.config",
        "--enable_profiler=false",
    ]


def _make_kubernetes_label(name: str) -> str:
    """Return a DNS label of at most 50 characters, since the templates add suffixes and the limit is 63."""
    label = re.sub("[^a-z0-9]+", "-", f"renn-{name.lower()}")
    return label[:50].rstrip("-")


def _make_flat_body_pattern() -> str:
    """Return a pattern for `{"signature_name": "bytes", "instances": [{"b64": "..."}]}`, keys in any order.

    It is in nginx's dialect, PCRE, where `(?&row)` repeats the group of that name. Each space below stands
    for any white space.
    """
    # Some JSON writers escape `/` and `=`. So backslashes pass, but never one that hides the closing quote.
    row = r'\{ "b64" : "[A-Za-z0-9+/=\x5c]*+(?<!\x5c)" \}'
    rows = rf'"(?:instances|inputs)" : \[ (?<row>{row})(?: , (?&row)){{0,{wire.MAX_ROWS - 1}}}+ \]'
    signature = rf'"signature_name" : "{wire.SIGNATURE}(?:_[0-9]{{1,4}})?"'
    signature_first = rf"(?<signature>{signature}) , (?<rows>{rows})"
    rows_first = r"(?&rows) , (?&signature)"
    pattern = rf"\A \{{ (?:{signature_first}|{rows_first}) \}} \z"
    return pattern.replace(" ", r"\s*+")


def _render_template(file_name: str, **settings: object) -> str:
    return _templates.get_template(f"{file_name}.j2").render(settings)
