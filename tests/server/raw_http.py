"""HTTP requests written byte by byte, as no client library would send them."""

import base64
import json
import socket
from contextlib import suppress
from http.client import HTTPResponse
from typing import NamedTuple

JSON_LENGTH = "Inference-Header-Content-Length"


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes


def connect(url):
    host, port = url.split(":")
    return socket.create_connection((host, int(port)), timeout=120)


def head(path, headers, method="POST"):
    lines = [f"{method} {path} HTTP/1.1", "Host: test", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def read_reply(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def send(url, path, body=b"", headers=(), chunk=None, method="POST"):
    """With `chunk`, the body goes in chunks of that many bytes."""
    framing = {"Content-Length": len(body)}
    if chunk:
        framing = {"Transfer-Encoding": "chunked"}
        parts = (body[start : start + chunk] for start in range(0, len(body), chunk))
        body = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts) + b"0\r\n\r\n"
    with connect(url) as connection:
        with suppress(ConnectionError):  # the server may answer before it has read everything
            connection.sendall(head(path, framing | dict(headers), method) + body)
        return read_reply(connection)


def grpc_call(url, method, message, header):
    """All that the server sends back. gRPC's own clients check a header's name before they send it."""

    def frame(kind, flags, stream, payload):
        return len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + payload

    fields = {":method": "POST", ":scheme": "http", ":path": f"/inference.GRPCInferenceService/{method}"}
    fields |= {":authority": "test", "content-type": "application/grpc", "te": "trailers", **header}
    block = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields.items())
    frames = [
        frame(4, 0, 0, b""),
        frame(1, 4, 1, block.encode()),
        frame(0, 1, 1, bytes([0, 0, 0, 0, len(message)]) + message),
    ]
    with connect(url) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"".join(frames))
        received = b""
        while b"grpc-status" not in received and (part := connection.recv(4096)):
            received += part
        return received


def picture_request(file, **fields):
    tensor = {"name": "image_base64", "datatype": "BYTES", "shape": [1, 1]}
    return json.dumps({"inputs": [tensor | {"data": [base64.b64encode(file).decode()]}], **fields}).encode()


def boxes_of(reply):
    assert reply.status == 200, reply.body
    return next(
        output["data"] for output in json.loads(reply.body)["outputs"] if output["name"] == "det_boxes"
    )
