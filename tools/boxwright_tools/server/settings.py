"""What the user chooses about a server."""

import ipaddress
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from boxwright_client.errors import BoxwrightError

LOOPBACK = "127.0.0.1"
HTTP_ENDPOINTS = ("http", "metrics")
# Carries the key that opens Triton's closed routes to `serve`.
KEY_HEADER = "boxwright-key"


class ServerPorts(NamedTuple):
    """None stands for any free port."""

    http: int | None = None
    grpc: int | None = None
    metrics: int | None = None


ANY_PORTS = ServerPorts()


@dataclass(frozen=True)
class ServerTls:
    """PEM files for gRPC. With `client_ca`, clients must show a certificate that it signed."""

    certificate: Path
    key: Path
    client_ca: Path | None = None

    def __post_init__(self) -> None:
        """Checks the files now, since Triton would do so only after loading every model."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise BoxwrightError(
                f"{self.certificate} and {self.key} are not a PEM certificate and its plain key: {error}"
            ) from error
        try:
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
        except OSError as error:
            raise BoxwrightError(f"{self.client_ca} holds no PEM certificate: {error}") from error


@dataclass(frozen=True)
class ServerSettings:
    repo: Path
    host: str = LOOPBACK
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002
    tls: ServerTls | None = None
    allow_shared_memory: bool = False
    verbose: bool = False
    # A load that does no work for this long has hung. One that is building an engine is never idle.
    hang_timeout_s: float = 120
    drain_timeout_s: float = 25
    must_load_all: bool = False  # at the first start, fail unless every current version loads
    triton_args: tuple[str, ...] = ()
    max_http_bytes: int | None = None  # by default, what the repository's models can use
    # It then opens no port. gRPC is on a socket in the run folder, which only this user can reach.
    is_private: bool = False

    @property
    def endpoints(self) -> dict[str, tuple[str, int]]:
        """With TLS, HTTP stays on this machine: Triton's HTTP has no TLS, and would be a way round it."""
        return {
            "http": (LOOPBACK if self.tls else self.host, self.http_port),
            "grpc": (self.host, self.grpc_port),
            "metrics": (self.host, self.metrics_port),
        }

    def url(self, endpoint: str) -> str:
        """The `host:port` at which this machine reaches an endpoint."""
        host, port = self.endpoints[endpoint]
        return f"{LOOPBACK if host == '0.0.0.0' else host}:{port}"

    @property
    def is_local(self) -> bool:
        try:
            address = ipaddress.ip_address(socket.gethostbyname(self.host))
        except (OSError, UnicodeError) as error:
            raise BoxwrightError(
                f"--host takes an IPv4 address or a name for one, not {self.host!r}"
            ) from error
        return address.is_loopback


def check_ports(settings: ServerSettings) -> None:
    """Checks that the ports are free. Triton would do so only after loading every model."""
    if len({port for _, port in settings.endpoints.values()}) < len(settings.endpoints):
        raise BoxwrightError("the HTTP, gRPC and metrics ports must all differ")
    for endpoint in settings.endpoints:
        check_port(settings, endpoint)


def check_port(settings: ServerSettings, endpoint: str) -> None:
    host, port = settings.endpoints[endpoint]
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        flags = f"--{endpoint}-port" + ("" if host == LOOPBACK else " or --host")
        raise BoxwrightError(
            f"cannot listen on {host}:{port}: {reason}; free it, or change {flags}"
        ) from error
