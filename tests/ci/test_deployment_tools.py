"""Validate the exported files with Docker Compose and a Kubernetes API server. See `.ci/deployment-tools`."""

import dataclasses
import json
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from renn_tf.client.manifest import Manifest
from renn_tf.export.deploy import write_deployment

BUNDLE = Path(__file__).parents[1] / "fixtures/format_1/bundle"


def run_command(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@contextmanager
def start_process(log_path, *command):
    with log_path.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl against a loopback API server, in a namespace that warns about pods below "restricted"."""
    directory, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in "abc"]
    etcd_url, peer_url, api_port = f"http://127.0.0.1:{ports[0]}", f"http://127.0.0.1:{ports[1]}", ports[2]
    run_command("openssl", "genrsa", "-out", directory / "accounts.key", "2048", check=True)
    (directory / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    cluster = {
        "server": f"https://127.0.0.1:{api_port}",
        "certificate-authority": f"{directory}/apiserver.crt",
    }
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "renn"}}],
        "current-context": "test",
    }
    (directory / "config").write_text(json.dumps(config))
    etcd = (
        f"etcd --data-dir={directory}/etcd --listen-client-urls={etcd_url} "
        f"--advertise-client-urls={etcd_url} --listen-peer-urls={peer_url} "
        f"--initial-advertise-peer-urls={peer_url} --initial-cluster=default={peer_url}"
    )
    server = (
        f"kube-apiserver --etcd-servers={etcd_url} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        f"--secure-port={api_port} --endpoint-reconciler-type=none --cert-dir={directory} "
        f"--token-auth-file={directory}/tokens.csv --service-cluster-ip-range=10.0.0.0/24 "
        f"--service-account-issuer=https://127.0.0.1 --service-account-key-file={directory}/accounts.key "
        f"--service-account-signing-key-file={directory}/accounts.key"
    )

    def run_kubectl(*arguments, **options):
        return run_command(
            "kubectl", f"--kubeconfig={directory}/config", f"--cache-dir={directory}", *arguments, **options
        )

    with (
        start_process(directory / "etcd.log", *etcd.split()),
        start_process(directory / "api.log", *server.split()) as process,
    ):
        deadline = time.monotonic() + 120
        while run_kubectl("get", "--raw=/readyz").returncode:
            assert process.poll() is None and time.monotonic() < deadline, (directory / "api.log").read_text()
            time.sleep(0.5)
        run_kubectl("create", "namespace", "renn", check=True)
        run_kubectl("label", "namespace", "renn", "pod-security.kubernetes.io/warn=restricted", check=True)
        yield run_kubectl


@pytest.fixture(params=["plain", "web client", "long name", "two servers"])
def deploy_directory(request, tmp_path):
    manifest, origin = Manifest.load(BUNDLE), None
    if request.param == "long name":
        manifest = dataclasses.replace(manifest, name="7_" + "A" * 61)
    elif request.param != "plain":
        (tmp_path / "web").mkdir()
    if request.param == "two servers":
        manifest, origin = dataclasses.replace(manifest, servers=2), "https://app.example"
    write_deployment(tmp_path, manifest, origin)
    return tmp_path / "deploy"


def test_compose_accepts_exported_file_and_rejects_typo(deploy_directory):
    def run_compose_config():
        return run_command("docker-compose", "config", "--format=json", cwd=deploy_directory)

    result = run_compose_config()
    assert (result.returncode, result.stderr) == (0, "")  # an unescaped `$` only causes a warning
    assert json.loads(result.stdout)["networks"]["inside"]["internal"]
    (deploy_directory / "compose.yaml").write_text(
        (deploy_directory / "compose.yaml").read_text().replace("tmpfs", "tmp_fs")
    )
    assert "tmp_fs" in run_compose_config().stderr


def test_kubernetes_accepts_exported_objects_and_rejects_invalid_edits(deploy_directory, kubectl):
    def apply(text):
        options = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        return kubectl("apply", *options, "--filename=-", input=text)

    text = (deploy_directory / "kubernetes.yaml").read_text()
    result = apply(text)
    assert (result.returncode, result.stdout.count("created")) == (0, 5), result.stderr
    assert "tcpSockets" in apply(text.replace("tcpSocket", "tcpSockets")).stderr
    assert "restricted" in apply(text.replace("runAsNonRoot: true", "runAsNonRoot: false")).stderr
