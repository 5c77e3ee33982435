import dataclasses
import os
import re
import shutil
import subprocess

import pytest
import yaml
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from renn_tf.client import wire
from renn_tf.errors import RennError
from renn_tf.export import serving
from renn_tf.export.deploy import write_configs, write_deployment
from tests.server_helpers import get_tiny_bundle

# The fields of `BatchingParameters` that are written `name { value: N }`. The PyPI package lacks that proto.
WRAPPED_BATCHING_FIELDS = {
    "max_batch_size",
    "batch_timeout_micros",
    "max_enqueued_batches",
    "num_batch_threads",
    "max_execution_batch_size",
}


def read_models(file):
    config = text_format.Parse(file.read_text(), model_server_config_pb2.ModelServerConfig())
    return config.model_config_list.config


def read_kubernetes(bundle):
    documents = yaml.safe_load_all((bundle / "deploy/kubernetes.yaml").read_text())
    return {document["kind"]: document for document in documents}


@pytest.fixture(params=["without web client", "with web client"])
def bundle(request, tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    if request.param == "with web client":
        (bundle / "web").mkdir()
        write_deployment(bundle, get_tiny_bundle().manifest)
    return bundle


def test_models_config_parses_and_keeps_all_versions():
    (model,) = read_models(get_tiny_bundle().bundle / "server/models.config")
    assert (model.name, model.base_path, model.model_platform) == ("tiny", "/models/tiny", "tensorflow")
    assert model.model_version_policy.WhichOneof("policy_choice") == "all"


def test_write_configs_escapes_root_path(tmp_path):
    root = '/my "models" } config {\n\\é'
    write_configs(tmp_path, ["tiny"], root)
    assert [model.base_path for model in read_models(tmp_path / "models.config")] == [f"{root}/tiny"]


def test_batching_config_uses_documented_fields_and_max_rows():
    lines = (get_tiny_bundle().bundle / "server/batching.config").read_text().splitlines()
    fields = dict(
        re.fullmatch(r"(\w+) \{ value: (\d+) \}", line).groups() for line in lines if line[0] != "#"
    )
    assert fields.keys() <= WRAPPED_BATCHING_FIELDS
    assert int(fields["max_batch_size"]) == wire.MAX_ROWS


def test_compose_publishes_only_nginx_and_mounts_config(bundle):
    services = yaml.safe_load((bundle / "deploy/compose.yaml").read_text())["services"]
    assert [port for service in services.values() for port in service.get("ports", [])] == ["443:8443"]
    assert not any("network_mode" in service for service in services.values())
    assert services["serving"]["networks"] == ["inside"] and "inside" in services["nginx"]["networks"]
    assert services["nginx"]["environment"] == {"SERVING_HOST": "serving"}
    assert services["serving"]["platform"] == "linux/amd64"
    mounts = {}
    for volume in (*services["serving"]["volumes"], *services["nginx"]["volumes"]):
        source, target, mode = volume.split(":")
        mounts[target] = bundle / "deploy" / source
        assert mode == "ro"
        assert mounts[target].is_dir()  # a single file would not follow an edit
    directory, script = os.path.split(services["nginx"]["entrypoint"][1])
    assert (mounts[directory] / script).is_file()
    assert ("/srv/web" in mounts) == (bundle / "web").exists()
    files = re.findall(r"_file=/models/(\S+)", " ".join(services["serving"]["command"]))
    assert [(mounts["/models"] / file).is_file() for file in files] == [True, True]


def test_kubernetes_objects_reference_each_other(bundle):
    objects = read_kubernetes(bundle)
    template = objects["Deployment"]["spec"]["template"]
    labels, pod = template["metadata"]["labels"], template["spec"]
    assert objects["Deployment"]["spec"]["selector"]["matchLabels"] == labels
    assert objects["Service"]["spec"]["selector"] == labels
    assert objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"] == labels
    assert objects["NetworkPolicy"]["spec"]["ingress"] == [{"ports": [{"port": 8443, "protocol": "TCP"}]}]
    assert [port["targetPort"] for port in objects["Service"]["spec"]["ports"]] == ["https"]
    scale_target = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert scale_target["name"] == objects["Deployment"]["metadata"]["name"]
    files = {name: (bundle / "deploy" / name).read_text() for name in ("nginx.conf", "run-nginx.sh")}
    assert objects["ConfigMap"]["data"] == files
    assert pod["nodeSelector"] == {"kubernetes.io/arch": "amd64"}

    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    assert (
        volumes["nginx"]["projected"]["sources"][0]["configMap"]["name"]
        == objects["ConfigMap"]["metadata"]["name"]
    )
    for container in pod["containers"]:
        assert container["resources"]["requests"]["cpu"]  # the autoscaler measures against it
        assert {mount["name"] for mount in container["volumeMounts"]} <= volumes.keys()
        assert not any("subPath" in mount for mount in container["volumeMounts"] if mount["name"] == "nginx")
        assert container["livenessProbe"]["tcpSocket"]["port"] == container["ports"][0]["name"]
        assert "readinessProbe" in container


def test_health_check_requires_all_versions(tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    pod = read_kubernetes(bundle)["Deployment"]["spec"]["template"]["spec"]
    *shell, script = pod["containers"][0]["startupProbe"]["exec"]["command"]
    compose = yaml.safe_load((bundle / "deploy/compose.yaml").read_text())
    assert compose["services"]["serving"]["healthcheck"]["test"] == ["CMD", *shell, script.replace("$", "$$")]

    def is_ready(models=bundle / "server"):
        local_script = script.replace("in /models", f"in {models}").replace(
            "8501", server.url.rpartition(":")[2]
        )
        return subprocess.run([*shell, local_script], capture_output=True).returncode == 0

    with serving.running(bundle) as server:
        (bundle / "server/tiny/notes").mkdir()
        assert is_ready() and not is_ready(models=tmp_path)
        (bundle / "server/tiny/5").mkdir()
        assert not is_ready()
        shutil.copy(get_tiny_bundle().manifest.saved_model / "saved_model.pb", bundle / "server/tiny/5")
        assert is_ready()
    assert not is_ready()


@pytest.mark.parametrize(
    "origin",
    [
        "*",
        "app.example",
        "https://app.example/page",
        'https://a"; root /;',
        "https://$host",
        "https://a:70000",
    ],
)
def test_write_deployment_rejects_invalid_origin(origin, tmp_path):
    with pytest.raises(RennError, match="`page_origin` must be https://HOST"):
        write_deployment(tmp_path, get_tiny_bundle().manifest, origin)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["My_Model-_", "7", "no", "A" * 63])
def test_write_deployment_generates_valid_kubernetes_names(tmp_path, name):
    write_deployment(tmp_path, dataclasses.replace(get_tiny_bundle().manifest, name=name))
    for document in read_kubernetes(tmp_path).values():
        assert re.fullmatch("[a-z]([a-z0-9-]{0,61}[a-z0-9])?", document["metadata"]["name"])


def test_write_deployment_rejects_config_injection_in_name(tmp_path):
    with pytest.raises(RennError, match="`name` must be"):
        write_deployment(tmp_path, dataclasses.replace(get_tiny_bundle().manifest, name='x" { root /; }'))
    assert not list(tmp_path.iterdir())
