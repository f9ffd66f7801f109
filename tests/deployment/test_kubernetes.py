import os
import subprocess
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from boxwright_tools.server.settings import ServerSettings
from tests.deployment.chart import CHART, REQUIRED, flags, pod_of, render
from tests.support.commands import parse_command
from tests.support.programs import CHECKOUT, require, run

WATCH = {
    "watch.image": "registry.example.com/boxwright:watch",
    "watch.secret": "keys",
    "watch.claim": "history",
}
WATCHING = {"watch.enabled": "true", **WATCH}
VARIANTS = {
    "default": {},
    "everything": {
        "autoscaling.enabled": "true",
        "engineCache.claim": "engines",
        "gpus": 2,
        "imagePullSecrets[0].name": "registry",
        "models.subPath": "2026",
        "nodeSelector.pool": "gpu",
        "resources.limits.memory": "32Gi",
        "runtimeClassName": "nvidia",
        "watch.configMap": "cameras",
        **WATCHING,
    },
    "bare": {"gpus": 0, "balancer.enabled": "false"},
}
KSERVE = yaml.safe_load((CHECKOUT / "docker" / "kserve.yaml").read_text())


@pytest.fixture(scope="module", params=VARIANTS)
def objects(request):
    return render(VARIANTS[request.param])


def test_chart_passes_helms_lint():
    assert "0 chart(s) failed" in run(require("helm"), "lint", "--strict", CHART, *flags(REQUIRED | WATCHING))


@pytest.mark.parametrize("left_out", REQUIRED | WATCH)
def test_a_missing_required_value_is_named(left_out):
    command = [require("helm"), "template", CHART, *flags(REQUIRED | WATCHING | {left_out: ""})]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert f"set {left_out} to" in done.stderr


def test_objects_fit_the_kubernetes_schemas(objects):
    assert len(objects) >= 4
    for item in objects.values():
        kubernetes_validate.validate(item, "1.37", strict=True)


def test_each_service_reaches_the_ports_of_one_deployment(objects):
    pods = [item["spec"]["template"] for (kind, _), item in objects.items() if kind == "Deployment"]
    services = {name: item["spec"] for (kind, name), item in objects.items() if kind == "Service"}
    assert {"eyes", "eyes-servers"} <= services.keys()
    for service in services.values():
        (pod,) = [pod for pod in pods if service["selector"].items() <= pod["metadata"]["labels"].items()]
        offered = {(port["name"], port["containerPort"]) for port in pod["spec"]["containers"][0]["ports"]}
        assert {(port["targetPort"], port["port"]) for port in service["ports"]} <= offered


def test_server_pod_runs_real_commands_and_outlasts_its_drain(objects):
    pod = pod_of(objects, "server")["spec"]
    (container,) = pod["containers"]
    _check_commands(container)
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    assert set(mounts) == {str(parse_command(container["args"])["repo"]), "/cache", "/dev/shm", "/tmp"}
    assert set(mounts.values()) == {volume["name"] for volume in pod["volumes"]}
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > pause + ServerSettings.drain_timeout_s


@pytest.mark.parametrize(
    ("variant", "limits"),
    [
        ("default", {"nvidia.com/gpu": 1}),
        ("everything", {"nvidia.com/gpu": 2, "memory": "32Gi"}),
        ("bare", None),
    ],
)
def test_gpus_join_the_users_limits(variant, limits):
    (container,) = pod_of(render(VARIANTS[variant]), "server")["spec"]["containers"]
    assert container["resources"].get("limits") == limits


@pytest.mark.parametrize(("values", "surge"), [({}, 0), ({"spareGpu": "true"}, 1), ({"gpus": 0}, 1)])
def test_an_upgrade_waits_for_no_gpu_that_an_old_pod_holds(values, surge):
    strategy = render(values)["Deployment", "eyes-server"]["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": 1 - surge}


def test_autoscaler_owns_the_replica_count_and_reads_the_adapters_metric():
    objects = render({"autoscaling.enabled": "true"})
    scaler = objects["HorizontalPodAutoscaler", "eyes-server"]["spec"]
    target = objects[scaler["scaleTargetRef"]["kind"], scaler["scaleTargetRef"]["name"]]
    assert "replicas" not in target["spec"]
    (rule,) = yaml.safe_load((CHART.parent / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    assert scaler["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]


@pytest.mark.parametrize(("values", "file_volume"), [({}, "state"), ({"watch.configMap": "shop"}, "cameras")])
def test_one_watch_calls_the_release_with_its_history_on_a_claim_and_its_key_in_a_secret(values, file_volume):
    objects = render(WATCHING | values | {"watch.hosts[0]": "shop.example.com"})
    deployment, pod = objects["Deployment", "eyes-watch"]["spec"], pod_of(objects, "watch")["spec"]
    assert (deployment["replicas"], deployment["strategy"]) == (1, {"type": "Recreate"})
    (container,) = pod["containers"]
    watch = parse_command(container["args"])
    assert (watch["url"], watch["host"]) == ("eyes:8001", "0.0.0.0")
    assert watch["port"] == container["ports"][0]["containerPort"]
    assert {"eyes-watch", "eyes-watch.shop.svc.cluster.local", "shop.example.com"} <= set(watch["allow_host"])
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    assert set(mounts.values()) == volumes.keys()
    assert mounts[str(Path(watch["file"]).parent)] == file_volume
    assert volumes[mounts[str(Path(watch["state"]).parent)]]["persistentVolumeClaim"] == {
        "claimName": "history"
    }
    (key,) = [each["valueFrom"] for each in container["env"] if each["name"] == "BOXWRIGHT_API_KEY"]
    assert key == {"secretKeyRef": {"name": "keys", "key": "BOXWRIGHT_API_KEY"}}


@pytest.mark.parametrize("values", [{}, {"watch": "null"}])
def test_watch_is_left_out_unless_it_is_asked_for(values):
    assert ("Deployment", "eyes-watch") not in render(values)


def test_kserve_predictor_is_a_valid_pod_that_runs_real_commands():
    predictor = dict(KSERVE["spec"]["predictor"])
    del predictor["minReplicas"]
    assert predictor.pop("deploymentStrategy")["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": KSERVE["metadata"], "spec": predictor}
    kubernetes_validate.validate(pod, "1.37", strict=True)
    _check_commands(predictor["containers"][0])


def test_kserve_service_fits_kserves_own_schema():
    path = os.environ.get("BOXWRIGHT_KSERVE_CRD") or pytest.skip("set BOXWRIGHT_KSERVE_CRD to KServe's CRD")
    versions = yaml.load(Path(path).read_bytes(), yaml.CSafeLoader)["spec"]["versions"]
    (version,) = [version for version in versions if KSERVE["apiVersion"].endswith(version["name"])]
    jsonschema.validate(KSERVE, version["schema"]["openAPIV3Schema"])


def _check_commands(container):
    serve = parse_command(container["args"])
    assert serve["host"] == "0.0.0.0"
    assert container["ports"][0]["containerPort"] == serve["http_port"]
    start = container["startupProbe"]
    assert start["periodSeconds"] * start["failureThreshold"] >= 24 * 3600  # a slow build must end up served
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        program, *arguments = container[probe]["exec"]["command"]
        assert program == "boxwright"
        assert parse_command(arguments)["repo"] is None  # one model that cannot load must end no pod
