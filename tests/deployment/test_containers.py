import json
import os
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from boxwright_tools.repository import default_serving
from boxwright_tools.server.memory_needs import shared_memory_need
from boxwright_tools.server.settings import ServerSettings
from tests.deployment.dockerfiles import IMAGES, NVIDIA_ENTRYPOINT, Dockerfile
from tests.support.commands import parse_command
from tests.support.graphs import blob_detector
from tests.support.programs import CHECKOUT, require, run


def compose_service(name, folder=CHECKOUT / "docker", **variables):
    program = require("docker-compose")
    options = ["--file", folder / "compose.yaml", "--profile", name]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("BOXWRIGHT_")}
    services = json.loads(run(program, *options, "config", "--format=json", env=environment | variables))
    assert list(services["services"]) == [name]
    return services["services"][name]


@pytest.mark.parametrize("image", IMAGES)
def test_image_serves_on_its_exposed_ports_as_a_plain_user(image):
    dockerfile = Dockerfile(image)
    assert int(dockerfile.last("USER").partition(":")[0]) > 0
    assert dockerfile.start_command[:2] == ["boxwright", "serve"]
    serve = parse_command(dockerfile.start_command[1:])
    assert serve["host"] == "0.0.0.0"
    ports = [serve[f"{endpoint}_port"] for endpoint in ("http", "grpc", "metrics")]
    assert list(map(int, dockerfile.last("EXPOSE").split())) == ports
    assert dockerfile.health_command[:2] == ["boxwright", "probe"]
    parse_command(dockerfile.health_command[1:])


@pytest.mark.parametrize("image", IMAGES)
def test_compose_service_matches_its_image(image):
    service, dockerfile = compose_service(image), Dockerfile(image)
    assert service["build"].pop("args", {}) == dict(argument.split("=") for argument in dockerfile.all("ARG"))
    assert service["build"] == {"context": str(CHECKOUT), "dockerfile": f"docker/{image}.Dockerfile"}
    assert [str(port["target"]) for port in service["ports"]] == dockerfile.last("EXPOSE").split()
    assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
    repo = parse_command(dockerfile.start_command[1:])["repo"]
    cache = dockerfile.last("ENV").removeprefix("BOXWRIGHT_CACHE_DIR=")
    assert [volume["target"] for volume in service["volumes"]] == [repo, cache]
    assert service["networks"]["default"]["aliases"] == ["server"]
    assert int(service["shm_size"]) >= 512 << 20
    assert int(re.fullmatch(r"(\d+)s", service["stop_grace_period"])[1]) > ServerSettings.drain_timeout_s


def test_gpu_image_has_a_mended_triton_and_a_tensorrt_that_our_calls_are_checked_against():
    dockerfile = Dockerfile("gpu")
    assert re.search(r"tritonserver:(\d\d\.\d\d)-", dockerfile.last("FROM"))[1] >= "26.07"
    (bindings,) = re.findall(r"tensorrt-\S+-bindings==\S+", " ".join(dockerfile.all("RUN")))
    assert f":= {bindings}\n" in (CHECKOUT / "Makefile").read_text()


@pytest.mark.parametrize("image", IMAGES)
def test_image_can_compile_the_guard(image):
    (step,) = (step for step in Dockerfile(image).all("RUN") if step.startswith("apt-get"))
    assert {"gcc", "libc6-dev"} <= set(step.split())


def test_gpu_image_keeps_nvidias_entrypoint():
    assert json.loads(Dockerfile("gpu").last("ENTRYPOINT")) == [NVIDIA_ENTRYPOINT, "boxwright"]


@pytest.mark.parametrize("image", ["gpu", "jetson"])
def test_the_bases_python_path_is_dropped_before_anything_is_installed(image):
    text = (CHECKOUT / "docker" / f"{image}.Dockerfile").read_text()
    assert text.index('ENV PYTHONPATH=""') < text.index("pip install")


def test_gpu_image_installs_into_a_virtual_environment():
    dockerfile = Dockerfile("gpu")
    folder = dockerfile.all("RUN")[0].removeprefix("python3 -m virtualenv ")
    assert f"PATH={folder}/bin:$PATH" in dockerfile.all("ENV")


def test_jetson_images_user_keeps_the_groups_of_the_gpus_device_files():
    dockerfile = Dockerfile("jetson")
    assert re.search(r'--gid "\$RENDER_GID" (\S+) .* --groups video,\1 ', dockerfile.last("RUN"))
    assert dockerfile.last("USER") == "1000"
    assert compose_service("jetson", RENDER_GID="993")["build"]["args"] == {"RENDER_GID": "993"}


def test_compose_gives_the_gpu_to_the_services_that_use_it():
    (request,) = compose_service("gpu")["deploy"]["resources"]["reservations"]["devices"]
    assert (request["driver"], request["capabilities"]) == ("nvidia", ["gpu"])
    assert compose_service("jetson")["runtime"] == "nvidia"
    assert not {"deploy", "runtime"} & compose_service("cpu").keys()


def test_compose_has_the_shared_memory_that_the_most_default_workers_need(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    model = blob_detector()
    manifest = replace(model.manifest, serving=default_serving("fused", "gpu", "server", None, model))
    assert int(compose_service("gpu")["shm_size"]) >= shared_memory_need([manifest], gpu_count=1)


def test_compose_takes_the_repository_and_address_from_the_environment():
    service = compose_service("cpu", BOXWRIGHT_REPO="/srv/my models: 模型", BOXWRIGHT_HOST="0.0.0.0")
    assert service["volumes"][0]["source"] == "/srv/my models: 模型"
    assert {port["host_ip"] for port in service["ports"]} == {"0.0.0.0"}


def test_compose_keeps_what_watch_writes_and_its_page_stays_on_loopback():
    service, dockerfile = compose_service("watch", BOXWRIGHT_HOST="0.0.0.0"), Dockerfile("watch")
    watch = parse_command(dockerfile.start_command[1:])
    assert service["build"] == {"context": str(CHECKOUT), "dockerfile": "docker/watch.Dockerfile"}
    assert int(dockerfile.last("USER").partition(":")[0]) > 0
    assert service["read_only"] and service["cap_drop"] == ["ALL"]
    assert (watch["host"], str(watch["port"])) == ("0.0.0.0", dockerfile.last("EXPOSE"))
    assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [("127.0.0.1", watch["port"])]
    assert service["environment"]["BOXWRIGHT_URL"] == "server:8001"
    written = [watch["file"], dockerfile.last("ENV").removeprefix("BOXWRIGHT_STATE=")]
    folders = [str(Path(path).parent) for path in written]
    assert [(volume["type"], volume["target"]) for volume in service["volumes"]] == [
        ("volume", each) for each in folders
    ]
    assert dockerfile.last("RUN").split()[-2:] == folders  # made for the image's user


def test_compose_gives_watch_its_secrets_as_they_were_typed(tmp_path):
    shutil.copy(CHECKOUT / "docker" / "compose.yaml", tmp_path)
    (tmp_path / "watch.env").write_text("BOXWRIGHT_API_KEY=k3y\nTILL_PASSWORD=pa$word #'1\n")
    service = compose_service(
        "watch", tmp_path, BOXWRIGHT_CAMERAS="/srv/shop", BOXWRIGHT_WATCH_HOST="0.0.0.0"
    )
    assert service["environment"]["BOXWRIGHT_API_KEY"] == "k3y"
    assert service["environment"]["TILL_PASSWORD"] == "pa$$word #'1"  # `config` prints a $ doubled
    assert (service["volumes"][0]["source"], service["ports"][0]["host_ip"]) == ("/srv/shop", "0.0.0.0")
