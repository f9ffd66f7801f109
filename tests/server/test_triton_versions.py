"""The options and advice that depend on which Triton there is. No server is started."""

import os
import shlex
from pathlib import Path

import psutil
import pytest

from boxwright.manifest import Limits
from boxwright_tools.repository import publish
from boxwright_tools.server.installation import STUB, find_triton
from boxwright_tools.server.supervisor import free_ports
from tests.server.raw_http import send
from tests.support.graphs import blob_detector
from tests.support.programs import port_flags
from tests.support.server import with_serving


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    publish(
        tmp_path / "repo", "blobs", with_serving(blob_detector(), limits=Limits(max_image_bytes=150_000_000))
    )
    return tmp_path / "repo"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a Triton as NVIDIA's container does. All that it can do is list its options."""

    def lay_out(version, *options):
        root = tmp_path / "tritonserver"
        for folder in ("bin", "backends/python"):
            (root / folder).mkdir(parents=True)
        (root / "TRITON_VERSION").write_text(f"{version}\n")
        (root / "backends/python" / STUB).write_text("#!/bin/sh\n")
        (root / "bin/tritonserver").write_text(
            "#!/bin/sh\n" + "".join(f"echo '  {o} <x>' >&2\n" for o in options)
        )
        for program in ("bin/tritonserver", f"backends/python/{STUB}"):
            (root / program).chmod(0o755)
        monkeypatch.setenv("PATH", f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}")

    return lay_out


def printed_options(boxwright, repo, *flags):
    words = shlex.split(boxwright("serve", "--repo", repo, "--print-command", *flags).out)
    return dict(word.partition("=")[::2] for word in words)


def test_the_real_triton_says_which_options_it_has_and_which_version_it_is(shared_server):
    triton = find_triton()
    assert triton.has_option("--http-port") and not triton.has_option("--http")
    assert triton.version.encode() in send(shared_server.http_url, "/v2", method="GET").body


def test_newer_options_follow_our_settings(boxwright, repo, install):
    install("2.71.0", "--allow-client-shm", "--http-max-input-size")
    options = printed_options(boxwright, repo)
    assert options["--allow-client-shm"] == "false"
    assert 200_000_000 < int(options["--http-max-input-size"]) < 250_000_000
    options = printed_options(boxwright, repo, "--allow-shared-memory", "--max-http-bytes=2000000")
    assert (options["--allow-client-shm"], options["--http-max-input-size"]) == ("true", "2000000")


def test_an_older_triton_gets_no_option_that_it_lacks(boxwright, repo, install):
    install("2.49.0")
    options = printed_options(boxwright, repo, "--allow-shared-memory")
    assert not {"--allow-client-shm", "--http-max-input-size"} & options.keys()


@pytest.mark.parametrize(
    ("version", "unsafe"), [("2.59.0", True), ("", True), ("2.59.1", False), ("2.100.0", False)]
)
def test_an_unsafe_triton_is_named_and_its_http_is_never_exposed(boxwright, repo, install, version, unsafe):
    install(version)
    report = boxwright("doctor", "--repo", repo, *port_flags(*free_ports(3))).out
    assert ("CVE-2025-23310" in report, f"version: {version or 'unknown'}" in report) == (unsafe, True)
    options = printed_options(boxwright, repo, "--host=0.0.0.0")
    assert {options["--http-address"], options["--metrics-address"]} == {"127.0.0.1" if unsafe else "0.0.0.0"}


def test_the_printed_command_passes_over_a_stray_folder(boxwright, repo):
    (repo / "notes").mkdir()
    words = shlex.split(boxwright("serve", "--repo", repo, "--print-command").out)
    assert "--model-control-mode=explicit" in words
    loaded = {word.removeprefix("--load-model=") for word in words if word.startswith("--load-model=")}
    assert loaded == {"blobs", "_blobs_v1_video"}


def test_workers_shared_memory_has_the_prefix_that_triton_keeps_clients_from(shared_server):
    mapped = [Path(each.path) for each in psutil.Process(shared_server.pid).memory_maps()]
    names = [path.name for path in mapped if path.parent == Path("/dev/shm")]
    assert names and all(name.startswith("triton_python_backend_shm_region_") for name in names)
